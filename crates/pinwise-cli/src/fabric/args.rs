//! The options of `pinwise fabric test`.

use std::{num::NonZeroU64, path::PathBuf, time::Duration};

use pinwise_base::address::look_up;
use pinwise_fabric::{Config, Gpus, Plan, rules::Settings};
use pinwise_runtime::Network;

use crate::{
    number::{decimal, duration, integer, port},
    output::svg_path,
};

/// Servers are up already, and ranks may still be starting.
const WAIT_FOR_SERVERS: Duration = Duration::from_secs(3);
const WAIT_FOR_RANKS: Duration = Duration::from_secs(15);

const DURATION: Duration = Duration::from_millis(200);
/// 5 ms at 400 Gbit/s. So a fast fabric gets through its many rails and rounds six times sooner.
const WINDOW_BYTES: Option<NonZeroU64> = NonZeroU64::new(256 << 20);

const LAUNCHERS: &str = "Start one on each host with srun, mpirun, torchrun, or anything that sets RANK, \
    WORLD_SIZE, MASTER_ADDR and MASTER_PORT. Rank 0 leads and prints the verdict, and its options hold \
    for all. Or run `pinwise bench serve` on each host, and name them with --hosts.\n\n\
    Give every rank the same secret in PINWISE_FABRIC_TOKEN, and no other process can join.\n\n\
    The exit status is 0 for a healthy fabric, and 1 for a fault or a test that could not be made.";

#[derive(Debug, clap::Args)]
#[command(after_long_help = LAUNCHERS)]
pub(super) struct TestArgs {
    /// Test these hosts, which run `pinwise bench serve`, such as 'gpu[001-064]'; may be repeated
    #[arg(long, value_name = "LIST", num_args = 1.., group = "servers")]
    pub hosts: Vec<String>,
    /// Likewise, from a file with a host or a list on each line
    #[arg(long, value_name = "FILE", group = "servers")]
    pub hostfile: Option<PathBuf>,
    /// The device, or several, repeated or with commas; NAME:PORT is one of its ports [default: all]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    device: Vec<String>,
    /// Put the buffers on GPUs: cuda or rocm for the nearest to each card, or one such as cuda:0
    #[arg(long, value_name = "KIND[:N]", value_parser = gpus)]
    gpu: Option<Gpus>,
    /// The entry of each port's GID table [default: as `pinwise bench` chooses]
    #[arg(short = 'x', long, value_name = "N", value_parser = narrow::<u16>)]
    gid_index: Option<u16>,
    /// The IP type of service, or the traffic class, such as that of a lossless RoCE queue
    #[arg(long, value_name = "N", value_parser = narrow::<u8>)]
    tos: Option<u8>,
    /// How long each direction of a link is measured; a retest takes three times that [default: 200ms, or less on a link that moves 1.25 GiB sooner]
    #[arg(short = 'D', long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// Test all pairs, however many hosts there are
    #[arg(long, help_heading = "Verdict")]
    all_pairs: bool,
    /// A link below this is slow, whatever its like do: Gbit/s, or with a unit, as in 200Mbit/s or 45GB/s
    #[arg(long, value_name = "RATE", value_parser = bytes_per_second, help_heading = "Verdict")]
    min_bandwidth: Option<f64>,
    /// A link above this has a high latency, whatever its like do: microseconds, or with a unit
    #[arg(long, value_name = "MICROSECONDS", value_parser = microseconds, help_heading = "Verdict")]
    max_latency: Option<f64>,
    /// Print JSON, with every measurement, in place of text
    #[arg(long, help_heading = "Verdict")]
    pub json: bool,
    /// Draw a heat map of the links, as SVG
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path(), help_heading = "Verdict")]
    pub plot: Option<PathBuf>,
    /// How long to wait for a server, or for one more rank; a rank waits four times that for rank 0 [default: 3s; 15s for ranks]
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = "Meeting")]
    wait: Option<Duration>,
    /// How long a host may be silent; a link may stall for a fifth of that
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "5s")]
    #[arg(help_heading = "Meeting")]
    timeout: Duration,
    /// The TCP port of the servers, or of rank 0 [default: 18515; for ranks, from the launcher]
    #[arg(short, long, value_parser = known_port, help_heading = "Meeting")]
    pub port: Option<u16>,
    /// The host of rank 0 [default: from the launcher]
    #[arg(long, value_name = "HOST", value_parser = host, conflicts_with = "servers")]
    #[arg(help_heading = "Meeting")]
    pub leader: Option<String>,
    /// What the report calls this rank's host [default: its Slurm node, or its host name]
    #[arg(long, conflicts_with = "servers", help_heading = "Meeting")]
    pub name: Option<String>,
    /// Let ranks join only from these networks, and send only to them; may be repeated
    #[arg(long, value_name = "CIDR", value_delimiter = ',', conflicts_with = "servers")]
    #[arg(help_heading = "Meeting")]
    allow: Vec<Network>,
}

impl TestArgs {
    pub(super) fn names_servers(&self) -> bool {
        !self.hosts.is_empty() || self.hostfile.is_some()
    }

    pub(super) fn config(&self) -> Config {
        let devices = self.device.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
        let usual_wait = if self.names_servers() { WAIT_FOR_SERVERS } else { WAIT_FOR_RANKS };
        Config {
            plan: Plan {
                devices: devices.map(str::to_owned).collect(),
                gpus: self.gpu,
                gid_index: self.gid_index,
                tos: self.tos,
                duration: self.duration.unwrap_or(DURATION),
                window_bytes: WINDOW_BYTES.filter(|_| self.duration.is_none()),
                timeout: self.timeout,
            },
            settings: Settings {
                all_pairs: self.all_pairs,
                min_bytes_per_second: self.min_bandwidth,
                max_latency_us: self.max_latency,
            },
            wait: self.wait.unwrap_or(usual_wait),
            allow: self.allow.clone(),
        }
    }
}

fn narrow<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    integer(text)?.try_into().map_err(|_| "too large".to_owned())
}

/// A name is not looked up yet, as it may appear later. What is all numbers must be an address now.
fn host(text: &str) -> Result<String, String> {
    if text.trim().chars().all(|letter| letter.is_ascii_digit() || letter == '.') {
        look_up(text.trim(), 0).map_err(|error| error.to_string())?;
    }
    if text.contains("]:") || text.matches(':').count() == 1 {
        return Err("give the port with --port".to_owned());
    }
    Ok(text.to_owned())
}

fn known_port(text: &str) -> Result<u16, String> {
    Some(port(text)?).filter(|&port| port > 0).ok_or_else(|| "no host can find port 0".to_owned())
}

fn gpus(text: &str) -> Result<Gpus, String> {
    let text = text.trim().to_ascii_lowercase();
    let (kind, ordinal) = match text.split_once(':') {
        Some((kind, ordinal)) => (kind, Some(narrow(ordinal)?)),
        None => (text.as_str(), None),
    };
    match kind {
        "cuda" | "rocm" => Ok(Gpus { rocm: kind == "rocm", ordinal }),
        _ => Err("not cuda or rocm, or one such as cuda:0".to_owned()),
    }
}

/// Rates count in powers of 1000. As everywhere in networks, `b` is a bit and `B` a byte.
fn bytes_per_second(text: &str) -> Result<f64, String> {
    let refusal = || "not a rate such as 380, 200Mbit/s or 45GB/s".to_owned();
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = ["/s", "/sec", "ps"].iter().find_map(|per| unit.strip_suffix(per)).unwrap_or(unit);
    let (prefix, base) =
        unit.split_at_checked(1).unwrap_or((if unit.is_empty() { "G" } else { "" }, ""));
    let scale = match prefix {
        "k" | "K" => 1e3,
        "m" | "M" => 1e6,
        "g" | "G" => 1e9,
        "t" | "T" => 1e12,
        _ => return Err(refusal()),
    };
    let bytes = match base {
        "B" => 1.0,
        "" | "b" | "bit" | "Bit" | "bits" => 1.0 / 8.0,
        _ => return Err(refusal()),
    };
    Ok(decimal(number).map_err(|_| refusal())? * scale * bytes)
}

fn microseconds(text: &str) -> Result<f64, String> {
    decimal(text).or_else(|_| Ok(duration(text)?.as_secs_f64() * 1e6))
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn a_rate_is_read_in_bits_unless_it_says_bytes() {
        for text in ["200", "200G", "200 Gb/s", "200gbit", "200000Mbps", "25GB/s", " 0.2Tbit/s\n"] {
            assert_eq!(bytes_per_second(text), Ok(25e9), "{text}");
        }
        for text in ["", "G", "-1", "200GiB/s", "200 furlongs", "2é", "inf"] {
            assert!(bytes_per_second(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_the_default_duration_is_cut_short_on_a_fast_link() {
        let plan = |words: &[&str]| {
            let command = TestArgs::augment_args(Command::new("test").no_binary_name(true));
            TestArgs::from_arg_matches(&command.get_matches_from(words)).unwrap().config().plan
        };
        assert_eq!(plan(&[]).window_bytes, WINDOW_BYTES);
        assert_eq!(plan(&["-D", "200ms"]), Plan { window_bytes: None, ..plan(&[]) });
    }

    #[test]
    fn a_latency_is_in_microseconds_unless_it_has_a_unit() {
        assert_eq!(["2.5", "2ms"].map(microseconds), [Ok(2.5), Ok(2000.0)]);
    }
}
