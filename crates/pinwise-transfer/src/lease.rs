//! The owner's handle to a lease, and the notices that wait for it.

use std::{
    collections::VecDeque,
    fmt,
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use pinwise::{Access, Charge, Error, ErrorKind, Owner, Result};
use pinwise_base::sync::lock;

use crate::{
    Engine, Ranges, Region, Ticket,
    region::Registration,
    rules::{
        GRACE,
        target::{Ending, Offer},
    },
    shared::{Command, closed, random},
    wait::Signal,
    wire::{Claim, LeaseId, Listing, Refusal},
};

/// The most notices that wait for a lease's owner. Equal ones in a row count as one.
const MOST_UNREAD: usize = 1024;

/// About what one of those takes beside its message, in a queue that may be half empty.
const NOTICE_BYTES: usize = 2 * size_of::<Unread>() + 16;

struct Unread {
    message: Vec<u8>,
    count: u64,
    _charge: Charge,
}

#[derive(Default)]
struct State {
    unread: VecDeque<Unread>,
    ending: Option<Ending>,
}

#[derive(Default)]
struct Watched {
    state: Mutex<State>,
    signal: Signal,
}

/// The engine's side of a lease. Dropping it tells the owner that the lease has ended.
pub(crate) struct Lent {
    pub(crate) region: Arc<Registration>,
    /// The least range that covers its ranges.
    pub(crate) span: Range<u64>,
    pub(crate) access: Access,
    pub(crate) ending: Ending,
    /// A region that is served without tickets has none.
    watched: Option<Arc<Watched>>,
}

impl Lent {
    pub(crate) fn deliver(&self, message: Vec<u8>, owner: &Owner) -> Result<(), Refusal> {
        let watched = self.watched.as_ref().ok_or(Refusal::NeedsTicket)?;
        let unread = &mut lock(&watched.state).unread;
        if let Some(last) = unread.back_mut().filter(|last| last.message == message) {
            last.count += 1;
        } else if unread.len() == MOST_UNREAD {
            return Err(Refusal::Unread);
        } else {
            let charge = owner.charge(NOTICE_BYTES + message.len()).map_err(|_| Refusal::Busy)?;
            unread.push_back(Unread { message, count: 1, _charge: charge });
        }
        watched.signal.raise();
        Ok(())
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(watched) = &self.watched {
            lock(&watched.state).ending = Some(self.ending);
            watched.signal.raise();
        }
    }
}

/// The lease under which a ticketless engine serves all of a region.
pub(crate) fn listing(region: &Arc<Registration>) -> Offer<Lent> {
    let user = Lent {
        region: region.clone(),
        span: 0..region.len,
        access: region.access,
        ending: Ending::Closed,
        watched: None,
    };
    Offer {
        id: region.id.into(),
        ranges: (0..region.len).into(),
        expiry: None,
        listing: Some(Listing {
            address: region.address,
            len: region.len,
            lease: region.id,
            access: region.access,
        }),
        user,
    }
}

/// Ranges of a [`Region`] that are open to whoever has the [ticket](Self::ticket), until the lease is
/// revoked, dropped or expires.
///
/// A lease *has ended* once no byte of it can be written or read any more, whether its peers are running,
/// stopped or cut off. They are asked to confirm that, and one that has not within 20 ms has its queue
/// pairs destroyed. Its other transfers resume when it connects again.
#[must_use = "dropping a lease revokes it"]
pub struct Lease {
    ticket: Ticket,
    watched: Arc<Watched>,
    engine: Engine,
}

impl Lease {
    pub(crate) fn new(
        region: &Region,
        ranges: Ranges,
        access: Access,
        timeout: Duration,
    ) -> Result<Self> {
        let engine = region.engine();
        let region = region.registration();
        region.check_open()?;
        if access.is_empty() {
            return Err(Error::invalid_input("a lease must allow reading, writing or both"));
        }
        if !region.access.contains(access) {
            let message =
                format!("it asks for {access:?}, and the region allows {:?}", region.access);
            return Err(Error::invalid_input(message));
        }
        let span = ranges.check_within(region.len, "the region")?;
        if access.contains(Access::WRITE) {
            ranges.check_disjoint("the region")?;
        }
        let id = LeaseId::from_ne_bytes(random()?) | 1 << 127;
        let claim = Claim { engine: engine.shared().id, lease: id };
        let ticket = Ticket {
            claim,
            len: ranges.bytes(),
            page_bytes: ranges.unit(),
            access,
            addresses: engine.advertised(),
        };
        // Revoking starts early enough for a peer that does not answer to be fenced in time.
        let lead = (GRACE * 5 / 2).min(timeout / 2);
        let expiry = Instant::now().checked_add(timeout - lead);
        let watched = Arc::<Watched>::default();
        let user = Lent {
            region: region.clone(),
            span,
            access,
            ending: Ending::Closed,
            watched: Some(watched.clone()),
        };
        let offer = Offer { id, ranges, expiry, listing: None, user };
        engine.shared().send_by(Command::Offer(offer), expiry)?;
        Ok(Self { ticket, watched, engine: engine.clone() })
    }

    /// What to give the peer.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Waits for the next transfer's notice, and returns its message. Every byte of that transfer has
    /// been written or read by then, and each notice comes once.
    ///
    /// It fails with [`ErrorKind::Stale`] once the lease has ended and no notice is left. After
    /// [`ErrorKind::TimedOut`] the lease is still open.
    pub fn completed(&self, timeout: Duration) -> Result<Vec<u8>> {
        let notice = self.watched.signal.wait_timeout(timeout, || self.try_completed().transpose());
        notice.unwrap_or_else(|| {
            let message = format!("no transfer completed within {timeout:?}");
            Err(Error::new(ErrorKind::TimedOut, message)
                .with_help("revoke the lease before its bytes are used for anything else"))
        })
    }

    /// As [`completed`](Self::completed), until the lease ends. Dropping the future loses no notice.
    pub async fn completed_async(&self) -> Result<Vec<u8>> {
        self.watched.signal.wait_async(|| self.try_completed().transpose()).await
    }

    /// As [`completed`](Self::completed), without waiting.
    pub fn try_completed(&self) -> Result<Option<Vec<u8>>> {
        let mut state = lock(&self.watched.state);
        if let Some(first) = state.unread.front_mut().filter(|first| first.count > 1) {
            first.count -= 1;
            return Ok(Some(first.message.clone()));
        }
        if let Some(first) = state.unread.pop_front() {
            if state.unread.len() < state.unread.capacity() / 4 {
                state.unread.shrink_to(4);
            }
            return Ok(Some(first.message));
        }
        let why = match state.ending {
            None => return Ok(None),
            Some(Ending::Revoked) => "the lease was revoked".into(),
            Some(Ending::Expired) => "the lease has expired".into(),
            Some(Ending::Unregistered) => "the lease's region was unregistered".into(),
            Some(Ending::Closed) => closed().to_string(),
        };
        Err(Error::new(ErrorKind::Stale, why))
    }

    /// Ends the lease. Once this returns, no byte of it is written or read.
    ///
    /// That takes a round trip to each peer that has used it, or 20 ms and the destruction of a queue
    /// pair if one does not answer.
    pub fn revoke(&self) {
        self.start_revoking();
        self.watched.signal.wait(|| self.has_ended().then_some(()));
    }

    /// As [`revoke`](Self::revoke), without blocking a thread.
    pub async fn revoke_async(&self) {
        self.start_revoking();
        self.ended_async().await;
    }

    /// Starts to revoke it, and returns at once. The promise holds only once it
    /// [has ended](Self::has_ended).
    pub fn start_revoking(&self) {
        if !self.has_ended() {
            // An engine that has closed has ended its leases.
            let _ = self.engine.shared().send(Command::Revoke(self.ticket.claim.lease));
        }
    }

    /// Whether no byte of it can be written or read any more.
    pub fn has_ended(&self) -> bool {
        lock(&self.watched.state).ending.is_some()
    }

    /// Waits until it [has ended](Self::has_ended), as by expiring.
    pub async fn ended_async(&self) {
        self.watched.signal.wait_async(|| self.has_ended().then_some(())).await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.revoke();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("ticket", &self.ticket)
            .field("has_ended", &self.has_ended())
            .finish()
    }
}
