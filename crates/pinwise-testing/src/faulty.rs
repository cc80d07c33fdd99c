//! A provider that wraps `soft`, refuses what it is told to, and keeps its own record of what
//! exists.

use std::{
    any::Any,
    collections::{HashMap, VecDeque},
    io,
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::fd::BorrowedFd,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use pinwise_base::sync::lock;
use pinwise_verbs::*;
use rustix::param::page_size;
use slab::Slab;

/// What the device is told to refuse, and its record.
#[derive(Debug, Default)]
pub struct State {
    /// Of 256 registrations, windows and queues, about this many are refused.
    pub failure_rate: u8,
    /// Decides which.
    pub seed: u64,
    /// Regions beyond this many are refused.
    pub max_regions: Option<usize>,
    /// Deeper send queues are refused.
    pub max_send_depth: Option<u32>,
    /// Deregistering fails.
    pub keeps_regions: bool,
    /// A device that is made from now on has these features beside `soft`'s. With
    /// [`Features::UNBOUNDED_WINDOWS`] a window opens its whole region, as on rxe.
    pub extra_features: Features,
    /// Every window is given this key, as when a card's keys come round again. It stands for the
    /// real key of the latest binding.
    pub repeated_key: Option<u32>,
    /// Its one GID, so that a set of such devices can tell which has an address.
    pub address: Option<IpAddr>,
    /// The whole device has failed.
    pub breakdown: Option<Breakdown>,
    /// What silently goes wrong with requests that it accepts.
    pub damage: Option<Damage>,

    /// How often it has refused.
    pub refusals: usize,
    /// Whole pages, and the peers' rights to the exact bytes.
    pub regions: Slab<(Range<usize>, Range<usize>, Access)>,
    /// The most distinct bytes that were ever registered at once.
    pub peak: usize,
    /// The windows that exist.
    pub windows: usize,
    /// The addresses that the latest binding of a window opened.
    pub latest_window: Range<usize>,
    /// The real key of that binding.
    latest_key: u32,
    /// The queues that exist.
    pub queues: usize,
    /// The most requests that were ever in one send queue.
    pub fullest: usize,
}

/// How a device that has failed shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breakdown {
    /// Each engine reports [`DeviceEvent::Fatal`] once.
    Announced,
    /// Making progress fails with `EIO`.
    Silent,
}

/// A fault of a data path, which no call reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// Each write lands one byte further on.
    ShiftsWrites,
    /// Nothing that is posted to a send queue runs or completes.
    LosesRequests,
}

impl State {
    fn allow(&mut self, what: &str, has_room: bool) -> Result<()> {
        // A linear congruential generator, whose high bits are the good ones. A seed repeats a run.
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        if has_room && (self.seed >> 56) as u8 >= self.failure_rate {
            return Ok(());
        }
        self.refusals += 1;
        let cause = io::Error::from_raw_os_error(libc::ENOMEM);
        Err(Error::os(format_args!("cannot make {what}"), cause).with_kind(ErrorKind::DeviceLimit))
    }

    /// As the kernel counts pinned pages: once for each registration.
    pub fn registered(&self) -> usize {
        self.regions.iter().map(|(_, (pages, ..))| pages.len()).sum()
    }

    fn distinct(&self) -> usize {
        let mut all: Vec<_> = self.regions.iter().map(|(_, (pages, ..))| pages.clone()).collect();
        all.sort_by_key(|pages| pages.start);
        let mut sum = 0;
        let mut end = 0;
        for pages in all {
            // Pages below `end` were counted with an earlier region.
            sum += (pages.start.max(end)..pages.end).len();
            end = end.max(pages.end);
        }
        sum
    }
}

fn shift_write(mut request: SendRequest) -> SendRequest {
    if let Op::Write(target) = &mut request.op {
        target.address += 1;
    }
    request
}

/// The controls of a faulty device. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Mutex<State>>);

impl Faults {
    /// Locks them.
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// A device that states `max_queue_depth`, whatever it then grants.
    pub fn device(&self, max_queue_depth: u32) -> Arc<dyn Device> {
        let inner = pinwise_iwarp::open().unwrap();
        let mut capabilities = inner.capabilities().clone();
        capabilities.max_queue_depth = max_queue_depth;
        capabilities.features |= self.state().extra_features;
        Arc::new(FaultyDevice { inner, capabilities, faults: self.clone() })
    }
}

#[derive(Debug)]
struct FaultyDevice {
    inner: Arc<dyn Device>,
    capabilities: Capabilities,
    faults: Faults,
}

// SAFETY: here and below, each call either fails with no effect or is `soft`'s.
unsafe impl Device for FaultyDevice {
    forward! {
        fn info(&self) -> &DeviceInfo;
        fn port(&self, number: u8) -> Result<Port>;
        fn queue_bytes(&self, queue: QueueShape) -> usize;
    }

    fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        match self.faults.state().address {
            Some(ip) => Ok(vec![GidEntry::new(0, ip.into(), GidKind::Iwarp, None)]),
            None => self.inner.gids(port),
        }
    }

    fn is_lost(&self) -> bool {
        self.faults.state().breakdown == Some(Breakdown::Announced)
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn create_domain(&self) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(FaultyDomain {
            inner: self.inner.create_domain()?,
            faults: self.faults.clone(),
        }))
    }

    fn create_engine(&self) -> Result<Box<dyn Engine>> {
        let inner = self.inner.create_engine()?;
        let faults = self.faults.clone();
        Ok(Box::new(FaultyEngine {
            inner,
            faults,
            queues: 0,
            sends: HashMap::new(),
            announced: false,
        }))
    }
}

#[derive(Debug)]
struct FaultyDomain {
    inner: Arc<dyn Domain>,
    faults: Faults,
}

fn unwrap_domain(domain: &Arc<dyn Domain>) -> &Arc<dyn Domain> {
    &(&**domain as &dyn Any).downcast_ref::<FaultyDomain>().unwrap().inner
}

// SAFETY: see above.
unsafe impl Domain for FaultyDomain {
    unsafe fn register(
        &self,
        source: Source<'_>,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Box<dyn Region>> {
        let Source::Address { start, .. } = source else { panic!("the model uses no dma-buf") };
        let mut state = self.faults.state();
        let has_room = state.max_regions.is_none_or(|most| state.regions.len() < most);
        state.allow("a region", has_room)?;
        // SAFETY: the caller's promise.
        let inner = unsafe { self.inner.register(source, len, options)? };
        let bytes = start.addr().get()..start.addr().get() + len;
        let page = page_size();
        let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
        let index = Some(state.regions.insert((pages, bytes, options.access)));
        state.peak = state.peak.max(state.distinct());
        Ok(Box::new(FaultyRegion { inner, index, faults: self.faults.clone() }))
    }

    fn create_window(&self, kind: WindowKind) -> Result<Box<dyn Window>> {
        self.faults.state().allow("a window", true)?;
        let inner = self.inner.create_window(kind)?;
        self.faults.state().windows += 1;
        Ok(Box::new(FaultyWindow { inner, faults: self.faults.clone() }))
    }
}

#[derive(Debug)]
struct FaultyRegion {
    inner: Box<dyn Region>,
    index: Option<usize>,
    faults: Faults,
}

impl FaultyRegion {
    fn remove_record(&mut self) {
        let Some(index) = self.index.take() else { return };
        let (pages, ..) = self.faults.state().regions.remove(index);
        let start = std::ptr::without_provenance_mut(pages.start);
        // SAFETY: this changes nothing, and fails where nothing is mapped.
        let status = unsafe { libc::msync(start, pages.len(), libc::MS_ASYNC) };
        assert_eq!(status, 0, "memory was unmapped while it was registered");
    }
}

// SAFETY: see above.
unsafe impl Region for FaultyRegion {
    forward! { fn keys(&self) -> RegionKeys; }

    fn deregister(&mut self) -> Result<()> {
        if self.faults.state().keeps_regions {
            return Err(Error::new(ErrorKind::System, "the device will not let go"));
        }
        self.inner.deregister().inspect(|()| self.remove_record())
    }
}

impl Drop for FaultyRegion {
    fn drop(&mut self) {
        self.remove_record();
    }
}

#[derive(Debug)]
struct FaultyWindow {
    inner: Box<dyn Window>,
    faults: Faults,
}

// SAFETY: see above.
unsafe impl Window for FaultyWindow {
    forward! { fn kind(&self) -> WindowKind; }
    forward! { fn deallocate(&mut self) -> Result<()>; }
}

impl Drop for FaultyWindow {
    fn drop(&mut self) {
        self.faults.state().windows -= 1;
    }
}

/// A send queue's slots, which are free again once a completion at or after them is polled.
#[derive(Debug)]
struct SendQueue {
    number: u32,
    depth: u32,
    ids: VecDeque<u64>,
}

#[derive(Debug)]
struct FaultyEngine {
    inner: Box<dyn Engine>,
    faults: Faults,
    queues: usize,
    sends: HashMap<QpId, SendQueue>,
    announced: bool,
}

impl FaultyEngine {
    fn create<T>(
        &mut self,
        has_room: bool,
        make: impl FnOnce(&mut dyn Engine) -> Result<T>,
    ) -> Result<T> {
        self.faults.state().allow("a queue", has_room)?;
        let made = make(&mut *self.inner)?;
        self.queues += 1;
        self.faults.state().queues += 1;
        Ok(made)
    }

    fn destroyed(&mut self) {
        self.queues -= 1;
        self.faults.state().queues -= 1;
    }

    fn occupy(&mut self, qp: QpId, ids: impl IntoIterator<Item = u64>) {
        let queue = self.sends.get_mut(&qp).unwrap();
        queue.ids.extend(ids);
        assert!(queue.ids.len() <= queue.depth as usize, "a send queue was overrun");
        let mut state = self.faults.state();
        state.fullest = state.fullest.max(queue.ids.len());
    }
}

impl Drop for FaultyEngine {
    fn drop(&mut self) {
        self.faults.state().queues -= self.queues;
    }
}

// SAFETY: see above.
unsafe impl Engine for FaultyEngine {
    forward! {
        fn flush(&mut self);
        fn take_ran_dry(&mut self, srq: SrqId) -> bool;
        fn arm(&mut self, wake: Wake) -> Result<Option<Instant>>;
        fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)>;
        fn close_listener(&mut self, listener: ListenerId);
        fn connect(&mut self, qp: QpId, source: Option<SocketAddr>, peer: SocketAddr, data: &[u8], options: &ConnectOptions) -> Result<()>;
        fn accept(&mut self, request: Box<dyn Request>, qp: QpId, data: &[u8], options: &ConnectOptions) -> Result<()>;
        fn local_address(&mut self, qp: QpId, path: &Path) -> Result<(Address, Option<GidEntry>)>;
        fn connect_direct(&mut self, qp: QpId, peer: &Address, options: &ConnectOptions) -> Result<()>;
        fn disconnect(&mut self, qp: QpId);
    }
    forward! {
        fn descriptor(&self) -> BorrowedFd<'_>;
        fn endpoints(&self, qp: QpId) -> Endpoints;
    }

    fn progress(&mut self) -> Result<()> {
        if self.faults.state().breakdown == Some(Breakdown::Silent) {
            return Err(Error::os(
                "cannot poll the device",
                io::Error::from_raw_os_error(libc::EIO),
            ));
        }
        self.inner.progress()
    }

    fn next_event(&mut self) -> Option<Event> {
        if !self.announced && self.faults.state().breakdown == Some(Breakdown::Announced) {
            self.announced = true;
            return Some(Event::Device(DeviceEvent::Fatal));
        }
        self.inner.next_event()
    }

    fn create_cq(&mut self, entries: u32, vector: u32) -> Result<Cq> {
        self.create(true, |soft| soft.create_cq(entries, vector))
    }

    fn destroy_cq(&mut self, cq: CqId) -> Result<()> {
        self.inner.destroy_cq(cq).inspect(|()| self.destroyed())
    }

    fn create_srq(&mut self, domain: &Arc<dyn Domain>, depth: u32, segments: u32) -> Result<Srq> {
        self.create(true, |soft| soft.create_srq(unwrap_domain(domain), depth, segments))
    }

    fn destroy_srq(&mut self, srq: SrqId) -> Result<()> {
        self.inner.destroy_srq(srq).inspect(|()| self.destroyed())
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<Qp> {
        let spec = QpSpec { domain: unwrap_domain(&spec.domain).clone(), ..spec.clone() };
        let has_room =
            self.faults.state().max_send_depth.is_none_or(|most| spec.send_depth <= most);
        let qp = self.create(has_room, |soft| soft.create_qp(&spec))?;
        let queue = SendQueue { number: qp.number, depth: spec.send_depth, ids: VecDeque::new() };
        self.sends.insert(qp.id, queue);
        Ok(qp)
    }

    fn destroy_qp(&mut self, qp: QpId) -> Result<()> {
        self.sends.remove(&qp);
        self.inner.destroy_qp(qp).inspect(|()| self.destroyed())
    }

    unsafe fn post_send(
        &mut self,
        qp: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()> {
        self.occupy(qp, requests.iter().map(|request| request.id));
        let state = self.faults.state();
        let mut renamed = Vec::new();
        if let Some(repeated) = state.repeated_key {
            renamed.extend_from_slice(requests);
            for request in &mut renamed {
                if let Op::SendInvalidate(key)
                | Op::LocalInvalidate(key)
                | Op::Read(Target { key, .. })
                | Op::Write(Target { key, .. }) = &mut request.op
                    && *key == repeated
                {
                    *key = state.latest_key;
                }
            }
        }
        let requests = if state.repeated_key.is_some() { &renamed } else { requests };
        let damage = state.damage;
        drop(state);
        let shifted: Vec<_>;
        let requests = match damage {
            None => requests,
            Some(Damage::LosesRequests) => return Ok(()),
            Some(Damage::ShiftsWrites) => {
                shifted = requests.iter().copied().map(shift_write).collect();
                &shifted
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.inner.post_send(qp, requests, segments) }
    }

    unsafe fn post_recv(
        &mut self,
        qp: QpId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.post_recv(qp, requests, segments) }
    }

    unsafe fn post_shared_recv(
        &mut self,
        srq: SrqId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.post_shared_recv(srq, requests, segments) }
    }

    unsafe fn bind(
        &mut self,
        qp: QpId,
        id: u64,
        flags: SendFlags,
        window: &mut dyn Window,
        binding: &Binding<'_>,
    ) -> Result<u32> {
        self.occupy(qp, [id]);
        let window = &mut *(window as &mut dyn Any).downcast_mut::<FaultyWindow>().unwrap().inner;
        let region = (binding.region as &dyn Any).downcast_ref::<FaultyRegion>().unwrap();
        let mut binding = Binding { region: &*region.inner, ..*binding };
        let mut state = self.faults.state();
        let (_, bytes, _) = state.regions[region.index.unwrap()].clone();
        if state.extra_features.contains(Features::UNBOUNDED_WINDOWS) && binding.len > 0 {
            binding.offset = 0;
            binding.len = bytes.len() as u64;
        }
        let start = bytes.start + binding.offset as usize;
        state.latest_window = start..start + binding.len as usize;
        // SAFETY: the caller's promise, which with that feature covers the whole region.
        state.latest_key = unsafe { self.inner.bind(qp, id, flags, window, &binding)? };
        Ok(state.repeated_key.unwrap_or(state.latest_key))
    }

    fn poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        let count = self.inner.poll(cq, out)?;
        let repeated_key = self.faults.state().repeated_key;
        for completion in &mut out[..count] {
            if let (Extra::Invalidated(key), Some(repeated)) = (&mut completion.extra, repeated_key)
            {
                *key = repeated;
            }
            let queue = self.sends.values_mut().find(|queue| queue.number == completion.qp_number);
            if let Some(SendQueue { ids, .. }) = queue
                && let Some(last) = ids.iter().position(|&id| id == completion.id)
            {
                ids.drain(..=last);
            }
        }
        Ok(count)
    }
}
