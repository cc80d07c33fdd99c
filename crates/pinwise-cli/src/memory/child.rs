//! This program again, as a fresh process to be measured from outside.
//!
//! It takes orders on standard input and answers on standard output, a line of JSON each.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{self, ChildStdout, Command, Stdio},
};

use clap::ValueEnum;
use pinwise::{Budget, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::{output::print, process::this_program};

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

/// The child's side: the failure that ends it.
pub(super) fn fail(error: &Error) {
    let limited = matches!(error.kind(), ErrorKind::SystemLimit | ErrorKind::OverBudget);
    let failure = Failure { message: format!("{error:#}"), limited };
    print(&format!("{}\n", json!(Err::<(), _>(failure))));
}

/// The command for a child, behind the words of `wrapper`. It has a budget as large as ours.
pub(super) fn command(wrapper: &[&str], role: Role, device: &str, size: usize) -> Result<Command> {
    let program = this_program()?;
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
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self.answers.as_mut().and_then(|answers| answers.lines().next()?.ok());
        line.and_then(|line| decode(&line)).unwrap_or_else(|| {
            let mut said = String::new();
            let _ = self.process.kill();
            if let Some(mut stderr) = self.process.stderr.take() {
                let _ = stderr.read_to_string(&mut said);
            }
            Err(Error::new(
                ErrorKind::Disconnected,
                format!("the second process ended. {}", said.trim()),
            ))
        })
    }

    pub(super) fn ask<T: DeserializeOwned>(&mut self, order: impl Serialize) -> Result<T> {
        // If it has gone, what it said last tells why.
        if let Some(orders) = &mut self.process.stdin {
            let _ = writeln!(orders, "{}", json!(order));
        }
        self.receive()
    }

    /// Ends it, and returns the failure that it had of its own, if any.
    pub(super) fn failure(&mut self) -> Option<Error> {
        let _ = self.process.kill();
        self.receive::<()>().err().filter(|error| error.kind() != ErrorKind::Disconnected)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
