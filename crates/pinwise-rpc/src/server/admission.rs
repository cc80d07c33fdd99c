//! Which clients and calls there is memory for. It does no I/O.

use pinwise::{ByteSize, Error, ErrorKind, Result};

/// What connections must leave of a limit for calls, unless that is more than half of it.
const KEPT_FOR_CALLS: usize = 8 << 20;
/// More than this in progress makes nothing faster.
const MOST_IN_PROGRESS: usize = 256 << 20;

/// What one limit left the server when it started.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    /// The limit, as an error names it, and how to raise it.
    pub(super) name: &'static str,
    pub(super) help: &'static str,
    pub(super) bytes: usize,
    /// What an idle connection takes of it.
    pub(super) each: usize,
}

impl Room {
    fn check_newcomer(&self, connections: usize) -> Result<()> {
        let kept = KEPT_FOR_CALLS.min(self.bytes / 2);
        if (connections + 1) * self.each <= self.bytes - kept {
            return Ok(());
        }
        let [bytes, kept, each] = [self.bytes, kept, self.each].map(ByteSize::from);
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
    budget: Room,
    locked: Room,
    /// Calls up to this cost always start: credits bound those.
    free: usize,
    pub(super) connections: usize,
    held: usize,
}

impl Admission {
    pub(super) fn new(budget: Room, locked: Room, free: usize) -> Self {
        Self { budget, locked, free, connections: 0, held: 0 }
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
    /// A connection gets a quarter of the limit. Its first large call may go half as far again beyond
    /// the limit, so that others, however slow, leave it room.
    pub(super) fn has_room(&self, own: usize, cost: usize) -> bool {
        let limit = self.limit(self.connections);
        let is_little = |held| held <= 4 * self.free;
        match is_little(own) {
            _ if cost <= self.free => true,
            true => is_little(self.held) || self.held + cost <= limit + limit / 2,
            false => own + cost <= limit / 4 && self.held + cost <= limit,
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

    fn room(bytes: usize, each: usize) -> Room {
        Room { name: "limit", help: "raise it", bytes, each }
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
