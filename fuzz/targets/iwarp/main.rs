//! MPA, DDP and RDMAP: a `soft` engine against a bare socket, in one thread.

#![no_main]

mod end;
mod remote;

use std::net::{TcpListener, TcpStream};

use pinwise_fuzz::{Input, eventually, loopback, pattern};
use pinwise_verbs::{Address, ConnectOptions, Mtu, Op, Path, SendFlags, Target};

use self::{
    end::{End, LARGE},
    remote::{Frame, Remote},
};

const WRITE: u8 = 0;
const READ: u8 = 1;
const RESPONSE: u8 = 2;
const SEND: u8 = 3;
const TERMINATE: u8 = 7;
const IMMEDIATE: u8 = 8;
const ATOMIC: u8 = 10;
const ATOMIC_RESPONSE: u8 = 11;
/// Reads and atomics that the engine serves at once.
const DEPTH: u32 = 4;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pinwise_iwarp::fuzzing::wire(bytes);
    let mut input = Input::new(bytes);
    if let Some(mut talk) = Talk::open(&mut input) {
        while let Some(step) = input.step(16) {
            talk.step(step, &mut input);
        }
        talk.finish(input.faults == 0);
    }
});

struct Talk {
    end: End,
    remote: Remote,
    /// The remote end began as pinwise does.
    greeted: bool,
    /// Messages on the queues of sends, requests and atomic responses.
    sent: [u32; 3],
    /// What the writable region should hold, and each receive.
    written: Vec<u8>,
    messages: Vec<Option<Vec<u8>>>,
}

impl Talk {
    /// The handshake, with the engine as the responder, the initiator, or one end of a direct connection.
    fn open(input: &mut Input) -> Option<Self> {
        let options = ConnectOptions {
            crc: input.flag(),
            initiator_depth: input.pick(&[4, 1]),
            responder_depth: DEPTH as u8,
            mtu: input.pick(&[None, Mtu::new(256)]),
            rnr_retries: input.misbehaves().then_some(0),
            ..ConnectOptions::default()
        };
        let mut end = End::new(input.flag(), input.pick(&[300, 16, LARGE]));
        let role = input.byte() % 3;
        let crc = input.flag();
        let promises = input.flag();
        let mut key = b"MPA ID Req Frame";
        let mut data = vec![7; input.size(508)];
        let socket = match role {
            0 => TcpStream::connect(end.engine.listen(loopback()).unwrap().1),
            1 => {
                let listener = TcpListener::bind(loopback()).unwrap();
                let address = listener.local_addr().unwrap();
                end.engine.connect(end.qp, None, address, b"data", &options).unwrap();
                key = b"MPA ID Rep Frame";
                listener.accept().map(|(socket, _)| socket)
            }
            _ => {
                let path = Path { peer: Some(loopback().ip()), ..Path::default() };
                let own = end.engine.local_address(end.qp, &path).unwrap().0;
                data = [*b"pinw", *b"iseD"].concat();
                data.extend([own.qp_number, own.psn, 1, 1].map(u32::to_be_bytes).concat());
                // The lower port dials, so the engine waits.
                end.direct = Some(Address::new(1, own.gid, 1, 1));
                TcpStream::connect((loopback().ip(), own.lid))
            }
        };
        let flag = u8::from(promises) << 7;
        let mut startup = [&key[..], &[0x10 | u8::from(crc) << 6, 2]].concat();
        startup.extend((data.len() as u16 + 4).to_be_bytes());
        startup.extend([flag, 16, flag, DEPTH as u8].iter().chain(&data));
        input.damage(&mut startup);
        let crc = options.crc || startup.get(16).is_some_and(|flags| flags & 0x40 != 0);
        let mut remote = Remote::new(socket.unwrap(), crc, startup);
        end.options = options;
        while !remote.is_greeted() {
            remote.pump(&mut end, input.pick(&[usize::MAX, 1, 19]));
            if input.faults > 0 && remote.is_flushed() {
                (0..3).for_each(|_| remote.pump(&mut end, 0));
                break;
            }
            assert!(input.faults > 0 || !remote.is_closed(), "a good handshake failed");
            if remote.is_closed() {
                return None;
            }
        }
        let greeted = (promises || role == 1) && input.flag();
        let address = if greeted { u64::from_be_bytes(*b"pinwise\x01") } else { 0 };
        remote.put(Frame::tagged(WRITE, Target { address, key: 1 }, Vec::new()), input);
        let written = end.writable.bytes();
        Some(Self { end, remote, greeted, sent: [0; 3], written, messages: Vec::new() })
    }

    fn number(&mut self, queue: usize, input: &mut Input) -> u32 {
        self.sent[queue] += 1;
        input.or(self.sent[queue].into()) as u32
    }

    /// `right`, or a place that the engine must not let the remote end reach in that way.
    fn target(&self, right: Target, input: &mut Input) -> Target {
        let target = if input.misbehaves() { input.pick(&self.end.targets()) } else { right };
        Target { address: input.or(target.address), ..target }
    }

    fn read(&mut self, offset: usize, len: usize, input: &mut Input) {
        let from = self.target(self.end.readable.target(offset), input);
        let mut body = [&7u32.to_be_bytes()[..], &(offset as u64).to_be_bytes()].concat();
        body.extend([input.or(len as u64) as u32, from.key].map(u32::to_be_bytes).concat());
        body.extend(from.address.to_be_bytes());
        let number = self.number(1, input);
        self.remote.put(Frame::untagged(READ, 1, number, body), input);
    }

    fn step(&mut self, step: u8, input: &mut Input) {
        let may_ask = self.sent[1].wrapping_sub(self.remote.answers) < DEPTH;
        match step {
            0 | 1 => {
                let offset = input.size(LARGE);
                let bytes = pattern(input.byte().into(), input.size(LARGE - offset));
                self.written[offset..][..bytes.len()].copy_from_slice(&bytes);
                let to = self.target(self.end.writable.target(offset), input);
                self.remote.put(Frame::tagged(WRITE, to, bytes), input);
            }
            2 | 3 if self.messages.len() < 32 => {
                let len = input.size(self.end.room);
                let bytes = pattern(input.byte().into(), input.or(len as u64) as usize % LARGE);
                self.messages.push(Some(bytes.clone()));
                let mut frame = Frame::untagged(input.pick(&[SEND, 5]), 0, 0, bytes);
                frame.number = self.number(0, input);
                if input.misbehaves() {
                    frame.opcode += 1;
                    frame.key = input.pick(&self.end.targets()).key;
                }
                self.remote.put(frame, input);
            }
            4 if may_ask || input.misbehaves() => {
                let offset = input.size(LARGE);
                self.read(offset, input.size(LARGE - offset), input);
            }
            5 if may_ask || input.misbehaves() => {
                let at = self.target(self.end.word.target(0), input);
                let mut body = [input.pick(&[0, 2]), 9, at.key].map(u32::to_be_bytes).concat();
                let [operand, mask, compare] =
                    [(); 3].map(|()| input.pick(&[0, 1, 0x80, u64::MAX]));
                body.extend(
                    [at.address, operand, mask, compare, mask].map(u64::to_be_bytes).concat(),
                );
                let number = self.number(1, input);
                self.remote.put(Frame::untagged(ATOMIC, 1, number, body), input);
            }
            6 if self.messages.len() < 32 => {
                let body = if input.misbehaves() { b"1234SEND" } else { b"1234\0\0\0\0" };
                let number = self.number(0, input);
                self.messages.push(None);
                self.remote.put(Frame::untagged(IMMEDIATE, 0, number, body.to_vec()), input);
            }
            7 | 8 => match self.remote.requests.pop_front() {
                Some(Frame { opcode: READ, payload, .. }) => {
                    let word =
                        |at: usize| u32::from_be_bytes(*payload[at..].first_chunk().unwrap());
                    let bytes = pattern(0, input.or(word(12).into()) as usize % (2 * LARGE));
                    let to = Target { address: input.or(0), key: word(0) };
                    self.remote.put(Frame::tagged(RESPONSE, to, bytes), input);
                }
                Some(Frame { payload, .. }) => {
                    let value = u64::from_ne_bytes(*pattern(0, 8).first_chunk().unwrap());
                    let body = [&payload[4..8], &value.to_be_bytes()].concat();
                    let number = self.number(2, input);
                    self.remote.put(Frame::untagged(ATOMIC_RESPONSE, 3, number, body), input);
                }
                None => {}
            },
            9 => self.end.post_receive(),
            10 | 11 => self.post(input),
            12 if input.misbehaves() => self.spoil(input),
            _ => self.remote.pump(&mut self.end, input.size(usize::MAX)),
        }
    }

    /// A request of the engine's own. Its address is where its bytes lie in the pattern.
    fn post(&mut self, input: &mut Input) {
        let to = Target { address: 0, key: 9 };
        let op = input.pick(&[
            Op::Send,
            Op::Write(to),
            Op::Read(to),
            Op::FetchAdd(to, 1),
            Op::CompareSwap(to, 1, 2),
            Op::WriteImmediate(to, 3),
            Op::SendInvalidate(4),
            Op::SendImmediate(5),
        ]);
        input.faults += usize::from(op == Op::SendImmediate(5) && !self.greeted);
        let flags = SendFlags::from_bits_truncate(input.byte()) | SendFlags::SIGNALLED;
        self.end.post(op, flags, input.size(LARGE), input.flag());
    }

    fn spoil(&mut self, input: &mut Input) {
        match input.byte() % 6 {
            0 => self.end.bind_window(),
            1 => self.end.revoke(input.flag()),
            2 => self.end.engine.disconnect(self.end.qp),
            3 => self.remote.unsent.extend(input.bytes()),
            _ => {
                let mut body = vec![input.pick(&[1, 2, 0x11, 0x12, 0x20, 0x21]), input.byte() % 10];
                body.extend([input.pick(&[0xc0, 0xe0, 0, 3, 7]), 0]);
                let seen = &self.remote.heads;
                body.extend(
                    seen.iter().rev().nth(usize::from(input.byte() % 4)).into_iter().flatten(),
                );
                self.remote.put(Frame::untagged(TERMINATE, 2, 1, body), input);
            }
        }
    }

    /// After an honest conversation every byte must have arrived, once and in order.
    fn finish(mut self, is_honest: bool) {
        if is_honest {
            (0..self.messages.len()).for_each(|_| self.end.post_receive());
            for round in 0..2 {
                if round == 1 {
                    self.read(0, 0, &mut Input::new(&[]));
                }
                eventually("every answer", || {
                    self.remote.pump(&mut self.end, usize::MAX);
                    assert!(self.end.cause.is_none(), "{:?}", self.end.cause);
                    self.remote.answers == self.sent[1]
                });
            }
            assert!(self.end.writable.bytes() == self.written, "a write went wrong");
            assert!(self.end.received == self.messages, "a message went wrong");
            assert!(self.remote.data_is_right && self.end.fetched_is_right);
        }
        (0..3).for_each(|_| self.remote.pump(&mut self.end, usize::MAX));
        drop(self.remote);
        self.end.close();
    }
}
