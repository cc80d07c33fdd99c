//! The rules of both ends, against each other in virtual time.
//!
//! A seed decides a schedule: calls, cancellations, short timeouts, slow and reordered replies, stray
//! messages, full send queues, lost connections, and short memory at either end. [`client`] and
//! [`server`] stand in for the drivers, and check each step:
//!
//! - A reply reaches only its own call, and only after its chunk is closed.
//! - No end sends without a credit, and no message lacks a receive.
//! - A chunk stays open for as long as the server may use it, and on its own connection only.
//! - A caller is told by its deadline, and a call runs twice only if it may and says so.
//!
//! Once the faults are over, every loan and all memory must be back. So must every credit: each client
//! then makes as many slow calls as it may, and all must run at once.

mod client;
mod memory;
mod server;

use std::{
    collections::BTreeMap,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use self::{client::Client, memory::Loan, server::Server};

const SCHEDULES: u64 = 10_000;
/// Calls and faults begin within this time.
const STORM: Duration = Duration::from_millis(300);
/// How long the service takes for each call of the last burst.
const SLOW: Duration = Duration::from_secs(1);
/// No schedule needs nearly this many events, unless it never ends.
const MOST_EVENTS: usize = 100_000;

/// A call as a caller makes it.
#[derive(Clone, Copy, Debug)]
struct Order {
    client: usize,
    timeout: Duration,
    /// How long the service takes for it.
    work: Duration,
    /// The size of its Write chunk, or 0.
    chunk: usize,
    at_most_once: bool,
    /// Its chunk is an MR, which the server must not invalidate.
    needs_region: bool,
    cancel_after: Option<Duration>,
}

/// A client's Send.
#[derive(Clone, Copy, Debug)]
struct CallMessage {
    xid: u32,
    credits: u32,
    content: Content,
}

#[derive(Clone, Copy, Debug)]
enum Content {
    /// The order with this index, and the rkey of its Write chunk.
    Call {
        order: usize,
        key: Option<u32>,
    },
    Probe {
        demand: u32,
    },
}

/// A server's Send, after its RDMA Write if the call had a chunk.
#[derive(Clone, Copy, Debug)]
struct ReplyMessage {
    call: CallMessage,
    grant: u32,
}

/// A client is named by its index, and so is a connection.
enum Event {
    Submit(usize),
    Cancel(usize),
    Client(usize, ClientEvent),
    Server(usize, ServerEvent),
    /// Others take all of the server's budget, or give it back.
    ServerSqueezed(bool),
    Sweep,
}

enum ClientEvent {
    Connected(usize),
    Reply(usize, ReplyMessage),
    Closed(usize),
    Revoked(u32, Loan),
    Timer,
    Writable,
    /// Others take all of the client's budget, or give it back.
    Squeezed(bool),
    /// The network loses its connection, if it has one.
    Cut,
    Stray,
}

enum ServerEvent {
    Incoming,
    Call(CallMessage),
    Served(server::Serving),
    /// A signalled request has completed: a reply's Send, or the Read that looks for life.
    Sent,
    Probed,
    Closed,
}

/// A connection, as the network sees it.
struct Wire {
    client: usize,
    is_broken: bool,
    /// When the last message in each direction arrives, as a QP keeps them in order.
    to_server: Instant,
    to_client: Instant,
}

/// What has become of an order.
struct Record {
    order: Order,
    /// Once it has been submitted.
    caller: Option<client::Caller>,
    /// How often the service has started on it.
    runs: u32,
    outcome: Option<(Instant, bool)>,
}

/// All that the two ends share: time, chance, the network and the record of the calls.
struct World {
    now: Instant,
    random: Rng,
    events: BTreeMap<(Instant, u64), Event>,
    serial: u64,
    wires: Vec<Wire>,
    records: Vec<Record>,
    /// While it is set, things go wrong.
    is_stormy: bool,
    seen: Seen,
}

/// How often the schedules came to what they are meant to test.
#[derive(Debug, Default)]
struct Seen {
    answered: u64,
    resent: u64,
    timed_out: u64,
    starved: u64,
    lost: u64,
    late_replies: u64,
    probes: u64,
}

impl World {
    fn schedule(&mut self, at: Instant, event: Event) {
        self.serial += 1;
        self.events.insert((at, self.serial), event);
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.schedule(self.now + delay, event);
    }

    fn micros(&mut self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.random.u64(range))
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    /// Whether a fault with these odds strikes now.
    fn strikes(&mut self, odds: u32) -> bool {
        self.is_stormy && self.one_in(odds)
    }

    fn latency(&mut self) -> Duration {
        if self.strikes(20) { self.micros(1000..60_000) } else { self.micros(5..200) }
    }

    fn send_to_server(&mut self, wire: usize, event: ServerEvent) {
        let at = (self.now + self.latency()).max(self.wires[wire].to_server);
        self.wires[wire].to_server = at;
        self.schedule(at, Event::Server(wire, event));
    }

    fn send_to_client(&mut self, wire: usize, event: ClientEvent) {
        let at = (self.now + self.latency()).max(self.wires[wire].to_client);
        self.wires[wire].to_client = at;
        self.schedule(at, Event::Client(self.wires[wire].client, event));
    }

    /// Each end learns of it in its own time, and takes what arrives until then.
    fn cut(&mut self, wire: usize) {
        if std::mem::replace(&mut self.wires[wire].is_broken, true) {
            return;
        }
        let delay = self.latency();
        self.after(delay, Event::Client(self.wires[wire].client, ClientEvent::Closed(wire)));
        self.send_to_server(wire, ServerEvent::Closed);
    }

    fn place(&mut self, delay: Duration, order: Order) {
        self.after(delay, Event::Submit(self.records.len()));
        self.records.push(Record { order, caller: None, runs: 0, outcome: None });
    }

    fn random_order(&mut self, client: usize) -> Order {
        let timeouts = [1..2000, 20_000..200_000, 3_000_000..5_000_000, 3_000_000..5_000_000];
        let works = [0..1, 0..500, 0..500, 5000..100_000, 0..6_000_000];
        let timeout = timeouts[self.random.usize(..timeouts.len())].clone();
        let work = works[self.random.usize(..works.len())].clone();
        let chunk = [0, 0, 4 << 10, 256 << 10][self.random.usize(..4)];
        Order {
            client,
            timeout: self.micros(timeout),
            work: self.micros(work),
            chunk,
            at_most_once: self.one_in(4),
            needs_region: chunk > 0 && self.one_in(20),
            cancel_after: self.one_in(6).then(|| self.micros(0..20_000)),
        }
    }
}

struct Simulation {
    world: World,
    clients: Vec<Client>,
    server: Server,
}

impl Simulation {
    fn new(seed: u64, seen: Seen) -> Self {
        let mut world = World {
            now: Instant::now(),
            random: Rng::with_seed(seed),
            events: BTreeMap::new(),
            serial: 0,
            wires: Vec::new(),
            records: Vec::new(),
            is_stormy: true,
            seen,
        };
        let count = world.random.usize(1..=2);
        let clients = (0..count).map(|index| Client::new(&mut world, index)).collect();
        let server = Server::new(&mut world);
        Self { world, clients, server }
    }

    fn plan_storm(&mut self) {
        let world = &mut self.world;
        let storm = STORM.as_micros() as u64;
        for _ in 0..world.random.u32(1..5) {
            // Calls come in bursts, so that they compete for credits.
            let client = world.random.usize(..self.clients.len());
            let start = world.micros(0..storm);
            for _ in 0..world.random.u32(1..8) {
                let order = world.random_order(client);
                let delay = start + world.micros(0..300);
                world.place(delay, order);
            }
        }
        for _ in 0..world.random.u32(..6) {
            let client = world.random.usize(..self.clients.len());
            let start = world.micros(0..storm);
            let end = start + world.micros(0..2_000_000);
            match world.random.u32(..6) {
                0 => {
                    world.after(start, Event::Client(client, ClientEvent::Squeezed(true)));
                    world.after(end, Event::Client(client, ClientEvent::Squeezed(false)));
                }
                1 => {
                    world.after(start, Event::ServerSqueezed(true));
                    world.after(end, Event::ServerSqueezed(false));
                }
                2 => world.after(start, Event::Client(client, ClientEvent::Stray)),
                _ => world.after(start, Event::Client(client, ClientEvent::Cut)),
            }
        }
    }

    /// Runs until nothing is left to happen.
    fn settle(&mut self) {
        let world = &mut self.world;
        for _ in 0..MOST_EVENTS {
            let Some(((at, _), event)) = world.events.pop_first() else { return };
            world.now = at;
            match event {
                Event::Submit(order) => {
                    self.clients[world.records[order].order.client].submit(world, order);
                }
                // A caller leaves without a word to the client.
                Event::Cancel(order) => world.records[order].caller.as_ref().unwrap().leave(),
                Event::Client(index, event) => self.clients[index].handle(world, event),
                Event::Server(wire, event) => self.server.handle(world, wire, event),
                Event::ServerSqueezed(is_short) => self.server.squeeze(world, is_short),
                Event::Sweep => self.server.sweep(world),
            }
        }
        panic!("the schedule does not end");
    }

    fn check_at_rest(&self) {
        for (index, record) in self.world.records.iter().enumerate() {
            let has_left = record.caller.as_ref().unwrap().has_left();
            assert!(has_left || record.outcome.is_some(), "nobody told the caller of {index}");
        }
        for client in &self.clients {
            client.check_at_rest();
        }
        self.server.check_at_rest();
    }

    /// Every client makes as many slow calls as it can have credits.
    fn check_credits(&mut self) {
        let first = self.world.records.len();
        for (index, client) in self.clients.iter().enumerate() {
            let order = Order {
                client: index,
                timeout: 10 * SLOW,
                work: SLOW,
                chunk: 0,
                at_most_once: true,
                needs_region: false,
                cancel_after: None,
            };
            // A client that has lost a probe sends no other until a call has been answered.
            self.world.place(Duration::ZERO, Order { work: Duration::ZERO, ..order });
            for _ in 0..client.depth().min(self.server.most_credits()) {
                let delay = SLOW + self.world.micros(0..2000);
                self.world.place(delay, order);
            }
        }
        let start = self.world.now + SLOW;
        self.settle();
        for record in &self.world.records[first..] {
            let (at, succeeded) = record.outcome.unwrap();
            assert!(succeeded, "a call failed with no fault");
            assert!(at < start + SLOW + SLOW / 10, "a call had to wait for another's credit");
        }
    }

    fn run(mut self) -> Seen {
        self.plan_storm();
        self.settle();
        self.check_at_rest();

        self.world.is_stormy = false;
        self.check_credits();
        self.check_at_rest();

        for wire in 0..self.world.wires.len() {
            self.world.cut(wire);
        }
        self.settle();
        self.server.check_unused();
        self.world.seen
    }
}

/// Says which schedule has failed.
struct Blame(u64);

impl Drop for Blame {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("in the schedule with the seed {}", self.0);
        }
    }
}

#[test]
fn no_reply_goes_astray_and_every_credit_and_loan_comes_back() {
    let mut seen = Seen::default();
    for seed in 0..SCHEDULES {
        let _blame = Blame(seed);
        seen = Simulation::new(seed, seen).run();
    }
    println!("{seen:?}");
    let Seen { answered, resent, timed_out, starved, lost, late_replies, probes } = seen;
    for count in [answered, resent, timed_out, starved, lost, late_replies, probes] {
        assert!(count > SCHEDULES / 100, "the schedules miss a case: {seen:?}");
    }
}
