//! RDMAP's opcodes, queues and fixed-size messages (RFC 5040 section 4, RFC 7306 sections 4 to 6).

use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    network_endian::{U32, U64},
};

pub(crate) mod opcode {
    pub(crate) const WRITE: u8 = 0;
    pub(crate) const READ_REQUEST: u8 = 1;
    pub(crate) const READ_RESPONSE: u8 = 2;
    pub(crate) const SEND: u8 = 3;
    pub(crate) const SEND_INVALIDATE: u8 = 4;
    pub(crate) const SEND_SOLICITED: u8 = 5;
    pub(crate) const SEND_SOLICITED_INVALIDATE: u8 = 6;
    pub(crate) const TERMINATE: u8 = 7;
    pub(crate) const IMMEDIATE: u8 = 8;
    pub(crate) const IMMEDIATE_SOLICITED: u8 = 9;
    pub(crate) const ATOMIC_REQUEST: u8 = 10;
    pub(crate) const ATOMIC_RESPONSE: u8 = 11;
}

/// The untagged queues. Each numbers its messages from 1.
pub(crate) mod queue {
    /// Sends and immediate data.
    pub(crate) const SEND: u32 = 0;
    /// Read and atomic requests.
    pub(crate) const REQUEST: u32 = 1;
    pub(crate) const TERMINATE: u32 = 2;
    pub(crate) const ATOMIC_RESPONSE: u32 = 3;
}

/// The address of the empty Write with which a pinwise end begins. No receiver checks the key or
/// address of an empty segment (RFC 5041 section 5.2), so other peers ignore it.
pub(crate) const GREETING: u64 = u64::from_be_bytes(*b"pinwise\x01");

/// RFC 5040 section 4.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ReadRequest {
    pub(crate) sink_key: U32,
    pub(crate) sink_address: U64,
    pub(crate) len: U32,
    pub(crate) source_key: U32,
    pub(crate) source_address: U64,
}

/// The eight bytes of an Immediate Data message (RFC 7306 section 6), as pinwise fills them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Immediate {
    pub(crate) value: U32,
    /// Zeros, or [`Self::FOR_NEXT_SEND`].
    pub(crate) purpose: [u8; 4],
}

impl Immediate {
    /// Between pinwise ends: this takes no receive, and its value belongs to the Send that follows.
    pub(crate) const FOR_NEXT_SEND: [u8; 4] = *b"SEND";
}

/// RFC 7306 section 5.2.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AtomicRequest {
    operation: U32,
    pub(crate) id: U32,
    pub(crate) key: U32,
    pub(crate) address: U64,
    operand: U64,
    operand_mask: U64,
    compare: U64,
    compare_mask: U64,
}

impl AtomicRequest {
    const FETCH_ADD: u32 = 0;
    const COMPARE_SWAP: u32 = 2;

    pub(crate) fn fetch_add(id: u32, key: u32, address: u64, add: u64) -> Self {
        Self {
            operation: Self::FETCH_ADD.into(),
            operand_mask: U64::ZERO,
            ..Self::compare_swap(id, key, address, 0, add)
        }
    }

    pub(crate) fn compare_swap(id: u32, key: u32, address: u64, compare: u64, swap: u64) -> Self {
        Self {
            operation: Self::COMPARE_SWAP.into(),
            id: id.into(),
            key: key.into(),
            address: address.into(),
            operand: swap.into(),
            operand_mask: U64::MAX_VALUE,
            compare: compare.into(),
            compare_mask: U64::MAX_VALUE,
        }
    }

    /// Whether the RFC defines its operation.
    pub(crate) fn is_known(&self) -> bool {
        matches!(self.operation.get() & 0xf, Self::FETCH_ADD | Self::COMPARE_SWAP)
    }

    /// What a known operation makes of `word` (RFC 7306 section 5.1), or `None` if it leaves it.
    pub(crate) fn apply(&self, word: u64) -> Option<u64> {
        let operand = self.operand.get();
        let mask = self.operand_mask.get();
        if self.operation.get() & 0xf == Self::FETCH_ADD {
            // Each bit of the mask is the top of a field: nothing is carried out of it.
            return Some((word & !mask).wrapping_add(operand & !mask) ^ ((word ^ operand) & mask));
        }
        ((word ^ self.compare.get()) & self.compare_mask.get() == 0)
            .then_some(word & !mask | operand & mask)
    }
}

/// RFC 7306 section 5.2.2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AtomicResponse {
    pub(crate) id: U32,
    pub(crate) original: U64,
}
