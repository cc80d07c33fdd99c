//! The engine under test, with its memory and the requests that it owes.

use std::{collections::VecDeque, ptr::NonNull, sync::Arc};

use pinwise_fuzz::pattern;
use pinwise_verbs::*;

/// More than one frame holds.
pub const LARGE: usize = 70_000;
const GUARD: [u8; 64] = [0xee; 64];
const QUEUE: u32 = 64;
/// Marks the id of a receive.
const RECEIVE: u64 = 1;

/// Registered bytes between two guards, which are checked when it is dropped.
pub struct Memory {
    region: Option<Box<dyn Region>>,
    keys: RegionKeys,
    all: NonNull<[u8]>,
    /// What it must still hold by then.
    fixed: Option<Vec<u8>>,
}

impl Memory {
    fn new(domain: &Arc<dyn Domain>, bytes: Vec<u8>, access: Access, is_fixed: bool) -> Self {
        let all =
            NonNull::from(Box::leak([&GUARD, &bytes[..], &GUARD].concat().into_boxed_slice()));
        let options = RegionOptions { access, bindable: true, ..Default::default() };
        // SAFETY: the range lies within `all`, which is freed only after the region.
        let region = unsafe {
            let source =
                Source::Address { start: all.cast().add(GUARD.len()), host_accessible: true };
            domain.register(source, bytes.len(), &options).unwrap()
        };
        Self { keys: region.keys(), region: Some(region), all, fixed: is_fixed.then_some(bytes) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: the engine writes only within calls on this thread.
        let all = unsafe { self.all.as_ref() };
        all[GUARD.len()..all.len() - GUARD.len()].to_vec()
    }

    pub fn target(&self, offset: usize) -> Target {
        Target { address: self.keys.remote_address + offset as u64, key: self.keys.remote_key }
    }

    /// Its first `len` bytes, in one segment or two.
    fn segments(&self, len: usize, split: bool) -> Vec<Segment> {
        let segment = |(start, end): (usize, usize)| Segment {
            address: self.keys.local_address + start as u64,
            len: (end - start) as u32,
            key: self.keys.local_key,
        };
        let cuts = if split { vec![(0, len / 3), (len / 3, len)] } else { vec![(0, len)] };
        cuts.into_iter().map(segment).collect()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.region = None;
        assert!(
            self.fixed.as_ref().is_none_or(|fixed| *fixed == self.bytes()),
            "a forbidden write"
        );
        // SAFETY: it was leaked by `new`, and the engine has given it back or ended.
        let all = unsafe { Box::from_raw(self.all.as_ptr()) };
        assert!(all.starts_with(&GUARD) && all.ends_with(&GUARD), "a write out of bounds");
    }
}

pub struct End {
    /// First, so that it ends before any memory does.
    pub engine: Box<dyn Engine>,
    pub qp: QpId,
    cq: CqId,
    srq: Option<SrqId>,
    domain: Arc<dyn Domain>,
    pub options: ConnectOptions,
    /// The address to connect to directly, once the engine has had a turn.
    pub direct: Option<Address>,
    is_established: bool,
    pub cause: Option<Error>,
    window: Option<(Box<dyn Window>, Target)>,
    pub writable: Memory,
    pub readable: Memory,
    pub word: Memory,
    /// With no rights, of another domain, and the source of the engine's own requests.
    private: [Memory; 3],
    /// The length of every receive.
    pub room: usize,
    /// By id, with the memory that each fills.
    sends: VecDeque<(u64, Option<(Memory, usize)>)>,
    receives: VecDeque<(u64, Memory)>,
    next_id: u64,
    /// Each message, or none for a write's immediate data.
    pub received: Vec<Option<Vec<u8>>>,
    /// Every read and atomic has brought the pattern.
    pub fetched_is_right: bool,
}

impl End {
    pub fn new(shares_receives: bool, room: usize) -> Self {
        let device = pinwise_iwarp::open().unwrap();
        let [domain, other] = [(); 2].map(|()| device.create_domain().unwrap());
        let mut engine = device.create_engine().unwrap();
        let cq = engine.create_cq(2 * QUEUE, 0).unwrap().id;
        let srq = shares_receives.then(|| engine.create_srq(&domain, QUEUE, 2).unwrap().id);
        let spec = QpSpec {
            domain: domain.clone(),
            kind: QpKind::Reliable,
            port: 1,
            send_cq: cq,
            recv_cq: cq,
            srq,
            send_depth: QUEUE,
            recv_depth: QUEUE,
            send_segments: 2,
            recv_segments: 2,
            inline: Inline::UpTo(256),
            old_post_send: false,
        };
        Self {
            qp: engine.create_qp(&spec).unwrap().id,
            engine,
            cq,
            srq,
            options: ConnectOptions::default(),
            direct: None,
            is_established: false,
            cause: None,
            window: None,
            writable: Memory::new(&domain, vec![0; LARGE], Access::WRITE, false),
            readable: Memory::new(&domain, pattern(0, LARGE), Access::READ, true),
            word: Memory::new(&domain, vec![0; 8], Access::ATOMIC, false),
            private: [
                Memory::new(&domain, GUARD.into(), Access::empty(), true),
                Memory::new(&other, GUARD.into(), Access::all(), true),
                Memory::new(&domain, pattern(0, LARGE), Access::empty(), true),
            ],
            domain,
            room,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            next_id: 0,
            received: Vec::new(),
            fetched_is_right: true,
        }
    }

    /// The start of everything that has a key.
    pub fn targets(&self) -> Vec<Target> {
        let all = [&self.writable, &self.readable, &self.word].into_iter().chain(&self.private);
        let window = self.window.iter().map(|(_, target)| *target);
        window.chain(all.map(|memory| memory.target(0))).collect()
    }

    fn id(&mut self) -> u64 {
        self.next_id += 2;
        self.next_id
    }

    pub fn post_receive(&mut self) {
        if self.receives.len() == QUEUE as usize {
            return;
        }
        let memory = Memory::new(&self.domain, vec![0; self.room], Access::empty(), false);
        let id = self.id() | RECEIVE;
        let segments = memory.segments(self.room, self.next_id & 2 == 0);
        let request = [RecvRequest { id, segments: segments.len() as u16 }];
        // SAFETY: the memory is kept until the request completes or the engine ends.
        let posted = unsafe {
            match self.srq {
                Some(srq) => self.engine.post_shared_recv(srq, &request, &segments),
                None => self.engine.post_recv(self.qp, &request, &segments),
            }
        };
        posted.unwrap();
        self.receives.push_back((id, memory));
    }

    fn may_post(&self) -> bool {
        self.is_established && self.sends.len() < QUEUE as usize
    }

    pub fn post(&mut self, op: Op, mut flags: SendFlags, len: usize, split: bool) {
        if !self.may_post() {
            return;
        }
        let len = if matches!(op, Op::FetchAdd(..) | Op::CompareSwap(..)) { 8 } else { len };
        let fetches = matches!(op, Op::Read(_) | Op::FetchAdd(..) | Op::CompareSwap(..));
        let sink =
            fetches.then(|| Memory::new(&self.domain, vec![0; len.max(1)], Access::empty(), false));
        if fetches || len > 256 {
            flags.remove(SendFlags::INLINE);
        }
        let segments = sink.as_ref().unwrap_or(&self.private[2]).segments(len, split);
        let request = SendRequest { id: self.id(), op, flags, segments: segments.len() as u16 };
        // SAFETY: the memory is kept until the request completes or the engine ends.
        unsafe { self.engine.post_send(self.qp, &[request], &segments) }.unwrap();
        self.sends.push_back((request.id, sink.map(|sink| (sink, len))));
    }

    /// Lends part of the writable region through a window that the peer can invalidate.
    pub fn bind_window(&mut self) {
        let id = self.id();
        let (true, None, Some(region)) = (self.may_post(), &self.window, &self.writable.region)
        else {
            return;
        };
        let mut window = self.domain.create_window(WindowKind::Type2).unwrap();
        let binding = Binding { region: &**region, offset: 8, len: 20_000, access: Access::WRITE };
        // SAFETY: the region outlives the window's key, as dropping it revokes that too.
        let key =
            unsafe { self.engine.bind(self.qp, id, SendFlags::SIGNALLED, &mut *window, &binding) };
        self.window = Some((window, Target { key: key.unwrap(), ..self.writable.target(8) }));
        self.sends.push_back((id, None));
    }

    /// From now on the region must not change, or be read.
    pub fn revoke(&mut self, writable: bool) {
        let memory = if writable { &mut self.writable } else { &mut self.readable };
        memory.region = None;
        // SAFETY: nothing can reach it any more.
        unsafe { memory.all.as_mut() }.fill(GUARD[0]);
        memory.fixed = Some(memory.bytes());
    }

    pub fn progress(&mut self) {
        self.engine.progress().unwrap();
        if let Some(peer) = self.direct.take() {
            self.engine.connect_direct(self.qp, &peer, &self.options).unwrap();
        }
        while let Some(event) = self.engine.next_event() {
            match event {
                Event::Request { request, data, .. } => {
                    assert!(data.len() <= 512);
                    let _ = self.engine.accept(request, self.qp, b"data", &self.options);
                }
                Event::Established { .. } => {
                    assert!(
                        !std::mem::replace(&mut self.is_established, true),
                        "established twice"
                    );
                }
                Event::Closed { cause, .. } => {
                    assert!(self.cause.replace(cause).is_none(), "closed twice")
                }
                Event::Device(_) => {}
            }
        }
        let mut done = [Completion::default()];
        while self.engine.poll(self.cq, &mut done).unwrap() == 1 {
            self.complete(done[0]);
        }
    }

    fn complete(&mut self, done: Completion) {
        let succeeded = done.status == Status::Success;
        if done.id & RECEIVE == 0 {
            let (id, sink) = self.sends.pop_front().expect("a request completed twice");
            assert_eq!(id, done.id, "requests completed out of order");
            if let Some((sink, len)) = sink.filter(|_| succeeded) {
                self.fetched_is_right &= sink.bytes()[..len] == pattern(0, len);
            }
            return;
        }
        let (id, memory) = self.receives.pop_front().expect("a receive completed twice");
        assert_eq!(id, done.id, "receives completed out of order");
        if succeeded {
            let is_message = !matches!(done.extra, Extra::WriteImmediate(_));
            self.received.push(is_message.then(|| memory.bytes()[..done.len as usize].to_vec()));
        }
    }

    /// Whatever has happened, every request of the queue pair comes back.
    pub fn close(mut self) {
        self.progress();
        self.engine.disconnect(self.qp);
        self.progress();
        assert!(self.cause.is_some() && self.sends.is_empty(), "a request was lost");
        assert!(self.srq.is_some() || self.receives.is_empty(), "a receive was lost");
    }
}
