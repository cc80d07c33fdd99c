//! A client as a service sees it, and the way back to the server's thread.
//!
//! A `Peer` may be used on any thread. It reaches its connection only through the mailbox.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use pinwise::{Buffer, ConnectionId, Error, ErrorKind, Pool, Result};

use super::outgoing::Outgoing;
use crate::{
    buffers::{Buffers, coarse},
    wire::header::SMALLEST,
};

/// Callbacks that may wait for one client.
pub(super) const CALLBACKS: usize = 16;

/// What the service has for a connection.
#[derive(Debug)]
pub(super) enum Outbound {
    Reply(Outgoing),
    Callback(Buffer),
}

/// It is bounded by the credits, and by [`CALLBACKS`].
pub(super) type Mailbox = pinwise_runtime::Mailbox<(ConnectionId, Outbound)>;

/// One connection of a client. Clones name the same one, on any thread.
#[derive(Clone, Debug)]
pub struct Peer(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) connection: ConnectionId,
    pub(super) address: SocketAddr,
    /// The longest Send that it takes.
    pub(super) inline: usize,
    pub(super) callbacks: AtomicUsize,
    pub(super) buffers: Arc<Buffers>,
    pub(super) mailbox: Arc<Mailbox>,
}

impl Peer {
    /// The client's address.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Tells it from other connections.
    pub fn connection(&self) -> ConnectionId {
        self.0.connection
    }

    /// Whether the service has a call of this connection, or a clone of this.
    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// The server's [pool](crate::Server::pool), to take buffers for replies from.
    pub fn pool(&self) -> &Pool {
        &self.0.buffers.pool
    }

    /// Sends a whole RPC call the other way, on the backchannel (RFC 8167). Do so only once the client
    /// has asked for one, as NFSv4.1 does. Its answer goes to
    /// [`Service::called_back`](crate::Service::called_back).
    ///
    /// Callbacks are inline and go one at a time. One that is too long, or the seventeenth to wait, is
    /// refused, as is one for which the budget has no room.
    pub fn call_back(&self, message: &[u8]) -> Result<()> {
        let len = message.len();
        let room = self.0.inline - SMALLEST;
        if !(8..=room).contains(&len) {
            return Err(Error::invalid_input(format!(
                "a callback takes {len} bytes, and the client takes from 8 to {room}"
            )));
        }
        let mut copy = self.pool().take(coarse(len))?;
        copy.extend_from(message)?;
        let one_more = |waiting| (waiting < CALLBACKS).then_some(waiting + 1);
        if self.0.callbacks.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_err() {
            let what = format!("{CALLBACKS} callbacks are waiting for {}", self.address());
            return Err(Error::new(ErrorKind::QueueFull, what));
        }
        self.0.mailbox.post((self.0.connection, Outbound::Callback(copy)));
        Ok(())
    }
}
