//! Giving idle memory back: for its age, under pressure, and when the pool is dropped.
//!
//! Memory is freed an arena at a time, and after a burst the buffers in use are scattered over all
//! of them. So each round of ageing keeps only as many slabs active as the last round needed, those
//! of the oldest arenas, and makes the rest spare. Spare buffers are taken last, so the load moves
//! back to the old arenas, and the new ones are empty by the time that they are due.

use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::atomic::Ordering::Relaxed,
    time::Instant,
};

use super::{Core, Held, Holdings, slab::Slab, stock::Tier};
use crate::{Buffer, budget::Idle};

const BOTH: &[Tier] = &[Tier::Active, Tier::Spare];

/// Slabs that have left the pool, with all of their buffers. Dropping it gives their room back to
/// the arenas and wakes waiters, so that is done with no lock held.
#[derive(Default)]
struct Scrap {
    buffers: Vec<Buffer>,
    slabs: Vec<Held>,
}

impl Drop for Scrap {
    fn drop(&mut self) {
        self.buffers.drain(..).for_each(Buffer::destroy);
    }
}

/// Idle buffers of one class, off the shelves and in the order of their slabs' ranks.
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
        let mut buffers = self.stock.withdraw(class, tiers);
        buffers.sort_by_cached_key(|buffer| (Slab::of(buffer).generation, buffer.as_ptr()));
        Withdrawn { class, buffers }
    }

    /// Scraps the wholly idle slabs that are `unwanted`, and shelves the other buffers again.
    fn sift(
        &self,
        holdings: &mut Holdings,
        idle: Withdrawn,
        scrap: &mut Scrap,
        unwanted: impl Fn(&Held) -> bool,
    ) {
        if idle.buffers.is_empty() {
            return;
        }
        let class = &mut holdings.classes[idle.class];
        let whole: Vec<_> = idle.whole_slabs().map(Slab::rank).collect();
        let goes =
            |held: &mut Held| unwanted(held) && whole.binary_search(&held.slab.rank()).is_ok();
        let mut gone = Vec::new();
        for held in class.slabs.extract_if(.., goes) {
            class.slots -= held.slab.shape.slots;
            gone.push(held.slab.rank());
            scrap.slabs.push(held);
        }
        let is_gone = |buffer: &Buffer| gone.binary_search(&Slab::of(buffer).rank()).is_ok();
        let (scrapped, kept): (Vec<_>, Vec<_>) = idle.buffers.into_iter().partition(is_gone);
        scrap.buffers.extend(scrapped);
        self.restock(idle.class, kept.into_iter());
    }

    fn dispose(&self, scrap: Scrap) {
        if !scrap.slabs.is_empty() {
            drop(scrap);
            self.holdings().forget_full_arenas();
            self.supply.owner.budget().wake();
        }
    }

    /// Frees the slabs of the newest wholly idle arenas that add up to `wanted` bytes, or if there
    /// are too few of those, every idle slab.
    pub(super) fn free_idle_slabs(&self, wanted: usize) {
        let mut scrap = Scrap::default();
        let mut holdings = self.holdings();
        // A full cache comes here on every miss, and has nothing idle.
        let used = holdings.classes.iter().enumerate().filter(|(_, class)| class.slots > 0);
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
        for (generation, arena) in holdings.arenas.iter().rev() {
            if found < wanted && arena.handed_out() == *idle_bytes.get(generation).unwrap_or(&0) {
                chosen.insert(*generation);
                found += arena.mapped();
            }
        }
        for idle in idle {
            let unwanted = |held: &Held| found < wanted || chosen.contains(&held.slab.generation);
            self.sift(&mut holdings, idle, &mut scrap, unwanted);
        }
        drop(holdings);
        self.dispose(scrap);
    }

    fn free_empty_arenas(&self) {
        let mut holdings = self.holdings();
        let empty: Vec<_> = holdings.arenas.extract_if(.., |(_, a)| a.handed_out() == 0).collect();
        if !empty.is_empty() {
            holdings.forget_full_arenas();
        }
        drop(holdings);
    }

    /// One round of ageing for a class. Demand is dated from the round before, `since`.
    fn age(&self, holdings: &mut Holdings, class: usize, since: Instant, scrap: &mut Scrap) {
        let now = holdings.last_round;
        let is_due = |held: &Held| now.duration_since(held.needed) >= self.ageing;
        let is_active = |held: &&Held| held.slab.tier() == Tier::Active;
        let slabs = &mut holdings.classes[class].slabs;
        let Some(each) = slabs.first().map(|held| held.slab.shape.slots) else { return };
        let active = slabs.iter().filter(is_active).count();
        // A take makes a spare slab active again, but leaves its other buffers among the spare ones.
        let left_behind = self.stock.spare(class).saturating_sub((slabs.len() - active) * each);
        let unused = self.stock.untouched(class) + left_behind;
        let needed = (active * each).saturating_sub(unused).div_ceil(each);
        let (kept, rest) = slabs.split_at_mut(needed);
        kept.iter_mut().for_each(|held| held.needed = since);
        // Sorting the active buffers sends takers the slow way, so small changes of load are left be.
        let regroup = active > 2 * needed || rest.iter().filter(is_active).any(is_due);
        if regroup {
            kept.iter().for_each(|held| held.slab.set_tier(Tier::Active));
            rest.iter().for_each(|held| held.slab.set_tier(Tier::Spare));
        }
        let tiers = match (regroup || kept.iter().any(is_due), rest.iter().any(is_due)) {
            (true, _) => BOTH,
            (false, true) => &[Tier::Spare],
            (false, false) => return,
        };
        self.sift(holdings, self.withdraw(class, tiers), scrap, is_due);
        if tiers == BOTH {
            // Or the withdrawal would count as demand in the next round.
            self.stock.untouched(class);
        }
    }

    /// Frees what is idle. From now on, a buffer that comes back is destroyed.
    pub(super) fn close(&self) {
        let mut scrap = Scrap::default();
        let mut holdings = self.holdings();
        self.closed.store(true, Relaxed);
        for (index, class) in holdings.classes.iter_mut().enumerate() {
            let idle = self.stock.withdraw(index, BOTH);
            let out = (mem::take(&mut class.slots) - idle.len()) * self.classes.sizes()[index];
            self.out_after_closing.fetch_add(out, Relaxed);
            scrap.buffers.extend(idle);
            scrap.slabs.append(&mut class.slabs);
        }
        let _arenas = mem::take(&mut holdings.arenas);
        drop(holdings);
    }
}

impl Holdings {
    /// Asks for buffers to be moved out of spare slabs, and out of arenas that are mostly empty if an
    /// older one has room.
    fn mark_leavers(&self) {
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
        for Held { slab, .. } in self.classes.iter().flat_map(|class| &class.slabs) {
            let fits_older =
                sparse.binary_search(&slab.generation).is_ok_and(|at| room[at] >= slab.shape.len);
            slab.leaving.store(slab.is_spare() || fits_older, Relaxed);
        }
    }

    fn forget_full_arenas(&mut self) {
        self.classes.iter_mut().for_each(|class| class.full_arenas = 0);
    }
}

impl Idle for Core {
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
        let mut scrap = Scrap::default();
        let mut holdings = self.holdings();
        let since = mem::replace(&mut holdings.last_round, Instant::now());
        for class in 0..holdings.classes.len() {
            self.age(&mut holdings, class, since, &mut scrap);
        }
        drop(holdings);
        self.dispose(scrap);
        self.free_empty_arenas();
        self.holdings().mark_leavers();
    }

    fn in_use(&self) -> usize {
        let holdings = self.holdings();
        self.stats(&holdings).bytes_in_use() + self.out_after_closing.load(Relaxed)
    }
}
