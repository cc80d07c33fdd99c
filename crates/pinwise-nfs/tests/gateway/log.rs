//! The gateway's events, as each test hears those about its own NFS server.

use std::{
    fmt::Debug,
    net::{SocketAddr, TcpListener},
    sync::{Mutex, Once, mpsc},
};

use pinwise_testing::heap::thread_bytes;
use tracing::{Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

static LISTENERS: Mutex<Vec<(SocketAddr, mpsc::Sender<Event>)>> = Mutex::new(Vec::new());

#[derive(Clone, Debug, Default)]
pub(crate) struct Event {
    pub(crate) message: String,
    pub(crate) error: String,
    /// What the thread that emitted it had on the heap.
    pub(crate) heap: isize,
}

struct Forward;

impl<S: Subscriber> Layer<S> for Forward {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut heard = Event { heap: thread_bytes(), ..Event::default() };
        let mut server = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => heard.message = format!("{value:?}"),
            "error" => heard.error = format!("{value:?}"),
            "server" => server = format!("{value:?}"),
            _ => {}
        });
        let mut listeners = LISTENERS.lock().unwrap();
        listeners.retain(|(address, to)| {
            address.to_string() != server || to.send(heard.clone()).is_ok()
        });
    }
}

/// The events from now on about the server on this port.
pub(crate) fn listen(server: &TcpListener) -> mpsc::Receiver<Event> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing_subscriber::registry().with(Forward).init());
    let (sender, events) = mpsc::channel();
    LISTENERS.lock().unwrap().push((server.local_addr().unwrap(), sender));
    events
}
