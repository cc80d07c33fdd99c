//! Drives the real program, on `soft`.

mod devices;
mod failures;
mod harness;
mod operating;
mod runs;
mod validation;
