//! A stand-in for CUDA's driver and ROCm's runtime, for tests. It is no GPU, and is not published.
//!
//! It is as awkward as the real ones are allowed to be:
//!
//! - A device address is mapped with no rights, so the processor faults if it touches one.
//! - An asynchronous copy happens only when its stream is synchronised. Until then, a target in the
//!   host's memory holds rubbish.
//! - A call fails unless the right GPU is current on its thread.
//! - Freeing memory that a copy is still to use aborts the process.
//!
//! It has two GPUs. With `STAND_IN_NO_DMA_BUF` set, they export no dma-buf. With
//! `STAND_IN_PEER_MEMORY` their addresses are accessible, so that a kernel can register them as it
//! would with a peer-memory module.
//!
//! Cargo builds the shared library beside any test that depends on this crate, and [`folder`] and
//! [`StandIn`] find it there.

mod cuda;
mod hip;
mod machine;
mod sys;

use std::{
    env,
    ffi::{CString, c_void},
    fs,
    io::{self, Write},
    mem,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    process,
    sync::OnceLock,
    thread,
};

pub use machine::Counts;

/// The file name under which it stands in for CUDA.
pub const CUDA: &str = "libcuda.so.1";
/// The file name under which it stands in for ROCm.
pub const ROCM: &str = "libamdhip64.so";

/// A folder that has it under both names, for a program's `LD_LIBRARY_PATH`.
pub fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let built = env::current_exe().unwrap().with_file_name("libpinwise_gpu_stand_in.so");
        let folder = built.with_file_name("gpu-stand-in");
        fs::create_dir_all(&folder).unwrap();
        // They are copies, as the loader takes two links for one library. Other tests may be
        // loading them, so each is replaced in one step.
        for name in [CUDA, ROCM] {
            let draft = folder.join(format!("draft-{}", process::id()));
            fs::copy(&built, &draft).unwrap();
            fs::rename(&draft, folder.join(name)).unwrap();
        }
        folder
    })
}

/// Whether `PINWISE_TEST_GPU=real` asks for the machine's own GPUs in place of the stand-in.
pub fn wants_real_gpu() -> bool {
    env::var_os("PINWISE_TEST_GPU").is_some_and(|value| value == "real")
}

/// Says, past the harness's capture, that the running test or a part of it is skipped.
pub fn skip(why: impl std::fmt::Display) {
    let line = format!("\nskipped {}: {why}\n", thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// One copy of the stand-in, loaded into this process.
#[derive(Clone, Copy, Debug)]
pub struct StandIn {
    counts: extern "C" fn() -> Counts,
    fail_copies: extern "C" fn(bool),
}

impl StandIn {
    /// Loads it as [`CUDA`] or [`ROCM`]. pinwise then finds it, as it would PyTorch's libraries.
    pub fn load(name: &str) -> Self {
        let path = CString::new(folder().join(name).into_os_string().into_vec()).unwrap();
        // SAFETY: the library is this crate, so the symbols have the types that `machine` gives.
        unsafe {
            let library = sys::dlopen(path.as_ptr(), sys::RTLD_NOW);
            assert!(!library.is_null(), "cannot load {path:?}");
            let counts = sys::dlsym(library, c"stand_in_counts".as_ptr());
            let fail_copies = sys::dlsym(library, c"stand_in_fail_copies".as_ptr());
            Self {
                counts: mem::transmute::<*mut c_void, extern "C" fn() -> Counts>(counts),
                fail_copies: mem::transmute::<*mut c_void, extern "C" fn(bool)>(fail_copies),
            }
        }
    }

    /// What this thread has asked of it so far.
    pub fn counts(self) -> Counts {
        (self.counts)()
    }

    /// While on, the copies that this thread waits for are dropped, and the wait fails.
    pub fn fail_copies(self, on: bool) {
        (self.fail_copies)(on);
    }
}
