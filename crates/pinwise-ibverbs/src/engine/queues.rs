//! Making and destroying completion queues, shared receive queues and queue pairs.

use std::{ffi::c_int, io, ptr, sync::Arc, time::Instant};

use pinwise_base::sync::lock;
use pinwise_verbs as contract;
use pinwise_verbs::{
    CqId, Domain, Endpoints, Error, ErrorKind, Event, Features, Inline, QpId, QpKind, QpSizes,
    QpSpec, Result, SrqId, Wake,
};

use super::{
    CardEngine, State, close::disconnected, direct::Destination, nudge::NUDGES, order::Order,
    post::Posting,
};
use crate::{
    cm,
    device::Context,
    limits,
    limits::{Refusal, within},
    mailbox::Notice,
    memory::Protection,
    sys::{Owned, check, verbs::*},
};

/// The Q_Key of datagrams, unless the connection manager gives one. It is perftest's.
const QKEY: u32 = 0x1111_1111;
/// More inline data than any device takes, and little enough not to overflow a driver's sums.
const INLINE_CEILING: u32 = 1 << 16;
/// The smallest entry that cards have in their rings, to estimate what a queue pins.
const ENTRY_BYTES: u64 = 64;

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
    _domain: Arc<Protection>,
}

/// What posting reads, with the rest behind a pointer.
pub(super) struct QueuePair {
    pub(super) raw: *mut Qp,
    pub(super) posting: Posting,
    pub(super) link: Box<Link>,
}

/// A queue pair's connection and belongings, which are dropped in this order.
pub(super) struct Link {
    pub(super) id: Option<cm::Id>,
    qp: Owned<Qp>,
    pub(super) destination: Option<Destination>,
    _counted: Arc<()>,
    pub(super) domain: Arc<Protection>,
    pub(super) state: State,
    /// Empty, except on siw.
    pub(super) order: Order,
    /// The nudges that its send queue still has spare slots for.
    pub(super) nudges: u32,
    /// An iWARP handshake is under way. Until it ends, destroying the id or the queue pair blocks.
    pub(super) held: bool,
    /// The device has confirmed that the queue pair is in the error state, and so touches no memory.
    pub(super) halted: bool,
    /// The first failure seen on iWARP, which is the cause when the connection then ends.
    pub(super) failure: Option<Error>,
    pub(super) deadline: Option<Instant>,
    pub(super) endpoints: Endpoints,
    pub(super) number: u32,
    pub(super) kind: QpKind,
    pub(super) qkey: u32,
    pub(super) port: u8,
    pub(super) cqs: [CqId; 2],
    pub(super) srq: Option<SrqId>,
}

impl Context {
    pub(super) fn modify(&self, qp: &QueuePair, mut attr: QpAttr, mask: c_int) -> io::Result<()> {
        // SAFETY: the queue pair is live.
        check(unsafe { (self.verbs.ibv_modify_qp)(qp.raw, &mut attr, mask) })
    }

    /// The rights of a queue pair: all that it can serve, so that regions alone decide.
    pub(super) fn qp_access(&self, kind: QpKind) -> u32 {
        let atomics = self.caps.features.contains(Features::ATOMICS);
        let atomics = if atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        match kind {
            QpKind::Reliable => IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | atomics,
            _ => IBV_ACCESS_REMOTE_WRITE,
        }
    }

    /// The error for a queue of `entries` that was refused though within the stated limits.
    fn refusal(&self, what: &str, entries: u64, stock: (&str, u32), cause: io::Error) -> Error {
        let attempt = format!("cannot make {what} on {}", self.name());
        if cause.raw_os_error() == Some(libc::EINVAL) {
            let attempt = format!("{attempt}: the device grants less than its stated limits");
            return Error::os(attempt, cause)
                .with_kind(ErrorKind::DeviceLimit)
                .with_help("ask for fewer or smaller queues");
        }
        let pins = limits::pinned_bytes(0, entries * ENTRY_BYTES);
        Refusal { attempt, pins, objects: stock.0, stated: stock.1 }.explain(cause)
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
            let mailbox = self.waiter.mailbox.as_context();
            let channel = self.waiter.channel.raw();
            let size = entries.max(1) as c_int;
            let cq = (context.verbs.ibv_create_cq)(
                context.raw(),
                size,
                mailbox,
                channel,
                vector as c_int,
            );
            Owned::new(cq, context.verbs.ibv_destroy_cq).map(|owned| (owned, (*cq).cqe as u32))
        };
        let (cq, granted) = made.map_err(|cause| {
            let what = format!("a completion queue of {entries} entries");
            context.refusal(
                &what,
                entries.into(),
                ("completion queues", caps.max_completion_queues),
                cause,
            )
        })?;
        let id = CqId(self.cqs.insert(CompletionQueue { cq, armed: None, releasing: None }) as u32);
        Ok(contract::Cq { id, entries: granted })
    }

    pub(super) fn remove_cq(&mut self, id: CqId) -> Result<()> {
        self.require_unused("completion queue", |link| link.cqs.contains(&id))?;
        let cq = &mut self.cqs[id.0 as usize].cq;
        let stale = Notice::Cq(cq.raw().addr());
        cq.destroy().map_err(|cause| Error::os("cannot destroy a completion queue", cause))?;
        self.cqs.remove(id.0 as usize);
        self.waiter.mailbox.forget(|notice| notice == stale);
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
        let domain = Protection::of(domain, context)?;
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
        let srq_context = self.waiter.mailbox.as_context();
        let mut attr =
            SrqInitAttr { srq_context, max_wr: depth, max_sge: segments, _limit: [0; 2] };
        // SAFETY: the domain and the mailbox outlive the queue.
        let srq = unsafe {
            let srq = (context.verbs.ibv_create_srq)(domain.pd.raw(), &mut attr);
            Owned::new(srq, context.verbs.ibv_destroy_srq)
        };
        let srq = srq.map_err(|cause| {
            let what = format!("a shared receive queue of {depth} requests");
            context.refusal(&what, depth.into(), ("shared receive queues", context.max_srqs), cause)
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
            let mut attr = SrqAttr { max_wr: 0, max_sge: 0, srq_limit: 1 };
            // SAFETY: the queue is alive. A driver that has no such event refuses, and then none comes.
            unsafe {
                (self.context.verbs.ibv_modify_srq)(queue.srq.raw(), &mut attr, IBV_SRQ_LIMIT as _)
            };
        }
        ran_dry
    }

    pub(super) fn remove_srq(&mut self, id: SrqId) -> Result<()> {
        self.require_unused("shared receive queue", |link| link.srq == Some(id))?;
        let srq = &mut self.srqs[id.0 as usize].srq;
        let stale = [Notice::Srq, Notice::SrqDry].map(|notice| notice(srq.raw().addr()));
        srq.destroy().map_err(|cause| Error::os("cannot destroy a shared receive queue", cause))?;
        self.srqs.remove(id.0 as usize);
        self.waiter.mailbox.forget(|notice| stale.contains(&notice));
        Ok(())
    }

    /// The queue pairs that `test` picks.
    pub(super) fn qps_where(&self, test: impl Fn(&Link) -> bool) -> Vec<QpId> {
        self.qps.iter().filter(|(_, qp)| test(&qp.link)).map(|(id, _)| QpId(id as u32)).collect()
    }

    /// Fails if a queue pair of the caller's `uses` a queue, and else waits out the abandoned ones.
    fn require_unused(&mut self, queue: &str, uses: impl Fn(&Link) -> bool) -> Result<()> {
        let users = self.qps_where(uses);
        if users.iter().any(|&id| !matches!(self.qp(id).link.state, State::Abandoned)) {
            return Err(Error::invalid_input(format!(
                "cannot destroy a {queue} that a queue pair uses"
            )));
        }
        users.into_iter().try_for_each(|id| self.free_qp(id))
    }

    pub(super) fn make_qp(&mut self, spec: &QpSpec) -> Result<contract::Qp> {
        let context = &self.context;
        let domain = Protection::of(&spec.domain, context)?;
        let shared = spec.srq.is_some();
        let roomy = spec.send_depth.saturating_add(NUDGES) <= context.caps.max_queue_depth;
        let nudges = if context.is_siw() && roomy { NUDGES } else { 0 };
        let attr = QpInitAttr {
            qp_context: self.waiter.mailbox.as_context(),
            send_cq: self.cqs[spec.send_cq.0 as usize].cq.raw(),
            recv_cq: self.cqs[spec.recv_cq.0 as usize].cq.raw(),
            srq: spec.srq.map_or(ptr::null_mut(), |id| self.srqs[id.0 as usize].srq.raw()),
            cap: QpCap {
                max_send_wr: spec.send_depth + nudges,
                // Several drivers, siw's among them, cannot make an empty receive queue.
                max_recv_wr: if shared { 0 } else { spec.recv_depth.max(1) },
                max_send_sge: spec.send_segments,
                max_recv_sge: if shared { 0 } else { spec.recv_segments },
                max_inline_data: 0,
            },
            qp_type: check_spec(context, spec)?,
            sq_sig_all: 0,
        };
        let (qp, granted) = create_with_inline(context, spec, |inline| {
            let mut attr =
                QpInitAttr { cap: QpCap { max_inline_data: inline, ..attr.cap }, ..attr };
            // SAFETY: the domain, the queues and the mailbox all outlive the queue pair.
            let qp = unsafe {
                let qp = (context.verbs.ibv_create_qp)(domain.pd.raw(), &mut attr);
                Owned::new(qp, context.verbs.ibv_destroy_qp)
            };
            Ok((qp?, attr.cap))
        })?;

        // SAFETY: the queue pair is live.
        let number = unsafe { (*qp.raw()).qp_num };
        let qp = QueuePair {
            raw: qp.raw(),
            posting: Posting::of(context, spec.kind),
            link: Box::new(Link {
                id: None,
                qp,
                destination: None,
                _counted: domain.queue_pairs.clone(),
                domain,
                state: State::New,
                order: Order::with_capacity(if context.is_siw() { granted.max_send_wr } else { 0 }),
                nudges,
                held: false,
                halted: false,
                failure: None,
                deadline: None,
                endpoints: Endpoints::default(),
                number,
                kind: spec.kind,
                qkey: QKEY,
                port: spec.port,
                cqs: [spec.send_cq, spec.recv_cq],
                srq: spec.srq,
            }),
        };
        initialise(context, &qp)?;
        let id = QpId(self.qps.insert(qp) as u32);
        self.by_number.insert(number, id);

        let mut sizes = QpSizes::default();
        sizes.send_depth = granted.max_send_wr - nudges;
        sizes.recv_depth = if shared { 0 } else { granted.max_recv_wr };
        sizes.send_segments = granted.max_send_sge;
        sizes.recv_segments = if shared { spec.recv_segments } else { granted.max_recv_sge };
        sizes.inline = granted.max_inline_data;
        Ok(contract::Qp { id, number, sizes })
    }

    pub(super) fn remove_qp(&mut self, id: QpId) -> Result<()> {
        if self.qp(id).link.held {
            self.close(id, disconnected("the queue pair was destroyed"));
        }
        // The caller frees the posted memory next. Waiting out the handshake to destroy the queue pair
        // can be put off only if the device has stopped it.
        let Link { held, halted, .. } = *self.qp(id).link;
        if held && halted {
            self.set_deadline(id, None);
            self.qp_mut(id).link.state = State::Abandoned;
        } else {
            self.free_qp(id)?;
        }
        self.events.retain(|event| {
            !matches!(event, Event::Established { qp, .. } | Event::Closed { qp, .. } if *qp == id)
        });
        Ok(())
    }

    /// Destroys a queue pair now.
    pub(super) fn free_qp(&mut self, id: QpId) -> Result<()> {
        self.release_id(id);
        let number = self.qp(id).link.number;
        if self.qp_mut(id).link.qp.destroy().is_err() {
            // rxe, like any device with type-2A windows, keeps a queue pair while one is bound to it.
            self.close(id, disconnected("the queue pair could not be destroyed"));
            let qp = self.qp_mut(id);
            qp.link.domain.revoke_windows_of(qp.raw);
            qp.link
                .qp
                .destroy()
                .map_err(|cause| Error::os("cannot destroy a queue pair", cause))?;
        }
        self.set_deadline(id, None);
        self.qps.remove(id.0 as usize);
        self.by_number.remove(&number);
        self.waiter.mailbox.forget(|notice| matches!(notice, Notice::Qp(n, _) if n == number));
        Ok(())
    }
}

/// Checks what a queue pair is asked to be, and returns rdma-core's name for its kind.
fn check_spec(context: &Context, spec: &QpSpec) -> Result<u32> {
    let name = context.name();
    let caps = &context.caps;
    context.require_port(spec.port)?;
    if spec.send_depth == 0 || spec.send_segments == 0 || spec.recv_segments == 0 {
        return Err(Error::invalid_input(
            "a queue pair needs a send depth and segment counts of at least 1",
        ));
    }
    if spec.srq.is_some() && spec.recv_depth != 0 {
        return Err(Error::invalid_input(
            "a queue pair on a shared receive queue has no receive depth of its own",
        ));
    }
    within(name, "requests in a send queue", spec.send_depth, caps.max_queue_depth)?;
    within(name, "requests in a receive queue", spec.recv_depth, caps.max_queue_depth)?;
    within(name, "segments in a send", spec.send_segments, caps.max_segments)?;
    within(name, "segments in a receive", spec.recv_segments, caps.max_segments)?;
    match spec.kind {
        QpKind::Reliable => Ok(IBV_QPT_RC),
        QpKind::Unreliable => {
            context.require(Features::UNRELIABLE_CONNECTED, "UC queue pairs").map(|()| IBV_QPT_UC)
        }
        QpKind::Datagram => {
            context.require(Features::UNRELIABLE_DATAGRAM, "UD queue pairs").map(|()| IBV_QPT_UD)
        }
        other => {
            Err(Error::new(ErrorKind::Unsupported, format!("{name} has no {other:?} queue pairs")))
        }
    }
}

/// Makes a queue pair with the inline size that `spec` asks for. No attribute states a device's
/// limit, so after a refusal it is found by trial, and remembered.
fn create_with_inline(
    context: &Context,
    spec: &QpSpec,
    create: impl Fn(u32) -> io::Result<(Owned<Qp>, QpCap)>,
) -> Result<(Owned<Qp>, QpCap)> {
    let (wanted, required) = match spec.inline {
        Inline::UpTo(bytes) => (bytes, 0),
        Inline::Require(bytes) => (bytes, bytes),
        other => return Err(Error::new(ErrorKind::Unsupported, format!("{other:?} is unknown"))),
    };
    let shape = (spec.kind, spec.send_depth, spec.send_segments);
    let known = lock(&context.inline_limits).get(&shape).copied();
    let asked = wanted.min(known.unwrap_or(INLINE_CEILING));
    let outcome = create(asked).or_else(|cause| {
        if asked == 0 || cause.raw_os_error() != Some(libc::EINVAL) {
            return Err(cause);
        }
        create(0)?;
        let limit = largest_below(asked, |inline| create(inline).is_ok());
        lock(&context.inline_limits).insert(shape, limit);
        create(limit)
    });
    let (qp, granted) = outcome.map_err(|cause| {
        let sends = spec.send_depth;
        let receives = spec.recv_depth;
        let what = format!("a queue pair of {sends} sends and {receives} receives");
        let entries = u64::from(sends) + u64::from(receives);
        context.refusal(&what, entries, ("queue pairs", context.caps.max_queue_pairs), cause)
    })?;
    within(context.name(), "bytes of inline data", required, granted.max_inline_data)?;
    Ok((qp, granted))
}

/// The largest number that `fits`, given that 0 does and `refused` does not.
fn largest_below(mut refused: u32, fits: impl Fn(u32) -> bool) -> u32 {
    let mut granted = 0;
    while refused - granted > 1 {
        let middle = granted.midpoint(refused);
        *if fits(middle) { &mut granted } else { &mut refused } = middle;
    }
    granted
}

/// Takes a new queue pair to the state in which it takes receives.
fn initialise(context: &Context, qp: &QueuePair) -> Result<()> {
    let attr = QpAttr {
        qp_state: IBV_QPS_INIT,
        port_num: qp.link.port,
        qp_access_flags: context.qp_access(qp.link.kind),
        qkey: QKEY,
        ..QpAttr::default()
    };
    let mask = match qp.link.kind {
        _ if context.is_iwarp() => IBV_QP_ACCESS_FLAGS,
        QpKind::Datagram => IBV_QP_PKEY_INDEX | IBV_QP_QKEY,
        _ => IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
    };
    context.modify(qp, attr, IBV_QP_STATE | IBV_QP_PORT | mask).map_err(|cause| {
        Error::os(
            format!("cannot set up a queue pair on port {} of {context:?}", qp.link.port),
            cause,
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trials_find_the_exact_limit() {
        for limit in [0, 1, 80, 220, 827, INLINE_CEILING - 1] {
            assert_eq!(largest_below(INLINE_CEILING, |n| n <= limit), limit);
            assert_eq!(largest_below(limit + 1, |n| n <= limit), limit);
        }
    }
}
