//! The control protocol between the leader and each host's agent. Nothing here does I/O.
//!
//! After the leader's [`GREETING`], each message is a 4-byte big-endian length and that much JSON. The
//! leader gives one [`Order`] at a time, and the agent has one [`Reply`] to each. Both send beats.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU64,
    ops::RangeInclusive,
    time::Duration,
};

use pinwise::{Address, Error, ErrorKind, Remote, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::rules::{Card, Host};

/// What a leader sends first. The last byte is the protocol's version.
pub(crate) const GREETING: [u8; 16] = *b"pinwise-fabric\0\x01";
/// How a leader's connection begins, whatever its version.
pub const GREETING_PREFIX: &[u8] = b"pinwise-fabric\0";

pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// The links that an agent has open at once.
pub(crate) const MAX_LINKS: usize = 8;
pub(crate) const MAX_CARDS: usize = 64;
const MAX_TEXT_CHARS: usize = 400;

/// The largest TCP segment of a control connection. Every IPv4 path carries it, so a host that loses
/// large packets can still say so.
pub(crate) const SEGMENT_BYTES: u32 = 536;

/// Beats that are sent in one [`Plan::timeout`].
pub(crate) const BEATS: u32 = 4;
/// How long the driver of a host's GPUs may take to load.
const GPU_SETUP_TIME: Duration = Duration::from_secs(120);

const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);
const DURATIONS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(60);

/// What the leader asks of every host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The devices to test, or none for all. `NAME:PORT` is one port of a device.
    pub devices: Vec<String>,
    /// The GPUs that hold the buffers, or none for the host's memory.
    pub gpus: Option<Gpus>,
    /// The entry of each port's GID table, in place of the usual choice.
    pub gid_index: Option<u16>,
    /// The IP type of service, or the traffic class.
    pub tos: Option<u8>,
    /// How long the bandwidth of one direction is measured.
    pub duration: Duration,
    /// Ends each of that measurement's windows early, once it has moved this much.
    pub window_bytes: Option<NonZeroU64>,
    /// How long a host may be silent.
    pub timeout: Duration,
}

/// Which GPU holds each card's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpus {
    /// Whether they are AMD's, and not NVIDIA's.
    pub rocm: bool,
    /// The one GPU to use, in place of the nearest to each card.
    pub ordinal: Option<u32>,
}

impl Plan {
    /// Fails if a time or a count is out of its range.
    pub fn check(&self) -> Result<()> {
        for (name, time, range) in
            [("duration", self.duration, DURATIONS), ("timeout", self.timeout, TIMEOUTS)]
        {
            if !range.contains(&time) {
                let (least, most) = range.into_inner();
                let message = format!("the {name} is {time:?}, not from {least:?} to {most:?}");
                return Err(Error::invalid_input(message));
            }
        }
        if self.devices.len() > MAX_CARDS {
            return Err(Error::invalid_input(format!("at most {MAX_CARDS} devices can be named")));
        }
        Ok(())
    }

    pub(crate) fn beat(&self) -> Duration {
        self.timeout / BEATS
    }

    /// How long an agent that still beats may take over an order that measures nothing.
    pub(crate) fn step_time(&self) -> Duration {
        self.timeout * 3
    }

    /// How long it may take to open its cards and GPUs. The whole test waits for that.
    pub(crate) fn setup_time(&self) -> Duration {
        self.step_time() + self.gpus.map_or(Duration::ZERO, |_| GPU_SETUP_TIME)
    }

    /// A retest decides, so it takes its time.
    pub(crate) fn pace(&self, retest: bool) -> Pace {
        let factor = if retest { 3 } else { 1 };
        let window_bytes = self.window_bytes.map_or(u64::MAX, NonZeroU64::get);
        Pace {
            duration: self.duration * factor,
            window_bytes: window_bytes.saturating_mul(factor.into()),
            patience: self.timeout / 5 * factor,
        }
    }
}

/// The times of one measurement.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    pub duration: Duration,
    pub window_bytes: u64,
    /// How long a link may make no progress.
    pub patience: Duration,
}

/// From the leader. One direction of a pair is `Open` and `Connect` at both ends, `Send` at one and
/// `Check` at the other. Their lists have an entry for each link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Order {
    Beat,
    Begin(Plan),
    /// Makes a QP and a buffer on each of these cards, in place of any earlier ones.
    Open {
        cards: Vec<u16>,
        peer: IpAddr,
        sends: bool,
        retest: bool,
    },
    /// The peer's ends, of those links that it could open.
    Connect(Vec<Option<End>>),
    /// Measures the links that both ends have connected, and closes all.
    Send {
        links: Vec<bool>,
        spins: bool,
    },
    /// Compares that many bytes of each buffer, and closes all.
    Check(Vec<u32>),
    Done,
}

/// From an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Beat,
    Begun(Description),
    Opened(Vec<Result<End, String>>),
    Connected(Vec<Result<(), String>>),
    Sent(Vec<Result<Measured, Trouble>>, Vec<Rise>),
    /// Whether each buffer holds the right bytes.
    Checked(Vec<bool>, Vec<Rise>),
    /// The agent cannot go on. It may take the place of any reply.
    Failed(String),
}

/// A host, as its agent sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub host: Host,
    /// Whether its one card is `soft`, because it has no RDMA device.
    pub is_fallback: bool,
    /// Equal for agents that run on the same cores of one kernel.
    pub core_set: u64,
    pub cores: u32,
}

/// What one end of a link must know of the other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct End {
    pub route: Route,
    pub buffer: [u8; Remote::BYTES],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Route {
    /// The QP's number, PSN, and LID or GID.
    Direct([u8; Address::BYTES]),
    /// For a device that needs the connection manager. The sender dials the receiver's address, with
    /// the receiver's nonce as private data.
    Managed { address: SocketAddr, nonce: [u8; 16] },
}

impl Route {
    /// The IP address that traffic goes to. On InfiniBand it is a GID in that form, or there is none.
    pub(crate) fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Direct(bytes) => Some(Address::from_bytes(bytes).ok()?.gid?.ip()),
            Self::Managed { address, .. } => Some(address.ip().to_canonical()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Measured {
    pub bytes_per_second: f64,
    pub latency_us: f64,
    /// The bytes at the start of the peer's buffer that are known to have been written.
    pub written: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Trouble {
    LargeLost,
    Unreachable(String),
}

/// The rise of one error counter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rise {
    pub card: u16,
    pub counter: String,
    pub by: u64,
}

impl Description {
    /// Bounds what the leader keeps of it.
    pub(crate) fn checked(mut self) -> Result<Self> {
        let cards = &mut self.host.cards;
        if cards.len() > MAX_CARDS {
            return Err(Error::protocol(format!("it has more than {MAX_CARDS} ports")));
        }
        for Card { device, kind, down, .. } in cards.iter_mut() {
            for text in [device, kind].into_iter().chain(down) {
                *text = clip(text);
            }
        }
        let repeats = |at: usize| cards[..at].iter().any(|card| card.device == cards[at].device);
        if (0..cards.len()).any(repeats) {
            return Err(Error::protocol("two of its cards have one name"));
        }
        self.host.name = clip(&self.host.name);
        Ok(self)
    }
}

impl Measured {
    pub(crate) fn is_plausible(&self) -> bool {
        (0.001..1e15).contains(&self.bytes_per_second) && (0.001..1e11).contains(&self.latency_us)
    }
}

/// The start of a text that may be long.
pub(crate) fn clip(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

/// An error with its remedy, as one line for the other end.
pub(crate) fn explain(error: &Error) -> String {
    match error.help() {
        Some(help) => clip(&format!("{error}; {help}")),
        None => clip(&error.to_string()),
    }
}

pub(crate) fn check_version(greeting: [u8; 16]) -> Result<()> {
    if greeting == GREETING {
        return Ok(());
    }
    let theirs = greeting[15];
    let ours = GREETING[15];
    let message =
        format!("the leader speaks version {theirs} of the protocol, and this host {ours}");
    Err(Error::new(ErrorKind::Unsupported, message).with_help("run one release on every host"))
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message).expect("a message is plain data");
    let len = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&len.to_be_bytes());
    frame
}

/// The bytes that have come, and are not a whole message yet. Take every message after each `push`,
/// and it holds at most that push and one message.
#[derive(Debug, Default)]
pub(crate) struct Inbox(Vec<u8>);

impl Inbox {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some((header, rest)) = self.0.split_first_chunk() else { return Ok(None) };
        let len = body_len(*header, MAX_MESSAGE_BYTES)?;
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let message = decode(body)?;
        self.0.drain(..4 + len);
        Ok(Some(message))
    }
}

pub(crate) fn body_len(header: [u8; 4], most: usize) -> Result<usize> {
    let len = u32::from_be_bytes(header) as usize;
    if len > most {
        return Err(Error::protocol(format!("a message of {len} bytes is longer than {most}")));
    }
    Ok(len)
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    // serde's own message would quote the peer's text.
    serde_json::from_slice(body)
        .map_err(|error| Error::protocol(format!("a message is wrong at byte {}", error.column())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_the_same_however_they_are_cut() {
        let orders = [Order::Beat, Order::Check(vec![7, 0]), Order::Done];
        let bytes: Vec<u8> = orders.iter().flat_map(encode).collect();
        assert!(bytes.starts_with(b"\0\0\0\x06\"Beat\"\0\0\0\x0f{\"Check\":[7,0]}"));
        for step in 1..bytes.len() {
            let mut inbox = Inbox::default();
            let mut taken: Vec<Order> = Vec::new();
            for piece in bytes.chunks(step) {
                inbox.push(piece);
                taken.extend(std::iter::from_fn(|| inbox.take::<Order>().unwrap()));
            }
            assert_eq!(taken, orders);
        }
    }

    #[test]
    fn a_long_or_strange_message_is_refused_at_once() {
        for (bytes, cause) in
            [(&b"\0\x01\0\x01"[..], "65537 bytes"), (b"\0\0\0\x03\"\x1b\"", "wrong at byte")]
        {
            let mut inbox = Inbox::default();
            inbox.push(bytes);
            let error = inbox.take::<Order>().unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains('\x1b'), "{error}");
        }
    }

    #[test]
    fn a_description_is_bounded() {
        let with = |names: Vec<String>| {
            let cards = names.into_iter().map(|device| Card { device, ..Card::default() });
            let host = Host { cards: cards.collect(), ..Host::default() };
            Description { host, ..Description::default() }.checked()
        };
        assert_eq!(with(vec!["x".repeat(9000)]).unwrap().host.cards[0].device.len(), 400);
        assert!(with(vec!["a".into(), "a".into()]).is_err());
        assert!(with((0..65).map(|n| n.to_string()).collect()).is_err());
    }
}
