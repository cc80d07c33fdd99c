//! The gateway as an RPC service: it gives each call to one of its TCP connections, and drives those.
//!
//! A call that [needs the server's cache](origin::needs_cache) takes the connection from its host's
//! fixed port. Any other takes one that its RDMA connection has to itself. Each is opened by its first
//! call.
//!
//! It owns the gateway's state: the connections, their timers, and their charge to the budget.

use std::{collections::BTreeMap, mem, net::SocketAddr, ops::RangeInclusive, time::Duration};

use pinwise::{Error, ErrorKind, Result};
use pinwise_rpc::{Call, Context, Peer, Ready, Service};
use pinwise_runtime::{ConnectionMap, HeapAccount, time::MEMORY_RETRY};

use super::{
    GatewayConfig,
    dial::{SourcePort, dial},
    origin::{self, Origin},
    upstream::{Upstream, no_answer},
};

/// The timers' tokens.
const SWEEP: u32 = 0;
const MEMORY: u32 = 1;

/// How often a busy gateway looks for calls that are overdue, and for ports that have become free.
const SWEEP_PERIOD: Duration = Duration::from_millis(250);

/// Names an upstream, and is its socket's token: a fixed port, or a connection's index above those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key(u32);

impl Key {
    fn shared(port: u16) -> Self {
        Self(port.into())
    }

    fn own(peer: &Peer) -> Self {
        Self((1 << 16) + peer.connection().index() as u32)
    }
}

pub(super) struct Relay {
    server: SocketAddr,
    ports: RangeInclusive<u16>,
    heap: HeapAccount,
    config: GatewayConfig,
    /// Of the connections that have called.
    origins: ConnectionMap<Origin>,
    /// How many of those have each port.
    users: BTreeMap<u16, usize>,
    upstreams: BTreeMap<Key, Box<Upstream>>,
    /// Those that may have something to write, or other things to watch for. Some may be there twice.
    changed: Vec<Key>,
    /// Those that wait for memory to read a reply into.
    starved: Vec<Key>,
}

fn cannot_relay(server: SocketAddr, cause: Error) -> Error {
    cause.context(format_args!("cannot relay to {server}")).with_kind(ErrorKind::Unreachable)
}

impl Relay {
    pub(super) fn new(
        server: SocketAddr,
        ports: RangeInclusive<u16>,
        heap: HeapAccount,
        config: GatewayConfig,
    ) -> Self {
        Self {
            server,
            ports,
            heap,
            config,
            origins: ConnectionMap::default(),
            users: BTreeMap::new(),
            upstreams: BTreeMap::new(),
            changed: Vec::new(),
            starved: Vec::new(),
        }
    }

    /// None if the connection has ended.
    fn origin(&mut self, cx: &mut Context<'_>, peer: &Peer) -> Option<Origin> {
        if let Some(origin) = self.origins.get_mut(peer.connection()) {
            return Some(*origin);
        }
        let origin = Origin::new(peer.address().ip(), cx.local_addr(peer)?, &self.ports);
        self.origins.insert(peer.connection(), origin);
        *self.users.entry(origin.port).or_default() += 1;
        Some(origin)
    }

    fn remove(&mut self, key: Key) -> Option<Box<Upstream>> {
        let upstream = self.upstreams.remove(&key)?;
        self.heap.release(upstream.charged);
        Some(upstream)
    }

    /// Ends the connections of the clients that wait on it too, which makes them connect and send their
    /// calls again. The calls that are dropped here are answered too late for them to hear.
    fn fail(&mut self, cx: &mut Context<'_>, key: Key, cause: Error) {
        let Some(upstream) = self.remove(key) else { return };
        let cause = cannot_relay(self.server, cause);
        for peer in upstream.dependents() {
            cx.close(peer, cause.clone());
        }
    }

    fn read(&mut self, cx: &mut Context<'_>, key: Key) {
        let Some(upstream) = self.upstreams.get_mut(&key) else { return };
        self.changed.push(key);
        let was_starved = upstream.starved.is_some();
        match upstream.read(cx.now(), &*self.config.report) {
            Err(error) => self.fail(cx, key, error),
            Ok(()) if upstream.starved.is_some() && !was_starved => self.starved.push(key),
            Ok(()) => {}
        }
    }

    /// Connects if it has not, writes, and watches for what comes next.
    fn drive(&mut self, cx: &mut Context<'_>, key: Key) -> Result<()> {
        let Some(upstream) = self.upstreams.get_mut(&key) else { return Ok(()) };
        let bytes = upstream.heap_bytes();
        // A refused charge waits for the next sweep, and the calls go on: writing them is what frees
        // the buffers that fill the budget. Credits bound what is owed meanwhile.
        let _ = self.heap.resize(&mut upstream.charged, bytes);
        if upstream.socket().is_none() {
            match (dial(self.server, upstream.source, self.config.timeout)?, upstream.source) {
                (Some(socket), _) => upstream.set_socket(socket),
                (None, SourcePort::Fixed(port)) => {
                    self.reclaim_port(cx, port);
                    return Ok(());
                }
                (None, _) => return Ok(()),
            }
        }
        upstream.write()?;
        let wants = upstream.wants();
        if mem::replace(&mut upstream.watched, wants) == wants {
            return Ok(());
        }
        match (upstream.socket(), wants) {
            (Some(socket), Some(wants)) => cx.watch(socket, key.0, wants),
            (Some(socket), None) => cx.unwatch(socket),
            (None, _) => Ok(()),
        }
    }

    /// Takes a fixed port from a connection of the gateway's own that can do with any. If another
    /// program has it, the calls wait: from another port the server might run them twice.
    fn reclaim_port(&mut self, cx: &mut Context<'_>, port: u16) {
        let key = Key::shared(port);
        let Some(upstream) = self.upstreams.get_mut(&key) else { return };
        if mem::replace(&mut upstream.is_reported, true) {
            return;
        }
        let client = upstream.dependents().next().map(Peer::address);
        let has_port = |upstream: &Upstream| {
            let address = upstream.socket().and_then(|socket| socket.local_addr().ok());
            address.is_some_and(|address| address.port() == port)
        };
        if let Some((&holder, _)) = self.upstreams.iter().find(|(_, upstream)| has_port(upstream)) {
            let cause = format!("its source port, {port}, is another client's");
            self.fail(cx, holder, Error::new(ErrorKind::AddressInUse, cause));
            self.changed.push(key);
        } else if let Some(client) = client {
            let what = format!("its calls wait for source port {port}, which is in use");
            let help = "end the program that has it, or give the gateway other source ports";
            (self.config.report)(
                client,
                &Error::new(ErrorKind::AddressInUse, what).with_help(help),
            );
        }
    }

    /// Closes a shared connection that has no client left. One on which calls are running stays, so
    /// that their replies reach the clients that come back.
    fn close_if_unused(&mut self, port: u16) {
        let key = Key::shared(port);
        let is_unused =
            |upstream: &Upstream| upstream.socket().is_none() || !upstream.has_unanswered();
        if !self.users.contains_key(&port)
            && self.upstreams.get(&key).is_some_and(|it| is_unused(it))
        {
            self.remove(key);
        }
    }

    fn sweep_later(&mut self, cx: &mut Context<'_>) {
        cx.set_timer_by(cx.now() + SWEEP_PERIOD, SWEEP);
    }

    fn sweep(&mut self, cx: &mut Context<'_>) {
        let mut next = Key(0);
        // By key and not by an iterator, as a step may remove its entry.
        while let Some((&key, upstream)) = self.upstreams.range_mut(next..).next() {
            next = Key(key.0 + 1);
            let source = upstream.source;
            let timeout = self.config.timeout;
            match upstream.sweep(cx.now(), timeout) {
                Ok(is_busy) => {
                    // The server answers others, so only these clients start anew.
                    for peer in upstream.overdue(cx.now(), timeout) {
                        cx.close(peer, cannot_relay(self.server, no_answer(timeout)));
                    }
                    // It may have shrunk, or its charge may have been refused.
                    if is_busy || upstream.heap_bytes() != upstream.charged {
                        self.changed.push(key);
                        self.sweep_later(cx);
                    }
                }
                Err(cause) => self.fail(cx, key, cause),
            }
            if let SourcePort::Fixed(port) = source {
                self.close_if_unused(port);
            }
        }
    }
}

impl Service for Relay {
    fn call(&mut self, cx: &mut Context<'_>, call: Call) {
        let peer = call.peer();
        let Some(origin) = self.origin(cx, peer) else { return };
        let (key, source) = if origin::needs_cache(call.header(), call.args()) {
            (Key::shared(origin.port), SourcePort::Fixed(origin.port))
        } else if self.config.privileged_port {
            (Key::own(peer), SourcePort::AnyPrivileged)
        } else {
            (Key::own(peer), SourcePort::Any)
        };
        let upstream =
            self.upstreams.entry(key).or_insert_with(|| Box::new(Upstream::new(peer, source)));
        upstream.push_call(call, &origin, cx.now());
        if self.changed.last() != Some(&key) {
            self.changed.push(key);
        }
        self.sweep_later(cx);
    }

    fn called_back(&mut self, _: &mut Context<'_>, peer: &Peer, reply: &[u8]) {
        let key = Key::own(peer);
        let Some(upstream) = self.upstreams.get_mut(&key) else { return };
        upstream.push_callback_reply(reply);
        self.changed.push(key);
    }

    fn closed(&mut self, _: &mut Context<'_>, peer: &Peer, cause: &Error) {
        self.remove(Key::own(peer));
        if let Some(Origin { port, .. }) = self.origins.remove(peer.connection()) {
            if let Some(upstream) = self.upstreams.get_mut(&Key::shared(port)) {
                upstream.forget(peer.connection());
            }
            match self.users.get_mut(&port) {
                Some(users @ 2..) => *users -= 1,
                _ => {
                    self.users.remove(&port);
                }
            }
            self.close_if_unused(port);
        }
        if cause.kind() != ErrorKind::Disconnected {
            (self.config.report)(peer.address(), cause);
        }
    }

    fn ready(&mut self, cx: &mut Context<'_>, token: u32, ready: Ready) {
        if ready.read {
            self.read(cx, Key(token));
        } else {
            self.changed.push(Key(token));
        }
    }

    fn timer(&mut self, cx: &mut Context<'_>, token: u32) {
        if token == SWEEP {
            return self.sweep(cx);
        }

        for key in mem::take(&mut self.starved) {
            if let Some(upstream) = self.upstreams.get_mut(&key) {
                upstream.starved = None;
            }
            self.read(cx, key);
        }
    }

    fn turn_end(&mut self, cx: &mut Context<'_>) {
        // Writing only here lets one system call carry all of a turn's calls.
        while let Some(key) = self.changed.pop() {
            if let Err(error) = self.drive(cx, key) {
                self.fail(cx, key, error);
            }
        }
        if !self.starved.is_empty() {
            cx.set_timer_by(cx.now() + MEMORY_RETRY, MEMORY);
        }
    }
}
