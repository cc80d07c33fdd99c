//! Ctrl-C and SIGTERM end a command in good order. SIGHUP does the same for a copy.
//!
//! A thread waits for the signals and calls the command's `stop`, so that `stop` need not be safe
//! in a signal handler.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    task::Poll,
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::system::ProcessStatus;
use pinwise_runtime::block;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator,
    low_level::emulate_default_handler,
};

/// Signals this close to the first count as the same request, as `timeout` signals a process and
/// then its group.
const SAME_REQUEST: Duration = Duration::from_secs(1);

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
        Self::watch_for(&[SIGINT, SIGTERM], stop)
    }

    fn watch_for(signals: &[i32], stop: impl Fn() + Send + 'static) -> Result<Self> {
        let mut signals = iterator::Signals::new(signals).map_err(failed)?;
        let caught = Self(Arc::default());
        let first = caught.0.clone();
        let watch = move || {
            for signal in &mut signals {
                if first.get_or_init(|| Caught { signal, at: Instant::now() }).at.elapsed()
                    > SAME_REQUEST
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

/// The signal that has come to end a copy, or 0. The handler itself sets it, as another thread could be
/// later than the end of a pipe whose writer got the same signal.
#[derive(Clone, Default)]
pub(crate) struct Interruption(Arc<AtomicUsize>);

impl Interruption {
    /// From now on a signal ends what this thread [runs](Self::run), and a later one kills the process.
    pub(crate) fn watch(&self) -> Result<()> {
        let mut signals = vec![SIGINT, SIGTERM];
        // Under `nohup` a hang-up is ignored, and must stay so.
        if ProcessStatus::own().is_ok_and(|status| !status.ignores_signal(SIGHUP)) {
            signals.push(SIGHUP);
        }
        for &signal in &signals {
            signal_hook::flag::register_usize(signal, self.0.clone(), signal as usize)
                .map_err(failed)?;
        }
        let thread = thread::current();
        Signals::watch_for(&signals, move || thread.unpark()).map(drop)
    }

    pub(crate) fn caught(&self) -> Option<u8> {
        Some(self.0.load(Ordering::SeqCst) as u8).filter(|&signal| signal != 0)
    }

    /// Drops `copy` once a signal has come, which removes its draft.
    pub(crate) fn run<T>(&self, copy: impl Future<Output = Result<T>>) -> Result<T> {
        let mut copy = pin!(copy);
        block(poll_fn(|cx| match copy.as_mut().poll(cx) {
            Poll::Pending if self.caught().is_some() => {
                Poll::Ready(Err(Error::new(ErrorKind::System, "interrupted")))
            }
            outcome => outcome,
        }))
    }
}
