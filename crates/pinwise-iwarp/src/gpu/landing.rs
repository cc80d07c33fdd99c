//! From the socket to a GPU. Payloads gather in half a lane, which the GPU copies while the other
//! half fills.
//!
//! A turn [settles](Context::settle) before it ends, and completions are polled only between turns,
//! so none is seen before its bytes have landed. It also settles before anything that another thread
//! could see at once: a Write to the host's memory, an atomic, or the end of a key.

use std::{os::fd::BorrowedFd, sync::Mutex};

use libc::iovec;
use pinwise_base::sync::lock;
use pinwise_gpu::Direction;
use pinwise_verbs::{Error, Result, Status};
use rustix::io::Errno;

use super::{Lane, TAG, is_tagged, untag};
use crate::{
    placement::{Arrived, Targets, copy_end_last},
    socket,
    stream::{Context, Failure},
};

/// What part of which message some bytes are, which decides how they are ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Piece {
    /// The start of a Write. It may be a flag that a kernel watches, and one copy's bytes land in
    /// any order, so it never joins the copy before it.
    StartOfWrite,
    RestOfWrite,
    /// Of a Send or a response, which only a completion announces.
    Announced,
}

/// An engine's copies to GPUs in the present turn.
#[derive(Debug)]
pub(crate) struct Landing {
    limit: Limit,
    lane: Option<Lane>,
    /// The lengths of the connection's two CQs when the lane was taken.
    completions: [usize; 2],
}

impl Default for Landing {
    fn default() -> Self {
        Self { limit: Limit(TAG), lane: None, completions: [0; 2] }
    }
}

impl Landing {
    #[inline(always)]
    pub(crate) fn limit(&self) -> Limit {
        self.limit
    }
}

/// The first address that cannot simply be stored to: the first tagged one, or while copies are
/// under way, 0. So the host's path makes one comparison for both.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit(u64);

impl Limit {
    /// If not, the bytes must go through [`Context::land`] or [`Context::receive_landing`].
    #[inline(always)]
    pub(crate) fn admits(self, target: *mut u8) -> bool {
        (target.addr() as u64) < self.0
    }
}

impl Context<'_> {
    /// Waits until all that this turn has received is in the GPUs' memory.
    #[inline(always)]
    pub(crate) fn settle(&mut self) -> Result<(), Box<Failure>> {
        if self.queues.landing.limit.0 == 0 { self.finish_copies() } else { Ok(()) }
    }

    #[cold]
    fn finish_copies(&mut self) -> Result<(), Box<Failure>> {
        let lane = self.lane();
        // SAFETY: this waits at once, under the same key guard and before any completion is seen.
        let outcome = unsafe { lane.flip(Direction::ToDevice) }.and_then(|()| lane.wait());
        outcome.map_err(|cause| self.give_up(cause))?;
        self.queues.landing = Landing::default();
        Ok(())
    }

    /// Ends the turn's copies after a failure. What has completed since they began may lack its
    /// bytes, and so fails too.
    #[cold]
    fn give_up(&mut self, cause: Error) -> Box<Failure> {
        let landing = std::mem::take(&mut self.queues.landing);
        for (cq, len) in self.cqs().into_iter().zip(landing.completions) {
            for completion in self.queues.completions[cq].entries.range_mut(len..) {
                completion.status = Status::LocalProtection;
            }
        }
        Failure::new(cause)
    }

    fn cqs(&self) -> [usize; 2] {
        [self.attrs.send_cq, self.attrs.recv_cq]
    }

    fn lane(&mut self) -> &mut Lane {
        if self.queues.landing.lane.is_none() {
            let completions = self.cqs().map(|cq| self.queues.completions[cq].entries.len());
            let lane = Some(self.keys.gpu_staging().lane());
            self.queues.landing = Landing { limit: Limit(0), lane, completions };
        }
        self.queues.landing.lane.as_mut().expect("it was just taken")
    }

    /// Readies the lane for the tagged ones among a frame's `targets`, and says where they gather.
    fn make_room(&mut self, targets: &[iovec], piece: Piece) -> Result<*mut u8, Box<Failure>> {
        let tagged = targets.iter().filter(|target| is_tagged(target.iov_base.addr()));
        let len = tagged.map(|target| target.iov_len).sum();
        if len == 0 {
            if piece != Piece::Announced {
                self.settle()?;
            }
            return Ok(std::ptr::null_mut());
        }
        let lane = self.lane();
        if !lane.has_room(len, targets.len()) {
            // SAFETY: the turn settles before its key guard is released, or a completion is seen.
            unsafe { lane.flip(Direction::ToDevice) }.map_err(|cause| self.give_up(cause))?;
        }
        Ok(self.lane().next())
    }

    /// Plans the copies for the first `len` bytes of `targets`, which have gathered in the lane.
    fn plan_copies(&mut self, targets: &[iovec], mut len: usize, piece: Piece) {
        for target in targets {
            let part = len.min(target.iov_len);
            len -= part;
            if part > 0 && is_tagged(target.iov_base.addr()) {
                self.lane().plan(target.iov_base.addr(), part, piece != Piece::StartOfWrite);
            }
        }
    }

    /// Places `bytes` in `targets`, of which some may be tagged.
    ///
    /// # Safety
    ///
    /// The targets total the length of `bytes`, and are the peer's to write during this turn.
    #[cold]
    pub(crate) unsafe fn land(
        &mut self,
        targets: &[iovec],
        bytes: Arrived<'_>,
        piece: Piece,
    ) -> Result<(), Box<Failure>> {
        let mut room = self.make_room(targets, piece)?;
        let mut rest = bytes;
        for target in targets {
            let part = rest.split_off(target.iov_len);
            let to = stage(target, &mut room);
            // SAFETY: `to` is the caller's target, or as much room in the lane.
            unsafe { copy_end_last(part, to) }?;
        }
        self.plan_copies(targets, bytes.len(), piece);
        Ok(())
    }

    /// As [`socket::receive_pieces`], where some of the targets may be tagged. The outer error is
    /// the GPU's.
    ///
    /// # Safety
    ///
    /// The targets are the peer's to write during this turn.
    #[cold]
    pub(crate) unsafe fn receive_landing(
        &mut self,
        socket: BorrowedFd<'_>,
        targets: &[iovec],
        piece: Piece,
    ) -> Result<Result<usize, Errno>, Box<Failure>> {
        let mut room = self.make_room(targets, piece)?;
        let mut staged = Targets::default();
        for target in targets {
            staged.push(stage(target, &mut room), target.iov_len);
        }
        // SAFETY: each piece is the caller's target, or as much room in the lane.
        let outcome = unsafe { socket::receive_pieces(socket, &staged) };
        self.plan_copies(targets, outcome.unwrap_or(0), piece);
        Ok(outcome)
    }
}

/// Where the processor puts a target's bytes: there, or for a tagged one in the lane's `room`.
fn stage(target: &iovec, room: &mut *mut u8) -> *mut u8 {
    if is_tagged(target.iov_base.addr()) {
        std::mem::replace(room, room.wrapping_add(target.iov_len))
    } else {
        target.iov_base.cast()
    }
}

/// Replaces a word of a GPU's memory as `apply` says, and returns its former value. That is atomic
/// among `soft`'s atomics in this process, but not against the GPU's own.
///
/// # Safety
///
/// The word is registered, and the peer's to change.
#[cold]
pub(crate) unsafe fn run_atomic(tagged: usize, apply: impl Fn(u64) -> Option<u64>) -> Result<u64> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    let (gpu, address) = untag(tagged);
    let mut word = [0; 8];
    // SAFETY: the caller's promise.
    unsafe { gpu.read(address, &mut word) }?;
    let former = u64::from_ne_bytes(word);
    if let Some(new) = apply(former) {
        // SAFETY: the caller's promise.
        unsafe { gpu.write(address, &new.to_ne_bytes()) }?;
    }
    Ok(former)
}
