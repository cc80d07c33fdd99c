//! The wrapper's queues, and what passes through them.

use std::{
    any::Any, collections::HashSet, io, net::SocketAddr, os::fd::BorrowedFd, sync::Arc,
    time::Instant,
};

use pinwise_verbs::*;

use super::{
    Changes,
    memory::{WrappedRegion, WrappedWindow, unwrap_domain},
};
use crate::faulty::{Breakdown, SendQueues};

#[derive(Debug)]
pub(super) struct WrappedEngine {
    inner: Box<dyn Engine>,
    changes: Arc<Changes>,
    /// Its CQs, SRQs and QPs.
    queues: usize,
    /// Only a faulty device follows them.
    sends: SendQueues,
    has_announced_breakdown: bool,
    /// The ids of the outstanding shared receives, if flushed ones are to be lost.
    shared_receives: Option<HashSet<u64>>,
}

impl WrappedEngine {
    pub(super) fn new(inner: Box<dyn Engine>, changes: Arc<Changes>) -> Self {
        Self {
            inner,
            queues: 0,
            sends: SendQueues::default(),
            has_announced_breakdown: false,
            shared_receives: changes.rules.loses_shared_receives.then(HashSet::new),
            changes,
        }
    }

    /// Makes a queue, of which only a QP has a `send_depth` above 0.
    fn create<T>(
        &mut self,
        send_depth: u32,
        make: impl FnOnce(&mut dyn Engine) -> Result<T>,
    ) -> Result<T> {
        if let Some(mut state) = self.changes.faults() {
            let has_room = state.max_send_depth.is_none_or(|most| send_depth <= most);
            state.allow("a queue", has_room)?;
        }
        let made = make(&mut *self.inner)?;
        self.queues += 1;
        if let Some(mut state) = self.changes.faults() {
            state.queues += 1;
        }
        Ok(made)
    }

    fn destroyed(&mut self, count: usize) {
        self.queues -= count;
        if let Some(mut state) = self.changes.faults() {
            state.queues -= count;
        }
    }

    /// Polls, and swallows the completions of flushed shared receives if those are to be lost.
    fn poll_kept(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        let Some(ids) = &mut self.shared_receives else { return self.inner.poll(cq, out) };
        let mut kept = 0;
        // A short batch would tell the caller that the CQ is empty.
        while kept < out.len() {
            let count = self.inner.poll(cq, &mut out[kept..])?;
            if count == 0 {
                break;
            }
            let polled = kept..kept + count;
            for completion in polled.map(|at| out[at]).collect::<Vec<_>>() {
                let is_lost = ids.remove(&completion.id) && completion.status == Status::Flushed;
                if !is_lost {
                    out[kept] = completion;
                    kept += 1;
                }
            }
        }
        Ok(kept)
    }
}

impl Drop for WrappedEngine {
    fn drop(&mut self) {
        self.destroyed(self.queues);
    }
}

// SAFETY: see the device.
unsafe impl Engine for WrappedEngine {
    forward! {
        fn take_ran_dry(&mut self, srq: SrqId) -> bool;
        fn take_served(&mut self) -> bool;
        fn flush(&mut self);
        fn arm(&mut self, wake: Wake) -> Result<Option<Instant>>;
        fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)>;
        fn listen_datagrams(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)>;
        fn answer(&mut self, request: Box<dyn Request>, qp: QpId) -> Result<()>;
        fn close_listener(&mut self, listener: ListenerId);
        fn connect(&mut self, qp: QpId, source: Option<SocketAddr>, peer: SocketAddr, data: &[u8], options: &ConnectOptions) -> Result<()>;
        fn accept(&mut self, request: Box<dyn Request>, qp: QpId, data: &[u8], options: &ConnectOptions) -> Result<()>;
        fn local_address(&mut self, qp: QpId, path: &Path) -> Result<(Address, Option<GidEntry>)>;
        fn connect_direct(&mut self, qp: QpId, peer: &Address, options: &ConnectOptions) -> Result<()>;
        fn disconnect(&mut self, qp: QpId);
    }
    forward! {
        fn descriptor(&self) -> BorrowedFd<'_>;
        fn endpoints(&self, qp: QpId) -> Endpoints;
    }

    fn progress(&mut self) -> Result<()> {
        if self.changes.has_broken_down(Breakdown::Silent) {
            let cause = io::Error::from_raw_os_error(libc::EIO);
            return Err(Error::os("cannot poll the device", cause));
        }
        self.inner.progress()
    }

    fn next_event(&mut self) -> Option<Event> {
        if !self.has_announced_breakdown && self.changes.has_broken_down(Breakdown::Announced) {
            self.has_announced_breakdown = true;
            return Some(Event::Device(DeviceEvent::Fatal));
        }
        self.inner.next_event()
    }

    fn create_cq(&mut self, entries: u32, vector: u32) -> Result<Cq> {
        self.create(0, |inner| inner.create_cq(entries, vector))
    }

    fn destroy_cq(&mut self, cq: CqId) -> Result<()> {
        self.inner.destroy_cq(cq).inspect(|()| self.destroyed(1))
    }

    fn create_srq(&mut self, domain: &Arc<dyn Domain>, depth: u32, segments: u32) -> Result<Srq> {
        let most = self.changes.rules.capabilities.max_shared_segments;
        self.changes.rules.allow_segments(segments, most)?;
        let srq =
            self.create(0, |inner| inner.create_srq(unwrap_domain(domain), depth, segments))?;
        Ok(Srq { segments: srq.segments.min(most), ..srq })
    }

    fn destroy_srq(&mut self, srq: SrqId) -> Result<()> {
        self.inner.destroy_srq(srq).inspect(|()| self.destroyed(1))
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<Qp> {
        let most = self.changes.rules.capabilities.max_segments;
        self.changes.rules.allow_segments(spec.send_segments.max(spec.recv_segments), most)?;
        let spec = QpSpec { domain: unwrap_domain(&spec.domain).clone(), ..spec.clone() };
        let mut qp = self.create(spec.send_depth, |inner| inner.create_qp(&spec))?;
        qp.sizes.send_segments = qp.sizes.send_segments.min(most);
        qp.sizes.recv_segments = qp.sizes.recv_segments.min(most);
        if self.changes.faults.is_some() {
            self.sends.add(&qp, spec.send_depth);
        }
        Ok(qp)
    }

    fn destroy_qp(&mut self, qp: QpId) -> Result<()> {
        self.sends.remove(qp);
        self.inner.destroy_qp(qp).inspect(|()| self.destroyed(1))
    }

    unsafe fn post_send(
        &mut self,
        qp: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()> {
        self.changes.rules.check_sends(requests, segments);
        let altered = self.changes.faults().map(|mut state| {
            self.sends.occupy(&mut state, qp, requests.iter().map(|request| request.id));
            state.alter(requests)
        });
        match altered.as_deref().unwrap_or(requests) {
            [] => Ok(()),
            // SAFETY: the caller's promise.
            requests => unsafe { self.inner.post_send(qp, requests, segments) },
        }
    }

    unsafe fn post_recv(
        &mut self,
        qp: QpId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        self.changes.rules.check_receives(requests);
        // SAFETY: the caller's promise.
        unsafe { self.inner.post_recv(qp, requests, segments) }
    }

    unsafe fn post_shared_recv(
        &mut self,
        srq: SrqId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        self.changes.rules.check_receives(requests);
        if let Some(ids) = &mut self.shared_receives {
            ids.extend(requests.iter().map(|request| request.id));
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.post_shared_recv(srq, requests, segments) }
    }

    unsafe fn bind(
        &mut self,
        qp: QpId,
        id: u64,
        flags: SendFlags,
        window: &mut dyn Window,
        binding: &Binding<'_>,
    ) -> Result<u32> {
        let window = &mut *(window as &mut dyn Any).downcast_mut::<WrappedWindow>().unwrap().inner;
        let region = (binding.region as &dyn Any).downcast_ref::<WrappedRegion>().unwrap();
        let mut binding = Binding { region: &*region.inner, ..*binding };
        let mut faults = self.changes.faults();
        if let Some(state) = &mut faults {
            self.sends.occupy(state, qp, [id]);
            state.open_window(region.record.unwrap(), &mut binding);
        }
        // SAFETY: the caller's promise, which covers the whole region where windows are unbounded.
        let key = unsafe { self.inner.bind(qp, id, flags, window, &binding)? };
        Ok(faults.map_or(key, |mut state| state.give_key(key)))
    }

    fn poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        let count = self.poll_kept(cq, out)?;
        if let Some(state) = self.changes.faults() {
            for completion in &mut out[..count] {
                state.alter_completion(completion);
                self.sends.complete(completion);
            }
        }
        Ok(count)
    }
}
