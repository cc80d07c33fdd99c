//! `pinwise.Region`: an array's memory, registered with an engine.

use std::sync::{Arc, Mutex};

use pinwise::Access;
use pinwise_base::sync::lock;
use pinwise_transfer::Memory;
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyTuple};

use crate::{
    arguments,
    buffer::{self, View},
    dlpack,
    error::{exception, invalid, invalid_with_help},
    handle::Handle,
    indices::{Ranges, integers},
    lease::Lease,
};

/// Contiguous memory that a Python object has handed out.
pub(crate) struct Exported {
    pub address: u64,
    pub len: usize,
    /// The length of the first axis, if there are several axes.
    pub rows: Option<usize>,
    pub is_writable: bool,
    /// Keeps the memory in place. Its drop takes the GIL.
    pub owner: Box<dyn Send + Sync>,
}

/// Registered memory. It keeps its array alive until it is unregistered.
#[pyclass(frozen, module = "pinwise")]
pub(crate) struct Region {
    pub inner: Handle<pinwise_transfer::Region>,
    /// Shared with the engine, and let go after it, so that Python's code never runs on its thread.
    owner: Mutex<Option<Arc<dyn Send + Sync>>>,
    /// The size of a page where a call gives none.
    #[pyo3(get)]
    page_bytes: Option<u64>,
}

impl Region {
    pub(crate) fn register(
        engine: &pinwise_transfer::Engine,
        object: &Bound<'_, PyAny>,
        page_bytes: Option<u64>,
    ) -> PyResult<Self> {
        let exported = if View::is_offered_by(object) {
            // JAX's arrays offer a buffer on any device, and refuse it on a GPU.
            match View::of(object) {
                Err(_) if !object.hasattr("__array_interface__")? && has_dlpack(object)? => {
                    dlpack::export(object)?
                }
                _ => buffer::export(object)?,
            }
        } else if has_dlpack(object)? {
            dlpack::export(object)?
        } else {
            let kind = object.get_type().name()?;
            let message = format!("cannot register a {kind}: it has no buffer and no __dlpack__");
            return Err(PyTypeError::new_err(message));
        };
        let Exported { address, len, rows, is_writable, owner } = exported;
        if len == 0 {
            return Err(invalid("cannot register an empty array"));
        }
        let owner: Arc<dyn Send + Sync> = owner.into();
        let registered = object.py().detach(|| {
            // SAFETY: `owner` keeps the range in place, and its exporter says whether it may change.
            let memory = unsafe {
                if is_writable {
                    Memory::from_raw(address, len, owner.clone())?
                } else {
                    Memory::from_raw_read_only(address, len, owner.clone())?
                }
            };
            engine.register(memory)
        });
        let row_bytes = rows.filter(|&rows| len.is_multiple_of(rows)).map(|rows| len / rows);
        Ok(Self {
            inner: Handle::new(registered.map_err(exception)?),
            owner: Mutex::new(Some(owner)),
            page_bytes: page_bytes.or(row_bytes.map(|bytes| bytes as u64)),
        })
    }

    /// The bytes that the argument `name` selects: pages by index, `Ranges`, or all for `None`.
    pub(crate) fn select(
        &self,
        name: &str,
        pages: Option<&Bound<'_, PyAny>>,
        page_bytes: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<pinwise_transfer::Ranges> {
        let page_bytes = page_bytes.map(|it| arguments::size("page_bytes", it)).transpose()?;
        let page_bytes = page_bytes.or(self.page_bytes);
        let Some(pages) = pages else {
            let all = 0..self.inner.get()?.len() as u64;
            return Ok(pinwise_transfer::Ranges::paged(all, page_bytes.unwrap_or(0)));
        };
        if let Ok(ranges) = pages.cast::<Ranges>() {
            return Ok(ranges.get().0.clone());
        }
        let indices = integers(name, pages)?;
        let Some(page_bytes) = page_bytes else {
            return Err(invalid_with_help(
                "the size of a page is not known, as the array has only one axis",
                "give page_bytes, here or to register",
            ));
        };
        Ok(pinwise_transfer::Ranges::pages(indices, page_bytes))
    }
}

fn has_dlpack(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.hasattr("__dlpack__")
}

#[pymethods]
impl Region {
    /// Lets whoever has the lease's ticket reach these pages, for `timeout` seconds.
    #[pyo3(signature = (pages=None, *, access, page_bytes=None, timeout=30.0))]
    fn lease(
        this: &Bound<'_, Self>,
        pages: Option<&Bound<'_, PyAny>>,
        access: &str,
        page_bytes: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Lease> {
        let ranges = this.get().select("pages", pages, page_bytes)?;
        let access = arguments::access(access)?;
        let timeout = arguments::seconds("timeout", timeout)?;
        let region = this.get().inner.get()?;
        if access.contains(Access::WRITE) && !region.is_writable() {
            return Err(invalid("cannot lease for writing: the array is read-only"));
        }
        let lease = this.py().detach(|| region.lease(ranges, access, timeout));
        Ok(Lease::new(lease.map_err(exception)?, this.clone().unbind()))
    }

    /// Ends its leases and transfers, and lets go of the array. Nothing touches it afterwards.
    fn unregister(&self, py: Python<'_>) {
        if let Some(region) = self.inner.own() {
            py.detach(|| region.unregister());
            // The lock is free again before the array's own destructor runs.
            let owner = lock(&self.owner).take();
            drop(owner);
        }
    }

    /// The address of its first byte.
    #[getter]
    fn address(&self) -> PyResult<u64> {
        Ok(self.inner.get()?.address())
    }

    /// Its length.
    #[getter]
    fn nbytes(&self) -> PyResult<usize> {
        Ok(self.inner.get()?.len())
    }

    /// Whether transfers may change it.
    #[getter]
    fn writable(&self) -> PyResult<bool> {
        Ok(self.inner.get()?.is_writable())
    }

    /// Whether it is still registered.
    #[getter]
    fn registered(&self) -> bool {
        self.inner.own().is_some_and(|region| region.is_registered())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.unregister(_exception.py());
    }

    fn __repr__(&self) -> String {
        match self.inner.own().filter(|region| region.is_registered()) {
            Some(it) => format!("<pinwise.Region of {} bytes at {:#x}>", it.len(), it.address()),
            None => "<pinwise.Region, unregistered>".into(),
        }
    }
}
