//! `pinwise.Engine`: the cards, the thread that serves peers, and the calls that start transfers.

use pinwise::{Budget, Result};
use pinwise_transfer::{Config, Endpoint};
use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    arguments,
    error::{exception, invalid},
    handle::Handle,
    logs,
    region::Region,
    request::{Direction, Request},
    transfer::Transfer,
};

/// The cards of these names, or all, under a budget of `memory` bytes or the process's.
pub(crate) fn endpoint(devices: &[String], memory: Option<u64>) -> Result<Endpoint> {
    let endpoint = Endpoint::open(devices)?;
    let Some(bytes) = memory else { return Ok(endpoint) };
    let budget = Budget::new(bytes.try_into().unwrap_or(usize::MAX));
    Ok(endpoint.charged_to(&budget.owner("transfer")))
}

/// Registers memory, serves its leases, and reads and writes those of peers.
#[pyclass(frozen, module = "pinwise")]
pub(crate) struct Engine(pub Handle<pinwise_transfer::Engine>);

/// Writes `#[pymethods]` with these methods, and one more for each row of `transfers`. Those take
/// the same arguments, and differ in their direction and in how they run the batch.
macro_rules! methods {
    (
        transfers { $(#[doc = $doc:literal] $name:ident: $direction:ident, $run:ident -> $output:ty;)* }
        $($methods:tt)*
    ) => {
        #[pymethods]
        impl Engine {
            $($methods)*

            $(
                #[doc = $doc]
                #[pyo3(
                    signature = (
                        ticket, region, pages=None, *,
                        page_bytes=None, at=None, notice=Some(&b""[..]), timeout=30.0
                    ),
                    text_signature = "($self, ticket, region, pages=None, *, \
                        page_bytes=None, at=None, notice=b'', timeout=30.0)"
                )]
                #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
                fn $name<'py>(
                    this: &Bound<'py, Self>,
                    ticket: &Bound<'py, PyAny>,
                    region: &Bound<'py, Region>,
                    pages: Option<&Bound<'py, PyAny>>,
                    page_bytes: Option<&Bound<'py, PyAny>>,
                    at: Option<&Bound<'py, PyAny>>,
                    notice: Option<&[u8]>,
                    timeout: Option<f64>,
                ) -> PyResult<$output> {
                    let select = |name, pages| region.get().select(name, pages, page_bytes);
                    let request = Request {
                        engine: this.clone().unbind(),
                        direction: Direction::$direction,
                        ticket: arguments::ticket(ticket)?,
                        region: region.clone().unbind(),
                        local: select("pages", pages)?,
                        remote: at.map(|at| select("at", Some(at))).transpose()?,
                        notice: notice.map(Vec::from),
                        timeout: arguments::seconds("timeout", timeout)?,
                    };
                    request.$run(this.py())
                }
            )*
        }
    };
}

methods! {
    transfers {
        /// Writes pages to a peer's lease. Cancelling the coroutine cancels the transfer.
        write: Write, coroutine -> Bound<'py, PyAny>;
        /// Reads a peer's lease into pages. Cancelling the coroutine cancels the transfer.
        read: Read, coroutine -> Bound<'py, PyAny>;
        /// As `write`, but blocks without the GIL. Ctrl-C cancels the transfer.
        write_blocking: Write, block -> ();
        /// As `read`, but blocks without the GIL. Ctrl-C cancels the transfer.
        read_blocking: Read, block -> ();
        /// As `write`, but returns at once with a transfer to wait for, poll or cancel.
        start_write: Write, start -> Transfer;
        /// As `read`, but returns at once with a transfer to wait for, poll or cancel.
        start_read: Read, start -> Transfer;
    }

    #[new]
    #[pyo3(signature = (
        devices=None, *,
        memory=None, listen=None, advertise=None, allow=None, peer_timeout=None, idle_timeout=None,
        shared_memory=None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        py: Python<'_>,
        devices: Option<&Bound<'_, PyAny>>,
        memory: Option<&Bound<'_, PyAny>>,
        listen: Option<&Bound<'_, PyAny>>,
        advertise: Option<&Bound<'_, PyAny>>,
        allow: Option<&Bound<'_, PyAny>>,
        peer_timeout: Option<f64>,
        idle_timeout: Option<f64>,
        shared_memory: Option<bool>,
    ) -> PyResult<Self> {
        let devices = arguments::words(devices)?;
        let memory = memory.map(|memory| arguments::size("memory", memory)).transpose()?;
        let mut config = Config::new();
        if let Some(listen) = listen {
            config = config.listen(addresses("listen", listen, arguments::local_address)?);
        }
        if let Some(advertise) = advertise {
            config = config.advertise(addresses("advertise", advertise, arguments::address)?);
        }
        if allow.is_some() {
            let networks = arguments::networks(&arguments::words(allow)?);
            config = config.allow(networks.map_err(exception)?);
        }
        if peer_timeout.is_some() {
            config = config.peer_timeout(arguments::seconds("peer_timeout", peer_timeout)?);
        }
        if idle_timeout.is_some() {
            config = config.idle_timeout(arguments::seconds("idle_timeout", idle_timeout)?);
        }
        if let Some(is_used) = shared_memory {
            config = config.shared_memory(is_used);
        }
        let start = || pinwise_transfer::Engine::start(endpoint(&devices, memory)?, config);
        let engine = logs::flushed(py, || py.detach(start))?;
        Ok(Self(Handle::new(engine.map_err(exception)?)))
    }

    /// Registers an array, a buffer or a tensor with every card, without a copy.
    #[pyo3(signature = (array, *, page_bytes=None))]
    fn register(
        &self,
        array: &Bound<'_, PyAny>,
        page_bytes: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Region> {
        let page_bytes = page_bytes.map(|it| arguments::size("page_bytes", it)).transpose()?;
        Region::register(self.0.get()?, array, page_bytes)
    }

    /// The addresses that its tickets name, each as `host:port`.
    #[getter]
    fn addresses(&self) -> PyResult<Vec<String>> {
        Ok(self.0.get()?.addresses().iter().map(ToString::to_string).collect())
    }

    /// The names of its cards.
    #[getter]
    fn devices(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let engine = self.0.get()?;
        Ok(py.detach(|| engine.devices().iter().map(|device| device.name().to_owned()).collect()))
    }

    /// Its counters, and the bytes that each path has carried.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let engine = self.0.get()?;
        let stats = py.detach(|| engine.stats());
        let mut paths = Vec::new();
        for path in &stats.paths {
            let entry = PyDict::new(py);
            entry.set_item("peer", path.peer.to_string())?;
            entry.set_item("device", &path.device)?;
            entry.set_item("bytes", path.bytes)?;
            paths.push(entry);
        }
        let all = PyDict::new(py);
        all.set_item("paths", paths)?;
        all.set_item("accepted", stats.accepted)?;
        all.set_item("leases", stats.leases)?;
        all.set_item("transfers", stats.transfers)?;
        all.set_item("fences", stats.fences)?;
        all.set_item("lost_paths", stats.lost_paths)?;
        Ok(all)
    }

    /// Ends all its leases and transfers, and stops its thread.
    fn close(&self, py: Python<'_>) {
        if let Some(engine) = self.0.own() {
            py.detach(|| engine.close());
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __repr__(&self) -> String {
        match self.addresses() {
            Ok(addresses) => format!("<pinwise.Engine at {}>", addresses.join(", ")),
            Err(_) => "<pinwise.Engine of the parent process>".into(),
        }
    }
}

fn addresses(
    name: &str,
    value: &Bound<'_, PyAny>,
    read: fn(&str) -> Result<std::net::SocketAddr>,
) -> PyResult<Vec<std::net::SocketAddr>> {
    let words = arguments::words(Some(value))?;
    if words.is_empty() {
        return Err(invalid(format!("{name} names no address")));
    }
    let resolve = || words.iter().map(|word| read(word)).collect::<Result<_>>();
    value.py().detach(resolve).map_err(exception)
}
