//! Which peers may connect.
//!
//! Connections must leave the budget room for messages, so a newcomer is refused before it can starve
//! an established peer. A connection that has been idle for the peer timeout makes way for one. That
//! loses nothing: its peer connects again when it has something to send.

use std::{collections::BTreeMap, net::IpAddr, task::Waker, time::Instant};

use pinwise::{Error, ErrorKind, Result};
use pinwise_runtime::Share;
use tracing::debug;

use super::{Key, Path, Protocol, State};

impl Path {
    /// Since when its connection has been up with nothing to do.
    fn idle_since(&self) -> Option<Instant> {
        let State::Up(session) = &self.state else { return None };
        let is_idle = self.outbox.messages().next().is_none()
            && session.assembly.is_none()
            && session.ack_due.is_none();
        session.active_at.filter(|_| is_idle)
    }
}

impl Protocol {
    /// A place among the connections, if the budget has one. RDS never waits on a share, so that needs
    /// no waker.
    pub(super) fn free_share(&self) -> Result<Share> {
        self.admission.admit(Waker::noop().clone())
    }

    /// Decides on a peer's request, and returns its path.
    pub(super) fn admit(&mut self, now: Instant, host: usize, key: Key) -> Result<usize> {
        let known = self.by_key.get(&key).copied();
        if let Some(index) = known
            && let path = &self.paths[index]
            && (path.share.is_some()
                || !matches!(path.state, State::Down(_))
                || path.outbox.owed() > 0)
        {
            // It replaces a connection, or this end would dial it anyway.
            return Ok(index);
        }
        if known.is_none_or(|index| self.paths[index].history.is_empty()) {
            self.check_histories(key)?;
        }
        let share = self.free_share().or_else(|full| self.close_idle(now).ok_or(full))?;
        let index = self.path(host, key)?;
        self.paths[index].share = Some(share);
        Ok(index)
    }

    /// A history can never be forgotten, so one host must not be able to fill the archive.
    fn check_histories(&self, newcomer: Key) -> Result<()> {
        if self.archive.contains(&newcomer) {
            return Ok(());
        }
        let remote = newcomer.remote;
        let mut count = 0;
        for host in &self.hosts {
            let key = |tos| Key { local: host.address, remote, tos };
            let keys = key(0)..=key(u8::MAX);
            let paths = self.by_key.range(keys.clone()).map(|(_, &index)| &self.paths[index]);
            count += paths.filter(|path| !path.history.is_empty() || path.share.is_some()).count();
            count += self.archive.count(keys);
        }
        if count < self.limits.histories_per_host {
            return Ok(());
        }
        let message = format!(
            "this node remembers the messages of {count} connections of {remote}, which is the most for \
             one host"
        );
        let error = Error::new(ErrorKind::SystemLimit, message);
        Err(error.with_help("raise the memory budget").with_limit("memory"))
    }

    /// Closes an idle connection, and returns its share. It picks the host that has the most of those,
    /// and there the one that has been idle for longest.
    fn close_idle(&mut self, now: Instant) -> Option<Share> {
        let timeout = self.limits.peer_timeout;
        let mut by_host = BTreeMap::<IpAddr, (usize, (Instant, usize))>::new();
        for (index, path) in self.paths.iter().filter(|(_, path)| path.share.is_some()) {
            if let Some(since) = path.idle_since().filter(|&since| since + timeout <= now) {
                let (count, oldest) = by_host.entry(path.key.remote).or_insert((0, (since, index)));
                *count += 1;
                *oldest = (since, index).min(*oldest);
            }
        }
        let (_, (_, index)) = by_host.into_values().max_by_key(|&(count, _)| count)?;
        let Key { remote, tos, .. } = self.paths[index].key;
        debug!(peer = %remote, tos, "an idle connection makes way for a newcomer");
        let message = format!("it was idle for {timeout:?}, and made way for a newcomer");
        self.close_connection(now, index, Error::new(ErrorKind::Disconnected, message));
        self.paths[index].share.take()
    }
}
