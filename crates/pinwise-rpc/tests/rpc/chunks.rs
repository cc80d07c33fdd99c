//! Chunk lists and callbacks that our client never makes, but others may.

use pinwise::{Access, Features, Frozen, Loan};
use pinwise_rpc::{Client, ClientConfig, Encode};
use pinwise_testing::pattern;

use crate::{harness::*, raw::*};

/// Lends `bytes` in pieces of these lengths and the rest.
fn lend(raw: &mut Raw, mut bytes: &[u8], lens: &[usize], access: Access) -> Vec<Loan> {
    let cut = |&len: &usize| raw.lend(bytes.split_off(..len.min(bytes.len())).unwrap(), access);
    lens.iter().chain(&[usize::MAX]).map(cut).collect()
}

fn reads(position: usize, loans: &[Loan]) -> Vec<u32> {
    loans
        .iter()
        .flat_map(|loan| [&[1, position as u32][..], &segment(loan.remote())].concat())
        .collect()
}

fn chunk(loans: &[Loan]) -> Vec<u32> {
    [1, loans.len() as u32]
        .into_iter()
        .chain(loans.iter().flat_map(|loan| segment(loan.remote())))
        .collect()
}

#[test]
fn many_segments_of_odd_lengths_are_gathered_and_scattered() {
    let rig = Rig::new();
    let bulk = pattern(1, 9001);
    let plain = pattern(2, 5003);
    let mut reduced = rpc_call(5, ECHO);
    reduced.u32(9001).u32(5003).u32(77);
    for long in [false, true] {
        let mut raw = Raw::connect(rig.server.local_addr(), &PLAIN);
        let base = lend(&mut raw, &reduced, &[1, 41], Access::READ);
        let first = lend(&mut raw, &bulk, &[7; 150], Access::READ);
        let second = lend(&mut raw, &plain, &[4097], Access::READ);
        let write = lend(&mut raw, &[0; 9500], &[1, 4095, 4907], Access::WRITE);
        let reply = lend(&mut raw, &[0; 6000], &[33, 2000], Access::WRITE);
        let zero = if long { reads(0, &base) } else { vec![] };
        let lists = [
            zero,
            reads(44, &first),
            reads(44 + 9004 + 4, &second),
            vec![0],
            chunk(&write),
            vec![0],
            chunk(&reply),
        ];
        let mut message = bytes(&[&[5, 1, 1, long.into()], &lists.concat()[..]].concat());
        message.raw(if long { &[] } else { &reduced });

        let answer = raw.exchange(&message);
        assert_eq!(answer[..7], [5, 1, 1, 1, 0, 1, 4]);
        let written: Vec<_> = [8, 12, 16, 20, 27, 31, 35].map(|at| answer[at]).into();
        assert_eq!(written, [1, 4095, 4905, 0, 33, 2000, 5040 - 2033]);
        let mut collect = |loans: Vec<Loan>| {
            loans.into_iter().flat_map(|loan| raw.take_back(loan)).collect::<Vec<_>>()
        };
        assert!(collect(write) == [&bulk[..], &[0; 499]].concat());
        let mut expected = bytes(&[5, 1, 0, 0, 0, 0, 9001]);
        expected.opaque(&plain).u32(77);
        assert!(collect(reply)[..5040] == expected);
    }
}

#[test]
fn a_key_is_invalidated_only_where_that_is_safe() {
    let rig = Rig::new();
    let needs = Features::WINDOWS_TYPE_2 | Features::SEND_INVALIDATE;
    let is_able = device(1 << 20).0.supports(needs);
    for allowed in [true, false] {
        let client = rig.client_with(ClientConfig::new().remote_invalidation(allowed));
        let mut request = client.request(PROGRAM, 1, READ);
        request.expect_bulk(9000).args().u32(9000);
        assert!(client.call(request).unwrap().results().bulk(9000).unwrap() == pattern(1, 9000));
        // This call has two keys.
        Echo::start(&client, 9000, 0).check();
        assert_eq!(client.stats().unwrap().invalidations, u64::from(allowed && is_able));
    }

    // Read-only memory is lent by a registration, whose key must not be invalidated.
    let (device, _budget) = device(256 << 20);
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    let mut request = client.request(PROGRAM, 1, NULL);
    request.args().bulk(Frozen::from_owner(vec![1; 9000], device.domain()).unwrap());
    assert!(!client.call(request).unwrap().was_resent());
    assert_eq!(client.stats().unwrap().invalidations, 0);
}

#[test]
fn a_client_that_says_nothing_of_itself_gets_short_messages() {
    let rig = Rig::new();
    let mut raw = Raw::connect(rig.server.local_addr(), &[]);
    let mut read = |len| raw.exchange(inline_call(1, READ).u32(len));
    assert_eq!(read(968).len(), 256);
    assert_eq!(read(969)[3..], [4, 2]);
}

#[test]
fn callbacks_go_one_at_a_time_beside_the_calls() {
    let rig = Rig::new();
    let mut raw = Raw::connect(rig.server.local_addr(), &INVALIDATING);
    raw.send(&inline_call(1, HOLD));
    raw.worker.flush();
    let call = rig.next_held();
    let peer = call.peer().clone();
    assert!(peer.call_back(&[0; 4072]).unwrap_err().to_string().contains("4072 bytes"));
    for xid in 100..110 {
        peer.call_back(&rpc_call(xid, 1)).unwrap();
    }
    for xid in 100..110 {
        assert_eq!(
            bytes(&raw.receive()),
            [bytes(&[xid, 1, 1, 0, 0, 0, 0]), rpc_call(xid, 1)].concat()
        );
        raw.send(&bytes(&[xid, 1, 16, 0, 0, 0, 0, xid, 1, 0, 0, 0, 0]));
        raw.worker.flush();
        assert_eq!(words(&rig.callbacks.recv_timeout(PATIENCE).unwrap()), [xid, 1, 0, 0, 0, 0]);
    }
    answer(call);
    assert_eq!(raw.receive()[7..9], [1, 1]);
    let refused = (0..20).find_map(|xid| peer.call_back(&rpc_call(xid, 1)).err());
    assert!(refused.unwrap().to_string().contains("16 callbacks"));
}
