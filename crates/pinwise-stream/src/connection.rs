//! One stream's QP: it posts what the pipe holds and the flow allows, and feeds the pipe.
//!
//! It runs on the driver's task, and locks the pipe once for each input.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use pinwise::{
    Access, Completion, ConnectionId, Error, ErrorKind, Loan, Operation, Remote, Request, Result,
};
use pinwise_base::sync::lock;
use pinwise_runtime::{Admission, Context, time::after, traffic::Meter, wake_soon};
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
/// How long a writer keeps the peer's slots after its last large write.
const SLOTS_KEPT: Duration = Duration::from_millis(20);

/// What a connection's timers need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Waits<'a> {
    pub(crate) token: u64,
    pub(crate) timeout: Duration,
    pub(crate) admission: &'a Admission,
}

/// A Send that has not completed.
#[derive(Clone, Copy, Debug)]
struct Sent {
    /// It stands for bytes or the end, so a flush waits for it.
    carries_stream: bool,
    /// The capacity of the buffer whose last Write went before it, or 0.
    frees: usize,
}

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
    /// The slots that the peer has not used, oldest first.
    loans: VecDeque<Loan>,
    /// How many of the newest the peer has yet to be told of.
    untold: usize,
    /// The tag of the next revocation.
    next_tag: u64,
    /// A QP completes them in this order.
    sends: VecDeque<Sent>,
    has_sent_end: bool,
    has_sent_dropped: bool,
    busy_until: Option<Instant>,
    /// When a dropped stream gives up. The peer's progress clears it.
    linger_until: Option<Instant>,
    /// When this end gives the peer's slots back, unless it has another large write.
    keeps_slots_until: Option<Instant>,
    /// Since when the peer has had slots and has used none.
    lent_since: Option<Instant>,
    /// Since when the peer has wanted a slot, and the budget has refused every one.
    refused_since: Option<Instant>,
    /// Some once the connection is up.
    pub(crate) meter: Option<Meter>,
}

impl Connection {
    pub(crate) fn new(id: ConnectionId, pipe: Pipe) -> Self {
        let qp = Qp {
            id,
            flow: Flow::new(),
            loans: VecDeque::new(),
            untold: 0,
            next_tag: 0,
            sends: VecDeque::new(),
            has_sent_end: false,
            has_sent_dropped: false,
            busy_until: None,
            linger_until: None,
            keeps_slots_until: None,
            lent_since: None,
            refused_since: None,
            meter: None,
        };
        Self { pipe: Arc::new(Mutex::new(pipe)), qp }
    }

    pub(crate) fn handle_message(&mut self, cx: &mut Context<'_>, message: &[u8]) -> Result<()> {
        let qp = &mut self.qp;
        let message = wire::parse(message)?;
        let used = qp.flow.handle_message(&message)?;
        if message.flags.contains(Flags::STARVED) {
            qp.busy_until = Some(cx.now() + BUSY_PERIOD);
        }
        let pipe = &mut *lock(&self.pipe);
        pipe.inbound.set_wanted(qp.flow.peer_wants(), &mut pipe.share);
        if used.written > 0 {
            pipe.inbound.push_slot(qp.next_tag, used.written);
            qp.count(|meter| meter.received(used.written));
        }
        for loan in qp.loans.drain(..used.slots) {
            cx.worker().revoke(loan, qp.next_tag)?;
            qp.next_tag += 1;
            qp.lent_since = None;
        }
        if let Body::Bytes(bytes @ [_, ..]) = message.body {
            pipe.inbound.push_bytes(bytes);
            qp.count(|meter| meter.received(bytes.len()));
        }
        pipe.peer_has_ended |= message.flags.contains(Flags::END);
        if message.flags.contains(Flags::DROPPED) && !pipe.peer_has_dropped {
            // This is the last word on a flush. Sends that are under way may well have been read.
            pipe.is_unflushed = pipe.outbound.front().is_some() || !qp.flow.is_confirmed();
            pipe.peer_has_dropped = true;
            pipe.discard_outbound();
        }
        Ok(())
    }

    pub(crate) fn handle_completion(&mut self, completion: Completion) -> Result<()> {
        let qp = &mut self.qp;
        if completion.operation() == Operation::Revoke {
            let pipe = &mut *lock(&self.pipe);
            let tag = completion.tag();
            if pipe.inbound.handle_revoked(tag, completion.into_buffer()?, &mut pipe.share) {
                qp.flow.handle_revoked();
            }
            return Ok(());
        }
        completion.result()?;
        if completion.operation() == Operation::Send
            && let Some(Sent { frees: capacity @ 1.., .. }) = qp.sends.pop_front()
        {
            let pipe = &mut *lock(&self.pipe);
            pipe.outbound.release(capacity, &mut pipe.share);
        }
        Ok(())
    }

    /// Posts all that can be posted, and wakes the user. It returns the bytes that it has set going.
    pub(crate) fn advance(&mut self, cx: &mut Context<'_>, waits: Waits<'_>) -> usize {
        let qp = &mut self.qp;
        let mut pipe = lock(&self.pipe);
        pipe.is_driver_due = false;
        let mut bytes = 0;
        match qp.post(cx, &mut pipe, &mut bytes) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::OverBudget => {
                // A slot that needs an MR of its own may never fit beside its pool's.
                match qp.refused_since.map(|since| after(since, waits.timeout)) {
                    Some(deadline) if cx.now() >= deadline => cx.close(qp.id, error),
                    deadline => {
                        if let Some(deadline) = deadline {
                            cx.set_timer_by(deadline, waits.token);
                        }
                        cx.wait_for_memory(pipe.pool.owner().budget(), waits.token);
                    }
                }
            }
            Err(error) => cx.close(qp.id, error),
        }
        if let Some(deadline) = qp.keeps_slots_until.filter(|&until| until > cx.now()) {
            cx.set_timer_by(deadline, waits.token);
        }
        qp.watch_loans(cx, &pipe, waits);
        qp.linger(cx, &pipe, waits);
        qp.wake_user(pipe);
        bytes
    }

    pub(crate) fn close(mut self, cause: Error) {
        let pipe = &mut *lock(&self.pipe);
        self.qp.note_flushed(pipe);
        if !pipe.peer_has_dropped && !self.qp.has_sent_dropped {
            self.qp.count(Meter::error);
        }
        pipe.failure = Some(cause);
        pipe.discard_outbound();
        pipe.inbound.close(&mut pipe.share);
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
        // This end's own bytes need not wait for the memory that the peer's do.
        let lent = self.lend_slots(cx, pipe);
        // A message may follow a Write.
        while self.sends.len() < BUSY_CREDITS as usize
            && self.flow.may_send()
            && cx.worker().send_room(self.id) >= 2
        {
            let Some(len) = self.send_next(cx, pipe)? else { break };
            *bytes += len;
        }
        lent
    }

    /// Lends the slots that the peer wants, as far as there is memory for them.
    fn lend_slots(&mut self, cx: &mut Context<'_>, pipe: &mut Pipe) -> Result<()> {
        let refused_since = self.refused_since.take();
        while matches!(pipe.holder, Holder::User) && cx.worker().send_room(self.id) > 2 {
            match self.lend_slot(cx, pipe) {
                Ok(true) => {}
                Ok(false) => break,
                // One of those will come back.
                Err(error)
                    if error.kind() == ErrorKind::OverBudget && pipe.inbound.has_slots_in_use() =>
                {
                    break;
                }
                Err(error) => {
                    self.refused_since = refused_since.or(Some(cx.now()));
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn lend_slot(&mut self, cx: &mut Context<'_>, pipe: &mut Pipe) -> Result<bool> {
        let has_lent = !self.loans.is_empty();
        let Some(slot) = pipe.inbound.take_slot(has_lent, &pipe.pool, &mut pipe.share)? else {
            return Ok(false);
        };
        let loan = cx.worker().lend(self.id, slot, Access::WRITE).map_err(|refused| {
            pipe.inbound.drop_slot(refused.value, &mut pipe.share);
            refused.error
        })?;
        self.loans.push_back(loan);
        self.untold += 1;
        Ok(true)
    }

    /// Tells the flow what large writes need from now on.
    fn update_wanted(&mut self, now: Instant, pipe: &Pipe, is_open: bool) {
        let front = pipe.outbound.front();
        if let Some(capacity) = front.and_then(Run::capacity) {
            self.flow.handle_buffer(capacity);
            self.keeps_slots_until = Some(now + SLOTS_KEPT);
            return;
        }
        let is_over = !is_open && front.is_none();
        if self.keeps_slots_until.take_if(|until| is_over || now >= *until).is_some() {
            self.flow.handle_idle();
        }
    }

    /// Sends one message if there is a reason to, and returns how many bytes of the stream it stands for.
    fn send_next(&mut self, cx: &mut Context<'_>, pipe: &mut Pipe) -> Result<Option<usize>> {
        let is_dropped = !matches!(pipe.holder, Holder::User);
        let is_open = !is_dropped && pipe.writing == Writing::Open;
        let wants_flush = pipe.is_flushing || !is_open;
        self.update_wanted(cx.now(), pipe, is_open);
        let mut flags = Flags::empty();
        flags.set(Flags::LENDS, self.untold > 0);
        let mut len = 0;
        let mut slot = None;
        match pipe.outbound.front() {
            Some(Run::Ring(_)) if self.untold > 0 => {}
            Some(&Run::Ring(waiting)) => len = waiting.min(PAYLOAD).min(self.flow.window()),
            Some(_) => slot = self.flow.slot(),
            None => {
                let may_end = !self.has_sent_end && !matches!(pipe.holder, Holder::Nobody);
                flags.set(Flags::END, !is_open && may_end);
                flags.set(Flags::FLUSH, wants_flush && self.flow.must_ask_to_flush());
            }
        }
        flags.set(Flags::DROPPED, is_dropped && !self.has_sent_dropped);
        if len == 0 && slot.is_none() && flags.is_empty() && !self.flow.owes_update() {
            return Ok(None);
        }

        // Nothing after this can fail for want of memory. The header is written last.
        let body_len = len + self.untold * Remote::BYTES;
        let mut message = pipe.pool.take(size_of::<Header>() + body_len)?;
        message.set_len(size_of::<Header>())?;
        pipe.outbound.pop_bytes(len, &mut message);
        for loan in self.loans.range(self.loans.len() - mem::take(&mut self.untold)..) {
            message.extend_from(&loan.remote().to_bytes())?;
            self.flow.lend(loan.remote().len());
        }
        let (written, frees) = match slot {
            Some(slot) => self.write_to(slot, cx, pipe)?,
            None => (0, 0),
        };
        let has_more = pipe.outbound.front().is_some();
        if written > 0 && wants_flush && !has_more {
            flags |= Flags::FLUSH;
        }
        let is_busy = has_more || written > 0 || flags.contains(Flags::LENDS);
        flags.set(Flags::STARVED, is_busy && self.flow.is_nearly_starved());
        let header = self.flow.send(flags, len, written);
        message[..size_of::<Header>()].copy_from_slice(header.as_bytes());

        cx.worker().post(self.id, Request::send(message))?;
        let stream_bytes = len + written;
        let carries_stream = stream_bytes > 0 || flags.contains(Flags::END);
        self.sends.push_back(Sent { carries_stream, frees });
        self.has_sent_end |= flags.contains(Flags::END);
        self.has_sent_dropped |= flags.contains(Flags::DROPPED);
        if stream_bytes > 0 {
            self.count(|meter| meter.sent(stream_bytes));
            self.linger_until = None;
        }
        Ok(Some(stream_bytes))
    }

    /// Writes what fits of the first buffer. It returns how much that is, and the capacity that the
    /// next Send's completion frees.
    fn write_to(
        &mut self,
        slot: Remote,
        cx: &mut Context<'_>,
        pipe: &mut Pipe,
    ) -> Result<(usize, usize)> {
        let (piece, frees) = pipe.outbound.pop_piece(slot.len());
        cx.worker().post(self.id, Request::write(&piece, slot).signalled(false))?;
        Ok((piece.len(), frees))
    }

    /// A peer gives back the slots that it does not need, unless it has stopped. Once that has lasted
    /// for the timeout, it loses its stream if the streams are short of memory and would gain some.
    fn watch_loans(&mut self, cx: &mut Context<'_>, pipe: &Pipe, waits: Waits<'_>) {
        if self.loans.is_empty() {
            return;
        }
        let Waits { token, timeout, admission } = waits;
        let now = cx.now();
        let since = self.lent_since.get_or_insert(now);
        if now >= after(*since, timeout) {
            // A stream gets at most half of what the others leave, so one alone never comes here.
            if admission.held() > admission.limit() / 2 && pipe.inbound.reclaimable() > 0 {
                let message = format!("the peer left its buffers unused for {timeout:?}");
                cx.close(self.id, Error::new(ErrorKind::TimedOut, message));
            }
            *since = now;
        }
        cx.set_timer_by(after(*since, timeout), token);
    }

    /// Closes a dropped stream once it has said all, or the peer has taken nothing for `timeout`.
    fn linger(&mut self, cx: &mut Context<'_>, pipe: &Pipe, waits: Waits<'_>) {
        let Waits { token, timeout, .. } = waits;
        let is_done = match pipe.holder {
            Holder::User => return,
            Holder::Nobody => true,
            Holder::Lingering { .. } => {
                let has_said_all = self.has_sent_end && self.has_sent_dropped;
                let is_safe = self.sends.is_empty() && self.flow.is_confirmed();
                pipe.peer_has_dropped || has_said_all && is_safe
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
        let is_sending = self.sends.iter().any(|sent| sent.carries_stream);
        let is_sent = pipe.outbound.front().is_none() && !is_sending;
        if is_sent && self.flow.is_confirmed() && !pipe.peer_has_dropped {
            pipe.is_unflushed = false;
            pipe.is_flushing = false;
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
