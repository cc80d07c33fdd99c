//! The server, as other threads use it.
//!
//! `rules` is the life of a connection's calls, with no I/O. `driver` runs them on each worker, and
//! `gather` and `scatter` plan the RDMA Reads and Writes.

mod call;
pub(crate) mod config;
mod context;
mod driver;
mod gather;
mod outgoing;
mod peer;
pub(crate) mod rules;
mod scatter;
mod service;
mod services;
mod shared;
#[cfg(feature = "tokio")]
mod tasks;

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use pinwise::{Device, Error, Pool, Result};
use pinwise_runtime::{Handle, Reply, Runtime, Stopper};

pub(crate) use self::driver::client::list_bytes;
pub use self::{
    call::Call,
    config::ServerConfig,
    context::Context,
    peer::Peer,
    service::Service,
    services::{IntoServices, Services},
};
use self::{driver::Driver, shared::Shared};

/// Serves one [`Service`] to any number of clients, on a thread of its own. Dropping it ends them at
/// once.
///
/// It stays within the budget that its device is [charged to](Device::charged_to): its connections
/// share their receives, and large calls wait their turn for memory.
#[derive(Debug)]
pub struct Server {
    runtime: Runtime,
    handle: Handle<Reply<ServerStats>>,
    addresses: Vec<SocketAddr>,
    pool: Pool,
}

/// What a [`Server`] has done, and how it stands.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServerStats {
    /// Connections that are open.
    pub connections: u64,
    /// Connections that it has accepted.
    pub accepted: u64,
    /// Of those, how many have ended in an error.
    pub broken: u64,
    /// Requests to connect that it has turned down.
    pub rejected: u64,
    /// The latest of those for want of a resource, or by the service.
    pub last_rejection: Option<Error>,
    /// Calls that have arrived.
    pub calls: u64,
    /// Messages that it has answered with `RDMA_ERROR`.
    pub rdma_errors: u64,
    /// Receives that are posted, for all connections.
    pub receives: u32,
    /// The size of the chunks of the calls in progress.
    pub bytes_in_progress: usize,
}

impl Server {
    /// Listens on each of `addresses`, whose port is usually [`PORT`](crate::PORT), and starts to serve.
    pub fn start<Kind>(
        device: &Device,
        addresses: impl ToSocketAddrs,
        config: ServerConfig,
        services: impl IntoServices<Kind>,
    ) -> Result<Self> {
        let mut services = services.into_services()?;
        let mut runtime = Runtime::new(device, config.runtime.clone());
        let shared =
            Arc::new(Shared::new(device, config.service_records(0, services.call_records))?);
        let pool = shared.buffers_on(device)?.pool.clone();
        let mut bound = Vec::new();
        let handle = runtime.spawn(|cx| {
            let driver = Driver::new(cx, shared, (services.make)()?)?;
            bound = cx.listen_on_all(addresses)?;
            Ok(driver)
        })?;
        Ok(Self { runtime, handle, addresses: bound, pool })
    }

    /// The first address that it listens on, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// All of them.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Where to take buffers for [bulk data](crate::Encoder::bulk) from. The server counts on the budget
    /// that was free at its start, so memory that a service keeps, as a cache does, belongs to an
    /// [`Owner`](pinwise::Owner) of its own, reserved before then.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Its counters. Do not ask from the service's own methods.
    pub fn stats(&self) -> Result<ServerStats> {
        self.handle.call(Duration::from_secs(10), |reply| reply)
    }

    /// What starts its [shutdown](Self::shutdown) from another thread.
    pub fn stopper(&self) -> &Stopper {
        self.runtime.stopper()
    }

    /// Takes no more clients or calls, answers those in progress for up to `timeout`, and ends.
    pub fn shutdown(self, timeout: Duration) -> Result<()> {
        self.runtime.shutdown(timeout).map(drop)
    }

    /// Waits until it is [stopped](Self::stopper), or fails.
    pub fn join(self) -> Result<()> {
        self.runtime.join().map(drop)
    }
}
