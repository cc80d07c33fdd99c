//! The command line. The doc comments on its items are the help and the manual pages.

#[cfg(test)]
mod tests;
#[cfg(test)]
mod units;
mod verbosity;

use std::ffi::{OsStr, OsString};

use clap::{
    ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand,
    error::{ContextKind, ContextValue},
};
use pinwise::Result;

use crate::{
    bench, block, devices, doctor, fabric, log, manual, nfs, number, plan, rds, rpc, stat, transfer,
};

/// RDMA that pins only what it uses
///
/// pinwise measures and checks an RDMA fabric, and speaks Linux's NFS, RNBD and RDS from user
/// space. It drives every device that rdma-core does. Its own device, `soft`, is iWARP over TCP and
/// needs no card and no root: try `pinwise bench write-bw --local`.
///
/// Results go to standard output, and errors and progress to standard error. A SIZE is a number of
/// bytes such as 4096, 8k or 1MiB, in powers of 1024. A TIME is in seconds, or has a unit, as in
/// 100ms or 2m. The exit status is 0 on success, 2 for a command line that does not parse, and 1 for
/// any other failure.
///
/// None of these protocols authenticates or encrypts. Run servers on a network whose hosts you trust.
#[derive(Debug, Parser)]
#[command(name = "pinwise", version)]
#[command(arg = verbosity::arg().short('v'), mut_subcommands = verbosity::offer)]
pub(crate) struct Line<C: Subcommand> {
    #[command(subcommand)]
    pub command: C,
    /// The most memory to map, pin and give to queues, for commands that move data or plan to [default: half of the machine's or the cgroup's]
    #[arg(long, global = true, value_name = "SIZE", value_parser = number::size)]
    #[arg(display_order = 902)]
    pub memory: Option<u64>,
    /// How to write the log, and all else on standard error
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    #[arg(display_order = 904)]
    log_format: log::Format,
    /// Serve Prometheus's metrics over HTTP, for commands that move data. Anyone who reaches the port can read them
    #[arg(long, global = true, value_name = "[ADDR:]PORT", display_order = 905)]
    pub metrics: Option<String>,
}

pub(crate) type Cli = Line<Command>;

#[derive(Debug, Subcommand)]
enum NoCommand {}

/// The program with only the command `name`. Building every command's options takes longer than copying a
/// small file.
fn with_only(name: &OsStr) -> Option<clap::Command> {
    use clap::{Args, Command};
    let command = match name.to_str()? {
        "bench" => bench::Args::augment_args(Command::new("bench")),
        "block" => block::Args::augment_args(Command::new("block")),
        "devices" => devices::Args::augment_args(Command::new("devices")),
        "doctor" => doctor::Args::augment_args(Command::new("doctor")),
        "fabric" => fabric::Args::augment_args(Command::new("fabric")),
        "nfs" => nfs::Args::augment_args(Command::new("nfs")),
        "plan" => plan::Args::augment_args(Command::new("plan")),
        "rds" => rds::Args::augment_args(Command::new("rds")),
        "rpc" => rpc::Args::augment_args(Command::new("rpc")),
        "stat" => stat::Args::augment_args(Command::new("stat")),
        "transfer" => transfer::Args::augment_args(Command::new("transfer")),
        _ => return None,
    };
    Some(Line::<NoCommand>::command().subcommand(verbosity::offer(command)))
}

/// What follows from a command line as a whole.
#[derive(Debug)]
pub(crate) struct Invocation {
    pub log: log::Settings,
    /// Whether the command serves until a signal.
    pub is_server: bool,
    /// The names of the subcommands, such as `nfs gateway`, with none of their arguments.
    pub subcommand: String,
}

impl Invocation {
    fn of(cli: &Cli, program: &clap::Command, matches: &ArgMatches) -> Self {
        let mut command = program;
        let mut flags = Vec::new();
        let mut names = Vec::new();
        let mut level = matches;
        loop {
            flags
                .extend(command.get_arguments().filter_map(|arg| arg.get_long()).map(String::from));
            let Some((name, below)) = level.subcommand() else { break };
            command = command.find_subcommand(name).expect("the parser has found it");
            names.push(command.get_name());
            level = below;
        }
        let verbosity = verbosity::count(matches);
        let log = log::Settings { verbosity, format: cli.log_format, flags };
        let is_server = matches!(command.get_name(), "serve" | "gateway" | "echo");
        Self { log, is_server, subcommand: names.join(" ") }
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Measure bandwidth or latency, against pinwise or stock perftest
    Bench(Box<bench::Args>),
    /// List the RDMA devices, with their ports, GIDs, features and limits
    Devices(devices::Args),
    /// Check the devices and this process's limits, and say how to mend what is wrong
    Doctor(doctor::Args),
    /// Test every link between many hosts, and name the host, card or pair that is bad
    Fabric(fabric::Args),
    /// Predict the memory of a workload, and say whether it fits this machine
    Plan(plan::Args),
    /// Show the memory that a running process holds, by owner, and its traffic by peer
    Stat(stat::Args),
    /// Measure transfers of pages under leases, or serve them
    Transfer(transfer::Args),
    /// Use an NFS server without a mount, or put RDMA in front of one
    Nfs(nfs::Args),
    /// Serve disks that Linux's RNBD can map, or read and write one
    Block(block::Args),
    /// Ping, inspect and load RDS, with Linux or pinwise as the peer
    Rds(rds::Args),
    /// Serve, ping and measure RPC over RDMA
    Rpc(rpc::Args),
    /// Print a shell's completion script
    Completions(manual::CompletionsArgs),
    /// Write a manual page for every command
    Manual(manual::PagesArgs),
}

/// Where the command's name is, past the program's own options.
fn command_position(words: &[OsString]) -> Option<usize> {
    let mut at = 1;
    loop {
        at += match words.get(at)?.to_str()? {
            "--memory" | "--log-format" | "--metrics" => 2,
            word if word.starts_with('-') => 1,
            _ => return Some(at),
        };
    }
}

/// Where the options of a benchmark's test begin, if the command is one.
fn test_position(words: &[OsString]) -> Option<usize> {
    let at = command_position(words)?;
    let is_tool =
        |next: &OsString| next == "help" || next.to_str().is_some_and(bench::Tool::has_subcommand);
    (words[at] == "bench" && !words.get(at + 1).is_some_and(is_tool)).then_some(at + 1)
}

/// Whether the line is `bench help TEST` or `help bench TEST`. To the parser a test is no command.
fn asks_help_with_a_test(words: &[OsString]) -> bool {
    let Some([first, second, test]) = command_position(words).map(|at| &words[at..]) else {
        return false;
    };
    let asks = (first == "bench" && second == "help") || (first == "help" && second == "bench");
    asks && test.to_str().and_then(bench::test_called).is_some()
}

/// If the command is unknown but a group has one of its name, adds where that is.
fn suggest_group(mut usage: clap::Error, words: &[OsString]) -> clap::Error {
    let Some(ContextValue::String(name)) = usage.get(ContextKind::InvalidSubcommand) else {
        return usage;
    };
    if command_position(words).is_none_or(|at| words[at] != **name) {
        return usage;
    }
    let program = Cli::command();
    let groups = program.get_subcommands().filter(|group| group.find_subcommand(name).is_some());
    let mut lines =
        Vec::from_iter(groups.map(|group| format!("'pinwise {} {name}'", group.get_name())));
    lines.extend(bench::test_called(name).map(|test| format!("'pinwise bench {}'", test.name())));
    if !lines.is_empty() {
        let tip = format!("try {}", lines.join(" or "));
        usage.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    usage
}

impl Cli {
    /// Parses the program's name and arguments. The outer error is one of perftest's options that
    /// is refused or ambiguous. The inner one is bad usage, or the help that was asked for.
    pub(crate) fn read(
        mut words: Vec<OsString>,
    ) -> Result<Result<(Self, Invocation), clap::Error>> {
        if asks_help_with_a_test(&words) {
            // All the tests share the help of `bench`.
            words.pop();
        }
        let Some(at) = test_position(&words) else { return Ok(Self::parse_words(&words)) };
        bench::spell_out(&mut words[at..])?;
        Ok(Self::parse_words(&words).inspect_err(|usage| {
            if usage.use_stderr() {
                bench::usage_error(&words, usage);
            }
        }))
    }

    fn parse_words(words: &[OsString]) -> Result<(Self, Invocation), clap::Error> {
        // Help and errors come from the whole program.
        let narrow = words.get(1).and_then(|name| with_only(name));
        match narrow.map(|program| Self::parse_by(program, words)) {
            Some(Ok(parsed)) => Ok(parsed),
            _ => {
                Self::parse_by(Self::command(), words).map_err(|usage| suggest_group(usage, words))
            }
        }
    }

    fn parse_by(
        mut program: clap::Command,
        words: &[OsString],
    ) -> Result<(Self, Invocation), clap::Error> {
        let matches = program.try_get_matches_from_mut(words)?;
        let cli = Self::from_arg_matches(&matches).map_err(|error| error.format(&mut program))?;
        let invocation = Invocation::of(&cli, &program, &matches);
        Ok((cli, invocation))
    }
}
