//! The processor's access to registered memory, which others may change or take away meanwhile.
//!
//! A plain copy will not do, for two reasons. It is a data race if another thread uses the same
//! bytes, as the owner of exposed memory may. And if the memory is a mapped file that someone has
//! truncated, it ends the process with `SIGBUS`.
//!
//! So these routines are written in assembly. To the compiler they are relaxed atomic accesses.
//! They lie in one range of code and use no stack, so the handler of `SIGBUS` can tell a fault of
//! theirs from any other, and make the routine return an error. On processors other than x86-64 and
//! AArch64 they are atomics in Rust, and no fault is caught.

#[cfg_attr(
    any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))),
    path = "portable.rs"
)]
mod native;

use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, ErrorKind, Result};

static FILES_ARE_MAPPED: AtomicBool = AtomicBool::new(false);

/// A page has no memory behind it: its file was truncated, or cannot be read or given space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BusError;

impl From<BusError> for Error {
    #[cold]
    fn from(BusError: BusError) -> Self {
        let message = "cannot reach registered memory: its mapped file was truncated, or its disk \
                       is full or failing";
        Self::new(ErrorKind::System, message)
    }
}

/// Turns a `SIGBUS` in this module's routines into a [`BusError`], from now on. Call it before
/// mapping a file. Any other `SIGBUS` goes to the handler that the process had before.
pub fn catch_bus_errors() -> Result<()> {
    FILES_ARE_MAPPED.store(true, Ordering::Relaxed);
    native::catch_bus_errors()
}

/// Whether any registered memory may be a file's. If so, a system call that moves fewer bytes than
/// it was asked to may have met a lost page, which only the next call reports.
#[inline]
pub fn may_fault() -> bool {
    FILES_ARE_MAPPED.load(Ordering::Relaxed)
}

/// Copies `len` bytes, in any order. An aligned 1, 4 or 8 bytes are read once and written once,
/// each in one access. After an error, any of the bytes may have been copied.
///
/// # Safety
///
/// `from` is mapped for reading and `to` for writing, the two do not overlap, and no Rust reference
/// to `to`, or mutable one to `from`, is in use.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) -> Result<(), BusError> {
    // The rate of the smallest messages depends on sparing them a call.
    if len == 8 && !may_fault() {
        // SAFETY: the caller's promise.
        unsafe { native::copy_word(to, from) };
        return Ok(());
    }
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    if len > 1024 {
        // SAFETY: the caller's promise.
        return if unsafe { native::copy_long(to, from, len) } { Ok(()) } else { Err(BusError) };
    }
    // SAFETY: the caller's promise.
    if unsafe { native::copy(to, from, len) } { Ok(()) } else { Err(BusError) }
}

/// As [`copy`], for bytes that nobody will read soon. On x86-64 their whole lines go straight to memory.
///
/// # Safety
///
/// As for `copy`.
pub unsafe fn copy_past_cache(from: *const u8, to: *mut u8, len: usize) -> Result<(), BusError> {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    if let head = to.addr().wrapping_neg() % 64
        && let lines @ 1.. = len.saturating_sub(head) / 64
    {
        let end = head + 64 * lines;
        // SAFETY: the three parts are the caller's range, and the second is whole lines of `to`.
        return unsafe {
            copy(from, to, head)?;
            if !native::stream_lines(to.add(head), from.add(head), lines) {
                return Err(BusError);
            }
            copy(from.add(end), to.add(end), len - end)
        };
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len) }
}

/// Asks for the cache line at any address, which is to be written soon. It never faults.
#[inline(always)]
pub fn prefetch_for_write(at: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
    }
    let _ = at;
}

/// As [`copy`], for one `T`. A byte, such as a flag that a loop watches, takes no call.
///
/// # Safety
///
/// As for `copy`.
#[inline(always)]
pub unsafe fn copy_one<T>(from: *const T, to: *mut T) -> Result<(), BusError> {
    if size_of::<T>() == 1 && !may_fault() {
        // SAFETY: the caller's promise.
        unsafe { native::copy_byte(to.cast(), from.cast()) };
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from.cast(), to.cast(), size_of::<T>()) }
}

/// Stores `new` if the word holds `expected`, as one sequentially consistent step. Returns what the
/// word held.
///
/// # Safety
///
/// `word` is aligned and mapped for writing, and no Rust reference to it is in use.
#[inline]
pub unsafe fn compare_swap(word: *mut u64, expected: u64, new: u64) -> Result<u64, BusError> {
    let mut held = expected;
    // SAFETY: the caller's promise.
    if unsafe { native::compare_swap(word, &mut held, new) } { Ok(held) } else { Err(BusError) }
}

#[cfg(test)]
mod tests {
    use std::{os::unix::process::ExitStatusExt, process::Command, ptr};

    use rustix::{
        fs::{MemfdFlags, ftruncate, memfd_create},
        mm::{MapFlags, ProtFlags, mmap},
        param::page_size,
        process::{DumpableBehavior, set_dumpable_behavior},
    };

    use super::*;

    type Copy = unsafe fn(*const u8, *mut u8, usize) -> Result<(), BusError>;

    /// Maps two pages of a file, cuts the second off, and returns where that starts.
    fn truncated_page() -> *mut u8 {
        catch_bus_errors().unwrap();
        let file = memfd_create("truncated", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, 2 * page_size() as u64).unwrap();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let start =
            unsafe { mmap(ptr::null_mut(), 2 * page_size(), rights, MapFlags::SHARED, &file, 0) };
        ftruncate(&file, page_size() as u64).unwrap();
        start.unwrap().cast::<u8>().wrapping_add(page_size())
    }

    #[test]
    fn every_length_and_alignment_is_copied_exactly() {
        let source: Vec<u8> = (0..5000).map(|i| (i % 251 + 1) as u8).collect();
        for len in (0..400).chain(1020..1030).chain(4090..4100) {
            for (at, copy) in (0..66).flat_map(|at| [(at, copy as Copy), (at, copy_past_cache)]) {
                let bytes = &source[at * 7 % 16..][..len];
                let mut target = vec![0; len + 80];
                // SAFETY: both ranges lie within their vectors.
                unsafe { copy(bytes.as_ptr(), target.as_mut_ptr().add(at), len) }.unwrap();
                assert_eq!(target, [&vec![0; at][..], bytes, &vec![0; 80 - at]].concat());
            }
        }
    }

    #[test]
    fn a_word_is_swapped_only_if_it_is_as_expected() {
        let mut word = 5;
        // SAFETY: the word is ours.
        unsafe {
            assert_eq!(compare_swap(&raw mut word, 4, 9), Ok(5));
            assert_eq!(compare_swap(&raw mut word, 5, 7), Ok(5));
        }
        assert_eq!(word, 7);
    }

    #[test]
    fn a_truncated_page_is_an_error() {
        let gone = truncated_page();
        let mut own = [0; 1100];
        // SAFETY: every range is within the mapping or the array.
        unsafe {
            for len in 1..own.len() {
                assert_eq!(copy(gone.sub(len), own.as_mut_ptr(), len), Ok(()));
                assert_eq!(copy(gone.sub(len - 1), own.as_mut_ptr(), len), Err(BusError));
                assert_eq!(copy(own.as_ptr(), gone.sub(len - 1), len), Err(BusError));
                assert_eq!(copy_past_cache(own.as_ptr(), gone, len), Err(BusError));
            }
            assert_eq!(copy_one(gone, own.as_mut_ptr()), Err(BusError));
            assert_eq!(compare_swap(gone.cast(), 0, 1), Err(BusError));
        }
    }

    #[test]
    fn a_fault_in_other_code_still_ends_the_process() {
        const CHILD: &str = "PINWISE_TEST_FAULT";
        if std::env::var_os(CHILD).is_some() {
            set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
            // SAFETY: the page is mapped, and the fault is what is tested.
            unsafe { truncated_page().read_volatile() };
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg("a_fault_in_other_code").env(CHILD, "1").output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGBUS));
    }
}
