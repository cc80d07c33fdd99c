//! The bytes that were written to a stream and have not left yet.
//!
//! Small writes go into a ring on the heap, from which the driver fills Sends. Large ones, and whatever
//! overflows the ring, go into registered buffers, which the driver writes to the peer's slots. Nothing
//! here touches the device.

use std::{collections::VecDeque, io::IoSlice};

use pinwise::{Buffer, Frozen, Pool};
use pinwise_runtime::Share;

use crate::{
    config::CHUNK,
    ring::{extend_ring, take_from_ring},
    wire::WINDOW,
};

/// The smallest buffer. Less would use up the slots before the bytes that they may hold.
const LEAST: usize = CHUNK / 4;
/// What the largest buffer leaves unused.
const HEADROOM: usize = 2 << 10;

/// A run of the stream's bytes.
#[derive(Debug)]
pub(crate) enum Run {
    /// The next so many of the ring.
    Ring(usize),
    Buffer(Buffer),
    /// What is left of a buffer that was longer than its slot.
    Rest {
        bytes: Frozen,
        capacity: usize,
    },
}

impl Run {
    /// That of its buffer, if it has one.
    pub(crate) fn capacity(&self) -> Option<usize> {
        match self {
            Self::Ring(_) => None,
            Self::Buffer(buffer) => Some(buffer.capacity()),
            Self::Rest { capacity, .. } => Some(*capacity),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Outbound {
    ring: VecDeque<u8>,
    runs: VecDeque<Run>,
    /// The capacity of its buffers, both those in `runs` and those that are being written.
    held: usize,
    most_held: usize,
}

impl Outbound {
    pub(crate) fn new(most_held: usize) -> Self {
        Self { ring: VecDeque::new(), runs: VecDeque::new(), held: 0, most_held }
    }

    /// Takes as many of the bytes as one run has room for, which may be none.
    ///
    /// While the driver `is_due`, no buffer follows a full one. That leaves first, while it is still in
    /// the core's cache.
    pub(crate) fn write(
        &mut self,
        slices: &[IoSlice<'_>],
        is_due: bool,
        pool: &Pool,
        share: &mut Share,
    ) -> usize {
        let len = slices.iter().fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        let ring_room = WINDOW - self.ring.len();
        let has_room = matches!(self.runs.back(), Some(Run::Buffer(last)) if room_in(last) > 0);
        if !has_room && len > ring_room {
            if is_due && matches!(self.runs.back(), Some(Run::Buffer(_))) {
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
            && let room @ 1.. = room_in(last)
        {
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

    /// Takes up to `most` bytes of the first run, which is not in the ring. With the last of a buffer
    /// comes its capacity, which counts as held until it is [released](Self::release).
    pub(crate) fn pop_piece(&mut self, most: usize) -> (Frozen, usize) {
        let (bytes, capacity) = match self.runs.pop_front() {
            Some(Run::Buffer(buffer)) => {
                let capacity = buffer.capacity();
                (buffer.freeze(), capacity)
            }
            Some(Run::Rest { bytes, capacity }) => (bytes, capacity),
            _ => unreachable!("the first run is a buffer"),
        };
        if bytes.len() <= most {
            return (bytes, capacity);
        }
        let rest = bytes.slice(most..).expect("it is longer");
        self.runs.push_front(Run::Rest { bytes: rest, capacity });
        (bytes.slice(..most).expect("it is longer"), 0)
    }

    pub(crate) fn release(&mut self, capacity: usize, share: &mut Share) {
        self.held -= capacity;
        share.give_back(capacity);
    }

    /// Frees all that has not left.
    pub(crate) fn discard(&mut self, share: &mut Share) {
        self.ring = VecDeque::new();
        while let Some(run) = self.runs.pop_front() {
            self.release(run.capacity().unwrap_or(0), share);
        }
    }
}

/// The largest buffer is not filled to the brim. With its headers it then fits a whole number of TCP's segments of
/// 64 KiB, and a further short one would cost `soft` nearly as much as a full one.
fn room_in(buffer: &Buffer) -> usize {
    let capacity = buffer.capacity();
    let fill = if capacity == CHUNK { CHUNK - HEADROOM } else { capacity };
    fill - buffer.len()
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
