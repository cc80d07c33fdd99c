use std::io::{self, Cursor, Read, Seek, SeekFrom};

use pinwise::ErrorKind;
use pinwise_testing::pattern;

use crate::{
    mock::*,
    transfers::{PIECE, Pipe},
    *,
};

const DELAY: u32 = 10008;
const GRACE: u32 = 10013;

#[test]
fn what_the_server_loses_is_written_again() {
    each_client(|mock, client| {
        let faults = [
            ("COMMIT", 0, Fault::LoseData),
            ("WRITE", 5, Fault::LoseData),
            ("WRITE", 0, Fault::Crash),
            ("WRITE", 11, Fault::Crash),
            ("COMMIT", 0, Fault::Crash),
        ];
        for (seed, (operation, when, fault)) in faults.into_iter().enumerate() {
            let bytes = pattern(seed, 12 * PIECE);
            mock.state().on(operation, when..when + 1, fault);
            client.put("/file", Cursor::new(&bytes), 0o644).unwrap();
            assert!(mock.durable("/file") == bytes, "{fault:?} at {operation} {when}");
        }
    });
}

#[test]
fn a_pipe_is_written_so_that_nothing_can_be_lost() {
    each_client(|mock, client| {
        let bytes = pattern(1, 5 * PIECE + 1);
        mock.state().on("WRITE", 2..3, Fault::Crash);
        mock.state().on("COMMIT", 0..1, Fault::LoseData);
        client.put("/file", Pipe(&bytes), 0o644).unwrap();
        assert!(mock.durable("/file") == bytes);
    });
}

#[derive(PartialEq)]
enum Flaw {
    None,
    FailsAtItsSecondRead,
    ShrinksWhenRewound,
    ChangesWhenRewound,
}

struct Unsteady(Cursor<Vec<u8>>, Flaw);

impl Read for Unsteady {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1 == Flaw::FailsAtItsSecondRead && self.0.position() > 0 {
            return Err(Errno::IO.into());
        }
        self.0.read(buffer)
    }
}

impl Seek for Unsteady {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        match (to, &self.1) {
            (SeekFrom::Start(0), Flaw::ShrinksWhenRewound) => self.0.get_mut().truncate(PIECE),
            (SeekFrom::Start(0), Flaw::ChangesWhenRewound) => self.0.get_mut()[7] ^= 1,
            _ => {}
        }
        self.0.seek(to)
    }
}

#[test]
fn a_failed_put_leaves_the_old_file_and_no_draft() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, b"old");
        let put = |flaw, words| {
            let source = Unsteady(Cursor::new(pattern(0, 3 * PIECE)), flaw);
            fails_saying(client.put("/file", source, 0o644), words);
            assert_eq!(
                (mock.names("/"), mock.durable("/file")),
                (vec!["file".into()], b"old".into())
            );
        };
        for operation in ["CREATE", "WRITE", "COMMIT", "SETATTR", "RENAME"] {
            mock.state().on(operation, 0..1, Fault::Status(28));
            put(Flaw::None, "No space left");
        }
        put(Flaw::FailsAtItsSecondRead, "cannot read the source");
        put(Flaw::ShrinksWhenRewound, "changed during the copy");
        put(Flaw::ChangesWhenRewound, "changed during the copy");
        mock.state().on("COMMIT", 0..9, Fault::LoseData);
        put(Flaw::None, "lost what was written 9 times");
        mock.state().short = 0;
        put(Flaw::None, "a count of 0 for a write of 65536 bytes");
        mock.state().largest = 0;
        put(Flaw::None, "a limit of 0 bytes");
    });
}

#[test]
fn a_call_whose_reply_is_lost_takes_effect_once() {
    for fault in [Fault::DropReply, Fault::Crash] {
        each_version(|mock, version| {
            let client = connect(mock, version);
            for operation in ["MKDIR", "CREATE", "RENAME", "REMOVE", "LOOKUP", "READ"] {
                mock.state().on(operation, 0..1, fault);
            }
            // A session that lives on answers from its record. Otherwise the directory may be another's.
            let made = client.create_dir("/a", 0o755);
            if version == Version::V4_1 && fault == Fault::DropReply {
                made.unwrap();
            } else {
                fails_saying(made, "the name is taken, perhaps by this call");
            }
            let bytes = pattern(2, 10 * PIECE);
            client.put("/file", Cursor::new(&bytes), 0o644).unwrap();
            assert!(get(&client, "/file").unwrap() == bytes);
            client.remove("/a").unwrap();
            assert_eq!(mock.names("/"), ["file"]);
            assert_eq!(client.stats().unwrap().reconnects, 6);
            for operation in ["MKDIR", "RENAME", "REMOVE"] {
                assert_eq!(mock.state().count(operation), 1, "{operation}");
            }
        });
    }
}

#[test]
fn a_call_that_the_server_never_ran_is_made_again() {
    each_client(|mock, client| {
        for operation in ["MKDIR", "RENAME", "REMOVE"] {
            mock.state().on(operation, 0..1, Fault::CrashBefore);
        }
        client.create_dir("/a", 0o755).unwrap();
        client.put("/file", Cursor::new("new"), 0o644).unwrap();
        assert_eq!(mock.names("/"), ["a", "file"]);
        client.remove("/a").unwrap();
        assert_eq!(mock.names("/"), ["file"]);
    });
}

#[test]
fn a_call_whose_reply_is_lost_spares_a_newer_file() {
    for fault in [Fault::DropReply, Fault::Crash, Fault::CrashBefore] {
        each_version(|mock, version| {
            let client = connect(mock, version);
            mock.add("/", "file", FILE, b"old");
            mock.state().interfere("REMOVE", fault, |tree| tree.replace("file", b"newer"));
            client.remove("/file").unwrap();
            assert_eq!(mock.durable("/file"), b"newer");

            mock.state().interfere("RENAME", fault, |tree| tree.replace("file", b"newest"));
            let put = client.put("/file", Cursor::new("ours"), 0o644);
            if version == Version::V4_1 && fault == Fault::DropReply {
                put.unwrap();
            } else {
                fails_saying(put, "someone else has since changed the name");
            }
            assert_eq!(mock.durable("/file"), b"newest");
            assert_eq!(mock.names("/"), ["file"]);
        });
    }
}

#[test]
fn a_server_that_says_later_is_asked_again_for_a_time() {
    each_version(|mock, version| {
        let later = if version == Version::V3 { DELAY } else { GRACE };
        for operation in ["EXCHANGE_ID", "CREATE_SESSION", "RECLAIM_COMPLETE"] {
            mock.state().on(operation, 0..1, Fault::Status(DELAY));
        }
        for operation in ["CREATE", "WRITE", "READ"] {
            mock.state().on(operation, 0..3, Fault::Status(later));
        }
        let client = connect_with(mock, config(mock, version).timeout(Duration::from_secs(2)));
        client.put("/file", Cursor::new("at last"), 0o644).unwrap();
        assert_eq!(get(&client, "/file").unwrap(), b"at last");
        mock.state().on("READ", 0..1000, Fault::Status(later));
        let error = fails_saying(get(&client, "/file"), "gave up after 2s: the server answered");
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn an_expired_session_is_replaced_in_mid_transfer() {
    let mock = Mock::start();
    let client = connect(&mock, Version::V4_1);
    let bytes = pattern(3, 30 * PIECE);
    mock.add("/", "file", FILE, &bytes);
    let mut reader = client.open("/file").unwrap();
    let mut all = Vec::new();
    while let Some(piece) = reader.read().unwrap() {
        all.extend_from_slice(piece);
        if all.len() == 3 * PIECE {
            mock.state().restart();
        }
    }
    assert!(all == bytes);
    assert_eq!(mock.state().sessions.made, 2);
}

#[test]
fn a_file_that_is_cut_short_fails_its_reader() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, &pattern(0, 2 * PIECE));
        let mut reader = client.open("/file").unwrap();
        mock.state().tree.at("/file").data.truncate(10);
        assert_eq!(reader.read().unwrap().unwrap().len(), 10);
        fails_saying(reader.read(), "at 10: the file had 131072 bytes, and has been cut short");
    });
}

#[test]
fn a_reply_that_ends_early_fails_that_call_only() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, b"data");
        for len in (0..240).step_by(4) {
            mock.state().on("LOOKUP", 0..1, Fault::Truncate(len));
            mock.state().on("READDIR", 0..1, Fault::Truncate(len));
            mock.state().on("READ", 0..1, Fault::Truncate(len));
            let lookup = client.stat("/file").map(|found| assert_eq!(found.size, 4));
            let list = client.list("/").map(|entries| assert_eq!(entries.len(), 1));
            assert!(len > 100 || (lookup.is_err() && list.is_err()), "{len}");
            let errors = [lookup.err(), list.err(), Some(get(client, "/file").unwrap_err())];
            for e in errors.iter().flatten() {
                assert_eq!(e.kind(), ErrorKind::Protocol, "{e}");
            }
        }
        assert_eq!(get(client, "/file").unwrap(), b"data");
    });
}

#[test]
fn a_server_that_cannot_serve_is_refused_at_once() {
    let mock = Mock::start();
    let device = pinwise_testing::device();
    let connect = |config| Client::connect(&device, mock.address, config);
    mock.state().on("EXCHANGE_ID", 0..1, Fault::Status(10021));
    fails_saying(connect(ClientConfig::new()), "try version 3");
    mock.state().slots = 0;
    fails_saying(connect(ClientConfig::new()), "grants 0 slots");
    fails_saying(connect(ClientConfig::new().mount_port(mock.mount_port)), "NFSv4.1 has no MOUNT");
}

#[test]
fn the_first_walk_outlasts_a_lost_reply() {
    for fault in [Fault::DropReply, Fault::Crash] {
        let mock = Mock::start();
        let client = connect(&mock, Version::V4_1);
        mock.state().on("RECLAIM_COMPLETE", 0..1, fault);
        client.put("/file", Cursor::new("new"), 0o644).unwrap();
        assert_eq!(mock.durable("/file"), b"new");
    }
}

#[test]
fn a_client_is_destroyed_again_if_that_overtook_its_session() {
    const CLIENTID_BUSY: u32 = 10074;
    let mock = Mock::start();
    mock.state().on("DESTROY_CLIENTID", 0..1, Fault::Status(CLIENTID_BUSY));
    connect(&mock, Version::V4_1).close().unwrap();
    assert_eq!(mock.state().count("DESTROY_CLIENTID"), 2);
}

#[test]
fn an_early_commit_is_heeded_as_the_last_is() {
    each_client(|mock, client| {
        mock.state().largest = 1 << 20;
        let bytes = pattern(4, 14 << 20);
        let put = || client.put("/file", Cursor::new(&bytes), 0o644);
        mock.state().on("COMMIT", 0..1, Fault::Status(28));
        fails_with(put(), Errno::NOSPC);
        assert!(mock.names("/").is_empty());
        mock.state().on("COMMIT", 0..1, Fault::LoseData);
        put().unwrap();
        assert!(mock.durable("/file") == bytes);
        let before = mock.state().count("COMMIT");
        put().unwrap();
        assert!(mock.state().count("COMMIT") >= before + 2);
    });
}
