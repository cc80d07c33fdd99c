//! The queue that in-flight records are kept in.
//!
//! It differs from a `VecDeque` in two ways. Its ends are pointers, so a step computes no index. And
//! dropping it leaks its items, which a device may still be using.

use std::{mem::MaybeUninit, ptr::NonNull};

/// A queue whose room doubles when it is full.
// Invariant: `start` up to `end` is a leaked box of one entry more than the room, so that a full
// ring differs from an empty one. `head` and `tail` lie in it, and the entries from the one up to the
// other, wrapping, are initialised. With no room there is no box, and all four are equal.
pub(super) struct Ring<T> {
    head: NonNull<T>,
    tail: NonNull<T>,
    start: NonNull<T>,
    end: NonNull<T>,
}

// SAFETY: it owns its items, as a `Vec` does.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T> Default for Ring<T> {
    fn default() -> Self {
        Self::with_entries(0)
    }
}

impl<T> Ring<T> {
    /// What a ring has grown to once it has held this many items.
    pub(super) fn bytes(items: usize) -> usize {
        if items == 0 { 0 } else { (items.next_power_of_two() + 1) * size_of::<T>() }
    }

    fn with_entries(count: usize) -> Self {
        const { assert!(size_of::<T>() > 0) };
        let start = NonNull::from(Box::leak(Box::<[T]>::new_uninit_slice(count))).cast::<T>();
        // SAFETY: that is the end of the box.
        let end = unsafe { start.add(count) };
        Self { head: start, tail: start, start, end }
    }

    fn entries(&self) -> usize {
        // SAFETY: they are the two ends of one box.
        unsafe { self.end.offset_from_unsigned(self.start) }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// The entry that follows `entry`. With no room, that is the same again.
    #[inline(always)]
    fn after(&self, entry: NonNull<T>) -> NonNull<T> {
        let next = entry.as_ptr().wrapping_add(1);
        // SAFETY: it lies above `entry`, within the box.
        if next < self.end.as_ptr() { unsafe { NonNull::new_unchecked(next) } } else { self.start }
    }

    /// Adds the item that `make` gives. That comes after any growing, so that no call has the item
    /// to keep or to drop.
    #[inline(always)]
    pub(super) fn push_with(&mut self, make: impl FnOnce() -> T) {
        let mut entry = self.tail;
        let mut next = self.after(entry);
        if next == self.head {
            self.grow();
            entry = self.tail;
            next = self.after(entry);
        }
        // SAFETY: it has room, so the entry lies in the box and holds no item.
        unsafe { entry.write(make()) };
        self.tail = next;
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let room = (2 * self.entries().saturating_sub(1)).max(1);
        let mut larger = Self::with_entries(room + 1);
        while let Some(item) = self.pop() {
            larger.push_with(|| item);
        }
        *self = larger;
    }

    #[inline(always)]
    pub(super) fn front(&self) -> Option<&T> {
        if self.is_empty() {
            return None;
        }
        // SAFETY: it holds an item, which is at `head`.
        Some(unsafe { self.head.as_ref() })
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<T> {
        self.pop_if(|_| true)
    }

    #[inline(always)]
    pub(super) fn pop_if(&mut self, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        // SAFETY: it has a front.
        wanted(self.front()?).then(|| unsafe { self.pop_unchecked() })
    }

    /// # Safety
    ///
    /// It is not empty.
    #[inline(always)]
    pub(super) unsafe fn pop_unchecked(&mut self) -> T {
        let entry = self.head;
        self.head = self.after(entry);
        // SAFETY: the entry is initialised, and `head` has passed it, so it is read only once.
        unsafe { entry.read() }
    }

    /// Shows each item, from the oldest.
    pub(super) fn for_each(&mut self, mut visit: impl FnMut(&mut T)) {
        let mut entry = self.head;
        while entry != self.tail {
            // SAFETY: it lies between `head` and `tail`.
            visit(unsafe { entry.as_mut() });
            entry = self.after(entry);
        }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        let entries = self.start.cast::<MaybeUninit<T>>();
        // SAFETY: it is the box that `with_entries` leaked.
        drop(unsafe {
            Box::from_raw(NonNull::slice_from_raw_parts(entries, self.entries()).as_ptr())
        });
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, rc::Rc};

    use super::*;

    #[test]
    fn it_keeps_order_as_it_wraps_and_grows() {
        let mut ring = Ring::default();
        let mut model = VecDeque::new();
        assert_eq!(ring.pop(), None);
        for item in 0..384 {
            ring.push_with(|| item);
            model.push_back(item);
            if item % 3 == 0 {
                assert_eq!(ring.pop(), model.pop_front());
            }
            assert_eq!(ring.pop_if(|_| false), None);
            let mut all = Vec::new();
            ring.for_each(|item| all.push(*item));
            assert_eq!(model, all);
        }
        assert_eq!((model.len(), ring.entries()), (256, 257));
    }

    #[test]
    fn dropping_it_leaks_its_items() {
        let item = Rc::new(());
        Ring::default().push_with(|| item.clone());
        assert_eq!(Rc::strong_count(&item), 2);
    }
}
