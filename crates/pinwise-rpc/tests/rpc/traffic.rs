//! What a client counts of its server.

use std::time::Duration;

use pinwise::{Error, ErrorKind};
use pinwise_rpc::{Client, ClientConfig, Server, ServerConfig};
use pinwise_runtime::traffic::{self, Role};
use pinwise_testing::{any_port, own_host, until};

use crate::harness::*;

#[test]
fn a_client_counts_calls_bytes_errors_and_reconnects() {
    let rig = Rig::new();
    let (device, budget) = device(256 << 20);
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    Echo::start(&client, 100_000, 0).check();
    let pending = submit(&client, client.request(PROGRAM, 1, HOLD));
    rig.next_held().peer().close(Error::new(ErrorKind::Disconnected, "the test says so"));
    answer(rig.next_held());
    wait(pending).unwrap();

    let [row] = &traffic::report(&budget)[..] else { panic!("not one peer") };
    assert_eq!((row.protocol, row.role), ("rpc", Role::Client));
    assert_eq!(row.peer, Some(rig.server.local_addr().ip()));
    assert_eq!((row.connections, row.reconnects), (1, 1));
    assert_eq!((row.counts.calls, row.counts.errors), (2, 1));
    assert_eq!(row.counts.latency.buckets.iter().sum::<u64>(), 2);
    for bytes in [row.counts.sent_bytes, row.counts.received_bytes] {
        assert!((100_000..101_000).contains(&bytes), "{row:?}");
    }
}

#[test]
fn a_client_without_a_connection_counts_failed_dials_and_calls() {
    let (servers, _) = device(256 << 20);
    // No other test's server can take over an address of this test's own. A card has none to spare.
    let address = if any_port().ip().is_loopback() { (own_host(), 0).into() } else { any_port() };
    let server = Server::start(&servers, address, ServerConfig::new(), Program::unheard()).unwrap();
    let (device, budget) = device(256 << 20);
    let client = Client::connect(&device, server.local_addr(), ClientConfig::new()).unwrap();
    let row = || traffic::report(&budget).remove(0);
    drop(server);
    until("the connection's end", || row().connections == 0);

    // Far more than the dials that the backoff allows meanwhile.
    const CALLS: u64 = 500;
    let calls = (0..CALLS).map(|_| {
        let mut request = client.request(PROGRAM, 1, NULL);
        request.timeout(Duration::from_millis(20));
        submit(&client, request)
    });
    for pending in Vec::from_iter(calls) {
        wait(pending).unwrap_err();
    }
    let errors = row().counts.errors;
    assert!(errors >= CALLS, "{errors}");

    let mut request = client.request(PROGRAM, 1, NULL);
    request.timeout(Duration::from_secs(3600));
    let _waiting = submit(&client, request);
    until("a failed dial", || row().counts.errors > errors);
    assert_eq!((row().connections, row().reconnects, row().counts.calls), (0, 0, 0));
}
