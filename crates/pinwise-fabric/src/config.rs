//! The settings of a test.

use std::{net::IpAddr, time::Duration};

use pinwise_runtime::Network;

use crate::{Plan, rules::Settings};

/// The settings of a test. A rank that does not lead uses only `wait` and `allow`.
#[derive(Clone, Debug)]
pub struct Config {
    /// What every host does.
    pub plan: Plan,
    /// How the results are judged.
    pub settings: Settings,
    /// How long the leader waits for a server, or for one more rank.
    pub wait: Duration,
    /// The networks from which ranks may join, and to which they may send. Empty sets no such bound.
    pub allow: Vec<Network>,
}

impl Config {
    /// Whether the list admits `ip`, if there is a list.
    pub(crate) fn allows(&self, ip: IpAddr) -> Option<bool> {
        let admits = |network: &Network| network.contains(ip);
        (!self.allow.is_empty()).then(|| self.allow.iter().any(admits))
    }
}
