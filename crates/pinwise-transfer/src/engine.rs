//! Starting and closing an engine, and the calls that reach its thread.

use std::{
    fmt,
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::Duration,
};

use pinwise::{Device, Error, Features, Result};
use pinwise_base::sync::lock;
use pinwise_runtime::{Endpoint, Runtime};

use crate::{
    Batch, Config, Memory, Ranges, RawBatch, Region, Ticket, Transfer,
    cards::Registry,
    driver::Driver,
    rails::Host,
    raw,
    shared::{Command, Shared},
    ticket::{Addresses, MAX_ADDRESSES},
};

/// One end of transfers: it serves its own leases, and reads and writes those of its peers.
///
/// It has one thread, which sleeps while there is nothing to do. Clones share it, and any thread may call
/// them. It [closes](Self::close) when the last clone, region, lease and transfer is dropped.
#[derive(Clone)]
pub struct Engine(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    addresses: Addresses,
    listening: Vec<SocketAddr>,
}

/// What an [`Engine`] is doing, and has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The connections that it has dialled, and that are up.
    pub paths: Vec<PathStats>,
    /// The connections that it has accepted.
    pub accepted: usize,
    /// Leases that have not ended. A ticketless engine has one for each region.
    pub leases: usize,
    /// Transfers that have not ended.
    pub transfers: usize,
    /// Connections that it has destroyed because their peer did not confirm a revocation in time.
    pub fences: u64,
    /// Connections that it had dialled, and that ended while their peer had transfers.
    pub lost_paths: u64,
}

/// One connection to a peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PathStats {
    /// The address that was dialled.
    pub peer: SocketAddr,
    /// The name of this end's card.
    pub device: String,
    /// What it has written and read.
    pub bytes: u64,
}

impl Engine {
    /// An engine with the default settings on every card, charged to the process's budget. It is on `soft`
    /// only if the machine has no RDMA device, and then logs a warning.
    pub fn new() -> Result<Self> {
        Self::start(Endpoint::new()?, Config::new())
    }

    /// An engine on the cards of `endpoint`, whose owner pays for its connections and for all else that a
    /// peer can make it allocate. Registered memory is not charged to that budget.
    pub fn start(endpoint: impl Into<Endpoint>, config: Config) -> Result<Self> {
        config.check()?;
        // Revoking must not depend on an executor that its caller may be blocking, so the engine has a
        // thread whatever the endpoint says.
        let endpoint = Endpoint::from(endpoint.into().cards().clone());
        if endpoint.cards().is_fallback() {
            tracing::warn!(
                "this machine has no RDMA device, so transfers between hosts go over TCP, on `soft`"
            );
        }
        let devices = endpoint.devices()?;
        let takes_shortcut = config.shared_memory.unwrap_or(endpoint.cards().is_all())
            && !devices[0].supports(Features::SHARED_MEMORY);
        let shortcut = takes_shortcut.then(|| Device::open(Device::SHM)).transpose()?;
        let shortcut = shortcut.map(|device| device.charged_to(endpoint.owner()));
        let registry = Registry::new(&devices, shortcut)?;
        let has_cards = registry.cards().iter().any(|card| !card.is_software());
        let mut host = Host::survey(endpoint.cards(), has_cards)?;
        let shared = Arc::new(Shared::new(registry, config.is_ticketless)?);
        // Dropping a lease waits for the loop, which a task of tokio could not then run.
        let mut runtime = Runtime::new(endpoint.on_threads(), config.runtime_config());
        let mut addresses = Vec::new();
        let mut listening = Vec::new();
        runtime.spawn(|cx| {
            let wildcard = [host.wildcard()];
            for &address in if config.listen.is_empty() { &wildcard[..] } else { &config.listen } {
                let bound = cx.listen(address)?;
                addresses.extend(host.expand(bound)?);
                // Without it, peers on this host come by the cards as any other does.
                if let Some(device) = shared.registry.shortcut()
                    && let Err(error) = cx.listen_on(&device.into(), bound)
                {
                    tracing::info!(%error, "peers on this host cannot use shm");
                }
            }
            host.sources = addresses.iter().map(SocketAddr::ip).collect();
            listening.clone_from(&addresses);
            if !config.advertise.is_empty() {
                addresses = config.advertised(&listening);
            }
            check_addresses(&addresses)?;
            Driver::new(cx, &shared, config, host)
        })?;
        *lock(&shared.runtime) = Some(runtime);
        Ok(Self(Arc::new(Handle { shared, addresses: addresses.into(), listening })))
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(crate) fn advertised(&self) -> Addresses {
        self.0.addresses.clone()
    }

    /// The addresses that its tickets name, of which there is at least one.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.0.addresses
    }

    /// The addresses that it listens on. Only [`Config::advertise`] makes them differ from those in tickets.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.0.listening
    }

    /// The cards that it uses at present. [`stats`](Self::stats) tells which peers it reaches by
    /// [`shm`](Config::shared_memory) instead.
    pub fn devices(&self) -> Vec<Device> {
        let registry = &self.shared().registry;
        let devices = registry.cards().into_iter().map(|card| card.device.clone());
        devices.filter(|device| !registry.is_shortcut(device)).collect()
    }

    /// Registers memory on every card, which takes as long as pinning it does. A card that appears later
    /// gets it too.
    pub fn register(&self, memory: impl Into<Memory>) -> Result<Region> {
        Region::register(self, memory.into())
    }

    /// Starts a transfer, and returns at once. A batch that is refused here has moved nothing.
    ///
    /// The transfer outlives lost connections, and dials again until its deadline. It fails sooner if the
    /// ticket is [stale](pinwise::ErrorKind::Stale), or if every address of the peer refuses it.
    pub fn submit(&self, batch: Batch<'_>) -> Result<Transfer> {
        batch.submit(self)
    }

    /// As [`submit`](Self::submit), for a peer that is [ticketless](Config::ticketless). If an entry is
    /// outside the peer's regions, the transfer fails and moves nothing.
    pub fn submit_raw(&self, batch: RawBatch<'_>) -> Result<Transfer> {
        batch.submit(self)
    }

    /// Starts a transfer of nothing to a ticketless peer, which succeeds once that has listed its regions.
    pub fn probe(&self, peer: SocketAddr, timeout: Duration) -> Result<Transfer> {
        raw::start(self, peer, None, timeout)
    }

    /// Fills the lease of `ticket` from `ranges` of `region`, with the defaults of a [`Batch`]. It returns
    /// once every byte has landed and the owner has its notice.
    pub fn write(&self, ticket: &Ticket, region: &Region, ranges: impl Into<Ranges>) -> Result<()> {
        self.submit(Batch::write(ticket, region, ranges))?.wait()
    }

    /// Copies the lease of `ticket` to `ranges` of `region`, with the defaults of a [`Batch`].
    pub fn read(&self, ticket: &Ticket, region: &Region, ranges: impl Into<Ranges>) -> Result<()> {
        self.submit(Batch::read(ticket, region, ranges))?.wait()
    }

    /// As [`write`](Self::write), under any executor. Dropping the future [cancels](Transfer::cancel) it.
    pub async fn write_async(
        &self,
        ticket: &Ticket,
        region: &Region,
        ranges: impl Into<Ranges>,
    ) -> Result<()> {
        self.submit(Batch::write(ticket, region, ranges))?.wait_async().await
    }

    /// As [`read`](Self::read), under any executor. Dropping the future [cancels](Transfer::cancel) it.
    pub async fn read_async(
        &self,
        ticket: &Ticket,
        region: &Region,
        ranges: impl Into<Ranges>,
    ) -> Result<()> {
        self.submit(Batch::read(ticket, region, ranges))?.wait_async().await
    }

    /// Asks its thread what it is doing. All is 0 once it has closed.
    pub fn stats(&self) -> Stats {
        let (reply, answer) = mpsc::sync_channel(1);
        // A command that is refused is dropped, which ends the wait.
        let _ = self.shared().send(Command::Stats(reply));
        answer.recv().unwrap_or_default()
    }

    /// Revokes every lease, cancels every transfer, destroys the connections and ends the thread. It blocks
    /// until that is done. Regions stay readable until they are unregistered.
    pub fn close(&self) {
        self.shared().close();
    }
}

fn check_addresses(addresses: &[SocketAddr]) -> Result<()> {
    if addresses.len() > MAX_ADDRESSES {
        let count = addresses.len();
        let message = format!("the engine has {count} addresses, and the limit is {MAX_ADDRESSES}");
        return Err(Error::invalid_input(message).with_help("name those to listen on"));
    }
    match addresses.iter().find(|address| address.ip().is_unspecified() || address.port() == 0) {
        Some(bad) => {
            Err(Error::invalid_input(format!("cannot advertise {bad}: no peer can dial it")))
        }
        None => Ok(()),
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.addresses()).finish()
    }
}
