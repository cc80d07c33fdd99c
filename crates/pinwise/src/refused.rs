//! An error that hands the caller's memory back.
//!
//! Calls that take a buffer by value return this, so that a refusal loses nothing. It is a plain
//! value.

use std::fmt;

use crate::Error;

/// A call that would have taken `value` failed, and so nothing was taken.
///
/// `?` turns it into the plain [`Error`] and drops the value.
#[non_exhaustive]
pub struct Refused<T> {
    /// Why.
    pub error: Error,
    /// What the call was given, unchanged.
    pub value: T,
}

impl<T> Refused<T> {
    /// A refusal that hands `value` back.
    pub fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Refused<T> {}
