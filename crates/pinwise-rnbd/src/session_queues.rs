//! The jobs that wait for an export's threads, in the order in which they are to start.
//!
//! Each session has a queue, and the sessions take turns by bytes. So a small read does not wait behind
//! the hundreds of large ones that another session has in flight.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    sync::atomic::{AtomicU64, Ordering},
};

use pinwise_runtime::{TurnKey, Turns};

/// Any job costs a disk about as much as this many bytes.
const LEAST_COST: usize = 4096;
/// Only a discard, a zeroing or a map is longer than this, and those move no data.
const MOST_COST: usize = 1 << 20;

/// Tells a session from all others, on any worker. Each default is a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SessionKey(u64);

impl Default for SessionKey {
    fn default() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(MADE.fetch_add(1, Ordering::Relaxed))
    }
}

impl TurnKey for SessionKey {
    fn index(self) -> usize {
        (self.0 % 64) as usize
    }
}

pub(crate) struct SessionQueues<T> {
    /// Each job with its bytes. A session is here while it has jobs, or the turn.
    queues: HashMap<SessionKey, VecDeque<(T, usize)>>,
    turns: Turns<SessionKey>,
    current: Option<SessionKey>,
    len: usize,
}

impl<T> Default for SessionQueues<T> {
    fn default() -> Self {
        Self { queues: HashMap::new(), turns: Turns::new(), current: None, len: 0 }
    }
}

impl<T> SessionQueues<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn push(&mut self, session: SessionKey, job: T, bytes: usize) {
        let entry = self.queues.entry(session);
        if let Entry::Vacant(_) = entry {
            self.turns.push(session);
        }
        entry.or_default().push_back((job, bytes));
        self.len += 1;
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        while self.len > 0 {
            if let Some(session) = self.current
                && let Entry::Occupied(mut queue) = self.queues.entry(session)
            {
                if self.turns.has_room()
                    && let Some((job, bytes)) = queue.get_mut().pop_front()
                {
                    self.turns.spend(bytes.clamp(LEAST_COST, MOST_COST));
                    self.len -= 1;
                    return Some(job);
                }
                if queue.get().is_empty() {
                    queue.remove();
                    self.turns.remove(session);
                } else {
                    self.turns.push(session);
                }
            }
            // None ends a round, and the next call begins another.
            self.current = self.turns.pop();
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn a_small_job_passes_others_backlogs_and_each_session_keeps_its_order() {
        let sessions = [(); 3].map(|()| SessionKey::default());
        let mut queues = SessionQueues::default();
        for (session, &key) in sessions[..2].iter().enumerate() {
            for number in 0..100 {
                queues.push(key, (session, number), 124 << 10);
            }
        }
        let mut order = Vec::from_iter((0..10).filter_map(|_| queues.pop()));
        queues.push(sessions[2], (2, 0), 4096);
        order.extend(iter::from_fn(|| queues.pop()));

        assert!(order[10..14].contains(&(2, 0)), "{order:?}");
        assert_eq!(order[..100].iter().filter(|job| job.0 == 0).count(), 50);
        for session in 0..2 {
            assert!(order.iter().filter(|job| job.0 == session).map(|job| job.1).eq(0..100));
        }
        assert!(queues.is_empty() && queues.queues.len() <= 1);
    }
}
