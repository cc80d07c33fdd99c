//! A call as its caller sees it: before it is sent, in flight, and answered.
//!
//! These types belong to the caller's thread, and touch no connection.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use pinwise::{Frozen, Result};
use pinwise_runtime::{Answer, block};

use super::shape::Expected;
use crate::{Decoder, Encoder};

/// A call that is being built, from [`Client::request`](crate::Client::request).
#[derive(Debug)]
#[must_use = "a request does nothing until it is called or submitted"]
pub struct Request {
    pub(super) xid: u32,
    pub(super) args: Encoder,
    pub(super) expected: Expected,
    pub(super) timeout: Duration,
    pub(super) at_most_once: bool,
}

impl Request {
    /// Where its arguments are written.
    #[inline]
    pub fn args(&mut self) -> &mut Encoder {
        &mut self.args
    }

    /// The most bytes that the results can take, [bulk data](Self::expect_bulk) aside. RDMA needs the
    /// memory for a reply to be ready before the call is sent, and a longer reply fails the call.
    /// Results of up to 900 bytes always fit, and need not be announced. A bound beyond the
    /// [inline size](crate::ClientConfig::inline_size) costs a chunk. A more generous one costs no more
    /// time, and takes its memory only while the call is in flight.
    pub fn expect(&mut self, bytes: usize) -> &mut Self {
        self.expected.results = bytes.try_into().unwrap_or(u32::MAX);
        self
    }

    /// The results have one field of up to this many bytes that the server may place directly. Read it
    /// with [`Decoder::bulk`].
    pub fn expect_bulk(&mut self, bytes: usize) -> &mut Self {
        self.expected.bulk = bytes.try_into().unwrap_or(u32::MAX);
        self
    }

    /// Replaces the client's [timeout](crate::ClientConfig::timeout) for this call.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = timeout;
        self
    }

    /// The call is never sent a second time. If the connection is lost before its reply, it fails
    /// with [`ErrorKind::Disconnected`](pinwise::ErrorKind::Disconnected), and the server may or
    /// may not have run it.
    pub fn at_most_once(&mut self) -> &mut Self {
        self.at_most_once = true;
        self
    }
}

/// A call that has been [submitted](crate::Client::submit), or a [task](crate::Client::spawn). It is a
/// future, under any runtime.
///
/// Dropping it cancels the call: it is not sent, or not sent again. The server may still run one that
/// it has, and the call's buffers are freed once the server can no longer reach them.
#[derive(Debug)]
#[must_use = "dropping a pending call cancels it"]
pub struct Pending<T = Response>(pub(super) Answer<T>);

impl<T> Pending<T> {
    /// Waits for the reply, or the call's deadline. If this future is dropped unfinished, nothing is
    /// lost and it can be called again.
    pub async fn wait_async(&mut self) -> Result<T> {
        self.0.wait_async().await
    }

    /// As [`wait_async`](Self::wait_async), blocking.
    pub fn wait(self) -> Result<T> {
        block(self)
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(cx)
    }
}

/// A successful reply, in the buffers that it arrived in. Dropping it returns them to the pool.
#[derive(Debug)]
pub struct Response {
    pub(super) message: Frozen,
    pub(super) results_at: usize,
    pub(super) placed: Option<Frozen>,
    pub(super) resent: bool,
}

impl Response {
    /// Reads the results from their start.
    #[inline]
    pub fn results(&self) -> Decoder<'_> {
        Decoder::new(&self.message[self.results_at..]).with_placed(self.placed.as_deref())
    }

    /// A field that [`results`](Self::results) has given, as `Bytes` that outlive the response. It
    /// copies nothing: the buffer goes back when the last of them is dropped. Any other slice is copied.
    ///
    /// ```
    /// # fn value(response: pinwise_rpc::Response) -> pinwise::Result<bytes::Bytes> {
    /// let value = response.share(response.results().bulk(4 << 20)?);
    /// # Ok(value) }
    /// ```
    pub fn share(&self, field: &[u8]) -> Bytes {
        let field_range = field.as_ptr_range();
        let holds_field = |buffer: &&Frozen| {
            let range = buffer.as_ptr_range();
            range.start <= field_range.start && field_range.end <= range.end
        };
        match self.placed.iter().chain([&self.message]).find(holds_field) {
            Some(buffer) => Bytes::from(buffer.clone()).slice_ref(field),
            None => Bytes::copy_from_slice(field),
        }
    }

    /// Whether the call was sent again after a reconnect, so that the server may have run it twice.
    pub fn was_resent(&self) -> bool {
        self.resent
    }
}
