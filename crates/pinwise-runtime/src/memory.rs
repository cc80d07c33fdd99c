//! A handler's waits for memory.

use pinwise::Budget;

use crate::Context;

/// Waiting for memory.
impl Context<'_> {
    /// Has [`handle_wake`](crate::Handler::handle_wake) called with `token` once `budget` may have room.
    pub fn wait_for_memory(&mut self, _budget: &Budget, token: u64) {
        self.waker(token).wake();
    }
}
