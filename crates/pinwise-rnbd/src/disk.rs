//! The client: requests on one remote disk, and opening it again after the server has forgotten it.
//!
//! RTRS does the I/O, and repeats requests over lost paths. This module keeps the disk's state across
//! sessions, and knows which writes a lost session may have taken with it.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use async_lock::RwLock;
use futures_util::{StreamExt, stream};
use pinwise::{Buffer, Error, ErrorKind, Frozen, Result};
use pinwise_base::sync::lock;
use pinwise_rtrs::Client;
use pinwise_runtime::{block, blocking, time::within};
use rustix::{
    io::Errno,
    rand::{GetRandomFlags, getrandom},
};

use crate::{
    DiskInfo, Mode, SECTOR,
    wire::{self, Extent, Io, LONGEST_NAME, Message, Nonce, Op},
};

/// The requests that a long transfer has in flight.
const WINDOW: usize = 16;
/// How often one request opens the disk again.
const MAX_REOPENINGS: usize = 3;

/// A remote disk, in a session of its own. Any number of threads and tasks may use it at once.
///
/// Each call has a blocking form, and an `async` one that works under any runtime. Both end by the session's
/// [timeout](pinwise_rtrs::ClientConfig::timeout) for each request; a change that times out may still be made.
/// Offsets and lengths are multiples of the [block size](DiskInfo::block_size). Requests that are in flight
/// together run in any order, as on a local disk. The server's refusal is an error with its
/// [errno](Error::raw_os_error).
///
/// Requests outlive lost paths and a restart of the server, and open the disk again if need be. If it
/// comes back with another size, it is another disk: no request reaches it, and all fail from then on.
#[derive(Debug)]
pub struct Disk {
    client: Client,
    name: String,
    mode: Mode,
    block_size: u32,
    /// From the latest open. It changes only while `state` is locked for writing.
    info: Mutex<DiskInfo>,
    /// Whether that open's server has pinwise's extension. It changes with `info`.
    has_extension: AtomicBool,
    /// Each request holds this for reading until it is answered. So none is on its way while the disk is
    /// opened again, when it could reach a disk that has yet to be checked.
    state: RwLock<State>,
    closed: AtomicBool,
    /// The changes that the server has cached, and how many of them a flush has covered.
    cached: AtomicU64,
    flushed: AtomicU64,
    /// The session was lost while `cached` and `flushed` differed.
    has_unflushed_loss: AtomicBool,
}

#[derive(Clone, Debug)]
enum State {
    /// Under the server's number `id`. The `generation` counts the opens.
    Open { id: u32, generation: u64 },
    /// The server has forgotten it since that generation.
    Forgotten { generation: u64 },
    /// Another disk has come back under its name.
    Replaced(Error),
}

/// What a request has brought about.
#[derive(Default)]
struct Done {
    read: Option<Buffer>,
    /// It is a change that only a flush makes durable.
    is_cached: bool,
}

/// How one try at a request has ended, unless it has failed.
enum Attempt {
    Done(Done),
    /// The server has forgotten the open of this generation.
    Forgotten(u64),
}

/// Says whether the server has pinwise's extension.
async fn greet(client: &Client) -> Result<bool> {
    let mut nonce = Nonce::default();
    getrandom(&mut nonce, GetRandomFlags::empty())
        .map_err(|errno| Error::os("cannot draw a nonce", errno))?;
    let offer = Some(nonce).filter(|_| client.max_io_size() >= wire::MAP_BYTES);
    let reply = client.read_async(&Message::hello(offer).emit(), wire::HELLO_BYTES).await?;
    Ok(wire::parse_hello_reply(&reply)? == Some(nonce))
}

async fn open(client: &Client, name: &str, mode: Mode) -> Result<(DiskInfo, u32)> {
    let message = Message::Open { name: name.as_bytes(), mode }.emit();
    let reply = client.read_async(&message, wire::OPEN_REPLY_BYTES).await.map_err(|error| {
        let help = match error.raw_os_error() {
            Some(libc::ENOENT) => "the server has no disk of that name",
            Some(libc::EPERM) => "another client has it open for writing",
            Some(libc::EROFS) => "the server exports it for reading only",
            _ => return error,
        };
        error.with_help(help)
    });
    DiskInfo::parse(&reply.map_err(|error| error.context(format_args!("cannot open {name:?}")))?)
}

impl Disk {
    /// Opens the disk of this name in a session. Linux's server takes the name as a path under its
    /// `dev_search_path`.
    pub fn open(session: Client, name: &str, mode: Mode) -> Result<Self> {
        block(Self::open_async(session, name, mode))
    }

    /// As [`open`](Self::open), under any runtime.
    pub async fn open_async(session: Client, name: &str, mode: Mode) -> Result<Self> {
        if !(1..=LONGEST_NAME).contains(&name.len()) || name.contains('\0') {
            return Err(Error::invalid_input(format!(
                "{name:?} is no disk's name: that has 1 to {LONGEST_NAME} bytes"
            )));
        }
        let client = session;
        let has_extension = greet(&client).await?;
        let (info, id) = open(&client, name, mode).await?;
        if client.max_io_size() < info.block_size as usize {
            let most = client.max_io_size();
            let block = info.block_size;
            let message =
                format!("the server takes {most} bytes at a time, and a block has {block}");
            return Err(Error::protocol(message));
        }
        // The budget is checked again: the first reads have left their loans' records charged to it.
        client.check_room()?;
        Ok(Self {
            client,
            name: name.into(),
            mode,
            block_size: info.block_size,
            info: info.into(),
            has_extension: has_extension.into(),
            state: RwLock::new(State::Open { id, generation: 0 }),
            closed: false.into(),
            cached: 0.into(),
            flushed: 0.into(),
            has_unflushed_loss: false.into(),
        })
    }

    /// What the server last said of it. The size and block size never change, but the cache and the limits
    /// may when the server restarts.
    pub fn info(&self) -> DiskInfo {
        *lock(&self.info)
    }

    /// Its session, with its paths and the [pool](Client::pool) that writes take their data from.
    pub fn session(&self) -> &Client {
        &self.client
    }

    /// The most that [`read`](Self::read) and [`write`](Self::write) move.
    pub fn max_io_size(&self) -> usize {
        let most = self.client.max_io_size();
        let block = self.block_size as usize;
        most / block * block
    }

    fn check(&self, verb: &str, offset: u64, len: u64) -> Result<()> {
        let block = self.block_size;
        if (offset | len).is_multiple_of(block.into()) && offset.checked_add(len).is_some() {
            return Ok(());
        }
        Err(Error::invalid_input(format!(
            "cannot {verb} {len} bytes at {offset}: those are not whole blocks of {block}"
        )))
    }

    async fn run(
        &self,
        op: Op,
        (offset, len): (u64, usize),
        data: Option<&Frozen>,
        fua: bool,
    ) -> Result<Done> {
        let verb = match op {
            Op::Read | Op::Checksum => "read",
            Op::Map => "map",
            Op::Write => "write",
            Op::Flush => "flush",
            Op::Discard | Op::SecureErase => "discard",
            Op::WriteZeroes | Op::ZeroThinly => "zero",
        };
        self.check(verb, offset, len as u64)?;
        let failed = |error: Error| match op {
            Op::Flush => error.context(format_args!("cannot flush {:?}", self.name)),
            Op::Map => error.context(format_args!("cannot find the holes of {:?}", self.name)),
            _ => error
                .context(format_args!("cannot {verb} {len} bytes at {offset} of {:?}", self.name)),
        };
        // Linux's server would let it through.
        if op.is_change() && self.mode == Mode::ReadOnly {
            return Err(failed(Error::os("it is open for reading", Errno::ROFS)));
        }
        let mut reopenings = 0;
        loop {
            match self.attempt(op, (offset, len), data, fua).await.map_err(failed)? {
                Attempt::Done(done) => return Ok(done),
                Attempt::Forgotten(_) if reopenings == MAX_REOPENINGS => {
                    return Err(failed(Error::os(
                        "the server keeps forgetting it",
                        Errno::NOTCONN,
                    )));
                }
                Attempt::Forgotten(generation) => self.reopen(generation).await.map_err(failed)?,
            }
            reopenings += 1;
        }
    }

    async fn attempt(
        &self,
        op: Op,
        (offset, len): (u64, usize),
        data: Option<&Frozen>,
        fua: bool,
    ) -> Result<Attempt> {
        // Before the lock, since requests that wait for the lock may hold the memory.
        let room = self.client.room_async(op.reply_len(len)).await?;
        let state = self.within_timeout(self.state.read()).await?;
        let (id, generation) = match &*state {
            State::Replaced(error) => return Err(error.clone()),
            _ if self.closed.load(SeqCst) => return Err(Error::invalid_input("it is closed")),
            State::Forgotten { generation } => return Ok(Attempt::Forgotten(*generation)),
            State::Open { id, generation } => (*id, *generation),
        };
        // Under the lock, as another server may have taken over.
        if op.is_extension() && !self.has_extension() {
            return Err(Error::os("the server lacks pinwise's extension", Errno::OPNOTSUPP));
        }
        let info = self.info();
        if op == Op::Flush && !info.write_back {
            return Ok(Attempt::Done(Done::default()));
        }
        let fua = fua && (info.fua || op == Op::Flush);
        let io = Io { disk: id, op, sector: offset / u64::from(SECTOR), len: len as u32, fua };
        let message = Message::Io(io).emit();
        let result = if op.is_change() {
            self.client.write_async(&message, data).await.map(|()| None)
        } else {
            self.client.read_into_async(&message, room).await.map(Some)
        };
        let read = match result {
            // The server's answer to a disk number that it does not know.
            Err(error) if error.raw_os_error() == Some(libc::ENOTCONN) => {
                return Ok(Attempt::Forgotten(generation));
            }
            result => result?,
        };
        let is_cached = op.is_change() && info.write_back && !fua;
        if is_cached {
            self.cached.fetch_add(1, SeqCst);
        }
        Ok(Attempt::Done(Done { read, is_cached }))
    }

    /// Bounds a wait for `state`, which a future that its owner has stopped polling could hold for ever.
    async fn within_timeout<T>(&self, locking: impl Future<Output = T>) -> Result<T> {
        let limit = self.client.timeout();
        within(limit, locking).await.ok_or_else(|| {
            Error::new(ErrorKind::TimedOut, format!("it was not opened again within {limit:?}"))
        })
    }

    /// Opens the disk again, unless another request has done so since the generation in which it was `forgotten`.
    async fn reopen(&self, forgotten: u64) -> Result<()> {
        let mut state = self.within_timeout(self.state.write()).await?;
        match *state {
            State::Open { generation, .. } | State::Forgotten { generation }
                if generation == forgotten && !self.closed.load(SeqCst) => {}
            _ => return Ok(()),
        }
        // This stands if the open fails or is dropped, when the server may have opened what we have not checked.
        *state = State::Forgotten { generation: forgotten };
        let cached = self.cached.load(SeqCst);
        if self.flushed.fetch_max(cached, SeqCst) < cached {
            self.has_unflushed_loss.store(true, SeqCst);
        }
        let has_extension = greet(&self.client).await?;
        let (info, id) = open(&self.client, &self.name, self.mode).await?;
        let known = self.info();
        if info.size != known.size || info.block_size != known.block_size {
            let shape = |it: DiskInfo| format!("{} bytes in blocks of {}", it.size, it.block_size);
            let message =
                format!("it had {}, and has come back with {}", shape(known), shape(info));
            let error = Error::protocol(message);
            *state = State::Replaced(error.clone());
            // This only lets another writer in sooner than the session's end would.
            let _ = self.send_close(id).await;
            return Err(error);
        }
        *lock(&self.info) = info;
        self.has_extension.store(has_extension, SeqCst);
        *state = State::Open { id, generation: forgotten + 1 };
        Ok(())
    }

    /// Reads up to [`max_io_size`](Self::max_io_size) in one request, with no copy.
    pub async fn read_async(&self, offset: u64, len: usize) -> Result<Buffer> {
        let done = self.run(Op::Read, (offset, len), None, false).await?;
        Ok(done.read.expect("a read gives a buffer"))
    }

    /// Writes up to [`max_io_size`](Self::max_io_size) in one request, with no copy. `data` comes from the
    /// session's [pool](Client::pool).
    pub async fn write_async(&self, offset: u64, data: &Frozen) -> Result<()> {
        self.run(Op::Write, (offset, data.len()), Some(data), false).await.map(drop)
    }

    /// As [`write`](Self::write), and the data is durable on return: by FUA, or else by a flush.
    pub async fn write_durably_async(&self, offset: u64, data: &Frozen) -> Result<()> {
        let done = self.run(Op::Write, (offset, data.len()), Some(data), true).await?;
        if done.is_cached { self.flush_async().await } else { Ok(()) }
    }

    /// Fills `bytes`, of any length, with several requests in flight.
    pub async fn read_at_async(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.check("read", offset, bytes.len() as u64)?;
        let pieces = bytes
            .chunks_mut(self.max_io_size())
            .zip((offset..=u64::MAX).step_by(self.max_io_size()));
        let reads = pieces.map(|(piece, at)| self.read_piece(at, piece)).collect();
        in_window(reads).await
    }

    async fn read_piece(&self, offset: u64, piece: &mut [u8]) -> Result<()> {
        piece.copy_from_slice(&self.read_async(offset, piece.len()).await?);
        Ok(())
    }

    /// Writes `bytes`, of any length, with several requests in flight. After an error, any part may be written.
    pub async fn write_at_async(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check("write", offset, bytes.len() as u64)?;
        let pieces =
            bytes.chunks(self.max_io_size()).zip((offset..=u64::MAX).step_by(self.max_io_size()));
        let writes = pieces.map(|(piece, at)| self.write_piece(at, piece)).collect();
        in_window(writes).await
    }

    async fn write_piece(&self, offset: u64, piece: &[u8]) -> Result<()> {
        let mut buffer = self.client.take_async(piece.len()).await?;
        buffer.extend_from(piece)?;
        self.write_async(offset, &buffer.freeze()).await
    }

    /// Makes every change durable that has returned.
    ///
    /// A server forgets a session when it restarts or loses every path, and a client cannot tell that from a
    /// loss of power. So if that happens to a [write-back](DiskInfo::write_back) disk with changes unflushed,
    /// every flush fails with `EIO` until [`take_doubt`](Self::take_doubt).
    pub async fn flush_async(&self) -> Result<()> {
        // Only changes that returned before the flush was sent are covered by it.
        let cached = self.cached.load(SeqCst);
        self.run(Op::Flush, (0, 0), None, true).await?;
        self.flushed.fetch_max(cached, SeqCst);
        if !self.has_unflushed_loss.load(SeqCst) {
            return Ok(());
        }
        let what = format!(
            "the server lost the session, and may have lost writes to {:?} that were not flushed",
            self.name
        );
        Err(Error::os(what, Errno::IO))
    }

    /// Says whether changes since the last good [`flush`](Self::flush) may be lost, and lets flushes succeed
    /// again. The caller makes those changes anew.
    #[doc(alias = "take_unflushed_loss")]
    pub fn take_doubt(&self) -> bool {
        self.has_unflushed_loss.swap(false, SeqCst)
    }

    /// Tells the server that a range is no longer needed. It may read as anything afterwards.
    pub async fn discard_async(&self, offset: u64, len: u64) -> Result<()> {
        self.clear(Op::Discard, (offset, len), self.info().max_discard, "discard").await
    }

    /// Has a range read as zeros, without sending them.
    ///
    /// Do not call it against Linux's server before 5.18, which takes the request for *write same*.
    pub async fn write_zeroes_async(&self, offset: u64, len: u64) -> Result<()> {
        self.clear(Op::WriteZeroes, (offset, len), self.info().max_write_zeroes, "zero").await
    }

    async fn clear(&self, op: Op, (offset, len): (u64, u64), most: u64, verb: &str) -> Result<()> {
        self.check(verb, offset, len)?;
        if most == 0 {
            return Err(Error::os(
                format_args!("the server cannot {verb} ranges of {:?}", self.name),
                Errno::OPNOTSUPP,
            ));
        }
        for at in (offset..offset + len).step_by(most as usize) {
            self.run(op, (at, most.min(offset + len - at) as usize), None, false).await?;
        }
        Ok(())
    }

    pub(crate) fn has_extension(&self) -> bool {
        self.has_extension.load(SeqCst)
    }

    /// The extents from `offset`, as far as the server cares to go.
    pub(crate) async fn map(&self, offset: u64) -> Result<Vec<Extent>> {
        let done = self.run(Op::Map, (offset, 0), None, false).await?;
        wire::parse_map(&done.read.expect("a map gives a buffer"), self.info().size - offset)
    }

    pub(crate) async fn checksum(&self, offset: u64, len: usize) -> Result<u64> {
        let done = self.run(Op::Checksum, (offset, len), None, false).await?;
        let reply = done.read.expect("a checksum gives a buffer");
        Ok(u64::from_le_bytes(reply[..].try_into().expect("a reply is as long as its room")))
    }

    pub(crate) async fn zero_thinly(&self, offset: u64, len: usize) -> Result<()> {
        self.run(Op::ZeroThinly, (offset, len), None, false).await.map(drop)
    }

    /// Closes it without a flush, so that another writer can open it on return. Dropping it does that too,
    /// a moment later.
    pub async fn close_async(&self) -> Result<()> {
        self.closed.store(true, SeqCst);
        // A reopening that has begun ends first, so that what it opens is closed too.
        let state = self.within_timeout(self.state.read()).await?;
        match *state {
            State::Open { id, .. } => self.send_close(id).await,
            State::Forgotten { .. } | State::Replaced(_) => Ok(()),
        }
    }

    async fn send_close(&self, id: u32) -> Result<()> {
        self.client.write_async(&Message::Close { disk: id }.emit(), None).await
    }

    blocking! {
        read = read_async(offset: u64, len: usize) -> Buffer;
        write = write_async(offset: u64, data: &Frozen) -> ();
        write_durably = write_durably_async(offset: u64, data: &Frozen) -> ();
        read_at = read_at_async(offset: u64, bytes: &mut [u8]) -> ();
        write_at = write_at_async(offset: u64, bytes: &[u8]) -> ();
        flush = flush_async() -> ();
        discard = discard_async(offset: u64, len: u64) -> ();
        write_zeroes = write_zeroes_async(offset: u64, len: u64) -> ();
        close = close_async() -> ();
    }
}

/// Runs the requests a few at a time. After an error it starts no more, and waits for those in flight, so
/// that none lands behind the caller's back.
async fn in_window(requests: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    let mut waiting = requests.into_iter();
    let mut outcome = Ok(());
    let mut running: stream::FuturesUnordered<_> = waiting.by_ref().take(WINDOW).collect();
    while let Some(result) = running.next().await {
        outcome = outcome.and(result);
        if outcome.is_ok()
            && let Some(next) = waiting.next()
        {
            running.push(next);
        }
    }
    outcome
}
