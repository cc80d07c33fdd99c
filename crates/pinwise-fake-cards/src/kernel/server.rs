//! The kernel's thread. It sleeps until a process asks something, a file closes or a retry is due.

use std::{
    collections::HashMap,
    fs,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::PermissionsExt, net::UnixStream},
    },
    path::Path,
    rc::Rc,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustix::{
    buffer::spare_capacity,
    event::epoll::{self, EventData, EventFlags},
    io::Errno,
    net::{self, SendAncillaryBuffer, SendAncillaryMessage, SocketAddrUnix, SocketFlags},
};

use super::{Answer, Kernel, process::Process};
use crate::{
    Setup,
    protocol::{self, Reply, Request},
};

// What an event of epoll is for. Smaller numbers are the ids of files.
const LIFELINE: u64 = 1 << 63;
const LISTENER: u64 = LIFELINE + 1;
const FIRST_CONNECTION: u64 = LIFELINE + 2;

const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub(crate) fn socket() -> io::Result<OwnedFd> {
    let kind = net::SocketType::SEQPACKET;
    Ok(net::socket_with(net::AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn listen(path: &Path) -> io::Result<OwnedFd> {
    let listener = socket()?;
    net::bind(&listener, &SocketAddrUnix::new(path)?)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
    net::listen(&listener, 1024)?;
    Ok(listener)
}

struct Connection {
    socket: OwnedFd,
    process: Rc<Process>,
    /// On a metered machine, the QP of a doorbell and its answer, while that is withheld.
    held: Option<(u32, Answer)>,
}

/// Runs a kernel until `lifeline` is shut down.
pub(crate) fn serve(
    setup: Setup,
    faults: Arc<Mutex<Vec<String>>>,
    listener: &OwnedFd,
    lifeline: &UnixStream,
) -> io::Result<()> {
    let mut kernel = Kernel::new(setup, faults, epoll::create(epoll::CreateFlags::CLOEXEC)?);
    epoll::add(&kernel.epoll, lifeline, EventData::new_u64(LIFELINE), EventFlags::IN)?;
    epoll::add(&kernel.epoll, listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
    let mut connections = HashMap::<u64, Connection>::new();
    let mut next_connection = FIRST_CONNECTION;
    let mut events = Vec::with_capacity(4096);
    loop {
        kernel.run_timers();
        kernel.flush_stopped();
        for connection in connections.values_mut() {
            connection.release(&kernel);
        }
        let pause = kernel.next_timer().map(|time| time.saturating_duration_since(Instant::now()));
        // Waking early is harmless, and `epoll_wait` counts in 32 bits.
        let pause = pause.and_then(|pause| pause.min(LONGEST_SLEEP).try_into().ok());
        events.clear();
        match epoll::wait(&kernel.epoll, spare_capacity(&mut events), pause.as_ref()) {
            Err(Errno::INTR) => continue,
            outcome => outcome?,
        };
        kernel.wakeups += 1;
        // Files come first: one that a process closed before it asked must be seen as closed.
        events.sort_by_key(|event| event.data.u64());
        for event in &events {
            match event.data.u64() {
                LIFELINE => return Ok(()),
                LISTENER => {
                    let connection = accept(listener, &connections)?;
                    let data = EventData::new_u64(next_connection);
                    epoll::add(&kernel.epoll, &connection.socket, data, EventFlags::IN)?;
                    connections.insert(next_connection, connection);
                    next_connection += 1;
                }
                id @ FIRST_CONNECTION.. => {
                    let connection = connections.get_mut(&id).expect("it is watched");
                    if connection.serve(&mut kernel).is_none() {
                        // A child that has not yet run its program may hold a copy of the socket.
                        epoll::delete(&kernel.epoll, &connection.socket)?;
                        connections.remove(&id);
                    }
                }
                file => kernel.close(file),
            }
        }
    }
}

fn accept(listener: &OwnedFd, others: &HashMap<u64, Connection>) -> io::Result<Connection> {
    let socket = net::accept_with(listener, SocketFlags::CLOEXEC)?;
    let pid = net::sockopt::socket_peercred(&socket)?.pid.as_raw_nonzero().get();
    let process = match others.values().find(|other| other.process.pid == pid) {
        Some(other) => Rc::clone(&other.process),
        None => Rc::new(Process::new(pid)?),
    };
    Ok(Connection { socket, process, held: None })
}

impl Connection {
    /// Takes one request and answers it, unless the connection has ended.
    fn serve(&mut self, kernel: &mut Kernel) -> Option<()> {
        let mut bytes = [0; size_of::<Request>()];
        let (_, len) = net::recv(&self.socket, &mut bytes, net::RecvFlags::DONTWAIT).ok()?;
        let request = (len == bytes.len()).then(|| Request::from_bytes(bytes))?;
        let answer = kernel.handle(&self.process, &request).unwrap_or_else(|errno| {
            Reply { errno: errno.raw_os_error(), ..Reply::default() }.into()
        });
        kernel.flush_stopped();
        let qp = request.argument as u32;
        if request.kind == protocol::DOORBELL && kernel.should_hold(self.process.pid, qp) {
            self.held = Some((qp, answer));
            return Some(());
        }
        self.send(&answer)
    }

    /// Sends the answer that has been held, if its time has come.
    fn release(&mut self, kernel: &Kernel) {
        let pid = self.process.pid;
        if let Some((_, answer)) = self.held.take_if(|(qp, _)| !kernel.should_hold(pid, *qp)) {
            // A connection that has ended is seen as readable.
            self.send(&answer);
        }
    }

    fn send(&self, answer: &Answer) -> Option<()> {
        let file = answer.file.as_ref().map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let reply = answer.reply.to_bytes();
        let flags = net::SendFlags::NOSIGNAL;
        net::sendmsg(&self.socket, &[IoSlice::new(&reply)], &mut ancillary, flags).ok().map(drop)
    }
}
