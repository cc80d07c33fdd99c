//! A worker's connections, from their making to their end, and who is let in.

use std::{
    mem,
    net::{SocketAddr, ToSocketAddrs},
    time::{Duration, Instant},
};

use pinwise::{
    Connection, ConnectionConfig, ConnectionId, Error, ErrorKind, Incoming, Listener, Result,
};

use crate::{
    ConnectionMap, Context, Receives, Timer, context::State, receives::Seat, time::after,
    timers::Alarm,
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
    seat: Option<Seat>,
    /// Runs while it has been accepted and its handshake is unfinished.
    handshake: Option<Timer>,
    accepted: Option<Instant>,
    /// It was accepted, and has yet to show that it is a client.
    unproven: bool,
    /// Why this end closed it.
    cause: Option<Error>,
}

#[derive(Default)]
pub(crate) struct Connections {
    entries: ConnectionMap<Entry>,
    listeners: Vec<Listener>,
    handshakes: usize,
    /// Those that this end has closed, and whose end is not reported yet.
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
    pub(crate) fn seat(&mut self, id: ConnectionId) -> Option<Seat> {
        self.entries.get_mut(id)?.seat
    }

    /// As [`seat`](Self::seat), for one that has been sent something, which may be proof enough.
    #[inline]
    pub(crate) fn hear(&mut self, id: ConnectionId, is_proof: bool) -> Option<Seat> {
        let entry = self.entries.get_mut(id)?;
        entry.unproven &= !is_proof;
        entry.seat
    }

    /// Whether postponed requests wait only for the loop to go round.
    pub(crate) fn has_postponed(&self) -> bool {
        !self.postponed.is_empty() && self.closing == 0
    }

    /// The postponed requests, once the worker has been polled with nothing left of those that made way.
    /// Others that keep closing hold them up for only so long.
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
    /// Listens until the worker ends, and returns the address with its port filled in. Requests go to
    /// this worker's [handler](crate::Handler::handle_incoming).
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

    /// Makes a connection to [`connect`](Self::connect) or [`accept`](Self::accept) with. The runtime
    /// owns it until [`handle_closed`](crate::Handler::handle_closed).
    ///
    /// With `receives` it draws on that pool, which sets its domain, its receive queue and its RNR
    /// retries, and fails with [`ErrorKind::OverBudget`] if it cannot cover one more connection.
    /// Without, the handler posts its receives.
    pub fn create(
        &mut self,
        config: &ConnectionConfig,
        receives: Option<&Receives>,
    ) -> Result<ConnectionId> {
        let (connection, seat) = match receives {
            None => (self.worker.create(config)?, None),
            Some(receives) => {
                let (connection, seat) = self.state.pools.join(self.worker, receives, config)?;
                (connection, Some(seat))
            }
        };
        let id = connection.id();
        let table = &mut self.state.connections;
        table.entries.insert(
            id,
            Entry {
                connection,
                seat,
                handshake: None,
                accepted: None,
                unproven: false,
                cause: None,
            },
        );
        table.made.iter_mut().for_each(|made| made.push(id));
        Ok(id)
    }

    /// Starts to connect, and shows the listener `data`. Every failure, early or late, ends in
    /// [`handle_closed`](crate::Handler::handle_closed), so that is the one place to try again from.
    pub fn connect(&mut self, connection: ConnectionId, peer: SocketAddr, data: &[u8]) {
        if let Err(error) = self.worker.connect(connection, peer, data) {
            self.close(connection, error);
        }
    }

    /// Accepts a request, and shows the peer `data`. It fails as [`connect`](Self::connect) does.
    pub fn accept(&mut self, incoming: Incoming, connection: ConnectionId, data: &[u8]) {
        if let Err(error) = self.worker.accept(incoming, connection, data) {
            return self.close(connection, error);
        }
        let state = &mut *self.state;
        if let Some(entry) = state.connections.entries.get_mut(connection) {
            let deadline = after(state.now, state.config.handshake_time());
            entry.handshake = Some(state.timers.set(deadline, Alarm::Handshake(connection)));
            entry.accepted = Some(state.now);
            entry.unproven = true;
            state.connections.handshakes += 1;
        }
    }

    /// Turns a request down, and shows the peer `data`.
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) -> Result<()> {
        self.worker.reject(incoming, data)
    }

    /// Turns a request down for a `cause`, shows the peer `data`, and returns that cause for
    /// [`handle_incoming`](crate::Handler::handle_incoming) to fail with.
    ///
    /// But if the cause is a full budget, device or system, a connection may make way: the oldest that has
    /// neither sent a message nor [finished](Self::finish_handshake) its long handshake, once it has had a
    /// tenth of the [timeout](crate::RuntimeConfig::handshake_timeout). Then this succeeds, and the request
    /// is offered again when that connection has gone.
    pub fn refuse(&mut self, incoming: Incoming, cause: Error, data: &[u8]) -> Result<()> {
        use ErrorKind::{DeviceLimit, OverBudget, SystemLimit};
        if matches!(cause.kind(), OverBudget | DeviceLimit | SystemLimit)
            && self.make_way(|entry| entry.unproven)
        {
            self.close_made(&cause);
            self.state.connections.postponed.push(incoming);
            return Ok(());
        }
        self.reject(incoming, data).and(Err(cause))
    }

    /// Keeps a connection from making way in [`refuse`](Self::refuse), as its peer is known to be a client.
    #[doc(hidden)]
    pub fn mark_proven(&mut self, connection: ConnectionId) {
        self.state.connections.hear(connection, true);
    }

    /// Closes the oldest accepted connection among those that `may_go`, if it has had its time.
    fn make_way(&mut self, may_go: fn(&Entry) -> bool) -> bool {
        let State { connections, config, now, .. } = &*self.state;
        let open =
            connections.entries.values().filter(|entry| entry.cause.is_none() && may_go(entry));
        let ages = open.filter_map(|entry| Some((*now - entry.accepted?, entry.connection.id())));
        let oldest = ages.max_by_key(|&(age, _)| age);
        let Some((age, id)) = oldest.filter(|&(age, _)| age >= config.handshake_time() / 10) else {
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

    /// Ends a connection, with the `cause` for [`handle_closed`](crate::Handler::handle_closed). No more
    /// of its messages are delivered. The first cause stands.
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
    pub(crate) fn screen(
        &mut self,
        incoming: Incoming,
        handle: impl FnOnce(&mut Self, Incoming) -> Result<()>,
    ) {
        let table = &mut self.state.connections;
        let config = &self.state.config;
        if !config.admits(incoming.peer_addr().ip(), incoming.local_addr().ip()) {
            return table.rejections.not_allowed += 1;
        }
        if table.handshakes >= config.max_handshakes {
            return if self.make_way(|entry| entry.handshake.is_some()) {
                self.state.connections.postponed.push(incoming)
            } else {
                self.state.connections.rejections.too_many_handshakes += 1
            };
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

    fn close_made(&mut self, cause: &Error) {
        let made = self.state.connections.made.take();
        made.into_iter().flatten().for_each(|id| self.close(id, cause.clone()));
    }

    pub(crate) fn expire_handshake(&mut self, id: ConnectionId) {
        let limit = self.state.config.handshake_time();
        self.time_out(id, format_args!("did not finish its handshake within {limit:?}"));
    }

    fn time_out(&mut self, id: ConnectionId, what: std::fmt::Arguments<'_>) {
        let peer = self.worker.info(id).ok().and_then(|info| info.peer_addr);
        let peer = peer.map_or("the peer".into(), |peer| peer.to_string());
        self.close(id, Error::new(ErrorKind::TimedOut, format!("{peer} {what}")));
    }

    /// Takes a closed connection off the books, and returns the cause to report.
    pub(crate) fn forget(&mut self, id: ConnectionId, cause: Error) -> Error {
        self.finish_handshake(id);
        let table = &mut self.state.connections;
        let Some(entry) = table.entries.remove(id) else {
            return cause;
        };
        table.closing -= usize::from(entry.cause.is_some());
        table.ended.push(entry.connection);
        if let Some(seat) = entry.seat {
            self.state.pools.leave(seat);
        }
        entry.cause.unwrap_or(cause)
    }
}
