//! The engine's staging buffers, and the frames of one system call. A batch copies from and points
//! at the caller's memory, so it holds `unsafe` code.

use std::{os::fd::BorrowedFd, ptr};

use pinwise_base::racy;
use pinwise_verbs::Result;
use rustix::{io::Errno, net::SendFlags};

use super::{
    framer::{Cursor, Sink},
    receive::BLOCK_BYTES,
    unsent::Leases,
};
use crate::{
    device::{MAX_INLINE, MAX_SEGMENTS},
    gpu::{self, GpuStaging},
    socket,
    wire::frame::{self, Header, MAX_FRAME, MAX_HEADER},
};

/// A payload of up to this many bytes is copied beside its header, which costs less than another
/// piece in the kernel's gather list.
pub(super) const COPY_LIMIT: u32 = 2048;
/// A batch takes no more frames once it has this many staged bytes, bytes in all, frames or pieces.
const STAGED_LIMIT: usize = 128 << 10;
const TOTAL_LIMIT: usize = 1 << 20;
const FRAME_LIMIT: usize = 512;
const PIECE_LIMIT: usize = PIECES - MAX_SEGMENTS - 2;
/// A message that has come this far goes on in batches of `LONG_LIMIT`. Those were measured to be
/// faster for long messages, and slower for pages.
const LONG_MESSAGE: u32 = 192 << 10;
const LONG_LIMIT: usize = 256 << 10;
pub(super) const PIECES: usize = 512;
/// The blocks of staging, each of which holds any frame.
const BLOCKS: usize = 3;

const _: () = assert!(MAX_INLINE <= COPY_LIMIT as usize, "inline data is never sent in place");

/// The staging of one engine, which never grows.
///
/// A read goes to one block of it, which its connection may then keep. A batch has the blocks
/// before the first that is kept. So block 0 is never kept.
#[derive(Debug)]
pub(crate) struct Buffers {
    pub(super) batch: Batch,
    kept: [bool; BLOCKS],
    pub(super) leases: Leases,
}

impl Buffers {
    pub(crate) const BYTES: usize = BLOCKS * BLOCK_BYTES
        + PIECES * size_of::<libc::iovec>()
        + FRAME_LIMIT * size_of::<(u32, Cursor)>();

    /// Staging with no memory yet, which is all that an engine needs to listen.
    pub(crate) fn new() -> Self {
        let batch = Batch {
            bytes: Box::default(),
            room: BLOCKS * BLOCK_BYTES,
            limit: 0,
            total_limit: 0,
            crc: false,
            staged: 0,
            listed: 0,
            total: 0,
            faulted: false,
            has_gpu_pieces: false,
            pieces: Vec::new(),
            marks: Vec::new(),
        };
        Self { batch, kept: [false; BLOCKS], leases: Leases::default() }
    }

    /// Takes its memory, unless it has. This comes before the first queue pair.
    pub(crate) fn allocate(&mut self) {
        if self.batch.bytes.is_empty() {
            self.batch.bytes = vec![0; BLOCKS * BLOCK_BYTES].into();
            self.batch.pieces.reserve_exact(PIECES);
            self.batch.marks.reserve_exact(FRAME_LIMIT);
        }
    }

    /// The block for a read. It is 0 only if all the others are kept.
    #[inline]
    pub(super) fn free_block(&self) -> usize {
        self.kept.iter().rposition(|&kept| !kept).unwrap_or(0)
    }

    #[inline]
    pub(super) fn block(&mut self, index: usize) -> &mut [u8] {
        &mut self.batch.bytes[index * BLOCK_BYTES..][..BLOCK_BYTES]
    }

    pub(super) fn set_kept(&mut self, index: usize, kept: bool) {
        self.kept[index] = kept;
        self.batch.room = self.kept.iter().position(|&kept| kept).unwrap_or(BLOCKS) * BLOCK_BYTES;
    }
}

/// Frames on their way to one socket. Headers, trailers and small payloads are staged; large
/// payloads stay where they are.
#[derive(Debug)]
pub(super) struct Batch {
    bytes: Box<[u8]>,
    /// How much of `bytes` it may use, and from how many staged bytes on it is full.
    room: usize,
    limit: usize,
    /// From how many bytes in all it is full.
    total_limit: usize,
    /// Its frames have CRCs, and so are staged whole.
    crc: bool,
    staged: usize,
    /// How many of the staged bytes `pieces` covers.
    listed: usize,
    total: usize,
    /// A payload could not be read, so the batch must not be sent.
    pub(super) faulted: bool,
    /// Some of `pieces` are in a GPU's memory. With CRCs they stand for gaps in the staged bytes.
    pub(super) has_gpu_pieces: bool,
    /// A null base stands for the next staged bytes.
    pieces: Vec<libc::iovec>,
    /// Where each frame starts, and the position from which it would be made again.
    marks: Vec<(u32, Cursor)>,
}

// SAFETY: the pointers in `pieces` are used only within the call that put them there.
unsafe impl Send for Batch {}

impl Batch {
    /// Starts a new batch, which takes no more frames once it has `longest` bytes.
    #[inline]
    pub(super) fn clear(&mut self, crc: bool, longest: usize) {
        self.crc = crc;
        self.total_limit = longest.min(TOTAL_LIMIT);
        let frame = if crc { MAX_FRAME } else { MAX_HEADER + COPY_LIMIT as usize };
        // A batch that is not full must have room for one more frame of any size.
        self.limit = STAGED_LIMIT.min(self.room - frame - 8);
        self.staged = 0;
        self.listed = 0;
        self.total = 0;
        self.faulted = false;
        self.has_gpu_pieces = false;
        self.pieces.clear();
        self.marks.clear();
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.total
    }

    /// How many frames it has, or `None` if a payload among them was too large to copy.
    #[inline]
    pub(super) fn small_frames(&self) -> Option<usize> {
        self.pieces.is_empty().then_some(self.marks.len())
    }

    /// Its list of pieces, emptied, for a turn that makes no batch.
    #[inline]
    pub(super) fn spare_pieces(&mut self) -> &mut Vec<libc::iovec> {
        self.pieces.clear();
        &mut self.pieces
    }

    /// Notes a piece that is fetched later, with all the others of the batch.
    #[cold]
    fn gpu_payload(&mut self, at: *const u8, len: usize) {
        self.has_gpu_pieces = true;
        self.list_staged();
        self.pieces.push(libc::iovec { iov_base: at.cast_mut().cast(), iov_len: len });
        if self.crc {
            self.staged += len;
            self.listed = self.staged;
        }
    }

    /// Completes a batch with CRCs: fetches its pieces from GPUs, and then seals its frames.
    #[cold]
    pub(super) fn fill_gaps(&mut self, staging: &GpuStaging) -> Result<()> {
        // SAFETY: the caller of `payload` keeps each piece registered until the batch is sent.
        unsafe { gpu::fetch::fill(staging, &mut self.pieces, &mut self.bytes) }?;
        self.has_gpu_pieces = false;
        self.pieces.clear();
        let mut end = self.total;
        for &(start, _) in self.marks.iter().rev() {
            frame::seal(&mut self.bytes[start as usize..end]);
            end = start as usize;
        }
        Ok(())
    }

    fn list_staged(&mut self) {
        if self.staged > self.listed {
            let iov_len = self.staged - self.listed;
            self.pieces.push(libc::iovec { iov_base: ptr::null_mut(), iov_len });
            self.listed = self.staged;
        }
    }

    /// The staged bytes, which are the whole batch if every payload was copied.
    pub(super) fn staged(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.staged]
    }

    /// The frame that holds byte `at`: where it starts and ends, and its position.
    pub(super) fn frame_at(&self, at: usize) -> (usize, usize, Cursor) {
        let next = self.marks.partition_point(|&(start, _)| start as usize <= at);
        let (start, cursor) = self.marks[next - 1];
        (start as usize, self.marks.get(next).map_or(self.total, |&(end, _)| end as usize), cursor)
    }

    /// Sends all but the first `skip` bytes.
    #[inline]
    pub(super) fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        skip: usize,
        flags: SendFlags,
    ) -> Result<usize, Errno> {
        if self.pieces.is_empty() {
            let bytes = &self.bytes[skip..self.staged];
            return rustix::net::send(socket, bytes, flags | SendFlags::NOSIGNAL);
        }
        self.address_pieces(skip);
        // SAFETY: each piece is staged, or was vouched for by the caller of `payload`.
        unsafe { socket::send_pieces(socket, &self.pieces, flags) }
    }

    /// As [`send`](Self::send), for a batch with pieces on GPUs. The outer error is theirs.
    #[cold]
    pub(super) fn send_from_gpu(
        &mut self,
        staging: &GpuStaging,
        socket: BorrowedFd<'_>,
        skip: usize,
        flags: SendFlags,
    ) -> Result<Result<usize, Errno>> {
        self.address_pieces(skip);
        // SAFETY: as in `send`.
        unsafe { gpu::fetch::send(staging, socket, &mut self.pieces, flags) }
    }

    /// Makes `pieces` list all but the first `skip` bytes.
    #[inline]
    fn address_pieces(&mut self, mut skip: usize) {
        self.list_staged();
        // Staged pieces get their addresses only now, since writing to `bytes` would have
        // invalidated pointers into it.
        let mut staged = self.bytes.as_mut_ptr();
        for piece in &mut self.pieces {
            if piece.iov_base.is_null() {
                piece.iov_base = staged.cast();
                staged = staged.wrapping_add(piece.iov_len);
            }
            let cut = skip.min(piece.iov_len);
            piece.iov_base = piece.iov_base.wrapping_byte_add(cut);
            piece.iov_len -= cut;
            skip -= cut;
        }
    }
}

impl Sink for Batch {
    #[inline(always)]
    fn takes_small(&self) -> bool {
        !self.crc
    }

    #[inline(always)]
    fn is_full(&mut self) -> bool {
        self.staged >= self.limit
            || self.total >= self.total_limit
            || self.marks.len() >= FRAME_LIMIT
            || self.pieces.len() >= PIECE_LIMIT
    }

    #[inline(always)]
    fn begin(&mut self, cursor: &Cursor, header: &Header) {
        if cursor.offset >= LONG_MESSAGE {
            self.total_limit = self.total_limit.min(LONG_LIMIT);
        }
        self.marks.push((self.total as u32, *cursor));
        let room = self.bytes[self.staged..].first_chunk_mut::<MAX_HEADER>();
        self.staged += header.emit(room.expect("a batch that is not full has room for a frame"));
    }

    #[inline(always)]
    unsafe fn payload(&mut self, header: &Header, at: *const u8, len: usize) {
        if gpu::is_tagged(at.addr()) {
            self.gpu_payload(at, len);
        // With CRCs a payload is always copied: others may be changing it, and the CRC must be that
        // of the bytes that are sent.
        } else if header.len <= COPY_LIMIT || self.crc {
            let room = &mut self.bytes[self.staged..][..len];
            // SAFETY: the caller vouches for the source, and `room` is as long.
            if unsafe { racy::copy(at, room.as_mut_ptr(), len) }.is_err() {
                self.faulted = true;
            }
            self.staged += len;
        } else {
            self.list_staged();
            self.pieces.push(libc::iovec { iov_base: at.cast_mut().cast(), iov_len: len });
        }
    }

    #[inline(always)]
    fn end(&mut self, header: &Header) {
        // The padding and the CRC field take at most 7 bytes, and one fixed store clears them.
        self.bytes[self.staged..][..8].fill(0);
        self.staged += header.trailer();
        self.total += header.frame_size();
        if self.crc && !self.has_gpu_pieces {
            frame::seal(&mut self.bytes[self.staged - header.frame_size()..self.staged]);
        }
    }

    #[inline(always)]
    unsafe fn small(&mut self, cursor: Cursor, header: &Header, payload: *const u8) {
        let len = header.len as usize;
        let room = &mut self.bytes[self.staged..][..MAX_HEADER + COPY_LIMIT as usize + 8];
        let size = header.emit(room.first_chunk_mut().expect("the room exceeds a header"));
        let to = room[size..][..len + 8].as_mut_ptr();
        // SAFETY: the caller vouches for the source, and `to` has room for 8 bytes more.
        unsafe {
            if racy::copy(payload, to, len).is_err() {
                self.faulted = true;
            }
            to.add(len).write_bytes(0, 8);
        }
        self.marks.push((self.total as u32, cursor));
        self.staged += header.frame_size();
        self.total += header.frame_size();
    }
}
