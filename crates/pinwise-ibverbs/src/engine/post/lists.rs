//! Turns requests into rdma-core's linked lists, and hands those to the driver.

use std::{ffi::c_int, ptr};

use pinwise_verbs::{Error, ErrorKind, Op, RecvRequest, Result, Segment, SendRequest, Target};

use crate::{device::Context, sys::verbs::*};

/// The most requests or completions in one call of the driver.
pub(in crate::engine) const BATCH: usize = 64;

/// The kernel's own flag for an invalidation, which rxe passes on in place of rdma-core's.
const KERNEL_WITH_INVALIDATE: u32 = 1 << 2;

/// What an empty list points at. irdma's and erdma's libraries read a first segment whatever the
/// count. siw is told of it too, or a read would go to whichever segment its slot held last.
pub(in crate::engine) static EMPTY: Segment = Segment { address: 0, len: 0, key: 0 };

/// The driver's entry points, and room to translate a batch.
pub(in crate::engine) struct DataPath {
    pub(in crate::engine) post_send: PostSend,
    pub(super) post_recv: PostRecv<Qp>,
    pub(in crate::engine) poll_cq: PollCq,
    pub(in crate::engine) notify_cq: NotifyCq,
    sends: Box<[SendWr; BATCH]>,
    receives: Box<[RecvWr; BATCH]>,
    pub(in crate::engine) completions: Box<[Wc; BATCH]>,
    /// The flags of a completion that names an invalidated key.
    pub(in crate::engine) invalidated: u32,
    pub(in crate::engine) siw: bool,
    /// The count to give a receive that has no segment.
    empty_receive_segments: c_int,
    /// The serial number of the next [`SiwWrId`].
    pub(in crate::engine) serial: u64,
}

impl DataPath {
    pub(in crate::engine) fn new(context: &Context) -> Result<Self> {
        let ops = &context.ops;
        let (Some(post_send), Some(post_recv), Some(poll_cq), Some(notify_cq)) =
            (ops.post_send, ops.post_recv, ops.poll_cq, ops.req_notify_cq)
        else {
            let message =
                format!("the driver of {context:?} cannot post requests or poll for them");
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        Ok(Self {
            post_send,
            post_recv,
            poll_cq,
            notify_cq,
            sends: Box::new([SendWr::default(); BATCH]),
            receives: Box::new([RecvWr::default(); BATCH]),
            completions: Box::new([Wc::default(); BATCH]),
            invalidated: IBV_WC_WITH_INV
                | if context.is_rxe() { KERNEL_WITH_INVALIDATE } else { 0 },
            siw: context.is_siw(),
            empty_receive_segments: context.driver.needs_receive_segment.into(),
            serial: 0,
        })
    }

    /// Translates and posts sends, letting `adjust` change each. Returns the driver's code.
    ///
    /// # Safety
    ///
    /// `qp` is live, and the rest is as for [`pinwise_verbs::Engine::post_send`].
    #[inline(always)]
    pub(super) unsafe fn send(
        &mut self,
        qp: *mut Qp,
        requests: &[SendRequest],
        segments: &[Segment],
        mut adjust: impl FnMut(&mut SendWr, &SendRequest),
    ) -> c_int {
        let post = self.post_send;
        let mut list = segments.as_ptr();
        let fill = |wr: &mut SendWr, request: &SendRequest, next| {
            wr.wr_id = request.id;
            wr.next = next;
            wr.sg_list = list;
            wr.num_sge = request.segments.into();
            // `SendFlags` has rdma-core's bits, as `Segment` has its layout. A test checks both.
            wr.send_flags = request.flags.bits().into();
            translate(&request.op, wr);
            adjust(wr, request);
            list = list.wrapping_add(request.segments.into());
        };
        // SAFETY: the caller's promise; the driver reads the list only during the call.
        post_lists(&mut self.sends, requests, fill, |first, bad| unsafe { post(qp, first, bad) })
    }

    /// Translates and posts receives. Returns the driver's code.
    ///
    /// # Safety
    ///
    /// `queue` is live, `post` is its driver's, and the rest is as for
    /// [`pinwise_verbs::Engine::post_recv`].
    #[inline(always)]
    pub(super) unsafe fn receive<Q>(
        &mut self,
        queue: *mut Q,
        post: PostRecv<Q>,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> c_int {
        let for_empty = &self.empty_receive_segments;
        let mut list = segments.as_ptr();
        let fill = |wr: &mut RecvWr, request: &RecvRequest, next| {
            *wr =
                RecvWr { wr_id: request.id, next, sg_list: list, num_sge: request.segments.into() };
            if request.segments == 0 {
                wr.sg_list = &EMPTY;
                wr.num_sge = *for_empty;
            }
            list = list.wrapping_add(request.segments.into());
        };
        // SAFETY: the caller's promise; the driver reads the list only during the call.
        post_lists(&mut self.receives, requests, fill, |first, bad| unsafe {
            post(queue, first, bad)
        })
    }
}

/// Has `fill` turn requests into linked lists in `room`, and `post` each list. Returns the first
/// code that is not 0.
#[inline(always)]
fn post_lists<W, R>(
    room: &mut [W; BATCH],
    requests: &[R],
    mut fill: impl FnMut(&mut W, &R, *mut W),
    post: impl Fn(*mut W, *mut *mut W) -> c_int,
) -> c_int {
    let first = room.as_mut_ptr();
    let mut bad = ptr::null_mut();
    // One request is the usual case, and skips the loop's set-up.
    if let [request] = requests {
        // SAFETY: `room` is not empty.
        fill(unsafe { &mut *first }, request, ptr::null_mut());
        return post(first, &mut bad);
    }
    for batch in requests.chunks(BATCH) {
        let Some((last, others)) = batch.split_last() else { break };
        let mut wr = first;
        // SAFETY: a batch is no longer than `room`, so `wr` stays inside it.
        unsafe {
            for request in others {
                fill(&mut *wr, request, wr.add(1));
                wr = wr.add(1);
            }
            fill(&mut *wr, last, ptr::null_mut());
        }
        let code = post(first, &mut bad);
        if code != 0 {
            return code;
        }
    }
    0
}

/// Gives an empty list a first segment to read.
pub(super) fn pad(wr: &mut SendWr) {
    if wr.num_sge == 0 {
        wr.sg_list = &EMPTY;
    }
}

/// Writes the fields that `op` gives a meaning to, and leaves the others as they were.
#[inline(always)]
fn translate(op: &Op, wr: &mut SendWr) {
    let rdma = |target: Target| Rdma { remote_addr: target.address, rkey: target.key };
    let atomic = |target: Target, compare_add, swap| Atomic {
        remote_addr: target.address,
        compare_add,
        swap,
        rkey: target.key,
    };
    wr.opcode = match *op {
        Op::Send => IBV_WR_SEND,
        Op::SendImmediate(value) => {
            wr.imm_data = value.to_be();
            IBV_WR_SEND_WITH_IMM
        }
        Op::SendInvalidate(key) => {
            wr.imm_data = key;
            // siw's library looks for the key here.
            wr.wr.rdma = rdma(Target { address: 0, key });
            IBV_WR_SEND_WITH_INV
        }
        Op::Write(target) => {
            wr.wr.rdma = rdma(target);
            IBV_WR_RDMA_WRITE
        }
        Op::WriteImmediate(target, value) => {
            wr.imm_data = value.to_be();
            wr.wr.rdma = rdma(target);
            IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Op::Read(target) => {
            wr.wr.rdma = rdma(target);
            IBV_WR_RDMA_READ
        }
        Op::FetchAdd(target, add) => {
            wr.wr.atomic = atomic(target, add, 0);
            IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Op::CompareSwap(target, expected, new) => {
            wr.wr.atomic = atomic(target, expected, new);
            IBV_WR_ATOMIC_CMP_AND_SWP
        }
        Op::LocalInvalidate(key) => {
            wr.imm_data = key;
            IBV_WR_LOCAL_INV
        }
    };
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn a_long_batch_is_posted_as_whole_lists_in_order() {
        for len in [0, 1, 2, BATCH, BATCH + 1, 3 * BATCH + 7] {
            let requests: Vec<u64> = (0..len as u64).collect();
            let mut room = [RecvWr::default(); BATCH];
            let seen = RefCell::new(Vec::new());
            let fill = |wr: &mut RecvWr, &id: &u64, next| {
                wr.wr_id = id;
                wr.next = next;
            };
            let code = post_lists(&mut room, &requests, fill, |mut wr, _| {
                // SAFETY: the list lies in `room`.
                while let Some(entry) = unsafe { wr.as_ref() } {
                    seen.borrow_mut().push(entry.wr_id);
                    wr = entry.next;
                }
                0
            });
            assert_eq!((code, seen.into_inner()), (0, requests));
        }
    }
}
