//! Deadlines, cancelling, lost connections and shutdowns.

use std::{thread, time::Duration};

use pinwise::ErrorKind;
use pinwise_rpc::{Client, ClientConfig, RuntimeConfig, ServerConfig};

use crate::harness::*;

#[test]
fn calls_are_sent_again_to_a_restarted_server() {
    let rig = Rig::at(pinwise_testing::lasting_port(), ServerConfig::new(), 256 << 20);
    let address = rig.server.local_addr();
    let client = rig.client_with(ClientConfig::new().depth(1));
    let held = submit(&client, client.request(PROGRAM, 1, HOLD));
    let first = rig.next_held();
    // These wait for the one credit.
    let echoes =
        [(0, 0), (70_001, 5), (5, 70_001)].map(|(bulk, plain)| Echo::start(&client, bulk, plain));
    drop(rig);

    let rig = Rig::at(address, ServerConfig::new(), 256 << 20);
    let again = rig.next_held();
    assert_eq!(again.message(), first.message());
    answer(again);
    assert!(wait(held).unwrap().was_resent());
    for echo in echoes {
        assert!(!echo.check().was_resent());
    }
    assert_eq!(client.stats().unwrap().resent, 1);
}

#[test]
fn a_call_that_is_sent_at_most_once_fails_with_its_connection() {
    let rig = Rig::new();
    let address = rig.server.local_addr();
    let client = rig.client_with(ClientConfig::new().depth(1));
    // The second waits for the one credit, so it has not been sent.
    let [sent, waiting] = [(); 2].map(|()| {
        let mut request = client.request(PROGRAM, 1, HOLD);
        request.at_most_once();
        submit(&client, request)
    });
    let _held = rig.next_held();
    drop(rig);
    assert_eq!(wait(sent).unwrap_err().kind(), ErrorKind::Disconnected);

    let rig = Rig::at(address, ServerConfig::new(), 256 << 20);
    answer(rig.next_held());
    wait(waiting).unwrap();
    assert_eq!(client.stats().unwrap().resent, 0);
}

#[test]
fn chunks_in_flight_survive_many_lost_connections() {
    let mut rig = Rig::new();
    let address = rig.server.local_addr();
    let client = rig.client();
    for round in 0..5 {
        let echoes: Vec<_> = (0..20).map(|n| Echo::start(&client, 50_001 + n, n * 400)).collect();
        until("some calls", || rig.server.stats().unwrap().calls > round);
        drop(rig);
        rig = Rig::at(address, ServerConfig::new(), 256 << 20);
        for echo in echoes {
            echo.check();
        }
    }
    let pool = client.pool();
    drop(client);
    pool.check_returned().unwrap();
}

#[test]
fn a_call_ends_at_its_deadline_and_gives_its_credit_back() {
    let rig = Rig::new();
    let client = rig.client();
    let mut request = client.request(PROGRAM, 1, HOLD);
    request.expect_bulk(100_000).timeout(Duration::from_millis(200));
    let error = client.call(request).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().contains("did not answer the call within 200ms"), "{error}");
    ping(&client);
    assert_eq!(client.stats().unwrap().resent, 0);
}

#[test]
fn waiting_calls_are_bounded_and_their_deadlines_run() {
    let rig = Rig::new();
    let client = rig.client_with(ClientConfig::new().depth(1));
    let hold = || submit(&client, client.request(PROGRAM, 1, HOLD));
    let _first = hold();
    let _unanswered = rig.next_held();
    let _waiting: Vec<_> = (0..4095).map(|_| hold()).collect();
    let mut hasty = client.request(PROGRAM, 1, NULL);
    hasty.timeout(Duration::from_millis(20));
    assert_eq!(wait(submit(&client, hasty)).unwrap_err().kind(), ErrorKind::TimedOut);
    let _last = hold();
    assert_eq!(wait(hold()).unwrap_err().kind(), ErrorKind::QueueFull);
}

#[test]
fn a_deadline_without_a_server_says_why() {
    let rig = Rig::new();
    let client = rig.client_with(ClientConfig::new().timeout(Duration::from_millis(300)));
    let address = rig.server.local_addr();
    drop(rig);
    let error = client.call(client.request(PROGRAM, 1, NULL)).unwrap_err();
    let refused = Client::connect(&device(1 << 24).0, address, ClientConfig::new()).unwrap_err();
    assert_eq!((error.kind(), refused.kind()), (ErrorKind::TimedOut, ErrorKind::Unreachable));
    assert!(error.to_string().contains("within 300ms: "), "{error}");
}

#[test]
fn a_cancelled_call_is_not_sent_and_a_late_reply_does_no_harm() {
    let rig = Rig::new();
    let client = rig.client_with(ClientConfig::new().depth(1));
    let mut request = client.request(PROGRAM, 1, HOLD);
    request.expect_bulk(100_000);
    let sent = submit(&client, request);
    let call = rig.next_held();
    drop((sent, submit(&client, client.request(PROGRAM, 1, HOLD))));
    let mut results = call.results();
    results.bulk(frozen(&rig.server.pool().unwrap(), &[1; 100_000]).unwrap());
    call.reply(results).unwrap();
    ping(&client);
    assert_eq!((rig.server.stats().unwrap().calls, client.stats().unwrap().reconnects), (2, 0));
    until("the buffers", || client.pool().check_returned().is_ok());
}

#[test]
fn a_shutdown_answers_the_calls_in_progress() {
    let rig = Rig::new();
    let client = rig.client();
    let pending = submit(&client, client.request(PROGRAM, 1, HOLD));
    let call = rig.next_held();
    rig.server.stopper().stop(PATIENCE);
    thread::sleep(Duration::from_millis(50));
    answer(call);
    assert!(!wait(pending).unwrap().was_resent());
    rig.server.join().unwrap();
}

#[test]
fn a_client_outside_the_allowed_networks_is_rejected() {
    let runtime = RuntimeConfig::new().allow(["192.0.2.0/24".parse().unwrap()]);
    let rig = Rig::with(ServerConfig::new().runtime(runtime), 1 << 24);
    let error = Client::connect(&device(1 << 24).0, rig.server.local_addr(), ClientConfig::new())
        .unwrap_err();
    assert_eq!((error.kind(), rig.server.stats().unwrap().rejected), (ErrorKind::Rejected, 1));
}
