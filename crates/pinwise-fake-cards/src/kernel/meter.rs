//! Paces programs so that their instructions can be counted, with no spinning in the count.

use std::collections::HashMap;

use super::Kernel;
use crate::protocol::{self, Reply};

/// How many requests past the second mark the processes go on taking turns.
const MARGIN: u64 = 8;

/// What the processes of a metered machine have posted.
#[derive(Default)]
pub(super) struct Tally {
    /// The doorbells of each process.
    doorbells: HashMap<i32, u64>,
    last_to_ring: i32,
}

impl Kernel {
    /// Counts a doorbell, and returns its reply.
    pub(super) fn count_doorbell(&mut self, pid: i32) -> Reply {
        let Some(meter) = self.setup.meter else { return Reply::default() };
        self.tally.last_to_ring = pid;
        let count = self.tally.doorbells.entry(pid).or_default();
        *count += 1;
        let action = if meter.marks.contains(count) { protocol::MARK } else { 0 };
        Reply { action, ..Reply::default() }
    }

    /// Whether a process that has rung the doorbell of a QP would only spin if it went on.
    pub(super) fn should_hold(&self, pid: i32, qp: u32) -> bool {
        let Some(meter) = self.setup.meter else { return false };
        let awaits_answer = meter.takes_turns
            && self.tally.last_to_ring == pid
            && self.tally.doorbells[&pid] < meter.marks[1] + MARGIN;
        awaits_answer || self.qps.get(qp).is_some_and(|qp| qp.progress.is_paused())
    }
}
