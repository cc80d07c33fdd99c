//! A worker's connections, by their indices.
//!
//! Each lies in a box of its own, so the table can remember by pointer the one that was last posted
//! to, the one that was last given a receive, and the one that last completed a request. Reaching
//! those takes one comparison. The `unsafe` code keeps those pointers from outliving their boxes.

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
    conn: NonNull<Conn>,
}

const NOBODY: Remembered = Remembered { id: ConnectionId::NONE, conn: NonNull::dangling() };

// Invariant: each pointer is of a leaked box, which the table owns. Every reference to a connection
// is made from that pointer, and borrows the table.
pub(super) struct Conns {
    posting: Remembered,
    receiving: Remembered,
    /// A connection that [is plain](Conn::is_plain). It is forgotten whenever any connection is
    /// borrowed for more than adding or retiring a request, so it cannot cease to be plain unnoticed.
    plain: Option<NonNull<Conn>>,
    all: Slab<NonNull<Conn>>,
}

// SAFETY: it owns its connections, as a table of boxes would.
unsafe impl Send for Conns where Conn: Send {}

impl Conns {
    /// What a connection's entry takes, beside its box.
    pub(super) const ENTRY_BYTES: usize = 2 * size_of::<usize>();

    pub(super) fn new() -> Self {
        Self { posting: NOBODY, receiving: NOBODY, plain: None, all: Slab::new() }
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
        self.plain = None;
        for remembered in [&mut self.posting, &mut self.receiving] {
            if remembered.conn == conn {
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
        self.plain = None;
        // SAFETY: the invariant.
        self.all.get_mut(index).map(|conn| unsafe { conn.as_mut() })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Conn> {
        // SAFETY: the invariant.
        self.all.iter().map(|(_, conn)| unsafe { conn.as_ref() })
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Conn> {
        self.plain = None;
        // SAFETY: the invariant, and each box is met once.
        self.all.iter_mut().map(|(_, conn)| unsafe { conn.as_mut() })
    }

    /// The connection that `id` names, if there is one.
    #[inline]
    fn remember(&self, id: ConnectionId) -> Remembered {
        match self.all.get(id.index()) {
            // SAFETY: the invariant.
            Some(&conn) if unsafe { conn.as_ref() }.id == id => Remembered { id, conn },
            _ => NOBODY,
        }
    }

    /// Makes the connection that `id` names, if any, the one that is [posted to](Self::posting).
    #[inline]
    pub(super) fn post_to(&mut self, id: ConnectionId) -> Option<&Conn> {
        self.posting = self.remember(id);
        self.get(id.index()).filter(|conn| conn.id == id)
    }

    #[inline(always)]
    pub(super) fn posting_id(&self) -> ConnectionId {
        self.posting.id
    }

    /// The connection that is posted to.
    ///
    /// # Safety
    ///
    /// There is one, and the caller leaves it as [plain](Conn::is_plain) as it is.
    #[inline(always)]
    pub(super) unsafe fn posting(&mut self) -> &mut Conn {
        debug_assert!(self.posting.id != ConnectionId::NONE);
        // SAFETY: the invariant.
        unsafe { self.posting.conn.as_mut() }
    }

    #[cold]
    #[inline(never)]
    fn receive_on(&mut self, id: ConnectionId) -> bool {
        self.receiving = self.remember(id);
        self.receiving.id == id
    }

    /// The connection that `id` names, to give it a receive.
    ///
    /// # Safety
    ///
    /// The caller leaves it as [plain](Conn::is_plain) as it is.
    #[inline(always)]
    pub(super) unsafe fn receiving(&mut self, id: ConnectionId) -> Option<&mut Conn> {
        debug_assert!(id != ConnectionId::NONE);
        if self.receiving.id != id && !self.receive_on(id) {
            return None;
        }
        // SAFETY: the invariant, as `id` is not `NONE`.
        Some(unsafe { self.receiving.conn.as_mut() })
    }

    /// Makes the connection at `index` the [plain](Self::plain) one, if it is plain.
    #[inline]
    pub(super) fn look_up_plain(&mut self, index: usize) {
        // SAFETY: the invariant.
        self.plain =
            self.all.get(index).copied().filter(|conn| unsafe { conn.as_ref() }.is_plain());
    }

    /// The connection that was last looked up, if it is known to be plain.
    ///
    /// # Safety
    ///
    /// The caller leaves it so.
    #[inline(always)]
    pub(super) unsafe fn plain(&mut self) -> Option<&mut Conn> {
        // SAFETY: the invariant.
        let conn = unsafe { self.plain?.as_mut() };
        debug_assert!(conn.is_plain());
        Some(conn)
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
