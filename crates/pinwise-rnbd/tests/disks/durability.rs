//! What is acknowledged is durable, and stays on the disk that it was meant for.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use pinwise::{Error, ErrorKind, Exposed, Result};
use pinwise_rnbd::{Backend, Disk, Exports, FileBackend, Mode};
use pinwise_rtrs::{Server, ServerConfig};
use pinwise_runtime::block_on;
use tempfile::NamedTempFile;

use crate::rig::{
    Add, Memory, PATIENCE, SIZE, block, errno, in_memory, in_memory_with_write_back, lasting_port,
    open, serve, serve_on, until,
};

const BLOCK: usize = 512;
const LANES: usize = 16;

/// The version of each block, by its offset.
type Versions = HashMap<u64, u64>;

/// A disk with a volatile cache, for one run of a server.
struct Volatile {
    /// None once the power is off.
    cache: Mutex<Option<Versions>>,
    media: Arc<Mutex<Versions>>,
}

impl Volatile {
    fn on(media: &Arc<Mutex<Versions>>) -> Arc<Self> {
        let cache = Some(media.lock().unwrap().clone()).into();
        Arc::new(Self { cache, media: media.clone() })
    }

    fn powered<T>(&self, work: impl FnOnce(&mut Versions) -> T) -> Result<T> {
        let off = || Error::os("no power", std::io::Error::from_raw_os_error(libc::ENODEV));
        self.cache.lock().unwrap().as_mut().map(work).ok_or_else(off)
    }
}

impl Backend for Volatile {
    fn size(&self) -> u64 {
        SIZE
    }

    fn read(&self, offset: u64, into: &Exposed) -> Result<()> {
        let version = self.powered(|cache| cache.get(&offset).copied().unwrap_or(0))?;
        into.write_at(0, &version.to_ne_bytes().repeat(into.len() / 8))
    }

    fn write(&self, offset: u64, from: &Exposed) -> Result<()> {
        let version = from.load_u64(0)?;
        self.powered(|cache| cache.extend([(offset, version)]))
    }

    /// It takes time, and covers nothing that is written meanwhile.
    fn sync(&self) -> Result<()> {
        let covered = self.powered(|cache| cache.clone())?;
        thread::sleep(Duration::from_micros(200));
        self.powered(|_| *self.media.lock().unwrap() = covered)
    }

    fn write_zeroes(&self, offset: u64, _: u64) -> Result<()> {
        self.powered(|cache| cache.extend([(offset, 0)]))
    }
}

/// Writes version after version of one block, and notes the last that was acknowledged.
async fn rewrite(disk: &Disk, offset: u64, acknowledged: &AtomicU64, stop: &AtomicBool) {
    let mut version = 0;
    while !stop.load(SeqCst) {
        version += 1;
        match disk.write_async(offset, &block(disk, version, BLOCK)).await {
            Ok(()) => acknowledged.store(version, SeqCst),
            // A real server would be silent by now.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            Err(error) => panic!("{error}"),
        }
    }
}

/// Cuts the power under load so many times, and counts the cuts that lost an acknowledged write. One client
/// lives through them all.
fn cuts_that_lose_writes(add: Add, cuts: usize) -> usize {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let media = Arc::default();
    let mut backend = Volatile::on(&media);
    let config = || ServerConfig::new().max_sessions(2).queue_depth(16).max_io_size(4096);
    let mut server = serve_on(lasting_port(), add, backend.clone(), config());
    let address = server.local_addr();
    let disk = open(&server, Mode::ReadWrite).unwrap();
    let acknowledged = [const { AtomicU64::new(0) }; LANES];
    let progress = || acknowledged.iter().map(|version| version.load(SeqCst));
    let offset = |lane: usize| (lane * BLOCK) as u64;
    let stop = AtomicBool::new(false);
    let mut random = fastrand::Rng::with_seed(12);
    let mut losses = 0;
    // The server outlives the scope, for the lanes' last writes.
    let _server = thread::scope(|scope| {
        let lanes = (0..LANES).map(|lane| rewrite(&disk, offset(lane), &acknowledged[lane], &stop));
        scope.spawn(|| block_on(5 * PATIENCE, async { Ok(join_all(lanes).await) }).unwrap());
        let _stop = Stop(&stop);
        for _ in 0..cuts {
            let before = Vec::from_iter(progress());
            until("every lane to write", || progress().zip(&before).all(|(now, &was)| now > was));
            thread::sleep(Duration::from_micros(random.u64(..2000)));
            *backend.cache.lock().unwrap() = None;
            drop(server);
            backend = Volatile::on(&media);
            let kept = media.lock().unwrap().clone();
            let is_lost = |(lane, version)| kept.get(&offset(lane)).copied().unwrap_or(0) < version;
            losses += usize::from(progress().enumerate().any(is_lost));
            server = serve_on(address, add, backend.clone(), config());
        }
        server
    });
    losses
}

#[test]
fn two_hundred_losses_of_power_lose_no_acknowledged_write() {
    assert_eq!(cuts_that_lose_writes(Exports::add, 200), 0);
}

/// The first loss also shows that the test above can fail.
#[test]
fn write_back_loses_writes_only_until_the_client_has_reconnected() {
    assert_eq!(cuts_that_lose_writes(Exports::add_write_back, 1), 1);
    let (server, memory) = in_memory_with_write_back(ServerConfig::new());
    let disk = open(&server, Mode::ReadWrite).unwrap();
    let data = block(&disk, 1, BLOCK);
    disk.write(0, &data).unwrap();
    assert!(disk.info().write_back && memory.count("sync") == 0);

    let _server = restart(server, Exports::add_write_back, memory.clone());
    disk.write(0, &data).unwrap();
    assert!(!disk.info().write_back && memory.count("sync") == 1);
    assert_eq!(errno(disk.flush()), libc::EIO, "the first write is still in doubt");
    assert!(disk.take_doubt());
    disk.flush().unwrap();
}

fn restart(server: Server, add: Add, backend: Arc<dyn Backend>) -> Server {
    let address = server.local_addr();
    drop(server);
    serve_on(address, add, backend, ServerConfig::new())
}

#[test]
fn a_client_that_has_replaced_its_paths_takes_the_new_cache_flags() {
    let (first, _) = in_memory(ServerConfig::new());
    let disk = open(&first, Mode::ReadWrite).unwrap();
    assert!(!disk.info().write_back);
    let session = disk.session();
    session.remove_path(session.paths().unwrap()[0].id).unwrap();
    let (second, memory) = in_memory_with_write_back(ServerConfig::new());
    session.add_path(second.local_addr()).unwrap();
    disk.write(0, &block(&disk, 1, BLOCK)).unwrap();
    assert!(disk.info().write_back && memory.count("sync") == 0);
    disk.flush().unwrap();
    assert_eq!(memory.count("sync"), 1);
}

#[test]
fn every_kind_of_change_waits_for_a_sync_and_one_serves_all_that_wait() {
    const DEPTH: usize = 64;
    let (server, memory) = in_memory(ServerConfig::new().max_sessions(1));
    let disk = open(&server, Mode::ReadWrite).unwrap();
    let data = block(&disk, 1, BLOCK);
    disk.write(0, &data).unwrap();
    disk.write_zeroes(0, 4096).unwrap();
    disk.discard(0, 4096).unwrap();
    disk.read(0, BLOCK).unwrap();
    assert_eq!(memory.count("sync"), 3);

    let stalled = memory.syncs.write().unwrap();
    thread::scope(|scope| {
        let writes = try_join_all((0..DEPTH).map(|_| disk.write_async(0, &data)));
        let writer = scope.spawn(|| block_on(PATIENCE, writes).unwrap());
        until("the writes", || memory.count("write") == 1 + DEPTH);
        assert!(!writer.is_finished());
        drop(stalled);
    });
    // The one that was stalled and the next. Each of the four threads may have been late with its last write.
    assert!(memory.count("sync") - 3 <= 2 + 4, "{}", memory.count("sync"));
}

#[test]
fn a_failed_sync_fails_its_writes_and_those_that_ran_beside_it() {
    let (server, memory) = in_memory(ServerConfig::new());
    let disk = open(&server, Mode::ReadWrite).unwrap();
    let data = block(&disk, 1, BLOCK);
    *memory.failing.lock().unwrap() = Some(("sync", libc::EDQUOT));
    let stalled = memory.syncs.write().unwrap();
    thread::scope(|scope| {
        let first = scope.spawn(|| disk.write(0, &data));
        until("the sync", || memory.count("sync") == 1);
        let second = scope.spawn(|| disk.write(512, &data));
        until("the second write", || memory.count("write") == 2);
        *memory.failing.lock().unwrap() = None;
        drop(stalled);
        assert_eq!([first, second].map(|it| errno(it.join().unwrap())), [libc::EDQUOT; 2]);
    });
    disk.write(0, &data).unwrap();
}

#[test]
fn no_request_reaches_a_disk_of_another_size() {
    for size in [SIZE / 2, SIZE * 2] {
        let image = NamedTempFile::new().unwrap();
        image.as_file().set_len(size).unwrap();
        let server = serve(Arc::<Memory>::default(), ServerConfig::new());
        let address = server.local_addr();
        let disk = open(&server, Mode::ReadWrite).unwrap();
        let data = block(&disk, 1, BLOCK);
        // Writers that try again after any failure, so that some are under way at every step of the reopening.
        let writer = || {
            until("the other disk", || {
                disk.write(0, &data).is_err_and(|error| error.kind() == ErrorKind::Protocol)
            });
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(writer);
            }
            drop(server);
            let other = Arc::new(FileBackend::open(image.path()).unwrap());
            serve_on(address, Exports::add, other, ServerConfig::new())
        });
        let error = disk.flush().unwrap_err();
        assert!(error.to_string().contains(&format!("come back with {size} bytes")), "{error}");
        assert!(std::fs::read(&image).unwrap().iter().all(|&byte| byte == 0));
    }
}
