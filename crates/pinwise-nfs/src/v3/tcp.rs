//! Blocking calls over TCP (RFC 5531, section 11), and finding a program through rpcbind (RFC 1833).

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use pinwise::{ByteSize, Error, ErrorKind, Result};
use pinwise_base::system::explain_unreachable;
use pinwise_rpc::{Auth, CallHeader, Decoder, Encode, accept_reply};
use socket2::{Domain, Socket, Type};

use crate::{
    status::server_sent,
    tcp::{LAST_FRAGMENT, bind_privileged, mark},
};

/// Room for tens of thousands of exports.
const MAX_RECORD: usize = 4 << 20;

pub(super) const RPCBIND_PORT: u16 = 111;
const RPCBIND: u32 = 100000;
/// GETPORT in version 2, and GETADDR in version 3.
const FIND: u32 = 3;
const IPPROTO_TCP: u32 = 6;

/// A connection to one version of one program.
pub(super) struct Stream {
    socket: TcpStream,
    program: (u32, u32),
    auth: Auth,
    timeout: Duration,
}

fn connect(server: SocketAddr, reserved: bool, timeout: Duration) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    if reserved {
        // A process that may not have such a port goes on with an ordinary one.
        let _ = bind_privileged(&socket, server);
        // There are too few of them to leave in TIME_WAIT.
        socket.set_linger(Some(Duration::ZERO))?;
    }
    socket.connect_timeout(&server.into(), timeout)?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(socket.into())
}

impl Stream {
    /// With `reserved` it comes from a port below 1024 if it may, as a `secure` export demands.
    pub(super) fn connect(
        server: SocketAddr,
        program: (u32, u32),
        auth: Auth,
        reserved: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let socket = connect(server, reserved, timeout).map_err(|cause| {
            let if_refused = "check that rpcbind and mountd run there";
            explain_unreachable(Error::os("cannot connect", cause), server, if_refused)
        })?;
        Ok(Self { socket, program, auth, timeout })
    }

    pub(super) fn call<T>(
        &mut self,
        procedure: u32,
        arguments: &[u8],
        read: impl FnOnce(&mut Decoder<'_>) -> Result<T>,
    ) -> Result<T> {
        let xid = fastrand::u32(..);
        let (program, version) = self.program;
        let mut call = vec![0; 4];
        CallHeader::new(xid, program, version, procedure).emit(&self.auth, &mut call);
        call.extend_from_slice(arguments);
        let mark = mark(call.len() - 4);
        call[..4].copy_from_slice(&mark);
        self.socket.write_all(&call).map_err(|cause| Error::os("cannot send the call", cause))?;
        let reply = self.read_record()?;
        let mut results = Decoder::new(&reply);
        accept_reply(xid, &mut results)?;
        read(&mut results)
    }

    fn read_record(&mut self) -> Result<Vec<u8>> {
        let began = Instant::now();
        let mut record = Vec::new();
        loop {
            let mut mark = [0; 4];
            self.fill(&mut mark, began)?;
            let mark = u32::from_be_bytes(mark);
            let start = record.len();
            let end = start + (mark & !LAST_FRAGMENT) as usize;
            if end > MAX_RECORD {
                let size = ByteSize::from(end);
                let limit = ByteSize::from(MAX_RECORD);
                return Err(server_sent(format_args!(
                    "a reply of {size}, and the limit is {limit}"
                )));
            }
            record.resize(end, 0);
            self.fill(&mut record[start..], began)?;
            if mark & LAST_FRAGMENT != 0 {
                return Ok(record);
            }
        }
    }

    /// The timeout covers the whole reply, however slowly its bytes come.
    fn fill(&mut self, mut bytes: &mut [u8], began: Instant) -> Result<()> {
        use io::ErrorKind::{Interrupted, UnexpectedEof, WouldBlock};
        let failed = |cause| Error::os("cannot read the reply", cause);
        while !bytes.is_empty() {
            let left = self.timeout.saturating_sub(began.elapsed());
            if left.is_zero() {
                let message = format!("no answer within {:?}", self.timeout);
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            self.socket.set_read_timeout(Some(left)).map_err(failed)?;
            match self.socket.read(bytes) {
                Ok(0) => return Err(failed(UnexpectedEof.into())),
                Ok(count) => bytes = &mut bytes[count..],
                Err(cause) if matches!(cause.kind(), Interrupted | WouldBlock) => {}
                Err(cause) => return Err(failed(cause)),
            }
        }
        Ok(())
    }
}

/// The TCP port of a program, if it is registered. Version 2 of rpcbind knows only IPv4.
pub(super) fn find_port(
    rpcbind: SocketAddr,
    (program, version): (u32, u32),
    timeout: Duration,
) -> Result<Option<u16>> {
    let connect =
        |version| Stream::connect(rpcbind, (RPCBIND, version), Auth::None, false, timeout);
    let mut arguments = Vec::new();
    arguments.u32(program).u32(version);
    let port = if rpcbind.is_ipv4() {
        arguments.u32(IPPROTO_TCP).u32(0);
        let port = connect(2)?.call(FIND, &arguments, |results| results.u32())?;
        port.try_into().map_err(|_| server_sent(format_args!("the port {port}")))?
    } else {
        arguments.opaque(b"tcp6").opaque(b"").opaque(b"");
        connect(3)?.call(FIND, &arguments, |results| port_of(results.opaque(128)?))?
    };
    Ok(Some(port).filter(|&port| port != 0))
}

/// The port of a universal address, such as `fd00::2.78.80`, or 0 for an empty one.
fn port_of(address: &[u8]) -> Result<u16> {
    let text = String::from_utf8_lossy(address);
    let mut bytes = text.rsplit('.').map(str::parse);
    match (bytes.next(), bytes.next()) {
        _ if address.is_empty() => Ok(0),
        (Some(Ok(low)), Some(Ok(high))) => Ok(u16::from_be_bytes([high, low])),
        _ => Err(server_sent(format_args!("the address {text:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use std::{net::TcpListener, thread};

    use super::*;

    /// Asks a server that answers with `reply(xid)` for a port.
    fn ask(reply: impl FnOnce(u32) -> Vec<u8> + Send + 'static) -> Result<Option<u16>> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            let mut socket = listener.accept().unwrap().0;
            let mut call = [0; 60];
            socket.read_exact(&mut call).unwrap();
            socket.write_all(&reply(Decoder::new(&call[4..]).u32().unwrap())).unwrap();
            let _ = socket.read(&mut call);
        });
        find_port(address, (100005, 3), Duration::from_secs(1))
    }

    fn in_two_fragments(xid: u32, port: u32) -> Vec<u8> {
        [8, xid, 1, LAST_FRAGMENT | 20, 0, 0, 0, 0, port].map(u32::to_be_bytes).concat()
    }

    #[test]
    fn a_reply_may_come_in_fragments() {
        assert_eq!(ask(|xid| in_two_fragments(xid, 20048)).unwrap(), Some(20048));
        assert_eq!(ask(|xid| in_two_fragments(xid, 0)).unwrap(), None);
    }

    #[test]
    fn a_bad_reply_names_its_fault() {
        let error = ask(|xid| in_two_fragments(xid, 70000)).unwrap_err();
        assert!(error.to_string().contains("the port 70000"), "{error}");
        let error = ask(|_| b"HTTP/1.1 400".to_vec()).unwrap_err();
        assert!(error.to_string().contains("the limit is 4 MiB"), "{error}");
        assert_eq!(ask(|_| vec![0; 6]).unwrap_err().kind(), ErrorKind::TimedOut);
    }

    #[test]
    fn universal_addresses_end_in_their_port() {
        assert_eq!(port_of(b"fd00::2.78.80").unwrap(), 20048);
        assert_eq!(port_of(b"").unwrap(), 0);
        assert!(port_of(b"::.256.1").is_err());
    }
}
