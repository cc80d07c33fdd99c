//! A node's memory, for `pinwise plan`.
//!
//! It computes from the same sizes that a node starts with, and allocates nothing on the device.

use pinwise::{Device, Error, Result, Worker};
use pinwise_plan::{Profile, Workload, require_budget};
use pinwise_runtime::ReceiveConfig;

use crate::{
    MAX_MESSAGE, NodeConfig,
    config::{SPARE_HEADERS, SPARE_MAPS, Sizes, deep_demand},
    protocol::{PATH_BYTES, cost, port_bytes},
    wire::{HEADER, MAP},
};

/// What a node takes with its receives at their cap and its sockets' buffers full, but not overrun.
#[derive(Clone, Debug)]
#[must_use]
pub struct Footprint {
    sizes: Sizes,
    has_srq: bool,
    sockets: usize,
    size: usize,
}

impl Footprint {
    /// Of a node, whose sizes follow from the budget of `device`. It fails if that node would not start.
    pub fn node(device: &Device, config: NodeConfig) -> Result<Self> {
        Self::check_budget(device, &config, "an RDS node with one peer", None, |idle| idle)?;
        Self::idle(device, &config)
    }

    /// Fails unless the budget of `device` holds a node with one peer, and what `load` adds to its
    /// workload. `what` and `otherwise` go to the error, as in [`require_budget`].
    pub fn check_budget(
        device: &Device,
        config: &NodeConfig,
        what: &str,
        otherwise: Option<&str>,
        load: impl Fn(Workload) -> Workload,
    ) -> Result<()> {
        require_budget(device, what, otherwise, |device| {
            let node = Self::idle(device, config)?;
            // A connection is made only while the headroom is free, also when a lost one is made again.
            let spare = Worker::estimate_listener(device) + node.sizes.headroom;
            Ok(node.sizes.limits.admission.budget_admits_one()
                && load(node.workload(1)).fits(device, spare)?)
        })
    }

    fn idle(device: &Device, config: &NodeConfig) -> Result<Self> {
        Ok(Self {
            sizes: config.sizes(device)?,
            has_srq: ReceiveConfig::shares_queue_by_default(device),
            sockets: 0,
            size: 0,
        })
    }

    pub(crate) fn into_sizes(self) -> Sizes {
        self.sizes
    }

    /// The default buffers of this many `sockets` fill up with messages of `size` bytes. By default
    /// none do.
    pub fn busy(self, sockets: usize, size: usize) -> Result<Self> {
        if size > MAX_MESSAGE {
            return Err(Error::invalid_input(format!(
                "cannot plan for messages of {size} bytes: RDS allows {MAX_MESSAGE}"
            )));
        }
        Ok(Self { sockets, size, ..self })
    }
}

impl Profile for Footprint {
    fn workload(&self, connections: usize) -> Workload {
        let Self { sizes, has_srq, sockets, size } = self;
        let mut demand = sizes.demand.clone();
        if !has_srq && let Some(credits) = sizes.limits.credits {
            demand = demand.extra_receives("credits, and one to spare", credits + 1);
        }
        let config = sizes.connection();
        let mut srq = has_srq.then_some(sizes.receives);
        let mut workload = Workload::new();
        let deep = sizes.deep_queues.min(connections);
        if deep > 0 {
            workload =
                workload.connections("deep queues", deep, deep_demand(), config.clone(), srq);
            // A workload gives each kind of connection an SRQ, where a node has one for all.
            srq = srq.map(|_| 1);
        }
        if deep == 0 || deep < connections {
            workload = workload.connections("queues", connections - deep, demand, config, srq);
        }
        workload = workload
            .buffers(
                "receives",
                sizes.receives as usize,
                sizes.receive_len(),
                "shared by all connections, at their cap",
            )
            .buffers("headers", SPARE_HEADERS, HEADER, "set aside")
            .buffers("congestion maps", SPARE_MAPS, MAP, "set aside")
            .records("paths", connections.saturating_mul(PATH_BYTES), "one for each connection")
            .records(
                "sockets",
                sockets.saturating_mul(port_bytes(&sizes.limits, *size)),
                "their queues, when full",
            );
        let buffers = [
            ("unacknowledged messages", sizes.limits.send_buffer),
            ("unread messages", sizes.limits.receive_buffer),
        ];
        if *sockets > 0 && *size > 0 {
            for (name, bytes) in buffers {
                let each = bytes.div_ceil(cost(*size));
                let why = format!("{each} fill the buffer of each of {sockets} sockets");
                workload = workload.buffers(name, each.saturating_mul(*sockets), *size, why);
            }
        }
        workload
    }
}
