//! What each vendor's library and driver add to the shared commands.

structs! {
    Mlx5Context "mlx5_ib_alloc_ucontext_req_v2" {
        total_num_bfregs: u32, _flags: [u32; 3], max_cqe_version: u8, _reserved: [u8; 3],
    }
    Mlx5ContextResponse "mlx5_ib_alloc_ucontext_resp" {
        qp_tab_size: u32, bf_reg_size: u32, tot_bfregs: u32, cache_line_size: u32,
        max_sq_desc_sz: u16, max_rq_desc_sz: u16, max_send_wqebb: u32, max_recv_wr: u32,
        max_srq_recv_wr: u32, num_ports: u16, _flow_action_flags: u16, _comp_mask: u32,
        response_length: u32, cqe_version: u8, cmds_supp_uhw: u8, _rest: [u8; 2],
    }
    Mlx5Cq "mlx5_ib_create_cq" { buf_addr: u64, db_addr: u64, cqe_size: u32, _flags: u32 }
    Mlx5Srq "mlx5_ib_create_srq" { buf_addr: u64, db_addr: u64 }
    Mlx5Qp "mlx5_ib_create_qp" {
        buf_addr: u64, db_addr: u64, sq_wqe_count: u32, rq_wqe_count: u32, rq_wqe_shift: u32,
        flags: u32, uidx: u32, _bfreg_index: u32,
    }
    Mlx5AhResponse "mlx5_ib_create_ah_resp" { response_length: u32, dmac: [u8; 6], _rest: [u8; 6] }

    BnxtContextResponse "bnxt_re_uctx_resp" {
        _dev_id: u32, max_qp: u32, pg_size: u32, cqe_sz: u32, max_cqd: u32, _reserved: u32,
        comp_mask: u64, chip_id0: u32, _chip_id1: u32,
    }
    BnxtCqResponse "bnxt_re_cq_resp" { cqid: u32, _tail: u32, phase: u32 }
    BnxtQp "bnxt_re_qp_req" { qpsva: u64, qprva: u64 }

    IrdmaContextResponse "irdma_alloc_ucontext_resp" {
        _legacy: [u32; 3], kernel_ver: u8, _reserved: [u8; 3], feature_flags: u64,
        _db_mmap_key: u64, max_hw_wq_frags: u32, max_hw_read_sges: u32, max_hw_inline: u32,
        max_hw_rq_quanta: u32, max_hw_wq_quanta: u32, min_hw_cq_size: u32, max_hw_cq_size: u32,
        max_hw_sq_chunk: u16, hw_rev: u8, _reserved2: u8,
    }
    IrdmaRegistration "irdma_mem_reg_req" {
        reg_type: u16, _cq_pages: u16, rq_pages: u16, sq_pages: u16,
    }
    IrdmaCq "irdma_create_cq_req" { user_cq_buf: u64, user_shadow_area: u64 }
    IrdmaQpResponse "irdma_create_qp_resp" {
        qp_id: u32, actual_sq_size: u32, actual_rq_size: u32, _options: u32, _push_idx: u16,
        lsmm: u8, _reserved: u8, qp_caps: u32,
    }

    ErdmaContextResponse "erdma_uresp_alloc_ctx" { _rest: [u32; 4], sdb: u64, rdb: u64, cdb: u64 }
    ErdmaQueue "erdma_ureq_create_qp" {
        db_record_va: u64, qbuf_va: u64, qbuf_len: u32, _reserved: u32,
    }
    ErdmaQpResponse "erdma_uresp_create_qp" {
        qp_id: u32, num_sqe: u32, num_rqe: u32, rq_offset: u32,
    }

    ManaQp { queue_buf: [u64; 4], queue_size: [u32; 4] }

    EfaContextResponse "efa_ibv_alloc_ucontext_resp" {
        _comp_mask: u32, cmds_supp_udata_mask: u32, sub_cqs_per_cq: u16, inline_buf_size: u16,
        max_llq_size: u32,
    }
    EfaLimits "efa_ibv_ex_query_device_resp" {
        _comp_mask: u32, max_sq_wr: u32, max_rq_wr: u32, max_sq_sge: u16, max_rq_sge: u16,
        max_rdma_size: u32, device_caps: u32,
    }
    EfaCq "efa_ibv_create_cq" { _comp_mask: u32, cq_entry_size: u32 }
    EfaCqResponse "efa_ibv_create_cq_resp" {
        comp_mask: u32, _reserved: u32, q_mmap_key: u64, q_mmap_size: u64, cq_idx: u16,
        _reserved2: u16, _db_off: u32, db_mmap_key: u64,
    }
    EfaQp "efa_ibv_create_qp" { _comp_mask: u32, rq_ring_size: u32, sq_ring_size: u32 }
    EfaQpResponse "efa_ibv_create_qp_resp" {
        _offsets: [u32; 4], rq_mmap_key: u64, rq_mmap_size: u64, _doorbell_keys: [u64; 2],
        llq_desc_mmap_key: u64,
    }
}
