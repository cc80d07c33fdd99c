//! Diverts the system calls of rdma-core to the fake kernel of `pinwise-fake-cards`.
//!
//! It is loaded by `LD_PRELOAD`, and replaces a few functions of the C library. It keeps no state
//! of any device, and starts no thread: all that a kernel or a card would do happens in another
//! process, which goes on when this one is stopped.

/// Calls the definition of a C function that this library hides.
macro_rules! next {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static FOUND: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
        if FOUND.load(Relaxed).is_null() {
            let name = concat!(stringify!($name), "\0");
            FOUND.store(crate::sys::dlsym(crate::sys::RTLD_NEXT, name.as_ptr().cast()), Relaxed);
        }
        type Function = unsafe extern "C" fn($($type),*) -> $result;
        std::mem::transmute::<*mut std::ffi::c_void, Function>(FOUND.load(Relaxed))($($argument),*)
    }};
}

mod doorbells;
mod kernel;
mod netlink;
mod nodes;
mod paths;
mod protocol;
mod sys;
