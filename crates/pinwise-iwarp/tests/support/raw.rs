//! A peer on a bare socket. It builds its frames from the RFCs, with none of the crate's code.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
};

use pinwise_verbs::{ConnectOptions, Event, Target};

use super::{End, until};

pub fn crc32c(bytes: &[u8]) -> u32 {
    let bit = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit))
}

/// An FPDU around a DDP segment.
pub fn fpdu(segment: &[u8]) -> Vec<u8> {
    let mut frame = [&(segment.len() as u16).to_be_bytes(), segment].concat();
    frame.resize(frame.len().next_multiple_of(4), 0);
    let crc = crc32c(&frame);
    [&frame[..], &crc.to_le_bytes()].concat()
}

pub fn tagged(opcode: u8, last: bool, to: Target, payload: &[u8]) -> Vec<u8> {
    let control = [0x81 | u8::from(last) << 6, 0x40 | opcode];
    fpdu(&[&control[..], &to.key.to_be_bytes(), &to.address.to_be_bytes(), payload].concat())
}

/// `words` are the key to invalidate, the queue, the message's number and the offset.
pub fn untagged(opcode: u8, last: bool, words: [u32; 4], payload: &[u8]) -> Vec<u8> {
    let control = [0x01 | u8::from(last) << 6, 0x40 | opcode];
    fpdu(&[&control, words.map(u32::to_be_bytes).as_flattened(), payload].concat())
}

pub fn write(to: Target, payload: &[u8]) -> Vec<u8> {
    tagged(0, true, to, payload)
}

pub fn send(msn: u32, payload: &[u8]) -> Vec<u8> {
    untagged(3, true, [0, 0, msn, 0], payload)
}

pub fn read(msn: u32, from: Target, len: u32) -> Vec<u8> {
    let sink = [&7u32.to_be_bytes()[..], &0x7000u64.to_be_bytes(), &len.to_be_bytes()].concat();
    let body = [&sink[..], &from.key.to_be_bytes(), &from.address.to_be_bytes()].concat();
    untagged(1, true, [0, 1, msn, 0], &body)
}

/// `operands` are the data to add or swap, its mask, the data to compare, and its mask.
pub fn atomic(msn: u32, code: u32, at: Target, operands: [u64; 4]) -> Vec<u8> {
    let head = [code, 0xabcd, at.key].map(u32::to_be_bytes);
    let operands = operands.map(u64::to_be_bytes);
    let body = [head.as_flattened(), &at.address.to_be_bytes(), operands.as_flattened()].concat();
    untagged(10, true, [0, 1, msn, 0], &body)
}

/// An enhanced start-up frame, with depths of 16.
pub fn startup(key: &str, crc: bool, peer_to_peer: bool) -> Vec<u8> {
    let flag = u8::from(peer_to_peer) << 7;
    [key.as_bytes(), &[0x10 | u8::from(crc) << 6, 2, 0, 4, flag, 16, flag, 16]].concat()
}

pub fn request(crc: bool) -> Vec<u8> {
    startup("MPA ID Req Frame", crc, false)
}

pub struct Raw(pub TcpStream);

impl Raw {
    fn new(socket: TcpStream) -> Self {
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    pub fn dial(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    /// Connects to `end`'s queue pair as an initiator that promises no first frame, as siw does.
    pub fn initiator(end: &mut End, options: &ConnectOptions) -> Self {
        let mut raw = Self::dial(end.listen());
        raw.put(end, &request(options.crc));
        let request = end.request();
        end.engine.accept(request, end.qp, b"", options).unwrap();
        assert_eq!(&raw.take(end, 24).unwrap()[..16], b"MPA ID Rep Frame");
        assert!(matches!(until(|| end.try_event()), Event::Established { .. }));
        raw
    }

    /// Has `end` dial, and takes its request.
    pub fn dialled_by(end: &mut End, options: &ConnectOptions) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        end.engine.connect(end.qp, None, listener.local_addr().unwrap(), b"", options).unwrap();
        let mut raw = Self::new(listener.accept().unwrap().0);
        assert_eq!(&raw.take(end, 24).unwrap()[..16], b"MPA ID Req Frame");
        raw
    }

    /// Answers the next read request, which is for no bytes.
    pub fn answer_empty_read(&mut self, end: &mut End) {
        let request = self.expect(end, 1);
        let key = u32::from_be_bytes(request[18..22].try_into().unwrap());
        self.put(end, &tagged(2, true, Target { key, address: 0 }, b""));
    }

    /// Sends `bytes`, or as many as go before `end` closes.
    pub fn put(&mut self, end: &mut End, mut bytes: &[u8]) {
        until(|| {
            match self.0.write(bytes) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(e) if e.kind() == ErrorKind::WouldBlock => {}
                Err(_) => bytes = &[],
            }
            end.progress();
            bytes.is_empty().then_some(())
        });
    }

    /// The next `len` bytes, or `None` if the stream ends first.
    pub fn take(&mut self, end: &mut End, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let mut got = 0;
        until(|| {
            end.progress();
            match self.0.read(&mut bytes[got..]) {
                Ok(more @ 1..) => got += more,
                Err(e) if e.kind() == ErrorKind::WouldBlock => {}
                _ => return Some(None),
            }
            (got == len).then_some(Some(()))
        })?;
        Some(bytes)
    }

    /// The next frame's DDP segment.
    pub fn segment(&mut self, end: &mut End) -> Option<Vec<u8>> {
        let len = usize::from(u16::from_be_bytes(self.take(end, 2)?.try_into().unwrap()));
        let mut segment = self.take(end, (len + 2).next_multiple_of(4) + 2)?;
        segment.truncate(len);
        Some(segment)
    }

    /// The next segment with this opcode.
    #[track_caller]
    pub fn expect(&mut self, end: &mut End, opcode: u8) -> Vec<u8> {
        std::iter::from_fn(|| self.segment(end))
            .find(|segment| segment[1] & 0xf == opcode)
            .expect("the stream ended first")
    }

    /// The layer and type, and the code, of the Terminate that ends the stream.
    #[track_caller]
    pub fn terminate(&mut self, end: &mut End) -> [u8; 2] {
        let segment = self.expect(end, 7);
        assert_eq!(self.segment(end), None);
        [segment[18], segment[19]]
    }
}
