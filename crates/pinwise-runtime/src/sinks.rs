//! Where a client takes the buffers that it lends for its server to write.
//!
//! It chooses between a pool and a cache of MRs, by what a loan costs on the device.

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
