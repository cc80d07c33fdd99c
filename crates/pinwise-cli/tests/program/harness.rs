use std::{
    fs,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_pinwise");

pub(crate) fn wait_for<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A running program, killed when dropped.
pub(crate) struct Process {
    line: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap());
        let child = command.stderr(stderr.reopen().unwrap()).spawn().unwrap();
        Self { line: format!("{command:?}"), child, stdout, stderr }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub(crate) fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until `text` has been printed, on either stream.
    pub(crate) fn wait_for(&mut self, text: &str) {
        wait_for(text, || {
            let ended = self.child.try_wait().unwrap().is_some();
            let output = self.stdout() + &self.stderr();
            assert!(!ended || output.contains(text), "{} ended with {output}", self.line);
            output.contains(text).then_some(())
        });
    }

    pub(crate) fn status(&mut self) -> Option<i32> {
        wait_for(&self.line, || self.child.try_wait().unwrap()).code()
    }

    /// Its standard output, once it has succeeded.
    pub(crate) fn succeeds(mut self) -> String {
        assert_eq!(self.status(), Some(0), "{}: {}", self.line, self.stderr());
        self.stdout()
    }

    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }

    /// Its standard error, once it has failed with all of `words`.
    pub(crate) fn fails(mut self, words: &[&str]) -> String {
        let status = self.status();
        let stderr = self.stderr();
        assert!(matches!(status, Some(1 | 2)), "{}: {status:?} {stderr}", self.line);
        for word in ["error: "].iter().chain(words) {
            assert!(stderr.contains(word), "{}: no {word:?} in {stderr}", self.line);
        }
        stderr
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(crate) fn pinwise(line: &str) -> Process {
    Process::spawn(Command::new(PROGRAM).args(line.split_whitespace()))
}

pub(crate) fn local(line: &str) -> Process {
    pinwise(&format!("bench {line} -d soft --local"))
}

/// A server that listens, and its port.
pub(crate) fn server(line: &str) -> (Process, u16) {
    let mut server = pinwise(&format!("bench {line} -d soft -p 0"));
    server.wait_for("listening on port");
    let port = wait_for("the port", || {
        server.stderr().split_once('\n')?.0.rsplit(' ').next()?.parse().ok()
    });
    (server, port)
}

pub(crate) fn client(line: &str, port: u16) -> Process {
    pinwise(&format!("bench {line} -d soft -p {port} 127.0.0.1"))
}

/// This program under another name, such as the first word of `ib_write_bw -d soft`.
pub(crate) fn called(line: &str) -> Process {
    let mut words = line.split_whitespace();
    Process::spawn(Command::new(PROGRAM).arg0(words.next().unwrap()).args(words))
}

/// The server's and the client's standard output under one of perftest's names. Both have
/// succeeded, with nothing on standard error.
pub(crate) fn both_called(line: &str) -> [String; 2] {
    let (server, port) = server_called(line);
    let client = called(&format!("{line} -d soft -p {port} 127.0.0.1"));
    let [client, server] = [client, server].map(|mut end| {
        assert_eq!((end.status(), end.stderr().as_str()), (Some(0), ""), "{line}");
        end.stdout()
    });
    [server.split_once('\n').unwrap().1.to_owned(), client]
}

pub(crate) fn server_called(line: &str) -> (Process, u16) {
    let mut server = called(&format!("{line} -d soft -p 0"));
    server.wait_for("listening on port");
    let port = server.stdout().split_whitespace().nth(3).unwrap().parse().unwrap();
    (server, port)
}

/// The numbers in each row of a table.
pub(crate) fn rows(table: &str) -> Vec<Vec<f64>> {
    let numbers = |line: &str| line.split_whitespace().map(|n| n.parse().ok()).collect();
    table.lines().filter_map(numbers).filter(|row: &Vec<f64>| !row.is_empty()).collect()
}
