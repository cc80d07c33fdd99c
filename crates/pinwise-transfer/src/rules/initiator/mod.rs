//! The initiator's side: the transfers to one peer, over the rails that lead to it.
//!
//! | Module | Job |
//! |---|---|
//! | `job` | One transfer's state |
//! | `hold` | What is known of one lease: its table, and its key on each path |
//! | `path` | A rail, its present connection, and how fast that drains |
//! | `inputs` | Replies, completions, lost paths and timers |
//! | `pump` | What to dial, ask and post next |
//!
//! A transfer is posted in *slices*, each of which ends in one completion that shows its bytes to be in
//! place. The slices of a lost path are posted again. But its writes may still be in the network, so
//! first the target is asked to *fence* the path, and nothing more is posted until it has.

mod hold;
mod inputs;
mod job;
mod path;
mod pump;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Owner, Result};

pub(crate) use self::job::Order;
use self::{
    hold::Hold,
    job::{Job, JobId},
    path::{Path, Rail},
};
use super::{Alarm, Direction, GRACE, table::Table, walk::Piece};
use crate::wire::{Claim, Key, NoticeId, PathId, Request};

/// The least depth of a send queue that the rules work with.
pub(crate) const LEAST_DEPTH: usize = 16;

/// Work requests to post, of which only the last is to complete.
pub(crate) struct Post<'a> {
    pub(crate) direction: Direction,
    pub(crate) key: Key,
    pub(crate) pieces: &'a [Piece],
    /// The completion must show that the writes are placed. If not, a notice follows that will.
    pub(crate) confirms: bool,
}

/// What an initiator does to its devices and its callers. No call comes back into the rules.
pub(crate) trait InitiatorIo {
    /// The caller's side of a transfer.
    type User;

    /// Starts to connect. [`Peer::handle_connected`] or [`Peer::handle_closed`] follows.
    fn dial(&mut self, rail: usize, claim: Claim) -> Result<PathId>;

    /// Destroys a path's QP. [`Peer::handle_closed`] follows once it touches no memory.
    fn close(&mut self, path: PathId, cause: Error);

    /// Sends a request, behind all that has been posted.
    fn send(&mut self, path: PathId, request: &Request);

    /// How many work requests the path takes now.
    fn room(&mut self, path: PathId) -> usize;

    /// How far the path's card is from the transfer's memory.
    fn distance(&self, path: PathId, user: &Self::User) -> u8;

    /// Posts a slice, which takes at most one work request more than it has pieces.
    /// [`Peer::handle_completion`] follows. After an error, some of it may have been posted.
    fn post(&mut self, path: PathId, user: &Self::User, post: Post<'_>) -> Result<()>;

    /// An id with a higher number than any before.
    fn notice_id(&mut self) -> NoticeId;

    /// Nothing of the transfer touches memory any more. A look-up gives its table.
    fn finish(&mut self, user: Self::User, outcome: Result<Option<Arc<Table>>>);
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// A path that makes no progress for this long is given up, if another is up.
    pub(crate) stall: Duration,
    pub(crate) idle: Duration,
}

/// A lost path through which something may still arrive.
struct Unfenced {
    path: PathId,
    is_asked: bool,
}

pub(crate) struct Peer<U> {
    timeouts: Timeouts,
    owner: Owner,
    rails: Vec<Rail>,
    jobs: BTreeMap<JobId, Box<Job<U>>>,
    next_job: JobId,
    /// The jobs that may have something to do, in the order of their turns, each with its `hurries`.
    ready: VecDeque<(JobId, u32)>,
    holds: BTreeMap<Claim, Hold>,
    unfenced: Vec<Unfenced>,
    /// The numbers of the notices whose jobs have not ended.
    open_notices: BTreeSet<u64>,
    /// The latest thing that held a transfer up, to explain a timeout.
    obstacle: Option<Error>,
    idle_since: Instant,
    alarm: Alarm,
    /// Scratch for one slice.
    pieces: Vec<Piece>,
}

impl<U> Peer<U> {
    pub(crate) fn new(
        now: Instant,
        rails: usize,
        timeouts: Timeouts,
        seed: u64,
        owner: &Owner,
    ) -> Self {
        Self {
            timeouts,
            owner: owner.clone(),
            rails: Rail::many(now, rails, seed),
            jobs: BTreeMap::new(),
            next_job: 0,
            ready: VecDeque::new(),
            holds: BTreeMap::new(),
            unfenced: Vec::new(),
            open_notices: BTreeSet::new(),
            obstacle: None,
            idle_since: now,
            alarm: Alarm::default(),
            pieces: Vec::new(),
        }
    }

    /// Takes other rails, which are dialled at once. The present ones have no path.
    pub(crate) fn replace_rails(&mut self, now: Instant, rails: usize, seed: u64) {
        debug_assert!(self.rails.iter().all(|rail| rail.path.is_none()));
        self.rails = Rail::many(now, rails, seed);
        self.obstacle = None;
    }

    /// When [`handle_timer`](Self::handle_timer) is due.
    pub(crate) fn alarm(&self) -> Option<Instant> {
        self.alarm.0
    }

    /// The callers' sides of the transfers that have not ended.
    pub(crate) fn users(&self) -> impl Iterator<Item = &U> {
        self.jobs.values().map(|job| &job.user)
    }

    /// Since when it has had connections but no transfer.
    pub(crate) fn idle_since(&self) -> Option<Instant> {
        (self.jobs.is_empty() && self.up_paths().next().is_some()).then_some(self.idle_since)
    }

    /// Whether it holds nothing that a later transfer would need.
    pub(crate) fn is_spent(&self) -> bool {
        self.jobs.is_empty()
            && self.unfenced.is_empty()
            && self.rails.iter().all(|rail| rail.path.is_none())
    }

    /// Takes a transfer on. Like every input, it must be followed by [`pump`](Self::pump).
    pub(crate) fn start(&mut self, now: Instant, order: Order, user: U) {
        if self.jobs.is_empty() && self.up_paths().next().is_none() {
            // The peer may be back, and its earlier failures say nothing of this transfer.
            self.obstacle = None;
            for rail in &mut self.rails {
                rail.forgive(now);
            }
        }
        self.next_job += 1;
        let hold = self.holds.entry(order.claim).or_default();
        hold.users.insert(self.next_job);
        if order.is_fresh {
            hold.forget_table();
        }
        self.alarm.set_by(order.deadline);
        self.jobs.insert(self.next_job, Box::new(Job::new(order, user)));
        self.wake(self.next_job);
    }

    /// Ends the transfers that `picks` picks.
    pub(crate) fn cancel(&mut self, now: Instant, cause: &Error, picks: impl Fn(&U) -> bool) {
        self.stop_all(now, cause, |job| picks(&job.user));
    }

    /// Closes its paths, as they are idle.
    pub(crate) fn disconnect(&mut self, io: &mut impl InitiatorIo) {
        for path in self.rails.iter_mut().filter_map(|rail| rail.path.as_mut()) {
            path.close(Error::new(ErrorKind::Disconnected, "the path was idle"), io);
        }
    }

    fn stop_all(&mut self, now: Instant, cause: &Error, picks: impl Fn(&Job<U>) -> bool) {
        let picked: Vec<_> =
            self.jobs.iter().filter(|(_, job)| picks(job)).map(|(&id, _)| id).collect();
        for id in picked {
            self.stop(now, id, cause.clone());
        }
    }

    fn stop_lease(&mut self, now: Instant, claim: Claim, cause: &Error) {
        for id in self.users_of(claim) {
            self.stop(now, id, cause.clone());
        }
    }

    fn users_of(&self, claim: Claim) -> Vec<JobId> {
        self.holds.get(&claim).into_iter().flat_map(|hold| &hold.users).copied().collect()
    }

    /// Posts no more of a job. It ends once what it has in flight has drained or been destroyed.
    fn stop(&mut self, now: Instant, id: JobId, cause: Error) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.failure.is_none()) {
            job.failure = Some(cause);
            job.deadline = now + GRACE;
            self.alarm.set_by(job.deadline);
            self.hurry(id);
        }
    }

    /// Gives a job a turn, after the others.
    fn wake(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.is_ready) {
            job.is_ready = true;
            self.ready.push_back((id, job.hurries));
        }
    }

    /// Gives a job a turn before the others, as it may be about to end.
    fn hurry(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.is_ready = true;
            job.hurries = job.hurries.wrapping_add(1);
            self.ready.push_front((id, job.hurries));
        }
    }

    fn up_paths(&self) -> impl Iterator<Item = &Path> {
        self.rails.iter().filter_map(|rail| rail.path.as_ref().filter(|path| path.is_up()))
    }

    fn rail_of(&self, id: PathId) -> Option<usize> {
        self.rails.iter().position(|rail| rail.path.as_ref().is_some_and(|path| path.id == id))
    }

    /// Forgets a lease that no job uses and no path has a key to.
    fn tidy_hold(&mut self, claim: Claim) {
        if self.holds.get(&claim).is_some_and(Hold::is_unused) {
            self.holds.remove(&claim);
        }
    }
}

fn path_mut(rails: &mut [Rail], id: PathId) -> Option<&mut Path> {
    rails.iter_mut().filter_map(|rail| rail.path.as_mut()).find(|path| path.id == id)
}
