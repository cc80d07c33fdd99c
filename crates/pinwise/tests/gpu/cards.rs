//! Registration through the vendors' real libraries, over the fake kernel.

use std::{env, ffi::OsStr};

use pinwise::{
    Access, ConnectionConfig, Device, ErrorKind, Exposed, RegionOptions, Worker,
    gpu::{Gpu, GpuPath},
};
use pinwise_fake_cards::{Card, Release, on, state};

use crate::{pair::contents, stand_ins};

const IBV_ACCESS_MW_BIND: u32 = 1 << 4;

fn set(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: a test's body on a fake card is alone in its process, and has started no thread.
    unsafe { env::set_var(name, value) };
}

fn gpus() -> impl Iterator<Item = Gpu> {
    stand_ins().into_iter().map(|(gpu, _)| gpu)
}

fn register(gpu: Gpu, device: &Device, access: Access) -> pinwise::Result<Exposed> {
    let memory = gpu.allocate(1 << 20)?.slice(70_001..900_000)?;
    Exposed::from_gpu(&memory, device.domain(), access, RegionOptions::new())
}

#[test]
fn a_dma_buf_comes_first_and_needs_no_rights() {
    for release in [Release::System, Release::Newest] {
        on(Card::Mlx5, release, |setup| {
            let device = Device::open(setup.device()).unwrap();
            for gpu in gpus() {
                for access in [Access::empty(), Access::all()] {
                    let memory = register(gpu, &device, access).unwrap();
                    assert_eq!(memory.gpu_path(), Some(GpuPath::DmaBuf));
                    let region = state().regions.pop().unwrap();
                    assert!(region.is_dma_buf && region.access & IBV_ACCESS_MW_BIND == 0);
                    assert_eq!(region.len, 829_999);
                    assert_eq!(region.iova, memory.remote().address());
                    assert_eq!(Gpu::of_pointer(region.iova), Some(gpu));
                    assert!(contents(&memory).iter().all(|&byte| byte == 0));
                }
            }
            assert!(state().regions.is_empty());
        });
    }
}

#[test]
fn any_dma_buf_can_be_registered_with_no_rights() {
    on(Card::Mlx5, Release::System, |setup| {
        let device = Device::open(setup.device()).unwrap();
        let fd = rustix::fs::memfd_create("dma-buf", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&fd, 4096).unwrap();
        let options = RegionOptions::new();
        // SAFETY: nothing maps it.
        let memory = unsafe {
            Exposed::from_dma_buf(fd, 0, 4096, device.domain(), Access::empty(), options)
        };
        let _memory = memory.unwrap();
        assert_eq!(state().regions[0].access & IBV_ACCESS_MW_BIND, 0);
    });
}

#[test]
fn peer_memory_comes_second() {
    // The oldest rdma-core cannot register a dma-buf. With the others, the GPU exports none.
    for release in Release::ALL {
        on(Card::Mlx5, release, |setup| {
            set("STAND_IN_PEER_MEMORY", "1");
            if release != Release::Oldest {
                set("STAND_IN_NO_DMA_BUF", "1");
            }
            let device = Device::open(setup.device()).unwrap();
            for gpu in gpus() {
                let memory = register(gpu, &device, Access::WRITE).unwrap();
                assert_eq!(memory.gpu_path(), Some(GpuPath::PeerMemory));
                let region = state().regions.pop().unwrap();
                assert!(!region.is_dma_buf);
                assert_eq!(region.address, memory.remote().address());
            }
        });
    }
}

#[test]
fn with_neither_a_card_names_both_remedies_and_does_not_stage() {
    on(Card::Mlx5, Release::System, |setup| {
        set("STAND_IN_NO_DMA_BUF", "1");
        let device = Device::open(setup.device()).unwrap();
        for gpu in gpus() {
            let error = register(gpu, &device, Access::WRITE).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error:#}");
            for text in [&error.to_string(), error.help().unwrap()] {
                assert!(text.contains("dma-buf") && text.contains("peer memory"), "{text}");
            }
            let memory = gpu.allocate(1).unwrap();
            let options = RegionOptions::new();
            let domain = device.domain();
            let staged =
                Exposed::from_gpu_by(&memory, GpuPath::Staged, domain, Access::READ, options);
            assert_eq!(staged.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    });
}

#[test]
fn mlx5_receives_into_a_gpu_only_without_scatter_to_cqe() {
    on(Card::Mlx5, Release::System, |setup| {
        for scatter in ["1", "0"] {
            set("MLX5_SCATTER_TO_CQE", scatter);
            let device = Device::open(setup.device()).unwrap();
            let mut worker = Worker::new(&device).unwrap();
            let connection = worker.create(&ConnectionConfig::new()).unwrap();
            for gpu in gpus() {
                let memory = register(gpu, &device, Access::empty()).unwrap();
                match worker.receive(&connection, &memory, 0) {
                    Ok(()) => assert_eq!(scatter, "0"),
                    Err(refused) => {
                        assert_eq!(scatter, "1", "{refused}");
                        assert!(refused.to_string().contains("MLX5_SCATTER_TO_CQE=0"));
                    }
                }
            }
        }
    });
}
