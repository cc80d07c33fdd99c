//! Giving idle memory back: for its age, under pressure, and when the pool is dropped.
//!
//! Memory is freed an arena at a time, and after a burst the buffers in use are scattered over all
//! of them. So each round of ageing keeps only as many slabs active as the last round needed, those
//! of the oldest arenas, and makes the rest spare. Spare buffers are taken last, so the load moves
//! back to the old arenas, and the new ones are empty by the time that they are due.
//!
//! It reads the clock and holds the pool's lock, but frees memory only after releasing that.

use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::atomic::Ordering::Relaxed,
    time::Instant,
};

use super::{Core, Inventory, SlabEntry, free_list::Tier, slab::Slab};
use crate::{Buffer, budget::IdleMemory};

const BOTH: &[Tier] = &[Tier::Active, Tier::Spare];

/// Slabs that have left the pool, with all of their buffers. Dropping it gives their room back to
/// the arenas and wakes waiters, so that is done with no lock held.
#[derive(Default)]
struct RemovedSlabs {
    buffers: Vec<Buffer>,
    slabs: Vec<SlabEntry>,
}

impl Drop for RemovedSlabs {
    fn drop(&mut self) {
        for buffer in self.buffers.drain(..) {
            buffer.destroy();
        }
    }
}

/// Idle buffers of one class, out of the free lists and in the order of their slabs' ranks.
struct Withdrawn {
    class: usize,
    buffers: Vec<Buffer>,
}

impl Withdrawn {
    /// The slabs that have no buffer in use.
    fn whole_slabs(&self) -> impl Iterator<Item = &Slab> {
        let by_slab = self.buffers.chunk_by(|a, b| std::ptr::eq(Slab::of(a), Slab::of(b)));
        by_slab
            .filter(|run| run.len() == Slab::of(&run[0]).shape.slots)
            .map(|run| Slab::of(&run[0]))
    }
}

impl Core {
    fn withdraw(&self, class: usize, tiers: &[Tier]) -> Withdrawn {
        let mut buffers = self.free_lists.withdraw(class, tiers);
        buffers.sort_by_cached_key(|buffer| (Slab::of(buffer).generation, buffer.as_ptr()));
        Withdrawn { class, buffers }
    }

    /// Moves the wholly idle slabs that are `unwanted` to `removed`, and puts the other buffers
    /// back.
    fn remove_idle_slabs(
        &self,
        inventory: &mut Inventory,
        idle: Withdrawn,
        removed: &mut RemovedSlabs,
        unwanted: impl Fn(&SlabEntry) -> bool,
    ) {
        if idle.buffers.is_empty() {
            return;
        }
        let class = &mut inventory.classes[idle.class];
        // The buffers and the class's slabs are both in order of rank, so this list and `gone` are
        // sorted.
        let whole: Vec<_> = idle.whole_slabs().map(Slab::rank).collect();
        let goes = |entry: &mut SlabEntry| {
            unwanted(entry) && whole.binary_search(&entry.slab.rank()).is_ok()
        };
        let mut gone = Vec::new();
        for entry in class.slabs.extract_if(.., goes) {
            class.slots -= entry.slab.shape.slots;
            gone.push(entry.slab.rank());
            removed.slabs.push(entry);
        }
        let is_gone = |buffer: &Buffer| gone.binary_search(&Slab::of(buffer).rank()).is_ok();
        let (freed, kept): (Vec<_>, Vec<_>) = idle.buffers.into_iter().partition(is_gone);
        removed.buffers.extend(freed);
        self.put_idle(idle.class, kept.into_iter());
    }

    fn dispose(&self, removed: RemovedSlabs) {
        if !removed.slabs.is_empty() {
            drop(removed);
            self.inventory().forget_full_arenas();
            self.source.owner.budget().wake();
        }
    }

    /// Frees the slabs of the newest wholly idle arenas that add up to `wanted` bytes, or if there
    /// are too few of those, every idle slab.
    pub(super) fn free_idle_slabs(&self, wanted: usize) {
        let mut removed = RemovedSlabs::default();
        let mut inventory = self.inventory();
        // A full cache comes here on every miss, and has nothing idle.
        let used = inventory.classes.iter().enumerate().filter(|(_, class)| class.slots > 0);
        let idle: Vec<_> = used.map(|(class, _)| self.withdraw(class, BOTH)).collect();
        if idle.iter().all(|idle| idle.buffers.is_empty()) {
            return;
        }
        let mut idle_bytes = HashMap::<u64, usize>::new();
        for slab in idle.iter().flat_map(Withdrawn::whole_slabs) {
            *idle_bytes.entry(slab.generation).or_default() += slab.shape.len;
        }
        let mut chosen = HashSet::new();
        let mut found = 0;
        for (generation, arena) in inventory.arenas.iter().rev() {
            if found < wanted && arena.handed_out() == *idle_bytes.get(generation).unwrap_or(&0) {
                chosen.insert(*generation);
                found += arena.mapped();
            }
        }
        for idle in idle {
            let unwanted =
                |entry: &SlabEntry| found < wanted || chosen.contains(&entry.slab.generation);
            self.remove_idle_slabs(&mut inventory, idle, &mut removed, unwanted);
        }
        drop(inventory);
        self.dispose(removed);
    }

    fn free_empty_arenas(&self) {
        let mut inventory = self.inventory();
        let empty: Vec<_> = inventory.arenas.extract_if(.., |(_, a)| a.handed_out() == 0).collect();
        if !empty.is_empty() {
            inventory.forget_full_arenas();
        }
        // The lock goes before `empty`: freeing an arena refunds its charge, which wakes waiters.
        drop(inventory);
    }

    /// One round of ageing for a class. Demand is dated from the round before, `since`.
    fn age(
        &self,
        inventory: &mut Inventory,
        class: usize,
        since: Instant,
        removed: &mut RemovedSlabs,
    ) {
        let now = inventory.last_round;
        let is_due = |entry: &SlabEntry| now.duration_since(entry.needed) >= self.ageing;
        let is_active = |entry: &&SlabEntry| entry.slab.tier() == Tier::Active;
        let slabs = &mut inventory.classes[class].slabs;
        let Some(each) = slabs.first().map(|entry| entry.slab.shape.slots) else { return };
        let active = slabs.iter().filter(is_active).count();
        // A take makes a spare slab active again, but leaves its other buffers among the spare
        // ones.
        let left_behind =
            self.free_lists.spare(class).saturating_sub((slabs.len() - active) * each);
        let unused = self.free_lists.untouched(class) + left_behind;
        let needed = (active * each).saturating_sub(unused).div_ceil(each);
        let (kept, rest) = slabs.split_at_mut(needed);
        for entry in kept.iter_mut() {
            entry.needed = since;
        }
        // Sorting the active buffers sends takers the slow way, so small changes of load are left
        // be.
        let regroup = active > 2 * needed || rest.iter().filter(is_active).any(is_due);
        if regroup {
            for entry in kept.iter() {
                entry.slab.set_tier(Tier::Active);
            }
            for entry in rest.iter() {
                entry.slab.set_tier(Tier::Spare);
            }
        }
        let tiers = if regroup || kept.iter().any(is_due) {
            BOTH
        } else if rest.iter().any(is_due) {
            &[Tier::Spare]
        } else {
            return;
        };
        self.remove_idle_slabs(inventory, self.withdraw(class, tiers), removed, is_due);
        if tiers == BOTH {
            // Resets the low-water mark. The withdrawal would otherwise count as demand in the next
            // round.
            self.free_lists.untouched(class);
        }
    }

    /// Frees what is idle. From now on, a buffer that comes back is destroyed.
    pub(super) fn close(&self) {
        let mut removed = RemovedSlabs::default();
        let mut inventory = self.inventory();
        self.closed.store(true, Relaxed);
        for (index, class) in inventory.classes.iter_mut().enumerate() {
            let idle = self.free_lists.withdraw(index, BOTH);
            let out = (mem::take(&mut class.slots) - idle.len()) * self.classes.sizes()[index];
            self.out_after_closing.fetch_add(out, Relaxed);
            removed.buffers.extend(idle);
            removed.slabs.append(&mut class.slabs);
        }
        // The arenas and slabs are freed on return, after the lock.
        let _arenas = mem::take(&mut inventory.arenas);
        drop(inventory);
    }
}

impl Inventory {
    /// Asks for buffers to be moved out of spare slabs, and out of arenas that are mostly empty if
    /// an older one has room.
    fn mark_for_relocation(&self) {
        // The generations of the sparse arenas, and for each the most room in any older arena.
        let mut sparse = Vec::new();
        let mut room = Vec::new();
        let mut most_room = 0;
        for (generation, arena) in &self.arenas {
            let free = arena.capacity() - arena.handed_out();
            if free > arena.capacity() / 2 {
                sparse.push(*generation);
                room.push(most_room);
            }
            most_room = most_room.max(free);
        }
        for SlabEntry { slab, .. } in self.classes.iter().flat_map(|class| &class.slabs) {
            let fits_older =
                sparse.binary_search(&slab.generation).is_ok_and(|at| room[at] >= slab.shape.len);
            slab.leaving.store(slab.is_spare() || fits_older, Relaxed);
        }
    }

    fn forget_full_arenas(&mut self) {
        for class in &mut self.classes {
            class.full_arenas = 0;
        }
    }
}

impl IdleMemory for Core {
    fn release(&self, wanted: usize) {
        if !self.is_fixed {
            self.free_idle_slabs(wanted);
            self.free_empty_arenas();
        }
    }

    fn maintain(&self) {
        if self.is_fixed {
            return;
        }
        let mut removed = RemovedSlabs::default();
        let mut inventory = self.inventory();
        let since = mem::replace(&mut inventory.last_round, Instant::now());
        for class in 0..inventory.classes.len() {
            self.age(&mut inventory, class, since, &mut removed);
        }
        drop(inventory);
        self.dispose(removed);
        self.free_empty_arenas();
        self.inventory().mark_for_relocation();
    }

    fn in_use(&self) -> usize {
        let inventory = self.inventory();
        self.stats(&inventory).bytes_in_use() + self.out_after_closing.load(Relaxed)
    }
}
