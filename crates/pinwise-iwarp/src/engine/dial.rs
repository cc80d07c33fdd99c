//! The initiator's half of the MPA handshake (RFC 5044 section 7.1). A dial owns its socket until
//! the reply is whole, and then hands it to a [`Stream`].

use std::{io, net::SocketAddr, os::fd::AsFd};

use pinwise_base::system::explain_unbound;
use pinwise_verbs::{Error, ErrorKind, Result};
use rustix::io::Errno;
use socket2::Socket;

use super::{SoftEngine, State, poller::Token};
use crate::{
    device::Medium,
    settings::Settings,
    shm::{self, Exchange, Users},
    socket,
    stream::{Failure, Stream},
    wire::mpa::{Kind, Parsed, Startup},
};

#[derive(Debug)]
pub(super) struct Dial {
    pub(super) socket: Socket,
    pub(super) settings: Settings,
    /// On `shm`, the rings that go with the request and the reply.
    exchange: Option<Exchange>,
    /// What is left of the request.
    unsent: Vec<u8>,
    reply: Vec<u8>,
    direct: bool,
    /// Its request is held back until the engine has room for another socket to linger.
    delayed: bool,
}

impl Dial {
    /// Goes as far as the socket allows, and returns the reply once it is whole.
    fn advance(&mut self) -> Result<Option<Startup>> {
        while !self.unsent.is_empty() {
            match send_startup(&self.socket, self.exchange.as_mut(), &self.unsent) {
                Ok(sent) => {
                    self.unsent.drain(..sent);
                }
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::INTR) => {}
                Err(cause) => return Err(Error::os("cannot connect", cause)),
            }
        }
        read_startup(&self.socket, self.exchange.as_mut(), Kind::Reply, &mut self.reply)
    }

    pub(super) fn timeout_error(&self) -> Error {
        self.settings.timeout_error(if self.delayed {
            "closed connections to deliver their last bytes"
        } else if self.unsent.is_empty() {
            "the peer to accept the connection"
        } else {
            "the peer's host to answer"
        })
    }
}

/// Sends bytes of a start-up frame, and on `shm` our ring with them.
pub(super) fn send_startup(
    socket: &Socket,
    exchange: Option<&mut Exchange>,
    bytes: &[u8],
) -> Result<usize, Errno> {
    match exchange {
        Some(exchange) => exchange.send(socket.as_fd(), bytes),
        None => socket::send(socket.as_fd(), bytes),
    }
}

/// Reads more of a start-up frame into `bytes`, and not a byte past its end.
pub(super) fn read_startup(
    socket: &Socket,
    mut exchange: Option<&mut Exchange>,
    kind: Kind,
    bytes: &mut Vec<u8>,
) -> Result<Option<Startup>> {
    loop {
        let needed = match Startup::parse(kind, bytes) {
            Ok(Parsed::Done(frame)) => return Ok(Some(frame)),
            Ok(Parsed::Needs(needed)) => needed,
            Err(malformed) => return Err(Error::protocol(malformed.to_string())),
        };
        // Frames may follow at once, and must stay in the socket for the stream.
        let had = bytes.len();
        bytes.resize(had + needed, 0);
        let outcome = match &mut exchange {
            Some(exchange) => exchange.receive(socket.as_fd(), &mut bytes[had..]),
            None => socket::receive(socket.as_fd(), &mut bytes[had..]),
        };
        bytes.truncate(had + outcome.unwrap_or(0));
        match outcome {
            Ok(0) => {
                let message = "the peer closed the connection during the MPA handshake";
                return Err(Error::new(ErrorKind::Disconnected, message));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => return Ok(None),
            Err(cause) => return Err(Error::os("the MPA handshake failed", cause)),
        }
    }
}

/// What a peer's start-up frame requires that this device lacks.
pub(super) fn unmet_demand(frame: &Startup, medium: &Medium) -> Option<&'static str> {
    if frame.markers {
        Some("MPA markers")
    } else {
        (frame.crc && medium.is_shm()).then_some("CRCs")
    }
}

/// A socket that has begun to connect.
struct Attempt {
    socket: Socket,
    local: Option<SocketAddr>,
    exchange: Option<Exchange>,
    /// A refusal by the network is reported as a `Closed` event, even if it is known at once.
    refusal: Option<Error>,
}

fn bad_source(source: SocketAddr, cause: io::Error) -> Error {
    explain_unbound(Error::os(format_args!("cannot connect from {source}"), cause), source.ip())
}

impl Attempt {
    fn on_tcp(source: Option<SocketAddr>, peer: SocketAddr, settings: &Settings) -> Result<Self> {
        let socket = socket::open(peer)?;
        settings.apply(&socket, peer.is_ipv6())?;
        if let Some(source) = source {
            socket::defer_port(&socket);
            (socket.set_reuse_address(true).and_then(|()| socket.bind(&source.into())))
                .map_err(|cause| bad_source(source, cause))?;
        }
        let refusal = socket.connect(&peer.into()).err();
        let refusal = refusal.filter(|cause| cause.raw_os_error() != Some(libc::EINPROGRESS));
        let refusal = refusal.map(|cause| Error::os("cannot connect", cause));
        let local = socket::ip_address(socket.local_addr());
        Ok(Self { socket, local, exchange: None, refusal })
    }

    fn on_shm(source: Option<SocketAddr>, peer: SocketAddr, users: &Users) -> Result<Self> {
        let mut exchange = Exchange::default();
        exchange.offer()?;
        let dialled = shm::address::connect(source, peer, users);
        let (socket, local, refusal) = dialled.map_err(|cause| match source {
            Some(source) => bad_source(source, cause),
            None => socket::failure("cannot open a socket", cause),
        })?;
        Ok(Self { socket, local: Some(local), exchange: Some(exchange), refusal })
    }
}

impl SoftEngine {
    /// Starts to connect. An error is the caller's doing, and leaves the queue pair as it was.
    pub(super) fn dial(
        &mut self,
        slot: usize,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        data: &[u8],
        settings: Settings,
    ) -> Result<()> {
        let source = source.map(socket::canonical);
        let peer = socket::canonical(peer);
        if let Some(source) = source.filter(|source| source.is_ipv6() != peer.is_ipv6()) {
            return Err(Error::invalid_input(format!(
                "cannot reach {peer} from {source}: the IP versions differ"
            )));
        }
        let Attempt { socket, local, exchange, refusal } = match &self.medium {
            Medium::Tcp => Attempt::on_tcp(source, peer, &settings)?,
            Medium::Shm(users) => Attempt::on_shm(source, peer, users)?,
        };
        let delayed = !self.has_room_to_linger();
        let qp = &mut self.qps[slot];
        self.poller.watch(socket.as_fd(), Token::Qp(qp.attrs.number))?;
        qp.endpoints.local = local;
        qp.endpoints.peer = Some(peer);
        let unsent = settings.request(data).emit(Kind::Request);
        let direct = matches!(qp.state, State::Direct(_));
        let dial = Dial { socket, settings, exchange, unsent, reply: Vec::new(), direct, delayed };
        if let State::Direct(direct) = std::mem::replace(&mut qp.state, State::Dialing(dial.into()))
        {
            self.abandon_direct(&direct);
        }
        match refusal {
            Some(cause) => self.fail(slot, cause),
            None => self.advance_dial(slot),
        }
        self.schedule(slot);
        Ok(())
    }

    pub(super) fn advance_dial(&mut self, slot: usize) {
        let has_room = self.has_room_to_linger();
        let qp = &mut self.qps[slot];
        let State::Dialing(dial) = &mut qp.state else { return };
        if dial.delayed && !has_room {
            self.dials_delayed = true;
            return;
        }
        dial.delayed = false;
        let reply = match dial.advance() {
            Ok(Some(reply)) => reply,
            Ok(None) => return,
            // A listener closes the socket of a user whom it does not admit, unread.
            Err(cause) if dial.exchange.is_some() && cause.kind() == ErrorKind::Disconnected => {
                let help =
                    "if the peer runs as another user, name this one in its PINWISE_SHM_USERS";
                return self.fail(slot, cause.with_help(help));
            }
            Err(cause) => return self.fail(slot, cause),
        };
        if reply.reject {
            let message = if dial.direct {
                "the peer rejected the connection: its queue pair has failed or gone, or \
                 was given another address"
            } else {
                "the peer rejected the connection"
            };
            let failure = Failure::new(Error::new(ErrorKind::Rejected, message));
            return self.close(slot, failure, reply.data);
        }
        if let Some(demand) = unmet_demand(&reply, &self.medium) {
            let message =
                format!("the peer requires {demand}, which {} does not send", self.medium.name());
            return self.fail(slot, Error::new(ErrorKind::Unsupported, message));
        }
        let rings = match dial.exchange.as_mut().map(Exchange::finish).transpose() {
            Ok(rings) => rings,
            Err(cause) => return self.fail(slot, cause),
        };
        if let State::Dialing(dial) = std::mem::replace(&mut qp.state, State::New) {
            let Dial { socket, mut settings, .. } = *dial;
            settings.agree(&reply);
            // Our IRD stays as we offered it, since only that many responses are charged. A
            // responder that states a higher ORD is terminated if it ever exceeds our IRD.
            let stream = Stream::initiate(socket, rings, settings, &mut self.queues);
            self.open(slot, stream, reply.data);
        }
    }
}
