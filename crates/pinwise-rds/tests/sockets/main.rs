//! Nodes on `soft`, each with a loopback address of its own.

mod datagrams;
mod fairness;
mod hostile;
mod ownership;
mod pressure;
mod profiles;
mod rdma;

use std::{net::SocketAddr, time::Duration};

use pinwise_rds::{Node, NodeConfig, Socket};
use pinwise_testing::{PATIENCE, device, own_host, pattern, soft, until};

const MOMENT: Duration = Duration::from_millis(50);

fn bind(node: &Node, address: impl Into<SocketAddr>) -> Socket {
    let socket = node.bind(address.into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE));
    socket.set_write_timeout(Some(PATIENCE));
    socket
}

/// A socket on a node of its own.
fn lone(config: NodeConfig) -> Socket {
    bind(&Node::start(device(), config).unwrap(), (own_host(), 0))
}

fn pair() -> [Socket; 2] {
    [(); 2].map(|()| lone(NodeConfig::new()))
}

/// Another port of the same address.
fn beside(socket: &Socket) -> Socket {
    bind(socket.node(), (socket.local_addr().ip(), 0))
}
