//! Checks that no vendor's library, in any release, writes past a struct that it is given to fill.

use std::ptr;

use pinwise_fake_cards::{Card, canary::overrun, on_each};

use super::{Owned, verbs::*};
use crate::discover::{Opened, open};

/// Has `fill` write a `T`, and fails if it writes outside.
#[track_caller]
fn fits<T>(mut fill: impl FnMut(*mut T)) {
    assert_eq!(overrun(size_of::<T>(), |start| fill(start.cast())), None);
}

#[test]
fn the_queries_of_a_device_stay_within_their_structs() {
    on_each(&Card::ALL, |setup| {
        let Opened { verbs, context, .. } = open(setup.device()).unwrap();
        let context = context.raw();
        // SAFETY: the context is open, and the canaries around each struct may be written.
        unsafe {
            let query = query_device_ex(context).unwrap();
            let stated = size_of::<DeviceAttrEx>();
            fits::<PaddedAttrEx>(|attr| {
                query(context, ptr::null(), attr.cast(), stated);
            });
            fits(|attr| assert_eq!((verbs.ibv_query_device)(context, attr), 0));
            fits(|attr| assert_eq!((verbs.ibv_query_port)(context, 1, attr), 0));
            fits(|gid| assert_eq!((verbs.ibv_query_gid)(context, 1, 0, gid), 0));
        }
    });
}

#[test]
fn making_and_querying_queues_stays_within_their_structs() {
    on_each(&Card::ALL, |setup| {
        let Opened { verbs, context, .. } = open(setup.device()).unwrap();
        let context = context.raw();
        let none = ptr::null_mut();
        // SAFETY: each object is dropped before its parents, and the canaries may be written.
        unsafe {
            let pd = Owned::create(|| (verbs.ibv_alloc_pd)(context), verbs.ibv_dealloc_pd).unwrap();
            let cq = || (verbs.ibv_create_cq)(context, 8, none, ptr::null_mut(), 0);
            let cq = Owned::create(cq, verbs.ibv_destroy_cq).unwrap();
            let cap = QpCap {
                max_send_wr: 4,
                max_recv_wr: 4,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            };
            let mut made = None;
            fits(|attr: *mut QpInitAttr| {
                let qp_type = if setup.card() == Card::Efa { IBV_QPT_UD } else { IBV_QPT_RC };
                *attr = QpInitAttr { send_cq: cq.raw(), recv_cq: cq.raw(), cap, qp_type, ..*attr };
                made =
                    Owned::create(|| (verbs.ibv_create_qp)(pd.raw(), attr), verbs.ibv_destroy_qp)
                        .ok();
            });
            let qp = made.unwrap();
            // Some cards refuse the rest.
            fits(|attr| {
                (verbs.ibv_query_qp)(qp.raw(), attr, IBV_QP_STATE, &mut QpInitAttr::default());
            });
            fits(|init| {
                (verbs.ibv_query_qp)(qp.raw(), &mut QpAttr::default(), IBV_QP_STATE, init);
            });
            fits(|attr: *mut SrqInitAttr| {
                *attr = SrqInitAttr { max_wr: 4, max_sge: 1, ..*attr };
                drop(Owned::create(
                    || (verbs.ibv_create_srq)(pd.raw(), attr),
                    verbs.ibv_destroy_srq,
                ));
            });
        }
    });
}
