//! What the workers of one server share: its settings, its limits, a pool for each card, and its
//! counters.
//!
//! A worker takes a lock here only when it first meets a card, or is asked for its counters.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use pinwise::{Device, Pool, Result};
use pinwise_base::sync::lock;
use pinwise_runtime::{Admission, JointCap, ReceiveConfig};

use super::{ServerConfig, ServerStats, config::SPARE_RECEIVES, rules::GUARANTEED};
use crate::buffers::Buffers;

/// What the workers on one card share.
#[derive(Debug)]
pub(super) struct CardMemory {
    device: Device,
    pub(super) buffers: Arc<Buffers>,
}

impl CardMemory {
    fn new(device: &Device, pool: Pool, inline: usize) -> Result<Arc<Self>> {
        let buffers = Buffers::new(pool, device.domain()).with_reserve(inline)?;
        Ok(Arc::new(Self { device: device.clone(), buffers: Arc::new(buffers) }))
    }
}

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) config: ServerConfig,
    pub(super) admission: Admission,
    /// Of what was free when the server started.
    receive_cap: u32,
    /// The same number, for the pools of all workers and cards together.
    joint_cap: JointCap,
    /// Only the workers on a card keep its memory, as the kernel's removal of a card waits for them.
    cards: Mutex<Vec<Weak<CardMemory>>>,
    /// What the workers have counted, up to when each last said. So it outlives those that retire.
    pub(super) totals: Mutex<ServerStats>,
}

impl Shared {
    /// `device` is the server's best card, by which it sizes what it shares out. That card's memory
    /// comes too, to be kept until a worker has it.
    pub(super) fn new(
        device: &Device,
        mut config: ServerConfig,
    ) -> Result<(Self, Arc<CardMemory>)> {
        config.check()?;
        let pool = config.pool.take().map_or_else(|| own_pool(device), Ok)?;
        config.check_room(device)?;
        let admission = Admission::new(config.admission(device)?);
        let receive_cap = config.receive_cap(device);
        let first = CardMemory::new(device, pool, config.inline.reply)?;
        let shared = Self {
            config,
            admission,
            receive_cap,
            joint_cap: JointCap::new(receive_cap),
            cards: Mutex::new(vec![Arc::downgrade(&first)]),
            totals: Mutex::default(),
        };
        Ok((shared, first))
    }

    pub(super) fn memory_on(&self, device: &Device) -> Result<Arc<CardMemory>> {
        let mut cards = lock(&self.cards);
        cards.retain(|card| card.strong_count() > 0);
        if let Some(known) = cards.iter().filter_map(Weak::upgrade).find(|it| it.device == *device)
        {
            return Ok(known);
        }
        let card = CardMemory::new(device, own_pool(device)?, self.config.inline.reply)?;
        cards.push(Arc::downgrade(&card));
        Ok(card)
    }

    /// For the connections that one worker has on `device`.
    pub(super) fn receives(&self, device: &Device, pool: &Pool) -> ReceiveConfig {
        let cap = self.receive_cap.min(ServerConfig::most_receives(device));
        let config = ReceiveConfig::new(device.domain(), pool, self.config.inline.call);
        let config = config.cap(cap).joint_cap(&self.joint_cap).reserve(SPARE_RECEIVES);
        config.share(self.config.credits + 1).credits(GUARANTEED).lend_quiet(true)
    }
}

fn own_pool(device: &Device) -> Result<Pool> {
    // Linux writes dirty pages back every 30 s, and each burst should find the last one's buffers.
    Pool::builder(device.domain()).ageing(Duration::from_secs(60)).build()
}
