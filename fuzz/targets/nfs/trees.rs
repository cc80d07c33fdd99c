//! Copies of folders, whose listings, kinds, handles and links are the server's to lie about.

use std::{fs, os::unix::fs::symlink, path::Path};

use pinwise::Result;
use pinwise_fuzz::pattern;
use pinwise_nfs::{Client, TreeOptions};
use tempfile::TempDir;

use crate::{is_honest, server::script};

/// The second copy meets what the first has left, and neither makes anything beside its destination.
pub fn get(client: &Client, size: usize) -> Result<()> {
    let outside = TempDir::new().unwrap();
    let destination = outside.path().join("inside");
    fs::create_dir(&destination).unwrap();
    let first = client.get_tree(&["/d"], &destination, TreeOptions::new());
    let second = client.get_tree(&["/d"], &destination, TreeOptions::new());
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1, "a copy has left its destination");
    first.and(second)?;
    if is_honest() {
        let copy = destination.join("d");
        assert!(fs::read(copy.join("f")).unwrap() == pattern(0, size), "a read went wrong");
        assert_eq!(fs::read_link(copy.join("l")).unwrap(), Path::new("d/f"));
        assert!(copy.join("e").is_dir());
    }
    Ok(())
}

/// The server remembers nothing of what it is told to make, so it is never honest here.
pub fn put(client: &Client, size: usize) -> Result<()> {
    script().input.faults += 1;
    let source = TempDir::new().unwrap();
    let folder = source.path().join("d");
    fs::create_dir_all(folder.join("e")).unwrap();
    fs::write(folder.join("f"), pattern(0, size)).unwrap();
    fs::write(folder.join("e/x"), pattern(0, size)).unwrap();
    symlink("f", folder.join("l")).unwrap();
    client.put_tree(&[folder], "/d", TreeOptions::new()).map(drop)
}
