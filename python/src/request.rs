//! The arguments of a read or a write, and the three ways to run one.

use std::time::Duration;

use pinwise::Result;
use pinwise_transfer::{Batch, Ranges, Ticket};
use pyo3::prelude::*;

use crate::{
    blocking, engine::Engine, error::exception, pending::coroutines, region::Region,
    transfer::Transfer,
};

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// A transfer that has not started.
#[pyclass(frozen, module = "pinwise._native")]
pub(crate) struct Request {
    pub engine: Py<Engine>,
    pub direction: Direction,
    pub ticket: Ticket,
    pub region: Py<Region>,
    pub local: Ranges,
    pub remote: Option<Ranges>,
    pub notice: Option<Vec<u8>>,
    pub timeout: Duration,
}

impl Request {
    fn submit(&self) -> Result<pinwise_transfer::Transfer> {
        let region = self.region.get().inner.try_get()?;
        let mut batch = match self.direction {
            Direction::Read => Batch::read(&self.ticket, region, self.local.clone()),
            Direction::Write => Batch::write(&self.ticket, region, self.local.clone()),
        };
        if let Some(remote) = &self.remote {
            batch = batch.at(remote.clone());
        }
        batch = match &self.notice {
            Some(message) => batch.notice(message),
            None => batch.silent(),
        };
        self.engine.get().0.try_get()?.submit(batch.timeout(self.timeout))
    }

    /// The transfer starts when the coroutine does, so one that is cancelled first moves nothing.
    pub(crate) fn coroutine(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        coroutines(py)?.call_method1("transfer", (self,))
    }

    pub(crate) fn block(self, py: Python<'_>) -> PyResult<()> {
        blocking::run(py, || self.submit())?.map_err(exception)
    }

    pub(crate) fn start(&self, py: Python<'_>) -> PyResult<Transfer> {
        let transfer = py.detach(|| self.submit()).map_err(exception)?;
        Ok(Transfer::new(transfer, self.region.clone_ref(py)))
    }
}

#[pymethods]
impl Request {
    fn __call__(&self, py: Python<'_>) -> PyResult<Transfer> {
        self.start(py)
    }
}
