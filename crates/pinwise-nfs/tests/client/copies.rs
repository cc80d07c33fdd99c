//! The rule for copies, at the server's end.

use std::{cell::Cell, fs, future::poll_fn, io::Cursor, os::unix::fs::MetadataExt, pin::pin};

use pinwise::{Budget, ErrorKind};
use pinwise_nfs::{Credentials, Source, Target};
use pinwise_testing::pattern;

use crate::{mock::*, transfers::PIECE, *};

const EPERM: u32 = 1;

fn put(client: &Client, path: &str) -> Result<u64> {
    client.put(path, Cursor::new("new"), 0o666)
}

#[track_caller]
fn assert_refused(mock: &Mock, client: &Client, words: &str) {
    let before = mock.durable("/file");
    fails_saying(put(client, "/file"), words);
    assert_eq!(mock.durable("/file"), before);
    assert_eq!(mock.names("/"), ["file"]);
}

#[test]
fn a_file_goes_there_and_back_by_its_path() {
    each_client(|mock, client| {
        let folder = tempfile::tempdir().unwrap();
        let local = folder.path().join("local");
        let bytes = pattern(1, 3 * PIECE + 1);
        mock.add("/", "file", FILE, &bytes);
        mock.state().tree.at("/file").mode = 0o4700;
        assert_eq!(client.get("/file", &local).unwrap(), bytes.len() as u64);
        assert_eq!(local.metadata().unwrap().mode() & 0o7777, 0o700);
        mock.state().on("COMMIT", 0..1, Fault::LoseData);
        client.put_from("/back", Source::open(&local).unwrap()).unwrap();
        assert!(mock.durable("/back") == bytes);
        assert_eq!(mock.state().tree.at("/back").mode, 0o700);
    });
}

#[test]
fn a_file_that_changes_while_it_is_read_fails_the_get() {
    each_client(|mock, client| {
        let folder = tempfile::tempdir().unwrap();
        let local = folder.path().join("local");
        fs::write(&local, "old").unwrap();
        mock.add("/", "file", FILE, &pattern(1, 3 * PIECE));
        let rewrite: fn(&mut Tree) = |tree| tree.at("/file").changes += 1;
        let append: fn(&mut Tree) = |tree| tree.at("/file").data.push(0);
        for change in [rewrite, append] {
            mock.state().interfere("READ", Fault::Nothing, change);
            fails_saying(client.get("/file", &local), "changed while it was read");
            assert_eq!(fs::read(&local).unwrap(), b"old");
        }
    });
}

#[test]
fn a_size_that_is_out_of_date_fails_the_get() {
    each_client(|mock, client| {
        let folder = tempfile::tempdir().unwrap();
        let local = folder.path().join("file");
        fs::write(&local, "old").unwrap();
        mock.add("/", "file", FILE, b"");
        for cached in [0, 10, 4096, 5000, PIECE, PIECE + 1, 3 * PIECE] {
            for real in
                [0, cached / 2, cached + 1, 5 * PIECE].into_iter().filter(|&it| it != cached)
            {
                mock.state().tree.at("/file").cached_size = Some(cached as u64);
                mock.state().tree.at("/file").data = pattern(1, real);
                let words = if real > cached { "and sends more" } else { "cut short" };
                fails_saying(get(client, "/file"), words);
                fails_saying(client.get_tree(&["/file"], folder.path(), Default::default()), words);
                let error = fails_saying(client.get("/file", &local), words);
                assert!(error.help().unwrap().contains("Attr_Expiration_Time"));
                assert_eq!(fs::read(&local).unwrap(), b"old");
            }
        }
    });
}

#[test]
fn the_end_of_a_small_file_costs_no_read_of_its_own() {
    each_client(|mock, client| {
        for size in [0, 1, 4096, 5000, PIECE - 1] {
            mock.state().tree.replace("file", &pattern(1, size));
            let before = mock.state().count("READ");
            assert_eq!(get(client, "/file").unwrap().len(), size);
            assert_eq!(mock.state().count("READ"), before + 1, "{size}");
        }
    });
}

#[test]
fn an_empty_file_that_may_not_be_read_is_refused() {
    each_client(|mock, client| {
        let folder = tempfile::tempdir().unwrap();
        mock.add("/", "file", FILE, b"");
        mock.state().on("READ", 0..2, Fault::Status(13));
        fails_with(get(client, "/file"), Errno::ACCESS);
        fails_with(client.get_tree(&["/file"], folder.path(), Default::default()), Errno::ACCESS);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    });
}

#[test]
fn a_get_can_be_dropped_after_any_piece() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, &pattern(1, 20 * PIECE));
        let target = Target::create("/dev/null", 0).unwrap();
        let pieces = Cell::new(0);
        let slow_target = |_| {
            pieces.set(pieces.get() + 1);
            // The reads that are ahead are answered meanwhile.
            client.stat("/").unwrap();
        };
        let mut get = pin!(client.open("/file").unwrap().save_async(target, slow_target));
        let watched = poll_fn(|cx| {
            let outcome = get.as_mut().poll(cx);
            assert!(pieces.take() <= 1);
            outcome
        });
        pinwise_runtime::block_on(pinwise_testing::PATIENCE, watched).unwrap();
    });
}

#[test]
fn a_local_file_that_changes_fails_the_put() {
    each_client(|mock, client| {
        let local = tempfile::NamedTempFile::new().unwrap();
        fs::write(&local, pattern(1, 20 * PIECE)).unwrap();
        let path = local.path().to_owned();
        let rewrite = move |_: &mut Tree| fs::write(path, pattern(2, 20 * PIECE)).unwrap();
        mock.state().interfere("WRITE", Fault::Nothing, rewrite);
        fails_saying(client.put("/file", local.as_file(), 0o644), "changed during the copy");
        assert!(mock.names("/").is_empty());
    });
}

#[test]
fn a_replaced_file_keeps_its_acl_and_inherits_none() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, b"old");
        for (own, default) in [(vec![], vec![7]), (vec![5], vec![7]), ((0..999).collect(), vec![])]
        {
            mock.state().tree.at("/file").named = own.clone();
            mock.state().tree.at("/").named = default;
            put(client, "/file").unwrap();
            let file = mock.state().tree.at("/file").clone();
            assert_eq!((file.named, file.mode), (own, 0o640));
        }
        mock.state().on("SETACL", 0..1, Fault::Status(10004));
        assert_refused(mock, client, "cannot be given its ACL");
        mock.state().interfere("SETACL", Fault::Nothing, |tree| {
            tree.0.last_mut().unwrap().named.push(7);
        });
        assert_refused(mock, client, "does not give a new file the same ACL");
    });
}

#[test]
fn an_ordinary_file_is_replaced_with_no_acl_set() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, b"old");
        for has_acls in [true, false] {
            mock.state().has_acls = has_acls;
            put(client, "/file").unwrap();
            assert_eq!(mock.state().tree.at("/file").mode, 0o640);
        }
        assert_eq!(mock.state().count("SETACL"), 0);
    });
}

#[test]
fn a_new_file_obeys_a_default_acl() {
    each_client(|mock, client| {
        mock.state().tree.at("/").named = vec![7];
        for (path, asked, given) in
            [("a", 0o444, 0o440), ("b", 0o666, 0o660), ("c", 0o2755, 0o2750)]
        {
            client.put(path, Cursor::new("new"), asked).unwrap();
            assert_eq!(mock.state().tree.at(path).mode, given);
        }
    });
}

#[test]
fn what_cannot_be_replaced_safely_is_refused_before_any_write() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, b"old");
        let ordinary = mock.state().tree.at("/file").clone();
        let cases: [(fn(&mut Tree), _); 4] = [
            (|tree| tree.at("/file").protected = true, "write-protected"),
            (|tree| tree.at("/file").extra_links = 1, "2 hard links"),
            (|tree| tree.at("/file").owner = "77".into(), "its owner \"77\""),
            (|tree| tree.at("/file").group = 88, "its group \"88\""),
        ];
        mock.state().on("SETATTR", 0..3, Fault::Status(EPERM));
        for (change, words) in cases {
            *mock.state().tree.at("/file") = ordinary.clone();
            change(&mut mock.state().tree);
            assert_refused(mock, client, words);
        }
        assert_eq!(mock.state().count("WRITE"), 0);
        // With this mode the group makes no difference.
        mock.state().tree.at("/file").mode = 0o644;
        put(client, "/file").unwrap();
        assert_eq!(mock.state().tree.at("/file").mode, 0o644);
    });
}

#[test]
fn a_locked_file_is_not_replaced() {
    const DENIED: u32 = 10010;
    const NOTSUPP: u32 = 10004;
    let mock = &Mock::start();
    let client = &connect(mock, Version::V4_1);
    mock.add("/", "file", FILE, b"old");
    // Before the upload, and after it.
    for when in [0..1, 1..2] {
        mock.state().on("LOCKT", when, Fault::Status(DENIED));
        assert_refused(mock, client, "has locked it");
    }
    mock.state().on("LOCKT", 0..2, Fault::Status(NOTSUPP));
    put(client, "/file").unwrap();
}

#[test]
fn the_target_is_judged_again_after_the_upload() {
    each_client(|mock, client| {
        mock.state().interfere("COMMIT", Fault::Nothing, |tree| {
            tree.replace("file", b"planted");
            tree.at("/file").owner = "77".into();
        });
        fails_saying(put(client, "/file"), "by someone else during the copy");
        mock.state().interfere("COMMIT", Fault::Nothing, |tree| tree.at("/file").mode = 0o600);
        put(client, "/file").unwrap();
        assert_eq!(mock.state().tree.at("/file").mode, 0o600);
        mock.state().interfere("COMMIT", Fault::Nothing, |tree| tree.at("/file").protected = true);
        assert_refused(mock, client, "write-protected");
    });
}

#[test]
fn no_call_follows_a_strangers_link_in_a_sticky_directory() {
    each_version(|mock, version| {
        let credentials = Credentials::new("host", 1000, 1000, []);
        let client = connect_with(mock, config(mock, version).credentials(credentials));
        client.create_dir("/private", 0o700).unwrap();
        client.create_dir("/tmp", 0o1777).unwrap();
        mock.add("/private", "file", FILE, b"mine");
        for (name, target) in [("file", "../private/file"), ("folder", "../private")] {
            mock.add("/tmp", name, LINK, target.as_bytes());
            mock.state().tree.at(&format!("/tmp/{name}")).owner = "666".into();
        }
        let planted = "another user's link in a sticky directory";
        fails_saying(put(&client, "/tmp/file"), planted);
        fails_saying(get(&client, "/tmp/file"), planted);
        fails_saying(put(&client, "/tmp/folder/new"), planted);
        fails_saying(client.create_dir_all("/tmp/folder/a/b", 0o755), planted);
        fails_saying(client.remove("/tmp/folder/file"), planted);
        assert_eq!(mock.names("/private"), ["file"]);
        // The caller's own, and the directory's owner's.
        for owner in ["1000", "0"] {
            mock.state().tree.at("/tmp/file").owner = owner.into();
            assert_eq!(get(&client, "/tmp/file").unwrap(), b"mine");
        }
        mock.state().tree.at("/tmp").mode = 0o777;
        client.list("/tmp/folder").unwrap();
    });
}

#[test]
fn a_link_that_leads_outside_or_nowhere_is_refused() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, b"other");
        for (name, target) in [("absolute", "/file"), ("above", "../file")] {
            mock.add("/", name, LINK, target.as_bytes());
            fails_with(get(client, name), Errno::XDEV);
            fails_with(put(client, name), Errno::XDEV);
            client.remove(name).unwrap();
        }
        mock.add("/", "dangling", LINK, b"none");
        fails_saying(put(client, "dangling"), "leads nowhere");
        assert_eq!(mock.names("/"), ["dangling", "file"]);
    });
}

#[test]
fn a_listing_keeps_to_the_budget() {
    each_version(|mock, version| {
        mock.add("/", "many", DIRECTORY, b"");
        for number in 0..1000 {
            mock.add("/many", format!("{number:01000}"), FILE, b"");
        }
        let device = pinwise_testing::device().charged_to(&Budget::new(1 << 20).owner("client"));
        let client = Client::connect(&device, mock.address, config(mock, version)).unwrap();
        assert_eq!(client.list("/many").unwrap_err().kind(), ErrorKind::OverBudget);
        assert_eq!(client.remove_all("/many").unwrap_err().kind(), ErrorKind::OverBudget);
        assert_eq!(client.list("/").unwrap().len(), 1);
    });
}
