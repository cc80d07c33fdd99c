//! The fake kernel: the state of one machine, and the requests of its processes.
//!
//! One thread does everything, one request at a time. `verbs` has the commands of a device, and
//! `drivers` what each vendor adds to them. `cm` is the connection manager, and `nic` is mlx5.

#[macro_use]
mod abi;
mod cm;
pub(crate) mod drivers;
mod fabric;
mod inspect;
mod meter;
mod netlink;
mod nic;
mod pipe;
mod process;
mod server;
mod table;
mod verbs;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    env, fmt, io,
    os::fd::OwnedFd,
    rc::Rc,
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use rustix::{event::epoll, io::Errno};
pub(crate) use server::{listen, serve, socket};

use self::{
    pipe::{FileId, Pipe},
    process::Process,
    table::Table,
    verbs::{AddressHandle, Context, Cq, Key, Qp, Srq},
};
use crate::{
    Setup,
    protocol::{self, Reply, Request},
};

pub(crate) type Result<T, E = Errno> = std::result::Result<T, E>;

/// The longest command, path or question that is read from a process.
const MAX_REQUEST_BYTES: u64 = 1 << 16;

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// A reply, and the descriptor that goes with it.
#[derive(Debug, Default)]
struct Answer {
    reply: Reply,
    file: Option<OwnedFd>,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self { reply, file: None }
    }
}

impl From<OwnedFd> for Answer {
    fn from(file: OwnedFd) -> Self {
        Self { reply: Reply::default(), file: Some(file) }
    }
}

struct Kernel {
    setup: Setup,
    faults: Arc<Mutex<Vec<String>>>,
    is_logging: bool,
    wakeups: u64,
    epoll: OwnedFd,

    contexts: HashMap<FileId, Context>,
    completion_channels: HashMap<FileId, Rc<Pipe>>,
    /// The context of each PD.
    domains: Table<FileId>,
    /// MRs and windows, by a key's upper 24 bits.
    keys: Table<Key>,
    address_handles: Table<AddressHandle>,
    cqs: Table<Cq>,
    srqs: Table<Srq>,
    qps: Table<Qp>,

    channels: HashMap<FileId, cm::Channel>,
    ids: Table<cm::Id>,
    next_port: u16,

    /// Of each card.
    conditions: Vec<fabric::Condition>,
    /// When QPs try a request again.
    timers: BTreeSet<(Instant, u32)>,
    /// The QPs that have failed, and are still to be flushed.
    stopped: VecDeque<u32>,
    tally: meter::Tally,
}

impl Kernel {
    fn new(setup: Setup, faults: Arc<Mutex<Vec<String>>>, epoll: OwnedFd) -> Self {
        Self {
            conditions: vec![fabric::Condition::default(); setup.adapters.len()],
            setup,
            faults,
            is_logging: env::var_os("PINWISE_FAKE_LOG").is_some_and(|value| value == "1"),
            epoll,
            wakeups: 0,
            contexts: HashMap::new(),
            completion_channels: HashMap::new(),
            domains: Table::new(1..1 << 16),
            keys: Table::new(0x1000..1 << 24),
            address_handles: Table::new(1..1 << 16),
            cqs: Table::new(1..1 << 16),
            srqs: Table::new(1..1 << 16),
            qps: Table::new(0x100..1 << 16),
            channels: HashMap::new(),
            ids: Table::new(1..1 << 24),
            next_port: 0,
            timers: BTreeSet::new(),
            stopped: VecDeque::new(),
            tally: meter::Tally::default(),
        }
    }

    fn log(&self, message: fmt::Arguments<'_>) {
        if self.is_logging {
            eprintln!("fake kernel: {message}");
        }
    }

    /// Notes what would corrupt memory or stop a real card.
    fn fault(&self, message: String) {
        eprintln!("fake kernel: fault: {message}");
        self.faults.lock().unwrap_or_else(PoisonError::into_inner).push(message);
    }

    /// A new file, whose closing leads to [`close`](Self::close), and the program's end of it.
    fn create_file(&self) -> Result<(Pipe, OwnedFd)> {
        let (pipe, file) = Pipe::new()?;
        let data = epoll::EventData::new_u64(pipe.id);
        epoll::add(&self.epoll, &pipe, data, epoll::EventFlags::ONESHOT)?;
        Ok((pipe, file))
    }

    fn close(&mut self, file: FileId) {
        self.completion_channels.remove(&file);
        self.close_context(file);
        self.close_channel(file);
    }

    fn handle(&mut self, process: &Rc<Process>, request: &Request) -> Result<Answer> {
        let data = || {
            if request.len > MAX_REQUEST_BYTES {
                return Err(Errno::INVAL);
            }
            process.memory().read(request.address, request.len as usize)
        };
        match request.kind {
            protocol::ATTACH => {
                Ok(OwnedFd::from(process.doorbells.try_clone().map_err(errno)?).into())
            }
            protocol::OPEN => self.open(process, &String::from_utf8_lossy(&data()?)),
            protocol::WRITE if self.channels.contains_key(&request.file) => {
                self.cm_command(process, request.file, &data()?)
            }
            protocol::WRITE => self.verbs_command(process, request, &data()?),
            protocol::IOCTL => self.verbs_ioctl(process, request),
            protocol::MMAP => self.map(process, request),
            protocol::NETLINK => {
                let answer = netlink::answer(&self.setup, &data()?).ok_or(Errno::OPNOTSUPP)?;
                assert!(answer.len() <= protocol::NETLINK_BYTES, "a machine has few cards");
                process.memory().write(request.argument, &answer)?;
                Ok(Reply { len: answer.len() as u64, ..Reply::default() }.into())
            }
            protocol::DOORBELL => {
                self.ring_doorbell(process, request.argument as u32);
                Ok(self.count_doorbell(process.pid).into())
            }
            protocol::UNLOCKED => {
                self.on_unlock(process, request.address);
                Ok(Answer::default())
            }
            protocol::STATUS => self.status(request.argument as i32),
            protocol::CONTROL => self.control(process, &data()?),
            _ => Err(Errno::INVAL),
        }
    }

    fn open(&mut self, process: &Rc<Process>, node: &str) -> Result<Answer> {
        if node == "rdma_cm" {
            return self.open_channel().map(Answer::from);
        }
        let index = node.strip_prefix("uverbs").and_then(|index| index.parse::<usize>().ok());
        let adapter = index.and_then(|index| self.setup.adapters.get(index)).ok_or(Errno::NOENT)?;
        self.open_context(process, adapter.clone()).map(Answer::from)
    }
}
