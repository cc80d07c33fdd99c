//! The record in which perftest 6.28 states its settings, whatever its peer's version.

use pinwise::ServiceType;

use crate::{Kind, Length, Settings, Verb, settings::Sizing};

/// Its length. Builds with mlx5dv, as distributions' are, add a mask of capabilities.
pub(crate) const SHORT: usize = 312;
pub(crate) const LONG: usize = 320;
/// Where the device's attributes, which are in host order, give the most reads that it serves.
const READS_AT: usize = 224;

/// A setting in the record: a big-endian number of `width` bytes at `offset`.
struct Field {
    name: &'static str,
    offset: usize,
    width: usize,
    value: u64,
}

fn fields(settings: &Settings) -> [Field; 16] {
    // The numbers are the values of perftest's own enums.
    let method = match settings.length {
        Length::Endless { .. } => 2,
        _ => u64::from(settings.sizing == Sizing::All),
    };
    let service = match settings.service {
        ServiceType::Reliable => 0,
        ServiceType::Datagram => 2,
        _ => 1,
    };
    let verb = match settings.test.verb {
        Verb::Send => u64::from(settings.immediate),
        Verb::Write => 2 + u64::from(settings.immediate),
        Verb::Read => 4,
        Verb::Atomic => 5,
    };
    let seconds = match settings.length {
        Length::Timed { seconds, .. } | Length::Endless { period_seconds: seconds } => seconds,
        Length::Count { .. } => 5,
    };
    [
        ("-a or --run_infinitely", 0, 4, method),
        ("-c", 4, 4, service),
        ("the operation", 8, 4, verb),
        ("bandwidth, not latency,", 12, 4, (settings.test.kind == Kind::Bandwidth).into()),
        (
            "-A FETCH_AND_ADD",
            16,
            4,
            (settings.test.verb == Verb::Atomic && !settings.compare_swap).into(),
        ),
        ("running by the clock", 20, 4, settings.quota().is_none().into()),
        ("leaving out --report_gbits", 24, 4, (!settings.gigabits).into()),
        ("-s", 32, 8, settings.largest().into()),
        ("-n", 40, 8, settings.stated_iterations),
        ("--aes_xts", 48, 4, 0),
        ("-q", 52, 4, settings.queue_pairs.into()),
        ("-D", 56, 4, seconds.into()),
        ("-R or -z", 60, 4, settings.managed_control.into()),
        // perftest never sets it: the operation says whether writes carry immediate data.
        ("the unused flag for immediate data", 64, 4, 0),
        ("--no_enhanced_reorder", 68, 4, 0),
        ("--sig_offload", 72, 4, 0),
    ]
    .map(|(name, offset, width, value)| Field { name, offset, width, value })
}

pub(crate) fn emit(settings: &Settings, reads: u8, len: usize) -> Vec<u8> {
    let mut record = vec![0; len];
    for Field { offset, width, value, .. } in fields(settings) {
        record[offset..offset + width].copy_from_slice(&value.to_be_bytes()[8 - width..]);
    }
    record[READS_AT..READS_AT + 4].copy_from_slice(&u32::from(reads).to_ne_bytes());
    record
}

/// Where the peer's record, of at least [`SHORT`] bytes, disagrees.
pub(crate) fn differences(settings: &Settings, record: &[u8]) -> Vec<String> {
    let differ = |Field { name, offset, width, value: ours }| {
        let theirs =
            record[offset..offset + width].iter().fold(0, |n, &byte| n << 8 | u64::from(byte));
        (theirs != ours).then(|| format!("{name} is {ours} here and {theirs} there"))
    };
    fields(settings).into_iter().filter_map(differ).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn immediate_data_shows_in_the_operation_alone() {
        let record = |write_immediate| {
            let options = Options { write_immediate, ..Options::default() };
            emit(&Settings::new("write-bw".parse().unwrap(), &options).unwrap(), 16, LONG)
        };
        let plain = record(false);
        let mut immediate = record(true);
        assert_eq!((plain[11], immediate[11]), (2, 3));
        immediate[11] = 2;
        assert_eq!(plain, immediate);
    }
}
