//! The connection manager (`rdma_cm`): its channels, ids and events.
//!
//! A message between two ids arrives at once. It differs from Linux's in that a loopback address is
//! a card's address like any other, and that it has no `AF_IB` and no multicast.

mod addresses;
mod handshake;
mod paths;

use std::{collections::VecDeque, net::SocketAddr, os::fd::OwnedFd};

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    Answer, Kernel, Result,
    abi::cm::{self as abi, CreateId, Event, EventKind, Header, Parameters, Question, SetOption},
    pipe::{FileId, Pipe},
    process::{Memory, Process},
    verbs::prefix,
};
use crate::protocol::{self, Reply};

/// An open `/dev/infiniband/rdma_cm`.
pub(super) struct Channel {
    /// It is readable while there are events.
    node: Pipe,
    /// Each with the id that it counts as reported on, which for a request is the listener.
    events: VecDeque<(u32, Event)>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum State {
    New,
    Bound,
    Listening {
        backlog: usize,
    },
    AddressResolved,
    RouteResolved,
    /// It has sent a request (REQ).
    Requesting,
    /// It has an acceptance (REP), and has not confirmed that (RTU).
    Confirming,
    /// It stands for a request that has no answer yet.
    Requested,
    /// It has accepted, and waits for the confirmation.
    Accepting,
    Established,
    /// It has asked to disconnect (DREQ).
    Disconnecting,
    /// Its peer has, and waits for its reply (DREP).
    Disconnected,
    Ended,
}

/// An `rdma_cm_id`.
pub(super) struct Id {
    channel: FileId,
    /// The library's pointer to it. A request has none, and gets no events, until it is accepted.
    uid: u64,
    is_datagram: bool,
    state: State,
    reported: u32,
    card: Option<usize>,
    local: Option<SocketAddr>,
    /// Whether it holds its port, which the id of a request does not.
    is_bound: bool,
    remote: Option<(SocketAddr, usize)>,
    peer: Option<u32>,
    /// What the peer has offered, from this end's view, and the first PSN that it sends.
    offer: Parameters,
    peer_psn: u32,
    retry_count: u8,
    tos: u8,
    ack_timeout: Option<u8>,
    reuses_address: bool,
    is_one_family: bool,
}

impl Id {
    fn new(channel: FileId, uid: u64, is_datagram: bool) -> Self {
        Self {
            channel,
            uid,
            is_datagram,
            state: State::New,
            reported: 0,
            card: None,
            local: None,
            is_bound: false,
            remote: None,
            peer: None,
            offer: Parameters::default(),
            peer_psn: 0,
            retry_count: 0,
            tos: 0,
            ack_timeout: None,
            reuses_address: false,
            is_one_family: false,
        }
    }
}

/// A command of one channel.
struct Command<'a> {
    channel: FileId,
    memory: Memory,
    input: &'a [u8],
    response_len: usize,
}

impl Command<'_> {
    fn request<T: FromBytes + IntoBytes>(&self) -> T {
        prefix(self.input)
    }

    fn respond(&self, address: u64, response: impl Immutable + IntoBytes) -> Result<()> {
        let mut bytes = response.as_bytes().to_vec();
        bytes.resize(self.response_len, 0);
        self.memory.write(address, &bytes)
    }
}

fn event(kind: EventKind, status: i32, parameters: impl Immutable + IntoBytes) -> Event {
    Event { event: kind as u32, status, param: prefix(parameters.as_bytes()), ..Event::default() }
}

impl Kernel {
    pub(super) fn open_channel(&mut self) -> Result<OwnedFd> {
        let (node, file) = self.create_file()?;
        self.channels.insert(node.id, Channel { node, events: VecDeque::new() });
        Ok(file)
    }

    pub(super) fn close_channel(&mut self, channel: FileId) {
        if !self.channels.contains_key(&channel) {
            return;
        }
        for number in self.ids_where(|id| id.channel == channel) {
            self.destroy_id(number);
        }
        self.channels.remove(&channel);
    }

    fn ids_where(&self, test: impl Fn(&Id) -> bool) -> Vec<u32> {
        self.ids.iter().filter(|(_, id)| test(id)).map(|(number, _)| number).collect()
    }

    pub(super) fn cm_command(
        &mut self,
        process: &Process,
        channel: FileId,
        bytes: &[u8],
    ) -> Result<Answer> {
        let (header, input) = Header::read_from_prefix(bytes).map_err(|_| Errno::INVAL)?;
        let response_len = header.out.into();
        let command = Command { channel, memory: process.memory(), input, response_len };
        if header.cmd == abi::GET_EVENT {
            return self.get_event(&command);
        }
        let outcome = self.dispatch_cm(header.cmd, &command);
        self.log(format_args!("process {}: CM command {}: {outcome:?}", process.pid, header.cmd));
        outcome.map(|()| Answer::default())
    }

    fn dispatch_cm(&mut self, code: u32, command: &Command<'_>) -> Result<()> {
        let question: Question = command.request();
        match code {
            abi::CREATE_ID => self.create_id(command),
            abi::DESTROY_ID => {
                let reported = self.id(command, question.id)?.reported;
                self.destroy_id(question.id);
                command.respond(question.response, reported)
            }
            abi::MIGRATE_ID => {
                let reported = self.ids.get(question.id).ok_or(Errno::NOENT)?.reported;
                self.migrate(question.id, command.channel);
                command.respond(question.response, reported)
            }
            abi::QUERY_ROUTE => {
                command.respond(question.response, self.route(self.id(command, question.id)?))
            }
            abi::INIT_QP_ATTR => {
                self.id(command, question.id)?;
                let attributes = self.qp_attributes(question.id, question.qp_state as u8)?;
                command.respond(question.response, attributes)
            }
            abi::SET_OPTION => self.set_option(command),
            abi::BIND_IP => self.bind_ip(command),
            abi::RESOLVE_IP => self.resolve_ip(command),
            abi::RESOLVE_ROUTE => self.resolve_route(command),
            abi::LISTEN => self.listen(command),
            abi::CONNECT => self.connect(command),
            abi::ACCEPT => self.accept(command),
            abi::REJECT => self.reject(command),
            abi::DISCONNECT => self.disconnect(command),
            _ => Err(Errno::NOSYS),
        }
    }

    /// The id that a command names.
    fn id(&self, command: &Command<'_>, number: u32) -> Result<&Id> {
        let id = self.ids.get(number).ok_or(Errno::NOENT)?;
        if id.channel == command.channel { Ok(id) } else { Err(Errno::INVAL) }
    }

    fn create_id(&mut self, command: &Command<'_>) -> Result<()> {
        let request: CreateId = command.request();
        if !matches!(request.ps, abi::PS_TCP | abi::PS_UDP) {
            return Err(Errno::INVAL);
        }
        let number = self.ids.vacant()?;
        self.ids.insert(number, Id::new(command.channel, request.uid, request.ps == abi::PS_UDP));
        command.respond(request.response, number)
    }

    /// Ends what an id stands for. A listener takes the requests that were never read with it.
    fn destroy_id(&mut self, number: u32) {
        if self.ids.get(number).is_none() {
            return;
        }
        self.abandon(number);
        for (_, event) in self.take_events(number) {
            if event.id != number {
                self.destroy_id(event.id);
            }
        }
        self.ids.remove(number);
    }

    fn migrate(&mut self, number: u32, channel: FileId) {
        let events = self.take_events(number);
        self.ids[number].channel = channel;
        for (_, event) in events {
            if self.ids.get(event.id).is_some() {
                self.ids[event.id].channel = channel;
                self.queue(number, event);
            }
        }
    }

    fn set_option(&mut self, command: &Command<'_>) -> Result<()> {
        let request: SetOption = command.request();
        self.id(command, request.id)?;
        let value = command.memory.read(request.optval, request.optlen.min(8) as usize)?;
        let is_set = value.iter().any(|&byte| byte != 0);
        let id = &mut self.ids[request.id];
        match (request.level, request.optname, value.len()) {
            (0, abi::option::TOS, 1) => id.tos = value[0],
            (0, abi::option::ACK_TIMEOUT, 1) => id.ack_timeout = Some(value[0]),
            (0, abi::option::REUSEADDR, 4) => id.reuses_address = is_set,
            (0, abi::option::AFONLY, 4) => id.is_one_family = is_set,
            (0, ..=abi::option::ACK_TIMEOUT, _) => return Err(Errno::INVAL),
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn channel_of(&mut self, number: u32) -> &mut Channel {
        self.channels.get_mut(&self.ids[number].channel).expect("an id's channel is open")
    }

    /// Tells an id's program of an event of that id.
    fn announce(&mut self, number: u32, event: Event) {
        self.queue(number, Event { id: number, ..event });
    }

    fn queue(&mut self, number: u32, event: Event) {
        let uid = self.ids[number].uid;
        if uid != 0 {
            let channel = self.channel_of(number);
            channel.events.push_back((number, Event { uid, ..event }));
            channel.node.push(&[0]);
        }
    }

    /// Takes back an id's unread events.
    fn take_events(&mut self, number: u32) -> VecDeque<(u32, Event)> {
        let channel = self.channel_of(number);
        let (taken, kept) = channel.events.drain(..).partition(|&(of, _)| of == number);
        channel.events = kept;
        if channel.events.is_empty() {
            channel.node.take_unread();
        }
        taken
    }

    fn get_event(&mut self, command: &Command<'_>) -> Result<Answer> {
        let channel = self.channels.get_mut(&command.channel).expect("the channel is open");
        let Some((number, event)) = channel.events.pop_front() else {
            return Ok(Reply { action: protocol::WAIT, ..Reply::default() }.into());
        };
        if channel.events.is_empty() {
            channel.node.take_unread();
        }
        self.ids[number].reported += 1;
        command.respond(command.request(), event)?;
        Ok(Answer::default())
    }

    pub(super) fn announce_address_change(&mut self, card: usize) {
        for number in self.ids_where(|id| id.card == Some(card)) {
            self.announce(number, event(EventKind::AddressChange, 0, ()));
        }
    }
}
