//! The settings of a connection: the attributes of its QP, and of its path.
//!
//! They are plain values here. Creating and connecting check them against the device.

use std::{net::SocketAddr, time::Duration};

use pinwise_verbs::ConnectOptions;

use super::{SharedReceives, handles::SharedId};
use crate::{Demand, Domain, Inline, Mtu, ServiceType};

/// With the slot that the keepalive takes, this fills a ring of 64: devices round queues up to a
/// power of two, some to one less.
const DEFAULT_DEPTH: u32 = 62;

/// The most that fits mlx5's smallest slot, of 256 bytes. Any more would double its default ring.
const DEFAULT_INLINE: u32 = 60;

/// The attributes of a QP (`ibv_qp_init_attr`, `ibv_qp_attr`): the settings of one end of a
/// connection.
///
/// Defaults step down to what the device grants. A value that is set and does not fit, or that the
/// device cannot honour, is an error that says so.
///
/// Queues are charged to the budget as if full: about 40 KiB a connection with the default depths,
/// on `soft` too. For a thousand connections, set the depths that your protocol needs, and check
/// the sum with [`estimate`](Self::estimate).
#[doc(alias("ibv_qp_init_attr", "ibv_qp_attr", "rdma_conn_param"))]
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectionConfig {
    pub(super) domain: Option<Domain>,
    pub(super) service: ServiceType,
    pub(super) port: u8,
    pub(super) send_depth: Depth,
    pub(super) receive_depth: Depth,
    pub(super) send_segments: u32,
    pub(super) receive_segments: u32,
    pub(super) inline: Inline,
    pub(super) shared: Option<SharedId>,
    pub(super) keepalive: bool,
    pub(super) old_post_send: bool,
    pub(super) route: Route,
}

/// A queue's depth, and how far it may step down.
#[derive(Clone, Copy, Debug)]
pub(super) struct Depth {
    pub(super) wanted: u32,
    pub(super) least: u32,
}

impl Depth {
    const DEFAULT: Self = Self { wanted: DEFAULT_DEPTH, least: 1 };

    fn exactly(requests: u32) -> Self {
        Self { wanted: requests, least: requests }
    }
}

/// The settings that are needed only once the connection is made.
#[derive(Clone, Debug, Default)]
pub(super) struct Route {
    pub(super) options: ConnectOptions,
    pub(super) source: Option<SocketAddr>,
    pub(super) gid_index: Option<u16>,
    pub(super) prefer_ipv6: bool,
}

impl Default for ConnectionConfig {
    fn default() -> Self {
        Self {
            domain: None,
            service: ServiceType::Reliable,
            port: 1,
            send_depth: Depth::DEFAULT,
            receive_depth: Depth::DEFAULT,
            send_segments: 1,
            receive_segments: 1,
            inline: Inline::UpTo(DEFAULT_INLINE),
            shared: None,
            keepalive: true,
            old_post_send: false,
            route: Route::default(),
        }
    }
}

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) $($field:ident).+ = $new:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $value: $type) -> Self {
            self.$($field).+ = $new;
            self
        }
    )*};
}

impl ConnectionConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets both depths from what a protocol needs. Where the device refuses the send depth, it
    /// steps down, at most to what one operation needs, and posts then wait their turn. The receive
    /// depth never does, as the peer counts on it.
    pub fn demand(mut self, demand: &Demand) -> Self {
        self.send_depth = Depth { wanted: demand.send_depth(), least: demand.least_send_depth() };
        self.receive_depth(demand.receive_depth())
    }

    settings! {
        /// The PD, in place of the device's default one. Its owner is charged for the
        /// connection's queues.
        #[doc(alias("pd"))]
        domain(domain: &Domain) domain = Some(domain.clone());

        /// The QP type; reliable (RC) by default. The others need a direct connection.
        #[doc(alias("qp_type", "ibv_qp_type"))]
        service(service: ServiceType) service = service;

        /// The device's port (`port_num`); 1 by default. The connection manager goes by the route
        /// instead.
        #[doc(alias("port_num"))]
        port(number: u8) port = number;

        /// `max_send_wr`: sends, writes, reads and atomics that may be outstanding; 62 by default.
        /// On a card each takes pinned memory from the start: 32 to 256 bytes for itself, more
        /// with segments or inline data, and about 64 for its completion.
        #[doc(alias("max_send_wr"))]
        send_depth(requests: u32) send_depth = Depth::exactly(requests);

        /// Posts only with `ibv_post_send`; off by default. On mlx5, a single request of an RC
        /// connection otherwise goes through the `ibv_wr_*` calls, which cost less.
        #[doc(alias("ibv_wr_start", "ibv_qp_ex"))]
        old_post_send(on: bool) old_post_send = on;

        /// `max_recv_wr`: receives that may be outstanding; 62 by default, and possibly 0. On a
        /// card each takes about 16 bytes a segment and 64 for its completion.
        #[doc(alias("max_recv_wr"))]
        receive_depth(requests: u32) receive_depth = Depth::exactly(requests);

        /// `max_send_sge`: the pieces in one gather list, or in a read's scatter list; 1 by
        /// default.
        #[doc(alias("max_send_sge", "SGE"))]
        send_segments(pieces: u32) send_segments = pieces;

        /// `max_recv_sge`: the pieces in one receive's scatter list; 1 by default.
        #[doc(alias("max_recv_sge", "SGE"))]
        receive_segments(pieces: u32) receive_segments = pieces;

        /// `max_inline_data`: sends and writes up to this size travel in the request itself, which
        /// saves a card one trip over the bus and needs no registration. By default up to 60 bytes.
        /// On a card every slot of the send queue grows to hold it. For a card that has no inline
        /// data, up to 256 bytes are copied to registered memory instead.
        #[doc(alias("max_inline_data", "IBV_SEND_INLINE"))]
        inline(bytes: Inline) inline = bytes;

        /// Takes receives from an SRQ of the same worker and domain, and has none of its own.
        #[doc(alias("SRQ"))]
        shared_receives(queue: &SharedReceives) shared = Some(queue.id());

        /// `max_rd_atomic` (ORD): reads and atomics that may be on the wire at once; more wait
        /// their turn. 16 by default. It steps down to what the device and the peer allow.
        #[doc(alias("max_rd_atomic", "ORD"))]
        initiator_depth(requests: u8) route.options.initiator_depth = requests;

        /// `max_dest_rd_atomic` (IRD): reads and atomics of the peer that this end serves at once;
        /// 16 by default. It steps down to what the device allows.
        #[doc(alias("max_dest_rd_atomic", "responder_resources", "IRD"))]
        responder_depth(requests: u8) route.options.responder_depth = requests;

        /// The IP type of service, or the route header's traffic class.
        #[doc(alias("traffic_class"))]
        tos(tos: u8) route.options.tos = Some(tos);

        /// The service level (SL), 0 to 15. On `soft` it is the socket's priority.
        #[doc(alias("sl"))]
        service_level(level: u8) route.options.service_level = Some(level);

        /// The QP's `timeout`: the wait for an acknowledgement before a retry, as InfiniBand's
        /// code: 4.096 µs × 2<sup>code</sup>, with 0 for no limit. Cards default to the route's,
        /// and to at least 14 (67 ms). On `soft` it is not set by default; if it is, it and the
        /// retries replace the [peer timeout](Self::peer_timeout) for posted work.
        #[doc(alias("timeout"))]
        ack_timeout(code: u8) route.options.ack_timeout = Some(code);

        /// `retry_cnt`: retries after a missed acknowledgement, 0 to 7; 7 by default.
        #[doc(alias("retry_cnt"))]
        retries(count: u8) route.options.retries = Some(count);

        /// `rnr_retry`: retries of a Send that finds no receive here, 0 to 6, or 7 for no limit,
        /// which is the default. Give both ends of a direct connection the same. Without
        /// [`Features::RNR_RETRY`](crate::Features::RNR_RETRY) such a Send ends the connection.
        #[doc(alias("rnr_retry"))]
        rnr_retries(count: u8) route.options.rnr_retries = Some(count);

        /// `min_rnr_timer`: the pause before each such retry, as InfiniBand's code: from 0.01 ms at
        /// 1, doubling every two steps, to 491 ms at 31, with 0 for 655 ms. The default is 12 (0.64
        /// ms).
        #[doc(alias("min_rnr_timer"))]
        rnr_timer(code: u8) route.options.rnr_timer = Some(code);

        /// The index of the partition key, for a direct connection on InfiniBand or RoCE.
        pkey_index(index: u16) route.options.pkey_index = Some(index);

        /// The route header's 20-bit flow label, for a direct connection on InfiniBand or RoCE.
        flow_label(label: u32) route.options.flow_label = Some(label);

        /// The path MTU of a direct connection; by default the smaller of the two ports'. On `soft`
        /// it caps a frame's payload, which is otherwise almost 64 KiB.
        #[doc(alias("path_mtu"))]
        mtu(mtu: Mtu) route.options.mtu = Some(mtu);

        /// Asks for CRC32C on every frame; it is also used if the peer asks. Needs
        /// [`Features::OPTIONAL_CRC`](crate::Features::OPTIONAL_CRC).
        crc(on: bool) route.options.crc = on;

        /// The local address for [`connect`](crate::Worker::connect), in place of the route's.
        source(address: SocketAddr) route.source = Some(address);

        /// The entry of the port's GID table for a direct connection. By default it is chosen by
        /// the route to the peer; see [`direct_address`](crate::Worker::direct_address).
        #[doc(alias("sgid_index"))]
        gid_index(index: u16) route.gid_index = Some(index);

        /// Puts IPv6 before IPv4 when a GID is chosen.
        prefer_ipv6(on: bool) route.prefer_ipv6 = on;

        /// The longest that making the connection may take; 10 s by default.
        connect_timeout(limit: Duration) route.options.connect_timeout = limit;

        /// About how long a dead or unreachable peer can go unnoticed; 10 s by default.
        peer_timeout(limit: Duration) route.options.peer_timeout = limit;

        /// Whether an idle reliable connection on a card sends an empty write after half the [peer
        /// timeout](Self::peer_timeout), to learn whether the peer is still there. It is on by
        /// default and takes one more slot of the send queue. Turn it off for a peer whose queue
        /// pair refuses writes. `soft` uses TCP's keepalive instead.
        keepalive(on: bool) keepalive = on;
    }
}
