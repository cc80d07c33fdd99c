//! Two ends, on a network that breaks connections and delays news of that.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Frozen, Pool, Remote};

use super::{End, LIMITS, PORTS, address};
use crate::{
    config::Limits,
    protocol::{Action, Fetch, Frame, PathConnection, QueuedMessage},
    wire::PrivateData,
};

enum Packet {
    Request(PrivateData),
    Accepted(u32),
    Confirmed,
    Fragment(Vec<u8>),
    /// An RDMA Read, and its response.
    Read(Fetch),
    Response(Fetch),
    Closed,
}

/// One connection, with what is on its way to each end.
#[derive(Default)]
pub(super) struct Wire {
    pub(super) conns: [Option<PathConnection>; 2],
    coming: [VecDeque<Packet>; 2],
    pub(super) is_cut: bool,
    /// The Sends that each end has been granted and has not used.
    credits: [i64; 2],
    /// What each end has lent, at address 0.
    loans: [Option<Frozen>; 2],
}

impl Wire {
    fn send(&mut self, to: usize, packet: Packet) {
        if !self.is_cut {
            self.coming[to].push_back(packet);
        }
    }

    /// Each end gets only some of what was on its way.
    fn cut(&mut self, random: &mut fastrand::Rng) {
        if !std::mem::replace(&mut self.is_cut, true) {
            for coming in &mut self.coming {
                coming.truncate(random.usize(..=coming.len()));
                coming.push_back(Packet::Closed);
            }
        }
    }
}

fn message(number: u32) -> Vec<u8> {
    let mut bytes = vec![number as u8; [4, 100, 4096, 4097, 9000][number as usize % 5]];
    bytes[..4].copy_from_slice(&number.to_be_bytes());
    bytes
}

pub(super) struct World {
    now: Instant,
    pool: Pool,
    pub(super) ends: [End; 2],
    pub(super) wires: Vec<Wire>,
    random: fastrand::Rng,
}

impl World {
    pub(super) fn new(pool: &Pool, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut limits = Limits { credits: random.bool().then(|| random.u32(4..12)), ..LIMITS };
        if random.u8(..3) == 0 {
            // Deep queues and a narrow window, so that messages are held back.
            limits.send_buffer = 40_000;
            limits.unacknowledged = 30_000;
            limits.receive_buffer = 200;
            limits.window = random.usize(1..6000);
        }
        if random.bool() {
            limits.least_offer = Some(4097);
            limits.takes_offers = true;
            limits.takes_long_fragments = random.bool();
        }
        let ends =
            [0, 1].map(|side| End::new(pool, limits, side, random.u64(1..1 << 62), random.u64(..)));
        Self { now: Instant::now(), pool: pool.clone(), ends, wires: Vec::new(), random }
    }

    pub(super) fn send(&mut self, side: usize, port: usize) {
        let end = &mut self.ends[side];
        let bytes = message(end.sent[port]);
        let mut payload = self.pool.take(bytes.len()).unwrap();
        payload.copy_from(&bytes).unwrap();
        let to = address(1 - side, PORTS[port]);
        let mut request = QueuedMessage {
            to,
            tos: None,
            payload: Some(payload),
            is_draft: false,
            cookie: None,
            rdma: None,
        };
        end.sent[port] +=
            u32::from(end.protocol.send(end.ports[0], &mut request).unwrap().is_none());
    }

    fn read(&mut self, side: usize) -> bool {
        let end = &mut self.ends[side];
        let mut any = false;
        for port in 0..2 {
            while let Some(datagram) = end.protocol.receive(end.ports[port], usize::MAX).unwrap() {
                let number = u32::from_be_bytes(*datagram.first_chunk().unwrap());
                let due = end.expected[port];
                assert!(
                    number == due || port == 1 && number > due,
                    "{number} came where {due} was due"
                );
                assert!(*datagram == message(number));
                end.expected[port] = number + 1;
                any = true;
            }
        }
        any
    }

    /// One turn of a driver whose send queues have `room`.
    pub(super) fn drive(&mut self, side: usize, room: usize) -> bool {
        let protocol = &mut self.ends[side].protocol;
        let mut full = Vec::new();
        let mut any = false;
        if protocol.poll_timeout().is_some_and(|time| time <= self.now) {
            protocol.handle_timeout(self.now);
        }
        while let Some(action) = protocol.poll_action(self.now) {
            let conn = match action {
                Action::Dial(conn, private_data) => {
                    let mut wire = Wire::default();
                    wire.conns[side] = Some(conn);
                    wire.credits[1 - side] = private_data.credit.into();
                    wire.send(1 - side, Packet::Request(private_data));
                    self.wires.push(wire);
                    any = true;
                    continue;
                }
                Action::Close(conn, _) | Action::Transmit(conn) => conn,
            };
            let Some(wire) = self.wires.iter_mut().find(|wire| wire.conns[side] == Some(conn))
            else {
                continue;
            };
            if let Action::Close(..) = action {
                wire.cut(&mut self.random);
                any = true;
                continue;
            }
            wire.loans[side].take_if(|_| !wire.is_cut && !protocol.is_lending(conn));
            let mut posted = 0;
            while posted < room
                && let Some(frame) = protocol.poll_frame(self.now, conn)
            {
                match frame {
                    Frame::Send { header, payload, .. } => {
                        wire.credits[side] -= 1;
                        let has_credit =
                            protocol.limits.credits.is_none() || wire.credits[side] >= 0;
                        assert!(has_credit, "overdrawn");
                        let bytes =
                            [&header.emit(), payload.as_deref().unwrap_or_default()].concat();
                        wire.send(1 - side, Packet::Fragment(bytes));
                    }
                    Frame::Lend(message) => {
                        let loan =
                            (self.random.u8(..4) > 0).then(|| Remote::new(0, 1, message.len()));
                        wire.loans[side] = loan.map(|_| message);
                        protocol.handle_lent(conn, loan);
                    }
                    Frame::Fetch(fetch) => wire.send(1 - side, Packet::Read(fetch)),
                    Frame::Rdma(_) => unreachable!("no socket asks for one"),
                }
                posted += 1;
                any = true;
            }
            if posted == room {
                full.push(conn);
            }
        }
        for conn in full {
            protocol.handle_writable(conn);
        }
        any
    }

    pub(super) fn deliver(&mut self, index: usize, side: usize) -> bool {
        let wire = &mut self.wires[index];
        let protocol = &mut self.ends[side].protocol;
        let now = self.now;
        let Some(packet) = wire.coming[side].pop_front() else { return false };
        match (packet, wire.conns[side]) {
            (Packet::Request(private_data), _) => {
                match protocol.handle_request(now, private_data).unwrap() {
                    Some((conn, reply)) => {
                        wire.conns[side] = Some(conn);
                        wire.credits[1 - side] = reply.credit.into();
                        wire.send(1 - side, Packet::Accepted(reply.credit));
                    }
                    None => wire.cut(&mut self.random),
                }
            }
            (Packet::Accepted(credit), Some(conn)) => {
                protocol.handle_connected(conn, credit).unwrap();
                wire.send(1 - side, Packet::Confirmed);
            }
            (Packet::Confirmed, Some(conn)) => protocol.handle_connected(conn, 0).unwrap(),
            (Packet::Fragment(bytes), Some(conn)) => {
                wire.credits[side] += i64::from(bytes[25]);
                if let Err(error) = protocol.handle_fragment(now, conn, &bytes) {
                    assert_eq!(error.kind(), ErrorKind::OverBudget, "{error}");
                    protocol.handle_closed(now, conn, error);
                    wire.cut(&mut self.random);
                }
            }
            (Packet::Read(mut fetch), _) => {
                let lent = wire.loans[side].as_ref().expect("the loan has ended too soon");
                fetch.buffer[fetch.filled..]
                    .copy_from_slice(&lent[fetch.rest.address() as usize..]);
                wire.send(1 - side, Packet::Response(fetch));
            }
            (Packet::Response(fetch), Some(conn)) => {
                protocol.handle_fetched(now, conn, Ok(fetch.buffer))
            }
            (Packet::Closed, Some(conn)) => {
                protocol.handle_closed(now, conn, Error::new(ErrorKind::Disconnected, "cut"));
            }
            (_, None) => {}
        }
        true
    }

    pub(super) fn step(&mut self) {
        let side = self.random.usize(..2);
        let wire = self.random.usize(..self.wires.len().max(1));
        match self.random.u8(..32) {
            0..5 => self.send(side, 0),
            5 => self.send(side, 1),
            6..13 => {
                self.drive(side, 1 + wire * 3 % 5 + side * 4);
            }
            13..25 if !self.wires.is_empty() => {
                for _ in 0..self.random.u8(1..6) {
                    self.deliver(wire, side);
                }
            }
            25 if !self.wires.is_empty() => self.wires[wire].cut(&mut self.random),
            26 if self.random.bool() => {
                self.ends[side].protocol.reset(self.now, None);
            }
            26 => {
                let End { protocol, ports, .. } = &mut self.ends[side];
                protocol.cancel(ports[0], Some(address(1 - side, PORTS[1])));
            }
            27 => {
                self.read(side);
            }
            _ => self.now += Duration::from_millis(self.random.u64(..12)),
        }
        self.wires.retain(|wire| !wire.is_cut || wire.coming.iter().any(|it| !it.is_empty()));
    }

    /// Runs with no more faults until nothing moves.
    pub(super) fn settle(&mut self) {
        for _ in 0..1000 {
            let mut moved = false;
            for side in 0..2 {
                moved |= self.drive(side, 16) | self.read(side);
                for index in 0..self.wires.len() {
                    while self.deliver(index, 1 - side) {
                        moved = true;
                    }
                }
            }
            match self.ends.iter().filter_map(|end| end.protocol.poll_timeout()).min() {
                _ if moved => {}
                Some(time) => self.now = self.now.max(time),
                None => return,
            }
        }
        panic!("the ends never came to rest");
    }

    pub(super) fn assert_delivered(&mut self) {
        for side in 0..2 {
            assert_eq!(self.ends[side].expected[0], self.ends[1 - side].sent[0]);
            let End { protocol, ports, .. } = &mut self.ends[side];
            assert!(protocol.is_flushed(ports[0]).unwrap() && protocol.is_drained());
            assert_eq!(protocol.ports.held, 0);
            assert!(self.wires.iter().all(|wire| wire.is_cut || wire.loans[side].is_none()));
        }
    }
}

/// Takes each step from two bytes of `schedule`, so that a fuzzer can change one and keep the rest.
#[cfg(fuzzing)]
pub(crate) fn follow(pool: &Pool, schedule: &[u8]) {
    let mut seeds = schedule.as_chunks().0.iter().map(|&seed| u16::from_le_bytes(seed).into());
    let mut world = World::new(pool, seeds.next().unwrap_or(0));
    for seed in seeds {
        world.random.seed(seed);
        world.step();
    }
    world.settle();
    world.assert_delivered();
}
