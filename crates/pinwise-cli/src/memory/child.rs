//! This program again, as a fresh process to be measured from outside.
//!
//! It takes orders on standard input and answers on standard output, a line of JSON each.

use std::{
    env,
    io::{BufRead, BufReader, Read, Write},
    process::{self, ChildStdout, Command, ExitCode, Stdio},
};

use clap::ValueEnum;
use pinwise::{Budget, Device, Error, ErrorKind, Result};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{buffers, echo, steady};
use crate::output::print;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(super) enum Role {
    Take,
    Steady,
    Server,
    Client,
}

#[derive(Serialize, Deserialize)]
struct Failure {
    message: String,
    /// A limit refused it.
    limited: bool,
}

/// The child's side: one answer.
pub(super) fn answer(value: impl Serialize) {
    print(&format!("{}\n", json!(Ok::<_, Failure>(value))));
}

/// The child's whole life.
pub(super) fn play(role: Role, device: &Device, size: usize) -> ExitCode {
    let tied = set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(|cause| Error::os("cannot tie this process's life to its parent's", cause));
    let Err(error) = tied.and_then(|()| match role {
        Role::Take => buffers::time_takes(device).map(answer),
        Role::Steady => steady::work(device),
        Role::Server => echo::serve(device, size),
        Role::Client => echo::obey(device, size),
    }) else {
        return ExitCode::SUCCESS;
    };
    let limited = matches!(error.kind(), ErrorKind::SystemLimit | ErrorKind::OverBudget);
    print(&format!(
        "{}\n",
        json!(Err::<(), _>(Failure { message: format!("{error:#}"), limited }))
    ));
    ExitCode::FAILURE
}

/// The command for a child, behind the words of `wrapper`. It has a budget as large as ours.
pub(super) fn command(wrapper: &[&str], role: Role, device: &str, size: usize) -> Result<Command> {
    let program =
        env::current_exe().map_err(|cause| Error::os("cannot find this program", cause))?;
    let mut command = Command::new(wrapper.first().map_or(program.clone(), Into::into));
    if let [_, options @ ..] = wrapper {
        command.args(options).arg(program);
    }
    let role = format!("{role:?}").to_lowercase();
    command.args(["bench", "memory", "--role", &role, "--device", device]);
    command.args([format!("--size={size}"), format!("--memory={}", Budget::process().limit())]);
    Ok(command)
}

/// A line of a child's standard output, as what it says.
pub(super) fn decode<T: DeserializeOwned>(line: &str) -> Option<Result<T>> {
    let said: Result<T, Failure> = serde_json::from_str(line).ok()?;
    Some(said.map_err(|Failure { message, limited }| {
        Error::new(if limited { ErrorKind::SystemLimit } else { ErrorKind::System }, message)
    }))
}

/// A running child, ended when dropped.
pub(super) struct Child {
    process: process::Child,
    answers: Option<BufReader<ChildStdout>>,
}

impl Child {
    pub(super) fn start(role: Role, device: &str, size: usize) -> Result<Self> {
        let mut process = command(&[], role, device, size)?
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|cause| Error::os("cannot start a second process", cause))?;
        Ok(Self { answers: process.stdout.take().map(BufReader::new), process })
    }

    pub(super) fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Its next answer. Each of its own waits has a deadline, so this one ends.
    pub(super) fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self.answers.as_mut().and_then(|answers| answers.lines().next()?.ok());
        line.and_then(|line| decode(&line)).unwrap_or_else(|| {
            let mut said = String::new();
            let _ = self.process.kill();
            let _ = self.process.stderr.take().map(|mut stderr| stderr.read_to_string(&mut said));
            Err(Error::new(
                ErrorKind::Disconnected,
                format!("the second process ended. {}", said.trim()),
            ))
        })
    }

    pub(super) fn ask<T: DeserializeOwned>(&mut self, order: impl Serialize) -> Result<T> {
        // If it has gone, what it said last tells why.
        let _ = self.process.stdin.as_mut().map(|orders| writeln!(orders, "{}", json!(order)));
        self.hear()
    }

    /// Ends it, and returns the failure that it had of its own, if any.
    pub(super) fn failure(&mut self) -> Option<Error> {
        let _ = self.process.kill();
        self.hear::<()>().err().filter(|error| error.kind() != ErrorKind::Disconnected)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
