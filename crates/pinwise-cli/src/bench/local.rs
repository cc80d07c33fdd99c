//! `--local`: the server as a child process, with the same arguments.

use std::{
    env,
    io::{BufRead, BufReader, Read},
    net::SocketAddr,
    process::{self, Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_bench::{Monitor, Observer, Row, Setup};
use rustix::{
    process::{Signal, set_parent_process_death_signal},
    thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
};

use crate::output::print;

/// Set in the child, to the id of its parent.
const PARENT: &str = "PINWISE_LOCAL_CLIENT";
/// How long the server may take to end after a run that failed, and after one that did not.
pub(super) const GRACE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// Whether this process is the child. If so it now ends with its parent, however that ends.
pub(super) fn is_server() -> Result<bool> {
    let Ok(parent) = env::var(PARENT) else { return Ok(false) };
    set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(|cause| Error::os("cannot tie the server's life to the client's", cause))?;
    if parent != std::os::unix::process::parent_id().to_string() {
        return Err(Error::new(
            ErrorKind::Disconnected,
            "the client ended before the server began",
        ));
    }
    Ok(true)
}

/// The child's whole output: where it listens.
pub(super) struct Announcer;

impl Observer for Announcer {
    fn listening(&mut self, address: SocketAddr) {
        print(&format!("{address}\n"));
    }

    fn turned_away(&mut self, _: &Error) {}

    fn connected(&mut self, _: &Setup) {}

    fn measured(&mut self, _: &Row) {}
}

/// The next core that is allowed, if there is one, and then this thread's own.
fn two_cores() -> Option<[usize; 2]> {
    let allowed = sched_getaffinity(None).ok()?;
    let ours = sched_getcpu();
    let mut others = (ours + 1..CpuSet::MAX_CPU).chain(0..ours);
    others.find(|&core| allowed.is_set(core)).map(|theirs| [theirs, ours])
}

/// Where pinning is forbidden the scheduler still keeps two busy processes apart.
fn move_to(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    let _ = sched_setaffinity(None, &only);
}

/// Waits for the server to end, or ends it. Returns its failure, if it had one of its own.
pub(super) fn reap(mut server: Child, grace: Duration) -> Option<Error> {
    let deadline = Instant::now() + grace;
    let status = loop {
        match server.try_wait() {
            Ok(Some(status)) => break status,
            Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
            _ => {
                let _ = server.kill().and_then(|()| server.wait());
                return None;
            }
        }
    };
    let mut said = String::new();
    let _ = server.stderr.take()?.read_to_string(&mut said);
    let said = said.trim().trim_start_matches("error: ");
    let failure =
        |why: &str| Error::new(ErrorKind::System, format!("the local server failed: {why}"));
    match said.split_once("\nhelp: ") {
        _ if status.success() => None,
        Some((message, help)) => Some(failure(message).with_help(help)),
        None if said.is_empty() => Some(failure(&status.to_string())),
        None => Some(failure(said)),
    }
}

/// Starts the server, on a core of its own if `apart`, and runs `client` with its address.
pub(super) fn with_server(
    apart: bool,
    monitor: &Monitor,
    client: impl FnOnce(SocketAddr) -> Result<()>,
) -> Result<()> {
    let mut words = env::args_os();
    let mut command = Command::new(super::links::this_program()?);
    std::os::unix::process::CommandExt::arg0(&mut command, words.next().unwrap_or_default());
    // The server inherits its core. Moving it later would race with its own placement.
    let cores = apart.then(two_cores).flatten();
    cores.inspect(|&[theirs, _]| move_to(theirs));
    let mut server = (command.args(words).env(PARENT, process::id().to_string()))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|cause| Error::os("cannot start the local server", cause))?;
    cores.inspect(|&[_, ours]| move_to(ours));

    let announced = server.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
    let outcome = match announced.and_then(|line| line.parse().ok()) {
        Some(address) => client(address),
        None if monitor.is_stopped() => Ok(()),
        None => {
            let silent = Error::new(ErrorKind::System, "the local server did not listen");
            return Err(reap(server, GRACE[0]).unwrap_or(silent));
        }
    };
    let failure = reap(server, GRACE[usize::from(outcome.is_ok() && !monitor.is_stopped())]);
    match (outcome, failure) {
        (Ok(()), failure) => failure.map_or(Ok(()), Err),
        // One end's failure makes the other's, as a lost connection. The cause is the one to show.
        (Err(lost), Some(cause)) if follows_from_peer(&lost) => {
            Err(Error::new(cause.kind(), format!("{cause:#}\nnote: the client then saw: {lost}")))
        }
        (Err(error), _) => Err(error),
    }
}

fn follows_from_peer(error: &Error) -> bool {
    use ErrorKind::{Disconnected, Rejected, Request, TimedOut, Unreachable};
    matches!(error.kind(), Disconnected | Rejected | Request | TimedOut | Unreachable)
}
