//! Ctrl-C, and the progress bar.

use std::{
    fs::{self, File},
    io::Read,
    process::{Command, Stdio},
};

use rustix::{
    process::Signal,
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
};
use serde_json::Value;

use crate::harness::{PROGRAM, Process, client, local, rows, server, wait_for};

fn document(process: &Process) -> Value {
    serde_json::from_str(&process.stdout()).unwrap()
}

/// The nanoseconds that its measuring thread has run.
fn time_measured(end: &Process) -> Option<u64> {
    let mut threads = fs::read_dir(format!("/proc/{}/task", end.pid())).unwrap().flatten();
    threads.find_map(|thread| {
        let read = |name| fs::read_to_string(thread.path().join(name)).ok();
        read("comm").filter(|name| name.starts_with("measure"))?;
        read("schedstat")?.split(' ').next()?.parse().ok()
    })
}

/// Waits until the ends have run in turn often enough for some round trips, however busy the machine is.
fn let_measure(ends: &[Process; 2]) {
    for end in ends.iter().cycle().take(16) {
        let before = wait_for("the run", || time_measured(end));
        wait_for("a turn", || time_measured(end).filter(|&now| now > before + 5_000_000));
    }
}

#[test]
fn ctrl_c_at_either_end_prints_what_was_measured_and_ends_both() {
    for (test, victim) in [("write-bw", 1), ("write-bw", 0), ("send-bw", 0), ("send-lat", 1)] {
        let line = format!("{test} -s 8 -n 4000000000");
        let (server, port) = server(&line);
        let mut ends = [server, client(&line, port)];
        for end in ends.iter_mut() {
            end.wait_for("#bytes");
        }
        let_measure(&ends);
        ends[victim].signal(Signal::INT);
        for (index, end) in ends.iter_mut().enumerate() {
            let expected = if index == victim { 130 } else { 0 };
            assert_eq!(end.status(), Some(expected), "{test}: {}", end.stderr());
        }
        let table = ends[1].stdout();
        assert!(rows(&table)[0][1] < 4e9 && table.contains("Stopped early"), "{table}");
    }
}

#[test]
fn json_parses_after_a_signal_or_a_failure() {
    let mut endless = local("write-bw -s 8 --run -D 1 --json");
    wait_for("two results", || (endless.stdout().lines().count() >= 2).then_some(()));
    endless.signal(Signal::TERM);
    assert_eq!(endless.status(), Some(0), "{}", endless.stderr());
    assert!(document(&endless)["results"].as_array().unwrap().len() >= 2);

    let (mut waiting, _) = server("send-lat --json");
    waiting.signal(Signal::INT);
    assert_eq!(waiting.status(), Some(130));
    assert_eq!(document(&waiting)["cut_short"], true);

    let (peer, port) = server("read-bw -s 8 --run -D 1");
    let mut bereft = client("read-bw -s 8 --run -D 1 --json", port);
    bereft.wait_for("bytes_per_second");
    drop(peer);
    assert_eq!(bereft.status(), Some(1));
    let bereft = document(&bereft);
    assert!(bereft["results"][0].is_object() && bereft["error"]["message"].is_string());

    for (options, words) in [("-s 8q", "not a size"), ("--mcg", "refused"), ("-q 0", "-q")] {
        let mut refused = local(&format!("write-bw --json {options}"));
        assert_ne!(refused.status(), Some(0));
        assert!(document(&refused)["error"]["message"].as_str().unwrap().contains(words));
    }
}

#[test]
fn a_long_run_shows_a_bar_on_a_terminal_and_nowhere_else() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = openpt(flags).unwrap();
    unlockpt(&terminal).unwrap();
    let line = "bench read-lat -d soft --local -D 100 -e";
    let mut child = (Command::new(PROGRAM).args(line.split(' ')).env("TERM", "xterm"))
        .stdout(Stdio::null())
        .stderr(ioctl_tiocgptpeer(&terminal, flags).unwrap())
        .spawn()
        .unwrap();
    let mut piped = local("read-lat -D 2 -e");
    let mut terminal = File::from(terminal);
    let mut seen = String::new();
    let mut bytes = [0; 256];
    while let (false, Ok(len @ 1..)) = (seen.contains("messages of 2 B"), terminal.read(&mut bytes))
    {
        seen += &String::from_utf8_lossy(&bytes[..len]);
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(seen.contains("%") && seen.contains("messages of 2 B"), "{seen}");
    assert_eq!((piped.status(), piped.stderr().as_str()), (Some(0), ""));
}
