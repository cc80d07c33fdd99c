//! What sockets ask of the protocol: to bind, send, receive, cancel and close.
//!
//! These run on the callers' threads, under the protocol's lock, and never wait. A call that cannot
//! go on says why, and marks its port to be woken. A message to one of the node's own addresses is
//! delivered here, with no connection.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use pinwise::{Buffer, Charge, Error, ErrorKind, Result};

use super::{
    Key, Path, Protocol, State, cost,
    outbox::{Outgoing, Sender},
    ports::{Host, Port, PortId, Wakers, Wakeup},
    records::PORT_BYTES,
};
use crate::{
    Cookie, Datagram,
    rdma::{Lease, Operation},
    wire::{PING_PORT, RESERVED_PORT},
};

/// Where ports are picked, which leaves the low ones to services.
const PICKED: std::ops::RangeInclusive<u16> = 32768..=65535;

/// What a socket is made of.
pub(crate) struct Bound {
    pub(crate) id: PortId,
    pub(crate) address: SocketAddr,
    pub(crate) wakers: Arc<Wakers>,
}

/// A message that a socket wants to send.
pub(crate) struct QueuedMessage {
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

/// What sockets call.
impl Protocol {
    pub(crate) fn host(&self, address: IpAddr) -> Option<usize> {
        self.hosts.iter().position(|host| host.address == address)
    }

    /// The address to dial from or to, for a path of `local`.
    pub(crate) fn scoped(&self, local: IpAddr, mut address: SocketAddr) -> SocketAddr {
        if let Some(host) = self.host(local) {
            self.hosts[host].scope(&mut address);
        }
        address
    }

    fn check_running(&self) -> Result<()> {
        match &self.refusal {
            Some(cause) => Err(cause.clone()),
            None => Ok(()),
        }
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
        self.check_running()?;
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
        let wakers = Arc::<Wakers>::default();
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
            wakers: wakers.clone(),
            wants_message: false,
            wants_room: false,
            is_blocked: false,
            growth: Charge::empty(self.pool.owner()),
            _charge: charge,
        }));
        ports.insert(number, id);
        self.counters.binds += 1;
        if is_new {
            self.deliver_queued_locally(now, host);
        }
        address.set_port(number);
        Ok(Bound { id, address, wakers })
    }

    /// Delivers what was queued for an address before it became this node's own. Transfers fail.
    fn deliver_queued_locally(&mut self, now: Instant, local_host: usize) {
        let address = self.hosts[local_host].address;
        let mut taken = Vec::new();
        let cause =
            Error::new(ErrorKind::Disconnected, "the peer's address became this node's own");
        for index in 0..self.paths.capacity() {
            let Some(key) =
                self.paths.get(index).map(|it| it.key).filter(|it| it.remote == address)
            else {
                continue;
            };
            self.close_connection(now, index, cause.clone());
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
                    if message.rdma.is_none() {
                        taken.push((message.destination, datagram));
                    }
                },
            );
        }
        for (port, datagram) in taken {
            match self.hosts[local_host].ports.get(&port) {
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
        self.update_congestion(id);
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
        self.update_congestion(id);
        self.ports.wake(id, false, true);
    }

    /// A port is congested from when its buffer is overfull until that is half empty.
    fn update_congestion(&mut self, id: PortId) {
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
            self.ports.wake_blocked();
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
        self.update_congestion(id);
        self.ports.wake(id, true, false);
    }

    /// Takes a port's oldest message if it has at most `room` bytes. If the queue is empty, the port
    /// is woken when one arrives.
    pub(crate) fn receive(&mut self, id: PortId, room: usize) -> Result<Option<Datagram>> {
        let port = &mut self.ports.table[id.0];
        match port.queue.pop_front_if(|oldest| oldest.len() <= room) {
            Some(datagram) => {
                port.queued -= datagram.cost();
                self.counters.recv_delivered += 1;
                self.update_congestion(id);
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

    /// Whether all of a port's messages are acknowledged. If not, it is woken when one is.
    pub(crate) fn is_flushed(&mut self, id: PortId) -> Result<bool> {
        let port = &mut self.ports.table[id.0];
        if port.unacknowledged == 0 {
            return Ok(true);
        }
        port.wants_room = true;
        self.refusal.clone().filter(|_| self.stopped).map_or(Ok(false), Err)
    }

    /// Queues a message, taking the payload and the transfer out of `request`. If it is blocked, the port
    /// is woken when it is worth trying again.
    pub(crate) fn send(
        &mut self,
        id: PortId,
        request: &mut QueuedMessage,
    ) -> Result<Option<Blocked>> {
        self.check_running()?;
        let port = &self.ports.table[id.0];
        let host = port.host;
        let source = port.number;
        let tos = request.tos.unwrap_or(port.tos);
        let key = Key { local: self.hosts[host].address, remote: request.to.ip(), tos };
        if let Some(local_host) = self.host(key.remote) {
            return Ok(self.send_locally(id, local_host, tos, request));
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
        if path.state.congested()(request.to.port()) {
            return Ok(Some(self.block(id, Blocked::Congested)));
        }
        if path.outbox.reserve().is_err() {
            return Ok(Some(self.block(id, Blocked::Memory)));
        }
        if request.is_draft {
            return Ok(None);
        }
        let mut message = Outgoing::new(Sender::Socket(id), source, request.to.port());
        message.payload = request.payload.take().map(Buffer::freeze);
        message.cookie = request.cookie;
        message.rdma = request.rdma.take();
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

    /// Acts on a peer's new map. A long backlog for a congested port would overrun it until the
    /// peer closed the connection, so it waits here, and the messages to other ports pass it.
    pub(super) fn apply_peer_map(&mut self, index: usize) {
        let Path { state, outbox, .. } = &mut self.paths[index];
        outbox.resume(state.congested(), |message| self.ports.hold(message, false));
        let room = self.limits.unacknowledged.saturating_sub(self.ports.held);
        outbox.hold_back(state.congested(), self.limits.window, room, |message| {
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
    fn send_locally(
        &mut self,
        id: PortId,
        local_host: usize,
        tos: u8,
        request: &mut QueuedMessage,
    ) -> Option<Blocked> {
        let port = &self.ports.table[id.0];
        let is_ping = request.to.port() == PING_PORT;
        let (mut source, target) = if is_ping {
            (request.to, Some(id))
        } else {
            (
                SocketAddr::new(self.hosts[port.host].address, port.number),
                self.hosts[local_host].ports.get(&request.to.port()).copied(),
            )
        };
        if target.is_some_and(|target| self.ports.table[target.0].congested) {
            return Some(self.block(id, Blocked::Congested));
        }
        if target.is_some_and(|target| self.ports.reserve(target).is_err()) {
            return Some(self.block(id, Blocked::Memory));
        }
        if request.is_draft {
            return None;
        }
        self.hosts[local_host].scope(&mut source);
        self.counters.send_queued += 1;
        let used_key = request.rdma.as_ref().map(|rdma| rdma.cookie.key());
        if let Some(mut rdma) = request.rdma.take()
            && !rdma.run_locally(self.leases.get(&rdma.cookie.key()).map(|(_, lease)| lease))
        {
            return None;
        }
        let payload = request.payload.take().filter(|_| !is_ping);
        let cookie = request.cookie.filter(|_| !is_ping);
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

    /// Why a socket's messages to `peer`, or to anyone, are not getting through, if a connection
    /// has failed.
    pub(crate) fn connection_failure(
        &self,
        id: PortId,
        peer: Option<IpAddr>,
    ) -> Option<(IpAddr, Error)> {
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
        self.check_running()?;
        self.leases.insert(key, (id, lease));
        self.counters.rdma_regions_lent += 1;
        Ok(())
    }

    fn end_lease(&mut self, key: u32) {
        if let Some((_, lease)) = self.leases.remove(&key) {
            lease.end();
        }
    }

    /// Forgets a region, unless its key has ended already and may now be another's.
    pub(crate) fn remove_lease(&mut self, key: u32, lease: &Lease) {
        if self.leases.get(&key).is_some_and(|(_, known)| known.is(lease)) {
            self.leases.remove(&key);
        }
    }

    /// Swaps the wake-ups that are due with an empty list.
    pub(crate) fn poll_wakeups(&mut self, empty: &mut Vec<Wakeup>) {
        if !self.ports.wakeups.is_empty() {
            mem::swap(&mut self.ports.wakeups, empty);
        }
    }
}
