//! A session at the client: which chunk goes next and on which path, with no clock or I/O.
//!
//! What a lost path had in flight is repeated in the same chunks. But its bytes may still be on their way,
//! so if the server knows fences, nothing at all is sent until it confirms that the path is gone.
//!
//! Linux's server knows none, and may go on running a lost path's requests straight from their chunks. Until
//! a [probe](super::probe) shows that the path is gone, those chunks take no other request. Reads are repeated
//! at once. Writes wait, since the first try could else land after the caller's next write.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    time::{Duration, Instant},
};

use pinwise::{Error, Result};

use super::{PathId, Policy};
use crate::{
    heartbeat::{Heartbeat, HeartbeatConfig},
    wire::Immediate,
};

/// A path, from when it is up until its I/O connection has closed.
#[derive(Debug)]
pub(super) struct UpPath {
    /// By which it can be fenced, if its server knows fences.
    label: Option<u32>,
    /// It is being removed or closed, and gets no more requests.
    ending: bool,
    pub(super) in_flight: u32,
    pub(super) heartbeat: Heartbeat,
}

/// What a lost path may still be using at a server that knows no fences.
#[derive(Debug)]
struct Lingering {
    chunks: Vec<u16>,
    /// Those of them whose writes wait to be repeated.
    writes: Vec<u16>,
}

#[derive(Debug)]
pub(super) struct Session {
    pub(super) policy: Policy,
    paths: BTreeMap<PathId, UpPath>,
    /// The path that took the last request.
    latest: PathId,
    /// The path on which each chunk awaits its response.
    sent_on: Vec<Option<PathId>>,
    /// The latest to be freed is used first, so that few of the server's chunks are touched.
    free: Vec<u16>,
    /// Chunks that have a request to send, repeats first.
    unsent: VecDeque<u16>,
    /// The labels of lost paths whose end the server has yet to confirm.
    fences: Vec<u32>,
    lingering: BTreeMap<PathId, Lingering>,
    /// Chunks that would be free, but for a path that lingers.
    held: Vec<u16>,
    signals: VecDeque<(PathId, Immediate)>,
}

impl Session {
    pub(super) fn new(policy: Policy) -> Self {
        Self {
            policy,
            paths: BTreeMap::new(),
            latest: PathId(0),
            sent_on: Vec::new(),
            free: Vec::new(),
            unsent: VecDeque::new(),
            fences: Vec::new(),
            lingering: BTreeMap::new(),
            held: Vec::new(),
            signals: VecDeque::new(),
        }
    }

    /// The server has said how many chunks there are.
    pub(super) fn set_depth(&mut self, depth: u16) {
        self.sent_on = vec![None; depth.into()];
        self.free = (0..depth).rev().collect();
    }

    pub(super) fn path(&self, id: PathId) -> Option<&UpPath> {
        self.paths.get(&id)
    }

    pub(super) fn is_up(&self, id: PathId) -> bool {
        self.path(id).is_some_and(|path| !path.ending)
    }

    pub(super) fn has_path(&self) -> bool {
        self.paths.values().any(|path| !path.ending)
    }

    /// Whether the server may still be running the requests of this lost path.
    pub(super) fn lingers(&self, id: PathId) -> bool {
        self.lingering.contains_key(&id)
    }

    pub(super) fn sent_on(&self, chunk: u16) -> Option<PathId> {
        self.sent_on[usize::from(chunk)]
    }

    /// What to send on a path's service connection.
    pub(super) fn poll_immediate(&mut self) -> Option<(PathId, Immediate)> {
        self.signals.pop_front()
    }

    /// Takes a chunk for a new request.
    pub(super) fn take_chunk(&mut self) -> Option<u16> {
        let chunk = self.free.pop()?;
        self.unsent.push_back(chunk);
        Some(chunk)
    }

    /// Frees a chunk whose response has come, or that [`withdraw`](Self::withdraw) gave.
    pub(super) fn free_chunk(&mut self, chunk: u16) {
        if self.lingering.values().any(|lost| lost.chunks.contains(&chunk)) {
            self.held.push(chunk);
        } else {
            self.free.push(chunk);
        }
    }

    /// Takes out the unsent chunks that nobody wants any more.
    pub(super) fn withdraw(&mut self, is_unwanted: impl Fn(u16) -> bool) -> Vec<u16> {
        let (mut unwanted, wanted): (Vec<_>, Vec<_>) =
            self.unsent.iter().partition(|&&chunk| is_unwanted(chunk));
        self.unsent = wanted.into();
        for lost in self.lingering.values_mut() {
            unwanted.extend(lost.writes.extract_if(.., |chunk| is_unwanted(*chunk)));
        }
        unwanted
    }

    /// The next chunk to send, and its path among those with room. It stays the next until it is
    /// [sent](Self::handle_sent).
    pub(super) fn next(&self, mut has_room: impl FnMut(PathId) -> bool) -> Option<(u16, PathId)> {
        let &chunk = self.unsent.front().filter(|_| self.fences.is_empty())?;
        // Starting after the latest also shares ties out.
        let later = self.paths.range((Bound::Excluded(self.latest), Bound::Unbounded));
        let mut usable = later
            .chain(self.paths.range(..=self.latest))
            .filter(|&(&id, path)| !path.ending && has_room(id));
        let (&id, _) = match self.policy {
            Policy::RoundRobin => usable.next(),
            Policy::LeastInFlight => usable.min_by_key(|(_, path)| path.in_flight),
            Policy::LeastLatency => {
                usable.min_by_key(|(_, path)| path.heartbeat.round_trip.unwrap_or(Duration::MAX))
            }
        }?;
        Some((chunk, id))
    }

    pub(super) fn handle_sent(&mut self, id: PathId) {
        if let (Some(chunk), Some(path)) = (self.unsent.pop_front(), self.paths.get_mut(&id)) {
            self.sent_on[usize::from(chunk)] = Some(id);
            self.latest = id;
            path.in_flight += 1;
        }
    }

    pub(super) fn handle_up(&mut self, id: PathId, label: Option<u32>, now: Instant) {
        self.paths.insert(
            id,
            UpPath { label, ending: false, in_flight: 0, heartbeat: Heartbeat::new(now) },
        );
        if label.is_none() {
            // Linux's server has taken the place of the one that knew those paths.
            self.fences.clear();
            // It lets a path up again only once its old connections are gone.
            self.handle_gone(id);
        } else {
            // And here pinwise's server has taken the place of Linux's.
            while let Some(&lost) = self.lingering.keys().next() {
                self.handle_gone(lost);
            }
        }
        self.signals.extend(self.fences.iter().map(|&label| (id, Immediate::Fence(label))));
    }

    /// The path gets no more requests.
    pub(super) fn handle_ending(&mut self, id: PathId) {
        if let Some(path) = self.paths.get_mut(&id) {
            path.ending = true;
        }
    }

    /// No more responses can come on the path. Returns the chunks that will be repeated.
    pub(super) fn handle_lost(&mut self, id: PathId, is_write: impl Fn(u16) -> bool) -> Vec<u16> {
        let Some(path) = self.paths.remove(&id) else { return Vec::new() };
        let on_it = (0..).zip(&mut self.sent_on).filter(|(_, on)| **on == Some(id));
        let repeats: Vec<u16> =
            on_it.filter_map(|(chunk, on)| on.take().and(Some(chunk))).collect();
        if repeats.is_empty() {
            return repeats;
        }
        let must_wait = |chunk: &u16| path.label.is_none() && is_write(*chunk);
        let (writes, ready): (Vec<u16>, Vec<u16>) = repeats.iter().copied().partition(must_wait);
        self.repeat(&ready);
        if let Some(label) = path.label {
            self.fences.push(label);
            self.signals.extend(self.paths.keys().map(|&other| (other, Immediate::Fence(label))));
        } else {
            self.lingering.insert(id, Lingering { chunks: repeats.clone(), writes });
        }
        repeats
    }

    fn repeat(&mut self, chunks: &[u16]) {
        for &chunk in chunks.iter().rev() {
            self.unsent.push_front(chunk);
        }
    }

    /// The server has nothing left of a path that [lingered](Self::lingers).
    pub(super) fn handle_gone(&mut self, id: PathId) {
        let Some(lost) = self.lingering.remove(&id) else { return };
        self.repeat(&lost.writes);
        for chunk in std::mem::take(&mut self.held) {
            self.free_chunk(chunk);
        }
    }

    /// Returns the chunk and the errno if it is a response.
    pub(super) fn handle_immediate(
        &mut self,
        id: PathId,
        signal: Immediate,
        now: Instant,
    ) -> Result<Option<(u16, u16)>> {
        let Some(path) = self.paths.get_mut(&id) else { return Ok(None) };
        path.heartbeat.handle_traffic(now);
        match signal {
            Immediate::Response { chunk, errno } => {
                let sent =
                    self.sent_on.get_mut(chunk as usize).and_then(|on| on.take_if(|on| *on == id));
                sent.ok_or_else(|| {
                    Error::protocol(format!(
                        "the server responds for chunk {chunk}, which has no request"
                    ))
                })?;
                path.in_flight -= 1;
                return Ok(Some((chunk as u16, errno)));
            }
            Immediate::Heartbeat => self.signals.push_back((id, Immediate::HeartbeatAck)),
            Immediate::HeartbeatAck => path.heartbeat.handle_ack(now),
            Immediate::FenceAck(label) => self.fences.retain(|&fence| fence != label),
            _ => return Err(Error::protocol(format!("the server sends an unexpected {signal:?}"))),
        }
        Ok(None)
    }

    /// Sends a heartbeat if one is due, or fails if the server has fallen silent.
    pub(super) fn handle_tick(
        &mut self,
        id: PathId,
        now: Instant,
        heartbeats: HeartbeatConfig,
    ) -> Result<()> {
        if let Some(path) = self.paths.get_mut(&id)
            && path.heartbeat.poll(now, heartbeats)?
        {
            self.signals.push_back((id, Immediate::Heartbeat));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATHS: [PathId; 3] = [PathId(1), PathId(2), PathId(3)];

    fn session(policy: Policy, labelled: bool) -> Session {
        let mut session = Session::new(policy);
        session.set_depth(16);
        for id in PATHS {
            session.handle_up(id, labelled.then_some(id.0), Instant::now());
        }
        session
    }

    /// Sends what can be sent, after `new` more requests, and lists the chunks and paths.
    fn send(session: &mut Session, new: usize) -> Vec<(u16, u32)> {
        for _ in 0..new {
            assert!(session.take_chunk().is_some());
        }
        let next = || session.next(|_| true).inspect(|&(_, id)| session.handle_sent(id));
        std::iter::from_fn(next).map(|(chunk, id)| (chunk, id.0)).collect()
    }

    fn respond(session: &mut Session, path: u32, chunk: u32) -> Result<Option<(u16, u16)>> {
        session.handle_immediate(
            PathId(path),
            Immediate::Response { chunk, errno: 0 },
            Instant::now(),
        )
    }

    #[test]
    fn each_policy_chooses_by_its_own_measure() {
        for (policy, expected) in [(Policy::RoundRobin, [1, 2]), (Policy::LeastInFlight, [2, 2])] {
            let mut session = session(policy, false);
            assert_eq!(send(&mut session, 6), [(0, 1), (1, 2), (2, 3), (3, 1), (4, 2), (5, 3)]);
            assert!([1, 4].into_iter().all(|chunk| respond(&mut session, 2, chunk).is_ok()));
            assert_eq!(send(&mut session, 2), [(6, expected[0]), (7, expected[1])]);
        }
        let mut session = session(Policy::LeastLatency, false);
        let now = Instant::now();
        for (id, micros) in PATHS.into_iter().zip([30, 20, 10]) {
            session.handle_tick(id, now, HeartbeatConfig::LINUX).unwrap();
            session
                .handle_immediate(id, Immediate::HeartbeatAck, now + Duration::from_micros(micros))
                .unwrap();
        }
        assert_eq!(send(&mut session, 2), [(0, 3), (1, 3)]);
        session.handle_ending(PATHS[2]);
        assert_eq!(send(&mut session, 1), [(2, 2)]);
    }

    #[test]
    fn nothing_is_sent_until_a_lost_path_is_fenced() {
        let mut session = session(Policy::RoundRobin, true);
        send(&mut session, 4);
        assert_eq!(session.handle_lost(PATHS[0], |_| true), [0, 3]);
        assert_eq!(send(&mut session, 1), []);
        assert_eq!(session.signals, [2, 3].map(|id| (PathId(id), Immediate::Fence(1))));
        session.handle_immediate(PATHS[2], Immediate::FenceAck(1), Instant::now()).unwrap();
        assert_eq!(send(&mut session, 0), [(0, 2), (3, 3), (4, 2)]);
    }

    #[test]
    fn without_fences_a_lost_paths_chunks_and_writes_wait_until_it_is_gone() {
        for comes_up_again in [false, true] {
            let mut session = session(Policy::RoundRobin, false);
            send(&mut session, 4);
            assert_eq!(session.handle_lost(PATHS[0], |chunk| chunk == 3), [0, 3]);
            assert_eq!(send(&mut session, 1), [(0, 2), (4, 3)], "the read, and a new request");
            respond(&mut session, 2, 0).unwrap();
            session.free_chunk(0);
            assert_eq!(send(&mut session, 1), [(5, 2)]);
            if comes_up_again {
                session.handle_up(PATHS[0], None, Instant::now());
            } else {
                session.handle_gone(PATHS[0]);
            }
            let chunks = Vec::from_iter(send(&mut session, 1).into_iter().map(|(chunk, _)| chunk));
            assert_eq!(chunks, [3, 0]);
        }
    }

    #[test]
    fn a_chunk_waits_for_every_lost_path_that_had_it_even_if_its_caller_has_gone() {
        let mut session = session(Policy::RoundRobin, false);
        send(&mut session, 2);
        session.handle_lost(PATHS[0], |chunk| chunk == 1);
        session.handle_ending(PATHS[2]);
        assert_eq!(send(&mut session, 0), [(0, 2)]);
        session.handle_lost(PATHS[1], |chunk| chunk == 1);
        assert_eq!(session.withdraw(|_| true), [0, 1]);
        session.free_chunk(0);
        session.free_chunk(1);
        session.handle_gone(PATHS[0]);
        assert_eq!(session.take_chunk(), Some(2));
        session.handle_gone(PATHS[1]);
        assert_eq!([session.take_chunk(), session.take_chunk()], [Some(1), Some(0)]);
    }

    #[test]
    fn a_response_counts_once_and_only_on_its_own_path() {
        let mut session = session(Policy::RoundRobin, false);
        send(&mut session, 1);
        assert!(respond(&mut session, 2, 0).is_err() && respond(&mut session, 1, 99).is_err());
        assert_eq!(respond(&mut session, 1, 0).unwrap(), Some((0, 0)));
        assert!(respond(&mut session, 1, 0).is_err());
    }
}
