//! One cap for the pools of several workers and cards.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

/// A cap on the buffers of all pools of receives that are [given it](crate::ReceiveConfig::joint_cap).
/// Clones are the same cap.
///
/// Posted receives cannot move from one worker to another. So that none is starved by the others, a
/// pool may always hold its connections' guaranteed credits, and beyond those two shares or an eighth of
/// this cap, whichever is less.
#[derive(Clone, Debug)]
pub struct JointCap {
    pub(super) buffers: u32,
    held: Arc<AtomicU32>,
}

impl JointCap {
    /// Of this many buffers.
    pub fn new(buffers: u32) -> Self {
        Self { buffers, held: Arc::default() }
    }

    /// The buffers that its pools hold, posted or kept.
    pub fn held(&self) -> u32 {
        self.held.load(Ordering::Relaxed)
    }

    pub(super) fn add(&self, buffers: u32) {
        self.held.fetch_add(buffers, Ordering::Relaxed);
    }

    pub(super) fn remove(&self, buffers: u32) {
        self.held.fetch_sub(buffers, Ordering::Relaxed);
    }
}
