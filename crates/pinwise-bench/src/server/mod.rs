//! A server that stays up, and runs the tests that its clients ask for, several at once.
//!
//! One thread accepts connections and reads their requests, and never blocks on one of them. A client
//! gets a place and a thread only once its request is whole.

mod client;
mod config;
mod guest;
mod places;

use std::{
    io::Write,
    net::{SocketAddr, TcpStream},
    sync::{Arc, OnceLock},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use pinwise::{Cards, Error, ErrorKind, Result, locked_memory_limit};
use pinwise_plan::require_budget;
use pinwise_runtime::{
    log,
    traffic::{Role, Traffic},
};
use tracing::{debug, warn};

pub(crate) use self::guest::Confinement;
use self::{
    client::{Client, Wish, least_memory},
    config::refusal,
    places::{Places, Resource},
};
pub use self::{
    config::ServerConfig,
    guest::{Guest, address_to_admit},
};
use crate::{
    Monitor,
    bench::raise_descriptor_limit,
    control::{self, Greeted, PendingClients},
    request::Request,
    wire::{self, OUR_VERSION, RESIDENT_VERSION, Version},
};

/// How often the stop flag and the clients' deadlines are looked at.
const TICK: Duration = Duration::from_millis(100);
/// How long a client's thread may take to end once it has been cut off at a shutdown.
const LAST_WORDS: Duration = Duration::from_secs(3);
/// Descriptors for the standard streams, the listeners, the devices, `stat` and the metrics.
const OWN_DESCRIPTORS: usize = 96;
/// What is kept back from clients for the server's own records, such as its table of traffic.
const OWN_MEMORY: usize = 1 << 20;
/// How an iWARP connection opens. It is the connection manager of a client with `-R` or `-z`.
const MPA_REQUEST: &[u8] = b"MPA ID Req Frame";
/// What may refuse a client, beside the limits of every server.
const LIMITS: [&str; 9] = [
    "allow_gpus",
    "allow_huge_pages",
    "handshake_timeout",
    "max_clients",
    "max_clients_per_host",
    "max_duration",
    "perftest",
    "queue_pairs",
    "threads",
];

/// What the clients' threads share with the one that accepts.
#[derive(Debug)]
struct Shared {
    cards: Cards,
    config: ServerConfig,
    traffic: Traffic,
}

/// A client that has a thread.
#[derive(Debug)]
struct Running {
    thread: JoinHandle<()>,
    monitor: Monitor,
    began: Instant,
}

/// Stops a [`Server`] from any thread.
#[derive(Clone, Debug, Default)]
pub struct Stopper(Arc<OnceLock<Instant>>);

impl Stopper {
    /// Closes the listeners, and gives the tests that are running `drain` to finish.
    pub fn stop(&self, drain: Duration) {
        self.0.get_or_init(|| Instant::now() + drain);
    }
}

/// A server for any test. Its clients [connect](crate::Bench::connect) as to any other.
#[derive(Debug)]
pub struct Server {
    shared: Arc<Shared>,
    places: Arc<Places>,
    pending: PendingClients,
    addresses: Vec<SocketAddr>,
    running: Vec<Running>,
    stopper: Stopper,
}

/// Sends a short answer, for which a new connection always has room.
fn answer(mut stream: &TcpStream, bytes: &[u8]) {
    // A client that has gone shows in the next read, or needs no answer.
    let _ = stream.write_all(bytes);
}

impl Server {
    /// Listens on `addresses`, or if there are none on `port` of all of this machine's.
    pub fn bind(
        cards: &Cards,
        addresses: &[SocketAddr],
        port: u16,
        mut config: ServerConfig,
    ) -> Result<Self> {
        if config.max_clients == 0 || config.max_clients_per_host == 0 {
            return Err(Error::invalid_input("a server needs room for at least 1 client"));
        }
        if config.perftest.as_ref().is_some_and(|settings| settings.managed_control) {
            let message = "stock perftest is served only over TCP, and so not with -R or -z";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        config.admission = config.admission.this_host_by_default();
        let budget = cards.owner().budget();
        let descriptors = raise_descriptor_limit().saturating_sub(OWN_DESCRIPTORS);
        let handshakes = config.max_handshakes.min(descriptors / 4).max(1);
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let places = Places::new(&config);
        let for_clients = |limit: usize| limit - OWN_MEMORY.min(limit / 16);
        require_budget(&cards.best()?, "a server with one small test", None, |device| {
            let total = for_clients(device.domain().owner().budget().limit());
            Ok(least_memory(device)? <= places.most_for_one(total))
        })?;
        places.divide(Resource::Memory, for_clients(budget.limit()));
        places.divide(Resource::LockedMemory, locked_memory_limit().unwrap_or(usize::MAX));
        places.divide(Resource::Descriptors, descriptors.saturating_sub(handshakes));
        places.divide(Resource::QueuePairs, cards.best()?.capabilities().max_queue_pairs as usize);
        places.supply(Resource::Threads, 1, cores);

        let listeners = match addresses {
            [] => vec![control::listen_everywhere(port)?],
            _ => addresses.iter().copied().map(control::listen).collect::<Result<_>>()?,
        };
        let version_missing = |start: &[u8]| OUR_VERSION.len() - start.len();
        let pending = PendingClients::on_all(
            listeners,
            handshakes,
            config.handshake_timeout,
            version_missing,
        )
        .map_err(|cause| Error::os("cannot listen", cause))?;
        let traffic = Traffic::new("bench", Role::Server, budget);
        traffic.list_limits(&LIMITS);
        Ok(Self {
            addresses: pending.addresses()?,
            shared: Arc::new(Shared { cards: cards.clone(), config, traffic }),
            places: Arc::new(places),
            pending,
            running: Vec::new(),
            stopper: Stopper::default(),
        })
    }

    /// Where it listens, with the ports filled in.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// The handle that ends [`run`](Self::run).
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Serves until it is stopped. Nothing that a client does makes it fail.
    pub fn run(mut self) {
        let mut maintained = Instant::now();
        let drained = loop {
            if let Some(&drained) = self.stopper.0.get() {
                break drained;
            }
            self.accept();
            if maintained.elapsed() >= TICK {
                maintained = Instant::now();
                self.maintain();
            }
        };
        let Self { pending, mut running, .. } = self;
        drop(pending);
        while !running.is_empty() && Instant::now() < drained + LAST_WORDS {
            if Instant::now() >= drained {
                for client in &running {
                    client.monitor.abort(Error::new(ErrorKind::Cancelled, "it is shutting down"));
                }
            }
            thread::sleep(TICK / 10);
            running.retain(|client| !client.thread.is_finished());
        }
    }

    fn maintain(&mut self) {
        self.shared.cards.maintain();
        self.running.retain(|client| !client.thread.is_finished());
        let config = &self.shared.config;
        for client in &self.running {
            if client.began.elapsed() >= config.max_duration {
                client.monitor.abort(config.too_long("the test has had"));
            }
        }
    }

    /// Takes one step with one connection, or waits for at most a tick.
    fn accept(&mut self) {
        let shared = &self.shared;
        // A stranger is turned away before it can take the room of an admitted host's handshake.
        let is_admitted = |stream: &TcpStream, peer: SocketAddr| {
            let local = stream.local_addr().map(|local| local.ip());
            if local.is_ok_and(|local| shared.config.admission.admits(peer.ip(), local)) {
                return true;
            }
            let message = format!("the address {} is not on its allow list", peer.ip());
            let error = refusal("allow", message, "add its network to the server's --allow");
            answer(stream, &[&RESIDENT_VERSION[..], &wire::emit_refusal(&error)].concat());
            shared.refused(peer, &error);
            false
        };
        match self.pending.poll_admitted(TICK, is_admitted) {
            Ok(Some((peer, Ok(greeted)))) => {
                if let Err(error) = self.greet(peer, greeted) {
                    self.shared.refused(peer, &error);
                }
            }
            Ok(Some((peer, Err(error)))) if error.limit().is_some() => {
                self.shared.refused(peer, &error);
            }
            // A check of the port says nothing, and hangs up.
            Ok(Some((peer, Err(error)))) => debug!(%peer, %error, "closed"),
            Ok(None) => {}
            Err(error) => {
                // The system is short of descriptors or memory, which may pass.
                warn!(%error, "cannot accept a client");
                thread::sleep(TICK);
            }
        }
    }

    /// Acts on a connection's first 16 bytes, or on those and the request that has followed them.
    fn greet(&mut self, peer: SocketAddr, greeted: Greeted) -> Result<()> {
        let config = &self.shared.config;
        let (&opening, request) = greeted.greeting.split_first_chunk().expect("16 bytes were due");
        if let Some(protocol) = config.protocols.iter().find(|it| opening.starts_with(it.prefix)) {
            return self.start(peer, greeted.stream, Wish::Other(protocol.clone(), opening));
        }
        if opening == MPA_REQUEST {
            // pinwise comes back over TCP once this has failed.
            debug!(%peer, "closed a connection of the connection manager");
            return Ok(());
        }
        let version = Version::parse(&opening)?;
        if !version.adapts {
            let Some(settings) = config.perftest.clone() else {
                let message = format!("it is {version}, which does not say what test it runs");
                let help = "run this pinwise as the client, or name the test, as in \
                            `--perftest 'write-bw -s 1M'`";
                return Err(refusal("perftest", message, help));
            };
            answer(&greeted.stream, &OUR_VERSION);
            return self.start(peer, greeted.stream, Wish::Preset(version, Box::new(settings)));
        }
        if request.is_empty() {
            answer(&greeted.stream, &RESIDENT_VERSION);
            let request_missing = |all: &[u8]| Request::bytes_missing(&all[OUR_VERSION.len()..]);
            self.pending.wait_for_more(peer, greeted, request_missing);
            return Ok(());
        }
        let request = Request::parse(request)
            .inspect_err(|error| answer(&greeted.stream, &wire::emit_refusal(error)))?;
        self.start(peer, greeted.stream, Wish::Stated(version, Box::new(request)))
    }

    /// Gives a client a place and a thread.
    fn start(&mut self, peer: SocketAddr, stream: TcpStream, wish: Wish) -> Result<()> {
        let place = self.places.take(peer.ip()).inspect_err(|error| match wish {
            Wish::Stated(..) => answer(&stream, &wire::emit_refusal(error)),
            Wish::Other(..) => {
                answer(&stream, &[&RESIDENT_VERSION[..], &wire::emit_refusal(error)].concat());
            }
            Wish::Preset(..) => {}
        })?;
        let local = stream.local_addr().map_err(|cause| Error::os("it has gone", cause))?;
        let monitor = Monitor::default();
        let client = Client {
            server: self.shared.clone(),
            place,
            monitor: monitor.clone(),
            local: control::canonical(local),
            peer,
        };
        let thread = thread::Builder::new()
            .name("bench-client".into())
            .spawn(move || client.serve(stream, wish))
            .map_err(|cause| Error::os("cannot start a thread", cause))?;
        self.running.push(Running { thread, monitor, began: Instant::now() });
        Ok(())
    }
}

impl Shared {
    fn refused(&self, peer: SocketAddr, error: &Error) {
        self.traffic.refused(error.limit());
        log::refused("a connection", peer, error);
    }
}

/// The reason in all that a [`Server`] has sent before it closed a connection, if it has refused
/// that. This is for the clients of [other protocols](ServerConfig::add_protocol).
pub fn parse_refusal(answer: &[u8]) -> Option<Error> {
    let reason = answer.strip_prefix(&RESIDENT_VERSION)?.strip_prefix(&[wire::REFUSAL])?;
    Some(wire::parse_refusal(reason))
}
