//! Polls CQs (`ibv_poll_cq`) and translates each `ibv_wc`. This is the hot path: it calls the
//! driver directly and does not allocate while requests succeed.

use std::ffi::c_int;

use pinwise_verbs::{Completion, CqId, Error, ErrorKind, Extra, Result, Status};

use super::{CardEngine, order::SiwWrId, post::BATCH};
use crate::sys::verbs::*;

impl CardEngine {
    #[inline]
    pub(super) fn completions(&mut self, id: CqId, out: &mut [Completion]) -> Result<usize> {
        if self.data.siw {
            self.completions_in_order(id, out)
        } else if out.len() > BATCH {
            self.completions_in_batches(id, out)
        } else {
            self.poll_batch(id, out)
        }
    }

    /// Calls the driver once, for at most a [`BATCH`].
    #[inline(always)]
    fn poll_batch(&mut self, id: CqId, out: &mut [Completion]) -> Result<usize> {
        let cq = self.cqs[id.0 as usize].cq.raw();
        let room = out.len().min(BATCH) as c_int;
        // SAFETY: the queue is live, and the driver writes at most `room` entries.
        match unsafe { (self.data.poll_cq)(cq, room, self.data.completions.as_mut_ptr()) } {
            0 => Ok(0),
            // With one request in flight, this spares it the loop's set-up.
            1 if self.data.completions[0].status == IBV_WC_SUCCESS => {
                out[0] = succeeded(&self.data.completions[0], self.data.invalidated);
                Ok(1)
            }
            code @ ..0 => Err(self.unpollable(code)),
            count => {
                self.translate_polled(&mut out[..count as usize]);
                Ok(count as usize)
            }
        }
    }

    #[inline(never)]
    fn translate_polled(&mut self, fresh: &mut [Completion]) {
        let invalidated = self.data.invalidated;
        // `IBV_WC_SUCCESS` is 0, so one test after the loop covers the whole batch.
        let mut failures = 0;
        for (completion, wc) in fresh.iter_mut().zip(self.data.completions.iter()) {
            failures |= wc.status;
            *completion = succeeded(wc, invalidated);
        }
        if failures != IBV_WC_SUCCESS {
            self.mark_failures(fresh);
        }
    }

    #[inline(never)]
    fn completions_in_batches(&mut self, id: CqId, out: &mut [Completion]) -> Result<usize> {
        let mut taken = 0;
        for batch in out.chunks_mut(BATCH) {
            let count = match self.poll_batch(id, batch) {
                // Completions that were taken must not be lost. The next call meets the error
                // again.
                Err(_) if taken > 0 => break,
                polled => polled?,
            };
            taken += count;
            // A short batch has emptied the CQ, which saves a call that would find nothing.
            if count < BATCH {
                break;
            }
        }
        Ok(taken)
    }

    /// Polls one entry at a time, as each may release any number of those that were held back.
    #[inline(never)]
    fn completions_in_order(&mut self, id: CqId, out: &mut [Completion]) -> Result<usize> {
        let mut taken = 0;
        while let Some(slot) = out.get_mut(taken) {
            let queue = &mut self.cqs[id.0 as usize];
            let control = queue
                .releasing
                .and_then(|qp| self.qps.get_mut(qp.0 as usize))
                .map(|qp| &mut qp.control);
            if let Some(control) = control
                && control.send_cq == id
                && let Some((id, status)) = control.order.release()
            {
                *slot =
                    Completion { id, status, qp_number: control.number, ..Completion::default() };
                taken += 1;
                continue;
            }
            queue.releasing = None;
            let wc = &mut self.data.completions[0];
            // SAFETY: the queue is live, and there is room for one entry.
            match unsafe { (self.data.poll_cq)(queue.cq.raw(), 1, wc) } {
                0 => break,
                ..0 if taken > 0 => break,
                code @ ..0 => return Err(self.unpollable(code)),
                // siw gives the opcode of a failed request too.
                _ if wc.opcode & IBV_WC_RECV != 0 => {
                    *slot = succeeded(wc, self.data.invalidated);
                    self.mark_failures(std::slice::from_mut(slot));
                    taken += 1;
                }
                _ => {
                    let wr_id = SiwWrId(wc.wr_id);
                    let status = status(wc.status);
                    let qp = self.qps.get_mut(wr_id.qp().0 as usize);
                    if qp.is_some_and(|qp| qp.control.order.complete(wr_id, status)) {
                        queue.releasing = Some(wr_id.qp());
                        if status != Status::Success {
                            self.on_failure(wr_id.qp(), status);
                        }
                    }
                }
            }
        }
        Ok(taken)
    }

    /// Corrects the failed ones among the completions just polled, and stops their queue pairs.
    #[inline(never)]
    fn mark_failures(&mut self, fresh: &mut [Completion]) {
        for (index, completion) in fresh.iter_mut().enumerate() {
            let Wc { status: code, vendor_err, .. } = self.data.completions[index];
            if code != IBV_WC_SUCCESS {
                let status = status(code);
                let vendor_code = vendor_err;
                *completion =
                    Completion { status, vendor_code, len: 0, extra: Extra::None, ..*completion };
                if let Some(&id) = self.by_number.get(&completion.qp_number) {
                    self.on_failure(id, status);
                }
            }
        }
    }

    #[cold]
    fn unpollable(&self, code: c_int) -> Error {
        let message = format!(
            "cannot poll a completion queue of {:?}: its driver gave code {code}",
            self.context
        );
        Error::new(ErrorKind::System, message)
    }
}

/// A completion, supposing that it succeeded.
#[inline(always)]
fn succeeded(wc: &Wc, invalidated: u32) -> Completion {
    let extra =
        if wc.wc_flags & (IBV_WC_WITH_IMM | invalidated) == 0 || wc.opcode & IBV_WC_RECV == 0 {
            Extra::None
        } else if wc.wc_flags & IBV_WC_WITH_IMM == 0 {
            // The rkey shares this field, and unlike immediate data it is in host order.
            Extra::Invalidated(wc.imm_data)
        } else if wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
            Extra::WriteImmediate(u32::from_be(wc.imm_data))
        } else {
            Extra::Immediate(u32::from_be(wc.imm_data))
        };
    let id = wc.wr_id;
    let qp_number = wc.qp_num;
    let len = wc.byte_len;
    Completion { id, status: Status::Success, vendor_code: 0, qp_number, len, extra }
}

fn status(code: u32) -> Status {
    match code {
        IBV_WC_SUCCESS => Status::Success,
        IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        IBV_WC_LOC_QP_OP_ERR => Status::LocalOperation,
        IBV_WC_LOC_PROT_ERR => Status::LocalProtection,
        IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        IBV_WC_MW_BIND_ERR => Status::Bind,
        IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        IBV_WC_LOC_ACCESS_ERR => Status::LocalAccess,
        IBV_WC_REM_INV_REQ_ERR => Status::RemoteInvalid,
        IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        IBV_WC_REM_OP_ERR => Status::RemoteOperation,
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => Status::RetriesExceeded,
        IBV_WC_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
        IBV_WC_FATAL_ERR => Status::Fatal,
        _ => Status::Other,
    }
}
