//! The queue pairs under test, with their MRs, shared out among one worker (CQ) for each measuring
//! thread.
//!
//! This module creates and connects them on the caller's thread. While a size runs, each worker is
//! lent to its measuring thread.

mod config;
mod fence;
mod memory;
mod needs;

use std::{
    cell::Cell,
    mem,
    net::{IpAddr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

pub(crate) use fence::Fence;
pub(crate) use needs::Needs;
use pinwise::{
    Address, Completion, Connection, ConnectionConfig, Device, Error, Event, Exposed, Features,
    GidEntry, Incoming, Listener, Mtu, Remote, Request, Result, ServiceType, SharedReceives,
    Worker,
};

use crate::{
    Bench, Key, Kind,
    control::{Background, retry},
    handshake::Handshake,
    layout::Layout,
};

/// One queue pair under test.
pub(crate) struct TestQp {
    pub connection: Connection,
    /// Laid out as [`Layout`] says.
    pub memory: Exposed,
    /// What the peer advertised.
    pub remote: Remote,
    /// Receives that are still posted from the previous size, whose messages were lost.
    pub unused_receives: Cell<u64>,
}

impl TestQp {
    /// A slot of what the peer advertised.
    #[inline(always)]
    pub(crate) fn at(&self, offset: usize, len: usize) -> Remote {
        Remote::new(self.remote.address().wrapping_add(offset as u64), self.remote.key(), len)
    }
}

/// One worker, and the queue pairs that its thread drives.
pub(crate) struct WorkerQps {
    pub worker: Worker,
    pub qps: Vec<TestQp>,
    /// The index of its first queue pair among all.
    pub first: usize,
    pub shared: Option<SharedReceives>,
    /// The first failure while no run watched. A peer that has finished causes one too, so it is
    /// reported only if the control connection fails as well.
    pub failure: Option<Error>,
    /// Kept for `dial`, as a queue pair whose connect failed is replaced.
    configs: Vec<ConnectionConfig>,
}

/// All of this end's queue pairs under test.
pub(crate) struct TestQps {
    pub workers: Vec<WorkerQps>,
    pub layout: Layout,
    pub fence: Fence,
    pub huge_page_size: Option<usize>,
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

impl WorkerQps {
    fn listen(&mut self, address: SocketAddr, bench: &Bench) -> Result<Listener> {
        match bench.settings.service {
            ServiceType::Datagram => self.worker.listen_datagrams(address),
            _ => self.worker.listen(address),
        }
    }

    /// Waits for a request to connect. A server that stays up rejects those of strangers.
    fn wait_admitted(&mut self, listener: &Listener, bench: &Bench) -> Result<Incoming> {
        let deadline = Instant::now() + bench.settings.connect_timeout();
        let mut stranger = None;
        loop {
            bench.monitor.check()?;
            let left = deadline.saturating_duration_since(Instant::now());
            let incoming = match self.worker.wait_incoming(listener, left) {
                Ok(incoming) => incoming,
                Err(error) => return Err(stranger.unwrap_or(error)),
            };
            let peer = incoming.peer_addr().ip();
            match bench.confinement.as_ref().map_or(Ok(()), |it| it.check(peer)) {
                Ok(()) => return Ok(incoming),
                Err(error) if left.is_zero() => return Err(error),
                Err(error) => stranger = Some(error),
            }
        }
    }

    fn wait_connected(&mut self) -> Result<()> {
        self.qps.iter().try_for_each(|qp| self.worker.wait_connected(&qp.connection))
    }

    /// Polls until the worker is idle, and keeps only the first failure.
    pub(crate) fn discard_events(&mut self) -> Result<()> {
        while let Some(event) = self.worker.poll()? {
            if let Err(failure) = completion(event) {
                self.failure.get_or_insert(failure);
            }
        }
        Ok(())
    }

    /// What the peer must know of one queue pair. Its requests are to reach the memory from `at` on.
    fn key(
        &mut self,
        index: usize,
        bench: &Bench,
        peer: IpAddr,
        at: usize,
        direct: bool,
    ) -> Result<Key> {
        let qp = &self.qps[index];
        let on = bench.port_of(self.first + index);
        let chosen =
            direct.then(|| self.worker.direct_address(&qp.connection, Some(peer))).transpose()?;
        let info = self.worker.info(&qp.connection)?;
        if bench.settings.connection_manager && !bench.settings.options.like_perftest {
            let index_of = |gid: &Option<GidEntry>| gid.as_ref().map(|gid| gid.index.into());
            confirm("-x", index_of(&on.gid), index_of(&info.gid))?;
            if !bench.is_iwarp() {
                confirm("-m", bench.settings.mtu.map(Mtu::bytes), info.mtu.map(Mtu::bytes))?;
            }
        }
        let gid = info.gid.map(|entry| entry.gid);
        let address = chosen.unwrap_or(Address::new(on.port.lid, gid, info.qp_number, 0));
        let buffer = qp.memory.remote().slice(at..)?;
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

/// How arrivals are proven, and the memory of one queue pair, which has room for that.
fn shape(bench: &Bench, handshake: &Handshake) -> (Fence, Layout) {
    let settings = &bench.settings;
    let fenced = bench.completes_early() && settings.test.kind == Kind::Bandwidth;
    let fence = match handshake.stated.get("device") {
        Some(name)
            if fenced
                && [Device::SOFT, Device::SHM].contains(&name)
                && bench.device.name() == name =>
        {
            Fence::Empty
        }
        _ if fenced && handshake.peer.pinwise => Fence::Byte,
        _ => Fence::None,
    };
    let scratch = bench.credit_step().is_some() || fence == Fence::Byte;
    (fence, Layout::new(settings, scratch, handshake.page, handshake.line))
}

impl TestQps {
    /// Makes the memory and the queue pairs, which are not connected yet.
    pub(crate) fn new(bench: &Bench, leads: bool, handshake: &Handshake) -> Result<Self> {
        let settings = &bench.settings;
        let (fence, layout) = shape(bench, handshake);
        let (memory, huge_page_size) = memory::memory(bench, layout, fence)?;
        let mut memory = memory.into_iter();

        let count = settings.queue_pairs as usize;
        let threads = settings.threads as usize;
        let workers = (0..threads).map(|n| {
            let range = n * count / threads..(n + 1) * count / threads;
            let mut worker = Worker::with_vector(&bench.device, settings.vector)?;
            let depth = bench.receives_each() * range.len() as u32;
            let shared = (settings.shared_receives && bench.receives(leads))
                .then(|| worker.create_shared_receives(&bench.domain, depth, 1))
                .transpose()?;
            let first = range.start;
            let mut qps = Vec::new();
            let mut configs = Vec::new();
            for (index, memory) in range.zip(&mut memory) {
                let mut config = config::config(bench, leads, handshake, index);
                if let Some(shared) = &shared {
                    config = config.shared_receives(shared);
                }
                let connection = worker.create(&config)?;
                let remote = Remote::default();
                qps.push(TestQp { connection, memory, remote, unused_receives: Cell::new(0) });
                configs.push(config);
            }
            Ok(WorkerQps { worker, qps, first, shared, failure: None, configs })
        });
        Ok(Self {
            workers: workers.collect::<Result<_>>()?,
            layout,
            fence,
            huge_page_size,
            serving: false,
        })
    }

    /// Connects each queue pair in turn through the connection manager.
    pub(crate) fn dial(&mut self, server: SocketAddr, bench: &Bench) -> Result<()> {
        let greets = bench.settings.service == ServiceType::Datagram && bench.sends(false);
        for WorkerQps { worker, qps, configs, .. } in &mut self.workers {
            for (qp, config) in qps.iter_mut().zip(configs) {
                let mut used = false;
                // A server closes one listener and opens another, and may not be there yet.
                retry(|| {
                    if mem::replace(&mut used, true) {
                        qp.connection = worker.create(config)?;
                    }
                    worker.connect(&qp.connection, server, &[])?;
                    worker.wait_connected(&qp.connection)
                })?;
                // A stock server that is to send learns the way back from this datagram.
                if greets {
                    let number = worker.info(&qp.connection)?.qp_number;
                    let greeting = Request::send_with_immediate(qp.memory.part(..4)?, number);
                    worker.post(&qp.connection, greeting)?;
                    worker.wait_completion(&qp.connection, bench.settings.peer_timeout())?;
                }
            }
        }
        Ok(())
    }

    /// Listens for the first queue pair's request.
    pub(crate) fn listen(&mut self, address: SocketAddr, bench: &Bench) -> Result<Listener> {
        self.workers[0].listen(address, bench)
    }

    /// Accepts a request for each queue pair, or answers it for datagrams. The workers listen in turn,
    /// the first of them on `listener`, so that each is polled while its connections come up.
    pub(crate) fn accept(&mut self, listener: Listener, bench: &Bench) -> Result<()> {
        let address = listener.local_addr();
        let mut open = Some(listener);
        let datagrams = bench.settings.service == ServiceType::Datagram;
        for group in &mut self.workers {
            for index in 0..group.qps.len() {
                let listener = open.take().map_or_else(|| group.listen(address, bench), Ok)?;
                let incoming = group.wait_admitted(&listener, bench)?;
                open = (index + 1 < group.qps.len()).then_some(listener);
                let connection = &group.qps[index].connection;
                if datagrams {
                    group.worker.answer(incoming, connection)
                } else {
                    group.worker.accept(incoming, connection, &[])
                }?;
            }
            if !datagrams {
                group.wait_connected()?;
            }
        }
        Ok(())
    }

    /// Connects each queue pair to the one that its key describes.
    pub(crate) fn connect_direct(&mut self, keys: &[Key], handshake: &Handshake) -> Result<()> {
        for group in &mut self.workers {
            for (qp, key) in group.qps.iter().zip(&keys[group.first..]) {
                let mut address = Address::new(key.lid, key.gid, key.qp_number, key.psn);
                address.mtu = Some(handshake.mtu);
                group
                    .worker
                    .limit_initiator_depth(&qp.connection, key.reads.clamp(1, 255) as u8)?;
                group.worker.connect_direct(&qp.connection, &address)?;
            }
        }
        self.workers.iter_mut().try_for_each(WorkerQps::wait_connected)
    }

    /// What the peer must know of each queue pair, for a connection that is `direct` or already made.
    pub(crate) fn keys(&mut self, bench: &Bench, peer: IpAddr, direct: bool) -> Result<Vec<Key>> {
        // The only requests of a receiver are its credits, which go to the extra area.
        let credits = bench.credit_step().is_some();
        let advertised = if credits { self.layout.extra() } else { self.layout.target() };
        let keys = self.workers.iter_mut().flat_map(|group| {
            (0..group.qps.len()).map(move |index| group.key(index, bench, peer, advertised, direct))
        });
        keys.collect()
    }

    /// Notes where each queue pair's requests go.
    pub(crate) fn set_remotes(&mut self, keys: &[Key]) {
        for (qp, key) in self.workers.iter_mut().flat_map(|group| &mut group.qps).zip(keys) {
            qp.remote = Remote::new(key.address, key.remote_key, self.layout.area);
        }
    }
}

/// Completions are discarded, so this must not wait where a message for a receive may come.
impl Background for TestQps {
    fn progress(&mut self) -> Result<Duration> {
        let tick = Duration::from_millis(1);
        let start = Instant::now();
        self.workers.iter_mut().try_for_each(WorkerQps::discard_events)?;
        // A card serves the peer by itself. A device in software does so only while it is polled.
        if !self.workers[0].worker.device().supports(Features::HOST_PROGRESS) {
            return Ok(100 * tick);
        }
        if !self.serving {
            return Ok(tick);
        }
        while start.elapsed() < tick / 10 {
            self.workers.iter_mut().try_for_each(WorkerQps::discard_events)?;
        }
        // The peer may share this core.
        thread::yield_now();
        Ok(Duration::ZERO)
    }
}
