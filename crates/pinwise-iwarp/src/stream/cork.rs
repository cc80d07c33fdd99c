//! Letting TCP fill its segments: with a one-way stream of small messages, and across a turn's batches.
//!
//! A send queue of 128 small messages fills a twentieth of a segment, and a segment costs the same
//! whatever it holds. So while the caller is plainly in mid-stream, its batches go to the kernel
//! with `MSG_MORE`. They leave when a segment is full or an acknowledgement arrives, and at the
//! latest with the first flush that adds nothing to them.

use std::time::{Duration, Instant};

use socket2::Socket;

/// The fewest frames in a batch that counts as part of a stream.
pub(super) const FRAMES: usize = 32;
/// How many polls must have sent such batches, with no word from the peer, before one is held.
const RUN_UP: u8 = 2;
/// A longer pause between two of them ends the stream. The clock may be a few milliseconds behind.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub(crate) struct Cork {
    /// The flush under way is one of a polling loop, which will come again.
    allowed: bool,
    polls: u8,
    /// When the last of them was.
    latest: Option<Instant>,
    /// The kernel may be holding bytes back.
    holding: bool,
    /// The flush under way has added to them.
    added: bool,
    /// `TCP_CORK` is set, for the turn under way.
    is_set: bool,
}

impl Cork {
    /// Has the end of each batch wait for the next one, until the turn ends. Alone it would be a short
    /// segment, which costs as much as a full one. `MSG_MORE` would hold it only until an acknowledgement
    /// arrives, and in a long message they arrive all the time.
    pub(super) fn join_batches(&mut self, socket: &Socket) {
        self.is_set = self.is_set || socket.set_tcp_cork(true).is_ok();
    }

    #[inline]
    pub(super) fn end_turn(&mut self, socket: &Socket) {
        if std::mem::take(&mut self.is_set) {
            // If this fails, the connection has gone.
            let _ = socket.set_tcp_cork(false);
        }
    }

    #[inline]
    pub(crate) fn begin_flush(&mut self, polling: bool) {
        self.allowed = polling;
        self.added = false;
    }

    /// Takes note of a batch that is about to be sent, and says whether TCP is to wait for more.
    #[inline]
    pub(super) fn holds(&mut self, mid_stream: bool, now: Instant) -> bool {
        if !(mid_stream && self.allowed) {
            self.polls = 0;
        } else if !self.added {
            let goes_on = self.latest.replace(now).is_some_and(|latest| now <= latest + PAUSE);
            self.polls = if goes_on { self.polls.saturating_add(1) } else { 1 };
        }
        self.holding = self.polls > RUN_UP;
        self.added = true;
        self.holding
    }

    /// The peer has spoken, so it may be waiting for what comes next.
    #[inline]
    pub(super) fn interrupt(&mut self) {
        self.polls = 0;
    }

    /// Lets go of what was held, unless this flush added to it. Says whether another flush is due.
    #[inline]
    pub(crate) fn end_flush(&mut self, socket: &Socket) -> bool {
        self.allowed = false;
        if self.holding && !self.added {
            release(socket);
            *self = Self::default();
        }
        self.holding
    }
}

/// Sends what TCP holds for want of more.
#[cold]
fn release(socket: &Socket) {
    // Setting the option again does that. If it fails, the connection has gone.
    let _ = socket.set_tcp_nodelay(true);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_stream_from_a_polling_loop_is_held() {
        let mut cork = Cork::default();
        let start = Instant::now();
        let mut flush = |polling, mid_stream, pauses| {
            cork.begin_flush(polling);
            [(); 4].map(|()| cork.holds(mid_stream, start + PAUSE * pauses)).contains(&true)
        };
        assert_eq!([0, 1, 2, 3].map(|at| flush(true, true, at)), [false, false, true, true]);
        assert_eq!([5, 5, 5].map(|at| flush(true, true, at)), [false, false, true]);
        assert_eq!([false, true, true].map(|mid| flush(true, mid, 5)), [false; 3]);
        assert_eq!([5; 3].map(|at| flush(false, true, at)), [false; 3]);
    }
}
