//! What the RDS tools share: starting a node, and reading hosts and types of service.

use std::net::{IpAddr, SocketAddr};

use pinwise::{Cards, Error, Result};
use pinwise_base::system::{host_addresses, outward};
use pinwise_rds::{Node, NodeConfig};

use crate::{address, number};

/// The device that `--device` names, or else every card. `pinwise stat` shows their nodes' memory as
/// that of `rds`.
pub(super) fn cards(device: Option<&str>) -> Result<Cards> {
    crate::devices::cards(device, "rds")
}

/// A node on the card that has `address`.
pub(super) fn node(cards: &Cards, address: SocketAddr, config: NodeConfig) -> Result<Node> {
    Node::start_for(cards.clone(), address, config)
}

/// The address to take for `wildcard`, as an RDS socket cannot be bound to every address.
pub(super) fn only_address(cards: &Cards, wildcard: IpAddr) -> Result<IpAddr> {
    cards.check_connection_manager()?;
    let is_fit = |&ip: &IpAddr| ip.is_ipv4() == wildcard.is_ipv4() && cards.has_address(ip);
    let addresses = outward(host_addresses().into_iter().filter(is_fit));
    let help = match &addresses[..] {
        [only] => return Ok(*only),
        [] => "no card has one: see `pinwise doctor`".to_owned(),
        several => {
            let names: Vec<_> = several.iter().map(IpAddr::to_string).collect();
            format!("put one of these before the port: {}", names.join(", "))
        }
    };
    Err(Error::invalid_input("an RDS socket needs one address of this host").with_help(help))
}

/// A host with no port. A link-local address keeps its interface.
pub(super) fn host(text: &str) -> Result<SocketAddr> {
    let mut address = address::resolve(text, 0)?;
    if address.port() != 0 {
        return Err(Error::invalid_input(format!("{text:?} has a port, and must be a host alone")));
    }
    address.set_ip(IpAddr::to_canonical(&address.ip()));
    Ok(address)
}

pub(super) fn tos(text: &str) -> Result<u8, String> {
    number::integer(text)?.try_into().map_err(|_| "a type of service is at most 255".into())
}
