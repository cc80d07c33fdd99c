//! One step of the self-test, in a process of its own: describing the device, or running one case.
//! Only these processes load a vendor's library, so the parent outlives whatever that does.

use std::{fs, panic, path::Path, process, time::Duration};

use pinwise::{ErrorKind, Result};
use pinwise_suite::{Subject, open, short};
use serde::{Deserialize, Serialize};

use super::{isolate, report::Description};
use crate::{devices, process::end_with_parent};

/// The step that describes the device. Every other step is the name of a case.
pub(super) const DESCRIBE: &str = "describe";

/// What a step tells the parent.
#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Answer {
    Described(Box<Description>, Plan),
    Passed,
    Skipped(String),
    Failed(String),
}

/// What can be run on a device that opens.
#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Plan {
    /// The short list.
    Cases,
    /// Nothing, as it is not set up for use.
    Unusable(String),
    /// Nothing, as it does not answer queries.
    Broken(String),
}

/// The longest wait of a case. It leaves the case time to say what it waited for.
pub(super) fn patience(timeout: Duration) -> Duration {
    timeout / 2
}

pub(super) fn run(device: &str, step: &str, timeout: Duration) -> ! {
    // The answer leaves before any destructor runs, as those may hang on a device that has failed.
    panic::set_hook(Box::new(|panic| {
        let text = panic.payload_as_str().unwrap_or("a panic");
        let text = text.trim_start_matches("called `Result::unwrap()` on an `Err` value: ");
        // The whole path could hold the name of whoever built the program.
        let place = panic.location().map(|at| {
            let file = at.file().rsplit('/').next().unwrap_or_default();
            format!(" ({file}:{})", at.line())
        });
        finish(&Answer::Failed(format!("{text}{}", place.unwrap_or_default())));
    }));
    let answer = end_with_parent().and_then(|()| match step {
        DESCRIBE => describe(device, timeout),
        case => run_case(device, case, timeout),
    });
    finish(&answer.unwrap_or_else(|error| Answer::Failed(format!("{error:#}"))))
}

fn finish(answer: &Answer) -> ! {
    process::exit(isolate::answer(answer).is_err().into())
}

fn run_case(device: &str, name: &str, timeout: Duration) -> Result<Answer> {
    let Some(short) = short().find(|short| short.case.name() == name) else {
        return Ok(Answer::Failed(format!("there is no case named {name:?}")));
    };
    Subject::find(open(device)?, patience(timeout))?.install();
    if let Some(reason) = short.obstacle() {
        return Ok(Answer::Skipped(reason));
    }
    short.case.run();
    Ok(Answer::Passed)
}

fn describe(name: &str, timeout: Duration) -> Result<Answer> {
    let device = open(name)?;
    let info = device.info();
    let limits = devices::limits(device.capabilities());
    let mut description = Description {
        rdma_core: rdma_core_version(),
        firmware: Some(info.firmware.clone()).filter(|version| !version.is_empty()),
        vendor_id: info.vendor_id,
        part_id: info.part_id,
        transport: info.transport.to_string(),
        features: devices::features(device.capabilities()),
        limits: limits.into_iter().map(|(name, most)| (name.into(), most)).collect(),
        port: None,
    };
    let plan = match Subject::find(device.clone(), patience(timeout)) {
        Ok(subject) => {
            let port = device.port(subject.port)?;
            description.port = Some(super::report::Port {
                number: port.number,
                link: port.link.to_string(),
                mtu: port.mtu.bytes(),
                megabits_per_second: port.megabits_per_second,
                connects_directly: subject.address().is_none(),
            });
            Plan::Cases
        }
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Unreachable) => {
            Plan::Unusable(format!("{error:#}"))
        }
        Err(error) => Plan::Broken(format!("{error:#}")),
    };
    Ok(Answer::Described(description.into(), plan))
}

/// The release of the libibverbs that is loaded. No call gives it, but the file's name does:
/// `libibverbs.so.1.14.44.0` is of 44.0.
fn rdma_core_version() -> Option<String> {
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let file = Path::new(line).file_name()?.to_str()?;
        let (_interface, release) = file.strip_prefix("libibverbs.so.1.")?.split_once('.')?;
        Some(release.into())
    })
}
