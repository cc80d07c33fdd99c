//! Addresses and their sockets' queues.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use event_listener::Event;
use pinwise::{Buffer, ByteSize, Charge, Error, ErrorKind, Frozen, Owner, Result};
use slab::Slab;

use super::{
    Key, Path, Protocol, State, cost,
    outbox::{Outgoing, Sender},
    records::{Growth, PORT_BYTES, RESTING_DATAGRAMS},
};
use crate::{
    Cookie, Datagram,
    rdma::{Lease, Operation},
    wire::{PING_PORT, RESERVED_PORT},
};

/// Where ports are picked, which leaves the low ones to services.
const PICKED: std::ops::RangeInclusive<u16> = 32768..=65535;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortId(usize);

/// What a socket's callers sleep on.
#[derive(Debug, Default)]
pub(crate) struct Bells {
    pub(crate) readable: Event,
    pub(crate) writable: Event,
}

/// What a socket is made of.
pub(crate) struct Bound {
    pub(crate) id: PortId,
    pub(crate) address: SocketAddr,
    pub(crate) bells: Arc<Bells>,
}

/// Bells to ring once the protocol is unlocked.
pub(crate) struct Ring {
    bells: Arc<Bells>,
    readable: bool,
    writable: bool,
}

impl Ring {
    pub(crate) fn ring(self) {
        if self.readable {
            self.bells.readable.notify(usize::MAX);
        }
        if self.writable {
            self.bells.writable.notify(usize::MAX);
        }
    }
}

/// A message that a socket wants to send.
pub(crate) struct Letter {
    pub(crate) to: SocketAddr,
    /// None for the socket's.
    pub(crate) tos: Option<u8>,
    pub(crate) payload: Option<Buffer>,
    /// Its bytes have yet to be copied, so it only asks whether it would be blocked.
    pub(crate) is_draft: bool,
    pub(crate) cookie: Option<Cookie>,
    pub(crate) rdma: Option<Box<Operation>>,
}

/// Why a message must wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blocked {
    Congested,
    /// With the send buffer's size.
    Full(usize),
    /// The node's sockets together have all the unacknowledged messages that they may.
    NodeFull,
    /// The budget has refused memory. The socket is woken when a message leaves a queue, and must
    /// itself wait for the budget.
    Memory,
}

/// An address that this node owns.
pub(super) struct Host {
    pub(super) address: IpAddr,
    /// The interface of a link-local address.
    scope: u32,
    pub(super) ports: BTreeMap<u16, PortId>,
    /// Ports are picked in rotation, so that a late reply does not find a new socket.
    last_picked: u16,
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
    held: usize,
    pub(super) queue: VecDeque<Datagram>,
    /// The cost of those, and how much of that is beyond the receive buffer.
    pub(super) queued: usize,
    overrun: usize,
    pub(super) congested: bool,
    bells: Arc<Bells>,
    /// A caller waits for this, and has not been woken since it looked.
    wants_message: bool,
    wants_room: bool,
    is_blocked: bool,
    growth: Growth,
    _charge: Charge,
}

#[derive(Default)]
pub(super) struct Ports {
    pub(super) table: Slab<Port>,
    /// Those that have found a destination congested, or the node full.
    blocked: Vec<PortId>,
    rings: Vec<Ring>,
    /// The sums of the ports'.
    pub(super) unacknowledged: usize,
    pub(super) held: usize,
    overrun: usize,
    /// A port has found the first of those at its limit, or a queue that the budget will not let grow.
    is_full: bool,
}

impl Ports {
    fn wake(&mut self, id: PortId, readable: bool, writable: bool) {
        let Some(port) = self.table.get_mut(id.0) else { return };
        let readable = readable && mem::take(&mut port.wants_message);
        let writable = writable && mem::take(&mut port.wants_room);
        if readable || writable {
            self.rings.push(Ring { bells: port.bells.clone(), readable, writable });
        }
    }

    pub(super) fn wake_the_blocked(&mut self) {
        while let Some(id) = self.blocked.pop() {
            self.table[id.0].is_blocked = false;
            self.wake(id, false, true);
        }
    }

    /// Wakes those that found the node full, once a message has left a queue.
    fn note_room(&mut self) {
        if mem::take(&mut self.is_full) {
            self.wake_the_blocked();
        }
    }

    pub(super) fn wake_all(&mut self) {
        (0..self.table.capacity()).for_each(|index| self.wake(PortId(index), true, true));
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
    pub(super) fn reserve(&mut self, id: PortId, owner: &Owner) -> Result<()> {
        let Port { queue, growth, .. } = &mut self.table[id.0];
        growth.reserve(queue, queue.len() + 1, RESTING_DATAGRAMS, size_of::<Datagram>(), owner)
    }

    pub(super) fn is_deep(&self, id: PortId) -> bool {
        self.table[id.0].queue.capacity() > RESTING_DATAGRAMS
    }

    pub(super) fn shrink(&mut self) {
        let empty = self.table.iter_mut().filter(|(_, port)| port.queue.is_empty());
        for (_, port) in empty {
            port.growth.shrink(&mut port.queue, RESTING_DATAGRAMS);
        }
    }
}

/// What sockets call.
impl Protocol {
    pub(crate) fn host(&self, address: IpAddr) -> Option<usize> {
        self.hosts.iter().position(|host| host.address == address)
    }

    /// The address to dial from or to, for a path of `local`.
    pub(crate) fn scoped(&self, local: IpAddr, mut address: SocketAddr) -> SocketAddr {
        self.host(local).into_iter().for_each(|host| self.hosts[host].scope(&mut address));
        address
    }

    /// Takes an address for good, unless it has it.
    fn own(&mut self, address: SocketAddr) -> usize {
        self.host(address.ip()).unwrap_or_else(|| {
            self.hosts.push(Host {
                address: address.ip(),
                scope: if let SocketAddr::V6(v6) = address { v6.scope_id() } else { 0 },
                ports: BTreeMap::new(),
                last_picked: self.random.u16(PICKED),
                congested: BTreeSet::new(),
                map: None,
            });
            self.hosts.len() - 1
        })
    }

    /// Opens a port, or any free one for 0, of an address that the driver listens on.
    pub(crate) fn bind(&mut self, now: Instant, mut address: SocketAddr) -> Result<Bound> {
        let is_new = self.host(address.ip()).is_none();
        let host = self.own(address);
        let port = address.port();
        self.refusal.clone().map_or(Ok(()), Err)?;
        let Host { ports, last_picked, .. } = &mut self.hosts[host];
        let taken = |why: &str| Error::new(ErrorKind::AddressInUse, why);
        let number = match port {
            PING_PORT => {
                let after = (*last_picked..=*PICKED.end()).skip(1);
                let free = after.chain(PICKED).find(|port| !ports.contains_key(port));
                *last_picked = free.ok_or_else(|| taken("every port from 32768 up is in use"))?;
                *last_picked
            }
            RESERVED_PORT => {
                return Err(Error::invalid_input("RDS reserves port 1"));
            }
            _ if ports.contains_key(&port) => {
                return Err(taken("another socket of this process has that port"));
            }
            _ => port,
        };
        let charge = self.pool.owner().charge(PORT_BYTES)?;
        let bells = Arc::<Bells>::default();
        let id = PortId(self.ports.table.insert(Port {
            host,
            number,
            tos: 0,
            send_buffer: self.limits.send_buffer,
            receive_buffer: self.limits.receive_buffer,
            unacknowledged: 0,
            held: 0,
            queue: VecDeque::new(),
            queued: 0,
            overrun: 0,
            congested: false,
            bells: bells.clone(),
            wants_message: false,
            wants_room: false,
            is_blocked: false,
            growth: Growth::default(),
            _charge: charge,
        }));
        ports.insert(number, id);
        self.counters.binds += 1;
        if is_new {
            self.bring_home(now, host);
        }
        address.set_port(number);
        Ok(Bound { id, address, bells })
    }

    /// Delivers what was queued for an address before it became this node's own. Transfers fail.
    fn bring_home(&mut self, now: Instant, home: usize) {
        let address = self.hosts[home].address;
        let mut taken = Vec::new();
        let cause =
            Error::new(ErrorKind::Disconnected, "the peer's address became this node's own");
        for index in 0..self.paths.capacity() {
            let Some(key) =
                self.paths.get(index).map(|it| it.key).filter(|it| it.remote == address)
            else {
                continue;
            };
            self.close_link(now, index, cause.clone());
            self.paths[index].outbox.remove(
                |_| true,
                |message| {
                    self.ports.release(message, Some(&cause));
                    let source = SocketAddr::new(key.local, message.source);
                    let payload = message.payload.take();
                    let payload = payload
                        .map(|it| it.thaw().unwrap_or_else(|shared| shared.value.to_vec().into()));
                    let datagram = Datagram {
                        payload,
                        source,
                        tos: key.tos,
                        cookie: message.cookie,
                        sequence: 0,
                    };
                    taken.extend(message.rdma.is_none().then_some((message.destination, datagram)));
                },
            );
        }
        for (port, datagram) in taken {
            match self.hosts[home].ports.get(&port) {
                Some(&id) => self.deliver(id, datagram, None),
                None => self.counters.recv_drop_no_sock += 1,
            }
        }
    }

    /// Frees a port. What it has sent is still delivered, within the linger time.
    pub(crate) fn close(&mut self, now: Instant, id: PortId) {
        let port = self.port(id);
        port.queue = VecDeque::new();
        port.queued = 0;
        self.reconsider(id);
        self.ports.note_room();
        let port = self.ports.table.remove(id.0);
        self.hosts[port.host].ports.remove(&port.number);
        if port.is_blocked {
            self.ports.blocked.retain(|&other| other != id);
        }
        if port.unacknowledged > 0 {
            let all = self.paths.iter_mut().flat_map(|(_, path)| path.outbox.messages_mut());
            for message in all.filter(|message| message.sender == Sender::Socket(id)) {
                message.sender = Sender::Until(now + self.limits.linger);
            }
        }
    }

    pub(crate) fn port(&mut self, id: PortId) -> &mut Port {
        &mut self.ports.table[id.0]
    }

    /// Acts on a change to what a port holds, or to its buffers' sizes.
    pub(crate) fn resize(&mut self, id: PortId) {
        self.reconsider(id);
        self.ports.wake(id, false, true);
    }

    /// A port is congested from when its buffer is overfull until that is half empty.
    fn reconsider(&mut self, id: PortId) {
        let port = &mut self.ports.table[id.0];
        let overrun = port.queued.saturating_sub(port.receive_buffer);
        self.ports.overrun =
            self.ports.overrun + overrun - mem::replace(&mut port.overrun, overrun);
        let congested = overrun > 0 || port.congested && port.queued > port.receive_buffer / 2;
        if mem::replace(&mut port.congested, congested) == congested {
            return;
        }
        let host = port.host;
        let number = port.number;
        if congested {
            self.hosts[host].congested.insert(number);
        } else {
            self.hosts[host].congested.remove(&number);
            self.ports.wake_the_blocked();
        }
        self.announce_map(host);
    }

    pub(super) fn deliver(&mut self, id: PortId, datagram: Datagram, used_key: Option<u32>) {
        let used = |key: &u32| self.leases.get(key).is_some_and(|(by, it)| *by == id && it.once);
        if let Some(key) = used_key.filter(used) {
            self.end_lease(key);
        }
        let port = self.port(id);
        port.queued += datagram.cost();
        port.queue.push_back(datagram);
        self.counters.recv_queued += 1;
        self.reconsider(id);
        self.ports.wake(id, true, false);
    }

    /// Takes a port's oldest message if it has at most `room` bytes. With none, the port's bell will ring.
    pub(crate) fn receive(&mut self, id: PortId, room: usize) -> Result<Option<Datagram>> {
        let port = &mut self.ports.table[id.0];
        match port.queue.pop_front_if(|oldest| oldest.len() <= room) {
            Some(datagram) => {
                port.queued -= datagram.cost();
                self.counters.recv_delivered += 1;
                self.reconsider(id);
                self.ports.note_room();
                Ok(Some(datagram))
            }
            None if let Some(oldest) = port.queue.front() => Err(Error::invalid_input(format!(
                "a message of {} bytes does not fit in {room}",
                oldest.len()
            ))
            .with_help("it is still queued: give a larger buffer, or call `recv`")),
            None => {
                port.wants_message = true;
                self.refusal.clone().filter(|_| self.stopped).map_or(Ok(None), Err)
            }
        }
    }

    /// Whether all of a port's messages are acknowledged. If not, its bell will ring.
    pub(crate) fn is_flushed(&mut self, id: PortId) -> Result<bool> {
        let port = &mut self.ports.table[id.0];
        if port.unacknowledged == 0 {
            return Ok(true);
        }
        port.wants_room = true;
        self.refusal.clone().filter(|_| self.stopped).map_or(Ok(false), Err)
    }

    /// Queues a message, taking the letter's contents. If it is blocked, the port's bell will ring.
    pub(crate) fn send(&mut self, id: PortId, letter: &mut Letter) -> Result<Option<Blocked>> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let port = &self.ports.table[id.0];
        let host = port.host;
        let source = port.number;
        let tos = letter.tos.unwrap_or(port.tos);
        let key = Key { local: self.hosts[host].address, remote: letter.to.ip(), tos };
        if let Some(home) = self.host(key.remote) {
            return Ok(self.send_home(id, home, tos, letter));
        }
        if port.unacknowledged - port.held >= port.send_buffer.max(1) {
            let size = port.send_buffer;
            self.port(id).wants_room = true;
            self.counters.send_queue_full += 1;
            return Ok(Some(Blocked::Full(size)));
        }
        if self.ports.unacknowledged - self.ports.held > self.limits.unacknowledged {
            return Ok(Some(self.block(id, Blocked::NodeFull)));
        }
        let index = self.path(host, key)?;
        let path = &mut self.paths[index];
        if path.state.congested()(letter.to.port()) {
            return Ok(Some(self.block(id, Blocked::Congested)));
        }
        if path.outbox.reserve(self.pool.owner()).is_err() {
            return Ok(Some(self.block(id, Blocked::Memory)));
        }
        if letter.is_draft {
            return Ok(None);
        }
        let mut message = Outgoing::new(Sender::Socket(id), source, letter.to.port());
        message.payload = letter.payload.take().map(Buffer::freeze);
        message.cookie = letter.cookie;
        message.rdma = letter.rdma.take();
        message.charged = cost(message.len());
        self.ports.table[id.0].unacknowledged += message.charged;
        self.ports.unacknowledged += message.charged;
        self.counters.send_queued += 1;
        self.counters.send_ping += u64::from(message.destination == PING_PORT);
        self.counters.send_rdma += u64::from(message.rdma.is_some());
        path.outbox.push(message);
        self.mark_ready(index);
        Ok(None)
    }

    /// Acts on a peer's new map. A long backlog for a congested port would overrun it until the peer closed
    /// the connection, so it waits here, and the messages to other ports pass it.
    pub(super) fn heed_map(&mut self, index: usize) {
        let Path { state, outbox, .. } = &mut self.paths[index];
        outbox.resume(state.congested(), |message| self.ports.hold(message, false));
        let room = self.limits.unacknowledged.saturating_sub(self.ports.held);
        outbox.hold_back(state.congested(), [self.limits.window, room], |message| {
            self.ports.hold(message, true);
            self.counters.cong_send_held += 1;
        });
    }

    fn block(&mut self, id: PortId, why: Blocked) -> Blocked {
        let port = self.port(id);
        port.wants_room = true;
        if !mem::replace(&mut port.is_blocked, true) {
            self.ports.blocked.push(id);
        }
        self.ports.is_full |= matches!(why, Blocked::NodeFull | Blocked::Memory);
        self.counters.cong_send_blocked += u64::from(why == Blocked::Congested);
        why
    }

    /// Delivers to one of this node's own addresses, with no connection.
    fn send_home(
        &mut self,
        id: PortId,
        home: usize,
        tos: u8,
        letter: &mut Letter,
    ) -> Option<Blocked> {
        let port = &self.ports.table[id.0];
        let is_ping = letter.to.port() == PING_PORT;
        let (mut source, target) = if is_ping {
            (letter.to, Some(id))
        } else {
            (
                SocketAddr::new(self.hosts[port.host].address, port.number),
                self.hosts[home].ports.get(&letter.to.port()).copied(),
            )
        };
        if target.is_some_and(|target| self.ports.table[target.0].congested) {
            return Some(self.block(id, Blocked::Congested));
        }
        if target.is_some_and(|target| self.ports.reserve(target, self.pool.owner()).is_err()) {
            return Some(self.block(id, Blocked::Memory));
        }
        if letter.is_draft {
            return None;
        }
        self.hosts[home].scope(&mut source);
        self.counters.send_queued += 1;
        let used_key = letter.rdma.as_ref().map(|rdma| rdma.cookie.key());
        if let Some(mut rdma) = letter.rdma.take()
            && !rdma.run_at_home(self.leases.get(&rdma.cookie.key()).map(|(_, lease)| lease))
        {
            return None;
        }
        let payload = letter.payload.take().filter(|_| !is_ping);
        let cookie = letter.cookie.filter(|_| !is_ping);
        match target {
            Some(target) => {
                self.deliver(
                    target,
                    Datagram { payload, source, tos, cookie, sequence: 0 },
                    used_key,
                );
            }
            None => self.counters.recv_drop_no_sock += 1,
        }
        None
    }

    /// Drops a port's unacknowledged messages to one destination, or to all, and counts them.
    pub(crate) fn cancel(&mut self, id: PortId, to: Option<SocketAddr>) -> usize {
        let cause = Error::new(ErrorKind::Disconnected, "it was cancelled");
        let mut count = 0;
        for index in 0..self.paths.capacity() {
            let path = self.paths.get_mut(index).filter(|path| path.outbox.owed() > 0);
            let Some(path) = path.filter(|path| to.is_none_or(|to| to.ip() == path.key.remote))
            else {
                continue;
            };
            let picks = |message: &Outgoing| {
                message.sender == Sender::Socket(id)
                    && to.is_none_or(|to| to.port() == message.destination)
            };
            path.outbox.remove(picks, |message| {
                self.ports.release(message, Some(&cause));
                count += 1;
            });
            self.mark_ready(index);
        }
        count
    }

    /// Why a socket's messages to `peer`, or to anyone, are not getting through, if a link has failed.
    pub(crate) fn trouble(&self, id: PortId, peer: Option<IpAddr>) -> Option<(IpAddr, Error)> {
        let holds = |message: &Outgoing| message.sender == Sender::Socket(id);
        let paths = self.paths.iter().map(|(_, path)| path);
        let mut down = paths.filter(|path| {
            !matches!(path.state, State::Up(_))
                && peer.is_none_or(|peer| peer == path.key.remote)
                && path.outbox.queue.iter().any(holds)
        });
        down.find_map(|path| Some((path.key.remote, path.last_error.clone()?)))
    }

    pub(crate) fn add_lease(&mut self, id: PortId, key: u32, lease: Lease) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        self.leases.insert(key, (id, lease));
        self.counters.rdma_regions_lent += 1;
        Ok(())
    }

    fn end_lease(&mut self, key: u32) {
        self.leases.remove(&key).iter().for_each(|(_, lease)| lease.end());
    }

    /// Forgets a region, unless its key has ended already and may now be another's.
    pub(crate) fn remove_lease(&mut self, key: u32, lease: &Lease) {
        if self.leases.get(&key).is_some_and(|(_, known)| known.is(lease)) {
            self.leases.remove(&key);
        }
    }

    /// Swaps the bells that are due with an empty list.
    pub(crate) fn poll_rings(&mut self, empty: &mut Vec<Ring>) {
        if !self.ports.rings.is_empty() {
            mem::swap(&mut self.ports.rings, empty);
        }
    }
}
