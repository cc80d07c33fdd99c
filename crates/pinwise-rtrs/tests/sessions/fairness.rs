//! A healthy client beside sessions that are idle, stopped or greedy. Nothing here is timed.

use std::time::Duration;

use pinwise::ErrorKind;
use pinwise_rtrs::{ClientConfig, ServerConfig};

use crate::{
    raw::Raw,
    rig::{Rig, assert_round_trip, until},
};

const LARGE: usize = 124 << 10;

fn config() -> ServerConfig {
    ServerConfig::new().queue_depth(16).max_io_size(LARGE).max_sessions(8)
}

#[test]
fn idle_sessions_fill_a_server_without_harm_to_an_established_one() {
    let rig = Rig::new(config());
    let established = rig.client();
    let _idle = [(); 7].map(|()| rig.client());
    assert_eq!(rig.connect(ClientConfig::new()).unwrap_err().kind(), ErrorKind::Rejected);
    assert_round_trip(&established, LARGE);
}

#[test]
fn stopped_sessions_all_make_room_for_newcomers() {
    let rig = Rig::new(config().heartbeat(Duration::from_millis(200), Duration::from_secs(3)));
    let healthy = rig.client();
    // None of them is polled again, so none takes its response or answers a heartbeat.
    let mut stopped =
        Vec::from_iter((1..8).map(|session| Raw::open(rig.path().server, session, 0)));
    for raw in &mut stopped {
        raw.request(b"data", b"nothing");
    }
    let mut newcomers = Vec::new();
    until("their places", || {
        newcomers.extend(rig.connect(ClientConfig::new()));
        newcomers.len() == stopped.len()
    });
    for client in newcomers.iter().chain([&healthy]) {
        assert_round_trip(client, LARGE);
    }
}

#[test]
fn greedy_sessions_hold_only_their_own_chunks() {
    let rig = Rig::new(config());
    let greedy = [(); 7].map(|()| rig.client());
    let modest = rig.client();
    std::thread::scope(|scope| {
        for client in &greedy {
            for _ in 0..20 {
                scope.spawn(|| client.read(b"hold", LARGE).unwrap());
            }
        }
        let held = Vec::from_iter((0..7 * 16).map(|_| rig.next_held()));
        assert_round_trip(&modest, LARGE);
        assert!(rig.held.try_recv().is_err(), "a session has passed its depth");
        for request in held.into_iter().chain((0..7 * 4).map(|_| rig.next_held())) {
            request.respond(Ok(()));
        }
    });
}
