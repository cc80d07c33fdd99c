//! What peers make a `soft` worker hold, seen from outside. Resident memory belongs to the whole
//! process, so one test measures the cases in turn.

use pinwise::{Budget, ConnectionConfig, Event, Frozen, Pool, Request, Worker};
use pinwise_testing::{any_port, pattern, soft, until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const CONNECTIONS: usize = 1000;
const BUDGET: usize = 4 << 20;
const MESSAGE: usize = 64_000;

fn resident() -> usize {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup.lines().find(|line| line.starts_with("Anonymous:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// Returns what it made, so that the next case cannot use that memory again unseen.
fn send_to_no_receive(crc: bool) -> impl Sized {
    let device = soft();
    let budget = Budget::new(BUDGET);
    let config = ConnectionConfig::new().send_depth(2).receive_depth(1).crc(crc);
    let config = config.initiator_depth(1).responder_depth(1);
    let config = config.peer_timeout(pinwise_testing::PATIENCE);
    let data = pattern(1, MESSAGE);
    let message = Frozen::from_owner(data.clone(), device.domain()).unwrap();
    let mut client = Worker::new(&device).unwrap();
    let senders: Vec<_> = (0..CONNECTIONS).map(|_| client.create(&config).unwrap()).collect();

    let before = resident();
    let mut server = Worker::new(&device.charged_to(&budget.owner("server"))).unwrap();
    let listener = server.listen(any_port()).unwrap();
    for sender in &senders {
        client.connect(sender, listener.local_addr(), &[]).unwrap();
    }
    let mut receivers = Vec::new();
    let mut sent = 0;
    until("every message has been sent", || {
        while let Some(event) = server.poll().unwrap() {
            match event {
                Event::Incoming(incoming) => {
                    let receiver = server.create(&config).unwrap();
                    server.accept(incoming, &receiver, &[]).unwrap();
                    receivers.push(receiver);
                }
                event => assert!(matches!(event, Event::Connected(_)), "{event:?}"),
            }
        }
        while let Some(event) = client.poll().unwrap() {
            match event {
                Event::Connected(id) => {
                    client.post(id, Request::send(&message).signalled(true)).unwrap()
                }
                Event::Completed(done) => sent += done.result().map(|_| 1).unwrap(),
                event => panic!("{event:?}"),
            }
        }
        sent == CONNECTIONS
    });
    for _ in 0..200 {
        server.poll().unwrap();
    }
    let grown = resident().saturating_sub(before);
    println!("with CRCs {crc}, resident memory grew by {} KiB", grown >> 10);
    assert!(grown <= BUDGET + BUDGET / 10);

    // Nothing was lost by that.
    let pool = Pool::new(device.domain()).unwrap();
    for receiver in &receivers {
        server.receive(receiver, pool.take(MESSAGE).unwrap(), 0).unwrap();
        let done = server.wait_completion(receiver, pinwise_testing::PATIENCE).unwrap();
        assert!(done.into_buffer().unwrap()[..] == data[..]);
    }
    (client, server)
}

#[test]
fn messages_that_find_no_receive_stay_within_the_budget() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let _without = send_to_no_receive(false);
    let _with = send_to_no_receive(true);
}
