//! The eight tests, and the two ends of one.

use std::{fmt, str::FromStr};

use pinwise::Error;
use serde::{Serialize, Serializer};

/// The operation that a test measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// RDMA writes.
    Write,
    /// RDMA reads.
    Read,
    /// Sends into posted receives.
    Send,
    /// Fetch-and-add.
    Atomic,
}

impl Verb {
    /// Whether a request brings bytes back, so that its completion is a full round trip.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::Atomic)
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Write => "RDMA write",
            Self::Read => "RDMA read",
            Self::Send => "send",
            Self::Atomic => "atomic",
        })
    }
}

/// What a test measures of its operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes and messages a second, with the queues kept full.
    Bandwidth,
    /// The time of one message at a time.
    Latency,
}

/// One of the eight tests. It prints and parses as `write-bw`, `send-lat` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    /// Its operation.
    pub verb: Verb,
    /// Its measure.
    pub kind: Kind,
}

impl Test {
    /// Every test.
    pub fn all() -> impl Iterator<Item = Self> {
        [Verb::Write, Verb::Read, Verb::Send, Verb::Atomic]
            .into_iter()
            .flat_map(|verb| [Kind::Bandwidth, Kind::Latency].map(|kind| Self { verb, kind }))
    }

    /// Its name, such as `write-bw`.
    pub fn name(self) -> &'static str {
        match (self.verb, self.kind) {
            (Verb::Write, Kind::Bandwidth) => "write-bw",
            (Verb::Write, Kind::Latency) => "write-lat",
            (Verb::Read, Kind::Bandwidth) => "read-bw",
            (Verb::Read, Kind::Latency) => "read-lat",
            (Verb::Send, Kind::Bandwidth) => "send-bw",
            (Verb::Send, Kind::Latency) => "send-lat",
            (Verb::Atomic, Kind::Bandwidth) => "atomic-bw",
            (Verb::Atomic, Kind::Latency) => "atomic-lat",
        }
    }

    /// Whether both ends post, in turn.
    pub fn is_ping_pong(self) -> bool {
        self.kind == Kind::Latency && !self.verb.fetches()
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Test {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.to_ascii_lowercase().replace('_', "-");
        Self::all().find(|test| test.name() == name).ok_or_else(|| {
            Error::invalid_input(format!("there is no test named {text:?}"))
                .with_help("the tests are {write,read,send,atomic}-{bw,lat}")
        })
    }
}

impl Serialize for Test {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// Which end of a test this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It listens, and answers.
    Server,
    /// It connects, and speaks first.
    Client,
}
