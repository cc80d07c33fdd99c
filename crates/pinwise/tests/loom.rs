//! The interleavings of threads on a slot's count and a pool's stock, whose source is compiled here
//! over loom's types.

#[path = "../src/memory/count.rs"]
mod count;
#[path = "../src/memory/pool/front.rs"]
mod front;
#[allow(dead_code)]
#[path = "../src/memory/pool/stock.rs"]
mod stock;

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
use front::Word;
use loom::{cell::Cell, sync::atomic::AtomicBool, thread};
use stock::{Link, Stock, Tier};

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

impl Word for Item {
    fn into_word(self) -> NonNull<()> {
        NonNull::from(Box::leak(self)).cast()
    }

    unsafe fn from_word(word: NonNull<()>) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Box::from_raw(word.cast().as_ptr()) }
    }
}

impl Link for Item {
    fn link(&mut self) -> &mut Option<Self> {
        &mut self.next
    }
}

fn item() -> Item {
    Box::new(Node { next: None, uses: Cell::new(0) })
}

/// Two rows of one class with open fronts, and `count` items in `row`.
fn stocked(row: usize, count: usize) -> Arc<Stock<Item>> {
    let stock = Stock::new(2, 1);
    (0..count).for_each(|_| stock.claim_near(row, 0).push(Tier::Active, item()));
    (0..2).for_each(|row| stock.claim_near(row, 0).open_front());
    Arc::new(stock)
}

/// Gives as a pool does, and returns what `flag` showed under the claim, if that was needed.
fn give(stock: &Stock<Item>, row: usize, item: Item, flag: impl Fn() -> bool) -> bool {
    let Err(item) = stock.front(row, 0).unwrap().put(item) else { return false };
    let mut shelf = stock.claim_near(row, 0);
    let seen = flag();
    if !seen {
        shelf.open_front();
    }
    shelf.push(Tier::Active, item);
    seen
}

/// Takes an item if that needs no waiting, uses it and gives it back. Returns the number of uses.
fn borrow(stock: &Stock<Item>, row: usize) -> u32 {
    let near = stock.front(row, 0).unwrap().take().or_else(|| stock.take_near(row, 0));
    let taken = near.or_else(|| stock.take_far(row, 0, Tier::Active));
    let Some(item) = taken else { return 0 };
    item.uses.set(item.uses.get() + 1);
    give(stock, row, item, || false);
    1
}

fn beside<T: 'static>(
    stock: &Arc<Stock<Item>>,
    work: impl FnOnce(&Stock<Item>) -> T + 'static,
) -> thread::JoinHandle<T> {
    let stock = stock.clone();
    thread::spawn(move || work(&stock))
}

#[test]
fn no_item_is_lost_or_held_twice() {
    for (their_row, count) in [(0, 1), (1, 1), (1, 3)] {
        model(move || {
            let stock = stocked(0, count);
            let other = beside(&stock, move |stock| borrow(stock, their_row));
            let uses = borrow(&stock, 0) + other.join().unwrap();
            assert_eq!(stock.idle(0), count);
            let items = stock.withdraw(0, BOTH);
            assert_eq!(items.len(), count);
            assert_eq!(items.iter().map(|item| item.uses.get()).sum::<u32>(), uses);
        });
    }
}

#[test]
fn items_that_move_between_rows_are_never_missed() {
    for from in [0, 1] {
        model(move || {
            let stock = stocked(from, 3);
            let other = beside(&stock, move |stock| stock.take_far(1 - from, 0, Tier::Active));
            assert!(stock.take_surely(0).is_some() && stock.take_surely(0).is_some());
            assert_eq!(usize::from(other.join().unwrap().is_some()) + stock.idle(0), 1);
        });
    }
}

/// Closing a pool and waiting for a buffer both rest on this, with relaxed flags.
#[test]
fn a_giver_sees_the_flag_or_its_item_is_found() {
    let searches: [fn(&Stock<Item>) -> usize; 2] = [
        |stock| (0..2).filter_map(|_| stock.take_surely(0)).count(),
        |stock| stock.withdraw(0, BOTH).len(),
    ];
    for (search, row) in searches.into_iter().flat_map(|search| [(search, 0), (search, 1)]) {
        model(move || {
            let stock = stocked(0, 0);
            let flag = Arc::new(AtomicBool::new(false));
            let theirs = flag.clone();
            // The second would find the front open if the first had opened it wrongly.
            let giver = beside(&stock, move |stock| {
                (0..2).filter(|_| give(stock, row, item(), || theirs.load(Relaxed))).count()
            });
            flag.store(true, Relaxed);
            let found = search(&stock);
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
        (0..clones).for_each(|_| slot.count.add());
        (0..=clones).for_each(|_| slot.read_and_drop());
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
            others.into_iter().for_each(|other| other.join().unwrap());
            assert_eq!(slot.bytes.get(), 1);
        });
    }
}
