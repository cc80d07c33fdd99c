//! `pinwise block`, and `pinwise plan rtrs`.

use std::{
    fs,
    io::{self, Read},
    iter,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    os::unix::fs::{FileExt, MetadataExt},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use pinwise_rnbd::{Disk, Mode};
use pinwise_rtrs::{Client, ClientConfig};
use pinwise_runtime::block_on;
use pinwise_testing::{PATIENCE, soft};
use rustix::{io::Errno, process::Signal};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{PROGRAM, Process, pinwise, wait_for};

const SIZE: u64 = 8 << 20;

struct Served {
    folder: TempDir,
    server: Process,
    started: Value,
}

fn start(folder: &TempDir, listen: &str, options: &str) -> (Process, Value) {
    let image = folder.path().join("image");
    let mut server = pinwise(&format!(
        "block serve -d soft --json --listen {listen} {options} é={}",
        image.display()
    ));
    server.wait_for("}\n");
    let started = serde_json::from_str(&server.stdout()).unwrap();
    (server, started)
}

impl Served {
    fn new(options: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::File::create(folder.path().join("image")).unwrap().set_len(SIZE).unwrap();
        let (server, started) = start(&folder, "127.0.0.1:0", options);
        Self { folder, server, started }
    }

    fn address(&self) -> &str {
        self.started["listening"][0].as_str().unwrap()
    }

    fn file(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Runs `pinwise block`, with the disk in place of `URL`.
    fn run(&self, line: &str) -> Process {
        pinwise(&format!(
            "block -d soft {}",
            line.replace("URL", &format!("rnbd://{}/é", self.address()))
        ))
    }

    /// Runs a line of the shell, in which `$0` is the program and `$1` the disk.
    fn shell(&self, line: &str) -> Process {
        let url = format!("rnbd://{}/é", self.address());
        Process::spawn(Command::new("sh").args(["-c", line, PROGRAM, &url]))
    }

    /// The KiB of the server's memory that are not files' pages.
    fn resident(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.server.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    }
}

#[test]
fn a_file_goes_there_and_back() {
    let mut served = Served::new("");
    let image = served.file("image");
    let sent = served.file("sent");
    let fetched = served.file("fetched");
    assert!(served.server.stderr().contains("there is no --allow"));
    assert_eq!(served.started["allow"], serde_json::json!(["127.0.0.0/8", "::1/128"]));
    assert_eq!(served.started["budget_bytes"], 512 << 20);
    let info = served.run("info URL --json").json();
    assert_eq!((&info["size_bytes"], &info["queue_depth"]), (&SIZE.into(), &112.into()));

    let mut expected = vec![0; SIZE as usize];
    for (seed, len) in [(1, 1 << 20), (2, 300_001)] {
        fastrand::Rng::with_seed(seed).fill(&mut expected[..len]);
        fs::write(&sent, &expected[..len]).unwrap();
        assert_eq!(served.run(&format!("put {sent} URL --json")).json()["bytes"], len);
    }
    served.run(&format!("get URL {fetched} --memory 1M --path 127.0.0.2@127.0.0.1")).succeeds();
    assert!(fs::read(&fetched).unwrap() == expected);
    assert!(fs::metadata(&fetched).unwrap().blocks() * 512 < SIZE / 2);

    served.run(&format!("get URL {}", served.file(""))).succeeds();
    assert!(fs::read(served.file("é")).unwrap() == expected);
    served.run("get URL - --json").fails(&["no JSON"]);

    fs::File::create(&sent).unwrap().set_len(SIZE + 1).unwrap();
    served.run(&format!("put {sent} URL")).fails(&["8388609 bytes", "nothing was written"]);
    served.run(&format!("put {} URL", served.file(""))).fails(&["Is a directory"]);
    served.run(&format!("get URL/../image {fetched}")).fails(&["no disk of that name"]);
    served.run("bench URL -s 1000").fails(&["multiples of 512 up to 126976"]);
    assert!(fs::read(&image).unwrap() == expected && fs::read(&fetched).unwrap() == expected);
    served.server.signal(Signal::TERM);
    assert_eq!(served.server.status(), Some(0));
}

#[test]
fn a_thin_copy_tells_the_bytes_that_it_moved() {
    let served = Served::new("");
    let sent = served.file("sent");
    let file = fs::File::create(&sent).unwrap();
    file.set_len(SIZE).unwrap();
    file.write_all_at(&[1; 1 << 20], 2 << 20).unwrap();
    let put = served.run(&format!("put {sent} URL --json")).json();
    assert_eq!(put["bytes"], SIZE);
    assert_eq!(put["moved_bytes"], 1 << 20);
    let line = served.run(&format!("get URL {}", served.file("fetched"))).succeeds();
    assert!(line.contains(": 8 MiB (1 MiB moved) in "), "{line}");
}

#[test]
fn write_back_is_asked_for_by_name() {
    for (options, expected) in [("", false), ("--write-back", true)] {
        let served = Served::new(options);
        assert_eq!(served.started["write_back"], expected);
        assert_eq!(served.run("info URL --json").json()["write_back"], expected);
    }
}

#[test]
fn a_small_budget_works_or_fails_at_once() {
    let served = Served::new("");
    fs::write(served.file("sent"), vec![1; 1 << 20]).unwrap();
    let get = format!("get URL {} --read-once", served.file("fetched"));
    let put = format!("put {} URL --migration --path 127.0.0.1", served.file("sent"));
    for line in [get, put] {
        // A budget that hangs would lie between those that fail and those that work.
        let mut failing = 64;
        let mut working = 4096;
        while working - failing > 2 {
            let kib = (failing + working) / 2;
            let began = Instant::now();
            let mut copy = served.run(&format!("{line} --memory {kib}k"));
            let status = copy.status();
            // A wait for memory ends only when something ages, after a minute.
            assert!(began.elapsed() < Duration::from_secs(30), "{line} has waited, with {kib}k");
            if status == Some(0) {
                working = kib;
            } else {
                assert!(copy.stderr().contains("budget"), "{kib}k: {}", copy.stderr());
                failing = kib;
            }
        }
        assert!(failing > 64 && working < 4096, "{line}: {failing}k fails, {working}k works");
    }
}

#[test]
fn put_starts_at_the_offset_of_standard_input() {
    let served = Served::new("");
    fs::write(served.file("sent"), "HEADERpayload").unwrap();
    let mut input = fs::File::open(served.file("sent")).unwrap();
    input.read_exact(&mut [0; 6]).unwrap();
    let mut put = Command::new(PROGRAM);
    put.args(["block", "put", "-d", "soft", "-", &format!("rnbd://{}/é", served.address())]);
    assert!(put.stdin(input).output().unwrap().status.success());
    assert_eq!(&fs::read(served.file("image")).unwrap()[..8], b"payload\0");
}

#[test]
fn get_does_not_replace_an_image_that_is_in_use() {
    let served = Served::new("");
    served.run(&format!("get URL {}", served.file("image"))).fails(&["has locked it"]);
}

#[test]
fn a_closed_standard_stream_is_no_source_and_no_target() {
    let served = Served::new("");
    for line in ["get $1 - >&-", "get $1 /dev/stdout >&-", "put - $1 <&-", "put /dev/stdin $1 <&-"]
    {
        served.shell(&format!("exec \"$0\" block -d soft {line}")).fails(&["it was closed"]);
    }
    served.shell("exec \"$0\" block -d soft get $1 - 1<>/dev/null").succeeds();
}

#[test]
fn a_path_leads_through_an_automount() {
    let served = Served::new("");
    // Kernels that trace have an automount in debugfs. Each run gets a mount of its own.
    let debugfs = served.file("debugfs");
    fs::create_dir(&debugfs).unwrap();
    let run = |command: &str| {
        let script = format!("mount -t debugfs none {debugfs} && exec {command}");
        served.shell(&format!("exec unshare -m sh -c '{script}' \"$0\" $1"))
    };
    if run(&format!("test -e {debugfs}/tracing/README")).status() != Some(0) {
        return eprintln!("skipped: it needs root, and the automount in debugfs");
    }
    run(&format!("\"$0\" block put -d soft {debugfs}/tracing/README $1")).fails(&["is a stream"]);
}

#[test]
fn an_interrupted_put_says_what_it_leaves() {
    let folder = TempDir::new().unwrap();
    fs::File::create(folder.path().join("image")).unwrap().set_len(16 << 30).unwrap();
    // Holes alone would take no time, so there is data in every mebibyte.
    let sent = fs::File::create(folder.path().join("sent")).unwrap();
    for mebibyte in 1..=16 << 10 {
        sent.write_all_at(&[1], (mebibyte << 20) - 1).unwrap();
    }
    let (server, started) = start(&folder, "127.0.0.1:0", "");
    let served = Served { folder, server, started };
    let mut put = served.run(&format!("put {} URL", served.file("sent")));
    wait_for("a write", || {
        (fs::metadata(served.file("image")).unwrap().blocks() > 0).then_some(())
    });
    put.signal(Signal::TERM);
    assert_eq!(put.status(), Some(143));
    assert!(put.stderr().contains("the disk may be partly written"), "{}", put.stderr());
}

#[test]
fn an_exports_file_keeps_its_last_bytes() {
    let served = Served::new("--read-only");
    let image = served.file("image\r");
    fs::write(&image, [0; 512]).unwrap();
    let mut serve = Command::new(PROGRAM);
    serve.args(["block", "serve", "-d", "soft", "--read-only", "--listen", "127.0.0.1:0"]);
    Process::spawn(serve.arg(format!("a={image}"))).wait_for("export a: 512 B");
}

#[test]
fn a_qcow2_image_is_written_only_when_asked_by_name() {
    let folder = TempDir::new().unwrap();
    let image = folder.path().join("image");
    fs::write(&image, b"QFI\xfb\0\0\0\x03").unwrap();
    let serve = |options| {
        pinwise(&format!("block serve -d soft -l 127.0.0.1:0 {options} a={}", image.display()))
    };
    assert!(!serve("--read-only").fails(&["qemu-img convert"]).contains("truncate"));
    fs::File::options().write(true).open(&image).unwrap().set_len(SIZE).unwrap();
    serve("").fails(&["qcow2 image", "--raw"]);
    serve("--direct").fails(&["qcow2 image"]);
    for options in ["--raw", "--read-only"] {
        start(&folder, "127.0.0.1:0", options);
    }
}

/// A write can fail with the sync's error only if its answer has waited for that sync.
#[test]
fn a_write_is_acknowledged_only_after_fdatasync() {
    let folder = TempDir::new().unwrap();
    let image = folder.path().join("image");
    fs::File::create(&image).unwrap().set_len(SIZE).unwrap();
    let strace = || {
        let mut strace = Command::new("strace");
        // With -D the traced program is the child, so it is the one that is killed in the end.
        strace.args(
            "-Df -o /dev/null -e trace=fdatasync -e inject=fdatasync:error=EDQUOT".split(' '),
        );
        strace
    };
    if !strace().arg("true").output().is_ok_and(|it| it.status.success() && it.stderr.is_empty()) {
        return eprintln!("skipped: it needs strace");
    }
    let mut serve = strace();
    serve.args([PROGRAM, "block", "serve", "-d", "soft", "--json", "--listen", "127.0.0.1:0"]);
    let mut server = Process::spawn(serve.arg(format!("é={}", image.display())));
    server.wait_for("}\n");
    let started: Value = serde_json::from_str(&server.stdout()).unwrap();
    let address: SocketAddr = started["listening"][0].as_str().unwrap().parse().unwrap();
    let session = Client::connect(soft(), address, ClientConfig::new()).unwrap();
    let disk = Disk::open(session, "é", Mode::ReadWrite).unwrap();
    for _ in 0..2 {
        let error = disk.write_at(0, &[7; 4096]).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(Errno::DQUOT.raw_os_error()), "{error}");
    }
    assert_eq!(fs::read(&image).unwrap()[..4096], [7; 4096]);
    let line = "a disk has failed export=\"é\" error=\"a sync has failed";
    wait_for("the log", || server.stderr().contains(line).then_some(()));
}

#[test]
fn the_server_refuses_what_it_cannot_serve() {
    let served = Served::new("--read-only --allow 127.0.0.1 --memory 128M");
    let image = served.file("image");
    let odd = served.file("odd");
    assert_eq!((&served.started["queue_depth"], served.server.stderr().as_str()), (&28.into(), ""));
    served.run(&format!("put {image} URL")).fails(&["reading only"]);
    served.run("info URL --path 127.0.0.2@127.0.0.1").fails(&["127.0.0.2@127.0.0.1", "reject"]);
    fs::write(&odd, [0; 1000]).unwrap();
    let cases = [
        (format!("a={image}"), "locked"),
        (format!("a={odd}"), "1000 bytes"),
        (format!("a={}", served.file("")), "neither a file nor a block device"),
        (image.clone(), "NAME=FILE"),
        (format!("--read-only a={image} a={image}"), "given twice"),
        (format!("--read-only a={image} --memory 100k"), "the budget is 100 KiB"),
        (format!("--read-only a={image} --max-io-size 5000"), "multiple of 4 KiB"),
        (
            format!("--read-only a={image} --memory 1000T --max-sessions 9000000"),
            "the machine or the cgroup has",
        ),
    ];
    for (line, words) in cases {
        served.run(&format!("serve --listen 127.0.0.1:0 {line}")).fails(&[words]);
    }
}

#[test]
fn every_acknowledged_write_outlives_a_killed_server() {
    let mut served = Served::new("--always-invalidate");
    let bench =
        served.run("bench URL --op VERIFY --span 1M -D 100 --path 127.0.0.1 --policy rr --json");
    let image = served.file("image");
    let has_written = || (fs::metadata(&image).unwrap().blocks() > 0).then_some(());
    wait_for("a write", has_written);
    served.server.signal(Signal::KILL);
    served.server.status();
    let before = fs::read(&image).unwrap();
    let address = served.address().to_owned();
    let _server = start(&served.folder, &address, "--always-invalidate");
    wait_for("a new write", || (fs::read(&image).unwrap() != before).then_some(()));
    bench.signal(Signal::INT);
    let report = bench.json();
    assert!(
        report["verified_reads"].as_u64() > Some(0) && report["paths"][1]["losses"] == 1,
        "{report}"
    );
}

#[test]
fn put_copies_again_what_a_lost_session_left_unflushed() {
    let served = Served::new("--write-back");
    let sent = served.file("sent");
    let mut bytes = vec![0; SIZE as usize];
    fastrand::Rng::with_seed(3).fill(&mut bytes);
    fs::write(&sent, &bytes).unwrap();
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = served.address().to_owned();
    let url = format!("rnbd://{}/é", relay.local_addr().unwrap());
    thread::spawn(move || {
        // The second connection is the first path's for I/O.
        for (near, limit) in relay
            .incoming()
            .flatten()
            .zip([u64::MAX, 6 << 20].into_iter().chain(iter::repeat(u64::MAX)))
        {
            let far = TcpStream::connect(&server).unwrap();
            for (from, to) in [(&near, &far), (&far, &near)] {
                let from = from.try_clone().unwrap();
                let to = to.try_clone().unwrap();
                thread::spawn(move || {
                    let _ = io::copy(&mut from.take(limit), &mut &to);
                    let _ = to.shutdown(Shutdown::Both);
                });
            }
        }
    });
    let mut put = served.run(&format!("put {sent} {url}"));
    assert_eq!(put.status(), Some(0), "{}", put.stderr());
    assert!(served.server.stderr().matches("is up").count() > 1, "no path was cut");
    assert!(fs::read(served.file("image")).unwrap() == bytes);
}

#[test]
fn an_idle_session_is_charged_in_full_and_hardly_resident() {
    const SESSIONS: u64 = 4;
    // Further workers would count as the sessions' own memory.
    let served = Served::new("--max-sessions 6 --workers 1");
    let device = soft();
    let server = served.address().parse::<SocketAddr>().unwrap();
    let used = || {
        let session = Client::connect(&device, server, ClientConfig::new()).unwrap();
        let disk = Disk::open(session, "é", Mode::ReadOnly).unwrap();
        block_on(PATIENCE, try_join_all((0..1024).map(|_| disk.read_async(0, 16 << 10)))).unwrap();
        disk
    };
    let stat = || pinwise(&format!("stat {} --json", served.server.pid())).json();
    let before = served.resident();
    let _disks = [(); SESSIONS as usize].map(|()| used());
    let busy = served.resident() - before;
    assert!(busy > SESSIONS * 256, "{busy} KiB");
    assert_eq!(stat()["mapped_bytes"], SESSIONS * (64 << 20));
    let idle = wait_for("the pages to go", || {
        Some(served.resident() - before).filter(|&kib| kib <= SESSIONS * 256)
    });
    println!("KiB a session: {} after use, then {}", busy / SESSIONS, idle / SESSIONS);
}

#[test]
fn the_plan_has_the_servers_sizes() {
    let plan = pinwise("plan rtrs -d soft -c 32 --memory 128M --try --json").json();
    assert_eq!(
        (&plan["queue_depth"], &plan["linux_chunks_bytes"]),
        (&28.into(), &(2u64 << 30).into())
    );
    let planned = plan["charged_bytes"].as_u64().unwrap();
    let made = plan["trial"]["charged_bytes"].as_u64().unwrap();
    assert!(planned.abs_diff(made) < made / 100, "{planned} against {made}");
    let spread = pinwise("plan rtrs -d soft -c 8 --workers 4 --cards 2 --try --json").json();
    let parts = spread["parts"].as_array().unwrap();
    let workers = parts.iter().find(|part| part["name"] == "further workers").unwrap();
    assert!(workers["reasons"][0].as_str().unwrap().starts_with("7,"), "{workers}");
    assert_eq!(spread["registered_bytes"], 2 * 8 * (14 << 20));
    assert_eq!(spread["registered_bytes"], spread["trial"]["registered_bytes"]);
    let mut crowded = pinwise("plan rtrs -d soft -c 33 --max-io-size 4k");
    assert_eq!(crowded.status(), Some(1));
    assert!(crowded.stdout().contains("too low: raise `--max-sessions`"));
    assert!(
        pinwise("--memory 4G plan rtrs -d soft").succeeds().contains("512 requests of 124 KiB")
    );
}
