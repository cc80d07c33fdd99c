//! The sockets of control connections, and the one thread that drives them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use pinwise::{Error, ErrorKind, Result};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::{LocalSet, spawn_blocking},
    time::timeout,
};

use crate::wire::SEGMENT_BYTES;

/// Lookups of names that run at once.
const LOOKUP_THREADS: usize = 32;
/// The pause between two attempts to reach a host.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Runs `future`, and the tasks that it spawns, on this thread.
pub(crate) fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .enable_time()
        .max_blocking_threads(LOOKUP_THREADS)
        .build()
        .map_err(|cause| Error::os("cannot start an event loop", cause))?;
    let outcome = LocalSet::new().block_on(&runtime, future);
    // A lookup that hangs must not hold the program.
    runtime.shutdown_background();
    outcome
}

/// Runs a lookup on another thread.
pub(crate) async fn look_up(
    find: impl FnOnce() -> Result<Vec<SocketAddr>> + Send + 'static,
) -> Result<Vec<SocketAddr>> {
    let outcome = spawn_blocking(find).await;
    outcome.map_err(|_| Error::new(ErrorKind::System, "the lookup of a name failed"))?
}

pub(crate) async fn within<T>(
    time: Duration,
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    let late = |_| Error::new(ErrorKind::TimedOut, format!("no answer came within {time:?}"));
    timeout(time, future).await.map_err(late)?
}

fn socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // It is announced to the peer, so it holds in both directions.
    socket.set_tcp_mss(SEGMENT_BYTES)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

pub(crate) async fn dial(address: SocketAddr) -> Result<TcpStream> {
    let failed = |cause| Error::os(format_args!("cannot connect to {address}"), cause);
    let socket = TcpSocket::from_std_stream(socket(address).map_err(failed)?.into());
    let stream = socket.connect(address).await.map_err(failed)?;
    // Dialling a free ephemeral port of this host can connect a socket to itself.
    if stream.local_addr().is_ok_and(|local| local == address) {
        return Err(failed(io::ErrorKind::ConnectionRefused.into()));
    }
    Ok(stream)
}

/// Listens on `ip`, or else on every address of both families.
pub(crate) fn listen(ip: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let open = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        let socket = socket(address)?;
        socket.set_reuse_address(true)?;
        if ip == Ipv6Addr::UNSPECIFIED {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        // The kernel lowers it to `net.core.somaxconn`.
        socket.listen(i32::MAX)?;
        TcpListener::from_std(socket.into())
    };
    let opened = match ip {
        Some(ip) => open(ip),
        None => open(Ipv6Addr::UNSPECIFIED.into()).or_else(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => Err(cause),
            _ => open(Ipv4Addr::UNSPECIFIED.into()),
        }),
    };
    opened.map_err(|cause| Error::os(format_args!("cannot listen on port {port}"), cause))
}
