//! Folding lines that repeat. It has no clock: the caller says when a period ends.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, Hasher},
    net::SocketAddr,
};

use super::record::Record;

/// How often the same line is shown in one period. A connection that flaps a few times reads as it
/// happened.
const SHOWN: u64 = 5;
/// The different lines that are told apart in one period. Beyond them, lines are the same if they come
/// from one place in the source and name one limit, of which there are only so many.
const MAX_KINDS: usize = 1024;

#[derive(Default)]
pub(super) struct Repeats(HashMap<u64, Kind>);

#[derive(Default)]
struct Kind {
    count: u64,
    /// The latest that was not shown.
    folded: Option<Box<Record>>,
}

impl Repeats {
    /// Counts a record from the place in the source that `site` stands for, and gives it back if it is to
    /// be shown.
    pub(super) fn admit(&mut self, site: impl Hash, record: Record) -> Option<Record> {
        let mut hasher = self.0.hasher().build_hasher();
        (site, record.text_of("limit")).hash(&mut hasher);
        let coarse = hasher.finish();
        hash_essence(&record, &mut hasher);
        let exact = hasher.finish();
        let has_room = self.0.len() < MAX_KINDS || self.0.contains_key(&exact);
        let kind = self.0.entry(if has_room { exact } else { coarse }).or_default();
        kind.count += 1;
        if kind.count <= SHOWN {
            return Some(record);
        }
        kind.folded = Some(Box::new(record));
        None
    }

    /// Ends the period. For each kind of line that was folded it returns the latest, with their number.
    pub(super) fn end_period(&mut self) -> Vec<Record> {
        let kinds = std::mem::take(&mut self.0).into_values();
        let summary = |kind: Kind| Some(kind.folded?.with("repeats", kind.count - SHOWN));
        let mut summaries = Vec::from_iter(kinds.filter_map(summary));
        summaries.sort_by_key(|record| record.time);
        summaries
    }
}

/// Hashes what stays the same when one thing happens again: not a peer's port, nor a count, a delay, or
/// the numbers in an error.
fn hash_essence(record: &Record, hasher: &mut impl Hasher) {
    record.message.hash(hasher);
    for (name, value) in &record.fields {
        let Some(text) = value.as_str() else { continue };
        if let Ok(address) = text.parse::<SocketAddr>() {
            address.ip().hash(hasher);
        } else if *name == "error" {
            for word in text.split(|it: char| !it.is_alphabetic()).filter(|it| !it.is_empty()) {
                word.hash(hasher);
            }
        } else if *name != "delay" {
            text.hash(hasher);
        }
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    fn refusal(host: usize, port: usize, error: &str) -> Record {
        let peer = format!("198.18.{}.{}:{port}", host / 256, host % 256);
        let record = Record::new(Level::WARN, "test", "refused");
        record.with("error", format!("{peer}: {error}")).with("peer", peer).with("attempt", port)
    }

    #[test]
    fn a_repeat_is_counted_and_hides_neither_another_peer_nor_another_cause() {
        let mut repeats = Repeats::default();
        let shown = (0..100).filter_map(|port| repeats.admit(0, refusal(1, port, "full")));
        assert_eq!(shown.count() as u64, SHOWN);
        assert!(repeats.admit(0, refusal(2, 1, "full")).is_some());
        assert!(repeats.admit(0, refusal(1, 1, "late")).is_some());

        let [summary] = &repeats.end_period()[..] else { panic!("not one summary") };
        assert_eq!(summary.text_of("peer"), Some("198.18.0.1:99"));
        assert_eq!(summary.fields.last(), Some(&("repeats", (100 - SHOWN).into())));
        assert!(repeats.admit(0, refusal(1, 1, "full")).is_some());
    }

    #[test]
    fn a_flood_of_different_lines_is_bounded_and_hides_no_other_limit() {
        const LINES: usize = 5 * MAX_KINDS;
        let mut repeats = Repeats::default();
        let shown =
            (0..LINES).filter_map(|host| repeats.admit(0, refusal(host, 1, "full"))).count();
        assert_eq!((shown, repeats.0.len()), (MAX_KINDS + SHOWN as usize, MAX_KINDS + 1));
        assert!(repeats.admit(0, refusal(LINES, 1, "full").with("limit", "memory")).is_some());
        let summaries = repeats.end_period();
        assert_eq!(summaries[0].fields.last(), Some(&("repeats", (LINES - shown).into())));
    }
}
