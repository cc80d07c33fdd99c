//! Reads on a card that takes their answers as remote writes.

use pinwise::{Access, Buffer, ConnectionConfig, Device, ErrorKind, Request};
use pinwise_testing::{faulty::Faults, restricted::Profile};

use crate::pair::{Pair, contents, pattern};

fn pair() -> Pair {
    Pair::on(&Profile::WritableReadTargets.device(), &ConnectionConfig::new())
}

fn registered(pair: &Pair) -> usize {
    pair.device.domain().owner().budget().ledger().total.registered
}

#[test]
fn a_target_is_registered_until_its_read_completes() {
    let mut pair = pair();
    let data = pattern(1, 9000);
    let source = pair.exposed(&data, Access::READ);
    let idle = registered(&pair);

    pair.post(Request::read(pair.buffer(&[0; 9000]), source.remote()));
    assert!(registered(&pair) >= idle + 9000);
    assert!(pair.done_at_a().take_buffer().unwrap()[..] == data);
    assert_eq!(registered(&pair), idle);

    // An unsignalled read ends with the next signalled one.
    let halves = pair.buffer(&[0; 9000]).assemble();
    let rest = source.remote().slice(4000..).unwrap();
    pair.post(Request::read(halves.part(..4000).unwrap(), source.remote()).signalled(false));
    pair.post(Request::read(halves.part(4000..).unwrap(), rest));
    pair.done_at_a();
    assert_eq!(registered(&pair), idle);
    assert!(halves.finish().unwrap()[..] == data);
}

#[test]
fn a_read_takes_one_registration_and_writable_memory_none() {
    let mut pair = pair();
    let data = pattern(2, 8000);
    let source = pair.exposed(&data, Access::READ);
    for (access, made) in [(Access::READ, 1), (Access::WRITE, 0)] {
        let target = pair.exposed(&[0; 8000], access);
        let idle = registered(&pair);
        let before = pair.counters().registrations;
        let request = Request::read(&target, source.remote());
        pair.post(request);
        pair.done_at_a();
        assert!(contents(&target) == data);
        assert_eq!((pair.counters().registrations - before, registered(&pair)), (made, idle));
    }
}

#[test]
fn a_target_is_closed_when_its_read_fails() {
    let mut pair = pair();
    let source = pair.exposed(&[1; 100], Access::WRITE);
    let idle = registered(&pair);
    pair.post(Request::read(pair.buffer(&[0; 100]), source.remote()));
    let mut failed = pair.a.ended(&mut pair.b);
    assert!(failed.result().is_err() && failed.take_buffer().is_some());
    assert_eq!(registered(&pair), idle);
}

#[test]
fn a_target_that_cannot_be_opened_comes_back_and_one_that_cannot_be_closed_does_not() {
    let faults = Faults::default();
    faults.state().extra_features = pinwise::Features::READS_NEED_REMOTE_WRITE;
    let device = Device::from_provider(faults.device(1024)).unwrap();
    let mut pair = Pair::on(&device, &ConnectionConfig::new());
    let source = pair.exposed(&[1; 100], Access::READ);

    faults.state().max_regions = Some(0);
    let request = Request::read(pair.buffer(&[0; 100]), source.remote());
    let refused = pair.a.worker.post(&pair.to_b, request).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::DeviceLimit);
    let target: Buffer = refused.value.into_memory();

    faults.state().max_regions = None;
    faults.state().keeps_regions = true;
    pair.post(Request::read(target, source.remote()));
    assert!(pair.done_at_a().take_buffer().is_none());
    faults.state().keeps_regions = false;
}
