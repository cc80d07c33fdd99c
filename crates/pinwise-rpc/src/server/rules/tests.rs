//! The life of a call at the server, in virtual time.

use std::{collections::VecDeque, task::Waker, time::Duration};

use pinwise::{Budget, ErrorKind};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

const MIB: usize = 1 << 20;
const MOST: u32 = 64;
const LARGE: Needs = Needs { chunks: MIB, lists: 500 };
const SECOND: Duration = Duration::from_secs(1);

struct Server {
    budget: Budget,
    memory: Memory,
    now: Instant,
    /// What the budget had left with no connection.
    idle: usize,
}

impl Server {
    fn new(limit: usize) -> Self {
        let budget = Budget::new(limit);
        let memory = Memory::for_test(&budget);
        let idle = budget.owner("gauge").available();
        Self { budget, memory, now: Instant::now(), idle }
    }

    fn connect(&mut self) -> Client {
        let rules = Rules::new(&mut self.memory, MOST, Waker::noop().clone(), self.now).unwrap();
        Client {
            rules,
            granted: 1,
            in_flight: 0,
            receives: GUARANTEED,
            with_service: VecDeque::new(),
            unfinished: 0,
            is_probed: false,
        }
    }

    fn held(&self) -> usize {
        self.memory.admission.held()
    }

    #[track_caller]
    fn assert_unused(&self) {
        assert_eq!((self.held(), self.memory.admission.connections()), (0, 0));
        // The account of chunk lists may keep a step to spare.
        assert!(self.budget.owner("gauge").available() + (16 << 10) >= self.idle);
    }
}

/// A connection, with what its client, its driver and the service know of it.
struct Client {
    rules: Rules<(), ()>,
    granted: u32,
    in_flight: u32,
    receives: u32,
    with_service: VecDeque<Ticket>,
    unfinished: u32,
    is_probed: bool,
}

impl Client {
    fn may_call(&self) -> bool {
        self.in_flight < self.granted
    }

    fn arrive(&mut self, server: &Server) -> Ticket {
        assert!(self.may_call());
        assert!(self.receives >= 2, "a receive is posted for each call, and one to spare");
        self.receives -= 1;
        self.in_flight += 1;
        self.rules.handle_call(server.now, 128)
    }

    fn call(&mut self, server: &mut Server, needs: Needs) {
        let ticket = self.arrive(server);
        self.rules.handle_needs(ticket, needs, ());
        self.start(server);
    }

    fn probe(&mut self, server: &mut Server, demand: u32) {
        let ticket = self.arrive(server);
        self.rules.handle_demand(demand);
        self.rules.handle_reply(&mut server.memory, ticket, 0, ());
        self.post(server, usize::MAX);
    }

    fn start(&mut self, server: &mut Server) {
        loop {
            match self.rules.poll_start(&mut server.memory, server.now) {
                Some(Start::Call(ticket, ())) => self.with_service.push_back(ticket),
                Some(Start::Probe) => self.is_probed = true,
                Some(Start::WaitForMemory) | None => return,
            }
        }
    }

    fn answer(&mut self, server: &mut Server, written: usize) {
        if let Some(ticket) = self.with_service.pop_front() {
            self.rules.handle_reply(&mut server.memory, ticket, written, ());
        }
    }

    /// Posts replies into a send queue with `room` for that many.
    fn post(&mut self, server: &mut Server, room: usize) {
        for left in (1..=room).rev() {
            if let Some(wanted) = self.rules.poll_receives(&mut server.memory, server.now, || left)
            {
                self.receives = self.receives.max(wanted);
                self.rules.handle_receives(self.receives);
            }
            let Some(transmit) = self.rules.poll_reply() else { return };
            self.granted = transmit.credits;
            self.unfinished += u32::from(transmit.is_signalled);
            self.in_flight -= 1;
            self.rules.handle_posted(&mut server.memory);
        }
    }

    /// Does the part of a client that runs.
    fn run(&mut self) {
        for _ in 0..mem::take(&mut self.unfinished) {
            self.rules.handle_sent();
        }
        if mem::take(&mut self.is_probed) {
            self.rules.handle_progress();
        }
    }

    /// Sends what it may of `appetite` short calls, which take `time`. Returns the last grant.
    fn round(&mut self, server: &mut Server, appetite: u32, time: Duration) -> u32 {
        for _ in 0..appetite.min(self.granted) {
            self.call(server, Needs::default());
        }
        server.now += time;
        while !self.with_service.is_empty() {
            self.answer(server, 0);
        }
        self.post(server, usize::MAX);
        self.granted
    }

    fn close(mut self, server: &mut Server) {
        self.rules.handle_closed(&mut server.memory);
        while !self.with_service.is_empty() {
            assert!(!self.rules.is_finished());
            self.answer(server, 0);
        }
        assert!(self.rules.is_finished() && !self.rules.has_replies());
    }
}

#[test]
fn a_busy_client_gets_more_credits_and_a_quiet_one_fewer() {
    let server = &mut Server::new(64 * MIB);
    let mut client = server.connect();
    let grants = [(); 6].map(|()| client.round(server, 100, Duration::ZERO));
    assert_eq!(grants, [4, 8, 16, 32, 64, 64]);
    server.now += 5 * SECOND;
    for _ in 0..70 {
        client.round(server, 1, Duration::ZERO);
    }
    assert_eq!(client.granted, LEAST);
}

#[test]
fn a_probe_brings_credits_while_every_call_is_still_with_the_service() {
    let server = &mut Server::new(64 * MIB);
    let mut client = server.connect();
    client.probe(server, 1);
    assert_eq!(client.granted, 2);
    client.call(server, Needs::default());
    server.now += SECOND;
    client.probe(server, 20);
    assert_eq!(client.granted, 40);
    client.probe(server, u32::MAX);
    assert_eq!((client.granted, client.with_service.len()), (MOST, 1));
}

#[test]
fn a_client_that_cannot_probe_gets_the_most_after_one_round_of_slow_calls() {
    let server = &mut Server::new(64 * MIB);
    let mut client = server.connect();
    assert_eq!(client.round(server, 1, SECOND), LEAST, "one slow call shows no demand");
    assert_eq!(client.round(server, 100, SECOND), MOST);
}

#[test]
fn a_client_whose_calls_wait_for_memory_gets_fewer_credits() {
    let server = &mut Server::new(16 * MIB);
    let mut client = server.connect();
    client.probe(server, 8);
    while client.may_call() {
        client.call(server, LARGE);
    }
    assert_eq!((client.in_flight, client.with_service.len()), (16, 1));
    for _ in 0..8 {
        client.answer(server, MIB);
        client.post(server, 1);
        client.run();
        client.start(server);
    }
    assert!(client.granted <= 8, "{}", client.granted);
}

#[test]
fn a_reply_holds_only_what_it_writes_and_only_until_that_has_left() {
    let server = &mut Server::new(64 * MIB);
    let mut client = server.connect();
    client.call(server, Needs { chunks: 4 * MIB, lists: 500 });
    assert_eq!(server.held(), 4 * MIB + 500);
    client.answer(server, 100_000);
    client.post(server, 1);
    assert_eq!((server.held(), client.rules.is_idle()), (100_500, false));
    client.run();
    assert_eq!((server.held(), client.rules.is_idle()), (0, true));

    client.call(server, LARGE);
    client.answer(server, 0);
    client.post(server, 1);
    assert_eq!((server.held(), client.unfinished), (0, 0));
}

#[test]
fn a_full_budget_withholds_credits_and_long_lists_but_loses_no_call() {
    let server = &mut Server::new(16 * MIB);
    let mut client = server.connect();
    let others = server.budget.owner("others");
    let all = others.charge(others.available()).unwrap();
    client.probe(server, MOST);
    assert!(client.granted < 16, "one step of the account holds no more");
    client.call(server, Needs { chunks: 0, lists: 100_000 });
    assert!(client.with_service.is_empty() && server.held() == 0);

    drop(all);
    client.start(server);
    client.answer(server, 0);
    client.post(server, 1);
    assert_eq!(client.granted, MOST);
}

#[test]
fn calls_of_a_closed_connection_hold_their_memory_until_the_service_lets_go() {
    let server = &mut Server::new(64 * MIB);
    let mut client = server.connect();
    client.call(server, LARGE);
    client.rules.handle_closed(&mut server.memory);
    assert_eq!((server.held(), client.rules.is_finished()), (MIB + 500, false));
    client.answer(server, MIB);
    assert!(client.rules.is_finished());
    server.assert_unused();
}

#[test]
fn a_slow_service_is_no_stall_and_a_client_that_takes_no_reply_is() {
    let server = &mut Server::new(64 * MIB);
    let mut client = server.connect();
    let sweep = |client: &mut Client, server: &mut Server, seconds| {
        server.now += seconds * SECOND;
        client.rules.handle_sweep(&mut server.memory, server.now)
    };
    client.call(server, LARGE);
    sweep(&mut client, server, 0).unwrap();
    sweep(&mut client, server, 100).unwrap();
    client.answer(server, MIB);
    client.post(server, 1);
    sweep(&mut client, server, 0).unwrap();
    sweep(&mut client, server, 29).unwrap();
    assert_eq!(sweep(&mut client, server, 1).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_hundred_stopped_clients_cost_a_running_one_a_single_timeout() {
    let server = &mut Server::new(16 * MIB);
    let mut stopped: Vec<_> = (0..100).map(|_| server.connect()).collect();
    for client in &mut stopped {
        client.call(server, LARGE);
        for _ in &client.with_service {
            client.rules.handle_fetching();
        }
    }
    let mut running = server.connect();
    running.call(server, LARGE);
    let began = server.now;
    while running.with_service.is_empty() {
        assert!(server.now - began < 4 * SECOND);
        server.now += server.memory.admission.sweep_period();
        let now = server.now;
        let is_stalled = |it: &mut Client| it.rules.handle_sweep(&mut server.memory, now).is_err();
        for client in stopped.extract_if(.., is_stalled).collect::<Vec<_>>() {
            client.close(server);
        }
        for client in &mut stopped {
            client.start(server);
        }
        running.run();
        running.start(server);
    }
}

#[test]
fn a_shutdown_waits_for_the_last_reply_to_leave() {
    let server = &mut Server::new(64 * MIB);
    let mut client = server.connect();
    client.call(server, Needs::default());
    client.rules.handle_shutdown();
    client.answer(server, 0);
    client.post(server, 1);
    assert!(!client.rules.is_idle());
    client.run();
    assert!(client.rules.is_idle());
}

#[test]
fn callbacks_go_one_at_a_time_and_one_without_an_answer_is_given_up() {
    let start = Instant::now();
    let mut backchannel = Backchannel::new();
    for xid in 1..=3 {
        backchannel.handle_callback(xid, ());
    }
    backchannel.handle_posted(start);
    assert!(backchannel.poll_callback().is_none() && !backchannel.handle_reply(2));
    assert!(backchannel.handle_reply(1));
    backchannel.handle_posted(start);
    backchannel.handle_sweep(start + 29 * SECOND, 30 * SECOND);
    assert!(backchannel.poll_callback().is_none());
    backchannel.handle_sweep(start + 30 * SECOND, 30 * SECOND);
    assert_eq!(backchannel.poll_callback(), Some(&(3, ())));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8166), cases: 300, failure_persistence: None, ..Default::default() })]

    /// `arrive` checks that every credit has its receive.
    #[test]
    fn in_any_order_of_events_every_credit_and_byte_comes_back(steps in vec((0..3_usize, 0..12_u8, 0..40_u32), 0..300)) {
        let server = &mut Server::new(16 * MIB);
        let mut clients = [(); 3].map(|()| server.connect());
        for (index, step, amount) in steps {
            let client = &mut clients[index];
            let bytes = amount as usize * 20_000;
            match step {
                0 | 1 if client.may_call() => client.call(server, Needs::default()),
                2 | 3 if client.may_call() => client.call(server, Needs { chunks: bytes, lists: 500 }),
                4 if client.may_call() => client.probe(server, amount),
                5 | 6 => client.answer(server, bytes),
                7 => client.post(server, amount as usize % 4),
                8 => client.run(),
                9 => client.start(server),
                10 => {
                    server.now += amount * Duration::from_millis(10);
                    let _ = client.rules.handle_sweep(&mut server.memory, server.now);
                }
                11 if amount < 8 => mem::replace(client, server.connect()).close(server),
                _ => {}
            }
            prop_assert!(server.held() <= 8 * MIB);
        }
        // Once all of them run, every call is answered.
        for _ in 0..400 {
            for client in &mut clients {
                client.run();
                client.start(server);
                client.answer(server, 0);
                client.post(server, 1);
            }
        }
        for client in clients {
            prop_assert!(client.in_flight == 0 && client.rules.is_idle());
            client.close(server);
        }
        server.assert_unused();
    }
}
