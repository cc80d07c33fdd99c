//! Intel's irdma, as an E810. Its library registers each queue's memory before it creates that.

use rustix::io::Errno;

use super::{Creation, Driver, Footprint, Identity, OwnRings, QpLayout, QueueLayout, usual_limits};
use crate::{
    card::Link,
    kernel::{
        Result,
        abi::{
            drivers::{IrdmaContextResponse, IrdmaCq, IrdmaQpResponse, IrdmaRegistration},
            verbs::{CreateQp, Limits, capability::*, kind},
        },
        process::pages,
        verbs::{Call, Context, KeyKind},
    },
};

const ABI_VERSION: u8 = 5;
const MAX_SEGMENTS: u32 = 13;
/// The card's page, whatever the system's is.
const PAGE_BYTES: u64 = 4096;

// What a QP can do.
const WRITE_WITH_IMMEDIATE: u32 = 1;
const SEND_WITH_IMMEDIATE: u32 = 2;
const ROCE: u32 = 4;

pub(super) struct Irdma;

/// The memory that the library has registered at `address`.
fn rings<'a>(creation: &Creation<'a, '_>, address: u64) -> Result<&'a OwnRings> {
    let mut keys = creation.keys.values().filter(|key| key.context == creation.context.id);
    let found = keys.find_map(|key| match &key.kind {
        KeyKind::Rings(rings) if rings.span.address == address => Some(rings),
        _ => None,
    });
    found.ok_or(Errno::PROTO)
}

/// The registration pins the pages, so the queue only counts them.
fn footprint(rings: &[&OwnRings]) -> Footprint {
    let bytes = rings.iter().map(|rings| pages(rings.span.address, rings.span.len).1).sum();
    Footprint { bytes, pins: Vec::new() }
}

impl Driver for Irdma {
    fn identity(&self) -> Identity {
        let abi_version = ABI_VERSION.into();
        Identity { module: "ice", driver_id: 9, abi_version, pci: (0x8086, 0x1592) }
    }

    fn limits(&self) -> Limits {
        Limits {
            device_cap_flags: MEM_WINDOW | MEM_MGT_EXTENSIONS,
            max_qp_wr: 4063,
            max_sge: MAX_SEGMENTS,
            max_sge_rd: MAX_SEGMENTS,
            max_mw: 1 << 18,
            max_qp_rd_atom: 127,
            max_qp_init_rd_atom: 255,
            ..usual_limits(&self.identity())
        }
    }

    fn open(&self, context: &Context, call: &mut Call<'_>) {
        call.driver_respond(IrdmaContextResponse {
            kernel_ver: ABI_VERSION,
            hw_rev: 2,
            // Asynchronous events for ready QPs, and CQs that can be resized.
            feature_flags: 0b11,
            max_hw_wq_frags: MAX_SEGMENTS,
            max_hw_read_sges: MAX_SEGMENTS,
            max_hw_inline: 101,
            max_hw_rq_quanta: 1 << 15,
            max_hw_wq_quanta: 1 << 15,
            min_hw_cq_size: 1,
            max_hw_cq_size: context.limits.max_cqe,
            max_hw_sq_chunk: 8,
            ..Default::default()
        });
    }

    fn ring_pages(&self, call: &Call<'_>) -> Option<(u16, u16)> {
        let request: IrdmaRegistration = call.driver_request();
        (request.reg_type != 0).then_some((request.sq_pages, request.rq_pages))
    }

    fn create_cq(&self, entries: u32, creation: Creation<'_, '_>) -> Result<QueueLayout> {
        let request: IrdmaCq = creation.call.driver_request();
        let ring = rings(&creation, request.user_cq_buf)?;
        let shadow = rings(&creation, request.user_shadow_area)?;
        creation.call.driver_respond([creation.number, entries]);
        Ok(QueueLayout {
            entries,
            ring: ring.span.clone(),
            record: 0,
            footprint: footprint(&[ring, shadow]),
        })
    }

    fn create_qp(&self, request: &CreateQp, creation: Creation<'_, '_>) -> Result<QpLayout> {
        let is_roce = creation.context.adapter.card.link() == Link::Roce;
        if request.qp_type != kind::RC && !(is_roce && request.qp_type == kind::UD) {
            return Err(Errno::OPNOTSUPP);
        }
        let rings = rings(&creation, creation.call.driver_request())?;
        let send_len = u64::from(rings.pages.0) * PAGE_BYTES;
        let receive_len = u64::from(rings.pages.1) * PAGE_BYTES;
        creation.call.driver_respond(IrdmaQpResponse {
            qp_id: creation.number,
            actual_sq_size: request.max_send_wr,
            actual_rq_size: request.max_recv_wr,
            // On iWARP the first slot is kept for the last message of the handshake.
            lsmm: (!is_roce).into(),
            qp_caps: WRITE_WITH_IMMEDIATE | if is_roce { SEND_WITH_IMMEDIATE | ROCE } else { 0 },
            ..Default::default()
        });
        Ok(QpLayout {
            send: rings.span.part(0, send_len),
            receive: rings.span.part(send_len, receive_len),
            mlx5: None,
            footprint: footprint(&[rings]),
        })
    }
}
