//! Posted memory outlives its handles, and is freed only when the device is done.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use pinwise::{Access, Buffer, ErrorKind, Event, Request, Status};

use crate::pair::{Pair, TIMEOUT, contents, pattern};

/// Memory that says when it is freed. It is large enough for the allocator to unmap it then, so that
/// a late write by `soft` would fault.
struct Watched(Vec<u8>, Arc<AtomicBool>);

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1.store(true, Ordering::SeqCst);
    }
}

fn watched(pair: &Pair, len: usize) -> (Buffer, impl Fn() -> bool + use<>) {
    let freed = Arc::new(AtomicBool::new(false));
    let mut buffer = Buffer::from_owner(Watched(vec![0; len], freed.clone()));
    buffer.register(pair.device.domain()).unwrap();
    (buffer, move || freed.load(Ordering::SeqCst))
}

#[test]
fn a_dropped_connection_keeps_its_memory_until_the_device_lets_go() {
    let mut pair = Pair::new();
    let (buffer, freed) = watched(&pair, 1 << 20);
    pair.b.worker.receive(&pair.to_a, buffer, 0).unwrap();
    let Pair { mut a, mut b, to_b, to_a, arena, .. } = pair;
    drop(to_a);
    // The worker has not heard of the drop, so its device may still fill the receive.
    a.worker.post(&to_b, Request::send(arena.take_zeroed(1 << 20).unwrap())).unwrap();
    a.pump();
    assert!(!freed());
    let deadline = Instant::now() + TIMEOUT;
    while !freed() {
        assert!(Instant::now() < deadline, "the memory was never freed");
        b.pump();
        a.pump();
    }
    assert!(b.events.is_empty(), "{:?}", b.events);
}

#[test]
fn nothing_writes_memory_that_came_back_from_an_interrupted_read() {
    for drop_worker in [false, true] {
        let mut pair = Pair::new();
        const LEN: usize = 1 << 20;
        let source = pair.exposed(&vec![0xee; LEN], Access::READ);
        let target = pair.exposed(&vec![0; LEN], Access::empty());
        for _ in 0..60 {
            pair.post(Request::read(&target, source.remote()));
        }
        pair.done_at_a();
        let mut target = Some(target.revoke().map_or_else(
            |refused| refused.value,
            |done| done.expose(pair.device.domain(), Access::empty()).unwrap(),
        ));
        let Pair { a, mut b, to_b, .. } = pair;
        let mut a = (!drop_worker).then_some(a);
        drop(to_b);

        let deadline = Instant::now() + TIMEOUT;
        let mut buffer = loop {
            assert!(Instant::now() < deadline, "the memory never came back");
            match target.take().unwrap().revoke() {
                Ok(buffer) => break buffer,
                Err(refused) => target = Some(refused.value),
            }
            if let Some(a) = &mut a {
                a.pump();
            }
        };
        buffer.copy_from_slice(&vec![0x11; LEN]);
        let quiet = Instant::now() + Duration::from_millis(200);
        while Instant::now() < quiet {
            b.pump();
            if let Some(a) = &mut a {
                a.pump();
            }
        }
        assert!(buffer[..] == vec![0x11; LEN]);
    }
}

#[test]
fn a_forgotten_worker_leaks_its_memory() {
    let mut pair = Pair::new();
    let (buffer, freed) = watched(&pair, 4096);
    pair.b.worker.receive(&pair.to_a, buffer, 0).unwrap();
    let Pair { b, .. } = pair;
    mem::forget(b);
    assert!(!freed());
}

#[test]
fn a_dropped_worker_frees_its_memory() {
    let mut pair = Pair::new();
    let (buffer, freed) = watched(&pair, 4096);
    pair.b.worker.receive(&pair.to_a, buffer, 0).unwrap();
    drop(pair.b);
    assert!(freed());
}

#[test]
fn disconnecting_returns_every_buffer_in_order() {
    let mut pair = Pair::new();
    for tag in 0..5 {
        pair.b.worker.receive(&pair.to_a, pair.arena.take_zeroed(64).unwrap(), tag).unwrap()
    }
    pair.b.worker.disconnect(&pair.to_a).unwrap();
    for tag in 0..5 {
        let mut flushed = pair.b.ended(&mut pair.a);
        assert_eq!((flushed.tag(), flushed.status()), (tag, Status::Flushed));
        assert_eq!(flushed.result().unwrap_err().kind(), ErrorKind::Disconnected);
        assert_eq!(flushed.take_buffer().map(|b| (b.len(), b.capacity())), Some((0, 64)));
    }
    assert_eq!(pair.b.closed(&mut pair.a).kind(), ErrorKind::Disconnected);
    assert_eq!(pair.a.closed(&mut pair.b).kind(), ErrorKind::Disconnected);
    let late = pair.a.worker.post(&pair.to_b, Request::send(())).unwrap_err();
    assert_eq!(late.error.kind(), ErrorKind::Disconnected);
}

#[test]
fn frozen_memory_thaws_only_after_its_last_request() {
    let mut pair = Pair::new();
    let targets = [(); 3].map(|()| pair.exposed(&[0; 5000], Access::WRITE));
    let block = pair.buffer(&pattern(4, 5000)).freeze();
    for target in &targets {
        pair.post(Request::write(&block, target.remote()));
    }
    let block = block.thaw().unwrap_err().value;
    for _ in 0..3 {
        pair.done_at_a();
    }
    let slice = block.slice(10..20).unwrap();
    let block = block.thaw().unwrap_err().value;
    assert_eq!(slice[..], block[10..20]);
    drop(block);
    assert_eq!(slice.thaw().unwrap().len(), 5000);
    pair.fence();
    assert!(targets.iter().all(|target| contents(target) == pattern(4, 5000)));
}

#[test]
fn a_revoked_key_fails_and_leaves_the_buffer_alone() {
    let mut pair = Pair::new();
    let exposed = pair.exposed(&[1; 100], Access::READ | Access::WRITE);
    let remote = exposed.remote();
    let clone = exposed.clone();
    let exposed = exposed.revoke().unwrap_err().value;
    drop(clone);
    let buffer = exposed.revoke().unwrap();

    pair.post(Request::write(pair.buffer(&[2; 100]), remote).signalled(false));
    pair.post(Request::read((), pinwise::Remote::default()));
    let error = loop {
        if let Event::Closed(_, error) = pair.a.next(&mut pair.b) {
            break error;
        }
    };
    assert_eq!(buffer[..], [1; 100], "{error}");
}
