//! What a take does when its own free list is empty: look in other shards, then add a slab or an
//! arena.
//!
//! This is the slow path. It charges the budget, maps and registers, and never under the pool's
//! lock.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    Core, Inventory, SlabEntry, arenas,
    free_list::Tier,
    slab::{Placement, Shape, Slab},
    thread_shard,
};
use crate::{
    Arena, Buffer, ByteSize, Charge, Error, ErrorKind, Pages, Result,
    budget::{Cost, Counter, IdleMemory, attempt},
    memory::{page_size, pages::System},
};

impl Inventory {
    /// `len` bytes from the oldest arena that has them.
    fn cut(&mut self, class: usize, len: usize) -> Option<Placement> {
        let full = &mut self.classes[class].full_arenas;
        while let Some((generation, arena)) = self.arenas.get(*full) {
            if let Some(piece) = arena.cut(len, page_size()) {
                return Some(Placement { generation: *generation, piece });
            }
            *full += 1;
        }
        None
    }

    fn add(&mut self, arena: Arena) {
        self.generations += 1;
        self.arenas.push((self.generations, arena));
    }

    pub(super) fn mapped(&self) -> usize {
        self.arenas.iter().map(|(_, arena)| arena.mapped()).sum()
    }
}

impl Core {
    #[cold]
    pub(super) fn take_slowly(self: &Arc<Self>, class: usize) -> Result<Buffer> {
        let far = |tier| self.free_lists.take_far(thread_shard(), class, tier);
        if let Some(buffer) = far(Tier::Active) {
            return Ok(buffer);
        }
        let buffer = match far(Tier::Spare).or_else(|| self.take_exhaustively(class)) {
            Some(buffer) => buffer,
            None if self.is_fixed => return Err(self.exhausted(class)),
            // Failing takes time, in which a buffer may have come back.
            None => self
                .grow(class)
                .or_else(|error| self.take_exhaustively(class).ok_or(error))
                .map_err(|error| {
                    let size = ByteSize::from(self.classes.sizes()[class]);
                    error.context(format_args!("no buffer of {size} is idle in the pool"))
                })?,
        };
        // Demand has reached this slab, so it is no longer one to empty.
        Slab::of(&buffer).set_tier(Tier::Active);
        Slab::of(&buffer).leaving.store(false, Relaxed);
        Ok(buffer)
    }

    fn take_exhaustively(&self, class: usize) -> Option<Buffer> {
        // Ageing holds this lock while it has buffers withdrawn from the free lists.
        let _inventory = self.inventory();
        self.free_lists.take_exhaustively(class)
    }

    fn exhausted(&self, class: usize) -> Error {
        let size = ByteSize::from(self.classes.sizes()[class]);
        let slots = self.inventory().classes[class].slots;
        let message = format!("cannot take a buffer of {size}: the pool's {slots} are all in use");
        Error::new(ErrorKind::OverBudget, message)
            .with_help("wait for one with `Pool::take_timeout`, or fix the pool at more")
    }

    /// Adds a slab to the class, and returns one of its buffers.
    fn grow(self: &Arc<Self>, class: usize) -> Result<Buffer> {
        let shape = Shape::step(self.classes.sizes()[class], page_size());
        self.add_slab(class, shape)
            .map_err(|error| self.escalate(error, shape.len, shape.headers()))
    }

    fn add_slab(self: &Arc<Self>, class: usize, shape: Shape) -> Result<Buffer> {
        let headers = self.source.pay_for_headers(shape)?;
        let cut = || self.inventory().cut(class, shape.len);
        // What other classes leave idle here is cheaper than anyone else's idle memory.
        let make_room = || {
            self.free_idle_slabs(usize::MAX);
            cut().or_else(|| {
                self.release(usize::MAX);
                None
            })
        };
        // Another thread may have made room in an arena while this one was being refused.
        let extend = || self.extend(class, shape).or_else(|error| cut().ok_or(error));
        let free_then_extend = || attempt::releasing(make_room).map_or_else(extend, Ok);
        let place = match cut() {
            Some(place) => place,
            None if self.source.room() < shape.len => free_then_extend()?,
            // The budget does not know how many huge pages the system has left.
            None if self.source.pages != Pages::Base => extend().or_else(|_| free_then_extend())?,
            None => extend()?,
        };
        Ok(self.open(class, self.insert_slab(class, shape, place, headers)))
    }

    /// Returns one buffer of a new slab, and puts the rest in the free lists.
    fn open(&self, class: usize, buffers: Vec<Buffer>) -> Buffer {
        let mut buffers = buffers.into_iter();
        let first = buffers.next().expect("a slab has a slot");
        self.put_idle(class, buffers);
        // Someone may have been refused the memory that now lies idle here.
        self.source.owner.budget().wake();
        first
    }

    /// A buffer in an arena older than `generation`: one that ageing keeps anyway, or else from
    /// room that is free there. Moving can wait, so it pushes out nobody's idle memory.
    #[cold]
    pub(super) fn take_older(self: &Arc<Self>, class: usize, generation: u64) -> Option<Buffer> {
        let idle = self.free_lists.take_far(thread_shard(), class, Tier::Active);
        idle.filter(|idle| Slab::of(idle).generation < generation).or_else(|| {
            let shape = Shape::step(self.classes.sizes()[class], page_size());
            if self.source.owner.available() < shape.headers() {
                return None;
            }
            let place = self
                .inventory()
                .cut(class, shape.len)
                .filter(|place| place.generation < generation)?;
            let headers = self.source.pay_for_headers(shape).ok()?;
            Some(self.open(class, self.insert_slab(class, shape, place, headers)))
        })
    }

    /// Adds an arena, and cuts room for a slab.
    fn extend(&self, class: usize, shape: Shape) -> Result<Placement> {
        let mapped = self.inventory().mapped();
        let len = arenas::step(mapped, shape.len, self.source.room());
        let arena = match self.source.arena(mapped, len) {
            // The kernel and the device have limits that the budget cannot see.
            Err(_) if len > shape.len => self.source.arena(mapped, shape.len),
            made => made,
        };
        let arena = arena?;
        let bytes = arena.mapped();
        // The fields are evaluated only for a subscriber, as the name takes the budget's lock.
        tracing::debug!(
            owner = self.source.owner.name(),
            bytes,
            total = mapped + bytes,
            "a pool grew"
        );
        let mut inventory = self.inventory();
        inventory.add(arena);
        Ok(inventory.cut(class, shape.len).expect("the new arena holds a slab"))
    }

    /// Makes a refusal final if an arena for `len` bytes can never fit beside its buffers'
    /// `headers` and the pool's own records.
    pub(super) fn escalate(&self, error: Error, len: usize, headers: usize) -> Error {
        if error.kind() != ErrorKind::OverBudget {
            return error;
        }
        let pages = self.source.pages;
        let Ok(mut layout) = arenas::layout(&System::read(pages), pages, 0, len) else {
            return error;
        };
        // The system may have run out of the smaller huge pages that an arena here already has.
        if layout.len > len {
            for (_, arena) in &self.inventory().arenas {
                if arena.capacity() >= len {
                    layout.len = layout.len.min(arena.mapped());
                }
            }
        }
        let least = Cost { other: headers, ..self.source.cost(layout) };
        self.source.owner.escalate(error, least, &[self.records.held()])
    }

    /// Cuts a new slab into buffers, and lists it with its class.
    fn insert_slab(
        self: &Arc<Self>,
        class: usize,
        shape: Shape,
        place: Placement,
        headers: Charge,
    ) -> Vec<Buffer> {
        let (slab, buffers) = Slab::new(self, Some(class), shape, place, headers);
        let mut inventory = self.inventory();
        let entry = SlabEntry { needed: inventory.last_round, slab };
        let class = &mut inventory.classes[class];
        let at = class.slabs.partition_point(|other| other.slab.rank() < entry.slab.rank());
        class.slabs.insert(at, entry);
        class.slots += shape.slots;
        buffers
    }

    /// Puts buffers of one class in a free list, so that the first is taken first.
    pub(super) fn put_idle(&self, class: usize, buffers: impl DoubleEndedIterator<Item = Buffer>) {
        let mut list = self.free_lists.lock_near(thread_shard(), class);
        for buffer in buffers.rev() {
            list.push(Slab::of(&buffer).tier(), buffer);
        }
    }

    /// Makes all the buffers of a fixed pool, in one arena of `len` bytes.
    pub(super) fn fill(self: &Arc<Self>, shapes: &[Shape], len: usize) -> Result<()> {
        let arena = self.source.arena(0, len)?;
        self.inventory().add(arena);
        for (class, &shape) in shapes.iter().enumerate() {
            let headers = self.source.pay_for_headers(shape)?;
            let place = self.inventory().cut(class, shape.len).expect("the arena holds every slab");
            self.put_idle(class, self.insert_slab(class, shape, place, headers).into_iter());
        }
        Ok(())
    }

    /// An oversize buffer, with a mapping and registrations of its own, which end when it is
    /// dropped.
    #[cold]
    pub(super) fn take_oversize(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let shape = Self::oversize_shape(len)?;
        let escalate = |error| self.escalate(error, shape.len, shape.headers());
        let headers = self.source.pay_for_headers(shape).map_err(escalate)?;
        let arena = self.source.arena(0, shape.len).map_err(escalate)?;
        let size = arena.capacity();
        let piece = arena.cut(size, page_size()).expect("the arena is new");
        self.source.owner.count(Counter::HardWayCalls, 1);
        self.source.owner.count(Counter::HardWayBytes, len);
        let shape = Shape { size, slots: 1, len: size };
        let (_, mut buffers) =
            Slab::new(self, None, shape, Placement { generation: 0, piece }, headers);
        Ok(buffers.remove(0))
    }

    pub(super) fn oversize_shape(len: usize) -> Result<Shape> {
        Shape::exactly(len, 1, page_size())
            .ok_or_else(|| Error::invalid_input(format!("cannot take a buffer of {len} bytes")))
    }
}
