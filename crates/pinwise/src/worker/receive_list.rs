//! Posting many receives as one list of work requests.
//!
//! This is part of the memory core, and its `unsafe` calls rest on the same checks as those of
//! [`post`](super::post).

use std::panic::{self, AssertUnwindSafe};

use pinwise_verbs::{RecvRequest, Segment};

use super::{
    ConnectionId, Series, SharedReceives, Worker, conn_mut,
    connection::{Failure, RequestInfo},
    post::{cannot_post, cannot_receive, describe_receive, queue_full},
    request::{Opcode, WrId},
    shared,
};
use crate::{Refused, Result, Sink, memory::segments::Extent};

/// Room to build a list in, which is kept so that posting allocates nothing.
#[derive(Default)]
pub(super) struct ReceiveList {
    requests: Vec<RecvRequest>,
    segments: Vec<Segment>,
    /// The SGEs of the receive that is being checked.
    one: Vec<Segment>,
}

/// Passes the caller's `sinks` to `take` until it refuses one, and holds back a panic of theirs.
/// What was taken is on the queue's record, so the device must get it too before that panic goes
/// on.
#[inline]
fn take_each<T, E>(
    sinks: impl IntoIterator<Item = T>,
    take: impl FnMut(T) -> Result<(), E>,
) -> std::thread::Result<Result<(), E>> {
    panic::catch_unwind(AssertUnwindSafe(|| sinks.into_iter().try_for_each(take)))
}

impl Worker {
    /// Posts a chain of receives in one `ibv_post_recv`: as [`receive`](Self::receive) for each
    /// sink and tag.
    ///
    /// The first that is refused comes back. Those before it are posted, and the rest are left in
    /// the iterator. If the iterator panics, those that it gave before are posted too.
    #[doc(alias = "ibv_post_recv")]
    pub fn receive_list<M: Sink>(
        &mut self,
        connection: impl Into<ConnectionId>,
        sinks: impl IntoIterator<Item = (M, u64)>,
    ) -> Result<(), Refused<M>> {
        let id = connection.into();
        let list = &mut self.receive_list;
        let opcode = Opcode::Receive;
        list.requests.clear();
        list.segments.clear();
        let outcome = take_each(sinks, |(sink, tag)| {
            let checked = conn_mut(&mut self.conns, id).and_then(|conn| {
                if conn.receives.outstanding() >= conn.receive_depth || conn.is_closed() {
                    return Err(cannot_receive(conn));
                }
                describe_receive(&sink, conn.receive_rules(), &mut list.one)?;
                Ok(conn)
            });
            let conn = match checked {
                Ok(conn) => conn,
                Err(error) => return Err(Refused::new(error, sink)),
            };
            conn.receives.add(sink, Extent::Capacity, RequestInfo { tag, len: 0, opcode }, true);
            let id = WrId { owner: id.index(), opcode, number: conn.receives.posted() }.pack();
            list.requests.push(RecvRequest { id, segments: list.one.len() as u16 });
            list.segments.extend_from_slice(&list.one);
            Ok(())
        });
        if !list.requests.is_empty() {
            let conn = &mut self.conns[id.index()];
            // SAFETY: each request has a free slot, fits the queue and is keyed in its domain, and
            // `conn.receives` holds the memory, which nobody can borrow, until it is retired.
            let posted =
                unsafe { self.engine.post_recv(conn.qp.id, &list.requests, &list.segments) };
            if let Err(error) = posted {
                conn.fail(&mut *self.engine, Failure::Post(error));
            }
        }
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }

    /// Posts many receives, each for a part of one range of an [`Exposed`](crate::Exposed), for a
    /// caller that counts messages. The series' signals play no part.
    ///
    /// The receives take the tags that count up from `tag`. Plain sends that arrive together are
    /// reported once, as the last of them. If the series is refused, none of it is posted.
    pub fn receive_series<M: Sink + Copy>(
        &mut self,
        connection: impl Into<ConnectionId>,
        sink: M,
        series: Series,
        tag: u64,
    ) -> Result<()> {
        let id = connection.into();
        let list = &mut self.receive_list;
        let opcode = Opcode::Receive;
        let Series { count, len, start, .. } = series;
        let conn = conn_mut(&mut self.conns, id)?;
        if count > conn.receive_depth.saturating_sub(conn.receives.outstanding())
            || conn.is_closed()
        {
            return Err(cannot_receive(conn));
        }
        describe_receive(&sink, conn.receive_rules(), &mut list.one)?;
        let whole = match list.one[..] {
            [whole] if len > 0 && start.saturating_add(len) <= whole.len as usize => whole,
            _ => {
                let why = "a series needs one piece of memory, in which its first message fits";
                return Err(cannot_post(opcode, why));
            }
        };
        let last_offset = whole.len as usize - len;
        if count == 0 {
            return Ok(());
        }
        let mut number = conn.receives.posted();
        let mut offset = start;
        let info = RequestInfo { tag: tag.wrapping_add((count - 1).into()), len: 0, opcode };
        conn.receives.add_series(sink, count, info);

        let base = WrId { owner: id.index(), opcode, number: 0 }.pack();
        let stride = series.stride.min(last_offset + 1);
        let mut next = || {
            let address = whole.address.wrapping_add(offset as u64);
            number = number.wrapping_add(1);
            offset = if offset + stride > last_offset { 0 } else { offset + stride };
            (
                RecvRequest { id: base | u64::from(number), segments: 1 },
                Segment { address, len: len as u32, ..whole },
            )
        };
        let engine = &mut *self.engine;
        let qp = conn.qp.id;
        // SAFETY: the queue has a slot for each. No offset passes `last_offset`, so each segment
        // lies in the memory, which is keyed in the domain. `conn.receives` holds that, and nobody
        // can borrow it, until the last is retired.
        let mut post =
            |requests: &[_], segments: &[_]| unsafe { engine.post_recv(qp, requests, segments) };
        let posted = if series.list == 1 {
            (0..count)
                .map(|_| next())
                .try_for_each(|(request, segment)| post(&[request], &[segment]))
        } else {
            (0..count as usize).step_by(series.list).try_for_each(|done| {
                list.requests.clear();
                list.segments.clear();
                for (request, segment) in (done..count as usize).take(series.list).map(|_| next()) {
                    list.requests.push(request);
                    list.segments.push(segment);
                }
                post(&list.requests, &list.segments)
            })
        };
        if let Err(error) = posted {
            conn.fail(&mut *self.engine, Failure::Post(error));
        }
        Ok(())
    }

    /// As [`receive_list`](Self::receive_list), for an SRQ (`ibv_post_srq_recv`).
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn receive_shared_list<M: Sink>(
        &mut self,
        queue: &SharedReceives,
        sinks: impl IntoIterator<Item = (M, u64)>,
    ) -> Result<(), Refused<M>> {
        let id = queue.id();
        let list = &mut self.receive_list;
        let opcode = Opcode::SharedReceive;
        list.requests.clear();
        list.segments.clear();
        let outcome = take_each(sinks, |(sink, tag)| {
            let checked = shared::find(&mut self.shared, id).and_then(|shared| {
                shared.broken.clone().map_or(Ok(()), Err)?;
                describe_receive(&sink, shared.receive_rules(), &mut list.one)?;
                Ok((shared.in_flight.vacant().ok_or_else(queue_full)?, shared))
            });
            let (entry, shared) = match checked {
                Ok(found) => found,
                Err(error) => return Err(Refused::new(error, sink)),
            };
            let info = RequestInfo { tag, len: 0, opcode };
            shared.in_flight.add(entry, sink, info);
            let id = WrId { owner: id.index(), opcode, number: entry }.pack();
            list.requests.push(RecvRequest { id, segments: list.one.len() as u16 });
            list.segments.extend_from_slice(&list.one);
            Ok(())
        });
        if !list.requests.is_empty() {
            let srq = self.shared[id.index()].srq.id;
            // SAFETY: as in `receive_list`, with the SRQ's table holding the memory.
            let posted =
                unsafe { self.engine.post_shared_recv(srq, &list.requests, &list.segments) };
            if let Err(error) = posted {
                self.break_shared(id, error);
            }
        }
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}
