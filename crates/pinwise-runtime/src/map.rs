//! What a handler keeps for each connection.
//!
//! A worker numbers its connections densely and reuses the numbers, so the low bits of a number serve
//! as its place in a table. But a handler may have only a few of a shared worker's numbers, and the
//! same number from each of several cards. So the table is sized by its entries, and those with the
//! same place are chained.

use pinwise::ConnectionId;
use slab::Slab;

const NONE: u32 = u32::MAX;

/// A value for each of one handler's connections, on whichever cards, found with no hashing. A
/// connection that has ended is never taken for the one that has its [index](ConnectionId::index) now.
///
/// Insert when the connection is [created](crate::Context::create), and remove in
/// [`handle_closed`](crate::Handler::handle_closed).
#[derive(Debug)]
pub struct ConnectionMap<T> {
    /// The first entry of each chain. Its length is 0 or a power of two.
    heads: Vec<u32>,
    entries: Slab<Entry<T>>,
}

#[derive(Debug)]
struct Entry<T> {
    id: ConnectionId,
    next: u32,
    value: T,
}

impl<T> Default for ConnectionMap<T> {
    fn default() -> Self {
        Self { heads: Vec::new(), entries: Slab::new() }
    }
}

impl<T> ConnectionMap<T> {
    #[inline]
    fn place(&self, connection: ConnectionId) -> usize {
        connection.index() & self.heads.len().wrapping_sub(1)
    }

    #[inline]
    fn find(&self, connection: ConnectionId) -> Option<usize> {
        let mut at = *self.heads.get(self.place(connection))? as usize;
        loop {
            let entry = self.entries.get(at)?;
            if entry.id == connection {
                return Some(at);
            }
            at = entry.next as usize;
        }
    }

    /// Sets a connection's value.
    pub fn insert(&mut self, connection: ConnectionId, value: T) {
        if let Some(old) = self.get_mut(connection) {
            *old = value;
            return;
        }
        if self.entries.len() == self.heads.len() {
            self.grow();
        }
        let place = self.place(connection);
        let entry = Entry { id: connection, next: self.heads[place], value };
        self.heads[place] = self.entries.insert(entry) as u32;
    }

    #[cold]
    fn grow(&mut self) {
        let size = (2 * self.heads.len()).max(1);
        // Exactly, as a client has one connection and its value may be large.
        self.entries.reserve_exact(size - self.entries.len());
        self.heads = vec![NONE; size];
        for (at, entry) in &mut self.entries {
            let head = &mut self.heads[entry.id.index() & (size - 1)];
            entry.next = *head;
            *head = at as u32;
        }
    }

    /// A connection's value.
    #[inline]
    pub fn get(&self, connection: ConnectionId) -> Option<&T> {
        self.find(connection).map(|at| &self.entries[at].value)
    }

    /// A connection's value, to change.
    #[inline]
    pub fn get_mut(&mut self, connection: ConnectionId) -> Option<&mut T> {
        self.find(connection).map(|at| &mut self.entries[at].value)
    }

    /// Takes a connection's value out.
    pub fn remove(&mut self, connection: ConnectionId) -> Option<T> {
        let at = self.find(connection)?;
        let removed = self.entries.remove(at);
        let place = self.place(connection);
        let mut link = &mut self.heads[place];
        while *link as usize != at {
            let next = *link as usize;
            link = &mut self.entries[next].next;
        }
        *link = removed.next;
        Some(removed.value)
    }

    /// How many connections have a value.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether none has.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Every value.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|(_, entry)| &entry.value)
    }

    /// Every value, to change.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().map(|(_, entry)| &mut entry.value)
    }
}
