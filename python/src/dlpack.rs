//! Takes a tensor's memory by DLPack, in version 1 or the form before it. The layouts are those of
//! `dlpack.h`, and the handshake is that of the array API standard.

use std::{
    ffi::{CStr, c_void},
    ptr::NonNull,
    slice,
};

use pinwise::gpu::Gpu;
use pyo3::{
    exceptions::PyTypeError,
    ffi,
    prelude::*,
    types::{PyCapsule, PyDict},
};

use crate::{
    buffer::not_contiguous,
    error::{invalid, invalid_with_help},
    region::Exported,
};

/// `kDLCPU`, and the pinned and managed memory of CUDA and ROCm.
const HOST_DEVICES: [i32; 4] = [1, 3, 11, 13];
/// `kDLCUDA` and `kDLROCM`.
const GPU_DEVICES: [i32; 2] = [2, 10];

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
const IS_SUBBYTE_TYPE_PADDED: u64 = 4;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In items. Null stands for C's order.
    strides: *const i64,
    byte_offset: u64,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: Tensor,
}

/// A tensor that we have taken from its capsule, and must delete.
struct Owner {
    managed: NonNull<c_void>,
    deleter: Deleter,
}

// SAFETY: DLPack lets any thread call the deleter, and nothing else is done with the pointer.
unsafe impl Send for Owner {}
// SAFETY: a shared reference gives no access.
unsafe impl Sync for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: the tensor is ours, and is deleted once. Once Python has ended it is left.
            Python::try_attach(|_| unsafe { deleter(self.managed.as_ptr()) });
        }
    }
}

fn capsule<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let py = object.py();
    let options = PyDict::new(py);
    options.set_item("max_version", (1, 0))?;
    options.set_item("copy", false)?;
    let capsule = match object.call_method("__dlpack__", (), Some(&options)) {
        // A producer from before version 1 knows neither keyword, and never copies.
        Err(refusal) if refusal.is_instance_of::<PyTypeError>(py) => {
            object.call_method0("__dlpack__")?
        }
        other => other?,
    };
    Ok(capsule.cast_into()?)
}

/// The memory of an object that has `__dlpack__`.
pub(crate) fn export(object: &Bound<'_, PyAny>) -> PyResult<Exported> {
    let capsule = capsule(object)?;
    let managed;
    let used_name: &CStr;
    let (tensor, flags, deleter) = if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
        used_name = c"used_dltensor_versioned";
        // SAFETY: every version starts with its major number.
        let major = unsafe { managed.cast::<u32>().read() };
        if major != 1 {
            return Err(invalid(format!("the tensor uses DLPack {major}, and pinwise knows 1")));
        }
        // SAFETY: the name and the version promise this layout, until the deleter is called.
        let versioned = unsafe { managed.cast::<Versioned>().as_ref() };
        (&versioned.tensor, versioned.flags, versioned.deleter)
    } else {
        managed = capsule.pointer_checked(Some(c"dltensor"))?;
        used_name = c"used_dltensor";
        // SAFETY: the name promises this layout, until the deleter is called.
        let unversioned = unsafe { managed.cast::<Unversioned>().as_ref() };
        (&unversioned.tensor, 0, unversioned.deleter)
    };
    // SAFETY: the capsule is alive, and the name is static. Under it, the capsule deletes nothing.
    if unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used_name.as_ptr()) } != 0 {
        return Err(PyErr::fetch(object.py()));
    }
    // Dropping it frees `tensor`, so it must outlast every call that borrows that.
    let owner = Owner { managed, deleter };
    let (address, len) = locate(tensor, flags)?;
    let shape = tensor.each_axis(tensor.shape);
    Ok(Exported {
        address,
        len,
        rows: shape.first().filter(|_| shape.len() > 1).map(|&rows| rows as usize),
        is_writable: flags & READ_ONLY == 0,
        owner: Box::new(owner),
    })
}

/// The address and the length of a tensor that can be registered.
fn locate(tensor: &Tensor, flags: u64) -> PyResult<(u64, usize)> {
    if flags & IS_COPIED != 0 {
        return Err(invalid("the tensor's library exported a copy of it"));
    }
    let shape = tensor.each_axis(tensor.shape);
    let len = tensor.bytes(flags).ok_or_else(|| invalid("the tensor's shape is impossible"))?;
    if len > 0 && !is_contiguous(shape, tensor.each_axis(tensor.strides)) {
        return Err(not_contiguous());
    }
    let address = (tensor.data as u64).wrapping_add(tensor.byte_offset);
    if GPU_DEVICES.contains(&tensor.device_type) {
        // Such a pointer would otherwise be taken for the host's, and fault.
        if len > 0 && Gpu::of_pointer(address).is_none() {
            return Err(invalid("the tensor is on a GPU that no loaded driver knows"));
        }
    } else if !HOST_DEVICES.contains(&tensor.device_type) {
        return Err(invalid_with_help(
            format!("the tensor is on a device of DLPack's type {}", tensor.device_type),
            "pinwise takes the memory of the host, of CUDA and of ROCm",
        ));
    }
    Ok((address, len))
}

impl Tensor {
    /// Its `shape` or its `strides`.
    fn each_axis(&self, values: *const i64) -> &[i64] {
        if values.is_null() || self.ndim <= 0 {
            return &[];
        }
        // SAFETY: both lists have `ndim` values, and live as long as the tensor.
        unsafe { slice::from_raw_parts(values, self.ndim as usize) }
    }

    fn bytes(&self, flags: u64) -> Option<usize> {
        let mut bits = usize::from(self.bits) * usize::from(self.lanes);
        if flags & IS_SUBBYTE_TYPE_PADDED != 0 {
            bits = bits.next_multiple_of(8);
        }
        for &length in self.each_axis(self.shape) {
            bits = bits.checked_mul(length.try_into().ok()?)?;
        }
        Some(bits.div_ceil(8))
    }
}

fn is_contiguous(shape: &[i64], strides: &[i64]) -> bool {
    let mut expected = 1i64;
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        // The stride of an axis of one item is never used, and producers give it any value.
        if length != 1 && stride != expected {
            return false;
        }
        expected = expected.saturating_mul(length);
    }
    true
}
