//! The manual pages and the completion scripts.

use std::{fs, process::Command};

use crate::harness::{Process, pinwise};

/// The names under "Commands:" in a command's help.
fn commands_of(line: &str) -> Vec<String> {
    let help = pinwise(&format!("{line} -h")).succeeds();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names =
        listed.take_while(|line| !line.is_empty()).filter_map(|line| line[2..].split_once(' '));
    names.map(|(name, _)| name.to_owned()).filter(|name| !["", "help"].contains(&&**name)).collect()
}

#[test]
fn every_command_has_a_page() {
    let folder = tempfile::tempdir().unwrap();
    let pages = folder.path().join("share/man1");
    pinwise(&format!("manual {}", pages.display())).succeeds();
    let read = |name: &str| fs::read_to_string(pages.join(format!("{name}.1"))).expect(name);
    for command in commands_of("") {
        assert!(read("pinwise").contains(&format!("pinwise\\-{command}(1)")), "{command}");
        assert!(read(&format!("pinwise-{command}")).contains(".SH OPTIONS"));
        for below in commands_of(&command) {
            assert!(read(&format!("pinwise-{command}-{below}")).contains(".SH OPTIONS"));
        }
    }
    assert!(read("pinwise-bench").contains("\\-\\-use_hugepages"));
    assert!(read("pinwise-bench-memory").contains("The exit status is 1 if a row fails to run"));
    pinwise(&format!("manual {}/pinwise.1", pages.display())).fails(&["cannot write manual pages"]);
}

#[test]
fn bash_completes_commands_tests_and_options() {
    let script = pinwise("completions bash").succeeds();
    let complete = |words: &str| {
        let call = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _pinwise pinwise "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("{script}\nCOMP_WORDS=(pinwise {words})\n{call}")).unwrap();
        Process::spawn(Command::new("bash").arg(file.path())).succeeds()
    };
    assert_eq!(complete("doc"), "doctor\n");
    assert_eq!(complete("bench wr"), "write-bw write-lat\n");
    assert_eq!(complete("bench write-bw --use_h"), "--use_hugepages\n");
    assert_eq!(complete("bench --use_h"), "--use_hugepages\n");
    for words in ["bench --ver", "bench read-lat --ver"] {
        assert_eq!(complete(words), "--verbose --version\n");
    }
    assert_eq!(complete("bench l"), "links\n");
    assert_eq!(complete("bench memory ste"), "steady\n");
    assert_eq!(complete("nfs gateway --pri"), "--privileged-port\n");
}

#[test]
fn help_is_a_command_of_every_group() {
    for group in commands_of("") {
        for command in commands_of(&group) {
            let help = pinwise(&format!("{group} help {command}")).succeeds();
            assert!(help.contains(&format!("Usage: pinwise {group} {command}")), "{help}");
        }
    }
    for line in ["bench help", "bench help write-bw", "help bench read-lat"] {
        assert!(pinwise(line).succeeds().contains("--use_hugepages"), "{line}");
    }
}

#[test]
fn a_command_without_its_group_is_pointed_to_it() {
    for (line, tip) in [
        ("write-bw --local", "try 'pinwise bench write-bw'"),
        ("-v ib_read_lat", "try 'pinwise bench read-lat'"),
        ("get a b", "try 'pinwise nfs get' or 'pinwise block get'"),
    ] {
        let mut process = pinwise(line);
        assert_eq!(process.status(), Some(2));
        assert!(process.stderr().contains(tip), "{}", process.stderr());
    }
}
