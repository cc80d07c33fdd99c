//! The commands on `shm`.

use crate::harness::pinwise;

#[test]
fn it_is_listed_and_passes_its_self_test() {
    assert!(pinwise("devices").succeeds().contains("shm: iWARP"));
    assert!(pinwise("doctor --self-test -d shm --timeout 120").succeeds().contains("shm passed: "));
}

#[test]
fn benchmarks_connect_directly_and_by_address() {
    for test in ["write-bw -n 200", "read-bw -R -n 200", "send-lat -R -n 20", "atomic-lat -n 20"] {
        let table = pinwise(&format!("bench {test} -d shm --local")).succeeds();
        assert!(table.contains("shm"), "{table}");
    }
    pinwise("bench write-bw -d shm --local --crc").fails(&["CRC"]);
}

#[test]
fn a_benchmark_never_takes_it_unasked() {
    let table = pinwise("bench write-bw -n 20 --local").succeeds();
    assert!(!table.contains("shm"), "{table}");
}
