//! The commands of `/dev/infiniband/uverbsN` that all drivers share.

pub(crate) const GET_CONTEXT: u32 = 0;
pub(crate) const QUERY_DEVICE: u32 = 1;
pub(crate) const QUERY_PORT: u32 = 2;
pub(crate) const ALLOC_PD: u32 = 3;
pub(crate) const DEALLOC_PD: u32 = 4;
pub(crate) const CREATE_AH: u32 = 5;
pub(crate) const DESTROY_AH: u32 = 8;
pub(crate) const REG_MR: u32 = 9;
pub(crate) const DEREG_MR: u32 = 13;
pub(crate) const ALLOC_MW: u32 = 14;
pub(crate) const DEALLOC_MW: u32 = 16;
pub(crate) const CREATE_COMP_CHANNEL: u32 = 17;
pub(crate) const CREATE_CQ: u32 = 18;
pub(crate) const DESTROY_CQ: u32 = 20;
pub(crate) const CREATE_QP: u32 = 24;
pub(crate) const QUERY_QP: u32 = 25;
pub(crate) const MODIFY_QP: u32 = 26;
pub(crate) const DESTROY_QP: u32 = 27;
pub(crate) const CREATE_SRQ: u32 = 32;
pub(crate) const MODIFY_SRQ: u32 = 33;
pub(crate) const QUERY_SRQ: u32 = 34;
pub(crate) const DESTROY_SRQ: u32 = 35;
pub(crate) const CREATE_XSRQ: u32 = 39;
pub(crate) const EXTENDED: u32 = 1 << 31;

/// `ibv_device_cap_flags`.
pub(crate) mod capability {
    pub(crate) const RC_RNR_NAK_GEN: u32 = 1 << 12;
    pub(crate) const MEM_WINDOW: u32 = 1 << 17;
    pub(crate) const MEM_MGT_EXTENSIONS: u32 = 1 << 21;
    pub(crate) const MEM_WINDOW_TYPE_2B: u32 = 1 << 24;
}

/// `ibv_access_flags`.
pub(crate) mod access {
    pub(crate) const LOCAL_WRITE: u32 = 1;
    pub(crate) const REMOTE_WRITE: u32 = 1 << 1;
    pub(crate) const REMOTE_READ: u32 = 1 << 2;
    pub(crate) const REMOTE_ATOMIC: u32 = 1 << 3;
    pub(crate) const MW_BIND: u32 = 1 << 4;
    pub(crate) const ON_DEMAND: u32 = 1 << 6;
    pub(crate) const RELAXED_ORDERING: u32 = 1 << 20;
    /// The first eight flags, and the optional ones, which a driver may ignore.
    pub(crate) const KNOWN: u32 = 0xff | 0x3ff << 20;
}

/// `ibv_qp_type`.
pub(crate) mod kind {
    pub(crate) const RC: u8 = 2;
    pub(crate) const UC: u8 = 3;
    pub(crate) const UD: u8 = 4;
    pub(crate) const DRIVER: u8 = 0xff;
}

/// `ibv_qp_state`.
pub(crate) mod qp_state {
    pub(crate) const RESET: u8 = 0;
    pub(crate) const INIT: u8 = 1;
    pub(crate) const RTR: u8 = 2;
    pub(crate) const RTS: u8 = 3;
    pub(crate) const SQE: u8 = 5;
    pub(crate) const ERR: u8 = 6;
}

/// `ibv_qp_attr_mask`.
pub(crate) mod mask {
    pub(crate) const STATE: u32 = 1;
    pub(crate) const CUR_STATE: u32 = 1 << 1;
    pub(crate) const ACCESS_FLAGS: u32 = 1 << 3;
    pub(crate) const PKEY_INDEX: u32 = 1 << 4;
    pub(crate) const PORT: u32 = 1 << 5;
    pub(crate) const QKEY: u32 = 1 << 6;
    pub(crate) const AV: u32 = 1 << 7;
    pub(crate) const PATH_MTU: u32 = 1 << 8;
    pub(crate) const TIMEOUT: u32 = 1 << 9;
    pub(crate) const RETRY_CNT: u32 = 1 << 10;
    pub(crate) const RNR_RETRY: u32 = 1 << 11;
    pub(crate) const RQ_PSN: u32 = 1 << 12;
    pub(crate) const MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    pub(crate) const MIN_RNR_TIMER: u32 = 1 << 15;
    pub(crate) const SQ_PSN: u32 = 1 << 16;
    pub(crate) const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    pub(crate) const DEST_QPN: u32 = 1 << 20;
}

/// `ibv_event_type`.
pub(crate) mod async_event {
    pub(crate) const CQ_ERR: u32 = 0;
    pub(crate) const QP_FATAL: u32 = 1;
    pub(crate) const QP_REQ_ERR: u32 = 2;
    pub(crate) const QP_ACCESS_ERR: u32 = 3;
    pub(crate) const PORT_ACTIVE: u32 = 9;
    pub(crate) const PORT_ERR: u32 = 10;
    pub(crate) const SRQ_LIMIT_REACHED: u32 = 15;
    pub(crate) const QP_LAST_WQE_REACHED: u32 = 16;
}

/// The flag of `ibv_modify_srq` for its limit.
pub(crate) const SRQ_LIMIT: u32 = 1 << 1;

/// The one method of the ioctl interface that has no older command.
pub(crate) mod dma_buf {
    pub(crate) const OBJECT: u16 = 7;
    pub(crate) const METHOD: u16 = 4;
    pub(crate) const HANDLE: u16 = 0;
    pub(crate) const PD_HANDLE: u16 = 1;
    pub(crate) const OFFSET: u16 = 2;
    pub(crate) const LENGTH: u16 = 3;
    pub(crate) const IOVA: u16 = 4;
    pub(crate) const FD: u16 = 5;
    pub(crate) const ACCESS_FLAGS: u16 = 6;
    pub(crate) const RESP_LKEY: u16 = 7;
    pub(crate) const RESP_RKEY: u16 = 8;
}

// A request is declared without the pointer to its response, which an older command starts with and
// an extended one has in its header. So the `ex` structs describe both kinds.
structs! {
    Header "ib_uverbs_cmd_hdr" { command: u32, in_words: u16, out_words: u16 }
    ExtendedHeader "ib_uverbs_ex_cmd_hdr" {
        response: u64, provider_in_words: u16, provider_out_words: u16, _reserved: u32,
    }
    IoctlHeader "ib_uverbs_ioctl_hdr" {
        _length: u16, object_id: u16, method_id: u16, num_attrs: u16, _rest: [u64; 2],
    }
    IoctlAttribute "ib_uverbs_attr" { attr_id: u16, _len_and_flags: [u16; 3], data: u64 }
    AsyncEvent "ib_uverbs_async_event_desc" { element: u64, event_type: u32, _reserved: u32 }

    ContextResponse "ib_uverbs_get_context_resp" { async_fd: u32, num_comp_vectors: u32 }
    Limits "ib_uverbs_query_device_resp" {
        _fw_ver: u64, node_guid: [u8; 8], sys_image_guid: [u8; 8], max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, _hw_ver: u32, max_qp: u32,
        max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32,
        max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, _ee: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, _ee_init: u32, atomic_cap: u32,
        _ee_and_rdd: [u32; 2], max_mw: u32, _raw_and_multicast: [u32; 5], max_ah: u32,
        _fmr: [u32; 2], max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8, _reserved: [u8; 4],
    }
    PagingLimits { general_caps: u64, rc: u32, _uc: u32, ud: u32, _reserved: u32 }
    ExtendedLimits "ib_uverbs_ex_query_device_resp" {
        base: Limits, _comp_mask: u32, response_length: u32, odp_caps: PagingLimits,
    }
    PortResponse "ib_uverbs_query_port_resp" {
        port_cap_flags: u32, max_msg_sz: u32, _counters: [u32; 2], gid_tbl_len: u32,
        pkey_tbl_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8, active_mtu: u8, _lmc: u8,
        max_vl_num: u8, _subnet: [u8; 3], active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, _reserved: u8,
    }

    RegMr { start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32 }
    RegMrResponse "ib_uverbs_reg_mr_resp" { mr_handle: u32, lkey: u32, rkey: u32 }
    AllocMw { pd_handle: u32, mw_type: u8, _reserved: [u8; 3] }
    AllocMwResponse "ib_uverbs_alloc_mw_resp" { mw_handle: u32, rkey: u32 }

    CreateCq "ib_uverbs_ex_create_cq" {
        user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32, _comp_mask: u32,
    }
    CreateCqResponse "ib_uverbs_create_cq_resp" { cq_handle: u32, cqe: u32 }
    DestroyCqResponse "ib_uverbs_destroy_cq_resp" {
        comp_events_reported: u32, async_events_reported: u32,
    }

    CreateSrq { user_handle: u64, pd_handle: u32, max_wr: u32, max_sge: u32, _srq_limit: u32 }
    CreateXsrq {
        user_handle: u64, srq_type: u32, pd_handle: u32, max_wr: u32, max_sge: u32, _rest: [u32; 4],
    }
    CreateSrqResponse "ib_uverbs_create_srq_resp" {
        srq_handle: u32, max_wr: u32, max_sge: u32, srqn: u32,
    }
    ModifySrq "ib_uverbs_modify_srq" {
        srq_handle: u32, attr_mask: u32, _max_wr: u32, srq_limit: u32,
    }
    QuerySrqResponse "ib_uverbs_query_srq_resp" {
        max_wr: u32, max_sge: u32, srq_limit: u32, _reserved: u32,
    }

    CreateQp "ib_uverbs_ex_create_qp" {
        user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32, srq_handle: u32,
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32, sq_sig_all: u8, qp_type: u8, is_srq: u8, _reserved: u8,
    }
    CreateQpResponse "ib_uverbs_create_qp_resp" {
        qp_handle: u32, qpn: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32,
        max_recv_sge: u32, max_inline_data: u32, _reserved: u32,
    }
    Destination "ib_uverbs_qp_dest" {
        dgid: [u8; 16], flow_label: u32, dlid: u16, _reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, _path_bits_and_rate: [u8; 2], is_global: u8, port_num: u8,
    }
    ModifyQp "ib_uverbs_modify_qp" {
        dest: Destination, _alt_dest: Destination, qp_handle: u32, attr_mask: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16,
        _alt_pkey_index: u16, qp_state: u8, _cur_qp_state: u8, path_mtu: u8, _migration: [u8; 2],
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, _alternate: [u8; 4],
    }
    QueryQpResponse "ib_uverbs_query_qp_resp" {
        dest: Destination, _alt_dest: Destination, max_send_wr: u32, max_recv_wr: u32,
        max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, _alt_pkey_index: u16,
        qp_state: u8, cur_qp_state: u8, path_mtu: u8, _migration: [u8; 2], max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, _alternate: [u8; 2], sq_sig_all: u8, _reserved: [u8; 5],
    }

    GlobalRoute "ib_uverbs_global_route" {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        _reserved: u8,
    }
    AhAttributes "ib_uverbs_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, _path_bits_and_rate: [u8; 2], is_global: u8,
        port_num: u8, _reserved: u8,
    }
    CreateAh { _user_handle: u64, pd_handle: u32, _reserved: u32, attr: AhAttributes }
}
