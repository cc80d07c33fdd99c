//! The client's commands, against the library's mock server.

#[path = "../../../pinwise-nfs/tests/client/mock/mod.rs"]
mod mock;

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::Write,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    process::Command,
};

use pinwise_testing::pattern;
use rustix::{fs::Mode, process::Signal};
use serde_json::json;
use tempfile::TempDir;

use self::mock::{DIRECTORY, FILE, Fault, LINK, Mock};
use crate::harness::{PROGRAM, Process, pinwise, wait_for};

struct Rig {
    mock: Mock,
    folder: TempDir,
    version: &'static str,
}

impl Rig {
    fn new(version: &'static str) -> Self {
        Self { mock: Mock::start(), folder: TempDir::new().unwrap(), version }
    }

    /// `:/` stands for the server's URL.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        let line = line.replace(":/", &format!("nfs://{}/", self.mock.address));
        command.current_dir(&self.folder).arg("nfs").args(line.split(' '));
        command.args(["-d", "soft", "--nfs-version", self.version]);
        if self.version.ends_with('3') {
            command.arg(format!("--mount-port={}", self.mock.mount_port));
        }
        command
    }

    /// The command as the last arguments of another.
    fn under(&self, wrapper: &[&str], line: &str) -> Command {
        let mut command = Command::new(wrapper[0]);
        command.current_dir(&self.folder).args(&wrapper[1..]).arg(PROGRAM);
        command.args(self.command(line).get_args());
        command
    }

    fn run(&self, line: &str) -> Process {
        Process::spawn(&mut self.command(line))
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.folder.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap()
    }

    fn local_files(&self) -> usize {
        fs::read_dir(&self.folder).unwrap().count()
    }
}

#[test]
fn a_file_goes_there_and_back() {
    for rig in ["3", "4.1", "v3", "4"].map(Rig::new) {
        let bytes = pattern(1, 1_000_001);
        rig.write("script", &bytes);
        let path = rig.folder.path().join("script");
        fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
        assert_eq!(rig.run("mkdir -p :/a/b").succeeds(), "");
        let line = rig.run("put script :/a/b").succeeds();
        assert!(
            line.starts_with("put /a/b/script: 976.56 KiB in ") && line.ends_with(" on soft\n")
        );
        assert!(rig.mock.durable("/a/b/script") == bytes);
        assert_eq!(rig.mock.state().tree.at("/a/b/script").mode, 0o700);

        fs::remove_file(&path).unwrap();
        let report = rig.run("get :/a/b/script . --json --memory 600k").json();
        assert!(rig.read("script") == bytes);
        let mode = || fs::metadata(&path).unwrap().permissions().mode() & 0o7777;
        assert_eq!(mode(), 0o700);
        fs::set_permissions(&path, Permissions::from_mode(0o6755)).unwrap();
        rig.run("get :/a/b/script script").succeeds();
        assert_eq!(mode(), 0o755);
        assert_eq!((&report["bytes"], &report["device"]), (&json!(1_000_001), &json!("soft")));
        assert!(report["peak_memory_bytes"].as_u64().unwrap() <= 600 << 10);
        for line in ["cat :/a/b/script", "get :/a/b/script -", "get :/a/b/script /dev/stdout"] {
            assert!(rig.command(line).output().unwrap().stdout == bytes, "{line}");
        }
        let mut put = rig.command("put - :/a/input");
        assert!(put.stdin(File::open(&path).unwrap()).output().unwrap().status.success());
        assert!(rig.mock.durable("/a/input") == bytes);

        rig.run("rm :/a").fails(&["cannot remove \"/a\"", "Directory not empty"]);
        assert_eq!(rig.run("rm -r :/a --json").json()["path"], "/a");
        assert!(rig.mock.names("/").is_empty() && rig.mock.state().sessions.live.is_empty());
    }
}

#[test]
fn a_servers_names_stay_text() {
    let rig = Rig::new("4.1");
    rig.mock.add("/", b"a\x1b]0;x\x07\n\xff", FILE, b"odd");
    rig.mock.add("/", "b", LINK, b"\x1b[2J");
    rig.mock.add("/", "文件 ", DIRECTORY, b"");
    rig.mock.state().tree.at("b").owner = "\r\x1b[1m".into();
    assert_eq!(rig.run("ls :/").succeeds(), "a\\u{1b}]0;x\\u{7}\\n\\xff\nb\n文件 \n");
    assert_eq!(
        rig.run("ls -l :/").succeeds(),
        "-rw-r-----  0            0  1  3  1970-01-02T00:00:00Z  a\\u{1b}]0;x\\u{7}\\n\\xff\n\
         lrw-r-----  \\r\\u{1b}[1m  0  1  4  1970-01-02T00:00:00Z  b -> \\u{1b}[2J\n\
         drw-r-----  0            0  1  0  1970-01-02T00:00:00Z  文件 \n"
    );
    assert_eq!(rig.run("ls :/b").succeeds(), "b\n");
    let text = rig.run("stat :/b").succeeds() + &rig.run("cat :/b/c").fails(&["no directory"]);
    assert!(text.contains("b -> \\u{1b}[2J\n") && !text.contains(['\x1b', '\r']), "{text}");

    let entries = &rig.run("ls :/ --json").json()["entries"];
    assert_eq!(entries[0]["name"], "a\x1b]0;x\x07\n\u{fffd}");
    assert_eq!(entries[0]["name_hex"], "611b5d303b78070aff");
    assert_eq!(
        (&entries[1]["type"], &entries[1]["target"]),
        (&json!("symlink"), &json!("\x1b[2J"))
    );
    assert_eq!(entries[2]["modified"], "1970-01-02T00:00:00.000000005Z");

    let url = [format!("nfs://{}/", rig.mock.address).as_bytes(), b"a\x1b]0;x\x07\n\xff"].concat();
    assert_eq!(Process::spawn(rig.command("cat").arg(OsStr::from_bytes(&url))).succeeds(), "odd");
}

#[test]
fn a_failed_or_interrupted_get_leaves_the_old_file() {
    let rig = Rig::new("3");
    rig.mock.add("/", "file", FILE, &pattern(2, 1 << 20));
    rig.write("copy", b"old");
    rig.run("get :/none copy").fails(&["cannot read \"/none\"", "No such file"]);
    rig.run("get :/file none/copy").fails(&["cannot write \"none/copy\""]);
    rig.run("get :/file none/").fails(&["cannot write \"none/\""]);
    let link = rig.folder.path().join("link");
    std::os::unix::fs::symlink("none", &link).unwrap();
    rig.run("get :/file link").fails(&["cannot write \"link\""]);
    fs::remove_file(link).unwrap();
    assert_eq!(rig.mock.state().count("READ"), 0);
    rig.mock.state().on("READ", 15..16, Fault::Status(5));
    rig.run("get :/file copy").fails(&["at 983040", "Input/output error"]);
    rig.mock.state().on("READ", 15..16, Fault::Silence);
    rig.run("get :/file copy --timeout 2s").fails(&["did not answer", "2s"]);

    rig.mock.state().on("READ", 15..16, Fault::Silence);
    let mut get = rig.run("get :/file copy");
    wait_for("the last read", || (rig.mock.state().count("READ") == 48).then_some(()));
    get.signal(Signal::INT);
    assert_eq!(get.status(), Some(130));
    assert_eq!((rig.read("copy"), rig.local_files()), (b"old".into(), 1));
}

#[test]
fn an_interrupted_put_leaves_the_old_file() {
    let rig = Rig::new("4.1");
    rig.mock.add("/", "file", FILE, b"old");
    let path = rig.folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, Mode::RWXU).unwrap();
    let mut put = rig.run("put pipe :/file");
    let mut pipe = File::options().write(true).open(path).unwrap();
    pipe.write_all(&pattern(3, 200_000)).unwrap();
    wait_for("a write", || (rig.mock.state().count("WRITE") > 0).then_some(()));
    put.signal(Signal::TERM);
    assert_eq!(put.status(), Some(143), "{}", put.stderr());

    rig.write("local", &pattern(4, 200_000));
    rig.mock.state().on("COMMIT", 0..1, Fault::Silence);
    let mut put = rig.run("put local :/file");
    wait_for("the commit", || (rig.mock.state().count("COMMIT") > 0).then_some(()));
    put.signal(Signal::INT);
    assert_eq!(put.status(), Some(130), "{}", put.stderr());
    assert!(rig.mock.state().sessions.live.is_empty());
    assert_eq!(
        (rig.mock.names("/"), rig.mock.durable("/file")),
        (vec!["file".into()], b"old".into())
    );
}

#[test]
fn bad_arguments_name_their_fault() {
    let rig = Rig::new("4.1");
    pinwise("nfs ls -d soft 127.0.0.1/export").fails(&["not a URL such as nfs://"]);
    Rig::new("4.2").run("ls :/").fails(&["3 or 4.1"]);
    rig.run("ls :/ --mount-port 9").fails(&["NFSv4.1 has no MOUNT"]);
    rig.run("cat :/file --json").fails(&["no JSON"]);
    rig.run("put none :/file").fails(&["cannot read \"none\""]);
    rig.run("put . :/file").fails(&["Is a directory"]);
    rig.run("put - :/").fails(&["the input has no name"]);
    rig.run("ls :/ --memory 1k").fails(&["1 KiB"]);
    assert!(rig.mock.names("/").is_empty());
}

#[test]
fn a_name_keeps_its_last_bytes() {
    let rig = Rig::new("4.1");
    for name in ["Icon", "Icon\r", "Icon\n"] {
        rig.mock.add("/", name, FILE, name.as_bytes());
    }
    assert_eq!(rig.run("cat :/Icon\n").succeeds(), "Icon\n");
    rig.run("rm :/Icon\r").succeeds();
    assert_eq!(rig.mock.names("/"), ["Icon", "Icon\n"]);
}

#[test]
fn a_hang_up_ends_a_copy_in_good_order_unless_it_is_ignored() {
    let rig = Rig::new("4.1");
    rig.write("local", b"new");
    rig.mock.add("/", "file", FILE, b"old");
    for (line, operation, nohup) in [
        ("put local :/file", "WRITE", false),
        ("get :/file local", "READ", false),
        ("put local :/file", "WRITE", true),
    ] {
        let before = rig.mock.state().count(operation);
        rig.mock.state().on(operation, 0..1, Fault::Silence);
        // The tests themselves may run under `nohup`.
        let disposition = if nohup { "--ignore-signal=HUP" } else { "--default-signal=HUP" };
        let mut copy = Process::spawn(&mut rig.under(&["env", disposition], line));
        wait_for(operation, || (rig.mock.state().count(operation) > before).then_some(()));
        copy.signal(Signal::HUP);
        if nohup {
            let status = fs::read_to_string(format!("/proc/{}/status", copy.pid())).unwrap();
            let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
            assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & 1, 1);
            copy.signal(Signal::TERM);
        }
        assert_eq!(copy.status(), Some(if nohup { 143 } else { 129 }), "{}", copy.stderr());
        assert_eq!((rig.read("local"), rig.local_files()), (b"new".into(), 1));
        assert_eq!(rig.mock.names("/"), ["file"]);
    }
}

#[test]
fn a_copy_is_synced_and_then_its_directory() {
    if !Command::new("strace").arg("true").output().is_ok_and(|output| output.status.success()) {
        return eprintln!("skipped: strace does not run here");
    }
    let rig = Rig::new("4.1");
    rig.mock.add("/", "file", FILE, b"bytes");
    let calls = |line| {
        let strace = ["strace", "-y", "-o", "calls", "-e", "trace=/^(fsync|rename.*)$"];
        Process::spawn(&mut rig.under(&strace, line)).succeeds();
        String::from_utf8(rig.read("calls")).unwrap()
    };
    let get = calls("get :/file copy");
    let (before, after) = get.split_once("rename").unwrap();
    let directory = format!("<{}>)", rig.folder.path().canonicalize().unwrap().display());
    assert!(before.contains("fsync("), "{get}");
    assert!(after.lines().any(|it| it.starts_with("fsync(") && it.contains(&directory)), "{get}");
    // Standard output is a file here.
    assert!(calls("cat :/file").contains("fsync("));
}

#[test]
fn cat_ends_quietly_once_its_reader_has_gone() {
    let rig = Rig::new("4.1");
    rig.mock.add("/", "file", FILE, b"bytes");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = rig.command("cat :/file").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &b""[..]));
}

#[test]
fn a_listing_that_the_budget_cannot_print_is_refused() {
    let rig = Rig::new("4.1");
    for number in 0..300 {
        rig.mock.add("/", number.to_string(), FILE, b"");
    }
    assert_eq!(rig.run("ls :/ --memory 2M").succeeds().lines().count(), 300);
    rig.run("ls :/ --json --memory 1M").fails(&["cannot hold the listing"]);
}

#[test]
fn urls_have_several_spellings_and_others_get_a_hint() {
    let rig = Rig::new("4.1");
    rig.mock.add("/", "a b", FILE, b"spaced");
    rig.mock.add("/", "100%25", FILE, b"plain");
    let address = rig.mock.address;
    for url in [format!("{address}:/a b"), format!("nfs://{address}:/a b")] {
        assert_eq!(Process::spawn(rig.command("cat").arg(url)).succeeds(), "spaced");
    }
    assert_eq!(rig.run("cat :/100%25").succeeds(), "plain");
    for line in ["cat :/a%20b", "get -r :/a%20b .", "get :/a%20b :/100%25 .", "ls :/a%20b/c"] {
        rig.run(line).fails(&["No such file", "no `%` escapes"]);
    }
    for line in ["get :/a* .", "get -r :/a* ."] {
        rig.run(line).fails(&["No such file", "no wildcards"]);
    }
    rig.run("ls :/?uid=0&gid=0").fails(&["No such file", "--uid"]);
    rig.run("ls :/ --uid 1234 --gid 5678").succeeds();
    let caller = rig.mock.state().caller.clone().unwrap();
    assert_eq!((caller.uid, caller.gid, caller.groups), (1234, 5678, vec![]));
}

impl Rig {
    /// Makes `tree`, with 10 folders of 10 files each.
    fn plant_tree(&self) {
        for number in 0..100 {
            let folder = format!("tree/{}", number / 10);
            fs::create_dir_all(self.folder.path().join(&folder)).unwrap();
            self.write(&format!("{folder}/{number}"), &pattern(number, 1000));
        }
    }
}

#[test]
fn folders_are_copied_with_few_descriptors_and_failures_are_summed_up() {
    for rig in ["3", "4.1"].map(Rig::new) {
        rig.plant_tree();
        rig.run("put tree :/").fails(&["Is a directory", "`-r`"]);
        rig.run("put -r - :/").fails(&["neither -r"]);
        let few = ["sh", "-c", "ulimit -n 40 && exec \"$0\" \"$@\""];
        let line = Process::spawn(&mut rig.under(&few, "put -r tree :/")).succeeds();
        assert!(line.starts_with("put 100 files, 11 folders to /tree: 97.66 KiB in "), "{line}");
        rig.run("get :/tree .").fails(&["Is a directory", "`-r`"]);
        let report = Process::spawn(&mut rig.under(&few, "get -r :/tree back --json")).json();
        assert_eq!((&report["files"], &report["bytes"]), (&json!(100), &json!(100_000)));
        assert_eq!(report["targets"], json!(["back"]));
        assert!(rig.read("back/4/42") == pattern(42, 1000));

        rig.mock.add("/tree", b"pipe\x1b", 7, b"");
        let mut get = rig.run("get -r :/tree back --json");
        assert_eq!(get.status(), Some(1));
        let report: serde_json::Value = serde_json::from_str(&get.stdout()).unwrap();
        assert_eq!(report["failures"][0]["path"], "/tree/pipe\x1b");
        let said = get.stderr();
        assert!(said.contains("pipe\\u{1b}\": it is a named pipe"), "{said}");
        assert!(said.contains("1 entry was not copied"), "{said}");
    }
}

#[test]
fn a_second_run_clears_the_drafts_of_a_dead_one_and_no_others() {
    let rig = Rig::new("3");
    rig.write("first", b"1");
    rig.write("second", b"2");
    rig.mock.add("/", ".pinwise-0123456789abcdef", FILE, b"a user's");
    let drafts = || rig.mock.names("/").iter().filter(|name| name.starts_with(".pinwise-")).count();
    let hold_up = |line| {
        let before = rig.mock.state().count("WRITE");
        rig.mock.state().on("WRITE", 0..1, Fault::Silence);
        let put = rig.run(line);
        wait_for("a write", || (rig.mock.state().count("WRITE") > before).then_some(()));
        put
    };
    let mut killed = hold_up("put -r first :/");
    let mut alive = hold_up("put -r second :/");
    killed.signal(Signal::KILL);
    killed.status();
    assert_eq!(drafts(), 3);
    assert_eq!(rig.run("put -r first :/ --json").json()["stale_drafts"], 1);
    assert_eq!(drafts(), 2);
    alive.signal(Signal::INT);
    assert_eq!(alive.status(), Some(130), "{}", alive.stderr());
    assert_eq!(rig.mock.names("/"), [".pinwise-0123456789abcdef", "first"]);
}

#[test]
fn a_folders_files_are_synced_before_they_get_their_names_and_it_afterwards() {
    if !Command::new("strace").arg("true").output().is_ok_and(|output| output.status.success()) {
        return eprintln!("skipped: strace does not run here");
    }
    let rig = Rig::new("4.1");
    rig.mock.add("/", "folder", DIRECTORY, b"");
    rig.mock.state().tree.at("folder").mode = 0o700;
    for number in 0..20 {
        rig.mock.add("/folder", number.to_string(), FILE, b"bytes");
    }
    let strace = ["strace", "-fy", "-o", "calls", "-e", "trace=/^(fsync|syncfs|linkat|rename.*)$"];
    Process::spawn(&mut rig.under(&strace, "get -r :/folder .")).succeeds();
    let calls = String::from_utf8(rig.read("calls")).unwrap();
    let first = calls.find("linkat(").or(calls.find("rename")).unwrap();
    let last = calls.rfind("rename").or(calls.rfind("linkat(")).unwrap();
    assert!(calls[..first].contains("sync"), "{calls}");
    let top = rig.folder.path().canonicalize().unwrap();
    for folder in [top.join("folder"), top] {
        let name = format!("<{}>", folder.display());
        assert!(
            calls[last..].lines().any(|it| it.contains("fsync(") && it.contains(&name)),
            "{calls}"
        );
    }
}
