//! The rule for copies, on local files. `devices.rs` has block devices.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Seek, SeekFrom, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink},
    },
    path::{Path, PathBuf},
    thread,
};

use pinwise::Result;
use pinwise_files::{Source, Target, rules};
use rustix::{
    fs::{XattrFlags, getxattr, setxattr},
    process::{Gid, Uid, geteuid},
    thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid},
};
use tempfile::TempDir;

const ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
const USER: u32 = 1000;
const STRANGER: u32 = 1001;

/// A directory that all may write, with `file` in it.
fn folder() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    chmod(folder.path(), 0o777);
    let file = folder.path().join("file");
    fs::write(&file, "old").unwrap();
    chmod(&file, 0o640);
    (folder, file)
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

fn copy(path: &Path) -> Result<u64> {
    let mut target = Target::create(path, 0o666)?;
    target.write(b"new")?;
    target.finish()
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

#[track_caller]
fn assert_refused(result: Result<u64>, file: &Path, words: &str) {
    assert_says(result, words);
    assert_eq!(fs::read(file).unwrap(), b"old");
    for entry in fs::read_dir(file.parent().unwrap()).unwrap() {
        assert!(!entry.unwrap().file_name().to_string_lossy().starts_with(".pinwise"));
    }
}

fn is_root() -> bool {
    if !geteuid().is_root() {
        eprintln!("skipped: only root can make other users' files");
    }
    geteuid().is_root()
}

/// On Linux each thread has credentials of its own.
fn copy_as_user(path: &Path) -> Result<u64> {
    let work = || {
        let uid = Uid::from_raw(USER);
        let gid = Gid::from_raw(USER);
        set_thread_groups(&[]).unwrap();
        set_thread_res_gid(gid, gid, gid).unwrap();
        set_thread_res_uid(uid, uid, uid).unwrap();
        copy(path)
    };
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Lets the owner and the stranger read and write, and nobody else. It says whether that worked.
fn set_acl(path: &Path, name: &str) -> bool {
    let entries: [(u16, u16, u32); 5] =
        [(0x01, 6, !0), (0x02, 6, STRANGER), (0x04, 0, !0), (0x10, 6, !0), (0x20, 0, !0)];
    let mut value = 2u32.to_le_bytes().to_vec();
    for (tag, bits, id) in entries {
        value.extend([&tag.to_le_bytes()[..], &bits.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    let set = setxattr(path, name, &value, XattrFlags::empty());
    set.inspect_err(|errno| eprintln!("skipped: no ACL can be set here: {errno}")).is_ok()
}

fn xattr(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    getxattr(path, name, &mut value).ok().map(|len| value[..len].to_vec())
}

#[test]
fn a_file_is_replaced_whole_or_not_at_all() {
    let (folder, file) = folder();
    let mut target = Target::create(&file, 0o666).unwrap();
    target.write(b"never").unwrap();
    drop(target);
    assert_eq!(fs::read(&file).unwrap(), b"old");

    chmod(&file, 0o6750);
    let link = folder.path().join("link");
    symlink("file", &link).unwrap();
    let mut target = Target::create(&link, 0o666).unwrap();
    target.write_sparse(b"new").unwrap();
    target.write_sparse(&[0; 2]).unwrap();
    assert_eq!(target.finish().unwrap(), 5);
    assert_eq!(fs::read(&file).unwrap(), b"new\0\0");
    assert_eq!(mode(&file), 0o750);
    assert!(link.is_symlink());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn a_new_file_obeys_the_umask_or_a_default_acl() {
    let (folder, _) = folder();
    let plain = folder.path().join("plain");
    let under_acl = folder.path().join("under-acl");
    copy(&plain).unwrap();
    assert_eq!(mode(&plain), 0o666 & !rules::umask());
    if set_acl(folder.path(), DEFAULT_ACL) {
        copy(&under_acl).unwrap();
        assert_eq!(mode(&under_acl), 0o660);
    }
}

#[test]
fn a_replaced_file_keeps_its_acl_and_attributes_and_inherits_none() {
    let (folder, file) = folder();
    if !set_acl(folder.path(), DEFAULT_ACL) {
        return;
    }
    copy(&file).unwrap();
    assert_eq!((xattr(&file, ACL), mode(&file)), (None, 0o640));

    assert!(set_acl(&file, ACL));
    // Before Linux 6.6, tmpfs has none of these.
    let _ = setxattr(&file, "user.origin", b"here", XattrFlags::empty());
    let rights = || (xattr(&file, ACL), xattr(&file, "user.origin"), mode(&file));
    let before = rights();
    copy(&file).unwrap();
    assert_eq!(rights(), before);
}

#[test]
fn a_path_that_names_no_replaceable_file_is_refused() {
    let (folder, file) = folder();
    let at = |name| folder.path().join(name);
    symlink("none", at("dangling")).unwrap();
    symlink("loop", at("loop")).unwrap();
    fs::hard_link(&file, at("twin")).unwrap();
    for (name, words) in [
        ("file", "2 hard links"),
        ("dangling", "leads nowhere"),
        ("loop", "Too many levels"),
        ("file/", "Not a directory"),
        ("none/", "No such file"),
        (".", "Is a directory"),
    ] {
        assert_refused(copy(&at(name)), &file, words);
    }
    let error = copy(&file).unwrap_err();
    assert!(error.help().unwrap().contains("get URL - >FILE"), "{error:#}");
}

#[test]
fn a_file_with_a_flock_is_not_replaced() {
    let (_folder, file) = folder();
    let holder = File::open(&file).unwrap();
    holder.lock_shared().unwrap();
    assert_refused(copy(&file), &file, "has locked it");
    drop(holder);
    copy(&file).unwrap();
}

#[test]
fn the_second_reading_tells_new_metadata_from_new_bytes() {
    let (folder, file) = folder();
    let modified = file.metadata().unwrap().modified().unwrap();
    let started = |mut source: Source| {
        source.read_exact(&mut [0; 2]).unwrap();
        source
    };
    let twice = started(Source::open(&file).unwrap());
    let once = started(Source::open(&file).unwrap().read_once());
    let ctime = || file.metadata().map(|found| (found.ctime(), found.ctime_nsec())).unwrap();
    let before = ctime();
    while ctime() == before {
        chmod(&file, 0o600);
    }
    fs::hard_link(&file, folder.path().join("twin")).unwrap();
    assert_eq!(io::read_to_string(twice).unwrap(), "d");
    assert!(io::read_to_string(once).is_err());

    let deceived = started(Source::open(&file).unwrap());
    fs::write(&file, "odd").unwrap();
    File::open(&file).unwrap().set_modified(modified).unwrap();
    assert!(io::read_to_string(deceived).is_err());
}

#[test]
fn the_target_is_judged_again_at_the_end() {
    let (folder, file) = folder();
    let target = Target::create(&file, 0o666).unwrap();
    fs::hard_link(&file, folder.path().join("twin")).unwrap();
    assert_refused(target.finish(), &file, "2 hard links");

    fs::remove_file(folder.path().join("twin")).unwrap();
    let target = Target::create(&file, 0o666).unwrap();
    chmod(&file, 0o600);
    target.finish().unwrap();
    assert_eq!(mode(&file), 0o600);

    if is_root() {
        fs::remove_file(&file).unwrap();
        let target = Target::create(&file, 0o666).unwrap();
        fs::write(&file, "old").unwrap();
        chown(&file, Some(STRANGER), None).unwrap();
        assert_refused(target.finish(), &file, "by someone else during the copy");
    }
}

#[test]
fn a_user_replaces_only_what_keeps_its_owners() {
    if !is_root() {
        return;
    }
    let (folder, file) = folder();
    for (owner, group, bits, words) in [
        (STRANGER, STRANGER, 0o444, "write-protected"),
        (USER, USER, 0o444, "write-protected"),
        (STRANGER, USER, 0o664, "its owner 1001"),
        (USER, STRANGER, 0o604, "its group 1001"),
    ] {
        chown(&file, Some(owner), Some(group)).unwrap();
        chmod(&file, bits);
        assert_refused(copy_as_user(&file), &file, words);
    }
    copy(&file).unwrap();
    let kept = file.metadata().unwrap();
    assert_eq!((kept.uid(), kept.gid(), mode(&file)), (USER, STRANGER, 0o604));

    // With these modes the group makes no difference. The directory cannot be opened for its sync.
    chmod(folder.path(), 0o733);
    for bits in [0o644, 0o200] {
        chown(&file, None, Some(STRANGER)).unwrap();
        chmod(&file, bits);
        copy_as_user(&file).unwrap();
        assert_eq!(mode(&file), bits);
    }
}

#[test]
fn a_strangers_link_in_a_sticky_directory_is_not_followed() {
    if !is_root() {
        return;
    }
    let (folder, file) = folder();
    chmod(folder.path(), 0o1777);
    let at = |name| folder.path().join(name);
    for (name, target) in [("to-file", "file"), ("to-folder", ".")] {
        symlink(target, at(name)).unwrap();
        lchown(at(name), Some(STRANGER), None).unwrap();
    }
    symlink(at("to-file"), at("own")).unwrap();
    for name in ["to-file", "to-folder/file", "own"] {
        assert_refused(copy(&at(name)), &file, "another user's link");
        assert_says(Source::open(at(name)), "another user's link");
    }
    chown(&folder, Some(STRANGER), None).unwrap();
    copy(&at("own")).unwrap();
}

fn by_descriptor(fd: &impl AsRawFd) -> PathBuf {
    format!("/dev/fd/{}", fd.as_raw_fd()).into()
}

#[test]
fn devices_pipes_and_descriptors_are_written_in_place() {
    let (mut reader, writer) = io::pipe().unwrap();
    let mut target = Target::create(by_descriptor(&writer), 0).unwrap();
    target.write_sparse(&[0; 2]).unwrap();
    target.finish().unwrap();
    drop(writer);
    assert_eq!(io::read_to_string(&mut reader).unwrap(), "\0\0");

    let (_folder, file) = folder();
    let open = File::open(&file).unwrap();
    copy(&by_descriptor(&open)).unwrap();
    assert_eq!(io::read_to_string(open).unwrap(), "new");

    copy("/dev/null".as_ref()).unwrap();
    assert_says(copy("/dev/full".as_ref()), "No space left");
}

#[test]
fn a_source_that_changes_fails() {
    let (_folder, file) = folder();
    for contents in ["odd", "longer", ""] {
        fs::write(&file, "old").unwrap();
        let mut source = Source::open(&file).unwrap();
        source.read_exact(&mut [0; 2]).unwrap();
        fs::write(&file, contents).unwrap();
        let error = source.read_to_end(&mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains("changed during the copy"), "{error}");
    }
}

#[test]
fn a_steady_source_can_be_read_again() {
    let (_folder, file) = folder();
    let mut source = Source::open(&file).unwrap();
    assert_eq!(source.size(), Some(3));
    source.read_exact(&mut [0; 2]).unwrap();
    assert!(source.seek(SeekFrom::End(0)).is_err());
    for (offset, rest) in [(1, "ld"), (0, "old")] {
        source.seek(SeekFrom::Start(offset)).unwrap();
        assert_eq!(io::read_to_string(&mut source).unwrap(), rest);
    }
}

#[test]
fn what_has_no_true_size_is_a_stream() {
    for path in ["/dev/zero", "/proc/self/status"] {
        let mut source = Source::open(path).unwrap();
        assert!(source.size().is_none() && source.rewind().is_err(), "{path}");
        source.read_exact(&mut [0; 9]).unwrap();
    }
    let (reader, mut writer) = io::pipe().unwrap();
    let source = Source::open(by_descriptor(&reader)).unwrap();
    assert_eq!(source.mode() & 0o077, 0);
    writer.write_all(b"piped").unwrap();
    drop(writer);
    assert_eq!(io::read_to_string(source).unwrap(), "piped");
}

#[test]
fn a_large_file_is_read_once_unless_it_has_a_writer_and_fails_if_one_comes() {
    const LEN: u64 = 16 << 20;
    // tmpfs is where a store through a mapping leaves the times as they were.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = folder.path().join("large");
    fs::write(&path, vec![7; LEN as usize]).unwrap();
    let open_for_writing = || File::options().write(true).open(&path).unwrap();
    // How often the file was read to its end.
    let readings = |meanwhile: &dyn Fn() -> Option<File>| {
        let (ends, counted) = std::sync::mpsc::channel();
        let mut last = 0;
        let mut source = Source::open(&path).unwrap().watch(move |position| {
            if std::mem::replace(&mut last, position) < LEN && position == LEN {
                ends.send(()).unwrap();
            }
            Ok(())
        });
        source.read_exact(&mut [0; 100]).unwrap();
        let _kept = meanwhile();
        std::io::copy(&mut source, &mut std::io::sink()).map(|_| counted.try_iter().count())
    };
    // A process that another test is starting may hold the writer's descriptor for a moment.
    assert!((0..100).any(|_| readings(&|| None).unwrap() == 1));
    let new_metadata = || {
        chmod(&path, 0o600);
        fs::hard_link(&path, folder.path().join("link")).unwrap();
        None
    };
    assert_eq!(readings(&new_metadata).unwrap(), 1);

    let passing_writer = || {
        drop(open_for_writing());
        None
    };
    let passed = readings(&passing_writer).unwrap_err();
    let stayed = readings(&|| Some(open_for_writing())).unwrap_err();
    for error in [passed, stayed] {
        assert!(error.to_string().contains("opened for writing"), "{error}");
    }
    let _writer = open_for_writing();
    assert_eq!(readings(&|| None).unwrap(), 2);
}

#[test]
fn a_draft_keeps_no_storage_that_it_allocated_ahead() {
    const RUN: usize = 40 * 126_976;
    const HOLE: usize = (8 << 20) + 1;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let data = Vec::from_iter((0..RUN).map(|at| (at % 251) as u8));
    let mut target = Target::create(&path, 0o600).unwrap();
    // The source ends sooner than it said.
    target.check_room(1 << 30).unwrap();
    for (piece, hole) in [(126_976, HOLE), (5000, 0)] {
        for piece in data.chunks(piece) {
            target.write(piece).unwrap();
        }
        target.write_zeros(hole as u64).unwrap();
    }
    for piece in data.chunks(1 << 20) {
        target.write(piece).unwrap();
    }
    assert_eq!(target.finish().unwrap(), (3 * RUN + HOLE) as u64);
    assert!(fs::read(&path).unwrap() == [&data[..], &vec![0; HOLE], &data, &data].concat());
    let stored = fs::metadata(&path).unwrap().blocks() * 512;
    assert!(stored < 3 * RUN as u64 + (1 << 20), "{stored}");
}
