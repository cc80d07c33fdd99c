//! The server's loop: admits connections to sessions, and routes what happens to each.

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
    service::{Responses, Ticket},
    session::Route,
    tenant::Tenant,
};
use crate::{
    heartbeat::Rhythm,
    wire::{Geometry, Join, Refusal, Welcome},
};

/// Beyond its own share, one session's queues may take this part of the budget, and no more.
const BORROWED_PART: usize = 4;

/// What all sessions use.
pub(super) struct Shared<S> {
    pub(super) service: S,
    pub(super) geometry: Geometry,
    pub(super) always_invalidate: bool,
    pub(super) draining: bool,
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
    tenants: Slab<Tenant<S>>,
    /// Each connection's tenant.
    places: ConnectionMap<(usize, Route)>,
    device: Device,
    sizes: Sizes,
    rhythm: Rhythm,

    responses: Vec<(Ticket, u16)>,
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
            tenants: Slab::new(),
            places: ConnectionMap::default(),
            device: cx.worker().device().clone(),
            sizes,
            rhythm: config.rhythm,

            responses: Vec::new(),
        }
    }

    fn tenant_for(&mut self, join: &Join, peer: SocketAddr) -> Result<usize, Refusal> {
        let most = self.sizes.sessions as usize;
        if let Some((key, _)) =
            self.tenants.iter().find(|(_, tenant)| tenant.first.session == join.session)
        {
            return Ok(key);
        } else if !join.may_start {
            return Err(Refusal::new(libc::ENXIO, "this server does not hold the session"));
        } else if self.tenants.len() >= most {
            return Err(Refusal::new(
                libc::EUSERS,
                format!("the server is at its limit of {most} sessions"),
            ));
        }
        let key = self.tenants.vacant_key();
        let budget = self.device.domain().owner().budget();
        let cap = (budget.limit() / most).saturating_add(budget.limit() / BORROWED_PART);
        let owner =
            budget.owner_builder(format!("sessions of {}", peer.ip().to_canonical())).cap(cap);
        // So that a path which is lost finds its room again. The rest is for the completion queues of all.
        let owner = owner.reserve(self.sizes.chunk_bytes() + self.sizes.queue_bytes() / 2);
        let tenant = (owner.build())
            .and_then(|owner| self.device.charged_to(&owner).create_domain())
            .and_then(|domain| Tenant::new(*join, key, domain, &self.shared));
        tenant
            .map(|tenant| self.tenants.insert(tenant))
            .map_err(|error| Refusal::new(libc::ENOMEM, error))
    }

    fn admit(
        &mut self,
        cx: &mut Context<'_>,
        incoming: &Incoming,
    ) -> Result<(ConnectionId, Welcome), Refusal> {
        let join =
            Join::parse(incoming.data()).map_err(|error| Refusal::new(libc::EPROTO, error))?;
        let key = self.tenant_for(&join, incoming.peer_addr())?;
        let tenant = &mut self.tenants[key];
        let admitted = tenant.session.handle_join(&join).and_then(|route| {
            let made = tenant.create(cx, &self.shared, (route, &join), incoming.peer_addr());
            made.map(|id| (id, route)).map_err(|error| {
                tenant.handle_closed(route, error.clone(), cx.now());
                Refusal::new(libc::ENOMEM, error)
            })
        });
        self.settle(cx, key);
        let (id, route) = admitted?;
        self.places.insert(id, (key, route));
        let Shared { geometry, always_invalidate, .. } = self.shared;
        Ok((id, Welcome { geometry, new_keys: always_invalidate, label: join.label }))
    }

    /// Follows every input to a session.
    fn settle(&mut self, cx: &mut Context<'_>, key: usize) {
        self.tenants[key].act(cx, &mut self.shared);
        if self.tenants[key].session.paths() == 0 {
            self.tenants.remove(key);
        }
    }

    fn keep_ticking(&mut self, cx: &mut Context<'_>) {
        if !self.tenants.is_empty() {
            cx.set_timer_by(cx.now() + self.rhythm.tick(), 0);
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
            Ok((id, welcome)) => {
                cx.accept(incoming, id, &welcome.emit());
                // Closing a path of a session that is open would make no room for another.
                if self.places.get_mut(id).is_some_and(|(key, _)| self.tenants[*key].is_open()) {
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
        let place = self.places.get_mut(done.connection()).copied();
        let Some((key, route)) = place.filter(|_| done.result().is_ok()) else { return Ok(()) };
        let tenant = &mut self.tenants[key];
        if let Err(cause) = tenant.handle_completion(cx, &mut self.shared, (route, cx.now()), done)
        {
            tenant.session.close(route.path, cause);
        }
        self.settle(cx, key);
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, id: ConnectionId, cause: Error) {
        if let Some((key, route)) = self.places.remove(id) {
            self.tenants[key].handle_closed(route, cause, cx.now());
            self.settle(cx, key);
        }
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, _: u64) -> Result<()> {
        for (_, tenant) in &mut self.tenants {
            if self.device.supports(Features::HOST_PROGRESS) {
                tenant.sweep(cx);
            }
            tenant.session.handle_tick(cx.now(), self.rhythm);
            tenant.act(cx, &mut self.shared);
        }

        self.keep_ticking(cx);
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let mut responses = std::mem::take(&mut self.responses);
        self.shared.responses.collect(&mut responses);
        for (ticket, errno) in responses.drain(..) {
            let session = &mut self.tenants[ticket.session].session;
            // If this was a repeat, the first try may lie in a completion queue that was polled just before
            // it came. One more turn finds that while the chunk is still busy.
            if ticket.turn == self.shared.turn && session.paths() > 1 {
                self.shared.responses.post((ticket, errno));
            } else {
                session.handle_response(ticket.chunk, errno, cx.now());
                self.settle(cx, ticket.session);
            }
        }
        self.responses = responses;
        self.shared.service.turn_end();
        self.shared.turn += 1;
        Ok(())
    }

    fn handle_shutdown(&mut self, _: &mut Context<'_>, _: Instant) -> Result<()> {
        self.shared.draining = true;
        self.tenants.iter_mut().for_each(|(_, tenant)| tenant.start_draining());
        Ok(())
    }

    fn is_drained(&self) -> bool {
        self.tenants.iter().all(|(_, tenant)| tenant.is_drained())
    }
}
