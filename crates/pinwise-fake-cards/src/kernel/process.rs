//! A process that uses the fake, and the memory that the kernel and the card reach.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fs::{self, File},
    io, mem,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    rc::{Rc, Weak},
};

use rustix::{fs::MemfdFlags, io::Errno, param::page_size};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Result, errno};
use crate::protocol::{Doorbells, WATCH_GRAIN, watch_bucket};

const CAP_IPC_LOCK: u32 = 14;

#[derive(Debug)]
pub(crate) struct Process {
    pub(crate) pid: i32,
    /// Its [`Doorbells`].
    pub(crate) doorbells: Rc<File>,
    pub(crate) pinned_bytes: Cell<u64>,
    pub(crate) registrations: Cell<u64>,
    /// The pages of doorbell records, by address. Each is pinned once for all its queues.
    record_pages: RefCell<HashMap<u64, Weak<Pin>>>,
    /// How many watches each bucket of [`Doorbells::watched`] is in.
    watches: RefCell<HashMap<usize, u32>>,
}

/// Zeroed memory that a process can map.
pub(crate) fn shared_memory(len: u64) -> Result<File> {
    let file = File::from(rustix::fs::memfd_create("fake-card", MemfdFlags::CLOEXEC)?);
    file.set_len(len).map_err(errno)?;
    Ok(file)
}

/// The start and the length of the whole pages that a range touches.
pub(crate) fn pages(address: u64, len: u64) -> (u64, u64) {
    let page = page_size() as u64;
    let start = address - address % page;
    let end = if len == 0 { start } else { (address + len).next_multiple_of(page) };
    (start, end - start)
}

impl Process {
    pub(crate) fn new(pid: i32) -> Result<Self> {
        Ok(Self {
            pid,
            doorbells: Rc::new(shared_memory(size_of::<Doorbells>() as u64)?),
            pinned_bytes: Cell::default(),
            registrations: Cell::default(),
            record_pages: RefCell::default(),
            watches: RefCell::default(),
        })
    }

    pub(crate) fn memory(&self) -> Memory {
        Memory::Process(self.pid)
    }

    fn descriptor_path(&self, fd: i32) -> String {
        format!("/proc/{}/fd/{fd}", self.pid)
    }

    /// The inode behind one of its descriptors.
    pub(crate) fn inode(&self, fd: i32) -> Result<u64> {
        Ok(fs::metadata(self.descriptor_path(fd)).map_err(|_| Errno::BADF)?.ino())
    }

    /// The dma-buf behind one of its descriptors. A memfd, or any plain file, stands for one. It
    /// comes with where in the file it begins, which the stand-in for a GPU gives as the position.
    pub(crate) fn dma_buf(&self, fd: i32) -> Result<(File, u64)> {
        let path = self.descriptor_path(fd);
        if !fs::metadata(&path).map_err(|_| Errno::BADF)?.is_file() {
            return Err(Errno::INVAL);
        }
        let file = File::options().read(true).write(true).open(&path).map_err(errno)?;
        if !fs::read_link(path).map_err(errno)?.to_string_lossy().contains("memfd:gpu-stand-in") {
            return Ok((file, 0));
        }
        let info = fs::read_to_string(format!("/proc/{}/fdinfo/{fd}", self.pid)).map_err(errno)?;
        let position = info.lines().find_map(|line| line.strip_prefix("pos:")?.trim().parse().ok());
        Ok((file, position.ok_or(Errno::INVAL)?))
    }

    /// Counts the pages of a range against the locked-memory limit.
    pub(crate) fn pin(self: &Rc<Self>, address: u64, len: u64) -> Result<Pin> {
        let (_, bytes) = pages(address, len);
        let total = self.pinned_bytes.get() + bytes;
        if total > self.locked_memory_limit() && !self.may_lock_anything() {
            return Err(Errno::NOMEM);
        }
        self.pinned_bytes.set(total);
        Ok(Pin { process: Rc::clone(self), bytes })
    }

    /// Pins the page of a doorbell record, unless another record has.
    pub(crate) fn pin_record(self: &Rc<Self>, address: u64) -> Result<Rc<Pin>> {
        let (page, _) = pages(address, 1);
        let mut pages = self.record_pages.borrow_mut();
        if let Some(pin) = pages.get(&page).and_then(Weak::upgrade) {
            return Ok(pin);
        }
        let pin = Rc::new(self.pin(page, 1)?);
        pages.insert(page, Rc::downgrade(&pin));
        Ok(pin)
    }

    /// Has it report the release of any spin lock within `addresses`.
    pub(crate) fn watch(self: &Rc<Self>, addresses: Range<u64>) -> Watch {
        let watch = Watch { process: Rc::clone(self), addresses };
        watch.count(1);
        watch
    }

    fn locked_memory_limit(&self) -> u64 {
        // `prlimit` would refuse a process that has changed its user.
        let limits = fs::read_to_string(format!("/proc/{}/limits", self.pid)).unwrap_or_default();
        let values = limits.lines().find_map(|line| line.strip_prefix("Max locked memory"));
        let soft = values.and_then(|values| values.split_whitespace().next()?.parse().ok());
        soft.unwrap_or(u64::MAX)
    }

    fn may_lock_anything(&self) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
        let effective = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
        effective.is_some_and(|capabilities| capabilities >> CAP_IPC_LOCK & 1 != 0)
    }
}

/// Pages that count as pinned until this is dropped.
#[derive(Debug)]
pub(crate) struct Pin {
    process: Rc<Process>,
    pub(crate) bytes: u64,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.process.pinned_bytes.update(|total| total - self.bytes);
    }
}

/// Addresses that are watched until this is dropped.
#[derive(Debug)]
pub(crate) struct Watch {
    process: Rc<Process>,
    addresses: Range<u64>,
}

impl Watch {
    pub(crate) fn covers(&self, process: &Process, address: u64) -> bool {
        self.process.pid == process.pid && self.addresses.contains(&address)
    }

    fn count(&self, change: i32) {
        let mut watches = self.process.watches.borrow_mut();
        // A last grain that the range does not fill belongs to whatever follows.
        for grain in self.addresses.start / WATCH_GRAIN..self.addresses.end / WATCH_GRAIN {
            let bucket = watch_bucket(grain * WATCH_GRAIN);
            let count = watches.entry(bucket).or_default();
            *count = count.strict_add_signed(change);
            let offset = (mem::offset_of!(Doorbells, watched) + bucket) as u64;
            let written = self.process.doorbells.write_all_at(&[(*count != 0).into()], offset);
            written.expect("the doorbells are in memory");
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.count(-1);
    }
}

/// An address space. Access fails with `SRCH` if its process has ended, and else with `FAULT`.
#[derive(Clone, Debug)]
pub(crate) enum Memory {
    Process(i32),
    File(Rc<File>),
}

fn vector(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: len }
}

fn whole(moved: isize, len: usize) -> Result<()> {
    match usize::try_from(moved) {
        Ok(moved) if moved == len => Ok(()),
        Ok(_) => Err(Errno::FAULT),
        Err(_) => Err(errno(io::Error::last_os_error())),
    }
}

impl Memory {
    pub(crate) fn read_into(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Process(pid) => {
                let local = vector(bytes.as_mut_ptr() as u64, bytes.len());
                let remote = vector(address, bytes.len());
                // SAFETY: the local vector is `bytes`.
                whole(
                    unsafe { libc::process_vm_readv(*pid, &local, 1, &remote, 1, 0) },
                    bytes.len(),
                )
            }
            Self::File(file) => file.read_exact_at(bytes, address).map_err(|_| Errno::FAULT),
        }
    }

    /// The last byte is stored last: a CQE's marks it as valid, and programs poll a message's.
    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let Some(last) = bytes.len().checked_sub(1) else { return Ok(()) };
        match self {
            Self::Process(pid) => {
                let local = vector(bytes.as_ptr() as u64, bytes.len());
                let remote = [vector(address, last), vector(address + last as u64, 1)];
                // SAFETY: the local vector is `bytes`, and the target is another process.
                let moved =
                    unsafe { libc::process_vm_writev(*pid, &local, 1, remote.as_ptr(), 2, 0) };
                whole(moved, bytes.len())
            }
            Self::File(file) => file
                .write_all_at(&bytes[..last], address)
                .and_then(|()| file.write_all_at(&bytes[last..], address + last as u64))
                .map_err(|_| Errno::FAULT),
        }
    }

    pub(crate) fn read(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_into(address, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_into(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub(crate) fn put<T: Immutable + IntoBytes>(&self, address: u64, value: T) -> Result<()> {
        self.write(address, value.as_bytes())
    }
}

/// A range of an address space.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub(crate) memory: Memory,
    pub(crate) address: u64,
    pub(crate) len: u64,
}

impl Span {
    pub(crate) fn part(&self, offset: u64, len: u64) -> Self {
        Self { memory: self.memory.clone(), address: self.address + offset, len }
    }

    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        self.memory.read(self.address, self.len as usize)
    }
}

/// Where in a process's [`Doorbells`] the registers of one of its open devices are.
pub(crate) fn uar_offset(slot: usize) -> u64 {
    (mem::offset_of!(Doorbells, uars) + slot * crate::protocol::UAR_BYTES) as u64
}
