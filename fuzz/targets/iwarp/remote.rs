//! The bare socket. Its frames are built from the RFCs, with none of the provider's code.

use std::{
    collections::VecDeque,
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use pinwise_fuzz::{Input, pattern};
use pinwise_verbs::Target;

use crate::{ATOMIC, ATOMIC_RESPONSE, READ, RESPONSE, SEND, WRITE, end::End};

/// A whole message, or one that has arrived.
pub struct Frame {
    pub opcode: u8,
    /// None for a tagged one.
    queue: Option<u32>,
    pub key: u32,
    pub number: u32,
    address: u64,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn tagged(opcode: u8, Target { address, key }: Target, payload: Vec<u8>) -> Self {
        Self { opcode, queue: None, key, number: 0, address, payload }
    }

    pub fn untagged(opcode: u8, queue: u32, number: u32, payload: Vec<u8>) -> Self {
        Self { opcode, queue: Some(queue), key: 0, number, address: 0, payload }
    }
}

pub struct Remote {
    socket: TcpStream,
    crc: bool,
    pub unsent: Vec<u8>,
    unread: Vec<u8>,
    is_greeted: bool,
    is_closed: bool,
    /// The engine's reads and atomics that are still to be answered.
    pub requests: VecDeque<Frame>,
    /// Reads and atomics that the engine has answered.
    pub answers: u32,
    /// The start of each of its frames, for a Terminate to quote.
    pub heads: Vec<Vec<u8>>,
    /// Every payload was the pattern at its offset.
    pub data_is_right: bool,
}

impl Remote {
    pub fn new(socket: TcpStream, crc: bool, startup: Vec<u8>) -> Self {
        socket.set_nonblocking(true).and(socket.set_nodelay(true)).unwrap();
        let unsent = startup;
        let data_is_right = true;
        Self {
            socket,
            crc,
            unsent,
            unread: Default::default(),
            is_greeted: false,
            is_closed: false,
            requests: Default::default(),
            answers: Default::default(),
            heads: Default::default(),
            data_is_right,
        }
    }

    /// Whether its start-up frame has gone and the engine's has come.
    pub fn is_greeted(&self) -> bool {
        self.is_greeted && self.is_flushed()
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Queues a message in segments. Damage comes before the CRC, so that it gets past that.
    pub fn put(&mut self, frame: Frame, input: &mut Input) {
        let Frame { opcode, queue, key, number, address, payload } = frame;
        let is_data = matches!(opcode, WRITE | RESPONSE..=6);
        let most = if is_data { input.pick(&[65_000, 20_001, 1500, 90]) } else { 65_000 };
        let count = payload.len().div_ceil(most).max(1);
        let spoiled = usize::from(input.byte()) % count;
        for index in 0..count {
            let offset = index * most;
            let last = u8::from(index + 1 == count) << 6;
            let mut segment = vec![u8::from(queue.is_none()) << 7 | last | 1, 0x40 | opcode];
            segment.extend(key.to_be_bytes());
            match queue {
                None => segment.extend(address.wrapping_add(offset as u64).to_be_bytes()),
                Some(queue) => {
                    segment.extend([queue, number, offset as u32].map(u32::to_be_bytes).concat())
                }
            }
            segment.extend(&payload[offset..payload.len().min(offset + most)]);
            if index == spoiled {
                input.damage(&mut segment);
            }
            let start = self.unsent.len();
            self.unsent.extend((segment.len() as u16).to_be_bytes());
            self.unsent.extend_from_slice(&segment);
            self.unsent.resize(start + (segment.len() + 2).next_multiple_of(4), 0);
            self.unsent.extend(crc_fast::crc32_iscsi(&self.unsent[start..]).to_le_bytes());
        }
    }

    /// Sends up to `most` bytes, lets the engine work, and checks what it sends.
    pub fn pump(&mut self, end: &mut End, most: usize) {
        match self.socket.write(&self.unsent[..most.min(self.unsent.len())]) {
            Ok(sent) => {
                self.unsent.drain(..sent);
            }
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.unsent.clear(),
        }
        end.progress();
        let outcome = self.socket.read_to_end(&mut self.unread);
        self.is_closed |= !outcome.is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock);
        let unread = std::mem::take(&mut self.unread);
        let mut used = 0;
        while let Some(len) = self.take(&unread[used..]) {
            used += len;
        }
        self.unread = unread[used..].to_vec();
    }

    /// Takes the first frame of `bytes` if it is whole, and returns its length.
    fn take(&mut self, bytes: &[u8]) -> Option<usize> {
        let length =
            |at: usize| Some(usize::from(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?)));
        if !self.is_greeted {
            let startup = bytes.get(..20 + length(18)?)?;
            assert!(startup.starts_with(b"MPA ID Re") && startup.len() <= 532);
            self.is_greeted = true;
            return Some(startup.len());
        }
        let len = length(0)? + 2;
        let frame = bytes.get(..len.next_multiple_of(4) + 4)?;
        let (covered, crc) = frame.split_last_chunk().unwrap();
        assert!(!self.crc || *crc == crc_fast::crc32_iscsi(covered).to_le_bytes(), "a wrong CRC");
        assert!(frame[2] & 0x3f == 1 && frame[3] >> 4 == 4, "a wrong version");
        let is_tagged = frame[2] & 0x80 != 0;
        let is_last = frame[2] & 0x40 != 0;
        let opcode = frame[3] & 15;
        let (head, payload) = frame[..len].split_at(if is_tagged { 16 } else { 20 });
        let offset = u32::from_be_bytes(*head.last_chunk().unwrap()) as usize;
        match opcode {
            READ | ATOMIC => {
                self.requests.push_back(Frame::untagged(opcode, 1, 0, payload.to_vec()))
            }
            WRITE | RESPONSE | SEND..=6 => {
                assert!(payload.is_ascii(), "it has sent bytes that were never lent");
                self.data_is_right &= *payload == pattern(offset, payload.len());
            }
            _ => {}
        }
        self.answers += u32::from(is_last && matches!(opcode, RESPONSE | ATOMIC_RESPONSE));
        self.heads.push(frame[..len.min(48)].to_vec());
        Some(frame.len())
    }
}
