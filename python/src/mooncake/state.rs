//! What an initialized `TransferEngine` keeps, since Mooncake names things by number and by text:
//! regions by their address, transfers by an id, and peers by `host:port`. Nothing here needs the GIL.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use pinwise::{Device, Error, ErrorKind, Result, gpu::Gpu};
use pinwise_base::sync::lock;
use pinwise_transfer::{Config, Engine, Memory, Network, Region, Transfer};
use rustix::mm::{MsyncFlags, msync};

use crate::{arguments, engine::endpoint};

// The numbers that Mooncake's calls give.
pub(super) const FAILED: i32 = -1;
const TIMED_OUT: i32 = -2;
const NOT_REGISTERED: i32 = -3;
const OVERLAPPED: i32 = -7;

pub(super) struct Failure {
    pub code: i32,
    pub error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { code: FAILED, error }
    }
}

pub(super) struct Settings<'a> {
    pub host: &'a str,
    pub metadata_server: &'a str,
    pub protocol: &'a str,
    pub devices: Vec<String>,
    pub allow: Option<Vec<Network>>,
    pub memory: Option<u64>,
}

pub(super) struct State {
    pub engine: Engine,
    protocol: String,
    regions: Mutex<BTreeMap<u64, Region>>,
    /// Each with its peer's name.
    transfers: Mutex<HashMap<u64, (String, Transfer)>>,
    next_id: AtomicU64,
    /// The addresses of peers that are named by a host's name, until a transfer fails.
    names: Mutex<HashMap<String, SocketAddr>>,
}

impl State {
    pub(super) fn start(settings: Settings<'_>) -> Result<Self> {
        if settings.metadata_server != "P2PHANDSHAKE" {
            return Err(Error::new(ErrorKind::Unsupported, "pinwise uses no metadata server")
                .with_help(r#"give "P2PHANDSHAKE", and name each peer as host:port"#));
        }
        let endpoint = match settings.protocol {
            // Callers pass their list of cards whatever the protocol is.
            "tcp" => endpoint(&[Device::SOFT.into()], settings.memory)?,
            "shm" => endpoint(&[Device::SHM.into()], settings.memory)?,
            "rdma" => endpoint(&cards(settings.devices)?, settings.memory)?,
            other => {
                return Err(Error::new(ErrorKind::Unsupported, format!("no protocol {other:?}"))
                    .with_help(r#"give "rdma" for cards, "tcp" for the soft device, or "shm" for one host"#));
            }
        };
        // With P2PHANDSHAKE, Mooncake too takes a free port whatever port it is given.
        let address = SocketAddr::new(arguments::address(settings.host)?.ip(), 0);
        let mut config = Config::new().ticketless(true).shared_memory(false).listen([address]);
        if let Some(networks) = settings.allow {
            config = config.allow(networks);
        }
        Ok(Self {
            engine: Engine::start(endpoint, config)?,
            protocol: settings.protocol.into(),
            regions: Mutex::default(),
            transfers: Mutex::default(),
            next_id: AtomicU64::new(1),
            names: Mutex::default(),
        })
    }

    pub(super) fn port(&self) -> u16 {
        self.engine.addresses()[0].port()
    }

    pub(super) fn check_transport(&self, hint: &str) -> Result<()> {
        if hint.is_empty() || hint == self.protocol {
            return Ok(());
        }
        let protocol = &self.protocol;
        Err(Error::invalid_input(format!("the engine has the transport {protocol}, not {hint:?}")))
    }

    pub(super) fn resolve(&self, peer: &str) -> Result<SocketAddr> {
        if let Some(address) = peer.parse().ok().or_else(|| lock(&self.names).get(peer).copied()) {
            return Ok(address);
        }
        let address = pinwise_transfer::resolve(peer)?;
        lock(&self.names).insert(peer.into(), address);
        Ok(address)
    }

    /// Names the peer in `error`. Its name is looked up again next time, as it may have moved.
    pub(super) fn failed(&self, peer: &str, error: Error) -> Error {
        lock(&self.names).remove(peer);
        // Any other remedy, such as that for a user whom `shm` does not admit, holds here too.
        let is_refused = error.kind() == ErrorKind::Rejected
            && error.help().is_none_or(|help| help.contains("allow list"));
        let error = error.context(format!("a transfer with {peer} failed"));
        if is_refused {
            return error
                .with_help("if the peer does not allow this host, set PINWISE_ALLOW there");
        }
        error
    }

    pub(super) fn register(
        &self,
        addresses: &[u64],
        lengths: &[u64],
        location: &str,
    ) -> Result<(), Failure> {
        if addresses.len() != lengths.len() {
            let message = format!("{} addresses have {} lengths", addresses.len(), lengths.len());
            return Err(Error::invalid_input(message).into());
        }
        let mut regions = lock(&self.regions);
        // Every range is checked before a peer can reach the first.
        let mut wanted = BTreeMap::new();
        for (&address, &len) in addresses.iter().zip(lengths) {
            let end = address.saturating_add(len);
            let registered = regions.range(..end).next_back().map(|(at, it)| at + it.len() as u64);
            let in_batch = wanted.range(..end).next_back().map(|(_, &end)| end);
            if len > 0 && registered.max(in_batch).is_some_and(|end| end > address) {
                let message = format!("the {len} bytes at {address:#x} overlap registered memory");
                return Err(Failure { code: OVERLAPPED, error: Error::invalid_input(message) });
            }
            check_memory(address, len, location)?;
            wanted.insert(address, end);
        }
        let mut added = Vec::new();
        for (&address, &len) in addresses.iter().zip(lengths) {
            // SAFETY: by Mooncake's contract, the caller keeps the range until it unregisters it.
            let memory = unsafe { Memory::from_raw(address, len as usize, ()) }?;
            added.push((address, self.engine.register(memory)?));
        }
        regions.extend(added);
        Ok(())
    }

    /// Unregisters all that are registered, and fails if one was not.
    pub(super) fn unregister(&self, addresses: &[u64]) -> Result<(), Failure> {
        // The lock is held throughout, so that a second caller too returns only after the fence.
        let mut regions = lock(&self.regions);
        let mut outcome = Ok(());
        for address in addresses {
            if let Some(region) = regions.remove(address) {
                region.unregister();
            } else {
                let error = Error::invalid_input(format!("nothing is registered at {address:#x}"));
                outcome = Err(Failure { code: NOT_REGISTERED, error });
            }
        }
        outcome
    }

    /// Keeps a transfer until its end has been asked for, and gives its id.
    pub(super) fn track(&self, peer: &str, transfer: Transfer) -> u64 {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        lock(&self.transfers).insert(id, (peer.into(), transfer));
        id
    }

    pub(super) fn is_done(&self, id: u64) -> Result<bool, Failure> {
        let mut transfers = lock(&self.transfers);
        let unknown = || Error::invalid_input(format!("no transfer has the id {id}"));
        let (peer, transfer) = transfers.get(&id).ok_or_else(unknown)?;
        let Some(outcome) = transfer.outcome() else { return Ok(false) };
        let outcome = outcome.map(|()| true).map_err(|error| Failure {
            code: if error.kind() == ErrorKind::TimedOut { TIMED_OUT } else { FAILED },
            error: self.failed(peer, error),
        });
        transfers.remove(&id);
        outcome
    }
}

/// The names to open for the protocol `rdma`, which never stand for `soft` or `shm`.
fn cards(names: Vec<String>) -> Result<Vec<String>> {
    let help = r#"the protocol "rdma" uses only cards; "tcp" needs none"#;
    if let Some(name) = names.iter().find(|&name| name == Device::SOFT || name == Device::SHM) {
        return Err(Error::invalid_input(format!("`{name}` is not a card")).with_help(help));
    }
    if Device::list()? == [Device::SOFT] {
        let error = Error::new(ErrorKind::NotFound, "this machine has no RDMA card");
        return Err(error.with_help(help));
    }
    Ok(names)
}

/// Catches what it can of a wrong address, which on `soft` would otherwise crash the process later.
fn check_memory(address: u64, len: u64, location: &str) -> Result<()> {
    if Gpu::of_pointer(address).is_some() {
        return Ok(());
    }
    if location.starts_with("cuda:") || location.starts_with("hip:") {
        return Err(Error::invalid_input(format!("{address:#x} is not on the GPU {location}")));
    }
    let slack = address as usize % pinwise::page_size();
    let start = ptr::without_provenance_mut(address as usize - slack);
    // SAFETY: with this flag Linux only checks that the range is mapped.
    let checked = unsafe { msync(start, (len as usize).saturating_add(slack), MsyncFlags::ASYNC) };
    if checked.is_err() {
        return Err(Error::invalid_input(format!(
            "the {len} bytes at {address:#x} are not mapped"
        ))
        .with_help("keep the array alive for as long as it is registered"));
    }
    Ok(())
}
