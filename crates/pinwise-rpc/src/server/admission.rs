//! Which clients and calls there is memory for. It does no I/O.

use pinwise::{ByteSize, Error, ErrorKind, Result};

/// What connections must leave of a limit for calls, unless that is more than half of it.
const KEPT_FOR_CALLS: usize = 8 << 20;
/// More than this in progress makes nothing faster.
const MOST_IN_PROGRESS: usize = 256 << 20;

/// In longest messages: a call and its reply, for a slow client and for another, and the rest.
const LEAST_BUDGET: usize = 6;
/// In longest messages: one call, its reply, and the rest. The locked-memory limit is often not the
/// user's to raise, so there large calls go one at a time before the server refuses to start.
const LEAST_LOCKED: usize = 3;

/// What one limit left the server when it started.
#[derive(Clone, Copy, Debug)]
pub(super) struct MemoryLimit {
    /// The limit, as an error names it, and how to raise it.
    pub(super) name: &'static str,
    pub(super) help: &'static str,
    pub(super) bytes: usize,
    /// What an idle connection takes of it.
    pub(super) each: usize,
    /// What the longest call and its reply take of it.
    pub(super) one_call: usize,
}

impl MemoryLimit {
    /// Fails unless it holds this many messages of the `longest` size.
    fn check_start(&self, messages: usize, longest: usize) -> Result<()> {
        if self.bytes >= messages * longest {
            return Ok(());
        }
        let message = format!(
            "cannot serve RPC: calls of up to {} need a {} of {}, and {} is free",
            ByteSize::from(longest),
            self.name,
            ByteSize::from(messages * longest),
            ByteSize::from(self.bytes)
        );
        Err(Error::new(ErrorKind::SystemLimit, message).with_help(self.help))
    }

    fn check_newcomer(&self, connections: usize) -> Result<()> {
        let kept = KEPT_FOR_CALLS.min(self.bytes / 2).max(self.one_call).min(self.bytes);
        if (connections + 1) * self.each <= self.bytes - kept {
            return Ok(());
        }
        let bytes = ByteSize::from(self.bytes);
        let kept = ByteSize::from(kept);
        let each = ByteSize::from(self.each);
        let message = format!(
            "cannot take another client: {connections} connections take {each} each, and {kept} of the \
             {} of {bytes} is kept for their calls",
            self.name
        );
        Err(Error::new(ErrorKind::OverBudget, message).with_help(self.help))
    }

    fn left_by(&self, connections: usize) -> usize {
        self.bytes.saturating_sub(connections.saturating_mul(self.each))
    }
}

/// Keeps the calls in progress within a part of the budget and of the locked-memory limit, so that each
/// has room to finish. A call's *cost* is the size of its chunks.
#[derive(Clone, Debug)]
pub(crate) struct Admission {
    budget: MemoryLimit,
    locked: MemoryLimit,
    /// Calls up to this cost always start: credits bound those.
    free: usize,
    pub(super) connections: usize,
    /// The cost of all calls in progress.
    held: usize,
}

impl Admission {
    pub(super) fn new(budget: MemoryLimit, locked: MemoryLimit, free: usize) -> Self {
        Self { budget, locked, free, connections: 0, held: 0 }
    }

    /// Fails if either limit is too low for calls of up to `longest` bytes.
    pub(super) fn check_start(&self, longest: usize) -> Result<()> {
        self.budget.check_start(LEAST_BUDGET, longest)?;
        self.locked.check_start(LEAST_LOCKED, longest)
    }

    pub(super) fn check_newcomer(&self) -> Result<()> {
        self.budget.check_newcomer(self.connections)?;
        self.locked.check_newcomer(self.connections)
    }

    /// The cost that may be in progress: a third of what `connections` leave. Rounding to slots and
    /// arenas, busy clients' receives and a service's own copies take the rest.
    pub(crate) fn limit(&self, connections: usize) -> usize {
        let left = self.budget.left_by(connections).min(self.locked.left_by(connections));
        (left / 3).min(MOST_IN_PROGRESS)
    }

    pub(super) fn held(&self) -> usize {
        self.held
    }

    /// Whether a call of `cost` may start on a connection that holds `own`.
    ///
    /// A connection gets a quarter of the limit. Its first large call may take the total to 1.5 times
    /// the limit, so that others, however slow, leave it room. A call that would be the only large one
    /// always starts.
    pub(super) fn has_room(&self, own: usize, cost: usize) -> bool {
        let limit = self.limit(self.connections);
        let is_small = |held| held <= 4 * self.free;
        if cost <= self.free {
            true
        } else if is_small(own) {
            is_small(self.held) || self.held + cost <= limit + limit / 2
        } else {
            own + cost <= limit / 4 && self.held + cost <= limit
        }
    }

    /// Whether a connection whose calls have `own` bytes of chunk lists may add `more`, when all
    /// connections have `all`.
    ///
    /// Together they get a quarter of the limit, and one gets a sixteenth. A connection that has none
    /// may go on to a half, so that others leave it room.
    pub(super) fn has_room_for_lists(&self, own: usize, all: usize, more: usize) -> bool {
        let limit = self.limit(self.connections);
        if own == 0 {
            all == 0 || all + more <= limit / 2
        } else {
            own + more <= limit / 16 && all + more <= limit / 4
        }
    }

    pub(super) fn hold(&mut self, cost: usize) {
        self.held += cost;
    }

    pub(super) fn release(&mut self, cost: usize) {
        self.held -= cost;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(bytes: usize, each: usize) -> MemoryLimit {
        MemoryLimit { name: "limit", help: "raise it", bytes, each, one_call: 0 }
    }

    #[test]
    fn a_low_locked_memory_limit_serves_one_large_call_at_a_time() {
        let locked = |bytes| MemoryLimit { one_call: 2200, ..room(bytes, 100) };
        let mut admission = Admission::new(room(1 << 30, 100), locked(3000), 10);
        admission.check_start(1000).unwrap();
        while admission.check_newcomer().is_ok() {
            admission.connections += 1;
        }
        assert_eq!(admission.connections, 8);
        assert!(admission.has_room(0, 2000));
        admission.hold(1000);
        assert!(!admission.has_room(0, 1000));
        assert!(Admission::new(room(1 << 30, 100), locked(2999), 10).check_start(1000).is_err());
    }

    #[test]
    fn the_locked_memory_limit_paces_calls_and_counts_only_what_connections_pin() {
        let mut admission = Admission::new(room(1 << 30, 100), room(3000, 20), 10);
        assert_eq!(admission.limit(0), 1000);
        while admission.check_newcomer().is_ok() {
            admission.connections += 1;
        }
        assert_eq!((admission.connections, admission.limit(75)), (75, 500));
    }

    #[test]
    fn one_connection_cannot_take_it_all() {
        let mut admission = Admission::new(room(3000, 100), room(usize::MAX, 0), 10);
        assert!(admission.has_room(0, 5000));
        admission.hold(200);
        assert!(admission.has_room(200, 50) && !admission.has_room(200, 51));
        assert!(admission.has_room(0, 1300) && !admission.has_room(0, 1301));
        admission.hold(800);
        assert!(
            admission.has_room(100, 10)
                && !admission.has_room(100, 11)
                && admission.has_room(0, 500)
        );
    }

    #[test]
    fn connections_leave_room_for_calls() {
        let mut admission = Admission::new(room(3000, 100), room(usize::MAX, 0), 10);
        while admission.check_newcomer().is_ok() {
            admission.connections += 1;
        }
        assert_eq!((admission.connections, admission.limit(15)), (15, 500));
    }
}
