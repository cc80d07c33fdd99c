//! Holds every option that takes a size or a time to the same spellings.

use std::time::Duration;

use clap::{Arg, Command, CommandFactory};

use super::Cli;

/// Every argument that takes a value, after its command's name and its own.
fn arguments(command: &Command) -> Vec<(String, Arg)> {
    let own = command.get_arguments().filter(|arg| arg.get_action().takes_values());
    let name = |arg: &Arg| format!("{} {arg}", command.get_bin_name().unwrap_or("pinwise"));
    let own = own.map(|arg| (name(arg), arg.clone()));
    own.chain(command.get_subcommands().flat_map(arguments)).collect()
}

/// The bytes or the seconds that `arg` makes of `text`.
fn value(arg: &Arg, text: &str) -> Option<f64> {
    let alone = Arg::new("it").value_parser(arg.get_value_parser().clone());
    let matches = Command::new("").arg(alone).try_get_matches_from(["", "--", text]).ok()?;
    if let Ok(time) = matches.try_get_one::<Duration>("it") {
        return time.map(Duration::as_secs_f64);
    }
    if let Ok(bytes) = matches.try_get_one::<usize>("it") {
        return bytes.map(|&bytes| bytes as f64);
    }
    matches.try_get_one::<u64>("it").ok()?.map(|&number| number as f64)
}

/// Checks the arguments whose value has one of `value_names`, or whose own name ends in one of `words`.
fn check(value_names: &[&str], words: &[&str], spellings: &[(&str, Option<f64>)]) -> usize {
    let mut program = Cli::command();
    program.build();
    let mut checked = 0;
    let mut wrong = Vec::new();
    for (name, arg) in arguments(&program) {
        let value_name = arg.get_value_names().map_or("", |names| names[0].as_str());
        let is_named = words.iter().any(|word| arg.get_id().as_str().ends_with(word));
        if !value_names.contains(&value_name) && (!is_named || value_name == "N") {
            continue;
        }
        checked += 1;
        for &(text, expected) in spellings {
            let found = value(&arg, text);
            if found != expected {
                wrong.push(format!("{name} reads {text:?} as {found:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    checked
}

#[test]
fn every_size_takes_units_and_fractions() {
    let bytes = Some(f64::from(3 << 29));
    let spellings = [
        ("1610612736", bytes),
        ("1.5G", bytes),
        ("1.5GiB", bytes),
        ("1536m", bytes),
        ("1.5", None),
        ("1,5G", None),
        ("1x", None),
    ];
    assert!(check(&["SIZE", "BYTES"], &["size", "bytes", "buffer"], &spellings) > 30);
}

#[test]
fn every_time_takes_units() {
    let minute = Some(60.0);
    let spellings = [
        ("60", minute),
        ("60s", minute),
        ("1m", minute),
        ("1min", minute),
        ("60000ms", minute),
        ("1.5m", Some(90.0)),
        ("1m30s", Some(90.0)),
        ("1x", None),
        ("-1", None),
    ];
    assert!(check(&["TIME", "SECONDS"], &["timeout", "duration", "interval"], &spellings) > 20);
}
