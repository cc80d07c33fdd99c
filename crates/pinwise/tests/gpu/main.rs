//! GPU memory, on the stand-in for each vendor, or with `PINWISE_TEST_GPU=real` on the machine's own
//! GPUs.

mod cards;
mod memory;
#[allow(dead_code)]
#[path = "../library/pair.rs"]
mod pair;
mod staging;
mod transfers;

use pinwise::{
    Access, Exposed, RegionOptions,
    gpu::{Gpu, Vendor},
};
use pinwise_gpu_stand_in::{self as stand_in, StandIn};

use crate::pair::Pair;

/// Each vendor's first GPU, with the stand-in behind it. There is none for a real GPU.
fn subjects() -> Vec<(Gpu, Option<StandIn>)> {
    let mut found = Vec::new();
    for (vendor, library) in [(Vendor::Cuda, stand_in::CUDA), (Vendor::Rocm, stand_in::ROCM)] {
        if !stand_in::wants_real_gpu() {
            let stand_in = StandIn::load(library);
            found.push((Gpu::open(vendor, 0).unwrap(), Some(stand_in)));
            continue;
        }
        match Gpu::open(vendor, 0) {
            Ok(gpu) => found.push((gpu, None)),
            Err(error) => stand_in::skip(error),
        }
    }
    found
}

fn gpus() -> Vec<Gpu> {
    subjects().into_iter().map(|(gpu, _)| gpu).collect()
}

/// For tests that count the driver's calls, or make them fail.
fn stand_ins() -> Vec<(Gpu, StandIn)> {
    if stand_in::wants_real_gpu() {
        stand_in::skip("it needs the stand-in");
    }
    subjects().into_iter().filter_map(|(gpu, stand_in)| Some((gpu, stand_in?))).collect()
}

impl Pair {
    /// Registered memory of `gpu` that holds `bytes`.
    fn on_gpu(&self, gpu: Gpu, bytes: &[u8], access: Access) -> Exposed {
        let memory = gpu.allocate(bytes.len()).unwrap();
        memory.write_at(0, bytes).unwrap();
        Exposed::from_gpu(&memory, self.device.domain(), access, RegionOptions::new()).unwrap()
    }
}

/// The tests above pass on the stand-in, which proves nothing of a real GPU. So where the machine
/// has one they all run again on it.
#[test]
fn everything_passes_on_a_real_gpu_too() {
    use std::{env, path::Path, process::Command};

    let has_gpu = ["/dev/nvidiactl", "/dev/kfd"].iter().any(|node| Path::new(node).exists());
    if stand_in::wants_real_gpu() {
        // This is that second run.
        return;
    }
    if has_gpu {
        let mut again = Command::new(env::current_exe().unwrap());
        assert!(again.env("PINWISE_TEST_GPU", "real").status().unwrap().success());
    } else {
        stand_in::skip("this machine has no GPU");
    }
}
