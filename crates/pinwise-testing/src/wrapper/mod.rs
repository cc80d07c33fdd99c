//! The one provider that wraps another. It passes each call on, after the [restrictions](Rules) of some
//! card and any [`Faults`] have had their say.

/// Implements methods by calling those of `inner`.
macro_rules! forward {
    ($(fn $name:ident(&mut self $(, $arg:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self $(, $arg: $type)*) $(-> $result)? {
            self.inner.$name($($arg),*)
        }
    )*};
    ($(fn $name:ident(&self $(, $arg:ident: $type:ty)*) -> $result:ty;)*) => {$(
        fn $name(&self $(, $arg: $type)*) -> $result {
            self.inner.$name($($arg),*)
        }
    )*};
}

mod engine;
mod memory;

use std::sync::{Arc, MutexGuard};

use pinwise_verbs::*;

use self::{engine::WrappedEngine, memory::WrappedDomain};
use crate::{
    faulty::{Breakdown, Faults, State},
    restricted::Rules,
};

/// How a wrapped device differs from its inner one. All of its objects share this.
#[derive(Debug)]
pub(crate) struct Changes {
    pub rules: Rules,
    pub faults: Option<Faults>,
}

impl Changes {
    fn faults(&self) -> Option<MutexGuard<'_, State>> {
        self.faults.as_ref().map(Faults::state)
    }

    fn has_broken_down(&self, how: Breakdown) -> bool {
        self.faults().is_some_and(|state| state.breakdown == Some(how))
    }
}

pub(crate) fn wrap(inner: Arc<dyn Device>, changes: Changes) -> Arc<dyn Device> {
    Arc::new(WrappedDevice { inner, changes: Arc::new(changes) })
}

#[derive(Debug)]
struct WrappedDevice {
    inner: Arc<dyn Device>,
    changes: Arc<Changes>,
}

// SAFETY: in every object of the wrapper, each call is the inner provider's, or fails with no effect. A
// completion that is swallowed is a shared receive's, on a device that says so.
unsafe impl Device for WrappedDevice {
    forward! {
        fn info(&self) -> &DeviceInfo;
        fn port(&self, number: u8) -> Result<Port>;
        fn check_usable(&self) -> Result<()>;
    }

    fn capabilities(&self) -> &Capabilities {
        &self.changes.rules.capabilities
    }

    fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        match self.changes.faults().and_then(|state| state.address) {
            Some(ip) => Ok(vec![GidEntry::new(0, ip.into(), GidKind::Iwarp, None)]),
            None => self.inner.gids(port),
        }
    }

    fn is_lost(&self) -> bool {
        self.inner.is_lost() || self.changes.has_broken_down(Breakdown::Announced)
    }

    fn queue_bytes(&self, queue: QueueShape) -> usize {
        if self.changes.rules.states_queue_bytes { self.inner.queue_bytes(queue) } else { 0 }
    }

    fn create_domain(&self) -> Result<Arc<dyn Domain>> {
        let inner = self.inner.create_domain()?;
        Ok(Arc::new(WrappedDomain { inner, changes: self.changes.clone() }))
    }

    fn create_engine(&self) -> Result<Box<dyn Engine>> {
        Ok(Box::new(WrappedEngine::new(self.inner.create_engine()?, self.changes.clone())))
    }
}
