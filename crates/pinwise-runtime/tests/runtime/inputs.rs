//! Timers, descriptors, wakers and commands.

use std::{
    cell::Cell,
    fs,
    io::Write,
    mem,
    os::unix::net::UnixStream,
    pin::pin,
    sync::Arc,
    task::{self, Waker},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_runtime::{
    Answer, Context, Handle, Handler, Ready, Reply, Runtime, RuntimeConfig, block_on,
};
use rustix::thread::{CpuSet, gettid, sched_getaffinity};

use crate::{clients::Clients, server::*};

fn await_seen(server: &Server, expected: &[Seen]) {
    until("the inputs have come", || server.ask(|service, _| service.seen.len()) >= expected.len());
    assert_eq!(server.ask(|service, _| mem::take(&mut service.seen)), expected);
}

#[test]
fn timers_fire_in_order_unless_cancelled() {
    let server = Server::plain(RuntimeConfig::new());
    let start = Instant::now();
    let first = server.ask(move |_, cx| {
        let mut set = |ms, token| cx.set_timer(start + Duration::from_millis(ms), token);
        let timers = [set(60, 4), set(20, 9), set(30, 2), set(30, 3), set(0, 1)];
        assert!(cx.cancel_timer(timers[1]) && !cx.cancel_timer(timers[1]));
        timers[4]
    });
    await_seen(&server, &[1, 2, 3, 4].map(Seen::Timer));
    assert!(start.elapsed() >= Duration::from_millis(60));
    assert!(!server.ask(move |_, cx| cx.cancel_timer(first)));
}

#[test]
fn a_timer_that_is_always_overdue_starves_no_other() {
    struct Restless(Instant);
    impl Handler for Restless {
        type Command = ();

        fn handle_timer(&mut self, cx: &mut Context, token: u64) -> Result<()> {
            if token == 1 {
                return Err(Error::new(ErrorKind::TimedOut, "the later timer fired"));
            }
            cx.set_timer(self.0, 0);
            Ok(())
        }
    }
    let mut runtime = Runtime::new(device(), RuntimeConfig::new());
    let start = Instant::now();
    let handle = runtime.spawn(|cx| {
        cx.set_timer(start, 0);
        cx.set_timer(start + Duration::from_millis(10), 1);
        Ok(Restless(start))
    });
    let end = block_on(PATIENCE, async { Ok(handle?.stopped_async().await) }).unwrap();
    assert_eq!(end.to_string(), "the later timer fired");
}

#[test]
fn descriptors_are_reported_while_they_are_ready() {
    let server = Server::plain(RuntimeConfig::new());
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let ours = Arc::new(ours);
    let watch = |token, wanted| {
        let ours = ours.clone();
        server.ask(move |service, cx| {
            service.seen.clear();
            cx.watch(ours, token, wanted).unwrap();
        });
    };
    watch(1, Ready::BOTH);
    await_seen(&server, &[Seen::Ready(1, Ready::WRITE)]);
    watch(2, Ready::READ);
    theirs.write_all(b"x").unwrap();
    await_seen(&server, &[Seen::Ready(2, Ready::READ)]);
    server.ask(move |service, cx| {
        service.seen.clear();
        cx.unwatch(&ours).unwrap();
        assert_eq!(cx.unwatch(&ours).unwrap_err().kind(), ErrorKind::NotFound);
        cx.set_timer(Instant::now() + Duration::from_millis(10), 3);
    });
    await_seen(&server, &[Seen::Timer(3)]);
}

#[test]
fn wakes_are_merged_and_never_lost() {
    let server = Server::plain(RuntimeConfig::new().spin(Duration::ZERO));
    let waker = server.ask(|_, cx| {
        let waker = cx.waker(7);
        for _ in 0..100 {
            waker.wake_by_ref();
        }
        waker
    });
    await_seen(&server, &[Seen::Wake(7)]);
    // A lost wake-up would leave the worker deaf to commands for good.
    for _ in 0..500 {
        server.ask(|service, _| service.paused = true);
        waker.wake_by_ref();
    }
    await_seen(&server, &[const { Seen::Wake(7) }; 500]);
}

fn answer(value: u32) -> impl FnOnce(Reply<u32>) -> Job {
    move |reply| {
        Box::new(move |service, _| {
            service
                .seen
                .push(Seen::Timer(u64::from(value) + 100 * u64::from(reply.is_cancelled())));
            reply.send(Ok(value));
        })
    }
}

#[test]
fn a_full_queue_holds_callers_back_and_cancelling_is_safe() {
    let server = Server::plain(RuntimeConfig::new().max_commands(2));
    let handle = &server.handle;
    let brief = Duration::from_millis(10);
    let resume = server.ask(|service, cx| {
        service.paused = true;
        cx.waker(0)
    });
    assert_eq!(handle.call(brief, answer(1)).unwrap_err().kind(), ErrorKind::TimedOut);
    let mut second = block_on(PATIENCE, handle.submit_async(answer(2))).unwrap();
    assert_eq!(
        handle.try_send(Box::new(|_, _| {})).unwrap_err().error.kind(),
        ErrorKind::QueueFull
    );
    assert!(
        pin!(handle.call_async(answer(3)))
            .poll(&mut task::Context::from_waker(Waker::noop()))
            .is_pending()
    );
    assert_eq!(block_on(brief, second.wait_async()).unwrap_err().kind(), ErrorKind::TimedOut);

    resume.wake();
    assert_eq!(handle.call(PATIENCE, answer(4)).unwrap(), 4);
    assert_eq!(block_on(PATIENCE, second.wait_async()).unwrap(), 2);
    await_seen(&server, &[Seen::Wake(0), Seen::Timer(101), Seen::Timer(2), Seen::Timer(4)]);

    let dropped = handle.call(PATIENCE, |reply: Reply<()>| Box::new(|_, _| drop(reply)));
    assert!(dropped.unwrap_err().to_string().contains("unanswered"));
}

/// The bounds are the check: this does not compile without them.
const _: () = {
    const fn shared<T: Send + Sync + Unpin>() {}
    shared::<(Handle<Cell<u8>>, Reply<Cell<u8>>, Answer<Cell<u8>>)>();
};

#[tokio::test]
async fn many_tasks_and_threads_share_a_small_queue() {
    let server = Server::plain(RuntimeConfig::new().max_commands(3).spin(Duration::ZERO));
    let calls = |first: u32| {
        let handle = server.handle.clone();
        async move {
            for value in first..first + 50 {
                assert_eq!(handle.call_async(answer(value)).await?, value);
            }
            Ok(())
        }
    };
    let tasks: Vec<_> = (0..16).map(|task| tokio::spawn(calls(task * 50))).collect();
    let threads: Vec<_> = (16..18)
        .map(|n| calls(n * 50))
        .map(|calls| thread::spawn(|| block_on(PATIENCE, calls)))
        .collect();
    for task in tasks {
        task.await.unwrap().unwrap();
    }
    for thread in threads {
        thread.join().unwrap().unwrap();
    }
    assert_eq!(server.ask(|service, _| service.seen.len()), 18 * 50);
}

#[test]
fn an_idle_worker_sleeps() {
    let server = Server::plain(RuntimeConfig::new());
    let mut clients = Clients::new();
    let id = clients.connect(server.address);
    clients.check(id, 10);
    let status = format!("/proc/self/task/{}/status", server.ask(|_, _| gettid()).as_raw_nonzero());
    let field = |name: &str| {
        let text = fs::read_to_string(&status).unwrap();
        text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned()
    };
    let sleeps = || field("voluntary_ctxt_switches:").parse::<u64>().unwrap();
    until("it sleeps", || field("State:").starts_with('S'));
    let nanoseconds = || {
        let text = fs::read_to_string(status.replace("status", "schedstat")).ok()?;
        text.split(' ').next()?.parse::<f64>().ok()
    };
    let before = sleeps();
    let ran = nanoseconds();
    let start = Instant::now();
    thread::sleep(Duration::from_secs(2));
    let woken = sleeps() - before;
    if let Some((ran, then)) = ran.zip(nanoseconds()) {
        println!("idle: {:.4}% of a core", (then - ran) / 1e7 / start.elapsed().as_secs_f64());
    }
    assert!(woken <= 4 + start.elapsed().as_secs(), "it woke {woken} times");
}

#[test]
fn workers_are_pinned_in_turn() {
    let cores =
        |set: CpuSet| (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect::<Vec<_>>();
    let mut ours = cores(sched_getaffinity(None).unwrap());
    ours.truncate(2);
    let mut runtime = Runtime::new(device(), RuntimeConfig::new().cores(ours.clone()));
    for &core in ours.iter().cycle().take(3) {
        let handle = runtime.spawn(|_| Ok(Service::default())).unwrap();
        assert_eq!(
            cores(try_ask(&handle, |_, _| sched_getaffinity(None).unwrap()).unwrap()),
            [core]
        );
    }
    let mut runtime = Runtime::new(device(), RuntimeConfig::new().cores([99_999]));
    let error = runtime.spawn(|_| Ok(Service::default())).unwrap_err();
    assert!(error.to_string().starts_with("cannot pin a worker to processor 99999"), "{error}");
}

#[test]
fn every_core_is_checked_at_the_start() {
    let ours = sched_getaffinity(None).unwrap();
    let good = (0..CpuSet::MAX_CPU).find(|&core| ours.is_set(core)).unwrap();
    for bad in [CpuSet::MAX_CPU - 1, 99_999] {
        let mut runtime = Runtime::new(device(), RuntimeConfig::new().cores([good, bad]));
        let server = runtime.serve(any_port(), |_| Ok(Service::default())).unwrap_err();
        let client = runtime.spawn_shared(&device(), |_| Ok(Service::default())).unwrap_err();
        for error in [server, client] {
            assert!(error.to_string().contains(&format!("processor {bad}:")), "{error}");
        }
    }
}
