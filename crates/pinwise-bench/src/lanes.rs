//! The queue pairs under test, with their memory, on one worker.

use std::{
    net::{IpAddr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use pinwise::{
    Access, Address, Arena, Completion, Connection, ConnectionConfig, Error, ErrorKind, Event,
    Exposed, Features, Inline, Listener, Pages, RegionOptions, Remote, Result, Worker,
};

use crate::{
    Bench, Key, Kind, Role, Verb,
    control::{Meanwhile, retry},
    layout::Layout,
    opening::Opening,
    pattern::Pattern,
};

/// One queue pair.
pub(crate) struct Lane {
    pub connection: Connection,
    /// Laid out as [`Layout`] says.
    pub memory: Exposed,
    /// What the peer advertised.
    pub remote: Remote,
}

impl Lane {
    /// A slot of what the peer advertised.
    #[inline(always)]
    pub(crate) fn at(&self, offset: usize, len: usize) -> Remote {
        Remote::new(self.remote.address().wrapping_add(offset as u64), self.remote.key(), len)
    }
}

pub(crate) struct Lanes {
    pub worker: Worker,
    pub all: Vec<Lane>,
    pub layout: Layout,
    /// Whether the peer's requests are being served, by a device that needs polling for that.
    pub serving: bool,
    /// The first failure while no run watched. A peer that has finished causes one too, so it is
    /// reported only if the control connection fails as well.
    pub failure: Option<Error>,
    config: ConnectionConfig,
}

/// The completion, if `event` is one. Any failure is an error.
#[inline(always)]
pub(crate) fn completion(event: Event) -> Result<Option<Completion>> {
    match event {
        Event::Completed(done) => done.result().map(|()| Some(done)),
        Event::Closed(_, cause) => Err(cause),
        _ => Ok(None),
    }
}

/// Reads and atomics that each end offers to serve at once.
pub(crate) fn read_depth(bench: &Bench) -> u8 {
    let limits = bench.device.capabilities();
    limits.max_responder_depth.min(limits.max_initiator_depth)
}

fn config(bench: &Bench, role: Role, opening: &Opening) -> ConnectionConfig {
    let (settings, client) = (&bench.settings, role == Role::Client);
    let (test, managed) = (settings.test, settings.connection_manager);
    let send_depth = match client || test.is_ping_pong() {
        // A validated write is followed by a read, and on iWARP so is the last message.
        true if test.kind == Kind::Bandwidth => {
            let per_message = 1 + u32::from(settings.reads_back());
            settings.tx_depth * per_message + u32::from(bench.is_iwarp())
        }
        true => settings.tx_depth,
        false => 1,
    };
    let inline = settings.inline.map_or(Inline::UpTo(settings.default_inline()), Inline::Require);
    let mut config = ConnectionConfig::new()
        .port(bench.port.number)
        .send_depth(send_depth)
        .receive_depth(if !client || test.is_ping_pong() { settings.rx_depth } else { 0 })
        .inline(inline)
        .initiator_depth(read_depth(bench))
        .responder_depth(read_depth(bench))
        .crc(settings.crc)
        .connect_timeout(settings.patience())
        .peer_timeout(settings.patience())
        // The control connection watches the peer, and a stock queue pair may refuse the probe.
        .keepalive(false);
    if settings.mtu.is_some() || (!managed && opening.mtu < bench.port.mtu) {
        config = config.mtu(opening.mtu);
    }
    match (managed, bench.gid_address(), settings.gid_index) {
        (true, Some(ip), _) => config.source((ip, 0).into()),
        (false, _, Some(index)) => config.gid_index(index),
        _ => config,
    }
}

/// Each queue pair's memory, from one mapping: a region each, or slices of one.
fn memory(bench: &Bench, layout: Layout) -> Result<Vec<Exposed>> {
    let (settings, count) = (&bench.settings, bench.settings.queue_pairs as usize);
    let access = match settings.test.verb {
        Verb::Write if settings.reads_back() => Access::WRITE | Access::READ,
        Verb::Write => Access::WRITE,
        Verb::Read => Access::READ,
        Verb::Atomic => Access::ATOMIC,
        Verb::Send if bench.credit_step().is_some() => Access::WRITE,
        Verb::Send => Access::empty(),
    };
    let pages = if settings.huge_pages { Pages::Huge } else { Pages::Base };
    let arena = Arena::builder(count * layout.len()).pages(pages).build()?;
    let options = RegionOptions::new().relaxed_ordering(settings.relaxed_ordering());
    let expose = |len| Ok(arena.take(len)?.expose_with(bench.device.domain(), access, options)?);
    if settings.region_per_queue_pair {
        return (0..count).map(|_| expose(layout.len())).collect();
    }
    let region: Exposed = expose(count * layout.len())?;
    (0..count).map(|n| region.slice(n * layout.len()..(n + 1) * layout.len())).collect()
}

impl Lanes {
    /// Makes the memory and the queue pairs, which are not connected yet.
    pub(crate) fn new(bench: &Bench, role: Role, opening: &Opening) -> Result<Self> {
        let credits = bench.credit_step().is_some();
        let layout = Layout::new(&bench.settings, credits, opening.page, opening.line);
        let (mut worker, config) = (Worker::new(&bench.device)?, config(bench, role, opening));
        let (mut all, area) = (Vec::new(), layout.area);
        for (index, memory) in memory(bench, layout)?.into_iter().enumerate() {
            // Untouched pages are all one page of zeros, which is faster to read than real memory.
            Pattern::initial(index).fill(&memory, 0, area)?;
            match bench.settings.test.verb {
                Verb::Read => Pattern::initial(index).fill(&memory, layout.target(), area)?,
                _ => (layout.target()..layout.len())
                    .step_by(pinwise::page_size())
                    .try_for_each(|page| memory.store_u8(page, 0))?,
            }
            all.push(Lane {
                connection: worker.create(&config)?,
                memory,
                remote: Remote::default(),
            });
        }
        Ok(Self { worker, all, layout, serving: false, failure: None, config })
    }

    /// Connects each queue pair in turn through the connection manager.
    pub(crate) fn dial(&mut self, server: SocketAddr) -> Result<()> {
        self.all.iter_mut().try_for_each(|lane| {
            let mut used = false;
            // Stock perftest closes its listener and opens another, and may not be there yet.
            retry(|| {
                if std::mem::replace(&mut used, true) {
                    lane.connection = self.worker.create(&self.config)?;
                }
                self.worker.connect(&lane.connection, server, &[])?;
                self.worker.wait_connected(&lane.connection)
            })
        })
    }

    /// Accepts a request for each queue pair.
    pub(crate) fn accept(&mut self, listener: &Listener, patience: Duration) -> Result<()> {
        for lane in &self.all {
            let incoming = self.worker.wait_incoming(listener, patience)?;
            self.worker.accept(incoming, &lane.connection, &[])?;
        }
        self.wait_connected()
    }

    /// Connects each queue pair to the one that its key describes.
    pub(crate) fn connect_direct(&mut self, keys: &[Key], opening: &Opening) -> Result<()> {
        for (lane, key) in self.all.iter().zip(keys) {
            let mut address = Address::new(key.lid, key.gid, key.qp_number, key.psn);
            address.mtu = Some(opening.mtu);
            self.worker.connect_direct(&lane.connection, &address)?;
        }
        self.wait_connected()
    }

    fn wait_connected(&mut self) -> Result<()> {
        self.all.iter().try_for_each(|lane| self.worker.wait_connected(&lane.connection))
    }

    /// What the peer must know of each queue pair.
    pub(crate) fn keys(&mut self, bench: &Bench, peer: IpAddr) -> Result<Vec<Key>> {
        let credits = bench.credit_step().is_some();
        let advertised = if credits { self.layout.extra() } else { self.layout.target() };
        let keys = self.all.iter().map(|lane| {
            let address = if bench.settings.connection_manager {
                let info = self.worker.info(&lane.connection)?;
                if let (Some(asked), Some(used)) = (&bench.gid, &info.gid)
                    && asked.index != used.index
                {
                    let (asked, used) = (asked.index, used.index);
                    let message = format!("-x is {asked}, but the connection manager chose {used}");
                    return Err(Error::new(ErrorKind::InvalidInput, message)
                        .with_help("leave out -x or -R"));
                }
                Address::new(bench.port.lid, info.gid.map(|entry| entry.gid), info.qp_number, 0)
            } else {
                self.worker.local_address(&lane.connection, Some(peer))?
            };
            let buffer = lane.memory.remote().slice(advertised..)?;
            Ok(Key {
                lid: address.lid,
                reads: read_depth(bench).into(),
                qp_number: address.qp_number,
                psn: address.psn,
                remote_key: buffer.key(),
                address: buffer.address(),
                gid: address.gid,
            })
        });
        keys.collect()
    }

    /// Notes where each queue pair's requests go.
    pub(crate) fn aim(&mut self, keys: &[Key]) {
        for (lane, key) in self.all.iter_mut().zip(keys) {
            lane.remote = Remote::new(key.address, key.remote_key, self.layout.area);
        }
    }

    fn discard_events(&mut self) -> Result<()> {
        while let Some(event) = self.worker.poll()? {
            if let Err(failure) = completion(event) {
                self.failure.get_or_insert(failure);
            }
        }
        Ok(())
    }
}

/// Completions are discarded, which is safe because no peer sends before the barrier that starts a
/// run has been answered.
impl Meanwhile for Lanes {
    fn tend(&mut self) -> Result<Duration> {
        let tick = Duration::from_millis(1);
        self.discard_events()?;
        if !self.worker.device().supports(Features::HOST_PROGRESS) {
            return Ok(100 * tick);
        }
        if !self.serving {
            return Ok(tick);
        }
        let start = Instant::now();
        while start.elapsed() < tick {
            (0..4).try_for_each(|_| self.discard_events())?;
        }
        // The peer may share this core.
        thread::yield_now();
        Ok(Duration::ZERO)
    }
}
