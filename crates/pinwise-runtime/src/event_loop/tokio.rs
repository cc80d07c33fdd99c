//! Running a loop as a task of tokio.
//!
//! Tokio's reactor watches the loop's descriptors, and its timer the next deadline. The task takes one
//! or two turns at a time, and spins by yielding, so the runtime's other tasks and sockets go first.

use std::{
    future::poll_fn,
    io::{self, ErrorKind::WouldBlock},
    mem,
    os::fd::BorrowedFd,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Instant,
};

use pinwise::Error;
use tokio::{
    net::unix::pipe::Receiver,
    runtime::{Handle, RuntimeFlavor},
    task::yield_now,
    time::{Sleep, sleep_until},
};

use super::{
    EventLoop, current,
    sleep::{Few, SourceId},
};

/// A copy of one of the loop's descriptors. A pipe's reading end is tokio's one safe way to watch any.
struct Watched {
    id: SourceId,
    copy: Receiver,
    /// The loop still has the original.
    is_wanted: bool,
}

struct Reactor<'a> {
    watched: Vec<Watched>,
    timer: Pin<&'a mut Sleep>,
    /// The task last returned to sleep, and not only to yield.
    has_slept: bool,
    /// The runtime runs a task that was just woken before those that were waiting (its LIFO slot).
    has_lifo_slot: bool,
    /// A ring would put the task there.
    may_be_early: bool,
}

impl Reactor<'_> {
    /// Whether the descriptor has become readable. If not, the task is woken when it does.
    fn poll(&mut self, cx: &mut Context<'_>, id: SourceId, fd: BorrowedFd<'_>) -> io::Result<bool> {
        let known = self.watched.iter().position(|it| it.id == id);
        if known.is_none() {
            let copy = Receiver::from_owned_fd_unchecked(fd.try_clone_to_owned()?)?;
            self.watched.push(Watched { id, copy, is_wanted: true });
        }
        let at = known.unwrap_or(self.watched.len() - 1);
        let watched = &mut self.watched[at];
        watched.is_wanted = true;
        if watched.copy.poll_read_ready(cx)?.is_pending() {
            return Ok(false);
        }
        // Tokio takes it to be readable until a read says otherwise.
        let _ = watched.copy.try_io(|| Err::<(), _>(WouldBlock.into()));
        Ok(true)
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, until: Instant) -> Poll<()> {
        // Setting it takes the runtime's lock, and waking early only costs a turn.
        if self.timer.is_elapsed() || until < self.timer.deadline().into_std() {
            self.timer.as_mut().reset(until.into());
        }
        self.timer.as_mut().poll(cx)
    }
}

impl EventLoop {
    pub(super) async fn into_task(mut self) {
        let timer = pin!(sleep_until(self.next_upkeep.into()));
        let has_lifo_slot = Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread;
        let mut reactor = Reactor {
            watched: Vec::new(),
            timer,
            has_slept: false,
            has_lifo_slot,
            may_be_early: false,
        };
        poll_fn(|cx| self.poll(cx, &mut reactor)).await;
    }

    fn poll(&mut self, cx: &mut Context<'_>, reactor: &mut Reactor<'_>) -> Poll<()> {
        let _entered = current::enter(&self.bell, true);
        let was_rung = self.bell.wake_up();
        // The task that rang may be the first of many that are about to. Going to the back of the queue
        // gives them all one turn and one send, where each would have had its own.
        if mem::take(&mut reactor.may_be_early) && was_rung {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.poll_sources(cx, reactor);
        let worked = self.turn();
        // What it has posted may have completed already, and a yield would only put that off.
        let mut has_woken = current::take_has_woken();
        if worked && !has_woken && !self.is_over() {
            self.turn();
            has_woken = current::take_has_woken();
        }
        if self.is_over() {
            return Poll::Ready(());
        }
        if mem::take(&mut reactor.has_slept) {
            self.spin.note_sleep(self.now);
        }
        if worked {
            let now = Instant::now();
            self.spin.note_work(now);
            if !has_woken {
                self.spin.keep_core(now);
            }
        }
        reactor.has_slept = !worked && !self.spin.goes_on(self.now) && self.may_sleep(cx, reactor);
        // Also when it only yields: a task that rings then does not wait for the reactor's next poll.
        self.bell.set_task(cx.waker());
        if !self.bell.fall_asleep() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        reactor.may_be_early = reactor.has_lifo_slot;
        if !reactor.has_slept {
            // Its first poll has the task woken once the runtime has nothing else to do.
            let _ = pin!(yield_now()).poll(cx);
        }
        Poll::Pending
    }

    /// Has the reactor wake the task for its next input or deadline, unless one has come already.
    fn may_sleep(&mut self, cx: &mut Context<'_>, reactor: &mut Reactor<'_>) -> bool {
        self.prepare_to_sleep().is_some_and(|until| {
            !self.poll_sources(cx, reactor) && reactor.poll_timer(cx, until).is_pending()
        })
    }

    /// Acts on the descriptors that the reactor has found readable, and says whether there were any.
    fn poll_sources(&mut self, cx: &mut Context<'_>, reactor: &mut Reactor<'_>) -> bool {
        let mut readable = Few::new();
        let mut failure = None;
        self.sources(true, |source, id, fd| match reactor.poll(cx, id, fd) {
            Ok(true) => readable.push(source),
            Ok(false) => {}
            Err(cause) => failure = Some(Error::os("cannot wait for the device", cause)),
        });
        reactor.watched.retain_mut(|it| mem::take(&mut it.is_wanted));
        if let Some(failure) = &failure {
            self.fail(failure);
        }
        for &source in &readable {
            self.note_readable(source, self.now);
        }
        failure.is_some() || !readable.is_empty()
    }
}
