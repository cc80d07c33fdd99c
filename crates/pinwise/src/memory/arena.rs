//! Many buffers in one mapping.
//!
//! An arena owns a mapping and at most one MR for each PD that it was given, and hands out ranges
//! under a lock. Its `unsafe` code rests on those ranges being disjoint, and on the MRs ending
//! before the unmapping.

use std::{
    fmt,
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard},
};

use pinwise_base::sync::lock;

use super::{
    Buffer, Pages, RegionOptions,
    extents::{Extents, slot_for},
    headers::Headers,
    mapping::Mapping,
    page_size,
    registration::{Range, Registration, end_all},
    slot::{AccessKind, Backing, Slot, SlotRef},
};
use crate::{
    Access, ByteSize, Charge, Domain, Error, ErrorKind, Features, Owner, Result,
    budget::{Cost, Counter},
};

/// One mapping, usually one MR, that holds many buffers with no descriptor or SysV id for any of
/// them.
///
/// Register the arena as a whole and its buffers can be posted at no further cost, or leave it
/// unregistered and [register](Buffer::register) or [expose](Buffer::expose) each buffer. A dropped
/// buffer's room is used again. Clones share the arena, and it is unmapped when they and its
/// buffers are all gone.
///
/// Each buffer has a header of about 200 bytes on the heap, which is charged to the arena's owner
/// too. Where the budget has no room for that, an arena of base pages that no device pins pays with
/// pages of its own that it has never touched, and so holds fewer buffers.
///
/// ```
/// use pinwise::{Arena, Device, Pages};
///
/// # fn main() -> pinwise::Result<()> {
/// let device = Device::open("soft")?;
/// let arena = Arena::builder(1000 * Arena::slot_size(8192))
///     .pages(Pages::Transparent)
///     .register(device.domain())
///     .build()?;
/// let buffers = (0..1000).map(|_| arena.take_zeroed(8192)).collect::<Result<Vec<_>, _>>()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Arena(Arc<Shared>);

struct Shared {
    registrations: Vec<Registration>,
    capacity: usize,
    /// Guards which ranges are handed out. Taking and dropping a buffer lock it; posting does not.
    room: Mutex<Room>,
    mapping: Mapping,
    owner: Owner,
}

struct Room {
    free: Extents,
    /// Bytes from here on were never handed out, and so are still zero.
    untouched: usize,
    headers: Headers,
}

/// The settings of an [`Arena`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ArenaBuilder {
    len: usize,
    pages: Pages,
    node: Option<u32>,
    domains: Vec<(Domain, RegionOptions)>,
    owner: Option<Owner>,
}

impl ArenaBuilder {
    /// The pages behind it; base pages by default. The mapping is rounded up to whole pages once,
    /// for all of its buffers.
    pub fn pages(mut self, pages: Pages) -> Self {
        self.pages = pages;
        self
    }

    /// Takes its pages from this NUMA node, and from others only when that one is full.
    pub fn numa_node(mut self, node: u32) -> Self {
        self.node = Some(node);
        self
    }

    /// Registers all of it as one MR of `domain` (`ibv_reg_mr`), with no remote access.
    ///
    /// On a card that pins it. Call this again for further domains or devices.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(self, domain: &Domain) -> Self {
        self.register_with(domain, RegionOptions::new())
    }

    /// As [`register`](Self::register), with the registration's attributes.
    pub fn register_with(mut self, domain: &Domain, options: RegionOptions) -> Self {
        self.domains.push((domain.clone(), options));
        self
    }

    /// Who is charged for it. By default that is the owner of the first domain that it is
    /// registered with, or else the one named `program` in the [process's
    /// budget](crate::Budget::process).
    pub fn owner(mut self, owner: &Owner) -> Self {
        self.owner = Some(owner.clone());
        self
    }

    /// Charges, maps and registers it. If huge pages are short, the error gives their size, how
    /// many are needed and free, and the command that adds them.
    pub fn build(self) -> Result<Arena> {
        let first = self.domains.first().map(|(domain, _)| domain.owner());
        let owner = self.owner.as_ref().or(first).unwrap_or_else(|| Owner::program()).clone();
        let capacity = self.len.checked_next_multiple_of(page_size()).unwrap_or(usize::MAX);
        let pins = |(domain, options): &&(Domain, RegionOptions)| {
            domain.supports(Features::PINS_MEMORY)
                && !options.resolve(Access::empty(), false).on_demand
        };
        let pinned = capacity.saturating_mul(self.domains.iter().filter(pins).count());
        let escalate = |error| owner.escalate(error, Cost { pinned, ..Cost::default() }, &[]);
        let mapping = Mapping::new(self.len, self.pages, self.node, &owner).map_err(escalate)?;
        Arena::assemble(mapping, capacity, self.domains, owner.clone()).map_err(escalate)
    }
}

/// A range of an arena that is its holder's alone, until this is dropped.
pub(super) struct Piece {
    arena: Arena,
    offset: usize,
    len: usize,
    is_fresh: bool,
}

impl Piece {
    pub(super) fn arena(&self) -> &Arena {
        &self.arena
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        // SAFETY: the offset lies in the mapping.
        unsafe { self.arena.0.mapping.start().add(self.offset) }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Whether nobody had it before, so that it came as zeros.
    pub(super) fn is_fresh(&self) -> bool {
        self.is_fresh
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.arena.0.room().free.give(self.offset, self.len);
    }
}

impl Arena {
    /// Registers the first `capacity` bytes of a new mapping, which are whole base pages.
    pub(super) fn assemble(
        mapping: Mapping,
        capacity: usize,
        domains: impl IntoIterator<Item = (Domain, RegionOptions)>,
        owner: Owner,
    ) -> Result<Self> {
        assert!(capacity <= mapping.len());
        let room = Mutex::new(Room {
            free: Extents::new(capacity),
            untouched: 0,
            headers: Headers::new(capacity),
        });
        let mut shared = Shared { registrations: Vec::new(), capacity, room, mapping, owner };
        let range = Range::host(shared.mapping.start(), capacity, false);
        for (domain, options) in domains {
            let options = options.resolve(Access::empty(), false);
            // SAFETY: `Shared` ends its registrations before it unmaps, and peers are granted
            // nothing.
            let registration =
                unsafe { Registration::new(&domain.charged_to(&shared.owner), range, options)? };
            shared.registrations.push(registration);
        }
        Ok(Self(Arc::new(shared)))
    }

    /// The lowest free range that fits, as it was left.
    pub(super) fn cut(&self, len: usize, align: usize) -> Option<Piece> {
        let mut room = self.0.room();
        let offset = room.free.take(len, align)?;
        let is_fresh = offset >= room.untouched;
        room.untouched = room.untouched.max(offset + len);
        Some(Piece { arena: self.clone(), offset, len, is_fresh })
    }

    /// The bytes in pieces and buffers.
    pub(super) fn handed_out(&self) -> usize {
        self.0.capacity - self.0.room().free.free()
    }

    pub(super) fn registrations(&self) -> &[Registration] {
        &self.0.registrations
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.0.is_anonymous()
    }

    pub(super) fn mapping_charge(&self) -> Option<&Charge> {
        self.0.mapping.charge()
    }

    /// An arena of at least `len` bytes of base pages, registered with `domain`.
    pub fn new(domain: &Domain, len: usize) -> Result<Self> {
        Self::builder(len).register(domain).build()
    }

    /// A builder for an arena of at least `len` bytes.
    pub fn builder(len: usize) -> ArenaBuilder {
        ArenaBuilder { len, node: None, pages: Pages::Base, domains: Vec::new(), owner: None }
    }

    /// The room that a buffer of `len` bytes takes: whole cache lines, or from a page up, whole
    /// base pages. An arena of `n` times this holds `n` such buffers.
    pub fn slot_size(len: usize) -> usize {
        slot_for(len, page_size()).map_or(usize::MAX, |(size, _)| size)
    }

    /// A buffer of `len` zeros, whose capacity is its whole [slot](Self::slot_size). One of a page
    /// or more starts on a page. An arena never grows and cannot be waited for, so when it is full
    /// this fails with [`ErrorKind::SystemLimit`]. With no room for the buffer's header it fails as
    /// any charge does.
    pub fn take_zeroed(&self, len: usize) -> Result<Buffer> {
        let mut room = self.0.room();
        // A full arena pays for no header, and says that it is full.
        while !room.headers.has_room() && room.free.has_slot(len, page_size()) {
            drop(room);
            self.0.pay_for_headers()?;
            room = self.0.room();
        }
        let placed = slot_for(len, page_size())
            .and_then(|(size, align)| Some((room.free.take(size, align)?, size)));
        let Some((offset, size)) = placed else {
            let len = ByteSize::from(len);
            let capacity = ByteSize::from(self.0.capacity);
            let free = ByteSize::from(room.free.free());
            let largest = ByteSize::from(room.free.largest());
            let message = format!(
                "cannot take {len} from an arena of {capacity}: {free} is free, at most {largest} \
                 in one piece"
            );
            return Err(
                Error::new(ErrorKind::SystemLimit, message).with_help("make the arena larger")
            );
        };
        // Fresh pages are zero already, and clearing them would make them resident.
        let used_before = room.untouched.saturating_sub(offset).min(size);
        room.untouched = room.untouched.max(offset + size);
        room.headers.add();
        drop(room);
        self.0.owner.count(Counter::InUse, size);
        // SAFETY: the range lies in the mapping, which the slot keeps alive, and was free: it is
        // nobody else's until the slot is reclaimed, and no key for peers covers it.
        let mut buffer = unsafe {
            let start = self.0.mapping.start().add(offset);
            start.write_bytes(0, used_before);
            Buffer::from_slot_unchecked(SlotRef::new(
                start,
                size,
                AccessKind::Private,
                self.0.clone(),
            ))
        };
        buffer.set_len(len)?;
        Ok(buffer)
    }

    /// The bytes that it can hand out: what was asked, rounded up to base pages.
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// The size of its mapping: whole pages of [`page_size`](Self::page_size).
    pub fn mapped(&self) -> usize {
        self.0.mapping.len()
    }

    /// Whether no buffer or clone refers to it.
    pub(super) fn is_unused(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// The size of its pages.
    pub fn page_size(&self) -> usize {
        self.0.mapping.page()
    }
}

impl Shared {
    fn room(&self) -> MutexGuard<'_, Room> {
        lock(&self.room)
    }

    /// Pays for one more page of headers. The budget may free idle memory for it, so no lock is
    /// held.
    #[cold]
    fn pay_for_headers(&self) -> Result<()> {
        let page = page_size();
        let paid = self.owner.charge_records(page, "the headers of an arena's buffers");
        let mut room = self.room();
        match (paid, &mut room.headers.charge) {
            (Ok(more), Some(charge)) => charge.absorb(more),
            (Ok(first), none) => *none = Some(first),
            (Err(error), _) => {
                if !self.forfeit_page(&mut room) {
                    drop(room);
                    let least =
                        Cost { mapped: self.mapping.len(), queues: page, ..Cost::default() };
                    return Err(self.owner.escalate(error, least, &[]));
                }
            }
        }
        Ok(())
    }

    /// Takes the arena's last free page out of use, so that its charge can pay for headers. That is
    /// honest only for a page that is not resident: one that was never touched, pinned or huge.
    fn forfeit_page(&self, room: &mut Room) -> bool {
        let page = page_size();
        let end = self.capacity - room.headers.forfeited * page;
        let is_resident =
            self.mapping.page() > page || self.registrations.iter().any(|region| region.pins);
        if is_resident || end < room.untouched + page || !room.free.take_before(end, page) {
            return false;
        }
        room.headers.forfeited += 1;
        true
    }
}

impl Backing for Shared {
    fn registrations(&self) -> &[Registration] {
        &self.registrations
    }

    fn is_anonymous(&self) -> bool {
        self.mapping.is_anonymous()
    }

    fn mapping_charge(&self) -> Option<&Charge> {
        self.mapping.charge()
    }

    fn reclaim(&self, slot: Box<Slot>) {
        let offset = slot.start.addr().get() - self.mapping.start().addr().get();
        let page = page_size();
        let mut room = self.room();
        room.free.give(offset, slot.capacity);
        let mut spare = room.headers.remove();
        // Pages that stood in for a charge go back to the arena first, and the rest is refunded.
        while spare > 0 && room.headers.forfeited > 0 {
            let start = self.capacity - room.headers.forfeited * page;
            room.free.give(start, page);
            room.headers.forfeited -= 1;
            spare -= 1;
        }
        // Refunding wakes waiters, whose wakers may do anything, so that comes after the lock.
        let refund =
            room.headers.charge.as_mut().filter(|_| spare > 0).map(|it| it.split(spare * page));
        drop(room);
        drop(refund);
        self.owner.uncount(Counter::InUse, slot.capacity);
        // A waiter may have been refused a header.
        self.owner.budget().wake();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A device that will not deregister may still reach the pages, so they stay mapped for
        // good.
        if !end_all(&mut self.registrations) {
            self.mapping.leak();
            std::mem::forget(std::mem::take(&mut self.registrations));
        }
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("capacity", &self.capacity())
            .field("page_size", &self.page_size())
            .finish()
    }
}
