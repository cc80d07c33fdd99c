//! Times a message that has begun to arrive. The time is an argument, and the module does no I/O.
//!
//! Such a message may hold a receive or a block of staging that other connections need. So it must
//! keep coming: a peer that stops, or that trickles bytes, loses its connection.

use std::time::{Duration, Instant};

use pinwise_base::ByteSize;
use pinwise_verbs::{Error, ErrorKind};

use super::{Failure, Stream};

/// A message must end, or grow by this many bytes, within each time-out.
const LEAST_PROGRESS: u32 = 16 << 10;

/// When the message under way last made enough progress, and how much of it had arrived then.
#[derive(Clone, Copy, Debug)]
pub(super) struct MessageTimer {
    since: Instant,
    arrived: u32,
}

impl Stream {
    /// Starts, restarts or stops the clock after a turn of reading. `unhandled` bytes of a frame
    /// have arrived and wait for its rest.
    #[inline]
    pub(super) fn watch_message(&mut self, unhandled: usize, now: Instant) {
        let arrived = match (self.inbound.under_way(), self.reader.placed()) {
            (None, None) if unhandled == 0 => None,
            // The wait for a receive is not the peer's doing.
            _ if self.is_stalled() => None,
            (frames, placed) => {
                let part = placed.unwrap_or(0) + unhandled as u32;
                Some(frames.unwrap_or(0).saturating_add(part))
            }
        };
        match (arrived, self.inbound.message_timer) {
            (None, _) => self.inbound.message_timer = None,
            (Some(arrived), Some(timer))
                if arrived.saturating_sub(timer.arrived) < LEAST_PROGRESS => {}
            (Some(arrived), _) => {
                self.inbound.message_timer = Some(MessageTimer { since: now, arrived })
            }
        }
    }

    fn message_timeout(&self) -> Duration {
        self.settings.peer_timeout.max(self.settings.progress_timeout.unwrap_or_default())
    }

    #[inline]
    pub(super) fn message_deadline(&self) -> Option<Instant> {
        Some(self.inbound.message_timer?.since + self.message_timeout())
    }

    #[cold]
    pub(super) fn stopped_in_mid_message(&self) -> Box<Failure> {
        let message = format!(
            "the peer stopped in the middle of a message: less than {} of it came in {:?}",
            ByteSize::from(LEAST_PROGRESS as usize),
            self.message_timeout()
        );
        let help = "a peer on soft or shm sends only while it polls; on a slow path, raise the peer timeout";
        Failure::new(Error::new(ErrorKind::TimedOut, message).with_help(help))
    }
}
