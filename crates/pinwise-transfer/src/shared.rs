//! What the callers' threads and the engine's thread share: the commands, and the engine's end.
//!
//! Whoever waits for the engine holds one end of a guard, whose other end travels in a command. If the
//! engine ends early, by a panic for one, those guards are kept until its QPs have been destroyed. So no
//! wait returns while a device can still touch memory.

use std::{
    any::Any,
    mem,
    net::SocketAddr,
    sync::{Arc, Mutex, OnceLock, mpsc::SyncSender},
    task::Waker,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::sync::lock;
use pinwise_runtime::Runtime;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{
    Stats,
    cards::Registry,
    lease::Lent,
    raw::RawOrder,
    region::Registration,
    rules::{initiator::Order, target::Offer},
    ticket::Addresses,
    transfer::{Outcome, Part},
    wait::block,
    wire::LeaseId,
};

/// The longest that closing waits for leases and transfers to end before it destroys every QP.
const CLOSING: Duration = Duration::from_secs(1);

pub(crate) enum Command {
    Offer(Offer<Lent>),
    Revoke(LeaseId),
    Transfer {
        peer: Addresses,
        order: Order,
        region: Arc<Registration>,
        part: Part,
    },
    Raw {
        peer: SocketAddr,
        order: RawOrder,
        part: Part,
    },
    Cancel {
        peer: Addresses,
        outcome: Arc<Outcome>,
    },
    /// Ends a region's leases and transfers.
    Withdraw {
        region: u64,
        part: Part,
    },
    /// A region is not registered on `shm`, so its connections must make way for those of the cards.
    LeaveShortcut,
    Stats(SyncSender<Stats>),
}

#[derive(Default)]
struct Inbox {
    commands: Vec<Command>,
    /// The engine's thread will take the commands by then, even if it is not woken.
    next_look: Option<Instant>,
    is_closed: bool,
}

pub(crate) struct Shared {
    /// Tells this run of the engine from every other. It is never 0.
    pub(crate) id: u64,
    pub(crate) is_ticketless: bool,
    pub(crate) registry: Arc<Registry>,
    pub(crate) waker: OnceLock<Waker>,
    inbox: Mutex<Inbox>,
    /// It is locked for as long as closing takes.
    pub(crate) runtime: Mutex<Option<Runtime>>,
    /// What the driver held when it ended.
    pub(crate) remains: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Shared {
    pub(crate) fn new(registry: Registry, is_ticketless: bool) -> Result<Self> {
        Ok(Self {
            id: u64::from_ne_bytes(random()?) | 1,
            is_ticketless,
            registry: Arc::new(registry),
            waker: OnceLock::new(),
            inbox: Mutex::default(),
            runtime: Mutex::default(),
            remains: Mutex::default(),
        })
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        if lock(&self.inbox).is_closed { Err(closed()) } else { Ok(()) }
    }

    /// It fails only once every QP has been destroyed.
    pub(crate) fn send(&self, command: Command) -> Result<()> {
        self.push(command, |_| true)
    }

    /// Queues a command that can wait until a peer is heard from, or until `due`. That spares a new
    /// lease the waking of a thread.
    pub(crate) fn send_by(&self, command: Command, due: Option<Instant>) -> Result<()> {
        self.push(command, |inbox| {
            let is_sooner = due.is_some_and(|due| inbox.next_look.is_none_or(|look| due < look));
            if is_sooner {
                inbox.next_look = due;
            }
            is_sooner
        })
    }

    fn push(&self, command: Command, must_wake: impl FnOnce(&mut Inbox) -> bool) -> Result<()> {
        let mut inbox = lock(&self.inbox);
        if inbox.is_closed {
            drop(inbox);
            return Err(closed());
        }
        inbox.commands.push(command);
        let must_wake = must_wake(&mut inbox);
        drop(inbox);
        if must_wake && let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
        Ok(())
    }

    /// Swaps the commands for an `empty` list, and returns by when to call again.
    pub(crate) fn take_commands(&self, now: Instant, empty: &mut Vec<Command>) -> Option<Instant> {
        let mut inbox = lock(&self.inbox);
        mem::swap(&mut inbox.commands, empty);
        inbox.next_look.take_if(|look| *look <= now);
        inbox.next_look
    }

    /// Ends the engine's thread, and then every wait for it.
    pub(crate) fn close(&self) {
        let mut runtime = lock(&self.runtime);
        if let Some(runtime) = runtime.take()
            && let Err(error) = block(runtime.shutdown_async(CLOSING))
        {
            tracing::error!(%error, "a transfer engine has failed");
        }
        let mut inbox = lock(&self.inbox);
        inbox.is_closed = true;
        let commands = mem::take(&mut inbox.commands);
        drop(inbox);
        let remains = lock(&self.remains).take();
        drop(runtime);
        drop((commands, remains));
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Cancelled, "the engine has been closed")
}

/// Bytes that no peer can guess.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // Up to 256 bytes come whole, and only before the kernel has its first entropy can a signal intervene.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|errno| Error::os("cannot get random bytes", errno))?;
    Ok(bytes)
}
