//! Connecting, accepting, rejecting and disconnecting.
//!
//! InfiniBand and RoCE take three messages to connect, and the program moves its QP between them.
//! iWARP takes two, and the kernel moves the QP.

use rustix::io::Errno;

use super::{Command, Id, State, event, paths::first_psn};
use crate::{
    Card,
    card::Link,
    kernel::{
        Kernel, Result,
        abi::{
            cm::{
                Accept, Connect, DatagramParameters, Event, EventKind, Parameters, Reject, UDP_QKEY,
            },
            verbs::qp_state,
        },
    },
};

/// The room for private data in InfiniBand's messages. The receiver always gets all of it.
const REQUEST_DATA: u8 = 56;
const ACCEPT_DATA: u8 = 196;
const REJECT_DATA: u8 = 148;
const DATAGRAM_REQUEST_DATA: u8 = 180;
const DATAGRAM_ANSWER_DATA: u8 = 136;

/// Why a request has come to nothing.
#[derive(Clone, Copy)]
enum Refusal {
    NoListener,
    ByProgram,
    /// Its sender has given up.
    Withdrawn,
}

/// The event that tells an id on `card` of a refusal.
fn refusal(card: Card, is_datagram: bool, why: Refusal, data: Parameters) -> Event {
    if is_datagram {
        let status = if matches!(why, Refusal::NoListener) { 1 } else { 2 };
        return event(EventKind::Unreachable, status, ());
    }
    let status = match (card, why) {
        // erdma's handshake runs on the kernel's sockets, and irdma has a TCP of its own.
        (Card::Erdma, Refusal::NoListener) | (Card::IrdmaIwarp, Refusal::ByProgram) => {
            -libc::ECONNREFUSED
        }
        (Card::Erdma | Card::IrdmaIwarp, _) => -libc::ECONNRESET,
        (_, Refusal::Withdrawn) => 4,
        (_, Refusal::NoListener) => 8,
        (_, Refusal::ByProgram) => 28,
    };
    event(EventKind::Rejected, status, data)
}

impl Kernel {
    fn is_iwarp(&self, id: &Id) -> bool {
        self.link_of(id) == Some(Link::Iwarp)
    }

    /// What an id sends, as its peer receives it in a message with `room` for private data.
    fn received(&self, id: &Id, sent: &Parameters, room: u8) -> Result<Parameters> {
        let len = usize::from(sent.private_data_len);
        let room = if self.is_iwarp(id) { sent.private_data_len } else { room };
        if sent.private_data_len > room {
            return Err(Errno::INVAL);
        }
        let mut received = Parameters {
            private_data_len: room,
            responder_resources: sent.initiator_depth,
            initiator_depth: sent.responder_resources,
            ..*sent
        };
        received.private_data[len..].fill(0);
        Ok(received)
    }

    /// The id at the other end, if a message can reach it.
    fn peer(&self, number: u32) -> Option<u32> {
        let id = &self.ids[number];
        let peer = self.ids.get(id.peer?).filter(|peer| peer.peer == Some(number))?;
        id.peer.filter(|_| id.card.zip(peer.card).is_some_and(|(a, b)| self.are_linked(a, b)))
    }

    fn refuse_id(&mut self, number: u32, why: Refusal, data: Parameters) {
        let id = &mut self.ids[number];
        id.state = State::Ended;
        let card = self.setup.adapters[id.card.expect("a handshake has a card")].card;
        let event = refusal(card, id.is_datagram, why, data);
        self.announce(number, event);
    }

    pub(super) fn connect(&mut self, command: &Command<'_>) -> Result<()> {
        let Connect { conn_param: sent, id: number } = command.request();
        let id = self.id(command, number)?;
        let (State::RouteResolved, Some(card), Some(local), Some((remote, target))) =
            (id.state, id.card, id.local, id.remote)
        else {
            return Err(Errno::INVAL);
        };
        let is_datagram = id.is_datagram;
        let tos = id.tos;
        let room = if is_datagram { DATAGRAM_REQUEST_DATA } else { REQUEST_DATA };
        let offer = self.received(id, &sent, room)?;
        if !self.are_linked(card, target) {
            self.ids[number].state = State::Ended;
            self.announce(number, event(EventKind::Unreachable, -libc::ETIMEDOUT, ()));
            return Ok(());
        }
        let Some(listener) = self.listener(remote, is_datagram) else {
            self.refuse_id(number, Refusal::NoListener, Parameters::default());
            return Ok(());
        };
        let Id { state, channel, ack_timeout, .. } = self.ids[listener];
        let unread = self.channel_of(listener).events.iter().filter(|(of, _)| *of == listener);
        if state == (State::Listening { backlog: unread.count() }) {
            self.refuse_id(number, Refusal::ByProgram, Parameters::default());
            return Ok(());
        }

        let new = self.ids.vacant()?;
        let request = Id {
            state: State::Requested,
            card: Some(target),
            local: Some(remote),
            remote: Some((local, card)),
            peer: Some(number),
            offer,
            peer_psn: first_psn(number),
            retry_count: sent.retry_count,
            tos,
            ack_timeout,
            ..Id::new(channel, 0, is_datagram)
        };
        self.ids.insert(new, request);
        let id = &mut self.ids[number];
        id.state = State::Requesting;
        id.peer = Some(new);
        id.retry_count = sent.retry_count;
        let event = if is_datagram {
            let Parameters { private_data, private_data_len, .. } = offer;
            let data = DatagramParameters { private_data, private_data_len, ..Default::default() };
            event(EventKind::Request, 0, data)
        } else {
            event(EventKind::Request, 0, offer)
        };
        self.queue(listener, Event { id: new, ..event });
        Ok(())
    }

    pub(super) fn accept(&mut self, command: &Command<'_>) -> Result<()> {
        let Accept { uid, conn_param: sent, id: number, .. } = command.request();
        let id = self.id(command, number)?;
        let peer = self.peer(number);
        match id.state {
            // Without parameters, this is the connector's confirmation.
            State::Confirming if sent.valid == 0 => {
                self.ids[number].state = State::Established;
                if let Some(peer) = peer {
                    self.establish(peer, Parameters::default());
                }
                Ok(())
            }
            State::Requested if id.is_datagram => self.answer_datagram_request(number, &sent),
            State::Requested => {
                let offer = self.received(id, &sent, ACCEPT_DATA)?;
                let is_iwarp = self.is_iwarp(id);
                let peer_qp = id.offer.qp_num;
                self.ids[number].uid = uid;
                self.ids[number].state = State::Accepting;
                let Some(peer) = peer else { return Ok(()) };
                self.ids[peer].offer = offer;
                self.ids[peer].peer_psn = first_psn(number);
                if is_iwarp {
                    self.move_iwarp_qp(sent.qp_num, qp_state::RTS);
                    self.move_iwarp_qp(peer_qp, qp_state::RTS);
                    self.establish(peer, offer);
                    self.establish(number, Parameters::default());
                } else {
                    self.ids[peer].state = State::Confirming;
                    self.announce(peer, event(EventKind::Response, 0, offer));
                }
                Ok(())
            }
            _ => Err(Errno::INVAL),
        }
    }

    fn establish(&mut self, number: u32, data: Parameters) {
        self.ids[number].state = State::Established;
        self.announce(number, event(EventKind::Established, 0, data));
    }

    fn move_iwarp_qp(&mut self, number: u32, state: u8) {
        if self.qps.get(number).is_some() {
            self.qps[number].attributes.state = state;
        }
    }

    /// Tells the asker which QP serves a port (SIDR). No connection comes of it.
    fn answer_datagram_request(&mut self, number: u32, sent: &Parameters) -> Result<()> {
        let Parameters { qp_num, private_data, private_data_len, .. } =
            self.received(&self.ids[number], sent, DATAGRAM_ANSWER_DATA)?;
        self.ids[number].state = State::Ended;
        let Some(peer) = self.peer(number) else { return Ok(()) };
        let answer = DatagramParameters {
            qp_num,
            qkey: UDP_QKEY,
            ah_attr: self.path(&self.ids[peer]).ok_or(Errno::INVAL)?,
            private_data,
            private_data_len,
            ..Default::default()
        };
        self.ids[peer].state = State::Ended;
        self.announce(peer, event(EventKind::Established, 0, answer));
        Ok(())
    }

    pub(super) fn reject(&mut self, command: &Command<'_>) -> Result<()> {
        let Reject { id: number, private_data, private_data_len, .. } = command.request();
        let id = self.id(command, number)?;
        if !matches!(id.state, State::Requested | State::Accepting | State::Confirming) {
            return Err(Errno::INVAL);
        }
        let sent = Parameters { private_data, private_data_len, ..Parameters::default() };
        let data = self.received(id, &sent, REJECT_DATA)?;
        self.ids[number].state = State::Ended;
        if let Some(peer) = self.peer(number) {
            self.refuse_id(peer, Refusal::ByProgram, data);
        }
        Ok(())
    }

    pub(super) fn disconnect(&mut self, command: &Command<'_>) -> Result<()> {
        let number = command.request();
        match self.id(command, number)?.state {
            State::Established | State::Disconnected => self.hang_up(number),
            State::New | State::Bound | State::AddressResolved | State::RouteResolved => {
                return Err(Errno::INVAL);
            }
            _ => {}
        }
        Ok(())
    }

    /// Asks the peer to disconnect, or replies to its asking. The asker's event awaits that.
    fn hang_up(&mut self, number: u32) {
        let is_reply = self.ids[number].state == State::Disconnected;
        self.ids[number].state = if is_reply { State::Ended } else { State::Disconnecting };
        let Some(peer) = self.peer(number) else { return };
        let state = match self.ids[peer].state {
            State::Disconnecting => State::Ended,
            State::Established | State::Accepting => State::Disconnected,
            _ => return,
        };
        self.ids[peer].state = state;
        self.announce(peer, event(EventKind::Disconnected, 0, ()));
        // TCP replies by itself.
        if state == State::Disconnected && self.is_iwarp(&self.ids[peer]) {
            self.move_iwarp_qp(self.ids[number].offer.qp_num, qp_state::ERR);
            self.move_iwarp_qp(self.ids[peer].offer.qp_num, qp_state::ERR);
            self.hang_up(peer);
        }
    }

    /// Tells the peer of an id that is being destroyed.
    pub(super) fn abandon(&mut self, number: u32) {
        let why = match self.ids[number].state {
            State::Established | State::Disconnected => return self.hang_up(number),
            State::Requesting if !self.ids[number].is_datagram => Refusal::Withdrawn,
            State::Requested | State::Accepting | State::Confirming => Refusal::ByProgram,
            _ => return,
        };
        if let Some(peer) = self.peer(number) {
            self.refuse_id(peer, why, Parameters::default());
        }
    }
}
