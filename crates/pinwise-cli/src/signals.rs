//! Ctrl-C and SIGTERM end a command in good order. SIGHUP does the same for a copy.
//!
//! A thread waits for the signals and calls the command's `stop`, so that `stop` need not be safe
//! in a signal handler. A copy needs no such thread: it has an [`Interruption`].

use std::{
    future::poll_fn,
    io,
    pin::pin,
    sync::{Arc, OnceLock},
    task::Poll,
    thread,
    time::Instant,
};

use pinwise::{Error, ErrorKind, Result};
pub(crate) use pinwise_files::Interruption;
use pinwise_runtime::block;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator,
    low_level::emulate_default_handler,
};

/// The status that a shell shows for a program that `signal` ended.
pub(crate) fn status(signal: u8) -> u8 {
    128 + signal
}

fn failed(cause: io::Error) -> Error {
    Error::os("cannot watch for Ctrl-C", cause)
}

/// The first signal that came, if one has.
pub(crate) struct Signals(Arc<OnceLock<Caught>>);

struct Caught {
    signal: i32,
    at: Instant,
}

impl Signals {
    /// From now on the first signal calls `stop`, and a later one kills the process.
    pub(crate) fn watch(stop: impl Fn() + Send + 'static) -> Result<Self> {
        let mut signals = iterator::Signals::new([SIGINT, SIGTERM]).map_err(failed)?;
        let caught = Self(Arc::default());
        let first = caught.0.clone();
        let watch = move || {
            for signal in &mut signals {
                if first.get_or_init(|| Caught { signal, at: Instant::now() }).at.elapsed()
                    > Interruption::SAME_REQUEST
                {
                    // It fails only for a signal that it does not know.
                    let _ = emulate_default_handler(signal);
                }
                stop();
            }
        };
        thread::Builder::new().name("signals".into()).spawn(watch).map_err(failed)?;
        Ok(caught)
    }

    pub(crate) fn caught(&self) -> Option<u8> {
        self.0.get().map(|caught| caught.signal as u8)
    }
}

/// Runs `copy` on the thread that watches for signals. Once one has come it drops the copy, which removes its
/// draft.
pub(crate) fn run_until<T>(
    interruption: &Interruption,
    copy: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut copy = pin!(copy);
    block(poll_fn(|cx| match copy.as_mut().poll(cx) {
        Poll::Pending if interruption.caught().is_some() => {
            Poll::Ready(Err(Error::new(ErrorKind::System, "interrupted")))
        }
        outcome => outcome,
    }))
}
