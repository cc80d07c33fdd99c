//! A healthy client beside others that are idle, stopped or greedy. Nothing here is timed.

use std::time::Duration;

use pinwise::Access;
use pinwise_rpc::{Client, Encode, ServerConfig};

use crate::{harness::*, raw::*};

const BUDGET: usize = 16 << 20;
const LARGE: usize = 1 << 20;

/// Uses all of a client's credits, again and again, until it has the most that the server grants.
fn earn_all_credits(rig: &Rig, client: &Client) {
    ping(client);
    until("64 credits", || {
        let credits = client.stats().unwrap().credits;
        let hold = |_| submit(client, client.request(PROGRAM, 1, HOLD));
        // The calls are answered as they come if the server has meanwhile lowered its grant.
        let pending = Vec::from_iter((0..credits).map(hold));
        let mut left = pending.len();
        while left > 0 {
            let mut held = vec![rig.next_held()];
            while held.len() < left
                && let Ok(call) = rig.held.recv_timeout(Duration::from_millis(50))
            {
                held.push(call);
            }
            left -= held.len();
            for call in held {
                answer(call);
            }
        }
        for call in pending {
            wait(call).unwrap();
        }
        client.stats().unwrap().credits == 64
    });
}

#[test]
fn idle_clients_leave_a_newcomer_all_of_its_credits() {
    let rig = Rig::with(ServerConfig::new(), BUDGET);
    // The server has 1024 receives, so the later ones need those of the earlier.
    let idle = [(); 24].map(|()| {
        let client = rig.client();
        earn_all_credits(&rig, &client);
        client
    });
    assert!(rig.server.stats().unwrap().receives <= 1024);

    // Their credits still stand, even if they all wake at once.
    let calls =
        idle.iter().flat_map(|it| (0..64).map(|_| submit(it, it.request(PROGRAM, 1, NULL))));
    for call in Vec::from_iter(calls) {
        assert!(!wait(call).unwrap().was_resent());
    }
    assert_eq!(rig.server.stats().unwrap().broken, 0);
}

/// A card serves a stopped program's chunks, so this shows something only on `soft`.
#[test]
fn stopped_clients_lose_their_places_all_at_once() {
    const STOPPED: u64 = 40;
    let rig = Rig::with(ServerConfig::new().stall_timeout(Duration::from_secs(40)), BUDGET);
    let good = rig.client();
    let mut stopped = Vec::from_iter((0..STOPPED).map(|_| {
        let mut raw = Raw::connect(rig.server.local_addr(), &PLAIN);
        let loan = raw.lend(&vec![0; LARGE], Access::READ);
        (raw, loan)
    }));
    for (raw, loan) in &mut stopped {
        let lists = [&[1, 1, 1, 0, 1, 40][..], &segment(loan.remote()), &[0, 0, 0]];
        raw.send(bytes(&lists.concat()).raw(&rpc_call(1, NULL)));
        raw.worker.flush();
    }
    until("their calls", || rig.server.stats().unwrap().calls == STOPPED);

    // Only the few that hold memory have to go. The rest are passed over, however long they have waited.
    for _ in 0..5 {
        assert!(!Echo::start(&good, LARGE, 0).check().was_resent());
    }
    let broken = rig.server.stats().unwrap().broken;
    assert!((1..STOPPED / 2).contains(&broken), "{broken} were closed");
}

#[test]
fn greedy_clients_leave_room_for_a_modest_one() {
    let rig = Rig::with(ServerConfig::new(), 4 * BUDGET);
    let greedy = [(); 4].map(|()| rig.client());
    for client in &greedy {
        earn_all_credits(&rig, client);
    }
    // Together they ask for twice the budget, and the service keeps every call that it gets.
    let ask = |client: &Client| {
        let mut request = client.request(PROGRAM, 1, HOLD);
        request.expect_bulk(LARGE);
        submit(client, request)
    };
    let pending = Vec::from_iter((0..32).flat_map(|_| &greedy).map(ask));
    let mut held = Vec::from_iter((0..16).map(|_| rig.next_held()));

    let modest = rig.client();
    ping(&modest);
    assert!(!Echo::start(&modest, LARGE, 0).check().was_resent());
    held.extend(rig.held.try_iter());
    assert!(held.len() * LARGE <= 4 * BUDGET / 3, "{} calls have started", held.len());

    // They were only made to wait.
    let left = pending.len() - held.len();
    for call in held.into_iter().chain((0..left).map(|_| rig.next_held())) {
        answer(call);
    }
    for call in pending {
        assert!(!wait(call).unwrap().was_resent());
    }
}
