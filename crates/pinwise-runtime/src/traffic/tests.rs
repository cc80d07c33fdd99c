use std::{net::Ipv4Addr, thread};

use super::{table::FORGET_AFTER, *};

fn host(n: usize) -> IpAddr {
    Ipv4Addr::from_bits(0xc612_0000 + n as u32).into()
}

#[test]
fn a_peers_connections_are_summed_whether_open_or_closed() {
    let budget = Budget::new(1 << 20);
    let traffic = Traffic::new("test", Role::Server, &budget);
    let mut first = traffic.meter(host(1));
    let mapped = "::ffff:198.18.0.1".parse().unwrap();
    let mut second = Traffic::new("test", Role::Server, &budget).meter(mapped);
    first.received(10);
    first.error();
    second.received(5);
    second.sent(7);
    second.message();
    drop(first);
    let _third = traffic.meter(host(1));
    let _fourth = traffic.meter(host(1));
    let _elsewhere = Traffic::new("test", Role::Server, &Budget::new(1 << 20)).meter(host(1));

    let [row] = &report(&budget)[..] else { panic!("not one row") };
    assert_eq!((row.peer, row.connections, row.reconnects), (Some(host(1)), 3, 1));
    let Counts { calls, errors, received_bytes, sent_bytes, .. } = row.counts;
    assert_eq!((calls, errors, received_bytes, sent_bytes), (1, 1, 15, 7));
}

#[test]
fn a_latency_goes_to_the_first_bucket_whose_bound_holds_it() {
    let bucket_of = |latency| {
        let cells = Cells::default();
        cells.add_latency(latency);
        cells.read().latency.buckets.iter().position(|&calls| calls == 1).unwrap()
    };
    assert_eq!(bucket_of(Duration::ZERO), 0);
    assert_eq!(bucket_of(Duration::MAX), Latency::BUCKETS - 1);
    for (bucket, bound) in (0..).map_while(Latency::bound).enumerate() {
        assert_eq!(bucket_of(bound), bucket);
        assert_eq!(bucket_of(bound + Duration::from_nanos(1)), bucket + 1);
    }
}

#[test]
fn peers_beyond_the_limit_share_a_row_and_all_is_refunded() {
    let budget = Budget::new(16 << 20);
    let traffic = Traffic::new("test", Role::Server, &budget);
    for n in 0..3 * MAX_PEERS {
        traffic.meter(host(n)).message();
    }
    let rows = report(&budget);
    let others = rows.last().unwrap();
    assert_eq!(rows.len(), MAX_PEERS + 1);
    assert_eq!((others.peer, others.counts.calls), (None, 2 * MAX_PEERS as u64));
    assert_eq!(others.reconnects, 0);
    assert!((256 << 10..=640 << 10).contains(&budget.ledger().total.charged));
    drop(traffic);
    assert_eq!(budget.ledger().total.charged, 0);
    assert!(report(&budget).is_empty());
}

#[test]
fn a_full_table_forgets_only_a_peer_that_has_long_been_gone() {
    let mut table = Table::new(Budget::new(16 << 20).owner("traffic"));
    let start = Instant::now();
    let places = Vec::from_iter((0..MAX_PEERS).map(|n| table.open(host(n), start).0));
    table.close(places[7], start);
    for n in [5000, 5001] {
        table.open(host(n), start + FORGET_AFTER);
    }
    let peers = Vec::from_iter(table.report("test", Role::Server).iter().map(|row| row.peer));
    assert!(peers.contains(&Some(host(5000))) && peers.contains(&None));
    assert!(!peers.contains(&Some(host(7))) && !peers.contains(&Some(host(5001))));
}

#[test]
fn with_no_room_in_the_budget_nothing_is_lost() {
    let budget = Budget::new(0);
    let traffic = Traffic::new("test", Role::Client, &budget);
    thread::scope(|scope| {
        for n in 0..4 {
            let mut meter = traffic.meter(host(n));
            scope.spawn(move || (0..10_000).for_each(|_| meter.sent(1)));
        }
    });
    let [others] = &report(&budget)[..] else { panic!("not one row") };
    assert_eq!((others.peer, others.counts.sent_bytes), (None, 40_000));
}

#[test]
fn refusals_beyond_the_most_limits_are_counted_together() {
    let budget = Budget::new(1 << 20);
    let traffic = Traffic::new("test", Role::Server, &budget);
    traffic.list_limits(&[]);
    traffic.refused(None);
    for n in 0..100 {
        traffic.refused(Some(format!("limit_{n}").leak()));
    }
    let rows = refusals(&budget);
    assert_eq!(rows.len(), MAX_LIMITS);
    assert_eq!(rows.iter().map(|row| row.count).sum::<u64>(), 101);
    assert!(rows.iter().any(|row| (row.limit, row.count) == ("memory", 0)));
}
