//! The clients of `transfer serve` that have not yet asked for pages. Beyond a limit, the oldest makes way.

use std::{
    collections::VecDeque,
    net::{Shutdown, TcpStream},
    sync::{Arc, Mutex},
};

use pinwise_base::sync::lock;

pub(super) struct Handshakes {
    most: usize,
    /// Their control connections, the oldest first.
    waiting: Mutex<VecDeque<Arc<TcpStream>>>,
}

/// One client's place among them.
pub(super) struct Handshake {
    all: Arc<Handshakes>,
    socket: Arc<TcpStream>,
}

impl Handshakes {
    pub(super) fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, waiting: Mutex::default() })
    }

    pub(super) fn begin(self: &Arc<Self>, socket: &Arc<TcpStream>) -> Handshake {
        let mut waiting = lock(&self.waiting);
        if waiting.len() >= self.most
            && let Some(oldest) = waiting.pop_front()
        {
            // This ends its thread's read, and still lets that thread say why. It fails if the client
            // has gone.
            let _ = oldest.shutdown(Shutdown::Read);
        }
        waiting.push_back(socket.clone());
        Handshake { all: self.clone(), socket: socket.clone() }
    }
}

impl Handshake {
    /// Gives up its place, and says whether it still had one.
    pub(super) fn finish(&self) -> bool {
        let mut waiting = lock(&self.all.waiting);
        let place = waiting.iter().position(|socket| Arc::ptr_eq(socket, &self.socket));
        place.and_then(|place| waiting.remove(place)).is_some()
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        self.finish();
    }
}
