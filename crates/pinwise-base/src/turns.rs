//! Taking turns by bytes, so that one connection's megabytes do not stand before another's 100 bytes.
//!
//! It has no clock and does no I/O. `soft` schedules its sockets with it, and the transports their
//! calls.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    mem,
};

/// A turn ends once it has moved this many bytes, and its connection then counts as bulk.
pub const QUANTUM: usize = 64 << 10;
/// What the bulk connections may move together in one round.
const ROUND: usize = 256 << 10;

/// What names a connection to [`Turns`].
pub trait TurnKey: Copy + Ord {
    /// A small number, which few other connections have at the same time.
    fn index(self) -> usize;
}

impl TurnKey for usize {
    #[inline]
    fn index(self) -> usize {
        self
    }
}

/// A connection that waits for a turn, has one, or is bulk. Nothing is kept of any other.
#[derive(Debug)]
struct Entry<K> {
    key: K,
    is_queued: bool,
    /// The virtual time at which its last turn ended, if that moved a whole quantum.
    finish: Option<u64>,
}

/// The order in which one thread serves the connections that have work.
///
/// A *round* is the calls of [`pop`](Self::pop) up to the one that returns `None`. Between rounds the
/// caller looks for new input. In a round every light connection has one turn, first. Then bulk
/// connections have turns until they have moved 256 KiB together, the one that has had fewest bytes
/// first (start-time fair queueing). A turn lasts for 64 KiB, or for one item if that is larger.
///
/// ```
/// # use pinwise_base::turns::Turns;
/// let mut queues = [vec![1 << 20; 4], vec![100]];
/// let mut turns = Turns::<usize>::default();
/// turns.push(0);
/// turns.push(1);
/// while let Some(connection) = turns.pop() {
///     while turns.has_room() && let Some(len) = queues[connection].pop() {
///         turns.spend(len);
///     }
///     if !queues[connection].is_empty() {
///         turns.push(connection);
///     }
/// }
/// assert!(queues[1].is_empty() && !turns.is_empty());
/// ```
#[derive(Debug)]
pub struct Turns<K> {
    /// By their keys' index.
    entries: Vec<Vec<Entry<K>>>,
    /// Both queues may still have keys that were removed.
    light: VecDeque<K>,
    /// By the virtual time at which each may start.
    bulk: BinaryHeap<Reverse<(u64, K)>>,
    /// Counts in the bytes that one bulk connection has had. It is the start of the latest bulk turn.
    virtual_time: u64,
    /// Whose turn it is.
    current: Option<K>,
    spent_in_turn: usize,
    /// None between rounds.
    round: Option<Round>,
}

#[derive(Clone, Copy, Debug)]
struct Round {
    /// One that is pushed during a round waits for the next, which bounds this one.
    light_left: usize,
    bulk_spent: usize,
}

impl<K: TurnKey> Default for Turns<K> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            light: VecDeque::new(),
            bulk: BinaryHeap::new(),
            virtual_time: 0,
            current: None,
            spent_in_turn: 0,
            round: None,
        }
    }
}

impl<K: TurnKey> Turns<K> {
    /// No connection has work.
    pub fn new() -> Self {
        Self::default()
    }

    /// What it keeps for one connection. A ring's spare room comes to be touched, so its entry counts
    /// twice. A list's does not.
    pub const BYTES_EACH: usize =
        size_of::<(Vec<Entry<K>>, [K; 2], (u64, K))>() + size_of::<Entry<K>>() + 16;

    /// Makes room for `connections` whose indices count from 0, so that their turns allocate nothing.
    pub fn reserve(&mut self, connections: usize) {
        self.grow(connections);
        self.light.reserve(connections);
        self.bulk.reserve(connections);
    }

    #[cold]
    fn grow(&mut self, indices: usize) {
        self.entries.resize_with(indices.max(self.entries.len()), || Vec::with_capacity(1));
    }

    /// Notes that a connection has work, unless that is known. In its own turn, that ends the turn.
    #[inline]
    pub fn push(&mut self, key: K) {
        if self.current == Some(key) {
            self.end_turn();
        }
        if key.index() >= self.entries.len() {
            self.grow(key.index() + 1);
        }
        let entries = &mut self.entries[key.index()];
        let finish = match entries.iter_mut().find(|entry| entry.key == key) {
            Some(Entry { is_queued: true, .. }) => return,
            Some(entry) => {
                entry.is_queued = true;
                entry.finish
            }
            None => {
                entries.push(Entry { key, is_queued: true, finish: None });
                None
            }
        };
        match finish {
            // Time that it spent idle earns it nothing.
            Some(finish) => self.bulk.push(Reverse((finish.max(self.virtual_time), key))),
            None => self.light.push_back(key),
        }
    }

    /// Forgets a connection that has ended.
    #[inline]
    pub fn remove(&mut self, key: K) {
        if let Some(entries) = self.entries.get_mut(key.index())
            && let Some(at) = entries.iter().position(|entry| entry.key == key)
        {
            entries.swap_remove(at);
        }
        self.current.take_if(|current| *current == key);
    }

    #[inline]
    fn entry(&mut self, key: K) -> Option<&mut Entry<K>> {
        self.entries[key.index()].iter_mut().find(|entry| entry.key == key)
    }

    /// Starts the next turn, and says whose it is. `None` ends the round: unless it
    /// [is empty](Self::is_empty), come back without sleeping.
    #[inline]
    pub fn pop(&mut self) -> Option<K> {
        self.end_turn();
        loop {
            let Some(key) = self.next_in_round() else {
                self.round = None;
                return None;
            };
            if self.entry(key).is_some_and(|entry| mem::take(&mut entry.is_queued)) {
                self.current = Some(key);
                self.spent_in_turn = 0;
                return Some(key);
            }
        }
    }

    #[inline]
    fn next_in_round(&mut self) -> Option<K> {
        let round = self.round.get_or_insert(Round { light_left: self.light.len(), bulk_spent: 0 });
        if round.light_left > 0 {
            round.light_left -= 1;
            return self.light.pop_front();
        }
        if round.bulk_spent >= ROUND {
            return None;
        }
        let Reverse((start, key)) = self.bulk.pop()?;
        self.virtual_time = start;
        Some(key)
    }

    #[inline]
    fn end_turn(&mut self) {
        let Some(key) = self.current.take() else { return };
        if self.has_room() {
            return self.remove(key);
        }
        let finish = self.virtual_time + self.spent_in_turn as u64;
        if let Some(entry) = self.entry(key) {
            entry.finish = Some(finish);
        }
        if let Some(round) = &mut self.round {
            round.bulk_spent += self.spent_in_turn;
        }
    }

    /// Whether the present turn may take another item, of any size.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.spent_in_turn < QUANTUM
    }

    /// Counts bytes against the present turn.
    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.spent_in_turn = self.spent_in_turn.saturating_add(bytes);
    }

    /// Whether no connection waits for a turn.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.light.is_empty() && self.bulk.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One round, in which each connection has endless items of its size. Returns the turns taken.
    fn round(turns: &mut Turns<usize>, sizes: &[usize], moved: &mut [usize]) -> Vec<usize> {
        let mut order = Vec::new();
        while let Some(key) = turns.pop() {
            order.push(key);
            while turns.has_room() {
                turns.spend(sizes[key]);
                moved[key] += sizes[key];
            }
            turns.push(key);
        }
        order
    }

    #[test]
    fn busy_connections_move_equal_bytes_whatever_their_items() {
        let sizes = [1 << 20, 100_000, 4096, 1 << 20];
        let mut moved = [0; 4];
        let mut turns = Turns::new();
        for key in 0..sizes.len() {
            turns.push(key);
        }
        for _ in 0..1000 {
            round(&mut turns, &sizes, &mut moved);
        }
        let least = moved.iter().min().unwrap();
        let most = moved.iter().max().unwrap();
        assert!(*least > 100 << 20 && most - least <= 2 << 20, "{moved:?}");
    }

    #[test]
    fn a_light_connection_goes_first_and_a_round_has_one_large_item() {
        let sizes = [1 << 20; 8];
        let mut turns = Turns::new();
        for key in 0..8 {
            turns.push(key);
        }
        round(&mut turns, &sizes, &mut [0; 8]);
        for _ in 0..100 {
            turns.push(8);
            assert_eq!(turns.pop(), Some(8));
            turns.spend(100);
            assert_eq!(round(&mut turns, &sizes, &mut [0; 8]).len(), 1);
        }
    }

    #[test]
    fn a_round_ends_although_a_connection_keeps_pushing_itself() {
        let mut turns = Turns::new();
        turns.push(3);
        turns.push(3);
        assert_eq!(turns.pop(), Some(3));
        turns.push(3);
        assert_eq!(turns.pop(), None);
        assert!(!turns.is_empty());
    }

    #[test]
    fn a_removed_connection_has_no_turn() {
        let mut turns = Turns::new();
        turns.push(0);
        turns.push(1);
        turns.remove(0);
        assert_eq!([turns.pop(), turns.pop()], [Some(1), None]);
        assert!(turns.is_empty());
    }
}
