//! `-v`, which every command takes unless perftest or rds-tools have given that letter a meaning.
//!
//! A global option of clap's would clash there. So each command gets an option of its own, and their counts
//! are added.

use std::iter::successors;

use clap::{Arg, ArgAction, ArgMatches, Command};

const ID: &str = "verbosity";

pub(super) fn arg() -> Arg {
    Arg::new(ID)
        .long("verbose")
        .action(ArgAction::Count)
        .display_order(903)
        .help("Log connections too; twice, also retries and pools. RUST_LOG chooses by module")
}

/// Adds the option to a command and to all below it.
pub(super) fn offer(command: Command) -> Command {
    let command = command.mut_subcommands(offer);
    if command.get_arguments().any(|arg| arg.get_long() == Some("verbose")) {
        return command;
    }
    // In perftest it is --mac_fwd, which is refused by name.
    let is_perftests = command.get_arguments().any(|arg| arg.get_long() == Some("ib-dev"));
    let is_taken = is_perftests || command.get_arguments().any(|arg| arg.get_short() == Some('v'));
    command.arg(arg().short((!is_taken).then_some('v')))
}

pub(super) fn count(matches: &ArgMatches) -> u8 {
    let levels = successors(Some(matches), |level| Some(level.subcommand()?.1));
    let counts = levels.filter_map(|level| level.try_get_one::<u8>(ID).ok()?);
    counts.fold(0, |sum, &count| sum.saturating_add(count))
}
