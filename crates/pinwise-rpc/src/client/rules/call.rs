//! A call, as the client's rules know it.
//!
//! The rules never look into a call's message or its loans. They only decide how long each is kept.

use std::time::{Duration, Instant};

use pinwise_runtime::time::after;

/// The types that a driver puts in its calls.
pub(crate) trait Parts {
    /// Where a call's outcome goes.
    type Caller;
    /// What is sent. It is kept until the reply, so that it can be sent again.
    type Message;
    /// The memory that one sending lends to the server. Dropping it revokes that.
    type Loans;

    /// Whether the caller has given up.
    fn has_left(caller: &Self::Caller) -> bool;
}

/// What a caller has asked for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) xid: u32,
    pub(crate) timeout: Duration,
    pub(crate) at_most_once: bool,
}

/// A call, from its submission until the server can no longer reach its memory.
pub(crate) struct Call<P: Parts> {
    pub(crate) terms: Terms,
    /// `None` once the caller has been told.
    pub(crate) caller: Option<P::Caller>,
    pub(crate) message: P::Message,
    /// What it has lent on the present connection.
    pub(crate) loans: Option<P::Loans>,
    /// When the rules took it in.
    pub(crate) began: Instant,
    /// How often it has been sent.
    pub(super) attempts: u32,
}

impl<P: Parts> Call<P> {
    #[inline]
    pub(super) fn deadline(&self) -> Instant {
        after(self.began, self.terms.timeout)
    }

    /// Whether the server may have run it twice.
    pub(crate) fn was_resent(&self) -> bool {
        self.attempts > 1
    }

    /// Whether nobody waits for it any more.
    #[inline]
    pub(super) fn is_abandoned(&self) -> bool {
        self.caller.as_ref().is_none_or(P::has_left)
    }
}

/// An answered call whose reply cannot be read yet, as the server could still change it.
pub(super) struct Revoking<P: Parts> {
    /// Unlike an XID, it is never that of two calls at once.
    pub(super) tag: u32,
    /// The revocations that have not completed.
    pub(super) awaited: u32,
    pub(super) call: Call<P>,
}
