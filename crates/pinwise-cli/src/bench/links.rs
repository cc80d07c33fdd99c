//! `pinwise bench links`, which makes symbolic links with perftest's names, and
//! `run_perftest_loopback`, which is one of those names.

use std::{
    ffi::{OsStr, OsString},
    fs,
    os::unix::{fs::symlink, process::ExitStatusExt},
    path::PathBuf,
    process::{Child, Command, ExitCode},
    thread,
    time::Duration,
};

use pinwise::{Error, Result};
use pinwise_bench::Test;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::run::local;
use crate::{
    number,
    output::{print, remark},
    process::this_program,
};

pub(super) const LOOPBACK: &str = "run_perftest_loopback";
/// How long the server has to start listening, as a stock client tries only once.
const HEAD_START: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Where to put them; it is made if need be
    dir: PathBuf,
    /// Replace files that have those names
    #[arg(long)]
    force: bool,
}

/// The name of perftest's program for this test.
pub(super) fn program_name(test: Test) -> String {
    format!("ib_{}", test.name().replace('-', "_"))
}

pub(crate) fn run(Args { dir, force }: &Args) -> Result<()> {
    let program = this_program()?;
    let names = Test::all().map(program_name).chain([LOOPBACK.to_owned()]);
    let links: Vec<PathBuf> = names.map(|name| dir.join(name)).collect();
    let is_ours = |link: &PathBuf| fs::canonicalize(link).is_ok_and(|target| target == program);
    let in_the_way = |link: &PathBuf| link.symlink_metadata().is_ok() && !is_ours(link);
    if let Some(link) = links.iter().find(|link| !force && in_the_way(link)) {
        let message = format!("{link:?} exists, and is not a link to {program:?}");
        return Err(Error::invalid_input(message)
            .with_help("choose a folder that comes earlier in PATH, or give --force"));
    }
    fs::create_dir_all(dir)
        .map_err(|cause| Error::os(format_args!("cannot make {dir:?}"), cause))?;
    for link in &links {
        let failed = |cause| Error::os(format_args!("cannot make {link:?}"), cause);
        if in_the_way(link) {
            fs::remove_file(link).map_err(failed)?;
        }
        if !is_ours(link) {
            symlink(&program, link).map_err(failed)?;
        }
    }
    for link in links.iter() {
        print(&format!("{} -> {}\n", link.display(), program.display()));
    }
    Ok(())
}

/// Moves this process to `cores`, where its next child then runs too.
fn move_to(cores: &OsStr) -> Result<()> {
    let attempt = format!("cannot run on the cores {cores:?}");
    let invalid = |why| Error::invalid_input(format!("{attempt}: {why}"));
    let mut set = CpuSet::new();
    for core in number::list(&cores.to_string_lossy()).map_err(invalid)?.0 {
        if core >= CpuSet::MAX_CPU as u64 {
            return Err(invalid(format!("there is no core {core}")));
        }
        set.set(core as usize);
    }
    sched_setaffinity(None, &set).map_err(|cause| Error::os(&attempt, cause))
}

fn both_ends(
    server_cores: &OsStr,
    client_cores: &OsStr,
    program: &OsStr,
    rest: &[OsString],
) -> Result<u8> {
    let failed = |cause| Error::os(format_args!("cannot run {program:?}"), cause);
    let start = |cores, host: Option<&str>| -> Result<Child> {
        move_to(cores)?;
        Command::new(program).args(rest).args(host).spawn().map_err(failed)
    };
    // Both lists are tried before anything starts.
    move_to(client_cores)?;
    let server = start(server_cores, None)?;
    thread::sleep(HEAD_START);
    let status =
        start(client_cores, Some("localhost")).and_then(|mut it| it.wait().map_err(failed));
    let succeeded = status.as_ref().is_ok_and(|status| status.success());
    local::reap(server, local::grace(succeeded));
    status.map(|status| status.code().or(status.signal().map(|n| 128 + n)).unwrap_or(1) as u8)
}

/// `run_perftest_loopback`: runs a command as the server and then as its client, whose status it
/// takes.
pub(super) fn loopback(words: &[OsString]) -> ExitCode {
    let [server, client, program, rest @ ..] = words else {
        print(&format!("Usage: {LOOPBACK} SERVER_CORES CLIENT_CORES COMMAND...\n"));
        return ExitCode::from(3);
    };
    both_ends(server, client, program, rest).map(ExitCode::from).unwrap_or_else(|error| {
        remark("error", error);
        ExitCode::FAILURE
    })
}
