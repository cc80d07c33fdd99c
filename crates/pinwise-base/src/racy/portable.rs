//! The routines as atomics in Rust, for processors that have no assembly here. They catch no fault.

use std::sync::atomic::{
    AtomicU8, AtomicU32, AtomicU64,
    Ordering::{Relaxed, SeqCst},
};

use crate::Result;

pub(super) fn catch_bus_errors() -> Result<()> {
    Ok(())
}

pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> bool {
    let mut done = 0;
    while done < len {
        let from = from.wrapping_add(done).cast_mut();
        let to = to.wrapping_add(done);
        let fits = |size| len - done >= size && (from.addr() | to.addr()).is_multiple_of(size);
        // SAFETY: the caller vouches for both ranges, and `fits` checks length and alignment. A
        // relaxed load works on read-only memory too.
        done += unsafe {
            if fits(8) {
                let word = AtomicU64::from_ptr(from.cast()).load(Relaxed);
                AtomicU64::from_ptr(to.cast()).store(word, Relaxed);
                8
            } else if fits(4) {
                let word = AtomicU32::from_ptr(from.cast()).load(Relaxed);
                AtomicU32::from_ptr(to.cast()).store(word, Relaxed);
                4
            } else {
                AtomicU8::from_ptr(to).store(AtomicU8::from_ptr(from).load(Relaxed), Relaxed);
                1
            }
        };
    }
    true
}

pub(super) unsafe fn copy_word(to: *mut u8, from: *const u8) {
    // SAFETY: the caller vouches for both words.
    unsafe { copy(to, from, 8) };
}

pub(super) unsafe fn copy_byte(to: *mut u8, from: *const u8) {
    // SAFETY: the caller vouches for both bytes.
    unsafe { copy(to, from, 1) };
}

pub(super) unsafe fn compare_swap(word: *mut u64, held: &mut u64, new: u64) -> bool {
    // SAFETY: the caller vouches for the word.
    let word = unsafe { AtomicU64::from_ptr(word) };
    let (Ok(former) | Err(former)) = word.compare_exchange(*held, new, SeqCst, SeqCst);
    *held = former;
    true
}
