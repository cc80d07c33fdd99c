//! The ledger against the kernel, on the device that `PINWISE_TEST_DEVICE` names or else on `soft`, where
//! both must say that nothing is pinned. It is alone in its process, as `VmPin` is the process's.

use pinwise::{Access, Arena, Budget, Device, Features, Frozen, Pool, Window};
use pinwise_ops::stat;

#[test]
fn the_ledger_agrees_with_vm_pin() {
    let device =
        Device::open(&std::env::var("PINWISE_TEST_DEVICE").unwrap_or("soft".into())).unwrap();
    let domain = device.domain();
    let second = device.create_domain().unwrap();
    stat::serve(Budget::process()).unwrap();
    let mut last = 0;
    let mut compare = |what: &str, grew: bool| {
        let stat = serde_json::json!(stat::read(std::process::id()).unwrap());
        let [registered, in_ledger, kernel] = ["registered_bytes", "pinned_bytes", "vm_pin_bytes"]
            .map(|key| stat[key].as_u64().unwrap());
        println!("{what}: {registered} registered, VmPin {kernel}");
        let pinned = if device.supports(Features::PINS_MEMORY) { registered } else { 0 };
        assert_eq!((in_ledger, kernel), (pinned, pinned), "{what}");
        assert_eq!(registered > last, grew, "{what}");
        last = registered;
    };

    let pool = Pool::builder(domain).register(&second).build().unwrap();
    let pooled = [100, 5000, 70_000].map(|len| pool.take(len).unwrap());
    compare("a pool in two domains", true);

    let arena = Arena::new(domain, 1 << 20).unwrap();
    let expose =
        |n: usize| arena.take_zeroed(n * 97).unwrap().expose(&second, Access::READ).unwrap();
    let overlapping: Vec<_> = (1..100).map(expose).collect();
    compare("regions that share pages, within a registered arena", true);

    let handed_over: Vec<_> =
        (1..50).map(|n| Frozen::from_owner(vec![7u8; n * 411], domain).unwrap()).collect();
    compare("unaligned memory from the heap", true);

    // On rxe each window over a slice has an MR of its own, as a loan has.
    let memory = arena.take_zeroed(10_000).unwrap().expose(domain, Access::empty()).unwrap();
    compare("memory for windows", true);
    let slices = (0..10).map(|n| memory.slice(n * 1000..(n + 1) * 1000).unwrap());
    let mut windows = Vec::new();
    if device.supports(Features::WINDOWS_TYPE_1) {
        windows.extend(slices.map(|slice| Window::new(&slice, domain).unwrap()));
    }
    compare("the cached MRs of windows", device.supports(Features::UNBOUNDED_WINDOWS));

    drop((windows, memory));
    drop((pooled, pool, overlapping, arena, handed_over));
    compare("after all is freed", false);
    assert_eq!(last, 0);
}
