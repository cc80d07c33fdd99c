//! The ways to give a server its services: one, one for each worker, or an `async` function.
//!
//! Each becomes a factory that the endpoint calls once for every worker that it starts.

use std::fmt;

use pinwise::{Error, Result};

use super::Service;

/// Makes the service of each worker of a [`Server`](crate::Server).
pub struct Services {
    pub(super) make: Box<dyn FnMut() -> Result<Box<dyn Service>> + Send>,
    /// There is only one, so the server has one worker.
    pub(super) is_single: bool,
    /// What each call in progress keeps on the heap.
    pub(super) call_records: usize,
}

impl Services {
    /// A service for each worker. `make` is called as load makes the server start another, and an error
    /// means that it does not. What the services share, they hold in an `Arc`.
    ///
    /// ```
    /// use pinwise_rpc::{Call, Context, Refusal, Server, ServerConfig, Service, Services};
    ///
    /// struct Nothing;
    ///
    /// impl Service for Nothing {
    ///     fn call(&mut self, _: &mut Context<'_>, call: Call) {
    ///         call.refuse(Refusal::Program);
    ///     }
    /// }
    ///
    /// let device = pinwise::Device::open("soft")?;
    /// let services = Services::per_worker(|| Ok(Nothing));
    /// let server = Server::start(&device, "127.0.0.1:0", ServerConfig::new(), services)?;
    /// # Ok::<(), pinwise::Error>(())
    /// ```
    pub fn per_worker<S: Service>(mut make: impl FnMut() -> Result<S> + Send + 'static) -> Self {
        let make = move || Ok(Box::new(make()?) as Box<dyn Service>);
        Self { make: Box::new(make), is_single: false, call_records: 0 }
    }
}

impl fmt::Debug for Services {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Services").field("is_single", &self.is_single).finish_non_exhaustive()
    }
}

/// What [`Server::start`](crate::Server::start) can serve. `Kind` only keeps the three apart, and is
/// inferred.
///
/// | Give it | Workers | Calls run |
/// |---|---|---|
/// | A [`Service`] | One | On that worker |
/// | [`Services::per_worker`] | As load needs them | On their connection's worker |
/// | An `async fn(Call) -> Result<()>`, or such a closure | As load needs them | Each as a task of the tokio runtime that the server is started in |
///
/// An `async` closure is cloned for each call, so it holds what it shares in an `Arc`. The clients'
/// credits bound its tasks, and the budget is charged for them. If a task fails or panics before it
/// has answered, that call gets [`Refusal::System`](crate::Refusal::System). A task is not cancelled
/// when its caller [goes](crate::Peer::gone).
///
/// ```
/// use pinwise_rpc::{Call, Encode, Server, ServerConfig};
///
/// async fn double(call: Call) -> pinwise::Result<()> {
///     let mut results = call.results();
///     results.u64(2 * u64::from(call.args().u32()?));
///     call.reply(results)
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> pinwise::Result<()> {
/// let device = pinwise::Device::open("soft")?;
/// let server = Server::start(&device, "127.0.0.1:0", ServerConfig::new(), double)?;
/// # Ok(()) }
/// ```
pub trait IntoServices<Kind> {
    /// It runs on the thread that starts the server.
    fn into_services(self) -> Result<Services>;
}

impl IntoServices<Services> for Services {
    fn into_services(self) -> Result<Services> {
        Ok(self)
    }
}

impl<S: Service> IntoServices<()> for S {
    fn into_services(self) -> Result<Services> {
        let mut service = Some(self);
        let taken = || Error::invalid_input("a single service cannot run on a second worker");
        let services = Services::per_worker(move || service.take().ok_or_else(taken));
        Ok(Services { is_single: true, ..services })
    }
}
