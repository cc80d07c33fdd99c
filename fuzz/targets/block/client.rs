//! A server that answers in any order, lies in any field, and drops paths.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use pinwise::{Exposed, Remote, Request, Result};
use pinwise_files::Checksum;
use pinwise_fuzz::{Input, PATIENCE, Peer, assert_printable, audited, pattern};
use pinwise_rnbd::{Disk, Mode, Readings, Target};
use pinwise_rtrs::{Client, ClientConfig};

use crate::*;

/// A server that has lied is dropped if the client's calls take longer than this.
const BRIEF: Duration = Duration::from_millis(40);

struct Server<'a> {
    peer: Peer,
    input: &'a mut Input,
    chunks: Exposed,
    has_new_keys: bool,
    has_fences: bool,
    has_extension: bool,
    conns: Vec<usize>,
    /// Each with its connection and its immediate data.
    requests: VecDeque<(usize, u32)>,
}

impl Server<'_> {
    fn signal(&mut self, conn: usize, signal: u32) {
        self.peer.post(conn, Request::write_with_immediate((), Remote::default(), signal));
    }

    fn tend(&mut self) {
        self.peer.pump(Duration::from_micros(50));
        while let Some(caller) = self.peer.callers.pop_front() {
            let mut welcome = fields(&[(0x1bbd, 2), (0x200, 2), (0, 2), (DEPTH.into(), 2)]);
            welcome.extend(fields(&[
                (MAX_IO as u64, 4),
                (4096, 4),
                (2 * u64::from(self.has_new_keys), 4),
            ]));
            welcome.extend(if self.has_fences { &caller.data()[48..56] } else { &[0; 8] });
            welcome.resize(56, 0);
            self.input.damage(&mut welcome);
            if self.input.misbehaves() {
                self.peer.reject(caller, &[welcome, self.input.bytes()].concat())
            } else {
                self.conns.push(self.peer.accept(caller, &welcome))
            }
        }
        for conn in self.conns.clone() {
            while let Some(message) = self.peer.receive(conn) {
                match message.immediate {
                    None => {
                        let mut keys =
                            [fields(&[(1, 2), (1, 2), (0, 4)]), descriptor(self.chunks.remote())]
                                .concat();
                        self.input.damage(&mut keys);
                        self.peer.send(conn, &keys);
                    }
                    Some(request) if request >> 28 == 0 => self.requests.push_back((conn, request)),
                    Some(asked) if asked == HEARTBEAT || asked >> 28 == FENCE >> 28 => {
                        let answer = self.input.or((asked | 1 << 28).into());
                        self.signal(conn, answer as u32);
                    }
                    Some(_) => {}
                }
            }
        }
        if !self.requests.is_empty() {
            let index = usize::from(self.input.byte()) % self.requests.len();
            let (conn, request) = self.requests.remove(index).unwrap();
            // After a lie about the chunks, a request may be anywhere.
            assert!(self.answer(conn, request).is_some() || self.input.faults > 0);
            if self.input.misbehaves() {
                self.spoil();
            }
        }
    }

    fn answer(&mut self, conn: usize, request: u32) -> Option<()> {
        let chunk = request >> CHUNK_SHIFT;
        let offset = (request & ((1 << CHUNK_SHIFT) - 1)) as usize;
        let mut bytes = vec![0; CHUNK];
        self.chunks.read_at(chunk as usize * CHUNK, &mut bytes).ok()?;
        let header = bytes.get(offset..offset + 24)?;
        let (data, message) =
            bytes[..offset].split_at(offset.checked_sub(number(&header[2..4]) as usize)?);
        let at = number(message.get(8..16).unwrap_or_default()) as usize % DISK * 512;
        let mut reply = match (*message.first()?, header[0]) {
            (0, _) if self.has_extension => [&[1], &message[1..]].concat(),
            (0, _) => [&[1, 0, 0, 0, 2][..], &[0; 31]].concat(),
            (2, _) => {
                let mut reply = fields(&[
                    (3, 4),
                    (7, 4),
                    (DISK as u64 / 512, 8),
                    (8, 4),
                    (8, 4),
                    (8, 4),
                    (0, 8),
                ]);
                reply.extend(fields(&[
                    (512, 2),
                    (512, 2),
                    (0, 5),
                    (self.input.pick(&[3, 2, 0]), 1),
                    (0, 8),
                    (0, 2),
                ]));
                reply
            }
            (4, 3) if message.get(16) == Some(&0x80) => {
                assert!(self.has_extension || self.input.faults > 0, "a map that was not offered");
                // The disk has no holes, so each is a lie.
                let left = DISK.saturating_sub(at) as u64;
                let data = left.min(self.input.pick(&[u64::MAX, 4096, 3 * 4096]));
                let mut map = fields(&[(self.input.or(0), 8), (self.input.or(data), 8)]);
                map.resize(MAX_IO, 0);
                map
            }
            (4, 3) if message.get(16) == Some(&0x81) => {
                let mut checksum = Checksum::default();
                checksum.skip(at as u64);
                checksum.update(&pattern(at, DISK.min(number(message.get(20..24)?) as usize)));
                fields(&[(checksum.value(), 8)])
            }
            (_, 3) => pattern(at, data.len()),
            _ => {
                assert!(
                    self.input.faults > 0 || data == pattern(at, data.len()),
                    "a write went wrong"
                );
                Vec::new()
            }
        };
        self.input.damage(&mut reply);
        if header[0] == 3 && header[6] == 1 {
            self.peer.post(conn, Request::write(self.peer.buffer(&reply), described(&header[8..])));
        }
        // ENOTCONN has the client open the disk again.
        let errno = if self.input.misbehaves() { self.input.pick(&[107, 5, 2, 511]) } else { 0 };
        let response = self.input.or((RESPONSE | errno << 19 | chunk).into()) as u32;
        if self.has_new_keys {
            let mut key =
                fields(&[(4, 2), (chunk.into(), 2), (self.chunks.remote().key().into(), 4)]);
            self.input.damage(&mut key);
            self.peer.post(conn, Request::send_with_immediate(self.peer.buffer(&key), response));
        } else {
            self.signal(conn, response);
        }
        Some(())
    }

    fn spoil(&mut self) {
        let conn = self.input.pick(&self.conns);
        match self.input.byte() % 4 {
            0 | 1 => self.peer.close(conn),
            2 => self.peer.send(conn, &self.input.bytes()),
            _ => {
                let signal = u32::from(self.input.byte()) << 24 | u32::from(self.input.byte());
                self.signal(conn, signal);
            }
        }
    }

    /// Serves until all of `calls` have ended, or a server that has lied has had its time.
    fn serve<T>(
        &mut self,
        mut calls: Vec<Pin<Box<dyn Future<Output = Result<T>> + '_>>>,
    ) -> Vec<T> {
        let mut outputs = Vec::new();
        let began = std::time::Instant::now();
        while !calls.is_empty() && (self.input.faults == 0 || began.elapsed() < BRIEF) {
            assert!(began.elapsed() < PATIENCE, "an honest server's client is stuck");
            calls.retain_mut(|call| {
                let Poll::Ready(outcome) =
                    call.as_mut().poll(&mut Context::from_waker(Waker::noop()))
                else {
                    return true;
                };
                match outcome {
                    Ok(output) => outputs.push(output),
                    Err(error) if self.input.faults == 0 => panic!("{error}"),
                    Err(error) => assert_printable(&format!("{error:#}")),
                }
                false
            });
            self.tend();
        }
        outputs
    }
}

/// Returns whether the bytes were right.
async fn operate(disk: &Disk, step: u8, offset: u64, len: usize) -> Result<bool> {
    let mut bytes = pattern(offset as usize, len);
    match step {
        0 | 1 => disk.read_at_async(offset, &mut bytes).await?,
        2 => disk.write_at_async(offset, &bytes).await?,
        3 => disk.flush_async().await?,
        4 => disk.write_zeroes_async(offset, len as u64).await?,
        5 => disk.discard_async(offset, len as u64).await?,
        _ => {
            let nowhere = Target::create("/dev/null", 0)?;
            disk.get_into_async(nowhere, Readings::Two, |_| {}).await?;
        }
    }
    Ok(bytes == pattern(offset as usize, len))
}

pub fn run(input: &mut Input) {
    audited(4 << 20, |device| {
        let mut peer = Peer::default();
        let address = peer.listen();
        let has_two_paths = input.flag();
        let chunks = peer.expose(vec![0; 4 * CHUNK]);
        let has_new_keys = input.flag();
        let has_fences = input.flag();
        let has_extension = input.flag();
        let mut server = Server {
            peer,
            input,
            chunks,
            has_new_keys,
            has_fences,
            has_extension,
            conns: Default::default(),
            requests: Default::default(),
        };
        let opening = Box::pin(async {
            let session = Client::connect_async(device, address, ClientConfig::new()).await?;
            if has_two_paths {
                session.add_path_async(address).await?;
            }
            Disk::open_async(session, "a", Mode::ReadWrite).await
        });
        let Some(disk) = server.serve(vec![opening]).pop() else { return };
        for _ in 0..3 {
            let Some(count) = server.input.step(4) else { break };
            let mut calls: Vec<Pin<Box<dyn Future<Output = _>>>> = Vec::new();
            for _ in 0..=count {
                let [step, sector, sectors] = [7, 64, 32].map(|most| server.input.byte() % most);
                calls.push(Box::pin(operate(
                    &disk,
                    step,
                    512 * u64::from(sector),
                    512 * usize::from(sectors),
                )));
            }
            let are_right = server.serve(calls);
            assert!(server.input.faults > 0 || !are_right.contains(&false), "a read went wrong");
        }
        server
            .peer
            .finish(disk.session().paths_async(), |_| {})
            .expect("the client's thread has ended");
    });
}
