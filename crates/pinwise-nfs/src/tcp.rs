//! What the client and the gateway both need of RPC over TCP.
//!
//! That is record marks, sending with no SIGPIPE, and privileged source ports.

use std::{
    io::{self, IoSlice},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    ops::Range,
};

use rustix::net::SendFlags;
use socket2::{SockRef, Socket};

/// In a fragment's mark (RFC 5531, section 11). The other bits are its length.
pub(crate) const LAST_FRAGMENT: u32 = 1 << 31;
/// The source ports that only root can take, less those of well-known services.
pub(crate) const PRIVILEGED: Range<u16> = 665..1024;

/// What goes before a record that is sent as one fragment.
pub(crate) fn mark(len: usize) -> [u8; 4] {
    (LAST_FRAGMENT | len as u32).to_be_bytes()
}

/// As `write_vectored`, whose SIGPIPE would let the server end a program that does not ignore that.
pub(crate) fn send(stream: &TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    SockRef::from(stream).send_vectored_with_flags(slices, SendFlags::NOSIGNAL.bits().cast_signed())
}

/// The unspecified address of `server`'s family.
pub(crate) fn wildcard_for(server: SocketAddr) -> IpAddr {
    if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Gives a socket for `server` a privileged source port, as a `secure` export demands.
pub(crate) fn bind_privileged(socket: &Socket, server: SocketAddr) -> io::Result<()> {
    let any = wildcard_for(server);
    // From the top down, away from the gateway's fixed ports.
    for port in PRIVILEGED.rev() {
        match socket.bind(&SocketAddr::new(any, port).into()) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound,
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

#[cfg(test)]
mod tests {
    use std::{
        net::{Shutdown, TcpListener},
        sync::{
            Arc,
            atomic::{AtomicBool, Ordering::SeqCst},
        },
    };

    use super::*;

    #[test]
    fn a_closed_connection_raises_no_signal() {
        let raised = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(signal_hook::consts::SIGPIPE, raised.clone()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        let error = send(&stream, &[IoSlice::new(b"call")]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
        assert!(!raised.load(SeqCst));
    }
}
