//! `pinwise fabric test`. Speeds on a loaded machine mean nothing, so the lab has the faults of speed.

mod cards;
mod ranks;
mod scripted;
mod servers;

use serde_json::Value;

/// Short measurements, and patience with a loaded machine.
const QUICK: &str = "-d soft -D 10ms --timeout 30 --json";

fn parse(report: &str) -> Value {
    serde_json::from_str(report).unwrap_or_else(|error| panic!("{error} in {report:?}"))
}

/// The suspects as `RANK REASON`, without those of speed.
fn suspects(report: &Value) -> Vec<String> {
    let all = report["suspects"].as_array().unwrap().iter();
    let lines = all.map(|it| format!("{} {}", it["rank"], it["reason"].as_str().unwrap()));
    lines.filter(|line| !line.ends_with("slow") && !line.ends_with("latency")).collect()
}

/// How many ordered pairs have passed a test.
pub(crate) fn directions_passed(report: &Value) -> usize {
    let all = report["measurements"].as_array().unwrap().iter();
    let passed = all.filter(|it| it["bytes_per_second"].as_f64().is_some_and(|rate| rate > 0.0));
    let pairs = passed.map(|it| (it["from"].as_u64(), it["to"].as_u64()));
    pairs.collect::<std::collections::BTreeSet<_>>().len()
}

#[track_caller]
fn assert_has(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "no {words:?} in {text}");
}
