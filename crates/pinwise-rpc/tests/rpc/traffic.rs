//! What a client counts of its server.

use pinwise::{Error, ErrorKind};
use pinwise_rpc::{Client, ClientConfig};
use pinwise_runtime::traffic::{self, Role};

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
