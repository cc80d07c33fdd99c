//! One refusal of a device's at a time.

use pinwise::{
    Access, Budget, Buffer, ConnectionConfig, Demand, Device, ErrorKind, Event, Pool, RegionCache,
    RegionOptions, Request, Worker,
};
use pinwise_testing::faulty::Faults;

use crate::pair::{End, connect, contents, pattern};

const STATED_DEPTH: u32 = 600;

fn setting() -> (Faults, Budget, Device) {
    let faults = Faults::default();
    let budget = Budget::new(64 << 20);
    let device = Device::from_provider(faults.device(STATED_DEPTH))
        .unwrap()
        .charged_to(&budget.owner("test"));
    (faults, budget, device)
}

#[test]
fn a_send_queue_steps_down_to_what_is_granted_and_is_never_overrun() {
    const WRITES: usize = 2000;
    let (faults, budget, device) = setting();
    faults.state().max_send_depth = Some(STATED_DEPTH / 3);
    let mut a = End::new(&device);
    let mut b = End::new(&device);
    let exact = a.worker.create(&ConnectionConfig::new().send_depth(500)).unwrap_err();
    assert_eq!(exact.kind(), ErrorKind::DeviceLimit);
    let greedy = Demand::new(2).sends("writes", 250);
    let greedy = a.worker.create(&ConnectionConfig::new().demand(&greedy)).unwrap_err();
    assert_eq!(greedy.kind(), ErrorKind::DeviceLimit, "not even one operation fits");
    // A worker may keep one small completion queue.
    let queues = budget.ledger().total.charged - 2 * Worker::estimate(&device);
    assert!(faults.state().queues <= 1 && queues <= 32 << 10);

    let config = ConnectionConfig::new().demand(&Demand::new(250).sends("writes", 2));
    let to_b = a.worker.create(&config).unwrap();
    let to_a = b.worker.create(&config).unwrap();
    let depth = a.worker.info(&to_b).unwrap().send_depth as usize;
    assert!((100..=200).contains(&depth), "{depth}");
    connect(&mut a, &to_b, &mut b, &to_a);
    let target = Buffer::from(vec![0; WRITES]).expose(device.domain(), Access::WRITE).unwrap();
    let bytes = pattern(0, WRITES);
    for (at, &byte) in bytes.iter().enumerate() {
        let remote = target.remote().slice(at..).unwrap();
        while let Err(refused) =
            a.worker.post(&to_b, Request::write(&[byte], remote).signalled(false))
        {
            assert_eq!(refused.error.kind(), ErrorKind::QueueFull);
            assert!(matches!(a.next(&mut b), Event::Writable(_)));
        }
    }
    while a.worker.post(&to_b, Request::read((), Default::default())).is_err() {
        a.next(&mut b);
    }
    a.done(&mut b);
    assert_eq!(contents(&target), bytes);
    assert_eq!(faults.state().fullest, depth);
}

#[test]
fn a_cache_evicts_and_retries_once_when_the_device_refuses() {
    let (faults, budget, device) = setting();
    faults.state().max_regions = Some(2);
    let cache = RegionCache::builder(device.domain().owner()).build();
    let take = |len| cache.take(device.domain(), len, RegionOptions::new());
    let _in_use = take(4096).unwrap();
    let idle = take(4096).unwrap();
    drop(idle);
    let _large = take(1 << 20).unwrap();
    assert_eq!((faults.state().refusals, budget.ledger().counters.cache_evictions), (1, 1));

    let before = budget.ledger().total;
    assert_eq!(take(1 << 20).unwrap_err().kind(), ErrorKind::DeviceLimit);
    assert_eq!(faults.state().refusals, 3, "one try, and one more");
    assert_eq!(budget.ledger().total, before);
}

#[test]
fn a_pool_gives_up_idle_arenas_when_the_device_has_no_more_regions() {
    let (faults, _, device) = setting();
    faults.state().max_regions = Some(1);
    let pool = Pool::new(device.domain()).unwrap();
    drop(pool.take(100).unwrap());
    let _large = pool.take(1 << 20).unwrap();
    assert_eq!(pool.take(100).unwrap_err().kind(), ErrorKind::DeviceLimit);
    assert_eq!(pool.stats().mapped, 1 << 20);
}

#[test]
fn memory_that_a_device_will_not_let_go_of_is_never_used_again() {
    let (faults, budget, device) = setting();
    let pool = Pool::builder(device.domain()).fixed(100, 1).build().unwrap();
    let mut buffer = pool.take(100).unwrap();
    buffer.set_len(100).unwrap();
    let exposed = buffer.expose(device.domain(), Access::WRITE).unwrap();
    faults.state().keeps_regions = true;
    drop(exposed);
    assert_eq!(pool.take(100).unwrap_err().kind(), ErrorKind::OverBudget);
    assert!(pool.check_returned().is_err());
    drop(pool);
    assert_eq!(budget.ledger().total.registered, faults.state().registered());
    assert_eq!(faults.state().regions.len(), 2);
}
