//! A queue that any thread fills without the GIL, and whose eventfd tells Python to empty it.

use std::{
    mem,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::Mutex,
};

use pinwise::Error;
use pinwise_base::sync::lock;
use pyo3::PyResult;
use rustix::event::{EventfdFlags, eventfd};

use crate::error::exception;

pub(crate) struct Mailbox<T> {
    items: Mutex<Vec<T>>,
    /// Readable while there are items.
    event: OwnedFd,
}

impl<T> Mailbox<T> {
    pub(crate) fn new() -> PyResult<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| exception(Error::os("cannot create an eventfd", cause)))?;
        Ok(Self { items: Mutex::default(), event })
    }

    pub(crate) fn fileno(&self) -> RawFd {
        self.event.as_raw_fd()
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.items).len()
    }

    pub(crate) fn push(&self, item: T) {
        let mut items = lock(&self.items);
        let was_empty = items.is_empty();
        items.push(item);
        drop(items);
        if was_empty {
            // This fails only if the count is full, and then the descriptor is readable already.
            _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    pub(crate) fn take(&self) -> Vec<T> {
        // The count is cleared first, so that an item which comes in between sets it again.
        _ = rustix::io::read(&self.event, &mut [0; 8]);
        mem::take(&mut lock(&self.items))
    }
}
