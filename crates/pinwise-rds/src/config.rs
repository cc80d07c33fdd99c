//! A node's settings, and the sizes that follow from them.
//!
//! The sizes are worked out once, when the node starts, from what its budget has left.

use std::time::Duration;

use pinwise::{
    ConnectionConfig, Demand, Device, Error, ErrorKind, Features, Inline, Pool, Result, Transport,
    Worker,
};
use pinwise_runtime::{AdmissionConfig, ReceiveConfig, RuntimeConfig, time::FOREVER};

use crate::{
    MAX_MESSAGE,
    protocol::{HISTORY_BYTES, PATH_BYTES},
    wire::{self, FRAGMENT, HEADER, LONG_FRAGMENT},
};

/// Headers and congestion maps that are set aside, so that a full budget stops neither.
pub(crate) const SPARE_HEADERS: usize = 256;
pub(crate) const SPARE_MAPS: usize = 4;

/// With an acknowledgement and the keepalive, this fills a pinned send queue of 32.
const PINNED_DEPTH: u32 = 29;
/// That drains between two refills. This takes a largest message nearly whole, and fills a queue of 256.
const DEEP_DEPTH: u32 = 253;
/// A QP cannot be deepened, so only a node's first few get that depth: one for each so many bytes of its budget.
const MOST_DEEP_QUEUES: usize = 4;
const ROOM_FOR_DEEP_QUEUE: usize = 4 << 20;
/// Where the processor moves the bytes, the depth is also what one system call can carry.
const FREE_DEPTH: u32 = 126;
const MOST_RECEIVES: usize = 1024;
const LEAST_RECEIVES: usize = 32;
/// The receives of a node that takes long fragments, which are 8 MiB.
const LONG_RECEIVES: usize = 128;
/// A connection's credits where the device has RNR retries. No receive is set aside for them.
const SHARED_CREDITS: u32 = 128;
/// Its credits elsewhere, each with a receive of its own.
const OWN_CREDITS: u32 = 16;
/// What a connection may have unacknowledged on the wire. One default send buffer holds less.
const WINDOW: usize = 2 << 20;
/// The shortest message that is offered. A loan and a round trip cost more than fewer fragments do.
const LEAST_OFFER: usize = 256 << 10;
/// A shallower send queue could fill with a loan's requests, and no signalled Send among them.
const LEAST_OFFER_DEPTH: u32 = 16;
/// One for each service level, however small the budget.
const LEAST_HISTORIES_PER_HOST: usize = 16;
/// A socket priority above this takes a privilege.
const MOST_PRIORITY: u8 = 6;

/// The settings of a [`Node`](crate::Node).
#[derive(Clone, Debug)]
#[must_use]
pub struct NodeConfig {
    pub(crate) runtime: RuntimeConfig,
    credits: bool,
    pub(crate) transient: bool,
    send_depth: Option<u32>,
    pub(crate) port: Option<u16>,
    max_connections: usize,
    peer_timeout: Duration,
    linger: Duration,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            runtime: RuntimeConfig::new(),
            credits: false,
            transient: false,
            send_depth: None,
            port: None,
            max_connections: 4096,
            peer_timeout: Duration::from_secs(10),
            linger: Duration::from_secs(10),
        }
    }
}

impl NodeConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The worker's settings: the peers to admit, unfinished handshakes, its core and its spinning.
    pub fn runtime(self, runtime: RuntimeConfig) -> Self {
        Self { runtime, ..self }
    }

    /// Grants and obeys credits with peers that have them on too, as Linux does with
    /// `net.rds.ib.flow_control`. They are off by default. A device without
    /// [`Features::RNR_RETRY`] always has them, and each connection there holds 16 receives.
    pub fn flow_control(self, flow_control: bool) -> Self {
        Self { credits: flow_control, ..self }
    }

    /// Marks the node as a tool's, which may hold an address while its service is down. Off by default.
    ///
    /// A message to a port with no socket then closes its connection unacknowledged, so that the peer
    /// keeps it for the service. Otherwise such a message is acknowledged and dropped.
    pub fn transient(self, transient: bool) -> Self {
        Self { transient, ..self }
    }

    /// The send queue's depth: fragments that a connection has in flight, at least 1. The
    /// default is 29 where queues are pinned, at up to 256 bytes each, and 126 on `soft`. By default a
    /// card with RNR retries also gives 253 to up to four connections at a time, one for each 4 MiB of the budget.
    #[doc(alias("max_send_wr"))]
    pub fn send_depth(self, fragments: u32) -> Self {
        Self { send_depth: Some(fragments), ..self }
    }

    /// The connection manager's port at both ends, in place of Linux's 18634 for IPv4 and 16385 for
    /// IPv6.
    pub fn port(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    /// The most connections, up or down; 4096 by default. At the limit one that is down with nothing
    /// to send makes way, and only the numbers of the messages that it delivered are kept. If there is
    /// none, sends to new peers fail and new peers are rejected. New peers are also rejected while
    /// connections fill their part of the budget, and none is idle.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// How long a peer may take to accept, stay silent, or pause within a message; 10 s by default.
    /// Then its connection is closed, and made again if there is something to send. A connection that
    /// has been idle for this long makes way for a newcomer that finds no room.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self { peer_timeout, ..self }
    }

    /// How long the messages of a closed socket keep a peer that is down being dialled; 10 s by default.
    pub fn linger(self, linger: Duration) -> Self {
        Self { linger, ..self }
    }

    /// Works out the sizes for `device`, from what is left of its owner's budget.
    pub(crate) fn sizes(&self, device: &Device) -> Result<Sizes> {
        if self.send_depth == Some(0) || self.port == Some(0) || self.peer_timeout.is_zero() {
            let message = "an RDS node's send depth, port and peer timeout must be above 0";
            return Err(Error::invalid_input(message));
        }
        if device.capabilities().max_segments < 2 {
            let message =
                format!("RDS needs two segments in a Send, which {} lacks", device.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let room = device.domain().available();
        let pins = device.supports(Features::PINS_MEMORY);
        let has_rnr_retry = device.supports(Features::RNR_RETRY);
        let depth = self.send_depth.unwrap_or(if pins { PINNED_DEPTH } else { FREE_DEPTH });
        let receives_of = |fragment| room / 4 / Pool::slot_size(HEADER + fragment);
        // Where the processor moves the bytes, a fragment costs it as much as its 4 KiB do.
        let takes_long_fragments = device.supports(Features::HOST_PROGRESS)
            && has_rnr_retry
            && receives_of(LONG_FRAGMENT) >= LONG_RECEIVES;
        let receives = if takes_long_fragments {
            LONG_RECEIVES
        } else {
            receives_of(FRAGMENT).clamp(LEAST_RECEIVES, MOST_RECEIVES)
        };

        // Otherwise each offer would cost a registration.
        let lends_cheaply = device.supports(Features::WINDOWS_TYPE_2);
        let reads_cheaply = !device.supports(Features::READS_NEED_REMOTE_WRITE);

        let histories = room / 32 / HISTORY_BYTES;

        // Without retries, credits keep fewer fragments in flight than any queue takes.
        let may_be_deep = pins
            && has_rnr_retry
            && self.send_depth.is_none()
            && device.capabilities().max_queue_depth > deep_demand().send_depth();

        let mut sizes = Sizes {
            demand: demand(depth),
            deep_queues: if may_be_deep {
                MOST_DEEP_QUEUES.min(room / ROOM_FOR_DEEP_QUEUE)
            } else {
                0
            },
            // A header alone. Any more doubles each entry of rxe's ring.
            inline: if pins { 48 } else { 256 },
            receives: receives as u32,
            headroom: (room / 4).min(MAX_MESSAGE + MAX_MESSAGE / 4),
            limits: Limits {
                credits: if has_rnr_retry {
                    self.credits.then_some(SHARED_CREDITS)
                } else {
                    Some(OWN_CREDITS)
                },
                has_rnr_retry,
                transient: self.transient,
                least_offer: (lends_cheaply && depth >= LEAST_OFFER_DEPTH).then_some(LEAST_OFFER),
                takes_offers: reads_cheaply,
                takes_long_fragments,
                send_buffer: (room / 16).min(1 << 20),
                receive_buffer: (room / 16).min(4 << 20),
                unacknowledged: room / 4,
                window: WINDOW,
                overrun: (room / 2).min(256 << 20),
                connections: self.max_connections,
                resting_paths: room / 32 / PATH_BYTES,
                histories,
                histories_per_host: (histories / 8).max(LEAST_HISTORIES_PER_HOST),
                admission: AdmissionConfig::new(room, 0),
                peer_timeout: self.peer_timeout.min(FOREVER),
                linger: self.linger.min(FOREVER),
            },
        };
        sizes.limits.admission = sizes.admission(device)?;
        Ok(sizes)
    }
}

fn demand(depth: u32) -> Demand {
    Demand::new(depth).sends("fragment", 1).extra_sends("acknowledgement", 1)
}

pub(crate) fn deep_demand() -> Demand {
    demand(DEEP_DEPTH)
}

/// What the protocol keeps to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// What each peer is granted, if credits are on.
    pub(crate) credits: Option<u32>,
    /// Whether a Send that finds no receive is tried again (RNR retry).
    pub(crate) has_rnr_retry: bool,
    pub(crate) transient: bool,
    /// The shortest message that is offered to a peer that takes offers, if any is. Above a fragment.
    pub(crate) least_offer: Option<usize>,
    pub(crate) takes_offers: bool,
    /// A peer is told of this only if this end takes offers too.
    pub(crate) takes_long_fragments: bool,
    /// A new socket's.
    pub(crate) send_buffer: usize,
    pub(crate) receive_buffer: usize,
    /// What all sockets together may have sent, which leaves room to reconnect for it. As much again
    /// may be held back for congested ports.
    pub(crate) unacknowledged: usize,
    /// What a connection may have on its way, and send on to ports that it has learnt are congested.
    pub(crate) window: usize,
    /// What all sockets together may hold beyond their receive buffers.
    pub(crate) overrun: usize,
    pub(crate) connections: usize,
    /// From this many paths up, one that is down and idle makes way for each new one.
    pub(crate) resting_paths: usize,
    /// The histories that are kept of paths which have made way.
    pub(crate) histories: usize,
    /// The part of those that one host may cause.
    pub(crate) histories_per_host: usize,
    /// How many connections the budget has room for.
    pub(crate) admission: AdmissionConfig,
    pub(crate) peer_timeout: Duration,
    pub(crate) linger: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Sizes {
    pub(crate) demand: Demand,
    /// How many connections at a time have [`deep_demand`] instead.
    pub(crate) deep_queues: usize,
    inline: u32,
    /// The cap of the shared receives.
    pub(crate) receives: u32,
    /// What a new connection must leave of the budget, or no message might fit.
    pub(crate) headroom: usize,
    pub(crate) limits: Limits,
}

impl Limits {
    pub(crate) fn longest_fragment(&self) -> usize {
        if self.takes_long_fragments { LONG_FRAGMENT } else { FRAGMENT }
    }
}

impl Sizes {
    /// One receive: a header and a fragment.
    pub(crate) fn receive_len(&self) -> usize {
        HEADER + self.limits.longest_fragment()
    }

    fn admission(&self, device: &Device) -> Result<AdmissionConfig> {
        let own_receives =
            self.limits.credits.filter(|_| !ReceiveConfig::shares_queue_by_default(device));
        let receive = Pool::slot_size(self.receive_len());
        let receives = own_receives.map_or(0, |credits| credits as usize + 1) * receive;
        let admission =
            AdmissionConfig::for_device(device, &self.connection(), receives, PATH_BYTES)?;
        let worker = match self.deep_queues {
            0 => Worker::estimate(device),
            count => self.connection().demand(&deep_demand()).estimate(device, count, Some(1))?,
        };
        // A largest message in each direction, with the receives at their cap.
        let busy = worker + 2 * self.headroom + self.receives as usize * receive;
        Ok(admission.largest(busy.min(admission.room() / 4 * 3)))
    }

    pub(crate) fn connection(&self) -> ConnectionConfig {
        let timeout = self.limits.peer_timeout;
        (ConnectionConfig::new().demand(&self.demand))
            .send_segments(2)
            .inline(Inline::UpTo(self.inline))
            .connect_timeout(timeout)
            .peer_timeout(timeout)
    }

    /// With as much of a type of service and its level as `device` can set.
    pub(crate) fn connection_for(&self, device: &Device, tos: u8) -> ConnectionConfig {
        match service_level(device, tos) {
            Some(level) => self.connection().tos(tos).service_level(level),
            None => self.connection(),
        }
    }
}

/// The level that `device` can set for a type of service.
pub(crate) fn service_level(device: &Device, tos: u8) -> Option<u8> {
    let level = wire::service_level(tos);
    match device.info().transport {
        Transport::InfiniBand => Some(level),
        _ if device.supports(Features::SHARED_MEMORY) => None,
        _ => device.supports(Features::HOST_PROGRESS).then_some(level.min(MOST_PRIORITY)),
    }
}
