//! Connecting and disconnecting QPs, through the connection manager (`rdma_cm`) or directly.
//!
//! The provider does the handshake. This module checks each call against the connection's state,
//! and turns the provider's events into the worker's. It posts nothing.

use std::net::{IpAddr, SocketAddr};

use pinwise_base::system::explain_unreachable;
use pinwise_verbs::{self as verbs, Engine, ListenerId, Path};

use super::{
    ConnectionId, Event, Incoming, Listener, Worker, conn_mut,
    connection::{Conn, State},
    handles::{DropGuard, Dropped},
    request::Opcode,
    table::Conns,
};
use crate::{
    Address, Error, ErrorKind, Features, Result,
    incoming::{Backlog, ConnectRequest},
};

/// A connection that has not begun to connect.
fn unused(conns: &mut Conns, id: ConnectionId) -> Result<&mut Conn> {
    let conn = conn_mut(conns, id)?;
    match conn.state {
        State::New => Ok(conn),
        _ => {
            Err(Error::invalid_input("a connection connects only once").with_help("create another"))
        }
    }
}

impl Worker {
    /// Listens through the connection manager (`rdma_listen`); port 0 picks a free one.
    ///
    /// Requests arrive as [`Event::Incoming`], and at most 4096 await an answer. The listener's
    /// [charge](Self::estimate_listener) covers 16 of those. Any more are charged as they come, and
    /// rejected if the budget has no room. Requests that come by another card are rejected too: an
    /// [`Acceptor`](crate::Acceptor) serves several.
    #[doc(alias("rdma_listen", "rdma_bind_addr"))]
    pub fn listen(&mut self, address: SocketAddr) -> Result<Listener> {
        self.listen_with(|engine| engine.listen(address))
    }

    /// Listens for UD peers (`rdma_listen` with `RDMA_PS_UDP`).
    ///
    /// A peer that [connects](Self::connect) a [datagram](crate::ServiceType::Datagram) connection
    /// only asks which QP to send to. Its request arrives as [`Event::Incoming`]:
    /// [`answer`](Self::answer) or [`reject`](Self::reject) it. The limits and charges are those of
    /// [`listen`](Self::listen).
    #[doc(alias("RDMA_PS_UDP", "SIDR"))]
    pub fn listen_datagrams(&mut self, address: SocketAddr) -> Result<Listener> {
        self.listen_with(|engine| engine.listen_datagrams(address))
    }

    fn listen_with(
        &mut self,
        listen: impl FnOnce(&mut dyn Engine) -> Result<(ListenerId, SocketAddr)>,
    ) -> Result<Listener> {
        // A listener that was just dropped may still hold the port.
        self.handle_drops();
        let charge = self.pay_for_listener()?;
        let (id, address) = listen(&mut *self.engine)?;
        self.listeners.insert(id, Backlog::new(charge));
        Ok(Listener { id, address, guard: DropGuard::new(&self.drop_queue, Dropped::Listener(id)) })
    }

    /// Answers a UD peer (`rdma_accept` with `RDMA_PS_UDP`) with the QP of a new datagram
    /// connection.
    ///
    /// The request does not say where the peer's own queue pair is. So the connection comes up, and
    /// takes datagrams, only after [`connect_direct`](Self::connect_direct) to the peer's address.
    #[doc(alias = "rdma_accept")]
    pub fn answer(
        &mut self,
        incoming: Incoming,
        connection: impl Into<ConnectionId>,
    ) -> Result<()> {
        let pending = *incoming.request;
        let conn = unused(&mut self.conns, connection.into())?;
        self.engine.answer(pending.request, conn.qp.id)
    }

    /// Starts to connect through the connection manager (`rdma_connect`).
    ///
    /// The listener is shown the private `data`: up to 56 bytes on every device, and
    /// [more](crate::Capabilities::max_request_data) on some. [`Event::Connected`] or
    /// [`Event::Closed`] follows within the [connect
    /// timeout](crate::ConnectionConfig::connect_timeout).
    #[doc(alias("rdma_connect", "rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn connect(
        &mut self,
        connection: impl Into<ConnectionId>,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<()> {
        let conn = unused(&mut self.conns, connection.into())?;
        let route = &conn.cold.route;
        self.engine.connect(conn.qp.id, route.source, peer, data, &route.options)?;
        conn.state = State::Connecting;
        conn.cold.endpoints.peer = Some(peer);
        Ok(())
    }

    /// Accepts a peer's request (`rdma_accept`) with a new connection, and shows the peer `data`.
    ///
    /// The request may come from any listener of this worker's card, on any thread. It ends as
    /// [`connect`](Self::connect) does. After an error the request is rejected.
    #[doc(alias = "rdma_accept")]
    pub fn accept(
        &mut self,
        incoming: Incoming,
        connection: impl Into<ConnectionId>,
        data: &[u8],
    ) -> Result<()> {
        let pending = *incoming.request;
        let conn = unused(&mut self.conns, connection.into())?;
        self.engine.accept(pending.request, conn.qp.id, data, &conn.cold.route.options)?;
        conn.state = State::Connecting;
        conn.cold.peer_data = pending.data;
        conn.cold.endpoints.local = Some(pending.local);
        conn.cold.endpoints.peer = Some(pending.peer);
        Ok(())
    }

    /// Turns a peer's request down, as [`Incoming::reject`] does.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) -> Result<()> {
        incoming.reject(data)
    }

    /// This end's address (QPN, PSN, and LID or GID), for the peer's
    /// [`connect_direct`](Self::connect_direct). Carry it over a channel of your own. Needs
    /// [`DIRECT_CONNECT`](crate::Features::DIRECT_CONNECT).
    ///
    /// Unless a [GID index](crate::ConnectionConfig::gid_index) is set, the GID is the source
    /// address of the route to `peer`, an IP address of the peer's host. Where that misses the
    /// device, or there is none, IPv4 comes first, then what is not link-local, then RoCE v2.
    /// [`info`](Self::info) says which was chosen.
    #[doc(alias("QPN", "PSN"))]
    pub fn direct_address(
        &mut self,
        connection: impl Into<ConnectionId>,
        peer: Option<IpAddr>,
    ) -> Result<Address> {
        // A device that moves bytes in software listens for its direct peers.
        if self.direct_listener.is_none() && self.device.supports(Features::HOST_PROGRESS) {
            self.direct_listener = Some(self.pay_for_listener()?);
        }
        let conn = unused(&mut self.conns, connection.into())?;
        if let Some(address) = conn.cold.local_address {
            return Ok(address);
        }
        let route = &conn.cold.route;
        let path = Path { gid_index: route.gid_index, peer, prefer_ipv6: route.prefer_ipv6 };
        let (address, gid) = self.engine.local_address(conn.qp.id, &path)?;
        conn.cold.local_address = Some(address);
        conn.cold.endpoints.gid = gid;
        Ok(address)
    }

    /// Lowers the [initiator depth](crate::ConnectionConfig::initiator_depth) of a connection that
    /// has not begun to connect. A direct connection does not learn by itself how many reads the
    /// peer serves.
    pub fn limit_initiator_depth(
        &mut self,
        connection: impl Into<ConnectionId>,
        most: u8,
    ) -> Result<()> {
        let options = &mut unused(&mut self.conns, connection.into())?.cold.route.options;
        options.initiator_depth = options.initiator_depth.min(most);
        Ok(())
    }

    /// Brings the QP to RTS (`ibv_modify_qp`), with no connection manager. `peer` is the other
    /// end's [`direct_address`](Self::direct_address).
    ///
    /// Both ends call this, in either order, and it ends as [`connect`](Self::connect) does. But a
    /// card reports success without hearing from the peer, so tell the peer over your channel when
    /// this end is ready to be sent to; and `soft` connects only while both ends poll.
    #[doc(alias("ibv_modify_qp", "RTR", "RTS", "ibv_create_ah"))]
    pub fn connect_direct(
        &mut self,
        connection: impl Into<ConnectionId>,
        peer: &Address,
    ) -> Result<()> {
        let conn = unused(&mut self.conns, connection.into())?;
        if conn.cold.local_address.is_none() {
            return Err(Error::invalid_input(
                "cannot connect directly before `direct_address` has chosen this end",
            ));
        }
        self.engine.connect_direct(conn.qp.id, peer, &conn.cold.route.options)?;
        conn.state = State::Connecting;
        conn.cold.peer_address = Some(*peer);
        Ok(())
    }

    /// Ends a connection (`rdma_disconnect`), in any state. Its outstanding requests complete as
    /// [flushed](crate::Status::Flushed), with their buffers, and [`Event::Closed`] follows within
    /// a second. Sends that have completed still arrive.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self, connection: impl Into<ConnectionId>) -> Result<()> {
        // Staged requests must reach the device first: no connection may close while it has any.
        self.flush();
        let conn = conn_mut(&mut self.conns, connection.into())?;
        if !conn.is_closed() {
            self.engine.disconnect(conn.qp.id);
        }
        Ok(())
    }

    pub(super) fn handle_event(&mut self, event: verbs::Event) {
        match event {
            verbs::Event::Request { listener, request, local, peer, data } => {
                // Returning drops the request, which rejects it.
                let Some(backlog) = self.listeners.get(&listener) else { return };
                let Some(place) = backlog.admit(peer, data.capacity()) else { return };
                let listener = Some(listener);
                let device = self.device.clone();
                let pending = ConnectRequest { request, local, peer, data, device, _place: place };
                self.events
                    .push_back(Event::Incoming(Incoming { listener, request: Box::new(pending) }));
            }
            verbs::Event::Established { qp, data } => {
                let Some(index) = self.conn_of(qp, data) else { return };
                let conn = &mut self.conns[index];
                let features = self.device.capabilities().features;
                let service = conn.cold.service;
                conn.state = State::Open;
                if !conn.orphaned {
                    conn.allow(Opcode::supported(features, service));
                    self.keepalive.watch(conn);
                    self.events.push_back(Event::Connected(conn.id));
                }
                // The peer's first sends can complete before the connection manager's event comes.
                let early = std::mem::take(&mut conn.cold.early);
                self.events.extend(early.into_iter().map(Event::Completed));
            }
            verbs::Event::Closed { qp, cause, data } => {
                if let Some(index) = self.conn_of(qp, data) {
                    let cause = self.explain(index, cause);
                    self.close(index, cause);
                }
            }
            verbs::Event::Device(event) => self.events.push_back(Event::Device(event)),
        }
    }

    /// Adds the cause and the remedy, if it is the failure of an attempt to reach the peer.
    fn explain(&self, index: usize, cause: Error) -> Error {
        let conn = &self.conns[index];
        let (State::Connecting, Some(peer)) = (&conn.state, conn.cold.endpoints.peer) else {
            return cause;
        };
        if !matches!(cause.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut) {
            return cause;
        }
        // No link, route or firewall has a part in it.
        if self.device.supports(verbs::Features::SHARED_MEMORY) {
            return match cause.help() {
                Some(_) => cause,
                None => cause.with_help("check that the server is not stopped"),
            };
        }
        let cause = match self.device.check_active() {
            Ok(()) => cause,
            Err(inactive) => {
                cause.context(&inactive).with_help(inactive.help().unwrap_or_default())
            }
        };
        explain_unreachable(
            cause,
            peer,
            "start the server there first, and check its address and port",
        )
    }

    /// Finds the connection that an event is about, and notes the peer's private data.
    fn conn_of(&mut self, qp: verbs::QpId, data: Vec<u8>) -> Option<usize> {
        let index = *self.by_qp.get(&qp)?;
        // An event with no data must not erase what is known, such as that of an accepted request.
        if !data.is_empty() {
            self.conns[index].cold.peer_data = data;
        }
        Some(index)
    }
}
