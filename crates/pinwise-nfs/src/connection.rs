//! Calls in either version: their share of session slots and memory, and repeating those that the server
//! puts off.
//!
//! `pinwise_rpc` below it reconnects and resends. The modules above it know no version. It has a clock, for
//! the retries.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_lock::{RwLock, Semaphore, SemaphoreGuardArc};
use futures_util::{FutureExt, future::MaybeDone};
use pinwise::{Device, Error, ErrorKind, Pool, Result};
use pinwise_rpc::{Auth, Endpoint, Pending, Request, Response};

use crate::{
    Version,
    operation::{GetLimits, Limits, Operation},
    second::SecondConnection,
    status::{self, DELAY, server_sent},
    v3::{self, Procedure},
    v4::{
        self, Compound,
        session::{Sessions, Slot},
    },
    waiting::RetryDeadline,
};

/// The most data in one call, which is also Linux's.
pub(crate) const MAX_PIECE: usize = 1 << 20;
/// A small budget does not shrink the pieces below this.
pub(crate) const MIN_PIECE: usize = 4 << 10;
/// A shorter file moves in pieces of half the most. They cost less to map and pin, and fill the pipeline sooner.
const LONG_FILE: u64 = 128 << 20;
/// The most calls in flight, for all of a client's work.
pub(crate) const MAX_CALLS: u32 = 32;

/// An operation that both versions can put on the wire.
pub(crate) trait Call: Procedure + Compound {}

impl<T: Procedure + Compound> Call for T {}

/// How a client divides the memory that it may use among its transfers.
#[derive(Debug, PartialEq, Eq)]
struct Pipeline {
    /// The most data in one call.
    piece: usize,
    /// How many pieces may be in flight, besides one for each transfer.
    ahead: usize,
}

impl Pipeline {
    /// It takes half. The rest is for headers, the pool's rounding and the rest of the program.
    fn within(room: usize) -> Self {
        let piece = 1 << (room / 8).clamp(MIN_PIECE, MAX_PIECE).ilog2();
        Self { piece, ahead: (room / 2 / piece).clamp(1, MAX_CALLS as usize) - 1 }
    }
}

fn free_memory(device: &Device, pool: &Pool) -> usize {
    // Where a loan registers an MR of its own, its pages count twice against the locked-memory limit.
    let times_pinned = if device.capabilities().features.loans_pin() { 2 } else { 1 };
    pool.available().min(device.domain().lockable() / times_pinned)
}

/// A client's RPC connection, with its session in version 4.1.
pub(crate) struct Connection {
    pub rpc: pinwise_rpc::Client,
    pub second: SecondConnection,
    pub timeout: Duration,
    /// Version 3 has none.
    pub sessions: Option<Sessions>,
    /// The most data in one call, for all that the budget and the session allow.
    pub piece: usize,
    /// The memory that was free when the client connected.
    pub room: usize,
    /// A permit for each piece in flight beyond a transfer's first.
    ahead: Arc<Semaphore>,
    /// The least time that a call has taken, in nanoseconds.
    quickest: AtomicU64,
    /// Each thread that removes or publishes drafts holds it for reading.
    pub background: Arc<RwLock<()>>,
}

/// The right to make one call.
pub(crate) struct Permit {
    slot: Option<Slot>,
    _ahead: Option<SemaphoreGuardArc>,
    /// The connection that it goes through, unless that is the first.
    rpc: Option<pinwise_rpc::Client>,
}

/// A call that has been sent. Dropping it cancels the call.
pub(crate) struct PendingCall {
    pending: MaybeDone<Pending>,
    permit: Permit,
    pub sent_at: Instant,
}

impl PendingCall {
    /// Whether its first reply, or its failure, is there.
    pub(crate) fn is_answered(&mut self) -> bool {
        (&mut self.pending).now_or_never().is_some()
    }
}

/// A call's final reply, which asks for no retry.
pub(crate) struct Answer {
    response: Response,
    version: Version,
    /// It was sent again after a reconnect, so it may have met its own earlier effect.
    pub repeated: bool,
}

impl Answer {
    pub(crate) fn decode<C: Call>(&self, call: &C) -> Result<C::Output> {
        match self.version {
            Version::V3 => v3::decode(call, self.response.results()),
            Version::V4_1 => v4::decode(call, self.response.results()),
        }
    }

    /// What a READ brought.
    pub(crate) fn data(&self) -> Result<&[u8]> {
        match self.version {
            Version::V3 => v3::data(self.response.results(), MAX_PIECE),
            Version::V4_1 => v4::data(self.response.results(), MAX_PIECE),
        }
    }
}

impl Connection {
    pub(crate) async fn connect(
        endpoint: &Endpoint,
        server: SocketAddr,
        version: Version,
        auth: Auth,
        timeout: Duration,
        pool: Option<Pool>,
    ) -> Result<Self> {
        let config = pinwise_rpc::ClientConfig::new().protocol("nfs").auth(auth);
        let config = config.depth(MAX_CALLS).timeout(timeout);
        let mut config = config.connect_timeout(timeout.min(Duration::from_secs(10)));
        if let Some(pool) = &pool {
            config = config.pool(pool);
        }
        let rpc = pinwise_rpc::Client::connect_async(endpoint, server, config.clone()).await?;
        let sessions = (version == Version::V4_1).then(|| Sessions::new(rpc.clone(), timeout));
        let allowed = match &sessions {
            Some(sessions) => sessions.piece().await?,
            None => {
                // NULL shows at once whether the server has this version.
                let null = rpc.call_async(rpc.request(crate::PROGRAM, v3::VERSION, 0)).await;
                null.map_err(|error| error.context("cannot use NFSv3"))?;
                MAX_PIECE
            }
        };
        let room = free_memory(&endpoint.route(None, server)?, &rpc.pool());
        let Pipeline { piece, ahead } = Pipeline::within(room);
        let ahead = Arc::new(Semaphore::new(ahead));
        Ok(Self {
            second: SecondConnection::new(endpoint, server, config.pool(&rpc.pool()), room),
            rpc,
            timeout,
            sessions,
            piece: piece.min(allowed),
            room,
            ahead,
            quickest: AtomicU64::new(u64::MAX),
            background: Arc::default(),
        })
    }

    pub(crate) fn version(&self) -> Version {
        if self.sessions.is_some() { Version::V4_1 } else { Version::V3 }
    }

    /// The least time that a call has taken.
    pub(crate) fn round_trip(&self) -> Duration {
        Duration::from_nanos(self.quickest.load(Relaxed))
    }

    /// The size of a transfer's pieces, where `limit` picks the server's for its direction.
    pub(crate) async fn piece_for(&self, file: &[u8], limit: fn(Limits) -> u64) -> Result<usize> {
        match limit(self.run(&GetLimits(file)).await?) {
            0 => Err(server_sent("a limit of 0 bytes for each call")),
            limit => Ok(limit.min(self.piece as u64) as usize),
        }
    }

    /// As [`piece_for`](Self::piece_for), for one file of `len` bytes, if that is known.
    pub(crate) async fn piece_within(
        &self,
        len: Option<u64>,
        file: &[u8],
        limit: fn(Limits) -> u64,
    ) -> Result<usize> {
        match len {
            // No server's limit is likely to be lower, and one that is reads or writes short. The byte to spare
            // meets the file's end.
            Some(len) if len <= MIN_PIECE as u64 => Ok(MIN_PIECE + 1),
            Some(..LONG_FILE) => Ok(self.piece_for(file, limit).await?.min(MAX_PIECE / 2)),
            _ => self.piece_for(file, limit).await,
        }
    }

    /// For a call that is [finished](Self::finish) at once.
    pub(crate) async fn permit(&self) -> Result<Permit> {
        let slot = match &self.sessions {
            Some(sessions) => Some(sessions.slot().await?),
            None => None,
        };
        Ok(Permit { slot, _ahead: None, rpc: None })
    }

    /// For a further call of a transfer, if there are a slot and memory to spare. Nobody waits for
    /// such a permit, so it may be held for any time.
    pub(crate) async fn spare_permit(&self) -> Result<Option<Permit>> {
        let Some(ahead) = self.ahead.try_acquire_arc() else { return Ok(None) };
        let slot = match &self.sessions {
            Some(sessions) => match sessions.spare_slot().await? {
                None => return Ok(None),
                slot => slot,
            },
            None => None,
        };
        Ok(Some(Permit { slot, _ahead: Some(ahead), rpc: None }))
    }

    /// As [`spare_permit`](Self::spare_permit), for a write, which may go through the second connection.
    pub(crate) async fn spare_write_permit(&self) -> Result<Option<Permit>> {
        let permit = self.spare_permit().await?;
        Ok(permit.map(|permit| Permit { rpc: self.second.take_turn(), ..permit }))
    }

    fn request(&self, permit: &mut Permit, call: &impl Call) -> Request {
        let rpc = permit.rpc.as_ref().unwrap_or(&self.rpc);
        match &mut permit.slot {
            Some(slot) => slot.request(rpc, call),
            None => v3::request(rpc, call),
        }
    }

    pub(crate) async fn send(&self, mut permit: Permit, call: &impl Call) -> Result<PendingCall> {
        let request = self.request(&mut permit, call);
        let pending = permit.rpc.as_ref().unwrap_or(&self.rpc).submit_async(request).await?;
        Ok(PendingCall { pending: MaybeDone::Future(pending), permit, sent_at: Instant::now() })
    }

    /// Waits for the answer to `call`, and sends it again for as long as the server puts it off.
    pub(crate) async fn finish(&self, mut sent: PendingCall, call: &impl Call) -> Result<Answer> {
        let mut retry = RetryDeadline::new(self.timeout);
        let mut repeated = false;
        loop {
            let PendingCall { pending, mut permit, sent_at } = sent;
            let response = match pending {
                MaybeDone::Future(pending) => pending.await,
                MaybeDone::Done(response) => response,
                MaybeDone::Gone => unreachable!("nothing takes the output"),
            }?;
            self.quickest.fetch_min(sent_at.elapsed().as_nanos() as u64, Relaxed);
            repeated |= response.was_resent();
            let Some(cause) = retry_cause(&mut permit, &response)? else {
                return Ok(Answer { response, version: self.version(), repeated });
            };
            drop(response);
            retry.pause(cause).await?;
            if permit.slot.take_if(|slot| slot.is_lost()).is_some() {
                permit.slot = self.permit().await?.slot;
            }
            sent = self.send(permit, call).await?;
        }
    }

    pub(crate) async fn call(&self, call: &impl Call) -> Result<Answer> {
        self.finish(self.send(self.permit().await?, call).await?, call).await
    }

    pub(crate) async fn run<C: Call>(&self, call: &C) -> Result<<C as Operation>::Output> {
        self.call(call).await?.decode(call)
    }

    /// As [`run`](Self::run), for a call on a name that another file may take once the call has been
    /// done. It is sent again only where the server cannot do it twice: in a session that has lived on.
    /// `None` says that its reply was lost, so the caller must look at what has become of the name.
    pub(crate) async fn run_once<C: Call>(&self, call: &C) -> Result<Option<C::Output>> {
        let mut retry = RetryDeadline::new(self.timeout);
        let mut permit = self.permit().await?;
        let mut repeated = false;
        loop {
            let mut request = self.request(&mut permit, call);
            if permit.slot.is_none() {
                // Version 3 has no session. A reconnect may also hide a repeat from the server's cache.
                request.at_most_once();
            }
            let response = match self.rpc.call_async(request).await {
                Err(error) if error.kind() == ErrorKind::Disconnected => return Ok(None),
                response => response?,
            };
            repeated |= response.was_resent();
            let Some(cause) = retry_cause(&mut permit, &response)? else {
                return Answer { response, version: self.version(), repeated }
                    .decode(call)
                    .map(Some);
            };
            if repeated && !permit.slot.as_ref().is_some_and(Slot::is_being_served) {
                return Ok(None);
            }
            drop(response);
            retry.pause(cause).await?;
            if permit.slot.take_if(|slot| slot.is_lost()).is_some() {
                if repeated {
                    return Ok(None);
                }
                permit = self.permit().await?;
            }
        }
    }
}

/// Why the call has to be made again, if it has.
fn retry_cause(permit: &mut Permit, response: &Response) -> Result<Option<Error>> {
    match &mut permit.slot {
        Some(slot) => slot.handle_reply(response),
        None => Ok((response.results().u32()? == DELAY).then(|| status::refusal(DELAY))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pipeline_is_half_of_the_room() {
        for (room, piece, ahead) in [
            (0, 4 << 10, 0),
            (100 << 10, 8 << 10, 5),
            (1 << 20, 128 << 10, 3),
            (8 << 20, 1 << 20, 3),
            (1 << 40, 1 << 20, 31),
        ] {
            assert_eq!(Pipeline::within(room), Pipeline { piece, ahead }, "{room}");
        }
    }
}
