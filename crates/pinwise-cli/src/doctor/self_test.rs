//! The parent of `doctor --self-test`. It opens no device: it starts a child for each step, and
//! gathers what they answer into the report.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use pinwise::{Device, Error, Result};

use super::{
    child::{Answer, DESCRIBE, Plan, patience},
    isolate,
    redact::Redactor,
    report::{CaseReport, DeviceReport, Outcome, Report},
};
use crate::process::this_program;

/// After this many cases have run out of time, the rest on that device would only do the same.
const MAX_TIMEOUTS: usize = 3;
/// How much of a failure's text, and of what its process printed, goes into the report.
const MAX_CHARACTERS: usize = 600;
const DEVICES: &str = "/sys/class/infiniband";

/// Tests `device`, or else every card. `soft` is tested only by name.
pub(super) fn run(device: Option<&str>, timeout: Duration) -> Result<Report> {
    let tester = Tester { timeout, redactor: Redactor::for_this_host() };
    let names = device.map_or_else(cards, |name| vec![name.into()]);
    let devices = names.iter().map(|name| tester.test(name)).collect::<Result<_>>()?;
    Ok(Report::new(devices))
}

/// Every card that the kernel shows, so that one which rdma-core cannot drive is a failure.
fn cards() -> Vec<String> {
    let entries = fs::read_dir(DEVICES).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|e| e.file_name().to_string_lossy().into()).collect();
    names.sort_by_cached_key(|name| (name.len(), name.clone()));
    names
}

/// The kernel's driver of a card, with its version if it has one apart from the kernel's.
fn driver(card: &str) -> Option<String> {
    let link = format!("{DEVICES}/{card}/device/driver");
    let name = fs::read_link(&link).ok()?.file_name()?.to_string_lossy().into_owned();
    let version = fs::read_to_string(format!("{link}/module/version")).unwrap_or_default();
    Some(format!("{name} {version}").trim().into())
}

struct Tester {
    timeout: Duration,
    redactor: Redactor,
}

impl Tester {
    fn test(&self, name: &str) -> Result<DeviceReport> {
        let mut report = DeviceReport {
            name: name.into(),
            result: Outcome::Failed,
            reason: None,
            driver: (name != Device::SOFT).then(|| driver(name)).flatten(),
            description: None,
            cases: Vec::new(),
        };
        let plan = match self.step(name, DESCRIBE)? {
            Answer::Described(description, plan) => {
                report.description = Some(*description);
                plan
            }
            Answer::Failed(cause) => Plan::Broken(cause),
            Answer::Passed | Answer::Skipped(_) => unreachable!("only a case answers so"),
        };
        match plan {
            Plan::Broken(cause) => report.reason = Some(self.redactor.apply(&cause)),
            Plan::Unusable(reason) => {
                report.result = Outcome::Skipped;
                report.reason = Some(self.redactor.apply(&reason));
            }
            Plan::Cases => {
                report.cases = self.run_cases(name)?;
                if report.cases.iter().all(|case| case.result != Outcome::Failed) {
                    report.result = Outcome::Passed;
                }
            }
        }
        Ok(report)
    }

    fn run_cases(&self, device: &str) -> Result<Vec<CaseReport>> {
        let mut reports = Vec::new();
        let mut timeouts = 0;
        for name in pinwise_suite::short().map(|short| short.case.name()) {
            let start = Instant::now();
            let answer = if timeouts < MAX_TIMEOUTS {
                self.step(device, name)?
            } else {
                Answer::Skipped(format!("{MAX_TIMEOUTS} cases have run out of time"))
            };
            let (result, reason) = match answer {
                Answer::Passed => (Outcome::Passed, None),
                Answer::Skipped(reason) => (Outcome::Skipped, Some(reason)),
                Answer::Failed(cause) => {
                    timeouts += usize::from(start.elapsed() >= patience(self.timeout));
                    (Outcome::Failed, Some(cause))
                }
                Answer::Described(..) => unreachable!("a case describes nothing"),
            };
            reports.push(CaseReport { name, result, reason });
        }
        Ok(reports)
    }

    /// Runs a child. However that fails, the answer says so in words that are fit to publish.
    fn step(&self, device: &str, step: &str) -> Result<Answer> {
        let mut command = Command::new(this_program()?);
        command.args(["doctor", "--self-test", "--step", step]).arg(format!("--device={device}"));
        command.arg(format!("--timeout={:.9}", self.timeout.as_secs_f64()));
        let ending = isolate::run(command, self.timeout)
            .map_err(|cause| Error::os("cannot run a process of the self-test", cause))?;
        let mut cause = match ending.answer {
            Ok(Answer::Failed(cause)) | Err(cause) => self.excerpt(&cause),
            Ok(answer) => return Ok(answer),
        };
        if !ending.printed.is_empty() {
            cause += &format!("\nit printed: {}", self.excerpt(&ending.printed));
        }
        Ok(Answer::Failed(cause))
    }

    /// Redacts first, as half an address would not be recognised.
    fn excerpt(&self, text: &str) -> String {
        let text = self.redactor.apply(text);
        match text.char_indices().nth(MAX_CHARACTERS) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text,
        }
    }
}
