//! The few calls of the C library that the stand-in makes, with Linux's constants.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(crate) const PROT_NONE: c_int = 0;
pub(crate) const PROT_READ_WRITE: c_int = 3;
pub(crate) const MAP_SHARED: c_int = 1;
pub(crate) const MFD_CLOEXEC: c_uint = 1;
pub(crate) const RTLD_NOW: c_int = 2;

unsafe extern "C" {
    pub(crate) fn mmap(
        at: *mut u8,
        len: usize,
        rights: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut u8;
    pub(crate) fn munmap(at: *mut u8, len: usize) -> c_int;
    pub(crate) fn memfd_create(name: *const c_char, flags: c_uint) -> c_int;
    pub(crate) safe fn getpagesize() -> c_int;
    pub(crate) fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    pub(crate) fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}
