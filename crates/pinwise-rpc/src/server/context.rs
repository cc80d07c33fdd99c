//! What a service can do on its worker's thread.
//!
//! It is the part of the runtime's context that cannot disturb the server's own connections and
//! timers.

use std::{net::SocketAddr, os::fd::AsFd, task::Waker, time::Instant};

use pinwise::{Pool, Result};
use pinwise_runtime::Ready;

use super::{Peer, driver::Wake};

/// A [`Service`](crate::Service)'s access to its worker's thread, for timers and I/O of its own.
///
/// A `token` is any number of the service's choosing, which comes back with the input that it names.
// The server's own tokens lie above those of 32 bits.
#[derive(Debug)]
pub struct Context<'a>(pinwise_runtime::Context<'a>);

impl<'a> Context<'a> {
    #[inline]
    pub(super) fn of(cx: &'a mut pinwise_runtime::Context<'_>) -> Self {
        Self(cx.reborrow())
    }

    /// When the present batch of inputs began. It costs no reading of the clock.
    #[inline]
    pub fn now(&self) -> Instant {
        self.0.now()
    }

    /// The address at which a client has reached this server. It is known from the client's first call
    /// until its connection ends.
    pub fn local_addr(&mut self, peer: &Peer) -> Option<SocketAddr> {
        let id = peer.connection();
        self.0.on_connection(id)?.worker().info(id).ok()?.local_addr
    }

    /// Has [`timer`](crate::Service::timer) called no later than `deadline`. However often this is
    /// asked, a token has one timer, for the earliest deadline since it last fired.
    #[inline]
    pub fn set_timer_by(&mut self, deadline: Instant, token: u32) {
        self.0.set_timer_by(deadline, token.into());
    }

    /// A waker with which any thread has [`woken`](crate::Service::woken) called.
    pub fn waker(&self, token: u32) -> Waker {
        self.0.waker(Wake::Service(token).token())
    }

    /// Has [`woken`](crate::Service::woken) called once the budget of a client's
    /// [pool](Peer::pool) may have room, after it has refused something.
    pub fn wait_for_memory(&mut self, pool: &Pool, token: u32) {
        self.0.wait_for_memory(pool.owner().budget(), Wake::Service(token).token());
    }

    /// Has [`ready`](crate::Service::ready) called for as long as a non-blocking descriptor is ready for
    /// what is `wanted`. A second call changes its token and what is wanted.
    pub fn watch(&mut self, descriptor: impl AsFd, token: u32, wanted: Ready) -> Result<()> {
        self.0.watch(descriptor, token.into(), wanted)
    }

    /// Stops watching a descriptor, as closing its last copy does. Its token may come once more in the
    /// present batch.
    pub fn unwatch(&mut self, descriptor: impl AsFd) -> Result<()> {
        self.0.unwatch(descriptor)
    }
}
