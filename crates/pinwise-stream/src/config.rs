//! The settings of streams, and the sizes that follow from them.

use std::time::Duration;

use pinwise::{ConnectionConfig, Demand, Device, Error, Pool, Result};
use pinwise_plan::require_budget;
use pinwise_runtime::{
    Admission, AdmissionConfig, Endpoint, JointCap, ReceiveConfig, RuntimeConfig,
};

use crate::wire::{CREDITS, MESSAGE, SLOTS, WINDOW};

/// The largest buffer that is lent or written at once. Both of its copies then stay in a core's cache.
pub(crate) const CHUNK: usize = 256 << 10;
/// What a stream may lend at once, however much the others hold.
pub(crate) const OWN_CHUNK: usize = 16 << 10;
/// The most credits that a peer gets, and the most Sends under way: a window's worth, and a few updates.
pub(crate) const BUSY_CREDITS: u32 = 12;
/// The streams that one driver has receives for.
pub(crate) const STREAMS: usize = 4096;
/// The heap that a stream may take: its two rings, and its records.
pub(crate) const HEAP: usize = 2 * WINDOW + (4 << 10);

/// The settings of a [`Listener`](crate::Listener)'s or a [`Connector`](crate::Connector)'s streams.
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamConfig {
    pub(crate) runtime: RuntimeConfig,
    pub(crate) buffer: usize,
    pub(crate) backlog: usize,
    pub(crate) timeout: Duration,
}

impl Default for StreamConfig {
    fn default() -> Self {
        Self {
            runtime: RuntimeConfig::new(),
            buffer: 8 * CHUNK,
            backlog: 1024,
            timeout: Duration::from_secs(10),
        }
    }
}

impl StreamConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Who is admitted, how many drivers serve a listener, and how long they spin.
    pub fn runtime(self, runtime: RuntimeConfig) -> Self {
        Self { runtime, ..self }
    }

    /// The most registered memory that a stream holds for large writes, in each direction; 2 MiB by
    /// default, and from 64 KiB to 4 MiB. It is taken only while bytes wait in it or large writes keep
    /// coming, and only while the budget has plenty.
    pub fn buffer(self, buffer: usize) -> Self {
        Self { buffer, ..self }
    }

    /// The streams that may wait for [`accept`](crate::Listener::accept); 1024 by default, and from 1 to
    /// 65,536. More are refused.
    pub fn backlog(self, backlog: usize) -> Self {
        Self { backlog, ..self }
    }

    /// How long to wait for a connection, for a peer that seems lost, and for the peer to take the next
    /// bytes of a stream that was dropped; 10 s by default. While memory is short, a stopped peer may also
    /// keep the buffers that it was lent for only this long. A reader may otherwise pause for any time.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let why = if !(CHUNK / 4..=SLOTS as usize * CHUNK).contains(&self.buffer) {
            format!("a stream's buffer is from 64 KiB to 4 MiB, not {} bytes", self.buffer)
        } else if !(1..=1 << 16).contains(&self.backlog) {
            format!("a listener's backlog is from 1 to 65536, not {}", self.backlog)
        } else if self.timeout.is_zero() {
            "a stream's timeout cannot be zero".into()
        } else {
            return Ok(());
        };
        Err(Error::invalid_input(why))
    }

    pub(crate) fn connection(&self) -> ConnectionConfig {
        let demand = Demand::new(1)
            .sends("message", BUSY_CREDITS)
            .sends("write", BUSY_CREDITS)
            .sends("binding or invalidation", SLOTS + 1);
        (ConnectionConfig::new().send_depth(demand.send_depth()))
            .connect_timeout(self.timeout)
            .peer_timeout(self.timeout)
    }

    /// Divides what the endpoint's owner has left between up to `streams` streams and their large buffers.
    pub(crate) fn limits(&self, endpoint: &Endpoint, streams: usize) -> Result<Limits> {
        let (admission, receives) = self.divide(&endpoint.device()?, streams)?;
        Ok(Limits {
            admission: Admission::new(admission),
            receives,
            joint_cap: JointCap::new(receives),
        })
    }

    /// Fails unless a listener on `device` could admit one stream.
    pub(crate) fn check_budget(&self, device: &Device) -> Result<()> {
        require_budget(device, "a listener with one stream", None, |device| {
            Ok(self.divide(device, STREAMS)?.0.budget_admits_one())
        })
    }

    /// The admission of up to `streams` streams, and the cap of their receives.
    fn divide(&self, device: &Device, streams: usize) -> Result<(AdmissionConfig, u32)> {
        let available = device.domain().owner().available();
        let connection = self.connection();
        let pinned = (CREDITS as usize + 2) * MESSAGE + OWN_CHUNK;
        // The credits of the idle streams that fit, and of a few busy ones.
        let streams = streams.min(available / (pinned + HEAP)) as u32;
        let receives = (CREDITS + 1) * streams + 4 * BUSY_CREDITS;
        let first = connection.estimate(device, 1, Some(receives))?;
        let queues = connection.estimate(device, 2, Some(receives))? - first;
        let config = AdmissionConfig::new(available.saturating_sub(first), queues + pinned + HEAP);
        Ok((config.locked_on(device, pinned), receives))
    }
}

/// What the streams of a listener or a connector may take together.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) admission: Admission,
    /// The cap of each driver's receives on one card.
    receives: u32,
    /// The same number, for all drivers and cards together.
    joint_cap: JointCap,
}

impl Limits {
    pub(crate) fn receives(&self, device: &Device, pool: &Pool) -> ReceiveConfig {
        let config = ReceiveConfig::new(device.domain(), pool, MESSAGE);
        let config = config.cap(self.receives).joint_cap(&self.joint_cap);
        config.credits(CREDITS).share(BUSY_CREDITS).lend_quiet(true)
    }
}
