//! Flow control by credits, for one connection. Every Send costs one.
//!
//! Credits travel in each header's `credit` byte. This only counts them: the driver posts the
//! receives behind them.

use crate::{config::Limits, wire::FRAGMENT};

/// What the largest message costs.
const LARGEST: i64 = (crate::MAX_MESSAGE / FRAGMENT) as i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    /// This end is not limited.
    Free,
    /// The peer granted credits as it connected, and this end keeps to them.
    Strict,
    /// The peer granted none as it connected, as Linux never does. It may yet grant some in a header.
    Unheard,
    /// It has. Linux grants at most 255 in a header, and only when it has another reason to send one,
    /// so a sender that waits within a message may wait for ever. Its credits therefore decide only
    /// when a message may start.
    Lenient,
}

#[derive(Debug)]
pub(super) struct Credits {
    rule: Rule,
    /// What the peer has granted, less what was sent.
    available: i64,
    /// What the peer is granted in all; 0 if credits are off.
    window: u32,
    /// The peer's Sends since the last grant.
    owed: u32,
}

impl Credits {
    /// With what the peer's connection data granted.
    pub(super) fn new(limits: &Limits, granted: u32) -> Self {
        let rule = match (limits.credits, granted) {
            (None, _) => Rule::Free,
            (Some(_), 0) if limits.has_rnr_retry => Rule::Unheard,
            (Some(_), _) => Rule::Strict,
        };
        Self { rule, available: granted.into(), window: limits.credits.unwrap_or(0), owed: 0 }
    }

    /// What may be sent, if the peer limits that.
    pub(super) fn available(&self) -> Option<i64> {
        matches!(self.rule, Rule::Strict | Rule::Lenient).then_some(self.available)
    }

    /// Counts one of the peer's Sends, with the credits in its header.
    pub(super) fn receive(&mut self, granted: u8) {
        self.owed = (self.owed + 1).min(self.window);
        self.available = self.available.saturating_add(granted.into());
        if self.rule == Rule::Unheard && granted > 0 {
            self.rule = Rule::Lenient;
        }
    }

    /// Whether a fragment may go. The last credit is kept for a grant, or both ends could run dry.
    /// `answer_due` says that the peer is bound to send a header, which may bring credits.
    pub(super) fn allows_fragment(&self, within_message: bool, answer_due: bool) -> bool {
        match self.rule {
            Rule::Free | Rule::Unheard => true,
            Rule::Strict => self.available > 1,
            Rule::Lenient => self.available > 1 || within_message || !answer_due,
        }
    }

    pub(super) fn allows_bare_header(&self) -> bool {
        // The last credit may be spent only on a header that grants some.
        self.rule != Rule::Strict || self.available > i64::from(self.owed == 0)
    }

    /// Whether the peer should be made to answer, so that it grants more.
    pub(super) fn needs_answer(&self) -> bool {
        self.rule == Rule::Lenient && self.available <= LARGEST
    }

    /// Whether a grant is worth a header of its own.
    pub(super) fn grant_is_due(&self) -> bool {
        self.window > 0 && self.owed >= self.window / 2
    }

    /// Counts a Send, and returns the credits for its header.
    pub(super) fn spend(&mut self) -> u8 {
        let granted = u8::try_from(self.owed).unwrap_or(u8::MAX);
        self.owed -= u32::from(granted);
        self.available -= 1;
        granted
    }
}
