//! The provider that wraps another, states a [`Profile`]'s restriction and enforces it.

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    io::{self, Write},
    net::SocketAddr,
    ops::Range,
    os::fd::BorrowedFd,
    sync::{Arc, Mutex},
    time::Instant,
};

use pinwise_base::sync::lock;
use pinwise_verbs::*;

use super::Profile;

/// The addresses of a device's MRs that allow remote writes, by lkey.
type Writable = Arc<Mutex<HashMap<u32, Range<u64>>>>;

/// Ends the process unless a rule of the card `holds`.
fn enforce(holds: bool, breach: &str) {
    if !holds {
        // Past the capture of a test's output.
        let _ = writeln!(io::stderr(), "the restricted card was given {breach}");
        std::process::abort();
    }
}

#[derive(Debug)]
pub(super) struct RestrictedDevice {
    inner: Arc<dyn Device>,
    capabilities: Capabilities,
    profile: Option<Profile>,
    writable: Writable,
    pub(super) states_queue_bytes: bool,
}

impl RestrictedDevice {
    pub(super) fn new(inner: Arc<dyn Device>, profile: Option<Profile>) -> Self {
        let mut capabilities = inner.capabilities().clone();
        let features = &mut capabilities.features;
        match profile {
            None => {}
            Some(Profile::NoWindows) => {
                let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
                features.set(windows | Features::UNBOUNDED_WINDOWS, false);
            }
            Some(Profile::Type1Only) => features.set(Features::WINDOWS_TYPE_2, false),
            Some(Profile::NoInvalidation) => features.set(Features::SEND_INVALIDATE, false),
            Some(Profile::OneSegment) => {
                capabilities.max_segments = 1;
                capabilities.max_receive_segments = 1;
                capabilities.max_read_segments = 1;
                capabilities.max_shared_segments = 1;
            }
            Some(Profile::NoSharedReceives) => {
                features.set(Features::SHARED_RECEIVES | Features::LOSES_SHARED_RECEIVES, false);
                capabilities.max_shared_receives = 0;
                capabilities.max_shared_segments = 0;
            }
            Some(Profile::LostSharedReceives) => *features |= Features::LOSES_SHARED_RECEIVES,
            Some(Profile::WritableReadTargets) => *features |= Features::READS_NEED_REMOTE_WRITE,
        }
        let writable = Writable::default();
        Self { inner, capabilities, profile, writable, states_queue_bytes: true }
    }
}

// SAFETY: here and below, each call is the inner provider's, or fails with no effect. A completion
// that is swallowed is a shared receive's, on a device that says so.
unsafe impl Device for RestrictedDevice {
    forward! {
        fn info(&self) -> &DeviceInfo;
        fn port(&self, number: u8) -> Result<Port>;
        fn gids(&self, port: u8) -> Result<Vec<GidEntry>>;
        fn check_usable(&self) -> Result<()>;
        fn is_lost(&self) -> bool;
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn queue_bytes(&self, queue: QueueShape) -> usize {
        if self.states_queue_bytes { self.inner.queue_bytes(queue) } else { 0 }
    }

    fn create_domain(&self) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(RestrictedDomain {
            inner: self.inner.create_domain()?,
            features: self.capabilities.features,
            writable: self.writable.clone(),
        }))
    }

    fn create_engine(&self) -> Result<Box<dyn Engine>> {
        Ok(Box::new(RestrictedEngine {
            inner: self.inner.create_engine()?,
            name: self.info().name.clone(),
            capabilities: self.capabilities.clone(),
            writable: self.writable.clone(),
            shared_receives: (self.profile == Some(Profile::LostSharedReceives)).then(HashSet::new),
        }))
    }
}

#[derive(Debug)]
struct RestrictedDomain {
    inner: Arc<dyn Domain>,
    features: Features,
    writable: Writable,
}

fn unwrap_domain(domain: &Arc<dyn Domain>) -> &Arc<dyn Domain> {
    &(&**domain as &dyn Any).downcast_ref::<RestrictedDomain>().unwrap().inner
}

// SAFETY: see above.
unsafe impl Domain for RestrictedDomain {
    unsafe fn register(
        &self,
        source: Source<'_>,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Box<dyn Region>> {
        // SAFETY: the caller's promise.
        let inner = unsafe { self.inner.register(source, len, options)? };
        let RegionKeys { local_key, local_address, .. } = inner.keys();
        let listed_in = options.access.contains(Access::WRITE).then(|| self.writable.clone());
        if let Some(writable) = &listed_in {
            lock(writable).insert(local_key, local_address..local_address + len as u64);
        }
        Ok(Box::new(RestrictedRegion { inner, listed_in }))
    }

    fn create_window(&self, kind: WindowKind) -> Result<Box<dyn Window>> {
        let (feature, number) = match kind {
            WindowKind::Type1 => (Features::WINDOWS_TYPE_1, 1),
            WindowKind::Type2 => (Features::WINDOWS_TYPE_2, 2),
        };
        if !self.features.contains(feature) {
            let message = format!("the card does not support type-{number} memory windows");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.inner.create_window(kind)
    }
}

#[derive(Debug)]
struct RestrictedRegion {
    inner: Box<dyn Region>,
    listed_in: Option<Writable>,
}

impl RestrictedRegion {
    /// It comes before the deregistration, after which another MR may get the same key.
    fn unlist(&mut self) {
        if let Some(writable) = self.listed_in.take() {
            lock(&writable).remove(&self.inner.keys().local_key);
        }
    }
}

// SAFETY: see above.
unsafe impl Region for RestrictedRegion {
    forward! { fn keys(&self) -> RegionKeys; }

    fn deregister(&mut self) -> Result<()> {
        self.unlist();
        self.inner.deregister()
    }
}

impl Drop for RestrictedRegion {
    fn drop(&mut self) {
        self.unlist();
    }
}

#[derive(Debug)]
struct RestrictedEngine {
    inner: Box<dyn Engine>,
    name: String,
    capabilities: Capabilities,
    writable: Writable,
    /// The ids of the outstanding shared receives, if flushed ones are to be lost.
    shared_receives: Option<HashSet<u64>>,
}

impl RestrictedEngine {
    fn allow_segments(&self, asked: u32, most: u32) -> Result<()> {
        if asked <= most {
            return Ok(());
        }
        let message = format!("cannot have {asked} segments: {} allows at most {most}", self.name);
        Err(Error::new(ErrorKind::DeviceLimit, message))
    }

    fn check_send(&self, op: Op, segments: &[Segment]) {
        let has = |feature| self.capabilities.features.contains(feature);
        enforce(segments.len() <= self.capabilities.max_segments as usize, "too many segments");
        match op {
            Op::SendInvalidate(_) => {
                enforce(has(Features::SEND_INVALIDATE), "an invalidating Send")
            }
            Op::LocalInvalidate(_) => enforce(has(Features::WINDOWS_TYPE_2), "an invalidation"),
            Op::Read(_) if has(Features::READS_NEED_REMOTE_WRITE) => {
                let writable = lock(&self.writable);
                for &Segment { address, len, key } in segments {
                    let covers = |region: &Range<u64>| {
                        region.start <= address && address + u64::from(len) <= region.end
                    };
                    let is_writable = writable.get(&key).is_some_and(covers);
                    enforce(is_writable, "a read whose target does not allow remote writes");
                }
            }
            _ => {}
        }
    }

    fn check_receives(&self, requests: &[RecvRequest]) {
        let most = self.capabilities.max_segments;
        enforce(requests.iter().all(|it| u32::from(it.segments) <= most), "too many segments");
    }
}

// SAFETY: see above.
unsafe impl Engine for RestrictedEngine {
    forward! {
        fn create_cq(&mut self, entries: u32, vector: u32) -> Result<Cq>;
        fn destroy_cq(&mut self, cq: CqId) -> Result<()>;
        fn destroy_srq(&mut self, srq: SrqId) -> Result<()>;
        fn destroy_qp(&mut self, qp: QpId) -> Result<()>;
        fn take_ran_dry(&mut self, srq: SrqId) -> bool;
        fn flush(&mut self);
        fn progress(&mut self) -> Result<()>;
        fn next_event(&mut self) -> Option<Event>;
        fn arm(&mut self, wake: Wake) -> Result<Option<Instant>>;
        fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)>;
        fn listen_datagrams(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)>;
        fn answer(&mut self, request: Box<dyn Request>, qp: QpId) -> Result<()>;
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

    fn create_srq(&mut self, domain: &Arc<dyn Domain>, depth: u32, segments: u32) -> Result<Srq> {
        let most = self.capabilities.max_shared_segments;
        self.allow_segments(segments, most)?;
        let srq = self.inner.create_srq(unwrap_domain(domain), depth, segments)?;
        Ok(Srq { segments: srq.segments.min(most), ..srq })
    }

    fn create_qp(&mut self, spec: &QpSpec) -> Result<Qp> {
        let most = self.capabilities.max_segments;
        self.allow_segments(spec.send_segments.max(spec.recv_segments), most)?;
        let spec = QpSpec { domain: unwrap_domain(&spec.domain).clone(), ..spec.clone() };
        let mut qp = self.inner.create_qp(&spec)?;
        qp.sizes.send_segments = qp.sizes.send_segments.min(most);
        qp.sizes.recv_segments = qp.sizes.recv_segments.min(most);
        Ok(qp)
    }

    unsafe fn post_send(
        &mut self,
        qp: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()> {
        let mut rest = segments;
        for request in requests {
            let own = rest.split_off(..usize::from(request.segments)).unwrap();
            self.check_send(request.op, own);
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.post_send(qp, requests, segments) }
    }

    unsafe fn post_recv(
        &mut self,
        qp: QpId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        self.check_receives(requests);
        // SAFETY: the caller's promise.
        unsafe { self.inner.post_recv(qp, requests, segments) }
    }

    unsafe fn post_shared_recv(
        &mut self,
        srq: SrqId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        self.check_receives(requests);
        if let Some(ids) = &mut self.shared_receives {
            ids.extend(requests.iter().map(|request| request.id));
        }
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
        let region = (binding.region as &dyn Any).downcast_ref::<RestrictedRegion>().unwrap();
        let binding = Binding { region: &*region.inner, ..*binding };
        // SAFETY: the caller's promise.
        unsafe { self.inner.bind(qp, id, flags, window, &binding) }
    }

    fn poll(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        let Some(ids) = &mut self.shared_receives else { return self.inner.poll(cq, out) };
        let mut kept = 0;
        // A short batch would tell the caller that the CQ is empty.
        while kept < out.len() {
            let count = self.inner.poll(cq, &mut out[kept..])?;
            if count == 0 {
                break;
            }
            let polled = kept..kept + count;
            for completion in polled.map(|at| out[at]).collect::<Vec<_>>() {
                let is_lost = ids.remove(&completion.id) && completion.status == Status::Flushed;
                if !is_lost {
                    out[kept] = completion;
                    kept += 1;
                }
            }
        }
        Ok(kept)
    }
}
