//! A peer for `shm` that follows `docs/contributing/wire.md`, with none of the provider's code. It
//! reaches both rings through their descriptors, so it can put anything anywhere.

mod scribbler;

use std::{
    fs::File,
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::SocketAddr,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{fs::FileExt, net::UnixStream},
    },
    sync::atomic::{AtomicU16, Ordering},
};

use pinwise_verbs::Target;
use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
    },
};

pub use self::scribbler::scribble;

/// The size of a ring's file.
pub const FILE_BYTES: u64 = 292 << 10;
/// The word that asks for a wake-up at the next record.
pub const WANTS_RECORD: u64 = 4;
/// The word that says how much of the other end's ring has been read.
pub const CONSUMED: u64 = 128;
/// The most payload in a record.
pub const MAX_PAYLOAD: usize = 32 << 10;

/// Where the record at a position is in its file.
pub fn offset(position: u32) -> u64 {
    256 + u64::from(position % (256 << 10))
}

/// Where a payload starts in its record, and the record's size.
fn layout(len: usize, skew: u32) -> (u64, u32) {
    let (start, overhead) = if len <= 1024 { (24, 24) } else { (64 + skew % 64, 128) };
    (start.into(), (overhead + len).next_multiple_of(64) as u32)
}

/// A memfd of `len` bytes with these seals, which starts as a ring's file does.
pub fn memfd(len: u64, seals: SealFlags) -> File {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(fs::memfd_create("peer", flags).unwrap());
    file.write_all_at(b"pws\x02", 0).unwrap();
    file.set_len(len).unwrap();
    fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

/// The file of an empty ring.
pub fn ring() -> File {
    memfd(FILE_BYTES, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
}

fn name(rest: &str) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(format!("pinwise-shm/{rest}").as_bytes()).unwrap()
}

fn bound(rest: &str) -> rustix::io::Result<UnixStream> {
    let kind = SocketType::STREAM;
    let socket = net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &name(rest)).map(|()| socket.into())
}

/// A socket that listens at `address`.
pub fn listen(address: SocketAddr) -> std::os::unix::net::UnixListener {
    let socket = bound(&format!("{}/{}", address.port(), address.ip())).unwrap();
    net::listen(&socket, 8).unwrap();
    std::os::fd::OwnedFd::from(socket).into()
}

/// Connects to the listener at `address`, and claims these ends.
pub fn connect_as(source: SocketAddr, target: SocketAddr, address: SocketAddr) -> UnixStream {
    let socket = bound(&format!("{source}>{target}")).unwrap();
    net::connect(&socket, &name(&format!("{}/{}", address.port(), address.ip()))).unwrap();
    socket
}

/// Connects to the listener at `address`, from a port that the provider never picks.
pub fn connect(address: SocketAddr) -> UnixStream {
    static MADE: AtomicU16 = AtomicU16::new(0);
    let port = 2000 + MADE.fetch_add(1, Ordering::Relaxed) % 30_000;
    connect_as(SocketAddr::new(address.ip(), port), address, address)
}

/// Sends an enhanced MPA frame with this key, depths of 16 and no promise of a first frame.
pub fn send_startup(socket: &UnixStream, key: &str, ring: Option<BorrowedFd<'_>>) {
    let frame = [key.as_bytes(), &[0x10, 2, 0, 4, 0, 16, 0, 16]].concat();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if ring.is_some() {
        control.push(SendAncillaryMessage::ScmRights(ring.as_slice()));
    }
    net::sendmsg(socket, &[IoSlice::new(&frame)], &mut control, SendFlags::NOSIGNAL).unwrap();
}

/// Waits for an MPA frame without private data. Returns the ring that came with it, if any did.
pub fn receive_startup(socket: &UnixStream) -> Option<File> {
    let mut frame = [0; 24];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut frame)], &mut control, flags).ok()?;
    control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next().map(File::from),
        _ => None,
    })
}

/// The header of a last, tagged segment.
pub fn tagged(opcode: u8, to: Target, len: usize) -> Vec<u8> {
    let control = [(14 + len as u16).to_be_bytes(), [0xc1, 0x40 | opcode]];
    [control.as_flattened(), &to.key.to_be_bytes(), &to.address.to_be_bytes()].concat()
}

/// The header of an untagged message of one segment.
pub fn untagged(opcode: u8, queue: u32, msn: u32, len: usize) -> Vec<u8> {
    let control = [(18 + len as u16).to_be_bytes(), [0x41, 0x40 | opcode]];
    [control.as_flattened(), [0, queue, msn, 0].map(u32::to_be_bytes).as_flattened()].concat()
}

/// An initiator whose request has been accepted.
#[derive(Debug)]
pub struct Peer {
    /// Its doorbell, which does not block.
    pub socket: UnixStream,
    /// Its own ring.
    pub own: File,
    /// The other end's.
    pub theirs: File,
    /// Where its next record goes.
    pub written: u32,
    consumed: u32,
}

impl Peer {
    /// Asks the listener at `address`, which `accept` is to answer.
    pub fn connect(address: SocketAddr, accept: impl FnOnce()) -> Self {
        let socket = connect(address);
        let own = ring();
        send_startup(&socket, "MPA ID Req Frame", Some(own.as_fd()));
        accept();
        let theirs = receive_startup(&socket).expect("the reply has a ring");
        socket.set_nonblocking(true).unwrap();
        Self { socket, own, theirs, written: 0, consumed: 0 }
    }

    /// Stores a word in its own file.
    pub fn store(&self, at: u64, word: u32) {
        self.own.write_all_at(&word.to_ne_bytes(), at).unwrap();
    }

    /// Adds a record, whether or not there is room, and rings the doorbell.
    pub fn put(&mut self, header: &[u8], payload: &[u8]) {
        let start = offset(self.written);
        // Only its low bits may count.
        let skew = !(self.written / 64);
        let (skipped, size) = layout(payload.len(), skew);
        self.store(start + 24, skew);
        self.own.write_all_at(header, start + 4).unwrap();
        self.own.write_all_at(payload, start + skipped).unwrap();
        self.written += size;
        self.store(offset(self.written), 0);
        self.store(start, 1);
        // The other end may have closed.
        let _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }

    /// Takes the other end's next record, as its opcode and payload.
    pub fn take(&mut self) -> Option<(u8, Vec<u8>)> {
        let start = offset(self.consumed);
        let mut head = [0; 28];
        self.theirs.read_exact_at(&mut head, start).unwrap();
        if head[..4] == [0; 4] {
            return None;
        }
        let header = if head[6] & 0x80 == 0 { 18 } else { 14 };
        let len = usize::from(u16::from_be_bytes([head[4], head[5]])).saturating_sub(header);
        // After it has claimed too much room, it may be reading in the middle of a record.
        let mut payload = vec![0; len.min(MAX_PAYLOAD)];
        let (skipped, size) = layout(len, u32::from_ne_bytes(*head.last_chunk().unwrap()));
        self.theirs.read_exact_at(&mut payload, start + skipped).unwrap();
        self.consumed += size;
        self.store(CONSUMED, self.consumed);
        Some((head[7] & 15, payload))
    }
}
