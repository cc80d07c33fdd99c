//! For each GPU: which card is nearest, and in which ways that card reaches its memory. A machine
//! with no GPU driver gets no finding.

use std::path::Path;

use pinwise::{
    Access, Device, ErrorKind, Exposed, RegionOptions, Result,
    gpu::{Distance, Gpu, GpuPath, NearbyCard, Vendor},
};

use super::{Check, Level, Report};

const BYTES: usize = 64 << 10;

/// Checks every GPU against the device that was named, or else against the nearest usable card.
pub(super) fn examine(only: Option<&str>, report: &mut Report) {
    for &vendor in Vendor::ALL {
        let name = vendor.to_string().to_lowercase();
        match Gpu::all(vendor) {
            Ok(gpus) => {
                for gpu in gpus {
                    examine_one(gpu, &format!("{name}:{}", gpu.ordinal()), only, report);
                }
            }
            Err(error)
                if error.kind() == ErrorKind::DriverMissing && !has_kernel_driver(vendor) => {}
            Err(error) => {
                let remedy = error.help().unwrap_or("look for the driver's complaint in `dmesg`");
                report.check(&name, "gpu").found(Level::Note, error.to_string(), remedy);
            }
        }
    }
}

/// If so, a missing library is worth a word, as in a container that was given the GPU alone.
fn has_kernel_driver(vendor: Vendor) -> bool {
    Path::new(if vendor == Vendor::Cuda { "/dev/nvidiactl" } else { "/dev/kfd" }).exists()
}

fn examine_one(gpu: Gpu, subject: &str, only: Option<&str>, report: &mut Report) {
    report.check(subject, "gpu").ok(format!("{} at {}", gpu.name(), gpu.bus_id()));
    let cards = gpu.nearest_cards();
    if let Some(card) = cards.first() {
        nearest(card, report.check(subject, "nearest_card"));
    }
    let usable = &report.usable_devices;
    let near = cards.iter().map(|card| &card.name).find(|name| usable.contains(name));
    let card = near.or(usable.first()).map(String::as_str);
    let device = only.or(card).unwrap_or(Device::SOFT).to_owned();

    let ways: &[_] = if [Device::SOFT, Device::SHM].contains(&&*device) {
        &[(GpuPath::Staged, "staging")]
    } else {
        &[(GpuPath::DmaBuf, "dma_buf"), (GpuPath::PeerMemory, "peer_memory")]
    };
    let outcomes: Vec<_> = ways.iter().map(|&(path, _)| trial(gpu, &device, path)).collect();
    // One way is enough, though some programs know only one of them.
    let level = if outcomes.iter().any(Result::is_ok) { Level::Note } else { Level::Warning };
    for (&(path, name), outcome) in ways.iter().zip(outcomes) {
        let mut check = report.check(subject, name);
        match outcome {
            Ok(()) => check.ok(format!("{device} registers its memory by {path}")),
            Err(error) => {
                let remedy = error.help().unwrap_or("look for the driver's complaint in `dmesg`");
                check.found(level, error.to_string(), remedy);
            }
        }
    }
}

fn nearest(card: &NearbyCard, mut check: Check<'_>) {
    let message = format!("{}, {}", card.name, card.distance);
    if card.distance == Distance::System {
        let remedy = "traffic will cross the link between sockets: put a card on the GPU's node";
        check.found(Level::Note, message, remedy);
    } else {
        check.ok(message);
    }
}

fn trial(gpu: Gpu, device: &str, path: GpuPath) -> Result<()> {
    let device = Device::open(device)?;
    let memory = gpu.allocate(BYTES)?;
    Exposed::from_gpu_by(&memory, path, device.domain(), Access::READ, RegionOptions::new())?;
    Ok(())
}
