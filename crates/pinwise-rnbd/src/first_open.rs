//! Whether a session's client will believe the cache flags that this server gives it.
//!
//! Linux's client takes them only when it maps a disk. After it reconnects it opens the disk again with the
//! same message, and ignores them. If the first server had no volatile cache, it never flushes. So writes may
//! be cached only for a session whose opens are first opens, and two signs tell the others apart:
//!
//! - A path counts how often it has been dialled.
//! - A client that has replaced all its paths starts that count anew. But when it reopens, it sends its opens
//!   right behind its hello, whereas it maps nothing until the hello is answered. So that answer is held back,
//!   to see whether an open comes first.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use pinwise_rtrs::ClientInfo;

/// How long the answer is held back. Between the two messages, Linux only takes a lock and logs a line.
const HOLD: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(crate) enum FirstOpen {
    /// The client may be reopening, or it does not matter.
    #[default]
    MaybeReopening,
    AwaitingHello,
    /// The flag is set once the hello is answered.
    Holding(Arc<AtomicBool>),
    Certain,
}

impl FirstOpen {
    pub(crate) fn new(client: &ClientInfo<'_>) -> Self {
        if client.has_redialled {
            Self::MaybeReopening
        } else if client.is_pinwise {
            // It takes the flags of every open.
            Self::Certain
        } else {
            Self::AwaitingHello
        }
    }

    /// Calls `answer`, now or later. A session gets one thread for that, and counts as open until then.
    pub(crate) fn handle_hello(&mut self, answer: impl FnOnce() + Send + 'static) {
        let Self::AwaitingHello = self else { return answer() };
        let is_answered = Arc::new(AtomicBool::new(false));
        *self = Self::Holding(is_answered.clone());
        // With no thread the request is dropped, which answers it with EIO.
        let _ = thread::Builder::new().name("pinwise-hello".into()).spawn(move || {
            thread::sleep(HOLD);
            is_answered.store(true, SeqCst);
            answer();
        });
    }

    /// Says whether writes may be cached. The session's first open decides for all.
    pub(crate) fn handle_open(&mut self) -> bool {
        let is_first = match self {
            Self::MaybeReopening | Self::AwaitingHello => false,
            Self::Holding(is_answered) => is_answered.load(SeqCst),
            Self::Certain => true,
        };
        *self = if is_first { Self::Certain } else { Self::MaybeReopening };
        is_first
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use pinwise_testing::PATIENCE;

    use super::*;

    #[test]
    fn only_an_open_that_has_waited_for_the_hellos_answer_is_a_first_one() {
        let (answer, answered) = mpsc::channel();
        let mut patient = FirstOpen::AwaitingHello;
        patient.handle_hello(move || answer.send(()).unwrap());
        answered.recv_timeout(PATIENCE).unwrap();
        assert!(patient.handle_open() && patient.handle_open());

        let is_answered = Arc::new(AtomicBool::new(false));
        let mut hasty = FirstOpen::Holding(is_answered.clone());
        assert!(!hasty.handle_open());
        is_answered.store(true, SeqCst);
        assert!(!hasty.handle_open(), "its second disk is reopened too");

        assert!(!FirstOpen::AwaitingHello.handle_open());
    }
}
