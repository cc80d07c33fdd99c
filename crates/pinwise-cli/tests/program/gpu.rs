//! `bench` and `doctor` with GPU memory: on the stand-in, or with `PINWISE_TEST_GPU=real` on the
//! machine's own GPUs.

use std::{fs, os::unix::process::CommandExt, path::Path, process::Command};

use pinwise::gpu::{Gpu, Vendor};
use pinwise_fake_cards::{Card, Release, on};
use pinwise_gpu_stand_in as stand_in;

use crate::harness::{PROGRAM, Process, local, pinwise, rows};

/// This program under the line's first word, with the stand-in as its GPUs' driver.
pub(crate) fn on_stand_in(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(PROGRAM);
    command.arg0(words.next().unwrap()).args(words).env("LD_LIBRARY_PATH", stand_in::folder());
    command
}

fn run(line: &str) -> Process {
    Process::spawn(&mut on_stand_in(&format!("{line} -d soft --local -n 20")))
}

#[test]
fn every_test_validates_its_bytes_in_a_gpus_memory() {
    for (vendor, flag) in [(Vendor::Cuda, "--use_cuda=0"), (Vendor::Rocm, "--use_rocm=0")] {
        let is_real = stand_in::wants_real_gpu();
        if is_real && let Err(error) = Gpu::open(vendor, 0) {
            stand_in::skip(error);
            continue;
        }
        let mut tests = vec![
            "ib_write_bw",
            "ib_write_bw --crc -b -q 2 --mr_per_qp",
            // More workers than `soft` has pinned buffers.
            "ib_read_bw -q 6 --threads 6",
            "ib_read_bw",
            "ib_send_bw",
            "ib_atomic_bw",
            "ib_write_lat --write_with_imm",
            "ib_read_lat",
            "ib_send_lat",
            "ib_atomic_lat",
        ];
        tests.extend((vendor == Vendor::Rocm).then_some("ib_write_lat"));
        for test in tests {
            let line = format!("{test} {flag} -d soft --local -n 20 --data_validation");
            let mut command = on_stand_in(&line);
            if is_real {
                command.env_remove("LD_LIBRARY_PATH");
            }
            let table = Process::spawn(&mut command).succeeds();
            assert!(table.contains(" GPU memory by   : staging\n"), "{table}");
            assert!(!table.contains("Max inline data : 2"), "{table}");
            assert_eq!(rows(&table).len(), 1, "{table}");
        }
    }
}

#[test]
fn the_gpu_is_chosen_and_reported_as_in_perftest() {
    let report = run("pinwise bench read-bw --use_cuda=0 --use_cuda_bus_id=FB:00.0 --json").json();
    assert_eq!(report["gpu"]["ordinal"], 1);
    assert_eq!(report["gpu"]["bus_id"], "0000:fb:00.0");
    assert_eq!(report["gpu"]["path"], "staging");

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.json");
    for (flag, lines, keys) in [
        (
            "--use_cuda=1",
            ["CUDA device 0: PCIe address is FA:00\n", "\nPicking device No. 1\n"],
            ["\"cuda_device\": 1,", "\"Use_ROCm_memory\": \"OFF\""],
        ),
        (
            "--use_rocm=1",
            ["Using ROCm Device with ID: 1, Name: Stand-in", " Use ROCm memory : ON\n"],
            ["\"Use_MUSA_memory\": \"OFF\"", "\"Use_ROCm_memory\": \"ON\""],
        ),
    ] {
        let table = run(&format!("ib_write_bw {flag} --out_json_file={}", file.display()));
        let table = table.succeeds();
        assert!(lines.iter().all(|line| table.contains(line)), "{table}");
        let json = fs::read_to_string(&file).unwrap();
        assert!(keys.iter().all(|key| json.contains(key)), "{json}");
    }
}

#[test]
fn a_dma_buf_that_is_asked_for_must_be_exported() {
    for flags in ["--use_cuda=0 --use_cuda_dmabuf", "--use_rocm=0 --use_rocm_dmabuf"] {
        let mut command = on_stand_in(&format!("ib_send_bw {flags} -d soft --local -n 20"));
        Process::spawn(&mut command).succeeds();
        command.env("STAND_IN_NO_DMA_BUF", "1");
        Process::spawn(&mut command).fails(&["cannot export a dma-buf"]);
    }
}

#[test]
fn what_cannot_work_on_a_gpu_is_refused() {
    for (line, words) in [
        ("write-lat --use_cuda=0", "only with --write_with_imm"),
        ("send-lat --use_cuda=0 -I 16", "cannot be combined with -I"),
        ("write-bw --use_cuda=0 --use_rocm=0", "only one place"),
        ("write-bw --use_rocm=0 --use_hugepages", "only one place"),
        ("write-bw --use_cuda=0 --odp", "--odp"),
        ("write-bw --use_cuda_dmabuf", "needs --use_cuda"),
        ("write-bw --use_cuda=0 --use_rocm_dmabuf", "needs --use_rocm"),
        ("write-bw --use_cuda=2", "there is no CUDA GPU 2"),
        ("write-bw --use_cuda_bus_id=01:00.0", "no CUDA GPU at 0000:01:00.0"),
    ] {
        run(&format!("pinwise bench {line}")).fails(&[words]);
    }
}

#[test]
fn a_machine_without_a_gpu_says_what_it_lacks() {
    if ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"].iter().any(|node| Path::new(node).exists()) {
        return stand_in::skip("this machine has a GPU");
    }
    local("write-bw --use_cuda=0").fails(&["CUDA"]);
    local("write-bw --use_rocm=0").fails(&["ROCm", "rocminfo"]);
    let mut doctor = pinwise("doctor -d soft --watch 0s");
    doctor.status();
    assert!(!doctor.stdout().contains("cuda:"), "{}", doctor.stdout());
}

#[test]
fn doctor_tries_each_gpu() {
    let mut doctor = Process::spawn(&mut on_stand_in("pinwise doctor -d soft --json"));
    doctor.status();
    let report: serde_json::Value = serde_json::from_str(&doctor.stdout()).unwrap();
    let findings = report["findings"].as_array().unwrap().iter();
    let staged = findings.filter(|it| it["check"] == "staging" && it["level"] == "ok");
    let subjects: Vec<_> = staged.map(|it| it["subject"].as_str().unwrap()).collect();
    assert_eq!(subjects, ["cuda:0", "cuda:1", "rocm:0", "rocm:1"]);
}

#[test]
fn doctor_says_in_which_ways_a_card_reaches_a_gpu() {
    on(Card::Mlx5, Release::System, |_| {
        for (setting, expected) in [
            ("STAND_IN_PEER_MEMORY", ["ok", "ok"]),
            ("STAND_IN_NOTHING", ["ok", "note"]),
            ("STAND_IN_NO_DMA_BUF", ["warning", "warning"]),
        ] {
            let mut doctor = on_stand_in("pinwise doctor --watch 0s --json");
            let report = Process::spawn(doctor.env(setting, "1")).json();
            let levels = ["dma_buf", "peer_memory"].map(|check| {
                let mut findings = report["findings"].as_array().unwrap().iter();
                let found = findings.find(|it| it["subject"] == "cuda:0" && it["check"] == check);
                found.unwrap()["level"].as_str().unwrap()
            });
            assert_eq!(levels, expected, "{report:#}");
        }
    });
}
