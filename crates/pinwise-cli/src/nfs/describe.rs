//! `pinwise nfs ls` and `stat`. Names and owners are the server's text, so all are escaped here.

use std::{
    fmt::Write,
    future::ready,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use pinwise::{Budget, ByteSize, Result};
use pinwise_base::text::printable;
use pinwise_nfs::{Attributes, Entry, Kind};
use rustix::io::Errno;
use serde_json::{Value, json};

use super::remote::RemotePath;
use crate::copying::put_name;

/// The start of the year 10000, from which RFC 3339 cannot write a time.
const END_OF_DATES: Duration = Duration::from_secs(253_402_300_800);

/// What a byte of text costs until it is printed. It is held up to four times, and an escape makes it up to six.
const PER_BYTE: usize = 24;

/// How many links of a listing are read at once.
const LINKS_AT_ONCE: usize = 16;

/// How listing a file fails, or a link that leads to no directory of the server's.
const NO_DIRECTORY: [Errno; 4] = [Errno::NOTDIR, Errno::NOENT, Errno::LOOP, Errno::XDEV];

/// Different names stay different, and none acts on a terminal.
pub(super) fn text(name: &Path) -> String {
    if let Some(name) = name.to_str() {
        return printable(name);
    }
    let chunks = name.as_os_str().as_bytes().utf8_chunks();
    chunks
        .map(|chunk| format!("{}{}", printable(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}

/// Its word, and its letter in `ls -l`.
fn kind(kind: Kind) -> (&'static str, char) {
    match kind {
        Kind::File => ("file", '-'),
        Kind::Directory => ("directory", 'd'),
        Kind::BlockDevice => ("block device", 'b'),
        Kind::CharacterDevice => ("character device", 'c'),
        Kind::Symlink => ("symlink", 'l'),
        Kind::Socket => ("socket", 's'),
        Kind::Fifo => ("fifo", 'p'),
        _ => ("other", '?'),
    }
}

/// Such as `drwxr-sr-x`.
fn permissions(type_letter: char, mode: u32) -> String {
    let mut letters = String::with_capacity(10);
    letters.push(type_letter);
    for (shift, special, [with_x, alone]) in
        [(6, 0o4000, ['s', 'S']), (3, 0o2000, ['s', 'S']), (0, 0o1000, ['t', 'T'])]
    {
        let has = |bit: u32| mode >> shift & bit != 0;
        letters.push(if has(4) { 'r' } else { '-' });
        letters.push(if has(2) { 'w' } else { '-' });
        letters.push(match (has(1), mode & special != 0) {
            (true, true) => with_x,
            (false, true) => alone,
            (true, false) => 'x',
            (false, false) => '-',
        });
    }
    letters
}

/// RFC 3339 in UTC. Before 1970 and after 9999 it is `@` and the seconds since 1970, as `date` reads.
fn date(time: SystemTime, format: fn(SystemTime) -> humantime::Rfc3339Timestamp) -> String {
    match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(since) if since < END_OF_DATES => format(time).to_string(),
        Ok(since) => format!("@{}", since.as_secs()),
        Err(before) => format!("@-{}", before.duration().as_secs()),
    }
}

fn exact(time: SystemTime) -> String {
    date(time, humantime::format_rfc3339_nanos)
}

struct Item {
    name: PathBuf,
    attributes: Option<Attributes>,
    /// What it points to, if it is a link.
    link: Option<PathBuf>,
}

impl Item {
    fn is_link(&self) -> bool {
        self.attributes.as_ref().is_some_and(|attributes| attributes.kind == Kind::Symlink)
    }

    /// The most memory that it takes until it is printed, without a link's target.
    fn cost(&self, long: bool, json: bool) -> usize {
        let fixed = match (json, long) {
            (true, _) => 6 << 10,
            (false, true) => 2 << 10,
            (false, false) => 1 << 10,
        };
        let owners = self.attributes.as_ref().map_or(0, |it| it.owner.len() + it.group.len());
        fixed + PER_BYTE * (self.name.as_os_str().len() + owners)
    }

    fn json(&self) -> Value {
        let mut object = self.attributes.as_ref().map_or(json!({}), |attributes| {
            json!({
                "type": kind(attributes.kind).0,
                "mode": format!("{:04o}", attributes.mode),
                "links": attributes.links,
                "owner": attributes.owner,
                "group": attributes.group,
                "size_bytes": attributes.size,
                "used_bytes": attributes.used,
                "file_id": attributes.file_id,
                "accessed": exact(attributes.accessed),
                "modified": exact(attributes.modified),
                "changed": exact(attributes.changed),
            })
        });
        put_name(&mut object, "name", &self.name);
        if let Some(link) = &self.link {
            put_name(&mut object, "target", link);
        }
        object
    }

    fn label(&self) -> String {
        match &self.link {
            Some(link) => format!("{} -> {}", text(&self.name), text(link)),
            None => text(&self.name),
        }
    }

    /// The widths of its owner, group, links, size and time.
    fn widths(&self) -> [usize; 5] {
        let Some(attributes) = &self.attributes else { return [1; 5] };
        let digits = |number: u64| number.checked_ilog10().unwrap_or(0) as usize + 1;
        let since = attributes.modified.duration_since(SystemTime::UNIX_EPOCH);
        let time = if since.is_ok_and(|since| since < END_OF_DATES) {
            "1970-01-01T00:00:00Z".len()
        } else {
            exact(attributes.modified).len()
        };
        [
            printable(&attributes.owner).chars().count(),
            printable(&attributes.group).chars().count(),
            digits(attributes.links.into()),
            digits(attributes.size),
            time,
        ]
    }
}

/// The lines of `ls -l`. They are written straight into one text, as there may be millions.
fn long_lines(items: &[&Item]) -> String {
    let mut widths = [0; 5];
    for item in items {
        for (widest, width) in widths.iter_mut().zip(item.widths()) {
            *widest = width.max(*widest);
        }
    }
    let [owner, group, links, size, time] = widths;
    let mut lines = String::new();
    for item in items {
        let label = item.label();
        // Writing to a string cannot fail.
        let _ = match &item.attributes {
            Some(it) => writeln!(
                lines,
                "{}  {:owner$}  {:group$}  {:links$}  {:size$}  {:>time$}  {label}",
                permissions(kind(it.kind).1, it.mode),
                printable(&it.owner),
                printable(&it.group),
                it.links,
                it.size,
                date(it.modified, humantime::format_rfc3339_seconds),
            ),
            None => writeln!(
                lines,
                "{0:10}  {0:owner$}  {0:group$}  {0:>links$}  {0:>size$}  {0:>time$}  {label}",
                "?"
            ),
        };
    }
    lines
}

fn item(remote: &RemotePath) -> Result<Item> {
    let attributes = Some(remote.client.stat(&remote.path)?);
    let name = remote.path.file_name().map_or(remote.path.clone(), PathBuf::from);
    let mut item = Item { name, attributes, link: None };
    if item.is_link() {
        item.link = Some(remote.client.read_link(&remote.path)?);
    }
    Ok(item)
}

fn is(error: &pinwise::Error, errno: Errno) -> bool {
    error.raw_os_error() == Some(errno.raw_os_error())
}

/// Reads the targets of the links, and calls `charge` with each. It drops the links that have gone meanwhile.
fn read_links(
    remote: &RemotePath,
    items: &mut Vec<Item>,
    mut charge: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let links = items.iter_mut().filter(|item| item.is_link());
    let reads = stream::iter(links).map(async |item| {
        match remote.client.read_link_async(remote.path.join(&item.name)).await {
            Err(error) if is(&error, Errno::NOENT) => Ok(0),
            target => Ok(item.link.insert(target?).as_os_str().len()),
        }
    });
    let charged = |len| ready(charge(PER_BYTE * len));
    pinwise_runtime::block(reads.buffer_unordered(LINKS_AT_ONCE).try_for_each(charged))?;
    items.retain(|item| item.link.is_some() || !item.is_link());
    Ok(())
}

pub(super) fn list(remote: &mut RemotePath, long: bool) -> Result<()> {
    let json = remote.wants_json();
    let owner = Budget::process().owner("listing");
    let mut charges = Vec::new();
    let mut charge = |bytes| {
        charges
            .push(owner.charge(bytes).map_err(|error| error.context("cannot hold the listing"))?);
        Ok(())
    };
    let mut items = Vec::new();
    match remote.client.list(&remote.path) {
        Ok(entries) => {
            let item = |entry: Entry| Item {
                name: entry.name.into(),
                attributes: entry.attributes,
                link: None,
            };
            items = entries.into_iter().map(item).collect();
            charge(items.iter().map(|item| item.cost(long, json)).sum())?;
            if long || json {
                read_links(remote, &mut items, charge)?;
            }
        }
        // A file, or a link that leads to no directory, is listed itself.
        Err(error) if NO_DIRECTORY.iter().any(|&errno| is(&error, errno)) => {
            items.push(item(remote).map_err(|_| error)?);
        }
        Err(error) => return Err(error),
    }
    // References are cheaper to move than items, and bytes cheaper to compare than paths.
    let mut sorted: Vec<_> = items.iter().map(|item| (item.name.as_os_str(), item)).collect();
    sorted.sort_unstable_by_key(|&(name, _)| name);
    let sorted: Vec<_> = sorted.into_iter().map(|(_, item)| item).collect();
    let mut lines = String::new();
    let mut entries = Vec::new();
    if json {
        entries.extend(sorted.into_iter().map(Item::json));
    } else if long {
        lines = long_lines(&sorted);
    } else {
        lines.extend(sorted.into_iter().map(|item| text(&item.name) + "\n"));
    }
    let mut fields = json!({});
    fields["entries"] = Value::Array(entries);
    remote.report(lines, fields);
    Ok(())
}

pub(super) fn stat(remote: &mut RemotePath) -> Result<()> {
    let item = item(remote)?;
    let attributes = item.attributes.as_ref().expect("stat gives them");
    let (word, letter) = kind(attributes.kind);
    let bytes = |count: u64| format!("{count} ({})", ByteSize(count));
    let rows = [
        ("name", item.label()),
        ("type", word.into()),
        ("size", bytes(attributes.size)),
        ("used", bytes(attributes.used)),
        ("mode", format!("{:04o} ({})", attributes.mode, permissions(letter, attributes.mode))),
        ("owner", printable(&attributes.owner)),
        ("group", printable(&attributes.group)),
        ("links", attributes.links.to_string()),
        ("file id", attributes.file_id.to_string()),
        ("accessed", exact(attributes.accessed)),
        ("modified", exact(attributes.modified)),
        ("changed", exact(attributes.changed)),
        ("through", format!("NFSv{} on {}", remote.version, remote.device)),
    ];
    let lines = rows.map(|(label, value)| format!("{label:<10}{value}\n")).concat();
    remote.report(lines, item.json());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    #[test]
    fn permissions_read_as_in_ls() {
        assert_eq!(permissions('d', 0o1777), "drwxrwxrwt");
        assert_eq!(permissions('-', 0o6740), "-rwsr-S---");
    }

    #[test]
    fn every_time_can_be_written() {
        let epoch = SystemTime::UNIX_EPOCH;
        assert_eq!(exact(epoch + Duration::new(86400, 5)), "1970-01-02T00:00:00.000000005Z");
        assert_eq!(exact(epoch - Duration::from_secs(7)), "@-7");
        assert_eq!(exact(epoch + END_OF_DATES), "@253402300800");
    }

    #[test]
    fn different_names_stay_different() {
        let shown = |bytes| text(OsStr::from_bytes(bytes).as_ref());
        assert_eq!(shown(b"a\xff\x1b[2J\n"), r"a\xff\u{1b}[2J\n");
        assert_eq!(shown(br"a\xff"), r"a\\xff");
        assert_eq!(shown("नमस्ते 文件".as_bytes()), "नमस्ते 文件");
    }
}
