//! What calls keep on the heap is charged, by the allocator's own count.

use std::sync::mpsc;

use pinwise::{Budget, ErrorKind};
use pinwise_rpc::{Call, Client, ClientConfig, Context, Encode, Server, ServerConfig, Service};
use pinwise_testing::heap::{Counting, thread_bytes};

use crate::{harness::*, raw::*};

#[global_allocator]
static COUNTING: Counting = Counting;

/// What the budget is charged for memory that the library did not map.
fn charged_heap(budget: &Budget) -> isize {
    budget.ledger().total.other.cast_signed()
}

/// Hands over the calls to hold, and answers others with the heap of the server's thread.
struct Gauge(mpsc::SyncSender<Call>);

impl Service for Gauge {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        if call.header().procedure == HOLD {
            return self.0.send(call).unwrap();
        }
        let mut results = call.results();
        results.u64(thread_bytes() as u64);
        call.reply(results).unwrap();
    }
}

/// A call to hold, with a Reply chunk of one-byte segments.
fn call_with_segments(xid: u32, segments: u32) -> Vec<u8> {
    let mut message = bytes(&[xid, 1, 128, 0, 0, 0, 1, segments]);
    for _ in 0..segments {
        message.u32(7).u32(1).u64(0);
    }
    message.raw(&rpc_call(xid, HOLD));
    message
}

#[test]
fn chunk_lists_are_charged_for_as_long_as_the_service_has_their_calls() {
    const CLIENTS: usize = 16;
    let (device, budget) = device(256 << 20);
    let (sender, held) = mpsc::sync_channel(CLIENTS);
    let server = Server::start(&device, any_port(), ServerConfig::new(), Gauge(sender)).unwrap();
    let mut gauge = Raw::connect(server.local_addr(), &PLAIN);
    let mut heap = || {
        let reply = gauge.exchange(&inline_call(1, NULL));
        (u64::from(reply[13]) << 32 | u64::from(reply[14])) as isize
    };
    let mut clients = [(); CLIENTS].map(|()| Raw::connect(server.local_addr(), &PLAIN));
    for client in &mut clients {
        client.exchange(&inline_call(1, NULL));
    }
    let heap_before = heap();
    let charged_before = charged_heap(&budget);

    let mut calls = Vec::new();
    for client in &mut clients {
        for xid in 2..5 {
            client.send(&call_with_segments(xid, 240));
            client.worker.flush();
            calls.push(held.recv_timeout(PATIENCE).unwrap());
        }
    }
    let grown = heap() - heap_before;
    assert!(grown > 150_000, "the lists took only {grown} bytes");
    assert!(grown <= charged_heap(&budget) - charged_before);

    drop(clients);
    until("the clients to go", || server.stats().unwrap().connections == 1);
    assert!(grown <= charged_heap(&budget) - charged_before);
    drop(calls);
    until("the refund", || charged_heap(&budget) <= charged_before);
}

#[test]
fn long_chunk_lists_that_the_budget_refuses_wait_and_take_nothing() {
    let rig = Rig::with(ServerConfig::new(), 16 << 20);
    let healthy = rig.client();
    let mut greedy = Raw::connect(rig.server.local_addr(), &PLAIN);
    greedy.exchange(&inline_call(1, NULL));
    let others = rig.budget.owner("others");
    rig.budget.release_idle();
    let all = others.charge(others.available()).unwrap();

    // More than the server has paid ahead, and than the pool can have idle.
    for xid in 2..6 {
        greedy.send(&call_with_segments(xid, 240));
    }
    greedy.worker.flush();
    until("the calls to arrive", || rig.server.stats().unwrap().calls == 5);
    ping(&healthy);

    drop(all);
    for _ in 2..6 {
        answer(rig.next_held());
    }
    let mut answered = [(); 4].map(|()| greedy.receive()[0]);
    answered.sort_unstable();
    assert_eq!(answered, [2, 3, 4, 5]);
    assert_eq!(rig.server.stats().unwrap().broken, 0);
}

/// Has the client's window grow to 24, and leaves 21 calls with the service.
fn hold_many(rig: &Rig, client: &mut Raw) -> Vec<Call> {
    let hold = |client: &mut Raw, count| {
        for xid in 0..count {
            client.send(&inline_call(100 + xid, HOLD));
        }
        client.worker.flush();
        Vec::from_iter((0..count).map(|_| rig.next_held()))
    };
    let mut credits = 1;
    while credits < 24 {
        for call in hold(client, credits) {
            answer(call);
            credits = client.receive()[2];
        }
    }
    hold(client, 21)
}

#[test]
fn a_long_chunk_list_is_charged_for_its_own_call_and_only_until_the_reply() {
    let rig = Rig::with(ServerConfig::new(), 16 << 20);
    let mut client = Raw::connect(rig.server.local_addr(), &PLAIN);
    let _short_calls = hold_many(&rig, &mut client);
    let before = charged_heap(&rig.budget);

    for xid in 0..3 {
        client.send(&call_with_segments(xid, 240));
    }
    client.worker.flush();
    let long_calls = [(); 3].map(|()| rig.next_held());
    let grown = charged_heap(&rig.budget) - before;
    assert!(grown <= 150_000, "three lists are charged {grown} bytes");
    for call in long_calls {
        answer(call);
    }
    until("the refund", || charged_heap(&rig.budget) - before < grown / 2);
}

#[test]
fn one_client_gets_only_a_share_of_the_budget_for_its_chunk_lists() {
    let rig = Rig::with(ServerConfig::new().max_message(64 << 10), 4 << 20);
    let mut client = Raw::connect(rig.server.local_addr(), &PLAIN);
    for call in hold_many(&rig, &mut client) {
        answer(call);
        client.receive();
    }
    let before = charged_heap(&rig.budget);
    let arrived = rig.server.stats().unwrap().calls;

    for xid in 0..20 {
        client.send(&call_with_segments(xid, 240));
    }
    client.worker.flush();
    until("the calls to arrive", || rig.server.stats().unwrap().calls == arrived + 20);
    let grown = charged_heap(&rig.budget) - before;
    assert!(grown <= 450_000, "the lists are charged {grown} bytes");
    for _ in 0..20 {
        answer(rig.next_held());
        client.receive();
    }
}

#[test]
fn credits_are_paid_for_when_they_are_granted() {
    let rig = Rig::with(ServerConfig::new(), 16 << 20);
    let mut clients = [(); 8].map(|()| Raw::connect(rig.server.local_addr(), &PLAIN));
    for client in &mut clients {
        client.exchange(&inline_call(1, NULL));
    }
    let before = charged_heap(&rig.budget);
    for client in &mut clients {
        for call in hold_many(&rig, client) {
            answer(call);
            client.receive();
        }
    }
    // They keep their credits while they are idle, so the next calls need no new charge.
    assert!(charged_heap(&rig.budget) - before >= 8 * 20 * 500);
}

#[test]
fn calls_that_wait_for_credits_are_charged() {
    const BUDGET: usize = 2 << 20;
    let rig = Rig::new();
    let (device, budget) = device(BUDGET);
    let config = ClientConfig::new().inline_size(4096);
    let client = Client::connect(&device, rig.server.local_addr(), config).unwrap();
    // A task runs after the calls that were queued before it.
    let heap = || thread_bytes() + client_bytes(&client);
    ping(&client);
    let mut pending = Vec::with_capacity(1000);
    let heap_before = heap();
    let charged_before = charged_heap(&budget);

    pending.extend((0..1000).map(|_| submit(&client, client.request(PROGRAM, 1, HOLD))));
    let grown = heap() - heap_before;
    assert!(grown > 150_000, "the calls took only {grown} bytes");
    assert!(grown <= charged_heap(&budget) - charged_before);

    // Buffers are at hand for more calls, but not the room for their records.
    let requests: Vec<_> = (0..100).map(|_| client.request(PROGRAM, 1, HOLD)).collect();
    let others = budget.owner("others");
    budget.release_idle();
    let _all = others.charge(others.available()).unwrap();
    let more: Vec<_> = requests.into_iter().map(|request| submit(&client, request)).collect();
    // A refused call frees its buffer, which may make room for a later one. The client has seen them
    // all once it has answered this.
    client.stats().unwrap();
    let mut kinds = more
        .into_iter()
        .map(|call| pinwise_runtime::block_on(std::time::Duration::ZERO, call).unwrap_err().kind());
    assert!(kinds.any(|kind| kind == ErrorKind::OverBudget));
}

/// The heap of the client's thread.
fn client_bytes(client: &Client) -> isize {
    client.spawn(async { Ok(thread_bytes()) }).unwrap().wait().unwrap()
}
