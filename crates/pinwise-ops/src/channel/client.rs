//! The asking end of the channel. It finds sockets in `/proc`, and trusts one only once the kernel has
//! said who holds it.

use std::{collections::BTreeSet, fs, io, os::unix::net::UnixStream, time::Duration};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::{
    system::{ProcessStatus, abstract_sockets},
    text::printable,
};
use serde::{Serialize, de::DeserializeOwned};
use socket2::{Domain, SockAddr, Socket, Type};

use super::{MAX_ANSWER, MAX_REQUEST, PREFIX, Reply, Request, Timed, encode, peer};

/// Sends process `pid` a request that it [offers](super::offer) to answer, and waits up to `timeout`.
///
/// Nothing is sent until the kernel has confirmed that the socket is that process's. A refusal,
/// which includes the handler's own error, is [`ErrorKind::Rejected`].
pub fn ask<A: DeserializeOwned>(
    pid: u32,
    kind: &str,
    body: impl Serialize,
    timeout: Duration,
) -> Result<A> {
    let request = encode(&Request { kind: kind.into(), body }, MAX_REQUEST)
        .map_err(|cause| Error::os("cannot send the request", cause))?;
    let stream = reach(pid)?;
    let timed = Timed::new(&stream, timeout);
    // A process that refuses us hangs up without reading, and its reason is still there to be read.
    let _ = timed.send(&request);
    match timed.receive(MAX_ANSWER) {
        Ok(Reply::Answer(answer)) => Ok(answer),
        Ok(Reply::Refusal { message, help }) => {
            let message = format!("process {pid} refused: {}", printable(&message));
            let mut error = Error::new(ErrorKind::Rejected, message);
            if let Some(help) = help {
                error = error.with_help(printable(&help));
            }
            Err(error)
        }
        Err(cause) => {
            // A parser's complaint can quote the answer.
            let cause = io::Error::new(cause.kind(), printable(&cause.to_string()));
            Err(Error::os(format_args!("cannot read the answer of process {pid}"), cause))
        }
    }
}

/// The processes in this network namespace that answer `pinwise stat` for this user, in order.
pub fn processes() -> Result<Vec<u32>> {
    let us = rustix::process::geteuid().as_raw();
    let holder = |name: &String| {
        let holder = peer(&connect(name).ok()?).ok()?;
        u32::try_from(holder.pid()).ok().filter(|&pid| pid != 0 && (us == 0 || us == holder.uid()))
    };
    Ok(Vec::from_iter(BTreeSet::from_iter(abstract_sockets(PREFIX)?.iter().filter_map(holder))))
}

/// Never waits, not even for a listener that accepts nothing.
fn connect(name: &str) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(format!("\0{name}"))?)?;
    socket.set_nonblocking(false)?;
    Ok(socket.into())
}

fn reach(pid: u32) -> Result<UnixStream> {
    let status = ProcessStatus::of(pid)?;
    let names = abstract_sockets(&format!("{PREFIX}{}/", status.own_pid().unwrap_or(pid.into())))?;
    // A socket can outlive the process that made it, whose id is then given to another: so the user
    // must match too. A process may have listened as root before it became that user.
    let genuine = |stream: &UnixStream| {
        peer(stream).is_ok_and(|holder| {
            u32::try_from(holder.pid()) == Ok(pid)
                && (holder.uid() == 0 || status.effective_user() == Some(holder.uid().into()))
        })
    };
    if let Some(stream) = names.iter().filter_map(|name| connect(name).ok()).find(genuine) {
        return Ok(stream);
    }
    let ours = fs::read_link("/proc/self/ns/net").ok();
    let theirs = fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let (problem, help) = if theirs.is_some() && theirs != ours {
        (
            "is in another network namespace",
            format!("ask from there: `nsenter -t {pid} -n pinwise ...`"),
        )
    } else if names.is_empty() {
        (
            "has no channel to answer on",
            "a program opens one with `pinwise_ops::stat::serve`".into(),
        )
    } else {
        (
            "does not answer: the socket with its name is another process's, or takes no connection",
            "`ss -xlp` shows who holds it".into(),
        )
    };
    let message = format!("process {pid} ({}) {problem}", printable(status.command()));
    Err(Error::new(ErrorKind::Unreachable, message).with_help(help))
}
