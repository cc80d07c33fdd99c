//! Lists of hosts, in Slurm's syntax or from a file.
//!
//! A list is refused as soon as it passes [`MAX_HOSTS`], so a slip such as `n[1-9999999999]` takes
//! neither time nor memory.

use std::{collections::HashSet, fs::File, io::Read, path::Path};

use pinwise::{ByteSize, Error, Result};

/// The most hosts, or ranks, in one test.
pub const MAX_HOSTS: usize = 16_384;
const MAX_FILE_BYTES: u64 = 4 << 20;
/// The longest name of DNS, with a port.
const MAX_NAME_BYTES: usize = 260;

/// The hosts of a list such as `gpu[001-064],login`, each once and in order.
pub fn parse(list: &str) -> Result<Vec<String>> {
    let mut hosts = Hosts::default();
    hosts.add(list)?;
    Ok(hosts.names)
}

/// The hosts of a file with such a list on each line. `#` starts a comment, and Open MPI's
/// `slots=N` is passed over.
pub fn read(path: &Path) -> Result<Vec<String>> {
    let failed = |cause| Error::os(format_args!("cannot read the hosts in {path:?}"), cause);
    let mut text = String::new();
    let file = File::open(path).map_err(failed)?;
    let len = file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text).map_err(failed)?;
    if len as u64 > MAX_FILE_BYTES {
        let most = ByteSize(MAX_FILE_BYTES);
        return Err(Error::invalid_input(format!("{path:?} is longer than {most}")));
    }
    parse_lines(&text).map_err(|error| error.context(format_args!("{path:?}")))
}

fn parse_lines(text: &str) -> Result<Vec<String>> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut hosts = Hosts::default();
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let list = line.split_once('#').map_or(line, |(list, _)| list);
        hosts.add(list).map_err(|error| error.context(format_args!("line {number}")))?;
    }
    Ok(hosts.names)
}

/// The hosts of a list in its own order, with any that it repeats.
pub(crate) fn expand(list: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut in_brackets = false;
    let items = list.split(|letter: char| {
        in_brackets = (in_brackets || letter == '[') && letter != ']';
        !in_brackets && (letter == ',' || letter.is_whitespace())
    });
    for item in items.filter(|item| !item.is_empty() && !is_slot_count(item)) {
        let room = MAX_HOSTS - names.len();
        let expanded = expand_item(item, room).map_err(|why| {
            let shown: String = item.chars().take(80).collect();
            Error::invalid_input(format!("{shown:?} is no host or range of hosts: {why}"))
        })?;
        names.extend(expanded);
    }
    Ok(names)
}

fn is_slot_count(word: &str) -> bool {
    matches!(word.split_once('='), Some(("slots" | "max_slots" | "max-slots", _)))
}

#[derive(Default)]
struct Hosts {
    names: Vec<String>,
    /// In lower case, as DNS compares them.
    seen: HashSet<String>,
    /// With the repeats, which also take time.
    given: usize,
}

impl Hosts {
    fn add(&mut self, list: &str) -> Result<()> {
        for name in expand(list)? {
            self.given += 1;
            if self.seen.insert(name.to_ascii_lowercase()) {
                self.names.push(name);
            }
        }
        // A machine file names a host once for each of its slots.
        if self.names.len() > MAX_HOSTS || self.given > 128 * MAX_HOSTS {
            return Err(Error::invalid_input(too_many()));
        }
        Ok(())
    }
}

fn too_many() -> String {
    format!("a test has at most {MAX_HOSTS} hosts")
}

/// The names of one item such as `rack[1-2]n[01-04]`, of which there may be `room`.
fn expand_item(item: &str, room: usize) -> Result<Vec<String>, String> {
    let mut names = vec![String::new()];
    let mut rest = item;
    while !rest.is_empty() {
        let (choices, after) = next_part(rest)?;
        if names.len() * choices.len() > room {
            return Err(too_many());
        }
        let longer = |name| choices.iter().map(move |choice| format!("{name}{choice}"));
        names = names.iter().flat_map(longer).collect();
        if names.iter().any(|name| name.len() > MAX_NAME_BYTES) {
            return Err(format!("a name has at most {MAX_NAME_BYTES} bytes"));
        }
        rest = after;
    }
    Ok(names)
}

/// What the start of `text` stands for, and the text after it.
fn next_part(text: &str) -> Result<(Vec<String>, &str), String> {
    let Some(opened) = text.strip_prefix('[') else {
        let (plain, rest) = text.split_at(text.find('[').unwrap_or(text.len()));
        check_letters(plain)?;
        return Ok((vec![plain.to_owned()], rest));
    };
    let (inside, rest) = opened.split_once(']').ok_or("a [ is not closed")?;
    // Brackets also enclose an IPv6 address.
    if inside.matches(':').count() >= 2 {
        check_letters(inside)?;
        return Ok((vec![format!("[{inside}]")], rest));
    }
    Ok((numbers(inside)?, rest))
}

fn check_letters(text: &str) -> Result<(), String> {
    let is_stray = |letter: &char| !letter.is_ascii_alphanumeric() && !".-_:%".contains(*letter);
    match text.chars().find(is_stray) {
        Some(letter) => Err(format!("it has {letter:?}")),
        None => Ok(()),
    }
}

/// The numbers of `01-04,7`. Each range is as wide as its first number.
fn numbers(ranges: &str) -> Result<Vec<String>, String> {
    let number = |digits: &str| {
        let is_plain = digits.len() <= 18 && digits.bytes().all(|byte| byte.is_ascii_digit());
        let parsed = digits.parse::<u64>().ok().filter(|_| is_plain);
        parsed.ok_or("brackets hold numbers and ranges, as in [01-04,07]")
    };
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let width = low.trim().len();
        let first = number(low.trim())?;
        let last = number(high.trim())?;
        if last < first {
            return Err(format!("the range {first}-{last} runs backwards"));
        }
        if last - first >= (MAX_HOSTS - all.len()) as u64 {
            return Err(too_many());
        }
        all.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_as_slurm_s_do() {
        for (list, hosts) in [
            ("gpu[008-011]", "gpu008 gpu009 gpu010 gpu011"),
            ("n[9-10,3],login", "n9 n10 n3 login"),
            ("r[1-2]n[1-2].ib", "r1n1.ib r1n2.ib r2n1.ib r2n2.ib"),
            (" a, b\tc,,A\n", "a b c"),
            ("n[1, 3 - 4]", "n1 n3 n4"),
            ("192.0.2.[1-2]:7", "192.0.2.1:7 192.0.2.2:7"),
            ("[::1]:[7-8],fd00::[1-2]", "[::1]:7 [::1]:8 fd00::1 fd00::2"),
        ] {
            assert_eq!(parse(list).unwrap().join(" "), hosts, "{list}");
        }
    }

    #[test]
    fn a_bad_list_is_refused_with_its_cause() {
        for (list, cause) in [
            ("n[1-3", "not closed"),
            ("n1]", "']'"),
            ("n[3-1]", "backwards"),
            ("n[]", "brackets hold"),
            ("n[a-c]", "brackets hold"),
            ("n[+1]", "brackets hold"),
            ("n\x1b[1]", "\\u{1b}"),
            ("n[1-999999999999]", "at most 16384"),
            ("a[1-200]b[1-200]", "at most 16384"),
            ("a[1-16384],b", "at most 16384"),
        ] {
            let error = parse(list).unwrap_err().to_string();
            assert!(error.contains(cause), "{list}: {error}");
        }
        assert_eq!(parse("a[1-16384]").unwrap().len(), MAX_HOSTS);
    }

    #[test]
    fn a_file_is_read_as_people_save_it() {
        let text = "\u{feff}# rack 1\r\n\r\n n[1-2] slots=8 # new\r\nN1\rn3\u{a0}\nn2";
        assert_eq!(parse_lines(text).unwrap(), ["n1", "n2", "n3"]);
        let error = parse_lines("n1\r\nn2;n3\r\n").unwrap_err().to_string();
        assert!(error.starts_with("line 2: \"n2;n3\" is no host"), "{error}");
    }
}
