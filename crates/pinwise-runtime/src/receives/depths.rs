//! How deep each SRQ of a pool is, and how many connections it takes.
//!
//! An SRQ and its CQ take their whole depth in memory from the start, and cannot grow. So a pool with
//! credits starts with a small one, and opens one of twice the depth whenever its SRQs have their
//! connections. The first takes 127 connections with 2 guaranteed credits, the next 255, and so on.

/// One less than a power of two, as devices add an entry and round up.
const FIRST: u32 = 1023;

#[derive(Clone, Copy, Debug)]
pub(super) struct Depths {
    first: u32,
    pub(super) most: u32,
    /// The entries that one connection counts for.
    each: u32,
}

impl Depths {
    /// Every queue is this deep, and takes any number of connections.
    pub(super) fn fixed(depth: u32) -> Self {
        Self { first: depth, most: depth, each: 1 }
    }

    /// For connections with `guaranteed` credits. The first SRQ has room for four `shares`.
    pub(super) fn growing(most: u32, guaranteed: u32, share: u32) -> Self {
        let each = guaranteed.saturating_mul(4);
        Self { first: FIRST.max(share.saturating_mul(4)).max(each).min(most), most, each }
    }

    /// The depth of a new queue, beside the `deepest` that there is.
    pub(super) fn after(self, deepest: Option<u32>) -> u32 {
        deepest.map_or(self.first, |depth| (2 * depth + 1).min(self.most))
    }

    /// The connections that a queue of this depth takes.
    pub(super) fn seats(self, depth: u32) -> u32 {
        if depth == self.most { u32::MAX } else { depth / self.each }
    }

    /// The depths of the queues that this many connections come to have, together.
    pub(super) fn total(self, connections: usize) -> u32 {
        let mut depth = self.first;
        let mut total = depth;
        let mut seats = self.seats(depth) as usize;
        while seats < connections && depth < self.most {
            depth = self.after(Some(depth));
            total += depth;
            seats = seats.saturating_add(self.seats(depth) as usize);
        }
        total
    }
}
