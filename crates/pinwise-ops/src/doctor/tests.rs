use std::fs;

use pinwise::ErrorKind;
use tempfile::TempDir;

use super::*;

const CARD: &str = "sys/class/infiniband/mlx5_0";

struct Tree(TempDir);

impl Tree {
    fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn healthy() -> Self {
        let tree = Self::empty();
        tree.write("proc/sys/vm/max_map_count", "65530");
        tree.write("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "64");
        tree.write("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "60");
        tree.card(&[
            ("device/current_link_width", "16"),
            ("device/max_link_width", "16"),
            ("device/current_link_speed", "16.0 GT/s PCIe"),
            ("device/max_link_speed", "16.0 GT/s PCIe"),
            ("ports/1/state", "4: ACTIVE"),
            ("ports/1/phys_state", "5: LinkUp"),
            ("ports/1/rate", "200 Gb/sec (4X HDR)"),
            ("ports/1/link_layer", "Ethernet"),
            ("ports/1/gids/0", "fe80:0000:0000:0000:0202:c9ff:fe00:0001"),
            ("ports/1/gid_attrs/types/0", "IB/RoCE v1"),
            ("ports/1/gids/3", "0000:0000:0000:0000:0000:ffff:c000:0207"),
            ("ports/1/gid_attrs/types/3", "RoCE v2"),
            ("ports/1/gids/4", "0000:0000:0000:0000:0000:0000:0000:0000"),
            ("ports/1/counters/symbol_error", "0"),
            ("ports/1/counters/port_rcv_data", "123456"),
            ("ports/1/hw_counters/out_of_buffer", "0"),
        ]);
        tree
    }

    fn write(&self, path: &str, text: &str) {
        let file = self.0.path().join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{text}\n")).unwrap();
    }

    fn card(&self, files: &[(&str, &str)]) -> &Self {
        for (path, text) in files {
            self.write(&format!("{CARD}/{path}"), text);
        }
        self
    }

    fn machine(&self) -> Machine<'static> {
        let limits = Limits { locked: None, memory: 64 << 30, descriptors: Some(65536) };
        Machine {
            root: Node::new(self.0.path()),
            limits,
            trial: &|_| Ok(()),
            connection_manager: &|| Ok(()),
            pause: &|| {},
        }
    }

    fn report(&self) -> Report {
        self.machine().examine(None)
    }
}

/// The report's one finding that is not ok has this level and these words.
#[track_caller]
fn assert_finds(report: &Report, level: Level, message: &str, remedy: &str) {
    let found: Vec<_> = report.findings.iter().filter(|f| f.level != Level::Ok).collect();
    let [finding] = found[..] else { panic!("{report}") };
    assert_eq!(finding.level, level, "{report}");
    assert!(finding.message.contains(message), "{report}");
    assert!(finding.remedy.as_ref().unwrap().contains(remedy), "{report}");
}

#[test]
fn a_healthy_card_has_nothing_to_mend() {
    let report = Tree::healthy().report();
    assert!(report.findings.iter().all(|finding| finding.level == Level::Ok), "{report}");
    assert_eq!(report.usable_devices, ["mlx5_0"]);
    for words in ["x16 at 16 GT/s, or 252 Gb/s", "2 in the table; index 3 is 192.0.2.7", "60 of 64"]
    {
        assert!(report.to_string().contains(words), "{report}");
    }
}

#[test]
fn only_roce_is_asked_for_a_routable_gid() {
    for other in [("node_type", "4: RNIC"), ("ports/1/link_layer", "Unknown")] {
        let report = Tree::healthy().card(&[("ports/1/gids/3", "::"), other]).report();
        assert!(report.findings.iter().all(|finding| finding.level == Level::Ok), "{report}");
    }
}

#[test]
fn a_narrow_or_slow_pcie_link_warns_and_stays_usable() {
    let report = Tree::healthy().card(&[("device/current_link_width", "4")]).report();
    assert_finds(
        &report,
        Level::Warning,
        "x4 at 16 GT/s, or 63 Gb/s, where the card can do x16",
        "16 lanes",
    );
    assert!(report.usable);
    let report = Tree::healthy().card(&[("device/current_link_speed", "2.5 GT/s PCIe")]).report();
    assert_finds(&report, Level::Warning, "x16 at 2.5 GT/s, or 32 Gb/s", "generation");
    let report = Tree::healthy().card(&[("ports/1/rate", "400 Gb/sec (4X NDR)")]).report();
    assert_finds(&report, Level::Note, "its port's 400 Gb/s", "bus");
    let function = [("device/current_link_width", "0"), ("device/current_link_speed", "Unknown")];
    assert!(Tree::healthy().card(&function).report().findings.iter().all(|f| f.check != "pcie"));
}

#[test]
fn a_port_that_is_not_active_is_not_usable() {
    for (layer, state, physical, message, remedy) in [
        ("Ethernet", "1: DOWN", "3: Disabled", "down", "ip link set"),
        ("InfiniBand", "1: DOWN", "2: Polling", "Polling", "cable"),
        ("InfiniBand", "1: DOWN", "3: Disabled", "Disabled", "ibportstate"),
        ("InfiniBand", "2: INIT", "5: LinkUp", "init", "opensm"),
    ] {
        let port = [
            ("ports/1/link_layer", layer),
            ("ports/1/state", state),
            ("ports/1/phys_state", physical),
        ];
        let report = Tree::healthy().card(&port).report();
        assert_finds(&report, Level::Failure, message, remedy);
        assert!(!report.usable);
    }
}

#[test]
fn a_dead_port_beside_a_good_one_is_in_the_summary() {
    let report = Tree::healthy().card(&[("ports/2/state", "1: DOWN")]).report();
    assert!(report.usable && !report.healthy);
    assert_eq!(report.failed, ["mlx5_0/2"]);
    assert!(report.to_string().ends_with("usable: mlx5_0\nFAILED: mlx5_0/2 (port)\n"), "{report}");
}

#[test]
fn a_warning_spoils_the_health_and_a_note_does_not() {
    let report = Tree::healthy().card(&[("device/current_link_width", "4")]).report();
    assert!(!report.healthy && report.failed.is_empty());
    assert_eq!(report.warned, ["mlx5_0"]);
    assert!(report.to_string().ends_with("warnings: mlx5_0 (pcie)\n"), "{report}");
    let report = Tree::healthy().card(&[("ports/1/counters/symbol_error", "7")]).report();
    assert!(report.healthy && report.to_string().ends_with("usable: mlx5_0\n"), "{report}");
}

#[test]
fn no_card_is_usable_without_the_connection_manager() {
    let connection_manager =
        &|| Err(Error::new(ErrorKind::DriverMissing, "no rdma_cm").with_help("load it"));
    let tree = Tree::healthy();
    let report = Machine { connection_manager, ..tree.machine() }.examine(None);
    assert_finds(&report, Level::Failure, "no rdma_cm", "load it");
    assert!(!report.usable && report.usable_devices.is_empty());
}

#[test]
fn one_lane_is_a_fault_only_on_infiniband() {
    let tree = Tree::healthy();
    let report = tree.card(&[("ports/1/rate", "25 Gb/sec (1X EDR)")]).report();
    assert!(report.findings.iter().all(|finding| finding.level == Level::Ok), "{report}");
    let report = tree.card(&[("ports/1/link_layer", "InfiniBand")]).report();
    assert_finds(&report, Level::Warning, "one lane", "cable");
}

#[test]
fn roce_needs_an_address() {
    let tree = Tree::healthy();
    let report = tree.card(&[("ports/1/gids/3", "::")]).report();
    assert_finds(&report, Level::Warning, "none is RoCE v2", "ip address add");
    let report = tree.card(&[("ports/1/gids/0", "fe80::")]).report();
    assert_finds(&report, Level::Failure, "empty", "ip address add");
    assert!(!report.usable);
}

#[test]
fn rising_errors_are_told_from_old_ones() {
    let tree = Tree::healthy();
    tree.card(&[("ports/1/counters/symbol_error", "7")]);
    assert_finds(&tree.report(), Level::Note, "not rising: symbol_error 7", "--watch");
    let pause = &|| {
        tree.card(&[
            ("ports/1/counters/symbol_error", "19"),
            ("ports/1/counters/port_rcv_data", "999999"),
        ]);
    };
    let report = Machine { pause, ..tree.machine() }.examine(None);
    assert_finds(&report, Level::Warning, "rising: symbol_error by 12 to 19", "cable");
    let pause = &|| {
        tree.card(&[
            ("ports/1/counters/symbol_error", "0"),
            ("ports/1/hw_counters/out_of_buffer", "3"),
        ]);
    };
    let report = Machine { pause, ..tree.machine() }.examine(None);
    assert_finds(&report, Level::Warning, "out_of_buffer by 3", "posted receives");
}

#[test]
fn deferred_acknowledgements_are_no_errors() {
    let tree = Tree::healthy();
    let report = tree.card(&[("ports/1/hw_counters/ack_deferred", "9")]).report();
    let errors = report.findings.iter().filter(|finding| finding.check == "errors");
    assert_eq!(Vec::from_iter(errors.map(|finding| finding.level)), [Level::Ok]);
}

#[test]
fn a_card_that_fails_its_trial_is_not_usable() {
    let trial = &|name: &str| match name {
        "soft" => Ok(()),
        _ => Err(Error::new(ErrorKind::DriverMissing, "no \x1b[2Jdriver").with_help("install it")),
    };

    let tree = Tree::healthy();
    let report = Machine { trial, ..tree.machine() }.examine(None);
    assert_finds(&report, Level::Failure, "driver", "install it");
    assert!(!report.usable && !report.to_string().contains('\x1b'));
}

#[test]
fn only_the_named_device_counts_and_soft_never_does() {
    let tree = Tree::healthy();
    tree.write("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN");
    let usable = |name| tree.machine().examine(name).usable;
    assert_eq!(
        [None, Some("mlx5_0"), Some("mlx5_1"), Some("soft")].map(usable),
        [true, true, false, false]
    );
}

#[test]
fn a_card_without_its_driver_is_told_from_no_card() {
    let tree = Tree::empty();
    assert!(tree.report().to_string().contains("rdma link add"));
    tree.write("sys/bus/pci/devices/0000:3b:00.0/class", "0x020700");
    let report = tree.report();
    assert!(!report.usable && report.to_string().contains("card at PCI 0000:3b:00.0"));
}

#[test]
fn tight_limits_come_with_their_remedies() {
    let tree = Tree::healthy();
    let with = |locked, descriptors| {
        let limits = Limits { locked, memory: 64 << 30, descriptors };
        Machine { limits, ..tree.machine() }.examine(None)
    };
    assert_finds(&with(Some(8 << 20), None), Level::Warning, "8 MiB", "ulimit -l");
    assert_finds(&with(Some(32 << 30), Some(1024)), Level::Note, "1024", "ulimit -n");
    tree.write("proc/sys/vm/max_map_count", "3000");
    assert_finds(&tree.report(), Level::Warning, "1000 queue pairs", "vm.max_map_count");
    let tree = Tree::healthy();
    tree.write("sys/kernel/mm/hugepages/hugepages-2048kB/resv_hugepages", "60");
    assert_finds(&tree.report(), Level::Note, "0 of 64 free", "echo 128");
}
