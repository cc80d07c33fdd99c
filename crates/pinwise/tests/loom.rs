//! The interleavings of threads on a slot's count and a pool's free lists, whose source is compiled here
//! over loom's types.

#[path = "../src/memory/count.rs"]
mod count;
#[allow(dead_code)]
#[path = "../src/memory/pool/free_list.rs"]
mod free_list;
#[path = "../src/memory/pool/one_slot.rs"]
mod one_slot;

mod sync {
    pub(super) use loom::{
        cell::UnsafeCell,
        sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, fence},
    };

    pub(super) fn pause(_failures: usize) {
        loom::thread::yield_now();
    }
}

use std::{
    ptr::NonNull,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use count::Count;
use free_list::{Linked, ShardedFreeList, Tier};
use loom::{cell::Cell, sync::atomic::AtomicBool, thread};
use one_slot::ThinPointer;

const BOTH: &[Tier] = &[Tier::Active, Tier::Spare];

/// Tries all with up to three preemptions, or as many as `LOOM_MAX_PREEMPTIONS` says.
fn model(history: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(history);
}

struct Node {
    next: Option<Item>,
    /// Stands for a buffer's bytes: loom fails if two threads reach it with no order between them.
    uses: Cell<u32>,
}

type Item = Box<Node>;

impl ThinPointer for Item {
    fn into_raw(self) -> NonNull<()> {
        NonNull::from(Box::leak(self)).cast()
    }

    unsafe fn from_raw(pointer: NonNull<()>) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Box::from_raw(pointer.cast().as_ptr()) }
    }
}

impl Linked for Item {
    fn link(&mut self) -> &mut Option<Self> {
        &mut self.next
    }
}

fn item() -> Item {
    Box::new(Node { next: None, uses: Cell::new(0) })
}

/// Two shards of one class with open caches, and `count` items in `shard`.
fn filled(shard: usize, count: usize) -> Arc<ShardedFreeList<Item>> {
    let free_lists = ShardedFreeList::new(2, 1);
    for _ in 0..count {
        free_lists.lock_near(shard, 0).push(Tier::Active, item());
    }
    for shard in 0..2 {
        free_lists.lock_near(shard, 0).open_one_slot();
    }
    Arc::new(free_lists)
}

/// Gives as a pool does, and returns what `flag` showed under the lock, if that was needed.
fn give(
    free_lists: &ShardedFreeList<Item>,
    shard: usize,
    item: Item,
    flag: impl Fn() -> bool,
) -> bool {
    let Err(item) = free_lists.one_slot(shard, 0).unwrap().put(item) else { return false };
    let mut list = free_lists.lock_near(shard, 0);
    let seen = flag();
    if !seen {
        list.open_one_slot();
    }
    list.push(Tier::Active, item);
    seen
}

/// Takes an item if that needs no waiting, uses it and gives it back. Returns the number of uses.
fn borrow(free_lists: &ShardedFreeList<Item>, shard: usize) -> u32 {
    let near =
        free_lists.one_slot(shard, 0).unwrap().take().or_else(|| free_lists.take_near(shard, 0));
    let taken = near.or_else(|| free_lists.take_far(shard, 0, Tier::Active));
    let Some(item) = taken else { return 0 };
    item.uses.set(item.uses.get() + 1);
    give(free_lists, shard, item, || false);
    1
}

fn beside<T: 'static>(
    free_lists: &Arc<ShardedFreeList<Item>>,
    work: impl FnOnce(&ShardedFreeList<Item>) -> T + 'static,
) -> thread::JoinHandle<T> {
    let free_lists = free_lists.clone();
    thread::spawn(move || work(&free_lists))
}

#[test]
fn no_item_is_lost_or_held_twice() {
    for (their_shard, count) in [(0, 1), (1, 1), (1, 3)] {
        model(move || {
            let free_lists = filled(0, count);
            let other = beside(&free_lists, move |free_lists| borrow(free_lists, their_shard));
            let uses = borrow(&free_lists, 0) + other.join().unwrap();
            assert_eq!(free_lists.idle(0), count);
            let items = free_lists.withdraw(0, BOTH);
            assert_eq!(items.len(), count);
            assert_eq!(items.iter().map(|item| item.uses.get()).sum::<u32>(), uses);
        });
    }
}

#[test]
fn items_that_move_between_shards_are_never_missed() {
    for from in [0, 1] {
        model(move || {
            let free_lists = filled(from, 3);
            let other = beside(&free_lists, move |free_lists| {
                free_lists.take_far(1 - from, 0, Tier::Active)
            });
            assert!(
                free_lists.take_exhaustively(0).is_some()
                    && free_lists.take_exhaustively(0).is_some()
            );
            assert_eq!(usize::from(other.join().unwrap().is_some()) + free_lists.idle(0), 1);
        });
    }
}

/// Closing a pool and waiting for a buffer both rest on this, with relaxed flags.
#[test]
fn a_giver_sees_the_flag_or_its_item_is_found() {
    let searches: [fn(&ShardedFreeList<Item>) -> usize; 2] = [
        |free_lists| (0..2).filter_map(|_| free_lists.take_exhaustively(0)).count(),
        |free_lists| free_lists.withdraw(0, BOTH).len(),
    ];
    for (search, shard) in searches.into_iter().flat_map(|search| [(search, 0), (search, 1)]) {
        model(move || {
            let free_lists = filled(0, 0);
            let flag = Arc::new(AtomicBool::new(false));
            let theirs = flag.clone();
            // The second would find the cache open if the first had opened it wrongly.
            let giver = beside(&free_lists, move |free_lists| {
                (0..2).filter(|_| give(free_lists, shard, item(), || theirs.load(Relaxed))).count()
            });
            flag.store(true, Relaxed);
            let found = search(&free_lists);
            assert!(giver.join().unwrap() + found >= 2);
        });
    }
}

/// A slot whose holders read its bytes, and whose last holder writes them, as the next owner does.
struct Slot {
    count: Count,
    bytes: Cell<u32>,
}

impl Slot {
    fn read_and_drop(&self) {
        assert_eq!(self.bytes.get(), 0, "it was recycled while in use");
        if self.count.remove() {
            assert!(self.count.is_one());
            self.bytes.set(self.bytes.get() + 1);
        }
    }
}

/// Hands a reference to another thread, which clones it so many times.
fn share(slot: &Rc<Slot>, clones: usize) -> thread::JoinHandle<()> {
    slot.count.add();
    let slot = slot.clone();
    thread::spawn(move || {
        for _ in 0..clones {
            slot.count.add();
        }
        for _ in 0..=clones {
            slot.read_and_drop();
        }
    })
}

#[test]
fn a_slot_is_recycled_or_thawed_once_and_after_every_reader() {
    for (thaws, clones) in [(false, &[0, 0][..]), (false, &[1]), (true, &[0, 0]), (true, &[1])] {
        model(move || {
            let slot = Rc::new(Slot { count: Count::one(), bytes: Cell::new(0) });
            let others: Vec<_> = clones.iter().map(|&clones| share(&slot, clones)).collect();
            if thaws && slot.count.is_one() {
                slot.bytes.set(slot.bytes.get() + 1);
            } else {
                slot.read_and_drop();
            }
            for other in others {
                other.join().unwrap();
            }
            assert_eq!(slot.bytes.get(), 1);
        });
    }
}
