//! Registration, windows, paging and `fork`.

use std::fs;

use pinwise::{
    Access, ConnectionConfig, ErrorKind, Features, RegionOptions, Remote, Request, ServiceType,
    Window,
};
use pinwise_fake_cards::{Card, Release, Setup, on, on_each, on_machine, state};

use crate::rig::*;

#[test]
fn a_region_has_the_rights_that_were_asked_for_and_no_others() {
    on_each(&Card::ALL, |setup| {
        let rig = Rig::new(setup);
        let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
        let bind = if rig.device.capabilities().features.intersects(windows) { MW_BIND } else { 0 };
        let mut cases = vec![
            (Access::empty(), bind),
            (Access::READ, REMOTE_READ),
            (Access::WRITE, REMOTE_WRITE),
        ];
        if rig.device.supports(Features::ATOMICS) {
            cases.push((Access::ATOMIC, REMOTE_ATOMIC));
        }
        for (access, flags) in cases {
            let exposed = rig.expose(5000, access);
            let remote = exposed.remote();
            let region = state().regions.pop().unwrap();
            assert_eq!(
                (region.iova, region.key, region.len),
                (remote.address(), remote.key(), 5000)
            );
            assert_eq!(region.access & 0xff, LOCAL_WRITE | flags, "{access:?}");
            exposed.revoke().unwrap();
            assert_eq!(state().regions.len(), 1);
        }
    });
}

#[test]
fn a_type_1_window_is_bound_wherever_it_is_stated() {
    on_each(&[Card::Mlx5, Card::Irdma, Card::IrdmaIwarp], |setup| {
        let mut rig = Rig::new(setup);
        let [qp, _peer] = rig.connect(&ConnectionConfig::new());
        let memory = rig.expose(4096, Access::empty());
        let window = Window::new(&memory, rig.device.domain()).unwrap();
        let before = rig.qp(&qp).send.bytes();
        let first = rig.worker.bind_window(&qp, &window, Access::WRITE, None).unwrap();
        assert_ne!(rig.qp(&qp).send.bytes(), before);
        rig.worker.bind_window(&qp, &window, Access::empty(), None).unwrap();
        let second = rig.worker.bind_window(&qp, &window, Access::WRITE, None).unwrap();
        assert_ne!(first.key(), second.key());
        assert_eq!(rig.worker.send_room(&qp), 62 - 3, "the library refused a binding");
    });
}

#[test]
fn a_loan_takes_a_window_only_on_a_card_with_type_2() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let [qp, _peer] = rig.connect(&ConnectionConfig::new());
        let buffer = rig.arena.take_zeroed(4096).unwrap();
        let regions = state().regions.len();
        let loan = rig.worker.lend(&qp, buffer, Access::WRITE).unwrap();
        assert_eq!(loan.is_window(), rig.device.supports(Features::WINDOWS_TYPE_2));
        assert_eq!(state().regions.len(), regions + usize::from(!loan.is_window()));
    });
}

#[test]
fn on_iwarp_only_the_target_of_a_read_is_open_to_remote_writes() {
    on_each(&[Card::IrdmaIwarp, Card::Erdma], |setup| {
        let mut rig = Rig::new(setup);
        let [qp, _peer] = rig.connect(&ConnectionConfig::new());
        let writable = || -> Vec<_> {
            let regions = state().regions.into_iter().filter(|it| it.access & REMOTE_WRITE != 0);
            regions.map(|it| (it.address, it.len)).collect()
        };
        let target = rig.arena.take_zeroed(1000).unwrap();
        let address = target.as_ptr().addr() as u64;
        rig.worker.post(&qp, Request::read(target, Remote::new(4096, 7, 1000))).unwrap();
        rig.worker.flush();
        assert_eq!(writable(), [(address, 1000)]);
        let key = state().regions.pop().unwrap().key.to_le_bytes();
        assert!(rig.qp(&qp).send.bytes().chunks(4).any(|word| word == key));

        rig.worker.disconnect(&qp).unwrap();
        rig.closed(&qp);
        assert_eq!(writable(), []);
    });
}

/// The card would end the connection at the first page fault.
#[test]
fn paged_memory_is_refused_where_the_card_cannot_fault_it_in() {
    on(Card::Mlx5, Release::System, |setup| {
        let mut rig = Rig::new(setup);
        let options = RegionOptions::new().on_demand(true);
        let buffer = pinwise::Buffer::from(vec![0; 4096]);
        let paged = buffer.expose_with(rig.device.domain(), Access::all(), options).unwrap();
        for (service, refusal) in [
            (ServiceType::Reliable, None),
            (ServiceType::Unreliable, Some(ErrorKind::Unsupported)),
            (ServiceType::Datagram, Some(ErrorKind::Unsupported)),
        ] {
            let qp = rig.worker.create(&ConnectionConfig::new().service(service)).unwrap();
            let posted = rig.worker.receive(&qp, &paged, 0);
            assert_eq!(posted.err().map(|it| it.error.kind()), refusal, "{service:?}");

            let own = rig.worker.direct_address(&qp, None).unwrap();
            rig.worker.connect_direct(&qp, &own).unwrap();
            rig.worker.wait_connected(&qp).unwrap();
            let posted = rig.worker.post(&qp, Request::send(paged.part(..500).unwrap()));
            assert_eq!(posted.is_err(), service == ServiceType::Unreliable, "{service:?}");
        }
        let queue = rig.worker.create_shared_receives(rig.device.domain(), 4, 1).unwrap();
        rig.worker.receive_shared(&queue, &paged, 0).unwrap();
    });
}

/// Whether a child of `fork` would lack the page at `address`.
fn is_left_out_of_children(address: u64) -> bool {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let holds = |line: &&str| {
        let range = line.split(' ').next().and_then(|range| range.split_once('-'));
        let number = |hex| u64::from_str_radix(hex, 16).unwrap_or(0);
        range.is_some_and(|(start, end)| (number(start)..number(end)).contains(&address))
    };
    let mut mapping = maps.lines().skip_while(|line| !holds(line));
    mapping.find(|line| line.starts_with("VmFlags")).unwrap().contains(" dc")
}

#[test]
fn without_copy_on_fork_no_child_shares_a_pinned_page() {
    for release in Release::ALL {
        let mut setup = Setup::new(&[Card::Mlx5], release);
        setup.copy_on_fork = false;
        on_machine(setup, |setup| {
            let _rig = Rig::new(setup);
            assert!(is_left_out_of_children(state().regions[0].address));
        });
    }
}
