//! The owner's memory, once its lease has ended.

use std::time::{Duration, Instant};

use pinwise::{Device, ErrorKind};
use pinwise_fake_cards::{Card, Release, on};
use pinwise_testing::{PATIENCE, device, until};
use pinwise_transfer::{Access, Lease};

use crate::{
    link::Trouble,
    peer::Peer,
    rig::{FILLS, Rig, SECRET, in_every_trouble, revocations, shuffled},
};

/// Leases the slot to the peer's writes, and disturbs the peer once they land.
fn interrupt_writes(rig: &mut Rig, trouble: Trouble, timeout: Duration) -> Lease {
    let lease = rig.region.lease(shuffled(rig.slot), Access::WRITE, timeout).unwrap();
    rig.peer.ask(&format!("write {}", lease.ticket()));
    rig.await_bytes(|| lease.has_ended());
    rig.disturb(trouble);
    lease
}

/// Guards the slot while the peer goes on, until that has learnt of the lease's end.
fn resume_writes(rig: &mut Rig) -> bool {
    let was_torn = rig.guard();
    rig.resume();
    assert_eq!(rig.peer.ask("outcome"), "Stale");
    was_torn
}

fn revoke_writes(device: &Device, wanted: usize) {
    in_every_trouble(device, wanted, |trouble| {
        move |rig: &mut Rig| {
            interrupt_writes(rig, trouble, Duration::MAX).revoke();
            resume_writes(rig)
        }
    });
}

fn expire_writes(device: &Device, wanted: usize) {
    in_every_trouble(device, wanted, |trouble| {
        let mut timeout = Duration::from_millis(if device.name() == "soft" { 20 } else { 300 });
        move |rig: &mut Rig| {
            let lease = interrupt_writes(rig, trouble, timeout);
            // On a slow machine the lease must last longer, for the trouble to come first.
            let was_in_time = !lease.has_ended();
            if !was_in_time {
                timeout *= 2;
            }
            assert_eq!(lease.completed(timeout + PATIENCE).unwrap_err().kind(), ErrorKind::Stale);
            resume_writes(rig) && was_in_time
        }
    });
}

fn revoke_reads(device: &Device, wanted: usize) {
    in_every_trouble(device, wanted, |trouble| {
        move |rig: &mut Rig| {
            rig.fill(FILLS[0]);
            let lease = rig.region.lease(shuffled(rig.slot), Access::READ, Duration::MAX).unwrap();
            rig.peer.ask(&format!("read {}", lease.ticket()));
            until("the peer to read", || rig.peer.ask("landed") != "nothing");
            rig.disturb(trouble);
            lease.revoke();
            rig.fill(SECRET);
            rig.resume();
            assert_eq!(rig.peer.ask("outcome"), "Stale");
            let landed = rig.peer.ask("landed");
            assert_ne!(landed, "secret", "a peer that was {trouble:?} has read late");
            landed == "torn"
        }
    });
}

#[test]
fn no_byte_lands_after_a_revocation() {
    revoke_writes(&device(), revocations(1000));
}

#[test]
fn no_byte_lands_after_an_expiry() {
    expire_writes(&device(), revocations(40));
}

#[test]
fn no_byte_is_read_after_a_revocation() {
    revoke_reads(&device(), revocations(40));
}

#[test]
fn no_byte_lands_after_a_revocation_on_mlx5() {
    on(Card::Mlx5, Release::System, |setup| {
        revoke_writes(&Device::open(setup.device()).unwrap(), revocations(200));
    });
}

#[test]
fn expiries_and_reads_are_fenced_on_mlx5() {
    on(Card::Mlx5, Release::System, |setup| {
        let device = Device::open(setup.device()).unwrap();
        expire_writes(&device, revocations(10));
        revoke_reads(&device, revocations(10));
        crate::reads::cancel_reads(&device, revocations(10));
    });
}

#[test]
#[ignore = "a benchmark, which bench/transfer runs"]
fn time_revoking_from_a_dead_peer() {
    let device = device();
    let mut rig = Rig::new(&device, Peer::child(&device));
    let mut times = Vec::new();
    rig.play(100, |rig| {
        let lease = interrupt_writes(rig, Trouble::Stopped, Duration::MAX);
        let start = Instant::now();
        lease.revoke();
        times.push(start.elapsed());
        resume_writes(rig)
    });
    times.sort();
    let count = times.len();
    println!(
        "revoking, {count} times: median {:.1?}, max {:.1?}",
        times[count / 2],
        times[count - 1]
    );
}
