//! Handing memory to the device. Part of the memory core.

use std::sync::LazyLock;

use pinwise_verbs::{Engine, Op, RecvRequest, Segment, SendFlags, SendRequest, Target};

use super::{
    ConnectionId, Request, SharedReceives, Worker,
    link::{Failure, Link, Note, State},
    link_mut,
    request::{Verb, WorkId},
};
use crate::{
    ByteSize, Error, ErrorKind, Refused, Result, Sink,
    memory::{
        parts::Memory,
        segments::{self, Extent, Shape},
    },
};

/// Requests that are staged before the device gets them unasked.
pub(super) const BATCH_REQUESTS: usize = 256;
/// Room for staged requests' borrowed bytes, made on first use.
pub(super) const BATCH_BYTES: usize = 16 << 10;
/// The largest message of any RDMA transport.
const MAX_RECEIVE: usize = 1 << 31;

/// Requests of one connection that its `Flight` holds and the device has not seen yet.
#[derive(Default)]
pub(super) struct Batch {
    owner: usize,
    pub(super) requests: Vec<SendRequest>,
    pub(super) segments: Vec<Segment>,
    pub(super) copies: Vec<u8>,
    /// A buffer is staged behind the last signalled request, and would never come back.
    needs_signal: bool,
    /// Scratch for one receive.
    receive: Vec<Segment>,
}

impl Worker {
    /// Queues a request on a connection that is up. [`flush`](Self::flush), [`poll`](Self::poll) or
    /// any wait sends it, together with others queued since.
    ///
    /// A refused request comes back whole, and the connection is unharmed. After
    /// [`ErrorKind::QueueFull`], [`Event::Writable`](crate::Event::Writable) says when to try again.
    #[inline(always)]
    pub fn post<M: Memory>(
        &mut self,
        connection: impl Into<ConnectionId>,
        request: Request<M>,
    ) -> Result<(), Refused<Request<M>>> {
        self.stage(connection.into(), Verb::of(&request.op), request)
    }

    #[inline(always)]
    pub(super) fn stage<M: Memory>(
        &mut self,
        id: ConnectionId,
        verb: Verb,
        request: Request<M>,
    ) -> Result<(), Refused<Request<M>>> {
        let shape = Shape::of(&request.memory, Extent::InUse);
        let batch = &self.batch;
        if batch.owner != id.index()
            || batch.requests.len() == BATCH_REQUESTS
            || shape.borrowed > batch.copies.capacity() - batch.copies.len()
        {
            self.restart_batch(id, shape.borrowed);
        }
        let batch = &mut self.batch;
        let link = match link_mut(&mut self.links, id) {
            Ok(link) => link,
            Err(error) => return Err(Refused::new(error, request)),
        };
        if link.verbs & verb.bit() == 0 {
            return Err(Refused::new(not_allowed(link, verb, &self.device), request));
        }
        if link.sends.outstanding() >= link.send_depth {
            link.starved = true;
            return Err(Refused::new(queue_full(), request));
        }
        if let Err(error) = check(link, verb, &request.op, request.remote_len, shape) {
            return Err(Refused::new(error, request));
        }

        let mut flags = request.flags;
        let small = (1..=link.inline as usize).contains(&shape.len);
        let fits_inline = small && !verb.fetches() && !shape.never_inline;
        // Some devices cannot invalidate from an inline send, so there a key comes first.
        let try_key = !fits_inline || verb == Verb::SendInvalidate;
        if !(try_key
            && segments::by_key(&request.memory, Extent::InUse, link.domain, &mut batch.segments))
        {
            if !fits_inline {
                return Err(Refused::new(unregistered(verb, shape.len, link.inline), request));
            }
            flags |= SendFlags::INLINE;
            segments::by_pointer(&request.memory, &mut batch.copies, &mut batch.segments);
        }

        let note = Note { tag: request.tag, len: shape.len as u32, verb };
        let report = flags.contains(SendFlags::SIGNALLED);
        batch.needs_signal |= link.sends.add(request.memory, Extent::InUse, note, report);
        let number = link.sends.posted();
        if link.signal(report) {
            flags |= SendFlags::SIGNALLED;
            batch.needs_signal = false;
        }
        let id = WorkId { owner: id.index(), verb, number }.pack();
        batch.requests.push(SendRequest {
            id,
            op: request.op,
            flags,
            segments: shape.segments as u16,
        });
        Ok(())
    }

    fn restart_batch(&mut self, id: ConnectionId, borrowed: usize) {
        self.submit();
        self.batch.owner = id.index();
        if borrowed > 0 {
            // Only what fits the inline size is ever copied.
            let inline = self.link(id).map_or(0, |link| link.inline as usize);
            self.batch.copies.reserve(BATCH_BYTES.max(inline));
        }
    }

    /// Hands the queued requests to the device as one list, which on a card rings one doorbell and
    /// starts them. Unlike [`flush`](Self::flush), it lets `soft` go on collecting requests for one
    /// system call.
    #[inline]
    pub fn submit(&mut self) {
        let batch = &mut self.batch;
        let Some(last) = batch.requests.last_mut() else { return };
        let link = &mut self.links[batch.owner];
        if batch.needs_signal {
            last.flags |= SendFlags::SIGNALLED;
            link.last_signalled = link.sends.posted();
            batch.needs_signal = false;
        }
        // SAFETY: `stage` checked each request against the connection's state, verbs, sizes and free
        // slots, and the connection cannot close while requests are staged. Each segment is keyed in
        // its domain, or inline and readable. `link.sends` holds the memory until it is retired, and
        // only a `Sink`, which nobody can borrow meanwhile, is written.
        let posted = unsafe { self.engine.post_send(link.qp.id, &batch.requests, &batch.segments) };
        batch.requests.clear();
        batch.segments.clear();
        batch.copies.clear();
        if let Err(error) = posted {
            link.give_up(&mut *self.engine, Failure::Post(error));
        }
    }

    /// Sends every queued request, as far as the network takes them without waiting.
    #[inline]
    pub fn flush(&mut self) {
        self.submit();
        self.engine.flush();
    }

    /// How many more requests the connection's send queue takes at present; 0 unless it is up.
    #[inline]
    pub fn send_room(&self, connection: impl Into<ConnectionId>) -> usize {
        let link = self.link(connection.into()).ok().filter(|link| link.verbs != 0);
        link.map_or(0, |link| link.send_depth.saturating_sub(link.sends.outstanding()) as usize)
    }

    /// Offers memory for the peer's next send, at once, and from the moment that the connection is
    /// [created](Self::create). A [`Buffer`](crate::Buffer) offers its whole capacity. `tag` comes
    /// back in the completion.
    ///
    /// On a datagram connection the message starts 40 bytes in, behind room for a route header. In a
    /// `Buffer` that room reads as zeros.
    #[inline]
    pub fn receive<M: Sink>(
        &mut self,
        connection: impl Into<ConnectionId>,
        sink: M,
        tag: u64,
    ) -> Result<(), Refused<M>> {
        let list = &mut self.batch.receive;
        let checked = link_mut(&mut self.links, connection.into()).and_then(|link| {
            if link.receives.outstanding() >= link.receive_depth || link.is_closed() {
                return Err(cannot_receive(link));
            }
            describe_receive(&sink, link.domain, link.qp.sizes.recv_segments, list)?;
            Ok(link)
        });
        let link = match checked {
            Ok(link) => link,
            Err(error) => return Err(Refused::new(error, sink)),
        };
        let verb = Verb::Receive;
        link.receives.add(sink, Extent::Capacity, Note { tag, len: 0, verb }, true);
        let id = WorkId { owner: link.id.index(), verb, number: link.receives.posted() }.pack();
        let request = RecvRequest { id, segments: list.len() as u16 };
        // SAFETY: the queue has a free slot, the list fits it and is keyed in its domain, and
        // `link.receives` holds the memory, which nobody can borrow, until it is retired.
        if let Err(error) = unsafe { self.engine.post_recv(link.qp.id, &[request], list) } {
            link.give_up(&mut *self.engine, Failure::Post(error));
        }
        Ok(())
    }

    /// As [`receive`](Self::receive), for whichever of a shared queue's connections is sent to next.
    pub fn receive_shared<M: Sink>(
        &mut self,
        queue: &SharedReceives,
        sink: M,
        tag: u64,
    ) -> Result<(), Refused<M>> {
        let list = &mut self.batch.receive;
        let checked = super::shared::find(&mut self.shared, queue.id()).and_then(|shared| {
            shared.broken.clone().map_or(Ok(()), Err)?;
            describe_receive(&sink, shared.domain.id(), shared.srq.segments, list)?;
            Ok((shared.places.vacant().ok_or_else(queue_full)?, shared))
        });
        let (place, shared) = match checked {
            Ok(found) => found,
            Err(error) => return Err(Refused::new(error, sink)),
        };
        let verb = Verb::SharedReceive;
        shared.places.add(place, sink, Note { tag, len: 0, verb });
        let id = WorkId { owner: queue.id().index(), verb, number: place }.pack();
        let request = RecvRequest { id, segments: list.len() as u16 };
        // SAFETY: as in `receive`, with the place holding the memory.
        if let Err(error) = unsafe { self.engine.post_shared_recv(shared.srq.id, &[request], list) }
        {
            self.break_shared(queue.id(), error);
        }
        Ok(())
    }
}

impl Link {
    /// Whether the latest request is signalled: if `asked`, or if it ends a queue's worth of unsignalled
    /// ones, which would never free a slot.
    #[inline(always)]
    pub(super) fn signal(&mut self, asked: bool) -> bool {
        let number = self.sends.posted();
        let signalled = asked || number.wrapping_sub(self.last_signalled) >= self.longest_run;
        if signalled {
            self.last_signalled = number;
        }
        signalled
    }

    /// Stops the connection. Its requests come back, and the failure is reported, once it has closed.
    #[cold]
    pub(super) fn give_up(&mut self, engine: &mut dyn Engine, failure: Failure) {
        if !self.is_closed() && self.cold.failure.is_none() {
            self.cold.failure = Some(failure);
            engine.disconnect(self.qp.id);
        }
    }
}

#[inline(always)]
pub(super) fn check(
    link: &Link,
    verb: Verb,
    op: &Op,
    remote_len: usize,
    shape: Shape,
) -> Result<()> {
    let Shape { len, segments, .. } = shape;
    if len > link.max_message as usize {
        return Err(too_long(verb, len, link.max_message as usize));
    }
    if len > remote_len {
        return Err(beyond_remote(verb, len, remote_len));
    }
    // Every queue takes one segment, which spares the usual request the comparison.
    if segments > 1 {
        let limit = if verb.fetches() { link.read_segments } else { link.qp.sizes.send_segments };
        if segments > limit as usize {
            return Err(too_many_segments(verb, segments, limit));
        }
    }
    if verb.fetches() && shape.read_only {
        return Err(invalid(verb, "its memory is read-only"));
    }
    match *op {
        Op::FetchAdd(Target { address, .. }, _) | Op::CompareSwap(Target { address, .. }, ..)
            if len != 8 || segments != 1 || address % 8 != 0 =>
        {
            Err(invalid(verb, "it needs 8 bytes in one piece, and a remote address that 8 divides"))
        }
        _ => Ok(()),
    }
}

#[inline(always)]
pub(super) fn describe_receive(
    sink: &impl Memory,
    domain: crate::device::DomainId,
    limit: u32,
    out: &mut Vec<Segment>,
) -> Result<()> {
    let shape = Shape::of(sink, Extent::Capacity);
    out.clear();
    if shape.len > MAX_RECEIVE {
        Err(too_long(Verb::Receive, shape.len, MAX_RECEIVE))
    } else if shape.segments > limit as usize {
        Err(too_many_segments(Verb::Receive, shape.segments, limit))
    } else if shape.read_only {
        Err(invalid(Verb::Receive, "its memory is read-only"))
    } else if !segments::by_key(sink, Extent::Capacity, domain, out) {
        Err(unregistered(Verb::Receive, shape.len, 0))
    } else {
        Ok(())
    }
}

/// A full queue is part of the steady state, so reporting it allocates nothing.
pub(super) fn queue_full() -> Error {
    static FULL: LazyLock<Error> = LazyLock::new(|| {
        Error::new(ErrorKind::QueueFull, "cannot post: the queue is at its depth")
            .with_help("wait for completions, or make the queue deeper")
    });
    FULL.clone()
}

#[cold]
pub(super) fn invalid(verb: Verb, why: &str) -> Error {
    Error::invalid_input(format!("cannot post the {verb}: {why}"))
}

#[cold]
pub(super) fn not_allowed(link: &Link, verb: Verb, device: &crate::Device) -> Error {
    match (&link.state, verb.lacks(device.capabilities().features, link.cold.service)) {
        (State::Closed(cause), _) => cause.clone().context(format_args!("cannot post the {verb}")),
        (_, Some(feature)) => {
            invalid(verb, &format!("{} does not support {feature}", device.name()))
                .with_kind(ErrorKind::Unsupported)
        }
        (_, None) => invalid(verb, "the connection is not up yet")
            .with_help("wait for `Event::Connected`, or call `wait_connected`"),
    }
}

#[cold]
pub(super) fn cannot_receive(link: &Link) -> Error {
    match &link.state {
        State::Closed(cause) => cause.clone().context("cannot post the receive"),
        _ if link.receive_depth == 0 => {
            invalid(Verb::Receive, "the connection has no receive queue")
        }
        _ => queue_full(),
    }
}

#[cold]
fn too_long(verb: Verb, len: usize, limit: usize) -> Error {
    let why = format!("it has {len} bytes, and the device allows {}", ByteSize::from(limit));
    invalid(verb, &why).with_kind(ErrorKind::DeviceLimit).with_help("split the message")
}

#[cold]
fn beyond_remote(verb: Verb, len: usize, remote_len: usize) -> Error {
    invalid(verb, &format!("it has {len} bytes, and the remote range {remote_len}"))
}

#[cold]
fn too_many_segments(verb: Verb, segments: usize, limit: u32) -> Error {
    invalid(verb, &format!("it has {segments} pieces, and the queue takes {limit}"))
        .with_help("raise `send_segments` or `receive_segments` in the `ConnectionConfig`")
}

#[cold]
pub(super) fn unregistered(verb: Verb, len: usize, inline: u32) -> Error {
    let mut why = String::from("its memory is not registered with the connection's domain");
    if verb == Verb::Receive {
        why += ", or has a chosen address there, which takes no receives";
    } else if !verb.fetches() {
        why += &format!(", and its {len} bytes exceed the {inline} that can go inline");
    }
    invalid(verb, &why).with_help("take it from a registered arena, or call `Buffer::register`")
}
