//! The connection over which the two ends talk: TCP, or with `-R` a queue pair of its own.

mod door;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod lobby;
mod managed;

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

pub(crate) use door::{Door, dial, dropped, retry};
pub use lobby::{Greeted, Lobby};
use managed::Managed;
use pinwise::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{SockRef, TcpKeepalive};

use crate::{
    Bench, Monitor, Role, Test,
    wire::{DONE, HEARTBEAT, MAX_RECORD, STOP},
};

/// The longest that one step of the opening may take, and a vanished host may go unnoticed.
const STEP: Duration = Duration::from_secs(10);
/// The longest that an end which has finished waits for its peer to leave.
const LINGER: Duration = Duration::from_secs(2);

enum Channel {
    Tcp(TcpStream),
    Managed(Box<Managed>),
}

/// What must go on while an end waits for a record.
pub(crate) trait Meanwhile {
    /// Does some of it, and says how long the wait may now sleep.
    fn tend(&mut self) -> Result<Duration>;
}

impl Meanwhile for () {
    fn tend(&mut self) -> Result<Duration> {
        Ok(Duration::from_millis(100))
    }
}

/// Records of equal size, exchanged with the client first.
pub(crate) struct Control {
    channel: Channel,
    pub role: Role,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// The longest that the peer may be silent in a wait; `None` while it runs and sends no beats.
    pub patience: Option<Duration>,
    /// Whether heartbeats may precede the next record.
    pub beats: bool,
    /// Whether the peer will soon answer once this end is stopped. If not, a stop ends any wait.
    pub stops_gently: bool,
    monitor: Monitor,
    told_stop: bool,
    peer_stopped: bool,
    peer_done: bool,
    /// Read and not yet taken: less than two records.
    inbox: Vec<u8>,
    ended: Option<Error>,
}

fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

/// What ends a wait that the user stopped.
pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Disconnected, "the test was stopped")
}

fn lost(cause: io::Error) -> Error {
    Error::os("the control connection failed", cause)
}

/// Sleeps until one of `descriptors` is ready, a signal comes or `timeout` has passed.
pub(crate) fn sleep_on(descriptors: &mut [PollFd<'_>], timeout: Duration) -> Result<()> {
    match rustix::event::poll(descriptors, Timespec::try_from(timeout).ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(errno) => Err(Error::os("cannot wait for the peer", errno)),
    }
}

impl Control {
    fn new(
        bench: &Bench,
        channel: Channel,
        role: Role,
        local: SocketAddr,
        peer: SocketAddr,
    ) -> Self {
        let local = canonical(local);
        let peer = canonical(peer);
        let patience = Some(STEP);
        let inbox = Vec::with_capacity(2 * MAX_RECORD);
        Self {
            channel,
            role,
            local,
            peer,
            patience,
            beats: false,
            stops_gently: false,
            monitor: bench.monitor(),
            told_stop: false,
            peer_stopped: false,
            peer_done: false,
            inbox,
            ended: None,
        }
    }

    fn over_tcp(bench: &Bench, stream: TcpStream, role: Role) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let probes = TcpKeepalive::new().with_time(STEP / 2).with_interval(STEP / 10);
        SockRef::from(&stream).set_tcp_keepalive(&probes.with_retries(5))?;
        let local = stream.local_addr()?;
        let peer = stream.peer_addr()?;
        Ok(Self::new(bench, Channel::Tcp(stream), role, local, peer))
    }

    /// Says which test, between which addresses, met with `error`.
    pub(crate) fn blame(&self, test: Test, error: Error) -> Error {
        error.context(format_args!("{test} between {} and {} failed", self.local, self.peer))
    }

    /// Takes in what has arrived, sleeping up to `nap` for it, and says whether anything had.
    pub(crate) fn listen(&mut self, nap: Duration) -> bool {
        self.take_signs();
        if self.ended.is_some() || self.inbox.len() >= MAX_RECORD {
            return false;
        }
        let mut bytes = [0; MAX_RECORD];
        let read = match &mut self.channel {
            Channel::Managed(managed) => managed.read(&mut bytes, nap),
            Channel::Tcp(stream) => read_tcp(stream, &mut bytes, nap),
        };
        let len = read.unwrap_or_else(|error| {
            self.ended = Some(error);
            0
        });
        self.inbox.extend_from_slice(&bytes[..len]);
        self.take_signs();
        len > 0
    }

    fn take_signs(&mut self) {
        let signs = self.inbox.iter().take_while(|&&byte| self.beats && byte >= DONE).count();
        for sign in self.inbox.drain(..signs) {
            self.peer_stopped |= sign == STOP;
            self.peer_done |= sign == DONE;
        }
    }

    /// Takes in what has arrived, within reason.
    pub(crate) fn catch_up(&mut self) {
        let _ = (0..32).all(|_| self.listen(Duration::ZERO));
        self.pass_on_stop();
    }

    fn pass_on_stop(&mut self) {
        if self.beats && self.monitor.is_stopped() && !self.told_stop {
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
        self.peer_done || !self.inbox.is_empty()
    }

    /// Tells a pinwise peer that this end has sent its last message.
    pub(crate) fn say_done(&mut self) {
        if self.beats {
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
            self.listen(Duration::from_millis(20));
        }
    }

    fn send(&mut self, record: &[u8]) -> Result<()> {
        match &mut self.channel {
            // Stock perftest reads a record with one call, so it must leave in one.
            Channel::Tcp(stream) => stream.write_all(record).map_err(lost),
            Channel::Managed(managed) => managed.write(record),
        }
    }

    /// Tells a pinwise peer that this end still runs. A failure shows in the next read.
    pub(crate) fn beat(&mut self) {
        if self.beats && !matches!(&self.channel, Channel::Managed(managed) if managed.is_sending())
        {
            let _ = self.send(&[HEARTBEAT]);
        }
    }

    fn receive(&mut self, len: usize, meanwhile: &mut dyn Meanwhile) -> Result<Vec<u8>> {
        let mut heard = Instant::now();
        self.take_signs();
        while self.inbox.len() < len {
            self.ended.clone().map_or(Ok(()), Err)?;
            if self.monitor.is_stopped() && !self.stops_gently {
                return Err(stopped());
            }
            self.pass_on_stop();
            if self.listen(meanwhile.tend()?) {
                // Only a heartbeat buys time, or a record could trickle in for an hour.
                heard = if self.beats { Instant::now() } else { heard };
            } else if let Some(patience) = self.patience.filter(|&most| heard.elapsed() > most) {
                let message = format!("the peer was silent for {} s", patience.as_secs());
                return Err(Error::new(ErrorKind::TimedOut, message)
                    .with_help("check that it runs, and with the same test and options"));
            }
        }
        self.peer_done = false;
        Ok(self.inbox.drain(..len).collect())
    }

    /// Gives `ours` for the peer's record of the same length. A server answers only one that parses.
    pub(crate) fn exchange_while<T>(
        &mut self,
        meanwhile: &mut dyn Meanwhile,
        what: &str,
        ours: &[u8],
        parse: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let context = |error: Error| error.context(format_args!("waiting for the {what}"));
        if self.role == Role::Client {
            self.send(ours).map_err(context)?;
        }
        let theirs = parse(&self.receive(ours.len(), meanwhile).map_err(context)?)?;
        if self.role == Role::Server {
            self.send(ours).map_err(context)?;
        }
        Ok(theirs)
    }

    /// Exchanges a record that comes whole, in at least `least` bytes. A server answers with as
    /// much of `ours` as came.
    pub(crate) fn exchange_sized(&mut self, least: usize, ours: &[u8]) -> Result<Vec<u8>> {
        if self.role == Role::Client {
            self.send(ours)?;
        }
        let mut theirs = self.receive(least, &mut ())?;
        theirs.extend(self.inbox.drain(..self.inbox.len().min(ours.len() - least)));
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
        if let (Channel::Managed(managed), None) = (&mut self.channel, &self.ended) {
            managed.finish();
        }
    }
}

fn read_tcp(mut stream: &TcpStream, bytes: &mut [u8], nap: Duration) -> Result<usize> {
    if !nap.is_zero() {
        sleep_on(&mut [PollFd::new(stream, PollFlags::IN)], nap)?;
    }
    match stream.read(bytes) {
        Ok(0) => Err(Error::new(ErrorKind::Disconnected, "the peer closed the control connection")
            .with_help("the peer's own output may say why")),
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other.map_err(lost),
    }
}
