//! The state machine: ports, paths and their connections, with no clock and no I/O.
//!
//! A *path* is all that is known of one local address, remote address and type of service. It outlives
//! the connections that carry it, one at a time. Inputs are `handle_*`, outputs
//! are `poll_*`, and time is an argument. Sockets call the methods in [`sockets`].

mod admission;
mod answers;
mod connections;
mod credits;
mod exchanges;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod history;
mod offers;
mod outbox;
mod ports;
mod receive;
mod records;
mod report;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(unused, reason = "the rest serves its tests"))]
mod simulation;
mod sockets;
mod transmit;

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    time::Instant,
};

use pinwise::{Charge, Error, Frozen, Pool};
use pinwise_runtime::{
    Admission, Backoff, Share,
    traffic::{Meter, Role, Traffic},
};
use slab::Slab;

use self::{
    answers::Answers,
    credits::Credits,
    exchanges::{Exchanges, HeldAcks},
    history::{Archive, History},
    outbox::Outbox,
    ports::{Host, Ports},
    receive::Assembly,
};
pub(crate) use self::{
    offers::Fetch,
    ports::{PortId, Wakers, Wakeup},
    records::{HISTORY_BYTES, PATH_BYTES, port_bytes},
    sockets::{Blocked, Bound, QueuedMessage},
};
use crate::{
    config::Limits,
    info::Counters,
    rdma::{Lease, Work},
    wire::{Header, MAP, PrivateData, map_bit},
};

/// What a message counts for in a socket's buffer. Its records count too, so empty ones are bounded.
pub(crate) fn cost(len: usize) -> usize {
    const RECORDS: usize = 192;
    len + RECORDS
}

/// Names a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub(crate) local: IpAddr,
    pub(crate) remote: IpAddr,
    pub(crate) tos: u8,
}

/// Names one connection of a path. Inputs about one that has been replaced are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PathConnection {
    path: usize,
    serial: u64,
}

/// What the driver is to do.
#[derive(Debug)]
pub(crate) enum Action {
    /// Connect, and report with `handle_connected` or `handle_closed`.
    Dial(PathConnection, PrivateData),
    /// End the connection. No report is needed.
    Close(PathConnection, Error),
    /// Post what `poll_frame` gives.
    Transmit(PathConnection),
}

/// One request for a send queue.
pub(crate) enum Frame {
    Send {
        header: Header,
        payload: Option<Frozen>,
        /// The peer must wake for it.
        solicited: bool,
        /// It must wait for the read before it.
        fenced: bool,
        /// Nothing is queued behind it.
        ends_burst: bool,
    },
    Rdma(Work),
    /// Lend this message to the peer, and report with `handle_lent` before the next frame.
    Lend(Frozen),
    /// Read the rest of a message, and report with `handle_fetched`.
    Fetch(Fetch),
}

enum State {
    /// It is dialled once there is something to send and this time has come.
    Down(Option<Instant>),
    Dialling {
        /// A request of the peer's has been turned down in favour of this one.
        has_won: bool,
    },
    /// With the peer's credits.
    Accepting(u32),
    Up(Box<Session>),
}

/// What lasts for one connection only.
struct Session {
    credits: Credits,
    /// The last message that arrived on this connection. One from an earlier connection may have been
    /// an earlier process's, and would acknowledge what this one has yet to send.
    ack: Option<u64>,
    /// When that must be told, even with nothing else to send.
    ack_due: Option<Instant>,
    /// That time is in `Protocol::held_acks`.
    holds_ack: bool,
    exchanges: Exchanges,
    assembly: Option<Assembly>,
    peer_takes_offers: bool,
    /// The longest fragment that the peer takes.
    fragment: usize,
    /// None while the peer has no congested port.
    peer_map: Option<PeerMap>,
    /// The peer has not been sent this end's latest map.
    map_is_stale: bool,
    /// What is left of the map that is being sent.
    map_rest: Option<Frozen>,
    /// When a fragment last came or went. The first is this end's map.
    active_at: Option<Instant>,
    meter: Meter,
}

/// A peer's congested ports, as bits.
struct PeerMap {
    bits: Box<[u8; MAP]>,
    _charge: Charge,
}

impl State {
    /// Says whether the peer has a port congested.
    fn congested(&self) -> impl Fn(u16) -> bool {
        let map = match self {
            State::Up(session) => session.peer_map.as_ref(),
            _ => None,
        };
        move |port| {
            let (byte, bit) = map_bit(port);
            map.is_some_and(|map| map.bits[byte] & bit != 0)
        }
    }
}

struct Path {
    key: Key,
    host: usize,
    /// Of its latest connection.
    serial: u64,
    state: State,
    outbox: Outbox,
    history: History,
    backoff: Backoff,
    /// Its place among the connections, until it is down with nothing to send. One that this end
    /// dials may do without.
    share: Option<Share>,
    /// It is in `Protocol::ready`.
    is_ready: bool,
    connects: u64,
    /// Why its last connection ended.
    last_error: Option<Error>,
    _charge: Charge,
}

pub(crate) struct Protocol {
    limits: Limits,
    admission: Admission,
    pub(crate) traffic: Traffic,
    pool: Pool,
    spare_maps: Pool,
    /// `poll_frame` found no memory for a congestion map.
    lacks_map: bool,
    hosts: Vec<Host>,
    ports: Ports,
    paths: Slab<Path>,
    by_key: BTreeMap<Key, usize>,
    archive: Archive,
    /// The regions that are lent, by key, each with its socket.
    leases: BTreeMap<u32, (PortId, Lease)>,
    /// The paths that may have something to do.
    ready: VecDeque<usize>,
    closes: VecDeque<(PathConnection, Error)>,
    /// No path's deadline is earlier, but for those in `held_acks`.
    deadline: Option<Instant>,
    held_acks: HeldAcks,
    /// Above every sequence number of an earlier process, and of a path that was forgotten.
    first_sequence: u64,
    /// The serial number of the latest connection, on any path.
    last_serial: u64,
    /// None until a round of pings has begun.
    answers: Option<Answers>,
    random: fastrand::Rng,
    /// Why nothing more can be sent.
    refusal: Option<Error>,
    /// Nothing more will arrive either.
    stopped: bool,
    pub(crate) counters: Counters,
}

impl Protocol {
    pub(crate) fn new(
        limits: Limits,
        [pool, spare_maps]: [Pool; 2],
        first_sequence: u64,
        seed: u64,
    ) -> Self {
        Self {
            limits,
            admission: Admission::new(limits.admission),
            traffic: Traffic::new("rds", Role::Node, pool.owner().budget()),
            lacks_map: false,
            pool,
            spare_maps,
            hosts: Vec::new(),
            ports: Ports::default(),
            paths: Slab::new(),
            by_key: BTreeMap::new(),
            archive: Archive::default(),
            leases: BTreeMap::new(),
            ready: VecDeque::new(),
            closes: VecDeque::new(),
            deadline: None,
            held_acks: HeldAcks::new(),
            first_sequence,
            last_serial: 0,
            answers: None,
            random: fastrand::Rng::with_seed(seed),
            refusal: None,
            stopped: false,
            counters: Counters::default(),
        }
    }

    /// Whether `poll_action` may have something.
    pub(crate) fn has_work(&self) -> bool {
        !self.ready.is_empty() || !self.closes.is_empty()
    }

    /// When `handle_timeout` is due.
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let held = self.held_acks.front().map(|&(due, _)| due);
        self.deadline.into_iter().chain(held).min()
    }

    fn wake_at(&mut self, time: Instant) {
        self.deadline = Some(self.deadline.map_or(time, |earlier| earlier.min(time)));
    }

    fn mark_ready(&mut self, path: usize) {
        if !std::mem::replace(&mut self.paths[path].is_ready, true) {
            self.ready.push_back(path);
        }
    }

    fn is_current(&self, conn: PathConnection) -> bool {
        let is_it =
            |path: &Path| path.serial == conn.serial && !matches!(path.state, State::Down(_));
        self.paths.get(conn.path).is_some_and(is_it)
    }
}
