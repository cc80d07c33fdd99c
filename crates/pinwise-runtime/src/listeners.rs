//! A handler's listeners.
//!
//! Each is an `Acceptor`, which covers all of the endpoint's cards and listens again by itself when a
//! card or an address has come back. They are polled only when the loop has seen one readable.

use std::{
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use pinwise::{Acceptor, Cards, Error, Incoming, Result, ToSocketAddrs};

use crate::{Context, event_loop::SourceId, server::Placement};

/// Requests that are taken from one listener in a turn, so that established peers keep their turns.
const BATCH: usize = 64;

#[derive(Default)]
pub(crate) struct Listeners {
    all: Vec<(SourceId, Acceptor)>,
    is_readable: bool,
    /// When they must be polled, even if none is readable.
    due: Option<Instant>,
    /// A server's first worker has this, and shares the requests out with it.
    pub(crate) placement: Option<Box<Placement>>,
}

impl Listeners {
    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = (SourceId, BorrowedFd<'_>)> {
        self.all.iter().map(|(id, acceptor)| (*id, acceptor.as_fd()))
    }

    pub(crate) fn note_readable(&mut self) {
        self.is_readable = true;
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.is_readable
    }

    pub(crate) fn due(&self) -> Option<Instant> {
        self.due
    }

    #[inline]
    pub(crate) fn is_due(&self, now: Instant) -> bool {
        self.is_readable || self.due.is_some_and(|due| due <= now)
    }

    /// Takes the requests that have come, and leaves the listeners armed.
    pub(crate) fn poll(&mut self) -> Result<Vec<Incoming>> {
        self.is_readable = false;
        self.due = None;
        let mut requests = Vec::new();
        for (_, acceptor) in &mut self.all {
            let most = requests.len() + BATCH;
            while requests.len() < most
                && let Some(incoming) = acceptor.poll()?
            {
                requests.push(incoming);
            }
            let due = if requests.len() == most { Some(Instant::now()) } else { acceptor.arm()? };
            self.due = self.due.into_iter().chain(due).min();
        }
        Ok(requests)
    }
}

/// Listening.
impl Context<'_> {
    /// Listens (`rdma_listen`) on all of the endpoint's cards until the handler ends, and returns the
    /// address with its port filled in. Requests go to this [handler](crate::Handler::handle_incoming).
    #[doc(alias("rdma_listen"))]
    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr> {
        self.listen_on(&self.state.endpoint.cards().clone(), address)
    }

    /// As [`listen`](Self::listen), on cards that need not be the endpoint's.
    pub fn listen_on(&mut self, cards: &Cards, address: SocketAddr) -> Result<SocketAddr> {
        let acceptor = Acceptor::bind(cards, address)?;
        let address = acceptor.local_addr();
        let listeners = &mut self.state.listeners;
        listeners.all.push((SourceId::new(), acceptor));
        // The next turn arms it.
        listeners.due = Some(self.state.now);
        Ok(address)
    }

    /// [Listens](Self::listen) on each of `addresses`, of which there must be at least one.
    pub fn listen_on_all(&mut self, addresses: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
        let found = addresses.to_query()?.resolve()?;
        let bound = found.map(|address| self.listen(address)).collect::<Result<Vec<_>>>()?;
        if bound.is_empty() {
            return Err(Error::invalid_input("a server needs an address to listen on"));
        }
        Ok(bound)
    }

    /// Closes every listener of this handler, as a shutdown does. Its connections stay. A
    /// [server](crate::Runtime::serve)'s listeners are those of its first worker.
    pub fn stop_listening(&mut self) {
        self.state.connections.reject_postponed();
        self.state.listeners = Listeners::default();
    }
}
