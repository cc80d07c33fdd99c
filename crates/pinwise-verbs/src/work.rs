//! Work requests (WR) and work completions (WC). These are plain values. Some have rdma-core's
//! layout or numbers, so that a card's provider can pass them on unchanged.

use std::fmt;

/// A scatter/gather element (SGE), laid out as rdma-core's `ibv_sge`.
#[doc(alias = "SGE", alias = "ibv_sge")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// The region's [`local_address`](crate::RegionKeys::local_address) plus an offset; in an
    /// [inline](SendFlags::INLINE) request, a plain pointer with exposed provenance.
    pub address: u64,
    /// Its length, never 0: an empty message has no segments.
    pub len: u32,
    /// The region's [`local_key`](crate::RegionKeys::local_key); unused in an inline request.
    pub key: u32,
}

/// A place in a peer's memory: a remote address and an rkey.
#[doc(alias = "rkey", alias = "remote_addr")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// The peer's address for it.
    pub address: u64,
    /// The key of the peer's region or window.
    pub key: u32,
}

/// What a request on a send queue does (`ibv_wr_opcode`).
///
/// Immediate values are numbers in host order here, and big-endian on the wire. A read or write of
/// no bytes has no key to check. Atomics act on a host-order `u64` whose address is a multiple of
/// 8, and put its former value in the request's one 8-byte segment.
#[doc(alias = "ibv_wr_opcode")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Fills one of the peer's receives.
    Send,
    /// A send with immediate data.
    SendImmediate(u32),
    /// A send that also invalidates this key of the peer's type-2 window.
    SendInvalidate(u32),
    /// Writes the peer's memory.
    Write(Target),
    /// A write that also completes one of the peer's receives, without touching its segments.
    WriteImmediate(Target, u32),
    /// Reads the peer's memory.
    Read(Target),
    /// Adds this, wrapping.
    FetchAdd(Target, u64),
    /// Stores the second number if the word equals the first.
    CompareSwap(Target, u64, u64),
    /// Invalidates this key of a bound type-2 window of this queue pair. No segments.
    LocalInvalidate(u32),
}

bitflags::bitflags! {
    /// How a request on a send queue is carried out, with the bits of `ibv_send_flags`.
    #[doc(alias = "ibv_send_flags")]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        /// It starts only once earlier reads and atomics have completed.
        const FENCE = 1 << 0;
        /// It makes a completion even if it succeeds.
        const SIGNALLED = 1 << 1;
        /// Its receive wakes a peer that waits for solicited completions only.
        const SOLICITED = 1 << 2;
        /// Its bytes are copied before the post returns. For sends and writes of at most the
        /// granted inline size.
        const INLINE = 1 << 3;
    }
}

/// A work request for a send queue (`ibv_send_wr`).
#[doc(alias = "WR", alias = "ibv_send_wr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// One cache line, so that the length of a list is a shift.
#[repr(align(64))]
pub struct SendRequest {
    /// Comes back in its completion.
    pub id: u64,
    /// What it does.
    pub op: Op,
    /// How.
    pub flags: SendFlags,
    /// How many of the batch's segments, following those of earlier requests, are its own.
    pub segments: u16,
}

/// A work request for a receive queue (`ibv_recv_wr`).
#[doc(alias = "ibv_recv_wr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecvRequest {
    /// Comes back in its completion.
    pub id: u64,
    /// How many of the batch's segments, following those of earlier requests, are its own.
    pub segments: u16,
}

/// What a receive's completion carries besides its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extra {
    /// Nothing.
    #[default]
    None,
    /// A send's immediate data.
    Immediate(u32),
    /// A write's immediate data. The length is the write's, and the receive's bytes are untouched.
    WriteImmediate(u32),
    /// The key that the send invalidated, where the device tells.
    Invalidated(u32),
}

/// A work completion (`ibv_wc`). If it failed, only `id`, `status`, `vendor_code` and `qp_number`
/// hold.
#[doc(alias = "WC", alias = "CQE", alias = "ibv_wc")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    /// The request's id.
    pub id: u64,
    /// How it ended.
    pub status: Status,
    /// The device's own code for a failure, or 0.
    pub vendor_code: u32,
    /// The queue pair that it ran on.
    pub qp_number: u32,
    /// For a receive, the bytes that arrived.
    pub len: u32,
    /// For a receive, what else arrived.
    pub extra: Extra,
}

/// How a work request ended (`ibv_wc_status`). It prints in words.
#[doc(alias = "ibv_wc_status", alias = "ibv_wc_status_str")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u16)]
pub enum Status {
    /// It succeeded (`IBV_WC_SUCCESS`).
    #[doc(alias = "IBV_WC_SUCCESS")]
    #[default]
    Success,
    /// The connection ended first (`IBV_WC_WR_FLUSH_ERR`). The request may or may not have taken
    /// effect.
    #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
    Flushed,
    /// The message did not fit the receive, or exceeded the device's limit (`IBV_WC_LOC_LEN_ERR`).
    #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
    LocalLength,
    /// A local key did not cover its segment (`IBV_WC_LOC_PROT_ERR`).
    #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
    LocalProtection,
    /// The device could not carry the request out (`IBV_WC_LOC_QP_OP_ERR`).
    #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
    LocalOperation,
    /// A peer's write with immediate data broke a region's bounds or rights
    /// (`IBV_WC_LOC_ACCESS_ERR`).
    #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
    LocalAccess,
    /// A window could not be bound or invalidated (`IBV_WC_MW_BIND_ERR`).
    #[doc(alias = "IBV_WC_MW_BIND_ERR")]
    Bind,
    /// The peer refused the key, the range or the kind of access (`IBV_WC_REM_ACCESS_ERR`).
    #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
    RemoteAccess,
    /// The peer found the request invalid, such as a send longer than its receive
    /// (`IBV_WC_REM_INV_REQ_ERR`).
    #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
    RemoteInvalid,
    /// The peer could not carry the request out (`IBV_WC_REM_OP_ERR`).
    #[doc(alias = "IBV_WC_REM_OP_ERR")]
    RemoteOperation,
    /// The peer does not implement the operation.
    RemoteUnsupported,
    /// The peer's answer did not match the request (`IBV_WC_BAD_RESP_ERR`).
    #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
    BadResponse,
    /// The peer did not answer within the timeout and its retries (`IBV_WC_RETRY_EXC_ERR`).
    #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
    RetriesExceeded,
    /// The peer posted no receive within the RNR retries (`IBV_WC_RNR_RETRY_EXC_ERR`).
    #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
    ReceiverNotReady,
    /// The device failed (`IBV_WC_FATAL_ERR`).
    #[doc(alias = "IBV_WC_FATAL_ERR")]
    Fatal,
    /// Any other failure.
    Other,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Success => "success",
            Self::Flushed => "flushed, as the connection ended",
            Self::LocalLength => "the message is longer than its buffer or the device allows",
            Self::LocalProtection => "a local key does not cover the buffer",
            Self::LocalOperation => "the device could not carry out the request",
            Self::LocalAccess => "the peer wrote outside what it was granted",
            Self::Bind => "the memory window could not be bound or invalidated",
            Self::RemoteAccess => "the peer refused the key, the range or the kind of access",
            Self::RemoteInvalid => "the peer found the request invalid or too long",
            Self::RemoteOperation => "the peer could not carry out the request",
            Self::RemoteUnsupported => "the peer does not support the operation",
            Self::BadResponse => "the peer's answer does not match the request",
            Self::RetriesExceeded => "the peer did not answer (transport retries exceeded)",
            Self::ReceiverNotReady => "the peer had no receive posted (RNR retries exceeded)",
            Self::Fatal => "the device failed",
            Self::Other => "the device reported an error",
        })
    }
}
