//! Broadcom's bnxt_re, as a BCM57508, whose requests have a fixed size.

use rustix::param::page_size;

use super::{Creation, Driver, Footprint, Identity, QpLayout, QueueLayout, check_qp, usual_limits};
use crate::kernel::{
    Result,
    abi::{
        drivers::{BnxtContextResponse, BnxtCqResponse, BnxtQp},
        verbs::{CreateQp, CreateSrq, Limits, capability::*, kind},
    },
    verbs::{Call, Context},
};

const CQE_BYTES: u32 = 32;
const WQE_BYTES: u64 = 128;
/// Behind the send ring, each slot has a record of its PSNs.
const PSN_RECORD_BYTES: u64 = 16;
/// The slots of a send queue that the card keeps for itself.
const RESERVED_SLOTS: u32 = 128;

const HAVE_CHIP_ID: u64 = 0x01;
const ANY_DEPTH: u64 = 0x10;

pub(super) struct BnxtRe;

/// Whether the library has said that its rings need not be powers of two.
fn takes_any_depth(context: &Context) -> bool {
    context.greeting[0] & 1 != 0
}

/// The slots of a ring for `entries`. One is always empty.
fn slots(context: &Context, entries: u32) -> u32 {
    if takes_any_depth(context) { entries + 1 } else { (entries + 1).next_power_of_two() }
}

impl Driver for BnxtRe {
    fn identity(&self) -> Identity {
        Identity { module: "bnxt_en", driver_id: 6, abi_version: 1, pci: (0x14e4, 0x1750) }
    }

    fn limits(&self) -> Limits {
        Limits {
            device_cap_flags: RC_RNR_NAK_GEN | MEM_WINDOW | MEM_WINDOW_TYPE_2B | MEM_MGT_EXTENSIONS,
            max_qp_wr: 65535 - RESERVED_SLOTS,
            max_sge: 6,
            max_sge_rd: 6,
            max_mw: 1 << 18,
            max_srq: 8192,
            max_srq_wr: 65534,
            max_srq_sge: 6,
            max_qp_rd_atom: 126,
            max_qp_init_rd_atom: 126,
            atomic_cap: 2,
            ..usual_limits(&self.identity())
        }
    }

    fn open(&self, context: &Context, call: &mut Call<'_>) {
        call.driver_respond(BnxtContextResponse {
            max_qp: context.limits.max_qp,
            pg_size: page_size() as u32,
            cqe_sz: CQE_BYTES,
            max_cqd: context.limits.max_cqe,
            comp_mask: HAVE_CHIP_ID | if takes_any_depth(context) { ANY_DEPTH } else { 0 },
            chip_id0: self.identity().pci.1,
            ..Default::default()
        });
    }

    fn create_cq(&self, entries: u32, creation: Creation<'_, '_>) -> Result<QueueLayout> {
        let slots = slots(creation.context, entries);
        let response = BnxtCqResponse { cqid: creation.number, phase: 1, ..Default::default() };
        creation.call.driver_respond(response);
        creation.queue(slots, creation.call.driver_request(), u64::from(slots * CQE_BYTES))
    }

    fn create_srq(&self, request: &CreateSrq, creation: Creation<'_, '_>) -> Result<QueueLayout> {
        let len = u64::from(slots(creation.context, request.max_wr)) * WQE_BYTES;
        creation.call.driver_respond(creation.number);
        creation.queue(request.max_wr, creation.call.driver_request(), len)
    }

    fn create_qp(&self, request: &CreateQp, creation: Creation<'_, '_>) -> Result<QpLayout> {
        check_qp(request, &creation.context.limits, &[kind::RC, kind::UD])?;
        let rings: BnxtQp = creation.call.driver_request();
        let sends = u64::from(slots(creation.context, request.max_send_wr + RESERVED_SLOTS));
        let receives = match request.is_srq {
            0 => u64::from(slots(creation.context, request.max_recv_wr)),
            _ => 0,
        };
        let mut footprint = Footprint::default();
        let send =
            creation.pin(&mut footprint, rings.qpsva, sends * (WQE_BYTES + PSN_RECORD_BYTES))?;
        let receive = creation.pin(&mut footprint, rings.qprva, receives * WQE_BYTES)?;
        creation.call.driver_respond(creation.number);
        Ok(QpLayout { send: send.part(0, sends * WQE_BYTES), receive, mlx5: None, footprint })
    }
}
