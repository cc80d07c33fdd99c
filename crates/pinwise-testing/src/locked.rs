//! The locked-memory limit, on `soft` made to count as a device that pins. That limit is the
//! process's, so a test that sets it belongs in a program that has only such tests.

use std::io::{Write, stderr};

use pinwise::{Access, Buffer, Device, Exposed, Features, locked_memory_limit, page_size};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use crate::faulty::Faults;

/// Holds this thread, and those that it starts, to `bytes`. Only root may raise a limit, so this may
/// be false, and then it says that the test is skipped.
#[must_use]
pub fn limit(bytes: usize) -> bool {
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, sets).unwrap();
    let limit = Rlimit { current: Some(bytes as u64), ..getrlimit(Resource::Memlock) };
    let is_set =
        setrlimit(Resource::Memlock, limit).is_ok() && locked_memory_limit() == Some(bytes);
    if !is_set {
        // Past the harness's capture.
        stderr().write_all(b"\nskipped a test: cannot set the locked-memory limit\n").unwrap();
    }
    is_set
}

/// A device that pins, and has these further `features`.
pub fn card(features: Features) -> Device {
    let faults = Faults::default();
    faults.state().extra_features = Features::PINS_MEMORY | features;
    Device::from_provider(faults.device(4096)).unwrap()
}

/// Pins what the limit leaves, but for about `room` bytes.
pub fn leave(card: &Device, room: usize) -> Vec<Exposed> {
    let mut taken = Vec::new();
    while card.domain().lockable() >= room + 4 * page_size() {
        let len = (card.domain().lockable() - room) / 2;
        match Buffer::from(vec![0; len]).expose(card.domain(), Access::empty()) {
            Ok(memory) => taken.push(memory),
            // Another thread came first.
            Err(_) => break,
        }
    }
    taken
}
