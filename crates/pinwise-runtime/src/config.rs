//! The settings of a runtime's workers.
//!
//! It also answers whether a peer is on the allow list. The loop asks that for each request to
//! connect.

use std::{net::IpAddr, time::Duration};

use pinwise::{Error, Result};

use crate::{Endpoint, Network, network::is_this_host};

/// By default a server has at most one worker for this much of its budget. A worker with its receives
/// takes up to a tenth of that.
const BUDGET_PER_WORKER: usize = 16 << 20;

/// Who may connect.
#[derive(Clone, Debug)]
enum Allowed {
    Everyone,
    ThisHost,
    Networks(Vec<Network>),
}

/// The settings of every worker of a [`Runtime`](crate::Runtime).
#[derive(Clone, Debug)]
#[must_use]
pub struct RuntimeConfig {
    /// None adapts to the load of the core.
    pub(crate) spin: Option<Duration>,
    workers: Option<usize>,
    default_workers: usize,
    pub(crate) max_commands: usize,
    pub(crate) cores: Vec<usize>,
    allowed: Allowed,
    pub(crate) max_handshakes: usize,
    handshake_timeout: Option<Duration>,
}

impl Default for RuntimeConfig {
    fn default() -> Self {
        Self {
            spin: None,
            workers: None,
            default_workers: usize::MAX,
            max_commands: 1024,
            cores: Vec::new(),
            allowed: Allowed::Everyone,
            max_handshakes: 1024,
            handshake_timeout: None,
        }
    }
}

impl RuntimeConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a worker goes on polling after its last work before it sleeps, whoever else wants its
    /// core. By default it polls for 50 µs, and gives way to any other thread that could run there.
    /// After an idle period, a lone message or timer starts no polling.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin: Some(spin), ..self }
    }

    /// The most threads that a [server](crate::Runtime::serve) uses, or that
    /// [clients](crate::Runtime::spawn_shared) share; at least 1.
    ///
    /// By default it is the number of [`cores`](Self::cores), or else of the processors that the
    /// process may use. Without either setting, a server also has at most one for each 16 MiB of its
    /// budget.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Lowers a server's default for [`workers`](Self::workers), as a transport does that knows what
    /// each costs it.
    pub fn default_workers(self, most: usize) -> Self {
        Self { default_workers: most, ..self }
    }

    /// The most workers that a server with these settings has on `endpoint`.
    pub fn worker_limit(&self, endpoint: &Endpoint) -> usize {
        let default = || {
            let affordable = endpoint.owner().budget().limit() / BUDGET_PER_WORKER;
            endpoint.parallelism().min(affordable).min(self.default_workers)
        };
        self.chosen_workers().unwrap_or_else(default).max(1)
    }

    pub(crate) fn chosen_workers(&self) -> Option<usize> {
        self.workers.or(Some(self.cores.len()).filter(|&cores| cores > 0))
    }

    /// The processor of the `index`th worker.
    pub(crate) fn core(&self, index: usize) -> Option<usize> {
        self.cores.get(index.checked_rem(self.cores.len())?).copied()
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.max_commands == 0 {
            return Err(Error::invalid_input("a worker needs room for at least 1 command"));
        }
        if self.workers == Some(0) {
            return Err(Error::invalid_input("there must be at least 1 worker"));
        }
        Ok(())
    }

    /// Commands that may wait for one worker, at least 1; 1024 by default. Submitters wait
    /// once the queue is full.
    pub fn max_commands(self, max_commands: usize) -> Self {
        Self { max_commands, ..self }
    }

    /// Pins the workers to these processors in turn. By default they are not pinned.
    pub fn cores(self, cores: impl IntoIterator<Item = usize>) -> Self {
        Self { cores: cores.into_iter().collect(), ..self }
    }

    /// Rejects peers outside these networks before the handler hears of them. An empty list admits
    /// none, and `0.0.0.0/0` with `::/0` admits all. An IPv4 peer of an IPv6 listener matches
    /// either form.
    ///
    /// By default an RTRS server and the NFS gateway admit only this host, and other servers everyone.
    pub fn allow(self, networks: impl IntoIterator<Item = Network>) -> Self {
        Self { allowed: Allowed::Networks(networks.into_iter().collect()), ..self }
    }

    /// How many accepted connections may have an unfinished handshake, on all workers together; 1024 by
    /// default.
    ///
    /// At the limit, a new request closes the oldest of those if it has had a tenth of the
    /// [timeout](Self::handshake_timeout). Otherwise the request is rejected.
    pub fn max_handshakes(self, max_handshakes: usize) -> Self {
        Self { max_handshakes, ..self }
    }

    /// How long after its acceptance a connection is closed if its handshake is unfinished; 10 s by
    /// default.
    pub fn handshake_timeout(self, handshake_timeout: Duration) -> Self {
        Self { handshake_timeout: Some(handshake_timeout), ..self }
    }

    /// Sets the [handshake timeout](Self::handshake_timeout) unless it has been set. A transport calls
    /// this on its user's settings, to put its protocol's default in place of the runtime's.
    pub fn default_handshake_timeout(self, default: Duration) -> Self {
        Self { handshake_timeout: self.handshake_timeout.or(Some(default)), ..self }
    }

    pub(crate) fn effective_handshake_timeout(&self) -> Duration {
        self.handshake_timeout.unwrap_or(Duration::from_secs(10))
    }

    /// Admits only this host, unless [`allow`](Self::allow) has been called. A transport that has no
    /// authentication calls this on its user's settings.
    pub fn this_host_by_default(self) -> Self {
        match self.allowed {
            Allowed::Everyone => Self { allowed: Allowed::ThisHost, ..self },
            _ => self,
        }
    }

    /// Whether `peer`, which has dialled the address `local`, may connect. A server asks this for a
    /// port that the runtime does not listen on.
    pub fn admits(&self, peer: IpAddr, local: IpAddr) -> bool {
        match &self.allowed {
            Allowed::Everyone => true,
            Allowed::ThisHost => is_this_host(peer, local),
            Allowed::Networks(networks) => networks.iter().any(|it| it.contains(peer)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCAL: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(203, 0, 113, 1));

    #[test]
    fn this_host_is_loopback_and_its_own_addresses_unless_a_list_is_given() {
        let config = RuntimeConfig::new().this_host_by_default();
        for peer in ["127.0.0.9", "::1", "::ffff:127.0.0.1", "203.0.113.1", "::ffff:203.0.113.1"] {
            assert!(config.admits(peer.parse().unwrap(), LOCAL), "{peer}");
        }
        for peer in ["203.0.113.2", "2001:db8::2", "fe80::1", "0.0.0.0"] {
            assert!(!config.admits(peer.parse().unwrap(), LOCAL), "{peer}");
        }
        let stranger = IpAddr::from([203, 0, 113, 2]);
        let listed = RuntimeConfig::new().allow([stranger.into()]).this_host_by_default();
        assert!(listed.admits(stranger, LOCAL) && !listed.admits(LOCAL, LOCAL));
    }

    #[test]
    fn the_allow_list_sees_through_mapped_addresses() {
        let admits = |network: &str, peer: &str| {
            RuntimeConfig::new()
                .allow([network.parse().unwrap()])
                .admits(peer.parse().unwrap(), LOCAL)
        };
        assert!(admits("127.0.0.0/8", "127.1.2.3"));
        assert!(admits("127.0.0.0/8", "::ffff:127.0.0.1"));
        assert!(admits("::ffff:127.0.0.0/104", "127.0.0.1"));
        assert!(admits("::1/128", "::1") && admits("[::1]\r", "::1"));
        assert!(["", "10.0.0.0/33", "host"].iter().all(|text| text.parse::<Network>().is_err()));
        assert!(!admits("127.0.0.0/8", "::1"));
        assert!(!admits("127.0.0.2/32", "127.0.0.1"));
        assert!(!admits("::/0", "::ffff:127.0.0.1"));
        assert!(!RuntimeConfig::new().allow([]).admits([127, 0, 0, 1].into(), LOCAL));
    }
}
