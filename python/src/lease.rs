//! `pinwise.Lease`: a peer's right to some pages, which their owner can take back.

use std::sync::Arc;

use pinwise::{Error, ErrorKind};
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    arguments, blocking,
    error::exception,
    handle::Handle,
    pending::{Pending, coroutines},
    region::Region,
};

/// A peer's right to some pages. It ends when it is revoked, expires or is garbage.
#[pyclass(frozen, module = "pinwise")]
pub(crate) struct Lease {
    inner: Handle<Arc<pinwise_transfer::Lease>>,
    /// The region that it is on.
    #[pyo3(get)]
    region: Py<Region>,
}

impl Lease {
    pub(crate) fn new(lease: pinwise_transfer::Lease, region: Py<Region>) -> Self {
        Self { inner: Handle::new(Arc::new(lease)), region }
    }
}

#[pymethods]
impl Lease {
    /// What the peer needs to reach the pages. Keep it secret from others.
    #[getter]
    fn ticket(&self) -> PyResult<Vec<u8>> {
        Ok(self.inner.get()?.ticket().to_bytes())
    }

    /// The ticket as text, for JSON or a command line.
    #[getter]
    fn ticket_text(&self) -> PyResult<String> {
        Ok(self.inner.get()?.ticket().to_string())
    }

    /// Whether it is over, so that no peer reaches its pages any more.
    #[getter]
    fn ended(&self) -> PyResult<bool> {
        Ok(self.inner.get()?.has_ended())
    }

    /// Awaits the next transfer's notice, which comes after its last byte, and gives its message.
    fn completed<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("completed", (this,))
    }

    /// Blocks for the next notice. A timeout leaves the lease as it is.
    #[pyo3(signature = (timeout=None))]
    fn completed_blocking(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<u8>> {
        let lease = self.inner.get()?;
        let timeout = arguments::seconds("timeout", timeout)?;
        let outcome = blocking::wait(py, timeout, |slice| match lease.completed(slice) {
            Err(error) if error.kind() == ErrorKind::TimedOut => None,
            other => Some(other),
        })?;
        let timed_out = || {
            Err(Error::new(ErrorKind::TimedOut, format!("no transfer completed in {timeout:?}"))
                .with_help("the lease still stands: revoke it before you use its pages again"))
        };
        outcome.unwrap_or_else(timed_out).map_err(exception)
    }

    /// The next notice's message if there is one, and otherwise `None`.
    fn try_completed(&self) -> PyResult<Option<Vec<u8>>> {
        self.inner.get()?.try_completed().map_err(exception)
    }

    /// Takes the pages back. Once this returns, no byte of them is written or read.
    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        let lease = self.inner.get()?;
        py.detach(|| lease.revoke());
        Ok(())
    }

    /// As `revoke`, while the event loop goes on.
    fn revoke_async<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("revoke_async", (this,))
    }

    fn _next_notice(&self) -> PyResult<Pending> {
        let lease = self.inner.get()?.clone();
        Ok(Pending::new(async move { lease.completed_async().await }))
    }

    fn _revoking(&self) -> PyResult<Pending> {
        let lease = self.inner.get()?.clone();
        Ok(Pending::new(async move {
            lease.revoke_async().await;
            Ok(Vec::new())
        }))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// A forked child that leaves the block leaves its parent's lease alone.
    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        if let Some(lease) = self.inner.own() {
            _exception.py().detach(|| lease.revoke());
        }
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutines(this.py())?.call_method1("enter", (this,))
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        _exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::revoke_async(this)
    }

    fn __repr__(&self) -> String {
        match self.inner.own().filter(|lease| !lease.has_ended()) {
            Some(lease) => format!("<pinwise.Lease of {} bytes>", lease.ticket().len()),
            None => "<pinwise.Lease, ended>".into(),
        }
    }
}
