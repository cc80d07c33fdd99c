//! The bounded queue of a worker's commands. The loop never waits on it, so only senders are ever
//! notified, and only while one waits.

use std::{collections::VecDeque, mem, sync::Mutex};

use event_listener::Event;
use pinwise_base::sync::lock;

pub(crate) struct Queue<C> {
    /// Never held across a wait or a notification.
    state: Mutex<State<C>>,
    depth: usize,
    room: Event,
}

struct State<C> {
    commands: VecDeque<C>,
    /// Commands that the loop has [taken](Queue::take_all), which still count against the depth.
    taken: usize,
    /// Senders that wait for room.
    waiting: usize,
    closed: bool,
}

/// A command that was not queued, and why.
pub(crate) enum Refusal<C> {
    Full(C),
    Closed(C),
}

/// Counts a sender as waiting until it is done or dropped.
struct Waiting<'a, C>(&'a Queue<C>);

impl<C> Drop for Waiting<'_, C> {
    fn drop(&mut self) {
        lock(&self.0.state).waiting -= 1;
    }
}

impl<C> Queue<C> {
    pub(crate) fn new(depth: usize) -> Self {
        let state = State { commands: VecDeque::new(), taken: 0, waiting: 0, closed: false };
        Self { state: Mutex::new(state), depth, room: Event::new() }
    }

    pub(crate) fn depth(&self) -> usize {
        self.depth
    }

    pub(crate) fn len(&self) -> usize {
        let state = lock(&self.state);
        state.commands.len() + state.taken
    }

    /// Queues a command, and says whether it is the first in line. The loop need be told only of that
    /// one, as it goes on until it finds the queue empty.
    pub(crate) fn try_push(&self, command: C) -> Result<bool, Refusal<C>> {
        let mut state = lock(&self.state);
        if state.closed {
            return Err(Refusal::Closed(command));
        }
        if state.commands.len() + state.taken == self.depth {
            return Err(Refusal::Full(command));
        }
        state.commands.push_back(command);
        Ok(state.commands.len() == 1)
    }

    /// Waits for room, so it is refused only once the queue is closed.
    pub(crate) async fn push(&self, command: C) -> Result<bool, Refusal<C>> {
        let mut command = match self.try_push(command) {
            Err(Refusal::Full(command)) => command,
            done => return done,
        };
        lock(&self.state).waiting += 1;
        let _waiting = Waiting(self);
        loop {
            // A listener that is dropped after its notification passes that on.
            let room = self.room.listen();
            command = match self.try_push(command) {
                Err(Refusal::Full(command)) => command,
                done => return done,
            };
            room.await;
        }
    }

    /// Swaps all commands with an `empty` list. They keep their room until they are
    /// [released](Self::release). Taking them singly would pull the lock from the senders' cores for each.
    pub(crate) fn take_all(&self, empty: &mut VecDeque<C>) {
        let mut state = lock(&self.state);
        mem::swap(&mut state.commands, empty);
        state.taken += empty.len();
    }

    /// Gives senders the room of `count` commands that were taken.
    pub(crate) fn release(&self, count: usize) {
        let mut state = lock(&self.state);
        state.taken -= count;
        let is_awaited = state.waiting > 0;
        drop(state);
        if is_awaited {
            self.room.notify_additional(count);
        }
    }

    /// Frees the room that a burst has left.
    pub(crate) fn trim(&self) {
        lock(&self.state).commands.shrink_to_fit();
    }

    /// Refuses commands from now on. Those that are queued stay.
    pub(crate) fn close(&self) {
        lock(&self.state).closed = true;
        self.room.notify(usize::MAX);
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use super::*;

    #[test]
    fn room_that_a_cancelled_sender_was_offered_goes_to_the_next() {
        let queue = Queue::new(1);
        let cx = &mut Context::from_waker(Waker::noop());
        assert!(queue.try_push(0).is_ok());
        let mut senders = [1, 2, 3].map(|command| Box::pin(queue.push(command)));
        assert!(senders.iter_mut().all(|sender| sender.as_mut().poll(cx).is_pending()));
        let [first, mut second, mut third] = senders;

        let mut taken = VecDeque::new();
        queue.take_all(&mut taken);
        assert_eq!(taken.pop_front(), Some(0));
        assert!(third.as_mut().poll(cx).is_pending());
        queue.release(1);
        drop(first);
        assert!(matches!(second.as_mut().poll(cx), Poll::Ready(Ok(true))));
        assert!(third.as_mut().poll(cx).is_pending());
        queue.close();
        assert!(matches!(third.as_mut().poll(cx), Poll::Ready(Err(Refusal::Closed(3)))));
        queue.take_all(&mut taken);
        assert_eq!((taken, lock(&queue.state).waiting), ([2].into(), 0));
    }
}
