//! Holds a value that belongs to an engine's thread, such as a lease, on behalf of a Python object.
//!
//! Dropping such a value waits for that thread. So the GIL is released meanwhile, and a forked
//! child, which has no such thread, neither uses nor drops what it inherits.

use std::sync::atomic::{AtomicU32, Ordering};

use pinwise::{Error, Result};
use pyo3::prelude::*;

use crate::error::exception;

/// How many forks lie between the import and this process. It saves each call a `getpid`.
static FORKS: AtomicU32 = AtomicU32::new(0);

pub(crate) fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only changes an atomic, and Python never unloads an extension.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

pub(crate) struct Handle<T: Send> {
    /// `None` only while it is dropped.
    value: Option<T>,
    forks: u32,
}

impl<T: Send> Handle<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), forks: FORKS.load(Ordering::Relaxed) }
    }

    /// The value, unless this process has only inherited it.
    pub(crate) fn own(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.forks == FORKS.load(Ordering::Relaxed))
    }

    pub(crate) fn try_get(&self) -> Result<&T> {
        self.own().ok_or_else(|| {
            Error::invalid_input("this object was made before a fork, and belongs to the parent")
                .with_help("make a new engine in the child")
        })
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        self.try_get().map_err(exception)
    }
}

impl<T: Send> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.own().is_none() {
            std::mem::forget(self.value.take());
            return;
        }
        // While the interpreter shuts down this does nothing, and the value goes with the GIL held.
        Python::try_attach(|py| py.detach(|| self.value = None));
    }
}
