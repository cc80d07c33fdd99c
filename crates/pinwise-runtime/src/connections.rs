//! A handler's connections, from their making to their end, and who is let in.
//!
//! This is the connection-manager half of `Context`. It owns every `Connection` (QP) of the
//! handler, times handshakes, and decides which stalled peer is closed when a newcomer finds
//! no room. It runs only on the worker's thread.

use std::{
    mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::{Connection, ConnectionConfig, ConnectionId, Error, ErrorKind, Incoming, Result};

use crate::{
    Affinity, ConnectionMap, Context, Receives, Timer,
    context::State,
    count::Unit,
    log,
    receives::Membership,
    server::{Arrival, Ticket},
    time::after,
    timers::TimerKind,
};

/// The longest that a request waits for the room of connections that were closed for it.
const LONGEST_POSTPONEMENT: Duration = Duration::from_secs(1);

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
    unproven: bool,
    /// Why this end closed it.
    cause: Option<Error>,
    /// The worker has reported its end, which the handler may have yet to hear.
    is_closed: bool,
    affinity: Option<Affinity>,
    /// Counts it in the load of a server's worker.
    _load: Option<Unit>,
}

struct Handshake {
    timeout: Timer,
    /// Count it among those of the runtime, and of a server's worker.
    _units: [Option<Unit>; 2],
}

/// The request that the handler is answering.
struct Answering {
    ticket: Ticket,
    /// Its place among the runtime's handshakes, until it is accepted.
    handshake: Option<Unit>,
    /// The connections that were made for it.
    made: Vec<ConnectionId>,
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
        entry.unproven = entry.unproven && !is_proof();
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

    /// Takes the postponed requests once the connections that were closed for them are destroyed, so
    /// that their memory is free. If others keep closing, the requests are taken after a second anyway.
    #[inline]
    pub(crate) fn take_postponed(&mut self, now: Instant, is_destroying: bool) -> Vec<Arrival> {
        if self.postponed.is_empty() {
            return Vec::new();
        }
        let is_overdue = now - *self.postponed_since.get_or_insert(now) >= LONGEST_POSTPONEMENT;
        if is_overdue || self.closing == 0 && !is_destroying {
            self.postponed_since = None;
            mem::take(&mut self.postponed)
        } else {
            Vec::new()
        }
    }

    /// When the postponed requests are overdue.
    pub(crate) fn due(&self) -> Option<Instant> {
        self.postponed_since.map(|since| since + LONGEST_POSTPONEMENT)
    }

    pub(crate) fn reject_postponed(&mut self) {
        self.postponed.clear();
        self.postponed_since = None;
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
    /// retries, and fails with [`ErrorKind::OverBudget`] if it cannot cover one more connection.
    /// Without, the handler posts its receives.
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
            unproven: false,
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
    fn worker_of(&mut self, connection: ConnectionId) -> Result<&mut pinwise::Worker> {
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

    /// Accepts a request (`rdma_accept`), with `data` as private data. It fails as
    /// [`connect`](Self::connect) does.
    #[doc(alias("rdma_accept"))]
    pub fn accept(&mut self, incoming: Incoming, connection: ConnectionId, data: &[u8]) {
        let peer = incoming.peer_addr();
        if let Err(error) =
            self.worker_of(connection).and_then(|it| it.accept(incoming, connection, data))
        {
            log::refused("a connection", peer, &error);
            self.close(connection, error);
            return;
        }
        let state = &mut *self.state;
        if let Some(entry) = state.connections.entries.get_mut(connection) {
            let deadline = after(state.now, state.config.effective_handshake_timeout());
            let answering = state.connections.answering.as_mut();
            let reserved = answering.and_then(|answering| answering.handshake.take());
            let place = reserved.or_else(|| state.stopper.handshakes().take());
            entry.handshake = Some(Handshake {
                timeout: state.timers.set(deadline, TimerKind::Handshake(connection)),
                _units: [place, state.load.count_handshake()],
            });
            entry.accepted = Some(state.now);
            entry.unproven = true;
            entry.peer = Some(peer);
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

    /// Turns a request down (`rdma_reject`), with `data` as private data.
    #[doc(alias("rdma_reject"))]
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) -> Result<()> {
        incoming.reject(data)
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
            && self.evict_oldest(cause.limit(), |entry| entry.unproven)
        {
            self.close_made(&cause);
            let table = &mut self.state.connections;
            let ticket = table.answering.take().map(|it| it.ticket).unwrap_or_default();
            table.postponed.push(Arrival { incoming, ticket });
            return Ok(());
        }
        self.reject(incoming, data).and(Err(cause))
    }

    /// Keeps a connection from being closed for a newcomer in [`refuse`](Self::refuse), while its long
    /// handshake is still unfinished. Call it when the peer is known to be a client, as one that joins
    /// an existing session is. The handshake timeout still applies.
    pub fn mark_proven(&mut self, connection: ConnectionId) {
        self.state.connections.note_message(connection, || true);
    }

    /// Closes the oldest accepted connection among those that `may_go`, if it has had its time.
    /// `limit` is the one that the newcomer has met.
    fn evict_oldest(&mut self, limit: Option<&'static str>, may_go: fn(&Entry) -> bool) -> bool {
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
            limit,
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
        if let Some(handshake) =
            table.entries.get_mut(connection).and_then(|entry| entry.handshake.take())
        {
            self.state.timers.cancel(handshake.timeout);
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

    /// The requests that this handler has turned down so far. A server's first worker counts all that
    /// the allow list has.
    pub fn rejections(&self) -> &Rejections {
        &self.state.connections.rejections
    }

    /// Whether the allow list admits a request. If not, drop the request, which rejects it.
    pub(crate) fn is_allowed(&mut self, incoming: &Incoming) -> bool {
        let peer = incoming.peer_addr().ip();
        let is_allowed = self.state.config.admits(peer, incoming.local_addr().ip());
        if !is_allowed {
            self.state.connections.rejections.not_allowed += 1;
            let error = Error::new(ErrorKind::Rejected, "its address is not on the allow list");
            log::refused("a connection", incoming.peer_addr(), &error.with_limit("allow"));
        }
        is_allowed
    }

    /// Gives a request to `handle`, on the request's card, if there is room for its handshake.
    pub(crate) fn filter_incoming(
        &mut self,
        arrival: Arrival,
        handle: impl FnOnce(&mut Self, Incoming) -> Result<()>,
    ) {
        let peer = arrival.incoming.peer_addr();
        let limit = self.state.config.max_handshakes;
        let Some(handshake) = self.state.stopper.handshakes().take_below(limit) else {
            if self.evict_oldest(Some("max_handshakes"), |entry| entry.handshake.is_some()) {
                self.state.connections.postponed.push(arrival);
            } else {
                self.state.connections.rejections.too_many_handshakes += 1;
                let message = format!("{limit} handshakes are unfinished, which is the limit");
                let error = Error::new(ErrorKind::Rejected, message).with_limit("max_handshakes");
                log::refused("a connection", peer, &error);
            }
            return;
        };
        let Arrival { incoming, ticket } = arrival;
        let answering = Answering { ticket, handshake: Some(handshake), made: Vec::new() };
        self.state.connections.answering = Some(Box::new(answering));
        let result = self.join(incoming.device()).and_then(|slot| {
            self.slot = slot;
            handle(self, incoming)
        });
        if let Err(error) = result {
            log::refused("a connection", peer, &error);
            self.close_made(&error);
            let rejections = &mut self.state.connections.rejections;
            rejections.failed += 1;
            rejections.last_failure = Some(error);
        }
        self.state.connections.answering = None;
    }

    /// Closes the connections that were made for the present request, which nobody will accept with.
    fn close_made(&mut self, cause: &Error) {
        let answering = self.state.connections.answering.as_mut();
        for id in answering.map(|it| mem::take(&mut it.made)).unwrap_or_default() {
            self.close(id, cause.clone());
        }
    }

    pub(crate) fn expire_handshake(&mut self, id: ConnectionId) {
        let time = self.state.config.effective_handshake_timeout();
        let what = format_args!("did not finish its handshake within {time:?}");
        self.time_out(id, Some("handshake_timeout"), what);
    }

    fn time_out(
        &mut self,
        id: ConnectionId,
        limit: Option<&'static str>,
        what: std::fmt::Arguments<'_>,
    ) {
        let peer = self.state.connections.entries.get(id).and_then(|entry| entry.peer);
        let peer = peer.map_or("the peer".into(), |peer| peer.to_string());
        let mut error = Error::new(ErrorKind::TimedOut, format!("{peer} {what}"));
        if let Some(limit) = limit {
            error = error.with_limit(limit);
        }
        self.close(id, error);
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
