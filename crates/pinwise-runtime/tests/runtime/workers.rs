//! One port, served by several workers.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use pinwise::{Budget, Error, ErrorKind, Pool, Result};
use pinwise_runtime::{Context, Endpoint, ReceiveConfig, Runtime, RuntimeConfig, Workers};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{clients::Clients, server::*};

struct Spread {
    runtime: Runtime,
    workers: Workers<Job>,
    budget: Budget,
}

impl Spread {
    /// `tune` is called for each worker's handler.
    fn start(
        config: RuntimeConfig,
        mut tune: impl FnMut(&mut Service, &mut Context) -> Result<()> + Send + 'static,
    ) -> Self {
        let budget = Budget::new(256 << 20);
        let device = device().charged_to(&budget.owner("server"));
        let pool = Pool::new(device.domain()).unwrap();
        let receives = ReceiveConfig::new(device.domain(), &pool, 1024).credits(1);
        let mut runtime = Runtime::new(&device, config);
        let workers = runtime.serve(any_port(), move |cx| {
            let receives = Some(cx.create_receives(&receives)?);
            let mut service = Service { receives, credits: true, ..Service::default() };
            tune(&mut service, cx).map(|()| service)
        });
        Self { runtime, workers: workers.unwrap(), budget }
    }

    fn of(workers: usize) -> Self {
        Self::start(RuntimeConfig::new().workers(workers), |_, _| Ok(()))
    }

    fn address(&self) -> std::net::SocketAddr {
        self.workers.local_addrs()[0]
    }

    fn ask_each<T: Send + 'static>(&self, job: fn(&mut Service, &mut Context) -> T) -> Vec<T> {
        self.workers.handles().iter().map(|handle| try_ask(handle, job).unwrap()).collect()
    }

    fn connections(&self) -> Vec<usize> {
        self.ask_each(|service, _| service.received.len())
    }
}

#[test]
fn connections_that_come_idle_are_spread_over_threads_that_start_for_them() {
    let server = Spread::of(3);
    let mut clients = Clients::new();
    let first = clients.connect(server.address());
    clients.check(first, 1);
    assert_eq!(server.connections(), [1]);

    let burst: Vec<_> = (0..8).map(|_| clients.dial(server.address(), &[])).collect();
    clients.finish(&burst);
    for &id in &burst {
        clients.check(id, 20);
    }
    // A worker that was measured as busy may have been spared a few.
    let connections = server.connections();
    assert!(connections.len() == 3 && !connections.contains(&0), "{connections:?}");
    let threads = server.ask_each(|_, _| thread::current().id());
    assert_eq!(threads.iter().collect::<HashSet<_>>().len(), 3);

    let Spread { runtime, workers, budget } = server;
    runtime.shutdown(PATIENCE).unwrap();
    assert_eq!(workers.handles().len(), 1);
    assert_eq!(budget.ledger().total, Default::default());
}

#[test]
fn every_core_that_is_named_gets_a_worker() {
    fn cores() -> Vec<usize> {
        let set = sched_getaffinity(None).unwrap();
        (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
    }
    let ours: Vec<_> = cores().into_iter().rev().cycle().take(3).collect();
    let server = Spread::start(RuntimeConfig::new().cores(ours.clone()), |_, _| Ok(()));
    let mut clients = Clients::new();
    for _ in 0..4 {
        clients.connect(server.address());
    }
    assert_eq!(server.ask_each(|_, _| cores()).concat(), ours);
}

#[test]
fn the_default_number_of_workers_fits_the_cores_and_the_budget() {
    let on = |bytes| Endpoint::from(device().charged_to(&Budget::new(bytes).owner("server")));
    let cores = thread::available_parallelism().unwrap().get();
    assert_eq!(RuntimeConfig::new().worker_limit(&on(1 << 40)), cores);
    assert_eq!(RuntimeConfig::new().worker_limit(&on(8 << 20)), 1);
    assert_eq!(RuntimeConfig::new().default_workers(1).worker_limit(&on(1 << 40)), 1);
    assert_eq!(RuntimeConfig::new().workers(5).default_workers(1).worker_limit(&on(8 << 20)), 5);

    let mut runtime = Runtime::new(on(8 << 20), RuntimeConfig::new().workers(0));
    let refusal = runtime.serve(any_port(), |_| Ok(Service::default())).unwrap_err();
    assert_eq!(refusal.to_string(), "there must be at least 1 worker");
}

#[test]
fn requests_with_one_key_reach_one_worker() {
    let server = Spread::of(4);
    let mut clients = Clients::new();
    for key in [b"key1", b"key2", b"key1", b"key1", b"key2"] {
        let id = clients.try_connect(server.address(), key).unwrap();
        clients.check(id, 1);
    }
    assert_eq!(server.connections(), [3, 2]);

    // The second key's worker keeps it beyond its connections, although the first is now as idle.
    let second = &server.workers.handles()[1];
    let kept = try_ask(second, |service, cx| cx.affinity(*service.received.keys().next()?));
    drop(clients);
    until("all have gone", || server.connections() == [0, 0]);
    let mut clients = Clients::new();
    let id = clients.try_connect(server.address(), b"key2").unwrap();
    clients.check(id, 1);
    assert_eq!(server.connections(), [0, 1]);
    assert!(kept.unwrap().is_some());
}

#[test]
fn a_worker_that_cannot_start_leaves_its_clients_to_the_others() {
    let attempts = Arc::new(AtomicUsize::new(0));
    let counted = attempts.clone();
    let server = Spread::start(RuntimeConfig::new().workers(4), move |_, _| {
        match counted.fetch_add(1, Relaxed) {
            0 => Ok(()),
            _ => Err(Error::new(ErrorKind::OverBudget, "no room for another")),
        }
    });
    let mut clients = Clients::new();
    for _ in 0..3 {
        let id = clients.connect(server.address());
        clients.check(id, 1);
    }
    assert_eq!(server.connections(), [3]);
    assert!(attempts.load(Relaxed) > 1);
}

#[test]
fn extra_workers_retire_and_come_again() {
    let server = Spread::start(RuntimeConfig::new().workers(2), |service, _| {
        service.may_retire = true;
        Ok(())
    });
    for _ in 0..2 {
        let mut clients = Clients::new();
        for _ in 0..2 {
            let id = clients.connect(server.address());
            clients.check(id, 1);
        }
        assert_eq!(server.connections(), [1, 1]);
        drop(clients);
        until("one worker is left", || server.workers.handles().len() == 1);
    }
    server.runtime.shutdown(PATIENCE).unwrap();
}

#[test]
fn a_panic_in_an_extra_worker_ends_the_server() {
    let server = Spread::of(2);
    let mut clients = Clients::new();
    let first = clients.connect(server.address());
    clients.connect(server.address());
    try_ask::<()>(&server.workers.handles()[1], |_, _| panic!("on purpose")).unwrap_err();
    let cause = server.runtime.join().unwrap_err();
    assert_eq!(cause.to_string(), "a worker's handler panicked: on purpose");
    clients.await_close(first);
}

fn with_long_handshakes(config: RuntimeConfig) -> Spread {
    Spread::start(config.workers(2), |service, _| {
        service.long_handshakes = true;
        Ok(())
    })
}

#[test]
fn the_limit_on_handshakes_is_for_all_workers_together() {
    let config = RuntimeConfig::new().max_handshakes(2).handshake_timeout(Duration::MAX);
    let server = with_long_handshakes(config);
    let mut clients = Clients::new();
    let stalled = [(); 2].map(|()| clients.connect(server.address()));
    assert_eq!(server.workers.handles().len(), 2);
    clients.try_connect(server.address(), &[]).unwrap_err();
    let refused = server.ask_each(|_, cx| cx.rejections().too_many_handshakes);
    assert_eq!(refused.iter().sum::<u64>(), 1);

    clients.check(stalled[1], 1);
    clients.connect(server.address());
}

#[test]
fn a_mute_peer_on_another_worker_makes_way() {
    for data in [&b"key1"[..], b"key1 needs room"] {
        let handshakes = if data.len() == 4 { 1 } else { 100 };
        let config = RuntimeConfig::new().handshake_timeout(Duration::from_secs(15));
        let server = with_long_handshakes(config.max_handshakes(handshakes));
        let mut clients = Clients::new();
        let established = clients.try_connect(server.address(), b"key1").unwrap();
        clients.check(established, 1);
        let mute = clients.connect(server.address());
        until("it is on the second worker", || server.connections() == [1, 1]);

        // The room that the newcomer lacks comes free with the mute peer.
        let room = Arc::new(());
        let held = room.clone();
        let handles = server.workers.handles();
        try_ask(&handles[1], |service, _| service.held_until_closed = Some(held)).unwrap();
        try_ask(&handles[0], |service, _| service.room = Some(room)).unwrap();

        until("the newcomer is let in", || clients.try_connect(server.address(), data).is_ok());
        clients.await_close(mute);
        until("it is on its own worker", || server.connections() == [2, 0]);
        let causes = server.ask_each(|service, _| service.closed.pop().map(|it| it.to_string()));
        assert!(causes[1].as_ref().unwrap().contains("made way for a newcomer"), "{causes:?}");
    }
}
