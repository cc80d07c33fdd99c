//! What pinwise's transports share beside the public API. It may change in any version.

mod sinks;

use std::{
    future::poll_fn,
    mem,
    net::{SocketAddr, ToSocketAddrs},
    pin::{Pin, pin},
    sync::{Arc, Mutex},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use futures_timer::Delay;
use pinwise::{Buffer, Error, ErrorKind, Pool, Result};
pub use pinwise_verbs::sync::lock;

pub use self::sinks::Sinks;

use crate::{Context, block_on};
pub use crate::{heap::HeapAccount, map::ConnectionMap};

/// A wait that never ends in practice, and that the clock can hold.
pub const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);
/// How often what the budget has refused is tried again, if nothing else happens.
pub const MEMORY_RETRY: Duration = Duration::from_millis(5);

/// `wait` after `now`, however long that is.
#[inline]
pub fn after(now: Instant, wait: Duration) -> Instant {
    now + wait.min(FOR_EVER)
}

/// What the caller did wrong.
#[cold]
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// What a peer did wrong.
#[cold]
pub fn breach(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Protocol, message)
}

/// Runs a future whose every wait has a limit of its own.
pub fn block<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(Duration::MAX, future)
}

/// Defines the blocking form of each `NAME_async` method, which has limits of its own.
#[doc(hidden)]
#[macro_export]
macro_rules! blocking {
    ($($(#[$doc:meta])* $name:ident = $twin:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        $(#[$doc])*
        #[doc = concat!("\nThe blocking form of [`", stringify!($twin), "`](Self::", stringify!($twin), ").")]
        pub fn $name(&self, $($argument: $type),*) -> ::pinwise::Result<$output> {
            $crate::internal::block(self.$twin($($argument),*))
        }
    )*};
}

/// Waits under any runtime.
pub async fn sleep(time: Duration) {
    Delay::new(time.min(FOR_EVER)).await;
}

/// Gives the task's owner a turn, in which it may drop a loop that never has to wait.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// `None` if `future` takes longer than `limit`. One that is ready at once costs no timer.
pub async fn within<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut timer) = (pin!(future), None);
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => {
            let start = || Delay::new(limit.min(FOR_EVER));
            Pin::new(timer.get_or_insert_with(start)).poll(cx).map(|()| None)
        }
    })
    .await
}

/// Waits up to `limit` for a buffer, and then fails with the budget's figures.
pub async fn take_within(pool: &Pool, len: usize, limit: Duration) -> Result<Buffer> {
    within(limit, pool.take_async(len)).await.unwrap_or_else(|| pool.take(len))
}

/// Listens on each of a server's addresses, of which there must be one, and fills their ports in.
pub fn listen(cx: &mut Context<'_>, addresses: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found = addresses.to_socket_addrs();
    let found = found.map_err(|cause| Error::os("cannot resolve the address", cause))?;
    let bound = found.map(|address| cx.listen(address)).collect::<Result<Vec<_>>>()?;
    if bound.is_empty() {
        Err(invalid("a server needs an address to listen on"))
    } else {
        Ok(bound)
    }
}

/// The same context for a shorter time, so that a wrapper needs one lifetime and not two.
#[inline]
pub fn reborrow<'a>(cx: &'a mut Context<'_>) -> Context<'a> {
    Context { worker: cx.worker, state: cx.state }
}

/// Where a service's answers wait for the server's thread. The protocol bounds their number.
#[derive(Debug)]
pub struct Mailbox<T> {
    /// With whether that thread will look at them without being woken.
    letters: Mutex<(Vec<T>, bool)>,
    waker: Waker,
}

impl<T> Mailbox<T> {
    /// The handler must [`collect`](Self::collect) at the end of every turn.
    pub fn new(cx: &Context<'_>) -> Arc<Self> {
        Arc::new(Self { letters: Mutex::default(), waker: cx.waker(0) })
    }

    #[inline]
    pub fn post(&self, letter: T) {
        let (letters, expected) = &mut *lock(&self.letters);
        letters.push(letter);
        if !mem::replace(expected, true) {
            self.waker.wake_by_ref();
        }
    }

    /// Promises a [`collect`](Self::collect) in this turn, which spares the waking.
    pub fn expect(&self) {
        lock(&self.letters).1 = true;
    }

    pub fn collect(&self, empty: &mut Vec<T>) {
        let (letters, expected) = &mut *lock(&self.letters);
        mem::swap(letters, empty);
        *expected = false;
    }
}
