//! The memory manager on a device that fails: random histories checked against a model, and the
//! refusals that real cards are known for.

#[allow(dead_code)]
#[path = "../library/pair.rs"]
mod pair;
mod refusals;
mod stale;
mod steps;
mod world;

use std::{cell::RefCell, collections::BTreeMap, env};

use pinwise::Features;
use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};

use crate::world::World;

/// `PROPTEST_CASES` and `PINWISE_TEST_SEED` widen the search.
#[test]
fn the_budget_holds_buffers_stay_apart_and_everything_comes_back() {
    let seed = env::var("PINWISE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(seed),
        cases: env::var("PROPTEST_CASES").map_or(64, |cases| cases.parse().unwrap()),
        failure_persistence: None,
        max_shrink_time: 30_000,
        ..ProptestConfig::default()
    };
    let histories = (
        (768usize << 10)..(6 << 20),
        prop::sample::select(vec![0u8, 40, 128]),
        any::<u64>(),
        prop::sample::select(vec![Features::empty(), Features::UNBOUNDED_WINDOWS]),
        prop::collection::vec(steps::any_step(), 1..300),
    );
    let outcomes = RefCell::new(BTreeMap::<String, usize>::new());
    let result =
        TestRunner::new(config).run(&histories, |(limit, failure_rate, seed, features, steps)| {
            let mut world = World::new(limit, failure_rate, seed, features);
            for step in steps {
                let outcome = match world.apply(step) {
                    Ok(true) => format!("{:?}", step.action),
                    Ok(false) => continue,
                    Err(error) => format!("{:?}", world.excuse(&error)),
                };
                *outcomes.borrow_mut().entry(outcome).or_default() += 1;
                world.check();
            }
            world.finish();
            Ok(())
        });
    result.unwrap_or_else(|failure| panic!("{failure}"));

    // A model in which everything is refused, or nothing is, would prove little.
    let outcomes = outcomes.into_inner();
    let actions = steps::ACTIONS.iter().map(|(_, action)| format!("{action:?}"));
    for outcome in actions.chain(["OverBudget", "DeviceLimit", "SystemLimit"].map(Into::into)) {
        assert!(outcomes.get(&outcome) >= Some(&10), "too few of {outcome}: {outcomes:?}");
    }
}
