//! The client's side of making the control connection. It blocks, for a bounded time.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result, Worker};
use pinwise_base::system::{explain_unbound, explain_unreachable};
use socket2::{Domain, Socket, Type};

use super::{
    cm::CmChannel,
    connection::{Channel, Control, STEP_TIMEOUT},
    wait::stopped,
};
use crate::{Bench, Role};

/// How long a client keeps trying an address where nothing listens yet.
const RETRY_FOR: Duration = Duration::from_secs(3);
/// How long a client of the connection manager waits to learn whether the port takes TCP.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

const START_THE_SERVER: &str =
    "start the server first: `pinwise bench serve`, or the same command without the address";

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

fn dial_tcp(
    bench: &Bench,
    source: Option<IpAddr>,
    peer: SocketAddr,
    timeout: Duration,
) -> Result<Control> {
    let connect = || {
        let socket = Socket::new(Domain::for_address(peer), Type::STREAM, None)?;
        if let Some(ip) = source {
            socket.bind(&SocketAddr::new(ip, 0).into())?;
        }
        socket.connect_timeout(&peer.into(), timeout)?;
        Ok(socket.into())
    };
    let stream = connect().map_err(|cause: io::Error| {
        let from = source.map_or(String::new(), |ip| format!(" from {ip}"));
        let error = Error::os(format_args!("cannot connect to {peer}{from}"), cause);
        match source {
            Some(source) if error.kind() == ErrorKind::NotFound => explain_unbound(error, source),
            _ => explain_unreachable(error, peer, START_THE_SERVER),
        }
    })?;
    Control::over_tcp(bench.monitor(), stream, Role::Client)
}

fn dial_managed(bench: &Bench, peer: SocketAddr) -> Result<Control> {
    let mut cm = Box::new(CmChannel::new(bench, Worker::new(&bench.device)?)?);
    cm.worker.connect(&cm.connection, peer, &[])?;
    cm.worker.wait_connected(&cm.connection)?;
    let local = cm.worker.info(&cm.connection)?.local_addr;
    let local = local.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
    Ok(Control::new(bench.monitor(), Channel::Cm(cm), Role::Client, local, peer))
}

/// After the connection manager's `failure`, looks for a server that stays up. Such a one listens only
/// on TCP, as on iWARP the two cannot share a port.
fn dial_resident(bench: &Bench, peer: SocketAddr, failure: Error) -> Result<Control> {
    if bench.is_iwarp() && failure.kind() == ErrorKind::Unreachable {
        return Err(failure);
    }
    let Ok(mut control) = dial_tcp(bench, bench.source(), peer, PROBE_TIMEOUT) else {
        return Err(failure);
    };
    match control.exchange_versions() {
        Ok(version) if version.is_resident => Ok(control),
        Ok(_) => Err(Error::invalid_input(format!("the server at {peer} runs without -R and -z"))
            .with_help("give that option to both ends, or to neither")),
        Err(_) => Err(failure),
    }
}

fn dial_one(bench: &Bench, peer: SocketAddr) -> Result<(Bench, Control)> {
    if bench.monitor.is_stopped() {
        return Err(stopped());
    }
    if !bench.settings.managed_control {
        let control = dial_tcp(bench, bench.settings.source, peer, STEP_TIMEOUT)?;
        return Ok((bench.clone(), control));
    }
    let bench = bench.on(&bench.cards.route(peer, bench.source())?)?;
    let control =
        dial_managed(&bench, peer).or_else(|failure| dial_resident(&bench, peer, failure));
    let control = control.map_err(|error| explain_unreachable(error, peer, START_THE_SERVER))?;
    Ok((bench, control))
}

/// Connects to the first of `addresses` that answers, and returns the test on that route's card.
/// Failing that, the error is the first's.
pub(crate) fn dial(bench: &Bench, addresses: &[SocketAddr]) -> Result<(Bench, Control)> {
    let ipv6 = bench.settings.ipv6_control;
    retry(|| {
        let mut attempts = addresses
            .iter()
            .filter(|peer| peer.is_ipv6() || !ipv6)
            .map(|&peer| dial_one(bench, peer));
        let lacking = if ipv6 { "IPv6 address, which --ipv6-addr asks for" } else { "address" };
        let none = || Err(Error::new(ErrorKind::NotFound, format!("the server has no {lacking}")));
        let first = attempts.next().unwrap_or_else(none);
        first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))
    })
}
