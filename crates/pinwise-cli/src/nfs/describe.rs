//! `pinwise nfs ls` and `stat`. Names and owners are the server's text, so all are escaped here.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use pinwise::{Budget, ByteSize, Result};
use pinwise_base::text::{columns, printable};
use pinwise_nfs::{Attributes, Kind};
use rustix::io::Errno;
use serde_json::{Value, json};

use super::remote::RemotePath;
use crate::copying::put_name;

/// The start of the year 10000, from which RFC 3339 cannot write a time.
const END_OF_DATES: Duration = Duration::from_secs(253_402_300_800);

/// How listing a file fails, or a link that leads to no directory of the server's.
const NO_DIRECTORY: [Errno; 4] = [Errno::NOTDIR, Errno::NOENT, Errno::LOOP, Errno::XDEV];

/// Different names stay different, and none acts on a terminal.
pub(super) fn text(name: &Path) -> String {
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
    let mut letters = String::from(type_letter);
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

    /// The most memory that it takes until it is printed.
    fn cost(&self, long: bool, json: bool) -> usize {
        /// A text is held up to four times, and an escape makes one byte up to six.
        const PER_BYTE: usize = 24;
        let fixed = match (json, long) {
            (true, _) => 6 << 10,
            (false, true) => 2 << 10,
            (false, false) => 1 << 10,
        };
        let link = self.link.as_ref().map_or(0, |link| link.as_os_str().len());
        let owners = self.attributes.as_ref().map_or(0, |it| it.owner.len() + it.group.len());
        fixed + PER_BYTE * (self.name.as_os_str().len() + link + owners)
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

    /// All but the name, which is left out of the table so that its spaces stay as they are.
    fn row(&self) -> Vec<String> {
        let Some(attributes) = &self.attributes else { return vec!["?".into(); 6] };
        vec![
            permissions(kind(attributes.kind).1, attributes.mode),
            printable(&attributes.owner),
            printable(&attributes.group),
            attributes.links.to_string(),
            attributes.size.to_string(),
            date(attributes.modified, humantime::format_rfc3339_seconds),
        ]
    }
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

pub(super) fn list(remote: &mut RemotePath, long: bool) -> Result<()> {
    let is =
        |error: &pinwise::Error, errno: Errno| error.raw_os_error() == Some(errno.raw_os_error());
    let mut items = Vec::new();
    let owner = Budget::process().owner("listing");
    let mut charges = Vec::new();
    match remote.client.list(&remote.path) {
        Ok(entries) => {
            for entry in entries {
                let mut item =
                    Item { name: entry.name.into(), attributes: entry.attributes, link: None };
                if item.is_link() && (long || remote.wants_json()) {
                    item.link = match remote.client.read_link(remote.path.join(&item.name)) {
                        Err(error) if is(&error, Errno::NOENT) => continue,
                        link => Some(link?),
                    };
                }
                let charge = owner.charge(item.cost(long, remote.wants_json()));
                charges.push(charge.map_err(|error| error.context("cannot hold the listing"))?);
                items.push(item);
            }
        }
        // A file, or a link that leads to no directory, is listed itself.
        Err(error) if NO_DIRECTORY.iter().any(|&errno| is(&error, errno)) => {
            items.push(item(remote).map_err(|_| error)?);
        }
        Err(error) => return Err(error),
    }
    items.sort_by(|a, b| a.name.cmp(&b.name));
    let mut lines = String::new();
    let mut entries = Vec::new();
    if remote.wants_json() {
        entries.extend(items.iter().map(Item::json));
    } else if long {
        let table = columns(&items.iter().map(Item::row).collect::<Vec<_>>(), 3..6);
        lines.extend(
            table.lines().zip(&items).map(|(row, item)| format!("{row}  {}\n", item.label())),
        );
    } else {
        lines.extend(items.iter().map(|item| text(&item.name) + "\n"));
    }
    remote.report(lines, json!({ "entries": entries }));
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
