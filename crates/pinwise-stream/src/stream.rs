//! The stream, as its user holds it. Each call locks the pipe, and leaves the device to the driver.

use std::{
    fmt,
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use pinwise::{Result, ToSocketAddrs};
use pinwise_base::sync::lock;
use pinwise_runtime::{Endpoint, Runtime};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{
    Connector, StreamConfig,
    pipe::{Holder, Pipe},
};

/// An ordered stream of bytes in each direction, on one QP. Use it as you would a `TcpStream`.
///
/// - A write waits once the peer's reader is a [buffer](StreamConfig::buffer) or two behind.
/// - `flush` returns when no byte depends on this process any more.
/// - `shutdown` flushes and ends this half. The other half goes on.
/// - A read gives 0 only at the peer's end. A connection that is lost before then gives all that has
///   arrived, and then an error. [`io::Error::downcast`] turns that into a [`pinwise::Error`].
/// - Dropping it sends what was written and then the end, for as long as the peer keeps reading and the
///   tokio runtime lives. The peer's writes then fail with [`io::ErrorKind::BrokenPipe`].
pub struct Stream {
    pub(crate) pipe: Arc<Mutex<Pipe>>,
    /// None until it reaches its user.
    pub(crate) runtime: Option<Arc<Runtime>>,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
}

impl Stream {
    /// Connects to a [`Listener`](crate::Listener), through the endpoint's card that reaches it. For many
    /// streams, a [`Connector`] takes less memory.
    pub async fn connect(
        endpoint: impl Into<Endpoint>,
        peer: impl ToSocketAddrs,
        config: StreamConfig,
    ) -> Result<Self> {
        Connector::with_capacity(endpoint.into(), config, 1)?.connect(peer).await
    }

    /// Makes it keep its driver running, as it goes to its user.
    pub(crate) fn driven_by(mut self, runtime: &Arc<Runtime>) -> Self {
        self.runtime = Some(runtime.clone());
        self
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The other end's.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        lock(&self.pipe).poll_read(cx, target)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        lock(&self.pipe).poll_write(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        lock(&self.pipe).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        lock(&self.pipe).poll_shutdown(cx)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut pipe = lock(&self.pipe);
        pipe.holder = match self.runtime.take() {
            Some(runtime) => Holder::Lingering { _runtime: runtime },
            None => Holder::Nobody,
        };
        pipe.wake_driver();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("local", &self.local).field("peer", &self.peer).finish()
    }
}
