//! iWARP's wire formats: bytes to checked values and back. Nothing here panics on any input.

#![forbid(unsafe_code)]

pub(crate) mod frame;
pub(crate) mod mpa;
pub(crate) mod rdmap;
pub(crate) mod terminate;

#[cfg(test)]
mod tests;
