//! Connections from addresses that the user carries.
//!
//! An engine has one listener for each local IP address that such connections use. Of two ends, the
//! one with the lower address dials, naming both queue pairs and their nonces in its MPA request.

use std::time::{Duration, Instant};

use pinwise_verbs::{Address, ConnectOptions, Error, ErrorKind, GidEntry, Path, Result};
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::IntoBytes;

use super::{SoftEngine, State};
use crate::{
    device::HostAddress,
    settings::Settings,
    wire::mpa::{DirectDial, DirectEnd},
};

/// How long a choice of local address is reused for the same question.
const PATH_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Direct {
    host: HostAddress,
    address: Address,
    /// A dial that came before `connect_direct`.
    parked: Option<u64>,
    /// Who is to dial, from then on.
    expected: Option<(DirectEnd, Settings)>,
}

impl Direct {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.expected.as_ref().map(|(_, settings)| settings.deadline)
    }

    pub(super) fn timeout_error(&self) -> Error {
        match &self.expected {
            Some((_, settings)) => settings.timeout_error("the peer to connect its end"),
            None => Error::new(ErrorKind::TimedOut, "the peer did not connect its end"),
        }
    }
}

fn end_of(address: &Address) -> DirectEnd {
    DirectEnd::new(address.qp_number, address.psn)
}

impl SoftEngine {
    pub(super) fn address_qp(&mut self, slot: usize, path: &Path) -> Result<(Address, GidEntry)> {
        self.expect_new(slot)?;
        let host = match &self.last_path {
            Some((last, host, at)) if last == path && at.elapsed() < PATH_LIFETIME => host.clone(),
            _ => {
                let host = HostAddress::choose(path)?;
                self.last_path = Some((*path, host.clone(), Instant::now()));
                host
            }
        };
        let ip = host.entry.gid.ip();
        let existing = self.listeners.iter().find(|(_, l)| l.direct && l.address.ip() == ip);
        let listener = match existing {
            Some((listener, _)) => listener,
            None => self.add_listener(host.reach(ip, 0), true)?,
        };
        let local = self.listeners[listener].address;
        // The nonce travels in the address's PSN, so it has 24 bits.
        let mut nonce = [0; 4];
        getrandom(&mut nonce[..3], GetRandomFlags::empty())
            .map_err(|cause| Error::os("cannot draw a random number", cause))?;
        let qp = &mut self.qps[slot];
        let entry = host.entry.clone();
        let address =
            Address::new(local.port(), Some(entry.gid), qp.attrs.number, u32::from_le_bytes(nonce));
        qp.endpoints.local = Some(local);
        qp.endpoints.gid = Some(entry.clone());
        qp.state = State::Direct(Box::new(Direct { host, address, parked: None, expected: None }));
        Ok((address, entry))
    }

    pub(super) fn join(
        &mut self,
        slot: usize,
        peer: &Address,
        options: &ConnectOptions,
    ) -> Result<()> {
        let qp = &mut self.qps[slot];
        let direct = match &mut qp.state {
            State::Direct(direct) if direct.expected.is_none() => direct,
            State::New => {
                return Err(Error::invalid_input(
                    "the queue pair has not been given a local address",
                ));
            }
            // Its end has been reported, or is about to be.
            State::Closed => return Ok(()),
            _ => {
                return Err(Error::invalid_input(
                    "the queue pair has already been used for a connection",
                ));
            }
        };
        let settings = Settings::new(options, &self.medium)?;
        let Some(gid) =
            peer.gid.filter(|_| peer.lid != 0 && (peer.qp_number | peer.psn) >> 24 == 0)
        else {
            let name = self.medium.name();
            let message = format!("{peer} is no address of a {name} queue pair");
            return Err(Error::invalid_input(message)
                .with_help(format!("both ends must use the {name} device")));
        };
        let own = direct.address;
        let rank = |address: &Address| (address.gid, address.lid, address.qp_number);
        let remote = direct.host.reach(gid.ip(), peer.lid);
        if rank(&own) == rank(peer) {
            return Err(Error::invalid_input("the queue pair cannot be connected to itself"));
        }
        // Both ends compare the same two addresses, so exactly one of them dials.
        if rank(&own) < rank(peer) {
            let source = direct.host.reach(direct.host.entry.gid.ip(), 0);
            let source = (source.is_ipv6() == remote.is_ipv6()).then_some(source);
            let dial = DirectDial::new(end_of(peer), end_of(&own));
            return self.dial(slot, source, remote, dial.as_bytes(), settings);
        }
        qp.endpoints.peer = Some(remote);
        direct.expected = Some((end_of(peer), settings));
        if let Some(id) = direct.parked.take() {
            self.route_direct(id);
        }
        self.schedule(slot);
        Ok(())
    }

    /// Takes a request at a direct listener to the queue pair that it names.
    pub(super) fn route_direct(&mut self, id: u64) {
        let request = self.incoming.get(&id).and_then(|incoming| incoming.call.request.as_ref());
        let dial = request.and_then(|request| DirectDial::parse(&request.data));
        let Some(dial) = dial else { return self.refuse(id) };
        let Some((slot, qp)) = self.by_number(dial.to.qp_number.get()) else {
            return self.refuse(id);
        };
        let direct = match &mut qp.state {
            State::Direct(direct) if end_of(&direct.address) == dial.to => direct,
            _ => return self.refuse(id),
        };
        match direct.expected {
            Some((from, settings)) if from == dial.from => {
                let Some(incoming) = self.take_incoming(id) else { return };
                if let Err(cause) = self.respond(slot, incoming, &[], settings) {
                    self.fail(slot, cause);
                }
            }
            Some(_) => self.refuse(id),
            None => {
                if let Some(earlier) = direct.parked.replace(id) {
                    self.refuse(earlier);
                }
                self.park(id);
            }
        }
    }

    pub(super) fn abandon_direct(&mut self, direct: &Direct) {
        if let Some(id) = direct.parked {
            self.refuse(id);
        }
    }
}
