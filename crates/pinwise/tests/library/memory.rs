//! Arenas, and memory from elsewhere.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::FileExt,
    ptr::NonNull,
    sync::Arc,
};

use pinwise::{
    Access, Arena, Buffer, Device, ErrorKind, Exposed, Features, Frozen, Pages, RegionOptions,
    Request, page_size,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::pair::{Pair, contents, device, lacks, pattern};

fn memory_file(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

/// The kernel's mapping that holds `address`.
fn mapping_of(address: usize) -> Option<(usize, usize)> {
    fs::read_to_string("/proc/self/maps").unwrap().lines().find_map(|line| {
        let (start, end) = line.split_whitespace().next()?.split_once('-')?;
        let start = usize::from_str_radix(start, 16).unwrap();
        let end = usize::from_str_radix(end, 16).unwrap();
        (start..end).contains(&address).then_some((start, end))
    })
}

#[test]
fn many_regions_share_one_mapping() {
    let device = device();
    let arena = Arena::builder(512 * Arena::slot_size(8192)).build().unwrap();
    let buffers: Vec<_> = (0..512).map(|_| arena.take_zeroed(8192).unwrap()).collect();
    let first = buffers[0].as_ptr().addr();
    let last = buffers[511].as_ptr().addr();
    let regions: Vec<_> =
        buffers.into_iter().map(|b| b.expose(device.domain(), Access::WRITE).unwrap()).collect();
    assert!(mapping_of(first).is_some_and(|(_, end)| last < end));
    let mut keys: Vec<_> = regions.iter().map(|region| region.remote().key()).collect();
    keys.sort_unstable();
    keys.dedup();
    assert_eq!(keys.len(), 512);
    let error = arena.take_zeroed(1).unwrap_err();
    assert!(error.to_string().contains("0 B is free"), "{error}");
}

#[test]
fn an_arena_reuses_room_and_clears_it() {
    let arena = Arena::builder(2 * page_size()).build().unwrap();
    let mut small = arena.take_zeroed(100).unwrap();
    let mut page = arena.take_zeroed(page_size() - 1).unwrap();
    assert_eq!((small.capacity(), page.capacity()), (128, page_size()));
    assert_eq!(page.as_ptr().addr() % page_size(), 0);
    for buffer in [&mut small, &mut page] {
        buffer.set_len(buffer.capacity()).unwrap();
        buffer.fill(0xff);
    }
    assert!(small.set_len(129).is_err());
    drop((small, page));
    assert!(arena.take_zeroed(2 * page_size()).unwrap().iter().all(|&byte| byte == 0));
    assert!(arena.take_zeroed(usize::MAX).is_err());
}

#[test]
fn transparent_huge_pages_are_aligned() {
    let arena = Arena::builder(3 << 20).pages(Pages::Transparent).build().unwrap();
    assert_eq!(arena.take_zeroed(1).unwrap().as_ptr().addr() % arena.page_size(), 0);
    assert_eq!(arena.mapped(), (3usize << 20).next_multiple_of(arena.page_size()));
}

#[test]
fn too_few_huge_pages_is_an_error_with_the_remedy() {
    let error = Arena::builder(1 << 46).pages(Pages::Huge).build().unwrap_err();
    assert!(error.to_string().starts_with("cannot map 64 TiB of huge pages"), "{error}");
    assert!(error.help().is_some());
}

#[test]
fn one_arena_serves_several_devices() {
    let mut pairs = [Pair::new(), Pair::new()];
    let arena =
        pairs.iter().fold(Arena::builder(4096), |arena, pair| arena.register(pair.device.domain()));
    let mut block = arena.build().unwrap().take_zeroed(3000).unwrap();
    block.copy_from_slice(&pattern(5, 3000));
    let block = block.freeze();
    for pair in &mut pairs {
        pair.receive(3000);
        pair.post(Request::send(&block));
        assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], block[..]);
    }
}

#[test]
fn exposed_memory_is_copied_at_any_alignment() {
    let exposed = Buffer::from(vec![0; 64]).expose(device().domain(), Access::empty()).unwrap();
    let mut model = vec![0; 64];
    for (offset, len) in (0..9).flat_map(|offset| [0, 1, 7, 8, 9, 30].map(|len| (offset, len))) {
        let bytes = pattern(offset + len, len);
        exposed.write_at(offset, &bytes).unwrap();
        model[offset..offset + len].copy_from_slice(&bytes);
        assert_eq!(contents(&exposed), model);
        assert_eq!(contents(&exposed.slice(offset..offset + len).unwrap()), bytes);
    }
    exposed.store_u32(8, 7).unwrap();
    assert_eq!(exposed.slice(8..).unwrap().load_u32(0).unwrap(), 7);
    assert!(exposed.load_u64(4).is_err() && exposed.load_u8(64).is_err());
    assert!(exposed.write_at(usize::MAX, &[0; 2]).is_err() && exposed.part(60..65).is_err());
}

#[test]
fn exposed_memory_does_file_io() {
    let file = memory_file(&pattern(6, 1000));
    let exposed = Buffer::from(vec![0; 600]).expose(device().domain(), Access::empty()).unwrap();
    exposed.slice(100..).unwrap().read_from_file(&file, 500).unwrap();
    assert_eq!(contents(&exposed)[100..], pattern(6, 1000)[500..]);
    exposed.write_to_file(&file, 1000).unwrap();
    let mut written = vec![0; 600];
    file.read_exact_at(&mut written, 1000).unwrap();
    assert_eq!(written, contents(&exposed));
    let short = exposed.read_from_file(&file, 1500).unwrap_err();
    assert_eq!(short.to_string(), "cannot read 600 bytes at 1500: the file ends after 100");
}

#[test]
fn a_peer_writes_a_mapped_file() {
    let mut pair = Pair::new();
    let file = memory_file(&[0; 10_000]);
    let mapped = Exposed::map_file(
        &file,
        0,
        10_000,
        pair.device.domain(),
        Access::WRITE,
        RegionOptions::new(),
    );
    let mapped = mapped.unwrap();
    pair.post(Request::write(pair.buffer(&pattern(7, 10_000)), mapped.remote()));
    pair.done_at_a();
    pair.fence();
    let mut written = vec![0; 10_000];
    file.read_exact_at(&mut written, 0).unwrap();
    assert_eq!(written, pattern(7, 10_000));
    assert!(mapped.revoke().is_err(), "others may write a file, so it is never a slice");
}

#[test]
fn a_range_of_a_file_is_all_that_is_registered() {
    let mut pair = Pair::new();
    let file = memory_file(&vec![0; 1 << 20]);
    let domain = pair.device.domain().clone();
    let map = |offset, len| {
        Exposed::map_file(&file, offset, len, &domain, Access::WRITE, RegionOptions::new())
    };
    for (offset, len) in [(1 << 20, 1), (1, 1 << 20), (u64::MAX, 2), (0, 0)] {
        assert_eq!(map(offset, len).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let mapped = map(70_001, 5000).unwrap();
    assert_eq!(mapped.remote().len(), 5000);
    pair.post(Request::write(pair.buffer(&pattern(7, 5000)), mapped.remote()));
    pair.done_at_a();
    pair.fence();
    let mut written = vec![1; 5002];
    file.read_exact_at(&mut written, 70_000).unwrap();
    assert_eq!(written, [&[0], &pattern(7, 5000)[..], &[0]].concat());
}

#[test]
fn read_only_memory_is_sent_and_never_written() {
    static TEXT: [u8; 5000] = [b'x'; 5000];
    let mut pair = Pair::new();
    let domain = pair.device.domain().clone();
    let options = RegionOptions::new();
    let writable = memory_file(&pattern(8, 5000));
    let file = File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&writable)))
        .unwrap();
    assert!(Exposed::map_file(&file, 0, 5000, &domain, Access::WRITE, options).is_err());
    let mapped = Exposed::map_file(&file, 0, 5000, &domain, Access::READ, options).unwrap();
    assert!(mapped.write_at(0, b"x").is_err());
    assert!(pair.b.worker.receive(&pair.to_a, &mapped, 0).is_err());
    assert!(pair.a.worker.post(&pair.to_b, Request::read(&mapped, mapped.remote())).is_err());
    pair.post(Request::read(pair.buffer(&[0; 5000]), mapped.remote()));
    assert_eq!(pair.done_at_a().into_buffer().unwrap()[..], pattern(8, 5000));

    let frozen = Frozen::from_owner(&TEXT[..], &domain).unwrap();
    pair.receive(5000);
    pair.post(Request::send(&frozen));
    assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], TEXT);
    pair.done_at_a();
    assert!(frozen.thaw().is_err());
}

#[test]
fn memory_at_a_chosen_address_takes_no_receive() {
    if lacks(Features::CHOSEN_ADDRESS) {
        return;
    }
    let mut pair = Pair::new();
    let options = RegionOptions::new().address(0);
    let arena = Arena::builder(64).register_with(pair.device.domain(), options).build().unwrap();
    let refused = pair.b.worker.receive(&pair.to_a, arena.take_zeroed(64).unwrap(), 0).unwrap_err();
    assert!(refused.to_string().contains("chosen address"), "{refused}");
}

#[test]
fn peers_use_a_chosen_address() {
    if lacks(Features::CHOSEN_ADDRESS) {
        return;
    }
    let mut pair = Pair::new();
    let buffer = pair.buffer(&pattern(9, 2 * page_size()));
    let options = RegionOptions::new().address(0).relaxed_ordering(true);
    let region = buffer.expose_with(pair.device.domain(), Access::READ, options).unwrap();
    assert_eq!(region.remote().address(), 0);
    pair.post(Request::read(pair.buffer(&[0; 100]), region.remote().slice(4000..).unwrap()));
    assert_eq!(pair.done_at_a().into_buffer().unwrap()[..], pattern(9, 4100)[4000..]);
}

#[test]
fn a_raw_pointer_keeps_its_owner_until_the_end() {
    let mut pair = Pair::new();
    let memory = NonNull::from(Box::leak(vec![0u8; 3000].into_boxed_slice()));
    let owner = Arc::new(());
    let options = RegionOptions::new();
    // SAFETY: the memory is leaked, and nothing else refers to it.
    let exposed = unsafe {
        Exposed::from_raw(memory, owner.clone(), pair.device.domain(), Access::WRITE, options)
    };
    let exposed = exposed.unwrap();
    pair.post(Request::write(pair.buffer(&pattern(10, 3000)), exposed.remote()));
    pair.done_at_a();
    pair.fence();
    assert_eq!((contents(&exposed), Arc::strong_count(&owner)), (pattern(10, 3000), 2));
    drop(exposed);
    assert_eq!(Arc::strong_count(&owner), 1);

    let soft = Device::open("soft").unwrap();
    // SAFETY: as above.
    let refused =
        unsafe { Exposed::from_device_pointer(memory, (), soft.domain(), Access::READ, options) };
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_dma_buf_is_posted_but_never_touched() {
    if lacks(Features::DMA_BUF) {
        return;
    }
    let mut pair = Pair::new();
    let file = memory_file(&pattern(11, 3 * page_size()));
    let domain = pair.device.domain();
    let options = RegionOptions::new();
    // SAFETY: nothing maps the file.
    let exposed = unsafe { Exposed::from_dma_buf(&file, 100, 5000, domain, Access::READ, options) };
    let exposed = exposed.unwrap();
    assert_eq!(exposed.load_u8(0).unwrap_err().kind(), ErrorKind::Unsupported);
    pair.receive(64);
    pair.post(Request::send(exposed.part(10..20).unwrap()));
    assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], pattern(11, 120)[110..]);
}

#[test]
fn an_assembly_is_a_buffer_again_only_once_every_part_has_landed() {
    let mut pair = Pair::new();
    let bytes = pattern(3, 300);
    let source = pair.exposed(&bytes, Access::READ);
    let assembly = pair.buffer(&[9; 310]).assemble();
    assert_eq!(assembly.part(300..311).unwrap_err().kind(), ErrorKind::InvalidInput);
    for range in [100..300, 0..100] {
        let remote = source.slice(range.clone()).unwrap().remote();
        pair.post(Request::read(assembly.part(range).unwrap(), remote));
    }
    let assembly = assembly.finish().unwrap_err().value;
    for _ in 0..2 {
        pair.done_at_a();
    }
    assert_eq!(assembly.finish().unwrap()[..], [&bytes[..], &[9; 10]].concat());
}

#[test]
fn buf_mut_appends_within_the_capacity_and_uncovers_no_stale_byte() {
    use bytes::BufMut;

    let device = pinwise::Device::open("soft").unwrap();
    let pool = pinwise::Pool::builder(device.domain()).fixed(64, 1).build().unwrap();
    pool.take_zeroed(64).unwrap().fill(9);

    let mut buffer = pool.take(64).unwrap();
    buffer.put_u16(0x0102);
    buffer.put_slice(b"abc");
    assert_eq!((&buffer[..], buffer.remaining_mut()), (&b"\x01\x02abc"[..], 59));
    buffer.set_len(8).unwrap();
    assert_eq!(&buffer[5..], [0; 3]);
    buffer.put_bytes(1, 56);
    assert!(!buffer.has_remaining_mut());
    let overflow = std::panic::AssertUnwindSafe(|| buffer.put_u8(1));
    std::panic::catch_unwind(overflow).unwrap_err();
    assert_eq!(bytes::Bytes::from(buffer).len(), 64);
}
