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

struct Link {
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
    links: Vec<Link>,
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
        Self { links: Vec::new(), callers: VecDeque::new(), listener: None, worker, pool }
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
        let (is_up, is_closed, probes, is_stirred, inbox) = Default::default();
        self.links.push(Link { connection, is_up, is_closed, probes, is_stirred, inbox });
        self.links.len() - 1
    }

    /// Connects, and waits for the answer. The link is closed if that is a rejection.
    pub fn dial(&mut self, server: SocketAddr, data: &[u8]) -> usize {
        let link = self.add();
        let data = &data[..data.len().min(200)];
        self.worker.connect(&self.links[link].connection, server, data).unwrap();
        self.until("an answer", |peer| peer.links[link].is_up || peer.links[link].is_closed);
        link
    }

    pub fn accept(&mut self, caller: Incoming, data: &[u8]) -> usize {
        let link = self.add();
        let data = &data[..data.len().min(200)];
        match self.worker.accept(caller, &self.links[link].connection, data) {
            Ok(()) => self.until("a caller", |it| it.links[link].is_up || it.links[link].is_closed),
            Err(_) => self.links[link].is_closed = true,
        }
        link
    }

    pub fn reject(&mut self, caller: Incoming, data: &[u8]) {
        let _ = self.worker.reject(caller, &data[..data.len().min(200)]);
    }

    pub fn is_open(&self, link: usize) -> bool {
        !self.links[link].is_closed
    }

    /// What the other end accepted or rejected with.
    pub fn answer(&self, link: usize) -> Vec<u8> {
        self.worker.info(&self.links[link].connection).unwrap().peer_data
    }

    pub fn close(&mut self, link: usize) {
        let _ = self.worker.disconnect(&self.links[link].connection);
        self.links[link].is_closed = true;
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

    /// Posts a request, unless the link is closed or full. It leaves at the next wait.
    pub fn post(&mut self, link: usize, request: Request<impl Source>) {
        self.links[link].is_stirred = true;
        let _ = self.worker.post(&self.links[link].connection, request);
    }

    pub fn send(&mut self, link: usize, bytes: &[u8]) {
        self.post(link, Request::send(self.buffer(bytes)));
    }

    pub fn receive(&mut self, link: usize) -> Option<Message> {
        self.links[link].inbox.pop_front()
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
            let link = self.links.iter_mut().find(|link| link.connection.id() == id).unwrap();
            match event {
                Event::Connected(_) => link.is_up = true,
                Event::Closed(..) => link.is_closed = true,
                Event::Completed(done) if done.operation() == Operation::Read => {
                    link.probes -= usize::from(done.tag() == PROBE);
                }
                Event::Completed(done)
                    if matches!(done.operation(), Operation::Receive | Operation::ReceiveWrite)
                        && done.result().is_ok() =>
                {
                    let immediate = done.immediate();
                    let buffer = done.into_buffer().unwrap();
                    link.inbox.push_back(Message { immediate, bytes: buffer.to_vec() });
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
            for link in self.links.iter_mut().filter(|link| link.is_stirred && link.probes == 0) {
                let probe = Request::read((), Remote::default()).tag(PROBE);
                link.probes += usize::from(self.worker.post(&link.connection, probe).is_ok());
            }
            let is_quiet = |link: &Link| !link.is_stirred || link.is_closed || link.probes == 0;
            self.within(SETTLING, |peer| peer.links.iter().all(is_quiet));
        }
        self.links.iter_mut().for_each(|link| link.is_stirred = false);
    }
}
