//! One turn of a handler: each kind of input, once.
//!
//! This is the only caller of a `Handler`. It is compiled for each handler's type, so the loop makes
//! one indirect call for a turn, not one for each input.

use std::{collections::VecDeque, mem, sync::Arc, thread};

use pinwise::{Device, Error, Event, Result};

use crate::{
    Context, Handle, Handler, Message, Ready,
    event_loop::current,
    inbox::{Inbox, Woken},
    queue::Queue,
    server::Arrival,
    timers::TimerKind,
};

/// Commands that are taken in one turn, so that submitters cannot starve the network.
const COMMANDS: usize = 256;

pub(super) enum Input {
    Message(Message),
    Event(Event),
}

/// A handler of any type.
pub(super) trait Driver: Send {
    fn turn(&mut self, cx: &mut Context<'_>, inputs: &mut Vec<(usize, Input)>) -> Result<bool>;
    fn handle_device_lost(
        &mut self,
        cx: &mut Context<'_>,
        device: &Device,
        cause: Error,
    ) -> Result<()>;
    fn has_long_handshakes(&self) -> bool;
    fn is_drained(&self) -> bool;
    fn may_retire(&self) -> bool;
    fn trim(&mut self);
}

/// The loop's end of a command queue. Dropping it closes the queue, even if the handler never started.
pub(crate) struct Commands<C> {
    queue: Arc<Queue<C>>,
    inbox: Arc<Inbox>,
}

impl<C> Commands<C> {
    pub(crate) fn of(handle: &Handle<C>) -> Self {
        Self { queue: handle.queue.clone(), inbox: handle.inbox.clone() }
    }
}

/// Handles keep the queue alive, and would keep the commands' buffers with it.
impl<C> Drop for Commands<C> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.inbox.close(Some(crate::runtime::panicked(&"it failed to start")));
        }
        self.queue.close();
        self.queue.take_all(&mut VecDeque::new());
    }
}

pub(super) struct Typed<H: Handler> {
    handler: H,
    commands: Commands<H::Command>,
    /// Those that have been taken from the queue, and not handled yet.
    batch: VecDeque<H::Command>,
    /// There may be commands, although the notification has been taken.
    commands_left: bool,
    /// Scratch for one turn.
    woken: Vec<Woken>,
    ready: Vec<(u64, Ready)>,
}

impl<H: Handler> Driver for Typed<H> {
    fn turn(&mut self, cx: &mut Context<'_>, inputs: &mut Vec<(usize, Input)>) -> Result<bool> {
        // The loop's poll has reported their revocations, so the QPs can be destroyed.
        let mut worked = cx.state.connections.destroy_ended();
        for arrival in cx.state.connections.take_postponed(cx.state.now, worked) {
            worked = true;
            self.offer(cx, arrival);
        }
        if !inputs.is_empty() {
            worked = true;
            self.dispatch(cx, inputs)?;
            // The handler's own tasks may be among those that it has answered.
            if !cx.state.tasks.is_empty() {
                current::wake_deferred();
            }
        }
        if cx.state.inbox.take_notification() {
            worked |= self.read_inbox(cx)?;
        }
        if cx.state.listeners.is_due(cx.state.now) {
            worked |= self.take_incoming(cx)?;
        }
        worked |= self.take_commands(cx)?;
        worked |= self.fire_timers(cx)?;

        cx.state.descriptors.poll_if_due(cx.state.now, worked, &mut self.ready)?;
        for (token, ready) in self.ready.drain(..) {
            worked = true;
            self.handler.handle_ready(cx.go_home(), token, ready)?;
        }
        if cx.state.tasks.poll_ready() {
            worked = true;
            // What they have submitted goes out in this turn, and not after another poll of the device.
            if cx.state.inbox.take_notification() {
                self.read_inbox(cx)?;
                self.take_commands(cx)?;
            }
        }
        if worked || cx.state.pools.iter().any(|(_, pools)| pools.may_have_credit()) {
            self.end_turn(cx)?;
        }
        if !cx.state.memory_waits.is_empty() {
            worked |= cx.retry_for_memory(|cx, tokens| {
                for token in tokens {
                    self.handler.handle_wake(cx.go_home(), token)?;
                }
                self.end_turn(cx)
            })?;
        }
        // Their notification has been taken, so nothing else would bring a turn for these commands.
        let wants_more = self.commands_left && self.handler.wants_commands();
        Ok(worked || wants_more)
    }

    fn handle_device_lost(
        &mut self,
        cx: &mut Context<'_>,
        device: &Device,
        cause: Error,
    ) -> Result<()> {
        self.handler.handle_device_lost(cx, device, cause)?;
        self.end_turn(cx)
    }

    fn has_long_handshakes(&self) -> bool {
        self.handler.has_long_handshakes()
    }

    fn is_drained(&self) -> bool {
        self.commands.queue.len() == 0 && self.handler.is_drained()
    }

    fn may_retire(&self) -> bool {
        self.handler.may_retire()
    }

    fn trim(&mut self) {
        self.commands.queue.trim();
        self.batch.shrink_to_fit();
        self.woken.shrink_to_fit();
        self.ready.shrink_to_fit();
    }
}

impl<H: Handler> Typed<H> {
    pub(super) fn new(handler: H, commands: Commands<H::Command>) -> Self {
        Self {
            handler,
            commands,
            batch: VecDeque::new(),
            commands_left: false,
            woken: Vec::new(),
            ready: Vec::new(),
        }
    }

    fn dispatch(&mut self, cx: &mut Context<'_>, inputs: &mut Vec<(usize, Input)>) -> Result<()> {
        // Receives are topped up before the handler runs, so that peers do not wait on it for them.
        for (slot, pools) in &mut cx.state.pools {
            pools.grow(&mut cx.workers.slots[*slot].worker, cx.state.now);
        }
        for (slot, input) in inputs.drain(..) {
            cx.slot = slot;
            let handler = &mut self.handler;
            let (id, result) = match input {
                Input::Message(mut message) => {
                    let id = message.connection();
                    cx.pools().0.at(message.membership()).mark_seen(&message);
                    let wanted = message.succeeded() && !cx.state.connections.is_closing(id);
                    let result =
                        if wanted { handler.handle_message(cx, &mut message) } else { Ok(()) };
                    // The handler may have moved the context to another card.
                    cx.slot = slot;
                    let (pools, worker) = cx.pools();
                    pools.at(message.membership()).recycle(worker, message);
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
                    cx.log_connected(id);
                    if !handler.has_long_handshakes() {
                        cx.end_handshake(id);
                    }
                    (id, handler.handle_connected(cx, id))
                }
                Input::Event(Event::Writable(id)) => (id, handler.handle_writable(cx, id)),
                Input::Event(event) => {
                    self.report(cx, event)?;
                    continue;
                }
            };
            if let Err(error) = result {
                cx.slot = slot;
                cx.close(id, error);
            }
        }
        Ok(())
    }

    /// Hands over an event that is not about an open connection.
    fn report(&mut self, cx: &mut Context<'_>, event: Event) -> Result<()> {
        match event {
            // It comes from a listener that the handler has made on its worker.
            Event::Incoming(incoming) if cx.is_allowed(&incoming) => {
                self.offer(cx, Arrival::unplaced(incoming));
            }
            Event::Closed(id, cause) => {
                let cause = cx.forget(id, cause);
                self.handler.handle_closed(cx, id, cause);
            }
            Event::Device(event) => self.handler.handle_device(cx, event)?,
            _ => {}
        }
        Ok(())
    }

    /// Takes the listeners' requests, and sends each to the worker that is to answer it.
    #[cold]
    fn take_incoming(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let requests = cx.state.listeners.poll()?;
        let found = !requests.is_empty();
        for incoming in requests {
            if !cx.is_allowed(&incoming) {
                continue;
            }
            let arrival = match &mut cx.state.listeners.placement {
                Some(placement) => {
                    let affinity = self.handler.affinity(&incoming);
                    placement.place(incoming, affinity, cx.state.now)
                }
                None => Some(Arrival::unplaced(incoming)),
            };
            if let Some(arrival) = arrival {
                self.offer(cx, arrival);
            }
        }
        Ok(found)
    }

    fn offer(&mut self, cx: &mut Context<'_>, arrival: Arrival) {
        cx.filter_incoming(arrival, |cx, incoming| self.handler.handle_incoming(cx, incoming));
    }

    fn read_inbox(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let state = &mut *cx.state;
        let deadline = state.stopper.deadline().into_iter().chain(state.own_deadline).min();
        self.commands_left = true;
        for (slot, pools) in &mut state.pools {
            pools.collect(&mut cx.workers.slots[*slot].worker);
        }
        let arrivals = state.inbox.take_mail(&mut self.woken);
        let mut worked = !self.woken.is_empty();
        for woken in self.woken.drain(..) {
            match woken {
                Woken::Token(token) => self.handler.handle_wake(cx.go_home(), token)?,
                Woken::Task(index) => cx.state.tasks.make_ready(index),
            }
        }
        // In a shutdown they are dropped, which rejects them.
        for arrival in arrivals.into_iter().filter(|_| deadline.is_none()) {
            worked = true;
            self.offer(cx, arrival);
        }
        // A later call of `stop` may bring the deadline forward, but the handler is told only once.
        let was_running = mem::replace(&mut cx.state.deadline, deadline).is_none();
        if was_running && let Some(deadline) = deadline {
            cx.stop_listening();
            self.commands.queue.close();
            self.handler.handle_shutdown(cx.go_home(), deadline)?;
            return Ok(true);
        }
        Ok(worked)
    }

    fn take_commands(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let mut handled = 0;
        while self.commands_left && handled < COMMANDS && self.handler.wants_commands() {
            if self.batch.is_empty() {
                self.commands.queue.take_all(&mut self.batch);
            }
            match self.batch.pop_front() {
                Some(command) => {
                    handled += 1;
                    self.handler.handle_command(cx.go_home(), command)?;
                }
                None => self.commands_left = false,
            }
        }
        if handled > 0 {
            self.commands.queue.release(handled);
        }
        Ok(handled > 0)
    }

    fn fire_timers(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let now = cx.state.now;
        if cx.state.timers.next().is_none_or(|next| next > now) {
            return Ok(false);
        }
        let mut pass = cx.state.timers.pass(now);
        while let Some(kind) = cx.state.timers.pop(&mut pass) {
            match kind {
                TimerKind::Handler(token) | TimerKind::Coalesced(token) => {
                    self.handler.handle_timer(cx.go_home(), token)?
                }
                TimerKind::Handshake(id) => cx.expire_handshake(id),
            }
        }
        Ok(true)
    }

    fn end_turn(&mut self, cx: &mut Context<'_>) -> Result<()> {
        for at in 0..cx.state.pools.len() {
            let (slot, pools) = &mut cx.state.pools[at];
            let slot = *slot;
            for id in pools.take_credited() {
                cx.slot = slot;
                if let Err(error) = self.handler.handle_credit(cx, id) {
                    cx.close(id, error);
                }
            }
        }
        self.handler.handle_turn_end(cx.go_home())?;
        for &(slot, _) in &cx.state.pools {
            cx.workers.slots[slot].worker.flush();
        }
        // The next turn, which is sure to follow, polls the tasks that have just been spawned.
        if cx.state.tasks.has_ready() {
            cx.state.inbox.notify();
        }
        Ok(())
    }
}
