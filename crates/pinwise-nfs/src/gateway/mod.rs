//! RDMA in front of an NFS server that has only TCP.

mod bulk;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod records;
mod relay;
mod upstream;

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use pinwise::{Device, Error, Result};
use pinwise_rpc::{Server, ServerConfig};

use self::relay::Relay;

type Report = Arc<dyn Fn(SocketAddr, &Error) + Send + Sync>;

/// A gateway that is yet to [start](Self::start). It takes NFS clients over RDMA, of any version, and
/// gives each a TCP connection of its own to one server.
///
/// It keeps nothing that matters: if either connection ends it ends the other, and the client connects
/// and sends its calls again.
#[derive(Clone)]
#[must_use]
pub struct GatewayConfig {
    rpc: ServerConfig,
    privileged_port: bool,
    timeout: Duration,
    report: Report,
}

impl Default for GatewayConfig {
    fn default() -> Self {
        Self {
            rpc: ServerConfig::new(),
            privileged_port: false,
            timeout: Duration::from_secs(180),
            report: Arc::new(|_, _| {}),
        }
    }
}

impl GatewayConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Connects from ports below 1024, as exports that are not `insecure` demand. That needs
    /// `CAP_NET_BIND_SERVICE`, and allows at most 359 connections.
    pub fn privileged_port(self, on: bool) -> Self {
        Self { privileged_port: on, ..self }
    }

    /// How long the server may leave a call unanswered before its client is made to connect and send it
    /// again; 180 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The settings of its RDMA side. Only this host is admitted, unless their runtime
    /// [allows](pinwise_rpc::RuntimeConfig::allow) other networks. The server sees the gateway's address
    /// in place of the clients', so that list is all that is left of its own.
    pub fn rpc(self, rpc: ServerConfig) -> Self {
        Self { rpc, ..self }
    }

    /// Hears, on the gateway's thread, of each client whose connection or call has failed.
    pub fn report(self, report: impl Fn(SocketAddr, &Error) + Send + Sync + 'static) -> Self {
        Self { report: Arc::new(report), ..self }
    }

    /// Listens on each of `addresses`, and relays to the TCP port `server`.
    pub fn start(
        self,
        device: &Device,
        addresses: impl ToSocketAddrs,
        server: SocketAddr,
    ) -> Result<Server> {
        if self.privileged_port {
            upstream::check_privilege(server)?;
        }
        let rpc = self.rpc.clone().this_host_by_default();
        Server::start(device, addresses, rpc, Relay::new(server, self))
    }
}

impl fmt::Debug for GatewayConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GatewayConfig").field("rpc", &self.rpc).finish_non_exhaustive()
    }
}
