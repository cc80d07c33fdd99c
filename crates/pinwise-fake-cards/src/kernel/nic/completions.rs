//! Writes completions (CQEs), and raises the events of armed CQs.

use std::mem::offset_of;

use zerocopy::IntoBytes;

use super::{read_record, requests::Done, wqe::Request};
use crate::kernel::{
    Kernel, Result,
    abi::{
        mlx5::{ARM_SOLICITED_ONLY, Cqe, CqeKind, ErrorCqe, SCATTERED, Syndrome, control},
        verbs::async_event,
    },
    drivers::CQ_ARM_RECORD,
};

/// The library counts the CQEs that it has taken in 24 bits.
const COUNT_MASK: u32 = 0xff_ffff;

/// How far the card has come with a CQ.
#[derive(Default)]
pub(crate) struct CqProgress {
    written: u32,
    /// How many the library is known to have taken.
    taken: u32,
    is_overrun: bool,
}

impl Cqe {
    pub(super) fn failed(index: u16, syndrome: Syndrome) -> Self {
        let mut cqe = Self::default();
        cqe.wqe_counter.set(index);
        cqe.as_mut_bytes()[offset_of!(ErrorCqe, syndrome)] = syndrome as u8;
        cqe
    }

    /// Puts data in the CQE, in place of its first fields.
    pub(super) fn scatter(&mut self, data: &[u8]) {
        if !data.is_empty() {
            self.as_mut_bytes()[..data.len()].copy_from_slice(data);
            self.op_own |= SCATTERED;
        }
    }
}

impl Kernel {
    pub(super) fn complete_send(
        &mut self,
        number: u32,
        request: &Request,
        outcome: &Result<Done, Syndrome>,
    ) {
        let (kind, mut cqe) = match outcome {
            Ok(_) if !request.has_flag(control::CQ_UPDATE) => return,
            Ok(done) => {
                let mut cqe = Cqe::default();
                cqe.wqe_counter.set(request.index);
                cqe.byte_cnt.set(done.len as u32);
                cqe.scatter(&done.scattered);
                (CqeKind::Request, cqe)
            }
            Err(syndrome) => (CqeKind::RequestError, Cqe::failed(request.index, *syndrome)),
        };
        cqe.sop_drop_qpn.set(u32::from(request.opcode()) << 24);
        self.write_cqe(number, kind, cqe, outcome.is_err());
    }

    /// Adds to `cqe` what every completion of a QP has, and writes it to the CQ for its kind.
    pub(super) fn write_cqe(
        &mut self,
        number: u32,
        kind: CqeKind,
        mut cqe: Cqe,
        is_solicited: bool,
    ) {
        let qp = &self.qps[number];
        let is_send = matches!(kind, CqeKind::Request | CqeKind::RequestError);
        let cq = if is_send { qp.send_cq } else { qp.receive_cq };
        cqe.sop_drop_qpn |= number;
        cqe.srqn_uidx.set(qp.layout.mlx5.map_or(0, |qp| qp.uidx));
        if !self.has_room(cq) {
            return;
        }
        let queue = &mut self.cqs[cq];
        let slots = queue.layout.entries + 1;
        let position = queue.progress.written;
        queue.progress.written = position.wrapping_add(1);
        // The lowest bit tells this round of the ring from the last.
        cqe.op_own |= (kind as u8) << 4 | u8::from(position & slots != 0);
        // In a slot of 128 bytes, the CQE is the second half.
        let end = u64::from(position % slots + 1) * queue.layout.slot_bytes();
        let ring = &queue.layout.ring;
        let written = ring.memory.put(ring.address + end - size_of::<Cqe>() as u64, cqe);
        if self.reached(written).is_some() {
            self.notify(cq, is_solicited);
        }
    }

    /// Whether a CQ has a free slot. If not, it fails for good, and so do its QPs.
    fn has_room(&mut self, number: u32) -> bool {
        let is_full = |progress: &CqProgress, entries| {
            progress.written.wrapping_sub(progress.taken) & COUNT_MASK > entries
        };
        let cq = &self.cqs[number];
        let entries = cq.layout.entries;
        if cq.progress.is_overrun {
            return false;
        }
        if !is_full(&cq.progress, entries) {
            return true;
        }
        let taken = self.reached(read_record(&cq.layout.ring.memory, cq.layout.record));
        let Some(taken) = taken else { return false };
        let progress = &mut self.cqs[number].progress;
        progress.taken = taken;
        if !is_full(progress, entries) {
            return true;
        }
        progress.is_overrun = true;
        self.fault(format!("a CQ of {entries} entries has been overrun"));
        self.raise_on_cq(number, async_event::CQ_ERR);
        for qp in self.qps_where(|qp| qp.send_cq == number || qp.receive_cq == number) {
            self.stop_with_event(qp, async_event::QP_FATAL);
        }
        false
    }

    /// Raises a CQ's event if it is armed.
    ///
    /// The library arms it by writing the count of the events that it has read, modulo 4. Unlike a
    /// real card this raises none for CQEs that were there before, which verbs does not promise.
    fn notify(&mut self, number: u32, is_solicited: bool) {
        let cq = &self.cqs[number];
        let Some(channel) = &cq.channel else { return };
        let record = cq.layout.ring.memory.get(cq.layout.record + CQ_ARM_RECORD);
        let Some(record) = self.reached(record).map(u32::from_be_bytes) else { return };
        let events = &cq.completion_events;
        let is_armed = record >> 28 & 3 == events.raised % 4;
        if is_armed
            && (is_solicited || record & ARM_SOLICITED_ONLY == 0)
            && channel.push(&events.element.to_ne_bytes())
        {
            self.cqs[number].completion_events.raised += 1;
        }
    }
}
