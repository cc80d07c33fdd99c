//! What a pool holds, as a report.
//!
//! It is drawn up under the pool's lock, from the free lists' relaxed counts.

use std::sync::atomic::Ordering::Relaxed;

use super::{Core, Inventory};

/// What a [`Pool`](crate::Pool) holds. It is exact while no other thread takes or returns a buffer.
///
/// How often it mapped, registered or made an oversize buffer is in its owner's
/// [`Counters`](crate::Counters).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The classes that have any slots, by rising size.
    pub classes: Vec<ClassStats>,
    /// The bytes that it has mapped for its classes.
    pub mapped: usize,
    pub(super) oversize_buffers: usize,
    /// The capacity of the oversize buffers in use: those above every class, each with an MR of its
    /// own.
    #[doc(alias = "oversize")]
    pub hard_way_bytes: usize,
}

/// One size class in [`PoolStats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClassStats {
    /// The capacity of its buffers.
    pub size: usize,
    /// How many are taken.
    pub in_use: usize,
    /// How many are ready to be taken.
    pub idle: usize,
}

impl PoolStats {
    /// The capacity of all buffers that are taken.
    pub fn bytes_in_use(&self) -> usize {
        self.classes.iter().map(|class| class.size * class.in_use).sum::<usize>()
            + self.hard_way_bytes
    }
}

impl Core {
    pub(super) fn stats(&self, inventory: &Inventory) -> PoolStats {
        let filled = inventory.classes.iter().enumerate().filter(|(_, class)| class.slots > 0);
        let classes = filled.map(|(index, class)| {
            let idle = self.free_lists.idle(index).min(class.slots);
            ClassStats { size: self.classes.sizes()[index], in_use: class.slots - idle, idle }
        });
        PoolStats {
            classes: classes.collect(),
            mapped: inventory.mapped(),
            oversize_buffers: self.oversize_buffers.load(Relaxed),
            hard_way_bytes: self.oversize_bytes.load(Relaxed),
        }
    }
}
