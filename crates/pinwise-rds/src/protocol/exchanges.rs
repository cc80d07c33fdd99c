//! Letting a reply carry the acknowledgement of its request, which halves the Sends of an exchange.
//!
//! An acknowledgement is held only on a connection whose recent messages were all replied to at once. A
//! sender that awaits acknowledgements and gets no replies is therefore not slowed.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{PathConnection, Protocol, State};

/// The longest that an acknowledgement is held.
pub(super) const REPLY_WAIT: Duration = Duration::from_micros(200);
/// How many replies in a row must have come within that time.
pub(super) const PROMPT_REPLIES: u8 = 8;

/// How promptly this end has replied on one connection.
#[derive(Default)]
pub(super) struct Exchanges {
    /// When the last request came, until a message goes the other way.
    requested_at: Option<Instant>,
    prompt_replies: u8,
}

impl Exchanges {
    /// Notes a message that asks for an acknowledgement, and says whether a reply is likely to follow.
    pub(super) fn handle_request(&mut self, now: Instant) -> bool {
        if self.requested_at.replace(now).is_some() {
            self.prompt_replies = 0;
        }
        self.prompt_replies >= PROMPT_REPLIES
    }

    pub(super) fn handle_reply(&mut self, now: Instant) {
        match self.requested_at.take() {
            Some(requested_at) if now <= requested_at + REPLY_WAIT => {
                self.prompt_replies = self.prompt_replies.saturating_add(1);
            }
            Some(_) => self.prompt_replies = 0,
            None => {}
        }
    }
}

/// The acknowledgements that are held, by the time that they are due. Those times come too often for
/// `handle_timeout` to visit every path.
pub(super) type HeldAcks = VecDeque<(Instant, PathConnection)>;

impl Protocol {
    /// Offers the connections whose replies have not come by `now`, and forgets those whose replies have.
    pub(super) fn review_held_acks(&mut self, now: Instant) {
        while let Some(&(due, conn)) = self.held_acks.front() {
            if self.is_current(conn)
                && let State::Up(session) = &self.paths[conn.path].state
                && session.ack_due == Some(due)
            {
                if now < due {
                    return;
                }
                self.mark_ready(conn.path);
            }
            self.held_acks.pop_front();
        }
    }

    /// Whether an acknowledgement may be waiting for a reply.
    pub(crate) fn holds_acks(&self) -> bool {
        !self.held_acks.is_empty()
    }

    /// Waits for no more replies.
    pub(crate) fn release_acks(&mut self, now: Instant) {
        while let Some((_, conn)) = self.held_acks.pop_front() {
            if self.is_current(conn)
                && let State::Up(session) = &mut self.paths[conn.path].state
                && let Some(due) = &mut session.ack_due
            {
                *due = now;
                self.mark_ready(conn.path);
            }
        }
    }
}
