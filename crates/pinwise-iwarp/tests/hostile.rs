//! Frames that a well-behaved peer would not send, or not in that way.

mod support;

use std::{
    io::Write,
    sync::atomic::{AtomicBool, Ordering},
};

use pinwise_verbs::*;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use support::{raw::*, *};

const GUARD: u8 = 0xee;

fn victim(crc: bool) -> (End, Raw) {
    let mut end = End::new();
    let options = ConnectOptions { crc, rnr_retries: Some(0), ..Default::default() };
    let raw = Raw::initiator(&mut end, &options);
    (end, raw)
}

/// What an attack can name. No attack may change a byte of it.
struct Scene {
    open: Target,
    read_only: Target,
    write_only: Target,
    foreign: Target,
    revoked: Target,
}

#[track_caller]
fn refused(expected: [u8; 2], words: &str, attack: impl Fn(&Scene) -> Vec<u8>) {
    let (mut end, mut raw) = victim(true);
    let other = end.device.create_domain().unwrap();
    let mut memory = [Access::all(), Access::READ, Access::WRITE, Access::all(), Access::all()]
        .map(|access| end.memory(&[GUARD; 256], access));
    memory[3] = Memory::new(&other, &[GUARD; 256], Access::all());
    memory[4].region.deregister().unwrap();
    let inbox = end.memory(&[GUARD; 32], Access::empty());
    end.post_recv(1, &[inbox.segment(0, 16)]);
    let [open, read_only, write_only, foreign, revoked] = memory.each_ref().map(|m| m.target(0));

    raw.put(&mut end, &attack(&Scene { open, read_only, write_only, foreign, revoked }));
    assert_eq!(raw.terminate(&mut end), expected);
    let cause = end.closed().to_string();
    assert!(cause.contains(words), "{cause}");
    assert!(memory.iter().all(|memory| memory.bytes() == [GUARD; 256]));
    assert_eq!(inbox.bytes()[16..], [GUARD; 16]);
}

fn at(target: Target, offset: i64) -> Target {
    Target { address: target.address.wrapping_add_signed(offset), ..target }
}

#[test]
fn writes_are_checked_for_key_bounds_rights_and_domain() {
    refused([0x11, 0], "invalid key", |s| write(Target { key: !s.open.key, ..s.open }, b"x"));
    refused([0x11, 0], "invalid key", |s| write(s.revoked, b"x"));
    refused([0x11, 1], "bounds", |s| write(at(s.open, -1), b"xx"));
    refused([0x11, 1], "bounds", |s| write(at(s.open, 255), b"xx"));
    refused([0x11, 1], "bounds", |s| write(s.open, &[0; 60_000]));
    refused([0x11, 3], "wraps", |s| write(Target { address: u64::MAX, ..s.open }, b"xx"));
    refused([0x01, 2], "does not grant", |s| write(s.read_only, b"x"));
    refused([0x11, 2], "another domain", |s| write(s.foreign, b"x"));
}

#[test]
fn reads_and_atomics_are_checked_likewise() {
    refused([0x01, 0], "invalid key", |s| read(1, s.revoked, 1));
    refused([0x01, 1], "bounds", |s| read(1, s.open, 257));
    refused([0x01, 1], "bounds", |s| read(1, s.open, u32::MAX));
    refused([0x01, 2], "does not grant", |s| read(1, s.write_only, 1));
    refused([0x01, 3], "another domain", |s| read(1, s.foreign, 1));
    let add = [1, 0, 0, !0];
    refused([0x01, 1], "bounds", |s| atomic(1, 0, at(s.open, 256), add));
    refused([0x01, 2], "does not grant", |s| atomic(1, 0, s.write_only, add));
    refused([0x02, 7], "invalid request", |s| atomic(1, 0, at(s.open, 4), add));
    refused([0x02, 6], "opcode", |s| atomic(1, 1, s.open, add));
    refused([0x12, 2], "responder depth of 16", |s| {
        (1..=17).flat_map(|msn| read(msn, s.open, 1)).collect()
    });
}

#[test]
fn untagged_messages_are_checked_for_queue_order_offset_and_length() {
    refused([0x12, 1], "queue number", |_| untagged(3, true, [0, 1, 1, 0], b"x"));
    refused([0x12, 3], "sequence", |_| send(2, b"x"));
    refused([0x12, 3], "sequence", |s| read(0, s.open, 1));
    refused([0x12, 4], "offset", |_| untagged(3, true, [0, 0, 1, u32::MAX], b"x"));
    refused([0x12, 5], "17 bytes to a receive of 16", |_| send(1, &[0; 17]));
    refused([0x12, 5], "17 bytes to a receive of 16", |_| {
        [untagged(3, false, [0, 0, 1, 0], &[0; 9]), untagged(3, true, [0, 0, 1, 9], &[0; 8])]
            .concat()
    });
    refused([0x12, 2], "no receive", |_| [send(1, b"x"), send(2, b"x")].concat());
    refused([0x02, 0xff], "malformed", |_| untagged(1, true, [0, 1, 1, 0], &[0; 27]));
    refused([0x02, 0xff], "malformed", |_| untagged(8, true, [0, 0, 1, 0], &[0; 5000]));
    refused([0x01, 9], "cannot be invalidated", |s| untagged(4, true, [s.open.key, 0, 1, 0], b""));
}

#[test]
fn frames_are_checked_for_crc_length_version_and_opcode() {
    refused([0x20, 2], "wrong CRC", |s| {
        let mut frame = write(s.open, &[1; 200]);
        frame[100] ^= 1;
        frame
    });
    refused([0x20, 3], "impossible length", |_| fpdu(&[0xc1, 0x40, 0, 0]));
    refused([0x11, 4], "DDP version", |_| fpdu(&[[0xc2, 0x40], [0; 2]].concat().repeat(4)));
    refused([0x02, 5], "RDMAP version", |_| fpdu(&[[0xc1, 0x80], [0; 2]].concat().repeat(4)));
    refused([0x02, 6], "opcode", |_| untagged(15, true, [0, 0, 1, 0], b""));
    refused([0x02, 6], "opcode", |s| tagged(3, true, s.open, b"x"));
    refused([0x02, 6], "matches no request", |s| tagged(2, true, s.open, b"x"));
    refused([0x02, 7], "matches no request", |_| untagged(11, true, [0, 3, 1, 0], &[0; 12]));
}

#[test]
fn a_read_response_must_fit_its_read() {
    for (key_flip, address, len) in [(1, 0, 8), (0, 1, 8), (0, 0, 9), (0, 0, 7)] {
        let (mut end, mut raw) = victim(false);
        raw.put(&mut end, &write(Target::default(), b""));
        let sink = end.memory(&[GUARD; 16], Access::empty());
        end.post(1, Op::Read(Target::default()), &[sink.segment(0, 8)]);
        let key = u32::from_be_bytes(raw.expect(&mut end, 1)[18..22].try_into().unwrap());
        raw.put(&mut end, &tagged(2, true, Target { key: key ^ key_flip, address }, &vec![0; len]));
        assert_eq!(end.completion().status, Status::BadResponse);
        assert_eq!(sink.bytes(), [GUARD; 16]);
    }
}

#[test]
fn frames_may_come_a_byte_at_a_time_and_interleaved() {
    for crc in [false, true] {
        let (mut end, mut raw) = victim(crc);
        let data = pattern(4, 3001);
        let memory = end.memory(&[0; 3016], Access::all());
        let inbox = end.memory(&[0; 3016], Access::all());
        end.post_recv(1, &[inbox.segment(0, 7), inbox.segment(7, 3000)]);
        end.post_recv(2, &[]);
        let frames = [
            untagged(3, false, [0, 0, 1, 0], &data[..1500]),
            tagged(0, false, memory.target(0), &data[..2999]),
            untagged(3, true, [0, 0, 1, 1500], &data[1500..]),
            write(memory.target(2999), &data[2999..]),
            untagged(8, true, [0, 0, 2, 0], b"\x01\x02\x03\x04SEND"),
            atomic(1, 0, memory.target(3008), [5, 0, 0, !0]),
            read(2, memory.target(0), 3001),
        ];
        for &byte in frames.concat().iter() {
            raw.put(&mut end, &[byte]);
        }
        assert_eq!(raw.expect(&mut end, 11)[18..], [0, 0, 0xab, 0xcd, 0, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(raw.expect(&mut end, 2)[14..], data);
        assert_eq!(end.completion().len, 3001);
        // The mark of pinwise's extension means nothing from a peer that did not greet us.
        let done = end.completion();
        assert_eq!((done.len, done.extra), (3001, Extra::WriteImmediate(0x0102_0304)));
        assert_eq!(inbox.bytes()[..3001], data);
        assert_eq!(memory.bytes()[3008..], 5u64.to_ne_bytes());
    }
}

#[test]
fn a_key_revoked_in_the_middle_of_a_frame_stops_it() {
    for through_window in [false, true] {
        let (mut end, mut raw) = victim(false);
        raw.put(&mut end, &write(Target::default(), b""));
        let mut memory = end.memory(&[0; 60_000], Access::WRITE);
        let mut window = end.domain.create_window(WindowKind::Type1).unwrap();
        let mut target = memory.target(0);
        if through_window {
            target.key = end.bind(&mut *window, &memory, 0, 60_000);
            assert_eq!(end.completion().status, Status::Success);
        }
        let frame = write(target, &[1; 60_000]);
        raw.put(&mut end, &frame[..20_016]);
        until(|| (end.try_event().is_none() && memory.bytes()[19_999] == 1).then_some(()));
        assert_eq!(memory.region.deregister().is_err(), through_window);
        // Dropping the region cuts its windows off too.
        memory.region = end.memory(&[0], Access::empty()).region;
        raw.put(&mut end, &frame[20_016..]);
        assert_eq!(raw.terminate(&mut end), [0x11, 0]);
        assert!(memory.bytes()[20_000..] == [0; 40_000]);
    }
}

#[test]
fn a_read_response_stops_when_its_key_is_revoked() {
    let (mut end, mut raw) = victim(false);
    let mut memory = end.memory(&vec![1; 64 << 20], Access::READ);
    raw.put(&mut end, &read(1, memory.target(0), 64 << 20));
    raw.expect(&mut end, 2);
    memory.region.deregister().unwrap();
    memory.fill(GUARD);
    while let Some(segment) = raw.segment(&mut end) {
        assert!(segment[1] & 0xf == 7 || segment[0] & 0x40 == 0 && !segment[14..].contains(&GUARD));
    }
    assert!(end.closed().to_string().contains("invalid key"));
}

#[test]
fn nothing_lands_once_another_thread_has_deregistered() {
    for _ in 0..20 {
        let (mut end, mut raw) = victim(false);
        let mut memory = end.memory(&[0; 60_000], Access::WRITE);
        let frame = write(memory.target(0), &[1; 60_000]);
        raw.0.set_nonblocking(false).unwrap();
        let done = AtomicBool::new(false);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                while raw.0.write_all(&frame).is_ok() {
                    if done.load(Ordering::Relaxed) {
                        break;
                    }
                }
            });
            let engine = threads.spawn(move || end.closed());
            until(|| (memory.bytes()[0] == 1).then_some(()));
            memory.region.deregister().unwrap();
            memory.fill(GUARD);
            assert_eq!(engine.join().unwrap().kind(), ErrorKind::Protocol);
            done.store(true, Ordering::Relaxed);
        });
        assert!(memory.bytes() == [GUARD; 60_000]);
    }
}

#[test]
fn a_terminate_waits_for_the_frame_that_was_cut_and_names_its_request() {
    for crc in [false, true] {
        let (mut a, mut b) = pair(&ConnectOptions { crc, ..Default::default() });
        let ours = a.memory(&vec![0; 64 << 20], Access::all());
        let theirs = b.memory(&vec![0; 64 << 20], Access::all());
        b.post(1, Op::Write(ours.target(0)), &[theirs.all()]);
        for _ in 0..500 {
            b.progress();
        }
        a.post(2, Op::Read(Target { key: 1, address: 0 }), &[ours.segment(0, 1)]);
        a.engine.flush();
        assert_eq!(b.closed().kind(), ErrorKind::Protocol);
        assert_eq!(a.completion_with(&mut b).status, Status::RemoteAccess);
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 400, rng_seed: RngSeed::Fixed(7306), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn a_damaged_stream_ends_with_every_request_returned_and_nothing_else_touched(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        chunk in 1..400usize,
    ) {
        let (mut end, mut raw) = victim(false);
        let memory = end.memory(&[GUARD; 1024], Access::empty());
        raw.put(&mut end, &write(Target::default(), b""));
        let mut window = end.domain.create_window(WindowKind::Type2).unwrap();
        let lent = Target { key: end.bind(&mut *window, &memory, 256, 256), ..memory.target(256) };
        end.post(1, Op::Read(lent), &[memory.segment(512, 8)]);
        end.post_recv(2, &[memory.segment(520, 100), memory.segment(620, 100)]);
        end.post_recv(3, &[memory.segment(720, 48)]);
        let key = u32::from_be_bytes(raw.expect(&mut end, 1)[18..22].try_into().unwrap());
        let mut bytes = [
            write(lent, &[1; 150]),
            untagged(3, false, [0, 0, 1, 0], &[2; 130]),
            read(1, lent, 256),
            untagged(3, true, [0, 0, 1, 130], &[3; 3]),
            atomic(2, 2, lent, [1, !0, 0, 0]),
            tagged(2, true, Target { key, address: 0 }, &[4; 8]),
            untagged(4, true, [lent.key, 0, 2, 0], &[5; 5]),
        ].concat();
        for (index, flip) in damage {
            *index.get_mut(&mut bytes) ^= flip;
        }
        for part in bytes.chunks(chunk) { raw.put(&mut end, part); }
        drop(raw);
        end.closed();
        let mut ids: Vec<u64> = std::iter::from_fn(|| end.try_completion()).map(|c| c.id).collect();
        ids.sort_unstable();
        prop_assert_eq!(ids, [0, 1, 2, 3]);
        let after = memory.bytes();
        prop_assert!(after[..256] == [GUARD; 256] && after[768..] == [GUARD; 256]);
    }
}
