//! A peer reaches only what a live key of the domain grants. Nothing moves when it is refused.

use crate::harness::*;

cases! {
    a_wrong_key_is_refused,
    a_range_out_of_bounds_is_refused,
    a_missing_right_is_refused,
    a_key_of_another_domain_is_refused,
    a_deregistered_key_is_refused,
    a_misaligned_atomic_is_refused: ATOMICS,
    a_refusal_ends_one_connection_only,
    nothing_runs_after_a_refusal,
}

const LEN: usize = 1024;

/// A kind of remote access, with the right that it needs.
type Operation = (Access, fn(Target) -> Op);

/// Each kind that the device has.
fn operations() -> Vec<Operation> {
    let mut all: Vec<Operation> = vec![(Access::READ, Op::Read), (Access::WRITE, Op::Write)];
    if has(Features::ATOMICS) {
        all.push((Access::ATOMIC, |target| Op::FetchAdd(target, 1)));
    }
    all
}

fn every_right() -> Access {
    operations().into_iter().map(|(right, _)| right).fold(Access::empty(), Access::union)
}

/// Tries each operation on a fresh connection, at what `prepare` makes from the right it needs.
#[track_caller]
fn each_is_refused(prepare: impl Fn(&Rig, Access) -> (Memory, Target)) {
    for (right, op) in operations() {
        let mut rig = Rig::connected();
        let (remote, target) = prepare(&rig, right);
        let before = remote.bytes();
        let local = rig[A].local(&[0xaa; 8]);
        rig.refused(Work::new(op(target), local.all()));
        assert_bytes(&remote.bytes(), &before);
        assert_bytes(&local.bytes(), &[0xaa; 8]);
    }
}

fn region(end: &End, access: Access) -> (Memory, Target) {
    let memory = end.exposed(&pattern(1, LEN), access);
    let target = memory.target(0);
    (memory, target)
}

fn a_wrong_key_is_refused() {
    for flipped in [0x55, 0x0055_0000] {
        each_is_refused(|rig, _| {
            let (memory, target) = region(&rig[B], every_right());
            (memory, Target { key: target.key ^ flipped, ..target })
        });
    }
}

fn a_range_out_of_bounds_is_refused() {
    // The region's length is not a multiple of 8, so the second access starts inside it.
    for offset in [-8, 1016, 1024, 1 << 32] {
        each_is_refused(|rig, _| {
            let memory = rig[B].exposed(&pattern(1, 1023), every_right());
            let Target { address, key } = memory.target(0);
            (memory, Target { address: address.wrapping_add_signed(offset), key })
        });
    }
}

fn a_missing_right_is_refused() {
    each_is_refused(|rig, right| region(&rig[B], every_right() - right));
    each_is_refused(|rig, _| region(&rig[B], Access::empty()));
}

fn a_key_of_another_domain_is_refused() {
    each_is_refused(|rig, _| region(&rig[A], every_right()));
}

fn a_deregistered_key_is_refused() {
    for (_, op) in operations() {
        let mut rig = Rig::connected();
        let (remote, target) = region(&rig[B], every_right());
        let local = rig[A].local(&[0; 8]);
        // A provider that remembers the last key must forget it.
        rig.run(A, Work::new(op(target), local.all()));
        rig.settle(A);
        remote.deregister().unwrap();
        remote.deregister().unwrap();
        remote.write(0, &[0x55; LEN]);
        local.write(0, &[0xaa; 8]);
        rig.refused(Work::new(op(target), local.all()));
        assert_bytes(&remote.bytes(), &[0x55; LEN]);
        assert_bytes(&local.bytes(), &[0xaa; 8]);
    }
}

fn a_misaligned_atomic_is_refused() {
    let mut rig = Rig::connected();
    let remote = rig[B].exposed(&[0; 16], Access::ATOMIC);
    let local = rig[A].local(&[0; 8]);
    // Either end may be the one that notices.
    if rig[A].try_post_all([Work::new(Op::FetchAdd(remote.target(4), 1), local.all())]).is_ok() {
        assert_ne!(rig.next_sent(A).status, Status::Success);
        rig.closed(A);
    }
    assert_bytes(&remote.bytes(), &[0; 16]);
}

fn a_refusal_ends_one_connection_only() {
    let mut rig = Rig::connected();
    let bystanders = (rig[A].next_qp(), rig[B].next_qp());
    rig.connect();
    let (_remote, target) = region(&rig[B], Access::WRITE);
    let local = rig[A].local(&[0; 8]);
    rig.refused(Work::new(Op::Read(target), local.all()));
    rig[A].qp = bystanders.0;
    rig[B].qp = bystanders.1;
    rig.exchange();
}

fn nothing_runs_after_a_refusal() {
    let mut rig = Rig::connected();
    let closed = rig[B].exposed(&[0; 8], Access::empty());
    let open = rig[B].exposed(&[0; 8], Access::WRITE);
    let source = rig[A].local(&[1; 8]);
    rig[A].post_all([&closed, &open].map(|to| Work::new(Op::Write(to.target(0)), source.all())));
    rig.closed(A);
    rig.closed(B);
    assert_bytes(&[closed.bytes(), open.bytes()].concat(), &[0; 16]);
}
