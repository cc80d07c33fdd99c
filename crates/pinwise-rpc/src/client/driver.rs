//! The client's handler: it gives the [rules](super::rules) their inputs, and does what they ask.
//!
//! Work requests are posted in [`link`](super::link). This module connects, keeps the timer, charges
//! the calls' records and tells the callers.

use std::{
    hash::{BuildHasher, RandomState},
    mem,
    net::SocketAddr,
    pin::Pin,
    time::Instant,
};

use pinwise::{Completion, ConnectionId, Device, Error, Features, Operation, Owner, Result};
use pinwise_runtime::{
    Context, Handler, HeapAccount, PeerSinks, Reply,
    traffic::{Role, Traffic},
};

use super::{
    ClientConfig, ClientStats, Response,
    card::Card,
    chunks::Chunks,
    job::{InlineReply, Job, Message, Real},
    link::{Link, note_reply},
    rules::{self, Action, Rules, Terms},
};
use crate::wire::{
    header::{Header, Kind},
    private_data::{PrivateData, Thresholds},
    rpc::is_reply,
};

/// The token of the one timer, and of the wait for memory.
const TOKEN: u64 = 0;

/// The heap of a call: its place in a queue that grows by doubling, and the channel to its caller.
const CALL_BYTES: usize = 2 * size_of::<Job>() + size_of::<Result<Response>>() + 128;

pub(super) enum Command {
    /// Makes the first connection. Its failure is final.
    Connect(Reply<()>),
    Call(Terms, Reply<Response>, Message),
    Spawn(Pin<Box<dyn Future<Output = ()> + Send>>),
    Stats(Reply<ClientStats>),
}

pub(super) struct Driver {
    rules: Rules<Real>,
    link: Option<Link>,
    server: SocketAddr,
    config: ClientConfig,
    card: Card,
    owner: Owner,
    traffic: Traffic,
    /// Who waits for the first connection.
    first: Option<Reply<()>>,
    /// What the server was told of remote invalidation at the last dial.
    allows_invalidation: bool,
    heap: HeapAccount,
    /// For the most calls that it has had since it was last found idle.
    charged: usize,
    /// When this turn took its first call. The turn itself may have begun before that was submitted.
    taken_at: Option<Instant>,
    /// The counters that the rules know nothing of.
    inline: Thresholds,
    invalidations: u64,
}

impl Driver {
    pub(super) fn new(server: SocketAddr, config: ClientConfig, card: Card, owner: Owner) -> Self {
        let seed = RandomState::new().hash_one(server);
        Self {
            rules: Rules::new(server, config.depth, config.invalidation, seed),
            link: None,
            server,
            card,
            traffic: Traffic::new(config.protocol, Role::Client, owner.budget()),
            config,
            first: None,
            allows_invalidation: false,
            heap: HeapAccount::new(&owner),
            owner,
            charged: 0,
            taken_at: None,
            inline: Thresholds::default(),
            invalidations: 0,
        }
    }

    fn dial(&mut self, cx: &mut Context<'_>, allow_invalidation: bool) -> Result<()> {
        // Routes change, and cards come and go.
        let device = cx.endpoint().route(None, self.server)?;
        cx.set_device(&device)?;
        self.card.move_to(&device)?;
        let has_windows = device.supports(Features::WINDOWS_TYPE_2);
        self.allows_invalidation = allow_invalidation && has_windows;
        let id =
            cx.create(&self.config.connection(&device).demand(&self.config.demand(&device)), None)?;
        let Thresholds { call, reply } = self.config.inline;
        let data = PrivateData { invalidate: self.allows_invalidation, send: call, receive: reply };
        cx.connect(id, self.server, &data.emit());
        Ok(())
    }

    fn note_closed(&mut self, cx: &Context<'_>, cause: Error) {
        // A dial has failed, or calls were under way. An idle connection that ends has done no harm.
        if self.link.is_none() || self.rules.calls() > 0 {
            self.count_error();
        }
        if let Some(first) = self.first.take() {
            first.send(Err(cause.clone()));
        }
        self.rules.handle_closed(cx.now(), cause);
        self.link = None;
    }

    /// Has the budget cover one more call's records. Those within the depth are taken although it is
    /// full: they are few, and their replies may be what frees memory.
    #[inline]
    fn charge_call(&mut self) -> Result<()> {
        let calls = self.rules.calls() + 1;
        if calls * CALL_BYTES <= self.charged {
            return Ok(());
        }
        match self.heap.resize(&mut self.charged, calls * CALL_BYTES) {
            Err(refusal) if calls > self.config.depth as usize => Err(refusal),
            _ => Ok(()),
        }
    }

    /// Sends for as long as credits, the send queue and memory last.
    #[inline]
    fn transmit(&mut self, cx: &mut Context<'_>) {
        let Some(link) = &mut self.link else { return };
        let now = cx.now();
        let mut unflushed = 0;
        while let Some(transmit) = self.rules.poll_transmit(now) {
            let worker = cx.worker();
            let xid = transmit.xid;
            let outcome = if transmit.needs_receive {
                link.post_receive(worker).map(|()| self.rules.handle_receive_posted())
            } else {
                unflushed += 1;
                link.send(worker, transmit).map(|()| self.rules.handle_sent(xid))
            };
            if let Err(obstacle) = outcome {
                self.rules.handle_unsent(now, obstacle);
            }
            if unflushed == self.rules.batch() {
                unflushed = 0;
                worker.flush();
            }
        }
    }

    #[inline]
    fn receive(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        let id = done.connection();
        let invalidated = done.invalidated().is_some();
        let message = done.into_buffer()?;
        let (header, rest) = Header::parse(&message).map_err(|malformed| malformed.error)?;
        // This client takes no calls from the server, whose XIDs are its own.
        let is_inline = matches!(header.kind, Kind::Plain | Kind::Inline(_));
        let reply = if is_inline && !is_reply(rest) || matches!(header.kind, Kind::Done) {
            rules::Reply::Stray
        } else {
            self.rules.handle_reply(cx.now(), header.xid, header.credits)
        };
        let mut call = match reply {
            rules::Reply::Call(call) => call,
            rules::Reply::Probe => return Ok(()),
            rules::Reply::Stray => return Ok(cx.worker().receive(id, message, 0)?),
        };
        self.invalidations += u64::from(invalidated);

        let at = message.len() - rest.len();
        if let Err(error) = note_reply(&mut call, &header.kind) {
            self.fail(call.caller.take(), error);
        }
        let inline = is_inline.then_some((message, at));
        let Some(chunks) = &mut call.loans else {
            self.finish(cx, call, inline);
            return Ok(());
        };
        chunks.inline_reply = inline;
        match chunks.revoke(cx.worker(), self.rules.next_tag())? {
            0 => self.finish(cx, call, None),
            awaited => self.rules.handle_revoking(call, awaited),
        }
        Ok(())
    }

    /// A chunk is read only once the server can no longer change it.
    fn take_back(&mut self, cx: &Context<'_>, done: Completion) {
        let Some((tag, chunk)) = Chunks::awaiter(done.tag()) else { return };
        let finished = self.rules.handle_revoked(tag, |call| {
            call.loans.get_or_insert_default().take_back(chunk, done.into_buffer());
        });
        if let Some(call) = finished {
            self.finish(cx, call, None);
        }
    }

    #[inline]
    fn finish(&mut self, cx: &Context<'_>, mut call: Job, inline: Option<InlineReply>) {
        let Some(caller) = call.caller.take() else { return };
        let latency = cx.now() - call.began;
        let len = inline.as_ref().map_or(0, |(message, _)| message.len())
            + call.loans.as_ref().map_or(0, |chunks| chunks.received());
        match call.into_response(inline, &self.card.buffers.pool) {
            Ok(response) => {
                if let Some(link) = &mut self.link {
                    link.meter.received(len);
                    link.meter.call(latency);
                }
                caller.send(Ok(response));
            }
            Err(error) => self.fail(Some(caller), error),
        }
    }

    #[cold]
    fn fail(&mut self, caller: Option<Reply<Response>>, error: Error) {
        tracing::debug!(peer = %self.server, %error, "a call failed");
        self.count_error();
        if let Some(caller) = caller {
            caller.send(Err(error));
        }
    }

    fn count_error(&mut self) {
        match &mut self.link {
            Some(link) => link.meter.error(),
            None => self.traffic.error(self.server.ip()),
        }
    }

    fn stats(&self) -> ClientStats {
        ClientStats {
            invalidations: self.invalidations,
            call_inline: self.inline.call,
            reply_inline: self.inline.reply,
            ..self.rules.stats().clone()
        }
    }
}

impl Handler for Driver {
    type Command = Command;

    #[inline]
    fn handle_command(&mut self, cx: &mut Context<'_>, command: Command) -> Result<()> {
        match command {
            Command::Connect(reply) => {
                self.first = Some(reply);
                self.rules.handle_connect();
            }
            Command::Call(terms, caller, message) => match self.charge_call() {
                Ok(()) => {
                    let now = *self.taken_at.get_or_insert_with(Instant::now);
                    self.rules.handle_call(now, terms, caller, message);
                }
                Err(refusal) => self.fail(Some(caller), refusal.context("cannot queue the call")),
            },
            Command::Spawn(task) => {
                cx.spawn(task);
            }
            Command::Stats(reply) => reply.send(Ok(self.stats())),
        }
        Ok(())
    }

    fn handle_connected(&mut self, cx: &mut Context<'_>, id: ConnectionId) -> Result<()> {
        let info = cx.worker().info(id)?;
        let server = PrivateData::parse(&info.peer_data);
        let ours = self.config.inline;
        self.inline =
            Thresholds { call: ours.call.min(server.receive), reply: ours.reply.min(server.send) };
        let device = cx.worker().device();
        self.link = Some(Link {
            id,
            inline: self.inline,
            max_inline_data: info.inline as usize,
            // A server that says nothing of its size may have Linux's.
            receive_size: self.inline.reply.max(ours.call),
            depth: self.config.depth,
            allows_invalidation: self.allows_invalidation,
            sinks: PeerSinks::new(device, device.domain(), &self.card.buffers.pool),
            buffers: self.card.buffers.clone(),
            meter: self.traffic.meter(self.server.ip()),
            head: Vec::new(),
        });
        self.rules.handle_connected();
        if let Some(first) = self.first.take() {
            first.send(Ok(()));
        }
        Ok(())
    }

    #[inline]
    fn handle_completion(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        match done.operation() {
            Operation::Receive => return self.receive(cx, done),
            Operation::ReceiveWrite => {
                return Err(Error::protocol("the server sent immediate data"));
            }
            Operation::Revoke => self.take_back(cx, done),
            _ => {}
        }
        // Whatever completes gives back its slot of the send queue, and its memory.
        self.rules.handle_room();
        Ok(())
    }

    fn handle_writable(&mut self, _: &mut Context<'_>, _: ConnectionId) -> Result<()> {
        self.rules.handle_room();
        Ok(())
    }

    fn handle_wake(&mut self, _: &mut Context<'_>, _: u64) -> Result<()> {
        self.rules.handle_room();
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, _: ConnectionId, cause: Error) {
        self.note_closed(cx, cause);
    }

    /// The calls wait for another card, as they would for a server that restarts.
    fn handle_device_lost(&mut self, _: &mut Context<'_>, device: &Device, _: Error) -> Result<()> {
        self.card.forget(device)
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, _: u64) -> Result<()> {
        self.rules.handle_timeout(cx.now());
        if self.rules.calls() == 0 {
            self.heap.release(mem::take(&mut self.charged));
        }
        Ok(())
    }

    #[inline]
    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        self.taken_at = None;
        self.transmit(cx);
        while let Some(action) = self.rules.poll_action() {
            match action {
                Action::Dial { allow_invalidation } => {
                    if let Err(cause) = self.dial(cx, allow_invalidation) {
                        self.note_closed(cx, cause);
                    }
                }
                Action::Close(cause) => {
                    if let Some(link) = &self.link {
                        cx.close(link.id, cause);
                    }
                }
                Action::Fail(caller, error) => self.fail(Some(caller), error),
                Action::WaitForMemory => cx.wait_for_memory(self.owner.budget(), TOKEN),
            }
        }
        if let Some(deadline) = self.rules.poll_timeout() {
            cx.set_timer_by(deadline, TOKEN);
        }
        Ok(())
    }
}
