//! The gateway's queues are charged, by the allocator's own count.

use std::{io::Write, net::TcpListener};

use pinwise::Budget;
use pinwise_nfs::GatewayConfig;
use pinwise_rpc::Encode;
use pinwise_testing::{heap::Counting, soft, until};

use crate::{Upstream, WAIT, WRITE, log, loopback, raw::Raw, workers};

#[global_allocator]
static COUNTING: Counting = Counting;

const HOST: [u8; 4] = [127, 0, 0, 2];

/// No credit bounds these records, since their clients have gone.
#[test]
fn calls_that_the_server_leaves_unanswered_are_charged() {
    const CALLS: u32 = 2000;
    let budget = Budget::new(64 << 20);
    let device = soft().charged_to(&budget.owner("gateway"));
    let listener = TcpListener::bind(loopback()).unwrap();
    let reports = log::listen(&listener);
    let config = GatewayConfig::new().timeout(10 * WAIT).rpc(workers(1));
    let gateway = config.start(&device, loopback(), listener.local_addr().unwrap()).unwrap();
    let charged = || budget.ledger().total.other.cast_signed();

    // A callback that is too long has the gateway's thread say what it holds.
    let mut gauge = Raw::connect(HOST, gateway.local_addr());
    gauge.call(1, 3, 0, &[]);
    let mut gauge_server = Upstream::accept(&listener);
    gauge_server.answer(&[]);
    let mut heap = || {
        gauge_server.0.write_all(Vec::new().u32(1 << 31 | 2000).raw(&[0; 2000])).unwrap();
        reports.recv_timeout(WAIT).unwrap().heap
    };
    let heap_before = heap();
    let charged_before = charged();

    let mut server = None;
    for first in (0..CALLS).step_by(4) {
        let mut client = Raw::connect(HOST, gateway.local_addr());
        // The first reply brings four credits.
        client.call(CALLS, 3, WRITE, &[]);
        let server = server.get_or_insert_with(|| Upstream::accept(&listener));
        server.answer(&[]);
        client.results(CALLS);
        for xid in first..first + 4 {
            client.call(xid, 3, WRITE, &[]);
            server.call();
        }
    }
    until("the clients to go", || gateway.stats().unwrap().connections == 1);
    let grown = heap() - heap_before;
    assert!(grown > 100_000, "the records took only {grown} bytes");
    assert!(grown <= charged() - charged_before, "{grown} bytes, {}", charged() - charged_before);

    drop(server);
    // Two accounts may each keep a step to spare, and the pool its new buffers' headers.
    until("the refund", || charged() <= charged_before + (64 << 10));
}

#[test]
fn a_full_budget_disconnects_nobody() {
    let budget = Budget::new(64 << 20);
    let owner = budget.owner("gateway");
    let listener = TcpListener::bind(loopback()).unwrap();
    let device = soft().charged_to(&owner);
    let config = GatewayConfig::new();
    let gateway = config.start(&device, loopback(), listener.local_addr().unwrap()).unwrap();
    // Their connections to the server take more than the headroom.
    let mut clients: Vec<_> = (0..64).map(|_| Raw::connect(HOST, gateway.local_addr())).collect();

    let mut filling = Vec::new();
    while let Ok(charge) = owner.charge(8 << 10) {
        filling.push(charge);
    }
    let mut servers = Vec::new();
    for client in &mut clients {
        client.call(7, 3, 0, &[]);
        servers.push(Upstream::accept(&listener));
    }
    drop(filling);
    for (client, server) in clients.iter_mut().zip(&mut servers) {
        server.answer(b"good");
        assert_eq!(client.results(7), b"good");
    }
}
