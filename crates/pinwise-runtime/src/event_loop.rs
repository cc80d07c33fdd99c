//! One worker's loop: take every kind of input in turn, spin a little, sleep.
//!
//! The loop is the only caller of the handler, and the only code that polls the worker's CQ or
//! sleeps. It reads the clock once a turn, and `Context::now` gives that time.

use std::{
    any::Any,
    mem,
    os::fd::AsFd,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{Budget, DeviceEvent, Error, ErrorKind, Event, Result, Unreturned, Wake, Worker};
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
};

use crate::{
    Context, Handler, Message, Ready, context::State, queue::Queue, time::after, timers::TimerKind,
};

/// How often pools age, and the longest sleep.
const UPKEEP: Duration = Duration::from_secs(1);
/// Commands that are taken in one turn, so that submitters cannot starve the network.
const COMMANDS: usize = 256;
/// A worker that reports this many events at once may have more.
const FULL_BATCH: usize = 64;
/// While other work keeps the loop busy, watched descriptors are polled this often.
const DESCRIPTOR_POLL: Duration = Duration::from_micros(20);
/// The longest sleep in a shutdown: a loan that another thread drops does not wake the worker.
const SHUTDOWN_POLL: Duration = Duration::from_millis(20);

/// After this long with no work, the loop spins again only once it has had [`WARM_UP`] busy turns, or
/// a command. A lone heartbeat and its answer would cost more in spinning than in work.
const IDLE_PERIOD: Duration = Duration::from_millis(10);
const WARM_UP: u8 = 3;

enum Input {
    Message(Message),
    Event(Event),
}

pub(crate) struct EventLoop<H: Handler> {
    handler: H,
    state: State,
    commands: Arc<Queue<H::Command>>,
    /// There may be commands, although the notification has been taken.
    commands_left: bool,
    /// Scratch for one turn.
    inputs: Vec<Input>,
    woken: Vec<u64>,
    ready: Vec<(u64, Ready)>,
    /// Busy turns that are still to pass before it spins again.
    cold: u8,
    next_descriptor_poll: Instant,
    next_upkeep: Instant,
    /// The shutdown's deadline, once that has begun.
    deadline: Option<Instant>,
    /// Only a runtime's first worker has it, and maintains it.
    budget: Option<Budget>,
}

impl<H: Handler> EventLoop<H> {
    pub(crate) fn new(
        state: State,
        handler: H,
        commands: Arc<Queue<H::Command>>,
        budget: Option<Budget>,
    ) -> Self {
        Self {
            handler,
            commands,
            commands_left: false,
            inputs: Vec::new(),
            woken: Vec::new(),
            ready: Vec::new(),
            cold: 0,
            next_descriptor_poll: state.now,
            next_upkeep: state.now + UPKEEP,
            deadline: None,
            budget,
            state,
        }
    }

    /// Runs until a shutdown, an error or a panic, and then fails every call that still waits.
    pub(crate) fn run(mut self, mut worker: Worker) -> Vec<Unreturned> {
        let result = catch_unwind(AssertUnwindSafe(|| {
            self.serve(&mut worker)?;
            // The loop has done the waiting, with every kind of input.
            worker.shutdown(Duration::ZERO, |_, _| {})
        }));
        let stopper = &self.state.stopper;
        let unreturned =
            result.unwrap_or_else(|panic| Err(panicked(&*panic))).unwrap_or_else(|error| {
                stopper.fail(error);
                Vec::new()
            });
        let shut_down = || Error::new(ErrorKind::Disconnected, "the worker has shut down");
        self.state.inbox.close(stopper.failure().unwrap_or_else(shut_down));
        // Handles keep the queue alive, and would keep the commands' buffers with it.
        self.commands.close();
        while self.commands.pop().is_some() {}
        unreturned
    }

    fn serve(&mut self, worker: &mut Worker) -> Result<()> {
        let mut spin_until = self.state.now;
        loop {
            let worked = self.turn(worker)?;
            if self.is_over(worker) {
                return Ok(());
            } else if worked {
                let spin = if self.cold == 0 { self.state.config.spin } else { Duration::ZERO };
                spin_until = after(Instant::now(), spin);
                self.cold = self.cold.saturating_sub(1);
            } else if self.state.now >= spin_until {
                self.sleep(worker)?;
                if spin_until.elapsed() > IDLE_PERIOD {
                    self.cold = WARM_UP;
                }
            }
        }
    }

    /// Whether a shutdown has nothing left to wait for, or no more time.
    fn is_over(&self, worker: &Worker) -> bool {
        let drained = || self.commands.len() == 0 && self.handler.is_drained();
        self.deadline
            .is_some_and(|deadline| self.state.now >= deadline || drained() && worker.loans() == 0)
    }

    /// Takes each kind of input once, and says whether the handler was given any.
    fn turn(&mut self, worker: &mut Worker) -> Result<bool> {
        // All that has arrived is taken before any is handled, so that receive pools see the size of a
        // burst, and no credit is granted for a message that was sent before.
        while let Some(event) = worker.poll()? {
            self.admit(worker, event);
            if worker.queued_events() == 0 && self.inputs.len() < FULL_BATCH {
                break;
            }
        }
        let postponed = self.state.connections.take_postponed(self.state.now);
        if !postponed.is_empty() {
            // They are older than all that has just arrived.
            self.inputs.splice(..0, postponed.into_iter().map(Event::Incoming).map(Input::Event));
        }
        // The poll above has reported their revocations, so the QPs can be destroyed.
        self.state.connections.ended.clear();
        let now = Instant::now();
        self.state.now = now;

        let mut worked = !self.inputs.is_empty() || self.state.connections.has_postponed();
        self.dispatch(worker)?;
        if self.state.inbox.take_notification() {
            // Another thread is likely to be waiting for what follows.
            self.cold = 0;
            worked |= self.read_inbox(worker)?;
        }
        worked |= self.take_commands(worker)?;

        let cx = &mut Context { worker, state: &mut self.state };
        let mut pass = cx.state.timers.pass(now);
        while let Some(kind) = cx.state.timers.pop(&mut pass) {
            worked = true;
            match kind {
                TimerKind::Handler(token) | TimerKind::Coalesced(token) => {
                    self.handler.handle_timer(cx, token)?
                }
                TimerKind::Handshake(id) => cx.expire_handshake(id),
            }
        }
        // This is a system call, which a busy loop cannot afford in every turn.
        if !worked || now >= self.next_descriptor_poll {
            self.next_descriptor_poll = now + DESCRIPTOR_POLL;
            cx.state.descriptors.poll(&mut self.ready)?;
            for (token, ready) in self.ready.drain(..) {
                worked = true;
                self.handler.handle_ready(cx, token, ready)?;
            }
        }
        if now >= self.next_upkeep {
            self.next_upkeep = now + UPKEEP;
            for (id, cause) in cx.state.pools.upkeep(cx.worker, now) {
                cx.close(id, cause);
            }
            // Every client is a runtime of its own, and a process may have thousands.
            if let Some(budget) = &self.budget {
                budget.maintain_every(UPKEEP / 2);
            }
        }
        if worked || self.state.pools.may_have_credit() {
            self.end_turn(worker)?;
        }
        Ok(worked)
    }

    /// Lines an event up for the handler, and accounts for it if it used a pool's receive.
    fn admit(&mut self, worker: &mut Worker, event: Event) {
        let cx = &mut Context { worker, state: &mut self.state };
        let is_proof = !self.handler.has_long_handshakes();
        let input = match event {
            Event::Completed(done)
                if Message::is_receive(&done)
                    && let Some(membership) =
                        cx.state.connections.note_message(done.connection(), is_proof) =>
            {
                let message = Message::new(done, membership);
                if let Err(overrun) = cx.state.pools.arrive(&message) {
                    cx.close(message.connection(), overrun);
                }
                Input::Message(message)
            }
            event => Input::Event(event),
        };
        self.inputs.push(input);
    }

    fn dispatch(&mut self, worker: &mut Worker) -> Result<()> {
        let handler = &mut self.handler;
        // Receives are topped up before the handler runs, so that peers do not wait on it for them.
        self.state.pools.grow(worker, self.state.now);
        let cx = &mut Context { worker, state: &mut self.state };
        for input in self.inputs.drain(..) {
            let (id, result) = match input {
                Input::Message(mut message) => {
                    let id = message.connection();
                    cx.state.pools.at(message.membership()).mark_seen(&message);
                    let wanted = message.succeeded() && !cx.state.connections.is_closing(id);
                    let result =
                        if wanted { handler.handle_message(cx, &mut message) } else { Ok(()) };
                    cx.state.pools.at(message.membership()).recycle(cx.worker, message);
                    (id, result)
                }
                Input::Event(Event::Completed(done)) => {
                    let id = done.connection();
                    let succeeded = done.result().is_ok();
                    let result = handler.handle_completion(cx, done);
                    // A failed request's connection has closed already, for a better reason.
                    (id, if succeeded { result } else { Ok(()) })
                }
                Input::Event(Event::Connected(id)) => {
                    if !handler.has_long_handshakes() {
                        cx.end_handshake(id);
                    }
                    (id, handler.handle_connected(cx, id))
                }
                Input::Event(Event::Writable(id)) => (id, handler.handle_writable(cx, id)),
                Input::Event(event) => {
                    report(handler, cx, event)?;
                    continue;
                }
            };
            if let Err(error) = result {
                cx.close(id, error);
            }
        }
        Ok(())
    }

    fn read_inbox(&mut self, worker: &mut Worker) -> Result<bool> {
        let deadline = self.state.stopper.deadline();
        self.commands_left = true;
        self.state.pools.collect(worker);
        self.state.inbox.take_woken(&mut self.woken);
        let cx = &mut Context { worker, state: &mut self.state };
        let woken = !self.woken.is_empty();
        for token in self.woken.drain(..) {
            self.handler.handle_wake(cx, token)?;
        }
        // A later call of `stop` may bring the deadline forward, but the handler is told only once.
        let was_running = mem::replace(&mut self.deadline, deadline).is_none();
        if was_running && let Some(deadline) = deadline {
            cx.stop_listening();
            self.commands.close();
            self.handler.handle_shutdown(cx, deadline)?;
            return Ok(true);
        }
        Ok(woken)
    }

    fn take_commands(&mut self, worker: &mut Worker) -> Result<bool> {
        let mut taken = 0;
        let cx = &mut Context { worker, state: &mut self.state };
        while self.commands_left && taken < COMMANDS && self.handler.wants_commands() {
            match self.commands.pop() {
                Some(command) => {
                    taken += 1;
                    self.handler.handle_command(cx, command)?;
                }
                None => self.commands_left = false,
            }
        }
        Ok(taken > 0)
    }

    fn end_turn(&mut self, worker: &mut Worker) -> Result<()> {
        let credited = self.state.pools.take_credited();
        let cx = &mut Context { worker, state: &mut self.state };
        for id in credited {
            if let Err(error) = self.handler.handle_credit(cx, id) {
                cx.close(id, error);
            }
        }
        self.handler.handle_turn_end(cx)?;
        worker.flush();
        Ok(())
    }

    fn sleep(&mut self, worker: &mut Worker) -> Result<()> {
        // Their notification has been taken, so nothing would wake the loop for these commands.
        if self.commands_left && self.handler.wants_commands() {
            return Ok(());
        }
        let shutdown_poll =
            self.deadline.map(|deadline| deadline.min(self.state.now + SHUTDOWN_POLL));
        let armed = worker.arm(Wake::Any)?;
        // After arming, which may be what brings the news of a dry queue.
        let refill = self.state.pools.refill_dry_queues(worker, self.state.now);
        let until = [armed, refill, self.state.timers.next(), shutdown_poll];
        let until = until.into_iter().flatten().fold(self.next_upkeep, Instant::min);
        let left = until.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Ok(());
        }
        self.state.inbox.sleep(|eventfd| {
            let watched = self.state.descriptors.set();
            let mut fds = [eventfd, worker.as_fd(), watched.unwrap_or(eventfd)]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let count = 2 + usize::from(watched.is_some());
            match rustix::event::poll(&mut fds[..count], Timespec::try_from(left).ok().as_ref()) {
                Ok(_) | Err(Errno::INTR) => Ok(!fds[0].revents().is_empty()),
                Err(errno) => Err(Error::os("cannot wait for the device", errno)),
            }
        })
    }
}

/// Hands over an event that is not about an open connection.
fn report<H: Handler>(handler: &mut H, cx: &mut Context<'_>, event: Event) -> Result<()> {
    match event {
        Event::Incoming(incoming) => {
            cx.filter_incoming(incoming, |cx, incoming| handler.handle_incoming(cx, incoming));
        }
        Event::Closed(id, cause) => {
            let cause = cx.forget(id, cause);
            handler.handle_closed(cx, id, cause);
        }
        Event::Device(DeviceEvent::Fatal) => {
            let message = format!("{} has failed or was removed", cx.worker.device().name());
            return Err(Error::new(ErrorKind::System, message).with_help("see the kernel's log"));
        }
        Event::Device(event) => handler.handle_device(cx, event)?,
        _ => {}
    }
    Ok(())
}

fn panicked(payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(ErrorKind::System, format!("a worker's handler panicked: {text}"))
}
