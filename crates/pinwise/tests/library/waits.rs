//! A wait ends when there is memory, and at once if there can never be.

use std::{
    cell::Cell,
    pin::{Pin, pin},
    sync::{Arc, Barrier, mpsc},
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use pinwise::{
    Access, Arena, Budget, ConnectionConfig, Device, ErrorKind, Pages, Pool, RegionCache,
    RegionOptions, Result, Wake, Worker, page_size,
};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{
    pair::{End, Pair, TIMEOUT, device, local_ip},
    pool::{KIB, MIB, take_many, within},
};

fn limited(limit: usize) -> (Budget, Device) {
    let budget = Budget::new(limit);
    let device = device().charged_to(&budget.owner("worker"));
    (budget, device)
}

fn poll<T>(future: Pin<&mut impl Future<Output = T>>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Checks that `attempt` is refused for good, whether it is waited for or not.
#[track_caller]
fn never_fits<T>(budget: &Budget, mut attempt: impl FnMut() -> Result<T>) {
    assert_eq!(attempt().map(drop).unwrap_err().kind(), ErrorKind::SystemLimit);
    let Poll::Ready(waited) = poll(pin!(budget.wait_async(attempt))) else { panic!("it waits") };
    assert_eq!(waited.map(drop).unwrap_err().kind(), ErrorKind::SystemLimit);
}

/// Checks that a waiter for `wanted` gets it once another's failed attempt has dropped `held`.
#[track_caller]
fn is_passed_on<T, U>(budget: &Budget, held: T, wanted: impl FnMut() -> Result<U>) {
    let full = Pool::builder(&device().domain().charged_to(&budget.owner("full"))).fixed(64, 1);
    let full = full.build().unwrap();
    let _only = full.take(64).unwrap();
    let mut waiter = pin!(budget.wait_async(wanted));
    assert!(poll(waiter.as_mut()).is_pending());
    let mut held = Some(held);
    let failed = budget.wait_timeout(Duration::ZERO, || {
        held = None;
        full.take(64)
    });
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::OverBudget);
    assert!(matches!(poll(waiter), Poll::Ready(Ok(_))));
}

#[test]
fn what_a_failed_attempt_frees_wakes_the_others() {
    let (budget, domain) = within(4 * MIB);
    let pool = Pool::builder(&domain).fixed(4096, 1).build().unwrap();
    is_passed_on(&budget, pool.take(4096).unwrap(), || pool.take(4096));

    let cache = RegionCache::builder(domain.owner()).max_regions(1).build();
    let region = || cache.take(&domain, 4096, RegionOptions::new());
    is_passed_on(&budget, region().unwrap(), region);

    // Within a reserve, freeing leaves the budget's sum as it was.
    let reserved = budget.owner_builder("reserved").reserve(KIB).cap(KIB).build().unwrap();
    is_passed_on(&budget, reserved.charge(KIB).unwrap(), || reserved.charge(KIB));

    let most = budget.owner_builder("most").reserve(2 * MIB).build().unwrap();
    let other = budget.owner("other");
    let _some = other.charge(MIB).unwrap();
    let late = budget.owner("late");
    is_passed_on(&budget, most, || late.charge(MIB + MIB / 2));
}

#[test]
fn waiters_that_only_give_back_what_they_took_do_not_wake_each_other() {
    let (budget, domain) = within(MIB);
    let pool = Pool::new(&domain).unwrap();
    let hog = budget.owner("hog");
    let _held = hog.charge(MIB / 2).unwrap();
    let attempts = Cell::new(0);
    let attempt = || {
        attempts.set(attempts.get() + 1);
        Ok((pool.take(64 * KIB)?, hog.charge(MIB / 2)?))
    };
    let mut waiters = [(); 3].map(|()| Box::pin(budget.wait_async(attempt)));
    for _ in 0..20 {
        for waiter in &mut waiters {
            assert!(poll(waiter.as_mut()).is_pending());
        }
    }
    assert!(attempts.get() <= 6, "{} attempts", attempts.get());
}

#[test]
fn a_buffer_that_can_never_fit_beside_its_records_fails_at_once() {
    let huge = Arena::builder(1).pages(Pages::Transparent).build().unwrap().mapped();
    let (budget, domain) = within(huge.max(64 * KIB));
    let pool = Pool::builder(&domain).pages(Pages::Transparent).build().unwrap();
    never_fits(&budget, || pool.take(if huge > page_size() { 100 } else { 64 * KIB }));

    let (budget, domain) = within(MIB);
    let pool = Pool::builder(&domain).largest_class(4096).build().unwrap();
    never_fits(&budget, || pool.take(MIB));
    never_fits(&budget, || Pool::builder(&domain).fixed(64, MIB / 128).build());
}

#[test]
fn a_connection_that_can_never_fit_beside_its_worker_fails_at_once() {
    let config = ConnectionConfig::new();
    let worker_bytes = Worker::estimate(&device());
    let estimate = config.estimate(&device(), 1, None).unwrap();
    let mut outcomes = Vec::new();
    for limit in (worker_bytes..estimate).step_by(500).chain([estimate]) {
        let (_, device) = limited(limit);
        let made = Worker::new(&device).unwrap().create(&config);
        outcomes.push(made.map(drop).map_err(|error| error.kind()));
    }
    outcomes.dedup();
    assert_eq!(outcomes, [Err(ErrorKind::SystemLimit), Ok(())]);

    let (budget, device) = limited(worker_bytes + KIB);
    let mut worker = Worker::new(&device).unwrap();
    never_fits(&budget, || worker.listen((local_ip(), 0).into()));
    never_fits(&budget, || worker.create_shared_receives(device.domain(), 100, 1));
}

#[test]
fn steps_that_can_never_fit_together_fail_at_once() {
    let budget = Budget::new(100);
    let owner = budget.owner("steps");
    let both = || Ok((owner.charge(60)?, owner.charge(60)?));
    let Poll::Ready(Err(error)) = poll(pin!(budget.wait_async(both))) else { panic!("it waits") };
    assert_eq!(error.kind(), ErrorKind::SystemLimit, "{error}");

    // What an attempt hands on may be freed by whoever has it then.
    let (sender, receiver) = mpsc::channel();
    let hand_on = || {
        sender.send(owner.charge(60)?).unwrap();
        owner.charge(60)
    };
    assert!(poll(pin!(budget.wait_async(hand_on))).is_pending());
    assert_eq!(receiver.try_iter().count(), 1);
}

fn is_readable(worker: &Worker) -> bool {
    let mut descriptors = [PollFd::new(worker, PollFlags::IN)];
    rustix::event::poll(&mut descriptors, Some(&Timespec::default())).unwrap() == 1
}

/// Polls and arms until the worker would sleep.
fn fall_asleep(end: &mut End) {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        end.pump();
        let due = end.worker.arm(Wake::Any).unwrap();
        if due.is_none_or(|due| due > Instant::now()) && !is_readable(&end.worker) {
            return;
        }
        assert!(Instant::now() < deadline, "the worker never sleeps");
    }
}

#[test]
fn dropping_a_handle_wakes_its_sleeping_worker() {
    let mut pair = Pair::new();
    let buffer = pair.buffer(b"lent");
    let loan = pair.a.worker.lend(&pair.to_b, buffer, Access::READ).unwrap();
    let listener = pair.a.worker.listen((local_ip(), 0).into()).unwrap();
    let queue = pair.a.worker.create_shared_receives(pair.device.domain(), 4, 1).unwrap();
    let handles: [Box<dyn Send>; 4] =
        [Box::new(listener), Box::new(queue), Box::new(loan), Box::new(pair.to_b)];
    for handle in handles {
        fall_asleep(&mut pair.a);
        thread::spawn(move || drop(handle)).join().unwrap();
        assert!(is_readable(&pair.a.worker));
    }
    fall_asleep(&mut pair.a);
}

#[test]
fn a_buffer_comes_back_from_a_dropped_connection_whose_worker_sleeps() {
    let (_, device) = limited(4 * MIB);
    let pool = Pool::builder(device.domain()).fixed(4096, 1).build().unwrap();
    let mut worker = Worker::new(&device).unwrap();
    let connection = worker.create(&ConnectionConfig::new()).unwrap();
    worker.receive(&connection, pool.take(4096).unwrap(), 0).unwrap();
    let listener = worker.listen((local_ip(), 0).into()).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || worker.wait(2 * TIMEOUT).unwrap());
        thread::sleep(Duration::from_millis(50));
        drop(connection);
        let taken = pool.take_timeout(4096, TIMEOUT);
        // A request to connect ends the worker's wait.
        let mut caller = Worker::new(&device).unwrap();
        let call = caller.create(&ConnectionConfig::new()).unwrap();
        caller.connect(&call, listener.local_addr(), &[]).unwrap();
        caller.wait_connected(&call).unwrap_err();
        taken.unwrap();
    });
}

#[test]
fn idle_memory_goes_for_the_budget_after_some_has_gone_for_a_cap() {
    let budget = Budget::new(8 * MIB);
    let owner = budget.owner_builder("capped").cap(6 * MIB).build().unwrap();
    let pool = Pool::builder(device().domain()).owner(&owner).build().unwrap();
    drop(take_many(&pool, 64 * KIB, 80));
    let other = budget.owner("other");
    let _rest = other.charge(other.available()).unwrap();
    assert_eq!(owner.charge(2 * MIB).unwrap().bytes(), 2 * MIB);
}

#[test]
fn a_reserve_of_the_estimate_makes_its_connections_however_full_the_budget() {
    let config = ConnectionConfig::new();
    let (budget, device) = limited(16 * MIB);
    let mut worker = Worker::new(&device).unwrap();
    let needed = config.estimate(&device, 5, None).unwrap() - Worker::estimate(&device);
    let peer = budget.owner_builder("peer").reserve(needed).build().unwrap();
    let hog = budget.owner("hog");
    let all = hog.charge(hog.available()).unwrap();
    let theirs = config.clone().domain(&device.domain().charged_to(&peer));
    let connections: Vec<_> = (0..5).map(|_| worker.create(&theirs).unwrap()).collect();

    // Nobody else comes to depend on what the peer has paid for, so it all goes with the peer.
    drop(all);
    let _other = worker.create(&config).unwrap();
    drop((connections, theirs, peer));
    let deadline = Instant::now() + TIMEOUT;
    while budget.ledger().owners.iter().any(|owner| owner.name == "peer") {
        assert!(Instant::now() < deadline, "{:?}", budget.ledger());
        worker.wait(Duration::from_millis(1)).unwrap();
    }
}

#[test]
fn waits_on_two_budgets_may_nest_in_either_order() {
    let budgets = [(); 2].map(|()| Budget::new(1));
    let gate = Arc::new(Barrier::new(2));
    let (sender, receiver) = mpsc::channel();
    for order in [[0, 1], [1, 0]] {
        let outer = budgets[order[0]].clone();
        let inner = budgets[order[1]].clone();
        let gate = gate.clone();
        let sender = sender.clone();
        thread::spawn(move || {
            let nested = || {
                gate.wait();
                inner.wait_timeout(Duration::MAX, || Ok(()))
            };
            sender.send(outer.wait_timeout(Duration::MAX, nested))
        });
    }
    for _ in 0..2 {
        receiver.recv_timeout(TIMEOUT).unwrap().unwrap();
    }
}

#[test]
fn a_waiter_that_overtakes_a_slow_attempt_gets_what_that_gives_back() {
    let budget = Budget::new(100);
    let owner = budget.owner("waiters");
    let _held = budget.owner("hog").charge(30).unwrap();
    let gate = Barrier::new(2);
    thread::scope(|scope| {
        let slow = scope.spawn(|| {
            budget.wait_timeout(Duration::ZERO, || {
                let first = owner.charge(50)?;
                gate.wait();
                gate.wait();
                Ok((first, owner.charge(50)?))
            })
        });
        gate.wait();
        let mut waiter = pin!(budget.wait_async(|| owner.charge(50)));
        let overtaking = poll(waiter.as_mut());
        gate.wait();
        assert_eq!(slow.join().unwrap().unwrap_err().kind(), ErrorKind::OverBudget);
        assert!(overtaking.is_pending());
        assert!(matches!(poll(waiter), Poll::Ready(Ok(_))));
    });
}
