//! The client from async code: futures, `BufMut` and `Bytes`, and slow calls.

use pinwise_rpc::{Encode, ServerConfig};
use pinwise_testing::pattern;

use crate::harness::*;

#[test]
fn slow_calls_get_their_credits_before_any_reply() {
    for is_warm in [false, true] {
        let rig = Rig::with(ServerConfig::new().credits(32), 256 << 20);
        let client = rig.client();
        if is_warm {
            ping(&client);
        }
        // One at a time, so the client never knows how many are to come.
        let mut pending = Vec::new();
        let mut held = Vec::new();
        for _ in 0..32 {
            pending.push(submit(&client, client.request(PROGRAM, 1, HOLD)));
            held.push(rig.next_held());
        }
        for call in held {
            answer(call);
        }
        for call in pending {
            wait(call).unwrap();
        }
        assert_eq!(client.stats().unwrap().calls, 32 + u64::from(is_warm));
    }
}

#[test]
fn fields_go_in_by_buf_mut_and_come_out_as_bytes() {
    let rig = Rig::new();
    let client = rig.client();
    for (bulk, plain) in [(0, 0), (5, 3), (9001, 2), (1, 70_001)] {
        let mut request = client.request(PROGRAM, 1, ECHO);
        let args = request.expect_bulk(bulk).expect(plain + 16).args();
        args.opaque_with(bulk + 1000, |field| field.put_slice(&pattern(1, bulk)));
        args.opaque_with(plain, |field| field.put_slice(&pattern(2, plain))).u32(77);
        let response = client.call(request).unwrap();

        let mut results = response.results();
        let fields = [results.bulk(bulk).unwrap(), results.opaque(plain).unwrap()];
        assert_eq!(results.u32().unwrap(), 77);
        let shared = fields.map(|field| response.share(field));
        for (field, bytes) in fields.iter().zip(&shared) {
            assert!(field.is_empty() || field.as_ptr() == bytes.as_ptr(), "it was copied");
        }
        assert_eq!(response.share(b"another's"), &b"another's"[..]);
        drop(response);
        assert!(shared[0] == pattern(1, bulk) && shared[1] == pattern(2, plain));
    }
    until("the buffers", || client.pool().check_returned().is_ok());
}
