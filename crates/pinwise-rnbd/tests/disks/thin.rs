//! Copies of thin images, with pinwise's extension and without.

use std::{
    fs::{self, File},
    io::{self, Read},
    net::SocketAddr,
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use pinwise::Budget;
use pinwise_rnbd::{Disk, Exports, FileBackend, Mode, Progress, Readings, Source, Target};
use pinwise_rtrs::{Client, ClientConfig, Direction, Request, Server, ServerConfig, Service};
use pinwise_testing::{device, pattern};
use rustix::fs::{FallocateFlags, fallocate};
use tempfile::NamedTempFile;

use crate::rig::{PATIENCE, lasting_port, open, serve};

const MIB: u64 = 1 << 20;
/// No multiple of a page.
const SIZE: u64 = 6 * MIB + 512;

/// Counts the data that a server moves, and may hide the extension.
struct Observed {
    exports: Exports,
    has_extension: bool,
    is_open: bool,
    traffic: Arc<Traffic>,
}

#[derive(Default)]
struct Traffic {
    read: AtomicUsize,
    written: AtomicUsize,
    requests: AtomicUsize,
}

impl Service for Observed {
    type Session = <Exports as Service>::Session;

    fn open(&mut self, name: &str) -> Self::Session {
        self.exports.open(name)
    }

    fn handle(&mut self, session: &mut Self::Session, message: &[u8], request: Request) {
        let count = match request.direction() {
            Direction::Read => &self.traffic.read,
            Direction::Write => &self.traffic.written,
        };
        count.fetch_add(request.data().len(), SeqCst);
        self.traffic.requests.fetch_add(1, SeqCst);
        let mut message = message.to_vec();
        match message[0] {
            _ if self.has_extension => {}
            // A hello gets a nonce back, but not its own, as from a chunk that nobody has cleared.
            0 => message[20] ^= 1,
            // Of the rest, only a read, a write or a flush means the same to every server. Like Linux's, this
            // one first looks whether the disk is open.
            4 if message[16] > 2 && self.is_open => return request.refuse(libc::EPROTO),
            2 => self.is_open = true,
            _ => {}
        }
        self.exports.handle(session, &message, request);
    }

    fn turn_end(&mut self) {
        self.exports.turn_end();
    }
}

struct Served {
    disk: Disk,
    traffic: Arc<Traffic>,
    _server: Server,
}

fn observe(
    file: Arc<FileBackend>,
    address: SocketAddr,
    has_extension: bool,
) -> (Server, Arc<Traffic>) {
    let mut exports = Exports::new();
    exports.add("disk", file, 4).unwrap();
    let traffic = Arc::<Traffic>::default();
    let service = Observed { exports, has_extension, is_open: false, traffic: traffic.clone() };
    let config = ServerConfig::new().max_sessions(2).queue_depth(32);
    (Server::start(device(), address, config, service).unwrap(), traffic)
}

fn served(image: &NamedTempFile, has_extension: bool) -> Served {
    let file = Arc::new(FileBackend::open(image.path()).unwrap());
    let (server, traffic) = observe(file, lasting_port(), has_extension);
    Served { disk: open(&server, Mode::ReadWrite).unwrap(), traffic, _server: server }
}

/// Its data is not synced.
fn image_in(folder: &Path, size: u64, data: &[Range<u64>]) -> NamedTempFile {
    let image = NamedTempFile::new_in(folder).unwrap();
    image.as_file().set_len(size).unwrap();
    for range in data {
        let bytes = pattern(range.start as usize, (range.end - range.start) as usize);
        image.as_file().write_all_at(&bytes, range.start).unwrap();
    }
    image
}

fn image(size: u64, data: &[Range<u64>]) -> NamedTempFile {
    image_in(&std::env::temp_dir(), size, data)
}

fn allocated(path: impl AsRef<Path>) -> u64 {
    fs::metadata(path).unwrap().blocks() * 512
}

/// Ranges of every order of size, at any byte.
fn scattered(rng: &mut fastrand::Rng, size: u64) -> Vec<Range<u64>> {
    let range = |_| {
        let start = rng.u64(..size);
        let bits = rng.u32(..19);
        start..size.min(start + rng.u64(1..=1 << bits))
    };
    (0..30).map(range).collect()
}

#[test]
fn a_terabyte_of_holes_goes_neither_way() {
    let far = 1 << 39;
    let data = [4096..8192, far..far + MIB];
    let thin = image(1 << 40, &data);
    let Served { disk, traffic, .. } = &served(&thin, true);
    let copy = NamedTempFile::new().unwrap();
    assert_eq!(disk.get(copy.path()).unwrap(), 1 << 40);
    assert!(traffic.read.load(SeqCst) < 3 << 19, "the data is sent once");
    assert!(allocated(&copy) < 2 * MIB);
    let mut found = vec![0; MIB as usize];
    File::open(&copy).unwrap().read_exact_at(&mut found, far).unwrap();
    assert!(found == pattern(far as usize, MIB as usize));
    assert_eq!(fs::metadata(&copy).unwrap().len(), 1 << 40);

    assert_eq!(
        disk.put(image(16 << 30, &[0..1, 1 << 33..(1 << 33) + 1]).path()).unwrap(),
        16 << 30
    );
    assert!(traffic.written.load(SeqCst) <= 8192);
    disk.read_at(4096, &mut found).unwrap();
    assert!(found.iter().all(|&byte| byte == 0));
}

#[test]
fn a_put_zeroes_only_where_the_disk_has_data() {
    const LEN: u64 = 1 << 40;
    // More extents than one map holds, some near each other, and one past the source's end.
    let starts = (1..300).map(|n| n * n * n * 32768).chain([LEN - 4096, LEN]);
    let dirty = Vec::from_iter(starts.map(|at| at..at + 4096));
    let export = image(2 * LEN, &dirty);
    let Served { disk, traffic, .. } = &served(&export, true);
    let mut copied = 0;
    let thin = image(LEN, &[0..1, MIB..MIB + 1]);
    let source = Source::open(&thin).unwrap();
    let note = |progress| {
        if let Progress::Copied(done) = progress {
            assert!(done >= copied);
            copied = done;
        }
    };
    assert_eq!(disk.put_from(source, note).unwrap(), LEN);
    assert_eq!(copied, LEN);
    assert!(traffic.requests.load(SeqCst) < 400, "{:?}", traffic.requests);
    for range in dirty {
        let is_zero = disk.read(range.start, 4096).unwrap().iter().all(|&byte| byte == 0);
        assert_eq!(is_zero, range.start < LEN, "{range:?}");
    }
}

#[test]
fn any_layout_comes_back_whole_in_a_file_and_in_a_pipe() {
    let mut rng = fastrand::Rng::with_seed(1);
    let alternate = Vec::from_iter((0..SIZE - 4096).step_by(8192).map(|at| at..at + 4096));
    let ends = vec![0..1, SIZE - 1..SIZE];
    let layouts = [vec![], ends, alternate, scattered(&mut rng, SIZE), scattered(&mut rng, SIZE)];
    for (number, data) in layouts.iter().enumerate() {
        for has_extension in [true, false] {
            let thin = image(SIZE, data);
            if number % 2 == 1 {
                // Reading ahead turns such extents into data, so the two readings get different maps.
                fallocate(&thin, FallocateFlags::KEEP_SIZE, 0, SIZE).unwrap();
            }
            let Served { disk, .. } = &served(&thin, has_extension);
            let copy = image(2 * SIZE, &[0..1, MIB..2 * SIZE]);
            disk.get(copy.path()).unwrap();
            let expected = fs::read(&thin).unwrap();
            assert!(fs::read(&copy).unwrap() == expected, "{number}");

            let (mut reader, writer) = io::pipe().unwrap();
            let target = Target::create(format!("/dev/fd/{}", writer.as_raw_fd()), 0).unwrap();
            drop(writer);
            let mut piped = Vec::new();
            thread::scope(|scope| {
                scope.spawn(|| reader.read_to_end(&mut piped).unwrap());
                disk.get_into(target, Readings::Two, |_| {}).unwrap();
            });
            assert!(piped == expected, "{number}");
        }
    }
}

#[test]
fn a_hole_that_is_filled_or_made_during_a_copy_fails_it() {
    let fill: fn(&File) = |file| file.write_all_at(b"x", 3 * MIB).unwrap();
    let punch: fn(&File) = |file| {
        fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 4096).unwrap();
    };
    for (has_extension, change) in [(true, fill), (true, punch), (false, fill), (false, punch)] {
        let thin = image(SIZE, &[0..4096, MIB..2 * MIB]);
        let Served { disk, .. } = &served(&thin, has_extension);
        let copy = NamedTempFile::new().unwrap();
        let got = disk.get_into(Target::create(&copy, 0o600).unwrap(), Readings::Two, |progress| {
            if progress == Progress::Copied(SIZE) {
                change(thin.as_file());
            }
        });
        assert!(got.unwrap_err().to_string().contains("changed during the copy"));

        let source = image(SIZE, &[0..4096, MIB..2 * MIB]);
        let modified = source.as_file().metadata().unwrap().modified().unwrap();
        let put = disk.put_from(Source::open(&source).unwrap(), |progress| {
            if progress == Progress::Copied(SIZE) {
                change(source.as_file());
                // So that only the second reading can tell.
                source.as_file().set_modified(modified).unwrap();
            }
        });
        assert!(put.unwrap_err().to_string().contains("changed during the copy"));
    }
}

#[test]
fn a_file_that_is_cut_short_under_its_server_is_no_hole() {
    let thin = image(SIZE, &[]);
    let Served { disk, .. } = &served(&thin, true);
    thin.as_file().set_len(MIB).unwrap();
    assert!(disk.get(NamedTempFile::new().unwrap().path()).is_err());
}

#[test]
fn a_put_leaves_zeros_where_there_was_data_and_nothing_past_its_end() {
    let mut rng = fastrand::Rng::with_seed(2);
    for folder in [std::env::temp_dir(), "/dev/shm".into()] {
        for (has_extension, is_full) in [(true, false), (true, true), (false, false)] {
            let dirty = if is_full { vec![0..MIB, MIB..SIZE] } else { scattered(&mut rng, SIZE) };
            let export = image_in(&folder, SIZE, &dirty);
            let Served { disk, .. } = &served(&export, has_extension);
            let mut expected = fs::read(&export).unwrap();
            for len in [SIZE - 700, 3 * MIB + 1, SIZE] {
                let source = image(len, &scattered(&mut rng, len));
                expected[..len as usize].copy_from_slice(&fs::read(&source).unwrap());
                assert_eq!(disk.put(source.path()).unwrap(), len);
                assert!(fs::read(&export).unwrap() == expected, "{folder:?} {len}");
            }
            assert_eq!(allocated(&export) >= SIZE, is_full, "{folder:?} {has_extension}");
        }
    }
}

#[test]
fn zeros_take_no_storage_and_with_the_extension_free_it() {
    let dense = NamedTempFile::new().unwrap();
    fs::write(&dense, [vec![0; 5 << 20], vec![1; 4096], vec![0; 1 << 19]].concat()).unwrap();
    for (has_extension, most) in [(true, MIB / 4), (false, 2 * MIB + MIB / 4)] {
        let export = image(SIZE, &[0..MIB, 3 * MIB..4 * MIB]);
        served(&export, has_extension).disk.put(dense.path()).unwrap();
        assert!(fs::read(&export).unwrap().starts_with(&fs::read(&dense).unwrap()));
        assert!(allocated(&export) < most, "{}", allocated(&export));
    }
}

#[test]
fn the_least_budget_that_opens_a_disk_copies_it_both_ways() {
    let mut rng = fastrand::Rng::with_seed(5);
    for has_extension in [true, false] {
        let [export, source, copy] = [(); 3].map(|()| image(SIZE, &scattered(&mut rng, SIZE)));
        let file = Arc::new(FileBackend::open(&export).unwrap());
        let (server, _) = observe(file, lasting_port(), has_extension);
        let open_within = |limit| {
            let device = device().charged_to(&Budget::new(limit).owner("client"));
            let config = ClientConfig::new().timeout(PATIENCE);
            let session = Client::connect(&device, server.local_addr(), config)?;
            Disk::open(session, "disk", Mode::ReadWrite)
        };
        let mut limits = (256 << 10..8 << 20).step_by(32 << 10);
        let disk = limits.find_map(|limit| open_within(limit).ok()).unwrap();
        disk.put(source.path()).unwrap();
        disk.get(copy.path()).unwrap();
        assert!(fs::read(&copy).unwrap() == fs::read(&source).unwrap());
    }
}

#[test]
fn a_backend_with_only_the_required_methods_is_copied_both_ways() {
    struct Plain(FileBackend);
    impl pinwise_rnbd::Backend for Plain {
        fn size(&self) -> u64 {
            self.0.size()
        }
        fn read(&self, offset: u64, into: &pinwise::Exposed) -> pinwise::Result<()> {
            self.0.read(offset, into)
        }
        fn write(&self, offset: u64, from: &pinwise::Exposed) -> pinwise::Result<()> {
            self.0.write(offset, from)
        }
        fn sync(&self) -> pinwise::Result<()> {
            self.0.sync()
        }
        fn write_zeroes(&self, offset: u64, len: u64) -> pinwise::Result<()> {
            self.0.write_zeroes(offset, len)
        }
    }
    let mut rng = fastrand::Rng::with_seed(3);
    let [export, source, copy] = [(); 3].map(|()| image(SIZE, &scattered(&mut rng, SIZE)));
    let server = serve(Arc::new(Plain(FileBackend::open(&export).unwrap())), ServerConfig::new());
    let disk = open(&server, Mode::ReadWrite).unwrap();
    disk.put(source.path()).unwrap();
    disk.get(copy.path()).unwrap();
    assert!(fs::read(&copy).unwrap() == fs::read(&source).unwrap());
}

#[tokio::test]
async fn a_get_in_a_task_outlives_a_server_that_comes_back_without_the_extension() {
    let thin = image(SIZE, &scattered(&mut fastrand::Rng::with_seed(4), SIZE));
    let file = Arc::new(FileBackend::open(&thin).unwrap());
    let (server, _) = observe(file.clone(), lasting_port(), true);
    let address = server.local_addr();
    let disk = open(&server, Mode::ReadOnly).unwrap();
    let mut server = Some(server);
    let replace = move |progress| {
        if progress == Progress::Copied(SIZE) {
            let old = server.take().unwrap();
            old.stopper().stop(Duration::ZERO);
            old.join().unwrap();
            server = Some(observe(file.clone(), address, false).0);
        }
    };
    let copy = NamedTempFile::new().unwrap();
    let target = Target::create(&copy, 0o600).unwrap();
    let get = async move { disk.get_into_async(target, Readings::Two, replace).await };
    tokio::spawn(get).await.unwrap().unwrap();
    assert!(fs::read(&copy).unwrap() == fs::read(&thin).unwrap());
}
