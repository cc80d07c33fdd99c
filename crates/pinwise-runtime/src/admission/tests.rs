//! Admission in virtual time, beside peers that are idle, stopped and greedy.

use std::{
    iter,
    sync::atomic::{AtomicBool, Ordering},
    task::Wake,
};

use super::*;

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// With a limit of 1000.
fn admission() -> Admission {
    Admission::new(AdmissionConfig::new(3000, 0).small(10))
}

fn join(admission: &Admission) -> Share {
    admission.admit(Waker::noop().clone()).unwrap()
}

fn fill(admission: &Admission) -> Vec<Share> {
    iter::from_fn(|| admission.admit(Waker::noop().clone()).ok()).collect()
}

#[test]
fn idle_connections_leave_room_for_work_in_both_limits() {
    let admission = Admission::new(AdmissionConfig::new(3000, 100));
    let mut idle = fill(&admission);
    assert_eq!((idle.len(), admission.limit()), (15, 500));
    idle.pop();
    assert_eq!(fill(&admission).len(), 1);

    let roomy = AdmissionConfig::new(1 << 30, 100);
    assert_eq!(fill(&Admission::new(roomy.locked(3000, 20))).len(), 75);
    assert_eq!(fill(&Admission::new(roomy.locked(3000, 100).largest(2200))).len(), 8);
}

#[test]
fn a_greedy_connection_gets_a_quarter_and_work_alone_always_starts() {
    let now = Instant::now();
    let admission = admission();
    let mut greedy = join(&admission);
    assert_eq!(greedy.take(now, 5000), Take::Granted);
    greedy.give_back(5000);
    while greedy.take(now, 50) == Take::Granted {}
    assert_eq!(greedy.held(), 250);
    assert_eq!(greedy.take(now, 10), Take::Granted);
    assert_eq!(join(&admission).take(now, 1251), Take::Wait);
    assert_eq!(join(&admission).take(now, 1250), Take::Granted);
    drop(greedy);
    assert_eq!((admission.held(), admission.connections()), (0, 0));
}

#[test]
fn freed_memory_goes_to_the_connection_that_has_none_and_wakes_its_worker() {
    let now = Instant::now();
    let admission = admission();
    let mut greedy: Vec<_> = (0..4).map(|_| join(&admission)).collect();
    for share in &mut greedy {
        while share.take(now, 50) == Take::Granted {}
    }
    let woken = Arc::new(Flag::default());
    let mut newcomer = admission.admit(woken.clone().into()).unwrap();
    assert_eq!(newcomer.take(now, 600), Take::Wait);

    greedy[0].give_back(50);
    assert_eq!(greedy[0].take(now, 50), Take::Wait);
    assert!(!woken.0.load(Ordering::Relaxed));
    greedy[1].give_back(50);
    assert!(woken.0.load(Ordering::Relaxed));
    assert_eq!(join(&admission).take(now, 100), Take::Wait);
    assert_eq!(newcomer.take(now, 600), Take::Granted);
}

#[test]
fn a_hundred_stopped_connections_cost_one_timeout() {
    let start = Instant::now();
    let admission = admission();
    let mut stopped: Vec<_> = (0..100).map(|_| join(&admission)).collect();
    for share in &mut stopped {
        let _ = share.take(start, 500);
    }
    let mut healthy = join(&admission);
    let mut now = start;
    loop {
        stopped.retain_mut(|share| share.check_progress(now, share.held() > 0).is_ok());
        for share in stopped.iter_mut().filter(|share| share.held() == 0) {
            assert_ne!(share.take(now, 500), Take::Granted);
        }
        let mut answer = healthy.take(now, 500);
        if answer == Take::Probe {
            healthy.note_progress();
            answer = healthy.take(now, 500);
        }
        if answer == Take::Granted {
            break;
        }
        now += admission.sweep_period();
    }
    assert_eq!((now - start, stopped.len()), (Duration::from_secs(3), 97));

    // Those that hold nothing have the whole timeout in which to come back.
    stopped[0].note_progress();
    assert_eq!(stopped[0].take(now, 500), Take::Granted);
    let later = start + Duration::from_secs(31);
    assert!(stopped[1..].iter_mut().all(|share| share.check_progress(later, false).is_err()));
}

#[test]
fn a_slow_peer_keeps_its_connection_while_nobody_waits() {
    let start = Instant::now();
    let admission = admission();
    let mut slow = join(&admission);
    assert_eq!(slow.take(start, 500), Take::Granted);
    slow.check_progress(start, true).unwrap();
    let later = start + Duration::from_secs(29);
    slow.check_progress(later, true).unwrap();
    admission.note_shortage(later);
    assert_eq!(slow.check_progress(later, true).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_stalled_connection_that_never_asks_again_does_not_block_the_line() {
    let start = Instant::now();
    let admission = admission();
    let [mut holder, mut stalled, mut behind] = [(); 3].map(|()| join(&admission));
    assert_eq!(holder.take(start, 1500), Take::Granted);
    assert_eq!([stalled.take(start, 1000), behind.take(start, 1000)], [Take::Wait; 2]);
    holder.give_back(1500);
    assert_eq!(behind.take(start, 1000), Take::Wait);

    let later = start + admission.sweep_period();
    stalled.check_progress(start, true).unwrap();
    stalled.check_progress(later, true).unwrap();
    behind.note_progress();
    assert_eq!(behind.take(later, 1000), Take::Granted);
}
