//! What a node holds at one moment.
//!
//! These are plain data. They are serialised, so that `pinwise rds info` can get them from another
//! process.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// The most messages that are listed of each kind of queue.
pub(crate) const MOST_MESSAGES: usize = 10_000;

/// A node's sockets, connections, queues and counters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Its process.
    pub pid: u32,
    /// Its device.
    pub device: String,
    /// The NUMA node of its buffers, if the device has one.
    pub numa_node: Option<u32>,
    /// Whether it is [a tool's](crate::NodeConfig::transient), which holds its addresses only while
    /// no service does.
    pub transient: bool,
    /// The addresses that it owns.
    pub addresses: Vec<IpAddr>,
    /// The requests that a connection's send queue takes, unless it is one of the few deep ones.
    pub send_depth: u32,
    /// The receives that are posted for all of its connections together.
    pub receives_posted: u32,
    /// The regions that are lent.
    pub regions: usize,
    /// By address and port.
    pub sockets: Vec<SocketInfo>,
    /// By addresses and type of service.
    pub connections: Vec<ConnectionInfo>,
    /// Messages that have arrived and are unread.
    pub receive_queue: Vec<MessageInfo>,
    /// Messages that have never been on a connection.
    pub send_queue: Vec<MessageInfo>,
    /// Messages that have, and are not acknowledged.
    pub retransmit_queue: Vec<MessageInfo>,
    /// Each of those lists stops at 10,000. This many did not fit.
    pub messages_left_out: u64,
    /// Since the node began.
    pub counters: Counters,
}

/// One socket. Its buffers count each message's length and 192 bytes for its records.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SocketInfo {
    /// What it is bound to.
    pub local: SocketAddr,
    /// Its type of service.
    pub tos: u8,
    /// The size of its send buffer.
    pub send_buffer: usize,
    /// The size of its receive buffer.
    pub receive_buffer: usize,
    /// What its send buffer holds.
    pub unacknowledged: usize,
    /// What its receive buffer holds.
    pub unread: usize,
    /// Whether peers are told to hold back.
    pub congested: bool,
}

/// Whether a connection carries messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ConnectionState {
    /// It waits for something to send, or for its next attempt.
    Down,
    /// One end has asked the other.
    Connecting,
    /// It carries messages.
    Up,
}

/// All that goes between two addresses with one type of service.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// This end.
    pub local: IpAddr,
    /// The peer.
    pub remote: IpAddr,
    /// Its type of service.
    pub tos: u8,
    /// The low four bits of that, as far as the device can set them.
    pub service_level: u8,
    /// Whether it carries messages.
    pub state: ConnectionState,
    /// Whether messages wait for room or credit.
    pub sending: bool,
    /// The sequence number of the next message to be sent.
    pub next_tx: u64,
    /// The one that is expected next; 0 before the first.
    pub next_rx: u64,
    /// How often it has come up.
    pub connects: u64,
    /// The Sends that the peer allows at present, if it limits them.
    pub credits: Option<i64>,
    /// The requests that its send queue takes. An older process reports 0.
    #[serde(default)]
    pub send_depth: u32,
    /// Why it last went down, or failed to come up.
    pub last_error: Option<String>,
}

/// A message in a queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The socket at this end.
    pub local: SocketAddr,
    /// The one at the other.
    pub remote: SocketAddr,
    /// Its type of service.
    pub tos: u8,
    /// Its number on its connection.
    pub sequence: u64,
    /// Its length.
    pub bytes: usize,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A node's events. Where Linux counts the same thing, the name is Linux's.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Each with its name.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    /// Sockets that were bound.
    binds,
    /// Connection-manager ids that were made to learn whether an address is the device's.
    address_checks,
    /// Connections that were up and ended.
    conn_reset,
    /// Requests to connect that were refused for anything but a race.
    conn_rejected,
    /// Messages that were put in a socket's queue.
    recv_queued,
    /// Messages that were read.
    recv_delivered,
    /// Pings that arrived.
    recv_ping,
    /// Fragments that broke the protocol, each at the cost of its connection.
    recv_drop_malformed,
    /// Retransmissions of messages that had arrived before.
    recv_drop_old_seq,
    /// Messages to a port with no socket.
    recv_drop_no_sock,
    /// Messages for which there was no room, so that the peer had to reconnect and send them again.
    recv_refused,
    /// Messages that sockets sent.
    send_queued,
    /// Times that a send found its buffer full.
    send_queue_full,
    /// Messages that were sent again after a reconnect.
    send_retransmitted,
    /// Long messages that a pinwise peer was offered, to fetch with an RDMA Read.
    send_offered,
    /// Long messages that were fetched so.
    recv_fetched,
    /// Pings that were sent.
    send_ping,
    /// Pings that were answered.
    send_pong,
    /// Reads and writes of peers' regions.
    send_rdma,
    /// Regions that were lent.
    rdma_regions_lent,
    /// Congestion maps that were sent.
    cong_update_queued,
    /// Congestion maps that arrived.
    cong_update_received,
    /// Times that a send found its destination congested.
    cong_send_blocked,
    /// Queued messages that were held back for a congested port, so that others could pass.
    cong_send_held,
    /// Requests to connect that crossed one of this end's.
    ib_connect_raced,
    /// Connections that a new request of the peer replaced.
    ib_listen_closed_stale,
    /// Headers that were sent with no message.
    ib_ack_sent,
    /// Headers that arrived with no message.
    ib_ack_received,
    /// Times that a connection had a message and no credit.
    ib_tx_throttle,
    /// Headers that granted the peer credits.
    ib_tx_credit_updates,
    /// Headers that brought credits.
    ib_rx_credit_updates,
}
