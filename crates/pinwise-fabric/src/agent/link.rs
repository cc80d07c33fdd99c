//! One end of one link: a QP and its buffer, which last for one direction's test.
//!
//! It connects directly, so InfiniBand needs no IPoIB. Only iWARP cards, which cannot, use the
//! connection manager.

use std::net::{IpAddr, SocketAddr};

use pinwise::{
    Address, Cards, Connection, ConnectionConfig, Error, ErrorKind, Event, Exposed, Features,
    Incoming, Listener, Remote, Result, Worker,
};
use pinwise_base::system::route_source;

use super::{cards::Port, measure::SEND_DEPTH};
use crate::{
    job::nonce,
    wire::{End, Pace, Plan, Route},
};

/// What both ends of a link are told as it opens.
#[derive(Clone, Copy)]
pub(super) struct Purpose {
    /// An address of the peer's host, by whose route the GID is chosen.
    pub peer: IpAddr,
    pub sends: bool,
    pub pace: Pace,
}

pub(super) struct Link {
    pub connection: Connection,
    pub worker: Worker,
    pub buffer: Exposed,
    /// The peer's buffer.
    pub remote: Remote,
    /// None until it is connected or has failed. What happens after that is for the sender to find.
    pub outcome: Option<Result<()>>,
    route: Route,
    listener: Option<Listener>,
}

impl Link {
    pub(super) fn open(port: &Port, plan: &Plan, purpose: Purpose) -> Result<Self> {
        let is_direct = port.device.supports(Features::DIRECT_CONNECT);
        // With a PD of its own, no other client of a server can use the buffer's rkey.
        let domain = port.device.create_domain()?;
        let mut config = ConnectionConfig::new()
            .domain(&domain)
            .port(port.number)
            .send_depth(if purpose.sends { SEND_DEPTH } else { 1 })
            .receive_depth(0)
            .connect_timeout(purpose.pace.patience)
            .peer_timeout(plan.timeout * 2)
            .keepalive(false);
        if let Some(tos) = plan.tos {
            config = config.tos(tos);
        }
        let source = if is_direct { None } else { Some(own_address(port, plan, purpose.peer)?) };
        match (source, plan.gid_index) {
            (Some(source), _) => config = config.source(source),
            (None, Some(index)) => config = config.gid_index(index),
            (None, None) => {}
        }
        let buffer = port.buffer(&domain)?;
        let mut worker = Worker::new(&port.device)?;
        let connection = worker.create(&config)?;
        let mut listener = None;
        let route = match source {
            None => {
                Route::Direct(worker.direct_address(&connection, Some(purpose.peer))?.to_bytes())
            }
            Some(address) if purpose.sends => Route::Managed { address, nonce: [0; 16] },
            Some(address) => {
                let address = listener.insert(worker.listen(address)?).local_addr();
                Route::Managed { address, nonce: nonce()? }
            }
        };
        let remote = Remote::default();
        Ok(Self { connection, worker, buffer, remote, outcome: None, route, listener })
    }

    pub(super) fn end(&self) -> End {
        End { route: self.route, buffer: self.buffer.remote().to_bytes() }
    }

    /// Starts to connect. [`serve`](Self::serve) does the rest.
    pub(super) fn connect(&mut self, peer: &End) -> Result<()> {
        self.remote = Remote::from_bytes(&peer.buffer)?;
        match (self.route, peer.route) {
            (Route::Direct(_), Route::Direct(bytes)) => {
                self.worker.connect_direct(&self.connection, &Address::from_bytes(&bytes)?)
            }
            (Route::Managed { .. }, Route::Managed { .. }) if self.listener.is_some() => Ok(()),
            (Route::Managed { .. }, Route::Managed { address, nonce }) => {
                self.worker.connect(&self.connection, address, &nonce)
            }
            _ => Err(Error::new(ErrorKind::Unsupported, "the two cards are of different kinds")),
        }
    }

    /// Takes the worker's events. That is also what lets `soft` answer the peer.
    pub(super) fn serve(&mut self) -> Result<()> {
        while let Some(event) = self.worker.poll()? {
            match event {
                Event::Incoming(incoming) => self.admit(incoming)?,
                Event::Connected(_) => _ = self.outcome.get_or_insert(Ok(())),
                Event::Closed(_, cause) => _ = self.outcome.get_or_insert(Err(cause)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Dropping a request rejects it.
    fn admit(&mut self, incoming: Incoming) -> Result<()> {
        let Route::Managed { nonce, .. } = self.route else { return Ok(()) };
        if incoming.data().starts_with(&nonce) && self.listener.take().is_some() {
            self.worker.accept(incoming, &self.connection, &[])?;
        }
        Ok(())
    }
}

/// An IP address of the card, for the connection manager.
fn own_address(port: &Port, plan: &Plan, peer: IpAddr) -> Result<SocketAddr> {
    if plan.gid_index.is_some() {
        return Err(Error::invalid_input("an iWARP card has no GID to choose"));
    }
    let card = Cards::from(&port.device);
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|cause| Error::os("cannot list the network interfaces", cause))?;
    let routable = interfaces.iter().filter(|it| !it.is_link_local() && !it.is_loopback());
    let mut addresses: Vec<_> = routable.map(if_addrs::Interface::ip).collect();
    let routed = route_source(peer);
    addresses.sort_by_key(|&ip| (Some(ip) != routed, ip.is_ipv6()));
    let found = addresses.into_iter().find(|&ip| card.has_address(ip));
    let missing = || Error::new(ErrorKind::NotFound, "the card has no IP address");
    Ok(SocketAddr::new(found.ok_or_else(missing)?, 0))
}
