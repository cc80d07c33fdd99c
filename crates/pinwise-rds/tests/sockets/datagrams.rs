//! Sending and receiving: order, sizes, pings, reconnects and shutdown.

use std::{net::SocketAddr, thread, time::Duration};

use pinwise::{Device, ErrorKind, Features};
use pinwise_rds::{MAX_MESSAGE, Node, NodeConfig, Round, Socket};
use pinwise_testing::faulty::{Breakdown, Faults};

use crate::{MOMENT, PATIENCE, beside, bind, lone, own_host, pair, pattern, soft, until};

#[test]
fn every_size_arrives_whole_with_credits_at_neither_end_one_or_both() {
    for credits in [[false, false], [true, false], [true, true]] {
        let [a, b] = credits.map(|on| lone(NodeConfig::new().flow_control(on)));
        let mut buffer = vec![0; MAX_MESSAGE];
        for len in
            [0, 1, 208, 209, 4095, 4096, 4097, 8192, 8193, 300_001, MAX_MESSAGE - 1, MAX_MESSAGE]
        {
            for (from, to) in [(&a, &b), (&b, &a)] {
                assert_eq!(from.send_to(&pattern(len, len), to.local_addr()).unwrap(), len);
                assert_eq!(to.recv_from(&mut buffer).unwrap(), (len, from.local_addr()));
                assert!(buffer[..len] == pattern(len, len), "{len}");
            }
        }
        let info = a.node().info().unwrap();
        assert_eq!(
            (info.connections.len(), info.connections[0].credits.is_some()),
            (1, credits[1])
        );
        let device = a.node().device();
        let makes_offers = device.supports(Features::WINDOWS_TYPE_2)
            && !device.supports(Features::READS_NEED_REMOTE_WRITE);
        let long = if makes_offers { 3 } else { 0 };
        assert_eq!((info.counters.send_offered, info.counters.recv_fetched), (long, long));
    }
}

#[test]
fn ports_share_a_connection_and_each_type_of_service_has_its_own() {
    let [a, b] = pair();
    for (socket, tos) in [0, 0, 4, 0x28].map(|tos| (beside(&a), tos)) {
        socket.set_tos(tos);
        socket.send_to(&[tos], b.local_addr()).unwrap();
        let message = b.recv().unwrap();
        assert_eq!((message[0], message.tos(), message.source()), (tos, tos, socket.local_addr()));
    }
    let connections = b.node().info().unwrap().connections;
    let seen = Vec::from_iter(connections.iter().map(|it| (it.tos, it.service_level, it.connects)));
    assert_eq!(seen, [(0, 0, 1), (4, 4, 1), (0x28, 6, 1)]);
}

#[test]
fn a_node_delivers_to_itself_in_either_ip_version() {
    let node =
        Node::start(soft(), NodeConfig::new().port(20_000 + std::process::id() as u16 % 10_000))
            .unwrap();
    let a = bind(&node, "[::1]:0".parse::<SocketAddr>().unwrap());
    let b = bind(&node, "[::1]:0".parse::<SocketAddr>().unwrap());
    let c = bind(&node, (own_host(), 0));
    let d = bind(&node, (own_host(), 0));
    for (from, to) in [(&a, &b), (&c, &d)] {
        from.send_to(b"near", to.local_addr()).unwrap();
        let message = to.recv().unwrap();
        assert_eq!((&*message, message.source()), (&b"near"[..], from.local_addr()));
        from.send_to(b"ping", (to.local_addr().ip(), 0)).unwrap();
        assert_eq!(from.recv_from(&mut []).unwrap(), (0, (to.local_addr().ip(), 0).into()));
    }
    assert!(node.info().unwrap().connections.is_empty());
    assert!(a.send_to(&[], c.local_addr()).unwrap_err().to_string().contains("another IP version"));
}

#[test]
fn what_cannot_be_sent_or_received_is_refused_and_nothing_is_lost() {
    let [a, b] = pair();
    let error = a.send_to(&vec![0; MAX_MESSAGE + 1], b.local_addr()).unwrap_err();
    assert!(error.to_string().contains("1048577 bytes, and RDS allows 1048576"), "{error}");
    assert_eq!(a.send_to(&[], "0.0.0.0:9").unwrap_err().kind(), ErrorKind::InvalidInput);
    a.send_to(b"nobody", (b.local_addr().ip(), 9)).unwrap();
    a.send_to(b"hello", b.local_addr()).unwrap();
    a.flush().unwrap();
    assert_eq!(b.recv_from(&mut [0; 4]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(&*b.recv().unwrap(), b"hello");
    b.set_read_timeout(Some(MOMENT));
    assert_eq!(b.recv().unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(b.node().info().unwrap().counters.recv_drop_no_sock, 1);
}

#[test]
fn messages_wait_for_a_peer_that_is_down_unless_they_are_cancelled() {
    let a = lone(NodeConfig::new());
    let absent = own_host();
    for (text, port) in [("one", 4000), ("never", 4001), ("two", 4000), ("never", 4001)] {
        a.send_to(text.as_bytes(), (absent, port)).unwrap();
    }
    a.set_write_timeout(Some(MOMENT));
    until("the cause", || a.flush().unwrap_err().to_string().contains("is down: "));
    assert_eq!(a.node().info().unwrap().send_queue.len(), 4);
    assert_eq!(a.cancel((absent, 4001).into()), 2);
    // They outlive their socket.
    let node = a.node().clone();
    drop(a);
    let peer = Node::start(soft(), NodeConfig::new()).unwrap();
    let wanted = bind(&peer, (absent, 4000));
    assert_eq!([(); 2].map(|()| wanted.recv().unwrap().to_vec()), [b"one", b"two"]);
    assert_eq!(node.shutdown(PATIENCE).unwrap().messages, 0);
    assert_eq!(peer.info().unwrap().counters.recv_drop_no_sock, 0);
}

#[test]
fn long_messages_that_cross_are_fetched_once_despite_resets() {
    let ends = pair();
    thread::scope(|scope| {
        for (here, there) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            scope.spawn(move || {
                for number in 0..40 {
                    let message = pattern(number, MAX_MESSAGE - number * 12_345);
                    here.send_to(&message, there.local_addr()).unwrap();
                    if number % 5 == 4 {
                        here.node().reset(None);
                    }
                    assert!(*here.recv().unwrap() == message, "message {number}");
                }
            });
        }
    });
    for end in &ends {
        end.flush().unwrap();
        assert!(end.try_recv().unwrap().is_none());
        assert!(end.node().info().unwrap().counters.recv_fetched > 0);
    }
}

#[test]
fn resets_at_both_ends_under_load_lose_and_repeat_nothing() {
    const COUNT: usize = 3000;
    let ends = pair();
    thread::scope(|scope| {
        for (here, there) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            let message = |number: usize| pattern(number, number * 1237 % 10_000);
            scope.spawn(move || {
                (0..COUNT)
                    .for_each(|it| _ = here.send_to(&message(it), there.local_addr()).unwrap())
            });
            scope.spawn(move || {
                for number in 0..COUNT {
                    assert!(*here.recv().unwrap() == message(number), "message {number}");
                    if number % 200 == 0 {
                        here.node().reset(Some(there.local_addr().ip()));
                    }
                }
            });
        }
    });
    for end in &ends {
        end.flush().unwrap();
    }
    assert!(ends.iter().all(|end| end.try_recv().unwrap().is_none()));
    assert!(ends[0].node().info().unwrap().counters.send_retransmitted > 0);
}

#[tokio::test]
async fn async_calls_wait_and_can_be_dropped() {
    let [a, b] = pair();
    assert!(tokio::time::timeout(MOMENT, b.recv_async()).await.is_err());
    a.set_send_buffer(1);
    let to = b.local_addr();
    let sender = tokio::spawn(async move {
        for number in 0..100 {
            a.send_to_async(&[number], to).await.unwrap();
        }
        a.flush_async().await.unwrap();
    });
    for number in 0..100 {
        let mut byte = [0];
        assert_eq!((b.recv_from_async(&mut byte).await.unwrap().0, byte), (1, [number]));
    }
    sender.await.unwrap();
}

#[test]
fn a_shutdown_counts_what_was_not_acknowledged_and_wakes_every_caller() {
    let a = lone(NodeConfig::new());
    a.send_to(b"kept", a.local_addr()).unwrap();
    a.send_to(b"lost", (own_host(), 4000)).unwrap();
    let waiting = beside(&a);
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(waiting.recv().unwrap_err().kind(), ErrorKind::Disconnected));
        scope.spawn(|| assert_eq!(a.flush().unwrap_err().kind(), ErrorKind::Disconnected));
        assert_eq!(a.node().shutdown(MOMENT).unwrap().messages, 1);
    });
    assert_eq!(&*a.recv().unwrap(), b"kept");
    assert_eq!(a.send_to(&[], a.local_addr()).unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn a_round_of_pings_tells_the_living_from_the_absent() {
    let [a, b] = pair();
    let living = b.local_addr().ip();
    let absent = own_host();
    let round = Round::new(a.local_addr(), [living]).tos([0, 3]).timeout(PATIENCE);
    assert!(
        a.node()
            .ping(&round)
            .unwrap()
            .iter()
            .map(|it| (it.tos, it.round_trip.is_ok()))
            .eq([(0, true), (3, true)])
    );
    let pings = a
        .node()
        .ping(&Round::new(a.local_addr(), [absent]).timeout(Duration::from_millis(300)))
        .unwrap();
    assert!(pings[0].round_trip.as_ref().unwrap_err().starts_with("no answer within 300ms"));
    assert!(a.node().info().unwrap().send_queue.is_empty());
    assert!(a.node().ping(&Round::new(a.local_addr(), [living; 17]).tos(0..=255)).is_err());
}

#[test]
fn a_device_that_fails_is_what_every_caller_is_told_of() {
    let faults = Faults::default();
    let node = Node::start(Device::from_provider(faults.device(4096)).unwrap(), NodeConfig::new())
        .unwrap();
    let socket = bind(&node, (own_host(), 0));
    socket.send_to(&[], (own_host(), 4000)).unwrap();
    faults.state().breakdown = Some(Breakdown::Announced);
    for error in [
        socket.recv().unwrap_err(),
        socket.flush().unwrap_err(),
        node.shutdown(MOMENT).unwrap_err(),
    ] {
        assert!(error.to_string().contains("has failed or was removed"), "{error}");
    }
}

#[test]
fn sockets_that_name_no_node_share_the_process_s() {
    if Device::list().is_ok_and(|names| names != [Device::SOFT]) {
        return eprintln!("skipped: the default device has no loopback address");
    }
    let address = own_host();
    let a = Socket::bind((address, 0)).unwrap();
    let b = Socket::bind((address, 0)).unwrap();
    a.send_to(b"hello", b.local_addr().to_string()).unwrap();
    assert_eq!(&*b.try_recv().unwrap().unwrap(), b"hello");
}

#[test]
fn the_last_reply_of_an_exchange_is_acknowledged_though_nothing_follows() {
    let [client, server] = pair();
    let exchange = |count| {
        for _ in 0..count {
            client.send_to(b"request", server.local_addr()).unwrap();
            server.send_to(b"reply", server.recv().unwrap().source()).unwrap();
            assert_eq!(&*client.recv().unwrap(), b"reply");
        }
    };
    exchange(100);
    server.flush().unwrap();
    exchange(100);
    let _node = client.node().clone();
    drop(client);
    server.flush().unwrap();
}
