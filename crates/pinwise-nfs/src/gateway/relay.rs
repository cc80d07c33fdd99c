//! One worker's share of the gateway: it gives each call to a TCP connection, and drives those.
//!
//! A call that [needs the server's cache](origin::needs_cache) takes the connection from its host's
//! fixed port, which may be [another worker's](super::ports). Any other takes one that its RDMA
//! connection has to itself. Each is opened by its first call.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::SocketAddr,
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::system::explain_unreachable;
use pinwise_rpc::{Call, Context, Peer, Ready, Service};
use pinwise_runtime::{ConnectionMap, HeapAccount};
use tracing::{debug, warn};

use super::{
    dial::{SourcePort, dial},
    origin::{self, Origin},
    ports::{Inbox, Mail, Ports, gateway_ended},
    upstream::{self, Upstream, no_answer},
};

/// The timer's token.
const SWEEP: u32 = 0;
/// The wakers' tokens.
const MAIL: u32 = 0;
const MEMORY: u32 = 1;

/// How often a busy gateway looks for calls that are overdue, and for ports that have become free.
const SWEEP_PERIOD: Duration = Duration::from_millis(250);

/// What the RPC server charges for each client: its own connection, and that of its fixed port.
pub(super) const CONNECTION_BYTES: usize = 2 * (upstream::IDLE_BYTES + size_of::<Client>());
/// And for each call, with its place in the two lists of mail. Those grow by doubling.
pub(super) const CALL_BYTES: usize = upstream::CALL_BYTES + 4 * size_of::<Mail>();

/// What all workers share.
pub(super) struct Gateway {
    pub(super) server: SocketAddr,
    pub(super) source_ports: RangeInclusive<u16>,
    /// For the connections that can do with any port.
    pub(super) any_port: SourcePort,
    pub(super) timeout: Duration,
    pub(super) ports: Ports,
}

impl Gateway {
    /// Ends the connections of `clients`, which makes them connect and send their calls again. Calls
    /// that are dropped after this send no reply.
    fn dismiss<'a>(&self, clients: impl Iterator<Item = &'a Peer>, cause: Error) {
        let server = self.server;
        let cause =
            explain_unreachable(cause, server, "start the NFS server, or correct its address");
        let error = cause.context(format_args!("cannot relay to {server}"));
        let error = error.with_kind(ErrorKind::Unreachable);
        for client in clients {
            if client.close(error.clone()) {
                let peer = client.address();
                debug!(%peer, %server, %error, "a client is made to send its calls again");
            }
        }
    }
}

/// Names an upstream, and is its socket's token: a fixed port, or any number above those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key(u32);

impl Key {
    const FIRST_OWN: Self = Self(1 << 16);

    fn fixed(port: u16) -> Self {
        Self(port.into())
    }
}

/// A connection that has called.
struct Client {
    origin: Origin,
    /// Its own upstream.
    key: Key,
    /// The home of its fixed port, once it has used that.
    home: Option<Arc<Inbox>>,
}

pub(super) struct Relay {
    gateway: Arc<Gateway>,
    /// For the records that no client's credits cover.
    heap: HeapAccount,
    /// None until the first call.
    inbox: Option<Arc<Inbox>>,
    mail: Vec<Mail>,
    clients: ConnectionMap<Client>,
    /// Has an entry for each client, whose index makes its [`Key`].
    keys: slab::Slab<()>,
    upstreams: BTreeMap<Key, Box<Upstream>>,
    /// Those that may have something to write, or other things to watch for. Some may be there twice.
    changed: Vec<Key>,
    /// Those that wait for memory to read a reply into.
    starved: BTreeSet<Key>,
}

impl Relay {
    pub(super) fn new(gateway: Arc<Gateway>, heap: HeapAccount) -> Self {
        Self {
            gateway,
            heap,
            inbox: None,
            mail: Vec::new(),
            clients: ConnectionMap::default(),
            keys: slab::Slab::new(),
            upstreams: BTreeMap::new(),
            changed: Vec::new(),
            starved: BTreeSet::new(),
        }
    }

    /// Makes the record of a client at its first call, unless its connection has ended.
    fn meet(&mut self, cx: &mut Context<'_>, peer: &Peer) {
        let Some(local) = cx.local_addr(peer) else { return };
        let origin = Origin::new(peer.address().ip(), local, &self.gateway.source_ports);
        let key = Key(Key::FIRST_OWN.0 + self.keys.insert(()) as u32);
        self.clients.insert(peer.connection(), Client { origin, key, home: None });
    }

    fn push_call(&mut self, cx: &mut Context<'_>, key: Key, call: Call, origin: &Origin) {
        let source = match u16::try_from(key.0) {
            Ok(port) => SourcePort::Fixed(port),
            Err(_) => self.gateway.any_port,
        };
        let new = || Box::new(Upstream::new(call.peer(), source, self.gateway.server));
        self.upstreams.entry(key).or_insert_with(new).push_call(call, origin, cx.now());
        if self.changed.last() != Some(&key) {
            self.changed.push(key);
        }
        sweep_later(cx);
    }

    /// Takes what concerns a fixed port whose home this is.
    fn handle_mail(&mut self, cx: &mut Context<'_>, mail: Mail) {
        match mail {
            Mail::Call(call, origin) => self.push_call(cx, Key::fixed(origin.port), call, &origin),
            Mail::Left(port) => {
                if let Some(upstream) = self.upstreams.get_mut(&Key::fixed(port)) {
                    upstream.forget_departed();
                    self.changed.push(Key::fixed(port));
                    sweep_later(cx);
                }
                self.gateway.ports.leave(port);
                self.close_if_unused(port);
            }
        }
    }

    fn send_home(&mut self, cx: &mut Context<'_>, home: &Arc<Inbox>, mail: Mail) {
        if self.inbox.as_ref().is_some_and(|own| Arc::ptr_eq(own, home)) {
            self.handle_mail(cx, mail);
        } else {
            home.post(mail);
        }
    }

    fn remove(&mut self, key: Key) {
        let Some(upstream) = self.upstreams.remove(&key) else { return };
        self.heap.release(upstream.charged);
        self.starved.remove(&key);
        if let Some(port) = upstream.borrowed_port {
            self.gateway.ports.give_back(port);
        }
    }

    /// Closes an upstream, and the connections of the clients that wait on it.
    fn fail(&mut self, key: Key, cause: Error) {
        let Some(upstream) = self.upstreams.get(&key) else { return };
        self.gateway.dismiss(upstream.dependents(), cause);
        let source = upstream.source;
        self.remove(key);
        if let SourcePort::Fixed(port) = source {
            self.gateway.ports.vacate(port);
        }
    }

    fn read(&mut self, cx: &mut Context<'_>, key: Key) {
        let Some(upstream) = self.upstreams.get_mut(&key) else { return };
        self.changed.push(key);
        if let Err(error) = upstream.read(cx.now()) {
            return self.fail(key, error);
        }
        if upstream.starved.is_some() {
            self.starved.insert(key);
            cx.wait_for_memory(upstream.pool(), MEMORY);
        }
    }

    /// Connects if it has not, writes, and watches for what comes next.
    fn drive(&mut self, cx: &mut Context<'_>, key: Key) -> Result<()> {
        let Some(upstream) = self.upstreams.get_mut(&key) else { return Ok(()) };
        // Where the budget has no room for these, the reset of the connection frees them.
        let bytes = upstream.uncovered_bytes();
        (self.heap.resize(&mut upstream.charged, bytes))
            .map_err(|error| error.context("cannot keep the calls of clients that have gone"))?;
        let gateway = &self.gateway;
        if upstream.socket().is_none() {
            let Some(socket) = dial(gateway.server, upstream.source, gateway.timeout)? else {
                self.reclaim_port(key);
                return Ok(());
            };
            if let (Some(client), Ok(local)) = (upstream.client(), socket.local_addr()) {
                gateway.ports.borrow(local.port(), client);
                upstream.borrowed_port = Some(local.port());
            }
            upstream.set_socket(socket);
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

    /// Takes a fixed port from a connection of the gateway's own that can do with any, on whichever
    /// worker. The next sweep finds it free. If another program has it, the calls wait: from another
    /// port the server might run them twice.
    fn reclaim_port(&mut self, key: Key) {
        let Some(upstream) = self.upstreams.get_mut(&key) else { return };
        let SourcePort::Fixed(port) = upstream.source else { return };
        if let Some(borrower) = self.gateway.ports.borrower(port) {
            let cause = format!("its source port, {port}, is another client's");
            self.gateway
                .dismiss([&borrower].into_iter(), Error::new(ErrorKind::AddressInUse, cause));
        } else if !mem::replace(&mut upstream.is_reported, true)
            && let Some(client) = upstream.dependents().next()
        {
            let peer = client.address();
            let server = self.gateway.server;
            let help = "end the program that has it, or give the gateway other source ports";
            let limit = "source_ports";
            warn!(%peer, %server, port, limit, help, "calls wait for their source port, which is in use");
        }
    }

    /// Closes a fixed port's connection that has no client left. One on which calls are running stays,
    /// so that their replies reach the clients that come back.
    fn close_if_unused(&mut self, port: u16) {
        let key = Key::fixed(port);
        let upstream = self.upstreams.get(&key);
        let is_running = upstream.is_some_and(|it| it.socket().is_some() && it.has_unanswered());
        if !is_running && !self.gateway.ports.has_users(port) {
            // In this order, so that the next home finds the port free.
            self.remove(key);
            self.gateway.ports.vacate(port);
        }
    }

    fn sweep(&mut self, cx: &mut Context<'_>) {
        let timeout = self.gateway.timeout;
        let mut next = Key(0);
        // By key and not by an iterator, as a step may remove its entry.
        while let Some((&key, upstream)) = self.upstreams.range_mut(next..).next() {
            next = Key(key.0 + 1);
            let source = upstream.source;
            match upstream.sweep(cx.now(), timeout) {
                Ok(is_busy) => {
                    // The server answers others, so only these clients start anew.
                    if upstream.overdue(cx.now(), timeout).next().is_some() {
                        self.gateway
                            .dismiss(upstream.overdue(cx.now(), timeout), no_answer(timeout));
                    }
                    if is_busy || upstream.uncovered_bytes() != upstream.charged {
                        self.changed.push(key);
                        sweep_later(cx);
                    }
                    if let SourcePort::Fixed(port) = source {
                        self.close_if_unused(port);
                    }
                }
                Err(cause) => self.fail(key, cause),
            }
        }
        // The inbox and this list change places, so both shrink.
        self.mail = Vec::new();
        self.take_mail(cx);
        self.mail = Vec::new();
    }

    fn take_mail(&mut self, cx: &mut Context<'_>) {
        let Some(inbox) = &self.inbox else { return };
        let mut mail = mem::take(&mut self.mail);
        inbox.collect(&mut mail);
        for item in mail.drain(..) {
            self.handle_mail(cx, item);
        }
        self.mail = mail;
    }
}

fn sweep_later(cx: &mut Context<'_>) {
    cx.set_timer_by(cx.now() + SWEEP_PERIOD, SWEEP);
}

impl Service for Relay {
    fn call(&mut self, cx: &mut Context<'_>, call: Call) {
        let id = call.peer().connection();
        if self.clients.get_mut(id).is_none() {
            self.meet(cx, call.peer());
        }
        let Some(client) = self.clients.get_mut(id) else { return };
        let origin = client.origin;
        if !origin::needs_cache(call.header(), call.args()) {
            let key = client.key;
            return self.push_call(cx, key, call, &origin);
        }
        let own = self.inbox.get_or_insert_with(|| Arc::new(Inbox::new(cx.waker(MAIL))));
        let home = client.home.get_or_insert_with(|| self.gateway.ports.join(origin.port, own));
        let home = home.clone();
        self.send_home(cx, &home, Mail::Call(call, origin));
    }

    fn called_back(&mut self, _: &mut Context<'_>, peer: &Peer, reply: &[u8]) {
        let Some(client) = self.clients.get_mut(peer.connection()) else { return };
        let Some(upstream) = self.upstreams.get_mut(&client.key) else { return };
        upstream.push_callback_reply(reply);
        self.changed.push(client.key);
    }

    fn closed(&mut self, cx: &mut Context<'_>, peer: &Peer, _: &Error) {
        let Some(client) = self.clients.remove(peer.connection()) else { return };
        self.remove(client.key);
        self.keys.remove((client.key.0 - Key::FIRST_OWN.0) as usize);
        if let Some(home) = &client.home {
            self.send_home(cx, home, Mail::Left(client.origin.port));
        }
    }

    fn ready(&mut self, cx: &mut Context<'_>, token: u32, ready: Ready) {
        if ready.read {
            // A repeat that another worker has passed on shares a reply only if it is here first.
            if Key(token) < Key::FIRST_OWN {
                self.take_mail(cx);
            }
            self.read(cx, Key(token));
        } else {
            self.changed.push(Key(token));
        }
    }

    fn timer(&mut self, cx: &mut Context<'_>, _: u32) {
        self.sweep(cx);
    }

    fn woken(&mut self, cx: &mut Context<'_>, token: u32) {
        if token == MAIL {
            return self.take_mail(cx);
        }
        for key in mem::take(&mut self.starved) {
            self.read(cx, key);
        }
    }

    fn turn_end(&mut self, cx: &mut Context<'_>) {
        // Writing only here lets one system call carry all of a turn's calls.
        while let Some(key) = self.changed.pop() {
            if let Err(error) = self.drive(cx, key) {
                self.fail(key, error);
            }
        }
    }

    fn may_retire(&self) -> bool {
        // A port's home shares its inbox with the table of ports, and with that port's users.
        self.upstreams.is_empty() && self.inbox.as_ref().is_none_or(|it| Arc::strong_count(it) == 1)
    }

    fn is_drained(&self) -> bool {
        let mut fixed = self.upstreams.range(..Key::FIRST_OWN);
        fixed.all(|(_, upstream)| upstream.dependents().next().is_none())
            && self.inbox.as_ref().is_none_or(|inbox| inbox.is_empty())
    }
}

/// Other workers may outlive this one for a moment, and their clients must not hear that a call failed.
impl Drop for Relay {
    fn drop(&mut self) {
        if let Some(inbox) = &self.inbox {
            inbox.close();
        }
        for client in self.upstreams.values().flat_map(|upstream| upstream.dependents()) {
            client.close(gateway_ended());
        }
    }
}
