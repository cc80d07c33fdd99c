//! Asks the launcher's PMIx server for rank 0's host, which Open MPI 5 puts in no variable.
//!
//! The library is the launcher's own, loaded at run time. The calls and layouts are those of PMIx's
//! standard, and are the same in every release of `libpmix.so.2`.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::ManuallyDrop,
    path::Path,
    ptr,
};

use libloading::Library;

const LIBRARY: &str = "libpmix.so.2";
/// `PMIX_HOSTNAME`.
const HOST_NAME: &CStr = c"pmix.hname";
/// `PMIX_STRING`.
const STRING: u16 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// The start of `pmix_value_t`, with the one member of its union that is used.
#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
}

type Init = unsafe extern "C" fn(*mut Process, *mut c_void, usize) -> c_int;
type Get = unsafe extern "C" fn(
    *const Process,
    *const c_char,
    *const c_void,
    usize,
    *mut *mut Value,
) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

/// The library is sought in `folder`, and then where the system keeps it. Every rank must call this or
/// none, as mpirun counts one that differs as failed.
pub(super) fn host_of_rank_0(folder: Option<&str>) -> Option<String> {
    let mut paths =
        folder.map(|folder| Path::new(folder).join(LIBRARY)).into_iter().chain([LIBRARY.into()]);
    // SAFETY: it is the library that every MPI program under this launcher loads. It is never unloaded,
    // as it leaves handlers behind.
    let library = ManuallyDrop::new(paths.find_map(|path| unsafe { Library::new(path) }.ok())?);
    // SAFETY: these are the symbols' types in `pmix.h`. Each call gets valid pointers, and no options.
    // After a success `value` points to a value, whose kind says which member it holds. Its few bytes
    // are not freed, as older releases have no call for that.
    unsafe {
        let init = library.get::<Init>(b"PMIx_Init").ok()?;
        let get = library.get::<Get>(b"PMIx_Get").ok()?;
        let finalize = library.get::<Finalize>(b"PMIx_Finalize").ok()?;
        let mut process = Process { namespace: [0; 256], rank: 0 };
        if init(&raw mut process, ptr::null_mut(), 0) != 0 {
            return None;
        }
        process.rank = 0;
        let mut value = ptr::null_mut();
        let status = get(&raw const process, HOST_NAME.as_ptr(), ptr::null(), 0, &raw mut value);
        let is_string = status == 0 && !value.is_null() && (*value).kind == STRING;
        let host = (is_string && !(*value).string.is_null())
            .then(|| CStr::from_ptr((*value).string).to_string_lossy().into_owned());
        finalize(ptr::null(), 0);
        host
    }
}
