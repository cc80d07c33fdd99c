//! One path's two QPs: a service connection for heartbeats and rkeys, and one for I/O. It dials them
//! and posts their receives, and knows nothing of requests or of other paths.

use std::{
    collections::VecDeque,
    io,
    time::{Duration, Instant},
};

use pinwise::{
    Access, Buffer, Completion, ConnectionConfig, ConnectionId, Demand, Device, Domain, Error,
    ErrorKind, Exposed, Operation, Remote, Request, Result, Worker,
};
use pinwise_runtime::{Backoff, Context, Reply, traffic::Meter};

use super::{PathAddress, PathId, cards::SessionCards};
use crate::{
    wire,
    wire::{ConnectRequest, ConnectResponse, Immediate, NEW_KEY_BYTES, Rejection, Uuid},
};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Signals that may wait for room: a fence for every other path, and heartbeats.
const MOST_SIGNALS: usize = 256;
/// The tag of the receive for the list of keys. Others are offsets in `key_buffers`.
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

/// Heartbeats stand in for the library's keepalive.
fn settings(address: PathAddress, domain: &Domain, demand: &Demand) -> ConnectionConfig {
    let config = ConnectionConfig::new().domain(domain).demand(demand).keepalive(false);
    match address.source {
        Some(ip) => config.source((ip, 0).into()),
        None => config,
    }
}

/// What a completed receive has brought.
pub(super) enum Arrival {
    Keys,
    Immediate(Immediate),
}

/// A path's two QPs, from when it is dialled until both have closed.
pub(super) struct PathConnections {
    pub(super) since: Instant,
    /// The card of the route when it was dialled, and the session's PD there.
    pub(super) device: Device,
    pub(super) domain: Domain,
    /// The messages' slots on that card, once the server has accepted it.
    pub(super) slots: Option<Exposed>,
    /// Once it has been up.
    pub(super) meter: Option<Meter>,
    pub(super) join: ConnectRequest,
    pub(super) service: Option<ConnectionId>,
    pub(super) io: Option<ConnectionId>,
    pub(super) response: Option<ConnectResponse>,
    /// Each chunk's address and present key, once the path has been up.
    pub(super) keys: Vec<Remote>,
    /// Where responses with new keys land.
    key_buffers: Option<Exposed>,
    signals: VecDeque<Immediate>,
    /// Why it is closing.
    pub(super) cause: Option<Error>,
}

pub(super) struct Path {
    pub(super) address: PathAddress,
    uuid: Uuid,
    /// How often it has been dialled.
    dials: u16,
    /// It is the first, or has been up. Any other might lead to another server, which must not take it.
    pub(super) may_start: bool,
    pub(super) connections: Option<PathConnections>,
    pub(super) backoff: Backoff,
    pub(super) requests: u64,
    pub(super) losses: u64,
    pub(super) last_error: Option<Error>,
    /// The name of the card that it was last dialled by.
    pub(super) last_card: Option<String>,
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
            dials: 0,
            may_start,
            connections: None,
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
            requests: 0,
            losses: 0,
            last_error: None,
            last_card: None,
            adding: Some(adding),
            removing: None,
        }
    }

    /// Dials the service connection, by the card of the present route. The server's acceptance then
    /// sizes the I/O connection.
    pub(super) fn dial(
        &mut self,
        cx: &mut Context<'_>,
        cards: &mut SessionCards,
        session: Uuid,
        label: u32,
    ) -> Result<()> {
        let device = cx.endpoint().route(self.address.source, self.address.server)?;
        self.last_card = Some(device.name().into());
        // The worker comes first: the loss of a card is reported only to those who have one on it.
        let mut cx = cx.on_device(&device)?;
        let domain = cards.domain(&device)?;
        let service = cx.create(&settings(self.address, &domain, &service_demand()), None)?;
        self.dials = self.dials.wrapping_add(1);
        let join = ConnectRequest {
            session,
            path: self.uuid,
            dials: self.dials,
            connection: 0,
            connections: 2,
            may_start: self.may_start,
            label: Some(label),
        };
        cx.connect(service, self.address.server, &join.emit());
        self.connections = Some(PathConnections {
            since: cx.now(),
            device,
            domain,
            slots: None,
            meter: None,
            join,
            service: Some(service),
            io: None,
            response: None,
            keys: Vec::new(),
            key_buffers: None,
            signals: VecDeque::new(),
            cause: None,
        });
        Ok(())
    }

    /// The server has accepted the service connection with this `response`, and `cx` is on its card.
    pub(super) fn dial_io(
        &mut self,
        cx: &mut Context<'_>,
        slots: Exposed,
        response: ConnectResponse,
    ) -> Result<()> {
        let depth = response.geometry.depth;
        let Some(connections) =
            self.connections.as_mut().filter(|connections| connections.cause.is_none())
        else {
            return Ok(());
        };
        let Some(service) = connections.service else { return Ok(()) };
        let domain = &connections.domain;
        let config = settings(self.address, domain, &io_demand(depth)).send_segments(2);
        connections.slots = Some(slots);
        // A server shows that it knows fences by repeating this very label.
        connections.response = Some(ConnectResponse {
            label: response.label.filter(|_| response.label == connections.join.label),
            ..response
        });
        let mut list = Buffer::from(vec![0; wire::info_response_bytes(depth)]);
        list.register(domain)?;
        cx.worker().receive(service, list, KEYS)?;
        for _ in 1..service_demand().receive_depth() {
            cx.worker().receive(service, (), 0)?;
        }

        let room = usize::from(depth) * NEW_KEY_BYTES;
        let key_buffers =
            response.new_keys.then(|| Buffer::from(vec![0; room]).expose(domain, Access::empty()));
        connections.key_buffers = key_buffers.transpose()?;
        let io = *connections.io.insert(cx.create(&config, None)?);
        for at in (0..room).step_by(NEW_KEY_BYTES) {
            connections.receive(cx.worker(), io, at)?;
        }
        cx.connect(
            io,
            self.address.server,
            &ConnectRequest { connection: 1, ..connections.join }.emit(),
        );
        Ok(())
    }
}

impl PathConnections {
    pub(super) fn has(&self, connection: ConnectionId) -> bool {
        [self.service, self.io].contains(&Some(connection))
    }

    fn key_buffers_of(&self, connection: ConnectionId) -> Option<&Exposed> {
        self.key_buffers.as_ref().filter(|_| self.io == Some(connection))
    }

    fn receive(&self, worker: &mut Worker, connection: ConnectionId, at: usize) -> Result<()> {
        let room = self
            .key_buffers_of(connection)
            .map(|key_buffers| key_buffers.part(at..at + NEW_KEY_BYTES))
            .transpose()?;
        Ok(worker.receive(connection, room, at as u64)?)
    }

    /// Both connections are up.
    pub(super) fn ask_for_keys(&self, worker: &mut Worker, name: &str) -> Result<()> {
        let mut request = Buffer::from(wire::emit_info_request(name));
        request.register(&self.domain)?;
        if let Some(service) = self.service {
            worker.post(service, Request::send(request))?;
        }
        Ok(())
    }

    /// Reads a receive that has succeeded, notes the keys in it, and posts another.
    pub(super) fn handle_receive(
        &mut self,
        worker: &mut Worker,
        done: Completion,
    ) -> Result<Arrival> {
        let connection = done.connection();
        let at = done.tag() as usize;
        if let Some(response) = self.response.filter(|_| done.tag() == KEYS && self.io.is_some()) {
            self.keys = wire::parse_info_response(&done.into_buffer()?, response.geometry)?;
            return self.receive(worker, connection, 0).map(|()| Arrival::Keys);
        }
        let signal = Immediate::parse(done.immediate())?;
        if let Immediate::Response { chunk, .. } = signal {
            let remote = self.keys.get(chunk as usize).filter(|_| self.io == Some(connection));
            let remote = *remote.ok_or_else(|| {
                Error::protocol(format!("the server responds for chunk {chunk} out of place"))
            })?;
            if let Some(key_buffers) = self.key_buffers_of(connection) {
                let len = if done.operation() == Operation::Receive { done.bytes() } else { 0 };
                let bytes = &mut [0; NEW_KEY_BYTES][..len.min(NEW_KEY_BYTES)];
                key_buffers.read_at(at, bytes)?;
                let key = wire::parse_new_key(bytes, chunk)?;
                self.keys[chunk as usize] = Remote::new(remote.address(), key, remote.len());
            }
        }
        // This is refused if the connection has just closed, which its own event will say.
        let _ = self.receive(worker, connection, at);
        Ok(Arrival::Immediate(signal))
    }

    /// Sends `signal` behind those that wait, as far as there is room.
    pub(super) fn signal(&mut self, cx: &mut Context<'_>, signal: Option<Immediate>) -> Result<()> {
        self.signals.extend(signal);
        if let Some(service) = self.service
            && let Some(mut cx) = cx.on_connection(service)
        {
            let worker = cx.worker();
            while worker.send_room(service) > 0
                && let Some(signal) = self.signals.pop_front()
            {
                let request = Request::write_with_immediate((), Remote::default(), signal.emit());
                worker.post(service, request)?;
            }
        }
        if self.signals.len() > MOST_SIGNALS {
            Err(Error::protocol("the server goes on sending heartbeats, and takes no answers"))
        } else {
            Ok(())
        }
    }

    pub(super) fn close(&mut self, cx: &mut Context<'_>, cause: Error) {
        let cause = self.cause.get_or_insert(cause);
        for id in [self.service, self.io].into_iter().flatten() {
            cx.close(id, cause.clone());
        }
    }
}

/// `cause`, in the server's words if it has rejected the connection.
pub(super) fn explain(worker: &Worker, connection: ConnectionId, cause: Error) -> Error {
    let rejected = worker.info(connection).ok().filter(|_| cause.kind() == ErrorKind::Rejected);
    let reason = match rejected.and_then(|info| Rejection::parse(&info.peer_data)) {
        Some(Rejection { errno, reason }) if reason.is_empty() => {
            io::Error::from_raw_os_error(errno).to_string()
        }
        Some(Rejection { reason, .. }) => reason,
        None => return cause,
    };
    Error::new(ErrorKind::Rejected, format!("the server has rejected the path: {reason}"))
}
