//! `--local`: the server as a child process, with the same arguments.
//!
//! The child says on its standard output where it listens, and on its standard error why it failed.
//! It never outlives its parent.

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
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

use crate::{
    output::print,
    process::{end_with_parent, this_program, try_pin},
};

/// Set in the child, to the id of its parent.
const PARENT: &str = "PINWISE_LOCAL_CLIENT";

/// Whether this process was started to be that server.
pub(crate) fn is_local_server() -> bool {
    env::var_os(PARENT).is_some()
}

/// How long the server may take to end after the client has.
pub(in crate::bench) fn grace(client_succeeded: bool) -> Duration {
    Duration::from_secs(if client_succeeded { 60 } else { 1 })
}

/// Whether this process is the child. If so it now ends with its parent, however that ends.
pub(super) fn is_server() -> Result<bool> {
    let Ok(parent) = env::var(PARENT) else { return Ok(false) };
    end_with_parent()?;
    // The parent may have ended before that took effect.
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

#[derive(Clone, Copy)]
struct Cores {
    server: usize,
    client: usize,
}

/// This thread's core for the client, and the next that is allowed for the server, if there is one.
fn two_cores() -> Option<Cores> {
    let allowed = sched_getaffinity(None).ok()?;
    let ours = sched_getcpu();
    let mut others = (ours + 1..CpuSet::MAX_CPU).chain(0..ours);
    others.find(|&core| allowed.is_set(core)).map(|server| Cores { server, client: ours })
}

/// Waits for the server to end, or ends it. Returns its failure, if it had one of its own.
pub(in crate::bench) fn reap(mut server: Child, grace: Duration) -> Option<Error> {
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
    let mut command = Command::new(this_program()?);
    std::os::unix::process::CommandExt::arg0(&mut command, words.next().unwrap_or_default());
    // The server inherits its core. Moving it later would race with its own placement.
    let cores = apart.then(two_cores).flatten();
    if let Some(cores) = cores {
        try_pin(None, cores.server);
    }
    let mut server = (command.args(words).env(PARENT, process::id().to_string()))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|cause| Error::os("cannot start the local server", cause))?;
    if let Some(cores) = cores {
        try_pin(None, cores.client);
    }

    let announced = server.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
    let outcome = match announced.and_then(|line| line.parse().ok()) {
        Some(address) => client(address),
        None if monitor.is_stopped() => Ok(()),
        None => {
            let silent = Error::new(ErrorKind::System, "the local server did not listen");
            return Err(reap(server, grace(false)).unwrap_or(silent));
        }
    };
    let failure = reap(server, grace(outcome.is_ok() && !monitor.is_stopped()));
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
