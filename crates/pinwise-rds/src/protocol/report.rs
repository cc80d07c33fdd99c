//! The protocol's state, as `NodeInfo`.
//!
//! It runs under the protocol's lock, so it lists only so many messages.

use std::net::SocketAddr;

use super::{PathConnection, Protocol, State};
use crate::info::{
    ConnectionInfo, ConnectionState, MOST_MESSAGES, MessageInfo, NodeInfo, SocketInfo,
};

impl Protocol {
    /// Fills in all of `info` that the protocol knows.
    pub(crate) fn report(
        &self,
        info: &mut NodeInfo,
        service_level: impl Fn(u8) -> u8,
        send_depth: impl Fn(PathConnection) -> u32,
    ) {
        info.transient = self.limits.transient;
        info.counters = self.counters.clone();
        info.regions = self.leases.len();
        info.addresses = self.hosts.iter().map(|host| host.address).collect();
        let mut add = |list: &mut Vec<MessageInfo>, message| {
            if list.len() < MOST_MESSAGES {
                list.push(message)
            } else {
                info.messages_left_out += 1
            }
        };
        for (_, port) in &self.ports.table {
            let local = SocketAddr::new(self.hosts[port.host].address, port.number);
            info.sockets.push(SocketInfo {
                local,
                tos: port.tos,
                send_buffer: port.send_buffer,
                receive_buffer: port.receive_buffer,
                unacknowledged: port.unacknowledged,
                unread: port.queued,
                congested: port.congested,
            });
            for it in &port.queue {
                let remote = it.source;
                let tos = it.tos;
                let sequence = it.sequence;
                let bytes = it.len();
                add(&mut info.receive_queue, MessageInfo { local, remote, tos, sequence, bytes });
            }
        }
        info.sockets.sort_by_key(|socket| socket.local);
        for (key, &index) in &self.by_key {
            let path = &self.paths[index];
            let (state, credits) = match &path.state {
                State::Down(_) => (ConnectionState::Down, None),
                State::Dialling { .. } | State::Accepting(_) => (ConnectionState::Connecting, None),
                State::Up(session) => (ConnectionState::Up, session.credits.available()),
            };
            info.connections.push(ConnectionInfo {
                local: key.local,
                remote: key.remote,
                tos: key.tos,
                service_level: service_level(key.tos),
                state,
                sending: state == ConnectionState::Up && path.outbox.has_unsent(),
                next_tx: path.outbox.next_sequence,
                next_rx: path.history.expected(),
                connects: path.connects,
                credits,
                send_depth: send_depth(PathConnection { path: index, serial: path.serial }),
                last_error: path.last_error.as_ref().map(ToString::to_string),
            });
            for it in path.outbox.messages() {
                let message = MessageInfo {
                    local: SocketAddr::new(key.local, it.source),
                    remote: SocketAddr::new(key.remote, it.destination),
                    tos: key.tos,
                    sequence: it.sequence,
                    bytes: it.len(),
                };
                if it.is_tried() {
                    add(&mut info.retransmit_queue, message)
                } else {
                    add(&mut info.send_queue, message)
                }
            }
        }
    }
}
