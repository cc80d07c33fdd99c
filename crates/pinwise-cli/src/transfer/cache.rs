//! The pages at either end of a benchmark. Each end shuffles its own, as two caches would.

use std::hash::{BuildHasher, RandomState};

use pinwise::{
    Charge, Error, Result,
    gpu::{Gpu, Vendor},
};
use pinwise_transfer::{Endpoint, Engine, Memory, Ranges, Region};
use serde::{Deserialize, Serialize};

use crate::number::integer;

const MOST_DEPTH: u32 = 1024;
/// A page is filled and compared in pieces of at most this.
const PIECE: usize = 1 << 20;
/// A page's index is in this cache's list, in its transfer's, and in the engine's sorted copy.
const INDEX_BYTES: usize = 3 * size_of::<u64>();

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Shape {
    /// In each transfer.
    pub pages: u32,
    pub page_bytes: usize,
    /// The transfers in flight, each with pages of its own.
    pub depth: u32,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub(super) struct Placement {
    /// Keep this end's pages in a GPU's memory, such as cuda:0 or rocm:1 [default: the host's]
    #[arg(long, value_name = "VENDOR:N", value_parser = gpu)]
    gpu: Option<(Vendor, u32)>,
}

fn gpu(text: &str) -> Result<(Vendor, u32), String> {
    let (vendor, ordinal) = text.trim().split_once(':').unwrap_or((text.trim(), "0"));
    let vendor = match &*vendor.to_ascii_lowercase() {
        "cuda" => Vendor::Cuda,
        "rocm" => Vendor::Rocm,
        _ => return Err("not a GPU such as cuda:0 or rocm:1".into()),
    };
    Ok((vendor, integer(ordinal)?.try_into().map_err(|_| "no GPU has that number")?))
}

impl Placement {
    pub(super) fn open(self) -> Result<Option<Gpu>> {
        self.gpu.map(|(vendor, ordinal)| Gpu::open(vendor, ordinal)).transpose()
    }
}

pub(super) struct Cache {
    pub region: Region,
    shape: Shape,
    /// The pages of every transfer, one transfer after another.
    order: Vec<u64>,
    _charge: Charge,
}

impl Cache {
    /// A client chooses the shape, so the pages are charged to the endpoint's budget, even in a GPU.
    pub(super) fn new(
        engine: &Engine,
        endpoint: &Endpoint,
        gpu: Option<Gpu>,
        shape: Shape,
    ) -> Result<Self> {
        if shape.pages == 0 || shape.page_bytes == 0 {
            return Err(Error::invalid_input("a transfer needs at least one page of one byte"));
        }
        if !(1..=MOST_DEPTH).contains(&shape.depth) {
            return Err(Error::invalid_input(format!("--depth is from 1 to {MOST_DEPTH}")));
        }
        let pages = shape.pages as usize * shape.depth as usize;
        let len = pages.saturating_mul(shape.page_bytes);
        let charge = endpoint.owner().charge(len.saturating_add(pages * INDEX_BYTES))?;
        let memory = match gpu {
            Some(gpu) => Memory::from(gpu.allocate(len)?),
            None => Memory::from(vec![0; len]),
        };
        let mut order: Vec<_> = (0..pages as u64).collect();
        fastrand::Rng::with_seed(random()).shuffle(&mut order);
        Ok(Self { region: engine.register(memory)?, shape, order, _charge: charge })
    }

    /// The pages of each transfer in flight.
    pub(super) fn transfers(&self) -> impl Iterator<Item = Ranges> {
        let lists = self.order.chunks(self.shape.pages as usize);
        lists.map(|pages| Ranges::pages(pages, self.shape.page_bytes as u64))
    }

    /// Visits the pages in the order of the transfers, with each piece's offset and its bytes for `seed`.
    fn each_piece(
        &self,
        seed: u64,
        mut visit: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let page_bytes = self.shape.page_bytes;
        let mut words = vec![[0; 8]; page_bytes.min(PIECE).div_ceil(8)];
        let mut counter = seed;
        for &page in &self.order {
            for start in (0..page_bytes).step_by(PIECE) {
                // No two words are the same, so a misplaced piece shows.
                for word in &mut words {
                    counter = counter.wrapping_add(0x9e37_79b9_7f4a_7c15);
                    *word = counter.to_le_bytes();
                }
                let len = PIECE.min(page_bytes - start);
                visit(page as usize * page_bytes + start, &words.as_flattened()[..len])?;
            }
        }
        Ok(())
    }

    pub(super) fn fill(&self, seed: u64) -> Result<()> {
        self.each_piece(seed, |offset, bytes| self.region.write_at(offset, bytes))
    }

    pub(super) fn check(&self, seed: u64) -> Result<()> {
        let mut found = Vec::new();
        self.each_piece(seed, |offset, wanted| {
            found.resize(wanted.len(), 0);
            self.region.read_at(offset, &mut found)?;
            if found == wanted {
                return Ok(());
            }
            let page = offset / self.shape.page_bytes;
            Err(Error::protocol(format!("page {page} has the wrong bytes after its transfer")))
        })
    }
}

/// Differs from call to call, and from process to process.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one(())
}

#[cfg(test)]
mod tests {
    use pinwise_transfer::Config;

    use super::*;

    #[test]
    fn a_check_finds_one_wrong_byte_and_pages_that_changed_places() {
        let endpoint = Endpoint::open(["soft"]).unwrap();
        let engine =
            Engine::start(&endpoint, Config::new().listen([pinwise_testing::any_port()])).unwrap();
        let shape = Shape { pages: 2, page_bytes: PIECE + 3, depth: 2 };
        let mut cache = Cache::new(&engine, &endpoint, None, shape).unwrap();
        cache.fill(7).unwrap();
        cache.check(7).unwrap();
        cache.order.swap(0, 3);
        cache.check(7).unwrap_err();
        cache.order.swap(0, 3);
        let last = cache.region.len() - 1;
        let mut byte = [0];
        cache.region.read_at(last, &mut byte).unwrap();
        cache.region.write_at(last, &[!byte[0]]).unwrap();
        assert!(cache.check(7).unwrap_err().to_string().contains("page 3 "));
    }
}
