//! Requests that are staged together, and completions that are taken from the device together.

use std::{net::SocketAddr, time::Instant};

use pinwise::{Access, ConnectionConfig, ErrorKind, Event, Exposed, Operation, Request};

use crate::pair::{End, Pair, TIMEOUT, connect, contents, local_ip, pattern};

/// Posts writes at `a` until a poll has found more than the one completion that it gave, and
/// returns their target.
fn leave_completions_waiting(pair: &mut Pair) -> Exposed {
    let target = pair.exposed(&[0; 8], Access::WRITE);
    let deadline = Instant::now() + TIMEOUT;
    while pair.a.worker.queued_events() == 0 {
        assert!(Instant::now() < deadline);
        while pair.a.worker.send_room(&pair.to_b) > 0 {
            pair.post(Request::write(pair.buffer(&[1; 8]), target.remote()));
        }
        pair.a.worker.flush();
        pair.b.pump();
        pair.a.worker.poll().unwrap();
    }
    target
}

#[test]
fn more_requests_than_a_batch_holds_arrive_whole_whatever_their_memory() {
    const COUNT: usize = 700;
    const LEN: usize = 48;
    let config = ConnectionConfig::new().send_depth(COUNT as u32 + 1).send_segments(3);
    let mut pair = Pair::with(&config);
    let data = pattern(3, COUNT * LEN);
    let frozen = pair.buffer(&data).freeze();
    let target = pair.exposed(&vec![0; COUNT * LEN], Access::WRITE);
    for (index, bytes) in data.chunks(LEN).enumerate() {
        let at = index * LEN;
        let to = target.remote().slice(at..).unwrap();
        let part = |from, end| frozen.part(at + from..at + end).unwrap();
        // Lists fill the room for SGEs first, and then single pieces the room for requests.
        match if index < 300 { index % 2 } else { 2 + index % 3 } {
            0 => pair.post(Request::write((&bytes[..5], part(5, 30), &bytes[30..]), to)),
            1 => pair.post(Request::write([part(0, 1), part(1, 2), part(2, LEN)], to)),
            2 => pair.post(Request::write(bytes, to)),
            3 => pair.post(Request::write(part(0, LEN), to)),
            _ => pair.post(Request::write(pair.buffer(bytes), to)),
        }
    }
    for _ in 0..COUNT {
        assert_eq!(pair.done_at_a().bytes(), LEN);
    }
    pair.fence();
    assert!(contents(&target) == data);
    assert!(frozen.thaw().is_ok());
}

#[test]
fn unsignalled_buffers_come_back_in_order_whatever_their_verbs() {
    let mut pair = Pair::new();
    let remote = pair.exposed(&[7; 100], Access::READ | Access::WRITE);
    let reads = [false, false, true, true, false, true, false, false];
    for (tag, is_read) in (0..).zip(reads) {
        let buffer = pair.buffer(&vec![7; 70 + tag as usize]);
        let request = if is_read { Request::read } else { Request::write };
        pair.post(request(buffer, remote.remote()).tag(tag).signalled(tag % 4 == 3));
    }
    for (tag, is_read) in (0..).zip(reads) {
        let done = pair.done_at_a();
        assert_eq!((done.tag(), done.operation() == Operation::Read), (tag, is_read));
        assert_eq!(done.into_buffer().unwrap()[..], vec![7; 70 + tag as usize]);
    }
}

#[test]
fn revocations_among_other_completions_disturb_none_and_wait_for_room() {
    const DEPTH: u64 = 8;
    let mut pair = Pair::with(&ConnectionConfig::new().send_depth(DEPTH as u32));
    let target = pair.exposed(&[0; 8], Access::WRITE);
    // One revocation has each place in the queue, and the last finds it full.
    for before in 0..DEPTH {
        let loan = pair.a.worker.lend(&pair.to_b, pair.buffer(b"lent"), Access::READ).unwrap();
        let mut loan = Some(loan);
        let mut posted = 0;
        while pair.a.worker.send_room(&pair.to_b) > 0 {
            if let Some(loan) = loan.take_if(|_| posted == before) {
                pair.a.worker.revoke(loan, DEPTH).unwrap();
                continue;
            }
            let request = Request::write(pair.buffer(&[1; 8]), target.remote());
            pair.post(request.tag(posted).signalled(posted % 2 == 1));
            posted += 1;
        }
        if let Some(loan) = loan {
            pair.a.worker.revoke(loan, DEPTH).unwrap();
        }
        let (revoked, written): (Vec<_>, Vec<_>) =
            (0..=posted).map(|_| pair.done_at_a()).partition(|done| done.tag() == DEPTH);
        assert!(written.iter().map(|done| done.tag()).eq(0..posted));
        let [revoked] = <[_; 1]>::try_from(revoked).unwrap();
        assert_eq!(revoked.into_buffer().unwrap()[..], *b"lent");
        assert_eq!(pair.a.worker.send_room(&pair.to_b), DEPTH as usize);
    }
}

#[test]
fn completions_that_wait_are_discarded_with_their_connection() {
    let mut pair = Pair::new();
    let _target = leave_completions_waiting(&mut pair);
    let stale = pair.to_b.id();
    let other = pair.a.worker.create(&ConnectionConfig::new()).unwrap();
    drop(std::mem::replace(&mut pair.to_b, other));
    let deadline = Instant::now() + TIMEOUT;
    while pair.a.worker.info(stale).is_ok() {
        assert!(Instant::now() < deadline);
        assert!(pair.a.worker.poll().unwrap().is_none());
        pair.b.pump();
    }

    // The connection that was last posted to has gone, and another takes its index.
    let heir = pair.a.worker.create(&ConnectionConfig::new()).unwrap();
    assert_eq!(heir.id().index(), stale.index());
    pair.a.worker.receive(&heir, pair.buffer(&[0; 8]), 0).unwrap();
    let refused = pair.a.worker.post(stale, Request::send(b"late")).unwrap_err();
    assert!(refused.to_string().contains("was dropped"), "{refused}");
    let refused = pair.a.worker.receive(stale, pair.buffer(&[0; 8]), 0).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_wait_finds_the_completions_that_a_poll_has_left() {
    let mut pair = Pair::new();
    let _target = leave_completions_waiting(&mut pair);
    let waiting = pair.a.worker.queued_events();
    let due = pair.a.worker.arm(pinwise::Wake::Any).unwrap();
    assert!(due.is_some_and(|due| due <= Instant::now()));
    for _ in 0..waiting {
        let event = pair.a.worker.wait(std::time::Duration::ZERO).unwrap();
        assert!(matches!(event, Some(Event::Completed(_))), "{event:?}");
    }
}

#[test]
fn a_worker_whose_every_poll_finds_a_completion_still_hears_of_peers() {
    let mut pair = Pair::new();
    let target = pair.exposed(&[0; 8], Access::WRITE);
    let listener = pair.a.worker.listen(SocketAddr::new(local_ip(), 0)).unwrap();
    let mut newcomer = End::new(&pair.device);
    let connection = newcomer.worker.create(&ConnectionConfig::new()).unwrap();
    newcomer.worker.connect(&connection, listener.local_addr(), &[]).unwrap();
    let deadline = Instant::now() + TIMEOUT;
    loop {
        assert!(Instant::now() < deadline);
        if pair.a.worker.send_room(&pair.to_b) > 0 {
            pair.post(Request::write(b"busy", target.remote()));
        }
        pair.a.worker.flush();
        pair.b.pump();
        newcomer.pump();
        if let Some(Event::Incoming(_)) = pair.a.worker.poll().unwrap() {
            break;
        }
    }
}

/// On `shm`, a poll that finds a small Send on the only connection does nothing else.
#[test]
fn a_worker_whose_every_poll_finds_a_message_still_hears_of_peers() {
    let mut pair = Pair::new();
    let listener = pair.b.worker.listen(SocketAddr::new(local_ip(), 0)).unwrap();
    let mut newcomer = End::new(&pair.device);
    let connection = newcomer.worker.create(&ConnectionConfig::new()).unwrap();
    let mut spare = Some(pair.buffer(&[0; 8]));
    let mut received = 0;
    let deadline = Instant::now() + TIMEOUT;
    loop {
        assert!(Instant::now() < deadline);
        if pair.a.worker.send_room(&pair.to_b) > 0
            && let Some(buffer) = spare.take()
        {
            pair.b.worker.receive(&pair.to_a, buffer, 0).unwrap();
            pair.post(Request::send(b"busy"));
        }
        pair.a.pump();
        pair.a.events.clear();
        newcomer.pump();
        match pair.b.worker.poll().unwrap() {
            Some(Event::Completed(done)) => {
                spare = Some(done.into_buffer().unwrap());
                received += 1;
                // By now the stream of messages has settled.
                if received == 100 {
                    newcomer.worker.connect(&connection, listener.local_addr(), &[]).unwrap();
                }
            }
            Some(Event::Incoming(_)) => break,
            event => assert!(event.is_none(), "{event:?}"),
        }
    }
}

#[test]
fn a_completion_queue_that_is_added_is_polled_at_once() {
    let mut pair = Pair::new();
    pair.fence();
    let deep = ConnectionConfig::new().send_depth(300).receive_depth(300);
    let to_b = pair.a.worker.create(&deep).unwrap();
    let to_a = pair.b.worker.create(&deep).unwrap();
    assert!(pair.b.worker.completion_queues() > 1);
    pair.b.worker.receive(&to_a, pair.buffer(&[0; 8]), 5).unwrap();
    connect(&mut pair.a, &to_b, &mut pair.b, &to_a);
    pair.a.worker.post(&to_b, Request::send(b"second")).unwrap();
    let done = pair.done_at_b();
    assert_eq!((done.connection(), done.tag()), (to_a.id(), 5));
    assert_eq!(done.into_buffer().unwrap()[..], *b"second");
}
