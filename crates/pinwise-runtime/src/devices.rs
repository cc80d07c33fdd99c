//! A handler on several cards.
//!
//! A context is on one card at a time. In a call about a connection that is the connection's card,
//! and in any other the handler's *home*. The methods here reach the others.

use pinwise::{ConnectionId, Device, Result};

use crate::{Context, Endpoint, receives::Pools};

/// Cards.
impl Context<'_> {
    /// The endpoint that the handler runs on.
    pub fn endpoint(&self) -> &Endpoint {
        &self.state.endpoint
    }

    /// The card that this context is on.
    ///
    /// # Panics
    ///
    /// As [`worker`](Self::worker) does.
    #[inline]
    pub fn device(&self) -> &Device {
        self.workers.slots.get(self.slot).unwrap_or_else(|| no_card()).worker.device()
    }

    /// The context on the card of a connection, unless that has ended or is another handler's.
    #[inline]
    pub fn on_connection(&mut self, connection: ConnectionId) -> Option<Context<'_>> {
        let slot = self.state.connections.slot(connection)?;
        Some(Context { workers: self.workers, state: self.state, slot })
    }

    /// The context on `device`. The loop makes a worker there if it has none, and keeps it until the
    /// handler ends.
    pub fn on_device(&mut self, device: &Device) -> Result<Context<'_>> {
        let slot = self.join(device)?;
        Ok(Context { workers: self.workers, state: self.state, slot })
    }

    /// Makes `device` the handler's home, and moves this context there. A client calls it with the
    /// card of its [route](Endpoint::route) before each attempt to connect.
    pub fn set_device(&mut self, device: &Device) -> Result<()> {
        self.slot = self.join(device)?;
        self.state.home = self.slot;
        Ok(())
    }

    pub(crate) fn join(&mut self, device: &Device) -> Result<usize> {
        let state = &mut *self.state;
        let slots = &self.workers.slots;
        let mut known = state.pools.iter().map(|&(slot, _)| slot);
        if let Some(slot) = known.find(|&slot| slots[slot].is_for(device)) {
            return Ok(slot);
        }
        let slot = self.workers.join(device, state.inbox.key())?;
        state.pools.push((slot, Pools::new(&state.inbox)));
        // A handler that has lost every card is at home on the next.
        if !self.workers.slots.contains(state.home) {
            state.home = slot;
        }
        Ok(slot)
    }
}

#[cold]
pub(crate) fn no_card() -> ! {
    panic!("the handler has lost its last card: it needs `Context::set_device` first")
}

/// What a handler keeps for each of its cards, such as a pool and its receives.
///
/// Remove a card's value in [`handle_device_lost`](crate::Handler::handle_device_lost).
#[derive(Debug)]
pub struct DeviceMap<T>(Vec<(Device, T)>);

impl<T> Default for DeviceMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> DeviceMap<T> {
    #[inline]
    fn position(&self, device: &Device) -> Option<usize> {
        self.0.iter().position(|(known, _)| known == device)
    }

    /// A card's value.
    #[inline]
    pub fn get(&self, device: &Device) -> Option<&T> {
        self.position(device).map(|at| &self.0[at].1)
    }

    /// A card's value, to change.
    #[inline]
    pub fn get_mut(&mut self, device: &Device) -> Option<&mut T> {
        self.position(device).map(|at| &mut self.0[at].1)
    }

    /// The value of the card that `cx` is on, which `make` makes the first time.
    pub fn get_or_try_insert(
        &mut self,
        cx: &mut Context<'_>,
        make: impl FnOnce(&mut Context<'_>) -> Result<T>,
    ) -> Result<&mut T> {
        let known = self.position(cx.device());
        if known.is_none() {
            self.0.push((cx.device().clone(), make(cx)?));
        }
        let at = known.unwrap_or(self.0.len() - 1);
        Ok(&mut self.0[at].1)
    }

    /// Takes a card's value out.
    pub fn remove(&mut self, device: &Device) -> Option<T> {
        self.position(device).map(|at| self.0.remove(at).1)
    }

    /// Every card with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&Device, &T)> {
        self.0.iter().map(|(device, value)| (device, value))
    }

    /// Every card with its value, to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Device, &mut T)> {
        self.0.iter_mut().map(|(device, value)| (&*device, value))
    }
}
