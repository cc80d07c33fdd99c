//! Bulk data that no MR covers, in replies and in calls.

use std::sync::mpsc;

use pinwise::{ErrorKind, Frozen};
use pinwise_rpc::{Client, ClientConfig, Encode, Pending, ServerConfig};
use pinwise_testing::pattern;

use crate::harness::*;

/// Makes a call that the test answers, with room for `len` bytes of bulk data.
fn hold(client: &Client, len: usize) -> Pending {
    let mut request = client.request(PROGRAM, 1, HOLD);
    request.expect_bulk(len);
    submit(client, request)
}

/// Checks that the call which was in flight meanwhile ran once, on the first connection.
fn assert_undisturbed(rig: &Rig, client: &Client, bystander: Pending) {
    assert!(!wait(bystander).unwrap().was_resent());
    assert!(matches!(rig.held.try_recv(), Err(mpsc::TryRecvError::Empty)));
    assert_eq!(client.stats().unwrap().reconnects, 0);
}

#[test]
fn any_vec_or_bytes_is_a_reply() {
    let rig = Rig::new();
    let client = rig.client();
    ping(&client);
    let bystander = hold(&client, 0);
    let bystanders_call = rig.next_held();
    let forms: [fn(Vec<u8>) -> Frozen; 2] = [Frozen::from, |it| bytes::Bytes::from(it).into()];
    for len in [0, 100, 2000, 8193, 1 << 20] {
        for form in forms {
            let pending = hold(&client, len);
            let call = rig.next_held();
            let mut results = call.results();
            results.bulk(form(pattern(len, len)));
            call.reply(results).unwrap();
            assert!(wait(pending).unwrap().results().bulk(len).unwrap() == pattern(len, len));
        }
    }
    answer(bystanders_call);
    assert_undisturbed(&rig, &client, bystander);
}

#[test]
fn a_reply_that_the_budget_refuses_fails_alone_and_tells_the_handler() {
    const LEN: usize = 1 << 20;
    let rig = Rig::with(ServerConfig::new(), 32 << 20);
    let client = rig.client();
    ping(&client);
    let bystander = hold(&client, 0);
    let bystanders_call = rig.next_held();
    let pending = hold(&client, LEN);
    let call = rig.next_held();
    let mut results = call.results();
    results.bulk(pattern(1, LEN).into());

    let hog = rig.budget.owner("hog");
    let all = Vec::from_iter(std::iter::from_fn(|| hog.charge(LEN / 4).ok()));
    assert_eq!(call.reply(results).unwrap_err().kind(), ErrorKind::OverBudget);
    let refusal = wait(pending).unwrap_err();
    assert!(refusal.to_string().contains("SYSTEM_ERR"), "{refusal}");
    drop(all);

    answer(bystanders_call);
    assert_undisturbed(&rig, &client, bystander);
}

#[test]
fn a_call_from_unregistered_memory_leaves_the_others_in_flight() {
    let rig = Rig::new();
    let client = rig.client();
    ping(&client);
    let bystander = hold(&client, 0);
    let bystanders_call = rig.next_held();
    let mut request = client.request(PROGRAM, 1, ECHO);
    request.expect(16).expect_bulk(9000).args().bulk(pattern(3, 9000).into()).opaque(b"").u32(0);
    assert!(client.call(request).unwrap().results().bulk(9000).unwrap() == pattern(3, 9000));
    answer(bystanders_call);
    assert_undisturbed(&rig, &client, bystander);
}

#[test]
fn a_call_that_needs_another_connection_lets_the_others_end_first() {
    let rig = Rig::new();
    let (device, _budget) = device(256 << 20);
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    ping(&client);
    let bystander = hold(&client, 0);
    let bystanders_call = rig.next_held();

    // Read-only memory takes no window, and the server must not invalidate the key of its MR.
    let data = Frozen::from_owner(pattern(3, 9000), device.domain()).unwrap();
    let mut request = client.request(PROGRAM, 1, NULL);
    request.args().bulk(data);
    let pending = submit(&client, request);
    // The client's thread has seen the call once it has answered this.
    client.stats().unwrap();

    answer(bystanders_call);
    assert!(!wait(bystander).unwrap().was_resent());
    assert!(!wait(pending).unwrap().was_resent());
    assert_eq!(rig.server.stats().unwrap().calls, 3);
}
