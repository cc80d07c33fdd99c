//! An `async` function as a service: each call is a task of the user's tokio runtime.
//!
//! A task runs on tokio's threads, so it may use tokio's timers and I/O, and a slow one holds up no
//! worker.

use pinwise::{Error, Result};
use tokio::runtime::Handle;
use tracing::warn;

use super::{Call, Context, IntoServices, Service, Services};

/// What tokio keeps for a task beside its future, with its alignment to cache lines.
const TASK_BYTES: usize = 384;

#[derive(Clone)]
struct Tasks<F> {
    handler: F,
    runtime: Handle,
}

impl<F, Answering> Service for Tasks<F>
where
    F: FnOnce(Call) -> Answering + Clone + Send + 'static,
    Answering: Future<Output = Result<()>> + Send + 'static,
{
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        let handler = self.handler.clone();
        // The handler is called in the task, as a closure may use tokio before it makes its future.
        // If the runtime has ended the call is dropped, which answers it.
        self.runtime.spawn(async move {
            let peer = call.peer().address();
            let procedure = call.header().procedure;
            if let Err(error) = handler(call).await {
                warn!(%peer, procedure, %error, "a call's handler failed");
            }
        });
    }

    fn may_retire(&self) -> bool {
        true
    }
}

impl<F, Answering> IntoServices<fn(Call) -> Answering> for F
where
    F: FnOnce(Call) -> Answering + Clone + Send + 'static,
    Answering: Future<Output = Result<()>> + Send + 'static,
{
    fn into_services(self) -> Result<Services> {
        let runtime = Handle::try_current().map_err(|_| {
            Error::invalid_input("cannot serve an async function outside a tokio runtime")
                .with_help("start the server from a task, or under `Runtime::enter`")
        })?;
        let tasks = Tasks { handler: self, runtime };
        let call_records = TASK_BYTES + size_of::<(F, Call, Answering)>();
        Ok(Services { call_records, ..Services::per_worker(move || Ok(tasks.clone())) })
    }
}
