//! The made-up GPUs behind both vendors' calls: their memory, their streams, and each thread's
//! current GPU. A pointer from the caller is trusted as the vendors' headers describe it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    env,
    ffi::{CStr, c_int},
    fs::File,
    io::{Seek, SeekFrom},
    os::fd::{AsRawFd, FromRawFd, IntoRawFd},
    ptr,
    sync::{Mutex, MutexGuard},
};

use crate::sys;

pub(crate) const GPUS: c_int = 2;
const CAPACITY: usize = 16 << 30;
const RUBBISH: u8 = 0xdd;

/// A failure, with the number that both vendors give it.
#[derive(Clone, Copy)]
pub(crate) enum Failure {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    InvalidDevice = 101,
    InvalidContext = 201,
    IllegalAddress = 700,
    NotSupported = 801,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) fn require(holds: bool, or: Failure) -> Outcome {
    if holds { Ok(()) } else { Err(or) }
}

pub(crate) fn error_name(code: c_int) -> &'static CStr {
    match code {
        2 => c"OUT_OF_MEMORY",
        700 => c"ILLEGAL_ADDRESS",
        801 => c"NOT_SUPPORTED",
        _ => c"INVALID",
    }
}

/// What one thread has asked of the stand-in.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counts {
    /// Copies that it started.
    pub copies: u64,
    /// Copies that have ended in its waits.
    pub ended: u64,
    /// Its waits for a stream.
    pub waits: u64,
    /// The GPU that is current on it, or -1.
    pub current: c_int,
    /// HIP's last error, which nobody has taken.
    pub last_error: c_int,
}

thread_local! {
    /// A stack of GPUs, whose top is current.
    pub(crate) static CURRENT: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
    pub(crate) static COUNTS: RefCell<Counts> = RefCell::default();
    static FAILING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn current() -> Outcome<c_int> {
    CURRENT.with_borrow(|stack| stack.last().copied()).ok_or(Failure::InvalidContext)
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_counts() -> Counts {
    Counts { current: current().unwrap_or(-1), ..COUNTS.with_borrow(|counts| *counts) }
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_fail_copies(on: bool) {
    FAILING.set(on);
}

/// Device memory or pinned memory: a file in memory, which is mapped at the caller's address.
struct Allocation {
    /// `None` for pinned memory.
    gpu: Option<c_int>,
    len: usize,
    file: File,
    /// Where the stand-in itself reaches the bytes.
    bytes: usize,
}

/// Work on a stream, by addresses that the processor can reach.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Bytes(usize),
    Repeated(u8),
}

struct Work {
    from: Source,
    to: usize,
    len: usize,
}

struct Stream {
    gpu: c_int,
    work: Vec<Work>,
}

pub(crate) struct Machine {
    pub(crate) is_initialized: bool,
    allocations: BTreeMap<usize, Allocation>,
    streams: BTreeMap<usize, Stream>,
    streams_made: usize,
}

pub(crate) fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: Mutex<Machine> = Mutex::new(Machine {
        is_initialized: false,
        allocations: BTreeMap::new(),
        streams: BTreeMap::new(),
        streams_made: 0,
    });
    MACHINE.lock().unwrap()
}

fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

/// Writes a C string.
///
/// # Safety
///
/// `out` has room for `room` bytes.
pub(crate) unsafe fn put_text(text: &str, out: *mut u8, room: c_int) -> Outcome {
    require(text.len() < room as usize, Failure::InvalidValue)?;
    // SAFETY: the caller's promise.
    unsafe { out.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    Ok(())
}

pub(crate) fn bus_id(gpu: c_int) -> String {
    format!("0000:{:02X}:00.0", 0xfa + gpu)
}

impl Machine {
    /// Allocates on `gpu`, or else pinned memory. Either starts as rubbish.
    pub(crate) fn allocate(&mut self, gpu: Option<c_int>, len: usize) -> Outcome<usize> {
        require(len > 0, Failure::InvalidValue)?;
        require(len <= CAPACITY, Failure::OutOfMemory)?;
        // SAFETY: the descriptor is new, and the kernel chooses where the mappings go.
        unsafe {
            let fd = sys::memfd_create(c"gpu-stand-in".as_ptr(), sys::MFD_CLOEXEC);
            require(fd >= 0, Failure::OutOfMemory)?;
            let file = File::from_raw_fd(fd);
            file.set_len(len as u64).unwrap();
            let map = |rights| {
                let start = sys::mmap(ptr::null_mut(), len, rights, sys::MAP_SHARED, fd, 0);
                assert_ne!(start.addr(), usize::MAX, "cannot map {len} bytes");
                start.expose_provenance()
            };
            let bytes = map(sys::PROT_READ_WRITE);
            pointer(bytes).write_bytes(RUBBISH, len);
            let is_pinnable = env::var_os("STAND_IN_PEER_MEMORY").is_some();
            let rights = if is_pinnable { sys::PROT_READ_WRITE } else { sys::PROT_NONE };
            let address = if gpu.is_some() { map(rights) } else { bytes };
            self.allocations.insert(address, Allocation { gpu, len, file, bytes });
            Ok(address)
        }
    }

    pub(crate) fn free(&mut self, address: usize) -> Outcome {
        let freed = self.allocations.remove(&address).ok_or(Failure::InvalidValue)?;
        let is_inside = |at| (freed.bytes..freed.bytes + freed.len).contains(&at);
        for work in self.streams.values().flat_map(|stream| &stream.work) {
            let reads = matches!(work.from, Source::Bytes(from) if is_inside(from));
            assert!(!reads && !is_inside(work.to), "memory was freed under a copy");
        }
        // SAFETY: the mappings are ours, and no work refers to them.
        unsafe {
            sys::munmap(pointer(freed.bytes), freed.len);
            if freed.gpu.is_some() {
                sys::munmap(pointer(address), freed.len);
            }
        }
        Ok(())
    }

    /// The allocation that holds all of a range, and the range's offset in it.
    fn find(&self, address: usize, len: usize) -> Outcome<(&Allocation, usize)> {
        let below = self.allocations.range(..=address).next_back();
        let (start, allocation) = below.ok_or(Failure::InvalidValue)?;
        require(address - start + len <= allocation.len, Failure::InvalidValue)?;
        Ok((allocation, address - start))
    }

    /// A pointer's attribute. The numbers are those of CUDA, and of HIP 6.
    pub(crate) fn attribute(&self, attribute: c_int, address: usize) -> Outcome<c_int> {
        let (allocation, _) = self.find(address, 1)?;
        match attribute {
            2 if allocation.gpu.is_some() => Ok(2),
            2 => Ok(1),
            8 => Ok(0),
            9 => Ok(allocation.gpu.unwrap_or(0)),
            _ => Err(Failure::InvalidValue),
        }
    }

    /// A descriptor of the whole allocation, and the range's offset in it. With `seek` the offset is
    /// also its file position, since a file cannot start in the middle of another as a dma-buf can.
    pub(crate) fn export(&self, address: usize, len: usize, seek: bool) -> Outcome<(c_int, u64)> {
        require(env::var_os("STAND_IN_NO_DMA_BUF").is_none(), Failure::NotSupported)?;
        let (allocation, offset) = self.find(address, len)?;
        require(allocation.gpu.is_some() && len > 0, Failure::InvalidValue)?;
        let path = format!("/proc/self/fd/{}", allocation.file.as_raw_fd());
        let mut file = File::options().read(true).write(true).open(path).unwrap();
        if seek {
            file.seek(SeekFrom::Start(offset as u64)).unwrap();
        }
        Ok((file.into_raw_fd(), offset as u64))
    }

    pub(crate) fn create_stream(&mut self, flags: u32) -> Outcome<usize> {
        require(flags <= 1, Failure::InvalidValue)?;
        let stream = Stream { gpu: current()?, work: Vec::new() };
        self.streams_made += 1;
        self.streams.insert(self.streams_made, stream);
        Ok(self.streams_made)
    }

    pub(crate) fn destroy_stream(&mut self, stream: usize) -> Outcome {
        assert!(self.stream(stream)?.work.is_empty(), "a stream was destroyed under a copy");
        self.streams.remove(&stream);
        Ok(())
    }

    fn stream(&mut self, stream: usize) -> Outcome<&mut Stream> {
        let stream = self.streams.get_mut(&stream).ok_or(Failure::InvalidValue)?;
        require(stream.gpu == current()?, Failure::InvalidContext)?;
        Ok(stream)
    }

    /// Where the processor reaches a range of the current GPU's memory.
    fn reach(&self, address: usize, len: usize) -> Outcome<usize> {
        let (allocation, offset) = self.find(address, len)?;
        require(allocation.gpu == Some(current()?), Failure::InvalidValue)?;
        Ok(allocation.bytes + offset)
    }

    fn queue(&mut self, stream: usize, work: Work) -> Outcome {
        self.stream(stream)?.work.push(work);
        COUNTS.with_borrow_mut(|counts| counts.copies += 1);
        Ok(())
    }

    pub(crate) fn upload(&mut self, to: usize, from: Source, len: usize, stream: usize) -> Outcome {
        let to = self.reach(to, len)?;
        self.queue(stream, Work { from, to, len })
    }

    pub(crate) fn download(&mut self, to: usize, from: usize, len: usize, on: usize) -> Outcome {
        let from = Source::Bytes(self.reach(from, len)?);
        self.queue(on, Work { from, to, len })?;
        // SAFETY: the caller has given the target up until the copy ends.
        unsafe { pointer(to).write_bytes(RUBBISH, len) };
        Ok(())
    }

    pub(crate) fn synchronize(&mut self, stream: usize) -> Outcome {
        let work = self.stream(stream)?.work.drain(..);
        COUNTS.with_borrow_mut(|counts| {
            counts.waits += 1;
            counts.ended += work.len() as u64;
        });
        require(!FAILING.get(), Failure::IllegalAddress)?;
        for Work { from, to, len } in work {
            // SAFETY: device memory was checked, and cannot have been freed. The caller vouches for
            // the host's.
            unsafe {
                match from {
                    Source::Bytes(from) => pointer(to).copy_from(pointer(from), len),
                    Source::Repeated(byte) => pointer(to).write_bytes(byte, len),
                }
            }
        }
        Ok(())
    }
}

/// Exports C functions. Each body gives an [`Outcome`], which `$finish` turns into the C result.
macro_rules! exports {
    ($finish:ident; $(fn $name:ident($($arg:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($arg: $type),*) -> c_int {
            // SAFETY: the caller's pointers are as the vendor's header demands.
            let body = || -> Outcome { unsafe { $body } };
            $finish(body())
        }
    )*};
}

pub(crate) use exports;
