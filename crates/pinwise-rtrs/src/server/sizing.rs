//! The sizes of a server's queues, and the plan that follows from them. It makes nothing.

use pinwise::{Acceptor, ByteSize, ConnectionConfig, Demand, Device, Features, Inline, Result};
use pinwise_plan::{Profile, Workload};
use pinwise_runtime::Endpoint;

use super::{ServerConfig, Sizes};
use crate::wire::NEW_KEY_BYTES;

/// The requests that a service connection is sized for. Linux sends its control messages there.
const SERVICE_DEPTH: u32 = 8;
/// This many of a path's I/O connections get the whole depth. More than that share as much.
const AT_FULL_DEPTH: u32 = 2;

/// The work requests of the longest answer, which is posted whole.
pub(super) fn longest_answer(always_invalidate: bool) -> usize {
    if always_invalidate { 3 } else { 1 }
}

/// What connection number `connection` of a path's `connections` needs. A burst beyond that waits, at
/// the sender for a receive and here for a send. Closing takes no slot, as it destroys the queues.
pub(super) fn demand(
    depth: u32,
    always_invalidate: bool,
    connection: u16,
    connections: u16,
) -> Demand {
    let depth = match (connection, u32::from(connections) - 1) {
        (_, 0) => depth,
        (0, _) => SERVICE_DEPTH.min(depth),
        (_, for_io) => (depth * AT_FULL_DEPTH / for_io).max(SERVICE_DEPTH).min(depth),
    };
    // The data of a request comes by RDMA Write, so a receive holds no bytes, only the immediate data.
    let demand = Demand::new(depth).receives("request", 1);
    let demand = if always_invalidate {
        demand.sends("read's data or write's shutting", 1).sends("new key", 1).sends("response", 1)
    } else {
        demand.sends("response with its data", 1)
    };
    match connection {
        0 => (demand.extra_sends("heartbeat and answer", 2).extra_sends("list of keys", 1))
            .extra_receives("heartbeat and answer", 2)
            .extra_receives("request for keys", 1),
        _ => demand,
    }
}

/// Heartbeats stand in for the library's keepalive.
pub(super) fn settings(always_invalidate: bool) -> ConnectionConfig {
    let inline = if always_invalidate { NEW_KEY_BYTES as u32 } else { 0 };
    ConnectionConfig::new().keepalive(false).inline(Inline::Require(inline))
}

/// What a worker takes with so many of the smallest connections.
fn least_bytes(device: &Device, connections: usize) -> Result<usize> {
    settings(false).send_depth(1).receive_depth(1).estimate(device, connections, None)
}

/// What the rings of `shm` cost a session of pinwise's client, which has two connections.
pub(super) fn ring_bytes(device: &Device) -> Result<usize> {
    if !device.supports(Features::SHARED_MEMORY) {
        return Ok(0);
    }
    Ok(least_bytes(device, 3)? - least_bytes(device, 1)?)
}

/// A server's sessions, as a profile for [`pinwise_plan`], which counts them as its connections.
#[derive(Clone, Debug)]
#[must_use]
pub struct Footprint {
    sizes: Sizes,
    max_sessions: u32,
    listener_bytes: usize,
    /// A further worker, with the CQ that it starts with.
    worker_bytes: usize,
    max_workers: usize,
    always_invalidate: bool,
    cards: usize,
    paths: usize,
    io_connections: u16,
}

impl Footprint {
    /// Of a server whose sessions share the budget of `device`, and whose service allows several workers.
    pub fn server(device: &Device, config: ServerConfig) -> Result<Self> {
        let sizes = config.sizes_on(device, device.domain().owner().budget().limit())?;
        let endpoint = Endpoint::from(device);
        Ok(Self {
            sizes,
            max_sessions: config.max_sessions,
            listener_bytes: Acceptor::estimate(device),
            worker_bytes: least_bytes(device, 1)?,
            max_workers: config.runtime_for(&endpoint, sizes)?.worker_limit(&endpoint),
            cards: 1,
            always_invalidate: config.always_invalidate,
            paths: 1,
            io_connections: 1,
        })
    }

    /// Each session has `paths`, with a service connection and `io_connections` more: Linux makes one for
    /// each of the client's processors. By default there is one of each, as pinwise's client has.
    pub fn paths(self, paths: usize, io_connections: u16) -> Self {
        Self { paths, io_connections, ..self }
    }

    /// Each session's paths come by this many cards like the planned one; 1 by default.
    pub fn cards(self, cards: usize) -> Self {
        Self { cards: cards.max(1), ..self }
    }

    /// What every session gets.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }
}

impl Profile for Footprint {
    fn workload(&self, sessions: usize) -> Workload {
        let Self { sizes, max_sessions, always_invalidate, cards, paths, io_connections, .. } =
            *self;
        let paths = sessions.saturating_mul(paths);
        let all = io_connections.saturating_add(1);
        let demand = |connection| demand(sizes.queue_depth, always_invalidate, connection, all);
        let config = settings(always_invalidate);
        let for_io = paths.saturating_mul(io_connections.into());
        let chunks =
            format!("{} chunks of {}", sizes.queue_depth, ByteSize::from(sizes.chunk_size));
        let remedy = if sessions > max_sessions as usize {
            "raise `--max-sessions`".into()
        } else {
            format!("raise it with `--memory {}M`", sizes.budget_for(sessions).div_ceil(1 << 20))
        };
        let workload = Workload::new()
            .limit("sessions", sessions, sizes.sessions as usize, &remedy)
            .records("listener", self.listener_bytes, "for requests to connect")
            .connections("service connections", paths, demand(0), config.clone(), None)
            .connections("I/O connections", for_io, demand(1), config, None)
            .arenas("chunks", sessions, sizes.chunk_bytes(), chunks)
            .arenas_on_cards(cards);
        // A thread starts for a session, and has a worker on each of that session's cards.
        let threads = self.max_workers.min(sessions).max(1);
        match threads * cards - 1 {
            0 => workload,
            further => {
                let reason = format!("{further}, as threads times cards is {threads} x {cards}");
                workload.records("further workers", further * self.worker_bytes, reason)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_follow_the_mode_and_the_connections_job() {
        let depths = |invalidate, connection, connections| {
            let demand = demand(128, invalidate, connection, connections);
            (demand.send_depth(), demand.receive_depth())
        };
        assert_eq!((depths(false, 1, 3), depths(true, 2, 3)), ((128, 128), (384, 128)));
        assert_eq!((depths(false, 0, 3), depths(false, 0, 1)), ((11, 11), (131, 131)));
        assert_eq!((depths(false, 1, 9), depths(false, 1, 257)), ((32, 32), (8, 8)));
    }
}
