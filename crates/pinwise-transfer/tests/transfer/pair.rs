//! Two engines with a region each.

use std::net::SocketAddr;

use pinwise::{Budget, Device};
use pinwise_testing::{PATIENCE, any_port, device, pattern, soft};
use pinwise_transfer::{
    Access, Batch, Config, Engine, Error, ErrorKind, Lease, Ranges, Region, Result,
};

use crate::relay::Relay;

pub(crate) const PAGE: u64 = 4096;

/// No path is given up, however slow the machine.
pub(crate) fn config() -> Config {
    Config::new().listen([any_port()]).peer_timeout(10 * PATIENCE).idle_timeout(10 * PATIENCE)
}

pub(crate) fn start_on(device: &Device, config: Config) -> Engine {
    Engine::start(device.charged_to(&Budget::new(256 << 20).owner("test")), config).unwrap()
}

pub(crate) fn start(config: Config) -> Engine {
    start_on(&device(), config)
}

pub(crate) fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub(crate) fn fails<T>(result: Result<T>, kind: ErrorKind, text: &str) -> Error {
    let Err(error) = result else { panic!("it did not fail with {text:?}") };
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    error
}

/// The owner's `cache` starts as zeros, and the initiator's `source` as a pattern.
pub(crate) struct Pair {
    pub(crate) cache: Region,
    pub(crate) source: Region,
    pub(crate) owner: Engine,
    pub(crate) initiator: Engine,
}

impl Pair {
    pub(crate) fn of(owner: Engine, initiator: Engine, bytes: u64) -> Self {
        let cache = owner.register(vec![0; bytes as usize]).unwrap();
        let source = initiator.register(pattern(1, bytes as usize)).unwrap();
        Self { cache, source, owner, initiator }
    }

    pub(crate) fn new(bytes: u64) -> Self {
        Self::of(start(config()), start(config()), bytes)
    }

    /// With a relay in each rail.
    pub(crate) fn relayed<const N: usize>(bytes: u64, initiator: Config) -> (Self, [Relay; N]) {
        let relays = [(); N].map(|()| Relay::new());
        let ip = pinwise_testing::own_host();
        let owner = start_on(
            &soft(),
            config()
                .listen([SocketAddr::new(ip, 7000)])
                .advertise(relays.each_ref().map(Relay::address)),
        );
        for relay in &relays {
            relay.lead_to(SocketAddr::new(ip, 7000));
        }
        let initiator = initiator.listen([SocketAddr::from(([127, 0, 0, 1], 0))]);
        (Self::of(owner, start_on(&soft(), initiator), bytes), relays)
    }

    pub(crate) fn lease(&self, ranges: impl Into<Ranges>) -> Lease {
        self.cache.lease(ranges, Access::READ | Access::WRITE, 10 * PATIENCE).unwrap()
    }

    pub(crate) fn write<'a>(&'a self, lease: &'a Lease, ranges: impl Into<Ranges>) -> Batch<'a> {
        Batch::write(lease.ticket(), &self.source, ranges).timeout(PATIENCE)
    }

    pub(crate) fn read<'a>(&'a self, lease: &'a Lease, ranges: impl Into<Ranges>) -> Batch<'a> {
        Batch::read(lease.ticket(), &self.source, ranges).timeout(PATIENCE)
    }

    pub(crate) fn run(&self, batch: Batch<'_>) -> Result<()> {
        self.initiator.submit(batch)?.wait()
    }

    /// Connects, and fetches the lease's key, by reading its first byte.
    pub(crate) fn warm(&self, lease: &Lease) {
        let scratch = self.initiator.register(vec![0]).unwrap();
        self.run(Batch::read(lease.ticket(), &scratch, 0..1).at(0..1).silent().timeout(PATIENCE))
            .unwrap();
    }
}
