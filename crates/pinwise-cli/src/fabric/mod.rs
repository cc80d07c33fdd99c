//! `pinwise fabric test`: decides whether this process leads, and prints the leader's report.

mod args;
mod progress;

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::Path,
    process::ExitCode,
};

use pinwise::{Error, Result};
use pinwise_bench::DEFAULT_PORT;
use pinwise_fabric::{Config, Hosts, Job, Part, hosts, output as render, rules::Report};

use self::{args::TestArgs, progress::Display};
use crate::{
    output::{self, cannot_write, remark},
    signals::{self, Signals},
};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Test the links between hosts, on every rail and in both directions, and give a verdict
    Test(Box<TestArgs>),
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let Command::Test(args) = &args.command;
    let config = args.config();
    config.plan.check()?;
    let job = Job::from_env();
    if args.names_servers() {
        if job.is_ok_and(|job| job.is_some_and(|job| job.rank > 0)) {
            let error = Error::invalid_input("with --hosts, every rank would test all of them");
            return Err(error.with_help("run it once, or leave out --hosts"));
        }
        let names = servers(args)?;
        let port = args.port.unwrap_or(DEFAULT_PORT);
        return lead(Hosts::Servers { names: &names, port }, &config, args);
    }
    let job = settled(job?, args)?;
    if job.rank == 0 {
        return lead(Hosts::Ranks(&job), &config, args);
    }
    // The verdict is rank 0's alone. A launcher that saw another rank fail would end rank 0 before that.
    let rank = format!("rank {}", job.rank);
    let part = pinwise_fabric::take_part(&job, &config).map_err(|error| error.context(&rank))?;
    if let Part::Excused(error) = part {
        remark("warning", error.context(rank));
    }
    Ok(ExitCode::SUCCESS)
}

fn servers(args: &TestArgs) -> Result<Vec<String>> {
    let file = match &args.hosts[..] {
        // As in Slurm's --nodelist.
        [path] if path.contains('/') => Some(Path::new(path)),
        _ => args.hostfile.as_deref(),
    };
    let names = match file {
        Some(path) => hosts::read(path)?,
        None => hosts::parse(&args.hosts.join(","))?,
    };
    if names.len() < 2 {
        let list = file.map_or("the list".to_owned(), |path| format!("{path:?}"));
        let found = names.first().map_or("none".to_owned(), |name| format!("only {name}"));
        let message = format!("a test needs two hosts or more, and {list} has {found}");
        let help = "name them as in --hosts 'gpu[01-16]', or a file of them with --hostfile";
        return Err(Error::invalid_input(message).with_help(help));
    }
    Ok(names)
}

/// The launcher's job, with what the options say of it.
fn settled(job: Option<Job>, args: &TestArgs) -> Result<Job> {
    let help = "start one on each host with srun or mpirun, or with RANK, WORLD_SIZE, MASTER_ADDR and \
                MASTER_PORT set; or name hosts that run `pinwise bench serve` with --hosts";
    let Some(mut job) = job else {
        return Err(Error::invalid_input("there are no hosts to test").with_help(help));
    };
    if job.size < 2 {
        return Err(Error::invalid_input("a test needs two ranks or more, and the job has one")
            .with_help(help));
    }
    match &args.leader {
        Some(host) => job.set_leader(host),
        None => job.ask_launcher(),
    }
    if let Some(port) = args.port {
        job.set_port(port);
    }
    job.name = args.name.clone().or(job.name);
    Ok(job)
}

fn lead(hosts: Hosts<'_>, config: &Config, args: &TestArgs) -> Result<ExitCode> {
    if let Some(path) = &args.plot {
        check_writable(path)?;
    }
    // The hosts wait for the leader's beats, so no reader of its log may hold it up.
    output::detach_stderr();
    let signals = Signals::watch(|| {})?;
    let outcome = pinwise_fabric::lead(hosts, config, &Display::new(&signals));
    if let Ok(report) = &outcome {
        show(report, args)?;
    }
    if let Some(signal) = signals.caught() {
        return Ok(signals::status(signal).into());
    }
    Ok(if outcome?.healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A bad path fails before the test and not after it. An earlier plot stays until there is a new one.
fn check_writable(path: &Path) -> Result<()> {
    let opened = match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) if path.exists() => File::options().append(true).open(path).map(drop),
        Err(cause) => Err(cause),
    };
    opened.map_err(|cause| cannot_write(path, cause))
}

fn show(report: &Report, args: &TestArgs) -> Result<()> {
    if args.json {
        let mut stdout = BufWriter::new(io::stdout().lock());
        let written = render::write_json(report, &mut stdout).and_then(|()| stdout.flush());
        written.unwrap_or_else(output::give_up);
    } else {
        output::print(&render::text(report));
    }
    let Some(path) = &args.plot else { return Ok(()) };
    let written = render::plot(report).and_then(|svg| fs::write(path, svg));
    written.map_err(|cause| cannot_write(path, cause))
}
