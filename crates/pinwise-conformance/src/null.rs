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
    #[inline]
    fn complete(&mut self, ids: impl Iterator<Item = u64>) {
        for id in ids {
            self.ids[self.len] = id;
            self.len += 1;
        }
    }
}

struct NullEngine<W> {
    watch: W,
    queues: Vec<Queue>,
    /// Each queue pair's completion queues, for sends and for receives.
    pairs: Vec<[CqId; 2]>,
    events: VecDeque<Event>,
    descriptor: OwnedFd,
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
        (self.watch)(Call::Create(spec.port));
        self.pairs.push([spec.send_cq, spec.recv_cq]);
        Ok(Qp { id: QpId(number), number, sizes })
    }

    fn destroy_qp(&mut self, _: QpId) -> Result<()> {
        Ok(())
    }

    unsafe fn post_send(&mut self, qp: QpId, list: &[SendRequest], _: &[Segment]) -> Result<()> {
        (self.watch)(Call::Send(list.len()));
        let signalled = list.iter().filter(|request| request.flags.contains(SendFlags::SIGNALLED));
        let [cq, _] = self.pairs[qp.0 as usize];
        self.queues[cq.0 as usize].complete(signalled.map(|request| request.id));
        Ok(())
    }

    unsafe fn post_recv(&mut self, qp: QpId, list: &[RecvRequest], _: &[Segment]) -> Result<()> {
        (self.watch)(Call::Receive(list.len()));
        let [_, cq] = self.pairs[qp.0 as usize];
        self.queues[cq.0 as usize].complete(list.iter().map(|request| request.id));
        Ok(())
    }

    unsafe fn post_shared_recv(
        &mut self,
        _: SrqId,
        list: &[RecvRequest],
        _: &[Segment],
    ) -> Result<()> {
        (self.watch)(Call::SharedReceive(list.len()));
        let [_, cq] = self.pairs[0];
        self.queues[cq.0 as usize].complete(list.iter().map(|request| request.id));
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

    fn poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        let queue = &mut self.queues[cq.0 as usize];
        let count = queue.len.min(out.len());
        for (completion, &id) in out.iter_mut().zip(&queue.ids[..count]) {
            completion.id = id;
            completion.status = Status::Success;
        }
        queue.ids.copy_within(count..queue.len, 0);
        queue.len -= count;
        Ok(count)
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
        Ok((Address::new(1, None, qp.0, 0), None))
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
