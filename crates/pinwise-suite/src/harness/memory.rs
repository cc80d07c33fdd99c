//! Registered memory and the calls that lend it to a provider, with all of the suite's `unsafe`.
//!
//! The memory is never unmapped and never borrowed, only copied, so a provider that touches it too
//! late fails a comparison and corrupts nothing. The cases keep to the sizes that were granted.

use std::{
    fs::File,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr::{self, NonNull},
    sync::{Arc, Mutex},
};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::*;

/// Unregistered bytes on each side of a region; a multiple of every base page size.
const MARGIN: usize = 64 * KIB;
/// How much of each margin is checked for stray writes.
const WATCHED: usize = 256;

/// Keeps a region registered while a request names it.
pub(super) type Hold = Arc<Mutex<Box<dyn Region>>>;

/// A segment, with the means to keep it valid.
#[derive(Clone)]
pub(crate) struct Span {
    segment: Segment,
    hold: Option<Hold>,
}

/// One region.
pub(crate) struct Memory {
    start: usize,
    len: usize,
    region: Hold,
    pub(crate) keys: RegionKeys,
}

impl Memory {
    pub(crate) fn new(domain: &dyn Domain, bytes: &[u8], options: &RegionOptions) -> Result<Self> {
        let len = bytes.len();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a fresh mapping, with room for the bytes between its margins.
        let start = unsafe {
            let base =
                mm::mmap_anonymous(ptr::null_mut(), len + 2 * MARGIN, rights, MapFlags::PRIVATE);
            let start = base.unwrap().cast::<u8>().add(MARGIN);
            start.copy_from_nonoverlapping(bytes.as_ptr(), len);
            if options.read_only {
                mm::mprotect(start.cast(), len, MprotectFlags::READ).unwrap();
            }
            NonNull::new(start).unwrap()
        };
        Self::register(
            domain,
            Source::Address { start, host_accessible: true },
            start,
            len,
            options,
        )
    }

    /// A region over `len` bytes at `offset` in a dma-buf, which has 64 KiB more on each side.
    pub(crate) fn of_dma_buf(
        domain: &dyn Domain,
        fd: BorrowedFd<'_>,
        offset: usize,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Self> {
        let size = offset + len + MARGIN;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        assert!(offset >= MARGIN && rustix::fs::fstat(fd).unwrap().st_size as usize >= size);
        // SAFETY: a fresh mapping, inside the file as just checked.
        let start = unsafe {
            let base = mm::mmap(ptr::null_mut(), size, rights, MapFlags::SHARED, fd, 0);
            NonNull::new(base.unwrap().cast::<u8>().add(offset)).unwrap()
        };
        Self::register(domain, Source::DmaBuf { fd, offset: offset as u64 }, start, len, options)
    }

    /// Registers this memory again, as if only a card could reach it.
    pub(crate) fn as_device_memory(&self, domain: &dyn Domain) -> Result<Self> {
        let start = NonNull::new(self.pointer(0)).unwrap();
        let source = Source::Address { start, host_accessible: false };
        Self::register(domain, source, start, self.len, &RegionOptions::default())
    }

    fn register(
        domain: &dyn Domain,
        source: Source<'_>,
        start: NonNull<u8>,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Self> {
        // SAFETY: the memory stays mapped for good, and no reference to it is ever made.
        let region = unsafe { domain.register(source, len, options) }?;
        let start = start.as_ptr().expose_provenance();
        let keys = region.keys();
        Ok(Self { start, len, keys, region: Arc::new(Mutex::new(region)) })
    }

    fn pointer(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: in bounds as just checked, and nothing borrows the memory.
        unsafe { self.pointer(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// A copy of a range. Also checks that nothing was written around the region.
    #[track_caller]
    pub(crate) fn read(&self, range: Range<usize>) -> Vec<u8> {
        assert!(range.start <= range.end && range.end <= self.len);
        let copy = |from: *const u8, len| {
            let mut bytes = vec![0; len];
            // SAFETY: the three ranges below lie in the mapping, margins included.
            unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
            bytes
        };
        for margin in [self.pointer(0).wrapping_sub(WATCHED), self.pointer(self.len)] {
            assert!(copy(margin, WATCHED) == [0; WATCHED], "bytes outside a region were written");
        }
        copy(self.pointer(range.start), range.len())
    }

    #[track_caller]
    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.read(0..self.len)
    }

    /// The segments of a range: one, or none if it is empty.
    pub(crate) fn span(&self, range: Range<usize>) -> Vec<Span> {
        assert!(range.end <= self.len);
        let address = self.keys.local_address + range.start as u64;
        let key = self.keys.local_key;
        let segment = Segment { address, len: range.len() as u32, key };
        let span = Span { segment, hold: Some(self.region.clone()) };
        if range.is_empty() { vec![] } else { vec![span] }
    }

    pub(crate) fn all(&self) -> Vec<Span> {
        self.span(0..self.len)
    }

    /// The segments of an inline request, which carry a pointer and no key.
    pub(crate) fn inline(&self, range: Range<usize>) -> Vec<Span> {
        assert!(range.end <= self.len);
        let address = (self.start + range.start) as u64;
        let span =
            Span { segment: Segment { address, len: range.len() as u32, key: 0 }, hold: None };
        if range.is_empty() { vec![] } else { vec![span] }
    }

    pub(crate) fn target(&self, offset: usize) -> Target {
        Target { address: self.keys.remote_address + offset as u64, key: self.keys.remote_key }
    }

    pub(crate) fn deregister(&self) -> Result<()> {
        assert_eq!(Arc::strong_count(&self.region), 1, "a request still names the region");
        self.region.lock().unwrap().deregister()
    }
}

/// Asks the kernel's `udmabuf` driver, if it is there, for a dma-buf over a sealed memfd.
pub(crate) fn export_as_dma_buf(memfd: BorrowedFd<'_>, size: u64) -> Option<OwnedFd> {
    #[repr(C)]
    struct Create {
        memfd: i32,
        flags: u32,
        offset: u64,
        size: u64,
    }
    let driver = File::options().read(true).write(true).open("/dev/udmabuf").ok()?;
    let create = Create { memfd: memfd.as_raw_fd(), flags: 1, offset: 0, size };
    // SAFETY: UDMABUF_CREATE reads one such struct, and returns a descriptor that nothing else
    // owns.
    unsafe {
        let fd = libc::ioctl(driver.as_raw_fd(), libc::_IOW::<Create>(b'u'.into(), 0x42), &create);
        assert!(fd >= 0, "udmabuf: {}", std::io::Error::last_os_error());
        Some(OwnedFd::from_raw_fd(fd))
    }
}

/// The type of service and the priority of the TCP socket behind a connection of this process.
pub(crate) fn socket_marks(ends: &Endpoints) -> Option<(u32, u32)> {
    std::fs::read_dir("/proc/self/fd").unwrap().find_map(|entry| {
        let number = entry.ok()?.file_name().to_str()?.parse().ok()?;
        // SAFETY: the descriptor is only asked questions, which fail if another case has closed it.
        let fd = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = socket2::SockRef::from(&fd);
        let found = (socket.local_addr().ok()?.as_socket(), socket.peer_addr().ok()?.as_socket());
        (found == (ends.local, ends.peer)).then(|| {
            let tos =
                if ends.local.unwrap().is_ipv4() { socket.tos_v4() } else { socket.tclass_v6() };
            (tos.unwrap(), socket.priority().unwrap())
        })
    })
}

impl End {
    /// Gives a request its id, holds its regions, and appends its segments to a batch's.
    fn admit(&mut self, spans: &[Span], segments: &mut Vec<Segment>) -> (u64, u16) {
        segments.extend(spans.iter().map(|span| span.segment));
        (
            self.track(spans.iter().filter_map(|span| span.hold.clone()).collect()),
            spans.len() as u16,
        )
    }

    /// Posts one batch on the current queue pair, and returns the ids.
    pub(crate) fn try_post_all(
        &mut self,
        batch: impl IntoIterator<Item = Work>,
    ) -> Result<Vec<u64>> {
        let mut requests = Vec::new();
        let mut segments = Vec::new();
        for Work { op, flags, spans } in batch {
            let (id, count) = self.admit(&spans, &mut segments);
            requests.push(SendRequest { id, op, flags, segments: count });
        }
        // SAFETY: see the module's documentation; `admit` keeps the regions registered.
        unsafe { self.engine.post_send(self.qp.id, &requests, &segments) }?;
        Ok(requests.iter().map(|request| request.id).collect())
    }

    /// Posts one batch of receives, on the shared queue if this end has one, and returns the ids.
    pub(crate) fn expect_all(&mut self, batch: impl IntoIterator<Item = Vec<Span>>) -> Vec<u64> {
        let mut requests = Vec::new();
        let mut segments = Vec::new();
        for spans in batch {
            let (id, count) = self.admit(&spans, &mut segments);
            requests.push(RecvRequest { id, segments: count });
        }
        // SAFETY: as in `try_post_all`.
        let posted = unsafe {
            match self.spec.srq {
                Some(srq) => self.engine.post_shared_recv(srq, &requests, &segments),
                None => self.engine.post_recv(self.qp.id, &requests, &segments),
            }
        };
        posted.unwrap();
        requests.iter().map(|request| request.id).collect()
    }

    /// Posts the binding of a window, and returns its id and what a peer names the range by. The
    /// caller keeps the window until the request has completed.
    pub(crate) fn bind(
        &mut self,
        window: &mut dyn Window,
        memory: &Memory,
        range: Range<usize>,
        access: Access,
    ) -> (u64, Target) {
        let id = self.track(vec![memory.region.clone()]);
        let region = memory.region.lock().unwrap();
        let offset = range.start as u64;
        let len = range.len() as u64;
        let binding = Binding { region: &**region, offset, len, access };
        // SAFETY: as in `try_post_all`.
        let key =
            unsafe { self.engine.bind(self.qp.id, id, SendFlags::SIGNALLED, window, &binding) };
        (id, Target { key: key.unwrap(), ..memory.target(range.start) })
    }
}
