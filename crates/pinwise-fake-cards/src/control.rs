//! What a test on a machine can ask of the fake kernel.

use std::{
    env,
    fs::File,
    io::{self, IoSliceMut, Read},
    mem::MaybeUninit,
    path::Path,
};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SocketAddrUnix};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    kernel,
    protocol::{self, Reply, Request},
    state::{RingId, State},
};

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Control {
    State,
    Ring(RingId),
    TakeFaults,
    Listeners,
    Inject(Incident),
}

/// Something that happens to the card with this [index](crate::Adapter::index).
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub enum Incident {
    /// Its ports go down. No packet leaves or reaches them, so requests run out of retries.
    LinkDown(usize),
    /// Its ports come up.
    LinkUp(usize),
    /// Its bond fails over: the connection manager tells each id on it of `ADDR_CHANGE`.
    Failover(usize),
    /// It stops taking requests from its send queues, as if they were long on their way.
    Stall(usize),
    /// It carries out what was posted meanwhile.
    Resume(usize),
    /// It refuses its next QP with `EOPNOTSUPP`, as a driver does that lacks something asked of it.
    RefuseQp(usize),
}

/// Makes something happen to a card of this process's machine.
pub fn inject(incident: Incident) {
    ask(&Control::Inject(incident));
}

/// The objects of this process. Like the other functions here, it panics outside a machine.
pub fn state() -> State {
    ask_json(&Control::State)
}

/// [`Machine::take_faults`](crate::Machine::take_faults), for a test that causes one on purpose.
pub fn take_faults() -> Vec<String> {
    ask_json(&Control::TakeFaults)
}

/// The bytes that `malloc` has handed out, to C and to Rust. Some libraries take their rings there.
pub fn heap_bytes() -> u64 {
    // SAFETY: the call takes no argument.
    let heap = unsafe { libc::mallinfo2() };
    (heap.uordblks + heap.hblkhd) as u64
}

fn ask_json<T: DeserializeOwned>(control: &Control) -> T {
    serde_json::from_slice(&ask(control)).expect("the fake kernel answers in JSON")
}

pub(crate) fn ask(control: &Control) -> Vec<u8> {
    let root = env::var_os(protocol::ROOT_VARIABLE).expect("this process runs on a fake card");
    exchange(Path::new(&root), control).unwrap_or_else(|error| panic!("{control:?}: {error}"))
}

pub(crate) fn exchange(root: &Path, control: &Control) -> io::Result<Vec<u8>> {
    let socket = kernel::socket()?;
    net::connect(&socket, &SocketAddrUnix::new(root.join(protocol::SOCKET))?)?;
    let question = serde_json::to_vec(control)?;
    let request = Request {
        kind: protocol::CONTROL,
        address: question.as_ptr().expose_provenance() as u64,
        len: question.len() as u64,
        ..Request::default()
    };
    net::send(&socket, &request.to_bytes(), net::SendFlags::NOSIGNAL)?;

    let mut reply = [0; size_of::<Reply>()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        let flags = net::RecvFlags::CMSG_CLOEXEC;
        net::recvmsg(&socket, &mut [IoSliceMut::new(&mut reply)], &mut ancillary, flags)
    })?;
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = ancillary.drain().next() else {
        return Err(io::Error::from_raw_os_error(Reply::from_bytes(reply).errno));
    };
    let mut answer = Vec::new();
    File::from(files.next().ok_or(io::ErrorKind::InvalidData)?).read_to_end(&mut answer)?;
    Ok(answer)
}
