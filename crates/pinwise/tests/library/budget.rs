//! The budget and its ledger.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use pinwise::{
    Access, Arena, Budget, Buffer, ConnectionConfig, Demand, ErrorKind, Features, Usage, Worker,
    machine_memory, page_size,
};

use crate::pair::{TIMEOUT, device, lacks};

const MIB: usize = 1 << 20;

#[test]
fn the_default_is_half_the_machine() {
    assert_eq!(Budget::process().limit(), machine_memory() / 2);
    let arena = Arena::builder(MIB).build().unwrap();
    let ledger = Budget::process().ledger();
    assert!(ledger.owners.iter().any(|o| o.name == "program" && o.usage.mapped >= arena.mapped()));
}

#[test]
fn everything_is_charged_to_its_owner_and_comes_back() {
    let budget = Budget::new(64 * MIB);
    let device = device().charged_to(&budget.owner("server"));
    let peer = device.domain().charged_to(&budget.owner("peer"));
    let usage = |name| budget.ledger().owners.into_iter().find(|o| o.name == name).unwrap().usage;

    let arena = Arena::new(device.domain(), MIB).unwrap();
    let small = arena.take_zeroed(1).unwrap();
    let mut foreign = Buffer::from(vec![0; page_size() + 1]);
    foreign.register(&peer).unwrap();
    let exposed = arena.take_zeroed(3 * page_size()).unwrap().expose(&peer, Access::READ).unwrap();
    let mut worker = Worker::new(&device).unwrap();
    let connection = worker.create(&ConnectionConfig::new().domain(&peer)).unwrap();

    let server = usage("server");
    let guest = usage("peer");
    assert_eq!((server.mapped, server.registered, server.in_use), (MIB, MIB, 64 + 3 * page_size()));
    assert_eq!(
        (guest.mapped, guest.other, guest.registered),
        (0, 2 * page_size(), 5 * page_size())
    );
    assert!(server.queues > 0 && guest.queues > 0);
    let total = budget.ledger().total;
    assert_eq!(total.charged, MIB + server.queues + guest.queues + guest.other);
    let pins = device.supports(Features::PINS_MEMORY);
    assert_eq!(total.pinned, if pins { total.registered } else { 0 });

    drop((connection, worker, exposed, foreign, small, arena));
    let ledger = budget.ledger();
    assert_eq!((ledger.total, ledger.peak), (Usage::default(), total.charged));
    assert_eq!((ledger.counters.mappings, ledger.counters.registrations), (1, 3));
}

#[test]
fn a_refusal_gives_the_numbers_and_says_whether_waiting_helps() {
    let budget = Budget::new(10 * MIB);
    let hog = budget.owner("hog");
    let other = budget.owner("other");
    let _held = hog.charge(7 * MIB).unwrap();
    let error = Arena::builder(4 * MIB).owner(&other).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OverBudget);
    assert_eq!(
        format!("{error:#}"),
        "cannot map 4 MiB: the memory budget is 10 MiB, and 7 MiB is held or reserved, 7 MiB of it by \
         \"hog\"\nhelp: raise the budget with `--memory` or `Budget::set_limit`"
    );
    let never = budget.wait_timeout(TIMEOUT, || other.charge(11 * MIB)).unwrap_err();
    assert_eq!(never.kind(), ErrorKind::SystemLimit);
    assert_eq!(other.charge(usize::MAX).unwrap_err().kind(), ErrorKind::SystemLimit);
    assert!(budget.set_limit(6 * MIB).is_err());
    budget.set_limit(11 * MIB).unwrap();
    assert_eq!(other.charge(4 * MIB).unwrap().bytes(), 4 * MIB);
}

#[test]
fn queues_are_refused_before_they_are_made() {
    // A connection on `shm` pays for its rings.
    let limit = if device().supports(pinwise::Features::SHARED_MEMORY) { 8 * MIB } else { MIB };
    let budget = Budget::new(limit);
    let mut worker = Worker::new(&device().charged_to(&budget.owner("worker"))).unwrap();
    let config = ConnectionConfig::new();
    let made: Vec<_> = std::iter::from_fn(|| worker.create(&config).ok()).take(10_000).collect();
    let error = worker.create(&config).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OverBudget, "{error}");
    assert!(error.to_string().contains("queue"), "{error}");
    assert!(made.len() > 5 && budget.ledger().peak <= limit);
}

#[test]
fn reserves_and_caps_keep_owners_apart() {
    let budget = Budget::new(100);
    let control = budget.owner_builder("control").reserve(30).build().unwrap();
    let peer = budget.owner_builder("peer").cap(50).build().unwrap();
    let bulk = budget.owner("bulk");
    let _greedy = peer.charge(50).unwrap();
    let error = peer.charge(1).unwrap_err();
    assert_eq!(error.to_string(), "cannot take 1 B: \"peer\" is capped at 50 B, and holds 50 B");
    assert_eq!(bulk.available(), 20);
    let _rest = bulk.charge(20).unwrap();
    assert!(bulk.charge(1).is_err() && budget.owner_builder("late").reserve(1).build().is_err());
    assert_eq!(
        bulk.charge(71).unwrap_err().kind(),
        ErrorKind::SystemLimit,
        "the reserve is never its"
    );
    assert!(budget.owner_builder("odd").reserve(2).cap(1).build().is_err());

    let reserved = control.charge(30).unwrap();
    assert!(control.charge(1).is_err());
    drop(control);
    assert_eq!(bulk.available(), 0);
    drop(reserved);
    assert_eq!(bulk.available(), 30);
}

#[test]
fn waiters_take_turns_and_never_pass_the_limit() {
    let budget = Budget::new(100);
    let owner = budget.owner("threads");
    thread::scope(|scope| {
        for size in [30, 45, 60, 100] {
            let budget = &budget;
            let owner = &owner;
            scope.spawn(move || {
                for _ in 0..200 {
                    // In two steps, so that a failed attempt gives something back.
                    let both = || Ok((owner.charge(10)?, owner.charge(size - 10)?));
                    let _held = budget.wait_timeout(TIMEOUT, both).unwrap();
                    thread::yield_now();
                }
            });
        }
    });
    assert_eq!((budget.ledger().peak, budget.ledger().total.charged), (100, 0));
}

#[test]
fn waiters_that_cannot_succeed_sleep_until_their_deadline() {
    let budget = Budget::new(100);
    let owner = budget.owner("threads");
    let attempts = AtomicUsize::new(0);
    let _held = owner.charge(80).unwrap();
    let attempt = || {
        attempts.fetch_add(1, Ordering::Relaxed);
        Ok((owner.charge(10)?, owner.charge(50)?))
    };
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let error = budget.wait_timeout(Duration::from_millis(100), attempt).unwrap_err();
                assert!(error.to_string().starts_with("waited 100ms: cannot take 50 B"), "{error}");
            });
        }
    });
    assert_eq!(attempts.into_inner(), 2);
}

#[tokio::test]
async fn a_task_waits_and_can_give_up() {
    let budget = Budget::new(MIB);
    let owner = budget.owner("tasks");
    let held = owner.charge(MIB).unwrap();
    let wait = move || {
        let owner = owner.clone();
        async move { owner.budget().wait_async(|| Arena::builder(MIB).owner(&owner).build()).await }
    };
    assert!(tokio::time::timeout(Duration::from_millis(20), wait()).await.is_err());
    let task = tokio::spawn(wait());
    tokio::task::yield_now().await;
    assert!(!task.is_finished());
    drop(held);
    assert_eq!(task.await.unwrap().unwrap().capacity(), MIB);
}

#[test]
fn an_estimate_is_what_the_ledger_then_shows() {
    if lacks(Features::SHARED_RECEIVES) {
        return;
    }
    let demand = Demand::new(100).sends("reply", 3).receives("call", 1).extra_sends("drain", 1);
    for shared in [None, Some(500)] {
        let budget = Budget::new(256 * MIB);
        let device = device().charged_to(&budget.owner("server"));
        let mut config = ConnectionConfig::new().demand(&demand);
        let estimate = config.estimate(&device, 30, shared).unwrap();
        let mut worker = Worker::new(&device).unwrap();
        let queue =
            shared.map(|depth| worker.create_shared_receives(device.domain(), depth, 1).unwrap());
        if let Some(queue) = &queue {
            config = config.shared_receives(queue);
        }
        let connections: Vec<_> = (0..30).map(|_| worker.create(&config).unwrap()).collect();
        let info = worker.info(&connections[0]).unwrap();
        assert_eq!(
            (info.send_depth, info.receive_depth),
            (301, if shared.is_some() { 0 } else { 100 })
        );
        let charged = budget.ledger().total.charged;
        assert!(charged.abs_diff(estimate) <= charged / 20, "{estimate} against {charged}");
    }
}

#[test]
fn a_demand_past_the_stated_limit_steps_down_only_for_sends() {
    let device = device().charged_to(&Budget::new(1 << 30).owner("worker"));
    let limit = device.capabilities().max_queue_depth;
    let mut worker = Worker::new(&device).unwrap();
    let sends = Demand::new(limit).sends("write", 2);
    let connection = worker.create(&ConnectionConfig::new().demand(&sends)).unwrap();
    assert!(worker.info(&connection).unwrap().send_depth <= limit);
    let receives = Demand::new(limit).receives("call", 2);
    let error = worker.create(&ConnectionConfig::new().demand(&receives)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLimit);
}
