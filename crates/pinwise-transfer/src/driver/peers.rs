//! The peers that an engine has dialled, and which of them need a turn.
//!
//! A peer that is idle costs a turn nothing: only those with an input or a due alarm are visited.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::Arc,
    time::Instant,
};

use pinwise::Error;
use pinwise_runtime::Context;
use slab::Slab;

use super::{
    State,
    dialling::{Io, Route, User, Work},
};
use crate::{
    rails::Rail,
    raw::RawOrder,
    region::Registration,
    rules::initiator::{Order, Peer},
    ticket::Addresses,
    transfer::Part,
    wire::PathId,
};

struct Entry {
    rules: Peer<User>,
    addresses: Addresses,
    rails: Vec<Rail>,
    route: Route,
    seed: u64,
    latest: PathId,
    /// Its place in the set of alarms.
    alarm: Option<Instant>,
    is_touched: bool,
}

#[derive(Default)]
pub(super) struct Peers {
    entries: Slab<Entry>,
    by_addresses: HashMap<Addresses, usize>,
    alarms: BTreeSet<(Instant, usize)>,
    touched: Vec<usize>,
}

impl Peers {
    /// A peer's rules, for an input. They are pumped at the end of the turn.
    pub(super) fn touch(&mut self, index: usize) -> &mut Peer<User> {
        let entry = &mut self.entries[index];
        if !mem::replace(&mut entry.is_touched, true) {
            self.touched.push(index);
        }
        &mut entry.rules
    }

    /// Has a peer dialled by the cards, as `shm` has failed.
    pub(super) fn block_shortcut(&mut self, index: usize) {
        self.entries[index].route = Route::Blocked;
    }

    pub(super) fn find(&self, addresses: &Addresses) -> Option<usize> {
        self.by_addresses.get(addresses).copied()
    }

    pub(super) fn users(&self) -> impl Iterator<Item = &User> {
        self.entries.iter().flat_map(|(_, entry)| entry.rules.users())
    }

    /// Ends the transfers, to any peer, that `picks` picks.
    pub(super) fn cancel(&mut self, now: Instant, cause: &Error, picks: impl Fn(&User) -> bool) {
        let hit = self.entries.iter().filter(|(_, entry)| entry.rules.users().any(&picks));
        for index in hit.map(|(index, _)| index).collect::<Vec<_>>() {
            self.touch(index).cancel(now, cause, &picks);
        }
    }

    pub(super) fn alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|&(alarm, _)| alarm)
    }
}

impl State {
    /// The peer of these addresses, which is added if it is new.
    pub(super) fn peer(&mut self, cx: &Context<'_>, addresses: Addresses) -> usize {
        if let Some(index) = self.peers.find(&addresses) {
            return index;
        }
        let rails = self.host.rails(&addresses);
        let seed = self.shared.id.wrapping_add(self.peers.entries.vacant_key() as u64);
        let owner = cx.endpoint().owner();
        let is_near = self.host.may_hold(&addresses) && self.shared.registry.shortcut().is_some();
        let (route, count) =
            if is_near { (Route::Shortcut, 1) } else { (Route::Cards, rails.len()) };
        let index = self.peers.entries.insert(Entry {
            rules: Peer::new(cx.now(), count, self.config.timeouts(), seed, owner),
            addresses: addresses.clone(),
            rails,
            route,
            seed,
            latest: 0,
            alarm: None,
            is_touched: false,
        });
        self.peers.by_addresses.insert(addresses, index);
        index
    }

    pub(super) fn start_transfer(
        &mut self,
        now: Instant,
        peer: usize,
        order: Order,
        region: Arc<Registration>,
        part: Part,
    ) {
        let rules = self.peers.touch(peer);
        // The region's withdrawal may have overtaken this, and then must not have missed it.
        if let Err(error) = region.check_open() {
            return part.finish(Err(error));
        }
        let direction = order.plan.as_ref().expect("only a look-up has no plan").direction;
        rules.start(now, order, User { part, work: Work::Move(direction, region), started: now });
    }

    pub(super) fn start_look_up(&mut self, now: Instant, peer: usize, order: RawOrder, part: Part) {
        let look_up = order.look_up();
        self.peers.touch(peer).start(
            now,
            look_up,
            User { part, work: Work::LookUp(order), started: now },
        );
    }

    fn with_peer(
        &mut self,
        cx: &mut Context<'_>,
        peer: usize,
        apply: impl FnOnce(&mut Peer<User>, &mut Io<'_, '_>),
    ) {
        let Entry { rules, rails, route, latest, .. } = &mut self.peers.entries[peer];
        apply(
            rules,
            &mut Io {
                dialling: &mut self.dialling,
                roles: &mut self.roles,
                is_serving: !self.serving.links.is_empty(),
                cx,
                peer,
                rails,
                route,
                latest,
            },
        );
    }

    pub(super) fn ring_peers(&mut self, cx: &mut Context<'_>) {
        let now = cx.now();
        while let Some(&(_, peer)) = self.peers.alarms.first().filter(|&&(at, _)| at <= now) {
            self.peers.alarms.pop_first();
            self.peers.entries[peer].alarm = None;
            self.peers.touch(peer);
            self.with_peer(cx, peer, |rules, io| rules.handle_timer(now, io));
        }
    }

    /// Lets each peer that has had an input act on it.
    pub(super) fn pump_peers(&mut self, cx: &mut Context<'_>) {
        let now = cx.now();
        while let Some(peer) = self.peers.touched.pop() {
            self.peers.entries[peer].is_touched = false;
            self.with_peer(cx, peer, |rules, io| rules.pump(now, io));
            let entry = &mut self.peers.entries[peer];
            if entry.route == Route::Blocked {
                entry.route = Route::Cards;
                entry.rules.replace_rails(now, entry.rails.len(), entry.seed);
                self.peers.touch(peer);
            }
            self.split_found(now, peer);
            if mem::take(&mut self.dialling.lacks_room) {
                self.disconnect_idlest(cx);
            }
            let Peers { entries, alarms, by_addresses, .. } = &mut self.peers;
            let entry = &mut entries[peer];
            let is_spent = entry.rules.is_spent() && !entry.is_touched;
            let alarm = entry.rules.alarm().filter(|_| !is_spent);
            if alarm != entry.alarm {
                if let Some(old) = mem::replace(&mut entry.alarm, alarm) {
                    alarms.remove(&(old, peer));
                }
                alarms.extend(alarm.map(|alarm| (alarm, peer)));
            }
            if is_spent {
                by_addresses.remove(&entries.remove(peer).addresses);
            }
        }
    }

    /// Turns the raw batches that have got their peer's directory into transfers.
    fn split_found(&mut self, now: Instant, peer: usize) {
        for (mut order, part, directory) in mem::take(&mut self.dialling.found) {
            match order.split(&directory) {
                Ok(transfers) => {
                    for (order, region) in transfers {
                        self.start_transfer(now, peer, order, region, part.sibling());
                    }
                    part.finish(Ok(()));
                }
                // The peer may have registered the region since.
                Err(_) if !order.is_fresh => {
                    order.is_fresh = true;
                    self.start_look_up(now, peer, order, part);
                }
                Err(error) => part.finish(Err(error)),
            }
        }
    }

    fn disconnect_idlest(&mut self, cx: &mut Context<'_>) {
        let entries = self.peers.entries.iter();
        let idle = entries.filter_map(|(index, entry)| Some((entry.rules.idle_since()?, index)));
        if let Some((_, peer)) = idle.min() {
            self.with_peer(cx, peer, |rules, io| rules.disconnect(io));
        }
    }
}
