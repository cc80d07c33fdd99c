//! The server's side of making the control connection. It blocks until a client comes or the test
//! is stopped.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    time::Duration,
};

use pinwise::{Acceptor, Error, ErrorKind, Features, Result, Worker};
use pinwise_base::system::{explain_unbound, wildcard};
use socket2::{Domain, Socket, Type};

use super::{
    cm::CmChannel,
    connection::{Channel, Control, STEP_TIMEOUT},
    pending::{Greeted, PendingClients},
    wait::stopped,
};
use crate::{Bench, Observer, Role, wire::OUR_VERSION};

/// How often a server that waits for its client looks at the stop flag.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 1024;

/// Where a server's clients arrive.
pub(crate) enum ControlListener {
    Tcp(PendingClients),
    Cm(Box<Acceptor>),
}

/// Says that a connection was dropped before it became a client.
pub(crate) fn dropped(peer: SocketAddr, why: Error) -> Error {
    Error::new(why.kind(), format!("dropped the connection from {peer}: {why}"))
}

/// An IPv6 listener takes IPv4 too.
pub(crate) fn listen(address: SocketAddr) -> Result<TcpListener> {
    let open = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(socket.into())
    };
    open().map_err(|cause: io::Error| {
        let error = Error::os(format_args!("cannot listen on {address}"), cause);
        match error.kind() {
            ErrorKind::AddressInUse => error.with_help("choose another port with -p"),
            _ => explain_unbound(error, address.ip()),
        }
    })
}

/// Opens on every IPv6 and IPv4 address, or on every IPv4 one where the machine has no IPv6.
fn on_both_versions<T>(open: impl Fn(IpAddr) -> Result<T>) -> Result<T> {
    open(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.kind() {
        ErrorKind::AddressInUse => Err(error),
        _ => open(Ipv4Addr::UNSPECIFIED.into()),
    })
}

pub(crate) fn listen_everywhere(port: u16) -> Result<TcpListener> {
    on_both_versions(|ip| listen(SocketAddr::new(ip, port)))
}

impl ControlListener {
    /// With no address it listens on IPv6 and IPv4 together, or on IPv4 where the machine has no
    /// IPv6. The kernel's connection manager listens on IPv4, unless the host has only
    /// IPv6, or `--ipv6-addr` or `-x` asks for that.
    pub(crate) fn open(bench: &Bench, address: Option<IpAddr>, port: u16) -> Result<Self> {
        let settings = &bench.settings;
        let cm = settings.managed_control;
        let open = |ip: IpAddr| {
            let address = SocketAddr::new(ip, port);
            if cm {
                return Ok(Self::Cm(Box::new(Acceptor::bind(&bench.cards, address)?)));
            }
            // A client speaks first, and its first record is its version.
            let version_missing = |start: &[u8]| OUR_VERSION.len() - start.len();
            PendingClients::new(listen(address)?, STEP_TIMEOUT, version_missing)
                .map(Self::Tcp)
                .map_err(|cause| Error::os("cannot listen", cause))
        };
        match address.or(if cm { bench.source() } else { settings.source }) {
            Some(ip) => open(ip),
            None if settings.ipv6_control => open(Ipv6Addr::UNSPECIFIED.into()),
            None if cm && !bench.device.supports(Features::HOST_PROGRESS) => open(wildcard()),
            None => on_both_versions(open),
        }
    }

    pub(crate) fn address(&self) -> Result<SocketAddr> {
        match self {
            Self::Cm(acceptor) => Ok(acceptor.local_addr()),
            Self::Tcp(pending) => Ok(pending.addresses()?[0]),
        }
    }

    /// Waits for a connection that may be a client's, and returns the test on the card that it came by.
    pub(crate) fn next(
        &mut self,
        bench: &Bench,
        out: &mut dyn Observer,
    ) -> Result<(Bench, Control)> {
        loop {
            let (peer, candidate) = match self {
                Self::Tcp(pending) => next_tcp(bench, pending)?,
                Self::Cm(acceptor) => next_cm(bench, acceptor)?,
            };
            match candidate {
                Ok(found) => return Ok(found),
                Err(why) => out.turned_away(&dropped(peer, why)),
            }
        }
    }
}

/// A connection's origin, and the connection or what was wrong with it.
type Candidate = (SocketAddr, Result<(Bench, Control)>);

fn next_tcp(bench: &Bench, pending: &mut PendingClients) -> Result<Candidate> {
    while !bench.monitor.is_stopped() {
        if let Some((peer, caller)) = pending.poll(STOP_CHECK_INTERVAL)? {
            let control = caller.and_then(|Greeted { stream, greeting }| {
                let mut control = Control::over_tcp(bench.monitor(), stream, Role::Server)?;
                control.unread.extend(greeting);
                Ok((bench.clone(), control))
            });
            return Ok((peer, control));
        }
    }
    Err(stopped())
}

fn next_cm(bench: &Bench, acceptor: &mut Acceptor) -> Result<Candidate> {
    let incoming = loop {
        match acceptor.wait(STOP_CHECK_INTERVAL) {
            _ if bench.monitor.is_stopped() => return Err(stopped()),
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            other => break other?,
        }
    };
    let local = incoming.local_addr();
    let peer = incoming.peer_addr();
    let bench = match bench.on(incoming.device()) {
        Ok(bench) => bench,
        Err(unfit) => return Ok((peer, Err(unfit))),
    };
    let mut cm = Box::new(CmChannel::new(&bench, Worker::new(&bench.device)?)?);
    let accepted = (cm.worker.accept(incoming, &cm.connection, &[]))
        .and_then(|()| cm.worker.wait_connected(&cm.connection));
    let control = accepted
        .map(|()| Control::new(bench.monitor(), Channel::Cm(cm), Role::Server, local, peer));
    Ok((peer, control.map(|control| (bench, control))))
}
