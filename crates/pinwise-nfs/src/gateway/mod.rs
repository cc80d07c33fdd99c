//! RDMA in front of an NFS server that has only TCP.
//!
//! `relay` is the RPC service of each worker. It gives each call to an `upstream`, which is one TCP
//! connection. `ports` is what the workers share. This file has only the settings.

mod bulk;
mod conflicts;
mod dial;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod origin;
mod outstanding;
mod ports;
mod records;
mod relay;
mod upstream;

use std::{net::SocketAddr, ops::RangeInclusive, sync::Arc, time::Duration};

use pinwise::{Error, Result, ToSocketAddrs};
use pinwise_rpc::{Endpoint, Server, ServerConfig, Services};
use pinwise_runtime::HeapAccount;

use self::{
    dial::SourcePort,
    ports::Ports,
    relay::{Gateway, Relay},
};
use crate::tcp::PRIVILEGED;

/// Above the ports that Linux hands out by itself.
const SOURCE_PORTS: RangeInclusive<u16> = 61000..=65535;
/// One for each host of a /24. Other connections take the privileged ports from the top down.
const PRIVILEGED_SOURCE_PORTS: RangeInclusive<u16> = PRIVILEGED.start..=PRIVILEGED.start + 255;
/// What each worker pays ahead for the records of calls whose clients go while buffers fill the budget.
const HEAP_HEADROOM: usize = 64 << 10;

/// A gateway that is yet to [start](Self::start). It takes NFS clients over RDMA, of any version, and
/// relays their calls over TCP to one server.
///
/// It keeps nothing that matters: after a failure or a restart the client connects and sends its calls
/// again. Calls that must not run twice always reach the server from the same
/// [source port](Self::source_ports), so that its duplicate request cache knows them.
#[derive(Clone, Debug)]
#[must_use]
pub struct GatewayConfig {
    rpc: ServerConfig,
    privileged_port: bool,
    source_ports: Option<RangeInclusive<u16>>,
    timeout: Duration,
}

impl Default for GatewayConfig {
    fn default() -> Self {
        Self {
            rpc: ServerConfig::new(),
            privileged_port: false,
            source_ports: None,
            timeout: Duration::from_secs(90),
        }
    }
}

impl GatewayConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Connects from ports below 1024, as exports that are not `insecure` demand. That needs
    /// `CAP_NET_BIND_SERVICE`, and allows at most 359 connections. A version 3 host that writes takes one
    /// more than its mounts do.
    pub fn privileged_port(self, on: bool) -> Self {
        Self { privileged_port: on, ..self }
    }

    /// The ports among which each client's address picks its own, for the calls that must not run twice:
    /// by default 61000 to 65535, or 665 to 920 with [`privileged_port`](Self::privileged_port). While
    /// another program holds a client's port, those calls wait.
    ///
    /// The server does not recognise a call that is repeated across a change of this range.
    pub fn source_ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { source_ports: Some(ports), ..self }
    }

    /// How long the server may leave a call unanswered before its client is made to connect and send it
    /// again; 90 s by default. Linux's server remembers a version 3 reply for 120 s, and may run a call
    /// twice if it is repeated later than that.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The settings of its RDMA side. Only this host is admitted, unless their runtime
    /// [allows](pinwise_rpc::RuntimeConfig::allow) other networks. The server sees the gateway's address
    /// in place of the clients', so that list is all that is left of its own.
    pub fn rpc(self, rpc: ServerConfig) -> Self {
        Self { rpc, ..self }
    }

    /// Warnings to show at the start: one for each way in which other programs on this host have the
    /// [source ports](Self::source_ports) for `server`, or may be given them.
    pub fn port_conflicts(&self, server: SocketAddr) -> Result<Vec<Error>> {
        Ok(conflicts::find(&self.checked_source_ports()?, server))
    }

    /// Listens on each of `addresses`, and relays to the TCP port `server`. It starts
    /// [workers](pinwise_rpc::RuntimeConfig::workers) as clients come.
    pub fn start(
        self,
        endpoint: impl Into<Endpoint>,
        addresses: impl ToSocketAddrs,
        server: SocketAddr,
    ) -> Result<Server> {
        let addresses = Vec::from_iter(addresses.to_query()?.resolve()?);
        let ports = self.checked_source_ports()?;
        if *ports.start() < PRIVILEGED.end {
            dial::check_privilege(server)?;
        }
        let gateway = Arc::new(Gateway {
            server,
            source_ports: ports,
            any_port: if self.privileged_port {
                SourcePort::AnyPrivileged
            } else {
                SourcePort::Any
            },
            timeout: self.timeout,
            ports: Ports::default(),
        });
        let endpoint = endpoint.into();
        let owner = endpoint.owner().clone();
        let relays = Services::per_worker(move || {
            let heap = HeapAccount::new(&owner).with_headroom(HEAP_HEADROOM)?;
            Ok(Relay::new(gateway.clone(), heap))
        });
        let rpc = self.rpc.this_host_by_default().protocol("nfs");
        let rpc = rpc.service_records(relay::CONNECTION_BYTES, relay::CALL_BYTES);
        Server::start(endpoint, &addresses[..], rpc, relays)
    }

    fn checked_source_ports(&self) -> Result<RangeInclusive<u16>> {
        let (default, highest) = if self.privileged_port {
            (PRIVILEGED_SOURCE_PORTS, PRIVILEGED.end - 1)
        } else {
            (SOURCE_PORTS, u16::MAX)
        };
        let ports = self.source_ports.clone().unwrap_or(default);
        if ports.is_empty() || *ports.start() == 0 || *ports.end() > highest {
            return Err(Error::invalid_input(format!(
                "the source ports are {}-{}, and must be a range within 1-{highest}",
                ports.start(),
                ports.end()
            )));
        }
        Ok(ports)
    }
}
