//! A GPU's memory, which `soft` moves through pinned host memory.
//!
//! Inside the device such memory goes by a *tagged* address: the top bit is set, and the seven
//! below it say which GPU. So requests and grants need no field for it, one comparison tells it
//! from the host's, and the processor faults if it is ever followed by mistake.
//!
//! A device has a few [`Lane`]s of pinned memory, while any GPU memory is registered. A connection
//! borrows one for a part of its turn, and gives it back only when all its copies have ended. So
//! between turns no copy is under way, and revoking a key or destroying a QP need not know of them.
//!
//! Whoever holds a lane may lock its key cache, but must not revoke or bind a key.

pub(crate) mod fetch;
mod landing;

use std::{
    fmt,
    sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak},
};

use pinwise_base::sync::lock;
use pinwise_gpu::{Copier, Direction, Gpu, Transfer};
use pinwise_verbs::{Error, ErrorKind, Pay, Receipt, Result};

pub(crate) use self::landing::{Landing, Piece, run_atomic};
use crate::wire::frame::MAX_FRAME;

const TAG: u64 = 1 << 63;
const ADDRESS_BITS: u32 = 56;

/// As many workers as this can copy at once. Others wait for a part of a turn.
const LANES: usize = 4;
/// A lane has two halves: the GPU copies one while the socket works on the other.
const HALF: usize = 256 << 10;
/// The most copies of one half.
const TRANSFERS: usize = 512;
const BYTES: usize = LANES * (2 * HALF + TRANSFERS * size_of::<Transfer>());

const _: () = assert!(HALF >= 3 * MAX_FRAME, "a half holds a whole batch with CRCs");

/// The GPUs that tags name.
static GPUS: [OnceLock<Gpu>; 128] = [const { OnceLock::new() }; 128];

/// Whether an address is a tagged one.
#[inline(always)]
pub(crate) fn is_tagged(address: usize) -> bool {
    address as u64 >= TAG
}

/// The tagged address of a range of GPU memory, and its GPU.
pub(crate) fn tag(address: u64, len: usize) -> Result<(usize, Gpu)> {
    let refuse =
        |why| Error::new(ErrorKind::Unsupported, format!("cannot stage {address:#x}: {why}"));
    let gpu = Gpu::of_pointer(address).ok_or_else(|| refuse("it is not in a GPU's memory"))?;
    let index = GPUS.iter().position(|known| *known.get_or_init(|| gpu) == gpu);
    let index = index.ok_or_else(|| refuse("more than 128 GPUs are in use"))?;
    let tagged = usize::try_from(TAG | (index as u64) << ADDRESS_BITS | address).ok();
    let fits = address.saturating_add(len as u64) >> ADDRESS_BITS == 0;
    Ok((tagged.filter(|_| fits).ok_or_else(|| refuse("the address is too high"))?, gpu))
}

fn untag(tagged: usize) -> (Gpu, u64) {
    let tagged = tagged as u64 & !TAG;
    let gpu = GPUS[(tagged >> ADDRESS_BITS) as usize].get().expect("`tag` has recorded it");
    (*gpu, tagged & ((1 << ADDRESS_BITS) - 1))
}

#[derive(Debug)]
struct Buffer {
    copier: Copier,
    /// Copies that have yet to be started.
    planned: Vec<Transfer>,
}

/// A device's pinned memory. Each MR of GPU memory holds a reference.
pub(crate) struct Lanes {
    idle: Mutex<Vec<Buffer>>,
    returned: Condvar,
    _receipt: Receipt,
}

impl fmt::Debug for Lanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lanes").finish_non_exhaustive()
    }
}

/// Where a device's engines find its lanes.
#[derive(Debug, Default)]
pub(crate) struct GpuStaging(Mutex<Weak<Lanes>>);

impl GpuStaging {
    /// The lanes, which are paid for and made if there are none.
    pub(crate) fn reserve(&self, gpu: Gpu, pay: Pay<'_>) -> Result<Arc<Lanes>> {
        if let Some(lanes) = lock(&self.0).upgrade() {
            return Ok(lanes);
        }
        // Paying may deregister idle memory, which waits for engines. So it holds no lock of theirs.
        let receipt = pay(BYTES)?;
        let mut idle = Vec::with_capacity(LANES);
        for _ in 0..LANES {
            let copier = Copier::new(gpu, 2 * HALF)?;
            idle.push(Buffer { copier, planned: Vec::with_capacity(TRANSFERS) });
        }
        let new =
            Arc::new(Lanes { idle: idle.into(), returned: Condvar::new(), _receipt: receipt });
        let mut known = lock(&self.0);
        let lanes = known.upgrade().unwrap_or_else(|| Arc::clone(&new));
        *known = Arc::downgrade(&lanes);
        Ok(lanes)
    }

    /// Waits for a lane. The caller has a tagged address of a live MR.
    pub(crate) fn lane(&self) -> Lane {
        let lanes = lock(&self.0).upgrade().expect("the MR keeps the lanes");
        let idle = lanes.returned.wait_while(lock(&lanes.idle), |idle| idle.is_empty());
        let buffer = idle.unwrap_or_else(PoisonError::into_inner).pop();
        Lane { lanes, buffer, half: 0, used: 0 }
    }
}

/// The loan of one pinned buffer. Dropping it waits for the copies that were started.
#[derive(Debug)]
pub(crate) struct Lane {
    lanes: Arc<Lanes>,
    buffer: Option<Buffer>,
    /// The half that copies are being planned for, and how much of it they take.
    half: usize,
    used: usize,
}

impl Lane {
    fn buffer(&mut self) -> &mut Buffer {
        self.buffer.as_mut().expect("only dropping takes it")
    }

    fn has_room(&mut self, len: usize, transfers: usize) -> bool {
        self.used + len <= HALF && self.buffer().planned.len() + transfers <= TRANSFERS
    }

    /// Where the bytes of the next copy to be planned lie.
    fn next(&mut self) -> *mut u8 {
        self.buffer().copier.buffer().wrapping_add(self.half * HALF + self.used)
    }

    /// Plans a copy, for which there is room. With `joins`, it may become part of the one before.
    fn plan(&mut self, tagged: usize, len: usize, joins: bool) {
        let (gpu, address) = untag(tagged);
        let offset = self.half * HALF + self.used;
        self.used += len;
        let planned = &mut self.buffer().planned;
        match planned.last_mut() {
            Some(last) if joins && last.gpu == gpu && last.address + last.len as u64 == address => {
                last.len += len;
            }
            _ => planned.push(Transfer { gpu, address, offset, len }),
        }
    }

    /// Waits for the other half's copies, starts those that are planned, and turns to that half.
    ///
    /// # Safety
    ///
    /// The planned ranges stay registered until the next wait, or until the lane is dropped.
    unsafe fn flip(&mut self, direction: Direction) -> Result<()> {
        self.half ^= 1;
        self.used = 0;
        let Buffer { copier, planned } = self.buffer();
        copier.wait()?;
        // SAFETY: the caller's promise, and this half is left alone until the next wait.
        let started = unsafe { copier.start(direction, planned) };
        planned.clear();
        started
    }

    fn wait(&mut self) -> Result<()> {
        self.buffer().copier.wait()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if let Some(mut buffer) = self.buffer.take() {
            // Whoever needed these copies has waited for them, so a failure here loses nothing.
            let _ = buffer.copier.wait();
            buffer.planned.clear();
            lock(&self.lanes.idle).push(buffer);
            self.lanes.returned.notify_one();
        }
    }
}
