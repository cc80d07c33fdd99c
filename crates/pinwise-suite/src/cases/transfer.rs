//! Every operation, with the bytes compared.

use std::ops::Range;

use crate::harness::*;

cases! {
    sends_of_every_size,
    writes_of_every_size,
    reads_of_every_size,
    empty_reads_and_writes_check_no_key,
    sends_gather_and_scatter,
    writes_gather_and_reads_scatter,
    inline_bytes_are_copied_by_the_post,
    sends_carry_immediate_data: IMMEDIATE,
    writes_carry_immediate_data: IMMEDIATE,
    fetch_and_add_wraps: ATOMICS,
    compare_and_swap_stores_only_on_a_match: ATOMICS,
    a_batch_of_atomics_runs_in_order: ATOMICS,
    only_signalled_requests_complete,
    a_completion_frees_earlier_sources,
    a_mixed_batch_completes_in_order,
    a_send_arrives_after_earlier_writes,
    a_fence_waits_for_reads,
    both_ends_stream_at_once,
    flushing_is_enough_to_send,
}

const BLANK: u8 = 0xee;

/// Sizes around padding, every MTU, an Ethernet segment and the largest iWARP frames.
fn sizes() -> impl Iterator<Item = usize> {
    let edges = [1, 4, 8, 64, 256, 512, 1024, 2048, 4096, 8192, 32 * KIB, 64 * KIB, 128 * KIB];
    let headers = [1460, 64 * KIB].into_iter().flat_map(|size| (size - 32..size - 12).step_by(3));
    let largest = subject().largest_message;
    edges.into_iter().flat_map(|edge| edge - 1..=edge + 1).chain(headers).chain([MIB, largest])
}

/// Moves each size between odd offsets, and checks that exactly those bytes changed.
fn every_size(from: Side, transfer: impl Fn(&mut Rig, &Memory, &Memory, usize)) {
    let mut rig = Rig::connected();
    let room = subject().largest_message + 64;
    let bytes = pattern(1, room);
    let source = rig[from].exposed(&bytes, Access::READ);
    let sink = rig[1 - from].exposed(&vec![BLANK; room], Access::WRITE);
    for len in sizes() {
        transfer(&mut rig, &source, &sink, len);
        let expected = [&[BLANK; 3], &bytes[1..1 + len], &[BLANK; 32]].concat();
        assert_bytes(&sink.read(0..expected.len()), &expected);
        sink.write(0, &vec![BLANK; expected.len()]);
    }
}

fn sends_of_every_size() {
    every_size(A, |rig, source, sink, len| {
        // Every other receive has room to spare.
        let receive = rig[B].expect(sink.span(3..3 + len + len % 2 * 16));
        rig.run(A, Work::send(source.span(1..1 + len)));
        let completion = rig.received(B, receive);
        assert_eq!((completion.len as usize, completion.extra), (len, Extra::None));
    });
}

fn writes_of_every_size() {
    every_size(A, |rig, source, sink, len| {
        rig.run(A, Work::new(Op::Write(sink.target(3)), source.span(1..1 + len)));
        rig.settle(A);
        assert!(rig[B].received.is_empty() && rig[B].sent.is_empty());
    });
}

fn reads_of_every_size() {
    every_size(B, |rig, source, sink, len| {
        rig.run(A, Work::new(Op::Read(source.target(1)), sink.span(3..3 + len)));
    });
}

fn empty_reads_and_writes_check_no_key() {
    let mut rig = Rig::connected();
    let nowhere = Target { address: 0xdead_0000, key: 0x0bad_0bad };
    rig.run(A, Work::new(Op::Write(nowhere), vec![]));
    rig.run(A, Work::new(Op::Read(nowhere), vec![]));
    rig.exchange();
}

fn spans(memory: &Memory, ranges: &[Range<usize>]) -> Vec<Span> {
    ranges.iter().flat_map(|range| memory.span(range.clone())).collect()
}

fn gather(bytes: &[u8], ranges: &[Range<usize>]) -> Vec<u8> {
    ranges.iter().flat_map(|range| &bytes[range.clone()]).copied().collect()
}

/// What `len` blank bytes become when `bytes` are scattered over `ranges`.
fn scatter(bytes: &[u8], ranges: &[Range<usize>], len: usize) -> Vec<u8> {
    let mut memory = vec![BLANK; len];
    for (at, byte) in ranges.iter().cloned().flatten().zip(bytes) {
        memory[at] = *byte;
    }
    memory
}

const SPREAD: usize = 200_000;
const GATHERED: [Range<usize>; 4] =
    [150_000..150_001, 10..70_010, 199_000..200_000, 80_000..80_007];
const SCATTERED: [Range<usize>; 4] = [190_000..191_025, 3..4, 100_000..166_000, 1000..9000];

fn sends_gather_and_scatter() {
    let mut rig = Rig::connected();
    let bytes = pattern(1, SPREAD);
    let source = rig[A].local(&bytes);
    let other = rig[A].local(b"another region");
    let sinks = [(); 2].map(|()| rig[B].local(&vec![BLANK; SPREAD]));
    let receives = rig[B].expect_all(sinks.iter().map(|sink| spans(sink, &SCATTERED)));
    rig[A].post_all([
        Work::send(spans(&source, &GATHERED)),
        Work::send([other.all(), source.span(0..1012)].concat()),
    ]);
    let messages = [gather(&bytes, &GATHERED), [&other.bytes(), &bytes[..1012]].concat()];
    for ((receive, sink), message) in receives.into_iter().zip(sinks).zip(messages) {
        assert_eq!(rig.received(B, receive).len as usize, message.len());
        assert_bytes(&sink.bytes(), &scatter(&message, &SCATTERED, SPREAD));
    }
}

fn writes_gather_and_reads_scatter() {
    let mut rig = Rig::connected();
    let bytes = pattern(1, SPREAD);
    let source = rig[A].local(&bytes);
    let sink = rig[A].local(&vec![BLANK; SPREAD]);
    let remote = rig[B].exposed(&vec![BLANK; SPREAD], Access::READ | Access::WRITE);
    let pieces = &SCATTERED[..SCATTERED.len().min(capabilities().max_read_segments as usize)];
    rig.run(A, Work::new(Op::Write(remote.target(0)), spans(&source, &GATHERED)));
    rig.run(A, Work::new(Op::Read(remote.target(0)), spans(&sink, pieces)));
    let mut written = gather(&bytes, &GATHERED);
    written.resize(SPREAD, BLANK);
    assert_bytes(&remote.bytes(), &written);
    assert_bytes(&sink.bytes(), &scatter(&written, pieces, SPREAD));
}

fn inline_bytes_are_copied_by_the_post() {
    let mut rig = Rig::connected();
    let most = rig[A].qp.sizes.inline as usize;
    assert!(most >= 8, "{:?}", rig[A].qp.sizes);
    // The source is of another domain, so only its pointer can work.
    let source = End::new(|_, _| {}).local(&vec![0; most]);
    let ballast = (rig[A].local(&vec![1; MIB]), rig[B].exposed(&vec![0; MIB], Access::WRITE));
    for (len, split) in [(0, 0), (1, 0), (7, 3), (most, 0), (most, most - 1)] {
        let sink = rig[B].exposed(&vec![0; 2 * most], Access::WRITE);
        let receive = rig[B].expect(sink.span(most..2 * most));
        // The inline requests wait behind this one, so a late copy would find the source changed.
        rig[A].post(Work::new(Op::Write(ballast.1.target(0)), ballast.0.all()).unsignalled());
        let ids = [(1, Op::Write(sink.target(0))), (2, Op::Send)].map(|(seed, op)| {
            source.write(0, &pattern(seed, len));
            let pieces = [source.inline(0..split), source.inline(split..len)].concat();
            let id = rig[A].post(Work::new(op, pieces).with(SendFlags::INLINE));
            source.write(0, &vec![BLANK; most]);
            id
        });
        for id in ids {
            rig.sent(A, id);
        }
        assert_eq!(rig.received(B, receive).len as usize, len);
        assert_bytes(&sink.read(0..len), &pattern(1, len));
        assert_bytes(&sink.read(most..most + len), &pattern(2, len));
    }
}

const IMMEDIATES: [(u32, usize); 4] = [(0x0102_0304, 100), (0, 0), (u32::MAX, 1), (7, 150_000)];

fn sends_carry_immediate_data() {
    let mut rig = Rig::connected();
    let bytes = pattern(1, SPREAD);
    let source = rig[A].local(&bytes);
    for (value, len) in IMMEDIATES {
        let sink = rig[B].local(&vec![0; SPREAD]);
        let receive = rig[B].expect(sink.span(0..len));
        rig.run(A, Work::new(Op::SendImmediate(value), source.span(0..len)));
        let completion = rig.received(B, receive);
        assert_eq!((completion.len as usize, completion.extra), (len, Extra::Immediate(value)));
        assert_bytes(&sink.read(0..len), &bytes[..len]);
    }
    let receive = rig[B].expect(vec![]);
    rig.run(A, Work::send(vec![]));
    assert_eq!(rig.received(B, receive).extra, Extra::None);
}

fn writes_carry_immediate_data() {
    let mut rig = Rig::connected();
    let bytes = pattern(1, SPREAD);
    let source = rig[A].local(&bytes);
    let spare = rig[B].local(&[BLANK; 16]);
    for (value, len) in IMMEDIATES {
        let sink = rig[B].exposed(&vec![0; SPREAD], Access::WRITE);
        let receive = rig[B].expect(spare.span(0..len % 16));
        // A plain write before it is no part of the length.
        rig.run(A, Work::new(Op::Write(sink.target(SPREAD - 9)), source.span(0..9)));
        rig.run(A, Work::new(Op::WriteImmediate(sink.target(0), value), source.span(0..len)));
        let completion = rig.received(B, receive);
        assert_eq!(
            (completion.len as usize, completion.extra),
            (len, Extra::WriteImmediate(value))
        );
        assert_bytes(&sink.read(0..len), &bytes[..len]);
        assert_bytes(&spare.bytes(), &[BLANK; 16]);
    }
}

fn words(memory: &Memory) -> Vec<u64> {
    memory.bytes().as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
}

/// Runs an atomic on the middle of three words, and returns what was fetched and what is there.
fn atomic(rig: &mut Rig, before: u64, op: impl Fn(Target) -> Op) -> (u64, u64) {
    let remote =
        rig[B].exposed([1, before, 2].map(u64::to_ne_bytes).as_flattened(), Access::ATOMIC);
    let fetched = rig[A].local(&[BLANK; 8]);
    rig.run(A, Work::new(op(remote.target(8)), fetched.all()));
    let [1, after, 2] = words(&remote)[..] else { panic!("a neighbouring word changed") };
    (words(&fetched)[0], after)
}

fn fetch_and_add_wraps() {
    let mut rig = Rig::connected();
    for (before, add) in [(0x0102_0304_0506_0708, 0xff), (0xffff_ffff, 1), (u64::MAX, 3), (5, 0)] {
        let outcome = atomic(&mut rig, before, |target| Op::FetchAdd(target, add));
        assert_eq!(outcome, (before, before.wrapping_add(add)));
    }
}

fn compare_and_swap_stores_only_on_a_match() {
    let mut rig = Rig::connected();
    let old = 0x0102_0304_0506_0708;
    let new = 0xf1f2_f3f4_f5f6_f7f8;
    for (compare, after) in [(old, new), (old ^ 1, old), (old ^ 1 << 63, old), (new, old)] {
        assert_eq!(
            atomic(&mut rig, old, |target| Op::CompareSwap(target, compare, new)),
            (old, after)
        );
    }
}

fn a_batch_of_atomics_runs_in_order() {
    let mut rig = Rig::connected();
    let counter = rig[B].exposed(&[0; 8], Access::ATOMIC);
    let fetched = rig[A].local(&[BLANK; 8 * 80]);
    let add =
        |i: usize| Work::new(Op::FetchAdd(counter.target(0), 1), fetched.span(8 * i..8 * i + 8));
    for id in rig[A].post_all((0..80).map(add)) {
        rig.sent(A, id);
    }
    assert_eq!(words(&fetched), (0..80).collect::<Vec<_>>());
    assert_eq!(words(&counter), [80]);
}

/// The signalled completion also says that the unsignalled read before it has been placed.
fn only_signalled_requests_complete() {
    let mut rig = Rig::connected();
    let ours = pattern(1, SPREAD);
    let theirs = pattern(2, SPREAD);
    let local = rig[A].local(&ours);
    let remote = rig[B].exposed(&theirs, Access::READ | Access::WRITE);
    let receives = rig[B].expect_all([remote.span(10..20), vec![]]);
    rig[A].post_all([
        Work::new(Op::Write(remote.target(0)), local.span(0..10)).unsignalled(),
        Work::send(local.span(10..20)).unsignalled(),
        Work::new(Op::Read(remote.target(20)), local.span(20..SPREAD)).unsignalled(),
    ]);
    rig.run(A, Work::send(vec![]));
    let expected = [&ours[..20], &theirs[20..]].concat();
    assert_bytes(&local.bytes(), &expected);
    for id in receives {
        rig.received(B, id);
    }
    assert_bytes(&remote.bytes(), &expected);
    rig.idle();
    assert!(rig[A].sent.is_empty(), "{:?}", rig[A].sent);
}

/// The source is overwritten as soon as the contract allows, signalled or not.
fn a_completion_frees_earlier_sources() {
    let mut rig = Rig::connected();
    let len = MIB;
    let bytes = pattern(1, len);
    let blank = vec![BLANK; len];
    let source = rig[A].local(&bytes);
    let sink = rig[B].exposed(&blank, Access::WRITE);
    for round in 0..6 {
        source.write(0, &bytes);
        let write = Work::new(Op::Write(sink.target(0)), source.all());
        if round % 2 == 0 {
            rig.run(A, write);
        } else {
            rig[A].post(write.unsignalled());
            rig.run(A, Work::new(Op::Write(sink.target(0)), vec![]));
        }
        source.write(len - 4096, &blank[..4096]);
        source.write(0, &blank);
        rig.settle(A);
        assert_bytes(&sink.bytes(), &bytes);
        sink.write(0, &blank);
    }
}

fn a_mixed_batch_completes_in_order() {
    let mut rig = Rig::connected();
    let count = 90;
    let slot = 5000;
    let mut ours = pattern(1, count * slot);
    let mut theirs = pattern(2, count * slot);
    let local = rig[A].local(&ours);
    let remote = rig[B].exposed(&theirs, Access::READ | Access::WRITE);
    let mut batch = Vec::new();
    let mut receives = Vec::new();
    for (index, dice) in pattern(3, count).into_iter().map(usize::from).enumerate() {
        let range = index * slot..index * slot + dice * dice % slot;
        let op = match dice % 3 {
            0 => Op::Read(remote.target(range.start)),
            1 => Op::Write(remote.target(range.start)),
            _ => Op::Send,
        };
        if op == Op::Send {
            receives.push((rig[B].expect(remote.span(range.clone())), range.len()));
        }
        let (to, from) = if dice % 3 == 0 { (&mut ours, &theirs) } else { (&mut theirs, &ours) };
        to[range.clone()].copy_from_slice(&from[range.clone()]);
        batch.push(Work::new(op, local.span(range)));
    }
    for id in rig[A].post_all(batch) {
        rig.sent(A, id);
    }
    for (id, len) in receives {
        assert_eq!(rig.received(B, id).len as usize, len);
    }
    rig.settle(A);
    assert_bytes(&local.bytes(), &ours);
    assert_bytes(&remote.bytes(), &theirs);
}

fn a_send_arrives_after_earlier_writes() {
    let mut rig = Rig::connected();
    let bytes = pattern(1, MIB);
    let source = rig[A].local(&bytes);
    let sink = rig[B].exposed(&vec![0; MIB], Access::WRITE);
    let receive = rig[B].expect(vec![]);
    rig[A].post_all([Work::new(Op::Write(sink.target(0)), source.all()), Work::send(vec![])]);
    rig.received(B, receive);
    assert_bytes(&sink.bytes(), &bytes);
}

/// The fenced write sends on the last bytes that the read fetches.
fn a_fence_waits_for_reads() {
    let mut rig = Rig::connected();
    let bytes = pattern(1, MIB);
    let remote = rig[B].exposed(&bytes, Access::READ);
    let relay = rig[A].local(&vec![0; MIB]);
    let sink = rig[B].exposed(&[0; 100], Access::WRITE);
    for id in rig[A].post_all([
        Work::new(Op::Read(remote.target(0)), relay.all()),
        Work::new(Op::Write(sink.target(0)), relay.span(MIB - 100..MIB)).with(SendFlags::FENCE),
    ]) {
        rig.sent(A, id);
    }
    rig.settle(A);
    assert_bytes(&sink.bytes(), &bytes[MIB - 100..]);
}

/// More than socket buffers hold, so an end that stops reading while it writes would deadlock.
fn both_ends_stream_at_once() {
    let mut rig = Rig::connected();
    let len = 2 * MIB;
    let sources = [A, B].map(|side| rig[side].exposed(&pattern(side, len), Access::READ));
    let sinks = [A, B].map(|side| rig[side].exposed(&vec![0; 3 * len], Access::WRITE));
    let receives = [A, B].map(|side| rig[side].expect(sinks[side].span(0..len)));
    let posted = [(A, B), (B, A)].map(|(side, peer)| {
        rig[side].post_all([
            Work::new(Op::Read(sources[peer].target(0)), sinks[side].span(len..2 * len)),
            Work::new(Op::Write(sinks[peer].target(2 * len)), sources[side].all()),
            Work::send(sources[side].all()),
        ])
    });
    for (side, peer) in [(A, B), (B, A)] {
        for id in &posted[side] {
            rig.sent(side, *id);
        }
        rig.received(side, receives[side]);
        assert_bytes(&sinks[side].bytes(), &sources[peer].bytes().repeat(3));
    }
}

fn flushing_is_enough_to_send() {
    let mut rig = Rig::connected();
    rig.exchange();
    let source = rig[A].local(b"flushed");
    let sink = rig[B].local(&[0; 7]);
    let receive = rig[B].expect(sink.all());
    let mut sender = rig.split(A);
    sender[A].post(Work::send(source.all()));
    sender[A].engine.flush();
    rig.received(B, receive);
    assert_bytes(&sink.bytes(), b"flushed");
}
