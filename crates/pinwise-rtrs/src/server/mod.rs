//! The server as its user holds it: the checks at its start, and its workers.

mod chunks;
mod config;
mod driver;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod send_queue;
mod service;
mod session;
mod session_driver;
mod sizing;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use pinwise::{ByteSize, Device, Error, ErrorKind, Features, Result, ToSocketAddrs};
use pinwise_runtime::{Endpoint, Runtime, Stopper};

use self::driver::Driver;
pub use self::{
    config::{ServerConfig, Sizes},
    service::{ClientInfo, Direction, Request, Service},
    sizing::Footprint,
};

/// Serves sessions on threads of its own. Dropping it ends them without waiting for their requests.
///
/// A session's paths may come by any of its cards. Each path that comes up or goes down is a `tracing`
/// event at the level `info`.
#[derive(Debug)]
#[doc(alias = "rtrs_srv_open")]
pub struct Server {
    runtime: Runtime,
    addresses: Vec<SocketAddr>,
    sizes: Sizes,
    workers: usize,
}

impl Server {
    /// Listens on `addresses`, with sessions [sized](ServerConfig::sizes) from the whole of the endpoint's
    /// budget. Set that to a constant, so that a restart gives the same sizes. It takes fewer sessions
    /// if the locked-memory limit could not hold them all. It fails if that holds none, or if the machine
    /// could not hold the rest.
    ///
    /// RTRS has no authentication, so only this host is admitted unless the [runtime's
    /// settings](ServerConfig::runtime) name others.
    ///
    /// It starts [workers](crate::RuntimeConfig::workers) as sessions call for them, if the service
    /// [allows that](Service::for_worker). Asking for several with one that does not is an error.
    pub fn start(
        endpoint: impl Into<Endpoint>,
        addresses: impl ToSocketAddrs,
        config: ServerConfig,
        service: impl Service,
    ) -> Result<Self> {
        let endpoint = endpoint.into();
        let device = serving_card(&endpoint, config.always_invalidate)?;
        let sizes = config.sizes_on(&device, endpoint.owner().budget().limit())?;
        let sizes = fit_sessions(&device, sizes, config.always_invalidate)?;

        let mut settings = config.runtime_for(&endpoint, sizes)?;
        // Further workers' services come from this one, which serves no session.
        let spare = service.for_worker();
        if spare.is_none() {
            settings = settings.default_workers(1);
        }
        let workers = settings.worker_limit(&endpoint);
        if workers > 1 && spare.is_none() {
            let error = Error::invalid_input(format!("the service cannot have {workers} workers"));
            return Err(error.with_help("implement `Service::for_worker`"));
        }
        let mut first = Some(service);
        let seats = Arc::default();
        let mut runtime = Runtime::new(endpoint, settings);
        let started = runtime.serve(addresses, move |cx| {
            let service = first.take().or_else(|| spare.as_ref()?.for_worker());
            let service =
                service.ok_or_else(|| Error::invalid_input("the service gives no more copies"))?;
            Ok(Driver::new(cx, &config, sizes, service, Arc::clone(&seats)))
        })?;
        Ok(Self { runtime, addresses: started.local_addrs().to_vec(), sizes, workers })
    }

    /// The first address that it listens on, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// All of them.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// What each session gets.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// The most workers that it starts.
    pub fn max_workers(&self) -> usize {
        self.workers
    }

    /// What shuts it down from another thread. It then starts no more requests, and answers those that run.
    pub fn stopper(&self) -> &Stopper {
        self.runtime.stopper()
    }

    /// [Stops](Self::stopper) it, and waits up to `timeout` for that.
    pub fn shutdown(self, timeout: Duration) -> Result<()> {
        self.runtime.shutdown(timeout).map(drop)
    }

    /// Waits until it has ended, and returns its failure if it had one.
    pub fn join(self) -> Result<()> {
        self.runtime.join().map(drop)
    }
}

/// Fails unless `device` can serve a path.
fn check_card(device: &Device, always_invalidate: bool) -> Result<()> {
    crate::require_immediate_data(device)?;
    if always_invalidate {
        for (feature, need) in [
            (Features::WINDOWS_TYPE_1, "invalidation needs type-1 memory windows"),
            (Features::IMMEDIATE, "invalidation needs Sends with immediate data"),
        ] {
            crate::require(device, device.supports(feature), need)?;
        }
    }
    Ok(())
}

/// The best card that can serve a path, or else why the best cannot.
fn serving_card(endpoint: &Endpoint, always_invalidate: bool) -> Result<Device> {
    let mut devices = endpoint.devices()?;
    let fit = devices.iter().position(|device| check_card(device, always_invalidate).is_ok());
    let device = devices.swap_remove(fit.unwrap_or(0));
    check_card(&device, always_invalidate).map(|()| device)
}

/// Lowers the number of sessions to what this process may lock. A session's own sizes cannot follow that
/// limit, since they must be the same after a restart.
fn fit_sessions(device: &Device, mut sizes: Sizes, has_windows: bool) -> Result<Sizes> {
    let mapped = sizes.chunk_bytes() + sizes.queue_bytes();
    if device.supports(Features::PINS_MEMORY)
        && let Some(lockable) = pinwise::locked_memory_limit()
    {
        let mut pinned = mapped;
        if has_windows && device.supports(Features::UNBOUNDED_WINDOWS) {
            // Each window then has an MR of its chunk alone.
            pinned += sizes.chunk_bytes();
        }
        if lockable < pinned {
            let pinned = ByteSize::from(pinned);
            let lockable = ByteSize::from(lockable);
            let message =
                format!("one session takes {pinned}, and this process may lock {lockable}");
            return Err(Error::new(ErrorKind::SystemLimit, message).with_help(
                "raise the limit with `ulimit -l unlimited` or LimitMEMLOCK=, or lower `--memory`",
            ));
        }
        if lockable / pinned < sizes.sessions as usize {
            sizes.sessions = (lockable / pinned) as u32;
            sizes.limited_by = "locked_memory";
        }
    }

    // Taking as many sessions as fit here would let them fill the machine.
    let sessions = sizes.sessions;
    let needed = ByteSize::from(mapped.saturating_mul(sessions as usize));
    let machine = ByteSize::from(pinwise::machine_memory());
    if machine < needed {
        let message = format!(
            "{sessions} sessions take {needed}, and the machine or the cgroup has {machine}"
        );
        return Err(Error::new(ErrorKind::SystemLimit, message).with_help("lower `--memory`"));
    }
    Ok(sizes)
}
