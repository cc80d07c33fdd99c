//! Two honest ends deliver every message once and in order.

use super::{End, pool, world::World};
use crate::Counters;

/// Says which schedule it was, if one fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

fn run_schedules(seeds: std::ops::Range<u64>) {
    let pool = pool();
    let mut seen = Vec::new();
    for seed in seeds.map(Seed) {
        let mut world = World::new(&pool, seed.0);
        for _ in 0..150 {
            world.step();
        }
        world.settle();
        world.assert_delivered();
        seen.extend(world.ends.map(|end| end.protocol.counters));
    }
    let counters: [fn(&Counters) -> u64; 10] = [
        |it| it.ib_connect_raced,
        |it| it.ib_listen_closed_stale,
        |it| it.send_retransmitted,
        |it| it.recv_drop_old_seq,
        |it| it.cong_send_blocked,
        |it| it.cong_send_held,
        |it| it.recv_refused,
        |it| it.ib_tx_throttle,
        |it| it.send_offered,
        |it| it.recv_fetched,
    ];
    let sums = counters.map(|counter| seen.iter().map(counter).sum::<u64>());
    println!("{sums:?}");
    assert!(sums.iter().all(|&sum| sum >= 20), "the schedules miss a case: {sums:?}");
}

#[test]
fn five_thousand_schedules_deliver_once_and_in_order() {
    run_schedules(0..5000);
}

#[test]
fn five_thousand_more_do() {
    run_schedules(5000..10_000);
}

#[test]
fn a_race_leaves_one_connection_at_the_first_attempt() {
    let mut world = World::new(&pool(), 1);
    for side in 0..2 {
        world.send(side, 0);
        world.drive(side, 16);
    }
    assert!(world.deliver(0, 1) && world.deliver(1, 0));
    world.settle();
    world.assert_delivered();
    assert_eq!((world.wires.len(), world.wires.iter().filter(|wire| !wire.is_cut).count()), (2, 1));
}

#[test]
fn a_restarted_end_is_heard_and_gets_what_was_not_acknowledged() {
    for first_sequence in [1, u64::MAX / 2] {
        let pool = pool();
        let mut world = World::new(&pool, 2);
        for side in 0..2 {
            world.send(side, 0);
        }
        world.settle();
        world.send(0, 0);
        world.drive(0, 16);
        world.wires.iter_mut().for_each(|wire| {
            wire.conns[1] = None;
            wire.is_cut = true;
        });
        world.ends[1] = End {
            sent: [1, 0],
            expected: [1, 0],
            ..End::new(&pool, world.ends[0].protocol.limits, 1, first_sequence, 0)
        };
        // The other end has not noticed, and takes the new request for a replacement.
        world.send(1, 0);
        world.settle();
        world.assert_delivered();
        assert_eq!([0, 1].map(|side| world.ends[side].expected[0]), [2, 2]);
    }
}
