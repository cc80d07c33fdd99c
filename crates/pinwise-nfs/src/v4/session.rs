//! Sessions and their slots (RFC 8881, section 2.10), by which a repeated call is done only once.
//!
//! The client asks for no state protection, so its first SEQUENCE binds a new connection.
//!
//! It holds the current session behind a lock, and makes the calls that start and end one.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_channel::{Receiver, Sender};
use async_lock::Mutex;
use pinwise::{Error, ErrorKind, Result};
use pinwise_rpc::{Client, Decoder, Encode, Request, Response};

use super::{
    Compound, decode, header, past, request, status_of,
    walk::{Outcome, Reached, Walk},
};
use crate::{
    config::host_name,
    connection::{MAX_CALLS, MAX_PIECE, MIN_PIECE},
    status::{self, *},
    waiting::{RetryDeadline, within},
};

const EXCHANGE_ID: u32 = 42;
const CREATE_SESSION: u32 = 43;
const DESTROY_SESSION: u32 = 44;
pub(super) const SEQUENCE: u32 = 53;
const DESTROY_CLIENTID: u32 = 57;
const RECLAIM_COMPLETE: u32 = 58;

pub(super) const SEQUENCE_RESULT: usize = 36;
/// It holds four strings of up to 1 KiB.
const MAX_EXCHANGE_ID_RESULT: usize = 4352;
const USE_NON_PNFS: u32 = 0x1_0000;

const MAX_OPERATIONS: u32 = 16;
/// SEQUENCE and a walk of one name. The client can do without any longer compound.
const MIN_OPERATIONS: u32 = 2 + Walk::OVERHEAD;
/// The server keeps this much for each slot. The longest reply to be kept is that which stores a whole file.
const MAX_KEPT_REPLY: u32 = 1024;
/// What a READ or a WRITE takes besides its data, with RPC's header.
const OVERHEAD: usize = 1024;

struct Session {
    id: Vec<u8>,
    client: u64,
    slots: u32,
    /// The most data in one call or reply.
    piece: usize,
    /// The most operations in one compound.
    operations: u32,
    /// The two ends of a queue of the slots that are free.
    released: Sender<SlotState>,
    free: Receiver<SlotState>,
    lost: AtomicBool,
    /// Whether it has yet to send RECLAIM_COMPLETE, as a new client must before its first OPEN (section
    /// 18.51.3). A walk carries that.
    is_new: AtomicBool,
}

#[derive(Clone, Copy)]
struct SlotState {
    index: u32,
    sequence: u32,
    /// A call went out with `sequence`, and the server may or may not have taken it.
    unsure: bool,
}

/// The right to have one call in flight. Dropping it frees it.
pub(crate) struct Slot {
    session: Arc<Session>,
    state: SlotState,
}

impl Drop for Slot {
    fn drop(&mut self) {
        // The channel has room for every slot.
        let _ = self.session.released.try_send(self.state);
    }
}

impl Slot {
    fn begin(&mut self, rpc: &Client, count: u32, keep_reply: bool) -> Request {
        let mut request = request(rpc, 1 + count);
        let Self { session, state } = self;
        let sequence = request.args().u32(SEQUENCE).fixed(&session.id).u32(state.sequence);
        // Always naming the last slot as the highest in use keeps the server from retiring any.
        sequence.u32(state.index).u32(session.slots - 1).bool(keep_reply);
        state.unsure = true;
        request
    }

    pub(crate) fn request<C: Compound>(&mut self, rpc: &Client, compound: &C) -> Request {
        let mut request = self.begin(rpc, C::COUNT, C::ONCE);
        compound.arguments(&mut request);
        request
    }

    /// Takes note of the reply to its call. It gives the reason if the call has to be made again: on
    /// this slot, unless that [is lost](Self::is_lost).
    pub(crate) fn handle_reply(&mut self, response: &Response) -> Result<Option<Error>> {
        let mut results = response.results();
        let (last, count) = header(&mut results)?;
        let sequence_status = if count == 0 { last } else { status_of(&mut results, SEQUENCE)? };
        match sequence_status {
            // The server has taken this sequence number, whatever became of the other operations.
            OK | RETRY_UNCACHED_REP | SEQ_FALSE_RETRY => {
                self.state.sequence = self.state.sequence.wrapping_add(1);
                self.state.unsure = false;
                let again = matches!(last, DELAY | GRACE | RETRY_UNCACHED_REP | SEQ_FALSE_RETRY);
                Ok(again.then(|| refusal(last)))
            }
            // An earlier copy is still being served.
            DELAY => Ok(Some(refusal(DELAY))),
            lost @ (BADSESSION | DEADSESSION | STALE_CLIENTID | EXPIRED | BADSLOT
            | BAD_HIGH_SLOT | SEQ_MISORDERED) => {
                self.session.lost.store(true, Ordering::Relaxed);
                Ok(Some(refusal(lost)))
            }
            other => Err(refusal(other)),
        }
    }

    /// Walks as far as one compound may. The inner error says why the call has to be made again.
    async fn walk(&mut self, rpc: &Client, mut walk: Walk<'_>) -> Result<Result<Outcome>> {
        let is_new = self.session.is_new.load(Ordering::Relaxed);
        // SEQUENCE and RECLAIM_COMPLETE count too.
        let most = self.session.operations.min(MAX_OPERATIONS).saturating_sub(2 + Walk::OVERHEAD);
        walk.names = &walk.names[..walk.names.len().min(most.max(1) as usize)];
        let mut call = self.begin(rpc, u32::from(is_new) + walk.count(), false);
        if is_new {
            call.args().u32(RECLAIM_COMPLETE).bool(false);
        }
        walk.arguments(&mut call);
        let response = rpc.call_async(call).await?;
        if let Some(cause) = self.handle_reply(&response)? {
            return Ok(Err(cause));
        }
        let mut results = response.results();
        header(&mut results)?;
        past(&mut results, &[SEQUENCE])?;
        results.fixed(SEQUENCE_RESULT)?;
        if is_new {
            let status = status_of(&mut results, RECLAIM_COMPLETE)?;
            if !matches!(status, OK | COMPLETE_ALREADY) {
                return Err(refusal(status));
            }
            self.session.is_new.store(false, Ordering::Relaxed);
            // Another walk, or an earlier copy of this one, came first. That ends the compound.
            if status == COMPLETE_ALREADY {
                return Ok(Err(refusal(status)));
            }
        }
        walk.results(&mut results).map(Ok)
    }

    /// Whether its call is still with the server, which will give a repeat of it the first reply.
    pub(crate) fn is_being_served(&self) -> bool {
        self.state.unsure && !self.is_lost()
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.session.lost.load(Ordering::Relaxed)
    }
}

/// The client's session, and a new one whenever the server has forgotten it.
pub(crate) struct Sessions {
    rpc: Client,
    owner: String,
    timeout: Duration,
    current: Mutex<Option<Arc<Session>>>,
}

impl Sessions {
    pub(crate) fn new(rpc: Client, timeout: Duration) -> Self {
        let owner = format!("pinwise {} {:016x}", host_name(), RandomState::new().hash_one(()));
        Self { rpc, owner, timeout, current: Mutex::new(None) }
    }

    /// The most data in one call or reply.
    pub(crate) async fn piece(&self) -> Result<usize> {
        Ok(self.session().await?.piece)
    }

    /// Makes a call once, and never again unless the session answers for that. `None` says that it was put
    /// off, or its reply was lost, or it is longer than the server allows. Some of it may have been done.
    pub(crate) async fn try_once<C: Compound>(&self, compound: &C) -> Result<Option<C::Output>> {
        let mut slot = self.slot().await?;
        if C::COUNT >= slot.session.operations {
            return Ok(None);
        }
        let mut retry = RetryDeadline::new(self.timeout);
        loop {
            let response = self.rpc.call_async(slot.request(&self.rpc, compound)).await?;
            match slot.handle_reply(&response)? {
                None => return decode(compound, response.results()).map(Some),
                Some(cause) if slot.is_being_served() => retry.pause(cause).await?,
                Some(_) => return Ok(None),
            }
        }
    }

    /// Looks up at least the first of the names, and the others as long as directories lead to them.
    pub(crate) async fn walk(&self, mut walk: Walk<'_>) -> Result<Reached> {
        let mut retry = RetryDeadline::new(self.timeout);
        loop {
            let mut slot = self.slot().await?;
            // The shortest compounds have no room for both RECLAIM_COMPLETE and a name.
            let only_reclaims = slot.session.operations == MIN_OPERATIONS
                && slot.session.is_new.load(Ordering::Relaxed);
            let names = if only_reclaims { &[] } else { walk.names };
            let outcome = slot.walk(&self.rpc, Walk { names, ..walk }).await?;
            drop(slot);
            match outcome {
                Ok(_) if only_reclaims => {}
                Ok(Outcome::Reached(reached)) => return Ok(reached),
                Ok(Outcome::Stopped(names)) => walk.names = &walk.names[..names],
                Err(cause) => retry.pause(cause).await?,
            }
        }
    }

    /// Makes a call that version 3 has no counterpart of, and that may be done twice.
    pub(crate) async fn run<C: Compound>(&self, compound: &C) -> Result<C::Output> {
        let mut retry = RetryDeadline::new(self.timeout);
        loop {
            let mut slot = self.slot().await?;
            let response = self.rpc.call_async(slot.request(&self.rpc, compound)).await?;
            match slot.handle_reply(&response)? {
                Some(cause) => retry.pause(cause).await?,
                None => return decode(compound, response.results()),
            }
        }
    }

    /// Waits for a slot.
    pub(crate) async fn slot(&self) -> Result<Slot> {
        let mut retry = RetryDeadline::new(self.timeout);
        loop {
            let session = self.session().await?;
            let state = session.free.recv().await.expect("the session holds the sender");
            if let Some(slot) = self.resynchronize(Slot { session, state }, &mut retry).await? {
                return Ok(slot);
            }
        }
    }

    /// A slot, if that leaves another free. Its holder may then keep it without starving anyone.
    pub(crate) async fn spare_slot(&self) -> Result<Option<Slot>> {
        let session = self.session().await?;
        let slot = session.free.try_recv().ok().map(|state| Slot { session, state });
        match slot.filter(|slot| !slot.session.free.is_empty()) {
            Some(slot) => self.resynchronize(slot, &mut RetryDeadline::new(self.timeout)).await,
            None => Ok(None),
        }
    }

    /// After a cancelled call, spends the slot's sequence number on an empty one. Whichever of the two
    /// the server takes, the next number is then certain.
    async fn resynchronize(
        &self,
        mut slot: Slot,
        retry: &mut RetryDeadline,
    ) -> Result<Option<Slot>> {
        while slot.state.unsure && !slot.is_lost() {
            let response = self.rpc.call_async(slot.begin(&self.rpc, 0, false)).await?;
            if let Some(cause) = slot.handle_reply(&response)?.filter(|_| slot.state.unsure) {
                retry.pause(cause).await?;
            }
        }
        Ok(Some(slot).filter(|slot| !slot.is_lost()))
    }

    async fn session(&self) -> Result<Arc<Session>> {
        let mut current = within(self.timeout, self.current.lock()).await.ok_or_else(|| {
            let message = format!("no NFSv4.1 session was started within {:?}", self.timeout);
            Error::new(ErrorKind::TimedOut, message)
        })?;
        if let Some(session) = current.as_ref().filter(|s| !s.lost.load(Ordering::Relaxed)) {
            return Ok(session.clone());
        }
        let mut retry = RetryDeadline::new(self.timeout);
        let establish = async {
            loop {
                match self.establish(current.is_none()).await? {
                    Ok(session) => return Ok::<_, Error>(session),
                    Err(cause) => retry.pause(cause).await?,
                }
            }
        };
        let session = establish.await.map_err(|e| e.context("cannot start an NFSv4.1 session"))?;
        Ok(current.insert(session).clone())
    }

    /// The inner error is one that another try may not meet.
    async fn establish(&self, is_first: bool) -> Result<Result<Arc<Session>>> {
        let transient = |response: &Response| {
            let status = response.results().u32().ok();
            status.filter(|&s| matches!(s, DELAY | STALE_CLIENTID | SEQ_MISORDERED)).map(refusal)
        };

        // A new verifier makes the server drop whatever it still holds of this client.
        let mut call = request(&self.rpc, 1);
        call.args().u32(EXCHANGE_ID).u64(fastrand::u64(..)).opaque(self.owner.as_bytes());
        // No state protection, and no name of the implementation.
        call.args().u32(USE_NON_PNFS).u32(0).u32(0);
        call.expect(MAX_EXCHANGE_ID_RESULT);
        let response = self.rpc.call_async(call).await?;
        if let Some(cause) = transient(&response) {
            return Ok(Err(cause));
        }
        let mut results = only_result(&response, EXCHANGE_ID)?;
        let client = results.u64()?;
        let sequence = results.u32()?;

        let response = self.rpc.call_async(self.create_session(client, sequence)).await?;
        if let Some(cause) = transient(&response) {
            return Ok(Err(cause));
        }
        let session = Arc::new(granted(only_result(&response, CREATE_SESSION)?, client)?);

        // All work begins with a walk, but a later session takes over work that is past its own.
        if !is_first {
            let state = session.free.try_recv().expect("a session has a slot");
            let mut slot = Slot { session: session.clone(), state };
            if let Err(cause) = slot.walk(&self.rpc, Walk { from: None, names: &[] }).await?
                && (slot.is_lost() || session.is_new.load(Ordering::Relaxed))
            {
                return Ok(Err(cause));
            }
        }
        Ok(Ok(session))
    }

    fn create_session(&self, client: u64, sequence: u32) -> Request {
        let message = (MAX_PIECE + OVERHEAD) as u32;
        let mut call = request(&self.rpc, 1);
        // With no flags there is no backchannel, but its least sizes must be given all the same.
        let arguments = call.args().u32(CREATE_SESSION).u64(client).u32(sequence).u32(0);
        for [message, kept, operations, slots] in
            [[message, MAX_KEPT_REPLY, MAX_OPERATIONS, MAX_CALLS], [4096, 0, 2, 1]]
        {
            arguments.u32(0).u32(message).u32(message).u32(kept).u32(operations).u32(slots).u32(0);
        }
        // The callbacks' program, and their one flavour: AUTH_NONE.
        arguments.u32(0x4000_0000).u32(1).u32(0);
        call
    }

    /// Frees the server's record of this client. A later call starts a new session.
    pub(crate) async fn end(&self) -> Result<()> {
        let Some(session) = self.current.lock().await.take() else { return Ok(()) };
        session.lost.store(true, Ordering::Relaxed);
        let mut destroy_session = request(&self.rpc, 1);
        destroy_session.args().u32(DESTROY_SESSION).fixed(&session.id);
        let destroy_client = || {
            let mut call = request(&self.rpc, 1);
            call.args().u32(DESTROY_CLIENTID).u64(session.client);
            self.rpc.call_async(call)
        };
        // No compound may hold both, so they travel side by side, and the second may overtake the first.
        let first = self.rpc.submit_async(destroy_session).await?;
        let second = destroy_client().await?;
        first.await?;
        if matches!(second.results().u32(), Ok(CLIENTID_BUSY | DELAY)) {
            destroy_client().await?;
        }
        // A server that refuses either has forgotten the client, or will when its lease ends.
        Ok(())
    }
}

/// The body of a compound's one result.
fn only_result(response: &Response, operation: u32) -> Result<Decoder<'_>> {
    let mut results = response.results();
    status::check(header(&mut results)?.0)?;
    past(&mut results, &[operation])?;
    Ok(results)
}

fn granted(mut results: Decoder<'_>, client: u64) -> Result<Session> {
    let id = results.fixed(16)?.to_vec();
    let _sequence = results.u32()?;
    let _flags = results.u32()?;
    let _padding = results.u32()?;
    let message = results.u32()?.min(results.u32()?) as usize;
    let _kept = results.u32()?;
    let operations = results.u32()?;
    let slots = results.u32()?.min(MAX_CALLS);
    if slots == 0 || message < MIN_PIECE + OVERHEAD {
        let message = format!(
            "the server grants {slots} slots for {message} bytes, and 1 for {} is needed",
            MIN_PIECE + OVERHEAD
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    if operations < MIN_OPERATIONS {
        let message = format!(
            "the server grants {operations} operations in a compound, and {MIN_OPERATIONS} are needed"
        );
        return Err(Error::new(ErrorKind::Unsupported, message).with_help("choose version 3"));
    }
    let (released, free) = async_channel::bounded(slots as usize);
    for index in 0..slots {
        let _ = released.try_send(SlotState { index, sequence: 1, unsure: false });
    }
    let piece = (message - OVERHEAD) / MIN_PIECE * MIN_PIECE;
    Ok(Session {
        id,
        client,
        slots,
        piece,
        operations,
        released,
        free,
        lost: AtomicBool::new(false),
        is_new: AtomicBool::new(true),
    })
}
