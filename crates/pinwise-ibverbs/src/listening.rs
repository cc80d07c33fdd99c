//! Listening ids of the connection manager, and the requests that arrive on them. A request is a CM
//! id that has no QP yet, and dropping the id rejects it.
//!
//! The kernel gives a port to one wildcard id, or to one id for each address. A wildcard id hears
//! every card, also those that come later, and outlives them. An id with an address is tied to the
//! card and the interface that had the address then.

use std::{
    ffi::c_int,
    fmt,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::Arc,
};

use pinwise_base::system::explain_unbound;
use pinwise_verbs::{Error, ErrorKind, QpKind, Request, Result};

use crate::{
    capabilities,
    cm::{self, CmEvent},
    options,
};

/// How often to let the kernel pick another port. It picks them without regard to TCP's, which
/// iWARP drivers then bind.
pub(crate) const PORT_ATTEMPTS: u8 = 8;
/// The requests that the kernel holds until they are read; its own default limit.
const KERNEL_BACKLOG: c_int = 1024;

/// An address as the connection manager takes it: IPv4 in its own form, and a link-local IPv6
/// address with its interface.
pub(crate) fn plain(address: SocketAddr) -> Result<SocketAddr> {
    match (address, address.ip().to_canonical()) {
        (_, v4 @ IpAddr::V4(_)) => Ok(SocketAddr::new(v4, address.port())),
        (SocketAddr::V6(v6), _) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => Err(
            Error::invalid_input(format!("the link-local address {} names no interface", v6.ip()))
                .with_help("add the interface's index, as in [fe80::1%2]"),
        ),
        _ => Ok(address),
    }
}

/// Whether `card` is one of `cards`. An empty list stands for every card.
fn is_among(cards: &[String], card: &str) -> bool {
    cards.is_empty() || cards.iter().any(|name| name == card)
}

/// Binds an id to an address of one of `cards`, or to none in particular.
pub(crate) fn bind(
    id: &cm::Id,
    address: SocketAddr,
    cards: &[String],
    attempt: &str,
) -> Result<()> {
    let ours = || if cards.is_empty() { "any RDMA device".into() } else { cards.join(" or ") };
    id.bind(address).map_err(|cause| {
        let mut any_port = address;
        any_port.set_port(0);
        match cause.raw_os_error() {
            // The kernel says this too of a port in use, when either address is a wildcard.
            Some(libc::EADDRNOTAVAIL)
                if address.port() != 0 && UdpSocket::bind(any_port).is_ok() =>
            {
                Error::os(attempt, rustix::io::Errno::ADDRINUSE)
            }
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => {
                let error = Error::os(format!("that is not an address of {}", ours()), cause);
                explain_unbound(error, address.ip()).context(attempt).with_kind(ErrorKind::NotFound)
            }
            _ => Error::os(attempt, cause),
        }
    })?;
    match id.device().filter(|card| !is_among(cards, card)) {
        Some(other) => {
            let message = format!("{attempt}: that address belongs to {other}, not {}", ours());
            Err(Error::new(ErrorKind::NotFound, message))
        }
        None => Ok(()),
    }
}

/// A port, and the id that listens on it.
pub(crate) struct Listening {
    /// `None` from [`stop`](Self::stop) until a [`start`](Self::start) succeeds.
    id: Option<cm::Id>,
    pub(crate) address: SocketAddr,
    kind: QpKind,
    /// The cards whose requests are wanted, or none for all.
    cards: Vec<String>,
    channel: Arc<cm::Channel>,
}

impl Listening {
    pub(crate) fn new(
        channel: Arc<cm::Channel>,
        address: SocketAddr,
        kind: QpKind,
        cards: Vec<String>,
    ) -> Result<Self> {
        let mut listening = Self { id: None, address: plain(address)?, kind, cards, channel };
        listening.start()?;
        Ok(listening)
    }

    /// What its events name it by, while it listens.
    pub(crate) fn key(&self) -> Option<usize> {
        self.id.as_ref().map(cm::Id::key)
    }

    /// The card that it is tied to, if it listens and is no wildcard.
    pub(crate) fn card(&self) -> Option<String> {
        self.id.as_ref()?.device()
    }

    /// Gives the port up, and rejects the requests that have not been read.
    pub(crate) fn stop(&mut self) {
        self.id = None;
    }

    /// Listens with a new id, wherever the address is now.
    pub(crate) fn start(&mut self) -> Result<()> {
        self.stop();
        let attempt = format!("cannot listen on {}", self.address);
        let mut attempts = if self.address.port() == 0 { PORT_ATTEMPTS } else { 1 };
        let id = loop {
            let id =
                self.channel.create_id(self.kind).map_err(|cause| Error::os(&attempt, cause))?;
            bind(&id, self.address, &self.cards, &attempt)?;
            attempts -= 1;
            match id.listen(KERNEL_BACKLOG) {
                Ok(()) => break id,
                Err(cause) if cause.raw_os_error() == Some(libc::EADDRINUSE) && attempts > 0 => {}
                Err(cause) => return Err(Error::os(attempt, cause)),
            }
        };
        if let Some(bound) = id.local() {
            self.address.set_port(bound.port());
        }
        self.id = Some(id);
        Ok(())
    }

    /// The request in one of its events. One that is not wanted is rejected.
    pub(crate) fn arrival(&self, event: CmEvent) -> Option<Arrival> {
        let CmEvent { request, data, depths, .. } = event;
        let id = request?;
        let local = id.local()?;
        let peer = id.peer()?;
        let card = id.device().filter(|card| is_among(&self.cards, card))?;
        // The kernel takes a loopback address for the wildcard.
        if self.address.ip().is_loopback() && !peer.ip().to_canonical().is_loopback() {
            return None;
        }
        let request = Box::new(CardRequest { id, kind: self.kind, depths });
        Some(Arrival { card, request, local, peer, data })
    }
}

/// A request to connect, as it arrived.
#[derive(Debug)]
pub struct Arrival {
    /// The name of the card that it came by.
    pub card: String,
    /// What to answer.
    pub request: Box<dyn Request>,
    /// The address that the peer dialled.
    pub local: SocketAddr,
    /// The peer's address.
    pub peer: SocketAddr,
    /// Its private data.
    pub data: Vec<u8>,
}

/// The id holds its listener's channel, so that stays open for as long as the request needs it.
pub(crate) struct CardRequest {
    pub(crate) id: cm::Id,
    pub(crate) kind: QpKind,
    pub(crate) depths: cm::ReadDepths,
}

impl fmt::Debug for CardRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CardRequest").field("peer", &self.id.peer()).finish_non_exhaustive()
    }
}

impl Request for CardRequest {
    fn reject(self: Box<Self>, data: &[u8]) -> Result<()> {
        let limit = capabilities::max_reject_data(self.id.is_iwarp());
        options::check_data(data, limit, "a rejection", &self.id.device().unwrap_or_default())?;
        // This fails if the peer has gone, and then there is nobody to turn down.
        let _ = self.id.reject(data);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_take_the_form_that_the_kernel_needs() {
        let plain = |text: &str| plain(text.parse().unwrap()).map(|address| address.to_string());
        assert_eq!(plain("[::ffff:192.0.2.1]:7").unwrap(), "192.0.2.1:7");
        assert_eq!(plain("[2001:db8::1]:7").unwrap(), "[2001:db8::1]:7");
        assert_eq!(plain("[fe80::1%2]:7").unwrap(), "[fe80::1%2]:7");
        assert_eq!(plain("[fe80::1]:7").unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
