//! Which entries of a tree are in flight.
//!
//! One task runs them all, depth first, within a window of calls, bytes and descriptors. Local drafts are
//! gathered, and a thread syncs and publishes each batch while the next is fetched.

use std::{
    fs, mem,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use pinwise_files::Unsynced;
use pinwise_runtime::time::yield_now;
use rustix::process::{Resource, getrlimit};

use super::{
    entries::{Copier, Item, Level, Next, Pair, There},
    files::{Direction, TargetFolder},
    landing::{Landing, Root},
    side::Side,
};
use crate::{Kind, connection::MAX_CALLS, listing::PAGE, waiting::on_thread, window::DEEPEST};

/// The most bytes of files in flight: four large ones, each with all its pieces.
const MAX_BYTES: usize = 32 << 20;
/// What a job takes besides its file's data: its future, and a call with its reply.
const JOB_BYTES: usize = 16 << 10;
/// The most descriptors of folders, files in flight and drafts that wait for their sync.
const MAX_DESCRIPTORS: usize = 1024;
/// A batch is synced once it has a third of the descriptors, or this many bytes, or this age.
const BATCH_BYTES: u64 = 64 << 20;
const BATCH_AGE: Duration = Duration::from_secs(1);
/// How many jobs may end before the task returns to its executor, so that it can be cancelled.
const JOBS_IN_A_TURN: usize = 16;

/// Half of what the process may still open. A job may hold two, and the rest of the program needs some.
fn descriptors() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let free = limit.saturating_sub(open as u64);
    (free / 2).saturating_sub(2).min(MAX_DESCRIPTORS as u64) as usize
}

/// A local draft or folder that waits for its sync.
struct Staged<D: Direction> {
    unsynced: Unsynced,
    path: PathBuf,
    /// A file's size, and its folder, which is left only after the file has its name.
    file: Option<(u64, Arc<Pair<D>>)>,
}

enum Job<D: Direction> {
    Source(Root),
    Entry(Arc<Pair<D>>, Item),
    Leave(Pair<D>),
    Publish(Vec<Staged<D>>),
}

/// What a job has brought about.
struct Outcome<D: Direction> {
    /// The folders that it no longer needs.
    released: Vec<Arc<Pair<D>>>,
    level: Option<Level<D>>,
    staged: Option<Staged<D>>,
}

impl<D: Direction> Outcome<D> {
    fn releasing(pairs: impl IntoIterator<Item = Arc<Pair<D>>>) -> Self {
        Self { released: pairs.into_iter().collect(), level: None, staged: None }
    }
}

/// What a job holds of the window.
#[derive(Clone, Copy, Default)]
struct Share {
    bytes: usize,
    /// The size of the batch that it publishes.
    batch: usize,
}

/// Does the jobs.
struct Runner<'a, D: Direction> {
    copier: &'a Copier<D>,
    /// It gets the sources' names.
    top: TargetFolder<D>,
    is_top_tidy: AtomicBool,
}

impl<D: Direction> Runner<'_, D> {
    async fn run(&self, job: Job<D>, share: Share) -> (Outcome<D>, Share) {
        let outcome = match job {
            Job::Source(root) => self.source(root).await,
            Job::Entry(pair, item) => self.entry(pair, item).await,
            Job::Leave(pair) => self.leave(pair).await,
            Job::Publish(batch) => self.publish(batch).await,
        };
        (outcome, share)
    }

    async fn source(&self, root: Root) -> Outcome<D> {
        let copier = self.copier;
        let located = async {
            let (from, name) = copier.from.locate(&root.path, copier.last()).await?;
            let node = copier.from.lookup(&from, &name).await?;
            // A folder's drafts are inside it.
            if node.is_some_and(|node| node.attributes.kind != Kind::Directory)
                && !self.is_top_tidy.swap(true, Relaxed)
            {
                copier.tidy(&self.top).await?;
            }
            Ok((from, name))
        };
        match located.await {
            Ok((from, name)) => {
                let pair = Arc::new(copier.outer_pair(from, self.top.clone()));
                let item = Item { name, node: None, there: There::Unknown, root: Some(root) };
                self.entry(pair, item).await
            }
            Err(error) => {
                copier.tally.fail(&root.path, error);
                Outcome::releasing([])
            }
        }
    }

    async fn entry(&self, pair: Arc<Pair<D>>, mut item: Item) -> Outcome<D> {
        let next = self.copier.copy(&pair, &mut item).await;
        let path = || pair.path().join(item.label());
        let mut outcome = Outcome::releasing([pair.clone()]);
        match next {
            Ok(Next::Nothing) => {}
            Ok(Next::Walk(level)) => outcome.level = Some(level),
            Ok(Next::Publish { draft, bytes }) => {
                let file = Some((bytes, pair.clone()));
                outcome.staged = Some(Staged { unsynced: draft, path: path(), file });
            }
            Err(error) => self.copier.tally.fail(&path(), error),
        }
        outcome
    }

    async fn leave(&self, pair: Pair<D>) -> Outcome<D> {
        let left = self.copier.leave(&pair).await;
        let path = pair.path();
        let mut outcome = Outcome::releasing(pair.parent);
        match left {
            Ok(None) => {}
            Ok(Some(unsynced)) => outcome.staged = Some(Staged { unsynced, path, file: None }),
            Err(error) => self.copier.tally.fail(&path, error),
        }
        outcome
    }

    async fn publish(&self, batch: Vec<Staged<D>>) -> Outcome<D> {
        let Copier { client, tally, .. } = self.copier;
        let (unsynced, owners): (Vec<_>, Vec<_>) =
            batch.into_iter().map(|it| (it.unsynced, (it.path, it.file))).unzip();
        let busy = client.connection().background.try_read_arc();
        let published = on_thread(move || {
            let _busy = busy;
            Ok(Unsynced::publish_all(unsynced))
        });
        let results = published.await.unwrap_or_else(|error| vec![Err(error); owners.len()]);
        let mut released = Vec::new();
        for ((path, file), result) in owners.into_iter().zip(results) {
            match (result, &file) {
                (Ok(()), Some((bytes, _))) => tally.count_file(*bytes),
                (Ok(()), None) => {}
                (Err(error), _) => tally.fail(&path, error),
            }
            released.extend(file.map(|(_, pair)| pair));
        }
        Outcome::releasing(released)
    }
}

/// Chooses the jobs.
struct Walk<'a, D: Direction> {
    copier: &'a Copier<D>,
    /// Last first.
    roots: Vec<Root>,
    /// The deepest is last.
    levels: Vec<Level<D>>,
    /// Folders that nothing holds any more.
    finished: Vec<Pair<D>>,
    batch: Vec<Staged<D>>,
    batch_bytes: u64,
    batch_began: Instant,
    jobs: usize,
    in_flight: Share,
    max_bytes: usize,
    max_descriptors: usize,
}

impl<D: Direction> Walk<'_, D> {
    fn release(&mut self, pair: Arc<Pair<D>>) {
        self.finished.extend(Arc::into_inner(pair));
    }

    fn is_batch_due(&self) -> bool {
        self.batch.len() >= self.max_descriptors / 3
            || self.batch_bytes >= BATCH_BYTES
            || self.batch_began.elapsed() >= BATCH_AGE
    }

    /// The next job that may start now, if any.
    fn poll_job(&mut self) -> Option<(Job<D>, Share)> {
        let can_publish = !self.batch.is_empty() && self.in_flight.batch == 0;
        let mut job = if can_publish && self.is_batch_due() { None } else { self.poll_copy() };
        if job.is_none() && can_publish && (self.jobs == 0 || self.is_batch_due()) {
            let share = Share { bytes: 0, batch: self.batch.len() };
            self.batch_bytes = 0;
            job = Some((Job::Publish(mem::take(&mut self.batch)), share));
        }
        let (job, share) = job?;
        self.jobs += 1;
        self.in_flight.bytes += share.bytes;
        self.in_flight.batch += share.batch;
        Some((job, share))
    }

    fn poll_copy(&mut self) -> Option<(Job<D>, Share)> {
        while let Some(level) = self.levels.pop_if(|level| level.left.entries.is_empty()) {
            self.release(level.pair);
        }
        if self.jobs >= MAX_CALLS as usize {
            return None;
        }
        // It ends with no more descriptors than it began with.
        if self.jobs < self.max_descriptors.max(1)
            && let Some(pair) = self.finished.pop()
        {
            return Some((Job::Leave(pair), Share::default()));
        }
        let held = self.copier.open_pairs() + self.jobs + self.batch.len() + self.in_flight.batch;
        let share = Share { bytes: self.next_bytes(), batch: 0 };
        let fits =
            held < self.max_descriptors && self.in_flight.bytes + share.bytes <= self.max_bytes;
        // One job may always run, so a small window slows the copy and does not stop it.
        let is_idle = self.jobs == 0 && self.batch.is_empty();
        if !fits && !is_idle {
            return None;
        }
        let job = match self.levels.last_mut() {
            Some(level) => Job::Entry(level.pair.clone(), level.next()?),
            None => Job::Source(self.roots.pop()?),
        };
        Some((job, share))
    }

    /// The most memory that the next entry takes.
    fn next_bytes(&self) -> usize {
        let piece = self.copier.client.connection().piece;
        let entry = self.levels.last().and_then(|level| level.left.entries.last());
        let data = match entry.and_then(|entry| entry.attributes.as_ref()) {
            Some(found) if found.kind == Kind::Directory => PAGE.min(piece),
            // A buffer's slot may be twice its length.
            Some(found) => found.size.saturating_mul(2).min((DEEPEST * piece) as u64) as usize,
            None => piece,
        };
        // Small files may run beside a large one, whose further pieces come from the client's own share.
        JOB_BYTES + data.min(piece.max(self.max_bytes / 4))
    }

    fn handle_outcome(&mut self, outcome: Outcome<D>, share: Share) {
        self.jobs -= 1;
        self.in_flight.bytes -= share.bytes;
        self.in_flight.batch -= share.batch;
        self.levels.extend(outcome.level);
        if let Some(staged) = outcome.staged {
            if self.batch.is_empty() {
                self.batch_began = Instant::now();
            }
            self.batch_bytes += staged.file.as_ref().map_or(0, |(bytes, _)| *bytes);
            self.batch.push(staged);
        }
        for pair in outcome.released {
            self.release(pair);
        }
    }
}

/// Copies all, or until the tally says to stop. The tally gets the failures.
pub(super) async fn run<D: Direction>(copier: &Copier<D>, landing: Landing<D>) {
    let Landing { folder, destination, mut roots } = landing;
    roots.reverse();
    let runner = Runner { copier, top: folder, is_top_tidy: AtomicBool::new(false) };
    let mut walk = Walk {
        copier,
        roots,
        levels: Vec::new(),
        finished: Vec::new(),
        batch: Vec::new(),
        batch_bytes: 0,
        batch_began: Instant::now(),
        jobs: 0,
        in_flight: Share::default(),
        // The client's transfers have half of the memory for their further pieces, and listings need some.
        max_bytes: (copier.client.connection().room / 4).min(MAX_BYTES),
        max_descriptors: descriptors(),
    };
    let mut jobs = FuturesUnordered::new();
    for turn in 1.. {
        if copier.tally.is_stopped() {
            return;
        }
        while let Some((job, share)) = walk.poll_job() {
            jobs.push(runner.run(job, share));
        }
        let Some((outcome, share)) = jobs.next().await else { break };
        walk.handle_outcome(outcome, share);
        if turn % JOBS_IN_A_TURN == 0 {
            yield_now().await;
        }
    }
    match copier.to.unsynced(&runner.top) {
        Ok(None) => {}
        Ok(Some(unsynced)) => {
            runner.publish(vec![Staged { unsynced, path: destination, file: None }]).await;
        }
        Err(error) => copier.tally.fail(&destination, error),
    }
}
