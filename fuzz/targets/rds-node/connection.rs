//! The peer's end of one connection, written from the wire format with none of the crate's code.

use std::net::IpAddr;

use pinwise_fuzz::{Input, Peer};

use crate::{SECRET, message};

const HEADER: usize = 48;
const FRAGMENT: usize = 4096;
const MAP: u8 = 1;

/// The data of a request to connect, or of its acceptance.
pub fn hello(from: IpAddr, to: IpAddr, tos: u8, credit: u32) -> Vec<u8> {
    let [IpAddr::V4(from), IpAddr::V4(to)] = [from, to] else { unreachable!() };
    let version = [4, 1, 0, 3, tos];
    let credit = credit.to_be_bytes();
    [&from.octets()[..], &to.octets(), &version, &[0; 11], &credit, &[0; 4]].concat()
}

#[derive(Default)]
pub struct Header {
    /// The source and the destination.
    pub ports: [u16; 2],
    pub flags: u8,
    pub extensions: Vec<u8>,
}

#[derive(Default)]
pub struct RdsConnection {
    pub id: usize,
    sequence: u64,
    /// The node's last whole message, and the last that it was told of.
    heard: u64,
    acknowledged: u64,
    /// Where that message went.
    pub last_port: u16,
    /// What has come of the next.
    body: Vec<u8>,
}

impl RdsConnection {
    pub fn new(id: usize) -> Self {
        // A later connection's numbers are higher, so its messages are not taken for repeats.
        Self { id, sequence: (id as u64) << 16, ..Self::default() }
    }

    /// Sends a message in fragments, with no checksum. Any field of any of them may be wrong.
    pub fn send(&mut self, peer: &mut Peer, header: &Header, payload: &[u8], input: &mut Input) {
        let is_numbered = header.ports != [0; 2];
        self.sequence += u64::from(is_numbered);
        let mut head = [
            &input.or(if is_numbered { self.sequence } else { 0 }).to_be_bytes()[..],
            &input.or(self.acknowledged).to_be_bytes(),
            &(input.or(payload.len() as u64) as u32).to_be_bytes(),
            header.ports.map(u16::to_be_bytes).as_flattened(),
            &[input.or(header.flags.into()) as u8, input.or(0) as u8, 0, 0, 0, 0, 0, 0],
            &header.extensions,
        ]
        .concat();
        head.resize(HEADER, 0);
        for at in (0..payload.len().max(1)).step_by(FRAGMENT) {
            let mut send = [&head, &payload[at..payload.len().min(at + FRAGMENT)]].concat();
            input.damage(&mut send);
            peer.send(self.id, &send);
            if at > 0 && input.misbehaves() {
                return;
            }
        }
    }

    pub fn acknowledge(&mut self, peer: &mut Peer, input: &mut Input) {
        if std::mem::replace(&mut self.acknowledged, self.heard) != self.heard || input.flag() {
            self.send(peer, &Header::default(), &[], input);
        }
    }

    /// Whatever it was sent, the node's own messages are whole, in order and right.
    pub fn listen(&mut self, peer: &mut Peer) {
        while let Some(send) = peer.receive(self.id) {
            let (head, payload) = send.bytes.split_at(HEADER);
            let number = |at, len| head[at..][..len].iter().fold(0, |n, &b| n << 8 | u64::from(b));
            assert_eq!((0..HEADER).step_by(2).map(|at| number(at, 2)).sum::<u64>() % 0xffff, 0);
            assert!(!payload.windows(SECRET.len()).any(|it| it == SECRET), "another peer's bytes");
            let sequence = number(0, 8);
            let len = number(16, 4) as usize;
            if sequence == 0 && len == 0 {
                continue;
            }
            assert_eq!(payload.len(), FRAGMENT.min(len - self.body.len()));
            self.body.extend(payload);
            if self.body.len() == len {
                let body = std::mem::take(&mut self.body);
                if head[24] != MAP {
                    assert!(sequence > self.heard, "out of order");
                    assert!(body == message(len), "a wrong message");
                    self.heard = sequence;
                    self.last_port = number(22, 2) as u16;
                }
            }
        }
    }
}
