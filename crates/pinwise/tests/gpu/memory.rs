//! Finding GPUs, and allocating, recognising, copying and registering their memory.

use std::{os::unix::fs::FileExt, sync::Arc, thread};

use pinwise::{
    Access, Budget, ErrorKind, Exposed, RegionOptions,
    gpu::{Gpu, GpuMemory, GpuPath},
};
use pinwise_testing::{pattern, soft};

use crate::{gpus, pair::contents, stand_ins};

#[test]
fn a_gpu_is_found_by_its_number_or_its_address() {
    for gpu in gpus() {
        let vendor = gpu.vendor();
        assert_eq!(Gpu::at_bus_id(vendor, &gpu.bus_id().to_uppercase()).unwrap(), gpu);
        let error = Gpu::open(vendor, 999).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.help().unwrap().contains(gpu.bus_id()), "{error:#}");
        assert_eq!(Gpu::at_bus_id(vendor, "card").unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn memory_starts_as_zeros_and_is_copied_from_any_thread() {
    for gpu in gpus() {
        let memory = gpu.allocate(100_001).unwrap();
        let bytes = pattern(1, 90_000);
        let slice = memory.slice(7..90_007).unwrap();
        thread::scope(|scope| scope.spawn(|| slice.write_at(0, &bytes)).join()).unwrap().unwrap();
        let mut found = vec![1; memory.len()];
        memory.read_at(0, &mut found).unwrap();
        assert!(found == [&[0; 7], &bytes[..], &[0; 9994]].concat());

        assert_eq!(slice.write_at(1, &bytes).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert!(memory.read_at(usize::MAX, &mut [0]).is_err());
        assert!(memory.slice(0..100_002).is_err());
        assert_eq!(gpu.allocate(0).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(gpu.allocate(1 << 50).unwrap_err().kind(), ErrorKind::DeviceLimit);
    }
}

#[test]
fn only_a_devices_pointer_is_recognised() {
    for gpu in gpus() {
        let memory = gpu.allocate(1 << 20).unwrap();
        assert_eq!(Gpu::of_pointer(memory.address() + 12_345), Some(gpu));
        let host = [0u8; 64];
        let host = host.as_ptr().addr() as u64;
        assert_eq!(Gpu::of_pointer(host), None);
        for (address, len) in [(host, 64), (memory.address(), 0), (memory.address(), 1 << 60)] {
            // SAFETY: each is refused, and nothing is copied.
            let refused = unsafe { GpuMemory::from_raw(address, len, ()) };
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
}

#[test]
fn a_thread_keeps_its_current_gpu_and_sees_no_error_of_ours() {
    for (gpu, stand_in) in stand_ins() {
        gpu.allocate(1).unwrap();
        let before = stand_in.counts().current;
        let other = Gpu::open(gpu.vendor(), 1).unwrap();
        other.allocate(1).unwrap().write_at(0, &[1]).unwrap();
        other.allocate(1 << 50).unwrap_err();
        assert_eq!(Gpu::of_pointer(8), None);
        assert_eq!(stand_in.counts().current, before);
        assert_eq!(stand_in.counts().last_error, 0);
    }
}

#[test]
fn a_dma_buf_starts_where_the_slice_does() {
    use std::{fs::File, io::Seek};

    for (gpu, _) in stand_ins() {
        let memory = gpu.allocate(1 << 20).unwrap();
        memory.write_at(70_001, b"here").unwrap();
        let exported = memory.slice(70_001..200_000).unwrap().export().unwrap();
        let mut file = File::from(exported.fd);
        let start = file.stream_position().unwrap() + exported.offset;
        let mut found = [0; 4];
        file.read_exact_at(&mut found, start).unwrap();
        assert_eq!(&found, b"here");
    }
}

#[test]
fn a_tensors_owner_lives_until_its_last_registration_ends() {
    for gpu in gpus() {
        let tensor = Arc::new(gpu.allocate(4096).unwrap());
        // SAFETY: the owner keeps the allocation.
        let memory = unsafe { GpuMemory::from_raw(tensor.address() + 512, 100, tensor.clone()) };
        let memory = memory.unwrap();
        let options = RegionOptions::new();
        let first = Exposed::from_gpu(&memory, soft().domain(), Access::READ, options).unwrap();
        assert_eq!(first.gpu_path(), Some(GpuPath::Staged));
        assert_eq!(first.remote().address(), memory.address());
        let second = first.slice(8..).unwrap().expose(soft().domain(), Access::WRITE).unwrap();
        first.store_u32(8, 0x0403_0201_u32.to_le()).unwrap();
        drop(memory);
        drop(first);
        assert_eq!(Arc::strong_count(&tensor), 2);
        assert_eq!(second.load_u8(1).unwrap(), 2);
        assert_eq!(contents(&second)[..5], [1, 2, 3, 4, 0]);
        assert_eq!(second.read_at(92, &mut [0]).unwrap_err().kind(), ErrorKind::InvalidInput);
        second.deregister().unwrap();
        assert_eq!(Arc::strong_count(&tensor), 1);
    }
}

#[test]
fn staging_is_charged_once_and_only_while_it_is_needed() {
    for gpu in gpus() {
        let memory = gpu.allocate(64 << 20).unwrap();
        let options = RegionOptions::new();
        let owner = Budget::new(3 << 20).owner("gpu");
        let device = soft().charged_to(&owner);
        let register = || Exposed::from_gpu(&memory, device.domain(), Access::READ, options);
        let before = owner.available();
        let both = [register().unwrap(), register().unwrap()];
        assert!(before - owner.available() > 2 << 20);
        drop(both);
        assert_eq!(owner.available(), before);

        let _rest = owner.charge(2 << 20).unwrap();
        assert_eq!(register().unwrap_err().kind(), ErrorKind::OverBudget);
        for path in [GpuPath::DmaBuf, GpuPath::PeerMemory] {
            let refused =
                Exposed::from_gpu_by(&memory, path, device.domain(), Access::READ, options);
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
}
