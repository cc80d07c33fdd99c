//! The server's real rules and admission, under a simulated driver and service.

use std::{collections::BTreeMap, task::Waker, time::Duration};

use pinwise::{Budget, Charge, Owner};

use super::{CallMessage, ClientEvent, Content, Event, ReplyMessage, ServerEvent, World};
use crate::server::rules::{GUARANTEED, Memory, Needs, Rules, Start, Ticket};

const SWEEP: Duration = Duration::from_secs(1);
/// The heap for a call's chunk lists.
const LISTS: usize = 256;

/// A call that the service has.
pub(super) struct Serving(Ticket, CallMessage);

struct Connection {
    rules: Rules<CallMessage, CallMessage>,
    receives: u32,
    is_closed: bool,
}

pub(super) struct Server {
    budget: Budget,
    others: Owner,
    /// What others have taken of the budget.
    ballast: Vec<Charge>,
    /// What the budget has free while there is no client.
    idle: usize,
    memory: Memory,
    most_credits: u32,
    /// By their wires, until they hold nothing.
    connections: BTreeMap<usize, Connection>,
    is_sweeping: bool,
}

impl Server {
    pub(super) fn new(world: &mut World) -> Self {
        let budget = Budget::new(if world.one_in(2) { 2 << 20 } else { 64 << 20 });
        let memory = Memory::for_test(&budget);
        let others = budget.owner("others");
        Self {
            idle: others.available(),
            budget,
            others,
            ballast: Vec::new(),
            memory,
            most_credits: [1, 2, 4, 32][world.random.usize(..4)],
            connections: BTreeMap::new(),
            is_sweeping: false,
        }
    }

    pub(super) fn most_credits(&self) -> u32 {
        self.most_credits
    }

    pub(super) fn handle(&mut self, world: &mut World, wire: usize, event: ServerEvent) {
        let memory = &mut self.memory;
        match (event, self.connections.get_mut(&wire)) {
            (ServerEvent::Incoming, _) => self.accept(world, wire),
            (ServerEvent::Served(Serving(ticket, call)), connection) => {
                let rules = &mut connection.expect("its call is still out").rules;
                rules.handle_reply(memory, ticket, chunk_of(world, call) / 2, call);
            }
            (_, None | Some(Connection { is_closed: true, .. })) => return,
            (ServerEvent::Call(call), Some(connection)) => {
                connection.receive(world, memory, wire, call);
            }
            (ServerEvent::Sent, Some(connection)) => connection.rules.handle_sent(),
            (ServerEvent::Probed, Some(connection)) => connection.rules.handle_progress(),
            (ServerEvent::Closed, Some(connection)) => {
                connection.is_closed = true;
                connection.rules.handle_closed(memory);
            }
        }
        self.end_turn(world);
    }

    fn accept(&mut self, world: &mut World, wire: usize) {
        if world.strikes(10) {
            return world.cut(wire);
        }
        let waker = Waker::noop().clone();
        let Ok(rules) = Rules::new(&mut self.memory, self.most_credits, waker, world.now) else {
            return world.cut(wire);
        };
        self.connections.insert(wire, Connection { rules, receives: GUARANTEED, is_closed: false });
        world.send_to_client(wire, ClientEvent::Connected(wire));
    }

    pub(super) fn squeeze(&mut self, world: &mut World, is_short: bool) {
        if is_short {
            self.ballast.extend(self.others.charge(self.others.available()));
        } else {
            self.ballast.clear();
        }
        self.end_turn(world);
    }

    pub(super) fn sweep(&mut self, world: &mut World) {
        self.is_sweeping = false;
        for (&wire, connection) in &mut self.connections {
            if !connection.is_closed
                && connection.rules.handle_sweep(&mut self.memory, world.now).is_err()
            {
                world.cut(wire);
            }
        }
        self.end_turn(world);
    }

    fn end_turn(&mut self, world: &mut World) {
        self.connections.retain(|_, connection| !connection.rules.is_finished());
        let is_short = !self.ballast.is_empty();
        // Replies go first, as they make room for any connection's calls.
        let open = |(_, connection): &(_, &mut Connection)| !connection.is_closed;
        for (&wire, connection) in self.connections.iter_mut().filter(open) {
            connection.send_replies(world, &mut self.memory, wire, is_short);
        }
        let mut is_busy = false;
        for (&wire, connection) in self.connections.iter_mut().filter(|it| !it.1.is_closed) {
            connection.start_calls(world, &mut self.memory, wire, is_short);
            is_busy |= !connection.rules.is_idle();
        }
        if is_busy && !std::mem::replace(&mut self.is_sweeping, true) {
            world.after(SWEEP, Event::Sweep);
        }
    }

    pub(super) fn check_at_rest(&self) {
        assert!(self.connections.values().all(|connection| connection.rules.is_idle()));
        assert_eq!(self.memory.admission().held(), 0, "the server's calls keep memory");
    }

    pub(super) fn check_unused(&self) {
        assert!(self.connections.is_empty(), "the server keeps a connection");
        assert_eq!(self.memory.admission().connections(), 0);
        // The account of the chunk lists may keep a step to spare.
        let kept = self.idle - self.others.available();
        assert!(kept <= 16 << 10, "{:?}", self.budget.ledger());
    }
}

impl Connection {
    fn receive(&mut self, world: &mut World, memory: &mut Memory, wire: usize, call: CallMessage) {
        // The last receive is for a callback's reply, and is never granted.
        assert!(self.receives > 1, "the server granted a credit that has no receive");
        self.receives -= 1;
        let ticket = self.rules.handle_call(world.now, call.credits);
        match (call.content, chunk_of(world, call)) {
            (Content::Probe { demand }, _) => {
                self.rules.handle_demand(demand);
                self.rules.handle_reply(memory, ticket, 0, call);
            }
            (_, 0) => serve(world, wire, ticket, call),
            (_, chunks) => self.rules.handle_needs(ticket, Needs { chunks, lists: LISTS }, call),
        }
    }

    fn start_calls(&mut self, world: &mut World, memory: &mut Memory, wire: usize, is_short: bool) {
        while let Some(start) = self.rules.poll_start(memory, world.now) {
            match start {
                Start::Call(ticket, call) if is_short => {
                    return self.rules.handle_shortage(memory, world.now, ticket, call);
                }
                Start::Call(ticket, call) => serve(world, wire, ticket, call),
                Start::Probe => return world.send_to_server(wire, ServerEvent::Probed),
                Start::WaitForMemory => return,
            }
        }
    }

    fn send_replies(
        &mut self,
        world: &mut World,
        memory: &mut Memory,
        wire: usize,
        is_short: bool,
    ) {
        while self.rules.has_replies() {
            let now = world.now;
            let send_room = || world.random.usize(1..8);
            if let Some(wanted) = self.rules.poll_receives(memory, now, send_room) {
                // A pool that cannot grow still has the receives that it has guaranteed.
                let posted = if is_short { wanted.min(GUARANTEED) } else { wanted };
                self.receives = self.receives.max(posted);
                self.rules.handle_receives(self.receives);
            }
            let transmit = self.rules.poll_reply().expect("a reply is covered");
            let reply = ReplyMessage { call: *transmit.reply, grant: transmit.credits };
            assert!((1..).contains(&reply.grant), "a grant of 0 stops a client for good");
            if transmit.is_signalled {
                world.send_to_server(wire, ServerEvent::Sent);
            }
            world.send_to_client(wire, ClientEvent::Reply(wire, reply));
            self.rules.handle_posted(memory);
        }
    }
}

fn chunk_of(world: &World, call: CallMessage) -> usize {
    match call.content {
        Content::Call { order, .. } => world.records[order].order.chunk,
        Content::Probe { .. } => 0,
    }
}

/// Gives a call to the service.
fn serve(world: &mut World, wire: usize, ticket: Ticket, call: CallMessage) {
    let Content::Call { order, .. } = call.content else { unreachable!("a probe is not served") };
    let record = &mut world.records[order];
    record.runs += 1;
    assert!(record.runs == 1 || !record.order.at_most_once, "a call ran twice, and must not");
    let work = record.order.work;
    world.after(work, Event::Server(wire, ServerEvent::Served(Serving(ticket, call))));
}
