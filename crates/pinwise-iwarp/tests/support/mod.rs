//! One end of a connection, driven through the provider contract.

#![allow(dead_code, unused_imports, unreachable_pub, clippy::undocumented_unsafe_blocks)]

pub mod raw;

use std::{
    net::SocketAddr,
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

pub use pinwise_testing::pattern;
use pinwise_verbs::*;

pub const PATIENCE: Duration = Duration::from_secs(30);

/// Calls `step` until it gives something.
#[track_caller]
pub fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::yield_now();
    }
}

/// Registered memory that is never freed.
pub struct Memory {
    pub region: Box<dyn Region>,
    pub keys: RegionKeys,
    start: *mut u8,
    pub len: usize,
}

impl Memory {
    pub fn new(domain: &Arc<dyn Domain>, bytes: &[u8], access: Access) -> Self {
        let start = vec![0u64; bytes.len().div_ceil(8)].leak().as_mut_ptr().cast::<u8>();
        unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) };
        let source = Source::Address { start: NonNull::new(start).unwrap(), host_accessible: true };
        let options = RegionOptions { access, bindable: true, ..Default::default() };
        let region = unsafe { domain.register(source, bytes.len(), &options) }.unwrap();
        Self { keys: region.keys(), region, start, len: bytes.len() }
    }

    pub fn bytes(&self) -> Vec<u8> {
        unsafe { std::slice::from_raw_parts(self.start, self.len) }.to_vec()
    }

    pub fn fill(&self, byte: u8) {
        unsafe { self.start.write_bytes(byte, self.len) };
    }

    pub fn segment(&self, offset: usize, len: usize) -> Segment {
        assert!(offset + len <= self.len);
        let address = self.keys.local_address + offset as u64;
        Segment { address, len: len as u32, key: self.keys.local_key }
    }

    pub fn all(&self) -> Segment {
        self.segment(0, self.len)
    }

    pub fn target(&self, offset: usize) -> Target {
        Target { address: self.keys.remote_address + offset as u64, key: self.keys.remote_key }
    }
}

pub struct End {
    pub device: Arc<dyn Device>,
    pub domain: Arc<dyn Domain>,
    pub engine: Box<dyn Engine>,
    pub cq: CqId,
    pub qp: QpId,
}

impl End {
    pub fn new() -> Self {
        Self::on(pinwise_iwarp::open().unwrap())
    }

    pub fn on(device: Arc<dyn Device>) -> Self {
        let domain = device.create_domain().unwrap();
        let mut engine = device.create_engine().unwrap();
        let cq = engine.create_cq(4096, 0).unwrap().id;
        let mut end = Self { device, domain, engine, cq, qp: QpId(0) };
        end.qp = end.add_qp(None);
        end
    }

    pub fn add_qp(&mut self, srq: Option<SrqId>) -> QpId {
        let spec = QpSpec {
            domain: Arc::clone(&self.domain),
            kind: QpKind::Reliable,
            port: 1,
            send_cq: self.cq,
            recv_cq: self.cq,
            srq,
            send_depth: 1024,
            recv_depth: if srq.is_some() { 0 } else { 1024 },
            send_segments: 4,
            recv_segments: 4,
            inline: Inline::UpTo(256),
            old_post_send: false,
        };
        self.engine.create_qp(&spec).unwrap().id
    }

    pub fn memory(&self, bytes: &[u8], access: Access) -> Memory {
        Memory::new(&self.domain, bytes, access)
    }

    pub fn listen(&mut self) -> SocketAddr {
        self.engine.listen(([127, 0, 0, 1], 0).into()).unwrap().1
    }

    pub fn post(&mut self, id: u64, op: Op, segments: &[Segment]) {
        self.post_with(id, op, SendFlags::SIGNALLED, segments);
    }

    pub fn post_with(&mut self, id: u64, op: Op, flags: SendFlags, segments: &[Segment]) {
        let request = SendRequest { id, op, flags, segments: segments.len() as u16 };
        unsafe { self.engine.post_send(self.qp, &[request], segments) }.unwrap();
    }

    pub fn post_recv(&mut self, id: u64, segments: &[Segment]) {
        let request = RecvRequest { id, segments: segments.len() as u16 };
        unsafe { self.engine.post_recv(self.qp, &[request], segments) }.unwrap();
    }

    pub fn bind(&mut self, window: &mut dyn Window, memory: &Memory, offset: u64, len: u64) -> u32 {
        let binding = Binding { region: &*memory.region, offset, len, access: Access::all() };
        unsafe { self.engine.bind(self.qp, 0, SendFlags::SIGNALLED, window, &binding) }.unwrap()
    }

    pub fn progress(&mut self) {
        self.engine.progress().unwrap();
    }

    pub fn try_completion(&mut self) -> Option<Completion> {
        self.progress();
        let mut out = [Completion::default()];
        (self.engine.poll(self.cq, &mut out).unwrap() == 1).then_some(out[0])
    }

    pub fn try_event(&mut self) -> Option<Event> {
        self.progress();
        self.engine.next_event()
    }

    #[track_caller]
    pub fn completion(&mut self) -> Completion {
        until(|| self.try_completion())
    }

    /// The next completion, while `peer` makes progress too.
    #[track_caller]
    pub fn completion_with(&mut self, peer: &mut Self) -> Completion {
        until(|| {
            peer.progress();
            self.try_completion()
        })
    }

    #[track_caller]
    pub fn closed(&mut self) -> Error {
        until(|| match self.try_event()? {
            Event::Closed { cause, .. } => Some(cause),
            _ => None,
        })
    }

    #[track_caller]
    pub fn request(&mut self) -> Box<dyn Request> {
        match until(|| self.try_event()) {
            Event::Request { request, .. } => request,
            other => panic!("expected a request, got {other:?}"),
        }
    }
}

/// Connects the current queue pairs of two ends, of which `server` listens on `address`.
pub fn connect(client: &mut End, server: &mut End, address: SocketAddr, options: &ConnectOptions) {
    client.engine.connect(client.qp, None, address, b"", options).unwrap();
    let mut established = 0;
    until(|| {
        for end in [&mut *client, &mut *server] {
            match end.try_event() {
                Some(Event::Request { request, .. }) => {
                    end.engine.accept(request, end.qp, b"", options).unwrap();
                }
                Some(Event::Established { .. }) => established += 1,
                Some(other) => panic!("{other:?}"),
                None => {}
            }
        }
        (established == 2).then_some(())
    });
}

pub fn pair(options: &ConnectOptions) -> (End, End) {
    let mut client = End::new();
    let mut server = End::new();
    let address = server.listen();
    connect(&mut client, &mut server, address, options);
    (client, server)
}
