//! Opening TCP connections to the server, from the right source port.
//!
//! It makes sockets and keeps none. No call here blocks.

use std::{
    io,
    net::{SocketAddr, TcpStream, UdpSocket},
    time::Duration,
};

use pinwise::{Error, Result};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::tcp::{self, PRIVILEGED};

/// The source port of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SourcePort {
    Any,
    AnyPrivileged,
    Fixed(u16),
}

/// Starts to connect; a failure to do so shows when the socket is first used. It gives nothing while
/// another socket has the fixed port.
///
/// The connection breaks once the server's host has taken no data for `timeout`.
pub(super) fn dial(
    server: SocketAddr,
    source: SourcePort,
    timeout: Duration,
) -> Result<Option<TcpStream>> {
    let failed =
        |cause| Error::os(format_args!("cannot connect to the NFS server at {server}"), cause);
    let socket = open(server, timeout).map_err(failed)?;
    let bound = match source {
        SourcePort::Any => Ok(()),
        SourcePort::AnyPrivileged => Ok(bind_privileged(&socket, server)?),
        SourcePort::Fixed(port) => {
            bind_fixed(&socket, source_address(server).map_err(failed)?, port)
        }
    };
    let Err(cause) = bound.and_then(|()| socket.connect(&server.into())) else {
        return Ok(Some(socket.into()));
    };
    match (Errno::from_io_error(&cause), source) {
        (Some(Errno::INPROGRESS), _) => Ok(Some(socket.into())),
        // The second is a connection from that port to the same server, as a draining gateway has.
        (Some(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL), SourcePort::Fixed(_)) => Ok(None),
        _ => Err(failed(cause)),
    }
}

fn open(server: SocketAddr, timeout: Duration) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM.nonblocking(), None)?;
    // A close, or the death of the process, resets the connection. So what is unsent cannot arrive after
    // the client has sent it again, and newer data; and no TIME_WAIT keeps the port from the next one.
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_nodelay(true)?;
    let longest = Duration::from_millis(i32::MAX as u64);
    socket.set_tcp_user_timeout(Some(timeout.min(longest)))?;
    Ok(socket)
}

/// The address that this host reaches `server` from. Connecting a UDP socket asks the routing table, and
/// sends nothing.
pub(super) fn source_address(server: SocketAddr) -> io::Result<SocketAddr> {
    let socket = UdpSocket::bind((tcp::wildcard_for(server), 0))?;
    socket.connect(server)?;
    socket.local_addr()
}

/// Binds to one address, so that whoever has the port on another of this host's is not in the way.
pub(super) fn bind_fixed(socket: &Socket, mut source: SocketAddr, port: u16) -> io::Result<()> {
    source.set_port(port);
    // Gateways to other servers may use the same port.
    socket.set_reuse_address(true)?;
    socket.bind(&source.into())
}

fn bind_privileged(socket: &Socket, server: SocketAddr) -> Result<()> {
    tcp::bind_privileged(socket, server).map_err(|cause| {
        Error::os(format_args!("cannot take a source port in {PRIVILEGED:?}"), cause)
            .with_help("that needs CAP_NET_BIND_SERVICE and a free port for each client; or export with `insecure`")
    })
}

/// Fails if this process may not take a privileged port.
pub(super) fn check_privilege(server: SocketAddr) -> Result<()> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None);
    bind_privileged(&socket.map_err(|cause| Error::os("cannot make a socket", cause))?, server)
}
