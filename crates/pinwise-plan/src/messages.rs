//! The profile of plain Sends and receives, which `pinwise plan` uses when no protocol is named.

use pinwise::{ConnectionConfig, Demand};

use crate::{Profile, Workload};

/// Connections that each have up to `depth` messages in flight in each direction, in buffers from one
/// pool.
#[derive(Clone, Debug)]
#[must_use]
pub struct Messages {
    depth: u32,
    size: usize,
    shared_receives: Option<u32>,
    busy: usize,
}

impl Messages {
    /// With messages of up to `size` bytes.
    pub fn new(depth: u32, size: usize) -> Self {
        Self { depth, size, shared_receives: None, busy: usize::MAX }
    }

    /// All connections draw on this many receives, and have none of their own.
    pub fn shared_receives(self, receives: u32) -> Self {
        Self { shared_receives: Some(receives), ..self }
    }

    /// At most this many connections send at once, and so hold buffers to send from. By default all do.
    pub fn busy(self, connections: usize) -> Self {
        Self { busy: connections, ..self }
    }
}

impl Profile for Messages {
    fn workload(&self, connections: usize) -> Workload {
        let Self { depth, size, shared_receives, busy } = *self;
        let each = |connections: usize| connections.saturating_mul(depth as usize);
        let sends = Demand::new(depth).sends("message", 1);
        let (demand, receives, why) = match shared_receives {
            Some(receives) => (sends, receives as usize, "shared by all connections".into()),
            None => (
                sends.receives("message", 1),
                each(connections),
                format!("{depth} for each connection"),
            ),
        };
        let busy = busy.min(connections);
        Workload::new()
            .connections("queues", connections, demand, ConnectionConfig::new(), shared_receives)
            .buffers("receive buffers", receives, size, why)
            .buffers(
                "send buffers",
                each(busy),
                size,
                format!("{depth} for each of {busy} busy connections"),
            )
    }
}
