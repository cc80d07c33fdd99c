//! What the reporting flags print and draw.

use std::{fs, process::Command};

use crate::harness::{PROGRAM, Process, local, rows};

#[test]
fn a_result_says_what_it_was_measured_on() {
    let table = local("write-bw -n 5").succeeds();
    assert!(
        table.contains(": soft is software, so these are not the figures of a card"),
        "{table}"
    );
    assert!(table.contains(", as it is the source address of the route to 127.0.0.1"), "{table}");
    let report = local("write-bw -n 5 --json -x 0").json();
    assert!(report["software"] == true && report["huge_page_size"].is_null(), "{report}");
    assert_eq!(report["gid_reason"], "-x names it");
}

#[test]
fn times_and_rates_may_have_their_units() {
    let line =
        "write-bw -n 5 -s 1.5k --rate_limit 1.5G -w 1e-9MiB/s -f 1m --wait_destroy 0s --json";
    let settings = &local(line).json()["settings"];
    assert!(settings["sizes"][0] == 1536 && settings["pace"]["limit"] == 1.5, "{settings}");
    let settings = &local("read-lat -n 5 --latency_gap 1.5ms --json").json()["settings"];
    assert_eq!(settings["latency_gap_us"], 1500);
    local("write-bw -D 1m -f 0.5m").fails(&["-D is 60, but must be more than twice -f 30"]);
    local("write-bw -D 1.5").fails(&["not a whole number of seconds"]);
    local("write-bw -w 90G").fails(&["-w is in MiB/s", "--report_gbits"]);
}

#[test]
fn every_result_states_its_memory_and_both_hosts() {
    let table = local("write-bw -n 5 -s 1M").succeeds();
    assert!(
        table.contains(" Memory          : 2 MiB in use, 2 MiB registered, 0 B pinned"),
        "{table}"
    );
    let document = local("write-bw -n 5 -s 1M -q 2 --json").json();
    assert_eq!(document["results"][0]["memory"]["in_use_bytes"], 4 << 20);
    let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    assert_eq!([&document["host"], &document["peer"]["host"]], [&host, &host]);
}

#[test]
fn samples_are_listed_as_taken_and_sorted() {
    let table = local("send-lat -n 30 -U -H").succeeds();
    let lists = table.split("#, usec\n").skip(1).map(|list| {
        let pairs = list.lines().map_while(|line| line.split_once(", ")).enumerate();
        let checked = pairs.inspect(|(at, (number, _))| assert_eq!(number.parse(), Ok(at + 1)));
        checked.map(|(_, (_, value))| value.parse().unwrap()).collect::<Vec<f64>>()
    });
    let [mut taken, sorted] = <[_; 2]>::try_from(lists.collect::<Vec<_>>()).unwrap();
    assert_ne!(taken, sorted);
    taken.sort_by(f64::total_cmp);
    assert_eq!((taken.len(), &taken), (29, &sorted));
    let worst = rows(&table)[0][3];
    assert!((worst - sorted[28]).abs() < 0.01 + worst * 1e-5, "{table}");
    local("send-lat -D 1 -H").fails(&["-H or -U with -D"]);
    local("send-bw -U").fails(&["it measures bandwidth"]);
}

#[test]
fn cycles_are_microseconds_times_the_counters_rate() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cycles.json");
    let document =
        local(&format!("read-lat -n 9 -C --json --out_json_file {}", path.display())).json();
    let file: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let cycles = file["results"]["t_avg"].as_f64().unwrap();
    let microseconds = document["results"][0]["mean_us"].as_f64().unwrap();
    let rate = document["cycles_per_second"].as_f64().unwrap();
    assert!((cycles - microseconds * rate / 1e6).abs() < 0.01, "{file} {document}");
}

#[test]
fn both_directions_add_up() {
    let table = local("write-bw -n 50 -b --report-both").succeeds();
    let [sum, local, remote] = &rows(&table)[..] else { panic!("{table}") };
    assert!((sum[3] - local[3] - remote[3]).abs() < 0.02, "{table}");
    assert!(table.contains("Local results") && table.contains("Remote results"), "{table}");
}

#[test]
fn a_missed_limit_fails_after_the_row() {
    local("write-bw -n 5 -w 0.000001 -y 0.0000000001").succeeds();
    for (limit, words) in [("-w 1e9", "bandwidth"), ("-y 1e9", "message rate")] {
        let mut run = local(&format!("write-bw -n 5 {limit}"));
        assert_eq!((run.status(), rows(&run.stdout()).len()), (Some(1), 1));
        run.fails(&[words, "below the limit"]);
    }
    local("write-lat -w 1").fails(&["it measures latency"]);
    local("write-lat --output=bandwidth").fails(&["it measures latency"]);
}

#[test]
fn out_json_has_perftests_default_name() {
    let folder = tempfile::tempdir().unwrap();
    let line = "bench read-bw -n 5 -d soft --local --out_json".split(' ');
    Process::spawn(Command::new(PROGRAM).args(line).current_dir(&folder)).succeeds();
    assert!(
        fs::read_to_string(folder.path().join("perftest_out.json")).unwrap().contains("BW_peak")
    );
}

#[test]
fn the_run_decides_what_is_plotted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plot.svg");
    for (line, title, shape, least) in [
        ("read-bw -a -n 5", "read-bw: bandwidth by message size", "circle", 46),
        ("read-lat -a -n 5", "read-lat: latency by message size", "circle", 92),
        ("send-lat -n 99", "send-lat: latency distribution at 2 B", "rect", 8),
        ("send-bw -D 1", "send-bw: bandwidth over time at 64 KiB", "polyline", 2),
    ] {
        local(&format!("{line} --plot {}", path.display())).succeeds();
        let svg = fs::read_to_string(&path).unwrap();
        let document = roxmltree::Document::parse(&svg).unwrap();
        assert!(document.descendants().any(|node| node.text().is_some_and(|t| t.trim() == title)));
        assert!(document.descendants().filter(|node| node.has_tag_name(shape)).count() >= least);
    }
    local(&format!("write-bw --plot {}.png", path.display())).fails(&["a plot is SVG"]);
    for flag in ["--plot", "--out_json_file"] {
        let mut run = local(&format!("write-bw {flag} {}/missing/file", folder.path().display()));
        assert_eq!((run.status(), run.stdout().as_str()), (Some(1), ""));
        run.fails(&["cannot write", "missing/file"]);
    }
}
