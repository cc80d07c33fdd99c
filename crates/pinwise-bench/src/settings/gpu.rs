//! Which GPU holds the buffers, and perftest's rules for a test that has them there.

use pinwise::{
    Result,
    gpu::{Gpu, Vendor},
};

use super::{
    Options,
    refuse::{refuse_if, within},
};
use crate::{Kind, Test, Verb};

/// The GPU that was asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuChoice {
    /// Whose it is.
    pub vendor: Vendor,
    /// Whether a card is to reach it through a dma-buf, and not as peer memory.
    pub dma_buf: bool,
    ordinal: u32,
    /// As in perftest, this overrides the number.
    bus_id: Option<String>,
}

impl GpuChoice {
    pub(crate) fn open(&self) -> Result<Gpu> {
        match &self.bus_id {
            Some(bus_id) => Gpu::at_bus_id(self.vendor, bus_id),
            None => Gpu::open(self.vendor, self.ordinal),
        }
    }
}

impl Options {
    pub(super) fn gpu(&self, test: Test) -> Result<Option<GpuChoice>> {
        let cuda = self.cuda.is_some() || self.cuda_bus_id.is_some();
        let rocm = self.rocm.is_some();
        refuse_if(
            self.cuda_dma_buf && !cuda,
            "--use_cuda_dmabuf needs --use_cuda or --use_cuda_bus_id",
        )?;
        refuse_if(self.rocm_dma_buf && !rocm, "--use_rocm_dmabuf needs --use_rocm")?;
        let (vendor, flag) = match (cuda, rocm) {
            (false, false) => return Ok(None),
            (true, _) => (Vendor::Cuda, "--use_cuda"),
            (false, true) => (Vendor::Rocm, "--use_rocm"),
        };
        let elsewhere = "the buffers can be in only one place";
        for (given, other, reason) in [
            (cuda && rocm, "--use_rocm", elsewhere),
            (self.map_file.is_some(), "--mmap", elsewhere),
            (self.huge_pages, "--use_hugepages", elsewhere),
            (self.on_demand, "--odp", "a GPU's memory is not paged on demand"),
            (
                self.inline.is_some_and(|bytes| bytes > 0),
                "-I",
                "the processor cannot copy a GPU's memory inline",
            ),
        ] {
            refuse_if(given, format_args!("{flag} cannot be combined with {other}: {reason}"))?;
        }
        let watches = test == Test { verb: Verb::Write, kind: Kind::Latency };
        refuse_if(
            cuda && watches && !self.write_immediate,
            format_args!(
                "{test} takes --use_cuda only with --write_with_imm: the processor cannot watch \
                 the GPU's memory for a write"
            ),
        )?;
        Ok(Some(GpuChoice {
            vendor,
            dma_buf: self.cuda_dma_buf || self.rocm_dma_buf,
            ordinal: within(flag, self.cuda.or(self.rocm), 0..=i32::MAX as u32)?.unwrap_or(0),
            bus_id: self.cuda_bus_id.clone(),
        }))
    }
}
