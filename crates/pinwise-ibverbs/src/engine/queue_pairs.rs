//! Creates and destroys QPs (`ibv_create_qp`, `ibv_destroy_qp`), and holds what the engine knows of
//! each. A new QP is moved to INIT at once, so that it takes receives before it has a peer.

use std::{ffi::c_int, io, ptr, sync::Arc, time::Instant};

use pinwise_base::sync::lock;
use pinwise_verbs as contract;
use pinwise_verbs::{
    CqId, Endpoints, Error, ErrorKind, Event, Features, Inline, QpId, QpKind, QpShape, QpSizes,
    QpSpec, QueueShape, QueueSize, Result, SrqId,
};

use super::{
    CardEngine, State,
    close::disconnected,
    copies::{InlineCopies, MOST_COPIED_BYTES},
    direct::Destination,
    nudge::NUDGES,
    order::CompletionOrder,
    post::Posting,
};
use crate::{
    cm,
    device::Context,
    limits::within,
    mailbox::RoutedEvent,
    memory::SharedPd,
    sys::{Owned, check, verbs::*},
};

/// The Q_Key of datagrams, unless the connection manager gives one. It is perftest's.
const QKEY: u32 = 0x1111_1111;
/// More inline data than any device takes, and little enough not to overflow a driver's sums.
const INLINE_CEILING: u32 = 1 << 16;

/// The two fields of a QP that posting reads. The rest is boxed, so that the table of QPs stays
/// dense.
pub(super) struct QueuePair {
    pub(super) raw: *mut Qp,
    pub(super) posting: Posting,
    pub(super) control: Box<QpControl>,
}

/// The cold part of a QP: its connection's state, and what it owns. Fields are dropped in this
/// order, so the CM id goes before the QP, and the QP before its PD.
pub(super) struct QpControl {
    pub(super) id: Option<cm::Id>,
    qp: Owned<Qp>,
    pub(super) destination: Option<Destination>,
    /// Its inline data, on a card that has none.
    pub(super) copies: Option<InlineCopies>,
    _counted: Arc<()>,
    pub(super) domain: Arc<SharedPd>,
    pub(super) state: State,
    /// Empty, except on siw.
    pub(super) order: CompletionOrder,
    /// The nudges that its send queue still has spare slots for.
    pub(super) nudges: u32,
    /// An iWARP handshake is under way. Until it ends, destroying the id or the queue pair blocks.
    pub(super) in_handshake: bool,
    /// The device has confirmed that the queue pair is in the error state, and so touches no
    /// memory.
    pub(super) in_error_state: bool,
    /// The first failure seen on iWARP, which is the cause when the connection then ends.
    pub(super) failure: Option<Error>,
    pub(super) deadline: Option<Instant>,
    pub(super) endpoints: Endpoints,
    pub(super) number: u32,
    pub(super) kind: QpKind,
    pub(super) qkey: u32,
    /// The partition that the connection manager found for its datagrams, or else 0.
    pub(super) pkey_index: u16,
    pub(super) port: u8,
    pub(super) send_cq: CqId,
    pub(super) recv_cq: CqId,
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
}

impl CardEngine {
    /// The queue pairs that `test` picks.
    pub(super) fn qps_where(&self, test: impl Fn(&QpControl) -> bool) -> Vec<QpId> {
        self.qps.iter().filter(|(_, qp)| test(&qp.control)).map(|(id, _)| QpId(id as u32)).collect()
    }

    /// Fails if a queue pair of the caller's `uses` a queue, and else waits out the abandoned ones.
    pub(super) fn require_unused(
        &mut self,
        queue: &str,
        uses: impl Fn(&QpControl) -> bool,
    ) -> Result<()> {
        let users = self.qps_where(uses);
        if users.iter().any(|&id| !matches!(self.qp(id).control.state, State::Abandoned)) {
            return Err(Error::invalid_input(format!(
                "cannot destroy a {queue} that a queue pair uses"
            )));
        }
        users.into_iter().try_for_each(|id| self.free_qp(id))
    }

    pub(super) fn make_qp(&mut self, spec: &QpSpec) -> Result<contract::Qp> {
        let context = &self.context;
        let domain = SharedPd::of(&spec.domain, context)?;
        let shared = spec.srq.is_some();
        // The nudges take slots that the caller is not told of.
        let has_spare_slots =
            spec.send_depth.saturating_add(NUDGES) <= context.caps.max_queue_depth;
        let nudges = if context.is_siw() && has_spare_slots { NUDGES } else { 0 };
        let attr = QpInitAttr {
            qp_context: self.sources.mailbox.as_context(),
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
        let is_extended = context.caps.features.contains(Features::WR_API)
            && spec.kind == QpKind::Reliable
            && !spec.old_post_send;
        let (qp, granted) = create_with_inline(context, spec, |inline| {
            let mut attr =
                QpInitAttr { cap: QpCap { max_inline_data: inline, ..attr.cap }, ..attr };
            // SAFETY: the domain, the queues and the mailbox all outlive the queue pair.
            let qp = unsafe {
                let call = || create(context, domain.pd.raw(), &mut attr, is_extended);
                Owned::create(call, context.verbs.ibv_destroy_qp)
            };
            Ok((qp?, attr.cap))
        })?;
        let copies = (context.driver.ignores_inline && granted.max_inline_data > 0)
            .then(|| InlineCopies::new(&domain, granted.max_send_wr, granted.max_inline_data))
            .transpose()
            .map_err(|cause| refused(context, spec, cause))?;

        // SAFETY: the queue pair is live.
        let number = unsafe { (*qp.raw()).qp_num };
        let qp = QueuePair {
            raw: qp.raw(),
            // SAFETY: the queue pair is live.
            posting: if is_extended && unsafe { has_wr_calls(context, qp.raw()) } {
                Posting::Extended
            } else {
                Posting::of(context, spec.kind)
            },
            control: Box::new(QpControl {
                id: None,
                qp,
                destination: None,
                copies,
                _counted: domain.queue_pairs.clone(),
                domain,
                state: State::New,
                order: CompletionOrder::with_capacity(if context.is_siw() {
                    granted.max_send_wr
                } else {
                    0
                }),
                nudges,
                in_handshake: false,
                in_error_state: false,
                failure: None,
                deadline: None,
                endpoints: Endpoints::default(),
                number,
                kind: spec.kind,
                qkey: QKEY,
                pkey_index: 0,
                port: spec.port,
                send_cq: spec.send_cq,
                recv_cq: spec.recv_cq,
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
        if self.qp(id).control.in_handshake {
            self.close(id, disconnected("the queue pair was destroyed"));
        }
        // The caller frees the posted memory next. Waiting out the handshake to destroy the queue
        // pair can be put off only if the device has stopped it.
        let QpControl { in_handshake, in_error_state, .. } = *self.qp(id).control;
        if in_handshake && in_error_state {
            self.set_deadline(id, None);
            self.qp_mut(id).control.state = State::Abandoned;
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
        let number = self.qp(id).control.number;
        if self.qp_mut(id).control.qp.destroy().is_err() {
            // rxe, like any device with type-2A windows, keeps a queue pair while one is bound to
            // it.
            self.close(id, disconnected("the queue pair could not be destroyed"));
            let qp = self.qp_mut(id);
            qp.control.domain.revoke_windows_of(qp.raw);
            qp.control
                .qp
                .destroy()
                .map_err(|cause| Error::os("cannot destroy a queue pair", cause))?;
        }
        self.set_deadline(id, None);
        self.qps.remove(id.0 as usize);
        self.by_number.remove(&number);
        self.sources
            .mailbox
            .forget(|notice| matches!(notice, RoutedEvent::Qp { number: n, .. } if n == number));
        Ok(())
    }
}

/// `ibv_create_qp`, or `ibv_create_qp_ex` for a queue pair that `is_extended`, if the library has
/// that and the `ibv_wr_*` calls.
///
/// # Safety
///
/// The domain and what `attr` points to outlive the queue pair.
unsafe fn create(
    context: &Context,
    pd: *mut Pd,
    attr: &mut QpInitAttr,
    is_extended: bool,
) -> *mut Qp {
    // SAFETY: the context is open, and the rest is the caller's promise.
    unsafe {
        let has_calls = is_extended && context.verbs.ibv_qp_to_qp_ex.is_some();
        let Some(create_extended) = create_qp_ex(context.raw()).filter(|_| has_calls) else {
            return (context.verbs.ibv_create_qp)(pd, attr);
        };
        let QpInitAttr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
        let mut extended = QpInitAttrEx {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd,
            send_ops_flags: RC_SEND_OPS,
            ..QpInitAttrEx::default()
        };
        let qp = create_extended(context.raw(), &mut extended);
        if qp.is_null() && io::Error::last_os_error().raw_os_error() == Some(libc::EOPNOTSUPP) {
            // The driver lacks a call for one of the operations.
            return (context.verbs.ibv_create_qp)(pd, attr);
        }
        attr.cap = extended.cap;
        qp
    }
}

/// Whether a queue pair is the start of an `ibv_qp_ex`.
///
/// # Safety
///
/// It is live.
unsafe fn has_wr_calls(context: &Context, qp: *mut Qp) -> bool {
    // SAFETY: the caller's promise.
    context.verbs.ibv_qp_to_qp_ex.is_some_and(|extend| unsafe { extend(qp) }.cast() == qp)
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
    within(name, "segments in a receive", spec.recv_segments, caps.max_receive_segments)?;
    if let Some(most) = context.driver.most_reads {
        // Any of them may be a read, which the library would refuse beyond these.
        within(name, "requests in a send queue", spec.send_depth, most)?;
    }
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
    let ceiling = if context.driver.ignores_inline { MOST_COPIED_BYTES } else { INLINE_CEILING };
    let asked = wanted.min(known.unwrap_or(ceiling));
    let outcome = create(asked).or_else(|cause| {
        if asked == 0 || cause.raw_os_error() != Some(libc::EINVAL) {
            return Err(cause);
        }
        // If this is refused too, inline data is not the cause, and a search would be wasted.
        create(0)?;
        let limit = largest_below(asked, |inline| create(inline).is_ok());
        lock(&context.inline_limits).insert(shape, limit);
        create(limit)
    });
    let (qp, granted) = outcome.map_err(|cause| refused(context, spec, cause))?;
    within(context.name(), "bytes of inline data", required, granted.max_inline_data)?;
    Ok((qp, granted))
}

/// The error for a queue pair that was refused though within the stated limits.
fn refused(context: &Context, spec: &QpSpec, cause: io::Error) -> Error {
    let send = QueueSize { depth: spec.send_depth, segments: spec.send_segments };
    let receive = QueueSize { depth: spec.recv_depth, segments: spec.recv_segments };
    let what = format!("a queue pair of {} sends and {} receives", send.depth, receive.depth);
    let receive = spec.srq.is_none().then_some(receive);
    let shape = QpShape { kind: spec.kind, send, receive, inline: spec.inline.bytes() };
    let stated = context.caps.max_queue_pairs;
    context.refusal(&what, QueueShape::QueuePair(shape), "queue pairs", stated, cause)
}

/// The largest number that `fits`, given that 0 does and `refused` does not.
fn largest_below(mut refused: u32, fits: impl Fn(u32) -> bool) -> u32 {
    let mut granted = 0;
    while refused - granted > 1 {
        let middle = granted.midpoint(refused);
        if fits(middle) {
            granted = middle;
        } else {
            refused = middle;
        }
    }
    granted
}

/// Takes a new queue pair to the state in which it takes receives.
fn initialise(context: &Context, qp: &QueuePair) -> Result<()> {
    let attr = QpAttr {
        qp_state: IBV_QPS_INIT,
        port_num: qp.control.port,
        qp_access_flags: context.qp_access(qp.control.kind),
        qkey: QKEY,
        ..QpAttr::default()
    };
    // `ibv_modify_qp` demands exactly the attributes that this kind of QP has.
    let mask = match qp.control.kind {
        _ if context.is_iwarp() => IBV_QP_ACCESS_FLAGS,
        QpKind::Datagram => IBV_QP_PKEY_INDEX | IBV_QP_QKEY,
        _ => IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
    };
    context.modify(qp, attr, IBV_QP_STATE | IBV_QP_PORT | mask).map_err(|cause| {
        Error::os(
            format!("cannot set up a queue pair on port {} of {context:?}", qp.control.port),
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
