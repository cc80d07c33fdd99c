//! A session with all that it holds: carries out what its state machine decides.

use std::{net::SocketAddr, time::Instant};

use pinwise::{Buffer, Completion, ConnectionId, Domain, Error, Operation, Result, Window};
use pinwise_runtime::Context;

use super::{
    ClientInfo, Direction, Event, Request, Service,
    chunks::Chunks,
    driver::Shared,
    link::{self, Link},
    queues,
    service::Ticket,
    session::{Action, Layout, Post, Route, Session},
};
use crate::wire::{self, Join, Signal};

/// The tag of the receive for a path's first message.
const INFO_REQUEST: u64 = 1;

struct Path {
    peer: SocketAddr,
    /// By their numbers, from joining to closing.
    links: Vec<Option<Box<Link>>>,
    /// One for each chunk, if keys change.
    windows: Vec<Window>,
}

pub(super) struct Tenant<S: Service> {
    /// The request to connect that started it.
    pub(super) first: Join,
    /// Its place in the driver's table.
    key: usize,
    name: String,
    pub(super) session: Session,
    chunks: Chunks,
    /// By the session's numbers for them.
    paths: Vec<Option<Path>>,
    state: Option<S::Session>,
}

fn path(paths: &mut [Option<Path>], key: usize) -> &mut Path {
    paths[key].as_mut().expect("a path is kept from its first connection until it retires")
}

impl<S: Service> Tenant<S> {
    pub(super) fn new(first: Join, key: usize, domain: Domain, shared: &Shared<S>) -> Result<Self> {
        let geometry = shared.geometry;
        let windows = shared.always_invalidate;
        let session = Session::new(geometry.depth, windows);
        let chunks = Chunks::new(domain, geometry, windows)?;
        Ok(Self {
            first,
            key,
            name: String::new(),
            session,
            chunks,
            paths: Vec::new(),
            state: None,
        })
    }

    /// Makes the queues for a connection that the session has admitted, and posts their receives.
    pub(super) fn create(
        &mut self,
        cx: &mut Context<'_>,
        shared: &Shared<S>,
        (route, join): (Route, &Join),
        peer: SocketAddr,
    ) -> Result<ConnectionId> {
        self.paths.resize_with(self.paths.len().max(route.path + 1), || None);
        let links = || (0..join.connections).map(|_| None).collect();
        let path = self.paths[route.path].get_or_insert_with(|| Path {
            peer,
            links: links(),
            windows: Vec::new(),
        });
        let depth = shared.geometry.depth;
        let invalidate = shared.always_invalidate;
        let domain = &self.chunks.domain;
        if invalidate && path.windows.is_empty() {
            path.windows = self.chunks.windows()?;
        }
        let mut first =
            (route.connection == 0).then(|| Buffer::from(vec![0; wire::INFO_REQUEST_BYTES]));
        first.iter_mut().try_for_each(|first| first.register(domain))?;
        let demand = queues::demand(depth.into(), invalidate, route.connection, join.connections);
        let id = cx.create(&queues::settings(invalidate).demand(&demand).domain(domain), None)?;
        let post = |_| {
            let tag = if first.is_some() { INFO_REQUEST } else { 0 };
            cx.worker().receive(id, first.take(), tag).map_err(Error::from)
        };
        (0..demand.receive_depth())
            .try_for_each(post)
            .inspect_err(|error| cx.close(id, error.clone()))?;
        path.links[usize::from(route.connection)] = Some(Link::new(cx.worker(), id, depth).into());
        Ok(id)
    }

    /// Whether a path has ever come up.
    pub(super) fn is_open(&self) -> bool {
        self.state.is_some()
    }

    fn link(&mut self, route: Route) -> Option<&mut Link> {
        path(&mut self.paths, route.path).links[usize::from(route.connection)].as_deref_mut()
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        self.paths.iter().flatten().flat_map(|path| path.links.iter().flatten()).map(Box::as_ref)
    }

    /// A request of the connection has succeeded. An error is the path's.
    pub(super) fn handle_completion(
        &mut self,
        cx: &mut Context<'_>,
        shared: &mut Shared<S>,
        (route, now): (Route, Instant),
        done: Completion,
    ) -> Result<()> {
        let Some(link) = self.link(route) else { return Ok(()) };
        match done.operation() {
            Operation::Receive | Operation::ReceiveWrite if done.tag() == INFO_REQUEST => {
                let name = wire::parse_info_request(&done.into_buffer()?)?;
                if self.state.is_none() {
                    self.name = name;
                }
                return self.session.handle_info_request(route.path, now);
            }
            Operation::Receive | Operation::ReceiveWrite => link.written += done.bytes() as u64,
            _ => {
                link.awaited -= 1;
                if let Some((chunk, serial)) = link::shut_by(done.tag()) {
                    self.session.handle_shut(chunk, serial);
                }
                return self.post(cx, route, None);
            }
        }
        // This is refused if the connection has just closed, which its own event will say.
        let _ = cx.worker().receive(done.connection(), (), 0);
        if !self.session.handle_traffic(route.path, now)? {
            return Ok(());
        }
        match Signal::parse(done.immediate())? {
            Signal::Request(payload) => {
                let (chunk, offset) = shared.geometry.unpack(payload)?;
                let (layout, target) = self.chunks.request(chunk, offset, &mut shared.message)?;
                // A server that is ending starts nothing. The client repeats it elsewhere, or later.
                if shared.draining {
                    Ok(())
                } else {
                    self.session.handle_request(route, chunk, layout, target)
                }
            }
            signal => self.session.handle_signal(route.path, signal, now),
        }
    }

    pub(super) fn handle_closed(&mut self, route: Route, cause: Error, now: Instant) {
        path(&mut self.paths, route.path).links[usize::from(route.connection)] = None;
        self.chunks.suspect_all();
        self.session.handle_closed(route.path, cause, now);
    }

    fn post(&mut self, cx: &mut Context<'_>, route: Route, post: Option<Post>) -> Result<()> {
        let Path { links, windows, .. } = path(&mut self.paths, route.path);
        let Some(link) = &mut links[usize::from(route.connection)] else { return Ok(()) };
        post.map_or(Ok(()), |post| link.push(post))?;
        link.flush(cx.worker(), &self.chunks, windows)
    }

    /// Does all that the session has decided.
    pub(super) fn act(&mut self, cx: &mut Context<'_>, shared: &mut Shared<S>) {
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Post(route, post) => {
                    if post == Post::Keys {
                        self.open(cx, shared, route.path);
                    }
                    if let Err(cause) = self.post(cx, route, Some(post)) {
                        self.session.close(route.path, cause);
                    }
                }
                Action::Run { chunk, layout } => self.run(shared, chunk, layout),
                Action::Close { path: key, cause } => {
                    let path = path(&mut self.paths, key);
                    path.links.iter().flatten().for_each(|link| cx.close(link.id, cause.clone()));
                    shared.report(Event::PathDown {
                        session: self.name.clone(),
                        peer: path.peer,
                        cause,
                    });
                }
                Action::Retire { path } => self.paths[path] = None,
            }
        }
    }

    fn open(&mut self, cx: &mut Context<'_>, shared: &mut Shared<S>, key: usize) {
        let path = path(&mut self.paths, key);
        path.links.iter().flatten().for_each(|link| cx.finish_handshake(link.id));
        let client = ClientInfo {
            name: &self.name,
            has_redialled: self.first.life != 1,
            is_pinwise: self.first.label.is_some(),
        };
        self.state.get_or_insert_with(|| shared.service.open_with(&client));
        shared.report(Event::PathUp { session: self.name.clone(), peer: path.peer });
    }

    fn run(&mut self, shared: &mut Shared<S>, chunk: u16, layout: Layout) {
        const CHECKED: &str = "a layout lies within its chunk";
        let start = self.chunks.start(chunk);
        let memory = &self.chunks.memory;
        shared.message.resize(layout.message.into(), 0);
        memory.read_at(start + layout.message_start as usize, &mut shared.message).expect(CHECKED);
        let request = Request {
            data: memory.slice(start..start + layout.data as usize).expect(CHECKED),
            direction: if layout.is_write { Direction::Write } else { Direction::Read },
            ticket: Ticket { session: self.key, chunk, turn: shared.turn },
            responses: shared.responses.clone(),
            errno: libc::EIO,
        };
        let state = self.state.as_mut().expect("requests come only after keys");
        shared.service.handle(state, &shared.message, request);
    }

    /// Gives idle chunks' pages back, on a device that moves bytes only on this thread and says how many.
    /// While a request is half here or a response half gone, that waits for another time.
    pub(super) fn sweep(&mut self, cx: &mut Context<'_>) {
        let worker = &*cx.worker();
        let is_settled = |link: &Link| {
            link.is_quiet()
                && worker.info(link.id).is_ok_and(|info| info.peer_written == Some(link.written))
        };
        if self.chunks.has_pages() && self.links().all(is_settled) {
            // Pages that cannot be given back, as under `mlockall`, only stay.
            let _ = self.chunks.sweep(|chunk| self.session.is_busy(chunk));
        }
    }

    pub(super) fn start_draining(&mut self) {
        let links =
            self.paths.iter_mut().flatten().flat_map(|path| path.links.iter_mut().flatten());
        links.for_each(|link| link.signal_all = true);
    }

    pub(super) fn is_drained(&self) -> bool {
        self.session.is_idle() && self.links().all(Link::is_quiet)
    }
}
