//! Receives that are short, missing or shared.

use std::time::Instant;

use crate::harness::*;

cases! {
    one_too_short_fails_and_is_not_overrun,
    a_send_waits_for_one: RNR_RETRY,
    a_write_with_immediate_data_waits_for_one: RNR_RETRY | IMMEDIATE,
    a_send_fails_without_one,
    retries_take_the_time_that_was_set: RNR_RETRY,
    shared_ones_serve_every_queue_pair: SHARED_RECEIVES,
    a_send_waits_for_a_shared_one: SHARED_RECEIVES | RNR_RETRY,
    shared_ones_outlive_a_queue_pair: SHARED_RECEIVES,
    a_shared_one_too_short_fails_one_queue_pair: SHARED_RECEIVES,
    a_half_filled_shared_one_completes: SHARED_RECEIVES,
    a_shared_queue_goes_only_when_unused: SHARED_RECEIVES,
}

/// Sends more than B's next receive holds, which must fail that receive and the connection.
#[track_caller]
fn overflow(rig: &mut Rig, receive: u64, len: usize) {
    let source = rig[A].local(&pattern(1, len));
    rig[A].post(Work::send(source.all()));
    rig.closed(B);
    let completion = rig[B].received.pop_front().expect("the receive has no completion");
    assert_eq!((completion.id, completion.qp_number), (receive, rig[B].qp.number));
    assert!(!matches!(completion.status, Status::Success | Status::Flushed), "{completion:?}");
    rig.closed(A);
    let sent = rig[A].sent.pop_front();
    if is_infiniband() {
        assert_ne!(sent.unwrap().status, Status::Success);
    }
}

fn one_too_short_fails_and_is_not_overrun() {
    for (room, len) in [(0, 1), (100, 101), (100_000, 100_001), (10, 100_000)] {
        let mut rig = Rig::connected();
        let sink = rig[B].local(&vec![0; len]);
        let receive = rig[B].expect(sink.span(0..room));
        overflow(&mut rig, receive, len);
        assert_bytes(&sink.read(room..len), &vec![0; len - room]);
    }
}

/// Posts requests that each need a receive, and only later the receives, one at a time.
fn late_receives(mut rig: Rig, op: impl Fn(Target) -> Op) {
    let bytes = pattern(1, 3 * 70_000);
    let source = rig[A].local(&bytes);
    let sink = rig[B].exposed(&vec![0; bytes.len()], Access::WRITE);
    let ranges = [0..70_000, 70_000..70_001, 70_001..bytes.len()];
    let work =
        ranges.clone().map(|range| Work::new(op(sink.target(range.start)), source.span(range)));
    let sends = rig[A].post_all(work);
    for range in ranges {
        rig.idle();
        assert!(!rig[A].is_closed() && !rig[B].is_closed() && rig[B].received.is_empty());
        let receive = rig[B].expect(sink.span(range.clone()));
        assert_eq!(rig.received(B, receive).len as usize, range.len());
    }
    for id in sends {
        rig.sent(A, id);
    }
    assert_bytes(&sink.bytes(), &bytes);
}

fn a_send_waits_for_one() {
    late_receives(Rig::connected(), |_| Op::Send);
}

fn a_write_with_immediate_data_waits_for_one() {
    late_receives(Rig::connected(), |target| Op::WriteImmediate(target, 1));
}

/// Sends to an end that has no receive and these options, and waits for both ends to close.
fn starve(receiver: Side, impatient: &ConnectOptions) {
    let mut rig = Rig::new();
    let sender = 1 - receiver;
    let mut both = [options(), options()];
    both[receiver] = impatient.clone();
    rig.connect_with(&both[A], &both[B]).unwrap();
    rig.sleep_in_waits();
    let id = rig[sender].post(Work::send(vec![]));
    rig.closed(sender);
    if is_infiniband() {
        let completion = rig[sender].sent.pop_front().unwrap();
        assert_eq!((completion.id, completion.status), (id, Status::ReceiverNotReady));
    }
    rig.closed(receiver);
}

fn a_send_fails_without_one() {
    let rnr_retries = has(Features::RNR_RETRY).then_some(0);
    for receiver in [A, B] {
        starve(receiver, &ConnectOptions { rnr_retries, ..options() });
    }
}

fn retries_take_the_time_that_was_set() {
    for receiver in [A, B] {
        let start = Instant::now();
        starve(
            receiver,
            &ConnectOptions { rnr_retries: Some(3), rnr_timer: Some(27), ..options() },
        );
        assert!(start.elapsed() >= 2 * rnr_delay(27), "{:?}", start.elapsed());
    }
}

/// Connects `count` pairs whose B ends share their receives. The last pair is the current one.
fn shared(count: usize) -> (Rig, Vec<(Qp, Qp)>) {
    let b = End::new(|engine, spec| {
        spec.srq = Some(engine.create_srq(&spec.domain, 32, 2).unwrap().id);
        spec.recv_depth = 0;
    });
    let mut rig = Rig::of(End::new(|_, _| {}), b);
    let mut pairs = Vec::new();
    for index in 0..count {
        if index > 0 {
            rig[A].next_qp();
            rig[B].next_qp();
        }
        rig.connect();
        pairs.push((rig[A].qp, rig[B].qp));
    }
    (rig, pairs)
}

/// Large messages arrive on all queue pairs at once, and each must fill one receive alone.
fn shared_ones_serve_every_queue_pair() {
    let (mut rig, pairs) = shared(3);
    let len = 150_000;
    let sinks: Vec<_> = (0..6).map(|_| rig[B].local(&vec![0; len])).collect();
    let receives = rig[B].expect_all(sinks.iter().map(|s| [s.span(0..9), s.span(9..len)].concat()));
    let mut expected = Vec::new();
    for (seed, (a, b)) in (0..6).zip(pairs.iter().cycle()) {
        let source = rig[A].local(&pattern(seed, len));
        rig[A].qp = *a;
        rig[A].post(Work::send(source.all()));
        expected.push((b.number, source));
    }
    for _ in 0..6 {
        let done = rig.until("a receive", |rig| rig[B].received.pop_front());
        assert_eq!((done.status, done.len as usize), (Status::Success, len));
        let sink = &sinks[receives.iter().position(|id| *id == done.id).unwrap()];
        let next = expected.iter().position(|(number, _)| *number == done.qp_number).unwrap();
        assert_bytes(&sink.bytes(), &expected.remove(next).1.bytes());
    }
}

fn a_send_waits_for_a_shared_one() {
    late_receives(shared(1).0, |_| Op::Send);
}

fn shared_ones_outlive_a_queue_pair() {
    let (mut rig, pairs) = shared(2);
    let source = rig[A].local(b"still here");
    let sink = rig[B].local(&[0; 10]);
    let receives = rig[B].expect_all([sink.span(0..5), sink.span(5..10)]);
    rig[A].disconnect();
    rig.closed(B);
    rig[B].destroy_qp();

    rig[A].qp = pairs[0].0;
    rig[B].qp = pairs[0].1;
    rig[A].post_all([Work::send(source.span(0..5)), Work::send(source.span(5..10))]);
    for id in receives {
        rig.received(B, id);
    }
    assert_bytes(&sink.bytes(), b"still here");
}

fn a_shared_one_too_short_fails_one_queue_pair() {
    let (mut rig, pairs) = shared(2);
    let sink = rig[B].local(&[0; 10]);
    let receive = rig[B].expect(sink.all());
    overflow(&mut rig, receive, 11);
    rig[A].qp = pairs[0].0;
    rig[B].qp = pairs[0].1;
    rig.exchange();
}

fn a_half_filled_shared_one_completes() {
    let (mut rig, _) = shared(1);
    let source = rig[A].local(&vec![1; 8 * MIB]);
    let sink = rig[B].local(&vec![0; 8 * MIB]);
    let receive = rig[B].expect(sink.all());
    rig[A].post(Work::send(source.all()));
    rig.until("the first bytes", |_| (sink.read(0..1) == [1]).then_some(()));
    rig[B].disconnect();
    rig.closed(B);
    assert_eq!(rig[B].received.pop_front().expect("the receive was lost").id, receive);
}

fn a_shared_queue_goes_only_when_unused() {
    let (mut rig, _) = shared(1);
    let srq = rig[B].spec.srq.unwrap();
    let sink = rig[B].local(&[0; 8]);
    rig[B].engine.destroy_srq(srq).unwrap_err();
    rig.exchange();
    rig[B].expect(sink.all());
    rig[B].destroy_qp();
    rig[B].engine.destroy_srq(srq).unwrap();
}
