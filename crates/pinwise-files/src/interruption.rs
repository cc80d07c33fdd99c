//! The signals that end a copy: SIGINT, SIGTERM and SIGHUP.
//!
//! Their handler does all the work, since to start a thread for it takes as long as to copy a small file.

use std::{
    io,
    mem::MaybeUninit,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use libc::{SIGHUP, SIGINT, SIGTERM, c_int};
use pinwise::{Error, Result};
use signal_hook::low_level::{emulate_default_handler, register};

/// Tells a program's copy that a signal has come, so that it can remove its draft.
#[derive(Clone, Debug, Default)]
pub struct Interruption(Arc<Caught>);

#[derive(Debug, Default)]
struct Caught {
    /// The first signal, or 0.
    signal: AtomicU8,
    /// In milliseconds from the start of the watch, when a further signal begins to kill. 0 before the first.
    kills_from: AtomicU64,
}

fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only writes to `action`, for which zeros are valid too.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

impl Interruption {
    /// Signals this close to the first count as the same request, as `timeout` signals a process and
    /// then its group.
    pub const SAME_REQUEST: Duration = Duration::from_secs(1);

    /// From now on a signal [unparks](thread::Thread::unpark) this thread, and a later one kills the
    /// process.
    pub fn watch(&self) -> Result<()> {
        let began = Instant::now();
        // Under `nohup` a hang-up is ignored, and must stay so.
        let hang_up = Some(SIGHUP).filter(|&signal| !is_ignored(signal));
        let mut signals = [SIGINT, SIGTERM].into_iter().chain(hang_up);
        let registered = signals.try_for_each(|signal| self.catch(signal, began));
        registered.map_err(|cause| Error::os("cannot watch for Ctrl-C", cause))
    }

    fn catch(&self, signal: c_int, began: Instant) -> io::Result<()> {
        let caught = self.0.clone();
        let thread = thread::current();
        let handler = move || {
            let now = began.elapsed().as_millis() as u64;
            let later = now + Self::SAME_REQUEST.as_millis() as u64;
            match caught.kills_from.compare_exchange(0, later, SeqCst, SeqCst) {
                Ok(_) => caught.signal.store(signal as u8, SeqCst),
                // It fails only for a signal that it does not know.
                Err(from) if now > from => drop(emulate_default_handler(signal)),
                Err(_) => {}
            }
            thread.unpark();
        };
        // SAFETY: the handler takes no lock and allocates nothing. It reads the clock, uses atomics, and
        // calls what signal-hook makes for handlers. On Linux `unpark` is an atomic swap and a futex call.
        unsafe { register(signal, handler) }.map(drop)
    }

    /// The first signal that came, if one has.
    pub fn caught(&self) -> Option<u8> {
        Some(self.0.signal.load(SeqCst)).filter(|&signal| signal != 0)
    }
}
