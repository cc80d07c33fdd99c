//! Which of a peer's messages have been delivered, so that none is delivered twice.
//!
//! A peer repeats whatever it has not seen acknowledged, at any later time, and RDS cannot tell us
//! whether our last acknowledgement reached it. So a path's history outlives the path.

use std::{collections::BTreeMap, ops::RangeInclusive};

use pinwise::{Charge, Error, ErrorKind, Owner, Result};

use super::{Key, records::HISTORY_BYTES};

/// The sequence numbers that a peer may repeat although they were delivered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct History {
    /// The first that came on the latest connection. A peer resumes with its oldest unacknowledged
    /// message, so a lower number is from a peer that has restarted and counts anew.
    oldest: u64,
    /// One more than the last that was delivered.
    expected: u64,
}

impl History {
    /// Whether a message with this number, which is marked as retransmitted, has been delivered.
    pub(super) fn has(&self, sequence: u64) -> bool {
        (self.oldest..self.expected).contains(&sequence)
    }

    pub(super) fn expected(&self) -> u64 {
        self.expected
    }

    pub(super) fn is_empty(&self) -> bool {
        self.oldest >= self.expected
    }

    /// Notes the first message of a connection, whether or not it is a duplicate.
    pub(super) fn resume_at(&mut self, sequence: u64) {
        self.oldest = sequence;
    }

    /// Notes a message that is no duplicate. Its number may be a step back, as Linux allows.
    pub(super) fn deliver(&mut self, sequence: u64) {
        self.oldest = self.oldest.min(sequence);
        self.expected = sequence.saturating_add(1);
    }
}

/// The histories of the paths that have made way for others.
#[derive(Default)]
pub(super) struct Archive(BTreeMap<Key, (History, Charge)>);

impl Archive {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn contains(&self, key: &Key) -> bool {
        self.0.contains_key(key)
    }

    pub(super) fn count(&self, keys: RangeInclusive<Key>) -> usize {
        self.0.range(keys).count()
    }

    pub(super) fn insert(&mut self, key: Key, history: History, owner: &Owner) -> Result<()> {
        if !history.is_empty() {
            self.0.insert(key, (history, owner.charge(HISTORY_BYTES)?));
        }
        Ok(())
    }

    /// The history of a path that is made, or made again.
    pub(super) fn take(&mut self, key: &Key) -> History {
        self.0.remove(key).map_or_else(History::default, |(history, _)| history)
    }

    pub(super) fn full(&self) -> Error {
        let message = format!(
            "this node has heard from {} earlier peers and types of service, and has no room to \
             remember the messages of another",
            self.len()
        );
        Error::new(ErrorKind::SystemLimit, message)
            .with_help("raise the memory budget")
            .with_limit("memory")
    }
}
