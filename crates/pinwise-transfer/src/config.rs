//! An engine's settings, and the sizes of its queues.

use std::{net::SocketAddr, time::Duration};

use pinwise::{ConnectionConfig, Demand, Device, Error, Features, Result};
use pinwise_runtime::{Network, RuntimeConfig, time::FOREVER};

use crate::{rules::initiator::Timeouts, wire::WINDOW};

/// The send queue of a dialled path, and that of the first [`DEEP_PATHS`] while memory is plentiful.
const SHALLOW: u32 = 46;
const DEEP: u32 = 254;
pub(crate) const DEEP_PATHS: usize = 16;

/// The receives that each end keeps posted.
pub(crate) const RECEIVES: usize = WINDOW + 1;

/// About what a path's own records take from the heap.
pub(crate) const PATH_BYTES: usize = 2048;

/// The settings of an [`Engine`](crate::Engine).
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) listen: Vec<SocketAddr>,
    pub(crate) advertise: Vec<SocketAddr>,
    allow: Option<Vec<Network>>,
    pub(crate) is_ticketless: bool,
    pub(crate) shared_memory: Option<bool>,
    peer_timeout: Duration,
    pub(crate) idle_timeout: Duration,
    runtime: RuntimeConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Vec::new(),
            advertise: Vec::new(),
            allow: None,
            is_ticketless: false,
            shared_memory: None,
            peer_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(60),
            // A handshake is short here, and a thousand peers on eight cards may come at once.
            runtime: RuntimeConfig::new().max_handshakes(8192),
        }
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where to listen. Each address is a rail, and a wildcard stands for those that the cards have when
    /// the engine starts. By default it is a free port of the wildcard.
    pub fn listen(self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self { listen: addresses.into_iter().collect(), ..self }
    }

    /// What tickets name in place of the addresses that it listens on, as behind NAT. Port 0 stands for
    /// the port that it listens on, if there is only one.
    pub fn advertise(self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self { advertise: addresses.into_iter().collect(), ..self }
    }

    /// Rejects peers outside these networks. By default any peer that has a ticket may connect, but a
    /// [ticketless](Self::ticketless) engine admits only this host.
    pub fn allow(self, networks: impl IntoIterator<Item = Network>) -> Self {
        Self { allow: Some(networks.into_iter().collect()), ..self }
    }

    /// Opens all of every region, for as long as it is registered, to every peer that is
    /// [allowed](Self::allow), by [raw addresses](crate::RawBatch). It is off by default, and needs an
    /// address to [listen](Self::listen) on.
    pub fn ticketless(self, is_ticketless: bool) -> Self {
        Self { is_ticketless, ..self }
    }

    /// Whether transfers by ticket take `shm` in place of the engine's cards, where the peer is on this
    /// host and offers that too. By default they do if the endpoint names no device.
    ///
    /// They fall back on the cards where `shm` fails, as for a peer of another user or container.
    pub fn shared_memory(self, is_used: bool) -> Self {
        Self { shared_memory: Some(is_used), ..self }
    }

    /// About how long a dead peer's connection lasts, and the most that connecting takes; 10 s by default.
    /// A path that stalls for a tenth of it is given up if another is up.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self { peer_timeout: peer_timeout.min(FOREVER), ..self }
    }

    /// How long connections to a peer are kept after its last transfer; 60 s by default.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout: idle_timeout.min(FOREVER), ..self }
    }

    /// The settings of the engine's thread, such as its core and how long it spins.
    pub fn runtime(self, runtime: RuntimeConfig) -> Self {
        Self { runtime, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.is_ticketless && self.listen.is_empty() {
            return Err(Error::invalid_input("a ticketless engine needs an address to listen on"));
        }
        if self.peer_timeout.min(self.idle_timeout) < Duration::from_millis(10) {
            return Err(Error::invalid_input("the peer and idle timeouts must be at least 10 ms"));
        }
        Ok(())
    }

    /// What [`advertise`](Self::advertise) names, once the engine is `listening`.
    pub(crate) fn advertised(&self, listening: &[SocketAddr]) -> Vec<SocketAddr> {
        let port = listening.first().map(SocketAddr::port);
        let only = port.filter(|&port| listening.iter().all(|it| it.port() == port));
        let mut addresses = self.advertise.clone();
        for address in addresses.iter_mut().filter(|it| it.port() == 0) {
            address.set_port(only.unwrap_or(0));
        }
        addresses
    }

    pub(crate) fn runtime_config(&self) -> RuntimeConfig {
        let runtime = self.runtime.clone();
        match &self.allow {
            Some(networks) => runtime.allow(networks.iter().copied()),
            None if self.is_ticketless => runtime.this_host_by_default(),
            None => runtime,
        }
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        Timeouts { stall: self.peer_timeout / 10, idle: self.idle_timeout }
    }

    fn connection(&self, demand: &Demand) -> ConnectionConfig {
        ConnectionConfig::new()
            .demand(demand)
            .peer_timeout(self.peer_timeout)
            .connect_timeout(self.peer_timeout)
    }

    pub(crate) fn accepting(&self) -> ConnectionConfig {
        self.connection(&accepted_demand()).initiator_depth(1).responder_depth(128)
    }

    pub(crate) fn dialling(&self, device: &Device, is_deep: bool) -> ConnectionConfig {
        // A card keeps state for each read on the wire, and 16 fill its link.
        let reads = if device.supports(Features::HOST_PROGRESS) { 128 } else { 16 };
        self.connection(&dialled_demand(is_deep)).initiator_depth(reads).responder_depth(1)
    }
}

/// What newcomers leave of a budget of `limit`, so that those who are connected can go on.
pub(crate) fn headroom(limit: usize) -> usize {
    (limit / 16).min(1 << 20)
}

pub(crate) fn accepted_demand() -> Demand {
    Demand::new(WINDOW as u32)
        .sends("reply", 1)
        .sends("window", 2)
        .extra_sends("recall", 1)
        .extra_receives("message", RECEIVES as u32)
}

pub(crate) fn dialled_demand(is_deep: bool) -> Demand {
    const SLICE: u32 = 24;
    let depth = if is_deep { DEEP } else { SHALLOW };
    Demand::new(depth - SLICE)
        .sends("range", 1)
        .extra_sends("least slice", SLICE)
        .extra_receives("message", RECEIVES as u32)
}
