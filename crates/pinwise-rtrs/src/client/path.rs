//! One path's two connections: dialling them, and what is posted on them.

use std::{
    collections::VecDeque,
    io,
    time::{Duration, Instant},
};

use pinwise::{
    Access, Buffer, Completion, ConnectionConfig, ConnectionId, Demand, Domain, Error, ErrorKind,
    Exposed, Operation, Remote, Request, Result, Worker,
};
use pinwise_runtime::{Backoff, Context, Reply};

use super::{PathAddress, PathId};
use crate::{
    wire,
    wire::{Join, NEW_KEY_BYTES, Refusal, Signal, Uuid, Welcome},
};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Signals that may wait for room: a fence for every other path, and heartbeats.
const MOST_SIGNALS: usize = 256;
/// The tag of the receive for the list of keys. Others are offsets in `inbox`.
const KEYS: u64 = u64::MAX;

fn service_demand() -> Demand {
    (Demand::new(0).extra_sends("heartbeat and answer", 2).extra_sends("fences", 4))
        .extra_sends("request for keys", 1)
        .extra_receives("heartbeat and answer", 2)
        .extra_receives("fences' answers", 4)
        .extra_receives("list of keys", 1)
}

fn io_demand(depth: u16) -> Demand {
    Demand::new(depth.into())
        .sends("request", 1)
        .sends("loan of a read's buffer", 2)
        .receives("response", 1)
}

/// What a completed receive has brought.
pub(super) enum Arrival {
    Keys,
    Signal(Signal),
}

/// A path from when it is dialled until both connections have closed.
pub(super) struct Life {
    pub(super) since: Instant,
    pub(super) join: Join,
    pub(super) service: Option<ConnectionId>,
    pub(super) io: Option<ConnectionId>,
    pub(super) welcome: Option<Welcome>,
    /// Each chunk's address and present key, once the path has been up.
    pub(super) keys: Vec<Remote>,
    /// Where responses with new keys land.
    inbox: Option<Exposed>,
    signals: VecDeque<Signal>,
    /// Why it is closing.
    pub(super) cause: Option<Error>,
}

pub(super) struct Path {
    pub(super) address: PathAddress,
    uuid: Uuid,
    lives: u16,
    /// It is the first, or has been up. Any other might lead to another server, which must not take it.
    pub(super) may_start: bool,
    pub(super) life: Option<Life>,
    pub(super) backoff: Backoff,
    pub(super) requests: u64,
    pub(super) losses: u64,
    pub(super) last_error: Option<Error>,
    /// Awaits the end of its first dialling.
    pub(super) adding: Option<Reply<PathId>>,
    pub(super) removing: Option<Reply<()>>,
}

impl Path {
    pub(super) fn new(
        address: PathAddress,
        uuid: Uuid,
        may_start: bool,
        adding: Reply<PathId>,
    ) -> Self {
        Self {
            address,
            uuid,
            lives: 0,
            may_start,
            life: None,
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
            requests: 0,
            losses: 0,
            last_error: None,
            adding: Some(adding),
            removing: None,
        }
    }

    /// Heartbeats stand in for the library's keepalive.
    fn settings(&self, domain: &Domain, demand: &Demand) -> ConnectionConfig {
        let config = ConnectionConfig::new().domain(domain).demand(demand).keepalive(false);
        self.address.source.into_iter().fold(config, |config, ip| config.source((ip, 0).into()))
    }

    /// Starts a life, with the service connection. The server's acceptance sizes the other.
    pub(super) fn dial(
        &mut self,
        cx: &mut Context<'_>,
        domain: &Domain,
        (session, label): (Uuid, u32),
        now: Instant,
    ) -> Result<()> {
        let service = cx.create(&self.settings(domain, &service_demand()), None)?;
        self.lives = self.lives.wrapping_add(1);
        let path = self.uuid;
        let life = self.lives;
        let label = Some(label);
        let join = Join {
            session,
            path,
            life,
            connection: 0,
            connections: 2,
            may_start: self.may_start,
            label,
        };
        cx.connect(service, self.address.server, &join.emit());
        let (io, welcome, keys, inbox, signals, cause) = Default::default();
        self.life = Some(Life {
            since: now,
            join,
            service: Some(service),
            io,
            welcome,
            keys,
            inbox,
            signals,
            cause,
        });
        Ok(())
    }

    /// The server has accepted the service connection with this `welcome`.
    pub(super) fn dial_io(
        &mut self,
        cx: &mut Context<'_>,
        domain: &Domain,
        welcome: Welcome,
    ) -> Result<()> {
        let depth = welcome.geometry.depth;
        let config = self.settings(domain, &io_demand(depth)).send_segments(2);
        let Some(life) = self.life.as_mut().filter(|life| life.cause.is_none()) else {
            return Ok(());
        };
        let Some(service) = life.service else { return Ok(()) };
        life.welcome = Some(Welcome {
            label: welcome.label.filter(|_| welcome.label == life.join.label),
            ..welcome
        });
        let mut list = Buffer::from(vec![0; wire::info_response_bytes(depth)]);
        list.register(domain)?;
        cx.worker().receive(service, list, KEYS)?;
        (1..service_demand().receive_depth())
            .try_for_each(|_| cx.worker().receive(service, (), 0))?;

        let room = usize::from(depth) * NEW_KEY_BYTES;
        let inbox =
            welcome.new_keys.then(|| Buffer::from(vec![0; room]).expose(domain, Access::empty()));
        life.inbox = inbox.transpose()?;
        let io = *life.io.insert(cx.create(&config, None)?);
        (0..room).step_by(NEW_KEY_BYTES).try_for_each(|at| life.receive(cx.worker(), io, at))?;
        cx.connect(io, self.address.server, &Join { connection: 1, ..life.join }.emit());
        Ok(())
    }
}

impl Life {
    pub(super) fn has(&self, connection: ConnectionId) -> bool {
        [self.service, self.io].contains(&Some(connection))
    }

    fn inbox_of(&self, connection: ConnectionId) -> Option<&Exposed> {
        self.inbox.as_ref().filter(|_| self.io == Some(connection))
    }

    fn receive(&self, worker: &mut Worker, connection: ConnectionId, at: usize) -> Result<()> {
        let room = self
            .inbox_of(connection)
            .map(|inbox| inbox.part(at..at + NEW_KEY_BYTES))
            .transpose()?;
        Ok(worker.receive(connection, room, at as u64)?)
    }

    /// Both connections are up.
    pub(super) fn ask_for_keys(
        &self,
        worker: &mut Worker,
        domain: &Domain,
        name: &str,
    ) -> Result<()> {
        let mut request = Buffer::from(wire::emit_info_request(name));
        request.register(domain)?;
        self.service.map_or(Ok(()), |service| Ok(worker.post(service, Request::send(request))?))
    }

    /// Reads a receive that has succeeded, notes the keys in it, and posts another.
    pub(super) fn handle_receive(
        &mut self,
        worker: &mut Worker,
        done: Completion,
    ) -> Result<Arrival> {
        let connection = done.connection();
        let at = done.tag() as usize;
        if let Some(welcome) = self.welcome.filter(|_| done.tag() == KEYS && self.io.is_some()) {
            self.keys = wire::parse_info_response(&done.into_buffer()?, welcome.geometry)?;
            return self.receive(worker, connection, 0).map(|()| Arrival::Keys);
        }
        let signal = Signal::parse(done.immediate())?;
        if let Signal::Response { chunk, .. } = signal {
            let remote = self.keys.get(chunk as usize).filter(|_| self.io == Some(connection));
            let remote = *remote.ok_or_else(|| {
                Error::protocol(format!("the server responds for chunk {chunk} out of place"))
            })?;
            if let Some(inbox) = self.inbox_of(connection) {
                let len = if done.operation() == Operation::Receive { done.bytes() } else { 0 };
                let bytes = &mut [0; NEW_KEY_BYTES][..len.min(NEW_KEY_BYTES)];
                inbox.read_at(at, bytes)?;
                let key = wire::parse_new_key(bytes, chunk)?;
                self.keys[chunk as usize] = Remote::new(remote.address(), key, remote.len());
            }
        }
        // This is refused if the connection has just closed, which its own event will say.
        let _ = self.receive(worker, connection, at);
        Ok(Arrival::Signal(signal))
    }

    /// Sends `signal` behind those that wait, as far as there is room.
    pub(super) fn signal(&mut self, worker: &mut Worker, signal: Option<Signal>) -> Result<()> {
        self.signals.extend(signal);
        while let Some(service) = self.service.filter(|&service| worker.send_room(service) > 0)
            && let Some(signal) = self.signals.pop_front()
        {
            worker.post(
                service,
                Request::write_with_immediate((), Remote::default(), signal.emit()),
            )?;
        }
        if self.signals.len() > MOST_SIGNALS {
            Err(Error::protocol("the server goes on sending heartbeats, and takes no answers"))
        } else {
            Ok(())
        }
    }

    pub(super) fn close(&mut self, cx: &mut Context<'_>, cause: Error) {
        let cause = self.cause.get_or_insert(cause);
        [self.service, self.io].into_iter().flatten().for_each(|id| cx.close(id, cause.clone()));
    }
}

/// `cause`, in the server's words if it has rejected the connection.
pub(super) fn explain(worker: &Worker, connection: ConnectionId, cause: Error) -> Error {
    let rejected = worker.info(connection).ok().filter(|_| cause.kind() == ErrorKind::Rejected);
    let reason = match rejected.and_then(|info| Refusal::parse(&info.peer_data)) {
        Some(Refusal { errno, reason }) if reason.is_empty() => {
            io::Error::from_raw_os_error(errno).to_string()
        }
        Some(Refusal { reason, .. }) => reason,
        None => return cause,
    };
    Error::new(ErrorKind::Rejected, format!("the server has rejected the path: {reason}"))
}
