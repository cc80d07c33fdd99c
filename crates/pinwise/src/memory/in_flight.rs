//! The memory of posted work requests, kept out of everyone's reach until the device is done.
//!
//! Each send or receive queue has a [`InFlight`]. It is on the hot path, and takes no lock and
//! calls no device, except for [`read_targets`]. Letting go is `unsafe`, and dropping leaks: a panic or a mistake can waste
//! memory, but cannot free it under the device.

mod holds;
mod read_targets;
mod records;
mod returned;
mod srq;

use self::{
    holds::Holds,
    read_targets::ReadTargets,
    records::{Record, Records},
};
pub(crate) use self::{returned::Returned, srq::SrqInFlight};
use super::{
    Buffer,
    parts::{Memory, Span},
    segments::Extent,
    slot::Slot,
};

/// The buffers of one request, in order, linked through their slots so that a list allocates
/// nothing.
#[derive(Default)]
pub(crate) struct BufferChain(Option<Buffer>);

impl BufferChain {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(super) fn push(&mut self, buffer: Buffer) {
        let mut end = &mut self.0;
        while let Some(earlier) = end {
            end = &mut earlier.slot_mut().next;
        }
        *end = Some(buffer);
    }
}

/// A request's buffers once the device is done with them. A receive's have no length yet.
pub(crate) struct RetiredBuffers {
    chain: BufferChain,
}

impl RetiredBuffers {
    /// Clears the first `len` bytes of a receive's message, as far as they lie in buffers.
    #[inline(always)]
    pub(crate) fn blank(&mut self, len: usize) {
        let mut next = self.chain.0.as_mut();
        while let Some(buffer) = next {
            let slot = buffer.slot_mut();
            let count = slot.contents.share_of(len, slot.capacity);
            // SAFETY: the device is done with the buffer, so its whole capacity is ours alone.
            unsafe { slot.start.write_bytes(0, count) };
            next = slot.next.as_mut();
        }
    }

    /// The buffers of a send queue's request.
    ///
    /// # Safety
    ///
    /// They are not a receive's.
    #[inline(always)]
    pub(crate) unsafe fn sent(self) -> BufferChain {
        self.chain
    }

    /// The buffers of a receive, with their shares of the `received` bytes as their lengths.
    #[inline(always)]
    pub(crate) fn received(mut self, received: usize) -> BufferChain {
        #[cold]
        #[inline(never)]
        fn end_list(mut slot: &mut Slot, received: usize) {
            slot.contents.end_receive(received, slot.capacity);
            while let Some(buffer) = &mut slot.next {
                slot = buffer.slot_mut();
                slot.contents.end_receive(received, slot.capacity);
            }
        }
        if let Some(first) = &mut self.chain.0 {
            let slot = first.slot_mut();
            if slot.next.is_some() || !slot.contents.try_end_receive(received, slot.capacity) {
                end_list(slot, received);
            }
        }
        self.chain
    }
}

/// Whether request `number` is `last` or comes before it. Numbers wrap, but no two outstanding
/// ones are as much as 2^31 apart.
#[inline(always)]
fn is_through(number: u32, last: u32) -> bool {
    last.wrapping_sub(number) as i32 >= 0
}

/// Moves the pieces of one work request into its queue's records.
#[allow(missing_debug_implementations)]
pub struct InFlightWriter<'a> {
    number: u32,
    extent: Extent,
    /// Bytes in the pieces so far.
    offset: usize,
    chain: BufferChain,
    holds: &'a mut Holds,
}

impl InFlightWriter<'_> {
    #[inline(always)]
    pub(super) fn own(&mut self, mut buffer: Buffer) {
        let slot = buffer.slot_mut();
        if self.extent == Extent::Capacity {
            // A completion gives only the total length, so each buffer notes where its share
            // begins.
            slot.contents.post_receive(self.offset);
            self.offset += slot.capacity;
        }
        self.chain.push(buffer);
    }

    #[inline(always)]
    pub(super) fn share(&mut self, span: Span<'_>) {
        // The device gets no segment for an empty piece, so a queue's records have no room for one.
        // But a window's binding holds its window by a slot of no bytes.
        if span.len == 0 && (self.extent == Extent::Capacity || span.slot.capacity > 0) {
            return;
        }
        self.offset += span.len;
        self.holds.add(span.slot, self.number);
    }
}

/// The most that a [`InFlight`] with notes of type `T` grows to.
pub(crate) fn most_bytes<T>(depth: u32, segments: u32) -> usize {
    Records::<T>::bytes(depth as usize) + Holds::bytes(depth as usize * segments.min(64) as usize)
}

/// The outstanding requests of a queue that completes in order, each with a note of type `T`.
///
/// Requests are numbered from 1, wrapping. Storage grows with use, not with the queue's depth.
pub(crate) struct InFlight<T> {
    posted: u32,
    retired: u32,
    /// In the order of posting.
    records: Records<T>,
    holds: Holds,
    targets: Option<Box<ReadTargets>>,
}

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self {
            posted: 0,
            retired: 0,
            records: Records::default(),
            holds: Holds::default(),
            targets: None,
        }
    }
}

impl<T> InFlight<T> {
    #[inline]
    pub(crate) fn outstanding(&self) -> u32 {
        self.posted.wrapping_sub(self.retired)
    }

    /// The number of the latest request.
    #[inline]
    pub(crate) fn posted(&self) -> u32 {
        self.posted
    }

    /// The number of the latest request that has been retired.
    #[inline]
    pub(crate) fn retired(&self) -> u32 {
        self.retired
    }

    #[inline]
    pub(crate) fn is_outstanding(&self, number: u32) -> bool {
        self.posted.wrapping_sub(number) < self.outstanding()
    }

    /// Takes the next request's memory, and says whether that includes a buffer. The note is kept
    /// if it does, or if `report`. The low half of its `id` is the next number.
    #[inline(always)]
    pub(crate) fn add(
        &mut self,
        id: u64,
        list: impl Memory,
        extent: Extent,
        note: T,
        report: bool,
    ) -> bool {
        let number = self.posted.wrapping_add(1);
        debug_assert_eq!(number, id as u32);
        let chain = BufferChain::default();
        let mut writer =
            InFlightWriter { number, extent, offset: 0, chain, holds: &mut self.holds };
        list.hand_over(&mut writer);
        let chain = writer.chain;
        self.posted = number;
        let has_buffers = !chain.is_empty();
        if report || has_buffers {
            self.records.push(Record { id, note, chain });
        }
        has_buffers
    }

    /// Lets go of every request up to and including `last`, and passes on the `wr_id`, note and
    /// buffers of each that has a record.
    ///
    /// # Safety
    ///
    /// `last` is outstanding or the latest retired, and the device is done with all of them.
    #[inline]
    pub(crate) unsafe fn retire(
        &mut self,
        last: u32,
        mut each: impl FnMut(u64, T, RetiredBuffers),
    ) {
        if self.targets.is_some() {
            self.close_targets(last);
        }
        while let Some(record) = self.records.pop_if(|id| is_through(id as u32, last)) {
            each(record.id, record.note, RetiredBuffers { chain: record.chain });
        }
        self.retired = last;
        self.holds.end_through(last);
    }

    /// The `wr_id` of the oldest request that has a record.
    #[inline(always)]
    pub(crate) fn oldest_id(&self) -> Option<u64> {
        self.records.oldest_id()
    }

    /// Whether the request with this `wr_id` is the oldest that has a record.
    #[inline(always)]
    pub(crate) fn is_oldest(&self, id: u64) -> bool {
        self.records.begins_with(id)
    }

    /// As [`oldest_id`](Self::oldest_id), if request `number` is outstanding and is not before that.
    #[inline(always)]
    pub(crate) fn oldest_id_through(&self, number: u32) -> Option<u64> {
        self.oldest_id().filter(|&id| {
            let oldest = id as u32;
            number.wrapping_sub(oldest) <= self.posted.wrapping_sub(oldest)
        })
    }

    /// Lets go of the oldest request that has a record, and of all before it.
    ///
    /// # Safety
    ///
    /// That request has this `id`, the device is done with it and with those before it, and no read
    /// has its [targets open](Self::open_targets).
    #[inline(always)]
    pub(crate) unsafe fn retire_oldest(&mut self, id: u64) -> (T, RetiredBuffers) {
        debug_assert!(self.targets.is_none() && self.is_oldest(id));
        self.retired = id as u32;
        // This may make a call, so it comes before anything is held in registers.
        self.holds.end_through(id as u32);
        // SAFETY: the caller's promise.
        let Record { note, chain, .. } = unsafe { self.records.pop_unchecked() };
        (note, RetiredBuffers { chain })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add<T>(to: &mut InFlight<T>, list: impl Memory, extent: Extent, note: T, report: bool) {
        to.add(to.posted().wrapping_add(1).into(), list, extent, note, report);
    }

    fn retire(in_flight: &mut InFlight<u8>, last: u32) -> Vec<u8> {
        let mut notes = Vec::new();
        // SAFETY: no device has seen these requests.
        unsafe { in_flight.retire(last, |_, note, _| notes.push(note)) };
        notes
    }

    #[test]
    fn shared_memory_is_held_until_its_last_request_even_as_numbers_wrap() {
        let start = u32::MAX - 1;
        let mut in_flight = InFlight { posted: start, retired: start, ..InFlight::default() };
        let frozen = Buffer::from(vec![1; 8]).freeze();
        for note in 0..4 {
            add(&mut in_flight, &frozen, Extent::InUse, note, note % 2 == 1);
        }
        assert!(in_flight.is_outstanding(u32::MAX) && in_flight.is_outstanding(2));
        assert!(!in_flight.is_outstanding(u32::MAX - 1) && !in_flight.is_outstanding(3));
        assert_eq!(retire(&mut in_flight, 1), [1]);
        let frozen = frozen.thaw().unwrap_err().value;
        assert_eq!(retire(&mut in_flight, 2), [3]);
        assert!(frozen.thaw().is_ok());
    }

    #[test]
    fn retiring_the_oldest_record_ends_only_the_holds_before_it() {
        let mut in_flight = InFlight::default();
        let [first, second] = [1, 2].map(|byte| Buffer::from(vec![byte; 8]).freeze());
        add(&mut in_flight, &first, Extent::InUse, 1, false);
        add(&mut in_flight, &second, Extent::InUse, 2, true);
        add(&mut in_flight, &second, Extent::InUse, 3, true);
        // SAFETY: no device has seen these requests, and two of them have records.
        let mut oldest = |id| unsafe { in_flight.retire_oldest(id) }.0;
        let first = first.thaw().unwrap_err().value;
        assert_eq!(oldest(2), 2);
        assert!(first.thaw().is_ok());
        let second = second.thaw().unwrap_err().value;
        assert_eq!(oldest(3), 3);
        assert!(second.thaw().is_ok());
        assert_eq!(in_flight.outstanding(), 0);
    }

    /// What buffers that were full of ones hold after a receive, once they are grown again.
    fn received(lens: &[usize], blank: usize, len: usize) -> Vec<u8> {
        let list: Vec<_> = lens.iter().map(|&len| Buffer::from(vec![1; len])).collect();
        let mut in_flight = InFlight::default();
        let mut bytes = Vec::new();
        add(&mut in_flight, list, Extent::Capacity, (), true);
        let gather = |_, (), mut retired: RetiredBuffers| {
            retired.blank(blank);
            let mut chain = Returned::succeeded(retired.received(len));
            while let Some(mut buffer) = chain.pop() {
                buffer.set_len(buffer.capacity()).unwrap();
                bytes.extend_from_slice(&buffer);
            }
        };
        // SAFETY: no device has seen this request.
        unsafe { in_flight.retire(1, gather) };
        bytes
    }

    #[test]
    fn a_receive_shows_nothing_of_an_earlier_message() {
        assert_eq!(received(&[2, 4], 0, 3), [1, 1, 1, 0, 0, 0]);
        assert_eq!(received(&[2, 4, 2], 3, 8), [0, 0, 0, 1, 1, 1, 1, 1]);
    }

    #[test]
    fn dropping_outstanding_requests_leaks_their_memory() {
        let frozen = Buffer::from(vec![1; 8]).freeze();
        add(&mut InFlight::default(), &frozen, Extent::InUse, 0, true);
        assert!(frozen.thaw().is_err());
    }
}
