//! Pools of receives: oversubscribed and with credits, on a shared queue and without.

use std::{thread, time::Duration};

use pinwise::{Budget, ErrorKind, Features, Pool};
use pinwise_runtime::{JointCap, ReceiveConfig, Runtime, RuntimeConfig};

use crate::{clients::Clients, server::*};

macro_rules! in_every_mode {
    ($($test:ident),*) => {$(
        mod $test {
            use super::*;

            fn run(credits: bool, shared: bool) {
                if credits || !cannot_oversubscribe() {
                    $test(Mode { credits, shared });
                }
            }
            #[test]
            fn oversubscribed_shared() { run(false, true) }
            #[test]
            fn oversubscribed_own() { run(false, false) }
            #[test]
            fn credits_shared() { run(true, true) }
            #[test]
            fn credits_own() { run(true, false) }
        }
    )*};
}

in_every_mode!(
    many_clients_fit_a_small_budget,
    pressure_slows_and_recovers,
    a_hoarder_gets_only_its_share,
    killed_senders_never_dry_it_up
);

fn many_clients_fit_a_small_budget(mode: Mode) {
    const SIZE: usize = 4096;
    const ROUNDS: usize = 12;
    // The kernel's devices run under emulation, where a connection is slow to make.
    let count = if device().supports(Features::HOST_PROGRESS) { 200 } else { 24 };
    // The least that the mode needs, and room for far less than everyone's window.
    let least = count * (usize::from(mode.credits) + usize::from(!mode.shared));
    let server = Server::with(mode, SIZE, |receives| receives.cap(1024).share(WINDOW));
    let mut clients = Clients::new();
    let ids: Vec<_> = (0..count).map(|_| clients.dial(server.address, &[])).collect();
    clients.finish(&ids);
    let idle = server.stats();
    assert_eq!((idle.connections, idle.shared_queues), (count, usize::from(mode.shared)));
    if mode.credits {
        assert!(idle.credits >= count as u32 && idle.posted > idle.credits, "{idle:?}");
    } else {
        assert_eq!(idle.posted as usize, least.max(8));
    }

    let limit = server.budget.ledger().total.charged + (128 << 10);
    server.budget.set_limit(limit).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for &id in &ids {
        clients.queue(id, CHECK, (0..ROUNDS).map(|_| random.usize(5..=SIZE)));
    }
    clients.finish(&ids);
    assert!(clients.all.values().all(|client| client.good == ROUNDS as u32));
    let stats = server.stats();
    let ledger = server.budget.ledger();
    assert!(stats.peak <= 1024 && stats.lost == 0, "{stats:?}");
    assert!(ledger.total.charged <= limit && limit < 16 << 20, "{limit}");

    drop(clients);
    until("the receives are given back", || server.stats().posted <= 8);
    let Server { runtime, budget, pool, handle, .. } = server;
    runtime.shutdown(PATIENCE).unwrap();
    drop((pool, handle));
    assert_eq!(budget.ledger().total.charged, 0);
}

fn pressure_slows_and_recovers(mode: Mode) {
    let server = Server::with(mode, 1024, |receives| receives.reserve(1));
    let mut clients = Clients::new();
    let id = clients.connect(server.address);
    let mut hog = Some(server.exhaust(1024));
    clients.check(id, 100);
    let refused = clients.try_connect(server.address, &[]).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Rejected);
    let failure = server.ask(|_, cx| cx.rejections().last_failure.clone()).unwrap();
    assert_eq!(failure.kind(), ErrorKind::OverBudget);

    // It does not go round in circles while it waits for memory.
    let before = server.stats();
    thread::sleep(Duration::from_millis(100));
    assert!(server.stats().refusals <= before.refusals + 1);
    assert!(mode.credits || before.refusals > 0 && before.peak == 1, "{before:?}");

    hog.take();
    let second = clients.connect(server.address);
    until("the pool has grown", || {
        clients.check(second, 2 * WINDOW);
        server.stats().peak > before.peak + 1
    });
    clients.queue(id, DETACH, [1000; 20]);
    clients.finish(&[id]);
    assert_eq!(clients.all[&id].good, 120);
}

fn a_hoarder_gets_only_its_share(mode: Mode) {
    let server = Server::with(mode, 1024, |receives| receives.cap(64).reserve(2).share(64));
    let mut clients = Clients::new();
    let hoarder = clients.connect(server.address);
    clients.queue(hoarder, KEEP, [1000; 100]);
    // With credits it is made to wait, and without it is refused.
    clients.run(|all| {
        let client = &all[&hoarder];
        client.good + client.bad == client.limit.min(100)
    });
    let stats = server.stats();
    let kept = clients.all[&hoarder].good;
    assert!(stats.kept == kept && (16..=24).contains(&kept), "{stats:?}");
    assert_eq!(clients.all[&hoarder].bad, if mode.credits { 0 } else { 100 - kept });

    for _ in 0..4 {
        let other = clients.connect(server.address);
        clients.check(other, 30);
        clients.queue(other, KEEP, [1000]);
        clients.finish(&[other]);
        assert_eq!(clients.all[&other].good, 31);
    }
    // Dropped here, on another thread, they let the hoarder go on.
    clients.run(|all| {
        assert!(
            server
                .ask(|service, _| std::mem::take(&mut service.kept))
                .iter()
                .all(|kept| is_whole(kept))
        );
        all[&hoarder].good + all[&hoarder].bad == 100
    });
    assert!(server.stats().peak <= 64);
}

fn killed_senders_never_dry_it_up(mode: Mode) {
    const SIZE: usize = 256 << 10;
    let server = Server::with(mode, SIZE, |receives| receives.cap(16).reserve(1).share(2));
    let mut clients = Clients::new();
    let mut resident = clients.connect(server.address);
    let mut lost = 0;
    let mut kills = 0;
    let first = resident;
    let lossy = mode.shared && device().supports(Features::LOSES_SHARED_RECEIVES);
    // More than the cap, and several times that where only some take a receive with them. The
    // resident keeps a queue from being replaced for want of users.
    until("all senders have been killed", || {
        if let Ok(id) = clients.try_connect(server.address, &[]) {
            clients.post(id, SILENT, SIZE);
            clients.worker.flush();
            clients.all.remove(&id);
            clients.step(Duration::ZERO);
            kills += 1;
        }
        lost = lost.max(server.stats().lost);
        kills == if lossy { 48 } else { 20 }
    });
    until("a client is served", || {
        if clients.all[&resident].closed.is_some() {
            resident = clients.try_connect(server.address, &[]).unwrap_or(resident);
            return false;
        }
        let good = clients.all[&resident].good;
        clients.queue(resident, CHECK, [SIZE; 4]);
        clients.run(|all| all[&resident].good == good + 4 || all[&resident].closed.is_some());
        clients.all[&resident].closed.is_none()
    });
    let stats = server.stats();
    assert!(stats.peak <= 16);
    if !lossy {
        assert_eq!((resident, lost, stats.lost), (first, 0, 0));
    }
    println!("{mode:?}: up to {} were lost at once; {stats:?}", lost.max(stats.lost));
}

/// The lab runs this on siw, which has SRQs and no RNR retries.
#[test]
fn by_default_a_queue_is_shared_only_where_senders_retry() {
    let device = device();
    let pool = Pool::new(device.domain()).unwrap();
    let config = ReceiveConfig::new(device.domain(), &pool, 64).credits(1);
    let mut shared_queues = None;
    let started = Runtime::new(&device, RuntimeConfig::new()).spawn(|cx| {
        let receives = cx.create_receives(&config)?;
        shared_queues = Some(cx.receive_stats(&receives)?.shared_queues);
        Ok(Service::default())
    });
    started.unwrap();
    assert_eq!(shared_queues, Some(usize::from(device.supports(Features::RNR_RETRY))));
}

#[test]
fn it_grows_with_a_burst_and_shrinks_by_not_posting_again() {
    if cannot_oversubscribe() {
        return;
    }
    let server =
        Server::with(Mode { credits: false, shared: true }, 1024, |receives| receives.reserve(2));
    let mut clients = Clients::new();
    let ids: Vec<_> = (0..16).map(|_| clients.connect(server.address)).collect();
    assert_eq!(server.stats().posted, 2);
    until("it has grown", || {
        for &id in &ids {
            clients.queue(id, CHECK, [100; 16]);
        }
        clients.finish(&ids);
        server.stats().posted >= 8
    });
    until("it has shrunk", || {
        clients.check(ids[0], 1);
        server.stats().posted == 2
    });
}

#[test]
fn a_peer_that_exceeds_its_credits_loses_only_its_connection() {
    let server = Server::plain(RuntimeConfig::new());
    let mut clients = Clients::new();
    let honest = clients.connect(server.address);
    let greedy = clients.connect(server.address);
    (0..=clients.all[&greedy].limit).for_each(|_| clients.post(greedy, SILENT, 100));
    clients.await_close(greedy);
    until("the server has closed it", || server.ask(|service, _| service.closed.len()) == 1);
    assert_eq!(server.ask(|service, _| service.closed[0].kind()), ErrorKind::Protocol);
    clients.check(honest, 50);
}

#[test]
fn the_cap_turns_newcomers_away_and_every_credit_is_honoured() {
    for shared in [true, false] {
        let server = Server::with(Mode { credits: true, shared }, 1024, |receives| {
            receives.cap(24).reserve(2)
        });
        let mut clients = Clients::new();
        let ids: Vec<_> =
            (0..30).map_while(|_| clients.try_connect(server.address, &[]).ok()).collect();
        let failure = server.ask(|_, cx| cx.rejections().last_failure.clone()).unwrap();
        assert!(failure.to_string().contains("capped at 24"), "{failure}");
        let limits: Vec<_> = ids.iter().map(|id| clients.all[id].limit).collect();
        assert!(limits[0] > 1 && limits.last() == Some(&1) && limits.len() > 4, "{limits:?}");
        assert_eq!(limits.iter().sum::<u32>(), server.stats().credits);

        for &id in &ids {
            clients.queue(id, CHECK, [500; 20]);
        }
        clients.finish(&ids);
        assert!(ids.iter().all(|id| clients.all[id].good == 20));
    }
}

#[test]
fn a_peer_that_stalls_in_mid_message_holds_up_nobody() {
    const SIZE: usize = 8 << 20;
    let credits = !device().supports(Features::RNR_RETRY);
    let server = Server::with(Mode { credits, shared: true }, SIZE, |receives| {
        receives.cap(8).reserve(2).share(2)
    });
    let mut stalled = Clients::new();
    let mut clients = Clients::new();
    let slow = stalled.connect(server.address);
    let id = clients.connect(server.address);
    // On `soft` this is more than the sockets take, and the rest waits for a poll.
    stalled.queue(slow, CHECK, [SIZE]);
    stalled.worker.flush();
    clients.check(id, 50);
    stalled.finish(&[slow]);
    assert_eq!(stalled.all[&slow].good, 1);
}

/// Where receives can be lost, each visitor may have half filled one, and with no message nothing
/// shows that it has not. Elsewhere they cost the resident nothing.
#[test]
fn silent_visitors_cannot_fill_the_cap_for_good() {
    let server = Server::with(Mode { credits: true, shared: true }, 1024, |receives| {
        receives.cap(8).reserve(1).share(1)
    });
    let mut clients = Clients::new();
    let resident = clients.connect(server.address);
    let mut visits = 0;
    while visits < 16
        && let Ok(id) = clients.try_connect(server.address, &[])
    {
        clients.all.remove(&id);
        clients.run(|_| server.stats().connections <= 1);
        visits += 1;
    }
    if !device().supports(Features::LOSES_SHARED_RECEIVES) {
        assert_eq!(visits, 16);
        return clients.check(resident, 20);
    }
    clients.await_close(resident);
    until("the queue is gone", || server.stats().connections == 0);
    let cause = server.ask(|service, _| service.closed.pop().unwrap());
    assert!(cause.to_string().starts_with("the shared receive queue must be replaced"), "{cause}");
    let id = clients.connect(server.address);
    clients.check(id, 20);
}

#[test]
fn receives_that_were_taken_in_a_burst_do_not_keep_its_memory() {
    let device = device();
    let budget = Budget::new(64 << 20);
    let builder = Pool::builder(device.domain()).owner(&budget.owner("pool"));
    let pool = builder.ageing(Duration::from_millis(20)).build().unwrap();
    let _first = pool.take(64).unwrap();
    let before = pool.stats().mapped;
    let burst: Vec<_> = (0..2000).map(|_| pool.take(1024).unwrap()).collect();
    let server = Server::start(
        &device,
        RuntimeConfig::new(),
        Mode { credits: true, shared: true },
        1024,
        |_| ReceiveConfig::new(device.domain(), &pool, 1024).credits(1),
    );
    let mut clients = Clients::new();
    let id = clients.connect(server.address);
    drop(burst);
    until("the burst's arenas are gone", || {
        clients.check(id, 20);
        budget.maintain();
        pool.stats().mapped == before
    });
}

#[test]
fn a_dropped_pool_is_freed() {
    let server = Server::plain(RuntimeConfig::new());
    server.ask(|service, _| service.receives = None);
    drop(server.pool);
    let idle = pinwise::Worker::estimate(&device()) + pinwise::Acceptor::estimate(&device());
    until("its memory is back", || server.budget.ledger().total.charged == idle);
}

#[test]
fn settings_that_cannot_work_are_explained() {
    let device = device();
    let good =
        ReceiveConfig::new(device.domain(), &Pool::new(device.domain()).unwrap(), 64).credits(1);
    let mut runtime = Runtime::new(&device, RuntimeConfig::new());
    let elsewhere = Pool::new(&device.create_domain().unwrap()).unwrap();
    for (config, words) in [
        (good.clone().reserve(0), "reserve is 0"),
        (good.clone().cap(16), "quarter of the cap of 16"),
        (good.clone().share(0), "share"),
        (good.clone().credits(65), "65 credits"),
        (ReceiveConfig::new(device.domain(), &elsewhere, 64).credits(1), "not registered"),
    ] {
        let error = runtime
            .spawn(|cx| cx.create_receives(&config).map(|_| Service::default()))
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_newcomer_gets_the_receives_of_quiet_peers_whose_credits_still_stand() {
    if cannot_oversubscribe() {
        return;
    }
    let mode = Mode { credits: true, shared: true };
    let server = Server::with(mode, 1024, |it| it.cap(64).reserve(2).lend_quiet(true));
    let mut clients = Clients::new();
    // Together they would have far more than the three quarters of the cap that are shared out.
    let mut quiet = Vec::new();
    for _ in 0..16 {
        let id = clients.connect(server.address);
        until("a whole window", || {
            clients.check(id, 1);
            clients.all[&id].limit - clients.all[&id].sent == WINDOW
        });
        quiet.push(id);
    }
    let stats = server.stats();
    assert!(stats.credits + stats.lent == 16 * WINDOW && stats.peak <= 64, "{stats:?}");

    // All wake at once and spend every credit, on fewer receives than that.
    for &id in &quiet {
        clients.queue(id, CHECK, [1000; 3 * WINDOW as usize]);
    }
    clients.finish(&quiet);
    assert!(clients.all.values().all(|client| client.bad == 0));
}

#[test]
fn pools_under_a_joint_cap_stay_near_it_and_none_starves() {
    let joint = JointCap::new(64);
    let mode = Mode { credits: true, shared: true };
    let servers = [(); 2].map(|()| Server::with(mode, 1024, |it| it.reserve(1).joint_cap(&joint)));
    let mut clients = Clients::new();
    for _ in 0..16 {
        clients.connect(servers[0].address);
    }
    assert!((64..64 + 16).contains(&joint.held()), "{}", joint.held());
    let late = clients.connect(servers[1].address);
    assert_eq!(clients.all[&late].limit, WINDOW);
    clients.check(late, 50);
    for server in servers {
        server.runtime.shutdown(PATIENCE).unwrap();
    }
    until("the pools have gone", || joint.held() == 0);
}

#[test]
fn a_pool_with_credits_adds_srqs_as_connections_come_and_frees_them_as_they_go() {
    let mode = Mode { credits: true, shared: true };
    let server = Server::with(mode, 64, |receives| receives.cap(8191).share(WINDOW).credits(4));
    let mut clients = Clients::new();
    let mut ids = Vec::new();
    // With 4 credits each, the first SRQ takes 63 connections and the second 127.
    for (connections, queues) in [(63, 1), (64, 2), (190, 2), (191, 3)] {
        ids.extend(
            (ids.len()..connections).map(|_| clients.dial(server.address, &[])).collect::<Vec<_>>(),
        );
        clients.finish(&ids);
        assert_eq!(server.stats().shared_queues, queues, "for {connections} connections");
    }
    assert_eq!(ReceiveConfig::estimate_shared_depth(8191, WINDOW, 4, 191), 1023 + 2047 + 4095);
    for &id in &ids {
        clients.queue(id, CHECK, [64; 2 * WINDOW as usize]);
    }
    clients.finish(&ids);
    assert!(clients.all.values().all(|client| client.good == 2 * WINDOW));
    drop(clients);
    until("the SRQs are freed", || server.stats().shared_queues <= 1);
}
