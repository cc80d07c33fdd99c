//! The handler that joins the protocol to a worker.
//!
//! It gives the protocol each event, and does what the protocol asks at the end of the turn. It
//! holds the protocol's lock while it posts, but not while it creates a QP or wakes a socket.

mod addresses;
mod post;

use std::{
    collections::HashMap,
    mem,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{
    Budget, Completion, ConnectionConfig, ConnectionId, DeviceEvent, Error, Incoming, Pool, Result,
};
use pinwise_runtime::{
    ConnectionMap, Context, Handler, Message, Ready, ReceiveConfig, Receives, Reply, Turns,
};

use self::{
    addresses::Addresses,
    post::{Poster, Queue},
};
use crate::{
    NodeInfo, Unfinished,
    config::{Sizes, deep_demand, service_level},
    lock,
    node::Shared,
    protocol::{Action, Bound, PathConnection, Protocol, Wakeup},
    wire::{PrivateData, peer_sent},
};

/// The timers' tokens.
const PROTOCOL: u64 = 0;
const CLAIMS: u64 = 1;
/// The wakers' tokens. The first only brings on another turn of the loop.
pub(crate) const WORK: u64 = 0;
const MEMORY: u64 = 1;
/// How long the claims go unwatched when there is no descriptor to accept a connection with.
const CLAIMS_PAUSE: Duration = Duration::from_secs(1);

/// Linux dials again only after a rejection whose data is a small number in its own byte order.
const TRY_AGAIN: [u8; 4] = [0; 4];

pub(crate) enum Command {
    /// The port opens in the turn in which listening begins, so that it misses no message.
    Bind(SocketAddr, Reply<Bound>),
    Info(Reply<NodeInfo>),
    StopListening,
    /// It is answered once the acknowledgements that were held have gone to the device.
    ReleaseAcks(Reply<()>),
}

pub(crate) struct Driver {
    shared: Arc<Shared>,
    io: Io,
    addresses: Addresses,
    /// Scratch for one turn.
    wakeups: Vec<Wakeup>,
}

/// The worker's side of the connections.
struct Io {
    sizes: Sizes,
    budget: Budget,
    receives: Receives,
    poster: Poster,
    queues: ConnectionMap<Queue>,
    connections: HashMap<PathConnection, ConnectionId>,
    /// Those that have something to post.
    turns: Turns<ConnectionId>,
    /// Those with a deep send queue.
    deep: Vec<PathConnection>,
    /// Those that wait for memory.
    starved: Vec<PathConnection>,
}

impl Io {
    fn create(
        &mut self,
        cx: &mut Context<'_>,
        conn: PathConnection,
        tos: u8,
        source: Option<SocketAddr>,
    ) -> Result<ConnectionId> {
        let mut config = self.sizes.connection_for(cx.worker().device(), tos);
        if let Some(source) = source {
            config = config.source(source);
        }
        // Held only while the QP is made, so that QPs cannot take the memory that messages need.
        let headroom = cx.worker().device().domain().owner().charge(self.sizes.headroom);
        let _headroom =
            headroom.map_err(|error| error.context("a connection needs room for its messages"))?;
        let connection = match self.create_deep(cx, conn, &config) {
            Some(connection) => connection,
            None => cx.create(&config, Some(&self.receives))?,
        };
        self.queues.insert(connection, Queue::new(conn, connection));
        self.connections.insert(conn, connection);
        if let Err(error) = self.back_credits(cx, connection) {
            cx.close(connection, error);
        }
        Ok(connection)
    }

    /// Makes a QP with a deep send queue, if one is left and there is memory for it.
    fn create_deep(
        &mut self,
        cx: &mut Context<'_>,
        conn: PathConnection,
        config: &ConnectionConfig,
    ) -> Option<ConnectionId> {
        if self.deep.len() == self.sizes.deep_queues {
            return None;
        }
        let connection =
            cx.create(&config.clone().demand(&deep_demand()), Some(&self.receives)).ok()?;
        self.deep.push(conn);
        Some(connection)
    }

    fn send_depth(&self, conn: PathConnection) -> u32 {
        if self.deep.contains(&conn) {
            deep_demand().send_depth()
        } else {
            self.sizes.demand.send_depth()
        }
    }

    /// Where a Send cannot wait, every credit needs a receive of its own before it is granted.
    fn back_credits(&self, cx: &mut Context<'_>, connection: ConnectionId) -> Result<()> {
        if !self.sizes.limits.has_rnr_retry
            && let Some(credits) = self.sizes.limits.credits
        {
            cx.grant(connection, credits)?;
        }
        Ok(())
    }

    /// Gives a connection its turn. One filling of its send queue counts as one item, since on `soft`
    /// that is also one system call.
    fn transmit(
        &mut self,
        cx: &mut Context<'_>,
        protocol: &mut Protocol,
        connection: ConnectionId,
    ) {
        let now = cx.now();
        let backed = self.back_credits(cx, connection);
        let Some(queue) = self.queues.get_mut(connection) else { return };
        let conn = queue.conn;
        match backed
            .and_then(|()| self.poster.fill(cx.worker(), now, protocol, queue, &mut self.turns))
        {
            Ok(true) => {}
            Ok(false) => {
                cx.wait_for_memory(&self.budget, MEMORY);
                if !self.starved.contains(&conn) {
                    self.starved.push(conn);
                }
            }
            Err(error) => {
                cx.close(connection, error.clone());
                protocol.handle_closed(now, conn, error);
            }
        }
    }
}

impl Driver {
    pub(crate) fn new(
        cx: &mut Context<'_>,
        shared: Arc<Shared>,
        sizes: Sizes,
        [spare_headers, receives]: [Pool; 2],
        port: Option<u16>,
    ) -> Result<Self> {
        let mut receives =
            ReceiveConfig::new(shared.device.domain(), &receives, sizes.receive_len())
                .cap(sizes.receives);
        if let Some(credits) = sizes.limits.credits.filter(|_| !sizes.limits.has_rnr_retry) {
            // The share is also the depth of a connection's own queue.
            receives = receives.credits(credits).share(credits);
        }
        let io = Io {
            receives: cx.create_receives(&receives)?,
            poster: Poster::new([spare_headers, shared.pool.clone()]),
            queues: ConnectionMap::default(),
            connections: HashMap::new(),
            turns: Turns::new(),
            deep: Vec::new(),
            starved: Vec::new(),
            sizes,
            budget: shared.pool.owner().budget().clone(),
        };
        Ok(Self { shared, io, addresses: Addresses::new(port)?, wakeups: Vec::new() })
    }

    /// The connection and the data to accept with, or none if this end's own request is to win.
    fn admit(
        &mut self,
        cx: &mut Context<'_>,
        private_data: PrivateData,
    ) -> Result<Option<(ConnectionId, PrivateData)>> {
        let now = cx.now();
        let protocol = &self.shared.protocol;
        let Some((conn, reply)) = lock(protocol).handle_request(now, private_data)? else {
            return Ok(None);
        };
        let made = self.io.create(cx, conn, private_data.tos, None);
        let connection =
            made.inspect_err(|error| lock(protocol).handle_closed(now, conn, error.clone()))?;
        Ok(Some((connection, reply)))
    }

    fn info(&mut self, cx: &mut Context<'_>) -> Result<NodeInfo> {
        let mut info = NodeInfo {
            pid: std::process::id(),
            device: self.shared.device.name().into(),
            numa_node: self.shared.device.numa_node(),
            send_depth: self.io.sizes.demand.send_depth(),
            receives_posted: cx.receive_stats(&self.io.receives)?.posted,
            ..NodeInfo::default()
        };
        let level = |tos| service_level(&self.shared.device, tos).unwrap_or(0);
        lock(&self.shared.protocol).report(&mut info, level, |conn| self.io.send_depth(conn));
        info.counters.conn_rejected = cx.rejections().total();
        info.counters.address_checks = self.addresses.checks;
        Ok(info)
    }
}

impl Handler for Driver {
    type Command = Command;

    fn handle_incoming(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        let local = incoming.local_addr().ip().to_canonical();
        let peer = incoming.peer_addr().ip().to_canonical();
        let private_data = PrivateData::parse(incoming.data(), local.is_ipv6())?;
        // Or any host could take over another's connection.
        if (private_data.sender, private_data.receiver) != (peer, local) {
            return Err(peer_sent(format_args!(
                "a request from {peer} in the name of {}",
                private_data.sender
            )));
        }
        match self.admit(cx, private_data) {
            Ok(Some((connection, reply))) => cx.accept(incoming, connection, &reply.emit()),
            Ok(None) => cx.reject(incoming, &TRY_AGAIN)?,
            Err(cause) => cx.refuse(incoming, cause, &[])?,
        }
        Ok(())
    }

    fn handle_connected(&mut self, cx: &mut Context<'_>, connection: ConnectionId) -> Result<()> {
        let info = cx.worker().info(connection)?;
        let Some(queue) = self.io.queues.get_mut(connection) else { return Ok(()) };
        queue.inline = info.inline as usize;
        queue.signal_every = info.send_depth.div_ceil(2);
        let ipv6 = info.peer_addr.is_some_and(|peer| peer.ip().to_canonical().is_ipv6());
        let private_data = PrivateData::parse(&info.peer_data, ipv6)?;
        lock(&self.shared.protocol).handle_connected(queue.conn, private_data.credit)
    }

    fn handle_message(&mut self, cx: &mut Context<'_>, message: &mut Message) -> Result<()> {
        let Some(queue) = self.io.queues.get_mut(message.connection()) else { return Ok(()) };
        lock(&self.shared.protocol).handle_fragment(cx.now(), queue.conn, message)
    }

    fn handle_completion(&mut self, cx: &mut Context<'_>, completion: Completion) -> Result<()> {
        if let Some(queue) = self.io.queues.get_mut(completion.connection()) {
            queue.awaited = queue.awaited.saturating_sub(1);
            let mut protocol = lock(&self.shared.protocol);
            if let Some(fetched) = queue.take_fetched(&completion) {
                protocol.handle_fetched(cx.now(), queue.conn, fetched);
            }
            protocol.handle_writable(queue.conn);
        }
        self.io.poster.complete(completion);
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, connection: ConnectionId, cause: Error) {
        let Some(Queue { conn, .. }) = self.io.queues.remove(connection) else { return };
        self.io.connections.remove(&conn);
        self.io.deep.retain(|&other| other != conn);
        self.io.turns.remove(connection);
        lock(&self.shared.protocol).handle_closed(cx.now(), conn, cause);
    }

    fn handle_device(&mut self, _: &mut Context<'_>, _: DeviceEvent) -> Result<()> {
        self.addresses.forget();
        Ok(())
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        if token == CLAIMS {
            return self.addresses.watch(cx);
        }
        lock(&self.shared.protocol).handle_timeout(cx.now());
        Ok(())
    }

    fn handle_wake(&mut self, _: &mut Context<'_>, token: u64) -> Result<()> {
        if token == MEMORY {
            let mut protocol = lock(&self.shared.protocol);
            for conn in mem::take(&mut self.io.starved) {
                protocol.handle_writable(conn);
            }
        }
        Ok(())
    }

    fn handle_ready(&mut self, cx: &mut Context<'_>, token: u64, _: Ready) -> Result<()> {
        if !self.addresses.drain_claim(cx, token) {
            cx.set_timer(cx.now() + CLAIMS_PAUSE, CLAIMS);
        }
        Ok(())
    }

    fn handle_command(&mut self, cx: &mut Context<'_>, command: Command) -> Result<()> {
        match command {
            Command::Bind(_, reply) if reply.is_cancelled() => {}
            Command::Bind(address, reply) => {
                let taken = self.addresses.take(cx, address);
                reply
                    .send(taken.and_then(|()| lock(&self.shared.protocol).bind(cx.now(), address)));
            }
            Command::StopListening => cx.stop_listening(),
            Command::Info(reply) => reply.send(self.info(cx)),
            Command::ReleaseAcks(reply) => {
                lock(&self.shared.protocol).release_acks(cx.now());
                self.handle_turn_end(cx)?;
                cx.worker().flush();
                reply.send(Ok(()));
            }
        }
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let now = cx.now();
        let mut protocol = lock(&self.shared.protocol);
        while let Some(action) = protocol.poll_action(now) {
            match action {
                Action::Transmit(conn) => {
                    if let Some(&connection) = self.io.connections.get(&conn) {
                        self.io.turns.push(connection);
                    }
                }
                Action::Close(conn, cause) => {
                    if let Some(&connection) = self.io.connections.get(&conn) {
                        cx.close(connection, cause);
                    }
                }
                Action::Dial(conn, private_data) => {
                    let at =
                        |ip, port| protocol.scoped(private_data.sender, SocketAddr::new(ip, port));
                    let source = at(private_data.sender, 0);
                    let peer =
                        at(private_data.receiver, self.addresses.port(private_data.receiver));
                    // These take system calls, during which sockets can go on.
                    drop(protocol);
                    let made = self.io.create(cx, conn, private_data.tos, Some(source));
                    let dialled =
                        made.map(|connection| cx.connect(connection, peer, &private_data.emit()));
                    protocol = lock(&self.shared.protocol);
                    if let Err(error) = dialled {
                        protocol.handle_closed(now, conn, error);
                    }
                }
            }
        }
        while let Some(connection) = self.io.turns.pop() {
            self.io.transmit(cx, &mut protocol, connection);
        }
        if protocol.has_work() || !self.io.turns.is_empty() {
            self.shared.worker.wake_by_ref();
        }
        let deadline = protocol.poll_timeout();
        protocol.poll_wakeups(&mut self.wakeups);
        drop(protocol);
        for wakeup in self.wakeups.drain(..) {
            wakeup.wake();
        }
        if let Some(deadline) = deadline {
            cx.set_timer_by(deadline, PROTOCOL);
        }
        Ok(())
    }

    fn handle_shutdown(&mut self, cx: &mut Context<'_>, _: Instant) -> Result<()> {
        self.io.poster.is_closing = true;
        lock(&self.shared.protocol).handle_shutdown(cx.now());
        Ok(())
    }

    fn is_drained(&self) -> bool {
        self.io.queues.values().all(|queue| queue.awaited == 0)
            && lock(&self.shared.protocol).is_drained()
    }
}

/// However the worker ends, its connections have gone by now.
impl Drop for Driver {
    fn drop(&mut self) {
        let (messages, regions) = self.shared.with(Protocol::handle_stopped);
        let _ = self.shared.unfinished.set(Unfinished { messages, regions });
    }
}
