//! Several workers at the server, and clients that share threads.

use std::{collections::HashSet, thread, time::Duration};

use pinwise::ErrorKind;
use pinwise_rtrs::{ClientConfig, Policy, Request, RuntimeConfig, Server, ServerConfig, Service};
use pinwise_runtime::traffic;

use crate::rig::{Rig, assert_round_trip, soft, until};

fn with_workers(workers: usize) -> ServerConfig {
    ServerConfig::new()
        .max_sessions(3)
        .queue_depth(16)
        .runtime(RuntimeConfig::new().workers(workers))
}

#[test]
fn sessions_are_spread_over_workers_and_each_stays_on_one() {
    let rig = Rig::new(with_workers(3));
    let clients =
        [(); 3].map(|()| rig.connect(ClientConfig::new().policy(Policy::RoundRobin)).unwrap());
    let threads = clients.each_ref().map(|client| {
        for _ in 0..3 {
            client.add_path(rig.path()).unwrap();
        }
        let threads: HashSet<_> =
            (0..8).map(|_| client.read(b"thread", 32).unwrap().to_vec()).collect();
        assert_eq!(threads.len(), 1);
        threads.into_iter().next()
    });
    assert_eq!(HashSet::from(threads).len(), 3);

    // The limit is the whole server's, and its refusal names the setting.
    let refused = rig.connect(ClientConfig::new());
    assert!(refused.unwrap_err().to_string().ends_with("its limit of 3 sessions"));
    let logged =
        rig.log.next("refused a connection", "error", "the server is at its limit of 3 sessions");
    assert_eq!(logged["limit"], "max_sessions");
}

#[test]
fn a_session_with_no_connection_is_found_again_while_its_request_runs() {
    let rig = Rig::new(with_workers(3));
    let _first = rig.client();
    let ms = Duration::from_millis;
    let client = rig.connect(ClientConfig::new().timeout(ms(300))).unwrap();
    assert_eq!(client.write(b"hold", None).unwrap_err().kind(), ErrorKind::TimedOut);
    let held = rig.next_held();
    rig.next_loss();
    // A session of that name on another worker would run this at once.
    assert_eq!(client.write(b"hold", None).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(rig.held.try_recv().is_err());
    drop(held);
    until("the session to go on", || client.write(b"", None).is_ok());
}

#[test]
fn a_service_that_cannot_be_copied_has_one_worker() {
    struct Lone;
    impl Service for Lone {
        type Session = ();
        fn open(&mut self, _: &str) {}
        fn handle(&mut self, (): &mut (), _: &[u8], _: Request) {}
    }
    let start = |config| Server::start(soft(), "127.0.0.1:0", config, Lone);
    assert_eq!(start(ServerConfig::new().queue_depth(16)).unwrap().max_workers(), 1);
    assert_eq!(start(with_workers(2)).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_small_request_starts_before_another_session_s_backlog() {
    let rig = Rig::new(with_workers(1));
    let [bulk, small] = [(); 2].map(|()| rig.client());
    thread::scope(|scope| {
        // The worker stops in the service, so that all which follows has come by its next turn.
        let stopped = rig.last.lock().unwrap();
        scope.spawn(|| bulk.write(b"", None).unwrap());
        until("the first request", || bulk.paths().unwrap()[0].requests == 1);
        for _ in 0..15 {
            scope.spawn(|| bulk.read(b"hold", 126_976));
        }
        until("the backlog", || bulk.paths().unwrap()[0].requests == 16);
        scope.spawn(|| small.read(b"hold", 512));
        until("the small request", || small.paths().unwrap()[0].requests == 1);
        // This is answered in a later turn of the client than the one that sent the request.
        small.paths().unwrap();
        drop(stopped);
        let order: Vec<_> = (0..16).map(|_| rig.next_held().data().len()).collect();
        assert_ne!(order.last(), Some(&512), "{order:?}");
    });
}

#[test]
fn traffic_is_counted_by_peer() {
    let rig = Rig::new(with_workers(2));
    let clients = [(); 2].map(|()| rig.client());
    for client in &clients {
        assert_round_trip(client, 5000);
    }
    clients[0].read(b"!\x05", 100).unwrap_err();
    let [peer] = &traffic::report(&rig.budget)[..] else { panic!("there is one peer") };
    let counts = &peer.counts;
    assert_eq!((peer.connections, counts.calls, counts.errors), (2, 5, 1));
    assert_eq!((counts.received_bytes, counts.sent_bytes), (10_010, 10_000));
}
