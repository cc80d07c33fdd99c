//! A session's memory on the cards that its paths use.
//!
//! Each card has a PD of the session's own. The pool is registered with every card on which a path
//! has been up, so a request's data can go by any path. A pool's cards are fixed, so a new pool takes
//! its place when a card comes or goes. Buffers of a former pool still work: each is then registered
//! for its request.

use std::sync::{Arc, Mutex};

use pinwise::{Access, Arena, Buffer, Device, Domain, Exposed, Owner, Pool, PoolBuilder, Result};
use pinwise_base::sync::lock;
use pinwise_runtime::SinkPool;

/// Where callers take the buffers of their requests.
pub(super) struct Buffers {
    pub(super) pool: Pool,
    /// None while the session has no card.
    pub(super) sinks: Option<SinkPool>,
}

/// The present buffers, which the driver replaces and any thread takes from.
#[derive(Clone)]
pub(super) struct SharedBuffers(Arc<Mutex<Arc<Buffers>>>);

impl SharedBuffers {
    /// With no card yet.
    pub(super) fn new(owner: &Owner) -> Result<Self> {
        let pool = PoolBuilder::unregistered(owner).build()?;
        Ok(Self(Arc::new(Mutex::new(Arc::new(Buffers { pool, sinks: None })))))
    }

    pub(super) fn get(&self) -> Arc<Buffers> {
        lock(&self.0).clone()
    }
}

struct Card {
    device: Device,
    domain: Domain,
    /// The slots as this card reaches them, once a server has accepted a path here.
    slots: Option<Exposed>,
    is_pooled: bool,
}

pub(super) struct SessionCards {
    cards: Vec<Card>,
    /// One slot for each chunk's message, on no card.
    slots: Option<Exposed>,
    buffers: SharedBuffers,
    owner: Owner,
}

impl SessionCards {
    pub(super) fn new(owner: &Owner, buffers: SharedBuffers) -> Self {
        Self { cards: Vec::new(), slots: None, buffers, owner: owner.clone() }
    }

    fn position(&mut self, device: &Device) -> Result<usize> {
        if let Some(at) = self.cards.iter().position(|card| card.device == *device) {
            return Ok(at);
        }
        crate::check_client_card(device)?;
        let domain = device.create_domain()?;
        self.cards.push(Card { device: device.clone(), domain, slots: None, is_pooled: false });
        Ok(self.cards.len() - 1)
    }

    /// The session's PD on `device`.
    pub(super) fn domain(&mut self, device: &Device) -> Result<Domain> {
        let at = self.position(device)?;
        Ok(self.cards[at].domain.clone())
    }

    /// The messages' slots, of `len` bytes in all, to post on `device`.
    pub(super) fn slots(&mut self, device: &Device, len: usize) -> Result<Exposed> {
        let at = self.position(device)?;
        let card = &mut self.cards[at];
        if let Some(slots) = &card.slots {
            return Ok(slots.clone());
        }
        let memory = match &self.slots {
            Some(memory) => memory,
            None => {
                let arena = Arena::builder(len).owner(&self.owner).build()?;
                self.slots.insert(arena.take_zeroed(len)?.share())
            }
        };
        Ok(card.slots.insert(memory.expose(&card.domain, Access::empty())?).clone())
    }

    /// A path is up on `device`, so new buffers are registered there too.
    pub(super) fn pool_on(&mut self, device: &Device) -> Result<()> {
        let at = self.position(device)?;
        if std::mem::replace(&mut self.cards[at].is_pooled, true) {
            return Ok(());
        }
        self.renew_pool().inspect_err(|_| self.cards[at].is_pooled = false)
    }

    /// Lets go of a card that is lost.
    pub(super) fn remove(&mut self, device: &Device) -> Result<()> {
        let lost = self.cards.extract_if(.., |card| card.device == *device).next();
        if lost.is_some_and(|card| card.is_pooled) { self.renew_pool() } else { Ok(()) }
    }

    /// `len` bytes of the present pool, without waiting.
    pub(super) fn take(&self, len: usize) -> Result<Buffer> {
        self.buffers.get().pool.take_zeroed(len)
    }

    fn renew_pool(&self) -> Result<()> {
        let mut pooled = self.cards.iter().filter(|card| card.is_pooled);
        let mut builder = PoolBuilder::unregistered(&self.owner);
        for card in pooled.clone() {
            builder = builder.register(&card.domain);
        }
        let pool = builder.build()?;
        let sinks = pooled.next().map(|card| SinkPool::new(&card.device, &card.domain, &pool));
        // The former pool is freed after the lock has been released.
        let _former =
            std::mem::replace(&mut *lock(&self.buffers.0), Arc::new(Buffers { pool, sinks }));
        Ok(())
    }
}
