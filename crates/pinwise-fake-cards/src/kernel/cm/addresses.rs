//! Binds ids to addresses and ports, and finds the card that a peer's address is on.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    ops::Range,
};

use rustix::io::Errno;

use super::{Command, Id, State, event};
use crate::kernel::{
    Kernel, Result,
    abi::cm::{Address, BindIp, EventKind, Listen, ResolveIp},
};

/// The ports that are given to ids that ask for none.
const EPHEMERAL_PORTS: Range<u16> = 32768..61000;
const MAX_BACKLOG: usize = 1024;

fn parse(address: &Address) -> Option<SocketAddr> {
    let port = u16::from_be_bytes([address[2], address[3]]);
    let ip = match i32::from(u16::from_ne_bytes([address[0], address[1]])) {
        libc::AF_INET => IpAddr::from(*address[4..].first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*address[8..].first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, port))
}

pub(super) fn encode(address: Option<SocketAddr>) -> Address {
    let mut bytes = Address::default();
    let Some(address) = address else { return bytes };
    let family = match address.ip() {
        IpAddr::V4(ip) => {
            bytes[4..8].copy_from_slice(&ip.octets());
            libc::AF_INET
        }
        IpAddr::V6(ip) => {
            bytes[8..24].copy_from_slice(&ip.octets());
            libc::AF_INET6
        }
    };
    bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    bytes
}

impl Id {
    /// Whether a request for `address` is for this id, if it listens.
    fn serves(&self, address: SocketAddr) -> bool {
        let Some(local) = self.local.filter(|local| local.port() == address.port()) else {
            return false;
        };
        let takes_family =
            local.is_ipv4() == address.is_ipv4() || local.is_ipv6() && !self.is_one_family;
        local.ip() == address.ip() || local.ip().is_unspecified() && takes_family
    }

    /// Whether it keeps `other` from having `address`.
    fn conflicts(&self, other: &Id, address: SocketAddr) -> bool {
        let Some(local) = self.local.filter(|local| local.port() == address.port()) else {
            return false;
        };
        let are_apart =
            self.is_one_family && other.is_one_family && local.is_ipv4() != address.is_ipv4();
        let is_shared = self.reuses_address && other.reuses_address;
        let overlaps = local.ip() == address.ip()
            || local.ip().is_unspecified()
            || address.ip().is_unspecified();
        self.is_bound
            && self.is_datagram == other.is_datagram
            && overlaps
            && !are_apart
            && !is_shared
    }
}

impl Kernel {
    pub(super) fn listener(&self, address: SocketAddr, is_datagram: bool) -> Option<u32> {
        let listens = |id: &Id| matches!(id.state, State::Listening { .. });
        self.ids_where(|id| listens(id) && id.is_datagram == is_datagram && id.serves(address))
            .pop()
    }

    pub(in crate::kernel) fn listeners(&self) -> Vec<SocketAddr> {
        let listening = self.ids.values().filter(|id| matches!(id.state, State::Listening { .. }));
        listening.filter_map(|id| id.local).collect()
    }

    fn is_taken(&self, number: u32, address: SocketAddr) -> bool {
        let id = &self.ids[number];
        self.ids.iter().any(|(other, holder)| other != number && holder.conflicts(id, address))
    }

    fn bind(&mut self, number: u32, mut address: SocketAddr) -> Result<()> {
        let card = self.card_with(address.ip());
        if card.is_none() && !address.ip().is_unspecified() {
            let is_local = UdpSocket::bind((address.ip(), 0)).is_ok();
            return Err(if is_local { Errno::NODEV } else { Errno::ADDRNOTAVAIL });
        }
        // An IPv4 address is of one family whatever is asked.
        self.ids[number].is_one_family |= address.is_ipv4();
        if address.port() == 0 {
            let start = self.next_port.max(EPHEMERAL_PORTS.start);
            let mut ports = (start..EPHEMERAL_PORTS.end).chain(EPHEMERAL_PORTS.start..start);
            let is_free = |port: &u16| !self.is_taken(number, SocketAddr::new(address.ip(), *port));
            address.set_port(ports.find(is_free).ok_or(Errno::ADDRNOTAVAIL)?);
            self.next_port = address.port() + 1;
        } else if self.is_taken(number, address) {
            return Err(Errno::ADDRINUSE);
        }
        let id = &mut self.ids[number];
        id.state = State::Bound;
        id.is_bound = true;
        id.local = Some(address);
        id.card = card;
        Ok(())
    }

    pub(super) fn bind_ip(&mut self, command: &Command<'_>) -> Result<()> {
        let request: BindIp = command.request();
        if self.id(command, request.id)?.state != State::New {
            return Err(Errno::INVAL);
        }
        self.bind(request.id, parse(&request.addr).ok_or(Errno::INVAL)?)
    }

    pub(super) fn listen(&mut self, command: &Command<'_>) -> Result<()> {
        let Listen { id: number, backlog } = command.request();
        if self.id(command, number)?.state == State::New {
            self.bind(number, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let id = &mut self.ids[number];
        let (State::Bound, Some(local)) = (id.state, id.local) else { return Err(Errno::INVAL) };
        // A listener shares its port with nothing.
        id.reuses_address = false;
        if self.is_taken(number, local) {
            return Err(Errno::ADDRINUSE);
        }
        let backlog = Some(backlog as usize).filter(|asked| (1..MAX_BACKLOG).contains(asked));
        self.ids[number].state = State::Listening { backlog: backlog.unwrap_or(MAX_BACKLOG) };
        Ok(())
    }

    pub(super) fn resolve_ip(&mut self, command: &Command<'_>) -> Result<()> {
        let request: ResolveIp = command.request();
        let number = request.id;
        let mut remote = parse(&request.dst_addr).ok_or(Errno::INVAL)?;
        let any: IpAddr = if remote.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        if self.id(command, number)?.state == State::New {
            self.bind(number, parse(&request.src_addr).unwrap_or((any, 0).into()))?;
        }
        let id = &self.ids[number];
        let (State::Bound, Some(mut local)) = (id.state, id.local) else {
            return Err(Errno::INVAL);
        };
        if local.is_ipv4() != remote.is_ipv4() {
            return Err(Errno::INVAL);
        }
        // As for a socket, no address means this host.
        if remote.ip() == any {
            let addresses = &self.setup.adapters[id.card.unwrap_or(0)].addresses;
            let own = addresses.iter().find(|address| address.is_ipv4() == any.is_ipv4());
            remote.set_ip(own.copied().unwrap_or(any));
        }
        let Some(target) = self.card_with(remote.ip()) else {
            self.announce(number, event(EventKind::AddressError, -libc::ENODEV, ()));
            return Ok(());
        };
        // Linux reaches one of its own addresses from that address.
        let card = id.card.unwrap_or(target);
        if local.ip() == any {
            local.set_ip(remote.ip());
        }
        if !self.are_linked(card, target) {
            self.announce(number, event(EventKind::AddressError, -libc::EHOSTUNREACH, ()));
            return Ok(());
        }
        let id = &mut self.ids[number];
        id.state = State::AddressResolved;
        id.card = Some(card);
        id.local = Some(local);
        id.remote = Some((remote, target));
        self.announce(number, event(EventKind::AddressResolved, 0, ()));
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, command: &Command<'_>) -> Result<()> {
        let number = command.request();
        if self.id(command, number)?.state != State::AddressResolved {
            return Err(Errno::INVAL);
        }
        self.ids[number].state = State::RouteResolved;
        self.announce(number, event(EventKind::RouteResolved, 0, ()));
        Ok(())
    }
}
