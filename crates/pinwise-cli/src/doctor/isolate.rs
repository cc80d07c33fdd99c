//! Runs a child that may crash or hang, and takes one answer from it within a time limit.
//!
//! Vendors' libraries print to both output streams, so the answer comes back through the child's
//! standard input, which is a socket.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::FileExt, net::UnixStream, process::ExitStatusExt},
    },
    process::{Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use serde::{Serialize, de::DeserializeOwned};

/// How much of what a child prints is kept. Its further writes fail.
const PRINTED_BYTES: usize = 64 << 10;
const ANSWER_BYTES: u64 = 1 << 20;
/// How long a killed child gets to go. One that is stuck in a driver never does.
const LAST_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Ending<T> {
    /// The answer, or what happened to the child.
    pub(super) answer: Result<T, String>,
    /// What it wrote to standard output and standard error.
    pub(super) printed: String,
}

/// The child's side.
pub(super) fn answer(answer: &impl Serialize) -> io::Result<()> {
    let mut parent = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    parent.write_all(&serde_json::to_vec(answer)?)
}

pub(super) fn run<T: DeserializeOwned>(
    mut command: Command,
    limit: Duration,
) -> io::Result<Ending<T>> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let output = File::from(memfd_create("self-test", flags)?);
    output.set_len(PRINTED_BYTES as u64)?;
    fcntl_add_seals(&output, SealFlags::GROW)?;
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = command.spawn()?;

    let mut bytes = Vec::new();
    let mut reader = ours.take(ANSWER_BYTES);
    // What has arrived is kept when the read stops at `WouldBlock`.
    let status = wait(&mut child, limit, || drop(reader.read_to_end(&mut bytes)))?;
    let answer = match status {
        Some(status) => match (status.signal(), serde_json::from_slice(&bytes)) {
            (Some(signal), _) => Err(format!("crashed with {}", signal_name(signal))),
            (None, Ok(answer)) => Ok(answer),
            (None, Err(_)) => Err(format!("ended without a result ({status})")),
        },
        None => {
            child.kill()?;
            let fate = match wait(&mut child, LAST_WAIT, || {})? {
                Some(_) => "was killed",
                None => "did not end when killed",
            };
            Err(format!("hung for {limit:?}, and {fate}"))
        }
    };

    let mut printed = vec![0; PRINTED_BYTES];
    output.read_exact_at(&mut printed, 0)?;
    let printed = String::from_utf8_lossy(&printed).trim_end_matches('\0').trim().into();
    Ok(Ending { answer, printed })
}

/// Waits up to `limit` for the child's end. `poll` is called meanwhile, and once after that end.
fn wait(
    child: &mut Child,
    limit: Duration,
    mut poll: impl FnMut(),
) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        let status = child.try_wait()?;
        poll();
        if status.is_some() || start.elapsed() >= limit {
            return Ok(status);
        }
        thread::sleep(Duration::from_millis(2));
    }
}

fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(120);

    fn shell(script: &str, limit: Duration) -> Ending<u32> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        run(command, limit).unwrap()
    }

    #[test]
    fn the_answer_is_apart_from_what_is_printed() {
        let ending = shell("echo one; echo 7 >&0; echo two >&2", LONG);
        assert_eq!((ending.answer, &*ending.printed), (Ok(7), "one\ntwo"));
    }

    #[test]
    fn a_crash_counts_even_after_the_answer() {
        let ending = shell("ulimit -c 0; echo 7 >&0; kill -SEGV $$", LONG);
        assert_eq!(ending.answer.unwrap_err(), "crashed with SIGSEGV");
    }

    #[test]
    fn a_silent_success_is_no_answer() {
        assert!(shell("true", LONG).answer.unwrap_err().starts_with("ended without a result"));
    }

    #[test]
    fn a_hang_is_cut_short() {
        let ending = shell("exec sleep 600", Duration::from_millis(50));
        assert!(ending.answer.unwrap_err().starts_with("hung for 50ms"));
    }

    #[test]
    fn a_flood_of_output_is_bounded() {
        let ending = shell("yes | head -c 1000000; echo 7 >&0", LONG);
        assert_eq!(ending.answer, Ok(7));
        assert!((1..=PRINTED_BYTES).contains(&ending.printed.len()));
    }
}
