//! An established control connection: exchanges of records, heartbeats and timeouts.
//!
//! Every wait is bounded by a timeout or by TCP keepalive, and watches the stop flag.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags};
use socket2::{SockRef, TcpKeepalive};

use super::{
    cm::CmChannel,
    wait::{lost, sleep_on, stopped},
};
use crate::{
    Monitor, Role, Test,
    wire::{self, DONE, HEARTBEAT, MAX_RECORD, MAX_REFUSAL, REFUSAL, STOP, Version},
};

/// The longest that one step of the handshake may take, and a vanished host may go unnoticed.
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that an end which has finished waits for its peer to leave.
const LINGER: Duration = Duration::from_secs(2);
/// The longest that a client which has failed waits to hear whether its server knows why.
const REASON_DELAY: Duration = Duration::from_millis(500);

pub(super) enum Channel {
    Tcp(TcpStream),
    Cm(Box<CmChannel>),
}

/// What must go on while an end waits for a record.
pub(crate) trait Background {
    /// Does some of it, and says how long the wait may now sleep.
    fn progress(&mut self) -> Result<Duration>;
}

impl Background for () {
    fn progress(&mut self) -> Result<Duration> {
        Ok(Duration::from_millis(100))
    }
}

/// A control connection. Each exchange is of two records of equal size, the client's first.
pub(crate) struct Control {
    channel: Channel,
    pub role: Role,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// The longest that the peer may be silent in a wait; `None` while it runs and
    /// sends no heartbeats.
    pub peer_timeout: Option<Duration>,
    /// Whether heartbeats may precede the next record.
    pub heartbeats: bool,
    /// Whether the peer will soon answer once this end is stopped. If not, a stop ends any wait.
    pub stops_gently: bool,
    /// The peer's version, once it has been read.
    pub version: Option<Version>,
    /// What has come of a server's reason for giving up.
    reason: Option<Vec<u8>>,
    monitor: Monitor,
    told_stop: bool,
    peer_stopped: bool,
    peer_done: bool,
    /// Read and not yet taken: less than two records.
    pub(super) unread: Vec<u8>,
    ended: Option<Error>,
}

/// Turns the IPv4-mapped addresses of a dual-stack listener back into IPv4 ones.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

impl Control {
    pub(super) fn new(
        monitor: Monitor,
        channel: Channel,
        role: Role,
        local: SocketAddr,
        peer: SocketAddr,
    ) -> Self {
        let local = canonical(local);
        let peer = canonical(peer);
        let peer_timeout = Some(STEP_TIMEOUT);
        let unread = Vec::with_capacity(2 * MAX_RECORD);
        Self {
            channel,
            role,
            local,
            peer,
            peer_timeout,
            heartbeats: false,
            stops_gently: false,
            version: None,
            reason: None,
            monitor,
            told_stop: false,
            peer_stopped: false,
            peer_done: false,
            unread,
            ended: None,
        }
    }

    pub(crate) fn over_tcp(monitor: Monitor, stream: TcpStream, role: Role) -> Result<Self> {
        Self::prepare_tcp(monitor, stream, role).map_err(lost)
    }

    fn prepare_tcp(monitor: Monitor, stream: TcpStream, role: Role) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        // Stock perftest sends no heartbeats. These probes notice a vanished host within `STEP_TIMEOUT`.
        let probes =
            TcpKeepalive::new().with_time(STEP_TIMEOUT / 2).with_interval(STEP_TIMEOUT / 10);
        SockRef::from(&stream).set_tcp_keepalive(&probes.with_retries(5))?;
        let local = stream.local_addr()?;
        let peer = stream.peer_addr()?;
        Ok(Self::new(monitor, Channel::Tcp(stream), role, local, peer))
    }

    /// Whether this is the client of a server that stays up.
    pub(crate) fn has_resident_server(&self) -> bool {
        self.role == Role::Client && self.version.is_some_and(|version| version.is_resident)
    }

    /// Whether the records go over a queue pair.
    pub(crate) fn is_managed(&self) -> bool {
        matches!(self.channel, Channel::Cm(_))
    }

    /// Tells a client why its server gives up. The client can read that even if closing resets the
    /// connection, as what has arrived before a reset stays readable.
    pub(crate) fn refuse(&mut self, why: &Error) {
        let _ = self.send(&wire::emit_refusal(why));
        if let Channel::Tcp(stream) = &self.channel {
            let _ = stream.shutdown(Shutdown::Write);
        }
    }

    /// The server's reason for giving up, if it gives one soon. That explains `error`.
    fn explain(&mut self, error: Error) -> Error {
        let start = Instant::now();
        while self.ended.is_none() && start.elapsed() < REASON_DELAY {
            if !self.read(REASON_DELAY / 10) && self.unread.len() >= MAX_RECORD {
                break;
            }
        }
        let Some(reason) = self.reason.as_deref().map(wire::parse_refusal) else { return error };
        match error.kind() {
            ErrorKind::Disconnected | ErrorKind::Rejected => reason,
            // Wrong bytes must stay a failure of their own kind.
            _ => error.context(format_args!("{reason}; this end saw")),
        }
    }

    /// Says which test, between which addresses, met with `error`.
    pub(crate) fn blame(&mut self, test: Test, mut error: Error) -> Error {
        if self.has_resident_server() && !self.monitor.is_stopped() {
            error = self.explain(error);
        }
        error.context(format_args!("{test} between {} and {} failed", self.local, self.peer))
    }

    /// Reads what arrives within `timeout`, and says whether anything did.
    pub(crate) fn read(&mut self, timeout: Duration) -> bool {
        self.take_status_bytes();
        if let Err(why) = self.monitor.check() {
            self.ended.get_or_insert(why);
        }
        if self.ended.is_some() || self.unread.len() >= MAX_RECORD {
            return false;
        }
        let mut bytes = [0; MAX_RECORD];
        let read = match &mut self.channel {
            Channel::Cm(cm) => cm.read(&mut bytes, timeout),
            Channel::Tcp(stream) => read_tcp(stream, &mut bytes, timeout),
        };
        let len = read.unwrap_or_else(|error| {
            self.ended = Some(error);
            0
        });
        self.unread.extend_from_slice(&bytes[..len]);
        self.take_status_bytes();
        len > 0
    }

    /// Consumes the status bytes that a pinwise peer sends between records.
    fn take_status_bytes(&mut self) {
        let count = self
            .unread
            .iter()
            .take_while(|&&byte| self.heartbeats && matches!(byte, HEARTBEAT | STOP | DONE))
            .count();
        for status in self.unread.drain(..count) {
            self.peer_stopped |= status == STOP;
            self.peer_done |= status == DONE;
        }
        if self.reason.is_none()
            && self.unread.first() == Some(&REFUSAL)
            && self.has_resident_server()
        {
            self.unread.remove(0);
            self.reason = Some(Vec::new());
        }
        if let Some(reason) = &mut self.reason {
            reason.append(&mut self.unread);
            if reason.len() >= MAX_REFUSAL || self.ended.is_some() {
                self.ended = Some(wire::parse_refusal(reason));
            }
        }
    }

    /// Reads what has arrived. The reads are counted, so that a peer cannot keep this end here.
    pub(crate) fn catch_up(&mut self) {
        for _ in 0..32 {
            if !self.read(Duration::ZERO) {
                break;
            }
        }
        self.pass_on_stop();
    }

    fn pass_on_stop(&mut self) {
        if self.heartbeats && self.monitor.is_stopped() && !self.told_stop {
            self.told_stop = true;
            let _ = self.send(&[STOP]);
        }
    }

    /// Whether either end is known to have been stopped.
    pub(crate) fn is_stopping(&self) -> bool {
        self.peer_stopped || self.monitor.is_stopped()
    }

    /// Whether the peer has sent its last message, or has begun the next exchange.
    pub(crate) fn peer_is_done(&self) -> bool {
        self.peer_done || !self.unread.is_empty()
    }

    /// Tells a pinwise peer that this end has sent its last message.
    pub(crate) fn say_done(&mut self) {
        if self.heartbeats {
            let _ = self.send(&[DONE]);
        }
    }

    /// Why the connection has ended, if it has.
    pub(crate) fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }

    /// Gives the peer some time to close the connection first.
    pub(crate) fn linger(&mut self) {
        let start = Instant::now();
        while self.ended.is_none() && !self.monitor.is_stopped() && start.elapsed() < LINGER {
            self.read(Duration::from_millis(20));
        }
    }

    pub(crate) fn send(&mut self, record: &[u8]) -> Result<()> {
        match &mut self.channel {
            // Stock perftest reads a record with one call, so it must leave in one.
            Channel::Tcp(stream) => stream.write_all(record).map_err(lost),
            Channel::Cm(cm) => cm.write(record),
        }
    }

    /// Tells a pinwise peer that this end still runs. A failure shows in the next read.
    pub(crate) fn send_heartbeat(&mut self) {
        if self.heartbeats && !matches!(&self.channel, Channel::Cm(cm) if cm.is_sending()) {
            let _ = self.send(&[HEARTBEAT]);
        }
    }

    fn receive(&mut self, len: usize, background: &mut dyn Background) -> Result<Vec<u8>> {
        let mut heard = Instant::now();
        self.take_status_bytes();
        while self.unread.len() < len {
            if let Some(error) = &self.ended {
                return Err(error.clone());
            }
            if self.monitor.is_stopped() && !self.stops_gently {
                return Err(stopped());
            }
            self.pass_on_stop();
            if self.read(background.progress()?) {
                // Only a heartbeat buys time, or a record could trickle in for an hour.
                if self.heartbeats {
                    heard = Instant::now();
                }
            } else if let Some(peer_timeout) =
                self.peer_timeout.filter(|&most| heard.elapsed() > most)
            {
                let message = format!("the peer was silent for {} s", peer_timeout.as_secs());
                return Err(Error::new(ErrorKind::TimedOut, message)
                    .with_help("check that it runs, and with the same test and options"));
            }
        }
        self.peer_done = false;
        Ok(self.unread.drain(..len).collect())
    }

    /// Sends `ours` and reads the peer's record of the same length. The client sends first, and a
    /// server answers only a record that parses.
    pub(crate) fn exchange_while<T>(
        &mut self,
        background: &mut dyn Background,
        what: &str,
        ours: &[u8],
        parse: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let context = |error: Error| error.context(format_args!("waiting for the {what}"));
        if self.role == Role::Client {
            self.send(ours).map_err(context)?;
        }
        let theirs = parse(&self.receive(ours.len(), background).map_err(context)?)?;
        if self.role == Role::Server {
            self.send(ours).map_err(context)?;
        }
        Ok(theirs)
    }

    /// Exchanges the versions, unless that has been done.
    pub(crate) fn exchange_versions(&mut self) -> Result<Version> {
        let version = match self.version {
            Some(version) => version,
            None => self.exchange("version", &wire::OUR_VERSION, Version::parse)?,
        };
        Ok(*self.version.insert(version))
    }

    /// Exchanges a record that comes whole, in at least `least` bytes. A server answers with as
    /// much of `ours` as came.
    pub(crate) fn exchange_sized(&mut self, least: usize, ours: &[u8]) -> Result<Vec<u8>> {
        if self.role == Role::Client {
            self.send(ours)?;
        }
        let mut theirs = self.receive(least, &mut ())?;
        theirs.extend(self.unread.drain(..self.unread.len().min(ours.len() - least)));
        if self.role == Role::Server {
            self.send(&ours[..theirs.len()])?;
        }
        Ok(theirs)
    }

    /// As [`exchange_while`](Self::exchange_while), with nothing else to do.
    pub(crate) fn exchange<T>(
        &mut self,
        what: &str,
        ours: &[u8],
        parse: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        self.exchange_while(&mut (), what, ours, parse)
    }
}

/// The last record must have left before its queue pair goes.
impl Drop for Control {
    fn drop(&mut self) {
        if let Channel::Cm(cm) = &mut self.channel
            && self.ended.is_none()
        {
            cm.finish();
        }
    }
}

fn read_tcp(mut stream: &TcpStream, bytes: &mut [u8], timeout: Duration) -> Result<usize> {
    if !timeout.is_zero() {
        sleep_on(&mut [PollFd::new(stream, PollFlags::IN)], timeout)?;
    }
    match stream.read(bytes) {
        Ok(0) => Err(Error::new(ErrorKind::Disconnected, "the peer closed the control connection")
            .with_help("the peer's own output may say why")),
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other.map_err(lost),
    }
}
