//! The short list of `pinwise doctor --self-test` notices a data path that is silently wrong.

use std::{panic, time::Duration};

use pinwise_suite::{Subject, short};
use pinwise_testing::faulty::{Damage, Faults};

/// Why a case of the short list fails.
fn failure(name: &str) -> String {
    let case = short().find(|short| short.case.name() == name).unwrap().case;
    *panic::catch_unwind(|| case.run()).expect_err("it passed").downcast().unwrap()
}

/// One test, as a process has one subject.
#[test]
fn misplaced_bytes_and_lost_requests_fail() {
    let faults = Faults::default();
    Subject::find(faults.device(1024), Duration::from_secs(20)).unwrap().install();

    faults.state().damage = Some(Damage::ShiftsWrites);
    let cause = failure("transfer::writes_of_every_size");
    assert!(cause.starts_with("byte 3 of 36 is 0xee"), "{cause}");

    faults.state().damage = Some(Damage::LosesRequests);
    let cause = failure("transfer::sends_of_every_size");
    assert!(cause.starts_with("waited 20s for a send queue's completion"), "{cause}");
}
