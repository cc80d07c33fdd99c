//! Reading `/sys` and `/proc`, where any file may be absent or refuse to be read.

use std::{fs, path::PathBuf};

#[derive(Clone, Debug)]
pub(super) struct Node(PathBuf);

impl Node {
    pub(super) fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub(super) fn at(&self, path: &str) -> Self {
        Self(self.0.join(path))
    }

    pub(super) fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// In order, with `2` before `10`.
    pub(super) fn children(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut children: Vec<_> = entries.map(|entry| Self(entry.path())).collect();
        children.sort_by_cached_key(|child| (child.name().len(), child.name()));
        children
    }

    /// Empty if it cannot be read.
    pub(super) fn text(&self) -> String {
        fs::read_to_string(&self.0).unwrap_or_default().trim().into()
    }

    /// Its first word, as in `16.0 GT/s PCIe`.
    pub(super) fn number<T: std::str::FromStr>(&self) -> Option<T> {
        self.text().split_whitespace().next()?.parse().ok()
    }
}
