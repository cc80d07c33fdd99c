//! Traffic by peer: calls, bytes, errors, reconnects and latency. And [`refusals`] by limit.
//!
//! A transport keeps a [`Meter`] with each connection. Only that connection's thread writes to it,
//! so counting takes no lock, no atomic read-modify-write and no shared cache line. A [`report`] sums
//! each peer's meters, with what its closed connections had counted. `pinwise stat` and the metrics
//! of `pinwise-ops` show that report.
//!
//! ```
//! use std::time::Duration;
//! use pinwise_runtime::traffic::{self, Role, Traffic};
//!
//! let budget = pinwise::Budget::new(1 << 20);
//! let traffic = Traffic::new("echo", Role::Server, &budget);
//! let mut meter = traffic.meter([192, 0, 2, 7].into());
//! meter.received(100);
//! meter.sent(100);
//! meter.call(Duration::from_micros(12));
//!
//! let peers = traffic::report(&budget);
//! assert_eq!((peers[0].connections, peers[0].counts.calls), (1, 1));
//! ```

mod counts;
mod table;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    net::IpAddr,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use pinwise::Budget;
use pinwise_base::sync::lock;

pub use self::counts::{Counts, Latency};
use self::{
    counts::Cells,
    table::{Place, Table},
};

/// The peers of one [`Traffic`] that have a row each. The rest share one.
pub const MAX_PEERS: usize = 1024;

/// The limits of one [`Traffic`] whose refusals are counted apart.
const MAX_LIMITS: usize = 32;
/// Stands for any more limits, and for a cause that is no limit.
const OTHER_LIMIT: &str = "other";
/// What can refuse a connection of any protocol.
const COMMON_LIMITS: [&str; 6] =
    ["allow", "descriptors", "locked_memory", "max_handshakes", "memory", OTHER_LIMIT];

/// Which end of its connections this process is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Role {
    /// It accepts connections and answers calls.
    Server,
    /// It connects and calls.
    Client,
    /// Either end may connect and send, as in RDS.
    Node,
}

impl Role {
    /// Its name in tables, JSON and labels.
    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Client => "client",
            Self::Node => "node",
        }
    }
}

/// The table of one protocol's peers, in one role. Clones are the same table, and its rows end with
/// the last of them and of its meters.
///
/// It charges the budget as the owner `traffic`, about 500 bytes for a peer and 350 for a connection.
/// It never refuses a connection: if the budget has no room, a new peer is counted with the others, and
/// a new connection shares its peer's counters.
#[derive(Clone)]
pub struct Traffic(Arc<Shared>);

struct Shared {
    protocol: &'static str,
    role: Role,
    budget: Budget,
    /// Taken to open or close a meter, and for a report.
    table: Mutex<Table>,
}

static TABLES: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

impl Traffic {
    /// The table for these arguments, which is made if there is none. So a server's workers, or a
    /// process's clients, count into one without having to pass it around.
    pub fn new(protocol: &'static str, role: Role, budget: &Budget) -> Self {
        let mut tables = lock(&TABLES);
        tables.retain(|table| table.strong_count() > 0);
        let existing = tables
            .iter()
            .filter_map(Weak::upgrade)
            .find(|it| it.protocol == protocol && it.role == role && it.budget.is(budget));
        if let Some(shared) = existing {
            return Self(shared);
        }
        let table = Mutex::new(Table::new(budget.owner("traffic")));
        let shared = Arc::new(Shared { protocol, role, budget: budget.clone(), table });
        tables.push(Arc::downgrade(&shared));
        Self(shared)
    }

    /// Counts a new connection of `peer`, until the meter is dropped. It is also a reconnect if it takes
    /// the place of one that has ended.
    pub fn meter(&self, peer: IpAddr) -> Meter {
        let (place, cells) = lock(&self.0.table).open(peer.to_canonical(), Instant::now());
        Meter { cells, place, traffic: self.clone() }
    }

    /// Counts a failure while `peer` has no connection, and so no meter: a dial, or a call that waited
    /// for one. It takes the table's lock.
    #[cold]
    pub fn error(&self, peer: IpAddr) {
        lock(&self.0.table).add_error(peer.to_canonical(), Instant::now());
    }

    /// Counts a connection that `limit` has refused on a port that the runtime does not listen on. For
    /// the others, see [`Context::count_refusals`](crate::Context::count_refusals).
    #[cold]
    pub fn refused(&self, limit: Option<&'static str>) {
        lock(&self.0.table).add_refusals(limit.unwrap_or(OTHER_LIMIT), 1);
    }

    /// Lists the common limits and these from now on. A scraper sees no increase in a count that first
    /// appears with its first refusals.
    pub fn list_limits(&self, own: &[&'static str]) {
        let mut table = lock(&self.0.table);
        for limit in COMMON_LIMITS.iter().chain(own) {
            table.add_refusals(limit, 0);
        }
    }
}

impl fmt::Debug for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Traffic").field(&self.0.protocol).field(&self.0.role).finish()
    }
}

/// One connection's counters. Counting is a few plain stores; dropping takes the table's lock.
#[derive(Debug)]
pub struct Meter {
    cells: Arc<Cells>,
    place: Place,
    traffic: Traffic,
}

impl Meter {
    /// Counts payload that came from the peer, by Send or by RDMA.
    #[inline]
    pub fn received(&mut self, bytes: usize) {
        self.cells.add(&self.cells.received_bytes, bytes as u64);
    }

    /// Counts payload that went to the peer, by Send or by RDMA.
    #[inline]
    pub fn sent(&mut self, bytes: usize) {
        self.cells.add(&self.cells.sent_bytes, bytes as u64);
    }

    /// Counts a finished call. Take `latency` from two readings of [`Context::now`](crate::Context::now),
    /// which cost nothing.
    #[inline]
    pub fn call(&mut self, latency: Duration) {
        self.cells.add_latency(latency);
    }

    /// Counts a call that has no latency, such as a datagram.
    #[inline]
    pub fn message(&mut self) {
        self.cells.add(&self.cells.untimed_calls, 1);
    }

    /// Counts a call that failed, or a fault that ends the connection.
    #[inline]
    pub fn error(&mut self) {
        self.cells.add(&self.cells.errors, 1);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        lock(&self.traffic.0.table).close(self.place, Instant::now());
    }
}

/// One row of a [`report`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerTraffic {
    /// The name that its [`Traffic`] was given.
    pub protocol: &'static str,
    /// This process's end.
    pub role: Role,
    /// Its address, or None for the peers that have no row of their own.
    pub peer: Option<IpAddr>,
    /// Those that are open now.
    pub connections: u64,
    /// Connections that took the place of one that had ended.
    pub reconnects: u64,
    /// Of all its connections, open or closed.
    pub counts: Counts,
}

/// The traffic of every table that `budget` pays for, by protocol, role and address.
pub fn report(budget: &Budget) -> Vec<PeerTraffic> {
    let mut peers = Vec::new();
    for shared in tables_of(budget) {
        peers.extend(lock(&shared.table).report(shared.protocol, shared.role));
    }
    peers.sort_by_key(|row| (row.protocol, row.role, row.peer.is_none(), row.peer));
    peers
}

/// The connections of one protocol that one limit has refused.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Refusals {
    /// The name that its [`Traffic`] was given.
    pub protocol: &'static str,
    /// The [limit](pinwise::Error::limit), or `other` for any other cause.
    pub limit: &'static str,
    /// How many they are.
    pub count: u64,
}

/// The refused connections of every table that `budget` pays for, by protocol and limit.
pub fn refusals(budget: &Budget) -> Vec<Refusals> {
    let mut rows = Vec::new();
    for shared in tables_of(budget) {
        for (&limit, &count) in &lock(&shared.table).refusals {
            rows.push(Refusals { protocol: shared.protocol, limit, count });
        }
    }
    rows.sort_by_key(|row| (row.protocol, row.limit));
    rows
}

fn tables_of(budget: &Budget) -> Vec<Arc<Shared>> {
    let mut tables = Vec::from_iter(lock(&TABLES).iter().filter_map(Weak::upgrade));
    tables.retain(|shared| shared.budget.is(budget));
    tables
}
