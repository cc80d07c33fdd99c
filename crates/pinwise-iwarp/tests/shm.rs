//! What `shm` has beyond the contract: its files, users, addresses, wake-ups and pages.

mod support;

use std::{
    env,
    fs::File,
    io::Read,
    net::SocketAddr,
    os::{
        fd::AsFd,
        unix::fs::{FileExt, MetadataExt},
    },
    process::Command,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use pinwise_testing::{
    own_host,
    shm::{self, FILE_BYTES, MAX_PAYLOAD, Peer},
    users::{STRANGER, as_stranger, lacks_root},
};
use pinwise_verbs::*;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{self, MemfdFlags, SealFlags},
};
use support::{End, PATIENCE, connect, pattern, until};

fn end(users: &str) -> End {
    End::on(pinwise_iwarp::open_shm(Some(users)).unwrap())
}

fn pair() -> (End, End) {
    let mut client = end("");
    let mut server = end("");
    let address = server.listen();
    connect(&mut client, &mut server, address, &ConnectOptions::default());
    (client, server)
}

/// A raw peer of `end`, which has let it speak.
fn raw_peer(end: &mut End) -> Peer {
    let mut peer = Peer::connect(end.listen(), || {
        let request = end.request();
        end.engine.accept(request, end.qp, b"", &ConnectOptions::default()).unwrap();
    });
    peer.put(&shm::tagged(0, Target::default(), 0), b"");
    end.progress();
    peer
}

fn dial(end: &mut End, address: SocketAddr) {
    end.engine.connect(end.qp, None, address, b"", &ConnectOptions::default()).unwrap();
}

/// Each with the words of its refusal.
fn bad_rings() -> Vec<(Option<File>, &'static str)> {
    let sealed = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    let other_layout = shm::ring();
    // Its records have no skew.
    other_layout.write_all_at(b"pws\x01", 0).unwrap();
    let mut rings = vec![
        (None, "sent no ring"),
        (Some(File::open(env::current_exe().unwrap()).unwrap()), "no memfd whose size is sealed"),
        (Some(shm::memfd(FILE_BYTES, sealed - SealFlags::SHRINK)), "no memfd whose size is sealed"),
        (Some(shm::memfd(FILE_BYTES - 4096, sealed)), "wrong size"),
        (Some(shm::memfd(1 << 40, sealed)), "wrong size"),
        (Some(other_layout), "unknown layout"),
    ];
    if let Ok(huge) = fs::memfd_create("huge", MemfdFlags::HUGETLB | MemfdFlags::ALLOW_SEALING) {
        fs::fcntl_add_seals(&huge, sealed).unwrap();
        rings.push((Some(huge.into()), "not in ordinary pages"));
    }
    rings
}

#[test]
fn a_listener_refuses_a_ring_that_could_fault() {
    let mut server = end("");
    let address = server.listen();
    for (ring, why) in bad_rings() {
        let socket = shm::connect(address);
        shm::send_startup(&socket, "MPA ID Req Frame", ring.as_ref().map(File::as_fd));
        assert!(server.try_event().is_none(), "{why}");
        assert!(shm::receive_startup(&socket).is_none(), "{why}");
    }
    connect(&mut end(""), &mut server, address, &ConnectOptions::default());
}

#[test]
fn so_does_a_client() {
    let address = SocketAddr::new(own_host(), 7000);
    let listener = shm::listen(address);
    for (ring, why) in bad_rings() {
        let mut client = end("");
        dial(&mut client, address);
        let (socket, _) = listener.accept().unwrap();
        assert!(shm::receive_startup(&socket).is_some());
        shm::send_startup(&socket, "MPA ID Rep Frame", ring.as_ref().map(File::as_fd));
        let cause = client.closed();
        assert!(cause.kind() == ErrorKind::Protocol && cause.to_string().contains(why), "{cause}");
    }
}

#[test]
fn a_peer_cannot_write_to_our_ring() {
    let mut end = end("");
    let peer = raw_peer(&mut end);
    assert!(peer.theirs.write_at(&[1], 0).is_err());
    assert!(peer.theirs.set_len(0).is_err());
    if !lacks_root() {
        let path =
            format!("/proc/thread-self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&peer.theirs));
        let reopened = as_stranger(|| File::options().write(true).open(&path));
        assert_eq!(reopened.unwrap_err().kind(), std::io::ErrorKind::PermissionDenied);
    }
}

#[test]
fn a_scribbling_peer_reaches_nothing_else() {
    let rounds = env::var("PINWISE_TEST_SCRIBBLES").map_or(300, |text| text.parse().unwrap());
    let mut delivered = 0;
    for seed in 0..rounds {
        delivered += shm::scribble(&pattern(seed, 7 * 100), seed % 3 == 0);
    }
    assert!(delivered > 4 * rounds, "the scripts end too soon: {delivered}");
}

#[test]
fn a_record_that_is_too_long_ends_its_connection() {
    let mut end = end("");
    let memory = end.memory(&[0; 2 * MAX_PAYLOAD], Access::WRITE);
    let mut peer = raw_peer(&mut end);
    peer.put(&shm::tagged(0, memory.target(0), MAX_PAYLOAD + 1), &[1; MAX_PAYLOAD]);
    assert_eq!(end.closed().kind(), ErrorKind::Protocol);
    assert!(memory.bytes() == [0; 2 * MAX_PAYLOAD]);
    assert_eq!(peer.take().map(|(opcode, _)| opcode), Some(7), "a Terminate says why");
}

#[test]
fn what_a_dead_peer_has_sent_still_arrives() {
    let mut end = end("");
    let memory = end.memory(&[0; 5], Access::empty());
    let mut peer = raw_peer(&mut end);
    peer.put(&shm::untagged(3, 0, 1, 5), b"hello");
    drop(peer);
    end.progress();
    end.post_recv(1, &[memory.all()]);
    assert_eq!(end.closed().kind(), ErrorKind::Disconnected);
    assert_eq!(end.completion().status, Status::Success);
    assert_eq!(memory.bytes(), b"hello");
}

#[test]
fn each_end_must_admit_the_other() {
    if lacks_root() {
        return;
    }
    let options = ConnectOptions::default();
    let mut wary = end("");
    let address = wary.listen();
    let mut client = end("root");
    as_stranger(|| dial(&mut client, address));
    assert!(wary.try_event().is_none());
    assert!(client.closed().help().unwrap().contains("PINWISE_SHM_USERS"));

    for users in [&*STRANGER.to_string(), "*"] {
        let mut server = end(users);
        let address = server.listen();
        as_stranger(|| connect(&mut end("root"), &mut server, address, &options));
    }
}

/// The containers of a pod share their network, and cannot see each other's processes.
#[test]
fn a_peer_in_another_pid_namespace_is_admitted() {
    const NAME: &str = "a_peer_in_another_pid_namespace_is_admitted";
    const ADDRESS: &str = "PINWISE_TEST_SHM_LISTENER";
    if let Ok(address) = env::var(ADDRESS) {
        let mut client = end("");
        dial(&mut client, address.parse().unwrap());
        let event = until(|| client.try_event());
        assert!(matches!(event, Event::Established { .. }), "{event:?}");
        return;
    }
    if lacks_root() {
        return;
    }
    let mut server = end("");
    let mut child = Command::new("unshare")
        .args(["--pid", "--kill-child"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", NAME])
        .env(ADDRESS, server.listen().to_string())
        .spawn()
        .unwrap();
    let request = server.request();
    server.engine.accept(request, server.qp, b"", &ConnectOptions::default()).unwrap();
    let status = until(|| {
        server.progress();
        child.try_wait().unwrap()
    });
    assert!(status.success());
}

#[test]
fn a_stranger_who_squats_on_an_address_is_sent_nothing() {
    if lacks_root() {
        return;
    }
    let address = SocketAddr::new(own_host(), 7000);
    let squatter = as_stranger(|| shm::listen(address));
    let mut client = end("");
    dial(&mut client, address);
    let cause = client.closed();
    assert!(cause.kind() == ErrorKind::Rejected && cause.to_string().contains("54321"), "{cause}");
    assert_eq!(squatter.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_stranger_cannot_shadow_a_wildcard() {
    if lacks_root() {
        return;
    }
    let mut server = end("");
    let port = server.engine.listen(([0, 0, 0, 0], 0).into()).unwrap().1.port();
    let address = SocketAddr::new(own_host(), port);
    let _squatter = as_stranger(|| shm::listen(address));
    connect(&mut end(""), &mut server, address, &ConnectOptions::default());
}

#[test]
fn a_peer_can_claim_only_an_address_that_it_could_have_bound() {
    let mut server = end("*");
    let address = server.listen();
    let at = |text: &str| text.parse::<SocketAddr>().unwrap();
    let mut is_heard = |socket| {
        shm::send_startup(&socket, "MPA ID Req Frame", Some(shm::ring().as_fd()));
        server.try_event().is_some()
    };
    assert!(is_heard(shm::connect_as(at("127.0.0.9:5000"), address, address)));
    // These are only names. Nothing is sent to them.
    assert!(!is_heard(shm::connect_as(at("203.0.113.9:5000"), address, address)));
    assert!(!is_heard(shm::connect_as(at("127.0.0.9:5001"), at("127.0.0.1:9"), address)));
    if !lacks_root() {
        assert!(is_heard(shm::connect_as(at("127.0.0.9:700"), address, address)));
        assert!(!is_heard(as_stranger(|| shm::connect_as(at("127.0.0.9:701"), address, address))));
    }
}

#[test]
fn wildcards_and_addresses_overlap_as_on_tcp() {
    let ips = ["127.0.0.1", "127.0.0.2", "0.0.0.0", "::1", "::"].map(|ip| ip.parse().unwrap());
    for first in ips {
        for second in ips {
            let outcomes = [end(""), End::new()].map(|mut end| {
                let port = end.engine.listen(SocketAddr::new(first, 0)).ok()?.1.port();
                let again = end.engine.listen(SocketAddr::new(second, port));
                Some(again.map(drop).map_err(|error| error.kind()))
            });
            assert_eq!(outcomes[0], outcomes[1], "{second} beside {first}");
        }
    }
}

#[test]
fn the_doorbell_rings_once_for_a_wish_and_never_without() {
    let mut end = end("");
    let memory = end.memory(&[0; 8], Access::empty());
    let mut peer = raw_peer(&mut end);
    for (wish, rings) in [(0, 0), (5, 1), (5, 0), (6, 1), (0, 0)] {
        peer.store(shm::WANTS_RECORD, wish);
        for id in 0..20 {
            end.post(id, Op::Send, &[memory.all()]);
            end.completion();
        }
        assert_eq!(peer.socket.read(&mut [0; 64]).unwrap_or(0), rings, "wish {wish}");
    }
}

/// The next completion. It sleeps whenever the contract lets it, and no timer ends a sleep.
fn sleep_for_completion(end: &mut End, spins: usize) -> Completion {
    loop {
        if let Some(completion) = (0..=spins).find_map(|_| end.try_completion()) {
            return completion;
        }
        let due = end.engine.arm(Wake::Any).unwrap();
        let mut out = [Completion::default()];
        if end.engine.poll(end.cq, &mut out).unwrap() == 1 {
            return out[0];
        }
        if due.is_none_or(|due| due > Instant::now()) {
            let descriptor = end.engine.descriptor();
            let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
            let patience = Timespec::try_from(PATIENCE).unwrap();
            assert_ne!(poll(&mut watched, Some(&patience)), Ok(0), "a wake-up was lost");
        }
    }
}

#[test]
fn no_wake_up_is_lost() {
    let rounds = env::var("PINWISE_TEST_WAKE_UPS").map_or(20_000, |text| text.parse().unwrap());
    let play = |mut end: End, side: usize| {
        let memory = end.memory(&vec![0; 1 << 20], Access::empty());
        let spins = pattern(side, rounds);
        for (round, spins) in spins.into_iter().enumerate() {
            // Now and then a message fills the ring, so that its sender sleeps for room.
            let segment = memory.segment(0, if round % 101 == 0 { 1 << 20 } else { 8 });
            if round % 2 == side {
                end.post(0, Op::Send, &[segment]);
            } else {
                end.post_recv(0, &[segment]);
            }
            let completion = sleep_for_completion(&mut end, usize::from(spins % 8));
            assert_eq!(completion.status, Status::Success);
        }
        end
    };
    let (client, server) = pair();
    thread::scope(|scope| {
        let other = scope.spawn(|| play(server, 1));
        let _open_until_both_have_ended = play(client, 0);
        other.join().unwrap();
    });
}

#[test]
fn an_idle_ring_gives_its_pages_back_and_keeps_what_is_unread() {
    let (told, heard) = mpsc::channel::<()>();
    let mut end = end("");
    let mut peer = raw_peer(&mut end);
    let resident = |peer: &Peer| peer.theirs.metadata().unwrap().blocks() * 512;
    let page = rustix::param::page_size() as u64;
    let bytes = pattern(1, 6 * MAX_PAYLOAD);
    let source = bytes.clone();
    // The engine sleeps as a program would, so only its own timer can free the pages.
    let sleeper = thread::spawn(move || {
        let memory = end.memory(&source, Access::empty());
        while heard.try_recv() != Err(mpsc::TryRecvError::Disconnected) {
            end.post(0, Op::Send, &[memory.all()]);
            end.completion();
            while let Some(due) = end.engine.arm(Wake::Any).unwrap() {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                end.progress();
            }
            let _ = heard.recv();
        }
    });
    for round in 0..2 {
        if round == 0 {
            thread::sleep(Duration::from_millis(1500));
        } else {
            told.send(()).unwrap();
        }
        let records = (0..6).map(|_| until(|| peer.take()).1);
        assert!(records.flatten().eq(bytes.iter().copied()), "round {round}");
        pinwise_testing::until("the pages to go", || resident(&peer) <= page);
    }
    drop(told);
    sleeper.join().unwrap();
}

#[test]
fn a_sweep_past_the_cache_places_every_byte_at_any_alignment() {
    const LEN: usize = (10 << 20) + 20_001;
    let (mut client, mut server) = pair();
    let bytes = pattern(1, LEN + 64);
    let source = client.memory(&bytes, Access::empty());
    let target = server.memory(&vec![0; LEN + 64], Access::all());
    let sink = client.memory(&vec![0; LEN + 64], Access::empty());
    client.post(0, Op::Write(target.target(37)), &[source.segment(5, LEN)]);
    client.post(1, Op::Read(target.target(37)), &[sink.segment(62, LEN)]);
    for _ in 0..2 {
        assert_eq!(client.completion_with(&mut server).status, Status::Success);
    }
    let placed = |at: usize| [&vec![0; at], &bytes[5..][..LEN], &vec![0; 64 - at]].concat();
    assert!(target.bytes() == placed(37));
    assert!(sink.bytes() == placed(62));
}
