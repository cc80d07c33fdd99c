//! Each costs its own connection at most.

use std::time::Duration;

use pinwise::{Access, Remote};
use pinwise_rpc::{Encode, ServerConfig};

use crate::{harness::*, raw::*};

const BUDGET: usize = 16 << 20;

/// Runs `abuse` beside a good client, which must notice nothing, and sees the memory come back.
fn beside_a_good_client(abuse: impl FnOnce(&Rig, Raw)) {
    let rig = Rig::with(ServerConfig::new().stall_timeout(Duration::from_secs(2)), BUDGET);
    let good = rig.client();
    Echo::start(&good, 9000, 0).check();
    abuse(&rig, Raw::connect(rig.server.local_addr(), &PLAIN));
    Echo::start(&good, 300_000, 9000).check();
    until("the memory", || {
        let stats = rig.server.stats().unwrap();
        (stats.connections, stats.bytes_in_progress) == (1, 0)
    });
    assert_eq!(good.stats().unwrap().reconnects, 0);
    assert!(rig.budget.ledger().peak <= BUDGET);
}

#[test]
fn malformed_headers_get_the_errors_of_the_specification() {
    beside_a_good_client(|_, mut raw| {
        assert_eq!(raw.exchange(&bytes(&[1, 2, 1, 0, 0, 0, 0]))[3..], [4, 1, 1, 1]);
        let call = words(&rpc_call(2, NULL));
        let all = u32::MAX;
        let read = |position, len| [1, position, 9, len, 0, 0];
        for lists in [
            // Types that are not in use.
            vec![2, 0, 0, 0],
            vec![77, 0, 0, 0],
            // Lists that overflow the message, or the numbers.
            vec![0, 0, 1, all],
            vec![0, 0, 0, 1, 1 << 28],
            [&[0][..], &read(40, all), &read(40, all), &read(40, 2), &[0, 0, 0]].concat(),
            [&[0][..], &read(40, 2 << 20), &[0, 0, 0]].concat(),
            // Chunks that have no place.
            [&[0][..], &read(44, 8), &[0, 0, 0]].concat(),
            [&[0][..], &read(3, 8), &[0, 0, 0]].concat(),
            vec![1, 0, 0, 0],
            vec![0, 5, 0, 0],
        ] {
            let answer = raw.exchange(&bytes(&[&[2, 1, 1], &lists[..], &call].concat()));
            assert_eq!((answer[0], &answer[3..]), (2, &[4, 2][..]), "{lists:?}");
        }
        let other_xid = [bytes(&[3, 1, 1, 0, 0, 0, 0]), rpc_call(4, NULL)].concat();
        assert_eq!(raw.exchange(&other_xid)[3..], [4, 2]);
        assert_eq!(raw.exchange(&inline_call(5, NULL)[..40])[7..], [5, 1, 0, 0, 0, 4]);
        raw.send(&bytes(&[6, 1, 1, 3]));
        assert_eq!(raw.exchange(&inline_call(7, NULL))[7..], [7, 1, 0, 0, 0, 0]);
        raw.send(&[1; 15]);
        raw.closed();
    });
}

#[test]
fn keys_that_open_nothing_end_the_connection() {
    beside_a_good_client(|_, mut raw| {
        let lists =
            [&[1, 1, 1, 0, 1, 40][..], &segment(Remote::new(4096, 0x1234, 500_000)), &[0, 0, 0]];
        raw.send(bytes(&lists.concat()).raw(&rpc_call(1, NULL)));
        raw.closed();
    });
}

#[test]
fn a_client_that_exceeds_its_credits_is_closed() {
    beside_a_good_client(|rig, mut raw| {
        let credits = raw.exchange(&inline_call(0, NULL))[2];
        (1..=credits + 2).for_each(|xid| raw.send(&inline_call(xid, HOLD)));
        raw.closed();
        assert!(rig.held.try_iter().count() <= credits as usize + 1);
    });
}

/// A card serves its peer without its program, so on one such a client only stops taking replies.
/// siw then ends the connection itself, at the first reply that finds no receive.
#[test]
fn a_client_that_never_reads_holds_only_its_share_and_is_closed() {
    beside_a_good_client(|rig, mut raw| {
        let loan = raw.lend(&vec![0; 1 << 20], Access::WRITE);
        let header = |xid| {
            bytes(&[&[xid, 1, 64, 0, 0, 1, 1][..], &segment(loan.remote()), &[0, 0]].concat())
        };
        let other = rig.client();
        for xid in 0..400 {
            raw.send(header(xid).raw(&rpc_call(xid, READ)).u32(1 << 20));
            raw.worker.flush();
            let served = |stats: pinwise_rpc::ServerStats| {
                stats.calls >= u64::from(2 * xid + 2) || stats.connections < 3
            };
            until("the call", || served(rig.server.stats().unwrap()));
            Echo::start(&other, 20_000, 0).check();
            match rig.server.stats().unwrap() {
                stats if stats.connections < 3 => return,
                stats => assert!(stats.bytes_in_progress <= BUDGET / 8, "{stats:?}"),
            }
        }
        panic!("the client was never closed");
    });
}

#[test]
fn clients_that_stall_in_a_small_budget_make_way_for_others() {
    let rig = Rig::with(ServerConfig::new().stall_timeout(Duration::from_secs(8)), 8 << 20);
    let stall = |count: u64| {
        let mut raw = Raw::connect(rig.server.local_addr(), &PLAIN);
        let loan = raw.lend(&vec![0; 1 << 20], Access::READ);
        let lists = [&[1, 1, 1, 0, 1, 40][..], &segment(loan.remote()), &[0, 0, 0]];
        raw.send(bytes(&lists.concat()).raw(&rpc_call(1, NULL)));
        raw.worker.flush();
        until("the call", || rig.server.stats().unwrap().calls == count);
        (raw, loan)
    };
    let good = rig.client();
    let _first = stall(1);
    Echo::start(&good, 1 << 20, 0).check();
    assert_eq!(rig.server.stats().unwrap().broken, 0, "one leaves room");
    let _more = [3, 4].map(stall);
    Echo::start(&good, 1 << 20, 0).check();
    assert!(rig.server.stats().unwrap().broken > 0);
}

#[test]
fn a_flood_beyond_all_receives_spares_a_busy_client() {
    beside_a_good_client(|rig, mut raw| {
        let busy = rig.client();
        let echoes: Vec<_> = (0..200).map(|len| Echo::start(&busy, 0, len)).collect();
        for xid in 0..400 {
            raw.send(&inline_call(xid, HOLD));
        }
        raw.closed();
        for echo in echoes {
            assert!(!echo.check().was_resent());
        }
    });
}

#[test]
fn a_client_that_never_serves_its_chunk_is_closed() {
    beside_a_good_client(|rig, mut raw| {
        let loan = raw.lend(&vec![0; 1 << 20], Access::READ);
        let lists = [&[1, 1, 1, 0, 1, 40][..], &segment(loan.remote()), &[0, 0, 0]];
        raw.send(bytes(&lists.concat()).raw(&rpc_call(1, NULL)));
        raw.worker.flush();
        until("the stall", || rig.server.stats().unwrap().broken == 1);
    });
}
