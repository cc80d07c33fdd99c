//! The bytes that were written to a stream and have not left yet.
//!
//! Small writes go into a ring on the heap, from which the driver fills Sends. Large ones, and whatever
//! overflows the ring, go into registered buffers, which the driver lends. Nothing here touches the device.

use std::{collections::VecDeque, io::IoSlice};

use pinwise::{Buffer, Pool};
use pinwise_runtime::Share;

use crate::{
    config::CHUNK,
    ring::{extend_ring, take_from_ring},
    wire::WINDOW,
};

/// The smallest buffer. Less would use up the offers before the bytes that they may hold.
const LEAST: usize = CHUNK / 4;

/// A run of the stream's bytes.
#[derive(Debug)]
pub(crate) enum Run {
    /// The next so many of the ring.
    Ring(usize),
    Buffer(Buffer),
}

#[derive(Debug)]
pub(crate) struct Outbound {
    ring: VecDeque<u8>,
    runs: VecDeque<Run>,
    /// The capacity of its buffers, both those in `runs` and those that are lent.
    held: usize,
    most_held: usize,
}

impl Outbound {
    pub(crate) fn new(most_held: usize) -> Self {
        Self { ring: VecDeque::new(), runs: VecDeque::new(), held: 0, most_held }
    }

    /// Takes as many of the bytes as one run has room for, which may be none.
    pub(crate) fn write(
        &mut self,
        slices: &[IoSlice<'_>],
        pool: &Pool,
        share: &mut Share,
    ) -> usize {
        let len = slices.iter().fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        let ring_room = WINDOW - self.ring.len();
        let has_room =
            matches!(self.runs.back(), Some(Run::Buffer(last)) if last.len() < last.capacity());
        if !has_room && len > ring_room {
            // The driver offers a full buffer before the next is filled, so the peer starts on it at once.
            if matches!(self.runs.back(), Some(Run::Buffer(_))) {
                return 0;
            }
            match self.take_buffer(len, pool, share) {
                Some(buffer) => self.runs.push_back(Run::Buffer(buffer)),
                // One of those that it holds will come back, and move more than the ring could.
                None if self.held > 0 => return 0,
                None => {}
            }
        }
        if let Some(Run::Buffer(last)) = self.runs.back_mut()
            && last.len() < last.capacity()
        {
            let room = last.capacity() - last.len();
            return copy(slices, room, |bytes| last.extend_from(bytes).expect("it has room"));
        }
        let taken = copy(slices, ring_room, |bytes| extend_ring(&mut self.ring, bytes));
        match self.runs.back_mut() {
            Some(Run::Ring(len)) => *len += taken,
            _ if taken > 0 => self.runs.push_back(Run::Ring(taken)),
            _ => {}
        }
        taken
    }

    fn take_buffer(&mut self, len: usize, pool: &Pool, share: &mut Share) -> Option<Buffer> {
        let largest = CHUNK.min(1 << self.most_held.ilog2());
        // A writer that is ahead of its peer will fill a large buffer, whatever the size of its writes.
        let size =
            if self.held > 0 { largest } else { len.clamp(LEAST, largest).next_power_of_two() };
        if self.held + size > self.most_held {
            return None;
        }
        if !share.try_take(size) {
            return None;
        }
        let Ok(buffer) = pool.take(size) else {
            share.give_back(size);
            return None;
        };
        debug_assert_eq!(buffer.capacity(), size, "a power of two is a size class");
        self.held += size;
        Some(buffer)
    }

    /// The run that is to leave next.
    pub(crate) fn front(&self) -> Option<&Run> {
        self.runs.front()
    }

    /// Moves `len` bytes of the first run, which is in the ring, to the end of a message.
    pub(crate) fn pop_bytes(&mut self, len: usize, message: &mut Buffer) {
        take_from_ring(&mut self.ring, len, |bytes| {
            message.extend_from(bytes).expect("the message was taken for them")
        });
        if let Some(Run::Ring(left)) = self.runs.front_mut() {
            *left -= len;
            if *left == 0 {
                self.runs.pop_front();
            }
        }
    }

    /// Takes the first run if it is a buffer. That counts as held until it is [released](Self::release).
    pub(crate) fn pop_buffer(&mut self) -> Option<Buffer> {
        match self.runs.pop_front_if(|run| matches!(run, Run::Buffer(_)))? {
            Run::Buffer(buffer) => Some(buffer),
            Run::Ring(_) => None,
        }
    }

    /// Puts back a buffer that could not be lent.
    pub(crate) fn unpop_buffer(&mut self, buffer: Buffer) {
        self.runs.push_front(Run::Buffer(buffer));
    }

    pub(crate) fn release(&mut self, buffer: Buffer, share: &mut Share) {
        self.held -= buffer.capacity();
        share.give_back(buffer.capacity());
    }

    /// Frees all that has not left.
    pub(crate) fn discard(&mut self, share: &mut Share) {
        self.ring = VecDeque::new();
        while let Some(run) = self.runs.pop_front() {
            if let Run::Buffer(buffer) = run {
                self.release(buffer, share);
            }
        }
    }
}

/// Gives `put` the first `room` bytes of `slices`, or all of them, and returns their number.
fn copy(slices: &[IoSlice<'_>], room: usize, mut put: impl FnMut(&[u8])) -> usize {
    let mut taken = 0;
    for slice in slices {
        let len = slice.len().min(room - taken);
        put(&slice[..len]);
        taken += len;
    }
    taken
}
