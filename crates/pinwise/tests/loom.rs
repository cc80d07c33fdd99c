//! The interleavings of two threads on a pool's stock, whose source is compiled here over loom's types.

#[allow(dead_code)]
#[path = "../src/memory/pool/stock.rs"]
mod stock;

mod sync {
    pub(super) use loom::{
        cell::UnsafeCell,
        sync::atomic::{AtomicBool, AtomicU32},
    };

    pub(super) fn pause(_failures: usize) {
        loom::thread::yield_now();
    }
}

use std::sync::{Arc, atomic::Ordering::Relaxed};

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

impl Link for Item {
    fn link(&mut self) -> &mut Option<Self> {
        &mut self.next
    }
}

fn item() -> Item {
    Box::new(Node { next: None, uses: Cell::new(0) })
}

/// Two rows of one class, with `count` items in `row`.
fn stocked(row: usize, count: usize) -> Arc<Stock<Item>> {
    let stock = Stock::new(2, 1);
    (0..count).for_each(|_| stock.claim_near(row, 0).push(Tier::Active, item()));
    Arc::new(stock)
}

/// Takes an item if that needs no waiting, uses it and gives it back. Returns the number of uses.
fn borrow(stock: &Stock<Item>, row: usize) -> u32 {
    let taken = stock.take_near(row, 0).or_else(|| stock.take_far(row, 0, Tier::Active));
    let Some(item) = taken else { return 0 };
    item.uses.set(item.uses.get() + 1);
    stock.claim_near(row, 0).push(Tier::Active, item);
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
    let searches: [fn(&Stock<Item>) -> bool; 2] =
        [|stock| stock.take_surely(0).is_some(), |stock| !stock.withdraw(0, BOTH).is_empty()];
    for (search, row) in searches.into_iter().flat_map(|search| [(search, 0), (search, 1)]) {
        model(move || {
            let (stock, flag) = (stocked(0, 0), Arc::new(AtomicBool::new(false)));
            let theirs = flag.clone();
            let giver = beside(&stock, move |stock| {
                let mut shelf = stock.claim_near(row, 0);
                let seen = theirs.load(Relaxed);
                shelf.push(Tier::Spare, item());
                seen
            });
            flag.store(true, Relaxed);
            let found = search(&stock);
            assert!(giver.join().unwrap() || found);
        });
    }
}
