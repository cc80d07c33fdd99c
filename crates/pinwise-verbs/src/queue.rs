//! The sizes of CQs, SRQs and QPs as asked and as granted, and an estimate of the memory that they
//! take. These are plain values, and nothing here touches a device.

use std::sync::Arc;

use crate::Domain;

/// The bytes at the start of every UD receive that are set aside for a global route header (GRH).
#[doc(alias = "GRH")]
pub const UD_HEADER_BYTES: usize = 40;

/// A completion queue of one engine. Ids are small, and are used again after a destroy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub u32);

/// A shared receive queue of one engine. Ids are small, and are used again after a destroy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqId(pub u32);

/// A queue pair of one engine. Ids are small, and are used again after a destroy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QpId(pub u32);

/// A completion queue as granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cq {
    /// Its handle.
    pub id: CqId,
    /// How many completions it holds.
    pub entries: u32,
}

/// A shared receive queue as granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Srq {
    /// Its handle.
    pub id: SrqId,
    /// How many receives it holds.
    pub depth: u32,
    /// Segments in one receive.
    pub segments: u32,
}

/// A queue pair's transport service (`ibv_qp_type`): RC, UC or UD.
#[doc(alias = "ibv_qp_type", alias = "qp_type")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpKind {
    /// Reliable and connected (RC): every operation, in order, exactly once.
    #[doc(alias = "RC", alias = "IBV_QPT_RC")]
    #[default]
    Reliable,
    /// Unreliable and connected (UC): sends and writes, which may be lost.
    #[doc(alias = "UC", alias = "IBV_QPT_UC")]
    Unreliable,
    /// Unreliable datagrams (UD): sends of up to one MTU to the connected address, and receives
    /// from anyone, each behind 40 bytes set aside for a route header.
    #[doc(alias = "UD", alias = "IBV_QPT_UD")]
    Datagram,
}

/// How many bytes a send or write may carry in the work request itself (`max_inline_data`).
#[doc(alias = "max_inline_data")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Inline {
    /// As much of this as the device grants.
    UpTo(u32),
    /// At least this, or an error that names the device's limit.
    Require(u32),
}

impl Inline {
    /// The bytes that it asks for.
    pub fn bytes(self) -> u32 {
        let (Self::UpTo(bytes) | Self::Require(bytes)) = self;
        bytes
    }
}

/// What a QP is asked to be (`ibv_qp_init_attr`).
#[doc(alias = "ibv_qp_init_attr")]
#[derive(Clone, Debug)]
pub struct QpSpec {
    /// Its domain, from the engine's device.
    pub domain: Arc<dyn Domain>,
    /// Its service.
    pub kind: QpKind,
    /// The port that it uses, unless the connection manager routes it through another.
    pub port: u8,
    /// Where its sends complete.
    pub send_cq: CqId,
    /// Where its receives complete; may equal `send_cq`.
    pub recv_cq: CqId,
    /// Where it takes receives from, in place of a queue of its own.
    pub srq: Option<SrqId>,
    /// Requests in its send queue; at least 1.
    pub send_depth: u32,
    /// Requests in its own receive queue; may be 0, and is 0 with `srq`.
    pub recv_depth: u32,
    /// Segments in one send, write or read; at least 1.
    pub send_segments: u32,
    /// Segments in one receive; at least 1.
    pub recv_segments: u32,
    /// Inline data.
    pub inline: Inline,
    /// It never posts through `ibv_wr_*`, even where that is faster than `ibv_post_send`.
    pub old_post_send: bool,
}

/// A QP's sizes as granted (`ibv_qp_cap`), which may exceed what was asked.
#[doc(alias = "ibv_qp_cap")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpSizes {
    /// Requests in its send queue.
    pub send_depth: u32,
    /// Requests in its own receive queue.
    pub recv_depth: u32,
    /// Segments in one send, write or read.
    pub send_segments: u32,
    /// Segments in one receive.
    pub recv_segments: u32,
    /// Bytes of inline data.
    pub inline: u32,
}

/// A queue pair as granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Qp {
    /// Its handle.
    pub id: QpId,
    /// The 24-bit number that completions and peers know it by; unique among the engine's live
    /// queue pairs.
    pub number: u32,
    /// Its sizes.
    pub sizes: QpSizes,
}

/// The size of a send or receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueSize {
    /// Requests.
    pub depth: u32,
    /// Segments in one.
    pub segments: u32,
}

/// A queue pair, as far as its memory goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpShape {
    /// Its service.
    pub kind: QpKind,
    /// Its send queue.
    pub send: QueueSize,
    /// Its own receive queue, unless it is on a shared one.
    pub receive: Option<QueueSize>,
    /// Inline bytes in one request, as asked.
    pub inline: u32,
}

/// A queue, as far as its memory goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueShape {
    /// A queue pair.
    QueuePair(QpShape),
    /// A shared receive queue.
    SharedReceives(QueueSize),
    /// The responses to reads and atomics that a queue pair may owe its peer.
    Responses {
        /// Its [`responder_depth`](crate::ConnectOptions::responder_depth), as asked.
        depth: u8,
    },
    /// A completion queue.
    Completion {
        /// Its entries.
        entries: u32,
    },
    /// An engine with no queues, and whatever its peers can make it hold apart from those.
    Engine,
    /// An engine that only listens, and never makes a queue.
    ListeningEngine,
    /// A listener, with the unfinished handshakes that peers can make it hold.
    Listener,
}

impl QueueShape {
    /// The bytes of the queue as rxe's rings, which stand in for those of a driver that is not
    /// known. A ring has a header and one spare slot, and takes whole pages of `page` bytes. The
    /// count and the size of its slots are powers of two.
    pub fn ring_bytes(self, page: usize) -> usize {
        const OBJECT: u64 = 4096;
        const HEADER: u64 = 384;
        const MOST_INLINE: u32 = 1024;
        let list = |segments: u32| u64::from(segments.min(64)) * size_of::<crate::Segment>() as u64;
        let ring = |slots: u32, slot: u64| {
            let bytes = (u64::from(slots) + 1).next_power_of_two() * slot.next_power_of_two();
            (HEADER + bytes).next_multiple_of(page as u64)
        };
        let receives = |size: QueueSize| ring(size.depth, 48 + list(size.segments));
        let bytes = match self {
            Self::QueuePair(QpShape { send, receive, inline, .. }) => {
                let payload = list(send.segments).max(inline.min(MOST_INLINE).into());
                OBJECT + ring(send.depth, 176 + payload) + receive.map_or(0, receives)
            }
            Self::SharedReceives(size) => receives(size),
            Self::Completion { entries } => ring(entries, 64),
            // A card keeps these in the queue pair's own state.
            Self::Responses { .. } => 0,
            Self::Engine | Self::ListeningEngine | Self::Listener => OBJECT,
        };
        usize::try_from(bytes).unwrap_or(usize::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An rxe queue pair on a shared receive queue, weighed as the fall in a guest's free memory,
    /// takes 17, 74 and 138 KiB at these depths.
    #[test]
    fn rings_match_what_rxe_takes() {
        let kib = |depth| {
            let send = QueueSize { depth, segments: 1 };
            let qp = QpShape { kind: QpKind::Reliable, send, receive: None, inline: 0 };
            QueueShape::QueuePair(qp).ring_bytes(4096) >> 10
        };
        assert_eq!([31, 128, 256].map(kib), [16, 72, 136]);
    }
}
