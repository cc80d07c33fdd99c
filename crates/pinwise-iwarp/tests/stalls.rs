//! Peers that stop reading, stop sending or find no receive: what they hold, and for how long.

mod support;

use std::{
    net::SocketAddr,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use pinwise_base::ByteSize;
use pinwise_verbs::*;
use support::{raw::*, *};

/// What the kernel holds for each established connection whose local end is `address`: the bytes
/// that its peer has not acknowledged, and those that it has not read.
fn kernel_queues(address: SocketAddr) -> Vec<(usize, usize)> {
    let local = format!("0100007F:{:04X}", address.port());
    let hex = |text| usize::from_str_radix(text, 16).unwrap();
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    // A socket can be listed twice if the table changes while it is read.
    let mut queues = std::collections::HashMap::new();
    for line in table.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        if fields[1] == local && fields[3] == "01" {
            let (unsent, unread) = fields[4].split_once(':').unwrap();
            queues.insert(fields[2], (hex(unsent), hex(unread)));
        }
    }
    queues.into_values().collect()
}

/// The size of a new socket's receive buffer.
fn first_window() -> usize {
    let setting = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_rmem").unwrap();
    setting.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Connects a bare socket to a new queue pair of `end`, which becomes its current one.
fn admit(end: &mut End, address: SocketAddr, srq: Option<SrqId>, options: &ConnectOptions) -> Raw {
    end.qp = end.add_qp(srq);
    let mut raw = Raw::dial(address);
    raw.put(end, &request(options.crc));
    let request = end.request();
    end.engine.accept(request, end.qp, b"", options).unwrap();
    raw.take(end, 24).unwrap();
    assert!(matches!(until(|| end.try_event()), Event::Established { .. }));
    raw
}

fn patient(crc: bool) -> ConnectOptions {
    ConnectOptions { crc, peer_timeout: 4 * PATIENCE, ..Default::default() }
}

#[test]
fn stopped_readers_hold_little_in_the_kernel() {
    const READERS: usize = 100;
    let mut end = End::new();
    let address = end.listen();
    let source = end.memory(&vec![0; 8 << 20], Access::READ);
    let mut readers = Vec::new();
    for _ in 0..READERS {
        let mut raw = admit(&mut end, address, None, &patient(false));
        raw.put(&mut end, &read(1, source.target(0), 8 << 20));
        readers.push(raw);
    }
    let mut before = 0;
    let held = until(|| {
        for _ in 0..100 {
            end.progress();
        }
        let queues = kernel_queues(address);
        let all_are_full = queues.iter().filter(|queue| queue.0 > 0).count() == READERS;
        let held: usize = queues.iter().map(|queue| queue.0).sum();
        (std::mem::replace(&mut before, held) == held && all_are_full).then_some(held)
    });
    println!("{READERS} stopped readers hold {}", ByteSize::from(held));
    assert!(held < 14 << 20);
}

/// Reads an option of a queue pair's socket.
fn socket_option<T>(end: &End, qp: QpId, get: fn(&socket2::Socket) -> std::io::Result<T>) -> T {
    let Endpoints { local, peer, .. } = end.engine.endpoints(qp);
    let option = |entry: std::fs::DirEntry| {
        let number = entry.file_name().to_str()?.parse().ok()?;
        // SAFETY: it is only asked questions, which fail if another test has closed it meanwhile.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = socket2::SockRef::from(&descriptor);
        let is_ours = socket.local_addr().ok()?.as_socket() == local
            && socket.peer_addr().ok()?.as_socket() == peer;
        is_ours.then(|| get(&socket).unwrap())
    };
    std::fs::read_dir("/proc/self/fd").unwrap().flatten().find_map(option).unwrap()
}

/// What a socket takes is no measure of this limit, as its send buffer grows with the MTU.
fn unsent_limit(end: &End) -> u32 {
    socket_option(end, end.qp, socket2::Socket::tcp_notsent_lowat)
}

#[test]
fn a_lease_on_a_deep_queue_passes_on_once_it_is_idle() {
    let mut server = End::new();
    let address = server.listen();
    let source = server.memory(&vec![0; 1 << 20], Access::empty());
    let mut clients = Vec::new();
    // More than there are leases. Each send fills its socket while its peer is not reading.
    for _ in 0..6 {
        let mut client = End::new();
        server.qp = server.add_qp(None);
        connect(&mut client, &mut server, address, &patient(false));
        server.post(0, Op::Send, &[source.all()]);
        server.progress();
        assert_eq!(unsent_limit(&server), 1 << 20);
        let sink = client.memory(&source.bytes(), Access::empty());
        client.post_recv(0, &[sink.all()]);
        assert_eq!(client.completion_with(&mut server).len, 1 << 20);
        assert_eq!(server.completion().status, Status::Success);
        clients.push(client);
        until(|| {
            server.progress();
            (unsent_limit(&server) == 32 << 10).then_some(())
        });
    }
}

#[test]
fn a_sender_that_finds_no_receive_holds_one_window() {
    let mut server = End::new();
    let mut client = End::new();
    let address = server.listen();
    connect(&mut client, &mut server, address, &patient(false));
    let source = client.memory(&vec![0; 8 << 20], Access::empty());
    client.post(0, Op::Send, &[source.all()]);
    for _ in 0..1000 {
        client.progress();
        server.progress();
    }
    let unread = until(|| kernel_queues(address).pop()).1;
    assert!((1..=4 * first_window()).contains(&unread), "{unread}");
}

/// Makes each connection of `pairs` stream in turn. The reader lags, so that its buffer grows.
fn stream(client: &mut End, server: &mut End, pairs: &[(QpId, QpId)], memory: &[Memory; 2]) {
    let [source, sink] = memory;
    for &(sender, _) in pairs {
        client.qp = sender;
        for _ in 0..3 {
            client.post_with(0, Op::Write(sink.target(0)), SendFlags::empty(), &[source.all()]);
        }
        client.post(0, Op::Read(sink.target(0)), &[]);
        let done = until(|| {
            server.progress();
            std::thread::sleep(Duration::from_micros(200));
            client.try_completion()
        });
        assert_eq!(done.status, Status::Success);
    }
}

/// Sends on each connection of `pairs` with no receive, and returns what each socket then holds.
fn stall(
    client: &mut End,
    server: &mut End,
    address: SocketAddr,
    pairs: &[(QpId, QpId)],
    source: &Memory,
) -> Vec<usize> {
    for &(sender, _) in pairs {
        client.qp = sender;
        for _ in 0..8 {
            client.post_with(0, Op::Send, SendFlags::empty(), &[source.all()]);
        }
    }
    let mut before = 0;
    until(|| {
        for _ in 0..100 {
            client.progress();
            server.progress();
            std::thread::sleep(Duration::from_millis(1));
        }
        let unread = Vec::from_iter(kernel_queues(address).into_iter().map(|queue| queue.1));
        let held: usize = unread.iter().sum();
        (std::mem::replace(&mut before, held) == held).then_some(unread)
    })
}

fn streaming_ends(count: usize) -> (End, End, SocketAddr, Vec<(QpId, QpId)>, [Memory; 2]) {
    let mut client = End::new();
    let mut server = End::new();
    let address = server.listen();
    let mut pairs = Vec::new();
    for _ in 0..count {
        client.qp = client.add_qp(None);
        server.qp = server.add_qp(None);
        connect(&mut client, &mut server, address, &patient(false));
        pairs.push((client.qp, server.qp));
    }
    let source = client.memory(&vec![0; 4 << 20], Access::empty());
    let sink = server.memory(&vec![0; 4 << 20], Access::WRITE);
    (client, server, address, pairs, [source, sink])
}

#[test]
fn connections_that_streamed_and_then_find_no_receive_share_one_allowance() {
    const CONNECTIONS: usize = 160;
    let (mut client, mut server, address, pairs, memory) = streaming_ends(CONNECTIONS);
    stream(&mut client, &mut server, &pairs, &memory);
    let unread = stall(&mut client, &mut server, address, &pairs, &memory[0]);
    let held: usize = unread.iter().sum();
    println!("{CONNECTIONS} stalled connections hold {}", ByteSize::from(held));
    assert!(held <= (64 << 20) + CONNECTIONS * first_window());
    // The bound does not come from keeping every window small.
    let grown = unread.iter().filter(|&&bytes| bytes > 2 * first_window()).count();
    assert!(grown >= 8, "{unread:?}");
}

#[test]
fn idle_connections_give_their_receive_buffers_to_a_busy_one() {
    let (mut client, mut server, address, pairs, memory) = streaming_ends(160);
    let (idle, busy) = pairs.split_at(159);
    let growths = |server: &End| {
        let size = |&(_, qp): &_| socket_option(server, qp, socket2::Socket::recv_buffer_size);
        let initial = first_window();
        Vec::from_iter(idle.iter().map(size).map(|size| size.saturating_sub(initial)))
    };
    let grown = |server: &End| growths(server).into_iter().filter(|&bytes| bytes > 0).count();
    // Buffers shrink only while over half of the allowance is used. On a slow machine that happens
    // during the streaming too, so it ends as soon as the allowance is short.
    let is_short = idle.chunks(1).cycle().take(3 * idle.len()).any(|pair| {
        stream(&mut client, &mut server, pair, &memory);
        growths(&server).iter().sum::<usize>() > 32 << 20 && grown(&server) >= 8
    });
    assert!(is_short, "{:?}", growths(&server));
    std::thread::sleep(Duration::from_millis(2100));
    stream(&mut client, &mut server, busy, &memory);
    assert_eq!(grown(&server), 0);
    let unread = stall(&mut client, &mut server, address, busy, &memory[0]);
    assert!(unread.iter().sum::<usize>() > 2 * first_window(), "{unread:?}");
    // A buffer that has shrunk below the window that it offered still takes a stream.
    stream(&mut client, &mut server, &idle[..2], &memory);
}

#[test]
fn a_message_that_stops_or_trickles_times_out_and_its_receive_comes_back() {
    let payload = [7; 60_000];
    let first_frame = untagged(3, false, [0, 0, 1, 0], &[7; 100]);
    let empty_writes = write(Target::default(), b"").repeat(10_000);
    // What comes at once, and what trickles after it.
    let whole = send(1, &payload);
    let cases: [(&[u8], &[u8]); 5] = [
        (&whole[..7], &[]),
        (&whole[..500], &[]),
        (&whole[..500], &whole[500..]),
        (&first_frame, &[]),
        (&first_frame, &empty_writes),
    ];
    for crc in [false, true] {
        for (start, trickle) in cases {
            let peer_timeout = Duration::from_millis(100);
            let mut end = End::new();
            let options = ConnectOptions { crc, peer_timeout, ..Default::default() };
            let mut raw = Raw::initiator(&mut end, &options);
            let sink = end.memory(&payload, Access::empty());
            end.post_recv(9, &[sink.all()]);
            let began = Instant::now();
            raw.put(&mut end, start);
            let mut trickle = trickle.chunks(20);
            let done = until(|| {
                std::thread::sleep(Duration::from_millis(2));
                raw.put(&mut end, trickle.next().unwrap_or_default());
                end.try_completion()
            });
            assert_eq!((done.id, done.status), (9, Status::Flushed));
            assert!(began.elapsed() >= peer_timeout / 2);
            let cause = end.closed();
            assert_eq!(cause.kind(), ErrorKind::TimedOut, "{cause}");
            assert!(cause.to_string().contains("in the middle of a message"), "{cause}");
        }
    }
}

#[test]
fn a_slow_message_and_an_idle_peer_do_not_time_out() {
    let peer_timeout = Duration::from_millis(200);
    let mut end = End::new();
    let mut raw = Raw::initiator(&mut end, &ConnectOptions { peer_timeout, ..Default::default() });
    let data = pattern(1, 8 * 20_000);
    let sink = end.memory(&vec![0; data.len()], Access::empty());
    end.post_recv(0, &[sink.all()]);
    for (index, part) in (0..).zip(data.chunks(20_000)) {
        std::thread::sleep(peer_timeout / 4);
        raw.put(&mut end, &untagged(3, index == 7, [0, 0, 1, index * 20_000], part));
    }
    assert_eq!(end.completion().status, Status::Success);
    assert!(sink.bytes() == data);
    std::thread::sleep(2 * peer_timeout);
    assert!(end.try_event().is_none());
}

#[test]
fn part_of_a_frame_does_not_take_the_last_shared_receive() {
    let mut end = End::new();
    let address = end.listen();
    let srq = end.engine.create_srq(&end.domain, 8, 1).unwrap().id;
    let sink = end.memory(&[0; 4000], Access::empty());
    let post = |end: &mut End| {
        let request = RecvRequest { id: 0, segments: 1 };
        // SAFETY: the memory is never freed.
        unsafe { end.engine.post_shared_recv(srq, &[request], &[sink.all()]) }.unwrap();
    };
    for _ in 0..8 {
        post(&mut end);
    }
    let frame = send(1, &[7; 4000]);
    let mut stopped = Vec::new();
    for _ in 0..100 {
        let mut raw = admit(&mut end, address, Some(srq), &patient(false));
        raw.put(&mut end, &frame[..500]);
        stopped.push(raw);
    }
    let mut healthy = admit(&mut end, address, Some(srq), &patient(false));
    healthy.put(&mut end, &send(1, b"hello"));
    assert_eq!(end.completion().len, 5);

    // One that closes is noticed, though its bytes were left in the kernel. The others can go on.
    stopped.pop();
    assert!(end.closed().to_string().contains("in the middle of a frame"));
    for raw in &mut stopped {
        post(&mut end);
        raw.put(&mut end, &frame[500..]);
        let done = end.completion();
        assert_eq!((done.status, done.len), (Status::Success, 4000));
    }
}

/// A peer that sends in small segments fills a socket's buffer with part of a frame.
#[test]
fn frames_with_crcs_get_through_while_others_keep_all_the_staging() {
    let mut end = End::new();
    let address = end.listen();
    let mut keepers = Vec::new();
    for _ in 0..3 {
        let mut raw = admit(&mut end, address, None, &patient(true));
        raw.put(&mut end, &send(1, &[7; 4000]));
        keepers.push(raw);
    }
    let data = pattern(4, 65_000);
    let sink = end.memory(&data, Access::empty());
    let stream: Vec<u8> = (1..=20).flat_map(|msn| send(msn, &data)).collect();
    for piece in [97, 1400, 40_000, stream.len()] {
        let mut raw = admit(&mut end, address, None, &patient(true));
        sink.fill(0);
        for _ in 0..20 {
            end.post_recv(0, &[sink.all()]);
        }
        for piece in stream.chunks(piece) {
            raw.put(&mut end, piece);
        }
        for _ in 0..20 {
            assert_eq!(end.completion().len, 65_000);
        }
        assert!(sink.bytes() == data);
        keepers.push(raw);
    }
}

#[test]
fn a_connection_within_the_host_is_not_paced() {
    let mut server = End::new();
    let mut client = End::new();
    let address = server.listen();
    connect(&mut client, &mut server, address, &ConnectOptions::default());
    for end in [client, server] {
        assert!(socket_option(&end, end.qp, socket2::Socket::tcp_congestion).starts_with(b"reno"));
    }
}
