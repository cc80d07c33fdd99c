//! The limits of the process, told apart from the device's.

use std::ptr::NonNull;

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use super::*;

fn lower(resource: Resource, limit: u64) {
    setrlimit(resource, Rlimit { current: Some(limit), ..getrlimit(resource) }).unwrap();
}

#[test]
#[ignore = "needs the lab"]
fn locked_memory() {
    let domain = device().create_domain().unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, sets).unwrap();
    lower(Resource::Memlock, 8 << 20);
    let register = |len: usize| {
        let memory = vec![0u8; len + 4096].leak();
        let start = memory.as_ptr().align_offset(4096);
        let start = NonNull::from(&mut memory[start..]).cast();
        let source = Source::Address { start, host_accessible: true };
        // SAFETY: the memory is never freed or used.
        unsafe { domain.register(source, len, &RegionOptions::default()) }
    };
    let _first = register(2 << 20).unwrap();
    let words = ["7 MiB", "may lock 8 MiB", "2 MiB is in use", "ulimit -l"];
    assert_error(register(7 << 20), ErrorKind::SystemLimit, &words);
    register(6 << 20).unwrap();
}

#[test]
#[ignore = "needs the lab"]
fn descriptors() {
    let device = device();
    lower(Resource::Nofile, 32);
    let engines: Result<Vec<_>> = (0..32).map(|_| device.create_engine()).collect();
    assert_error(engines, ErrorKind::SystemLimit, &["32 descriptors", "ulimit -n"]);
}

#[test]
#[ignore = "needs the lab"]
fn mappings() {
    let mut end = End::new(&*device());
    let _lowered =
        change("echo 200 >/proc/sys/vm/max_map_count", "echo 65530 >/proc/sys/vm/max_map_count");
    let qps: Result<Vec<_>> = (0..200).map(|_| end.engine.create_qp(&end.spec)).collect();
    drop(end);
    assert_error(qps, ErrorKind::SystemLimit, &["200 mappings", "vm.max_map_count"]);
}
