//! Shutdowns and failures.

use std::{process::Command, thread, time::Duration};

use pinwise::{Access, Device, Error, ErrorKind, Remote, Result};
use pinwise_runtime::{Context, Handler, Reply, Runtime, RuntimeConfig, block_on};
use pinwise_testing::faulty::{Breakdown, Faults};

use crate::{clients::Clients, server::*};

/// Lends a buffer on the server's one connection.
fn lend(server: &Server) -> Remote {
    until("the server is connected", || server.ask(|service, _| service.received.len()) == 1);
    let mut buffer = server.pool.take(100).unwrap();
    buffer.set_len(100).unwrap();
    server.ask(|service, cx| {
        let id = *service.received.keys().next().unwrap();
        service.loans.push(cx.worker().lend(id, buffer, Access::READ).unwrap());
        service.loans[0].remote()
    })
}

#[test]
fn a_shutdown_serves_until_the_handler_has_drained() {
    let server = Server::plain(RuntimeConfig::new());
    let mut clients = Clients::new();
    let id = clients.connect(server.address);
    let drained = server.ask(|service, cx| {
        service.busy = true;
        cx.waker(0)
    });
    server.runtime.stopper().stop(PATIENCE);
    until("commands are refused", || try_ask(&server.handle, |_, _| ()).is_err());
    clients.check(id, 20);
    assert!(clients.try_connect(server.address, &[]).is_err());
    drained.wake();
    assert!(server.runtime.join().unwrap().is_empty());
    clients.await_close(id);
    let end = block_on(PATIENCE, async { Ok(server.handle.stopped_async().await) }).unwrap();
    assert_eq!(end.kind(), ErrorKind::Disconnected);
}

#[test]
fn a_handler_that_never_drains_is_cut_off() {
    let server = Server::plain(RuntimeConfig::new());
    server.ask(|service, _| {
        service.busy = true;
        service.paused = true;
    });
    let mut waiting = block_on(
        PATIENCE,
        server.handle.submit_async(|reply: Reply<()>| Box::new(|_, _| drop(reply))),
    );
    server.runtime.shutdown(Duration::from_millis(50)).unwrap();
    let error = block_on(PATIENCE, waiting.as_mut().unwrap().wait_async()).unwrap_err();
    assert_eq!(error.to_string(), "the worker has shut down");
}

#[test]
fn a_shutdown_waits_for_a_loan() {
    let server = Server::plain(RuntimeConfig::new());
    let mut clients = Clients::new();
    let id = clients.connect(server.address);
    lend(&server);
    let shutdown = thread::spawn(|| server.runtime.shutdown(PATIENCE));
    thread::sleep(Duration::from_millis(100));
    clients.check(id, 20);
    assert!(!shutdown.is_finished());
    clients.post(id, REVOKE, 5);
    clients.await_close(id);
    assert!(shutdown.join().unwrap().unwrap().is_empty());
}

#[test]
fn a_shutdown_reports_what_never_came_back() {
    let server = Server::plain(RuntimeConfig::new());
    let mut clients = Clients::new();
    clients.connect(server.address);
    let remote = lend(&server);
    let unreturned = server.runtime.shutdown(Duration::from_millis(50)).unwrap();
    assert_eq!(unreturned.iter().map(|loan| loan.remote).collect::<Vec<_>>(), [remote]);
}

#[test]
fn a_loan_comes_back_after_its_connection_has_closed() {
    let server = Server::plain(RuntimeConfig::new());
    let mut clients = Clients::new();
    clients.connect(server.address);
    lend(&server);
    drop(clients);
    until("it is back", || server.ask(|service, _| service.seen == [Seen::Revoked]));
}

#[test]
fn a_panic_ends_every_wait_and_every_worker() {
    let mut server = Server::plain(RuntimeConfig::new());
    let other = server.runtime.spawn(|_| Ok(Service::default())).unwrap();
    // A reply that outlives the worker, as one in a disk thread's hands does.
    let (sender, escaped) = std::sync::mpsc::channel();
    let submit = server
        .handle
        .submit_async(|reply: Reply<()>| Box::new(move |_, _| sender.send(reply).unwrap()));
    let mut waiting = block_on(PATIENCE, submit).unwrap();
    let _reply = escaped.recv().unwrap();

    let error = try_ask::<()>(&server.handle, |_, _| panic!("on purpose")).unwrap_err();
    assert!(error.to_string().contains("panicked"), "{error}");
    let cause = "a worker's handler panicked: on purpose";
    assert_eq!(block_on(PATIENCE, waiting.wait_async()).unwrap_err().to_string(), cause);
    assert_eq!(server.runtime.join().unwrap_err().to_string(), cause);
    assert_eq!(try_ask(&other, |_, _| ()).unwrap_err().to_string(), cause);
}

#[test]
fn an_error_ends_the_runtime_with_its_cause() {
    struct Failing;
    impl Handler for Failing {
        type Command = Reply<()>;

        fn wants_commands(&self) -> bool {
            false
        }

        fn handle_wake(&mut self, _: &mut Context, _: u64) -> Result<()> {
            Err(Error::new(ErrorKind::System, "the disk is gone"))
        }
    }
    let mut runtime = Runtime::new(device(), RuntimeConfig::new().max_commands(1));
    let mut waker = None;
    let handle = runtime.spawn(|cx| {
        waker = Some(cx.waker(0));
        Ok(Failing)
    });
    let handle = handle.unwrap();
    thread::scope(|scope| {
        // One waits for its answer and the other for room.
        let callers = [(); 2].map(|()| scope.spawn(|| handle.call(PATIENCE, |reply| reply)));
        thread::sleep(Duration::from_millis(20));
        waker.unwrap().wake();
        for caller in callers {
            assert_eq!(caller.join().unwrap().unwrap_err().to_string(), "the disk is gone");
        }
    });
    assert_eq!(runtime.join().unwrap_err().to_string(), "the disk is gone");
}

/// Has the device fail under two workers, one with a connection, a loan and a caller who waits.
/// Returns the cause, which all must hear alike.
fn fail_under_load(device: &Device, fail: impl FnOnce()) -> Error {
    let mut server = Server::on(device, RuntimeConfig::new());
    let mut clients = Clients::new();
    let other = server.runtime.spawn(|_| Ok(Service::default())).unwrap();
    let id = clients.connect(server.address);
    clients.check(id, 20);
    lend(&server);
    server.ask(|service, _| {
        service.busy = true;
        service.paused = true;
    });
    let submit = server.handle.submit_async(|reply: Reply<()>| Box::new(|_, _| drop(reply)));
    let mut waiting = block_on(PATIENCE, submit).unwrap();

    fail();
    let heard = block_on(PATIENCE, waiting.wait_async()).unwrap_err();
    let Server { runtime, handle, budget, pool, .. } = server;
    let cause = runtime.join().unwrap_err();
    assert_eq!(heard.to_string(), cause.to_string());
    assert_eq!(try_ask(&other, |_, _| ()).unwrap_err().to_string(), cause.to_string());
    // A client on the same device fails with it.
    until("the client has heard", || {
        let event = clients.worker.wait(Duration::from_millis(5));
        matches!(event, Ok(Some(pinwise::Event::Closed(..))))
    });
    pool.check_returned().unwrap();
    drop((pool, handle, other, waiting));
    assert_eq!(budget.ledger().total, Default::default());
    cause
}

#[test]
fn a_failed_device_ends_every_wait_and_all_memory_comes_back() {
    for (breakdown, words) in
        [(Breakdown::Announced, "has failed or was removed"), (Breakdown::Silent, "cannot poll")]
    {
        let faults = Faults::default();
        let device = Device::from_provider(faults.device(4096)).unwrap();
        let cause = fail_under_load(&device, || faults.state().breakdown = Some(breakdown));
        assert!(cause.to_string().contains(words), "{cause}");
        let state = faults.state();
        assert_eq!((state.queues, state.windows, state.regions.len()), (0, 0, 0));
    }
}

#[test]
#[ignore = "it deletes the device, which the lab does in a guest"]
fn a_removed_device_ends_the_runtime() {
    assert!(std::env::var_os("LAB_HOST").is_some(), "this is for the lab's guests");
    let device = device();
    let cause = fail_under_load(&device, || {
        // In the background: the kernel waits until the device is closed.
        let remove = ["-c", r#"rdma link delete "$0" &"#, device.name()];
        assert!(Command::new("sh").args(remove).status().unwrap().success());
    });
    assert_eq!(cause.to_string(), format!("{} has failed or was removed", device.name()));
}
