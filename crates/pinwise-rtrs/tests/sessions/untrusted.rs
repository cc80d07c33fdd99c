//! What a client that breaks the rules can do, and what it cannot.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use pinwise::Remote;
use pinwise_rtrs::{RuntimeConfig, ServerConfig};

use crate::{
    raw::{CHUNK_SHIFT, Raw, join},
    rig::{PATIENCE, Rig, assert_round_trip, until},
};

fn config() -> ServerConfig {
    ServerConfig::new().queue_depth(16).max_io_size(124 << 10).max_sessions(4)
}

#[test]
fn a_bad_request_fails_its_path_alone() {
    let rig = Rig::new(config().queue_depth(15));
    let address = rig.path().server;
    let other = rig.client();
    let mut sibling = Raw::open(address, 1, 0);
    let read_of = |count: u8, len: u8| {
        [&[3, 0, 0, 0, 0, 0, count, 0][..], &[0; 12], &[len, 0, 0, 0]].concat()
    };
    let cases = [
        (vec![2, 0, 0, 0], 0, 15 << CHUNK_SHIFT, "offset 0 of chunk 15"),
        (vec![2, 0, 0, 0], 0, 128 << 10, "offset 131072 of chunk 0"),
        (vec![2, 0], (128 << 10) - 2, (128 << 10) - 2, "header has 2 bytes"),
        (vec![2, 0, 9, 0], 8, 8, "a message of 9 bytes ends at offset 8"),
        (vec![7, 0, 0, 0], 0, 0, "unknown type 7"),
        (read_of(1, 200), 100, 100, "a read of 200 bytes leaves room for 100"),
        (read_of(2, 100), 100, 100, "2 descriptors"),
        (vec![], 0, 1 << 28, "unexpected Response"),
        (vec![], 0, 5 << 28, "unknown type 5"),
    ];
    for (path, (bytes, at, immediate, words)) in (1..).zip(cases) {
        let mut raw = Raw::open(address, 1, path);
        raw.write(&bytes, raw.keys.slice(at..).unwrap(), Some(immediate));
        raw.assert_closed();
        let cause = rig.next_loss();
        assert!(cause.contains(words), "{cause}");
        sibling.assert_served();
    }
    sibling.request(b"", b"hold");
    sibling.request(b"", b"hold");
    assert!(rig.next_loss().contains("chunk 0 again before its response"));
    assert_round_trip(&other, 5000);
}

#[test]
fn a_bad_request_to_connect_is_rejected_and_holds_nothing() {
    let rig = Rig::new(config());
    let changed = |at: usize, value| {
        let mut data = join(1, 1);
        data[at] = value;
        data
    };
    let cases = [
        (join(1, 1)[..55].to_vec(), 71),
        (changed(2, 0), 71),
        (changed(5, 3), 71),
        (changed(6, 1), 71),
        (changed(9, 16), 7),
        (changed(44, 0), 6),
    ];
    for (data, errno) in cases {
        assert_eq!(Raw::dial(rig.path().server, &data).err(), Some(-errno));
    }
    assert_eq!(rig.budget.ledger().total.mapped, 0);
    let mut first = Raw::open(rig.path().server, 1, 1);
    assert_eq!(Raw::dial(rig.path().server, &join(1, 1)).err(), Some(-104));
    first.assert_served();
}

#[test]
fn one_sessions_key_opens_nothing_to_another() {
    let rig = Rig::new(config());
    let [mut owner, mut other] = [1, 2].map(|session| Raw::open(rig.path().server, session, 0));
    owner.request(b"mine", b"hold");
    let held = rig.next_held();
    other.write(b"evil", owner.keys, None);
    other.assert_closed();
    assert_eq!(held.data().load_u32(0).unwrap().to_ne_bytes(), *b"mine");
}

#[test]
fn with_invalidation_a_chunk_is_shut_during_its_request_and_its_old_key_after() {
    let rig = Rig::new(config().always_invalidate(true));
    let mut raw = Raw::open(rig.path().server, 1, 0);
    assert_eq!(raw.keys.len(), 128 << 10);
    raw.request(b"mine", b"hold");
    let held = rig.next_held();
    raw.write(b"late", raw.keys, None);
    raw.assert_closed();
    assert_eq!(held.data().load_u32(0).unwrap().to_ne_bytes(), *b"mine");

    let mut raw = Raw::open(rig.path().server, 2, 0);
    let old = raw.keys;
    raw.request(b"", b"");
    let (immediate, bytes) = raw.next().unwrap();
    assert_eq!((immediate, &bytes[..4]), (Some(1 << 28), &[4, 0, 0, 0][..]));
    raw.keys =
        Remote::new(old.address(), u32::from_le_bytes(bytes[4..].try_into().unwrap()), old.len());
    raw.assert_served();
    raw.write(b"late", old, None);
    raw.assert_closed();
}

#[test]
fn silence_ends_a_handshake_and_a_path() {
    let ms = Duration::from_millis;
    let rig = Rig::new(
        config()
            .heartbeat(ms(10), ms(500))
            .runtime(RuntimeConfig::new().handshake_timeout(ms(500))),
    );
    let _mute = Raw::dial(rig.path().server, &join(1, 0)).unwrap();
    assert!(rig.next_loss().contains("did not finish its handshake"));
    let _deaf = Raw::open(rig.path().server, 2, 0);
    assert!(rig.next_loss().contains("answered no heartbeat"));
    until("their memory", || rig.budget.ledger().total.mapped == 0);
}

#[test]
fn idle_pages_go_back_but_never_those_of_a_write_that_is_half_here() {
    let rig = Rig::new(config().heartbeat(Duration::from_millis(4), PATIENCE));
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = rig.path().server;
    let address = relay.local_addr().unwrap();
    let stall = &AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(move || {
            let near = &relay.accept().unwrap().0;
            let far = &TcpStream::connect(server).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| std::io::copy(&mut { far }, &mut { near }));
                let mut bytes = [0; 20_000];
                while let Ok(len @ 1..) = { near }.read(&mut bytes) {
                    { far }.write_all(&bytes[..len]).unwrap();
                    if stall.swap(false, Ordering::SeqCst) {
                        thread::sleep(Duration::from_millis(300));
                    }
                }
                far.shutdown(Shutdown::Both).unwrap();
            });
        });
        let mut raw = Raw::open(address, 1, 0);
        let data = vec![7; 60_000];
        raw.request(&data, b"hold");
        let held = rig.next_held();
        let chunk = held.data().clone();
        thread::sleep(Duration::from_millis(50));
        assert_eq!(chunk.load_u8(0).unwrap(), 7, "while it is busy");
        drop(held);
        until("the pages to go", || chunk.load_u8(0).unwrap() == 0);

        raw.next().unwrap();
        raw.assert_served();
        stall.store(true, Ordering::SeqCst);
        raw.request(&data, b"keep");
        raw.next().unwrap();
        assert!(*rig.last.lock().unwrap() == data);
    });
}
