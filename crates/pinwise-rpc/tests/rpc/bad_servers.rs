//! The client against a server that says what it likes.

use std::thread;

use pinwise::{ErrorKind, Features, Remote, Result};
use pinwise_rpc::{Client, ClientConfig, Response};

use crate::{harness::*, raw::*};

fn pair() -> (Client, Raw) {
    let (mut raw, address) = Raw::listen();
    let device = device(256 << 20).0;
    let mut expected = if device.supports(Features::WINDOWS_TYPE_2) { INVALIDATING } else { PLAIN };
    // It can receive 8 KiB.
    expected[7] = 7;
    let client =
        thread::spawn(move || Client::connect(&device, address, ClientConfig::new()).unwrap());
    assert_eq!(raw.accept(&PLAIN), expected);
    let client = client.join().unwrap();

    // A connection begins with a probe: procedure 0 of the first call's program, with a demand of 1.
    let pending = submit(&client, client.request(PROGRAM, 1, WHO));
    for procedure in [NULL, WHO] {
        let call = raw.receive();
        let xid = call[0];
        assert_eq!(call[1..17], [1, 64, 0, 0, 0, 0, xid, 0, 2, PROGRAM, 1, procedure, 0, 0, 0, 0]);
        assert_eq!(call.get(18).map(|demand| demand & 0xffff), (procedure == NULL).then_some(1));
        // Any reply to it will do, also GARBAGE_ARGS.
        let status = if procedure == NULL { 4 } else { 0 };
        raw.send(&bytes(&[xid, 1, 8, 0, 0, 0, 0, xid, 1, 0, 0, 0, status]));
    }
    raw.worker.flush();
    wait(pending).unwrap();
    (client, raw)
}

/// Makes a call with a Write chunk of 8000 bytes, and has `serve` answer it.
fn read(
    client: &Client,
    raw: &mut Raw,
    serve: impl FnOnce(&mut Raw, u32, Remote),
) -> Result<Response> {
    let mut request = client.request(PROGRAM, 1, READ);
    request.expect_bulk(7999);
    let pending = submit(client, request);
    let call = raw.receive();
    assert_eq!((&call[1..7], call[8]), (&[1, 64, 0, 0, 1, 1][..], 8000));
    serve(raw, call[0], Remote::new(u64::from(call[9]) << 32 | u64::from(call[10]), call[7], 8000));
    raw.worker.flush();
    wait(pending)
}

#[test]
fn a_bad_reply_fails_its_call_alone() {
    let (client, mut raw) = pair();
    let mut error = |lists: &[u32], rpc: &[u32]| {
        let serve =
            |raw: &mut Raw, xid, _| raw.send(&bytes(&[&[xid, 1, 8], lists, &[xid], rpc].concat()));
        read(&client, &mut raw, serve).unwrap_err().to_string()
    };
    let good = [1, 0, 0, 0, 0];
    assert!(error(&[0, 0, 1, 1, 5, 8001, 0, 0, 0, 0], &good).contains("exceeds the one offered"));
    assert!(error(&[1, 0, 0, 1, 1, 5, 40, 0, 0], &good).contains("exceeds the one offered"));
    assert!(error(&[0, 1, 0, 5, 4, 0, 0, 0, 0, 0], &good).contains("did not offer"));
    assert!(error(&[1, 0, 0, 0], &good).contains("disagrees"));
    assert!(error(&[4, 1, 2, 3], &[]).contains("versions 2 to 3"));
    assert!(error(&[0, 0, 0, 0], &[1, 0, 0]).contains("ends after"));
    assert!(error(&[0, 0, 0, 0], &[1, 0, 0, 0, 9]).contains("unknown status"));
    assert_eq!(client.stats().unwrap().reconnects, 0);
}

#[test]
fn strays_are_ignored_and_a_chunk_shows_only_what_was_written() {
    let (client, mut raw) = pair();
    let mut reply = |written: &[u8], claimed: u32| {
        let serve = |raw: &mut Raw, xid: u32, chunk: Remote| {
            raw.write(written, chunk);
            let lists = [0, 1, 1, chunk.key(), claimed, 0, 0, 0, 0];
            raw.send(&bytes(
                &[&[xid, 1, 8, 0][..], &lists, &[xid, 1, 0, 0, 0, 0, claimed]].concat(),
            ));
        };
        read(&client, &mut raw, serve).unwrap().results().bulk(8000).unwrap().to_vec()
    };
    assert_eq!(reply(b"abc", 6), b"abc\0\0\0");
    assert_eq!(reply(&[9; 8000], 8000), [9; 8000]);

    let serve = |raw: &mut Raw, xid: u32, _| {
        raw.send(&bytes(&[xid + 1, 1, 8, 0, 0, 0, 0, xid + 1, 1, 0, 0, 0, 0]));
        raw.send(&inline_call(xid, NULL));
        raw.send(&bytes(&[xid, 1, 8, 0, 0, 0, 0, xid, 1, 0, 0, 0, 0, 2, 0x6869_0000]));
    };
    assert_eq!(read(&client, &mut raw, serve).unwrap().results().bulk(8).unwrap(), b"hi");
}

#[test]
fn a_chunk_is_closed_once_its_call_is_answered() {
    let (client, mut raw) = pair();
    let mut lent = None;
    let serve = |raw: &mut Raw, xid, chunk: Remote| {
        raw.write(b"data", *lent.insert(chunk));
        raw.send(&bytes(&[
            xid,
            1,
            8,
            0,
            0,
            1,
            1,
            chunk.key(),
            4,
            0,
            0,
            0,
            0,
            xid,
            1,
            0,
            0,
            0,
            0,
            4,
        ]));
    };
    let response = read(&client, &mut raw, serve).unwrap();
    raw.write(b"late", lent.unwrap());
    assert_ne!(raw.closed().kind(), ErrorKind::TimedOut);
    assert_eq!(response.results().bulk(4).unwrap(), b"data");
}
