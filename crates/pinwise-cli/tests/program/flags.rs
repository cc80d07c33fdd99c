//! Every flag of perftest 6.06 to 6.29 is refused by name, or has an effect that a test observes.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::Value;

use crate::{
    gpu::on_stand_in,
    harness::{Process, called, local, pinwise},
};

const REFUSED: &str = "mcg MGID connectionless dont_xchg_versions hop_limit \
    source_mac dest_mac dest_ip source_ip dest_port source_port ethertype server client mac_fwd \
    use_rss remote_mac local_mac remote_ip local_ip remote_port local_port tcp typical_pkt_size \
    raw_ipv6 promiscuous sniffer raw_mcast flows flows_burst reply_every vlan_en vlan_pcp \
    use_cuda_pcie_mapping use_data_direct cuda_mem_type use_musa \
    use_musa_bus_id use_musa_dmabuf use_musa_pcie_mapping use_neuron \
    use_neuron_dmabuf use_hl use_mlu use_mlu_dmabuf use_opencl opencl_platform_id use_ib_dm_dmabuf \
    gpu_touch no_lock use-null-mr aes_xts encrypt_on_tx sig_before aes_block_size kek_path \
    credentials_path data_enc_keys_number data_enc_key_app_path log_dci_streams \
    log_active_dci_streams use_ooo congest_type no_enhanced_reorder unsolicited_write tph_mem \
    cpu_id ph sig_offload inline_recv";

/// How a flag's effect is seen.
enum Proof {
    /// This test with this value of the flag makes this part of the JSON so, and without it not.
    Json(&'static str, &'static str, &'static str, fn(&Value) -> bool),
    /// The same flag makes the run fail with these words, as `soft` cannot do what it asks.
    Demands(&'static str, &'static str, &'static str),
    /// The test in this file, whose text has these words, observes it.
    In(&'static str, &'static str),
}

use Proof::{Demands, In, Json};

const HERE: &str = "crates/pinwise-cli/tests/program";
const LIBRARY: &str = "crates/pinwise-bench/tests";
const LAB: &str = "lab";

/// Where the JSON only shows that a flag reached the settings, a second proof is of what it does.
#[rustfmt::skip]
const HONOURED: &[(&str, &[Proof])] = &[
    ("help", &[In(HERE, "\"-h\"")]),
    ("version", &[In(HERE, "\"-V\"")]),
    ("ib-dev", &[Demands("write-bw", "mlx9_9", "mlx9_9")]),
    ("ib-port", &[Demands("write-bw", "2", "port 2"), In(LIBRARY, ".device_port")]),
    ("dualport", &[Demands("write-bw", "", "port 2"), In(LIBRARY, ".dual_port"), In(HERE, "write-bw -O")]),
    ("report-per-port", &[Demands("write-bw -O", "", "needs -O and -D"), In(HERE, "-D 1 --report-per-port")]),
    ("port", &[In(HERE, "write-bw -p {port}")]),
    ("gid-index", &[Demands("write-bw", "999", "GID 999"), In(LAB, "-m 512 -x 1")]),
    ("connection", &[Demands("send-bw", "ud", "UD"), In(LAB, "-c UD"), In(LAB, "-c UC")]),
    ("mtu", &[Json("write-bw", "1k", "/mtu", |v| v == 1024)]),
    ("size", &[Json("write-bw", "8KB", "/results/0/size", |v| v == 8192)]),
    ("all", &[Json("read-lat", "", "/results/22/size", |v| v == 8 << 20)]),
    ("iters", &[Json("read-lat", "7", "/results/0/iterations", |v| v == 7)]),
    ("duration", &[In(HERE, "a_timed_run_reports_the_window")]),
    ("margin", &[Demands("read-lat -D 2", "1", "twice -f 1"), In(HERE, "-D 3 -f 1")]),
    ("run_infinitely", &[In(HERE, "--run -D 1")]),
    ("qp", &[Json("write-bw", "3", "/results/0/iterations", |v| v == 60)]),
    ("bidirectional", &[Json("write-bw", "", "/results/0/directions", Value::is_object)]),
    ("reversed", &[Json("read-lat", "", "/results/0", Value::is_null)]),
    ("inline_size", &[Json("send-lat", "16", "/inline", |v| v == 16), Demands("read-lat", "16", "does not take -I")]),
    ("outs", &[Json("read-bw", "2", "/outstanding_reads", |v| v == 2)]),
    ("noPeak", &[Json("read-bw", "", "/results/0/peak_bytes_per_second", Value::is_null)]),
    ("disable_pcie_relaxed", &[Json("write-bw", "", "/relaxed_ordering", |v| v == false), In(LAB, "--disable_pcie_relaxed")]),
    ("tx-depth", &[Json("write-bw -Q 1 --cqe_poll 99", "1", "/settings/tx_depth", |v| v == 1), In(HERE, "-t 7 -Q 5"), In(HERE, "shape_the_queues")]),
    ("rx-depth", &[Json("send-bw", "4", "/settings/rx_depth", |v| v == 4), In(HERE, "shape_the_queues")]),
    ("cq-mod", &[Json("write-bw", "4", "/settings/signal_every", |v| v == 4), In(HERE, "shape_the_queues")]),
    ("post_list", &[Demands("write-bw", "3", "not a multiple of -l 3"), In(LIBRARY, ".post_list"), In(LAB, "-l 4")]),
    ("recv_post_list", &[Json("send-bw", "4", "/settings/receive_list", |v| v == 4), In(LIBRARY, ".receive_list")]),
    ("rdma_cm", &[Json("write-bw", "", "/settings/connection_manager", |v| v == true), In(LAB, "-n 20 -R")]),
    ("comm_rdma_cm", &[Json("write-bw", "", "/settings/managed_control", |v| v == true), In(LAB, "-n 20 -z")]),
    ("perform_warm_up", &[Json("write-bw", "", "/settings/warm_up", |v| v == true), In(LIBRARY, ".warm_up")]),
    ("use-srq", &[Json("send-bw", "", "/settings/shared_receives", |v| v == true), In(LIBRARY, ".shared_receives")]),
    ("atomic_type", &[Json("atomic-bw", "CMP_AND_SWAP", "/settings/compare_swap", |v| v == true), In(LIBRARY, ".compare_swap")]),
    ("write_with_imm", &[Json("write-bw", "", "/settings/immediate", |v| v == true), In(LIBRARY, ".write_immediate")]),
    ("send_with_imm", &[Json("send-bw", "", "/settings/immediate", |v| v == true), In(LIBRARY, ".send_immediate")]),
    ("events", &[Json("send-lat", "", "/settings/events", |v| v == true), In(LIBRARY, ".events")]),
    ("vector", &[Demands("send-lat -e", "999", "lower -X")]),
    ("cqe_poll", &[Json("write-bw", "2", "/settings/poll_batch", |v| v == 2), In(LIBRARY, ".poll_batch")]),
    ("disable_dynamic_polling", &[Json("write-bw", "", "/settings/poll_batch", |v| v == 16), In(LIBRARY, ".poll_batch")]),
    ("use_old_post_send", &[Demands("write-bw", "", "--use_old_post_send")]),
    ("odp", &[Json("write-bw", "", "/settings/on_demand", |v| v == true), In(LIBRARY, ".on_demand"), In(LAB, "--odp")]),
    ("sl", &[In(LAB, "-S 3")]),
    ("tos", &[Json("write-bw -R", "32", "/settings/tos", |v| v == 32), In(LAB, "-T 72")]),
    ("tclass", &[Json("write-bw", "64", "/settings/tos", |v| v == 64), In(LAB, "--tclass 104")]),
    ("qp-timeout", &[In(LAB, "-u 18")]),
    ("retry_count", &[In(LAB, "--retry_count 5")]),
    ("pkey_index", &[Demands("write-bw", "1", "no partition key"), In(LIBRARY, ".pkey_index"), In(LAB, "--pkey_index 9")]),
    ("flow_label", &[In(LAB, "--flow_label 77")]),
    ("ipv6", &[In(LAB, "--ipv6 ")]),
    ("ipv6-addr", &[In(HERE, "--ipv6-addr")]),
    ("bind_source_ip", &[In(HERE, "--bind_source_ip 127.0.0.2")]),
    ("force-link", &[In(LAB, "--force-link")]),
    ("dlid", &[In(LAB, "--dlid 9")]),
    ("rate_limit", &[Json("write-bw", "2.5", "/settings/pace/limit", |v| v == 2.5), In(LIBRARY, ".rate_limit")]),
    ("rate_units", &[Json("write-bw --rate_limit 1000", "p", "/settings/pace/unit", |v| v == "messages"), In(LIBRARY, ".rate_unit")]),
    ("rate_limit_type", &[Demands("write-bw --rate_limit 1", "HW", "only in software"), Demands("write-bw --rate_limit 1", "PP", "only in software"), In(HERE, "--rate_limit_type SW")]),
    ("burst_size", &[Json("write-bw --rate_limit 1", "2", "/settings/pace/burst", |v| v == 2), In(LIBRARY, ".burst")]),
    ("latency_gap", &[Json("read-lat", "9", "/settings/latency_gap_us", |v| v == 9), In(LIBRARY, ".latency_gap")]),
    ("wait_destroy", &[In(HERE, "--wait_destroy 1")]),
    ("pin_cores", &[Demands("write-bw", "1000-1001", "1000"), In(HERE, "--pin_cores {core}")]),
    ("numa_node", &[Demands("write-bw", "999", "999"), In(LAB, "--numa_node 1")]),
    ("disable_numa", &[Json("write-bw", "", "/settings/follow_device", |v| v == false), Demands("write-bw --numa_node 0", "", "--disable_numa")]),
    ("use_hugepages", &[In(LAB, "--use_hugepages")]),
    ("mr_per_qp", &[In(HERE, "(\"--mr_per_qp\", 5)")]),
    ("mmap", &[Demands("write-bw", "/dev/null/buffers", "/dev/null/buffers"), In(LIBRARY, ".map_file")]),
    ("mmap-offset", &[Demands("write-bw", "4k", "needs --mmap"), In(LIBRARY, ".map_offset")]),
    ("payload_file_path", &[Demands("write-bw", "/dev/null/words", "/dev/null/words"), In(LIBRARY, ".payload_file")]),
    ("data_validation", &[In(HERE, "data validation failed")]),
    ("data_validation_debug", &[Json("read-bw --data_validation", "", "/notes/0", Value::is_string)]),
    ("report-counters", &[Demands("write-bw", "counters/none", "counters/none"), In(LAB, "-W ")]),
    ("use_cuda", &[In(HERE, "--use_cuda=1")]),
    ("use_cuda_bus_id", &[In(HERE, "--use_cuda_bus_id=FB:00.0")]),
    ("use_cuda_dmabuf", &[In(HERE, "--use_cuda=0 --use_cuda_dmabuf")]),
    ("use_rocm", &[In(HERE, "--use_rocm=1")]),
    ("use_rocm_dmabuf", &[In(HERE, "--use_rocm=0 --use_rocm_dmabuf")]),
    ("report_gbits", &[In(HERE, "\"--report_gbit\"")]),
    ("output", &[In(HERE, "--output=latency")]),
    ("out_json", &[In(HERE, "perftest_out.json")]),
    ("out_json_file", &[In(HERE, "--out_json_file=")]),
    ("report-cycles", &[In(HERE, "-C --json")]),
    ("report-histogrm", &[In(HERE, "-U -H")]),
    ("report-unsorted", &[In(HERE, "-U -H")]),
    ("report-both", &[In(HERE, "-b --report-both")]),
    ("cpu_util", &[In(HERE, "tps_average CPU_util")]),
    ("limit_bw", &[In(HERE, "-w 1e9")]),
    ("limit_msgrate", &[In(HERE, "-y 1e9")]),
];

/// pinwise's own flags, and the one of perftest's that does nothing.
const OTHERS: &str =
    "local json plot threads crc short-parameter-record device report-histogram CPU-freq";

/// The text of every file under `path`, but for this one.
fn text_under(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| text_under(&entry.unwrap().path())).collect(),
        Err(_) if path.ends_with(file!()) => String::new(),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap()).into(),
    }
}

fn prove(flag: &str, proof: &Proof) {
    let run = |test, option: &str| local(&format!("{test} -n 20 {option}"));
    match *proof {
        Json(test, value, pointer, holds) => {
            for (option, expected) in [(format!("--{flag} {value}"), true), (String::new(), false)]
            {
                let document = run(test, &format!("--json {option}")).json();
                let found = document.pointer(pointer).unwrap_or(&Value::Null);
                assert_eq!(holds(found), expected, "{test} {option}: {pointer} is {found}");
            }
        }
        Demands(test, value, words) => {
            pinwise(&format!("bench {test} -d soft --local --{flag} {value}")).fails(&[words]);
        }
        In(folder, words) => {
            let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
            let observed = text_under(&root.join(folder)).contains(words);
            assert!(observed, "no test in {folder} observes --{flag}");
        }
    }
}

#[test]
fn every_honoured_flag_has_an_effect() {
    for (flag, proofs) in HONOURED {
        for proof in proofs.iter() {
            prove(flag, proof);
        }
    }
}

#[test]
fn every_other_flag_is_refused_by_name() {
    for flag in REFUSED.split_whitespace() {
        local(&format!("send-bw --{flag}")).fails(&[&format!("--{flag} is refused: ")]);
    }
    for option in ["-g", "-Fg", "--aes_xts", "--use_musa=0", "--use_ooo"] {
        let mut process = called(&format!("ib_send_bw -d soft --local {option}"));
        assert_eq!(process.status(), Some(1));
        process.fails(&[" is refused: "]);
    }
    for short in "gMLBEJjKkYZPv".chars() {
        local(&format!("send-bw -{short}")).fails(&[&format!("-{short}, --"), "is refused: "]);
    }
    for service in ["XRC", "DC", "SRD"] {
        local(&format!("send-bw -c {service}")).fails(&[service, "refused"]);
    }
}

#[test]
fn the_help_names_no_flag_that_the_table_lacks() {
    let mut process = Process::spawn(&mut on_stand_in("ib_write_bw -h"));
    process.status();
    let help = process.stdout();
    let words = help.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c));
    let named: BTreeSet<_> = words.filter_map(|word| word.strip_prefix("--")).collect();
    let listed = HONOURED.iter().map(|(flag, _)| *flag).chain(OTHERS.split_whitespace());
    let aliases = ["device", "report-histogrm"];
    assert_eq!(named, listed.filter(|flag| !aliases.contains(flag)).collect());
    assert!(help.contains("Does nothing"), "{help}");
}
