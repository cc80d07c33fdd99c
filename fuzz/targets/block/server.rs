//! Clients that join any session by any path, and may lie in any field.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use pinwise::{Exposed, Remote, Request, Result};
use pinwise_fuzz::{Input, Peer, audited, eventually, loopback, pattern};
use pinwise_rnbd::{Backend, Exports};
use pinwise_rtrs::{Server, ServerConfig};

use crate::*;

/// Only the bystander sends this, and no other session may be shown it.
const SECRET: [u8; 16] = *b"\xfe\xed\xfa\xce\xfe\xed\xfa\xce\xfe\xed\xfa\xce\xfe\xed\xfa\xce";

/// A disk that insists on what the trait promises.
struct Disk {
    bytes: Mutex<Vec<u8>>,
    is_read_only: bool,
}

impl Disk {
    fn change(&self, offset: u64, len: usize, change: impl FnOnce(&mut [u8])) -> Result<()> {
        assert!(!self.is_read_only, "a write to a read-only disk");
        self.with(offset, len, change)
    }

    fn with(&self, offset: u64, len: usize, visit: impl FnOnce(&mut [u8])) -> Result<()> {
        assert!((offset as usize | len).is_multiple_of(512), "part of a block");
        visit(&mut self.bytes.lock().unwrap()[offset as usize..][..len]);
        Ok(())
    }
}

impl Backend for Disk {
    fn size(&self) -> u64 {
        DISK as u64
    }

    fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    fn read(&self, offset: u64, into: &Exposed) -> Result<()> {
        self.with(offset, into.len(), |bytes| into.write_at(0, bytes).unwrap())
    }

    fn try_read(&self, offset: u64, into: &Exposed) -> bool {
        offset & 512 == 0 && self.read(offset, into).is_ok()
    }

    fn read_slice(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.with(offset, into.len(), |bytes| into.copy_from_slice(bytes))
    }

    fn next_data(&self, offset: u64) -> Result<u64> {
        let bytes = &self.bytes.lock().unwrap()[offset as usize..];
        Ok(offset + bytes.iter().take_while(|&&byte| byte == 0).count() as u64)
    }

    fn write(&self, offset: u64, from: &Exposed) -> Result<()> {
        self.change(offset, from.len(), |bytes| from.read_at(0, bytes).unwrap())
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }

    fn write_zeroes(&self, offset: u64, len: u64) -> Result<()> {
        self.change(offset, len as usize, |bytes| bytes.fill(0))
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.write_zeroes(offset, len)
    }
}

struct Path {
    conns: Vec<usize>,
    /// By chunk, once they have come.
    keys: Vec<Remote>,
    /// Where each chunk's read goes.
    room: Exposed,
    /// The chunks that have a request.
    busy: [bool; DEPTH as usize],
    /// Requests and responses.
    counts: [usize; 2],
    errno: u32,
}

fn open(disk: u8, mode: u8) -> Vec<u8> {
    [&[2, 0, 0, 0, mode, 0, b'a' + disk][..], &[0; 257]].concat()
}

fn io(disk: u64, op: u64, sector: u64, len: u64) -> Vec<u8> {
    fields(&[(4, 4), (disk, 4), (sector, 8), (op, 4), (len, 4), (0, 8)])
}

impl Path {
    fn dial(peer: &mut Peer, server: SocketAddr, session: u8, input: &mut Input) -> Self {
        let path = input.byte() % 3;
        let life = input.byte() % 4;
        let count = input.pick(&[1, 2]);
        let dial = |connection| {
            let mut join = fields(&[
                (0, 2),
                (0x1bbd, 2),
                (0x200, 2),
                (connection, 2),
                (count, 2),
                (life.into(), 2),
            ]);
            join.extend([[path; 16], [session; 16]].concat());
            join.extend([*b"\x01\0\0\0", *b"pinw", [path * 4 + life, 0, 0, 0]].concat());
            input.damage(&mut join);
            peer.dial(server, &join)
        };
        let conns: Vec<usize> = (0..count).map(dial).collect();
        let mut request = [&b"\0\0name"[..], &[0; 266]].concat();
        input.damage(&mut request);
        peer.send(conns[0], &request);
        peer.settle();
        let room = peer.expose(vec![0; usize::from(DEPTH) * MAX_IO]);
        Self { conns, keys: Vec::new(), room, busy: Default::default(), counts: [0; 2], errno: 0 }
    }

    /// `data` is a write's, or as long as a read's.
    fn request(
        &mut self,
        peer: &mut Peer,
        is_write: bool,
        data: &[u8],
        mut message: Vec<u8>,
        input: &mut Input,
    ) {
        let chunk = usize::from(input.byte() % DEPTH as u8);
        let Some(&key) = self.keys.get(chunk).filter(|_| !self.busy[chunk] || input.misbehaves())
        else {
            return;
        };
        input.damage(&mut message);
        let mut header = fields(&[(if is_write { 2 } else { 3 }, 2), (message.len() as u64, 2)]);
        if !is_write {
            header.extend(fields(&[(0, 2), (u64::from(!data.is_empty()), 2)]));
            let start = chunk * MAX_IO;
            header.extend(descriptor(self.room.remote().slice(start..start + data.len()).unwrap()));
        }
        input.damage(&mut header);
        let at = input.or((chunk << CHUNK_SHIFT | (data.len() + message.len())) as u64) as u32;
        let skipped = if is_write { 0 } else { data.len() };
        let bytes = peer.buffer(&[&data[skipped..], &message, &header].concat());
        let conn = self.conns[usize::from(input.byte()) % self.conns.len()];
        peer.post(conn, Request::write_with_immediate(bytes, key.slice(skipped..).unwrap(), at));
        self.busy[chunk] = true;
        self.counts[0] += 1;
    }

    fn listen(&mut self, peer: &mut Peer) {
        while let Some(message) = self.conns.iter().find_map(|&conn| peer.receive(conn)) {
            match message.immediate {
                None => {
                    for range in message.bytes[8..].chunks(16).map(described) {
                        let starts = (0..range.len()).step_by(CHUNK);
                        self.keys.extend(starts.map(|at| range.slice(at..at + CHUNK).unwrap()));
                    }
                    assert_eq!(self.keys.len(), usize::from(DEPTH));
                }
                Some(response) if response >> 28 == 1 => {
                    let chunk = (response & 0x7ffff) as usize;
                    self.busy[chunk] = false;
                    self.errno = (response ^ RESPONSE) >> 19;
                    self.counts[1] += 1;
                    assert!(self.counts[1] <= self.counts[0], "a response to no request");
                    if let (Some(key), old) = (message.bytes.get(4..8), self.keys[chunk]) {
                        self.keys[chunk] = Remote::new(old.address(), number(key) as u32, CHUNK);
                    }
                }
                Some(_) => {}
            }
        }
    }

    fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.room.len()];
        self.room.read_at(0, &mut bytes).unwrap();
        bytes
    }

    /// An honest request in chunk 0. Returns its errno.
    fn call(&mut self, peer: &mut Peer, is_write: bool, data: &[u8], message: Vec<u8>) -> u32 {
        let wait = |path: &mut Self, peer: &mut Peer| {
            peer.until("the bystander's response", |peer| {
                path.listen(peer);
                assert!(peer.is_open(path.conns[0]), "the bystander lost its path");
                !path.keys.is_empty() && !path.busy[0]
            });
        };
        wait(self, peer);
        self.request(peer, is_write, data, message, &mut Input::new(&[]));
        wait(self, peer);
        self.errno
    }

    fn step(&mut self, peer: &mut Peer, step: u8, input: &mut Input) {
        let disk = input.byte() % 2;
        let sector = input.byte();
        let len = 512 * usize::from(input.byte() % 9);
        let io = |op, input: &mut Input| {
            io(disk.into(), op, input.or(sector.into()), input.or(len as u64))
        };
        match step {
            0 => self.request(
                peer,
                false,
                &[0; 36],
                [&[0, 0, 0, 0, 2][..], &[0; 11], input.pick(&[b"pin1", &[0; 4]]), &[7; 16]]
                    .concat(),
                input,
            ),
            1 | 2 => self.request(peer, false, &[0; 56], open(disk, sector % 3), input),
            3 | 4 => self.request(peer, false, &vec![0; len], io(0, input), input),
            5 | 6 => self.request(
                peer,
                true,
                &pattern(1, len),
                io(input.pick(&[1, 0x301]), input),
                input,
            ),
            7 => self.request(peer, true, &[], io(input.pick(&[2, 3, 4, 5, 0x82]), input), input),
            8 => self.request(peer, true, &[], fields(&[(5, 4), (disk.into(), 4)]), input),
            9 => {
                let signal = input.pick(&[HEARTBEAT, 9 << 28, FENCE | u32::from(sector % 12)]);
                let signal = input.or(signal.into()) as u32;
                self.counts[0] += usize::from(signal >> 28 == 0);
                peer.post(
                    self.conns[0],
                    Request::write_with_immediate((), Remote::default(), signal),
                );
            }
            10 => peer.close(self.conns[usize::from(disk) % self.conns.len()]),
            11 if input.misbehaves() => peer.send(self.conns[0], &input.bytes()),
            12 => {
                let map = self::io(disk.into(), 0x80, input.or(sector.into()), input.or(0));
                self.request(peer, false, &[0; MAX_IO], map, input);
            }
            13 => self.request(peer, false, &[0; 8], io(0x81, input), input),
            _ => peer.settle(),
        }
    }
}

pub fn run(input: &mut Input) {
    audited(1 << 20, |device| {
        let mut exports = Exports::new();
        for (name, is_read_only) in [("a", false), ("b", true)] {
            let disk = Disk { bytes: pattern(0, DISK).into(), is_read_only };
            exports.add(name, Arc::new(disk), 1).unwrap();
        }
        let config =
            ServerConfig::new().max_sessions(3).queue_depth(DEPTH.into()).max_io_size(MAX_IO);
        let server =
            Server::start(device, loopback(), config.always_invalidate(input.flag()), exports);
        let server = server.unwrap();
        let mut peer = Peer::default();
        let address = server.local_addr();
        let mut bystander = Path::dial(&mut peer, address, 0xb7, &mut Input::new(&[]));
        assert_ne!(bystander.call(&mut peer, true, &SECRET.repeat(256), io(1, 1, 0, 4096)), 0);

        let mut paths = Vec::<Path>::new();
        for _ in 0..200 {
            let Some(step) = input.step(16) else { break };
            if paths.is_empty() || step == 15 && paths.len() < 6 {
                let mut path = Path::dial(&mut peer, address, input.byte() % 3, input);
                // Little else is possible until a disk is open.
                path.listen(&mut peer);
                path.request(&mut peer, false, &[0; 56], open(0, input.pick(&[1, 2, 0])), input);
                peer.settle();
                paths.push(path);
            } else {
                let index = usize::from(input.byte()) % paths.len();
                paths[index].step(&mut peer, step, input);
            }
            paths.iter_mut().for_each(|path| path.listen(&mut peer));
        }
        peer.settle();
        for path in &mut paths {
            path.listen(&mut peer);
            assert!(!path.read().windows(16).any(|it| it == SECRET), "another session's bytes");
        }

        assert_eq!(bystander.call(&mut peer, false, &[0; 56], open(1, 0)), 0);
        assert_eq!(bystander.call(&mut peer, false, &[0; MAX_IO], io(1, 0, 1, MAX_IO as u64)), 0);
        assert!(bystander.read()[..MAX_IO] == pattern(512, MAX_IO));
        drop(peer);
        let budget = device.domain().owner().budget();
        eventually("every session to end", || budget.ledger().total.mapped == 0);
        server.stopper().stop(Duration::ZERO);
        server.join().unwrap();
    });
}
