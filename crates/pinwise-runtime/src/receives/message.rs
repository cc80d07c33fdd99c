//! Received buffers, on their way through a handler and back.
//!
//! A `Message` stays on the worker's thread. A `Kept` may go to any thread, and comes back through
//! a locked list that the worker empties.

use std::{
    fmt, mem,
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex},
};

use pinwise::{Buffer, Completion, ConnectionId, Error, Operation, Result, Status};
use pinwise_base::sync::lock;

use super::Membership;
use crate::inbox::Inbox;

/// What a peer sent into a pool's receive. It reads as the bytes that arrived, which are none for a
/// write with immediate data.
#[derive(Debug)]
pub struct Message {
    completion: Completion,
    membership: Membership,
    /// None once it is kept. After it is detached, its replacement.
    pub(super) buffer: Option<Buffer>,
    pub(super) taken: bool,
}

impl Message {
    pub(crate) fn is_receive(completion: &Completion) -> bool {
        matches!(completion.operation(), Operation::Receive | Operation::ReceiveWrite)
    }

    pub(crate) fn new(mut completion: Completion, membership: Membership) -> Self {
        Self { buffer: completion.take_buffer(), completion, membership, taken: false }
    }

    /// The connection that it came on.
    #[inline]
    pub fn connection(&self) -> ConnectionId {
        self.completion.connection()
    }

    /// Its work completion (WC), with the operation, the immediate data and the invalidated rkey.
    #[inline]
    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    pub(crate) fn membership(&self) -> Membership {
        self.membership
    }

    pub(crate) fn succeeded(&self) -> bool {
        self.completion.status() == Status::Success
    }

    pub(super) fn check_whole(&self) -> Result<()> {
        if self.taken {
            Err(Error::invalid_input("the message's buffer was taken already"))
        } else {
            Ok(())
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

/// Where kept buffers wait for their worker, each with its member's place.
pub(super) struct Returns {
    buffers: Mutex<Vec<(usize, Buffer)>>,
    inbox: Arc<Inbox>,
}

impl Returns {
    pub(super) fn new(inbox: &Arc<Inbox>) -> Arc<Self> {
        Arc::new(Self { buffers: Mutex::default(), inbox: inbox.clone() })
    }

    pub(super) fn swap(&self, empty: &mut Vec<(usize, Buffer)>) {
        mem::swap(&mut *lock(&self.buffers), empty);
    }
}

/// The bytes of a message that was [kept](crate::Context::keep). Dropping it, on any thread, gives the
/// buffer back to its pool.
pub struct Kept {
    pub(super) buffer: Option<Buffer>,
    pub(super) member: usize,
    pub(super) returns: Arc<Returns>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            lock(&self.returns.buffers).push((self.member, buffer));
        }
        self.returns.inbox.notify();
    }
}

impl Deref for Kept {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Kept {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kept").field("len", &self.len()).finish()
    }
}
