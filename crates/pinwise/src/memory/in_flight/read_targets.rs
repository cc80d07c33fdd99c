//! The MRs that open the targets of RDMA Reads, on a device that
//! [needs them](crate::Features::READS_NEED_REMOTE_WRITE).
//!
//! There a read's answer is a remote write to the target's key. A pool with that right would be open
//! to every peer that has answered one read. So each target gets an MR of its own bytes alone, which
//! ends before the memory comes back.

use std::{collections::VecDeque, mem, os::fd::AsFd, ptr::NonNull};

use pinwise_verbs::{Segment, Source};

use super::{InFlight, is_through};
use crate::{
    Access, Domain, Result,
    gpu::GpuPath,
    memory::{
        parts::{Kind, Memory, Piece},
        registration::{LocalKey, Range, Registration},
        slot::{AccessKind, Slot},
    },
};

/// An MR that lasts up to and including request number `until`.
struct ReadTarget {
    until: u32,
    registration: Registration,
}

/// Registers `len` bytes at `start` for remote writes, and otherwise as `around` is.
///
/// # Safety
///
/// They lie in `slot`. Until the MR has ended they stay mapped, and nothing borrows them.
unsafe fn register(
    slot: &Slot,
    around: &Registration,
    domain: &Domain,
    start: NonNull<u8>,
    len: usize,
) -> Result<Registration> {
    // A GPU's slot keeps no descriptor, and its address means nothing to a card that took a dma-buf.
    let on_gpu = slot.gpu().filter(|it| it.path == GpuPath::DmaBuf);
    let offset = start.addr().get() - slot.start.addr().get();
    let exported = on_gpu.map(|it| it.memory.slice(offset..offset + len)?.export()).transpose()?;
    let source = match (&exported, slot.backing().dma_buf()) {
        (Some(dma_buf), _) => Source::DmaBuf { fd: dma_buf.fd.as_fd(), offset: dma_buf.offset },
        (None, Some((fd, base))) => {
            let first = slot.backing().origin().map_or(slot.start, |origin| origin.start);
            Source::DmaBuf { fd, offset: base + (start.addr().get() - first.addr().get()) as u64 }
        }
        (None, None) => {
            Source::Address { start, host_accessible: slot.access_kind != AccessKind::Device }
        }
    };
    let range = Range { source, start, ..slot.range(len) };
    let options =
        pinwise_verbs::RegionOptions { access: Access::WRITE, address: None, ..around.options() };
    // SAFETY: the caller's promise.
    unsafe { slot.register(domain, range, options) }.map_err(|error| {
        error.context("cannot post the read, whose target this card needs open to remote writes")
    })
}

/// An lkey for `len` bytes at `offset` of `slot` that allows remote writes. An MR that is made for
/// it joins `made`, to last for request `until`.
///
/// # Safety
///
/// As for [`InFlight::open_targets`], of which the bytes are a piece.
unsafe fn open(
    slot: &Slot,
    offset: usize,
    len: usize,
    domain: &Domain,
    until: u32,
    made: &mut VecDeque<ReadTarget>,
) -> Result<LocalKey> {
    // A device's memory is no allocation of ours, so this wraps.
    let start = NonNull::new(slot.start.as_ptr().wrapping_add(offset)).expect("in the slot");
    let in_domain = || slot.registrations().filter(|it| it.domain() == domain.id());
    if let Some(exposed) = in_domain().find(|it| it.takes_remote_writes(start, len)) {
        return Ok(exposed.key_at(start));
    }
    let around = in_domain().next().expect("the list is keyed");
    // SAFETY: nobody can borrow a posted sink, and `retire` ends the MR before it lets go. If the
    // list is not posted, no peer has been told the key, and `made` is dropped.
    let registration = unsafe { register(slot, around, domain, start, len)? };
    let key = registration.key_at(start);
    made.push_back(ReadTarget { until, registration });
    Ok(key)
}

impl<T> InFlight<T> {
    /// Gives `each` the SGEs of `list`, with keys that allow remote writes.
    ///
    /// # Safety
    ///
    /// `list` is a sink that is keyed in `domain`. If this succeeds, it is added next.
    #[inline(never)]
    pub(crate) unsafe fn open_targets(
        &mut self,
        list: &impl Memory,
        domain: &Domain,
        mut each: impl FnMut(Segment),
    ) -> Result<()> {
        let until = self.posted.wrapping_add(1);
        let mut made = VecDeque::new();
        let mut outcome = Ok(());
        list.visit(|Piece(kind)| {
            let (slot, offset, len) = match kind {
                Kind::Owned(slot) => (slot, 0, slot.len()),
                Kind::Shared(span) => (&**span.slot, span.offset, span.len),
                Kind::Borrowed(_) => return,
            };
            if len != 0 && outcome.is_ok() {
                // SAFETY: the caller's promise.
                let opened = unsafe { open(slot, offset, len, domain, until, &mut made) };
                outcome = opened.map(|LocalKey { address, key, .. }| {
                    each(Segment { address, len: len as u32, key });
                });
            }
        });
        outcome?;
        if !made.is_empty() {
            self.targets.get_or_insert_default().0.append(&mut made);
        }
        Ok(())
    }

    /// Ends the MRs of the requests up to and including `last`.
    #[inline(never)]
    pub(super) fn close_targets(&mut self, last: u32) {
        let Some(targets) = &mut self.targets else { return };
        while let Some(mut target) = targets.0.pop_front_if(|it| is_through(it.until, last)) {
            if target.registration.end().is_ok() {
                continue;
            }
            // The peer may still write to that memory, so it never comes back.
            mem::forget(self.records.buffers_of(target.until).map(mem::take));
            self.holds.leak_all();
            mem::forget(target);
        }
        // The list's room is charged only with its MRs.
        if targets.0.is_empty() {
            self.targets = None;
        }
    }
}

/// A queue's MRs, in the order of their requests.
#[derive(Default)]
pub(super) struct ReadTargets(VecDeque<ReadTarget>);
