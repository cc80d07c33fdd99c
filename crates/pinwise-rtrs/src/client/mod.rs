//! The client as other threads use it: a handle that checks sizes and queues commands for the
//! session's handler, which is in `driver`.

mod cards;
mod config;
mod driver;
mod job;
mod path;
mod probe;
mod session;

use std::{fmt, time::Duration};

use pinwise::{Buffer, Error, ErrorKind, Frozen, Pool, Result};
use pinwise_runtime::{Endpoint, Handle, Runtime, block, blocking, time::take_within};

pub use self::config::{ClientConfig, PathAddress, PathId, PathStatus, Policy};
use self::{
    cards::SharedBuffers,
    driver::{Command, Driver},
    job::{Data, Job, SLOT},
};
use crate::wire::{Geometry, LONGEST_HEADER};

/// One RTRS session with a server, in a protection domain (PD) of its own on each card.
///
/// Each path takes the card of its route whenever it is dialled. The clients of an [`Endpoint`] share a
/// few threads.
///
/// Any number of threads and tasks may use it at once. Each call has a blocking form, and an `async` one
/// that works under any runtime. A request whose future is dropped is not sent any more, but one that has
/// been sent still runs. Requests that are in flight together run in any order. Dropping the client ends
/// the session.
///
/// A request outlives its path: it is repeated on another, or on the same once that is back. So it may run
/// twice. The server's refusal is an error with that [errno](pinwise::Error::raw_os_error).
#[doc(alias = "rtrs_clt_open")]
pub struct Client {
    handle: Handle<Command>,
    buffers: SharedBuffers,
    geometry: Geometry,
    timeout: Duration,
    _runtime: Runtime,
}

impl Client {
    /// Opens a session over its first path, to a server whose port is usually [`PORT`](crate::PORT). From
    /// then on that path, and each that is [added](Self::add_path), is dialled again whenever it is lost.
    ///
    /// It fails if the budget has no room for the largest request beside the session's queues.
    pub fn connect(
        endpoint: impl Into<Endpoint>,
        server: impl Into<PathAddress>,
        config: ClientConfig,
    ) -> Result<Self> {
        block(Self::connect_async(endpoint, server, config))
    }

    /// As [`connect`](Self::connect), under any runtime.
    pub async fn connect_async(
        endpoint: impl Into<Endpoint>,
        server: impl Into<PathAddress>,
        config: ClientConfig,
    ) -> Result<Self> {
        config.check()?;
        let endpoint = endpoint.into();
        let path = server.into();
        let device = endpoint.route(path.source, path.server)?;
        crate::check_client_card(&device)?;
        let timeout = config.timeout;
        let buffers = SharedBuffers::new(endpoint.owner())?;
        let shared = buffers.clone();
        let mut runtime = Runtime::new(endpoint, config.runtime.clone());
        let handle = runtime.spawn_shared(&device, move |cx| Driver::new(cx, config, shared))?;
        handle.call_async(|reply| Command::AddPath(path, reply)).await?;
        let geometry = handle.call_async(Command::Geometry).await?;
        let client = Self { handle, buffers, geometry, timeout, _runtime: runtime };
        client.check_room()?;
        Ok(client)
    }

    /// Fails with [`ErrorKind::SystemLimit`] if the budget has no room for the largest request beside the
    /// session's queues, where that request would wait in vain. Connecting and adding a path check this.
    /// Check it again after charging the same budget for something that stays.
    pub fn check_room(&self) -> Result<()> {
        let pool = self.pool();
        match pool.take(self.max_io_size()) {
            // Requests in flight will give theirs back.
            Err(error)
                if error.kind() == ErrorKind::OverBudget && pool.stats().bytes_in_use() > 0 =>
            {
                Ok(())
            }
            Err(error) => {
                let message =
                    format!("the session's queues leave no room for one request: {error}");
                Err(Error::new(ErrorKind::SystemLimit, message).with_help(
                    "raise the budget with `--memory`, or on a card the locked-memory limit with `ulimit -l`",
                ))
            }
            Ok(_) => Ok(()),
        }
    }

    /// The requests that the server lets be in flight. More wait their turn.
    pub fn queue_depth(&self) -> u32 {
        self.geometry.depth.into()
    }

    /// The most data in one request.
    pub fn max_io_size(&self) -> usize {
        self.geometry.max_io as usize
    }

    /// The longest message: 488 bytes, unless the server leaves less room.
    pub fn max_message(&self) -> usize {
        SLOT.min(self.geometry.max_header as usize) - LONGEST_HEADER
    }

    /// Where the data of writes should come from: any other memory is registered for each request. On
    /// most devices reads take their buffers from it too.
    ///
    /// Another pool takes its place when the session gains or loses a card, so ask each time.
    pub fn pool(&self) -> Pool {
        self.buffers.get().pool.clone()
    }

    /// The longest that a request may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A buffer from the pool, waiting for memory up to the timeout.
    pub async fn take_async(&self, len: usize) -> Result<Buffer> {
        take_within(&self.pool(), len, self.timeout).await
    }

    fn check(&self, message: &[u8], data: usize) -> Result<()> {
        let sizes =
            [("message", message.len(), self.max_message()), ("data", data, self.max_io_size())];
        for (what, len, most) in sizes {
            if len > most {
                return Err(Error::invalid_input(format!(
                    "the request has {len} bytes of {what}, and the session allows {most}"
                )));
            }
        }
        Ok(())
    }

    async fn request(&self, message: &[u8], data: Data) -> Result<Option<Buffer>> {
        self.handle.call_async(|reply| Command::Request(Job::new(message, data, reply))).await
    }

    /// Sends a message with `data` from the [pool](Self::pool), or with none, and waits for the response.
    pub async fn write_async(&self, message: &[u8], data: Option<&Frozen>) -> Result<()> {
        self.check(message, data.map_or(0, |data| data.len()))?;
        self.request(message, Data::Write(data.cloned())).await.map(drop)
    }

    /// Sends a message, and returns the `len` bytes that the server puts in this process's memory.
    pub async fn read_async(&self, message: &[u8], len: usize) -> Result<Buffer> {
        self.check(message, len)?;
        self.read_into_async(message, self.room_async(len).await?).await
    }

    /// The first half of [`read_async`](Self::read_async): waits for `len` bytes of memory, or gives
    /// none for 0. Call the halves apart where a caller must not wait for memory while it holds a lock.
    pub async fn room_async(&self, len: usize) -> Result<Option<Buffer>> {
        self.check(&[], len)?;
        if len == 0 {
            return Ok(None);
        }
        let buffers = self.buffers.get();
        let mut buffer = match &buffers.sinks {
            Some(sinks) => sinks.take_within(len, self.timeout).await?,
            None => take_within(&buffers.pool, len, self.timeout).await?,
        };
        buffer.set_len(len)?;
        Ok(Some(buffer))
    }

    /// The second half of [`read_async`](Self::read_async), which waits for no memory.
    pub async fn read_into_async(&self, message: &[u8], room: Option<Buffer>) -> Result<Buffer> {
        self.check(message, room.as_ref().map_or(0, |room| room.len()))?;
        let data = room.map_or(Data::Nothing, Data::Owned);
        Ok(self.request(message, data).await?.unwrap_or_else(|| Vec::new().into()))
    }

    /// Adds a path, if it comes up. A server that does not hold the session rejects it, and Linux's wants a
    /// new pair of IP addresses.
    pub async fn add_path_async(&self, address: impl Into<PathAddress>) -> Result<PathId> {
        let address = address.into();
        let id = self.handle.call_async(|reply| Command::AddPath(address, reply)).await?;
        if let Err(error) = self.check_room() {
            self.remove_path_async(id).await?;
            return Err(error);
        }
        Ok(id)
    }

    /// Gives a path no more requests, and closes it once those that it has are answered.
    pub async fn remove_path_async(&self, id: PathId) -> Result<()> {
        self.handle.call_async(|reply| Command::RemovePath(id, reply)).await
    }

    /// Changes how paths are chosen.
    pub async fn set_policy_async(&self, policy: Policy) -> Result<()> {
        self.handle.send_async(Command::SetPolicy(policy)).await
    }

    /// How its paths stand, in the order of their adding.
    pub async fn paths_async(&self) -> Result<Vec<PathStatus>> {
        self.handle.call_async(Command::Paths).await
    }

    blocking! {
        write = write_async(message: &[u8], data: Option<&Frozen>) -> ();
        read = read_async(message: &[u8], len: usize) -> Buffer;
        add_path = add_path_async(address: impl Into<PathAddress>) -> PathId;
        remove_path = remove_path_async(id: PathId) -> ();
        set_policy = set_policy_async(policy: Policy) -> ();
        paths = paths_async() -> Vec<PathStatus>;
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("queue_depth", &self.queue_depth())
            .field("max_io_size", &self.max_io_size())
            .finish_non_exhaustive()
    }
}
