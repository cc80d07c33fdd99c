//! The references that keep shared memory alive for a queue's requests.
//!
//! A run of requests on the same memory shares one hold, and so touches its count only twice.

use std::{
    collections::VecDeque,
    mem::{self, ManuallyDrop},
    ptr,
};

use super::is_through;
use crate::memory::slot::SlotRef;

/// Keeps shared memory alive up to and including request number `until`.
struct Hold {
    until: u32,
    slot: ManuallyDrop<SlotRef>,
}

/// A queue's holds, in the order of their last requests. Dropping it leaks them.
#[derive(Default)]
pub(super) struct Holds {
    /// The newest. It is kept apart, as most queues have no other.
    latest: ManuallyDrop<Option<SlotRef>>,
    latest_until: u32,
    /// Empty unless there is a `latest`.
    earlier: VecDeque<Hold>,
}

impl Holds {
    /// What it has grown to once it has had this many holds.
    pub(super) fn bytes(holds: usize) -> usize {
        // The latest is not in the queue, whose room doubles from 4.
        if holds <= 1 { 0 } else { (holds - 1).next_power_of_two().max(4) * size_of::<Hold>() }
    }

    /// Holds `slot` for request `number`, which is the newest.
    #[inline(always)]
    pub(super) fn add(&mut self, slot: &SlotRef, number: u32) {
        if self.latest.as_ref().map_or(ptr::null(), SlotRef::as_ptr) != slot.as_ptr() {
            if self.latest.is_none() {
                self.latest = ManuallyDrop::new(Some(slot.clone()));
            } else {
                self.displace(slot.clone());
            }
        }
        self.latest_until = number;
    }

    #[cold]
    #[inline(never)]
    fn displace(&mut self, newer: SlotRef) {
        if let Some(slot) = self.latest.replace(newer) {
            let slot = ManuallyDrop::new(slot);
            self.earlier.push_back(Hold { until: self.latest_until, slot });
        }
    }

    /// Ends the holds that no request after `last` needs.
    #[inline(always)]
    pub(super) fn end_through(&mut self, last: u32) {
        if self.latest.is_none() {
            return;
        }
        if !self.earlier.is_empty() {
            return self.end_several(last);
        }
        self.end_latest(last);
    }

    #[inline(always)]
    fn end_latest(&mut self, last: u32) {
        if is_through(self.latest_until, last)
            && let Some(slot) = self.latest.take()
        {
            slot.drop_inline();
        }
    }

    #[cold]
    #[inline(never)]
    fn end_several(&mut self, last: u32) {
        while let Some(hold) = self.earlier.pop_front_if(|hold| is_through(hold.until, last)) {
            ManuallyDrop::into_inner(hold.slot).drop_inline();
        }
        self.end_latest(last);
    }

    /// Gives up the oldest hold.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<SlotRef> {
        let earliest = self.earlier.pop_front().map(|hold| ManuallyDrop::into_inner(hold.slot));
        earliest.or_else(|| self.latest.take())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.latest.is_none()
    }

    /// Keeps all of the memory that is held now for good.
    pub(super) fn leak_all(&mut self) {
        for hold in &self.earlier {
            mem::forget(SlotRef::clone(&hold.slot));
        }
        mem::forget(Option::clone(&self.latest));
    }
}
