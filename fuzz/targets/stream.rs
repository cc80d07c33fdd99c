//! A byte stream's listener against a scripted peer, and beside an honest one.

#![no_main]

use std::{
    collections::VecDeque,
    future::pending,
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll, Waker},
    thread,
};

use pinwise::{Exposed, Remote, Request};
use pinwise_fuzz::{Input, PATIENCE, Peer, assert_printable, audited, loopback, pattern};
use pinwise_stream::{Listener, Stream, StreamConfig};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    runtime::{Builder, Handle},
};

const HELLO: &[u8] = b"pwstream\x02";
const LENDS: u32 = 1;
const END: u32 = 2;
const STARVED: u32 = 8;
const FLUSH: u32 = 16;
const WAITING: u32 = 32;
const HEADER: usize = 32;
const PAYLOAD: usize = (8 << 10) - HEADER;
const CREDITS: u32 = 3;
const WINDOW: u32 = 32 << 10;
const SLOTS: u32 = 16;

/// The listener's driver runs on a thread of its own, as the scripted peer blocks.
static TOKIO: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let handle = runtime.handle().clone();
    thread::spawn(move || runtime.block_on(pending::<()>()));
    handle
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _context = TOKIO.enter();
    audited(8 << 20, |device| {
        let peer = &mut Peer::default();
        let config = StreamConfig::new().buffer(64 << 10).timeout(PATIENCE);
        let listener = peer.finish(Listener::bind(device, loopback(), config), |_| {}).unwrap();
        let mut bystander = Pair::new(peer, &listener);
        let mut pair = Pair::new(peer, &listener);

        let input = &mut Input::new(bytes);
        for _ in 0..60 {
            let Some(step) = input.step(10) else { break };
            pair.step(peer, step, input);
        }
        if input.faults == 0 {
            pair.read_all(peer);
        }

        let honest = &mut Input::new(&[]);
        bystander.send_bytes(peer, 1000, honest);
        peer.until("a slot for the bystander", |peer| {
            bystander.write(peer, 1000, honest);
            bystander.take_messages(peer, honest);
            bystander.written > 1000
        });
        bystander.read_all(peer);
    });
});

#[derive(Clone, Copy, Default)]
struct Counts {
    messages: u32,
    bytes: u32,
    slots: u32,
}

/// A real stream, and the scripted end of it. Each direction carries the pattern.
struct Pair {
    /// None once it has been dropped.
    stream: Option<Stream>,
    conn: usize,
    sent: Counts,
    /// How far the stream lets messages and bytes go, and the slots that it has revoked.
    heard: Counts,
    received: Counts,
    has_ended: bool,
    /// The slots that the script asks for, and their length.
    wanted: (u32, u32),
    /// The stream's slots that the script has not used.
    slots: VecDeque<Remote>,
    /// The script's that the stream has not used.
    lent: VecDeque<Exposed>,
    /// The bytes that the script has written, and those of them that the stream has given.
    written: usize,
    read: usize,
    /// The bytes that the stream has taken, and those of them that the script has been sent.
    taken: usize,
    seen: usize,
}

impl Pair {
    fn new(peer: &mut Peer, listener: &Listener) -> Self {
        let conn = peer.dial(listener.local_addr(), HELLO);
        let (stream, _) = peer.finish(listener.accept(), |_| {}).unwrap();
        Self {
            stream: Some(stream),
            conn,
            sent: Counts::default(),
            heard: Counts { messages: CREDITS, bytes: WINDOW, slots: 0 },
            received: Counts::default(),
            has_ended: false,
            wanted: (0, 0),
            slots: VecDeque::new(),
            lent: VecDeque::new(),
            written: 0,
            read: 0,
            taken: 0,
            seen: 0,
        }
    }

    fn step(&mut self, peer: &mut Peer, step: u8, input: &mut Input) {
        let len = input.size(100_000);
        let cx = &mut Context::from_waker(Waker::noop());
        match (step, &mut self.stream) {
            (0 | 1, _) => self.send_bytes(peer, len.min(PAYLOAD), input),
            (2, _) => self.write(peer, len + 1, input),
            (3, _) if len.is_multiple_of(2) => self.lend(peer, len + 1, input),
            (3, _) => {
                self.wanted = (u32::from(input.byte()) % (SLOTS + 1), len as u32);
                self.send(peer, input.pick(&[0, STARVED, FLUSH, WAITING]), 0, &[], input);
            }
            (4 | 5, _) => self.read(len, input.faults == 0),
            (6 | 7, Some(stream)) => {
                let outcome = Pin::new(stream).poll_write(cx, &pattern(self.taken, len));
                if let Poll::Ready(Ok(taken)) = outcome {
                    self.taken += taken;
                }
            }
            (8, _) => self.has_ended |= self.send(peer, END, 0, &[], input),
            (_, Some(stream)) => match input.byte() % 4 {
                0 | 1 => _ = Pin::new(stream).poll_flush(cx),
                2 => _ = Pin::new(stream).poll_shutdown(cx),
                _ => self.stream = None,
            },
            (_, None) => {}
        }
        peer.settle();
        self.take_messages(peer, input);
    }

    fn has_credit(&self) -> bool {
        self.sent.messages < self.heard.messages
    }

    /// Sends a message if there is a credit for it, or the input chooses not to care.
    fn send(
        &mut self,
        peer: &mut Peer,
        flags: u32,
        written: u32,
        body: &[u8],
        input: &mut Input,
    ) -> bool {
        if !self.has_credit() && !input.misbehaves() {
            return false;
        }
        self.sent.messages += 1;
        // Every slot that was used counts as revoked.
        let Counts { messages, bytes, slots } = self.received;
        let (count, len) = self.wanted;
        let used = self.sent.slots;
        let header = [flags, messages + CREDITS, bytes + WINDOW, slots, used, written, count, len];
        let header = header.map(|right| (input.or(right.into()) as u32).to_be_bytes());
        let mut message = [header.as_flattened(), body].concat();
        input.damage(&mut message);
        peer.send(self.conn, &message);
        true
    }

    fn send_bytes(&mut self, peer: &mut Peer, len: usize, input: &mut Input) {
        let may = !self.has_ended && self.sent.bytes + len as u32 <= self.heard.bytes;
        if (may || input.misbehaves()) && self.send(peer, 0, 0, &pattern(self.written, len), input)
        {
            self.sent.bytes += len as u32;
            self.written += len;
        }
    }

    /// Writes up to `len` bytes to a slot, or else asks for one.
    fn write(&mut self, peer: &mut Peer, len: usize, input: &mut Input) {
        if !self.has_credit() || self.has_ended && !input.misbehaves() {
            return;
        }
        let Some(slot) = self.slots.pop_front() else {
            if self.wanted.0 == 0 {
                self.wanted = (2, len as u32);
                self.send(peer, 0, 0, &[], input);
            }
            return;
        };
        let len = len.min(slot.len());
        let bytes = peer.buffer(&pattern(self.written, len));
        peer.post(self.conn, Request::write(bytes, slot));
        self.sent.slots += 1;
        self.written += len;
        self.send(peer, 0, len as u32, &[], input);
        // This write races with the slot's revocation.
        if input.misbehaves() {
            let late = peer.buffer(&vec![0; len]);
            peer.post(self.conn, Request::write(late, slot));
        }
    }

    fn lend(&mut self, peer: &mut Peer, len: usize, input: &mut Input) {
        let may = self.lent.len() < SLOTS as usize;
        let memory = peer.expose(vec![0; len]);
        if (may || input.misbehaves())
            && self.send(peer, LENDS, 0, &memory.remote().to_bytes(), input)
        {
            self.lent.push_back(memory);
        }
    }

    /// Whatever the script has said, the stream sends only what it was given, and in order.
    fn take_messages(&mut self, peer: &mut Peer, input: &mut Input) {
        while let Some(message) = peer.receive(self.conn) {
            let (header, body) = message.bytes.split_at(HEADER);
            let word = |index: usize| u32::from_be_bytes(header.as_chunks().0[index]);
            self.heard = Counts { messages: word(1), bytes: word(2), slots: word(3) };
            self.received.messages += 1;

            let written = word(5) as usize;
            // A damaged message may have lent other memory than the script's list has.
            if written > 0 && input.faults == 0 {
                let mut bytes = vec![0; written];
                self.lent[0].read_at(0, &mut bytes).unwrap();
                assert!(bytes == pattern(self.seen, written), "it wrote a wrong byte");
            }
            self.seen += written;
            let used = (word(4) - self.received.slots) as usize;
            self.lent.drain(..used.min(self.lent.len()));
            self.received.slots = word(4);

            if word(0) & LENDS == 0 {
                assert!(body == pattern(self.seen, body.len()), "it sent a wrong byte");
                self.received.bytes += body.len() as u32;
                self.seen += body.len();
            } else {
                let slots = body.chunks(Remote::BYTES);
                self.slots.extend(slots.map(|slot| Remote::from_bytes(slot).unwrap()));
            }
            assert!(self.seen <= self.taken, "it sent more than it was given");
        }
    }

    fn read(&mut self, len: usize, is_honest: bool) {
        let Some(stream) = &mut self.stream else { return };
        let mut bytes = vec![0; len];
        let mut target = ReadBuf::new(&mut bytes);
        let cx = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(Err(error)) = Pin::new(stream).poll_read(cx, &mut target) {
            assert!(!is_honest, "{error}");
            assert_printable(&error.to_string());
        }
        let given = target.filled();
        assert!(!is_honest || given == pattern(self.read, given.len()), "it gave a wrong byte");
        self.read += given.len();
    }

    fn read_all(&mut self, peer: &mut Peer) {
        peer.until("all that was written to be read", |_| {
            self.read(64 << 10, true);
            self.stream.is_none() || self.read == self.written
        });
    }
}
