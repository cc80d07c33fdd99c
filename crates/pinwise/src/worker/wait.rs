//! Sleeping and blocking.
//!
//! The waits arm the CQs, read the clock and sleep on the worker's one descriptor. The library has
//! no threads, so all progress is made from here and from [`poll`](super::poll).

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
};

use super::{
    Completion, ConnectionId, Event, Incoming, Listener, Worker, connection::State, request::WrId,
};
use crate::{Error, ErrorKind, Result, Wake};

/// Sleeps until a descriptor is readable, `until` has come, or a signal arrives.
pub(crate) fn sleep_on(fd: BorrowedFd<'_>, until: Option<Instant>) -> Result<()> {
    let left = until.map(|until| until.saturating_duration_since(Instant::now()));
    if left == Some(Duration::ZERO) {
        return Ok(());
    }
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    match rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], left.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(Error::os("cannot wait for the device", errno)),
    }
}

impl Worker {
    /// Sends what was posted and arms the CQs (`ibv_req_notify_cq`), for a sleep in your own event
    /// loop.
    ///
    /// Sleep until the worker's file descriptor is readable or the returned time has come, then
    /// [`poll`](Self::poll) until that gives nothing, and arm again. If there is work already, the
    /// time is the present. Edge-triggered loops miss nothing.
    ///
    /// After a post, arm again before sleeping. `soft` and `shm` do not wake you otherwise.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self, wake: Wake) -> Result<Option<Instant>> {
        self.settle();
        self.pay_for_backlog()?;
        let due = self.prepare_to_sleep(wake)?;
        Ok(if self.events.is_empty() { due } else { Some(Instant::now()) })
    }

    fn prepare_to_sleep(&mut self, wake: Wake) -> Result<Option<Instant>> {
        self.handle_drops();
        self.submit();
        // The poll after a sleep puts off nothing.
        self.polled.end_quick_polls();
        let due = self.engine.arm(wake)?;
        // A completion that came just before the CQs were armed raises no event, so they are polled
        // again.
        if self.gather()? || !self.drop_queue.arm() {
            return Ok(Some(Instant::now()));
        }
        self.trim_tables();
        let keepalive =
            self.keepalive.time_left().and_then(|left| Instant::now().checked_add(left));
        let windows = self.windows.maintain();
        Ok([due, keepalive, windows].into_iter().flatten().min())
    }

    /// Polls and sleeps until `pick` finds something, or `timeout` has passed.
    pub(super) fn wait_for<T>(
        &mut self,
        timeout: Duration,
        mut pick: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        // A timeout too long for the clock, such as `Duration::MAX`, means no deadline.
        let deadline = Instant::now().checked_add(timeout);
        let mut idle_since = None;
        loop {
            self.handle_drops();
            self.pay_for_backlog()?;
            self.progress()?;
            self.gather()?;
            self.settle();
            let found = pick(self)?;
            if found.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                self.end_wait(idle_since);
                return Ok(found);
            }
            if self.polls_on(&mut idle_since) {
                continue;
            }
            let due = self.prepare_to_sleep(Wake::Any)?;
            sleep_on(self.as_fd(), [due, deadline].into_iter().flatten().min())?;
        }
    }

    /// Whether a wait that has found nothing polls again before it sleeps. On `soft` and `shm` a peer
    /// may answer in less time than falling asleep and being woken take. `idle_since` is when the wait
    /// began, or last moved bytes.
    pub(super) fn polls_on(&mut self, idle_since: &mut Option<Instant>) -> bool {
        if !self.polled.needs_host {
            return false;
        }
        let now = Instant::now();
        let has_served = self.engine.take_served();
        self.has_served |= has_served;
        if has_served || idle_since.is_none() {
            *idle_since = Some(now);
            self.spin.note_work(now);
        }
        self.spin.goes_on(now)
    }

    /// Notes how long a wait was idle, by which the next one polls on or not.
    pub(super) fn end_wait(&mut self, idle_since: Option<Instant>) {
        if let Some(since) = idle_since {
            self.spin.note_wait(since.elapsed());
        }
    }

    /// Takes the first queued event that `wanted` accepts.
    fn take_event(&mut self, wanted: impl FnMut(&Event) -> bool) -> Option<Event> {
        self.events.iter().position(wanted).and_then(|index| self.events.remove(index))
    }

    /// As [`poll`](Self::poll), but sleeps (`ibv_get_cq_event`) for up to `timeout` until there is
    /// an event. On `soft` and `shm` it first polls for 50 µs, if the last wait was under 150 µs.
    ///
    /// Events that the other waits leave queued are charged to the budget. With no room for more,
    /// those waits fail with [`ErrorKind::OverBudget`] until the events are taken.
    #[doc(alias = "ibv_get_cq_event")]
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Event>> {
        self.handle_drops();
        self.settle();
        match self.events.pop_front() {
            None => self.wait_for(timeout, |worker| Ok(worker.events.pop_front())),
            event => Ok(event),
        }
    }

    /// Waits for a peer's request on `listener` (`rdma_get_request`). Other events stay queued.
    #[doc(alias = "rdma_get_request")]
    pub fn wait_incoming(&mut self, listener: &Listener, timeout: Duration) -> Result<Incoming> {
        listener.guard.check_worker(&self.drop_queue, "listener")?;
        let wanted =
            |event: &Event| matches!(event, Event::Incoming(i) if i.listener == Some(listener.id));
        match self.wait_for(timeout, |worker| Ok(worker.take_event(wanted)))? {
            Some(Event::Incoming(incoming)) => Ok(incoming),
            _ => {
                let address = listener.address;
                let device = self.device.name();
                let message =
                    format!("no peer connected to {address} on {device} within {timeout:?}");
                Err(Error::new(ErrorKind::TimedOut, message))
            }
        }
    }

    /// Waits until a connection is up or has failed, which its
    /// [connect timeout](crate::ConnectionConfig::connect_timeout) bounds. It takes the
    /// [`Event::Connected`]; other events stay queued.
    pub fn wait_connected(&mut self, connection: impl Into<ConnectionId>) -> Result<()> {
        let id = connection.into();
        let connected = |worker: &mut Self| {
            let event = worker.take_event(|event| matches!(event, Event::Connected(c) if *c == id));
            match &worker.conn(id)?.state {
                // It did come up, even if it has closed since. What it received may still be
                // queued.
                _ if event.is_some() => Ok(Some(())),
                State::Open => Ok(Some(())),
                State::Connecting => Ok(None),
                State::Closed(cause) => Err(cause.clone()),
                State::New => Err(Error::invalid_input(
                    "cannot wait for a connection that has not begun to connect",
                )),
            }
        };
        self.wait_for(Duration::MAX, connected)?;
        Ok(())
    }

    /// Waits until the connection's send queue takes `requests` more, which is at most its depth.
    /// Events stay queued. Room is made by signalled requests, so a full queue always empties, but
    /// one that is only partly full of unsignalled requests may not.
    pub fn wait_room(
        &mut self,
        connection: impl Into<ConnectionId>,
        requests: usize,
        timeout: Duration,
    ) -> Result<()> {
        let id = connection.into();
        let room = |worker: &mut Self| match &worker.conn(id)?.state {
            State::Closed(cause) => Err(cause.clone()),
            _ => Ok((worker.send_room(id) >= requests).then_some(())),
        };
        if room(self)?.is_some() || self.wait_for(timeout, room)?.is_some() {
            return Ok(());
        }
        let ends = self.conn(id)?.ends(&*self.engine);
        let room = self.send_room(id);
        let message = format!(
            "the send queue {ends} has room for {room} requests, not {requests}, after {timeout:?}"
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Waits for the connection's next completion (`ibv_poll_cq`). Other events stay queued.
    ///
    /// A request that failed, the end of the connection and the end of `timeout` are all errors,
    /// which name the operation and both addresses. A failed request's buffers are dropped: use
    /// [`wait`](Self::wait) to keep them. After a timeout the requests are still outstanding.
    #[doc(alias = "ibv_poll_cq")]
    pub fn wait_completion(
        &mut self,
        connection: impl Into<ConnectionId>,
        timeout: Duration,
    ) -> Result<Completion> {
        let id = connection.into();
        let completed = |worker: &mut Self| {
            let event =
                worker.take_event(|e| matches!(e, Event::Completed(c) if c.connection == id));
            // Completions come before the state, so that those of a closed connection are not lost.
            match (event, &worker.conn(id)?.state) {
                (Some(Event::Completed(completion)), _) => {
                    completion.result().map(|()| Some(completion))
                }
                (_, State::Closed(cause)) => Err(cause.clone()),
                _ => Ok(None),
            }
        };
        if let Some(completion) = self.wait_for(timeout, completed)? {
            return Ok(completion);
        }
        let conn = self.conn(id)?;
        let ends = conn.ends(&*self.engine);
        let oldest = conn.sends.oldest_id().or(conn.receives.oldest_id());
        let message = match oldest.map(WrId::opcode_of) {
            Some(opcode) => format!("{opcode} {ends} timed out: no completion within {timeout:?}"),
            None => format!("waiting {ends} timed out: no completion within {timeout:?}"),
        };
        Err(Error::new(ErrorKind::TimedOut, message))
    }
}

/// The descriptor to sleep on after [`Worker::arm`]. It is the same for the worker's whole life.
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.engine.descriptor()
    }
}
