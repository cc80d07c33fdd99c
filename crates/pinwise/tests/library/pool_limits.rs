//! Pools against the kernel's own limits and counts. Each test needs a machine that is set up for it,
//! and the process to itself, so `lab/run memory-rxe` runs them.

use std::{fs, iter, thread, time::Duration};

use pinwise::{Access, Arena, Device, ErrorKind, Pages, Pool, Request, locked_memory_limit};
use pinwise_base::system::ProcessStatus;

use crate::{
    pair::{Pair, TIMEOUT, device, pattern},
    pool::{KIB, MIB, take_many, within},
};

fn pinned() -> usize {
    ProcessStatus::own().unwrap().pinned() as usize
}

fn free_huge_pages() -> usize {
    let count = fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    count.unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "it needs a device that pins, and 4 free huge pages of 2 MiB"]
fn a_pool_of_huge_pages_shares_them_and_gives_them_back() {
    assert_eq!(free_huge_pages(), 4);
    let mut pair = Pair::new();
    let budget = pair.device.domain().owner().budget().clone();
    let before = pinned();
    let builder = Pool::builder(pair.device.domain()).pages(Pages::Huge);
    let pool = builder.ageing(Duration::ZERO).build().unwrap();
    let holds = |pages: usize| {
        let held = (budget.ledger().total.huge_pages, pinned() - before, free_huge_pages());
        assert_eq!(held, (pages * 2 * MIB, pages * 2 * MIB, 4 - pages));
    };
    let small = [64, 8 * KIB, 100 * KIB].map(|len| pool.take(len).unwrap());
    holds(1);

    // The larger message crosses from one huge page into the next.
    for (len, sink) in [(5000, pool.take(5000)), (2 * MIB + 5000, pair.arena.take_zeroed(3 * MIB))]
    {
        let mut message = pool.take(len).unwrap();
        let bytes = pattern(len, len);
        message.extend_from(&bytes).unwrap();
        pair.b.worker.receive(&pair.to_a, sink.unwrap(), 0).unwrap();
        pair.post(Request::send(message));
        pair.done_at_a();
        assert!(pair.done_at_b().into_buffer().unwrap()[..] == bytes);
    }
    holds(3);

    let large = pool.take(2 * MIB).unwrap();
    holds(4);
    // The pages of the idle buffer of 2.5 MiB are the only ones to be had.
    let second = pool.take(2 * MIB).unwrap();
    let third = pool.take(2 * MIB).unwrap();
    holds(4);
    let error = pool.take(2 * MIB).unwrap_err();
    assert!(error.to_string().contains("with 1 needed and 0 free"), "{error}");
    assert!(error.help().unwrap().contains("echo 5 | sudo tee"), "{error:?}");

    drop((large, second, third));
    for _ in 0..3 {
        budget.maintain();
    }
    holds(1);
    drop((small, pool));
    holds(0);

    // `soft` pins nothing, but the kernel would keep these pages, and their bytes.
    let soft = Device::open(Device::SOFT).unwrap();
    let pool = Pool::builder(soft.domain()).pages(Pages::Huge).build().unwrap();
    let exposed = pool.take_zeroed(2 * MIB).unwrap().expose(soft.domain(), Access::WRITE).unwrap();
    assert_eq!(exposed.discard().unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
#[ignore = "it needs a device that pins, and a locked-memory limit of 8 MiB"]
fn a_pool_fills_the_locked_memory_limit_and_then_frees_waits_or_explains() {
    assert_eq!(locked_memory_limit(), Some(8 * MIB));
    let (budget, domain) = within(64 * MIB);
    let first = Pool::new(&domain).unwrap();
    let second = Pool::new(&domain).unwrap();
    let mut all: Vec<_> = iter::from_fn(|| first.take(64 * KIB).ok()).collect();
    assert_eq!((all.len(), pinned(), budget.ledger().total.pinned), (128, 8 * MIB, 8 * MIB));

    let error = second.take(64 * KIB).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OverBudget);
    assert!(error.to_string().contains("may lock 8 MiB, and 8 MiB is in use"), "{error}");
    assert!(error.help().unwrap().contains("ulimit -l"), "{error:?}");
    assert_eq!(second.take(9 * MIB).unwrap_err().kind(), ErrorKind::SystemLimit);

    let waited = thread::scope(|scope| {
        let waiter = scope.spawn(|| second.take_timeout(MIB, TIMEOUT));
        thread::sleep(Duration::from_millis(100));
        assert!(!waiter.is_finished());
        all.truncate(64);
        waiter.join().unwrap().unwrap()
    });
    // The rest of what the first pool has idle goes too.
    let rest = take_many(&second, MIB, 3);
    assert_eq!(pinned(), 8 * MIB);
    drop((all, waited, rest, first, second));
    assert_eq!(pinned(), 0);
}

#[test]
#[ignore = "it needs a device that pins, and a locked-memory limit of 8 MiB"]
fn reserves_and_waits_span_the_locked_memory_of_all_budgets() {
    assert_eq!(locked_memory_limit(), Some(8 * MIB));
    let (budget, domain) = within(64 * MIB);
    assert_eq!((domain.limit(), domain.available()), (8 * MIB, 8 * MIB));
    let too_much = budget.owner_builder("all").reserve(9 * MIB).build().unwrap();
    let too_much = device().charged_to(&too_much).create_domain().unwrap_err();
    assert_eq!(too_much.kind(), ErrorKind::SystemLimit);
    let control = budget.owner_builder("control").reserve(2 * MIB).build().unwrap();
    let control = domain.charged_to(&control);

    let (_, elsewhere) = within(64 * MIB);
    let bulk = Pool::new(&elsewhere).unwrap();
    let mut all: Vec<_> = iter::from_fn(|| bulk.take(64 * KIB).ok()).collect();
    assert_eq!((pinned(), domain.available(), control.available()), (6 * MIB, 0, 2 * MIB));
    let _reserved = Arena::new(&control, 2 * MIB).unwrap();

    // Each registration alone would fit, and all of them never.
    let pool = Pool::builder(&domain).register(&device().create_domain().unwrap()).build().unwrap();
    assert_eq!(pool.take(4 * MIB).unwrap_err().kind(), ErrorKind::SystemLimit);
    // These buffers only fall idle, and under another budget.
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.take_timeout(MIB, TIMEOUT));
        thread::sleep(Duration::from_millis(100));
        assert!(!waiter.is_finished());
        all.truncate(32);
        waiter.join().unwrap().unwrap();
    });
}
