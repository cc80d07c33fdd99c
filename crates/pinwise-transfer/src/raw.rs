//! Transfers by raw addresses, with no ticket.
//!
//! A ticketless engine leases each of its regions whole, and lists them in a directory. A raw batch
//! fetches that, and then becomes one ordinary transfer for each pair of regions that it touches.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{Access, Error, Result};
use pinwise_base::address::look_up;
use pinwise_runtime::time::after;

use crate::{
    Batch, Engine, Ranges, Transfer,
    region::Registration,
    rules::{Direction, initiator::Order, table::Table, walk::Plan},
    shared::Command,
    wire::{Claim, Listing},
};

/// Ranges to move by their addresses at both ends, to [submit](Engine::submit_raw). The peer must be
/// [ticketless](crate::Config::ticketless).
///
/// Entry `i` is `lengths[i]` bytes at `local[i]` and at `remote[i]`. Each must lie within one registered
/// region at its end, and a batch may touch any number of regions. There is no notice.
#[derive(Clone, Debug)]
#[must_use = "a batch does nothing until it is submitted"]
pub struct RawBatch<'a> {
    direction: Direction,
    peer: SocketAddr,
    local: &'a [u64],
    remote: &'a [u64],
    lengths: &'a [u64],
    timeout: Duration,
}

impl<'a> RawBatch<'a> {
    /// Writes this process's memory to the peer's.
    pub fn write(
        peer: SocketAddr,
        local: &'a [u64],
        remote: &'a [u64],
        lengths: &'a [u64],
    ) -> Self {
        let timeout = Batch::DEFAULT_TIMEOUT;
        Self { direction: Direction::Write, peer, local, remote, lengths, timeout }
    }

    /// Reads the peer's memory into this process's.
    pub fn read(peer: SocketAddr, local: &'a [u64], remote: &'a [u64], lengths: &'a [u64]) -> Self {
        Self { direction: Direction::Read, ..Self::write(peer, local, remote, lengths) }
    }

    /// As [`Batch::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn submit(self, engine: &Engine) -> Result<Transfer> {
        let entries = self.check(engine).map_err(|error| error.context(self.direction.cannot()))?;
        start(engine, self.peer, Some(entries), self.timeout)
    }

    fn check(&self, engine: &Engine) -> Result<Entries> {
        let counts = [self.local.len(), self.remote.len(), self.lengths.len()];
        if counts != [counts[0]; 3] {
            let [local, remote, lengths] = counts;
            return Err(Error::invalid_input(format!(
                "the lists are of unequal length: {local} local addresses, {remote} remote ones and \
                 {lengths} lengths"
            )));
        }
        let lengths = Arc::<[u64]>::from(self.lengths);
        let local = Ranges::new(self.local, lengths.clone())?;
        let remote = Ranges::new(self.remote, lengths)?;
        local.check_within(u64::MAX, "the address space")?;
        remote.check_within(u64::MAX, "the address space")?;
        match self.direction {
            Direction::Write => remote.check_disjoint("the peer's memory")?,
            Direction::Read => local.check_disjoint("this process's memory")?,
        }
        let regions = engine.shared().registry.regions();
        let entries = Entries { direction: self.direction, local, remote, regions };
        for (index, (address, len)) in entries.local.iter().enumerate().filter(|(_, it)| it.1 > 0) {
            let Some(region) = entries.local_region(address, len) else {
                return Err(outside(index, address, len, "this end"));
            };
            if self.direction == Direction::Read && !entries.regions[region].is_writable {
                return Err(Error::invalid_input(format!(
                    "entry {index} is in a read-only region"
                )));
            }
        }
        Ok(entries)
    }
}

fn outside(index: usize, address: u64, len: u64, end: &str) -> Error {
    Error::invalid_input(format!(
        "entry {index} ({len} bytes at {address:#x}) is out of bounds: it lies within no region that \
         {end} has registered"
    ))
}

/// Without entries it only fetches the directory.
pub(crate) fn start(
    engine: &Engine,
    peer: SocketAddr,
    entries: Option<Entries>,
    timeout: Duration,
) -> Result<Transfer> {
    let is_fresh = entries.is_none();
    let order = RawOrder { entries, is_fresh, deadline: after(Instant::now(), timeout) };
    Transfer::start(engine, [peer].into(), |part| Command::Raw { peer, order, part })
}

/// A raw batch whose local side has been checked.
pub(crate) struct Entries {
    direction: Direction,
    local: Ranges,
    remote: Ranges,
    regions: Arc<Vec<Arc<Registration>>>,
}

/// The last of `regions`, which are in the order of their addresses, that holds a range. Regions seldom
/// overlap, so it is nearly always the first that is tried.
fn holder<T>(
    regions: &[T],
    bounds: impl Fn(&T) -> (u64, u64),
    address: u64,
    len: u64,
) -> Option<usize> {
    let before = regions.partition_point(|region| bounds(region).0 <= address);
    regions[..before].iter().rposition(|region| {
        let (start, size) = bounds(region);
        start <= address && address - start + len <= size
    })
}

impl Entries {
    fn local_region(&self, address: u64, len: u64) -> Option<usize> {
        holder(&self.regions, |region| (region.address, region.len), address, len)
    }
}

pub(crate) struct RawOrder {
    entries: Option<Entries>,
    /// The directory is to be fetched anew, and so is the last word on what the peer has.
    pub(crate) is_fresh: bool,
    deadline: Instant,
}

impl RawOrder {
    /// What fetches the directory.
    pub(crate) fn look_up(&self) -> Order {
        let Self { is_fresh, deadline, .. } = *self;
        Order { claim: Claim::DIRECTORY, plan: None, is_fresh, notice: None, deadline }
    }

    /// The transfers that carry it out, each with its local region.
    pub(crate) fn split(&self, directory: &Table) -> Result<Vec<(Order, Arc<Registration>)>> {
        let Some(entries) = &self.entries else { return Ok(Vec::new()) };
        let listed: &[[u64; 4]] = directory.words().as_chunks().0;
        let (right, purpose) = match entries.direction {
            Direction::Write => (Access::WRITE, "writing"),
            Direction::Read => (Access::READ, "reading"),
        };
        let mut pairs = BTreeMap::<(usize, usize), [Vec<u64>; 3]>::new();
        for (index, (local, len)) in entries.local.iter().enumerate().filter(|(_, it)| it.1 > 0) {
            let (remote, _) = entries.remote.get(index);
            let ours = entries.local_region(local, len).expect("it has been checked");
            let theirs = holder(listed, |&[address, len, ..]| (address, len), remote, len);
            let theirs = theirs.ok_or_else(|| outside(index, remote, len, "the peer"))?;
            let listing = Listing::from_words(listed[theirs]);
            if !listing.access.contains(right) {
                let message = format!(
                    "entry {index} is in a region that the peer has not opened for {purpose}"
                );
                return Err(Error::invalid_input(message));
            }
            let [locals, remotes, lengths] = pairs.entry((ours, theirs)).or_default();
            locals.push(local - entries.regions[ours].address);
            remotes.push(remote - listing.address);
            lengths.push(len);
        }
        let mut transfers = Vec::new();
        for ((ours, theirs), [locals, remotes, lengths]) in pairs {
            let Listing { len: lease_bytes, lease, .. } = Listing::from_words(listed[theirs]);
            let lengths = Arc::<[u64]>::from(lengths);
            let plan = Plan {
                direction: entries.direction,
                local: Ranges::new(locals, lengths.clone())?,
                remote: Ranges::new(remotes, lengths)?,
                lease_bytes,
            };
            let claim = Claim { engine: directory.claim().engine, lease: lease.into() };
            let order = Order { claim, plan: Some(plan), is_fresh: false, ..self.look_up() };
            transfers.push((order, entries.regions[ours].clone()));
        }
        Ok(transfers)
    }
}

/// The address of a peer that is named `host:port`. An IPv6 address may be with or without brackets. A
/// host's name is looked up, which blocks, and IPv4 is preferred where this host has a route for it.
pub fn resolve(name: &str) -> Result<SocketAddr> {
    let malformed = || Error::invalid_input(format!("{name:?} is not of the form host:port"));
    let (host, port) = name.trim().rsplit_once(':').ok_or_else(malformed)?;
    let port = port.parse::<u16>().map_err(|_| malformed())?;
    let host = host.trim_start_matches('[').trim_end_matches(']');
    Ok(look_up(host, port)?[0])
}
