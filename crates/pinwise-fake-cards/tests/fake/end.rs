//! One end of a connection, on the provider's own interface, which checks few things itself.

use std::{
    ptr::{self, NonNull},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use pinwise_verbs::*;
use rustix::mm::{self, MapFlags, ProtFlags};

/// The bytes of each region: more than fit in a CQE, or in a packet.
pub(crate) const LEN: usize = 1 << 16;

#[track_caller]
pub(crate) fn until<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

/// A region. Its memory is never borrowed, and stays mapped unless a test unmaps it.
pub(crate) struct Memory {
    pub(crate) start: NonNull<u8>,
    pub(crate) region: Box<dyn Region>,
}

impl Memory {
    pub(crate) fn new(domain: &Arc<dyn Domain>, fill: u8, options: RegionOptions) -> Self {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and has `LEN` bytes.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), LEN, rights, MapFlags::PRIVATE);
            let start = NonNull::new(start.unwrap().cast::<u8>()).unwrap();
            start.write_bytes(fill, LEN);
            let source = Source::Address { start, host_accessible: true };
            Self { start, region: domain.register(source, LEN, &options).unwrap() }
        }
    }

    pub(crate) fn segment(&self) -> Segment {
        let keys = self.region.keys();
        Segment { address: keys.local_address, len: LEN as u32, key: keys.local_key }
    }

    pub(crate) fn target(&self) -> Target {
        let keys = self.region.keys();
        Target { address: keys.remote_address, key: keys.remote_key }
    }

    pub(crate) fn is_all(&self, byte: u8) -> bool {
        // SAFETY: each byte is within the mapping.
        (0..LEN).all(|at| unsafe { self.start.add(at).read_volatile() } == byte)
    }
}

pub(crate) struct End {
    pub(crate) engine: Box<dyn Engine>,
    pub(crate) spec: QpSpec,
    pub(crate) qp: QpId,
    pub(crate) device: Arc<dyn Device>,
}

impl End {
    pub(crate) fn new(device: &str, kind: QpKind, cq_entries: u32) -> Self {
        let device = pinwise_ibverbs::open(device).unwrap();
        let mut engine = device.create_engine().unwrap();
        let cq = engine.create_cq(cq_entries, 0).unwrap().id;
        let spec = QpSpec {
            domain: device.create_domain().unwrap(),
            kind,
            port: 1,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            send_depth: 16,
            recv_depth: 16,
            send_segments: 1,
            recv_segments: 1,
            inline: Inline::UpTo(0),
            old_post_send: false,
        };
        let qp = engine.create_qp(&spec).unwrap().id;
        Self { engine, spec, qp, device }
    }

    pub(crate) fn reliable(device: &str) -> Self {
        Self::new(device, QpKind::Reliable, 64)
    }

    /// Memory that grants a peer everything, and takes windows.
    pub(crate) fn memory(&self, fill: u8) -> Memory {
        let options = RegionOptions { access: Access::all(), bindable: true, ..Default::default() };
        Memory::new(&self.spec.domain, fill, options)
    }

    pub(crate) fn address(&mut self) -> Address {
        self.engine.local_address(self.qp, &Path::default()).unwrap().0
    }

    /// With retries that soon run out.
    pub(crate) fn aim(&mut self, peer: &Address) {
        let mut options = ConnectOptions::default();
        if self.spec.kind == QpKind::Reliable {
            options.ack_timeout = Some(8);
            options.rnr_retries = Some(2);
        }
        self.engine.connect_direct(self.qp, peer, &options).unwrap();
    }

    pub(crate) fn connect(&mut self, peer: &mut Self) {
        let addresses = [self.address(), peer.address()];
        self.aim(&addresses[1]);
        peer.aim(&addresses[0]);
    }

    pub(crate) fn post(&mut self, op: Op, segments: &[Segment]) {
        let flags = SendFlags::SIGNALLED;
        let request = SendRequest { id: 1, op, flags, segments: segments.len() as u16 };
        // SAFETY: the card checks the segments, and no test borrows their memory.
        unsafe { self.engine.post_send(self.qp, &[request], segments) }.unwrap();
    }

    pub(crate) fn expect(&mut self, segment: Segment) {
        let request = RecvRequest { id: 2, segments: 1 };
        // SAFETY: as in `post`.
        unsafe { self.engine.post_recv(self.qp, &[request], &[segment]) }.unwrap();
    }

    pub(crate) fn poll(&mut self) -> Option<Status> {
        let mut completions = [Completion::default()];
        let count = self.engine.poll(self.spec.send_cq, &mut completions).unwrap();
        (count == 1).then_some(completions[0].status)
    }

    #[track_caller]
    pub(crate) fn status(&mut self) -> Status {
        until(|| self.poll())
    }

    #[track_caller]
    pub(crate) fn run(&mut self, op: Op, segment: Segment) -> Status {
        self.post(op, &[segment]);
        self.status()
    }

    /// Binds a new type-2 window to all of `memory`, for writing.
    pub(crate) fn bind(&mut self, memory: &Memory) -> (Box<dyn Window>, Target, Status) {
        let mut window = self.spec.domain.create_window(WindowKind::Type2).unwrap();
        let target = self.bind_again(&mut *window, memory);
        (window, target, self.status())
    }

    pub(crate) fn bind_again(&mut self, window: &mut dyn Window, memory: &Memory) -> Target {
        let region = &*memory.region;
        let binding = Binding { region, offset: 0, len: LEN as u64, access: Access::WRITE };
        // SAFETY: as in `post`.
        let key = unsafe { self.engine.bind(self.qp, 3, SendFlags::SIGNALLED, window, &binding) };
        Target { key: key.unwrap(), ..memory.target() }
    }
}

/// Two connected ends on one device.
pub(crate) fn pair(device: &str) -> (End, End) {
    let mut a = End::reliable(device);
    let mut b = End::reliable(device);
    a.connect(&mut b);
    (a, b)
}
