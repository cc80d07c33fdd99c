//! Finds dead peers of idle connections, on devices that would not notice by themselves.
//!
//! A card learns that its peer is gone only by sending. So a connection on which nothing has
//! completed for half its peer timeout sends an empty write, which the peer's program never sees
//! and which fails, after the card's retries, if the peer's queue pair is not there.
//!
//! It reads the coarse clock, which costs no system call, and posts through the usual path.

use std::time::Duration;

use pinwise_base::system::coarse_time;

use super::{Request, Worker, connection::Conn, request::Opcode};
use crate::Remote;

/// Connections are looked at this many times in the shortest peer timeout.
const SWEEPS_PER_TIMEOUT: u32 = 8;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// One connection's last sign of life.
#[derive(Default)]
pub(super) struct Liveness {
    /// Requests retired by then; none until the connection is up.
    retired: Option<u32>,
    since: Duration,
}

#[derive(Default)]
pub(super) struct Keepalive {
    watched: usize,
    interval: Duration,
    next_sweep: Duration,
}

fn retired(conn: &Conn) -> u32 {
    conn.sends.retired().wrapping_add(conn.receives.retired())
}

impl Keepalive {
    /// Begins to watch a connection that has come up, if it has a keepalive.
    pub(super) fn watch(&mut self, conn: &mut Conn) {
        let retired = Some(retired(conn));
        let timeout = conn.cold.route.options.peer_timeout;
        let Some(watch) = &mut conn.cold.watch else { return };
        *watch = Liveness { retired, since: coarse_time() };
        let interval = (timeout / SWEEPS_PER_TIMEOUT).max(SHORTEST_INTERVAL);
        if self.watched == 0 || interval < self.interval {
            self.interval = interval;
            self.next_sweep = watch.since + interval;
        }
        self.watched += 1;
    }

    pub(super) fn forget(&mut self, conn: &mut Conn) {
        if conn.cold.watch.take().is_some_and(|watch| watch.retired.is_some()) {
            self.watched -= 1;
        }
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.watched > 0 && coarse_time() >= self.next_sweep
    }

    /// How long the worker may sleep. Never quite nothing, as the coarse clock lags by up to a
    /// tick.
    pub(super) fn time_left(&self) -> Option<Duration> {
        (self.watched > 0)
            .then(|| self.next_sweep.saturating_sub(coarse_time()) + Duration::from_millis(1))
    }
}

impl Worker {
    #[cold]
    pub(super) fn send_keepalives(&mut self) {
        let now = coarse_time();
        self.keepalive.next_sweep = now + self.keepalive.interval;
        for index in 0..self.conns.capacity() {
            let Some(conn) = self.conns.get_mut(index) else { continue };
            let retired = retired(conn);
            let timeout = conn.cold.route.options.peer_timeout;
            let Some(Liveness { retired: Some(seen), since }) = &mut conn.cold.watch else {
                continue;
            };
            if *seen != retired {
                *seen = retired;
                *since = now;
            }
            // A signalled request that is outstanding will fail by itself if the peer is gone.
            if now - *since < timeout / 2 || conn.sends.is_outstanding(conn.last_signalled) {
                continue;
            }
            // It has a slot of its own, so that it never takes the user's.
            conn.send_depth += 1;
            let id = conn.id;
            if self.stage(id, Opcode::Keepalive, Request::write((), Remote::default())).is_err() {
                self.conns[index].send_depth -= 1;
            }
        }
        self.submit();
    }
}
