//! Locking an image against other programs.
//!
//! Linux has two families of advisory locks, which do not see each other: `flock`, and the byte ranges of
//! `fcntl`. An export takes both, and they last until its file is closed.
//!
//! QEMU takes only shared locks, on single bytes. It holds byte 100 + N while it uses its permission N, and
//! byte 200 + N while it denies that to others. Then it looks whether anyone holds the opposite bytes.

use std::{
    fs::{File, TryLockError},
    io,
};

use libc::{F_RDLCK, F_WRLCK, off_t};

use crate::sys::{self, Span};

const USES: off_t = 100;
const DENIES: off_t = 200;
/// QEMU's permissions.
const READ: off_t = 0;
const WRITE: off_t = 1;
const RESIZE: off_t = 3;

/// Says whether the image is now locked. If not, close it, as it may hold some of the locks.
pub(crate) fn try_lock(file: &File, read_only: bool) -> io::Result<bool> {
    // On NFS this is a lock of all bytes, so the ranges come second, and only ever add to it.
    match if read_only { file.try_lock_shared() } else { file.try_lock() } {
        Ok(()) if read_only => try_lock_as_reader(file),
        Ok(()) => sys::try_lock(file, F_WRLCK, Span { start: 0, len: 0 }),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

/// A shared lock of all bytes would tell QEMU that we write, and keep its readers out.
fn try_lock_as_reader(file: &File) -> io::Result<bool> {
    let byte = |start| Span { start, len: 1 };
    // The bytes before QEMU's meet those programs that lock an image's start, or all of it.
    let reading = Span { start: 0, len: USES + READ + 1 };
    for span in [reading, byte(DENIES + WRITE), byte(DENIES + RESIZE)] {
        if !sys::try_lock(file, F_RDLCK, span)? {
            return Ok(false);
        }
    }
    for start in [DENIES + READ, USES + WRITE, USES + RESIZE] {
        // Another reader of ours on NFS holds every byte, and so also one that QEMU never takes.
        if sys::is_locked(file, byte(start))? && !sys::is_locked(file, byte(DENIES - 1))? {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    /// Opens the image and holds these bytes, as QEMU does.
    fn holding(image: &NamedTempFile, bytes: &[off_t]) -> File {
        let file = image.reopen().unwrap();
        for &start in bytes {
            assert!(sys::try_lock(&file, F_RDLCK, Span { start, len: 1 }).unwrap());
        }
        file
    }

    /// Whether a reader and a writer would each get the image.
    fn admitted(image: &NamedTempFile) -> [bool; 2] {
        [true, false].map(|read_only| try_lock(&image.reopen().unwrap(), read_only).unwrap())
    }

    #[test]
    fn other_programs_locks_keep_an_export_out() {
        let image = NamedTempFile::new().unwrap();
        assert_eq!(admitted(&image), [true, true]);
        for (bytes, expected) in [(&[100, 101][..], [false; 2]), (&[100, 201, 203], [true, false])]
        {
            let _qemu = holding(&image, bytes);
            assert_eq!(admitted(&image), expected, "{bytes:?}");
        }
        for (kind, expected) in [(F_WRLCK, [false; 2]), (F_RDLCK, [true, false])] {
            let other = image.reopen().unwrap();
            assert!(sys::try_lock(&other, kind, Span { start: 0, len: 0 }).unwrap());
            assert_eq!(admitted(&image), expected);
        }
        image.as_file().lock().unwrap();
        assert_eq!(admitted(&image), [false; 2]);
    }

    #[test]
    fn an_exports_locks_show_to_other_programs() {
        let image = NamedTempFile::new().unwrap();
        for (read_only, expected) in [(true, [true, false, false, true]), (false, [true; 4])] {
            let export = image.reopen().unwrap();
            assert!(try_lock(&export, read_only).unwrap());
            let seen = [100, 101, 200, 201]
                .map(|start| sys::is_locked(image.as_file(), Span { start, len: 1 }).unwrap());
            assert_eq!(seen, expected);
            assert!(image.as_file().try_lock().is_err());
            assert_eq!(admitted(&image), [read_only, false]);
        }
    }
}
