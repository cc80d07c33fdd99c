//! Two ends of a connection on one worker, and what the fake kernel knows of them.

use std::net::SocketAddr;

use pinwise::{
    Access, Arena, Connection, ConnectionConfig, Device, Event, Exposed, Listener, Worker,
};
use pinwise_fake_cards::{Card, Setup, state, state::QueuePair};
use pinwise_testing::PATIENCE;

/// The cards that make RC queue pairs.
pub(crate) const RELIABLE: &[Card] = &[
    Card::Mlx5,
    Card::Mlx5Ib,
    Card::BnxtRe,
    Card::Irdma,
    Card::IrdmaIwarp,
    Card::Erdma,
    Card::Mana,
];

// Of `ibv_access_flags`.
pub(crate) const LOCAL_WRITE: u32 = 1;
pub(crate) const REMOTE_WRITE: u32 = 2;
pub(crate) const REMOTE_READ: u32 = 4;
pub(crate) const REMOTE_ATOMIC: u32 = 8;
pub(crate) const MW_BIND: u32 = 16;

pub(crate) fn open(setup: &Setup) -> Device {
    Device::open(setup.device()).unwrap()
}

pub(crate) struct Rig {
    pub(crate) worker: Worker,
    pub(crate) arena: Arena,
    pub(crate) device: Device,
    pub(crate) any_port: SocketAddr,
}

impl Rig {
    pub(crate) fn new(setup: &Setup) -> Self {
        let device = open(setup);
        Self {
            worker: Worker::new(&device).unwrap(),
            arena: Arena::new(device.domain(), 256 << 10).unwrap(),
            device,
            any_port: SocketAddr::new(setup.adapters[0].addresses[0], 0),
        }
    }

    pub(crate) fn listen(&mut self) -> Listener {
        self.worker.listen(self.any_port).unwrap()
    }

    /// The connector and the acceptor of a new connection.
    pub(crate) fn connect(&mut self, config: &ConnectionConfig) -> [Connection; 2] {
        let listener = self.listen();
        let ends = [(); 2].map(|()| self.worker.create(config).unwrap());
        self.worker.connect(&ends[0], listener.local_addr(), &[]).unwrap();
        let incoming = self.worker.wait_incoming(&listener, PATIENCE).unwrap();
        self.worker.accept(incoming, &ends[1], &[]).unwrap();
        for end in &ends {
            self.worker.wait_connected(end).unwrap();
        }
        ends
    }

    pub(crate) fn expose(&self, len: usize, access: Access) -> Exposed {
        self.arena.take_zeroed(len).unwrap().expose(self.device.domain(), access).unwrap()
    }

    pub(crate) fn qp(&self, connection: &Connection) -> QueuePair {
        let number = self.worker.info(connection).unwrap().qp_number;
        state().queue_pairs.into_iter().find(|qp| qp.number == number).unwrap()
    }

    /// Why a connection ends.
    pub(crate) fn closed(&mut self, connection: &Connection) -> pinwise::Error {
        loop {
            match self.worker.wait(PATIENCE).unwrap().expect("the connection ends") {
                Event::Closed(id, cause) if id == connection.id() => return cause,
                _ => {}
            }
        }
    }
}
