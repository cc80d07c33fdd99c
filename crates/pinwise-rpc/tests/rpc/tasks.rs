//! The client from async code: futures, `BufMut` and `Bytes`, and slow calls.

use std::{collections::HashSet, hint::black_box, sync::Arc, thread};

use pinwise::ErrorKind;
use pinwise_rpc::{Client, ClientConfig, Encode, RuntimeConfig, ServerConfig};
use pinwise_testing::pattern;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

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

#[tokio::test]
async fn what_is_pending_is_a_future() {
    let rig = Rig::new();
    let device = device(256 << 20).0;
    let connecting = Client::connect_async(&device, rig.server.local_addr(), ClientConfig::new());
    let client = connecting.await.unwrap();
    let pending = client.submit_async(client.request(PROGRAM, 1, NULL)).await.unwrap();
    tokio::spawn(pending).await.unwrap().unwrap();
    assert_eq!(client.spawn_async(async { Ok(7) }).await.unwrap().await.unwrap(), 7);
}

#[test]
fn clients_share_threads_and_end_apart() {
    let rig = Rig::new();
    let device = device(256 << 20).0;
    let config = ClientConfig::new().runtime(RuntimeConfig::new().workers(2));
    let connect = |_| Client::connect(&device, rig.server.local_addr(), config.clone()).unwrap();
    let mut clients = Vec::from_iter((0..40).map(connect));
    let thread_of = |client: &Client| {
        client.spawn(async { Ok(thread::current().id()) }).unwrap().wait().unwrap()
    };
    assert!(clients.iter().map(thread_of).collect::<HashSet<_>>().len() <= 2);

    let failing = clients.pop().unwrap();
    let task = failing.spawn::<()>(async { panic!("a task fails") });
    task.unwrap().wait().unwrap_err();
    let echoes = Vec::from_iter(clients.iter().map(|client| Echo::start(client, 20_001, 5)));
    clients.truncate(20);
    for echo in echoes.into_iter().take(20) {
        assert!(!echo.check().was_resent());
    }
}

#[test]
fn a_thousand_clients_take_a_thread_for_each_core_and_leave_nothing() {
    // On `soft` each end of a connection is a socket.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let rig = Rig::new();
    let (device, budget) = device(256 << 20);
    let connect = |_| Client::connect(&device, rig.server.local_addr(), ClientConfig::new());
    let clients = (0..1000).map(connect).collect::<Result<Vec<_>, _>>().unwrap();
    let mut threads = HashSet::new();
    for client in &clients {
        ping(client);
        threads.insert(client.spawn(async { Ok(thread::current().id()) }).unwrap().wait().unwrap());
    }
    assert!(threads.len() <= thread::available_parallelism().unwrap().get(), "{threads:?}");
    drop(clients);
    assert_eq!(budget.ledger().total, Default::default());
}

#[test]
fn a_task_is_charged_while_it_lives() {
    const SIZE: usize = 50 << 10;
    let rig = Rig::new();
    let (device, budget) = device(4 << 20);
    let client = Client::connect(&device, rig.server.local_addr(), ClientConfig::new()).unwrap();
    let gate = Arc::new(tokio::sync::Semaphore::new(0));
    let spawn = || {
        let gate = gate.clone();
        let state = [0_u8; SIZE];
        client.spawn(async move {
            gate.acquire().await.unwrap_err();
            Ok(black_box(&state).len())
        })
    };
    let tasks = Vec::from_iter((0..100).map_while(|_| spawn().ok()));
    assert!((40..(4 << 20) / SIZE).contains(&tasks.len()), "{}", tasks.len());
    assert_eq!(spawn().unwrap_err().kind(), ErrorKind::OverBudget);
    gate.close();
    for task in tasks {
        assert_eq!(task.wait().unwrap(), SIZE);
    }
    until("the refund", || budget.ledger().total.other < 1 << 20);
}
