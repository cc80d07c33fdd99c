//! rdma-core's C interface: the declarations that pinwise needs, and the loading of its libraries.
//!
//! Every struct and constant is declared through a macro that also lists its layout, and a test
//! has the C compiler compare those lists with the headers.

use std::{
    ffi::{CStr, c_char, c_int},
    io, ptr,
};

/// Declares C structs. `[==]` marks one that is whole, and `[>=]` one whose later fields are left
/// out. A field's C name is its own unless one follows it.
macro_rules! structs {
    ($($name:ident [$size:tt] $c:literal { $($field:ident $($member:literal)?: $ty:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) struct $name { $(pub(crate) $field: $ty,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function, or
                    // is made of those.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// The layouts as C expressions that must be true.
        #[cfg(test)]
        pub(super) fn layouts() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let c = concat!("struct ", $c);
                claims.push(format!("sizeof({c}) {} {}", stringify!($size), size_of::<$name>()));
                $(
                    let member = [$($member,)? stringify!($field)][0];
                    let offset = std::mem::offset_of!($name, $field);
                    claims.push(format!("offsetof({c}, {member}) == {offset}"));
                    if !stringify!($field).starts_with('_') {
                        let size = size_of::<$ty>();
                        claims.push(format!("sizeof((({c} *)0)->{member}) == {size}"));
                    }
                )*
            )*
            claims
        }
    };
}

/// Declares C constants, under their own names.
macro_rules! constants {
    ($($ty:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub(crate) const $name: $ty = $value;)*)*

        /// The values as C expressions that must be true.
        #[cfg(test)]
        pub(in crate::sys) fn values() -> Vec<String> {
            vec![$($(format!("{} == {}", stringify!($name), $name),)*)*]
        }
    };
}

/// Declares a library's functions. `dlsym` finds each symbol's default version, which is the one
/// that the headers describe. The `optional` ones are those that old releases lack.
macro_rules! library {
    (
        $name:ident $file:literal { $(fn $function:ident($($arg:ty),*) $(-> $ret:ty)?;)* }
        optional { $(fn $optional:ident($($optional_arg:ty),*) -> $optional_ret:ty;)* }
    ) => {
        pub(crate) struct $name {
            $(pub(crate) $function: unsafe extern "C" fn($($arg),*) $(-> $ret)?,)*
            $(pub(crate) $optional:
                Option<unsafe extern "C" fn($($optional_arg),*) -> $optional_ret>,)*
            _library: libloading::Library,
        }

        impl $name {
            /// The library, loaded once and never unloaded, or the loader's complaint.
            pub(crate) fn load() -> Result<&'static Self, &'static libloading::Error> {
                static LOADED: std::sync::LazyLock<Result<$name, libloading::Error>> =
                    // SAFETY: rdma-core's initialisers ask nothing of the caller, and each symbol
                    // is given the type that its header declares.
                    std::sync::LazyLock::new(|| unsafe {
                        let library = libloading::Library::new($file)?;
                        Ok($name {
                            $($function: *library.get(stringify!($function).as_bytes())?,)*
                            $($optional:
                                library.get(stringify!($optional).as_bytes()).ok().map(|f| *f),)*
                            _library: library,
                        })
                    });
                LOADED.as_ref()
            }
        }
    };
}

#[cfg(test)]
mod canaries;
pub(crate) mod cm;
#[cfg(test)]
mod layout;
pub(crate) mod verbs;

/// The outcome of a call that returns 0, or else an error number of either sign, or -1 with
/// `errno` set: rdma-core's drivers use all three.
pub(crate) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.wrapping_abs())),
    }
}

/// Whether a library or the kernel has said that it lacks a call, or a kind of object.
pub(crate) fn is_unsupported(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT))
}

/// The text in a fixed C array.
pub(crate) fn text(array: &[c_char]) -> String {
    let bytes: Vec<u8> = array.iter().map(|c| c.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// Makes reads of one of rdma-core's descriptors return at once, and lends it out.
///
/// # Safety
///
/// `fd` stays open for `'a`.
pub(crate) unsafe fn nonblocking<'a>(fd: c_int) -> io::Result<std::os::fd::BorrowedFd<'a>> {
    // SAFETY: the caller's promise.
    let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) };
    rustix::io::ioctl_fionbio(fd, true)?;
    Ok(fd)
}

/// An object of rdma-core, destroyed when dropped. Its owner keeps its parents alive for longer.
#[derive(Debug)]
pub(crate) struct Owned<T> {
    raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: rdma-core's objects belong to no thread, and its calls take their own locks.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a creating `call` returns: an object, or null with `errno` set. Some libraries
    /// leave `errno` alone when they refuse a size, which counts as `EINVAL`.
    ///
    /// # Safety
    ///
    /// `destroy` is the call that frees such an object, and nothing else will free this one.
    pub(crate) unsafe fn create(
        call: impl FnOnce() -> *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        // SAFETY: this is the thread's own `errno`.
        unsafe { *libc::__errno_location() = 0 };
        let raw = call();
        if !raw.is_null() {
            return Ok(Self { raw, destroy });
        }
        let errno = io::Error::last_os_error().raw_os_error().filter(|&errno| errno != 0);
        Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EINVAL)))
    }

    /// The object, or null once it has been destroyed.
    #[inline]
    pub(crate) fn raw(&self) -> *mut T {
        self.raw
    }

    /// Destroys the object, unless that has been done.
    pub(crate) fn destroy(&mut self) -> io::Result<()> {
        if !self.raw.is_null() {
            // SAFETY: the object is live, and `create`'s caller vouched for the function.
            match check(unsafe { (self.destroy)(self.raw) }) {
                // EIO: the device is gone, and the kernel destroyed its objects as it went.
                Err(cause) if cause.raw_os_error() != Some(libc::EIO) => return Err(cause),
                _ => self.raw = ptr::null_mut(),
            }
        }
        Ok(())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // What cannot be destroyed now goes when its device is closed.
        let _ = self.destroy();
    }
}
