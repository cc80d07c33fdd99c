//! Pools: what they hand out, and what that costs.

use std::{collections::BTreeMap, sync::mpsc, thread, time::Duration};

use bytes::Bytes;
use pinwise::{Access, Budget, Buffer, Domain, ErrorKind, Pool, Request, page_size};

use crate::pair::{Pair, contents, device, pattern};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// A domain that charges a budget of its own.
pub(crate) fn within(limit: usize) -> (Budget, Domain) {
    let budget = Budget::new(limit);
    let domain = device().domain().charged_to(&budget.owner("pool"));
    (budget, domain)
}

pub(crate) fn take_many(pool: &Pool, capacity: usize, count: usize) -> Vec<Buffer> {
    (0..count).map(|_| pool.take(capacity).unwrap()).collect()
}

#[test]
fn buffers_are_empty_aligned_apart_and_usable_to_their_last_byte() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::new(&domain).unwrap();
    assert_eq!(budget.ledger().total.mapped, 0);
    let mut live = BTreeMap::new();
    for len in (0..300).map(|i| i * i * (1 + i % 3) / 4) {
        let mut buffer = pool.take(len).unwrap();
        assert_eq!((buffer.len(), buffer.capacity()), (0, Pool::slot_size(len)));
        assert!((len..=2 * len.max(32)).contains(&buffer.capacity()));
        let alignment = if buffer.capacity() >= page_size() { page_size() } else { 64 };
        assert_eq!(buffer.as_ptr().addr() % alignment, 0);
        buffer.set_len(buffer.capacity()).unwrap();
        buffer.fill(1);
        live.insert(buffer.as_ptr_range().start, buffer);
    }
    assert_eq!(live.len(), 300);
    assert!(live.values().zip(live.keys().skip(1)).all(|(a, &b)| a.as_ptr_range().end <= b));
    assert_eq!(budget.ledger().total.in_use, live.values().map(Buffer::capacity).sum());
}

#[test]
fn nobody_sees_an_earlier_holders_bytes() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::new(&domain).unwrap();
    let _keeps_the_arena = pool.take(64).unwrap();
    // The same slot again, and then the same pages in another class.
    for (len, release) in [(20 * KIB, false), (20 * KIB, true), (32 * KIB, false)] {
        let mut buffer = pool.take(len).unwrap();
        buffer.extend_from(b"mine").unwrap();
        buffer.set_len(len).unwrap();
        assert!(buffer[4..].iter().all(|&byte| byte == 0));
        buffer.fill(0xee);
        drop(buffer);
        if release {
            budget.release_idle();
        }
    }
    assert_eq!(budget.ledger().counters.mappings, 1);
}

#[test]
fn the_classes_of_a_small_pool_share_one_small_arena() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::new(&domain).unwrap();
    let _buffers = [64, 1000, 4096].map(|len| pool.take(len).unwrap());
    let ledger = budget.ledger();
    assert_eq!((ledger.counters.registrations, ledger.total.registered), (1, 256 * KIB));
    let classes = pool.stats().classes;
    let classes: Vec<_> = classes.iter().map(|class| (class.size, class.in_use)).collect();
    assert_eq!(classes, [(64, 1), (1024, 1), (4096, 1)]);
}

#[test]
fn one_pool_serves_several_devices_with_all_of_each_slot() {
    let mut pairs = [Pair::new(), Pair::new()];
    let budget = Budget::new(64 * MIB);
    let builder = Pool::builder(pairs[0].device.domain()).owner(&budget.owner("pool"));
    let builder = builder.register(pairs[1].device.domain()).register(pairs[0].device.domain());
    let pool = builder.build().unwrap();
    for (seed, pair) in pairs.iter_mut().enumerate() {
        let mut message = pool.take(1100).unwrap();
        let bytes = pattern(seed, 1280);
        message.extend_from(&bytes).unwrap();
        pair.b.worker.receive(&pair.to_a, pool.take(1100).unwrap(), 0).unwrap();
        pair.post(Request::send(message));
        pair.done_at_a();
        assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], bytes);
    }
    let total = budget.ledger().total;
    assert_eq!(total.registered, 2 * total.mapped);
    pool.check_returned().unwrap();
}

#[test]
fn a_key_for_peers_ends_before_its_buffer_is_taken_again() {
    let mut pair = Pair::new();
    let pool = Pool::builder(pair.device.domain()).fixed(100, 1).build().unwrap();
    let mut buffer = pool.take(100).unwrap();
    buffer.set_len(100).unwrap();
    let exposed = buffer.expose(pair.device.domain(), Access::READ).unwrap();
    let remote = exposed.remote();
    assert_eq!(contents(&exposed), [0; 100]);
    drop(exposed);
    let mut next = pool.take(100).unwrap();
    next.extend_from(&[7; 100]).unwrap();
    pair.post(Request::read(pair.buffer(&[0; 100]), remote));
    assert!(pair.a.ended(&mut pair.b).result().is_err());
}

#[test]
fn a_buffer_above_the_largest_class_is_registered_alone_and_counted() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::builder(&domain).largest_class(64 * KIB).build().unwrap();
    let _in_a_class = pool.take(64 * KIB).unwrap();
    let before = budget.ledger().total;
    let large = pool.take(64 * KIB + 1).unwrap();
    assert_eq!((large.len(), large.capacity()), (0, 64 * KIB + page_size()));
    let ledger = budget.ledger();
    assert_eq!((ledger.counters.hard_way_calls, ledger.counters.hard_way_bytes), (1, 65537));
    assert_eq!(ledger.total.registered - before.registered, large.capacity());
    assert_eq!(ledger.total.in_use - before.in_use, large.capacity());
    drop(large);
    assert_eq!(budget.ledger().total, before);
    assert_eq!(pool.take(64 * MIB).unwrap_err().kind(), ErrorKind::SystemLimit);
    assert!(pool.take(usize::MAX).is_err() && pool.take(usize::MAX / 2).is_err());
}

#[test]
fn a_dropped_pool_frees_idle_memory_at_once_and_the_rest_as_it_comes_back() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::new(&domain).unwrap();
    let out = take_many(&pool, 4 * KIB, 2);
    drop(take_many(&pool, MIB, 2));
    assert_eq!(
        pool.check_returned().unwrap_err().to_string(),
        "8 KiB of the pool's buffers did not come back: 2 of 4 KiB"
    );
    drop(pool);
    let total = budget.ledger().total;
    assert_eq!((total.registered, total.in_use), (256 * KIB, 8 * KIB));
    thread::spawn(|| drop(out)).join().unwrap();
    assert_eq!(budget.ledger().total, Default::default());
}

#[test]
fn bytes_share_a_buffers_memory_until_the_last_is_dropped() {
    let pool = Pool::new(device().domain()).unwrap();
    let mut buffer = pool.take(100).unwrap();
    buffer.extend_from(b"hello, world").unwrap();
    let start = buffer.as_ptr();
    let tail = Bytes::from(buffer.freeze().slice(7..).unwrap()).slice(1..);
    assert_eq!((&tail[..], tail.as_ptr()), (&b"orld"[..], start.wrapping_add(8)));
    assert!(pool.check_returned().is_err());
    drop(tail);
    let mut again = pool.take(100).unwrap();
    again.extend_from(b"x").unwrap();
    assert_eq!(Bytes::from(again).as_ptr(), start);
    pool.check_returned().unwrap();
}

#[test]
fn an_estimate_is_what_the_pool_then_holds() {
    let buffers = [(100, 1000), (3000, 50), (4096, 300), (200_000, 10), (5 * MIB, 1)];
    for fixed in [false, true] {
        let (budget, domain) = within(64 * MIB);
        let mut builder = Pool::builder(&domain);
        for &(capacity, count) in buffers[..4].iter().filter(|_| fixed) {
            builder = builder.fixed(capacity, count);
        }
        let estimate = builder.estimate(&buffers).unwrap();
        assert_eq!(budget.ledger().peak, 0);
        let pool = builder.build().unwrap();
        let _taken = buffers.map(|(capacity, count)| take_many(&pool, capacity, count));
        assert_eq!(budget.ledger().total, estimate);
    }
}

#[test]
fn senseless_settings_are_refused() {
    let builder = Pool::builder(device().domain());
    for (builder, text) in [
        (builder.clone().fixed(100, 0), "at least 1 buffer"),
        (builder.clone().fixed(MIB, usize::MAX), "exceed the address space"),
        (builder.clone().fixed(100, 1).ageing(Duration::ZERO), "does not age"),
        (builder.clone().largest_class(2048 * MIB), "2 GiB is above the most, 1 GiB"),
        (builder.clone().numa_node(5000), "there is no NUMA node 5000"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(text), "{error}");
    }
    assert!(builder.estimate(&[(MIB, usize::MAX)]).is_err());
}

#[test]
fn a_warm_pool_allocates_maps_and_registers_nothing() {
    let mut pair = Pair::new();
    let budget = Budget::new(64 * MIB);
    let pool = Pool::builder(pair.device.domain()).owner(&budget.owner("pool")).build().unwrap();
    let bytes = pattern(0, 70_000);
    let mut rounds = |count| {
        allocation_counter::measure(|| {
            for len in [1, 700, 4096, 70_000].into_iter().cycle().take(count) {
                let mut message = pool.take(len).unwrap();
                message.extend_from(&bytes[..len]).unwrap();
                pair.b.worker.receive(&pair.to_a, pool.take(len).unwrap(), 0).unwrap();
                pair.post(Request::send(message));
                pair.done_at_a();
                assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], bytes[..len]);
            }
        })
    };
    assert!(rounds(40).count_total > 0, "warming up allocates, so the counter works");
    let warm = budget.ledger().counters;
    assert_eq!(rounds(200).count_total, 0);
    assert_eq!(budget.ledger().counters, warm);
}

#[test]
fn buffers_that_other_threads_drop_are_used_again() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::new(&domain).unwrap();
    thread::scope(|scope| {
        for _ in 0..3 {
            let (sender, receiver) = mpsc::sync_channel::<(u32, Buffer)>(8);
            let pool = &pool;
            scope.spawn(move || {
                for number in 0..5000u32 {
                    let mut buffer = pool.take(4096).unwrap();
                    buffer.extend_from(&number.to_le_bytes()).unwrap();
                    sender.send((number, buffer)).unwrap();
                }
            });
            scope.spawn(|| {
                for (number, buffer) in receiver {
                    assert_eq!(buffer[..], number.to_le_bytes());
                }
            });
        }
    });
    pool.check_returned().unwrap();
    // At most 30 are out at once, and each taker may add a slab at the same moment.
    assert!(pool.stats().classes[0].idle <= 30 + 3 * 16, "{:?}", pool.stats());
    budget.release_idle();
    assert_eq!(budget.ledger().total.mapped, 0);
}

#[test]
fn loops_that_share_a_budget_maintain_it_once_a_period() {
    let (budget, domain) = within(16 * MIB);
    let pool = Pool::builder(&domain).ageing(Duration::ZERO).build().unwrap();
    budget.maintain();
    drop(pool.take(100).unwrap());
    for _ in 0..5 {
        budget.maintain_every(Duration::MAX);
    }
    assert_ne!(pool.stats().mapped, 0);
    for _ in 0..5 {
        budget.maintain_every(Duration::ZERO);
    }
    assert_eq!(pool.stats().mapped, 0);
}
