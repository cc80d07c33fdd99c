//! Sleeping on an engine's descriptor.

use std::{
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use crate::harness::*;

cases! {
    a_receive_ends_it_on_every_vector,
    a_solicited_receive_ends_it,
    a_failure_ends_a_solicited_one,
    a_connection_request_ends_it,
    a_whole_connection_needs_no_spinning,
    an_idle_engine_stays_asleep,
}

/// Takes B out of the rig, armed and with a quiet descriptor.
fn put_to_sleep(rig: &mut Rig, wake: Wake) -> Rig {
    let descriptor = rig[B].engine.descriptor().as_raw_fd();
    rig.idle();
    rig.until("a quiet descriptor", |rig| {
        let due = rig[B].engine.arm(wake).unwrap();
        let quiet = due.is_none_or(|due| due > Instant::now());
        (quiet && !rig[B].is_readable_within(Duration::ZERO)).then_some(())
    });
    assert_eq!(rig[B].engine.descriptor().as_raw_fd(), descriptor);
    rig.split(B)
}

#[track_caller]
fn wait_for_wake(rig: &mut Rig, sleeper: &Rig) {
    rig.until("a wake-up", |_| sleeper[B].is_readable_within(Duration::ZERO).then_some(()));
}

/// One call of `progress` must find the message, since the first after `arm` puts nothing off.
fn wakes_for_a_message(rig: &mut Rig, wake: Wake, flags: SendFlags) {
    for round in 0..2 {
        let source = rig[A].local(&[round; 8]);
        let sink = rig[B].local(&[9; 8]);
        let receive = rig[B].expect(sink.all());
        let mut sleeper = put_to_sleep(rig, wake);
        rig.run(A, Work::send(source.all()).with(flags));
        wait_for_wake(rig, &sleeper);
        sleeper.step();
        assert_eq!(sleeper[B].received.pop_front().map(|completion| completion.id), Some(receive));
        assert_bytes(&sink.bytes(), &[round; 8]);
        rig.join(sleeper);
    }
}

fn a_receive_ends_it_on_every_vector() {
    let last = capabilities().completion_vectors - 1;
    for vector in (0..last.min(3)).chain([last]) {
        let mut rig =
            Rig::with(|engine, spec| spec.recv_cq = engine.create_cq(200, vector).unwrap().id);
        rig.connect();
        wakes_for_a_message(&mut rig, Wake::Any, SendFlags::empty());
    }
}

fn a_solicited_receive_ends_it() {
    let mut rig = Rig::connected();
    wakes_for_a_message(&mut rig, Wake::Solicited, SendFlags::SOLICITED);
    // Arming for any completion widens an earlier arming that has not fired.
    rig[B].engine.arm(Wake::Solicited).unwrap();
    wakes_for_a_message(&mut rig, Wake::Any, SendFlags::empty());
}

fn a_failure_ends_a_solicited_one() {
    let mut rig = Rig::connected();
    let source = rig[A].local(&[1; 8]);
    rig[B].expect(vec![]);
    let mut sleeper = put_to_sleep(&mut rig, Wake::Solicited);
    rig[A].post(Work::send(source.all()));
    wait_for_wake(&mut rig, &sleeper);
    sleeper.closed(B);
}

fn a_connection_request_ends_it() {
    let mut rig = Rig::new();
    let (_, address) = rig.listen();
    let sleeper = put_to_sleep(&mut rig, Wake::Solicited);
    rig.dial(address, b"wake up", &options()).unwrap();
    wait_for_wake(&mut rig, &sleeper);
    rig.join(sleeper);
    assert_private_data(&rig.request().1, b"wake up");
}

fn a_whole_connection_needs_no_spinning() {
    let mut rig = Rig::new();
    rig.sleep_in_waits();
    rig.connect();
    for len in [1, 5000, 4 * MIB] {
        rig.message(A, len);
        rig.write_and_read_back(B, len);
    }
    rig[B].disconnect();
    rig.closed(A);
    rig.closed(B);
}

fn an_idle_engine_stays_asleep() {
    let mut rig = Rig::connected();
    rig.listen();
    rig.exchange();
    let mut sleeper = put_to_sleep(&mut rig, Wake::Any);
    let end = Instant::now() + Duration::from_millis(300);
    let mut sleeps = 0;
    while Instant::now() < end {
        sleeper.step();
        let due = sleeper[B].engine.arm(Wake::Any).unwrap().map_or(end, |due| due.min(end));
        sleeper[B].is_readable_within(due.saturating_duration_since(Instant::now()));
        sleeps += 1;
    }
    assert!(sleeps <= 10, "{sleeps} wake-ups with nothing to do");
}
