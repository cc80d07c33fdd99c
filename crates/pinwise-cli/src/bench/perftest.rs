//! This program under perftest's names, with perftest's exit codes.

use std::{ffi::OsString, path::Path, process::ExitCode};

use clap::{Args as _, Command, FromArgMatches, error::ErrorKind as Usage};
use pinwise::{Budget, Cards, Device, Error, ErrorKind, Result};
use pinwise_bench::{Kind, Observer, Test, Verb};

use super::{
    args::{self, Flags},
    help,
    links::{self, program_name},
    print::{Console, Persona, json},
    run::run_and_show,
};
use crate::output::{print, remark};

/// The version whose handshake and output these are.
const VERSION: &str = "6.06";

/// Opens the device that `-d` names, or else every card: a host whose card has vanished must fail.
fn open_card(name: Option<&str>) -> Result<Cards> {
    let cards = super::run::cards(name)?;
    match cards.best()? {
        device if name.is_none() && device.name() == Device::SOFT => {
            Err(Error::new(ErrorKind::NotFound, "this machine has no RDMA device")
                .with_help("check the card and its driver, or give -d soft to run in software"))
        }
        _ => Ok(cards),
    }
}

/// The flags, and notes of what was overlooked. With `None`, the help, the version or an error has
/// been printed.
fn parse(test: Test, words: &[OsString]) -> Option<(Flags, Vec<String>)> {
    let command = Flags::augment_args(Command::new("Version:")).version(VERSION);
    let refused = |error: &Error| {
        json::refusal(words, error);
        remark("error", error);
    };
    let (plain, mut notes) =
        args::read_like_perftest(words, command.clone()).inspect_err(refused).ok()?;
    let parsed = command.clone().try_get_matches_from(plain);
    let explain = |error: &clap::Error| match error.kind() {
        Usage::DisplayHelp => print(&help::text(test, command)),
        Usage::DisplayVersion => print(&error.to_string()),
        _ => {
            json::usage_error(words, error);
            remark("error", error.to_string().trim_start_matches("error: ").trim_end());
        }
    };
    let mut flags =
        parsed.and_then(|all| Flags::from_arg_matches(&all)).inspect_err(explain).ok()?;
    flags.like_perftest = true;
    notes.extend(flags.overlook(test));
    Some((flags, notes))
}

fn run(test: Test, words: &[OsString]) -> ExitCode {
    let Some((flags, notes)) = parse(test, words) else { return ExitCode::FAILURE };
    // Scripts take anything on standard error for a failure, so there is a log only on request.
    if std::env::var_os("RUST_LOG").is_some() && !super::is_local_server() {
        crate::log::start(Default::default());
    }
    // A warning that `pinwise stat` cannot read this process would pass for a failure.
    let _ = pinwise_ops::stat::serve(Budget::process());
    let mut no_device = false;
    let mut console = Console::new(test, &flags, Persona::Perftest);
    for note in &notes {
        console.note(note);
    }
    let open = |name: Option<&str>| open_card(name).inspect_err(|_| no_device = true);
    let outcome = run_and_show(test, &flags, open, &mut console);
    outcome.unwrap_or_else(|error| {
        remark("error", error);
        ExitCode::from(failure_status(test, no_device, console.began()))
    })
}

/// The status with which perftest's own program ends after the same failure.
fn failure_status(test: Test, no_device: bool, began: bool) -> u8 {
    match (test.verb, test.kind) {
        (Verb::Read | Verb::Atomic, Kind::Bandwidth) if no_device => 7,
        (Verb::Atomic, Kind::Latency) if began => 17,
        _ => 1,
    }
}

/// Runs as the perftest program that this one is called by, whatever suffix its name has.
pub(crate) fn stand_in(words: &[OsString]) -> Option<ExitCode> {
    let name = Path::new(words.first()?).file_name()?.to_string_lossy();
    if name.starts_with(links::LOOPBACK) {
        return Some(links::loopback(&words[1..]));
    }
    Test::all().find(|&test| name.starts_with(&program_name(test))).map(|test| run(test, words))
}
