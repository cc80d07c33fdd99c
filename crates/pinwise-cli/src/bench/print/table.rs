//! perftest's standard output. Scripts depend on its labels and spacing.

use pinwise::{
    ByteSize,
    gpu::{Gpu, Vendor},
};
use pinwise_bench::{Bandwidth, Key, Kind, Length, Row, Setup, Usage, Verb};

use super::{
    report::{Ending, Persona, Report},
    rows::{Columns, Unit},
    summary::{self, Entry},
};
use crate::{bench::args::Reporting, output::print};

const RULE: &str =
    "---------------------------------------------------------------------------------------\n";

pub(super) struct Table<'a> {
    reporting: &'a Reporting,
    persona: Persona,
    /// What `pinwise bench` says below the table, of the latest row.
    footer: String,
}

/// C's `%#0Nx`, which gives zero no prefix.
fn hex(value: impl Into<u64>, width: usize) -> String {
    match value.into() {
        0 => "0".repeat(width),
        value => format!("{value:#0width$x}"),
    }
}

/// Rounded to six digits, as by C's `%g`.
fn six_digits(value: f64) -> f64 {
    format!("{value:.5e}").parse().unwrap_or(value)
}

/// What perftest says of the GPUs before its table.
fn gpus(chosen: Gpu) -> String {
    // A PCI address ends in `bus:device.function`.
    let slot = |gpu: Gpu| {
        let (_, rest) = gpu.bus_id().split_once(':').unwrap_or_default();
        rest.split('.').next().unwrap_or_default()
    };
    let number = chosen.ordinal();
    let name = chosen.name();
    if chosen.vendor() == Vendor::Rocm {
        let bus = slot(chosen).split(':').next().unwrap_or_default();
        return format!("Using ROCm Device with ID: {number}, Name: {name}, PCI Bus ID: 0x{bus}\n");
    }
    let mut text = String::from("Listing all CUDA devices in system:\n");
    for gpu in Gpu::all(Vendor::Cuda).unwrap_or_default() {
        let slot = slot(gpu).to_uppercase();
        text += &format!("CUDA device {}: PCIe address is {slot}\n", gpu.ordinal());
    }
    let pid = std::process::id();
    text += &format!("\nPicking device No. {number}\n");
    text + &format!("[pid = {pid}, dev = {number}] device name = [{name}]\n")
}

fn settings(setup: &Setup) -> String {
    let mut text = format!("{:20}{}\n", "", summary::title(&setup.settings).join(" "));
    if setup.settings.events {
        let device = &setup.device;
        let vector = setup.settings.vector;
        text += &format!(" Test with events. Using {device}_comp{vector}\n");
    }
    for (index, Entry { label, value, .. }) in summary::entries(setup).into_iter().enumerate() {
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match (index, label) {
            // These share a line with the entry before them.
            (1 | 3 | 5, _) | (_, "TOS") => {
                text.pop();
                let start = if label == "TOS" { " \tTOS    " } else { &format!("\t\t{label:<15}") };
                text += &format!("{start}: {value}\n");
            }
            (_, "rdma_cm QPs") => text += &format!(" {label}\t : {value}\n"),
            (_, "Mtu" | "Max inline data") => text += &format!(" {label:<16}: {value}[B]\n"),
            _ => text += &format!(" {label:<16}: {value}\n"),
        }
    }
    text
}

fn address(verb: Verb, side: &str, key: &Key) -> String {
    let lid = hex(key.lid, 4);
    let qp = hex(key.qp_number, 6);
    let psn = hex(key.psn, 6);
    let mut text = format!(" {side} address: LID {lid} QPN {qp} PSN {psn}");
    if verb == Verb::Read {
        text += &format!(" OUT {}", hex(key.reads, 4));
    }
    if let Verb::Read | Verb::Write = verb {
        text += &format!(" RKey {} VAddr {}", hex(key.remote_key, 8), hex(key.address, 16));
    }
    if let Some(gid) = key.gid {
        text += &format!("\n GID: {}", gid.0.map(|byte| format!("{byte:02}")).join(":"));
    }
    text + "\n"
}

/// The rule around the rows, which is longer with the ports' columns.
fn rule_of_rows(setup: &Setup) -> String {
    if setup.settings.per_port { "-".repeat(163) + "\n" } else { RULE.to_owned() }
}

fn print_samples(samples: &[f64], unit: Unit) {
    const LINES_AT_ONCE: usize = 4096;
    print(&format!("#, {}\n", unit.label));
    let mut numbers = 1..;
    for some in samples.chunks(LINES_AT_ONCE) {
        let line = |(sample, n): (_, u64)| format!("{n}, {}\n", six_digits(sample * unit.factor));
        print(&some.iter().zip(&mut numbers).map(line).collect::<String>());
    }
}

fn footer(setup: &Setup, row: &Row) -> String {
    let Usage { memory, cpu, .. } = row.usage();
    let sizes = [
        (memory.in_use_bytes, "in use"),
        (memory.registered_bytes, "registered"),
        (memory.pinned_bytes, "pinned"),
        (memory.huge_page_bytes, "in huge pages"),
        (memory.queue_bytes, "in queues"),
    ];
    let sizes = sizes.map(|(bytes, what)| format!("{} {what}", ByteSize::from(bytes)));
    let (start, seconds, lost) = match row {
        Row::Bandwidth(row) => (row.start_seconds, row.seconds, row.lost.filter(|&n| n > 0)),
        Row::Latency(row) => (row.start_seconds, row.seconds, None),
    };
    let of = match setup.settings.length {
        Length::Endless { .. } => " (last row)",
        _ if setup.settings.sizes.len() > 1 => " (last row)",
        _ => "",
    };
    let software =
        || format!("{} is software, so these are not the figures of a card", setup.device);
    let gid = setup.gid.as_ref().zip(setup.gid_reason.as_ref());
    let gid = gid.map(|(gid, why)| format!("{} ({}), as {why}", gid.gid, gid.kind));
    let lines = [
        setup.is_software.then(|| ("Software", software())),
        gid.map(|text| ("GID chosen", text)),
        Some(("Memory", sizes.join(", "))),
        setup.huge_page_size.map(|size| ("Huge page size", ByteSize::from(size).to_string())),
        Some(("Window", format!("{seconds:.6} s, from {start:.3} s into the run{of}"))),
        Some((
            "CPU",
            format!(
                "{:.0}% of a core: {:.3} s user, {:.3} s system{of}",
                cpu.process_percent, cpu.user_seconds, cpu.system_seconds
            ),
        )),
        lost.map(|count| ("Lost", format!("{count} messages{of}"))),
    ];
    lines.into_iter().flatten().map(|(label, text)| format!(" {label:<16}: {text}\n")).collect()
}

impl<'a> Table<'a> {
    pub(super) fn new(reporting: &'a Reporting, persona: Persona) -> Self {
        Self { reporting, persona, footer: String::new() }
    }

    /// Prints what surrounds the figures, which `--output` leaves out.
    fn frame(&self, pieces: &[&str]) {
        if self.reporting.output.is_none() {
            print(&pieces.concat());
        }
    }
}

impl Report for Table<'_> {
    fn waiting(&mut self) {
        let stars = "*".repeat(36);
        self.frame(&["\n", &stars, "\n* Waiting for client to connect... *\n", &stars, "\n"]);
    }

    fn connected(&mut self, setup: &Setup) {
        let test = setup.settings.test;
        let mut text = String::new();
        text.extend(setup.local_keys.iter().map(|key| address(test.verb, "local", key)));
        text.extend(setup.remote_keys.iter().map(|key| address(test.verb, "remote", key)));
        if setup.leads || test.kind == Kind::Bandwidth || test.is_ping_pong() {
            text.extend([rule_of_rows(setup), Columns::new(setup, self.reporting).header()]);
        }
        let gpus = setup.gpu.map(|(gpu, _)| gpus(gpu)).unwrap_or_default();
        self.frame(&[&gpus, RULE, &settings(setup), RULE, &text]);
    }

    fn measured(&mut self, setup: &Setup, row: &Row) {
        let reporting = self.reporting;
        let columns = Columns::new(setup, self.reporting);
        if let Row::Latency(row) = row
            && (reporting.unsorted || reporting.sorted)
            && !row.samples_us.is_empty()
        {
            if reporting.unsorted {
                print_samples(&row.samples_us, Unit::of(setup));
            }
            if reporting.sorted {
                let mut samples = row.samples_us.clone();
                samples.sort_unstable_by(f64::total_cmp);
                print_samples(&samples, Unit::of(setup));
            }
            self.frame(&[RULE, &columns.header()]);
        }
        print(&columns.line(row));
        let counters = &row.usage().counters;
        if !counters.is_empty() {
            let lines = counters.iter().map(|c| format!("\t{}={}\n", c.name, c.increase));
            print(&(lines.collect::<String>() + "\n"));
        }
        if let Row::Bandwidth(Bandwidth { directions: Some(both), usage, .. }) = row
            && reporting.both
        {
            for (side, half) in [("Local", &both.local), ("Remote", &both.remote)] {
                self.frame(&[RULE, "\n ", side, " results: \n", RULE, &columns.header()]);
                let mut half = half.clone();
                half.usage = usage.clone();
                print(&columns.line(&Row::Bandwidth(half)));
            }
        }
        self.footer = footer(setup, row);
    }

    fn finish(&mut self, setup: Option<&Setup>, ending: &Ending<'_>) {
        let Some(setup) = setup else { return };
        if ending.error.is_none() || !self.footer.is_empty() {
            self.frame(&[&rule_of_rows(setup)]);
        }
        if self.persona == Persona::Pinwise {
            let stopped = " Stopped early   : the last row covers what ran until then\n";
            let cut_short = ending.cut_short && !self.footer.is_empty();
            self.frame(&[&self.footer, if cut_short { stopped } else { "" }]);
        } else if setup.settings.validation_details {
            for note in ending.notes {
                self.frame(&[" ", note, "\n"]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_spelt_as_in_c() {
        assert_eq!((hex(0u8, 4), hex(0x11u8, 6)), ("0000".into(), "0x0011".into()));
        assert_eq!([1.5, 12.345_678].map(|n| six_digits(n).to_string()), ["1.5", "12.3457"]);
    }
}
