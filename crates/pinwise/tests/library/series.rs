//! Many like requests in one call.

use pinwise::{
    Access, ConnectionConfig, ErrorKind, Event, Features, Remote, Request, Series, Status,
};

use crate::pair::{Pair, contents, lacks, pattern};

/// The tags of the completions at `a`, up to `last`.
fn tags_through(pair: &mut Pair, last: u64) -> Vec<u64> {
    let mut tags = vec![pair.done_at_a().tag()];
    while tags.last() != Some(&last) {
        tags.push(pair.done_at_a().tag());
    }
    assert!(tags.is_sorted_by(|a, b| a < b), "{tags:?}");
    tags
}

#[test]
fn a_series_steps_through_both_ranges_and_wraps() {
    for (list, len) in [(1, 10), (3, 10), (256, 10), (1, 500), (2, 500)] {
        let mut pair = Pair::new();
        let source = pair.buffer(&pattern(1, 5000)).freeze();
        let target = pair.exposed(&[0; 3500], Access::WRITE);
        let series = Series::new(4, len).offsets(1100, 950).lists_of(list).signal(2, 100);
        let request = Request::write(&source, target.remote()).tag(10);
        pair.a.worker.post_series(&pair.to_b, request, series).unwrap();
        let tags = tags_through(&mut pair, 13);
        assert!(tags == [13] || tags == [11, 13], "{tags:?}");
        pair.fence();

        let mut expected = vec![0; 3500];
        for at in [1100, 2050, 3000, 0] {
            expected[at..at + len].copy_from_slice(&source[at..at + len]);
        }
        assert!(contents(&target) == expected);
        assert!(source.thaw().is_ok());
    }
}

#[test]
fn only_what_is_signalled_is_reported_and_the_rest_stays_held() {
    let mut pair = Pair::new();
    let source = pair.exposed(&pattern(1, 64), Access::READ);
    let sink = pair.exposed(&[0; 64], Access::empty());
    let request = Request::read(&sink, source.remote()).tag(1).signalled(false);
    pair.a.worker.post_series(&pair.to_b, request, Series::new(8, 8).signal(2, 4)).unwrap();
    assert!(tags_through(&mut pair, 6).iter().all(|tag| [2, 6].contains(tag)));
    let sink = sink.revoke().unwrap_err().value;
    pair.post(Request::read(&source, source.remote()).tag(9));
    assert_eq!(tags_through(&mut pair, 9), [8, 9]);
    assert_eq!(sink.revoke().unwrap()[..], pattern(1, 64));
}

#[test]
fn a_queue_full_of_unsignalled_series_still_empties() {
    if lacks(Features::ATOMICS) {
        return;
    }
    let mut pair = Pair::with(&ConnectionConfig::new().send_depth(6));
    let words = pair.exposed(&[0; 16], Access::ATOMIC);
    let sink = pair.exposed(&[0; 16], Access::empty());
    let request = || Request::fetch_add(&sink, words.remote(), 1).signalled(false);
    for round in 0..3 {
        for (first, count) in [(1, 4), (5, 2)] {
            let series = Series::new(count, 8).lists_of(1 + round);
            pair.a.worker.post_series(&pair.to_b, request().tag(first), series).unwrap();
        }
        let refused = pair.a.worker.post_series(&pair.to_b, request(), Series::new(1, 8));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::QueueFull);
        assert_eq!(tags_through(&mut pair, 6), [4, 6]);
        assert!(matches!(pair.a.next(&mut pair.b), Event::Writable(_)));
    }
    assert_eq!([0, 8].map(|at| words.load_u64(at).unwrap()), [9, 9]);
}

#[test]
fn a_series_that_does_not_fit_posts_nothing() {
    let mut pair = Pair::new();
    let memory = pair.exposed(&[0; 64], Access::READ);
    let remote = memory.remote();
    let room = pair.a.worker.send_room(&pair.to_b);
    for (remote, series) in [
        (remote, Series::new(2, 65)),
        (remote, Series::new(2, 0)),
        (remote, Series::new(2, 8).offsets(57, 8)),
        (remote.slice(..7).unwrap(), Series::new(2, 8)),
    ] {
        let refused = pair.a.worker.post_series(&pair.to_b, Request::read(&memory, remote), series);
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let borrowed = Request::write(&b"borrowed"[..], remote);
    assert!(pair.a.worker.post_series(&pair.to_b, borrowed, Series::new(2, 4)).is_err());
    assert_eq!(pair.a.worker.send_room(&pair.to_b), room);
}

#[test]
fn a_failed_series_is_reported_once_and_lets_go_of_its_memory() {
    let mut pair = Pair::new();
    let source = pair.exposed(&[1; 64], Access::READ);
    let sink = pair.exposed(&[0; 64], Access::empty());
    let wrong = Remote::new(source.remote().address(), source.remote().key() ^ 0x55, 64);
    pair.a.worker.post_series(&pair.to_b, Request::read(&sink, wrong), Series::new(4, 8)).unwrap();
    let failed = pair.a.ended(&mut pair.b);
    assert!(failed.tag() == 3 && failed.status() != Status::Success, "{failed:?}");
    pair.a.closed(&mut pair.b);
    assert!(sink.revoke().is_ok());
}

#[test]
fn a_series_of_receives_steps_through_its_range_and_is_held_to_the_last() {
    for list in [1, 3] {
        let mut pair = Pair::with(&ConnectionConfig::new().receive_depth(5));
        let sink = pair.exposed(&[0; 350], Access::empty());
        let series = Series::new(4, 50).offsets(110, 95).lists_of(list);
        for (wrong, kind) in [
            (Series::new(6, 50), ErrorKind::QueueFull),
            (Series::new(2, 0), ErrorKind::InvalidInput),
            (series.offsets(301, 1), ErrorKind::InvalidInput),
        ] {
            assert_eq!(
                pair.b.worker.receive_series(&pair.to_a, &sink, wrong, 0).unwrap_err().kind(),
                kind
            );
        }
        pair.b.worker.receive_series(&pair.to_a, &sink, series, 10).unwrap();
        pair.receive(50);

        // Each message is as long as its tag.
        let send = |pair: &mut Pair, tags: std::ops::Range<usize>| {
            for tag in tags.clone() {
                pair.post(Request::send(pair.buffer(&pattern(tag, tag))));
            }
            for _ in tags {
                pair.done_at_a();
            }
        };
        let receive_through = |pair: &mut Pair, last: u64| loop {
            let done = pair.done_at_b();
            assert!(done.tag() <= last && done.bytes() as u64 == done.tag(), "{done:?}");
            if done.tag() == last {
                break;
            }
        };
        send(&mut pair, 10..13);
        receive_through(&mut pair, 12);
        let sink = sink.revoke().unwrap_err().value;
        send(&mut pair, 13..15);
        receive_through(&mut pair, 13);
        assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], pattern(14, 14));

        let mut expected = vec![0; 350];
        for (at, tag) in [110, 205, 300, 0].into_iter().zip(10..) {
            expected[at..at + tag].copy_from_slice(&pattern(tag, tag));
        }
        assert_eq!(sink.revoke().unwrap()[..], expected);
    }
}

#[test]
fn a_series_of_receives_that_is_cut_off_fails_once() {
    let mut pair = Pair::new();
    let sink = pair.exposed(&[0; 64], Access::empty());
    pair.b.worker.receive_series(&pair.to_a, &sink, Series::new(4, 8), 0).unwrap();
    pair.post(Request::send(pair.buffer(&[1; 8])));
    pair.done_at_a();
    assert_eq!(pair.done_at_b().tag(), 0);
    pair.b.worker.disconnect(&pair.to_a).unwrap();
    let failed = pair.b.ended(&mut pair.a);
    assert_eq!((failed.tag(), failed.status()), (3, Status::Flushed));
    pair.b.closed(&mut pair.a);
    assert!(sink.revoke().is_ok());
}
