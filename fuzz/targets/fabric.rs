//! The leader and the agent of a fabric test, each against a peer that lies; and lists of hosts.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pinwise_fabric::fuzzing::run(bytes));
