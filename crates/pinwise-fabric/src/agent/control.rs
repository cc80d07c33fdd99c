//! The agent's end of the control connection, and the one place where the agent sleeps.
//!
//! The thread that measures also sends the beats, so a host whose driver hangs falls silent.

use std::{
    io::Write,
    net::TcpStream,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result, Wake, Worker};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{RecvFlags, recv},
};

use crate::wire::{self, BEATS, Inbox, Order, Reply};

/// The leader has every host to look after, so it is given three timeouts.
const LEADER_BEATS: u32 = 3 * BEATS;
/// Holds until the leader has given its own.
const FIRST_BEAT: Duration = Duration::from_secs(2);
/// How often a busy agent looks at its connection, and a sleeping one at whether it is stopped.
const GLANCE: Duration = Duration::from_millis(100);

pub(super) struct Control<'a> {
    stream: TcpStream,
    is_stopped: &'a dyn Fn() -> bool,
    inbox: Inbox,
    order: Option<Order>,
    beat: Duration,
    next_beat: Instant,
    next_glance: Instant,
    /// Beats sent since the leader was last heard. Counting them, and not the time, keeps a pause of
    /// this host from being blamed on the leader.
    missed: u32,
    /// Why it has ended. The leader's `Done` is [`ErrorKind::Cancelled`].
    end: Option<Error>,
}

fn leader_gone(cause: impl Into<std::io::Error>) -> Error {
    Error::os("the leader has gone before the test was over", cause)
}

impl<'a> Control<'a> {
    pub(super) fn new(stream: TcpStream, is_stopped: &'a dyn Fn() -> bool) -> Result<Self> {
        let now = Instant::now();
        let mut control = Self {
            stream,
            is_stopped,
            inbox: Inbox::default(),
            order: None,
            beat: FIRST_BEAT,
            next_beat: now,
            next_glance: now,
            missed: 0,
            end: None,
        };
        control.stream.set_nonblocking(false).map_err(leader_gone)?;
        control.stream.set_nodelay(true).map_err(leader_gone)?;
        control.set_beat(FIRST_BEAT)?;
        Ok(control)
    }

    pub(super) fn set_beat(&mut self, beat: Duration) -> Result<()> {
        self.beat = beat;
        self.next_beat = Instant::now();
        self.stream.set_write_timeout(Some(beat * LEADER_BEATS)).map_err(leader_gone)
    }

    pub(super) fn send(&mut self, reply: &Reply) -> Result<()> {
        let Err(cause) = self.stream.write_all(&wire::encode(reply)) else { return Ok(()) };
        // A leader that has said `Done` does not stay for an answer.
        let error = self.receive().err().unwrap_or_else(|| leader_gone(cause));
        Err(self.end.get_or_insert(error).clone())
    }

    pub(super) fn take_order(&mut self) -> Option<Order> {
        self.order.take()
    }

    /// Why it has ended, if it has.
    pub(super) fn end(&self) -> Option<&Error> {
        self.end.as_ref()
    }

    /// Reads and beats, if that is due. It fails from the connection's end onwards.
    pub(super) fn attend(&mut self, now: Instant) -> Result<()> {
        if self.end.is_none() && now >= self.next_glance.min(self.next_beat) {
            self.next_glance = now + GLANCE;
            self.end = self.receive().and_then(|()| self.keep_time(now)).err();
        }
        self.end.clone().map_or(Ok(()), Err)
    }

    fn keep_time(&mut self, now: Instant) -> Result<()> {
        if (self.is_stopped)() {
            return Err(Error::new(ErrorKind::Cancelled, "the server is stopping"));
        }
        if now < self.next_beat {
            return Ok(());
        }
        self.next_beat = now + self.beat;
        self.missed += 1;
        if self.missed > LEADER_BEATS {
            let silence = self.beat * LEADER_BEATS;
            let message = format!("the leader has been silent for {silence:?}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        self.send(&Reply::Beat)
    }

    fn receive(&mut self) -> Result<()> {
        let mut bytes = [0; 4096];
        let len = match recv(&self.stream, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((0, _)) => {
                let message =
                    "the leader has gone before the test was over, or has given up on this host";
                return Err(Error::new(ErrorKind::Disconnected, message));
            }
            Ok((len, _)) => len,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            Err(errno) => return Err(leader_gone(errno)),
        };
        self.missed = 0;
        self.inbox.push(&bytes[..len]);
        while let Some(order) = self.inbox.take()? {
            match order {
                Order::Beat => {}
                Order::Done => return Err(Error::new(ErrorKind::Cancelled, "the test is over")),
                _ if self.order.is_some() => {
                    return Err(Error::protocol("the leader gave two orders at once"));
                }
                _ => self.order = Some(order),
            }
        }
        Ok(())
    }

    /// Sleeps until one of `workers` or the leader may have news, and no longer than `until`.
    pub(super) fn sleep<'w>(
        &mut self,
        workers: impl IntoIterator<Item = &'w mut Worker>,
        until: Option<Instant>,
    ) -> Result<()> {
        let mut wake = self.next_glance.min(self.next_beat);
        wake = until.map_or(wake, |until| until.min(wake));
        let mut sources = vec![PollFd::new(&self.stream, PollFlags::IN)];
        for worker in workers {
            wake = worker.arm(Wake::Any)?.map_or(wake, |due| due.min(wake));
            sources.push(PollFd::new(&*worker, PollFlags::IN));
        }
        let left = Timespec::try_from(wake.saturating_duration_since(Instant::now())).ok();
        match poll(&mut sources, left.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(Error::os("cannot wait for the device", errno)),
        }
        let now = Instant::now();
        if !sources[0].revents().is_empty() {
            self.next_glance = now;
        }
        self.attend(now)
    }
}
