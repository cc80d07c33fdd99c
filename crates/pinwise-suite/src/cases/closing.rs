//! The end of a connection. The harness checks throughout that `Closed` comes at most once, and
//! that no event names a destroyed queue pair.

use crate::harness::*;

cases! {
    either_end_may_disconnect,
    both_ends_may_disconnect_at_once,
    disconnecting_needs_no_answer,
    a_queue_pair_may_be_disconnected_in_any_state,
    a_direct_connection_may_be_disconnected: DIRECT_CONNECT,
    later_posts_are_accepted_and_never_run,
    destroying_tells_the_peer,
    destroying_takes_back_queued_events,
    completed_sends_outlive_their_queue_pair,
    a_destroyed_queue_pair_writes_no_more,
    a_destroyed_queue_pair_reads_no_more,
    a_dropped_engine_writes_no_more,
}

fn either_end_may_disconnect() {
    for side in [A, B] {
        let mut rig = Rig::connected();
        rig.exchange();
        let sinks = [A, B].map(|side| rig[side].local(&[0; 8]));
        for side in [A, B] {
            rig[side].expect_all([sinks[side].all(), sinks[side].all()]);
        }
        rig[side].disconnect();
        for side in [A, B] {
            assert_kind(&rig.closed(side).0, ErrorKind::Disconnected);
            rig[side].disconnect();
        }
        rig.idle();
        for side in [A, B] {
            let received = &rig[side].received;
            assert!(received.iter().all(|done| done.status == Status::Flushed), "{received:?}");
        }
    }
}

fn both_ends_may_disconnect_at_once() {
    let mut rig = Rig::connected();
    rig[A].disconnect();
    rig[B].disconnect();
    rig.closed(A);
    rig.closed(B);
    rig.idle();
}

fn disconnecting_needs_no_answer() {
    let mut rig = Rig::connected();
    let source = rig[A].local(&vec![1; MIB]);
    let sink = rig[B].exposed(&vec![0; MIB], Access::WRITE);
    let _silent = rig.split(B);
    rig[A].post_all(vec![Work::new(Op::Write(sink.target(0)), source.all()); 20]);
    rig.step();
    rig[A].disconnect();
    rig.sleep_in_waits();
    rig.closed(A);
}

fn a_queue_pair_may_be_disconnected_in_any_state() {
    let mut rig = Rig::new();
    let (_, address) = rig.listen();
    rig[A].disconnect();
    rig.closed(A);

    rig[A].next_qp();
    rig.dial(address, &[], &options()).unwrap();
    let (request, _) = rig.request();
    rig[A].disconnect();
    rig.closed(A);
    rig.accept(request, &[], &options()).unwrap();
    rig[B].disconnect();
    rig.closed(B);

    rig[A].next_qp();
    rig.dial(address, &[], &options()).unwrap();
    rig[A].disconnect();
    rig.closed(A);
    rig.idle();
}

fn a_direct_connection_may_be_disconnected() {
    let mut rig = Rig::new();
    rig.connect_directly(&options()).unwrap();
    rig.exchange();
    rig[A].disconnect();
    assert_kind(&rig.closed(A).0, ErrorKind::Disconnected);
    if !is_infiniband() {
        rig.closed(B);
    }
}

fn later_posts_are_accepted_and_never_run() {
    let mut rig = Rig::connected();
    let source = rig[A].local(&[1; 8]);
    let sink = rig[B].exposed(&[0; 8], Access::WRITE);
    rig[A].disconnect();
    rig.closed(A);
    rig[A].post(Work::new(Op::Write(sink.target(0)), source.all()));
    rig[A].expect(source.all());
    rig.idle();
    assert!(rig[A].sent.iter().chain(&rig[A].received).all(|done| done.status == Status::Flushed));
    assert_bytes(&sink.bytes(), &[0; 8]);
}

fn destroying_tells_the_peer() {
    for side in [A, B] {
        let mut rig = Rig::connected();
        rig[side].destroy_qp();
        assert_kind(&rig.closed(1 - side).0, ErrorKind::Disconnected);
        rig.idle();
    }
}

/// The next queue pair is likely to get the same id, and must not inherit the event.
fn destroying_takes_back_queued_events() {
    let mut rig = Rig::connected();
    rig[A].disconnect();
    let mut unheard = rig.split(A);
    for _ in 0..2 {
        unheard[A].engine.progress().unwrap();
        rig.idle();
    }
    unheard[A].destroy_qp();
    unheard[A].next_qp();
    rig.join(unheard);
    rig.closed(B);
    rig[B].destroy_qp();
    rig[B].next_qp();
    rig.connect();
    rig.exchange();
}

fn completed_sends_outlive_their_queue_pair() {
    let mut rig = Rig::connected();
    let len = 200_000;
    let bytes = pattern(1, 8 * len);
    let source = rig[A].local(&bytes);
    let sink = rig[B].local(&vec![0; 8 * len]);
    let slots = || (0..8).map(|index| index * len..(index + 1) * len);
    let receives = rig[B].expect_all(slots().map(|slot| sink.span(slot)));
    for id in rig[A].post_all(slots().map(|slot| Work::send(source.span(slot)))) {
        rig.sent(A, id);
    }
    rig[A].destroy_qp();
    source.write(0, &vec![0; 8 * len]);
    for id in receives {
        rig.received(B, id);
    }
    assert_bytes(&sink.bytes(), &bytes);
    rig.closed(B);
}

/// Ends B's queue pair while a message of each kind is on its way into B's memory.
fn writes_no_more(end: impl Fn(&mut Rig)) {
    let len = 4 * MIB;
    for kind in ["send", "write", "read"] {
        let mut rig = Rig::connected();
        let source = rig[A].exposed(&vec![1; len], Access::READ);
        let sink = rig[B].exposed(&vec![0; len], Access::WRITE);
        rig[B].expect_all(vec![sink.all(); 4]);
        let (side, work) = match kind {
            "send" => (A, Work::send(source.all())),
            "write" => (A, Work::new(Op::Write(sink.target(0)), source.all())),
            _ => (B, Work::new(Op::Read(source.target(0)), sink.all())),
        };
        rig[side].post_all(vec![work; 4]);
        rig.until("the first bytes", |_| (sink.read(0..1) == [1]).then_some(()));
        end(&mut rig);
        sink.write(0, &vec![2; len]);
        rig.closed(A);
        rig.idle();
        assert_bytes(&sink.bytes(), &vec![2; len]);
    }
}

fn a_destroyed_queue_pair_writes_no_more() {
    writes_no_more(|rig| rig[B].destroy_qp());
}

fn a_dropped_engine_writes_no_more() {
    writes_no_more(|rig| drop(rig.split(B)));
}

/// What the source holds after the destruction must not reach the peer.
fn a_destroyed_queue_pair_reads_no_more() {
    let mut rig = Rig::connected();
    let len = 4 * MIB;
    let source = rig[A].local(&vec![1; len]);
    let sink = rig[B].exposed(&vec![0; len], Access::WRITE);
    rig[A].post_all(vec![Work::new(Op::Write(sink.target(0)), source.all()); 8]);
    rig.until("the first bytes", |_| (sink.read(0..1) == [1]).then_some(()));
    rig[A].destroy_qp();
    source.write(0, &vec![2; len]);
    rig.closed(B);
    assert!(!sink.bytes().contains(&2));
}
