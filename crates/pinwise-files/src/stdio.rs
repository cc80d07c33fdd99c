//! Standard streams that were closed when the process started.
//!
//! Rust's runtime opens `/dev/null` in their place before `main`. A copy would take that for an empty
//! source, or for a target that has stored everything. So a constructor looks before the runtime does.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, RawFd},
        unix::fs::{FileTypeExt, MetadataExt},
    },
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use rustix::fs::makedev;

/// By descriptor.
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

// SAFETY: the loader calls each entry of this section as a C function. This one needs no argument, and
// nothing that Rust's runtime sets up.
#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: extern "C" fn() = note_closed_streams;

extern "C" fn note_closed_streams() {
    for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
        // SAFETY: this command takes no pointer and changes nothing. It fails only on a closed descriptor.
        let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
        was_closed.store(flags < 0, Relaxed);
    }
}

/// Fails if `file`, which is this process's `descriptor`, only stands in for a closed stream.
pub(crate) fn check_open(descriptor: RawFd, file: &File) -> io::Result<()> {
    if !WAS_CLOSED.get(descriptor as usize).is_some_and(|was_closed| was_closed.load(Relaxed)) {
        return Ok(());
    }
    // The program may have put a real file there since.
    let found = file.metadata()?;
    if found.file_type().is_char_device() && found.rdev() == makedev(1, 3) {
        return Err(io::Error::other("it was closed when the program started"));
    }
    Ok(())
}

fn duplicate(stream: impl AsFd, descriptor: RawFd) -> io::Result<File> {
    let file = File::from(stream.as_fd().try_clone_to_owned()?);
    check_open(descriptor, &file)?;
    Ok(file)
}

/// Standard input, unbuffered. The file shares its offset.
pub(crate) fn input() -> io::Result<File> {
    duplicate(io::stdin(), libc::STDIN_FILENO)
}

/// Standard output, unbuffered. The file shares its offset.
pub(crate) fn output() -> io::Result<File> {
    duplicate(io::stdout(), libc::STDOUT_FILENO)
}
