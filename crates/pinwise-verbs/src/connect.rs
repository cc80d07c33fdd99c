//! The options, addresses and events with which connections are made and ended, through the
//! connection manager or directly. These are plain values, and nothing here does I/O.

use std::{
    any::Any,
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use crate::{DeviceEvent, Error, Gid, GidEntry, Mtu, QpId, Result};

/// The RNR retry count that means no limit.
pub const RNR_RETRY_FOREVER: u8 = 7;

/// A listener of one engine. Ids are small, and are used again after a close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub u32);

/// A peer's request to connect that awaits its answer: a CM id or a socket, with no QP yet.
///
/// It belongs to no engine, and outlives its listener. Any engine of the card that it came by may
/// [accept](crate::Engine::accept) it, on any thread. Dropping it rejects it at once.
pub trait Request: Any + fmt::Debug + Send + Sync {
    /// Turns it down (`rdma_reject`). If `data` is too long, that is an error and the request is
    /// rejected without it.
    #[doc(alias = "rdma_reject")]
    fn reject(self: Box<Self>, data: &[u8]) -> Result<()>;
}

impl dyn Request {
    /// The provider's own form of the request. Another provider's is rejected, and is an error.
    pub fn downcast<T: Request>(self: Box<Self>) -> Result<Box<T>> {
        let request: Box<dyn Any> = self;
        request.downcast().map_err(|_| Error::invalid_input("the request came by another device"))
    }
}

/// The settings of one end of a connection (`rdma_conn_param`, and parts of `ibv_qp_attr`).
///
/// A setting that is `Some` and that the device cannot honour is an
/// [`Unsupported`](crate::ErrorKind::Unsupported) error; `None` takes the device's default.
#[doc(alias = "rdma_conn_param", alias = "ibv_qp_attr")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectOptions {
    /// Reads and atomics that this end may have on the wire (`max_rd_atomic`, or ORD); more wait in
    /// the send queue. It steps down to what the device and, where it is known, the peer allow.
    #[doc(alias = "max_rd_atomic", alias = "ORD")]
    pub initiator_depth: u8,
    /// Reads and atomics of the peer that this end serves at once (`max_dest_rd_atomic`, or IRD).
    /// It steps down to the device's.
    #[doc(alias = "max_dest_rd_atomic", alias = "responder_resources", alias = "IRD")]
    pub responder_depth: u8,
    /// The IP type of service, or the traffic class of the route header. Through the connection
    /// manager on InfiniBand and RoCE, the connector's holds for both ends.
    pub tos: Option<u8>,
    /// The service level, 0 to 15. On `soft` it is the socket's priority.
    pub service_level: Option<u8>,
    /// How long to wait for an acknowledgement before a retry; see [`ack_timeout`]. Cards default
    /// to 14. On `soft` TCP does the retrying, and this times `retries + 1` replaces `peer_timeout`
    /// as the longest that posted work may make no progress.
    pub ack_timeout: Option<u8>,
    /// Retries after a missed acknowledgement, 0 to 7. The default is 7.
    pub retries: Option<u8>,
    /// Retries of a Send that arrives at this end and finds no receive, 0 to 7; by default
    /// [`RNR_RETRY_FOREVER`] where the device has [`RNR_RETRY`](crate::Features::RNR_RETRY). In a
    /// direct connection between cards it governs this end's Sends, so give both ends the same.
    pub rnr_retries: Option<u8>,
    /// How long such a Send waits before each retry; see [`rnr_delay`]. The default is 12.
    pub rnr_timer: Option<u8>,
    /// The index of the partition key, for a direct connection on InfiniBand or RoCE.
    pub pkey_index: Option<u16>,
    /// The 20-bit flow label of the route header, for a direct connection on InfiniBand or RoCE.
    pub flow_label: Option<u32>,
    /// The path MTU of a direct connection; by default the smaller of the two ends'. On `soft` it
    /// caps the payload of a frame, which is otherwise as large as iWARP allows.
    pub mtu: Option<Mtu>,
    /// Asks for CRC32C on the wire. Needs [`OPTIONAL_CRC`](crate::Features::OPTIONAL_CRC).
    pub crc: bool,
    /// The longest that setting the connection up may take.
    pub connect_timeout: Duration,
    /// On a device with [`KEEPALIVE`](crate::Features::KEEPALIVE), the longest that the peer may be
    /// silent: its host while the connection is idle, its program while work waits on it.
    pub peer_timeout: Duration,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            initiator_depth: 16,
            responder_depth: 16,
            tos: None,
            service_level: None,
            ack_timeout: None,
            retries: None,
            rnr_retries: None,
            rnr_timer: None,
            pkey_index: None,
            flow_label: None,
            mtu: None,
            crc: false,
            connect_timeout: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(10),
        }
    }
}

/// The time that an acknowledgement timeout's code (0 to 31) stands for: 4.096 µs × 2^code. Code 0
/// means no limit.
pub fn ack_timeout(code: u8) -> Option<Duration> {
    (code != 0).then(|| Duration::from_nanos(4096 << (code & 31)))
}

/// The time that an RNR timer's code (0 to 31) stands for: from 0.01 ms at 1, through 0.64 ms at
/// 12, to 491.52 ms at 31. Code 0 is the longest, 655.36 ms.
pub fn rnr_delay(code: u8) -> Duration {
    // InfiniBand's table doubles at every second code, and odd codes lie halfway between.
    let tens_of_micros: u64 = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_micros)
}

/// How a direct connection chooses its source GID (`grh.sgid_index` in `ibv_ah_attr`).
#[doc(alias("ibv_ah_attr", "sgid_index"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// The entry of the port's GID table to use. Without it, and where the port needs a GID, the
    /// choice is the source address of the route to `peer`. Where that address is not the port's,
    /// it is perftest's order: IPv4 first, then not link-local, then RoCE v2.
    pub gid_index: Option<u16>,
    /// An IP address of the peer's host. Only the routing table is asked: nothing is sent to it.
    pub peer: Option<IpAddr>,
    /// Puts IPv6 before IPv4 in the choice, even where the route to `peer` is IPv4.
    pub prefer_ipv6: bool,
}

/// What one end of a direct connection must know of the other: its LID, GID, QPN and PSN.
///
/// On `soft`, `gid` and `lid` are the IP address and TCP port of a listener that serves all of a
/// worker's direct connections, and `psn` is a random number that the peer must present.
#[doc(alias = "ibv_ah_attr", alias = "QPN", alias = "PSN", alias = "LID")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Address {
    /// The port's local identifier (LID).
    pub lid: u16,
    /// The port's GID, if packets carry a global route header (GRH).
    pub gid: Option<Gid>,
    /// The queue pair's 24-bit number (QPN).
    #[doc(alias = "qp_num")]
    pub qp_number: u32,
    /// The 24-bit sequence number of its first packet (PSN).
    pub psn: u32,
    /// The port's MTU, if known.
    pub mtu: Option<Mtu>,
}

impl Address {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 28;

    /// An address from its parts, for protocols that carry them in a form of their own.
    pub fn new(lid: u16, gid: Option<Gid>, qp_number: u32, psn: u32) -> Self {
        Self { lid, gid, qp_number, psn, mtu: None }
    }

    /// A form to send over any channel: the GID (zeros for none), then big-endian the queue pair's
    /// number (4 bytes), the PSN (4) and the LID (2), then the MTU's code (0 for none) and a zero.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..16].copy_from_slice(&self.gid.unwrap_or_default().0);
        bytes[16..20].copy_from_slice(&self.qp_number.to_be_bytes());
        bytes[20..24].copy_from_slice(&self.psn.to_be_bytes());
        bytes[24..26].copy_from_slice(&self.lid.to_be_bytes());
        bytes[26] = self.mtu.map_or(0, Mtu::code);
        bytes
    }

    /// Reads [`to_bytes`](Self::to_bytes)' form from the start of `bytes`. Connecting checks the
    /// values.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Some(&[gid @ .., q0, q1, q2, q3, p0, p1, p2, p3, l0, l1, mtu, _]) =
            bytes.first_chunk::<{ Self::BYTES }>()
        else {
            let message = format!("an address takes {} bytes, not {}", Self::BYTES, bytes.len());
            return Err(Error::protocol(message));
        };
        Ok(Self {
            lid: u16::from_be_bytes([l0, l1]),
            gid: (gid != [0; 16]).then_some(Gid(gid)),
            qp_number: u32::from_be_bytes([q0, q1, q2, q3]),
            psn: u32::from_be_bytes([p0, p1, p2, p3]),
            mtu: Mtu::from_code(mtu),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gid {
            Some(gid) => write!(f, "{gid} QP {:#x}", self.qp_number),
            None => write!(f, "LID {:#x} QP {:#x}", self.lid, self.qp_number),
        }
    }
}

/// The two ends of a connection, as far as they are known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Endpoints {
    /// This end's IP address and port, where the connection has them.
    pub local: Option<SocketAddr>,
    /// The peer's.
    pub peer: Option<SocketAddr>,
    /// The GID in use, where the connection has one.
    pub gid: Option<GidEntry>,
    /// The path MTU, where the connection has one.
    pub mtu: Option<Mtu>,
    /// The bytes of the peer's writes that have landed or are landing, where the provider places
    /// them.
    pub peer_written: Option<u64>,
}

/// An event of the connection manager (`rdma_cm_event`) or of the device. Completions are apart.
#[doc(alias = "rdma_cm_event")]
#[derive(Debug)]
pub enum Event {
    /// A peer asks to connect. Answer with [`accept`](crate::Engine::accept) or
    /// [`reject`](Request::reject).
    Request {
        /// Where it arrived.
        listener: ListenerId,
        /// What to answer.
        request: Box<dyn Request>,
        /// The address that the peer dialled.
        local: SocketAddr,
        /// The peer's address.
        peer: SocketAddr,
        /// Its private data, which InfiniBand and RoCE pad with zeros.
        data: Vec<u8>,
    },
    /// The queue pair is connected, by whichever means, and takes sends. Receives may complete
    /// before this is reported.
    Established {
        /// Which.
        qp: QpId,
        /// For a connector, the acceptance's private data, which InfiniBand and RoCE pad with
        /// zeros.
        data: Vec<u8>,
    },
    /// The queue pair has stopped for good. This comes once, whatever the cause, for every queue
    /// pair that is not destroyed first.
    ///
    /// By now each shared receive that it consumed, and the request that failed if one did, has a
    /// completion in its queue. Other outstanding requests may or may not get one, as
    /// [`Flushed`](crate::Status::Flushed): destroying the queue pair releases them.
    Closed {
        /// Which.
        qp: QpId,
        /// Why. It does not name the addresses: the caller adds them.
        cause: Error,
        /// With a [`Rejected`](crate::ErrorKind::Rejected) cause, the rejection's private data.
        data: Vec<u8>,
    },
    /// Something happened to the device. Every engine of the device is told.
    Device(DeviceEvent),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn timer_codes_match_the_infiniband_tables() {
        let micros = |code| rnr_delay(code).as_micros();
        assert_eq!(
            [1, 2, 3, 4, 5, 12, 31, 0].map(micros),
            [10, 20, 30, 40, 60, 640, 491_520, 655_360]
        );
        assert_eq!(ack_timeout(14), Some(Duration::from_nanos(67_108_864)));
        assert_eq!(ack_timeout(0), None);
    }

    #[test]
    fn an_address_has_one_wire_form() {
        let gid = Gid::from(IpAddr::from([127, 0, 0, 1]));
        let mut address = Address::new(0x1234, Some(gid), 0x56_789a, 0xbc_def0);
        address.mtu = Mtu::new(1024);
        let bytes =
            *b"\0\0\0\0\0\0\0\0\0\0\xff\xff\x7f\0\0\x01\0\x56\x78\x9a\0\xbc\xde\xf0\x12\x34\x03\0";
        assert_eq!(address.to_bytes(), bytes);
        assert_eq!(Address::from_bytes(&bytes).unwrap(), address);
        assert_eq!(Address::from_bytes(&bytes[1..]).unwrap_err().kind(), ErrorKind::Protocol);
        assert_eq!(Address::from_bytes(&[0; 56]).unwrap(), Address::default());
    }
}
