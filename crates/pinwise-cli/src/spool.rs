//! Writing to a standard stream whose reader may have stalled.
//!
//! Lines wait in a bounded queue, and those that do not fit are dropped and counted. A thread writes
//! them. It exists only while there is something to write, so an idle server has none.

use std::{
    io, mem,
    os::fd::BorrowedFd,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use pinwise_base::sync::lock;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

/// The bytes that may wait. As many again may be with the thread.
const CAPACITY: usize = 256 << 10;
/// How long the thread waits for another line before it ends.
const LINGER: Duration = Duration::from_millis(100);
/// The longest wait for a stream that claims to have room, as a file on a dead disk does.
const LONGEST_FLUSH: Duration = Duration::from_secs(3);

pub(crate) struct Spool {
    stream: fn() -> BorrowedFd<'static>,
    /// Makes the line that reports so many dropped ones.
    report_loss: fn(u64) -> String,
    on_error: fn(io::Error),
    /// Never held while writing.
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    lines: Vec<String>,
    bytes: usize,
    has_thread: bool,
    is_writing: bool,
    /// A flush has waited its longest for the present write, so the next need not.
    is_stalled: bool,
    dropped: u64,
    unreported: u64,
}

impl Spool {
    pub(crate) const fn new(
        stream: fn() -> BorrowedFd<'static>,
        report_loss: fn(u64) -> String,
        on_error: fn(io::Error),
    ) -> Self {
        let state = State {
            lines: Vec::new(),
            bytes: 0,
            has_thread: false,
            is_writing: false,
            is_stalled: false,
            dropped: 0,
            unreported: 0,
        };
        Self { stream, report_loss, on_error, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Queues a line, or drops it. It never waits for the stream.
    pub(crate) fn push(&'static self, line: String) {
        let mut state = lock(&self.state);
        if state.bytes < CAPACITY {
            state.bytes += line.capacity() + size_of::<String>();
            state.lines.push(line);
        } else {
            state.dropped += 1;
            state.unreported += 1;
        }
        if !state.has_thread {
            // Without a thread the lines wait for the next try.
            let thread = thread::Builder::new().name("output".into()).spawn(|| self.run());
            state.has_thread = thread.is_ok();
        }
        self.changed.notify_all();
    }

    /// Waits until all is written. It gives up on a stream that is still full after `grace`.
    pub(crate) fn flush(&self, grace: Duration) {
        let began = Instant::now();
        let mut state = lock(&self.state);
        while state.has_thread && !state.is_stalled && (state.is_writing || state.bytes > 0) {
            let waited = began.elapsed();
            if waited >= grace && !has_room((self.stream)(), Some(&Timespec::default())) {
                return;
            }
            state.is_stalled = waited >= LONGEST_FLUSH;
            state = self.wait(state, Duration::from_millis(10));
        }
    }

    /// The lines that were never written, for want of room or by an error.
    pub(crate) fn dropped(&self) -> u64 {
        lock(&self.state).dropped
    }

    fn wait<'a>(&self, state: MutexGuard<'a, State>, time: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0
    }

    fn run(&self) {
        let mut state = lock(&self.state);
        loop {
            if state.lines.is_empty() {
                state = self.wait(state, LINGER);
            }
            if state.lines.is_empty() {
                state.has_thread = false;
                return;
            }
            let lines = mem::take(&mut state.lines);
            // Those were dropped after these were queued.
            let mut lost = mem::take(&mut state.unreported);
            state.bytes = 0;
            state.is_writing = true;
            drop(state);

            let failed = lines.into_iter().filter(|line| !self.write(line)).count() as u64;
            if lost > 0 && self.write(&(self.report_loss)(lost)) {
                lost = 0;
            }

            state = lock(&self.state);
            state.dropped += failed;
            state.unreported += failed + lost;
            state.is_writing = false;
            state.is_stalled = false;
            self.changed.notify_all();
        }
    }

    /// Writes past the standard library's handle, whose lock would make others wait too.
    fn write(&self, line: &str) -> bool {
        let stream = (self.stream)();
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match rustix::io::write(stream, rest) {
                Ok(written) => rest = &rest[written..],
                Err(Errno::INTR) => {}
                // Another process that shares the stream has made it non-blocking.
                Err(Errno::AGAIN) => {
                    has_room(stream, None);
                }
                Err(cause) => {
                    (self.on_error)(cause.into());
                    return false;
                }
            }
        }
        true
    }
}

/// Whether a write would return at once, if only with an error.
fn has_room(stream: BorrowedFd<'_>, timeout: Option<&Timespec>) -> bool {
    poll(&mut [PollFd::new(&stream, PollFlags::OUT)], timeout) != Ok(0)
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, PipeWriter},
        os::fd::AsFd,
        sync::OnceLock,
    };

    use super::*;

    #[test]
    fn every_line_is_written_in_order_or_counted_and_a_full_pipe_holds_nobody_up() {
        const LINES: u64 = 20_000;
        static PIPE: OnceLock<PipeWriter> = OnceLock::new();
        static SPOOL: Spool =
            Spool::new(|| PIPE.get().unwrap().as_fd(), |lost| format!("lost {lost}\n"), drop);
        let (reader, writer) = io::pipe().unwrap();
        PIPE.set(writer).unwrap();
        for number in 0..LINES {
            SPOOL.push(format!("{number:0200}\n"));
        }
        SPOOL.flush(Duration::ZERO);
        assert!(SPOOL.dropped() > 0 && lock(&SPOOL.state).bytes < CAPACITY + 1000);

        let mut lines = BufReader::new(reader).lines();
        let mut next = 0;
        let mut lost = 0;
        while next < LINES {
            let line = lines.next().unwrap().unwrap();
            if let Some(count) = line.strip_prefix("lost ") {
                let count: u64 = count.parse().unwrap();
                lost += count;
                next += count;
            } else {
                assert_eq!(line.parse(), Ok(next));
                next += 1;
            }
        }
        assert_eq!((next, lost), (LINES, SPOOL.dropped()));
        pinwise_testing::until("the thread's end", || !lock(&SPOOL.state).has_thread);
    }
}
