//! Pinging many hosts and types of service at once.
//!
//! A ping is an empty message to port 0, which the peer's node or kernel answers. A round uses an
//! ordinary socket, and blocks its caller.

use std::{
    collections::{HashMap, hash_map::Entry},
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use pinwise::{Error, Result};
use pinwise_runtime::block_on;
use serde::{Deserialize, Serialize};

use crate::{Node, SendOptions, wire::PING_PORT};

/// One ping for each host and type of service, all at once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Round {
    pub(crate) source: SocketAddr,
    hosts: Vec<IpAddr>,
    tos: Vec<u8>,
    pub(crate) timeout: Duration,
}

impl Round {
    /// The most hosts in a round.
    pub const MOST_HOSTS: usize = 1024;
    /// The most pings in a round.
    pub const MOST_PINGS: usize = 4096;
    /// The longest that a round may wait.
    pub const LONGEST: Duration = Duration::from_secs(600);

    /// The address that its pings come from.
    pub fn source(&self) -> SocketAddr {
        self.source
    }

    /// From the address of `source`, with type of service 0, waiting up to 5 s for the answers.
    pub fn new(source: SocketAddr, hosts: impl IntoIterator<Item = IpAddr>) -> Self {
        let hosts = hosts.into_iter().map(|host| host.to_canonical()).collect();
        Self { source, hosts, tos: vec![0], timeout: Duration::from_secs(5) }
    }

    /// The types of service.
    pub fn tos(self, tos: impl IntoIterator<Item = u8>) -> Self {
        Self { tos: tos.into_iter().collect(), ..self }
    }

    /// How long to wait for the answers.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let hosts = self.hosts.len();
        let pings = self.hosts.len() * self.tos.len();
        let why = if hosts > Self::MOST_HOSTS || pings > Self::MOST_PINGS {
            let most_hosts = Self::MOST_HOSTS;
            let most = Self::MOST_PINGS;
            format!(
                "it has {hosts} hosts and {pings} pings, and the limits are {most_hosts} and {most}"
            )
        } else if self.timeout > Self::LONGEST {
            format!("it would wait {:?}, and the limit is {:?}", self.timeout, Self::LONGEST)
        } else {
            return Ok(());
        };
        Err(Error::invalid_input(format!("cannot start the round of pings: {why}")))
    }
}

/// The outcome of one ping.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ping {
    /// Whom it was for.
    pub host: IpAddr,
    /// Its type of service.
    pub tos: u8,
    /// The time from its sending until its answer was read, with any connecting; or what went wrong.
    pub round_trip: Result<Duration, String>,
    /// Its round's socket.
    pub from: SocketAddr,
    /// When it was sent, on the clock of [`Answer::at`].
    pub sent: Duration,
}

/// An answer to a ping, whether or not a round was waiting for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Answer {
    /// The ping's socket.
    pub to: SocketAddr,
    /// Who answered.
    pub host: IpAddr,
    /// Its type of service.
    pub tos: u8,
    /// When it came, counted from the node's first round.
    pub at: Duration,
}

impl Node {
    /// The answers to pings that have come after a [time](Answer::at), late and repeated ones included.
    /// The node keeps the last 8192, from its first [round](Self::ping) on.
    pub fn answers(&self, after: Duration) -> Vec<Answer> {
        self.0.shared.with(|protocol| protocol.answers(after))
    }

    /// Runs a round, and returns its pings by host and then by type of service. A host or type that is
    /// named twice is pinged once. Pings that go unanswered are cancelled.
    pub fn ping(&self, round: &Round) -> Result<Vec<Ping>> {
        round.check()?;
        let mut source = round.source;
        source.set_port(0);
        // A socket of its own, which no answer from an earlier round can reach.
        let socket = self.bind(source)?;
        socket.set_send_buffer(usize::MAX);
        socket.set_receive_buffer(usize::MAX);
        let pairs =
            || round.hosts.iter().flat_map(|&host| round.tos.iter().map(move |&tos| (host, tos)));
        let mut waiting = HashMap::new();
        let mut outcomes = HashMap::new();
        let epoch = self.0.shared.with(|protocol| protocol.keep_answers(Instant::now()));
        let mut times = HashMap::new();
        for (host, tos) in pairs() {
            if let Entry::Vacant(time) = times.entry((host, tos)) {
                let to = SocketAddr::new(host, PING_PORT);
                let sent = *time.insert(Instant::now());
                match socket.try_send(&[], to, SendOptions::new().tos(tos)) {
                    Ok(_) => {
                        waiting.insert((host, tos), sent);
                    }
                    Err(error) => {
                        outcomes.insert((host, tos), Err(error.to_string()));
                    }
                }
            }
        }
        let collect = async {
            while !waiting.is_empty() {
                let answer = socket.recv_async().await?;
                let pair = (answer.source().ip(), answer.tos());
                if answer.source().port() == PING_PORT
                    && let Some(sent) = waiting.remove(&pair)
                {
                    outcomes.insert(pair, Ok(sent.elapsed()));
                }
            }
            Ok::<_, Error>(())
        };
        // The timeout is no error: the pings that still wait are reported as unanswered.
        block_on(round.timeout, async { Ok(collect.await) }).unwrap_or(Ok(()))?;
        let outcome = |(host, tos)| {
            let silence = format!("no answer within {:?}", round.timeout);
            let unanswered = || Err(socket.timed_out(silence, Some(host)).to_string());
            Ping {
                host,
                tos,
                round_trip: outcomes.get(&(host, tos)).cloned().unwrap_or_else(unanswered),
                from: SocketAddr::new(socket.local_addr().ip(), socket.local_addr().port()),
                sent: times[&(host, tos)] - epoch,
            }
        };
        let pings = pairs().map(outcome).collect();
        socket.cancel_all();
        Ok(pings)
    }
}
