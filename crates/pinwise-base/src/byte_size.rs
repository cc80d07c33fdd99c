//! Formats a number of bytes for messages and tables.

use std::fmt;

/// A number of bytes that prints in binary units with at most two decimals: `0 B`, `8 MiB`,
/// `1.5 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

impl From<usize> for ByteSize {
    fn from(bytes: usize) -> Self {
        Self(bytes as u64)
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let step = self.0.checked_ilog2().unwrap_or(0) / 10;
        let hundredths = (self.0 as f64 * 100.0 / (1u64 << (10 * step)) as f64).round();
        f.pad(&format!("{} {}", hundredths / 100.0, UNITS[step as usize]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_the_largest_unit_that_fits() {
        for (bytes, text) in [
            (0, "0 B"),
            (1023, "1023 B"),
            (1024, "1 KiB"),
            (8 << 20, "8 MiB"),
            (3 << 29, "1.5 GiB"),
            (4_255_792, "4.06 MiB"),
            (u64::MAX, "16 EiB"),
        ] {
            assert_eq!(ByteSize(bytes).to_string(), text);
        }
    }
}
