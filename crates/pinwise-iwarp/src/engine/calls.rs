//! The engine's side of the provider contract. Arguments are checked here, and posts are only
//! queued: the sockets are written in `progress`. On `shm`, a plain one goes straight into the ring.

use std::{
    collections::VecDeque, net::SocketAddr, os::fd::BorrowedFd, slice, sync::Arc, time::Instant,
};

use pinwise_verbs::{
    Address, Binding, Completion, ConnectOptions, Cq, CqId, Domain, Endpoints, Engine, Error,
    ErrorKind, Event, GidEntry, Inline, ListenerId, Op, Path, Qp, QpId, QpKind, QpSizes, QpSpec,
    RecvRequest, Result, Segment, SendFlags, SendRequest, Srq, SrqId, Status, Wake, Window,
};

use super::{QueuePair, SoftEngine, State, listen::SoftRequest};
use crate::{
    device::{
        MAX_COMPLETION_ENTRIES, MAX_INLINE, MAX_QUEUE_DEPTH, MAX_QUEUE_PAIRS, MAX_SEGMENTS,
        MAX_SHARED_RECEIVES, Medium,
    },
    keys::Accessor,
    list::List,
    memory::{SoftDomain, prepare_bind},
    queues::{
        CompletionQueue, Payload, QpAttrs, Queues, Receive, Receives, SharedQueue, Work, total,
    },
    settings::{Settings, check_private_data},
};

impl Medium {
    #[inline]
    fn within(&self, what: &str, asked: u64, limit: u64) -> Result<()> {
        if asked <= limit { Ok(()) } else { Err(self.refuse(what, asked, limit)) }
    }

    #[cold]
    fn refuse(&self, what: &str, asked: u64, limit: u64) -> Error {
        let message = format!("cannot have {asked} {what}: {} allows at most {limit}", self.name());
        Error::new(ErrorKind::DeviceLimit, message)
    }

    #[inline]
    fn check_segments(&self, count: impl Into<u64>) -> Result<()> {
        self.within("segments in a request", count.into(), MAX_SEGMENTS as u64)
    }
}

impl SoftEngine {
    /// # Safety
    ///
    /// As for [`Engine::post_send`].
    #[inline(never)]
    unsafe fn post_batch(
        &mut self,
        slot: usize,
        mut requests: &[SendRequest],
        mut segments: &[Segment],
    ) -> Result<()> {
        while self.medium.is_shm()
            && let [request @ SendRequest { segments: 1, .. }, later @ ..] = requests
            && let [segment, rest @ ..] = segments
            // SAFETY: the caller's promise.
            && unsafe { self.post_to_ring(slot, request, segment) }
        {
            if later.is_empty() {
                return Ok(());
            }
            requests = later;
            segments = rest;
        }
        if self.begin_posts(slot, requests.iter().map(|request| request.id))?
            && let State::Open(stream) = &mut self.qps[slot].state
        {
            for &SendRequest { id, op, flags, segments: count } in requests {
                self.medium.check_segments(count)?;
                let (own, rest) = segments.split_at(count.into());
                segments = rest;
                let (payload, len) = if flags.contains(SendFlags::INLINE) {
                    self.medium.within("bytes of inline data", total(own), MAX_INLINE as u64)?;
                    if let Op::Read(_) | Op::FetchAdd(..) | Op::CompareSwap(..) = op {
                        return Err(Error::invalid_input("a read or an atomic cannot be inline"));
                    }
                    // SAFETY: the caller promises that inline segments are readable.
                    unsafe { self.queues.store.copy(own) }
                } else {
                    self.queues.store.describe(own)
                };
                stream.post(&mut self.queues, id, flags, Work::Op(op), payload, len);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn post_receives(
        &mut self,
        slot: usize,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        requests.iter().try_for_each(|request| self.medium.check_segments(request.segments))?;
        let qp = &mut self.qps[slot];
        let queues = &mut self.queues;
        let Receives::Own(list) = &mut qp.attrs.receives else {
            return Err(Error::invalid_input(
                "the queue pair takes its receives from a shared queue",
            ));
        };
        Queues::post_receives(&mut queues.receives, &mut queues.store, list, requests, segments);
        match &qp.state {
            // The Send that waits has already arrived, so the socket will raise no event for it.
            State::Open(stream) if stream.is_stalled() => self.make_ready(slot),
            State::Closed => queues.flush_receives(&mut qp.attrs, true),
            _ => {}
        }
        Ok(())
    }

    #[inline(never)]
    fn turn_and_poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        self.turn()?;
        self.poll(cq, out)
    }

    #[inline(never)]
    fn flush_all(&mut self) {
        for index in 0..self.polled.slots.len() {
            self.flush_ring(self.polled.slots[index]);
        }
        if !self.unflushed.is_empty() {
            self.flush_posts(false);
        }
    }

    /// Prepares for posts on a send queue. If the queue pair has stopped, it completes them as
    /// flushed and returns false.
    #[inline]
    fn begin_posts(&mut self, slot: usize, ids: impl Iterator<Item = u64>) -> Result<bool> {
        let qp = &mut self.qps[slot];
        match &qp.state {
            State::Open(stream) if stream.is_established() => {
                if !std::mem::replace(&mut qp.unflushed, true) {
                    self.unflushed.push(slot as u32);
                }
                Ok(true)
            }
            State::Closed => {
                for id in ids {
                    self.queues.end(qp.attrs.send_cq, &qp.attrs, id, Status::Flushed);
                }
                Ok(false)
            }
            _ => Err(Error::invalid_input("cannot send on a queue pair that is not established")),
        }
    }
}

// SAFETY: a request's segments are reached only through its node in `Queues` or its stream's
// current receive, and that is removed before its completion is queued or its queue destroyed.
// Only receives, reads and atomics are written to, within the lengths checked in `stream::inbound`.
unsafe impl Engine for SoftEngine {
    fn create_cq(&mut self, entries: u32, vector: u32) -> Result<Cq> {
        self.medium.within(
            "entries in a completion queue",
            entries.into(),
            MAX_COMPLETION_ENTRIES.into(),
        )?;
        if vector != 0 {
            return Err(Error::invalid_input(format!(
                "{} has no completion vector {vector}: it has 1",
                self.medium.name()
            )));
        }
        let entries = entries.max(1);
        let cq = CompletionQueue { entries: VecDeque::with_capacity(entries as usize), users: 0 };
        Ok(Cq { id: CqId(self.queues.completions.insert(cq) as u32), entries })
    }

    fn destroy_cq(&mut self, cq: CqId) -> Result<()> {
        if self.queues.completions[cq.0 as usize].users > 0 {
            return Err(Error::invalid_input(
                "cannot destroy a completion queue that a queue pair uses",
            ));
        }
        self.queues.completions.remove(cq.0 as usize);
        Ok(())
    }

    fn create_srq(&mut self, domain: &Arc<dyn Domain>, depth: u32, segments: u32) -> Result<Srq> {
        self.medium.within(
            "receives in a shared queue",
            depth.into(),
            MAX_SHARED_RECEIVES.into(),
        )?;
        self.medium.check_segments(segments)?;
        SoftDomain::id_of(&**domain, self.keys.table())?;
        let receives = List::default();
        let waiting = VecDeque::new();
        let id = self.queues.shared.insert(SharedQueue { receives, depth, users: 0, waiting });
        self.queues.receive_slots += depth as usize;
        self.queues.reserve(0, segments > 1);
        Ok(Srq { id: SrqId(id as u32), depth, segments: segments.max(1) })
    }

    fn destroy_srq(&mut self, srq: SrqId) -> Result<()> {
        let queues = &mut self.queues;
        if queues.shared[srq.0 as usize].users > 0 {
            return Err(Error::invalid_input(
                "cannot destroy a shared receive queue that a queue pair uses",
            ));
        }
        let mut shared = queues.shared.remove(srq.0 as usize);
        queues.receive_slots -= shared.depth as usize;
        while let Some(receive) = queues.receives.pop(&mut shared.receives) {
            queues.store.release(&receive.payload);
        }
        Ok(())
    }

    /// It tells only of a queue that is dry now, with a Send waiting. That Send has ended any
    /// sleep.
    fn take_ran_dry(&mut self, srq: SrqId) -> bool {
        let shared = &self.queues.shared[srq.0 as usize];
        shared.receives.is_empty() && !shared.waiting.is_empty()
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<Qp> {
        if spec.kind != QpKind::Reliable {
            let message =
                format!("{} has only reliable connected (RC) queue pairs", self.medium.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.medium.check_port(spec.port)?;
        self.medium.within(
            "queue pairs in a worker",
            self.qps.len() as u64 + 1,
            MAX_QUEUE_PAIRS.into(),
        )?;
        self.medium.within(
            "requests in a send queue",
            spec.send_depth.into(),
            MAX_QUEUE_DEPTH.into(),
        )?;
        self.medium.within(
            "requests in a receive queue",
            spec.recv_depth.into(),
            MAX_QUEUE_DEPTH.into(),
        )?;
        self.medium.check_segments(spec.send_segments.max(spec.recv_segments))?;
        let mut sizes = QpSizes::default();
        sizes.send_depth = spec.send_depth.max(1);
        sizes.recv_depth = if spec.srq.is_some() { 0 } else { spec.recv_depth };
        sizes.send_segments = spec.send_segments.max(1);
        sizes.recv_segments = spec.recv_segments.max(1);
        sizes.inline = match spec.inline {
            Inline::UpTo(bytes) => bytes.min(MAX_INLINE as u32),
            Inline::Require(bytes) => {
                self.medium.within("bytes of inline data", bytes.into(), MAX_INLINE as u64)?;
                bytes
            }
            _ => 0,
        };
        let table = self.keys.table();
        let accessor =
            Accessor { domain: SoftDomain::id_of(&*spec.domain, table)?, qp: table.serial() };
        let queues = &mut self.queues;
        let send_cq = spec.send_cq.0 as usize;
        let recv_cq = spec.recv_cq.0 as usize;
        if !queues.completions.contains(send_cq) || !queues.completions.contains(recv_cq) {
            return Err(Error::invalid_input("the completion queue does not exist"));
        }
        let receives = match spec.srq {
            Some(SrqId(index)) => {
                let shared = &mut queues.shared[index as usize];
                shared.users += 1;
                shared.waiting.reserve(shared.users);
                Receives::Shared(index as usize)
            }
            None => Receives::Own(List::default()),
        };
        queues.completions[send_cq].users += 1;
        queues.completions[recv_cq].users += 1;
        queues.send_slots += sizes.send_depth as usize;
        queues.receive_slots += sizes.recv_depth as usize;
        queues.reserve(sizes.inline, sizes.send_segments.max(sizes.recv_segments) > 1);

        self.buffers.allocate();

        let slot = self.qps.vacant_key() as u32;
        // The high bits differ between users of one slot, so that a late event or completion is not
        // taken for the new QP's.
        let number = (accessor.qp % 64) as u32 * (MAX_QUEUE_PAIRS + 1) + slot + 1;
        self.qps.insert(QueuePair {
            state: State::New,
            attrs: QpAttrs { number, accessor, send_cq, recv_cq, receives },
            unflushed: false,
            ready: false,
            timed: false,
            queued_for_receive: false,
            polled_until: 0,
            unannounced: None,
            sizes,
            endpoints: Endpoints::default(),
        });
        // Any QP may come to be on these lists, and the data path must not allocate. A sweep
        // appends to `timed` before it drops the old entries.
        self.unflushed.reserve(self.qps.len());
        self.polled.slots.reserve(self.qps.len());
        self.ready.reserve(self.qps.len());
        self.timed.reserve(2 * self.qps.len());
        Ok(Qp { id: QpId(slot), number, sizes })
    }

    fn destroy_qp(&mut self, id: QpId) -> Result<()> {
        self.stop(id.0 as usize, None);
        let QueuePair { attrs, sizes, .. } = self.qps.remove(id.0 as usize);
        let queues = &mut self.queues;
        queues.completions[attrs.send_cq].users -= 1;
        queues.completions[attrs.recv_cq].users -= 1;
        queues.send_slots -= sizes.send_depth as usize;
        queues.receive_slots -= sizes.recv_depth as usize;
        if let Receives::Shared(index) = attrs.receives {
            queues.shared[index].users -= 1;
        }
        // The id may be used again at once, so no queued event may name it.
        self.events.retain(|event| {
            !matches!(event, Event::Established { qp, .. } | Event::Closed { qp, .. } if *qp == id)
        });
        Ok(())
    }

    unsafe fn post_send(
        &mut self,
        qp: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()> {
        let slot = qp.0 as usize;
        // SAFETY: the caller promises that the segments are registered or readable.
        unsafe {
            let ([request @ SendRequest { segments: 1, .. }], [segment]) = (requests, segments)
            else {
                return self.post_batch(slot, requests, segments);
            };
            // `post_batch` would do the same. Here it is compiled for a short Send alone.
            if matches!(request.op, Op::Send)
                && segment.len as usize <= MAX_INLINE
                && self.post_to_ring(slot, request, segment)
            {
                return Ok(());
            }
            self.post_batch(slot, slice::from_ref(request), slice::from_ref(segment))
        }
    }

    unsafe fn post_recv(
        &mut self,
        qp: QpId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        // Most calls repost one buffer on a connection that is not waiting for it.
        if let ([RecvRequest { id, segments: 1 }], [Segment { address, len, .. }]) =
            (requests, segments)
            && let Some(QueuePair { state: State::Open(stream), attrs, .. }) =
                self.qps.get_mut(qp.0 as usize)
            && let Receives::Own(list) = &mut attrs.receives
            && !stream.is_stalled()
            && self.queues.receives.has_free_node()
        {
            let payload = Payload::Range(*address as usize);
            self.queues.receives.push(list, Receive { id: *id, payload, len: *len });
            return Ok(());
        }
        self.post_receives(qp.0 as usize, requests, segments)
    }

    unsafe fn post_shared_recv(
        &mut self,
        srq: SrqId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        requests.iter().try_for_each(|request| self.medium.check_segments(request.segments))?;
        let Queues { shared, receives, store, .. } = &mut self.queues;
        let shared = &mut shared[srq.0 as usize];
        Queues::post_receives(receives, store, &mut shared.receives, requests, segments);
        self.replenished |= !shared.waiting.is_empty();
        Ok(())
    }

    unsafe fn bind(
        &mut self,
        qp: QpId,
        id: u64,
        flags: SendFlags,
        window: &mut dyn Window,
        binding: &Binding<'_>,
    ) -> Result<u32> {
        let slot = qp.0 as usize;
        let bind =
            prepare_bind(self.keys.table(), self.qps[slot].attrs.accessor.domain, window, binding)?;
        if self.begin_posts(slot, [id].into_iter())?
            && let State::Open(stream) = &mut self.qps[slot].state
        {
            stream.post(&mut self.queues, id, flags, Work::Bind(bind), Payload::EMPTY, 0);
        }
        Ok(bind.key)
    }

    fn flush(&mut self) {
        match self.polled.slots[..] {
            [slot] if self.unflushed.is_empty() => self.flush_ring(slot),
            _ => self.flush_all(),
        }
    }

    fn progress(&mut self) -> Result<()> {
        self.turn()
    }

    fn take_served(&mut self) -> bool {
        std::mem::take(&mut self.has_served)
    }

    fn progress_and_poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        match self.poll_only_ring(cq, out) {
            0 => self.turn_and_poll(cq, out),
            count => Ok(count),
        }
    }

    #[inline(always)]
    fn poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        let entries = &mut self.queues.completions[cq.0 as usize].entries;
        // A caller that waits for each message finds one entry, which needs no step round the ring.
        if entries.len() == 1
            && let Some(out) = out.first_mut()
        {
            *out = entries[0];
            entries.clear();
            return Ok(1);
        }
        let mut count = 0;
        while let Some(out) = out.get_mut(count)
            && let Some(entry) = entries.pop_front()
        {
            *out = entry;
            count += 1;
            if entries.is_empty() {
                // Start from the front again, so that a ring is only as resident as its peak.
                entries.clear();
                break;
            }
        }
        Ok(count)
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn arm(&mut self, _: Wake) -> Result<Option<Instant>> {
        // Every arrival must end the sleep, as only `progress` can tell what it is.
        self.prepare_to_sleep()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.descriptor()
    }

    fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let slot = self.add_listener(address, false)?;
        Ok((ListenerId(slot as u32), self.listeners[slot].address))
    }

    fn close_listener(&mut self, listener: ListenerId) {
        self.remove_listener(listener.0 as usize);
    }

    fn connect(
        &mut self,
        qp: QpId,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        self.expect_new(qp.0 as usize)?;
        check_private_data(data)?;
        self.clock.update();
        self.dial(qp.0 as usize, source, peer, data, Settings::new(options, &self.medium)?)
    }

    fn accept(
        &mut self,
        request: Box<dyn pinwise_verbs::Request>,
        qp: QpId,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        // An error drops the request, which rejects it.
        let request = request.downcast::<SoftRequest>()?;
        self.expect_new(qp.0 as usize)?;
        check_private_data(data)?;
        // A listener of this engine would have waited, but another's cannot know.
        if !self.has_room_to_linger() {
            let message =
                "cannot take a connection: too many closed ones still deliver their bytes";
            return Err(Error::new(ErrorKind::SystemLimit, message).with_help("try again"));
        }
        self.clock.update();
        self.respond(qp.0 as usize, *request, data, Settings::new(options, &self.medium)?)
    }

    fn local_address(&mut self, qp: QpId, path: &Path) -> Result<(Address, Option<GidEntry>)> {
        self.address_qp(qp.0 as usize, path).map(|(address, entry)| (address, Some(entry)))
    }

    fn connect_direct(&mut self, qp: QpId, peer: &Address, options: &ConnectOptions) -> Result<()> {
        self.clock.update();
        self.join(qp.0 as usize, peer, options)
    }

    fn endpoints(&self, qp: QpId) -> Endpoints {
        let pair = &self.qps[qp.0 as usize];
        let peer_written = match &pair.state {
            State::Open(stream) => Some(stream.peer_written()),
            _ => None,
        };
        Endpoints { peer_written, ..pair.endpoints.clone() }
    }

    fn disconnect(&mut self, qp: QpId) {
        let cause = Error::new(ErrorKind::Disconnected, "this end closed the connection");
        self.fail(qp.0 as usize, cause);
    }
}
