//! Services that are `async`, or that panic.

use std::{sync::Arc, time::Duration};

use bytes::{BufMut, Bytes};
use pinwise::{Error, ErrorKind, Result};
use pinwise_rpc::{
    Call, Client, ClientConfig, Context, Encode, IntoServices, Server, ServerConfig, Service,
};
use pinwise_testing::pattern;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Barrier, Semaphore, mpsc},
    time::{sleep, timeout},
};

use crate::harness::*;

fn start<Kind>(config: ServerConfig, service: impl IntoServices<Kind>) -> Server {
    Server::start(&device(256 << 20).0, any_port(), config, service).unwrap()
}

async fn connect(server: &Server) -> Client {
    let device = device(256 << 20).0;
    Client::connect_async(&device, server.local_addr(), ClientConfig::new()).await.unwrap()
}

fn reply_empty(call: Call) -> Result<()> {
    let results = call.results();
    call.reply(results)
}

/// Returns the byte that the TCP port in its arguments sends.
async fn fetch(call: Call) -> Result<()> {
    sleep(Duration::from_millis(1)).await;
    let port = call.args().u32()? as u16;
    let mut socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let mut results = call.results();
    results.u32(socket.read_u8().await.unwrap().into());
    call.reply(results)
}

#[tokio::test]
async fn an_async_fn_uses_tokios_timers_and_sockets() {
    let listener = TcpListener::bind(any_port()).await.unwrap();
    let server = start(ServerConfig::new(), fetch);
    let client = connect(&server).await;
    let mut request = client.request(PROGRAM, 1, 1);
    request.args().u32(listener.local_addr().unwrap().port().into());
    let mut pending = client.submit_async(request).await.unwrap();
    listener.accept().await.unwrap().0.write_u8(42).await.unwrap();
    assert_eq!(pending.wait_async().await.unwrap().results().u32().unwrap(), 42);
}

#[test]
fn an_async_fn_needs_a_runtime() {
    let started = Server::start(&device(256 << 20).0, any_port(), ServerConfig::new(), fetch);
    assert!(started.unwrap_err().to_string().contains("outside a tokio runtime"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_clients_calls_all_run_before_any_is_answered() {
    const CALLS: usize = 32;
    let together = Arc::new(Barrier::new(CALLS));
    let server = start(ServerConfig::new(), async move |call: Call| {
        together.wait().await;
        reply_empty(call)
    });
    let client = connect(&server).await;
    let mut calls = Vec::new();
    for _ in 0..CALLS {
        calls.push(client.submit_async(client.request(PROGRAM, 1, 1)).await.unwrap());
    }
    for mut call in calls {
        call.wait_async().await.unwrap();
    }
    assert_eq!(server.stats().unwrap().calls, CALLS as u64);
}

#[tokio::test]
async fn credits_bound_the_tasks() {
    const CREDITS: usize = 8;
    let places = Arc::new(Semaphore::new(CREDITS));
    let server = start(ServerConfig::new().credits(CREDITS as u32), async move |call: Call| {
        let place = places.try_acquire().expect("more tasks run than there are credits");
        sleep(Duration::from_millis(2)).await;
        drop(place);
        reply_empty(call)
    });
    let client = connect(&server).await;
    let mut calls = Vec::new();
    for _ in 0..100 {
        calls.push(client.submit_async(client.request(PROGRAM, 1, 1)).await.unwrap());
    }
    for mut call in calls {
        call.wait_async().await.unwrap();
    }
}

#[tokio::test]
async fn a_handler_learns_that_its_caller_or_its_server_has_gone() {
    let (tell, mut told) = mpsc::unbounded_channel();
    let server = start(ServerConfig::new(), async move |call: Call| {
        tell.send(call.peer().is_gone()).unwrap();
        call.peer().gone().await;
        tell.send(call.peer().is_gone()).unwrap();
        Ok(())
    });
    let mut next = async || timeout(PATIENCE, told.recv()).await.unwrap().unwrap();

    let client = connect(&server).await;
    let call = client.submit_async(client.request(PROGRAM, 1, 1)).await.unwrap();
    assert!(!next().await);
    drop((call, client));
    assert!(next().await);

    let client = connect(&server).await;
    let _call = client.submit_async(client.request(PROGRAM, 1, 1)).await.unwrap();
    assert!(!next().await);
    drop(server);
    assert!(next().await);
}

async fn check_that_only_the_bad_calls_fail(server: Server, bad: &[u32]) {
    let client = connect(&server).await;
    for &procedure in bad {
        let failed = client.call_async(client.request(PROGRAM, 1, procedure)).await;
        assert_eq!(failed.unwrap_err().kind(), ErrorKind::System);
        client.call_async(client.request(PROGRAM, 1, NULL)).await.unwrap();
    }
    let stats = server.stats().unwrap();
    assert_eq!((stats.accepted, stats.calls), (1, 2 * bad.len() as u64));
}

#[tokio::test]
async fn a_task_that_panics_or_fails_fails_only_its_call() {
    let server = start(ServerConfig::new(), async |call: Call| match call.header().procedure {
        NULL => reply_empty(call),
        1 => Err(Error::invalid_input("a test's failure")),
        _ => panic!("a test's panic"),
    });
    check_that_only_the_bad_calls_fail(server, &[1, 2]).await;
}

#[tokio::test]
async fn a_service_that_panics_fails_only_that_call() {
    struct Fragile;

    impl Service for Fragile {
        fn call(&mut self, _: &mut Context<'_>, call: Call) {
            assert_eq!(call.header().procedure, NULL, "a test's panic");
            reply_empty(call).unwrap();
        }
    }
    check_that_only_the_bad_calls_fail(start(ServerConfig::new(), Fragile), &[1]).await;
}

#[tokio::test]
async fn a_task_replies_from_a_vec_from_bytes_and_through_buf_mut() {
    let server = start(ServerConfig::new(), async |call: Call| {
        let data = pattern(3, call.args().u32()? as usize);
        let mut results = call.results();
        match call.header().procedure {
            1 => results.bulk(data.into()),
            2 => results.bulk(Bytes::from(data).into()),
            _ => {
                let mut buffer = call.peer().pool().take(data.len())?;
                buffer.put_slice(&data);
                results.bulk(buffer.freeze())
            }
        };
        call.reply(results)
    });
    let client = connect(&server).await;
    for procedure in 1..=3 {
        for len in [0, 100, 300_001] {
            let mut request = client.request(PROGRAM, 1, procedure);
            request.expect_bulk(len).args().u32(len as u32);
            let response = client.call_async(request).await.unwrap();
            assert!(response.results().bulk(len).unwrap() == pattern(3, len));
        }
    }
}
