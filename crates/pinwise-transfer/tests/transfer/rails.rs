//! Several paths to one peer, and their loss.

use std::{net::SocketAddr, time::Duration};

use pinwise::{Budget, Cards, Device};
use pinwise_testing::{
    PATIENCE,
    faulty::{Breakdown, Faults},
    own_host, pattern, until,
};
use pinwise_transfer::{Engine, ErrorKind, Lease};

use crate::{
    pair::{Pair, config, contents, fails},
    relay::{BACK, OUT},
};

const BYTES: u64 = 8 << 20;

/// Writes until two paths are up, and each has carried some of it.
fn use_both(pair: &Pair, lease: &Lease) {
    until("both rails to carry bytes", || {
        pair.run(pair.write(lease, 0..BYTES).silent()).unwrap();
        pair.initiator.stats().paths.iter().filter(|path| path.bytes > 0).count() == 2
    });
}

#[test]
fn a_silent_rail_is_fenced_before_the_transfer_is_done_and_used_again_later() {
    let (pair, relays) = Pair::relayed::<2>(BYTES, config().peer_timeout(Duration::from_secs(2)));
    let lease = pair.lease(0..BYTES);
    use_both(&pair, &lease);
    relays[0].hold_after(OUT, 1000);
    let lost = pair.initiator.stats().lost_paths;
    let mut round = 1;
    while pair.initiator.stats().lost_paths == lost {
        round += 1;
        pair.source.write_at(0, &pattern(round, BYTES as usize)).unwrap();
        pair.run(pair.write(&lease, 0..BYTES)).unwrap();
        lease.completed(PATIENCE).unwrap();
        assert!(contents(&pair.cache) == pattern(round, BYTES as usize));
    }
    // The lease is still open, but what the lost path holds must not land on the owner's next bytes.
    pair.cache.write_at(0, &vec![0; BYTES as usize]).unwrap();
    relays[0].resume();
    pair.warm(&lease);
    assert!(contents(&pair.cache) == vec![0; BYTES as usize]);
    assert_eq!(lease.try_completed().unwrap(), None);
    use_both(&pair, &lease);
}

#[test]
fn a_notice_whose_reply_is_lost_comes_once_and_nothing_is_written_after_it() {
    let (pair, [relay]) = Pair::relayed(100, config());
    let lease = pair.lease(0..100);
    pair.warm(&lease);
    relay.hold_after(BACK, 0);
    let transfer = pair.initiator.submit(pair.write(&lease, 0..100).notice(b"once")).unwrap();
    assert_eq!(lease.completed(PATIENCE).unwrap(), b"once");
    pair.cache.write_at(0, &[5; 100]).unwrap();
    relay.cut();
    transfer.wait().unwrap();
    assert_eq!(contents(&pair.cache), [5; 100]);
    assert_eq!(lease.try_completed().unwrap(), None);
}

#[test]
fn reads_and_writes_survive_cut_connections() {
    let (pair, relays) = Pair::relayed::<2>(BYTES, config());
    let lease = pair.lease(0..BYTES);
    for (way, seed) in [(OUT, 2), (BACK, 3)] {
        let (from, to) =
            if way == OUT { (&pair.source, &pair.cache) } else { (&pair.cache, &pair.source) };
        from.write_at(0, &pattern(seed, BYTES as usize)).unwrap();
        relays.iter().for_each(|relay| relay.hold_after(way, 300_000));
        let batch =
            if way == OUT { pair.write(&lease, 0..BYTES) } else { pair.read(&lease, 0..BYTES) };
        let transfer = pair.initiator.submit(batch).unwrap();
        until("held bytes", || relays.iter().any(|relay| relay.is_holding(way)));
        relays.iter().for_each(|relay| relay.cut());
        transfer.wait().unwrap();
        assert!(contents(to) == pattern(seed, BYTES as usize));
    }
}

/// An initiator with two cards that can fail, and an owner that both reach.
fn on_faulty_cards() -> (Pair, [Faults; 2]) {
    let ips = [own_host(), own_host()];
    let faults = [Faults::default(), Faults::default()];
    let devices = [0, 1].map(|card| {
        faults[card].state().address = Some(ips[card]);
        Device::from_provider(faults[card].device(4096)).unwrap()
    });
    let cards = Cards::of(devices).unwrap().charged_to(&Budget::new(64 << 20).owner("cards"));
    let listen = config().listen(ips.map(|ip| SocketAddr::new(ip, 0)));
    let owner = crate::pair::start_on(&pinwise_testing::soft(), listen.clone());
    (Pair::of(owner, Engine::start(cards, listen).unwrap(), BYTES), faults)
}

#[test]
fn a_card_that_fails_unused_is_let_go_and_keeps_nothing_from_being_registered() {
    for registers_at_once in [false, true] {
        let (pair, faults) = on_faulty_cards();
        faults[1].state().breakdown = Some(Breakdown::Announced);
        faults[1].state().max_regions = Some(0);
        if registers_at_once {
            pair.initiator.register(vec![0]).unwrap();
        }
        until("the card's MRs to go", || faults[1].state().regions.is_empty());
        assert_eq!(pair.initiator.devices().len(), 1);
        pair.run(pair.write(&pair.lease(0..BYTES), 0..BYTES)).unwrap();
        assert!(contents(&pair.cache) == pattern(1, BYTES as usize));
    }
}

#[test]
fn a_failed_card_leaves_the_work_to_the_other() {
    let (pair, faults) = on_faulty_cards();
    let lease = pair.lease(0..BYTES);
    use_both(&pair, &lease);
    pair.source.write_at(0, &pattern(2, BYTES as usize)).unwrap();
    let transfer = pair.initiator.submit(pair.write(&lease, 0..BYTES)).unwrap();
    faults[0].state().breakdown = Some(Breakdown::Announced);
    transfer.wait().unwrap();
    assert!(contents(&pair.cache) == pattern(2, BYTES as usize));
    pair.source.write_at(0, &pattern(3, BYTES as usize)).unwrap();
    pair.run(pair.write(&lease, 0..BYTES)).unwrap();
    assert!(contents(&pair.cache) == pattern(3, BYTES as usize));
}

#[test]
fn a_timeout_says_what_was_in_the_way() {
    let (pair, [relay]) = Pair::relayed(1, config().peer_timeout(Duration::from_millis(10)));
    let lease = pair.lease(0..1);
    relay.hold_after(OUT, 0);
    until("a dial to fail within the transfer's time", || {
        let write = pair.write(&lease, 0..1).timeout(Duration::from_millis(100));
        fails(pair.run(write), ErrorKind::TimedOut, "timed out")
            .to_string()
            .contains("cannot connect")
    });
}
