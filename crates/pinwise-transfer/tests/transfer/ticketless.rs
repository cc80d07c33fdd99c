//! Transfers by raw addresses.

use pinwise_testing::{PATIENCE, device, pattern};
use pinwise_transfer::{Access, Config, Engine, ErrorKind::*, Memory, RawBatch, Result, resolve};

use crate::pair::{PAGE, Pair, config, contents, fails, start};

fn write(pair: &Pair, local: &[u64], remote: &[u64], lengths: &[u64]) -> Result<()> {
    let batch = RawBatch::write(pair.owner.addresses()[0], local, remote, lengths);
    pair.initiator.submit_raw(batch.timeout(PATIENCE))?.wait()
}

fn ticketless() -> Pair {
    Pair::of(start(config().ticketless(true)), start(config()), PAGE)
}

#[test]
fn a_batch_spans_regions_that_come_and_go() {
    let pair = ticketless();
    let peer = pair.owner.addresses()[0];
    pair.initiator.probe(peer, PATIENCE).unwrap().wait().unwrap();
    let more = pair.initiator.register(pattern(2, 100)).unwrap();
    // So many that their list takes several messages.
    let layers: Vec<_> = (0..400).map(|_| pair.owner.register(vec![0; 10]).unwrap()).collect();
    let local = [pair.source.address() + 1, more.address(), 0];
    let remote = [layers[399].address(), pair.cache.address() + 7, 0];
    write(&pair, &local, &remote, &[10, 100, 0]).unwrap();
    assert_eq!(contents(&layers[399]), pattern(1, 11)[1..]);
    assert_eq!(contents(&pair.cache)[7..107], pattern(2, 100));

    let read = RawBatch::read(peer, &local[1..2], &remote[..1], &[10]).timeout(PATIENCE);
    pair.initiator.submit_raw(read).unwrap().wait().unwrap();
    assert_eq!(contents(&more)[..10], pattern(1, 11)[1..]);

    // The same address under a new registration is reached, and in between it is not.
    let buffer = layers[399].clone().into_buffer().unwrap();
    fails(write(&pair, &local[..1], &remote[..1], &[10]), InvalidInput, "the peer has registered");
    let again = pair.owner.register(buffer).unwrap();
    write(&pair, &[pair.source.address()], &remote[..1], &[10]).unwrap();
    assert_eq!(contents(&again), pattern(1, 10));
}

#[test]
fn a_bad_entry_keeps_the_whole_batch_from_moving() {
    let pair = ticketless();
    let ours = pair.source.address();
    let theirs = pair.cache.address();
    fails(write(&pair, &[ours], &[theirs], &[1, 1]), InvalidInput, "unequal length");
    fails(write(&pair, &[ours, ours], &[theirs, theirs + 1], &[2, 2]), InvalidInput, "overlap");
    fails(
        write(&pair, &[ours, ours + PAGE], &[theirs, theirs + 1], &[1, 1]),
        InvalidInput,
        "this end",
    );
    fails(write(&pair, &[ours, ours], &[theirs, theirs + 1], &[1, PAGE]), InvalidInput, "entry 1");
    fails(write(&pair, &[ours], &[u64::MAX], &[2]), InvalidInput, "out of bounds");
    let readable = pair.owner.register(Memory::from(vec![0]).access(Access::READ)).unwrap();
    let remote = [theirs, readable.address()];
    fails(write(&pair, &[ours, ours], &remote, &[1, 1]), InvalidInput, "not opened for writing");
    assert!(contents(&pair.cache).iter().all(|&byte| byte == 0));
}

#[test]
fn it_is_off_unless_asked_for() {
    let pair = Pair::new(PAGE);
    let attempt = || write(&pair, &[pair.source.address()], &[pair.cache.address()], &[1]);
    fails(attempt(), Rejected, "serves only tickets");
    assert_eq!(pair.owner.stats().accepted, 0);
    // Nor does a connection that a ticket has opened serve.
    pair.warm(&pair.lease(0..1));
    fails(attempt(), Rejected, "serves only tickets");
    fails(
        Engine::start(device(), Config::new().ticketless(true)),
        InvalidInput,
        "needs an address",
    );
}

#[test]
fn peers_are_named_in_any_usual_way() {
    for name in ["[::1]:80", "::1:80", " ::1:80\n"] {
        assert_eq!(resolve(name).unwrap().to_string(), "[::1]:80");
    }
    assert_eq!(resolve("localhost:80").unwrap().to_string(), "127.0.0.1:80");
    fails(resolve("127.0.0.1"), InvalidInput, "host:port");
}
