//! One GPU: its identity, its primary context, and streams of copies.
//!
//! The primary context is the one that CUDA's runtime, and so PyTorch, uses. Every call makes it
//! current and then restores what the thread had, so any thread may call, and none is left changed.

use std::{
    ffi::{CStr, c_char, c_int},
    fmt,
    path::Path,
    ptr,
    sync::{Mutex, OnceLock},
};

use pinwise_base::{Error, ErrorKind, Result, sync::lock};

use crate::{
    NearbyCard, Vendor,
    driver::{Code, Driver, Handle, STREAM_NON_BLOCKING, Specific},
    pcie,
};

/// A context or a stream.
#[derive(Clone, Copy, Debug)]
struct SharedHandle(Handle);

// SAFETY: both vendors let any number of threads use a context or a stream at once.
unsafe impl Send for SharedHandle {}
// SAFETY: as above.
unsafe impl Sync for SharedHandle {}

struct Record {
    driver: &'static Driver,
    ordinal: u32,
    /// The driver's handle of it.
    device: c_int,
    name: String,
    bus_id: String,
    /// A context takes hundreds of megabytes of the GPU, so listing GPUs makes none.
    context: OnceLock<SharedHandle>,
    /// For the copies that are waited for at once.
    stream: OnceLock<Stream>,
}

/// Every GPU that was ever opened. A record, and its context, last as long as the process.
static OPENED: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());

/// A GPU. This is a plain handle, for any thread.
#[derive(Clone, Copy)]
pub struct Gpu(&'static Record);

impl Gpu {
    /// Every GPU of a vendor. It loads and initialises the driver, and fails if there is none or
    /// that finds no GPU.
    pub fn all(vendor: Vendor) -> Result<Vec<Self>> {
        let driver = Driver::load(vendor)?;
        (0..driver.start()?).map(|ordinal| Self::of(driver, ordinal)).collect()
    }

    /// The GPU of that number, as in PyTorch's `cuda:0`.
    pub fn open(vendor: Vendor, ordinal: u32) -> Result<Self> {
        Self::find(vendor, format_args!("{ordinal}"), |gpu| gpu.ordinal() == ordinal)
    }

    /// The GPU at a PCI address, such as `0000:3b:00.0`. The domain and the function may be left
    /// out.
    pub fn at_bus_id(vendor: Vendor, bus_id: &str) -> Result<Self> {
        let wanted = pcie::canonical(bus_id).ok_or_else(|| {
            Error::invalid_input(format!("{bus_id:?} is not a PCI address such as 0000:3b:00.0"))
        })?;
        Self::find(vendor, format_args!("at {wanted}"), |gpu| gpu.bus_id() == wanted)
    }

    fn find(vendor: Vendor, which: fmt::Arguments<'_>, is: impl Fn(Self) -> bool) -> Result<Self> {
        let all = Self::all(vendor)?;
        all.iter().copied().find(|&gpu| is(gpu)).ok_or_else(|| {
            let known: Vec<_> =
                all.iter().map(|gpu| format!("{} at {}", gpu.ordinal(), gpu.bus_id())).collect();
            Error::new(ErrorKind::NotFound, format!("there is no {vendor} GPU {which}"))
                .with_help(format!("this process sees: {}", known.join(", ")))
        })
    }

    /// The GPU whose memory lies at `address`, or `None` for the host's memory, be it pinned or
    /// managed.
    ///
    /// It asks only the drivers that the process has loaded. With none, it makes no system call.
    pub fn of_pointer(address: u64) -> Option<Self> {
        Vendor::ALL.iter().find_map(|&vendor| {
            let driver = Driver::loaded(vendor)?;
            Self::of(driver, driver.ordinal_at(address)?).ok()
        })
    }

    /// The one record of a GPU, whose driver is initialised.
    fn of(driver: &'static Driver, ordinal: u32) -> Result<Self> {
        let vendor = driver.vendor;
        let mut opened = lock(&OPENED);
        let known = opened.iter().find(|gpu| gpu.vendor() == vendor && gpu.ordinal() == ordinal);
        if let Some(&gpu) = known {
            return Ok(gpu);
        }
        let check = |code| driver.check(code, format_args!("cannot open {vendor} GPU {ordinal}"));
        let mut device = 0;
        // SAFETY: `device` is a place for an `int`.
        check(unsafe { (driver.device)(&raw mut device, ordinal as c_int) })?;
        let text = |ask: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Code| {
            let mut bytes = [0u8; 256];
            // SAFETY: the driver writes no more than it is told to.
            check(unsafe { ask(bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1, device) })?;
            let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
            Ok::<_, Error>(text.to_string_lossy().into_owned())
        };
        let name = text(driver.name)?;
        let bus_id = text(driver.bus_id)?;
        let gpu = Self(Box::leak(Box::new(Record {
            driver,
            ordinal,
            device,
            name,
            bus_id: pcie::canonical(&bus_id).unwrap_or(bus_id),
            context: OnceLock::new(),
            stream: OnceLock::new(),
        })));
        opened.push(gpu);
        Ok(gpu)
    }

    /// Whose software drives it.
    pub fn vendor(self) -> Vendor {
        self.0.driver.vendor
    }

    /// Its number among those of its vendor that this process sees.
    pub fn ordinal(self) -> u32 {
        self.0.ordinal
    }

    /// Its model.
    pub fn name(self) -> &'static str {
        &self.0.name
    }

    /// Its PCI address as sysfs spells it, such as `0000:3b:00.0`.
    pub fn bus_id(self) -> &'static str {
        &self.0.bus_id
    }

    /// The machine's RDMA cards, the nearest on PCIe first. Devices on no bus are left out.
    pub fn nearest_cards(self) -> Vec<NearbyCard> {
        pcie::nearest_cards(Path::new("/sys"), self.bus_id())
    }

    pub(crate) fn driver(self) -> &'static Driver {
        self.0.driver
    }

    /// Runs calls of the driver in this GPU's context. A failure reads "cannot `verb` this GPU".
    pub(crate) fn call(
        self,
        verb: impl fmt::Display,
        calls: impl FnOnce(&Driver) -> Code,
    ) -> Result<()> {
        let driver = self.driver();
        let entered = |code| driver.check(code, format_args!("cannot use {self}"));
        let code = match driver.specific {
            Specific::Cuda { retain_primary, push_context, pop_context, .. } => {
                let mut context = self.0.context.get().map_or(ptr::null_mut(), |it| it.0);
                if context.is_null() {
                    // SAFETY: `context` is a place for a handle. Threads that race get the same.
                    entered(unsafe { retain_primary(&raw mut context, self.0.device) })?;
                    self.0.context.get_or_init(|| SharedHandle(context));
                }
                // SAFETY: the context is retained for good.
                entered(unsafe { push_context(context) })?;
                let code = calls(driver);
                // SAFETY: this pops what was pushed above.
                unsafe { pop_context(&raw mut context) };
                code
            }
            Specific::Rocm { get_device, set_device, .. } => {
                let mut former = 0;
                // SAFETY: `former` is a place for an `int`, and the driver checks the number.
                unsafe {
                    entered(get_device(&raw mut former))?;
                    entered(set_device(self.0.device))?;
                }
                let code = calls(driver);
                // SAFETY: as above.
                unsafe { set_device(former) };
                code
            }
        };
        driver.check(code, format_args!("cannot {verb} {self}"))
    }

    /// Has `start` put work on this GPU's shared stream, and waits for it.
    pub(crate) fn run(
        self,
        verb: impl fmt::Display,
        start: impl FnOnce(&Driver, Handle) -> Code,
    ) -> Result<()> {
        let stream = match self.0.stream.get() {
            Some(stream) => stream,
            None => {
                let new = Stream::new(self)?;
                self.0.stream.get_or_init(|| new)
            }
        };
        self.call(verb, |driver| match start(driver, stream.handle()) {
            // SAFETY: the stream is live, and of this context.
            0 => unsafe { (driver.synchronize)(stream.handle()) },
            code => code,
        })
    }

    /// Copies this GPU's bytes at `address` into `out`, and waits for that.
    ///
    /// # Safety
    ///
    /// The range is allocated.
    pub unsafe fn read(self, address: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the copy ends before the borrow does.
        self.run("copy from", |driver, stream| unsafe {
            (driver.to_host)(out.as_mut_ptr(), address, out.len(), stream)
        })
    }

    /// Copies `bytes` to `address` on this GPU, and waits until they are there.
    ///
    /// # Safety
    ///
    /// The range is allocated, and ours to write.
    pub unsafe fn write(self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the copy ends before the borrow does.
        self.run("copy to", |driver, stream| unsafe {
            (driver.to_device)(address, bytes.as_ptr(), bytes.len(), stream)
        })
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Gpu {}

/// Such as `CUDA GPU 0`.
impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GPU {}", self.vendor(), self.ordinal())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A queue of copies, which one GPU carries out in order.
#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) gpu: Gpu,
    handle: SharedHandle,
}

impl Stream {
    pub(crate) fn new(gpu: Gpu) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` is a place for a handle.
        gpu.call("make a stream on", |driver| unsafe {
            (driver.create_stream)(&raw mut handle, STREAM_NON_BLOCKING)
        })?;
        Ok(Self { gpu, handle: SharedHandle(handle) })
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handle.0
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        let destroy = |driver: &Driver| unsafe { (driver.destroy_stream)(self.handle()) };
        let _ = self.gpu.call("destroy a stream of", destroy);
    }
}
