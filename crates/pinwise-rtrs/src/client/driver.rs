//! The client's loop: keeps the paths dialled, and moves requests from its queue to chunks and back.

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
    path::{self, Arrival, Life, Path},
    probe::Probe,
    session::Session,
};
use crate::wire::{Geometry, Signal, Uuid, Welcome};

/// Requests that wait here for a chunk. Further callers wait for room.
const LONGEST_QUEUE: usize = 4096;
/// As in Linux.
const MOST_PATHS: usize = 128;
/// The token of the timer that is not a path's.
const TICK: u64 = u64::MAX;
/// Marks the token of a lost path's probe. Without it, the timer is for dialling the path.
const PROBE: u64 = 1 << 32;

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
    lives: u32,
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
        cx.set_timer(Instant::now(), TICK);
        Ok(Self {
            name: config.name.clone().unwrap_or_else(|| format!("pinwise-{number:016x}")),
            uuid: uuid()?,
            domain,
            session: Session::new(config.policy),
            paths: BTreeMap::new(),
            probes: BTreeMap::new(),
            paths_made: 0,
            lives: 0,
            chunks: None,
            jobs: Vec::new(),
            queue: VecDeque::new(),
            stranded: None,
            config,
        })
    }

    fn life(&mut self, id: PathId) -> Option<&mut Life> {
        self.paths.get_mut(&id)?.life.as_mut()
    }

    fn life_of(&mut self, connection: ConnectionId) -> Option<(PathId, &mut Life)> {
        let mut lives =
            self.paths.iter_mut().filter_map(|(&id, path)| Some((id, path.life.as_mut()?)));
        lives.find(|(_, life)| life.has(connection))
    }

    /// Closes a path that has failed.
    fn check(&mut self, cx: &mut Context<'_>, id: PathId, result: Result<()>) {
        if let (Err(cause), Some(life)) = (result, self.life(id)) {
            life.close(cx, cause);
            self.session.handle_ending(id);
        }
    }

    fn dial(&mut self, cx: &mut Context<'_>, id: PathId) {
        let Some(path) = self.paths.get_mut(&id) else { return };
        self.lives = (self.lives + 1) % Signal::LABELS;
        if let Err(cause) = path.dial(cx, &self.domain, (self.uuid, self.lives), cx.now()) {
            self.end_life(cx, id, cause);
        }
    }

    fn end_life(&mut self, cx: &mut Context<'_>, id: PathId, cause: Error) {
        let Some(mut path) = self.paths.remove(&id) else { return };
        path.losses += u64::from(path.life.take().is_some_and(|life| !life.keys.is_empty()));
        if let Some(reply) = path.removing.take() {
            reply.send(Ok(()));
        } else if let Some(reply) = path.adding.take() {
            reply.send(Err(cause.context(format_args!("cannot open a path to {}", path.address))));
        } else {
            path.last_error = Some(cause);
            cx.set_timer(cx.now() + path.backoff.next_delay(), id.0.into());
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
            cx.set_timer_by(cx.now() + probe.backoff.next_delay(), PROBE | u64::from(lost.0));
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
    fn welcome(&mut self, cx: &mut Context<'_>, id: PathId, data: &[u8]) -> Result<()> {
        let welcome @ Welcome { geometry, .. } = Welcome::parse(data)?;
        match &self.chunks {
            Some((known, _)) if *known != geometry => {
                let [was, is] = [known, &geometry]
                    .map(|it| format!("{} chunks of {} bytes", it.depth, it.chunk()));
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
        self.paths.get_mut(&id).map_or(Ok(()), |path| path.dial_io(cx, &self.domain, welcome))
    }

    fn receive(&mut self, cx: &mut Context<'_>, id: PathId, done: Completion) -> Result<()> {
        let now = cx.now();
        let Some(Path { life: Some(life), adding, backoff, may_start, .. }) =
            self.paths.get_mut(&id)
        else {
            return Ok(());
        };
        match life.handle_receive(cx.worker(), done)? {
            Arrival::Keys if life.cause.is_some() => {}
            Arrival::Keys => {
                *may_start = true;
                self.session.handle_up(id, life.welcome.and_then(|welcome| welcome.label), now);
                self.session.handle_tick(id, now, self.config.rhythm)?;
                adding.take().into_iter().for_each(|reply| reply.send(Ok(id)));
                self.end_probes(cx);
            }
            Arrival::Signal(signal) => {
                backoff.reset();
                if let Some((chunk, errno)) = self.session.handle_signal(id, signal, now)? {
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
            let io =
                |id| paths.get(&id)?.life.as_ref()?.io.filter(|&io| worker.send_room(io) >= SENDS);
            let Some((chunk, id)) = self.session.next(|id| io(id).is_some()) else { return };
            let (Some(io), Some((geometry, slots))) = (io(id), &self.chunks) else { return };
            let Some(Path { life: Some(life), requests, .. }) = self.paths.get_mut(&id) else {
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
            match job.send(worker, io, (chunk, life.keys[usize::from(chunk)]), (*geometry, slots)) {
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
                    .life
                    .as_ref()
                    .and_then(|life| life.cause.as_ref())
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
            unanswered.chain(&mut self.queue).for_each(|job| job.fail(&error));
            self.drop_unwanted();
        }
    }

    fn tick(&mut self, cx: &mut Context<'_>) {
        let now = cx.now();
        let rhythm = self.config.rhythm;
        let limit = self.config.timeout;
        let timed_out =
            |what, limit| Error::new(ErrorKind::TimedOut, format!("{what} within {limit:?}"));
        for id in self.paths.keys().copied().collect::<Vec<_>>() {
            let stuck = self
                .life(id)
                .is_some_and(|life| life.keys.is_empty() && now - life.since >= rhythm.timeout);
            let result = if stuck {
                Err(timed_out("the server has given no keys", rhythm.timeout))
            } else {
                self.session.handle_tick(id, now, rhythm)
            };
            self.check(cx, id, result);
        }
        let is_late = |job: &&mut Job| now - job.since >= limit;
        let late = || timed_out("no response has come", limit);
        self.queue.iter_mut().filter(is_late).for_each(|job| job.fail(&late()));
        for chunk in 0..self.jobs.len() {
            if let Some(job) = self.jobs[chunk].as_mut().filter(is_late) {
                job.fail(&late());
                self.session
                    .sent_on(chunk as u16)
                    .into_iter()
                    .for_each(|id| self.check(cx, id, Err(late())));
            }
        }
        self.drop_unwanted();
        cx.set_timer(now + rhythm.tick().min((limit / 4).max(Duration::from_millis(1))), TICK);
    }

    fn status(&self, id: PathId, path: &Path) -> PathStatus {
        let live = self.session.path(id);
        PathStatus {
            id,
            address: path.address,
            is_up: self.session.is_up(id),
            requests: path.requests,
            in_flight: live.map_or(0, |live| live.in_flight),
            losses: path.losses,
            round_trip: live.and_then(|live| live.heart.round_trip),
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
                Some(Path { life: None, .. }) => {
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
        let Some((id, life)) = self.life_of(connection) else { return Ok(()) };
        if life.service == Some(connection) {
            let data = cx.worker().info(connection)?.peer_data;
            return self.welcome(cx, id, &data);
        }
        let life = self.paths[&id].life.as_ref();
        life.map_or(Ok(()), |life| life.ask_for_keys(cx.worker(), &self.domain, &self.name))
    }

    fn handle_completion(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        if done.operation() == Operation::Revoke {
            let chunk = done.tag() as u16;
            let job = self.job(chunk);
            job.data = done
                .into_buffer()
                .inspect_err(|error| job.fail(error))
                .map_or(Data::Nothing, Data::Home);
            self.finish_if_done(chunk);
        } else if let (Ok(()), Some((id, life))) = (done.result(), self.life_of(done.connection()))
        {
            let result = match done.operation() {
                Operation::Receive | Operation::ReceiveWrite => self.receive(cx, id, done),
                _ => life.signal(cx.worker(), None),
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
                cx.set_timer_by(cx.now() + probe.backoff.next_delay(), PROBE | u64::from(lost.0));
            }
        }
        let Some((id, life)) = self.life_of(connection) else { return };
        let join = life.join;
        life.service.take_if(|&mut service| service == connection);
        let was_io = life.io.take_if(|&mut io| io == connection).is_some();
        let cause = path::explain(cx.worker(), connection, cause);
        life.close(cx, cause);
        let ended = life.cause.clone().filter(|_| life.service.or(life.io).is_none());
        self.session.handle_ending(id);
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
            self.end_life(cx, id, cause);
        }
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        match token {
            TICK => self.tick(cx),
            _ if token & PROBE != 0 => self.probe(cx, PathId(token as u32)),
            path => self.dial(cx, PathId(path as u32)),
        }
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        while let Some((id, signal)) = self.session.poll_signal() {
            let result =
                self.life(id).map_or(Ok(()), |life| life.signal(cx.worker(), Some(signal)));
            self.check(cx, id, result);
        }
        self.send(cx);
        self.give_up_if_stranded(cx.now());
        for (&id, path) in self.paths.iter_mut().filter(|(_, path)| path.removing.is_some()) {
            let is_empty = self.session.path(id).is_none_or(|live| live.in_flight == 0);
            if let Some(life) = path.life.as_mut().filter(|life| is_empty && life.cause.is_none()) {
                life.close(cx, Error::new(ErrorKind::Disconnected, "the path was removed"));
            }
        }
        Ok(())
    }
}
