//! What many peers cost the owner of a cache. Each is an engine of its own, in the other process.

use std::{ops::Range, process::Command, time::Duration};

use pinwise::{Budget, Device, Features};
use pinwise_testing::{any_port, device};
use pinwise_transfer::{Access, Config, Engine, Footprint, Lease, Region};

use crate::peer::{Peer, allow_many_files};

struct Crowd {
    peer: Peer,
    lease: Lease,
    cache: Region,
    engine: Engine,
}

impl Crowd {
    fn new(device: &Device, cache_bytes: usize) -> Self {
        allow_many_files();
        let config = Config::new().listen([any_port()]).idle_timeout(Duration::from_secs(3600));
        let engine = Engine::start(device, config).unwrap();
        let cache = engine.register(vec![0; cache_bytes]).unwrap();
        let lease = cache.lease(0..cache_bytes as u64, Access::WRITE, Duration::MAX).unwrap();
        let peer = Peer::remote().unwrap_or_else(|| Peer::child(device));
        Self { peer, lease, cache, engine }
    }

    /// Each of these peers connects, writes its word, and stays.
    fn admit(&mut self, numbers: Range<usize>) {
        for number in numbers.clone() {
            self.peer.ask(&format!("join {} {number}", self.lease.ticket()));
            let mut word = [0; 8];
            self.cache.read_at(number * 8, &mut word).unwrap();
            assert_eq!(u64::from_le_bytes(word), !(number as u64));
        }
        assert_eq!(self.engine.stats().accepted, numbers.end);
    }
}

#[test]
fn a_thousand_peers_fit_64_mib_beside_a_larger_cache() {
    // On `shm`, the rings come on top.
    let rings = if device().supports(Features::SHARED_MEMORY) { 1000 * (640 << 10) } else { 0 };
    let budget = Budget::new((64 << 20) + rings);
    let device = device().charged_to(&budget.owner("transfer"));
    let mut crowd = Crowd::new(&device, 128 << 20);
    crowd.admit(0..1000);
    assert_planned(&budget, &device, &Footprint::target(&device), 1000);
}

#[test]
fn an_initiator_takes_what_its_plan_says() {
    const PEERS: usize = 24;
    let budget = Budget::new(64 << 20);
    let charged = device().charged_to(&budget.owner("transfer"));
    let config = Config::new().listen([any_port()]).idle_timeout(Duration::from_secs(3600));
    let engine = Engine::start(&charged, config.clone()).unwrap();
    let source = engine.register(vec![1; 8]).unwrap();
    let mut caches = Vec::new();
    for _ in 0..PEERS {
        let peer = Engine::start(device(), config.clone()).unwrap();
        let cache = peer.register(vec![0; 8]).unwrap();
        let lease = cache.lease(0..8, Access::WRITE, Duration::MAX).unwrap();
        engine.write(lease.ticket(), &source, 0..8).unwrap();
        caches.push((lease, cache));
    }
    assert_planned(&budget, &charged, &Footprint::initiator(&charged), PEERS);
}

#[track_caller]
fn assert_planned(budget: &Budget, device: &Device, footprint: &Footprint, peers: usize) {
    let charged = budget.ledger().total.charged as u64;
    let planned = pinwise_plan::predict(device, footprint, peers).unwrap().totals.charged_bytes;
    println!("{peers} peers: {charged} bytes charged, and {planned} planned");
    assert!(charged.abs_diff(planned) <= planned / 10, "{:?}", budget.ledger().total);
}

#[test]
#[ignore = "it weighs the whole machine, so the lab runs it in a guest"]
fn an_idle_peer_takes_little_of_a_guests_memory() {
    const PEERS: usize = 64;
    let free_kib = || -> usize {
        let output = Command::new("free-kib").output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
    };
    let mut crowd = Crowd::new(&device(), 4096);
    // The first peer brings in the program's pages, and what all peers share.
    crowd.admit(0..1);
    let before = free_kib();
    crowd.admit(1..1 + PEERS);
    let each = before.saturating_sub(free_kib()) / PEERS;
    println!("{each} KiB for each of {PEERS} idle peers");
    assert!(each <= 64);
}
