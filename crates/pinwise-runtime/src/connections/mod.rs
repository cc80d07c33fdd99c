//! A handler's connections, from their making to their end.
//!
//! This is the connection-manager half of `Context`. It owns every `Connection` (QP) of the handler,
//! on whichever card. `accepting` decides who is let in. It runs only on the loop's thread.

mod accepting;

use std::{net::SocketAddr, time::Instant};

use pinwise::{Connection, ConnectionConfig, ConnectionId, Error, Result};

pub use self::accepting::Rejections;
pub(crate) use self::accepting::Search;
use self::accepting::{Answering, Handshake};
use crate::{
    Affinity, ConnectionMap, Context, Receives, count::Unit, log, receives::Membership,
    server::Arrival, traffic::Traffic,
};

struct Entry {
    connection: Connection,
    /// That of its worker.
    slot: usize,
    /// Once it has begun to connect or to accept.
    peer: Option<SocketAddr>,
    /// None if the handler posts its own receives.
    membership: Option<Membership>,
    /// An accepted connection has this until its handshake is finished.
    handshake: Option<Handshake>,
    accepted: Option<Instant>,
    /// It was accepted, and has yet to show that it is a client. It may be closed for a newcomer.
    unproven: Option<Unit>,
    /// Why this end closed it.
    cause: Option<Error>,
    /// The worker has reported its end, which the handler may have yet to hear.
    is_closed: bool,
    affinity: Option<Affinity>,
    /// Counts it in the load of a server's worker.
    _load: Option<Unit>,
}

#[derive(Default)]
pub(crate) struct Connections {
    entries: ConnectionMap<Entry>,
    /// Connections that this end has closed, and whose end is not reported yet.
    closing: usize,
    /// Requests that wait for the room of a connection that has made way.
    postponed: Vec<Arrival>,
    /// When they were first found waiting.
    postponed_since: Option<Instant>,
    answering: Option<Box<Answering>>,
    /// Closed ones. They stay until the worker has reported the revocations of their loans.
    ended: Vec<Connection>,
    rejections: Rejections,
    /// Where refusals are counted.
    traffic: Option<Traffic>,
}

impl Connections {
    /// The slot of a connection's worker.
    #[inline]
    pub(crate) fn slot(&self, id: ConnectionId) -> Option<usize> {
        Some(self.entries.get(id)?.slot)
    }

    /// That slot, and the connection's place in a pool there.
    #[inline]
    pub(crate) fn membership(&self, id: ConnectionId) -> Option<(usize, Membership)> {
        let entry = self.entries.get(id)?;
        Some((entry.slot, entry.membership?))
    }

    /// The place in a pool of a connection on which a message has arrived. If that `is_proof`, it
    /// shows the peer to be a client.
    #[inline]
    pub(crate) fn note_message(
        &mut self,
        id: ConnectionId,
        is_proof: impl FnOnce() -> bool,
    ) -> Option<Membership> {
        let entry = self.entries.get_mut(id)?;
        entry.unproven.take_if(|_| is_proof());
        entry.membership
    }

    pub(crate) fn note_closed(&mut self, id: ConnectionId) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.is_closed = true;
        }
    }

    pub(crate) fn all_closed(&self) -> bool {
        self.entries.values().all(|entry| entry.is_closed)
    }

    /// Each connection, with the slot of its worker.
    pub(crate) fn list(&self) -> Vec<(ConnectionId, usize)> {
        self.entries.values().map(|entry| (entry.connection.id(), entry.slot)).collect()
    }

    /// Drops what an ended handler still has on a worker.
    pub(crate) fn drop_all_on(&mut self, slot: usize) {
        for (id, _) in self.list().into_iter().filter(|&(_, on)| on == slot) {
            self.entries.remove(id);
        }
    }

    /// Drops the connections whose end the handler has heard. It says whether requests wait for their
    /// memory, which is free after the worker's next poll.
    #[inline]
    pub(crate) fn destroy_ended(&mut self) -> bool {
        let is_awaited = !self.ended.is_empty() && !self.postponed.is_empty();
        self.ended.clear();
        is_awaited
    }

    /// Whether this end has closed it, so that what the peer still says is of no interest.
    #[inline]
    pub(crate) fn is_closing(&mut self, id: ConnectionId) -> bool {
        self.entries.get_mut(id).is_none_or(|entry| entry.cause.is_some())
    }
}

/// Connections.
impl Context<'_> {
    /// Makes a connection (QP) on this card, to [`connect`](Self::connect) or
    /// [`accept`](Self::accept) with. The runtime owns it until [`handle_closed`](crate::Handler::handle_closed).
    ///
    /// With `receives` it draws on that pool, which sets its domain, its receive queue and its RNR
    /// retries, and fails with [`OverBudget`](pinwise::ErrorKind::OverBudget)
    /// if it cannot cover one more connection. Without, the handler posts its receives.
    #[doc(alias("ibv_create_qp", "rdma_create_qp", "QP"))]
    pub fn create(
        &mut self,
        config: &ConnectionConfig,
        receives: Option<&Receives>,
    ) -> Result<ConnectionId> {
        let slot = self.slot;
        if let Some(failure) = self.workers.slots.get(slot).and_then(|it| it.failure.clone()) {
            return Err(failure);
        }
        let (pools, worker) = self.pools();
        let (connection, membership) = match receives {
            None => (worker.create(config)?, None),
            Some(receives) => {
                let (connection, membership) = pools.join(worker, receives, config)?;
                (connection, Some(membership))
            }
        };
        let id = connection.id();
        let state = &mut *self.state;
        self.workers.slots[slot].set_route(id, state.inbox.key());
        let mut affinity = None;
        if let Some(answering) = &mut state.connections.answering {
            answering.made.push(id);
            affinity = answering.ticket.affinity.clone();
        }
        let entry = Entry {
            connection,
            slot,
            peer: None,
            membership,
            handshake: None,
            accepted: None,
            unproven: None,
            cause: None,
            is_closed: false,
            affinity,
            _load: state.load.count_connection(state.now),
        };
        state.connections.entries.insert(id, entry);
        Ok(id)
    }

    /// What ties the [key](crate::Handler::affinity) of a connection's request to this worker. Keep it
    /// with a session that may outlive its connections.
    pub fn affinity(&self, connection: ConnectionId) -> Option<Affinity> {
        self.state.connections.entries.get(connection)?.affinity.clone()
    }

    /// The worker of a connection, unless the handler is on no card.
    pub(crate) fn worker_of(&mut self, connection: ConnectionId) -> Result<&mut pinwise::Worker> {
        let slot = self.slot_of(connection);
        let slot = self.workers.slots.get_mut(slot);
        slot.map(|slot| &mut slot.worker)
            .ok_or_else(|| Error::invalid_input("the connection has gone with its card"))
    }

    /// Starts to connect (`rdma_connect`), with `data` as private data. Every failure, early or
    /// late, ends in [`handle_closed`](crate::Handler::handle_closed), so that is the one place to
    /// try again from.
    #[doc(alias("rdma_connect"))]
    pub fn connect(&mut self, connection: ConnectionId, peer: SocketAddr, data: &[u8]) {
        self.note_peer(connection, peer);
        if let Err(error) =
            self.worker_of(connection).and_then(|it| it.connect(connection, peer, data))
        {
            self.close(connection, error);
        }
    }

    fn note_peer(&mut self, connection: ConnectionId, peer: SocketAddr) {
        if let Some(entry) = self.state.connections.entries.get_mut(connection) {
            entry.peer = Some(peer);
        }
    }

    pub(crate) fn log_connected(&self, connection: ConnectionId) {
        if let Some(peer) = self.state.connections.entries.get(connection).and_then(|it| it.peer) {
            log::connected(peer, self.device());
        }
    }

    /// Ends a connection (`rdma_disconnect`), with the `cause` for
    /// [`handle_closed`](crate::Handler::handle_closed). No more of its messages are delivered. The
    /// first cause stands.
    #[doc(alias("rdma_disconnect"))]
    pub fn close(&mut self, connection: ConnectionId, cause: Error) {
        let table = &mut self.state.connections;
        if let Some(Entry { cause: first @ None, .. }) = table.entries.get_mut(connection) {
            *first = Some(cause);
            table.closing += 1;
        }
        // It fails only for a connection that is gone already.
        let _ = self.worker_of(connection).and_then(|worker| worker.disconnect(connection));
    }

    /// Removes a closed connection from the table, and returns the cause to report.
    pub(crate) fn forget(&mut self, id: ConnectionId, cause: Error) -> Error {
        // This gives up its place among `max_handshakes`, and cancels its timer.
        self.finish_handshake(id);
        let table = &mut self.state.connections;
        let Some(entry) = table.entries.remove(id) else {
            return cause;
        };
        table.closing -= usize::from(entry.cause.is_some());
        table.ended.push(entry.connection);
        if let Some(membership) = entry.membership {
            self.pools_on(entry.slot).0.leave(membership);
        }
        let cause = entry.cause.unwrap_or(cause);
        if let Some(peer) = entry.peer {
            log::closed(peer, entry.accepted.is_some(), &cause);
        }
        cause
    }
}
