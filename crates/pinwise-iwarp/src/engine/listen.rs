//! Listeners, and the responder's half of the MPA handshake (RFC 5044 section 7.1). An accepted
//! socket stays here until it has a QP. Anyone can make such sockets, so their number and their
//! time are bounded.

use std::{
    collections::VecDeque,
    net::{IpAddr, Shutdown, SocketAddr},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use pinwise_verbs::{Error, ErrorKind, Event, ListenerId, RequestId, Result};
use socket2::Socket;

use super::{SoftEngine, dial::read_startup, poller::Token};
use crate::{
    settings::Settings,
    socket,
    stream::Stream,
    wire::mpa::{Enhanced, Kind, MAX_PRIVATE_DATA, Startup},
};

/// The most sockets of one listener that have not sent their request, or wait for a place in its
/// backlog. Others stay in the kernel's queue.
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
    /// How many more requests may be announced before one is answered.
    backlog_room: u32,
    /// Requests that wait for a place.
    queued: VecDeque<u64>,
    /// Its sockets that count towards [`MOST_HANDSHAKES`].
    handshakes: usize,
    /// It stopped accepting with connections perhaps left in the kernel's queue.
    paused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Reading,
    Queued,
    /// The caller has been told, and owes an answer.
    Announced,
    /// It has dialled a queue pair whose owner has not yet called `connect_direct`.
    Parked,
}

/// An accepted socket with no queue pair.
#[derive(Debug)]
pub(super) struct Incoming {
    socket: Socket,
    /// `None` once the listener has been closed.
    listener: Option<usize>,
    local: SocketAddr,
    peer: SocketAddr,
    arrived: Instant,
    stage: Stage,
    bytes: Vec<u8>,
    pub(super) request: Startup,
}

impl Incoming {
    fn deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Reading | Stage::Queued => Some(self.arrived + HANDSHAKE_TIME),
            // These are bounded in number, by the backlog and by the queue pairs.
            Stage::Announced | Stage::Parked => None,
        }
    }

    /// Sends a rejection, as far as that works, and closes the socket.
    pub(super) fn reject(self, data: &[u8]) {
        let Startup { revision, enhanced, .. } = self.request;
        let enhanced = enhanced.map(|_| Enhanced::default());
        let data = data.to_vec();
        let reply = Startup { revision, reject: true, enhanced, data, ..Startup::default() };
        // A peer that has sent no whole request may not speak MPA at all, so it gets no reply.
        if self.stage != Stage::Reading {
            let _ = socket::send(self.socket.as_fd(), &reply.emit(Kind::Reply));
        }
    }
}

impl SoftEngine {
    pub(super) fn add_listener(
        &mut self,
        address: SocketAddr,
        backlog: u32,
        direct: bool,
    ) -> Result<usize> {
        self.restore_reserve()?;
        let address = socket::canonical(address);
        let socket = socket::open(address)?;
        let start = || {
            socket.set_reuse_address(true)?;
            // The IPv6 wildcard takes IPv4 too, whatever `net.ipv6.bindv6only` says.
            if address.ip() == IpAddr::from([0; 16]) {
                socket.set_only_v6(false)?;
            }
            socket.bind(&address.into())?;
            // The kernel cuts this to `net.core.somaxconn`.
            socket.listen(i32::MAX)
        };
        start().map_err(|cause| Error::os(format_args!("cannot listen on {address}"), cause))?;
        let address = socket::ip_address(socket.local_addr()).unwrap_or(address);
        let entry = self.listeners.vacant_entry();
        let slot = entry.key();
        self.poller.watch(socket.as_fd(), Token::Listener(slot))?;
        let backlog_room = backlog.max(1);
        let queued = VecDeque::new();
        entry.insert(Listener {
            socket,
            address,
            direct,
            backlog_room,
            queued,
            handshakes: 0,
            paused: false,
        });
        Ok(slot)
    }

    pub(super) fn remove_listener(&mut self, slot: usize) {
        let listener = self.listeners.remove(slot);
        // This frees the port even if a forked child has a copy of the descriptor.
        let _ = listener.socket.shutdown(Shutdown::Both);
        self.poller.forget(listener.socket.as_fd());
        let mut refused = Vec::new();
        // Requests that the caller has not taken yet are refused. Those that it has taken can still
        // be answered.
        self.events.retain(|event| match event {
            Event::Request { listener, request, .. } if listener.0 as usize == slot => {
                refused.push(request.0);
                false
            }
            _ => true,
        });
        for (&id, incoming) in &mut self.incoming {
            if incoming.listener.take_if(|&mut owner| owner == slot).is_some()
                && incoming.stage != Stage::Announced
            {
                refused.push(id);
            }
        }
        for id in refused {
            self.refuse(id);
        }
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
            if accepted.as_ref().is_err_and(|e| e.raw_os_error() == Some(libc::EMFILE))
                && self.reserve.take().is_some()
            {
                // Accepting this one will fail for want of the reserve, and tell the caller why.
                accepted = listener.socket.accept4(flags);
            }
            let (socket, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(cause) if cause.kind() == std::io::ErrorKind::WouldBlock => {
                    // The next connection finds out if this fails.
                    let _ = self.restore_reserve();
                    return;
                }
                Err(cause) if cause.raw_os_error() == Some(libc::ECONNABORTED) => continue,
                Err(_) => return self.pause(slot),
            };
            let ends = socket::ip_address(socket.local_addr()).zip(socket::ip_address(Ok(peer)));
            self.arrivals += 1;
            let id = self.arrivals;
            let Some((local, peer)) = ends else { continue };
            if self.poller.watch(socket.as_fd(), Token::Incoming(id)).is_err() {
                continue;
            }
            listener.handshakes += 1;
            let incoming = Incoming {
                socket,
                listener: Some(slot),
                local,
                peer,
                arrived: now,
                stage: Stage::Reading,
                bytes: Vec::new(),
                request: Startup::default(),
            };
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
        let oldest = self.incoming.iter().find(|(_, incoming)| {
            incoming.listener == Some(slot) && incoming.stage == Stage::Reading
        });
        let stale = oldest.filter(|(_, incoming)| {
            incoming.arrived + EVICTION_AGE <= now || socket::age(&incoming.socket) >= EVICTION_AGE
        });
        let Some((&id, _)) = stale else { return false };
        self.refuse(id);
        true
    }

    pub(super) fn read_request(&mut self, id: u64) {
        let Some(incoming) = self.incoming.get_mut(&id) else { return };
        let Some(slot) = incoming.listener.filter(|_| incoming.stage == Stage::Reading) else {
            return;
        };
        incoming.request = match read_startup(&incoming.socket, Kind::Request, &mut incoming.bytes)
        {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(_) => return self.refuse(id),
        };
        incoming.bytes = Vec::new();
        incoming.stage = Stage::Queued;
        // The peer requires MPA markers in what we send, and we cannot insert them.
        if incoming.request.markers {
            self.refuse(id);
        } else if self.listeners[slot].direct {
            self.route_direct(id);
        } else {
            self.listeners[slot].queued.push_back(id);
            self.announce(slot);
        }
    }

    /// Tells the caller of as many queued requests as the backlog has places for.
    fn announce(&mut self, slot: usize) {
        while self.listeners[slot].backlog_room > 0
            && let Some(id) = self.listeners[slot].queued.pop_front()
        {
            self.listeners[slot].backlog_room -= 1;
            self.promote(id, Stage::Announced);
            let Incoming { local, peer, ref request, .. } = self.incoming[&id];
            let listener = ListenerId(slot as u32);
            let data = request.data.clone();
            self.events.push_back(Event::Request {
                listener,
                request: RequestId(id),
                local,
                peer,
                data,
            });
        }
    }

    /// Moves a queued socket on to a stage that does not count as a handshake.
    pub(super) fn promote(&mut self, id: u64, stage: Stage) {
        if let Some(incoming) = self.incoming.get_mut(&id) {
            incoming.stage = stage;
            if let Some(slot) = incoming.listener {
                self.end_handshake(slot);
            }
        }
    }

    fn end_handshake(&mut self, slot: usize) {
        let listener = &mut self.listeners[slot];
        listener.handshakes -= 1;
        if std::mem::take(&mut listener.paused) {
            self.poller.due.push(Token::Listener(slot));
        }
    }

    pub(super) fn take_incoming(&mut self, id: u64) -> Option<Incoming> {
        let incoming = self.incoming.remove(&id)?;
        match (incoming.listener, incoming.stage) {
            (Some(slot), Stage::Reading | Stage::Queued) => {
                self.listeners[slot].queued.retain(|&queued| queued != id);
                self.end_handshake(slot);
            }
            (Some(slot), Stage::Announced) => {
                self.listeners[slot].backlog_room += 1;
                self.announce(slot);
            }
            (None, _) | (_, Stage::Parked) => {}
        }
        Some(incoming)
    }

    /// Takes a request that the caller has been told of.
    pub(super) fn take_request(&mut self, RequestId(id): RequestId) -> Result<Incoming> {
        let announced = self.incoming.get(&id).is_some_and(|i| i.stage == Stage::Announced);
        let incoming = if announced { self.take_incoming(id) } else { None };
        incoming
            .ok_or_else(|| Error::invalid_input("the connection request has already been answered"))
    }

    pub(super) fn refuse(&mut self, id: u64) {
        if let Some(incoming) = self.take_incoming(id) {
            self.reject_incoming(incoming, &[]);
        }
    }

    pub(super) fn reject_incoming(&mut self, incoming: Incoming, data: &[u8]) {
        self.poller.forget(incoming.socket.as_fd());
        incoming.reject(data);
        if self.reserve.is_none() {
            // The next connection finds out if this fails.
            let _ = self.restore_reserve();
        }
    }

    /// Accepts a request. After an error it has been rejected, and the queue pair is as it was.
    pub(super) fn respond(
        &mut self,
        slot: usize,
        incoming: Incoming,
        data: &[u8],
        settings: Result<Settings>,
    ) -> Result<()> {
        let prepared = settings.and_then(|settings| {
            self.restore_reserve()?;
            settings.apply(&incoming.socket, incoming.peer.is_ipv6())?;
            self.poller.watch(incoming.socket.as_fd(), Token::Qp(self.qps[slot].attrs.number))?;
            Ok(settings)
        });
        let mut settings = match prepared {
            Ok(settings) => settings,
            Err(error) => {
                self.reject_incoming(incoming, &[]);
                return Err(error);
            }
        };
        let Incoming { socket, local, peer, request, .. } = incoming;
        let endpoints = &mut self.qps[slot].endpoints;
        endpoints.local = Some(local);
        endpoints.peer = Some(peer);
        settings.agree(&request);
        let reply = settings.reply(&request, data);
        let bytes = reply.emit(Kind::Reply);
        // A new socket's buffer has room for far more than this.
        match socket::send(socket.as_fd(), &bytes) {
            Ok(sent) if sent == bytes.len() => {
                self.open(slot, Stream::respond(socket, settings, &reply), Vec::new());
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
        for (&id, deadline) in self.incoming.iter().filter_map(|(id, i)| Some((id, i.deadline()?)))
        {
            if deadline > now {
                // They are in order of arrival, so this is the earliest.
                self.wake_by(deadline);
                break;
            }
            expired.push(id);
        }
        for id in expired {
            self.refuse(id);
        }
        for (slot, listener) in &mut self.listeners {
            if std::mem::take(&mut listener.paused) {
                self.poller.due.push(Token::Listener(slot));
            }
        }
    }
}
