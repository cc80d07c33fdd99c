//! Every server's log and metrics: refusals, readers that stall, and Prometheus itself.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream},
    process::{Child, Command, Stdio},
    thread,
};

use pinwise::{ConnectionConfig, ErrorKind, Worker};
use pinwise_testing::{PATIENCE, own_host, soft, until};
use rustix::{
    fs::{OFlags, fcntl_setfl},
    process::{Pid, Signal, kill_process},
};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::harness::{PROGRAM, Process, pinwise, wait_for};

/// A network that holds none of the tests' addresses.
const OTHERS: &str = "198.18.0.0/24";

/// A server's command, at an address of its own.
struct Server {
    line: String,
    /// Where `soft` listens for it.
    port: SocketAddr,
    /// A command that makes at least one call of it.
    visit: String,
    _image: NamedTempFile,
}

impl Server {
    fn new(protocol: &str) -> Self {
        let host = own_host();
        let image = NamedTempFile::new().unwrap();
        image.as_file().set_len(1 << 20).unwrap();
        let ping = format!("rpc ping -c 1 --timeout 60 {host}");
        let (command, port, visit) = match protocol {
            "rpc" => (format!("rpc serve -l {host}"), 20049, ping),
            // Nothing listens at this test's own address, so its calls fail.
            "nfs" => (format!("nfs gateway -l {host} --server {host}:2049"), 20049, ping),
            "rtrs" => {
                let serve = format!("block serve -l {host} disk={}", image.path().display());
                (serve, 1234, format!("block info rnbd://{host}/disk"))
            }
            _ => {
                let ping = format!("rds ping -c 1 -W 60 -I {} {host}", own_host());
                (format!("rds echo -l {host}:4000"), 18634, ping)
            }
        };
        Self {
            line: format!("{command} -d soft"),
            port: (host, port).into(),
            visit: format!("{visit} -d soft"),
            _image: image,
        }
    }

    fn start(&self, options: &str) -> (Process, Value) {
        let mut process = pinwise(&format!("{} --json {options}", self.line));
        process.wait_for("\"listening\"");
        let said = wait_for("a whole line", || serde_json::from_str(&process.stdout()).ok());
        (process, said)
    }

    /// Asks to connect from `source`, and waits to be turned down.
    fn be_refused(&self, source: IpAddr) {
        let mut worker = Worker::new(&soft()).unwrap();
        let connection =
            worker.create(&ConnectionConfig::new().source((source, 0).into())).unwrap();
        worker.connect(&connection, self.port, &[]).unwrap();
        assert_eq!(worker.wait_connected(&connection).unwrap_err().kind(), ErrorKind::Rejected);
    }
}

fn each_server(protocols: &[&'static str], test: impl Fn(&str, Server) + Sync) {
    thread::scope(|scope| {
        for &protocol in protocols {
            let test = &test;
            let thread = thread::Builder::new().name(protocol.into());
            thread.spawn_scoped(scope, move || test(protocol, Server::new(protocol))).unwrap();
        }
    });
}

const ALL: &[&str] = &["rpc", "nfs", "rtrs", "rds"];

fn records(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

fn get(address: &str, path: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    let answer = io::read_to_string(stream).unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.into()
}

#[test]
fn every_refusal_is_shown_or_counted_with_the_flag_that_would_lift_it() {
    const TRIES: u64 = 20;
    each_server(ALL, |_, server| {
        let (mut process, _) = server.start(&format!("--allow {OTHERS} --log-format json"));
        let stranger = own_host();
        for _ in 0..TRIES {
            server.be_refused(stranger);
        }
        process.signal(Signal::TERM);
        assert_eq!(process.status(), Some(0));

        let mut refusals = records(&process.stderr());
        refusals.retain(|record| record["limit"] == "allow");
        for refusal in &refusals {
            assert_eq!((&refusal["level"], &refusal["flag"]), (&"warn".into(), &"--allow".into()));
            let peer: SocketAddr = refusal["peer"].as_str().unwrap().parse().unwrap();
            assert_eq!(peer.ip(), stranger);
        }
        let counts = refusals.iter().map(|refusal| refusal["repeats"].as_u64().unwrap_or(1));
        assert_eq!(counts.sum::<u64>(), TRIES, "{refusals:?}");
    });
}

#[test]
fn refused_connections_are_counted_by_protocol_and_limit_from_zero() {
    each_server(ALL, |protocol, server| {
        let (process, said) = server.start(&format!("--allow {OTHERS} --metrics 127.0.0.1:0"));
        let metrics = said["metrics"].as_str().unwrap();
        let labels = format!("protocol=\"{protocol}\",limit=\"allow\"");
        let series = |count| format!("\npinwise_refused_connections_total{{{labels}}} {count}\n");
        assert!(get(metrics, "/metrics").contains(&series(0)));
        let stranger = own_host();
        for _ in 0..3 {
            server.be_refused(stranger);
        }
        // A page may be sent again for a while.
        until("the count", || get(metrics, "/metrics").contains(&series(3)));

        let stat = pinwise(&format!("stat {} --json", process.pid())).json();
        let mut rows = stat["refused_connections"].as_array().unwrap().clone();
        rows.retain(|row| row["count"] != 0);
        assert_eq!(rows, [json!({ "protocol": protocol, "limit": "allow", "count": 3 })]);
        let table = pinwise(&format!("stat {}", process.pid())).succeeds();
        assert!(table.contains(&format!("refused connections: 3 ({protocol}, limit allow)")));
    });
}

#[test]
fn stat_names_a_servers_subcommand_and_none_of_its_arguments() {
    each_server(ALL, |_, server| {
        let (process, _) = server.start("");
        let subcommand = server.line.split_once(" -l ").unwrap().0;
        let stat = pinwise(&format!("stat {} --json", process.pid())).json();
        assert_eq!([&stat["command"], &stat["subcommand"]], ["pinwise", subcommand]);
        let table = pinwise(&format!("stat {}", process.pid())).succeeds();
        assert!(table.contains(&format!(" (pinwise {subcommand}): ")), "{table}");
    });
}

#[test]
fn a_server_whose_budget_is_too_small_names_the_flag() {
    for protocol in ["rpc", "nfs"] {
        let line = format!("{} --memory 2M", Server::new(protocol).line);
        pinwise(&line).fails(&["help: raise the budget", "`--memory`"]);
    }
}

#[test]
fn a_repeated_device_is_as_a_list_of_them() {
    let server = Server::new("rpc");
    assert_eq!(server.start("-d soft").1["devices"], json!(["soft"]));
    let serve = format!("rpc serve -l {}", own_host());
    let listed = pinwise(&format!("{serve} -d absent,soft")).fails(&["absent"]);
    assert_eq!(pinwise(&format!("{serve} -d absent -d soft")).fails(&[]), listed);
}

#[test]
fn the_limits_on_handshakes_are_set_by_the_flags_that_their_refusals_name() {
    for (options, flag) in [
        ("--max-handshakes 1 --handshake-timeout 3600", "flag=--max-handshakes"),
        (
            "--handshake-timeout 10ms",
            "within 10ms\" limit=handshake_timeout flag=--handshake-timeout",
        ),
    ] {
        let server = Server::new("rtrs");
        let (mut process, _) = server.start(options);
        let mut worker = Worker::new(&soft()).unwrap();
        // Requests of two sessions that are in good order, and after which nothing is sent.
        let _stalled = [1, 2].map(|session| {
            let request = [&b"\0\0\xbd\x1b\0\x02\0\0\x01\0\x01\0"[..], &[session; 32], &[1; 12]];
            let connection = worker.create(&ConnectionConfig::new()).unwrap();
            worker.connect(&connection, server.port, &request.concat()).unwrap();
            // Either outcome shows that the server has dealt with it.
            let _ = worker.wait_connected(&connection);
            connection
        });
        process.wait_for(flag);
    }
}

#[test]
fn an_rds_peer_beyond_the_limit_is_refused_with_its_flag() {
    let server = Server::new("rds");
    let (mut process, _) = server.start("--max-connections 1");
    let staying = format!("rds ping -d soft -i 0.1 -I {} {}", own_host(), server.port.ip());
    let mut staying = pinwise(&staying);
    staying.wait_for("usec");
    let _newcomer = pinwise(&server.visit);
    process.wait_for("limit=max_connections");
    process.wait_for("flag=--max-connections");
    let table = pinwise(&format!("stat {}", process.pid())).succeeds();
    assert!(table.contains(" (rds, limit max_connections)"), "{table}");
}

#[test]
fn a_name_that_a_peer_sends_cannot_forge_a_line() {
    let server = Server::new("rtrs");
    let (mut process, _) = server.start("");
    let url = format!("rnbd://{}/a\nerror: forged\x1b[2J", server.port);
    Process::spawn(Command::new(PROGRAM).args(["block", "info", "-d", "soft", &url])).fails(&[]);
    process.wait_for(r#"export="a\nerror: forged\u{1b}[2J""#);
    let log = process.stderr();
    assert!(!log.contains("\nerror") && !log.contains('\x1b'), "{log}");
}

#[test]
fn connections_are_logged_only_when_asked_for() {
    for (flag, variable, is_shown) in
        [("", "", false), ("-v", "", true), ("", "pinwise_runtime=info", true)]
    {
        let server = Server::new("rpc");
        let line = format!("{} {flag}", server.line);
        let mut command = Command::new(PROGRAM);
        let mut process =
            Process::spawn(command.args(line.split_whitespace()).env("RUST_LOG", variable));
        process.wait_for("listening on");
        pinwise(&server.visit).succeeds();
        if is_shown {
            process.wait_for(" info: connected peer=127.");
            process.wait_for(" info: closed peer=127.");
        }
        process.signal(Signal::TERM);
        assert_eq!(process.status(), Some(0));
        assert_eq!(process.stderr().is_empty(), !is_shown, "{}", process.stderr());
    }
}

/// A pipe that takes not one more byte.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(b"\n").is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    (reader, writer)
}

/// A server whose output and log both go to one full pipe. It is killed when dropped.
struct Stalled(Child);

impl Stalled {
    fn start(server: &Server, options: &str) -> (Self, PipeReader) {
        let (reader, writer) = full_pipe();
        let mut command = Command::new(PROGRAM);
        command.args(format!("{} {options}", server.line).split_whitespace()).stdin(Stdio::null());
        let child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        let stalled = Self(child);
        // Its announcement cannot be read. But once it catches SIGTERM, which is bit 14, it listens.
        until("the server", || {
            let status = fs::read_to_string(format!("/proc/{}/status", stalled.0.id())).unwrap();
            let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
            u64::from_str_radix(caught.trim(), 16).unwrap() & 1 << 14 != 0
        });
        (stalled, reader)
    }

    fn counter(&self, name: &str) -> u64 {
        let stat = pinwise(&format!("stat {} --json", self.0.id())).json();
        stat["counters"][name].as_u64().unwrap()
    }
}

impl Drop for Stalled {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_reader_that_stalls_stops_neither_a_servers_start_nor_its_work_nor_its_end() {
    each_server(ALL, |protocol, server| {
        let (mut stalled, _reader) = Stalled::start(&server, "-vv --metrics 127.0.0.1:0");
        if protocol == "nfs" {
            pinwise(&server.visit.replace("--timeout 60", "--timeout 1")).status();
        } else {
            pinwise(&server.visit).succeeds();
        }
        kill_process(Pid::from_child(&stalled.0), Signal::TERM).unwrap();
        let status = wait_for("the server's end", || stalled.0.try_wait().unwrap());
        assert_eq!(status.code(), Some(0));
    });
}

#[test]
fn lines_that_a_stalled_reader_has_lost_are_counted_and_reported() {
    let server = Server::new("rpc");
    let (stalled, reader) = Stalled::start(&server, &format!("--allow {OTHERS}"));
    // Different hosts, whose lines are not folded. These only connect, so they take no test's address.
    let mut strangers = (0..1000).cycle().map(|n| Ipv4Addr::from_bits(0x7f01_0000 + n).into());
    until("a dropped line", || {
        for stranger in strangers.by_ref().take(200) {
            server.be_refused(stranger);
        }
        stalled.counter("log_lines_dropped") > 0
    });
    let mut lines = BufReader::new(reader.take(16 << 20)).lines().map(Result::unwrap);
    let report = lines.find(|line| line.contains("warning: dropped lines of the log")).unwrap();
    let reported: u64 = report.rsplit_once("lines=").unwrap().1.parse().unwrap();
    assert!((1..=stalled.counter("log_lines_dropped")).contains(&reported));
}

#[test]
fn a_server_counts_a_peers_traffic_for_stat_and_for_a_scraper() {
    each_server(&["rpc", "rtrs", "rds"], |protocol, server| {
        let (process, said) = server.start("--metrics 127.0.0.1:0");
        pinwise(&server.visit).succeeds();
        let peer = wait_for("a call to be counted", || {
            let stat = pinwise(&format!("stat {} --json", process.pid())).json();
            Some(stat["peers"][0].clone()).filter(|peer| peer["calls"].as_u64() > Some(0))
        });
        assert_eq!(peer["protocol"], protocol);
        let address = peer["peer"].as_str().unwrap();
        let table = pinwise(&format!("stat {}", process.pid())).succeeds();
        assert!(table.lines().any(|row| row.starts_with(address)), "{table}");
        let page = get(said["metrics"].as_str().unwrap(), "/metrics");
        let series = format!("\npinwise_peer_calls_total{{protocol=\"{protocol}\",");
        assert!(page.contains(&series) && page.contains(address), "{page}");
    });
}

#[test]
fn metrics_are_off_unless_asked_for_and_a_bad_address_is_refused() {
    let server = Server::new("nfs");
    assert_eq!(server.start("").1["metrics"], Value::Null);
    let (_first, said) = server.start("--metrics localhost:0");
    let taken = said["metrics"].as_str().unwrap();
    assert!(get(taken, "/metrics").contains("\npinwise_log_lines_dropped_total 0\n"));
    let second = Server::new("rpc").line;
    pinwise(&format!("{second} --metrics {taken}")).fails(&["--metrics", "in use"]);
    for bad in ["127.0.0.1", "::1", "[::1]"] {
        pinwise(&format!("{second} --metrics {bad}")).fails(&["has no port"]);
    }
    pinwise("devices --metrics 127.0.0.1:0").fails(&["no metrics to serve"]);
}

/// Asserts that `promtool check metrics` has nothing to say of `page`.
fn check_with_promtool(page: &str) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, page).unwrap();
    let mut promtool = Command::new("promtool");
    let said = promtool.args(["check", "metrics"]).stdin(file.reopen().unwrap()).output().unwrap();
    assert!(said.status.success() && said.stdout.is_empty() && said.stderr.is_empty(), "{said:?}");
}

#[test]
fn prometheus_scrapes_a_server_and_promtool_finds_no_fault() {
    let runs = |program| Command::new(program).arg("--version").output().is_ok();
    if !(runs("prometheus") && runs("promtool")) {
        let lack = "this test needs prometheus and promtool in PATH";
        assert!(env::var("PINWISE_REQUIRE_TESTS").as_deref() != Ok("1"), "{lack}");
        // Written past the test harness, which hides what a passing test prints.
        return writeln!(io::stderr(), "skipped: {lack}").unwrap();
    }
    let server = Server::new("rpc");
    let (process, said) = server.start("--metrics 127.0.0.1:0");
    let target = said["metrics"].as_str().unwrap();
    pinwise(&server.visit.replace("-c 1", "-c 3 -i 1ms")).succeeds();

    let folder = TempDir::new().unwrap();
    let config = format!(
        "scrape_configs: [{{job_name: pinwise, scrape_interval: 1s, static_configs: [{{targets: ['{target}']}}]}}]"
    );
    fs::write(folder.path().join("config.yml"), config).unwrap();
    let api = format!("{}:9090", own_host());
    let mut command = Command::new("prometheus");
    command.current_dir(&folder).args(["--config.file=config.yml", "--storage.tsdb.path=data"]);
    let mut prometheus = Process::spawn(command.arg(format!("--web.listen-address={api}")));
    prometheus.wait_for("Server is ready");
    for (query, value) in [
        ("up", "1"),
        ("pinwise_peer_calls_total", "3"),
        ("pinwise_peer_latency_seconds_count", "3"),
        ("pinwise_budget_bytes", &said["budget_bytes"].to_string()),
    ] {
        until(query, || {
            let answer = get(&api, &format!("/api/v1/query?query={query}"));
            let answer: Value = serde_json::from_str(&answer).unwrap_or_default();
            answer["data"]["result"][0]["value"][1] == value
        });
    }

    check_with_promtool(&get(target, "/metrics"));
    check_with_promtool(&pinwise(&format!("stat {} --prometheus", process.pid())).succeeds());
}
