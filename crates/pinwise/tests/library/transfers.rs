//! Moving bytes.

use pinwise::{
    Access, Buffer, ConnectionConfig, ErrorKind, Event, Features, Inline, Operation, Remote,
    Request, SharedReceives,
};

use crate::pair::{End, Pair, connect, contents, lacks, pattern};

#[test]
fn sends_arrive_whole_and_buffers_come_back() {
    let mut pair = Pair::new();
    for (seed, len) in [0, 1, 64, 65, 4096, 65_537, 1 << 20].into_iter().enumerate() {
        let bytes = pattern(seed, len);
        pair.receive(len);
        pair.post(Request::send(pair.buffer(&bytes)).tag(seed as u64));
        let sent = pair.done_at_a();
        assert_eq!(
            (sent.operation(), sent.tag(), sent.bytes()),
            (Operation::Send, seed as u64, len)
        );
        assert!(sent.into_buffer().unwrap()[..] == bytes);
        let received = pair.done_at_b();
        assert_eq!((received.operation(), received.bytes()), (Operation::Receive, len));
        assert!(received.into_buffer().unwrap()[..] == bytes, "{len} bytes differ");
    }
}

#[test]
fn writes_and_reads_touch_only_their_range() {
    let mut pair = Pair::new();
    let region = pair.exposed(&[0; 300_000], Access::READ | Access::WRITE);
    let bytes = pattern(1, 200_001);
    pair.post(Request::write(pair.buffer(&bytes), region.remote().slice(3..).unwrap()));
    pair.done_at_a();
    pair.post(Request::read(pair.buffer(&[9; 100]), region.slice(1..101).unwrap().remote()));
    let read = pair.done_at_a().into_buffer().unwrap();
    assert_eq!(read[..], [&[0, 0], &bytes[..98]].concat());
    assert!(contents(&region) == [&[0; 3], &bytes[..], &[0; 99_996]].concat());
}

#[test]
fn lists_mix_every_kind_of_memory() {
    let mut pair = Pair::with(&ConnectionConfig::new().send_segments(4).receive_segments(4));
    let frozen = pair.buffer(&pattern(1, 500)).freeze();
    let source = pair.exposed(&pattern(2, 500), Access::empty());
    let middle = pair.exposed(&[0; 100], Access::empty());
    let first = pair.arena.take_zeroed(64).unwrap();
    let third = pair.arena.take_zeroed(1024).unwrap();
    let unused = pair.arena.take_zeroed(64).unwrap();
    pair.b.worker.receive(&pair.to_a, (first, &middle, [third, unused]), 7).unwrap();
    let list =
        (pair.buffer(b"head"), frozen.part(100..300).unwrap(), &source, pair.buffer(b"tail"));
    pair.post(Request::send(list));

    let message = [b"head", &frozen[100..300], &pattern(2, 500), b"tail"].concat();
    let mut received = pair.done_at_b();
    assert_eq!((received.tag(), received.bytes()), (7, message.len()));
    assert_eq!(received.take_buffer().unwrap()[..], message[..64]);
    assert_eq!(contents(&middle), message[64..164]);
    assert_eq!(received.take_buffer().unwrap()[..], message[164..]);
    assert!(received.take_buffer().unwrap().is_empty());
    assert!(received.take_buffer().is_none());
    let mut sent = pair.done_at_a();
    assert_eq!(&sent.take_buffer().unwrap()[..], b"head");
    assert_eq!(&sent.take_buffer().unwrap()[..], b"tail");
}

#[test]
fn borrowed_bytes_are_copied_when_posted() {
    let config =
        ConnectionConfig::new().inline(Inline::Require(64)).send_depth(600).receive_depth(600);
    let mut pair = Pair::with(&config);
    for _ in 0..600 {
        pair.receive(64);
    }
    // More than one batch of requests, and more than the room for their copies.
    let mut scratch = [0; 64];
    for seed in 0..600 {
        scratch.copy_from_slice(&pattern(seed, 64));
        pair.post(Request::send(&scratch).signalled(false));
    }
    for seed in 0..600 {
        assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], pattern(seed, 64));
    }
}

#[test]
fn immediate_data_arrives_with_sends_and_writes() {
    if lacks(Features::IMMEDIATE) {
        return;
    }
    let mut pair = Pair::new();
    let region = pair.exposed(&[0; 5], Access::WRITE);
    for _ in 0..2 {
        pair.receive(64);
    }
    pair.post(Request::send_with_immediate(b"abc", 0x0102_0304));
    pair.post(Request::write_with_immediate(b"hello", region.remote(), 77).solicited(true));
    let send = pair.done_at_b();
    assert_eq!((send.operation(), send.immediate()), (Operation::Receive, Some(0x0102_0304)));
    let write = pair.done_at_b();
    assert_eq!((write.operation(), write.immediate()), (Operation::ReceiveWrite, Some(77)));
    assert_eq!(write.bytes(), 5);
    assert!(write.into_buffer().unwrap().is_empty());
    assert_eq!(contents(&region), b"hello");
}

#[test]
fn atomics_return_the_former_value() {
    if lacks(Features::ATOMICS) {
        return;
    }
    let mut pair = Pair::new();
    let word = pair.exposed(&40u64.to_ne_bytes(), Access::ATOMIC);
    pair.post(Request::fetch_add(pair.buffer(&[0; 8]), word.remote(), 2));
    pair.post(Request::compare_swap(pair.buffer(&[0; 8]), word.remote(), 1, 5));
    pair.post(Request::compare_swap(pair.buffer(&[0; 8]), word.remote(), 42, 7));
    for former in [40u64, 42, 42] {
        assert_eq!(pair.done_at_a().into_buffer().unwrap()[..], former.to_ne_bytes());
    }
    assert_eq!(word.load_u64(0).unwrap(), 7);
    let short = Request::fetch_add(pair.buffer(&[0; 4]), word.remote(), 1);
    assert_eq!(
        pair.a.worker.post(&pair.to_b, short).unwrap_err().error.kind(),
        ErrorKind::InvalidInput
    );
}

#[test]
fn an_unsignalled_buffer_is_never_stranded() {
    let mut pair = Pair::new();
    let region = pair.exposed(&[0; 200], Access::WRITE);
    let frozen = pair.buffer(&[2; 200]).freeze();
    pair.post(Request::write(pair.buffer(&[1; 200]), region.remote()).signalled(false).tag(1));
    pair.post(Request::write(&frozen, region.remote()).signalled(false).tag(2));
    let done = pair.done_at_a();
    assert_eq!(done.tag(), 1);
    assert_eq!(done.into_buffer().unwrap()[..], [1; 200]);
    pair.fence();
    assert_eq!(contents(&region), [2; 200]);
}

#[test]
fn a_queue_of_unsignalled_requests_never_jams() {
    let mut pair = Pair::with(&ConnectionConfig::new().send_depth(4));
    let region = pair.exposed(&[0; 100], Access::WRITE);
    let source = pair.buffer(&pattern(3, 100)).freeze();
    let mut refusals = 0;
    for at in 0..100 {
        let to = region.remote().slice(at..).unwrap();
        let mut request = Request::write(source.part(at..=at).unwrap(), to).signalled(false);
        while let Err(refused) = pair.a.worker.post(&pair.to_b, request) {
            assert_eq!(refused.error.kind(), ErrorKind::QueueFull);
            assert_eq!(pair.a.worker.send_room(&pair.to_b), 0);
            assert!(matches!(pair.a.next(&mut pair.b), Event::Writable(_)));
            request = refused.value;
            refusals += 1;
        }
    }
    assert_eq!(refusals, 24);
    let fence = Request::read((), Remote::default());
    assert!(pair.a.worker.post(&pair.to_b, fence).is_err());
    assert!(matches!(pair.a.next(&mut pair.b), Event::Writable(_)));
    pair.fence();
    assert_eq!(contents(&region), source[..]);
}

#[test]
fn a_refused_request_comes_back_and_harms_nothing() {
    let mut pair = Pair::new();
    let other = pair.device.create_domain().unwrap();
    let mut foreign = Buffer::from(vec![5; 1000]);
    foreign.register(&other).unwrap();
    let refused = pair.a.worker.post(&pair.to_b, Request::send(foreign)).unwrap_err();
    assert!(
        refused.to_string().contains("not registered with the connection's domain"),
        "{refused}"
    );
    let mut buffer = refused.value.into_memory();
    buffer.register(pair.device.domain()).unwrap();

    let refused = pair.a.worker.post(&pair.to_b, Request::write(buffer, Remote::new(0, 0, 999)));
    let refused = refused.unwrap_err();
    assert!(
        refused.to_string().ends_with("it has 1000 bytes, and the remote range 999"),
        "{refused}"
    );
    let buffer = refused.value.into_memory();

    let refused = pair.a.worker.post(&pair.to_b, Request::send(&[0; 5000])).unwrap_err();
    assert!(refused.to_string().contains("5000 bytes exceed the"), "{refused}");
    let frozen = pair.buffer(&[0; 100]).freeze();
    let refused = pair.a.worker.post(&pair.to_b, Request::send(vec![&frozen; 1000])).unwrap_err();
    assert!(refused.to_string().contains("1000 pieces"), "{refused}");
    assert!(pair.b.worker.post(&pair.to_b, Request::send(())).is_err(), "another worker's");

    pair.receive(1000);
    pair.post(Request::send(buffer));
    assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], [5; 1000]);
}

#[test]
fn connections_share_receives_and_survive_each_other() {
    if lacks(Features::SHARED_RECEIVES) {
        return;
    }
    let Pair { device, arena, mut a, .. } = Pair::unconnected(&ConnectionConfig::new());
    let mut b = End::new(&device);
    let shared = b.worker.create_shared_receives(device.domain(), 4, 1).unwrap();
    for tag in 0..4 {
        b.worker.receive_shared(&shared, arena.take_zeroed(64).unwrap(), tag).unwrap()
    }
    let full = b.worker.receive_shared(&shared, arena.take_zeroed(64).unwrap(), 4).unwrap_err();
    assert_eq!(full.error.kind(), ErrorKind::QueueFull);
    let mut links = Vec::new();
    for _ in 0..3 {
        let to_b = a.worker.create(&ConnectionConfig::new()).unwrap();
        let to_a = b.worker.create(&ConnectionConfig::new().shared_receives(&shared)).unwrap();
        connect(&mut a, &to_b, &mut b, &to_a);
        links.push((to_b, to_a));
    }
    while !links.is_empty() {
        for (round, (to_b, to_a)) in links.iter().cycle().take(10).enumerate() {
            a.worker.post(to_b, Request::send(&[round as u8; 9]).signalled(false)).unwrap();
            let done = b.done(&mut a);
            assert_eq!(done.connection(), to_a.id());
            let buffer = done.into_buffer().unwrap();
            assert_eq!(buffer[..], [round as u8; 9]);
            b.worker.receive_shared(&shared, buffer, 0).unwrap();
        }
        links.pop();
        // Each end learns of its own drop before it hears of the other's.
        b.worker.poll().unwrap();
    }
}

/// Offers five receives to a queue of three, and fills those that it takes.
fn fill_a_list(pair: &mut Pair, shared: Option<&SharedReceives>) {
    for round in 0..2 {
        let sinks: Vec<_> = (0..5).map(|tag| (pair.buffer(&[tag as u8; 100]), tag)).collect();
        let mut sinks = sinks.into_iter();
        let refused = match shared {
            Some(queue) => pair.b.worker.receive_shared_list(queue, &mut sinks),
            None => pair.b.worker.receive_list(&pair.to_a, &mut sinks),
        };
        let refused = refused.unwrap_err();
        assert_eq!((refused.error.kind(), refused.value[0]), (ErrorKind::QueueFull, 3));
        assert_eq!(sinks.map(|(_, tag)| tag).collect::<Vec<_>>(), [4]);
        for tag in 0..3 {
            let bytes = pattern(3 * round + tag, 50 + tag);
            pair.post(Request::send(pair.buffer(&bytes)));
            pair.done_at_a();
            let received = pair.done_at_b();
            assert_eq!(received.tag(), tag as u64);
            assert_eq!(received.into_buffer().unwrap()[..], bytes);
        }
    }
}

#[test]
fn a_list_of_receives_is_posted_up_to_the_first_that_is_refused() {
    let mut pair = Pair::with(&ConnectionConfig::new().receive_depth(3));
    let unregistered = [(Buffer::from(vec![0; 8]), 9)];
    let refused = pair.b.worker.receive_list(&pair.to_a, unregistered).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);
    fill_a_list(&mut pair, None);
}

#[test]
fn a_shared_queue_takes_a_list_likewise() {
    let mut pair = Pair::unconnected(&ConnectionConfig::new());
    let queue = pair.b.worker.create_shared_receives(pair.device.domain(), 3, 1).unwrap();
    pair.to_a = pair.b.worker.create(&ConnectionConfig::new().shared_receives(&queue)).unwrap();
    connect(&mut pair.a, &pair.to_b, &mut pair.b, &pair.to_a);
    fill_a_list(&mut pair, Some(&queue));
}
