//! Alibaba's erdma.

use rustix::io::Errno;

use super::{Creation, Driver, Footprint, Identity, QpLayout, QueueLayout, usual_limits};
use crate::kernel::{
    Result,
    abi::{
        drivers::{ErdmaContextResponse, ErdmaQpResponse, ErdmaQueue},
        verbs::{CreateQp, Limits, capability::*, kind},
    },
    verbs::{Call, Context},
};

const MAX_SENDS: u32 = 8192;
const MAX_RECEIVES: u32 = 32768;
const MAX_SEND_SEGMENTS: u32 = 6;
const MAX_RECEIVE_SEGMENTS: u32 = 1;
const MAX_INLINE_BYTES: u32 = 96;
/// The unit of both rings.
const BLOCK_BYTES: u64 = 32;
const BLOCKS_PER_SEND: u32 = 4;
/// The card's page, whatever the system's is.
const PAGE_BYTES: u64 = 4096;

pub(super) struct Erdma;

impl Driver for Erdma {
    fn identity(&self) -> Identity {
        Identity { module: "erdma", driver_id: 19, abi_version: 1, pci: (0x1ded, 0x107f) }
    }

    fn limits(&self) -> Limits {
        Limits {
            device_cap_flags: MEM_MGT_EXTENSIONS,
            // Each of these has one field for both queues, which gets the smaller limit.
            max_qp_wr: MAX_SENDS,
            max_sge: MAX_RECEIVE_SEGMENTS,
            max_sge_rd: 1,
            max_qp_rd_atom: 128,
            max_qp_init_rd_atom: 128,
            atomic_cap: 2,
            ..usual_limits(&self.identity())
        }
    }

    fn takes_dma_bufs(&self) -> bool {
        false
    }

    fn open(&self, _context: &Context, call: &mut Call<'_>) {
        let [sdb, rdb, cdb] = [1, 2, 3].map(|page| page << 16);
        call.driver_respond(ErdmaContextResponse { sdb, rdb, cdb, ..Default::default() });
    }

    fn create_cq(&self, entries: u32, creation: Creation<'_, '_>) -> Result<QueueLayout> {
        let queue: ErdmaQueue = creation.call.driver_request();
        let entries = entries.next_power_of_two();
        let mut layout = creation.queue(entries, queue.qbuf_va, queue.qbuf_len.into())?;
        creation.pin_record(&mut layout.footprint, queue.db_record_va)?;
        creation.call.driver_respond([creation.number, entries]);
        Ok(layout)
    }

    fn create_qp(&self, request: &CreateQp, creation: Creation<'_, '_>) -> Result<QpLayout> {
        if !(1..=MAX_SENDS).contains(&request.max_send_wr)
            || !(1..=MAX_RECEIVES).contains(&request.max_recv_wr)
            || request.max_send_sge > MAX_SEND_SEGMENTS
            || request.max_recv_sge > MAX_RECEIVE_SEGMENTS
            || request.max_inline_data > MAX_INLINE_BYTES
        {
            return Err(Errno::INVAL);
        }
        if request.qp_type != kind::RC {
            return Err(Errno::OPNOTSUPP);
        }
        let queue: ErdmaQueue = creation.call.driver_request();
        let num_sqe = (request.max_send_wr * BLOCKS_PER_SEND).next_power_of_two();
        let num_rqe = request.max_recv_wr.next_power_of_two();
        let send_len = u64::from(num_sqe) * BLOCK_BYTES;
        let receive_len = u64::from(num_rqe) * BLOCK_BYTES;
        let receive_offset = send_len.next_multiple_of(PAGE_BYTES);
        if u64::from(queue.qbuf_len) < receive_offset + receive_len {
            return Err(Errno::INVAL);
        }
        let mut footprint = Footprint::default();
        let both = creation.pin(&mut footprint, queue.qbuf_va, queue.qbuf_len.into())?;
        creation.pin_record(&mut footprint, queue.db_record_va)?;
        let qp_id = creation.number;
        let rq_offset = receive_offset as u32;
        creation.call.driver_respond(ErdmaQpResponse { qp_id, num_sqe, num_rqe, rq_offset });
        let receive = both.part(receive_offset, receive_len);
        Ok(QpLayout { send: both.part(0, send_len), receive, mlx5: None, footprint })
    }
}
