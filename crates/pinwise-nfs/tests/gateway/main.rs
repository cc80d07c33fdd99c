//! The gateway on `soft`, between our RPC client and a TCP server that the test plays.

mod fairness;
mod heap;
mod log;
mod profiles;
mod raw;
mod repeats;

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    time::Duration,
};

use pinwise::{Budget, ErrorKind, Features, Result};
use pinwise_nfs::GatewayConfig;
use pinwise_rpc::{
    CallHeader, Client, ClientConfig, Decoder, Encode, Pending, Request, Response, Server,
};
use pinwise_runtime::{block_on, traffic};
use pinwise_testing::{any_port, device, pattern, until};
use socket2::SockRef;

const WAIT: Duration = Duration::from_secs(60);
const NFS: u32 = 100_003;
const READ: u32 = 6;
const WRITE: u32 = 7;

struct Rig {
    client: Client,
    listener: TcpListener,
    reports: mpsc::Receiver<log::Event>,
    gateway: Server,
    budget: Budget,
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn workers(most: usize) -> pinwise_rpc::ServerConfig {
    pinwise_rpc::ServerConfig::new().runtime(pinwise_rpc::RuntimeConfig::new().workers(most))
}

impl Rig {
    fn new(config: GatewayConfig) -> Result<Self> {
        let device = device();
        let listener = TcpListener::bind(loopback()).unwrap();
        let reports = log::listen(&listener);
        let budget = Budget::new(256 << 20);
        let charged = device.charged_to(&budget.owner("gateway"));
        let gateway = config.start(&charged, any_port(), listener.local_addr().unwrap())?;
        let client = Client::connect(&device, gateway.local_addr(), ClientConfig::new())?;
        Ok(Self { client, listener, reports, gateway, budget })
    }

    fn accept(&self) -> Upstream {
        Upstream::accept(&self.listener)
    }

    fn submit(&self, procedure: u32, build: impl FnOnce(&mut Request)) -> Pending {
        let mut request = self.client.request(NFS, 3, procedure);
        build(&mut request);
        self.client.submit(request).unwrap()
    }

    fn report(&self) -> String {
        self.reports.recv_timeout(WAIT).unwrap().error
    }
}

struct Upstream(TcpStream);

impl Upstream {
    fn accept(listener: &TcpListener) -> Self {
        SockRef::from(listener).set_read_timeout(Some(WAIT)).unwrap();
        let stream = listener.accept().unwrap().0;
        stream.set_read_timeout(Some(WAIT)).unwrap();
        Self(stream)
    }

    /// The next call's XID and arguments.
    fn call(&mut self) -> (u32, Vec<u8>) {
        let mut mark = [0; 4];
        self.0.read_exact(&mut mark).unwrap();
        let mut record = vec![0; (u32::from_be_bytes(mark) ^ 1 << 31) as usize];
        self.0.read_exact(&mut record).unwrap();
        let mut decoder = Decoder::new(&record);
        (CallHeader::parse(&mut decoder).unwrap().xid, decoder.rest().to_vec())
    }

    /// In two fragments.
    fn reply(&mut self, xid: u32, results: &[u8]) {
        let mut stream = Vec::new();
        stream
            .u32(24)
            .u32(xid)
            .u32(1)
            .raw(&[0; 16])
            .u32(1 << 31 | results.len() as u32)
            .raw(results);
        self.0.write_all(&stream).unwrap();
    }

    fn answer(&mut self, results: &[u8]) {
        let xid = self.call().0;
        self.reply(xid, results);
    }
}

fn wait(mut pending: Pending) -> Result<Response> {
    block_on(WAIT, pending.wait_async())
}

fn read_results(data: &[u8]) -> Vec<u8> {
    let mut results = Vec::new();
    results.u32(0).bool(false).u32(data.len() as u32).bool(true).opaque(data);
    results
}

#[test]
fn chunks_become_plain_records_and_back() {
    let rig = Rig::new(GatewayConfig::new()).unwrap();
    // Changes come on one connection, and reads on another.
    let mut writes = None;
    let mut reads = None;
    for len in [0, 1, 3999, 4097, 1 << 20] {
        let data = pattern(len, len);
        let mut buffer = rig.client.pool().take(len).unwrap();
        buffer.copy_from(&data).unwrap();
        let write =
            rig.submit(WRITE, |request| _ = request.args().u32(1).bulk(buffer.freeze()).u32(2));
        let server = writes.get_or_insert_with(|| rig.accept());
        let (xid, args) = server.call();
        assert!(args == *Vec::new().u32(1).opaque(&data).u32(2));
        server.reply(xid, &[]);
        wait(write).unwrap();

        let read = rig.submit(READ, |request| _ = request.expect(16).expect_bulk(1 << 20));
        reads.get_or_insert_with(|| rig.accept()).answer(&read_results(&data));
        let response = wait(read).unwrap();
        let mut results = response.results();
        assert_eq!(results.rest().len(), 20, "the data is in the Write chunk");
        results.fixed(16).unwrap();
        assert!(results.bulk(len).unwrap() == data);
    }
}

#[test]
fn a_warm_gateway_maps_and_registers_nothing() {
    let registers_reads = device().supports(Features::READS_NEED_REMOTE_WRITE);
    let rig = Rig::new(GatewayConfig::new()).unwrap();
    let mut writes = None;
    let mut reads = None;
    let settle = || {
        until("the reply's buffers", || rig.gateway.stats().unwrap().bytes_in_progress == 0);
    };
    let mut mix = || {
        for len in [0, 3999, 65_536, 1 << 20] {
            let data = pattern(len, len);
            let write = rig.submit(WRITE, |request| _ = request.args().opaque(&data));
            writes.get_or_insert_with(|| rig.accept()).answer(&[]);
            wait(write).unwrap();
            settle();
            let read = rig.submit(READ, |request| _ = request.expect(16).expect_bulk(1 << 20));
            reads.get_or_insert_with(|| rig.accept()).answer(&read_results(&data));
            wait(read).unwrap();
            settle();
        }
        let counters = rig.budget.ledger().counters;
        let registrations = (!registers_reads).then_some(counters.registrations);
        (counters.mappings, registrations, counters.hard_way_calls)
    };
    mix();
    let warm = mix();
    assert_eq!([mix(), mix(), mix()], [warm; 3]);
}

#[test]
fn a_reply_that_outgrows_its_chunk_fails_that_call_only() {
    let rig = Rig::new(GatewayConfig::new()).unwrap();
    let mut server = None;
    for (expected, bulk, len, sizes) in [
        (0, 8192, 8193, "8193 bytes, and the client's Write chunk holds 8192"),
        (8192, 0, 9000, "9044 bytes, and the client's Reply chunk holds 8232"),
        (0, 0, 3 << 20, "3145772 bytes, more than the gateway relays"),
    ] {
        let read = rig.submit(READ, |request| _ = request.expect(expected).expect_bulk(bulk));
        let server = server.get_or_insert_with(|| rig.accept());
        server.answer(&read_results(&vec![1; len]));
        assert!(wait(read).unwrap_err().to_string().contains("ERR_CHUNK"));
        assert!(rig.report().ends_with(sizes));
        let next = rig.submit(0, |_| {});
        server.answer(b"good");
        assert_eq!(wait(next).unwrap().results().rest(), b"good");
    }
    assert_eq!(rig.client.stats().unwrap().reconnects, 0);
}

#[test]
fn a_server_that_closes_or_falls_silent_gets_the_call_again() {
    let rig = Rig::new(GatewayConfig::new().timeout(Duration::from_secs(1))).unwrap();
    let write = rig.submit(WRITE, |request| _ = request.args().opaque(&pattern(1, 70_001)));
    let first = rig.accept().call();
    assert!(rig.report().ends_with("the NFS server closed the connection"));
    let mut silent = rig.accept();
    assert!(silent.call() == first);
    assert!(rig.report().ends_with("no answer for 1s"));
    rig.accept().answer(b"done");
    let response = wait(write).unwrap();
    assert_eq!((response.results().rest(), response.was_resent()), (&b"done"[..], true));
}

#[test]
fn only_allowed_networks_are_admitted() {
    let runtime = pinwise_rpc::RuntimeConfig::new().allow(["192.0.2.0/24".parse().unwrap()]);
    let rpc = pinwise_rpc::ServerConfig::new().runtime(runtime);
    let refused = Rig::new(GatewayConfig::new().rpc(rpc)).err();
    assert_eq!(refused.unwrap().kind(), ErrorKind::Rejected);
}

#[test]
fn the_gateway_counts_its_clients_traffic_as_nfs() {
    let rig = Rig::new(GatewayConfig::new()).unwrap();
    let write = rig.submit(WRITE, |request| _ = request.args().opaque(&[7; 100_000]));
    let mut server = rig.accept();
    server.answer(&[1; 1000]);
    wait(write).unwrap();
    // Its worker may count a reply just after the client has it.
    until("the call is counted", || {
        let [row] = &traffic::report(&rig.budget)[..] else { panic!("not one peer") };
        assert_eq!((row.protocol, row.role, row.counts.errors), ("nfs", traffic::Role::Server, 0));
        row.counts.calls == 1
            && (100_000..101_000).contains(&row.counts.received_bytes)
            && (1000..2000).contains(&row.counts.sent_bytes)
    });
}
