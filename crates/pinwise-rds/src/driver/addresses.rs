//! Taking addresses, and remembering which are the device's.
//!
//! It owns the node's claims on its addresses, and a netlink socket that says when the host's
//! addresses change. It runs on the worker's thread.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
};

use pinwise::{Error, ErrorKind, Features, Result, Transport};
use pinwise_base::system::AddressWatch;
use pinwise_runtime::{Context, Ready};

use crate::{ownership, wire};

/// The answers that are remembered. Beyond that, the refusals are forgotten.
const MOST_ANSWERS: usize = 1024;

pub(super) struct Addresses {
    port: Option<u16>,
    /// Whether each is the device's.
    answers: HashMap<IpAddr, Result<()>>,
    /// The kernel puts a message here before a change of address returns. Nothing waits on it.
    changes: AddressWatch,
    /// By the token that each is watched with.
    claims: Vec<(IpAddr, OwnedFd)>,
    pub(super) checks: u64,
}

impl Addresses {
    pub(super) fn new(port: Option<u16>) -> Result<Self> {
        let changes = AddressWatch::new()?;
        Ok(Self { port, answers: HashMap::new(), changes, claims: Vec::new(), checks: 0 })
    }

    /// The connection manager's port at an address.
    pub(super) fn port(&self, address: IpAddr) -> u16 {
        self.port.unwrap_or(wire::service_port(address))
    }

    pub(super) fn forget(&mut self) {
        self.answers.clear();
    }

    /// Closes the connections that are queued on a claim's socket. If it cannot, it stops watching the
    /// socket, which would otherwise stay readable, and returns false.
    pub(super) fn drain_claim(&self, cx: &mut Context<'_>, token: u64) -> bool {
        let Some((_, claim)) = self.claims.get(token as usize) else { return true };
        ownership::drain_claim(claim) || cx.unwatch(claim).is_err()
    }

    pub(super) fn watch(&self, cx: &mut Context<'_>) -> Result<()> {
        for (token, (_, claim)) in self.claims.iter().enumerate() {
            cx.watch(claim, token as u64, Ready::READ)?;
        }
        Ok(())
    }

    /// Makes sure that an address is the device's, and that this node owns it and listens there.
    pub(super) fn take(&mut self, cx: &mut Context<'_>, address: SocketAddr) -> Result<()> {
        if self.changes.take_any() {
            self.forget();
        }
        if let Some(answer) = self.answers.get(&address.ip()) {
            return answer.clone();
        }
        let answer = self.ask(cx, address);
        if answer.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::NotFound) {
            if self.answers.len() >= MOST_ANSWERS {
                self.answers.retain(|_, answer| answer.is_ok());
            }
            self.answers.insert(address.ip(), answer.clone());
        }
        answer
    }

    /// Asks the connection manager whether an address is the device's, by listening there. The first
    /// listener stays, and takes the address's connections.
    fn ask(&mut self, cx: &mut Context<'_>, mut address: SocketAddr) -> Result<()> {
        let ip = address.ip();
        let device = cx.worker().device().clone();
        // The connection manager would take a loopback address for all of the host's.
        if ip.is_loopback() && device.info().transport == Transport::InfiniBand {
            let message = format!("that is not an address of {}", device.name());
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        if self.claims.iter().any(|(owned, _)| *owned == ip) {
            self.checks += 1;
            address.set_port(0);
            return cx.worker().listen(address).map(drop);
        }
        let claim = ownership::claim(ip)?;
        cx.watch(&claim, self.claims.len() as u64, Ready::READ)?;
        self.checks += 1;
        address.set_port(self.port(ip));
        cx.listen(address).map_err(|cause| match cause.kind() {
            ErrorKind::AddressInUse => {
                ownership::port_taken(cause, !device.supports(Features::HOST_PROGRESS))
            }
            _ => cause,
        })?;
        self.claims.push((ip, claim));
        Ok(())
    }
}
