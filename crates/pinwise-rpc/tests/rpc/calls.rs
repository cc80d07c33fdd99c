//! Our client against our server.

use std::thread;

use pinwise::ErrorKind;
use pinwise_rpc::{
    Auth, Client, ClientConfig, Credentials, DEFAULT_MAX_MESSAGE, Encode, ServerConfig,
};
use pinwise_testing::pattern;

use crate::harness::*;

#[test]
fn every_size_around_the_thresholds_comes_back_whole() {
    for (ours, theirs) in [(4096, 4096), (1024, 8192), (8192, 2048)] {
        let rig = Rig::with(ServerConfig::new().inline_size(theirs), 256 << 20);
        let client = rig.client_with(ClientConfig::new().inline_size(ours));
        let inline = ours.min(theirs);
        let near = || (inline - 180..inline + 10).step_by(3);
        let sizes = near().flat_map(|len| [(len, 0), (0, len), (5001, len)]);
        let sizes = sizes.chain([(0, 0), (1, 1), (1 << 20, 3), (3, 1 << 20), (300_001, 300_002)]);
        let echoes: Vec<_> = sizes.map(|(bulk, plain)| Echo::start(&client, bulk, plain)).collect();
        for echo in echoes {
            assert!(!echo.check().was_resent());
        }
        let stats = client.stats().unwrap();
        assert_eq!((stats.call_inline, stats.reply_inline, stats.reconnects), (inline, inline, 0));
    }
}

#[test]
fn by_default_a_reply_of_a_page_needs_no_chunk() {
    let rig = Rig::new();
    let (device, budget) = device(64 << 20);
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    let loans_after_reading = |len: usize| {
        let mut request = client.request(PROGRAM, 1, READ);
        request.expect_bulk(len).args().u32(len as u32);
        let response = client.call(request).unwrap();
        assert!(response.results().bulk(len).unwrap() == pattern(1, len));
        let counters = budget.ledger().counters;
        counters.window_loans + counters.registration_loans
    };
    // Results of up to 512 bytes are copied out of their receive.
    assert_eq!([0, 508, 509, 4096, 8100, 8192].map(loans_after_reading), [0, 0, 0, 0, 0, 1]);
    let stats = client.stats().unwrap();
    assert_eq!((stats.call_inline, stats.reply_inline), (4096, 8192));
}

#[test]
fn short_replies_that_are_kept_hold_no_receives() {
    let rig = Rig::new();
    let (device, budget) = device(64 << 20);
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    ping(&client);
    let before = budget.ledger().total.charged;
    let kept: Vec<_> = (0..2000).map(|_| Echo::start(&client, 0, 100).check()).collect();
    let each = (budget.ledger().total.charged - before) / kept.len();
    assert!(each < 2048, "each holds {each} bytes");
}

#[test]
fn many_threads_share_a_client() {
    let rig = Rig::new();
    let client = rig.client();
    thread::scope(|scope| {
        for thread in 0..8 {
            let client = client.clone();
            scope.spawn(move || {
                (0..25).for_each(|n| drop(Echo::start(&client, thread * 997 + n, n).check()))
            });
        }
    });
    assert_eq!(rig.server.stats().unwrap().calls, 200);
}

#[test]
fn a_task_makes_calls_on_the_clients_thread() {
    let rig = Rig::new();
    let client = rig.client();
    let own = client.clone();
    let task = async move {
        let mut pending = Vec::new();
        // More than the client's queues hold, so the task has to wait for its own thread.
        for _ in 0..600 {
            pending.push(own.submit_async(own.request(PROGRAM, 1, NULL)).await?);
        }
        for mut call in pending {
            call.wait_async().await?;
        }
        Ok(thread::current().id())
    };
    let ran_on = client.spawn(task).unwrap().wait();
    assert_ne!(ran_on.unwrap(), thread::current().id());
    assert_eq!(client.stats().unwrap().calls, 600);
}

#[test]
fn replies_come_in_any_order_and_from_any_thread() {
    let rig = Rig::new();
    let client = rig.client();
    ping(&client);
    let pending = [0, 1, 2].map(|number| {
        let mut request = client.request(PROGRAM, 1, HOLD);
        request.args().u32(number);
        submit(&client, request)
    });
    for call in [(); 3].map(|()| rig.next_held()).into_iter().rev() {
        let mut results = call.results();
        results.u32(call.args().u32().unwrap() + 10);
        call.reply(results).unwrap();
    }
    assert_eq!(pending.map(|call| wait(call).unwrap().results().u32().unwrap()), [10, 11, 12]);
}

#[test]
fn the_service_learns_who_calls() {
    let rig = Rig::new();
    let who = |auth| {
        let client = rig.client_with(ClientConfig::new().auth(auth));
        let response = client.call(client.request(PROGRAM, 1, WHO)).unwrap();
        String::from_utf8(response.results().opaque(900).unwrap().to_vec()).unwrap()
    };
    assert_eq!(who(Auth::None), "None");
    let given = Credentials::new("é".repeat(200), 1, 2, 0..40);
    let sent = Credentials::new("é".repeat(127), 1, 2, 0..16);
    assert_eq!(who(Auth::Sys(given)), format!("{sent:?}"));
}

#[test]
fn a_refusal_fails_its_call_alone() {
    let rig = Rig::new();
    let client = rig.client();
    let error = |program, procedure| {
        let mut request = client.request(program, 1, procedure);
        request.expect_bulk(9000);
        client.call(request).unwrap_err().to_string()
    };
    assert_eq!(error(5, NULL), "the server does not offer the program");
    assert_eq!(error(PROGRAM, 99), "the server does not have the procedure");
    assert_eq!(error(PROGRAM, ECHO), "the server cannot decode the arguments");
    let dropped = submit(&client, client.request(PROGRAM, 1, HOLD));
    drop(rig.next_held());
    assert!(wait(dropped).unwrap_err().to_string().contains("SYSTEM_ERR"));
    assert_eq!(client.stats().unwrap().reconnects, 0);
}

#[test]
fn what_is_too_large_names_both_sizes() {
    let rig = Rig::with(ServerConfig::new().max_message(100_000), 256 << 20);
    let client = rig.client();
    let call = |len, expected| {
        let mut request = client.request(PROGRAM, 1, HOLD);
        request.expect(expected).args().fixed(&vec![0; len]);
        request
    };
    let error = client.call(call(2 << 20, 0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(
        [2_097_192, DEFAULT_MAX_MESSAGE]
            .iter()
            .all(|size| error.to_string().contains(&size.to_string())),
        "{error}"
    );
    assert!(client.call(call(0, 2 << 20)).unwrap_err().to_string().contains("expected reply"));
    assert_eq!(rig.server.stats().unwrap().calls, 0, "neither was sent");

    let error = client.call(call(100_000, 0)).unwrap_err().to_string();
    assert!(error.contains("ERR_CHUNK"), "{error}");

    let pending = submit(&client, call(0, 9000));
    let held = rig.next_held();
    let mut results = held.results();
    results.fixed(&[0; 10_000]);
    let error = held.reply(results).unwrap_err().to_string();
    assert!(error.contains("10024 bytes") && error.contains("holds 9040"), "{error}");
    let error = wait(pending).unwrap_err();
    assert!(error.to_string().contains("ERR_CHUNK"), "{error}");
    assert!(error.help().unwrap().contains("`expect` or `expect_bulk`"), "{error:#}");
    ping(&client);
    assert_eq!(
        (client.stats().unwrap().reconnects, rig.server.stats().unwrap().rdma_errors),
        (0, 2)
    );
}

#[test]
fn bad_settings_are_refused() {
    let device = device(1 << 24).0;
    let address = any_port();
    for config in [
        ClientConfig::new().inline_size(1500),
        ClientConfig::new().depth(0),
        ClientConfig::new().max_message(1),
    ] {
        let error = pinwise_rpc::Client::connect(&device, address, config).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }
}
