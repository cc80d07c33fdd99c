use std::{
    io::Cursor,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use pinwise_nfs::{Kind, Version};
use rustix::io::Errno;

use crate::{mock::*, *};

#[test]
fn attributes_are_the_servers() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, b"12345");
        mock.state().tree.at("file").owner = "77".into();
        let found = client.stat("file").unwrap();
        assert_eq!((found.kind, found.mode, found.size, found.used), (Kind::File, 0o640, 5, 4096));
        assert_eq!((&*found.owner, &*found.group, found.file_id), ("77", "0", 1));
        let times = [found.accessed, found.modified, found.changed];
        assert_eq!(
            times,
            [(1, 0), (86400, 5), (3, 0)].map(|(s, ns)| UNIX_EPOCH + Duration::new(s, ns))
        );
        assert_eq!(client.stat("/").unwrap().kind, Kind::Directory);
    });
}

#[test]
fn paths_follow_links_and_dots() {
    each_client(|mock, client| {
        client.create_dir_all("/a/b", 0o755).unwrap();
        mock.add("/a", "file", FILE, b"here");
        for (name, target) in
            [("up", "../file"), ("far", "../../a/b/up"), ("loop", "loop"), ("no", "x")]
        {
            mock.add("/a/b", name, LINK, target.as_bytes());
        }
        mock.add("/", "short", LINK, b"a/b/");
        for path in ["a/file", "//a/./b/../file", "/../a/b/up", "/short/far", "/short/../file"] {
            assert_eq!(get(client, path).unwrap(), b"here", "{path}");
        }
        assert_eq!(client.stat("/short").unwrap().kind, Kind::Symlink);
        assert_eq!(client.stat("/short/").unwrap().kind, Kind::Directory);
        assert_eq!(client.read_link("/short/far").unwrap(), Path::new("../../a/b/up"));
        fails_with(get(client, "/a/b/loop"), Errno::LOOP);
        fails_with(get(client, "/a/b/no"), Errno::NOENT);
        fails_with(get(client, "/a/b"), Errno::ISDIR);
        fails_with(get(client, "/a/file/"), Errno::NOTDIR);
        fails_with(get(client, "/a/file/../file"), Errno::NOTDIR);
        fails_with(client.read_link("/a/file"), Errno::INVAL);
        fails_saying(client.stat("/a/c/d"), "no directory \"c\"");

        client.put("/short/up", Cursor::new("through"), 0o600).unwrap();
        assert_eq!(mock.durable("/a/file"), b"through");
        assert_eq!(client.stat("/a/b/up").unwrap().kind, Kind::Symlink);
    });
}

#[test]
fn a_link_that_ends_as_a_directory_must_lead_to_one() {
    each_client(|mock, client| {
        mock.add("/", "file", FILE, b"here");
        mock.add("/", "plain", LINK, b"file");
        for (name, text) in [("a", "file/"), ("b", "file/."), ("c", "plain/"), ("d", "a")] {
            mock.add("/", name, LINK, text.as_bytes());
            fails_with(get(client, name), Errno::NOTDIR);
            fails_with(client.put(name, Cursor::new("new"), 0o644), Errno::NOTDIR);
        }
        mock.add("/", "here", LINK, b"./");
        assert_eq!(get(client, "/here/plain").unwrap(), b"here");
    });
}

#[test]
fn no_compound_is_longer_than_the_session_grants() {
    for operations in [6, 7, 8] {
        let mock = Mock::start();
        mock.state().operations = operations;
        let client = connect(&mock, Version::V4_1);
        client.create_dir_all("/a/b/c", 0o755).unwrap();
        mock.state().restart();
        client.put("/a/b/c/file", Cursor::new("new"), 0o644).unwrap();
        assert_eq!(get(&client, "/a/b/c/file").unwrap(), b"new");
    }
    let mock = Mock::start();
    mock.state().operations = 5;
    let refused =
        Client::connect(pinwise_testing::device(), mock.address, config(&mock, Version::V4_1));
    fails_saying(refused, "grants 5 operations in a compound, and 6 are needed");
}

#[test]
fn a_path_past_the_limits_is_refused_unsent() {
    each_client(|mock, client| {
        fails_saying(
            client.stat("a/".repeat(2049)),
            "the path has 4098 bytes, and the limit is 4096",
        );
        fails_with(client.stat("a".repeat(1025)), Errno::NAMETOOLONG);
        fails_with(client.stat("a\0b"), Errno::INVAL);
        assert_eq!(mock.state().count("LOOKUP"), 0);
    });
}

#[test]
fn version_3_mounts_the_longest_export_once() {
    let mock = Mock::start();
    mock.add("/", "srv", DIRECTORY, b"");
    for name in ["data", "database"] {
        mock.add("/srv", name, DIRECTORY, b"");
    }
    mock.add("/srv/data", "out", LINK, b"../database");
    mock.state().exports = vec!["/srv/data/", "/srv"];
    let client = connect(&mock, Version::V3);
    client.stat("/srv/data/out").unwrap();
    assert_eq!(mock.state().mounted, ["/srv/data/"]);
    client.stat("/srv/database").unwrap();
    client.list("/srv/data/out").unwrap();
    assert_eq!(mock.state().mounted, ["/srv/data/", "/srv"]);
    assert_eq!(mock.state().count("UMNT"), 2);
    fails_saying(client.stat("/other"), r#"the server exports ["/srv/data/", "/srv"]"#);
    fails_saying(client.create_dir_all("/other/new", 0o755), "no export holds the path");
    fails_with(client.remove_all("/srv/data"), Errno::BUSY);
    assert_eq!(mock.names("/srv/data"), ["out"]);

    mock.state().on("MNT", 0..1, Fault::Status(13));
    let client = connect(&mock, Version::V3);
    fails_saying(client.stat("/srv"), "`insecure`");
    client.stat("/srv").unwrap();
}

#[test]
fn a_listing_is_whole_even_from_a_terse_server() {
    each_client(|mock, client| {
        let names: Vec<String> = (10..45).map(|number| format!("名前{number}")).collect();
        for name in &names {
            mock.add("/", name, FILE, name.as_bytes());
        }
        mock.add("/", "..", DIRECTORY, b"");
        for terse in [false, true] {
            mock.state().terse = terse;
            let entries = client.list("/").unwrap();
            assert!(entries.iter().map(|entry| entry.name.to_str().unwrap()).eq(&names));
            assert!(entries.iter().all(|entry| entry.attributes.as_ref().unwrap().size == 8));
        }
        mock.state().on("LOOKUP", 0..1, Fault::Status(13));
        mock.state().on("LOOKUP", 1..2, Fault::Status(2));
        let entries = client.list("/").unwrap();
        assert_eq!((entries.len(), &entries[0].attributes), (34, &None));
        client.put("/new", Cursor::new("new"), 0o644).unwrap();
        assert_eq!(mock.durable("/new"), b"new");
    });
}

#[test]
fn a_bad_listing_is_refused() {
    each_client(|mock, client| {
        for number in 0..30 {
            mock.add("/", number.to_string(), FILE, b"");
        }
        mock.state().circular = true;
        fails_saying(client.list("/"), "round in a circle");
        mock.state().circular = false;
        mock.add("/", "../\x1b[2J", FILE, b"");
        fails_saying(client.list("/"), r#"the name "../\u{1b}[2J""#);
    });
}

#[test]
fn directories_are_made_and_removed() {
    each_client(|mock, client| {
        fails_with(client.create_dir("/a/b", 0o755), Errno::NOENT);
        for _ in 0..2 {
            client.create_dir_all("/a/b/c/", 0o500).unwrap();
        }
        assert_eq!(["/a", "/a/b/c"].map(|path| client.stat(path).unwrap().mode), [0o700, 0o500]);
        fails_with(client.create_dir("/a", 0o755), Errno::EXIST);
        client.create_dir("/kept", 0o755).unwrap();
        mock.add("/kept", "file", FILE, b"");
        fails_with(client.create_dir_all("/kept/file", 0o755), Errno::NOTDIR);
        mock.add("/a/b", "link", LINK, b"../../kept");
        mock.add("/a/b/c", "file", FILE, b"");

        fails_with(client.remove("/a"), Errno::NOTEMPTY);
        fails_with(client.remove("/none"), Errno::NOENT);
        fails_with(client.remove_all("/a/b/link/"), Errno::NOTDIR);
        fails_with(client.remove_all("/a/b/../"), Errno::INVAL);
        fails_with(client.remove_all("/"), Errno::BUSY);
        mock.state().on("REMOVE", 1..2, Fault::Status(13));
        fails_saying(client.remove_all("/a"), r#"at "b/c/file": the server answered ACCES"#);
        client.remove_all("/a").unwrap();
        assert_eq!(
            (mock.names("/"), mock.names("/kept")),
            (vec!["kept".into()], vec!["file".into()])
        );
    });
}

#[test]
fn version_4_looks_up_ten_names_in_a_call() {
    let mock = Mock::start();
    let mut path = String::new();
    for depth in 0..25 {
        mock.add(&format!("{path}/"), depth.to_string(), DIRECTORY, b"");
        path += &format!("/{depth}");
    }
    mock.add("/0/1/2", "up", LINK, b"..");
    mock.add("/0/1/2", "file", FILE, b"");
    let client = connect(&mock, Version::V4_1);
    assert_eq!(client.stat(&path).unwrap().file_id, 25);
    assert_eq!(mock.state().count("calls"), 2 + 3, "two of them start the session");
    assert_eq!(client.stat("/0/1/2/up/2/up/2/3").unwrap().file_id, 4);
    fails_saying(client.stat("/0/1/2/file/a/b"), "\"file\" is in the way");
    fails_saying(client.stat("/0/1/none/a/b"), "no directory \"none\"");
    mock.state().on("LOOKUP", 2..3, Fault::Status(13));
    mock.state().on("LOOKUP", 5..6, Fault::Status(13));
    fails_with(client.stat(&path), Errno::ACCESS);
}
