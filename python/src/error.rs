//! Raises pinwise's errors as the exceptions of `pinwise/_errors.py`.

use pinwise::{Error, ErrorKind};
use pyo3::prelude::*;

/// The exception for `error`, with its message and its remedy.
pub(crate) fn exception(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::InvalidInput => "InvalidInput",
        ErrorKind::Stale => "Stale",
        ErrorKind::Cancelled => "Cancelled",
        ErrorKind::TimedOut => "TimedOut",
        ErrorKind::Unreachable | ErrorKind::Disconnected => "Unreachable",
        ErrorKind::Rejected => "Rejected",
        ErrorKind::OverBudget => "OverBudget",
        _ => "Error",
    };
    // The library's remedy names a flag and a Rust method.
    let error = match error.limit() {
        Some("memory") => error.with_help("raise the budget with `Engine(memory=...)`"),
        _ => error,
    };
    let built = Python::attach(|py| {
        let value = py.import("pinwise._errors")?.getattr(class)?.call1((format!("{error:#}"),))?;
        value.setattr("help", error.help())?;
        value.setattr("limit", error.limit())?;
        Ok(PyErr::from_value(value))
    });
    built.unwrap_or_else(|failure| failure)
}

/// `pinwise.InvalidInput`, with this message.
pub(crate) fn invalid(message: impl Into<String>) -> PyErr {
    exception(Error::invalid_input(message))
}

/// `pinwise.InvalidInput`, with this message and remedy.
pub(crate) fn invalid_with_help(message: impl Into<String>, help: &str) -> PyErr {
    exception(Error::invalid_input(message).with_help(help))
}
