//! The schedule, and fabrics whose every outcome is given.

use std::collections::BTreeSet;

use pinwise_fabric::rules::{
    Card, Direction, Host, Loss, Outcome, Reason, Report, Round, Scope, Settings, Test, Verdict,
};

use crate::model::found;

pub(crate) const GOOD: Outcome = Outcome::Passed { bytes_per_second: 12e9, latency_us: 2.0 };
const SLOW: Outcome = Outcome::Passed { bytes_per_second: 6e9, latency_us: 2.0 };

fn host(machine: u64, devices: &[&str]) -> Host {
    let card = |&device: &&str| Card {
        device: device.into(),
        kind: "RoCE".into(),
        bits_per_second: Some(100_000_000_000),
        down: None,
    };
    Host { name: format!("host{machine}"), machine, cards: devices.iter().map(card).collect() }
}

pub(crate) fn hosts(count: u64) -> Vec<Host> {
    (0..count).map(|machine| host(machine, &["a"])).collect()
}

/// Gives each direction the outcome of its round's number, its sender and its receiver.
pub(crate) fn run(
    mut test: Test,
    outcome: impl Fn(usize, u32, u32) -> Outcome,
) -> (Vec<Round>, Report) {
    let mut rounds = Vec::new();
    while let Some(round) = test.next_round() {
        assert_eq!(test.progress().round as usize, rounds.len() + 1);
        let ranks: BTreeSet<u32> = round.pairs.iter().flat_map(|pair| pair.ranks).collect();
        assert_eq!(ranks.len(), 2 * round.pairs.len(), "a rank is twice in {round:?}");
        for pair in &round.pairs {
            let [a, b] = pair.ranks;
            for cards in &pair.links {
                test.record(a, b, cards[0], outcome(rounds.len(), a, b));
                test.record(b, a, cards[1], outcome(rounds.len(), b, a));
            }
        }
        rounds.push(round);
    }
    (rounds, test.finish())
}

pub(crate) fn test(hosts: Vec<Host>) -> Test {
    Test::new(hosts, Settings::default())
}

#[test]
fn all_pairs_meet_once_in_the_fewest_rounds() {
    for count in (2..=17).chain([64, 65, 100]) {
        let settings = Settings { all_pairs: count > 64, ..Settings::default() };
        let (rounds, report) = run(Test::new(hosts(count), settings), |_, _, _| GOOD);
        let links: Vec<_> = report.measurements().map(|it| (it.from, it.to)).collect();
        assert_eq!(rounds.len() as u64, count.next_multiple_of(2) - 1);
        assert_eq!(links.len() as u64, count * (count - 1));
        assert_eq!(links.iter().collect::<BTreeSet<_>>().len(), links.len());
        assert!(report.healthy() && !report.is_sample);
    }
}

#[test]
fn a_sample_takes_twice_the_logarithm() {
    for (count, expected) in [(65, 14), (128, 14), (1000, 20)] {
        let (rounds, report) = run(test(hosts(count)), |_, _, _| GOOD);
        assert_eq!(rounds.len(), expected);
        assert!(report.healthy() && report.is_sample);
    }
}

#[test]
fn one_host_proves_nothing() {
    for count in [0, 1] {
        let (rounds, report) = run(test(hosts(count)), |_, _, _| GOOD);
        assert!(rounds.is_empty() && report.findings.is_empty());
        assert_eq!(report.verdict, Verdict::Inconclusive);
    }
}

#[test]
fn a_test_that_is_cut_short_is_not_healthy() {
    let mut test = test(hosts(2));
    test.next_round();
    test.record(0, 1, 0, GOOD);
    assert_eq!(test.finish().verdict, Verdict::Inconclusive);
}

#[test]
fn outcomes_that_were_not_asked_for_are_ignored() {
    let mut test = test(hosts(4));
    let [a, b] = test.next_round().unwrap().pairs[0].ranks;
    let stranger = (0..4).find(|rank| ![a, b].contains(rank)).unwrap();
    for (from, to, card) in [(a, stranger, 0), (a, a, 0), (a, b, 1), (9, b, 0), (a, 9, 0)] {
        test.record(from, to, card, Outcome::WrongBytes);
    }
    test.record(a, b, 0, Outcome::Passed { bytes_per_second: f64::NAN, latency_us: -1.0 });
    test.lose(9, Loss::Died, "");
    test.count_errors(9, 0, "symbol_error", 1);
    let report = test.finish();
    assert_eq!(report.measurements().count(), 0);
    assert!(report.findings.is_empty());
}

#[test]
fn a_suspect_is_retested_alone_against_different_partners() {
    let (rounds, _) = run(test(hosts(16)), |_, from, _| if from == 5 { SLOW } else { GOOD });
    let retests: Vec<_> = rounds.iter().filter(|round| round.retest).collect();
    assert!(retests.iter().all(|round| round.pairs.len() == 1));
    let pairs = retests.iter().map(|round| round.pairs[0].ranks).filter(|ranks| ranks.contains(&5));
    assert_eq!(pairs.collect::<BTreeSet<_>>().len(), 3);
    assert_eq!(retests.len(), 6);
}

#[test]
fn a_host_that_is_slow_only_in_the_crowd_is_cleared() {
    let outcome = |round, from, _| if from == 5 && round < 7 { SLOW } else { GOOD };
    assert!(run(test(hosts(8)), outcome).1.healthy());
}

#[test]
fn a_card_that_dies_in_the_last_round_is_not_taken_for_a_pair() {
    let outcome = |round, from, to| match round >= 6 && [from, to].contains(&3) {
        true => Outcome::Unreachable("timed out".into()),
        false => GOOD,
    };
    let (_, report) = run(test(hosts(8)), outcome);
    let card = (Reason::Unreachable, Scope::Card, Some(Direction::Both), vec![3], Some("a".into()));
    assert_eq!(found(&report), [card].into());
    assert!(report.findings[0].detail.starts_with("timed out"));
}

#[test]
fn one_failure_is_forgiven_and_many_are_not() {
    let failing = |rounds| {
        move |round, from, _| match round < rounds && from == 3 {
            true => Outcome::Unreachable(String::new()),
            false => GOOD,
        }
    };
    assert!(run(test(hosts(16)), failing(1)).1.healthy());
    let (_, report) = run(test(hosts(16)), failing(6));
    let card =
        (Reason::Intermittent, Scope::Card, Some(Direction::Both), vec![3], Some("a".into()));
    assert_eq!(found(&report), [card].into());
}

#[test]
fn wrong_bytes_are_never_forgiven() {
    for (rounds, scope) in [(1, Scope::Pair), (2, Scope::Card)] {
        let outcome =
            |round, _, to| if round < rounds && to == 3 { Outcome::WrongBytes } else { GOOD };
        let (_, report) = run(test(hosts(8)), outcome);
        let [finding] = &report.findings[..] else { panic!("{:?}", report.findings) };
        assert_eq!((finding.reason, finding.scope), (Reason::WrongBytes, scope));
        assert!(finding.suspects.iter().any(|suspect| suspect.rank == 3));
    }
}

#[test]
fn connections_that_a_corrupting_card_breaks_are_no_second_fault() {
    for broken in [Outcome::Unreachable("a bad header".into()), Outcome::LargeLost] {
        // The survey has 7 rounds, and the retests follow.
        let outcome = |round, _, to| match to {
            3 if round >= 7 => broken.clone(),
            3 => Outcome::WrongBytes,
            _ => GOOD,
        };
        let (_, report) = run(test(hosts(8)), outcome);
        let [finding] = &report.findings[..] else { panic!("{:?}", report.findings) };
        assert_eq!((finding.reason, finding.scope), (Reason::WrongBytes, Scope::Card));
        assert_eq!(finding.suspects[0].rank, 3);
    }
}

#[test]
fn cards_pair_up_by_name_or_else_by_position() {
    let lists: [&[&str]; 6] =
        [&["a", "b"], &["a", "b"], &["b", "a"], &["b", "c"], &["b"], &["a", "b", "x"]];
    let hosts = (0..).zip(lists).map(|(machine, list)| host(machine, list)).collect();
    let (_, report) = run(test(hosts), |_, _, _| GOOD);
    let first_cards: Vec<_> = (0..6).filter_map(|rank| report.rail_of(rank, 0)).collect();
    assert_eq!(first_cards, [0, 0, 1, 0, 1, 0]);
    let missing = (Reason::MissingCard, Scope::Card, None, vec![4], Some("a".into()));
    assert_eq!(found(&report), [missing].into());
    assert_eq!(report.notes, ["only 1 of 6 hosts have a card like x"]);
}

#[test]
fn a_sample_covers_a_rail_that_few_hosts_have() {
    let cards = |machine| if machine % 97 == 3 { &["a", "x"][..] } else { &["a"] };
    let hosts = (0..300).map(|machine| host(machine, cards(machine))).collect();
    let (_, report) = run(test(hosts), |_, _, _| GOOD);
    for rank in [3, 100, 197, 294] {
        assert!(report.measurements().filter(|it| it.rail == 1 && it.from == rank).count() >= 2);
    }
}

#[test]
fn two_generations_of_cards_are_each_judged_by_their_own() {
    let mut hosts = hosts(12);
    for host in &mut hosts[..4] {
        host.cards[0].bits_per_second = Some(50_000_000_000);
    }
    let (_, report) = run(test(hosts), |_, from, to| if from.min(to) < 4 { SLOW } else { GOOD });
    assert!(report.healthy(), "{:?}", report.findings);
    assert_eq!(report.likes.len(), 2);
}

#[test]
fn ranks_that_share_a_card_take_turns_and_share_a_finding() {
    let hosts = (0..12).map(|rank| host(rank / 3, &["a"])).collect();
    let outcome = |_, from: u32, to: u32| match (from / 3, to / 3) {
        (a, b) if a == b => Outcome::Passed { bytes_per_second: 40e9, latency_us: 0.5 },
        (2, _) => SLOW,
        _ => GOOD,
    };
    let (rounds, report) = run(test(hosts), outcome);
    for round in rounds {
        let machines = round.pairs.iter().map(|pair| BTreeSet::from(pair.ranks.map(|it| it / 3)));
        let machines: Vec<u32> = machines.flatten().collect();
        assert_eq!(machines.iter().collect::<BTreeSet<_>>().len(), machines.len());
    }
    let card = (Reason::Slow, Scope::Card, Some(Direction::Send), vec![6], Some("a".into()));
    assert_eq!(found(&report), [card].into());
}

#[test]
fn ranks_with_a_card_each_stay_on_their_rail() {
    let hosts = (0..8).map(|rank| host(rank / 2, &[["a", "b"][rank as usize % 2]])).collect();
    let (_, report) = run(test(hosts), |_, _, _| GOOD);
    assert!(report.healthy());
    assert_eq!(report.measurements().count(), 2 * 4 * 3);
    assert!(report.measurements().all(|it| it.from % 2 == it.to % 2));
}

#[test]
fn ranks_on_one_machine_say_that_no_cable_was_tested() {
    let (rounds, report) = run(test(vec![host(0, &["a"]); 4]), |_, _, _| GOOD);
    assert_eq!(rounds.len(), 3);
    assert!(report.healthy() && report.notes[0].contains("no cable"));
}

#[test]
fn counters_of_congestion_count_only_where_they_stand_out() {
    let mut test = test(hosts(8));
    for rank in 0..8 {
        test.count_errors(rank, 0, "port_xmit_discards", if rank == 2 { 90_000 } else { 500 });
    }
    test.count_errors(4, 0, "packet_seq_err", 3);
    test.count_errors(6, 0, "link_downed", 1);
    let (_, report) = run(test, |_, _, _| GOOD);
    let findings = report.findings.iter().map(|it| (it.reason, it.suspects[0].rank));
    assert_eq!(findings.collect::<Vec<_>>(), [(Reason::LinkErrors, 6), (Reason::PacketLoss, 2)]);
    assert_eq!(report.counters.len(), 10);
}
