//! Parsers that behave as the scripts which drive perftest do.

use std::fs;

use serde_json::Value;

use crate::harness::{both_called, called, rows};

/// SuperBench: split at spaces only, want five fields, take the next to last.
fn superbench(output: &str, size: &str) -> Vec<f64> {
    let fields = output.lines().map(|line| line.split(' ').filter(|field| !field.is_empty()));
    let rows = fields.map(Vec::from_iter).filter(|fields| fields.len() == 5 && fields[0] == size);
    rows.map(|fields| fields[3].trim().parse().unwrap()).collect()
}

/// Azure's health checks: the line that contains the size, split at white space.
fn azure(output: &str, size: &str) -> Vec<f64> {
    let lines = output.lines().filter(|line| line.contains(size));
    lines.map(|line| line.split_whitespace().nth(3).unwrap().parse().unwrap()).collect()
}

/// Mellanox's `ngc_multinode_perf`: awk over the lines of the JSON file.
fn ngc(file: &str, key: &str) -> Vec<f64> {
    let lines = file.lines().filter(|line| line.contains(key));
    let second = lines.map(|line| line.split_whitespace().nth(1).unwrap());
    second.map(|field| field.trim_end_matches(',').parse().unwrap()).collect()
}

/// Several scripts choose the unit by the header.
fn in_bytes_per_second(output: &str) -> f64 {
    let unit = if output.contains("BW average[MB/sec]") { 1_048_576.0 } else { 1e9 / 8.0 };
    rows(output)[0][3] * unit
}

/// A scanner splits the whole output at the size. It also fails on any standard error, as
/// `both_called` does.
fn scanner(output: &str, size: &str) -> f64 {
    output.split(size).nth(1).unwrap().split_whitespace().nth(2).unwrap().parse().unwrap()
}

#[test]
fn every_consumer_finds_the_average_bandwidth() {
    // Too long to turn up in a key or an address by chance.
    let folder = tempfile::tempdir().unwrap();
    let size = "1048579";
    let path = folder.path().join("result.json");
    for options in ["", "--report_gbit", "--report_gbits --rate_limit 0.09 --burst_size 1"] {
        let json = format!("--out_json --out_json_file={}", path.display());
        let line = format!("ib_write_bw -F -s {size} --iters=6 -x 0 {json} {options}");
        for output in both_called(&line) {
            let [_, _, _, average, rate] = rows(&output)[0][..] else { panic!("{output}") };
            assert_eq!(superbench(&output, size), [average], "{output}");
            assert_eq!(azure(&output, size), [average], "{output}");
            assert_eq!(scanner(&output, size), average, "{output}");
            // Within what the two columns lose by rounding.
            let difference = in_bytes_per_second(&output) - rate * 1e6 * 1_048_579.0;
            assert!(difference.abs() < 1.2e6, "{output}");
            let found = ngc(&fs::read_to_string(&path).unwrap(), "BW_average");
            assert!(found.len() == 1 && (found[0] - average).abs() < 0.011, "{found:?} {output}");
        }
    }
}

#[test]
fn perftests_json_is_valid_and_has_its_keys_one_a_line() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("result.json");
    let latency =
        "MsgSize n_iterations t_min t_max t_typical t_avg t_stdev percentile_99 percentile_99.9";
    for (line, test, keys) in [
        ("ib_send_lat -n 9", "Send_Latency_Test", latency),
        (
            "ib_read_lat -D 1 --cpu_util",
            "RDMA_Read_Latency_Test",
            "MsgSize n_iterations t_avg tps_average CPU_util",
        ),
        ("ib_write_lat -n 9 --output=latency", "RDMA_Write_Latency_Test", "avg_lat"),
        (
            "ib_atomic_bw -n 8 -l 2",
            "Atomic_FETCH_AND_ADD_Post_List_BW_Test",
            "MsgSize n_iterations BW_peak BW_average MsgRate",
        ),
        ("ib_send_bw -n 9 -b --output=bandwidth", "Send_Bidirectional_BW_Test", "bw_avg"),
        ("ib_read_bw -n 9 --output message_rate", "RDMA_Read_BW_Test", "msgRate_avg"),
    ] {
        let line = format!("{line} -d soft --local --out_json_file {}", path.display());
        let output = called(&line).succeeds();
        let text = fs::read_to_string(&path).unwrap();
        let document: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(
            [&document["test_info"]["test"], &document["test_info"]["Device"]],
            [test, "soft"]
        );
        assert!(text.lines().all(|line| line.matches(':').count() <= 1), "{text}");
        let results = text.split("\"results\"").nth(1).unwrap().lines();
        assert!(results.filter_map(|line| line.split('"').nth(1)).eq(keys.split(' ')), "{text}");
        let values: Vec<f64> =
            keys.split(' ').flat_map(|key| ngc(&text, &format!("{key}\""))).collect();
        assert_eq!(rows(&output), [values], "{output}");
        assert!(!line.contains("--output") || output.lines().count() == 1, "{output}");
    }
    let mode = std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions());
    assert_eq!(mode & 0o777, 0o600);
}
