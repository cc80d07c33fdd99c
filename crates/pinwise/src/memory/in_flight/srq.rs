//! The receives of an SRQ. They complete in any order, so each has an entry in a table, and
//! its `wr_id` carries the index.
//!
//! As in a [`InFlight`](super::InFlight), letting go is `unsafe` and dropping leaks.

use std::mem;

use super::{BufferChain, Extent, Holds, InFlightWriter, Memory, RetiredBuffers};
use crate::memory::slot::SlotRef;

pub(crate) struct SrqInFlight<T> {
    depth: u32,
    segments: usize,
    /// Room for the whole depth is set aside, and becomes resident as it is used.
    records: Vec<Option<(T, BufferChain)>>,
    /// The shared memory of each receive, `segments` entries apart.
    holds: Vec<Option<SlotRef>>,
    vacant: Vec<u32>,
    /// Empty between calls.
    scratch: Holds,
}

impl<T> SrqInFlight<T> {
    /// For up to `depth` receives of up to `segments` pieces.
    pub(crate) fn new(depth: u32, segments: u32) -> Self {
        Self {
            depth,
            segments: segments as usize,
            records: Vec::with_capacity(depth as usize),
            holds: Vec::with_capacity(depth as usize * segments as usize),
            vacant: Vec::with_capacity(depth as usize),
            scratch: Holds::default(),
        }
    }

    /// What [`new`](Self::new) sets aside.
    pub(crate) fn most_bytes(depth: u32, segments: u32) -> usize {
        let holds = size_of::<Option<SlotRef>>() * segments as usize;
        depth as usize * (size_of::<Option<(T, BufferChain)>>() + holds + size_of::<u32>())
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.vacant.is_empty() && self.records.len() == self.depth as usize
    }

    /// Takes one more entry into use.
    #[cold]
    fn open(&mut self) -> u32 {
        let len = self.records.len();
        self.records.push(None);
        self.holds.resize_with((len + 1) * self.segments, || None);
        len as u32
    }

    /// Takes the memory of one receive, and returns its index. The queue is not full, and the
    /// receive has at most its number of segments.
    #[inline]
    pub(crate) fn add(&mut self, sink: impl Memory, note: T) -> u32 {
        let index = self.vacant.pop().unwrap_or_else(|| self.open()) as usize;
        let mut writer = InFlightWriter {
            number: 0,
            extent: Extent::Capacity,
            offset: 0,
            chain: BufferChain::default(),
            holds: &mut self.scratch,
        };
        sink.hand_over(&mut writer);
        self.records[index] = Some((note, writer.chain));
        // Only shared memory leaves holds. Buffers are in the chain.
        if !self.scratch.is_empty() {
            self.keep_holds(index);
        }
        index as u32
    }

    fn keep_holds(&mut self, index: usize) {
        for entry in &mut self.holds[index * self.segments..][..self.segments] {
            *entry = self.scratch.pop();
        }
        assert!(self.scratch.is_empty(), "each hold is for at least one segment");
    }

    /// Lets go of the receive at `index`, if there is one, and returns its note and buffers.
    ///
    /// # Safety
    ///
    /// The device is done with that receive.
    #[inline]
    pub(crate) unsafe fn retire(&mut self, index: u32) -> Option<(T, RetiredBuffers)> {
        let (note, chain) = self.records.get_mut(index as usize)?.take()?;
        let mut holds = self.holds[index as usize * self.segments..][..self.segments].iter_mut();
        // A receive's holds fill its entries from the first, so an empty one ends them.
        while holds.next().and_then(Option::take).is_some() {}
        self.vacant.push(index);
        Some((note, RetiredBuffers { chain }))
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

impl<T> Drop for SrqInFlight<T> {
    fn drop(&mut self) {
        // Anything left here was not retired, so the device may still write it.
        self.records.drain(..).for_each(mem::forget);
        self.holds.drain(..).for_each(mem::forget);
    }
}
