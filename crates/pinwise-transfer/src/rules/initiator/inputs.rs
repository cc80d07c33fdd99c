//! What replies, completions, lost paths and the time mean for a peer's transfers.
//!
//! These only change state. The next [`pump`](Peer::pump) acts on it.

use std::time::{Duration, Instant};

use pinwise::{Error, ErrorKind, Result};

use super::{
    InitiatorIo, Peer, Unfenced,
    job::{JobId, Notice},
    path::{Asked, Path, State},
    path_mut,
};
use crate::{
    rules::Alarm,
    wire::{Claim, Opened, PathId, Refusal, Reply},
};

/// The pause before a request that the target was too busy for is made again.
const RETRY: Duration = Duration::from_millis(5);

/// A transfer that loses this many paths with no progress between is itself the cause.
const MOST_LOSSES: u8 = 16;

/// A rail with this many refusals in a row leads nowhere. A closed port counts for all of them.
const MOST_REFUSALS: u8 = 4;

/// How long an unfenced path is remembered while there is no transfer. By then TCP has given up.
const UNFENCED_LIFE: Duration = Duration::from_secs(20 * 60);

impl<U> Peer<U> {
    pub(crate) fn handle_connected(&mut self, id: PathId) {
        let Some(rail) = self.rail_of(id) else { return };
        self.rails[rail].refusals = 0;
        if let Some(path) = path_mut(&mut self.rails, id).filter(|it| it.state == State::Dialling) {
            path.state = State::Up;
            path.dialled_for = None;
        }
    }

    /// The oldest slice of a path has completed.
    pub(crate) fn handle_completion(&mut self, now: Instant, id: PathId) {
        let Some(rail) = self.rail_of(id).map(|rail| &mut self.rails[rail]) else { return };
        let Some(slice) = rail.path.as_mut().and_then(|path| path.pop_slice(now)) else { return };
        let job = self.jobs.get_mut(&slice.job).expect("a slice keeps its job");
        job.slices -= 1;
        if !slice.is_covered {
            job.losses = 0;
            rail.backoff.reset();
            self.obstacle = None;
        }
        if job.is_quiet() && (job.todo.is_empty() || job.failure.is_some()) {
            self.hurry(slice.job);
        }
        let Some(rate) = path_mut(&mut self.rails, id).and_then(|path| path.rate(now)) else {
            return;
        };
        for path in self.rails.iter_mut().filter_map(|rail| rail.path.as_mut()) {
            path.note_passed_over(now, rate);
        }
    }

    /// An error is the peer's, and must close the path.
    pub(crate) fn handle_reply(&mut self, now: Instant, id: PathId, reply: Reply) -> Result<()> {
        let Some(path) = path_mut(&mut self.rails, id).filter(|path| path.is_up()) else {
            return Ok(());
        };
        let tag = match reply {
            Reply::Recall { engine, leases } => {
                let claims = leases.into_iter().map(|lease| Claim { engine, lease });
                return self.handle_recall(id, claims.collect());
            }
            Reply::Opened { tag, .. }
            | Reply::Done { tag }
            | Reply::Unseen { tag }
            | Reply::Refused { tag, .. } => tag,
        };
        let stray = || Error::protocol("the peer's reply matches no request");
        let at = path.asked.iter().position(|&(asked, _)| asked == tag).ok_or_else(stray)?;
        // A request that is answered wrongly stays, so that losing the path deals with it.
        match (path.asked[at].1, reply) {
            (Asked::Open(claim), Reply::Opened { opened, .. }) => {
                self.handle_opened(now, (id, tag), claim, &opened);
            }
            (Asked::Open(claim), Reply::Refused { refusal, .. }) => {
                self.handle_not_opened(now, id, claim, refusal);
            }
            (Asked::Notice(job) | Asked::Query(job), Reply::Done { .. }) => {
                self.settle_notice(job, Notice::Delivered);
                self.obstacle = None;
                if let Some(rail) = self.rail_of(id) {
                    self.rails[rail].backoff.reset();
                }
            }
            (Asked::Query(job), Reply::Unseen { .. }) => {
                if let Some(job) = self.jobs.get_mut(&job) {
                    job.todo.extend(job.covered.take());
                }
                self.settle_notice(job, Notice::Unsent);
            }
            (Asked::Notice(job), Reply::Refused { refusal, .. }) => {
                self.settle_notice(job, Notice::Unsent);
                self.handle_refusal(now, job, refusal);
            }
            (Asked::Query(job), Reply::Refused { refusal, .. }) => {
                self.settle_notice(job, Notice::Unsure);
                self.handle_refusal(now, job, refusal);
            }
            (Asked::Fence(lost), Reply::Done { .. }) => self.unfenced.retain(|it| it.path != lost),
            (Asked::Fence(lost), Reply::Refused { .. }) => self.ask_fence_again(lost),
            _ => return Err(stray()),
        }
        let path = path_mut(&mut self.rails, id).expect("only closing removes a path");
        path.asked.remove(at);
        path.progress = now;
        Ok(())
    }

    /// Gives keys up. A job that still needs one asks again, and so learns that its lease has ended.
    fn handle_recall(&mut self, id: PathId, claims: Vec<Claim>) -> Result<()> {
        for &claim in &claims {
            let directory = self.holds.get(&Claim::DIRECTORY);
            let is_directory = directory.is_some_and(|hold| hold.table_claim() == Some(claim));
            self.drop_key(id, if is_directory { Claim::DIRECTORY } else { claim });
        }
        let path = path_mut(&mut self.rails, id).expect("the recall came on it");
        match path.recalled.replace(claims) {
            Some(_) => Err(Error::protocol("the peer sent a recall before the last was answered")),
            None => Ok(()),
        }
    }

    fn drop_key(&mut self, id: PathId, claim: Claim) {
        let Some(hold) = self.holds.get_mut(&claim) else { return };
        // Only while its grant lasts is a directory known to be the present one.
        if hold.drop_path(id) && claim == Claim::DIRECTORY {
            hold.forget_table();
        }
        self.tidy_hold(claim);
    }

    fn handle_opened(
        &mut self,
        now: Instant,
        request: (PathId, u8),
        claim: Claim,
        opened: &Opened,
    ) {
        let Some(hold) = self.holds.get_mut(&claim) else { return };
        hold.set_key(request.0, opened.key);
        if hold.fetching != Some(request) {
            return;
        }
        let Err(error) = hold.extend_table(opened, &self.owner) else { return };
        if error.kind() != ErrorKind::OverBudget {
            return self.stop_lease(now, claim, &error);
        }
        // Tables that no job uses can be fetched again.
        self.holds.retain(|_, hold| !hold.users.is_empty());
        self.postpone(now, claim, error);
    }

    fn handle_not_opened(&mut self, now: Instant, id: PathId, claim: Claim, refusal: Refusal) {
        self.drop_key(id, claim);
        if refusal.is_passing() || claim == Claim::DIRECTORY && refusal == Refusal::Gone {
            self.postpone(now, claim, refusal.error());
        } else {
            self.stop_lease(now, claim, &refusal.error());
        }
    }

    fn postpone(&mut self, now: Instant, claim: Claim, obstacle: Error) {
        self.obstacle = Some(obstacle);
        for id in self.users_of(claim) {
            let job = self.jobs.get_mut(&id).expect("a job leaves its hold when it ends");
            job.retry_at = Some(now + RETRY);
        }
    }

    fn settle_notice(&mut self, id: JobId, notice: Notice) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.notice = notice;
        if notice != Notice::Unsure {
            job.covered = None;
        }
        if notice == Notice::Delivered {
            job.todo.clear();
        }
        self.hurry(id);
    }

    fn handle_refusal(&mut self, now: Instant, id: JobId, refusal: Refusal) {
        if !refusal.is_passing() {
            return self.stop(now, id, refusal.error());
        }
        self.obstacle = Some(refusal.error());
        if let Some(job) = self.jobs.get_mut(&id) {
            job.retry_at = Some(now + RETRY);
        }
    }

    fn ask_fence_again(&mut self, lost: PathId) {
        for unfenced in self.unfenced.iter_mut().filter(|it| it.path == lost) {
            unfenced.is_asked = false;
        }
    }

    /// A path's QP is gone. `refusal` is what the target said if it rejected the connection.
    pub(crate) fn handle_closed(
        &mut self,
        now: Instant,
        id: PathId,
        cause: Error,
        refusal: Option<Refusal>,
    ) {
        let Some(index) = self.rail_of(id) else { return };
        let path = self.rails[index].path.take().expect("it has just been found");
        match (path.dialled_for, refusal) {
            (Some(claim), Some(refusal)) if !refusal.is_passing() => {
                // The rail is sound, and is dialled again at once if another lease needs it.
                self.stop_lease(now, claim, &refusal.error());
            }
            (Some(_), _) => {
                self.handle_dial_failure(now, index, refusal.map_or(cause, Refusal::error))
            }
            (None, _) => {
                let rail = &mut self.rails[index];
                rail.retry_at = now + rail.backoff.next_delay();
                self.take_back(now, path, &cause);
                self.obstacle = Some(cause);
            }
        }
    }

    pub(super) fn handle_dial_failure(&mut self, now: Instant, index: usize, cause: Error) {
        let rail = &mut self.rails[index];
        rail.retry_at = now + rail.backoff.next_delay();
        rail.refusals = match cause.kind() {
            _ if cause.raw_os_error() == Some(libc::ECONNREFUSED) => MOST_REFUSALS,
            ErrorKind::Rejected | ErrorKind::SystemLimit | ErrorKind::InvalidInput => {
                rail.refusals.saturating_add(1)
            }
            _ => 0,
        };
        // Anything else, such as silence or a missing route, may be a fault that passes.
        if self.rails.iter().all(|rail| rail.refusals >= MOST_REFUSALS) {
            self.stop_all(now, &cause, |_| true);
        }
        self.obstacle = Some(cause);
    }

    /// Gives a lost path's work back to its jobs.
    fn take_back(&mut self, now: Instant, path: Path, cause: &Error) {
        let mut may_land = false;
        let mut hit = Vec::new();
        for slice in path.slices {
            let job = self.jobs.get_mut(&slice.job).expect("a slice keeps its job");
            job.slices -= 1;
            if job.notice != Notice::Delivered && !slice.is_covered {
                job.todo.push(slice.extent);
            }
            may_land |= slice.is_write;
            hit.push(slice.job);
        }
        for (_, asked) in path.asked {
            match asked {
                Asked::Notice(job) | Asked::Query(job) => {
                    may_land |= asked == Asked::Notice(job);
                    self.settle_notice(job, Notice::Unsure);
                    hit.push(job);
                }
                Asked::Fence(lost) => self.ask_fence_again(lost),
                Asked::Open(_) => {}
            }
        }
        if may_land {
            self.unfenced.push(Unfenced { path: path.id, is_asked: false });
        }
        let held = self.holds.iter().filter(|(_, hold)| hold.has_path(path.id));
        for claim in held.map(|(&claim, _)| claim).collect::<Vec<_>>() {
            self.drop_key(path.id, claim);
        }
        // Only the oldest work can be what ended the path. The rest was merely behind it.
        if let Some((&id, job)) = hit.first().and_then(|id| Some((id, self.jobs.get_mut(id)?))) {
            job.losses += 1;
            if job.losses >= MOST_LOSSES {
                let context = format!("lost {MOST_LOSSES} connections with no progress");
                self.stop(now, id, cause.clone().context(context));
            }
        }
        hit.sort_unstable();
        hit.dedup();
        for job in hit.into_iter().rev() {
            self.hurry(job);
        }
    }

    pub(crate) fn handle_timer(&mut self, now: Instant, io: &mut impl InitiatorIo) {
        self.alarm = Alarm::default();
        let mut late = Vec::new();
        for (&id, job) in &self.jobs {
            if job.deadline > now {
                self.alarm.set_by(job.deadline);
            } else if job.failure.is_none() {
                late.push(id);
            } else {
                let paths = self.rails.iter_mut().filter_map(|rail| rail.path.as_mut());
                for path in paths.filter(|path| path.carries(id)) {
                    let why = "a transfer has ended, and its part on this path did not drain";
                    path.close(Error::new(ErrorKind::Disconnected, why), io);
                }
                // A query touches no memory, so its reply need not be waited for.
                if self.rails.iter().flat_map(|rail| &rail.path).all(|path| !path.carries(id)) {
                    late.push(id);
                }
            }
        }
        for id in late {
            if self.jobs[&id].failure.is_some() {
                self.settle_notice(id, Notice::Unsure);
            } else {
                self.stop(now, id, self.timed_out());
            }
        }
        self.close_stalled(now, io);
        if self.jobs.is_empty() && now >= self.idle_since + self.timeouts.idle {
            self.disconnect(io);
            if now >= self.idle_since + UNFENCED_LIFE {
                self.unfenced.clear();
            } else {
                self.alarm.set_by(self.idle_since + UNFENCED_LIFE);
            }
        }
    }

    fn timed_out(&self) -> Error {
        match &self.obstacle {
            Some(obstacle) => obstacle.clone().context("timed out").with_kind(ErrorKind::TimedOut),
            None => Error::new(ErrorKind::TimedOut, "timed out")
                .with_help("check that the peer is running, or allow more time"),
        }
    }

    /// Gives up the paths that have stalled, as long as another is up.
    fn close_stalled(&mut self, now: Instant, io: &mut impl InitiatorIo) {
        let stall = self.timeouts.stall;
        while self.up_paths().count() > 1 {
            let stalled = self.up_paths().filter(|it| it.is_busy() && now >= it.progress + stall);
            let Some(id) = stalled.min_by_key(|path| path.progress).map(|path| path.id) else {
                return;
            };
            let why = format!("the path has made no progress for {stall:?}");
            let path = path_mut(&mut self.rails, id).expect("it has just been found");
            path.close(Error::new(ErrorKind::TimedOut, why), io);
        }
    }
}
