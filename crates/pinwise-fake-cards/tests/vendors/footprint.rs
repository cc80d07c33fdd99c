//! The memory that queues are estimated to take, against what the libraries allocate.

use std::{fs, sync::Arc};

use pinwise::{
    Budget, ConnectionConfig, Demand, ErrorKind, Features, Inline, ServiceType, page_size,
};
use pinwise_fake_cards::{Card, Release, heap_bytes, on, on_each, state};
use pinwise_plan::{Profile, Workload, predict};
use pinwise_testing::{heap, restricted};
use pinwise_verbs::{QpKind, QpSpec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{RELIABLE, Rig};

const CONNECTIONS: usize = 40;
const NOBODY: libc::uid_t = 65534;

#[global_allocator]
static ALLOCATOR: heap::Counting = heap::Counting;

/// What C has allocated, from `malloc` and as private mappings, and what has been registered.
fn allocated() -> i64 {
    let registered: u64 = state().regions.iter().map(|it| it.len.next_multiple_of(4096)).sum();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let data = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
    let kib: i64 = data.trim_end_matches("kB").trim().parse().unwrap();
    drop(status);
    // SAFETY: the call takes no argument.
    let heap = unsafe { libc::mallinfo2() };
    let mapped = (kib << 10) - (heap.arena + heap.hblkhd) as i64;
    mapped + (heap_bytes() + registered) as i64 - heap::thread_bytes() as i64
}

/// Connections of one kind, perhaps on an SRQ of some depth.
struct Connections {
    demand: Demand,
    config: ConnectionConfig,
    shared: Option<u32>,
}

impl Profile for Connections {
    fn workload(&self, connections: usize) -> Workload {
        let Self { demand, config, shared } = self;
        Workload::new().connections("all", connections, demand.clone(), config.clone(), *shared)
    }
}

/// The part of a plan that is the provider's, and what making its queues takes.
fn planned_and_taken(name: &str, profile: &Connections) -> (i64, i64) {
    let card = pinwise_ibverbs::open(name).unwrap();
    // A plan also looks for the most connections that fit, which a small budget makes quick.
    let owner = Budget::new(1 << 20).owner("plan");
    // The rest of a plan is pinwise's own records, which are charged as if every queue were full.
    let [whole, records] = [Arc::clone(&card), restricted::without_queue_bytes(Arc::clone(&card))]
        .map(|it| pinwise::Device::from_provider(it).unwrap().charged_to(&owner))
        .map(|device| predict(&device, profile, CONNECTIONS).unwrap().totals.queues_bytes as i64);

    let device = pinwise::Device::from_provider(card).unwrap();
    let mut worker = pinwise::Worker::new(&device).unwrap();
    let mut connections = Vec::with_capacity(CONNECTIONS);
    let before = allocated();
    let queue =
        profile.shared.map(|n| worker.create_shared_receives(device.domain(), n, 1).unwrap());
    let config = profile.config.clone().demand(&profile.demand);
    let config = queue.iter().fold(config, ConnectionConfig::shared_receives);
    connections.extend((0..CONNECTIONS).map(|_| worker.create(&config).unwrap()));
    (whole - records, allocated() - before)
}

#[test]
fn a_plan_is_within_a_tenth_of_what_the_library_allocates() {
    on_each(RELIABLE, |setup| {
        // A heap that shrinks stays mapped, which would look like a mapping of a library's own.
        // SAFETY: the call takes two numbers.
        unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX) };
        let has = |feature| crate::rig::open(setup).supports(feature);
        let default = ConnectionConfig::new();
        let inline = |bytes| default.clone().inline(Inline::UpTo(bytes));
        let mut cases = vec![
            ("default", 62, 62, default.clone(), None),
            ("shallow", 15, 16, default.clone(), None),
            ("many receives", 100, 500, inline(0), None),
            ("gathering", 127, 200, inline(96).send_segments(6), None),
            ("latency", 20, 300, inline(236), None),
        ];
        if has(Features::SHARED_RECEIVES) {
            cases.push(("shared", 30, 0, default.clone(), Some(4000)));
        }
        if has(Features::UNRELIABLE_DATAGRAM) {
            cases.push(("datagrams", 62, 62, default.clone().service(ServiceType::Datagram), None));
        }
        let mut misses = Vec::new();
        for (name, sends, receives, config, shared) in cases {
            let demand = Demand::new(1).sends("send", sends).receives("receive", receives);
            let profile = Connections { demand, config, shared };
            let (planned, taken) = planned_and_taken(setup.device(), &profile);
            println!("{setup}, {name}: planned {planned}, taken {taken}");
            if (planned - taken).abs() > taken / 10 {
                misses.push(name);
            }
        }
        assert!(misses.is_empty(), "{misses:?}");
    });
}

#[test]
fn the_default_inline_size_does_not_enlarge_mlx5_s_ring() {
    on_each(&[Card::Mlx5], |setup| {
        let mut rig = Rig::new(setup);
        let [default, least] =
            [ConnectionConfig::new(), ConnectionConfig::new().inline(Inline::UpTo(0))]
                .map(|config| rig.worker.create(&config).unwrap());
        assert_eq!([rig.qp(&default).send.len, rig.qp(&least).send.len], [16384; 2]);
    });
}

#[test]
fn a_ring_beyond_the_locked_memory_limit_is_not_blamed_on_the_card() {
    on(Card::Mlx5, Release::System, |setup| {
        let mut worker = pinwise::Worker::new(&crate::rig::open(setup)).unwrap();
        // Root may lock any amount.
        // SAFETY: the call takes a number. It fails for any other user, and then changes nothing.
        unsafe { libc::seteuid(NOBODY) };
        let limit = Some(192 * page_size() as u64);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        // Its ring takes 256 pages, and its CQ 64 or 128.
        let config = ConnectionConfig::new().send_depth(page_size() as u32 - 100);
        let error = worker.create(&config).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::SystemLimit, "{error:#}");
        assert!(format!("{error:#}").contains("ulimit -l"), "{error:#}");
    });
}

/// This goes past the budget, which would refuse most of these queues before the card is asked.
#[test]
fn the_locked_memory_limit_is_blamed_whichever_page_is_beyond_it() {
    on_each(RELIABLE, |setup| {
        let device = pinwise_ibverbs::open(setup.device()).unwrap();
        let domain = device.create_domain().unwrap();
        let mut engine = device.create_engine().unwrap();
        let mut make_queues = || {
            let cq = engine.create_cq(200, 0)?.id;
            let spec = QpSpec {
                domain: domain.clone(),
                kind: QpKind::Reliable,
                port: 1,
                send_cq: cq,
                recv_cq: cq,
                srq: None,
                send_depth: 100,
                recv_depth: 100,
                send_segments: 1,
                recv_segments: 1,
                inline: Inline::UpTo(0),
                old_post_send: false,
            };
            engine.create_qp(&spec).inspect_err(|_| engine.destroy_cq(cq).unwrap())
        };
        // SAFETY: as above.
        unsafe { libc::seteuid(NOBODY) };
        let former = getrlimit(Resource::Memlock);
        for pages in 1..128 {
            let current = Some(pages * page_size() as u64);
            setrlimit(Resource::Memlock, Rlimit { current, ..former }).unwrap();
            match make_queues() {
                Ok(_) => return assert!(pages > 4, "the limit is not applied"),
                Err(error) => assert_eq!(error.kind(), ErrorKind::SystemLimit, "{pages}: {error}"),
            }
        }
        panic!("no limit is high enough");
    });
}
