//! The report for a terminal.

use std::fmt::Write;

use pinwise_base::text::printable;

use super::{conclusion, headline, host_name, scale};
use crate::rules::{
    Direction, Finding, Like, Report, Scope, Suspect,
    wording::{bandwidth, bit_rate, latency},
};

/// How many findings of one kind are shown, and how many members of a group.
const MOST_SHOWN: usize = 16;

/// What was tested, what is usual, each finding with its remedy, and the verdict on the last line.
pub fn text(report: &Report) -> String {
    let mut lines = vec![scale(report)];
    let likes = report.likes.iter().filter(|like| like.median_bytes_per_second > 0.0);
    lines.extend(likes.map(usual));

    let is_alike = |a: &Finding, b: &Finding| (a.reason, a.scope) == (b.reason, b.scope);
    for alike in report.findings.chunk_by(is_alike) {
        lines.push(String::new());
        for finding in alike.iter().take(MOST_SHOWN) {
            lines.push(format!("{}: {}", culprits(report, finding), headline(finding)));
            lines.push(format!("    {}", printable(&finding.detail)));
        }
        if alike.len() > MOST_SHOWN {
            lines.push(format!("and {} more like these; --json has all", alike.len() - MOST_SHOWN));
        }
        lines.push(format!("    help: {}", alike[0].remedy));
    }

    lines.push(String::new());
    lines.extend(report.notes.iter().map(|note| format!("note: {}", printable(note))));
    lines.push(conclusion(report));
    lines.join("\n") + "\n"
}

fn usual(like: &Like) -> String {
    let mut name = printable(like.device.as_ref().unwrap_or(&like.kind));
    if let Some(rate) = like.port_bits_per_second {
        let _ = write!(name, " at {}", bit_rate(rate as f64));
    }
    if like.same_host {
        name += " within a host";
    }
    let bandwidth = bandwidth(like.median_bytes_per_second);
    format!("{name}: median {bandwidth} and {}", latency(like.median_us))
}

fn suspect(report: &Report, suspect: &Suspect) -> String {
    let mut text = printable(&host_name(report, suspect.rank));
    if let Some(device) = &suspect.device {
        let _ = write!(text, " {}", printable(device));
    }
    if !report.hosts()[suspect.rank as usize].name.is_empty() {
        let _ = write!(text, " (rank {})", suspect.rank);
    }
    text
}

fn culprits(report: &Report, finding: &Finding) -> String {
    let shown = finding.suspects.iter().take(MOST_SHOWN);
    let names: Vec<String> = shown.map(|it| suspect(report, it)).collect();
    match (finding.scope, finding.direction, &names[..]) {
        (Scope::Pair, Some(Direction::Send), [a, b]) => format!("from {a} to {b}"),
        (Scope::Pair, Some(Direction::Receive), [a, b]) => format!("from {b} to {a}"),
        (Scope::Pair, _, [a, b]) => format!("between {a} and {b}"),
        (Scope::Rail, ..) => {
            let device = finding.suspects[0].device.as_deref().unwrap_or_default();
            format!("the rail of {}, on {} hosts", printable(device), finding.suspects.len())
        }
        _ if names.len() < finding.suspects.len() => {
            format!("{} and {} more", names.join(", "), finding.suspects.len() - names.len())
        }
        _ => names.join(", "),
    }
}
