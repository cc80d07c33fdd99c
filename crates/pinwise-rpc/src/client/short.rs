//! Short messages pass by value between a caller and the client's thread.
//!
//! A pool's buffer that one core takes and another drops costs several cache misses: for its header, for
//! its bytes, and for the free lists. That is more than the rest of a short call costs.

use std::ops::Deref;

use pinwise::Frozen;

use crate::body::Body;

/// With its length and a tag, it fills two cache lines.
const LONGEST: usize = 126;

#[derive(Debug)]
pub(crate) struct Short {
    len: u8,
    bytes: [u8; LONGEST],
}

impl Short {
    #[inline]
    pub(crate) fn copy_of(message: &[u8]) -> Option<Self> {
        let mut bytes = [0; LONGEST];
        bytes.get_mut(..message.len())?.copy_from_slice(message);
        Some(Self { len: message.len() as u8, bytes })
    }
}

impl Deref for Short {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

/// The RPC message of a call.
#[derive(Debug)]
pub(crate) enum CallBytes {
    /// It fits the smallest inline size behind any header, so it is never lent.
    Short(Short),
    Pooled(Body),
}

impl CallBytes {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Short(bytes) => bytes.len(),
            Self::Pooled(body) => body.len(0),
        }
    }

    #[inline]
    pub(super) fn pooled(&self) -> Option<&Body> {
        match self {
            Self::Short(_) => None,
            Self::Pooled(body) => Some(body),
        }
    }
}

/// The RPC message of a reply.
#[derive(Debug)]
pub(super) enum ReplyBytes {
    Short(Short),
    Pooled(Frozen),
}

impl ReplyBytes {
    pub(super) fn pooled(&self) -> Option<&Frozen> {
        match self {
            Self::Short(_) => None,
            Self::Pooled(buffer) => Some(buffer),
        }
    }
}

impl Deref for ReplyBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Short(bytes) => bytes,
            Self::Pooled(buffer) => buffer,
        }
    }
}
