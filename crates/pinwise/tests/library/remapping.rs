//! Memory that is unmapped, and mapped again at the same address. A cache of registrations that goes by
//! address would still send the old pages.

use std::{ptr, slice};

use pinwise::{Access, Budget, Buffer, Pool, RegionCache, RegionOptions, Request};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::pair::{Pair, contents, pattern};

const LEN: usize = 512 << 10;

/// Fresh pages at one address, lent to the library.
struct Pages(*mut u8);

// SAFETY: the pages belong to the process, and this is the only way to them.
unsafe impl Send for Pages {}

impl Pages {
    /// Unmaps what is at `address` and maps new pages there in one step, so that no other test's
    /// mapping can land in between.
    ///
    /// # Safety
    ///
    /// `address` is null, or that of earlier `Pages` that are gone.
    unsafe fn replace(address: *mut u8) -> Self {
        let fixed = if address.is_null() { MapFlags::empty() } else { MapFlags::FIXED };
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | fixed;
        // SAFETY: the caller's promise.
        Self(unsafe { mmap_anonymous(address.cast(), LEN, protection, flags) }.unwrap().cast())
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: they stay mapped while this lives.
        unsafe { slice::from_raw_parts_mut(self.0, LEN) }
    }
}

/// Writes new bytes from `buffer` to the peer, and reads others back into it.
fn exchange(pair: &mut Pair, mut buffer: Buffer, seed: usize) {
    let ours = pattern(2 * seed, LEN);
    let theirs = pattern(2 * seed + 1, LEN);
    let far = pair.exposed(&theirs, Access::READ | Access::WRITE);
    buffer.copy_from(&ours).unwrap();
    pair.post(Request::write(buffer, far.remote()));
    let buffer = pair.done_at_a().into_buffer().unwrap();
    pair.fence();
    assert!(contents(&far) == ours, "old bytes were sent");
    far.write_at(0, &theirs).unwrap();
    pair.post(Request::read(buffer, far.remote()));
    assert!(pair.done_at_a().into_buffer().unwrap()[..] == theirs, "old pages were written");
}

#[test]
fn handed_over_memory_transfers_its_new_bytes() {
    let mut pair = Pair::new();
    let mut address = ptr::null_mut();
    for seed in 0..3 {
        // SAFETY: the last round's buffer is dropped.
        let pages = unsafe { Pages::replace(address) };
        assert!(address.is_null() || address == pages.0);
        address = pages.0;
        let mut buffer = Buffer::from_owner(pages);
        buffer.register(pair.device.domain()).unwrap();
        exchange(&mut pair, buffer, seed);
    }
    // SAFETY: nothing refers to the pages.
    unsafe { munmap(address.cast(), LEN) }.unwrap();
}

#[test]
fn pools_and_caches_transfer_their_new_bytes() {
    let mut pair = Pair::new();
    let budget = Budget::new(64 << 20);
    let domain = pair.device.domain().charged_to(&budget.owner("remapped"));
    let pool = Pool::new(&domain).unwrap();
    let cache = RegionCache::builder(domain.owner()).build();
    let sources: [&dyn Fn() -> Buffer; 2] =
        [&|| pool.take(LEN).unwrap(), &|| cache.take(&domain, LEN, RegionOptions::new()).unwrap()];
    for take in sources {
        // The kernel chooses the address, and nearly always the one that has just come free.
        let mut seen = Vec::new();
        let came_again = (0..100).any(|seed| {
            let buffer = take();
            let address = buffer.as_ptr();
            exchange(&mut pair, buffer, seed);
            budget.release_idle();
            assert_eq!(budget.ledger().total.mapped, 0);
            seen.push(address);
            seen[..seed].contains(&address)
        });
        assert!(came_again);
    }
}
