//! A pool's settings, and what a pool with them would cost.
//!
//! The estimate repeats the arithmetic of growing, and makes nothing. Only a fixed pool maps and
//! registers while it is built.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use super::{
    Class, CloseOnDrop, Core, Inventory, Pool,
    arenas::{self, ArenaSource},
    classes::{Classes, DEFAULT_LARGEST, MOST_LARGEST},
    free_list::ShardedFreeList,
    shards,
    slab::Shape,
};
use crate::{
    Buffer, ByteSize, Domain, Error, ErrorKind, Owner, Pages, Result, Usage,
    budget::Cost,
    memory::{page_size, pages::System},
};

const DEFAULT_AGEING: Duration = Duration::from_secs(10);
const NODES: &str = "/sys/devices/system/node";

/// The settings of a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    source: ArenaSource,
    largest: Option<usize>,
    ageing: Option<Duration>,
    /// Capacities and counts.
    fixed: Vec<(usize, usize)>,
}

fn cannot_make_pool(why: impl std::fmt::Display) -> Error {
    Error::invalid_input(format!("cannot make a pool: {why}"))
}

impl PoolBuilder {
    pub(super) fn new(domain: &Domain) -> Self {
        Self::unregistered(domain.owner()).register(domain)
    }

    /// A builder for a pool of `owner`'s that has no domain until one is [added](Self::register), as
    /// for a set of cards that may be empty.
    pub fn unregistered(owner: &Owner) -> Self {
        let owner = owner.clone();
        let domains = Vec::new();
        let source = ArenaSource { owner, domains, pages: Pages::Base, node: None };
        Self { source, largest: None, ageing: None, fixed: Vec::new() }
    }

    /// Also registers its memory with `domain`, of the same device or another. The memory is
    /// charged once, but each card pins it anew.
    pub fn register(mut self, domain: &Domain) -> Self {
        if self.source.domains.iter().all(|known| known.id() != domain.id()) {
            self.source.domains.push(domain.clone());
        }
        self
    }

    /// Who is charged for it; by default the owner of its first domain.
    pub fn owner(mut self, owner: &Owner) -> Self {
        self.source.owner = owner.clone();
        self
    }

    /// The pages behind it; base pages by default. With larger ones it grows by at least one such
    /// page. Where [`Pages::Huge`] or [`Pages::Transparent`] would mean pages above 2 MiB, it uses
    /// base pages until it is as large as one of those; [`Pages::HugeOf`] is always obeyed.
    pub fn pages(mut self, pages: Pages) -> Self {
        self.source.pages = pages;
        self
    }

    /// Takes its pages from this NUMA node, and from others only when that one is full.
    pub fn numa_node(mut self, node: u32) -> Self {
        self.source.node = Some(node);
        self
    }

    /// The largest capacity that a class serves: 4 MiB by default, and 1 GiB at most. A larger
    /// buffer is mapped and registered by itself. A class costs nothing until it is used.
    pub fn largest_class(mut self, capacity: usize) -> Self {
        self.largest = Some(capacity);
        self
    }

    /// How long memory stays after it was last needed; 10 s by default. It is freed by
    /// [`Budget::maintain`](crate::Budget::maintain), which dates all demand from its previous
    /// call, so call that several times a period.
    pub fn ageing(mut self, period: Duration) -> Self {
        self.ageing = Some(period);
        self
    }

    /// Makes the pool fixed, with `count` buffers of `capacity` made in advance. Call it again for
    /// further sizes.
    ///
    /// A fixed pool has only these classes, never grows and never gives memory back. A request goes
    /// to the smallest class that holds it, and fails with [`ErrorKind::OverBudget`] while that has
    /// no idle buffer. One above every class is still mapped and registered by itself.
    pub fn fixed(mut self, capacity: usize, count: usize) -> Self {
        self.fixed.push((capacity, count));
        self
    }

    fn classes(&self) -> Result<Classes> {
        let fixed = || self.fixed.iter().map(|&(capacity, _)| capacity);
        let largest = fixed().max().or(self.largest).unwrap_or(DEFAULT_LARGEST);
        if largest > MOST_LARGEST {
            let asked = ByteSize::from(largest);
            let most = ByteSize::from(MOST_LARGEST);
            return Err(cannot_make_pool(format_args!(
                "a class of {asked} is above the most, {most}"
            )));
        }
        if self.fixed.is_empty() {
            Ok(Classes::up_to(largest, page_size()))
        } else if self.largest.is_some() || self.ageing.is_some() {
            Err(cannot_make_pool(
                "a fixed pool has only the classes that it is given, and does not age",
            )
            .with_help("leave out `largest_class` and `ageing`"))
        } else if self.fixed.iter().any(|&(_, count)| count == 0) {
            Err(cannot_make_pool("a fixed class needs at least 1 buffer"))
        } else {
            Ok(Classes::of(fixed(), page_size()))
        }
    }

    /// The one slab of each class of a fixed pool, and their length together.
    fn fixed_shapes(&self, classes: &Classes) -> Result<(Vec<Shape>, usize)> {
        let shape = |(class, &size): (usize, &usize)| {
            // Several capacities may round up to one class, and then their counts add up.
            let mut ours = self.fixed.iter().filter(|&&(len, _)| classes.find(len) == Some(class));
            let count = ours.try_fold(0usize, |sum, &(_, count)| sum.checked_add(count))?;
            Shape::exactly(size, count, page_size())
        };
        let shapes: Option<Vec<_>> = classes.sizes().iter().enumerate().map(shape).collect();
        let with_len = |shapes: Vec<Shape>| {
            let len = shapes.iter().try_fold(0usize, |sum, shape| sum.checked_add(shape.len))?;
            Some((shapes, len))
        };
        shapes
            .and_then(with_len)
            .ok_or_else(|| cannot_make_pool("its buffers exceed the address space"))
    }

    fn check_node(&self) -> Result<()> {
        match self.source.node {
            // Node 0 is not looked up: a kernel without NUMA has no such directory.
            Some(node @ 1..) if fs::metadata(format!("{NODES}/node{node}")).is_err() => {
                let online = fs::read_to_string(format!("{NODES}/online"));
                let online = online.as_deref().unwrap_or("0").trim();
                Err(cannot_make_pool(format_args!("there is no NUMA node {node}"))
                    .with_kind(ErrorKind::NotFound)
                    .with_help(format!("this machine has: {online}")))
            }
            _ => Ok(()),
        }
    }

    /// Makes the pool. Unless it is [fixed](Self::fixed), that maps and registers nothing yet.
    pub fn build(self) -> Result<Pool> {
        let classes = self.classes()?;
        self.check_node()?;
        // If a device pins, the owner's reserve is set aside of the locked-memory limit now, before
        // other owners can use that up.
        for domain in &self.source.domains {
            domain.attach(&self.source.owner)?;
        }
        let fixed = (!self.fixed.is_empty()).then(|| self.fixed_shapes(&classes)).transpose()?;
        let cost = records(&classes);
        let attempt = || format!("take {} for a pool's records", ByteSize::from(cost.other));
        let count = classes.sizes().len();
        let core = Arc::new(Core {
            records: self.source.owner.pay(cost, &attempt)?,
            free_lists: ShardedFreeList::new(shards(), count),
            classes,
            closed: false.into(),
            source: self.source,
            is_fixed: fixed.is_some(),
            ageing: self.ageing.unwrap_or(DEFAULT_AGEING),
            inventory: Mutex::new(Inventory {
                classes: (0..count).map(|_| Class::default()).collect(),
                arenas: Vec::new(),
                generations: 0,
                last_round: Instant::now(),
            }),
            oversize_buffers: 0.into(),
            oversize_bytes: 0.into(),
            out_after_closing: 0.into(),
        });
        // The handle is made before the pool is filled. If that fails halfway, dropping the handle
        // frees the buffers so far, which would otherwise keep the core alive.
        let pool = Pool { _close_on_drop: Arc::new(CloseOnDrop(core.clone())), core };
        if let Some((shapes, len)) = fixed {
            let headers = shapes.iter().map(|shape| shape.headers()).fold(0, usize::saturating_add);
            let escalate =
                |error| pool.core.escalate(error, len, headers).context("cannot fill a pool");
            pool.core.fill(&shapes, len).map_err(escalate)?;
        }
        // Weak, or the budget would keep the pool alive. A fixed pool frees nothing, but is listed
        // too, as the ledger asks it for its bytes in use.
        let holder = Arc::downgrade(&pool.core);
        pool.owner().hold_idle(holder);
        Ok(pool)
    }

    /// What such a pool holds once `count` buffers of each `capacity` are taken, by the arithmetic
    /// that grows it and with no limit in the way. It makes nothing.
    ///
    /// ```
    /// # fn main() -> pinwise::Result<()> {
    /// let device = pinwise::Device::open("soft")?;
    /// let usage = pinwise::Pool::builder(device.domain()).estimate(&[(65536, 100), (4096, 64)])?;
    /// assert!((usage.in_use..8 << 20).contains(&usage.registered));
    /// # Ok(()) }
    /// ```
    pub fn estimate(&self, buffers: &[(usize, usize)]) -> Result<Usage> {
        let classes = self.classes()?;
        let pages = self.source.pages;
        let system = System::read(self.source.pages);
        let arena =
            |mapped, len| Ok(self.source.cost(arenas::layout(&system, pages, mapped, len)?));
        let headers = |shape: Shape| Cost { other: shape.headers(), ..Cost::default() };
        let mut total = records(&classes);
        let mut add = |cost: Cost, times: usize| {
            // `combine` works field by field, so the factor goes in every field.
            let all = Cost {
                mapped: times,
                queues: times,
                other: times,
                huge_pages: times,
                registered: times,
                pinned: times,
            };
            total = total.combine(cost.combine(all, usize::saturating_mul), usize::saturating_add);
        };

        let mut counts = vec![0usize; classes.sizes().len()];
        let mut in_use = 0usize;
        for &(capacity, count) in buffers {
            let size = if let Some(class) = classes.find(capacity) {
                counts[class] = counts[class].saturating_add(count);
                classes.sizes()[class]
            } else {
                // An oversize buffer has an arena to itself, laid out as if the pool were empty.
                let shape = Core::oversize_shape(capacity)?;
                let cost: Result<Cost> = arena(0, shape.len);
                let cost = cost?;
                add(cost, count);
                add(headers(shape), count);
                cost.mapped
            };
            in_use = in_use.saturating_add(size.saturating_mul(count));
        }
        if in_use > MOST_ESTIMATED {
            let most = ByteSize::from(MOST_ESTIMATED);
            let message = format!("cannot estimate a pool of more than {most}");
            return Err(Error::invalid_input(message));
        }

        // A fixed pool holds all of its buffers, however few are taken.
        if !self.fixed.is_empty() {
            let (shapes, len) = self.fixed_shapes(&classes)?;
            add(arena(0, len)?, 1);
            for shape in shapes {
                add(headers(shape), 1);
            }
            return Ok(Usage::of(total, in_use));
        }
        // What each arena has left, and their size together.
        let mut left = Vec::<usize>::new();
        let mut mapped = 0;
        for (&size, count) in classes.sizes().iter().zip(counts) {
            let shape = Shape::step(size, page_size());
            let mut slabs = count.div_ceil(shape.slots);
            add(headers(shape), slabs);
            // Each class starts again at the oldest arena, as `Inventory::cut` does. What was too
            // small for one class's slab may hold another's.
            let mut next = 0;
            while slabs > 0 {
                if next == left.len() {
                    let cost = arena(mapped, arenas::step(mapped, shape.len, usize::MAX))?;
                    add(cost, 1);
                    mapped += cost.mapped;
                    left.push(cost.mapped);
                }
                let fitting = slabs.min(left[next] / shape.len);
                left[next] -= fitting * shape.len;
                slabs -= fitting;
                next += 1;
            }
        }
        Ok(Usage::of(total, in_use))
    }
}

/// Keeps an estimate quick: it steps through every arena.
const MOST_ESTIMATED: usize =
    if usize::BITS > 32 { 1 << (usize::BITS - 18) } else { usize::MAX / 4 };

/// What an empty pool takes from the heap.
fn records(classes: &Classes) -> Cost {
    let count = classes.sizes().len();
    let other = size_of::<Core>()
        + count * size_of::<Class>()
        + ShardedFreeList::<Buffer>::bytes(shards(), count);
    Cost { other, ..Cost::default() }
}
