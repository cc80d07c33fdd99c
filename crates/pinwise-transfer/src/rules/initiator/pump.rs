//! What a peer's transfers do next: dial, fence, open their leases, post slices, send notices and end.
//!
//! Jobs take turns, a slice each. A slice goes to the nearest path that has room, and among those to the
//! one that would drain it first.

use std::{mem, time::Instant};

use pinwise::Error;
use smallvec::SmallVec;

use super::{
    InitiatorIo, LEAST_DEPTH, Peer, Post,
    job::{JobId, Notice},
    path::{Asked, Path, Slice},
    path_mut,
};
use crate::{
    rules::Direction,
    wire::{Key, PathId, Request},
};

/// The largest slice where there is one rail, and the most bytes in flight on a path.
const LONE_SLICE: u64 = 1 << 20;
const MOST_IN_FLIGHT: u64 = 8 << 20;

/// With several rails, slices shrink between these sizes as a transfer nears its end, so that the paths
/// finish together.
const LARGEST_STRIPE: u64 = 256 << 10;
const SMALLEST_STRIPE: u64 = 32 << 10;

/// With several rails, a path holds what it drains in this many seconds, and at least four stripes.
/// What it holds cannot go to another.
const QUEUE_SECONDS: f64 = 0.004;

/// The most work requests in a slice.
const MOST_PIECES: usize = 64;

/// Once this many jobs have found no room, the rest wait for the completion that is sure to come.
const MOST_CROWDED: usize = 16;

/// How a job's turn has ended.
enum Turn {
    /// It has posted a slice, and has more.
    Again,
    /// It waits for a slice or a reply that is under way.
    Crowded,
    /// It waits for something else that any input may bring.
    Blocked,
    /// It has ended, or will be woken.
    Over,
}

/// A path that a slice might take.
struct Candidate {
    path: PathId,
    key: Key,
    distance: u16,
    in_flight: f64,
    rate: f64,
    window: u64,
}

impl<U> Peer<U> {
    /// Does all that can be done now.
    pub(crate) fn pump(&mut self, now: Instant, io: &mut impl InitiatorIo<User = U>) {
        for path in self.rails.iter_mut().filter_map(|rail| rail.path.as_mut()) {
            path.release_if_drained(io);
        }
        self.dial(now, io);
        self.ask_for_fences(now, io);

        let mut waiting: SmallVec<[(JobId, u32); MOST_CROWDED]> = SmallVec::new();
        let mut crowded = 0;
        while crowded < MOST_CROWDED
            && let Some(place @ (id, hurries)) = self.ready.pop_front()
        {
            if self.jobs.get(&id).is_none_or(|job| job.hurries != hurries) {
                continue;
            }
            match self.take_turn(now, id, io) {
                Turn::Again => self.ready.push_back(place),
                Turn::Crowded => {
                    crowded += 1;
                    waiting.push(place);
                }
                Turn::Blocked => waiting.push(place),
                Turn::Over => {
                    if let Some(job) = self.jobs.get_mut(&id) {
                        job.is_ready = false;
                    }
                }
            }
        }
        for place in waiting.into_iter().rev() {
            self.ready.push_front(place);
        }
        self.set_alarms(now);
    }

    fn set_alarms(&mut self, now: Instant) {
        if self.up_paths().count() > 1 {
            let busy = self.up_paths().filter(|path| path.is_busy());
            if let Some(progress) = busy.map(|path| path.progress).min() {
                self.alarm.set_by(progress + self.timeouts.stall);
            }
        }
        let idle_at = self.idle_since + self.timeouts.idle;
        if self.jobs.is_empty() && (now < idle_at || self.up_paths().next().is_some()) {
            self.alarm.set_by(idle_at);
        }
    }

    fn dial(&mut self, now: Instant, io: &mut impl InitiatorIo) {
        for index in 0..self.rails.len() {
            if self.rails[index].path.is_some() {
                continue;
            }
            let Some(job) = self.jobs.values().find(|job| job.failure.is_none()) else { return };
            if self.rails[index].retry_at <= now {
                match io.dial(index, job.claim) {
                    Ok(id) => {
                        self.rails[index].path = Some(Path::new(now, id, job.claim));
                        continue;
                    }
                    Err(cause) => self.handle_dial_failure(now, index, cause),
                }
            }
            self.alarm.set_by(self.rails[index].retry_at);
        }
    }

    /// The path for a request: the one on which it waits behind least.
    fn path_for_request(&self) -> Option<PathId> {
        let free = self.up_paths().filter(|path| path.can_ask());
        free.min_by_key(|path| (path.bytes_in_flight, path.asked.len())).map(|path| path.id)
    }

    /// What a job does that finds no path for a request.
    fn lacks_path(&self) -> Turn {
        if self.up_paths().next().is_some() { Turn::Crowded } else { Turn::Blocked }
    }

    fn ask_for_fences(&mut self, now: Instant, io: &mut impl InitiatorIo) {
        while let Some(at) = self.unfenced.iter().position(|it| !it.is_asked)
            && let Some(id) = self.path_for_request()
        {
            self.unfenced[at].is_asked = true;
            let lost = self.unfenced[at].path;
            let path = path_mut(&mut self.rails, id).expect("it is up");
            path.ask(now, Asked::Fence(lost), |tag| Request::Fence { tag, path: lost }, io);
        }
    }

    fn take_turn(&mut self, now: Instant, id: JobId, io: &mut impl InitiatorIo<User = U>) -> Turn {
        let job = self.jobs.get_mut(&id).expect("it is its turn");
        let is_found = job.plan.is_none() && self.holds[&job.claim].table().is_some();
        if job.is_quiet() && (job.has_succeeded() || job.failure.is_some() || is_found) {
            self.finish(now, id, io);
            return Turn::Over;
        }
        if job.failure.is_some() || matches!(job.notice, Notice::Sent | Notice::Delivered) {
            return Turn::Over;
        }
        job.retry_at.take_if(|at| *at <= now);
        if let Some(retry_at) = job.retry_at {
            self.alarm.set_by(retry_at);
            return Turn::Blocked;
        }
        let is_fenced = self.unfenced.is_empty();
        if job.notice == Notice::Unsure || job.plan.is_some() && job.todo.is_empty() {
            if job.slices > 0 && job.notice != Notice::Unsure {
                return Turn::Over;
            }
            if !is_fenced {
                return Turn::Blocked;
            }
            let Some(path) = self.path_for_request() else { return self.lacks_path() };
            self.send_notice(now, id, path, io);
            return Turn::Over;
        }
        self.open(now, id, io);
        let job = self.jobs.get_mut(&id).expect("it is its turn");
        let hold = &self.holds[&job.claim];
        match (&job.plan, hold.table()) {
            (Some(plan), Some(table)) if plan.lease_bytes != table.bytes() => {
                job.failure = Some(Error::protocol("the lease is not as long as its ticket says"));
                Turn::Again
            }
            _ if hold.must_ask() => self.lacks_path(),
            (Some(_), Some(_)) if is_fenced => self.post_slice(now, id, io),
            _ => Turn::Blocked,
        }
    }

    fn finish(&mut self, now: Instant, id: JobId, io: &mut impl InitiatorIo<User = U>) {
        let job = self.jobs.remove(&id).expect("it is its turn");
        let hold = self.holds.get_mut(&job.claim).expect("a job keeps its hold");
        hold.users.remove(&id);
        let outcome = match &job.failure {
            _ if job.has_succeeded() => Ok(None),
            Some(cause) => Err(cause.clone()),
            None => Ok(hold.table().cloned()),
        };
        self.tidy_hold(job.claim);
        if let Some(notice) = job.notice_id {
            self.open_notices.remove(&notice.sequence);
        }
        self.idle_since = now;
        io.finish(job.user, outcome);
    }

    /// Sends a job's notice, or the query whether that has arrived.
    fn send_notice(
        &mut self,
        now: Instant,
        job_id: JobId,
        path: PathId,
        io: &mut impl InitiatorIo,
    ) {
        let job = self.jobs.get_mut(&job_id).expect("it is its turn");
        let path = path_mut(&mut self.rails, path).expect("it is up");
        let claim = job.claim;
        let id = *job.notice_id.get_or_insert_with(|| io.notice_id());
        self.open_notices.insert(id.sequence);
        if mem::replace(&mut job.notice, Notice::Sent) == Notice::Unsure {
            path.ask(now, Asked::Query(job_id), |tag| Request::Query { tag, claim, id }, io);
            return;
        }
        let floor = *self.open_notices.first().expect("it has just been added to");
        let message = job.message.clone();
        let notice = |tag| Request::Notice { tag, claim, id, floor, message };
        path.ask(now, Asked::Notice(job_id), notice, io);
    }

    /// Asks for what a job lacks of its lease: the next part of the table, and keys. Work that is too
    /// little to stripe needs the key of one path only.
    fn open(&mut self, now: Instant, id: JobId, io: &mut impl InitiatorIo<User = U>) {
        let job = &self.jobs[&id];
        let load = job.unposted_bytes() + self.up_paths().map(|it| it.bytes_in_flight).sum::<u64>();
        let wants_all = job.plan.is_some() && load > 2 * SMALLEST_STRIPE;
        let hold = self.holds.get_mut(&job.claim).expect("a job keeps its hold");
        loop {
            let wants_table = hold.table().is_none() && hold.fetching.is_none();
            let wants_key = wants_all || !hold.has_paths();
            let paths = self.rails.iter_mut().filter_map(|rail| rail.path.as_mut());
            let best = paths
                .filter(|it| it.can_ask() && (wants_table || wants_key && !hold.has_path(it.id)))
                .min_by_key(|it| {
                    (!hold.has_path(it.id), io.distance(it.id, &job.user), it.bytes_in_flight)
                });
            let Some(path) = best else { return };
            let claim = hold.table_claim().unwrap_or(job.claim);
            let from = if wants_table { hold.next_word() } else { u32::MAX };
            let open = |tag| Request::Open { tag, claim, from };
            let tag = path.ask(now, Asked::Open(job.claim), open, io);
            hold.note_asked(path.id);
            if wants_table {
                hold.fetching = Some((path.id, tag));
            }
        }
    }

    fn post_slice(&mut self, now: Instant, id: JobId, io: &mut impl InitiatorIo<User = U>) -> Turn {
        let left = self.jobs[&id].unposted_bytes();
        let most_bytes = match self.rails.len() as u64 {
            1 => LONE_SLICE,
            rails => (left / (2 * rails)).clamp(SMALLEST_STRIPE, LARGEST_STRIPE),
        };
        let Some((path_id, key, room)) = self.choose_path(now, id, most_bytes.min(left), io) else {
            return if self.up_paths().any(Path::is_busy) { Turn::Crowded } else { Turn::Blocked };
        };
        let job = self.jobs.get_mut(&id).expect("it is its turn");
        let path = path_mut(&mut self.rails, path_id).expect("it is up");
        let plan = job.plan.as_ref().expect("a look-up posts nothing");
        let table = self.holds[&job.claim].table().expect("it has been fetched");
        let direction = plan.direction;
        // Room is left for what confirms the slice, and for a notice.
        let most_pieces = MOST_PIECES.min(room - 2);
        let next = job.todo.last_mut().expect("it has bytes left");
        let extent = next.take(plan, table, most_bytes, most_pieces, &mut self.pieces);
        if next.bytes == 0 {
            job.todo.pop();
        }

        // A QP delivers a Send only after the writes before it. So if no other path has a part of the
        // job, its notice need not wait a round trip for them.
        let is_write = direction == Direction::Write;
        let is_covered = is_write
            && job.todo.is_empty()
            && job.notice == Notice::Unsent
            && !key.needs_flush
            && path.can_ask()
            && path.slices.iter().filter(|slice| slice.job == id).count() == job.slices;
        job.slices += 1;
        path.push_slice(now, Slice { job: id, claim: job.claim, extent, is_write, is_covered });
        let post = Post { direction, key, pieces: &self.pieces, confirms: !is_covered };
        if let Err(cause) = io.post(path_id, &job.user, post) {
            path.slices.back_mut().expect("it has just been added").is_covered = false;
            path.close(cause, io);
            return Turn::Again;
        }
        if is_covered {
            job.covered = Some(extent);
            self.send_notice(now, id, path_id, io);
            return Turn::Over;
        }
        if job.todo.is_empty() { Turn::Over } else { Turn::Again }
    }

    /// The path for a job's next `bytes`, with its key and its room.
    fn choose_path(
        &self,
        now: Instant,
        id: JobId,
        bytes: u64,
        io: &mut impl InitiatorIo<User = U>,
    ) -> Option<(PathId, Key, usize)> {
        let job = &self.jobs[&id];
        let hold = &self.holds[&job.claim];
        let is_lone = self.rails.len() == 1;
        // A path that has not been measured is taken to be as fast as any, but is trusted with little.
        let fastest = self.up_paths().filter_map(|path| path.rate(now)).fold(1.0, f64::max);
        let describe = |path: &Path| {
            let key = hold.key(path.id)?;
            let rate = path.rate(now);
            let window = match rate {
                _ if is_lone => MOST_IN_FLIGHT,
                Some(rate) => {
                    ((rate * QUEUE_SECONDS) as u64).clamp(4 * LARGEST_STRIPE, MOST_IN_FLIGHT)
                }
                None => 2 * LARGEST_STRIPE,
            };
            let near = if is_lone { 0 } else { io.distance(path.id, &job.user) };
            Some(Candidate {
                path: path.id,
                key,
                distance: u16::from(near) + u16::from(key.distance),
                in_flight: path.bytes_in_flight as f64,
                rate: rate.unwrap_or(fastest),
                window,
            })
        };
        let mut candidates: SmallVec<[Candidate; 8]> =
            self.up_paths().filter_map(describe).collect();
        let finish = |it: &Candidate| (it.in_flight + bytes as f64) / it.rate;
        candidates
            .sort_by(|a, b| a.distance.cmp(&b.distance).then(finish(a).total_cmp(&finish(b))));

        // A path is passed over if those before it would finish the whole job before it has finished
        // this slice.
        let mut work = job.unposted_bytes() as f64;
        let mut rate = 0.0;
        for candidate in &candidates {
            let helps = rate == 0.0 || finish(candidate) <= work / rate;
            if helps && candidate.in_flight as u64 + bytes <= candidate.window {
                let room = io.room(candidate.path);
                if room >= LEAST_DEPTH {
                    return Some((candidate.path, candidate.key, room));
                }
            }
            work += candidate.in_flight;
            rate += candidate.rate;
        }
        None
    }
}
