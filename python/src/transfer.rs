//! `pinwise.Transfer`: a read or a write that is under way.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use pinwise::ErrorKind;
use pyo3::{exceptions::PyRuntimeWarning, prelude::*};

use crate::{
    blocking,
    error::exception,
    handle::Handle,
    pending::{Pending, coroutines},
    region::Region,
};

/// A transfer that has started. It is cancelled if it becomes garbage.
#[pyclass(frozen, module = "pinwise")]
pub(crate) struct Transfer {
    inner: Handle<Arc<pinwise_transfer::Transfer>>,
    /// Whether the caller has asked how it ended, or has ended it.
    is_heeded: AtomicBool,
    _region: Py<Region>,
}

impl Transfer {
    pub(crate) fn new(transfer: pinwise_transfer::Transfer, region: Py<Region>) -> Self {
        let inner = Handle::new(Arc::new(transfer));
        Self { inner, is_heeded: AtomicBool::new(false), _region: region }
    }

    fn heed(&self) -> PyResult<&Arc<pinwise_transfer::Transfer>> {
        self.is_heeded.store(true, Ordering::Relaxed);
        self.inner.get()
    }
}

#[pymethods]
impl Transfer {
    /// Blocks until it ends, and raises if it failed. Ctrl-C cancels it.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        blocking::finish(py, self.heed()?)?.map_err(exception)
    }

    /// Whether it has succeeded by now. It raises if it has failed.
    fn poll(&self) -> PyResult<bool> {
        let Some(outcome) = self.inner.get()?.outcome() else { return Ok(false) };
        self.heed()?;
        outcome.map(|()| true).map_err(exception)
    }

    /// Ends it, and blocks until it touches no memory. Gives whether that cut it short.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let transfer = self.heed()?;
        let outcome = transfer.outcome().unwrap_or_else(|| py.detach(|| transfer.cancel()));
        Ok(outcome.is_err_and(|error| error.kind() == ErrorKind::Cancelled))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("finish", (this,))?.call_method0("__await__")
    }

    fn _ending(&self) -> PyResult<Pending> {
        let transfer = self.heed()?.clone();
        Ok(Pending::new(async move { transfer.wait_async().await.map(|()| Vec::new()) }))
    }

    fn _cancelling(&self) -> PyResult<Pending> {
        let transfer = self.heed()?.clone();
        transfer.start_cancelling();
        Ok(Pending::new(async move {
            _ = transfer.wait_async().await;
            Ok(Vec::new())
        }))
    }

    fn __repr__(&self) -> &'static str {
        match self.inner.own().map(|transfer| transfer.outcome()) {
            None => "<pinwise.Transfer of the parent process>",
            Some(None) => "<pinwise.Transfer, running>",
            Some(Some(Ok(()))) => "<pinwise.Transfer, done>",
            Some(Some(Err(_))) => "<pinwise.Transfer, failed>",
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if *self.is_heeded.get_mut() || self.inner.own().is_none() {
            return;
        }
        Python::try_attach(|py| {
            // An object may be freed while an exception is on its way up.
            let raised = PyErr::take(py);
            let message = c"a pinwise.Transfer was never waited for, and may have been cut short";
            if let Err(error) = PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), message, 1) {
                error.write_unraisable(py, None);
            }
            if let Some(raised) = raised {
                raised.restore(py);
            }
        });
    }
}
