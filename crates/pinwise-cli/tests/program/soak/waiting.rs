//! The servers of `bench` and `rds stress`, which serve one client and end. They are soaked while they wait
//! for it, and must then still serve it.

use std::{
    collections::VecDeque,
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use pinwise_testing::own_host;
use rustix::{net::sockopt, process::Signal};

use super::{BUDGET, HEAP, Holding, TIMEOUT, seconds};
use crate::harness::{self, Process, pinwise, wait_for};

/// The callers that may wait, and the one that ends the oldest.
const MOST_WAITING: usize = 17;

#[test]
fn bench_server() {
    let line = format!("send-bw -n 100 --data_validation --memory {BUDGET}");
    let (server, port) = harness::server(&line);
    // All of a stock client's opening but its last byte.
    let opening = [&b"6.06"[..], &[0; 12], &4096u32.to_be_bytes(), &64u32.to_be_bytes(), b"5"];
    soak(server, ([127, 0, 0, 1], port).into(), &opening.concat(), 16, || {
        harness::client(&line, port)
    });
}

#[test]
fn rds_stress() {
    let host = own_host();
    let stress = format!("rds stress --device soft --memory {BUDGET}");
    let mut server = pinwise(&format!("{stress} -r {host}"));
    server.wait_for("waiting");
    let load = br#"{"load":{"request":1024,"ack":256,"depth":1,"tasks":1,"tos":0}}"#;
    soak(server, (host, 4000).into(), load, load.len(), || {
        pinwise(&format!("{stress} -r {} -s {host} -t 2 -d 2 -D 20k -v -z -T 0.2", own_host()))
    });
}

/// `bench` has the like among its [failures](crate::failures).
#[test]
fn rds_stress_outlives_no_client_that_is_killed_or_stopped() {
    // Noticing one that is stopped takes half a minute.
    for signal in [Signal::KILL].into_iter().chain((seconds() >= 60).then_some(Signal::STOP)) {
        let host = own_host();
        let stress = format!("rds stress --device soft --memory {BUDGET}");
        let mut server = pinwise(&format!("{stress} -r {host}"));
        server.wait_for("waiting");
        let client = pinwise(&format!("{stress} -r {} -s {host} -d 4 -D 20k -v", own_host()));
        server.wait_for("tsks");
        client.signal(signal);
        server.fails(&[]);
    }
}

/// `opening` is the start of what a client says. One that stalls within its first `greeting` bytes must hold
/// up no other.
fn soak(
    server: Process,
    address: SocketAddr,
    opening: &[u8],
    greeting: usize,
    client: impl FnOnce() -> Process,
) {
    let call = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(address).unwrap();
        let _ = stream.write_all(bytes);
        stream
    };
    // The server has dealt with all earlier callers once it has hung up on this one.
    let turned_away = |mut stream: TcpStream| {
        let _ = stream.shutdown(Shutdown::Write);
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let end = stream.read_to_end(&mut Vec::new());
        assert!(end.is_ok() || end.unwrap_err().kind() != std::io::ErrorKind::WouldBlock);
    };
    let at_first = Holding::of(&server);
    let began = Instant::now();
    let mut random = fastrand::Rng::with_seed(1);
    let mut stalled = VecDeque::new();
    let mut rounds = 0;
    while rounds < 200 || began.elapsed() < Duration::from_secs(seconds() / 2) {
        stalled.push_back(call(&opening[..random.usize(..greeting)]));
        stalled.drain(..stalled.len().saturating_sub(2 * MOST_WAITING));
        // A client that is killed closes its connection, or resets it.
        let killed = call(&opening[..random.usize(..=opening.len())]);
        sockopt::set_socket_linger(&killed, random.bool().then_some(Duration::ZERO)).unwrap();
        drop(killed);
        let mut noise = vec![0; random.choice([1, 20, 5000, 50_000]).unwrap()];
        random.fill(&mut noise);
        turned_away(call(&noise));
        if rounds % 100 == 99 {
            let now = Holding::of(&server);
            assert!(now.descriptors <= at_first.descriptors + MOST_WAITING + 1, "{now:?}");
        }
        rounds += 1;
    }
    stalled.drain(..).for_each(turned_away);
    let at_last = wait_for("the server to give its descriptors back", || {
        Some(Holding::of(&server)).filter(|now| now.descriptors <= at_first.descriptors)
    });
    println!("{rounds} rounds\nat first {at_first:?}\nat last  {at_last:?}");
    assert!(
        at_last.charged <= at_first.charged && at_last.resident <= at_first.resident + HEAP / 4
    );

    stalled.extend((0..2 * MOST_WAITING).map(|_| call(&opening[..greeting - 1])));
    client().succeeds();
    assert!(!server.stderr().contains(|c: char| c.is_control() && c != '\n'));
    server.succeeds();
}
