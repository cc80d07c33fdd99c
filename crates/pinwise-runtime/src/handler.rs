//! What a service implements.
//!
//! The loop calls a `Handler` for each input, and gives it a `Context` to act through.

use std::time::Instant;

use pinwise::{Completion, ConnectionId, Device, DeviceEvent, Error, Incoming, Result};

use crate::{Context, Message, Ready};

/// One worker's share of a service. Its methods run one at a time on the worker's thread, and must
/// not block. One handler serves all the cards of its thread: in a call about a connection or a
/// request, the context is on the card of that.
///
/// An error from a method that is about one connection closes that connection, and is the cause that
/// [`handle_closed`](Self::handle_closed) gets. An error from any other, or a panic, ends the runtime.
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait Handler: Send + 'static {
    /// What other threads submit through a [`Handle`](crate::Handle).
    type Command: Send + 'static;

    /// A peer that the [allow list](crate::RuntimeConfig::allow) admits asks to connect. Answer
    /// with [`Context::accept`], [`Context::reject`] or, for want of room, [`Context::refuse`].
    /// Dropping the request rejects it too. So an error rejects the peer, and closes the
    /// connections that this call made.
    fn handle_incoming(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        Ok(())
    }

    /// For a [server](crate::Runtime::serve) with several workers, a key from the request's private
    /// data. Requests with the same key go to the same worker, while a connection that was made for
    /// one of them lives, or its [`Affinity`](crate::Affinity). Only the first worker is asked.
    fn affinity(&self, incoming: &Incoming) -> Option<u128> {
        None
    }

    /// Whether a server's extra worker, which has had no connection for 5 s, may be
    /// [shut down](Self::handle_shutdown). By default it stays, as it may hold what the server needs.
    fn may_retire(&self) -> bool {
        false
    }

    /// The connection is up, and takes requests.
    fn handle_connected(&mut self, cx: &mut Context<'_>, connection: ConnectionId) -> Result<()> {
        Ok(())
    }

    /// Whether a [handshake](crate::RuntimeConfig::max_handshakes) lasts until
    /// [`Context::finish_handshake`], for a protocol that goes on with messages of its own. By default it
    /// ends when the connection is up.
    fn has_long_handshakes(&self) -> bool {
        false
    }

    /// A connection that draws on [`Receives`](crate::Receives) has been sent something. The buffer is
    /// posted again afterwards, unless it is [kept](Context::keep) or [detached](Context::detach).
    fn handle_message(&mut self, cx: &mut Context<'_>, message: &mut Message) -> Result<()> {
        Ok(())
    }

    /// A work request that the handler posted has completed (a WC), with success or an error.
    fn handle_completion(&mut self, cx: &mut Context<'_>, completion: Completion) -> Result<()> {
        Ok(())
    }

    /// The send queue has room again, after a post was refused.
    fn handle_writable(&mut self, cx: &mut Context<'_>, connection: ConnectionId) -> Result<()> {
        Ok(())
    }

    /// [`Context::grant`] left this connection with no credit, and would now give one.
    fn handle_credit(&mut self, cx: &mut Context<'_>, connection: ConnectionId) -> Result<()> {
        Ok(())
    }

    /// The connection has ended, or has failed to come up. This comes once for each that
    /// [`Context::create`] made, unless the worker ends first. [`Worker::info`](pinwise::Worker::info)
    /// still knows it, and loans that are revoked here still come back.
    fn handle_closed(&mut self, cx: &mut Context<'_>, connection: ConnectionId, cause: Error) {}

    /// A port's state or addresses have changed, on the card that the context is on.
    fn handle_device(&mut self, cx: &mut Context<'_>, event: DeviceEvent) -> Result<()> {
        Ok(())
    }

    /// A card has failed or was removed, and each of its connections has had
    /// [`handle_closed`](Self::handle_closed). Requests that it never completed are gone with it.
    ///
    /// To carry on with the other cards, drop all that was made from this one, which the kernel may be
    /// waiting for, and return `Ok`. By default the runtime ends. It always does, without this call,
    /// if its endpoint was made from this one `Device`.
    fn handle_device_lost(
        &mut self,
        cx: &mut Context<'_>,
        device: &Device,
        cause: Error,
    ) -> Result<()> {
        Err(cause)
    }

    /// A [timer](Context::set_timer) is due.
    fn handle_timer(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        Ok(())
    }

    /// A [watched](Context::watch) descriptor is ready, or was when the turn began.
    fn handle_ready(&mut self, cx: &mut Context<'_>, token: u64, ready: Ready) -> Result<()> {
        Ok(())
    }

    /// A [waker](Context::waker) has been woken, once or more.
    fn handle_wake(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        Ok(())
    }

    /// Another thread has submitted this.
    fn handle_command(&mut self, cx: &mut Context<'_>, command: Self::Command) -> Result<()> {
        Ok(())
    }

    /// While this is false, commands stay in their queue, and submitters wait once it is full.
    fn wants_commands(&self) -> bool {
        true
    }

    /// A turn that had other inputs is over: the time to send one acknowledgement for many messages.
    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        Ok(())
    }

    /// The runtime is shutting down. Listeners are closed and new commands are refused; everything
    /// else goes on until the handler [is drained](Self::is_drained) and its loans are back, or
    /// `deadline` comes.
    fn handle_shutdown(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Result<()> {
        Ok(())
    }

    /// Whether a shutdown has no more work to wait for, loans aside. Sends that have not completed
    /// by then may be lost.
    fn is_drained(&self) -> bool {
        true
    }
}
