//! The client's handler. It owns the QPs and the timers, and leaves each choice of chunk and path to
//! `session`. `dialling` keeps its paths up, and `requests` moves requests to chunks and back.

mod dialling;
mod requests;

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::{Duration, Instant},
};

use pinwise::{Completion, ConnectionId, Device, Error, ErrorKind, Operation, Result};
use pinwise_runtime::{
    Context, Handler, Reply,
    traffic::{Role, Traffic},
};
use rustix::rand::{GetRandomFlags, getrandom};
use tracing::{debug, info};

use super::{
    ClientConfig, PathAddress, PathId, PathStatus, Policy,
    cards::{SessionCards, SharedBuffers},
    job::Job,
    path::{self, Arrival, Path, PathConnections},
    probe::Probe,
    session::Session,
};
use crate::wire::{Geometry, Uuid};

/// Requests that wait here for a chunk. Further callers wait for room.
const LONGEST_QUEUE: usize = 4096;
/// As in Linux.
const MOST_PATHS: usize = 128;

const TAKEN: &str = "a chunk that is taken has a job";

/// What a timer is for. The runtime carries it as a number.
enum Timer {
    /// Heartbeats and deadlines.
    Tick,
    Dial(PathId),
    /// Asks again after a lost path.
    Probe(PathId),
}

impl Timer {
    fn token(self) -> u64 {
        match self {
            Self::Dial(id) => u64::from(id.0),
            Self::Probe(id) => 1 << 32 | u64::from(id.0),
            Self::Tick => 2 << 32,
        }
    }

    fn from_token(token: u64) -> Self {
        let id = PathId(token as u32);
        match token >> 32 {
            0 => Self::Dial(id),
            1 => Self::Probe(id),
            _ => Self::Tick,
        }
    }
}

pub(super) enum Command {
    Request(Job),
    AddPath(PathAddress, Reply<PathId>),
    RemovePath(PathId, Reply<()>),
    SetPolicy(Policy),
    Paths(Reply<Vec<PathStatus>>),
    Geometry(Reply<Geometry>),
}

pub(super) struct Driver {
    config: ClientConfig,
    name: String,
    uuid: Uuid,
    cards: SessionCards,
    traffic: Traffic,
    session: Session,
    paths: BTreeMap<PathId, Path>,
    /// One for each path that [lingers](Session::lingers), even after its removal.
    probes: BTreeMap<PathId, Probe>,
    paths_made: u32,
    /// The label of the latest attempt to connect any path. A fence names an attempt by it.
    last_label: u32,
    /// What the first path was told.
    geometry: Option<Geometry>,
    /// By chunk.
    jobs: Vec<Option<Job>>,
    queue: VecDeque<Job>,
    /// Since when no path is up.
    stranded: Option<Instant>,
}

/// Whoever knows a session's UUID can join it, so it comes from the system.
fn uuid() -> Result<Uuid> {
    let mut uuid = [0; 16];
    getrandom(&mut uuid, GetRandomFlags::empty())
        .map_err(|errno| Error::os("cannot draw a UUID", errno))?;
    Ok(uuid)
}

fn unknown(id: PathId) -> Error {
    Error::new(ErrorKind::NotFound, format!("the session has no path {}, or is removing it", id.0))
}

impl Driver {
    pub(super) fn new(
        cx: &mut Context<'_>,
        config: ClientConfig,
        buffers: SharedBuffers,
    ) -> Result<Self> {
        let number = u128::from_le_bytes(uuid()?) as u64;
        cx.set_timer(Instant::now(), Timer::Tick.token());
        Ok(Self {
            name: config.name.clone().unwrap_or_else(|| format!("pinwise-{number:016x}")),
            uuid: uuid()?,
            cards: SessionCards::new(cx.endpoint().owner(), buffers),
            traffic: Traffic::new("rtrs", Role::Client, cx.endpoint().owner().budget()),
            session: Session::new(config.policy),
            paths: BTreeMap::new(),
            probes: BTreeMap::new(),
            paths_made: 0,
            last_label: 0,
            geometry: None,
            jobs: Vec::new(),
            queue: VecDeque::new(),
            stranded: None,
            config,
        })
    }

    fn connections(&mut self, id: PathId) -> Option<&mut PathConnections> {
        self.paths.get_mut(&id)?.connections.as_mut()
    }

    fn connections_with(
        &mut self,
        connection: ConnectionId,
    ) -> Option<(PathId, &mut PathConnections)> {
        let mut dialled =
            self.paths.iter_mut().filter_map(|(&id, path)| Some((id, path.connections.as_mut()?)));
        dialled.find(|(_, connections)| connections.has(connection))
    }

    /// Closes a path that has failed.
    fn check(&mut self, cx: &mut Context<'_>, id: PathId, result: Result<()>) {
        if let (Err(cause), Some(connections)) = (result, self.connections(id)) {
            connections.close(cx, cause);
            self.session.handle_ending(id);
        }
    }

    fn receive(&mut self, cx: &mut Context<'_>, id: PathId, done: Completion) -> Result<()> {
        let now = cx.now();
        let Some(Path {
            connections: Some(connections), address, adding, backoff, may_start, ..
        }) = self.paths.get_mut(&id)
        else {
            return Ok(());
        };
        match connections.handle_receive(cx.worker(), done)? {
            Arrival::Keys if connections.cause.is_some() => {}
            Arrival::Keys => {
                self.cards.pool_on(&connections.device)?;
                connections.meter = Some(self.traffic.meter(address.server.ip()));
                let device = connections.device.name();
                info!(session = self.name, peer = %address.server, device, "a path is up");
                *may_start = true;
                self.session.handle_up(
                    id,
                    connections.response.and_then(|response| response.label),
                    now,
                );
                self.session.handle_tick(id, now, self.config.heartbeats)?;
                if let Some(reply) = adding.take() {
                    reply.send(Ok(id));
                }
                self.end_probes(cx);
            }
            Arrival::Immediate(signal) => {
                // Only now has the path proved itself. One that fails right after its handshake keeps its pauses.
                backoff.reset();
                if let Some((chunk, errno)) = self.session.handle_immediate(id, signal, now)? {
                    let refused = || {
                        Error::os("the server answers", io::Error::from_raw_os_error(errno.into()))
                    };
                    let job = self.jobs[usize::from(chunk)].as_mut().expect(TAKEN);
                    if let Some(meter) = &mut connections.meter {
                        meter.call(now - job.since);
                        if errno == 0 { meter.received(job.bytes_awaited()) } else { meter.error() }
                    }
                    job.outcome = Some(if errno == 0 { Ok(()) } else { Err(refused()) });
                    job.recall(cx.worker(), chunk);
                    self.finish_if_done(chunk);
                }
            }
        }
        Ok(())
    }

    fn tick(&mut self, cx: &mut Context<'_>) {
        let now = cx.now();
        let heartbeats = self.config.heartbeats;
        let limit = self.config.timeout;
        let timed_out =
            |what, limit| Error::new(ErrorKind::TimedOut, format!("{what} within {limit:?}"));
        for id in self.paths.keys().copied().collect::<Vec<_>>() {
            let stuck = self.connections(id).is_some_and(|connections| {
                connections.keys.is_empty() && now - connections.since >= heartbeats.timeout
            });
            let result = if stuck {
                Err(timed_out("the server has given no keys", heartbeats.timeout))
            } else {
                self.session.handle_tick(id, now, heartbeats)
            };
            self.check(cx, id, result);
        }
        let is_late = |job: &&mut Job| now - job.since >= limit;
        let late = || timed_out("no response has come", limit);
        for job in self.queue.iter_mut().filter(is_late) {
            job.fail(&late());
        }
        for chunk in 0..self.jobs.len() {
            if let Some(job) = self.jobs[chunk].as_mut().filter(is_late) {
                job.fail(&late());
                // A request cannot be cancelled, so only the end of its path frees the chunk.
                if let Some(id) = self.session.sent_on(chunk as u16) {
                    self.check(cx, id, Err(late()));
                }
            }
        }
        self.drop_unwanted();
        cx.set_timer(
            now + heartbeats.tick().min((limit / 4).max(Duration::from_millis(1))),
            Timer::Tick.token(),
        );
    }

    fn status(&self, id: PathId, path: &Path) -> PathStatus {
        let up = self.session.path(id);
        PathStatus {
            id,
            address: path.address,
            device: path.last_card.clone(),
            is_up: self.session.is_up(id),
            requests: path.requests,
            in_flight: up.map_or(0, |up| up.in_flight),
            losses: path.losses,
            round_trip: up.and_then(|up| up.heartbeat.round_trip),
            last_error: path.last_error.clone(),
        }
    }
}

impl Handler for Driver {
    type Command = Command;

    fn wants_commands(&self) -> bool {
        self.queue.len() < LONGEST_QUEUE
    }

    fn handle_command(&mut self, cx: &mut Context<'_>, command: Command) -> Result<()> {
        match command {
            Command::Request(job) => self.queue.push_back(job),
            Command::AddPath(_, reply) if self.paths.len() >= MOST_PATHS => {
                reply.send(Err(Error::invalid_input(format!(
                    "a session may have {MOST_PATHS} paths"
                ))));
            }
            Command::AddPath(address, reply) => {
                self.paths_made += 1;
                let path = Path::new(address, uuid()?, self.paths.is_empty(), reply);
                self.paths.insert(PathId(self.paths_made), path);
                self.dial(cx, PathId(self.paths_made));
            }
            Command::RemovePath(id, reply) => match self.paths.get_mut(&id) {
                Some(Path { connections: None, .. }) => {
                    self.paths.remove(&id);
                    reply.send(Ok(()));
                }
                Some(Path { removing: removing @ None, .. }) => {
                    *removing = Some(reply);
                    self.session.handle_ending(id);
                }
                _ => reply.send(Err(unknown(id))),
            },
            Command::SetPolicy(policy) => self.session.policy = policy,
            Command::Paths(reply) => {
                reply.send(Ok(self
                    .paths
                    .iter()
                    .map(|(&id, path)| self.status(id, path))
                    .collect()));
            }
            Command::Geometry(reply) => {
                let none = || Error::invalid_input("a session needs at least one path");
                reply.send(self.geometry.ok_or_else(none));
            }
        }
        Ok(())
    }

    fn handle_connected(&mut self, cx: &mut Context<'_>, connection: ConnectionId) -> Result<()> {
        if let Some((lost, _)) = self.probe_of(connection) {
            self.session.handle_gone(lost);
            self.end_probes(cx);
        }
        let Some((id, connections)) = self.connections_with(connection) else { return Ok(()) };
        if connections.service == Some(connection) {
            let data = cx.worker().info(connection)?.peer_data;
            return self.handle_accepted(cx, id, &data);
        }
        let Some(connections) = &self.paths[&id].connections else { return Ok(()) };
        connections.ask_for_keys(cx.worker(), &self.name)
    }

    fn handle_completion(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        if done.operation() == Operation::Revoke {
            let chunk = done.tag() as u16;
            self.job(chunk).set_buffer(done.into_buffer());
            self.finish_if_done(chunk);
        } else if let (Ok(()), Some((id, connections))) =
            (done.result(), self.connections_with(done.connection()))
        {
            let result = match done.operation() {
                Operation::Receive | Operation::ReceiveWrite => self.receive(cx, id, done),
                _ => connections.signal(cx, None),
            };
            self.check(cx, id, result);
        }
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, connection: ConnectionId, cause: Error) {
        if let Some((lost, probe)) = self.probe_of(connection) {
            if probe.handle_closed(cx, &cause) {
                self.session.handle_gone(lost);
                self.end_probes(cx);
            } else {
                cx.set_timer_by(cx.now() + probe.backoff.next_delay(), Timer::Probe(lost).token());
            }
        }
        let Some((id, connections)) = self.connections_with(connection) else { return };
        let join = connections.join;
        connections.service.take_if(|&mut service| service == connection);
        let was_io = connections.io.take_if(|&mut io| io == connection).is_some();
        let cause = path::explain(cx.worker(), connection, cause);
        connections.close(cx, cause);
        let ended =
            connections.cause.clone().filter(|_| connections.service.or(connections.io).is_none());
        self.session.handle_ending(id);
        // Responses come on the I/O connection alone, so its end settles which requests to repeat.
        if was_io {
            let is_write =
                |chunk| self.jobs[usize::from(chunk)].as_ref().is_some_and(Job::is_write);
            let repeats = self.session.handle_lost(id, is_write);
            if !repeats.is_empty() {
                debug!(
                    session = self.name,
                    requests = repeats.len(),
                    "repeating a lost path's requests"
                );
            }
            for chunk in repeats {
                self.job(chunk).recall(cx.worker(), chunk);
            }
            if self.session.lingers(id) && !self.probes.contains_key(&id) {
                self.probes.insert(id, Probe::new(join));
                self.probe(cx, id);
            }
        }
        if let Some(cause) = ended {
            self.handle_path_closed(cx, id, cause);
        }
    }

    fn handle_device_lost(
        &mut self,
        cx: &mut Context<'_>,
        device: &Device,
        cause: Error,
    ) -> Result<()> {
        self.cards.remove(device)?;
        self.replace_lost_buffers(cx, &cause);
        Ok(())
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        match Timer::from_token(token) {
            Timer::Tick => self.tick(cx),
            Timer::Probe(lost) => self.probe(cx, lost),
            Timer::Dial(id) => self.dial(cx, id),
        }
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        while let Some((id, signal)) = self.session.poll_immediate() {
            let Some(connections) = self.connections(id) else { continue };
            let result = connections.signal(cx, Some(signal));
            self.check(cx, id, result);
        }
        self.send(cx);
        self.give_up_if_stranded(cx.now());
        for (&id, path) in self.paths.iter_mut().filter(|(_, path)| path.removing.is_some()) {
            let is_empty = self.session.path(id).is_none_or(|up| up.in_flight == 0);
            if let Some(connections) = path
                .connections
                .as_mut()
                .filter(|connections| is_empty && connections.cause.is_none())
            {
                connections.close(cx, Error::new(ErrorKind::Disconnected, "the path was removed"));
            }
        }
        Ok(())
    }
}
