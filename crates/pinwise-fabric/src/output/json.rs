//! The report as one line of JSON. The measurements are written as they are read, since there may be millions.

use std::io::{self, Write};

use serde::{Serialize, Serializer};

use crate::rules::{CounterRise, Direction, Like, Reason, Report, Scope, Verdict};

#[derive(Serialize)]
struct Document<'a> {
    verdict: Verdict,
    suspects: Vec<Suspect<'a>>,
    notes: &'a [String],
    complete: bool,
    sampled: bool,
    survey_rounds: u32,
    retest_rounds: u32,
    hosts: Vec<Host<'a>>,
    rails: Vec<&'a str>,
    likes: &'a [Like],
    counters: &'a [CounterRise],
    #[serde(serialize_with = "measurements")]
    measurements: &'a Report,
}

#[derive(Serialize)]
struct Suspect<'a> {
    rank: u32,
    host: Option<&'a str>,
    device: Option<&'a str>,
    reason: Reason,
    scope: Scope,
    direction: Option<Direction>,
    peer_rank: Option<u32>,
    /// Equal for the suspects of one fault.
    finding: usize,
    detail: &'a str,
    remedy: &'a str,
}

#[derive(Serialize)]
struct Host<'a> {
    rank: u32,
    host: Option<&'a str>,
    cards: Vec<Card<'a>>,
}

#[derive(Serialize)]
struct Card<'a> {
    device: &'a str,
    rail: Option<u16>,
    kind: &'a str,
    port_bits_per_second: Option<u64>,
    down: Option<&'a str>,
}

/// Writes the findings and every measurement as one object, on one line. `writer` should buffer.
pub fn write_json(report: &Report, mut writer: impl Write) -> io::Result<()> {
    let document = Document {
        verdict: report.verdict,
        suspects: suspects(report),
        notes: &report.notes,
        complete: report.is_complete,
        sampled: report.is_sample,
        survey_rounds: report.survey_rounds,
        retest_rounds: report.retest_rounds,
        hosts: (0..report.hosts().len() as u32).map(|rank| host(report, rank)).collect(),
        rails: report.rails().collect(),
        likes: &report.likes,
        counters: &report.counters,
        measurements: report,
    };
    serde_json::to_writer(&mut writer, &document)?;
    writeln!(writer)?;
    writer.flush()
}

fn measurements<S: Serializer>(report: &&Report, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(report.measurements())
}

fn name(report: &Report, rank: u32) -> Option<&str> {
    Some(report.hosts()[rank as usize].name.as_str()).filter(|name| !name.is_empty())
}

fn suspects(report: &Report) -> Vec<Suspect<'_>> {
    let mut suspects = Vec::new();
    for (number, finding) in report.findings.iter().enumerate() {
        for (index, suspect) in finding.suspects.iter().enumerate() {
            let peer = (finding.scope == Scope::Pair).then(|| &finding.suspects[1 - index]);
            suspects.push(Suspect {
                rank: suspect.rank,
                host: name(report, suspect.rank),
                device: suspect.device.as_deref(),
                reason: finding.reason,
                scope: finding.scope,
                direction: finding.direction.map(|it| if index == 0 { it } else { it.reversed() }),
                peer_rank: peer.map(|peer| peer.rank),
                finding: number,
                detail: &finding.detail,
                remedy: finding.remedy,
            });
        }
    }
    suspects
}

fn host(report: &Report, rank: u32) -> Host<'_> {
    let cards = (0..).zip(&report.hosts()[rank as usize].cards).map(|(index, card)| Card {
        device: &card.device,
        rail: report.rail_of(rank, index),
        kind: &card.kind,
        port_bits_per_second: card.bits_per_second,
        down: card.down.as_deref(),
    });
    Host { rank, host: name(report, rank), cards: cards.collect() }
}
