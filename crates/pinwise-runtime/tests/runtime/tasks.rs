//! Futures on a handler's loop.

use std::{future::pending, sync::Arc};

use pinwise::ErrorKind;
use pinwise_runtime::RuntimeConfig;
use tokio::sync::oneshot;

use crate::server::*;

#[test]
fn a_task_runs_on_the_loop_and_is_woken_from_elsewhere() {
    let server = Server::plain(RuntimeConfig::new());
    let (give, given) = oneshot::channel();
    let (report, reported) = std::sync::mpsc::channel();
    let (task, thread) = server.ask(|_, cx| {
        let task = cx.spawn(async move {
            let value: u32 = given.await.unwrap();
            report.send((value, std::thread::current().id())).unwrap();
        });
        (task, std::thread::current().id())
    });
    give.send(7).unwrap();
    assert_eq!(reported.recv_timeout(PATIENCE).unwrap(), (7, thread));

    // Its place has gone to another by now, which a late cancellation must spare.
    let next = server.ask(|_, cx| cx.spawn(pending()));
    assert_eq!(server.ask(move |_, cx| [task, next].map(|it| cx.cancel_task(it))), [false, true]);
}

#[test]
fn a_peers_tasks_are_charged_and_end_with_the_handler() {
    let server = Server::plain(RuntimeConfig::new());
    let alive = Arc::new(());
    let spawn = || {
        let alive = alive.clone();
        server.ask(|_, cx| {
            let state = [1_u8; 20_000];
            cx.spawn_charged(async move {
                pending::<()>().await;
                std::hint::black_box((state, alive));
            })
        })
    };
    let hog = server.exhaust(1024);
    assert_eq!(spawn().unwrap_err().kind(), ErrorKind::OverBudget);
    assert_eq!(Arc::strong_count(&alive), 1);
    drop(hog);

    spawn().unwrap();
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
