//! A listener beside peers that are idle, stopped, greedy or wrong.

use std::{net::SocketAddr, time::Duration};

use pinwise::{ConnectionConfig, Error, ErrorKind, Event, Pool, Request, Worker};
use pinwise_runtime::{RuntimeConfig, traffic};
use pinwise_stream::Listener;
use pinwise_testing::{PATIENCE, any_port, pattern};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::{JoinSet, spawn_blocking},
};

use crate::harness::{Rig, config, device, fill, pass, until};

#[tokio::test]
async fn stopped_readers_and_greedy_writers_leave_a_healthy_stream_its_service() {
    let rig = Rig::with(8 << 20, config()).await;
    let bytes = pattern(1, 5 << 20);
    let mut stuck = Vec::new();
    for _ in 0..12 {
        let (mut client, mut server) = rig.pair().await;
        tokio::join!(fill(&mut client, &bytes, 1 << 20), fill(&mut server, &bytes, 1 << 20));
        stuck.push((client, server));
    }
    let (mut client, mut server) = rig.pair().await;
    pass(&mut client, &mut server, &bytes).await;
    pass(&mut server, &mut client, &bytes).await;
}

#[tokio::test]
async fn a_full_listener_refuses_newcomers_and_serves_those_that_it_has() {
    let rig = Rig::with(4 << 20, config()).await;
    let mut pairs = Vec::new();
    let refusal = loop {
        match rig.connector.connect(rig.listener.local_addr()).await {
            Ok(client) => pairs.push((client, rig.listener.accept().await.unwrap().0)),
            Err(error) => break error,
        }
        assert!(pairs.len() < 64, "the budget bounds nothing");
    };
    assert_eq!(refusal.kind(), ErrorKind::Rejected, "{refusal}");
    assert!(pairs.len() >= 8, "only {} fit", pairs.len());
    for (client, server) in &mut pairs {
        pass(client, server, &pattern(2, 100_000)).await;
        pass(server, client, &pattern(3, 100_000)).await;
    }
}

#[tokio::test]
async fn a_full_backlog_refuses_until_a_stream_is_accepted() {
    let rig = Rig::with(64 << 20, config().backlog(1)).await;
    let address = rig.listener.local_addr();
    let _first = rig.connector.connect(address).await.unwrap();
    assert_eq!(rig.connector.connect(address).await.unwrap_err().kind(), ErrorKind::Rejected);
    let _accepted = rig.listener.accept().await.unwrap();
    rig.connector.connect(address).await.unwrap();
}

fn message(header: [u32; 8], body: &[u8]) -> Vec<u8> {
    [header.map(u32::to_be_bytes).as_flattened(), body].concat()
}

/// Connects with `hello`, sends `messages`, and returns why the connection ended.
fn misbehave(address: SocketAddr, hello: &[u8], messages: Vec<Vec<u8>>) -> Error {
    let (device, _) = device(64 << 20);
    let pool = Pool::new(device.domain()).unwrap();
    let mut worker = Worker::new(&device).unwrap();
    let connection = worker.create(&ConnectionConfig::new()).unwrap();
    for _ in 0..8 {
        worker.receive(&connection, pool.take(8192).unwrap(), 0).unwrap();
    }
    worker.connect(&connection, address, hello).unwrap();
    loop {
        match worker.wait(PATIENCE).unwrap().expect("the listener put up with it") {
            Event::Connected(_) => {
                for message in &messages {
                    let mut buffer = pool.take(message.len()).unwrap();
                    buffer.extend_from(message).unwrap();
                    worker.post(&connection, Request::send(buffer)).unwrap();
                }
            }
            Event::Closed(_, cause) => return cause,
            _ => {}
        }
    }
}

#[tokio::test]
async fn a_peer_that_breaks_the_protocol_loses_only_its_own_stream() {
    let rig = Rig::new().await;
    let address = rig.listener.local_addr();
    let (mut client, mut server) = rig.pair().await;
    let stranger = spawn_blocking(move || misbehave(address, b"GET /", Vec::new()));
    assert_eq!(stranger.await.unwrap().kind(), ErrorKind::Rejected);

    let window = 32 << 10;
    for (messages, complaint) in [
        (vec![vec![0; 31]], "no stream header"),
        (vec![message([64, 3, window, 0, 0, 0, 0, 0], b"")], "unknown flags"),
        (vec![message([1, 3, window, 0, 0, 0, 0, 0], &[0; 20])], "names no memory"),
        (vec![message([1, 3, window, 0, 0, 0, 0, 0], &[1; 21])], "names no memory"),
        (vec![message([1, 3, window, 0, 0, 0, 0, 0], &[1; 17 * 20])], "lent over 16 slots"),
        (vec![message([0, 2, window, 0, 0, 0, 0, 0], b"")], "took back credits"),
        (vec![message([0, 3, window, 1, 0, 0, 0, 0], b"")], "revoked more than was used"),
        (vec![message([0, 3, window, 0, 1, 0, 0, 0], b"")], "more slots than were lent"),
        (vec![message([0, 3, window, 0, 0, 1, 0, 0], b"")], "more than its slot holds"),
        (vec![message([0, 3, window, 0, 0, 0, 17, 0], b"")], "asked for over 16 slots"),
    ] {
        let peer = spawn_blocking(move || misbehave(address, b"pwstream\x02", messages));
        let mut victim = rig.listener.accept().await.unwrap().0;
        let error = victim.read_to_end(&mut Vec::new()).await.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
        peer.await.unwrap();
    }
    pass(&mut client, &mut server, b"unharmed").await;
}

#[tokio::test]
async fn a_writer_that_falls_idle_gives_its_slots_back() {
    let rig = Rig::new().await;
    let (mut client, mut server) = rig.pair().await;
    let budget = &rig.server_budget;
    let in_use = || {
        budget.release_idle();
        budget.ledger().total.charged
    };
    pass(&mut client, &mut server, b"small").await;
    let idle = in_use();
    for seed in 0..2 {
        pass(&mut client, &mut server, &pattern(seed, 5 << 20)).await;
        until("the slots are free", || in_use() < idle + (256 << 10)).await;
    }
}

#[tokio::test]
async fn peers_that_leave_their_slots_unused_lose_them_once_memory_is_short() {
    let rig = Rig::with(16 << 20, config().timeout(Duration::from_secs(3))).await;
    let address = rig.listener.local_addr();
    let stopped = |slots, len| {
        let asks = message([0, 8, 32 << 10, 0, 0, 0, slots, len], b"");
        spawn_blocking(move || misbehave(address, b"pwstream\x02", vec![asks]))
    };
    // This one gets only the memory that was set aside for it, which nobody else could have.
    let mut peers = vec![stopped(1, 0)];
    let mut modest = rig.listener.accept().await.unwrap().0;
    let mut reads = JoinSet::new();
    for _ in 0..3 {
        peers.push(stopped(16, u32::MAX));
        let mut stream = rig.listener.accept().await.unwrap().0;
        reads.spawn(async move { stream.read_u8().await });
    }
    let error = reads.join_next().await.unwrap().unwrap().unwrap_err();
    assert!(error.to_string().contains("left its buffers unused for 3s"), "{error}");
    modest.write_all(b"still open").await.unwrap();
    reads.shutdown().await;
    drop(modest);
    drop(rig);
    for peer in peers {
        peer.await.unwrap();
    }
}

#[tokio::test]
async fn streams_that_were_busy_once_leave_the_budget_room_on_any_number_of_workers() {
    const BUDGET: usize = 32 << 20;
    let rig = Rig::with(BUDGET, config().runtime(RuntimeConfig::new().workers(4))).await;
    // These bytes go in Sends, and need more of those than an idle stream has credits.
    let burst = pattern(4, 32 << 10);
    let mut pairs = Vec::new();
    while let Ok(mut client) = rig.connector.connect(rig.listener.local_addr()).await {
        let mut server = rig.listener.accept().await.unwrap().0;
        pass(&mut client, &mut server, &burst).await;
        pairs.push((client, server));
    }
    assert!(pairs.len() >= 50, "only {} fit", pairs.len());
    for (client, server) in &mut pairs {
        pass(server, client, &burst).await;
        pass(client, server, &burst).await;
    }
    let charged = rig.server_budget.ledger().total.charged;
    assert!(charged <= BUDGET - (2 << 20), "{} idle streams hold {charged} bytes", pairs.len());
}

#[tokio::test]
async fn each_end_counts_its_peers_bytes() {
    let rig = Rig::new().await;
    let (mut client, mut server) = rig.pair().await;
    // The first is written to a slot, and the second comes in a Send.
    pass(&mut client, &mut server, &pattern(5, 300_000)).await;
    pass(&mut server, &mut client, b"thanks").await;
    for (budget, role, bytes) in [
        (&rig.client_budget, traffic::Role::Client, (300_000, 6)),
        (&rig.server_budget, traffic::Role::Server, (6, 300_000)),
    ] {
        let [row] = &traffic::report(budget)[..] else { panic!("not one peer") };
        assert_eq!((row.protocol, row.role, row.connections), ("stream", role, 1));
        assert_eq!((row.counts.sent_bytes, row.counts.received_bytes), bytes);
    }
}

#[tokio::test]
async fn a_listener_with_no_room_for_a_stream_names_a_budget_that_has() {
    let (small, _) = device(400 << 10);
    let error = Listener::bind(&small, any_port(), config()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SystemLimit);
    let message = error.to_string();
    let (_, named) = message.split_once("needs a budget of ").unwrap();
    let mib: usize = named.split_once(" MiB").unwrap().0.parse().unwrap();

    let rig = Rig::with(mib << 20, config()).await;
    let (mut client, mut server) = rig.pair().await;
    pass(&mut client, &mut server, &pattern(1, 1 << 20)).await;
    pass(&mut server, &mut client, &pattern(2, 1 << 20)).await;
}
