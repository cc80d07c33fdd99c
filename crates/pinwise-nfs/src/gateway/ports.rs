//! What the gateway's workers share: who has each source port.
//!
//! A fixed port has one TCP connection, so one worker is its *home*, and the others pass it their
//! clients' calls for that port. The home is the first worker to need the port. It stays so while any
//! client uses the port, or the server may still answer on it. The lock here is taken when a client
//! comes or goes, and never for a call.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, Mutex},
    task::Waker,
};

use pinwise::{Error, ErrorKind};
use pinwise_base::sync::lock;
use pinwise_rpc::{Call, Peer};

use super::origin::Origin;

/// What a worker tells a port's home. A client's calls come before its departure.
pub(super) enum Mail {
    Call(Call, Origin),
    /// A client that [joined](Ports::join) this port has gone.
    Left(u16),
}

impl Mail {
    /// The home has ended. Dropping a call would answer that it failed, so its client is made to send
    /// it again.
    fn discard(self) {
        if let Self::Call(call, _) = self {
            call.peer().close(gateway_ended());
        }
    }
}

pub(super) fn gateway_ended() -> Error {
    Error::new(ErrorKind::Disconnected, "the gateway is shutting down")
}

/// One worker's mail. Its clients' credits bound it.
pub(super) struct Inbox {
    /// None once the worker has ended.
    mail: Mutex<Option<Vec<Mail>>>,
    waker: Waker,
}

impl Inbox {
    pub(super) fn new(waker: Waker) -> Self {
        Self { mail: Mutex::new(Some(Vec::new())), waker }
    }

    pub(super) fn post(&self, item: Mail) {
        let mut mail = lock(&self.mail);
        let Some(list) = &mut *mail else { return item.discard() };
        list.push(item);
        if list.len() == 1 {
            self.waker.wake_by_ref();
        }
    }

    /// Swaps the mail with an `empty` list.
    pub(super) fn collect(&self, empty: &mut Vec<Mail>) {
        if let Some(list) = &mut *lock(&self.mail) {
            mem::swap(list, empty);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.mail).as_ref().is_none_or(Vec::is_empty)
    }

    pub(super) fn close(&self) {
        let left = lock(&self.mail).take();
        left.into_iter().flatten().for_each(Mail::discard);
    }
}

struct Fixed {
    home: Arc<Inbox>,
    users: usize,
}

#[derive(Default)]
struct State {
    fixed: BTreeMap<u16, Fixed>,
    /// The ports of the connections that can do with any, each with its client.
    borrowed: BTreeMap<u16, Peer>,
}

/// The source ports of one gateway.
#[derive(Default)]
pub(super) struct Ports(Mutex<State>);

impl Ports {
    /// Counts a user of a fixed port, and returns its home. That is `own` if it had none.
    pub(super) fn join(&self, port: u16, own: &Arc<Inbox>) -> Arc<Inbox> {
        let mut state = lock(&self.0);
        let fixed =
            state.fixed.entry(port).or_insert_with(|| Fixed { home: own.clone(), users: 0 });
        fixed.users += 1;
        fixed.home.clone()
    }

    /// Only the home counts a user out, so that it has had all of that one's calls by then.
    pub(super) fn leave(&self, port: u16) {
        if let Some(fixed) = lock(&self.0).fixed.get_mut(&port) {
            fixed.users -= 1;
        }
    }

    pub(super) fn has_users(&self, port: u16) -> bool {
        lock(&self.0).fixed.get(&port).is_some_and(|fixed| fixed.users > 0)
    }

    /// The home has closed the port's connection. It stays the home if a user has come meanwhile.
    pub(super) fn vacate(&self, port: u16) {
        let mut state = lock(&self.0);
        if state.fixed.get(&port).is_some_and(|fixed| fixed.users == 0) {
            state.fixed.remove(&port);
        }
    }

    /// A client's own connection has got this port from the kernel.
    pub(super) fn borrow(&self, port: u16, client: &Peer) {
        lock(&self.0).borrowed.insert(port, client.clone());
    }

    /// Call it before that connection is closed, while no other can have the port.
    pub(super) fn give_back(&self, port: u16) {
        lock(&self.0).borrowed.remove(&port);
    }

    pub(super) fn borrower(&self, port: u16) -> Option<Peer> {
        lock(&self.0).borrowed.get(&port).cloned()
    }
}
