//! Fabrics with tiers, noise and planted faults. `PINWISE_FABRIC_SEEDS=200` runs more of each.

use std::ops::Range;

use pinwise_fabric::rules::{
    Direction::{Both, Receive, Send},
    Reason, Report, Scope, Settings, Verdict,
};

use crate::model::{Effect, Fault, Model, found};

fn seeds() -> Range<u64> {
    0..std::env::var("PINWISE_FABRIC_SEEDS").map_or(4, |count| count.parse().unwrap())
}

#[track_caller]
fn check(model: &Model) -> Report {
    let report = model.run(Settings::default());
    let found = found(&report);
    let expected = model.expected();
    let missed: Vec<_> = expected.difference(&found).collect();
    let invented: Vec<_> = found.difference(&expected).collect();
    assert!(
        found == expected,
        "{} hosts, {} rails, seed {}: missed {missed:?}, invented {invented:?}\n{}",
        model.hosts,
        model.rails,
        model.seed,
        pinwise_fabric::output::text(&report),
    );
    assert_eq!(report.healthy(), model.faults.is_empty());
    assert!(report.retest_rounds <= 48);
    report
}

#[test]
fn noise_alone_raises_no_alarm() {
    for seed in seeds() {
        for hosts in [2, 3, 4, 5, 8, 16, 33, 65, 200] {
            check(&Model::new(hosts, 2, seed));
            check(&Model { noise: 0.1, outliers: 0.05, ..Model::new(hosts, 1, seed) });
        }
    }
}

#[test]
fn planted_faults_are_found_at_many_sizes() {
    for seed in seeds() {
        for (hosts, rails, faults) in
            [(5, 1, 1), (6, 2, 2), (9, 1, 2), (16, 1, 4), (33, 4, 12), (65, 2, 16), (301, 2, 32)]
        {
            let mut model = Model::new(hosts, rails, seed * 1000 + u64::from(hosts));
            model.plant(faults);
            check(&model);
        }
    }
}

#[test]
fn three_hosts_are_enough_to_name_one() {
    let effects = [Effect::Slow(0.5), Effect::Mtu, Effect::Unreachable, Effect::WrongBytes];
    for seed in seeds() {
        for direction in [Send, Receive, Both] {
            for effect in effects {
                let port = Fault::Port { rank: 1, rail: Some(0), direction, effect };
                let pair = Fault::Pair { ranks: [0, 2], rail: 0, direction, effect };
                for fault in [port, pair] {
                    check(&Model { faults: vec![fault], ..Model::new(3, 1, seed) });
                }
            }
        }
    }
}

#[test]
fn two_hosts_share_the_blame() {
    let effect = Effect::Slow(0.5);
    let fault = Fault::Pair { ranks: [0, 1], rail: 0, direction: Send, effect };
    let report = check(&Model { faults: vec![fault], ..Model::new(2, 1, 0) });
    assert!(report.notes[0].contains("two hosts"));

    // Another rail shows what both directions should reach.
    let fault = Fault::Pair { ranks: [0, 1], rail: 3, direction: Both, effect };
    check(&Model { faults: vec![fault], ..Model::new(2, 4, 0) });
}

#[test]
fn switch_tiers_are_no_fault_and_hide_none() {
    // The last host of 33 and of 129 is alone on its leaf.
    for seed in seeds() {
        for (hosts, leaf) in [(16, 4), (33, 8), (64, 32), (129, 16), (256, 8)] {
            for (between_leaves, crowded) in [(0.5, 1.0), (1.0, 0.4)] {
                let mut model =
                    Model { leaf, between_leaves, crowded, ..Model::new(hosts, 1, seed) };
                check(&model);
                let effect = Effect::Slow(0.5);
                model.faults.push(Fault::Port { rank: 5, rail: None, direction: Send, effect });
                let effect = Effect::Slow(0.2);
                model.faults.push(Fault::Pair { ranks: [2, 3], rail: 0, direction: Both, effect });
                check(&model);
            }
        }
    }
}

#[test]
fn a_bad_uplink_is_put_on_the_hosts_behind_it() {
    for seed in seeds() {
        for effect in [Effect::Slow(0.5), Effect::Unreachable, Effect::Mtu, Effect::Late(20.0)] {
            for (hosts, leaf) in [(48, 4), (256, 16)] {
                let faults = vec![Fault::Uplink { leaf: 2, rail: 1, effect }];
                check(&Model { leaf, faults, ..Model::new(hosts, 2, seed) });
            }
        }
    }
}

#[test]
fn retests_stay_bounded_when_most_hosts_are_bad() {
    for effect in [Effect::Slow(0.5), Effect::Unreachable] {
        let bad = (0..200).filter(|rank| rank % 5 < 3);
        let faults = bad.map(|rank| Fault::Port { rank, rail: None, direction: Both, effect });
        check(&Model { faults: faults.collect(), ..Model::new(200, 2, 0) });
    }
}

#[test]
fn a_bad_rail_is_one_finding() {
    for (effect, reason) in [(Effect::Slow(0.5), Reason::Slow), (Effect::Mtu, Reason::Mtu)] {
        let faults =
            (0..20).map(|rank| Fault::Port { rank, rail: Some(2), direction: Both, effect });
        let report =
            Model { faults: faults.collect(), ..Model::new(20, 4, 0) }.run(Settings::default());
        let rail = (reason, Scope::Rail, None, (0..20).collect(), Some("mlx5_2".into()));
        assert_eq!(found(&report), [rail].into());
    }
}

#[test]
fn absolute_limits_add_to_the_relative_ones() {
    let least = |bytes| Settings { min_bytes_per_second: Some(bytes), ..Settings::default() };
    let most = |us| Settings { max_latency_us: Some(us), ..Settings::default() };
    let mut model = Model { noise: 0.002, ..Model::new(8, 1, 0) };
    assert!(model.run(least(45e9)).healthy());
    assert!(model.run(most(1.5)).healthy());
    for (settings, words) in
        [(least(50e9), "minimum of 400 Gb/s"), (most(1.0), "maximum of 1.00 us")]
    {
        let report = model.run(settings);
        assert_eq!(report.findings.len(), 1);
        assert_eq!(report.findings[0].scope, Scope::Rail);
        assert!(report.findings[0].detail.contains(words), "{:?}", report.findings);
    }

    let effect = Effect::Slow(0.95);
    model.faults.push(Fault::Port { rank: 3, rail: None, direction: Send, effect });
    assert_eq!(model.run(Settings::default()).verdict, Verdict::Healthy);
    assert_eq!(found(&model.run(least(47e9))), model.expected());
}
