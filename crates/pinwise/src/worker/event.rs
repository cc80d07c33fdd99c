//! What a worker reports.
//!
//! These are plain values. A completion owns the buffers of its work request, which the device is
//! done with.

use std::fmt;

use pinwise_verbs::Extra;

use super::{ConnectionId, Incoming};
use crate::{Buffer, DeviceEvent, Error, Result, Status, memory::in_flight::Returned};

/// Something that happened on a [`Worker`](crate::Worker): a work completion, a connection
/// manager's event or an asynchronous event.
///
/// A connection's events come in this order: `Connected` unless it failed first, its completions,
/// and `Closed`. Its sends complete in the order of posting, and so do its receives.
#[doc(alias("rdma_cm_event", "ibv_async_event"))]
#[derive(Debug)]
#[non_exhaustive]
// A tag of its own is one comparison to match. One that is hidden in a field takes several.
#[repr(u64)]
pub enum Event {
    /// A request has ended, well or badly. Sends complete here as receives do, so tell them apart
    /// by their [operation](Completion::operation).
    Completed(Completion),
    /// A peer asks to connect.
    Incoming(Incoming),
    /// The connection is up, and takes requests.
    Connected(ConnectionId),
    /// The send queue has room again, after a post was refused as [`QueueFull`](crate::ErrorKind::QueueFull).
    Writable(ConnectionId),
    /// The connection has ended, for this reason, and every posted buffer has come back. An orderly
    /// end, by either side, is [`Disconnected`](crate::ErrorKind::Disconnected). Drop its
    /// [`Connection`](crate::Connection) now, to free its place in the worker.
    Closed(ConnectionId, Error),
    /// Something happened to the device.
    Device(DeviceEvent),
}

/// The opcode of a work completion: what a request did.
#[doc(alias = "ibv_wc_opcode")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u16)]
pub enum Operation {
    /// Filled one of the peer's receives.
    Send,
    /// Wrote the peer's memory.
    Write,
    /// Read the peer's memory.
    Read,
    /// An atomic fetch-and-add.
    FetchAdd,
    /// An atomic compare-and-swap.
    CompareSwap,
    /// Took a message from the peer.
    Receive,
    /// A receive that the peer's write with immediate data used up. The length is the write's, and
    /// the receive's own memory is untouched.
    ReceiveWrite,
    /// Ended a [loan](crate::Worker::lend). The length is the loan's. These come in no order with
    /// other completions, and even after [`Event::Closed`].
    Revoke,
    /// [Opened or shut](crate::Worker::bind_window) a window.
    Bind,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Send => "send",
            Self::Write => "RDMA write",
            Self::Read => "RDMA read",
            Self::FetchAdd => "fetch-and-add",
            Self::CompareSwap => "compare-and-swap",
            Self::Receive | Self::ReceiveWrite => "receive",
            Self::Revoke => "revocation",
            Self::Bind => "binding of a window",
        })
    }
}

/// A work completion (WC, CQE): the end of a request, with the buffers that it was given.
///
/// The success of a send or write means that its memory is free again. On InfiniBand and RoCE it
/// also means that the peer's card has the bytes; on iWARP, `soft` included, only that TCP has
/// them. A read that is posted afterwards, even an empty one, completes once they are placed.
#[doc(alias("WC", "CQE", "ibv_wc"))]
// What it owns is in its second word, as in the other events: see `Returned`.
#[repr(C)]
pub struct Completion {
    pub(super) connection: ConnectionId,
    pub(super) returned: Returned,
    pub(super) tag: u64,
    pub(super) extra: Arrived,
    pub(super) len: u32,
    pub(super) operation: Operation,
}

/// An [`Extra`] as one word: its kind in the high half, and its value in the low.
#[derive(Clone, Copy)]
pub(super) struct Arrived(u64);

impl Arrived {
    pub(super) const NOTHING: Self = Self(0);
    const IMMEDIATE: u64 = 1 << 32;
    const INVALIDATED: u64 = 2 << 32;

    #[inline(always)]
    fn value_of(self, kind: u64) -> Option<u32> {
        (self.0 & kind != 0).then_some(self.0 as u32)
    }
}

impl From<Extra> for Arrived {
    #[inline(always)]
    fn from(extra: Extra) -> Self {
        match extra {
            Extra::None => Self::NOTHING,
            Extra::Immediate(value) | Extra::WriteImmediate(value) => {
                Self(Self::IMMEDIATE | u64::from(value))
            }
            Extra::Invalidated(key) => Self(Self::INVALIDATED | u64::from(key)),
        }
    }
}

impl Completion {
    /// The connection that it ran on.
    #[inline]
    pub fn connection(&self) -> ConnectionId {
        self.connection
    }

    /// The tag that it was posted with, which stands for `wr_id`.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// What it did (`ibv_wc_opcode`).
    #[doc(alias = "ibv_wc_opcode")]
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The bytes that it moved (`byte_len`); 0 if it failed.
    #[doc(alias = "byte_len")]
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len as usize
    }

    /// The immediate data (`imm_data`) that arrived with a receive, in host order.
    #[doc(alias = "imm_data")]
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.extra.value_of(Arrived::IMMEDIATE)
    }

    /// The rkey that the peer's send invalidated, where the device tells.
    #[doc(alias = "invalidated_rkey")]
    pub fn invalidated(&self) -> Option<u32> {
        self.extra.value_of(Arrived::INVALIDATED)
    }

    /// How it ended, as the device put it (`ibv_wc_status`).
    #[doc(alias = "ibv_wc_status")]
    #[inline]
    pub fn status(&self) -> Status {
        self.returned.status()
    }

    /// Its `ibv_wc_status` as a `Result`. The error names the operation, the status and both
    /// addresses.
    #[doc(alias = "ibv_wc_status")]
    #[inline]
    pub fn result(&self) -> Result<()> {
        self.returned.error().map_or(Ok(()), Err)
    }

    /// The next of the request's buffers, in the order of its list, whether or not it succeeded.
    /// Those that are not taken are dropped with the completion.
    #[inline]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.returned.pop()
    }

    /// The buffer of a request that succeeded and was given one.
    #[inline(always)]
    pub fn into_buffer(mut self) -> Result<Buffer> {
        self.result()?;
        let operation = self.operation;
        self.returned.pop().ok_or_else(|| no_buffer(operation))
    }
}

#[cold]
fn no_buffer(operation: Operation) -> Error {
    Error::invalid_input(format!("the {operation} has no buffer to give"))
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("connection", &self.connection)
            .field("operation", &self.operation)
            .field("tag", &self.tag)
            .field("bytes", &self.len)
            .field("result", &self.result())
            .finish()
    }
}
