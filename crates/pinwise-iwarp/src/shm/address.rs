//! IP addresses and ports as the names of abstract Unix sockets.
//!
//! Those names belong to a network namespace, as ports do, and vanish with their sockets. A listener
//! is `pinwise-shm/PORT/IP`. A client binds `pinwise-shm/SOURCE>TARGET`, which keeps the pair
//! unique and tells the listener both. Anyone can bind any name, so neither end trusts one before
//! it has checked the other's user.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    ops::RangeInclusive,
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

use pinwise_base::system::abstract_sockets;
use pinwise_verbs::{Error, ErrorKind, Result};
use rustix::{
    io::Errno,
    process::geteuid,
    rand::{GetRandomFlags, getrandom},
};
use socket2::{Domain, SockAddr, Socket, Type};

use super::Users;
use crate::device::is_host_address;

const PREFIX: &str = "pinwise-shm/";
/// What port 0 chooses from. It is Linux's usual range.
const FREE_PORTS: RangeInclusive<u16> = 32768..=60999;
/// Only root may connect from a port below this, since servers such as NFS's trust those.
const FIRST_UNPRIVILEGED: u16 = 1024;

const ANY_V4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_V6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

fn open() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

fn abstract_name(name: &str) -> SockAddr {
    SockAddr::unix(format!("\0{PREFIX}{name}")).expect("two IPv6 addresses and their ports fit")
}

fn listener_name(ip: IpAddr, port: u16) -> SockAddr {
    abstract_name(&format!("{port}/{ip}"))
}

/// Whether a listener at `own` takes what is sent to `ip`. IPv6's wildcard takes IPv4 too.
fn covers(own: IpAddr, ip: IpAddr) -> bool {
    own == ip || own == ANY_V6 || own == ANY_V4 && ip.is_ipv4()
}

/// The addresses whose listeners take what is sent to `ip`, the closest first.
fn covering(ip: IpAddr) -> impl Iterator<Item = IpAddr> {
    let wildcards = [ANY_V4, ANY_V6].into_iter().filter(move |&any| any != ip && covers(any, ip));
    [ip].into_iter().chain(wildcards)
}

/// Calls `bind` with `port`, or for port 0 with one free port after another until that is not in use.
fn with_port<T>(port: u16, mut bind: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
    if port != 0 {
        return bind(port);
    }
    let mut random = [0; 2];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let first = usize::from(u16::from_ne_bytes(random)) % FREE_PORTS.len();
    for port in FREE_PORTS.cycle().skip(first).take(FREE_PORTS.len()) {
        match bind(port) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    Err(Errno::ADDRINUSE.into())
}

/// A socket that is bound to a listener's name.
///
/// [`listen`] holds its rivals' names for a moment, to see that they are free, and listeners at different
/// addresses share the wildcards as rivals. So a name that is taken, with nobody listening, is waited for.
fn take_name(name: &SockAddr) -> io::Result<Socket> {
    const LONGEST_HOLD: Duration = Duration::from_secs(1);
    let socket = open()?;
    let deadline = Instant::now() + LONGEST_HOLD;
    loop {
        let Err(cause) = socket.bind(name) else { return Ok(socket) };
        let is_passing = cause.kind() == io::ErrorKind::AddrInUse
            && Instant::now() < deadline
            && open()?.connect(name).is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused);
        if !is_passing {
            return Err(cause);
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// Listens as TCP would, in a space of ports of its own. Returns the address with its port.
pub(crate) fn listen(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    // The kernel knows whether the address is this host's, and whether the port needs a privilege.
    let mut probe = address;
    if probe.port() >= FIRST_UNPRIVILEGED {
        probe.set_port(0);
    }
    match UdpSocket::bind(probe) {
        Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => return Err(cause),
        _ => {}
    }
    let ip = address.ip();
    with_port(address.port(), |port| {
        // Binding comes first, so that of two that overlap at least one finds the other.
        let socket = take_name(&listener_name(ip, port))?;
        let mut rivals: Vec<_> = covering(ip).skip(1).collect();
        if ip.is_unspecified() {
            let prefix = format!("{PREFIX}{port}/");
            let names = abstract_sockets(&prefix).map_err(io::Error::other)?;
            let others = names.iter().filter_map(|name| name[prefix.len()..].parse().ok());
            rivals.extend(others.filter(|&other| other != ip && covers(ip, other)));
        }
        // The list also has the names of connections whose listener has gone.
        for rival in rivals {
            take_name(&listener_name(rival, port))?;
        }
        // The kernel cuts this to `net.core.somaxconn`.
        socket.listen(i32::MAX)?;
        let mut address = address;
        address.set_port(port);
        Ok((socket, address))
    })
}

/// A socket with its source address for a connection to `peer`, and both ends.
fn bind_source(
    source: Option<SocketAddr>,
    peer: SocketAddr,
) -> io::Result<(Socket, SocketAddr, SocketAddr)> {
    let loopback: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let target = if peer.ip().is_unspecified() { loopback } else { peer.ip() };
    let target = SocketAddr::new(target, peer.port());
    let ip = match source.map(|source| source.ip()).filter(|ip| !ip.is_unspecified()) {
        Some(ip) if !is_host_address(ip) => return Err(Errno::ADDRNOTAVAIL.into()),
        Some(ip) => ip,
        None if target.ip().is_loopback() => loopback,
        None => target.ip(),
    };
    let port = source.map_or(0, |source| source.port());
    if (1..FIRST_UNPRIVILEGED).contains(&port) && !geteuid().is_root() {
        return Err(Errno::ACCESS.into());
    }
    let socket = open()?;
    let bind = |port| {
        let source = SocketAddr::new(ip, port);
        socket.bind(&abstract_name(&format!("{source}>{target}"))).map(|()| source)
    };
    let source = with_port(port, bind)?;
    Ok((socket, source, target))
}

/// Connects to the listener that takes `peer`, and checks its user before anything is sent. Returns
/// the socket, its address, and why it is not connected if it is not. An error is the source's.
pub(crate) fn connect(
    source: Option<SocketAddr>,
    peer: SocketAddr,
    users: &Users,
) -> io::Result<(Socket, SocketAddr, Option<Error>)> {
    let (mut socket, mut local, target) = bind_source(source, peer)?;
    if !is_host_address(target.ip()) {
        let message = format!("cannot connect: {} is no address of this host", target.ip());
        let error = Error::new(ErrorKind::Unreachable, message)
            .with_help("shm reaches only this host: use a card, or `soft`");
        return Ok((socket, local, Some(error)));
    }
    let mut refusal = None;
    for ip in covering(target.ip()) {
        let error = match socket.connect(&listener_name(ip, target.port())) {
            Ok(()) => {
                let Err(error) = users.admit(socket.as_fd()) else {
                    return Ok((socket, local, None));
                };
                // A stranger may have taken the address from under a wildcard's listener.
                drop(socket);
                (socket, local, _) = bind_source(source, peer)?;
                error
            }
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => continue,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                Error::new(ErrorKind::TimedOut, "cannot connect: the listener's queue is full")
            }
            Err(cause) => Error::os("cannot connect", cause),
        };
        refusal.get_or_insert(error);
    }
    let refusal = refusal.unwrap_or_else(|| {
        Error::os("cannot connect", Errno::CONNREFUSED).with_help(
            "start the server there first, on shm too and in the same network namespace, and check \
             its address and port",
        )
    });
    Ok((socket, local, Some(refusal)))
}

/// Checks a socket that the listener at `own` has accepted from `name`. Returns the address that
/// was dialled, and the peer's.
pub(crate) fn admit(
    socket: &Socket,
    name: &SockAddr,
    own: SocketAddr,
    users: &Users,
) -> Result<(SocketAddr, SocketAddr)> {
    let user = users.admit(socket.as_fd())?;
    let ends = name.as_abstract_namespace().and_then(parse_ends);
    let (peer, local) = ends.ok_or_else(|| Error::protocol("the peer has no shm address"))?;
    // A peer may claim what it could have bound on TCP, and no more.
    let is_true = local.port() == own.port()
        && covers(own.ip(), local.ip())
        && is_host_address(local.ip())
        && is_host_address(peer.ip())
        && (peer.port() >= FIRST_UNPRIVILEGED || user == 0);
    if !is_true {
        return Err(Error::protocol(format!("the peer cannot have come from {peer} to {local}")));
    }
    Ok((local, peer))
}

/// The source and the target in a client's name.
pub(crate) fn parse_ends(name: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    let (source, target) = str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.split_once('>')?;
    Some((source.parse().ok()?, target.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listeners_at_different_addresses_may_start_at_once() {
        let (_first, own) = listen(([127, 0, 0, 1], 0).into()).unwrap();
        // This is what another listener holds while it looks for rivals.
        let held = take_name(&listener_name(ANY_V4, own.port())).unwrap();
        let second = thread::spawn(move || listen(([127, 0, 0, 2], own.port()).into()));
        thread::sleep(Duration::from_millis(20));
        drop(held);
        let _second = second.join().unwrap().unwrap();
        for taken in [own, SocketAddr::new(ANY_V4, own.port())] {
            assert_eq!(listen(taken).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        }
    }

    #[test]
    fn the_longest_addresses_fit_in_a_name() {
        let longest = SocketAddr::new(Ipv6Addr::from([0xee; 16]).into(), u16::MAX);
        let name = abstract_name(&format!("{longest}>{longest}"));
        assert_eq!(name.as_abstract_namespace().and_then(parse_ends), Some((longest, longest)));
    }
}
