//! A panic in the program's own code, halfway through a call, leaves the connection whole.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pinwise::{Buffer, ConnectionConfig, Features, Frozen, Request};

use crate::pair::{Pair, connect, lacks};

/// Gives one sink with the tag 0, and then panics.
fn failing_sinks(pair: &Pair) -> impl Iterator<Item = (Buffer, u64)> + use<> {
    [Some(pair.buffer(&[0; 64])), None].into_iter().map(|sink| (sink.expect("on purpose"), 0))
}

#[test]
fn receives_before_an_iterators_panic_are_posted() {
    let mut pair = Pair::new();
    let sinks = failing_sinks(&pair);
    catch_unwind(AssertUnwindSafe(|| pair.b.worker.receive_list(&pair.to_a, sinks))).unwrap_err();
    pair.b.worker.receive(&pair.to_a, pair.buffer(&[0; 64]), 1).unwrap();
    for tag in 0..2 {
        pair.post(Request::send(&[tag]));
        let received = pair.done_at_b();
        assert_eq!(received.tag(), u64::from(tag));
        assert_eq!(received.into_buffer().unwrap()[..], [tag]);
    }
}

#[test]
fn shared_receives_before_an_iterators_panic_are_posted() {
    if lacks(Features::SHARED_RECEIVES) {
        return;
    }
    let mut pair = Pair::unconnected(&ConnectionConfig::new());
    let queue = pair.b.worker.create_shared_receives(pair.device.domain(), 2, 1).unwrap();
    pair.to_a = pair.b.worker.create(&ConnectionConfig::new().shared_receives(&queue)).unwrap();
    let sinks = failing_sinks(&pair);
    catch_unwind(AssertUnwindSafe(|| pair.b.worker.receive_shared_list(&queue, sinks)))
        .unwrap_err();
    connect(&mut pair.a, &pair.to_b, &mut pair.b, &pair.to_a);
    pair.post(Request::send(b"hello"));
    assert_eq!(&pair.done_at_b().into_buffer().unwrap()[..], b"hello");
}

struct PanicsOnDrop(Vec<u8>);

impl AsRef<[u8]> for PanicsOnDrop {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for PanicsOnDrop {
    fn drop(&mut self) {
        panic!("on purpose");
    }
}

#[test]
fn an_owner_that_panics_as_its_request_is_retired_loses_no_completion() {
    let mut pair = Pair::new();
    let frozen = Frozen::from_owner(PanicsOnDrop(vec![1; 1000]), pair.device.domain()).unwrap();
    for tag in 0..2 {
        pair.receive(1000);
        pair.post(Request::send(&frozen).tag(tag));
    }
    drop(frozen);
    assert_eq!([pair.done_at_a().tag(), pair.done_at_a().tag()], [0, 1]);
}
