//! The `tracing` events of a test's process, from `info` up, on whichever thread.

use std::{
    collections::HashMap,
    fmt,
    sync::{Mutex, Once},
};

use pinwise_base::sync::lock;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

/// An event's fields by name, with its text as `message`.
pub type Fields = HashMap<&'static str, String>;

static EVENTS: Mutex<Vec<Fields>> = Mutex::new(Vec::new());

/// A place in the log. Tests run side by side, so pick events by a field that is the test's own.
#[derive(Debug)]
pub struct Log(Mutex<usize>);

impl Log {
    /// Reads the events from now on.
    pub fn follow() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| tracing::subscriber::set_global_default(Recorder).unwrap());
        Self(Mutex::new(lock(&EVENTS).len()))
    }

    /// Waits for the next event with this `message` in which `field` is `value`, and moves past it.
    #[track_caller]
    pub fn next(&self, message: &str, field: &str, value: impl ToString) -> Fields {
        let wanted = [("message", message), (field, &value.to_string())];
        let matches = |event: &&Fields| {
            wanted.iter().all(|&(name, value)| event.get(name).is_some_and(|it| it == value))
        };
        let mut place = lock(&self.0);
        let mut found = None;
        crate::until(message, || {
            found = lock(&EVENTS)[*place..].iter().inspect(|_| *place += 1).find(matches).cloned();
            found.is_some()
        });
        found.unwrap()
    }
}

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut fields = Fields::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            fields.insert(field.name(), format!("{value:?}").trim_matches('"').to_owned());
        });
        lock(&EVENTS).push(fields);
    }

    // No span is enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
