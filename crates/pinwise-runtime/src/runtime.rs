//! Starting handlers, and waiting for their end.
//!
//! A runtime decides which loop a handler joins. The loops themselves are in `event_loop`, and a
//! server's workers in `server`.

use std::{fmt, sync::Arc, time::Duration};

use pinwise::{Device, Error, Result, ToSocketAddrs, Unreturned};

use crate::{
    Context, Endpoint, Handle, Handler, RuntimeConfig, Stopper, Workers, block,
    context::State,
    event_loop::{self, EventLoop, current},
    executor::Executor,
    hosted::{Commands, Hosted},
    inbox::{Bell, Inbox},
    queue::Queue,
    server,
};

/// The [`Handler`]s of one server or client, on the cards of an [`Endpoint`].
///
/// | To run | Call |
/// |---|---|
/// | One handler on a thread of its own | [`spawn`](Self::spawn) |
/// | A server, on as many threads as its load needs | [`serve`](Self::serve) |
/// | A client, on a thread that it shares with the endpoint's other clients | [`spawn_shared`](Self::spawn_shared) |
///
/// They end together: by a shutdown, or when one of them fails. Other runtimes on the same threads
/// carry on. Dropping the runtime ends its handlers without waiting for work in flight.
pub struct Runtime {
    launcher: Launcher,
    /// Threads that it has started, not counting a server's later ones.
    started: usize,
}

/// What every handler of a runtime is started with.
#[derive(Clone)]
pub(crate) struct Launcher {
    pub(crate) endpoint: Endpoint,
    pub(crate) config: Arc<RuntimeConfig>,
    pub(crate) stopper: Stopper,
}

impl Runtime {
    /// A runtime with no handlers yet. Their workers are charged to the endpoint's owner, whose
    /// budget they [maintain](pinwise::Budget::maintain).
    pub fn new(endpoint: impl Into<Endpoint>, config: RuntimeConfig) -> Self {
        let launcher = Launcher {
            endpoint: endpoint.into(),
            config: Arc::new(config),
            stopper: Stopper::new(),
        };
        Self { launcher, started: 0 }
    }

    /// Adds a handler with a thread and a worker of its own, on the best card's next completion vector
    /// and the next of the [cores](RuntimeConfig::cores). `start` runs on this thread: it listens or
    /// connects, and makes the handler.
    pub fn spawn<H: Handler>(
        &mut self,
        start: impl FnOnce(&mut Context<'_>) -> Result<H>,
    ) -> Result<Handle<H::Command>> {
        let device = self.launcher.endpoint.device()?;
        let handle = self.launcher.spawn(self.started, &device, start)?;
        self.started += 1;
        Ok(handle)
    }

    /// Adds a handler on `device`, to one of the threads that the endpoint's clients share. There are
    /// at most [`workers`](RuntimeConfig::workers) of those, and the last handler to leave one ends
    /// it. Handlers on a thread that have the same card and owner also share a worker, with its CQs.
    ///
    /// It does not wait. `start` runs on that thread, and if it fails, so does every call on the
    /// handle. Such a handler must never block, and must make its connections with
    /// [`Context::create`].
    pub fn spawn_shared<H: Handler>(
        &mut self,
        device: &Device,
        start: impl FnOnce(&mut Context<'_>) -> Result<H> + Send + 'static,
    ) -> Result<Handle<H::Command>> {
        let launcher = &self.launcher;
        launcher.config.check()?;
        let place = event_loop::join_shared(launcher)?;
        let handle = launcher.handle(place.bell());
        let state = State::new(launcher, &handle.inbox, 0);
        let hosted = Hosted::new(state);
        let commands = Commands::of(&handle);
        let device = device.clone();
        place.send(
            hosted,
            Box::new(move |hosted, workers| hosted.start(workers, &device, commands, start)),
        );
        Ok(handle)
    }

    /// Listens on each of `addresses`, on every card, and serves them with up to
    /// [`workers`](RuntimeConfig::workers) threads.
    ///
    /// `make` makes each thread's handler. It runs here for the first, and on the first's thread when
    /// connections call for another. If it fails there, the running workers take the connection.
    pub fn serve<H: Handler>(
        &mut self,
        addresses: impl ToSocketAddrs,
        make: impl FnMut(&mut Context<'_>) -> Result<H> + Send + 'static,
    ) -> Result<Workers<H::Command>> {
        let workers = server::start(&self.launcher, self.started, addresses, make)?;
        self.started += 1;
        Ok(workers)
    }

    /// The endpoint that it runs on.
    pub fn endpoint(&self) -> &Endpoint {
        &self.launcher.endpoint
    }

    /// What shuts it down from another thread, such as one that waits for signals.
    pub fn stopper(&self) -> &Stopper {
        &self.launcher.stopper
    }

    /// [Stops](Stopper::stop) the handlers and [waits](Self::join) for them.
    pub fn shutdown(self, timeout: Duration) -> Result<Vec<Unreturned>> {
        self.stopper().stop(timeout);
        self.join()
    }

    /// As [`shutdown`](Self::shutdown), under any executor.
    pub async fn shutdown_async(self, timeout: Duration) -> Result<Vec<Unreturned>> {
        self.stopper().stop(timeout);
        self.join_async().await
    }

    /// Waits until the handlers have ended. It returns the first failure, or else the loans that were
    /// still open at the shutdown's deadline.
    pub fn join(self) -> Result<Vec<Unreturned>> {
        // A handler may own its runtime, and its thread cannot wait for itself.
        if self.stopper().runs_here() {
            return self.stopper().failure().map_or(Ok(Vec::new()), Err);
        }
        block(self.join_async())
    }

    /// As [`join`](Self::join), under any executor.
    pub async fn join_async(self) -> Result<Vec<Unreturned>> {
        if self.stopper().running() > 0 {
            Executor::of(self.endpoint()).check_wait()?;
        }
        self.stopper().wait_until_ended().await;
        self.stopper().outcome()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let stopper = self.stopper();
        stopper.stop(Duration::ZERO);
        // A loop must not wait for one, which may be itself or be waiting for it. And a loop that is a
        // task may need this very thread.
        if !current::is_loop() && self.endpoint().has_threads() {
            let _ = block(async {
                stopper.wait_until_ended().await;
                stopper.outcome()
            });
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime")
            .field("endpoint", self.endpoint())
            .field("handlers", &self.stopper().running())
            .finish()
    }
}

impl Launcher {
    fn handle<C>(&self, bell: &Arc<Bell>) -> Handle<C> {
        let inbox = Inbox::new(bell, Executor::of(&self.endpoint));
        Handle { queue: Arc::new(Queue::new(self.config.max_commands)), inbox, replies_stay: false }
    }

    /// Starts a handler on a loop of its own, which is the runtime's `index`th.
    pub(crate) fn spawn<H: Handler>(
        &self,
        index: usize,
        device: &Device,
        start: impl FnOnce(&mut Context<'_>) -> Result<H>,
    ) -> Result<Handle<H::Command>> {
        self.config.check()?;
        let mut event_loop = EventLoop::new(self, index, false)?;
        let handle = self.handle(event_loop.bell());
        let hosted = Hosted::new(State::new(self, &handle.inbox, index));
        let commands = Commands::of(&handle);
        event_loop
            .host(hosted, |hosted, workers| hosted.start(workers, device, commands, start))?;
        event_loop.launch(self, index)?;
        Ok(handle)
    }
}

/// The error of a panic in a handler, or in what starts one.
pub(crate) fn panicked(payload: &(dyn std::any::Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(pinwise::ErrorKind::System, format!("a worker's handler panicked: {text}"))
}
