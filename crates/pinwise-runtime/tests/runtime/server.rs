//! A service that checks what it is sent, and that tests can reach into.

use std::{
    collections::HashMap,
    io::{self, Write},
    net::SocketAddr,
    sync::{Arc, LazyLock},
    thread,
    time::Instant,
};

use pinwise::{
    Budget, Completion, ConnectionConfig, ConnectionId, Device, Error, ErrorKind, Features,
    Incoming, Loan, Operation, Pool, Request, Result,
};
use pinwise_runtime::{
    Context, Handle, Handler, Kept, Message, Ready, ReceiveConfig, ReceiveStats, Receives, Runtime,
    RuntimeConfig,
};
pub(crate) use pinwise_testing::{PATIENCE, any_port, until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The credits that the service asks for on each connection, and a client's messages in flight.
pub(crate) const WINDOW: u32 = 8;

/// A message's first byte.
pub(crate) const CHECK: u8 = 0;
pub(crate) const KEEP: u8 = 1;
pub(crate) const DETACH: u8 = 2;
pub(crate) const SILENT: u8 = 3;
pub(crate) const REVOKE: u8 = 4;

pub(crate) fn device() -> Device {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    pinwise_testing::device()
}

/// Whether the device must have credits, and so the test is skipped, which it says.
pub(crate) fn cannot_oversubscribe() -> bool {
    let device = device();
    let test = thread::current().name().unwrap().to_owned();
    if device.supports(Features::RNR_RETRY) {
        return false;
    }
    let config = ReceiveConfig::new(device.domain(), &Pool::new(device.domain()).unwrap(), 64);
    let refused = Runtime::new(&device, RuntimeConfig::new())
        .spawn(|cx| cx.create_receives(&config).map(|_| Service::default()));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    // Past the harness's capture.
    let line = format!("\nskipped {test}: the device lacks RNR_RETRY\n");
    io::stderr().write_all(line.as_bytes()).unwrap();
    true
}

/// A kind, a seed, and bytes that follow from the seed.
pub(crate) fn message(kind: u8, seed: u32, len: usize) -> Vec<u8> {
    // Of a prime length, and copied in runs, which is quick even unoptimised.
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(1);
        (0..65_521).map(|_| random.u8(..)).collect()
    });
    let mut bytes = [&[kind], &seed.to_le_bytes()[..]].concat();
    let mut run = &NOISE[(seed as usize * 13 + len) % NOISE.len()..];
    while bytes.len() < len {
        bytes.extend_from_slice(&run[..run.len().min(len - bytes.len())]);
        run = &NOISE;
    }
    bytes
}

pub(crate) fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..][..4].try_into().unwrap())
}

pub(crate) fn is_whole(bytes: &[u8]) -> bool {
    bytes == message(bytes[0], word(bytes, 1), bytes.len())
}

pub(crate) fn config() -> ConnectionConfig {
    ConnectionConfig::new().send_depth(3 * WINDOW).connect_timeout(PATIENCE).peer_timeout(PATIENCE)
}

#[derive(Debug, PartialEq)]
pub(crate) enum Seen {
    Timer(u64),
    Wake(u64),
    Ready(u64, Ready),
    Revoked,
    Shutdown,
}

/// It answers a message with three words: the seed, whether all went well, and how many messages the
/// peer may have sent in all. The acceptance has the last of those, and an answer with no seed is news
/// of a credit.
#[derive(Default)]
pub(crate) struct Service {
    pub(crate) receives: Option<Receives>,
    pub(crate) credits: bool,
    pub(crate) received: HashMap<ConnectionId, u32>,
    pub(crate) kept: Vec<Kept>,
    pub(crate) loans: Vec<Loan>,
    pub(crate) closed: Vec<Error>,
    pub(crate) seen: Vec<Seen>,
    pub(crate) long_handshakes: bool,
    pub(crate) paused: bool,
    pub(crate) busy: bool,
    pub(crate) turns: u64,
    pub(crate) may_retire: bool,
    /// A peer that "needs room" is refused while this has another reference.
    pub(crate) room: Option<Arc<()>>,
    pub(crate) held_until_closed: Option<Arc<()>>,
}

impl Service {
    fn limit(&self, cx: &mut Context, id: ConnectionId) -> Result<u32> {
        let received = self.received.get(&id).copied().unwrap_or(0);
        Ok(if self.credits { received + cx.grant(id, WINDOW)? } else { u32::MAX })
    }

    fn answer(&self, cx: &mut Context, id: ConnectionId, seed: u32, good: bool) -> Result<()> {
        let answer = [seed, good.into(), self.limit(cx, id)?].map(u32::to_le_bytes).concat();
        Ok(cx.worker().post(id, Request::send(&answer[..]))?)
    }
}

pub(crate) type Job = Box<dyn FnOnce(&mut Service, &mut Context) + Send>;

impl Handler for Service {
    type Command = Job;

    fn has_long_handshakes(&self) -> bool {
        self.long_handshakes
    }

    fn affinity(&self, incoming: &Incoming) -> Option<u128> {
        incoming.data().strip_prefix(b"key")?.first().map(|&key| key.into())
    }

    fn may_retire(&self) -> bool {
        self.may_retire
    }

    fn handle_incoming(&mut self, cx: &mut Context, incoming: Incoming) -> Result<()> {
        let is_full = self.room.as_ref().is_some_and(|room| Arc::strong_count(room) > 1);
        if is_full && incoming.data().get(5..15) == Some(b"needs room") {
            return cx.refuse(incoming, Error::new(ErrorKind::OverBudget, "no room"), &[]);
        }
        if incoming.data().starts_with(b"knock") {
            return cx.reject(incoming, b"not today");
        }
        let id = cx.create(&config(), self.receives.as_ref())?;
        if incoming.data().starts_with(b"fail") {
            return Err(Error::protocol("asked to fail"));
        }
        let limit = self.limit(cx, id)?;
        cx.accept(incoming, id, &limit.to_le_bytes());
        Ok(())
    }

    fn handle_connected(&mut self, _: &mut Context, id: ConnectionId) -> Result<()> {
        self.received.insert(id, 0);
        Ok(())
    }

    fn handle_message(&mut self, cx: &mut Context, message: &mut Message) -> Result<()> {
        let id = message.connection();
        let seed = word(message, 1);
        let whole = is_whole(message);
        *self.received.get_mut(&id).unwrap() += 1;
        cx.finish_handshake(id);
        let done = match message[0] {
            KEEP => cx.keep(message).map(|kept| self.kept.push(kept)).is_ok(),
            DETACH => {
                is_whole(&cx.detach(message)?) && message.is_empty() && cx.keep(message).is_err()
            }
            SILENT => return Ok(()),
            REVOKE => return cx.worker().revoke(self.loans.pop().unwrap(), 0),
            _ => true,
        };
        self.answer(cx, id, seed, whole && done)
    }

    fn handle_credit(&mut self, cx: &mut Context, id: ConnectionId) -> Result<()> {
        self.answer(cx, id, u32::MAX, true)
    }

    fn handle_completion(&mut self, _: &mut Context, done: Completion) -> Result<()> {
        if done.operation() == Operation::Revoke {
            done.into_buffer().unwrap();
            self.seen.push(Seen::Revoked);
        }
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context, id: ConnectionId, cause: Error) {
        for loan in self.loans.extract_if(.., |loan| loan.connection() == id) {
            cx.worker().revoke(loan, 0).unwrap();
        }
        self.received.remove(&id);
        self.held_until_closed = None;
        self.closed.push(cause);
    }

    fn handle_timer(&mut self, _: &mut Context, token: u64) -> Result<()> {
        self.seen.push(Seen::Timer(token));
        Ok(())
    }

    fn handle_wake(&mut self, _: &mut Context, token: u64) -> Result<()> {
        self.paused = false;
        self.busy = false;
        self.seen.push(Seen::Wake(token));
        Ok(())
    }

    fn handle_ready(&mut self, _: &mut Context, token: u64, ready: Ready) -> Result<()> {
        if self.seen.last() != Some(&Seen::Ready(token, ready)) {
            self.seen.push(Seen::Ready(token, ready));
        }
        Ok(())
    }

    fn handle_command(&mut self, cx: &mut Context, job: Job) -> Result<()> {
        job(self, cx);
        Ok(())
    }

    fn wants_commands(&self) -> bool {
        !self.paused
    }

    fn handle_turn_end(&mut self, _: &mut Context) -> Result<()> {
        self.turns += 1;
        Ok(())
    }

    fn handle_shutdown(&mut self, _: &mut Context, _: Instant) -> Result<()> {
        self.seen.push(Seen::Shutdown);
        Ok(())
    }

    fn is_drained(&self) -> bool {
        !self.busy
    }
}

pub(crate) fn try_ask<T: Send + 'static>(
    handle: &Handle<Job>,
    job: impl FnOnce(&mut Service, &mut Context) -> T + Send + 'static,
) -> Result<T> {
    handle.call(PATIENCE, |reply| Box::new(|service, cx| reply.send(Ok(job(service, cx)))))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mode {
    pub(crate) credits: bool,
    pub(crate) shared: bool,
}

pub(crate) struct Server {
    pub(crate) runtime: Runtime,
    pub(crate) handle: Handle<Job>,
    pub(crate) address: SocketAddr,
    pub(crate) budget: Budget,
    pub(crate) pool: Pool,
}

impl Server {
    /// One that works on every device.
    pub(crate) fn plain(config: RuntimeConfig) -> Self {
        Self::on(&device(), config)
    }

    pub(crate) fn on(device: &Device, config: RuntimeConfig) -> Self {
        Self::start(device, config, Mode { credits: true, shared: true }, 1024, |receives| receives)
    }

    pub(crate) fn with(
        mode: Mode,
        size: usize,
        tune: impl FnOnce(ReceiveConfig) -> ReceiveConfig,
    ) -> Self {
        Self::start(&device(), RuntimeConfig::new(), mode, size, tune)
    }

    pub(crate) fn start(
        device: &Device,
        config: RuntimeConfig,
        Mode { credits, shared }: Mode,
        size: usize,
        tune: impl FnOnce(ReceiveConfig) -> ReceiveConfig,
    ) -> Self {
        let budget = Budget::new(256 << 20);
        let mut address = any_port();
        let device = device.charged_to(&budget.owner("server"));
        let pool = Pool::new(device.domain()).unwrap();
        let receives = ReceiveConfig::new(device.domain(), &pool, size).shared_queue(shared);
        let receives = tune(if credits { receives.credits(1) } else { receives });
        let mut runtime = Runtime::new(&device, config);
        let handle = runtime.spawn(|cx| {
            address = cx.listen(address)?;
            Ok(Service {
                receives: Some(cx.create_receives(&receives)?),
                credits,
                ..Service::default()
            })
        });
        Self { runtime, handle: handle.unwrap(), address, budget, pool }
    }

    pub(crate) fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Service, &mut Context) -> T + Send + 'static,
    ) -> T {
        try_ask(&self.handle, job).unwrap()
    }

    pub(crate) fn stats(&self) -> ReceiveStats {
        self.ask(|service, cx| cx.receive_stats(service.receives.as_ref().unwrap()).unwrap())
    }

    /// Takes all of the budget that is left, and all that the pool has idle.
    pub(crate) fn exhaust(&self, size: usize) -> impl Sized + use<> {
        let hog = self.budget.owner("hog");
        let charges: Vec<_> = (0..29).rev().filter_map(|bit| hog.charge(1 << bit).ok()).collect();
        let buffers: Vec<_> = std::iter::from_fn(|| self.pool.take(size).ok()).collect();
        (charges, buffers)
    }
}
