//! The receives of an SRQ. They complete in any order, so each has a numbered place of its own.
//!
//! As in a [`Flight`](super::Flight), letting go is `unsafe` and dropping leaks.

use std::{collections::VecDeque, mem};

use super::{Chain, Extent, Hold, Keeper, Landed, Memory, SlotRef};

pub(crate) struct Places<T> {
    depth: u32,
    segments: usize,
    /// Room for the whole depth is set aside, and becomes resident as it is used.
    records: Vec<Option<(T, Chain)>>,
    /// The shared memory of each place, `segments` entries apart.
    holds: Vec<Option<SlotRef>>,
    vacant: Vec<u32>,
    /// Empty between calls.
    scratch: VecDeque<Hold>,
}

impl<T> Places<T> {
    /// For up to `depth` receives of up to `segments` pieces.
    pub(crate) fn new(depth: u32, segments: u32) -> Self {
        Self {
            depth,
            segments: segments as usize,
            records: Vec::with_capacity(depth as usize),
            holds: Vec::with_capacity(depth as usize * segments as usize),
            vacant: Vec::with_capacity(depth as usize),
            scratch: VecDeque::new(),
        }
    }

    /// What [`new`](Self::new) sets aside.
    pub(crate) fn most_bytes(depth: u32, segments: u32) -> usize {
        let holds = size_of::<Option<SlotRef>>() * segments as usize;
        depth as usize * (size_of::<Option<(T, Chain)>>() + holds + size_of::<u32>())
    }

    /// A place for [`add`](Self::add), unless the queue is full.
    #[inline]
    pub(crate) fn vacant(&mut self) -> Option<u32> {
        self.vacant.pop().or_else(|| self.open())
    }

    #[cold]
    fn open(&mut self) -> Option<u32> {
        let len = self.records.len();
        if len == self.depth as usize {
            return None;
        }
        self.records.push(None);
        self.holds.resize_with((len + 1) * self.segments, || None);
        Some(len as u32)
    }

    /// Takes the memory of one receive, which has at most the queue's number of segments.
    #[inline]
    pub(crate) fn add(&mut self, place: u32, sink: impl Memory, note: T) {
        let place = place as usize;
        let mut keeper = Keeper {
            number: 0,
            extent: Extent::Capacity,
            offset: 0,
            chain: Chain::default(),
            holds: &mut self.scratch,
        };
        sink.hand_over(&mut keeper);
        self.records[place] = Some((note, keeper.chain));
        if !self.scratch.is_empty() {
            self.keep_holds(place);
        }
    }

    fn keep_holds(&mut self, place: usize) {
        assert!(self.scratch.len() <= self.segments, "each hold is for at least one segment");
        let room = &mut self.holds[place * self.segments..];
        for (entry, hold) in room.iter_mut().zip(self.scratch.drain(..)) {
            *entry = Some(hold.slot);
        }
    }

    /// Lets go of the receive at `place`, if there is one, and returns its note and buffers.
    ///
    /// # Safety
    ///
    /// The device is done with that receive.
    #[inline]
    pub(crate) unsafe fn retire(&mut self, place: u32) -> Option<(T, Landed)> {
        let (note, chain) = self.records.get_mut(place as usize)?.take()?;
        let mut holds = self.holds[place as usize * self.segments..][..self.segments].iter_mut();
        while holds.next().and_then(Option::take).is_some() {}
        self.vacant.push(place);
        Some((note, Landed { chain, extent: Extent::Capacity }))
    }

    /// Lets go of every receive.
    ///
    /// # Safety
    ///
    /// The queue is destroyed.
    pub(crate) unsafe fn retire_all(&mut self) {
        self.records.clear();
        self.holds.clear();
        self.vacant.clear();
    }
}

impl<T> Drop for Places<T> {
    fn drop(&mut self) {
        self.records.drain(..).for_each(mem::forget);
        self.holds.drain(..).for_each(mem::forget);
        self.scratch.drain(..).for_each(mem::forget);
    }
}
