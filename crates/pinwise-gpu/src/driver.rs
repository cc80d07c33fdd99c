//! The foreign interface: finds CUDA's driver or the HIP runtime, and looks up what we call.
//!
//! HIP copies CUDA's signatures and most of its constants, so one table serves both. A device
//! pointer is a `u64` in CUDA and a `void *` in HIP, which are passed alike: both exist only for
//! 64-bit processors. A library is never unloaded.

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void},
    fmt,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr,
    sync::OnceLock,
};

use libloading::Library;
use pinwise_base::{Error, ErrorKind, Result};

/// Whose software drives a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// NVIDIA's, through `libcuda.so.1`.
    Cuda,
    /// AMD's, through `libamdhip64.so`.
    Rocm,
}

impl Vendor {
    /// Each of them.
    pub const ALL: &[Self] = &[Self::Cuda, Self::Rocm];

    /// What the loader is asked for, in order. ROCm's own folder is often not on its path.
    fn libraries(self) -> &'static [&'static str] {
        match self {
            Self::Cuda => &["libcuda.so.1"],
            Self::Rocm => &[
                "libamdhip64.so",
                "libamdhip64.so.7",
                "libamdhip64.so.6",
                "libamdhip64.so.5",
                "/opt/rocm/lib/libamdhip64.so",
            ],
        }
    }

    /// Whether a library of this file name is the vendor's. Python wheels bring copies of HIP,
    /// some with a hash in the name.
    fn owns(self, file: &[u8]) -> bool {
        match self {
            Self::Cuda => file.starts_with(b"libcuda.so"),
            Self::Rocm => file.starts_with(b"libamdhip64"),
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Cuda => {
                "install NVIDIA's driver, and see that `nvidia-smi` lists a GPU; a container needs \
                 `--gpus`, and CUDA_VISIBLE_DEVICES may hide some"
            }
            Self::Rocm => {
                "install ROCm's HIP runtime, and see that `rocminfo` lists a GPU; that needs access \
                 to /dev/kfd and /dev/dri, and HIP_VISIBLE_DEVICES may hide some"
            }
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda => "CUDA",
            Self::Rocm => "ROCm",
        })
    }
}

/// `CUresult`, `hipError_t` or `hsa_status_t`. In each, 0 is success.
pub(crate) type Code = c_int;
/// A context or a stream.
pub(crate) type Handle = *mut c_void;

const OUT_OF_MEMORY: Code = 2;
const CUDA_STUB_LIBRARY: Code = 34;
const NO_DEVICE: Code = 100;
const NOT_SUPPORTED: Code = 801;

/// The stream does not wait for the default one, where the program's kernels may run for long.
pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;
/// The host memory counts as pinned for every GPU.
pub(crate) const HOST_PORTABLE: c_uint = 1;
pub(crate) const CUDA_HANDLE_DMA_BUF: c_int = 1;

const ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub(crate) const ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
const ATTRIBUTE_IS_MANAGED: c_int = 8;
const ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const MEMORY_TYPE_DEVICE: c_uint = 2;
/// HIP took CUDA's numbers for the types of memory only in version 6.
const HIP_5_MEMORY_TYPE_DEVICE: c_uint = 1;
const HIP_6: c_int = 60_000_000;

/// The calls that only one vendor has. Old drivers lack those that are optional.
pub(crate) enum Specific {
    Cuda {
        retain_primary: unsafe extern "C" fn(*mut Handle, c_int) -> Code,
        push_context: unsafe extern "C" fn(Handle) -> Code,
        pop_context: unsafe extern "C" fn(*mut Handle) -> Code,
        set_attribute: unsafe extern "C" fn(*const c_void, c_int, u64) -> Code,
        error_name: unsafe extern "C" fn(Code, *mut *const c_char) -> Code,
        export: Option<unsafe extern "C" fn(*mut c_void, u64, usize, c_int, u64) -> Code>,
    },
    Rocm {
        get_device: unsafe extern "C" fn(*mut c_int) -> Code,
        set_device: unsafe extern "C" fn(c_int) -> Code,
        version: unsafe extern "C" fn(*mut c_int) -> Code,
        take_last_error: unsafe extern "C" fn() -> Code,
        error_name: unsafe extern "C" fn(Code) -> *const c_char,
        export: Option<unsafe extern "C" fn(u64, usize, *mut c_int, *mut u64) -> Code>,
    },
}

/// One vendor's library.
pub(crate) struct Driver {
    pub(crate) vendor: Vendor,
    pub(crate) specific: Specific,
    init: unsafe extern "C" fn(c_uint) -> Code,
    count: unsafe extern "C" fn(*mut c_int) -> Code,
    pointer_attribute: unsafe extern "C" fn(*mut c_void, c_int, u64) -> Code,
    pub(crate) device: unsafe extern "C" fn(*mut c_int, c_int) -> Code,
    pub(crate) name: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Code,
    pub(crate) bus_id: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Code,
    pub(crate) allocate: unsafe extern "C" fn(*mut u64, usize) -> Code,
    pub(crate) free: unsafe extern "C" fn(u64) -> Code,
    pub(crate) allocate_host: unsafe extern "C" fn(*mut *mut u8, usize, c_uint) -> Code,
    pub(crate) free_host: unsafe extern "C" fn(*mut u8) -> Code,
    pub(crate) to_device: unsafe extern "C" fn(u64, *const u8, usize, Handle) -> Code,
    pub(crate) to_host: unsafe extern "C" fn(*mut u8, u64, usize, Handle) -> Code,
    pub(crate) fill: unsafe extern "C" fn(u64, u8, usize, Handle) -> Code,
    pub(crate) create_stream: unsafe extern "C" fn(*mut Handle, c_uint) -> Code,
    pub(crate) destroy_stream: unsafe extern "C" fn(Handle) -> Code,
    pub(crate) synchronize: unsafe extern "C" fn(Handle) -> Code,
    _library: Library,
}

static DRIVERS: [OnceLock<Driver>; 2] = [const { OnceLock::new() }; 2];

impl Driver {
    /// The vendor's library, loaded now if need be. A copy that the process has comes first, since
    /// only that one knows the process's pointers.
    pub(crate) fn load(vendor: Vendor) -> Result<&'static Self> {
        let known = &DRIVERS[vendor as usize];
        if let Some(driver) = known.get() {
            return Ok(driver);
        }
        let names = vendor.libraries().iter().map(PathBuf::from);
        let mut reasons = Vec::new();
        for path in path_in_process(vendor).into_iter().chain(names) {
            // SAFETY: the vendors' libraries are made to be loaded at any time, on any thread.
            match unsafe { Library::new(&path) }.and_then(|library| Self::bind(vendor, library)) {
                Ok(driver) => return Ok(known.get_or_init(|| driver)),
                Err(reason) => reasons.push((path, reason.to_string())),
            }
        }
        // A library that is there and does not load says more than the names that are absent.
        let is_absent = |(path, reason): &&(PathBuf, String)| {
            reason.starts_with(&format!("{}: cannot open", path.display()))
        };
        let (_, reason) = reasons.iter().find(|it| !is_absent(it)).unwrap_or(&reasons[0]);
        let message = format!("cannot load {vendor}: {reason}");
        Err(Error::new(ErrorKind::DriverMissing, message).with_help(vendor.remedy()))
    }

    /// The vendor's library, if the process has loaded it already.
    pub(crate) fn loaded(vendor: Vendor) -> Option<&'static Self> {
        let known = DRIVERS[vendor as usize].get();
        known.or_else(|| path_in_process(vendor).and_then(|_| Self::load(vendor).ok()))
    }

    fn bind(vendor: Vendor, library: Library) -> Result<Self, libloading::Error> {
        macro_rules! find {
            ($name:expr) => {
                // SAFETY: each field's type is that of the symbol in the vendor's header, and the
                // table keeps the library.
                unsafe { library.get($name.as_bytes()) }.map(|symbol| *symbol)
            };
            ($cuda:literal, $hip:literal) => {
                find!(if vendor == Vendor::Cuda { $cuda } else { $hip })
            };
        }
        let specific = match vendor {
            Vendor::Cuda => Specific::Cuda {
                retain_primary: find!("cuDevicePrimaryCtxRetain")?,
                push_context: find!("cuCtxPushCurrent_v2")?,
                pop_context: find!("cuCtxPopCurrent_v2")?,
                set_attribute: find!("cuPointerSetAttribute")?,
                error_name: find!("cuGetErrorName")?,
                export: find!("cuMemGetHandleForAddressRange").ok(),
            },
            Vendor::Rocm => Specific::Rocm {
                get_device: find!("hipGetDevice")?,
                set_device: find!("hipSetDevice")?,
                version: find!("hipRuntimeGetVersion")?,
                take_last_error: find!("hipGetLastError")?,
                error_name: find!("hipGetErrorName")?,
                // It is HSA's. A search of HIP covers the copy of HSA that HIP itself uses.
                export: find!("hsa_amd_portable_export_dmabuf").ok(),
            },
        };
        Ok(Self {
            vendor,
            specific,
            init: find!("cuInit", "hipInit")?,
            count: find!("cuDeviceGetCount", "hipGetDeviceCount")?,
            pointer_attribute: find!("cuPointerGetAttribute", "hipPointerGetAttribute")?,
            device: find!("cuDeviceGet", "hipDeviceGet")?,
            name: find!("cuDeviceGetName", "hipDeviceGetName")?,
            bus_id: find!("cuDeviceGetPCIBusId", "hipDeviceGetPCIBusId")?,
            allocate: find!("cuMemAlloc_v2", "hipMalloc")?,
            free: find!("cuMemFree_v2", "hipFree")?,
            allocate_host: find!("cuMemHostAlloc", "hipHostMalloc")?,
            free_host: find!("cuMemFreeHost", "hipHostFree")?,
            to_device: find!("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync")?,
            to_host: find!("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync")?,
            fill: find!("cuMemsetD8Async", "hipMemsetD8Async")?,
            create_stream: find!("cuStreamCreate", "hipStreamCreateWithFlags")?,
            destroy_stream: find!("cuStreamDestroy_v2", "hipStreamDestroy")?,
            synchronize: find!("cuStreamSynchronize", "hipStreamSynchronize")?,
            _library: library,
        })
    }

    /// Initialises the driver, and counts its GPUs. There is at least one.
    pub(crate) fn start(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the flags must be 0, and `count` is a place for an `int`.
        let code = unsafe {
            match (self.init)(0) {
                // HIP's count says why it did not start. CUDA's would only say that it has not.
                code if code != 0 && self.vendor == Vendor::Cuda => code,
                _ => (self.count)(&raw mut count),
            }
        };
        let code = if code == 0 && count < 1 { NO_DEVICE } else { code };
        let vendor = self.vendor;
        let checked = match code {
            NO_DEVICE => self.check(code, format_args!("{vendor} finds no GPU")),
            CUDA_STUB_LIBRARY if vendor == Vendor::Cuda => {
                let message = "cannot start CUDA: the libcuda.so.1 that was found is the toolkit's \
                               stub, and not the driver";
                Err(Error::new(ErrorKind::DriverMissing, message))
            }
            _ => self.check(code, format_args!("cannot start {vendor}")),
        };
        checked.map(|()| count as u32).map_err(|error| error.with_help(vendor.remedy()))
    }

    /// The number of the GPU whose own memory lies at `address`. Pinned and managed memory are the
    /// host's. A CUDA that nobody has initialised answers with an error, and stays as it is.
    pub(crate) fn ordinal_at(&self, address: u64) -> Option<u32> {
        let ask = |attribute| {
            let mut value: c_uint = 0;
            // SAFETY: these attributes are at most 4 bytes, and the address is not followed.
            let code =
                unsafe { (self.pointer_attribute)((&raw mut value).cast(), attribute, address) };
            if code != 0 {
                self.forget_error();
            }
            (code == 0).then_some(value)
        };
        let is_device = ask(ATTRIBUTE_MEMORY_TYPE)? == self.device_memory_type();
        if !is_device || ask(ATTRIBUTE_IS_MANAGED).is_some_and(|managed| managed != 0) {
            return None;
        }
        ask(ATTRIBUTE_DEVICE_ORDINAL)
    }

    fn device_memory_type(&self) -> c_uint {
        let Specific::Rocm { version, .. } = self.specific else { return MEMORY_TYPE_DEVICE };
        let mut number = 0;
        // SAFETY: `number` is a place for an `int`.
        unsafe { version(&raw mut number) };
        if number < HIP_6 { HIP_5_MEMORY_TYPE_DEVICE } else { MEMORY_TYPE_DEVICE }
    }

    /// HIP remembers each thread's last error, and PyTorch would blame its next kernel for ours.
    fn forget_error(&self) {
        if let Specific::Rocm { take_last_error, .. } = self.specific {
            // SAFETY: it has no preconditions.
            unsafe { take_last_error() };
        }
    }

    /// Turns a call's result into an error that says `attempt` and the vendor's name for the code.
    pub(crate) fn check(&self, code: Code, attempt: impl fmt::Display) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        self.forget_error();
        let mut name = ptr::null();
        // SAFETY: both take any code, and give a static string or null.
        let name = unsafe {
            match self.specific {
                Specific::Cuda { error_name, .. } => {
                    error_name(code, &raw mut name);
                }
                Specific::Rocm { error_name, .. } => name = error_name(code),
            }
            if name.is_null() { c"error" } else { CStr::from_ptr(name) }
        };
        let kind = match code {
            OUT_OF_MEMORY => ErrorKind::DeviceLimit,
            NO_DEVICE => ErrorKind::NotFound,
            NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::System,
        };
        Err(Error::new(kind, format!("{attempt}: {} ({code})", name.to_string_lossy())))
    }
}

/// Looks through the libraries that the process has loaded, which takes no system call.
fn path_in_process(vendor: Vendor) -> Option<PathBuf> {
    struct Search {
        vendor: Vendor,
        found: Option<PathBuf>,
    }

    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, data: Handle) -> c_int {
        // SAFETY: `data` is the search below, and the loader's record lasts for this call.
        let (search, name) = unsafe { (&mut *data.cast::<Search>(), (*info).dlpi_name) };
        if name.is_null() {
            return 0;
        }
        // SAFETY: the name is a C string of that record.
        let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
        if path.file_name().is_some_and(|file| search.vendor.owns(file.as_bytes())) {
            search.found = Some(path.to_owned());
        }
        search.found.is_some().into()
    }

    let mut search = Search { vendor, found: None };
    // SAFETY: `visit` takes a `Search`, and does not keep it.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.found
}
