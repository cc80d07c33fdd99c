//! The attributes of a region.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use crate::harness::*;

cases! {
    one_byte_is_enough,
    a_key_works_across_its_domain,
    read_only_memory_can_be_sent_and_read,
    read_only_excludes_remote_changes,
    relaxed_ordering_is_always_accepted,
    peers_use_the_chosen_address: CHOSEN_ADDRESS,
    pages_come_on_demand: ON_DEMAND_PAGING,
    a_dma_buf_outlives_its_descriptor: DMA_BUF,
    the_processor_refuses_what_it_cannot_reach: HOST_PROGRESS,
    pinning_is_as_stated,
}

const LEN: usize = 100_000;

fn open() -> RegionOptions {
    RegionOptions { access: Access::READ | Access::WRITE, ..RegionOptions::default() }
}

/// Uses a region of B in every role: a peer's target, a source and a sink.
fn exercise(rig: &mut Rig, region: &Memory) {
    rig.write_and_read_back_at(A, region.target(7), LEN - 7);
    assert_bytes(&region.read(7..LEN), &pattern(0, LEN - 7));

    let other = rig[A].exposed(&pattern(1, LEN), Access::READ | Access::WRITE);
    let receive = rig[B].expect(region.span(1..LEN));
    rig.run(A, Work::send(other.span(1..LEN)));
    rig.received(B, receive);
    rig.run(B, Work::new(Op::Read(other.target(0)), region.span(0..1)));
    assert_bytes(&region.bytes(), &pattern(1, LEN));

    region.write(0, &pattern(2, LEN));
    rig.run(B, Work::new(Op::Write(other.target(0)), region.all()));
    rig.settle(B);
    assert_bytes(&other.bytes(), &pattern(2, LEN));
}

fn exercise_with(options: RegionOptions) -> Memory {
    let mut rig = Rig::connected();
    let region = rig[B].register(&vec![0; LEN], options);
    exercise(&mut rig, &region);
    region
}

fn one_byte_is_enough() {
    Rig::connected().write_and_read_back(A, 1);
}

fn a_key_works_across_its_domain() {
    let first = End::new(|_, _| {});
    let region = first.register(&vec![0; LEN], open());
    let second = End::new(|_, spec| spec.domain = first.spec.domain.clone());
    for end in [first, second] {
        let mut rig = Rig::of(End::new(|_, _| {}), end);
        rig.connect();
        exercise(&mut rig, &region);
    }
}

fn read_only_memory_can_be_sent_and_read() {
    let mut rig = Rig::connected();
    let bytes = pattern(1, LEN);
    let options = RegionOptions { read_only: true, access: Access::READ, ..open() };
    let region = rig[B].register(&bytes, options);
    let sink = rig[A].local(&vec![0; 2 * LEN]);
    let receive = rig[A].expect(sink.span(0..LEN));
    rig.run(A, Work::new(Op::Read(region.target(0)), sink.span(LEN..2 * LEN)));
    rig.run(B, Work::send(region.all()));
    rig.received(A, receive);
    assert_bytes(&sink.bytes(), &bytes.repeat(2));
}

fn read_only_excludes_remote_changes() {
    let domain = device().create_domain().unwrap();
    for access in [Access::WRITE, Access::ATOMIC] {
        let options = RegionOptions { read_only: true, access, ..open() };
        let error = Memory::new(&*domain, &[0; 8], &options).err().expect("it was registered");
        assert_kind(&error, ErrorKind::InvalidInput);
    }
}

fn relaxed_ordering_is_always_accepted() {
    exercise_with(RegionOptions { relaxed_ordering: true, ..open() });
}

fn peers_use_the_chosen_address() {
    for address in [0, 0x1234_5678_0000] {
        let region = exercise_with(RegionOptions { address: Some(address), ..open() });
        assert_eq!(region.keys.remote_address, address);
    }
}

fn pages_come_on_demand() {
    exercise_with(RegionOptions { on_demand: true, ..open() });
}

/// 256 KiB as a dma-buf. Where the kernel makes none, it is the memfd that would be behind it,
/// which serves a provider that maps what it is given.
pub(crate) fn dma_buf() -> OwnedFd {
    let file = memfd_create("dma-buf", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&file, 256 << 10).unwrap();
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    export_as_dma_buf(file.as_fd(), 256 << 10).unwrap_or(file)
}

fn a_dma_buf_outlives_its_descriptor() {
    let mut rig = Rig::connected();
    let buffer = dma_buf();
    let region =
        Memory::of_dma_buf(&*rig[B].spec.domain, buffer.as_fd(), 64 * KIB + 24, LEN, &open());
    drop(buffer);
    exercise(&mut rig, &region.unwrap());
}

fn the_processor_refuses_what_it_cannot_reach() {
    let end = End::new(|_, _| {});
    let result = end.local(&[0; 64]).as_device_memory(&*end.spec.domain);
    assert_kind(&result.err().expect("it was registered"), ErrorKind::Unsupported);
}

/// Other cases may pin memory meanwhile, but never unpin this.
fn pinning_is_as_stated() {
    let _region = End::new(|_, _| {}).local(&vec![1; 2 * MIB]);
    let pinned = pinwise_base::system::ProcessStatus::own().unwrap().pinned() as usize;
    assert!(if has(Features::PINS_MEMORY) { pinned >= 2 * MIB } else { pinned == 0 }, "{pinned}");
}
