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

use std::{net::SocketAddr, sync::Arc, time::Duration};

use pinwise::{Error, ErrorKind, Pool, Result, ToSocketAddrs};
use pinwise_base::sync::lock;
use pinwise_runtime::{Endpoint, Reply, Runtime, Stopper, Workers};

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

/// Serves any number of clients on one port, with [one worker or many](IntoServices), on every card of
/// its [`Endpoint`]. Dropping it ends them at once.
///
/// All its workers together stay within the budget that the endpoint or device is
/// [charged to](Endpoint::charged_to): connections share their receives, and large calls wait their
/// turn for memory.
#[derive(Debug)]
pub struct Server {
    runtime: Runtime,
    workers: Workers<Reply<u32>>,
    endpoint: Endpoint,
    shared: Arc<Shared>,
}

/// What a [`Server`] has done, and how it stands.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServerStats {
    /// Workers that are running.
    pub workers: usize,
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
    /// What the large calls in progress hold, or may come to.
    pub bytes_in_progress: usize,
}

impl Server {
    /// Listens on each of `addresses`, whose port is usually [`PORT`](crate::PORT), and starts to serve.
    pub fn start<Kind>(
        endpoint: impl Into<Endpoint>,
        addresses: impl ToSocketAddrs,
        config: ServerConfig,
        services: impl IntoServices<Kind>,
    ) -> Result<Self> {
        let endpoint = endpoint.into();
        let Services { mut make, is_single, call_records } = services.into_services()?;
        let mut threads = config.runtime.clone();
        if is_single {
            threads = threads.workers(1);
        }
        let config = config.service_records(0, call_records);
        let (shared, _first_card) = Shared::new(&endpoint.device()?, config)?;
        let shared = Arc::new(shared);
        let mut runtime = Runtime::new(&endpoint, threads);
        let workers = runtime.serve(addresses, {
            let shared = shared.clone();
            move |cx| Driver::new(cx, shared.clone(), make()?)
        })?;
        Ok(Self { runtime, workers, endpoint, shared })
    }

    /// The first address that it listens on, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addrs()[0]
    }

    /// All of them.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        self.workers.local_addrs()
    }

    /// Where to take buffers for [bulk data](crate::Encoder::bulk) from: the pool that its workers share
    /// on its best card. A reply on another card, which has [its own](Peer::pool), costs one copy. It
    /// fails if no card is left.
    ///
    /// The server counts on the budget that was free at its start, so memory that a service keeps, as a
    /// cache does, belongs to an [`Owner`](pinwise::Owner) of its own, reserved before then.
    pub fn pool(&self) -> Result<Pool> {
        Ok(self.shared.memory_on(&self.endpoint.device()?)?.buffers.pool.clone())
    }

    /// The counters of all its workers together. Do not ask from a [`Service`]'s own methods.
    pub fn stats(&self) -> Result<ServerStats> {
        let mut workers = 0;
        let mut receives = 0;
        for (index, worker) in self.workers.handles().iter().enumerate() {
            match worker.call(Duration::from_secs(10), |reply| reply) {
                Ok(posted) => receives += posted,
                // It has retired, and left its counters behind.
                Err(error) if index > 0 && error.kind() == ErrorKind::Disconnected => continue,
                Err(error) => return Err(error),
            }
            workers += 1;
        }
        let totals = lock(&self.shared.totals).clone();
        Ok(ServerStats {
            workers,
            receives,
            bytes_in_progress: self.shared.admission.held(),
            ..totals
        })
    }

    /// What starts its [shutdown](Self::shutdown) from another thread.
    pub fn stopper(&self) -> &Stopper {
        self.runtime.stopper()
    }

    /// Takes no more clients or calls, answers those in progress for up to `timeout`, and ends.
    pub fn shutdown(self, timeout: Duration) -> Result<()> {
        self.runtime.shutdown(timeout).map(drop)
    }

    /// As [`shutdown`](Self::shutdown), under any executor. Use it where that executor has to run the
    /// calls in progress, as with an `async` service.
    pub async fn shutdown_async(self, timeout: Duration) -> Result<()> {
        self.runtime.shutdown_async(timeout).await.map(drop)
    }

    /// Waits until it is [stopped](Self::stopper), or fails.
    pub fn join(self) -> Result<()> {
        self.runtime.join().map(drop)
    }
}
