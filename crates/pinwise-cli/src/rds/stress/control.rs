//! The TCP connection on which the two ends agree, start and stop. Each message is a line of JSON.

use std::{
    io::{BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::{
    system::{explain_unbound, explain_unreachable},
    text::printable,
};
use pinwise_bench::PendingClients;
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};
use serde::{Deserialize, Serialize};

use super::load::Load;
use crate::output::remark;

/// How long the other end may take to connect, or over one step of starting or stopping.
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_LINE: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Load(Load),
    /// Its sockets are bound.
    Ready,
    /// It sends no more requests, and nor should the other.
    Stop,
    /// All of its requests have been answered.
    Done,
    Failed(String),
}

pub(super) struct Control(BufReader<TcpStream>);

fn failed(cause: impl Into<std::io::Error>) -> Error {
    Error::os("the control connection failed", cause)
}

fn peer_error(kind: ErrorKind, why: &str) -> Error {
    Error::new(kind, format!("the other end {why}"))
}

/// The bytes that must still be read of a line, at least.
fn bytes_missing(line: &[u8]) -> usize {
    (!line.ends_with(b"\n") && line.len() < LONGEST_LINE).into()
}

fn parse(line: &[u8]) -> Result<Message> {
    match serde_json::from_slice(line) {
        _ if !line.ends_with(b"\n") => Err(peer_error(ErrorKind::Protocol, "sent too long a line")),
        Ok(Message::Failed(why)) => {
            Err(peer_error(ErrorKind::Rejected, &format!("failed: {}", printable(&why))))
        }
        Ok(message) => Ok(message),
        Err(_) => Err(peer_error(ErrorKind::Protocol, "sent a line that is not understood")),
    }
}

impl Control {
    pub(super) fn connect(source: Option<SocketAddr>, peer: SocketAddr) -> Result<Self> {
        let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let unreachable = |errno| {
            // That is how `connect` reports the timeout of a socket that blocks.
            let errno = if errno == Errno::INPROGRESS { Errno::TIMEDOUT } else { errno };
            let error = Error::os(format_args!("cannot reach {peer} by TCP"), errno);
            explain_unreachable(
                error,
                peer,
                "start `pinwise rds stress` there first, with the same -p",
            )
        };
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .map_err(unreachable)?;
        if let Some(source) = source {
            net::bind(&socket, &source).map_err(|errno| {
                let ip = source.ip();
                explain_unbound(Error::os(format_args!("cannot connect from {ip}"), errno), ip)
            })?;
        }
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(STEP_TIMEOUT))
            .and_then(|()| net::connect(&socket, &peer))
            .map_err(unreachable)?;
        Ok(Self(BufReader::new(socket.into())))
    }

    /// Waits for a client that states a load.
    pub(super) fn accept(listener: TcpListener) -> Result<(Self, Load)> {
        let mut pending =
            PendingClients::new(listener, STEP_TIMEOUT, bytes_missing).map_err(failed)?;
        loop {
            let Some((client, greeted)) = pending.poll(Duration::MAX)? else { continue };
            let why = match greeted.and_then(|it| Ok((parse(&it.greeting)?, it.stream))) {
                Ok((Message::Load(load), stream)) => {
                    stream.set_nonblocking(false).map_err(failed)?;
                    return Ok((Self(BufReader::new(stream)), load));
                }
                Ok(_) => peer_error(ErrorKind::Protocol, "spoke out of turn"),
                Err(why) => why,
            };
            remark("warning", why.context(format_args!("{client} did not state a load")));
        }
    }

    pub(super) fn local_addr(&self) -> Result<SocketAddr> {
        self.0.get_ref().local_addr().map_err(failed)
    }

    pub(super) fn peer_addr(&self) -> Result<SocketAddr> {
        self.0.get_ref().peer_addr().map_err(failed)
    }

    /// A second handle, to write to while another thread reads this one.
    pub(super) fn writer(&self) -> Result<Self> {
        Ok(Self(BufReader::new(self.0.get_ref().try_clone().map_err(failed)?)))
    }

    pub(super) fn send(&mut self, message: &Message) -> Result<()> {
        let line = format!("{}\n", serde_json::json!(message));
        self.0.get_mut().write_all(line.as_bytes()).map_err(failed)
    }

    /// The next message. The other end's failure is an error.
    pub(super) fn receive(&mut self, limit: Option<Duration>) -> Result<Message> {
        let began = Instant::now();
        let mut line = Vec::new();
        while bytes_missing(&line) > 0 {
            let left = limit.map(|limit| limit.saturating_sub(began.elapsed()));
            let timed = self.0.get_ref().set_read_timeout(left);
            let mut byte = [0];
            match timed.and_then(|()| self.0.read(&mut byte)) {
                Ok(0) => return Err(peer_error(ErrorKind::Disconnected, "has gone")),
                Ok(_) => line.extend(byte),
                Err(cause) if cause.kind() == std::io::ErrorKind::Interrupted => {}
                Err(cause)
                    if cause.kind() == std::io::ErrorKind::WouldBlock
                        || left.is_some_and(|left| left.is_zero()) =>
                {
                    return Err(peer_error(ErrorKind::TimedOut, "did not answer in time"));
                }
                Err(cause) => return Err(failed(cause)),
            }
        }
        parse(&line)
    }
}
