//! The rows of one protocol's peers, and what they cost. Nothing here is on the data path.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{Charge, Owner};

use super::{MAX_LIMITS, MAX_PEERS, OTHER_LIMIT, PeerTraffic, Role, counts::Cells};

/// The budget is asked for this much at a time. The first step stays while the table does.
const STEP: usize = 4 << 10;
/// Cells in an `Arc`, whose header takes a cache line, with their entry in a half-full B-tree.
const METER_BYTES: usize = size_of::<Cells>() + 64 + 2 * size_of::<(u64, Arc<Cells>)>();
const ROW_BYTES: usize = METER_BYTES + 2 * size_of::<(Option<IpAddr>, Row)>();

/// How long a peer must have been gone before a full table forgets it. By then every scraper has its
/// last counts. Adding them to the others' row would show as a burst of traffic.
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(600);

/// Where a meter is listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// None is the row of the others.
    row: Option<IpAddr>,
    serial: u64,
}

struct Row {
    /// What closed connections have counted. Connections that have no cells of their own add to it too.
    base: Arc<Cells>,
    connections: u64,
    /// Connections that have ended, and whose place none has taken.
    vacant: u64,
    reconnects: u64,
    last_change: Instant,
}

pub(super) struct Table {
    rows: BTreeMap<Option<IpAddr>, Row>,
    /// The cells of open connections, so ordered that those of one row are together.
    meters: BTreeMap<Place, Arc<Cells>>,
    next_serial: u64,
    /// Refused connections, by the limit's name.
    pub(super) refusals: BTreeMap<&'static str, u64>,
    owner: Owner,
    steps: Vec<Charge>,
}

impl Table {
    pub(super) fn new(owner: Owner) -> Self {
        let steps = Vec::from_iter(owner.charge(STEP));
        Self {
            rows: BTreeMap::new(),
            meters: BTreeMap::new(),
            next_serial: 0,
            refusals: BTreeMap::new(),
            owner,
            steps,
        }
    }

    fn bytes(&self) -> usize {
        self.rows.len() * ROW_BYTES + self.meters.len() * METER_BYTES
    }

    /// Whether `more` bytes are paid for, or now have been.
    fn pay_for(&mut self, more: usize) -> bool {
        if self.bytes() + more > self.steps.len() * STEP {
            self.steps.extend(self.owner.charge(STEP));
        }
        self.bytes() + more <= self.steps.len() * STEP
    }

    /// Whether there is room for one more peer, if need be in place of one that has long been gone.
    fn make_room(&mut self, now: Instant) -> bool {
        let peers = self.rows.len() - usize::from(self.rows.contains_key(&None));
        if peers < MAX_PEERS {
            return self.pay_for(ROW_BYTES);
        }
        let gone = self.rows.iter().filter(|(peer, row)| peer.is_some() && row.connections == 0);
        match gone.map(|(&peer, row)| (row.last_change, peer)).min() {
            Some((since, peer)) if now - since >= FORGET_AFTER => self.rows.remove(&peer).is_some(),
            _ => false,
        }
    }

    /// The row that counts `peer`, with its key. It is made if there is none.
    fn row(&mut self, peer: IpAddr, now: Instant) -> (Option<IpAddr>, &mut Row) {
        let has_row = self.rows.contains_key(&Some(peer)) || self.make_room(now);
        let key = has_row.then_some(peer);
        let row = self.rows.entry(key).or_insert_with(|| Row {
            base: Arc::new(Cells::shared()),
            connections: 0,
            vacant: 0,
            reconnects: 0,
            last_change: now,
        });
        (key, row)
    }

    pub(super) fn add_error(&mut self, peer: IpAddr, now: Instant) {
        let (_, row) = self.row(peer, now);
        row.base.add(&row.base.errors, 1);
        row.last_change = now;
    }

    pub(super) fn add_refusals(&mut self, limit: &'static str, count: u64) {
        let has_row = self.refusals.contains_key(limit) || self.refusals.len() < MAX_LIMITS;
        *self.refusals.entry(if has_row { limit } else { OTHER_LIMIT }).or_default() += count;
    }

    pub(super) fn open(&mut self, peer: IpAddr, now: Instant) -> (Place, Arc<Cells>) {
        let serial = self.next_serial;
        self.next_serial += 1;
        let (key, row) = self.row(peer, now);
        let place = Place { row: key, serial };
        row.connections += 1;
        // Among the others, nobody knows whether it is the same peer that returns.
        if key.is_some() && row.vacant > 0 {
            row.vacant -= 1;
            row.reconnects += 1;
        }
        let mut cells = row.base.clone();
        if self.pay_for(METER_BYTES) {
            cells = Arc::default();
            self.meters.insert(place, cells.clone());
        }
        (place, cells)
    }

    pub(super) fn close(&mut self, place: Place, now: Instant) {
        let row = self.rows.get_mut(&place.row).expect("a row stays while it has a connection");
        row.connections -= 1;
        row.vacant += 1;
        row.last_change = now;
        if let Some(cells) = self.meters.remove(&place) {
            row.base.absorb(&cells);
        }
        self.steps.truncate(self.bytes().div_ceil(STEP));
    }

    pub(super) fn report(&self, protocol: &'static str, role: Role) -> Vec<PeerTraffic> {
        let report = |(&peer, row): (&Option<IpAddr>, &Row)| {
            let sum = Cells::default();
            sum.absorb(&row.base);
            let open = Place { row: peer, serial: 0 }..Place { row: peer, serial: u64::MAX };
            for (_, cells) in self.meters.range(open) {
                sum.absorb(cells);
            }
            let Row { connections, reconnects, .. } = *row;
            PeerTraffic { protocol, role, peer, connections, reconnects, counts: sum.read() }
        };
        self.rows.iter().map(report).collect()
    }
}
