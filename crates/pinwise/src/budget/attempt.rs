//! What a waiter's attempt has taken and given back, as its own thread sees it.
//!
//! An attempt that fails gives back what it took on the way. If that woke the other waiters, they
//! would wake each other for ever. So wake-ups are held back while it runs, and this record says at
//! its end whether it freed anything that it had not taken. It also shows when the steps of an
//! attempt can never fit together, although each one alone could.
//!
//! An attempt is one call of the closure that is given to `Budget::wait_timeout` or `wait_async`,
//! or to `Waiter::attempt`.
//! All state here is thread-local.

use std::cell::{Cell, RefCell};

use super::{Budget, Owner, accounts::Ceiling, waiting::Counts};

thread_local! {
    /// The length of `RECORDS`. The hot path reads this, which is cheaper than borrowing the list.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// One for each attempt that this thread is in, the outermost first.
    static RECORDS: RefCell<Vec<Record>> = const { RefCell::new(Vec::new()) };
    /// This thread is freeing idle memory, which any waiter could have had for the asking.
    static RELEASING: Cell<bool> = const { Cell::new(false) };
}

/// Something that is taken and given back. Equal items of one owner can stand in for each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Item {
    Charge {
        bytes: usize,
        pinned: usize,
    },
    /// A buffer of the pool at that address.
    Pooled {
        pool: usize,
        bytes: usize,
    },
    /// A reserve, or a part of memory whose charge may be an item too.
    Other {
        bytes: usize,
    },
}

/// A budget whose other waiters may be affected by the attempt.
pub(super) struct Watched {
    pub(super) budget: Budget,
    /// As the attempt found them.
    pub(super) counts: Counts,
    /// A wake-up was held back.
    pub(super) gave_back: bool,
}

/// Whose attempt it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// One operation's, whose steps leave the waiting to it.
    Call,
    /// An event loop's. It may poll unrelated futures, each of which waits for itself.
    EventLoop,
}

pub(super) struct Record {
    kind: Kind,
    /// The waiter's own budget, then those whose locked memory it waits for.
    pub(super) watched: Vec<Watched>,
    /// By the owner's account index: how many more were taken than given back.
    balance: Vec<(usize, Item, isize)>,
    /// The owner that was refused last, and what its limits could ever leave beside that request.
    slack: Option<(usize, Ceiling)>,
    /// What the attempt held when it was refused exceeds `slack`, so no wait can help it.
    pub(super) is_hopeless: bool,
}

impl Record {
    /// Whether it gave back anything that it had not taken.
    pub(super) fn has_freed(&self) -> bool {
        self.balance.iter().any(|&(_, _, count)| count < 0)
    }

    fn count(&mut self, owner: usize, item: Item) -> &mut isize {
        let known = self.balance.iter().position(|entry| entry.0 == owner && entry.1 == item);
        let index = known.unwrap_or_else(|| {
            self.balance.push((owner, item, 0));
            self.balance.len() - 1
        });
        &mut self.balance[index].2
    }

    fn take(&mut self, owner: usize, item: Item) {
        *self.count(owner, item) += 1;
        self.slack = None;
        self.is_hopeless = false;
    }

    fn give_back(&mut self, owner: usize, item: Item) {
        let count = self.count(owner, item);
        let was_taken = *count > 0;
        // Freeing idle memory is no news to other waiters, who could have freed it themselves.
        if was_taken || !RELEASING.get() {
            *count -= 1;
        }
        // Only what is let go after a refusal is sure to be needed again in the next attempt.
        if was_taken
            && !RELEASING.get()
            && let Some((refused, slack)) = &mut self.slack
            && *refused == owner
        {
            let rest = match item {
                Item::Charge { bytes, pinned } => slack.less(bytes, pinned),
                Item::Pooled { bytes, .. } => slack.less(bytes, 0),
                Item::Other { .. } => return,
            };
            match rest {
                Some(rest) => *slack = rest,
                None => self.is_hopeless = true,
            }
        }
    }
}

/// Whether this thread is in any attempt.
#[inline]
pub(crate) fn is_running() -> bool {
    DEPTH.get() > 0
}

fn with_record<R>(budget: &Budget, visit: impl FnOnce(&mut Record) -> R) -> Option<R> {
    if !is_running() {
        return None;
    }
    RECORDS.with_borrow_mut(|records| {
        records.iter_mut().rfind(|record| record.watched[0].budget.is(budget)).map(visit)
    })
}

pub(super) fn is_running_for(budget: &Budget) -> bool {
    with_record(budget, |_| ()).is_some()
}

/// Whether this thread is in an attempt that does the waiting for all of its steps.
pub(super) fn waits_for_caller(budget: &Budget) -> bool {
    with_record(budget, |record| record.kind) == Some(Kind::Call)
}

/// Opens a record, unless the thread is ending and has lost its list.
pub(super) fn begin(budget: &Budget, kind: Kind, counts: Counts) -> bool {
    let watched = vec![Watched { budget: budget.clone(), counts, gave_back: false }];
    let record = Record { kind, watched, balance: Vec::new(), slack: None, is_hopeless: false };
    let begun = RECORDS.try_with(|records| records.borrow_mut().push(record)).is_ok();
    DEPTH.set(DEPTH.get() + usize::from(begun));
    begun
}

pub(super) fn end() -> Record {
    DEPTH.set(DEPTH.get() - 1);
    RECORDS.with_borrow_mut(Vec::pop).expect("an attempt has begun")
}

/// Notes that the attempt on `budget` also waits for memory of `other`.
pub(super) fn watch(budget: &Budget, other: &Budget, counts: Counts) {
    with_record(budget, |record| {
        if !record.watched.iter().any(|watched| watched.budget.is(other)) {
            record.watched.push(Watched { budget: other.clone(), counts, gave_back: false });
        }
    });
}

/// Whether a wake-up of `budget`'s waiters is left to the end of an attempt.
pub(super) fn holds_back_wake(budget: &Budget) -> bool {
    if with_record(budget, |record| record.watched[0].gave_back = true).is_some() {
        return true;
    }
    if !is_running() || !RELEASING.get() {
        return false;
    }
    RECORDS.with_borrow_mut(|records| {
        let mut all = records.iter_mut().flat_map(|record| &mut record.watched);
        let Some(watched) = all.find(|watched| watched.budget.is(budget)) else { return false };
        watched.gave_back = true;
        true
    })
}

#[cold]
pub(crate) fn taken(owner: &Owner, item: Item) {
    with_record(owner.budget(), |record| record.take(owner.index(), item));
}

#[cold]
pub(crate) fn given_back(owner: &Owner, item: Item) {
    with_record(owner.budget(), |record| record.give_back(owner.index(), item));
}

pub(super) fn reserve_ended(budget: &Budget, owner: usize, bytes: usize) {
    with_record(budget, |record| record.give_back(owner, Item::Other { bytes }));
}

/// Notes a refusal of what could fit, with `slack` to spare, if everything else were freed.
pub(super) fn refused(owner: &Owner, slack: Ceiling) {
    with_record(owner.budget(), |record| {
        record.slack = Some((owner.index(), slack));
        record.is_hopeless = false;
    });
}

/// Runs `release`, which frees idle memory.
pub(crate) fn releasing<R>(release: impl FnOnce() -> R) -> R {
    let outer = RELEASING.replace(true);
    let _restore = Finally(|| RELEASING.set(outer));
    release()
}

/// Runs a closure when dropped, so also on a panic or when a future is cancelled.
pub(super) struct Finally<F: FnMut()>(pub(super) F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}
