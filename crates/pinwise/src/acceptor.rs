//! One port for all the cards of a set, apart from any worker.
//!
//! Cards of rdma-core share one id of the connection manager. Any other provider listens with an
//! engine that makes no queues.

use std::{
    fmt,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use pinwise_verbs::{self as verbs, Engine, QueueShape, Wake};

use crate::{
    Cards, Device, Error, ErrorKind, Incoming, Result,
    incoming::{Backlog, ConnectRequest},
    worker::sleep_on,
};

/// How often it looks for cards that are being removed.
const MAINTAIN_EVERY: Duration = Duration::from_secs(1);

/// A listening `rdma_cm_id` that serves several cards, and belongs to no worker.
///
/// Give each request to a worker of [its card](Incoming::device), on any thread. A wildcard address
/// also covers the cards that appear later. Any other address is listened on again when it, or its
/// card, has gone and come back. Dropping the acceptor frees the port at once.
///
/// ```
/// use std::time::Duration;
/// use pinwise::{Acceptor, Cards, ConnectionConfig, Device, Worker};
///
/// let cards = Cards::from(Device::open("soft")?);
/// let mut acceptor = Acceptor::bind(&cards, "127.0.0.1:0".parse()?)?;
/// # let mut client = Worker::new(&cards.best()?)?;
/// # let dialled = client.create(&ConnectionConfig::new())?;
/// # client.connect(&dialled, acceptor.local_addr(), &[])?;
/// # let client = std::thread::spawn(move || client.wait_connected(&dialled));
/// let incoming = acceptor.wait(Duration::from_secs(60))?;
/// let server = std::thread::spawn(move || {
///     let mut worker = Worker::new(incoming.device())?;
///     let connection = worker.create(&ConnectionConfig::new())?;
///     worker.accept(incoming, &connection, &[])?;
///     worker.wait_connected(&connection)
/// });
/// # server.join().unwrap()?;
/// # client.join().unwrap()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("rdma_listen", "rdma_cm_id"))]
pub struct Acceptor {
    port: Port,
    address: SocketAddr,
    /// A request that was found before a sleep.
    ready: Option<Incoming>,
    backlog: Backlog,
    cards: Cards,
}

enum Port {
    Cards { id: pinwise_ibverbs::Acceptor, next_maintenance: Instant },
    Engine(Box<dyn Engine>),
}

impl Acceptor {
    /// Listens on `address` (`rdma_listen`); port 0 picks a free one.
    ///
    /// At most 4096 requests await an answer. Its [charge](Self::estimate) covers 16 of those. Any
    /// more are charged as they come, and rejected if the budget has no room.
    pub fn bind(cards: &Cards, mut address: SocketAddr) -> Result<Self> {
        let device = cards.best()?;
        let charge = cards.owner().charge_records(Self::estimate(&device), "a listener")?;
        let port = if device.is_card() {
            let id = pinwise_ibverbs::Acceptor::bind(address, cards.names())?;
            address = id.address();
            Port::Cards { id, next_maintenance: Instant::now() + MAINTAIN_EVERY }
        } else {
            let mut engine = device.raw().create_engine()?;
            (_, address) = engine.listen(address)?;
            Port::Engine(engine)
        };
        let backlog = Backlog::new(charge);
        Ok(Self { port, address, ready: None, backlog, cards: cards.clone() })
    }

    /// What an acceptor for cards like `device` is charged.
    pub fn estimate(device: &Device) -> usize {
        device.raw().queue_bytes(QueueShape::ListeningEngine) + Backlog::estimate(device)
    }

    /// The address that it listens on, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next request, without waiting (`rdma_get_cm_event`).
    pub fn poll(&mut self) -> Result<Option<Incoming>> {
        if self.ready.is_none() {
            match &mut self.port {
                Port::Cards { id, next_maintenance } if *next_maintenance <= Instant::now() => {
                    *next_maintenance = Instant::now() + MAINTAIN_EVERY;
                    self.cards.maintain();
                    id.check_card();
                }
                Port::Cards { .. } => {}
                Port::Engine(engine) => engine.progress()?,
            }
            self.gather()?;
        }
        Ok(self.ready.take())
    }

    /// Takes in the next request that has been found, if there is one that can be served.
    fn gather(&mut self) -> Result<()> {
        while self.ready.is_none() {
            let (device, request, local, peer, data) = match &mut self.port {
                Port::Cards { id, .. } => {
                    let Some(it) = id.poll()? else { break };
                    (self.cards.by_name(&it.card), it.request, it.local, it.peer, it.data)
                }
                Port::Engine(engine) => match engine.next_event() {
                    Some(verbs::Event::Request { request, local, peer, data, .. }) => {
                        (self.cards.with_address(local), request, local, peer, data)
                    }
                    Some(_) => continue,
                    None => break,
                },
            };
            // Going on drops the request, which rejects it.
            let device = match device {
                Ok(device) => device,
                Err(error) => {
                    tracing::warn!(%peer, %error, "refused a connection");
                    continue;
                }
            };
            let Some(place) = self.backlog.admit(peer, data.capacity()) else { continue };
            let request = ConnectRequest { request, local, peer, data, device, _place: place };
            self.ready = Some(Incoming { listener: None, request: Box::new(request) });
        }
        Ok(())
    }

    /// Prepares for a sleep in your own event loop, once [`poll`](Self::poll) has given nothing.
    ///
    /// Poll again when its file descriptor is readable or the returned time has come.
    pub fn arm(&mut self) -> Result<Option<Instant>> {
        let due = match &mut self.port {
            Port::Cards { id, next_maintenance } => {
                id.deadline().into_iter().chain([*next_maintenance]).min()
            }
            Port::Engine(engine) => {
                let due = engine.arm(Wake::Any)?;
                self.gather()?;
                due
            }
        };
        Ok(if self.ready.is_some() { Some(Instant::now()) } else { due })
    }

    /// Waits for a peer's request (`rdma_get_request`).
    #[doc(alias = "rdma_get_request")]
    pub fn wait(&mut self, timeout: Duration) -> Result<Incoming> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            if let Some(incoming) = self.poll()? {
                return Ok(incoming);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                let message = format!("no peer connected to {} within {timeout:?}", self.address);
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            let due = self.arm()?;
            sleep_on(self.as_fd(), due.into_iter().chain(deadline).min())?;
        }
    }
}

/// The descriptor to sleep on after [`Acceptor::arm`]. It is the same for the acceptor's whole life.
impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.port {
            Port::Cards { id, .. } => id.as_fd(),
            Port::Engine(engine) => engine.descriptor(),
        }
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Acceptor").field(&self.address).field(&self.cards).finish()
    }
}
