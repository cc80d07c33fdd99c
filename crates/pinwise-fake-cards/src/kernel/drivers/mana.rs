//! Azure's MANA.

use super::{Creation, Driver, Footprint, Identity, QpLayout, QueueLayout, check_qp, usual_limits};
use crate::kernel::{
    Result,
    abi::{
        drivers::ManaQp,
        verbs::{CreateQp, Limits, kind},
    },
    verbs::{Call, Context},
};

const CQE_BYTES: u64 = 64;
// Of a QP's four rings, the two that the program posts to.
const SEND_RING: usize = 0;
const RECEIVE_RING: usize = 3;

pub(super) struct Mana;

impl Driver for Mana {
    fn identity(&self) -> Identity {
        Identity { module: "mana", driver_id: 20, abi_version: 1, pci: (0x1414, 0x00ba) }
    }

    fn limits(&self) -> Limits {
        Limits {
            // The driver leaves these out.
            vendor_id: 0,
            vendor_part_id: 0,
            max_qp_wr: 16384,
            max_sge: 15,
            max_sge_rd: 15,
            ..usual_limits(&self.identity())
        }
    }

    fn takes_dma_bufs(&self) -> bool {
        false
    }

    fn can_query_qps(&self) -> bool {
        false
    }

    fn open(&self, _context: &Context, _call: &mut Call<'_>) {}

    fn create_cq(&self, entries: u32, creation: Creation<'_, '_>) -> Result<QueueLayout> {
        creation.call.driver_respond(creation.number);
        creation.queue(entries, creation.call.driver_request(), u64::from(entries) * CQE_BYTES)
    }

    /// The driver never looks at the inline size, so any is granted.
    fn create_qp(&self, request: &CreateQp, creation: Creation<'_, '_>) -> Result<QpLayout> {
        check_qp(request, &creation.context.limits, &[kind::RC])?;
        let queues: ManaQp = creation.call.driver_request();
        let mut footprint = Footprint::default();
        let mut rings = Vec::new();
        for (address, len) in queues.queue_buf.into_iter().zip(queues.queue_size) {
            rings.push(creation.pin(&mut footprint, address, len.into())?);
        }
        creation.call.driver_respond([creation.number; 4]);
        let receive = rings[RECEIVE_RING].clone();
        Ok(QpLayout { send: rings[SEND_RING].clone(), receive, mlx5: None, footprint })
    }
}
