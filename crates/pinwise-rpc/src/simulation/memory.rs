//! A simulated client's budget, and the chunks that it has lent.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use pinwise::{Error, ErrorKind, Result};

/// A chunk that a server can reach.
struct Open {
    wire: usize,
    /// The order whose reply the server has put in it.
    content: Option<usize>,
}

#[derive(Default)]
struct State {
    limit: usize,
    used: usize,
    is_squeezed: bool,
    /// Something has been freed since the last refusal.
    has_news: bool,
    open: BTreeMap<u32, Open>,
    last_key: u32,
}

#[derive(Clone)]
pub(super) struct Memory(Rc<RefCell<State>>);

/// Dropping it revokes its key and frees its memory, as with a real loan.
pub(super) struct Loan {
    pub(super) key: u32,
    len: usize,
    memory: Memory,
}

impl Memory {
    pub(super) fn new(limit: usize) -> Self {
        Self(Rc::new(RefCell::new(State { limit, ..State::default() })))
    }

    pub(super) fn squeeze(&self, is_squeezed: bool) {
        let mut state = self.0.borrow_mut();
        state.is_squeezed = is_squeezed;
        state.has_news |= !is_squeezed;
    }

    /// Fails unless there is room for `len` more bytes.
    pub(super) fn check_room(&self, len: usize) -> Result<()> {
        let mut state = self.0.borrow_mut();
        if state.is_squeezed || state.used + len > state.limit {
            state.has_news = false;
            return Err(Error::new(ErrorKind::OverBudget, "the budget is full"));
        }
        Ok(())
    }

    /// Whether the budget would wake one who waits for it.
    pub(super) fn has_news(&self) -> bool {
        self.0.borrow().has_news
    }

    pub(super) fn lend(&self, wire: usize, len: usize) -> Result<Loan> {
        self.check_room(len)?;
        let mut state = self.0.borrow_mut();
        state.used += len;
        state.last_key += 1;
        let key = state.last_key;
        state.open.insert(key, Open { wire, content: None });
        Ok(Loan { key, len, memory: self.clone() })
    }

    /// The server's RDMA Write. On a real device, a bad key would end the connection.
    pub(super) fn write(&self, wire: usize, key: u32, order: usize) {
        let mut state = self.0.borrow_mut();
        let open = state.open.get_mut(&key).expect("a chunk was closed before its reply");
        assert_eq!(open.wire, wire, "a chunk was lent to another connection");
        open.content = Some(order);
    }

    pub(super) fn is_unused(&self) -> bool {
        let state = self.0.borrow();
        state.used == 0 && state.open.is_empty()
    }
}

impl Loan {
    /// Ends it, and returns what the server has put in it.
    pub(super) fn into_content(self) -> Option<usize> {
        self.memory.0.borrow().open[&self.key].content
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut state = self.memory.0.borrow_mut();
        state.open.remove(&self.key);
        state.used -= self.len;
        state.has_news = true;
    }
}
