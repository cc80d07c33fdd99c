//! The short list of `pinwise doctor --self-test` notices a data path that is silently wrong.

use std::{env, panic, process::Command, thread, time::Duration};

use pinwise_suite::{Subject, short};
use pinwise_testing::{
    PATIENCE,
    faulty::{Damage, Faults},
};

/// Checks why a case fails. A process has one subject, so the test starts itself again.
fn assert_fails(damage: Damage, patience: Duration, case: &str, words: &str) {
    const CHILD: &str = "PINWISE_TEST_DAMAGE";
    if env::var_os(CHILD).is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--exact", thread::current().name().unwrap()]).env(CHILD, "1");
        let stdout = String::from_utf8(again.output().unwrap().stdout).unwrap();
        return assert!(stdout.contains("ok. 1 passed"), "{stdout}");
    }
    let faults = Faults::default();
    faults.state().damage = Some(damage);
    Subject::find(faults.device(1024), patience).unwrap().install();
    let case = short().find(|short| short.case.name() == case).unwrap().case;
    let panic = panic::catch_unwind(|| case.run()).expect_err("it passed");
    let cause = panic.downcast::<String>().unwrap();
    assert!(cause.contains(words), "{cause}");
}

#[test]
fn misplaced_bytes_are_named() {
    let case = "transfer::writes_of_every_size";
    assert_fails(Damage::ShiftsWrites, PATIENCE, case, "byte 3 of 36 is 0xee");
}

/// On a stalled machine the connecting may run out of time first, which names the same limit.
#[test]
fn lost_requests_end_the_wait() {
    assert_fails(
        Damage::LosesRequests,
        Duration::from_secs(2),
        "transfer::sends_of_every_size",
        "2s",
    );
}
