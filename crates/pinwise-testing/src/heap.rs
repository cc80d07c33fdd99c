//! Measures memory without asking the budget's ledger, so that tests can check the ledger. It
//! counts a thread's allocations, and reads a process's resident size from `/proc`.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs,
};

thread_local!(static BYTES: Cell<isize> = const { Cell::new(0) });

/// A global allocator that counts for [`thread_bytes`].
#[derive(Debug)]
pub struct Counting;

// SAFETY: every call goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.set(BYTES.get() + layout.size().cast_signed());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, at: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size().cast_signed());
        // SAFETY: the caller's contract is the same, and `at` came from `System`.
        unsafe { System.dealloc(at, layout) }
    }
}

/// What this thread has allocated, less what it has freed. Tests on other threads do not disturb
/// it.
pub fn thread_bytes() -> isize {
    BYTES.get()
}

/// A process's anonymous resident memory.
pub fn resident_bytes(pid: u32) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.split_once("RssAnon:").expect("the process has ended").1;
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}
