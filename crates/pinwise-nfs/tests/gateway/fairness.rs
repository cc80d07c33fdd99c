//! A healthy client of the gateway beside others that are idle, stopped or greedy. Nothing here is timed.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use pinwise::{Budget, ErrorKind};
use pinwise_nfs::GatewayConfig;
use pinwise_rpc::{
    CallHeader, Client, ClientConfig, Decoder, Encode, Pending, Server, ServerConfig,
};
use pinwise_testing::{pattern, soft, until};

use crate::{NFS, READ, WRITE, loopback, raw::Raw, read_results, wait};

const BUDGET: usize = 32 << 20;
const LARGE: usize = 1 << 20;
/// The argument of a read that the NFS server never answers.
const NEVER: u32 = 1;

/// Plays the NFS server on one connection, until the gateway closes that.
fn serve(mut stream: TcpStream) -> std::io::Result<()> {
    loop {
        let mut mark = [0; 4];
        stream.read_exact(&mut mark)?;
        let mut record = vec![0; (u32::from_be_bytes(mark) ^ 1 << 31) as usize];
        stream.read_exact(&mut record)?;
        let mut decoder = Decoder::new(&record);
        let header = CallHeader::parse(&mut decoder).unwrap();
        let results = match header.procedure {
            READ if decoder.u32().unwrap() == NEVER => continue,
            READ => read_results(&pattern(1, LARGE)),
            _ => Vec::new(),
        };
        let mut reply = Vec::new();
        reply.u32(1 << 31 | (24 + results.len()) as u32).u32(header.xid).u32(1).raw(&[0; 16]);
        stream.write_all(reply.raw(&results))?;
    }
}

fn gateway() -> Server {
    let listener = TcpListener::bind(loopback()).unwrap();
    let server = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(|| serve(stream));
        }
    });
    let device = soft().charged_to(&Budget::new(BUDGET).owner("gateway"));
    let rpc = ServerConfig::new().stall_timeout(Duration::from_secs(40));
    let config = GatewayConfig::new().rpc(rpc).timeout(pinwise_testing::PATIENCE);
    config.start(&device, loopback(), server).unwrap()
}

fn connect(gateway: &Server) -> pinwise::Result<Client> {
    Client::connect(soft(), gateway.local_addr(), ClientConfig::new())
}

fn read(client: &Client, argument: u32) -> Pending {
    let mut request = client.request(NFS, 3, READ);
    request.expect(16).expect_bulk(LARGE).args().u32(argument);
    client.submit(request).unwrap()
}

/// A large read and a large write, each at the first attempt.
fn check(client: &Client) {
    let response = wait(read(client, 0)).unwrap();
    let mut results = response.results();
    results.fixed(16).unwrap();
    assert!(results.bulk(LARGE).unwrap() == pattern(1, LARGE) && !response.was_resent());
    let mut write = client.request(NFS, 3, WRITE);
    write.args().opaque(&pattern(2, LARGE));
    assert!(!wait(client.submit(write).unwrap()).unwrap().was_resent());
}

#[test]
fn idle_newcomers_are_refused_before_an_established_client_starves() {
    let gateway = gateway();
    let established = connect(&gateway).unwrap();
    check(&established);
    let device = soft();
    let arrive = |_| {
        let client = Client::connect(&device, gateway.local_addr(), ClientConfig::new()).ok()?;
        // Its first call opens a TCP connection too.
        client.call(client.request(NFS, 3, 0)).unwrap();
        Some(client)
    };
    let idle = Vec::from_iter((0..2000).map_while(arrive));
    let refusal = gateway.stats().unwrap().last_rejection.unwrap();
    assert!(refusal.kind() == ErrorKind::OverBudget && idle.len() > 20, "{refusal}");
    check(&established);
}

#[test]
fn stopped_clients_lose_their_places_all_at_once() {
    const STOPPED: u64 = 60;
    let gateway = gateway();
    let good = connect(&gateway).unwrap();
    let connect = |_| Raw::connect(Ipv4Addr::LOCALHOST, gateway.local_addr());
    let mut stopped = Vec::from_iter((0..STOPPED).map(connect));
    for raw in &mut stopped {
        raw.call_with_unserved_chunk(WRITE, LARGE as u32);
    }
    until("their calls", || gateway.stats().unwrap().calls == STOPPED);
    for _ in 0..3 {
        check(&good);
    }
    let broken = gateway.stats().unwrap().broken;
    assert!((1..STOPPED / 2).contains(&broken), "{broken} were closed");
}

#[test]
fn greedy_clients_of_a_slow_server_leave_room_for_a_modest_one() {
    let gateway = gateway();
    let greedy = [(); 4].map(|()| connect(&gateway).unwrap());
    for client in &greedy {
        check(client);
    }
    let _pending = Vec::from_iter((0..32).flat_map(|_| &greedy).map(|client| read(client, NEVER)));
    until("their shares", || gateway.stats().unwrap().bytes_in_progress >= greedy.len() * LARGE);
    check(&connect(&gateway).unwrap());
    let stats = gateway.stats().unwrap();
    assert!(stats.bytes_in_progress <= BUDGET / 2 && stats.broken == 0, "{stats:?}");
}
