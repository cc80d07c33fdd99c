//! Queues `tracing` events for `pinwise/_logs.py`, whose thread gives them to `logging`. The queue
//! is bounded, so a slow handler loses records and never holds up an engine.

use std::{
    fmt::{self, Write},
    os::fd::RawFd,
    ptr,
    sync::atomic::{AtomicPtr, AtomicU64, Ordering},
};

use pyo3::prelude::*;
use tracing::{Event, Level, Subscriber, field::Field, level_filters::LevelFilter};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::{handle::Handle, mailbox::Mailbox};

/// The most records that wait. Those below a warning get half, so that they crowd out no warning.
const CAPACITY: usize = 1024;

/// The number of a level of `logging`, the module that emitted the event, and the text.
type Record = (u8, &'static str, String);

struct Queue {
    records: Mailbox<Record>,
    lost: AtomicU64,
}

/// Null, or a queue that is never freed. A forked child replaces it, and takes no lock to do so,
/// since a thread of the parent may have held that.
static CURRENT: AtomicPtr<Handle<Queue>> = AtomicPtr::new(ptr::null_mut());

struct ToPython;

impl<S: Subscriber> Layer<S> for ToPython {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        // SAFETY: see `CURRENT`.
        let current = unsafe { CURRENT.load(Ordering::Acquire).as_ref() };
        let Some(queue) = current.and_then(Handle::own) else { return };
        let (level, room) = match *event.metadata().level() {
            Level::ERROR => (40, CAPACITY),
            Level::WARN => (30, CAPACITY),
            Level::INFO => (20, CAPACITY / 2),
            _ => (10, CAPACITY / 2),
        };
        if queue.records.len() < room {
            queue.records.push((level, event.metadata().target(), text(event)));
        } else if room == CAPACITY {
            queue.lost.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// The message and then `name=value` for each field, on one line.
fn text(event: &Event<'_>) -> String {
    let mut message = String::new();
    let mut fields = String::new();
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        _ = match field.name() {
            "message" => write!(message, "{value:?}"),
            name => write!(fields, " {name}={value:?}"),
        };
    });
    pinwise_base::text::printable(&(message + &fields))
}

/// The records that `logging` has yet to get. A new queue takes the place of the last.
#[pyclass(frozen, module = "pinwise._native")]
pub(crate) struct LogQueue(&'static Handle<Queue>);

#[pymethods]
impl LogQueue {
    #[new]
    fn new() -> PyResult<Self> {
        let queue = Queue { records: Mailbox::new()?, lost: AtomicU64::new(0) };
        let queue: &Handle<Queue> = Box::leak(Box::new(Handle::new(queue)));
        if CURRENT.swap(ptr::from_ref(queue).cast_mut(), Ordering::AcqRel).is_null() {
            let subscriber = tracing_subscriber::registry().with(LevelFilter::DEBUG).with(ToPython);
            // This library has its own copy of `tracing`, so nothing else can have set one.
            _ = tracing::subscriber::set_global_default(subscriber);
        }
        Ok(Self(queue))
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.0.get()?.records.fileno())
    }

    fn take(&self) -> Vec<Record> {
        let Some(queue) = self.0.own() else { return Vec::new() };
        let mut records = queue.records.take();
        let lost = queue.lost.swap(0, Ordering::Relaxed);
        if lost > 0 {
            records.push((30, "pinwise", format!("logging fell behind lost={lost}")));
        }
        records
    }
}

/// Runs `action`, and has what it logged delivered before it returns.
pub(crate) fn flushed<T>(py: Python<'_>, action: impl FnOnce() -> T) -> PyResult<T> {
    let delivery = py.import("pinwise._logs")?.call_method0("delivery")?;
    let value = action();
    delivery.call_method0("flush")?;
    Ok(value)
}
