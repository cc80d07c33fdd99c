//! Receiving: from the socket to frames.
//!
//! Small frames are read many at a time into the engine's staging buffer and copied out. Once the
//! header of a large one has been checked, its payload is read straight into its target, and the
//! same call fetches the next header.
//!
//! A read may bring bytes that cannot be used yet: a Send that has no receive, or part of a frame
//! that must be whole first. The connection then keeps that block of staging. Only two can be
//! kept, and while both are, reads only peek. What they could use is then taken from the socket,
//! and the rest stays in the kernel.

use std::{ops::Range, os::fd::AsFd};

use pinwise_base::racy;
use rustix::io::Errno;

use super::{Buffers, Context, Failure, Stream, inbound::Admission};
use crate::{
    placement::Targets,
    socket,
    wire::{
        frame::{self, Header, MAX_FRAME},
        terminate::Fault,
    },
};

/// The most system calls in one turn of one connection.
const ROUNDS: usize = 8;
/// A frame of up to this size is handled only once it is whole. Every message that is not plain
/// data must fit.
pub(super) const SMALL_FRAME: usize = 128;
/// From this size on, a system call for each frame costs less than copying its payload.
const LARGE_PAYLOAD: u32 = 16 << 10;
/// What is read behind a large payload: enough for the short frame that ends a 64 KiB message, and
/// the header after that.
const LOOKAHEAD: usize = 1024;
/// The end of a Write goes through staging, so that it lands last and in one piece.
pub(super) const LAST_WORD: u32 = 8;
/// The most that one read takes into staging, and one peek. What a peek cannot use is copied again.
const READ_LIMIT: usize = 64 << 10;
const PEEK_LIMIT: usize = 16 << 10;
/// The size of a block of staging.
pub(super) const BLOCK_BYTES: usize = MAX_FRAME + LOOKAHEAD;
/// The most that a socket's buffer is enlarged to, so that a frame can arrive whole.
const MOST_KERNEL_ROOM: u32 = 2 << 20;

#[derive(Debug)]
pub(super) struct Reader {
    /// The frame whose header has been accepted, and how much of its payload has been placed.
    open: Option<(Header, u32)>,
    /// Where the bytes are that were read but not used: in the block that it keeps, or else in
    /// `carry`.
    unused: Range<usize>,
    carry: [u8; SMALL_FRAME],
    pub(super) block: Option<usize>,
    /// What the last peek saw behind them, and left in the kernel.
    peeked: usize,
    /// If they start a frame that must be whole before it is handled, what that still lacks.
    lacking: usize,
    /// While positive, large frames are expected. Reads that meet none count it down.
    bulk: u8,
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            open: None,
            unused: 0..0,
            carry: [0; SMALL_FRAME],
            block: None,
            peeked: 0,
            lacking: 0,
            bulk: 0,
        }
    }
}

impl Reader {
    /// How much of the open frame's payload has been placed, if one is open.
    #[inline]
    pub(super) fn placed(&self) -> Option<u32> {
        self.open.map(|(_, placed)| placed)
    }
}

/// Where a turn stages its bytes.
struct Staging<'a> {
    bytes: &'a mut [u8],
    /// Whether the connection may keep it after the turn. If not, it keeps [`SMALL_FRAME`] at most.
    can_keep: bool,
}

/// What one system call added to staging.
enum Arrival {
    Nothing,
    Taken(usize),
    /// They are still in the socket.
    Peeked(usize),
}

impl Stream {
    /// Reads and handles what has arrived, and says whether there was anything. If its turn ends
    /// first, the stream stays [`readable`](Self::readable).
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut Buffers,
    ) -> Result<bool, Box<Failure>> {
        if self.is_stalled() && cx.queues.next_receives(cx.attrs).next().is_none() {
            return Ok(false);
        }
        if self.rings.is_some() { self.receive_records(cx) } else { self.read_socket(cx, buffers) }
    }

    #[inline(never)]
    fn read_socket(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut Buffers,
    ) -> Result<bool, Box<Failure>> {
        let kept = self.reader.block.is_some();
        let block = self.reader.block.unwrap_or_else(|| buffers.free_block());
        // Block 0 is the one that batches are always made in, so no connection may keep it.
        let mut staging = Staging { bytes: buffers.block(block), can_keep: block > 0 };
        if !kept && !self.reader.unused.is_empty() {
            staging.bytes[..SMALL_FRAME].copy_from_slice(&self.reader.carry);
        }
        let mut outcome = self.receive_into(cx, &mut staging);
        // Even after a failure, no copy to a GPU may outlast the turn.
        if let Err(failure) = cx.settle() {
            outcome = Err(failure);
        }

        let reader = &mut self.reader;
        let unused = reader.unused.len();
        // A few leftover bytes move into the stream itself, which frees the block for others.
        if (1..=SMALL_FRAME).contains(&unused) {
            reader.carry[..unused].copy_from_slice(&staging.bytes[reader.unused.clone()]);
            reader.unused = 0..unused;
        }
        let keeps = unused > SMALL_FRAME;
        if keeps != kept {
            reader.block = keeps.then_some(block);
            buffers.set_kept(block, keeps);
        }
        self.watch_message(unused + self.reader.peeked, cx.now);
        outcome
    }

    #[inline]
    fn receive_into(
        &mut self,
        cx: &mut Context<'_>,
        staging: &mut Staging<'_>,
    ) -> Result<bool, Box<Failure>> {
        let mut filled = self.reader.unused.len();
        // A receive has been posted, so the frame that waited is offered again.
        if self.inbound.stalled.take().is_some() {
            let unused = self.reader.unused.clone();
            self.reader.unused.start += self.parse(cx, &staging.bytes[unused])?;
            if self.is_stalled() {
                return Ok(false);
            }
            filled = self.reader.unused.len();
            staging.bytes.copy_within(self.reader.unused.clone(), 0);
        }
        let mut any = false;
        for _ in 0..ROUNDS {
            if !self.readable || self.is_stalled() || self.moved >= self.turn_limit {
                break;
            }
            match self.read(cx, staging, filled)? {
                Arrival::Nothing => break,
                Arrival::Taken(count) => {
                    self.reader.peeked = 0;
                    filled = self.consume(cx, staging.bytes, filled + count)?;
                }
                Arrival::Peeked(count) => {
                    filled = self.consume_peeked(cx, staging.bytes, filled, count)?;
                    if self.reader.peeked == count {
                        continue;
                    }
                }
            }
            any = true;
            self.waiting_since = None;
            self.cork.interrupt();
        }
        self.reader.unused = 0..filled;
        Ok(any)
    }

    /// Makes one system call, which adds to the `filled` bytes in staging.
    #[inline]
    fn read(
        &mut self,
        cx: &mut Context<'_>,
        staging: &mut Staging<'_>,
        filled: usize,
    ) -> Result<Arrival, Box<Failure>> {
        let reader = &mut self.reader;
        let wanted = match reader.bulk {
            0 if staging.can_keep => READ_LIMIT,
            0 => reader.lacking + PEEK_LIMIT,
            _ => reader.lacking + LOOKAHEAD,
        };
        let mut ahead = wanted.min(BLOCK_BYTES - filled);
        let mut direct = 0;
        let mut peeks = false;
        let room = &mut staging.bytes[filled..];
        let outcome = match reader.open {
            Some((header, placed)) if header.len - placed > LOOKAHEAD as u32 => {
                direct = header.len - placed - LAST_WORD;
                if !staging.can_keep {
                    // So little can always be kept, which spares a peek.
                    ahead = SMALL_FRAME - filled;
                }
                let mut targets = Targets::default();
                self.target(cx, &header, placed, direct, |at, len| targets.push(at, len))?;
                let limit = cx.queues.landing.limit();
                let is_plain = targets.iter().all(|target| limit.admits(target.iov_base.cast()));
                targets.push(room[..ahead].as_mut_ptr(), ahead);
                let socket = self.socket.as_fd();
                // SAFETY: `target` gives memory that the peer may write while the key guard is
                // held, and the last piece is our own.
                unsafe {
                    if is_plain {
                        socket::receive_pieces(socket, &targets)
                    } else {
                        cx.receive_landing(socket, &targets, self.piece(&header, placed))?
                    }
                }
            }
            _ if staging.can_keep => socket::receive(self.socket.as_fd(), &mut room[..ahead]),
            _ => {
                peeks = true;
                socket::peek(self.socket.as_fd(), &mut room[..ahead])
            }
        };
        let got = match outcome {
            Ok(0) => {
                return Err(self.ended(cx, self.broken, filled > 0 || self.reader.open.is_some()));
            }
            Ok(got) => got,
            Err(Errno::INTR) => return Ok(Arrival::Nothing),
            Err(Errno::AGAIN) if self.broken.is_none() => {
                self.readable = false;
                return Ok(Arrival::Nothing);
            }
            Err(errno) => return Err(self.ended(cx, self.broken.or(Some(errno)), false)),
        };
        // Only a read that was filled can have left bytes in the socket. This saves the call that
        // would return `EAGAIN`.
        self.readable = got == direct as usize + ahead;
        self.moved += got;
        let buffer = &mut self.receive_buffer;
        buffer.bytes_until_tuning = buffer.bytes_until_tuning.saturating_sub(got);
        let reader = &mut self.reader;
        match &mut reader.open {
            Some((_, placed)) => *placed += direct.min(got as u32),
            None if reader.lacking == 0 => reader.bulk = reader.bulk.saturating_sub(1),
            None => {}
        }
        if peeks {
            return Ok(Arrival::Peeked(got));
        }
        // A short read has emptied the socket, but says nothing of an end that came with it, and
        // may have stopped at a lost page.
        self.readable |= self.hung_up.is_some() || got < direct as usize && racy::may_fault();
        Ok(Arrival::Taken(got.saturating_sub(direct as usize)))
    }

    /// Handles `input[..filled]`, moves what is left to the front, and returns its length.
    #[inline]
    fn consume(
        &mut self,
        cx: &mut Context<'_>,
        input: &mut [u8],
        filled: usize,
    ) -> Result<usize, Box<Failure>> {
        let used = self.parse(cx, &input[..filled])?;
        if used < filled && used > 0 {
            input.copy_within(used..filled, 0);
        }
        Ok(filled - used)
    }

    /// As [`consume`](Self::consume), for `filled` bytes of our own and `peeked` that are still in
    /// the socket. It takes those that were used, and the rest too if a connection can keep so few.
    #[inline(never)]
    fn consume_peeked(
        &mut self,
        cx: &mut Context<'_>,
        input: &mut [u8],
        filled: usize,
        peeked: usize,
    ) -> Result<usize, Box<Failure>> {
        let seen = filled + peeked;
        let used = self.parse(cx, &input[..seen])?;
        let owned = if seen - used <= SMALL_FRAME { seen } else { used.max(filled) };
        if owned > filled {
            socket::skip(self.socket.as_fd(), owned - filled).map_err(Failure::lost)?;
        }
        input.copy_within(used..owned, 0);
        self.reader.peeked = seen - owned;
        if self.is_stalled() || self.reader.peeked == 0 {
            self.readable |= self.reader.peeked > 0 || self.hung_up.is_some();
            return Ok(owned - used);
        }
        // Part of a frame stays in the kernel.
        self.reader.lacking += self.reader.peeked;
        if !self.readable {
            // While bytes are left, no peek shows the end of the stream.
            if self.hung_up.is_some() {
                return Err(self.ended(cx, self.broken, true));
            }
            self.make_room_for_frame();
        }
        Ok(owned - used)
    }

    /// Makes sure that TCP lets the rest of a frame in. It counts a buffer in full until its last
    /// byte has been read, and may close its window once half of its room is taken.
    fn make_room_for_frame(&mut self) {
        let Some(memory) = socket::receive_memory(&self.socket) else { return };
        let wanted = memory.used.saturating_add(2 * MAX_FRAME as u32).min(MOST_KERNEL_ROOM);
        let buffer = &mut self.receive_buffer;
        if memory.used >= memory.limit / 2 && wanted > memory.limit.max(buffer.requested / 2) {
            // The connection cannot go on without this, so it does not depend on the allowance.
            buffer.requested = 2 * wanted;
            socket::set_receive_buffer(&self.socket, buffer.requested);
            // The next peek has TCP announce the room.
            self.readable = true;
        }
    }

    /// Handles as much of `input` as it can, and returns how much that was.
    fn parse(&mut self, cx: &mut Context<'_>, input: &[u8]) -> Result<usize, Box<Failure>> {
        let mut rest = input;
        self.reader.lacking = 0;
        if let Some((header, placed)) = self.reader.open.take() {
            rest = self.continue_frame(cx, &header, placed, rest)?;
        }
        while self.reader.open.is_none()
            && let Some(header) =
                Header::parse(rest).map_err(|fault| Failure::refuse(fault, None))?
        {
            // The next reads stay short, so that the next large payload can go straight to its
            // target.
            if header.len >= LARGE_PAYLOAD {
                self.reader.bulk = 2;
            }
            let size = header.frame_size();
            let body = &rest[header.size()..];
            if let Some(whole) = rest.get(..size) {
                if self.settings.crc && !frame::is_intact(whole) {
                    return Err(Failure::refuse(Fault::CRC, None));
                }
                let payload = &body[..header.len as usize];
                if self.handle_frame(cx, &header, payload.into())? == Admission::Stalled {
                    break;
                }
                rest = &rest[size..];
            } else if self.settings.crc
                || size <= SMALL_FRAME
                || self.wants_last_shared_receive(cx, &header)
            {
                // Nothing is placed before its CRC has been checked (RFC 5044 section 6). And a
                // peer that stops in this frame must not leave the others without a receive.
                self.reader.lacking = size - rest.len();
                break;
            } else if self.admit(cx, &header, None)? == Admission::Data {
                rest = self.continue_frame(cx, &header, 0, body)?;
            } else {
                break;
            }
        }
        Ok(input.len() - rest.len())
    }

    /// Places what `input` has of an admitted frame, and returns the rest of `input`.
    fn continue_frame<'a>(
        &mut self,
        cx: &mut Context<'_>,
        header: &Header,
        placed: u32,
        input: &'a [u8],
    ) -> Result<&'a [u8], Box<Failure>> {
        let left = (header.len - placed) as usize;
        if let Some(rest) = input.get(left + header.trailer()..) {
            self.place(cx, header, placed, input[..left].into())?;
            self.finish(cx, header)?;
            return Ok(rest);
        }
        // The last word is held back until the frame is whole: see `LAST_WORD`.
        let (part, rest) = input.split_at(input.len().min(left.saturating_sub(LAST_WORD as usize)));
        self.place(cx, header, placed, part.into())?;
        self.reader.open = Some((*header, placed + part.len() as u32));
        Ok(rest)
    }
}
