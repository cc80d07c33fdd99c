//! Making the control connection: listening for clients, and dialling a server.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Features, Listener, Result, Worker};
use socket2::{Domain, Socket, Type};

use super::{Channel, Control, Greeted, Lobby, Managed, STEP, stopped};
use crate::{Bench, Observer, Role, wire::OUR_VERSION};

/// How long a client keeps trying an address where nothing listens yet.
const HEAD_START: Duration = Duration::from_secs(3);

/// How often a server that waits for its client looks at the stop flag.
const GLANCE: Duration = Duration::from_millis(100);

/// Where a server's clients arrive.
pub(crate) enum Door {
    Tcp(Lobby),
    /// A request belongs to the worker that heard it, and its connection takes that worker along.
    /// So each candidate is followed by a new listener on the same address.
    Managed {
        address: SocketAddr,
        waiting: Option<Box<(Worker, Listener)>>,
    },
}

pub(crate) fn dropped(peer: SocketAddr, why: Error) -> Error {
    Error::new(why.kind(), format!("dropped the connection from {peer}: {why}"))
}

fn listen_tcp(address: SocketAddr) -> io::Result<Lobby> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(128)?;
    Lobby::new(socket.into(), STEP, |version| OUR_VERSION.len() - version.len())
}

fn listen_managed(bench: &Bench, address: SocketAddr) -> Result<Box<(Worker, Listener)>> {
    let mut worker = Worker::new(&bench.device)?;
    let listener = worker.listen(address)?;
    Ok(Box::new((worker, listener)))
}

impl Door {
    /// With no address it listens on IPv6 and IPv4 together, or on IPv4 where the machine has no
    /// IPv6. The kernel's connection manager listens on IPv4 unless `--ipv6-addr` or `-x` asks for IPv6.
    pub(crate) fn open(bench: &Bench, address: Option<IpAddr>, port: u16) -> Result<Self> {
        let settings = &bench.settings;
        let managed = bench.settings.managed_control;
        let open = |ip: IpAddr| {
            let address = SocketAddr::new(ip, port);
            if managed {
                let waiting = listen_managed(bench, address)?;
                return Ok(Self::Managed {
                    address: waiting.1.local_addr(),
                    waiting: Some(waiting),
                });
            }
            let lobby = listen_tcp(address).map_err(|cause| {
                Error::os(format_args!("cannot listen on {address}"), cause)
                    .with_help("choose another port with -p")
            })?;
            Ok(Self::Tcp(lobby))
        };
        match address.or(if managed { bench.source() } else { settings.source }) {
            Some(ip) => open(ip),
            None if settings.ipv6_control => open(Ipv6Addr::UNSPECIFIED.into()),
            None if managed && !bench.device.supports(Features::HOST_PROGRESS) => {
                open(Ipv4Addr::UNSPECIFIED.into())
            }
            None => open(Ipv6Addr::UNSPECIFIED.into()).or_else(|error: Error| match error.kind() {
                ErrorKind::AddressInUse => Err(error),
                _ => open(Ipv4Addr::UNSPECIFIED.into()),
            }),
        }
    }

    pub(crate) fn address(&self) -> Result<SocketAddr> {
        match self {
            Self::Managed { address, .. } => Ok(*address),
            Self::Tcp(lobby) => {
                lobby.address().map_err(|cause| Error::os("cannot name the listener", cause))
            }
        }
    }

    /// Waits for a connection that may be a client's.
    pub(crate) fn next(&mut self, bench: &Bench, out: &mut dyn Observer) -> Result<Control> {
        loop {
            let (peer, candidate) = match self {
                Self::Tcp(lobby) => next_tcp(bench, lobby)?,
                Self::Managed { address, waiting } => {
                    let listening =
                        waiting.take().map_or_else(|| listen_managed(bench, *address), Ok);
                    next_managed(bench, *listening?)?
                }
            };
            match candidate {
                Ok(control) => return Ok(control),
                Err(why) => out.turned_away(&dropped(peer, why)),
            }
        }
    }
}

/// A connection's origin, and the connection or what was wrong with it.
type Candidate = (SocketAddr, Result<Control>);

fn next_tcp(bench: &Bench, lobby: &mut Lobby) -> Result<Candidate> {
    while !bench.monitor.is_stopped() {
        if let Some((peer, caller)) = lobby.poll(GLANCE)? {
            let control = caller.and_then(|Greeted { stream, greeting }| {
                let mut control =
                    Control::over_tcp(bench, stream, Role::Server).map_err(super::lost)?;
                control.inbox.extend(greeting);
                Ok(control)
            });
            return Ok((peer, control));
        }
    }
    Err(stopped())
}

fn next_managed(bench: &Bench, (mut worker, listener): (Worker, Listener)) -> Result<Candidate> {
    let incoming = loop {
        match worker.wait_incoming(&listener, GLANCE) {
            _ if bench.monitor.is_stopped() => return Err(stopped()),
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            other => break other?,
        }
    };
    drop(listener);
    let local = incoming.local_addr();
    let peer = incoming.peer_addr();
    let mut managed = Box::new(Managed::new(bench, worker)?);
    let accepted = (managed.worker.accept(incoming, &managed.connection, &[]))
        .and_then(|()| managed.worker.wait_connected(&managed.connection));
    Ok((
        peer,
        accepted
            .map(|()| Control::new(bench, Channel::Managed(managed), Role::Server, local, peer)),
    ))
}

/// Repeats `attempt` for a while if the server is not listening yet. A listener that is closing
/// rejects the requests that it has read, and TCP resets those that it has not.
pub(crate) fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    use ErrorKind::{Disconnected, Rejected, Unreachable};
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error)
                if matches!(error.kind(), Unreachable | Rejected | Disconnected)
                    && start.elapsed() < HEAD_START =>
            {
                thread::sleep(Duration::from_millis(50));
            }
            other => return other,
        }
    }
}

fn connect_tcp(source: Option<IpAddr>, peer: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(peer), Type::STREAM, None)?;
    source.map(|ip| socket.bind(&SocketAddr::new(ip, 0).into())).transpose()?;
    socket.connect_timeout(&peer.into(), STEP)?;
    Ok(socket.into())
}

fn dial_one(bench: &Bench, peer: SocketAddr) -> Result<Control> {
    if bench.monitor.is_stopped() {
        return Err(stopped());
    }
    if !bench.settings.managed_control {
        let from = bench.settings.source.map_or(String::new(), |ip| format!(" from {ip}"));
        return connect_tcp(bench.settings.source, peer)
            .and_then(|stream| Control::over_tcp(bench, stream, Role::Client))
            .map_err(|cause| Error::os(format_args!("cannot connect to {peer}{from}"), cause));
    }
    let mut managed = Box::new(Managed::new(bench, Worker::new(&bench.device)?)?);
    managed.worker.connect(&managed.connection, peer, &[])?;
    managed.worker.wait_connected(&managed.connection)?;
    let local = managed.worker.info(&managed.connection)?.local_addr;
    let local = local.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
    Ok(Control::new(bench, Channel::Managed(managed), Role::Client, local, peer))
}

/// Connects to the first of `addresses` that answers. Failing that, the error is the first's.
pub(crate) fn dial(bench: &Bench, addresses: &[SocketAddr]) -> Result<Control> {
    let ipv6 = bench.settings.ipv6_control;
    let connected = retry(|| {
        let mut attempts = addresses
            .iter()
            .filter(|peer| peer.is_ipv6() || !ipv6)
            .map(|&peer| dial_one(bench, peer));
        let lacking = if ipv6 { "IPv6 address, which --ipv6-addr asks for" } else { "address" };
        let none = || Err(Error::new(ErrorKind::NotFound, format!("the server has no {lacking}")));
        let first = attempts.next().unwrap_or_else(none);
        first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))
    });
    connected.map_err(|error| match error.help() {
        Some(_) => error,
        None => error.with_help("start the server first: the same command, without the address"),
    })
}
