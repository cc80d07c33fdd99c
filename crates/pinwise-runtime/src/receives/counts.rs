//! How many of a queue's receives a peer can still count on.
//!
//! A message takes its receive when it begins, and the completion comes when it ends. On rxe and bnxt_re none
//! comes if the connection stops in between, so that receive is lost until its queue is destroyed, and
//! nothing says so. But receives are taken in the order of posting. So they are numbered: any that is
//! older than one that has completed is spoken for, whether its message is slow or dead. And until the
//! next completion, each connection that has closed may have taken one more. A device that does not
//! [lose them](pinwise::Features::LOSES_SHARED_RECEIVES) completes every receive, so there no close is counted.

#[derive(Debug, Default)]
pub(super) struct ReceiveCounts {
    /// The next receive's number.
    next: u64,
    /// One past the highest number that has completed.
    reached: u64,
    /// Posted and not completed.
    outstanding: u32,
    /// Connections that have closed since the last completion.
    doubtful: u32,
    /// Connections that have closed in all.
    closes: u32,
}

impl ReceiveCounts {
    pub(super) fn next_number(&self) -> u64 {
        self.next
    }

    pub(super) fn post(&mut self) {
        self.next += 1;
        self.outstanding += 1;
    }

    /// Returns whether that has settled a doubt.
    pub(super) fn complete(&mut self, number: u64) -> bool {
        self.reached = self.reached.max(number + 1);
        self.outstanding -= 1;
        std::mem::take(&mut self.doubtful) > 0
    }

    pub(super) fn close(&mut self) {
        self.closes = self.closes.saturating_add(1);
        self.doubtful = (self.doubtful + 1).min(self.ahead());
    }

    /// The receives that were posted after the newest one that has completed.
    fn ahead(&self) -> u32 {
        (self.next - self.reached) as u32
    }

    pub(super) fn outstanding(&self) -> u32 {
        self.outstanding
    }

    /// Those that no closed connection, and no message before the latest, can have taken.
    pub(super) fn available(&self) -> u32 {
        self.ahead() - self.doubtful
    }

    pub(super) fn doubtful(&self) -> u32 {
        self.doubtful
    }

    /// At most this many were passed over and will never complete.
    pub(super) fn lost(&self) -> u32 {
        (self.outstanding - self.ahead()).min(self.closes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn posted(count: u32) -> ReceiveCounts {
        let mut counts = ReceiveCounts::default();
        for _ in 0..count {
            counts.post();
        }
        counts
    }

    #[test]
    fn a_later_completion_shows_what_a_close_took() {
        for (first_after, lost) in [(0, 0), (2, 2)] {
            let mut counts = posted(8);
            for _ in 0..3 {
                counts.close();
            }
            assert_eq!((counts.available(), counts.lost()), (5, 0));
            assert!(counts.complete(first_after));
            assert_eq!((counts.available(), counts.lost()), (7 - lost, lost));
        }
    }

    #[test]
    fn a_slow_message_is_neither_available_nor_lost() {
        let mut counts = posted(4);
        counts.complete(1);
        assert_eq!((counts.available(), counts.lost(), counts.outstanding()), (2, 0, 3));
        counts.complete(0);
        assert_eq!((counts.available(), counts.outstanding()), (2, 2));
    }

    #[test]
    fn closes_cannot_take_what_is_posted_after_them() {
        let mut counts = posted(4);
        for _ in 0..1000 {
            counts.close();
        }
        counts.post();
        assert_eq!(counts.available(), 1);
    }
}
