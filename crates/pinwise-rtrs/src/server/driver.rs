//! One of the server's workers. It admits connections to sessions, and routes each completion and
//! response to its session. The rules of a session are in `session`, and its QPs in `session_driver`.
//!
//! A session stays on one worker, whichever cards its paths come by. Workers share only the count of
//! sessions.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Instant,
};

use pinwise::{Budget, Completion, ConnectionId, Device, Error, ErrorKind, Incoming, Result};
use pinwise_runtime::{
    ConnectionMap, Context, Handler, Turns,
    traffic::{Role, Traffic},
};
use slab::Slab;

use super::{
    ServerConfig, Service, Sizes,
    service::{RequestId, Responses},
    session::Route,
    session_driver::SessionDriver,
};
use crate::{
    heartbeat::HeartbeatConfig,
    wire::{ConnectRequest, ConnectResponse, Geometry, Rejection},
};

/// Beyond its own share, one session's queues may take this part of the budget, and no more.
const BORROWED_PART: usize = 4;

/// One session's place among those of the whole server.
pub(super) struct Seat(Arc<AtomicU32>);

impl Seat {
    fn take(taken: &Arc<AtomicU32>, most: u32) -> Option<Self> {
        taken.fetch_update(Relaxed, Relaxed, |count| (count < most).then(|| count + 1)).ok()?;
        Some(Self(taken.clone()))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Why a request to connect is turned down: the errno that the peer is shown, and the cause.
struct Refusal(i32, Error);

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        Self(rejection.errno, Error::protocol(rejection.reason))
    }
}

/// A failure to make a session or a connection.
impl From<Error> for Refusal {
    fn from(cause: Error) -> Self {
        let errno = match cause.kind() {
            ErrorKind::Protocol => libc::EPROTO,
            ErrorKind::Unsupported => libc::EOPNOTSUPP,
            _ => libc::ENOMEM,
        };
        Self(errno, cause)
    }
}

/// What all of a worker's sessions use.
pub(super) struct Shared<S> {
    pub(super) service: S,
    pub(super) geometry: Geometry,
    pub(super) always_invalidate: bool,
    pub(super) draining: bool,
    /// Counts the turns of the loop.
    pub(super) turn: u64,
    pub(super) responses: Arc<Responses>,
    /// Scratch for one request's message.
    pub(super) message: Vec<u8>,
    /// The sessions that have requests to start.
    pub(super) turns: Turns<usize>,
    pub(super) traffic: Traffic,
    /// When the present responses were collected.
    pub(super) answered: Instant,
}

pub(super) struct Driver<S: Service> {
    shared: Shared<S>,
    sessions: Slab<SessionDriver<S>>,
    /// Each connection's session, and its place in that.
    routes: ConnectionMap<(usize, Route)>,
    /// The sessions of all workers.
    seats: Arc<AtomicU32>,
    budget: Budget,
    sizes: Sizes,
    heartbeats: HeartbeatConfig,
    /// Scratch for one turn.
    responses: Vec<(RequestId, u16)>,
}

impl<S: Service> Driver<S> {
    pub(super) fn new(
        cx: &mut Context<'_>,
        config: &ServerConfig,
        sizes: Sizes,
        service: S,
        seats: Arc<AtomicU32>,
    ) -> Self {
        let budget = cx.endpoint().owner().budget().clone();
        let shared = Shared {
            service,
            geometry: sizes.geometry(),
            always_invalidate: config.always_invalidate,
            draining: false,
            turn: 0,
            responses: Responses::new(cx),
            message: Vec::new(),
            turns: Turns::new(),
            traffic: Traffic::new("rtrs", Role::Server, &budget),
            answered: cx.now(),
        };
        cx.count_refusals(&shared.traffic, &["max_sessions"]);
        Self {
            shared,
            sessions: Slab::new(),
            routes: ConnectionMap::default(),
            seats,
            budget,
            sizes,
            heartbeats: config.heartbeats,
            responses: Vec::new(),
        }
    }

    /// Finds the session that a request to connect names, or starts it.
    fn session_for(&mut self, join: &ConnectRequest, peer: SocketAddr) -> Result<usize, Refusal> {
        if let Some((key, _)) =
            self.sessions.iter().find(|(_, session)| session.first.session == join.session)
        {
            return Ok(key);
        } else if !join.may_start {
            return Err(Rejection::new(libc::ENXIO, "this server does not hold the session").into());
        }
        let most = self.sizes.sessions;
        let seat = Seat::take(&self.seats, most).ok_or_else(|| {
            let message = format!("the server is at its limit of {most} sessions");
            let cause = Error::new(ErrorKind::OverBudget, message);
            Refusal(libc::EUSERS, cause.with_limit(self.sizes.limited_by))
        })?;
        let limit = self.budget.limit();
        let cap = (limit / most as usize).saturating_add(limit / BORROWED_PART);
        let owner = self.budget.owner_builder(format!("sessions of {}", peer.ip().to_canonical()));
        let owner = owner.cap(cap).reserve(self.sizes.reserve()).build()?;
        let key = self.sessions.vacant_key();
        Ok(self.sessions.insert(SessionDriver::new(*join, key, owner, seat, &self.shared)?))
    }

    fn admit(
        &mut self,
        cx: &mut Context<'_>,
        incoming: &Incoming,
    ) -> Result<(ConnectionId, ConnectResponse), Refusal> {
        let join = ConnectRequest::parse(incoming.data())?;
        let key = self.session_for(&join, incoming.peer_addr())?;
        let session = &mut self.sessions[key];
        let route = session.state.handle_connect_request(&join).map_err(Refusal::from);
        let admitted = route.and_then(|route| {
            let made = session.create(cx, &self.shared, route, &join, incoming);
            let id =
                made.inspect_err(|cause| session.handle_closed(route, cause.clone(), cx.now()))?;
            Ok((id, route))
        });
        self.settle(cx, key);
        let (id, route) = admitted?;
        self.routes.insert(id, (key, route));
        let Shared { geometry, always_invalidate, .. } = self.shared;
        Ok((id, ConnectResponse { geometry, new_keys: always_invalidate, label: join.label }))
    }

    /// Carries out what a session has decided after an input, and drops it with its last path.
    fn settle(&mut self, cx: &mut Context<'_>, key: usize) {
        self.sessions[key].act(cx, &mut self.shared);
        if self.sessions[key].state.paths() == 0 {
            self.sessions.remove(key);
            self.shared.turns.remove(key);
        }
    }

    /// Gives the sessions one round of turns. What is left waits until new requests have been seen.
    fn start_requests(&mut self, cx: &mut Context<'_>) {
        if self.shared.turns.is_empty() {
            return;
        }
        self.shared.responses.expect();
        while let Some(key) = self.shared.turns.pop() {
            self.sessions[key].take_turn(&mut self.shared);
        }
        if !self.shared.turns.is_empty() {
            cx.waker(0).wake();
        }
    }

    fn keep_ticking(&mut self, cx: &mut Context<'_>) {
        if !self.sessions.is_empty() {
            cx.set_timer_by(cx.now() + self.heartbeats.tick(), 0);
        }
    }
}

impl<S: Service> Handler for Driver<S> {
    type Command = Infallible;

    fn has_long_handshakes(&self) -> bool {
        true
    }

    fn affinity(&self, incoming: &Incoming) -> Option<u128> {
        ConnectRequest::parse(incoming.data()).ok().map(|join| u128::from_ne_bytes(join.session))
    }

    fn may_retire(&self) -> bool {
        self.sessions.is_empty()
    }

    /// Its paths have closed, and each lets go of the card once its last request has ended.
    fn handle_device_lost(&mut self, _: &mut Context<'_>, _: &Device, _: Error) -> Result<()> {
        Ok(())
    }

    fn handle_incoming(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        match self.admit(cx, &incoming) {
            Ok((id, response)) => {
                cx.accept(incoming, id, &response.emit());
                // Closing a path of a session that is open would make no room for another.
                if self.routes.get_mut(id).is_some_and(|(key, _)| self.sessions[*key].is_open()) {
                    cx.mark_proven(id);
                }
            }
            Err(Refusal(errno, cause)) => {
                let data = Rejection::new(errno, &cause).emit();
                cx.refuse(incoming, cause, &data)?;
            }
        }
        self.keep_ticking(cx);
        Ok(())
    }

    fn handle_completion(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        // A failed work request has closed its connection, and `handle_closed` gets the better cause.
        let found = self.routes.get_mut(done.connection()).copied();
        let Some((key, route)) = found.filter(|_| done.result().is_ok()) else { return Ok(()) };
        let session = &mut self.sessions[key];
        if let Err(cause) = session.handle_completion(cx, &mut self.shared, route, done) {
            session.state.close(route.path, cause);
        }
        self.settle(cx, key);
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, id: ConnectionId, cause: Error) {
        if let Some((key, route)) = self.routes.remove(id) {
            self.sessions[key].handle_closed(route, cause, cx.now());
            self.settle(cx, key);
        }
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, _: u64) -> Result<()> {
        for (_, session) in &mut self.sessions {
            session.sweep(cx);
            session.state.handle_tick(cx.now(), self.heartbeats);
            session.act(cx, &mut self.shared);
        }

        self.keep_ticking(cx);
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        self.start_requests(cx);
        let mut responses = std::mem::take(&mut self.responses);
        self.shared.responses.collect(&mut responses);
        if !responses.is_empty() {
            // The loop's own time is that of this turn's start, at which some of these had just come.
            self.shared.answered = Instant::now();
        }
        for (request_id, errno) in responses.drain(..) {
            let session = &mut self.sessions[request_id.session].state;
            // If this was a repeat, the first try may lie in a completion queue that was polled just before
            // it came. One more turn finds that while the chunk is still busy.
            if request_id.turn == self.shared.turn && session.paths() > 1 {
                self.shared.responses.post((request_id, errno));
            } else {
                session.handle_response(request_id.chunk, errno, cx.now());
                self.settle(cx, request_id.session);
            }
        }
        self.responses = responses;
        self.shared.service.turn_end();
        self.shared.turn += 1;
        Ok(())
    }

    fn handle_shutdown(&mut self, _: &mut Context<'_>, _: Instant) -> Result<()> {
        self.shared.draining = true;
        for (_, session) in &mut self.sessions {
            session.start_draining();
        }
        Ok(())
    }

    fn is_drained(&self) -> bool {
        self.sessions.iter().all(|(_, session)| session.is_drained())
    }
}
