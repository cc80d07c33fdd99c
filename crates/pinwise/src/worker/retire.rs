//! Taking memory back from the device. Part of the memory core.
//!
//! A request is retired on one of two proofs: its own or a later completion, or the destruction of
//! its queue. A failed connection's requests all wait for the second, so that each is reported once,
//! in order, and with the cause.

use std::{collections::VecDeque, mem};

use pinwise_verbs::{self as verbs, CqId, Extra};

use super::{
    Completion, ConnectionId, Event, Operation, POLL_BATCH, Worker,
    handles::SharedId,
    lend,
    link::{Failure, Link, Note, State},
    request::{Verb, WorkId},
};
use crate::{Error, ErrorKind, Result, Status, memory::flight::Landed};

impl Worker {
    /// Turns one batch of a queue's completions into events, and returns how many there were.
    #[inline]
    pub(super) fn collect(&mut self, cq: CqId) -> Result<usize> {
        let count = self.engine.poll(cq, &mut self.polled[..])?;
        let mut next = 0;
        while next < count {
            let rest = &self.polled[next..count];
            let taken = 1 + implied(rest);
            let done = rest[taken - 1];
            next += taken;
            let Some(id) = WorkId::unpack(done.id) else { continue };
            if id.verb == Verb::SharedReceive {
                self.retire_shared(id, &done);
            } else if let Some(link) = self.links.get_mut(id.owner) {
                if link.send_failed && id.verb != Verb::Receive && done.status == Status::Success {
                    // siw may finish a write behind a read that then fails. Both count as flushed.
                    continue;
                }
                if done.status == Status::Success {
                    if id.verb == Verb::Receive && link.receives.oldest_is_series() {
                        next += retire_in_series(link, id, rest, &mut self.events);
                    } else {
                        retire_through(link, id, &done, &mut self.events);
                    }
                    if link.loans.is_some() {
                        self.note_loans(id.owner, id.verb, done.extra);
                    }
                } else {
                    self.note_failure(id, &done);
                }
            }
        }
        Ok(count)
    }

    /// What a successful completion means for its connection's loans.
    fn note_loans(&mut self, index: usize, verb: Verb, extra: Extra) {
        let link = &mut self.links[index];
        match (verb, extra) {
            (Verb::Invalidate, _) => {
                lend::revocation_completed(link, &mut self.windows, &mut self.events)
            }
            (Verb::Receive | Verb::SharedReceive, Extra::Invalidated(key)) => {
                lend::peer_invalidated(link, key, &mut self.windows);
            }
            _ => {}
        }
        if link.loans.as_ref().is_some_and(|loans| loans.await_room())
            && self.revocable.last() != Some(&link.id)
        {
            self.revocable.push(link.id);
        }
    }

    #[cold]
    fn note_failure(&mut self, id: WorkId, done: &verbs::Completion) {
        let link = &mut self.links[id.owner];
        let first_send = id.verb != Verb::Receive && !mem::replace(&mut link.send_failed, true);
        // A flush follows from something else, which the provider reports as the cause.
        if done.status == Status::Flushed || link.cold.failure.is_some() {
            return;
        }
        let WorkId { verb, number, .. } = id;
        if first_send && link.sends.is_outstanding(number) {
            // Those before it went well.
            let before = WorkId { number: number.wrapping_sub(1), verb: Verb::Send, ..id };
            retire_through(link, before, &verbs::Completion::default(), &mut self.events);
        }
        let verbs::Completion { status, vendor_code, .. } = *done;
        link.give_up(&mut *self.engine, Failure::Request { verb, number, status, vendor_code });
    }

    fn retire_shared(&mut self, id: WorkId, done: &verbs::Completion) {
        let Some(queue) = self.shared.get_mut(id.owner) else { return };
        let Some(&connection) = self.by_number.get(&done.qp_number) else { return };
        // SAFETY: the place holds one receive, and this is its completion.
        let Some((note, buffers)) = (unsafe { queue.places.retire(id.number) }) else { return };

        let link = &mut self.links[connection.index()];
        if done.status == Status::Success {
            report_receive(link, received(link, note, buffers, done), &mut self.events);
            return self.note_loans(connection.index(), id.verb, done.extra);
        }
        let verbs::Completion { status, vendor_code, .. } = *done;
        let message = format!("receive {} failed: {status}", link.ends(&*self.engine));
        let error = Error::new(ErrorKind::Request, message);
        report_receive(link, failed(connection, note, buffers, status, error), &mut self.events);
        if status != Status::Flushed {
            let failure =
                Failure::Request { verb: id.verb, number: id.number, status, vendor_code };
            link.give_up(&mut *self.engine, failure);
        }
    }

    /// Collects everything that a queue holds now. A queue that cannot be polled has nothing to give.
    pub(super) fn drain(&mut self, cq: CqId) {
        for _ in 0..=self.queues.taken(cq) as usize / POLL_BATCH {
            if !matches!(self.collect(cq), Ok(POLL_BATCH)) {
                break;
            }
        }
    }

    /// Destroys a stopped connection's queue pair, gives its requests back, and reports the end.
    pub(super) fn close(&mut self, index: usize, cause: Error) {
        let seats = self.links[index].cold.seats;
        seats.iter().for_each(|seat| self.drain(seat.cq));

        let link = &mut self.links[index];
        let error = link.explain(&*self.engine, cause);
        link.cold.endpoints = link.endpoints(&*self.engine);
        link.state = State::Closed(error.clone());
        link.verbs = 0;
        self.events.extend(link.cold.early.drain(..).map(Event::Completed));
        self.keepalive.forget(link);
        link.loans.iter_mut().for_each(|loans| loans.end_all());
        lend::finish_revocations(link, &mut self.events);
        let id = link.id;
        let qp = link.qp;
        let shared = link.cold.shared;
        let orphaned = link.orphaned;
        self.by_qp.remove(&qp.id);

        if self.engine.destroy_qp(qp.id).is_ok() {
            // What completed meanwhile must not be left to be taken for a later connection's.
            seats.iter().for_each(|seat| self.drain(seat.cq));
            // SAFETY: its queue pair is gone.
            unsafe { flush(&mut self.links[index], &error, &mut self.events) };
            self.by_number.remove(&qp.number);
            self.links[index].forget_queues();
            seats.into_iter().for_each(|seat| self.queues.release(&mut *self.engine, seat));
            shared.into_iter().for_each(|shared| self.leave_shared(shared));
        } else {
            // The device may still use all that it was given, so that stays, and so does the index.
            self.links[index].leaked = true;
        }
        if orphaned {
            self.remove(id);
        } else {
            self.events.push_back(Event::Closed(id, error));
        }
    }

    /// Forgets a closed connection whose handle is gone.
    pub(super) fn remove(&mut self, id: ConnectionId) {
        if !self.links[id.index()].leaked {
            self.links.remove(id.index());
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
            unsafe { queue.places.retire_all() };
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.flush();
        for (_, link) in self.links.iter_mut().filter(|(_, link)| !link.is_closed()) {
            if let Some(loans) = &mut link.loans {
                self.engine.disconnect(link.qp.id);
                loans.end_all();
            }
            if self.engine.destroy_qp(link.qp.id).is_err() {
                continue;
            }
            for flight in [&mut link.sends, &mut link.receives] {
                // SAFETY: its queue pair is gone.
                unsafe { flight.retire(flight.posted(), |_, _, _| {}) };
            }
        }
        let shared: Vec<_> = self.shared.iter().map(|(index, _)| index).collect();
        shared.into_iter().for_each(|index| self.destroy_shared(index));
    }
}

/// How many completions at the front say nothing that the one after them does not: successes of one
/// send queue and one ordinary verb.
#[inline(always)]
fn implied(completions: &[verbs::Completion]) -> usize {
    let [first, later @ ..] = completions else { return 0 };
    let ordinary = |id: WorkId| {
        !id.verb.is_internal() && !matches!(id.verb, Verb::Receive | Verb::SharedReceive)
    };
    let alike = |done: &&verbs::Completion| {
        done.status == Status::Success && WorkId::same_but_for_number(done.id, first.id)
    };
    if first.status == Status::Success && WorkId::unpack(first.id).is_some_and(ordinary) {
        later.iter().take_while(alike).count()
    } else {
        0
    }
}

/// Retires a connection's request that succeeded, and all before it in its queue.
#[inline(always)]
fn retire_through(
    link: &mut Link,
    id: WorkId,
    done: &verbs::Completion,
    events: &mut VecDeque<Event>,
) {
    let connection = link.id;
    if id.verb == Verb::Receive {
        let mut ended = None;
        // Every receive is reported, and in order, so this can only be the oldest.
        if id.number == link.receives.retired().wrapping_add(1) && link.receives.outstanding() > 0 {
            // SAFETY: this is its completion.
            unsafe {
                link.receives.retire(id.number, |_, note, buffers| ended = Some((note, buffers)))
            };
        }
        if let Some((note, buffers)) = ended {
            report_receive(link, received(link, note, buffers, done), events);
        }
        return;
    }
    if !link.sends.is_outstanding(id.number) {
        return;
    }
    let wanted = !link.orphaned;
    // SAFETY: a send queue completes in order, so the device is done with all up to this one.
    unsafe {
        link.sends.retire(id.number, |_, note, buffers| {
            if wanted && !note.verb.is_internal() {
                events.push_back(Event::Completed(succeeded(connection, note, buffers)));
            }
        });
    }
    if let Some((last, &note)) = link.sends.oldest_with(id.number).filter(|_| wanted) {
        // A series has come this far.
        let tag = note.tag.wrapping_sub(last.wrapping_sub(id.number).into());
        let completion = succeeded(connection, Note { tag, ..note }, Landed::none());
        events.push_back(Event::Completed(completion));
    }
    if id.verb == Verb::Keepalive {
        link.send_depth -= 1;
    }
    if link.starved && wanted && link.sends.outstanding() < link.send_depth {
        link.starved = false;
        events.push_back(Event::Writable(connection));
    }
}

/// Retires the receive of a series that `completions` starts with, and the plain ones of that series
/// that follow it. Returns how many follow.
fn retire_in_series(
    link: &mut Link,
    id: WorkId,
    completions: &[verbs::Completion],
    events: &mut VecDeque<Event>,
) -> usize {
    let oldest = id.number == link.receives.retired().wrapping_add(1);
    let Some((last, &note)) = link.receives.oldest_with(id.number).filter(|_| oldest) else {
        return 0;
    };
    let more = plain_run(completions, id.number, last).saturating_sub(1);
    let number = id.number.wrapping_add(more as u32);
    // SAFETY: each of them is outstanding, as a part of the oldest series, and has completed.
    unsafe { link.receives.retire(number, |_, _, _| {}) };
    let note = Note { tag: note.tag.wrapping_sub(last.wrapping_sub(number).into()), ..note };
    report_receive(link, received(link, note, Landed::none(), &completions[more]), events);
    more
}

/// How many completions at the front are plain successes of the receives from `first` to `last`.
#[inline(always)]
fn plain_run(completions: &[verbs::Completion], first: u32, last: u32) -> usize {
    // Where the numbers wrap, the next id is another verb's.
    let steps = 0..u64::from(last.wrapping_sub(first).min(u32::MAX - first)) + 1;
    let plain = |&(done, step): &(&verbs::Completion, u64)| {
        (done.id, done.status) == (completions[0].id.wrapping_add(step), Status::Success)
            && matches!(done.extra, Extra::None)
    };
    completions.iter().zip(steps).take_while(plain).count()
}

#[inline(always)]
fn report_receive(link: &mut Link, completion: Completion, events: &mut VecDeque<Event>) {
    if link.orphaned && link.cold.shared.is_none() {
        return;
    }
    match link.state {
        State::New | State::Connecting => link.cold.early.push(completion),
        _ => events.push_back(Event::Completed(completion)),
    }
}

/// Reports every outstanding request of a closed connection as failed.
///
/// # Safety
///
/// Its queue pair is destroyed.
unsafe fn flush(link: &mut Link, error: &Error, events: &mut VecDeque<Event>) {
    let culprit = match mem::take(&mut link.cold.failure) {
        Some(Failure::Request { verb, number, status, .. }) => {
            // A series fails as its last request.
            let flight = if verb == Verb::Receive { &link.receives } else { &link.sends };
            let series = flight.oldest_with(number).filter(|(_, note)| note.verb == verb);
            Some((verb, series.map_or(number, |(last, _)| last), status))
        }
        _ => None,
    };
    // One error for each verb, as the budget has paid for the events but not for a message in each.
    let mut flushed: Vec<(Verb, Error)> = Vec::new();
    for flight in [&mut link.sends, &mut link.receives] {
        let report = |number, note: Note, buffers| {
            if link.orphaned || note.verb.is_internal() {
                return;
            }
            let (status, error) = match culprit {
                Some((verb, at, status)) if (verb, at) == (note.verb, number) => {
                    (status, error.clone())
                }
                _ => {
                    let known = flushed.iter().position(|(verb, _)| *verb == note.verb);
                    let index = known.unwrap_or_else(|| {
                        let error = error.clone().context(format_args!("{} flushed", note.verb));
                        flushed.push((note.verb, error));
                        flushed.len() - 1
                    });
                    (Status::Flushed, flushed[index].1.clone())
                }
            };
            events.push_back(Event::Completed(failed(link.id, note, buffers, status, error)));
        };
        // SAFETY: the caller's promise.
        unsafe { flight.retire(flight.posted(), report) };
    }
}

#[inline(always)]
fn succeeded(connection: ConnectionId, note: Note, buffers: Landed) -> Completion {
    Completion {
        connection,
        tag: note.tag,
        len: note.len,
        operation: note.verb.operation(),
        status: Status::Success,
        extra: Extra::None,
        error: None,
        buffers: buffers.settle(note.len as usize),
    }
}

#[inline(always)]
fn received(link: &Link, note: Note, mut buffers: Landed, done: &verbs::Completion) -> Completion {
    if link.datagrams {
        // A device writes all, some or none of the header, and the rest is whatever was there.
        buffers.blank(verbs::UD_HEADER_BYTES);
    }
    let (operation, filled) = match done.extra {
        Extra::WriteImmediate(_) => (Operation::ReceiveWrite, 0),
        _ => (Operation::Receive, done.len),
    };
    let mut completion = succeeded(link.id, Note { len: filled, ..note }, buffers);
    completion.operation = operation;
    completion.len = done.len;
    completion.extra = done.extra;
    completion
}

fn failed(
    connection: ConnectionId,
    note: Note,
    buffers: Landed,
    status: Status,
    error: Error,
) -> Completion {
    let mut completion = succeeded(connection, Note { len: 0, ..note }, buffers);
    completion.status = status;
    completion.error = Some(error);
    completion
}

#[cfg(test)]
mod tests {
    use super::*;

    fn done(verb: Verb, number: u32) -> verbs::Completion {
        let id = WorkId { owner: 0, verb, number }.pack();
        verbs::Completion { id, status: Status::Success, ..verbs::Completion::default() }
    }

    #[test]
    fn a_run_of_receives_ends_with_its_series_and_before_anything_unusual() {
        let mut all = [5, 6, 7, 8].map(|number| done(Verb::Receive, number));
        assert_eq!([plain_run(&all, 5, 9), plain_run(&all, 5, 6)], [4, 2]);
        all[3].status = Status::Flushed;
        assert_eq!(plain_run(&all, 5, 9), 3);
        all[2].extra = Extra::Immediate(1);
        assert_eq!(plain_run(&all, 5, 9), 2);
    }

    #[test]
    fn a_shared_receive_is_no_part_of_a_series_whose_numbers_wrap() {
        let all = [done(Verb::Receive, u32::MAX), done(Verb::SharedReceive, 0)];
        assert_eq!(plain_run(&all, u32::MAX, 0), 1);
    }
}
