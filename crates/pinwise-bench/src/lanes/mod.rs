//! The queue pairs under test, with their memory, shared out among workers.

mod config;
mod memory;

use std::{
    cell::Cell,
    mem,
    net::{IpAddr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use pinwise::{
    Address, Completion, Connection, ConnectionConfig, Error, Event, Exposed, Features, Listener,
    Remote, Request, Result, ServiceType, SharedReceives, Worker,
};

use crate::{
    Bench, Key, Kind,
    control::{Meanwhile, retry},
    layout::Layout,
    opening::Opening,
};

/// One queue pair.
pub(crate) struct Lane {
    pub connection: Connection,
    /// Laid out as [`Layout`] says.
    pub memory: Exposed,
    /// What the peer advertised.
    pub remote: Remote,
    /// Receives that are still posted from the previous size, whose messages were lost.
    pub unused_receives: Cell<u64>,
}

impl Lane {
    /// A slot of what the peer advertised.
    #[inline(always)]
    pub(crate) fn at(&self, offset: usize, len: usize) -> Remote {
        Remote::new(self.remote.address().wrapping_add(offset as u64), self.remote.key(), len)
    }
}

/// One thread's queue pairs.
pub(crate) struct Crew {
    pub worker: Worker,
    pub lanes: Vec<Lane>,
    /// The index of its first queue pair among all.
    pub first: usize,
    pub shared: Option<SharedReceives>,
    /// The first failure while no run watched. A peer that has finished causes one too, so it is
    /// reported only if the control connection fails as well.
    pub failure: Option<Error>,
    configs: Vec<ConnectionConfig>,
}

/// The read by which a sender learns that its messages have arrived, where completions do not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fence {
    /// None is needed, or the peer is stock perftest, which serves no reads in these tests.
    None,
    Empty,
    /// siw answers an empty read wrongly while it is sending.
    Byte,
}

pub(crate) struct Lanes {
    pub crews: Vec<Crew>,
    pub layout: Layout,
    pub fence: Fence,
    /// Whether the peer may be sending, which a device in software serves only while polled.
    pub serving: bool,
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

/// What the connection manager chose must be what was asked for.
fn confirm(flag: &str, asked: Option<u32>, used: Option<u32>) -> Result<()> {
    match asked.zip(used) {
        Some((asked, used)) if asked != used => {
            let message = format!("{flag} is {asked}, but the connection manager chose {used}");
            Err(Error::invalid_input(message).with_help(format!("leave out {flag} or -R")))
        }
        _ => Ok(()),
    }
}

impl Crew {
    fn listen(&mut self, address: SocketAddr, bench: &Bench) -> Result<Listener> {
        match bench.settings.service {
            ServiceType::Datagram => self.worker.listen_datagrams(address),
            _ => self.worker.listen(address),
        }
    }

    fn wait_connected(&mut self) -> Result<()> {
        self.lanes.iter().try_for_each(|lane| self.worker.wait_connected(&lane.connection))
    }

    pub(crate) fn discard_events(&mut self) -> Result<()> {
        while let Some(event) = self.worker.poll()? {
            if let Err(failure) = completion(event) {
                self.failure.get_or_insert(failure);
            }
        }
        Ok(())
    }

    fn key(
        &mut self,
        index: usize,
        bench: &Bench,
        peer: IpAddr,
        at: usize,
        direct: bool,
    ) -> Result<Key> {
        let lane = &self.lanes[index];
        let chosen =
            direct.then(|| self.worker.direct_address(&lane.connection, Some(peer))).transpose()?;
        let info = self.worker.info(&lane.connection)?;
        if bench.settings.connection_manager {
            let gids = [&bench.gid, &info.gid].map(|gid| gid.as_ref().map(|gid| gid.index.into()));
            confirm("-x", gids[0], gids[1])?;
            let mtus = [bench.settings.mtu, info.mtu].map(|mtu| mtu.map(|mtu| mtu.bytes()));
            if !bench.is_iwarp() {
                confirm("-m", mtus[0], mtus[1])?;
            }
        }
        let gid = info.gid.map(|entry| entry.gid);
        let address = chosen.unwrap_or(Address::new(bench.port.lid, gid, info.qp_number, 0));
        let buffer = lane.memory.remote().slice(at..)?;
        Ok(Key {
            lid: address.lid,
            reads: bench.read_depth().into(),
            qp_number: address.qp_number,
            psn: address.psn,
            remote_key: buffer.key(),
            address: buffer.address(),
            gid: address.gid,
        })
    }
}

impl Lanes {
    /// Makes the memory and the queue pairs, which are not connected yet.
    pub(crate) fn new(bench: &Bench, leads: bool, opening: &Opening) -> Result<Self> {
        let settings = &bench.settings;
        let fenced = bench.completes_early() && settings.test.kind == Kind::Bandwidth;
        let fence = match opening.facts.get("device") {
            Some(name)
                if fenced && name == pinwise::Device::SOFT && bench.device.name() == name =>
            {
                Fence::Empty
            }
            _ if fenced && opening.peer.pinwise => Fence::Byte,
            _ => Fence::None,
        };
        let scratch = bench.credit_step().is_some() || fence == Fence::Byte;
        let layout = Layout::new(settings, scratch, opening.page, opening.line);
        let mut memory = memory::memory(bench, layout, fence)?.into_iter();

        let count = settings.queue_pairs as usize;
        let threads = settings.threads as usize;
        let crews = (0..threads).map(|n| {
            let range = n * count / threads..(n + 1) * count / threads;
            let mut worker = Worker::with_vector(&bench.device, settings.vector)?;
            let depth = bench.receives_each() * range.len() as u32;
            let shared = (settings.shared_receives && bench.receives(leads))
                .then(|| worker.create_shared_receives(bench.device.domain(), depth, 1))
                .transpose()?;
            let first = range.start;
            let mut lanes = Vec::new();
            let mut configs = Vec::new();
            for (index, memory) in range.zip(&mut memory) {
                let config = config::config(bench, leads, opening, index);
                let config = shared.iter().fold(config, ConnectionConfig::shared_receives);
                let connection = worker.create(&config)?;
                let remote = Remote::default();
                lanes.push(Lane { connection, memory, remote, unused_receives: Cell::new(0) });
                configs.push(config);
            }
            Ok(Crew { worker, lanes, first, shared, failure: None, configs })
        });
        Ok(Self { crews: crews.collect::<Result<_>>()?, layout, fence, serving: false })
    }

    /// Connects each queue pair in turn through the connection manager.
    pub(crate) fn dial(&mut self, server: SocketAddr, bench: &Bench) -> Result<()> {
        let greets = bench.settings.service == ServiceType::Datagram && bench.sends(false);
        for Crew { worker, lanes, configs, .. } in &mut self.crews {
            for (lane, config) in lanes.iter_mut().zip(configs) {
                let mut used = false;
                // A server closes one listener and opens another, and may not be there yet.
                retry(|| {
                    if mem::replace(&mut used, true) {
                        lane.connection = worker.create(config)?;
                    }
                    worker.connect(&lane.connection, server, &[])?;
                    worker.wait_connected(&lane.connection)
                })?;
                // A stock server that is to send learns the way back from this datagram.
                if greets {
                    let number = worker.info(&lane.connection)?.qp_number;
                    let greeting = Request::send_with_immediate(lane.memory.part(..4)?, number);
                    worker.post(&lane.connection, greeting)?;
                    worker.wait_completion(&lane.connection, bench.settings.patience())?;
                }
            }
        }
        Ok(())
    }

    /// Listens for the first queue pair's request.
    pub(crate) fn listen(&mut self, address: SocketAddr, bench: &Bench) -> Result<Listener> {
        self.crews[0].listen(address, bench)
    }

    /// Accepts a request for each queue pair, or answers it for datagrams. A request belongs to the
    /// worker that heard it, so the workers listen in turn, the first of them on `listener`.
    pub(crate) fn accept(&mut self, listener: Listener, bench: &Bench) -> Result<()> {
        let address = listener.local_addr();
        let mut open = Some(listener);
        let datagrams = bench.settings.service == ServiceType::Datagram;
        for crew in &mut self.crews {
            for index in 0..crew.lanes.len() {
                let listener = open.take().map_or_else(|| crew.listen(address, bench), Ok)?;
                let incoming = crew.worker.wait_incoming(&listener, bench.settings.patience())?;
                open = (index + 1 < crew.lanes.len()).then_some(listener);
                let connection = &crew.lanes[index].connection;
                if datagrams {
                    crew.worker.answer(incoming, connection)
                } else {
                    crew.worker.accept(incoming, connection, &[])
                }?;
            }
            if !datagrams {
                crew.wait_connected()?;
            }
        }
        Ok(())
    }

    /// Connects each queue pair to the one that its key describes.
    pub(crate) fn connect_direct(&mut self, keys: &[Key], opening: &Opening) -> Result<()> {
        for crew in &mut self.crews {
            for (lane, key) in crew.lanes.iter().zip(&keys[crew.first..]) {
                let mut address = Address::new(key.lid, key.gid, key.qp_number, key.psn);
                address.mtu = Some(opening.mtu);
                crew.worker
                    .limit_initiator_depth(&lane.connection, key.reads.clamp(1, 255) as u8)?;
                crew.worker.connect_direct(&lane.connection, &address)?;
            }
        }
        self.crews.iter_mut().try_for_each(Crew::wait_connected)
    }

    /// What the peer must know of each queue pair, for a connection that is `direct` or already made.
    pub(crate) fn keys(&mut self, bench: &Bench, peer: IpAddr, direct: bool) -> Result<Vec<Key>> {
        let credits = bench.credit_step().is_some();
        let advertised = if credits { self.layout.extra() } else { self.layout.target() };
        let keys = self.crews.iter_mut().flat_map(|crew| {
            (0..crew.lanes.len()).map(move |index| crew.key(index, bench, peer, advertised, direct))
        });
        keys.collect()
    }

    /// Notes where each queue pair's requests go.
    pub(crate) fn aim(&mut self, keys: &[Key]) {
        for (lane, key) in self.crews.iter_mut().flat_map(|crew| &mut crew.lanes).zip(keys) {
            lane.remote = Remote::new(key.address, key.remote_key, self.layout.area);
        }
    }
}

/// Completions are discarded, so this must not wait where a message for a receive may come.
impl Meanwhile for Lanes {
    fn tend(&mut self) -> Result<Duration> {
        let tick = Duration::from_millis(1);
        let start = Instant::now();
        self.crews.iter_mut().try_for_each(Crew::discard_events)?;
        if !self.crews[0].worker.device().supports(Features::HOST_PROGRESS) {
            return Ok(100 * tick);
        }
        if !self.serving {
            return Ok(tick);
        }
        while start.elapsed() < tick / 10 {
            self.crews.iter_mut().try_for_each(Crew::discard_events)?;
        }
        // The peer may share this core.
        thread::yield_now();
        Ok(Duration::ZERO)
    }
}
