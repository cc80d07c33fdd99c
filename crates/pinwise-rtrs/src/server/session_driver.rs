//! One session's QPs, chunks and windows. It turns completions into inputs of the session's state
//! machine, carries out what that decides, and calls the service.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Instant};

use pinwise::{
    Buffer, Completion, ConnectionId, Device, Error, ErrorKind, Features, Incoming, Operation,
    Owner, Result, Window,
};
use pinwise_runtime::{Affinity, Context, traffic::Meter};
use tracing::info;

use super::{
    ClientInfo, Direction, Request, Service,
    chunks::{Chunks, ChunksOnCard},
    driver::{Seat, Shared},
    send_queue::{InvalidateTag, SendQueue},
    service::RequestId,
    session::{Action, Layout, Post, Route, Session},
    sizing,
};
use crate::wire::{self, ConnectRequest, Immediate};

/// The tag of the receive for a path's first message.
const INFO_REQUEST: u64 = 1;

struct Path {
    local: SocketAddr,
    peer: SocketAddr,
    /// From when it is up until it closes.
    meter: Option<Meter>,
    /// By their numbers, from joining to closing.
    send_queues: Vec<Option<Box<SendQueue>>>,
    /// One for each chunk, if keys change.
    windows: Vec<Window>,
    /// Shared with the session's other paths on its card.
    chunks: Arc<ChunksOnCard>,
}

pub(super) struct SessionDriver<S: Service> {
    /// The request to connect that started it.
    pub(super) first: ConnectRequest,
    /// Its place in the driver's table.
    key: usize,
    name: String,
    pub(super) state: Session,
    chunks: Chunks,
    /// By the session's numbers for them.
    paths: Vec<Option<Path>>,
    /// The service's own, from when the first path comes up.
    service_state: Option<S::Session>,
    /// Requests that wait for the session's turn, at most one for each chunk.
    unstarted: VecDeque<(u16, Layout)>,
    /// When each chunk's request came.
    arrivals: Vec<Instant>,
    /// Brings its later paths to this worker, also while it has no connection.
    affinity: Option<Affinity>,
    _seat: Seat,
}

fn path(paths: &mut [Option<Path>], key: usize) -> &mut Path {
    paths[key].as_mut().expect("a path is kept from its first connection until it retires")
}

impl<S: Service> SessionDriver<S> {
    pub(super) fn new(
        first: ConnectRequest,
        key: usize,
        owner: Owner,
        seat: Seat,
        shared: &Shared<S>,
    ) -> Result<Self> {
        let geometry = shared.geometry;
        let windows = shared.always_invalidate;
        let session = Session::new(geometry.depth, windows);
        let chunks = Chunks::new(owner, geometry)?;
        Ok(Self {
            first,
            key,
            name: String::new(),
            state: session,
            chunks,
            paths: Vec::new(),
            service_state: None,
            unstarted: VecDeque::new(),
            arrivals: vec![Instant::now(); geometry.depth.into()],
            affinity: None,
            _seat: seat,
        })
    }

    /// The chunks on `device`, which are exposed there unless another path has done that.
    fn chunks_on(&self, device: &Device, windows: bool) -> Result<Arc<ChunksOnCard>> {
        let mut exposed = self.paths.iter().flatten().map(|path| &path.chunks);
        match exposed.find(|chunks| chunks.device == *device) {
            Some(chunks) => Ok(chunks.clone()),
            None => self.chunks.expose(device, windows).map(Arc::new),
        }
    }

    /// Makes the queues for a connection that the session has admitted, and posts their receives.
    pub(super) fn create(
        &mut self,
        cx: &mut Context<'_>,
        shared: &Shared<S>,
        route: Route,
        join: &ConnectRequest,
        incoming: &Incoming,
    ) -> Result<ConnectionId> {
        self.paths.resize_with(self.paths.len().max(route.path + 1), || None);
        let depth = shared.geometry.depth;
        let invalidate = shared.always_invalidate;
        let device = incoming.device();
        if self.paths[route.path].is_none() {
            super::check_card(device, invalidate)?;
            let chunks = self.chunks_on(device, invalidate)?;
            self.paths[route.path] = Some(Path {
                local: incoming.local_addr(),
                peer: incoming.peer_addr(),
                meter: None,
                send_queues: (0..join.connections).map(|_| None).collect(),
                windows: if invalidate { chunks.windows()? } else { Vec::new() },
                chunks,
            });
        }
        let path = path(&mut self.paths, route.path);
        // A path has one set of rkeys, and those are one card's.
        if path.chunks.device != *device {
            let first = path.chunks.device.name();
            let message =
                format!("the path's connections come by both {first} and {}", device.name());
            return Err(Error::protocol(message));
        }
        let domain = &path.chunks.domain;
        // The service connection's first message is the only one that needs a buffer.
        let mut first = None;
        if route.connection == 0 {
            first.insert(Buffer::from(vec![0; wire::INFO_REQUEST_BYTES])).register(domain)?;
        }
        let demand = sizing::demand(depth.into(), invalidate, route.connection, join.connections);
        let id = cx.create(&sizing::settings(invalidate).demand(&demand).domain(domain), None)?;
        self.affinity = self.affinity.take().or_else(|| cx.affinity(id));
        for _ in 0..demand.receive_depth() {
            let tag = if first.is_some() { INFO_REQUEST } else { 0 };
            if let Err(refused) = cx.worker().receive(id, first.take(), tag) {
                cx.close(id, refused.error.clone());
                return Err(refused.error);
            }
        }
        path.send_queues[usize::from(route.connection)] =
            Some(SendQueue::new(cx.worker(), id, depth).into());
        Ok(id)
    }

    /// Whether a path has ever come up.
    pub(super) fn is_open(&self) -> bool {
        self.service_state.is_some()
    }

    fn send_queue(&mut self, route: Route) -> Option<&mut SendQueue> {
        path(&mut self.paths, route.path).send_queues[usize::from(route.connection)].as_deref_mut()
    }

    fn send_queues(&self) -> impl Iterator<Item = &SendQueue> {
        self.paths
            .iter()
            .flatten()
            .flat_map(|path| path.send_queues.iter().flatten())
            .map(Box::as_ref)
    }

    /// A request of the connection has succeeded. An error is the path's.
    pub(super) fn handle_completion(
        &mut self,
        cx: &mut Context<'_>,
        shared: &mut Shared<S>,
        route: Route,
        done: Completion,
    ) -> Result<()> {
        let now = cx.now();
        let Some(send_queue) = self.send_queue(route) else { return Ok(()) };
        match done.operation() {
            Operation::Receive | Operation::ReceiveWrite if done.tag() == INFO_REQUEST => {
                let name = wire::parse_info_request(&done.into_buffer()?)?;
                if self.service_state.is_none() {
                    self.name = name;
                }
                return self.state.handle_info_request(route.path, now);
            }
            Operation::Receive | Operation::ReceiveWrite => {
                send_queue.written += done.bytes() as u64
            }
            _ => {
                send_queue.awaited -= 1;
                if let Some(InvalidateTag { chunk, serial }) = InvalidateTag::parse(done.tag()) {
                    self.state.handle_invalidated(chunk, serial);
                }
                return self.post(cx, route, None);
            }
        }
        // This is refused if the connection has just closed, which its own event will say.
        let _ = cx.worker().receive(done.connection(), (), 0);
        if !self.state.handle_traffic(route.path, now)? {
            return Ok(());
        }
        match Immediate::parse(done.immediate())? {
            Immediate::Request(payload) => {
                let (chunk, offset) = shared.geometry.unpack(payload)?;
                let (layout, target) = self.chunks.request(chunk, offset, &mut shared.message)?;
                // A server that is ending starts nothing. The client repeats it elsewhere, or later.
                if shared.draining {
                    Ok(())
                } else {
                    self.count_request(route, chunk, layout, now);
                    self.state.handle_request(route, chunk, layout, target)
                }
            }
            signal => self.state.handle_immediate(route.path, signal, now),
        }
    }

    fn count_request(&mut self, route: Route, chunk: u16, layout: Layout, now: Instant) {
        self.arrivals[usize::from(chunk)] = now;
        if let Some(meter) = &mut path(&mut self.paths, route.path).meter {
            let data = if layout.is_write { layout.data as usize } else { 0 };
            meter.received(usize::from(layout.message) + data);
        }
    }

    pub(super) fn handle_closed(&mut self, route: Route, cause: Error, now: Instant) {
        // There is no path if its first connection could not be made.
        if let Some(path) = &mut self.paths[route.path] {
            path.send_queues[usize::from(route.connection)] = None;
        }
        self.chunks.suspect_all();
        self.state.handle_closed(route.path, cause, now);
    }

    /// Queues `post`, if there is one, and posts all that the send queue has room for.
    fn post(&mut self, cx: &mut Context<'_>, route: Route, post: Option<Post>) -> Result<()> {
        let Path { send_queues, windows, chunks, .. } = path(&mut self.paths, route.path);
        let Some(send_queue) = &mut send_queues[usize::from(route.connection)] else {
            return Ok(());
        };
        if let Some(post) = post {
            send_queue.push(post)?;
        }
        let Some(mut cx) = cx.on_connection(send_queue.id) else { return Ok(()) };
        send_queue.flush(cx.worker(), chunks, windows)
    }

    /// Does all that the session has decided.
    pub(super) fn act(&mut self, cx: &mut Context<'_>, shared: &mut Shared<S>) {
        while let Some(action) = self.state.poll_action() {
            match action {
                Action::Post(route, post) => {
                    if post == Post::Keys {
                        self.open(cx, shared, route.path);
                    }
                    self.count_response(route, post, shared.answered);
                    if let Err(cause) = self.post(cx, route, Some(post)) {
                        self.state.close(route.path, cause);
                    }
                }
                Action::Run { chunk, layout } => {
                    self.unstarted.push_back((chunk, layout));
                    shared.turns.push(self.key);
                }
                Action::Close { path, cause } => self.close(cx, path, &cause),
                Action::Retire { path } => self.paths[path] = None,
            }
        }
    }

    fn count_response(&mut self, route: Route, post: Post, now: Instant) {
        if let Post::Answer { chunk, errno, target } = post
            && let Some(meter) = &mut path(&mut self.paths, route.path).meter
        {
            meter.sent(target.map_or(0, |target| target.len()));
            meter.call(now - self.arrivals[usize::from(chunk)]);
            if errno != 0 {
                meter.error();
            }
        }
    }

    fn close(&mut self, cx: &mut Context<'_>, key: usize, cause: &Error) {
        let Some(path) = &mut self.paths[key] else { return };
        for send_queue in path.send_queues.iter().flatten() {
            cx.close(send_queue.id, cause.clone());
        }
        if let Some(mut meter) = path.meter.take()
            && cause.kind() != ErrorKind::Disconnected
        {
            meter.error();
        }
        let Path { local, peer, chunks, .. } = path;
        let device = chunks.device.name();
        info!(session = self.name, %peer, %local, device, error = %cause, "a path is down");
    }

    /// A path is about to get its rkeys, which ends its handshake.
    fn open(&mut self, cx: &mut Context<'_>, shared: &mut Shared<S>, key: usize) {
        let path = path(&mut self.paths, key);
        for send_queue in path.send_queues.iter().flatten() {
            cx.finish_handshake(send_queue.id);
        }
        let client = ClientInfo {
            name: &self.name,
            peer: path.peer,
            has_redialled: self.first.dials != 1,
            is_pinwise: self.first.label.is_some(),
        };
        self.service_state.get_or_insert_with(|| shared.service.open_with(&client));
        path.meter = Some(shared.traffic.meter(path.peer.ip()));
        let Path { local, peer, chunks, .. } = path;
        info!(session = self.name, %peer, %local, device = chunks.device.name(), "a path is up");
    }

    /// Starts requests for as long as the session's turn lasts. The service may do a read at once, so
    /// this is where a session takes the worker's time.
    pub(super) fn take_turn(&mut self, shared: &mut Shared<S>) {
        while shared.turns.has_room()
            && let Some((chunk, layout)) = self.unstarted.pop_front()
        {
            shared.turns.spend(layout.data as usize + usize::from(layout.message));
            self.run(shared, chunk, layout);
        }
        if !self.unstarted.is_empty() {
            shared.turns.push(self.key);
        }
    }

    /// Gives a request to the service. Its message is a copy, which the client cannot change.
    fn run(&mut self, shared: &mut Shared<S>, chunk: u16, layout: Layout) {
        const CHECKED: &str = "a layout lies within its chunk";
        let start = self.chunks.start(chunk);
        let memory = &self.chunks.memory;
        shared.message.resize(layout.message.into(), 0);
        memory.read_at(start + layout.message_start as usize, &mut shared.message).expect(CHECKED);
        let request = Request {
            data: memory.slice(start..start + layout.data as usize).expect(CHECKED),
            direction: if layout.is_write { Direction::Write } else { Direction::Read },
            request_id: RequestId { session: self.key, chunk, turn: shared.turn },
            responses: shared.responses.clone(),
            errno: libc::EIO,
        };
        let state = self.service_state.as_mut().expect("requests come only after keys");
        shared.service.handle(state, &shared.message, request);
    }

    /// Gives idle chunks' pages back, on a device that moves bytes only on this thread and says how many.
    /// While a request is half here or a response half gone, that waits for another time.
    pub(super) fn sweep(&mut self, cx: &mut Context<'_>) {
        let is_settled = |send_queue: &SendQueue| {
            let Some(mut cx) = cx.on_connection(send_queue.id) else { return false };
            // A card pins the chunks, so only `soft` can give their pages back.
            cx.device().supports(Features::HOST_PROGRESS)
                && send_queue.is_quiet()
                && (cx.worker().info(send_queue.id))
                    .is_ok_and(|info| info.peer_written == Some(send_queue.written))
        };
        if self.chunks.has_pages() && self.send_queues().all(is_settled) {
            // Pages that cannot be given back, as under `mlockall`, only stay.
            let _ = self.chunks.sweep(|chunk| self.state.is_busy(chunk));
        }
    }

    pub(super) fn start_draining(&mut self) {
        let send_queues =
            self.paths.iter_mut().flatten().flat_map(|path| path.send_queues.iter_mut().flatten());
        for send_queue in send_queues {
            send_queue.signal_all = true;
        }
    }

    pub(super) fn is_drained(&self) -> bool {
        self.state.is_idle() && self.send_queues().all(SendQueue::is_quiet)
    }
}
