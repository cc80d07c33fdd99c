//! Creates and destroys CQs and SRQs (`ibv_create_cq`, `ibv_create_srq`). Each names the engine's
//! mailbox as its user context, which is how its asynchronous events find the engine.

use std::{ffi::c_int, io, sync::Arc};

use pinwise_verbs as contract;
use pinwise_verbs::{
    CqId, Domain, Error, ErrorKind, Features, QpId, QueueShape, QueueSize, Result, SrqId, Wake,
};

use super::CardEngine;
use crate::{
    device::Context,
    limits::{Refusal, within},
    mailbox::RoutedEvent,
    memory::SharedPd,
    sys::{Owned, verbs::*},
};

pub(super) struct CompletionQueue {
    pub(super) cq: Owned<Cq>,
    /// What it has been asked to announce, until that announcement is read.
    pub(super) armed: Option<Wake>,
    /// On siw, the queue pair that may have more completions to release.
    pub(super) releasing: Option<QpId>,
}

pub(super) struct SharedQueue {
    pub(super) srq: Owned<Srq>,
    /// Its limit event has been asked for, and whether that has come since.
    watched: bool,
    pub(super) ran_dry: bool,
    _domain: Arc<SharedPd>,
}

impl Context {
    /// The error for a queue that was refused though within the stated limits.
    pub(super) fn refusal(
        &self,
        what: &str,
        shape: QueueShape,
        objects: &str,
        stated: u32,
        cause: io::Error,
    ) -> Error {
        let attempt = format!("cannot make {what} on {}", self.name());
        if cause.raw_os_error() == Some(libc::EINVAL) {
            let attempt = format!("{attempt}: the device grants less than its stated limits");
            return Error::os(attempt, cause)
                .with_kind(ErrorKind::DeviceLimit)
                .with_help("ask for fewer or smaller queues");
        }
        // Its doorbell record may be the first of a new page.
        let pins = self.queue_memory(shape).pinned + rustix::param::page_size() as u64;
        Refusal { attempt, pins, objects, stated }.explain(cause)
    }
}

impl CardEngine {
    pub(super) fn make_cq(&mut self, entries: u32, vector: u32) -> Result<contract::Cq> {
        let context = &*self.context;
        let caps = &self.context.caps;
        let most = caps.max_completion_entries.min(c_int::MAX as u32);
        within(context.name(), "entries in a completion queue", entries, most)?;
        if vector >= caps.completion_vectors {
            let name = context.name();
            let vectors = caps.completion_vectors;
            let message = format!(
                "{name} has no completion vector {vector}: it has {vectors}, counted from 0"
            );
            return Err(Error::new(ErrorKind::DeviceLimit, message));
        }
        // SAFETY: the context, the mailbox and the channel all outlive the queue.
        let made = unsafe {
            let mailbox = self.sources.mailbox.as_context();
            let channel = self.sources.channel.raw();
            let size = entries.max(1) as c_int;
            let call = || {
                (context.verbs.ibv_create_cq)(
                    context.raw(),
                    size,
                    mailbox,
                    channel,
                    vector as c_int,
                )
            };
            Owned::create(call, context.verbs.ibv_destroy_cq).map(|cq| ((*cq.raw()).cqe as u32, cq))
        };
        let (reported, cq) = made.map_err(|cause| {
            let what = format!("a completion queue of {entries} entries");
            context.refusal(
                &what,
                QueueShape::Completion { entries },
                "completion queues",
                caps.max_completion_queues,
                cause,
            )
        })?;
        let granted = if context.driver.overstates_cqs { entries.max(1) } else { reported };
        let id = CqId(self.cqs.insert(CompletionQueue { cq, armed: None, releasing: None }) as u32);
        Ok(contract::Cq { id, entries: granted })
    }

    pub(super) fn remove_cq(&mut self, id: CqId) -> Result<()> {
        self.require_unused("completion queue", |control| {
            control.send_cq == id || control.recv_cq == id
        })?;
        let cq = &mut self.cqs[id.0 as usize].cq;
        let stale = RoutedEvent::Cq(cq.raw().addr());
        cq.destroy().map_err(|cause| Error::os("cannot destroy a completion queue", cause))?;
        self.cqs.remove(id.0 as usize);
        // A later CQ may get the same address.
        self.sources.mailbox.forget(|notice| notice == stale);
        Ok(())
    }

    pub(super) fn make_srq(
        &mut self,
        domain: &Arc<dyn Domain>,
        depth: u32,
        segments: u32,
    ) -> Result<contract::Srq> {
        let context = &self.context;
        let caps = &self.context.caps;
        let domain = SharedPd::of(domain, context)?;
        context.require(Features::SHARED_RECEIVES, "shared receive queues")?;
        if depth == 0 || segments == 0 {
            return Err(Error::invalid_input(
                "a shared receive queue needs at least one request and one segment",
            ));
        }
        within(
            context.name(),
            "requests in a shared receive queue",
            depth,
            caps.max_shared_receives,
        )?;
        within(context.name(), "segments in a shared receive", segments, caps.max_shared_segments)?;
        let srq_context = self.sources.mailbox.as_context();
        let mut attr =
            SrqInitAttr { srq_context, max_wr: depth, max_sge: segments, _limit: [0; 2] };
        // SAFETY: the domain and the mailbox outlive the queue.
        let srq = unsafe {
            let call = || (context.verbs.ibv_create_srq)(domain.pd.raw(), &mut attr);
            Owned::create(call, context.verbs.ibv_destroy_srq)
        };
        let srq = srq.map_err(|cause| {
            let what = format!("a shared receive queue of {depth} requests");
            let shape = QueueShape::SharedReceives(QueueSize { depth, segments });
            context.refusal(&what, shape, "shared receive queues", context.max_srqs, cause)
        })?;
        let queue = SharedQueue { srq, watched: false, ran_dry: false, _domain: domain };
        let id = SrqId(self.srqs.insert(queue) as u32);
        Ok(contract::Srq { id, depth: attr.max_wr, segments: attr.max_sge })
    }

    /// Takes the news of a queue's limit event, and asks for the next: each request gives one.
    pub(super) fn watch_srq(&mut self, id: SrqId) -> bool {
        let queue = &mut self.srqs[id.0 as usize];
        let ran_dry = std::mem::take(&mut queue.ran_dry);
        if ran_dry || !queue.watched {
            queue.watched = true;
            // The event comes when fewer receives than the limit are left, so 1 means empty.
            let mut attr = SrqAttr { max_wr: 0, max_sge: 0, srq_limit: 1 };
            // SAFETY: the queue is alive. A driver that has no such event refuses, and then none
            // comes.
            unsafe {
                (self.context.verbs.ibv_modify_srq)(queue.srq.raw(), &mut attr, IBV_SRQ_LIMIT as _)
            };
        }
        ran_dry
    }

    pub(super) fn remove_srq(&mut self, id: SrqId) -> Result<()> {
        self.require_unused("shared receive queue", |control| control.srq == Some(id))?;
        let srq = &mut self.srqs[id.0 as usize].srq;
        let stale = [RoutedEvent::Srq, RoutedEvent::SrqDry].map(|notice| notice(srq.raw().addr()));
        srq.destroy().map_err(|cause| Error::os("cannot destroy a shared receive queue", cause))?;
        self.srqs.remove(id.0 as usize);
        self.sources.mailbox.forget(|notice| stale.contains(&notice));
        Ok(())
    }
}
