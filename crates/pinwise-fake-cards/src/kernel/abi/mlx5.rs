//! The work requests and completions of mlx5, from rdma-core's `<infiniband/mlx5dv.h>`.

use zerocopy::big_endian::{U16, U32, U64};

/// The unit of a send queue.
pub(crate) const BLOCK_BYTES: u64 = 64;
/// The unit of a request's size.
pub(crate) const SEGMENT_BYTES: usize = 16;
/// In a data segment's length: the bytes follow.
pub(crate) const INLINE: u32 = 1 << 31;
/// The key that ends a receive's list of segments.
pub(crate) const END_OF_LIST: u32 = 0x100;

pub(crate) mod opcode {
    pub(crate) const NOP: u8 = 0x00;
    pub(crate) const SEND_INVAL: u8 = 0x01;
    pub(crate) const RDMA_WRITE: u8 = 0x08;
    pub(crate) const RDMA_WRITE_IMM: u8 = 0x09;
    pub(crate) const SEND: u8 = 0x0a;
    pub(crate) const SEND_IMM: u8 = 0x0b;
    pub(crate) const RDMA_READ: u8 = 0x10;
    pub(crate) const ATOMIC_CS: u8 = 0x11;
    pub(crate) const ATOMIC_FA: u8 = 0x12;
    pub(crate) const UMR: u8 = 0x25;
}

/// The flags of a control segment.
pub(crate) mod control {
    pub(crate) const SOLICITED: u8 = 1 << 1;
    pub(crate) const CQ_UPDATE: u8 = 2 << 2;
}

/// The flags of the request that binds or invalidates a window (UMR).
pub(crate) mod umr {
    pub(crate) const CHECK_QPN: u8 = 1 << 3;
    pub(crate) const CHECK_FREE: u8 = 1 << 5;
    pub(crate) const FREE: u8 = 1 << 6;
    pub(crate) const REMOTE_READ: u8 = 1 << 4;
    pub(crate) const REMOTE_WRITE: u8 = 1 << 5;
    pub(crate) const ATOMIC: u8 = 1 << 6;
    /// In place of a QP's number, for a window that any QP may use.
    pub(crate) const ANY_QP: u32 = 0xff_ffff;
}

/// The upper half of a CQE's last byte.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum CqeKind {
    Request = 0,
    WriteWithImmediate = 1,
    Send = 2,
    SendWithImmediate = 3,
    SendWithInvalidate = 4,
    RequestError = 13,
    ReceiveError = 14,
}

/// In a CQE's last byte: the data is in the CQE's first [`SCATTER_BYTES`].
pub(crate) const SCATTERED: u8 = 1 << 2;
pub(crate) const SCATTER_BYTES: u64 = 32;
/// In the record by which a CQ is armed.
pub(crate) const ARM_SOLICITED_ONLY: u32 = 1 << 24;

/// Why a request failed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    Bind = 0x06,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExceeded = 0x15,
    RnrRetriesExceeded = 0x16,
}

structs! {
    Control "mlx5_wqe_ctrl_seg" {
        opmod_idx_opcode: U32, qpn_ds: U32, _signature: [u8; 3], fm_ce_se: u8, imm: U32,
    }
    RemoteAddress "mlx5_wqe_raddr_seg" { raddr: U64, rkey: U32, _reserved: U32 }
    Operands "mlx5_wqe_atomic_seg" { swap_add: U64, compare: U64 }
    Data "mlx5_wqe_data_seg" { byte_count: U32, lkey: U32, addr: U64 }
    AddressVector "mlx5_wqe_av" {
        key: [U32; 2], dqp_dct: U32, stat_rate_sl: u8, _path_bits: u8, rlid: U16, _mac: [u8; 10],
        tclass: u8, hop_limit: u8, grh_gid_fl: U32, rgid: [u8; 16],
    }
    UmrControl "mlx5_wqe_umr_ctrl_seg" { flags: u8, _rest: [u8; 47] }
    KeyContext "mlx5_wqe_mkey_context_seg" {
        free: u8, _reserved: u8, access_flags: u8, _sf: u8, qpn_mkey: U32, _pd: [U32; 2],
        start_addr: U64, len: U64, _rest: [u8; 32],
    }
    SharedLink "mlx5_wqe_srq_next_seg" { _reserved: U16, next_wqe_index: U16, _rest: [u8; 12] }

    Cqe "mlx5_cqe64" {
        _head: [u8; 22], slid: U16, flags_rqpn: U32, _vlan: U32, srqn_uidx: U32,
        imm_inval_pkey: U32, _app: U32, byte_cnt: U32, _timestamp: [u8; 8], sop_drop_qpn: U32,
        wqe_counter: U16, _signature: u8, op_own: u8,
    }
    ErrorCqe "mlx5_err_cqe" { _head: [u8; 55], syndrome: u8 }
}
