//! A [`Report`] as text, as JSON and as a heat map. Whatever a peer has said stays text in each.

mod json;
mod plot;
mod text;

pub use self::{json::write_json, plot::plot, text::text};
use crate::rules::{Direction, Finding, Reason, Report, Verdict};

/// A rank's name for people, not yet escaped.
fn host_name(report: &Report, rank: u32) -> String {
    match report.hosts()[rank as usize].name.as_str() {
        "" => format!("rank {rank}"),
        name => name.into(),
    }
}

/// `count` with its noun, such as "1 rail" or "2 rails".
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What was tested, such as "16 hosts, 1 rail, all pairs in 15 rounds".
fn scale(report: &Report) -> String {
    let hosts = report.hosts();
    let mut machines: Vec<u64> =
        hosts.iter().filter(|host| !host.cards.is_empty()).map(|host| host.machine).collect();
    let ranks = machines.len();
    machines.sort_unstable();
    machines.dedup();
    let mut text = if machines.len() < ranks {
        format!("{} on {}", counted(hosts.len(), "rank"), counted(machines.len(), "host"))
    } else {
        counted(hosts.len(), "host")
    };
    text += &format!(", {}", counted(report.rails().len(), "rail"));
    if report.survey_rounds > 0 {
        let pairs = match (report.is_complete, report.is_sample) {
            (false, _) => "some pairs",
            (true, true) => "a sample of the pairs",
            (true, false) => "all pairs",
        };
        text += &format!(", {pairs} in {}", counted(report.survey_rounds as usize, "round"));
    }
    if report.retest_rounds > 0 {
        text += &format!(", {} more to retest", report.retest_rounds);
    }
    text
}

fn conclusion(report: &Report) -> String {
    match report.verdict {
        Verdict::Healthy => "healthy".into(),
        Verdict::Inconclusive => "inconclusive".into(),
        Verdict::Faulty => counted(report.findings.len(), "fault"),
    }
}

/// A finding's reason in a few words, with its direction if it has just one.
fn headline(finding: &Finding) -> String {
    let reason = match finding.reason {
        Reason::WrongBytes => "wrong bytes",
        Reason::Absent => "absent",
        Reason::Died => "died",
        Reason::Hung => "hung",
        Reason::Failed => "failed",
        Reason::MissingCard => "missing card",
        Reason::Down => "down",
        Reason::Unreachable => "unreachable",
        Reason::Mtu => "MTU",
        Reason::Intermittent => "intermittent",
        Reason::LowRate => "low link rate",
        Reason::Slow => "slow",
        Reason::HighLatency => "high latency",
        Reason::LinkErrors => "link errors",
        Reason::PacketLoss => "packet loss",
    };
    match (finding.direction, finding.suspects.len()) {
        (Some(Direction::Send), 1) => format!("{reason} when sending"),
        (Some(Direction::Receive), 1) => format!("{reason} when receiving"),
        _ => reason.into(),
    }
}
