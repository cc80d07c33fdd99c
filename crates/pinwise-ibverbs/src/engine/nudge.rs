//! Freeing a first message that is stuck in a siw listener's socket.
//!
//! siw answers a request before it starts to read the connection, and what arrives in between is
//! noticed only when more follows. So a connector on siw follows with a few empty writes, which
//! need no key and no receive, and which the caller never sees.

use std::{
    ptr,
    time::{Duration, Instant},
};

use pinwise_verbs::QpId;

use super::{CardEngine, order::SiwWrId, post::EMPTY};
use crate::sys::verbs::{IBV_WR_RDMA_WRITE, SendWr};

/// The pause before each, the last first.
const PAUSES_MS: [u64; 4] = [1250, 250, 50, 10];
/// How many there are. Each has a slot of its own in the send queue.
pub(super) const NUDGES: u32 = PAUSES_MS.len() as u32;

impl CardEngine {
    /// Sets the timer for a connector's next nudge, if it has one left.
    pub(super) fn plan_nudge(&mut self, id: QpId) {
        let control = &mut self.qp_mut(id).control;
        if let Some(left) = control.nudges.checked_sub(1) {
            control.nudges = left;
            let pause = Duration::from_millis(PAUSES_MS[left as usize]);
            self.set_deadline(id, Some(Instant::now() + pause));
        }
    }

    pub(super) fn nudge(&mut self, id: QpId) {
        // No request has this `wr_id`, so if the nudge is flushed its completion is dropped.
        let wr_id = SiwWrId::new(id, self.data.serial).0;
        self.data.serial += 1;
        let opcode = IBV_WR_RDMA_WRITE;
        let mut wr = SendWr { wr_id, opcode, sg_list: &EMPTY, num_sge: 1, ..SendWr::default() };
        // SAFETY: the queue pair is live, and the request names no memory. It fails only if the
        // connection has ended, which the connection manager reports.
        unsafe { (self.data.post_send)(self.qp(id).raw, &mut wr, &mut ptr::null_mut()) };
        self.plan_nudge(id);
    }
}
