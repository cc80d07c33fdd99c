//! Both of pinwise's ends.

use std::{thread, time::Duration};

use pinwise::{Acceptor, Buffer, ErrorKind, Worker};
use pinwise_rtrs::{Client, ClientConfig, Policy, RuntimeConfig, ServerConfig};
use pinwise_testing::{any_port, restricted::Profile};

use crate::rig::{PATIENCE, Rig, assert_round_trip, soft, until};

#[test]
fn data_and_errors_arrive_in_both_modes() {
    for always_invalidate in [false, true] {
        // There the server does not start, as `profiles` checks.
        if always_invalidate && Profile::NoWindows.is_set() {
            continue;
        }
        let rig =
            Rig::new(ServerConfig::new().max_sessions(2).always_invalidate(always_invalidate));
        let client = rig.client();
        assert_eq!((client.queue_depth(), client.max_io_size()), (224, 126_976));
        for len in [1, 8, 9, 4096, 70_001, 126_976] {
            assert_round_trip(&client, len);
        }
        assert_eq!(client.read(b"!\x1c", 100).unwrap_err().raw_os_error(), Some(28));
        client.write(&[0; 488], None).unwrap();

        client.write(b"", Some(&Buffer::from(vec![3; 4096]).freeze())).unwrap();
        assert_eq!(client.read(b"", 4096).unwrap()[..], [3; 4096]);

        let refused = [client.write(&[0; 489], None), client.read(b"", 126_977).map(drop)];
        assert_eq!(refused.map(|result| result.unwrap_err().kind()), [ErrorKind::InvalidInput; 2]);
        assert_round_trip(&client, 100);
        assert_eq!(client.paths().unwrap()[0].losses, 0);
    }
}

#[test]
fn requests_beyond_the_depth_wait_their_turn() {
    let rig = Rig::new(ServerConfig::new().queue_depth(2));
    let client = rig.client();
    thread::scope(|scope| {
        let callers = [(); 3].map(|()| scope.spawn(|| client.write(b"hold", None)));
        let first = rig.next_held();
        let second = rig.next_held();
        assert!(rig.held.recv_timeout(Duration::from_millis(50)).is_err());
        drop(first);
        for request in [second, rig.next_held()] {
            request.respond(Ok(()));
        }
        let errors = callers.into_iter().filter_map(|caller| caller.join().unwrap().err());
        assert_eq!(errors.map(|error| error.raw_os_error()).collect::<Vec<_>>(), [Some(5)]);
    });
}

#[test]
fn a_newcomer_is_told_why_nothing_fits_and_the_others_go_on() {
    let rig =
        Rig::new(ServerConfig::new().max_sessions(2).runtime(RuntimeConfig::new().workers(1)));
    let first = rig.client();
    let second = rig.client();
    let refusal = || rig.connect(ClientConfig::new()).unwrap_err();
    assert!(refusal().to_string().ends_with("the server is at its limit of 2 sessions"));
    drop(second);
    // Its reserve goes a moment after its charges.
    let owner = rig.budget.owner("other");
    until("its memory", || owner.charge(16 << 20).is_ok());
    let other = owner.charge(16 << 20).unwrap();
    let error = refusal();
    assert!(
        error.kind() == ErrorKind::Rejected && error.to_string().contains("cannot reserve 30 MiB"),
        "{error}"
    );
    drop(other);
    for client in [&first, &rig.client()] {
        assert_round_trip(client, 5000);
    }
    drop(first);
    let idle = Worker::estimate(&soft()) + Acceptor::estimate(&soft());
    until("all memory", || rig.budget.ledger().total.charged < idle + (64 << 10));
}

#[test]
fn as_many_sessions_fit_on_shm_as_the_server_announces() {
    let shm = pinwise::Device::open("shm").unwrap();
    for max_sessions in [12, 32, 100] {
        let config = ServerConfig::new().max_sessions(max_sessions);
        let rig = Rig::on(&(&shm).into(), &[any_port()], config);
        let sessions = rig.server.sizes().sessions;
        assert!(sessions >= max_sessions.min(32), "{sessions} of {max_sessions}");
        let connect = |_| Client::connect(&shm, rig.path(), ClientConfig::new()).unwrap();
        let clients: Vec<_> = (0..sessions).map(connect).collect();
        for client in &clients {
            assert_round_trip(client, 4096);
        }
    }
}

#[test]
fn a_path_to_another_server_is_rejected() {
    let [first, second] = [(); 2].map(|()| Rig::new(ServerConfig::new()));
    let error = first.client().add_path(second.path()).unwrap_err();
    assert!(error.to_string().ends_with("this server does not hold the session"), "{error}");
}

#[test]
fn a_session_finds_room_for_its_lost_path_in_a_full_budget() {
    let rig = Rig::new(ServerConfig::new());
    let client = rig.client();
    let second = client.add_path(rig.path()).unwrap();
    client.remove_path(second).unwrap();
    rig.next_loss();
    let other = rig.budget.owner("other");
    // All but what the completion queues need.
    let _rest = other.charge(other.available() - (16 << 10)).unwrap();
    client.add_path(rig.path()).unwrap();
}

#[test]
fn the_allow_list_goes_by_the_source() {
    let rig = Rig::new(
        ServerConfig::new().runtime(RuntimeConfig::new().allow(["127.0.0.2".parse().unwrap()])),
    );
    assert_eq!(rig.connect(ClientConfig::new()).unwrap_err().kind(), ErrorKind::Rejected);
    let path = rig.path().source([127, 0, 0, 2].into());
    assert_round_trip(&Client::connect(soft(), path, ClientConfig::new()).unwrap(), 100);
}

#[test]
fn paths_come_and_go_while_requests_run() {
    let rig = Rig::new(ServerConfig::new());
    let client = rig.connect(ClientConfig::new().policy(Policy::RoundRobin)).unwrap();
    let first = client.paths().unwrap()[0].id;
    let requests = || client.paths().unwrap().iter().map(|path| path.requests).collect::<Vec<_>>();
    thread::scope(|scope| {
        let caller = scope.spawn(|| client.write(b"hold", None));
        let held = rig.next_held();
        // The new path gets its keys once that request is over.
        let path = rig.path();
        let client = &client;
        let adding = scope.spawn(move || client.add_path(path));
        let removing = scope.spawn(move || client.remove_path(first));
        until("the removal", || !client.paths().unwrap()[0].is_up);
        assert!(!removing.is_finished());
        held.respond(Ok(()));
        caller.join().unwrap().and(removing.join().unwrap()).and(adding.join().unwrap()).unwrap();
    });
    assert_eq!(client.remove_path(first).unwrap_err().kind(), ErrorKind::NotFound);
    client.add_path(rig.path()).unwrap();
    for len in 1..=4 {
        assert_round_trip(&client, len);
    }
    assert_eq!(requests(), [4, 4]);
    until("heartbeats", || client.paths().unwrap().iter().all(|path| path.round_trip.is_some()));
    client.set_policy(Policy::LeastLatency).unwrap();
    let nearer = |paths: Vec<pinwise_rtrs::PathStatus>| {
        usize::from(paths[1].round_trip < paths[0].round_trip)
    };
    assert_round_trip(&client, 1);
    assert_eq!(requests()[nearer(client.paths().unwrap())], 6);
}

#[test]
fn a_request_that_times_out_is_not_overtaken() {
    let rig = Rig::new(ServerConfig::new());
    let ms = Duration::from_millis;
    let client =
        rig.connect(ClientConfig::new().heartbeat(ms(20), PATIENCE).timeout(ms(300))).unwrap();
    client.add_path(rig.path()).unwrap();
    assert_eq!(client.read(b"hold", 4096).unwrap_err().kind(), ErrorKind::TimedOut);
    let held = rig.next_held();
    assert_eq!(client.write(b"hold", None).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(rig.held.try_recv().is_err(), "it ran while the first still did");
    drop(held);
    until("the session to go on", || client.write(b"", None).is_ok());
    client.pool().check_returned().unwrap();
}

#[test]
fn a_shutdown_answers_what_runs_and_then_requests_fail() {
    let rig = Rig::new(ServerConfig::new());
    let client = rig.connect(ClientConfig::new().reconnect_timeout(Duration::ZERO)).unwrap();
    thread::scope(|scope| {
        let caller = scope.spawn(|| client.read(b"hold", 100_000));
        let held = rig.next_held();
        rig.server.stopper().stop(PATIENCE);
        thread::sleep(Duration::from_millis(50));
        held.data().write_at(99_999, &[7]).unwrap();
        held.respond(Ok(()));
        assert_eq!(caller.join().unwrap().unwrap()[99_999], 7);
    });
    rig.server.join().unwrap();
    let error = client.write(b"", None).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Disconnected && error.to_string().contains("127.0.0.1"),
        "{error}"
    );
}
