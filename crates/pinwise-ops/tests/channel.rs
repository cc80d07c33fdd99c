//! The channel, between this test's process and itself.

use std::{
    fs,
    io::{Read, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    process::{self, Command, Stdio},
    sync::{Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Budget, Error, ErrorKind, Result};
use pinwise_base::sync::lock;
use pinwise_ops::{
    channel::{self, MAX_ANSWER, MAX_CALLERS, MAX_REQUEST},
    stat,
};

const LONG: Duration = Duration::from_secs(120);

/// The process has one channel, so the tests take turns.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = lock(&TURN);
    channel::offer("repeat", |len: usize| Ok("x".repeat(len))).unwrap();
    turn
}

fn repeat(len: usize) -> Result<String> {
    channel::ask(process::id(), "repeat", len, LONG)
}

fn raw() -> UnixStream {
    let table = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).into_owned();
    let prefix = format!("@pinwise/{}/", process::id());
    let name = table.split_whitespace().find(|word| word.starts_with(&prefix)).unwrap();
    let stream =
        UnixStream::connect_addr(&SocketAddr::from_abstract_name(&name[1..]).unwrap()).unwrap();
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream
}

fn rest(mut stream: UnixStream) -> String {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    String::from_utf8(bytes).unwrap()
}

#[test]
fn bad_requests_are_refused_with_the_reason() {
    let _turn = turn();
    for (request, reason) in [
        (&b"nonsense\n"[..], "cannot read the request"),
        (b"{\"kind\": \"dance\"}\r\n", "repeat"),
        (b"{\"kind\": \"repeat\", \"body\": -1}\n", "expected usize"),
        (&[b' '; MAX_REQUEST + 1], "longer than 65536 bytes"),
    ] {
        let mut stream = raw();
        stream.write_all(request).unwrap();
        let reply = rest(stream);
        assert!(reply.contains("refusal") && reply.contains(reason), "{reply}");
    }
    assert!(repeat(MAX_ANSWER).unwrap_err().to_string().contains("longer than"));
    assert_eq!(repeat(1 << 20).unwrap().len(), 1 << 20);
}

#[test]
fn a_handler_s_error_arrives_as_text() {
    let _turn = turn();
    let fail = |(): ()| Err::<(), _>(Error::new(ErrorKind::System, "\x1b[2J").with_help("a\nb"));
    channel::offer("fail", fail).unwrap();
    let error = channel::ask::<()>(process::id(), "fail", (), LONG).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected);
    assert!(format!("{error:#}").ends_with("refused: \\u{1b}[2J\nhelp: a\\nb"), "{error:#}");
}

#[test]
fn stuck_callers_stall_nobody_and_are_dropped() {
    let _turn = turn();
    let silent = raw();
    let mut deaf = raw();
    deaf.write_all(b"{\"kind\": \"repeat\", \"body\": 8000000}\n").unwrap();
    assert_eq!(repeat(3).unwrap(), "xxx");

    let crowd: Vec<_> = (0..MAX_CALLERS + 8).map(|_| raw()).collect();
    let replies: Vec<_> = crowd.into_iter().map(rest).collect();
    assert!(replies.iter().any(|reply| reply.contains("its limit")), "{replies:?}");
    assert!(rest(silent).contains("timed out"));
    let began = Instant::now();
    while deaf.write(b" ").is_ok() {
        assert!(began.elapsed() < LONG, "the caller that never reads is still served");
        thread::sleep(Duration::from_millis(200));
    }
    assert_eq!(repeat(3).unwrap(), "xxx");
}

#[test]
fn a_process_that_is_slow_to_answer_is_given_up_on() {
    let _turn = turn();
    let slow = |(): ()| {
        thread::sleep(LONG);
        Ok(())
    };
    channel::offer("slow", slow).unwrap();
    let error = channel::ask::<()>(process::id(), "slow", (), Duration::from_millis(50));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_socket_under_another_process_s_name_is_told_nothing() {
    let _turn = turn();
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    assert!(stat::read(child.id()).unwrap_err().to_string().contains("has no channel"));
    let name = SocketAddr::from_abstract_name(format!("pinwise/{}/0", child.id())).unwrap();
    let impostor = UnixListener::bind_addr(&name).unwrap();
    assert!(stat::read(child.id()).unwrap_err().to_string().contains("another process's"));
    assert_eq!(rest(impostor.accept().unwrap().0), "");
    child.wait().unwrap();
    assert_eq!(stat::read(child.id()).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn namesakes_are_summed_and_names_stay_text() {
    let _turn = turn();
    let budget = Budget::new(1 << 30);
    stat::serve(&budget).unwrap();
    let odd = "a\"} 1\n\x1b[2J\\ peer's 名";
    let capped = || budget.owner_builder("session").reserve(100).cap(9000).build().unwrap();
    let _held = [capped().charge(4096), capped().charge(1024), budget.owner(odd).charge(7)];

    let stat = stat::read(process::id()).unwrap();
    let json = serde_json::to_value(&stat).unwrap();
    assert_eq!((&json["charged_bytes"], &json["registered_bytes"]), (&5127.into(), &0.into()));
    assert_eq!(json["owners"][1]["name"], odd);
    assert!(json["resident_bytes"].as_u64().unwrap() > 0);
    let table = stat.to_string();
    assert!(table.contains("session (x2)") && table.contains(r#"a"} 1\n\u{1b}[2J\\ peer's 名"#));

    let metrics = stat::prometheus(&[stat]);
    let pid = process::id();
    for line in [
        format!(r#"pinwise_owner_charged_bytes{{pid="{pid}",owner="session"}} 5120"#),
        format!(r#"pinwise_owner_cap_bytes{{pid="{pid}",owner="session"}} 18000"#),
        format!(r#"pinwise_owners{{pid="{pid}",owner="a\"}} 1\\n\\u{{1b}}[2J\\\\ peer's 名"}} 1"#),
        "# TYPE pinwise_refusals_total counter".into(),
    ] {
        assert!(metrics.lines().any(|ours| ours == line), "no {line} in {metrics}");
    }
    let mut series: Vec<_> = metrics.lines().map(|line| line.rsplit_once(' ').unwrap().0).collect();
    series.sort();
    assert!(series.windows(2).all(|pair| pair[0] != pair[1]), "{metrics}");
}

#[test]
fn any_number_of_owners_fits_an_answer() {
    let _turn = turn();
    let budget = Budget::new(1 << 30);
    stat::serve(&budget).unwrap();
    let name = |n| format!("{n}{}", "\x01".repeat(if n % 10 == 0 { 1000 } else { 1 }));
    let _held: Vec<_> = (1..=5000).map(|n| budget.owner(name(n)).charge(n).unwrap()).collect();
    let ledger: serde_json::Value = channel::ask(process::id(), "stat", (), LONG).unwrap();
    let owners = ledger["owners"].as_array().unwrap();
    assert_eq!(owners.len(), 4096);
    assert_eq!((&owners[0]["name"], &owners[0]["count"]), (&"(others)".into(), &905.into()));
    let sum: u64 = owners.iter().map(|owners| owners["charged_bytes"].as_u64().unwrap()).sum();
    assert_eq!(ledger["charged_bytes"], sum);
}
