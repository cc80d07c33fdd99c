//! Congestion, and nodes whose budget runs short.

use std::{collections::HashMap, thread};

use pinwise::{Budget, ErrorKind};
use pinwise_ops::plan;
use pinwise_rds::{Footprint, Node, NodeConfig, SendOptions};

use crate::{MOMENT, beside, bind, lone, own_host, pair, pattern, soft, until};

#[test]
fn a_slow_reader_congests_its_own_port_and_stays_within_the_budget() {
    let budget = Budget::new(16 << 20);
    let node = Node::start(soft().charged_to(&budget.owner("reader")), NodeConfig::new()).unwrap();
    let slow = bind(&node, (own_host(), 0));
    let sender = lone(NodeConfig::new());
    let quick = beside(&slow);
    let to = slow.local_addr();
    let mut sent = 0;
    until("congestion", || {
        loop {
            match sender.try_send(&pattern(sent, 3000), to, SendOptions::new()) {
                Ok(_) => sent += 1,
                Err(error) => return error.to_string().ends_with("that port is congested"),
            }
        }
    });
    sender.send_to(b"past it", quick.local_addr()).unwrap();
    assert_eq!(&*quick.recv().unwrap(), b"past it");
    sender.set_write_timeout(Some(MOMENT));
    assert_eq!(sender.send_to(&[], to).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(sent * 3000 < 2 << 20, "{sent} passed a buffer of 1 MiB by more than the sender's");

    sender.set_write_timeout(Some(crate::PATIENCE));
    thread::scope(|scope| {
        scope.spawn(|| sender.send_to(&pattern(sent, 3000), to).unwrap());
        (0..=sent).for_each(|number| assert!(*slow.recv().unwrap() == pattern(number, 3000)));
    });
    assert_eq!(node.info().unwrap().connections[0].connects, 1);
}

#[test]
fn a_backlog_beyond_the_readers_budget_waits_at_the_sender_while_others_pass() {
    const LEN: usize = 64 << 10;
    // One socket with a large send buffer, and many with the default.
    for (sockets, each) in [(1, 600), (40, 15)] {
        let device = soft().charged_to(&Budget::new(32 << 20).owner("reader"));
        let node = Node::start(&device, NodeConfig::new()).unwrap();
        let address = own_host();
        let first = lone(NodeConfig::new());
        let senders = Vec::from_iter((0..sockets).map(|_| beside(&first)));
        // Nothing listens yet, so no map can stop these.
        for sender in &senders {
            sender.set_send_buffer(each * (LEN + 192));
            for number in 0..each {
                sender.send_to(&pattern(number, LEN), (address, 4000)).unwrap();
            }
        }
        let slow = bind(&node, (address, 4000));
        let quick = bind(&node, (address, 4001));
        for sender in &senders {
            sender.send_to(b"past it", quick.local_addr()).unwrap();
            assert_eq!(&*quick.recv().unwrap(), b"past it");
        }

        let mut due = HashMap::new();
        for _ in 0..sockets * each {
            let message = slow.recv().unwrap();
            let number = due.entry(message.source()).or_insert(0);
            assert!(*message == pattern(*number, LEN));
            *number += 1;
        }
        for sender in &senders {
            sender.flush().unwrap();
        }
        let info = node.info().unwrap();
        assert_eq!((info.counters.recv_refused, info.connections[0].connects), (0, 1));
    }
}

#[test]
fn a_peers_congestion_map_is_charged_while_it_has_a_bit_set() {
    let budget = Budget::new(16 << 20);
    let node = Node::start(soft().charged_to(&budget.owner("sender")), NodeConfig::new()).unwrap();
    let sender = bind(&node, (own_host(), 0));
    let reader = lone(NodeConfig::new());
    let beside_buffers = || {
        let total = budget.ledger().total;
        total.charged - total.mapped
    };
    sender.send_to(b"unread", reader.local_addr()).and_then(|_| sender.flush()).unwrap();
    let before = beside_buffers();
    reader.set_receive_buffer(1);
    until("the charge", || beside_buffers() == before + 8192);
    reader.recv().unwrap();
    until("its end", || beside_buffers() == before);
}

#[test]
fn a_flood_beyond_the_budget_is_held_off_and_loses_nothing() {
    const COUNT: usize = 200;
    let budget = Budget::new(8 << 20);
    let node = Node::start(soft().charged_to(&budget.owner("reader")), NodeConfig::new()).unwrap();
    let flooder = lone(NodeConfig::new());
    let other = lone(NodeConfig::new());
    let address = own_host();
    let slow = bind(&node, (address, 4000));
    let quick = bind(&node, (address, 4001));
    // With another type of service for each batch, the flooder has no map to stop it.
    flooder.set_send_buffer(usize::MAX);
    let mut sent = Vec::new();
    for number in 0..COUNT {
        let options = SendOptions::new().tos((number / 10) as u8);
        sent.extend(
            flooder.try_send(&[number as u8; 60_000], slow.local_addr(), options).map(|_| number),
        );
    }
    until("a refusal", || node.info().unwrap().counters.recv_refused > 0);
    other.send_to(b"unharmed", quick.local_addr()).unwrap();
    assert_eq!(&*quick.recv().unwrap(), b"unharmed");

    let mut arrived = Vec::from_iter(sent.iter().map(|_| {
        let message = slow.recv().unwrap();
        assert!(*message == [message[0]; 60_000]);
        usize::from(message[0])
    }));
    // The sort is stable, so it hides no disorder within a type of service.
    arrived.sort_by_key(|number| number / 10);
    assert_eq!(arrived, sent);
}

#[test]
fn a_sender_with_no_memory_waits_for_its_acknowledgements() {
    let budget = Budget::new(4 << 20);
    let node = Node::start(soft().charged_to(&budget.owner("sender")), NodeConfig::new()).unwrap();
    let sender = bind(&node, (own_host(), 0));
    let reader = lone(NodeConfig::new());
    sender.send_to(&[], (reader.local_addr().ip(), 0)).unwrap();
    sender.recv().unwrap();
    sender.set_send_buffer(usize::MAX);
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..40).for_each(|it| {
                _ = sender.send_to(&pattern(it, 500_000), reader.local_addr()).unwrap()
            })
        });
        for number in 0..40 {
            assert!(*reader.recv().unwrap() == pattern(number, 500_000));
        }
    });
}

#[test]
fn a_sender_whose_queue_could_not_grow_wakes_when_the_budget_is_freed() {
    // To a peer that never acknowledges, and to a socket of the same node that never reads.
    for is_local in [false, true] {
        let budget = Budget::new(16 << 20);
        let device = soft().charged_to(&budget.owner("sender"));
        let sender = bind(&Node::start(&device, NodeConfig::new()).unwrap(), (own_host(), 0));
        let reader = beside(&sender);
        let to = if is_local { reader.local_addr() } else { (own_host(), 4000).into() };
        // The next growth is more than a failed connection gives back.
        for _ in 0..4096 {
            sender.send_to(&[], to).unwrap();
        }
        let others = budget.owner("others");
        budget.release_idle();
        let all = others.charge(others.available()).unwrap();

        let mut send = Box::pin(sender.send_to_async(&[], to));
        let woken = std::sync::Arc::new(Woken::default());
        let waker = woken.clone().into();
        assert!(send.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
        drop(all);
        until("the wake-up", || woken.0.get().is_some());
        pinwise_runtime::block_on(crate::PATIENCE, send).unwrap();
        sender.cancel_all();
    }
}

#[derive(Default)]
struct Woken(std::sync::OnceLock<()>);

impl std::task::Wake for Woken {
    fn wake(self: std::sync::Arc<Self>) {
        self.0.get_or_init(|| ());
    }
}

#[test]
fn idle_connections_hold_no_receives() {
    let [a, b] = pair();
    for tos in 0..60 {
        a.send_with(&[], b.local_addr(), SendOptions::new().tos(tos)).unwrap();
        a.flush().unwrap();
    }
    let info = b.node().info().unwrap();
    assert!(info.connections.len() == 60 && info.receives_posted <= 16, "{}", info.receives_posted);
}

#[test]
fn the_plan_covers_a_node_with_its_buffers_full() {
    let budget = Budget::new(1 << 30);
    let device = soft().charged_to(&budget.owner("planned"));
    let profile = Footprint::node(&device, NodeConfig::new()).unwrap().busy(1, 4096).unwrap();
    let planned = plan::predict(&device, &profile, 2).unwrap().totals.charged_bytes as usize;

    let full = bind(&Node::start(&device, NodeConfig::new()).unwrap(), (own_host(), 0));
    let peer = lone(NodeConfig::new());
    let absent = (own_host(), 4000).into();
    while full.try_send(&[0; 4096], absent, SendOptions::new()).is_ok() {}
    peer.set_send_buffer(64 << 10);
    peer.set_write_timeout(Some(MOMENT));
    until("congestion", || {
        loop {
            if let Err(error) = peer.send_to(&[0; 4096], full.local_addr()) {
                return error.to_string().contains("congested");
            }
        }
    });
    // The rest of the plan is receives that no burst has called for.
    let charged = budget.ledger().total.charged;
    assert!(charged <= planned && planned - charged <= 9 << 20, "{charged} of {planned}");
    full.cancel_all();
}

#[test]
fn senders_that_wait_hold_no_memory() {
    let socket = lone(NodeConfig::new());
    let absent = (own_host(), 4000).into();
    let bytes = vec![0; 1 << 20];
    socket.send_to(&bytes, absent).unwrap();
    let mut waiting = [(); 20].map(|()| Box::pin(socket.send_to_async(&bytes, absent)));
    let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
    assert!(waiting.iter_mut().all(|send| send.as_mut().poll(&mut cx).is_pending()));
    assert_eq!(socket.node().pool().stats().bytes_in_use(), 1 << 20);
    socket.cancel_all();
}
