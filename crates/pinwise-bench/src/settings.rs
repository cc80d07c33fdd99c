//! What the user asked for, and the checked settings with perftest's defaults filled in.

use std::{fmt::Display, ops::RangeInclusive, time::Duration};

use pinwise::{Error, ErrorKind, Mtu, Result};
use serde::Serialize;

use crate::{Kind, Test, Verb};

/// The largest message of `-a` is 2 to this power.
const LARGEST_POWER: u32 = 23;
/// Above this size every request is signalled, unless `-Q` or `-a` is given.
const MODERATED_BYTES: u32 = 8192;
/// With validation each outstanding message has a buffer of its own. The queues are made shallower
/// where those of one direction would take more than this.
const VALIDATED_BYTES: u64 = 64 << 20;

/// A test's options as given. `None` takes the default. The names in errors are perftest's flags.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// `-i`: the device's port.
    pub device_port: Option<u64>,
    /// `-s`: bytes in a message.
    pub size: Option<u64>,
    /// `-a`: every power of two from 2 B to 8 MiB.
    pub all_sizes: bool,
    /// `-n`: messages on each queue pair.
    pub iterations: Option<u64>,
    /// `-D`: seconds to run, or between the rows of an endless run.
    pub seconds: Option<u64>,
    /// `--run_infinitely`.
    pub endless: bool,
    /// `-q`.
    pub queue_pairs: Option<u64>,
    /// `-t`: requests outstanding on each queue pair.
    pub tx_depth: Option<u64>,
    /// `-r`: receives posted on each queue pair.
    pub rx_depth: Option<u64>,
    /// `-Q`: one request in this many is signalled.
    pub signal_every: Option<u64>,
    /// `-l`: requests handed to the device at once.
    pub post_list: Option<u64>,
    /// `-I`: the largest message to send inline.
    pub inline: Option<u64>,
    /// `-m`: the path MTU in bytes.
    pub mtu: Option<u64>,
    /// `-x`: the entry of the port's GID table.
    pub gid_index: Option<u64>,
    /// `-R`: connect, and talk, through the connection manager.
    pub connection_manager: bool,
    /// `--use_hugepages`.
    pub huge_pages: bool,
    /// `--mr_per_qp`.
    pub region_per_queue_pair: bool,
    /// `--crc`.
    pub crc: bool,
    /// `--data_validation`.
    pub validate: bool,
}

/// How long a test runs at each size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "mode", rename_all = "snake_case")]
pub enum Length {
    /// For a number of messages.
    Count {
        /// How many on each queue pair.
        iterations: u64,
    },
    /// For a time, of which only the middle is measured.
    Timed {
        /// The whole time.
        seconds: u32,
        /// What is left out at each end.
        margin_seconds: u32,
    },
    /// Until it is stopped.
    Endless {
        /// The time between rows.
        period_seconds: u32,
    },
}

/// A test's checked settings. See [`Options`] for the flag behind each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Settings {
    /// The test.
    #[serde(skip)]
    pub test: Test,
    /// The device's port.
    #[serde(skip)]
    pub device_port: u8,
    /// The message sizes to run, rising.
    pub sizes: Vec<u32>,
    /// How long each size runs.
    #[serde(flatten)]
    pub length: Length,
    /// Queue pairs.
    pub queue_pairs: u32,
    /// Requests outstanding on each queue pair.
    pub tx_depth: u32,
    /// Receives posted on each queue pair; 0 outside the send tests.
    pub rx_depth: u32,
    /// One request in this many is signalled.
    pub signal_every: u32,
    /// Requests handed to the device at once.
    pub post_list: u32,
    /// The inline size, if one was demanded.
    #[serde(skip)]
    pub inline: Option<u32>,
    /// The path MTU, if one was demanded.
    #[serde(skip)]
    pub mtu: Option<Mtu>,
    /// The GID, if one was demanded.
    #[serde(skip)]
    pub gid_index: Option<u16>,
    /// Whether everything goes through the connection manager.
    pub connection_manager: bool,
    /// Whether the buffers are on huge pages.
    pub huge_pages: bool,
    /// Whether each queue pair has a region of its own.
    pub region_per_queue_pair: bool,
    /// Whether this end asks for CRC32C.
    pub crc: bool,
    /// Whether every message's bytes are checked.
    pub validate: bool,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn refuse_if(wrong: bool, message: impl Display) -> Result<()> {
    if wrong { Err(invalid(message.to_string())) } else { Ok(()) }
}

fn within<T>(flag: &str, value: Option<u64>, range: RangeInclusive<T>) -> Result<Option<T>>
where
    T: Display + PartialOrd + TryFrom<u64>,
{
    let check = |value| {
        T::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
            let (least, most) = (range.start(), range.end());
            invalid(format!("{flag} is {value}, but must be from {least} to {most}"))
        })
    };
    value.map(check).transpose()
}

impl Options {
    /// Refuses the options that would have no effect on `test`.
    fn check_applies(&self, test: Test) -> Result<()> {
        let latency = test.kind == Kind::Latency;
        let above = |value: Option<u64>, least| value.is_some_and(|value| value > least);
        let other_size = self.all_sizes || self.size.is_some_and(|size| size != 8);
        let one_at_a_time = "it has one message in flight";
        for (given, flag, reason) in [
            (latency && above(self.queue_pairs, 1), "-q", one_at_a_time),
            (latency && above(self.post_list, 1), "-l", one_at_a_time),
            (latency && self.endless, "--run_infinitely", "that is for the bandwidth tests"),
            (
                latency && test.verb.fetches() && above(self.signal_every, 1),
                "-Q",
                "it times every completion",
            ),
            (test.verb != Verb::Send && self.rx_depth.is_some(), "-r", "it posts no receives"),
            (test.verb.fetches() && above(self.inline, 0), "-I", "its requests carry no data"),
            (test.verb == Verb::Atomic && other_size, "-s or -a", "an atomic is always 8 bytes"),
        ] {
            refuse_if(given, format_args!("{test} does not take {flag}: {reason}"))?;
        }
        let by_time = self.seconds.is_some() || self.endless;
        refuse_if(self.all_sizes && self.size.is_some(), "-a runs every size: leave out -s or -a")?;
        refuse_if(self.all_sizes && by_time, "-a cannot be combined with -D or --run_infinitely")?;
        refuse_if(
            self.iterations.is_some() && by_time,
            "-n cannot be combined with -D or --run_infinitely, which run by the clock",
        )
    }

    fn sizes(&self, test: Test) -> Result<Vec<u32>> {
        if self.all_sizes {
            return Ok((1..=LARGEST_POWER).map(|power| 1 << power).collect());
        }
        let default = match (test.verb, test.kind) {
            (Verb::Atomic, _) => 8,
            (_, Kind::Bandwidth) => 65536,
            (_, Kind::Latency) => 2,
        };
        Ok(vec![within("-s (--size)", self.size, 1..=i32::MAX as u32)?.unwrap_or(default)])
    }

    fn length(&self, test: Test) -> Result<Length> {
        let seconds = within("-D (--duration)", self.seconds, 1..=i32::MAX as u32)?;
        let iterations = within("-n (--iters)", self.iterations, 5..=1u64 << 32)?;
        let write_bw = test == Test { verb: Verb::Write, kind: Kind::Bandwidth };
        Ok(match seconds {
            _ if self.endless => Length::Endless { period_seconds: seconds.unwrap_or(5) },
            Some(seconds) => Length::Timed { seconds, margin_seconds: seconds / 4 },
            None => Length::Count {
                iterations: iterations.unwrap_or(if write_bw { 5000 } else { 1000 }),
            },
        })
    }
}

impl Settings {
    /// Checks `options` and fills in the defaults of `test`.
    pub fn new(test: Test, options: &Options) -> Result<Self> {
        options.check_applies(test)?;
        let (sizes, length) = (options.sizes(test)?, options.length(test)?);
        let largest = sizes[sizes.len() - 1];
        let queue_pairs = within("-q (--qp)", options.queue_pairs, 1..=16384u32)?.unwrap_or(1);
        let post_list = within("-l (--post_list)", options.post_list, 1..=15000u32)?.unwrap_or(1);

        let mut deepest = u64::from(u32::MAX);
        if options.validate {
            let fits = VALIDATED_BYTES / u64::from(largest.max(64)) / u64::from(queue_pairs);
            deepest = fits.max(post_list.into());
        }
        if let Length::Count { iterations } = length {
            refuse_if(
                iterations % u64::from(post_list) != 0,
                format_args!("-n is {iterations}, which is not a multiple of -l {post_list}"),
            )?;
            deepest = deepest.min(iterations);
        }
        let tx_depth = within("-t (--tx-depth)", options.tx_depth, 1..=15000)?
            .unwrap_or(if test.kind == Kind::Bandwidth { 128 } else { 1 })
            .min(deepest as u32);
        let rx_depth = within("-r (--rx-depth)", options.rx_depth, 1..=16384)?
            .unwrap_or(if test.verb == Verb::Send { 512 } else { 0 })
            .min(deepest as u32);
        refuse_if(
            post_list > tx_depth,
            format_args!("-l is {post_list}, but the send queue (-t) holds only {tx_depth}"),
        )?;

        let signal_every = match within("-Q (--cq-mod)", options.signal_every, 1..=1024)? {
            Some(given) => given.min(tx_depth),
            None if post_list > 1 => post_list,
            None if test.kind == Kind::Latency && test.verb.fetches() => 1,
            None if largest > MODERATED_BYTES && !options.all_sizes => 1,
            None => tx_depth.min(100),
        };
        refuse_if(
            post_list > 1 && post_list % signal_every != 0,
            format_args!("-l is {post_list}, which is not a multiple of -Q {signal_every}"),
        )?;

        let mtu = options.mtu.map(|bytes| {
            u32::try_from(bytes).ok().and_then(Mtu::from_bytes).ok_or_else(|| {
                invalid(format!("-m (--mtu) is {bytes}, but must be 256, 512, 1024, 2048 or 4096"))
            })
        });
        Ok(Self {
            test,
            device_port: within("-i (--ib-port)", options.device_port, 1..=u8::MAX)?.unwrap_or(1),
            sizes,
            length,
            queue_pairs,
            tx_depth,
            rx_depth,
            signal_every,
            post_list,
            inline: within("-I (--inline_size)", options.inline, 0..=1024)?,
            mtu: mtu.transpose()?,
            gid_index: within("-x (--gid-index)", options.gid_index, 0..=u16::MAX)?,
            connection_manager: options.connection_manager,
            huge_pages: options.huge_pages,
            region_per_queue_pair: options.region_per_queue_pair,
            crc: options.crc,
            validate: options.validate,
        })
    }

    /// The largest message.
    pub fn largest(&self) -> u32 {
        self.sizes.iter().copied().max().unwrap_or(0)
    }

    /// Whether regions let the device reorder its writes. `write-lat` takes a message's last byte
    /// as the sign that all of it is there, which only holds in order.
    pub fn relaxed_ordering(&self) -> bool {
        self.test != Test { verb: Verb::Write, kind: Kind::Latency }
    }

    /// The longest that the peer may give no sign of life: 10 s, plus 10 ms for each queue pair,
    /// plus 1 s for each 4 MiB that can be in flight.
    pub fn patience(&self) -> Duration {
        let messages = u64::from(self.queue_pairs) * u64::from(self.tx_depth);
        Duration::from_secs(10 + ((messages * u64::from(self.largest())) >> 22))
            + Duration::from_millis(10) * self.queue_pairs
    }

    /// Whether each write is followed by a read of the same bytes, to validate them.
    pub(crate) fn reads_back(&self) -> bool {
        self.validate && self.test == Test { verb: Verb::Write, kind: Kind::Bandwidth }
    }

    /// The inline size to ask for when none is demanded.
    pub(crate) fn default_inline(&self) -> u32 {
        match (self.test.kind, self.test.verb) {
            (Kind::Latency, Verb::Write) => 220,
            (Kind::Latency, Verb::Send) => 236,
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(test: &str, change: fn(&mut Options)) -> Result<Settings> {
        let mut options = Options::default();
        change(&mut options);
        Settings::new(test.parse().unwrap(), &options)
    }

    fn shape(test: &str, change: fn(&mut Options)) -> (u32, u32, u32, u32) {
        let s = settings(test, change).unwrap();
        (s.largest(), s.tx_depth, s.rx_depth, s.signal_every)
    }

    #[test]
    fn defaults_are_perftests() {
        assert_eq!(shape("write-bw", |_| ()), (65536, 128, 0, 1));
        assert_eq!(shape("send-bw", |o| o.size = Some(8192)), (8192, 128, 512, 100));
        assert_eq!(shape("read-bw", |o| o.all_sizes = true), (8 << 20, 128, 0, 100));
        assert_eq!(shape("atomic-bw", |o| o.post_list = Some(20)), (8, 128, 0, 20));
        assert_eq!(shape("send-lat", |_| ()), (2, 1, 512, 1));
        let length = |test, change| settings(test, change).unwrap().length;
        assert_eq!(length("write-bw", |_| ()), Length::Count { iterations: 5000 });
        assert_eq!(length("read-bw", |_| ()), Length::Count { iterations: 1000 });
        assert_eq!(
            length("read-lat", |o| o.seconds = Some(10)),
            Length::Timed { seconds: 10, margin_seconds: 2 }
        );
        assert_eq!(length("send-bw", |o| o.endless = true), Length::Endless { period_seconds: 5 });
    }

    #[test]
    fn depths_are_capped_by_the_count_and_by_validation() {
        assert_eq!(shape("send-bw", |o| (o.size, o.iterations) = (Some(1), Some(7))), (1, 7, 7, 7));
        let validated = shape("send-bw", |o| (o.size, o.validate) = (Some(8 << 20), true));
        assert_eq!(validated, (8 << 20, 8, 8, 1));
        assert_eq!(shape("write-bw", |o| o.iterations = Some(1 << 32)).1, 128);
    }

    #[test]
    fn bad_options_are_named() {
        let refused = |test, change, words: &str| {
            let error = settings(test, change).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        };
        refused("write-bw", |o| o.size = Some(0), "-s (--size) is 0, but must be from 1 to");
        refused("write-bw", |o| o.device_port = Some(257), "-i (--ib-port) is 257");
        refused("write-bw", |o| o.mtu = Some(1500), "-m (--mtu) is 1500");
        refused("write-bw", |o| o.post_list = Some(3), "not a multiple of -l 3");
        refused("write-bw", |o| o.post_list = Some(200), "holds only 128");
        refused("write-bw", |o| (o.post_list, o.signal_every) = (Some(10), Some(4)), "of -Q 4");
        refused("write-bw", |o| (o.all_sizes, o.seconds) = (true, Some(1)), "-a cannot");
        refused("write-bw", |o| o.rx_depth = Some(1), "does not take -r");
        refused("send-lat", |o| o.queue_pairs = Some(2), "does not take -q");
        refused("read-bw", |o| o.inline = Some(1), "does not take -I");
        refused("atomic-lat", |o| o.size = Some(16), "always 8 bytes");
    }

    #[test]
    fn patience_grows_with_the_work_in_flight() {
        let patience = |test| settings(test, |_| ()).unwrap().patience().as_millis();
        assert_eq!((patience("send-lat"), patience("write-bw")), (10_010, 12_010));
    }
}
