//! Retiring work requests and destroying QPs: taking memory back from the device.
//!
//! This is the hot path, and part of the memory core. Each `unsafe` block names its proof that the
//! device is done.
//!
//! A request is retired on one of two proofs: its own or a later completion, or the destruction of
//! its queue. A failed connection's requests all wait for the second, so that each is reported
//! once, in order, and with the cause.

use std::{collections::VecDeque, hint::cold_path, mem};

use pinwise_verbs::{self as verbs, Extra};

use super::{
    Completion, ConnectionId, Event, Operation, Worker,
    connection::{Conn, Failure, RequestInfo, State},
    event::Arrived,
    handles::SharedId,
    lend,
    request::{Opcode, WrId},
};
use crate::{
    Error, ErrorKind, Status,
    memory::in_flight::{BufferChain, RetiredBuffers, Returned},
};

/// What a successful completion lets a [plain](Conn::is_plain) connection retire next.
#[derive(Clone, Copy)]
enum Plain {
    /// Its own request, which has the send queue's oldest record.
    Send,
    /// That record, which is of an earlier, unsignalled request with a buffer and this `wr_id`.
    EarlierSend(u64),
    /// Its own receive, which is the oldest.
    Receive,
}

impl Plain {
    /// Compares whole ids, which have the connection and the queue in them.
    #[inline(always)]
    fn of(conn: &Conn, id: u64) -> Option<Self> {
        if conn.sends.is_oldest(id) {
            return Some(Self::Send);
        }
        if conn.receives.is_oldest(id) {
            return Some(Self::Receive);
        }
        // Only the ids of the outstanding requests with its opcode follow the oldest so closely.
        // Where numbers wrap, those with the next opcode do, so that must be no receive's. A
        // keepalive has no record.
        const { assert!(Opcode::Receive as u16 == Opcode::Keepalive as u16 + 1) };
        let oldest = conn.sends.oldest_id()?;
        let later = conn.sends.posted().wrapping_sub(oldest as u32);
        (id.wrapping_sub(oldest) <= later.into()).then_some(Self::EarlierSend(oldest))
    }
}

impl Worker {
    /// Retires the next request that the oldest waiting completion vouches for, if that makes one
    /// event and has no other consequence. Otherwise it does nothing.
    ///
    /// The worker's own requests have no records, so their completions never end here.
    ///
    /// # Safety
    ///
    /// A completion waits.
    #[inline(always)]
    pub(super) unsafe fn retire_plain(&mut self) -> Option<Event> {
        // SAFETY: the caller's promise.
        let done = unsafe { self.polled.front() };
        if done.status != Status::Success {
            return None;
        }
        let id = done.id;
        // SAFETY: retiring a request leaves a connection plain.
        let next = match unsafe { self.conns.plain() }.and_then(|conn| Plain::of(conn, id)) {
            Some(next) => next,
            None => self.look_up_plain(id)?,
        };
        // SAFETY: either way the plain connection is the one that was found. The device is done with
        // that queue's oldest record, as it completes in order. A plain connection opens no targets.
        unsafe {
            let conn = self.conns.plain().unwrap_unchecked();
            let oldest = match next {
                Plain::Send => {
                    self.polled.advance();
                    id
                }
                // The completion stays until the requests before its own have been given.
                Plain::EarlierSend(oldest) => oldest,
                // It may end a loan.
                Plain::Receive if matches!(self.polled.front().extra, Extra::Invalidated(_)) => {
                    cold_path();
                    return None;
                }
                Plain::Receive => {
                    return Some(Event::Completed(retire_receive(conn, id, self.polled.advance())));
                }
            };
            let (info, buffers) = conn.sends.retire_oldest(oldest);
            let operation = WrId::operation_of(oldest);
            Some(Event::Completed(succeeded(conn.id, operation, info, buffers.sent())))
        }
    }

    /// What a success is, when it is not of the same connection as the last or not the usual.
    #[cold]
    #[inline(never)]
    fn look_up_plain(&mut self, id: u64) -> Option<Plain> {
        self.conns.look_up_plain(WrId::owner_of(id));
        // SAFETY: it is only looked at.
        let conn = unsafe { self.conns.plain() }?;
        Plain::of(conn, id).or_else(|| {
            let oldest = conn.sends.oldest_id_through(id as u32);
            oldest.filter(|_| WrId::is_of_request(id)).map(Plain::EarlierSend)
        })
    }

    /// Turns all of the completions that wait into events.
    #[inline]
    pub(super) fn settle(&mut self) {
        if !self.polled.is_empty() {
            self.settle_waiting();
        }
    }

    #[inline(never)]
    fn settle_waiting(&mut self) {
        while let Some(done) = self.polled.pop() {
            self.settle_one(&done);
        }
    }

    /// Turns a completion into any number of events.
    #[inline(always)]
    pub(super) fn settle_one(&mut self, done: &verbs::Completion) {
        let Some(id) = WrId::unpack(done.id) else { return };
        if id.opcode == Opcode::SharedReceive {
            return self.retire_shared(id, done);
        }
        let Some(conn) = self.conns.get_mut(id.owner) else { return };
        if done.status != Status::Success {
            return self.note_failure(id, done);
        }
        if conn.send_failed && id.opcode != Opcode::Receive {
            // siw may finish a write behind a read that then fails. Both count as flushed.
            return;
        }
        retire_through(conn, id, done, &mut self.events);
        if conn.loans.is_some() {
            self.note_loans(id.owner, id.opcode, done.extra);
        }
    }

    /// What a successful completion means for its connection's loans.
    fn note_loans(&mut self, index: usize, opcode: Opcode, extra: Extra) {
        let conn = &mut self.conns[index];
        match (opcode, extra) {
            (Opcode::Invalidate, _) => {
                lend::revocation_completed(conn, &mut self.windows, &mut self.events)
            }
            (Opcode::Receive | Opcode::SharedReceive, Extra::Invalidated(key)) => {
                lend::peer_invalidated(conn, key, &mut self.windows);
            }
            _ => {}
        }
        if conn.loans.as_ref().is_some_and(|loans| loans.await_room())
            && self.pending_revocations.last() != Some(&conn.id)
        {
            self.pending_revocations.push(conn.id);
            self.polled.end_quick_polls();
        }
    }

    /// Stops a connection at its first failed completion. Its requests come back when the QP is
    /// destroyed.
    #[cold]
    fn note_failure(&mut self, id: WrId, done: &verbs::Completion) {
        let conn = &mut self.conns[id.owner];
        let first_send = id.opcode != Opcode::Receive && !mem::replace(&mut conn.send_failed, true);
        // A flush follows from something else, which the provider reports as the cause.
        if done.status == Status::Flushed || conn.cold.failure.is_some() {
            return;
        }
        let WrId { opcode, number, .. } = id;
        if first_send && conn.sends.is_outstanding(number) {
            // Those before it went well.
            let before = WrId { number: number.wrapping_sub(1), opcode: Opcode::Send, ..id };
            retire_through(conn, before, &verbs::Completion::default(), &mut self.events);
        }
        let verbs::Completion { status, vendor_code, .. } = *done;
        conn.fail(&mut *self.engine, Failure::Request { opcode, number, status, vendor_code });
    }

    #[inline(always)]
    fn retire_shared(&mut self, id: WrId, done: &verbs::Completion) {
        let Some(queue) = self.shared.get_mut(id.owner) else { return };
        let Some(&connection) = self.by_number.get(&done.qp_number) else { return };
        // SAFETY: that entry holds one receive, and this is its completion.
        let Some((info, buffers)) = (unsafe { queue.in_flight.retire(id.number) }) else { return };

        let conn = &mut self.conns[connection.index()];
        if done.status == Status::Success {
            report_receive(conn, received(conn, info, buffers, done), &mut self.events);
            if conn.loans.is_some() {
                self.note_loans(connection.index(), id.opcode, done.extra);
            }
            return;
        }
        let verbs::Completion { status, vendor_code, .. } = *done;
        let message = format!("receive {} failed: {status}", conn.ends(&*self.engine));
        let error = Error::new(ErrorKind::Request, message);
        report_receive(
            conn,
            failed(connection, Operation::Receive, info, buffers.received(0), status, error),
            &mut self.events,
        );
        if status != Status::Flushed {
            let failure =
                Failure::Request { opcode: id.opcode, number: id.number, status, vendor_code };
            conn.fail(&mut *self.engine, failure);
        }
    }

    /// Destroys a stopped connection's queue pair, gives its requests back, and reports the end.
    pub(super) fn close(&mut self, index: usize, cause: Error) {
        let reservations = self.conns[index].cold.reservations;
        // What has completed is reported as such, and a failure among it explains the close.
        for reservation in reservations {
            self.drain(reservation.cq);
        }

        let conn = &mut self.conns[index];
        let error = conn.explain(&*self.engine, cause);
        conn.cold.endpoints = conn.endpoints(&*self.engine);
        conn.state = State::Closed(error.clone());
        conn.allow(0);
        conn.receive_limit = 0;
        self.events.extend(conn.cold.early.drain(..).map(Event::Completed));
        self.keepalive.forget(conn);
        if let Some(loans) = &mut conn.loans {
            loans.end_all();
        }
        lend::finish_revocations(conn, &mut self.events);
        let id = conn.id;
        let qp = conn.qp;
        let shared = conn.cold.shared;
        let orphaned = conn.orphaned;
        self.by_qp.remove(&qp.id);

        if self.engine.destroy_qp(qp.id).is_ok() {
            // What completed meanwhile must not be left to be taken for a later connection's.
            for reservation in reservations {
                self.drain(reservation.cq);
            }
            // SAFETY: its queue pair is gone.
            unsafe { flush(&mut self.conns[index], &error, &mut self.events) };
            self.by_number.remove(&qp.number);
            self.conns[index].forget_queues();
            for reservation in reservations {
                self.queues.release(&mut *self.engine, reservation);
            }
            if let Some(shared) = shared {
                self.leave_shared(shared);
            }
        } else {
            // The device may still use all that it was given, so that stays, and so does the index.
            self.conns[index].leaked = true;
        }
        if orphaned {
            self.remove(id);
        } else {
            self.events.push_back(Event::Closed(id, error));
        }
    }

    /// Forgets a closed connection whose handle is gone.
    pub(super) fn remove(&mut self, id: ConnectionId) {
        if !self.conns[id.index()].leaked {
            self.conns.remove(id.index());
        }
    }

    /// Counts off one user of a shared receive queue, and destroys it after the last.
    pub(super) fn leave_shared(&mut self, id: SharedId) {
        self.shared[id.index()].users -= 1;
        if self.shared[id.index()].users == 0 {
            self.destroy_shared(id.index());
        }
    }

    fn destroy_shared(&mut self, index: usize) {
        let mut queue = self.shared.remove(index);
        if self.engine.destroy_srq(queue.srq.id).is_ok() {
            // SAFETY: the queue is gone.
            unsafe { queue.in_flight.retire_all() };
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.flush();
        for conn in self.conns.iter_mut().filter(|conn| !conn.is_closed()) {
            if let Some(loans) = &mut conn.loans {
                // A window may be destroyed only once no binding of it can still be carried out.
                self.engine.disconnect(conn.qp.id);
                loans.end_all();
            }
            if self.engine.destroy_qp(conn.qp.id).is_err() {
                continue;
            }
            for in_flight in [&mut conn.sends, &mut conn.receives] {
                // SAFETY: its queue pair is gone.
                unsafe { in_flight.retire(in_flight.posted(), |_, _, _| {}) };
            }
        }
        let shared: Vec<_> = self.shared.iter().map(|(index, _)| index).collect();
        for index in shared {
            self.destroy_shared(index);
        }
    }
}

/// Retires a connection's oldest receive. Every receive has a record, and they complete in order.
///
/// # Safety
///
/// It has this `id`, and `done` says that it succeeded.
#[inline(always)]
unsafe fn retire_receive(conn: &mut Conn, id: u64, done: &verbs::Completion) -> Completion {
    // SAFETY: the caller's promise. Only reads have targets.
    let (info, buffers) = unsafe { conn.receives.retire_oldest(id) };
    received(conn, info, buffers, done)
}

/// Retires a connection's request that succeeded, and all before it in its queue.
#[inline(always)]
fn retire_through(
    conn: &mut Conn,
    id: WrId,
    done: &verbs::Completion,
    events: &mut VecDeque<Event>,
) {
    let connection = conn.id;
    if id.opcode == Opcode::Receive {
        if conn.receives.is_oldest(done.id) {
            // SAFETY: it is the oldest, and this is its completion.
            let completion = unsafe { retire_receive(conn, done.id, done) };
            report_receive(conn, completion, events);
        }
        return;
    }
    if !conn.sends.is_outstanding(id.number) {
        return;
    }
    let wanted = !conn.orphaned;
    // SAFETY: a send queue completes in order, so the device is done with all up to this one. The
    // buffers come from that queue.
    unsafe {
        conn.sends.retire(id.number, |id, info, buffers| {
            if wanted {
                let completion =
                    succeeded(connection, WrId::operation_of(id), info, buffers.sent());
                events.push_back(Event::Completed(completion));
            }
        });
    }
    // The keepalive borrowed a slot for as long as it was outstanding.
    if id.opcode == Opcode::Keepalive {
        conn.send_depth -= 1;
    }
    if conn.owes_writable && wanted && conn.sends.outstanding() < conn.send_depth {
        conn.owes_writable = false;
        events.push_back(Event::Writable(connection));
    }
}

#[inline(always)]
fn report_receive(conn: &mut Conn, completion: Completion, events: &mut VecDeque<Event>) {
    if conn.orphaned && conn.cold.shared.is_none() {
        return;
    }
    match conn.state {
        State::New | State::Connecting => conn.cold.early.push(completion),
        _ => events.push_back(Event::Completed(completion)),
    }
}

/// Reports every outstanding request of a closed connection as failed.
///
/// # Safety
///
/// Its queue pair is destroyed.
unsafe fn flush(conn: &mut Conn, error: &Error, events: &mut VecDeque<Event>) {
    let failed_first = match mem::take(&mut conn.cold.failure) {
        Some(Failure::Request { opcode, number, status, .. }) => Some((opcode, number, status)),
        _ => None,
    };
    // One error for each opcode, as the budget has paid for the events but not for a message in
    // each.
    let mut flushed: Vec<(Opcode, Error)> = Vec::new();
    for in_flight in [&mut conn.sends, &mut conn.receives] {
        let report = |id, info, buffers: RetiredBuffers| {
            let opcode = WrId::opcode_of(id);
            if conn.orphaned {
                return;
            }
            let (status, error) = match failed_first {
                Some((first, at, status)) if (first, at) == (opcode, id as u32) => {
                    (status, error.clone())
                }
                _ => {
                    let known = flushed.iter().position(|(known, _)| *known == opcode);
                    let index = known.unwrap_or_else(|| {
                        let error = error.clone().context(format_args!("{opcode} flushed"));
                        flushed.push((opcode, error));
                        flushed.len() - 1
                    });
                    (Status::Flushed, flushed[index].1.clone())
                }
            };
            let buffers = match opcode {
                Opcode::Receive => buffers.received(0),
                // SAFETY: the opcode is the one that they were posted with.
                _ => unsafe { buffers.sent() },
            };
            let completion = failed(conn.id, opcode.operation(), info, buffers, status, error);
            events.push_back(Event::Completed(completion));
        };
        // SAFETY: the caller's promise.
        unsafe { in_flight.retire(in_flight.posted(), report) };
    }
}

#[inline(always)]
fn succeeded(
    connection: ConnectionId,
    operation: Operation,
    info: RequestInfo,
    buffers: BufferChain,
) -> Completion {
    Completion {
        connection,
        tag: info.tag,
        returned: Returned::succeeded(buffers),
        extra: Arrived::NOTHING,
        len: info.len,
        operation,
    }
}

#[inline(always)]
fn received(
    conn: &Conn,
    info: RequestInfo,
    mut buffers: RetiredBuffers,
    done: &verbs::Completion,
) -> Completion {
    if conn.datagrams {
        cold_path();
        // A device writes all, some or none of the header, and the rest is whatever was there.
        buffers.blank(verbs::UD_HEADER_BYTES);
    }
    let mut operation = Operation::Receive;
    let mut filled = done.len;
    let mut extra = Arrived::NOTHING;
    if !matches!(done.extra, Extra::None) {
        cold_path();
        extra = done.extra.into();
        // A write with immediate data gives the write's length, but puts nothing in the receive's
        // memory.
        if matches!(done.extra, Extra::WriteImmediate(_)) {
            operation = Operation::ReceiveWrite;
            filled = 0;
        }
    }
    let mut completion = succeeded(conn.id, operation, info, buffers.received(filled as usize));
    completion.len = done.len;
    completion.extra = extra;
    completion
}

fn failed(
    connection: ConnectionId,
    operation: Operation,
    info: RequestInfo,
    buffers: BufferChain,
    status: Status,
    error: Error,
) -> Completion {
    let returned = Returned::failed(buffers, status, error);
    Completion { connection, returned, tag: info.tag, extra: Arrived::NOTHING, len: 0, operation }
}
