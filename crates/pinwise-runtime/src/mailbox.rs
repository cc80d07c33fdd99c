//! Answers on their way from any thread to a handler.

use std::{
    mem,
    sync::{Arc, Mutex},
    task::Waker,
};

use pinwise_base::sync::lock;

use crate::Context;

/// Where a service's answers wait for the server's thread. The protocol bounds their number.
#[derive(Debug)]
pub struct Mailbox<T> {
    /// With whether that thread will look at them without being woken.
    letters: Mutex<(Vec<T>, bool)>,
    waker: Waker,
}

impl<T> Mailbox<T> {
    /// The handler must [`collect`](Self::collect) at the end of every turn.
    pub fn new(cx: &Context<'_>) -> Arc<Self> {
        Arc::new(Self { letters: Mutex::default(), waker: cx.waker(0) })
    }

    /// Leaves a letter, and wakes the handler unless that will look anyway.
    #[inline]
    pub fn post(&self, letter: T) {
        let (letters, expected) = &mut *lock(&self.letters);
        letters.push(letter);
        if !mem::replace(expected, true) {
            self.waker.wake_by_ref();
        }
    }

    /// Promises a [`collect`](Self::collect) in this turn, which spares the waking.
    pub fn expect(&self) {
        lock(&self.letters).1 = true;
    }

    /// Swaps the letters with an empty list.
    pub fn collect(&self, empty: &mut Vec<T>) {
        let (letters, expected) = &mut *lock(&self.letters);
        mem::swap(letters, empty);
        *expected = false;
    }
}
