//! What the workers of one server share: its settings, its admission, and a pool for each card.
//!
//! A worker takes the lock here only when it first meets a card.

use std::sync::{Arc, Mutex};

use pinwise::{Device, Pool, Result};
use pinwise_base::sync::lock;
use pinwise_runtime::{Admission, JointCap, ReceiveConfig};

use super::{ServerConfig, config::SPARE_RECEIVES, rules::GUARANTEED};
use crate::buffers::Buffers;

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) config: ServerConfig,
    pub(super) admission: Admission,
    /// Of what was free when the server started.
    receive_cap: u32,
    /// The same number, for the pools of all workers and cards together.
    joint_cap: JointCap,
    buffers: Mutex<Vec<(Device, Arc<Buffers>)>>,
}

impl Shared {
    /// `device` is the server's first card, by which it sizes what it shares out.
    pub(super) fn new(device: &Device, config: ServerConfig) -> Result<Self> {
        config.check()?;
        let pool = config.pool.clone().map_or_else(|| own_pool(device), Ok)?;
        let admission = config.admission(device)?;
        let receive_cap = config.receive_cap(device);
        let buffers = Buffers::new(pool, device.domain()).with_reserve(config.inline)?;
        let buffers = Mutex::new(vec![(device.clone(), Arc::new(buffers))]);
        Ok(Self { config, admission, receive_cap, joint_cap: JointCap::new(receive_cap), buffers })
    }

    pub(super) fn buffers_on(&self, device: &Device) -> Result<Arc<Buffers>> {
        let mut all = lock(&self.buffers);
        if let Some((_, buffers)) = all.iter().find(|(card, _)| card.name() == device.name()) {
            return Ok(buffers.clone());
        }
        let buffers = Buffers::new(own_pool(device)?, device.domain());
        let buffers = Arc::new(buffers.with_reserve(self.config.inline)?);
        all.push((device.clone(), buffers.clone()));
        Ok(buffers)
    }

    pub(super) fn receives(&self, device: &Device, pool: &Pool) -> ReceiveConfig {
        let config = ReceiveConfig::new(device.domain(), pool, self.config.inline);
        let config =
            config.cap(self.receive_cap).joint_cap(&self.joint_cap).reserve(SPARE_RECEIVES);
        config.share(self.config.credits + 1).credits(GUARANTEED).lend_quiet(true)
    }
}

fn own_pool(device: &Device) -> Result<Pool> {
    // Linux writes dirty pages back every 30 s, and each burst should find the last one's buffers.
    Pool::builder(device.domain()).ageing(std::time::Duration::from_secs(60)).build()
}
