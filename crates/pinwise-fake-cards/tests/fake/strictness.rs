//! The fake mlx5 refuses what a card refuses, and moves no byte when it does.

use pinwise_fake_cards::{
    Card, Incident, Release, Setup, inject, on, on_each, on_machine, state, take_faults,
};
use pinwise_verbs::*;

use crate::end::{End, LEN, Memory, pair, until};

/// Spoils a good segment. The result may name a region, which must be kept.
type Mistake = fn(&End, Segment) -> (Option<Memory>, Segment);

#[track_caller]
fn on_mlx5(body: impl FnOnce(&str)) {
    on(Card::Mlx5, Release::System, |setup| body(setup.device()));
}

#[test]
fn a_local_segment_needs_its_key_its_range_and_its_domain() {
    on_each(&[Card::Mlx5], |setup| {
        let stranger = End::reliable(setup.device());
        let mistakes: [Mistake; 5] = [
            |_, good| (None, Segment { key: good.key ^ 1, ..good }),
            |_, good| (None, Segment { address: good.address - 1, ..good }),
            |_, good| (None, Segment { address: good.address + 1, ..good }),
            |end, _| (None, end.memory(1).segment()),
            |end, _| {
                let other =
                    Memory::new(&end.device.create_domain().unwrap(), 1, Default::default());
                let segment = other.segment();
                (Some(other), segment)
            },
        ];
        for (index, mistake) in mistakes.iter().enumerate() {
            let (mut a, b) = pair(setup.device());
            let source = a.memory(1);
            let sink = b.memory(0);
            let (_kept, segment) = mistake(&a, source.segment());
            let status = a.run(Op::Write(sink.target()), segment);
            assert_eq!(status, Status::LocalProtection, "mistake {index}");
            assert!(sink.is_all(0));
        }
        let (mut a, _b) = pair(setup.device());
        let source = a.memory(1);
        let foreign = stranger.memory(0);
        assert_eq!(a.run(Op::Write(foreign.target()), source.segment()), Status::RemoteAccess);
        assert!(foreign.is_all(0));
    });
}

#[test]
fn memory_that_is_only_readable_takes_no_read_and_no_message() {
    on_mlx5(|device| {
        let read_only = RegionOptions { read_only: true, ..Default::default() };
        let (mut a, b) = pair(device);
        let source = b.memory(1);
        let sink = Memory::new(&a.spec.domain, 0, read_only);
        assert_eq!(a.run(Op::Read(source.target()), sink.segment()), Status::LocalProtection);
        assert!(sink.is_all(0));

        let (mut a, mut b) = pair(device);
        let source = a.memory(1);
        let sink = Memory::new(&b.spec.domain, 0, read_only);
        b.expect(sink.segment());
        assert_eq!(a.run(Op::Send, source.segment()), Status::RemoteOperation);
        assert_eq!(b.status(), Status::LocalProtection);
        assert!(sink.is_all(0));
    });
}

#[test]
fn a_wrong_address_gets_no_answer() {
    for card in [Card::Mlx5, Card::Mlx5Ib] {
        on_machine(Setup::new(&[card, card], Release::System), |setup| {
            let write = |mistake: fn(&mut Address, Address)| {
                let mut a = End::reliable(&setup.adapters[0].name);
                let mut b = End::reliable(&setup.adapters[1].name);
                let own = a.address();
                let mut peer = b.address();
                mistake(&mut peer, own);
                a.aim(&peer);
                b.aim(&own);
                let source = b.memory(1);
                let sink = a.memory(0);
                let status = b.run(Op::Write(sink.target()), source.segment());
                assert_eq!(sink.is_all(1), status == Status::Success);
                status
            };
            assert_eq!(write(|_, _| ()), Status::Success);
            assert_eq!(write(|peer, _| peer.psn ^= 1), Status::RetriesExceeded);
            assert_eq!(write(|peer, _| peer.qp_number += 1), Status::RetriesExceeded);
            let other_card = |peer: &mut Address, own: Address| {
                peer.lid = own.lid;
                peer.gid = own.gid;
            };
            assert_eq!(write(other_card), Status::RetriesExceeded);
            assert_eq!(write(|peer, _| peer.mtu = Mtu::new(256)), Status::RemoteInvalid);
        });
    }
}

#[test]
fn a_link_that_is_down_carries_nothing() {
    on_mlx5(|device| {
        let (mut a, b) = pair(device);
        let source = a.memory(1);
        let sink = b.memory(0);
        inject(Incident::LinkDown(0));
        assert_eq!(a.run(Op::Write(sink.target()), source.segment()), Status::RetriesExceeded);
        assert!(sink.is_all(0));
        assert_eq!(a.device.port(1).unwrap().state, PortState::Down);
        until(|| {
            a.engine.progress().unwrap();
            let event = a.engine.next_event()?;
            matches!(event, Event::Device(DeviceEvent::PortDown(1))).then_some(())
        });
    });
}

#[test]
fn a_failure_flushes_what_follows_it_and_what_is_posted_later() {
    on_each(&[Card::Mlx5], |setup| {
        let (mut a, mut b) = pair(setup.device());
        let source = a.memory(1);
        let sink = b.memory(0);
        a.expect(source.segment());
        inject(Incident::Stall(0));
        a.post(Op::Send, &[source.segment()]);
        a.post(Op::Write(sink.target()), &[source.segment()]);
        assert_eq!(a.poll(), None);
        inject(Incident::Resume(0));
        // Until it is polled, the provider does not know that the QP has failed.
        const ERROR_STATE: u8 = 6;
        until(|| (state().queue_pairs[0].attributes.state == ERROR_STATE).then_some(()));
        a.expect(source.segment());
        a.post(Op::Write(sink.target()), &[source.segment()]);
        assert_eq!(a.status(), Status::ReceiverNotReady);
        for _ in 0..4 {
            assert_eq!(a.status(), Status::Flushed);
        }
        assert_eq!((a.poll(), b.poll()), (None, None));
        assert!(sink.is_all(0));
    });
}

#[test]
fn a_key_is_checked_when_its_request_is_carried_out() {
    on_mlx5(|device| {
        let (mut a, mut b) = pair(device);
        let source = a.memory(1);
        let sink = b.memory(0);
        let (mut window, target, status) = b.bind(&sink);
        assert_eq!(status, Status::Success);
        inject(Incident::Stall(0));
        a.post(Op::Write(target), &[source.segment()]);
        window.deallocate().unwrap();
        inject(Incident::Resume(0));
        assert_eq!(a.status(), Status::RemoteAccess);
        assert!(sink.is_all(0));
    });
}

#[test]
fn a_window_needs_a_bindable_region_and_is_bound_once() {
    on_mlx5(|device| {
        let (_a, mut b) = pair(device);
        let plain = Memory::new(&b.spec.domain, 0, RegionOptions::default());
        assert_eq!(b.bind(&plain).2, Status::Bind);

        let (_a, mut b) = pair(device);
        let memory = b.memory(0);
        let (mut window, _, status) = b.bind(&memory);
        assert_eq!(status, Status::Success);
        b.bind_again(&mut *window, &memory);
        assert_eq!(b.status(), Status::Bind);

        let (_a, mut b) = pair(device);
        let memory = b.memory(0);
        b.post(Op::LocalInvalidate(memory.target().key), &[]);
        assert_eq!(b.status(), Status::Bind, "only a window can be invalidated");
    });
}

#[test]
fn an_unreliable_connection_drops_what_it_refuses_and_goes_on() {
    on_mlx5(|device| {
        let mut a = End::new(device, QpKind::Unreliable, 64);
        let mut b = End::new(device, QpKind::Unreliable, 64);
        a.connect(&mut b);
        let source = a.memory(1);
        let sink = b.memory(0);
        let wrong = Target { key: sink.target().key ^ 1, ..sink.target() };
        assert_eq!(a.run(Op::Write(wrong), source.segment()), Status::Success);
        assert_eq!(a.run(Op::Send, source.segment()), Status::Success);
        assert!(sink.is_all(0));
        assert_eq!(a.run(Op::Write(sink.target()), source.segment()), Status::Success);
        assert!(sink.is_all(1));
        assert_eq!(b.poll(), None);
    });
}

#[test]
fn an_overrun_is_a_fault_and_ends_the_connection() {
    on_mlx5(|device| {
        let mut a = End::new(device, QpKind::Reliable, 3);
        let mut b = End::reliable(device);
        a.connect(&mut b);
        let source = a.memory(1);
        let sink = b.memory(0);
        // The ring has one more slot than the CQ reports.
        for _ in 0..=state().completion_queues[0].entries {
            a.post(Op::Write(sink.target()), &[source.segment()]);
        }
        assert!(take_faults().is_empty());
        a.post(Op::Write(sink.target()), &[source.segment()]);
        assert_eq!(take_faults(), ["a CQ of 3 entries has been overrun"]);
        let cause = until(|| {
            a.engine.progress().unwrap();
            let Event::Closed { cause, .. } = a.engine.next_event()? else { return None };
            Some(cause)
        });
        assert!(cause.to_string().contains("overran"), "{cause}");
    });
}

#[test]
fn unmapping_registered_memory_is_a_fault() {
    on_mlx5(|device| {
        let (mut a, b) = pair(device);
        let source = a.memory(1);
        let sink = b.memory(0);
        // SAFETY: nothing reads the memory afterwards.
        unsafe {
            let none = rustix::mm::MprotectFlags::empty();
            rustix::mm::mprotect(sink.start.as_ptr().cast(), LEN, none).unwrap();
        }
        assert_eq!(a.run(Op::Write(sink.target()), source.segment()), Status::RemoteAccess);
        assert!(take_faults()[0].contains("while registered"));
    });
}

#[test]
fn a_short_message_lands_only_when_the_library_polls_its_completion() {
    on_mlx5(|device| {
        let (mut a, mut b) = pair(device);
        let source = a.memory(1);
        let sink = b.memory(0);
        b.expect(sink.segment());
        assert_eq!(a.run(Op::Send, Segment { len: 32, ..source.segment() }), Status::Success);
        assert!(sink.is_all(0));
        assert_eq!(b.status(), Status::Success);
        assert!(!sink.is_all(0));
    });
}

#[test]
fn a_fault_that_is_not_taken_fails_its_test() {
    let outcome = std::panic::catch_unwind(|| {
        on_mlx5(|device| {
            let mut a = End::new(device, QpKind::Reliable, 1);
            let mut b = End::reliable(device);
            a.connect(&mut b);
            let sink = b.memory(0);
            for _ in 0..3 {
                a.post(Op::Write(sink.target()), &[]);
            }
        })
    });
    if Release::System.missing().is_none() {
        let message = outcome.unwrap_err().downcast::<String>().unwrap();
        assert!(message.starts_with("faults on fake_mlx5_0"), "{message}");
    }
}
