//! The messages that sockets receive.
//!
//! A datagram owns the pool's buffer that its fragments were put together in, so reading it copies
//! nothing.

use std::{fmt, net::SocketAddr, ops::Deref};

use pinwise::Buffer;

use crate::{Cookie, protocol};

/// A message that has arrived. It reads as its bytes, which count against the budget until it is dropped.
pub struct Datagram {
    pub(crate) payload: Option<Buffer>,
    pub(crate) source: SocketAddr,
    pub(crate) tos: u8,
    pub(crate) cookie: Option<Cookie>,
    pub(crate) sequence: u64,
}

impl Datagram {
    /// The socket that sent it. The answer to a ping comes from port 0.
    pub fn source(&self) -> SocketAddr {
        self.source
    }

    /// The type of service that it came with.
    pub fn tos(&self) -> u8 {
        self.tos
    }

    /// The cookie in its header, for a region of the sender's.
    pub fn cookie(&self) -> Option<Cookie> {
        self.cookie
    }

    pub(crate) fn cost(&self) -> usize {
        protocol::cost(self.payload.as_ref().map_or(0, Buffer::capacity))
    }
}

impl Deref for Datagram {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.payload.as_deref().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Datagram {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Datagram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datagram").field("source", &self.source).field("len", &self.len()).finish()
    }
}
