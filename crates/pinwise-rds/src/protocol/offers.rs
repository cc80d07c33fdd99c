//! Offers: pinwise's way to move most of a long message by one RDMA Read, and not in Sends of 4 KiB.
//!
//! An end that can fetch says so in its congestion map's header. Its peer then sends the first eighth
//! of a long message as fragments, lends the message, and offers the rest in one more header. The
//! fragments keep a length that is only claimed from taking memory. Nothing but bare headers follows an
//! offer until its message is acknowledged, which also ends the loan.

use std::time::Instant;

use pinwise::{Buffer, Remote, Result};

use super::{PathConnection, Protocol, State, receive::GROWTH};
use crate::wire::FRAGMENT;

/// How much of a message of `len` bytes goes as fragments before the rest is offered.
pub(super) fn head(len: usize) -> usize {
    len.div_ceil(GROWTH).next_multiple_of(FRAGMENT)
}

/// An RDMA Read of the rest of a message.
pub(crate) struct Fetch {
    /// As long as the whole message.
    pub(crate) buffer: Buffer,
    /// The bytes that have come as fragments.
    pub(crate) filled: usize,
    pub(crate) rest: Remote,
}

impl Protocol {
    /// Answers a `Frame::Lend`. Without a loan, the rest goes as fragments too.
    pub(crate) fn handle_lent(&mut self, conn: PathConnection, whole: Option<Remote>) {
        if self.is_current(conn) {
            self.paths[conn.path].outbox.note_loan(whole);
        }
    }

    /// Whether the peer may still read the connection's last loan.
    pub(crate) fn is_lending(&self, conn: PathConnection) -> bool {
        self.is_current(conn) && self.paths[conn.path].outbox.is_lending()
    }

    /// Answers a `Frame::Fetch`, once its read has ended.
    pub(crate) fn handle_fetched(
        &mut self,
        now: Instant,
        conn: PathConnection,
        fetched: Result<Buffer>,
    ) {
        if !self.is_current(conn) {
            return;
        }
        let State::Up(session) = &mut self.paths[conn.path].state else { return };
        let Some(assembly) = session.assembly.take() else { return };
        match fetched.and_then(|buffer| self.finish(now, conn.path, assembly.with_whole(buffer))) {
            Ok(()) => {
                self.counters.recv_fetched += 1;
                self.mark_ready(conn.path);
            }
            Err(cause) => self.close_connection(now, conn.path, cause),
        }
    }
}
