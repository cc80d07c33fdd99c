//! What a test's queue pairs and buffers will take, worked out before any of them is made.

use pinwise::{Features, Result, Worker};

use super::{config::config, shape};
use crate::{Bench, handshake::Handshake};

/// The library's records of one MR, and of a mapping.
const REGION_RECORDS: usize = 1 << 10;
const MAPPING_RECORDS: usize = 16 << 10;
/// The buffers are rounded up to a huge page, which is usually this large.
const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs {
    /// Of the budget. Buffers on a GPU count too, which bounds them.
    pub memory: usize,
    /// Of the limit on locked memory.
    pub locked: usize,
}

impl Needs {
    pub(crate) fn of(bench: &Bench, leads: bool, handshake: &Handshake) -> Result<Self> {
        let settings = &bench.settings;
        let device = &bench.device;
        let count = settings.queue_pairs as usize;
        let threads = settings.threads as usize;
        let (_, layout) = shape(bench, handshake);
        let buffers = layout.len().saturating_mul(count);

        let each = count.div_ceil(threads);
        let shared_depth = (settings.shared_receives && bench.receives(leads))
            .then(|| bench.receives_each() * each as u32);
        let per_thread = config(bench, leads, handshake, 0).estimate(device, each, shared_depth)?;
        let queues = (per_thread + Worker::estimate_listener(device)) * threads;

        let regions = if settings.region_per_queue_pair { count } else { 1 };
        let rounding = if settings.huge_pages { HUGE_PAGE } else { 0 };
        let others = queues + regions * REGION_RECORDS + MAPPING_RECORDS + rounding;
        let pins = device.supports(Features::PINS_MEMORY);
        let pinned = if pins && !settings.on_demand && bench.gpu.is_none() { buffers } else { 0 };
        Ok(Self {
            memory: buffers.saturating_add(others),
            locked: pinned.saturating_add(if device.pins_queues() { queues } else { 0 }),
        })
    }
}
