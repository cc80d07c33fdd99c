//! Runs that end well.

use std::{fs, process::Command, time::Instant};

use pinwise_bench::{Kind, Test};
use rustix::{
    process::{Pid, Resource, getrlimit},
    thread::sched_getaffinity,
};

use crate::{
    failures::child_of,
    harness::{PROGRAM, Process, client, local, pinwise, rows, server, wait_for},
};

#[test]
fn every_test_prints_its_table_on_both_ends() {
    for test in Test::all() {
        for manager in ["", "-R"] {
            let line = format!("{test} -n 40 -s 8 -F {manager}");
            let (server, port) = server(&line);
            let tables = [client(&line, port).succeeds(), server.succeeds()];
            for (table, is_server) in tables.iter().zip([false, true]) {
                assert!(table.contains("Device         : soft"), "{table}");
                let rows = rows(table);
                if is_server && test.kind == Kind::Latency && test.verb.fetches() {
                    assert!(rows.is_empty(), "{table}");
                    continue;
                }
                assert_eq!((rows.len(), &rows[0][..2]), (1, &[8.0, 40.0][..]), "{table}");
                match rows[0][2..] {
                    [peak, average, rate] => {
                        assert!((rate * 8e6 / 1_048_576.0 - average).abs() < 0.01, "{table}");
                        assert!(rate > 0.0 && (is_server || peak >= average), "{table}");
                    }
                    [min, max, median, mean, _, p99, p99_9] => {
                        assert!([0.01, min, median, p99, p99_9, max].is_sorted(), "{table}");
                        assert!([min, mean, max].is_sorted(), "{table}");
                    }
                    _ => panic!("{table}"),
                }
            }
        }
    }
}

#[test]
fn json_holds_every_size_and_names_both_devices() {
    for test in ["write-bw", "send-bw", "read-bw", "write-lat", "send-lat", "read-lat"] {
        let document = local(&format!("{test} -a -n 6 --json")).json();
        assert_eq!([&document["device"], &document["peer"]["device"]], ["soft", "soft"]);
        assert_eq!(document["gid"]["gid"], "127.0.0.1");
        assert_eq!(document["relaxed_ordering"], test != "write-lat");
        let sizes = document["results"].as_array().unwrap().iter().map(|row| row["size"].as_u64());
        assert!(sizes.eq((1..=23).map(|power| Some(1 << power))), "{document}");
    }
}

#[test]
fn queue_options_reach_the_run() {
    for test in ["write-bw", "read-bw", "send-bw", "atomic-bw"] {
        for options in ["-q 3 -t 7 -Q 5", "-q 3 -t 30 -l 20 -Q 4 --mr -R", "-q 3 -t 1"] {
            let document = local(&format!("{test} -s 8 -n 240 {options} --json")).json();
            assert_eq!(document["results"][0]["iterations"], 720, "{document}");
        }
    }
    for receives in [1, 2, 4] {
        let document = local(&format!("send-bw -s 8k -r {receives} -m 1k --crc --json")).json();
        assert_eq!(document["settings"]["rx_depth"], receives);
        assert_eq!([&document["mtu"], &document["results"][0]["size"]], [1024, 8192]);
    }
    assert_eq!(local("send-lat -n 50 -t 8 -Q 3 -r 2 -I 16 --json").json()["inline"], 16);
}

#[test]
fn every_count_fits_the_queue_with_its_fences() {
    for count in 8..=18 {
        let document = local(&format!("write-bw -s 1M -t 4 -n {count} --json")).json();
        assert_eq!(document["results"][0]["iterations"], count);
    }
}

#[test]
fn mr_per_qp_gives_each_queue_pair_a_key_of_its_own() {
    for (option, expected) in [("", 1), ("--mr_per_qp", 5)] {
        let table = local(&format!("write-bw -n 5 -q 5 {option}")).succeeds();
        let lines = table.lines().filter(|line| line.starts_with(" remote address"));
        let keys = lines.map(|line| line.split(' ').skip_while(|word| *word != "RKey").nth(1));
        assert_eq!(keys.collect::<std::collections::HashSet<_>>().len(), expected, "{table}");
    }
}

#[test]
fn a_timed_run_reports_the_window_that_it_measured() {
    for test in ["write-bw", "send-bw", "write-lat", "send-lat", "read-lat"] {
        let row = &local(&format!("{test} -D 1 --json")).json()["results"][0];
        assert!(row["iterations"].as_u64().unwrap() > 0, "{row}");
        assert!(row["seconds"].as_f64().unwrap() > 0.0, "{row}");
    }
    let document = local("read-bw -D 4 --json").json();
    assert_eq!(document["settings"]["margin_seconds"], 1);
    assert!(document["results"][0]["peak_bytes_per_second"].is_null());
}

#[test]
fn an_endless_run_prints_rows_and_leaves_no_server_when_killed() {
    for test in ["write-bw", "send-bw"] {
        let client = local(&format!("{test} -s 2 -Q 1 -q 16 --run -D 1 --mr_per_qp"));
        wait_for("two rows", || (rows(&client.stdout()).len() >= 2).then_some(()));
        let pid = client.pid();
        let server = child_of(pid);
        drop(client);
        wait_for("the server to end", || {
            let status = fs::read_to_string(format!("/proc/{server}/status"));
            status.map_or(true, |status| status.contains("zombie")).then_some(())
        });
    }
}

#[test]
fn a_client_may_use_ipv6() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    }
    for manager in ["", "-R"] {
        let (server, port) = server(&format!("read-bw -n 5 {manager}"));
        let client = pinwise(&format!("bench read-bw -n 5 {manager} -d soft --json [::1]:{port}"));
        assert_eq!(client.json()["peer"]["address"], format!("[::1]:{port}"));
        server.succeeds();
    }
}

#[test]
fn the_descriptor_limit_is_raised_or_named() {
    let limited = |limits: &str| {
        let line = format!("{limits}; exec \"$0\" bench write-bw -d soft --local -s 2 -n 5 -q 200");
        Process::spawn(Command::new("sh").args(["-c", &line, PROGRAM]))
    };
    assert_eq!(rows(&limited("ulimit -Sn 64").succeeds())[0][1], 1000.0);
    let line = "ulimit -Sn 1024; exec \"$0\" bench write-bw -d soft --local -s 2 -n 5 -q 4096";
    match getrlimit(Resource::Nofile).maximum {
        Some(limit @ ..4200) => eprintln!("skipped: the hard limit on descriptors is {limit}"),
        _ => {
            let many = Process::spawn(Command::new("sh").args(["-c", line, PROGRAM]));
            assert_eq!(rows(&many.succeeds())[0][1], 5.0 * 4096.0);
        }
    }
    limited("ulimit -n 64").fails(&["200 queue pairs", "may open 64", "ulimit -n"]);
}

#[test]
fn depths_and_moderation_shape_the_queues() {
    let row = |line| local(&format!("{line} -s 8 -n 600 --json")).json()["results"][0].take();
    let queues = |line| row(line)["memory"]["queue_bytes"].as_u64().unwrap();
    assert!(queues("write-bw -t 2") < queues("write-bw -t 500"));
    assert!(queues("send-lat -r 2") < queues("send-lat -r 500"));
    let completions = |line| row(line)["largest_poll"].as_u64().unwrap();
    assert_eq!(completions("read-bw -t 100 -Q 100 --cqe_poll 99"), 1);
}

#[test]
fn a_margin_moves_the_window_and_queue_pairs_may_linger() {
    let start = Instant::now();
    let document = local("read-lat -e -D 3 -f 1 --wait_destroy 1 --json").json();
    assert!(document["results"][0]["start_seconds"].as_f64().unwrap() >= 0.999, "{document}");
    assert!(start.elapsed().as_secs() >= 4);
}

#[test]
fn an_end_runs_where_it_is_told() {
    let core = rustix::thread::sched_getcpu();
    let (server, port) = server("read-bw -n 5 --json");
    let line = format!("read-bw -n 5 --json --pin_cores {core} --bind_source_ip 127.0.0.2");
    assert_eq!(client(&line, port).json()["cores"], serde_json::json!([core]));
    assert!(server.json()["peer"]["address"].as_str().unwrap().starts_with("127.0.0.2:"));
    client("read-bw --ipv6-addr", port).fails(&["IPv6"]);
}

#[test]
fn the_local_server_has_a_core_of_its_own_from_the_start() {
    let mut client = local("read-lat -D 1000");
    client.wait_for("remote address");
    let cores = |thread| sched_getaffinity(Pid::from_raw(thread)).unwrap();
    let ours = cores(client.pid() as i32);
    let apart = cores(0).count() > 1;
    for thread in fs::read_dir(format!("/proc/{}/task", child_of(client.pid()))).unwrap() {
        let theirs = cores(thread.unwrap().file_name().to_str().unwrap().parse().unwrap());
        assert_eq!((ours.count(), theirs.count(), ours != theirs), (1, 1, apart));
    }
}

#[test]
fn only_the_buffers_of_a_mapped_file_are_registered() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 30).unwrap();
    for (option, expected) in [("", 1), ("--mr_per_qp", 3)] {
        let line = format!("read-bw -s 8 -n 5 -q 3 {option}");
        let path = file.path().display();
        let (server, port) = server(&format!("{line} --mmap {path} --mmap-offset 512M --json"));
        let table = client(&line, port).succeeds();
        let lines = table.lines().filter(|line| line.starts_with(" remote address"));
        let keys = lines.map(|line| line.split(' ').skip_while(|word| *word != "RKey").nth(1));
        assert_eq!(keys.collect::<std::collections::HashSet<_>>().len(), expected, "{table}");
        let memory = &server.json()["results"][0]["memory"];
        assert_eq!(memory["registered_bytes"], 3 * 2 * pinwise::page_size());
    }
}

#[test]
fn software_paces_a_run_that_is_shorter_than_a_burst() {
    let line = "write-bw -s 8 -n 20 --rate_limit 100 --rate_units p --rate_limit_type SW --json";
    let row = &local(line).json()["results"][0];
    assert!(row["seconds"].as_f64().unwrap() >= 0.2, "{row}");
}
