//! A server's settings, and the sizes that follow from them and a budget. It is arithmetic alone.

use std::time::Duration;

use pinwise::{ByteSize, Device, Error, ErrorKind, Result, Worker};
use pinwise_plan::larger_budget;
use pinwise_runtime::{Endpoint, RuntimeConfig};

use super::sizing::ring_bytes;
use crate::{heartbeat::HeartbeatConfig, wire::Geometry};

/// What a chunk holds beside data, as in Linux. It keeps every chunk on a page.
const HEADER: usize = 4096;
const USUAL_IO: usize = (128 << 10) - HEADER;
/// Linux's client needs the first, and uses no more than the second.
const LEAST_IO: usize = 4096;
const MOST_IO: usize = 512 << 10;
const USUAL_DEPTH: u32 = 512;
/// The depth below which chunks shrink instead.
const SHALLOW: u32 = 16;
const DEPTHS: std::ops::RangeInclusive<u32> = 2..=4096;
/// One part in this many of a session's share is left for its queues, and at least this much.
const QUEUES_PART: usize = 8;
const LEAST_FOR_QUEUES: usize = 128 << 10;
/// What a server is charged with no session: its worker and a listener on `soft`, which has the largest.
const SERVER_BYTES: usize = 432 << 10;

/// The settings of a [`Server`](crate::Server).
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerConfig {
    pub(super) max_sessions: u32,
    queue_depth: Option<u32>,
    max_io_size: Option<usize>,
    pub(super) always_invalidate: bool,
    pub(super) runtime: RuntimeConfig,
    pub(super) heartbeats: HeartbeatConfig,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            max_sessions: 32,
            queue_depth: None,
            max_io_size: None,
            always_invalidate: false,
            runtime: RuntimeConfig::new(),
            heartbeats: HeartbeatConfig::LINUX,
        }
    }
}

/// What every session of a server gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sizes {
    /// The sessions at once: [`max_sessions`](ServerConfig::max_sessions), unless the budget or the
    /// locked-memory limit holds fewer.
    pub sessions: u32,
    /// The chunks of each, and so its requests in flight.
    pub queue_depth: u32,
    /// The most data in one request.
    pub max_io_size: usize,
    /// That, with room for the request's message and header.
    pub chunk_size: usize,
    /// The [limit](Error::limit) that decides the number of sessions: `max_sessions`, `memory` or
    /// `locked_memory`.
    pub limited_by: &'static str,
    /// What the connections of one session take on `shm`, however shallow their queues.
    ring_bytes: usize,
}

impl Sizes {
    /// The bytes of one session's chunks.
    pub fn chunk_bytes(&self) -> usize {
        self.queue_depth as usize * self.chunk_size
    }

    /// What is left for one session's queues.
    pub(super) fn queue_bytes(&self) -> usize {
        (self.chunk_bytes() / (QUEUES_PART - 1)).max(LEAST_FOR_QUEUES + self.ring_bytes)
    }

    /// What is set aside for one session, so that a path which is lost finds its room again. The other
    /// half of its room for queues is for the CQs of all sessions.
    pub(super) fn reserve(&self) -> usize {
        self.chunk_bytes() + self.ring_bytes + (self.queue_bytes() - self.ring_bytes) / 2
    }

    /// The least budget that holds this many sessions of these sizes.
    pub(super) fn budget_for(&self, sessions: usize) -> usize {
        let shares = sessions.saturating_mul(self.chunk_bytes() + self.queue_bytes());
        shares.max(sessions.saturating_mul(self.reserve()).saturating_add(SERVER_BYTES))
    }

    /// The most workers that `budget` holds beside these sessions, if each takes `worker` bytes. They
    /// get half of what no session has reserved, and the CQs need the rest.
    pub(super) fn workers_within(&self, budget: usize, worker: usize) -> usize {
        let sessions = self.sessions as usize;
        let spare = budget.saturating_sub(sessions * self.reserve() + SERVER_BYTES);
        (1 + spare / 2 / worker).min(sessions)
    }

    pub(super) fn geometry(&self) -> Geometry {
        geometry(self.queue_depth, self.max_io_size)
    }
}

fn geometry(depth: u32, max_io: usize) -> Geometry {
    Geometry { depth: depth as u16, max_io: max_io as u32, max_header: HEADER as u32 }
}

impl ServerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The sessions that share the budget equally; 32 by default. Further ones are rejected.
    pub fn max_sessions(self, max_sessions: u32) -> Self {
        Self { max_sessions, ..self }
    }

    /// Fixes a session's chunks at this many, from 2 to 4096.
    pub fn queue_depth(self, chunks: u32) -> Self {
        Self { queue_depth: Some(chunks), ..self }
    }

    /// Fixes the most data in one request: a multiple of 4 KiB, up to 512 KiB. A chunk takes 4 KiB more.
    pub fn max_io_size(self, bytes: usize) -> Self {
        Self { max_io_size: Some(bytes), ..self }
    }

    /// Gives a chunk a new key with every response, and shuts it to the path that brought a write until
    /// then. So a client with one path cannot change data while the service uses it. It is off by default.
    /// It takes a [type-1 window](pinwise::Window) for each chunk and path, and three work requests for each
    /// response in place of one.
    pub fn always_invalidate(self, always_invalidate: bool) -> Self {
        Self { always_invalidate, ..self }
    }

    /// The settings of its threads, among them how many there are and [who may connect](RuntimeConfig::allow): by default,
    /// only this host. Unless they have a [handshake timeout](RuntimeConfig::handshake_timeout) it is 30 s,
    /// in which Linux's client makes a connection for each of its processors.
    pub fn runtime(self, runtime: RuntimeConfig) -> Self {
        Self { runtime, ..self }
    }

    /// How often a path is asked whether it is there, and the silence that then ends it; 5 s and 30 s by
    /// default, as in Linux.
    pub fn heartbeat(self, interval: Duration, timeout: Duration) -> Self {
        Self { heartbeats: HeartbeatConfig { interval, timeout }, ..self }
    }

    /// The sizes under a budget of this many bytes. They are the same on every card, because Linux's
    /// client does not survive a change when it reconnects. On `shm` a small share also pays for rings.
    ///
    /// A session's share is `budget / max_sessions`, of which 7/8 is for chunks: 512 MiB / 32 gives 14 MiB,
    /// or 112 chunks of 128 KiB. To fit, the depth shrinks from 512 to 16, and then the chunks shrink to
    /// 8 KiB. If that is not enough, or both are fixed, there are fewer sessions.
    pub fn sizes(&self, budget: usize) -> Result<Sizes> {
        self.sizes_beside(0, budget)
    }

    pub(super) fn sizes_on(&self, device: &Device, budget: usize) -> Result<Sizes> {
        self.sizes_beside(ring_bytes(device)?, budget)
    }

    fn sizes_beside(&self, ring_bytes: usize, budget: usize) -> Result<Sizes> {
        self.check()?;
        let sizes = self.fit(ring_bytes, budget)?;
        if sizes.sessions > 0 {
            return Ok(sizes);
        }
        // A larger budget may bring larger sessions.
        let has_session = |budget| self.fit(ring_bytes, budget).is_ok_and(|it| it.sessions > 0);
        let needed = larger_budget(budget, has_session).unwrap_or(sizes.budget_for(1));
        let needed = needed.div_ceil(1 << 20);
        let budget = ByteSize::from(budget);
        let message = format!(
            "an RTRS server with one session needs a budget of {needed} MiB, and the budget is {budget}"
        );
        Err(Error::new(ErrorKind::SystemLimit, message).with_help(format!(
            "raise the budget to {needed} MiB with `--memory`, or lower the depth or the I/O size"
        )))
    }

    /// The sizes under `budget`, with no sessions if it holds none.
    fn fit(&self, ring_bytes: usize, budget: usize) -> Result<Sizes> {
        let share = budget / self.max_sessions as usize;
        let room = share.saturating_sub((share / QUEUES_PART).max(LEAST_FOR_QUEUES + ring_bytes));
        let wanted_io = self.max_io_size.unwrap_or(USUAL_IO);
        let usable = |&depth: &u32| {
            depth as usize * (wanted_io + HEADER) <= room
                && geometry(depth, wanted_io).is_addressable()
        };
        let deepest = || (SHALLOW..=USUAL_DEPTH).rfind(usable).unwrap_or(SHALLOW);
        let queue_depth = self.queue_depth.unwrap_or_else(deepest);
        let usable = |&io: &usize| {
            queue_depth as usize * (io + HEADER) <= room
                && geometry(queue_depth, io).is_addressable()
        };
        let largest =
            || (LEAST_IO..=USUAL_IO).rev().step_by(LEAST_IO).find(usable).unwrap_or(LEAST_IO);
        let max_io_size = self.max_io_size.unwrap_or_else(largest);

        let chunk_size = max_io_size + HEADER;
        if !geometry(queue_depth, max_io_size).is_addressable() {
            let chunks = format!("{queue_depth} chunks of {}", ByteSize::from(chunk_size));
            return Err(Error::invalid_input(format!(
                "RTRS cannot address {chunks}: with both rounded up to a power of two, the most is 256 MiB"
            )));
        }
        let one = Sizes {
            sessions: 1,
            queue_depth,
            max_io_size,
            chunk_size,
            limited_by: "memory",
            ring_bytes,
        };
        let by_shares = budget / (one.chunk_bytes() + one.queue_bytes());
        let by_reserves = budget.saturating_sub(SERVER_BYTES) / one.reserve();
        let sessions = by_shares.min(by_reserves).min(self.max_sessions as usize) as u32;
        let limited_by = if sessions == self.max_sessions { "max_sessions" } else { "memory" };
        Ok(Sizes { sessions, limited_by, ..one })
    }

    /// The runtime's settings, with the protocol's defaults for sessions of these sizes.
    pub(super) fn runtime_for(&self, endpoint: &Endpoint, sizes: Sizes) -> Result<RuntimeConfig> {
        // A thread has a worker for each card that its sessions come by.
        let worker = endpoint.devices()?.iter().map(Worker::estimate).sum();
        let workers = sizes.workers_within(endpoint.owner().budget().limit(), worker);
        let runtime = self.runtime.clone().default_workers(workers).this_host_by_default();
        Ok(runtime.default_handshake_timeout(HeartbeatConfig::LINUX.timeout))
    }

    fn check(&self) -> Result<()> {
        let bad_io =
            |io: &usize| !(LEAST_IO..=MOST_IO).contains(io) || !io.is_multiple_of(LEAST_IO);
        let why = if self.max_sessions == 0 {
            "a server needs room for at least 1 session".into()
        } else if let Some(depth) = self.queue_depth.filter(|depth| !DEPTHS.contains(depth)) {
            format!("the queue depth is {depth}, and must be from 2 to 4096")
        } else if let Some(io) = self.max_io_size.filter(bad_io) {
            format!("the I/O size is {io} bytes, and must be a multiple of 4 KiB up to 512 KiB")
        } else {
            return self.heartbeats.check();
        };
        Err(Error::invalid_input(why))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sessions, depth and KiB a chunk.
    fn sizes(config: &ServerConfig, mib: usize) -> (u32, u32, usize) {
        let sizes = config.sizes(mib << 20).unwrap();
        (sizes.sessions, sizes.queue_depth, sizes.chunk_size >> 10)
    }

    #[test]
    fn the_depth_shrinks_first_then_the_chunks_then_the_sessions() {
        let config = ServerConfig::new();
        let expected = [
            (8192, (32, 512, 128)),
            (512, (32, 112, 128)),
            (128, (32, 28, 128)),
            (64, (32, 16, 112)),
            (8, (32, 16, 8)),
            (1, (3, 16, 8)),
        ];
        for (mib, expected) in expected {
            assert_eq!(sizes(&config, mib), expected, "{mib} MiB");
        }
        assert_eq!(config.sizes(200 << 10).unwrap_err().kind(), ErrorKind::SystemLimit);
    }

    #[test]
    fn the_server_itself_fits_beside_its_sessions() {
        let device = pinwise::Device::open("soft").unwrap();
        let own = pinwise::Worker::estimate(&device) + pinwise::Acceptor::estimate(&device);
        assert!(own <= SERVER_BYTES, "{own}");
    }

    #[test]
    fn what_is_fixed_stays() {
        let new = ServerConfig::new;
        assert_eq!(sizes(&new().queue_depth(512), 512), (32, 512, 28));
        assert_eq!(sizes(&new().max_io_size(252 << 10), 512), (32, 56, 256));
        assert_eq!(sizes(&new().max_io_size(512 << 10).max_sessions(1), 512), (1, 256, 516));
        assert_eq!(sizes(&new().queue_depth(4096).max_sessions(1), 1024), (1, 4096, 64));
        assert_eq!(sizes(&new().queue_depth(512).max_io_size(124 << 10), 512), (7, 512, 128));
        let refused = [
            new().max_sessions(0),
            new().queue_depth(1),
            new().max_io_size(5000),
            new().queue_depth(512).max_io_size(512 << 10),
        ];
        for config in refused {
            assert_eq!(config.sizes(1 << 30).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
}
