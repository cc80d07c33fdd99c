//! Whether this machine is fit for RDMA, and the remedy for whatever is not.

mod counters;
mod gpu;
mod host;
mod link;
mod sysfs;
#[cfg(test)]
mod tests;
mod trial;

use std::{fmt, thread, time::Duration};

use pinwise::{ByteSize, Device, Error, Result};
use pinwise_base::text::{columns, printable};
use serde::Serialize;

pub use self::counters::ErrorCounters;
use self::{counters::Sample, host::Limits, sysfs::Node};

/// The PCI address of an InfiniBand or Mellanox card of this machine, even if it has no RDMA device.
pub fn card_on_pci() -> Option<String> {
    host::card_on_pci(&Node::new("/"))
}

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Level {
    /// As it should be.
    Ok,
    /// It matters only to some uses.
    Note,
    /// RDMA works, but is slower or more limited than it could be.
    Warning,
    /// The device or port cannot be used.
    Failure,
}

/// The result of one check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub level: Level,
    /// A device, a port as `mlx5_0/1`, a GPU as `cuda:0`, `process` or `machine`.
    pub subject: String,
    /// Which check it was, such as `pcie` or `locked_memory`.
    pub check: &'static str,
    /// What was found.
    pub message: String,
    /// What to do. Every finding but an [`Ok`](Level::Ok) has one.
    pub remedy: Option<String>,
}

/// What [`examine`] found. It prints as a table.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether there is a usable device other than `soft`.
    pub usable: bool,
    /// Those devices. Each has an active port with an address, and this process could open it, register
    /// memory, make a queue pair and use the connection manager.
    pub usable_devices: Vec<String>,
    /// Whether a device is usable, and no finding is a failure or a warning.
    pub healthy: bool,
    /// The subjects that have a failure, such as a dead port beside a good one.
    pub failed: Vec<String>,
    /// The subjects that have a warning.
    pub warned: Vec<String>,
    /// Every check's result.
    pub findings: Vec<Finding>,
}

/// Where one check of one subject leaves its findings.
struct Check<'a> {
    findings: &'a mut Vec<Finding>,
    subject: &'a str,
    name: &'static str,
}

impl Check<'_> {
    fn ok(&mut self, message: impl Into<String>) {
        self.push(Level::Ok, message.into(), None);
    }

    fn found(&mut self, level: Level, message: impl Into<String>, remedy: impl Into<String>) {
        self.push(level, message.into(), Some(remedy.into()));
    }

    fn failed(&mut self, error: &Error) {
        let remedy = error.help().unwrap_or("look for the driver's complaint in `dmesg`");
        self.found(Level::Failure, error.to_string(), remedy);
    }

    fn push(&mut self, level: Level, message: String, remedy: Option<String>) {
        let subject = self.subject.into();
        let check = self.name;
        self.findings.push(Finding { level, subject, check, message, remedy });
    }
}

impl Report {
    fn check<'a>(&'a mut self, subject: &'a str, name: &'static str) -> Check<'a> {
        Check { findings: &mut self.findings, subject, name }
    }

    /// The subjects that have a finding of this level, each once.
    fn subjects(&self, level: Level) -> Vec<String> {
        let mut subjects = Vec::new();
        for finding in self.findings.iter().filter(|finding| finding.level == level) {
            if !subjects.contains(&finding.subject) {
                subjects.push(finding.subject.clone());
            }
        }
        subjects
    }

    /// Brings the verdict up to date with the findings.
    fn sum_up(&mut self) {
        self.usable = !self.usable_devices.is_empty();
        self.failed = self.subjects(Level::Failure);
        self.warned = self.subjects(Level::Warning);
        self.healthy = self.usable && self.failed.is_empty() && self.warned.is_empty();
    }
}

/// Checks `device`, or every device, each GPU, and this process's limits. Error counters are read twice,
/// `watch` apart, to tell old errors from new ones.
pub fn examine(device: Option<&str>, watch: Duration) -> Report {
    let pause = &|| thread::sleep(watch);
    let machine = Machine {
        root: Node::new("/"),
        limits: Limits::now(),
        trial: &trial::run,
        connection_manager: &trial::connection_manager,
        pause,
    };
    let mut report = machine.examine(device);
    gpu::examine(device, &mut report);
    report.sum_up();
    report
}

/// All that the checks learn from outside, so that tests can make it up.
struct Machine<'a> {
    root: Node,
    limits: Limits,
    trial: &'a dyn Fn(&str) -> Result<()>,
    connection_manager: &'a dyn Fn() -> Result<()>,
    pause: &'a dyn Fn(),
}

impl Machine<'_> {
    fn examine(&self, only: Option<&str>) -> Report {
        let mut report = Report::default();
        let mut devices = self.root.at("sys/class/infiniband").children();
        devices.retain(|device| only.is_none_or(|name| name == device.name()));
        match only {
            None if devices.is_empty() => {
                host::no_device(&self.root, report.check("machine", "devices"))
            }
            // `soft`, or a name that the trial will say is unknown.
            Some(name) if devices.is_empty() => {
                self.try_out(name, &mut report);
            }
            _ => {}
        }

        // Every port's counters are sampled first, so that one pause serves them all.
        let ports = |device: &Node| device.at("ports").children();
        let before: Vec<Vec<_>> = devices
            .iter()
            .map(|device| ports(device).into_iter().map(Sample::take).collect())
            .collect();
        if before.iter().flatten().any(|sample| !sample.is_empty()) {
            (self.pause)();
        }
        for (device, samples) in devices.iter().zip(before) {
            let name = device.name();
            let works = self.try_out(&name, &mut report);
            link::pcie(device, report.check(&name, "pcie"));
            let mut reachable = false;
            for sample in samples {
                let subject = format!("{name}/{}", sample.port.name());
                reachable |= link::state(&sample.port, report.check(&subject, "port"))
                    && link::gids(device, &sample.port, report.check(&subject, "gids"));
                sample.compare(report.check(&subject, "errors"));
            }
            if works && reachable {
                report.usable_devices.push(name);
            }
        }
        if !devices.is_empty() && !self.try_connection_manager(&mut report) {
            report.usable_devices.clear();
        }
        if only.is_none() {
            self.try_out(Device::SOFT, &mut report);
        }

        self.limits.locked_memory(!devices.is_empty(), report.check("process", "locked_memory"));
        self.limits.descriptors(report.check("process", "descriptors"));
        host::mappings(&self.root, report.check("process", "mappings"));
        host::huge_pages(&self.root, report.check("machine", "huge_pages"));
        report.sum_up();
        report
    }

    fn try_connection_manager(&self, report: &mut Report) -> bool {
        let outcome = (self.connection_manager)();
        let mut check = report.check("machine", "connection_manager");
        match &outcome {
            Ok(()) => check.ok("opened it and made an id"),
            Err(error) => check.failed(error),
        }
        outcome.is_ok()
    }

    fn try_out(&self, device: &str, report: &mut Report) -> bool {
        let outcome = (self.trial)(device);
        let mut check = report.check(device, "trial");
        let size = ByteSize::from(trial::BYTES);
        match &outcome {
            Ok(()) => check.ok(format!("opened it, registered {size} and made a queue pair")),
            Err(error) => check.failed(error),
        }
        outcome.is_ok()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        for Finding { level, subject, check, message, remedy } in &self.findings {
            let level = format!("{level:?}").to_lowercase();
            rows.push(vec![level, printable(subject), check.replace('_', " "), printable(message)]);
            if let Some(remedy) = remedy {
                let remedy = format!("remedy: {}", printable(remedy));
                rows.push(vec![String::new(), String::new(), String::new(), remedy]);
            }
        }
        writeln!(f, "{}", columns(&rows, 0..0))?;
        if self.usable {
            writeln!(f, "usable: {}", printable(&self.usable_devices.join(", ")))?;
        } else {
            writeln!(f, "found no usable RDMA device other than soft")?;
        }
        for (label, level) in [("warnings", Level::Warning), ("FAILED", Level::Failure)] {
            let found = self.findings.iter().filter(|finding| finding.level == level);
            let name = |it: &Finding| format!("{} ({})", it.subject, it.check.replace('_', " "));
            let names: Vec<_> = found.map(name).collect();
            if !names.is_empty() {
                writeln!(f, "{label}: {}", printable(&names.join(", ")))?;
            }
        }
        Ok(())
    }
}
