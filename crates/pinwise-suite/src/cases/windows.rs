//! Memory windows, and their invalidation from either end.

use std::ops::Range;

use crate::harness::*;

cases! {
    type_1_works_across_the_domain: WINDOWS_TYPE_1,
    type_1_is_revoked_by_binding_again: WINDOWS_TYPE_1,
    type_1_cannot_be_invalidated: WINDOWS_TYPE_1 | SEND_INVALIDATE,
    type_2_works_on_its_own_connection_only: WINDOWS_TYPE_2,
    type_2_is_revoked_locally: WINDOWS_TYPE_2,
    type_2_is_revoked_by_the_peer: WINDOWS_TYPE_2 | SEND_INVALIDATE,
    type_2_is_lent_again_and_again: WINDOWS_TYPE_2 | SEND_INVALIDATE,
    a_window_grants_its_own_rights_only: WINDOWS_TYPE_2,
    a_window_grants_its_own_range_only: WINDOWS_TYPE_2,
    a_bound_window_keeps_its_region_or_loses_it: WINDOWS_TYPE_2,
}

const LENT: Range<usize> = 5000..9000;
const READ_WRITE: Access = Access::READ.union(Access::WRITE);

/// A window of B on a region that grants nothing by its own key.
struct Loan {
    /// First, because a card may refuse to destroy a queue pair that has a window bound.
    window: Box<dyn Window>,
    rig: Rig,
    memory: Memory,
}

impl Loan {
    fn new(kind: WindowKind) -> Self {
        let rig = Rig::connected();
        let options = RegionOptions { bindable: true, ..RegionOptions::default() };
        let memory = rig[B].register(&[0; 16 * KIB], options);
        let window = rig[B].spec.domain.create_window(kind).unwrap();
        assert_eq!(window.kind(), kind);
        Self { rig, window, memory }
    }

    #[track_caller]
    fn bind(&mut self, range: Range<usize>, access: Access) -> Target {
        let (id, target) = self.rig[B].bind(&mut *self.window, &self.memory, range, access);
        self.rig.sent(B, id);
        target
    }

    /// Binds the window to `LENT`, and shows that it works.
    #[track_caller]
    fn lend(&mut self) -> Target {
        let target = self.bind(LENT, READ_WRITE);
        self.assert_open(target);
        target
    }

    #[track_caller]
    fn assert_open(&mut self, target: Target) {
        self.rig.write_and_read_back_at(A, target, LENT.len());
        let mut expected = vec![0; 16 * KIB];
        expected[LENT].copy_from_slice(&pattern(0, LENT.len()));
        assert_bytes(&self.memory.bytes(), &expected);
        self.memory.write(0, &[0; 16 * KIB]);
    }

    #[track_caller]
    fn assert_shut(&mut self, target: Target) {
        let source = self.rig[A].local(&[1; 8]);
        self.rig.refused(Work::new(Op::Write(target), source.all()));
        assert_bytes(&self.memory.bytes(), &[0; 16 * KIB]);
    }

    fn connect_again(&mut self) {
        self.rig[A].next_qp();
        self.rig[B].next_qp();
        self.rig.connect();
    }
}

fn type_1_works_across_the_domain() {
    let mut loan = Loan::new(WindowKind::Type1);
    let target = loan.lend();
    loan.connect_again();
    loan.assert_open(target);
}

fn type_1_is_revoked_by_binding_again() {
    for next in [LENT, 0..0] {
        let mut loan = Loan::new(WindowKind::Type1);
        let former = loan.lend();
        let target = loan.bind(next.clone(), READ_WRITE);
        if !next.is_empty() {
            loan.assert_open(target);
        }
        loan.assert_shut(former);
    }
}

fn type_1_cannot_be_invalidated() {
    let mut loan = Loan::new(WindowKind::Type1);
    let target = loan.lend();
    let rig = &mut loan.rig;
    rig[B].expect(vec![]);
    rig[A].post(Work::new(Op::SendInvalidate(target.key), vec![]));
    rig.closed(B);
    rig.closed(A);
    assert!(rig[B].received.drain(..).all(|completion| completion.status != Status::Success));
    rig[A].sent.clear();
    loan.connect_again();
    loan.assert_open(target);
}

fn type_2_works_on_its_own_connection_only() {
    let mut loan = Loan::new(WindowKind::Type2);
    let target = loan.lend();
    let own_a = loan.rig[A].qp;
    let own_b = loan.rig[B].qp;
    loan.connect_again();
    loan.assert_shut(target);
    loan.rig[A].qp = own_a;
    loan.rig[B].qp = own_b;
    loan.assert_open(target);
}

fn type_2_is_revoked_locally() {
    let mut loan = Loan::new(WindowKind::Type2);
    let former = loan.lend();
    loan.rig.run(B, Work::new(Op::LocalInvalidate(former.key), vec![]));
    let target = loan.lend();
    assert_ne!(target.key, former.key);
    loan.rig.run(B, Work::new(Op::LocalInvalidate(target.key), vec![]));
    loan.assert_shut(target);
}

/// A sends a message that invalidates B's key.
#[track_caller]
fn give_back(rig: &mut Rig, key: u32, len: usize) {
    let source = rig[A].local(&pattern(1, len + 1));
    let sink = rig[B].local(&vec![0; len + 1]);
    let receive = rig[B].expect(sink.all());
    rig.run(A, Work::new(Op::SendInvalidate(key), source.span(0..len)));
    let completion = rig.received(B, receive);
    assert_eq!((completion.len as usize, completion.extra), (len, Extra::Invalidated(key)));
    assert_bytes(&sink.read(0..len), &pattern(1, len));
}

fn type_2_is_revoked_by_the_peer() {
    for len in [0, 100, 150_000] {
        let mut loan = Loan::new(WindowKind::Type2);
        let target = loan.lend();
        give_back(&mut loan.rig, target.key, len);
        loan.assert_shut(target);
    }
}

/// The key is sent right behind its binding, and more often than its low byte has values.
fn type_2_is_lent_again_and_again() {
    let Loan { mut rig, mut window, memory } = Loan::new(WindowKind::Type2);
    let letter = rig[B].local(&[0; 4]);
    let inbox = rig[A].local(&[0; 4]);
    for round in 0..300 {
        let receives = [rig[A].expect(inbox.all()), rig[B].expect(vec![])];
        let (bind, target) =
            rig[B].bind(&mut *window, &memory, 4 * round..4 * round + 4, READ_WRITE);
        letter.write(0, &target.key.to_ne_bytes());
        rig[B].post(Work::send(letter.all()).unsignalled());
        rig.received(A, receives[A]);
        rig[A].post(Work::new(Op::Write(target), inbox.all()).unsignalled());
        rig.run(A, Work::new(Op::SendInvalidate(target.key), vec![]));
        rig.received(B, receives[B]);
        rig.sent(B, bind);
        assert_bytes(&memory.read(4 * round..4 * round + 4), &target.key.to_ne_bytes());
    }
}

fn a_window_grants_its_own_rights_only() {
    let mut loan = Loan::new(WindowKind::Type2);
    let target = loan.bind(LENT, Access::READ);
    loan.assert_shut(target);

    let mut loan = Loan::new(WindowKind::Type2);
    let target = loan.bind(LENT, Access::WRITE);
    let sink = loan.rig[A].local(&[1; 8]);
    loan.rig.refused(Work::new(Op::Read(target), sink.all()));
    assert_bytes(&sink.bytes(), &[1; 8]);

    let mut loan = Loan::new(WindowKind::Type2);
    loan.lend();
    loan.assert_shut(loan.memory.target(LENT.start));
}

fn a_window_grants_its_own_range_only() {
    for offset in [LENT.start - 1, LENT.end - 7] {
        let mut loan = Loan::new(WindowKind::Type2);
        let key = loan.lend().key;
        loan.assert_shut(Target { key, ..loan.memory.target(offset) });
    }
}

fn a_bound_window_keeps_its_region_or_loses_it() {
    let mut loan = Loan::new(WindowKind::Type2);
    let target = loan.lend();
    if loan.memory.deregister().is_ok() {
        return loan.assert_shut(target);
    }
    loan.assert_open(target);
    loan.window.deallocate().unwrap();
    loan.window.deallocate().unwrap();
    loan.assert_shut(target);
    loan.memory.deregister().unwrap();
}
