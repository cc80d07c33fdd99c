//! Runs the body of a `#[test]` on fake cards.
//!
//! A library can be preloaded only as a process starts. So the test starts its own program again on
//! each machine, with a filter for itself, and there the same call runs the body.

use std::{env, io::Write, panic::Location, process, thread};

use crate::{Card, Machine, Release, Setup};

/// Tells a test's second process which call it is for, and on which machine.
const CALL_VARIABLE: &str = "PINWISE_FAKE_CALL";
/// How that process ends if the body has returned. Status 0 could also mean that no test ran.
const PASSED: i32 = 42;

/// Runs `body` on each of `cards`, once with every release of rdma-core that can drive it.
#[track_caller]
pub fn on_each(cards: &[Card], body: impl Fn(&Setup)) {
    for &card in cards {
        for &release in card.releases() {
            on(card, release, &body);
        }
    }
}

/// Runs `body` on a machine with one card.
#[track_caller]
pub fn on(card: Card, release: Release, body: impl FnOnce(&Setup)) {
    on_machine(Setup::new(&[card], release), body);
}

/// Runs `body` in a process of its own, on a new machine. Call it from a test's own thread.
///
/// The test fails if the body panics or crashes, or leaves a [fault](crate::take_faults). What the
/// test does before this call is done in both processes.
///
/// A release that is not installed is skipped, unless `PINWISE_REQUIRE_TESTS` is 1.
#[track_caller]
pub fn on_machine(setup: Setup, body: impl FnOnce(&Setup)) {
    let call = format!("{} {setup:?}", Location::caller());
    if let Ok(wanted) = env::var(CALL_VARIABLE) {
        if wanted == call {
            body(&setup);
            process::exit(PASSED);
        }
        return;
    }

    let thread = thread::current();
    let test = thread.name().expect("a test's thread has its name");
    if let Some(remedy) = setup.release.missing() {
        let lack = format!("{test} on {setup}: {remedy}");
        assert!(env::var("PINWISE_REQUIRE_TESTS").as_deref() != Ok("1"), "cannot run {lack}");
        // Past the capture of a test's output.
        let _ = writeln!(std::io::stderr(), "skipped {lack}");
        return;
    }

    let machine = Machine::start(setup).expect("the machine starts");
    let output = machine
        .command(env::current_exe().expect("the test's program"))
        .args([test, "--exact", "--nocapture", "--include-ignored"])
        .env(CALL_VARIABLE, call)
        .output()
        .expect("the test starts again");
    let setup = machine.setup();
    print!("{}", String::from_utf8_lossy(&output.stdout));
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.code() == Some(PASSED), "failed on {setup} ({})", output.status);
    let faults = machine.take_faults();
    assert!(faults.is_empty(), "faults on {setup}: {faults:#?}");
}
