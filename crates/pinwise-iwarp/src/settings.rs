//! Checks a connection's options, and turns them into TCP's socket options, timeouts and MPA's
//! start-up frames. It sets options on a socket, and neither sends nor receives.

use std::time::{Duration, Instant};

use pinwise_verbs::{
    ConnectOptions, Error, ErrorKind, Mtu, RNR_RETRY_FOREVER, Result, ack_timeout, rnr_delay,
};
use socket2::{Socket, TcpKeepalive};

use crate::{
    device::{MAX_READ_DEPTH, Medium},
    stream::LOW_LIMIT,
    wire::mpa::{Enhanced, MAX_PRIVATE_DATA, Startup},
};

/// Longer time-outs are cut to this, which the kernel's and the clock's arithmetic can take.
const LONGEST: Duration = Duration::from_secs(24 * 24 * 3600);

/// One end's options, checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    /// Reads and atomics that this end may have on the wire.
    pub(crate) ord: u8,
    /// Those of the peer that it serves at once.
    pub(crate) ird: u8,
    pub(crate) crc: bool,
    pub(crate) mtu: Option<Mtu>,
    /// How long a Send waits for a receive.
    pub(crate) rnr_timeout: Option<Duration>,
    /// How long posted work may make no progress.
    pub(crate) progress_timeout: Option<Duration>,
    pub(crate) peer_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    /// When the connection must be established.
    pub(crate) deadline: Instant,
    tos: Option<u8>,
    priority: Option<u8>,
}

impl Settings {
    pub(crate) fn new(options: &ConnectOptions, medium: &Medium) -> Result<Self> {
        for (name, value, most) in [
            ("service level", options.service_level, 15),
            ("acknowledgement timeout", options.ack_timeout, 31),
            ("retry count", options.retries, 7),
            ("RNR retry count", options.rnr_retries, 7),
            ("RNR timer", options.rnr_timer, 31),
        ] {
            if let Some(value) = value.filter(|&value| value > most) {
                return Err(Error::invalid_input(format!(
                    "the {name} is {value}, and must be 0 to {most}"
                )));
            }
        }
        let is_shm = medium.is_shm();
        let for_cards = "it is for InfiniBand and RoCE";
        let for_packets = "it sends no packets";
        for (name, given, why) in [
            ("partition key", options.pkey_index.is_some(), for_cards),
            ("flow label", options.flow_label.is_some(), for_cards),
            ("type of service", is_shm && options.tos.is_some(), for_packets),
            ("service level", is_shm && options.service_level.is_some(), for_packets),
            ("CRC", is_shm && options.crc, for_packets),
        ] {
            if given {
                let message = format!("{} has no {name}: {why}", medium.name());
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        let peer_timeout = options.peer_timeout.min(LONGEST);
        let connect_timeout = options.connect_timeout.min(LONGEST);
        // TCP does the retrying. The InfiniBand timers become the total time that a card would try
        // for.
        let tries = u32::from(options.retries.unwrap_or(7)) + 1;
        let one_try = options.ack_timeout.map_or(Some(peer_timeout / 8), ack_timeout);
        let rnr_retries = options.rnr_retries.filter(|&count| count != RNR_RETRY_FOREVER);
        let rnr_delay = rnr_delay(options.rnr_timer.unwrap_or(12));
        Ok(Self {
            // An initiator confirms the connection with an empty Read, so each depth is at least 1.
            ord: options.initiator_depth.clamp(1, MAX_READ_DEPTH),
            ird: options.responder_depth.clamp(1, MAX_READ_DEPTH),
            crc: options.crc,
            mtu: options.mtu,
            rnr_timeout: rnr_retries.map(|count| rnr_delay * count.into()),
            progress_timeout: one_try.map(|time| time * tries),
            peer_timeout,
            connect_timeout,
            deadline: Instant::now() + connect_timeout,
            tos: options.tos,
            priority: options.service_level,
        })
    }

    /// Sets a connection's TCP socket up. `ipv6` says which IP header its packets have.
    pub(crate) fn apply(&self, socket: &Socket, ipv6: bool) -> Result<()> {
        let set = |what: &str, result: std::io::Result<()>| {
            result.map_err(|cause| Error::os(format_args!("cannot set {what}"), cause))
        };
        // Frames are batched before they reach the socket, so Nagle's algorithm would only add
        // delay.
        set("TCP_NODELAY", socket.set_tcp_nodelay(true))?;
        set("TCP_NOTSENT_LOWAT", socket.set_tcp_notsent_lowat(LOW_LIMIT))?;
        // The kernel gives up at the first probe after the user time-out, so one must fall on it.
        let seconds = self.peer_timeout.as_secs();
        let interval = (seconds / 10).clamp(1, 3600);
        let idle = seconds.saturating_sub(interval * (seconds / 2).min(5)).clamp(1, 32_767);
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(idle))
            .with_interval(Duration::from_secs(interval));
        set("TCP keep-alive", socket.set_tcp_keepalive(&probes))?;
        let silence = self.peer_timeout.max(self.progress_timeout.unwrap_or_default());
        set("TCP_USER_TIMEOUT", socket.set_tcp_user_timeout(Some(silence)))?;
        if let Some(tos) = self.tos.map(u32::from) {
            let result = if ipv6 { socket.set_tclass_v6(tos) } else { socket.set_tos_v4(tos) };
            set("the type of service", result)?;
        }
        // After the type of service, which sets a priority of its own.
        if let Some(level) = self.priority {
            set(&format!("socket priority {level}"), socket.set_priority(level.into()))
                .map_err(|e| e.with_help("on soft, a service level above 6 needs CAP_NET_ADMIN"))?;
        }
        Ok(())
    }

    /// Our MPA request.
    pub(crate) fn request(&self, data: &[u8]) -> Startup {
        let enhanced = Some(Enhanced {
            ird: self.ird.into(),
            ord: self.ord.into(),
            peer_to_peer: true,
            ready_by_write: true,
            ready_by_read: false,
        });
        Startup { revision: 2, crc: self.crc, enhanced, data: data.to_vec(), ..Startup::default() }
    }

    /// Takes in what the peer's request or reply asks for (RFC 6581 section 9.1).
    pub(crate) fn agree(&mut self, peer: &Startup) {
        // If either end asks for CRCs, both use them (RFC 5044 section 7.1.1).
        self.crc |= peer.crc;
        if let Some(enhanced) = peer.enhanced {
            self.ord = enhanced.ird.min(self.ord.into()) as u8;
        }
    }

    /// Our acceptance of `request`, once we [agree](Self::agree) with it.
    pub(crate) fn reply(&self, request: &Startup, data: &[u8]) -> Startup {
        let enhanced = request.enhanced.map(|asked| {
            // The reply picks one kind of "ready" message (RFC 6581 section 9.2). A Write needs no
            // answer.
            let by_read = asked.peer_to_peer && asked.ready_by_read && !asked.ready_by_write;
            Enhanced {
                ird: self.ird.into(),
                ord: self.ord.into(),
                peer_to_peer: asked.peer_to_peer,
                ready_by_write: asked.peer_to_peer && !by_read,
                ready_by_read: by_read,
            }
        });
        let revision = request.revision;
        let data = data.to_vec();
        Startup { revision, crc: self.crc, enhanced, data, ..Startup::default() }
    }

    /// The cause of a connection that missed its deadline, while waiting for `what`.
    pub(crate) fn timeout_error(&self, what: &str) -> Error {
        let limit = self.connect_timeout;
        Error::new(ErrorKind::TimedOut, format!("timed out after {limit:?} waiting for {what}"))
    }
}

pub(crate) fn check_private_data(data: &[u8]) -> Result<()> {
    if data.len() <= MAX_PRIVATE_DATA {
        return Ok(());
    }
    let len = data.len();
    Err(Error::invalid_input(format!(
        "{len} bytes of private data exceed the device's limit of {MAX_PRIVATE_DATA}"
    )))
}
