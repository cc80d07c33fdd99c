//! The program under perftest's names.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
};

use pinwise::{
    Device,
    gpu::{Gpu, Vendor},
};
use pinwise_bench::{Kind, Test};
use rustix::thread::sched_getcpu;

use crate::{
    gpu::on_stand_in,
    harness::{Process, both_called, called, pinwise, rows, server_called},
};

fn name(test: Test) -> String {
    format!("ib_{}", test.name().replace('-', "_"))
}

#[test]
fn each_name_is_its_test_and_ends_with_the_rule() {
    let rule = "-".repeat(87);
    for (test, suffix) in Test::all().zip(["", "_nongdr", ".pinwise"].into_iter().cycle()) {
        let [server, client] = both_called(&format!("/usr/bin/{}{suffix} -n 20 -s 8", name(test)));
        assert!(server.contains("* Waiting for client to connect... *"), "{server}");
        let title = client.lines().nth(1).unwrap().to_lowercase();
        let (verb, kind) = test.name().split_once('-').unwrap();
        assert!(title.contains(verb) && title.contains(kind), "{client}");
        let last: Vec<_> = client.lines().rev().take(4).collect();
        assert!(last[0] == rule && last[2].starts_with(" #bytes") && last[3] == rule, "{client}");
        assert_eq!(rows(last[1])[0].len(), if test.kind == Kind::Bandwidth { 5 } else { 9 });
        assert!(server.ends_with(&format!("{rule}\n")), "{server}");
    }
}

#[test]
fn exit_codes_are_perftests() {
    for (option, text) in
        [("-V", "Version: 6.06\n"), ("--hel", "Usage:"), ("-h", "Usage:\n  ib_send_lat ")]
    {
        let mut process = called(&format!("ib_send_lat {option}"));
        assert_eq!(process.status(), Some(1));
        assert!(process.stdout().contains(text), "{}", process.stdout());
    }
    assert_eq!(called("ib_write_bw --bogus").status(), Some(1));
    let has_card = Device::list().map_or(true, |names| names.len() > 1);
    for test in Test::all() {
        let expected = if test.kind == Kind::Bandwidth && test.verb.fetches() { 7 } else { 1 };
        assert_eq!(called(&format!("{} -d mlx9_9", name(test))).status(), Some(expected));
        if !has_card {
            let mut process = called(&format!("{} --local", name(test)));
            assert_eq!(process.status(), Some(expected));
            assert!(process.stderr().contains("no RDMA device"), "{}", process.stderr());
        }
    }
    let (server, port) = server_called("ib_atomic_lat -D 1000");
    let mut client = called(&format!("ib_atomic_lat -D 1000 -d soft -p {port} 127.0.0.1"));
    client.wait_for("remote address");
    drop(server);
    assert_eq!(client.status(), Some(17));
}

#[test]
fn a_stray_connection_leaves_standard_error_empty() {
    let (mut server, port) = server_called("ib_read_bw -n 5");
    let mut stray = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stray.write_all(b"GET /index.html HTTP/1.1\r\n\r\n").unwrap();
    let _ = stray.read_to_end(&mut Vec::new());
    called(&format!("ib_read_bw -n 5 -d soft -p {port} 127.0.0.1")).succeeds();
    assert_eq!((server.status(), server.stderr().as_str()), (Some(0), ""));
}

#[test]
fn harmless_combinations_behave_as_in_perftest() {
    let run = |options| rows(&called(&format!("{options} -d soft --local")).succeeds());
    assert_eq!(run("ib_write_bw -s 4 -s 8KiB -n 7 -n 010 -r 100 -F -F")[0][..2], [8192.0, 8.0]);
    assert_eq!(run("ib_read_lat -s 64 -a -n 5 --report_gbits -N -I 0 -t 1").len(), 23);
    assert_eq!(run("ib_read_lat -n 5 -D 1")[0].len(), 4);
}

#[test]
fn what_perftest_overlooks_is_noted_and_runs() {
    for (line, note) in [
        ("ib_write_bw -w 1e-9Gb", "is taken as 0.000000001"),
        ("ib_write_bw -R -x 0", "-x has no effect"),
        ("ib_write_bw -m 9000", "-m has no effect"),
        ("ib_send_bw -r 2 --recv_post_list 5", "--recv_post_list has no effect"),
        ("ib_read_lat -w 1e9", "-w and -y have no effect"),
        ("ib_send_bw --source_ip 192.0.2.1", "--source_ip has no effect"),
    ] {
        let report = called(&format!("{line} -s 8 -n 5 -d soft --local --json")).json();
        assert!(report["notes"][0].as_str().unwrap().contains(note), "{report}");
    }
    called("ib_write_bw -n 5 -d soft --local -w 1e9G").fails(&["below the limit of -w"]);
}

#[test]
fn the_end_that_leads_decides_the_work() {
    for (name, served, asked, row) in [
        ("ib_write_bw", "", "-n 5000 -s 8", [8.0, 5000.0]),
        ("ib_send_bw", "-D 1000", "-n 3000 -s 1K -r 99", [1024.0, 3000.0]),
        ("ib_write_lat", "-n 7", "-n 9 -s 4096", [4096.0, 9.0]),
        ("ib_send_bw --reversed", "-n 6 -s 8", "", [8.0, 6.0]),
    ] {
        let (server, port) = server_called(&format!("{name} {served}"));
        let client = called(&format!("{name} {asked} -d soft -p {port} 127.0.0.1"));
        for table in [client.succeeds(), server.succeeds()] {
            assert_eq!(rows(&table)[0][..2], row, "{table}");
        }
    }
}

#[test]
fn the_help_reads_as_scripts_expect() {
    let help = |mut process: Process| {
        process.status();
        process.stdout()
    };
    for (name, types) in
        [("ib_send_bw", "RC/UC/UD"), ("ib_write_lat", "RC/UC"), ("ib_read_bw", "RC")]
    {
        let text = help(called(&format!("{name} --help")));
        let lines = text.lines().filter(|line| line.contains("--connection="));
        assert_eq!(Vec::from_iter(lines.map(|line| line.split(['<', '>']).nth(1))), [Some(types)]);
    }
    let text = help(Process::spawn(&mut on_stand_in("ib_write_bw -h")));
    for flag in ["--use_cuda=<", "--use_cuda_dmabuf", "--use_rocm=<", "--use_rocm_dmabuf"] {
        let found = text.lines().any(|line| line.contains(flag) && line.contains("GPUDirect RDMA"));
        assert!(found, "{flag} in {text}");
    }
    let text = help(called("ib_write_bw -h")).to_lowercase();
    for (vendor, word) in [(Vendor::Cuda, "cuda"), (Vendor::Rocm, "rocm")] {
        assert_eq!(text.contains(word), Gpu::open(vendor, 0).is_ok(), "{word} in {text}");
    }
}

#[test]
fn links_stand_in_and_spare_what_is_there() {
    let folder = tempfile::tempdir().unwrap();
    let bin = folder.path().join("bin");
    let line = format!("bench links {}", bin.display());
    for _ in 0..2 {
        assert_eq!(pinwise(&line).succeeds().lines().count(), 9);
    }
    let stock = bin.join("ib_send_bw");
    fs::remove_file(&stock).and_then(|()| fs::write(&stock, "stock")).unwrap();
    pinwise(&line).fails(&["ib_send_bw", "--force"]);
    assert_eq!(fs::read_to_string(&stock).unwrap(), "stock");
    pinwise(&format!("{line} --force")).succeeds();

    let loopback = |words: &str| {
        let mut command = Command::new(bin.join("run_perftest_loopback"));
        Process::spawn(command.env("PATH", &bin).args(words.split_whitespace()))
    };
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let core = sched_getcpu();
    let test = format!("{core} {core} ib_send_bw -d soft -n 5 -p {port}");
    assert_eq!(loopback("0 1").status(), Some(3));
    loopback("0 99999 ib_send_bw").fails(&["no core 99999"]);
    assert_eq!(loopback(&format!("{test} -c XRC")).status(), Some(1));
    let both = loopback(&format!("{test} --json")).succeeds();
    assert_eq!(both.matches(&format!("\"cores\":[{core}]")).count(), 2, "{both}");
}
