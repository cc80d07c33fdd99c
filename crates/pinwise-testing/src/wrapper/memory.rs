//! The wrapper's PDs, MRs and windows.

use std::{any::Any, sync::Arc};

use pinwise_verbs::*;

use super::Changes;

#[derive(Debug)]
pub(super) struct WrappedDomain {
    pub inner: Arc<dyn Domain>,
    pub changes: Arc<Changes>,
}

pub(super) fn unwrap_domain(domain: &Arc<dyn Domain>) -> &Arc<dyn Domain> {
    &(&**domain as &dyn Any).downcast_ref::<WrappedDomain>().unwrap().inner
}

// SAFETY: see the device.
unsafe impl Domain for WrappedDomain {
    unsafe fn register(
        &self,
        source: Source<'_>,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Box<dyn Region>> {
        // It stays locked, so that the limit on regions holds among threads.
        let mut faults = self.changes.faults();
        if let Some(state) = &mut faults {
            state.allow_region()?;
        }
        // SAFETY: the caller's promise.
        let inner = unsafe { self.inner.register(source, len, options)? };
        let record = faults.map(|mut state| state.add_region(source, len, options.access));
        let writable = options.access.contains(Access::WRITE).then(|| inner.keys());
        if let Some(keys) = writable {
            self.changes.rules.add_writable(keys, len);
        }
        Ok(Box::new(WrappedRegion { inner, record, writable, changes: self.changes.clone() }))
    }

    fn create_window(&self, kind: WindowKind) -> Result<Box<dyn Window>> {
        self.changes.rules.allow_window(kind)?;
        if let Some(mut state) = self.changes.faults() {
            state.allow("a window", true)?;
        }
        let inner = self.inner.create_window(kind)?;
        if let Some(mut state) = self.changes.faults() {
            state.windows += 1;
        }
        Ok(Box::new(WrappedWindow { inner, changes: self.changes.clone() }))
    }
}

#[derive(Debug)]
pub(super) struct WrappedRegion {
    pub inner: Box<dyn Region>,
    /// Its index among the regions of a faulty device.
    pub record: Option<usize>,
    /// Its keys, while the rules know that it allows remote writes.
    writable: Option<RegionKeys>,
    changes: Arc<Changes>,
}

impl WrappedRegion {
    /// It comes before the deregistration, after which another MR may get the same key.
    fn remove_writable(&mut self) {
        if let Some(keys) = self.writable.take() {
            self.changes.rules.remove_writable(keys);
        }
    }

    fn remove_record(&mut self) {
        if let Some((index, mut state)) = self.record.take().zip(self.changes.faults()) {
            state.remove_region(index);
        }
    }
}

// SAFETY: see the device.
unsafe impl Region for WrappedRegion {
    forward! { fn keys(&self) -> RegionKeys; }

    fn deregister(&mut self) -> Result<()> {
        if self.changes.faults().is_some_and(|state| state.keeps_regions) {
            return Err(Error::new(ErrorKind::System, "the device will not let go"));
        }
        self.remove_writable();
        self.inner.deregister().inspect(|()| self.remove_record())
    }
}

impl Drop for WrappedRegion {
    fn drop(&mut self) {
        self.remove_writable();
        self.remove_record();
    }
}

#[derive(Debug)]
pub(super) struct WrappedWindow {
    pub inner: Box<dyn Window>,
    changes: Arc<Changes>,
}

// SAFETY: see the device.
unsafe impl Window for WrappedWindow {
    forward! { fn kind(&self) -> WindowKind; }
    forward! { fn deallocate(&mut self) -> Result<()>; }
}

impl Drop for WrappedWindow {
    fn drop(&mut self) {
        if let Some(mut state) = self.changes.faults() {
            state.windows -= 1;
        }
    }
}
