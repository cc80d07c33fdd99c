//! One client of a server, on a thread of its own: its card, its share, and its test.

use std::{
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::Instant,
};

use pinwise::{Cards, Charge, ConnectionConfig, Device, Error, Features, Owner, Result, Worker};
use pinwise_runtime::{log, traffic::Meter};
use tracing::{info, warn};

use super::{
    Shared,
    config::Protocol,
    guest::{Confinement, Guest},
    places::{Place, Resource},
};
use crate::{
    Bench, Kind, Monitor, Observer, Role, Row, Settings, Setup,
    control::Control,
    handshake::{self, Handshake},
    qps::Needs,
    request::Request,
    session,
    wire::Version,
};

/// A worker's epoll set, eventfd, completion and event channels, and listener.
const DESCRIPTORS_PER_THREAD: usize = 6;
/// The control connection, and one for a glance at sysfs.
const DESCRIPTORS_PER_CLIENT: usize = 2;
/// What a test takes from the heap, beside what the library charges: keys and settings for each queue
/// pair, and each thread's timelines, or its stamps and histogram.
const HEAP_PER_QUEUE_PAIR: usize = 1 << 10;
const HEAP_PER_BANDWIDTH_THREAD: usize = 64 << 10;
const HEAP_PER_LATENCY_THREAD: usize = 1536 << 10;

/// The memory of a small test of bandwidth on `device`: one thread, one queue pair and short messages.
pub(super) fn least_memory(device: &Device) -> Result<usize> {
    const BUFFERS: usize = 64 << 10;
    let queues = ConnectionConfig::new().estimate(device, 1, None)?;
    let heap = HEAP_PER_BANDWIDTH_THREAD + HEAP_PER_QUEUE_PAIR;
    Ok(queues + Worker::estimate_listener(device) + heap + BUFFERS)
}

/// What a connection has turned out to want.
pub(super) enum Wish {
    /// The test that it has stated.
    Stated(Version, Box<Request>),
    /// It is stock perftest, and gets the test that the server was given for those.
    Preset(Version, Box<Settings>),
    Other(Protocol, [u8; 16]),
}

/// A connection that has been given a place.
pub(super) struct Client {
    pub server: Arc<Shared>,
    pub place: Place,
    pub monitor: Monitor,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

/// Logs a test's results, and counts its bytes.
struct Recorder {
    peer: SocketAddr,
    meter: Meter,
    /// Whether payload leaves this end, and whether any arrives. None until the ends are connected.
    flows: Option<(bool, bool)>,
}

impl Observer for Recorder {
    fn listening(&mut self, _: SocketAddr) {}

    fn turned_away(&mut self, _: &Error) {}

    fn connected(&mut self, setup: &Setup) {
        let Settings { test, bidirectional, queue_pairs, .. } = setup.settings;
        let both = bidirectional || test.is_ping_pong();
        let outward = setup.leads != test.verb.fetches();
        self.flows = Some((both || outward, both || !outward));
        info!(peer = %self.peer, device = setup.device, %test, queue_pairs, "connected");
    }

    fn measured(&mut self, row: &Row) {
        let peer = self.peer;
        let (size, iterations) = match row {
            Row::Bandwidth(row) => {
                info!(%peer, size = row.size, bytes_per_second = row.bytes_per_second, "measured");
                (row.size, row.iterations)
            }
            Row::Latency(row) => {
                info!(%peer, size = row.size, median_us = row.median_us, "measured");
                (row.size, row.iterations)
            }
        };
        let bytes = iterations.saturating_mul(size.into()) as usize;
        let (sends, receives) = self.flows.unwrap_or_default();
        self.meter.sent(if sends { bytes } else { 0 });
        self.meter.received(if receives { bytes } else { 0 });
    }
}

/// The card that has the dialled address, if the client has dialled through its own card. Otherwise
/// the control connection says nothing of the fabric, where cards of one name are usually one rail.
fn choose_card(cards: &Cards, request: &Request, local: SocketAddr) -> Result<Device> {
    let namesake = cards.usable()?.into_iter().find(|card| card.name() == request.device);
    // On one host, the route does not go through a card at all.
    let follows_route = request.is_routed && cards.has_address(local.ip());
    match namesake {
        Some(card) if !follows_route => Ok(card),
        _ => cards.with_address(local),
    }
}

impl Client {
    /// The thread's whole life.
    pub(super) fn serve(mut self, stream: TcpStream, wish: Wish) {
        let began = Instant::now();
        let peer = self.peer;
        let mut recorder =
            Recorder { peer, meter: self.server.traffic.meter(peer.ip()), flows: None };
        let outcome = match wish {
            Wish::Other(protocol, greeting) => self.host(stream, &protocol, greeting),
            Wish::Stated(version, request) => self.talk(stream, version, &mut recorder, |this| {
                let settings = request.settings()?;
                this.server.config.check(&settings)?;
                let cards = &this.server.cards;
                let device = if settings.connection_manager {
                    cards.with_address(this.local)?
                } else {
                    choose_card(cards, &request, this.local)?
                };
                Bench::new(device, settings)
            }),
            Wish::Preset(version, settings) => self.talk(stream, version, &mut recorder, |this| {
                Bench::new(this.server.cards.with_address(this.local)?, *settings)
            }),
        };
        match outcome {
            Ok(()) => {
                recorder.meter.call(began.elapsed());
                info!(%peer, "closed");
            }
            Err(error) if recorder.flows.is_none() && error.limit().is_some() => {
                self.server.traffic.refused(error.limit());
                log::refused("a test", peer, &error);
            }
            Err(error) => {
                recorder.meter.error();
                warn!(%peer, %error, limit = error.limit(), help = error.help(), "a test failed");
            }
        }
    }

    fn confinement(&self) -> Confinement {
        Confinement { admission: self.server.config.admission.clone(), local: self.local.ip() }
    }

    fn owner(&self, cap: usize) -> Result<Owner> {
        let budget = self.server.cards.owner().budget();
        budget.owner_builder(format!("bench client {}", self.peer)).cap(cap).build()
    }

    /// Runs another protocol's handler.
    fn host(&mut self, stream: TcpStream, protocol: &Protocol, greeting: [u8; 16]) -> Result<()> {
        stream.set_nonblocking(false).map_err(|cause| Error::os("cannot use a socket", cause))?;
        let cap = self.place.claim_half(Resource::Memory);
        let guest = Guest {
            peer: self.peer,
            cards: self.server.cards.charged_to(&self.owner(cap)?),
            confinement: self.confinement(),
            monitor: self.monitor.clone(),
        };
        (protocol.handler)(stream, greeting, &guest)
    }

    /// Runs the test that `choose` gives, and tells the client of any failure.
    fn talk(
        &mut self,
        stream: TcpStream,
        version: Version,
        recorder: &mut Recorder,
        choose: impl FnOnce(&Self) -> Result<Bench>,
    ) -> Result<()> {
        let mut control = Control::over_tcp(self.monitor.clone(), stream, Role::Server)?;
        let outcome = choose(self).and_then(|mut bench| {
            bench.monitor = self.monitor.clone();
            bench.confinement = Some(self.confinement());
            let handshake = handshake::agree(&bench, &mut control, version)?;
            let _heap = self.provide(&mut bench, &handshake)?;
            let (placement, _placed) = bench.place()?;
            session::run(&bench, &mut control, handshake, placement, recorder)
        });
        // Being cut off is the cause of whatever followed it.
        let outcome = outcome.map_err(|error| self.monitor.check().err().unwrap_or(error));
        if let Err(error) = &outcome
            && version.adapts
        {
            control.refuse(error);
        }
        outcome
    }

    /// Secures all that the test needs, and moves it to an owner and a PD of its own. So it can pass
    /// neither its share, nor use another client's rkeys.
    fn provide(&mut self, bench: &mut Bench, handshake: &Handshake) -> Result<Charge> {
        bench.settings.fit_datagrams(handshake.mtu)?;
        let leads = bench.settings.reversed;
        let in_software = bench.device.supports(Features::HOST_PROGRESS);
        if bench.is_passive(leads) && !in_software {
            // The card does all the work.
            bench.settings.threads = 1;
        }
        let queue_pairs = bench.settings.queue_pairs as usize;
        let threads = bench.settings.threads as usize;
        let sockets = if in_software { queue_pairs } else { 0 };
        let descriptors = DESCRIPTORS_PER_CLIENT + threads * DESCRIPTORS_PER_THREAD + sockets;
        let heap_per_thread = match bench.settings.test.kind {
            Kind::Bandwidth => HEAP_PER_BANDWIDTH_THREAD,
            Kind::Latency => HEAP_PER_LATENCY_THREAD,
        };
        let heap = threads * heap_per_thread + queue_pairs * HEAP_PER_QUEUE_PAIR;
        let needs = Needs::of(bench, leads, handshake)?;

        self.place.claim(Resource::Threads, threads)?;
        self.place.claim(Resource::QueuePairs, queue_pairs)?;
        self.place.claim(Resource::Descriptors, descriptors)?;
        let cap = self.place.claim(Resource::Memory, needs.memory.saturating_add(heap))?;
        self.place.claim(Resource::LockedMemory, needs.locked)?;

        let owner = self.owner(cap)?;
        bench.device = bench.device.charged_to(&owner);
        bench.domain = bench.device.create_domain()?;
        owner.charge(heap)
    }
}
