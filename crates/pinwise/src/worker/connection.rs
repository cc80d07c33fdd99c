//! What a worker keeps for one connection (QP), and how its failures are put into words.
//!
//! The fields that a post or a completion touches are in [`Conn`], and the rest behind a pointer.
//! This module only asks the provider for addresses.

use std::{fmt::Write, net::SocketAddr};

use pinwise_base::turns::TurnKey;
use pinwise_verbs::{Endpoints, Engine, Qp};

use super::{
    Completion, ConnectionId,
    completion_queues::CqReservation,
    config::Route,
    handles::SharedId,
    keepalive::Liveness,
    lend::Loans,
    records::CONNECTION_BYTES,
    request::{Opcode, WrId},
};
use crate::{
    Address, Charge, Domain, Error, ErrorKind, GidEntry, Mtu, ServiceType, Status,
    device::DomainId, memory::in_flight::InFlight,
};

/// What is known of a connection: its QP's number and sizes (`ibv_query_qp`), and its addresses.
#[doc(alias("ibv_query_qp", "rdma_get_peer_addr", "rdma_get_local_addr"))]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// Its queue pair's number.
    pub qp_number: u32,
    /// The requests that its send queue takes: what was asked, unless that had to step down.
    pub send_depth: u32,
    /// The receives that its own queue takes.
    pub receive_depth: u32,
    /// The largest message that is sent inline.
    pub inline: u32,
    /// This end's IP address and port, where the connection has them.
    pub local_addr: Option<SocketAddr>,
    /// The peer's.
    pub peer_addr: Option<SocketAddr>,
    /// The GID that was chosen, where the connection has one.
    pub gid: Option<GidEntry>,
    /// The path MTU, where the connection has one.
    pub mtu: Option<Mtu>,
    /// The private data of the peer's request, acceptance or rejection. InfiniBand and RoCE pad it
    /// with zeros.
    pub peer_data: Vec<u8>,
    /// The bytes of all the peer's writes so far, where the device [moves them only when
    /// polled](crate::Features::HOST_PROGRESS) and the connection is open. A byte is counted before
    /// it lands. So while this equals the sum of the
    /// [`ReceiveWrite`](crate::Operation::ReceiveWrite)s that were seen, no write is half done.
    pub peer_written: Option<u64>,
}

#[derive(Clone, Debug)]
pub(super) enum State {
    New,
    Connecting,
    Open,
    /// Its queue pair is gone.
    Closed(Error),
}

/// What is reported of a request when it ends.
#[derive(Clone, Copy)]
// With no padding, a record takes half a cache line.
#[repr(C, packed(4))]
pub(super) struct RequestInfo {
    pub(super) tag: u64,
    /// The bytes that it moves, unless it is a receive.
    pub(super) len: u32,
}

/// The first thing that went wrong, kept until the connection has closed and its cause is known.
pub(super) enum Failure {
    Request { opcode: Opcode, number: u32, status: Status, vendor_code: u32 },
    Post(Error),
}

pub(super) struct Conn {
    pub(super) id: ConnectionId,
    /// The bits of a packed [`WrId`] that name it.
    pub(super) owner_bits: u64,
    pub(super) qp: Qp,
    pub(super) domain: DomainId,
    /// The [`Opcode::bit`]s that may be posted: none unless it is open.
    pub(super) allowed: u16,
    /// For each opcode that a `Request` can have, the depth of the send queue if that is allowed and
    /// needs nothing but an SGE, and otherwise 0. So one comparison checks both.
    pub(super) usual_depths: [u32; Opcode::OF_REQUESTS],
    /// Those for which the device cannot page memory in on demand.
    pub(super) unpaged: u16,
    /// The target of a read needs an MR that allows remote writes.
    pub(super) opens_targets: bool,
    /// Its service is [`ServiceType::Datagram`], which every receive has to know.
    pub(super) datagrams: bool,
    /// A post was refused for want of room, and `Writable` is owed.
    pub(super) owes_writable: bool,
    /// Its handle was dropped, so nobody wants its events.
    pub(super) orphaned: bool,
    /// Its queue pair could not be destroyed, so its entry and memory stay for good.
    pub(super) leaked: bool,
    /// A request of its send queue has failed or was flushed, so no later one vouches for it.
    pub(super) send_failed: bool,
    /// One more than was asked while a keepalive is outstanding.
    pub(super) send_depth: u32,
    /// The most requests from one signalled one to the next: the depth that was asked.
    pub(super) longest_run: u32,
    pub(super) receive_depth: u32,
    /// The receives that may be outstanding: its depth, or none once it has closed.
    pub(super) receive_limit: u32,
    pub(super) send_segments: u32,
    pub(super) read_segments: u32,
    pub(super) inline: usize,
    pub(super) max_message: usize,
    /// The number of the latest request that the device will report.
    pub(super) last_signalled: u32,
    pub(super) sends: InFlight<RequestInfo>,
    pub(super) receives: InFlight<RequestInfo>,
    pub(super) state: State,
    pub(super) loans: Option<Box<Loans>>,
    pub(super) cold: Box<ConnCold>,
}

pub(super) struct ConnCold {
    pub(super) domain: Domain,
    pub(super) service: ServiceType,
    pub(super) route: Route,
    /// For its send queue and its receive queue.
    pub(super) reservations: [CqReservation; 2],
    /// For its records, and for its queue pair while there is one.
    pub(super) charge: Charge,
    pub(super) shared: Option<SharedId>,
    pub(super) watch: Option<Liveness>,
    pub(super) failure: Option<Failure>,
    /// Receives that completed before the connection was reported as up.
    pub(super) early: Vec<Completion>,
    pub(super) peer_data: Vec<u8>,
    pub(super) endpoints: Endpoints,
    /// This end's, in a direct connection.
    pub(super) local_address: Option<Address>,
    /// The peer's, in a direct connection.
    pub(super) peer_address: Option<Address>,
}

impl Conn {
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed(_))
    }

    #[inline(always)]
    pub(super) fn wr_id(&self, opcode: Opcode, number: u32) -> u64 {
        self.owner_bits | WrId { owner: 0, opcode, number }.pack()
    }

    /// Sets the [`Opcode::bit`]s that may be posted, after its state has changed.
    pub(super) fn allow(&mut self, opcodes: u16) {
        self.allowed = opcodes;
        let opens = if self.opens_targets { Opcode::Read.bit() } else { 0 };
        let usual = opcodes & !(Opcode::SendInvalidate.bit() | opens);
        for (depth, opcode) in self.usual_depths.iter_mut().zip(Opcode::ALL) {
            *depth = if usual & opcode.bit() == 0 { 0 } else { self.longest_run };
        }
    }

    /// Whether the success of a request that has a record only ends that request, so that a poll
    /// may give it straight to the caller.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        // Nothing is allowed unless it is open and has its handle.
        self.allowed != 0
            && !(self.owes_writable || self.send_failed || self.opens_targets)
            && self.loans.as_ref().is_none_or(|loans| !loans.await_room())
    }

    /// Frees what a queue pair needed, once that is destroyed and its requests have come back.
    pub(super) fn forget_queues(&mut self) {
        self.sends = InFlight::default();
        self.receives = InFlight::default();
        self.cold.early = Vec::new();
        self.cold.charge.shrink(self.cold.charge.bytes() - CONNECTION_BYTES);
    }

    /// What the provider knows, or else what was noted before.
    pub(super) fn endpoints(&self, engine: &dyn Engine) -> Endpoints {
        let noted = self.cold.endpoints.clone();
        if self.is_closed() {
            return Endpoints { peer_written: None, ..noted };
        }
        let live = engine.endpoints(self.qp.id);
        Endpoints {
            local: live.local.or(noted.local),
            peer: live.peer.or(noted.peer),
            gid: live.gid.or(noted.gid),
            ..live
        }
    }

    pub(super) fn info(&self, engine: &dyn Engine) -> ConnectionInfo {
        let Endpoints { local, peer, gid, mtu, peer_written } = self.endpoints(engine);
        ConnectionInfo {
            qp_number: self.qp.number,
            send_depth: self.longest_run,
            receive_depth: self.receive_depth,
            inline: self.inline as u32,
            local_addr: local,
            peer_addr: peer,
            gid,
            mtu,
            peer_data: self.cold.peer_data.clone(),
            peer_written,
        }
    }

    /// `from A to B on DEVICE`, as far as that is known.
    pub(super) fn ends(&self, engine: &dyn Engine) -> String {
        let Endpoints { local, peer, .. } = self.endpoints(engine);
        let mut text = String::new();
        let ends = [("from", local, self.cold.local_address), ("to", peer, self.cold.peer_address)];
        for (word, socket, direct) in ends {
            let _ = match (socket, direct) {
                (Some(socket), _) => write!(text, "{word} {socket} "),
                (None, Some(direct)) => write!(text, "{word} {direct} "),
                (None, None) => Ok(()),
            };
        }
        text + "on " + self.cold.domain.device_name()
    }

    /// Why it closed, from the provider's `cause` and whatever failed first.
    pub(super) fn explain(&self, engine: &dyn Engine, cause: Error) -> Error {
        let ends = self.ends(engine);
        match (&self.cold.failure, &self.state) {
            (Some(Failure::Post(error)), _) => {
                error.clone().context(format_args!("cannot post {ends}"))
            }
            (&Some(Failure::Request { opcode, number, status, vendor_code }), _) => {
                let mut message = format!("{opcode} {ends} failed: {status}");
                if vendor_code != 0 {
                    let _ = write!(message, " (vendor code {vendor_code:#x})");
                }
                let kind = match status {
                    Status::RemoteUnsupported => ErrorKind::Unsupported,
                    Status::RetriesExceeded => ErrorKind::TimedOut,
                    _ => ErrorKind::Request,
                };
                // A plain disconnect is our own answer to the failure, and explains nothing.
                // On a card, the cause of a timeout only repeats the status.
                let on_card = !self.cold.domain.supports(crate::Features::HOST_PROGRESS);
                match cause.kind() {
                    _ if on_card && status == Status::RetriesExceeded => {
                        let is_direct = self.cold.peer_address.is_some();
                        let error = Error::new(kind, message);
                        super::unanswered::explain(
                            error,
                            &self.endpoints(engine),
                            number == 1,
                            is_direct,
                        )
                    }
                    ErrorKind::Disconnected => Error::new(kind, message),
                    _ => cause.context(message).with_kind(kind),
                }
            }
            (None, State::Connecting) => cause.context(format_args!("cannot connect {ends}")),
            (None, _) => cause.context(format_args!("the connection {ends} ended")),
        }
    }
}

impl TurnKey for ConnectionId {
    #[inline]
    fn index(self) -> usize {
        self.0.index()
    }
}
