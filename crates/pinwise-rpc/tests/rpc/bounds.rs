//! Replies that are far shorter than their bounds, and whose bytes a chunk may show.

use std::{thread, time::Duration};

use pinwise::{Device, Pool, Remote};
use pinwise_rpc::{Client, ClientConfig, Encode, Response};
use pinwise_testing::pattern;

use crate::{harness::*, raw::*};

const BOUND: usize = 1 << 20;

fn read(client: &Client, len: usize) -> Response {
    let mut request = client.request(PROGRAM, 1, READ);
    request.expect_bulk(BOUND).args().u32(len as u32);
    client.call(request).unwrap()
}

#[test]
fn short_replies_that_are_kept_hold_no_more_than_their_size() {
    let rig = Rig::new();
    // There is room for a few chunks, and not for one with each reply.
    let (device, budget) = device(6 << 20);
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    let kept = Vec::from_iter((0..200).map(|extra| read(&client, 4000 + extra)));
    for (extra, response) in kept.iter().enumerate() {
        assert!(response.results().bulk(BOUND).unwrap() == pattern(1, 4000 + extra));
    }
    assert_eq!(budget.ledger().counters.refusals, 0);

    // The idle chunk is the budget's to take back.
    drop(kept);
    let others = budget.owner("others");
    let wait = budget.wait_timeout(PATIENCE, || others.charge((6 << 20) - BOUND + 1));
    drop(wait.unwrap());
}

/// A server that writes what it likes to a chunk, and claims to have filled it.
struct Liar {
    raw: Raw,
    client: Client,
}

impl Liar {
    fn new(device: &Device, pool: &Pool) -> Self {
        let (mut raw, address) = Raw::listen();
        // With one credit in all, the client sends no probe.
        let config = ClientConfig::new().pool(pool).depth(1).timeout(PATIENCE);
        let client = thread::scope(|scope| {
            let connecting = scope.spawn(|| Client::connect(device, address, config).unwrap());
            raw.accept(&PLAIN);
            connecting.join().unwrap()
        });
        Self { raw, client }
    }

    /// What the caller sees in a chunk of `len` bytes.
    fn reply(&mut self, len: usize, written: &[u8]) -> Vec<u8> {
        let mut request = self.client.request(PROGRAM, 1, READ);
        request.expect_bulk(len);
        let pending = submit(&self.client, request);
        let call = self.raw.receive();
        let xid = call[0];
        let address = u64::from(call[9]) << 32 | u64::from(call[10]);
        self.raw.write(written, Remote::new(address, call[7], len));
        let len32 = len as u32;
        let header = [xid, 1, 1, 0, 0, 1, 1, call[7], len32, 0, 0, 0, 0];
        self.raw.send(&bytes(&[&header[..], &[xid, 1, 0, 0, 0, 0, len32]].concat()));
        self.raw.worker.flush();
        wait(pending).unwrap().results().bulk(len).unwrap().to_vec()
    }
}

#[test]
fn a_chunk_never_shows_bytes_of_another_peer_or_holder() {
    let (device, budget) = device(256 << 20);
    let pool = Pool::builder(device.domain()).ageing(Duration::from_secs(600)).build().unwrap();
    let mut first = Liar::new(&device, &pool);
    let mut second = Liar::new(&device, &pool);
    for len in [9000_usize, 16 << 10, 20_000, 64 << 10] {
        for is_released in [false, true] {
            let mut own = pool.take_zeroed(len.next_power_of_two()).unwrap();
            own.fill(7);
            drop(own);
            assert!(first.reply(len, &vec![9; len]) == vec![9; len]);
            if is_released {
                budget.release_idle();
            }
            let seen = second.reply(len, b"aaa");
            assert_eq!(&seen[..3], b"aaa");
            assert!(seen[3..].iter().all(|&byte| byte == 0), "{len}");
        }
    }
}
