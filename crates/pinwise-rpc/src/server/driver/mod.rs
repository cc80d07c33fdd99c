//! One worker of a server: it gives the [rules](super::rules) their inputs, and does what they say.
//!
//! `receive` follows a call to the service, and `post` its reply to the send queue. This file lets
//! clients in, and gives each connection that has work its turn.

pub(super) mod client;
mod counts;
mod post;
mod receive;

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

use pinwise::{
    Budget, Completion, ConnectionId, Device, Error, ErrorKind, Features, Incoming, Result,
};
use pinwise_base::sync::lock;
use pinwise_runtime::{
    ConnectionMap, Context, DeviceMap, Handler, Message, Ready, Receives, Reply, Turns,
    time::after,
    traffic::{Role, Traffic},
};
use slab::Slab;
use tracing::debug;

use self::{
    client::{Client, ClientRules},
    counts::Counts,
    receive::Started,
};
use super::{
    Peer, Service,
    peer::{self, Mailbox, Outbound},
    rules::{Backchannel, GUARANTEED, Memory},
    shared::{CardMemory, Shared},
};
use crate::wire::private_data::PrivateData;

/// The token of the server's own timer. A service's are of 32 bits.
const SWEEP: u64 = u64::MAX;

/// Why the worker is woken.
#[derive(Clone, Copy, Debug)]
pub(super) enum Wake {
    /// The end of the turn has work: the mailbox, or connections that are owed a turn.
    Turn,
    /// The budget may have room.
    Memory,
    Service(u32),
    /// Others have made room for the client with this key.
    Client(u32),
}

impl Wake {
    pub(super) fn token(self) -> u64 {
        match self {
            Self::Turn => 0,
            Self::Memory => 1,
            Self::Service(token) => 1 << 32 | u64::from(token),
            Self::Client(key) => 2 << 32 | u64::from(key),
        }
    }

    fn of(token: u64) -> Self {
        match (token >> 32, token as u32) {
            (0, 0) => Self::Turn,
            (0, _) => Self::Memory,
            (1, token) => Self::Service(token),
            (_, key) => Self::Client(key),
        }
    }
}

/// What a worker's connections share.
struct Core {
    service: Box<dyn Service>,
    memory: Memory,
    mailbox: Arc<Mailbox>,
    /// The mailbox knows that it will be emptied in this turn.
    is_expecting: bool,
    counts: Counts,
    /// The time, read after the service last ran. The turn's own would give no latency to a call that
    /// is answered within it.
    served_at: Option<Instant>,
    /// New calls are dropped, for their clients to send to the next server.
    is_draining: bool,
    /// Scratch for a header.
    head: Vec<u8>,
}

impl Core {
    /// Keeps a service that answers at once from waking its own worker.
    #[inline]
    fn expect_replies(&mut self) {
        if !mem::replace(&mut self.is_expecting, true) {
            self.mailbox.expect();
        }
    }
}

/// What a worker has on one card.
struct Card {
    memory: Arc<CardMemory>,
    receives: Receives,
}

impl Card {
    fn new(cx: &mut Context<'_>, shared: &Shared) -> Result<Self> {
        let device = cx.device().clone();
        let memory = shared.memory_on(&device)?;
        let config = shared.receives(&device, &memory.buffers.pool);
        let receives = cx.create_receives(&config)?;
        Ok(Self { memory, receives })
    }
}

pub(super) struct Driver {
    core: Core,
    shared: Arc<Shared>,
    budget: Budget,
    cards: DeviceMap<Card>,
    traffic: Traffic,
    /// One that has ended stays until the service has answered its calls.
    clients: Slab<Client>,
    /// The keys of those that have not ended.
    keys: ConnectionMap<usize>,
    turns: Turns<usize>,
    /// The keys of those that wait for the budget.
    starved: Vec<usize>,
    /// Changes places with the mailbox's list.
    outbound: Vec<(usize, Outbound)>,
    /// A call with chunks has been dealt with in this turn, so a client may stall on memory.
    needs_sweep: bool,
}

impl Driver {
    pub(super) fn new(
        cx: &mut Context<'_>,
        shared: Arc<Shared>,
        service: Box<dyn Service>,
    ) -> Result<Self> {
        let mut cards = DeviceMap::default();
        cards.get_or_try_insert(cx, |cx| Card::new(cx, &shared))?;
        let owner = cx.endpoint().owner();
        let config = &shared.config;
        let core = Core {
            service,
            memory: Memory::new(
                shared.admission.clone(),
                owner,
                config.records,
                config.inline.reply,
            )?,
            mailbox: Mailbox::new(cx),
            is_expecting: false,
            counts: Counts::default(),
            served_at: None,
            is_draining: false,
            head: Vec::new(),
        };
        let budget = owner.budget().clone();
        let traffic = Traffic::new(config.protocol, Role::Server, &budget);
        cx.count_refusals(&traffic, &[]);
        Ok(Self {
            core,
            budget,
            cards,
            traffic,
            clients: Slab::new(),
            keys: ConnectionMap::default(),
            turns: Turns::new(),
            starved: Vec::new(),
            outbound: Vec::new(),
            needs_sweep: false,
            shared,
        })
    }

    /// Makes a newcomer's QP and records, and returns the private data to accept it with.
    fn admit(
        &mut self,
        cx: &mut Context<'_>,
        incoming: &Incoming,
    ) -> Result<(ConnectionId, PrivateData)> {
        let key = self.clients.vacant_key();
        let waker = cx.waker(Wake::Client(key as u32).token());
        let credits = self.shared.config.credits;
        let mut rules = ClientRules::new(&mut self.core.memory, credits, waker, cx.now())?;
        let theirs = PrivateData::parse(incoming.data());
        let inline = self.shared.config.inline;
        let (peer, max_inline_data) = self
            .create(cx, key, incoming, inline.reply.min(theirs.receive))
            .inspect_err(|_| rules.handle_closed(&mut self.core.memory))?;

        let invalidate = cx.device().supports(Features::SEND_INVALIDATE);
        let id = peer.connection();
        self.keys.insert(id, key);
        self.clients.insert(Client {
            peer,
            rules,
            backchannel: Backchannel::new(),
            fetches: VecDeque::new(),
            probe: None,
            meter: None,
            max_inline_data,
            may_invalidate: invalidate && theirs.invalidate,
            takes_empty_reads: false,
            is_starved: false,
        });
        self.core.counts.accepted += 1;
        self.sweep_later(cx);
        Ok((id, PrivateData { invalidate, send: inline.reply, receive: inline.call }))
    }

    /// Makes the QP, and asks the service. It also returns the QP's `max_inline_data`.
    fn create(
        &mut self,
        cx: &mut Context<'_>,
        key: usize,
        incoming: &Incoming,
        inline: usize,
    ) -> Result<(Peer, usize)> {
        let config = &self.shared.config;
        let queues = config.connection().demand(&config.demand());
        let card = self.cards.get_or_try_insert(cx, |cx| Card::new(cx, &self.shared))?;
        let connection = cx.create(&queues, Some(&card.receives))?;
        cx.grant(connection, GUARANTEED)?;
        let max_inline_data = cx.worker().info(connection)?.inline as usize;
        let peer = Peer(Arc::new(peer::Shared {
            connection,
            key,
            address: incoming.peer_addr(),
            max_message: config.max_message,
            inline,
            callbacks: 0.into(),
            buffers: card.memory.buffers.clone(),
            mailbox: self.core.mailbox.clone(),
            is_closing: false.into(),
            is_gone: false.into(),
            gone: event_listener::Event::new(),
        }));
        let verdict = self.core.service.connected(&mut super::Context::of(cx), &peer);
        verdict.inspect_err(|_| peer.0.mark_gone())?;
        Ok((peer, max_inline_data))
    }

    /// Finds a connection, and notes that it has something to do.
    #[inline]
    fn touch(&mut self, id: ConnectionId) -> Option<(&mut Client, &mut Core)> {
        let key = *self.keys.get_mut(id)?;
        self.turns.push(key);
        Some((&mut self.clients[key], &mut self.core))
    }

    fn sweep_later(&mut self, cx: &mut Context<'_>) {
        cx.set_timer_by(after(cx.now(), self.core.memory.admission().sweep_period()), SWEEP);
    }

    /// Closes the clients that have stalled, and frees the room that bursts have left.
    fn sweep(&mut self, cx: &mut Context<'_>) {
        let now = cx.now();
        for (key, client) in self.clients.iter_mut().filter(|(_, it)| !it.peer.is_gone()) {
            if let Err(stalled) = client.rules.handle_sweep(&mut self.core.memory, now) {
                cx.close(client.id(), stalled);
            }
            client.backchannel.handle_sweep(now, self.shared.config.stall_timeout);
            if client.backchannel.poll_callback().is_some() {
                self.turns.push(key);
            }
            if client.fetches.is_empty() {
                client.fetches.shrink_to_fit();
            }
        }
        // The mailbox and this list change places each turn, so both shrink in time.
        self.outbound.shrink_to(self.shared.config.credits as usize);
        if !self.keys.is_empty() {
            self.sweep_later(cx);
        }
    }

    /// Takes what the service has for its clients. `current` has its turn now, and needs no other.
    #[inline]
    fn collect(&mut self, cx: &mut Context<'_>, current: Option<usize>) {
        self.core.mailbox.collect(&mut self.outbound);
        self.core.is_expecting = false;
        self.core.served_at = None;
        for (key, item) in self.outbound.drain(..) {
            let Some(client) = self.clients.get_mut(key) else { continue };
            match item {
                Outbound::Reply(ticket, reply) => {
                    let written = reply.written_len();
                    client.rules.handle_reply(&mut self.core.memory, ticket, written, reply);
                }
                Outbound::Callback(id, xid, message) if id == client.id() => {
                    client.backchannel.handle_callback(xid, message);
                }
                Outbound::Callback(..) => {}
                Outbound::Close(id, cause) => cx.close(id, cause),
            }
            if client.rules.is_finished() {
                self.clients.remove(key);
            } else if current != Some(key) {
                self.turns.push(key);
            }
        }
    }

    /// Posts a client's replies and starts its calls, until it has had its bytes.
    #[inline]
    fn take_turn(&mut self, cx: &mut Context<'_>, key: usize) {
        loop {
            let Some(client) = self.clients.get_mut(key).filter(|it| it.peer.0.is_open()) else {
                return;
            };
            let id = client.id();
            let Some(cx) = &mut cx.on_connection(id) else { return };
            match client.post(cx, &mut self.core, &mut self.turns) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::OverBudget => return self.starve(cx, key),
                // A connection that has ended refuses posts, and reports a better cause by itself.
                Err(error)
                    if error.kind() == ErrorKind::QueueFull || cx.worker().send_room(id) == 0 =>
                {
                    return;
                }
                Err(error) => return cx.close(id, error),
            }
            if client.rules.next_waiting().is_none() {
                return;
            }
            // Short turns cost system calls, and a worker's only client stands in nobody's way. Its
            // send queue still ends the turn.
            if !self.turns.has_room() && self.keys.len() > 1 {
                return self.turns.push(key);
            }
            self.needs_sweep = true;
            match client.start_next(cx, &mut self.core) {
                Started::Call(bytes) => self.turns.spend(bytes),
                Started::Nothing if client.probe.is_some() => continue,
                Started::Nothing => return,
                Started::ShortOfMemory => return self.starve(cx, key),
            }
            // A reply that was made at once counts against this turn, by its true size.
            self.collect(cx, Some(key));
        }
    }

    #[cold]
    fn starve(&mut self, cx: &mut Context<'_>, key: usize) {
        let client = &mut self.clients[key];
        if !mem::replace(&mut client.is_starved, true) {
            debug!(peer = %client.peer.address(), "a client's calls wait for memory");
            self.starved.push(key);
        }
        cx.wait_for_memory(&self.budget, Wake::Memory.token());
    }
}

impl Handler for Driver {
    /// Asks it to add its counts to the totals, and how many receives it has posted.
    type Command = Reply<u32>;

    fn handle_incoming(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        match self.admit(cx, &incoming) {
            Ok((connection, ours)) => cx.accept(incoming, connection, &ours.emit()),
            Err(cause) => return cx.refuse(incoming, cause, &[]),
        }
        Ok(())
    }

    fn handle_connected(&mut self, _: &mut Context<'_>, id: ConnectionId) -> Result<()> {
        let Some(&mut key) = self.keys.get_mut(id) else { return Ok(()) };
        let client = &mut self.clients[key];
        client.meter = Some(self.traffic.meter(client.peer.address().ip()));
        // What the service posted before now was refused.
        self.turns.push(key);
        Ok(())
    }

    #[inline]
    fn handle_message(&mut self, cx: &mut Context<'_>, message: &mut Message) -> Result<()> {
        let Some((client, core)) = self.touch(message.connection()) else { return Ok(()) };
        client.receive(cx, core, message)
    }

    fn handle_completion(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        let Some((client, core)) = self.touch(done.connection()) else { return Ok(()) };
        client.complete(cx, core, done)
    }

    fn handle_writable(&mut self, _: &mut Context<'_>, id: ConnectionId) -> Result<()> {
        self.touch(id);
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, id: ConnectionId, cause: Error) {
        let Some(key) = self.keys.remove(id) else { return };
        self.turns.remove(key);
        let client = &mut self.clients[key];
        client.peer.0.mark_gone();
        client.rules.handle_closed(&mut self.core.memory);
        for fetch in mem::take(&mut client.fetches) {
            client.rules.handle_abandoned(&mut self.core.memory, fetch.ticket);
        }
        client.backchannel = Backchannel::new();

        let is_broken = cause.kind() != ErrorKind::Disconnected;
        self.core.counts.closed += 1;
        self.core.counts.broken += u64::from(is_broken);
        if let Some(mut meter) = client.meter.take().filter(|_| is_broken) {
            meter.error();
        }
        self.core.service.closed(&mut super::Context::of(cx), &client.peer, &cause);
        if client.rules.is_finished() {
            self.clients.remove(key);
        }
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        if token == SWEEP {
            self.sweep(cx);
        } else {
            self.core.service.timer(&mut super::Context::of(cx), token as u32);
        }
        Ok(())
    }

    fn handle_ready(&mut self, cx: &mut Context<'_>, token: u64, ready: Ready) -> Result<()> {
        self.core.expect_replies();
        self.core.service.ready(&mut super::Context::of(cx), token as u32, ready);
        Ok(())
    }

    fn handle_wake(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        match Wake::of(token) {
            Wake::Turn => {}
            Wake::Memory => {
                for key in self.starved.drain(..) {
                    let Some(client) = self.clients.get_mut(key) else { continue };
                    client.is_starved = false;
                    self.turns.push(key);
                }
            }
            Wake::Service(token) => self.core.service.woken(&mut super::Context::of(cx), token),
            Wake::Client(key) => self.turns.push(key as usize),
        }
        Ok(())
    }

    fn handle_command(&mut self, cx: &mut Context<'_>, reply: Self::Command) -> Result<()> {
        self.core.counts.report(cx.rejections(), &mut lock(&self.shared.totals));
        let posted =
            self.cards.iter().map(|(_, card)| Ok(cx.receive_stats(&card.receives)?.posted));
        reply.send(posted.sum());
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        self.collect(cx, None);
        while let Some(key) = self.turns.pop() {
            self.take_turn(cx, key);
        }
        // What the service answers here wakes the worker again, through the mailbox.
        self.core.service.turn_end(&mut super::Context::of(cx));
        if !self.turns.is_empty() {
            cx.waker(Wake::Turn.token()).wake();
        }
        if mem::take(&mut self.needs_sweep) {
            self.sweep_later(cx);
        }
        Ok(())
    }

    fn handle_shutdown(&mut self, cx: &mut Context<'_>, _: Instant) -> Result<()> {
        self.core.counts.report(cx.rejections(), &mut lock(&self.shared.totals));
        self.core.is_draining = true;
        for (_, client) in &mut self.clients {
            client.rules.handle_shutdown();
        }
        Ok(())
    }

    fn handle_device_lost(&mut self, _: &mut Context<'_>, device: &Device, _: Error) -> Result<()> {
        self.cards.remove(device);
        Ok(())
    }

    fn may_retire(&self) -> bool {
        // A client that has gone stays until the service has answered its calls.
        self.clients.is_empty() && self.core.service.may_retire()
    }

    fn is_drained(&self) -> bool {
        self.clients.iter().all(|(_, client)| client.peer.is_gone() || client.rules.is_idle())
            && self.core.service.is_drained()
    }
}
