//! Declares what pinwise uses of `<rdma/rdma_cma.h>`, under the header's own names. It has no
//! logic.

use std::ffi::{c_int, c_void};

use libc::{sockaddr, sockaddr_storage};

use super::verbs::{AhAttr, Context, QpAttr};

structs! {
    Channel [>=] "rdma_event_channel" {
        fd: c_int,
    }
    Id [>=] "rdma_cm_id" {
        verbs: *mut Context,
        channel: *mut Channel,
        context: *mut c_void,
        qp: *mut c_void,
        src_addr "route.addr.src_storage": sockaddr_storage,
        dst_addr "route.addr.dst_storage": sockaddr_storage,
    }
    ConnParam [==] "rdma_conn_param" {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    Event [>=] "rdma_cm_event" {
        id: *mut Id,
        listen_id: *mut Id,
        event: u32,
        status: c_int,
        conn "param.conn": ConnParam,
    }
    UdParam [==] "rdma_ud_param" {
        private_data: *const u8,
        private_data_len: u8,
        ah_attr: AhAttr,
        qp_num: u32,
        qkey: u32,
    }
    // The same event, with the other member of its union.
    UdEvent [==] "rdma_cm_event" {
        id: *mut Id,
        listen_id: *mut Id,
        event: u32,
        status: c_int,
        ud "param.ud": UdParam,
    }
}

constants! {
    c_int {
        RDMA_PS_TCP = 0x0106,
        RDMA_PS_UDP = 0x0111,
        RDMA_OPTION_ID = 0,
        RDMA_OPTION_ID_TOS = 0,
    }
    u32 {
        RDMA_UDP_QKEY = 0x0123_4567,
        RDMA_CM_EVENT_ADDR_RESOLVED = 0,
        RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
        RDMA_CM_EVENT_CONNECT_REQUEST = 4,
        RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
        RDMA_CM_EVENT_UNREACHABLE = 7,
        RDMA_CM_EVENT_REJECTED = 8,
        RDMA_CM_EVENT_ESTABLISHED = 9,
        RDMA_CM_EVENT_DISCONNECTED = 10,
        RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
        RDMA_CM_EVENT_ADDR_CHANGE = 14,
    }
}

library! {
    Cm "librdmacm.so.1" {
        fn rdma_get_devices(*mut c_int) -> *mut *mut Context;
        fn rdma_free_devices(*mut *mut Context);
        fn rdma_create_event_channel() -> *mut Channel;
        fn rdma_destroy_event_channel(*mut Channel);
        fn rdma_get_cm_event(*mut Channel, *mut *mut Event) -> c_int;
        fn rdma_ack_cm_event(*mut Event) -> c_int;
        fn rdma_create_id(*mut Channel, *mut *mut Id, *mut c_void, c_int) -> c_int;
        fn rdma_destroy_id(*mut Id) -> c_int;
        fn rdma_migrate_id(*mut Id, *mut Channel) -> c_int;
        fn rdma_set_option(*mut Id, c_int, c_int, *mut c_void, usize) -> c_int;
        fn rdma_bind_addr(*mut Id, *const sockaddr) -> c_int;
        fn rdma_listen(*mut Id, c_int) -> c_int;
        fn rdma_resolve_addr(*mut Id, *const sockaddr, *const sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut Id, c_int) -> c_int;
        fn rdma_init_qp_attr(*mut Id, *mut QpAttr, *mut c_int) -> c_int;
        fn rdma_connect(*mut Id, *mut ConnParam) -> c_int;
        fn rdma_establish(*mut Id) -> c_int;
        fn rdma_accept(*mut Id, *mut ConnParam) -> c_int;
        fn rdma_reject(*mut Id, *const u8, u8) -> c_int;
        fn rdma_disconnect(*mut Id) -> c_int;
    }
    optional {}
}
