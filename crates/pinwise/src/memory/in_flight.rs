//! The memory of posted work requests, kept out of everyone's reach until the device is done.
//!
//! Each send or receive queue has a [`InFlight`]. It is on the hot path, and takes no lock and
//! calls no device, except for [`read_targets`]. Letting go is `unsafe`, and dropping leaks: a panic or a mistake can waste
//! memory, but cannot free it under the device.

mod read_targets;
mod srq;

use std::{collections::VecDeque, mem};

use self::read_targets::ReadTargets;
pub(crate) use self::srq::SrqInFlight;
use super::{
    Buffer,
    parts::{Memory, Span},
    segments::Extent,
    slot::SlotRef,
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

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Buffer> {
        let mut first = self.0.take()?;
        self.0 = first.slot_mut().next.take();
        Some(first)
    }
}

/// A request's buffers once the device is done with them.
pub(crate) struct RetiredBuffers {
    chain: BufferChain,
    extent: Extent,
}

impl RetiredBuffers {
    #[inline]
    pub(crate) fn none() -> Self {
        Self { chain: BufferChain::default(), extent: Extent::InUse }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.chain.is_empty()
    }

    /// Clears the first `len` bytes of a receive's message, as far as they lie in buffers.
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

    /// The buffers. Those of a receive get their share of the `received` bytes as their length.
    #[inline]
    pub(crate) fn settle(mut self, received: usize) -> BufferChain {
        let mut next = self.chain.0.as_mut().filter(|_| self.extent == Extent::Capacity);
        while let Some(buffer) = next {
            let slot = buffer.slot_mut();
            slot.contents.end_receive(received, slot.capacity);
            next = slot.next.as_mut();
        }
        self.chain
    }
}

/// Keeps shared memory alive up to and including request number `until`.
struct Hold {
    until: u32,
    slot: SlotRef,
}

/// Moves the pieces of one work request into its queue's records.
#[allow(missing_debug_implementations)]
pub struct InFlightWriter<'a> {
    number: u32,
    extent: Extent,
    /// Bytes in the pieces so far.
    offset: usize,
    chain: BufferChain,
    holds: &'a mut VecDeque<Hold>,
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

    /// A run of requests on the same memory shares one hold, and so touches its count only twice.
    #[inline(always)]
    pub(super) fn share(&mut self, span: Span<'_>) {
        // The device gets no segment for an empty piece, so a queue's records have no room for one.
        // But a window's binding holds its window by a slot of no bytes.
        if span.len == 0 && (self.extent == Extent::Capacity || span.slot.capacity > 0) {
            return;
        }
        self.offset += span.len;
        match self.holds.back_mut() {
            Some(last) if last.slot.same(span.slot) => last.until = self.number,
            _ => self.holds.push_back(Hold { until: self.number, slot: span.slot.clone() }),
        }
    }
}

/// A request that is to be reported, or that has buffers to give back. Others need no record.
struct Record<T> {
    number: u32,
    /// The requests before it that it also stands for, as the last of a series.
    earlier: u32,
    note: T,
    buffers: RetiredBuffers,
}

/// The most that a [`InFlight`] with notes of two words grows to.
pub(crate) fn most_bytes(depth: u32, segments: u32) -> usize {
    let each = size_of::<Record<[u64; 2]>>() + size_of::<Hold>() * segments.min(64) as usize;
    if depth == 0 { 0 } else { (depth as usize).next_power_of_two() * each }
}

/// The outstanding requests of a queue that completes in order, each with a note of type `T`.
///
/// Requests are numbered from 1, wrapping. Storage grows with use, not with the queue's depth.
pub(crate) struct InFlight<T> {
    posted: u32,
    retired: u32,
    /// In the order of posting.
    records: VecDeque<Record<T>>,
    /// In the order of their last requests.
    holds: VecDeque<Hold>,
    targets: Option<Box<ReadTargets>>,
}

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self {
            posted: 0,
            retired: 0,
            records: VecDeque::new(),
            holds: VecDeque::new(),
            targets: None,
        }
    }
}

impl<T> InFlight<T> {
    /// For a queue of these sizes. A `VecDeque` that grows starts with room for 4, which is more
    /// than [`most_bytes`] allows the shallowest queues, so theirs are made to measure.
    pub(crate) fn new(depth: u32, segments: u32) -> Self {
        let mut in_flight = Self::default();
        if depth < 4 {
            in_flight.records.reserve_exact(depth as usize);
            in_flight.holds.reserve_exact(depth as usize * segments as usize);
        }
        in_flight
    }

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
    pub(crate) fn retired(&self) -> u32 {
        self.retired
    }

    #[inline]
    pub(crate) fn is_outstanding(&self, number: u32) -> bool {
        self.posted.wrapping_sub(number) < self.outstanding()
    }

    /// The note of the oldest request that has one.
    pub(crate) fn oldest(&self) -> Option<&T> {
        self.records.front().map(|record| &record.note)
    }

    /// Takes the next request's memory, and says whether that includes a buffer. The note is kept
    /// if it does, or if `report`.
    #[inline(always)]
    pub(crate) fn add(&mut self, list: impl Memory, extent: Extent, note: T, report: bool) -> bool {
        let number = self.posted.wrapping_add(1);
        self.posted = number;
        let chain = BufferChain::default();
        let mut writer =
            InFlightWriter { number, extent, offset: 0, chain, holds: &mut self.holds };
        list.hand_over(&mut writer);
        let buffers = RetiredBuffers { chain: writer.chain, extent };
        let has_buffers = !buffers.is_empty();
        if report || has_buffers {
            self.records.push_back(Record { number, earlier: 0, note, buffers });
        }
        has_buffers
    }

    /// Takes the memory that the next `count` requests share, under one note.
    #[inline]
    pub(crate) fn add_series(&mut self, list: impl Memory + Copy, count: u32, note: T) {
        self.posted = self.posted.wrapping_add(count - 1);
        self.add(list, Extent::InUse, note, true);
        if let Some(record) = self.records.back_mut() {
            record.earlier = count - 1;
        }
    }

    /// Whether the oldest record stands for several requests.
    #[inline]
    pub(crate) fn oldest_is_series(&self) -> bool {
        self.records.front().is_some_and(|record| record.earlier > 0)
    }

    /// The number and note of the oldest record, if it stands for request `number`.
    #[inline]
    pub(crate) fn oldest_with(&self, number: u32) -> Option<(u32, &T)> {
        let covers = |record: &&Record<T>| record.number.wrapping_sub(number) <= record.earlier;
        self.records.front().filter(covers).map(|record| (record.number, &record.note))
    }

    /// Lets go of every request up to and including `last`, and passes on the number, note and
    /// buffers of each that has a record.
    ///
    /// # Safety
    ///
    /// `last` is outstanding or the latest retired, and the device is done with all of them.
    #[inline]
    pub(crate) unsafe fn retire(
        &mut self,
        last: u32,
        mut each: impl FnMut(u32, T, RetiredBuffers),
    ) {
        let covered = self.up_to(last);
        if self.targets.is_some() {
            self.close_targets(covered);
        }
        while let Some(record) = self.records.pop_front_if(|record| covered(record.number)) {
            each(record.number, record.note, record.buffers);
        }
        self.end_holds(last);
    }

    /// As [`retire`](Self::retire), if the oldest record is of request `last` alone, and no read
    /// has a target open. Otherwise it does nothing.
    ///
    /// # Safety
    ///
    /// If `last` is outstanding, the device is done with it and with all before it.
    #[inline(always)]
    pub(crate) unsafe fn retire_oldest(&mut self, last: u32) -> Option<(T, RetiredBuffers)> {
        // Targets must be closed while their records are here, in case that fails.
        if self.targets.is_some() {
            return None;
        }
        self.records.front().filter(|it| it.number == last && it.earlier == 0)?;
        let Record { note, buffers, .. } = self.records.pop_front()?;
        self.end_holds(last);
        Some((note, buffers))
    }

    /// Whether an outstanding request is `last` or comes before it.
    #[inline(always)]
    fn up_to(&self, last: u32) -> impl Fn(u32) -> bool + Copy + use<T> {
        let before = self.retired;
        let count = last.wrapping_sub(before);
        // Numbers wrap, so they are compared by their distance from the last retired one.
        move |number| number.wrapping_sub(before) <= count
    }

    /// The last step of retiring all up to `last`.
    #[inline(always)]
    fn end_holds(&mut self, last: u32) {
        let covered = self.up_to(last);
        // `pop_front_if` is not inlined here, and costs twice as much.
        while self.holds.front().is_some_and(|hold| covered(hold.until))
            && let Some(Hold { slot, .. }) = self.holds.pop_front()
        {
            drop(slot);
        }
        self.retired = last;
    }
}

impl<T> Drop for InFlight<T> {
    fn drop(&mut self) {
        // Whatever is left was never retired, so the device may still use it.
        self.records.drain(..).for_each(mem::forget);
        self.holds.drain(..).for_each(mem::forget);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn retire(in_flight: &mut InFlight<u8>, last: u32) -> Vec<u8> {
        let mut notes = Vec::new();
        // SAFETY: no device has seen these requests.
        unsafe { in_flight.retire(last, |_, note, _| notes.push(note)) };
        notes
    }

    #[test]
    fn shared_memory_is_held_until_its_last_request_even_as_numbers_wrap() {
        let mut in_flight = InFlight::default();
        in_flight.posted = u32::MAX - 1;
        in_flight.retired = u32::MAX - 1;
        let frozen = Buffer::from(vec![1; 8]).freeze();
        for note in 0..4 {
            in_flight.add(&frozen, Extent::InUse, note, note % 2 == 1);
        }
        assert!(in_flight.is_outstanding(u32::MAX) && in_flight.is_outstanding(2));
        assert!(!in_flight.is_outstanding(u32::MAX - 1) && !in_flight.is_outstanding(3));
        assert_eq!(retire(&mut in_flight, 1), [1]);
        let frozen = frozen.thaw().unwrap_err().value;
        assert_eq!(retire(&mut in_flight, 2), [3]);
        assert!(frozen.thaw().is_ok());
    }

    #[test]
    fn only_the_oldest_record_of_one_request_is_retired_by_itself() {
        let mut in_flight = InFlight::default();
        let frozen = Buffer::from(vec![1; 8]).freeze();
        in_flight.add(&frozen, Extent::InUse, 1, false);
        in_flight.add((), Extent::InUse, 2, true);
        in_flight.add((), Extent::InUse, 3, true);
        in_flight.add_series((), 2, 5);
        // SAFETY: no device has seen these requests.
        let mut oldest = |last| unsafe { in_flight.retire_oldest(last) }.map(|(note, _)| note);
        assert_eq!([1, 3, 9].map(&mut oldest), [None; 3]);
        let frozen = frozen.thaw().unwrap_err().value;
        assert_eq!([2, 2, 3, 4, 5].map(oldest), [Some(2), None, Some(3), None, None]);
        assert!(frozen.thaw().is_ok());
        assert_eq!(in_flight.outstanding(), 2);
    }

    /// What buffers that were full of ones hold after a receive, once they are grown again.
    fn received(lens: &[usize], blank: usize, len: usize) -> Vec<u8> {
        let list: Vec<_> = lens.iter().map(|&len| Buffer::from(vec![1; len])).collect();
        let mut in_flight = InFlight::default();
        let mut bytes = Vec::new();
        in_flight.add(list, Extent::Capacity, (), true);
        let gather = |_, (), mut retired: RetiredBuffers| {
            retired.blank(blank);
            let mut chain = retired.settle(len);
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
        InFlight::default().add(&frozen, Extent::InUse, 0, true);
        assert!(frozen.thaw().is_err());
    }
}
