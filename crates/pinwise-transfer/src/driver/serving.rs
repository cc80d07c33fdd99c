//! The target's rules on real cards: accepting, and the keys that peers get.

use std::collections::HashMap;

use pinwise::{Completion, Error, ErrorKind, Exposed, Incoming, Loan, Owner, Result};
use pinwise_runtime::{Context, log};
use slab::Slab;

use super::{Role, State, link::Link};
use crate::{
    config::headroom,
    footprint::{Footprint, is_over_budget, never_fits},
    lease::Lent,
    region::Keying,
    rules::target::{Ending, TargetIo},
    wire::{Hello, Key, LeaseId, PathId, REQUEST_BYTES, Refusal, Reply},
};

/// What keeps a peer's key alive.
pub(super) enum LiveKey {
    Registration(Exposed),
    Window(Loan),
    /// The region's own, which lasts until that is unregistered.
    Standing,
}

/// The connections that were accepted.
pub(super) struct Serving {
    pub(super) links: HashMap<PathId, Link>,
    /// The windows that are being invalidated, by the tags of their completions.
    revoking: Slab<(PathId, LeaseId)>,
    owner: Owner,
    scratch: Vec<u8>,
}

impl Serving {
    pub(super) fn new(owner: &Owner) -> Self {
        Self {
            links: HashMap::new(),
            revoking: Slab::new(),
            owner: owner.clone(),
            scratch: Vec::new(),
        }
    }

    fn headroom(&self) -> usize {
        headroom(self.owner.budget().limit())
    }

    pub(super) fn io<'a, 'b>(&'a mut self, cx: &'a mut Context<'b>) -> Io<'a, 'b> {
        Io { serving: self, cx }
    }
}

impl State {
    /// A window's revocation has completed. If it has failed, the lease stays until its path is destroyed.
    pub(super) fn handle_revoked(&mut self, cx: &mut Context<'_>, done: &Completion) {
        if let Some((path, lease)) = self.serving.revoking.try_remove(done.tag() as usize)
            && done.result().is_ok()
        {
            self.target.handle_key_ended(path, lease, &mut self.serving.io(cx));
        }
    }

    pub(super) fn answer(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        let hello = match Hello::decode(incoming.data()) {
            Ok(hello) => hello,
            Err(error) => return cx.refuse(incoming, error, &Refusal::Version.to_rejection()),
        };
        if let Err(refusal) = self.target.admit(&hello) {
            let why = match refusal {
                Refusal::Gone => "its ticket is of no lease that is open",
                Refusal::Restarted => "its ticket is of another engine, or of an earlier run",
                Refusal::NeedsTicket => "it has no ticket",
                _ => "its path exists already",
            };
            return cx.refuse(
                incoming,
                Error::new(ErrorKind::Rejected, why),
                &refusal.to_rejection(),
            );
        }
        let link = match self.create_accepted(cx, &incoming) {
            Ok(link) => link,
            Err(error) => {
                if self.serving.links.is_empty()
                    && self.dialling.links.is_empty()
                    && is_over_budget(&error)
                    && let Some(needed) = Footprint::target(incoming.device()).beyond_budget()
                {
                    let error = never_fits(error, needed);
                    return cx.refuse(incoming, error, &Refusal::TooSmall.to_rejection());
                }
                if error.kind() != ErrorKind::NotFound {
                    self.target.make_room(cx.now(), &mut self.serving.io(cx));
                }
                return cx.refuse(incoming, error, &Refusal::Busy.to_rejection());
            }
        };
        cx.accept(incoming, link.connection, &[]);
        self.roles.insert(link.connection, Role::Accepted(hello.path));
        self.serving.links.insert(hello.path, link);
        self.target.handle_accepted(cx.now(), hello.path);
        Ok(())
    }

    fn create_accepted(&mut self, cx: &mut Context<'_>, incoming: &Incoming) -> Result<Link> {
        let registry = &self.shared.registry;
        if registry.is_shortcut(incoming.device()) && registry.shortcut().is_none() {
            return Err(Error::new(ErrorKind::NotFound, "shm is not on offer now"));
        }
        let card = registry.card(incoming.device())?;
        let _headroom = self.serving.owner.charge(self.serving.headroom())?;
        let peer = incoming.peer_addr();
        let meter = || self.served_traffic.meter(peer.ip());
        Link::create(cx, card, self.config.accepting(), REQUEST_BYTES, peer, meter)
    }
}

pub(super) struct Io<'a, 'b> {
    serving: &'a mut Serving,
    cx: &'a mut Context<'b>,
}

impl TargetIo for Io<'_, '_> {
    type Lease = Lent;
    type Key = LiveKey;

    fn send(&mut self, path: PathId, reply: &Reply) {
        let Serving { links, scratch, .. } = self.serving;
        scratch.clear();
        reply.encode(scratch);
        if let Some(link) = links.get_mut(&path) {
            link.send(self.cx, scratch);
        }
    }

    fn close(&mut self, path: PathId, cause: Error) {
        if let Some(link) = self.serving.links.get(&path) {
            self.cx.close(link.connection, cause);
        }
    }

    fn open_key(&mut self, path: PathId, lease: &Lent) -> Result<(Key, LiveKey), Refusal> {
        let link = &self.serving.links[&path];
        let span = lease.span.start as usize..lease.span.end as usize;
        let opened = lease.region.with_mr(&link.card, |mr| {
            let memory = mr.memory.slice(span)?;
            let (remote, live) = match mr.keying {
                Keying::Standing => (memory.remote(), LiveKey::Standing),
                Keying::Window => {
                    let loan =
                        self.cx.worker().lend_exposed(link.connection, &memory, lease.access)?;
                    (loan.remote(), LiveKey::Window(loan))
                }
                Keying::Registration => {
                    let own = memory.expose(&link.card.domain, lease.access)?;
                    (own.remote(), LiveKey::Registration(own))
                }
            };
            let key = Key {
                address: remote.address().wrapping_sub(lease.span.start),
                rkey: remote.key(),
                needs_flush: mr.needs_flush,
                distance: mr.distance,
            };
            Ok((key, live))
        });
        opened.map_err(|error| {
            if error.kind() == ErrorKind::QueueFull {
                return Refusal::Busy;
            }
            log::refused("a key", link.peer, &error);
            if error.kind() == ErrorKind::OverBudget { Refusal::Busy } else { Refusal::Failed }
        })
    }

    fn end_key(&mut self, path: PathId, lease: LeaseId, key: LiveKey) -> bool {
        match key {
            // If this fails, the lease stays until its path is destroyed.
            LiveKey::Registration(own) => own.deregister().is_ok(),
            // Keys end only in a call about their connection, so the context is on its card.
            LiveKey::Window(loan) => {
                let tag = self.serving.revoking.insert((path, lease));
                if self.cx.worker().revoke(loan, tag as u64).is_err() {
                    self.serving.revoking.remove(tag);
                }
                false
            }
            LiveKey::Standing => true,
        }
    }

    fn deliver(&mut self, lease: &Lent, message: Vec<u8>) -> Result<(), Refusal> {
        lease.deliver(message, &self.serving.owner)
    }

    fn ended(&mut self, mut lease: Lent, ending: Ending) {
        lease.ending = ending;
    }
}
