//! Where a client takes the buffers that it lends for its server to write.
//!
//! It chooses between a pool and a cache of MRs, by what a loan costs on the device and what it costs
//! to clear the buffer.

use std::time::Duration;

use pinwise::{Buffer, Device, Domain, Features, Pool, RegionCache, RegionOptions, Result};

use crate::time::{take_within, within};

/// A source of buffers to [lend](pinwise::Worker::lend) as the data sink of a peer's RDMA Write.
///
/// They are the pool's on most devices. On one with [`Features::UNBOUNDED_WINDOWS`], each has an MR of
/// its own, which is cached, so that a loan registers nothing.
#[derive(Debug)]
pub struct SinkPool {
    pool: Pool,
    /// Serves in the pool's place where a window needs an MR of the buffer's own. Its buffers have one,
    /// and so are pinned once. A pool's would be pinned again for the loan, if there were still room.
    cache: Option<(RegionCache, Domain)>,
}

impl SinkPool {
    /// For connections of `domain`, which is `device`'s. The buffers are charged and aged as
    /// `pool`'s are.
    pub fn new(device: &Device, domain: &Domain, pool: &Pool) -> Self {
        let cache = device.supports(Features::UNBOUNDED_WINDOWS).then(|| {
            (RegionCache::builder(pool.owner()).ageing(pool.ageing()).build(), domain.clone())
        });
        Self { pool: pool.clone(), cache }
    }

    /// An empty buffer with at least this capacity.
    pub fn take(&self, capacity: usize) -> Result<Buffer> {
        match &self.cache {
            None => self.pool.take(capacity),
            Some((cache, domain)) => {
                cache.take(domain, Pool::slot_size(capacity), RegionOptions::new())
            }
        }
    }

    /// Waits up to `limit` for a buffer, and then fails with the budget's figures.
    pub async fn take_within(&self, capacity: usize, limit: Duration) -> Result<Buffer> {
        if self.cache.is_none() {
            return take_within(&self.pool, capacity, limit).await;
        }
        let taken = self.pool.owner().budget().wait_async(|| self.take(capacity));
        within(limit, taken).await.unwrap_or_else(|| self.take(capacity))
    }
}

/// Clearing this many bytes of a pool's buffer takes about as long as a visit to a cache.
const LONGEST_CLEARED: usize = 16 << 10;

/// As a [`SinkPool`], for one connection whose replies may be far shorter than their buffers.
///
/// A long buffer is not cleared between loans, so it shows zeros or what this peer wrote before. It is
/// cleared when it first comes here. Give the buffers to nobody who could write to them.
#[derive(Debug)]
pub struct PeerSinks {
    pool: Pool,
    domain: Domain,
    /// Made at its first use, which many connections never come to.
    cache: Option<RegionCache>,
    has_unbounded_windows: bool,
}

impl PeerSinks {
    /// For a connection of `domain`, which is `device`'s. The buffers are charged and aged as `pool`'s
    /// are, and the budget takes idle ones back when it needs them.
    pub fn new(device: &Device, domain: &Domain, pool: &Pool) -> Self {
        Self {
            pool: pool.clone(),
            domain: domain.clone(),
            cache: None,
            has_unbounded_windows: device.supports(Features::UNBOUNDED_WINDOWS),
        }
    }

    /// A buffer to lend as it is, with at least `len` bytes in use.
    pub fn take(&mut self, len: usize) -> Result<Buffer> {
        // With few sizes in use, a rare length finds a buffer ready.
        let capacity = if len < 1 << 20 { len.max(512).next_power_of_two() } else { len };
        if len <= LONGEST_CLEARED && !self.has_unbounded_windows {
            let mut buffer = self.pool.take(capacity)?;
            buffer.set_len(len)?;
            return Ok(buffer);
        }
        let cache = self.cache.get_or_insert_with(|| {
            let builder = RegionCache::builder(self.pool.owner());
            builder.ageing(self.pool.ageing()).keep_contents(true).build()
        });
        let mut buffer =
            cache.take(&self.domain, Pool::slot_size(capacity), RegionOptions::new())?;
        // An unbounded window opens the whole MR, so a loan of less would have to clear the rest.
        buffer.set_len(if self.has_unbounded_windows { buffer.capacity() } else { len })?;
        Ok(buffer)
    }
}
