//! Memory that is lent to a peer, out of everyone else's reach until the peer's key has ended.
//!
//! The key is the rkey of a type-2 MW, or of an MR that is made for the loan. This module makes and
//! ends those MRs. The worker posts the bindings and invalidations, and says when they have
//! completed.

use std::mem;

use pinwise_verbs::{Binding, Window};

use super::{
    Buffer, Exposed, Frozen, RegionOptions, Remote,
    cache::Lease,
    in_flight::BufferChain,
    registration::{Range, Registration},
    slot::Slot,
};
use crate::{Access, Charge, Domain, Features, Result, device::DomainId};

/// The most that mlx5 binds a window to. A binding that a device refuses ends its connection.
pub(super) const LONGEST_WINDOW: usize = 1 << 31;

/// Clearing this much slack beside a short loan takes about as long as a registration.
const LONGEST_SLACK: usize = 1 << 20;

/// What is lent.
pub(crate) enum LentMemory {
    Buffer(Buffer),
    /// For reading only.
    Frozen(Frozen),
    /// Through a window only.
    Exposed(Exposed),
}

impl LentMemory {
    /// Its slot, and its offset and length there.
    fn range(&self) -> (&Slot, usize, usize) {
        match self {
            Self::Buffer(buffer) => (buffer.slot(), 0, buffer.len()),
            Self::Frozen(frozen) => {
                let span = frozen.span();
                (span.slot, span.offset, span.len)
            }
            Self::Exposed(exposed) => {
                let span = exposed.span();
                (span.slot, span.offset, span.len)
            }
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.range().2
    }

    /// Frozen memory is never writable, whatever was asked.
    fn rights(&self, access: Access) -> Access {
        match self {
            Self::Buffer(_) | Self::Exposed(_) => access,
            Self::Frozen(_) => access & Access::READ,
        }
    }

    /// Its registration in `domain` that takes windows, unless it has none or is too long for one.
    fn bindable(&self, domain: DomainId) -> Option<&Registration> {
        let (slot, _, len) = self.range();
        let fits = |it: &&Registration| it.domain() == domain && it.is_bindable();
        slot.registrations().find(fits).filter(|_| len <= LONGEST_WINDOW)
    }

    /// Whether it can be lent through a window in `domain`.
    pub(crate) fn takes_window(&self, domain: DomainId) -> bool {
        self.bindable(domain).is_some()
    }

    /// Sees to it that a window over it in `domain` shows nothing else. It must
    /// [take a window](Self::takes_window) there.
    pub(crate) fn confine(&mut self, domain: &Domain) -> Result<Confinement> {
        if !domain.supports(Features::UNBOUNDED_WINDOWS) {
            return Ok(Confinement(None));
        }
        let (slot, offset, len) = self.range();
        // An MR of the whole slot serves the next loan too, whatever its length. That will do where
        // all the rest of the slot is zeros, or can be made so.
        let is_whole = offset == 0
            && !matches!(self, Self::Exposed(_))
            && slot.capacity - len <= len.max(LONGEST_SLACK)
            // SAFETY: the bytes are frozen, or those of our buffer.
            && unsafe { slot.contents.is_blank_from(slot.start, len) };
        let reach = if is_whole { slot.capacity } else { len };
        let around = self.bindable(domain.id()).expect("the memory takes a window");
        // SAFETY: a bindable registration of a buffer, frozen or not, covers its capacity, and
        // one of exposed memory covers its slices.
        let lease = unsafe { around.confine(slot, domain, slot.start.add(offset), reach)? };
        if is_whole {
            // SAFETY: only writable memory is bindable.
            unsafe { slot.contents.scrub(slot.start, slot.capacity) };
            if let Self::Buffer(buffer) = self {
                buffer.slot_mut().contents.disown_slack();
            }
        }
        Ok(Confinement(lease))
    }

    /// What a window over it in `domain` is bound to, and the peer's address for it.
    pub(crate) fn binding<'a>(
        &'a self,
        domain: DomainId,
        confinement: &'a Confinement,
        access: Access,
    ) -> (Binding<'a>, u64) {
        let (slot, offset, len) = self.range();
        let registration = match &confinement.0 {
            Some(lease) => lease.registration(),
            None => self.bindable(domain).expect("the memory takes a window"),
        };
        // SAFETY: the offset lies in the slot.
        registration.binding(unsafe { slot.start.add(offset) }, len, self.rights(access))
    }
}

/// The MR that keeps a window's key from reaching beyond the lent memory, on a device that needs
/// one.
pub(crate) struct Confinement(Option<Lease>);

/// A type-2 window, with the charge for itself and for the records of one loan at a time.
pub(crate) struct LoanWindow {
    pub(crate) raw: Box<dyn Window>,
    pub(crate) _records: Charge,
}

enum Key {
    Window { window: LoanWindow, _confinement: Confinement },
    Region(Registration),
    Ended,
}

/// Lent memory, and the rkey that opens it. Dropping it ends the rkey, or if that fails leaks the
/// memory.
pub(crate) struct Grant {
    memory: Option<LentMemory>,
    key: Key,
}

impl Grant {
    /// Memory that `window` is bound to, or may come to be.
    pub(crate) fn by_window(
        memory: LentMemory,
        window: LoanWindow,
        confinement: Confinement,
    ) -> Self {
        Self { memory: Some(memory), key: Key::Window { window, _confinement: confinement } }
    }

    /// Opens `memory` through a registration of its own, or gives it back. The loan's `records` are
    /// charged with it.
    pub(crate) fn by_registration(
        memory: LentMemory,
        domain: &Domain,
        access: Access,
        records: usize,
    ) -> Result<(Self, Remote), (crate::Error, LentMemory)> {
        let (slot, offset, len) = memory.range();
        // The memory is looked at only after a completion, so its bytes may land in any order.
        let options = RegionOptions::new().relaxed_ordering(true);
        let options =
            options.resolve(memory.rights(access), matches!(memory, LentMemory::Frozen(_)));
        // SAFETY: the range lies in the slot. The grant keeps the memory until the registration has
        // ended, lends out no reference to a buffer, and lets peers only read frozen memory.
        let registered = unsafe {
            let range = Range::host(slot.start.add(offset), len, slot.range(len).foreign);
            slot.register(domain, Range { records, ..range }, options)
        };
        match registered {
            Ok(registration) => {
                let keys = *registration.keys();
                let grant = Self { memory: Some(memory), key: Key::Region(registration) };
                Ok((grant, Remote::new(keys.remote_address, keys.remote_key, len)))
            }
            Err(error) => Err((error, memory)),
        }
    }

    /// Whether a peer may still reach the memory.
    pub(crate) fn is_open(&self) -> bool {
        !matches!(self.key, Key::Ended)
    }

    pub(crate) fn has_window(&self) -> bool {
        matches!(self.key, Key::Window { .. })
    }

    /// Ends the key by destroying its window or registration. A window's binding must have been
    /// carried out by now, or never will be.
    pub(crate) fn end(&mut self) -> Result<()> {
        match &mut self.key {
            Key::Window { window, .. } => window.raw.deallocate()?,
            Key::Region(registration) => registration.end()?,
            Key::Ended => {}
        }
        self.key = Key::Ended;
        Ok(())
    }

    /// Gives the window up for another loan.
    ///
    /// # Safety
    ///
    /// A completion has shown that its key is invalidated.
    pub(crate) unsafe fn invalidated(&mut self) -> Option<LoanWindow> {
        if !self.has_window() {
            return None;
        }
        match mem::replace(&mut self.key, Key::Ended) {
            Key::Window { window, .. } => Some(window),
            _ => None,
        }
    }

    /// Ends the key if need be, and returns the buffer, if it was one.
    pub(crate) fn into_buffer(mut self) -> Result<BufferChain> {
        self.end()?;
        let mut chain = BufferChain::default();
        if let Some(LentMemory::Buffer(buffer)) = self.memory.take() {
            chain.push(buffer);
        }
        Ok(chain)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if self.end().is_err() {
            // The peer may still reach the memory, so neither it nor its key is ever freed.
            mem::forget(self.memory.take());
            mem::forget(mem::replace(&mut self.key, Key::Ended));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Arena, Budget, Device};

    #[test]
    fn a_loan_of_over_2_gib_takes_no_window() {
        let device = Device::open("soft").unwrap().charged_to(&Budget::new(usize::MAX).owner("a"));
        // It is mapped, and never touched.
        let arena = Arena::new(device.domain(), LONGEST_WINDOW + 1).unwrap();
        let mut memory = LentMemory::Buffer(arena.take_zeroed(LONGEST_WINDOW + 1).unwrap());
        assert!(!memory.takes_window(device.domain().id()));
        if let LentMemory::Buffer(buffer) = &mut memory {
            buffer.set_len(LONGEST_WINDOW).unwrap();
        }
        assert!(memory.takes_window(device.domain().id()));
    }
}
