//! The pool in which callers build their calls, which follows the connection from card to card.
//!
//! The driver changes it, and callers read it. A call that was built before a change is copied when it
//! is sent.

use std::sync::{Arc, Mutex};

use pinwise::{Device, Pool, Result};
use pinwise_base::sync::lock;

use crate::buffers::Buffers;

/// The buffers of the card that was last dialled through.
#[derive(Debug)]
pub(super) struct CurrentBuffers(Mutex<Arc<Buffers>>);

impl CurrentBuffers {
    #[inline]
    pub(super) fn get(&self) -> Arc<Buffers> {
        lock(&self.0).clone()
    }
}

/// The driver's side of that.
pub(super) struct Card {
    device: Device,
    pub(super) buffers: Arc<Buffers>,
    /// The pool of the client's settings, which serves on the cards that it is registered with.
    given: Option<Pool>,
    pub(super) current: Arc<CurrentBuffers>,
}

impl Card {
    pub(super) fn new(device: &Device, given: Option<Pool>) -> Result<Self> {
        let buffers = buffers_on(device, given.as_ref())?;
        let current = Arc::new(CurrentBuffers(Mutex::new(buffers.clone())));
        Ok(Self { device: device.clone(), buffers, given, current })
    }

    pub(super) fn move_to(&mut self, device: &Device) -> Result<()> {
        if *device != self.device {
            self.buffers = buffers_on(device, self.given.as_ref())?;
            self.device = device.clone();
            let old = std::mem::replace(&mut *lock(&self.current.0), self.buffers.clone());
            // This may free a pool, so it comes after the lock.
            drop(old);
        }
        Ok(())
    }

    /// Lets go of a device that has failed. The kernel cannot finish removing it while it is open.
    pub(super) fn forget(&mut self, lost: &Device) -> Result<()> {
        self.given.take_if(|pool| pool.is_registered(lost.domain()));
        if *lost != self.device {
            return Ok(());
        }
        // Callers need memory until there is a card again. A pool of `soft` is plain memory, and no
        // connection is made on it.
        self.move_to(&Device::open("soft")?.charged_to(lost.domain().owner()))
    }
}

fn buffers_on(device: &Device, given: Option<&Pool>) -> Result<Arc<Buffers>> {
    let domain = device.domain();
    let pool = match given {
        Some(pool) if pool.is_registered(domain) => pool.clone(),
        _ => Pool::new(domain)?,
    };
    Ok(Arc::new(Buffers::new(pool, domain)))
}
