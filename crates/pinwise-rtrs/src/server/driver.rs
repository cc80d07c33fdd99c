//! The server's thread. It admits connections to sessions, and routes each completion and response
//! to its session. The rules of a session are in `session`, and its QPs in `session_driver`.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, mpsc::SyncSender},
    time::Instant,
};

use pinwise::{Completion, ConnectionId, Device, Error, ErrorKind, Features, Incoming, Result};
use pinwise_runtime::{ConnectionMap, Context, Handler};
use slab::Slab;

use super::{
    Event, ServerConfig, Service, Sizes,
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

/// What all sessions use.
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
    events: SyncSender<Event>,
}

impl<S> Shared<S> {
    /// A reader that has fallen behind misses it.
    pub(super) fn report(&self, event: Event) {
        let _ = self.events.try_send(event);
    }
}

pub(super) struct Driver<S: Service> {
    shared: Shared<S>,
    sessions: Slab<SessionDriver<S>>,
    /// Each connection's session, and its place in that.
    routes: ConnectionMap<(usize, Route)>,
    device: Device,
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
        events: SyncSender<Event>,
    ) -> Self {
        let shared = Shared {
            service,
            geometry: sizes.geometry(),
            always_invalidate: config.always_invalidate,
            draining: false,
            turn: 0,
            responses: Responses::new(cx),
            message: Vec::new(),
            events,
        };
        Self {
            shared,
            sessions: Slab::new(),
            routes: ConnectionMap::default(),
            device: cx.worker().device().clone(),
            sizes,
            heartbeats: config.heartbeats,
            responses: Vec::new(),
        }
    }

    /// Finds the session that a request to connect names, or starts it.
    fn session_for(&mut self, join: &ConnectRequest, peer: SocketAddr) -> Result<usize, Rejection> {
        let most = self.sizes.sessions as usize;
        if let Some((key, _)) =
            self.sessions.iter().find(|(_, session)| session.first.session == join.session)
        {
            return Ok(key);
        } else if !join.may_start {
            return Err(Rejection::new(libc::ENXIO, "this server does not hold the session"));
        } else if self.sessions.len() >= most {
            return Err(Rejection::new(
                libc::EUSERS,
                format!("the server is at its limit of {most} sessions"),
            ));
        }
        let key = self.sessions.vacant_key();
        let budget = self.device.domain().owner().budget();
        let cap = (budget.limit() / most).saturating_add(budget.limit() / BORROWED_PART);
        let owner =
            budget.owner_builder(format!("sessions of {}", peer.ip().to_canonical())).cap(cap);
        let owner = owner.reserve(self.sizes.reserve());
        // A PD of its own keeps this session's rkeys from working on another's connections.
        let session = (owner.build())
            .and_then(|owner| self.device.charged_to(&owner).create_domain())
            .and_then(|domain| SessionDriver::new(*join, key, domain, &self.shared));
        session
            .map(|session| self.sessions.insert(session))
            .map_err(|error| Rejection::new(libc::ENOMEM, error))
    }

    fn admit(
        &mut self,
        cx: &mut Context<'_>,
        incoming: &Incoming,
    ) -> Result<(ConnectionId, ConnectResponse), Rejection> {
        let join = ConnectRequest::parse(incoming.data())
            .map_err(|error| Rejection::new(libc::EPROTO, error))?;
        let key = self.session_for(&join, incoming.peer_addr())?;
        let session = &mut self.sessions[key];
        let admitted = session.state.handle_connect_request(&join).and_then(|route| {
            let made = session.create(cx, &self.shared, route, &join, incoming.peer_addr());
            made.map(|id| (id, route)).map_err(|error| {
                session.handle_closed(route, error.clone(), cx.now());
                Rejection::new(libc::ENOMEM, error)
            })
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

    fn handle_incoming(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        match self.admit(cx, &incoming) {
            Ok((id, response)) => {
                cx.accept(incoming, id, &response.emit());
                // Closing a path of a session that is open would make no room for another.
                if self.routes.get_mut(id).is_some_and(|(key, _)| self.sessions[*key].is_open()) {
                    cx.mark_proven(id);
                }
            }
            Err(refusal) => {
                let is_full = [libc::EUSERS, libc::ENOMEM].contains(&refusal.errno);
                let kind = if is_full { ErrorKind::OverBudget } else { ErrorKind::Protocol };
                let peer = incoming.peer_addr();
                let data = refusal.emit();
                cx.refuse(incoming, Error::new(kind, refusal.reason), &data).inspect_err(
                    |cause| {
                        self.shared.report(Event::Rejected { peer, cause: cause.clone() });
                    },
                )?;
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
            // A card pins the chunks, so only `soft` can give their pages back.
            if self.device.supports(Features::HOST_PROGRESS) {
                session.sweep(cx);
            }
            session.state.handle_tick(cx.now(), self.heartbeats);
            session.act(cx, &mut self.shared);
        }

        self.keep_ticking(cx);
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let mut responses = std::mem::take(&mut self.responses);
        self.shared.responses.collect(&mut responses);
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
