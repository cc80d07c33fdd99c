use std::{collections::HashMap, env, panic::catch_unwind};

use super::*;

fn run(seed: u64, bug: Option<Bug>) -> Result<Oracle, String> {
    let state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    catch_unwind(|| World::new(Choices { script: &[], state }, bug).run()).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default().to_owned()
    })
}

#[test]
fn ten_thousand_schedules_keep_the_promises() {
    let count = env::var("PINWISE_SCHEDULES").map_or(10_000, |count| count.parse().unwrap());
    let mut outcomes = HashMap::<_, u64>::new();
    let mut resumed = 0;
    for seed in 0..count {
        let oracle = run(seed, None).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
        for transfer in oracle.transfers {
            *outcomes.entry(transfer.outcome.unwrap().err()).or_default() += 1;
            resumed += u64::from(transfer.outcome == Some(Ok(())) && transfer.has_repeats());
        }
    }
    println!("{outcomes:?}, and {resumed} that succeeded had to repeat bytes");
    // The schedules must go on reaching each way that a transfer can end.
    for ending in [ErrorKind::Stale, ErrorKind::Cancelled, ErrorKind::TimedOut] {
        assert!(outcomes[&Some(ending)] > count / 10);
    }
    assert!(outcomes[&None] > 2 * count && resumed > count / 50);
}

#[test]
fn each_planted_bug_is_caught() {
    for (bug, symptom) in [
        (Bug::OwnerClosesEarly, "after its lease had ended"),
        (Bug::InitiatorClosesEarly, "the initiator's memory after its end"),
        (Bug::ReleasesEarly, "after its lease had ended"),
        (Bug::SkipsFence, "a byte landed after"),
        (Bug::DeniesNotice, "after its notice"),
        (Bug::TrustsEarlyCompletion, "before its bytes"),
    ] {
        let is_caught = |seed| run(seed, Some(bug)).is_err_and(|why| why.contains(symptom));
        assert!((0..10_000).any(is_caught), "{bug:?} went unnoticed");
    }
}
