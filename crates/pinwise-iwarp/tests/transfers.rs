//! Two soft ends, under loads that fill the sockets and cut frames.

mod support;

use std::time::Duration;

use pinwise_verbs::*;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use support::*;

fn options(crc: bool, mtu: Option<u32>) -> ConnectOptions {
    ConnectOptions { crc, mtu: mtu.and_then(Mtu::new), ..Default::default() }
}

/// `len` bytes at `offset`, as up to three segments.
fn split(memory: &Memory, offset: usize, len: usize, pieces: usize) -> Vec<Segment> {
    let cuts: Vec<usize> = (0..=pieces).map(|i| len * i / pieces).collect();
    let parts = cuts.windows(2).filter(|cut| cut[0] < cut[1]);
    parts.map(|cut| memory.segment(offset + cut[0], cut[1] - cut[0])).collect()
}

/// Gives `end` more Sends without a receive than it has staging for, so that its reads only peek.
fn crowd(end: &mut End) -> [raw::Raw; 3] {
    let own = end.qp;
    let peers = [(); 3].map(|()| {
        end.qp = end.add_qp(None);
        let mut peer = raw::Raw::initiator(end, &options(false, None));
        peer.put(end, &raw::send(1, &[7; 1000]));
        peer
    });
    end.qp = own;
    peers
}

fn length() -> impl Strategy<Value = usize> {
    prop_oneof![0..300usize, 0..5000usize, 64_690..65_600usize, 0..1_500_000usize]
}

proptest! {
    #![proptest_config(Config {
        cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn every_mix_of_messages_arrives_intact_both_ways(
        messages in prop::collection::vec((0..5u8, length(), 1..4usize), 1..30),
        crc: bool,
        crowded: bool,
        mtu in prop::option::weighted(0.2, Just(1024)),
    ) {
        let (mut a, mut b) = pair(&options(crc, mtu));
        let _crowds = crowded.then(|| [crowd(&mut a), crowd(&mut b)]);
        let total = messages.iter().map(|message| message.1).sum::<usize>() + 1;
        let data = pattern(1, total);
        let mut ends = [a, b];
        let sources = ends.each_ref().map(|end| end.memory(&data, Access::READ));
        let sinks = ends.each_ref().map(|end| end.memory(&vec![0; total], Access::WRITE));
        let mut receives = Vec::new();
        for (near, far) in [(0, 1), (1, 0)] {
            let mut at = 0;
            receives.clear();
            for (id, &(kind, len, pieces)) in (0..).zip(&messages) {
                let source = &sources[near];
let sink = &sinks[far];
                let (op, extra) = match kind {
                    0 => (Op::Send, Some(Extra::None)),
                    1 => (Op::SendImmediate(id), Some(Extra::Immediate(id))),
                    2 => (Op::Write(sink.target(at)), None),
                    3 => (Op::WriteImmediate(sink.target(at), id), Some(Extra::WriteImmediate(id))),
                    _ => (Op::Read(sources[far].target(at)), None),
                };
                let local = split(if kind == 4 { &sinks[near] } else { source }, at, len, pieces);
                let inline = SendFlags::INLINE.iter().filter(|_| kind < 4 && len <= 256).collect();
                ends[near].post_with(id.into(), op, SendFlags::SIGNALLED | inline, &local);
                if let Some(extra) = extra {
                    let room = split(sink, at, if kind == 3 { 0 } else { len }, 4 - pieces);
                    ends[far].post_recv(1000, &room);
                    receives.push((len as u32, extra));
                }
                at += len;
            }
        }
        let mut seen = [(0, Vec::new()), (0, Vec::new())];
        for end in &mut ends {
            end.post(messages.len() as u64, Op::Read(Target::default()), &[]);
        }
        until(|| {
            for (end, (sent, received)) in ends.iter_mut().zip(&mut seen) {
                let Some(done) = end.try_completion() else { continue };
                assert_eq!(done.status, Status::Success, "{:?}", end.engine.next_event());
                if done.id == 1000 {
                    received.push((done.len, done.extra));
                } else {
                    assert_eq!(done.id, *sent as u64);
                    *sent += 1;
                }
            }
            seen.iter().all(|end| end.0 > messages.len() && end.1.len() == receives.len()).then_some(())
        });
        for (sink, (_, received)) in sinks.iter().zip(&seen) {
            prop_assert_eq!(received, &receives);
            prop_assert!(sink.bytes()[..total - 1] == data[..total - 1]);
            prop_assert_eq!(sink.bytes()[total - 1], 0);
        }
    }
}

#[test]
fn small_messages_survive_a_socket_that_fills_at_any_byte() {
    let (mut a, mut b) = pair(&options(false, None));
    let data = pattern(5, 1 << 20);
    let source = a.memory(&data, Access::empty());
    let sink = b.memory(&data, Access::WRITE);
    let lengths = (0..1000).map(|i| if i % 2 == 0 { 1 + i % 23 } else { 2048 - i % 7 });
    let ranges: Vec<_> =
        lengths.scan(0, |at, len| Some((std::mem::replace(at, *at + len), len))).collect();
    sink.fill(0);
    let post_round = |a: &mut End| {
        for (i, &(at, len)) in ranges.iter().enumerate() {
            let op = if i % 3 == 0 { Op::Send } else { Op::Write(sink.target(at)) };
            a.post(0, op, &[source.segment(at, len)]);
        }
    };
    // Whole rounds, until the socket takes only part of one.
    let mut rounds = 0;
    loop {
        post_round(&mut a);
        rounds += 1;
        if (0..1100).filter_map(|_| a.try_completion()).count() < 1000 {
            break;
        }
    }
    for &(at, len) in std::iter::repeat_n(&ranges, rounds).flat_map(|all| all.iter().step_by(3)) {
        b.post_recv(1, &[sink.segment(at, len)]);
        assert_eq!(b.completion_with(&mut a).len as usize, len);
    }
    let total = ranges.iter().map(|range| range.1).sum();
    assert!(sink.bytes()[..total] == data[..total]);
}

#[test]
fn a_source_that_changes_while_a_frame_is_cut_causes_no_crc_error() {
    let (mut a, mut b) = pair(&options(true, None));
    let source = b.memory(&vec![0; 32 << 20], Access::READ);
    let sink = a.memory(&vec![0; 32 << 20], Access::empty());
    a.post(1, Op::Read(source.target(0)), &[sink.all()]);
    a.progress();
    for round in 1..4 {
        for _ in 0..200 {
            b.progress();
        }
        source.fill(round);
        for _ in 0..20 {
            a.progress();
        }
    }
    assert_eq!(a.completion_with(&mut b).status, Status::Success);
}

#[test]
fn sends_wait_in_order_for_receives_that_come_one_by_one() {
    let cases = [(false, 8), (false, 3000), (true, 3000), (false, 70_000), (true, 70_000)];
    for ((crc, len), crowded) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
        let (mut a, mut b) = pair(&options(crc, None));
        let _crowd = crowded.then(|| crowd(&mut b));
        let data = pattern(2, len * 100);
        let source = a.memory(&data, Access::empty());
        let sink = b.memory(&vec![0; data.len()], Access::empty());
        for i in 0..100 {
            a.post(0, Op::Send, &[source.segment(i * len, len)]);
        }
        for i in 0..100 {
            a.progress();
            assert_eq!(b.try_completion(), None);
            b.post_recv(i as u64, &[sink.segment(i * len, len)]);
            let done = b.completion_with(&mut a);
            assert_eq!((done.id, done.status, done.len), (i as u64, Status::Success, len as u32));
        }
        assert!(sink.bytes() == data);
    }
}

#[test]
fn completed_sends_outlive_their_engine_though_the_peer_keeps_talking() {
    let (mut a, mut b) = pair(&options(false, None));
    let data = pattern(3, 1 << 16);
    let source = a.memory(&data, Access::empty());
    let sink = b.memory(&data, Access::empty());
    for id in 0..1000 {
        a.post(id, Op::Send, &[source.all()]);
    }
    let completed = (0..2000).filter_map(|_| a.try_completion()).count();
    assert!((1..1000).contains(&completed));
    let device = a.device.clone();
    drop(a);
    let mut heir = End::on(device);
    for _ in 0..completed {
        b.post_with(0, Op::Write(Target::default()), SendFlags::empty(), &[]);
        sink.fill(0);
        b.post_recv(1, &[sink.all()]);
        assert_eq!(b.completion_with(&mut heir).status, Status::Success);
        assert!(sink.bytes() == data);
    }
}

#[test]
fn inline_data_of_a_truncated_dma_buf_fails_its_request() {
    for len in [8, 50, 200] {
        let (mut a, _b) = pair(&options(false, None));
        let file = rustix::fs::memfd_create("truncated", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 4096).unwrap();
        let source = Source::DmaBuf { fd: std::os::fd::AsFd::as_fd(&file), offset: 0 };
        // SAFETY: nothing else maps the file.
        let region = unsafe { a.domain.register(source, 4096, &RegionOptions::default()) }.unwrap();
        rustix::fs::ftruncate(&file, 0).unwrap();
        let keys = region.keys();
        let segment = Segment { address: keys.local_address, len, key: keys.local_key };
        a.post_with(1, Op::Send, SendFlags::INLINE, &[segment]);
        assert_eq!(a.completion().status, Status::LocalProtection);
    }
}

#[test]
fn a_peer_that_stops_polling_ends_waiting_work() {
    for write in [false, true] {
        let peer_timeout = Duration::from_millis(300);
        let (mut a, b) = pair(&ConnectOptions { peer_timeout, ..Default::default() });
        let local = a.memory(&vec![0; 64 << 20], Access::empty());
        let target = b.memory(&[0; 8], Access::all()).target(0);
        a.post(1, if write { Op::Write(target) } else { Op::Read(target) }, &[local.all()]);
        assert_eq!(a.completion().status, Status::RetriesExceeded);
        assert_eq!(a.closed().kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn a_second_connection_is_served_while_the_first_is_hot() {
    let (mut a, mut b) = pair(&options(false, None));
    let word = b.memory(&[0; 8], Access::ATOMIC);
    let result = a.memory(&[0; 8], Access::empty());
    let first = a.qp;
    let mut count = 0u64;
    let mut add = |a: &mut End, b: &mut End| {
        a.post(0, Op::FetchAdd(word.target(0), 1), &[result.all()]);
        assert_eq!(a.completion_with(b).status, Status::Success);
        assert_eq!(result.bytes(), count.to_ne_bytes());
        count += 1;
    };
    for _ in 0..100 {
        add(&mut a, &mut b);
    }
    a.qp = a.add_qp(None);
    b.qp = b.add_qp(None);
    let address = b.listen();
    connect(&mut a, &mut b, address, &options(false, None));
    for _ in 0..100 {
        add(&mut a, &mut b);
    }
    a.qp = first;
    for _ in 0..100 {
        add(&mut a, &mut b);
    }

    // Arming puts the hot socket back, so that its data ends a sleep.
    b.engine.arm(Wake::Any).unwrap();
    a.post(0, Op::Read(Target::default()), &[]);
    a.engine.flush();
    let descriptor = b.engine.descriptor();
    let mut fds = [rustix::event::PollFd::new(&descriptor, rustix::event::PollFlags::IN)];
    assert_eq!(rustix::event::poll(&mut fds, Some(&PATIENCE.try_into().unwrap())), Ok(1));
}

#[test]
fn a_deeper_responder_is_charged_for_its_responses() {
    let queues = |depth| {
        let budget = pinwise::Budget::new(16 << 20);
        let device = pinwise_testing::soft().charged_to(&budget.owner("responder"));
        let mut worker = pinwise::Worker::new(&device).unwrap();
        let config = pinwise::ConnectionConfig::new().responder_depth(depth);
        let _connection = worker.create(&config).unwrap();
        budget.ledger().total.queues
    };
    // A read request alone has 28 bytes.
    assert!(queues(128) - queues(16) >= (128 - 16) * 28);
}
