//! What a take does when its own shelf is empty.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    Core, Held, Holdings, home_row,
    slab::{Shape, Slab},
    stock::Tier,
    supply,
};
use crate::{
    Arena, Buffer, ByteSize, Charge, Error, ErrorKind, Pages, Result,
    budget::{Cost, Counter, Idle, attempt},
    memory::{arena::Piece, page_size, pages::System},
};

impl Holdings {
    /// `len` bytes from the oldest arena that has them, with that arena's generation.
    fn cut(&mut self, class: usize, len: usize) -> Option<(u64, Piece)> {
        let full = &mut self.classes[class].full_arenas;
        while let Some((generation, arena)) = self.arenas.get(*full) {
            if let Some(piece) = arena.cut(len, page_size()) {
                return Some((*generation, piece));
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
        let far = |tier| self.stock.take_far(home_row(), class, tier);
        if let Some(buffer) = far(Tier::Active) {
            return Ok(buffer);
        }
        let buffer = match far(Tier::Spare).or_else(|| self.take_surely(class)) {
            Some(buffer) => buffer,
            None if self.is_fixed => return Err(self.exhausted(class)),
            // Failing takes time, in which a buffer may have come back.
            None => self
                .grow(class)
                .or_else(|error| self.take_surely(class).ok_or(error))
                .map_err(|error| {
                    let size = ByteSize::from(self.classes.sizes()[class]);
                    error.context(format_args!("no buffer of {size} is idle in the pool"))
                })?,
        };
        Slab::of(&buffer).set_tier(Tier::Active);
        Slab::of(&buffer).leaving.store(false, Relaxed);
        Ok(buffer)
    }

    fn take_surely(&self, class: usize) -> Option<Buffer> {
        // Ageing holds this lock while it has buffers off the shelves.
        let _holdings = self.holdings();
        self.stock.take_surely(class)
    }

    fn exhausted(&self, class: usize) -> Error {
        let size = ByteSize::from(self.classes.sizes()[class]);
        let slots = self.holdings().classes[class].slots;
        let message = format!("cannot take a buffer of {size}: the pool's {slots} are all in use");
        Error::new(ErrorKind::OverBudget, message)
            .with_help("wait for one with `Pool::take_timeout`, or fix the pool at more")
    }

    /// Adds a slab to the class, and returns one of its buffers.
    fn grow(self: &Arc<Self>, class: usize) -> Result<Buffer> {
        let shape = Shape::step(self.classes.sizes()[class], page_size());
        self.add_slab(class, shape).map_err(|error| self.judge(error, shape.len, shape.headers()))
    }

    fn add_slab(self: &Arc<Self>, class: usize, shape: Shape) -> Result<Buffer> {
        let headers = self.supply.pay_for_headers(shape)?;
        let cut = || self.holdings().cut(class, shape.len);
        // What other classes leave idle here is cheaper than anyone else's idle memory.
        let make_room = || {
            self.free_idle_slabs(usize::MAX);
            cut().or_else(|| {
                self.release(usize::MAX);
                None
            })
        };
        let extend = || self.extend(class, shape).or_else(|error| cut().ok_or(error));
        let squeeze = || attempt::releasing(make_room).map_or_else(extend, Ok);
        let place = match cut() {
            Some(place) => place,
            None if self.supply.room() < shape.len => squeeze()?,
            // The budget does not know how many huge pages the system has left.
            None if self.supply.pages != Pages::Base => extend().or_else(|_| squeeze())?,
            None => extend()?,
        };
        Ok(self.open(class, self.enrol(class, shape, place, headers)))
    }

    /// Shelves a new slab's buffers but one.
    fn open(&self, class: usize, buffers: Vec<Buffer>) -> Buffer {
        let mut buffers = buffers.into_iter();
        let first = buffers.next().expect("a slab has a slot");
        self.restock(class, buffers);
        // Someone may have been refused the memory that now lies idle here.
        self.supply.owner.budget().wake();
        first
    }

    /// A buffer in an arena older than `generation`: one that ageing keeps anyway, or else from room
    /// that is free there. Moving can wait, so it pushes out nobody's idle memory.
    #[cold]
    pub(super) fn take_older(self: &Arc<Self>, class: usize, generation: u64) -> Option<Buffer> {
        let idle = self.stock.take_far(home_row(), class, Tier::Active);
        idle.filter(|idle| Slab::of(idle).generation < generation).or_else(|| {
            let shape = Shape::step(self.classes.sizes()[class], page_size());
            if self.supply.owner.available() < shape.headers() {
                return None;
            }
            let place = self.holdings().cut(class, shape.len).filter(|at| at.0 < generation)?;
            let headers = self.supply.pay_for_headers(shape).ok()?;
            Some(self.open(class, self.enrol(class, shape, place, headers)))
        })
    }

    /// Adds an arena, and cuts room for a slab.
    fn extend(&self, class: usize, shape: Shape) -> Result<(u64, Piece)> {
        let mapped = self.holdings().mapped();
        let len = supply::step(mapped, shape.len, self.supply.room());
        let arena = match self.supply.arena(mapped, len) {
            // The kernel and the device have limits that the budget cannot see.
            Err(_) if len > shape.len => self.supply.arena(mapped, shape.len),
            made => made,
        };
        let arena = arena?;
        let mut holdings = self.holdings();
        holdings.add(arena);
        Ok(holdings.cut(class, shape.len).expect("the new arena holds a slab"))
    }

    /// Makes a refusal final if an arena for `len` bytes can never fit beside its buffers' `headers` and
    /// the pool's own records.
    pub(super) fn judge(&self, error: Error, len: usize, headers: usize) -> Error {
        if error.kind() != ErrorKind::OverBudget {
            return error;
        }
        let pages = self.supply.pages;
        let Ok(mut layout) = supply::layout(&System::read(pages), pages, 0, len) else {
            return error;
        };
        // The system may have run out of the smaller huge pages that an arena here already has.
        if layout.len > len {
            for (_, arena) in &self.holdings().arenas {
                if arena.capacity() >= len {
                    layout.len = layout.len.min(arena.mapped());
                }
            }
        }
        let least = Cost { other: headers, ..self.supply.cost(layout) };
        self.supply.owner.judge(error, least, &[self.records.held()])
    }

    fn enrol(
        self: &Arc<Self>,
        class: usize,
        shape: Shape,
        place: (u64, Piece),
        headers: Charge,
    ) -> Vec<Buffer> {
        let (slab, buffers) = Slab::new(self, Some(class), shape, place, headers);
        let mut holdings = self.holdings();
        let held = Held { needed: holdings.last_round, slab };
        let class = &mut holdings.classes[class];
        let at = class.slabs.partition_point(|other| other.slab.rank() < held.slab.rank());
        class.slabs.insert(at, held);
        class.slots += shape.slots;
        buffers
    }

    /// Shelves buffers of one class, so that the first is taken first.
    pub(super) fn restock(&self, class: usize, buffers: impl DoubleEndedIterator<Item = Buffer>) {
        let mut shelf = self.stock.claim_near(home_row(), class);
        buffers.rev().for_each(|buffer| shelf.push(Slab::of(&buffer).tier(), buffer));
    }

    /// Makes all the buffers of a fixed pool, in one arena of `len` bytes.
    pub(super) fn fill(self: &Arc<Self>, shapes: &[Shape], len: usize) -> Result<()> {
        let arena = self.supply.arena(0, len)?;
        self.holdings().add(arena);
        for (class, &shape) in shapes.iter().enumerate() {
            let headers = self.supply.pay_for_headers(shape)?;
            let place = self.holdings().cut(class, shape.len).expect("the arena holds every slab");
            self.restock(class, self.enrol(class, shape, place, headers).into_iter());
        }
        Ok(())
    }

    /// A buffer with a mapping and registrations of its own, which end when it is dropped.
    #[cold]
    pub(super) fn take_the_hard_way(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let shape = Self::hard_way_shape(len)?;
        let judge = |error| self.judge(error, shape.len, shape.headers());
        let headers = self.supply.pay_for_headers(shape).map_err(judge)?;
        let arena = self.supply.arena(0, shape.len).map_err(judge)?;
        let size = arena.capacity();
        let piece = arena.cut(size, page_size()).expect("the arena is new");
        self.supply.owner.count(Counter::HardWayCalls, 1);
        self.supply.owner.count(Counter::HardWayBytes, len);
        let shape = Shape { size, slots: 1, len: size };
        Ok(Slab::new(self, None, shape, (0, piece), headers).1.remove(0))
    }

    pub(super) fn hard_way_shape(len: usize) -> Result<Shape> {
        Shape::exactly(len, 1, page_size())
            .ok_or_else(|| Error::invalid_input(format!("cannot take a buffer of {len} bytes")))
    }
}
