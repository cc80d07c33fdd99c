//! Making many drafts and folders durable together.
//!
//! A sync for each small file costs a commit of the journal and a flush of the disk. One `syncfs` does
//! that for a whole batch. The order is that of a single copy: no name leads to bytes that are not durable.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    sync::LazyLock,
    time::Instant,
};

use pinwise::{Error, Result};
use rustix::{
    fs::{fstatfs, fsync, futimens, syncfs},
    io::Errno,
    system::uname,
};

use crate::{
    Times,
    draft::{Draft, sync_error},
    folder::times_error,
};

/// Fewer files are synced one by one, as `syncfs` also waits for what other programs have written.
const MANY: usize = 8;

/// Before Linux 5.17, `syncfs` reports success after some failures.
static SYNCFS_REPORTS_ERRORS: LazyLock<bool> = LazyLock::new(|| {
    let system = uname();
    let release = system.release().to_string_lossy();
    let numbers = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    numbers.ge([5, 17])
});

/// Its number in `statfs`.
pub(crate) const EXT4: u32 = 0xef53;

/// Whether `file` is on ext4, XFS, Btrfs, F2FS or tmpfs, which this kernel alone writes and syncs. On others,
/// such as FUSE, `syncfs` may not reach the storage.
pub(crate) fn is_local(file: &File) -> io::Result<bool> {
    const MAGICS: [u32; 5] = [EXT4, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x0102_1994];
    Ok(MAGICS.contains(&(fstatfs(file)?.f_type as u32)))
}

/// A file system.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Volume {
    device: u64,
    /// A `syncfs` that succeeds says as much as an `fsync` of each file.
    trusts_syncfs: bool,
}

impl Volume {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let trusts_syncfs = is_local(file)? && *SYNCFS_REPORTS_ERRORS;
        Ok(Self { device: file.metadata()?.dev(), trusts_syncfs })
    }
}

/// A draft or a changed folder that is not durable yet. It holds a descriptor. A draft that is dropped
/// leaves nothing.
#[derive(Debug)]
pub struct Unsynced {
    file: File,
    draft: Option<Draft>,
    volume: Volume,
    opened: Instant,
    outcome: Result<()>,
}

impl Unsynced {
    pub(crate) fn new(file: File, draft: Option<Draft>, volume: Volume) -> Self {
        Self { file, draft, volume, opened: Instant::now(), outcome: Ok(()) }
    }

    /// Appends all of `bytes` to a draft. After a failure it is never published.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if let Err(cause) = self.file.write_all(bytes) {
            self.outcome = Err(Error::os("the copy cannot be written", cause));
        }
        self.outcome.clone()
    }

    /// Sets a draft's times, after its last write.
    pub fn set_times(&mut self, times: Times) -> Result<()> {
        futimens(&self.file, &times.stamps()).map_err(times_error)
    }

    /// Syncs them all, puts the drafts in their places, and says what became of each. A draft's new name is
    /// durable once its [folder](crate::Folder::unsynced) has been in a later batch.
    pub fn publish_all(mut batch: Vec<Self>) -> Vec<Result<()>> {
        sync(batch.iter_mut().collect());
        let mut drafts: Vec<_> = batch.iter_mut().filter(|it| it.draft.is_some()).collect();
        for Self { file, draft, outcome, .. } in &mut drafts {
            if let (Some(named), Ok(())) = (&mut *draft, &outcome) {
                if named.link_if_new(file) {
                    *draft = None;
                } else {
                    *outcome = named.prepare(file);
                }
            }
        }
        // For their rights and their link counts.
        sync(drafts);
        let finish = |Self { draft, outcome, .. }| {
            outcome?;
            draft.map_or(Ok(()), |mut draft| draft.rename())
        };
        batch.into_iter().map(finish).collect()
    }
}

fn sync(mut batch: Vec<&mut Unsynced>) {
    batch.retain(|it| it.outcome.is_ok());
    batch.sort_by_key(|it| (it.volume.device, it.opened));
    for group in batch.chunk_by_mut(|a, b| a.volume == b.volume) {
        // A descriptor is told of the failures since it was opened, so this is the oldest.
        let oldest = &group[0];
        if group.len() >= MANY && syncfs(&oldest.file).is_ok() && oldest.volume.trusts_syncfs {
            continue;
        }
        // After a `syncfs` these have little left to do, and tell which file a failure has met.
        for it in group {
            let synced = match fsync(&it.file) {
                Err(Errno::INVAL) => syncfs(&it.file),
                synced => synced,
            };
            it.outcome = synced.map_err(sync_error);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem;

    use super::*;
    use crate::place::Place;

    #[test]
    fn a_draft_whose_write_has_failed_is_never_published() {
        let folder = tempfile::tempdir().unwrap();
        let place = Place::find(&folder.path().join("file")).unwrap();
        let (draft, file) = Draft::create(place, 0o666).unwrap();
        let volume = Volume::of(&file).unwrap();
        let mut unsynced = Unsynced::new(file, Some(draft), volume);
        // The disk is full for one call.
        let full = File::options().write(true).open("/dev/full").unwrap();
        let file = mem::replace(&mut unsynced.file, full);
        unsynced.write(b"new").unwrap_err();
        unsynced.file = file;
        Unsynced::publish_all(vec![unsynced]).remove(0).unwrap_err();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
