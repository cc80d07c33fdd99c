//! When an engine takes `shm` by itself, and how it does without.

use std::net::SocketAddr;

use pinwise::{
    Budget, Device, Owner,
    gpu::{Gpu, Vendor},
};
use pinwise_fake_cards::{Card, Release, on};
use pinwise_gpu_stand_in::{CUDA, StandIn};
use pinwise_runtime::Endpoint;
use pinwise_testing::{
    own_host, pattern, soft,
    users::{STRANGER, as_stranger, lacks_root},
};
use pinwise_transfer::{Config, Engine, ErrorKind};

use crate::pair::{PAGE, Pair, config, contents, fails, start_on};

const BYTES: u64 = 300 * PAGE;

fn on_loopback() -> Config {
    config().listen([SocketAddr::from(([127, 0, 0, 1], 0))])
}

fn taking_shm(config: Config) -> Engine {
    start_on(&soft(), config.shared_memory(true))
}

/// Writes and reads all of the cache, and returns the devices of the paths that did that.
fn devices_used(pair: &Pair) -> Vec<String> {
    let lease = pair.lease(0..BYTES);
    pair.run(pair.write(&lease, 0..BYTES).silent()).unwrap();
    assert!(contents(&pair.cache) == pattern(1, BYTES as usize));
    pair.cache.write_at(0, &pattern(2, BYTES as usize)).unwrap();
    pair.run(pair.read(&lease, 0..BYTES).silent()).unwrap();
    assert!(contents(&pair.source) == pattern(2, BYTES as usize));
    pair.initiator.stats().paths.into_iter().map(|path| path.device).collect()
}

#[test]
fn it_is_taken_unless_a_device_is_named() {
    if Device::list().is_ok_and(|names| names == [Device::SOFT]) {
        let start = || Engine::start(Endpoint::new().unwrap(), on_loopback()).unwrap();
        let pair = Pair::of(start(), start(), BYTES);
        assert_eq!(devices_used(&pair), ["shm"]);
        assert_eq!(pair.owner.devices().len(), 1);
    }
    let start = || Engine::start(Endpoint::open(["soft"]).unwrap(), on_loopback()).unwrap();
    assert_eq!(devices_used(&Pair::of(start(), start(), BYTES)), ["soft"]);
}

#[test]
fn one_path_stands_for_all_rails_and_all_are_dialled_without_it() {
    let rails = || config().listen([own_host(), own_host()].map(|ip| SocketAddr::new(ip, 0)));
    let pair = Pair::of(taking_shm(rails()), taking_shm(on_loopback()), BYTES);
    assert_eq!(devices_used(&pair), ["shm"]);
    let pair = Pair::of(start_on(&soft(), rails()), taking_shm(on_loopback()), BYTES);
    devices_used(&pair);
    pinwise_testing::until("both rails", || pair.initiator.stats().paths.len() == 2);
}

#[test]
fn another_engine_on_the_same_shm_port_is_passed_over() {
    let address = SocketAddr::new(own_host(), 7000);
    let _other = start_on(&Device::open(Device::SHM).unwrap(), config().listen([address]));
    let pair = Pair::of(taking_shm(config().listen([address])), taking_shm(on_loopback()), BYTES);
    assert_eq!(devices_used(&pair), ["soft"]);
}

#[test]
fn an_end_that_is_short_of_memory_does_without() {
    for owner_is_short in [false, true] {
        let owners = [(); 2].map(|()| Budget::new(32 << 20).owner("engine"));
        let start = |owner: &Owner| {
            Engine::start(soft().charged_to(owner), on_loopback().shared_memory(true)).unwrap()
        };
        let pair = Pair::of(start(&owners[1]), start(&owners[0]), BYTES);
        let _taken = owners[usize::from(owner_is_short)].charge(20 << 20).unwrap();
        assert_eq!(devices_used(&pair), ["soft"]);
    }
}

#[test]
fn an_end_with_gpu_memory_leaves_it_for_its_card() {
    on(Card::Mlx5, Release::System, |setup| {
        let _stand_in = StandIn::load(CUDA);
        let gpu = Gpu::open(Vendor::Cuda, 0).unwrap();
        let card = Device::open(setup.device()).unwrap();
        let start = || start_on(&card, on_loopback().shared_memory(true));
        for (at_owner, is_connected) in [(false, false), (false, true), (true, false), (true, true)]
        {
            let mut pair = Pair::of(start(), start(), BYTES);
            if is_connected {
                assert_eq!(devices_used(&pair), ["shm"]);
            }
            let tensor = gpu.allocate(BYTES as usize).unwrap();
            if at_owner {
                pair.cache = pair.owner.register(tensor).unwrap();
            } else {
                pair.source = pair.initiator.register(tensor).unwrap();
            }
            pair.source.write_at(0, &pattern(1, BYTES as usize)).unwrap();
            assert_eq!(devices_used(&pair), [setup.device()], "{at_owner}, {is_connected}");
        }
    });
}

#[test]
fn a_revoked_lease_is_stale_and_a_closed_peer_unreachable() {
    let pair = Pair::of(taking_shm(on_loopback()), taking_shm(on_loopback()), BYTES);
    let revoked = pair.lease(0..BYTES);
    revoked.revoke();
    fails(pair.run(pair.write(&revoked, 0..BYTES)), ErrorKind::Stale, "cannot write");
    assert_eq!(devices_used(&pair), ["shm"]);
    let lease = pair.lease(0..BYTES);
    pair.owner.close();
    pinwise_testing::until("the path's end", || pair.initiator.stats().paths.is_empty());
    fails(pair.run(pair.write(&lease, 0..BYTES)), ErrorKind::Unreachable, "refused");
}

#[test]
fn a_peer_of_another_user_is_reached_without_it() {
    if lacks_root() {
        return;
    }
    let stranger = || as_stranger(|| taking_shm(on_loopback()));
    assert_eq!(devices_used(&Pair::of(stranger(), taking_shm(on_loopback()), BYTES)), ["soft"]);
    assert_eq!(devices_used(&Pair::of(taking_shm(on_loopback()), stranger(), BYTES)), ["soft"]);
}

#[test]
fn by_name_it_fails_for_a_user_whom_either_end_does_not_admit() {
    if lacks_root() {
        return;
    }
    let start = |users: &str| start_on(&Device::open_shm(users).unwrap(), on_loopback());
    for admitted in [String::new(), STRANGER.to_string()] {
        let pair = Pair::of(as_stranger(|| start("")), start(&admitted), BYTES);
        let outcome = pair.run(pair.write(&pair.lease(0..BYTES), 0..BYTES));
        let error = fails(outcome, ErrorKind::Rejected, "on shm");
        assert!(error.help().unwrap().contains("PINWISE_SHM_USERS"), "{error:?}");
    }
}

#[test]
fn by_name_it_says_that_the_peer_must_be_on_it_too() {
    let initiator = start_on(&Device::open(Device::SHM).unwrap(), on_loopback());
    let owner = start_on(&soft(), config().listen([SocketAddr::new(own_host(), 7000)]));
    let pair = Pair::of(owner, initiator, BYTES);
    let outcome = pair.run(pair.write(&pair.lease(0..BYTES), 0..BYTES));
    let error = fails(outcome, ErrorKind::Unreachable, "refused");
    assert!(error.help().unwrap().contains("on shm too"), "{error:?}");
}
