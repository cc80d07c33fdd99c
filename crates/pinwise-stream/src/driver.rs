//! The runtime's handler for the streams of a listener's or a connector's worker.
//!
//! It opens streams and gives them their turns. What happens in a turn is `connection`'s job.

use std::net::SocketAddr;

use pinwise::{Completion, ConnectionId, Device, Error, ErrorKind, Incoming, Pool, Result};
use pinwise_runtime::{
    ConnectionMap, Context, DeviceMap, Handler, Message, Receives, Reply, Turns,
    traffic::{Role, Traffic},
};
use slab::Slab;
use tokio::sync::mpsc;

use crate::{
    Stream, StreamConfig,
    config::{HEAP, Limits},
    connection::{Connection, Waits},
    pipe::Pipe,
    wire::{CREDITS, HELLO, check_hello},
};

/// The token that brings the loop round again. A stream's token is its key.
const MORE_TURNS: u64 = u64::MAX;

#[derive(Debug)]
pub(crate) enum Command {
    Connect(SocketAddr, Reply<Stream>),
    StopListening,
}

/// Where a stream goes once it is up.
#[derive(Debug)]
enum Destination {
    Backlog(mpsc::OwnedPermit<Stream>),
    Caller(Reply<Stream>),
}

#[derive(Debug)]
struct Entry {
    connection: Connection,
    destination: Option<Destination>,
}

/// What the streams of one card share.
#[derive(Debug)]
struct Card {
    pool: Pool,
    receives: Receives,
}

#[derive(Debug)]
pub(crate) struct Driver {
    config: StreamConfig,
    limits: Limits,
    backlog: Option<mpsc::Sender<Stream>>,
    traffic: Traffic,
    cards: DeviceMap<Card>,
    entries: Slab<Entry>,
    keys: ConnectionMap<usize>,
    turns: Turns<usize>,
}

impl Driver {
    /// With a `backlog` it is a listener's.
    pub(crate) fn new(
        cx: &mut Context<'_>,
        config: StreamConfig,
        limits: Limits,
        backlog: Option<mpsc::Sender<Stream>>,
    ) -> Self {
        let role = if backlog.is_some() { Role::Server } else { Role::Client };
        let traffic = Traffic::new("stream", role, cx.endpoint().owner().budget());
        if role == Role::Server {
            cx.count_refusals(&traffic, &["backlog"]);
        }
        Self {
            config,
            limits,
            backlog,
            traffic,
            cards: DeviceMap::default(),
            entries: Slab::new(),
            keys: ConnectionMap::default(),
            turns: Turns::new(),
        }
    }

    /// Makes a stream's QP on the context's card, and returns its entry.
    fn open(&mut self, cx: &mut Context<'_>) -> Result<&mut Entry> {
        let card = self.cards.get_or_try_insert(cx, |cx| {
            let device = cx.device().clone();
            let pool = Pool::new(device.domain())?;
            let receives = cx.create_receives(&self.limits.receives(&device, &pool))?;
            Ok(Card { pool, receives })
        })?;
        let key = self.entries.vacant_key();
        let waker = cx.waker(key as u64);
        let share = self.limits.admission.admit(waker.clone())?;
        let heap = card.pool.owner().charge(HEAP)?;
        let id = cx.create(&self.config.connection(), Some(&card.receives))?;
        let pipe = Pipe::new(self.config.buffer, card.pool.clone(), share, heap, waker);
        self.keys.insert(id, key);
        self.entries.insert(Entry { connection: Connection::new(id, pipe), destination: None });
        Ok(&mut self.entries[key])
    }

    /// The entry of a connection that has had an input, which now needs a turn.
    fn touch(&mut self, id: ConnectionId) -> Option<&mut Entry> {
        let key = *self.keys.get_mut(id)?;
        self.turns.push(key);
        Some(&mut self.entries[key])
    }

    fn reserve_backlog(&self) -> Result<mpsc::OwnedPermit<Stream>> {
        let permit = self.backlog.clone().and_then(|backlog| backlog.try_reserve_owned().ok());
        permit.ok_or_else(|| {
            let message = format!("{} streams wait to be accepted", self.config.backlog);
            Error::new(ErrorKind::QueueFull, message).with_limit("backlog")
        })
    }
}

impl Handler for Driver {
    type Command = Command;

    fn handle_incoming(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        check_hello(incoming.data())?;
        let permit = self.reserve_backlog()?;
        let entry = self.open(cx)?;
        entry.destination = Some(Destination::Backlog(permit));
        let id = entry.connection.qp.id;
        cx.grant(id, CREDITS)?;
        cx.accept(incoming, id, HELLO);
        Ok(())
    }

    fn handle_command(&mut self, cx: &mut Context<'_>, command: Command) -> Result<()> {
        let Command::Connect(peer, reply) = command else {
            cx.stop_listening();
            return Ok(());
        };
        let device = cx.endpoint().route(None, peer);
        let opened = device.and_then(|device| cx.set_device(&device)).and_then(|()| self.open(cx));
        match opened {
            Ok(entry) => {
                entry.destination = Some(Destination::Caller(reply));
                let id = entry.connection.qp.id;
                match cx.grant(id, CREDITS) {
                    Ok(_) => cx.connect(id, peer, HELLO),
                    Err(error) => cx.close(id, error),
                }
            }
            Err(error) => reply.send(Err(error.context(format_args!("cannot connect to {peer}")))),
        }
        Ok(())
    }

    fn handle_connected(&mut self, cx: &mut Context<'_>, id: ConnectionId) -> Result<()> {
        let info = cx.worker().info(id)?;
        check_hello(&info.peer_data)?;
        // A listener may wait for its first bytes as long as it likes, as on TCP.
        cx.mark_proven(id);
        let (Some(local), Some(peer)) = (info.local_addr, info.peer_addr) else {
            return Err(Error::new(
                ErrorKind::System,
                "the device gave no addresses for the connection",
            ));
        };
        let meter = self.traffic.meter(peer.ip());
        let Some(entry) = self.touch(id) else { return Ok(()) };
        entry.connection.qp.meter = Some(meter);
        let stream = Stream { pipe: entry.connection.pipe.clone(), runtime: None, local, peer };
        match entry.destination.take() {
            Some(Destination::Backlog(permit)) => {
                let backlog = permit.send(stream);
                // If the listener went during the handshake, nothing will ever empty that.
                if backlog.is_closed() {
                    return Err(Error::new(ErrorKind::Disconnected, "the listener was dropped"));
                }
            }
            Some(Destination::Caller(reply)) => reply.send(Ok(stream)),
            None => {}
        }
        Ok(())
    }

    fn handle_message(&mut self, cx: &mut Context<'_>, message: &mut Message) -> Result<()> {
        let Some(entry) = self.touch(message.connection()) else { return Ok(()) };
        entry.connection.handle_message(cx, message)
    }

    fn handle_completion(&mut self, _: &mut Context<'_>, completion: Completion) -> Result<()> {
        let Some(entry) = self.touch(completion.connection()) else { return Ok(()) };
        entry.connection.handle_completion(completion)
    }

    fn handle_credit(&mut self, _: &mut Context<'_>, id: ConnectionId) -> Result<()> {
        self.touch(id);
        Ok(())
    }

    fn handle_wake(&mut self, _: &mut Context<'_>, token: u64) -> Result<()> {
        if self.entries.contains(token as usize) {
            self.turns.push(token as usize);
        }
        Ok(())
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        self.handle_wake(cx, token)
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        while let Some(key) = self.turns.pop() {
            let connection = &mut self.entries[key].connection;
            if let Some(mut cx) = cx.on_connection(connection.qp.id) {
                let admission = &self.limits.admission;
                let waits = Waits { token: key as u64, timeout: self.config.timeout, admission };
                self.turns.spend(connection.advance(&mut cx, waits));
            }
        }
        if !self.turns.is_empty() {
            cx.waker(MORE_TURNS).wake();
        }
        Ok(())
    }

    fn handle_closed(&mut self, _: &mut Context<'_>, id: ConnectionId, cause: Error) {
        let Some(key) = self.keys.remove(id) else { return };
        self.turns.remove(key);
        let entry = self.entries.remove(key);
        match entry.destination {
            Some(Destination::Caller(reply)) => reply.send(Err(cause)),
            _ => entry.connection.close(cause),
        }
    }

    fn handle_device_lost(&mut self, _: &mut Context<'_>, device: &Device, _: Error) -> Result<()> {
        self.cards.remove(device);
        Ok(())
    }

    fn may_retire(&self) -> bool {
        true
    }
}

/// The runtime has failed, or tokio's has ended. Users on other runtimes must not wait for ever.
impl Drop for Driver {
    fn drop(&mut self) {
        for entry in self.entries.drain() {
            entry
                .connection
                .close(Error::new(ErrorKind::Disconnected, "the stream's driver has ended"));
        }
    }
}
