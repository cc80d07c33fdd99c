//! A client as a service sees it, and the way back to its worker.
//!
//! A `Peer` may be used on any thread. It reaches its connection only through the mailbox.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use event_listener::Event;
use pinwise::{Buffer, ConnectionId, Error, ErrorKind, Pool, Result};

use super::{outgoing::Outgoing, rules::Ticket};
use crate::{
    Decoder,
    buffers::{Buffers, coarse},
    wire::header::SMALLEST,
};

/// Callbacks that may wait for one client.
pub(super) const CALLBACKS: usize = 16;

/// What the service has for a connection.
#[derive(Debug)]
pub(super) enum Outbound {
    Reply(Ticket, Outgoing),
    /// With its XID.
    Callback(ConnectionId, u32, Buffer),
    Close(ConnectionId, Error),
}

/// Each item comes with its connection's key in the worker's table. A key stays in use until all of
/// its replies are back, and other items name their connection, in case it has a new one by then.
///
/// It is bounded by the credits, and by [`CALLBACKS`].
pub(super) type Mailbox = pinwise_runtime::Mailbox<(usize, Outbound)>;

/// One connection of a client. Clones name the same one, on any thread.
#[derive(Clone, Debug)]
pub struct Peer(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) connection: ConnectionId,
    pub(super) key: usize,
    pub(super) address: SocketAddr,
    pub(super) max_message: usize,
    /// The longest Send that it takes.
    pub(super) inline: usize,
    pub(super) callbacks: AtomicUsize,
    pub(super) buffers: Arc<Buffers>,
    pub(super) mailbox: Arc<Mailbox>,
    /// The service has asked for its end.
    pub(super) is_closing: AtomicBool,
    pub(super) is_gone: AtomicBool,
    pub(super) gone: Event,
}

impl Shared {
    #[inline]
    pub(super) fn post(&self, item: Outbound) {
        self.mailbox.post((self.key, item));
    }

    /// Whether replies may still be posted.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        // The mailbox's lock orders a reply after the `close` that came before it.
        !self.is_closing.load(Ordering::Relaxed) && !self.is_gone.load(Ordering::Relaxed)
    }

    pub(super) fn mark_gone(&self) {
        self.is_gone.store(true, Ordering::Release);
        self.gone.notify(usize::MAX);
    }
}

impl Peer {
    /// The client's address.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Tells it from the other connections of its worker.
    pub fn connection(&self) -> ConnectionId {
        self.0.connection
    }

    /// Whether the connection has ended, or the server has. No reply reaches the client after that.
    ///
    /// RPC has no message that cancels one call. A client that gives up on all of its calls ends the
    /// connection, as does one that is dropped or dies.
    pub fn is_gone(&self) -> bool {
        self.0.is_gone.load(Ordering::Acquire)
    }

    /// Waits until it [is gone](Self::is_gone), under any executor. Race a call's work against this to
    /// stop what nobody waits for.
    pub fn gone(&self) -> impl Future<Output = ()> + Send + Sync + use<> {
        let peer = self.clone();
        async move {
            // It listens first, so that it cannot miss an end that comes after the check.
            let listener = peer.0.gone.listen();
            if !peer.is_gone() {
                listener.await;
            }
        }
    }

    /// Ends the connection, with the `cause` for [`closed`](crate::Service::closed). A call that is
    /// answered or dropped after this sends no reply. The client will usually connect and send its
    /// calls again. Returns false if it has been closed before, and then that cause stands.
    pub fn close(&self, cause: Error) -> bool {
        let is_first = !self.0.is_closing.swap(true, Ordering::Relaxed);
        if is_first {
            self.0.post(Outbound::Close(self.0.connection, cause));
        }
        is_first
    }

    /// The [longest message](crate::ServerConfig::max_message) of its server.
    pub fn max_message(&self) -> usize {
        self.0.max_message
    }

    /// The [pool](crate::Server::pool) of the card that it came by, to take buffers for replies from.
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
        let xid = Decoder::new(message).u32()?;
        let mut copy = self.pool().take(coarse(len))?;
        copy.extend_from(message)?;
        let one_more = |waiting| (waiting < CALLBACKS).then_some(waiting + 1);
        if self.0.callbacks.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_err() {
            let what = format!("{CALLBACKS} callbacks are waiting for {}", self.address());
            return Err(Error::new(ErrorKind::QueueFull, what));
        }
        self.0.post(Outbound::Callback(self.0.connection, xid, copy));
        Ok(())
    }
}
