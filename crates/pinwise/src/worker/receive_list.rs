//! Handing the device many receives at once. Part of the memory core.

use std::panic::{self, AssertUnwindSafe};

use pinwise_verbs::{RecvRequest, Segment};

use super::{
    ConnectionId, Series, SharedReceives, Worker,
    link::{Failure, Note},
    link_mut,
    post::{cannot_receive, describe_receive, invalid, queue_full},
    request::{Verb, WorkId},
    shared,
};
use crate::{Refused, Result, Sink, memory::segments::Extent};

/// Scratch.
#[derive(Default)]
pub(super) struct ReceiveList {
    requests: Vec<RecvRequest>,
    segments: Vec<Segment>,
    one: Vec<Segment>,
}

/// Passes the caller's `sinks` to `take` until it refuses one, and holds back a panic of theirs. What
/// was taken is on the queue's record, so the device must get it too before that panic goes on.
#[inline]
fn take_each<T, E>(
    sinks: impl IntoIterator<Item = T>,
    take: impl FnMut(T) -> Result<(), E>,
) -> std::thread::Result<Result<(), E>> {
    panic::catch_unwind(AssertUnwindSafe(|| sinks.into_iter().try_for_each(take)))
}

impl Worker {
    /// As [`receive`](Self::receive) for each sink and tag, but handed to the device as one list.
    ///
    /// The first that is refused comes back. Those before it are posted, and the rest are left in the
    /// iterator. If the iterator panics, those that it gave before are posted too.
    pub fn receive_list<M: Sink>(
        &mut self,
        connection: impl Into<ConnectionId>,
        sinks: impl IntoIterator<Item = (M, u64)>,
    ) -> Result<(), Refused<M>> {
        let id = connection.into();
        let list = &mut self.receive_list;
        let verb = Verb::Receive;
        list.requests.clear();
        list.segments.clear();
        let outcome = take_each(sinks, |(sink, tag)| {
            let checked = link_mut(&mut self.links, id).and_then(|link| {
                if link.receives.outstanding() >= link.receive_depth || link.is_closed() {
                    return Err(cannot_receive(link));
                }
                describe_receive(&sink, link.domain, link.qp.sizes.recv_segments, &mut list.one)?;
                Ok(link)
            });
            let link = match checked {
                Ok(link) => link,
                Err(error) => return Err(Refused::new(error, sink)),
            };
            link.receives.add(sink, Extent::Capacity, Note { tag, len: 0, verb }, true);
            let id = WorkId { owner: id.index(), verb, number: link.receives.posted() }.pack();
            list.requests.push(RecvRequest { id, segments: list.one.len() as u16 });
            list.segments.extend_from_slice(&list.one);
            Ok(())
        });
        if !list.requests.is_empty() {
            let link = &mut self.links[id.index()];
            // SAFETY: each request has a free slot, fits the queue and is keyed in its domain, and
            // `link.receives` holds the memory, which nobody can borrow, until it is retired.
            let posted =
                unsafe { self.engine.post_recv(link.qp.id, &list.requests, &list.segments) };
            if let Err(error) = posted {
                link.give_up(&mut *self.engine, Failure::Post(error));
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
        let verb = Verb::Receive;
        let Series { count, len, start, .. } = series;
        let link = link_mut(&mut self.links, id)?;
        if count > link.receive_depth.saturating_sub(link.receives.outstanding())
            || link.is_closed()
        {
            return Err(cannot_receive(link));
        }
        describe_receive(&sink, link.domain, link.qp.sizes.recv_segments, &mut list.one)?;
        let (whole, last_offset) = match list.one[..] {
            [whole] if len > 0 && start.saturating_add(len) <= whole.len as usize => {
                (whole, whole.len as usize - len)
            }
            _ => {
                return Err(invalid(
                    verb,
                    "a series needs one piece of memory, in which its first message fits",
                ));
            }
        };
        if count == 0 {
            return Ok(());
        }
        let mut number = link.receives.posted();
        let mut offset = start;
        let note = Note { tag: tag.wrapping_add((count - 1).into()), len: 0, verb };
        link.receives.add_series(sink, count, note);

        let base = WorkId { owner: id.index(), verb, number: 0 }.pack();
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
        let qp = link.qp.id;
        // SAFETY: the queue has a slot for each. No offset passes `last_offset`, so each segment lies in
        // the memory, which is keyed in the domain. `link.receives` holds that, and nobody can borrow it,
        // until the last is retired.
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
            link.give_up(&mut *self.engine, Failure::Post(error));
        }
        Ok(())
    }

    /// As [`receive_list`](Self::receive_list), for a shared queue.
    pub fn receive_shared_list<M: Sink>(
        &mut self,
        queue: &SharedReceives,
        sinks: impl IntoIterator<Item = (M, u64)>,
    ) -> Result<(), Refused<M>> {
        let id = queue.id();
        let list = &mut self.receive_list;
        let verb = Verb::SharedReceive;
        list.requests.clear();
        list.segments.clear();
        let outcome = take_each(sinks, |(sink, tag)| {
            let checked = shared::find(&mut self.shared, id).and_then(|shared| {
                shared.broken.clone().map_or(Ok(()), Err)?;
                describe_receive(&sink, shared.domain.id(), shared.srq.segments, &mut list.one)?;
                Ok((shared.places.vacant().ok_or_else(queue_full)?, shared))
            });
            let (place, shared) = match checked {
                Ok(found) => found,
                Err(error) => return Err(Refused::new(error, sink)),
            };
            let note = Note { tag, len: 0, verb };
            shared.places.add(place, sink, note);
            let id = WorkId { owner: id.index(), verb, number: place }.pack();
            list.requests.push(RecvRequest { id, segments: list.one.len() as u16 });
            list.segments.extend_from_slice(&list.one);
            Ok(())
        });
        if !list.requests.is_empty() {
            let srq = self.shared[id.index()].srq.id;
            // SAFETY: as in `receive_list`, with each request's place holding its memory.
            let posted =
                unsafe { self.engine.post_shared_recv(srq, &list.requests, &list.segments) };
            if let Err(error) = posted {
                self.break_shared(id, error);
            }
        }
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}
