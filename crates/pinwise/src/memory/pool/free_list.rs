//! A pool's idle buffers: a free list for each size class, in shards so that threads seldom meet.
//!
//! Each thread is given a shard, and each shard a list for each class. A list has a spin lock,
//! which is held for a few instructions. Taking and returning do not wait for a locked list: they
//! go on to the next shard. The shards belong to the pool and not to threads, so an idle buffer can
//! always be found, even if the thread that returned it sleeps or is gone.
//!
//! Each list also has a [`OneSlotCache`], where one buffer goes in and out with no lock at all.
//!
//! This is the hot path: it allocates nothing and makes no system call unless it has to wait. The
//! code is generic over its items so that `tests/loom.rs` can compile it over loom's atomics.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{
    one_slot::{OneSlotCache, ThinPointer},
    sync::{AtomicBool, AtomicU32, UnsafeCell, pause},
};

/// The most that one take moves from another shard to its own.
const BATCH: u32 = 32;

/// Unused lists after each shard, so that no two shards share a pair of cache lines. Their one-slot
/// caches stay barred.
const GAP: usize = 4;

/// An item with room for a link, so that a stack of them allocates nothing.
pub(super) trait Linked: ThinPointer {
    fn link(&mut self) -> &mut Option<Self>;
}

/// Which of a list's two stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    Active,
    /// Taken only when no shard has an active item.
    Spare,
}

/// The idle items of one class in one shard.
///
/// Another thread may free it as soon as it is unlocked, while the unlocking call still has a
/// reference. That is sound only because every field is a cell.
struct FreeList<T> {
    one_slot: OneSlotCache<T>,
    /// Guards `tops`, writes to the counts, and barring and opening `one_slot`.
    locked: AtomicBool,
    lens: [AtomicU32; 2],
    /// The fewest active items since it was last reset.
    low: AtomicU32,
    tops: UnsafeCell<[Option<T>; 2]>,
}

// SAFETY: as for a mutex: only the holder of the lock reaches the items.
unsafe impl<T: Send> Sync for FreeList<T> {}

impl<T: Linked> FreeList<T> {
    #[inline]
    fn try_lock(&self) -> Option<ListGuard<'_, T>> {
        self.locked.compare_exchange(false, true, Acquire, Relaxed).is_ok().then(|| ListGuard(self))
    }

    /// Waits for the lock, and bars the one-slot cache. What was there joins the active items.
    fn lock(&self) -> ListGuard<'_, T> {
        let mut failures = 0;
        loop {
            if let Some(mut guard) = self.try_lock() {
                if let Some(item) = self.one_slot.bar() {
                    guard.push(Tier::Active, item);
                }
                return guard;
            }
            pause(failures);
            failures += 1;
        }
    }

    #[inline]
    fn len(&self, tier: Tier) -> u32 {
        self.lens[tier as usize].load(Relaxed)
    }
}

/// The lock of one list. Dropping it is one store, after which no list is touched.
pub(super) struct ListGuard<'a, T>(&'a FreeList<T>);

impl<T: Linked> ListGuard<'_, T> {
    #[inline]
    fn top<R>(&mut self, tier: Tier, change: impl FnOnce(&mut Option<T>) -> R) -> R {
        // SAFETY: the lock is ours, and is borrowed for as long as the reference lives.
        self.0.tops.with_mut(|tops| change(unsafe { &mut (*tops)[tier as usize] }))
    }

    /// Adds an item whose link is empty.
    #[inline]
    pub(super) fn push(&mut self, tier: Tier, mut item: T) {
        self.top(tier, |top| {
            // Both old values are `None`. Forgetting them keeps the code that drops an item out of
            // here.
            std::mem::forget(std::mem::replace(item.link(), top.take()));
            std::mem::forget(top.replace(item));
        });
        self.0.lens[tier as usize].store(self.0.len(tier).wrapping_add(1), Relaxed);
    }

    /// Lets items into the one-slot cache again. The caller has seen, under this lock, that nobody
    /// waits.
    #[inline]
    pub(super) fn open_one_slot(&self) {
        self.0.one_slot.open();
    }

    #[inline]
    fn pop(&mut self, tier: Tier) -> Option<T> {
        let item = self.top(tier, |top| {
            let mut item = top.take()?;
            std::mem::forget(std::mem::replace(top, item.link().take()));
            Some(item)
        })?;
        let len = self.0.len(tier).wrapping_sub(1);
        self.0.lens[tier as usize].store(len, Relaxed);
        if tier == Tier::Active && len < self.0.low.load(Relaxed) {
            self.0.low.store(len, Relaxed);
        }
        Some(item)
    }
}

impl<T> Drop for ListGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Release);
    }
}

pub(super) struct ShardedFreeList<T> {
    lists: Box<[FreeList<T>]>,
    /// A power of two.
    shards: usize,
    stride: usize,
}

impl<T: Linked> ShardedFreeList<T> {
    pub(super) fn new(shards: usize, classes: usize) -> Self {
        assert!(shards.is_power_of_two() && shards <= MOST_SHARDS);
        let stride = classes + GAP;
        let empty = |_| FreeList {
            one_slot: OneSlotCache::barred(),
            locked: AtomicBool::new(false),
            lens: [AtomicU32::new(0), AtomicU32::new(0)],
            low: AtomicU32::new(0),
            tops: UnsafeCell::new([None, None]),
        };
        Self { lists: (0..shards * stride).map(empty).collect(), shards, stride }
    }

    /// The memory that [`new`](Self::new) takes.
    pub(super) fn bytes(shards: usize, classes: usize) -> usize {
        shards * (classes + GAP) * size_of::<FreeList<T>>()
    }

    #[inline]
    fn list(&self, shard: usize, class: usize) -> &FreeList<T> {
        &self.lists[(shard & (self.shards - 1)) * self.stride + class]
    }

    /// The one-slot cache of a list, if there is such a shard. The class may be one past the last.
    #[inline]
    pub(super) fn one_slot(&self, shard: usize, class: usize) -> Option<&OneSlotCache<T>> {
        self.lists.get(shard * self.stride + class).map(|list| &list.one_slot)
    }

    /// The class's list in every shard, beginning with `shard`.
    fn of_class(&self, shard: usize, class: usize) -> impl Iterator<Item = &FreeList<T>> {
        (0..self.shards).map(move |step| self.list(shard.wrapping_add(step), class))
    }

    /// Locks a list of the class to return an item to: that of `shard`, or the next that is
    /// unlocked.
    #[inline]
    pub(super) fn lock_near(&self, shard: usize, class: usize) -> ListGuard<'_, T> {
        self.list(shard, class).try_lock().unwrap_or_else(|| self.lock_elsewhere(shard, class))
    }

    #[cold]
    fn lock_elsewhere(&self, shard: usize, class: usize) -> ListGuard<'_, T> {
        let mut failures = 0;
        loop {
            if let Some(guard) =
                self.of_class(shard.wrapping_add(1), class).find_map(FreeList::try_lock)
            {
                return guard;
            }
            pause(failures);
            failures += 1;
        }
    }

    /// An active item from `shard` alone.
    #[inline]
    pub(super) fn take_near(&self, shard: usize, class: usize) -> Option<T> {
        self.list(shard, class).try_lock()?.pop(Tier::Active)
    }

    /// An item of `tier` from any unlocked shard. Up to half of that shard's active items come
    /// along to `shard`, so that a thread that only takes seldom meets one that only gives.
    pub(super) fn take_far(&self, shard: usize, class: usize, tier: Tier) -> Option<T> {
        let stacked =
            self.of_class(shard, class).filter(|list| list.len(tier) > 0).find_map(|list| {
                let mut theirs = list.try_lock()?;
                let item = theirs.pop(tier)?;
                let share = if tier == Tier::Active { (list.len(tier) / 2).min(BATCH) } else { 0 };
                // Both lists are locked while items move, so that `take_exhaustively` never misses
                // one.
                if share > 0
                    && let Some(mut ours) = self.list(shard, class).try_lock()
                {
                    for item in (0..share).filter_map(|_| theirs.pop(tier)) {
                        ours.push(tier, item);
                    }
                }
                Some(item)
            });
        let mut caches = self.of_class(shard, class).filter(|_| tier == Tier::Active);
        stacked.or_else(|| caches.find_map(|list| list.one_slot.take()))
    }

    /// Runs `visit` with every list of the class locked and its cache barred. Only this waits while
    /// it holds a lock, and always in the order of the shards, so there is no deadlock.
    fn with_class_locked<R>(
        &self,
        class: usize,
        visit: impl FnOnce(&mut [Option<ListGuard<'_, T>>]) -> R,
    ) -> R {
        let mut guards = [const { None }; MOST_SHARDS];
        for (guard, list) in guards.iter_mut().zip(self.of_class(0, class)) {
            *guard = Some(list.lock());
        }
        visit(&mut guards[..self.shards])
    }

    /// An item, unless there was a moment at which the class had none. Whoever locks a list of
    /// the class after that moment sees all that this thread did before the call.
    pub(super) fn take_exhaustively(&self, class: usize) -> Option<T> {
        self.with_class_locked(class, |guards| {
            let mut take = |tier| guards.iter_mut().flatten().find_map(|guard| guard.pop(tier));
            take(Tier::Active).or_else(|| take(Tier::Spare))
        })
    }

    /// Every item of the class in `tiers`, at one such moment.
    pub(super) fn withdraw(&self, class: usize, tiers: &[Tier]) -> Vec<T> {
        let stacks: Vec<T> = self.with_class_locked(class, |guards| {
            let mut stacks = Vec::new();
            for guard in guards.iter_mut().flatten() {
                for &tier in tiers {
                    if let Some(top) = guard.top(tier, Option::take) {
                        stacks.push(top);
                    }
                    guard.0.lens[tier as usize].store(0, Relaxed);
                }
                let low = guard.0.low.load(Relaxed).min(guard.0.len(Tier::Active));
                guard.0.low.store(low, Relaxed);
            }
            stacks
        });
        // The stacks are unlinked only now, so that the locks are held briefly.
        let mut items = Vec::new();
        for top in stacks {
            let mut next = Some(top);
            while let Some(mut item) = next {
                next = item.link().take();
                items.push(item);
            }
        }
        items
    }

    /// How many items the class has; exact while nobody takes or gives.
    pub(super) fn idle(&self, class: usize) -> usize {
        let all = |list: &FreeList<T>| {
            list.one_slot.len() + list.len(Tier::Active) as usize + list.len(Tier::Spare) as usize
        };
        self.of_class(0, class).map(all).sum()
    }

    /// How many of those are spare.
    pub(super) fn spare(&self, class: usize) -> usize {
        self.of_class(0, class).map(|list| list.len(Tier::Spare) as usize).sum()
    }

    /// How many active items of the class have lain untouched since the last call.
    pub(super) fn untouched(&self, class: usize) -> usize {
        let sample = |list: &FreeList<T>| {
            let _guard = list.lock();
            list.low.swap(list.len(Tier::Active), Relaxed) as usize
        };
        self.of_class(0, class).map(sample).sum()
    }
}

/// The most shards that a pool can have.
pub(super) const MOST_SHARDS: usize = 64;
