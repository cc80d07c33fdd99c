//! How `soft` orders, batches and ends its copies, as the stand-in counts them.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use pinwise::{Access, ConnectionConfig, Event, Request, Status, Window};
use pinwise_testing::{PATIENCE, soft};

use crate::{
    gpus,
    pair::{Pair, contents, pattern},
    stand_ins,
};

fn pair(crc: bool) -> Pair {
    Pair::on(&soft(), &ConnectionConfig::new().send_depth(512).crc(crc))
}

#[test]
fn many_small_pages_share_their_waits() {
    const PAGES: usize = 400;
    const PAGE: usize = 512;
    for (gpu, stand_in) in stand_ins() {
        for crc in [false, true] {
            let mut pair = pair(crc);
            let bytes = pattern(2, PAGES * PAGE);
            let source = pair.on_gpu(gpu, &bytes, Access::empty());
            let target = pair.on_gpu(gpu, &vec![0; bytes.len()], Access::WRITE);
            let before = stand_in.counts();
            // Backwards, so that no page continues the one before.
            for at in (0..PAGES).rev().map(|page| page * PAGE) {
                let remote = target.remote().slice(at..at + PAGE).unwrap();
                pair.post(Request::write(source.part(at..at + PAGE).unwrap(), remote));
            }
            for _ in 0..PAGES {
                pair.done_at_a();
            }
            pair.fence();
            let waits = stand_in.counts().waits - before.waits;
            assert!(waits < PAGES as u64 / 4, "{waits} waits");
            assert!(contents(&target) == bytes);
        }
    }
}

#[test]
fn no_copy_outlasts_a_poll() {
    for (gpu, stand_in) in stand_ins() {
        let mut pair = pair(false);
        let source = pair.on_gpu(gpu, &pattern(3, 32 << 20), Access::empty());
        let target = pair.on_gpu(gpu, &vec![0; 32 << 20], Access::WRITE);
        // Filling went by the GPU's shared stream, where another test's wait may have ended a copy.
        let before = stand_in.counts();
        pair.post(Request::write(&source, target.remote()));
        while pair.a.events.is_empty() {
            for end in [&mut pair.a, &mut pair.b] {
                end.events.extend(end.worker.poll().unwrap());
                let counts = stand_in.counts();
                assert_eq!(counts.copies - before.copies, counts.ended - before.ended);
            }
        }
        pair.done_at_a();
    }
}

/// The flag's writer polls on this thread, and its reader watches from another.
#[test]
fn a_flag_in_the_hosts_memory_follows_the_write_before_it() {
    for gpu in gpus() {
        let mut pair = pair(false);
        let target = pair.on_gpu(gpu, &[0; 8], Access::WRITE);
        let flag = pair.exposed(&[0; 8], Access::WRITE);
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                let deadline = Instant::now() + PATIENCE;
                while !done.load(Ordering::Relaxed) && Instant::now() < deadline {
                    let announced = flag.load_u64(0).unwrap();
                    assert!(target.load_u64(0).unwrap() >= announced);
                    thread::yield_now();
                }
            });
            for round in 1..200u64 {
                for memory in [&target, &flag] {
                    pair.post(Request::write(pair.buffer(&round.to_ne_bytes()), memory.remote()));
                }
                pair.done_at_a();
                pair.done_at_a();
            }
            pair.fence();
            done.store(true, Ordering::Relaxed);
        });
    }
}

#[test]
fn a_flag_is_not_written_if_the_copy_before_it_fails() {
    for (gpu, stand_in) in stand_ins() {
        let mut pair = pair(false);
        let target = pair.on_gpu(gpu, &[0; 8], Access::WRITE);
        let flag = pair.exposed(&[0], Access::WRITE);
        pair.post(Request::write(pair.buffer(&[1; 8]), target.remote()));
        pair.post(Request::write(pair.buffer(&[1]), flag.remote()));
        stand_in.fail_copies(true);
        let cause = pair.b.closed(&mut pair.a);
        stand_in.fail_copies(false);
        assert!(cause.to_string().contains("ILLEGAL_ADDRESS"), "{cause}");
        assert_eq!(contents(&flag), [0]);
    }
}

#[test]
fn a_copy_that_fails_fails_its_request() {
    for (gpu, stand_in) in stand_ins() {
        for is_receive in [false, true] {
            let mut pair = pair(false);
            let memory = pair.on_gpu(gpu, &[0; 100], Access::empty());
            stand_in.fail_copies(true);
            let (end, other) = if is_receive {
                pair.b.worker.receive(&pair.to_a, &memory, 0).unwrap();
                pair.post(Request::send(pair.buffer(&[1; 100])));
                (&mut pair.b, &mut pair.a)
            } else {
                pair.receive(100);
                pair.post(Request::send(&memory));
                (&mut pair.a, &mut pair.b)
            };
            let status = loop {
                if let Event::Completed(completion) = end.next(other) {
                    break completion.status();
                }
            };
            stand_in.fail_copies(false);
            assert_ne!(status, Status::Success);
        }
    }
}

#[test]
fn a_window_opens_a_range_of_a_gpus_memory() {
    for gpu in gpus() {
        let mut pair = pair(false);
        let memory = pair.on_gpu(gpu, &[0; 12], Access::empty());
        let window = Window::new(&memory.slice(4..8).unwrap(), pair.device.domain()).unwrap();
        let remote =
            pair.b.worker.bind_window(&pair.to_a, &window, Access::WRITE, Some(0)).unwrap();
        pair.done_at_b();
        pair.post(Request::write(pair.buffer(b"page"), remote));
        pair.done_at_a();
        pair.fence();
        assert_eq!(contents(&memory), b"\0\0\0\0page\0\0\0\0");
    }
}

/// Another thread revokes the key in mid-stream, and then clears the memory.
#[test]
fn no_byte_lands_once_a_key_is_revoked() {
    const LEN: usize = 1 << 20;
    for gpu in gpus() {
        let mut pair = pair(false);
        let memory = gpu.allocate(LEN).unwrap();
        let options = pinwise::RegionOptions::new();
        let target =
            pinwise::Exposed::from_gpu(&memory, pair.device.domain(), Access::WRITE, options);
        let target = target.unwrap();
        let remote = target.remote();
        let source = pair.exposed(&vec![1; LEN], Access::empty());
        thread::scope(|scope| {
            scope.spawn(|| {
                pinwise_testing::until("the first write", || target.load_u8(0).unwrap() == 1);
                target.deregister().unwrap();
                memory.write_at(0, &vec![0; LEN]).unwrap();
            });
            while pair.a.worker.post(&pair.to_b, Request::write(&source, remote)).is_ok()
                && let Event::Completed(_) = pair.a.next(&mut pair.b)
            {}
        });
        pair.b.pump();
        let mut found = vec![1; LEN];
        memory.read_at(0, &mut found).unwrap();
        assert!(found == vec![0; LEN]);
    }
}
