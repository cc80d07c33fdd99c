//! The server: who may open which disk, and which requests may run.
//!
//! It runs on the server's workers, and must not block. The I/O goes to each export's own threads.

use std::{
    collections::HashMap,
    fmt,
    net::SocketAddr,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
};

use libc::{EINVAL, EIO, ENOENT, ENOTCONN, EOPNOTSUPP, EPERM, EROFS};
use pinwise::{Error, Result};
use pinwise_base::sync::lock;
use pinwise_rtrs::{ClientInfo, Direction, Request, Service};

use crate::{
    Backend, DiskInfo, Mode, PAGE, SECTOR,
    first_open::FirstOpen,
    io_threads::{IoThreadPool, Job, WriterSlot},
    session_queues::SessionKey,
    wire::{self, Io, LONGEST_NAME, MAX_CHECKSUM, MAX_WRITE_ZEROES, Message, Op},
};

/// What one request may clear, so that it does not hold a thread for long.
const MAX_DISCARD: u64 = 1 << 30;
const MAX_THREADS: usize = 256;

struct Export {
    name: String,
    backend: Arc<dyn Backend>,
    /// As a session sees it that is written through.
    info: DiskInfo,
    read_only: bool,
    write_back: bool,
    /// Two, for the writers of a migration. The lock keeps two workers from taking the same.
    writer_slots: Mutex<[WriterSlot; 2]>,
    io_threads: IoThreadPool,
}

/// Disks by name, as the [`Service`] of a [`pinwise_rtrs::Server`]. A client's text is compared with these
/// names, and is never used as a path.
///
/// A write, discard or write-zeroes is acknowledged only once it is durable, unless the disk was added with
/// [`add_write_back`](Self::add_write_back). A backend's failure is a `tracing` warning.
#[derive(Default)]
pub struct Exports {
    /// Every worker has the same.
    disks: Vec<Arc<Export>>,
    /// The disks that this worker has queued jobs for in this turn.
    to_wake: Vec<u32>,
}

/// The disks that one session has open.
#[derive(Debug, Default)]
pub struct Opened {
    disks: HashMap<u32, OpenDisk>,
    first_open: FirstOpen,
    key: SessionKey,
    /// For the log.
    session: String,
    peer: Option<SocketAddr>,
}

#[derive(Debug)]
struct OpenDisk {
    /// None for a reader.
    writer_slot: Option<WriterSlot>,
    /// The client has been told of a volatile cache, and will flush it.
    write_back: bool,
}

impl Exports {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a disk, under a name of 1 to 254 bytes. It gets from 1 to 256 `threads` of its own, and one
    /// more for its syncs, so a slow one holds up neither the network nor the others. They end after the server.
    ///
    /// It is written through: each change waits for a [sync](Backend::sync), and one sync serves all that wait.
    pub fn add(&mut self, name: &str, backend: Arc<dyn Backend>, threads: usize) -> Result<()> {
        self.insert(name, backend, threads, false)
    }

    /// As [`add`](Self::add), but a change is durable only after the client's next flush.
    ///
    /// **If the server loses power before that, Linux's client loses the change, and its next flush succeeds.**
    /// pinwise's client [fails that flush](crate::Disk::flush_async). A session that reconnects after the server
    /// has forgotten it is written through all the same, as its client may never flush.
    pub fn add_write_back(
        &mut self,
        name: &str,
        backend: Arc<dyn Backend>,
        threads: usize,
    ) -> Result<()> {
        self.insert(name, backend, threads, true)
    }

    fn insert(
        &mut self,
        name: &str,
        backend: Arc<dyn Backend>,
        threads: usize,
        write_back: bool,
    ) -> Result<()> {
        let unfit =
            |why: String| Err(Error::invalid_input(format!("cannot export {name:?}: {why}")));
        let size = backend.size();
        let block_size = backend.block_size();
        let read_only = backend.is_read_only();
        if !(1..=LONGEST_NAME).contains(&name.len()) || name.contains('\0') {
            return unfit(format!("a name has 1 to {LONGEST_NAME} bytes"));
        } else if self.disks.iter().any(|export| export.name == name) {
            return unfit("the name is given twice".into());
        } else if !(1..=MAX_THREADS).contains(&threads) {
            return unfit(format!("it can have 1 to {MAX_THREADS} threads, and not {threads}"));
        } else if !block_size.is_power_of_two()
            || !(SECTOR..=PAGE).contains(&block_size)
            || !size.is_multiple_of(block_size.into())
        {
            return unfit(format!(
                "{size} bytes in blocks of {block_size} are not whole blocks of 512 to 4096"
            ));
        }
        let io_threads = IoThreadPool::start(&backend, size, threads, name)?;
        let info = DiskInfo {
            size,
            block_size,
            physical_block_size: PAGE,
            max_discard: if read_only { 0 } else { MAX_DISCARD },
            discard_granularity: PAGE,
            max_write_zeroes: if read_only { 0 } else { MAX_WRITE_ZEROES },
            write_back: false,
            fua: false,
        };
        self.disks.push(Arc::new(Export {
            name: name.into(),
            backend,
            info,
            read_only,
            write_back: write_back && !read_only,
            writer_slots: Default::default(),
            io_threads,
        }));
        Ok(())
    }

    /// The reply, or an errno. A session may open a disk again, as Linux's does after it reconnects.
    fn open_disk(&self, opened: &mut Opened, name: &[u8], mode: Mode) -> Result<Vec<u8>, i32> {
        let (disk, export) = (0..)
            .zip(&self.disks)
            .find(|(_, export)| export.name.as_bytes() == name)
            .ok_or(ENOENT)?;
        let mut writer_slot = opened.disks.get(&disk).and_then(|open| open.writer_slot.clone());
        if mode != Mode::ReadOnly && writer_slot.is_none() {
            let writer_slots = lock(&export.writer_slots);
            let mut free =
                writer_slots.iter().filter(|writer_slot| Arc::strong_count(writer_slot) == 1);
            let found = match mode {
                _ if export.read_only => return Err(EROFS),
                Mode::Migration => free.next(),
                // A sole writer needs both to be free.
                _ => free.nth(1),
            };
            writer_slot = Some(found.ok_or(EPERM)?.clone());
        }
        let write_back = opened.first_open.handle_open() && export.write_back;
        opened.disks.insert(disk, OpenDisk { writer_slot, write_back });
        Ok(DiskInfo { write_back, fua: write_back, ..export.info }.emit(disk))
    }

    fn start(&mut self, opened: &Opened, mut io: Io, request: Request) {
        let Some(OpenDisk { writer_slot, write_back }) = opened.disks.get(&io.disk) else {
            return request.refuse(ENOTCONN);
        };
        // Writing through is FUA on every change.
        io.fua |= !write_back;
        let export = &self.disks[io.disk as usize];
        let try_read = |offset| {
            catch_unwind(AssertUnwindSafe(|| export.backend.try_read(offset, request.data())))
                .unwrap_or(false)
        };
        match check(
            &export.info,
            writer_slot.is_some(),
            io,
            (request.direction(), request.data().len()),
        ) {
            Err(errno) => request.refuse(errno),
            // A reader has nothing to flush, and may not keep the threads busy with others' writes.
            Ok(_) if io.op == Op::Flush && writer_slot.is_none() => request.respond(Ok(())),
            Ok(offset) if io.op == Op::Read && try_read(offset) => request.respond(Ok(())),
            Ok(offset) => {
                export.io_threads.push(
                    opened.key,
                    Job { io, offset, request, writer_slot: writer_slot.clone() },
                );
                if !self.to_wake.contains(&io.disk) {
                    self.to_wake.push(io.disk);
                }
            }
        }
    }
}

fn log_refusal(opened: &Opened, name: &[u8], errno: i32) {
    let error = match errno {
        ENOENT => "there is no export of that name",
        EROFS => "it is exported for reading only",
        _ => "another client has it open for writing",
    };
    let peer = opened.peer.map(tracing::field::display);
    let export = String::from_utf8_lossy(name);
    tracing::warn!(peer, session = opened.session, export = &*export, error, "refused a disk");
}

/// The offset of a request that may run, or its errno. `carried` is what RTRS brought or has room for.
fn check(
    info: &DiskInfo,
    may_write: bool,
    io: Io,
    carried: (Direction, usize),
) -> Result<u64, i32> {
    let (_, carried_len) = carried;
    let len = u64::from(io.len);
    let has_room = carried == (Direction::Read, io.op.reply_len(io.len as usize));
    let fits = match io.op {
        Op::Flush => return if carried_len == 0 { Ok(0) } else { Err(EINVAL) },
        Op::SecureErase => return Err(EOPNOTSUPP),
        Op::Read => has_room,
        Op::Map => has_room && len == 0,
        Op::Checksum => has_room && len <= MAX_CHECKSUM as u64,
        _ if !may_write => return Err(EROFS),
        Op::Write => carried == (Direction::Write, io.len as usize),
        Op::Discard => carried_len == 0 && len <= info.max_discard,
        Op::WriteZeroes | Op::ZeroThinly => carried_len == 0 && len <= info.max_write_zeroes,
    };
    // Linux's block layer answers a request past the end with EIO.
    let inside = |offset: &u64| offset.checked_add(len).is_some_and(|end| end <= info.size);
    let offset = io.sector.checked_mul(SECTOR.into()).filter(inside).ok_or(EIO)?;
    if fits && (offset | len).is_multiple_of(info.block_size.into()) {
        Ok(offset)
    } else {
        Err(EINVAL)
    }
}

impl Service for Exports {
    type Session = Opened;

    fn for_worker(&self) -> Option<Self> {
        Some(Self { disks: self.disks.clone(), to_wake: Vec::new() })
    }

    fn open(&mut self, name: &str) -> Opened {
        Opened { session: name.into(), ..Opened::default() }
    }

    fn open_with(&mut self, client: &ClientInfo<'_>) -> Opened {
        let mut opened = self.open(client.name);
        opened.peer = Some(client.peer);
        if self.disks.iter().any(|export| export.write_back) {
            opened.first_open = FirstOpen::new(client);
        }
        opened
    }

    fn turn_end(&mut self) {
        for disk in self.to_wake.drain(..) {
            self.disks[disk as usize].io_threads.wake();
        }
    }

    fn handle(&mut self, opened: &mut Opened, message: &[u8], request: Request) {
        let room = if request.direction() == Direction::Read { request.data().len() } else { 0 };
        let reply = match Message::parse(message) {
            Some(Message::Io(io)) => return self.start(opened, io, request),
            Some(Message::Hello { version, nonce }) if room >= wire::HELLO_BYTES => {
                let written = request.data().write_at(0, &wire::emit_hello_reply(version, nonce));
                return opened.first_open.handle_hello(move || request.respond(written));
            }
            Some(Message::Open { name, mode }) if room >= wire::OPEN_REPLY_BYTES => self
                .open_disk(opened, name, mode)
                .inspect_err(|&errno| log_refusal(opened, name, errno)),
            Some(Message::Close { disk }) => {
                opened.disks.remove(&disk);
                Ok(Vec::new())
            }
            _ => Err(EINVAL),
        };
        match reply.map(|reply| request.data().write_at(0, &reply)) {
            Ok(written) => request.respond(written),
            Err(errno) => request.refuse(errno),
        }
    }
}

impl fmt::Debug for Exports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.disks.iter().map(|export| &export.name)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_must_agree_with_its_data_and_lie_on_the_disk() {
        let info = DiskInfo {
            size: 1 << 20,
            block_size: 4096,
            physical_block_size: 4096,
            max_discard: 8192,
            discard_granularity: 4096,
            max_write_zeroes: 4096,
            write_back: true,
            fua: true,
        };
        let read = Direction::Read;
        let write = Direction::Write;
        let cases = [
            (Op::Write, 8, 4096, (write, 4096), Ok(4096)),
            (Op::Write, 8, 8192, (write, 4096), Err(EINVAL)),
            (Op::Write, 8, 4096, (read, 4096), Err(EINVAL)),
            (Op::Read, 1, 4096, (read, 4096), Err(EINVAL)),
            (Op::Read, 2040, 4096, (read, 4096), Ok(2040 * 512)),
            (Op::Read, 2048, 4096, (read, 4096), Err(EIO)),
            (Op::Read, u64::MAX / 512, 4096, (read, 4096), Err(EIO)),
            (Op::Read, u64::MAX, 4096, (read, 4096), Err(EIO)),
            (Op::Flush, u64::MAX, 0, (read, 0), Ok(0)),
            (Op::Discard, 0, 8192, (write, 0), Ok(0)),
            (Op::WriteZeroes, 0, 8192, (write, 0), Err(EINVAL)),
            (Op::Map, 8, 0, (read, 4096), Ok(4096)),
            (Op::Map, 8, 0, (read, 512), Err(EINVAL)),
            (Op::Map, 4096, 0, (read, 4096), Err(EIO)),
            (Op::Checksum, 0, 1 << 20, (read, 8), Ok(0)),
            (Op::Checksum, 0, 4096, (write, 8), Err(EINVAL)),
            (Op::Checksum, 8, 1 << 20, (read, 8), Err(EIO)),
            (Op::ZeroThinly, 0, 4096, (write, 0), Ok(0)),
            (Op::ZeroThinly, 0, 8192, (write, 0), Err(EINVAL)),
            (Op::SecureErase, 0, 4096, (write, 0), Err(EOPNOTSUPP)),
        ];
        for (op, sector, len, carried, expected) in cases {
            let io = Io { disk: 0, op, sector, len, fua: false };
            assert_eq!(check(&info, true, io, carried), expected, "{io:?}");
            if op.is_change() && expected.is_ok() {
                assert_eq!(check(&info, false, io, carried), Err(EROFS), "{io:?}");
            }
        }
    }
}
