//! Who is let in, and who makes way.
//!
//! A request passes the allow list and the limit on handshakes before the handler hears of it. If it
//! finds no room, a stalled peer may be closed for it, and it is *postponed* until that peer has gone.
//! Limits hold for a whole runtime, so the stalled peer may be another worker's: the request then
//! visits the others in a `Search`, and comes back if one of them has made room.

use std::{
    mem,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{ConnectionId, Error, ErrorKind, Incoming, Result};

use super::{Connections, Entry};
use crate::{
    Context, Timer,
    context::State,
    count::Unit,
    inbox::Inbox,
    log,
    server::{Arrival, Ticket},
    time::after,
    timers::TimerKind,
    traffic::Traffic,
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

pub(super) struct Handshake {
    timeout: Timer,
    /// Counts it among those of the runtime.
    _unit: Option<Unit>,
}

/// The request that the handler is answering.
pub(super) struct Answering {
    pub(super) ticket: Ticket,
    /// Its place among the runtime's handshakes, until it is accepted.
    handshake: Option<Unit>,
    /// The connections that were made for it.
    pub(super) made: Vec<ConnectionId>,
}

/// What a request has found none of.
#[derive(Clone, Copy)]
enum Lack {
    Handshakes,
    Room,
}

impl Lack {
    fn is_eased_by_closing(self, entry: &Entry) -> bool {
        match self {
            Self::Handshakes => entry.handshake.is_some(),
            Self::Room => entry.unproven.is_some(),
        }
    }
}

/// A request's round of the other workers, for one that has a stalled peer.
pub(crate) struct Search {
    lack: Lack,
    /// Why it is rejected if none has, and what its peer is then shown.
    cause: Error,
    data: Vec<u8>,
    /// The worker that is to answer it.
    origin: Arc<Inbox>,
    unvisited: Vec<Arc<Inbox>>,
    has_made_room: bool,
}

impl Connections {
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
}

/// Accepting.
impl Context<'_> {
    /// Accepts a request (`rdma_accept`), with `data` as private data. It fails as
    /// [`connect`](Self::connect) does.
    #[doc(alias("rdma_accept"))]
    pub fn accept(&mut self, incoming: Incoming, connection: ConnectionId, data: &[u8]) {
        let peer = incoming.peer_addr();
        if let Err(error) =
            self.worker_of(connection).and_then(|it| it.accept(incoming, connection, data))
        {
            self.report_refusal(peer, &error);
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
                _unit: place,
            });
            entry.accepted = Some(state.now);
            entry.unproven = state.stopper.unproven().take();
            entry.peer = Some(peer);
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
    /// succeeds, and the request is offered again when that connection has gone. It also succeeds if
    /// the runtime's other workers have to be asked for one; the last of them rejects the request.
    pub fn refuse(&mut self, incoming: Incoming, cause: Error, data: &[u8]) -> Result<()> {
        use ErrorKind::{DeviceLimit, OverBudget, SystemLimit};
        let may_ease = matches!(cause.kind(), OverBudget | DeviceLimit | SystemLimit)
            && self.state.stopper.unproven().get() > 0;
        if !may_ease {
            return incoming.reject(data).and(Err(cause));
        }
        self.close_made(&cause);
        let answering = self.state.connections.answering.as_mut();
        let ticket = answering.map(|it| mem::take(&mut it.ticket)).unwrap_or_default();
        let arrival = Arrival { incoming, ticket, search: None };
        match self.make_way(arrival, Lack::Room, &cause, data) {
            Some(arrival) => arrival.incoming.reject(data).and(Err(cause)),
            None => Ok(()),
        }
    }

    /// Closes a stalled peer for a request, or sends the request to look for one. It returns the
    /// request if neither can be done.
    fn make_way(
        &mut self,
        mut arrival: Arrival,
        lack: Lack,
        cause: &Error,
        data: &[u8],
    ) -> Option<Arrival> {
        if self.evict_oldest(cause.limit(), lack) {
            self.state.connections.postponed.push(arrival);
            return None;
        }
        let origin = self.state.inbox.clone();
        let mut unvisited = self.state.stopper.others_than(&origin);
        let Some(next) = unvisited.pop() else { return Some(arrival) };
        arrival.search = Some(Box::new(Search {
            lack,
            cause: cause.clone(),
            data: data.to_vec(),
            origin,
            unvisited,
            has_made_room: false,
        }));
        next.hand_over(arrival);
        None
    }

    /// Takes this worker's part in another's search.
    fn go_on_searching(&mut self, mut arrival: Arrival, mut search: Box<Search>) {
        if search.has_made_room {
            search.origin.hand_over(arrival);
        } else if self.evict_oldest(search.cause.limit(), search.lack) {
            search.has_made_room = true;
            arrival.search = Some(search);
            self.state.connections.postponed.push(arrival);
        } else if let Some(next) = search.unvisited.pop() {
            arrival.search = Some(search);
            next.hand_over(arrival);
        } else {
            self.note_refusal(arrival.incoming.peer_addr(), search.lack, search.cause);
            // It fails only for data that is too long, and then rejects without that.
            let _ = arrival.incoming.reject(&search.data);
        }
    }

    /// Has the connections that are refused for this handler counted in `traffic`, by
    /// [limit](Error::limit), for `pinwise stat` and the metrics. Call it when the handler starts.
    /// `limits` are the protocol's own, whose counts then show from 0 as the runtime's do.
    pub fn count_refusals(&mut self, traffic: &Traffic, limits: &[&'static str]) {
        traffic.list_limits(limits);
        self.state.connections.traffic = Some(traffic.clone());
    }

    /// Every refusal comes here once, so that the counts agree with the log.
    fn report_refusal(&self, peer: SocketAddr, cause: &Error) {
        if let Some(traffic) = &self.state.connections.traffic {
            traffic.refused(cause.limit());
        }
        log::refused("a connection", peer, cause);
    }

    fn note_refusal(&mut self, peer: SocketAddr, lack: Lack, cause: Error) {
        self.report_refusal(peer, &cause);
        let rejections = &mut self.state.connections.rejections;
        match lack {
            Lack::Handshakes => rejections.too_many_handshakes += 1,
            Lack::Room => {
                rejections.failed += 1;
                rejections.last_failure = Some(cause);
            }
        }
    }

    /// Keeps a connection from being closed for a newcomer in [`refuse`](Self::refuse), while its long
    /// handshake is still unfinished. Call it when the peer is known to be a client, as one that joins
    /// an existing session is. The handshake timeout still applies.
    pub fn mark_proven(&mut self, connection: ConnectionId) {
        self.state.connections.note_message(connection, || true);
    }

    /// Closes the oldest accepted connection whose end would ease the `lack`, if it has had its time.
    /// `limit` is the one that the newcomer has met.
    fn evict_oldest(&mut self, limit: Option<&'static str>, lack: Lack) -> bool {
        let State { connections, config, now, .. } = &*self.state;
        let open = connections
            .entries
            .values()
            .filter(|entry| entry.cause.is_none() && lack.is_eased_by_closing(entry));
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
            self.report_refusal(incoming.peer_addr(), &error.with_limit("allow"));
        }
        is_allowed
    }

    /// Gives a request to `handle`, on the request's card, if there is room for its handshake.
    pub(crate) fn filter_incoming(
        &mut self,
        mut arrival: Arrival,
        handle: impl FnOnce(&mut Self, Incoming) -> Result<()>,
    ) {
        if let Some(search) = arrival.search.take() {
            return self.go_on_searching(arrival, search);
        }
        let peer = arrival.incoming.peer_addr();
        let limit = self.state.config.max_handshakes;
        let Some(handshake) = self.state.stopper.handshakes().take_below(limit) else {
            let message = format!("{limit} handshakes are unfinished, which is the limit");
            let cause = Error::new(ErrorKind::Rejected, message).with_limit("max_handshakes");
            if let Some(_rejected) = self.make_way(arrival, Lack::Handshakes, &cause, &[]) {
                self.note_refusal(peer, Lack::Handshakes, cause);
            }
            return;
        };
        let Arrival { incoming, ticket, .. } = arrival;
        let answering = Answering { ticket, handshake: Some(handshake), made: Vec::new() };
        self.state.connections.answering = Some(Box::new(answering));
        let result = self.join(incoming.device()).and_then(|slot| {
            self.slot = slot;
            handle(self, incoming)
        });
        if let Err(error) = result {
            self.close_made(&error);
            self.note_refusal(peer, Lack::Room, error);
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
}
