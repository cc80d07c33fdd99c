//! Does what the manual tells a reader to: its blocks marked `sh run`, the tutorial, and the units.

use std::{env, fs, path::Path, process::Command};

use pinwise_docs::{Page, TUTORIAL, files, root};

use crate::harness::{PROGRAM, Process};

/// A machine with loopback alone and no RDMA device, where fixed ports are free and nothing
/// outlives the script.
const ISOLATION: [&str; 6] =
    ["--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"];

const PRELUDE: &str = r#"
set -eo pipefail
ip link set lo up
[ ! -e /sys/class/infiniband ] || mount -t tmpfs none /sys/class/infiniband
# A reader who starts a server sees it listen before typing the next line.
await() { until grep -qs listening "$1"; do kill -0 $!; sleep 0.02; done; }
set -v
"#;

pub(crate) fn isolated(script: &str, home: &Path) -> Command {
    let programs = Path::new(PROGRAM).parent().unwrap().display();
    let path = format!("{programs}:{}:/usr/sbin", env::var("PATH").unwrap());
    let mut command = Command::new("unshare");
    command.args(ISOLATION).args(["bash", "-c", &format!("{PRELUDE}{script}")]);
    command.current_dir(home).env("HOME", home).env("PATH", path);
    command
}

/// Whether `probe` succeeds. If not, the test is skipped for this `lack`, or fails if it is required.
fn can_run(probe: &mut Command, lack: &str) -> bool {
    let works = probe.output().is_ok_and(|output| output.status.success());
    if !works {
        assert!(env::var("PINWISE_REQUIRE_TESTS").as_deref() != Ok("1"), "{lack}");
        eprintln!("skipped: {lack}");
    }
    works
}

pub(crate) fn can_isolate() -> bool {
    let lack = "tests in a network of their own need `ip`, and `unshare` with user namespaces";
    can_run(&mut isolated("", Path::new("/")), lack)
}

/// A block as a script, which waits for each server that it starts. Their output goes to `LINE.log`.
fn script(block: &str) -> String {
    let mut script = String::new();
    for (number, line) in block.lines().enumerate() {
        let command = line.split(" # ").next().unwrap().trim_end();
        script += &match command.strip_suffix(" &") {
            Some(server) => format!("{server} >{number}.log &\nawait {number}.log\n"),
            None => format!("{line}\n"),
        };
    }
    script
}

#[test]
fn the_examples_for_one_machine_run() {
    if !can_isolate() {
        return;
    }
    let blocks = Page::manual().flat_map(|page| page.blocks).filter(|block| block.info == "sh run");
    let mut count = 0;
    for block in blocks {
        let home = tempfile::tempdir().unwrap();
        Process::spawn(&mut isolated(&script(&block.text), home.path())).succeeds();
        count += 1;
    }
    assert!(count >= 5, "only {count} blocks were found");
}

#[test]
fn a_reader_can_follow_the_tutorial() {
    if !can_isolate() {
        return;
    }
    let page = Page::read(TUTORIAL);
    let blocks = |info: &str| -> Vec<&str> {
        page.blocks.iter().filter(|block| block.info == info).map(|block| &*block.text).collect()
    };
    let [create, run] = blocks("sh")[..] else { panic!("the tutorial has other steps") };
    let program = blocks("rust").concat();

    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().join("hello-rdma");
    std::os::unix::fs::symlink(root(), folder.path().join("pinwise")).unwrap();
    let follow = |block: &str, folder: &Path| {
        let mut command = isolated(&format!("{}wait", script(block)), folder);
        // Cargo needs its own home. What it compiles is kept for the next run of this test.
        command.env("HOME", env::home_dir().unwrap()).env("CARGO_NET_OFFLINE", "true");
        command.env("CARGO_BUILD_BUILD_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/tutorial"));
        let output = command.env("CARGO_TARGET_DIR", "target").output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.success(), text(output.stdout), text(output.stderr))
    };
    let (created, _, errors) = follow(create, folder.path());
    assert!(created, "{errors}");

    fs::write(project.join("src/main.rs"), &program).unwrap();
    let (ran, client, errors) = follow(run, &project);
    assert!(ran && !errors.contains("src/main.rs"), "{errors}");
    let server = fs::read_to_string(project.join("1.log")).unwrap();
    assert_eq!(server + &client, blocks("text")[0]);

    // The change that the page invites.
    fs::write(project.join("src/main.rs"), program.replace("Access::WRITE", "Access::READ"))
        .unwrap();
    fs::remove_file(project.join("1.log")).unwrap();
    let (ran, _, errors) = follow(run, &project);
    assert!(!ran && errors.contains("the peer refused"), "{errors}");
}

#[test]
fn systemd_accepts_the_units() {
    let lack = "checking the units needs `systemd-analyze`";
    if !can_run(Command::new("systemd-analyze").arg("--version"), lack) {
        return;
    }
    // It wants the program to exist, so it gets copies that name this build.
    let folder = tempfile::tempdir().unwrap();
    let mut verify = Command::new("systemd-analyze");
    verify.args(["verify", "--man=no", "--recursive-errors=no"]);
    for unit in files("packaging/systemd", ".service") {
        let text = fs::read_to_string(root().join(&unit)).unwrap();
        let copy = folder.path().join(Path::new(&unit).file_name().unwrap());
        fs::write(&copy, text.replace("/usr/bin/pinwise", PROGRAM)).unwrap();
        verify.arg(copy);
    }
    let output = verify.output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !complaints.contains("pinwise-"), "{complaints}");
}
