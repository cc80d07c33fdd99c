//! A workload's queues and buffers. `estimate` computes their cost and makes nothing; `try_out` makes
//! them on the device, weighs them and frees them.

use pinwise::{
    Arena, ByteSize, ConnectionConfig, Demand, Device, Features, Pool, Result, Worker, page_size,
};
use pinwise_base::system::ProcessStatus;

use crate::{Limit, Part, Totals, Trial};

/// Connections of one kind.
#[derive(Clone, Debug)]
pub(crate) struct Connections {
    name: &'static str,
    pub(crate) count: usize,
    demand: Demand,
    config: ConnectionConfig,
    pub(crate) shared_receives: Option<u32>,
}

impl Connections {
    /// The deepest queue that it cannot do without: a send queue steps down by itself.
    pub(crate) fn least_depth(&self) -> u32 {
        self.demand.least_send_depth().max(self.demand.receive_depth())
    }

    /// Depths beyond the device are costed at its limit, so that the plan can go on to name that limit.
    fn part(&self, device: &Device) -> Result<Part> {
        let most = device.capabilities().max_queue_depth;
        let mut config = self.config.clone().demand(&self.demand);
        if self.least_depth() > most {
            config = config.send_depth(self.demand.send_depth().min(most)).receive_depth(most);
        }
        let shared = self.shared_receives.map(|n| n.min(device.capabilities().max_shared_receives));
        let bytes =
            (config.estimate(device, self.count, shared)? - Worker::estimate(device)) as u64;
        let each = ByteSize(bytes / self.count.max(1) as u64);
        let mut reasons = vec![format!("{} x {each}, when full, each with:", self.count)];
        reasons.extend(self.demand.to_string().lines().map(|line| format!("  {line}")));
        if let Some(receives) = self.shared_receives {
            reasons.push(format!("and one shared queue of {receives} receives"));
        }
        Ok(Part { name: self.name.into(), bytes, reasons })
    }
}

/// Buffers of one size.
#[derive(Clone, Debug)]
pub(crate) struct Buffers {
    name: &'static str,
    count: usize,
    pub(crate) size: usize,
    reason: String,
}

/// What a [`Profile`](crate::Profile) makes on one worker, with one pool.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Workload {
    pub(crate) connections: Vec<Connections>,
    pub(crate) buffers: Vec<Buffers>,
    arenas: Vec<Buffers>,
    /// The cards beyond the first that each arena is registered with.
    further_cards: usize,
    records: Vec<Part>,
    pub(crate) limits: Vec<Limit>,
}

impl Workload {
    /// Nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `count` connections with `config`, whose queues are sized for `demand`. With
    /// `shared_receives`, they draw on one shared queue of that depth.
    pub fn connections(
        mut self,
        name: &'static str,
        count: usize,
        demand: Demand,
        config: ConnectionConfig,
        shared_receives: Option<u32>,
    ) -> Self {
        self.connections.push(Connections { name, count, demand, config, shared_receives });
        self
    }

    /// Adds `count` buffers of `size` from the pool. `reason` says why there are that many.
    pub fn buffers(
        mut self,
        name: &'static str,
        count: usize,
        size: usize,
        reason: impl Into<String>,
    ) -> Self {
        self.buffers.push(Buffers { name, count, size, reason: reason.into() });
        self
    }

    /// Adds `count` registered arenas of `size`, apart from the pool. `reason` says what each holds.
    pub fn arenas(
        mut self,
        name: &'static str,
        count: usize,
        size: usize,
        reason: impl Into<String>,
    ) -> Self {
        let size = size.next_multiple_of(page_size());
        self.arenas.push(Buffers { name, count, size, reason: reason.into() });
        self
    }

    /// Has each of the [arenas](Self::arenas) registered with this many cards. It is charged once, and
    /// pinned for each.
    pub fn arenas_on_cards(self, cards: usize) -> Self {
        Self { further_cards: cards.saturating_sub(1), ..self }
    }

    /// Adds `bytes` that are [charged](pinwise::Owner::charge) and not registered, such as a protocol's
    /// tables or a [listener](Worker::estimate_listener). `reason` says what they hold.
    pub fn records(mut self, name: &'static str, bytes: usize, reason: impl Into<String>) -> Self {
        self.records.push(Part {
            name: name.into(),
            bytes: bytes as u64,
            reasons: vec![reason.into()],
        });
        self
    }

    /// Adds a limit of the protocol's own: it needs `needed` of what is called `name`, and its settings allow
    /// `allowed`. `remedy` says what to change.
    pub fn limit(
        mut self,
        name: &'static str,
        needed: usize,
        allowed: usize,
        remedy: &str,
    ) -> Self {
        self.limits.push(Limit::new(name, "protocol", needed as u64, Some(allowed as u64), remedy));
        self
    }

    /// Whether it fits in what the owner of `device` has left of its budget, with `spare` bytes more.
    pub fn fits(&self, device: &Device, spare: usize) -> Result<bool> {
        let needed = self.estimate(device)?.1.charged_bytes.saturating_add(spare as u64);
        Ok(needed <= device.domain().owner().available() as u64)
    }

    pub(crate) fn estimate(&self, device: &Device) -> Result<(Vec<Part>, Totals)> {
        let mut parts: Vec<_> =
            self.connections.iter().map(|kind| kind.part(device)).collect::<Result<_>>()?;
        parts.push(Part {
            name: "worker".into(),
            bytes: Worker::estimate(device) as u64,
            reasons: vec!["its tables, and the device's staging".into()],
        });
        let queues_bytes = parts.iter().fold(0, |sum: u64, part| sum.saturating_add(part.bytes));

        let wanted: Vec<_> = self.buffers.iter().map(|kind| (kind.size, kind.count)).collect();
        let pool = Pool::builder(device.domain()).estimate(&wanted)?;
        for Buffers { name, count, size, reason } in &self.buffers {
            let slot = Pool::slot_size(*size);
            let mut each = ByteSize::from(slot).to_string();
            if slot != *size {
                each += &format!(" (the slot for {size} bytes)");
            }
            let bytes = slot.saturating_mul(*count);
            let reasons = vec![format!("{count} x {each}: {reason}")];
            parts.push(Part { name: (*name).into(), bytes: bytes as u64, reasons });
        }
        let mut arenas: u64 = 0;
        for Buffers { name, count, size, reason } in &self.arenas {
            let bytes = size.saturating_mul(*count) as u64;
            let reasons = vec![format!("{count} x {}: {reason}", ByteSize::from(*size))];
            parts.push(Part { name: (*name).into(), bytes, reasons });
            arenas = arenas.saturating_add(bytes);
        }
        if !self.buffers.is_empty() {
            parts.push(Part {
                name: "rest of the pool".into(),
                bytes: pool.charged.saturating_sub(pool.in_use) as u64,
                reasons: vec![
                    "its records, and what is left of the last step that it grew by".into(),
                ],
            });
        }
        let records = self.records.iter().fold(0, |sum: u64, part| sum.saturating_add(part.bytes));
        parts.extend(self.records.iter().cloned());
        let charged = [queues_bytes, pool.charged as u64, arenas, records];
        let registered = arenas.saturating_mul(1 + self.further_cards as u64);
        let pinned = if device.supports(Features::PINS_MEMORY) { registered } else { 0 };
        let totals = Totals {
            charged_bytes: charged.into_iter().fold(0, u64::saturating_add),
            queues_bytes,
            registered_bytes: registered.saturating_add(pool.registered as u64),
            pinned_bytes: pinned.saturating_add(pool.pinned as u64),
        };
        Ok((parts, totals))
    }

    /// Really makes all of it, with the connections left unconnected, weighs it and frees it again.
    pub(crate) fn try_out(&self, device: &Device) -> Result<Trial> {
        let budget = device.domain().owner().budget();
        let ledger = budget.ledger().total;
        let kernel = ProcessStatus::own()?;

        let mut worker = Worker::new(device)?;
        let mut queues = Vec::new();
        let mut connections = Vec::new();
        for kind in &self.connections {
            let mut config = kind.config.clone().demand(&kind.demand);
            if let Some(depth) = kind.shared_receives {
                let queue = worker.create_shared_receives(device.domain(), depth, 1)?;
                config = config.shared_receives(&queue);
                queues.push(queue);
            }
            for made in 0..kind.count {
                let which = || format!("connection {} of {}", made + 1, kind.count);
                connections.push(worker.create(&config).map_err(|error| error.context(which()))?);
            }
        }
        let pool = Pool::new(device.domain())?;
        let takes =
            self.buffers.iter().flat_map(|kind| (0..kind.count).map(|_| pool.take(kind.size)));
        let _buffers = takes.collect::<Result<Vec<_>>>()?;

        let sizes = self.arenas.iter().flat_map(|kind| (0..kind.count).map(|_| kind.size));
        // A further MR on this card is counted as one on another is.
        let arena = |size| {
            let mut builder = Arena::builder(size);
            for _ in 0..=self.further_cards {
                builder = builder.register(device.domain());
            }
            builder.build()
        };
        let _arenas = sizes.map(arena).collect::<Result<Vec<_>>>()?;

        let charges =
            self.records.iter().map(|part| device.domain().owner().charge(part.bytes as usize));
        let _records = charges.collect::<Result<Vec<_>>>()?;

        let now = budget.ledger().total;
        let kernel_now = ProcessStatus::own()?;
        let rise = |now: usize, before: usize| now.saturating_sub(before) as u64;
        Ok(Trial {
            ledger: Totals {
                charged_bytes: rise(now.charged, ledger.charged),
                queues_bytes: rise(now.queues, ledger.queues),
                registered_bytes: rise(now.registered, ledger.registered),
                pinned_bytes: rise(now.pinned, ledger.pinned),
            },
            vm_pin_bytes: kernel_now.pinned().saturating_sub(kernel.pinned()),
            resident_bytes: kernel_now.resident().saturating_sub(kernel.resident()),
        })
    }
}
