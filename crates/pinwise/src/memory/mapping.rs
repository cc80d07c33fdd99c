//! One `mmap`, with no descriptor kept open.
//!
//! A mapping is charged before it is made. The `unsafe` code here is the system calls that map,
//! advise and unmap; no byte is read or written.

use std::{
    ffi::c_ulong,
    io,
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
};

use rustix::{
    fs::{self, MemfdFlags},
    io::Errno,
    mm::{self, Advice, MapFlags, ProtFlags},
};

use super::pages::{Layout, PageKind, Pages, System, page_size};
use crate::{
    ByteSize, Charge, Error, Owner, Result,
    budget::{Cost, Counter},
};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A range of the address space, unmapped on drop.
#[derive(Debug)]
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    page: usize,
    is_anonymous: bool,
    /// Given back once the range is unmapped. A file's pages are not ours to be charged for.
    charge: Option<Charge>,
}

// SAFETY: a mapping belongs to the process, not to a thread, and this type never reads it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// At least `len` bytes of zeros, charged to `owner`.
    pub(super) fn new(len: usize, pages: Pages, node: Option<u32>, owner: &Owner) -> Result<Self> {
        Self::laid_out(System::read(pages).layout(len, pages)?, node, owner)
    }

    /// Zeros as `layout` says, on the NUMA `node` while that has room.
    pub(super) fn laid_out(layout: Layout, node: Option<u32>, owner: &Owner) -> Result<Self> {
        let huge_pages = if layout.kind == PageKind::Hugetlb { layout.len } else { 0 };
        let cost = Cost { mapped: layout.len, huge_pages, ..Cost::default() };
        let charge = owner.pay(cost, &|| format!("map {}", ByteSize::from(layout.len)))?;
        let mapping = match layout.kind {
            PageKind::Base | PageKind::Transparent => Self::anonymous(layout),
            PageKind::Hugetlb => Self::hugetlb(layout),
        };
        let refused = |errno| {
            let len = ByteSize::from(layout.len);
            let page = ByteSize::from(layout.page);
            Error::os(format_args!("cannot map {len} in pages of {page}"), errno).with_help(
                match layout.kind {
                    PageKind::Hugetlb => {
                        "check the cgroup's hugetlb limit, and the pool's free pages"
                    }
                    _ => "check `ulimit -v`, vm.max_map_count and vm.overcommit_memory",
                },
            )
        };
        let mut mapping = mapping.map_err(refused)?;
        mapping.charge = Some(charge);
        if let Some(node) = node {
            mapping.prefer(node)?;
        }
        if layout.kind == PageKind::Hugetlb {
            // A cgroup's limit shows at the first touch: here as an error, later as SIGBUS.
            mapping.advise(Advice::LinuxPopulateWrite).map_err(refused)?;
        }
        owner.count(Counter::Mappings, 1);
        Ok(mapping)
    }

    /// The first `len` bytes of a file, shared with everyone else who maps or writes it.
    pub(super) fn file(
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        writable: bool,
    ) -> rustix::io::Result<Self> {
        let protection = if writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the address, so nothing is mapped over.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, fd, offset)? };
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(Errno::FAULT)?,
            len,
            page: page_size(),
            is_anonymous: false,
            charge: None,
        })
    }

    fn anonymous(Layout { kind, page, len }: Layout) -> rustix::io::Result<Self> {
        // `mmap` aligns only to base pages. For larger ones, map more and trim both ends.
        let slack = page - page_size();
        // SAFETY: the kernel chooses the address, so nothing is mapped over.
        let raw = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len + slack, READ_WRITE, MapFlags::PRIVATE)?
        };
        let head = raw.addr().next_multiple_of(page) - raw.addr();
        let start = raw.wrapping_byte_add(head);
        for (at, len) in [(raw, head), (start.wrapping_byte_add(len), slack - head)] {
            if len > 0 {
                // SAFETY: the range is the unaligned end of what was just mapped. If trimming
                // fails, it stays mapped and untouched.
                let _ = unsafe { mm::munmap(at, len) };
            }
        }
        let mapping = Self {
            start: NonNull::new(start.cast()).ok_or(Errno::FAULT)?,
            len,
            page,
            is_anonymous: true,
            charge: None,
        };
        // Base pages say so, or with transparent huge pages always on, touching a byte takes 2 MiB.
        mapping.advise(match kind {
            PageKind::Transparent => Advice::LinuxHugepage,
            _ => Advice::LinuxNoHugepage,
        })?;
        Ok(mapping)
    }

    fn hugetlb(Layout { page, len, .. }: Layout) -> rustix::io::Result<Self> {
        let size = MemfdFlags::from_bits_retain(page.ilog2() << libc::MFD_HUGE_SHIFT);
        let fd = fs::memfd_create("pinwise", MemfdFlags::CLOEXEC | MemfdFlags::HUGETLB | size)?;
        fs::ftruncate(&fd, len as u64)?;
        let mut mapping = Self::file(fd.as_fd(), 0, len, true)?;
        mapping.page = page;
        // A forked child would share these pages, and could change bytes that we hold exclusively.
        mapping.advise(Advice::LinuxDontFork)?;
        Ok(mapping)
    }

    /// Has its pages, which nothing has touched yet, come from `node` first.
    fn prefer(&self, node: u32) -> Result<()> {
        const BITS: usize = c_ulong::BITS as usize;
        const MOST_NODES: usize = 1024;
        let bit = |word| c_ulong::from(word == node as usize / BITS) << (node as usize % BITS);
        let mask: [c_ulong; MOST_NODES / BITS] = std::array::from_fn(bit);
        let start = self.start.as_ptr();
        let mode = libc::MPOL_PREFERRED as c_ulong;
        // SAFETY: the range is ours, and a policy changes no byte. The kernel reads one bit fewer
        // of the mask than it is told.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, start, self.len, mode, mask.as_ptr(), MOST_NODES + 1, 0)
        };
        let cause = io::Error::last_os_error();
        // A kernel without NUMA has the one node.
        if status == 0 || (node == 0 && cause.raw_os_error() == Some(libc::ENOSYS)) {
            return Ok(());
        }
        Err(Error::os(format_args!("cannot place memory on NUMA node {node}"), cause).with_help(
            "choose a node that has memory and is in this process's cpuset; a container needs \
             CAP_SYS_NICE",
        ))
    }

    /// Gives advice that changes no byte. A kernel that does not know it needs none.
    fn advise(&self, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: the range is ours, and no caller's advice discards contents.
        match unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, advice) } {
            Err(Errno::INVAL) => Ok(()),
            result => result,
        }
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn page(&self) -> usize {
        self.page
    }

    pub(super) fn charge(&self) -> Option<&Charge> {
        self.charge.as_ref()
    }

    /// Whether it is private and anonymous. Huge pages from the system's pools are a file's.
    pub(super) fn is_anonymous(&self) -> bool {
        self.is_anonymous
    }

    /// Keeps the range mapped for the life of the process, as a device may still reach it.
    pub(super) fn leak(&mut self) {
        self.len = 0;
        std::mem::forget(self.charge.take());
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours, and every slot in it has let go of its backing. A failure
            // leaves it mapped, which is harmless.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use crate::{Device, Pool};

    #[test]
    fn the_kernel_shows_a_pools_numa_node() {
        // Past the harness's capture.
        let skip = |why| writeln!(std::io::stderr(), "\nskipped the NUMA test: {why}").unwrap();
        let pool = Pool::builder(Device::open("soft").unwrap().domain()).numa_node(0);
        let buffer = match pool.build().unwrap().take(100) {
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                return skip("this container forbids mbind");
            }
            taken => taken.unwrap(),
        };
        let Ok(maps) = std::fs::read_to_string("/proc/self/numa_maps") else {
            return skip("this kernel has no NUMA");
        };
        let start =
            |line: &str| usize::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
        let line = maps.lines().rfind(|line| start(line) <= buffer.as_ptr().addr()).unwrap();
        assert!(line.contains(" prefer:0"), "{line}");
    }
}
