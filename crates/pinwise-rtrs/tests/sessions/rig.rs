//! A server whose service keeps the last write, and does what a message's first byte says.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, Sender},
    },
    thread,
};

use pinwise::{Budget, Result};
use pinwise_rtrs::{
    Client, ClientConfig, Direction, Endpoint, PathAddress, Request, Server, ServerConfig, Service,
};
pub(crate) use pinwise_testing::{PATIENCE, soft, until};
use pinwise_testing::{any_port, device, log::Log};

#[derive(Clone)]
struct Store {
    last: Arc<Mutex<Vec<u8>>>,
    held: Sender<Request>,
}

impl Service for Store {
    type Session = ();

    fn for_worker(&self) -> Option<Self> {
        Some(self.clone())
    }

    fn open(&mut self, _: &str) {}

    fn handle(&mut self, (): &mut (), message: &[u8], request: Request) {
        let mut last = self.last.lock().unwrap();
        let data = request.data();
        let result = match (message, request.direction()) {
            (b"hold", _) => return self.held.send(request).unwrap(),
            (b"thread", _) => data
                .write_at(0, format!("{:32}", format!("{:?}", thread::current().id())).as_bytes()),
            ([b'!', errno], _) => return request.refuse((*errno).into()),
            (_, Direction::Read) => data.write_at(0, &last[..data.len()]),
            (_, Direction::Write) => {
                last.resize(data.len(), 0);
                data.read_at(0, &mut last)
            }
        };
        request.respond(result);
    }
}

pub(crate) struct Rig {
    pub(crate) server: Server,
    pub(crate) budget: Budget,
    pub(crate) last: Arc<Mutex<Vec<u8>>>,
    pub(crate) held: Receiver<Request>,
    pub(crate) log: Log,
}

impl Rig {
    pub(crate) fn new(config: ServerConfig) -> Self {
        Self::on(&device().into(), &[any_port()], config)
    }

    pub(crate) fn on(endpoint: &Endpoint, addresses: &[SocketAddr], config: ServerConfig) -> Self {
        let log = Log::follow();
        let budget = Budget::new(64 << 20);
        let last = Arc::default();
        let (hold, held) = mpsc::channel();
        let endpoint = endpoint.charged_to(&budget.owner("server"));
        let store = Store { last: Arc::clone(&last), held: hold };
        let server = Server::start(endpoint, addresses, config, store).unwrap();
        Self { server, budget, last, held, log }
    }

    /// Why the next path to its first address goes down.
    pub(crate) fn next_loss(&self) -> String {
        self.log.next("a path is down", "local", self.server.local_addr())["error"].clone()
    }

    pub(crate) fn path(&self) -> PathAddress {
        self.server.local_addr().into()
    }

    pub(crate) fn connect(&self, config: ClientConfig) -> Result<Client> {
        Client::connect(device(), self.path(), config)
    }

    pub(crate) fn client(&self) -> Client {
        self.connect(ClientConfig::new()).unwrap()
    }

    pub(crate) fn next_held(&self) -> Request {
        self.held.recv_timeout(PATIENCE).unwrap()
    }
}

pub(crate) fn assert_round_trip(client: &Client, len: usize) {
    let mut data = client.pool().take(len).unwrap();
    data.set_len(len).unwrap();
    fastrand::Rng::with_seed(len as u64).fill(&mut data);
    let data = data.freeze();
    client.write(b"keep", Some(&data)).unwrap();
    assert!(client.read(b"", len).unwrap()[..] == data[..], "{len} bytes");
}
