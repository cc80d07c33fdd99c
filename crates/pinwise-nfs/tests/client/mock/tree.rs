//! Files in memory. A handle is a file's index.

use std::collections::BTreeMap;

pub(crate) const FILE: u32 = 1;
pub(crate) const DIRECTORY: u32 = 2;
pub(crate) const LINK: u32 = 5;

/// A cookie, a name and a file.
type Listed<'a> = (u64, &'a [u8], usize);

/// An NFS status.
pub(super) type Outcome<T> = Result<T, u32>;

#[derive(Clone, Default)]
pub(crate) struct File {
    pub kind: u32,
    pub mode: u32,
    pub owner: String,
    pub group: u32,
    pub extra_links: u32,
    /// ACCESS says that it may not be written.
    pub protected: bool,
    /// The users whom its ACL names. A directory's is its default ACL, which also keeps others out.
    pub named: Vec<u32>,
    /// Version 4's change attribute, and the nanoseconds of version 3's `ctime`.
    pub changes: u32,
    /// Seconds and nanoseconds of its last reading, writing and change, once a client has set the first two.
    pub times: Option<[(u64, u32); 3]>,
    pub data: Vec<u8>,
    /// The size in a cache that is out of date. As in Ganesha it also decides `eof`, but not a READ's data.
    pub cached_size: Option<u64>,
    /// What a restart leaves of `data`.
    pub durable: Vec<u8>,
    pub names: BTreeMap<Vec<u8>, usize>,
    /// What a listing shows after its names, such as one of them again.
    pub also_listed: Vec<(Vec<u8>, usize)>,
}

impl File {
    pub(super) fn size(&self) -> u64 {
        self.cached_size.unwrap_or(self.data.len() as u64)
    }

    pub(crate) fn times(&self) -> [(u64, u32); 3] {
        self.times.unwrap_or([(1, 0), (86400, 5), (3, 0)])
    }

    pub(crate) fn set_times(&mut self, accessed: (u64, u32), modified: (u64, u32)) {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap();
        self.times = Some([accessed, modified, (now.as_secs(), now.subsec_nanos())]);
    }
}

pub(crate) struct Tree(pub Vec<File>);

impl Tree {
    pub(super) fn new() -> Self {
        Self(vec![File { kind: DIRECTORY, mode: 0o755, owner: "0".into(), ..File::default() }])
    }

    pub(crate) fn find(&self, path: &str) -> Option<usize> {
        let mut names = path.split('/').filter(|name| !name.is_empty());
        names.try_fold(0, |directory, name| self.lookup(directory, name.as_bytes()).ok())
    }

    pub(crate) fn at(&mut self, path: &str) -> &mut File {
        let index = self.find(path).unwrap_or_else(|| panic!("{path} is missing"));
        &mut self.0[index]
    }

    pub(crate) fn names(&mut self, path: &str) -> Vec<String> {
        self.at(path).names.keys().map(|name| String::from_utf8_lossy(name).into()).collect()
    }

    pub(crate) fn add(&mut self, directory: &str, name: impl AsRef<[u8]>, kind: u32, data: &[u8]) {
        let index = self.create(self.find(directory).unwrap(), name.as_ref(), kind, 0o640).unwrap();
        self.0[index].data = data.to_vec();
        self.0[index].durable = data.to_vec();
    }

    /// Gives a name in the root to a new file, whatever had it.
    pub(crate) fn replace(&mut self, name: &str, data: &[u8]) {
        self.0[0].names.remove(name.as_bytes());
        self.add("/", name, FILE, data);
    }

    pub(super) fn lookup(&self, directory: usize, name: &[u8]) -> Outcome<usize> {
        assert_eq!(self.0[directory].kind, DIRECTORY);
        self.0[directory].names.get(name).copied().ok_or(2)
    }

    pub(super) fn create(
        &mut self,
        at: usize,
        name: &[u8],
        kind: u32,
        mode: u32,
    ) -> Outcome<usize> {
        if self.lookup(at, name).is_ok() {
            return Err(17);
        }
        let index = self.0.len();
        let named = self.0[at].named.clone();
        let mode = if named.is_empty() { mode } else { mode & !0o007 };
        self.0.push(File { kind, mode, named, owner: "0".into(), ..File::default() });
        self.0[at].names.insert(name.to_vec(), index);
        Ok(index)
    }

    pub(super) fn link(&mut self, at: usize, name: &[u8], target: &[u8]) -> Outcome<()> {
        let index = self.create(at, name, LINK, 0o777)?;
        self.0[index].data = target.to_vec();
        self.commit(index);
        Ok(())
    }

    pub(super) fn remove(&mut self, directory: usize, name: &[u8]) -> Outcome<()> {
        if !self.0[self.lookup(directory, name)?].names.is_empty() {
            return Err(66);
        }
        self.0[directory].names.remove(name);
        Ok(())
    }

    pub(super) fn rename(&mut self, from: (usize, &[u8]), to: (usize, &[u8])) -> Outcome<()> {
        let index = self.0[from.0].names.remove(from.1).ok_or(2u32)?;
        self.0[to.0].names.insert(to.1.to_vec(), index);
        Ok(())
    }

    pub(super) fn read(&self, file: usize, offset: u64, count: usize) -> (Vec<u8>, bool) {
        let rest = self.0[file].data.get(offset as usize..).unwrap_or_default();
        let data = &rest[..count.min(rest.len())];
        (data.to_vec(), rest.is_empty() || offset + data.len() as u64 >= self.0[file].size())
    }

    pub(super) fn write(&mut self, file: usize, offset: u64, bytes: &[u8], stable: bool) {
        let File { data, durable, .. } = &mut self.0[file];
        let range = offset as usize..offset as usize + bytes.len();
        for copy in [Some(data), stable.then_some(durable)].into_iter().flatten() {
            copy.extend_from_slice(&vec![0; range.end.saturating_sub(copy.len())]);
            copy[range.clone()].copy_from_slice(bytes);
        }
    }

    pub(super) fn commit(&mut self, file: usize) {
        self.0[file].durable = self.0[file].data.clone();
    }

    /// Up to 10 entries after `cookie`, and whether they are the last.
    pub(super) fn page(&self, directory: usize, cookie: u64) -> (Vec<Listed<'_>>, bool) {
        let names = &self.0[directory].names;
        let also = &self.0[directory].also_listed;
        let all = names.iter().chain(also.iter().map(|(name, index)| (name, index)));
        let entries = (1..).zip(all).map(|(cookie, (name, &index))| (cookie, &name[..], index));
        let is_last = cookie as usize + 10 >= names.len() + also.len();
        (entries.skip(cookie as usize).take(10).collect(), is_last)
    }
}
