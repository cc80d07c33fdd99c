//! What the library takes from the heap, by the allocator's count, against what it is charged.

use std::{
    iter,
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::{
    Access, Arena, Budget, ConnectionConfig, Device, ErrorKind, Event, Features, Request, Worker,
    page_size,
};

use crate::{
    pair::{End, Pair, TIMEOUT, device, lacks, local_ip},
    pool::{KIB, MIB},
};

/// The most that `work` has on the heap at once, with the allocator's own word for each block.
fn heap_of(work: impl FnOnce()) -> usize {
    let counted = allocation_counter::measure(work);
    (counted.bytes_max + 8 * counted.count_max) as usize
}

/// Checks that `work` takes no more from the heap than its device is charged.
#[track_caller]
fn is_covered(work: impl FnOnce(&Device)) {
    let budget = Budget::new(256 * MIB);
    let device = device().charged_to(&budget.owner("heap"));
    let heap = heap_of(|| work(&device));
    let charged = budget.ledger().peak;
    assert!(heap <= charged, "{heap} bytes on the heap, and {charged} charged");
}

#[test]
fn workers_are_charged() {
    is_covered(|device| {
        let _workers = [(); 20].map(|()| Worker::new(device).unwrap());
    });
    let error = Worker::new(&device().charged_to(&Budget::new(0).owner("none"))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SystemLimit);
}

#[test]
fn the_records_of_shared_receives_are_charged() {
    if lacks(Features::SHARED_RECEIVES) {
        return;
    }
    is_covered(|device| {
        let depth = device.capabilities().max_shared_receives.min(1 << 14);
        let memory = Arena::new(device.domain(), 64).unwrap().take_zeroed(64).unwrap();
        let memory = memory.expose(device.domain(), Access::READ).unwrap();
        let mut worker = Worker::new(device).unwrap();
        let queue = worker.create_shared_receives(device.domain(), depth, 1).unwrap();
        for _ in 0..depth {
            worker.receive_shared(&queue, &memory, 0).unwrap();
        }
    });
}

#[test]
fn a_full_queue_that_is_flushed_is_charged_with_its_events() {
    is_covered(|device| {
        let depth = device.capabilities().max_queue_depth.min(16_000);
        let mut worker = Worker::new(device).unwrap();
        let connection = worker.create(&ConnectionConfig::new().receive_depth(depth)).unwrap();
        worker.receive_list(&connection, (0..depth).map(|_| ((), 0))).unwrap();
        worker.disconnect(&connection).unwrap();
        let events = iter::from_fn(|| worker.wait(TIMEOUT).unwrap());
        let flushed = events.take_while(|event| !matches!(event, Event::Closed(..))).count();
        assert_eq!(flushed, depth as usize);
    });
}

#[test]
fn closed_connections_are_charged_while_their_handles_are_kept() {
    let config = ConnectionConfig::new().send_depth(1).receive_depth(1);
    let mut kept = Vec::with_capacity(1024);
    is_covered(|device| {
        let mut worker = Worker::new(device).unwrap();
        for _ in 0..kept.capacity() {
            let connection = worker.create(&config).unwrap();
            worker.disconnect(&connection).unwrap();
            assert!(matches!(worker.wait(TIMEOUT), Ok(Some(Event::Closed(..)))));
            kept.push(connection);
        }
    });
}

#[test]
fn events_that_are_never_taken_stop_at_the_budget() {
    let mut pair = Pair::with(&ConnectionConfig::new().send_depth(512));
    let region = pair.exposed(&[0; 8], Access::WRITE);
    let owner = pair.device.domain().owner().clone();
    let _hog = owner.charge(owner.available() - 256 * KIB).unwrap();
    let deadline = Instant::now() + TIMEOUT;
    let error = loop {
        assert!(Instant::now() < deadline && pair.a.worker.queued_events() < 10_000);
        while pair.a.worker.post(&pair.to_b, Request::write((), region.remote())).is_ok() {}
        pair.b.pump();
        match pair.a.worker.wait_room(&pair.to_b, 1, Duration::ZERO) {
            Err(error) if error.kind() != ErrorKind::TimedOut => break error,
            _ => {}
        }
    };
    assert_eq!(error.kind(), ErrorKind::OverBudget, "{error}");
    pair.a.pump();
    pair.a.worker.wait(Duration::ZERO).unwrap();
}

#[test]
fn requests_to_connect_beyond_the_budget_are_rejected() {
    let device = device();
    let limit = Worker::estimate(&device) + Worker::estimate_listener(&device);
    let mut server = End::new(&device.charged_to(&Budget::new(limit).owner("server")));
    let listener = server.worker.listen(SocketAddr::new(local_ip(), 0)).unwrap();
    let mut client = End::new(&device);
    let config = ConnectionConfig::new().connect_timeout(TIMEOUT);
    let connections = [(); 20].map(|()| client.worker.create(&config).unwrap());
    for connection in &connections {
        client.worker.connect(connection, listener.local_addr(), &[]).unwrap();
    }
    for _ in 0..4 {
        client.closed(&mut server);
    }
    assert_eq!(server.events.len(), 16);
}

#[test]
fn the_headers_of_an_arenas_buffers_are_charged_and_come_back() {
    let budget = Budget::new(64 * MIB);
    let arena = Arena::builder(MIB).owner(&budget.owner("arena")).build().unwrap();
    let mut all = Vec::with_capacity(MIB / 64);
    let heap = heap_of(|| {
        all.extend(iter::from_fn(|| arena.take_zeroed(64).ok()));
        assert_eq!(all.len(), MIB / 64);
    });
    assert!(heap <= budget.ledger().total.charged - MIB, "{heap} against {:?}", budget.ledger());
    drop(all);
    assert_eq!(budget.ledger().total.charged, MIB);
}

#[test]
fn an_arena_that_fills_its_budget_pays_for_headers_with_its_own_pages() {
    let budget = Budget::new(MIB);
    let arena = Arena::builder(MIB).owner(&budget.owner("arena")).build().unwrap();
    let mut all = Vec::with_capacity(MIB / 64);
    let heap = heap_of(|| all.extend(iter::from_fn(|| arena.take_zeroed(64).ok())));
    let touched = (64 * all.len()).next_multiple_of(page_size());
    assert!((MIB / 2..=MIB).contains(&(heap + touched)), "{heap} and {touched}");
    drop(all);
    assert_eq!(arena.take_zeroed(MIB).unwrap().len(), MIB);
}
