//! The initiator's rules on real cards: dialling, and the work requests of a slice.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Instant};

use pinwise::{Error, ErrorKind, Remote, Request, Result};
use pinwise_runtime::{
    ConnectionMap, Context,
    traffic::{Role as TrafficRole, Traffic},
};
use rustc_hash::FxHashMap;

use super::{
    PROTOCOL, Role,
    link::{Link, SLICE_TAG},
};
use crate::{
    Config,
    cards::Registry,
    config::DEEP_PATHS,
    footprint::{Footprint, is_over_budget, never_fits},
    rails::Rail,
    raw::RawOrder,
    region::Registration,
    rules::{
        Direction,
        initiator::{InitiatorIo, Post},
        table::Table,
    },
    shared::random,
    transfer::Part,
    wire::{self, Claim, Hello, NoticeId, PathId, REPLY_BYTES},
};

/// The caller's side of a transfer.
pub(super) struct User {
    pub(super) part: Part,
    pub(super) work: Work,
    pub(super) started: Instant,
}

pub(super) enum Work {
    Move(Direction, Arc<Registration>),
    /// It waits for the peer's directory.
    LookUp(RawOrder),
}

pub(super) struct Dialled {
    pub(super) link: Link,
    pub(super) is_up: bool,
    is_deep: bool,
    /// The slices in flight, for the meter.
    slices: VecDeque<(Direction, u64)>,
    pub(super) bytes: u64,
}

impl Dialled {
    pub(super) fn count_slice(&mut self) {
        let Some((direction, bytes)) = self.slices.pop_front() else { return };
        self.bytes += bytes;
        match direction {
            Direction::Write => self.link.meter.sent(bytes as usize),
            Direction::Read => self.link.meter.received(bytes as usize),
        }
    }
}

/// The connections that were dialled, to all peers.
pub(super) struct Dialling {
    /// The ids are our own, so no peer can make them collide.
    pub(super) links: FxHashMap<PathId, Dialled>,
    /// Look-ups that have ended in the present pump, each with its directory.
    pub(super) found: Vec<(RawOrder, Part, Arc<Table>)>,
    /// A connection was refused for want of memory, which an idle peer may give up.
    pub(super) lacks_room: bool,
    registry: Arc<Registry>,
    config: Config,
    traffic: Traffic,
    deep_paths: usize,
    last_notice: NoticeId,
    scratch: Vec<u8>,
}

impl Dialling {
    pub(super) fn new(cx: &Context<'_>, registry: &Arc<Registry>, config: &Config) -> Result<Self> {
        Ok(Self {
            links: FxHashMap::default(),
            found: Vec::new(),
            lacks_room: false,
            registry: registry.clone(),
            config: config.clone(),
            traffic: Traffic::new(PROTOCOL, TrafficRole::Client, cx.endpoint().owner().budget()),
            deep_paths: 0,
            last_notice: NoticeId { sender: u64::from_ne_bytes(random()?), sequence: 0 },
            scratch: Vec::new(),
        })
    }

    pub(super) fn remove(&mut self, path: PathId) -> Option<Dialled> {
        self.links.remove(&path).inspect(|dialled| self.deep_paths -= usize::from(dialled.is_deep))
    }
}

/// Which devices lead to a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// It may be on this host, so its first rail alone is dialled, on `shm`.
    Shortcut,
    /// That has failed, and the rules have yet to be given the rails of the cards.
    Blocked,
    Cards,
}

/// What the rules are told of a dial on `shm` that has failed. It counts as no refusal by the peer.
pub(super) fn blocked(peer: SocketAddr, cause: &Error) -> Error {
    tracing::debug!(%peer, error = %cause, "cannot use shm, so the cards are dialled");
    Error::new(ErrorKind::Unreachable, cause.to_string())
}

/// One peer's view of the driver.
pub(super) struct Io<'a, 'b> {
    pub(super) dialling: &'a mut Dialling,
    pub(super) roles: &'a mut ConnectionMap<Role>,
    pub(super) cx: &'a mut Context<'b>,
    /// The engine has accepted connections, whose memory may come free.
    pub(super) is_serving: bool,
    pub(super) peer: usize,
    pub(super) rails: &'a [Rail],
    pub(super) route: &'a mut Route,
    /// The path that was dialled or used last, whose meter counts the transfers.
    pub(super) latest: &'a mut PathId,
}

impl Io<'_, '_> {
    fn try_dial(&mut self, Rail { source, peer }: Rail, claim: Claim) -> Result<PathId> {
        let dialling = &mut *self.dialling;
        let path = PathId::from_ne_bytes(random()?);
        let device = if *self.route == Route::Cards {
            self.cx.endpoint().route(source, peer)?
        } else {
            // `shm` has ports of its own, and only a ticket shows that the right engine has answered.
            let is_open = *self.route == Route::Shortcut && claim.is_secret();
            let shortcut = dialling.registry.shortcut().filter(|_| is_open);
            shortcut.ok_or_else(|| Error::new(ErrorKind::NotFound, "it is not on offer"))?
        };
        let card = dialling.registry.card(&device)?;
        let owner = card.domain.owner();
        let is_deep = dialling.deep_paths < DEEP_PATHS && owner.available() > 4 << 20;
        let mut config = dialling.config.dialling(&device, is_deep);
        if let Some(source) = source {
            config = config.source(SocketAddr::new(source, 0));
        }
        let mut cx = self.cx.on_device(&device)?;
        let meter = || dialling.traffic.meter(peer.ip());
        let link = Link::create(&mut cx, card, config, REPLY_BYTES, peer, meter);
        let link = link.map_err(|error| {
            let is_alone = dialling.links.is_empty() && !self.is_serving;
            let needed = (is_alone && is_over_budget(&error))
                .then(|| Footprint::initiator(&device).beyond_budget());
            match needed.flatten() {
                Some(needed) => never_fits(error, needed),
                None => error,
            }
        })?;
        cx.connect(link.connection, peer, &Hello { path, claim }.encode());
        self.roles.insert(link.connection, Role::Dialled { peer: self.peer, path });
        dialling.deep_paths += usize::from(is_deep);
        let dialled = Dialled { link, is_up: false, is_deep, slices: VecDeque::new(), bytes: 0 };
        dialling.links.insert(path, dialled);
        *self.latest = path;
        Ok(path)
    }
}

impl InitiatorIo for Io<'_, '_> {
    type User = User;

    fn dial(&mut self, rail: usize, claim: Claim) -> Result<PathId> {
        let rail = self.rails[rail];
        self.try_dial(rail, claim).map_err(|error| {
            if *self.route != Route::Cards {
                *self.route = Route::Blocked;
                return blocked(rail.peer, &error);
            }
            tracing::debug!(peer = %rail.peer, %error, "cannot dial");
            self.dialling.lacks_room |= error.kind() == ErrorKind::OverBudget;
            error
        })
    }

    fn close(&mut self, path: PathId, cause: Error) {
        self.cx.close(self.dialling.links[&path].link.connection, cause);
    }

    fn send(&mut self, path: PathId, request: &wire::Request) {
        let Dialling { links, scratch, .. } = self.dialling;
        scratch.clear();
        request.encode(scratch);
        links.get_mut(&path).expect("a path has a link").link.send(self.cx, scratch);
    }

    fn room(&mut self, path: PathId) -> usize {
        let link = &self.dialling.links[&path].link;
        self.cx.on_connection(link.connection).map_or(0, |mut cx| link.room(cx.worker()))
    }

    fn distance(&self, path: PathId, user: &User) -> u8 {
        let Work::Move(_, region) = &user.work else { return 0 };
        region
            .with_mr(&self.dialling.links[&path].link.card, |mr| Ok(mr.distance))
            .unwrap_or(u8::MAX)
    }

    fn post(&mut self, path: PathId, user: &User, post: Post<'_>) -> Result<()> {
        let Post { direction, key, pieces, confirms } = post;
        let Work::Move(_, region) = &user.work else { unreachable!("a look-up posts nothing") };
        let dialled = self.dialling.links.get_mut(&path).expect("a path has a link");
        dialled.slices.push_back((direction, pieces.iter().map(|piece| piece.len).sum()));
        *self.latest = path;
        let Link { connection, ref card, .. } = dialled.link;
        let mut cx = self.cx.on_connection(connection).expect("it has just had room");
        let worker = cx.worker();
        let remote =
            |offset: u64, len| Remote::new(key.address.wrapping_add(offset), key.rkey, len);
        let ends_in_read = direction == Direction::Write
            && confirms
            && (key.needs_flush || card.completes_early());
        region.with_mr(card, |mr| {
            for (index, piece) in pieces.iter().enumerate() {
                let len = piece.len as usize;
                let local = mr.memory.part(piece.local as usize..piece.local as usize + len)?;
                let request = match direction {
                    Direction::Write => Request::write(local, remote(piece.remote, len)),
                    Direction::Read => Request::read(local, remote(piece.remote, len)),
                };
                let is_last = index + 1 == pieces.len() && !ends_in_read;
                let tag = if is_last { SLICE_TAG } else { 0 };
                worker.post(connection, request.signalled(is_last).tag(tag))?;
            }
            Ok(())
        })?;
        // A read is answered only once the writes before it are placed.
        match pieces.last().filter(|_| ends_in_read) {
            Some(last) if key.needs_flush => {
                let read = Request::read(&card.flush_sink, remote(last.remote, 1));
                worker.post(connection, read.tag(SLICE_TAG))?;
            }
            Some(_) => {
                worker.post(connection, Request::read((), Remote::default()).tag(SLICE_TAG))?
            }
            None => {}
        }
        Ok(())
    }

    fn notice_id(&mut self) -> NoticeId {
        self.dialling.last_notice.sequence += 1;
        self.dialling.last_notice
    }

    fn finish(&mut self, user: User, outcome: Result<Option<Arc<Table>>>) {
        let User { part, work, started } = user;
        let meter = self.dialling.links.get_mut(self.latest).map(|dialled| &mut dialled.link.meter);
        match (work, outcome) {
            (Work::LookUp(order), Ok(Some(directory))) => {
                self.dialling.found.push((order, part, directory));
            }
            (_, Ok(_)) => {
                if let Some(meter) = meter {
                    meter.call(self.cx.now() - started);
                }
                part.finish(Ok(()));
            }
            (work, Err(error)) => {
                if let Some(meter) = meter {
                    meter.error();
                }
                let attempt = match work {
                    Work::Move(Direction::Write, _) => "cannot write to",
                    Work::Move(Direction::Read, _) => "cannot read from",
                    Work::LookUp(_) => "cannot list the regions of",
                };
                part.finish(Err(error.context(format_args!("{attempt} {}", self.rails[0].peer))));
            }
        }
    }
}
