//! What a server's user implements, and is given.

use std::{fmt, net::SocketAddr, sync::Arc};

use pinwise::{Exposed, Result};
use pinwise_runtime::Mailbox;

use crate::wire::Immediate;

/// What a [`Server`](crate::Server) does with requests. Its methods run on a worker's thread, and must
/// not block: hand slow work to other threads, with its [`Request`].
pub trait Service: Send + 'static {
    /// What it keeps for a session. It is dropped once the last path has closed and every request has
    /// been answered.
    type Session: Send;

    /// The service of one more worker, if it can have several. A session stays with one of them.
    ///
    /// By default there is none, and the server has one worker.
    fn for_worker(&self) -> Option<Self>
    where
        Self: Sized,
    {
        None
    }

    /// A client's first path is up. `name` is what it calls itself, with control characters escaped.
    fn open(&mut self, name: &str) -> Self::Session;

    /// As [`open`](Self::open), with all that is known of the client. The server calls only this, so a
    /// service that wraps another should pass it on.
    fn open_with(&mut self, client: &ClientInfo<'_>) -> Self::Session {
        self.open(client.name)
    }

    /// A request has come with this `message`. If the client repeats it on another path meanwhile, one
    /// response serves both. But a request whose response was lost comes again.
    fn handle(&mut self, session: &mut Self::Session, message: &[u8], request: Request);

    /// A batch of requests is over: the time to wake one thread for many. A service that wraps another must
    /// pass this on.
    fn turn_end(&mut self) {}
}

/// What a server knows of a session's client.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ClientInfo<'a> {
    /// What it calls itself, with control characters escaped.
    pub name: &'a str,
    /// Where its first path comes from.
    pub peer: SocketAddr,
    /// The session's first path had been dialled before, so the client may hold what an earlier server told
    /// it. One that has replaced all its paths with new ones does not show here.
    pub has_redialled: bool,
    /// It is pinwise's client, and not Linux's.
    pub is_pinwise: bool,
}

/// Which way a request's data goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the client, with the response.
    Read,
    /// To the server, with the request.
    Write,
}

/// Names a request to the driver.
#[derive(Clone, Copy, Debug)]
pub(super) struct RequestId {
    pub(super) session: usize,
    pub(super) chunk: u16,
    /// The turn of the loop in which it was given out.
    pub(super) turn: u64,
}

/// Where responses wait for the network's thread. There is at most one for each chunk.
pub(super) type Responses = Mailbox<(RequestId, u16)>;

/// A request that awaits its response, which any thread may give. Dropping it responds with `EIO`.
pub struct Request {
    pub(super) data: Exposed,
    pub(super) direction: Direction,
    pub(super) request_id: RequestId,
    pub(super) responses: Arc<Responses>,
    pub(super) errno: i32,
}

impl Request {
    /// Which way its data goes.
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// A write's data, or the room for a read's, all of which is sent unless the response is an error. It
    /// lies in the session's chunk, so it is this request's only until the response.
    pub fn data(&self) -> &Exposed {
        &self.data
    }

    /// Responds. The client gets an error's [errno](pinwise::Error::raw_os_error), or else `EIO`.
    pub fn respond(mut self, result: Result<()>) {
        match result {
            Ok(()) => self.errno = 0,
            Err(error) => self.refuse(error.raw_os_error().unwrap_or(libc::EIO)),
        }
    }

    /// Responds with this errno, from 1 to 511.
    pub fn refuse(mut self, errno: i32) {
        self.errno = if (1..=Immediate::MOST_ERRNO).contains(&errno) { errno } else { libc::EIO };
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.responses.post((self.request_id, self.errno as u16));
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("direction", &self.direction)
            .field("len", &self.data.len())
            .finish()
    }
}
