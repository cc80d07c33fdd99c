//! The rule for copies, between a served file and a local one.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    sync::Arc,
};

use pinwise_rnbd::{Disk, FileBackend, Mode, Progress, Readings, Source, Target};
use pinwise_rtrs::{Server, ServerConfig};
use pinwise_testing::pattern;
use tempfile::TempDir;

use crate::rig::*;

struct Served {
    disk: Disk,
    image: PathBuf,
    local: PathBuf,
    _server: Server,
    _folder: TempDir,
}

fn served() -> Served {
    let folder = TempDir::new().unwrap();
    let image = folder.path().join("image");
    let local = folder.path().join("local");
    fs::write(&image, pattern(1, 1 << 20)).unwrap();
    let server = serve(Arc::new(FileBackend::open(&image).unwrap()), ServerConfig::new());
    let disk = open(&server, Mode::ReadWrite).unwrap();
    Served { disk, image, local, _server: server, _folder: folder }
}

#[track_caller]
fn assert_says(result: pinwise::Result<u64>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn a_file_goes_there_and_comes_back_private() {
    let Served { disk, local, .. } = &served();
    let mut expected = pattern(1, 1 << 20);
    for len in [0, 1, 300_001, 1 << 20] {
        expected[..len].copy_from_slice(&pattern(len, len));
        fs::write(local, &expected[..len]).unwrap();
        assert_eq!(disk.put(local).unwrap(), len as u64);
        fs::remove_file(local).unwrap();
        assert_eq!(disk.get(local).unwrap(), 1 << 20);
        assert!(fs::read(local).unwrap() == expected, "{len}");
    }
    assert_eq!(local.metadata().unwrap().mode() & 0o077, 0);
}

#[test]
fn a_disk_that_changes_fails_the_get_unless_it_is_read_once() {
    let Served { disk, image, local, .. } = &served();
    let image = File::options().write(true).open(image).unwrap();
    let get = |readings| {
        disk.get_into(Target::create(local, 0o600).unwrap(), readings, |progress| {
            if let Progress::Copied(done) = progress {
                image.write_all_at(&done.to_ne_bytes(), 0).unwrap();
            }
        })
    };
    assert_says(get(Readings::Two), "the disk changed during the copy");
    assert!(!local.exists());
    get(Readings::One).unwrap();
}

#[test]
fn a_source_that_changes_fails_the_put() {
    let Served { disk, local, .. } = &served();
    fs::write(local, pattern(2, 1 << 20)).unwrap();
    let file = File::options().write(true).open(local).unwrap();
    let change = |_| file.write_all_at(b"other", 0).unwrap();
    assert_says(disk.put_from(Source::open(local).unwrap(), change), "changed during the copy");
}

#[test]
fn a_stream_is_refused_unwritten() {
    let Served { disk, image, .. } = &served();
    for path in ["/dev/zero", "/proc/self/status"] {
        assert_says(disk.put(path), "is a stream");
    }
    assert!(fs::read(image).unwrap() == pattern(1, 1 << 20));
}
