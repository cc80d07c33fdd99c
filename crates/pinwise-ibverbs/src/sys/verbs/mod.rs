//! Declares what pinwise uses of `<infiniband/verbs.h>`, under the header's own field and constant
//! names. The header's inline functions are not symbols, so their work is done through [`Ops`].

mod constants;

use std::{
    ffi::{c_char, c_int, c_void},
    mem::offset_of,
};

use pinwise_verbs::Segment;

pub(crate) use self::constants::*;

pub(crate) type PostSend = unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int;
pub(crate) type PostRecv<Q> = unsafe extern "C" fn(*mut Q, *mut RecvWr, *mut *mut RecvWr) -> c_int;
pub(crate) type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int;
pub(crate) type NotifyCq = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;
type CreateQpEx = unsafe extern "C" fn(*mut Context, *mut QpInitAttrEx) -> *mut Qp;
type QueryDeviceEx =
    unsafe extern "C" fn(*mut Context, *const c_void, *mut DeviceAttrEx, usize) -> c_int;

structs! {
    Device [==] "ibv_device" {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }
    Ops [==] "ibv_context_ops" {
        _compat_query_device: [usize; 7],
        alloc_mw: Option<unsafe extern "C" fn(*mut Pd, u32) -> *mut Mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut Qp, *mut Mw, *mut MwBind) -> c_int>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut Mw) -> c_int>,
        _compat_create_cq: usize,
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<NotifyCq>,
        _compat_cq_event: [usize; 7],
        post_srq_recv: Option<PostRecv<Srq>>,
        _compat_create_qp: [usize; 4],
        post_send: Option<PostSend>,
        post_recv: Option<PostRecv<Qp>>,
        _compat_create_ah: [usize; 5],
    }
    Context [==] "ibv_context" {
        device: *mut Device,
        ops: Ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: usize,
    }
    DeviceAttr [==] "ibv_device_attr" {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        _ee "max_ee_rd_atom": [c_int; 2],
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: u32,
        _rdd "max_ee": [c_int; 2],
        max_mw: c_int,
        _raw "max_raw_ipv6_qp": [c_int; 8],
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    DeviceAttrEx [>=] "ibv_device_attr_ex" {
        orig_attr: DeviceAttr,
        comp_mask: u32,
        odp_general "odp_caps.general_caps": u64,
        odp_rc "odp_caps.per_transport_caps.rc_odp_caps": u32,
        odp_uc "odp_caps.per_transport_caps.uc_odp_caps": u32,
        odp_ud "odp_caps.per_transport_caps.ud_odp_caps": u32,
    }
    GidTableEntry [==] "ibv_gid_entry" {
        gid: RawGid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    // The exported `ibv_query_port` fills these fields and no later ones, in every release.
    PortAttr [>=] "ibv_port_attr" {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        _counters "bad_pkey_cntr": [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        _subnet "sm_lid": [u8; 7],
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
    }
    AsyncEvent [==] "ibv_async_event" {
        element: Element,
        event_type: u32,
    }
    Pd [>=] "ibv_pd" {
        context: *mut Context,
    }
    Mr [==] "ibv_mr" {
        context: *mut Context,
        pd: *mut Pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    Mw [>=] "ibv_mw" {
        context: *mut Context,
        pd: *mut Pd,
        rkey: u32,
    }
    MwBindInfo [==] "ibv_mw_bind_info" {
        mr: *mut Mr,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }
    MwBind [==] "ibv_mw_bind" {
        wr_id: u64,
        send_flags: u32,
        bind_info: MwBindInfo,
    }
    CompChannel [==] "ibv_comp_channel" {
        context: *mut Context,
        fd: c_int,
        refcnt: c_int,
    }
    Cq [>=] "ibv_cq" {
        context: *mut Context,
        channel: *mut CompChannel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
    }
    Srq [>=] "ibv_srq" {
        context: *mut Context,
        srq_context: *mut c_void,
    }
    SrqInitAttr [==] "ibv_srq_init_attr" {
        srq_context: *mut c_void,
        max_wr "attr.max_wr": u32,
        max_sge "attr.max_sge": u32,
        // With the padding, which libibverbs copies into a mask of options and then reads.
        _limit "attr.srq_limit": [u32; 2],
    }
    SrqAttr [==] "ibv_srq_attr" {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }
    Qp [>=] "ibv_qp" {
        context: *mut Context,
        qp_context: *mut c_void,
        _parents "pd": [usize; 4],
        handle: u32,
        qp_num: u32,
    }
    QpEx [>=] "ibv_qp_ex" {
        _base "qp_base": WholeQp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u64, u64)>,
        wr_atomic_fetch_add: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u64)>,
        _windows "wr_bind_mw": [usize; 2],
        wr_rdma_read: Option<unsafe extern "C" fn(*mut QpEx, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(*mut QpEx, u32, u64)>,
        wr_rdma_write_imm: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u32)>,
        wr_send: Option<unsafe extern "C" fn(*mut QpEx)>,
        wr_send_imm: Option<unsafe extern "C" fn(*mut QpEx, u32)>,
        wr_send_inv: Option<unsafe extern "C" fn(*mut QpEx, u32)>,
        _other_kinds "wr_send_tso": [usize; 3],
        wr_set_inline_data: Option<unsafe extern "C" fn(*mut QpEx, *mut c_void, usize)>,
        _inline_list "wr_set_inline_data_list": usize,
        wr_set_sge: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u32)>,
        _sge_list "wr_set_sge_list": usize,
        wr_start: Option<unsafe extern "C" fn(*mut QpEx)>,
        wr_complete: Option<unsafe extern "C" fn(*mut QpEx) -> c_int>,
    }
    WholeQp [==] "ibv_qp" {
        _start "context": Qp,
        _kind "state": [u32; 2],
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        events_completed: u32,
    }
    QpCap [==] "ibv_qp_cap" {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    QpInitAttr [==] "ibv_qp_init_attr" {
        qp_context: *mut c_void,
        send_cq: *mut Cq,
        recv_cq: *mut Cq,
        srq: *mut Srq,
        cap: QpCap,
        qp_type: u32,
        sq_sig_all: c_int,
    }
    QpInitAttrEx [==] "ibv_qp_init_attr_ex" {
        qp_context: *mut c_void,
        send_cq: *mut Cq,
        recv_cq: *mut Cq,
        srq: *mut Srq,
        cap: QpCap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut Pd,
        xrcd: *mut c_void,
        create_flags: u32,
        max_tso_header: u16,
        rwq_ind_tbl: *mut c_void,
        rx_hash_conf: RxHashConf,
        source_qpn: u32,
        send_ops_flags: u64,
    }
    RxHashConf [==] "ibv_rx_hash_conf" {
        _function "rx_hash_function": [u8; 2],
        rx_hash_key: *mut u8,
        rx_hash_fields_mask: u64,
    }
    Ah [>=] "ibv_ah" {
        context: *mut Context,
    }
    GlobalRoute [==] "ibv_global_route" {
        dgid: RawGid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    AhAttr [==] "ibv_ah_attr" {
        grh: GlobalRoute,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    QpAttr [==] "ibv_qp_attr" {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: QpCap,
        ah_attr: AhAttr,
        alt_ah_attr: AhAttr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    SendWr [==] "ibv_send_wr" {
        wr_id: u64,
        next: *mut SendWr,
        sg_list: *const Segment,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        // Also `invalidate_rkey`.
        imm_data: u32,
        wr: Remote,
        qp_type: u32,
        bind_window "bind_mw.mw": *mut Mw,
        bind_key "bind_mw.rkey": u32,
        bind_info "bind_mw.bind_info": MwBindInfo,
    }
    RecvWr [==] "ibv_recv_wr" {
        wr_id: u64,
        next: *mut RecvWr,
        sg_list: *const Segment,
        num_sge: c_int,
    }
    Wc [==] "ibv_wc" {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        // Also `invalidated_rkey`.
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        _path "pkey_index": [u8; 6],
    }
}

/// Room for the extended query. Up to release 32, mlx4's and mlx5's libraries fill their whole
/// struct, whatever size they are told.
#[repr(C)]
pub(crate) struct PaddedAttrEx {
    pub(crate) known: DeviceAttrEx,
    _spare: [u64; 96],
}

impl Default for PaddedAttrEx {
    fn default() -> Self {
        Self { known: DeviceAttrEx::default(), _spare: [0; _] }
    }
}

/// `union ibv_gid`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct RawGid {
    _aligned: [u64; 0],
    pub(crate) bytes: [u8; 16],
}

/// What an asynchronous event is about.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union Element {
    pub(crate) cq: *mut Cq,
    pub(crate) qp: *mut Qp,
    pub(crate) srq: *mut Srq,
    pub(crate) port_num: c_int,
}

/// The peer's side of a send request.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union Remote {
    pub(crate) rdma: Rdma,
    pub(crate) atomic: Atomic,
    pub(crate) ud: Ud,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Rdma {
    pub(crate) remote_addr: u64,
    pub(crate) rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Atomic {
    pub(crate) remote_addr: u64,
    pub(crate) compare_add: u64,
    pub(crate) swap: u64,
    pub(crate) rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Ud {
    pub(crate) ah: *mut Ah,
    pub(crate) remote_qpn: u32,
    pub(crate) remote_qkey: u32,
}

/// The end of `struct verbs_context`, which grows at its start.
#[repr(C)]
pub(super) struct ExtendedContext {
    pub(super) query_device_ex: Option<QueryDeviceEx>,
    _flows: [usize; 5],
    pub(super) create_qp_ex: Option<CreateQpEx>,
    _older: [usize; 4],
    _placeholder: u64,
    pub(super) sz: usize,
    pub(super) context: Context,
}

/// The driver's `query_device_ex`.
///
/// # Safety
///
/// `context` is open.
pub(crate) unsafe fn query_device_ex(context: *mut Context) -> Option<QueryDeviceEx> {
    // SAFETY: the caller's promise.
    unsafe { (*extended(context)?).query_device_ex }
}

/// The driver's `create_qp_ex`.
///
/// # Safety
///
/// `context` is open.
pub(crate) unsafe fn create_qp_ex(context: *mut Context) -> Option<CreateQpEx> {
    // SAFETY: the caller's promise.
    unsafe { (*extended(context)?).create_qp_ex }
}

/// What a context is the end of, found as the header's inline functions find it.
///
/// # Safety
///
/// `context` is open.
unsafe fn extended(context: *mut Context) -> Option<*mut ExtendedContext> {
    // SAFETY: the mark says that the context ends a `verbs_context`, whose `sz` says how far back
    // that reaches. Each read is guarded by the one before.
    unsafe {
        if (*context).abi_compat != usize::MAX {
            return None;
        }
        let extended = context.wrapping_byte_sub(offset_of!(ExtendedContext, context));
        let extended = extended.cast::<ExtendedContext>();
        ((*extended).sz >= size_of::<ExtendedContext>()).then_some(extended)
    }
}

/// What an RC queue pair can post. mlx5 sizes the WQEs of one from `ibv_create_qp` by the same set.
pub(crate) const RC_SEND_OPS: u64 = IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | IBV_QP_EX_WITH_SEND
    | IBV_QP_EX_WITH_SEND_WITH_IMM
    | IBV_QP_EX_WITH_RDMA_READ
    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
    | IBV_QP_EX_WITH_LOCAL_INV
    | IBV_QP_EX_WITH_BIND_MW
    | IBV_QP_EX_WITH_SEND_WITH_INV;

library! {
    Verbs "libibverbs.so.1" {
        fn ibv_fork_init() -> c_int;
        fn ibv_get_device_list(*mut c_int) -> *mut *mut Device;
        fn ibv_free_device_list(*mut *mut Device);
        fn ibv_open_device(*mut Device) -> *mut Context;
        fn ibv_close_device(*mut Context) -> c_int;
        fn ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
        fn ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
        fn ibv_query_gid(*mut Context, u8, c_int, *mut RawGid) -> c_int;
        fn ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
        fn ibv_ack_async_event(*mut AsyncEvent);
        fn ibv_alloc_pd(*mut Context) -> *mut Pd;
        fn ibv_dealloc_pd(*mut Pd) -> c_int;
        fn ibv_reg_mr(*mut Pd, *mut c_void, usize, u32) -> *mut Mr;
        fn ibv_dereg_mr(*mut Mr) -> c_int;
        fn ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
        fn ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
        fn ibv_create_cq(*mut Context, c_int, *mut c_void, *mut CompChannel, c_int) -> *mut Cq;
        fn ibv_destroy_cq(*mut Cq) -> c_int;
        fn ibv_get_cq_event(*mut CompChannel, *mut *mut Cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut Cq, u32);
        fn ibv_create_srq(*mut Pd, *mut SrqInitAttr) -> *mut Srq;
        fn ibv_modify_srq(*mut Srq, *mut SrqAttr, c_int) -> c_int;
        fn ibv_destroy_srq(*mut Srq) -> c_int;
        fn ibv_create_qp(*mut Pd, *mut QpInitAttr) -> *mut Qp;
        fn ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
        fn ibv_query_qp(*mut Qp, *mut QpAttr, c_int, *mut QpInitAttr) -> c_int;
        fn ibv_destroy_qp(*mut Qp) -> c_int;
        fn ibv_create_ah(*mut Pd, *mut AhAttr) -> *mut Ah;
        fn ibv_destroy_ah(*mut Ah) -> c_int;
    }
    optional {
        fn _ibv_query_gid_table(*mut Context, *mut GidTableEntry, usize, u32, usize) -> isize;
        fn ibv_is_fork_initialized() -> c_int;
        fn ibv_qp_to_qp_ex(*mut Qp) -> *mut QpEx;
        fn ibv_reg_mr_iova2(*mut Pd, *mut c_void, usize, u64, u32) -> *mut Mr;
        fn ibv_reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, u32) -> *mut Mr;
    }
}
