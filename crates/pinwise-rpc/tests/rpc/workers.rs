//! One server on several workers.

use std::{
    collections::HashSet,
    sync::{Arc, Barrier, mpsc},
    thread,
};

use pinwise::{Error, ErrorKind};
use pinwise_rpc::{
    Call, Client, ClientConfig, Context, Encode, RuntimeConfig, Server, ServerConfig, Service,
    Services,
};

use crate::harness::*;

/// Runs a closure for each call.
#[derive(Clone)]
struct Each<F>(F);

impl<F: FnMut(Call) + Send + 'static> Service for Each<F> {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        (self.0)(call);
    }

    fn may_retire(&self) -> bool {
        true
    }
}

fn each(serve: impl FnMut(Call) + Clone + Send + 'static) -> Services {
    Services::per_worker(move || Ok(Each(serve.clone())))
}

fn workers(most: usize) -> ServerConfig {
    ServerConfig::new().runtime(RuntimeConfig::new().workers(most))
}

fn connect(server: &Server) -> pinwise::Result<Client> {
    Client::connect(&device(256 << 20).0, server.local_addr(), ClientConfig::new())
}

#[test]
fn workers_of_one_port_run_calls_at_the_same_time() {
    let together = Arc::new(Barrier::new(2));
    let services = each(move |call| {
        together.wait();
        answer(call);
    });
    let server = Server::start(&device(256 << 20).0, any_port(), workers(2), services).unwrap();
    assert_eq!(server.stats().unwrap().workers, 1);
    let clients = [(); 2].map(|()| connect(&server).unwrap());
    for call in clients.each_ref().map(|client| submit(client, client.request(PROGRAM, 1, NULL))) {
        wait(call).unwrap();
    }
    let stats = server.stats().unwrap();
    assert_eq!((stats.workers, stats.connections, stats.calls), (2, 2, 2));
}

#[test]
fn a_single_service_has_one_worker() {
    let server = Server::start(&device(256 << 20).0, any_port(), workers(4), Each(answer)).unwrap();
    let clients = [(); 3].map(|()| connect(&server).unwrap());
    clients.iter().for_each(ping);
    assert_eq!(server.stats().unwrap().workers, 1);
}

#[test]
fn a_service_that_cannot_be_made_leaves_its_client_to_another_worker() {
    let mut only = Some(Each(answer));
    let services = Services::per_worker(move || only.take().ok_or(Error::invalid_input("no more")));
    let server = Server::start(&device(256 << 20).0, any_port(), workers(4), services).unwrap();
    let clients = [(); 3].map(|()| connect(&server).unwrap());
    clients.iter().for_each(ping);
}

#[test]
fn the_counters_outlive_a_worker_that_retires() {
    let server = Server::start(&device(256 << 20).0, any_port(), workers(3), each(answer)).unwrap();
    let clients = [(); 3].map(|()| connect(&server).unwrap());
    clients.iter().for_each(ping);
    drop(clients);
    until("the workers to retire", || server.stats().unwrap().workers == 1);
    let stats = server.stats().unwrap();
    assert_eq!((stats.accepted, stats.connections, stats.calls), (3, 0, 3));
}

#[test]
fn large_calls_of_all_workers_share_one_limit() {
    const BUDGET: usize = 16 << 20;
    const LEN: usize = 1 << 20;
    let (device, budget) = device(BUDGET);
    let (sender, calls) = mpsc::channel();
    let services = each(move |call| sender.send((thread::current().id(), call)).unwrap());
    let server = Server::start(&device, any_port(), workers(4), services).unwrap();
    let clients = [(); 12].map(|()| connect(&server).unwrap());
    let pending = clients.each_ref().map(|client| {
        let mut request = client.request(PROGRAM, 1, HOLD);
        request.args().opaque(&[7; LEN]);
        submit(client, request)
    });
    until("the calls to arrive", || server.stats().unwrap().calls == 12);

    let mut threads = HashSet::new();
    for _ in 0..12 {
        let (thread, call) = calls.recv_timeout(PATIENCE).unwrap();
        threads.insert(thread);
        assert!(server.stats().unwrap().bytes_in_progress <= BUDGET / 2);
        assert!(call.args().opaque(LEN).unwrap() == [7; LEN]);
        answer(call);
    }
    for call in pending {
        assert!(!wait(call).unwrap().was_resent());
    }
    assert_eq!(threads.len(), 4);
    assert!(budget.ledger().peak <= BUDGET);
}

#[test]
fn newcomers_are_counted_over_all_workers() {
    let admitted = |most| {
        let config = workers(most).max_message(64 << 10);
        let server = Server::start(&device(4 << 20).0, any_port(), config, each(answer)).unwrap();
        let clients: Vec<_> = (0..200).map_while(|_| connect(&server).ok().inspect(ping)).collect();
        let stats = server.stats().unwrap();
        assert_eq!(
            (stats.workers, stats.last_rejection.unwrap().kind()),
            (most, ErrorKind::OverBudget)
        );
        clients.len()
    };
    assert!(admitted(2) <= admitted(1));
}

#[test]
fn the_servers_pool_is_that_of_every_worker() {
    let (sender, calls) = mpsc::channel();
    let services = each(move |call| sender.send(call).unwrap());
    let server = Server::start(&device(256 << 20).0, any_port(), workers(2), services).unwrap();
    let _taken = server.pool().unwrap().take(3 << 20).unwrap();
    let clients = [(); 2].map(|()| connect(&server).unwrap());
    for client in &clients {
        let _pending = submit(client, client.request(PROGRAM, 1, HOLD));
        let call = calls.recv_timeout(PATIENCE).unwrap();
        assert!(call.peer().pool().stats().bytes_in_use() >= 3 << 20);
    }
}
