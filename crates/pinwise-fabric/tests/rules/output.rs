//! The text, the JSON and the plot.

use pinwise_fabric::{
    output,
    rules::{Direction, Outcome, Report, Settings},
};
use serde_json::{Value, json};

use crate::{
    by_hand::{GOOD, hosts, run, test},
    model::{Effect, Fault, Model},
};

fn parsed(report: &Report) -> Value {
    let mut bytes = Vec::new();
    output::write_json(report, &mut bytes).unwrap();
    assert_eq!(bytes.iter().position(|&byte| byte == b'\n'), Some(bytes.len() - 1));
    serde_json::from_slice(&bytes).unwrap()
}

fn plotted_text(report: &Report) -> Vec<String> {
    let svg = output::plot(report).unwrap();
    assert!(svg.len() < 2 << 20);
    let document = roxmltree::Document::parse(&svg).unwrap();
    let elements = || document.descendants().filter(|node| node.is_element());
    assert!(elements().all(|node| ["svg", "rect", "text"].contains(&node.tag_name().name())));
    elements().filter_map(|node| Some(node.text()?.trim().to_owned())).collect()
}

#[test]
fn each_form_names_the_culprits() {
    let effect = Effect::Slow(0.5);
    let faults = vec![
        Fault::Port { rank: 5, rail: Some(1), direction: Direction::Send, effect },
        Fault::Pair { ranks: [1, 2], rail: 0, direction: Direction::Receive, effect: Effect::Mtu },
    ];
    let model = Model { faults, noise: 0.0, outliers: 0.0, ..Model::new(8, 2, 0) };
    let report = model.run(Settings::default());

    let text = output::text(&report);
    assert!(text.starts_with("8 hosts, 2 rails, all pairs in 7 rounds, "), "{text}");
    assert!(text.contains("\nfrom gpu0002 mlx5_0 (rank 2) to gpu0001 mlx5_0 (rank 1): MTU\n"));
    assert!(
        text.contains("\ngpu0005 mlx5_1 (rank 5): slow when sending\n    194 Gb/s, 50% of the 388")
    );
    assert!(text.ends_with("\n2 faults\n"));

    let document = parsed(&report);
    let keys = ["rank", "host", "device", "reason", "direction", "peer_rank"];
    let suspects = document["suspects"].as_array().unwrap().iter();
    let suspects: Vec<Value> = suspects.map(|it| json!(keys.map(|key| &it[key]))).collect();
    let expected = [
        json!([1, "gpu0001", "mlx5_0", "mtu", "receive", 2]),
        json!([2, "gpu0002", "mlx5_0", "mtu", "send", 1]),
        json!([5, "gpu0005", "mlx5_1", "slow", "send", null]),
    ];
    assert_eq!(suspects, expected);
    assert_eq!(document["verdict"], "faulty");
    let measurements = document["measurements"].as_array().unwrap();
    assert_eq!(measurements.iter().filter(|it| it["retest"] == false).count(), 8 * 7 * 2);
    assert_eq!(measurements[0]["latency_us"], 1.1);

    let plotted = plotted_text(&report);
    for words in ["mlx5_1 slow when sending", "mlx5_0 MTU with gpu0002", "194", "388"] {
        assert!(plotted.iter().any(|text| text == words), "{words} is not in {plotted:?}");
    }
}

#[test]
fn a_large_plot_is_small_and_names_the_host() {
    let fault =
        Fault::Port { rank: 777, rail: None, direction: Direction::Both, effect: Effect::Mtu };
    let report = Model { faults: vec![fault], ..Model::new(1000, 1, 0) }.run(Settings::default());
    assert!(plotted_text(&report).contains(&"gpu0777 MTU".to_owned()));
}

#[test]
fn names_and_errors_stay_text() {
    let name = "<a>&\"\u{1b}[2J\n\u{ffff}";
    let mut hosts = hosts(4);
    for host in &mut hosts {
        host.name = name.into();
        host.cards[0].device = name.into();
        host.cards[0].kind = name.into();
    }
    let outcome = |_, from, _| if from == 1 { Outcome::Unreachable(name.into()) } else { GOOD };
    let (_, report) = run(test(hosts), outcome);

    let text = output::text(&report);
    assert!(!text.contains('\u{1b}') && !text.contains("J\n"), "{text}");
    assert_eq!(parsed(&report)["suspects"][0]["host"], name);
    assert!(plotted_text(&report).iter().any(|text| text.starts_with("<a>&\"")));
}

#[test]
fn a_test_of_nothing_has_every_form() {
    for count in [0, 1] {
        let (_, report) = run(test(hosts(count)), |_, _, _| GOOD);
        assert!(output::text(&report).ends_with("\ninconclusive\n"));
        assert_eq!(parsed(&report)["measurements"], json!([]));
        assert!(plotted_text(&report).contains(&"Fabric test: inconclusive".to_owned()));
    }
}
