//! An established peer beside others that are idle or greedy. Those that stop within a message are in
//! `hostile`. Nothing here is timed.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use pinwise::Budget;
use pinwise_rds::{ConnectionState, MAX_MESSAGE, Node, NodeConfig, SendOptions, Socket};
use pinwise_runtime::traffic;

use crate::{PATIENCE, beside, bind, lone, own_host, pattern, soft, until};

fn server(budget: &Budget, config: NodeConfig) -> Socket {
    let node = Node::start(soft().charged_to(&budget.owner("server")), config).unwrap();
    bind(&node, (own_host(), 4000))
}

/// A largest message in each direction.
fn exchange(client: &Socket, server: &Socket) {
    for (from, to) in [(client, server), (server, client)] {
        from.send_to(&pattern(1, MAX_MESSAGE), to.local_addr()).unwrap();
        assert!(*to.recv().unwrap() == pattern(1, MAX_MESSAGE));
        from.flush().unwrap();
    }
}

/// Connects with every type of service that the server lets in, and then falls silent.
fn idle_crowd(server: &Socket) -> Socket {
    let crowd = lone(NodeConfig::new());
    for tos in 0..=u8::MAX {
        crowd.send_with(&[], (server.local_addr().ip(), 9), SendOptions::new().tos(tos)).unwrap();
    }
    until("a refusal", || server.node().info().unwrap().counters.conn_rejected > 0);
    crowd.cancel_all();
    crowd
}

fn connects(socket: &Socket) -> u64 {
    socket.node().info().unwrap().connections.iter().map(|it| it.connects).sum()
}

#[test]
fn idle_newcomers_are_refused_before_an_established_peer_starves() {
    let server = server(&Budget::new(16 << 20), NodeConfig::new().peer_timeout(2 * PATIENCE));
    let established = lone(NodeConfig::new());
    exchange(&established, &server);
    let _crowd = idle_crowd(&server);
    for _ in 0..5 {
        exchange(&established, &server);
    }
    assert_eq!(
        (connects(&established), server.node().info().unwrap().counters.recv_refused),
        (1, 0)
    );
}

#[test]
fn idle_connections_make_way_for_a_newcomer() {
    let config = NodeConfig::new().peer_timeout(Duration::from_secs(2));
    let server = server(&Budget::new(16 << 20), config);
    let _crowd = idle_crowd(&server);
    exchange(&lone(NodeConfig::new()), &server);
}

#[test]
fn a_peer_that_is_down_holds_up_no_other_socket() {
    let server = server(&Budget::new(32 << 20), NodeConfig::new());
    let stuck = beside(&server);
    let absent = (own_host(), 4000).into();
    while stuck.try_send(&[0; 4096], absent, SendOptions::new()).is_ok() {}
    exchange(&lone(NodeConfig::new()), &server);
    let connections = server.node().info().unwrap().connections;
    assert!(connections.iter().any(|it| it.state != ConnectionState::Up));
    stuck.cancel_all();
}

#[test]
fn greedy_senders_take_turns_with_a_modest_one() {
    let budget = Budget::new(64 << 20);
    let server = server(&budget, NodeConfig::new());
    let modest = lone(NodeConfig::new());
    let is_done = AtomicBool::new(false);
    let received = |peer: &Socket| {
        let peers = traffic::report(&budget);
        let row = peers.iter().find(|row| row.peer == Some(peer.local_addr().ip()));
        row.map_or(0, |row| row.counts.received_bytes)
    };
    let greedy = [(); 3].map(|()| lone(NodeConfig::new()));
    // No socket has this port, so nothing congests and holds them back.
    let sink = (server.local_addr().ip(), 9);
    thread::scope(|scope| {
        for socket in &greedy {
            scope.spawn(|| {
                let bytes = vec![0; 256 << 10];
                let end = std::time::Instant::now() + PATIENCE;
                while !is_done.load(Ordering::Relaxed) && std::time::Instant::now() < end {
                    socket.send_to(&bytes, sink).unwrap();
                }
            });
        }
        until("the flood", || greedy.iter().all(|socket| received(socket) >= 4 << 20));
        for number in 0..100 {
            modest.send_to(&[number], server.local_addr()).unwrap();
            assert_eq!(*server.recv().unwrap(), [number]);
        }
        is_done.store(true, Ordering::Relaxed);
    });
    assert_eq!((received(&modest), connects(&modest)), (100, 1));
}
