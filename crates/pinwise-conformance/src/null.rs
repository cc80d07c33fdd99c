//! A card that moves nothing: a signalled request, or a receive, completes as it is posted. It
//! serves to count what the layers above cost, and to see what they ask of a device.

use std::{
    collections::VecDeque,
    fmt,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Instant,
};

use pinwise_verbs::*;
use rustix::event::epoll;

fn unsupported<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Unsupported, "the null device only connects directly, and posts"))
}

/// What the device was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// To make a queue pair on this port.
    Create(u8),
    /// To register memory that is paged on demand.
    RegisterOnDemand,
    /// To connect a queue pair with the partition key of this index.
    Partition(u16),
    /// To post a list of this many requests.
    Send(usize),
    /// To post a list of this many receives.
    Receive(usize),
    /// The same, on a shared queue.
    SharedReceive(usize),
    /// To prepare for a sleep.
    Arm,
}

/// The device, which has two ports. All that a shared queue receives is for the first queue pair.
pub struct NullDevice<W> {
    watch: W,
    info: DeviceInfo,
    limits: Capabilities,
}

impl<W> fmt::Debug for NullDevice<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("the null device")
    }
}

impl<W: Fn(Call)> NullDevice<W> {
    /// One that shows each call to `watch`.
    pub fn new(watch: W) -> Self {
        let mut info = DeviceInfo::default();
        let mut limits = Capabilities::default();
        info.name = "null".into();
        info.transport = Transport::InfiniBand;
        info.ports = 2;
        limits.features = Features::DIRECT_CONNECT
            | Features::ATOMICS
            | Features::ON_DEMAND_PAGING
            | Features::RNR_RETRY
            | Features::SHARED_RECEIVES;
        for limit in [
            &mut limits.max_queue_pairs,
            &mut limits.max_queue_depth,
            &mut limits.max_completion_queues,
            &mut limits.max_completion_entries,
            &mut limits.max_shared_receives,
            &mut limits.max_shared_segments,
            &mut limits.max_regions,
            &mut limits.max_domains,
            &mut limits.max_message_bytes,
        ] {
            *limit = 1 << 20;
        }
        limits.max_segments = 1;
        limits.max_receive_segments = 1;
        limits.max_read_segments = 1;
        limits.completion_vectors = 1;
        limits.max_initiator_depth = 16;
        limits.max_responder_depth = 16;
        limits.max_region_bytes = u64::MAX;
        Self { watch, info, limits }
    }
}

// SAFETY: nothing that it makes ever touches the caller's memory.
unsafe impl<W: Fn(Call) + Clone + Send + Sync + 'static> Device for NullDevice<W> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn capabilities(&self) -> &Capabilities {
        &self.limits
    }

    fn port(&self, number: u8) -> Result<Port> {
        let mut port = Port::default();
        port.number = number;
        port.state = PortState::Active;
        port.link = LinkLayer::InfiniBand;
        Ok(port)
    }

    fn gids(&self, _: u8) -> Result<Vec<GidEntry>> {
        Ok(Vec::new())
    }

    fn queue_bytes(&self, queue: QueueShape) -> usize {
        queue.ring_bytes(rustix::param::page_size())
    }

    fn create_domain(&self) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(NullDomain(self.watch.clone())))
    }

    fn create_engine(&self) -> Result<Box<dyn Engine>> {
        // A worker adds descriptors of its own to this one.
        let descriptor = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|cause| Error::os("cannot make an epoll instance", cause))?;
        Ok(Box::new(NullEngine {
            watch: self.watch.clone(),
            queues: Vec::new(),
            pairs: Vec::new(),
            events: VecDeque::new(),
            descriptor,
        }))
    }
}

struct NullDomain<W>(W);

impl<W> fmt::Debug for NullDomain<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("a domain of the null device")
    }
}

// SAFETY: it keeps no address, so it can touch no memory.
unsafe impl<W: Fn(Call) + Send + Sync + 'static> Domain for NullDomain<W> {
    unsafe fn register(
        &self,
        _: Source<'_>,
        _: usize,
        options: &RegionOptions,
    ) -> Result<Box<dyn Region>> {
        if options.on_demand {
            (self.0)(Call::RegisterOnDemand);
        }
        Ok(Box::new(Nothing))
    }

    fn create_window(&self, _: WindowKind) -> Result<Box<dyn Window>> {
        unsupported()
    }
}

#[derive(Debug)]
struct Nothing;

// SAFETY: as for the domain.
unsafe impl Region for Nothing {
    fn keys(&self) -> RegionKeys {
        RegionKeys { local_key: 1, local_address: 0, remote_key: 1, remote_address: 0 }
    }

    fn deregister(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A completion queue: the first `len` ids are of requests that have completed.
#[derive(Debug)]
struct Queue {
    ids: Box<[u64]>,
    len: usize,
}

impl Queue {
    #[inline(always)]
    fn complete(&mut self, id: u64) {
        self.ids[self.len] = id;
        self.len += 1;
    }

    /// Completes those of `list` for which `id` gives one.
    #[inline(never)]
    fn complete_all<T>(&mut self, list: &[T], id: impl Fn(&T) -> Option<u64>) {
        let room = &mut self.ids[self.len..][..list.len()];
        let mut count = 0;
        for request in list {
            if let Some(id) = id(request) {
                room[count] = id;
                count += 1;
            }
        }
        self.len += count;
    }

    #[inline(never)]
    fn take_all(&mut self, out: &mut [Completion]) -> usize {
        let count = self.len.min(out.len());
        for (completion, &id) in out.iter_mut().zip(&self.ids[..count]) {
            completion.id = id;
            completion.status = Status::Success;
        }
        self.ids.copy_within(count..self.len, 0);
        self.len -= count;
        count
    }
}

struct NullEngine<W> {
    watch: W,
    queues: Vec<Queue>,
    pairs: Vec<QpId>,
    events: VecDeque<Event>,
    descriptor: OwnedFd,
}

/// A queue pair's id has its number, and below that a byte for each of its completion queues.
const SENDS: u32 = 0;
const RECEIVES: u32 = 8;
const NUMBER: u32 = 16;

impl<W> NullEngine<W> {
    #[inline(always)]
    fn queue(&mut self, qp: QpId, which: u32) -> &mut Queue {
        &mut self.queues[usize::from((qp.0 >> which) as u8)]
    }
}

impl<W> fmt::Debug for NullEngine<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("an engine of the null device")
    }
}

// SAFETY: it touches no segment, and completes each signalled request once and in order.
unsafe impl<W: Fn(Call) + Send> Engine for NullEngine<W> {
    fn create_cq(&mut self, entries: u32, _: u32) -> Result<Cq> {
        self.queues.push(Queue { ids: vec![0; entries as usize].into(), len: 0 });
        Ok(Cq { id: CqId(self.queues.len() as u32 - 1), entries })
    }

    fn destroy_cq(&mut self, _: CqId) -> Result<()> {
        Ok(())
    }

    fn create_srq(&mut self, _: &Arc<dyn Domain>, depth: u32, segments: u32) -> Result<Srq> {
        Ok(Srq { id: SrqId(0), depth, segments })
    }

    fn destroy_srq(&mut self, _: SrqId) -> Result<()> {
        Ok(())
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<Qp> {
        let number = self.pairs.len() as u32;
        let mut sizes = QpSizes::default();
        sizes.send_depth = spec.send_depth;
        sizes.send_segments = spec.send_segments;
        sizes.recv_depth = spec.recv_depth;
        sizes.recv_segments = spec.recv_segments;
        sizes.inline = spec.inline.bytes();
        (self.watch)(Call::Create(spec.port));
        assert!(self.queues.len() <= 256 && number < 1 << 16, "the ids would not fit");
        let id = QpId(number << NUMBER | spec.recv_cq.0 << RECEIVES | spec.send_cq.0 << SENDS);
        self.pairs.push(id);
        Ok(Qp { id, number, sizes })
    }

    fn destroy_qp(&mut self, _: QpId) -> Result<()> {
        Ok(())
    }

    unsafe fn post_send(&mut self, qp: QpId, list: &[SendRequest], _: &[Segment]) -> Result<()> {
        (self.watch)(Call::Send(list.len()));
        let is_signalled = |request: &SendRequest| request.flags.contains(SendFlags::SIGNALLED);
        match list {
            [request] if is_signalled(request) => self.queue(qp, SENDS).complete(request.id),
            [_] => {}
            _ => self.queue(qp, SENDS).complete_all(list, |it| is_signalled(it).then_some(it.id)),
        }
        Ok(())
    }

    unsafe fn post_recv(&mut self, qp: QpId, list: &[RecvRequest], _: &[Segment]) -> Result<()> {
        (self.watch)(Call::Receive(list.len()));
        match list {
            [request] => self.queue(qp, RECEIVES).complete(request.id),
            _ => self.queue(qp, RECEIVES).complete_all(list, |request| Some(request.id)),
        }
        Ok(())
    }

    unsafe fn post_shared_recv(
        &mut self,
        _: SrqId,
        list: &[RecvRequest],
        _: &[Segment],
    ) -> Result<()> {
        (self.watch)(Call::SharedReceive(list.len()));
        self.queue(self.pairs[0], RECEIVES).complete_all(list, |request| Some(request.id));
        Ok(())
    }

    unsafe fn bind(
        &mut self,
        _: QpId,
        _: u64,
        _: SendFlags,
        _: &mut dyn Window,
        _: &Binding<'_>,
    ) -> Result<u32> {
        unsupported()
    }

    fn flush(&mut self) {}

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        let queue = &mut self.queues[cq.0 as usize];
        // As on a card, a single completion is spared the set-up of a loop.
        if let (1, [completion, ..]) = (queue.len, &mut *out) {
            completion.id = queue.ids[0];
            completion.status = Status::Success;
            queue.len = 0;
            return Ok(1);
        }
        Ok(queue.take_all(out))
    }

    fn progress_and_poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        self.poll(cq, out)
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn arm(&mut self, _: Wake) -> Result<Option<Instant>> {
        (self.watch)(Call::Arm);
        Ok(None)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    fn listen(&mut self, _: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        unsupported()
    }

    fn close_listener(&mut self, _: ListenerId) {}

    fn connect(
        &mut self,
        _: QpId,
        _: Option<SocketAddr>,
        _: SocketAddr,
        _: &[u8],
        _: &ConnectOptions,
    ) -> Result<()> {
        unsupported()
    }

    fn accept(&mut self, _: Box<dyn Request>, _: QpId, _: &[u8], _: &ConnectOptions) -> Result<()> {
        unsupported()
    }

    fn local_address(&mut self, qp: QpId, _: &Path) -> Result<(Address, Option<GidEntry>)> {
        Ok((Address::new(1, None, qp.0 >> NUMBER, 0), None))
    }

    fn connect_direct(&mut self, qp: QpId, _: &Address, options: &ConnectOptions) -> Result<()> {
        if let Some(index) = options.pkey_index {
            (self.watch)(Call::Partition(index));
        }
        self.events.push_back(Event::Established { qp, data: Vec::new() });
        Ok(())
    }

    fn endpoints(&self, _: QpId) -> Endpoints {
        Endpoints::default()
    }

    fn disconnect(&mut self, qp: QpId) {
        let cause = Error::new(ErrorKind::Disconnected, "this end disconnected");
        self.events.push_back(Event::Closed { qp, cause, data: Vec::new() });
    }
}
