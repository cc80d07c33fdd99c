//! The client's side of making the control connection. It blocks, for a bounded time.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result, Worker};
use socket2::{Domain, Socket, Type};

use super::{
    cm::CmChannel,
    connection::{Channel, Control, STEP_TIMEOUT},
    wait::stopped,
};
use crate::{Bench, Role};

/// How long a client keeps trying an address where nothing listens yet.
const RETRY_FOR: Duration = Duration::from_secs(3);

/// Repeats `attempt` for a while if the server is not listening yet. A listener that is closing
/// rejects the requests that it has read, and TCP resets those that it has not.
pub(crate) fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    use ErrorKind::{Disconnected, Rejected, Unreachable};
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error)
                if matches!(error.kind(), Unreachable | Rejected | Disconnected)
                    && start.elapsed() < RETRY_FOR =>
            {
                thread::sleep(Duration::from_millis(50));
            }
            other => return other,
        }
    }
}

fn connect_tcp(source: Option<IpAddr>, peer: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(peer), Type::STREAM, None)?;
    if let Some(ip) = source {
        socket.bind(&SocketAddr::new(ip, 0).into())?;
    }
    socket.connect_timeout(&peer.into(), STEP_TIMEOUT)?;
    Ok(socket.into())
}

fn dial_one(bench: &Bench, peer: SocketAddr) -> Result<(Bench, Control)> {
    if bench.monitor.is_stopped() {
        return Err(stopped());
    }
    if !bench.settings.managed_control {
        let from = bench.settings.source.map_or(String::new(), |ip| format!(" from {ip}"));
        return connect_tcp(bench.settings.source, peer)
            .and_then(|stream| Control::over_tcp(bench, stream, Role::Client))
            .map(|control| (bench.clone(), control))
            .map_err(|cause| Error::os(format_args!("cannot connect to {peer}{from}"), cause));
    }
    let bench = bench.on(&bench.cards.route(peer, bench.source())?)?;
    let mut cm = Box::new(CmChannel::new(&bench, Worker::new(&bench.device)?)?);
    cm.worker.connect(&cm.connection, peer, &[])?;
    cm.worker.wait_connected(&cm.connection)?;
    let local = cm.worker.info(&cm.connection)?.local_addr;
    let local = local.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
    let control = Control::new(&bench, Channel::Cm(cm), Role::Client, local, peer);
    Ok((bench, control))
}

/// Connects to the first of `addresses` that answers, and returns the test on that route's card.
/// Failing that, the error is the first's.
pub(crate) fn dial(bench: &Bench, addresses: &[SocketAddr]) -> Result<(Bench, Control)> {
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
