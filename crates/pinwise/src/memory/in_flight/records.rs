//! The records of a queue's requests, in the order of posting.
//!
//! They lie in a ring whose entries say themselves whether they are vacant and where the next one
//! is. So a step computes no index and compares no ends. Dropping the ring leaks the records, whose
//! buffers a device may still be using.

use std::{mem::MaybeUninit, ptr::NonNull};

use super::BufferChain;

/// In place of a `wr_id`, for an entry that holds no record.
const VACANT: u64 = u64::MAX;
/// The same, for a ring with no entries. No request's id is this high.
const NO_ROOM: u64 = VACANT - 1;

/// A request that is to be reported, or that has buffers to give back. Others need no record.
pub(super) struct Record<T> {
    /// Its `wr_id`, whose low half is its number.
    pub(super) id: u64,
    pub(super) note: T,
    pub(super) chain: BufferChain,
}

// The id is first, so that `NO_ROOM` alone can stand for an entry.
#[repr(C)]
struct Entry<T> {
    id: u64,
    chain: MaybeUninit<BufferChain>,
    note: MaybeUninit<T>,
    /// The bytes from it to the next entry.
    step: i32,
}

/// A queue whose room doubles when it is full.
// Invariant: `entries` is a leaked box, whose steps form a circle. Those from `head` up to `tail`
// hold records, or all do, and the rest are `VACANT`. If the box is empty, both ends point to
// `NO_ROOM`, and nothing but an id is read there.
pub(super) struct Records<T> {
    head: NonNull<Entry<T>>,
    tail: NonNull<Entry<T>>,
    entries: NonNull<[Entry<T>]>,
}

// SAFETY: it owns its records, as a `Vec` would.
unsafe impl<T: Send> Send for Records<T> {}

impl<T> Default for Records<T> {
    fn default() -> Self {
        Self::with_room(0)
    }
}

impl<T> Records<T> {
    /// What it has grown to once it has held this many records.
    pub(super) fn bytes(records: usize) -> usize {
        if records == 0 { 0 } else { records.next_power_of_two() * size_of::<Entry<T>>() }
    }

    fn with_room(room: usize) -> Self {
        let size = size_of::<Entry<T>>() as i32;
        let whole = i32::try_from(room * size_of::<Entry<T>>()).expect("no queue is that deep");
        let entries = (1..=room).map(|place| Entry {
            id: VACANT,
            chain: MaybeUninit::uninit(),
            note: MaybeUninit::uninit(),
            step: if place == room { size - whole } else { size },
        });
        let entries = NonNull::from(Box::leak(entries.collect::<Box<[_]>>()));
        let first = if room == 0 { NonNull::from(&NO_ROOM).cast() } else { entries.cast() };
        Self { head: first, tail: first, entries }
    }

    /// Whether the oldest record is that of the request with this `wr_id`.
    #[inline(always)]
    pub(super) fn begins_with(&self, id: u64) -> bool {
        debug_assert!(id < NO_ROOM);
        // SAFETY: the invariant.
        unsafe { self.head.cast::<u64>().read() == id }
    }

    /// The `wr_id` of the oldest record.
    #[inline(always)]
    pub(super) fn oldest_id(&self) -> Option<u64> {
        // SAFETY: the invariant.
        Some(unsafe { self.head.cast::<u64>().read() }).filter(|&id| id < NO_ROOM)
    }

    #[inline(always)]
    pub(super) fn push(&mut self, Record { id, note, chain }: Record<T>) {
        debug_assert!(id < NO_ROOM);
        // If the ring cannot grow, the buffers leak. So they need no place on the stack.
        let chain = MaybeUninit::new(chain);
        let note = MaybeUninit::new(note);
        let mut entry = self.tail;
        // SAFETY: the invariant.
        if unsafe { entry.cast::<u64>().read() } != VACANT {
            entry = self.grow();
        }
        // SAFETY: a vacant entry lies in the box, and so does the one that its step leads to.
        unsafe {
            self.tail = entry.byte_offset(entry.as_ref().step as isize);
            let entry = entry.as_mut();
            entry.id = id;
            entry.chain = chain;
            entry.note = note;
        }
    }

    /// Returns the new `tail`.
    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> NonNull<Entry<T>> {
        let mut larger = Self::with_room((2 * self.entries.len()).max(1));
        while let Some(record) = self.pop_if(|_| true) {
            larger.push(record);
        }
        *self = larger;
        self.tail
    }

    /// Takes the oldest record, if its `wr_id` is wanted.
    #[inline(always)]
    pub(super) fn pop_if(&mut self, wanted: impl FnOnce(u64) -> bool) -> Option<Record<T>> {
        // SAFETY: there is a record.
        wanted(self.oldest_id()?).then(|| unsafe { self.pop_unchecked() })
    }

    /// # Safety
    ///
    /// It is not empty.
    #[inline(always)]
    pub(super) unsafe fn pop_unchecked(&mut self) -> Record<T> {
        let mut entry = self.head;
        // SAFETY: the entry holds a record. It is left vacant, so that is read only once.
        unsafe {
            self.head = entry.byte_offset(entry.as_ref().step as isize);
            let entry = entry.as_mut();
            Record {
                id: std::mem::replace(&mut entry.id, VACANT),
                note: entry.note.assume_init_read(),
                chain: entry.chain.assume_init_read(),
            }
        }
    }

    /// The buffers of request `number`, if it has a record.
    pub(super) fn buffers_of(&mut self, number: u32) -> Option<&mut BufferChain> {
        // SAFETY: the box is ours, and is borrowed with `self`.
        let mut entries = unsafe { self.entries.as_mut() }.iter_mut();
        let entry = entries.find(|entry| entry.id != VACANT && entry.id as u32 == number)?;
        // SAFETY: it is not vacant.
        Some(unsafe { entry.chain.assume_init_mut() })
    }
}

impl<T> Drop for Records<T> {
    fn drop(&mut self) {
        // SAFETY: it is the box that `with_room` leaked.
        drop(unsafe { Box::from_raw(self.entries.as_ptr()) });
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, rc::Rc};

    use super::*;

    fn record<T>(id: u64, note: T) -> Record<T> {
        Record { id, note, chain: BufferChain::default() }
    }

    #[test]
    fn it_keeps_order_as_it_wraps_and_grows() {
        let mut records = Records::default();
        let mut model = VecDeque::new();
        assert!(records.pop_if(|_| true).is_none() && !records.begins_with(0));
        for id in 0..384 {
            records.push(record(id, !id));
            model.push_back(id);
            if id % 3 == 0 {
                let oldest = records.pop_if(|_| true).unwrap();
                assert_eq!((Some(oldest.id), oldest.note), (model.pop_front(), !oldest.id));
                assert!(!records.begins_with(oldest.id));
                assert!(records.buffers_of(oldest.id as u32).is_none());
            }
            assert!(records.pop_if(|_| false).is_none());
            assert_eq!(records.oldest_id(), model.front().copied());
        }
        assert_eq!((model.len(), records.entries.len()), (256, 256));
        for id in model {
            assert!(records.buffers_of(id as u32).is_some() && records.begins_with(id));
            records.pop_if(|_| true).unwrap();
        }
        assert_eq!(records.oldest_id(), None);
    }

    #[test]
    fn dropping_it_leaks_its_records() {
        let note = Rc::new(());
        Records::default().push(record(1, note.clone()));
        assert_eq!(Rc::strong_count(&note), 2);
    }
}
