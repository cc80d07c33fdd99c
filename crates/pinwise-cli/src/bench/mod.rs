//! `pinwise bench`, and the same tests under perftest's names.
//!
//! The parts depend one way. `args` parses a test's options. `print` shows results in the forms
//! that those ask for. `run` runs the test and feeds `print`. The entry points use all three: they
//! are this module, `perftest`, `links` and `serve`.

mod args;
mod help;
mod links;
pub(crate) mod perftest;
mod print;
mod run;
mod serve;

use std::{ffi::OsString, process::ExitCode};

use args::Flags;
use clap::{
    ArgGroup, Args as _, Command,
    builder::{PossibleValuesParser, TypedValueParser},
};
use pinwise::Result;
use pinwise_bench::Test;
pub(crate) use print::json::usage_error;
use print::{Console, Persona, json};
pub(crate) use run::is_local_server;
use run::run_and_show;

fn test_name() -> impl TypedValueParser<Value = Test> {
    PossibleValuesParser::new(Test::all().map(Test::name)).try_map(|name| name.parse::<Test>())
}

#[derive(Debug, clap::Args)]
#[command(
    version,
    args_conflicts_with_subcommands = true,
    override_usage = "pinwise bench <TEST> [OPTIONS] [HOST]\n       pinwise bench <COMMAND>",
    after_long_help = "Start a test with no HOST on one machine, and then with that machine as HOST \
                       on another. Give both ends the same options, or run `pinwise bench serve` as \
                       the server. They are perftest's, and a long one may be cut to any prefix that is unambiguous there."
)]
pub(crate) struct Args {
    #[command(subcommand)]
    tool: Option<Tool>,
    /// What to measure
    #[arg(required = true, value_parser = test_name(), ignore_case = true)]
    test: Option<Test>,
    #[command(flatten)]
    flags: Flags,
}

// These take none of perftest's options.
#[derive(Debug, clap::Subcommand)]
pub(crate) enum Tool {
    /// Stay up, and run whatever tests clients ask for, several at once
    Serve(serve::Args),
    /// Make links by which this program stands in for perftest's
    Links(links::Args),
    /// Measure what the memory manager costs, in time and in bytes
    Memory(crate::memory::Args),
}

/// The test that `word` names, as `bench` or perftest does.
pub(crate) fn test_called(word: &str) -> Option<Test> {
    let is_called =
        |test: &Test| word.eq_ignore_ascii_case(test.name()) || word == links::program_name(*test);
    Test::all().find(is_called)
}

fn command() -> Command {
    Args::augment_args(Command::new("bench"))
}

/// `bench` with each test as a command beside the tools. The generators of completions cannot offer one
/// word that is either a value or a command.
pub(crate) fn for_completion(bench: Command) -> Command {
    let about = bench.get_about().cloned().unwrap_or_default();
    let options = || bench.get_arguments().filter(|arg| !arg.is_positional());
    let with_options = |name| Command::new(name).version(env!("CARGO_PKG_VERSION")).args(options());
    let host = || bench.get_positionals().filter(|arg| arg.get_id() != "test");
    let test = |test: Test| with_options(test.name()).args(host());
    // A host would compete with the commands. An empty group keeps its name for the options that exclude it.
    (with_options("bench").about(about).group(ArgGroup::new("host")))
        .subcommands(Test::all().map(test))
        .subcommands(bench.get_subcommands())
}

/// Spells out the abbreviated options among the words after `bench`.
pub(crate) fn spell_out(words: &mut [OsString]) -> Result<()> {
    args::spell_out(words, command()).inspect_err(|error| json::refusal(words, error))
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let test = match &args.tool {
        Some(Tool::Serve(args)) => return serve::run(args),
        Some(Tool::Links(args)) => return links::run(args).map(|()| ExitCode::SUCCESS),
        Some(Tool::Memory(args)) => return crate::memory::run(args),
        None => args.test.expect("the parser demands a test or a tool"),
    };
    crate::output::detach_stderr();
    crate::stat::answer();
    let console = &mut Console::new(test, &args.flags, Persona::Pinwise);
    run_and_show(test, &args.flags, run::cards, console)
}
