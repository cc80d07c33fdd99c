//! The client, as other threads use it.
//!
//! Callers build and check their calls here, and submit them as commands. Only `driver`, on a
//! thread that clients share, touches the connection. The life of a call is in `rules`.

mod card;
mod chunks;
mod config;
mod driver;
mod job;
mod link;
mod request;
pub(crate) mod rules;
mod shape;

use std::{
    future::poll_fn,
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    task::Poll,
    time::Duration,
};

use pinwise::{ByteSize, Error, Pool, Result};
use pinwise_runtime::{Endpoint, Handle, Reply, Runtime, block, block_on, blocking};

use self::{
    card::{Card, CurrentBuffers},
    driver::{Command, Driver},
    job::Message,
    rules::Terms,
    shape::Expected,
};
pub use self::{
    config::ClientConfig,
    request::{Pending, Request, Response},
};
use crate::{CallHeader, Encoder};

/// The heap of a spawned task beside its future: its waker, its place in a table, and the channel to
/// its caller.
const TASK_BYTES: usize = 384;

/// One connection to a server. Clones share it, and dropping the last ends it.
///
/// Any number of threads and tasks may call at once. The clients of one [`Endpoint`], or of one
/// `&Device`, share a thread for each core at most, with its CQs. If the connection is lost, the client
/// makes another through the card that its route then uses, and sends the unanswered calls again, each
/// until its deadline.
#[derive(Clone, Debug)]
pub struct Client(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    handle: Handle<Command>,
    buffers: Arc<CurrentBuffers>,
    config: ClientConfig,
    server: SocketAddr,
    next_xid: AtomicU32,
    runtime: Runtime,
}

/// What a [`Client`] has done, and how its connection stands.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ClientStats {
    /// Connections that it has made after the first.
    pub reconnects: u64,
    /// Calls that the server has answered.
    pub calls: u64,
    /// Times that a call was sent again.
    pub resent: u64,
    /// Replies that invalidated a key, where the device tells.
    pub invalidations: u64,
    /// The server's latest grant.
    pub credits: u32,
    /// The longest call that needs no chunk, with its transport header.
    pub call_inline: usize,
    /// The longest such reply.
    pub reply_inline: usize,
}

impl Client {
    /// Connects to `server`, whose port is usually [`PORT`](crate::PORT), through the card of the
    /// endpoint that the route to it uses. A `&Device` is an endpoint with that one card.
    pub fn connect(
        endpoint: impl Into<Endpoint>,
        server: SocketAddr,
        config: ClientConfig,
    ) -> Result<Self> {
        block(Self::connect_async(endpoint, server, config))
    }

    /// As [`connect`](Self::connect), under any runtime.
    pub async fn connect_async(
        endpoint: impl Into<Endpoint>,
        server: SocketAddr,
        mut config: ClientConfig,
    ) -> Result<Self> {
        config.check()?;
        let endpoint = endpoint.into();
        let device = endpoint.route(None, server)?;
        // Only the driver keeps the pool, so that it can let go of a card that fails.
        let card = Card::new(&device, config.pool.take())?;
        let buffers = card.current.clone();
        let driver = Driver::new(server, config.clone(), card, endpoint.owner().clone());
        let mut runtime = Runtime::new(endpoint, config.runtime.clone());
        let handle = runtime.spawn_shared(&device, |_| Ok(driver))?.replies_stay();
        handle.call_async(Command::Connect).await?;
        // A server remembers replies by XID, also those to an earlier process.
        let next_xid = AtomicU32::new(RandomState::new().hash_one(server) as u32);
        Ok(Self(Arc::new(Shared { handle, buffers, config, server, next_xid, runtime })))
    }

    /// The server's address.
    pub fn server(&self) -> SocketAddr {
        self.0.server
    }

    /// Where to take buffers for [bulk data](Encoder::bulk) from. It is another pool once the client has
    /// reconnected through another card, and the old one's buffers then cost a copy.
    pub fn pool(&self) -> Pool {
        self.0.buffers.get().pool.clone()
    }

    /// Starts on a call.
    #[inline]
    pub fn request(&self, program: u32, version: u32, procedure: u32) -> Request {
        let Shared { buffers, config, next_xid, .. } = &*self.0;
        let xid = next_xid.fetch_add(1, Ordering::Relaxed);
        let mut args = Encoder::owning(buffers.get());
        CallHeader::new(xid, program, version, procedure).emit(&config.auth, &mut args);
        let expected = Expected::default();
        Request { xid, args, expected, timeout: config.timeout, at_most_once: false }
    }

    /// Queues a call and returns without its reply, so that one task can have many in flight. If
    /// 4096 calls are waiting for credits already, it fails with
    /// [`ErrorKind::QueueFull`](pinwise::ErrorKind::QueueFull).
    pub async fn submit_async(&self, request: Request) -> Result<Pending> {
        let Request { xid, args, expected, timeout, at_most_once } = request;
        let body = args.finish().map_err(|error| error.context("cannot build the call"))?;
        let limit = self.0.config.max_message;
        for (what, len) in [("call", body.len(0)), ("expected reply", expected.whole())] {
            if len > limit {
                return Err(too_long(what, len, limit));
            }
        }
        let terms = Terms { xid, timeout, at_most_once };
        let message = Message { body, expected };
        let command = |caller| Command::Call(terms, caller, message);
        self.0.handle.submit_async(command).await.map(Pending)
    }

    /// Makes a call and waits for its reply. Dropping the future cancels the call.
    pub async fn call_async(&self, request: Request) -> Result<Response> {
        self.submit_async(request).await?.await
    }

    /// As [`call_async`](Self::call_async), blocking.
    pub fn call(&self, request: Request) -> Result<Response> {
        // The client's thread knows better why a call is late, so its deadline comes first.
        block_on(request.timeout.saturating_add(Duration::from_secs(1)), self.call_async(request))
    }

    /// Runs a task on the client's thread, where its calls and their replies wake no other. That
    /// is several times faster for short calls on one core.
    ///
    /// Other clients share that thread, so the task must not block: it makes the `_async` calls. Nor may
    /// it need another runtime's context. The budget is charged for the future's size while it lives. If
    /// the result is dropped, the task is dropped when it is next woken.
    pub async fn spawn_async<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Pending<T>> {
        let bytes = size_of_val(&task) + size_of::<Result<T>>() + TASK_BYTES;
        let charge = self.0.runtime.endpoint().owner().charge(bytes);
        let charge = charge.map_err(|refusal| refusal.context("cannot spawn the task"))?;
        // Boxed by itself, or each future around it would keep room for a copy.
        let task = Box::pin(task);
        let command = |caller| {
            Command::Spawn(Box::pin(async move {
                run_for(caller, task).await;
                drop(charge);
            }))
        };
        self.0.handle.submit_async(command).await.map(Pending)
    }

    /// As [`spawn_async`](Self::spawn_async), blocking while the task cannot be queued.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Pending<T>> {
        block(self.spawn_async(task))
    }

    blocking! {
        submit = submit_async(request: Request) -> Pending;
    }

    /// Its counters.
    pub fn stats(&self) -> Result<ClientStats> {
        self.0.handle.call(self.0.config.timeout, Command::Stats)
    }
}

/// Runs `task` until it ends, or is found to have lost its `caller`.
async fn run_for<T>(caller: Reply<T>, task: impl Future<Output = Result<T>>) {
    let mut task = pin!(task);
    let outcome = poll_fn(|cx| {
        if caller.is_cancelled() { Poll::Ready(None) } else { task.as_mut().poll(cx).map(Some) }
    });
    if let Some(outcome) = outcome.await {
        caller.send(outcome);
    }
}

#[cold]
fn too_long(what: &str, len: usize, limit: usize) -> Error {
    let message = format!(
        "cannot send the call: the {what} is {} ({len} bytes), and the server handles {} ({limit})",
        ByteSize::from(len),
        ByteSize::from(limit)
    );
    Error::invalid_input(message)
        .with_help("split the call, or raise the longest message at both ends")
}
