//! A peer on `soft` that sends what it is told to, on any number of connections.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    pin::pin,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use pinwise::{
    Access, Buffer, Connection, ConnectionConfig, Device, Event, Exposed, Incoming, Listener,
    Operation, Pool, Remote, Request, Source, Worker,
};

use crate::{PATIENCE, loopback};

const RECEIVES: usize = 8;
const RECEIVE_BYTES: usize = 8192;
/// How long the other end has to show that it has read everything. It may never, as when a message
/// waits for a receive.
const SETTLING: Duration = Duration::from_millis(5);
const PROBE: u64 = u64::MAX;

pub struct Message {
    pub immediate: Option<u32>,
    pub bytes: Vec<u8>,
}

struct PeerConnection {
    connection: Connection,
    is_up: bool,
    is_closed: bool,
    /// Empty reads that have not been answered.
    probes: usize,
    /// Something was sent since it was last settled.
    is_stirred: bool,
    inbox: VecDeque<Message>,
}

/// Its connections are named by their place in the order of their making.
pub struct Peer {
    conns: Vec<PeerConnection>,
    /// Requests to connect that have not been answered.
    pub callers: VecDeque<Incoming>,
    listener: Option<Listener>,
    worker: Worker,
    pool: Pool,
}

impl Default for Peer {
    fn default() -> Self {
        let device = Device::open("soft").unwrap();
        let worker = Worker::new(&device).unwrap();
        let pool = Pool::new(device.domain()).unwrap();
        Self { conns: Vec::new(), callers: VecDeque::new(), listener: None, worker, pool }
    }
}

impl Peer {
    pub fn listen(&mut self) -> SocketAddr {
        self.listener.insert(self.worker.listen(loopback()).unwrap()).local_addr()
    }

    fn add(&mut self) -> usize {
        let config = ConnectionConfig::new().send_depth(128).keepalive(false);
        let connection = self.worker.create(&config).unwrap();
        for _ in 0..RECEIVES {
            self.worker.receive(&connection, self.pool.take(RECEIVE_BYTES).unwrap(), 0).unwrap();
        }
        self.conns.push(PeerConnection {
            connection,
            is_up: false,
            is_closed: false,
            probes: 0,
            is_stirred: false,
            inbox: Default::default(),
        });
        self.conns.len() - 1
    }

    /// Connects, and waits for the answer. The connection is closed if that is a rejection.
    pub fn dial(&mut self, server: SocketAddr, data: &[u8]) -> usize {
        let conn = self.add();
        let data = &data[..data.len().min(200)];
        self.worker.connect(&self.conns[conn].connection, server, data).unwrap();
        self.until("an answer", |peer| peer.conns[conn].is_up || peer.conns[conn].is_closed);
        conn
    }

    pub fn accept(&mut self, caller: Incoming, data: &[u8]) -> usize {
        let conn = self.add();
        let data = &data[..data.len().min(200)];
        match self.worker.accept(caller, &self.conns[conn].connection, data) {
            Ok(()) => self.until("a caller", |it| it.conns[conn].is_up || it.conns[conn].is_closed),
            Err(_) => self.conns[conn].is_closed = true,
        }
        conn
    }

    pub fn reject(&mut self, caller: Incoming, data: &[u8]) {
        let _ = self.worker.reject(caller, &data[..data.len().min(200)]);
    }

    pub fn is_open(&self, conn: usize) -> bool {
        !self.conns[conn].is_closed
    }

    /// What the other end accepted or rejected with.
    pub fn answer(&self, conn: usize) -> Vec<u8> {
        self.worker.info(&self.conns[conn].connection).unwrap().peer_data
    }

    pub fn close(&mut self, conn: usize) {
        let _ = self.worker.disconnect(&self.conns[conn].connection);
        self.conns[conn].is_closed = true;
    }

    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pool.take(bytes.len().max(1)).unwrap();
        buffer.extend_from(bytes).unwrap();
        buffer
    }

    /// Memory that the other end may read and write, on any connection.
    pub fn expose(&self, bytes: Vec<u8>) -> Exposed {
        let domain = self.worker.device().domain();
        Buffer::from(bytes).expose(domain, Access::READ | Access::WRITE).unwrap()
    }

    /// Posts a request, unless the connection is closed or full. It leaves at the next wait.
    pub fn post(&mut self, conn: usize, request: Request<impl Source>) {
        self.conns[conn].is_stirred = true;
        let _ = self.worker.post(&self.conns[conn].connection, request);
    }

    pub fn send(&mut self, conn: usize, bytes: &[u8]) {
        self.post(conn, Request::send(self.buffer(bytes)));
    }

    pub fn receive(&mut self, conn: usize) -> Option<Message> {
        self.conns[conn].inbox.pop_front()
    }

    /// Takes what happens within `nap`, or what has happened.
    pub fn pump(&mut self, mut nap: Duration) {
        while let Some(event) = self.worker.wait(std::mem::take(&mut nap)).unwrap() {
            let id = match &event {
                Event::Completed(done) => done.connection(),
                Event::Connected(id) | Event::Closed(id, _) => *id,
                _ => {
                    if let Event::Incoming(caller) = event {
                        self.callers.push_back(caller);
                    }
                    continue;
                }
            };
            let conn = self.conns.iter_mut().find(|conn| conn.connection.id() == id).unwrap();
            match event {
                Event::Connected(_) => conn.is_up = true,
                Event::Closed(..) => conn.is_closed = true,
                Event::Completed(done) if done.operation() == Operation::Read => {
                    conn.probes -= usize::from(done.tag() == PROBE);
                }
                Event::Completed(done)
                    if matches!(done.operation(), Operation::Receive | Operation::ReceiveWrite)
                        && done.result().is_ok() =>
                {
                    let immediate = done.immediate();
                    let buffer = done.into_buffer().unwrap();
                    conn.inbox.push_back(Message { immediate, bytes: buffer.to_vec() });
                    let _ = self.worker.receive(id, buffer, 0);
                }
                _ => {}
            }
        }
    }

    /// Pumps until something holds that must come to hold.
    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl FnMut(&mut Self) -> bool) {
        assert!(self.within(PATIENCE, holds), "gave up waiting for {what}");
    }

    /// Pumps until something holds or `limit` has passed, and says whether it holds.
    pub fn within(&mut self, limit: Duration, mut holds: impl FnMut(&mut Self) -> bool) -> bool {
        let deadline = Instant::now() + limit;
        while !holds(self) {
            if Instant::now() >= deadline {
                return false;
            }
            self.pump(Duration::from_micros(100));
        }
        true
    }

    /// Pumps until a future of the other end's has finished.
    #[track_caller]
    pub fn finish<T>(
        &mut self,
        future: impl Future<Output = T>,
        mut tend: impl FnMut(&mut Self),
    ) -> T {
        let mut future = pin!(future);
        let mut output = None;
        self.until("a call to end", |peer| {
            tend(peer);
            if let Poll::Ready(ready) =
                future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                output = Some(ready);
            }
            output.is_some()
        });
        output.unwrap()
    }

    /// Lets the other end act on what was sent. `soft` answers an empty read in the turn in which it
    /// takes all before it, so the answer to a second comes behind that turn's output.
    pub fn settle(&mut self) {
        for _ in 0..2 {
            for conn in self.conns.iter_mut().filter(|conn| conn.is_stirred && conn.probes == 0) {
                let probe = Request::read((), Remote::default()).tag(PROBE);
                conn.probes += usize::from(self.worker.post(&conn.connection, probe).is_ok());
            }
            let is_quiet =
                |conn: &PeerConnection| !conn.is_stirred || conn.is_closed || conn.probes == 0;
            self.within(SETTLING, |peer| peer.conns.iter().all(is_quiet));
        }
        self.conns.iter_mut().for_each(|conn| conn.is_stirred = false);
    }
}
