//! Reads a command line as perftest does, with `getopt_long` and C's conversions, and writes it again
//! in the plain form that our parser takes. It prints nothing, and opens nothing.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use clap::Command;
use pinwise::Result;

use super::abbreviations::{long_name, long_names, resolve, spell_out};
use crate::number::perftest::size;

/// The options that perftest parses in these tests and never uses. Those with `=` take a value. They
/// are for raw Ethernet, or for multicast without `-g`.
const UNUSED: &str = "hop_limit= source_mac= dest_mac= dest_ip= source_ip= dest_port= source_port= \
    ethertype= server client mac_fwd remote_mac= local_mac= remote_ip= local_ip= remote_port= \
    local_port= tcp typical_pkt_size= raw_ipv6 promiscuous sniffer raw_mcast flows= flows_burst= \
    reply_every= vlan_en vlan_pcp= MGID= inline_recv=";

/// They only shape a `--rate_limit`.
const OF_A_RATE_LIMIT: [&str; 3] = ["rate_units", "rate_limit_type", "burst_size"];

/// None if the option is used. Otherwise whether it takes a value.
fn unused(long: &str) -> Option<bool> {
    let mut names = UNUSED.split_whitespace();
    names.find(|name| name.trim_end_matches('=') == long).map(|name| name.ends_with('='))
}

/// As `strtol` with base 0: the number that `text` starts with, or else 0, and what follows it.
fn leading_integer(text: &str) -> (i64, &str) {
    let text = text.trim_start();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (digits, radix) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', next, ..] if next.is_ascii_hexdigit() => (&unsigned[2..], 16),
        [b'0', ..] => (unsigned, 8),
        _ => (unsigned, 10),
    };
    let rest = digits.trim_start_matches(|it: char| it.is_digit(radix));
    match &digits[..digits.len() - rest.len()] {
        "" => (0, text),
        digits => {
            let number = i64::from_str_radix(digits, radix).unwrap_or(i64::MAX);
            (if text.starts_with('-') { -number } else { number }, rest)
        }
    }
}

/// As `strtof`: the number that `text` starts with, or else 0.
fn leading_decimal(text: &str) -> f64 {
    let text = text.trim();
    let mut starts = (1..=text.len()).rev().filter_map(|len| text.get(..len));
    starts.find_map(|start| start.parse().ok()).unwrap_or(0.0)
}

/// What perftest makes of a value, where our parser would refuse it.
fn convert(long: &str, text: &str) -> Option<String> {
    let (number, rest) = leading_integer(text);
    let whole = rest.is_empty().then_some(number);
    // perftest cuts a number to the width of its field, and only then checks it.
    let cut = |bits: u32| {
        let most = (1 << bits) - 1;
        whole.filter(|number| !(0..=most).contains(number)).map(|number| number & most)
    };
    let converted = match long {
        "limit_bw" | "limit_msgrate" | "rate_limit" if text.trim().parse::<f64>().is_err() => {
            return Some(leading_decimal(text).to_string());
        }
        "rate_limit_type" if text == "HW" => return Some("SW".into()),
        "size" if size(text).is_ok_and(|bytes| bytes <= i32::MAX as u64) => None,
        "size" if text.ends_with('K') => number.checked_mul(1 << 10),
        "size" if text.ends_with('M') => number.checked_mul(1 << 20),
        "size" => Some(number).filter(|&bytes| bytes > 0),
        "sl" | "tclass" | "qp-timeout" | "ib-port" | "gid-index" => cut(8),
        "dlid" => cut(16),
        "flow_label" => cut(20),
        "retry_count" => whole.filter(|&count| count > 7).map(|_| 7),
        "outs" | "mtu" => whole.filter(|&number| number < 0).map(|_| 0),
        _ => None,
    };
    converted.map(|number| number.to_string())
}

/// A word, or a part of a cluster of short options.
enum Item<'a> {
    Option {
        long: &'a str,
        value: Option<&'a OsStr>,
    },
    /// The host, or what the parser is to complain of.
    Other(OsString),
}

fn split<'a>(words: &'a [OsString], command: &'a Command) -> Result<Vec<Item<'a>>> {
    let ours = long_names(command);
    let takes_value = |long: &str| {
        let mut arguments = command.get_arguments();
        let found = arguments
            .find(|it| it.get_long_and_visible_aliases().is_some_and(|all| all.contains(&long)));
        found.map(|it| it.get_action().takes_values()).or_else(|| unused(long))
    };
    let mut items = Vec::new();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let bytes = word.as_bytes();
        if bytes == b"--" {
            items.extend([word].into_iter().chain(&mut words).cloned().map(Item::Other));
        } else if let Some(option) = bytes.strip_prefix(b"--") {
            let mut parts = option.splitn(2, |&byte| byte == b'=');
            let typed = parts.next().and_then(|name| str::from_utf8(name).ok());
            let attached = parts.next().map(OsStr::from_bytes);
            let long = typed.map(|typed| resolve(typed, &ours)).transpose()?;
            items.push(match long.and_then(|long| Some((long, takes_value(long)?))) {
                Some((long, true)) if attached.is_none() => {
                    Item::Option { long, value: words.next().map(OsString::as_os_str) }
                }
                Some((long, _)) => Item::Option { long, value: attached },
                None => Item::Other(word.clone()),
            });
        } else if let [b'-', cluster @ ..] = bytes
            && !cluster.is_empty()
        {
            for (at, &short) in cluster.iter().enumerate() {
                let attached = Some(&cluster[at + 1..]).filter(|rest| !rest.is_empty());
                match long_name(short.into()).and_then(|long| Some((long, takes_value(long)?))) {
                    Some((long, false)) => items.push(Item::Option { long, value: None }),
                    Some((long, true)) => {
                        let next = || words.next().map(OsString::as_os_str);
                        let value = attached.map(OsStr::from_bytes).or_else(next);
                        items.push(Item::Option { long, value });
                        break;
                    }
                    None => items.push(Item::Other(OsStr::from_bytes(&[b'-', short]).into())),
                }
            }
        } else {
            items.push(Item::Other(word.clone()));
        }
    }
    Ok(items)
}

/// The program's name and its arguments as `--name=value`, and notes of all that is not taken at its
/// word.
pub(in crate::bench) fn read_like_perftest(
    words: &[OsString],
    mut command: Command,
) -> Result<(Vec<OsString>, Vec<String>)> {
    command.build();
    let items = split(&words[1..], &command)?;
    let is_paced = items.iter().any(|it| matches!(it, Item::Option { long: "rate_limit", .. }));
    let mut plain = vec![words[0].clone()];
    let mut notes = Vec::new();
    for item in items {
        match item {
            Item::Other(word) => plain.push(word),
            Item::Option { long, .. }
                if unused(long).is_some() || (!is_paced && OF_A_RATE_LIMIT.contains(&long)) =>
            {
                notes.push(format!("--{long} has no effect here, as in perftest"));
            }
            Item::Option { long, value: None } => plain.push(format!("--{long}").into()),
            Item::Option { long, value: Some(value) } => {
                let mut word = OsString::from(format!("--{long}="));
                match value.to_str().and_then(|text| convert(long, text)) {
                    Some(converted) => {
                        notes.push(format!("--{long} {value:?} is taken as {converted}"));
                        word.push(converted);
                    }
                    None => word.push(value),
                }
                plain.push(word);
            }
        }
    }
    // This refuses by name the options that pinwise lacks.
    spell_out(&mut plain[1..], command)?;
    Ok((plain, notes))
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::bench::args::Flags;

    fn read(line: &str) -> (String, usize) {
        let words = Vec::from_iter(format!("name {line}").split(' ').map(OsString::from));
        let command = Flags::augment_args(Command::new("name"));
        let (plain, notes) = read_like_perftest(&words, command).unwrap();
        (plain[1..].join(" ".as_ref()).into_string().unwrap(), notes.len())
    }

    #[test]
    fn words_are_split_as_by_getopt() {
        let plain = "--CPU-freq --bidirectional --size=8 host --iters=5 --ib-dev=-x -- -n";
        assert_eq!(read("-Fbs8 host --it 5 -d -x -- -n"), (plain.into(), 0));
    }

    #[test]
    fn values_are_converted_as_in_c_only_where_ours_would_fail() {
        assert_eq!(read("-s 8k -w 1e3 -S 3").1, 0);
        let plain = "--limit_bw=90.5 --size=8 --size=64 --outs=0 --sl=1 --retry_count=7";
        assert_eq!(
            read("-w 90.5Gb -s 8G -s 0x40octets -o -1 -S 257 --retry 99"),
            (plain.into(), 6)
        );
    }

    #[test]
    fn what_perftest_never_uses_is_noted_and_left_out() {
        assert_eq!(
            read("-ZF -J 192.0.2.1 --source_ip=::1 --rate_units M"),
            ("--CPU-freq".into(), 4)
        );
    }
}
