//! Exclusive memory: the one kind of buffer that can be a `&mut [u8]`.
//!
//! Every `unsafe` block here rests on the invariant of [`Buffer`]. Only registering and exposing
//! reach a device or the budget.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    slice,
};

use bytes::buf::UninitSlice;

use super::{
    Assembly, Exposed, Frozen, RegionOptions,
    pool::ThinPointer,
    slot::{AccessKind, Slot, SlotRef},
};
use crate::{Access, Domain, Error, Refused, Result};

/// Memory with one owner, who sees it as `&mut [u8]`. To be posted it must lie in an MR.
///
/// Posting a buffer gives it away, and its [`Completion`](crate::Completion) gives it back. A send,
/// write or read moves its [length](Self::set_len); a receive may fill its whole
/// [capacity](Self::capacity), and sets the length to what arrived.
///
/// Buffers come from a [`Pool`](crate::Pool) or an [`Arena`](crate::Arena), or from memory that is
/// handed over:
///
/// ```
/// # fn main() -> pinwise::Result<()> {
/// let device = pinwise::Device::open("soft")?;
/// let mut buffer = pinwise::Buffer::from(vec![0; 4096]);
/// buffer.register(device.domain())?;
/// buffer.copy_from(b"hello")?;
/// assert_eq!((&buffer[..], buffer.capacity()), (&b"hello"[..], 4096));
/// # Ok(()) }
/// ```
// Invariant: the only reference to an `AccessKind::Private` slot that no peer can reach.
pub struct Buffer(SlotRef);

impl Buffer {
    /// Makes `slot` a buffer if nothing else refers to it and its bytes are private.
    ///
    /// # Safety
    ///
    /// No peer can reach the slot.
    pub(super) unsafe fn from_slot(mut slot: SlotRef) -> Result<Self, SlotRef> {
        // A request in flight holds a reference too, so this fails while a device may use the
        // bytes.
        match slot.get_mut() {
            Some(Slot { access_kind: AccessKind::Private, .. }) => Ok(Self(slot)),
            _ => Err(slot),
        }
    }

    /// # Safety
    ///
    /// The type's invariant holds for `slot`.
    #[inline]
    pub(super) unsafe fn from_slot_unchecked(slot: SlotRef) -> Self {
        Self(slot)
    }

    /// Frees the slot of a pool's idle buffer, which dropping would only return to the pool.
    pub(super) fn destroy(self) {
        assert!(!self.0.has_own_registrations());
        // SAFETY: a buffer is its slot's only reference, and the rest was just checked.
        unsafe { self.0.destroy() }
    }

    #[inline]
    pub(super) fn slot(&self) -> &Slot {
        &self.0
    }

    #[inline]
    pub(super) fn slot_mut(&mut self) -> &mut Slot {
        // SAFETY: a buffer is its slot's only reference.
        unsafe { self.0.get_unchecked_mut() }
    }

    /// The most that it can hold: its whole slot, rounding included.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Sets how many bytes are in use. Growing uncovers the last message received and what this
    /// holder has put there since, and beyond that zeros: never what an earlier holder or peer
    /// left.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(self.too_long(len));
        }
        let slot = self.slot_mut();
        // SAFETY: the length was just checked, and a buffer's bytes are its holder's alone.
        unsafe { slot.contents.resize(slot.start, len) };
        Ok(())
    }

    /// Shortens it to at most `len` bytes, and forgets the rest: growing it again uncovers zeros.
    ///
    /// With [unbounded windows](crate::Features::UNBOUNDED_WINDOWS), that lets a loan use the
    /// cached MR of the whole slot. Bytes that are kept beyond the length call for an MR of exactly
    /// that length.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.slot_mut().contents.truncate(len);
    }

    /// Appends `bytes`.
    #[inline]
    pub fn extend_from(&mut self, bytes: &[u8]) -> Result<()> {
        // No slice is longer than `isize::MAX`, so the sum cannot overflow.
        let end = self.len() + bytes.len();
        if end > self.capacity() {
            return Err(self.too_long(end));
        }
        let slot = self.slot_mut();
        // SAFETY: the length was just checked, and a buffer's bytes are its holder's alone.
        unsafe { slot.contents.append(slot.start, bytes) };
        Ok(())
    }

    #[cold]
    fn too_long(&self, len: usize) -> Error {
        let message = format!("{len} bytes do not fit a buffer of {}", self.capacity());
        Error::invalid_input(message)
    }

    /// Replaces its contents and length with `bytes`.
    #[inline]
    pub fn copy_from(&mut self, bytes: &[u8]) -> Result<()> {
        // Checked here as well as in `extend_from`, so that a refusal leaves the length as it was.
        if bytes.len() > self.capacity() {
            return Err(self.too_long(bytes.len()));
        }
        self.set_len(0)?;
        self.extend_from(bytes)
    }

    /// Gives it an MR in `domain` (`ibv_reg_mr`) with no remote access, so that it can be posted
    /// there.
    ///
    /// It costs nothing if the buffer or its arena is registered there already. One buffer can be
    /// registered with several domains and devices. Its MRs are deregistered when it is dropped.
    #[doc(alias("ibv_reg_mr", "MR", "ibv_mr", "lkey"))]
    pub fn register(&mut self, domain: &Domain) -> Result<()> {
        self.register_with(domain, RegionOptions::new())
    }

    /// As [`register`](Self::register), with the attributes for a new registration.
    pub fn register_with(&mut self, domain: &Domain, options: RegionOptions) -> Result<()> {
        // An empty piece makes no SGE, and so needs no lkey.
        if self.capacity() == 0 || self.0.key(domain.id()).is_some() {
            return Ok(());
        }
        // The MR has local write access and covers the whole capacity, as a receive may fill it
        // all.
        let options = options.resolve(Access::empty(), false);
        // SAFETY: the slot ends its registrations before it lets go of the memory, and peers are
        // granted nothing.
        let registration =
            unsafe { self.0.register(domain, self.0.range(self.capacity()), options)? };
        self.slot_mut().push(registration);
        Ok(())
    }

    /// Makes it read-only, so that it can be shared and posted many times at once.
    #[inline]
    pub fn freeze(self) -> Frozen {
        Frozen::new(self.0)
    }

    /// Lets several reads or receives fill ranges of its bytes in use.
    #[inline]
    pub fn assemble(self) -> Assembly {
        Assembly::new(self.0)
    }

    /// Registers its bytes in use as an MR with remote access (`ibv_reg_mr`), under an rkey of
    /// their own.
    ///
    /// All peers of `domain` can use that rkey. The bytes may also be posted on that domain's
    /// connections.
    #[doc(alias("ibv_reg_mr", "rkey"))]
    pub fn expose(self, domain: &Domain, access: Access) -> Result<Exposed, Refused<Self>> {
        self.expose_with(domain, access, RegionOptions::new())
    }

    /// As [`expose`](Self::expose), with the registration's attributes.
    pub fn expose_with(
        self,
        domain: &Domain,
        access: Access,
        options: RegionOptions,
    ) -> Result<Exposed, Refused<Self>> {
        let source = pinwise_verbs::Source::Address { start: self.0.start, host_accessible: true };
        // SAFETY: the buffer is given up, so its slot is unshared and no slice of it is left.
        unsafe { Exposed::new(self.0, source, domain, access, options) }
            // A refused slot has no new MR, so no peer can reach it and it is a buffer again.
            .map_err(|refused| Refused::new(refused.error, Self(refused.value)))
    }
}

impl ThinPointer for Buffer {
    #[inline]
    fn into_raw(self) -> NonNull<()> {
        self.0.into_raw()
    }

    #[inline]
    unsafe fn from_raw(pointer: NonNull<()>) -> Self {
        // SAFETY: the caller's promise: it was a buffer.
        Self(unsafe { SlotRef::from_raw(pointer) })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours alone, and `len` is within the capacity.
        unsafe { slice::from_raw_parts(self.0.start.as_ptr(), self.0.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len()) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends within its [capacity](Buffer::capacity), which does not grow: `put_slice` panics beyond
/// it. The spare room can only be written, so nothing is cleared and no stale byte shows.
// SAFETY: `chunk_mut` is exactly the `remaining_mut` bytes after the length, and `advance_mut` moves
// the length over them.
unsafe impl bytes::BufMut for Buffer {
    #[inline]
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.len()
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        let room = self.remaining_mut();
        // SAFETY: the range lies in the slot, whose bytes are ours alone. They stay initialised, as
        // an `UninitSlice` takes only initialised bytes.
        unsafe { UninitSlice::from_raw_parts_mut(self.0.start.as_ptr().add(self.len()), room) }
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        let room = self.remaining_mut();
        assert!(count <= room, "cannot advance by {count} bytes in a buffer with room for {room}");
        // SAFETY: they fit, and the caller promises to have written them.
        unsafe { self.slot_mut().contents.advance(count) };
    }
}

/// With no copy. The memory goes back to its pool or arena when the last `Bytes` is dropped.
impl From<Buffer> for bytes::Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.0.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}
