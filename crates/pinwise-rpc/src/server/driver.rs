//! The server's thread: it admits clients, and gives each connection with work its turn.

use std::{
    mem,
    sync::{Arc, atomic::AtomicUsize},
    time::Instant,
};

use pinwise::{Completion, ConnectionId, Error, ErrorKind, Features, Incoming, Pool, Result};
use pinwise_runtime::{
    ConnectionMap, Context, Handler, Message, Ready, Receives, Reply,
    time::{MEMORY_RETRY, after},
};

use super::{
    Peer, ServerConfig, ServerStats, Service,
    config::GUARANTEED,
    connection::{ClientConnection, Core},
    credits::Credits,
    heap::{Accounts, Heap},
    peer::{Mailbox, Outbound, Shared},
};
use crate::{buffers::Buffers, wire::private_data::PrivateData};

/// The tokens of the server's own timers.
const SWEEP: u64 = u64::MAX;
const MEMORY: u64 = u64::MAX - 1;

pub(super) struct Driver {
    core: Core,
    config: ServerConfig,
    receives: Receives,
    can_invalidate: bool,
    connections: ConnectionMap<ClientConnection>,
    /// Those with something to do, the longest waiting first.
    busy: Vec<ConnectionId>,
    mailbox: Arc<Mailbox>,
    expecting: bool,
    outbound: Vec<(ConnectionId, Outbound)>,
    /// Connections that have ended while the service has their calls, each with its heap's charge.
    closed: Vec<(Peer, Heap)>,
}

/// Finds a connection, and notes that it has something to do.
#[inline]
fn mark_busy<'a>(
    connections: &'a mut ConnectionMap<ClientConnection>,
    busy: &mut Vec<ConnectionId>,
    id: ConnectionId,
) -> Option<&'a mut ClientConnection> {
    let conn = connections.get_mut(id)?;
    if !mem::replace(&mut conn.listed, true) {
        busy.push(id);
    }
    Some(conn)
}

impl Driver {
    pub(super) fn new(
        cx: &mut Context<'_>,
        config: ServerConfig,
        pool: Pool,
        service: Box<dyn Service>,
    ) -> Result<Self> {
        let device = cx.worker().device().clone();
        let admission = config.admission(&device)?;
        let receives = cx.create_receives(&config.receives(&device, &pool))?;
        let buffers = Buffers::new(pool, device.domain()).with_reserve(config.inline)?;
        let core = Core {
            service,
            buffers: Arc::new(buffers),
            admission,
            heap: Accounts::new(device.domain().owner(), config.inline)?,
            max_message: config.max_message,
            stats: ServerStats::default(),
            draining: false,
            head: Vec::new(),
        };
        Ok(Self {
            core,
            config,
            receives,
            can_invalidate: device.supports(Features::SEND_INVALIDATE),
            connections: ConnectionMap::default(),
            busy: Vec::new(),
            mailbox: Mailbox::new(cx),
            expecting: false,
            outbound: Vec::new(),
            closed: Vec::new(),
        })
    }

    fn admit(&mut self, cx: &mut Context<'_>, incoming: &Incoming) -> Result<ConnectionId> {
        self.core.admission.check_newcomer()?;
        let client = PrivateData::parse(incoming.data());
        let ours = self.config.inline;
        let config = self.config.connection().demand(&self.config.demand());
        let connection = cx.create(&config, Some(&self.receives))?;
        cx.grant(connection, GUARANTEED)?;
        let peer = Peer(Arc::new(Shared {
            connection,
            address: incoming.peer_addr(),
            inline: ours.min(client.receive),
            callbacks: AtomicUsize::new(0),
            buffers: self.core.buffers.clone(),
            mailbox: self.mailbox.clone(),
        }));
        let credits = Credits::new(self.config.credits, cx.now());
        let mut conn =
            ClientConnection::new(peer, self.can_invalidate && client.invalidate, credits);
        conn.max_inline_data = cx.worker().info(connection)?.inline as usize;
        conn.heap.set_window(&mut self.core.heap, GUARANTEED)?;
        if let Err(refusal) = self.core.service.connected(&mut super::Context::of(cx), &conn.peer) {
            self.core.heap.release(&conn.heap);
            return Err(refusal);
        }

        self.connections.insert(connection, conn);
        self.core.admission.connections += 1;
        self.core.stats.accepted += 1;
        self.sweep_later(cx);
        Ok(connection)
    }

    /// Looks for stalled clients twenty times in their timeout, while there are any clients.
    fn sweep_later(&mut self, cx: &mut Context<'_>) {
        if self.core.admission.connections > 0 || !self.closed.is_empty() {
            cx.set_timer_by(
                after(cx.now(), MEMORY_RETRY.max(self.config.stall_timeout / 20)),
                SWEEP,
            );
        }
    }

    fn sweep(&mut self, cx: &mut Context<'_>) {
        let now = cx.now();
        let timeout = self.config.stall_timeout;
        let is_crowded = self.connections.values().any(ClientConnection::is_crowded_out);
        for conn in self.connections.values_mut() {
            if let Err(stalled) =
                conn.check_progress(now, if is_crowded { timeout / 10 } else { timeout })
            {
                cx.close(conn.id(), stalled);
            } else if conn.expire_callback(now, timeout) && !mem::replace(&mut conn.listed, true) {
                self.busy.push(conn.id());
            }
            conn.shrink(cx, &mut self.core);
        }
        for (_, heap) in self.closed.extract_if(.., |(peer, _)| !peer.is_shared()) {
            self.core.heap.release(&heap);
        }
        // The mailbox and this list change places each turn, so both shrink in time.
        self.outbound.shrink_to(self.config.credits as usize);

        self.sweep_later(cx);
    }

    fn take_outbound(&mut self) {
        self.mailbox.collect(&mut self.outbound);
        self.expecting = false;
        for (id, item) in self.outbound.drain(..) {
            match (mark_busy(&mut self.connections, &mut self.busy, id), item) {
                (Some(conn), Outbound::Reply(reply)) => conn.queue_reply(reply),
                (Some(conn), Outbound::Callback(message)) => conn.queue_callback(message),
                (None, Outbound::Reply(reply)) => self.core.admission.release(reply.cost),
                (None, Outbound::Callback(_)) => {}
            }
        }
    }
}

impl Handler for Driver {
    type Command = Reply<ServerStats>;

    fn handle_incoming(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        let connection = match self.admit(cx, &incoming) {
            Ok(connection) => connection,
            Err(cause) => return cx.refuse(incoming, cause, &[]),
        };
        let invalidate = self.can_invalidate;
        let ours = self.config.inline;
        cx.accept(
            incoming,
            connection,
            &PrivateData { invalidate, send: ours, receive: ours }.emit(),
        );
        Ok(())
    }

    fn handle_connected(&mut self, _: &mut Context<'_>, id: ConnectionId) -> Result<()> {
        // What the service posted before now was refused.
        mark_busy(&mut self.connections, &mut self.busy, id);
        Ok(())
    }

    #[inline]
    fn handle_message(&mut self, cx: &mut Context<'_>, message: &mut Message) -> Result<()> {
        if !mem::replace(&mut self.expecting, true) {
            self.mailbox.expect();
        }
        let conn = mark_busy(&mut self.connections, &mut self.busy, message.connection());
        conn.map_or(Ok(()), |conn| conn.arrive(cx, &mut self.core, message))
    }

    fn handle_completion(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        let conn = mark_busy(&mut self.connections, &mut self.busy, done.connection());
        conn.map_or(Ok(()), |conn| conn.complete(cx, &mut self.core, done))
    }

    fn handle_writable(&mut self, _: &mut Context<'_>, id: ConnectionId) -> Result<()> {
        mark_busy(&mut self.connections, &mut self.busy, id);
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, id: ConnectionId, cause: Error) {
        let Some(conn) = self.connections.remove(id) else { return };
        self.core.admission.release(conn.held_here());
        self.core.admission.connections -= 1;
        self.core.stats.broken += u64::from(cause.kind() != ErrorKind::Disconnected);
        self.core.service.closed(&mut super::Context::of(cx), &conn.peer, &cause);
        if conn.peer.is_shared() {
            self.closed.push((conn.peer, conn.heap));
        } else {
            self.core.heap.release(&conn.heap);
        }
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        match token {
            SWEEP => self.sweep(cx),
            MEMORY => {}
            _ => self.core.service.timer(&mut super::Context::of(cx), token as u32),
        }
        Ok(())
    }

    fn handle_ready(&mut self, cx: &mut Context<'_>, token: u64, ready: Ready) -> Result<()> {
        self.core.service.ready(&mut super::Context::of(cx), token as u32, ready);
        Ok(())
    }

    fn handle_command(&mut self, cx: &mut Context<'_>, reply: Self::Command) -> Result<()> {
        let receives = cx.receive_stats(&self.receives)?;
        let rejections = cx.rejections();
        reply.send(Ok(ServerStats {
            connections: self.core.admission.connections as u64,
            rejected: rejections.total(),
            last_rejection: rejections.last_failure.clone(),
            receives: receives.posted,
            bytes_in_progress: self.core.admission.held(),
            ..self.core.stats.clone()
        }));
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        // Those that wait for memory stay listed. One that has just had some goes behind the rest.
        let mut starved = Vec::new();
        let mut served = Vec::new();
        for &id in &self.busy {
            let Some(conn) = self.connections.get_mut(id) else { continue };
            let before = self.core.admission.held();
            match conn.admit(cx, &mut self.core) {
                Ok(true) if self.core.admission.held() == before => starved.push(id),
                Ok(true) => served.push(id),
                Ok(false) => {}
                Err(error) => cx.close(id, error),
            }
        }
        starved.append(&mut served);
        self.core.service.turn_end(&mut super::Context::of(cx));
        self.take_outbound();

        for id in self.busy.drain(..) {
            let Some(conn) = self.connections.get_mut(id) else { continue };
            conn.listed = false;

            match conn.post(cx, &mut self.core) {
                Err(error) if error.kind() == ErrorKind::OverBudget => starved.push(id),
                // A connection that has ended refuses posts, and reports a better cause by itself.
                Err(error)
                    if error.kind() != ErrorKind::QueueFull && cx.worker().send_room(id) > 0 =>
                {
                    cx.close(id, error);
                }
                _ => {}
            }
        }
        if !starved.is_empty() {
            cx.set_timer_by(cx.now() + MEMORY_RETRY, MEMORY);
        }
        for id in starved {
            mark_busy(&mut self.connections, &mut self.busy, id);
        }
        Ok(())
    }

    fn handle_shutdown(&mut self, _: &mut Context<'_>, _: Instant) -> Result<()> {
        self.core.draining = true;
        Ok(())
    }

    fn is_drained(&self) -> bool {
        self.connections.values().all(ClientConnection::is_idle)
    }
}
