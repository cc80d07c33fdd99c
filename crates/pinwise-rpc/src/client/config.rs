//! The settings of a client.
//!
//! It also derives the sizes of the client's QP, which `plan` uses too.

use std::time::Duration;

use pinwise::{ConnectionConfig, Demand, Device, Error, Features, Inline, Pool, Result};
use pinwise_runtime::RuntimeConfig;

use crate::{
    Auth, DEFAULT_MAX_MESSAGE, MOST_CREDITS, check_max_message,
    send::MAX_INLINE_DATA,
    wire::private_data::{Thresholds, check_inline},
};

/// The settings of a [`Client`](crate::Client).
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientConfig {
    pub(super) auth: Auth,
    pub(super) inline: Thresholds,
    pub(super) depth: u32,
    pub(super) max_message: usize,
    pub(super) timeout: Duration,
    pub(super) connect_timeout: Duration,
    pub(super) invalidation: bool,
    pub(super) pool: Option<Pool>,
    pub(super) protocol: &'static str,
    pub(super) runtime: RuntimeConfig,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            auth: Auth::None,
            inline: Thresholds::DEFAULT,
            depth: 64,
            max_message: DEFAULT_MAX_MESSAGE,
            timeout: Duration::from_secs(60),
            connect_timeout: Duration::from_secs(10),
            invalidation: true,
            pool: None,
            protocol: "rpc",
            runtime: RuntimeConfig::new().max_commands(128),
        }
    }
}

impl ClientConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Who its calls say that they are from; nobody by default.
    pub fn auth(self, auth: Auth) -> Self {
        Self { auth, ..self }
    }

    /// The longest message that it sends or receives without chunks, if the server agrees: 1 to 256
    /// KiB. By default it is 4 KiB for calls and 8 KiB for replies. Each call in flight holds one buffer
    /// of this size for its reply.
    pub fn inline_size(self, bytes: usize) -> Self {
        Self { inline: Thresholds::both(bytes), ..self }
    }

    /// The most calls in flight, if the server grants that many credits: 1 to 1024, and 64 by default.
    /// The queues are sized for it.
    pub fn depth(self, calls: u32) -> Self {
        Self { depth: calls, ..self }
    }

    /// The longest call or reply that the server handles; by default [`DEFAULT_MAX_MESSAGE`]. The
    /// protocol has no way to ask. A call that is longer, or expects a longer reply, is refused
    /// unsent.
    pub fn max_message(self, bytes: usize) -> Self {
        Self { max_message: bytes, ..self }
    }

    /// The name under which its [traffic](pinwise_runtime::traffic) is counted; `rpc` by default.
    pub fn protocol(self, name: &'static str) -> Self {
        Self { protocol: name, ..self }
    }

    /// How long a call may take in all, with any reconnecting; 60 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long one attempt to connect may take; 10 s by default.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: timeout, ..self }
    }

    /// Whether to let the server's reply invalidate a call's rkey (Send with Invalidate), which
    /// saves a work request. By default it may wherever that is safe: on a device with type-2
    /// windows.
    #[doc(alias("IBV_WR_SEND_WITH_INV"))]
    pub fn remote_invalidation(self, allowed: bool) -> Self {
        Self { invalidation: allowed, ..self }
    }

    /// Takes its buffers from this pool, so that several clients can share one. By default it makes its
    /// own, as it does on a card with whose default domain this pool is not registered.
    pub fn pool(self, pool: &Pool) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    /// The settings of its thread, such as how long it spins and on which core. It shares that only
    /// with clients that agree in those.
    pub fn runtime(self, runtime: RuntimeConfig) -> Self {
        Self { runtime, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(1..=MOST_CREDITS).contains(&self.depth) {
            return Err(Error::invalid_input(format!(
                "the depth is {}, and must be from 1 to {MOST_CREDITS}",
                self.depth
            )));
        }
        check_inline(self.inline.call)?;
        check_max_message(self.max_message)
    }

    /// Work requests end long before their call does, so they take turns in the send queue. A device's
    /// queue is most of an idle client's memory, and by default it has 32 entries. One that moves data
    /// only while the program runs sends whole batches, and needs room for them.
    pub(crate) fn demand(&self, device: &Device) -> Demand {
        let chunks = "opening and closing chunks";
        let demand = Demand::new(self.depth).receives("reply", 1);
        if device.supports(Features::HOST_PROGRESS) {
            demand.sends("call", 1).extra_sends(chunks, 56)
        } else {
            demand.extra_sends("calls on the wire", self.depth.div_ceil(4)).extra_sends(chunks, 14)
        }
    }

    pub(crate) fn connection(&self, device: &Device) -> ConnectionConfig {
        let config = ConnectionConfig::new().connect_timeout(self.connect_timeout);
        // At the default depth, more than the default inline size would double mlx5's ring.
        if device.supports(Features::PINS_MEMORY) {
            return config;
        }
        config.inline(Inline::UpTo(MAX_INLINE_DATA))
    }

    pub(crate) fn sizes(&self) -> (u32, usize) {
        (self.depth, self.inline.reply)
    }
}
