//! Every operation, and every refusal.

use std::{fs, os::unix::fs::MetadataExt, sync::Arc, thread, time::Duration};

use pinwise::ErrorKind;
use pinwise_rnbd::{FileBackend, FileOptions, Mode};
use pinwise_rtrs::{ClientConfig, ServerConfig};
use tempfile::NamedTempFile;

use crate::rig::{
    SIZE, block, errno, in_memory, in_memory_with_write_back, open, open_with, serve, until,
};

fn image() -> NamedTempFile {
    let image = NamedTempFile::new().unwrap();
    image.as_file().set_len(SIZE).unwrap();
    image
}

#[tokio::test]
async fn a_file_takes_every_operation_from_tasks() {
    let image = image();
    let server = serve(Arc::new(FileBackend::open(image.path()).unwrap()), ServerConfig::new());
    let disk = Arc::new(open(&server, Mode::ReadWrite).unwrap());
    let mut expected = vec![0; SIZE as usize];
    fastrand::Rng::with_seed(1).fill(&mut expected[512..]);
    let writer = disk.clone();
    let bytes = expected[512..].to_vec();
    tokio::spawn(async move { writer.write_at_async(512, &bytes).await }).await.unwrap().unwrap();
    disk.write_durably_async(1024, &block(&disk, u64::MAX, 512)).await.unwrap();
    expected[1024..1536].fill(0xff);
    disk.write_zeroes_async(2560, 100 << 10).await.unwrap();
    expected[2560..][..100 << 10].fill(0);
    disk.flush_async().await.unwrap();
    let mut found = vec![1; SIZE as usize];
    disk.read_at_async(0, &mut found).await.unwrap();
    assert!(found == expected && fs::read(&image).unwrap() == expected);

    disk.discard_async(0, SIZE).await.unwrap();
    assert!(image.as_file().metadata().unwrap().blocks() * 512 < SIZE / 4);
    assert_eq!(errno(disk.read_async(SIZE - 512, 1024).await), libc::EIO);
    assert_eq!(errno(disk.write_at_async(SIZE, &[0; 512]).await), libc::EIO);
    assert_eq!(disk.read_async(100, 512).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(image.as_file().metadata().unwrap().len(), SIZE);
    disk.close_async().await.unwrap();
    assert!(disk.read_async(0, 512).await.unwrap_err().to_string().ends_with("it is closed"));
}

#[test]
fn writers_exclude_each_other_as_in_linux() {
    let (server, _) = in_memory(ServerConfig::new());
    let first = open(&server, Mode::ReadWrite).unwrap();
    let reader = open(&server, Mode::ReadOnly).unwrap();
    assert_eq!(errno(reader.write_at(0, &[0; 512])), libc::EROFS);
    assert_eq!(errno(open(&server, Mode::ReadWrite)), libc::EPERM);
    let second = open(&server, Mode::Migration).unwrap();
    assert_eq!(errno(open(&server, Mode::Migration)), libc::EPERM);
    first.close().unwrap();
    assert_eq!(errno(open(&server, Mode::ReadWrite)), libc::EPERM);
    second.close().unwrap();
    open(&server, Mode::ReadWrite).unwrap();
}

#[test]
fn the_server_itself_refuses_a_readers_writes() {
    let image = image();
    let server = serve(
        Arc::new(FileBackend::open_with(image.path(), FileOptions::new().read_only(true)).unwrap()),
        ServerConfig::new(),
    );
    assert_eq!(errno(open(&server, Mode::Migration)), libc::EROFS);
    assert!(FileBackend::open(image.path()).unwrap_err().to_string().contains("locked"));

    let (server, memory) = in_memory(ServerConfig::new());
    let reader = open(&server, Mode::ReadOnly).unwrap();
    let write_to =
        |disk: u8| [&[4, 0, 0, 0, disk][..], &[0; 11], &[1, 0, 0, 0, 0, 2], &[0; 10]].concat();
    for (message, expected) in
        [(write_to(0), libc::EROFS), (write_to(1), libc::ENOTCONN), (vec![9], libc::EINVAL)]
    {
        assert_eq!(
            errno(reader.session().write(&message, Some(&block(&reader, 1, 512)))),
            expected
        );
    }
    assert_eq!(memory.count("write"), 0);
}

#[test]
fn flush_and_fua_wait_for_the_sync_while_reads_and_heartbeats_go_on() {
    let interval = Duration::from_millis(20);
    let timeout = Duration::from_millis(500);
    let (server, memory) =
        in_memory_with_write_back(ServerConfig::new().heartbeat(interval, timeout));
    let config = ClientConfig::new().heartbeat(interval, timeout);
    let disk = open_with(server.local_addrs(), config, Mode::ReadWrite).unwrap();
    let data = block(&disk, 1, 512);
    let stalled = memory.syncs.write().unwrap();
    thread::scope(|scope| {
        let mut callers = vec![scope.spawn(|| disk.flush())];
        until("the first sync", || memory.count("sync") == 1);
        // More than the export has threads. The sync that has begun serves none of them.
        callers.extend((0..4).map(|_| scope.spawn(|| disk.flush())));
        callers.extend((0..4).map(|_| scope.spawn(|| disk.write_durably(0, &data))));
        until("the writes", || memory.count("write") == 4);
        thread::sleep(2 * timeout);
        assert!(disk.read(0, 512).unwrap()[..] == data[..]);
        assert!(!callers.iter().any(|caller| caller.is_finished()));
        drop(stalled);
        for caller in callers {
            caller.join().unwrap().unwrap();
        }
    });
    assert!((2..9).contains(&memory.count("sync")), "{}", memory.count("sync"));
    assert_eq!(disk.session().paths().unwrap()[0].losses, 0);
}

#[test]
fn slow_writes_of_one_batch_get_a_thread_each() {
    let (server, memory) = in_memory(ServerConfig::new());
    let disk = open(&server, Mode::ReadWrite).unwrap();
    let stalled = memory.writes.write().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| disk.write_at(0, &vec![1; 6 * disk.max_io_size()]).unwrap());
        until("every thread", || memory.count("write") == 4);
        drop(stalled);
    });
    assert_eq!(memory.count("write"), 6);
}

#[test]
fn a_backends_failure_reaches_the_caller() {
    let (server, memory) = in_memory_with_write_back(ServerConfig::new());
    let disk = open(&server, Mode::ReadWrite).unwrap();
    let data = block(&disk, 1, 512);
    *memory.failing.lock().unwrap() = Some(("sync", libc::EDQUOT));
    disk.write(0, &data).unwrap();
    assert_eq!([errno(disk.flush()), errno(disk.write_durably(0, &data))], [libc::EDQUOT; 2]);
    *memory.failing.lock().unwrap() = Some(("write", libc::ENOSPC));
    assert_eq!(errno(disk.write_at(0, &vec![0; SIZE as usize])), libc::ENOSPC);
    assert!(memory.count("write") <= 2 + 16, "it went on after the failure");
    assert_eq!(
        errno(disk.read(512, 512)),
        libc::EIO,
        "this backend panics at what was never written"
    );
    disk.flush().unwrap();
}
