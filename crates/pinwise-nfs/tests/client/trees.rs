//! Copies of folders.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::UNIX_EPOCH,
};

use pinwise::{Budget, ErrorKind};
use pinwise_nfs::{TreeEvent, TreeOptions, TreeTotals};
use pinwise_testing::pattern;
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;

use crate::{mock::*, transfers::PIECE, *};

fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn set_time(path: impl AsRef<Path>, seconds: u64) {
    let time = UNIX_EPOCH + Duration::new(1_000_000_000 + seconds, 123_456_789);
    File::open(path).unwrap().set_modified(time).unwrap();
}

/// The files' times of change come from a clock that ticks every few milliseconds.
fn next_tick() {
    std::thread::sleep(Duration::from_millis(25));
}

/// A folder named `tree`, with 43 files, 2 links and 3 folders inside.
fn sample() -> (TempDir, PathBuf) {
    let scratch = TempDir::new().unwrap();
    let tree = scratch.path().join("tree");
    fs::create_dir_all(tree.join("a/b")).unwrap();
    fs::create_dir(tree.join("empty")).unwrap();
    let mut sizes = vec![0, PIECE / 2, PIECE - 1, PIECE, 5 * PIECE + 1];
    sizes.extend((1..=38).map(|number| number * 211));
    for (number, size) in sizes.into_iter().enumerate() {
        let path = tree.join(["", "a", "a/b"][number % 3]).join(format!("file {number}"));
        fs::write(&path, pattern(number as _, size)).unwrap();
        set_mode(&path, [0o600, 0o700, 0o600, 0o400][number % 4]);
        set_time(&path, 1_000_000 + number as u64);
    }
    symlink("a/file 1", tree.join("link")).unwrap();
    symlink("/nowhere", tree.join("a/dangling")).unwrap();
    for (folder, seconds) in [("a/b", 11), ("a", 12), ("empty", 13), ("", 14)] {
        set_mode(tree.join(folder), if folder == "empty" { 0o500 } else { 0o700 });
        set_time(tree.join(folder), seconds);
    }
    (scratch, tree)
}

/// Each entry's kind and mode, time and contents.
fn manifest(top: &Path) -> BTreeMap<PathBuf, (u32, i64, i64, Vec<u8>)> {
    let mut found = BTreeMap::new();
    let mut left = vec![top.to_owned()];
    while let Some(path) = left.pop() {
        let metadata = path.symlink_metadata().unwrap();
        let mut contents = Vec::new();
        if metadata.is_dir() {
            left.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if metadata.is_symlink() {
            contents = path.read_link().unwrap().into_os_string().into_encoded_bytes();
        } else {
            contents = fs::read(&path).unwrap();
        }
        let facts = (metadata.mode(), metadata.mtime(), metadata.mtime_nsec(), contents);
        found.insert(path.strip_prefix(top).unwrap().into(), facts);
    }
    found
}

#[track_caller]
fn assert_same(original: &Path, copy: &Path) {
    let original = manifest(original);
    let copy = manifest(copy);
    assert_eq!(Vec::from_iter(original.keys()), Vec::from_iter(copy.keys()));
    for (path, facts) in &original {
        assert!(copy[path] == *facts, "{path:?}");
    }
}

fn put(client: &Client, source: impl AsRef<Path>, destination: &str) -> Result<TreeTotals> {
    client.put_tree(&[source], destination, TreeOptions::new())
}

fn get(client: &Client, source: &str, destination: impl AsRef<Path>) -> Result<TreeTotals> {
    client.get_tree(&[source], destination, TreeOptions::new())
}

/// The failures of a copy that must fail, in order.
fn failures(copy: impl FnOnce(TreeOptions) -> Result<TreeTotals>) -> Vec<String> {
    let told = Arc::new(Mutex::new(Vec::new()));
    let list = told.clone();
    let options = TreeOptions::new().watch(move |event, _| {
        if let TreeEvent::Failed { error, .. } = event {
            list.lock().unwrap().push(error.to_string());
        }
        Ok(())
    });
    copy(options).unwrap_err();
    let mut told = told.lock().unwrap().clone();
    told.sort();
    told
}

#[track_caller]
fn assert_says(failures: &[String], words: &[&str]) {
    let is_right = failures.iter().zip(words).all(|(failure, words)| failure.contains(words));
    assert!(is_right && failures.len() == words.len(), "{failures:#?}");
}

fn counts(totals: TreeTotals) -> [u64; 4] {
    assert_eq!(totals.moved_bytes, totals.expected_bytes);
    [totals.files, totals.folders, totals.links, totals.skipped]
}

#[test]
fn a_tree_goes_there_and_back_and_a_second_run_skips_it() {
    for (terse, memory) in [(false, 64 << 20), (true, 64 << 20), (false, 700 << 10)] {
        each_version(|mock, version| {
            mock.state().terse = terse;
            let device = pinwise_testing::device().charged_to(&Budget::new(memory).owner("client"));
            let client = Client::connect(&device, mock.address, config(mock, version)).unwrap();
            let (scratch, tree) = sample();
            let back = scratch.path().join("back");
            assert_eq!(counts(put(&client, &tree, "/copy").unwrap()), [43, 4, 2, 0]);
            assert_eq!(counts(put(&client, &tree, "/copy/").unwrap()), [0, 0, 0, 45]);
            mock.state().restart();
            next_tick();
            assert_eq!(counts(get(&client, "/copy", &back).unwrap()), [43, 4, 2, 0]);
            let reads = mock.state().count("READ");
            assert_eq!(counts(get(&client, "/copy", &back).unwrap()), [0, 0, 0, 45]);
            assert_eq!(mock.state().count("READ"), reads);
            assert_same(&tree, &back);
            assert_eq!(mock.state().sessions.open_files, 0);
        });
    }
}

#[test]
fn a_second_run_copies_what_has_changed_even_if_its_size_and_time_have_not() {
    each_client(|mock, client| {
        let (scratch, tree) = sample();
        let back = scratch.path().join("back");
        put(client, &tree, "/copy").unwrap();
        next_tick();
        get(client, "/copy", &back).unwrap();
        next_tick();
        fs::write(tree.join("file 6"), pattern(99, 2 * 211)).unwrap();
        set_time(tree.join("file 6"), 1_000_006);
        fs::write(tree.join("new"), "new").unwrap();
        set_mode(tree.join("new"), 0o600);
        fs::remove_file(tree.join("link")).unwrap();
        symlink("new", tree.join("link")).unwrap();
        assert_eq!(counts(put(client, &tree, "/copy").unwrap()), [2, 0, 1, 43]);
        assert_eq!(counts(get(client, "/copy", &back).unwrap()), [2, 0, 1, 43]);
        assert_same(&tree, &back);
        assert_eq!(mock.names("/"), ["copy"]);
    });
}

#[test]
fn a_link_that_lacks_only_its_times_gets_them_and_is_not_made_again() {
    each_client(|mock, client| {
        let (scratch, tree) = sample();
        let back = scratch.path().join("back");
        put(client, &tree, "/copy").unwrap();
        // As on a server that keeps no times for links.
        for link in mock.state().tree.0.iter_mut().filter(|file| file.kind == LINK) {
            link.times = None;
        }
        next_tick();
        get(client, "/copy", &back).unwrap();
        assert_eq!(counts(put(client, &tree, "/copy").unwrap()), [0, 0, 0, 45]);
        assert_eq!(counts(get(client, "/copy", &back).unwrap()), [0, 0, 0, 45]);
        assert_eq!(mock.state().count("SYMLINK"), 2);
        assert_same(&tree, &back);
    });
}

#[test]
fn a_small_file_takes_few_calls() {
    for (version, to_put, to_get) in [(Version::V3, 4, 2), (Version::V4_1, 1, 1)] {
        let mock = Mock::start();
        let client = connect(&mock, version);
        let scratch = TempDir::new().unwrap();
        let tree = scratch.path().join("tree");
        fs::create_dir(&tree).unwrap();
        set_mode(&tree, 0o700);
        for number in 0..100 {
            fs::write(tree.join(number.to_string()), "small").unwrap();
        }
        let before = mock.state().count("calls");
        put(&client, &tree, "/").unwrap();
        let between = mock.state().count("calls");
        get(&client, "/tree", scratch.path().join("back")).unwrap();
        assert_eq!((between - before) / 100, to_put);
        assert_eq!((mock.state().count("calls") - between) / 100, to_get);
    }
}

#[test]
fn sources_land_as_those_of_cp_do() {
    each_client(|mock, client| {
        let (_scratch, tree) = sample();
        let b = tree.join("a/b");
        let file = tree.join("file 0");
        let link = tree.join("link");
        let inside = ["b", "file 0", "link"];
        for _run in 0..2 {
            client.create_dir_all("/in", 0o755).unwrap();
            client.put_tree(&[&b, &file, &link], "/in", TreeOptions::new()).unwrap();
            put(client, &b, "/in").unwrap();
            assert_eq!(mock.names("/in"), inside);
            put(client, b.join("."), "/contents").unwrap();
            assert_eq!(mock.names("/contents"), mock.names("/in/b"));
            put(client, &file, "/renamed").unwrap();
            assert_eq!(mock.state().tree.at("/renamed").kind, FILE);
        }
        assert_eq!(mock.state().tree.at("/in/link").kind, LINK);
        let flat = || TreeOptions::new().recursive(false);
        fails_saying(client.put_tree(&[&b, &link], "/", flat()), "it is a folder");
        assert_eq!(mock.state().tree.at("/link").kind, FILE);
        fails_with(client.put_tree(&[&b, &file], "/none", flat()), Errno::NOENT);
        fails_with(client.put_tree(&[&b, &file], "/renamed", flat()), Errno::NOTDIR);
        fails_saying(client.put_tree(&[&b, &b], "/in", flat()), "would both land at");
        fails_with(put(client, &file, "/none/"), Errno::NOTDIR);
        fails_saying(put(client, &b, "/renamed"), "the target has a file of that name");

        // With a name that the source lacks, it may or may not be the copy.
        mock.add("/contents", "extra", FILE, b"");
        fails_saying(put(client, &b, "/contents"), "may be an earlier copy");
        put(client, &b, "/contents/.").unwrap();
        assert_eq!(mock.names("/contents/b"), mock.names("/in/b"));
    });
}

#[test]
fn a_folder_that_holds_its_namesake_lands_in_the_same_place_each_time() {
    each_client(|mock, client| {
        let scratch = TempDir::new().unwrap();
        let outer = scratch.path().join("name");
        fs::create_dir_all(outer.join("name")).unwrap();
        set_time(outer.join("name"), 7);
        set_time(&outer, 7);
        client.create_dir("/in", 0o755).unwrap();
        for _run in 0..2 {
            put(client, &outer, "/in").unwrap();
            put(client, &outer, "/as").unwrap();
        }
        assert!(mock.names("/in/name/name").is_empty() && mock.names("/as/name").is_empty());
        assert_eq!(mock.names("/in/name"), ["name"]);
    });
}

#[test]
fn a_copy_that_was_stopped_is_taken_up_again() {
    let stop = || {
        TreeOptions::new().watch(|_, totals| match totals.moved_bytes {
            0 => Ok(()),
            _ => Err(std::io::Error::other("enough")),
        })
    };
    each_version(|mock, version| {
        let (scratch, tree) = sample();
        let back = scratch.path().join("back");
        let client = connect(mock, version);
        let stopped = client.put_tree(&[&tree], "/copy", stop());
        assert_eq!(stopped.unwrap_err().kind(), ErrorKind::Cancelled);
        client.close().unwrap();
        let client = connect(mock, version);
        put(&client, &tree, "/copy").unwrap();
        fails_saying(client.get_tree(&["/copy"], &back, stop()), "enough");
        get(&client, "/copy", &back).unwrap();
        assert_same(&tree, &back);
    });
}

#[test]
fn faults_of_the_server_lose_nothing() {
    const DELAY: u32 = 10008;
    let faults = [Fault::DropReply, Fault::Crash, Fault::CrashBefore, Fault::Status(DELAY)];
    each_client(|mock, client| {
        let (scratch, tree) = sample();
        let back = scratch.path().join("back");
        for operation in ["CREATE", "WRITE", "SETATTR", "RENAME", "MKDIR", "SYMLINK", "READ"] {
            for (when, fault) in faults.into_iter().enumerate() {
                let when = if matches!(operation, "MKDIR" | "SYMLINK") { when } else { 9 * when };
                mock.state().on(operation, when..when + 1, fault);
            }
        }
        mock.state().short = 5000;
        put(client, &tree, "/copy").unwrap();
        mock.state().restart();
        get(client, "/copy", &back).unwrap();
        assert_same(&tree, &back);
        assert!(!mock.names("/copy").iter().any(|name| name.starts_with('.')));
    });
}

#[test]
fn one_failure_does_not_lose_the_others() {
    each_client(|mock, client| {
        let (scratch, tree) = sample();
        mkfifoat(CWD, tree.join("a/pipe"), Mode::RWXU).unwrap();
        client.create_dir_all("/tree/file 3", 0o755).unwrap();
        mock.add("/tree", "file 6", FILE, b"old");
        mock.state().tree.at("/tree/file 6").protected = true;
        let told = failures(|options| client.put_tree(&[&tree], "/", options));
        assert_says(&told, &["a/pipe\": it is a named pipe", "has a folder", "write-protected"]);
        assert_eq!(mock.durable("/tree/file 6"), b"old");

        let back = scratch.path().join("back");
        mock.state().on("READ", 0..1, Fault::Status(5));
        let told =
            failures(|options| client.get_tree(&["/tree/a/b", "/none"], scratch.path(), options));
        assert_says(&told, &["\"/none\": it is not there", "Input/output error"]);
        assert_eq!(scratch.path().join("b").read_dir().unwrap().count(), 13);
        assert_eq!(counts(get(client, "/tree", &back).unwrap()), [42, 5, 2, 0]);
    });
}

#[test]
fn a_file_that_keeps_changing_is_not_copied() {
    each_client(|mock, client| {
        let scratch = TempDir::new().unwrap();
        mock.add("/", "file", FILE, b"first");
        mock.state()
            .interfere("READDIR", Fault::Nothing, |tree| tree.at("/file").data = b"2nd".into());
        get(client, "/", scratch.path()).unwrap();
        assert_eq!(fs::read(scratch.path().join("file")).unwrap(), b"2nd");

        mock.state().tree.at("/file").data = b"third".into();
        mock.state().is_restless = true;
        fails_saying(get(client, "/", scratch.path()), "changed while it was read");
        assert_eq!(fs::read(scratch.path().join("file")).unwrap(), b"2nd");
    });
}

#[test]
fn no_link_at_the_target_is_followed_and_no_right_is_widened() {
    each_client(|mock, client| {
        let (scratch, tree) = sample();
        client.create_dir("/outside", 0o755).unwrap();
        client.create_dir("/tree", 0o755).unwrap();
        mock.add("/outside", "file", FILE, b"old");
        mock.add("/tree", "a", LINK, b"../outside");
        mock.add("/tree", "file 0", LINK, b"../outside/file");
        let in_the_way = ["the target has a link"; 2];
        assert_says(&failures(|options| client.put_tree(&[&tree], "/", options)), &in_the_way);
        assert_eq!(mock.names("/outside"), ["file"]);
        assert_eq!(mock.durable("/outside/file"), b"old");

        // The server gives links in one run, and a folder and a file of their names in the next.
        let here = scratch.path().join("here");
        fs::create_dir_all(here.join("outside")).unwrap();
        fs::write(here.join("outside/file"), "old").unwrap();
        get(client, "/tree", &here).unwrap();
        client.remove_all("/tree").unwrap();
        put(client, &tree, "/").unwrap();
        mock.state().tree.at("/tree/file 6").mode = 0o6777;
        mock.state().tree.at("/tree/file 6").data = b"changed".into();
        mock.state().tree.at("/tree").mode = 0o777;
        set_mode(here.join("tree"), 0o700);
        assert_says(&failures(|options| client.get_tree(&["/tree"], &here, options)), &in_the_way);
        assert_eq!(manifest(&here.join("outside")).len(), 2);
        assert_eq!(fs::read(here.join("outside/file")).unwrap(), b"old");
        assert_eq!(fs::read(here.join("tree/file 6")).unwrap(), b"changed");
        assert_eq!(here.join("tree/file 6").metadata().unwrap().mode() & 0o7777, 0o600);
        assert_eq!(here.join("tree").metadata().unwrap().mode() & 0o7777, 0o700);
    });
}

#[test]
fn a_servers_names_lead_nowhere_else() {
    each_client(|mock, client| {
        let scratch = TempDir::new().unwrap();
        for folder in ["/top/dots", "/top/slash", "/top/twice", "/top/round", "/other"] {
            client.create_dir_all(folder, 0o755).unwrap();
        }
        mock.add("/other", "file", FILE, b"bytes");
        mock.add("/top/twice", "name", LINK, b"../..");
        {
            let tree = &mut mock.state().tree;
            let other = tree.find("/other").unwrap();
            let top = tree.find("/top").unwrap();
            for (folder, name, index) in [
                ("dots", "..", other),
                ("dots", ".", other),
                ("slash", "../../out", other),
                ("twice", "name", other),
                ("round", "again", top),
            ] {
                tree.at(&format!("/top/{folder}")).also_listed.push((name.into(), index));
            }
        }
        let told = failures(|options| client.get_tree(&["/top"], scratch.path(), options));
        assert_says(&told, &["within itself", "the name \"../../out\"", "the name twice"]);
        assert_eq!(scratch.path().read_dir().unwrap().count(), 1);
        assert!(!scratch.path().join("top/file").exists());
    });
}

#[test]
fn depth_and_listings_are_bounded() {
    each_version(|mock, version| {
        let scratch = TempDir::new().unwrap();
        let mut path = String::new();
        for _ in 0..300 {
            mock.add(&path, "d", DIRECTORY, b"");
            path += "/d";
            mock.state().tree.at(&path).mode = 0o700;
        }
        mock.add("/", "many", DIRECTORY, b"");
        for number in 0..2000 {
            mock.add("/many", format!("{number:01000}"), FILE, b"");
        }
        let device = pinwise_testing::device().charged_to(&Budget::new(2 << 20).owner("client"));
        let client = Client::connect(&device, mock.address, config(mock, version)).unwrap();
        let told = failures(|options| client.get_tree(&["/d"], scratch.path(), options));
        assert_says(&told, &["more than 256 folders deep"]);
        let refused = get(&client, "/many", scratch.path()).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::OverBudget);
    });
}

#[test]
fn a_silent_server_ends_the_copy_after_one_timeout() {
    each_version(|mock, version| {
        let (scratch, tree) = sample();
        put(&connect(mock, version), &tree, "/").unwrap();
        let client = connect_with(mock, config(mock, version).timeout(Duration::from_secs(2)));
        mock.state().on("READ", 0..1000, Fault::Silence);
        let error = get(&client, "/tree", scratch.path().join("back")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        assert!(!error.to_string().contains("failures"), "{error}");
    });
}

#[test]
fn a_copy_can_be_a_task_of_its_own() {
    let mock = Mock::start();
    let client = connect(&mock, Version::V4_1);
    let (scratch, tree) = sample();
    let original = tree.clone();
    let back = scratch.path().join("back");
    let copy = back.clone();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let task = runtime.spawn(async move {
        client.put_tree_async(&[tree], "/", TreeOptions::new()).await?;
        client.get_tree_async(&["/tree"], back, TreeOptions::new()).await
    });
    runtime.block_on(task).unwrap().unwrap();
    assert_same(&original, &copy);
}

#[test]
fn a_source_that_is_a_link_never_becomes_the_destination_and_a_slash_follows_it() {
    each_client(|mock, client| {
        let (scratch, tree) = sample();
        let back = scratch.path().join("back");
        let link = scratch.path().join("latest");
        symlink("tree", &link).unwrap();
        mock.add("/", "latest", LINK, b"copy");
        fails_saying(put(client, &link, "/copy"), "the destination itself would become one");
        put(client, link.join(""), "/copy").unwrap();
        fails_saying(get(client, "/latest", &back), "the destination itself would become one");
        get(client, "/latest/", &back).unwrap();
        assert_same(&tree, &back);
    });
}

#[test]
fn a_placeholder_for_a_time_skips_nothing() {
    each_client(|mock, client| {
        let scratch = TempDir::new().unwrap();
        let versions = ["v1", "v2"].map(|name| {
            let folder = scratch.path().join(name);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("file"), name).unwrap();
            File::open(folder.join("file"))
                .unwrap()
                .set_modified(UNIX_EPOCH + Duration::from_secs(1))
                .unwrap();
            folder.join(".")
        });
        for version in versions {
            put(client, version, "/copy").unwrap();
        }
        assert_eq!(mock.durable("/copy/file"), b"v2");
    });
}
