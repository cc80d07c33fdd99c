//! The client's thread. It keeps the paths dialled, and moves requests from its queue to chunks and
//! back. It owns the QPs and the timers, and leaves each choice of chunk and path to `session`.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::{Duration, Instant},
};

use pinwise::{
    Access, Arena, Completion, ConnectionId, Domain, Error, ErrorKind, Exposed, Operation, Result,
};
use pinwise_runtime::{Context, Handler, Reply};
use rustix::rand::{GetRandomFlags, getrandom};

use super::{
    ClientConfig, PathAddress, PathId, PathStatus, Policy,
    job::{Data, Job, SENDS, SLOT},
    path::{self, Arrival, Path, PathConnections},
    probe::Probe,
    session::Session,
};
use crate::wire::{ConnectResponse, Geometry, Immediate, Uuid};

/// Requests that wait here for a chunk. Further callers wait for room.
const LONGEST_QUEUE: usize = 4096;
/// As in Linux.
const MOST_PATHS: usize = 128;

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
    domain: Domain,
    session: Session,
    paths: BTreeMap<PathId, Path>,
    /// One for each path that [lingers](Session::lingers), even after its removal.
    probes: BTreeMap<PathId, Probe>,
    paths_made: u32,
    /// The label of the latest attempt to connect any path. A fence names an attempt by it.
    last_label: u32,
    /// What the first path was told, with a slot for each chunk's message.
    chunks: Option<(Geometry, Exposed)>,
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
    pub(super) fn new(cx: &mut Context<'_>, config: ClientConfig, domain: Domain) -> Result<Self> {
        let number = u128::from_le_bytes(uuid()?) as u64;
        cx.set_timer(Instant::now(), Timer::Tick.token());
        Ok(Self {
            name: config.name.clone().unwrap_or_else(|| format!("pinwise-{number:016x}")),
            uuid: uuid()?,
            domain,
            session: Session::new(config.policy),
            paths: BTreeMap::new(),
            probes: BTreeMap::new(),
            paths_made: 0,
            last_label: 0,
            chunks: None,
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

    fn dial(&mut self, cx: &mut Context<'_>, id: PathId) {
        let Some(path) = self.paths.get_mut(&id) else { return };
        self.last_label = (self.last_label + 1) % Immediate::LABELS;
        if let Err(cause) = path.dial(cx, &self.domain, self.uuid, self.last_label) {
            self.handle_path_closed(cx, id, cause);
        }
    }

    /// Both of a path's connections have closed. It is dialled again, unless it is being removed or
    /// has never been up.
    fn handle_path_closed(&mut self, cx: &mut Context<'_>, id: PathId, cause: Error) {
        let Some(mut path) = self.paths.remove(&id) else { return };
        let was_up =
            path.connections.take().is_some_and(|connections| !connections.keys.is_empty());
        path.losses += u64::from(was_up);
        if let Some(reply) = path.removing.take() {
            reply.send(Ok(()));
        } else if let Some(reply) = path.adding.take() {
            reply.send(Err(cause.context(format_args!("cannot open a path to {}", path.address))));
        } else {
            path.last_error = Some(cause);
            cx.set_timer(cx.now() + path.backoff.next_delay(), Timer::Dial(id).token());
            self.paths.insert(id, path);
        }
    }

    /// Asks after a lost path, by way of one that is up.
    fn probe(&mut self, cx: &mut Context<'_>, lost: PathId) {
        let Some(probe) = self.probes.get_mut(&lost).filter(|probe| probe.connection.is_none())
        else {
            return;
        };
        let up = self.paths.iter().filter(|&(&id, _)| self.session.is_up(id));
        let via = up.cycle().nth(probe.sent % MOST_PATHS);
        if via.is_none_or(|(_, path)| probe.send(cx, &self.domain, path.address).is_err()) {
            cx.set_timer_by(cx.now() + probe.backoff.next_delay(), Timer::Probe(lost).token());
        }
    }

    fn probe_of(&mut self, connection: ConnectionId) -> Option<(PathId, &mut Probe)> {
        let mut probes = self.probes.iter_mut().map(|(&lost, probe)| (lost, probe));
        probes.find(|(_, probe)| probe.connection == Some(connection))
    }

    /// Ends the probes of the paths that no longer linger.
    fn end_probes(&mut self, cx: &mut Context<'_>) {
        for (_, probe) in self.probes.extract_if(.., |&lost, _| !self.session.lingers(lost)) {
            probe.cancel(cx);
        }
    }

    /// The server has accepted a path's service connection with this `data`.
    fn handle_accepted(&mut self, cx: &mut Context<'_>, id: PathId, data: &[u8]) -> Result<()> {
        let response @ ConnectResponse { geometry, .. } = ConnectResponse::parse(data)?;
        match &self.chunks {
            Some((known, _)) if *known != geometry => {
                let describe =
                    |it: &Geometry| format!("{} chunks of {} bytes", it.depth, it.chunk());
                let was = describe(known);
                let is = describe(&geometry);
                return Err(Error::protocol(format!(
                    "the server offers {is}, and the session began with {was}"
                )));
            }
            Some(_) => {}
            None => {
                let len = usize::from(geometry.depth) * SLOT;
                let slots =
                    Arena::builder(len).owner(self.domain.owner()).build()?.take_zeroed(len)?;
                self.chunks = Some((geometry, slots.expose(&self.domain, Access::empty())?));
                self.session.set_depth(geometry.depth);
                self.jobs.resize_with(geometry.depth.into(), || None);
            }
        }
        let Some(path) = self.paths.get_mut(&id) else { return Ok(()) };
        path.dial_io(cx, &self.domain, response)
    }

    fn receive(&mut self, cx: &mut Context<'_>, id: PathId, done: Completion) -> Result<()> {
        let now = cx.now();
        let Some(Path { connections: Some(connections), adding, backoff, may_start, .. }) =
            self.paths.get_mut(&id)
        else {
            return Ok(());
        };
        match connections.handle_receive(cx.worker(), done)? {
            Arrival::Keys if connections.cause.is_some() => {}
            Arrival::Keys => {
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
                    let job = self.job(chunk);
                    job.outcome = Some(if errno == 0 { Ok(()) } else { Err(refused()) });
                    job.recall(cx.worker(), chunk);
                    self.finish_if_done(chunk);
                }
            }
        }
        Ok(())
    }

    fn job(&mut self, chunk: u16) -> &mut Job {
        self.jobs[usize::from(chunk)].as_mut().expect("a chunk that is taken has a job")
    }

    /// A request is over once it has its response, and the server's rkey to its buffer has ended.
    fn finish_if_done(&mut self, chunk: u16) {
        let is_done = |job: &mut Job| job.outcome.is_some() && !job.is_returning();
        if let Some(mut job) = self.jobs[usize::from(chunk)].take_if(is_done) {
            let outcome = job.outcome.take().unwrap_or(Ok(()));
            job.finish(outcome);
            self.session.free_chunk(chunk);
        }
    }

    /// Frees the chunks of unsent requests that have failed, or whose callers have gone.
    fn drop_unwanted(&mut self) {
        self.queue.retain(Job::is_wanted);
        let is_unwanted = |job: &Job| !job.is_wanted() && !job.is_returning();
        for chunk in self
            .session
            .withdraw(|chunk| self.jobs[usize::from(chunk)].as_ref().is_some_and(is_unwanted))
        {
            self.jobs[usize::from(chunk)] = None;
            self.session.free_chunk(chunk);
        }
    }

    /// Sends requests while there are chunks, paths and room.
    fn send(&mut self, cx: &mut Context<'_>) {
        while !self.queue.is_empty()
            && let Some(chunk) = self.session.take_chunk()
        {
            self.jobs[usize::from(chunk)] = self.queue.pop_front();
        }
        loop {
            let worker = cx.worker();
            let paths = &self.paths;
            let io = |id| {
                paths.get(&id)?.connections.as_ref()?.io.filter(|&io| worker.send_room(io) >= SENDS)
            };
            let Some((chunk, id)) = self.session.next(|id| io(id).is_some()) else { return };
            let (Some(io), Some((geometry, slots))) = (io(id), &self.chunks) else { return };
            let Some(Path { connections: Some(connections), requests, .. }) =
                self.paths.get_mut(&id)
            else {
                return;
            };
            let Some(job) =
                self.jobs[usize::from(chunk)].as_mut().filter(|job| !job.is_returning())
            else {
                return;
            };
            if !job.is_wanted() {
                self.drop_unwanted();
                continue;
            }
            match job.send(
                worker,
                io,
                chunk,
                connections.keys[usize::from(chunk)],
                *geometry,
                slots,
            ) {
                Ok(()) => {
                    *requests += 1;
                    self.session.handle_sent(id);
                }
                Err(error) => {
                    // The end of another loan makes room for this one, and starts another turn.
                    if error.kind() == ErrorKind::OverBudget
                        && self.jobs.iter().flatten().any(Job::has_loan)
                    {
                        return;
                    }
                    // The connection is up and has room, so that is the request's own fault.
                    let job = self.job(chunk);
                    job.fail(&error);
                    job.recall(worker, chunk);
                }
            }
        }
    }

    /// Fails all requests once there has been no path for too long.
    fn give_up_if_stranded(&mut self, now: Instant) {
        if self.session.has_path() {
            self.stranded = None;
        } else if now - *self.stranded.get_or_insert(now) >= self.config.reconnect_timeout {
            let causes = self.paths.values().filter_map(|path| {
                let cause = path
                    .connections
                    .as_ref()
                    .and_then(|connections| connections.cause.as_ref())
                    .or(path.last_error.as_ref())?;
                Some(format!("; {}: {cause}", path.address))
            });
            let waited = self.config.reconnect_timeout;
            let causes = causes.collect::<String>();
            let error = Error::new(
                ErrorKind::Disconnected,
                format!("no path has been up for {waited:?}{causes}"),
            );
            let unanswered = self.jobs.iter_mut().flatten().filter(|job| job.outcome.is_none());
            for job in unanswered.chain(&mut self.queue) {
                job.fail(&error);
            }
            self.drop_unwanted();
        }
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
                reply.send(self.chunks.as_ref().map(|(geometry, _)| *geometry).ok_or_else(none));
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
        connections.ask_for_keys(cx.worker(), &self.domain, &self.name)
    }

    fn handle_completion(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        if done.operation() == Operation::Revoke {
            let chunk = done.tag() as u16;
            let job = self.job(chunk);
            job.data = match done.into_buffer() {
                Ok(buffer) => Data::Owned(buffer),
                Err(error) => {
                    job.fail(&error);
                    Data::Nothing
                }
            };
            self.finish_if_done(chunk);
        } else if let (Ok(()), Some((id, connections))) =
            (done.result(), self.connections_with(done.connection()))
        {
            let result = match done.operation() {
                Operation::Receive | Operation::ReceiveWrite => self.receive(cx, id, done),
                _ => connections.signal(cx.worker(), None),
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
            for chunk in self.session.handle_lost(id, is_write) {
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
            let result = connections.signal(cx.worker(), Some(signal));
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
