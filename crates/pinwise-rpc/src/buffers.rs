//! Where an endpoint's buffers come from.
//!
//! Any thread may take from them, since a service builds its replies wherever it runs.

use std::sync::atomic::{AtomicBool, Ordering};

use pinwise::{Buffer, Domain, Frozen, Pool, Result};

/// What a message starts out in. It holds most calls and replies of NFS.
pub(crate) const FIRST: usize = 512;
/// How many of those a reserve has, and how many of the inline size.
pub(crate) const RESERVE: usize = 8;

/// What to take from a [pool](crate::Peer::pool) for `len` bytes, where lengths vary from call to call:
/// a power of two, up to 1 MiB.
///
/// A pool keeps the most that each of its classes has needed at once. With few classes in use, a rare
/// length finds a buffer ready and does not make a warm pool grow.
#[inline]
pub fn coarse(len: usize) -> usize {
    if len < 1 << 20 { len.max(FIRST).next_power_of_two() } else { len }
}

/// A pool, and perhaps a reserve that stays however short memory is, so that short replies go on moving.
#[derive(Debug)]
pub(crate) struct Buffers {
    pub(crate) pool: Pool,
    /// The PD of the endpoint's connections.
    domain: Domain,
    /// With the inline size.
    reserve: Option<(Pool, usize)>,
    /// The pool has refused a first buffer, and has given none since.
    short: AtomicBool,
}

impl Buffers {
    pub(crate) fn new(pool: Pool, domain: &Domain) -> Self {
        Self { pool, domain: domain.clone(), reserve: None, short: AtomicBool::new(false) }
    }

    pub(crate) fn with_reserve(self, inline: usize) -> Result<Self> {
        let reserve =
            Pool::builder(&self.domain).fixed(FIRST, RESERVE).fixed(inline, RESERVE).build()?;
        Ok(Self { reserve: Some((reserve, inline)), ..self })
    }

    /// A buffer to start a message in.
    #[inline]
    pub(crate) fn first(&self) -> Result<Buffer> {
        let taken = self.pool.take(FIRST);
        // Threads share the flag, so it is written only when it changes.
        if taken.is_err() != self.short.load(Ordering::Relaxed) {
            self.short.store(taken.is_err(), Ordering::Relaxed);
        }
        taken.or_else(|error| {
            self.reserve.as_ref().and_then(|(pool, _)| pool.take(FIRST).ok()).ok_or(error)
        })
    }

    /// Whether a call that starts now would find a [first](Self::first) buffer for its reply.
    #[inline]
    pub(crate) fn can_answer(&self) -> bool {
        !self.short.load(Ordering::Relaxed) || self.first().is_ok()
    }

    /// Replaces `data` with a copy in the pool, unless an MR covers it. A copy costs less than
    /// registering for one message, and its loan can be a window.
    #[inline]
    pub(crate) fn register(&self, data: &mut Frozen) -> Result<()> {
        if !data.is_registered(&self.domain) {
            let mut copy = self.pool.take(coarse(data.len()))?;
            copy.copy_from(data)?;
            *data = copy.freeze();
        }
        Ok(())
    }

    /// A buffer for a Send. Its reserve is apart, so that finished replies can always leave.
    #[inline]
    pub(crate) fn for_send(&self, len: usize) -> Result<Buffer> {
        let reserved = || self.reserve.as_ref().and_then(|(pool, inline)| pool.take(*inline).ok());
        self.pool.take(coarse(len)).or_else(|error| reserved().ok_or(error))
    }
}
