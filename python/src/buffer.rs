//! The buffer protocol. pyo3's own wrapper refuses exporters that give no strides, as `ctypes`
//! does, and types that have no format, as numpy's `bfloat16` does.

use std::{
    ffi::{CStr, c_int},
    slice,
};

use pyo3::{exceptions::PyTypeError, ffi, prelude::*};

use crate::{error::invalid_with_help, region::Exported};

/// An export, which keeps its object alive and its memory in place.
pub(crate) struct View(Box<ffi::Py_buffer>);

// SAFETY: the description never changes, and is released with the GIL held, on any thread.
unsafe impl Send for View {}
// SAFETY: as for `Send`.
unsafe impl Sync for View {}

impl View {
    pub(crate) fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object is alive, and the GIL is held.
        unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    /// An export with its strides and format.
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::with_flags(object, ffi::PyBUF_RECORDS_RO)
    }

    fn with_flags(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        // It is boxed first, since an exporter may point into it.
        let mut raw = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, the GIL is held, and `raw` may be written.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *raw, flags) } != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        Ok(Self(raw))
    }

    /// The type of its items, in the notation of the `struct` module.
    pub(crate) fn format(&self) -> &[u8] {
        if self.0.format.is_null() {
            return b"B";
        }
        // SAFETY: the exporter keeps this string until the release.
        unsafe { CStr::from_ptr(self.0.format) }.to_bytes()
    }

    pub(crate) fn shape(&self) -> &[isize] {
        if self.0.shape.is_null() {
            return &[];
        }
        // SAFETY: the exporter keeps `ndim` lengths until the release.
        unsafe { slice::from_raw_parts(self.0.shape, self.0.ndim as usize) }
    }

    pub(crate) fn item_size(&self) -> usize {
        self.0.itemsize as usize
    }

    /// A copy of its items, end to end.
    pub(crate) fn to_vec(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let mut bytes = vec![0u8; self.0.len as usize];
        // SAFETY: `bytes` has the export's length, and the GIL is held.
        let status = unsafe {
            ffi::PyBuffer_ToContiguous(bytes.as_mut_ptr().cast(), &*self.0, self.0.len, b'C' as _)
        };
        if status == 0 { Ok(bytes) } else { Err(PyErr::fetch(py)) }
    }

    fn is_contiguous(&self) -> bool {
        // SAFETY: the export is alive.
        unsafe { ffi::PyBuffer_IsContiguous(&*self.0, b'C' as _) != 0 }
    }

    /// Whether an item is, or has a field that is, a pointer to a Python object.
    fn holds_objects(&self) -> bool {
        // The names of fields stand between colons.
        self.format().split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O'))
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the export is released once, with the GIL. Once Python has ended it is left.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

pub(crate) fn not_contiguous() -> PyErr {
    invalid_with_help(
        "the array is not C-contiguous",
        "register the array that it is a view of, or a contiguous copy that you use in its place",
    )
}

/// The memory of an object that offers the buffer protocol.
pub(crate) fn export(object: &Bound<'_, PyAny>) -> PyResult<Exported> {
    let (view, holds_objects) = match View::of(object) {
        Ok(view) => {
            let holds_objects = view.holds_objects();
            (view, holds_objects)
        }
        // numpy has no format for some types. Their bytes are plain if it says that they are.
        Err(refusal) => {
            let flag = object.getattr("dtype").and_then(|dtype| dtype.getattr("hasobject"));
            let holds_objects = flag.map_err(|_| refusal)?.is_truthy()?;
            (View::with_flags(object, ffi::PyBUF_STRIDES)?, holds_objects)
        }
    };
    if holds_objects {
        return Err(PyTypeError::new_err(
            "an array of Python objects holds pointers, and cannot be registered",
        ));
    }
    if !view.is_contiguous() {
        return Err(not_contiguous());
    }
    Ok(Exported {
        address: view.0.buf as u64,
        len: view.0.len as usize,
        rows: view.shape().first().filter(|_| view.shape().len() > 1).map(|&rows| rows as usize),
        is_writable: view.0.readonly == 0,
        owner: Box::new(view),
    })
}
