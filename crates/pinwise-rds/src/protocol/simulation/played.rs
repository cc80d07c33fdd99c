//! One end, among peers that the test plays: what it owes them, remembers of them and spends on them.

use std::time::{Duration, Instant};

use pinwise::{Device, Error, ErrorKind, Pool};
use pinwise_runtime::AdmissionConfig;

use super::{End, LIMITS, PORTS, address, pool};
use crate::{
    config::Limits,
    protocol::{
        Action, Blocked, Frame, PathConnection, QueuedMessage,
        exchanges::{PROMPT_REPLIES, REPLY_WAIT},
    },
    wire::{ACK_REQUIRED, FRAGMENT, Header, LONG_FRAGMENT, Offering, PrivateData, RETRANSMITTED},
};

/// One end, with a connection to a peer that the test plays.
fn connected(limits: Limits) -> (End, PathConnection, Instant) {
    let mut end = End::new(&pool(), limits, 0, 100, 0);
    let now = Instant::now();
    let sender = address(1, 0).ip();
    let receiver = address(0, 0).ip();
    let private_data = PrivateData { sender, receiver, version: [3, 1], tos: 0, credit: 0 };
    let (conn, _) = end.protocol.handle_request(now, private_data).unwrap().unwrap();
    end.protocol.handle_connected(conn, 0).unwrap();
    (end, conn, now)
}

fn headers(end: &mut End, conn: PathConnection, now: Instant) -> Vec<Header> {
    let header =
        |frame| if let Frame::Send { header, .. } = frame { header } else { unreachable!() };
    std::iter::from_fn(|| end.protocol.poll_frame(now, conn)).map(header).collect()
}

#[test]
fn a_message_that_asks_for_no_acknowledgement_gets_one_later() {
    let (mut end, conn, now) = connected(LIMITS);
    headers(&mut end, conn, now);
    let header = Header { sequence: 7, source: 9, destination: PORTS[0], ..Header::default() };
    end.protocol.handle_fragment(now, conn, &header.emit()).unwrap();
    assert_eq!(headers(&mut end, conn, now), []);
    let later = end.protocol.poll_timeout().unwrap();
    assert_eq!(headers(&mut end, conn, later), [Header { ack: 7, ..Header::default() }]);
}

/// Queues a message of `len` zeros for the peer.
fn send(end: &mut End, len: usize) {
    let mut payload = end.protocol.pool.take(len).unwrap();
    payload.set_len(len).unwrap();
    let mut request = QueuedMessage {
        to: address(1, 9),
        tos: None,
        payload: Some(payload),
        is_draft: false,
        cookie: None,
        rdma: None,
    };
    assert_eq!(end.protocol.send(end.ports[0], &mut request).unwrap(), None);
}

/// Brings a request that acknowledges every reply, and returns what goes out at once.
fn request(end: &mut End, conn: PathConnection, now: Instant, sequence: u64) -> Vec<Header> {
    let header = Header {
        sequence,
        ack: end.protocol.paths[0].outbox.next_sequence - 1,
        flags: ACK_REQUIRED,
        source: 9,
        destination: PORTS[0],
        ..Header::default()
    };
    end.protocol.handle_fragment(now, conn, &header.emit()).unwrap();
    end.protocol.receive(end.ports[0], 0).unwrap().unwrap();
    while end.protocol.poll_action(now).is_some() {}
    headers(end, conn, now)
}

/// An end that has replied promptly for long enough, and holds the acknowledgement of request 100.
fn holding() -> (End, PathConnection, Instant) {
    let (mut end, conn, now) = connected(LIMITS);
    headers(&mut end, conn, now);
    for sequence in 1..=PROMPT_REPLIES.into() {
        assert_eq!(request(&mut end, conn, now, sequence).len(), 1);
        send(&mut end, 1);
        headers(&mut end, conn, now);
    }
    assert_eq!(request(&mut end, conn, now, 100), []);
    (end, conn, now)
}

#[test]
fn after_prompt_replies_the_next_carries_the_acknowledgement() {
    let (mut end, conn, now) = holding();
    send(&mut end, 1);
    let [reply] = headers(&mut end, conn, now)[..] else { panic!("one Send is enough") };
    assert_eq!((reply.ack, reply.len), (100, 1));
    assert_eq!(request(&mut end, conn, now, 101), []);
    // A second request without a reply ends the habit.
    assert_eq!(request(&mut end, conn, now, 102), [Header { ack: 102, ..Header::default() }]);
}

#[test]
fn a_held_acknowledgement_goes_when_it_is_due_or_released() {
    for is_released in [false, true] {
        let (mut end, conn, mut now) = holding();
        if is_released {
            end.protocol.release_acks(now);
        } else {
            now += REPLY_WAIT;
            assert_eq!(end.protocol.poll_timeout(), Some(now));
            end.protocol.handle_timeout(now);
        }
        assert!(matches!(end.protocol.poll_action(now), Some(Action::Transmit(_))));
        assert_eq!(headers(&mut end, conn, now), [Header { ack: 100, ..Header::default() }]);
        assert!(!end.protocol.holds_acks());

        // So does a late reply.
        now += 2 * REPLY_WAIT;
        send(&mut end, 1);
        headers(&mut end, conn, now);
        assert_eq!(request(&mut end, conn, now, 101).len(), 1);
    }
}

#[test]
fn long_fragments_go_only_to_an_end_that_takes_them() {
    const LEN: usize = 100_000;
    for takes_long_fragments in [false, true] {
        let limits = Limits { takes_long_fragments, overrun: 1 << 20, ..LIMITS };
        let (mut end, conn, now) = connected(limits);
        headers(&mut end, conn, now);
        let offering = Offering::Welcome { long_fragments: takes_long_fragments };
        let welcome = Header { offering, ..Header::default() };
        end.protocol.handle_fragment(now, conn, &welcome.emit()).unwrap();
        send(&mut end, LEN);
        assert_eq!(headers(&mut end, conn, now).len(), if takes_long_fragments { 2 } else { 25 });

        for (len, whole, is_taken) in [
            (FRAGMENT - 1, LEN, false),
            (FRAGMENT, LEN, true),
            (LONG_FRAGMENT, LEN, takes_long_fragments),
            (LONG_FRAGMENT + 1, LEN, false),
            (5001, 5000, false),
        ] {
            let (mut end, conn, now) = connected(limits);
            let header =
                Header { len: whole as u32, source: 9, destination: PORTS[0], ..Header::default() };
            let send = [&header.emit()[..], &vec![0; len]].concat();
            assert_eq!(end.protocol.handle_fragment(now, conn, &send).is_ok(), is_taken, "{len}");
        }
    }
}

#[test]
fn an_offer_is_taken_only_after_an_eighth_of_its_message_and_nothing_may_follow_it() {
    let fragment = Header {
        sequence: 1,
        len: 64 << 10,
        source: 9,
        destination: PORTS[0],
        ..Header::default()
    };
    let offer = Header { offering: Offering::Rest { address: 0, key: 1 }, ..fragment }.emit();
    let fragment = [&fragment.emit()[..], &[0; FRAGMENT]].concat();
    for (takes_offers, fragments, is_taken) in
        [(true, 0, false), (true, 1, false), (true, 2, true), (false, 2, false)]
    {
        let (mut end, conn, now) = connected(Limits { takes_offers, overrun: 1 << 20, ..LIMITS });
        for _ in 0..fragments {
            end.protocol.handle_fragment(now, conn, &fragment).unwrap();
        }
        let outcome = end.protocol.handle_fragment(now, conn, &offer).map_err(|it| it.kind());
        assert_eq!(outcome, if is_taken { Ok(()) } else { Err(ErrorKind::Protocol) });
        if is_taken {
            let Some(Frame::Fetch(fetch)) = end.protocol.poll_frame(now, conn) else { panic!() };
            assert_eq!((fetch.filled, fetch.rest.len()), (8 << 10, 56 << 10));
            assert!(end.protocol.handle_fragment(now, conn, &fragment).is_err());
        }
    }
}

#[test]
fn pings_that_are_never_acknowledged_are_bounded_and_then_given_up() {
    let (mut end, conn, now) = connected(Limits { unacknowledged: 1 << 20, ..LIMITS });
    for sequence in 1..5000 {
        let ping = Header {
            sequence,
            source: 9,
            flags: ACK_REQUIRED | RETRANSMITTED,
            ack: u64::MAX,
            ..Header::default()
        };
        end.protocol.handle_fragment(now, conn, &ping.emit()).unwrap();
        headers(&mut end, conn, now);
    }
    assert_eq!(end.protocol.paths[0].outbox.queue.len(), 1024);
    let later = now + LIMITS.linger;
    end.protocol.handle_closed(later, conn, Error::new(ErrorKind::Disconnected, "cut"));
    assert!(end.protocol.poll_action(later + LIMITS.linger).is_none(), "it is dialled for nothing");
}

#[test]
fn only_a_path_that_is_down_and_idle_makes_way_for_another() {
    let (mut end, conn, now) = connected(Limits { connections: 1, ..LIMITS });
    let sender = address(2, 0).ip();
    let receiver = address(0, 0).ip();
    let private_data = PrivateData { sender, receiver, version: [4, 1], tos: 0, credit: 0 };
    assert_eq!(
        end.protocol.handle_request(now, private_data).unwrap_err().kind(),
        ErrorKind::SystemLimit
    );
    end.protocol.handle_closed(now, conn, Error::new(ErrorKind::Disconnected, "cut"));
    assert!(end.protocol.poll_action(now).is_none());
    assert!(end.protocol.handle_request(now, private_data).unwrap().is_some());
}

/// Connects as the peer on `side`, sends empty messages with these numbers and flags, and hangs up
/// before any acknowledgement. It returns the numbers that reached the socket.
fn visit(end: &mut End, side: usize, messages: &[(u64, u8)]) -> pinwise::Result<Vec<u64>> {
    let now = Instant::now();
    let sender = address(side, 0).ip();
    let private_data =
        PrivateData { sender, receiver: address(0, 0).ip(), version: [4, 1], tos: 0, credit: 0 };
    let (conn, _) = end.protocol.handle_request(now, private_data)?.unwrap();
    end.protocol.handle_connected(conn, 0)?;
    for &(sequence, flags) in messages {
        let header =
            Header { sequence, flags, source: 9, destination: PORTS[0], ..Header::default() };
        end.protocol.handle_fragment(now, conn, &header.emit())?;
    }
    end.protocol.handle_closed(now, conn, Error::new(ErrorKind::Disconnected, "cut"));
    assert!(end.protocol.poll_action(now).is_none());
    let read = || end.protocol.receive(end.ports[0], 0).unwrap();
    Ok(std::iter::from_fn(read).map(|datagram| datagram.sequence).collect())
}

#[test]
fn a_path_that_has_made_way_delivers_nothing_twice() {
    for limits in [Limits { connections: 1, ..LIMITS }, Limits { resting_paths: 1, ..LIMITS }] {
        let mut end = End::new(&pool(), limits, 0, 100, 0);
        for side in 1..=5 {
            assert_eq!(visit(&mut end, side, &[(1, 0), (2, 0)]).unwrap(), [1, 2]);
        }
        for side in 1..=5 {
            let again = [1, 2, 3].map(|sequence| (sequence, RETRANSMITTED));
            assert_eq!(visit(&mut end, side, &again).unwrap(), [3]);
        }
        assert_eq!(end.protocol.paths.len(), 1);
    }
}

#[test]
fn a_path_that_is_down_and_idle_for_a_minute_leaves_only_its_history() {
    let mut end = End::new(&pool(), LIMITS, 0, 100, 0);
    let start = Instant::now();
    assert_eq!(visit(&mut end, 1, &[(1, 0)]).unwrap(), [1]);
    end.protocol.handle_timeout(start + Duration::from_secs(59));
    assert_eq!(end.protocol.paths.len(), 1);
    let due = end.protocol.poll_timeout().unwrap();
    end.protocol.handle_timeout(due);
    assert_eq!((end.protocol.paths.len(), end.protocol.poll_timeout()), (0, None));
    assert_eq!(visit(&mut end, 1, &[(1, RETRANSMITTED), (2, 0)]).unwrap(), [2]);
}

#[test]
fn a_node_that_can_remember_no_more_peers_refuses_only_new_ones() {
    let mut end = End::new(&pool(), Limits { connections: 1, histories: 2, ..LIMITS }, 0, 100, 0);
    // One that sent nothing leaves no history.
    assert_eq!(visit(&mut end, 9, &[]).unwrap(), [0_u64; 0]);
    for side in 1..=3 {
        assert_eq!(visit(&mut end, side, &[(1, 0)]).unwrap(), [1]);
    }
    let refusal = visit(&mut end, 4, &[(1, 0)]).unwrap_err();
    assert!(refusal.to_string().contains("2 earlier peers"), "{refusal}");
    for side in 1..=3 {
        assert_eq!(visit(&mut end, side, &[(1, RETRANSMITTED), (2, 0)]).unwrap(), [2]);
    }
}

#[test]
fn a_peer_that_restarts_with_lower_numbers_is_not_taken_to_repeat_itself() {
    let mut end = End::new(&pool(), LIMITS, 0, 100, 0);
    assert_eq!(visit(&mut end, 1, &[(500, 0), (501, 0)]).unwrap(), [500, 501]);
    // Its first connection broke before any message came, so all are marked as sent again.
    let restarted = [(1, RETRANSMITTED), (2, RETRANSMITTED)];
    assert_eq!(visit(&mut end, 1, &restarted).unwrap(), [1, 2]);
    assert_eq!(visit(&mut end, 1, &restarted).unwrap(), [0_u64; 0]);
}

#[test]
fn the_records_of_empty_messages_stay_within_the_budget() {
    const BUDGET: usize = 256 << 10;
    let owner = pinwise::Budget::new(BUDGET).owner("node");
    let pool = Pool::new(&Device::open("soft").unwrap().domain().charged_to(&owner)).unwrap();
    let roomy = 1 << 30;
    let limits =
        Limits { send_buffer: roomy, receive_buffer: roomy, unacknowledged: roomy, ..LIMITS };
    let flood = Vec::from_iter((1..100_000).map(|sequence| (sequence, 0)));

    let heap = allocation_counter::measure(|| {
        let mut end = End::new(&pool, limits, 0, 100, 0);
        let refusal = visit(&mut end, 1, &flood).unwrap_err();
        assert!(refusal.to_string().contains("budget"), "{refusal}");
    });
    assert!(heap.bytes_max <= BUDGET as u64, "unread messages took {}", heap.bytes_max);

    // To a peer, and to a socket of the same node.
    for to in [address(1, PORTS[1]), address(0, PORTS[1])] {
        let heap = allocation_counter::measure(|| {
            let mut end = End::new(&pool, limits, 0, 100, 0);
            let mut request = QueuedMessage {
                to,
                tos: None,
                payload: None,
                is_draft: false,
                cookie: None,
                rdma: None,
            };
            let blocked =
                flood.iter().find_map(|_| end.protocol.send(end.ports[0], &mut request).unwrap());
            assert_eq!(blocked, Some(Blocked::Memory));
        });
        assert!(heap.bytes_max <= BUDGET as u64, "messages to {to} took {}", heap.bytes_max);
    }
}

/// Connects as the peer on `side`, and stays.
fn arrive(end: &mut End, now: Instant, side: usize, tos: u8) -> pinwise::Result<PathConnection> {
    let sender = address(side, 0).ip();
    let private_data =
        PrivateData { sender, receiver: address(0, 0).ip(), version: [4, 1], tos, credit: 0 };
    let (conn, _) = end.protocol.handle_request(now, private_data)?.unwrap();
    end.protocol.handle_connected(conn, 0)?;
    headers(end, conn, now);
    Ok(conn)
}

#[test]
fn a_newcomer_is_refused_until_the_host_with_most_idle_connections_can_give_one_up() {
    // Connections may take half of so small a budget: four.
    let limits = Limits { admission: AdmissionConfig::new(800, 100), ..LIMITS };
    let mut end = End::new(&pool(), limits, 0, 100, 0);
    let start = Instant::now();
    let modest = arrive(&mut end, start, 1, 0).unwrap();
    let greedy = [0, 1, 2].map(|tos| arrive(&mut end, start, 2, tos).unwrap());
    let refusal = arrive(&mut end, start, 3, 0).unwrap_err();
    assert_eq!((refusal.kind(), refusal.limit()), (ErrorKind::OverBudget, Some("memory")));
    // An established peer may always replace its connection.
    let replaced = arrive(&mut end, start, 2, 0).unwrap();
    assert!(!end.protocol.is_current(greedy[0]));

    let later = start + LIMITS.peer_timeout;
    end.protocol.handle_fragment(later, replaced, &Header::default().emit()).unwrap();
    arrive(&mut end, later, 3, 0).unwrap();
    let are_up = [modest, replaced, greedy[1], greedy[2]].map(|it| end.protocol.is_current(it));
    assert_eq!(are_up, [true, true, false, true]);
}

#[test]
fn one_host_cannot_fill_the_histories() {
    let limits = Limits { resting_paths: 1, histories_per_host: 3, ..LIMITS };
    let mut end = End::new(&pool(), limits, 0, 100, 0);
    let now = Instant::now();
    let mut call = |side, tos| {
        let conn = arrive(&mut end, now, side, tos)?;
        let header = Header { sequence: 1, source: 9, destination: 9, ..Header::default() };
        end.protocol.handle_fragment(now, conn, &header.emit())?;
        end.protocol.handle_closed(now, conn, Error::new(ErrorKind::Disconnected, "cut"));
        while end.protocol.poll_action(now).is_some() {}
        pinwise::Result::<()>::Ok(())
    };
    assert_eq!((0..=u8::MAX).filter(|&tos| call(1, tos).is_ok()).count(), 3);
    assert!(call(1, 3).unwrap_err().to_string().contains("the most for one host"));
    for (side, tos) in [(1, 0), (1, 2), (2, 0), (3, 7)] {
        call(side, tos).unwrap();
    }
}
