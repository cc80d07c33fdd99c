//! Registration through the vendors' real libraries, over the fake kernel.

use std::{env, ffi::OsStr};

use pinwise::{
    Access, ConnectionConfig, Device, ErrorKind, Exposed, RegionOptions, Remote, Request, Worker,
    gpu::{Gpu, GpuPath},
};
use pinwise_fake_cards::{Card, Release, Setup, on, state};

use crate::{
    pair::{Pair, contents, pattern},
    stand_ins,
};

const IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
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

fn connected(setup: &Setup) -> Pair {
    set("PINWISE_TEST_ADDRESS", setup.adapters[0].addresses[0].to_string());
    Pair::on(&Device::open(setup.device()).unwrap(), &ConnectionConfig::new())
}

/// Writes, reads and sends between slices of allocations, which start in the middle of a page.
fn move_bytes(setup: &Setup, path: GpuPath) {
    const LEN: usize = 300_007;
    set("MLX5_SCATTER_TO_CQE", "0");
    let mut pair = connected(setup);
    for gpu in gpus() {
        let bytes = pattern(1, LEN);
        let offsets = [70_001, 5, 131_072, 9_999];
        let allocations = offsets.map(|_| gpu.allocate(1 << 19).unwrap());
        let [source, written, read, received] = std::array::from_fn(|n| {
            let slice = allocations[n].slice(offsets[n]..offsets[n] + LEN).unwrap();
            let access = Access::READ | Access::WRITE;
            Exposed::from_gpu(&slice, pair.device.domain(), access, RegionOptions::new()).unwrap()
        });
        assert_eq!(source.gpu_path(), Some(path));
        source.write_at(0, &bytes).unwrap();

        pair.post(Request::write(&source, written.remote()));
        pair.done_at_a();
        pair.post(Request::read(&read, written.remote()));
        pair.done_at_a();
        pair.b.worker.receive(&pair.to_a, &received, 0).unwrap();
        pair.post(Request::send(&read));
        pair.done_at_a();
        assert_eq!(pair.done_at_b().bytes(), LEN);

        for (allocation, offset) in allocations.iter().zip(offsets) {
            let mut expected = vec![0; allocation.len()];
            expected[offset..][..LEN].copy_from_slice(&bytes);
            let mut found = vec![1; allocation.len()];
            allocation.read_at(0, &mut found).unwrap();
            assert!(found == expected, "the slice at {offset} on {gpu}");
        }
    }
}

#[test]
fn bytes_move_through_libmlx5_by_each_path() {
    on(Card::Mlx5, Release::System, |setup| move_bytes(setup, GpuPath::DmaBuf));
    on(Card::Mlx5, Release::System, |setup| {
        set("STAND_IN_PEER_MEMORY", "1");
        set("STAND_IN_NO_DMA_BUF", "1");
        move_bytes(setup, GpuPath::PeerMemory);
    });
}

#[test]
fn on_iwarp_the_target_of_a_read_is_opened_as_a_dma_buf_too() {
    on(Card::IrdmaIwarp, Release::Newest, |setup| {
        let mut pair = connected(setup);
        for gpu in gpus() {
            let memory = register(gpu, &pair.device, Access::empty()).unwrap();
            pair.post(Request::read(memory.part(5000..6000).unwrap(), Remote::new(4096, 7, 1000)));
            let target = state().regions.pop().unwrap();
            assert!(target.is_dma_buf && target.access & IBV_ACCESS_REMOTE_WRITE != 0);
            // Its offset in the allocation.
            assert_eq!((target.address, target.len), (75_001, 1000));
        }
    });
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
