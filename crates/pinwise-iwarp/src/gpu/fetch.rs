//! From a GPU to the socket or the ring. A batch lists GPU memory among its pieces by tagged addresses, which
//! are replaced here by those of copies in a lane.

use std::os::fd::BorrowedFd;

use libc::iovec;
use pinwise_base::racy;
use pinwise_gpu::Direction;
use pinwise_verbs::Result;
use rustix::{io::Errno, net::SendFlags};

use super::{GpuStaging, Lane, is_tagged};
use crate::socket;

/// Starts to fetch as many of the first pieces as fit in half a lane, and says how many that is.
/// What an earlier call started has then arrived.
///
/// # Safety
///
/// The tagged pieces stay registered while the lane lives.
unsafe fn start(lane: &mut Lane, pieces: &mut [iovec]) -> Result<usize> {
    let mut count = 0;
    for piece in pieces {
        let address = piece.iov_base.addr();
        if is_tagged(address) {
            if !lane.has_room(piece.iov_len, 1) {
                break;
            }
            piece.iov_base = lane.next().cast();
            if piece.iov_len > 0 {
                lane.plan(address, piece.iov_len, true);
            }
        }
        count += 1;
    }
    // SAFETY: the caller's promise.
    unsafe { lane.flip(Direction::ToHost) }?;
    Ok(count)
}

/// As [`socket::send_pieces`]. While the socket takes one half of the lane, the GPU fills the
/// other. The outer error is the GPU's.
///
/// # Safety
///
/// Each piece is readable, or else tagged and registered.
pub(crate) unsafe fn send(
    staging: &GpuStaging,
    socket: BorrowedFd<'_>,
    mut pieces: &mut [iovec],
    flags: SendFlags,
) -> Result<Result<usize, Errno>> {
    let mut lane = staging.lane();
    let mut total = 0;
    // SAFETY: the caller's promise.
    let mut count = unsafe { start(&mut lane, pieces) }?;
    while !pieces.is_empty() {
        let (ready, rest) = pieces.split_at_mut(count);
        // SAFETY: the caller's promise. This also waits for `ready`.
        count = unsafe { start(&mut lane, rest) }?;
        // SAFETY: each piece is readable, or has been fetched into the lane.
        let sent = match unsafe { socket::send_pieces(socket, ready, flags) } {
            Ok(sent) => sent,
            Err(Errno::AGAIN) if total > 0 => 0,
            Err(errno) => return Ok(Err(errno)),
        };
        total += sent;
        if sent < ready.iter().map(|piece| piece.iov_len).sum() {
            break;
        }
        pieces = rest;
    }
    Ok(Ok(total))
}

/// Fills the gaps of a batch that is staged whole, with one wait. `pieces` covers `staged` from its
/// start: a tagged one is a gap, and a null one is there already.
///
/// # Safety
///
/// The tagged pieces are registered.
pub(crate) unsafe fn fill(
    staging: &GpuStaging,
    pieces: &mut [iovec],
    mut staged: &mut [u8],
) -> Result<()> {
    let mut lane = staging.lane();
    // SAFETY: the caller's promise.
    let count = unsafe { start(&mut lane, pieces) }?;
    assert_eq!(count, pieces.len(), "half a lane holds a staged batch");
    lane.wait()?;
    for piece in pieces {
        let (part, rest) = staged.split_at_mut(piece.iov_len);
        staged = rest;
        if !piece.iov_base.is_null() {
            // SAFETY: the piece has been fetched into the lane, which is not the batch's memory.
            unsafe {
                part.as_mut_ptr().copy_from_nonoverlapping(piece.iov_base.cast(), part.len())
            };
        }
    }
    Ok(())
}

/// Fills gaps in a ring, with one wait. In `pairs`, each tagged piece is followed by its place.
///
/// # Safety
///
/// The tagged pieces are registered, and each place is writable and as long as its piece.
pub(crate) unsafe fn scatter(staging: &GpuStaging, pairs: &mut [iovec]) -> Result<()> {
    let mut lane = staging.lane();
    // SAFETY: the caller's promise.
    let count = unsafe { start(&mut lane, pairs) }?;
    assert_eq!(count, pairs.len(), "half a lane holds a ring's records");
    lane.wait()?;
    for [piece, place] in pairs.as_chunks().0 {
        // SAFETY: the piece has been fetched into the lane, and the caller vouches for its place.
        unsafe { racy::copy(piece.iov_base.cast(), place.iov_base.cast(), piece.iov_len) }?;
    }
    Ok(())
}
