//! Telling when a peer's Writes and Read responses sweep through more memory than a cache holds.
//!
//! Such bytes are evicted before anyone reads them, and on their way they evict the writer's source from
//! the cache that the cores share. So they are better stored past the cache. But that is a third slower for a
//! target that is used again soon, and a message's reader would have to fetch it from memory.

/// A shorter payload is not counted, and always cached. Each store past the cache ends in a fence.
pub(crate) const LEAST_PAYLOAD: u32 = 16 << 10;
/// A sweep is this many bytes with no Send between them, and no return to where they began.
const SWEEP_BYTES: u32 = 8 << 20;

#[derive(Debug, Default)]
pub(crate) struct Sweep {
    /// The low bits of the address at which the present run began.
    start: u32,
    /// The Sends that had arrived by then.
    sends: u32,
    bytes: u32,
    is_on: bool,
}

impl Sweep {
    /// Notes `len` bytes that go to `address` after so many `sends`, and says whether they are part of a sweep.
    pub(crate) fn note(&mut self, address: usize, len: u32, sends: u32) -> bool {
        let start = address as u32;
        let is_broken = self.bytes == 0 || start == self.start || sends != self.sends;
        if is_broken || self.bytes >= SWEEP_BYTES {
            *self = Self { start, sends, bytes: 0, is_on: !is_broken };
        }
        self.bytes += len;
        self.is_on
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: u32 = 32 << 10;

    /// How many of 1,024 pages pass the cache, if they cycle through `places` and every `period`th has a Send.
    fn uncached(sweep: &mut Sweep, places: u32, period: u32) -> usize {
        let address = |page: u32| (1 << 40) + ((1 + page % places) * PAGE) as usize;
        (0..1024).filter(|&page| sweep.note(address(page), PAGE, page / period)).count()
    }

    #[test]
    fn only_a_long_run_over_new_memory_passes_the_cache() {
        assert_eq!(uncached(&mut Sweep::default(), 1024, u32::MAX), 768);
        assert_eq!(uncached(&mut Sweep::default(), 1024, 32), 0);
    }

    #[test]
    fn a_sweep_ends_when_the_target_is_used_again() {
        let mut sweep = Sweep::default();
        uncached(&mut sweep, 1024, u32::MAX);
        assert_eq!(uncached(&mut sweep, 32, u32::MAX), 32);
    }
}
