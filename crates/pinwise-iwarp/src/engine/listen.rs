//! Listeners, and the responder's half of the MPA handshake (RFC 5044 section 7.1). An accepted
//! socket stays here until its request is whole. Anyone can make such sockets, so their number and their
//! time are bounded.

use std::{
    fmt, io,
    net::{IpAddr, Shutdown, SocketAddr},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use pinwise_base::system::explain_unbound;
use pinwise_verbs::{Error, ErrorKind, Event, ListenerId, Request, Result};
use socket2::{Domain, Socket, Type};

use super::{
    SoftEngine,
    dial::{read_startup, send_startup, unmet_demand},
    poller::{Poller, Token},
};
use crate::{
    device::Medium,
    settings::{Settings, check_private_data},
    shm::{self, Exchange},
    socket,
    stream::Stream,
    wire::mpa::{Enhanced, Kind, MAX_PRIVATE_DATA, Startup},
};

/// The most sockets of one listener that have not sent their request. Others stay in the kernel's
/// queue.
const MOST_HANDSHAKES: usize = 128;
/// What they take at most: each a record, in a tree whose nodes may be half empty, and a request.
pub(super) const MOST_BYTES: usize =
    MOST_HANDSHAKES * (2 * size_of::<Incoming>() + MAX_PRIVATE_DATA + 64);
/// How long such a socket is kept.
pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// A full listener drops a socket that has been silent for this long. Time in the kernel's queue
/// counts too. So silent sockets ahead of a client delay it by no more than this, however many they
/// are.
const EVICTION_AGE: Duration = Duration::from_secs(1);
/// How soon a listener that had to stop accepting tries again.
const PAUSE: Duration = Duration::from_millis(100);
/// The most sockets that a listener accepts in one turn.
const ACCEPTS: usize = 64;

#[derive(Debug)]
pub(super) struct Listener {
    socket: Socket,
    pub(super) address: SocketAddr,
    /// It serves direct connections, not the caller.
    pub(super) direct: bool,
    /// Its sockets that count towards [`MOST_HANDSHAKES`].
    handshakes: usize,
    /// It stopped accepting with connections perhaps left in the kernel's queue.
    paused: bool,
}

/// An accepted socket that the engine still holds.
#[derive(Debug)]
pub(super) struct Incoming {
    /// The listener among whose handshakes it counts. `None` once it has dialled a queue pair whose
    /// owner has not yet called `connect_direct`: those are bounded by the queue pairs.
    listener: Option<usize>,
    arrived: Instant,
    /// As much of the request as has come.
    bytes: Vec<u8>,
    pub(super) call: SoftRequest,
}

/// An accepted socket with no queue pair. Dropping it rejects the peer's request.
#[derive(Debug)]
pub(super) struct SoftRequest {
    /// `None` once it has been answered.
    socket: Option<Socket>,
    local: SocketAddr,
    peer: SocketAddr,
    /// On `shm`, the peer's ring once that has come.
    exchange: Option<Box<Exchange>>,
    /// `None` until all of it has come.
    pub(super) request: Option<Startup>,
    /// The socket has the process's last descriptor, which the listener kept in reserve.
    took_reserve: bool,
}

impl SoftRequest {
    fn socket(&self) -> &Socket {
        self.socket.as_ref().expect("answering a request consumes it")
    }

    /// Sends a rejection, as far as that works, and closes the socket.
    fn refuse(&mut self, data: &[u8]) {
        // A peer that has sent no whole request may not speak MPA at all, so it gets no reply.
        let (Some(socket), Some(request)) = (self.socket.take(), &self.request) else { return };
        let revision = request.revision;
        let enhanced = request.enhanced.map(|_| Enhanced::default());
        let data = data.to_vec();
        let reply = Startup { revision, reject: true, enhanced, data, ..Startup::default() };
        let _ = socket::send(socket.as_fd(), &reply.emit(Kind::Reply));
    }
}

impl Request for SoftRequest {
    fn reject(mut self: Box<Self>, data: &[u8]) -> Result<()> {
        check_private_data(data)?;
        self.refuse(data);
        Ok(())
    }
}

impl Drop for SoftRequest {
    fn drop(&mut self) {
        self.refuse(&[]);
    }
}

/// Returns the socket, and its address with its port.
fn listen_on_tcp(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    // The IPv6 wildcard takes IPv4 too, whatever `net.ipv6.bindv6only` says.
    if address.ip() == IpAddr::from([0; 16]) {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // The kernel cuts this to `net.core.somaxconn`.
    socket.listen(i32::MAX)?;
    let address = socket::ip_address(socket.local_addr()).unwrap_or(address);
    Ok((socket, address))
}

impl SoftEngine {
    /// An engine that never makes a queue pair, without its listeners.
    pub(crate) const LISTENING_BYTES: usize = size_of::<Self>() + Poller::BYTES;

    pub(super) fn add_listener(&mut self, address: SocketAddr, direct: bool) -> Result<usize> {
        self.restore_reserve()?;
        let address = socket::canonical(address);
        let bound = match self.medium {
            Medium::Tcp => listen_on_tcp(address),
            Medium::Shm(_) => shm::address::listen(address),
        };
        let (socket, address) = bound.map_err(|cause| {
            let error = socket::failure(format_args!("cannot listen on {address}"), cause);
            explain_unbound(error, address.ip())
        })?;
        let entry = self.listeners.vacant_entry();
        let slot = entry.key();
        self.poller.watch(socket.as_fd(), Token::Listener(slot))?;
        entry.insert(Listener { socket, address, direct, handshakes: 0, paused: false });
        Ok(slot)
    }

    pub(super) fn remove_listener(&mut self, slot: usize) {
        let unfinished = self.incoming.iter().filter(|(_, it)| it.listener == Some(slot));
        for id in unfinished.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.refuse(id);
        }
        let listener = self.listeners.remove(slot);
        // This frees the port even if a forked child has a copy of the descriptor.
        let _ = listener.socket.shutdown(Shutdown::Both);
        self.poller.forget(listener.socket.as_fd());
        // Requests that the caller has not taken yet are dropped, which rejects them.
        let closed = ListenerId(slot as u32);
        self.events
            .retain(|it| !matches!(it, Event::Request { listener, .. } if *listener == closed));
    }

    /// Makes sure of the descriptor in reserve. If that fails, the process has none to spare.
    pub(super) fn restore_reserve(&mut self) -> Result<()> {
        if self.reserve.is_none() {
            let copy = self.poller.descriptor().try_clone_to_owned();
            self.reserve = Some(copy.map_err(|e| socket::failure("cannot take a connection", e))?);
        }
        Ok(())
    }

    pub(super) fn accept_sockets(&mut self, slot: usize) {
        let now = self.clock.now();
        // A request that took the reserve may have been answered since, on any thread.
        let _ = self.restore_reserve();
        for _ in 0..ACCEPTS {
            let Some(listener) = self.listeners.get_mut(slot) else { return };
            listener.paused = false;
            let is_full = listener.handshakes >= MOST_HANDSHAKES;
            if !self.has_room_to_linger() || is_full && !self.evict(slot, now) {
                return self.pause(slot);
            }
            let listener = &mut self.listeners[slot];
            let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
            let mut accepted = listener.socket.accept4(flags);
            let is_short = accepted.as_ref().is_err_and(|e| e.raw_os_error() == Some(libc::EMFILE));
            let took_reserve = is_short && self.reserve.take().is_some();
            if took_reserve {
                // Accepting this one will fail for want of a descriptor, and tell the caller why.
                accepted = listener.socket.accept4(flags);
            }
            let (socket, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    // The next connection finds out if this fails.
                    let _ = self.restore_reserve();
                    return;
                }
                Err(cause) if cause.raw_os_error() == Some(libc::ECONNABORTED) => continue,
                Err(_) => return self.pause(slot),
            };
            let ends = match &self.medium {
                Medium::Tcp => {
                    socket::ip_address(socket.local_addr()).zip(socket::ip_address(Ok(peer)))
                }
                Medium::Shm(users) => shm::address::admit(&socket, &peer, listener.address, users)
                    .inspect_err(
                        |error| tracing::warn!(%error, help = error.help(), "refused a connection"),
                    )
                    .ok(),
            };
            self.arrivals += 1;
            let id = self.arrivals;
            let Some((local, peer)) = ends else { continue };
            if self.poller.watch(socket.as_fd(), Token::Incoming(id)).is_err() {
                continue;
            }
            listener.handshakes += 1;
            let exchange = self.medium.is_shm().then(Box::default);
            let call = SoftRequest {
                socket: Some(socket),
                local,
                peer,
                exchange,
                request: None,
                took_reserve,
            };
            let incoming = Incoming { listener: Some(slot), arrived: now, bytes: Vec::new(), call };
            self.incoming.insert(id, incoming);
            self.wake_by(now + HANDSHAKE_TIME);
            self.read_request(id);
        }
        // The socket is edge-triggered, so it will not announce those that are left.
        self.poller.due.push(Token::Listener(slot));
    }

    fn pause(&mut self, slot: usize) {
        self.listeners[slot].paused = true;
        self.wake_by(self.clock.now() + PAUSE);
    }

    /// Drops a listener's oldest silent socket, if it has had time enough.
    fn evict(&mut self, slot: usize, now: Instant) -> bool {
        let oldest = self.incoming.iter().find(|(_, incoming)| incoming.listener == Some(slot));
        let stale = oldest.filter(|(_, incoming)| {
            incoming.arrived + EVICTION_AGE <= now
                || socket::age(incoming.call.socket()) >= EVICTION_AGE
        });
        let Some((&id, _)) = stale else { return false };
        self.turn_away(id, "it has sent no request, and made way for a newcomer");
        true
    }

    pub(super) fn read_request(&mut self, id: u64) {
        let Some(incoming) = self.incoming.get_mut(&id) else { return };
        let Some(slot) = incoming.listener else { return };
        let SoftRequest { socket: Some(socket), exchange, request, .. } = &mut incoming.call else {
            return;
        };
        let read =
            read_startup(socket, exchange.as_deref_mut(), Kind::Request, &mut incoming.bytes);
        let request = match read {
            Ok(Some(whole)) => request.insert(whole),
            Ok(None) => return,
            // A port scan or a health check, which is no refusal.
            Err(error) if error.kind() == ErrorKind::Disconnected => return self.refuse(id),
            Err(error) => return self.turn_away(id, error),
        };
        incoming.bytes = Vec::new();
        if let Some(demand) = unmet_demand(request, &self.medium) {
            let name = self.medium.name();
            return self
                .turn_away(id, format_args!("it requires {demand}, which {name} cannot insert"));
        }
        if let Some(Err(error)) = exchange.as_deref().map(Exchange::check_peer) {
            return self.turn_away(id, error);
        }
        if self.listeners[slot].direct {
            return self.route_direct(id);
        }
        let data = std::mem::take(&mut request.data);
        let Some(call) = self.take_incoming(id) else { return };
        self.events.push_back(Event::Request {
            listener: ListenerId(slot as u32),
            local: call.local,
            peer: call.peer,
            request: Box::new(call),
            data,
        });
    }

    /// Keeps a direct peer's socket for its queue pair, no longer as a handshake.
    pub(super) fn park(&mut self, id: u64) {
        if let Some(slot) = self.incoming.get_mut(&id).and_then(|it| it.listener.take()) {
            self.end_handshake(slot);
        }
    }

    fn end_handshake(&mut self, slot: usize) {
        let listener = &mut self.listeners[slot];
        listener.handshakes -= 1;
        if std::mem::take(&mut listener.paused) {
            self.poller.due.push(Token::Listener(slot));
        }
    }

    /// Takes a socket out of the engine.
    pub(super) fn take_incoming(&mut self, id: u64) -> Option<SoftRequest> {
        let incoming = self.incoming.remove(&id)?;
        self.poller.forget(incoming.call.socket().as_fd());
        if let Some(slot) = incoming.listener {
            self.end_handshake(slot);
        }
        Some(incoming.call)
    }

    /// Refuses a socket that the program never hears of, and so logs why.
    fn turn_away(&mut self, id: u64, error: impl fmt::Display) {
        if let Some(incoming) = self.incoming.get(&id) {
            tracing::warn!(peer = %incoming.call.peer, %error, "refused a connection");
        }
        self.refuse(id);
    }

    pub(super) fn refuse(&mut self, id: u64) {
        drop(self.take_incoming(id));
        // The next connection finds out if this fails.
        let _ = self.restore_reserve();
    }

    /// Accepts a request. After an error it has been rejected, and the queue pair is as it was.
    pub(super) fn respond(
        &mut self,
        slot: usize,
        mut call: SoftRequest,
        data: &[u8],
        mut settings: Settings,
    ) -> Result<()> {
        if call.exchange.is_some() != self.medium.is_shm() {
            return Err(Error::invalid_input("the request came by another device"));
        }
        if call.took_reserve {
            // It is served only if a descriptor has come free, for the listener to keep again.
            let spare = self.poller.descriptor().try_clone_to_owned();
            spare.map_err(|cause| socket::failure("cannot take a connection", cause))?;
        }
        let mut rings = None;
        if let Some(exchange) = &mut call.exchange {
            exchange.offer()?;
            rings = Some(exchange.finish()?);
        } else {
            settings.apply(call.socket(), call.peer.is_ipv6())?;
        }
        self.poller.watch(call.socket().as_fd(), Token::Qp(self.qps[slot].attrs.number))?;
        let socket = call.socket.take().expect("answering a request consumes it");
        let request = call.request.take().unwrap_or_default();
        let endpoints = &mut self.qps[slot].endpoints;
        endpoints.local = Some(call.local);
        endpoints.peer = Some(call.peer);
        settings.agree(&request);
        let reply = settings.reply(&request, data);
        let bytes = reply.emit(Kind::Reply);
        // A new socket's buffer has room for far more than this.
        match send_startup(&socket, call.exchange.as_deref_mut(), &bytes) {
            Ok(sent) if sent == bytes.len() => {
                self.open(slot, Stream::respond(socket, rings, settings, &reply), Vec::new());
            }
            Ok(_) => {
                self.fail(slot, Error::new(ErrorKind::System, "cannot send the whole MPA reply"))
            }
            Err(cause) => self.fail(slot, Error::os("cannot send the MPA reply", cause)),
        }
        Ok(())
    }

    pub(super) fn sweep_listeners(&mut self) {
        let now = self.clock.now();
        let mut expired = Vec::new();
        for (&id, incoming) in self.incoming.iter().filter(|(_, it)| it.listener.is_some()) {
            let deadline = incoming.arrived + HANDSHAKE_TIME;
            if deadline > now {
                // They are in order of arrival, so this is the earliest.
                self.wake_by(deadline);
                break;
            }
            expired.push(id);
        }
        for id in expired {
            self.turn_away(id, format_args!("it has sent no request within {HANDSHAKE_TIME:?}"));
        }
        for (slot, listener) in &mut self.listeners {
            if std::mem::take(&mut listener.paused) {
                self.poller.due.push(Token::Listener(slot));
            }
        }
    }
}
