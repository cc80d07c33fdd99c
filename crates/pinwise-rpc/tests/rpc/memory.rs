//! What calls and connections take, by the ledger.

use pinwise::{ErrorKind, Features};
use pinwise_rpc::{Client, ClientConfig, Encode, ServerConfig};

use crate::harness::*;

#[test]
fn a_warm_pair_maps_and_registers_nothing() {
    let rig = Rig::new();
    let (device, budget) = device(256 << 20);
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    let mix = || {
        for (bulk, plain) in [(0, 0), (0, 4100), (4100, 0), (0, 5000), (65_536, 10), (1 << 20, 0)] {
            Echo::start(&client, bulk, plain).check();
            until("the reply's buffers", || rig.server.stats().unwrap().bytes_in_progress == 0);
        }
        [&budget, &rig.budget].map(|budget| {
            let counters = budget.ledger().counters;
            // A device without windows registers each loan, as it must, and iWARP each read's target.
            let others = counters.registrations - counters.registration_loans;
            let registers_reads = device.supports(Features::READS_NEED_REMOTE_WRITE);
            (counters.mappings, (!registers_reads).then_some(others), counters.hard_way_calls)
        })
    };
    let warm = [mix(), mix()][1];
    assert_eq!([mix(), mix(), mix()], [warm; 3]);
    assert_eq!(warm.map(|(_, _, hard_way)| hard_way), [0, 0]);
}

#[test]
fn credits_follow_demand() {
    let rig = Rig::with(ServerConfig::new().credits(32), 256 << 20);
    let busy = rig.client();
    let quiet = rig.client();
    ping(&quiet);
    ping(&busy);
    let mut grants = Vec::new();
    while grants.last() != Some(&32) {
        let credits = busy.stats().unwrap().credits;
        let pending: Vec<_> =
            (0..credits).map(|_| submit(&busy, busy.request(PROGRAM, 1, HOLD))).collect();
        let held: Vec<_> = (0..credits).map(|_| rig.next_held()).collect();
        for call in held {
            answer(call);
        }
        for call in pending {
            wait(call).unwrap();
        }
        grants.push(credits);
        assert!(grants.len() < 20, "{grants:?}");
    }
    assert_eq!((grants[0], quiet.stats().unwrap().credits), (2, 2));
    assert!(rig.server.stats().unwrap().receives <= 33 + 5 + 8);
}

#[test]
fn large_calls_take_turns_in_a_small_budget() {
    let rig = Rig::with(ServerConfig::new(), 12 << 20);
    let clients = [(); 4].map(|()| rig.client());
    let echoes: Vec<_> =
        (0..12).flat_map(|_| &clients).map(|client| Echo::start(client, 500_001, 9)).collect();
    for echo in echoes {
        assert!(!echo.check().was_resent());
    }
    until("the last replies", || rig.server.stats().unwrap().bytes_in_progress == 0);
    assert!(rig.budget.ledger().peak <= 12 << 20);
}

#[test]
fn a_full_server_turns_newcomers_away_and_serves_the_rest() {
    let rig = Rig::with(ServerConfig::new().max_message(64 << 10), 1 << 20);
    let device = device(256 << 20).0;
    let connect = || Client::connect(&device, rig.server.local_addr(), ClientConfig::new());
    let clients: Vec<_> = (0..100).map_while(|_| connect().ok().inspect(ping)).collect();
    assert!((4..100).contains(&clients.len()), "{}", clients.len());
    assert_eq!(rig.server.stats().unwrap().last_rejection.unwrap().kind(), ErrorKind::OverBudget);
    let burst: Vec<_> =
        (0..50).flat_map(|_| &clients).map(|c| submit(c, c.request(PROGRAM, 1, NULL))).collect();
    for call in burst {
        assert!(!wait(call).unwrap().was_resent());
    }
}

#[test]
fn short_calls_go_on_when_others_have_taken_the_whole_budget() {
    let rig = Rig::with(ServerConfig::new(), 16 << 20);
    let clients = [(); 8].map(|()| rig.client());
    let rest = rig.budget.owner("others");
    let _all = rest.charge(rest.available()).unwrap();
    let burst: Vec<_> =
        (0..50).flat_map(|_| &clients).map(|c| submit(c, c.request(PROGRAM, 1, WHO))).collect();
    for call in burst {
        assert!(!wait(call).unwrap().was_resent());
    }
    assert!(rig.budget.ledger().counters.refusals > 0);
}

#[test]
fn a_large_call_outwaits_a_shortage() {
    let rig = Rig::with(ServerConfig::new(), 8 << 20);
    let client = rig.client();
    let rest = rig.budget.owner("others");
    let all = rest.charge(rest.available()).unwrap();
    let echo = Echo::start(&client, 1 << 20, 0);
    until("the shortage", || rig.budget.ledger().counters.refusals > 0);
    drop(all);
    echo.check();
}

#[test]
fn a_client_waits_for_memory_and_then_names_its_budget() {
    let rig = Rig::new();
    let device = device(3 << 20).0;
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    ping(&client);
    let read = || {
        let mut request = client.request(PROGRAM, 1, READ);
        request.expect_bulk(1 << 20).args().u32(1 << 20);
        submit(&client, request)
    };
    for call in [(); 8].map(|()| read()) {
        wait(call).unwrap();
    }
    let mut kept = Vec::new();
    let error =
        (0..3).find_map(|_| wait(read()).map(|response| kept.push(response)).err()).unwrap();
    assert!(
        error.kind() == ErrorKind::OverBudget && error.to_string().contains("3 MiB"),
        "{error}"
    );
    kept.clear();
    wait(read()).unwrap();
}
