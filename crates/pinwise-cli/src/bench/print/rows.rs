//! A result as perftest's columns: their headers, keys, units and spacing. Scripts depend on all.

use pinwise_bench::{Kind, Length, Row, Settings, Setup};

use crate::bench::args::{Figure, Reporting};

#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub label: &'static str,
    /// From bytes a second, or from microseconds.
    pub factor: f64,
}

impl Unit {
    pub(super) fn of_bandwidth(settings: &Settings) -> Self {
        if settings.gigabits {
            Self { label: "Gb/sec", factor: 8e-9 }
        } else {
            Self { label: "MB/sec", factor: 1.0 / f64::from(1 << 20) }
        }
    }

    pub(super) fn of(setup: &Setup) -> Self {
        match (setup.settings.test.kind, setup.cycles_per_second) {
            (Kind::Bandwidth, _) => Self::of_bandwidth(&setup.settings),
            (Kind::Latency, Some(rate)) => Self { label: "cycles", factor: rate / 1e6 },
            (Kind::Latency, None) => Self { label: "usec", factor: 1.0 },
        }
    }
}

/// One figure of a row.
pub(super) struct Cell {
    /// Its name in perftest's JSON file.
    pub key: &'static str,
    pub text: String,
    /// The white space before it in the table.
    gap: &'static str,
    width: usize,
}

fn count(gap: &'static str, key: &'static str, value: impl Into<u64>, width: usize) -> Cell {
    Cell { key, text: value.into().to_string(), gap, width }
}

fn real(gap: &'static str, key: &'static str, value: f64, decimals: usize) -> Cell {
    let value = if value.is_finite() { value } else { 0.0 };
    Cell { key, text: format!("{value:.decimals$}"), gap, width: 7 }
}

#[derive(Clone, Copy)]
pub(super) struct Columns<'a> {
    settings: &'a Settings,
    reporting: &'a Reporting,
    unit: Unit,
}

impl<'a> Columns<'a> {
    pub(super) fn new(setup: &'a Setup, reporting: &'a Reporting) -> Self {
        Self { settings: &setup.settings, reporting, unit: Unit::of(setup) }
    }

    fn timed(self) -> bool {
        matches!(self.settings.length, Length::Timed { .. })
    }

    pub(super) fn header(self) -> String {
        let u = self.unit.label;
        let mut columns = match self.settings.test.kind {
            Kind::Bandwidth => {
                format!(
                    " #bytes     #iterations    BW peak[{u}]    BW average[{u}]   MsgRate[Mpps]"
                )
            }
            Kind::Latency if self.timed() => {
                format!(" #bytes        #iterations       t_avg[{u}]    tps average")
            }
            Kind::Latency => format!(
                " #bytes #iterations    t_min[{u}]    t_max[{u}]  t_typical[{u}]    t_avg[{u}]    \
                 t_stdev[{u}]   99% percentile[{u}]   99.9% percentile[{u}] "
            ),
        };
        if self.settings.per_port {
            for port in [1, 2] {
                columns += &format!("   BW Port{port}[{u}]   MsgRate Port{port}[Mpps]");
            }
        }
        columns + if self.reporting.cpu_util { "    CPU_Util[%]\n" } else { "\n" }
    }

    fn only(self, figure: Figure, row: &Row) -> Cell {
        let (key, value) = match row {
            Row::Bandwidth(b) if figure == Figure::MessageRate => {
                ("msgRate_avg", b.messages_per_second / 1e6)
            }
            Row::Bandwidth(b) => ("bw_avg", b.bytes_per_second * self.unit.factor),
            Row::Latency(l) if self.timed() => ("t_avg", l.mean_us * self.unit.factor),
            Row::Latency(l) => ("avg_lat", l.mean_us * self.unit.factor),
        };
        real("", key, value, 6)
    }

    fn all(self, row: &Row) -> Vec<Cell> {
        let factor = self.unit.factor;
        let time = |gap, key, microseconds: f64| real(gap, key, microseconds * factor, 2);
        match row {
            Row::Bandwidth(b) => {
                let peak = b.peak_bytes_per_second.unwrap_or(0.0) * factor;
                let average = b.bytes_per_second * factor;
                let rate = b.messages_per_second / 1e6;
                let size = count(" ", "MsgSize", b.size, 7);
                if self.settings.gigabits && average < 0.1 && b.ports.is_none() {
                    return vec![
                        size,
                        count("    ", "n_iterations", b.iterations, 0),
                        real("           ", "BW_peak", peak, 6),
                        real("            ", "BW_average", average, 6),
                        real("            ", "MsgRate", rate, 6),
                    ];
                }
                let mut cells = vec![
                    size,
                    count("    ", "n_iterations", b.iterations, 10),
                    real(if b.ports.is_some() { "     " } else { "       " }, "BW_peak", peak, 2),
                    // Padding would make the tabs a field of their own for a parser that splits at
                    // spaces, and they hide it anyway.
                    Cell { width: 0, ..real("            ", "BW_average", average, 2) },
                    real("\t\t   ", "MsgRate", rate, 6),
                ];
                let names = [
                    ("        ", "Port1_BW", "Port1_Mpps"),
                    ("              ", "Port2_BW", "Port2_Mpps"),
                ];
                for (port, (gap, bytes, messages)) in b.ports.into_iter().flatten().zip(names) {
                    cells.push(real(gap, bytes, port.bytes_per_second * factor, 2));
                    cells.push(real("            ", messages, port.messages_per_second / 1e6, 6));
                }
                cells
            }
            Row::Latency(l) if self.timed() => vec![
                count(" ", "MsgSize", l.size, 7),
                count("       ", "n_iterations", l.iterations, 0),
                time("            ", "t_avg", l.mean_us),
                real("        ", "tps_average", l.iterations as f64 / l.seconds, 2),
            ],
            Row::Latency(l) => vec![
                count(" ", "MsgSize", l.size, 7),
                count(" ", "n_iterations", l.iterations, 0),
                time("          ", "t_min", l.min_us),
                time("        ", "t_max", l.max_us),
                time("      ", "t_typical", l.median_us),
                time("  \t       ", "t_avg", l.mean_us),
                time("     \t", "t_stdev", l.stdev_us),
                time("\t\t", "percentile_99", l.p99_us),
                time(" \t\t", "percentile_99.9", l.p99_9_us),
            ],
        }
    }

    pub(super) fn cells(self, row: &Row) -> Vec<Cell> {
        let only = |figure| vec![self.only(figure, row)];
        let mut cells = self.reporting.output.map_or_else(|| self.all(row), only);
        if self.reporting.cpu_util {
            let busy = row.usage().cpu.machine_percent.unwrap_or(0.0);
            cells.push(Cell { width: 0, ..real("\t    ", "CPU_util", busy, 2) });
        }
        cells
    }

    pub(super) fn line(self, row: &Row) -> String {
        let shown = if self.reporting.output.is_some() { 1 } else { usize::MAX };
        let cells = self.cells(row).into_iter().take(shown);
        let padded = cells.map(|Cell { gap, text, width, .. }| format!("{gap}{text:<width$}"));
        padded.collect::<String>() + "\n"
    }
}

#[cfg(test)]
mod tests {
    use pinwise_bench::{Bandwidth, Latency, Options};

    use super::*;

    fn line(test: &str, change: fn(&mut Options), unit: Option<Unit>, row: Row) -> String {
        let mut options = Options::default();
        change(&mut options);
        let settings = &Settings::new(test.parse().unwrap(), &options).unwrap();
        let unit = unit.unwrap_or(Unit::of_bandwidth(settings));
        Columns { settings, reporting: &Reporting::default(), unit }.line(&row)
    }

    #[test]
    fn bandwidth_rows_are_spaced_as_perftests() {
        let row = |rate: f64| {
            let mut b = Bandwidth::default();
            b.size = 65536;
            b.iterations = 5000;
            b.bytes_per_second = rate * 65536.0;
            b.messages_per_second = rate;
            Row::Bandwidth(b)
        };
        assert_eq!(
            line("send-bw", |_| (), None, row(16008.0)),
            " 65536      5000             0.00               1000.50\t\t   0.016008\n"
        );
        assert_eq!(
            line("send-bw", |o| o.gigabits = true, None, row(16008.0)),
            " 65536      5000             0.00               8.39\t\t   0.016008\n"
        );
        assert_eq!(
            line("send-bw", |o| o.gigabits = true, None, row(100.0)),
            " 65536      5000           0.000000            0.052429            0.000100\n"
        );
    }

    #[test]
    fn latency_rows_are_spaced_as_perftests() {
        let mut l = Latency::default();
        l.size = 2;
        l.iterations = 1000;
        l.min_us = 1.0;
        l.max_us = 2.0;
        l.median_us = 3.0;
        l.mean_us = 4.0;
        l.stdev_us = 5.0;
        l.p99_us = 6.0;
        l.p99_9_us = 7.0;
        l.seconds = 0.008;
        let unit = Some(Unit { label: "usec", factor: 1.0 });
        assert_eq!(
            line("send-lat", |_| (), unit, Row::Latency(l.clone())),
            " 2       1000          1.00           2.00         3.00     \t       4.00        \
             \t5.00   \t\t6.00    \t\t7.00   \n"
        );
        assert_eq!(
            line("send-lat", |o| o.seconds = Some(1), unit, Row::Latency(l)),
            " 2             1000            4.00           125000.00\n"
        );
    }
}
