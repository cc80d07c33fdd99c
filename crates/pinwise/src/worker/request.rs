//! Work requests (WRs) for a connection's send queue, and the `wr_id` that the device knows them
//! by.
//!
//! These are plain values. Their constructors' bounds keep a device from writing read-only memory.

use std::fmt;

use pinwise_verbs::{Op, SendFlags};

use super::Operation;
use crate::{Features, PagingGaps, Remote, ServiceType, Sink, Source};

/// A work request (WR): a send, write, read or atomic on memory of type `M`, to
/// [post](crate::Worker::post).
///
/// A write or read moves as many bytes as its local memory has, at the start of the remote range,
/// which must be at least as long.
#[doc(alias("WR", "ibv_send_wr", "work request", "WQE"))]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<M> {
    // Invariant: `memory` is a `Sink` if `op` has the device write it.
    pub(super) memory: M,
    pub(super) op: Op,
    pub(super) flags: SendFlags,
    pub(super) tag: u64,
    /// The length of the remote range, which the post checks: an overrun would end the connection.
    /// A send has no such range, and has `usize::MAX` so that the same check passes.
    pub(super) remote_len: usize,
}

impl<M: Source> Request<M> {
    /// A Send (`IBV_WR_SEND`), which fills the peer's next receive.
    #[doc(alias = "IBV_WR_SEND")]
    #[inline]
    pub fn send(source: M) -> Self {
        Self::new(source, Op::Send, usize::MAX)
    }

    /// A send that also carries a number (`IBV_WR_SEND_WITH_IMM`). Needs [`Features::IMMEDIATE`] at
    /// both ends.
    #[doc(alias = "IBV_WR_SEND_WITH_IMM")]
    #[inline]
    pub fn send_with_immediate(source: M, immediate: u32) -> Self {
        Self::new(source, Op::SendImmediate(immediate), usize::MAX)
    }

    /// A send (`IBV_WR_SEND_WITH_INV`) that also ends an rkey that the peer lent for this
    /// connection. Needs [`Features::SEND_INVALIDATE`].
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    #[inline]
    pub fn send_with_invalidate(source: M, key: u32) -> Self {
        Self::new(source, Op::SendInvalidate(key), usize::MAX)
    }

    /// An RDMA Write (`IBV_WR_RDMA_WRITE`) of the peer's memory. The peer's program is not told.
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    #[inline]
    pub fn write(source: M, to: Remote) -> Self {
        Self::new(source, Op::Write(to.target()), to.len())
    }

    /// A write (`IBV_WR_RDMA_WRITE_WITH_IMM`) that then completes one of the peer's receives with a
    /// number. Needs [`Features::has_immediate_writes`] at both ends.
    #[doc(alias = "IBV_WR_RDMA_WRITE_WITH_IMM")]
    #[inline]
    pub fn write_with_immediate(source: M, to: Remote, immediate: u32) -> Self {
        Self::new(source, Op::WriteImmediate(to.target(), immediate), to.len())
    }
}

impl<M: Sink> Request<M> {
    /// An RDMA Read (`IBV_WR_RDMA_READ`) of the peer's memory.
    ///
    /// A [`Buffer`](crate::Buffer) takes as many bytes as it holds, whatever
    /// its capacity: see [`Pool::take_zeroed`](crate::Pool::take_zeroed).
    ///
    /// `Request::read((), Remote::default())` reads nothing and needs no key, and completes once
    /// the peer has placed all earlier writes; but Linux's siw may answer it wrongly while it is
    /// sending, so read one byte from a peer that may be siw.
    ///
    /// With [`Features::READS_NEED_REMOTE_WRITE`], posting it may register `sink` once more, which
    /// the locked-memory limit or the budget can refuse.
    #[doc(alias = "IBV_WR_RDMA_READ")]
    #[inline]
    pub fn read(sink: M, from: Remote) -> Self {
        Self::new(sink, Op::Read(from.target()), from.len())
    }

    /// An atomic fetch-and-add (`IBV_WR_ATOMIC_FETCH_AND_ADD`).
    ///
    /// It adds to the peer's aligned `u64`, wrapping, and puts its former value in the 8 bytes of
    /// `sink`, in host order. Needs [`Features::ATOMICS`] at both ends.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    #[inline]
    pub fn fetch_add(sink: M, at: Remote, add: u64) -> Self {
        Self::new(sink, Op::FetchAdd(at.target(), add), at.len())
    }

    /// An atomic compare-and-swap (`IBV_WR_ATOMIC_CMP_AND_SWP`).
    ///
    /// It stores `new` in the peer's aligned `u64` if that equals `expected`, and puts its former
    /// value in the 8 bytes of `sink`, in host order. Needs [`Features::ATOMICS`] at both ends.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    #[inline]
    pub fn compare_swap(sink: M, at: Remote, expected: u64, new: u64) -> Self {
        Self::new(sink, Op::CompareSwap(at.target(), expected, new), at.len())
    }
}

impl<M> Request<M> {
    #[inline]
    fn new(memory: M, op: Op, remote_len: usize) -> Self {
        Self { memory, op, flags: SendFlags::SIGNALLED, tag: 0, remote_len }
    }

    /// The same, made from its fields. A call that is not inlined takes a request on the stack, and
    /// this keeps the stores for that on the path that makes the call.
    #[inline(always)]
    pub(super) fn rebuilt(self) -> Self {
        let Self { memory, op, flags, tag, remote_len } = self;
        Self::new(memory, op, remote_len).tag(tag).with_flags(flags)
    }

    #[inline(always)]
    fn with_flags(mut self, flags: SendFlags) -> Self {
        self.flags = flags;
        self
    }

    /// Its `wr_id`: a number of your own, which comes back in the completion; 0 by default.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// Whether it makes a completion of its own (`IBV_SEND_SIGNALED`), as it does by default.
    /// Signalling one request in many is faster.
    ///
    /// An unsignalled request's memory and slot are released by the next signalled completion, and
    /// the worker asks the device for one whenever the queue would otherwise jam or a [`Buffer`]
    /// would be stranded. Only then, and only if it was given a `Buffer`, is it reported. If it
    /// fails, the connection closes with an error that names it.
    ///
    /// End a stream of unsignalled requests with a signalled one, or [flush](crate::Worker::flush):
    /// until then `soft` may let TCP wait for more.
    ///
    /// [`Buffer`]: crate::Buffer
    #[doc(alias("IBV_SEND_SIGNALED", "signaled"))]
    #[inline]
    pub fn signalled(mut self, on: bool) -> Self {
        self.flags.set(SendFlags::SIGNALLED, on);
        self
    }

    /// `IBV_SEND_SOLICITED`: its arrival wakes a peer that sleeps for
    /// [solicited](crate::Wake::Solicited) events only. It has no effect on a request that
    /// completes no receive.
    #[doc(alias = "IBV_SEND_SOLICITED")]
    #[inline]
    pub fn solicited(mut self, on: bool) -> Self {
        self.flags.set(SendFlags::SOLICITED, on);
        self
    }

    /// `IBV_SEND_FENCE`: it starts only once earlier reads and atomics have completed.
    #[doc(alias = "IBV_SEND_FENCE")]
    #[inline]
    pub fn fenced(mut self, on: bool) -> Self {
        self.flags.set(SendFlags::FENCE, on);
        self
    }

    /// Gives up the request, for its memory.
    #[inline]
    pub fn into_memory(self) -> M {
        self.memory
    }
}

impl<M> fmt::Debug for Request<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("op", &self.op)
            .field("tag", &self.tag)
            .finish_non_exhaustive()
    }
}

/// The kinds of work that differ in what they need of a device, and in how they complete.
///
/// There is room for 16: a [`WrId`] has 4 bits for one, and a set of them is a `u16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Opcode {
    Send,
    SendImmediate,
    SendInvalidate,
    Write,
    WriteImmediate,
    Read,
    FetchAdd,
    CompareSwap,
    /// Binds the type-2 window of a loan.
    Bind,
    /// Ends a loan: a local invalidation, or an empty write that stands in for one.
    Invalidate,
    Keepalive,
    Receive,
    SharedReceive,
    /// Binds a type-1 window.
    BindType1,
}

impl Opcode {
    /// How many of them a [`Request`] can have. Those come first.
    pub(super) const OF_REQUESTS: usize = Self::Bind as usize;

    /// In the order of their numbers, by which [`WrId::unpack`] indexes it.
    pub(super) const ALL: [Self; 14] = [
        Self::Send,
        Self::SendImmediate,
        Self::SendInvalidate,
        Self::Write,
        Self::WriteImmediate,
        Self::Read,
        Self::FetchAdd,
        Self::CompareSwap,
        Self::Bind,
        Self::Invalidate,
        Self::Keepalive,
        Self::Receive,
        Self::SharedReceive,
        Self::BindType1,
    ];

    #[inline(always)]
    pub(super) fn of(op: &Op) -> Self {
        match op {
            Op::Send => Self::Send,
            Op::SendImmediate(_) => Self::SendImmediate,
            Op::SendInvalidate(_) => Self::SendInvalidate,
            Op::Write(_) => Self::Write,
            Op::WriteImmediate(..) => Self::WriteImmediate,
            Op::Read(_) => Self::Read,
            Op::FetchAdd(..) => Self::FetchAdd,
            Op::CompareSwap(..) => Self::CompareSwap,
            Op::LocalInvalidate(_) => Self::Invalidate,
        }
    }

    #[inline(always)]
    pub(super) fn bit(self) -> u16 {
        1 << self as u16
    }

    /// Whether the worker posts it for ends of its own, and so keeps no record of it.
    #[inline(always)]
    pub(super) fn is_internal(self) -> bool {
        matches!(self, Self::Bind | Self::Invalidate | Self::Keepalive)
    }

    /// Whether the peer's answer is written to the request's memory.
    #[inline(always)]
    pub(super) fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::FetchAdd | Self::CompareSwap)
    }

    #[inline(always)]
    pub(super) const fn operation(self) -> Operation {
        match self {
            Self::Send | Self::SendImmediate | Self::SendInvalidate => Operation::Send,
            Self::Write | Self::WriteImmediate | Self::Keepalive => Operation::Write,
            Self::Bind | Self::Invalidate => Operation::Revoke,
            Self::BindType1 => Operation::Bind,
            Self::Read => Operation::Read,
            Self::FetchAdd => Operation::FetchAdd,
            Self::CompareSwap => Operation::CompareSwap,
            Self::Receive | Self::SharedReceive => Operation::Receive,
        }
    }

    /// The [bits](Self::bit) of all that a connection of `service` can post on a device with
    /// `features`.
    pub(super) fn supported(features: Features, service: ServiceType) -> u16 {
        let supported =
            Self::ALL.into_iter().filter(|opcode| opcode.lacks(features, service).is_none());
        supported.fold(0, |bits, opcode| bits | opcode.bit())
    }

    /// The bits of those for which a connection of `service` cannot use paged memory.
    pub(super) fn unpaged(gaps: PagingGaps, service: ServiceType) -> u16 {
        let gap = |opcode| match (service, opcode) {
            (ServiceType::Unreliable, _) => PagingGaps::UNRELIABLE_CONNECTED,
            (ServiceType::Datagram, Self::Receive) => PagingGaps::DATAGRAM_RECEIVES,
            (ServiceType::Datagram, _) => PagingGaps::DATAGRAM_SENDS,
            (_, Self::FetchAdd | Self::CompareSwap) => PagingGaps::ATOMICS,
            _ => PagingGaps::empty(),
        };
        let unpaged = Self::ALL.into_iter().filter(|&opcode| gaps.intersects(gap(opcode)));
        unpaged.fold(0, |bits, opcode| bits | opcode.bit())
    }

    /// What a device with `features`, or a connection of `service`, lacks for it.
    pub(super) fn lacks(self, features: Features, service: ServiceType) -> Option<&'static str> {
        let (needs, name) = match self {
            Self::WriteImmediate if features.has_immediate_writes() => (Features::empty(), ""),
            Self::SendImmediate | Self::WriteImmediate => (Features::IMMEDIATE, "immediate data"),
            Self::SendInvalidate => (Features::SEND_INVALIDATE, "remote invalidation"),
            Self::FetchAdd | Self::CompareSwap => (Features::ATOMICS, "atomics"),
            _ => (Features::empty(), ""),
        };
        // InfiniBand gives UD only sends, and UC only sends and writes. The rest need RC.
        let served = match self {
            Self::Send | Self::SendImmediate => true,
            Self::Write | Self::WriteImmediate => service != ServiceType::Datagram,
            _ => service == ServiceType::Reliable,
        };
        if served {
            (!features.contains(needs)).then_some(name)
        } else {
            Some("it on this service")
        }
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SendImmediate | Self::WriteImmediate => {
                write!(f, "{} with immediate data", self.operation())
            }
            Self::SendInvalidate => f.write_str("send with invalidate"),
            Self::Bind => f.write_str("loan"),
            Self::Keepalive => f.write_str("keepalive"),
            _ => self.operation().fmt(f),
        }
    }
}

/// The `wr_id` that the device knows a request by. The user's tag stays in the queue's records.
///
/// Packed, it has the owner in the top 28 bits, then the opcode in 4, and the request's number in
/// 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WrId {
    /// The index of a connection, or of a shared receive queue.
    pub(super) owner: usize,
    pub(super) opcode: Opcode,
    /// Its place in its queue, which wraps. An SRQ's receives complete in any order, so there it is
    /// an index into the SRQ's table.
    pub(super) number: u32,
}

impl WrId {
    #[inline(always)]
    pub(super) fn pack(self) -> u64 {
        (self.owner as u64) << 36 | (self.opcode as u64) << 32 | u64::from(self.number)
    }

    #[inline(always)]
    pub(super) fn owner_of(id: u64) -> usize {
        (id >> 36) as usize
    }

    /// The opcode of an id that was [packed](Self::pack).
    #[inline(always)]
    pub(super) fn opcode_of(id: u64) -> Opcode {
        Opcode::ALL[(id >> 32) as usize & 15]
    }

    /// The operation of a packed id. It cannot panic, so a caller who does not look pays nothing.
    #[inline(always)]
    pub(super) fn operation_of(id: u64) -> Operation {
        const OPERATIONS: [Operation; 16] = {
            let mut operations = [Operation::Send; 16];
            let mut index = 0;
            while index < Opcode::ALL.len() {
                operations[index] = Opcode::ALL[index].operation();
                index += 1;
            }
            operations
        };
        OPERATIONS[(id >> 32) as usize & 15]
    }

    /// Whether a packed id has one of the eight opcodes that a [`Request`] can have.
    #[inline(always)]
    pub(super) fn is_of_request(id: u64) -> bool {
        const { assert!(Opcode::Bind as u16 == 8) };
        id & (Opcode::Bind as u64) << 32 == 0
    }

    #[inline(always)]
    pub(super) fn unpack(id: u64) -> Option<Self> {
        let opcode = *Opcode::ALL.get((id >> 32) as usize & 15)?;
        Some(Self { owner: Self::owner_of(id), opcode, number: id as u32 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_work_id_survives_packing() {
        for opcode in Opcode::ALL {
            let id = WrId { owner: (1 << 24) - 1, opcode, number: u32::MAX };
            assert_eq!(WrId::unpack(id.pack()), Some(id));
            assert_eq!(WrId::operation_of(id.pack()), opcode.operation());
        }
    }
}
