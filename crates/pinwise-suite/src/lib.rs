//! The cases that check a device against the contract in `pinwise-verbs` (internal).
//!
//! A process [installs](Subject::install) one [`Subject`], and then runs cases on it. Both ends of
//! every connection are on that device, and a case fails by panicking. `pinwise-conformance` runs
//! [`all`] cases as tests, and `pinwise doctor --self-test` runs the [`short`] list.
//!
//! It is outside the promise of stability, and may change in any version. Programs use `pinwise`.

#![deny(unsafe_code)]

mod cases;
mod harness;
mod short;
mod subject;

pub use self::{
    cases::{Case, all, device::every_engine_hears_of_the_link},
    short::{ShortCase, short},
    subject::{Subject, open},
};
