//! The region cache.

use std::time::Duration;

use pinwise::{
    Access, Arena, Budget, ConnectionConfig, Device, ErrorKind, RegionCache, RegionOptions,
    Request, Usage, page_size,
};

use crate::pair::{End, Pair, connect, contents, device, pattern};

const MIB: usize = 1 << 20;

fn plain() -> RegionOptions {
    RegionOptions::new()
}

fn counts(budget: &Budget) -> (u64, u64, u64) {
    let counters = budget.ledger().counters;
    (counters.cache_hits, counters.cache_misses, counters.cache_evictions)
}

#[test]
fn a_small_request_never_gets_a_giant_region() {
    // On `soft` whatever the device, as a guest has no gibibyte to pin.
    let budget = Budget::new(2 << 30);
    let device = Device::open("soft").unwrap();
    let cache = RegionCache::builder(&budget.owner("cache")).build();
    drop(cache.take(device.domain(), 1 << 30, plain()).unwrap());
    assert_eq!(cache.take(device.domain(), 4096, plain()).unwrap().capacity(), page_size());
    assert_eq!(counts(&budget), (0, 2, 0));
    assert_eq!(cache.take(device.domain(), 600 * MIB, plain()).unwrap().capacity(), 1 << 30);
    assert_eq!(counts(&budget), (1, 2, 0));
    let waste = 424 * MIB + page_size() - 4096;
    assert_eq!(budget.ledger().counters.cache_waste_bytes, waste as u64);
}

#[test]
fn a_hit_keeps_its_key_and_carries_data() {
    let Pair { device, arena, mut a, .. } = Pair::unconnected(&ConnectionConfig::new());
    let budget = Budget::new(16 * MIB);
    let cache = RegionCache::builder(&budget.owner("cache")).reuse_keys(true).build();
    let peer = device.create_domain().unwrap();
    let mut b = End::new(&device);
    let to_b = a.worker.create(&ConnectionConfig::new()).unwrap();
    let to_a = b.worker.create(&ConnectionConfig::new().domain(&peer)).unwrap();
    connect(&mut a, &to_b, &mut b, &to_a);
    let mut keys = Vec::new();
    for (seed, len) in [20_000, 15_000, 20_001].into_iter().enumerate() {
        let region = cache.expose(&peer, len, Access::WRITE, plain()).unwrap();
        assert_eq!(budget.ledger().total.in_use, 20_000usize.next_multiple_of(page_size()));
        assert!(contents(&region) == vec![0; len], "its last holder's bytes are still there");
        let mut source = arena.take_zeroed(len).unwrap();
        source.copy_from_slice(&pattern(seed, len));
        a.worker.post(&to_b, Request::write(source, region.remote())).unwrap();
        a.worker.post(&to_b, Request::read((), pinwise::Remote::default())).unwrap();
        for _ in 0..2 {
            a.done(&mut b);
        }
        assert_eq!(contents(&region), pattern(seed, len));
        keys.push(region.remote().key());
    }
    assert_eq!(keys, [keys[0]; 3]);
    assert_eq!((budget.ledger().counters.registrations, budget.ledger().total.in_use), (1, 0));
    cache.forget(&peer);
    assert_eq!(budget.ledger().total, Usage::default());
}

#[test]
fn a_key_for_peers_is_never_reused_for_another() {
    let budget = Budget::new(16 * MIB);
    let device = device();
    let cache = RegionCache::builder(&budget.owner("cache")).reuse_keys(true).build();
    let first = device.create_domain().unwrap();
    let second = device.create_domain().unwrap();
    for domain in [&first, &second, device.domain(), device.domain()] {
        let region = cache.expose(domain, 5000, Access::READ, plain()).unwrap();
        assert_eq!(contents(&region), [0; 5000]);
        region.write_at(0, &[7; 5000]).unwrap();
    }
    drop(cache.expose(&first, 5000, Access::WRITE, plain()).unwrap());
    drop(cache.expose(&first, 5000, Access::READ, plain().relaxed_ordering(true)).unwrap());
    assert_eq!(counts(&budget), (0, 6, 0));

    // A revoked region, or one that was exposed on the side, does not come back as it went.
    drop(cache.expose(&first, 5000, Access::READ, plain()).unwrap().revoke().unwrap());
    drop(cache.expose(&first, 5000, Access::READ, plain()).unwrap());
    assert_eq!(counts(&budget), (1, 7, 0));
    let mut buffer = cache.take(&first, 100, plain()).unwrap();
    buffer.copy_from(b"secret").unwrap();
    let before = budget.ledger().total.registered;
    drop(buffer.expose(&second.charged_to(&budget.owner("side")), Access::READ).unwrap());
    assert_eq!(budget.ledger().total.registered, before);
    let mut again = cache.take(&first, 100, plain()).unwrap();
    again.set_len(6).unwrap();
    assert_eq!((&again[..], counts(&budget)), (&[0; 6][..], (2, 8, 0)));
}

#[test]
fn bounds_evict_first_and_then_refuse() {
    let budget = Budget::new(16 * MIB);
    let device = device();
    let page = page_size();
    let cache =
        RegionCache::builder(&budget.owner("cache")).max_bytes(10 * page).max_regions(3).build();
    let take = |pages: usize| cache.take(device.domain(), pages * page, plain());
    drop([take(1).unwrap(), take(3).unwrap()]);
    let large = take(8).unwrap();
    assert_eq!((counts(&budget), budget.ledger().total.registered), ((0, 3, 2), 8 * page));
    assert_eq!(take(3).unwrap_err().kind(), ErrorKind::OverBudget);
    assert_eq!(take(11).unwrap_err().kind(), ErrorKind::SystemLimit);
    drop(large);
    let _three = [(); 3].map(|()| take(1).unwrap());
    let error = take(1).unwrap_err();
    assert!(error.to_string().contains("bounded at 3 regions"), "{error}");
}

#[test]
fn idle_regions_go_before_anyone_is_refused() {
    let budget = Budget::new(4 * MIB);
    let device = device();
    let cache = RegionCache::builder(&budget.owner("cache")).build();
    drop(
        (0..20).map(|_| cache.take(device.domain(), 100_000, plain()).unwrap()).collect::<Vec<_>>(),
    );
    let held = cache.take(device.domain(), MIB, plain()).unwrap();
    assert!(budget.ledger().total.charged >= 3 * MIB);
    let other = budget.owner("other");
    // One page is left for the records of the region that is held.
    let arena = Arena::builder(3 * MIB - page_size()).owner(&other).build().unwrap();
    assert_eq!(counts(&budget).2, 20);
    let waiter = std::thread::spawn(move || {
        other.budget().wait_timeout(crate::pair::TIMEOUT, || other.charge(MIB))
    });
    drop(held);
    assert_eq!(waiter.join().unwrap().unwrap().bytes(), MIB);
    drop(arena);
}

#[test]
fn standing_classes_refill_and_odd_ones_age_out() {
    let budget = Budget::new(16 * MIB);
    let device = device();
    let page = page_size();
    let cache = RegionCache::builder(&budget.owner("cache")).ageing(Duration::ZERO).build();
    let domain = device.domain();
    let registered = || budget.ledger().total.registered / page;
    cache.keep_ready(domain, 2 * page, Access::WRITE, plain(), 2..=4).unwrap();
    let cookie = || cache.expose(domain, page + 1, Access::WRITE, plain()).unwrap();
    drop([cookie(), cookie()]);
    budget.maintain();
    assert_eq!(
        registered(),
        2 * 2,
        "the used keys have ended, and it is not yet below the low mark"
    );
    drop((cookie(), cache.take(domain, 7 * page, plain()).unwrap()));
    assert_eq!(registered(), 2 + 7);
    budget.maintain();
    assert_eq!((registered(), counts(&budget)), (4 * 2, (3, 1, 1)));
    drop(cache);
    assert_eq!(budget.ledger().total, Usage::default());
}

#[test]
fn declaring_a_standing_class_again_only_tops_it_up() {
    let budget = Budget::new(16 * MIB);
    let device = device();
    let page = page_size();
    let cache = RegionCache::builder(&budget.owner("cache")).build();
    for (high, regions) in [(4, 4), (4, 4), (6, 6), (2, 6)] {
        cache.keep_ready(device.domain(), page, Access::WRITE, plain(), 1..=high).unwrap();
        assert_eq!(budget.ledger().total.registered, regions * page);
    }
}

#[test]
fn a_late_write_does_not_reach_the_next_holder_of_a_region() {
    let Pair { device, mut a, .. } = Pair::unconnected(&ConnectionConfig::new());
    let cache = RegionCache::builder(device.domain().owner()).build();
    let peer = device.create_domain().unwrap();
    let mut b = End::new(&device);
    let to_b = a.worker.create(&ConnectionConfig::new()).unwrap();
    let to_a = b.worker.create(&ConnectionConfig::new().domain(&peer)).unwrap();
    connect(&mut a, &to_b, &mut b, &to_a);
    let dropped = cache.expose(&peer, 100, Access::WRITE, plain()).unwrap().remote();
    let next = cache.expose(&peer, 100, Access::WRITE, plain()).unwrap();
    assert_ne!(next.remote().key(), dropped.key());
    a.worker.post(&to_b, Request::write(b"late", dropped)).unwrap();
    b.closed(&mut a);
    assert_eq!(contents(&next), [0; 100]);
}

#[test]
fn kept_contents_stay_within_their_cache() {
    let device = device();
    let budget = Budget::new(64 * MIB);
    let cache = |keeps| RegionCache::builder(&budget.owner("cache")).keep_contents(keeps).build();
    let swap = |cache: &RegionCache, byte| {
        let mut buffer = cache.take(device.domain(), 8192, plain()).unwrap();
        buffer.set_len(8192).unwrap();
        let found = buffer.to_vec();
        buffer.fill(byte);
        found
    };
    let keeping = cache(true);
    assert_eq!(swap(&keeping, 1), [0; 8192]);
    assert_eq!(swap(&keeping, 2), [1; 8192]);
    assert_eq!(swap(&cache(true), 3), [0; 8192]);

    let clearing = cache(false);
    assert_eq!([swap(&clearing, 4), swap(&clearing, 5)], [[0; 8192]; 2]);
}
