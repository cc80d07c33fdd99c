//! Making and ending connections.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use pinwise_verbs::{self as verbs, Path};

use super::{
    ConnectionId, Event, Incoming, Listener, Worker,
    handles::{Call, Dropped, Guard},
    link::{Link, State},
    link_mut,
    request::Verb,
};
use crate::{Address, Error, Features, Result};

/// Requests to connect that may await an answer on one listener.
const BACKLOG: u32 = 1024;

/// A connection that has not begun to connect.
fn unused(links: &mut slab::Slab<Link>, id: ConnectionId) -> Result<&mut Link> {
    let link = link_mut(links, id)?;
    match link.state {
        State::New => Ok(link),
        _ => {
            Err(Error::invalid_input("a connection connects only once").with_help("create another"))
        }
    }
}

impl Worker {
    /// Listens through the connection manager; port 0 picks a free one. Requests arrive as
    /// [`Event::Incoming`], and at most 1024 await an answer. The listener's [charge](Self::estimate_listener)
    /// covers 16 of those. Any more are charged as they come, and rejected if the budget has no room.
    pub fn listen(&mut self, address: SocketAddr) -> Result<Listener> {
        self.read_mail();
        let charge = self.pay_for_listener()?;
        let (id, address) = self.engine.listen(address, BACKLOG)?;
        self.listeners.insert(id, Arc::new(charge));
        Ok(Listener { id, address, guard: Guard::new(&self.mailbox, Dropped::Listener(id)) })
    }

    /// As [`listen`](Self::listen), for peers that [`connect`](Self::connect) a
    /// [datagram](crate::ServiceType::Datagram) connection. [`answer`](Self::answer) their requests.
    ///
    /// For perftest's handshake alone, and outside the promise of stability.
    #[doc(hidden)]
    pub fn listen_datagrams(&mut self, address: SocketAddr) -> Result<Listener> {
        self.read_mail();
        let charge = self.pay_for_listener()?;
        let (id, address) = self.engine.listen_datagrams(address, BACKLOG)?;
        self.listeners.insert(id, Arc::new(charge));
        Ok(Listener { id, address, guard: Guard::new(&self.mailbox, Dropped::Listener(id)) })
    }

    /// Tells a peer that asked for datagrams to send them to a new datagram connection.
    ///
    /// The request does not say where the peer's own queue pair is. So the connection comes up, and
    /// takes datagrams, only after [`connect_direct`](Self::connect_direct) to the peer's address.
    ///
    /// For perftest's handshake alone, and outside the promise of stability.
    #[doc(hidden)]
    pub fn answer(
        &mut self,
        incoming: Incoming,
        connection: impl Into<ConnectionId>,
    ) -> Result<()> {
        let call = *incoming.0;
        call.guard.check_worker(&self.mailbox, "request")?;
        let link = unused(&mut self.links, connection.into())?;
        call.guard.disarm();
        self.engine.answer(call.request, link.qp.id)
    }

    /// Starts to connect to a listener, which is shown `data`: up to 56 bytes on every device, and
    /// [more](crate::Capabilities::max_request_data) on some. [`Event::Connected`] or
    /// [`Event::Closed`] follows within the [connect timeout](crate::ConnectionConfig::connect_timeout).
    pub fn connect(
        &mut self,
        connection: impl Into<ConnectionId>,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<()> {
        let link = unused(&mut self.links, connection.into())?;
        let route = &link.cold.route;
        self.engine.connect(link.qp.id, route.source, peer, data, &route.options)?;
        link.state = State::Connecting;
        link.cold.endpoints.peer = Some(peer);
        Ok(())
    }

    /// Accepts a peer's request with a new connection, and shows the peer `data`. It ends as
    /// [`connect`](Self::connect) does. After an error the request is rejected.
    pub fn accept(
        &mut self,
        incoming: Incoming,
        connection: impl Into<ConnectionId>,
        data: &[u8],
    ) -> Result<()> {
        let call = *incoming.0;
        call.guard.check_worker(&self.mailbox, "request")?;
        let link = unused(&mut self.links, connection.into())?;
        call.guard.disarm();
        self.engine.accept(call.request, link.qp.id, data, &link.cold.route.options)?;
        link.state = State::Connecting;
        link.cold.peer_data = call.data;
        link.cold.endpoints.local = Some(call.local);
        link.cold.endpoints.peer = Some(call.peer);
        Ok(())
    }

    /// Turns a peer's request down, and shows the peer `data`.
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) -> Result<()> {
        let call = *incoming.0;
        call.guard.check_worker(&self.mailbox, "request")?;
        call.guard.disarm();
        self.engine.reject(call.request, data)
    }

    /// The address for the peer's [`connect_direct`](Self::connect_direct), to carry over a channel
    /// of your own. Needs [`DIRECT_CONNECT`](crate::Features::DIRECT_CONNECT).
    ///
    /// Unless a [GID index](crate::ConnectionConfig::gid_index) is set, the GID is the source address of the
    /// route to `peer`, an IP address of the peer's host. Where that misses the device, or there is
    /// none, IPv4 comes first, then what is not link-local, then RoCE v2. [`info`](Self::info) says
    /// which was chosen.
    pub fn direct_address(
        &mut self,
        connection: impl Into<ConnectionId>,
        peer: Option<IpAddr>,
    ) -> Result<Address> {
        // A device that moves bytes in software listens for its direct peers.
        if self.direct_listener.is_none() && self.device.supports(Features::HOST_PROGRESS) {
            self.direct_listener = Some(self.pay_for_listener()?);
        }
        let link = unused(&mut self.links, connection.into())?;
        if let Some(address) = link.cold.addresses[0] {
            return Ok(address);
        }
        let route = &link.cold.route;
        let path = Path { gid_index: route.gid_index, peer, prefer_ipv6: route.prefer_ipv6 };
        let (address, gid) = self.engine.local_address(link.qp.id, &path)?;
        link.cold.addresses[0] = Some(address);
        link.cold.endpoints.gid = gid;
        Ok(address)
    }

    /// Lowers the [initiator depth](crate::ConnectionConfig::initiator_depth) of a connection that has
    /// not begun to connect. A direct connection does not learn by itself how many reads the peer serves.
    pub fn limit_initiator_depth(
        &mut self,
        connection: impl Into<ConnectionId>,
        most: u8,
    ) -> Result<()> {
        let options = &mut unused(&mut self.links, connection.into())?.cold.route.options;
        options.initiator_depth = options.initiator_depth.min(most);
        Ok(())
    }

    /// Connects to the peer's [`direct_address`](Self::direct_address), with no connection manager.
    ///
    /// Both ends call this, in either order, and it ends as [`connect`](Self::connect) does. But a card
    /// reports success without hearing from the peer, so tell the peer over your channel when this end
    /// is ready to be sent to; and `soft` connects only while both ends poll.
    pub fn connect_direct(
        &mut self,
        connection: impl Into<ConnectionId>,
        peer: &Address,
    ) -> Result<()> {
        let link = unused(&mut self.links, connection.into())?;
        if link.cold.addresses[0].is_none() {
            return Err(Error::invalid_input(
                "cannot connect directly before `direct_address` has chosen this end",
            ));
        }
        self.engine.connect_direct(link.qp.id, peer, &link.cold.route.options)?;
        link.state = State::Connecting;
        link.cold.addresses[1] = Some(*peer);
        Ok(())
    }

    /// Ends a connection, in any state. Its outstanding requests complete as
    /// [flushed](crate::Status::Flushed), with their buffers, and [`Event::Closed`] follows within a
    /// second. Sends that have completed still arrive.
    pub fn disconnect(&mut self, connection: impl Into<ConnectionId>) -> Result<()> {
        self.flush();
        let link = link_mut(&mut self.links, connection.into())?;
        if !link.is_closed() {
            self.engine.disconnect(link.qp.id);
        }
        Ok(())
    }

    pub(super) fn handle_event(&mut self, event: verbs::Event) {
        match event {
            verbs::Event::Request { listener, request, local, peer, data } => {
                // Dropping the guard rejects the request.
                let guard = Guard::new(&self.mailbox, Dropped::Incoming(request));
                let Some(prepaid) = self.listeners.get(&listener) else { return };
                let Ok(charge) = self.pay_for_request(prepaid, data.capacity()) else { return };
                let call = Call { listener, request, local, peer, data, guard, _charge: charge };
                self.events.push_back(Event::Incoming(Incoming(Box::new(call))));
            }
            verbs::Event::Established { qp, data } => {
                let Some(link) = self.link_of(qp, data) else { return };
                let link = &mut self.links[link];
                let features = self.device.capabilities().features;
                let service = link.cold.service;
                let verbs =
                    Verb::ALL.into_iter().filter(|verb| verb.lacks(features, service).is_none());
                link.state = State::Open;
                if !link.orphaned {
                    link.verbs = verbs.fold(0, |bits, verb| bits | verb.bit());
                    self.keepalive.watch(link);
                    self.events.push_back(Event::Connected(link.id));
                }
                self.events
                    .extend(std::mem::take(&mut link.cold.early).into_iter().map(Event::Completed));
            }
            verbs::Event::Closed { qp, cause, data } => {
                if let Some(link) = self.link_of(qp, data) {
                    self.close(link, cause);
                }
            }
            verbs::Event::Device(event) => self.events.push_back(Event::Device(event)),
        }
    }

    /// Finds the connection that an event is about, and notes the peer's private data.
    fn link_of(&mut self, qp: verbs::QpId, data: Vec<u8>) -> Option<usize> {
        let index = *self.by_qp.get(&qp)?;
        if !data.is_empty() {
            self.links[index].cold.peer_data = data;
        }
        Some(index)
    }

    /// Acts on the handles that were dropped.
    #[inline]
    pub(super) fn read_mail(&mut self) {
        while self.mailbox.has_mail() {
            self.handle_mail();
        }
    }

    #[cold]
    fn handle_mail(&mut self) {
        self.flush();
        let mut listeners = Vec::new();
        let mut closed = Vec::new();
        let mut mail = self.mailbox.take(std::mem::take(&mut self.spare_mail));
        let only_loans = mail.iter().all(|dropped| matches!(dropped, Dropped::Loan(..)));
        for dropped in mail.drain(..) {
            match dropped {
                Dropped::Loan(id, index, offered) => self.start_revoking(id, index, offered, None),
                Dropped::Connection(id) => {
                    let link = &mut self.links[id.index()];
                    link.orphaned = true;
                    link.verbs = 0;
                    match link.state {
                        State::Closed(_) => closed.push(id),
                        _ => self.engine.disconnect(link.qp.id),
                    }
                }
                Dropped::Listener(id) => {
                    self.engine.close_listener(id);
                    self.listeners.remove(&id);
                    listeners.push(id);
                }
                // With no data to be too long, this fails only if the peer has gone already.
                Dropped::Incoming(request) => drop(self.engine.reject(request, &[])),
                Dropped::Shared(id) => self.leave_shared(id),
            }
        }
        self.spare_mail = mail;
        if only_loans {
            return;
        }
        let links = &self.links;
        let orphan = |id: ConnectionId| links.get(id.index()).filter(|l| l.id == id && l.orphaned);
        self.events.retain(|event| match event {
            Event::Completed(done) => {
                orphan(done.connection).is_none_or(|l| l.cold.shared.is_some())
            }
            Event::Connected(id) | Event::Writable(id) | Event::Closed(id, _) => {
                orphan(*id).is_none()
            }
            Event::Incoming(incoming) => !listeners.contains(&incoming.0.listener),
            Event::Device(_) => true,
        });
        closed.into_iter().for_each(|id| self.remove(id));
        self.trim_tables();
    }
}
