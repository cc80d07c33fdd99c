//! RPC on the device that `PINWISE_TEST_DEVICE` names, `soft` by default, at the address in
//! `PINWISE_TEST_ADDRESS`.

mod bad_clients;
mod bad_servers;
mod bounds;
mod calls;
mod cards;
mod chunks;
mod fairness;
mod handlers;
mod harness;
mod heap;
mod memory;
mod profiles;
mod raw;
mod recovery;
mod tasks;
mod traffic;
mod unregistered;
mod workers;
