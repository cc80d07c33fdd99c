//! Runs that end badly, and what the user is told.

use std::{
    fs,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
};

use pinwise_bench::Test;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{PROGRAM, Process, client, local, server};

pub(crate) fn child_of(parent: u32) -> i32 {
    let mut processes = fs::read_dir("/proc").unwrap().flatten();
    let child = processes.find(|process| {
        let status = fs::read_to_string(process.path().join("status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{parent}\n"))
    });
    child.unwrap().file_name().to_str().unwrap().parse().unwrap()
}

/// A server and a client in the middle of a run.
fn running(line: &str) -> [Process; 2] {
    let line = format!("{line} -D 1000");
    let (server, port) = server(&line);
    let mut ends = [server, client(&line, port)];
    for end in ends.iter_mut() {
        end.wait_for("remote address");
    }
    ends
}

fn names_both_addresses(stderr: &str) {
    assert!(stderr.matches("127.0.0.1").count() >= 2, "{stderr}");
}

#[test]
fn a_killed_peer_fails_the_other_end() {
    for (test, manager) in Test::all().zip(["", "-R", ""].into_iter().cycle()) {
        for victim in 0..2 {
            let mut ends = Vec::from(running(&format!("{test} {manager}")));
            drop(ends.remove(victim));
            names_both_addresses(&ends.remove(0).fails(&[test.name()]));
        }
    }
}

#[test]
fn a_stopped_peer_fails_the_other_end() {
    let lines = ["write-bw -s 8", "send-bw -s 8 -R", "write-lat", "read-lat -R"];
    let pairs = lines.into_iter().flat_map(|line| [(line, 0), (line, 1)]).map(|(line, victim)| {
        let mut ends = Vec::from(running(line));
        let victim = ends.remove(victim);
        victim.signal(Signal::STOP);
        (victim, ends.remove(0))
    });
    for (_stopped, survivor) in pairs.collect::<Vec<_>>() {
        names_both_addresses(&survivor.fails(&[" s"]));
    }
}

#[test]
fn garbage_and_silence_do_not_stop_a_server_listening() {
    for manager in ["", "-R"] {
        let line = format!("send-lat -n 10 {manager}");
        let (server, port) = server(&line);
        let connect = || TcpStream::connect(("127.0.0.1", port)).unwrap();
        let _silent = connect();
        drop(connect());
        let bad_page_size = [b"6.06".as_slice(), &[0; 12], &[0xff; 64]].concat();
        for garbage in [b"GET /\x1b[2J HTTP/1.1\r\n\r\n\r\n".as_slice(), &bad_page_size] {
            let mut stream = connect();
            stream.write_all(garbage).unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        }
        client(&line, port).succeeds();
        let warnings = server.stderr();
        assert!(!warnings.contains('\x1b'));
        assert!(manager == "-R" || warnings.contains("page size"), "{warnings}");
        server.succeeds();
    }
}

#[test]
fn a_client_gives_up_on_what_is_no_server() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let answering = thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(b"SSH-2.0-OpenSSH_9.2\r\n").unwrap();
        let _ = io::copy(&mut stream, &mut io::sink());
    });
    client("write-bw", port).fails(&["expected perftest's version", "SSH-2.0"]);
    answering.join().unwrap();
    client("write-bw", port).fails(&[&format!("127.0.0.1:{port}"), "refused", "help: "]);
}

#[test]
fn ends_with_different_settings_say_which() {
    let (server, port) = server("write-bw -s 16 -q 2");
    client("write-bw -s 1M", port)
        .fails(&["-s is 1048576 here and 16 there", "-q is 1 here and 2"]);
    server.fails(&["-s is 16 here and 1048576 there"]);
}

#[test]
fn the_local_servers_failure_is_reported() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    local(&format!("write-bw -p {port}")).fails(&["the local server failed", "in use"]);

    let mut client = local("write-bw -D 1000");
    client.wait_for("remote address");
    kill_process(Pid::from_raw(child_of(client.pid())).unwrap(), Signal::KILL).unwrap();
    client.fails(&["the local server failed", "SIGKILL"]);
}

#[test]
fn bad_options_are_refused_before_anything_runs() {
    for (options, words) in [
        ("-s 8q", "not a size"),
        ("-q 16385", "from 1 to 16384"),
        ("-i 2", "port 2"),
        ("-x 999", "GID 999"),
        ("--use_musa=0", "--use_musa is refused"),
        ("--out", "ambiguous"),
        ("127.0.0.1", "--local"),
    ] {
        local(&format!("write-bw {options}")).fails(&[words]);
    }
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    for line in ["devices", "bench write-bw -d soft --local"] {
        let writer = io::pipe().unwrap().1;
        let output = Command::new(PROGRAM).args(line.split(' ')).stdout(writer).output().unwrap();
        assert!(output.stderr.is_empty(), "{output:?}");
        assert!(matches!(output.status.code(), Some(0 | 141)), "{output:?}");
    }
}
