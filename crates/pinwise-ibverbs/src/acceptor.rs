//! Listens for several cards on one port, with a channel of its own, so that it outlives any card.
//!
//! A wildcard id needs no care. An id with an address is made again when its card is removed, when
//! its bond fails over, and when the address leaves its interface. The kernel says nothing to the id
//! of the last, so that is heard through netlink.

use std::{
    fmt,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise_base::system::AddressWatch;
use pinwise_verbs::{Error, QpKind, Result};
use rustix::event::epoll;

use crate::{
    cm,
    limits::descriptor_error,
    listening::{Arrival, Listening},
    sys::cm::{RDMA_CM_EVENT_ADDR_CHANGE, RDMA_CM_EVENT_DEVICE_REMOVAL},
};

/// How often a lost address is tried. Nothing announces that its card has a GID for it again.
const RETRY_EVERY: Duration = Duration::from_millis(250);

/// A port on which the requests of several cards arrive. No call blocks.
pub struct Acceptor {
    listening: Listening,
    channel: Arc<cm::Channel>,
    /// For an id that is tied to a card.
    addresses: Option<AddressWatch>,
    /// When to try again, while it does not listen.
    retry: Option<Instant>,
    epoll: OwnedFd,
}

impl Acceptor {
    /// Listens for RC queue pairs on the cards of those names, or on all if none is given.
    pub fn bind(address: SocketAddr, cards: Vec<String>) -> Result<Self> {
        let channel = cm::Channel::open()?;
        // The watch starts first, so that it misses no change.
        let addresses = AddressWatch::new()?;
        let listening = Listening::new(channel.clone(), address, QpKind::Reliable, cards)?;
        let addresses = listening.card().map(|_| addresses);
        let watch = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for fd in addresses.iter().map(AsFd::as_fd).chain([channel.descriptor()]) {
                epoll::add(&epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            std::io::Result::Ok(epoll)
        };
        let epoll = watch().map_err(|cause| descriptor_error("cannot wait for requests", cause))?;
        Ok(Self { listening, channel, addresses, retry: None, epoll })
    }

    /// The address that it listens on, with the port filled in.
    pub fn address(&self) -> SocketAddr {
        self.listening.address
    }

    /// When [`poll`](Self::poll) must run even if the descriptor stays quiet.
    pub fn deadline(&self) -> Option<Instant> {
        self.retry
    }

    /// The next request, if one is waiting.
    pub fn poll(&mut self) -> Result<Option<Arrival>> {
        let ip = self.address().ip();
        if self.addresses.as_ref().is_some_and(|watch| watch.take_removal(ip)) {
            self.lose("the address was removed");
        }
        let failed = |cause| Error::os("cannot read a connection event", cause);
        while let Some(event) = self.channel.next().map_err(failed)? {
            match event.kind {
                RDMA_CM_EVENT_DEVICE_REMOVAL => self.lose("its device was removed"),
                RDMA_CM_EVENT_ADDR_CHANGE => self.lose("its bond failed over"),
                _ => {
                    if let Some(arrival) = self.listening.arrival(event) {
                        return Ok(Some(arrival));
                    }
                }
            }
        }
        if self.retry.is_some_and(|due| due <= Instant::now()) {
            self.listen_again();
        }
        Ok(None)
    }

    /// Gives the id up if its card is being removed. The kernel does not always say so.
    pub fn check_card(&mut self) {
        if self.listening.card().is_some_and(|card| !crate::present_devices().contains(&card)) {
            self.lose("its device was removed");
        }
    }

    fn lose(&mut self, cause: &str) {
        if self.retry.is_none() {
            let device = self.listening.card();
            tracing::warn!(address = %self.address(), device, cause, "no longer listening");
            self.listening.stop();
            self.retry = Some(Instant::now());
        }
    }

    fn listen_again(&mut self) {
        let address = self.address();
        match self.listening.start() {
            Ok(()) => {
                self.retry = None;
                tracing::info!(%address, device = self.listening.card(), "listening again");
            }
            Err(error) => {
                self.retry = Some(Instant::now() + RETRY_EVERY);
                tracing::debug!(%address, %error, "cannot listen again yet");
            }
        }
    }
}

/// Readable when [`poll`](Acceptor::poll) has work.
impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Acceptor").field(&self.address()).finish()
    }
}
