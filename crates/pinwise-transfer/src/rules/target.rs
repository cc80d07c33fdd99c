//! The owner's side: who holds a key to which lease, and how a lease ends.
//!
//! A *grant* is one path's key to one lease. A lease that is revoked gives no more grants, and recalls
//! those that it has. A grant ends when its peer has released it and its key is dead, or when its path
//! has been destroyed. Paths that still have one after [`GRACE`] are destroyed. The lease has ended
//! with its last grant, and only then is its owner told.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    mem,
    time::{Duration, Instant},
};

use pinwise::{Charge, Error, ErrorKind, Owner, Result};
use smallvec::SmallVec;

use super::{GRACE, notices::Seen};
use crate::{
    Ranges,
    wire::{
        Claim, Hello, Key, LeaseId, Listing, MAX_RECALL, Opened, PathId, Refusal, Reply, Request,
        WINDOW, WORDS_BYTES, word_bytes,
    },
};

/// About the most heap that a grant takes, in tables that may be half empty.
const GRANT_BYTES: usize = 384;

/// What a peer takes once it holds a lease, and has sent a notice to it.
pub(crate) const HOLDER_BYTES: usize = GRANT_BYTES + super::notices::SENDER_BYTES;

/// What a target does to its device and its users. No call comes back into the rules.
pub(crate) trait TargetIo {
    /// The owner's side of a lease.
    type Lease;
    /// What keeps a key alive.
    type Key;

    fn send(&mut self, path: PathId, reply: &Reply);

    /// Destroys a path's QP. [`Target::handle_closed`] follows once nothing can land through it.
    fn close(&mut self, path: PathId, cause: Error);

    fn open_key(&mut self, path: PathId, lease: &Self::Lease) -> Result<(Key, Self::Key), Refusal>;

    /// Ends a key, and says whether that is done. If not, [`Target::handle_key_ended`] follows, unless
    /// the path closes first.
    fn end_key(&mut self, path: PathId, lease: LeaseId, key: Self::Key) -> bool;

    fn deliver(&mut self, lease: &Self::Lease, message: Vec<u8>) -> Result<(), Refusal>;

    /// No byte of the lease is written or read any more.
    fn ended(&mut self, lease: Self::Lease, ending: Ending);
}

/// Why a lease ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Revoked,
    Expired,
    Unregistered,
    Closed,
}

/// A new lease.
pub(crate) struct Offer<L> {
    pub(crate) id: LeaseId,
    pub(crate) ranges: Ranges,
    /// When to start revoking it.
    pub(crate) expiry: Option<Instant>,
    /// What the directory says of it, if it needs no ticket.
    pub(crate) listing: Option<Listing>,
    pub(crate) user: L,
}

struct Lease<L> {
    ranges: Ranges,
    listing: Option<Listing>,
    /// A directory has none.
    user: Option<L>,
    /// Its expiry, and once it is ending, when its paths are destroyed.
    due: Option<Instant>,
    ending: Option<Ending>,
    holders: SmallVec<[PathId; 2]>,
    seen: Seen,
}

struct Grant<K> {
    key: Key,
    live: Option<K>,
    _charge: Charge,
}

struct Path<K> {
    grants: HashMap<LeaseId, Grant<K>>,
    /// The leases of the recall that is unanswered, and those for the next.
    recalled: Vec<LeaseId>,
    to_recall: Vec<LeaseId>,
    /// The requests, on other paths, that wait for this one's end.
    fences: Vec<(PathId, u8)>,
    heard: Instant,
    is_closing: bool,
}

pub(crate) struct Target<L, K> {
    engine: u64,
    is_ticketless: bool,
    idle_timeout: Duration,
    owner: Owner,
    leases: HashMap<LeaseId, Lease<L>>,
    due: BTreeSet<(Instant, LeaseId)>,
    paths: HashMap<PathId, Path<K>>,
    /// The lease whose table lists the regions. It is made when it is asked for, and revoked when they
    /// change, so a peer may keep its copy for as long as it has the grant.
    directory: Option<LeaseId>,
    directories: u64,
    next_sweep: Option<Instant>,
    /// Paths that were destroyed because they did not confirm a recall.
    pub(crate) fences: u64,
}

impl<L, K> Target<L, K> {
    pub(crate) fn new(
        engine: u64,
        is_ticketless: bool,
        idle_timeout: Duration,
        owner: &Owner,
    ) -> Self {
        Self {
            engine,
            is_ticketless,
            idle_timeout,
            owner: owner.clone(),
            leases: HashMap::new(),
            due: BTreeSet::new(),
            paths: HashMap::new(),
            directory: None,
            directories: 0,
            next_sweep: None,
            fences: 0,
        }
    }

    /// When [`handle_timer`](Self::handle_timer) is due.
    pub(crate) fn alarm(&self) -> Option<Instant> {
        self.due.first().map(|&(due, _)| due).into_iter().chain(self.next_sweep).min()
    }

    /// The owners' sides of the leases that have not ended.
    pub(crate) fn users(&self) -> impl Iterator<Item = (LeaseId, &L)> {
        self.leases.iter().filter_map(|(&id, lease)| Some((id, lease.user.as_ref()?)))
    }

    /// Whether a peer may still believe in a directory that is out of date.
    pub(crate) fn has_stale_directory(&self) -> bool {
        self.leases.values().any(|lease| lease.user.is_none() && lease.ending.is_some())
    }

    pub(crate) fn offer(
        &mut self,
        now: Instant,
        offer: Offer<L>,
        io: &mut impl TargetIo<Lease = L, Key = K>,
    ) {
        let Offer { id, ranges, expiry, listing, user } = offer;
        self.due.extend(expiry.map(|expiry| (expiry, id)));
        self.leases.insert(id, Lease { listing, due: expiry, ..Lease::new(ranges, Some(user)) });
        if listing.is_some() {
            self.outdate_directory(now, io);
        }
    }

    /// Starts to end a lease, unless that has begun.
    pub(crate) fn revoke(
        &mut self,
        now: Instant,
        id: LeaseId,
        ending: Ending,
        io: &mut impl TargetIo<Lease = L, Key = K>,
    ) {
        let Some(lease) = self.leases.get_mut(&id).filter(|lease| lease.ending.is_none()) else {
            return;
        };
        lease.ending = Some(ending);
        if let Some(expiry) = lease.due.replace(now + GRACE) {
            self.due.remove(&(expiry, id));
        }
        self.due.insert((now + GRACE, id));
        for &holder in &lease.holders {
            let path = self.paths.get_mut(&holder).expect("a holder is a path");
            path.to_recall.push(id);
            path.recall(holder, self.engine, io);
        }
        if lease.listing.is_some() {
            self.outdate_directory(now, io);
        }
        self.end_if_free(id, io);
    }

    fn outdate_directory(&mut self, now: Instant, io: &mut impl TargetIo<Lease = L, Key = K>) {
        if let Some(directory) = self.directory.take() {
            self.revoke(now, directory, Ending::Revoked, io);
        }
    }

    fn end_if_free(&mut self, id: LeaseId, io: &mut impl TargetIo<Lease = L, Key = K>) {
        let lease = &self.leases[&id];
        let Some(ending) = lease.ending.filter(|_| lease.holders.is_empty()) else { return };
        let lease = self.leases.remove(&id).expect("it has just been found");
        if let Some(due) = lease.due {
            self.due.remove(&(due, id));
        }
        if let Some(user) = lease.user {
            io.ended(user, ending);
        }
    }

    /// Whether a peer may connect. Without a live lease it gets no QP.
    pub(crate) fn admit(&self, hello: &Hello) -> Result<(), Refusal> {
        if self.paths.contains_key(&hello.path) {
            return Err(Refusal::Busy);
        }
        self.check_engine(hello.claim)?;
        let is_live = self.leases.get(&hello.claim.lease).is_some_and(|it| it.ending.is_none());
        if is_live || hello.claim == Claim::DIRECTORY { Ok(()) } else { Err(Refusal::Gone) }
    }

    fn check_engine(&self, claim: Claim) -> Result<(), Refusal> {
        if claim.engine != self.engine && claim != Claim::DIRECTORY {
            return Err(Refusal::Restarted);
        }
        if claim.is_secret() || self.is_ticketless { Ok(()) } else { Err(Refusal::NeedsTicket) }
    }

    pub(crate) fn handle_accepted(&mut self, now: Instant, id: PathId) {
        let path = Path {
            grants: HashMap::new(),
            recalled: Vec::new(),
            to_recall: Vec::new(),
            fences: Vec::new(),
            heard: now,
            is_closing: false,
        };
        self.paths.insert(id, path);
        self.next_sweep.get_or_insert(now + self.idle_timeout);
    }

    /// An error is the peer's, and must close the path.
    pub(crate) fn handle_request(
        &mut self,
        now: Instant,
        id: PathId,
        request: Request,
        io: &mut impl TargetIo<Lease = L, Key = K>,
    ) -> Result<()> {
        let Some(path) = self.paths.get_mut(&id).filter(|path| !path.is_closing) else {
            return Ok(());
        };
        path.heard = now;
        let (tag, answer) = match request {
            Request::Open { tag, claim, from } => {
                let opened = self.open(id, claim, from as usize, io);
                (tag, opened.map(|opened| Reply::Opened { tag, opened }))
            }
            Request::Notice { tag, claim, id, floor, message } => {
                let owner = self.owner.clone();
                let delivered = self.find(claim).and_then(|lease| {
                    let user = lease.user.as_ref().ok_or(Refusal::Gone)?;
                    lease.seen.once(id, floor, &owner, || io.deliver(user, message))
                });
                (tag, delivered.map(|()| Reply::Done { tag }))
            }
            Request::Query { tag, claim, id } => {
                let is_seen = self.find(claim).map(|lease| lease.seen.contains(id));
                (
                    tag,
                    is_seen.map(|is| if is { Reply::Done { tag } } else { Reply::Unseen { tag } }),
                )
            }
            Request::Fence { tag, path: lost } => match self.paths.get_mut(&lost) {
                Some(path) if path.fences.len() >= 4 * WINDOW => (tag, Err(Refusal::Busy)),
                Some(path) => {
                    path.fences.push((id, tag));
                    let why = "the peer has lost this path, and asked for it to be fenced";
                    path.close(lost, Error::new(ErrorKind::Disconnected, why), io);
                    return Ok(());
                }
                None => (tag, Ok(Reply::Done { tag })),
            },
            Request::Released => return self.handle_released(id, io),
        };
        io.send(id, &answer.unwrap_or_else(|refusal| Reply::Refused { tag, refusal }));
        Ok(())
    }

    /// A lease that has not ended, though it may be ending.
    fn find(&mut self, claim: Claim) -> Result<&mut Lease<L>, Refusal> {
        self.check_engine(claim)?;
        self.leases.get_mut(&claim.lease).ok_or(Refusal::Gone)
    }

    fn open(
        &mut self,
        id: PathId,
        mut claim: Claim,
        from: usize,
        io: &mut impl TargetIo<Lease = L, Key = K>,
    ) -> Result<Opened, Refusal> {
        self.check_engine(claim)?;
        if claim == Claim::DIRECTORY {
            claim = Claim { engine: self.engine, lease: self.directory() };
        }
        let lease = self.leases.get_mut(&claim.lease).filter(|lease| lease.ending.is_none());
        let lease = lease.ok_or(Refusal::Gone)?;
        let grants = &mut self.paths.get_mut(&id).expect("the request came on it").grants;
        if let Entry::Vacant(new) = grants.entry(claim.lease) {
            let charge = self.owner.charge(GRANT_BYTES).map_err(|_| Refusal::Busy)?;
            let mut grant = Grant { key: Key::default(), live: None, _charge: charge };
            if let Some(user) = lease.user.as_ref().filter(|_| lease.ranges.bytes() > 0) {
                let (key, live) = io.open_key(id, user)?;
                grant.key = key;
                grant.live = Some(live);
            }
            new.insert(grant);
            lease.holders.push(id);
        }
        let count = lease.ranges.word_count();
        let mut bytes = 0;
        let words = (from..count).map(|at| lease.ranges.word(at)).take_while(|&word| {
            bytes += word_bytes(word);
            bytes <= WORDS_BYTES
        });
        Ok(Opened {
            claim,
            key: grants[&claim.lease].key,
            page_bytes: lease.ranges.page_bytes(),
            count: count as u32,
            words: words.collect(),
        })
    }

    fn directory(&mut self) -> LeaseId {
        *self.directory.get_or_insert_with(|| {
            let live = self.leases.iter().filter(|(_, lease)| lease.ending.is_none());
            let listings = live.filter_map(|(_, lease)| lease.listing);
            let mut entries: Vec<_> = listings.map(Listing::to_words).collect();
            entries.sort_unstable();
            // Pages of one byte are plain numbers. Regions have the ids below 2^64.
            let ranges = Ranges::pages(entries.as_flattened(), 1);
            self.directories += 1;
            let id = LeaseId::from(self.directories) << 64;
            self.leases.insert(id, Lease::new(ranges, None));
            id
        })
    }

    fn handle_released(
        &mut self,
        id: PathId,
        io: &mut impl TargetIo<Lease = L, Key = K>,
    ) -> Result<()> {
        let path = self.paths.get_mut(&id).expect("the message came on it");
        let mut released = mem::take(&mut path.recalled);
        if released.is_empty() {
            return Err(Error::protocol("the peer released what was not recalled"));
        }
        released.retain(|&lease| {
            let live = path.grants.get_mut(&lease).and_then(|grant| grant.live.take());
            live.is_none_or(|key| io.end_key(id, lease, key))
        });
        path.recall(id, self.engine, io);
        for lease in released {
            self.handle_key_ended(id, lease, io);
        }
        Ok(())
    }

    pub(crate) fn handle_key_ended(
        &mut self,
        id: PathId,
        lease: LeaseId,
        io: &mut impl TargetIo<Lease = L, Key = K>,
    ) {
        if self.paths.get_mut(&id).and_then(|path| path.grants.remove(&lease)).is_some() {
            self.drop_holder(id, lease, io);
        }
    }

    fn drop_holder(
        &mut self,
        id: PathId,
        lease: LeaseId,
        io: &mut impl TargetIo<Lease = L, Key = K>,
    ) {
        let holders = &mut self.leases.get_mut(&lease).expect("a grant keeps its lease").holders;
        holders.retain(|holder| *holder != id);
        self.end_if_free(lease, io);
    }

    /// A path's QP is gone.
    pub(crate) fn handle_closed(&mut self, id: PathId, io: &mut impl TargetIo<Lease = L, Key = K>) {
        let Some(path) = self.paths.remove(&id) else { return };
        for (lease, grant) in path.grants {
            // A key that cannot end at once is a window's, which died with its QP.
            if let Some(key) = grant.live {
                io.end_key(id, lease, key);
            }
            self.drop_holder(id, lease, io);
        }
        for (asker, tag) in path.fences {
            if self.paths.contains_key(&asker) {
                io.send(asker, &Reply::Done { tag });
            }
        }
    }

    pub(crate) fn handle_timer(
        &mut self,
        now: Instant,
        io: &mut impl TargetIo<Lease = L, Key = K>,
    ) {
        while let Some(&(_, id)) = self.due.first().filter(|&&(due, _)| due <= now) {
            self.due.pop_first();
            let lease = &self.leases[&id];
            if lease.ending.is_none() {
                self.revoke(now, id, Ending::Expired, io);
                continue;
            }
            for &holder in &lease.holders {
                let path = self.paths.get_mut(&holder).expect("a holder is a path");
                self.fences += u64::from(!path.is_closing);
                let why = format!("fenced: the peer did not give up a lease within {GRACE:?}");
                path.close(holder, Error::new(ErrorKind::TimedOut, why), io);
            }
        }
        if self.next_sweep.is_some_and(|sweep| sweep <= now) {
            // An initiator closes its own idle paths sooner, and knows better whether it has a use
            // for them.
            for (&id, path) in &mut self.paths {
                if path.grants.is_empty() && now >= path.heard + 2 * self.idle_timeout {
                    path.close(id, Error::new(ErrorKind::Disconnected, "the path was idle"), io);
                }
            }
            self.next_sweep = (!self.paths.is_empty()).then(|| now + self.idle_timeout);
        }
    }

    /// Closes the path that has been quiet for longest and holds no lease, for a newcomer. Without
    /// tickets every path holds some for good, so there any will do: one that was busy resumes.
    pub(crate) fn make_room(&mut self, now: Instant, io: &mut impl TargetIo<Lease = L, Key = K>) {
        const LEAST_IDLE: Duration = Duration::from_secs(1);
        let idle = self.paths.iter_mut().filter(|(_, path)| {
            (self.is_ticketless || path.grants.is_empty())
                && !path.is_closing
                && now >= path.heard + LEAST_IDLE
        });
        if let Some((&id, path)) = idle.min_by_key(|(_, path)| path.heard) {
            let why = "the path was idle, and made way for a newcomer";
            path.close(id, Error::new(ErrorKind::Disconnected, why), io);
        }
    }
}

impl<L> Lease<L> {
    fn new(ranges: Ranges, user: Option<L>) -> Self {
        Self {
            ranges,
            listing: None,
            user,
            due: None,
            ending: None,
            holders: SmallVec::new(),
            seen: Seen::default(),
        }
    }
}

impl<K> Path<K> {
    /// Sends the next recall, if there is one to send and the last has been answered.
    fn recall(&mut self, id: PathId, engine: u64, io: &mut impl TargetIo) {
        if self.is_closing || !self.recalled.is_empty() || self.to_recall.is_empty() {
            return;
        }
        let count = self.to_recall.len().min(MAX_RECALL);
        self.recalled = self.to_recall.drain(..count).collect();
        io.send(id, &Reply::Recall { engine, leases: self.recalled.clone() });
    }

    fn close(&mut self, id: PathId, cause: Error, io: &mut impl TargetIo) {
        if !mem::replace(&mut self.is_closing, true) {
            io.close(id, cause);
        }
    }
}
