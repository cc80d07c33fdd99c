//! `pinwise.mooncake.TransferEngine`: Mooncake's interface over a ticketless engine.
//!
//! The names of the arguments and the return values are Mooncake's. As there, a failure is a
//! number, and its cause goes to the log. Only an argument of the wrong type raises.

mod state;

use std::{
    env,
    sync::{Arc, OnceLock},
    time::Duration,
};

use pinwise::{Error, Result};
use pinwise_transfer::{Network, RawBatch};
use pyo3::prelude::*;

use self::state::{FAILED, Failure, State};
use crate::{
    arguments, blocking, error::exception, handle::Handle, indices::integers, logs,
    request::Direction,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// Mooncake raises a smaller `MC_TRANSFER_TIMEOUT` to this many seconds.
const LEAST_TIMEOUT_SECONDS: u64 = 5;

/// Mooncake's `TransferEngine`, on pinwise.
#[pyclass(frozen, weakref, module = "pinwise.mooncake")]
pub(crate) struct TransferEngine {
    allow: Option<Vec<Network>>,
    memory: Option<u64>,
    timeout: Duration,
    state: OnceLock<Handle<State>>,
}

/// The arguments of a transfer.
struct Call<'a> {
    direction: Direction,
    peer: &'a str,
    /// The local addresses, the remote ones and the lengths.
    lists: [Arc<[u64]>; 3],
    transport_hint: &'a str,
}

impl<'a> Call<'a> {
    fn batch(
        direction: Direction,
        peer: &'a str,
        [local, remote, lengths]: [&Bound<'_, PyAny>; 3],
        transport_hint: &'a str,
    ) -> PyResult<Self> {
        let lists = [
            integers("buffers", local)?,
            integers("peer_buffer_addresses", remote)?,
            integers("lengths", lengths)?,
        ];
        Ok(Self { direction, peer, lists, transport_hint })
    }

    fn one(direction: Direction, peer: &'a str, range: [u64; 3], transport_hint: &'a str) -> Self {
        Self { direction, peer, lists: range.map(|value| [value].into()), transport_hint }
    }
}

/// Logs a failure before the caller sees its number.
fn report<T>(py: Python<'_>, result: Result<T, impl Into<Failure>>) -> PyResult<Result<T, i32>> {
    let Failure { code, error } = match result {
        Ok(value) => return Ok(Ok(value)),
        Err(failure) => failure.into(),
    };
    logs::flushed(
        py,
        || tracing::error!(target: "pinwise_mooncake", help = error.help(), "{error}"),
    )?;
    Ok(Err(code))
}

/// 0, or the failure's number.
fn status(py: Python<'_>, result: Result<(), impl Into<Failure>>) -> PyResult<i32> {
    Ok(report(py, result)?.err().unwrap_or(0))
}

impl TransferEngine {
    fn state(&self) -> Result<&State> {
        let not_yet = || Error::invalid_input("the engine is not initialized");
        self.state.get().ok_or_else(not_yet)?.try_get()
    }

    fn submit(&self, call: &Call<'_>) -> Result<pinwise_transfer::Transfer> {
        let state = self.state()?;
        state.check_transport(call.transport_hint)?;
        let peer = state.resolve(call.peer)?;
        let [local, remote, lengths] = &call.lists;
        let batch = match call.direction {
            Direction::Write => RawBatch::write(peer, local, remote, lengths),
            Direction::Read => RawBatch::read(peer, local, remote, lengths),
        };
        // As in Mooncake, each byte adds a nanosecond.
        let bytes = lengths.iter().copied().fold(0, u64::saturating_add);
        let timeout = self.timeout.saturating_add(Duration::from_nanos(bytes));
        state.engine.submit_raw(batch.timeout(timeout))
    }

    fn run(&self, py: Python<'_>, call: &Call<'_>) -> PyResult<i32> {
        let outcome = blocking::run(py, || self.submit(call))?;
        status(py, outcome.map_err(|error| self.failed(call.peer, error)))
    }

    fn start(&self, py: Python<'_>, call: &Call<'_>) -> PyResult<u64> {
        let id = py.detach(|| Ok(self.state()?.track(call.peer, self.submit(call)?)));
        Ok(report(py, id.map_err(|error| self.failed(call.peer, error)))?.unwrap_or(0))
    }

    fn failed(&self, peer: &str, error: Error) -> Error {
        match self.state() {
            Ok(state) => state.failed(peer, error),
            Err(_) => error,
        }
    }

    fn with_state(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&State) -> Result<(), Failure> + Send,
    ) -> PyResult<i32> {
        status(py, py.detach(|| action(self.state()?)))
    }
}

/// Writes `#[pymethods]` with these methods, and one more for each row of `batches` and `singles`.
macro_rules! methods {
    (
        batches { $(#[doc = $doc:literal] $name:ident: $direction:ident, $run:ident -> $output:ty;)* }
        singles { $(#[doc = $single_doc:literal] $single:ident: $single_direction:ident;)* }
        $($methods:tt)*
    ) => {
        #[pymethods]
        impl TransferEngine {
            $($methods)*

            $(
                #[doc = $doc]
                #[pyo3(signature = (
                    target_hostname, buffers, peer_buffer_addresses, lengths, transport_hint=""
                ))]
                fn $name(
                    &self,
                    target_hostname: &str,
                    buffers: &Bound<'_, PyAny>,
                    peer_buffer_addresses: &Bound<'_, PyAny>,
                    lengths: &Bound<'_, PyAny>,
                    transport_hint: &str,
                ) -> PyResult<$output> {
                    let lists = [buffers, peer_buffer_addresses, lengths];
                    let call = Call::batch(Direction::$direction, target_hostname, lists, transport_hint)?;
                    self.$run(buffers.py(), &call)
                }
            )*

            $(
                #[doc = $single_doc]
                #[pyo3(signature = (
                    target_hostname, buffer, peer_buffer_address, length, transport_hint=""
                ))]
                fn $single(
                    &self,
                    py: Python<'_>,
                    target_hostname: &str,
                    buffer: u64,
                    peer_buffer_address: u64,
                    length: u64,
                    transport_hint: &str,
                ) -> PyResult<i32> {
                    let range = [buffer, peer_buffer_address, length];
                    self.run(py, &Call::one(Direction::$single_direction, target_hostname, range, transport_hint))
                }
            )*
        }
    };
}

methods! {
    batches {
        /// Writes ranges to a peer. Gives 0, or -1 once the transfer has stopped.
        batch_transfer_sync_write: Write, run -> i32;
        /// The same as `batch_transfer_sync_write`, which also takes arrays.
        batch_transfer_sync_write_arrays: Write, run -> i32;
        /// Reads ranges from a peer. Gives 0, or -1 once the transfer has stopped.
        batch_transfer_sync_read: Read, run -> i32;
        /// Starts a write. Gives an id for `transfer_check_status`, or 0 on failure.
        batch_transfer_async_write: Write, start -> u64;
        /// Starts a read. Gives an id for `transfer_check_status`, or 0 on failure.
        batch_transfer_async_read: Read, start -> u64;
    }
    singles {
        /// Writes one range to a peer. Gives 0, or -1 once the transfer has stopped.
        transfer_sync_write: Write;
        /// Reads one range from a peer. Gives 0, or -1 once the transfer has stopped.
        transfer_sync_read: Read;
    }

    #[new]
    #[pyo3(signature = (*, allow=None, memory=None, timeout=None))]
    fn new(
        allow: Option<&Bound<'_, PyAny>>,
        memory: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let allow = match allow {
            Some(_) => Some(arguments::words(allow)?),
            None => variable("PINWISE_ALLOW").map(|text| arguments::split(&text)),
        };
        let timeout = match (timeout, variable("MC_TRANSFER_TIMEOUT")) {
            (Some(_), _) => arguments::seconds("timeout", timeout)?,
            (None, Some(text)) => timeout_from(&text).map_err(exception)?,
            (None, None) => DEFAULT_TIMEOUT,
        };
        Ok(Self {
            allow: allow.as_deref().map(arguments::networks).transpose().map_err(exception)?,
            memory: memory.map(|memory| arguments::size("memory", memory)).transpose()?,
            timeout,
            state: OnceLock::new(),
        })
    }

    /// Opens the cards, and listens on a free port of `local_hostname`. Gives 0 or -1.
    fn initialize(
        this: &Bound<'_, Self>,
        local_hostname: &str,
        metadata_server: &str,
        protocol: &str,
        device_name: Option<&str>,
    ) -> PyResult<i32> {
        let py = this.py();
        let engine = this.get();
        let settings = state::Settings {
            host: local_hostname,
            metadata_server,
            protocol,
            devices: arguments::split(device_name.unwrap_or_default()),
            allow: engine.allow.clone(),
            memory: engine.memory,
        };
        let started = logs::flushed(py, || py.detach(|| State::start(settings)))?;
        let again = |_| Error::invalid_input("the engine is initialized already");
        let stored = started.and_then(|state| engine.state.set(Handle::new(state)).map_err(again));
        py.import("pinwise.mooncake")?.getattr("_engines")?.call_method1("add", (this,))?;
        status(py, stored)
    }

    /// The port that peers name this engine by, or -1 before `initialize`.
    fn get_rpc_port(&self, py: Python<'_>) -> PyResult<i32> {
        Ok(report(py, self.state())?.map_or(FAILED, |state| state.port().into()))
    }

    /// Opens host or GPU memory to the allowed peers. Keep it allocated until it is unregistered.
    #[pyo3(signature = (buffer_addr, capacity, location="*"))]
    fn register_memory(
        &self,
        py: Python<'_>,
        buffer_addr: u64,
        capacity: u64,
        location: &str,
    ) -> PyResult<i32> {
        self.with_state(py, |state| state.register(&[buffer_addr], &[capacity], location))
    }

    /// Registers all of these ranges, or none.
    #[pyo3(signature = (buffer_addresses, capacities, location="*"))]
    fn batch_register_memory(
        &self,
        buffer_addresses: &Bound<'_, PyAny>,
        capacities: &Bound<'_, PyAny>,
        location: &str,
    ) -> PyResult<i32> {
        let addresses = integers("buffer_addresses", buffer_addresses)?;
        let lengths = integers("capacities", capacities)?;
        self.with_state(capacities.py(), |state| state.register(&addresses, &lengths, location))
    }

    /// Takes memory back. Once this returns, no transfer touches it.
    fn unregister_memory(&self, py: Python<'_>, buffer_addr: u64) -> PyResult<i32> {
        self.with_state(py, |state| state.unregister(&[buffer_addr]))
    }

    /// Unregisters each of these.
    fn batch_unregister_memory(&self, buffer_addresses: &Bound<'_, PyAny>) -> PyResult<i32> {
        let addresses = integers("buffer_addresses", buffer_addresses)?;
        self.with_state(buffer_addresses.py(), |state| state.unregister(&addresses))
    }

    /// Gives 0 while the transfer runs. Then it gives 1, or -2 for a timeout, or -1, and forgets it.
    fn transfer_check_status(&self, py: Python<'_>, batch_id: u64) -> PyResult<i32> {
        let is_done = py.detach(|| self.state()?.is_done(batch_id));
        Ok(report(py, is_done)?.map_or_else(|code| code, i32::from))
    }

    /// Gives 0 if the peer answers and admits this host, and otherwise -1.
    fn send_probe(&self, py: Python<'_>, peer_server_name: &str) -> PyResult<i32> {
        let outcome = blocking::run(py, || {
            let state = self.state()?;
            state.engine.probe(state.resolve(peer_server_name)?, self.timeout)
        })?;
        status(py, outcome.map_err(|error| self.failed(peer_server_name, error)))
    }

    /// Ends all transfers, and closes the port. Mooncake has no such method.
    fn close(&self, py: Python<'_>) {
        if let Ok(state) = self.state() {
            py.detach(|| state.engine.close());
        }
    }
}

/// An environment variable that is set to more than blanks.
fn variable(name: &str) -> Option<String> {
    let text = env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(text).filter(|text| !text.is_empty())
}

fn timeout_from(text: &str) -> Result<Duration> {
    let seconds = text.parse::<f64>().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    let refusal = || Error::invalid_input(format!("MC_TRANSFER_TIMEOUT is {text:?}, not seconds"));
    Ok(seconds.ok_or_else(refusal)?.max(Duration::from_secs(LEAST_TIMEOUT_SECONDS)))
}
