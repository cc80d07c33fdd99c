//! What each vendor's kernel driver adds to the shared commands.
//!
//! Limits are those of Linux 6.12 where its drivers state them. Where firmware does, they are
//! typical values.

mod bnxt_re;
mod efa;
mod erdma;
mod irdma;
mod mana;
mod mlx5;

use std::rc::Rc;

pub(crate) use mlx5::CQ_ARM_RECORD;
use rustix::io::Errno;

use super::{
    Result,
    abi::{
        drivers::Mlx5Qp,
        verbs::{CreateQp, CreateSrq, ExtendedLimits, Limits},
    },
    process::{Pin, Span, pages},
    table::Table,
    verbs::{Call, Context, Key},
};
use crate::{Card, card::Link};

const MTU_1024: u8 = 3;
pub(crate) const MTU_4096: u8 = 5;

/// How libibverbs recognises a driver.
pub(crate) struct Identity {
    /// The module that its PCI function is bound to.
    pub(crate) module: &'static str,
    /// Its `rdma_driver_id`.
    pub(crate) driver_id: u32,
    pub(crate) abi_version: u32,
    /// The ids of the vendor and of the part.
    pub(crate) pci: (u32, u32),
}

/// The memory that a queue holds.
#[derive(Default)]
pub(crate) struct Footprint {
    pub(crate) bytes: u64,
    pins: Vec<Rc<Pin>>,
}

/// A CQ or an SRQ, as its driver made it.
pub(crate) struct QueueLayout {
    /// What the library is told.
    pub(crate) entries: u32,
    pub(crate) ring: Span,
    /// The address of its doorbell record, if it has one.
    pub(crate) record: u64,
    pub(crate) footprint: Footprint,
}

impl QueueLayout {
    /// On mlx5, whose rings have one slot more than they report.
    pub(crate) fn slot_bytes(&self) -> u64 {
        self.ring.len / u64::from(self.entries + 1)
    }
}

pub(crate) struct QpLayout {
    pub(crate) send: Span,
    pub(crate) receive: Span,
    /// What the data path needs, on the card that has one.
    pub(crate) mlx5: Option<Mlx5Qp>,
    pub(crate) footprint: Footprint,
}

/// Memory that a library has registered for a queue that it is about to create.
pub(crate) struct OwnRings {
    pub(crate) span: Span,
    /// The pages of a QP's send queue, and those of its receive queue.
    pub(crate) pages: (u16, u16),
    pub(crate) _pin: Option<Pin>,
}

/// The creation of a queue.
pub(crate) struct Creation<'a, 'b> {
    pub(crate) context: &'a mut Context,
    pub(crate) keys: &'a Table<Key>,
    pub(crate) number: u32,
    pub(crate) call: &'a mut Call<'b>,
}

impl Creation<'_, '_> {
    /// Pins a ring that the library has allocated.
    fn pin(&self, footprint: &mut Footprint, address: u64, len: u64) -> Result<Span> {
        let process = &self.context.process;
        let span = Span { memory: process.memory(), address, len };
        if len != 0 {
            span.part(len - 1, 1).read()?;
        }
        footprint.pins.push(Rc::new(process.pin(address, len)?));
        footprint.bytes += pages(address, len).1;
        Ok(span)
    }

    fn pin_record(&self, footprint: &mut Footprint, address: u64) -> Result<()> {
        footprint.pins.push(self.context.process.pin_record(address)?);
        Ok(())
    }

    /// A CQ or an SRQ that has only a ring.
    fn queue(&self, entries: u32, address: u64, len: u64) -> Result<QueueLayout> {
        let mut footprint = Footprint::default();
        let ring = self.pin(&mut footprint, address, len)?;
        Ok(QueueLayout { entries, ring, record: 0, footprint })
    }
}

/// Refuses a QP of another kind than `kinds`, or with larger queues than the device states.
fn check_qp(request: &CreateQp, limits: &Limits, kinds: &[u8]) -> Result<()> {
    if !kinds.contains(&request.qp_type) {
        return Err(Errno::OPNOTSUPP);
    }
    if request.max_send_wr.max(request.max_recv_wr) > limits.max_qp_wr
        || request.max_send_sge.max(request.max_recv_sge) > limits.max_sge
    {
        return Err(Errno::INVAL);
    }
    Ok(())
}

/// The limits that no driver's library depends on.
fn usual_limits(identity: &Identity) -> Limits {
    Limits {
        vendor_id: identity.pci.0,
        vendor_part_id: identity.pci.1,
        max_mr_size: 1 << 40,
        max_qp: 1 << 16,
        max_cq: 1 << 16,
        max_cqe: (1 << 20) - 1,
        max_mr: 1 << 18,
        max_pd: 1 << 16,
        max_ah: 1 << 16,
        max_qp_rd_atom: 16,
        max_qp_init_rd_atom: 16,
        max_res_rd_atom: 1 << 20,
        local_ca_ack_delay: 16,
        ..Limits::default()
    }
}

pub(crate) trait Driver {
    fn identity(&self) -> Identity;

    fn limits(&self) -> Limits;

    fn extend_limits(&self, _limits: &mut ExtendedLimits, _call: &mut Call<'_>) {}

    fn has_paging(&self) -> bool {
        false
    }

    fn takes_dma_bufs(&self) -> bool {
        true
    }

    fn can_query_qps(&self) -> bool {
        true
    }

    fn open(&self, context: &Context, call: &mut Call<'_>);

    fn alloc_pd(&self, number: u32, call: &mut Call<'_>) {
        call.driver_respond(number);
    }

    fn create_ah(&self, number: u32, call: &mut Call<'_>) {
        call.driver_respond(number);
    }

    /// [`OwnRings::pages`], if a registration is of the library's own rings.
    fn ring_pages(&self, _call: &Call<'_>) -> Option<(u16, u16)> {
        None
    }

    fn create_cq(&self, entries: u32, creation: Creation<'_, '_>) -> Result<QueueLayout>;

    fn create_srq(&self, _request: &CreateSrq, _creation: Creation<'_, '_>) -> Result<QueueLayout> {
        Err(Errno::OPNOTSUPP)
    }

    fn create_qp(&self, request: &CreateQp, creation: Creation<'_, '_>) -> Result<QpLayout>;
}

pub(crate) fn of(card: Card) -> &'static dyn Driver {
    match card {
        Card::Mlx5 | Card::Mlx5Ib => &mlx5::Mlx5,
        Card::BnxtRe => &bnxt_re::BnxtRe,
        Card::Irdma | Card::IrdmaIwarp => &irdma::Irdma,
        Card::Erdma => &erdma::Erdma,
        Card::Mana => &mana::Mana,
        Card::Efa => &efa::Efa,
    }
}

/// Linux's number and name for a card's kind of node.
pub(crate) fn node_type(card: Card) -> (u8, &'static str) {
    match card.link() {
        Link::InfiniBand | Link::Roce => (1, "CA"),
        Link::Iwarp => (4, "RNIC"),
        Link::Efa => (7, "unspecified"),
    }
}

/// On Ethernet, what frames of 1500 bytes allow.
pub(crate) fn active_mtu(card: Card) -> u8 {
    match card.link() {
        Link::InfiniBand | Link::Efa => MTU_4096,
        Link::Roce | Link::Iwarp => MTU_1024,
    }
}

pub(crate) fn max_message_bytes(card: Card) -> u32 {
    if card == Card::Efa { 8928 } else { 1 << 30 }
}
