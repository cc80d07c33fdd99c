//! The XIDs to which the server may still reply on one TCP connection. It has no clock and does no I/O.
//!
//! A reply names its call only by XID, and several clients' calls share a connection, with those of
//! clients that have gone. So an XID stands for one call's content until its last reply has come.
//! An XID whose clients have gone is an orphan. It stays as a tombstone, so that a late reply cannot
//! answer another call.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::{Duration, Instant},
};

/// A repeat that comes sooner than this after its original was caused by a lost connection, and shares
/// the original's reply. A later one may be the client's timeout, and is passed on: Linux's server
/// drops a repeat of a call that is still running, and replies on that call's connection, which may be
/// gone.
const RESEND_AFTER: Duration = Duration::from_secs(5);

/// What an XID takes at most. Removals can hide half of a table's room, it grows by doubling, and an
/// eighth of it is kept free.
pub(super) const XID_BYTES: usize = 5 * (size_of::<(u32, Sent)>() + 1);

/// What is to be done with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Send,
    /// The reply to the same call is on its way.
    Share,
    /// Its XID stands for another call.
    Hold,
}

#[derive(Debug)]
struct Sent {
    fingerprint: u64,
    /// When it was last passed on.
    at: Instant,
    /// Sendings that are still queued.
    unwritten: u32,
    /// At most: the server need not answer a repeat.
    replies_due: u32,
    is_answered: bool,
    is_repeated: bool,
}

#[derive(Debug, Default)]
pub(super) struct Outstanding(HashMap<u32, Sent>);

impl Outstanding {
    /// Calls with the same `fingerprint` are the same call of the same host.
    pub(super) fn handle_call(&mut self, xid: u32, fingerprint: u64, now: Instant) -> Verdict {
        let sent = match self.0.entry(xid) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Sent {
                    fingerprint,
                    at: now,
                    unwritten: 1,
                    replies_due: 0,
                    is_answered: false,
                    is_repeated: false,
                });
                return Verdict::Send;
            }
        };
        if sent.fingerprint != fingerprint {
            return Verdict::Hold;
        }
        sent.is_repeated = true;
        if !sent.is_answered && now < sent.at + RESEND_AFTER {
            return Verdict::Share;
        }
        sent.at = now;
        sent.unwritten += 1;
        sent.is_answered = false;
        Verdict::Send
    }

    /// A call that was to be [sent](Verdict::Send) has left.
    pub(super) fn handle_written(&mut self, xid: u32) {
        if let Some(sent) = self.0.get_mut(&xid) {
            sent.unwritten -= 1;
            sent.replies_due = sent.replies_due.saturating_add(1);
        }
    }

    /// Says whether more than one call may be waiting for this reply.
    pub(super) fn handle_reply(&mut self, xid: u32) -> bool {
        let Entry::Occupied(mut entry) = self.0.entry(xid) else { return false };
        let sent = entry.get_mut();
        let is_repeated = sent.is_repeated;
        // A repeat that is still queued needs a reply of its own.
        sent.is_answered = sent.unwritten == 0;
        sent.replies_due = sent.replies_due.saturating_sub(1);
        if sent.is_answered && sent.replies_due == 0 {
            entry.remove();
        }
        is_repeated
    }

    /// Gives up on further replies to what was answered and is `limit` old.
    pub(super) fn expire(&mut self, now: Instant, limit: Duration) {
        self.0.retain(|_, sent| !(sent.is_answered && now.duration_since(sent.at) >= limit));
    }

    /// Whether there are XIDs, and none has been sent within `age`.
    pub(super) fn are_all_older(&self, now: Instant, age: Duration) -> bool {
        !self.is_empty() && self.0.values().all(|sent| now.duration_since(sent.at) >= age)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the server may still be running a call.
    pub(super) fn has_unanswered(&self) -> bool {
        self.0.values().any(|sent| !sent.is_answered)
    }

    pub(super) fn shrink(&mut self) {
        self.0.shrink_to(self.0.len());
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    /// A call that is written at once, if it is to be sent.
    fn call(xids: &mut Outstanding, fingerprint: u64, now: Instant) -> Verdict {
        let verdict = xids.handle_call(7, fingerprint, now);
        if verdict == Send {
            xids.handle_written(7);
        }
        verdict
    }

    #[test]
    fn a_repeat_that_is_queued_when_the_reply_comes_is_still_unanswered() {
        let start = Instant::now();
        let mut xids = Outstanding::default();
        call(&mut xids, 1, start);
        assert_eq!(xids.handle_call(7, 1, start + RESEND_AFTER), Send);
        xids.handle_reply(7);
        xids.handle_written(7);
        assert!(xids.has_unanswered());
        xids.handle_reply(7);
        assert!(xids.is_empty());
    }

    #[test]
    fn a_prompt_repeat_shares_the_reply_and_another_call_waits_for_it() {
        let now = Instant::now();
        let mut xids = Outstanding::default();
        let verdicts = [1, 1, 2].map(|fingerprint| call(&mut xids, fingerprint, now));
        assert_eq!(verdicts, [Send, Share, Hold]);
        assert!(xids.handle_reply(7));
        assert_eq!(call(&mut xids, 2, now), Send);
        assert!(!xids.handle_reply(7));
        assert!(xids.is_empty());
    }

    #[test]
    fn a_late_repeat_is_sent_and_keeps_the_xid_for_a_second_reply() {
        let start = Instant::now();
        let later = start + RESEND_AFTER;
        let limit = Duration::from_secs(90);
        let mut xids = Outstanding::default();
        assert_eq!([start, later].map(|now| call(&mut xids, 1, now)), [Send, Send]);
        assert!(!xids.are_all_older(start + limit, limit));
        xids.expire(later + limit, limit);
        assert!(xids.are_all_older(later + limit, limit));

        assert!(xids.handle_reply(7));
        assert_eq!(call(&mut xids, 2, later), Hold);
        xids.expire(later + limit, limit);
        assert!(xids.is_empty());
        assert_eq!(call(&mut xids, 2, later + limit), Send);
    }
}
