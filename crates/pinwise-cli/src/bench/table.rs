//! perftest's table. Scripts depend on its labels and spacing.

use pinwise::{Link, Transport};
use pinwise_bench::{Key, Kind, Length, Role, Row, Settings, Setup, Verb};

use super::Report;
use crate::output::print;

const RULE: &str =
    "---------------------------------------------------------------------------------------\n";

/// What perftest calls MB.
const MIB: f64 = (1 << 20) as f64;

pub(super) struct Table<'a>(pub &'a Settings);

fn on_off(on: bool) -> &'static str {
    if on { "ON" } else { "OFF" }
}

/// C's `%#0Nx`, which gives zero no prefix.
fn hex(value: impl Into<u64>, width: usize) -> String {
    match value.into() {
        0 => "0".repeat(width),
        value => format!("{value:#0width$x}"),
    }
}

impl Table<'_> {
    fn title(&self) -> String {
        let verb = match self.0.test.verb {
            Verb::Write => "RDMA_Write",
            Verb::Read => "RDMA_Read",
            Verb::Send => "Send",
            Verb::Atomic => "Atomic FETCH_AND_ADD",
        };
        let kind = match self.0.test.kind {
            Kind::Bandwidth if self.0.post_list > 1 => "Post List BW",
            Kind::Bandwidth => "BW",
            Kind::Latency => "Latency",
        };
        format!("{:20}{verb} {kind} Test\n", "")
    }

    fn settings(&self, setup: &Setup) -> String {
        let settings = self.0;
        let transport = match setup.transport {
            Transport::InfiniBand => "IB",
            Transport::Iwarp => "IW",
            _ => "Unknown",
        };
        let mut text = String::new();
        let mut line = |shown: bool, label: &str, value: &dyn std::fmt::Display| {
            if shown {
                text += &format!(" {label:<16}: {value}\n");
            }
        };
        let (client, fetches) = (setup.role == Role::Client, settings.test.verb.fetches());
        let (pairs, managed) = (settings.queue_pairs, settings.connection_manager);
        line(true, "Dual-port", &format_args!("OFF\t\tDevice         : {}", setup.device));
        line(true, "Number of qps", &format_args!("{pairs}\t\tTransport type : {transport}"));
        line(true, "Connection type", &"RC\t\tUsing SRQ      : OFF");
        line(true, "PCIe relax order", &on_off(settings.relaxed_ordering()));
        line(true, "ibv_wr* API", &"OFF");
        line(client, "TX depth", &settings.tx_depth);
        line(settings.post_list > 1, "Post List", &settings.post_list);
        line(!client && settings.rx_depth > 0, "RX depth", &settings.rx_depth);
        line(settings.test.kind == Kind::Bandwidth, "CQ Moderation", &settings.signal_every);
        line(true, "Mtu", &format_args!("{}[B]", setup.mtu.bytes()));
        line(true, "Link type", &if setup.link == Link::InfiniBand { "IB" } else { "Ethernet" });
        if let Some(gid) = &setup.gid {
            line(true, "GID index", &gid.index);
        }
        line(!fetches, "Max inline data", &format_args!("{}[B]", setup.inline));
        line(fetches, "Outstand reads", &setup.reads);
        line(true, "rdma_cm QPs", &on_off(managed));
        line(settings.crc, "CRC32C", &"ON");
        line(settings.validate, "Data validation", &"ON");
        line(true, "Data ex. method", &if managed { "rdma_cm" } else { "Ethernet" });
        text
    }

    fn address(&self, side: &str, key: &Key) -> String {
        let (lid, qp, psn) = (hex(key.lid, 4), hex(key.qp_number, 6), hex(key.psn, 6));
        let mut text = format!(" {side} address: LID {lid} QPN {qp} PSN {psn}");
        let verb = self.0.test.verb;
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

    fn timed(&self) -> bool {
        matches!(self.0.length, Length::Timed { .. })
    }

    fn header(&self) -> &'static str {
        match self.0.test.kind {
            Kind::Bandwidth => {
                " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n"
            }
            Kind::Latency if self.timed() => {
                " #bytes        #iterations       t_avg[usec]    tps average\n"
            }
            Kind::Latency => {
                " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    \
                 t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] \n"
            }
        }
    }

    fn row(&self, row: &Row) -> String {
        match row {
            Row::Bandwidth(b) => format!(
                " {:<7}    {:<10}       {:<7.2}            {:<7.2}\t\t   {:<7.6}\n",
                b.size,
                b.iterations,
                b.peak_bytes_per_second.unwrap_or(0.0) / MIB,
                b.bytes_per_second / MIB,
                b.messages_per_second / 1e6,
            ),
            Row::Latency(l) if self.timed() => format!(
                " {:<7}       {}            {:<7.2}        {:<7.2}\n",
                l.size,
                l.iterations,
                l.mean_us,
                l.iterations as f64 / l.seconds,
            ),
            Row::Latency(l) => format!(
                " {:<7} {}          {:<7.2}        {:<7.2}      {:<7.2}  \t       {:<7.2}     \
                 \t{:<7.2}\t\t{:<7.2} \t\t{:<7.2}\n",
                l.size,
                l.iterations,
                l.min_us,
                l.max_us,
                l.median_us,
                l.mean_us,
                l.stdev_us,
                l.p99_us,
                l.p99_9_us,
            ),
        }
    }
}

impl Report for Table<'_> {
    fn waiting(&mut self) {
        let stars = "*".repeat(36);
        print(&format!("\n{stars}\n* Waiting for client to connect... *\n{stars}\n"));
    }

    fn connected(&mut self, setup: &Setup) {
        let mut text = [RULE, &self.title(), &self.settings(setup), RULE].concat();
        text.extend(setup.local_keys.iter().map(|key| self.address("local", key)));
        text.extend(setup.remote_keys.iter().map(|key| self.address("remote", key)));
        let test = self.0.test;
        if setup.role == Role::Client || test.kind == Kind::Bandwidth || test.is_ping_pong() {
            text.extend([RULE, self.header()]);
        }
        print(&text);
    }

    fn measured(&mut self, row: &Row) {
        print(&self.row(row));
    }

    fn finish(&mut self) {
        print(RULE);
    }
}

#[cfg(test)]
mod tests {
    use pinwise_bench::{Bandwidth, Latency, Options};

    use super::*;

    #[test]
    fn rows_are_spaced_as_perftests() {
        let settings = Settings::new("send-lat".parse().unwrap(), &Options::default()).unwrap();
        let mut b = Bandwidth::default();
        (b.size, b.iterations) = (65536, 5000);
        (b.bytes_per_second, b.messages_per_second) = (100.5 * MIB, 1608.0);
        assert_eq!(
            Table(&settings).row(&Row::Bandwidth(b)),
            " 65536      5000             0.00               100.50 \t\t   0.001608\n"
        );
        let mut l = Latency::default();
        (l.size, l.iterations, l.min_us, l.max_us, l.median_us) = (2, 1000, 1.0, 2.0, 3.0);
        (l.mean_us, l.stdev_us, l.p99_us, l.p99_9_us) = (4.0, 5.0, 6.0, 7.0);
        assert_eq!(
            Table(&settings).row(&Row::Latency(l)),
            " 2       1000          1.00           2.00         3.00     \t       4.00        \
             \t5.00   \t\t6.00    \t\t7.00   \n"
        );
        assert_eq!((hex(0u8, 4), hex(0x11u8, 6)), ("0000".into(), "0x0011".into()));
    }
}
