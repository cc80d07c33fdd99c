//! The answering end of the channel: one thread that accepts, and one for each caller. It keeps the
//! process's table of handlers, and touches no other state.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    process,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::sync::lock;
use rustix::net::{SendFlags, send};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    MAX_ANSWER, MAX_CALLERS, MAX_REQUEST, PREFIX, Reply, Request, TIMEOUT, Timed, encode, peer,
};

/// Turns a request's body into the line that answers it.
type Handler = Arc<dyn Fn(Value) -> Result<Vec<u8>> + Send + Sync>;

/// Empty until the channel is open. The lock is not held while a handler runs.
fn handlers() -> MutexGuard<'static, BTreeMap<&'static str, Handler>> {
    static HANDLERS: Mutex<BTreeMap<&str, Handler>> = Mutex::new(BTreeMap::new());
    lock(&HANDLERS)
}

/// Answers requests of this `kind` from now on, in place of any earlier handler for it.
///
/// The first call opens the channel, with a thread that sleeps until someone connects. Each request
/// then has a thread of its own, so `handler` may wait without holding up another.
pub fn offer<Q: DeserializeOwned, A: Serialize>(
    kind: &'static str,
    handler: impl Fn(Q) -> Result<A> + Send + Sync + 'static,
) -> Result<()> {
    let handler = move |body| {
        let question = serde_json::from_value(body).map_err(|cause| unreadable(cause.into()))?;
        encode(&Reply::Answer(handler(question)?), MAX_ANSWER)
            .map_err(|cause| Error::os("cannot send the answer", cause))
    };
    let mut handlers = handlers();
    if handlers.is_empty() {
        open().map_err(|cause| Error::os("cannot open the channel for `pinwise stat`", cause))?;
    }
    handlers.insert(kind, Arc::new(handler));
    Ok(())
}

/// Whether this process answers requests of this `kind`.
pub(crate) fn is_offered(kind: &str) -> bool {
    handlers().contains_key(kind)
}

fn open() -> io::Result<()> {
    let name = format!("{PREFIX}{}/{:016x}", process::id(), RandomState::new().hash_one(()));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    thread::Builder::new().name("pinwise-channel".into()).spawn(move || listen(&listener)).map(drop)
}

fn listen(listener: &UnixListener) {
    // Each caller's thread holds a clone, so a handler that panics still is counted out.
    let callers = Arc::new(());
    for stream in listener.incoming() {
        let Ok(stream) = stream else {
            // Out of descriptors or memory, which only time can mend.
            thread::sleep(Duration::from_millis(200));
            continue;
        };
        match admit(&stream, Arc::strong_count(&callers) - 1) {
            Err(why) => {
                let _ = send(&stream, &refusal(&why), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            Ok(()) => {
                let counted = callers.clone();
                // Without a thread the stream closes, which the caller reports.
                let _ = thread::Builder::new().spawn(move || {
                    let line = answer(&stream).unwrap_or_else(|why| refusal(&why));
                    let _ = Timed::new(&stream, TIMEOUT).send(&line);
                    drop(counted);
                });
            }
        }
    }
}

fn admit(stream: &UnixStream, callers: usize) -> Result<()> {
    let theirs = peer(stream).map_err(|cause| Error::os("cannot tell who asks", cause))?.uid();
    let ours = rustix::process::geteuid().as_raw();
    if theirs != ours && theirs != 0 {
        let message = format!("it answers only user {ours} and root, and you are user {theirs}");
        return Err(
            Error::new(ErrorKind::Rejected, message).with_help("ask as that user, or with sudo")
        );
    }
    if callers >= MAX_CALLERS {
        let message = format!("it is serving {MAX_CALLERS} requests, which is its limit");
        return Err(Error::new(ErrorKind::Rejected, message).with_help("try again"));
    }
    Ok(())
}

fn answer(stream: &UnixStream) -> Result<Vec<u8>> {
    let Request::<Value> { kind, body } =
        Timed::new(stream, TIMEOUT).receive(MAX_REQUEST).map_err(unreadable)?;
    let handlers = handlers();
    let Some(handler) = handlers.get(&*kind).cloned() else {
        let offered = Vec::from_iter(handlers.keys().copied()).join(", ");
        let message = format!("it answers no {kind:?} request, only: {offered}");
        return Err(Error::new(ErrorKind::Unsupported, message));
    };
    drop(handlers);
    handler(body)
}

fn unreadable(cause: io::Error) -> Error {
    Error::os("cannot read the request", cause)
}

fn refusal(why: &Error) -> Vec<u8> {
    let reply: Reply =
        Reply::Refusal { message: why.to_string(), help: why.help().map(Into::into) };
    encode(&reply, MAX_ANSWER).unwrap_or_default()
}
