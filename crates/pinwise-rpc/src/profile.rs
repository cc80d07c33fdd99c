//! What `pinwise plan` predicts for RPC.
//!
//! It computes from the same settings and admission rules that a server uses, and allocates nothing
//! on the device.

use pinwise::{Acceptor, ConnectionConfig, Demand, Device, Pool, Result};
use pinwise_plan::{Profile, Workload};
use pinwise_runtime::{Admission, ReceiveConfig};

use crate::{
    ClientConfig, ServerConfig,
    buffers::{FIRST, RESERVE},
    server::{
        config::SPARE_RECEIVES,
        list_bytes,
        rules::{GUARANTEED, LEAST, Memory},
    },
};

/// The memory of one end, as a [`Profile`]: some of its connections are idle, and the rest have all
/// the calls in flight that they may. Each call counts as one buffer: a service's own copies are extra.
#[derive(Clone, Debug)]
#[must_use]
pub struct Footprint {
    end: End,
    busy: usize,
    size: usize,
}

#[derive(Clone, Debug)]
enum End {
    Server {
        config: ServerConfig,
        receive_cap: u32,
        shared: bool,
        admission: Admission,
        listener: usize,
        /// The most workers, and what each takes beyond the first.
        workers: usize,
        worker: usize,
    },
    Client(ClientConfig, Demand, Box<ConnectionConfig>),
}

impl Footprint {
    /// Of a server, which divides the budget of `device` between receives and calls.
    pub fn server(device: &Device, config: ServerConfig) -> Result<Self> {
        config.check()?;
        config.check_room(device)?;
        Self::unchecked_server(device, config)
    }

    /// As [`server`](Self::server), even of one that would not start.
    pub(crate) fn unchecked_server(device: &Device, config: ServerConfig) -> Result<Self> {
        let receive_cap = config.receive_cap(device);
        let admission = Admission::new(config.admission(device)?);
        let shared = ReceiveConfig::shares_queue_by_default(device);
        let workers = config.runtime.worker_limit(&device.into());
        // With one connection, for which it also makes its first CQ.
        let queues = config.connection().demand(&config.demand());
        let depth = shared_depth(&config, receive_cap, 1);
        let worker = queues.estimate(device, 1, shared.then_some(depth))?
            + SPARE_RECEIVES as usize * Pool::slot_size(config.inline.call)
            + Memory::estimate(config.inline.reply);
        Ok(Self {
            end: End::Server {
                config,
                receive_cap,
                shared,
                admission,
                listener: Acceptor::estimate(device),
                workers,
                worker,
            },
            busy: 0,
            size: 0,
        })
    }

    /// Of clients on `device` that share a [pool](ClientConfig::pool).
    pub fn clients(device: &Device, config: ClientConfig) -> Result<Self> {
        config.check()?;
        let demand = config.demand(device);
        let queues = Box::new(config.connection(device));
        Ok(Self { end: End::Client(config, demand, queues), busy: 0, size: 0 })
    }

    /// Up to `connections` are busy, with calls that each move `size` bytes. By default none is.
    pub fn busy(self, connections: usize, size: usize) -> Self {
        Self { busy: connections, size, ..self }
    }
}

/// The entries of the SRQs of a worker that has so many connections.
fn shared_depth(config: &ServerConfig, cap: u32, connections: usize) -> u32 {
    ReceiveConfig::estimate_shared_depth(cap, config.credits + 1, GUARANTEED, connections)
}

impl Profile for Footprint {
    fn workload(&self, connections: usize) -> Workload {
        let busy = self.busy.min(connections);
        let size = self.size.max(1);
        match &self.end {
            &End::Server {
                ref config,
                receive_cap,
                shared,
                ref admission,
                listener,
                workers,
                worker,
            } => {
                let further = workers.min(connections).saturating_sub(1);
                let in_progress = admission.limit_with(connections);
                let most = config.credits as usize;
                let reserve = SPARE_RECEIVES as usize;
                let quiet = most.min(LEAST as usize);
                let wanted =
                    (connections - busy).saturating_mul(quiet + 1) + busy * (most + 1) + reserve;
                // Past the cap clients get fewer credits, and past two receives each they are refused.
                let least = connections.saturating_mul(2).saturating_add(reserve);
                let receives = wanted.min(receive_cap as usize).max(least);
                // Each further worker's first SRQ is counted with that worker.
                let each_depth =
                    shared_depth(config, receive_cap, connections.div_ceil(further + 1));
                let added = each_depth - shared_depth(config, receive_cap, 1);
                let depth = each_depth.saturating_add(added.saturating_mul(further as u32));
                let each = most.min((in_progress / 4 / size).max(1));
                let calls = busy.saturating_mul(each).min((in_progress / size).max(1));
                let records = (connections - busy)
                    .saturating_mul(config.records.of_window(quiet as u32 + 1))
                    .saturating_add(
                        busy.saturating_mul(config.records.of_window(config.credits + 1)),
                    )
                    // Our client has a segment in each of the three lists, and one for the Write chunk itself.
                    .saturating_add(calls.saturating_mul(list_bytes(4)))
                    .saturating_add(Memory::estimate(config.inline.reply));
                let workload = Workload::new()
                    .connections(
                        "queues",
                        connections,
                        if shared {
                            config.demand()
                        } else {
                            config
                                .demand()
                                .extra_receives("credits, and two to spare", config.credits + 2)
                        },
                        config.connection(),
                        shared.then_some(depth.max(receives as u32)),
                    )
                    .buffers(
                        "receive buffers",
                        receives,
                        config.inline.call,
                        format!(
                            "shared: up to {} for an idle client and {} for a busy one",
                            quiet + 1,
                            most + 1
                        ),
                    )
                    .buffers(
                        "reply reserve",
                        RESERVE,
                        FIRST,
                        "so that short replies can always be made",
                    )
                    .buffers(
                        "send reserve",
                        RESERVE,
                        config.inline.reply,
                        "so that replies can always leave",
                    )
                    .buffers(
                        "call buffers",
                        calls,
                        size,
                        format!("up to {each} for each of {busy} busy clients"),
                    )
                    .records(
                        "call records",
                        records,
                        "for each credit, and each call's chunk lists",
                    )
                    .records("listener", listener, "handshakes that await an answer");
                if further == 0 {
                    return workload;
                }
                let why = format!("up to {further} more, each with its queues and spare receives");
                workload.records("further workers", further.saturating_mul(worker), why)
            }
            End::Client(config, demand, queues) => {
                let (depth, inline) = config.sizes();
                let calls = busy * depth as usize;
                let why = format!("{depth} for each of {busy} busy connections");
                Workload::new()
                    .connections("queues", connections, demand.clone(), (**queues).clone(), None)
                    .buffers("receive buffers", calls, inline, &why)
                    .buffers("call buffers", calls, size, why)
            }
        }
    }
}
