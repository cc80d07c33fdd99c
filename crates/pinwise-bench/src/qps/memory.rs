//! The MRs of the queue pairs under test, and what they hold before a run. This maps and registers
//! memory, and may open the file of `--mmap`.

use std::{fs::File, path::Path};

use pinwise::{
    Access, Arena, Error, ErrorKind, Exposed, Features, Pages, RegionOptions, Result,
    gpu::{GpuMemory, GpuPath},
    page_size,
};

use super::fence::Fence;
use crate::{Bench, Verb, layout::Layout, pattern::Pattern};

/// Each queue pair's memory: a region each, or slices of one. Also the size of its huge pages.
pub(super) fn memory(
    bench: &Bench,
    layout: Layout,
    fence: Fence,
) -> Result<(Vec<Exposed>, Option<usize>)> {
    let settings = &bench.settings;
    let count = bench.settings.queue_pairs as usize;
    // The peer gets only the access that this test uses.
    let access = match settings.test.verb {
        _ if fence == Fence::Byte || settings.reads_back() => Access::WRITE | Access::READ,
        Verb::Write => Access::WRITE,
        // Otherwise each read would register its target.
        Verb::Read if bench.device.supports(Features::READS_NEED_REMOTE_WRITE) => {
            Access::READ | Access::WRITE
        }
        Verb::Read => Access::READ,
        Verb::Atomic => Access::ATOMIC,
        Verb::Send if bench.credit_step().is_some() => Access::WRITE,
        Verb::Send => Access::empty(),
    };
    let options = RegionOptions::new()
        .relaxed_ordering(settings.relaxed_ordering())
        .on_demand(settings.on_demand);
    let each = layout.len();
    let whole = count * layout.len();
    let regions = |expose: &dyn Fn(usize, usize) -> Result<Exposed>| -> Result<Vec<Exposed>> {
        if settings.region_per_queue_pair {
            return (0..count).map(|n| expose(n * each, each)).collect();
        }
        let region = expose(0, whole)?;
        (0..count).map(|n| region.slice(n * each..(n + 1) * each)).collect()
    };
    let domain = &bench.domain;
    let mut huge_page_size = None;
    let all = if let Some(gpu) = bench.gpu {
        let memory = gpu.allocate(whole)?;
        regions(&|at, len| expose_gpu(bench, &memory.slice(at..at + len)?, access, options))?
    } else if let Some(path) = &settings.map_file {
        let file = open(path, settings.map_offset, whole)?;
        regions(&|at, len| {
            let offset = (settings.map_offset + at) as u64;
            Exposed::map_file(&file, offset, len, domain, access, options)
        })?
    } else {
        let pages = if settings.huge_pages { Pages::Huge } else { Pages::Base };
        let arena = Arena::builder(whole).pages(pages).owner(domain.owner()).build()?;
        huge_page_size = settings.huge_pages.then(|| arena.page_size());
        regions(&|_, len| Ok(arena.take_zeroed(len)?.expose_with(domain, access, options)?))?
    };
    for (index, memory) in all.iter().enumerate() {
        prime(bench, layout, index, memory)?;
    }
    Ok((all, huge_page_size))
}

/// As in perftest, the flags choose a card's one way to the GPU, so that a check of that way fails if
/// it is broken.
fn expose_gpu(
    bench: &Bench,
    memory: &GpuMemory,
    access: Access,
    options: RegionOptions,
) -> Result<Exposed> {
    let domain = &bench.domain;
    let dma_buf = bench.settings.gpu.as_ref().is_some_and(|choice| choice.dma_buf);
    if bench.device.supports(Features::HOST_PROGRESS) {
        // The processor cannot map a GPU's dma-buf, so only the driver's half can be tried here.
        if dma_buf {
            memory.export()?;
        }
        return Exposed::from_gpu(memory, domain, access, options);
    }
    if dma_buf {
        return Exposed::from_gpu_by(memory, GpuPath::DmaBuf, domain, access, options);
    }
    Exposed::from_gpu_by(memory, GpuPath::PeerMemory, domain, access, options).map_err(|error| {
        let Some(remedy) = error.help().filter(|_| error.kind() == ErrorKind::Unsupported) else {
            return error;
        };
        let vendor = memory.gpu().vendor().to_string().to_lowercase();
        let help = format!("add --use_{vendor}_dmabuf, or {remedy}");
        error.with_help(help)
    })
}

fn open(path: &Path, offset: usize, needed: usize) -> Result<File> {
    let failed = |cause| Error::os(format_args!("cannot open {path:?} for --mmap"), cause);
    let file = File::options().read(true).write(true).open(path).map_err(failed)?;
    let len = file.metadata().map_err(failed)?.len();
    let page = page_size();
    let message = if !offset.is_multiple_of(page) {
        format!("--mmap-offset is {offset}, which is not a multiple of the page size, {page}")
    } else if len < (offset + needed) as u64 {
        format!("{path:?} has {len} bytes, and the buffers need {needed} from offset {offset}")
    } else {
        return Ok(file);
    };
    Err(Error::invalid_input(message))
}

/// Fills `len` bytes from `at` with copies of `bytes`.
fn repeat(bytes: &[u8], memory: &Exposed, at: usize, len: usize) -> Result<()> {
    // Each copy to a GPU takes microseconds, however short it is.
    let bytes = bytes.repeat((len.min(1 << 16) / bytes.len()).max(1));
    (0..len)
        .step_by(bytes.len())
        .try_for_each(|done| memory.write_at(at + done, &bytes[..bytes.len().min(len - done)]))
}

/// Untouched pages are all one page of zeros, which is faster to read than real memory, so every
/// page is written. A mapped file keeps its bytes, unless the test depends on them.
fn prime(bench: &Bench, layout: Layout, index: usize, memory: &Exposed) -> Result<()> {
    let settings = &bench.settings;
    let area = layout.area;
    let own = settings.map_file.is_none() || settings.validate;
    let fill = |at| match &bench.payload {
        Some(payload) => repeat(payload, memory, at, area),
        None if own => Pattern::initial(index).fill(memory, at, area),
        None => Ok(()),
    };
    fill(0)?;
    match settings.test.verb {
        Verb::Read => fill(layout.target()),
        _ if own || settings.watches_memory() => repeat(&[0; 4096], memory, layout.target(), area),
        _ => Ok(()),
    }
}
