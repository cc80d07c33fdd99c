//! NVIDIA's mlx5, as a ConnectX-6.

use rustix::io::Errno;

use super::{Creation, Driver, Footprint, Identity, QpLayout, QueueLayout, usual_limits};
use crate::{
    kernel::{
        Result,
        abi::{
            drivers::{Mlx5AhResponse, Mlx5Context, Mlx5ContextResponse, Mlx5Cq, Mlx5Qp, Mlx5Srq},
            mlx5::BLOCK_BYTES,
            verbs::{CreateQp, CreateSrq, ExtendedLimits, Limits, capability::*, kind},
        },
        verbs::{Call, Context},
    },
    protocol,
};

/// The most blocks of a send queue, and the most receives of a QP or an SRQ.
const MAX_RING_ENTRIES: u32 = 1 << 15;
/// Where in a CQ's doorbell record the library arms it.
pub(crate) const CQ_ARM_RECORD: u64 = 4;
/// The driver answers the extended query, and finds the neighbour of an address handle.
const COMMANDS_WITH_DRIVER_DATA: u8 = 0b11;

pub(super) struct Mlx5;

impl Driver for Mlx5 {
    fn identity(&self) -> Identity {
        Identity { module: "mlx5_core", driver_id: 1, abi_version: 1, pci: (0x15b3, 0x101b) }
    }

    fn limits(&self) -> Limits {
        Limits {
            // Its IEEE number, not its PCI one.
            vendor_id: 0x02c9,
            device_cap_flags: RC_RNR_NAK_GEN | MEM_WINDOW | MEM_WINDOW_TYPE_2B | MEM_MGT_EXTENSIONS,
            max_mr_size: u64::MAX,
            max_qp_wr: MAX_RING_ENTRIES,
            max_sge: 30,
            max_sge_rd: 30,
            max_cqe: (1 << 22) - 1,
            max_mr: 1 << 24,
            max_mw: 1 << 24,
            max_srq: 1 << 16,
            max_srq_wr: MAX_RING_ENTRIES - 1,
            max_srq_sge: 31,
            atomic_cap: 1,
            ..usual_limits(&self.identity())
        }
    }

    fn extend_limits(&self, limits: &mut ExtendedLimits, _call: &mut Call<'_>) {
        // Sends, receives, writes, reads, atomics and shared receives on RC; only sends on UD.
        limits.odp_caps.general_caps = 1;
        limits.odp_caps.rc = 0b11_1111;
        limits.odp_caps.ud = 1;
    }

    fn has_paging(&self) -> bool {
        true
    }

    fn open(&self, context: &Context, call: &mut Call<'_>) {
        let request: Mlx5Context = call.driver_request();
        call.driver_respond(Mlx5ContextResponse {
            qp_tab_size: 1 << 18,
            bf_reg_size: protocol::REGISTER_BYTES,
            tot_bfregs: request.total_num_bfregs,
            cache_line_size: 64,
            max_sq_desc_sz: 1024,
            max_rq_desc_sz: 512,
            max_send_wqebb: MAX_RING_ENTRIES,
            max_recv_wr: MAX_RING_ENTRIES,
            max_srq_recv_wr: MAX_RING_ENTRIES,
            num_ports: context.adapter.ports.into(),
            response_length: size_of::<Mlx5ContextResponse>() as u32,
            cqe_version: request.max_cqe_version.min(1),
            cmds_supp_uhw: COMMANDS_WITH_DRIVER_DATA,
            ..Default::default()
        });
    }

    fn create_ah(&self, _number: u32, call: &mut Call<'_>) {
        // The fake's fabric goes by GIDs, so any MAC address will do.
        let response_length = size_of::<Mlx5AhResponse>() as u32;
        let dmac = [0x02, 0xfa, 0xce, 0, 0, 0];
        call.driver_respond(Mlx5AhResponse { response_length, dmac, ..Default::default() });
    }

    fn create_cq(&self, entries: u32, creation: Creation<'_, '_>) -> Result<QueueLayout> {
        let request: Mlx5Cq = creation.call.driver_request();
        if !matches!(request.cqe_size, 64 | 128) {
            return Err(Errno::INVAL);
        }
        let slots = (entries + 1).next_power_of_two();
        let len = u64::from(slots * request.cqe_size);
        let mut layout = creation.queue(slots - 1, request.buf_addr, len)?;
        creation.pin_record(&mut layout.footprint, request.db_addr)?;
        layout.record = request.db_addr;
        // The record starts as 0, which is also how the library first arms the CQ. This count of
        // events is not the next one, so it means that the CQ is not armed.
        layout.ring.memory.put(layout.record + CQ_ARM_RECORD, (3_u32 << 28).to_be_bytes())?;
        creation.call.driver_respond(creation.number);
        Ok(layout)
    }

    fn create_srq(&self, request: &CreateSrq, creation: Creation<'_, '_>) -> Result<QueueLayout> {
        let addresses: Mlx5Srq = creation.call.driver_request();
        let slots = (request.max_wr + 1).next_power_of_two();
        // A link to the next slot, and then the segments.
        let slot_bytes = (16 + 16 * request.max_sge).next_power_of_two().max(32);
        let len = u64::from(slots * slot_bytes);
        let mut layout = creation.queue(slots - 1, addresses.buf_addr, len)?;
        creation.pin_record(&mut layout.footprint, addresses.db_addr)?;
        layout.record = addresses.db_addr;
        creation.call.driver_respond(creation.number);
        Ok(layout)
    }

    fn create_qp(&self, request: &CreateQp, creation: Creation<'_, '_>) -> Result<QpLayout> {
        if ![kind::RC, kind::UC, kind::UD].contains(&request.qp_type) {
            return Err(Errno::OPNOTSUPP);
        }
        let rings: Mlx5Qp = creation.call.driver_request();
        if rings.sq_wqe_count.max(rings.rq_wqe_count) > MAX_RING_ENTRIES || rings.rq_wqe_shift > 9 {
            return Err(Errno::INVAL);
        }
        let receive_len = u64::from(rings.rq_wqe_count) << rings.rq_wqe_shift;
        let send_len = u64::from(rings.sq_wqe_count) * BLOCK_BYTES;
        let mut footprint = Footprint::default();
        let both = creation.pin(&mut footprint, rings.buf_addr, receive_len + send_len)?;
        creation.pin_record(&mut footprint, rings.db_addr)?;
        creation.call.driver_respond(protocol::REGISTER);
        let receive = both.part(0, receive_len);
        Ok(QpLayout {
            send: both.part(receive_len, send_len),
            receive,
            mlx5: Some(rings),
            footprint,
        })
    }
}
