//! The requester's half of a request: its local checks, and the way to its responder.

use super::{
    Setback,
    keys::{Source, Unreachable},
    receives::Notice,
    responder::{Atomic, Operation},
    wqe::{Payload, Request, Segment, Segments},
};
use crate::kernel::{
    Kernel, Result,
    abi::{
        mlx5::{CqeKind, Operands, RemoteAddress, SCATTER_BYTES, Syndrome, control, opcode::*},
        verbs::{access, kind, qp_state},
    },
    drivers::max_message_bytes,
};

const PSN_MASK: u32 = 0xff_ffff;

/// A request that has succeeded.
#[derive(Default)]
pub(super) struct Done {
    pub(super) len: u64,
    /// What a read or an atomic fetched, if that goes in the CQE for the library to copy.
    pub(super) scattered: Vec<u8>,
}

pub(super) fn mtu_bytes(code: u8) -> u64 {
    128 << code
}

impl Request {
    /// What the peer's receive completes with, unless the request takes no receive.
    pub(super) fn notice(&self) -> Option<Notice> {
        let kind = match self.opcode() {
            SEND => CqeKind::Send,
            SEND_IMM => CqeKind::SendWithImmediate,
            SEND_INVAL => CqeKind::SendWithInvalidate,
            RDMA_WRITE_IMM => CqeKind::WriteWithImmediate,
            _ => return None,
        };
        let is_solicited = self.has_flag(control::SOLICITED);
        Some(Notice { kind, value: self.control.imm.get(), is_solicited, ..Notice::default() })
    }
}

impl Kernel {
    pub(super) fn execute(&mut self, number: u32, request: &Request) -> Result<Done, Setback> {
        let mut segments = request.segments(number)?;
        let qp = &self.qps[number];
        match (qp.kind, request.opcode()) {
            (_, NOP) => Ok(Done::default()),
            (kind::UD, SEND | SEND_IMM) => self.send_datagram(number, request, segments),
            (kind::RC | kind::UC, UMR) => {
                self.change_window(number, request.control.imm.get(), segments)?;
                Ok(Done::default())
            }
            (kind::RC | kind::UC, SEND | SEND_IMM | RDMA_WRITE | RDMA_WRITE_IMM)
            | (kind::RC, SEND_INVAL) => {
                let is_write = matches!(request.opcode(), RDMA_WRITE | RDMA_WRITE_IMM);
                let remote = is_write.then(|| segments.take()).transpose()?;
                let data = self.gather(qp.pd, segments.payload()?)?;
                let len = data.len();
                let operation = match remote {
                    Some(remote) => Operation::Write(target(remote, len), data),
                    None => Operation::Send(data),
                };
                match self.transmit(number, len, operation, request.notice()) {
                    Err(setback) if self.qps[number].kind == kind::RC || is_local(setback) => {
                        Err(setback)
                    }
                    // Nothing tells a UC requester what became of its message.
                    _ => Ok(Done { len, ..Done::default() }),
                }
            }
            (kind::RC, RDMA_READ | ATOMIC_CS | ATOMIC_FA) => self.fetch(number, request, segments),
            _ => Err(Syndrome::LocalOperation.into()),
        }
    }

    /// A read or an atomic.
    fn fetch(
        &mut self,
        number: u32,
        request: &Request,
        mut segments: Segments<'_>,
    ) -> Result<Done, Setback> {
        let remote: RemoteAddress = segments.take()?;
        let mut atomic = None;
        if request.opcode() != RDMA_READ {
            let Operands { swap_add, compare } = segments.take()?;
            atomic = Some(match request.opcode() {
                ATOMIC_FA => Atomic::Add(swap_add.get()),
                _ => Atomic::Swap { expected: compare.get(), new: swap_add.get() },
            });
        }
        let Payload::Segments(local) = segments.payload()? else {
            return Err(Syndrome::LocalOperation.into());
        };
        let len = local.iter().map(|segment| segment.len).sum();
        let operation = match atomic {
            None => Operation::Read(target(remote, len)),
            Some(atomic) if len == 8 => Operation::Atomic(target(remote, len), atomic),
            Some(_) => return Err(Syndrome::LocalLength.into()),
        };
        let data = self.transmit(number, len, operation, None)?;

        let qp = &self.qps[number];
        let sink = self.check_local(qp.pd, &local, access::LOCAL_WRITE)?;
        // Linux lets the card put an answer in a CQE only if every request has one.
        let outcome = if qp.scatters() && qp.signals_all && len <= SCATTER_BYTES {
            self.load(&data, 0, len)
        } else {
            self.copy(&data, &sink).map(|()| Vec::new())
        };
        match outcome {
            Ok(scattered) => Ok(Done { len, scattered }),
            Err(Unreachable::Source { has_ended: true }) => Err(Setback::NoAnswer),
            Err(Unreachable::Source { .. }) => Err(Syndrome::RemoteAccess.into()),
            Err(Unreachable::Sink { .. }) => Err(Syndrome::LocalProtection.into()),
        }
    }

    /// Has the other end carry out an operation of `len` bytes, and returns its answer.
    fn transmit(
        &mut self,
        number: u32,
        len: u64,
        operation: Operation,
        notice: Option<Notice>,
    ) -> Result<Source, Setback> {
        let qp = &self.qps[number];
        if len > max_message_bytes(self.setup.adapters[qp.card].card).into() {
            return Err(Syndrome::LocalLength.into());
        }
        let mtu = qp.attributes.path_mtu;
        let peer = self.responder(number).ok_or(Setback::NoAnswer)?;
        let peer_mtu = self.qps[peer].attributes.path_mtu;
        // Every packet but a message's last must be exactly as long as its receiver expects.
        if mtu != peer_mtu && len > mtu_bytes(mtu.min(peer_mtu)) {
            return Err(self.refuse(peer, Syndrome::RemoteInvalidRequest));
        }
        let answer = self.respond(peer, operation, notice)?;
        let packets = len.div_ceil(mtu_bytes(mtu)).max(1) as u32;
        let sent = &mut self.qps[number].progress.packets_sent;
        *sent = sent.wrapping_add(packets);
        let taken = &mut self.qps[peer].progress.packets_taken;
        *taken = taken.wrapping_add(packets);
        Ok(answer)
    }

    /// The QP that takes this one's next packet, and whose answer comes back to it.
    fn responder(&self, number: u32) -> Option<u32> {
        let qp = &self.qps[number];
        let peer_number = qp.attributes.dest_qp_num;
        let peer = self.qps.get(peer_number)?;
        let sent = qp.attributes.sq_psn.wrapping_add(qp.progress.packets_sent);
        let expected = peer.attributes.rq_psn.wrapping_add(peer.progress.packets_taken);
        // UC takes the first packet of a message whatever its PSN.
        let is_in_sequence = qp.kind == kind::UC || (sent ^ expected) & PSN_MASK == 0;
        let is_connected = peer.kind == qp.kind
            && peer.is_receiving()
            && Self::share_partition(qp, peer)
            && peer.attributes.dest_qp_num == number
            && self.leads(qp, &qp.attributes.route, peer)
            && self.leads(peer, &peer.attributes.route, qp);
        (is_connected && is_in_sequence).then_some(peer_number)
    }
}

impl crate::kernel::verbs::Qp {
    pub(super) fn is_receiving(&self) -> bool {
        let is_ready = matches!(self.attributes.state, qp_state::RTR..=qp_state::SQE);
        is_ready && self.layout.mlx5.is_some()
    }

    /// Whether short data goes in its CQEs, unless `MLX5_SCATTER_TO_CQE` is 0.
    pub(super) fn scatters(&self) -> bool {
        const SCATTER_CQE: u32 = 1 << 1;
        self.kind != kind::UD && self.layout.mlx5.is_some_and(|qp| qp.flags & SCATTER_CQE != 0)
    }
}

fn target(remote: RemoteAddress, len: u64) -> Segment {
    Segment { key: remote.rkey.get(), address: remote.raddr.get(), len }
}

fn is_local(setback: Setback) -> bool {
    matches!(setback, Setback::Failed(Syndrome::LocalLength | Syndrome::LocalProtection))
}
