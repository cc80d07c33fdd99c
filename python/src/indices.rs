//! Lists of pages, offsets and addresses, from arrays of any integer type or from Python's lists.

use std::{fmt::Display, sync::Arc};

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyBool, PyByteArray, PyBytes, PyList, PyRange, PyTuple},
};

use crate::{
    buffer::View,
    error::{exception, invalid},
};

/// Ranges of bytes, for where pages of one size will not do.
#[pyclass(frozen, module = "pinwise")]
pub(crate) struct Ranges(pub pinwise_transfer::Ranges);

#[pymethods]
impl Ranges {
    #[new]
    fn new(offsets: &Bound<'_, PyAny>, lengths: &Bound<'_, PyAny>) -> PyResult<Self> {
        let offsets = integers("offsets", offsets)?;
        let lengths = integers("lengths", lengths)?;
        pinwise_transfer::Ranges::new(offsets, lengths).map(Self).map_err(exception)
    }

    /// The sum of the lengths.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.bytes()
    }

    fn __repr__(&self) -> String {
        format!("<pinwise.Ranges of {} bytes>", self.0.bytes())
    }
}

/// A copy of the argument `name`, so that the caller may change its list at once.
pub(crate) fn integers(name: &str, list: &Bound<'_, PyAny>) -> PyResult<Arc<[u64]>> {
    if list.is_instance_of::<PyList>()
        || list.is_instance_of::<PyTuple>()
        || list.is_instance_of::<PyRange>()
    {
        return from_items(name, list);
    }
    // Bytes here are most likely a ticket in the wrong place. A set has no order.
    let is_bytes = list.is_instance_of::<PyBytes>() || list.is_instance_of::<PyByteArray>();
    if !is_bytes && View::is_offered_by(list) {
        return from_view(name, list.py(), &View::of(list)?);
    }
    // A tensor's own library copies it to the host, after the kernels that fill it.
    if let Some(tolist) = list.getattr_opt("tolist")? {
        return integers(name, tolist.call0()?.cast::<PyList>()?);
    }
    let kind = list.get_type().name()?;
    Err(PyTypeError::new_err(format!("{name} must be an array or a list of integers, not {kind}")))
}

fn negative(name: &str, position: usize, value: impl Display) -> PyErr {
    invalid(format!("{name}[{position}] is {value}, which is negative"))
}

fn from_items(name: &str, list: &Bound<'_, PyAny>) -> PyResult<Arc<[u64]>> {
    let mut values = Vec::new();
    values.try_reserve_exact(list.len()?).map_err(|_| invalid(format!("{name} is too long")))?;
    for (position, item) in list.try_iter()?.enumerate() {
        let item = item?;
        // A list of booleans is a mask, and would otherwise name the pages 0 and 1.
        let is_bool = item.is_instance_of::<PyBool>();
        match item.extract() {
            Ok(value) if !is_bool => values.push(value),
            _ if is_bool || !item.get_type().hasattr("__index__")? => {
                let kind = item.get_type().name()?;
                let message = format!("{name}[{position}] must be an integer, not {kind}");
                return Err(PyTypeError::new_err(message));
            }
            _ if item.lt(0)? => return Err(negative(name, position, item)),
            _ => return Err(invalid(format!("{name}[{position}] is {item}, which is too large"))),
        }
    }
    Ok(values.into())
}

fn from_view(name: &str, py: Python<'_>, view: &View) -> PyResult<Arc<[u64]>> {
    match view.shape() {
        // numpy makes an empty list into an array of floats.
        [0] => return Ok(Arc::default()),
        [_] => {}
        shape => return Err(invalid(format!("{name} has {} dimensions, not 1", shape.len()))),
    }
    let (is_big_endian, code) = match view.format() {
        [b'>' | b'!', code] => (true, *code),
        [b'<', code] => (false, *code),
        [b'@' | b'=', code] | [code] => (cfg!(target_endian = "big"), *code),
        _ => (false, 0),
    };
    let decode = match view.item_size() {
        _ if !b"bhilqn".contains(&code.to_ascii_lowercase()) => None,
        1 => Some(decode::<1> as Decode),
        2 => Some(decode::<2> as Decode),
        4 => Some(decode::<4> as Decode),
        8 => Some(decode::<8> as Decode),
        _ => None,
    };
    let Some(decode) = decode else {
        let format = view.format().escape_ascii();
        let message = format!("{name} must hold integers, not items of the format '{format}'");
        return Err(PyTypeError::new_err(message));
    };
    let values = decode(&view.to_vec(py)?, is_big_endian);
    if code.is_ascii_lowercase() {
        let unused_bits = 64 - 8 * view.item_size();
        let signed = values.iter().map(|&value| ((value << unused_bits) as i64) >> unused_bits);
        if let Some((position, value)) = signed.enumerate().find(|&(_, value)| value < 0) {
            return Err(negative(name, position, value));
        }
    }
    Ok(values)
}

type Decode = fn(&[u8], bool) -> Arc<[u64]>;

/// Reads unsigned integers of `N` bytes each.
fn decode<const N: usize>(bytes: &[u8], is_big_endian: bool) -> Arc<[u64]> {
    let widen = |item: &[u8; N]| {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(item);
        if is_big_endian {
            wide[..N].reverse();
        }
        u64::from_le_bytes(wide)
    };
    bytes.as_chunks().0.iter().map(widen).collect()
}
