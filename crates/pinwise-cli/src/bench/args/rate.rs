//! A rate whose unit other options decide, as in `-w 90`. People also write that unit, as in `-w 90G`.

use pinwise::{Error, Result};
use pinwise_bench::RateUnit;

use crate::number::decimal;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Suffix {
    /// It must be the unit in force.
    Unit(RateUnit),
    /// `M` alone, which is also millions of messages.
    Mega,
    Mpps,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::bench) struct Rate {
    pub value: f64,
    suffix: Option<Suffix>,
}

impl Rate {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let number = text.trim_end_matches(|it: char| it.is_alphabetic() || it == '/');
        let suffix = match text[number.len()..].trim_end_matches("/sec").trim_end_matches("/s") {
            "" => None,
            "G" | "g" | "Gb" | "Gbit" | "Gbps" | "gbps" => Some(Suffix::Unit(RateUnit::Gigabits)),
            "MB" | "MiB" | "MBps" => Some(Suffix::Unit(RateUnit::Mebibytes)),
            "p" | "pps" => Some(Suffix::Unit(RateUnit::Messages)),
            "M" => Some(Suffix::Mega),
            "Mpps" | "mpps" => Some(Suffix::Mpps),
            _ => return Err("not a rate such as 2.5, 90Gb or 800MiB".into()),
        };
        Ok(Self { value: decimal(number)?, suffix })
    }

    /// Refuses a suffix other than `unit`, which the option `chooser` sets.
    pub(super) fn check_unit(self, flag: &str, unit: RateUnit, chooser: &str) -> Result<()> {
        let name = match unit {
            _ if self.suffix.is_none_or(|suffix| suffix == Suffix::Unit(unit)) => return Ok(()),
            RateUnit::Mebibytes if self.suffix == Some(Suffix::Mega) => return Ok(()),
            RateUnit::Mebibytes => "MiB/s",
            RateUnit::Gigabits => "Gb/s",
            RateUnit::Messages => "messages a second",
        };
        Err(Error::invalid_input(format!("{flag} is in {name}, and its suffix is another unit"))
            .with_help(format!("{chooser} decides the unit")))
    }

    /// Refuses a suffix other than that of millions of messages.
    pub(super) fn check_millions(self) -> Result<()> {
        match self.suffix {
            Some(Suffix::Unit(_)) => Err(Error::invalid_input("-y is in Mpps, and no other unit")),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suffix_may_only_repeat_the_unit() {
        let gigabits = |text| {
            let rate = Rate::parse(text).ok()?;
            rate.check_unit("-w", RateUnit::Gigabits, "").ok().map(|()| rate.value)
        };
        for text in ["1.5", "1.5G", "1.5 Gb/s", "1.5Gbps\r", "15e-1Gb/sec"] {
            assert_eq!(gigabits(text), Some(1.5), "{text}");
        }
        for text in ["1.5M", "1.5GB", "1.5k", "G", "inf"] {
            assert_eq!(gigabits(text), None, "{text}");
        }
    }
}
