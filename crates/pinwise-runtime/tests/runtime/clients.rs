//! Clients of the test service, on a bare worker.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::{Connection, ConnectionId, Error, Event, Operation, Pool, Request, Worker};

use crate::server::{PATIENCE, WINDOW, config, device, message, word};

pub(crate) struct Client {
    connection: Connection,
    pub(crate) up: bool,
    pub(crate) closed: Option<Error>,
    pub(crate) sent: u32,
    /// The messages that it may have sent in all.
    pub(crate) limit: u32,
    unsent: VecDeque<(u8, usize)>,
    /// The seeds that await an answer.
    unanswered: VecDeque<u32>,
    pub(crate) good: u32,
    pub(crate) bad: u32,
}

pub(crate) struct Clients {
    pub(crate) worker: Worker,
    pool: Pool,
    pub(crate) all: HashMap<ConnectionId, Client>,
    seed: u32,
}

impl Clients {
    pub(crate) fn new() -> Self {
        let device = device();
        let worker = Worker::new(&device).unwrap();
        let pool = Pool::new(device.domain()).unwrap();
        Self { worker, pool, all: HashMap::new(), seed: 0 }
    }

    pub(crate) fn dial(&mut self, address: SocketAddr, data: &[u8]) -> ConnectionId {
        let connection = self.worker.create(&config().receive_depth(3 * WINDOW)).unwrap();
        let id = connection.id();
        for _ in 0..3 * WINDOW {
            self.worker.receive(id, self.pool.take(12).unwrap(), 0).unwrap();
        }
        self.worker.connect(id, address, data).unwrap();
        let client = Client {
            connection,
            up: false,
            closed: None,
            sent: 0,
            limit: 0,
            unsent: Default::default(),
            unanswered: Default::default(),
            good: 0,
            bad: 0,
        };
        self.all.insert(id, client);
        id
    }

    pub(crate) fn try_connect(
        &mut self,
        address: SocketAddr,
        data: &[u8],
    ) -> Result<ConnectionId, Error> {
        let id = self.dial(address, data);
        self.run(|all| all[&id].up || all[&id].closed.is_some());
        if self.all[&id].up { Ok(id) } else { Err(self.all[&id].closed.clone().unwrap()) }
    }

    pub(crate) fn connect(&mut self, address: SocketAddr) -> ConnectionId {
        self.try_connect(address, &[]).unwrap()
    }

    /// Sends these as the window and the credits allow.
    pub(crate) fn queue(
        &mut self,
        id: ConnectionId,
        kind: u8,
        lens: impl IntoIterator<Item = usize>,
    ) {
        self.all.get_mut(&id).unwrap().unsent.extend(lens.into_iter().map(|len| (kind, len)));
        self.pump(id);
    }

    /// Sends at once, and expects no answer.
    pub(crate) fn post(&mut self, id: ConnectionId, kind: u8, len: usize) {
        self.seed += 1;
        let mut buffer = self.pool.take(len).unwrap();
        buffer.copy_from(&message(kind, self.seed, len)).unwrap();
        let client = self.all.get_mut(&id).unwrap();
        client.sent += 1;
        if let Err(refused) = self.worker.post(&client.connection, Request::send(buffer)) {
            assert_ne!(refused.error.kind(), pinwise::ErrorKind::QueueFull);
        }
    }

    fn pump(&mut self, id: ConnectionId) {
        while let Some(client) = self.all.get_mut(&id)
            && client.sent < client.limit
            && client.unanswered.len() < WINDOW as usize
            && self.worker.send_room(id) > 0
            && let Some((kind, len)) = client.unsent.pop_front()
        {
            client.unanswered.push_back(self.seed + 1);
            self.post(id, kind, len);
        }
    }

    pub(crate) fn step(&mut self, timeout: Duration) -> bool {
        let Some(event) = self.worker.wait(timeout).unwrap() else { return false };
        match event {
            Event::Connected(id) => {
                let client = self.all.get_mut(&id).unwrap();
                client.up = true;
                client.limit = word(&self.worker.info(id).unwrap().peer_data, 0);
                self.pump(id);
            }
            Event::Completed(done) if done.result().is_ok() => {
                let id = done.connection();
                if done.operation() == Operation::Receive {
                    let client = self.all.get_mut(&id).unwrap();
                    let answer = done.into_buffer().unwrap();
                    client.limit = client.limit.max(word(&answer, 8));
                    if word(&answer, 0) != u32::MAX {
                        assert_eq!(client.unanswered.pop_front(), Some(word(&answer, 0)));
                        *if word(&answer, 4) == 1 { &mut client.good } else { &mut client.bad } +=
                            1;
                    }
                    // The connection may have closed since.
                    let _ = self.worker.receive(id, answer, 0);
                }
                self.pump(id);
            }
            Event::Closed(id, cause) => self.all.get_mut(&id).unwrap().closed = Some(cause),
            _ => {}
        }
        true
    }

    pub(crate) fn run(&mut self, mut done: impl FnMut(&HashMap<ConnectionId, Client>) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !done(&self.all) {
            assert!(Instant::now() < deadline, "the clients are stuck");
            self.step(Duration::from_millis(5));
            while self.worker.queued_events() > 0 {
                self.step(Duration::ZERO);
            }
        }
    }

    /// Runs until all that these clients have queued is answered.
    pub(crate) fn finish(&mut self, ids: &[ConnectionId]) {
        self.run(|all| {
            ids.iter().map(|id| &all[id]).all(|client| {
                assert!(client.closed.is_none(), "{:?}", client.closed);
                client.up && client.unsent.is_empty() && client.unanswered.is_empty()
            })
        });
    }

    /// Has `count` messages checked.
    pub(crate) fn check(&mut self, id: ConnectionId, count: u32) {
        let before = self.all[&id].good;
        self.queue(id, crate::server::CHECK, (0..count).map(|i| 5 + i as usize * 97 % 1000));
        self.finish(&[id]);
        assert_eq!(self.all[&id].good, before + count);
    }

    pub(crate) fn await_close(&mut self, id: ConnectionId) {
        self.run(|all| all[&id].closed.is_some());
    }
}
