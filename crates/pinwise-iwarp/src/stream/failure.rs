//! How a stream ends: the cause in words, the work request to blame, and the Terminate that the
//! peer is sent. None of this is on the hot path.

use std::os::fd::AsFd;

use pinwise_base::racy::BusError;
use pinwise_verbs::{Error, ErrorKind, Op, Status, Target};
use rustix::io::Errno;
use socket2::Socket;

use super::{Buffers, Context, Lease, Peer, Stream};
use crate::{
    list::Node,
    queues::{Receives, Request, Work},
    socket,
    wire::{
        frame::{Header, Place},
        rdmap::{ReadRequest, opcode, queue},
        terminate::{Fault, Terminate},
    },
};

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) cause: Error,
    terminate: Option<Terminate>,
    /// The request that failed, if one did. The others are flushed.
    request: Option<(Node, Status)>,
    /// The status of the receive that was being filled.
    receive: Status,
}

impl From<BusError> for Box<Failure> {
    #[cold]
    fn from(fault: BusError) -> Self {
        Failure::new(fault.into())
    }
}

/// What is left of a stream that has ended.
pub(crate) struct ClosedSocket {
    pub(crate) socket: Socket,
    pub(crate) lease: Option<Lease>,
}

/// What a frame was meant to do, for a message.
fn describe(header: &Header) -> String {
    let len = header.len;
    match (header.opcode, header.place) {
        (opcode::WRITE, Place::Tagged { key, address }) => {
            format!("write at {address:#x} with key {key:#x}")
        }
        (opcode::READ_REQUEST, _) => "read".into(),
        (opcode::READ_RESPONSE, _) => format!("read response of {len} bytes"),
        (opcode::SEND..=opcode::SEND_SOLICITED_INVALIDATE, _) => "send".into(),
        (opcode::IMMEDIATE | opcode::IMMEDIATE_SOLICITED, _) => "immediate data".into(),
        (opcode::ATOMIC_REQUEST, _) => "atomic".into(),
        (opcode::ATOMIC_RESPONSE, _) => "atomic response".into(),
        (other, _) => format!("frame with opcode {other}"),
    }
}

fn describe_read(read: &ReadRequest) -> String {
    let address = read.source_address.get();
    let key = read.source_key.get();
    format!("read of {} bytes at {address:#x} with key {key:#x}", read.len)
}

impl Failure {
    #[cold]
    pub(crate) fn new(cause: Error) -> Box<Self> {
        Box::new(Self { cause, terminate: None, request: None, receive: Status::Flushed })
    }

    #[cold]
    fn of_request(cause: Error, request: Option<Node>, status: Status) -> Box<Self> {
        let mut failure = Self::new(cause);
        failure.request = request.map(|node| (node, status));
        failure
    }

    #[cold]
    fn terminating(message: String, fault: Fault, header: Option<Header>) -> Box<Self> {
        let mut failure = Self::new(Error::protocol(message));
        failure.terminate = Some(Terminate { fault, header, read: None });
        failure
    }

    /// This end refuses one of the peer's frames.
    #[cold]
    pub(super) fn refuse(fault: Fault, header: Option<Header>) -> Box<Self> {
        let what = header.as_ref().map_or("frame".into(), describe);
        if fault == Fault::NO_BUFFER {
            let message = format!("no receive was posted in time for the peer's {what}");
            let mut failure = Self::terminating(message, fault, header);
            let help = "post receives sooner, or allow more RNR retries";
            failure.cause = failure.cause.with_kind(ErrorKind::Request).with_help(help);
            return failure;
        }
        Self::terminating(format!("refused the peer's {what}: {fault}"), fault, header)
    }

    #[cold]
    pub(super) fn refuse_read(fault: Fault, header: Header, read: ReadRequest) -> Box<Self> {
        let message = format!("refused the peer's {}: {fault}", describe_read(&read));
        let mut failure = Self::new(Error::protocol(message));
        failure.terminate = Some(Terminate { fault, header: Some(header), read: Some(read) });
        failure
    }

    #[cold]
    pub(super) fn too_long(header: Header, offset: u32, room: u32) -> Box<Self> {
        let len = u64::from(offset) + u64::from(header.len);
        let bound = if header.last { "" } else { "at least " };
        let message = format!("the peer sent {bound}{len} bytes to a receive of {room} bytes");
        let mut failure = Self::terminating(message, Fault::TOO_LONG, Some(header));
        failure.cause = failure.cause.with_kind(ErrorKind::Request);
        failure.receive = Status::LocalLength;
        failure
    }

    #[cold]
    pub(super) fn too_many_reads(header: Header, depth: u8) -> Box<Self> {
        let message = format!("the peer exceeded the responder depth of {depth} reads and atomics");
        Self::terminating(message, Fault::NO_BUFFER, Some(header))
    }

    /// A request cannot be carried out.
    #[cold]
    pub(super) fn impossible(request: Node, status: Status, why: &str) -> Box<Self> {
        let kind = match status {
            Status::RemoteUnsupported => ErrorKind::Unsupported,
            _ => ErrorKind::Request,
        };
        Self::of_request(Error::new(kind, format!("{status}: {why}")), Some(request), status)
    }

    #[cold]
    pub(super) fn lost(errno: Errno) -> Box<Self> {
        let attempt = match errno {
            Errno::FAULT => "cannot reach registered memory",
            Errno::TIMEDOUT => "the peer stopped answering",
            _ => "the connection to the peer was lost",
        };
        let error = Error::os(attempt, errno);
        if errno != Errno::TIMEDOUT {
            return Self::new(error);
        }
        Self::new(error.with_help(
            "check that its host and link are up, and that every link on the path has this end's MTU",
        ))
    }
}

impl Stream {
    fn first_request(&self) -> Option<Node> {
        (!self.outbound.requests.is_empty()).then(|| self.outbound.requests.head())
    }

    /// The requests that have not completed and that the peer may have seen.
    fn on_the_wire<'a>(&self, cx: &'a Context<'_>) -> impl Iterator<Item = (Node, &'a Request)> {
        let last = self.outbound.cursor.request;
        let mut past = false;
        let requests = cx.queues.requests.iter(&self.outbound.requests);
        requests.take_while(move |&(node, _)| !std::mem::replace(&mut past, node == last))
    }

    #[cold]
    pub(super) fn bad_response(&self, fault: Fault, header: &Header) -> Box<Failure> {
        let message = format!("the peer's {} matches no request: {fault}", describe(header));
        let mut failure = Failure::terminating(message, fault, Some(*header));
        let awaited_request = self.first_request().filter(|_| self.outbound.awaited() > 0);
        failure.request = awaited_request.map(|node| (node, Status::BadResponse));
        failure
    }

    /// Work has waited on the peer for too long.
    #[cold]
    pub(super) fn silence(&self) -> Box<Failure> {
        let time = self.settings.progress_timeout.unwrap_or_default();
        let lost_packets;
        let (what, help) = if let Some(mtu) = socket::mtu_while_resending(&self.socket) {
            lost_packets = format!(
                "the path carried the small packets of connecting. Check that every link on it has an \
                 MTU of {mtu}, as this end has, and that the peer's host and link are still up"
            );
            ("TCP keeps resending a packet that its host does not acknowledge", &*lost_packets)
        } else if self.is_stalled() {
            ("its answer is behind a send that waits for a receive", "keep receives posted")
        } else if self.blocked {
            ("it is taking no data", "the peer must keep polling, and keep receives posted")
        } else {
            (
                "a read or atomic awaits its answer",
                "a peer on soft or shm answers only while it polls; if it does, check that every link \
                 on the path has the peer's MTU",
            )
        };
        let message = format!("the peer has been silent for {time:?}: {what}");
        let cause = Error::new(ErrorKind::TimedOut, message).with_help(help);
        Failure::of_request(cause, self.first_request(), Status::RetriesExceeded)
    }

    /// Blames the first request of RFC 7306 on the wire to a peer that may not know it.
    fn unsupported(&self, cx: &Context<'_>, how: &str) -> Option<Box<Failure>> {
        let is_foreign = self.peer != Peer::Pinwise && !self.inbound.knows_extensions;
        if !is_foreign {
            return None;
        }
        let (node, what) = self.on_the_wire(cx).find_map(|(node, request)| match request.work {
            // The part of this request that needs the extension has not been sent yet.
            _ if node == self.outbound.cursor.request && !self.outbound.past_data() => None,
            Work::Op(Op::WriteImmediate(..)) => Some((node, "immediate data")),
            Work::Op(Op::FetchAdd(..) | Op::CompareSwap(..)) => Some((node, "atomics")),
            _ => None,
        })?;
        let message = format!("the peer does not support {what} (RFC 7306): {how}");
        let cause = Error::new(ErrorKind::Unsupported, message)
            .with_help("Linux's siw, for one, has only plain sends, writes and reads");
        Some(Failure::of_request(cause, Some(node), Status::RemoteUnsupported))
    }

    /// The socket has ended, by an error or else by the peer's close.
    #[cold]
    pub(super) fn ended(&self, cx: &Context<'_>, errno: Option<Errno>, cut: bool) -> Box<Failure> {
        // siw leaves its Terminate out if it is sending at the time.
        if matches!(errno, None | Some(Errno::CONNRESET | Errno::PIPE))
            && let Some(failure) = self.unsupported(cx, "it closed the connection on receiving one")
        {
            return failure;
        }
        let Some(errno) = errno else {
            let when = if cut { " in the middle of a frame" } else { "" };
            let message = format!("the peer closed the connection{when}");
            return Failure::new(Error::new(ErrorKind::Disconnected, message));
        };
        let mut failure = Failure::lost(errno);
        if errno == Errno::TIMEDOUT {
            failure.request = self.first_request().map(|node| (node, Status::RetriesExceeded));
        }
        failure
    }

    /// The peer has sent a Terminate.
    #[cold]
    pub(super) fn terminated(&self, cx: &Context<'_>, terminate: Terminate) -> Box<Failure> {
        let Terminate { fault, header, read } = terminate;
        if fault == Fault::OPCODE
            && let Some(failure) = self.unsupported(cx, "it answered \"unexpected opcode\"")
        {
            return failure;
        }
        let place = header.map(|header| header.place);
        // On the queue of read requests, "no buffer" means that we exceeded the peer's IRD, and not
        // that it lacked a receive.
        let asked = matches!(place, Some(Place::Untagged { queue: queue::REQUEST, .. }));
        let status = match fault {
            Fault::OPCODE => Status::RemoteUnsupported,
            Fault::NO_BUFFER if !asked => Status::ReceiverNotReady,
            _ if fault.is_protection() => Status::RemoteAccess,
            _ if fault.is_invalid_request() => Status::RemoteInvalid,
            _ => Status::RemoteOperation,
        };
        let what = read.as_ref().map(describe_read).or(header.as_ref().map(describe));
        let what = what.map_or(String::new(), |what| format!(" in our {what}"));
        let message = format!("{status}: it ended the connection over {fault}{what}");
        let culprit = match read {
            Some(read) => self.refused_read(cx, &read),
            None => header.and_then(|header| self.culprit(cx, &header)),
        };
        Failure::of_request(Error::new(ErrorKind::Request, message), culprit, status)
    }

    /// Finds a read by what it asked for: siw does not quote its sequence number faithfully.
    fn refused_read(&self, cx: &Context<'_>, read: &ReadRequest) -> Option<Node> {
        let source = Target { address: read.source_address.get(), key: read.source_key.get() };
        let found = self.on_the_wire(cx).find(|(_, request)| {
            matches!(request.work, Work::Op(Op::Read(from)) if from == source)
                && read.len == request.len
        });
        found.map(|(node, _)| node)
    }

    /// The request that a frame belonged to, unless it has completed.
    fn culprit(&self, cx: &Context<'_>, header: &Header) -> Option<Node> {
        let mut requests = self.on_the_wire(cx);
        let found = match header.place {
            Place::Untagged { queue: queue::REQUEST, msn, .. } => {
                let earlier = msn.wrapping_sub(self.outbound.answered).wrapping_sub(1);
                requests.filter(|(_, request)| request.awaits).nth(earlier as usize)
            }
            Place::Untagged { queue: queue::SEND, msn, .. } => {
                let mut sends = self.outbound.sends_before(cx.queues);
                requests.find(|(_, request)| {
                    let count = request.send_messages();
                    let before = sends;
                    sends = before.wrapping_add(count);
                    msn.wrapping_sub(before).wrapping_sub(1) < count
                })
            }
            Place::Tagged { key, address } if header.opcode == opcode::WRITE => {
                requests.find(|(_, request)| match request.work {
                    Work::Op(Op::Write(target) | Op::WriteImmediate(target, _)) => {
                        target.key == key
                            && address.wrapping_sub(target.address) < request.len.into()
                    }
                    _ => false,
                })
            }
            _ => None,
        };
        found.map(|(node, _)| node)
    }

    /// Ends the stream and its requests: with completions if there is a `failure`, silently if the
    /// queue pair is being destroyed.
    #[cold]
    pub(crate) fn close(
        mut self,
        cx: &mut Context<'_>,
        buffers: &mut Buffers,
        failure: Option<&Failure>,
    ) -> ClosedSocket {
        if let Some(Failure { terminate: Some(terminate), request, .. }) = failure {
            // Answer the peer's earlier requests if that needs no wait. Its outcome changes
            // nothing.
            if request.is_none() && self.outbound.owed > 0 {
                let _ = self.transmit(cx, buffers);
            }
            if let Some(rings) = &mut self.rings {
                Self::send_terminate_record(rings, terminate);
            } else if let Some(mut last_bytes) = self.rest_of_frame(cx, &mut buffers.batch) {
                // A Terminate must start at a frame boundary, so a frame that was cut is finished
                // first.
                terminate.append(&mut last_bytes, self.settings.crc);
                // The kernel gets it now or never, so that a closed connection holds none of our
                // memory. If that fails, the peer sees the end without its cause.
                let _ = self.socket.set_tcp_notsent_lowat(i32::MAX as u32);
                let _ = socket::send(self.socket.as_fd(), &last_bytes);
            }
        }
        self.flush_ring();
        let out = &mut self.outbound;
        loop {
            let node = out.requests.head();
            let Some(request) = cx.queues.requests.pop(&mut out.requests) else { break };
            cx.queues.store.release(&request.payload);
            if let Some(failure) = failure.filter(|_| !request.internal) {
                let status = failure.request.filter(|&(culprit, _)| culprit == node);
                let status = status.map_or(Status::Flushed, |(_, status)| status);
                cx.queues.end(cx.attrs.send_cq, cx.attrs, request.id, status);
            }
        }
        while cx.queues.responses.pop(&mut out.responses).is_some() {}
        if let Some(receive) = self.inbound.receive {
            cx.queues.store.release(&receive.payload);
            // Even a destroyed queue pair gives a shared receive back, or its buffer would be lost.
            if failure.is_some() || matches!(cx.attrs.receives, Receives::Shared(_)) {
                let status = failure.map_or(Status::Flushed, |failure| failure.receive);
                cx.queues.end(cx.attrs.recv_cq, cx.attrs, receive.id, status);
            }
        }
        if let Some(block) = self.reader.block {
            buffers.set_kept(block, false);
        }
        ClosedSocket { socket: self.socket, lease: self.lease }
    }
}
