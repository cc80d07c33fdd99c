//! The self-test's report, as text and as JSON. It holds no host name, address, GUID or LID.

use std::{collections::BTreeMap, fmt};

use pinwise::ByteSize;
use pinwise_base::{system::locked_memory_limit, text::printable};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outcome {
    Passed,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
pub(super) struct Report {
    /// Whether a device passed, and none failed.
    pub(super) passed: bool,
    pinwise: &'static str,
    kernel: String,
    architecture: &'static str,
    page_bytes: usize,
    locked_memory_bytes: Option<usize>,
    devices: Vec<DeviceReport>,
}

#[derive(Debug, Serialize)]
pub(super) struct DeviceReport {
    pub(super) name: String,
    pub(super) result: Outcome,
    /// Why no case ran.
    pub(super) reason: Option<String>,
    pub(super) driver: Option<String>,
    #[serde(flatten)]
    pub(super) description: Option<Description>,
    pub(super) cases: Vec<CaseReport>,
}

/// What only an open device tells.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Description {
    pub(super) rdma_core: Option<String>,
    pub(super) firmware: Option<String>,
    pub(super) vendor_id: u32,
    pub(super) part_id: u32,
    pub(super) transport: String,
    pub(super) port: Option<Port>,
    pub(super) features: Vec<String>,
    pub(super) limits: BTreeMap<String, u64>,
}

/// The port that was tested.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Port {
    pub(super) number: u8,
    pub(super) link: String,
    pub(super) mtu: u32,
    pub(super) megabits_per_second: Option<u32>,
    pub(super) connects_directly: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct CaseReport {
    pub(super) name: &'static str,
    pub(super) result: Outcome,
    pub(super) reason: Option<String>,
}

impl Report {
    pub(super) fn new(devices: Vec<DeviceReport>) -> Self {
        let any = |outcome| devices.iter().any(|device| device.result == outcome);
        Self {
            passed: any(Outcome::Passed) && !any(Outcome::Failed),
            pinwise: env!("CARGO_PKG_VERSION"),
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            architecture: std::env::consts::ARCH,
            page_bytes: rustix::param::page_size(),
            locked_memory_bytes: locked_memory_limit(),
            devices,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Passed => "passed",
            Self::Failed => "FAILED",
            Self::Skipped => "skipped",
        })
    }
}

/// Writes a label, and each line of `text` beside it.
fn field(f: &mut fmt::Formatter<'_>, label: impl fmt::Display, text: &str) -> fmt::Result {
    let mut label = label.to_string();
    for line in text.lines() {
        writeln!(f, "  {label:<11}{}", printable(line))?;
        label.clear();
    }
    Ok(())
}

/// A list with commas, in lines that fit a bug tracker's page.
fn wrapped(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut text = String::new();
    for item in items {
        if let Some(line) = text.lines().last() {
            text += if line.len() + item.as_ref().len() > 80 { ",\n" } else { ", " };
        }
        text += item.as_ref();
    }
    text
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "pinwise {} self-test", self.pinwise)?;
        let Self { kernel, architecture, .. } = self;
        let page = ByteSize::from(self.page_bytes);
        field(f, "kernel", &format!("{kernel} on {architecture}, with pages of {page}"))?;
        let limit = self.locked_memory_bytes.map(|bytes| ByteSize::from(bytes).to_string());
        field(f, "memlock", limit.as_deref().unwrap_or("unlimited"))?;
        for device in &self.devices {
            write!(f, "\n{device}")?;
        }

        writeln!(f)?;
        for DeviceReport { name, result, cases, .. } in &self.devices {
            let count = |outcome| cases.iter().filter(|case| case.result == outcome).count();
            let passed = count(Outcome::Passed);
            let failed = count(Outcome::Failed);
            let skipped = count(Outcome::Skipped);
            let name = printable(name);
            writeln!(f, "{name} {result}: {passed} passed, {failed} failed, {skipped} skipped")?;
        }
        if self.devices.is_empty() {
            writeln!(f, "found no card to test: `pinwise doctor` says why")?;
        } else if self.devices.iter().all(|device| device.result == Outcome::Skipped) {
            writeln!(f, "found no card to test: each was skipped, for the reason above")?;
        }
        Ok(())
    }
}

impl fmt::Display for DeviceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.name))?;
        field(f, "driver", self.driver.as_deref().unwrap_or_default())?;
        if let Some(description) = &self.description {
            description.fmt(f)?;
        }
        field(f, self.result, self.reason.as_deref().unwrap_or_default())?;
        for CaseReport { name, result, reason } in &self.cases {
            match (result, reason) {
                (_, None) => field(f, result, name)?,
                (Outcome::Failed, Some(cause)) => field(f, result, &format!("{name}\n{cause}"))?,
                (_, Some(reason)) => field(f, result, &format!("{name}: {reason}"))?,
            }
        }
        Ok(())
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transport, vendor_id, part_id, .. } = self;
        field(f, "rdma-core", self.rdma_core.as_deref().unwrap_or_default())?;
        field(f, "firmware", self.firmware.as_deref().unwrap_or_default())?;
        field(
            f,
            "device",
            &format!("{transport} transport, vendor {vendor_id:#x}, part {part_id:#x}"),
        )?;
        if let Some(Port { number, link, mtu, megabits_per_second, connects_directly }) = &self.port
        {
            let mut text = format!("{link}, MTU {mtu}");
            if let Some(rate) = megabits_per_second {
                text += &format!(", {} Gb/s", f64::from(*rate) / 1e3);
            }
            text += if *connects_directly {
                ", connected directly"
            } else {
                ", connected by IP address"
            };
            field(f, format_args!("port {number}"), &text)?;
        }
        field(f, "features", &wrapped(&self.features))?;
        field(
            f,
            "limits",
            &wrapped(self.limits.iter().map(|(name, most)| format!("{name} {most}"))),
        )
    }
}
