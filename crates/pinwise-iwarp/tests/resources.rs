//! Allocations, resident memory and descriptors. These belong to the whole process, so one test
//! measures them in turn.

#![allow(clippy::undocumented_unsafe_blocks)]

mod support;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    time::Duration,
};

use pinwise_verbs::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, at: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.realloc(at, layout, size) }
    }

    unsafe fn dealloc(&self, at: *mut u8, layout: Layout) {
        unsafe { System.dealloc(at, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn resident() -> usize {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup.lines().find(|line| line.starts_with("Anonymous:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

fn drain(a: &mut End, b: &mut End, mut count: usize) {
    until(|| {
        for done in [a.try_completion(), b.try_completion()].into_iter().flatten() {
            assert_eq!(done.status, Status::Success);
            count -= 1;
        }
        (count == 0).then_some(())
    });
}

fn the_steady_state_allocates_nothing(crc: bool) {
    let (mut a, mut b) = pair(&ConnectOptions { crc, ..Default::default() });
    let ours = a.memory(&vec![0; 1 << 20], Access::all());
    let theirs = b.memory(&vec![0; 1 << 20], Access::all());
    let mut window = b.domain.create_window(WindowKind::Type2).unwrap();
    let mut round = |len: usize| {
        let key = b.bind(&mut *window, &theirs, 0, 1 << 20);
        drain(&mut a, &mut b, 1);
        let lent = Target { key, ..theirs.target(0) };
        let halves = [ours.segment(0, len / 2), ours.segment(len / 2, len / 2)];
        a.post(0, Op::WriteImmediate(lent, 1), &halves);
        a.post(0, Op::Read(lent), &halves);
        a.post(0, Op::FetchAdd(lent, 1), &[ours.segment(0, 8)]);
        a.post_with(0, Op::Send, SendFlags::INLINE, &[ours.segment(0, 200)]);
        a.post_with(0, Op::SendInvalidate(key), SendFlags::FENCE, &halves);
        // The first message has to wait for its receive.
        for _ in 0..20 {
            a.engine.arm(Wake::Any).unwrap();
            a.progress();
            b.progress();
        }
        for _ in 0..3 {
            b.post_recv(0, &[theirs.all()]);
        }
        drain(&mut a, &mut b, 6);
    };
    for _ in 0..20 {
        round(2);
    }
    let before = ALLOCATIONS.get();
    for i in 0..200 {
        round(2 << (i % 20));
    }
    assert_eq!(ALLOCATIONS.get() - before, 0);
}

/// Connects `count` queue pairs directly, and returns them with the first failure, if any.
fn connect_many(a: &mut End, b: &mut End, count: usize) -> (Vec<[QpId; 2]>, Option<Error>) {
    let path = Path { peer: Some([127, 0, 0, 1].into()), ..Path::default() };
    let options = ConnectOptions { connect_timeout: Duration::from_secs(60), ..Default::default() };
    let pairs: Vec<_> = (0..count).map(|_| [a.add_qp(None), b.add_qp(None)]).collect();
    for &[ours, theirs] in &pairs {
        let near = a.engine.local_address(ours, &path).unwrap().0;
        let far = b.engine.local_address(theirs, &path).unwrap().0;
        a.engine.connect_direct(ours, &far, &options).unwrap();
        b.engine.connect_direct(theirs, &near, &options).unwrap();
    }
    let mut left = 2 * count;
    let failure = until(|| {
        for end in [&mut *a, &mut *b] {
            end.progress();
            while let Some(event) = end.engine.next_event() {
                match event {
                    Event::Closed { cause, .. } if cause.kind() == ErrorKind::Rejected => {}
                    Event::Closed { cause, .. } => return Some(Some(cause)),
                    _ => left -= 1,
                }
            }
        }
        (left == 0).then_some(None)
    });
    (pairs, failure)
}

fn an_idle_connection_is_small_even_after_large_messages(count: usize) {
    let mut a = End::new();
    let mut b = End::new();
    let ours = a.memory(&vec![1; 200_000], Access::all());
    let theirs = b.memory(&vec![1; 200_000], Access::all());
    let before = resident();
    let (pairs, failure) = connect_many(&mut a, &mut b, count);
    assert!(failure.is_none(), "{failure:?}");
    for pair in pairs.into_iter().step_by(16) {
        [a.qp, b.qp] = pair;
        let small = [ours.segment(0, 8)];
        for _ in 0..100 {
            a.post_with(0, Op::Write(theirs.target(0)), SendFlags::empty(), &small);
        }
        a.post(0, Op::Send, &[ours.all()]);
        a.progress();
        b.progress();
        b.post_recv(0, &[theirs.all()]);
        drain(&mut a, &mut b, 2);
    }
    let each = resident().saturating_sub(before) / (2 * count);
    println!("{each} resident bytes for each end of {count} connections");
    assert!(each <= 4096);
}

fn running_out_of_descriptors_names_the_limit(limit: Rlimit) {
    let mut a = End::new();
    let mut b = End::new();
    // Room for the listeners and every dial, and for only some of the sockets that they reach.
    let current = descriptors() as u64 + 30;
    setrlimit(Resource::Nofile, Rlimit { current: Some(current), ..limit }).unwrap();
    let failure = connect_many(&mut a, &mut b, 20).1.unwrap();
    setrlimit(Resource::Nofile, limit).unwrap();
    assert_eq!(failure.kind(), ErrorKind::SystemLimit);
    assert!(failure.to_string().contains(&format!("limit of {current} open file")), "{failure}");
    assert!(failure.help().unwrap().contains("ulimit -n"));
}

/// Small budgets, such as 1 MiB, must have room for a few workers.
#[test]
fn an_engine_and_a_listener_are_small() {
    let device = pinwise_iwarp::open().unwrap();
    assert!(device.queue_bytes(QueueShape::Engine) <= 240 << 10);
    assert!(device.queue_bytes(QueueShape::Listener) <= 128 << 10);
    let send = QueueSize { depth: 2, segments: 1 };
    let qp = QpShape { kind: QpKind::Reliable, send, receive: None, inline: 64 };
    let bytes = device.queue_bytes(QueueShape::QueuePair(qp));
    assert!(bytes <= 2048, "{bytes}");
}

#[test]
fn resources_stay_within_bounds() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let before = descriptors();
    let count = limit.current.map_or(4096, |most| (most as usize / 2 - 64).min(4096));
    an_idle_connection_is_small_even_after_large_messages(count);
    the_steady_state_allocates_nothing(false);
    the_steady_state_allocates_nothing(true);
    running_out_of_descriptors_names_the_limit(limit);
    assert_eq!(descriptors(), before);
}
