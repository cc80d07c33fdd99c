//! Closing sockets without losing what was sent on them.
//!
//! A send completes when the kernel has its bytes. If the socket is then closed and the peer has
//! sent, or sends, anything more, the kernel resets the connection and drops what it has not yet
//! delivered. So a socket with bytes under way stays open, and what arrives on it is thrown away.

use std::{
    net::Shutdown,
    os::fd::AsFd,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use pinwise_base::sync::lock;
use rustix::io::Errno;
use socket2::Socket;

use super::{SoftEngine, State, poller::Token};
use crate::{
    socket::{self, Backlog},
    stream::{ClosedSocket, Lease},
};

/// An engine is charged for a record of each queue pair that it has room for, and for this many
/// more. While those are all taken, new connections wait.
const SPARE_RECORDS: usize = 192;
pub(super) const MOST_BYTES: usize = SPARE_RECORDS * size_of::<Lingering>();
/// How often one is checked: an acknowledgement raises no event.
const CHECK_EVERY: Duration = Duration::from_millis(100);
/// How long dropping an engine waits for them at most, and how long if none is moving.
const DROP_WAIT: Duration = Duration::from_secs(1);
const DROP_IDLE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Lingering {
    socket: Socket,
    _lease: Option<Lease>,
    /// Which bytes may not have arrived. For a peer on this host, whatever has left has arrived.
    undelivered: Backlog,
    deadline: Instant,
}

impl Lingering {
    /// Discards what has arrived. Returns how many bytes may not have arrived, or 0 if that is
    /// settled.
    fn drain(&self, now: Instant) -> usize {
        let socket = self.socket.as_fd();
        match socket::discard(socket, 1 << 26) {
            // The peer sends no more, so closing causes no reset.
            Ok(0) => 0,
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) if now < self.deadline => {
                // Our FIN counts as a byte, and need not arrive.
                socket::backlog(socket, self.undelivered).saturating_sub(1)
            }
            _ => 0,
        }
    }
}

/// The lingering sockets of a device's dropped engines, until another engine takes them on.
#[derive(Debug, Default)]
pub(crate) struct Orphans {
    any: AtomicBool,
    sockets: Mutex<Vec<Lingering>>,
}

impl SoftEngine {
    /// Closes a socket once what was sent on it has arrived, or after `timeout`.
    pub(super) fn linger(&mut self, closed: ClosedSocket, timeout: Duration) {
        let ClosedSocket { socket, lease } = closed;
        if self.medium.is_shm() {
            // What was sent is in a ring, which lasts while the peer maps it. This tells the peer
            // even if a forked child has a copy of the descriptor.
            let _ = socket.shutdown(Shutdown::Both);
            return self.poller.forget(socket.as_fd());
        }
        // If this fails the connection has gone, as the first read finds.
        // The peer sees the end of the stream right behind the last bytes.
        let _ = socket.shutdown(Shutdown::Write);
        let ip = |address| socket::ip_address(address).map(|address| address.ip());
        let local = ip(socket.local_addr()) == ip(socket.peer_addr());
        let undelivered = if local { Backlog::Unsent } else { Backlog::Unacknowledged };
        let deadline = Instant::now() + timeout;
        self.keep(Lingering { socket, _lease: lease, undelivered, deadline });
    }

    /// Whether every queue pair could still close and linger within the records that are charged.
    /// Closing a socket early would lose completed sends, so it is new connections that must wait.
    pub(super) fn has_room_to_linger(&self) -> bool {
        self.lingering.len() + self.qps.len() <= self.qps.capacity() + SPARE_RECORDS
    }

    fn keep(&mut self, lingering: Lingering) {
        let now = Instant::now();
        let token = Token::Lingering(self.lingering.vacant_key());
        if lingering.drain(now) > 0 {
            // Without events, the periodic sweep still tends it.
            let _ = self.poller.watch(lingering.socket.as_fd(), token);
            self.lingering.insert(lingering);
            self.wake_by(now + CHECK_EVERY);
        } else {
            self.poller.forget(lingering.socket.as_fd());
        }
    }

    pub(super) fn drain_lingering(&mut self, slot: usize) {
        let now = self.clock.now();
        if self.lingering.get_mut(slot).is_some_and(|lingering| lingering.drain(now) == 0) {
            self.poller.forget(self.lingering.remove(slot).socket.as_fd());
        }
    }

    pub(super) fn sweep_lingering(&mut self) {
        for slot in 0..self.lingering.capacity() {
            self.drain_lingering(slot);
        }
        if self.has_room_to_linger() && std::mem::take(&mut self.dials_delayed) {
            for slot in 0..self.qps.capacity() {
                if self.qps.get(slot).is_some_and(|qp| matches!(qp.state, State::Dialing(_))) {
                    self.make_ready(slot);
                }
            }
        }
        if !self.lingering.is_empty() {
            self.wake_by(self.clock.now() + CHECK_EVERY);
        }
    }

    #[inline]
    pub(super) fn adopt_orphans(&mut self) {
        // The flag spares each turn the lock, and the lock orders the data. A socket that is added
        // in between is taken now or sets the flag again.
        if self.orphans.any.load(Ordering::Relaxed) {
            self.orphans.any.store(false, Ordering::Relaxed);
            let sockets = std::mem::take(&mut *lock(&self.orphans.sockets));
            for lingering in sockets {
                self.keep(lingering);
            }
        }
    }

    /// Waits a little for the lingering sockets, since the process may be about to exit, and
    /// leaves the rest to the device.
    pub(super) fn finish_lingering(&mut self) {
        let mut sockets: Vec<Lingering> = self.lingering.drain().collect();
        let start = Instant::now();
        let mut least = usize::MAX;
        let mut moved = start;
        loop {
            let now = Instant::now();
            let mut left = 0;
            sockets.retain_mut(|lingering| {
                let bytes = lingering.drain(now);
                left += bytes;
                bytes > 0
            });
            if left < least {
                least = left;
                moved = now;
            }
            if left == 0 || now > start + DROP_WAIT || now > moved + DROP_IDLE {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let mut orphans = lock(&self.orphans.sockets);
        orphans.retain_mut(|lingering| lingering.drain(start) > 0);
        orphans.append(&mut sockets);
        self.orphans.any.store(!orphans.is_empty(), Ordering::Relaxed);
    }
}
