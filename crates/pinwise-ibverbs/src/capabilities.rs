//! Works out a device's features and limits. Some come from its attributes. Others are tried when
//! the device is opened, on objects that are destroyed at once.

use std::{ffi::c_int, io, ptr};

use pinwise_verbs::{Capabilities, Features, Transport, WindowKind};

use crate::{
    device::Context,
    sys::{Owned, verbs::*},
    window::allocate_window,
};

/// Private data in the REQ of InfiniBand and RoCE. Its 92 bytes start with a 36-byte IP header.
const IB_REQUEST_DATA: u16 = 56;
/// Private data in their REP.
const IB_ACCEPT_DATA: u16 = 196;
/// Private data in their REJ.
const IB_REJECT_DATA: u16 = 148;
/// Private data on iWARP: the kernel counts it in one byte, with 4 bytes of read depths.
const IWARP_PRIVATE_DATA: u16 = 251;

const MELLANOX: u32 = 0x02c9;

/// Whether mlx5's driver has short messages delivered in their CQEs, and copies them from there.
fn scatters_to_cqe() -> bool {
    std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|value| value != "0")
}

/// The limits and features that follow from a device's attributes.
pub(crate) fn stated(ex: &DeviceAttrEx, transport: Transport, vectors: c_int) -> Capabilities {
    let attr = &ex.orig_attr;
    // Some drivers keep their limits unsigned, so the largest arrive negative.
    let count = c_int::cast_unsigned;
    let depth = |n: c_int| count(n).min(u32::from(u8::MAX) - 1) as u8;
    let has = |flags: u32| attr.device_cap_flags & flags != 0;
    let type_2 = has(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    let paged =
        IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
    let infiniband = Features::IMMEDIATE
        | Features::DIRECT_CONNECT
        | Features::RNR_RETRY
        | Features::UNRELIABLE_CONNECTED
        | Features::UNRELIABLE_DATAGRAM;

    let mut caps = Capabilities::default();
    for (feature, present) in [
        (Features::PINS_MEMORY, true),
        (Features::COPIES_SHORT_RECEIVES, attr.vendor_id == MELLANOX && scatters_to_cqe()),
        (infiniband, transport == Transport::InfiniBand),
        (Features::ATOMICS, attr.atomic_cap != IBV_ATOMIC_NONE),
        (Features::SHARED_RECEIVES, attr.max_srq != 0 && attr.max_srq_wr != 0),
        (Features::WINDOWS_TYPE_1, attr.max_mw != 0 && has(IBV_DEVICE_MEM_WINDOW)),
        (Features::WINDOWS_TYPE_2, attr.max_mw != 0 && type_2),
        (Features::SEND_INVALIDATE, type_2 || has(IBV_DEVICE_MEM_MGT_EXTENSIONS)),
        (
            Features::ON_DEMAND_PAGING,
            ex.odp_general & IBV_ODP_SUPPORT != 0 && ex.odp_rc & paged == paged,
        ),
    ] {
        caps.features.set(feature, present);
    }
    caps.max_queue_pairs = count(attr.max_qp);
    caps.max_queue_depth = count(attr.max_qp_wr);
    caps.max_segments = count(attr.max_sge);
    caps.max_read_segments = count(attr.max_sge_rd).clamp(1, caps.max_segments.max(1));
    caps.max_completion_queues = count(attr.max_cq);
    caps.max_completion_entries = count(attr.max_cqe);
    caps.completion_vectors = count(vectors.max(1));
    caps.max_shared_receives = count(attr.max_srq_wr);
    caps.max_shared_segments = count(attr.max_srq_sge);
    caps.max_regions = count(attr.max_mr);
    caps.max_region_bytes = attr.max_mr_size;
    caps.max_windows = count(attr.max_mw);
    caps.max_domains = count(attr.max_pd);
    caps.max_initiator_depth = depth(attr.max_qp_init_rd_atom);
    caps.max_responder_depth = depth(attr.max_qp_rd_atom);
    let iwarp = transport == Transport::Iwarp;
    caps.max_request_data = if iwarp { IWARP_PRIVATE_DATA } else { IB_REQUEST_DATA };
    caps.max_accept_data = if iwarp { IWARP_PRIVATE_DATA } else { IB_ACCEPT_DATA };
    caps.max_reject_data = max_reject_data(iwarp);
    caps
}

pub(crate) fn max_reject_data(iwarp: bool) -> u16 {
    if iwarp { IWARP_PRIVATE_DATA } else { IB_REJECT_DATA }
}

/// Corrects the stated features by trying those that no attribute reports, or that the kernel
/// reports and the library's driver may lack. A trial that fails for want of room changes nothing.
pub(crate) fn tried(context: &Context) -> Features {
    let verbs = context.verbs;
    let mut features = context.caps.features;
    // siw takes an address and then goes by the mapping's.
    features.set(Features::CHOSEN_ADDRESS, verbs.ibv_reg_mr_iova2.is_some() && !context.is_siw());
    features.set(Features::LOSES_SHARED_RECEIVES, context.is_rxe());
    features.set(Features::UNBOUNDED_WINDOWS, context.is_rxe());
    let Ok(pd) = context.allocate_pd() else { return features };

    if let Some(register) = verbs.ibv_reg_dmabuf_mr {
        // SAFETY: the domain is live, and no descriptor is -1, so nothing is registered.
        let region = unsafe { Owned::new(register(pd.raw(), 0, 1, 0, -1, 0), verbs.ibv_dereg_mr) };
        // Only a driver that takes dma-bufs gets as far as looking at the descriptor.
        let looked = region.is_err_and(|cause| cause.raw_os_error() == Some(libc::EBADF));
        features.set(Features::DMA_BUF, looked);
    }
    for (feature, kind) in [
        (Features::WINDOWS_TYPE_1, WindowKind::Type1),
        (Features::WINDOWS_TYPE_2, WindowKind::Type2),
    ] {
        if features.contains(feature) && lacks(allocate_window(context, &pd, kind)) {
            features.set(feature, false);
        }
    }
    if features.contains(Features::UNRELIABLE_CONNECTED) && lacks(make_qp(context, &pd, IBV_QPT_UC))
    {
        features.set(Features::UNRELIABLE_CONNECTED, false);
    }
    features
}

/// Whether the device makes RC queue pairs. A trial that fails for want of room does not deny it.
pub(crate) fn makes_reliable_qps(context: &Context) -> bool {
    context.info.transport != Transport::Other
        && !lacks(context.allocate_pd().and_then(|pd| make_qp(context, &pd, IBV_QPT_RC)))
}

fn make_qp(context: &Context, pd: &Owned<Pd>, qp_type: u32) -> io::Result<()> {
    let verbs = context.verbs;
    let none = ptr::null_mut();
    // SAFETY: the context and the domain are live, and the queue pair is dropped before its queue.
    unsafe {
        let cq = (verbs.ibv_create_cq)(context.raw(), 2, none, ptr::null_mut(), 0);
        let cq = Owned::new(cq, verbs.ibv_destroy_cq)?;
        let mut attr = QpInitAttr {
            send_cq: cq.raw(),
            recv_cq: cq.raw(),
            cap: QpCap {
                max_send_wr: 1,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type,
            ..QpInitAttr::default()
        };
        Owned::new((verbs.ibv_create_qp)(pd.raw(), &mut attr), verbs.ibv_destroy_qp).map(drop)
    }
}

fn lacks<T>(trial: io::Result<T>) -> bool {
    let errno = trial.err().and_then(|cause| cause.raw_os_error());
    matches!(errno, Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT | libc::EINVAL))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iwarp_lacks_what_only_infiniband_s_transport_has() {
        let attr = DeviceAttrEx::default();
        let iwarp = stated(&attr, Transport::Iwarp, 0);
        assert_eq!(iwarp.features, Features::PINS_MEMORY);
        assert_eq!((iwarp.max_request_data, iwarp.completion_vectors), (251, 1));
        let roce = stated(&attr, Transport::InfiniBand, 4);
        assert!(roce.features.contains(Features::DIRECT_CONNECT | Features::RNR_RETRY));
        assert_eq!((roce.max_request_data, roce.completion_vectors), (56, 4));
    }

    #[test]
    fn paging_counts_only_if_every_basic_operation_has_it() {
        let paging = |odp_rc| {
            let attr = DeviceAttrEx { odp_general: IBV_ODP_SUPPORT, odp_rc, ..Default::default() };
            stated(&attr, Transport::InfiniBand, 1).features.contains(Features::ON_DEMAND_PAGING)
        };
        assert!(paging(0b1111));
        assert!(!paging(IBV_ODP_SUPPORT_SEND));
    }
}
