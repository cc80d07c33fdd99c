//! Connecting through the connection manager, and following a connection's events.
//!
//! Queue pairs exist before their connections, so the connection manager is told only their
//! numbers. On InfiniBand and RoCE their states are changed here; on iWARP the kernel does that.

use std::{
    io, mem,
    net::SocketAddr,
    slice,
    time::{Duration, Instant},
};

use pinwise_verbs::{ConnectOptions, Error, ErrorKind, Mtu, QpId, QpKind, Result};

use super::{CardEngine, Owner, State, close::disconnected};
use crate::{
    cm::{CmEvent, ConnParams, ReadDepths},
    listening::{PORT_ATTEMPTS, bind, plain},
    options,
    options::{ConnectMethod, Settings},
    sys::{cm::*, verbs::*},
};

/// InfiniBand's reasons for a rejection.
const NO_SUCH_SERVICE: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const BY_THE_PROGRAM: i32 = 28;

/// A request that waits for its route.
pub(super) struct Dial {
    source: Option<SocketAddr>,
    peer: SocketAddr,
    data: Vec<u8>,
    tos: Option<u8>,
    settings: Settings,
    limit: Duration,
    attempts: u8,
}

impl CardEngine {
    /// Checks that a queue pair can be connected through the connection manager with `options`.
    pub(super) fn check_managed(
        &self,
        id: QpId,
        options: &ConnectOptions,
        connector: bool,
    ) -> Result<Settings> {
        self.require_new(id)?;
        let context = &self.context;
        let takes_tos = connector && !context.is_siw();
        let method = match self.qp(id).control.kind {
            QpKind::Reliable if context.is_iwarp() => ConnectMethod::Iwarp { takes_tos },
            QpKind::Reliable => ConnectMethod::Managed,
            QpKind::Datagram if connector => ConnectMethod::Resolved,
            _ => {
                let message =
                    "the connection manager makes no UC connections, and accepts only RC ones";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        };
        options::check(options, method, context.name())?;
        Ok(Settings::new(options, context))
    }

    pub(super) fn dial(
        &mut self,
        id: QpId,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        let settings = self.check_managed(id, options, true)?;
        let limit = self.context.caps.max_request_data;
        options::check_data(data, limit, "a connection request", self.context.name())?;
        let source = source.map(plain).transpose()?;
        let peer = plain(peer)?;
        if let Some(source) = source.filter(|source| source.is_ipv4() != peer.is_ipv4()) {
            return Err(Error::invalid_input(format!(
                "{source} and {peer} are of different IP versions"
            )));
        }
        self.cm_channel()?;
        let tos = options.tos;
        let limit = options.connect_timeout;
        let dial = Dial { source, peer, data: data.to_vec(), tos, settings, limit, attempts: 0 };
        self.resolve(id, Box::new(dial))?;
        if matches!(self.qp(id).control.state, State::Resolving(_)) {
            self.set_deadline(id, Instant::now().checked_add(limit));
        }
        Ok(())
    }

    /// Starts to find the peer's address. Only a fault of this end is an error.
    fn resolve(&mut self, id: QpId, dial: Box<Dial>) -> Result<()> {
        let failed = |cause| Error::os("cannot start a connection", cause);
        let cm = self.cm_channel()?.create_id(self.qp(id).control.kind).map_err(failed)?;
        if let Some(tos) = dial.tos {
            cm.set_tos(tos).map_err(failed)?;
        }
        if let Some(source) = dial.source {
            let ours = slice::from_ref(&self.context.info.name);
            bind(&cm, source, ours, &format!("cannot connect from {source}"))?;
        }
        let source = dial.source.and(cm.local());
        let started = cm.resolve_address(source, dial.peer, dial.limit);
        self.owners.insert(cm.key(), Owner::Qp(id));
        let control = &mut self.qp_mut(id).control;
        control.endpoints.local = source;
        control.endpoints.peer = Some(dial.peer);
        control.id = Some(cm);
        control.state = State::Resolving(dial);
        self.sources.expect_more();
        if let Err(cause) = started {
            self.close(id, self.unroutable(cause));
        }
        Ok(())
    }

    pub(super) fn on_connection_event(&mut self, id: QpId, event: CmEvent) {
        match event.kind {
            // A route that has yet to be checked may be another device's.
            RDMA_CM_EVENT_DEVICE_REMOVAL
                if matches!(self.qp(id).control.state, State::Resolving(_)) => {}
            RDMA_CM_EVENT_DEVICE_REMOVAL => {
                self.context.announce_loss();
                self.read_mailbox();
            }
            // The path that was resolved leaves by the bond's former port.
            RDMA_CM_EVENT_ADDR_CHANGE => {
                let reason = "the local address moved to another port, as in a bond's failover";
                return self.close(id, Error::new(ErrorKind::Unreachable, reason));
            }
            ..RDMA_CM_EVENT_DEVICE_REMOVAL => {}
            // The rest tell of changes that leave a connection as it is.
            _ => return,
        }
        let control = &mut self.qp_mut(id).control;
        // Any of these events ends an iWARP handshake, so the id and the QP can be destroyed
        // without blocking.
        control.in_handshake = false;
        let CmEvent { kind, status, data, depths, answer, .. } = event;
        let cause = || io::Error::from_raw_os_error(status.wrapping_abs());
        let datagrams = control.kind == QpKind::Datagram;
        let outcome = match (&control.state, kind) {
            // If this fails, the queue pair goes with the engine.
            (State::Abandoned, _) => {
                let _ = self.free_qp(id);
                return;
            }
            (State::Closing { .. } | State::Closed, _) => return self.release_id(id),
            (State::Resolving(_), RDMA_CM_EVENT_ADDR_RESOLVED) => self.find_route(id),
            (State::Resolving(_), RDMA_CM_EVENT_ROUTE_RESOLVED) => self.request(id),
            (State::Resolving(_), _) => Err(self.unroutable(cause())),
            // An id with no QP gets this on InfiniBand and RoCE. We move the QP to RTS and then
            // confirm.
            (&State::Requesting(settings), RDMA_CM_EVENT_CONNECT_RESPONSE) => {
                self.confirm(id, settings, depths).map(|()| self.establish(id, data))
            }
            (&State::Requesting(settings), RDMA_CM_EVENT_ESTABLISHED) if datagrams => {
                self.set_destination(id, &settings, answer).map(|()| self.establish(id, data))
            }
            // A positive status is the peer's answer, and a negative one the lack of any.
            (State::Requesting(_), RDMA_CM_EVENT_UNREACHABLE) if datagrams && status > 0 => {
                Err(nothing_listens())
            }
            (State::Requesting(_), RDMA_CM_EVENT_ESTABLISHED) => {
                self.establish(id, data);
                return self.plan_nudge(id);
            }
            (State::Accepting, RDMA_CM_EVENT_ESTABLISHED) => return self.establish(id, Vec::new()),
            (State::Requesting(_), RDMA_CM_EVENT_REJECTED) => {
                let cause = self.rejection(status);
                let data = if cause.kind() == ErrorKind::Rejected { data } else { Vec::new() };
                return self.close_with(id, cause, data);
            }
            (_, RDMA_CM_EVENT_REJECTED) => Err(disconnected("the peer withdrew its request")),
            (_, RDMA_CM_EVENT_DISCONNECTED) => {
                self.close(id, disconnected("the peer closed the connection"));
                return self.release_id(id);
            }
            (_, RDMA_CM_EVENT_UNREACHABLE) => Err(Error::os("the peer did not answer", cause())),
            _ => Err(Error::os("the handshake failed", cause())),
        };
        if let Err(cause) = outcome {
            self.close(id, cause);
        }
    }

    fn find_route(&mut self, id: QpId) -> Result<()> {
        let control = &mut self.qps[id.0 as usize].control;
        let (Some(cm), State::Resolving(dial)) = (&control.id, &control.state) else {
            return Ok(());
        };
        control.endpoints.local = cm.local();
        // The kernel picks the device by the route, but our QP already exists on ours.
        if let Some(other) = cm.device().filter(|name| name != self.context.name()) {
            let ours = self.context.name();
            let message = format!("the route to the peer goes through {other}, not {ours}");
            return Err(Error::new(ErrorKind::Unreachable, message)
                .with_help(format!("use {other}, or give a source address of {ours}")));
        }
        cm.resolve_route(dial.limit).map_err(|cause| self.unroutable(cause))
    }

    fn request(&mut self, id: QpId) -> Result<()> {
        let iwarp = self.context.is_iwarp();
        let control = &mut self.qp_mut(id).control;
        let (Some(cm), State::Resolving(dial)) = (&control.id, &control.state) else {
            return Ok(());
        };
        let settings = dial.settings;
        let sent = cm.connect(&offer(&settings, &dial.data, control.number, control.srq.is_some()));
        let State::Resolving(mut dial) =
            mem::replace(&mut control.state, State::Requesting(settings))
        else {
            return Ok(());
        };
        control.in_handshake = iwarp && sent.is_ok();
        let Err(cause) = sent else { return Ok(()) };
        match cause.raw_os_error() {
            Some(libc::EADDRINUSE | libc::EADDRNOTAVAIL)
                if dial.attempts < PORT_ATTEMPTS && dial.source.is_none_or(|s| s.port() == 0) =>
            {
                dial.attempts += 1;
                self.release_id(id);
                self.resolve(id, dial)
            }
            Some(libc::ECONNREFUSED) => Err(nothing_listens()),
            _ => Err(Error::os("cannot send the connection request", cause)),
        }
    }

    /// Takes the peer's acceptance on InfiniBand or RoCE.
    fn confirm(&mut self, id: QpId, mut settings: Settings, depths: ReadDepths) -> Result<()> {
        settings.negotiate(depths);
        self.move_to_rts(id, &settings)
            .and_then(|()| self.qp(id).control.id.as_ref().map_or(Ok(()), |cm| cm.establish()))
            .map_err(|cause| handshake_error("cannot confirm the connection", cause))
    }

    /// Takes a queue pair along the path that the connection manager found, until it can send.
    pub(super) fn move_to_rts(&mut self, id: QpId, settings: &Settings) -> io::Result<()> {
        let qp = self.qp(id);
        let Some(cm) = &qp.control.id else { return Ok(()) };
        let mut path = QpAttr::default();
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attr, mask) = cm.qp_attr(state)?;
            // The connection manager's rights follow the read depths. Ours leave the decision to
            // the MRs.
            attr.qp_access_flags = self.context.qp_access(QpKind::Reliable);
            settings.apply(&mut attr);
            self.context.modify(qp, attr, mask)?;
            if state == IBV_QPS_RTR {
                path = attr;
            }
        }
        self.note_path(id, &path.ah_attr, Mtu::from_code(path.path_mtu as u8));
        Ok(())
    }

    /// Records what the connection manager chose.
    pub(super) fn note_path(&mut self, id: QpId, path: &AhAttr, mtu: Option<Mtu>) {
        let port = path.port_num;
        let index = path.grh.sgid_index.into();
        // Reading a GID takes system calls, and many connections in a row use the same one.
        if path.is_global == 0 {
            self.last_gid = None;
        } else if self.last_gid.as_ref().map(|(p, e)| (*p, e.index)) != Some((port, index)) {
            self.last_gid = self.context.gid(port, index).map(|entry| (port, entry));
        }
        let gid = self.last_gid.clone().map(|(_, entry)| entry);
        let control = &mut self.qp_mut(id).control;
        control.port = port;
        control.endpoints.gid = gid;
        control.endpoints.mtu = mtu;
    }

    fn unroutable(&self, cause: io::Error) -> Error {
        let name = self.context.name();
        let error = Error::os(format!("no RDMA route leads from {name} to the peer"), cause);
        let error = error.with_kind(ErrorKind::Unreachable);
        if !matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EADDRNOTAVAIL)) {
            return error;
        }
        error.with_help(format!(
            "use an address that the network interface of {name} reaches; for this host that is \
             the interface's own address, not the loopback address"
        ))
    }

    fn rejection(&self, status: i32) -> Error {
        let by_reset = self.context.driver.rejects_by_reset;
        let (refused, absent) = match (self.context.is_iwarp(), by_reset) {
            (true, true) => (-libc::ECONNRESET, -libc::ECONNREFUSED),
            (true, false) => (-libc::ECONNREFUSED, -libc::ECONNRESET),
            (false, _) => (BY_THE_PROGRAM, NO_SUCH_SERVICE),
        };
        match status {
            _ if status == refused => {
                Error::new(ErrorKind::Rejected, "the peer rejected the connection")
            }
            _ if status == absent => nothing_listens(),
            STALE_CONNECTION => Error::new(
                ErrorKind::Unreachable,
                "the peer still has an earlier connection to this queue pair's number",
            )
            .with_help("try again"),
            _ => Error::new(
                ErrorKind::Unreachable,
                format!("the peer's connection manager refused the request with reason {status}"),
            ),
        }
    }
}

pub(super) fn offer<'a>(
    settings: &Settings,
    data: &'a [u8],
    qp_number: u32,
    shared_receives: bool,
) -> ConnParams<'a> {
    let &Settings { initiator_depth, responder_depth, retries, rnr_retries, .. } = settings;
    ConnParams {
        data,
        qp_number,
        shared_receives,
        initiator_depth,
        responder_depth,
        retries,
        rnr_retries,
    }
}

/// The kernel calls a step of a handshake invalid once the peer has withdrawn.
pub(super) fn handshake_error(attempt: &str, cause: io::Error) -> Error {
    if cause.raw_os_error() != Some(libc::EINVAL) {
        return Error::os(attempt, cause);
    }
    Error::os(format!("{attempt}, probably as the peer has gone"), cause)
        .with_kind(ErrorKind::Disconnected)
}

fn nothing_listens() -> Error {
    Error::new(ErrorKind::Unreachable, "nothing listens for RDMA connections on that port")
        .with_errno(libc::ECONNREFUSED)
}
