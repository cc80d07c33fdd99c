//! Drives the real program, on `soft`.

mod consumers;
mod devices;
mod failures;
mod flags;
mod harness;
mod interruption;
mod names;
mod operating;
mod reporting;
mod runs;
mod validation;
