//! One stream's QP: it posts what the pipe holds and the flow allows, and feeds the pipe.
//!
//! It runs on the driver's task, and locks the pipe once for each input.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use pinwise::{
    Access, Buffer, Completion, ConnectionId, Error, ErrorKind, Loan, Operation, Remote, Request,
    Result,
};
use pinwise_base::sync::lock;
use pinwise_runtime::{Context, time::after, traffic::Meter, wake_soon};
use zerocopy::IntoBytes;

use crate::{
    config::BUSY_CREDITS,
    flow::Flow,
    outbound::Run,
    pipe::{Holder, Pipe, Writing},
    wire::{self, Body, CREDITS, Flags, Header, PAYLOAD},
};

/// How long a peer that was starved gets more than its guaranteed credits.
const BUSY_PERIOD: Duration = Duration::from_secs(1);
/// The tag of a Send that a flush waits for.
const CARRIES_STREAM: u64 = 1;

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) pipe: Arc<Mutex<Pipe>>,
    pub(crate) qp: Qp,
}

/// The driver's own part of a stream.
#[derive(Debug)]
pub(crate) struct Qp {
    pub(crate) id: ConnectionId,
    flow: Flow,
    /// Those that the peer has not fetched, oldest first.
    loans: VecDeque<Loan>,
    /// Sends that have not completed.
    sends: u32,
    /// Of those, the ones with bytes or the end.
    stream_sends: u32,
    has_sent_end: bool,
    has_sent_dropped: bool,
    busy_until: Option<Instant>,
    /// When a dropped stream gives up. The peer's progress clears it.
    linger_until: Option<Instant>,
    /// A read whose target there was no room to register. It goes before any other.
    refused_read: Option<Box<RefusedRead>>,
    /// Some once the connection is up.
    pub(crate) meter: Option<Meter>,
}

#[derive(Debug)]
struct RefusedRead {
    target: Buffer,
    source: Remote,
    since: Instant,
}

impl Connection {
    pub(crate) fn new(id: ConnectionId, pipe: Pipe) -> Self {
        let qp = Qp {
            id,
            flow: Flow::new(),
            loans: VecDeque::new(),
            sends: 0,
            stream_sends: 0,
            has_sent_end: false,
            has_sent_dropped: false,
            busy_until: None,
            linger_until: None,
            refused_read: None,
            meter: None,
        };
        Self { pipe: Arc::new(Mutex::new(pipe)), qp }
    }

    pub(crate) fn handle_message(&mut self, cx: &mut Context<'_>, message: &[u8]) -> Result<()> {
        let qp = &mut self.qp;
        let message = wire::parse(message)?;
        let fetched = qp.flow.handle_message(&message)?;
        for loan in qp.loans.drain(..fetched as usize) {
            cx.worker().revoke(loan, 0)?;
            qp.linger_until = None;
        }
        if message.flags.contains(Flags::STARVED) {
            qp.busy_until = Some(cx.now() + BUSY_PERIOD);
        }
        let mut pipe = lock(&self.pipe);
        match message.body {
            Body::Bytes(bytes) => {
                pipe.inbound.push_bytes(bytes);
                qp.count(|meter| meter.received(bytes.len()));
            }
            Body::Offer(remote) => pipe.inbound.push_offer(remote),
        }
        pipe.peer_has_ended |= message.flags.contains(Flags::END);
        if message.flags.contains(Flags::DROPPED) && !pipe.peer_has_dropped {
            // This is the last word on a flush. Sends that are under way may well have been read.
            pipe.is_unflushed = pipe.outbound.front().is_some() || !qp.loans.is_empty();
            pipe.peer_has_dropped = true;
            pipe.discard_outbound();
        }
        Ok(())
    }

    pub(crate) fn handle_completion(&mut self, completion: Completion) -> Result<()> {
        let qp = &mut self.qp;
        match completion.operation() {
            Operation::Read => {
                let buffer = completion.into_buffer()?;
                qp.count(|meter| meter.received(buffer.len()));
                if lock(&self.pipe).inbound.finish_fetch(buffer) {
                    qp.flow.handle_fetched();
                }
            }
            Operation::Revoke => {
                let pipe = &mut *lock(&self.pipe);
                pipe.outbound.release(completion.into_buffer()?, &mut pipe.share);
            }
            _ => {
                completion.result()?;
                qp.sends -= 1;
                qp.stream_sends -= u32::from(completion.tag() == CARRIES_STREAM);
            }
        }
        Ok(())
    }

    /// Posts all that can be posted, and wakes the user. It returns the bytes that it has set going.
    pub(crate) fn advance(&mut self, cx: &mut Context<'_>, token: u64, timeout: Duration) -> usize {
        let qp = &mut self.qp;
        let mut pipe = lock(&self.pipe);
        pipe.is_driver_due = false;
        let mut bytes = 0;
        match qp.post(cx, &mut pipe, &mut bytes) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::OverBudget => {
                // Streams that each hold a target could wait for one another for ever.
                match qp.refused_read.as_ref().map(|read| after(read.since, timeout)) {
                    Some(deadline) if cx.now() >= deadline => cx.close(qp.id, error),
                    deadline => {
                        if let Some(deadline) = deadline {
                            cx.set_timer_by(deadline, token);
                        }
                        cx.wait_for_memory(pipe.pool.owner().budget(), token);
                    }
                }
            }
            Err(error) => cx.close(qp.id, error),
        }
        qp.linger(cx, &pipe, token, timeout);
        qp.wake_user(pipe);
        bytes
    }

    pub(crate) fn close(mut self, cause: Error) {
        let mut pipe = lock(&self.pipe);
        self.qp.note_flushed(&mut pipe);
        if !pipe.peer_has_dropped && !self.qp.has_sent_dropped {
            self.qp.count(Meter::error);
        }
        pipe.failure = Some(cause);
        pipe.discard_outbound();
        for waker in [pipe.reader.take(), pipe.writer.take()].into_iter().flatten() {
            wake_soon(waker);
        }
    }
}

impl Qp {
    fn count(&mut self, count: impl FnOnce(&mut Meter)) {
        if let Some(meter) = &mut self.meter {
            count(meter);
        }
    }

    fn post(&mut self, cx: &mut Context<'_>, pipe: &mut Pipe, bytes: &mut usize) -> Result<()> {
        // A connection that is not up has no room. One that has just ended has none either, and what
        // came before its end must still be delivered.
        if cx.worker().send_room(self.id) == 0 {
            return Ok(());
        }
        let is_busy = self.busy_until.is_some_and(|until| cx.now() < until);
        self.flow.handle_grant(cx.grant(self.id, if is_busy { BUSY_CREDITS } else { CREDITS })?);
        self.flow.handle_unread(pipe.inbound.unread());
        // An offer takes two slots.
        while self.sends < BUSY_CREDITS
            && self.flow.may_send()
            && cx.worker().send_room(self.id) >= 2
        {
            let Some(len) = self.send_next(cx, pipe)? else { break };
            *bytes += len;
        }
        while matches!(pipe.holder, Holder::User) && cx.worker().send_room(self.id) > 0 {
            let (target, source, since) = match self.refused_read.take() {
                Some(read) => (read.target, read.source, read.since),
                None => match pipe.inbound.start_fetch(&pipe.pool, &mut pipe.share)? {
                    Some((target, source)) => (target, source, cx.now()),
                    None => break,
                },
            };
            if let Err(refused) = cx.worker().post(self.id, Request::read(target, source)) {
                let target = refused.value.into_memory();
                self.refused_read = Some(Box::new(RefusedRead { target, source, since }));
                return Err(refused.error);
            }
            *bytes += source.len();
        }
        Ok(())
    }

    /// Sends one message if there is a reason to, and returns how many bytes of the stream it stands for.
    fn send_next(&mut self, cx: &mut Context<'_>, pipe: &mut Pipe) -> Result<Option<usize>> {
        let is_dropped = !matches!(pipe.holder, Holder::User);
        let is_ending = !self.has_sent_end && (is_dropped || pipe.writing != Writing::Open);
        let mut flags = Flags::empty();
        let mut len = 0;
        match pipe.outbound.front() {
            Some(&Run::Ring(waiting)) => len = waiting.min(PAYLOAD).min(self.flow.window()),
            Some(Run::Buffer(_)) => flags.set(Flags::OFFER, self.flow.may_offer()),
            None => flags.set(Flags::END, is_ending && !matches!(pipe.holder, Holder::Nobody)),
        }
        flags.set(Flags::DROPPED, is_dropped && !self.has_sent_dropped);
        if len == 0 && flags.is_empty() && !self.flow.owes_update() {
            return Ok(None);
        }

        // The header is written last, once nothing can fail for want of memory.
        let mut message = pipe.pool.take(size_of::<Header>() + len.max(Remote::BYTES))?;
        message.set_len(size_of::<Header>())?;
        let stream_bytes = if flags.contains(Flags::OFFER) {
            self.lend_next(cx, pipe, &mut message)?
        } else {
            pipe.outbound.pop_bytes(len, &mut message);
            len
        };
        flags.set(Flags::STARVED, self.flow.is_nearly_starved() && pipe.outbound.front().is_some());
        let header = self.flow.send(flags, len);
        message[..size_of::<Header>()].copy_from_slice(header.as_bytes());

        let carries_stream = len > 0 || flags.contains(Flags::END);
        let tag = if carries_stream { CARRIES_STREAM } else { 0 };
        cx.worker().post(self.id, Request::send(message).tag(tag))?;
        self.sends += 1;
        self.stream_sends += u32::from(carries_stream);
        self.has_sent_end |= flags.contains(Flags::END);
        self.has_sent_dropped |= flags.contains(Flags::DROPPED);
        if stream_bytes > 0 {
            self.count(|meter| meter.sent(stream_bytes));
            self.linger_until = None;
        }
        Ok(Some(stream_bytes))
    }

    /// Lends the first buffer that waits, names it in `message`, and returns its length.
    fn lend_next(
        &mut self,
        cx: &mut Context<'_>,
        pipe: &mut Pipe,
        message: &mut Buffer,
    ) -> Result<usize> {
        let buffer = pipe.outbound.pop_buffer().expect("the first run is a buffer");
        let loan = cx.worker().lend(self.id, buffer, Access::READ).map_err(|refused| {
            pipe.outbound.unpop_buffer(refused.value);
            refused.error
        })?;
        let remote = loan.remote();
        self.loans.push_back(loan);
        message.extend_from(&remote.to_bytes())?;
        Ok(remote.len())
    }

    /// Closes a dropped stream once it has said all, or the peer has taken nothing for `timeout`.
    fn linger(&mut self, cx: &mut Context<'_>, pipe: &Pipe, token: u64, timeout: Duration) {
        let is_done = match pipe.holder {
            Holder::User => return,
            Holder::Nobody => true,
            Holder::Lingering { .. } => {
                let has_said_all = self.has_sent_end && self.has_sent_dropped;
                pipe.peer_has_dropped || has_said_all && self.sends == 0 && self.loans.is_empty()
            }
        };
        if is_done {
            cx.close(self.id, Error::new(ErrorKind::Disconnected, "the stream was dropped"));
            return;
        }
        let deadline = *self.linger_until.get_or_insert(after(cx.now(), timeout));
        if cx.now() < deadline {
            cx.set_timer_by(deadline, token);
        } else {
            let message = format!("the peer took no byte of a dropped stream for {timeout:?}");
            cx.close(self.id, Error::new(ErrorKind::TimedOut, message));
        }
    }

    fn note_flushed(&self, pipe: &mut Pipe) {
        let is_sent = pipe.outbound.front().is_none() && self.stream_sends == 0;
        if is_sent && self.loans.is_empty() && !pipe.peer_has_dropped {
            pipe.is_unflushed = false;
            if self.has_sent_end {
                pipe.writing = Writing::Ended;
            }
        }
    }

    fn wake_user(&self, mut pipe: MutexGuard<'_, Pipe>) {
        self.note_flushed(&mut pipe);
        if pipe.is_readable()
            && let Some(reader) = pipe.reader.take()
        {
            wake_soon(reader);
        }
        // A writer waits for room, a flush or the end, and nearly every turn brings one of them nearer.
        if let Some(writer) = pipe.writer.take() {
            wake_soon(writer);
        }
    }
}
