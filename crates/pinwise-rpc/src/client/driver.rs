//! The client's thread: it connects, sends what has a credit, and hands replies back.

use std::{
    mem,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{
    Buffer, ByteSize, Completion, ConnectionId, Error, ErrorKind, Features, Operation, Result,
    Worker,
};
use pinwise_runtime::{
    Backoff, Context, Handler, HeapAccount, Reply, SinkPool, time::MEMORY_RETRY,
};

use super::{
    ClientConfig, ClientStats, Response,
    calls::Calls,
    chunks::Chunks,
    config::WAITING,
    job::Job,
    shape::{Form, Shape, Thresholds},
    tasks::{Task, Tasks},
};
use crate::{
    buffers::Buffers,
    send::SendRequest,
    wire::{
        header::{ChunkLists, Header, Kind, RdmaError},
        private_data::PrivateData,
        rpc::is_reply,
    },
};

/// The timers' tokens.
const DIAL: u64 = 0;
const DEADLINE: u64 = 1;
const MEMORY: u64 = 2;

/// How long a call that the budget refuses tries again while no other call is in flight. The memory
/// may be held by its own caller.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(1);

/// The heap of a call: its place in a queue that grows by doubling, and the channel to its caller.
const CALL_BYTES: usize = 2 * size_of::<Job>() + size_of::<Result<Response>>() + 128;

pub(super) enum Command {
    /// Makes the first connection. Its failure is final.
    Connect(Reply<()>),
    Call(Job),
    Spawn(Task),
    Stats(Reply<ClientStats>),
}

enum State {
    /// Nothing is tried until there is a call.
    Down,
    /// Waiting to try again.
    BackingOff,
    Dialling,
    Up(Established),
}

/// What became of a call that met no error.
enum Outcome {
    Sent,
    /// One of its chunks is an MR, and this connection lets the server invalidate keys. That fails on
    /// some devices, and ruins the MR on others.
    NeedsNewConnection,
}

#[derive(Clone, Copy)]
struct Established {
    id: ConnectionId,
    inline: Thresholds,
    max_inline_data: usize,
}

pub(super) struct Driver {
    server: SocketAddr,
    config: ClientConfig,
    buffers: Arc<Buffers>,
    sinks: SinkPool,
    state: State,
    backoff: Backoff,
    first: Option<Reply<()>>,
    /// Why the last connection ended, until a reply has come on another.
    failure: Option<Error>,
    calls: Calls<Job>,
    heap: HeapAccount,
    /// For the most calls that it has had since it was last found idle.
    charged: usize,
    /// Answered calls whose chunks are being revoked, each with its Send.
    revoking: Vec<(Job, Option<(Buffer, usize)>)>,
    /// One for each call in flight, and perhaps one for the next. An idle client has none.
    receives: usize,

    starved_since: Option<Instant>,

    tasks: Tasks,
    head: Vec<u8>,
    stats: ClientStats,
}

impl Driver {
    pub(super) fn new(
        cx: &mut Context<'_>,
        server: SocketAddr,
        mut config: ClientConfig,
        buffers: Arc<Buffers>,
    ) -> Self {
        let device = cx.worker().device().clone();
        config.invalidation &= device.supports(Features::WINDOWS_TYPE_2);
        Self {
            server,
            sinks: SinkPool::new(&device, device.domain(), &buffers.pool),
            buffers,
            state: State::Down,
            backoff: Backoff::new(Duration::from_millis(10), Duration::from_secs(2)),
            first: None,
            failure: None,
            calls: Calls::new(config.depth),
            heap: HeapAccount::new(cx.worker().device().domain().owner()),
            charged: 0,
            revoking: Vec::new(),
            receives: 0,

            starved_since: None,

            tasks: Tasks::default(),
            head: Vec::new(),
            stats: ClientStats::default(),
            config,
        }
    }

    fn dial(&mut self, cx: &mut Context<'_>) {
        let ClientConfig { invalidation: invalidate, inline, .. } = self.config;
        match cx.create(&self.config.connection().demand(&self.config.demand()), None) {
            Ok(id) => {
                self.state = State::Dialling;
                let data = PrivateData { invalidate, send: inline, receive: inline };
                cx.connect(id, self.server, &data.emit());
            }
            Err(error) => self.rest(cx, error),
        }
    }

    fn rest(&mut self, cx: &mut Context<'_>, cause: Error) {
        if let Some(first) = self.first.take() {
            first.send(Err(cause.clone()));
        }
        self.state = State::BackingOff;
        self.failure = Some(cause);
        cx.set_timer(cx.now() + self.backoff.next_delay(), DIAL);
    }

    /// Has the budget cover one more call's records. Those within the depth are taken although it is
    /// full: they are few, and their replies may be what frees memory.
    #[inline]
    fn charge_call(&mut self) -> Result<()> {
        let calls = self.calls.waiting() + self.calls.in_flight() + 1;
        if calls * CALL_BYTES <= self.charged {
            return Ok(());
        }
        match self.heap.resize(&mut self.charged, calls * CALL_BYTES) {
            Err(refusal) if calls > self.config.depth as usize => Err(refusal),
            _ => Ok(()),
        }
    }

    fn expire(&mut self, cx: &mut Context<'_>) {
        let next = self.calls.expire(cx.now(), |job| {
            let what = format!("{} did not answer the call within {:?}", self.server, job.timeout);
            job.fail(match &self.failure {
                Some(cause) => cause.clone().context(what).with_kind(ErrorKind::TimedOut),
                None => Error::new(ErrorKind::TimedOut, what),
            });
        });
        if let Some(deadline) = next {
            cx.set_timer_by(deadline, DEADLINE);
        }
        if self.calls.shrink_if_empty() {
            self.heap.release(mem::take(&mut self.charged));
        }
        self.leave_if_stuck(cx);
    }

    fn leave_if_stuck(&mut self, cx: &mut Context<'_>) {
        if let State::Up(conn) = self.state
            && self.calls.is_stuck(cx.now())
        {
            let cause = "the server let every call in flight pass its deadline";
            self.leave(cx, conn, Error::new(ErrorKind::TimedOut, cause));
        }
    }

    fn leave(&mut self, cx: &mut Context<'_>, conn: Established, cause: Error) {
        // While `Dialling`, no call is sent and no connection is begun. `handle_closed` ends that.
        cx.close(conn.id, cause);
        self.state = State::Dialling;
    }

    /// Sends calls for as long as credits, the send queue and memory last.
    fn send_calls(&mut self, cx: &mut Context<'_>, conn: Established) {
        let now = cx.now();
        let mut batch = 0;
        while let Some(mut job) = self.calls.next() {
            let error = match self.send(cx.worker(), conn, &mut job) {
                Ok(Outcome::Sent) => {
                    self.stats.resent += u64::from(job.attempts > 0);
                    job.attempts += 1;
                    self.starved_since = None;
                    self.calls.sent(job);
                    batch += 1;
                    if batch % self.calls.batch() == 0 {
                        cx.worker().flush();
                    }
                    continue;
                }
                Ok(Outcome::NeedsNewConnection) => {
                    // Calls in flight end first, or the server would run them twice.
                    if self.calls.in_flight() == 0 {
                        self.config.invalidation = false;
                        let cause = "a chunk has no window, so remote invalidation has to end";
                        self.leave(cx, conn, Error::new(ErrorKind::Unsupported, cause));
                    }
                    return self.calls.put_back(job);
                }
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::QueueFull => {}
                ErrorKind::OverBudget if self.may_wait_for_memory(now) => {
                    cx.set_timer_by(now + MEMORY_RETRY, MEMORY);
                }
                // The connection is sound, so the fault is this call's alone.
                kind if kind == ErrorKind::OverBudget || cx.worker().send_room(conn.id) > 0 => {
                    job.fail(error.context("cannot send the call"));
                    continue;
                }
                _ => self.leave(cx, conn, error),
            }
            return self.calls.put_back(job);
        }
    }

    fn may_wait_for_memory(&mut self, now: Instant) -> bool {
        self.calls.in_flight() + self.revoking.len() > 0
            || now < *self.starved_since.get_or_insert(now) + MEMORY_TIMEOUT
    }

    #[inline]
    fn send(&mut self, worker: &mut Worker, conn: Established, job: &mut Job) -> Result<Outcome> {
        // The reply's receive is posted before the call goes, so that the server always finds one.
        if self.receives <= self.calls.in_flight() {
            worker.receive(conn.id, self.buffers.pool.take(self.config.inline)?, 0)?;
            self.receives += 1;
        }
        let shape = Shape::of(&job.body, job.expected, conn.inline);
        let kind = if shape == (Shape { form: Form::Whole, write: None, reply: None }) {
            Kind::Inline(ChunkLists::default())
        } else {
            if shape.form != Form::Whole {
                job.body.register(&self.buffers)?;
            }
            let chunks = job.chunks.get_or_insert_default();
            let kind = chunks.lend(worker, conn.id, &self.sinks, &job.body, shape)?;
            if self.config.invalidation && !chunks.are_windows() {
                return Ok(Outcome::NeedsNewConnection);
            }
            kind
        };
        self.head.clear();
        Header::emit(job.xid, self.config.depth, &kind, &mut self.head);
        let body = match shape.form {
            Form::Whole => Some((&job.body, 0)),
            Form::Reduced => Some((&job.body, job.body.items.len())),
            Form::Long => None,
        };
        let connection = conn.id;
        let max_inline_data = conn.max_inline_data;
        let send_request =
            SendRequest { connection, max_inline_data, body, invalidate: None, tag: None };
        send_request.post(worker, &self.buffers, &mut self.head)?;
        Ok(Outcome::Sent)
    }

    #[inline]
    fn receive(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        let id = done.connection();
        let invalidated = done.invalidated().is_some();
        let message = done.into_buffer()?;
        let (header, rest) = Header::parse(&message).map_err(|malformed| malformed.error)?;
        // This client takes no calls from the server, whose XIDs are its own.
        let is_call = matches!(header.kind, Kind::Inline(_)) && !is_reply(rest);
        let is_answer = !is_call && header.kind != Kind::Done;
        let Some(mut job) =
            is_answer.then(|| self.calls.answered(header.xid, header.credits)).flatten()
        else {
            // It answers no call in flight, so its receive is still needed for a reply.
            return Ok(cx.worker().receive(id, message, 0)?);
        };
        self.receives -= 1;
        self.stats.calls += 1;
        self.stats.credits = header.credits;
        self.stats.invalidations += u64::from(invalidated);
        // Only a reply resets the backoff. Otherwise a server that accepts and then closes would
        // always be redialled at the shortest interval.
        if self.failure.take().is_some() {
            self.backoff.reset();
        }

        let at = message.len() - rest.len();
        let outcome = match &header.kind {
            Kind::Inline(lists) if job.chunks.is_none() && *lists == ChunkLists::default() => {
                Ok(true)
            }
            Kind::Inline(lists) => {
                job.chunks.get_or_insert_default().note(lists, false).map(|()| true)
            }
            Kind::Long(lists) => {
                job.chunks.get_or_insert_default().note(lists, true).map(|()| false)
            }
            Kind::Error(RdmaError::Version { low, high }) => {
                let what =
                    format!("the server has versions {low} to {high} of RPC-over-RDMA, not 1");
                Err(Error::new(ErrorKind::Unsupported, what))
            }
            Kind::Error(RdmaError::Chunk) | Kind::Done => Err(chunk_error(&job)),
        };
        let inline =
            outcome.map_err(|error| job.fail(error)).unwrap_or(false).then_some((message, at));
        if let Some(chunks) = &mut job.chunks {
            chunks.revoke(cx.worker(), job.xid)?;
        }
        if job.chunks.as_ref().is_none_or(|chunks| chunks.are_back()) {
            job.finish(inline)
        } else {
            self.revoking.push((job, inline))
        }
        self.leave_if_stuck(cx);
        Ok(())
    }

    /// A chunk is read only once the server can no longer change it.
    fn handle_revoked(&mut self, done: Completion) {
        let tag = done.tag();
        let xid = Chunks::awaiter(done.tag());
        let Some(index) = self.revoking.iter().position(|(job, _)| Some(job.xid) == xid) else {
            return;
        };
        let job = &mut self.revoking[index].0;
        let chunks = job.chunks.get_or_insert_default();
        match done.into_buffer().map(|buffer| chunks.take_back(tag, buffer)) {
            Ok(()) if !chunks.are_back() => return,
            Ok(()) => {}
            Err(error) => job.fail(error),
        }
        let (job, inline) = self.revoking.remove(index);
        job.finish(inline);
    }
}

#[cold]
fn chunk_error(job: &Job) -> Error {
    let call = ByteSize::from(job.body.len(0));
    let reply = ByteSize::from(job.expected.whole());
    Error::protocol(format!(
        "the server answered ERR_CHUNK: it takes no call of {call}, or its reply is longer than the \
         {reply} expected"
    ))
}

impl Handler for Driver {
    type Command = Command;

    #[inline]
    fn handle_command(&mut self, cx: &mut Context<'_>, command: Command) -> Result<()> {
        match command {
            Command::Connect(reply) => {
                self.first = Some(reply);
                self.dial(cx);
            }
            // Calls are always taken in, so that their deadlines run.
            Command::Call(mut job) if self.calls.waiting() >= WAITING => {
                let what =
                    format!("cannot send the call: {WAITING} are waiting for {}", self.server);
                job.fail(Error::new(ErrorKind::QueueFull, what));
            }
            Command::Call(mut job) => match self.charge_call() {
                Ok(()) => {
                    cx.set_timer_by(job.deadline, DEADLINE);
                    self.calls.push(job);
                }
                Err(refusal) => job.fail(refusal.context("cannot queue the call")),
            },
            Command::Spawn(task) => self.tasks.start(cx, task),
            Command::Stats(reply) => reply.send(Ok(self.stats.clone())),
        }
        Ok(())
    }

    fn handle_wake(&mut self, _: &mut Context<'_>, token: u64) -> Result<()> {
        self.tasks.poll(token);
        Ok(())
    }

    fn handle_connected(&mut self, cx: &mut Context<'_>, id: ConnectionId) -> Result<()> {
        let info = cx.worker().info(id)?;
        let server = PrivateData::parse(&info.peer_data);
        let ours = self.config.inline;
        let inline = Thresholds { call: ours.min(server.receive), reply: ours.min(server.send) };
        self.state = State::Up(Established { id, inline, max_inline_data: info.inline as usize });
        self.stats.reconnects += u64::from(self.first.is_none());
        self.stats.call_inline = inline.call;
        self.stats.reply_inline = inline.reply;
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
            Operation::Revoke => self.handle_revoked(done),
            _ => {}
        }
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, _: ConnectionId, cause: Error) {
        for job in self.calls.all().filter(|job| job.at_most_once && job.attempts > 0) {
            let lost = cause.clone().context("the server may or may not have run the call");
            job.fail(lost.with_kind(ErrorKind::Disconnected));
        }
        self.calls.disconnected();
        for job in self.calls.all() {
            // Chunks are lent to one connection. A call that is sent again lends new ones.
            job.chunks = None;
        }
        self.receives = 0;
        self.rest(cx, cause);
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        // `MEMORY` needs no arm: any timer is followed by `handle_turn_end`, which sends again.
        match token {
            DIAL => self.state = State::Down,
            DEADLINE => self.expire(cx),
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        match self.state {
            State::Up(conn) => self.send_calls(cx, conn),
            State::Down if self.calls.waiting() > 0 => self.dial(cx),
            _ => {}
        }
        Ok(())
    }
}
