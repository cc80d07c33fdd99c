//! Failures end every wait, and say what happened between whom.

use std::{
    env,
    io::{BufRead, BufReader},
    net::SocketAddr,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use pinwise::{
    Access, Address, Arena, Buffer, Connection, ConnectionConfig, Error, ErrorKind, Features,
    Request, Status, Worker,
};

use crate::pair::{Pair, TIMEOUT, connect_directly, device, lacks, local_ip};

fn assert_names_both_ends(error: &Error, worker: &Worker, connection: &Connection) {
    let info = worker.info(connection).unwrap();
    let ends = format!("from {} to {}", info.local_addr.unwrap(), info.peer_addr.unwrap());
    assert!(error.to_string().contains(&ends), "{error}");
}

#[test]
fn a_refused_read_names_the_operation_the_status_and_both_ends() {
    let mut pair = Pair::new();
    let region = pair.exposed(&[1; 100], Access::WRITE);
    pair.post(Request::read(pair.buffer(&[0; 100]), region.remote()));
    pair.post(Request::read(pair.buffer(&[0; 100]), region.remote()));
    let mut failed = pair.a.ended(&mut pair.b);
    let error = failed.result().unwrap_err();
    assert!(error.to_string().starts_with("RDMA read"), "{error}");
    assert_names_both_ends(&error, &pair.a.worker, &pair.to_b);
    // The kernel's siw reports nothing but a flush, whatever its peer said.
    if failed.status() != Status::Flushed || pair.device.name() == "soft" {
        assert_eq!((failed.status(), error.kind()), (Status::RemoteAccess, ErrorKind::Request));
        assert!(error.to_string().contains(&Status::RemoteAccess.to_string()), "{error}");
    }
    assert_eq!(failed.take_buffer().unwrap()[..], [0; 100]);
    assert_eq!(pair.a.ended(&mut pair.b).status(), Status::Flushed);
    assert_names_both_ends(&pair.a.closed(&mut pair.b), &pair.a.worker, &pair.to_b);
}

#[test]
fn a_read_that_a_later_request_cuts_short_does_not_succeed() {
    // More than a peer sends at once, so that its refusal of the write overtakes the answer.
    const LEN: usize = 8 << 20;
    let mut pair = Pair::new();
    let region = Buffer::from(vec![7; LEN]).expose(pair.device.domain(), Access::READ).unwrap();
    let mut sink = Buffer::from(vec![0; LEN]);
    sink.register(pair.device.domain()).unwrap();
    pair.post(Request::read(sink, region.remote()));
    pair.post(Request::write(b"refused", region.remote()));
    let mut read = pair.a.ended(&mut pair.b);
    let whole = read.take_buffer().unwrap()[..] == vec![7; LEN];
    assert!(whole || read.status() != Status::Success, "bytes are missing from {read:?}");
}

#[test]
fn a_wait_ends_at_its_timeout_and_loses_nothing() {
    let mut pair = Pair::new();
    pair.receive(64);
    let error = pair.b.worker.wait_completion(&pair.to_a, Duration::from_millis(50)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().starts_with("receive from"), "{error}");
    assert_names_both_ends(&error, &pair.b.worker, &pair.to_a);
    assert!(pair.b.worker.wait(Duration::ZERO).unwrap().is_none());
    pair.post(Request::send(b"late"));
    assert_eq!(&pair.done_at_b().into_buffer().unwrap()[..], b"late");
}

#[test]
fn nothing_listening_is_an_error_naming_the_address() {
    let mut worker = Worker::new(&device()).unwrap();
    let address = worker.listen(SocketAddr::new(local_ip(), 0)).unwrap().local_addr();
    let connection = worker.create(&ConnectionConfig::new()).unwrap();
    worker.connect(&connection, address, &[]).unwrap();
    let error = worker.wait_connected(&connection).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    assert!(error.to_string().starts_with("cannot connect"), "{error}");
    assert!(error.to_string().contains(&format!("to {address}")), "{error}");
}

#[test]
fn keepalives_are_invisible_and_take_no_slot() {
    if lacks(Features::DIRECT_CONNECT) {
        return;
    }
    let config = ConnectionConfig::new().send_depth(1).peer_timeout(Duration::from_secs(2));
    let mut pair = Pair::unconnected(&config);
    connect_directly(&mut pair.a, &pair.to_b, &mut pair.b, &pair.to_a);
    for _ in 0..300 {
        assert!(pair.a.worker.wait(Duration::from_millis(10)).unwrap().is_none());
        assert!(pair.b.worker.wait(Duration::ZERO).unwrap().is_none());
        assert_eq!(pair.a.worker.send_room(&pair.to_b), 1);
    }
    pair.fence();
}

/// A peer in a process of its own: this same test, run again.
struct Victim(Child);

impl Drop for Victim {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

const PARENT: &str = "PINWISE_TEST_PARENT";

fn spawn_victim(parent: &str) -> Victim {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env(PARENT, parent);
    Victim(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap())
}

fn fresh_end() -> (Worker, Connection) {
    let mut worker = Worker::new(&device()).unwrap();
    let config =
        ConnectionConfig::new().peer_timeout(Duration::from_secs(2)).connect_timeout(TIMEOUT);
    let connection = worker.create(&config).unwrap();
    let arena = Arena::new(worker.device().domain(), 64).unwrap();
    worker.receive(&connection, arena.take_zeroed(64).unwrap(), 0).unwrap();
    (worker, connection)
}

#[test]
fn a_killed_peer_ends_a_wait_to_receive() {
    let (mut worker, connection) = fresh_end();
    if let Ok(parent) = env::var(PARENT) {
        worker.connect(&connection, parent.parse().unwrap(), &[]).unwrap();
        return drop(worker.wait_completion(&connection, TIMEOUT));
    }
    let listener = worker.listen(SocketAddr::new(local_ip(), 0)).unwrap();
    let victim = spawn_victim(&listener.local_addr().to_string());
    let incoming = worker.wait_incoming(&listener, TIMEOUT).unwrap();
    worker.accept(incoming, &connection, &[]).unwrap();
    worker.wait_connected(&connection).unwrap();
    drop(victim);
    let error = worker.wait_completion(&connection, TIMEOUT).unwrap_err();
    assert!(error.to_string().starts_with("receive flushed"), "{error}");
    assert_names_both_ends(&error, &worker, &connection);
}

/// With no connection manager to tell, a card finds out by the keepalive.
#[test]
fn a_killed_peer_ends_a_wait_on_a_direct_connection() {
    if lacks(Features::DIRECT_CONNECT) {
        return;
    }
    let (mut worker, connection) = fresh_end();
    let ours = worker.direct_address(&connection, Some(local_ip())).unwrap().to_bytes();
    let ours = ours.map(|byte| byte.to_string()).join(" ");
    let parse = |text: &str| {
        let bytes: Vec<u8> = text.split_whitespace().map(|byte| byte.parse().unwrap()).collect();
        Address::from_bytes(&bytes).unwrap()
    };
    if let Ok(parent) = env::var(PARENT) {
        worker.connect_direct(&connection, &parse(&parent)).unwrap();
        eprintln!("{ours}");
        return drop(worker.wait_completion(&connection, TIMEOUT));
    }
    let mut victim = spawn_victim(&ours);
    let theirs = BufReader::new(victim.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    worker.connect_direct(&connection, &parse(&theirs)).unwrap();
    worker.wait_connected(&connection).unwrap();
    drop(victim);
    let error = worker.wait_completion(&connection, TIMEOUT).unwrap_err().to_string();
    assert!(error.starts_with("receive flushed"), "{error}");
    let host = match parse(&ours).lid {
        // On `soft` that field is a TCP port.
        lid if lid != 0 && !device().supports(Features::HOST_PROGRESS) => format!("LID {lid:#x} "),
        _ => local_ip().to_string(),
    };
    assert_eq!(error.matches(&host).count(), 2, "{error}");
}
