//! Making, replacing and losing a path's connections.
//!
//! This settles the race when both ends connect at once, spaces out redials, and frees paths that
//! are down. It asks for I/O through `poll_action`, and does none.

use std::{
    mem,
    net::IpAddr,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_runtime::Backoff;
use tracing::debug;

use super::{
    Action, Credits, Exchanges, Key, Outbox, PATH_BYTES, Path, PathConnection, Protocol, Session,
    State,
    outbox::{Outgoing, Sender},
};
use crate::wire::{FRAGMENT, PING_PORT, PrivateData, peer_sent};

/// The window for the pause before a redial, at first and at most.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A path that has been down for this long with nothing to send is freed, all but its history.
const IDLE_LIFETIME: Duration = Duration::from_secs(60);

impl Path {
    fn is_idle_and_down(&self) -> bool {
        matches!(self.state, State::Down(_)) && self.outbox.queue.is_empty() && !self.is_ready
    }
}

impl Protocol {
    /// Finds a path of one of this node's addresses, or makes it.
    pub(super) fn path(&mut self, host: usize, key: Key) -> Result<usize> {
        if let Some(&index) = self.by_key.get(&key) {
            return Ok(index);
        }
        if self.paths.len() >= self.limits.connections {
            self.evict_path(&key)?;
        } else if self.paths.len() >= self.limits.resting_paths {
            // This only spares the budget, so the new path does not depend on it.
            let _ = self.evict_path(&key);
        }
        let charge = self.pool.owner().charge(PATH_BYTES)?;
        let index = self.paths.insert(Path {
            key,
            host,
            serial: 0,
            state: State::Down(None),
            outbox: Outbox::new(self.first_sequence, self.pool.owner()),
            history: self.archive.take(&key),
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE).seed(self.random.u64(..)),
            share: None,
            is_ready: false,
            connects: 0,
            last_error: None,
            _charge: charge,
        });
        self.by_key.insert(key, index);
        Ok(index)
    }

    /// Frees the path that has been down and idle for longest, all but its history.
    fn evict_path(&mut self, newcomer: &Key) -> Result<()> {
        // A newcomer that is in the archive is about to leave it.
        let has_room =
            self.archive.len() < self.limits.histories || self.archive.contains(newcomer);
        let needs_too_much = |path: &Path| !has_room && !path.history.is_empty();
        let idle = self.paths.iter().filter(|(_, path)| path.is_idle_and_down());
        let oldest = idle.min_by_key(|(_, path)| (needs_too_much(path), path.serial));
        let Some((index, path)) = oldest else {
            let message = format!("all {} RDS connections are in use", self.limits.connections);
            return Err(Error::new(ErrorKind::SystemLimit, message)
                .with_help("raise `NodeConfig::max_connections`")
                .with_limit("max_connections"));
        };
        if needs_too_much(path) {
            return Err(self.archive.full());
        }
        self.archive_path(index)
    }

    /// Frees a path that is down and idle once its time has come, and says whether it did.
    fn expire_path(&mut self, now: Instant, index: usize) -> bool {
        let path = &self.paths[index];
        let State::Down(Some(redial)) = path.state else { return false };
        if !path.is_idle_and_down() {
            return false;
        }
        if now < redial + IDLE_LIFETIME {
            self.wake_at(redial + IDLE_LIFETIME);
            return false;
        }
        // With no room for its history it stays, as it must not deliver a message twice.
        let has_room = path.history.is_empty() || self.archive.len() < self.limits.histories;
        has_room && self.archive_path(index).is_ok()
    }

    fn archive_path(&mut self, index: usize) -> Result<()> {
        let path = &self.paths[index];
        self.archive.insert(path.key, path.history, self.pool.owner())?;
        let path = self.paths.remove(index);
        self.by_key.remove(&path.key);
        // If the path is made again, the peer must not take its messages for repeats.
        self.first_sequence = self.first_sequence.max(path.outbox.next_sequence);
        Ok(())
    }

    fn open_connection(
        &mut self,
        index: usize,
        state: State,
        version: [u8; 2],
    ) -> (PathConnection, PrivateData) {
        self.last_serial += 1;
        let path = &mut self.paths[index];
        path.serial = self.last_serial;
        path.state = state;
        let Key { local: sender, remote: receiver, tos } = path.key;
        let credit = self.limits.credits.unwrap_or(0);
        (
            PathConnection { path: index, serial: self.last_serial },
            PrivateData { sender, receiver, version, tos, credit },
        )
    }

    pub(crate) fn poll_action(&mut self, now: Instant) -> Option<Action> {
        // Closes come first, so that a path's old connection is closed before its next is dialled.
        if let Some((conn, cause)) = self.closes.pop_front() {
            return Some(Action::Close(conn, cause));
        }
        while let Some(index) = self.ready.pop_front() {
            let path = &mut self.paths[index];
            path.is_ready = false;
            match path.state {
                State::Up(_) => {
                    return Some(Action::Transmit(PathConnection {
                        path: index,
                        serial: path.serial,
                    }));
                }
                State::Down(redial) if path.outbox.queue.is_empty() => {
                    path.share = None;
                    if let Some(redial) = redial {
                        self.wake_at(redial + IDLE_LIFETIME);
                    }
                }
                State::Down(Some(time)) if now < time => self.wake_at(time),
                State::Down(_) => {
                    if let Some(error) = &path.last_error {
                        debug!(peer = %path.key.remote, tos = path.key.tos, %error, "dialling again");
                    }
                    if path.share.is_none() {
                        // This node's own sends are not refused for the sake of its peers.
                        self.paths[index].share = self.free_share().ok();
                    }
                    let state = State::Dialling { has_won: false };
                    let (conn, private_data) =
                        self.open_connection(index, state, PrivateData::LATEST);
                    return Some(Action::Dial(conn, private_data));
                }
                State::Dialling { .. } | State::Accepting(_) => {}
            }
        }
        None
    }

    /// A peer asks to connect. It gives the connection and data to accept with, or none if this end's own
    /// request is to win.
    pub(crate) fn handle_request(
        &mut self,
        now: Instant,
        private_data: PrivateData,
    ) -> Result<Option<(PathConnection, PrivateData)>> {
        let key = Key {
            local: private_data.receiver,
            remote: private_data.sender,
            tos: private_data.tos,
        };
        let host = self.host(key.local).filter(|_| self.host(key.remote).is_none());
        let host = host.ok_or_else(|| peer_sent("a request that is not from it to this node"))?;
        self.check_credits(private_data.credit)?;
        let index = self.admit(now, host, key)?;
        let path = &mut self.paths[index];
        match &mut path.state {
            State::Down(_) => {}
            // The lower address wins. If the peer asks again, the winning request has not reached it.
            State::Dialling { has_won } if key.local < key.remote && !*has_won => {
                *has_won = true;
                self.counters.ib_connect_raced += 1;
                return Ok(None);
            }
            state => {
                match state {
                    State::Dialling { .. } => self.counters.ib_connect_raced += 1,
                    _ => self.counters.ib_listen_closed_stale += 1,
                }
                let cause = Error::new(ErrorKind::Disconnected, "the peer made a new connection");
                self.close_connection(now, index, cause);
            }
        }
        Ok(Some(self.open_connection(
            index,
            State::Accepting(private_data.credit),
            private_data.version,
        )))
    }

    fn check_credits(&self, granted: u32) -> Result<()> {
        if granted > 0 || self.limits.has_rnr_retry {
            return Ok(());
        }
        let message = "the peer has credits off, and this device cannot wait for a receive";
        Err(Error::new(ErrorKind::Unsupported, message).with_help("turn credits on at the peer"))
    }

    /// A connection is up. `granted` is from the acceptance, and matters only to the end that dialled.
    pub(crate) fn handle_connected(&mut self, conn: PathConnection, granted: u32) -> Result<()> {
        if !self.is_current(conn) {
            return Ok(());
        }
        let granted = match self.paths[conn.path].state {
            State::Accepting(granted) => granted,
            _ => granted,
        };
        self.check_credits(granted)?;
        let path = &mut self.paths[conn.path];
        path.state = State::Up(Box::new(Session {
            credits: Credits::new(&self.limits, granted),
            ack: None,
            ack_due: None,
            holds_ack: false,
            exchanges: Exchanges::default(),
            assembly: None,
            peer_takes_offers: false,
            fragment: FRAGMENT,
            peer_map: None,
            // Linux remembers the last map that it was sent, even by an earlier process.
            map_is_stale: true,
            map_rest: None,
            active_at: None,
            meter: self.traffic.meter(path.key.remote),
        }));
        path.connects += 1;
        self.mark_ready(conn.path);
        Ok(())
    }

    /// A connection has ended, or has failed to come up.
    pub(crate) fn handle_closed(&mut self, now: Instant, conn: PathConnection, cause: Error) {
        if self.is_current(conn) {
            self.lose_connection(now, conn.path, cause);
        }
    }

    /// Ends the connections to one peer or to all, and returns how many there were.
    pub(crate) fn reset(&mut self, now: Instant, peer: Option<IpAddr>) -> usize {
        let picks = |path: &Path| {
            matches!(path.state, State::Up(_)) && peer.is_none_or(|peer| peer == path.key.remote)
        };
        let picked: Vec<_> = self.paths.iter().filter(|(_, p)| picks(p)).map(|(i, _)| i).collect();
        for &index in &picked {
            self.close_connection(now, index, Error::new(ErrorKind::Disconnected, "it was reset"));
        }
        picked.len()
    }

    pub(super) fn close_connection(&mut self, now: Instant, index: usize, cause: Error) {
        let conn = PathConnection { path: index, serial: self.paths[index].serial };
        self.closes.push_back((conn, cause.clone()));
        self.lose_connection(now, index, cause);
    }

    fn lose_connection(&mut self, now: Instant, index: usize, cause: Error) {
        let path = &mut self.paths[index];
        // A peer that accepts, or rejects in a race, is not down.
        let is_alive = matches!(path.state, State::Up(_))
            || matches!(cause.kind(), ErrorKind::Rejected | ErrorKind::Disconnected);
        let down = State::Down(Some(now + path.backoff.next_delay()));
        if let State::Up(mut session) = mem::replace(&mut path.state, down) {
            if cause.kind() != ErrorKind::Disconnected {
                session.meter.error();
            }
            self.counters.conn_reset += 1;
            if session.peer_map.is_some() {
                self.ports.wake_blocked();
            }
        }
        path.outbox.resume(|_| false, |message| self.ports.hold(message, false));
        path.outbox.rewind();
        // A read or write is never repeated: its key may have been used up, or given to another region.
        let is_over = |message: &Outgoing| match message.sender {
            Sender::Cancelled => true,
            Sender::Until(time) if time <= now && (!is_alive || message.source == PING_PORT) => {
                true
            }
            _ => message.rdma.is_some() && message.is_tried(),
        };
        let why = cause.clone().context("the connection ended before the peer had confirmed it");
        path.outbox.remove(is_over, |message| self.ports.release(message, Some(&why)));
        path.last_error = Some(cause);
        self.mark_ready(index);
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        self.review_held_acks(now);
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return;
        }
        for index in 0..self.paths.capacity() {
            if !self.paths.contains(index) || self.expire_path(now, index) {
                continue;
            }
            let path = &mut self.paths[index];
            path.outbox.shrink();
            let stalled = match &path.state {
                State::Up(session) => {
                    session.assembly.as_ref().map(|it| it.deadline(self.limits.peer_timeout))
                }
                _ => None,
            };
            match stalled {
                Some(time) if time <= now => {
                    let limit = self.limits.peer_timeout;
                    let message = format!("the peer left a message unfinished for {limit:?}");
                    self.close_connection(now, index, Error::new(ErrorKind::TimedOut, message));
                }
                Some(time) => self.wake_at(time),
                None => {}
            }
            let path = &self.paths[index];
            let waits = match &path.state {
                State::Up(session) => session.ack_due.is_some() || session.map_is_stale,
                _ => !path.outbox.queue.is_empty(),
            };
            if waits {
                self.mark_ready(index);
            }
        }
        self.ports.shrink();
    }

    /// Refuses new messages, and acknowledges all that has arrived.
    pub(crate) fn handle_shutdown(&mut self, now: Instant) {
        self.refusal = Some(Error::new(ErrorKind::Disconnected, "the RDS node has shut down"));
        for index in 0..self.paths.capacity() {
            if let Some(Path { state: State::Up(session), .. }) = self.paths.get_mut(index) {
                session.ack_due = Some(now);
                self.mark_ready(index);
            }
        }
        self.ports.wake_all();
    }

    /// Whether every message is acknowledged, in both directions, and every region is back. Replies to
    /// pings are not waited for.
    pub(crate) fn is_drained(&self) -> bool {
        let owes = |path: &Path| matches!(&path.state, State::Up(it) if it.ack_due.is_some());
        let busy = |path: &Path| path.outbox.owed() > 0 || owes(path);
        self.leases.is_empty() && !self.paths.iter().any(|(_, path)| busy(path))
    }

    /// The driver has ended. Returns how many messages were never acknowledged, and how many regions
    /// were still lent.
    pub(crate) fn handle_stopped(&mut self) -> (usize, usize) {
        let ended = Error::new(ErrorKind::Disconnected, "the RDS node has shut down");
        let mut messages = 0;
        for mut path in self.paths.drain() {
            messages += path.outbox.owed();
            for message in path.outbox.messages_mut() {
                message.fail(&ended);
            }
        }
        let regions = self.leases.len();
        for (_, lease) in mem::take(&mut self.leases).values() {
            lease.end();
        }
        self.by_key.clear();
        self.ready.clear();
        self.refusal = Some(ended);
        self.stopped = true;
        self.ports.wake_all();
        (messages, regions)
    }
}
