//! Whether a path's peer is still there, and its round trip. Time is an argument, and the caller sends.

use std::time::{Duration, Instant};

use pinwise::{Error, ErrorKind, Result};

/// How often a peer is asked, and the silence that ends its path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeartbeatConfig {
    pub(crate) interval: Duration,
    pub(crate) timeout: Duration,
}

impl HeartbeatConfig {
    pub(crate) const LINUX: Self =
        Self { interval: Duration::from_secs(5), timeout: Duration::from_secs(30) };

    pub(crate) fn check(self) -> Result<()> {
        let Self { interval, timeout } = self;
        if interval >= Duration::from_millis(1) && timeout / 2 >= interval {
            return Ok(());
        }
        let message = format!(
            "heartbeats every {interval:?} with a timeout of {timeout:?}: the interval must be at \
             least 1 ms, and the timeout at least twice that"
        );
        Err(Error::invalid_input(message))
    }

    /// How often a driver looks at the clock.
    pub(crate) fn tick(self) -> Duration {
        (self.interval / 2).min(Duration::from_secs(1))
    }
}

#[derive(Debug)]
pub(crate) struct Heartbeat {
    /// When anything last came from the peer.
    heard: Instant,
    /// When the last heartbeat left, and whether it is still unanswered.
    sent: Option<Instant>,
    awaited: bool,
    pub(crate) round_trip: Option<Duration>,
}

impl Heartbeat {
    pub(crate) fn new(now: Instant) -> Self {
        Self { heard: now, sent: None, awaited: false, round_trip: None }
    }

    /// Anything at all has come from the peer.
    pub(crate) fn handle_traffic(&mut self, now: Instant) {
        self.heard = now;
    }

    pub(crate) fn handle_ack(&mut self, now: Instant) {
        if std::mem::take(&mut self.awaited) {
            self.round_trip = self.sent.map(|sent| now - sent);
        }
    }

    /// Whether to send a heartbeat now. One is out at a time. It is an error if the peer is gone.
    pub(crate) fn poll(&mut self, now: Instant, heartbeats: HeartbeatConfig) -> Result<bool> {
        // Silence counts from the question, so that a pause of this end is not blamed on the peer.
        let asked = self.sent.filter(|_| self.awaited);
        if asked.is_some_and(|asked| now - asked.max(self.heard) >= heartbeats.timeout) {
            let message =
                format!("the peer has answered no heartbeat for {:?}", heartbeats.timeout);
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        let due = !self.awaited && self.sent.is_none_or(|sent| now - sent >= heartbeats.interval);
        if due {
            self.sent = Some(now);
            self.awaited = true;
        }
        Ok(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_silence_after_a_heartbeat_ends_a_path() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut heartbeat = Heartbeat::new(start);
        let heartbeats = HeartbeatConfig::LINUX;
        assert!(heartbeat.poll(at(0), heartbeats).unwrap());
        heartbeat.handle_ack(at(2));
        assert_eq!(heartbeat.round_trip, Some(Duration::from_secs(2)));
        assert!(!heartbeat.poll(at(4), heartbeats).unwrap());
        assert!(heartbeat.poll(at(100), heartbeats).unwrap(), "this end has slept");
        heartbeat.handle_traffic(at(120));
        assert!(!heartbeat.poll(at(149), heartbeats).unwrap());
        assert_eq!(heartbeat.poll(at(150), heartbeats).unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
