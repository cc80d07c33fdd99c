use std::{
    io::{self, Cursor, Read, Seek, SeekFrom},
    net::{TcpListener, TcpStream},
    pin::pin,
    task::{Context, Waker},
    thread,
    time::Instant,
};

use pinwise::Budget;
use pinwise_testing::pattern;

use crate::{mock::*, *};

pub(crate) const PIECE: usize = 64 << 10;

pub(crate) struct Pipe<'a>(pub &'a [u8]);

impl Read for Pipe<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(5000).read(buffer)
    }
}

impl Seek for Pipe<'_> {
    fn seek(&mut self, _: SeekFrom) -> io::Result<u64> {
        Err(Errno::SPIPE.into())
    }
}

fn round_trip(mock: &Mock, client: &Client, path: &str, size: usize) {
    let bytes = pattern(size, size);
    assert_eq!(client.put(path, Cursor::new(&bytes), 0o644).unwrap(), size as u64);
    assert!(mock.durable(path) == bytes, "{size} bytes put");
    assert!(get(client, path).unwrap() == bytes, "{size} bytes got");
}

#[test]
fn files_of_any_size_arrive_whole() {
    each_version(|mock, version| {
        let client = connect(mock, version);
        for size in [0, 1, 3, 4001, PIECE - 1, PIECE, PIECE + 1, 20 * PIECE + 2] {
            round_trip(mock, &client, "/file", size);
        }
        client.close().unwrap();
        assert_eq!(mock.names("/"), ["file"]);
        let state = mock.state();
        assert_eq!((state.count("COMMIT"), state.sessions.open_files), (8, 0));
        assert!(state.sessions.live.is_empty());
        assert_eq!(state.count("DESTROY_CLIENTID"), usize::from(version == Version::V4_1));
    });
}

#[test]
fn short_reads_and_writes_are_completed() {
    each_client(|mock, client| {
        mock.state().short = 30_001;
        round_trip(mock, client, "/file", 10 * PIECE + 5);
        assert_eq!(mock.state().count("READ"), 31, "nothing is read twice");
    });
}

#[test]
fn transfers_are_pipelined() {
    each_version(|mock, version| {
        let client = connect_with(mock, config(mock, version).timeout(Duration::from_secs(2)));
        mock.add("/", "file", FILE, &pattern(0, 20 * PIECE));
        mock.state().on("READ", 0..1, Fault::Silence);
        let mut reader = client.open("/file").unwrap();
        fails_saying(reader.read(), "did not answer");
        assert_eq!(mock.state().count("READ"), 8);
        assert!(
            reader.read().unwrap().unwrap() == pattern(0, PIECE),
            "it goes on at the same byte"
        );
    });
}

#[test]
fn a_small_budget_only_narrows_the_pipeline() {
    each_version(|mock, version| {
        mock.state().largest = 1 << 20;
        for limit in [240 << 10, 1 << 20] {
            let device = pinwise_testing::device();
            let budget = Budget::new(limit + pinwise::Worker::estimate(&device));
            let device = device.charged_to(&budget.owner("client"));
            let client = Client::connect(&device, mock.address, config(mock, version)).unwrap();
            round_trip(mock, &client, "/file", 2_000_000);
            assert_eq!(client.list("/").unwrap().len(), 1);
        }
    });
}

#[test]
fn idle_readers_starve_nobody() {
    for slots in [1, 3] {
        let mock = Mock::start();
        mock.state().slots = slots;
        mock.add("/", "file", FILE, &pattern(1, 12 * PIECE));
        let client = connect(&mock, Version::V4_1);
        let mut readers: Vec<_> = (0..6).map(|_| client.open("/file").unwrap()).collect();
        for reader in &mut readers {
            assert!(reader.read().unwrap().is_some());
        }
        thread::scope(|scope| {
            for (number, path) in ["/a", "/b", "/c"].into_iter().enumerate() {
                let mock = &mock;
                let client = &client;
                scope.spawn(move || round_trip(mock, client, path, 5 * PIECE + number));
            }
        });
        drop(readers);
        round_trip(&mock, &client, "/after", 12 * PIECE);
        assert_eq!(mock.state().sessions.made, 1, "cancelled calls cost no session");
    }
}

#[test]
fn a_source_is_put_from_where_it_stands() {
    each_client(|mock, client| {
        let mut source = Cursor::new("skip, keep");
        source.set_position(6);
        mock.state().on("COMMIT", 0..1, Fault::LoseData);
        assert_eq!(client.put("/file", source, 0o644).unwrap(), 4);
        assert_eq!(mock.durable("/file"), b"keep");
    });
}

#[test]
fn a_replaced_file_keeps_its_mode_and_owner() {
    each_client(|mock, client| {
        client.put("/file", Cursor::new("old"), 0o4440).unwrap();
        assert_eq!(client.stat("/file").unwrap().mode, 0o4440);
        mock.state().tree.at("/file").owner = "77".into();
        client.put("/file", Cursor::new("new"), 0o666).unwrap();
        let found = client.stat("/file").unwrap();
        assert_eq!((found.mode, &*found.owner), (0o440, "77"));

        fails_with(client.put("/", Cursor::new(""), 0o644), Errno::ISDIR);
        fails_with(client.put("/new/", Cursor::new(""), 0o644), Errno::ISDIR);
    });
}

#[test]
fn a_dropped_put_removes_its_draft() {
    each_client(|mock, client| {
        mock.state().on("COMMIT", 0..1, Fault::Silence);
        let deadline = Instant::now() + Duration::from_secs(60);
        let pause = || {
            assert!(Instant::now() < deadline);
            thread::sleep(Duration::from_millis(1));
        };
        {
            let mut put = pin!(client.put_async("/file", Cursor::new("never"), 0o644));
            while mock.state().count("COMMIT") == 0 {
                assert!(put.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
                pause();
            }
            assert_eq!(mock.names("/").len(), 1);
        }
        client.clone().close().unwrap();
        assert!(mock.names("/").is_empty());
    });
}

#[tokio::test]
async fn every_call_can_be_spawned_under_tokio() {
    let mock = Mock::start();
    let address = mock.address;
    let config = config(&mock, Version::V3);
    let task = tokio::spawn(async move {
        let client = Client::connect_async(&pinwise_testing::device(), address, config).await?;
        client.create_dir_async("/a", 0o755).await?;
        client.create_dir_all_async("/a/b", 0o755).await?;
        client.put_async("/a/file", Cursor::new("async"), 0o644).await?;
        assert_eq!(client.stat_async("/a/file").await?.size, 5);
        assert_eq!(client.open_async("/a/file").await?.read_async().await?, Some(&b"async"[..]));
        assert_eq!(client.list_async("/a").await?.len(), 2);
        assert!(client.read_link_async("/a").await.is_err());
        client.remove_async("/a/b").await?;
        client.remove_all_async("/a").await?;
        client.close_async().await
    });
    task.await.unwrap().unwrap();
    assert!(mock.names("/").is_empty());
}

#[test]
fn long_uploads_share_two_connections_and_outlast_a_restart() {
    each_client(|mock, client| {
        let bytes = pattern(1, 30 * PIECE);
        let put = || client.put("/file", Cursor::new(&bytes), 0o644).unwrap();
        // The second connection is made in the background, so the first upload may end without it.
        put();
        // This waits for it.
        client.clone().close().unwrap();
        put();
        assert_eq!(mock.state().peers.len(), 2);
        assert!(mock.state().sessions.made <= 1);
        mock.state().on("WRITE", 11..12, Fault::Crash);
        mock.state().on("WRITE", 20..21, Fault::DropReply);
        put();
        assert!(mock.durable("/file") == bytes);
        assert_eq!(mock.names("/"), ["file"]);
    });
}

#[test]
fn a_small_file_is_put_in_one_stable_write() {
    let folder = tempfile::tempdir().unwrap();
    let local = folder.path().join("file");
    each_client(|mock, client| {
        for size in [1, 4096, 4097, PIECE - 1] {
            let bytes = pattern(size, size);
            std::fs::write(&local, &bytes).unwrap();
            client.put_from("/file", pinwise_nfs::Source::open(&local).unwrap()).unwrap();
            assert!(mock.durable("/file") == bytes, "{size}");
        }
        let state = mock.state();
        assert_eq!((state.count("WRITE"), state.count("COMMIT")), (4, 0));
    });
}

#[test]
fn an_unanswered_second_connection_does_not_keep_the_session() {
    if pinwise_testing::device().name() != "soft" {
        return;
    }
    let mock = Mock::start();
    let server = mock.address;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    // It passes the first connection on, and only holds the second.
    let relay = thread::spawn(move || {
        let near = listener.accept().unwrap().0;
        let far = TcpStream::connect(server).unwrap();
        for (from, to) in [(&near, &far), (&far, &near)] {
            let mut from = from.try_clone().unwrap();
            let mut to = to.try_clone().unwrap();
            to.set_nodelay(true).unwrap();
            thread::spawn(move || io::copy(&mut from, &mut to));
        }
        listener.accept().unwrap().0
    });
    let config = config(&mock, Version::V4_1);
    let client = Client::connect(pinwise_testing::device(), address, config).unwrap();
    round_trip(&mock, &client, "/file", 20 * PIECE);
    let mut second = relay.join().unwrap();
    let closing = thread::spawn(move || client.close());
    while !mock.state().sessions.live.is_empty() && !closing.is_finished() {
        thread::sleep(Duration::from_millis(1));
    }
    assert!(mock.state().sessions.live.is_empty());
    second.set_nonblocking(true).unwrap();
    let waiting = second.read_to_end(&mut Vec::new()).expect_err("the handshake is still open");
    assert_eq!(waiting.kind(), io::ErrorKind::WouldBlock);
    drop(second);
    closing.join().unwrap().unwrap();
}
