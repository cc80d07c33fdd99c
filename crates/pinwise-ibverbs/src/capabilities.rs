//! Works out a device's features and limits. Some come from its attributes. Others are tried when
//! the device is opened, on objects that are destroyed at once. The rest is in
//! [`drivers`](crate::drivers).

use std::{ffi::c_int, io};

use pinwise_verbs::{Capabilities, Features, PagingGaps, Transport, WindowKind};

use crate::{
    device::Context,
    drivers::Driver,
    sys::{Owned, is_unsupported, verbs::*},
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

/// The limits and features that follow from a device's attributes.
pub(crate) fn stated(
    ex: &DeviceAttrEx,
    driver: &Driver,
    transport: Transport,
    vectors: c_int,
) -> Capabilities {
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
        (infiniband, transport == Transport::InfiniBand),
        (Features::ATOMICS, attr.atomic_cap != IBV_ATOMIC_NONE),
        (Features::SHARED_RECEIVES, attr.max_srq != 0 && attr.max_srq_wr != 0),
        (Features::WINDOWS_TYPE_1, attr.max_mw != 0 && has(IBV_DEVICE_MEM_WINDOW)),
        (Features::WINDOWS_TYPE_2, attr.max_mw != 0 && type_2),
        (
            Features::ON_DEMAND_PAGING,
            ex.odp_general & IBV_ODP_SUPPORT != 0 && ex.odp_rc & paged == paged,
        ),
    ] {
        caps.features.set(feature, present);
    }
    if caps.features.contains(Features::ON_DEMAND_PAGING) {
        caps.paging_gaps = paging_gaps(ex);
    }
    caps.max_queue_pairs = count(attr.max_qp);
    caps.max_queue_depth = count(attr.max_qp_wr);
    caps.max_segments = driver.send_segments.unwrap_or(count(attr.max_sge));
    caps.max_receive_segments = count(attr.max_sge);
    // Where reads have little room, one with more segments would take that of several.
    let read_segments = if driver.most_reads.is_some() { 1 } else { count(attr.max_sge_rd) };
    caps.max_read_segments = read_segments.clamp(1, caps.max_segments.max(1));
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

fn paging_gaps(ex: &DeviceAttrEx) -> PagingGaps {
    let unreliable = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE;
    let mut gaps = PagingGaps::empty();
    for (gap, stated, needed) in [
        (PagingGaps::ATOMICS, ex.odp_rc, IBV_ODP_SUPPORT_ATOMIC),
        (PagingGaps::SHARED_RECEIVES, ex.odp_rc, IBV_ODP_SUPPORT_SRQ_RECV),
        (PagingGaps::UNRELIABLE_CONNECTED, ex.odp_uc, unreliable),
        (PagingGaps::DATAGRAM_SENDS, ex.odp_ud, IBV_ODP_SUPPORT_SEND),
        (PagingGaps::DATAGRAM_RECEIVES, ex.odp_ud, IBV_ODP_SUPPORT_RECV),
    ] {
        gaps.set(gap, stated & needed != needed);
    }
    gaps
}

pub(crate) fn max_reject_data(iwarp: bool) -> u16 {
    if iwarp { IWARP_PRIVATE_DATA } else { IB_REJECT_DATA }
}

/// Corrects the stated features by trying those that no attribute reports, or that the kernel
/// reports and the library's driver may lack. A trial that fails for want of room changes nothing.
pub(crate) fn tried(context: &Context) -> Features {
    let verbs = context.verbs;
    let mut features = context.caps.features;
    features.set(Features::CHOSEN_ADDRESS, verbs.ibv_reg_mr_iova2.is_some());
    let Ok(pd) = context.allocate_pd() else { return features };

    if let Some(register) = verbs.ibv_reg_dmabuf_mr {
        // SAFETY: the domain is live, and no descriptor is -1, so nothing is registered.
        let region =
            unsafe { Owned::create(|| register(pd.raw(), 0, 1, 0, -1, 0), verbs.ibv_dereg_mr) };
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
    // The kernel's flags tell what its own users can post. A library that has type-2 windows must
    // also be able to end them.
    features.set(Features::SEND_INVALIDATE, features.contains(Features::WINDOWS_TYPE_2));
    for (feature, qp_type) in
        [(Features::UNRELIABLE_CONNECTED, IBV_QPT_UC), (Features::UNRELIABLE_DATAGRAM, IBV_QPT_UD)]
    {
        if features.contains(feature) && lacks(make_qp(context, &pd, qp_type)) {
            features.set(feature, false);
        }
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
    let (cq, _) = context.plain_cq(2)?;
    // SAFETY: the context and the domain are live, and the queue pair is dropped before its queue.
    unsafe {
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
        Owned::create(|| (verbs.ibv_create_qp)(pd.raw(), &mut attr), verbs.ibv_destroy_qp).map(drop)
    }
}

fn lacks<T>(trial: io::Result<T>) -> bool {
    trial.is_err_and(|cause| is_unsupported(&cause) || cause.raw_os_error() == Some(libc::EINVAL))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drivers::UNKNOWN;

    #[test]
    fn iwarp_lacks_what_only_infiniband_s_transport_has() {
        let attr = DeviceAttrEx::default();
        let iwarp = stated(&attr, &UNKNOWN, Transport::Iwarp, 0);
        assert_eq!(iwarp.features, Features::PINS_MEMORY);
        assert_eq!((iwarp.max_request_data, iwarp.completion_vectors), (251, 1));
        let roce = stated(&attr, &UNKNOWN, Transport::InfiniBand, 4);
        assert!(roce.features.contains(Features::DIRECT_CONNECT | Features::RNR_RETRY));
        assert_eq!((roce.max_request_data, roce.completion_vectors), (56, 4));
    }

    #[test]
    fn paging_counts_only_if_every_basic_operation_has_it() {
        let paging = |odp_rc| {
            let attr = DeviceAttrEx { odp_general: IBV_ODP_SUPPORT, odp_rc, ..Default::default() };
            stated(&attr, &UNKNOWN, Transport::InfiniBand, 1)
                .features
                .contains(Features::ON_DEMAND_PAGING)
        };
        assert!(paging(0b1111));
        assert!(!paging(IBV_ODP_SUPPORT_SEND));
    }

    #[test]
    fn each_other_use_of_paging_is_judged_by_its_own_bit() {
        let gaps = |odp_rc, odp_uc, odp_ud| {
            paging_gaps(&DeviceAttrEx { odp_rc, odp_uc, odp_ud, ..Default::default() })
        };
        assert_eq!(gaps(0b11_1111, 0b111, 0b11), PagingGaps::empty());
        assert_eq!(gaps(0b10_1111, 0b111, 0b11), PagingGaps::ATOMICS);
        assert_eq!(gaps(0b01_1111, 0b111, 0b11), PagingGaps::SHARED_RECEIVES);
        assert_eq!(gaps(0b11_1111, 0b011, 0b11), PagingGaps::UNRELIABLE_CONNECTED);
        assert_eq!(gaps(0b11_1111, 0b111, 0b01), PagingGaps::DATAGRAM_RECEIVES);
    }
}
