//! A transfer before it is submitted, and the checks that keep a bad one from moving anything.

use std::time::{Duration, Instant};

use pinwise::{Access, Error, Result};
use pinwise_runtime::time::after;

use crate::{
    Engine, Ranges, Region, Ticket, Transfer,
    rules::{Direction, initiator::Order, walk::Plan},
    shared::Command,
    wire::MAX_NOTICE,
};

/// Ranges to move between a [`Region`] and a peer's lease, to [submit](Engine::submit).
///
/// The lease is one run of bytes. The region's ranges are matched to it end to end, so the two sides need
/// not have pages of one size.
#[derive(Clone, Debug)]
#[must_use = "a batch does nothing until it is submitted"]
pub struct Batch<'a> {
    direction: Direction,
    ticket: &'a Ticket,
    region: &'a Region,
    local: Ranges,
    remote: Option<Ranges>,
    notice: Option<&'a [u8]>,
    timeout: Duration,
}

impl<'a> Batch<'a> {
    /// The longest message of a [notice](Self::notice).
    pub const MAX_NOTICE: usize = MAX_NOTICE;

    /// The [timeout](Self::timeout) unless one is set.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    /// Writes `ranges` of `region` to the lease of `ticket`.
    pub fn write(ticket: &'a Ticket, region: &'a Region, ranges: impl Into<Ranges>) -> Self {
        Self::new(Direction::Write, ticket, region, ranges.into())
    }

    /// Reads the lease of `ticket` into `ranges` of `region`.
    pub fn read(ticket: &'a Ticket, region: &'a Region, ranges: impl Into<Ranges>) -> Self {
        Self::new(Direction::Read, ticket, region, ranges.into())
    }

    fn new(direction: Direction, ticket: &'a Ticket, region: &'a Region, local: Ranges) -> Self {
        let timeout = Self::DEFAULT_TIMEOUT;
        Self { direction, ticket, region, local, remote: None, notice: Some(&[]), timeout }
    }

    /// Where in the lease, counted from its first byte. By default it is all of the lease. There must be
    /// as many bytes as in the region's ranges. If these are pages and so is the lease, they must be of
    /// one size.
    pub fn at(self, ranges: impl Into<Ranges>) -> Self {
        Self { remote: Some(ranges.into()), ..self }
    }

    /// What [`Lease::completed`](crate::Lease::completed) returns once every byte has moved. It is empty
    /// by default.
    pub fn notice(self, message: &'a [u8]) -> Self {
        Self { notice: Some(message), ..self }
    }

    /// Sends no notice, which saves a read one round trip.
    pub fn silent(self) -> Self {
        Self { notice: None, ..self }
    }

    /// How long after its submission the transfer is cancelled, and fails with
    /// [`TimedOut`](pinwise::ErrorKind::TimedOut).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn submit(self, engine: &Engine) -> Result<Transfer> {
        let plan = self.check(engine).map_err(|error| error.context(self.direction.cannot()))?;
        let order = Order {
            claim: self.ticket.claim,
            plan: Some(plan),
            is_fresh: false,
            notice: self.notice.map(<[u8]>::to_vec),
            deadline: after(Instant::now(), self.timeout),
        };
        let peer = &self.ticket.addresses;
        let region = self.region.registration().clone();
        let command = |part| Command::Transfer { peer: peer.clone(), order, region, part };
        Transfer::start(engine, peer.clone(), command)
    }

    fn check(&self, engine: &Engine) -> Result<Plan> {
        let refuse = |why: String| Err(Error::invalid_input(why));
        let region = self.region.registration();
        region.check_open()?;
        if self.region.engine().shared().id != engine.shared().id {
            return refuse("the region is registered with another engine".into());
        }
        match self.direction {
            Direction::Write if !self.ticket.access.contains(Access::WRITE) => {
                return refuse("the lease is only for reading".into());
            }
            Direction::Read if !self.ticket.access.contains(Access::READ) => {
                return refuse("the lease is only for writing".into());
            }
            Direction::Read if !region.is_writable => {
                return refuse("the region is read-only".into());
            }
            _ => {}
        }
        if let Some(len) = self.notice.map(<[u8]>::len).filter(|&len| len > MAX_NOTICE) {
            return refuse(format!("the notice has {len} bytes, and the limit is {MAX_NOTICE}"));
        }
        let lease_bytes = self.ticket.len;
        let local = self.local.clone();
        let remote = self.remote.clone().unwrap_or_else(|| (0..lease_bytes).into());
        // The indices would name other bytes than the pages that the caller means.
        let ours = remote.page_bytes();
        let theirs = self.ticket.page_bytes;
        if ours != theirs && ours.min(theirs) > 0 {
            let message =
                format!("`at` counts pages of {ours} bytes, and the lease's have {theirs}");
            return Err(Error::invalid_input(message).with_help(
                "use one size of page at both ends, or give `at` as offsets and lengths",
            ));
        }
        local.check_within(region.len, "the region")?;
        remote.check_within(lease_bytes, "the lease")?;
        if local.bytes() != remote.bytes() {
            return refuse(format!(
                "the two sides are of unequal length: {} bytes of the region, and {} of the lease",
                local.bytes(),
                remote.bytes()
            ));
        }
        match self.direction {
            Direction::Write => remote.check_disjoint("the lease")?,
            Direction::Read => local.check_disjoint("the region")?,
        }
        Ok(Plan { direction: self.direction, local, remote, lease_bytes })
    }
}
