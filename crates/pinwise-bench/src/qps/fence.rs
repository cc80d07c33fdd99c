//! How a sender learns that its messages have arrived on iWARP, where a Send or Write completes as
//! soon as TCP has its bytes.

/// An RDMA Read, which completes only once the peer has placed all that was sent before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fence {
    /// None is needed, or the peer is stock perftest, which serves no reads in these tests.
    None,
    /// A read of no bytes, between two `soft` devices, or two `shm`.
    Empty,
    /// A read of one byte. siw answers an empty read wrongly while it is sending.
    Byte,
}
