//! What a server has to share out, and what one connection takes of it.

use std::time::Duration;

use pinwise::{ByteSize, ConnectionConfig, Device, Error, ErrorKind, Features, Result, Worker};
use pinwise_base::system::RAISE_LOCKED_MEMORY;

/// What connections must leave of a limit for their work, unless that is more than half of it.
const KEPT_FOR_WORK: usize = 8 << 20;
/// More than this in progress makes nothing faster.
const MOST_IN_PROGRESS: usize = 256 << 20;

/// What one limit left the server when it started.
#[derive(Clone, Copy, Debug)]
struct MemoryLimit {
    /// The limit, as an error names it, and how to raise it.
    name: &'static str,
    help: &'static str,
    /// Its name for [`Error::with_limit`].
    tag: &'static str,
    bytes: usize,
    /// What an idle connection takes of it.
    each: usize,
}

impl MemoryLimit {
    fn check_newcomer(&self, connections: usize, largest: usize) -> Result<()> {
        let kept = KEPT_FOR_WORK.min(self.bytes / 2).max(largest).min(self.bytes);
        if (connections + 1).saturating_mul(self.each) <= self.bytes - kept {
            return Ok(());
        }
        let bytes = ByteSize::from(self.bytes);
        let kept = ByteSize::from(kept);
        let each = ByteSize::from(self.each);
        let message = format!(
            "cannot take another client: {connections} connections take {each} each, and {kept} of the \
             {} of {bytes} is kept for their calls",
            self.name
        );
        Err(Error::new(ErrorKind::OverBudget, message).with_help(self.help).with_limit(self.tag))
    }

    fn left_by(&self, connections: usize) -> usize {
        self.bytes.saturating_sub(connections.saturating_mul(self.each))
    }
}

/// The settings of an [`Admission`](crate::Admission).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AdmissionConfig {
    budget: MemoryLimit,
    locked: MemoryLimit,
    largest: usize,
    pub(super) small: usize,
    pub(super) stall_timeout: Duration,
}

impl AdmissionConfig {
    /// For a server that has `bytes` of its budget, of which an idle connection takes `each`.
    pub const fn new(bytes: usize, each: usize) -> Self {
        Self {
            budget: MemoryLimit {
                name: "budget",
                help: "raise the budget",
                tag: "memory",
                bytes,
                each,
            },
            locked: MemoryLimit {
                name: "locked-memory limit",
                help: RAISE_LOCKED_MEMORY,
                tag: "locked_memory",
                bytes: usize::MAX,
                each: 0,
            },
            largest: 0,
            small: 0,
            stall_timeout: Duration::from_secs(30),
        }
    }

    /// For what the budget of `device` and the locked-memory limit have left now. An idle connection is
    /// made with `config`, and also holds `buffers` bytes of registered memory and `heap` bytes of records.
    pub fn for_device(
        device: &Device,
        config: &ConnectionConfig,
        buffers: usize,
        heap: usize,
    ) -> Result<Self> {
        /// Completion queues are shared, so one connection alone would seem dearer than it is.
        const SAMPLE: usize = 64;
        let queues =
            (config.estimate(device, SAMPLE, Some(1))? - Worker::estimate(device)) / SAMPLE;
        let pinned = if device.pins_queues() { queues + buffers } else { buffers };
        let available = device.domain().owner().available();
        Ok(Self::new(available, (queues + buffers).saturating_add(heap)).locked_on(device, pinned))
    }

    /// The server may pin what the locked-memory limit now leaves `device`, of which an idle connection
    /// pins `each`. It is half of that where the target of a read is pinned a second time.
    pub fn locked_on(self, device: &Device, each: usize) -> Self {
        let times_pinned = if device.supports(Features::READS_NEED_REMOTE_WRITE) { 2 } else { 1 };
        self.locked(device.domain().lockable() / times_pinned, each)
    }

    /// The server may [pin](pinwise::Domain::lockable) `bytes`, of which an idle connection pins `each`.
    pub fn locked(self, bytes: usize, each: usize) -> Self {
        Self { locked: MemoryLimit { bytes, each, ..self.locked }, ..self }
    }

    /// What the largest call takes, with its reply. Connections always leave that much.
    pub fn largest(self, bytes: usize) -> Self {
        Self { largest: bytes, ..self }
    }

    /// Work up to this cost always starts, and is not counted. Credits must bound it. 0 by default.
    pub fn small(self, cost: usize) -> Self {
        Self { small: cost, ..self }
    }

    /// How long a peer may leave its part undone; 30 s by default. While others wait for memory that it
    /// holds, it has a tenth of this.
    pub fn stall_timeout(self, stall_timeout: Duration) -> Self {
        Self { stall_timeout, ..self }
    }

    /// What the tighter of its limits leaves for connections and their work.
    pub fn room(&self) -> usize {
        self.budget.bytes.min(self.locked.bytes)
    }

    /// Whether the budget has room for a first connection. A server without that should not start.
    pub fn budget_admits_one(&self) -> bool {
        self.budget.check_newcomer(0, self.largest).is_ok()
    }

    pub(super) fn check_newcomer(&self, connections: usize) -> Result<()> {
        self.budget.check_newcomer(connections, self.largest)?;
        self.locked.check_newcomer(connections, self.largest)
    }

    /// A third of what `connections` leave. Rounding to slots and arenas, busy clients' receives and a
    /// service's own copies take the rest.
    pub(super) fn limit(&self, connections: usize) -> usize {
        let left = self.budget.left_by(connections).min(self.locked.left_by(connections));
        (left / 3).min(MOST_IN_PROGRESS)
    }
}
