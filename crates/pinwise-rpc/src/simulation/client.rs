//! The client's real rules, under a simulated driver.
//!
//! The driver counts credits and receives for itself, from what it has sent and been sent. It wakes
//! the rules only when they have asked for that, so a wake-up that they forget shows as a late call.

use std::{cell::Cell, rc::Rc, time::Instant};

use pinwise::{Error, ErrorKind};

use super::{
    CallMessage, ClientEvent, Content, Event, Order, ReplyMessage, ServerEvent, Wire, World,
    memory::{Loan, Memory},
};
use crate::client::rules::{Action, Call, Obstacle, Parts, Reply, Rules, Terms, Transmit};

/// No call or probe has this XID.
const STRAY_XID: u32 = 1 << 20;

#[derive(Clone)]
pub(super) struct Caller {
    order: usize,
    deadline: Instant,
    has_left: Rc<Cell<bool>>,
}

impl Caller {
    pub(super) fn leave(&self) {
        self.has_left.set(true);
    }

    pub(super) fn has_left(&self) -> bool {
        self.has_left.get()
    }

    fn tell(&self, world: &mut World, succeeded: bool) {
        assert!(world.now <= self.deadline, "a caller was told after its deadline");
        let earlier = world.records[self.order].outcome.replace((world.now, succeeded));
        assert!(earlier.is_none(), "a caller was told twice");
    }
}

struct Message {
    order: usize,
    /// The orders that its reply's Send and its Write chunk speak of.
    replied: Option<usize>,
    placed: Option<usize>,
}

enum Simulated {}

impl Parts for Simulated {
    type Caller = Caller;
    type Message = Message;
    type Loans = Loan;

    fn has_left(caller: &Caller) -> bool {
        caller.has_left()
    }
}

/// A connection, from its dialling to its end.
struct Link {
    wire: usize,
    allows_invalidation: bool,
    is_up: bool,
    receives: u32,
    outstanding: u32,
    grant: u32,
    is_queue_full: bool,
    /// The order that was last on offer, if only the calls in flight held it back.
    awaits_replies: Option<usize>,
}

pub(super) struct Client {
    index: usize,
    rules: Rules<Simulated>,
    depth: u32,
    memory: Memory,
    link: Option<Link>,
    timer: Option<Instant>,
    waits_for_memory: bool,
    calls: u32,
    /// Its XIDs wrap after this many calls.
    xids: u32,
}

impl Client {
    pub(super) fn new(world: &mut World, index: usize) -> Self {
        let depth = [1, 2, 5, 16][world.random.usize(..4)];
        let server = ([127, 0, 0, 1], crate::PORT).into();
        Self {
            index,
            rules: Rules::new(server, depth, true, world.random.u64(..)),
            depth,
            memory: Memory::new(if world.one_in(2) { 300 << 10 } else { 64 << 20 }),
            link: None,
            timer: None,
            waits_for_memory: false,
            calls: 0,
            xids: if world.one_in(4) { 3 } else { STRAY_XID },
        }
    }

    pub(super) fn depth(&self) -> u32 {
        self.depth
    }

    pub(super) fn submit(&mut self, world: &mut World, order: usize) {
        let Order { timeout, at_most_once, cancel_after, .. } = world.records[order].order;
        self.calls += 1;
        let xid = if world.is_stormy { self.calls % self.xids } else { self.calls };
        let deadline = world.now + timeout;
        let caller = Caller { order, deadline, has_left: Rc::default() };
        world.records[order].caller = Some(caller.clone());
        if let Some(delay) = cancel_after {
            world.after(delay, Event::Cancel(order));
        }
        let terms = Terms { xid, timeout, at_most_once };
        let message = Message { order, replied: None, placed: None };
        self.rules.handle_call(world.now, terms, caller, message);
        self.end_turn(world);
    }

    pub(super) fn handle(&mut self, world: &mut World, event: ClientEvent) {
        let present = self.link.as_ref().map(|link| link.wire);
        match event {
            ClientEvent::Connected(wire) if present == Some(wire) => {
                self.link.as_mut().unwrap().is_up = true;
                self.rules.handle_connected();
            }
            ClientEvent::Reply(wire, reply) if present == Some(wire) => self.receive(world, reply),
            ClientEvent::Closed(wire) if present == Some(wire) => {
                self.link = None;
                self.rules.handle_closed(world.now, Error::new(ErrorKind::Disconnected, "lost"));
            }
            ClientEvent::Connected(_) | ClientEvent::Reply(..) | ClientEvent::Closed(_) => return,
            ClientEvent::Revoked(tag, loan) => {
                let take_back =
                    |call: &mut Call<Simulated>| call.message.placed = loan.into_content();
                finish(world, self.rules.handle_revoked(tag, take_back).unwrap());
            }
            ClientEvent::Timer if self.timer == Some(world.now) => {
                self.timer = None;
                self.rules.handle_timeout(world.now);
            }
            ClientEvent::Timer => return,
            ClientEvent::Writable => {
                if let Some(link) = &mut self.link {
                    link.is_queue_full = false;
                }
                self.rules.handle_room();
            }
            ClientEvent::Squeezed(is_squeezed) => self.memory.squeeze(is_squeezed),
            ClientEvent::Cut => {
                if let Some(wire) = present {
                    world.cut(wire);
                }
            }
            ClientEvent::Stray => {
                let reply = self.rules.handle_reply(world.now, STRAY_XID, 1000);
                assert!(matches!(reply, Reply::Stray));
            }
        }
        self.end_turn(world);
    }

    fn receive(&mut self, world: &mut World, reply: ReplyMessage) {
        let link = self.link.as_mut().unwrap();
        link.receives = link.receives.checked_sub(1).expect("a reply found no receive");
        link.outstanding -= 1;
        link.grant = reply.grant;
        if let Content::Call { order, key: Some(key) } = reply.call.content {
            self.memory.write(link.wire, key, order);
        }
        let answered = self.rules.handle_reply(world.now, reply.call.xid, reply.grant);
        let (mut call, order) = match (answered, reply.call.content) {
            (Reply::Call(call), Content::Call { order, .. }) => (call, order),
            (Reply::Probe, Content::Probe { .. }) => return,
            _ => panic!("a reply was taken for something else: {reply:?}"),
        };
        call.message.replied = Some(order);
        let Some(loan) = call.loans.take() else { return finish(world, call) };
        let delay = world.latency();
        let revoked = ClientEvent::Revoked(self.rules.next_tag(), loan);
        world.after(delay, Event::Client(self.index, revoked));
        self.rules.handle_revoking(call, 1);
    }

    fn end_turn(&mut self, world: &mut World) {
        loop {
            self.transmit(world);
            while let Some(action) = self.rules.poll_action() {
                self.act(world, action);
            }
            if !self.waits_for_memory || !self.memory.has_news() {
                break;
            }
            self.waits_for_memory = false;
            self.rules.handle_room();
        }
        self.check_nothing_is_forgotten(world);
        if let Some(at) = self.rules.poll_timeout()
            && self.timer.is_none_or(|timer| at < timer)
        {
            assert!(at >= world.now, "the rules ask for a time that has passed");
            self.timer = Some(at);
            world.schedule(at, Event::Client(self.index, ClientEvent::Timer));
        }
    }

    /// A call that waited for the last reply must not be left to its deadline, which would pass for
    /// a timeout like any other.
    fn check_nothing_is_forgotten(&self, world: &World) {
        let Some(link) = &self.link else { return };
        let Some(order) = link.awaits_replies else { return };
        let record = &world.records[order];
        let is_wanted = record.outcome.is_none() && !record.caller.as_ref().unwrap().has_left();
        let is_free = link.outstanding == 0 && !world.wires[link.wire].is_broken;
        assert!(!(is_wanted && is_free), "a call still waits, although every reply has come");
    }

    fn transmit(&mut self, world: &mut World) {
        while let Some(transmit) = self.rules.poll_transmit(world.now) {
            let link = self.link.as_mut().filter(|link| link.is_up).expect("it is connected");
            let xid = transmit.xid;
            link.awaits_replies = None;
            let outcome = if transmit.needs_receive {
                self.memory.check_room(0).map_err(Obstacle::Memory).map(|()| {
                    link.receives += 1;
                    self.rules.handle_receive_posted();
                })
            } else {
                let sent = link.send(world, &self.memory, self.depth, transmit);
                sent.map(|()| self.rules.handle_sent(xid))
            };
            if let Err(obstacle) = outcome {
                self.rules.handle_unsent(world.now, obstacle);
            }
        }
    }

    fn act(&mut self, world: &mut World, action: Action<Simulated>) {
        match action {
            Action::Dial { allow_invalidation } => {
                assert!(self.link.is_none(), "the client dials while it has a connection");
                let wire = world.wires.len();
                let now = world.now;
                let client = self.index;
                world.wires.push(Wire { client, is_broken: false, to_server: now, to_client: now });
                world.send_to_server(wire, ServerEvent::Incoming);
                self.link = Some(Link {
                    wire,
                    allows_invalidation: allow_invalidation,
                    is_up: false,
                    receives: 0,
                    outstanding: 0,
                    grant: 1,
                    is_queue_full: false,
                    awaits_replies: None,
                });
            }
            Action::Close(_) => {
                assert!(world.is_stormy, "the client closes a sound connection");
                world.cut(self.link.as_ref().unwrap().wire);
            }
            Action::Fail(caller, error) => {
                match error.kind() {
                    ErrorKind::TimedOut => {
                        assert_eq!(world.now, caller.deadline);
                        world.seen.timed_out += 1;
                    }
                    ErrorKind::Disconnected => {
                        assert!(world.records[caller.order].order.at_most_once);
                        world.seen.lost += 1;
                    }
                    ErrorKind::OverBudget => world.seen.starved += 1,
                    kind => assert_eq!(kind, ErrorKind::InvalidInput),
                }
                caller.tell(world, false);
            }
            Action::WaitForMemory => self.waits_for_memory = true,
        }
    }

    pub(super) fn check_at_rest(&self) {
        assert_eq!(self.rules.calls(), 0, "the client keeps a call");
        assert!(self.memory.is_unused(), "a loan did not come back");
        if let Some(link) = &self.link {
            assert_eq!(link.outstanding, 0, "a credit did not come back");
            assert!(link.receives <= 1, "an idle client keeps {} receives", link.receives);
        }
    }
}

impl Link {
    fn send(
        &mut self,
        world: &mut World,
        memory: &Memory,
        depth: u32,
        transmit: Transmit<'_, Simulated>,
    ) -> Result<(), Obstacle> {
        let Transmit { xid, probe, call, .. } = transmit;
        assert!(self.outstanding < self.grant.min(depth), "the client sends without a credit");
        assert!(call.caller.as_ref().is_some_and(|it| !it.has_left()), "nobody wants this call");
        let order = call.message.order;
        let Order { chunk, needs_region, .. } = world.records[order].order;
        if probe.is_none() && chunk > 0 {
            if call.loans.is_none() {
                call.loans = Some(memory.lend(self.wire, chunk).map_err(Obstacle::Memory)?);
            }
            if needs_region && self.allows_invalidation {
                self.awaits_replies = Some(order);
                return Err(Obstacle::Invalidation);
            }
        }
        self.post(world)?;
        let content = match probe {
            Some(demand) => Content::Probe { demand },
            None => Content::Call { order, key: call.loans.as_ref().map(|loan| loan.key) },
        };
        world.seen.probes += u64::from(probe.is_some());
        self.outstanding += 1;
        let message = CallMessage { xid, credits: depth, content };
        world.send_to_server(self.wire, ServerEvent::Call(message));
        Ok(())
    }

    /// What the device says to a Send.
    fn post(&mut self, world: &mut World) -> Result<(), Obstacle> {
        if !self.is_queue_full && world.strikes(15) {
            self.is_queue_full = true;
            let delay = world.latency();
            world.after(delay, Event::Client(world.wires[self.wire].client, ClientEvent::Writable));
        }
        if self.is_queue_full {
            Err(Obstacle::Queue)
        } else if world.wires[self.wire].is_broken && world.one_in(2) {
            Err(Obstacle::Connection(Error::new(ErrorKind::Disconnected, "the QP has failed")))
        } else if world.strikes(100) {
            Err(Obstacle::Call(Error::invalid_input("the device refuses this call")))
        } else {
            Ok(())
        }
    }
}

fn finish(world: &mut World, call: Call<Simulated>) {
    let Message { order, replied, placed } = call.message;
    let record = &world.records[order];
    assert_eq!(replied, Some(order), "a reply went to the wrong call");
    assert_eq!(placed, (record.order.chunk > 0).then_some(order), "a chunk has the wrong data");
    assert!(record.runs == 1 || call.was_resent(), "a call ran twice and does not say so");
    world.seen.resent += u64::from(call.was_resent());
    match call.caller.filter(|caller| !caller.has_left()) {
        Some(caller) => {
            assert_eq!(caller.order, order);
            caller.tell(world, true);
            world.seen.answered += 1;
        }
        None => world.seen.late_replies += 1,
    }
}
