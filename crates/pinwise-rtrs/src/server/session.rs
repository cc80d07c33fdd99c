//! One session at the server: its paths and what each chunk is doing, with no clock or I/O.
//!
//! RTRS numbers no requests, and a client repeats on another path whatever a lost one had in flight.
//! Three rules keep an old write from landing after a newer one, or with a newer one's data:
//!
//! - A request for a chunk that is busy is a repeat, or else an error. It waits for the first, and shares its response.
//! - A new path gets its keys only once every request that was running has ended. A client that lost all
//!   its paths has given those requests up, and would put others in their chunks.
//! - A fence is acknowledged only once its path is closed, and all its requests have ended.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Instant,
};

use pinwise::{Error, ErrorKind, Remote, Result};
use slab::Slab;

use crate::{
    heartbeat::{Heartbeat, HeartbeatConfig},
    wire::{ConnectRequest, Header, Immediate, Rejection},
};

/// As in Linux.
const MOST_PATHS: usize = 128;
const MOST_CONNECTIONS: u16 = 1024;

/// One connection of one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) path: usize,
    pub(super) connection: u16,
}

impl Route {
    fn service(path: usize) -> Self {
        Self { path, connection: 0 }
    }
}

/// Where a request's parts lie in its chunk. A repeat has the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) is_write: bool,
    pub(super) data: u32,
    pub(super) message_start: u32,
    pub(super) message: u16,
    /// A hash of the message, which tells a repeat from another request of the same shape.
    digest: u32,
}

impl Layout {
    pub(super) fn new(header: &Header, offset: usize, bytes: &[u8]) -> Self {
        let Header { is_write, message, target } = *header;
        let message_start = offset as u32 - u32::from(message);
        let data = if is_write || target.is_some() { message_start } else { 0 };
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes) as u32;
        Self { is_write, data, message_start, message, digest }
    }
}

/// Something to send on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Post {
    Immediate(Immediate),
    /// The path's keys, which make it usable.
    Keys,
    /// End the path's key to the chunk, and [report](Session::handle_invalidated) that with this serial.
    Invalidate {
        chunk: u16,
        serial: u32,
    },
    Answer {
        chunk: u16,
        errno: u16,
        target: Option<Remote>,
    },
}

#[derive(Debug)]
pub(super) enum Action {
    Post(Route, Post),
    /// Give the request to the service.
    Run {
        chunk: u16,
        layout: Layout,
    },
    /// Close every connection of the path.
    Close {
        path: usize,
        cause: Error,
    },
    /// Nothing is left of the path, and its number may be used again.
    Retire {
        path: usize,
    },
}

#[derive(Debug)]
enum Phase {
    /// Its connections are still being made.
    Joining,
    /// It gets its rkeys once the requests that were running have ended.
    Waiting {
        /// How many of those are left.
        requests: usize,
        /// The serial of the last of them.
        until: u64,
    },
    Up(Heartbeat),
    Closing,
}

#[derive(Debug)]
struct Path {
    join: ConnectRequest,
    phase: Phase,
    joined: Vec<bool>,
    /// Connections that have joined and not closed.
    open: usize,
    /// Requests that it has brought and that have not ended.
    requests: usize,
    /// The labels of the paths that it has fenced, until they are gone.
    fences: Vec<u32>,
}

#[derive(Debug, Default)]
struct Chunk {
    /// Who has sent its request, and where each wants the data. None while it is free.
    senders: Vec<(Route, Option<Remote>)>,
    layout: Layout,
    /// Its request's number among all of the session's.
    serial: u64,
    /// The service has the request. Before that, it may wait for its rkey to end.
    running: bool,
}

#[derive(Debug)]
pub(super) struct Session {
    paths: Slab<Path>,
    chunks: Vec<Chunk>,
    /// The chunks that have a request.
    busy: usize,
    /// Of the latest request.
    serial: u64,
    always_invalidate: bool,
    actions: VecDeque<Action>,
}

impl Session {
    pub(super) fn new(depth: u16, always_invalidate: bool) -> Self {
        let chunks = (0..depth).map(|_| Chunk::default()).collect();
        Self {
            paths: Slab::new(),
            chunks,
            busy: 0,
            serial: 0,
            always_invalidate,
            actions: VecDeque::new(),
        }
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(super) fn paths(&self) -> usize {
        self.paths.len()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.busy == 0
    }

    pub(super) fn is_busy(&self, chunk: usize) -> bool {
        !self.chunks[chunk].senders.is_empty()
    }

    /// Admits a connection, whose end must be [reported](Self::handle_closed).
    pub(super) fn handle_connect_request(
        &mut self,
        join: &ConnectRequest,
    ) -> Result<Route, Rejection> {
        if join.connections > MOST_CONNECTIONS {
            let reason =
                format!("a path may have {MOST_CONNECTIONS} connections, not {}", join.connections);
            return Err(Rejection::new(libc::E2BIG, reason));
        }
        let mut known =
            self.find(|path| path.join.path == join.path && !matches!(path.phase, Phase::Closing));
        // A client that dials a path again has given up its earlier connections, whatever this end has noticed.
        let is_later =
            |old: &mut usize| join.dials.wrapping_sub(self.paths[*old].join.dials) as i16 > 0;
        if let Some(old) = known.take_if(is_later) {
            self.close(old, Error::new(ErrorKind::Disconnected, "the client has dialled it again"));
        }
        let key = match known {
            Some(key) => key,
            None if self.paths.len() >= MOST_PATHS => {
                return Err(Rejection::new(
                    libc::EMLINK,
                    format!("a session may have {MOST_PATHS} paths"),
                ));
            }
            None => self.paths.insert(Path {
                join: *join,
                phase: Phase::Joining,
                joined: vec![false; join.connections.into()],
                open: 0,
                requests: 0,
                fences: Vec::new(),
            }),
        };
        let path = &mut self.paths[key];
        let number = usize::from(join.connection);
        if (path.join.dials, path.join.connections) != (join.dials, join.connections)
            || path.joined[number]
        {
            return Err(Rejection::new(libc::ECONNRESET, "the path exists already"));
        }
        path.joined[number] = true;
        path.open += 1;
        Ok(Route { path: key, connection: join.connection })
    }

    fn find(&self, wanted: impl Fn(&Path) -> bool) -> Option<usize> {
        self.paths.iter().find(|(_, path)| wanted(path)).map(|(key, _)| key)
    }

    pub(super) fn handle_info_request(&mut self, key: usize, now: Instant) -> Result<()> {
        let path = &mut self.paths[key];
        if path.joined.contains(&false) {
            return Err(Error::protocol(
                "the client asks for keys before all its connections are made",
            ));
        } else if let Phase::Joining = path.phase {
            path.phase = Phase::Waiting { requests: self.busy, until: self.serial };
            self.open_ready_paths(now);
        }
        Ok(())
    }

    fn open_ready_paths(&mut self, now: Instant) {
        for (key, path) in &mut self.paths {
            if let Phase::Waiting { requests: 0, .. } = path.phase {
                path.phase = Phase::Up(Heartbeat::new(now));
                self.actions.push_back(Action::Post(Route::service(key), Post::Keys));
            }
        }
    }

    /// Notes that the path has sent something, and says whether to heed it.
    pub(super) fn handle_traffic(&mut self, key: usize, now: Instant) -> Result<bool> {
        match &mut self.paths[key].phase {
            Phase::Up(heartbeat) => heartbeat.handle_traffic(now),
            Phase::Closing => return Ok(false),
            _ => return Err(Error::protocol("the client sends before it has its keys")),
        }
        Ok(true)
    }

    /// Anything but a request.
    pub(super) fn handle_immediate(
        &mut self,
        key: usize,
        signal: Immediate,
        now: Instant,
    ) -> Result<()> {
        let path = &mut self.paths[key];
        match (signal, &mut path.phase) {
            (Immediate::Heartbeat, _) => self.signal(key, Immediate::HeartbeatAck),
            (Immediate::HeartbeatAck, Phase::Up(heartbeat)) => heartbeat.handle_ack(now),
            (Immediate::Fence(label), _) if path.fences.len() < MOST_PATHS => {
                path.fences.push(label);
                if let Some(lost) = self.find(|path| path.join.label == Some(label)) {
                    self.close(
                        lost,
                        Error::new(ErrorKind::Disconnected, "the client has given it up"),
                    );
                }
                self.acknowledge_fences();
            }
            _ => return Err(Error::protocol(format!("the client sends an unexpected {signal:?}"))),
        }
        Ok(())
    }

    fn signal(&mut self, path: usize, signal: Immediate) {
        self.actions.push_back(Action::Post(Route::service(path), Post::Immediate(signal)));
    }

    fn acknowledge_fences(&mut self) {
        let living: Vec<_> = self.paths.iter().filter_map(|(_, path)| path.join.label).collect();
        for (key, path) in
            self.paths.iter_mut().filter(|(_, path)| matches!(path.phase, Phase::Up(_)))
        {
            let done = path.fences.extract_if(.., |label| !living.contains(label));
            let ack = |label| {
                Action::Post(Route::service(key), Post::Immediate(Immediate::FenceAck(label)))
            };
            self.actions.extend(done.map(ack));
        }
    }

    /// The chunk has a request. If that is a read, its data goes to `target`.
    pub(super) fn handle_request(
        &mut self,
        route: Route,
        id: u16,
        layout: Layout,
        target: Option<Remote>,
    ) -> Result<()> {
        let chunk = &mut self.chunks[usize::from(id)];
        if chunk.senders.is_empty() {
            self.serial += 1;
            self.busy += 1;
            chunk.layout = layout;
            chunk.serial = self.serial;
        } else if chunk.layout != layout
            || chunk.senders.iter().any(|(by, _)| by.path == route.path)
        {
            return Err(Error::protocol(format!(
                "the client uses chunk {id} again before its response"
            )));
        }
        // Nearly every request has one sender, and a `Vec` would start with room for four.
        chunk.senders.reserve_exact(1);
        chunk.senders.push((route, target));
        self.paths[route.path].requests += 1;
        let serial = chunk.serial as u32;
        // With no data to protect, it is enough that the response ends the key.
        if self.always_invalidate && layout.is_write && layout.data > 0 {
            self.actions.push_back(Action::Post(route, Post::Invalidate { chunk: id, serial }))
        } else {
            self.handle_invalidated(id, serial)
        }
        Ok(())
    }

    /// An rkey to the chunk has ended. The serial keeps a late report from starting a later request.
    pub(super) fn handle_invalidated(&mut self, id: u16, serial: u32) {
        let chunk = &mut self.chunks[usize::from(id)];
        if chunk.serial as u32 == serial && !chunk.running && !chunk.senders.is_empty() {
            chunk.running = true;
            self.actions.push_back(Action::Run { chunk: id, layout: chunk.layout });
        }
    }

    /// The service has responded to a request that was [run](Action::Run).
    pub(super) fn handle_response(&mut self, id: u16, errno: u16, now: Instant) {
        while let Some((route, target)) = self.chunks[usize::from(id)].senders.pop() {
            let path = &mut self.paths[route.path];
            path.requests -= 1;
            if let Phase::Closing = path.phase {
                self.retire_if_done(route.path);
            } else {
                let target = target.filter(|_| errno == 0);
                self.actions
                    .push_back(Action::Post(route, Post::Answer { chunk: id, errno, target }));
            }
        }
        self.free(id.into(), now);
    }

    fn free(&mut self, id: usize, now: Instant) {
        self.chunks[id].running = false;
        self.busy -= 1;
        for (_, path) in &mut self.paths {
            if let Phase::Waiting { requests, until } = &mut path.phase {
                *requests -= usize::from(self.chunks[id].serial <= *until);
            }
        }
        self.open_ready_paths(now);
    }

    pub(super) fn handle_tick(&mut self, now: Instant, heartbeats: HeartbeatConfig) {
        let polled = self.paths.iter_mut().filter_map(|(key, path)| match &mut path.phase {
            Phase::Up(heartbeat) => Some((key, heartbeat.poll(now, heartbeats))),
            _ => None,
        });
        for (key, due) in polled.collect::<Vec<_>>() {
            match due {
                Ok(true) => self.signal(key, Immediate::Heartbeat),
                Ok(false) => {}
                Err(cause) => self.close(key, cause),
            }
        }
    }

    /// Ends a path, and heeds it no more. The first cause stands.
    pub(super) fn close(&mut self, path: usize, cause: Error) {
        if !matches!(std::mem::replace(&mut self.paths[path].phase, Phase::Closing), Phase::Closing)
        {
            self.actions.push_back(Action::Close { path, cause });
        }
    }

    /// One of the path's connections has ended, and so the path does.
    pub(super) fn handle_closed(&mut self, key: usize, cause: Error, now: Instant) {
        self.close(key, cause);
        self.paths[key].open -= 1;
        // What has not begun to run waits for a binding that will never complete.
        for id in 0..self.chunks.len() {
            let chunk = &mut self.chunks[id];
            let sent = chunk.senders.iter().position(|(route, _)| route.path == key);
            if let Some(at) = sent.filter(|_| !chunk.running) {
                chunk.senders.remove(at);
                self.paths[key].requests -= 1;
                if chunk.senders.is_empty() {
                    self.free(id, now);
                }
            }
        }
        self.retire_if_done(key);
    }

    fn retire_if_done(&mut self, key: usize) {
        if let Path { open: 0, requests: 0, .. } = self.paths[key] {
            self.paths.remove(key);
            self.actions.push_back(Action::Retire { path: key });
            self.acknowledge_fences();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(message: u8) -> Layout {
        Layout::new(&Header { is_write: true, message: 1, target: None }, 513, &[message])
    }

    fn join(path: u8, dials: u16) -> ConnectRequest {
        let label = Some(u32::from(path) * 100 + u32::from(dials));
        ConnectRequest {
            session: [0; 16],
            path: [path; 16],
            dials,
            connection: 0,
            connections: 1,
            may_start: true,
            label,
        }
    }

    fn dial(session: &mut Session, path: u8, dials: u16) -> Route {
        let route = session.handle_connect_request(&join(path, dials)).unwrap();
        session.handle_info_request(route.path, Instant::now()).unwrap();
        route
    }

    fn lose(session: &mut Session, route: Route) {
        session.handle_closed(route.path, Error::protocol("lost"), Instant::now());
    }

    fn actions(session: &mut Session) -> Vec<String> {
        let describe = |action| match action {
            Action::Post(route, Post::Answer { chunk, .. }) => {
                format!("answer {chunk} on {}", route.path)
            }
            Action::Post(route, Post::Invalidate { chunk, .. }) => {
                format!("shut {chunk} on {}", route.path)
            }
            Action::Post(route, post) => format!("{post:?} on {}", route.path),
            Action::Run { chunk, .. } => format!("run {chunk}"),
            Action::Close { path, .. } => format!("close {path}"),
            Action::Retire { path } => format!("retire {path}"),
        };
        std::iter::from_fn(|| session.poll_action()).map(describe).collect()
    }

    fn two_paths(always_invalidate: bool) -> (Session, Route, Route) {
        let mut session = Session::new(4, always_invalidate);
        let a = dial(&mut session, 1, 1);
        let b = dial(&mut session, 2, 1);
        assert_eq!(actions(&mut session), ["Keys on 0", "Keys on 1"]);
        (session, a, b)
    }

    #[test]
    fn a_repeat_runs_once_and_both_are_answered() {
        let (mut session, a, b) = two_paths(false);
        session.handle_request(a, 3, write(1), None).unwrap();
        assert!(session.handle_request(a, 3, write(1), None).is_err(), "on the same path");
        assert!(session.handle_request(b, 3, write(2), None).is_err(), "another request");
        session.handle_request(b, 3, write(1), None).unwrap();
        assert_eq!(actions(&mut session), ["run 3"]);
        session.handle_response(3, 0, Instant::now());
        assert_eq!(actions(&mut session), ["answer 3 on 1", "answer 3 on 0"]);
        assert!(session.is_idle());
    }

    #[test]
    fn a_new_path_waits_for_what_was_running_and_for_nothing_later() {
        let (mut session, a, b) = two_paths(false);
        session.handle_request(a, 0, write(1), None).unwrap();
        dial(&mut session, 1, 2);
        assert_eq!(
            session.handle_connect_request(&join(1, 1)).unwrap_err().errno,
            libc::ECONNRESET
        );
        lose(&mut session, a);
        for id in [1, 2] {
            session.handle_request(b, id, write(1), None).unwrap();
        }
        session.handle_response(1, 0, Instant::now());
        assert_eq!(actions(&mut session), ["run 0", "close 0", "run 1", "run 2", "answer 1 on 1"]);
        session.handle_response(0, 0, Instant::now());
        assert_eq!(actions(&mut session), ["retire 0", "Keys on 2"]);
    }

    #[test]
    fn a_fence_waits_for_the_connections_and_the_requests() {
        let (mut session, a, b) = two_paths(false);
        let now = Instant::now();
        session.handle_request(a, 0, write(1), None).unwrap();
        session.handle_immediate(b.path, Immediate::Fence(101), now).unwrap();
        assert!(!session.handle_traffic(a.path, now).unwrap());
        lose(&mut session, a);
        assert_eq!(actions(&mut session), ["run 0", "close 0"]);
        session.handle_response(0, 0, now);
        session.handle_immediate(b.path, Immediate::Fence(7), now).unwrap();
        let acks = ["retire 0", "Immediate(FenceAck(101)) on 1", "Immediate(FenceAck(7)) on 1"];
        assert_eq!(actions(&mut session), acks);
    }

    #[test]
    fn with_invalidation_nothing_runs_until_its_key_has_ended() {
        let (mut session, a, b) = two_paths(true);
        for (route, id) in [(a, 0), (a, 1), (b, 1)] {
            session.handle_request(route, id, write(1), None).unwrap();
        }
        lose(&mut session, a);
        session.handle_invalidated(0, 1);
        assert_eq!(
            actions(&mut session),
            ["shut 0 on 0", "shut 1 on 0", "shut 1 on 1", "close 0", "retire 0"]
        );
        session.handle_invalidated(1, 2);
        session.handle_response(1, 0, Instant::now());
        assert_eq!(actions(&mut session), ["run 1", "answer 1 on 1"]);
        assert!(session.is_idle());
    }
}
