//! One connection and one registered buffer, with calls that wait.

use std::{
    net::SocketAddr,
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise_verbs::{
    Access, Binding, Completion, ConnectOptions, CqId, Device, Domain, Engine, Error, ErrorKind,
    Event, Inline, Op, QpId, QpKind, QpSpec, RecvRequest, Region, RegionOptions, Result, Segment,
    SendFlags, SendRequest, Source, Status, Target, Wake, Window,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The longest wait. The other end may still be booting under emulation.
const TIMEOUT: Duration = Duration::from_secs(120);
const BUFFER_BYTES: usize = 8 << 20;

pub(crate) struct Connection {
    engine: Box<dyn Engine>,
    region: Box<dyn Region>,
    pub(crate) domain: Arc<dyn Domain>,
    buffer: NonNull<u8>,
    /// Where sends complete, and where receives do.
    cqs: [CqId; 2],
    qp: Option<QpId>,
    address: SocketAddr,
    pub(crate) listens: bool,
    /// The start of the peer's buffer, if its private data named one.
    peer: Target,
    /// Requests for the next connection that came while the last was still open.
    early: Vec<Event>,
}

impl Connection {
    pub(crate) fn new(device: &dyn Device, address: SocketAddr, listens: bool) -> Result<Self> {
        let domain = device.create_domain()?;
        let mut engine = device.create_engine()?;
        let cqs = [engine.create_cq(256, 0)?.id, engine.create_cq(256, 0)?.id];
        let buffer = NonNull::from(vec![0u64; BUFFER_BYTES / 8].leak()).cast();
        let soft = device.info().name == pinwise_iwarp::NAME;
        let access = if soft { Access::all() } else { Access::READ | Access::WRITE };
        let options = RegionOptions { access, bindable: soft, ..RegionOptions::default() };
        let source = Source::Address { start: buffer, host_accessible: true };
        // SAFETY: the buffer is never freed, and is reached only by copies.
        let region = unsafe { domain.register(source, BUFFER_BYTES, &options) }?;
        if listens {
            engine.listen(address)?;
            println!("listening");
        }
        Ok(Self {
            engine,
            region,
            domain,
            buffer,
            cqs,
            qp: None,
            address,
            listens,
            peer: Target::default(),
            early: Vec::new(),
        })
    }

    fn qp(&self) -> QpId {
        self.qp.expect("a queue pair has been prepared")
    }

    fn wait<T>(&mut self, mut step: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            self.engine.progress()?;
            let wake = self.engine.arm(Wake::Any)?.map_or(deadline, |at| at.min(deadline));
            if let Some(value) = step(self)? {
                return Ok(value);
            }
            let limit = Timespec::try_from(wake.saturating_duration_since(Instant::now())).ok();
            let descriptor = self.engine.descriptor();
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], limit.as_ref())
                .map_err(|cause| Error::os("cannot sleep", cause))?;
        }
        Err(Error::new(ErrorKind::TimedOut, "gave up waiting for the peer"))
    }

    fn event(&mut self) -> Result<Event> {
        self.wait(|connection| {
            while let Some(event) = connection.engine.next_event() {
                match event {
                    Event::Request { .. } => connection.early.push(event),
                    Event::Device(_) => {}
                    other => return Ok(Some(other)),
                }
            }
            Ok(None)
        })
    }

    /// Replaces the queue pair with a new one, which takes receives.
    pub(crate) fn prepare(&mut self) -> Result<()> {
        if let Some(qp) = self.qp.take() {
            self.engine.destroy_qp(qp)?;
        }
        for cq in self.cqs {
            while self.engine.poll(cq, &mut [Completion::default()])? > 0 {}
        }
        let spec = QpSpec {
            domain: Arc::clone(&self.domain),
            kind: QpKind::Reliable,
            port: 1,
            send_cq: self.cqs[0],
            recv_cq: self.cqs[1],
            srq: None,
            send_depth: 64,
            recv_depth: 64,
            send_segments: 1,
            recv_segments: 1,
            inline: Inline::UpTo(0),
            old_post_send: false,
        };
        self.qp = Some(self.engine.create_qp(&spec)?.id);
        Ok(())
    }

    /// Connects or accepts, with the place of this end's buffer as private data.
    pub(crate) fn establish(&mut self, crc: bool) -> Result<()> {
        let connect_timeout = TIMEOUT;
        let peer_timeout = TIMEOUT;
        let options = ConnectOptions { crc, connect_timeout, peer_timeout, ..Default::default() };
        let own = descriptor(self.local(0), 0);
        let mut theirs = Vec::new();
        if self.listens {
            let (request, data) = self.wait(|connection| {
                let next = || connection.early.pop().or_else(|| connection.engine.next_event());
                Ok(std::iter::from_fn(next).find_map(|event| match event {
                    Event::Request { request, data, .. } => Some((request, data)),
                    _ => None,
                }))
            })?;
            theirs = data;
            self.engine.accept(request, self.qp(), &own, &options)?;
        } else {
            self.engine.connect(self.qp(), None, self.address, &own, &options)?;
        }
        match self.event()? {
            Event::Established { data, .. } if !self.listens => theirs = data,
            Event::Closed { cause, .. } => return Err(cause),
            _ => {}
        }
        self.peer = parse_descriptor(&theirs).unwrap_or_default().0;
        Ok(())
    }

    /// Waits for the connection to end, and returns why it did.
    pub(crate) fn closed(&mut self) -> Result<Error> {
        match self.event()? {
            Event::Closed { cause, .. } => Ok(cause),
            other => {
                Err(Error::protocol(format!("expected the connection to close, not {other:?}")))
            }
        }
    }

    pub(crate) fn disconnect(&mut self) -> Result<()> {
        self.engine.disconnect(self.qp());
        self.closed().map(drop)
    }

    pub(crate) fn local(&self, offset: usize) -> Target {
        let keys = self.region.keys();
        Target { address: keys.remote_address + offset as u64, key: keys.remote_key }
    }

    pub(crate) fn remote(&self, offset: usize) -> Target {
        Target { address: self.peer.address + offset as u64, key: self.peer.key }
    }

    pub(crate) fn store(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= BUFFER_BYTES);
        // SAFETY: the range is within the buffer.
        unsafe { self.buffer.add(offset).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub(crate) fn load(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= BUFFER_BYTES);
        let mut bytes = vec![0; len];
        // SAFETY: the range is within the buffer.
        unsafe { self.buffer.add(offset).as_ptr().copy_to(bytes.as_mut_ptr(), len) };
        bytes
    }

    fn segments(&self, offset: usize, len: usize) -> Vec<Segment> {
        assert!(offset + len <= BUFFER_BYTES);
        let keys = self.region.keys();
        let address = keys.local_address + offset as u64;
        (len > 0)
            .then_some(Segment { address, len: len as u32, key: keys.local_key })
            .into_iter()
            .collect()
    }

    pub(crate) fn post_recv(&mut self, offset: usize, len: usize) -> Result<()> {
        let segments = self.segments(offset, len);
        let request = RecvRequest { id: 0, segments: segments.len() as u16 };
        // SAFETY: the segment is registered for good, and the steps post far less than the depth.
        unsafe { self.engine.post_recv(self.qp(), &[request], &segments) }
    }

    fn completion(&mut self, cq: CqId) -> Result<Completion> {
        let mut out = [Completion::default()];
        self.wait(|connection| Ok((connection.engine.poll(cq, &mut out)? == 1).then_some(out[0])))
    }

    /// Posts one request, and returns how it ended.
    pub(crate) fn attempt(
        &mut self,
        op: Op,
        flags: SendFlags,
        range: (usize, usize),
    ) -> Result<Status> {
        let segments = self.segments(range.0, range.1);
        let flags = flags | SendFlags::SIGNALLED;
        let request = SendRequest { id: 0, op, flags, segments: segments.len() as u16 };
        // SAFETY: the segment is registered for good, and this is the only request outstanding.
        unsafe { self.engine.post_send(self.qp(), &[request], &segments) }?;
        Ok(self.completion(self.cqs[0])?.status)
    }

    fn require_success(&mut self, status: Status) -> Result<()> {
        if status == Status::Success { Ok(()) } else { Err(self.closed()?.context(status)) }
    }

    pub(crate) fn run(&mut self, op: Op, offset: usize, len: usize) -> Result<()> {
        let status = self.attempt(op, SendFlags::empty(), (offset, len))?;
        self.require_success(status)
    }

    pub(crate) fn receive(&mut self) -> Result<Completion> {
        let done = self.completion(self.cqs[1])?;
        self.require_success(done.status).map(|()| done)
    }

    /// The next receive's completion, or `None` once the connection has ended.
    pub(crate) fn receive_until_closed(&mut self) -> Result<Option<Completion>> {
        let mut out = [Completion::default()];
        self.wait(|connection| {
            Ok(match connection.engine.poll(connection.cqs[1], &mut out)? {
                1 => Some(Some(out[0]).filter(|done| done.status == Status::Success)),
                _ => None,
            })
        })
    }

    /// Binds a window to the start of the buffer, and returns its key.
    pub(crate) fn bind(&mut self, window: &mut dyn Window) -> Result<u32> {
        let binding = Binding { region: &*self.region, offset: 0, len: 64, access: Access::READ };
        // SAFETY: the window and the region are of this domain, and outlive the wait below.
        let key =
            unsafe { self.engine.bind(self.qp(), 0, SendFlags::SIGNALLED, window, &binding) }?;
        let status = self.completion(self.cqs[0])?.status;
        self.require_success(status).map(|()| key)
    }
}

/// A range as `rping` describes it: address, key and length, big-endian.
pub(crate) fn descriptor(target: Target, len: u32) -> Vec<u8> {
    [&target.address.to_be_bytes()[..], &target.key.to_be_bytes(), &len.to_be_bytes()].concat()
}

pub(crate) fn parse_descriptor(bytes: &[u8]) -> Option<(Target, usize)> {
    let whole = u128::from_be_bytes(*bytes.first_chunk()?);
    Some((
        Target { address: (whole >> 64) as u64, key: (whole >> 32) as u32 },
        whole as u32 as usize,
    ))
}
