//! The measuring loops allocate nothing: a longer run makes no more allocations than a short one.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::mpsc,
    thread,
};

use pinwise::{Device, Error};
use pinwise_bench::{Bench, Kind, Observer, Options, Row, Settings, Setup, Test};

struct Announce(mpsc::Sender<SocketAddr>);

impl Observer for Announce {
    fn listening(&mut self, address: SocketAddr) {
        self.0.send(address).unwrap();
    }

    fn turned_away(&mut self, why: &Error) {
        panic!("{why}");
    }

    fn connected(&mut self, _: &Setup) {}

    fn measured(&mut self, _: &Row) {}
}

/// Of both ends together.
fn allocations(test: Test, iterations: u64) -> u64 {
    let mut options = Options::default();
    (options.size, options.iterations) = (Some(8), Some(iterations));
    options.signal_every = Some(1);
    let bench = || {
        Bench::new(Device::open("soft").unwrap(), Settings::new(test, &options).unwrap()).unwrap()
    };
    let (sender, address) = mpsc::channel();
    let (mut server_out, mut client_out) = (Announce(sender.clone()), Announce(sender));
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            let loopback = Some(Ipv4Addr::LOCALHOST.into());
            allocation_counter::measure(|| bench().serve(loopback, 0, &mut server_out).unwrap())
        });
        let address = [address.recv().unwrap()];
        let client =
            allocation_counter::measure(|| bench().connect(&address, &mut client_out).unwrap());
        client.count_total + server.join().unwrap().count_total
    })
}

#[test]
fn a_longer_run_allocates_no_more() {
    for test in Test::all() {
        let (short, long) = if test.kind == Kind::Bandwidth { (1000, 30_000) } else { (20, 220) };
        let (few, many) = (allocations(test, short), allocations(test, long));
        // Timing decides how far a few queues grow before they settle.
        assert!(many <= few + 40, "{test}: {few} allocations, and {many} in the longer run");
    }
}
