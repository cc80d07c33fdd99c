//! What a user implements.
//!
//! A worker calls its `Service` for each whole call, and for the service's own descriptors
//! and timers.

use pinwise::{Error, Result};
use pinwise_runtime::Ready;

use super::{Call, Context, Peer};

/// The programs behind a [`Server`](crate::Server).
///
/// Its methods run one at a time on a worker's thread, and must not block. Only [`call`](Self::call)
/// is required. The rest, and the [`Context`], are for a service that does its own I/O on that thread.
/// An `async fn` [can be a service](crate::IntoServices) too.
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait Service: Send + 'static {
    /// A whole call has arrived. Answer it here, or send it to another thread or task that does.
    /// A panic fails only this call.
    fn call(&mut self, cx: &mut Context<'_>, call: Call);

    /// A client asks to connect. An error turns it away.
    fn connected(&mut self, cx: &mut Context<'_>, peer: &Peer) -> Result<()> {
        Ok(())
    }

    /// A client that [`connected`](Self::connected) let in is gone. Its calls can still be answered,
    /// to no effect.
    fn closed(&mut self, cx: &mut Context<'_>, peer: &Peer, cause: &Error) {}

    /// A client has answered a [callback](Peer::call_back) with this RPC message.
    fn called_back(&mut self, cx: &mut Context<'_>, peer: &Peer, reply: &[u8]) {}

    /// A descriptor that it [watches](Context::watch) is ready.
    fn ready(&mut self, cx: &mut Context<'_>, token: u32, ready: Ready) {}

    /// A [timer](Context::set_timer_by) of its own is due.
    fn timer(&mut self, cx: &mut Context<'_>, token: u32) {}

    /// A [waker](Context::waker) of its own has been woken, or [memory](Context::wait_for_memory) freed.
    fn woken(&mut self, cx: &mut Context<'_>, token: u32) {}

    /// A batch of the inputs above is over: the time to make one system call for many.
    fn turn_end(&mut self, cx: &mut Context<'_>) {}

    /// Whether this service may be dropped with its worker, once that has had no client for some seconds.
    /// By default it stays, as it may hold what the server needs. The first worker always stays.
    fn may_retire(&self) -> bool {
        false
    }

    /// Whether a shutdown may end this worker once its own clients have their replies. Say no while it
    /// works on calls that other workers' services have passed to it.
    fn is_drained(&self) -> bool {
        true
    }
}
