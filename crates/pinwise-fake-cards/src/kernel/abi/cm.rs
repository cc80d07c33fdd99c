//! The commands of `/dev/infiniband/rdma_cm`, as far as IP addresses need them.

use super::verbs::AhAttributes;

pub(crate) const CREATE_ID: u32 = 0;
pub(crate) const DESTROY_ID: u32 = 1;
pub(crate) const BIND_IP: u32 = 2;
pub(crate) const RESOLVE_IP: u32 = 3;
pub(crate) const RESOLVE_ROUTE: u32 = 4;
pub(crate) const QUERY_ROUTE: u32 = 5;
pub(crate) const CONNECT: u32 = 6;
pub(crate) const LISTEN: u32 = 7;
pub(crate) const ACCEPT: u32 = 8;
pub(crate) const REJECT: u32 = 9;
pub(crate) const DISCONNECT: u32 = 10;
pub(crate) const INIT_QP_ATTR: u32 = 11;
pub(crate) const GET_EVENT: u32 = 12;
pub(crate) const SET_OPTION: u32 = 14;
pub(crate) const MIGRATE_ID: u32 = 18;

pub(crate) const PS_TCP: u16 = 0x0106;
pub(crate) const PS_UDP: u16 = 0x0111;
pub(crate) const UDP_QKEY: u32 = 0x0123_4567;

/// The options of an id.
pub(crate) mod option {
    pub(crate) const TOS: u32 = 0;
    pub(crate) const REUSEADDR: u32 = 1;
    pub(crate) const AFONLY: u32 = 2;
    pub(crate) const ACK_TIMEOUT: u32 = 3;
}

/// `rdma_cm_event_type`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum EventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    Request = 4,
    Response = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    AddressChange = 14,
}

/// A `sockaddr_in6`, or a `sockaddr_in` and zeros.
pub(crate) type Address = [u8; 28];

structs! {
    Header "rdma_ucm_cmd_hdr" { cmd: u32, _in: u16, out: u16 }
    CreateId "rdma_ucm_create_id" { uid: u64, response: u64, ps: u16, _rest: [u8; 6] }
    Question "rdma_ucm_init_qp_attr" { response: u64, id: u32, qp_state: u32 }
    BindIp "rdma_ucm_bind_ip" { _response: u64, addr: Address, id: u32 }
    ResolveIp "rdma_ucm_resolve_ip" { src_addr: Address, dst_addr: Address, id: u32 }
    Listen "rdma_ucm_listen" { id: u32, backlog: u32 }
    SetOption "rdma_ucm_set_option" { optval: u64, id: u32, level: u32, optname: u32, optlen: u32 }
    Parameters "rdma_ucm_conn_param" {
        qp_num: u32, _qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    DatagramParameters "rdma_ucm_ud_param" {
        qp_num: u32, qkey: u32, ah_attr: AhAttributes, private_data: [u8; 256],
        private_data_len: u8, _reserved: [u8; 7],
    }
    Connect "rdma_ucm_connect" { conn_param: Parameters, id: u32 }
    Accept "rdma_ucm_accept" { uid: u64, conn_param: Parameters, id: u32, _reserved: u32 }
    Reject "rdma_ucm_reject" {
        id: u32, private_data_len: u8, _reason: [u8; 3], private_data: [u8; 256],
    }
    Event "rdma_ucm_event_resp" {
        uid: u64, id: u32, event: u32, status: i32, param: [u8; 304], _reserved: u32,
    }
    PathRecord "ib_user_path_rec" {
        dgid: [u8; 16], sgid: [u8; 16], dlid: [u8; 2], slid: [u8; 2], _flow: [u32; 2],
        reversible: u32, mtu: u32, pkey: [u8; 2], hop_limit: u8, traffic_class: u8, numb_path: u8,
        _rest: [u8; 7],
    }
    RouteResponse "rdma_ucm_query_route_resp" {
        node_guid: [u8; 8], ib_route: [PathRecord; 2], src_addr: Address, dst_addr: Address,
        num_paths: u32, port_num: u8, _reserved: [u8; 3], ibdev_index: u32,
    }
    QpAttributes "ib_uverbs_qp_attr" {
        qp_attr_mask: u32, qp_state: u32, _cur_qp_state: u32, path_mtu: u32, _path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        ah_attr: AhAttributes, _alt_ah_attr: AhAttributes, _sizes: [u32; 5], pkey_index: u16,
        _alt_pkey_index: u16, _draining: [u8; 2], max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8, _rest: [u8; 7],
    }
}
