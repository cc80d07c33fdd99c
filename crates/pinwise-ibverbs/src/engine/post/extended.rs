//! Posts a single request through the `ibv_wr_*` calls. They build the WQE in place, which on mlx5
//! takes a fifth fewer instructions than `ibv_post_send`.

use std::{ffi::c_int, ptr};

use pinwise_verbs::{Op, Segment, SendFlags, SendRequest};

use crate::sys::verbs::QpEx;

/// Posts a request of one SGE, and returns the driver's code.
///
/// # Safety
///
/// `qp` is live and was made for every [operation of RC](crate::sys::verbs::RC_SEND_OPS). The rest is
/// as for [`pinwise_verbs::Engine::post_send`].
#[inline(always)]
pub(super) unsafe fn post_one(qp: *mut QpEx, request: &SendRequest, segment: &Segment) -> c_int {
    // SAFETY: the caller's promise. The library has filled in a function for each operation that the
    // QP was made for. They are called in the order that `ibv_wr_post(3)` demands.
    unsafe {
        (*qp).wr_start.unwrap_unchecked()(qp);
        (*qp).wr_id = request.id;
        (*qp).wr_flags = (request.flags - SendFlags::INLINE).bits().into();
        match request.op {
            Op::Send => (*qp).wr_send.unwrap_unchecked()(qp),
            Op::SendImmediate(value) => (*qp).wr_send_imm.unwrap_unchecked()(qp, value.to_be()),
            Op::SendInvalidate(key) => (*qp).wr_send_inv.unwrap_unchecked()(qp, key),
            Op::Write(to) => (*qp).wr_rdma_write.unwrap_unchecked()(qp, to.key, to.address),
            Op::WriteImmediate(to, value) => {
                (*qp).wr_rdma_write_imm.unwrap_unchecked()(qp, to.key, to.address, value.to_be());
            }
            Op::Read(from) => (*qp).wr_rdma_read.unwrap_unchecked()(qp, from.key, from.address),
            Op::FetchAdd(at, add) => {
                (*qp).wr_atomic_fetch_add.unwrap_unchecked()(qp, at.key, at.address, add);
            }
            Op::CompareSwap(at, expected, new) => {
                (*qp).wr_atomic_cmp_swp.unwrap_unchecked()(qp, at.key, at.address, expected, new);
            }
            Op::LocalInvalidate(_) => unreachable!("an invalidation has no SGE"),
        }
        if request.flags.contains(SendFlags::INLINE) {
            let bytes = ptr::with_exposed_provenance_mut(segment.address as usize);
            (*qp).wr_set_inline_data.unwrap_unchecked()(qp, bytes, segment.len as usize);
        } else {
            (*qp).wr_set_sge.unwrap_unchecked()(qp, segment.key, segment.address, segment.len);
        }
        (*qp).wr_complete.unwrap_unchecked()(qp)
    }
}
