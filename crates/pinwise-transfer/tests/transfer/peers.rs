//! Idle peers, more peers than the budget holds, and many leases.

use std::time::Duration;

use pinwise::{Budget, Device, Features, Worker};
use pinwise_testing::{PATIENCE, device, until};
use pinwise_transfer::{Engine, ErrorKind, Ranges};

use crate::pair::{PAGE, Pair, config, contents, fails, start, start_on};

fn for_a_few_peers(device: &Device) -> Budget {
    let rings = if device.supports(Features::SHARED_MEMORY) { 12 << 20 } else { 0 };
    Budget::new(Worker::estimate(device) + (400 << 10) + rings)
}

/// The first budget is too small for the worker and the rings alone. The second is so only with the rest.
#[test]
fn a_budget_that_holds_no_connection_is_not_waited_for() {
    let shm = Device::open(Device::SHM).unwrap();
    let config = || config().listen([([127, 0, 0, 1], 0).into()]);
    for limit in [600 << 10, 1 << 20] {
        let small = || Engine::start(shm.charged_to(&Budget::new(limit).owner("small")), config());
        let pair = Pair::of(small().unwrap(), start_on(&shm, config()), PAGE);
        let outcome = pair.run(pair.write(&pair.lease(0..PAGE), 0..PAGE));
        fails(outcome, ErrorKind::SystemLimit, "the peer's memory budget is too small");

        let pair = Pair::of(start_on(&shm, config()), small().unwrap(), PAGE);
        let outcome = pair.run(pair.write(&pair.lease(0..PAGE), 0..PAGE));
        let error = fails(outcome, ErrorKind::SystemLimit, "one peer needs a budget of");
        assert_eq!(error.limit(), Some("memory"));
    }
}

#[test]
fn idle_connections_age_out_and_come_back() {
    let pair =
        Pair::of(start(config()), start(config().idle_timeout(Duration::from_millis(20))), PAGE);
    let lease = pair.lease(0..PAGE);
    for _ in 0..2 {
        pair.run(pair.write(&lease, 0..PAGE)).unwrap();
        until("the path to close", || pair.owner.stats().accepted == 0);
    }
    lease.revoke();
    assert_eq!(pair.owner.stats().fences, 0);
}

#[test]
fn an_idle_path_makes_way_at_either_end() {
    let device = device();
    for is_owner in [true, false] {
        let budget = for_a_few_peers(&device);
        let small = Engine::start(device.charged_to(&budget.owner("small")), config()).unwrap();
        let mut pairs = Vec::new();
        for _ in 0..50 {
            let engines = [small.clone(), start(config())];
            let [owner, initiator] =
                if is_owner { engines } else { [engines[1].clone(), small.clone()] };
            let pair = Pair::of(owner, initiator, PAGE);
            pair.run(pair.write(&pair.lease(0..PAGE), 0..PAGE)).unwrap();
            assert_eq!(contents(&pair.cache), contents(&pair.source));
            pairs.push(pair);
        }
        let stats = small.stats();
        assert!(stats.accepted + stats.paths.len() < 50, "{stats:?}");
    }
}

#[test]
fn an_idle_path_makes_way_without_tickets() {
    let device = device();
    let budget = for_a_few_peers(&device);
    let small = Engine::start(device.charged_to(&budget.owner("small")), config().ticketless(true));
    let small = small.unwrap();
    let peers: Vec<_> = (0..50).map(|_| start(config())).collect();
    for peer in &peers {
        peer.probe(small.addresses()[0], PATIENCE).unwrap().wait().unwrap();
    }
    assert!(small.stats().accepted < 50);
}

#[test]
fn an_advertised_host_gets_the_port_that_is_listened_on() {
    let engine = start(config().advertise([pinwise_testing::any_port()]));
    assert_eq!(engine.addresses(), engine.local_addrs());
}

#[test]
fn closing_gives_the_whole_budget_back() {
    let device = device();
    let budget = Budget::new(64 << 20);
    let owner = budget.owner("both");
    let start = || Engine::start(device.charged_to(&owner), config()).unwrap();
    let pair = Pair::of(start(), start(), PAGE);
    pair.run(pair.write(&pair.lease(0..PAGE), 0..PAGE)).unwrap();
    drop(pair);
    until("the budget to be empty", || owner.available() == 64 << 20);
}

#[test]
fn thousands_of_leases_are_written_at_once() {
    const COUNT: u64 = 2000;
    let pair = Pair::new(COUNT * 8);
    let page = |index| Ranges::pages([index], 8);
    let leases: Vec<_> = (0..COUNT).map(|index| pair.lease(page(index))).collect();
    let submit = |(index, lease)| pair.initiator.submit(pair.write(lease, page(index))).unwrap();
    for transfer in (0..).zip(&leases).map(submit).collect::<Vec<_>>() {
        transfer.wait().unwrap();
    }
    assert!(contents(&pair.cache) == contents(&pair.source));
    assert!(leases.iter().all(|lease| lease.try_completed().unwrap().is_some()));
    pair.cache.unregister();
}
