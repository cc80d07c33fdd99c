//! A worker's connections, by their indices.
//!
//! Each lies in a box of its own, so the table can remember by pointer the one that was last posted
//! to and the one that was last looked up. Reaching those takes one comparison. The `unsafe` code
//! keeps those pointers from outliving their boxes, and the interface is safe.

use std::{
    ops::{Index, IndexMut},
    ptr::NonNull,
};

use slab::Slab;

use super::{ConnectionId, connection::Conn};

/// A connection of the table, unless the id is [`ConnectionId::NONE`].
#[derive(Clone, Copy)]
struct Remembered {
    id: ConnectionId,
    conn: Option<NonNull<Conn>>,
}

const NOBODY: Remembered = Remembered { id: ConnectionId::NONE, conn: None };

// Invariant: each pointer is of a leaked box, which the table owns. Every reference to a connection
// is made from that pointer, and borrows the table.
pub(super) struct Conns {
    posting: Remembered,
    recent: Remembered,
    all: Slab<NonNull<Conn>>,
}

// SAFETY: it owns its connections, as a table of boxes would.
unsafe impl Send for Conns where Conn: Send {}

impl Conns {
    /// What a connection's entry takes, beside its box.
    pub(super) const ENTRY_BYTES: usize = 2 * size_of::<usize>();

    pub(super) fn new() -> Self {
        Self { posting: NOBODY, recent: NOBODY, all: Slab::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// Every index is below this.
    pub(super) fn capacity(&self) -> usize {
        self.all.capacity()
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.all.shrink_to_fit();
    }

    /// The index that the next connection gets.
    pub(super) fn vacant_key(&self) -> usize {
        self.all.vacant_key()
    }

    pub(super) fn insert(&mut self, conn: Conn) {
        self.all.insert(NonNull::from(Box::leak(Box::new(conn))));
    }

    pub(super) fn remove(&mut self, index: usize) {
        let conn = self.all.remove(index);
        for remembered in [&mut self.posting, &mut self.recent] {
            if remembered.conn == Some(conn) {
                *remembered = NOBODY;
            }
        }
        // SAFETY: the table has no pointer to it left.
        drop(unsafe { Box::from_raw(conn.as_ptr()) });
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&Conn> {
        // SAFETY: the invariant.
        self.all.get(index).map(|conn| unsafe { conn.as_ref() })
    }

    #[inline]
    pub(super) fn get_mut(&mut self, index: usize) -> Option<&mut Conn> {
        // SAFETY: the invariant.
        self.all.get_mut(index).map(|conn| unsafe { conn.as_mut() })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Conn> {
        // SAFETY: the invariant.
        self.all.iter().map(|(_, conn)| unsafe { conn.as_ref() })
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Conn> {
        // SAFETY: the invariant, and each box is met once.
        self.all.iter_mut().map(|(_, conn)| unsafe { conn.as_mut() })
    }

    #[inline]
    fn remember(&self, index: usize) -> Remembered {
        let Some(&conn) = self.all.get(index) else { return NOBODY };
        // SAFETY: the invariant.
        Remembered { id: unsafe { conn.as_ref() }.id, conn: Some(conn) }
    }

    /// Makes the connection at `index`, if any, the one that is [posted to](Self::posting).
    #[inline]
    pub(super) fn post_to(&mut self, index: usize) -> Option<&mut Conn> {
        self.posting = self.remember(index);
        self.get_mut(index)
    }

    #[inline(always)]
    pub(super) fn posting_id(&self) -> ConnectionId {
        self.posting.id
    }

    /// The connection that is posted to, if `id` names it.
    #[inline(always)]
    pub(super) fn posting(&mut self, id: ConnectionId) -> Option<&mut Conn> {
        debug_assert!(id != ConnectionId::NONE);
        // SAFETY: the invariant. No connection's id is `NONE`, and no other has a null pointer.
        (self.posting.id == id).then(|| unsafe { self.posting.conn.unwrap_unchecked().as_mut() })
    }

    /// Makes the connection at `index`, if any, the [recent](Self::recent) one.
    #[inline(always)]
    pub(super) fn look_up(&mut self, index: usize) {
        self.recent = self.remember(index);
    }

    /// The connection that was last looked up.
    #[inline(always)]
    pub(super) fn recent(&mut self) -> Option<&mut Conn> {
        // SAFETY: the invariant.
        self.recent.conn.map(|mut conn| unsafe { conn.as_mut() })
    }

    /// The connection that `id` names, which becomes the recent one.
    #[inline(always)]
    pub(super) fn find(&mut self, id: ConnectionId) -> Option<&mut Conn> {
        debug_assert!(id != ConnectionId::NONE);
        if self.recent.id != id {
            std::hint::cold_path();
            self.look_up(id.index());
            if self.recent.id != id {
                return None;
            }
        }
        // SAFETY: as in `posting`.
        Some(unsafe { self.recent.conn.unwrap_unchecked().as_mut() })
    }
}

impl Index<usize> for Conns {
    type Output = Conn;

    #[inline]
    fn index(&self, index: usize) -> &Conn {
        self.get(index).expect("a connection has that index")
    }
}

impl IndexMut<usize> for Conns {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Conn {
        self.get_mut(index).expect("a connection has that index")
    }
}

impl Drop for Conns {
    fn drop(&mut self) {
        for conn in self.all.drain() {
            // SAFETY: the table is not used again.
            drop(unsafe { Box::from_raw(conn.as_ptr()) });
        }
    }
}
