//! Futures on a handler's loop.

use std::{future::pending, sync::Arc};

use pinwise_runtime::RuntimeConfig;
use tokio::sync::oneshot;

use crate::server::*;

#[test]
fn a_task_runs_on_the_loop_and_is_woken_from_elsewhere() {
    let server = Server::plain(RuntimeConfig::new());
    let (give, given) = oneshot::channel();
    let (report, reported) = std::sync::mpsc::channel();
    let thread = server.ask(|_, cx| {
        cx.spawn(async move {
            let value: u32 = given.await.unwrap();
            report.send((value, std::thread::current().id())).unwrap();
        });
        std::thread::current().id()
    });
    give.send(7).unwrap();
    assert_eq!(reported.recv_timeout(PATIENCE).unwrap(), (7, thread));
}

#[test]
fn a_task_ends_with_its_handler() {
    let server = Server::plain(RuntimeConfig::new());
    let alive = Arc::new(());
    let held = alive.clone();
    server.ask(|_, cx| {
        cx.spawn(async move {
            pending::<()>().await;
            drop(held);
        });
    });
    assert_eq!(Arc::strong_count(&alive), 2);
    let Server { runtime, budget, pool, .. } = server;
    drop((runtime, pool));
    assert_eq!(Arc::strong_count(&alive), 1);
    assert_eq!(budget.ledger().total, Default::default());
}

#[test]
fn a_tasks_panic_is_its_handlers() {
    let server = Server::plain(RuntimeConfig::new());
    server.ask(|_, cx| cx.spawn(async { panic!("on purpose") }));
    assert!(server.runtime.join().unwrap_err().to_string().ends_with("panicked: on purpose"));
}
