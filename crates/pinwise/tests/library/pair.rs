//! Two connected ends, driven from one thread.

use std::{
    collections::VecDeque,
    env,
    io::{self, Write},
    net::{IpAddr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use pinwise::{
    Access, Arena, Budget, Buffer, Completion, Connection, ConnectionConfig, Counters, Device,
    Error, Event, Exposed, Features, Listener, Worker,
};
pub(crate) use pinwise_testing::pattern;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn device() -> Device {
    Device::open(&env::var("PINWISE_TEST_DEVICE").unwrap_or_else(|_| "soft".into())).unwrap()
}

pub(crate) fn local_ip() -> IpAddr {
    env::var("PINWISE_TEST_ADDRESS").unwrap_or_else(|_| "127.0.0.1".into()).parse().unwrap()
}

/// Whether the test must be skipped, which it says past the harness's capture. `soft` runs all.
pub(crate) fn lacks(features: Features) -> bool {
    let device = device();
    let missing = features - device.capabilities().features;
    for name in missing.names() {
        let test = thread::current().name().unwrap().to_owned();
        assert_ne!(device.name(), "soft", "{test} needs {name}");
        let line = format!("\nskipped {test}: the device lacks {name}\n");
        io::stderr().write_all(line.as_bytes()).unwrap();
    }
    !missing.is_empty()
}

pub(crate) fn contents(exposed: &Exposed) -> Vec<u8> {
    let mut bytes = vec![0; exposed.len()];
    exposed.read_at(0, &mut bytes).unwrap();
    bytes
}

pub(crate) struct End {
    pub(crate) worker: Worker,
    pub(crate) events: VecDeque<Event>,
}

impl End {
    pub(crate) fn new(device: &Device) -> Self {
        Self { worker: Worker::new(device).unwrap(), events: VecDeque::with_capacity(1024) }
    }

    pub(crate) fn pump(&mut self) {
        while let Some(event) = self.worker.poll().unwrap() {
            self.events.push_back(event);
        }
    }

    /// This end's next event, polling `other` too, as `soft` needs.
    pub(crate) fn next(&mut self, other: &mut Self) -> Event {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            if let Some(event) = self.events.pop_front() {
                return event;
            }
            assert!(Instant::now() < deadline, "no event; the other end has {:?}", other.events);
            self.pump();
            other.pump();
            thread::yield_now();
        }
    }

    /// Its next event, which is a completion, good or bad.
    pub(crate) fn ended(&mut self, other: &mut Self) -> Completion {
        match self.next(other) {
            Event::Completed(completion) => completion,
            event => panic!("expected a completion, not {event:?}"),
        }
    }

    pub(crate) fn done(&mut self, other: &mut Self) -> Completion {
        let completion = self.ended(other);
        completion.result().unwrap();
        completion
    }

    pub(crate) fn closed(&mut self, other: &mut Self) -> Error {
        match self.next(other) {
            Event::Closed(_, error) => error,
            event => panic!("expected the end of the connection, not {event:?}"),
        }
    }

    pub(crate) fn connected(&mut self, other: &mut Self) {
        let event = self.next(other);
        assert!(matches!(event, Event::Connected(_)), "{event:?}");
    }
}

/// Connects two new connections through the connection manager.
pub(crate) fn connect(a: &mut End, to_b: &Connection, b: &mut End, to_a: &Connection) {
    let listener = b.worker.listen(SocketAddr::new(local_ip(), 0)).unwrap();
    connect_through(a, to_b, b, to_a, &listener);
}

/// As [`connect`], through a listener of `b`'s.
pub(crate) fn connect_through(
    a: &mut End,
    to_b: &Connection,
    b: &mut End,
    to_a: &Connection,
    listener: &Listener,
) {
    a.worker.connect(to_b, listener.local_addr(), &[]).unwrap();
    let Event::Incoming(incoming) = b.next(a) else { panic!("expected a request") };
    b.worker.accept(incoming, to_a, &[]).unwrap();
    a.connected(b);
    b.connected(a);
}

pub(crate) fn connect_directly(a: &mut End, to_b: &Connection, b: &mut End, to_a: &Connection) {
    let of_a = a.worker.direct_address(to_b, Some(local_ip())).unwrap();
    let of_b = b.worker.direct_address(to_a, Some(local_ip())).unwrap();
    a.worker.connect_direct(to_b, &of_b).unwrap();
    b.worker.connect_direct(to_a, &of_a).unwrap();
    a.connected(b);
    b.connected(a);
}

pub(crate) struct Pair {
    pub(crate) device: Device,
    pub(crate) arena: Arena,
    /// The connector.
    pub(crate) a: End,
    pub(crate) b: End,
    pub(crate) to_b: Connection,
    pub(crate) to_a: Connection,
}

impl Pair {
    pub(crate) fn new() -> Self {
        Self::with(&ConnectionConfig::new())
    }

    pub(crate) fn with(config: &ConnectionConfig) -> Self {
        Self::on(&device(), config)
    }

    pub(crate) fn on(device: &Device, config: &ConnectionConfig) -> Self {
        let mut pair = Self::unconnected_on(device, config);
        connect(&mut pair.a, &pair.to_b, &mut pair.b, &pair.to_a);
        pair
    }

    pub(crate) fn unconnected(config: &ConnectionConfig) -> Self {
        Self::unconnected_on(&device(), config)
    }

    fn unconnected_on(device: &Device, config: &ConnectionConfig) -> Self {
        let device = device.charged_to(&Budget::new(1 << 30).owner("pair"));
        let arena = Arena::new(device.domain(), 4 << 20).unwrap();
        let mut a = End::new(&device);
        let mut b = End::new(&device);
        let to_b = a.worker.create(config).unwrap();
        let to_a = b.worker.create(config).unwrap();
        Self { device, arena, a, b, to_b, to_a }
    }

    pub(crate) fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.arena.take_zeroed(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    pub(crate) fn exposed(&self, bytes: &[u8], access: Access) -> Exposed {
        self.buffer(bytes).expose(self.device.domain(), access).unwrap()
    }

    pub(crate) fn counters(&self) -> Counters {
        self.device.domain().owner().budget().ledger().counters
    }

    /// Posts at `a`.
    pub(crate) fn post<M: pinwise::Memory>(&mut self, request: pinwise::Request<M>) {
        self.a.worker.post(&self.to_b, request).unwrap();
    }

    /// Posts a receive of `len` bytes or more at `b`.
    pub(crate) fn receive(&mut self, len: usize) {
        self.b.worker.receive(&self.to_a, self.arena.take_zeroed(len).unwrap(), 0).unwrap();
    }

    pub(crate) fn done_at_a(&mut self) -> Completion {
        self.a.done(&mut self.b)
    }

    pub(crate) fn done_at_b(&mut self) -> Completion {
        self.b.done(&mut self.a)
    }

    /// Polls both ends until no buffer of theirs is in use.
    pub(crate) fn wait_until_nothing_is_in_use(&mut self) {
        let deadline = Instant::now() + TIMEOUT;
        let budget = self.device.domain().owner().budget();
        while budget.ledger().total.in_use > 0 {
            assert!(Instant::now() < deadline, "still in use: {:?}", budget.ledger());
            self.a.pump();
            self.b.pump();
            thread::yield_now();
        }
    }

    /// Waits until `b` has placed all that `a` wrote. It reads one byte, as siw answers an empty read
    /// wrongly while it is sending.
    pub(crate) fn fence(&mut self) {
        let byte = self.exposed(&[0], Access::READ);
        self.post(pinwise::Request::read(&byte, byte.remote()).tag(u64::MAX));
        assert_eq!(self.done_at_a().tag(), u64::MAX);
    }
}
