//! Registered buffers of any size, taken and returned with no system call.
//!
//! A pool maps and registers arenas ([`arenas`]), cuts them into [`slab`]s of one of its size
//! [`classes`] each, and keeps their idle buffers in sharded free lists ([`free_list`]). Only those
//! lists are on the hot path. [`grow`] and [`shrink`] take the pool's lock, charge the budget and
//! call the device.

mod arenas;
mod builder;
mod classes;
mod free_list;
mod grow;
mod one_slot;
mod shrink;
mod slab;
mod stats;

use std::{
    cell::Cell,
    fmt,
    sync::{
        Arc, LazyLock, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use pinwise_base::sync::lock;

use self::{
    arenas::ArenaSource,
    classes::Classes,
    free_list::{ShardedFreeList, Tier},
};
pub use self::{
    builder::PoolBuilder,
    stats::{ClassStats, PoolStats},
};
pub(super) use self::{
    one_slot::{OneSlotCache, ThinPointer},
    slab::Slab,
};
use super::{Arena, Buffer, page_size, sync};
use crate::{
    ByteSize, Charge, Domain, Error, ErrorKind, Owner, Result,
    budget::attempt::{self, Item},
};

/// Registered buffers in size classes, which share a few MRs and grow on demand.
///
/// Once the pool is warm, taking a buffer and dropping it make no system call, allocate nothing and
/// wait for no other thread, whichever threads do it. Idle memory goes back when the
/// [`Budget`](crate::Budget) needs it, and when it has [aged](PoolBuilder::ageing). Peers can reach
/// none of it.
///
/// Clones share the pool. When the last is dropped, idle arenas are freed at once and the rest as
/// their buffers are dropped.
///
/// ```
/// # fn main() -> pinwise::Result<()> {
/// let device = pinwise::Device::open("soft")?;
/// let pool = pinwise::Pool::new(device.domain())?;
/// let mut buffer = pool.take(1100)?;
/// assert_eq!((buffer.len(), buffer.capacity()), (0, 1280));
/// buffer.extend_from(b"ready to post")?;
/// # Ok(()) }
/// ```
///
/// Ageing needs [`Budget::maintain`](crate::Budget::maintain) to be called.
///
/// # Keeping buffers, as a cache does
///
/// The budget frees only idle memory: evicting is the program's job. Give what you keep a pool and
/// a [capped](crate::OwnerBuilder::cap) owner of its own, or it leaves no room for the next
/// connection. Then evict until a take succeeds. One eviction may not do, as a
/// [`Frozen`](crate::Frozen) comes back only once the requests that send it have completed. A take
/// that fails has first searched the pool for idle memory: where misses must be fast,
/// [thaw](crate::Frozen::thaw) the evicted block and fill it again.
///
/// ```
/// use pinwise::{Budget, Device, ErrorKind, Pool};
///
/// # fn main() -> pinwise::Result<()> {
/// let device = Device::open("soft")?;
/// let budget = Budget::new(2 << 20);
/// let blocks = budget.owner_builder("blocks").cap(1 << 20).build()?;
/// let pool = Pool::builder(device.domain()).owner(&blocks).build()?;
/// let mut kept = std::collections::VecDeque::new();
/// for _ in 0..1000 {
///     let block = loop {
///         match pool.take_zeroed(4096) {
///             Err(full) if full.kind() == ErrorKind::OverBudget => {
///                 kept.pop_front().ok_or(full)?;
///             }
///             taken => break taken?,
///         }
///     };
///     kept.push_back(block.freeze());
/// }
/// assert!((200..256).contains(&kept.len()));
/// # Ok(()) }
/// ```
#[doc(alias("mempool", "buffer pool"))]
#[derive(Clone)]
pub struct Pool {
    core: Arc<Core>,
    _close_on_drop: Arc<CloseOnDrop>,
}

/// The core's idle buffers keep it alive, so the last handle has to clear them out.
struct CloseOnDrop(Arc<Core>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// What the handles and the slabs share.
struct Core {
    free_lists: ShardedFreeList<Buffer>,
    classes: Classes,
    /// The last handle has been dropped.
    /// Relaxed is enough: it is set before the free lists are locked to empty them, and a returning
    /// buffer reads it under one of those locks.
    closed: AtomicBool,
    source: ArenaSource,
    is_fixed: bool,
    ageing: Duration,
    /// Guards growing and shrinking, and is held while idle buffers are withdrawn from the free
    /// lists. The budget takes it to free idle memory, so nothing is charged or made under it.
    inventory: Mutex<Inventory>,
    /// How many oversize buffers are in use.
    oversize_buffers: AtomicUsize,
    oversize_bytes: AtomicUsize,
    /// The bytes of buffers that have outlived the handles.
    out_after_closing: AtomicUsize,
    /// For the heap memory of this struct and its free lists.
    records: Charge,
}

struct Inventory {
    classes: Vec<Class>,
    /// Oldest first, each with its generation.
    arenas: Vec<(u64, Arena)>,
    /// How many arenas were ever added.
    /// It numbers them from 1, so a lower generation is an older arena.
    generations: u64,
    /// When the last round of ageing was.
    last_round: Instant,
}

#[derive(Default)]
struct Class {
    /// By rank.
    slabs: Vec<SlabEntry>,
    slots: usize,
    /// This many of the oldest arenas are known to have no room for one of its slabs.
    full_arenas: usize,
}

struct SlabEntry {
    slab: Arc<Slab>,
    /// The start of the last round in which demand reached it.
    needed: Instant,
}

impl Core {
    fn inventory(&self) -> MutexGuard<'_, Inventory> {
        lock(&self.inventory)
    }

    /// One of its buffers, as a waiter's attempt records it.
    fn item(&self, bytes: usize) -> Item {
        Item::Pooled { pool: std::ptr::from_ref(self).addr(), bytes }
    }
}

/// How many shards a pool has: one for each core. There are at least 8, since a thread that is
/// pinned to one core sees only that core.
fn shards() -> usize {
    const FEWEST: usize = 8;
    static CORES: LazyLock<usize> =
        LazyLock::new(|| match rustix::thread::sched_getaffinity(None) {
            // A cgroup's quota can only lower that, and is slow to read.
            Ok(allowed) if allowed.count() as usize <= FEWEST => FEWEST,
            _ => thread::available_parallelism().map_or(1, usize::from),
        });
    // A power of two, since the free lists wrap a shard's number with a mask.
    CORES.next_power_of_two().clamp(FEWEST, free_list::MOST_SHARDS)
}

thread_local! {
    /// This thread's shard in every pool. It starts out of range, so that the bounds check of the
    /// fast path also sends a thread's first take to the slow path, which picks a shard.
    static SHARD: Cell<usize> = const { Cell::new(free_list::MOST_SHARDS) };
}

/// This thread's shard. Threads are given the shards in turn.
#[inline]
fn thread_shard() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    if SHARD.get() == free_list::MOST_SHARDS {
        SHARD.set(THREADS.fetch_add(1, Ordering::Relaxed) % shards());
    }
    SHARD.get()
}

impl Pool {
    /// An empty pool of base pages that registers with `domain`, and charges that domain's owner.
    pub fn new(domain: &Domain) -> Result<Self> {
        Self::builder(domain).build()
    }

    /// A builder for a pool that registers with `domain`.
    pub fn builder(domain: &Domain) -> PoolBuilder {
        PoolBuilder::new(domain)
    }

    /// The capacity of the buffer that a pool with the default settings gives for `len` bytes. From
    /// 32 bytes up it is never more than twice `len`.
    pub fn slot_size(len: usize) -> usize {
        if len <= classes::DEFAULT_LARGEST {
            classes::size_for(len, page_size())
        } else {
            Arena::slot_size(len)
        }
    }

    /// An empty buffer with at least this capacity: its whole [slot](Self::slot_size). One of a
    /// page or more starts on a page, as `O_DIRECT` needs. Dropping it returns it.
    ///
    /// It fails with [`ErrorKind::OverBudget`] if there is no room for it at present. A capacity
    /// above the largest class is mapped and registered for this one buffer, and is
    /// [counted](crate::Counters::hard_way_calls).
    #[inline]
    pub fn take(&self, capacity: usize) -> Result<Buffer> {
        // Neither index needs a check of its own. A thread with no shard is beyond the lists, and
        // an oversize capacity names a padding list, whose cache is always empty.
        let one_slot =
            self.core.free_lists.one_slot(SHARD.get(), self.core.classes.index(capacity));
        match one_slot.and_then(OneSlotCache::take) {
            Some(buffer) => Ok(buffer),
            None => self.take_from_lists(capacity),
        }
    }

    #[inline(never)]
    fn take_from_lists(&self, capacity: usize) -> Result<Buffer> {
        let core = &self.core;
        let shard = thread_shard();
        let Some(class) = core.classes.find(capacity) else {
            return core.take_oversize(capacity);
        };
        let mut buffer = match core.free_lists.take_near(shard, class) {
            Some(buffer) => buffer,
            None => core.take_slowly(class)?,
        };
        // If a waiter's attempt fails and drops this buffer, that must not pass for newly freed
        // memory, or the waiters would wake each other for ever.
        if attempt::is_running() {
            attempt::taken(&core.source.owner, core.item(buffer.capacity()));
        }
        // Short-lived buffers would otherwise keep an arena alive that is all but empty.
        self.relocate(&mut buffer);
        // SAFETY: it is this pool's, of that class, and was idle.
        unsafe { buffer.slot_mut().set_one_slot(core.free_lists.one_slot(shard, class)) };
        Ok(buffer)
    }

    /// As [`take`](Self::take), but holding `len` zeros: to fill as a slice, or to
    /// [read](crate::Request::read) into, since a read moves as many bytes as its buffer holds.
    #[inline]
    pub fn take_zeroed(&self, len: usize) -> Result<Buffer> {
        let mut buffer = self.take(len)?;
        buffer.set_len(len)?;
        Ok(buffer)
    }

    /// As [`take`](Self::take), but [waits](crate::Budget::wait_timeout) up to `timeout` for room.
    pub fn take_timeout(&self, capacity: usize, timeout: Duration) -> Result<Buffer> {
        // A plain take comes first, since a wait takes the budget's locks and allocates even when
        // there is room.
        match self.take(capacity) {
            Err(error) if error.kind() == ErrorKind::OverBudget => {
                self.owner().budget().wait_timeout(timeout, || self.take(capacity))
            }
            taken => taken,
        }
    }

    /// As [`take`](Self::take), but [waits](crate::Budget::wait_async) for room, under any runtime.
    /// Drop the future to give up.
    pub async fn take_async(&self, capacity: usize) -> Result<Buffer> {
        match self.take(capacity) {
            Err(error) if error.kind() == ErrorKind::OverBudget => {
                self.owner().budget().wait_async(|| self.take(capacity)).await
            }
            taken => taken,
        }
    }

    /// Moves a buffer's bytes in use to an older arena, if ageing wants to free the one that it is
    /// in, and says whether it did. Call it now and then for a buffer that is used over and over:
    /// one that was taken in a burst would else keep its whole arena registered.
    ///
    /// It maps and registers nothing, and costs a few loads unless it tries. A buffer that is not
    /// this pool's, or has registrations of its own, stays where it is.
    #[inline]
    pub fn relocate(&self, buffer: &mut Buffer) -> bool {
        let is_leaving = |slab: &Slab| slab.leaving.load(Ordering::Relaxed);
        buffer.slot().slab().is_some_and(is_leaving) && self.move_to_older(buffer)
    }

    #[cold]
    fn move_to_older(&self, buffer: &mut Buffer) -> bool {
        let slab = Slab::of(buffer);
        // A move copies only the bytes, and would lose any MR that the holder has added.
        let is_bare = !buffer.slot().has_own_registrations();
        let Some(class) = slab.class_in(&self.core).filter(|_| is_bare) else { return false };
        let Some(mut older) = self.core.take_older(class, slab.generation) else {
            // No older arena has room. Until ageing asks again, this slab's buffers skip the
            // search.
            slab.leaving.store(false, Ordering::Relaxed);
            return false;
        };
        attempt::taken(self.owner(), self.core.item(older.capacity()));
        // Before the old buffer is dropped, so that it goes among the spare ones. From the one-slot
        // cache the next take would get it straight back.
        slab.set_tier(Tier::Spare);
        older.extend_from(buffer).expect("both are of one class");
        *buffer = older;
        true
    }

    /// Whether its buffers can be posted on `domain`'s connections.
    pub fn is_registered(&self, domain: &Domain) -> bool {
        self.core.source.domains.iter().any(|own| own.id() == domain.id())
    }

    /// Who is charged for it.
    pub fn owner(&self) -> &Owner {
        &self.core.source.owner
    }

    /// How many more bytes it could map and register now, within its owner's budget and the
    /// locked-memory limit. Idle buffers, its own among them, come on top of that.
    pub fn available(&self) -> usize {
        self.core.source.room()
    }

    /// How long it [keeps idle memory](PoolBuilder::ageing).
    pub fn ageing(&self) -> Duration {
        self.core.ageing
    }

    /// What it holds, by class.
    pub fn stats(&self) -> PoolStats {
        self.core.stats(&self.core.inventory())
    }

    /// Fails if any buffer is still out, naming how many of each size. Call it at shutdown to find
    /// what was never returned.
    pub fn check_returned(&self) -> Result<()> {
        let stats = self.stats();
        let out = stats.classes.iter().filter(|class| class.in_use > 0);
        let mut out: Vec<_> = out
            .map(|class| format!("{} of {}", class.in_use, ByteSize::from(class.size)))
            .collect();
        if stats.oversize_buffers > 0 {
            out.push(format!("{} above every class", stats.oversize_buffers));
        }
        if out.is_empty() {
            return Ok(());
        }
        let bytes = ByteSize::from(stats.bytes_in_use());
        let out = out.join(", ");
        let message = format!("{bytes} of the pool's buffers did not come back: {out}");
        Err(Error::invalid_input(message)
            .with_help("drop the buffers, and the workers that they are posted on, first"))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("owner", self.owner()).finish_non_exhaustive()
    }
}
