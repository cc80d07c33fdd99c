//! Polling CQs and destroying QPs: taking memory back from the device.
//!
//! This is the hot path, and part of the memory core. Each `unsafe` block names its proof that the
//! device is done.
//!
//! A request is retired on one of two proofs: its own or a later completion, or the destruction of
//! its queue. A failed connection's requests all wait for the second, so that each is reported
//! once, in order, and with the cause.

use std::{collections::VecDeque, mem};

use pinwise_verbs::{self as verbs, CqId, Extra};
use slab::Slab;

use super::{
    Completion, ConnectionId, Event, Operation, POLL_BATCH, Worker,
    connection::{Conn, Failure, RequestInfo, State},
    handles::SharedId,
    lend,
    request::{Opcode, WrId},
};
use crate::{Error, ErrorKind, Result, Status, memory::in_flight::RetiredBuffers};

impl Worker {
    /// Turns one batch of a queue's completions into events, and returns how many there were.
    #[inline]
    pub(super) fn collect(&mut self, cq: CqId) -> Result<usize> {
        let count = self.engine.poll(cq, &mut self.polled[..])?;
        if count > 0 {
            self.retire_polled(0, count);
        }
        Ok(count)
    }

    /// Turns the polled completions from `next` up to `count` into events.
    pub(super) fn retire_polled(&mut self, mut next: usize, count: usize) {
        while next < count {
            let rest = &self.polled[next..count];
            if WrId::unpack(rest[0].id).is_some_and(|id| id.opcode == Opcode::Receive)
                && let Some(completion) = retire_plain(&mut self.conns, &rest[0])
            {
                self.events.push_back(Event::Completed(completion));
                next += 1;
                continue;
            }
            // A send queue completes in order, so the last of a run retires the whole run in one
            // step.
            let taken = 1 + implied(rest);
            let done = rest[taken - 1];
            next += taken;
            let Some(id) = WrId::unpack(done.id) else { continue };
            if id.opcode == Opcode::SharedReceive {
                self.retire_shared(id, &done);
            } else if let Some(conn) = self.conns.get_mut(id.owner) {
                if conn.send_failed
                    && id.opcode != Opcode::Receive
                    && done.status == Status::Success
                {
                    // siw may finish a write behind a read that then fails. Both count as flushed.
                    continue;
                }
                if done.status == Status::Success {
                    if id.opcode == Opcode::Receive && conn.receives.oldest_is_series() {
                        next += retire_in_series(conn, id, rest, &mut self.events);
                    } else {
                        retire_through(conn, id, &done, &mut self.events);
                    }
                    if conn.loans.is_some() {
                        self.note_loans(id.owner, id.opcode, done.extra);
                    }
                } else {
                    self.note_failure(id, &done);
                }
            }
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

    fn retire_shared(&mut self, id: WrId, done: &verbs::Completion) {
        let Some(queue) = self.shared.get_mut(id.owner) else { return };
        let Some(&connection) = self.by_number.get(&done.qp_number) else { return };
        // SAFETY: that entry holds one receive, and this is its completion.
        let Some((info, buffers)) = (unsafe { queue.in_flight.retire(id.number) }) else { return };

        let conn = &mut self.conns[connection.index()];
        if done.status == Status::Success {
            report_receive(conn, received(conn, info, buffers, done), &mut self.events);
            self.note_loans(connection.index(), id.opcode, done.extra);
            return;
        }
        let verbs::Completion { status, vendor_code, .. } = *done;
        let message = format!("receive {} failed: {status}", conn.ends(&*self.engine));
        let error = Error::new(ErrorKind::Request, message);
        report_receive(conn, failed(connection, info, buffers, status, error), &mut self.events);
        if status != Status::Flushed {
            let failure =
                Failure::Request { opcode: id.opcode, number: id.number, status, vendor_code };
            conn.fail(&mut *self.engine, failure);
        }
    }

    /// Collects everything that a queue holds now. A queue that cannot be polled has nothing to
    /// give.
    pub(super) fn drain(&mut self, cq: CqId) {
        // The rounds are bounded, as other connections may keep filling the CQ.
        for _ in 0..=self.queues.taken(cq) as usize / POLL_BATCH {
            if !matches!(self.collect(cq), Ok(POLL_BATCH)) {
                break;
            }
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
        conn.allowed = 0;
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
        for (_, conn) in self.conns.iter_mut().filter(|(_, conn)| !conn.is_closed()) {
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

/// How many completions at the front say nothing that the one after them does not: successes of one
/// send queue and one ordinary opcode.
#[inline(always)]
fn implied(completions: &[verbs::Completion]) -> usize {
    let [first, later @ ..] = completions else { return 0 };
    let ordinary = |id: WrId| {
        !id.opcode.is_internal() && !matches!(id.opcode, Opcode::Receive | Opcode::SharedReceive)
    };
    let alike = |done: &&verbs::Completion| {
        done.status == Status::Success && WrId::same_but_for_number(done.id, first.id)
    };
    if first.status == Status::Success && WrId::unpack(first.id).is_some_and(ordinary) {
        later.iter().take_while(alike).count()
    } else {
        0
    }
}

/// Retires the request of a completion that the device has just given, if that makes exactly one
/// event and has no other consequence. Otherwise it does nothing.
#[inline(always)]
pub(super) fn retire_plain(conns: &mut Slab<Conn>, done: &verbs::Completion) -> Option<Completion> {
    let id = WrId::unpack(done.id).filter(|_| done.status == Status::Success)?;
    let conn = conns.get_mut(id.owner)?;
    if !matches!(conn.state, State::Open) || conn.orphaned || conn.loans.is_some() {
        return None;
    }
    if id.opcode == Opcode::Receive {
        return retire_receive(conn, id.number, done);
    }
    let special = id.opcode.is_internal() || id.opcode == Opcode::SharedReceive;
    if special || conn.send_failed || conn.owes_writable {
        return None;
    }
    // SAFETY: a send queue completes in order, so the device is done with all up to this one.
    let (info, buffers) = unsafe { conn.sends.retire_oldest(id.number) }?;
    Some(succeeded(conn.id, info, buffers))
}

/// Retires a receive that succeeded, unless it is one of a series.
#[inline(always)]
fn retire_receive(conn: &mut Conn, number: u32, done: &verbs::Completion) -> Option<Completion> {
    // Every receive is reported, and in order, so this can only be the oldest.
    if number != conn.receives.retired().wrapping_add(1) {
        return None;
    }
    // SAFETY: this is its completion, and none is outstanding before it.
    let (info, buffers) = unsafe { conn.receives.retire_oldest(number) }?;
    Some(received(conn, info, buffers, done))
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
        if let Some(completion) = retire_receive(conn, id.number, done) {
            report_receive(conn, completion, events);
        }
        return;
    }
    if !conn.sends.is_outstanding(id.number) {
        return;
    }
    let wanted = !conn.orphaned;
    // SAFETY: a send queue completes in order, so the device is done with all up to this one.
    unsafe {
        conn.sends.retire(id.number, |_, info, buffers| {
            if wanted && !info.opcode.is_internal() {
                events.push_back(Event::Completed(succeeded(connection, info, buffers)));
            }
        });
    }
    if let Some((last, &info)) = conn.sends.oldest_with(id.number).filter(|_| wanted) {
        // A series has come this far.
        let tag = info.tag.wrapping_sub(last.wrapping_sub(id.number).into());
        let completion = succeeded(connection, RequestInfo { tag, ..info }, RetiredBuffers::none());
        events.push_back(Event::Completed(completion));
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

/// Retires the receive of a series that `completions` starts with, and the plain ones of that
/// series that follow it. Returns how many follow.
fn retire_in_series(
    conn: &mut Conn,
    id: WrId,
    completions: &[verbs::Completion],
    events: &mut VecDeque<Event>,
) -> usize {
    let oldest = id.number == conn.receives.retired().wrapping_add(1);
    let Some((last, &info)) = conn.receives.oldest_with(id.number).filter(|_| oldest) else {
        return 0;
    };
    let more = plain_run(completions, id.number, last).saturating_sub(1);
    let number = id.number.wrapping_add(more as u32);
    // SAFETY: each of them is outstanding, as a part of the oldest series, and has completed.
    unsafe { conn.receives.retire(number, |_, _, _| {}) };
    let info = RequestInfo { tag: info.tag.wrapping_sub(last.wrapping_sub(number).into()), ..info };
    report_receive(conn, received(conn, info, RetiredBuffers::none(), &completions[more]), events);
    more
}

/// How many completions at the front are plain successes of the receives from `first` to `last`.
#[inline(always)]
fn plain_run(completions: &[verbs::Completion], first: u32, last: u32) -> usize {
    // Where the numbers wrap, the next id is another opcode's.
    let steps = 0..u64::from(last.wrapping_sub(first).min(u32::MAX - first)) + 1;
    let plain = |&(done, step): &(&verbs::Completion, u64)| {
        (done.id, done.status) == (completions[0].id.wrapping_add(step), Status::Success)
            && matches!(done.extra, Extra::None)
    };
    completions.iter().zip(steps).take_while(plain).count()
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
        Some(Failure::Request { opcode, number, status, .. }) => {
            // A series fails as its last request.
            let in_flight = if opcode == Opcode::Receive { &conn.receives } else { &conn.sends };
            let series = in_flight.oldest_with(number).filter(|(_, info)| info.opcode == opcode);
            Some((opcode, series.map_or(number, |(last, _)| last), status))
        }
        _ => None,
    };
    // One error for each opcode, as the budget has paid for the events but not for a message in
    // each.
    let mut flushed: Vec<(Opcode, Error)> = Vec::new();
    for in_flight in [&mut conn.sends, &mut conn.receives] {
        let report = |number, info: RequestInfo, buffers| {
            if conn.orphaned || info.opcode.is_internal() {
                return;
            }
            let (status, error) = match failed_first {
                Some((opcode, at, status)) if (opcode, at) == (info.opcode, number) => {
                    (status, error.clone())
                }
                _ => {
                    let known = flushed.iter().position(|(opcode, _)| *opcode == info.opcode);
                    let index = known.unwrap_or_else(|| {
                        let error = error.clone().context(format_args!("{} flushed", info.opcode));
                        flushed.push((info.opcode, error));
                        flushed.len() - 1
                    });
                    (Status::Flushed, flushed[index].1.clone())
                }
            };
            events.push_back(Event::Completed(failed(conn.id, info, buffers, status, error)));
        };
        // SAFETY: the caller's promise.
        unsafe { in_flight.retire(in_flight.posted(), report) };
    }
}

#[inline(always)]
fn succeeded(connection: ConnectionId, info: RequestInfo, buffers: RetiredBuffers) -> Completion {
    Completion {
        connection,
        tag: info.tag,
        len: info.len,
        operation: info.opcode.operation(),
        status: Status::Success,
        extra: Extra::None,
        error: None,
        buffers: buffers.settle(info.len as usize),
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
        // A device writes all, some or none of the header, and the rest is whatever was there.
        buffers.blank(verbs::UD_HEADER_BYTES);
    }
    // A write with immediate data gives the write's length, but puts nothing in the receive's
    // memory.
    let (operation, filled) = match done.extra {
        Extra::WriteImmediate(_) => (Operation::ReceiveWrite, 0),
        _ => (Operation::Receive, done.len),
    };
    let mut completion = succeeded(conn.id, RequestInfo { len: filled, ..info }, buffers);
    completion.operation = operation;
    completion.len = done.len;
    completion.extra = done.extra;
    completion
}

fn failed(
    connection: ConnectionId,
    info: RequestInfo,
    buffers: RetiredBuffers,
    status: Status,
    error: Error,
) -> Completion {
    let mut completion = succeeded(connection, RequestInfo { len: 0, ..info }, buffers);
    completion.status = status;
    completion.error = Some(error);
    completion
}

#[cfg(test)]
mod tests {
    use super::*;

    fn done(opcode: Opcode, number: u32) -> verbs::Completion {
        let id = WrId { owner: 0, opcode, number }.pack();
        verbs::Completion { id, status: Status::Success, ..verbs::Completion::default() }
    }

    #[test]
    fn a_run_of_receives_ends_with_its_series_and_before_anything_unusual() {
        let mut all = [5, 6, 7, 8].map(|number| done(Opcode::Receive, number));
        assert_eq!([plain_run(&all, 5, 9), plain_run(&all, 5, 6)], [4, 2]);
        all[3].status = Status::Flushed;
        assert_eq!(plain_run(&all, 5, 9), 3);
        all[2].extra = Extra::Immediate(1);
        assert_eq!(plain_run(&all, 5, 9), 2);
    }

    #[test]
    fn a_shared_receive_is_no_part_of_a_series_whose_numbers_wrap() {
        let all = [done(Opcode::Receive, u32::MAX), done(Opcode::SharedReceive, 0)];
        assert_eq!(plain_run(&all, u32::MAX, 0), 1);
    }
}
