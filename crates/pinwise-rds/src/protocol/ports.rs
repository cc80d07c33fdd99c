//! A node's addresses and ports, with each port's receive queue and the sums over all ports.
//!
//! It records which callers must be woken, and leaves the waking until the protocol is unlocked.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use event_listener::Event;
use pinwise::{ByteSize, Charge, Error, ErrorKind, Frozen, Result};
use slab::Slab;

use super::{
    cost,
    outbox::{Outgoing, Sender},
    records::{self, RESTING_DATAGRAMS},
};
use crate::Datagram;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortId(pub(super) usize);

/// What a socket's callers sleep on.
#[derive(Debug, Default)]
pub(crate) struct Wakers {
    pub(crate) readable: Event,
    pub(crate) writable: Event,
}

/// A port's callers to wake, once the protocol is unlocked.
pub(crate) struct Wakeup {
    wakers: Arc<Wakers>,
    readable: bool,
    writable: bool,
}

impl Wakeup {
    pub(crate) fn wake(self) {
        if self.readable {
            self.wakers.readable.notify(usize::MAX);
        }
        if self.writable {
            self.wakers.writable.notify(usize::MAX);
        }
    }
}

/// An address that this node owns.
pub(super) struct Host {
    pub(super) address: IpAddr,
    /// The interface of a link-local address.
    pub(super) scope: u32,
    pub(super) ports: BTreeMap<u16, PortId>,
    /// Ports are picked in rotation, so that a late reply does not find a new socket.
    pub(super) last_picked: u16,
    pub(super) congested: BTreeSet<u16>,
    /// Those as bits; none when that is out of date.
    pub(super) map: Option<Frozen>,
}

impl Host {
    /// Gives a link-local address this one's interface.
    pub(super) fn scope(&self, address: &mut SocketAddr) {
        if let SocketAddr::V6(address) = address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(self.scope);
        }
    }
}

pub(crate) struct Port {
    pub(super) host: usize,
    pub(super) number: u16,
    pub(crate) tos: u8,
    pub(crate) send_buffer: usize,
    pub(crate) receive_buffer: usize,
    /// The cost of its messages that are not acknowledged.
    pub(crate) unacknowledged: usize,
    /// The part of that which is held back for congested ports.
    pub(super) held: usize,
    pub(super) queue: VecDeque<Datagram>,
    /// The cost of those, and how much of that is beyond the receive buffer.
    pub(super) queued: usize,
    pub(super) overrun: usize,
    pub(super) congested: bool,
    pub(super) wakers: Arc<Wakers>,
    /// A caller waits for this, and has not been woken since it looked.
    pub(super) wants_message: bool,
    pub(super) wants_room: bool,
    pub(super) is_blocked: bool,
    pub(super) growth: Charge,
    pub(super) _charge: Charge,
}

#[derive(Default)]
pub(super) struct Ports {
    pub(super) table: Slab<Port>,
    /// Ports that have found a destination congested, or the node full.
    pub(super) blocked: Vec<PortId>,
    pub(super) wakeups: Vec<Wakeup>,
    /// Each of these three is the sum of the field of that name over all ports. Messages whose socket
    /// has closed, and answers to pings, count in the first two as well.
    pub(super) unacknowledged: usize,
    pub(super) held: usize,
    pub(super) overrun: usize,
    /// A port has found `unacknowledged` at its limit, or a queue that the budget will not let grow.
    pub(super) is_full: bool,
}

impl Ports {
    pub(super) fn wake(&mut self, id: PortId, readable: bool, writable: bool) {
        let Some(port) = self.table.get_mut(id.0) else { return };
        let readable = readable && mem::take(&mut port.wants_message);
        let writable = writable && mem::take(&mut port.wants_room);
        if readable || writable {
            self.wakeups.push(Wakeup { wakers: port.wakers.clone(), readable, writable });
        }
    }

    pub(super) fn wake_blocked(&mut self) {
        while let Some(id) = self.blocked.pop() {
            self.table[id.0].is_blocked = false;
            self.wake(id, false, true);
        }
    }

    /// Wakes those that found the node full, once a message has left a queue.
    pub(super) fn note_room(&mut self) {
        if mem::take(&mut self.is_full) {
            self.wake_blocked();
        }
    }

    pub(super) fn wake_all(&mut self) {
        for index in 0..self.table.capacity() {
            self.wake(PortId(index), true, true);
        }
    }

    /// Takes a message out of the send buffers while it is held, or puts it back.
    pub(super) fn hold(&mut self, message: &mut Outgoing, is_held: bool) {
        message.is_held = is_held;
        let len = message.charged;
        let change = |sum: &mut usize| if is_held { *sum += len } else { *sum -= len };
        change(&mut self.held);
        if let Sender::Socket(id) = message.sender {
            change(&mut self.table[id.0].held);
            self.wake(id, false, true);
        }
        self.note_room();
    }

    /// Ends a message: by its acknowledgement, or for a `cause`.
    pub(super) fn release(&mut self, message: &mut Outgoing, cause: Option<&Error>) {
        if message.is_held {
            self.hold(message, false);
        }
        if let Some(rdma) = &mut message.rdma {
            rdma.end(cause.cloned().map_or(Ok(()), Err));
        }
        if let Sender::Socket(id) = mem::replace(&mut message.sender, Sender::Cancelled) {
            self.table[id.0].unacknowledged -= message.charged;
            self.wake(id, false, true);
        }
        self.unacknowledged -= mem::take(&mut message.charged);
        self.note_room();
    }

    /// Checks that a port may take a message. Peers learn of congestion late, so it may go beyond its
    /// buffer, but by no more than half of what the other ports leave of the `allowance`.
    pub(super) fn admit(&self, id: PortId, len: usize, allowance: usize) -> Result<()> {
        let port = &self.table[id.0];
        if port.overrun == 0 || self.overrun + port.overrun + 2 * cost(len) <= allowance {
            return Ok(());
        }
        let queued = ByteSize::from(port.queued);
        let limit = ByteSize::from(port.receive_buffer);
        let message = format!(
            "port {} has {queued} unread in a buffer of {limit}, and the peer goes on sending to it",
            port.number
        );
        Err(Error::new(ErrorKind::OverBudget, message))
    }

    /// Makes room in a port's queue for one more message.
    pub(super) fn reserve(&mut self, id: PortId) -> Result<()> {
        let Port { queue, growth, .. } = &mut self.table[id.0];
        records::reserve(queue, growth, queue.len() + 1, RESTING_DATAGRAMS, size_of::<Datagram>())
    }

    pub(super) fn is_deep(&self, id: PortId) -> bool {
        self.table[id.0].queue.capacity() > RESTING_DATAGRAMS
    }

    pub(super) fn shrink(&mut self) {
        let empty = self.table.iter_mut().filter(|(_, port)| port.queue.is_empty());
        for (_, port) in empty {
            records::shrink(&mut port.queue, &mut port.growth, RESTING_DATAGRAMS);
        }
    }
}
