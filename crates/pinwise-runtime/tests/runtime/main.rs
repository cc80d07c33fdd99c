//! The runtime on the device that `PINWISE_TEST_DEVICE` names, `soft` by default, at the address in
//! `PINWISE_TEST_ADDRESS`.

mod accepting;
mod cards;
mod clients;
mod endings;
mod halfway;
mod inputs;
mod memory;
mod receives;
mod server;
mod sharing;
mod tasks;
mod workers;
