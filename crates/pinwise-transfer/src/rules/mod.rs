//! The protocol's rules, with no clock and no I/O.
//!
//! An engine is a [`target`] to the peers that dial it, and an [`initiator`] to those that it dials. A
//! *path* is one connection (QP) between the two. Inputs are `handle_*` calls with the time as an
//! argument, and outputs are calls of a trait, which the driver implements over cards and the
//! simulation over a model of them.

pub(crate) mod initiator;
mod notices;
#[cfg(any(test, fuzzing))]
pub(crate) mod simulation;
pub(crate) mod table;
pub(crate) mod target;
pub(crate) mod walk;

use std::time::{Duration, Instant};

/// How long a peer has to confirm a recall, and a cancelled transfer to drain, before their paths are
/// destroyed.
pub(crate) const GRACE: Duration = Duration::from_millis(20);

/// Which way a transfer's bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Write,
    Read,
}

/// The earliest time at which something must be looked at. It may be earlier than is needed.
#[derive(Clone, Copy, Debug, Default)]
struct Alarm(Option<Instant>);

impl Alarm {
    fn set_by(&mut self, time: Instant) {
        self.0 = Some(self.0.map_or(time, |set| set.min(time)));
    }
}

impl Direction {
    /// What an error about such a transfer starts with.
    pub(crate) fn cannot(self) -> &'static str {
        match self {
            Self::Write => "cannot write",
            Self::Read => "cannot read",
        }
    }
}
