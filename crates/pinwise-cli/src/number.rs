//! Numbers, sizes and times as people type them. These are value parsers for clap, which puts the
//! option's name before each error.

use std::time::Duration;

pub(crate) use pinwise_base::number::{integer, port, size};

/// A whole number of at least 1.
pub(crate) fn count(text: &str) -> Result<u32, String> {
    let count = u32::try_from(integer(text)?).ok().filter(|&count| count > 0);
    count.ok_or_else(|| format!("not from 1 to {}", u32::MAX))
}

/// A time that may be zero: seconds, or numbers with units, as in `100ms`, `1.5h` or `1m30s`.
pub(crate) fn time(text: &str) -> Result<Duration, String> {
    /// About 30 years, which can be added to any instant.
    const LONGEST: Duration = Duration::from_secs(1_000_000_000);
    // In lower case `1M` is a minute and not a month. humantime wants a digit before a point.
    let text = text.trim().to_ascii_lowercase();
    let text = if text.starts_with('.') { format!("0{text}") } else { text };
    let time = match decimal(&text) {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    time.filter(|&time| time <= LONGEST)
        .ok_or_else(|| "not a time such as 30, 2.5s, 100ms or 1m30s".to_owned())
}

/// A [`time`] that is more than zero.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "not more than 0".to_owned())
}

/// A number that may have a fraction, and is not negative.
pub(crate) fn decimal(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|n| (0.0..f64::INFINITY).contains(n));
    number.ok_or_else(|| "not a number such as 10 or 2.5".to_owned())
}

/// Whole numbers and ranges, such as `0,4-7`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct List(pub Vec<u64>);

pub(crate) fn list(text: &str) -> Result<List, String> {
    const LONGEST: usize = 16384;
    let mut numbers = Vec::new();
    for item in text.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = integer(first)?..=integer(last)?;
        if range.is_empty() {
            return Err(format!("the range {item} runs backwards"));
        }
        numbers.extend(range.take(LONGEST + 1));
        if numbers.len() > LONGEST {
            return Err(format!("more than {LONGEST} numbers"));
        }
    }
    Ok(List(numbers))
}

/// A [`size`] of something in memory.
pub(crate) fn bytes(text: &str) -> Result<usize, String> {
    size(text)?.try_into().map_err(|_| "too large".to_owned())
}

/// The same for the flags of a benchmark's test, where a leading zero means octal, as it does in perftest.
pub(crate) mod perftest {
    use super::List;

    /// Rewrites a number that is in octal, and keeps what follows it.
    fn in_decimal(text: &str) -> Result<String, String> {
        let text = text.trim();
        let rest = text.trim_start_matches(|it: char| it.is_ascii_digit());
        let digits = &text[..text.len() - rest.len()];
        if digits.len() < 2 || !digits.starts_with('0') || rest.starts_with('.') {
            return Ok(text.into());
        }
        match u64::from_str_radix(digits, 8) {
            Ok(number) => Ok(format!("{number}{rest}")),
            Err(cause) => Err(format!("not an octal number, which a leading 0 means: {cause}")),
        }
    }

    pub(crate) fn integer(text: &str) -> Result<u64, String> {
        super::integer(&in_decimal(text)?)
    }

    pub(crate) fn size(text: &str) -> Result<u64, String> {
        super::size(&in_decimal(text)?)
    }

    pub(crate) fn port(text: &str) -> Result<u16, String> {
        super::port(&in_decimal(text)?)
    }

    pub(crate) fn list(text: &str) -> Result<List, String> {
        let numbers = text.split_inclusive([',', '-']).map(in_decimal);
        super::list(&numbers.collect::<Result<String, _>>()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_agree() {
        for text in
            ["8192", "8k", "8K", "8KB", "8KiB", "8 KiB", "0x2000", "08192", "008k", "8192B\r"]
        {
            assert_eq!(size(text), Ok(8192), "{text}");
        }
        assert_eq!((size("0x1b"), size("1G"), size("0")), (Ok(27), Ok(1 << 30), Ok(0)));
        for text in ["1536Mi", "1.5G", "1.50 GiB", "1.5Gi"] {
            assert_eq!(size(text), Ok(3 << 29), "{text}");
        }
        assert_eq!(size("6.38 MiB"), Ok(6_689_915));
        assert_eq!(list("0, 4-6,0x10\r"), Ok(List(vec![0, 4, 5, 6, 16])));
    }

    #[test]
    fn a_leading_zero_is_octal_only_for_perftest() {
        assert_eq!((size("010M"), integer("09"), port("080")), (Ok(10 << 20), Ok(9), Ok(80)));
        for text in ["8192", "020000", "010k", "0x2000", "08.0k"] {
            assert_eq!(perftest::size(text), Ok(8192), "{text}");
        }
        assert_eq!(perftest::list("0, 010-011,0x10"), Ok(List(vec![0, 8, 9, 16])));
        assert!(perftest::integer("09").is_err());
    }

    #[test]
    fn times_have_the_units_of_rds_ping_too() {
        for text in ["0.25", "250ms", "250msec", "250000us", "250000USEC", " 0.25sec\r"] {
            assert_eq!(duration(text), Ok(Duration::from_millis(250)), "{text}");
        }
        assert!(time("0ms") == Ok(Duration::ZERO) && duration("0ms").is_err());
        assert_eq!(duration("1.5h"), duration("90m"));
        for text in ["90", "1.5m", "1m30s", "1m 30s", "1.5 MIN", "90 seconds", ".025h"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert!(["", "s", "-1", "soon", "1x", "0x"].iter().all(|text| time(text).is_err()));
    }

    #[test]
    fn nothing_is_dropped_silently() {
        for text in ["", "k", "8x", "-1", "99999999999T", "8é"] {
            assert!(size(text).is_err(), "{text}");
        }
        for text in ["1.5", "1.5B", "-1.5k", ".k", "1.2.3k", "1,5k", "99999999999.5T"] {
            assert!(size(text).is_err(), "{text}");
        }
        assert!(integer("1K").is_err());
        assert!(port("65536").is_err());
        assert!(["nan", "inf", "-1", "5G"].iter().all(|text| decimal(text).is_err()));
        assert!(["", "1,", "3-1", "0-99999999999"].iter().all(|text| list(text).is_err()));
    }
}
