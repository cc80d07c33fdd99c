//! What the fake kernel knows of a process, as [`state`](crate::state()) returns it.
//!
//! Flags, kinds and states have the numbers that `<infiniband/verbs.h>` gives them.

use serde::{Deserialize, Serialize};

use crate::control::{self, Control};

/// A process's live objects, each kind from the oldest to the newest.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct State {
    /// The devices that it has open.
    pub contexts: usize,
    /// Its PDs.
    pub domains: usize,
    /// Its MRs, without those that a library makes of its own rings.
    pub regions: Vec<Region>,
    /// How many such MRs it has ever made.
    pub registrations: u64,
    /// Its memory windows.
    pub windows: usize,
    /// Its CQs.
    pub completion_queues: Vec<Queue>,
    /// Its SRQs.
    pub shared_queues: Vec<Queue>,
    /// Its QPs.
    pub queue_pairs: Vec<QueuePair>,
    /// What Linux would count as `VmPin`: the pages of MRs, rings and doorbell records.
    pub pinned_bytes: u64,
    /// How often the fake kernel has woken, for this process or any other.
    pub wakeups: u64,
}

/// An MR.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Region {
    /// Its address in the process, or its offset in a dma-buf.
    pub address: u64,
    /// The address that work requests use for its first byte.
    pub iova: u64,
    /// Its bytes.
    pub len: u64,
    /// Its `ibv_access_flags`.
    pub access: u32,
    /// Its lkey, which is also its rkey.
    pub key: u32,
    /// Whether it is of a dma-buf.
    pub is_dma_buf: bool,
}

/// A CQ or an SRQ.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Queue {
    /// The entries that the library asked the kernel for.
    pub asked: u32,
    /// The entries that the kernel reported.
    pub entries: u32,
    /// Its ring.
    pub ring: Ring,
    /// The whole pages that it takes, without a doorbell record's, which many queues share.
    pub bytes: u64,
}

/// A QP's sizes (`ibv_qp_cap`).
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Sizes {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// Where packets go (`ibv_ah_attr`).
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Route {
    pub is_global: bool,
    pub dgid: [u8; 16],
    pub sgid_index: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub dlid: u16,
    pub sl: u8,
}

/// What has been set of a QP (`ibv_qp_attr`).
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Attributes {
    pub state: u8,
    pub access: u32,
    pub port_num: u8,
    pub pkey_index: u16,
    pub qkey: u32,
    pub route: Route,
    pub path_mtu: u8,
    pub dest_qp_num: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

/// A QP.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct QueuePair {
    /// Its number.
    pub number: u32,
    /// Its `ibv_qp_type`.
    pub kind: u8,
    /// The sizes that the library asked the kernel for, which it may have rounded.
    pub asked: Sizes,
    /// Its state and settings.
    pub attributes: Attributes,
    /// The ring of its send queue, in the vendor's format.
    pub send: Ring,
    /// The ring of its receive queue, which is empty with an SRQ.
    pub receive: Ring,
    /// The whole pages that its rings take, without a doorbell record's.
    pub bytes: u64,
}

/// Memory in which a library and its card exchange requests or completions.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Ring {
    /// Its bytes.
    pub len: u64,
    pub(crate) id: RingId,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) enum RingId {
    Send(u32),
    Receive(u32),
    Shared(u32),
    Completions(u32),
}

impl Ring {
    /// What it holds now. Panics if its queue has been destroyed.
    pub fn bytes(&self) -> Vec<u8> {
        control::ask(&Control::Ring(self.id))
    }
}
