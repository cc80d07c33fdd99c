//! Amazon's EFA. Its rings are the kernel's or the card's, and the library maps them.

use std::rc::Rc;

use super::{Creation, Driver, Footprint, Identity, QpLayout, QueueLayout, usual_limits};
use crate::kernel::{
    Result,
    abi::{
        drivers::{EfaContextResponse, EfaCq, EfaCqResponse, EfaLimits, EfaQp, EfaQpResponse},
        verbs::{CreateQp, ExtendedLimits, Limits, kind},
    },
    process::{Memory, Span, pages, shared_memory},
    verbs::{Call, Context},
};

const MAX_SENDS: u32 = 4096;
const SUB_CQS: u16 = 2;
/// The driver answers the extended query, and numbers address handles.
const COMMANDS_WITH_DRIVER_DATA: u32 = 0b11;
const HAS_CQ_NOTIFICATIONS: u32 = 1 << 2;
const HAS_CQ_DOORBELL: u32 = 1;

pub(super) struct Efa;

#[derive(Clone, Copy)]
enum Ring {
    Completions = 1,
    Send,
    Receive,
}

/// Makes a ring, and returns it with the offset at which the library maps it.
fn allocate(creation: &mut Creation<'_, '_>, ring: Ring, len: u32) -> Result<(Span, u64)> {
    let (_, len) = pages(0, len.into());
    let file = Rc::new(shared_memory(len)?);
    let key = (ring as u64) << 48 | u64::from(creation.number) << 16;
    // Those of destroyed queues.
    creation.context.mappings.retain(|_, file| Rc::strong_count(file) > 1);
    creation.context.mappings.insert(key, Rc::clone(&file));
    Ok((Span { memory: Memory::File(file), address: 0, len }, key))
}

impl Driver for Efa {
    fn identity(&self) -> Identity {
        Identity { module: "efa", driver_id: 17, abi_version: 1, pci: (0x1d0f, 0xefa1) }
    }

    fn limits(&self) -> Limits {
        Limits {
            max_qp_wr: MAX_SENDS,
            max_sge: 2,
            max_sge_rd: 1,
            max_cqe: 1 << 15,
            max_qp_rd_atom: 0,
            max_qp_init_rd_atom: 0,
            max_res_rd_atom: 0,
            ..usual_limits(&self.identity())
        }
    }

    fn extend_limits(&self, _limits: &mut ExtendedLimits, call: &mut Call<'_>) {
        call.driver_respond(EfaLimits {
            max_sq_wr: MAX_SENDS,
            max_rq_wr: 1 << 15,
            max_sq_sge: 2,
            max_rq_sge: 3,
            max_rdma_size: 1 << 30,
            device_caps: HAS_CQ_NOTIFICATIONS,
            ..Default::default()
        });
    }

    fn open(&self, _context: &Context, call: &mut Call<'_>) {
        call.driver_respond(EfaContextResponse {
            cmds_supp_udata_mask: COMMANDS_WITH_DRIVER_DATA,
            sub_cqs_per_cq: SUB_CQS,
            inline_buf_size: 32,
            max_llq_size: MAX_SENDS * 64,
            ..Default::default()
        });
    }

    fn alloc_pd(&self, number: u32, call: &mut Call<'_>) {
        call.driver_respond([0, number]);
    }

    fn create_ah(&self, number: u32, call: &mut Call<'_>) {
        call.driver_respond([0, number]);
    }

    fn create_cq(&self, entries: u32, mut creation: Creation<'_, '_>) -> Result<QueueLayout> {
        let request: EfaCq = creation.call.driver_request();
        let len = entries * request.cq_entry_size * u32::from(SUB_CQS);
        let (ring, q_mmap_key) = allocate(&mut creation, Ring::Completions, len)?;
        creation.call.driver_respond(EfaCqResponse {
            comp_mask: HAS_CQ_DOORBELL,
            q_mmap_key,
            q_mmap_size: ring.len,
            cq_idx: creation.number as u16,
            ..Default::default()
        });
        let footprint = Footprint { bytes: ring.len, pins: Vec::new() };
        Ok(QueueLayout { entries, ring, record: 0, footprint })
    }

    fn create_qp(&self, request: &CreateQp, mut creation: Creation<'_, '_>) -> Result<QpLayout> {
        if ![kind::UD, kind::DRIVER].contains(&request.qp_type) {
            return Err(rustix::io::Errno::OPNOTSUPP);
        }
        let sizes: EfaQp = creation.call.driver_request();
        let (send, llq_desc_mmap_key) = allocate(&mut creation, Ring::Send, sizes.sq_ring_size)?;
        let (receive, rq_mmap_key) = allocate(&mut creation, Ring::Receive, sizes.rq_ring_size)?;
        creation.call.driver_respond(EfaQpResponse {
            rq_mmap_key,
            rq_mmap_size: receive.len,
            llq_desc_mmap_key,
            ..Default::default()
        });
        // The send ring is on the card.
        let footprint = Footprint { bytes: receive.len, pins: Vec::new() };
        Ok(QpLayout { send, receive, mlx5: None, footprint })
    }
}
