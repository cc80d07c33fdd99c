//! What creation grants and refuses.

use std::collections::HashSet;

use crate::harness::*;

cases! {
    grants_at_least_what_is_asked,
    a_size_over_the_limit_names_it,
    a_shared_size_over_the_limit_names_it: SHARED_RECEIVES,
    inline_steps_down_unless_required,
    every_granted_slot_can_be_used,
    one_completion_queue_serves_both_directions,
    a_completion_queue_goes_only_when_unused,
    a_queue_pair_needs_no_receive_queue,
}

fn grants_at_least_what_is_asked() {
    let End { mut engine, spec, qp, .. } = End::new(|_, _| {});
    for entries in [1, 2, 127, 128, 5000] {
        let cq = engine.create_cq(entries, 0).unwrap();
        assert!(cq.entries >= entries, "{cq:?}");
    }
    let mut numbers = HashSet::from([qp.number]);
    for (depth, segments) in [(1, 1), (2, 2), (127, 1), (128, capabilities().max_segments)] {
        let recv_segments = segments.min(capabilities().max_receive_segments);
        let spec = QpSpec {
            send_depth: depth,
            recv_depth: depth + 1,
            send_segments: segments,
            recv_segments,
            ..spec.clone()
        };
        let Qp { number, sizes, .. } = engine.create_qp(&spec).unwrap();
        assert!(sizes.send_depth >= depth && sizes.recv_depth > depth, "{sizes:?}");
        assert!(
            sizes.send_segments >= segments && sizes.recv_segments >= recv_segments,
            "{sizes:?}"
        );
        assert!(number < 1 << 24 && numbers.insert(number), "number {number}");
    }
}

fn a_size_over_the_limit_names_it() {
    let End { mut engine, spec, .. } = End::new(|_, _| {});
    let limits = capabilities();
    let depth = limits.max_queue_depth;
    let segments = limits.max_segments;
    let recv_segments = limits.max_receive_segments;
    let too_large = [
        (depth, QpSpec { send_depth: depth + 1, ..spec.clone() }),
        (depth, QpSpec { recv_depth: depth + 1, ..spec.clone() }),
        (depth, QpSpec { send_depth: u32::MAX, ..spec.clone() }),
        (segments, QpSpec { send_segments: segments + 1, ..spec.clone() }),
        (recv_segments, QpSpec { recv_segments: recv_segments + 1, ..spec.clone() }),
    ];
    for (limit, spec) in too_large {
        let result = engine.create_qp(&spec);
        assert_kind(result.as_ref().unwrap_err(), ErrorKind::DeviceLimit);
        assert_names_limit(result, limit);
    }
    let entries = limits.max_completion_entries;
    assert_names_limit(engine.create_cq(entries + 1, 0), entries);
    engine.create_cq(1, limits.completion_vectors).unwrap_err();
    engine.create_qp(&QpSpec { port: device().info().ports + 1, ..spec.clone() }).unwrap_err();
    engine.create_qp(&spec).unwrap();
}

fn a_shared_size_over_the_limit_names_it() {
    let End { mut engine, spec, .. } = End::new(|_, _| {});
    let depth = capabilities().max_shared_receives;
    let segments = capabilities().max_shared_segments;
    assert_names_limit(engine.create_srq(&spec.domain, depth + 1, 1), depth);
    assert_names_limit(engine.create_srq(&spec.domain, 1, segments + 1), segments);
    let srq = engine.create_srq(&spec.domain, 100, segments).unwrap();
    assert!(srq.depth >= 100 && srq.segments >= segments, "{srq:?}");
}

fn inline_steps_down_unless_required() {
    let End { mut engine, spec, .. } = End::new(|_, _| {});
    let mut create = |inline| engine.create_qp(&QpSpec { inline, ..spec.clone() });
    let most = create(Inline::UpTo(1 << 30)).unwrap().sizes.inline;
    assert!((1..1 << 30).contains(&most), "{most}");
    assert!(create(Inline::Require(most)).unwrap().sizes.inline >= most);
    assert_names_limit(create(Inline::Require(1 << 30)), most);
}

/// A slot is free once its completion, or a later one, has been polled.
fn every_granted_slot_can_be_used() {
    let mut rig = Rig::with(|_, spec| {
        spec.send_depth = 20;
        spec.recv_depth = 200;
    });
    rig.connect();
    let sends = rig[A].qp.sizes.send_depth;
    let receives = rig[B].qp.sizes.recv_depth;
    let sends = sends as usize;
    let receives = receives as usize;
    let sink = rig[B].local(&vec![0; 8 * receives]);
    for round in 0..3 {
        let bytes = pattern(round, 8 * receives);
        let source = rig[A].local(&bytes);
        let slot = |index| 8 * index..8 * index + 8;
        let ids = rig[B].expect_all((0..receives).map(|index| sink.span(slot(index))));
        for first in (0..receives).step_by(sends) {
            let last = (first + sends).min(receives) - 1;
            rig[A].post_all((first..last).map(|i| Work::send(source.span(slot(i))).unsignalled()));
            rig.run(A, Work::send(source.span(slot(last))));
        }
        for id in ids {
            rig.received(B, id);
        }
        assert_bytes(&sink.bytes(), &bytes);
    }
}

fn one_completion_queue_serves_both_directions() {
    let mut rig = Rig::of(End::new(|_, spec| spec.recv_cq = spec.send_cq), End::new(|_, _| {}));
    rig.connect();
    let ours = rig[A].local(b"ping....");
    let theirs = rig[B].local(b"....pong");
    let receive = rig[A].expect(ours.span(4..8));
    rig[B].expect(theirs.span(0..4));
    let send = rig[A].post(Work::send(ours.span(0..4)));
    rig[B].post(Work::send(theirs.span(4..8)));
    let done = rig.until("two completions", |rig| {
        let end = &rig[A];
        let done = end.sent.iter().chain(&end.received).map(|done| (done.id, done.status));
        Some(done.collect::<HashSet<_>>()).filter(|done| done.len() == 2)
    });
    assert_eq!(done, HashSet::from([(send, Status::Success), (receive, Status::Success)]));
    assert_bytes(&ours.bytes(), b"pingpong");
}

fn a_completion_queue_goes_only_when_unused() {
    let End { mut engine, spec, qp, .. } = End::new(|_, _| {});
    engine.destroy_cq(spec.send_cq).unwrap_err();
    engine.destroy_cq(spec.recv_cq).unwrap_err();
    engine.destroy_qp(qp.id).unwrap();
    engine.destroy_cq(spec.send_cq).unwrap();
    engine.destroy_cq(spec.recv_cq).unwrap();
    for _ in 0..50 {
        let cq = engine.create_cq(1, 0).unwrap().id;
        let qp = engine.create_qp(&QpSpec { send_cq: cq, recv_cq: cq, ..spec.clone() }).unwrap().id;
        assert!(cq.0 < 10 && qp.0 < 10, "ids are not used again: {cq:?}, {qp:?}");
        engine.destroy_qp(qp).unwrap();
        engine.destroy_cq(cq).unwrap();
    }
}

fn a_queue_pair_needs_no_receive_queue() {
    let mut rig = Rig::of(End::new(|_, spec| spec.recv_depth = 0), End::new(|_, _| {}));
    rig.connect();
    rig.message(A, 100);
}
