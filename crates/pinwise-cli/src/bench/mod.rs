//! `pinwise bench`, and the same tests under perftest's names.

mod args;
mod console;
mod flags;
mod json;
mod links;
mod local;
mod names;
pub(crate) mod perftest;
mod perftest_json;
mod plot;
mod progress;
mod rows;
mod summary;
mod table;

use std::{ffi::OsString, net::SocketAddr, process::ExitCode};

use args::Flags;
pub(crate) use args::{Args, Tool};
use clap::{Args as _, Command};
use console::{Console, Persona};
use pinwise::{Device, Error, Result};
use pinwise_bench::{Bench, DEFAULT_PORT, Settings, Test};

use crate::{address, signals::Signals};

fn command() -> Command {
    Args::augment_args(Command::new("bench"))
}

/// `bench` with each test as a command beside the tools. The generators of completions cannot offer one
/// word that is either a value or a command.
pub(crate) fn for_completion(bench: Command) -> Command {
    let about = bench.get_about().cloned().unwrap_or_default();
    let test = |test: Test| Flags::augment_args(Command::new(test.name()));
    (Command::new("bench").about(about).disable_help_subcommand(true))
        .subcommands(Test::all().map(test))
        .subcommands(bench.get_subcommands())
}

/// Spells out the abbreviated options among the words after `bench`.
pub(crate) fn spell_out(words: &mut [OsString]) -> Result<()> {
    names::spell_out(words, command()).inspect_err(|error| json::refusal(words, error))
}

/// Keeps the promise of `--json` for a command line that does not parse.
pub(crate) fn note_usage_error(words: &[OsString], error: &clap::Error) {
    let text = error.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    json::refusal(words, &Error::invalid_input(cause));
}

/// The addresses of `host`, whose own port must agree with `-p`.
fn resolve(host: &str, port: Option<u16>) -> Result<Vec<SocketAddr>> {
    let addresses = address::resolve_all(host, port.unwrap_or(DEFAULT_PORT))?;
    match port {
        Some(port) if addresses.iter().any(|address| address.port() != port) => {
            let message = format!("{host:?} and -p {port} name different ports");
            Err(Error::invalid_input(message))
        }
        _ => Ok(addresses),
    }
}

/// Runs this end of a test, and returns the signal that cut it short.
fn measure(
    test: Test,
    flags: &Flags,
    open: impl FnOnce(Option<&str>) -> Result<Device>,
    console: &mut Console<'_>,
) -> Result<Option<u8>> {
    let options = flags.options(test)?;
    let port = flags.connection.port;
    let settings = Settings::new(test, &options)?;
    let endless = options.endless;
    let unplaced = settings.cores.is_empty() && settings.numa_node.is_none();
    let apart = unplaced && settings.threads == 1;
    let bench = Bench::new(open(flags.connection.device.as_deref())?, settings)?;
    let monitor = bench.monitor();
    let stopped = monitor.clone();
    let signals = Signals::watch(move || stopped.stop())?;
    if console.is_child() {
        bench.serve(Some(bench.own_address()?), port.unwrap_or(0), &mut local::Announcer)?;
        return Ok(None);
    }
    console.prepare(monitor.clone())?;
    match &flags.host {
        Some(host) => bench.connect(&resolve(host, port)?, console),
        None if flags.local => {
            local::with_server(apart, &monitor, |at| bench.connect(&[at], console))
        }
        None => bench.serve(None, port.unwrap_or(DEFAULT_PORT), console),
    }?;
    // A signal is the one way for an endless run to end well.
    Ok(signals.caught().filter(|_| !(endless && console.began())))
}

/// Runs this end of a test and shows all that it measured, however it ends.
fn run_and_show(
    test: Test,
    flags: &Flags,
    open: impl FnOnce(Option<&str>) -> Result<Device>,
    console: &mut Console<'_>,
) -> Result<ExitCode> {
    let outcome = measure(test, flags, open, console);
    let signal = outcome.as_ref().ok().copied().flatten();
    console.finish(outcome.map(drop), signal.is_some())?;
    Ok(signal.map_or(ExitCode::SUCCESS, |signal| ExitCode::from(128 + signal)))
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let test = match &args.tool {
        Some(Tool::Links(args)) => return links::run(args).map(|()| ExitCode::SUCCESS),
        Some(Tool::Memory(args)) => return crate::memory::run(args),
        None => args.test.expect("the parser demands a test or a tool"),
    };
    crate::stat::answer();
    let console = &mut Console::new(test, &args.flags, Persona::Pinwise)?;
    run_and_show(test, &args.flags, crate::devices::open, console)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_spelt_in_the_usual_ways() {
        let first = |host, port| resolve(host, port).map(|all| all[0].to_string()).ok();
        assert_eq!(first("127.0.0.1\r", None).unwrap(), "127.0.0.1:18515");
        for (host, port) in [("::1", Some(9)), ("[::1]", Some(9)), ("[::1]:9", None)] {
            assert_eq!(first(host, port).unwrap(), "[::1]:9");
        }
        assert_eq!(first("127.0.0.1:9", Some(10)), None);
    }
}
