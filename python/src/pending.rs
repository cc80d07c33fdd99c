//! Lets asyncio drive a Rust future. `pinwise/_asyncio.py` is the other half.

use std::{
    os::fd::RawFd,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
};

use pinwise::Result;
use pinwise_base::sync::lock;
use pyo3::prelude::*;

use crate::{error::exception, handle::Handle, mailbox::Mailbox};

/// The tokens of one event loop's futures that should be polled again.
#[pyclass(frozen, module = "pinwise._native")]
pub(crate) struct Wakeups(Arc<Mailbox<u64>>);

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(Mailbox::new()?)))
    }

    fn fileno(&self) -> RawFd {
        self.0.fileno()
    }

    fn take(&self) -> Vec<u64> {
        self.0.take()
    }
}

struct TokenWaker {
    mailbox: Arc<Mailbox<u64>>,
    token: u64,
}

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        self.mailbox.push(self.token);
    }
}

type BoxFuture = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send>>;

/// A future that gives bytes, which are empty where it has nothing to say.
#[pyclass(frozen, module = "pinwise._native")]
pub(crate) struct Pending(Handle<Mutex<Option<BoxFuture>>>);

impl Pending {
    pub(crate) fn new(future: impl Future<Output = Result<Vec<u8>>> + Send + 'static) -> Self {
        Self(Handle::new(Mutex::new(Some(Box::pin(future)))))
    }
}

#[pymethods]
impl Pending {
    /// The result, or `None`, in which case `token` comes out of `wakeups` later.
    fn poll(&self, wakeups: &Wakeups, token: u64) -> PyResult<Option<Vec<u8>>> {
        let waker = Waker::from(Arc::new(TokenWaker { mailbox: wakeups.0.clone(), token }));
        let polled = match &mut *lock(self.0.get()?) {
            Some(future) => future.as_mut().poll(&mut Context::from_waker(&waker)),
            None => Poll::Pending,
        };
        match polled {
            Poll::Ready(result) => result.map(Some).map_err(exception),
            Poll::Pending => Ok(None),
        }
    }

    /// Drops the future now. A traceback can keep this object for long, and a future that is
    /// kept could take a wake-up that another waiter needs.
    fn close(&self) {
        if let Some(future) = self.0.own() {
            *lock(future) = None;
        }
    }
}

/// The module that holds the coroutines.
pub(crate) fn coroutines(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    // It is imported on first use, since asyncio is larger than all of pinwise.
    static MODULE: pyo3::sync::PyOnceLock<Py<PyModule>> = pyo3::sync::PyOnceLock::new();
    let module = MODULE.get_or_try_init(py, || py.import("pinwise._asyncio").map(Bound::unbind))?;
    Ok(module.bind(py))
}
