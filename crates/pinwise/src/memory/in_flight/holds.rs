//! The references that keep shared memory alive for a queue's requests.
//!
//! A run of requests on the same memory shares one hold, and so touches its count only twice.

use std::{
    mem::{self, ManuallyDrop},
    ptr,
};

use super::{is_through, ring::Ring};
use crate::memory::slot::SlotRef;

/// Keeps shared memory alive up to and including request number `until`.
pub(super) struct Hold {
    until: u32,
    slot: SlotRef,
}

/// A queue's holds, in the order of their last requests. Dropping it leaks them.
#[derive(Default)]
pub(super) struct Holds {
    /// The newest. It is kept apart, as most queues have no other.
    latest: ManuallyDrop<Option<SlotRef>>,
    latest_until: u32,
    /// Empty unless there is a `latest`.
    earlier: Ring<Hold>,
}

impl Holds {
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
            self.earlier.push_with(|| Hold { until: self.latest_until, slot });
        }
    }

    /// Ends the holds that no request after `last` needs.
    #[inline(always)]
    pub(super) fn end_through(&mut self, last: u32) {
        if self.latest.is_none() {
            return;
        }
        if !self.earlier.is_empty() {
            self.end_earlier(last);
        }
        if is_through(self.latest_until, last)
            && let Some(slot) = self.latest.take()
        {
            slot.drop_inline();
        }
    }

    #[cold]
    #[inline(never)]
    fn end_earlier(&mut self, last: u32) {
        while let Some(hold) = self.earlier.pop_if(|hold| is_through(hold.until, last)) {
            hold.slot.drop_inline();
        }
    }

    /// Gives up the oldest hold.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<SlotRef> {
        self.earlier.pop().map(|hold| hold.slot).or_else(|| self.latest.take())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.latest.is_none()
    }

    /// Keeps all of the memory that is held now for good.
    pub(super) fn leak_all(&mut self) {
        self.earlier.for_each(|hold| mem::forget(hold.slot.clone()));
        mem::forget(Option::clone(&self.latest));
    }
}
