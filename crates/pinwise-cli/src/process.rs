//! What the commands that start this program again have in common.

use std::{env, os::unix::process::CommandExt, path::PathBuf, process::Command};

use pinwise::{Error, Result};
use rustix::{
    process::{Pid, Signal, set_parent_process_death_signal},
    thread::{CpuSet, sched_setaffinity},
};

pub(crate) fn this_program() -> Result<PathBuf> {
    env::current_exe().map_err(|cause| Error::os("cannot find this program", cause))
}

/// Makes sure that an environment variable has this value, by starting the program over if need be.
/// To set it in place would not be safe once there are threads.
pub(crate) fn restart_with(name: &str, value: &str) -> Result<()> {
    if env::var_os(name).is_some_and(|present| present == value) {
        return Ok(());
    }
    let mut words = env::args_os();
    let mut again = Command::new(this_program()?);
    again.arg0(words.next().unwrap_or_default()).args(words).env(name, value);
    Err(Error::os(format_args!("cannot start again with {name}={value}"), again.exec()))
}

/// Has the kernel kill this process when its parent ends, however that ends.
pub(crate) fn end_with_parent() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(|cause| Error::os("cannot tie this process's life to its parent's", cause))
}

/// Moves a process, or with `None` the calling thread, to one core. A refusal is no error: the
/// scheduler still keeps two busy processes apart, and figures are only noisier.
pub(crate) fn try_pin(process: Option<Pid>, core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    let _ = sched_setaffinity(process, &only);
}
