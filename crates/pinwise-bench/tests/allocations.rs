//! The measuring loops allocate nothing: a longer run makes no more allocations than a short one.

mod common;

use std::alloc::System;

use pinwise_bench::{Kind, Test};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Of both ends together, on all of their threads.
fn allocations(test: Test, iterations: u64) -> usize {
    let region = Region::new(ALLOCATOR);
    common::pair(test.name(), |o| {
        o.size = Some(8);
        o.iterations = Some(iterations);
        o.signal_every = Some(1);
    });
    region.change().allocations
}

#[test]
fn a_longer_run_allocates_no_more() {
    for test in Test::all() {
        let (short, long) = if test.kind == Kind::Bandwidth { (1000, 30_000) } else { (20, 220) };
        let few = allocations(test, short);
        let many = allocations(test, long);
        // Timing decides how far a few queues grow before they settle.
        assert!(many <= few + 60, "{test}: {few} allocations, and {many} in the longer run");
    }
}
