//! Lists abstract Unix sockets from `/proc/net/unix`. It connects to none of them.

use std::{collections::BTreeSet, fs};

use crate::{Error, Result};

/// The names that start with `prefix` among the abstract Unix sockets of this network namespace.
///
/// Each name includes the prefix, and lacks the leading NUL. Any user can bind any name, so ask the
/// kernel for the peer's credentials before trusting a socket.
pub fn abstract_sockets(prefix: &str) -> Result<BTreeSet<String>> {
    let table = fs::read("/proc/net/unix")
        .map_err(|cause| Error::os("cannot list the sockets in /proc/net/unix", cause))?;
    // Other programs' names need not be UTF-8.
    Ok(parse(&String::from_utf8_lossy(&table), prefix))
}

fn parse(table: &str, prefix: &str) -> BTreeSet<String> {
    // The eighth column is the path, where the kernel prints a NUL as `@`. Accepted connections
    // repeat their listener's name.
    let names = table.lines().filter_map(|line| line.split_whitespace().nth(7)?.strip_prefix('@'));
    names.filter(|name| name.starts_with(prefix)).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_abstract_names_with_the_prefix_are_listed_and_each_once() {
        let row = |path| format!("0000: 00000002 00000000 00010000 0001 01 4711 {path}\n");
        let table = ["@ours/1", "@ours/1", "@theirs/2", "ours/3", "", "/a @ours/4"].map(row);
        assert_eq!(Vec::from_iter(parse(&table.concat(), "ours/")), ["ours/1"]);
    }
}
