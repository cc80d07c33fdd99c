//! Both ends of a test, in one process.

// Each test program uses a part of this.
#![allow(dead_code, unreachable_pub)]

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::mpsc,
    thread,
};

use pinwise::{Device, Error, Result};
use pinwise_bench::{Bandwidth, Bench, Latency, Observer, Options, Row, Settings, Setup};

/// What one end was told.
#[derive(Default)]
pub struct Seen {
    announce: Option<mpsc::Sender<SocketAddr>>,
    pub setup: Option<Setup>,
    pub rows: Vec<Row>,
    pub notes: Vec<String>,
}

impl Observer for Seen {
    fn listening(&mut self, address: SocketAddr) {
        self.announce.take().unwrap().send(address).unwrap();
    }

    fn turned_away(&mut self, why: &Error) {
        panic!("{why}");
    }

    fn connected(&mut self, setup: &Setup) {
        self.setup = Some(setup.clone());
    }

    fn measured(&mut self, row: &Row) {
        self.rows.push(row.clone());
    }

    fn note(&mut self, text: &str) {
        self.notes.push(text.to_owned());
    }
}

impl Seen {
    pub fn bandwidth(&self) -> &Bandwidth {
        let Some(Row::Bandwidth(row)) = self.rows.last() else { panic!("{:?}", self.rows) };
        row
    }

    pub fn latency(&self) -> &Latency {
        let Some(Row::Latency(row)) = self.rows.last() else { panic!("{:?}", self.rows) };
        row
    }
}

pub fn bench(test: &str, change: impl Fn(&mut Options)) -> Bench {
    bench_on(Device::open("soft").unwrap(), test, change)
}

pub fn bench_on(device: Device, test: &str, change: impl Fn(&mut Options)) -> Bench {
    let mut options = Options::default();
    options.size = Some(8);
    options.iterations = Some(300);
    change(&mut options);
    let settings = Settings::new(test.parse().unwrap(), &options).unwrap();
    Bench::new(device, settings).unwrap()
}

/// Runs `server` while `client` is given its address.
pub fn serving<T>(server: &Bench, client: impl FnOnce(SocketAddr) -> T) -> (Result<Seen>, T) {
    let (announce, address) = mpsc::channel();
    thread::scope(|scope| {
        let served = scope.spawn(|| {
            let mut seen = Seen { announce: Some(announce), ..Seen::default() };
            server.serve(Some(Ipv4Addr::LOCALHOST.into()), 0, &mut seen).map(|()| seen)
        });
        let outcome = client(address.recv().unwrap());
        (served.join().unwrap(), outcome)
    })
}

/// What the server and the client saw.
pub fn run(server: &Bench, client: &Bench) -> [Seen; 2] {
    let (server, client) = serving(server, |address| {
        let mut seen = Seen::default();
        client.connect(&[address], &mut seen).map(|()| seen)
    });
    [server.unwrap(), client.unwrap()]
}

pub fn pair(test: &str, change: impl Fn(&mut Options)) -> [Seen; 2] {
    run(&bench(test, &change), &bench(test, &change))
}
