//! Times, sizes, addresses and tickets, in the forms that Python's callers give them.

use std::{net::SocketAddr, time::Duration};

use pinwise::{Access, Error, Result};
use pinwise_transfer::{Network, Ticket};
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyString};

use crate::{
    buffer::View,
    error::{exception, invalid},
};

/// A time in seconds. `None` and infinity are for ever.
pub(crate) fn seconds(name: &str, value: Option<f64>) -> PyResult<Duration> {
    match value {
        None => Ok(Duration::MAX),
        Some(value) if value >= 0.0 => {
            Ok(Duration::try_from_secs_f64(value).unwrap_or(Duration::MAX))
        }
        Some(value) => Err(invalid(format!("{name} is {value}, which is no number of seconds"))),
    }
}

/// A number of bytes above 0, from an integer or a text such as `"256MiB"`.
pub(crate) fn size(name: &str, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    let bytes = match value.cast::<PyString>() {
        Ok(text) => pinwise_base::number::size(text.to_str()?)
            .map_err(|cause| invalid(format!("{name} is {value:?}: {cause}")))?,
        Err(_) => u64::try_from(value.extract::<i64>()?).unwrap_or(0),
    };
    if bytes == 0 {
        return Err(invalid(format!("{name} is {value:?}, and must be more than 0")));
    }
    Ok(bytes)
}

/// The words of a text, or of a list of texts, with commas between them.
pub(crate) fn words(value: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<String>> {
    let Some(value) = value else { return Ok(Vec::new()) };
    if let Ok(text) = value.cast::<PyString>() {
        return Ok(split(text.to_str()?));
    }
    let mut words = Vec::new();
    for item in value.try_iter()? {
        words.extend(split(item?.cast::<PyString>()?.to_str()?));
    }
    Ok(words)
}

pub(crate) fn split(text: &str) -> Vec<String> {
    text.split(',').map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect()
}

/// `host:port`, or a host alone for port 0. It blocks to look a name up.
pub(crate) fn address(text: &str) -> Result<SocketAddr> {
    pinwise_base::address::resolve(text, 0)
}

/// The same, or a port alone for every address.
pub(crate) fn local_address(text: &str) -> Result<SocketAddr> {
    pinwise_base::address::resolve_local(text, Some(0))
}

/// An allow-list. An empty one is refused, as it could mean nobody or the default.
pub(crate) fn networks(words: &[String]) -> Result<Vec<Network>> {
    if words.is_empty() {
        return Err(Error::invalid_input("the allow-list is empty"));
    }
    let parse = |word: &String| {
        word.parse().map_err(|cause: Error| cause.context(format!("cannot allow {word:?}")))
    };
    words.iter().map(parse).collect()
}

pub(crate) fn access(text: &str) -> PyResult<Access> {
    match text {
        "read" => Ok(Access::READ),
        "write" => Ok(Access::WRITE),
        "read-write" => Ok(Access::READ | Access::WRITE),
        _ => Err(invalid(format!(r#"access is {text:?}, not "read", "write" or "read-write""#))),
    }
}

/// A ticket, from its bytes or its text.
pub(crate) fn ticket(value: &Bound<'_, PyAny>) -> PyResult<Ticket> {
    let parsed = if let Ok(text) = value.cast::<PyString>() {
        text.to_str()?.trim().parse()
    } else if View::is_offered_by(value) {
        // Many channels give a text back as bytes. The binary form never starts as the text does.
        let bytes = View::of(value)?.to_vec(value.py())?;
        match str::from_utf8(&bytes) {
            Ok(text) if text.trim_start().starts_with("pinwise:") => text.parse(),
            _ => Ticket::from_bytes(&bytes),
        }
    } else {
        let kind = value.get_type().name()?;
        return Err(PyTypeError::new_err(format!("a ticket is bytes or a str, not {kind}")));
    };
    parsed.map_err(exception)
}
