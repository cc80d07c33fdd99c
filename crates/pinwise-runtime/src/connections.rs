//! A worker's connections, from their making to their end, and who is let in.
//!
//! This is the connection-manager half of `Context`. It owns every `Connection` (QP) and listener
//! of the worker, times handshakes, and decides which stalled peer is closed when a newcomer finds
//! no room. It runs only on the worker's thread.

use std::{
    mem,
    net::{SocketAddr, ToSocketAddrs},
    time::{Duration, Instant},
};

use pinwise::{
    Connection, ConnectionConfig, ConnectionId, Error, ErrorKind, Incoming, Listener, Result,
};

use crate::{
    ConnectionMap, Context, Receives, Timer, context::State, receives::Membership, time::after,
    timers::TimerKind,
};

/// Requests to connect that a worker has turned down without [`Context::reject`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Rejections {
    /// From outside the [allow list](crate::RuntimeConfig::allow).
    pub not_allowed: u64,
    /// Beyond the limit on [unfinished handshakes](crate::RuntimeConfig::max_handshakes).
    pub too_many_handshakes: u64,
    /// Those for which the handler returned an error.
    pub failed: u64,
    /// The latest such error.
    pub last_failure: Option<Error>,
}

impl Rejections {
    /// Of all kinds.
    pub fn total(&self) -> u64 {
        self.not_allowed + self.too_many_handshakes + self.failed
    }
}

struct Entry {
    connection: Connection,
    /// None if the handler posts its own receives.
    membership: Option<Membership>,
    /// The timeout of an accepted connection, until its handshake is finished.
    handshake: Option<Timer>,
    accepted: Option<Instant>,
    /// It was accepted, and has yet to show that it is a client. It may be closed for a newcomer.
    unproven: bool,
    /// Why this end closed it.
    cause: Option<Error>,
}

#[derive(Default)]
pub(crate) struct Connections {
    entries: ConnectionMap<Entry>,
    listeners: Vec<Listener>,
    /// How many entries have a handshake timer.
    handshakes: usize,
    /// Connections that this end has closed, and whose end is not reported yet.
    closing: usize,
    /// Requests that wait for the room of a connection that has made way.
    postponed: Vec<Incoming>,
    /// When they were first found waiting.
    postponed_since: Option<Instant>,
    /// While a request is being handled, the connections that were made for it.
    made: Option<Vec<ConnectionId>>,
    /// Closed ones. They stay until the worker has reported the revocations of their loans.
    pub(crate) ended: Vec<Connection>,
    rejections: Rejections,
}

impl Connections {
    #[inline]
    pub(crate) fn membership(&mut self, id: ConnectionId) -> Option<Membership> {
        self.entries.get_mut(id)?.membership
    }

    /// As [`membership`](Self::membership), for a connection on which a message has arrived. With
    /// `is_proof`, that shows the peer to be a client.
    #[inline]
    pub(crate) fn note_message(&mut self, id: ConnectionId, is_proof: bool) -> Option<Membership> {
        let entry = self.entries.get_mut(id)?;
        entry.unproven &= !is_proof;
        entry.membership
    }

    /// Whether postponed requests wait only for the loop to go round.
    pub(crate) fn has_postponed(&self) -> bool {
        !self.postponed.is_empty() && self.closing == 0
    }

    /// Takes the postponed requests once the connections that were closed for them are destroyed, so
    /// that their memory is free. If others keep closing, the requests are taken after a second anyway.
    pub(crate) fn take_postponed(&mut self, now: Instant) -> Vec<Incoming> {
        const LONGEST: Duration = Duration::from_secs(1);
        let overdue =
            !self.postponed.is_empty() && now - *self.postponed_since.get_or_insert(now) >= LONGEST;
        if overdue || self.has_postponed() && self.ended.is_empty() {
            self.postponed_since = None;
            mem::take(&mut self.postponed)
        } else {
            Vec::new()
        }
    }

    /// Whether this end has closed it, so that what the peer still says is of no interest.
    #[inline]
    pub(crate) fn is_closing(&mut self, id: ConnectionId) -> bool {
        self.entries.get_mut(id).is_none_or(|entry| entry.cause.is_some())
    }
}

/// Connections.
impl Context<'_> {
    /// Listens (`rdma_listen`) until the worker ends, and returns the address with its port filled
    /// in. Requests go to this worker's [handler](crate::Handler::handle_incoming).
    #[doc(alias("rdma_listen"))]
    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr> {
        let listener = self.worker.listen(address)?;
        let address = listener.local_addr();
        self.state.connections.listeners.push(listener);
        Ok(address)
    }

    /// [Listens](Self::listen) on each of `addresses`, of which there must be at least one.
    pub fn listen_on_all(&mut self, addresses: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
        let found = addresses.to_socket_addrs();
        let found = found.map_err(|cause| Error::os("cannot resolve the address", cause))?;
        let bound = found.map(|address| self.listen(address)).collect::<Result<Vec<_>>>()?;
        if bound.is_empty() {
            return Err(Error::invalid_input("a server needs an address to listen on"));
        }
        Ok(bound)
    }

    /// Closes every listener of this worker, as a shutdown does. Its connections stay.
    pub fn stop_listening(&mut self) {
        self.state.connections.postponed.clear();
        self.state.connections.listeners.clear();
    }

    /// Makes a connection (QP) to [`connect`](Self::connect) or [`accept`](Self::accept) with. The
    /// runtime owns it until [`handle_closed`](crate::Handler::handle_closed).
    ///
    /// With `receives` it draws on that pool, which sets its domain, its receive queue and its RNR
    /// retries, and fails with [`ErrorKind::OverBudget`] if it cannot cover one more connection.
    /// Without, the handler posts its receives.
    #[doc(alias("ibv_create_qp", "rdma_create_qp", "QP"))]
    pub fn create(
        &mut self,
        config: &ConnectionConfig,
        receives: Option<&Receives>,
    ) -> Result<ConnectionId> {
        let (connection, membership) = match receives {
            None => (self.worker.create(config)?, None),
            Some(receives) => {
                let (connection, membership) =
                    self.state.pools.join(self.worker, receives, config)?;
                (connection, Some(membership))
            }
        };
        let id = connection.id();
        let table = &mut self.state.connections;
        table.entries.insert(
            id,
            Entry {
                connection,
                membership,
                handshake: None,
                accepted: None,
                unproven: false,
                cause: None,
            },
        );
        if let Some(made) = &mut table.made {
            made.push(id);
        }
        Ok(id)
    }

    /// Starts to connect (`rdma_connect`), with `data` as private data. Every failure, early or
    /// late, ends in [`handle_closed`](crate::Handler::handle_closed), so that is the one place to
    /// try again from.
    #[doc(alias("rdma_connect"))]
    pub fn connect(&mut self, connection: ConnectionId, peer: SocketAddr, data: &[u8]) {
        if let Err(error) = self.worker.connect(connection, peer, data) {
            self.close(connection, error);
        }
    }

    /// Accepts a request (`rdma_accept`), with `data` as private data. It fails as
    /// [`connect`](Self::connect) does.
    #[doc(alias("rdma_accept"))]
    pub fn accept(&mut self, incoming: Incoming, connection: ConnectionId, data: &[u8]) {
        if let Err(error) = self.worker.accept(incoming, connection, data) {
            self.close(connection, error);
            return;
        }
        let state = &mut *self.state;
        if let Some(entry) = state.connections.entries.get_mut(connection) {
            let deadline = after(state.now, state.config.effective_handshake_timeout());
            entry.handshake = Some(state.timers.set(deadline, TimerKind::Handshake(connection)));
            entry.accepted = Some(state.now);
            entry.unproven = true;
            state.connections.handshakes += 1;
        }
    }

    /// Turns a request down (`rdma_reject`), with `data` as private data.
    #[doc(alias("rdma_reject"))]
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) -> Result<()> {
        self.worker.reject(incoming, data)
    }

    /// Turns a request down for a `cause`, shows the peer `data`, and returns that cause for
    /// [`handle_incoming`](crate::Handler::handle_incoming) to fail with.
    ///
    /// But if the cause is a full budget, device or system, a connection may make way: the oldest
    /// that has neither sent a message nor [finished](Self::finish_handshake) its long handshake,
    /// once it has had a tenth of the [timeout](crate::RuntimeConfig::handshake_timeout). Then this
    /// succeeds, and the request is offered again when that connection has gone.
    pub fn refuse(&mut self, incoming: Incoming, cause: Error, data: &[u8]) -> Result<()> {
        use ErrorKind::{DeviceLimit, OverBudget, SystemLimit};
        if matches!(cause.kind(), OverBudget | DeviceLimit | SystemLimit)
            && self.evict_oldest(|entry| entry.unproven)
        {
            self.close_made(&cause);
            self.state.connections.postponed.push(incoming);
            return Ok(());
        }
        self.reject(incoming, data).and(Err(cause))
    }

    /// Keeps a connection from being closed for a newcomer in [`refuse`](Self::refuse), while its long
    /// handshake is still unfinished. Call it when the peer is known to be a client, as one that joins
    /// an existing session is. The handshake timeout still applies.
    pub fn mark_proven(&mut self, connection: ConnectionId) {
        self.state.connections.note_message(connection, true);
    }

    /// Closes the oldest accepted connection among those that `may_go`, if it has had its time.
    fn evict_oldest(&mut self, may_go: fn(&Entry) -> bool) -> bool {
        let State { connections, config, now, .. } = &*self.state;
        let open =
            connections.entries.values().filter(|entry| entry.cause.is_none() && may_go(entry));
        let ages = open.filter_map(|entry| Some((*now - entry.accepted?, entry.connection.id())));
        let oldest = ages.max_by_key(|&(age, _)| age);
        let Some((age, id)) =
            oldest.filter(|&(age, _)| age >= config.effective_handshake_timeout() / 10)
        else {
            return false;
        };
        self.time_out(
            id,
            format_args!("had not begun after {age:.1?}, and made way for a newcomer"),
        );
        true
    }

    /// Ends a [long handshake](crate::Handler::has_long_handshakes). It does nothing a second time.
    pub fn finish_handshake(&mut self, connection: ConnectionId) {
        self.mark_proven(connection);
        self.end_handshake(connection);
    }

    pub(crate) fn end_handshake(&mut self, connection: ConnectionId) {
        let table = &mut self.state.connections;
        if let Some(timer) =
            table.entries.get_mut(connection).and_then(|entry| entry.handshake.take())
        {
            self.state.timers.cancel(timer);
            table.handshakes -= 1;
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
        let _ = self.worker.disconnect(connection);
    }

    /// The requests that were turned down so far.
    pub fn rejections(&self) -> &Rejections {
        &self.state.connections.rejections
    }

    /// Gives a request to `handle` if it may be let in. Dropping it rejects it.
    pub(crate) fn filter_incoming(
        &mut self,
        incoming: Incoming,
        handle: impl FnOnce(&mut Self, Incoming) -> Result<()>,
    ) {
        let table = &mut self.state.connections;
        let config = &self.state.config;
        if !config.admits(incoming.peer_addr().ip(), incoming.local_addr().ip()) {
            table.rejections.not_allowed += 1;
            return;
        }
        if table.handshakes >= config.max_handshakes {
            if self.evict_oldest(|entry| entry.handshake.is_some()) {
                self.state.connections.postponed.push(incoming);
            } else {
                self.state.connections.rejections.too_many_handshakes += 1;
            }
            return;
        }
        table.made = Some(Vec::new());
        if let Err(error) = handle(self, incoming) {
            self.close_made(&error);
            let rejections = &mut self.state.connections.rejections;
            rejections.failed += 1;
            rejections.last_failure = Some(error);
        }
        self.state.connections.made = None;
    }

    /// Closes the connections that were made for the present request, which nobody will accept with.
    fn close_made(&mut self, cause: &Error) {
        for id in self.state.connections.made.take().unwrap_or_default() {
            self.close(id, cause.clone());
        }
    }

    pub(crate) fn expire_handshake(&mut self, id: ConnectionId) {
        let limit = self.state.config.effective_handshake_timeout();
        self.time_out(id, format_args!("did not finish its handshake within {limit:?}"));
    }

    fn time_out(&mut self, id: ConnectionId, what: std::fmt::Arguments<'_>) {
        let peer = self.worker.info(id).ok().and_then(|info| info.peer_addr);
        let peer = peer.map_or("the peer".into(), |peer| peer.to_string());
        self.close(id, Error::new(ErrorKind::TimedOut, format!("{peer} {what}")));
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
            self.state.pools.leave(membership);
        }
        entry.cause.unwrap_or(cause)
    }
}
