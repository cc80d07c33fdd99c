//! The interleavings of a loop and those who notify it, with the wake word compiled over loom's types.

#[path = "../src/inbox/word.rs"]
mod word;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use loom::{sync::atomic::AtomicU8, thread};
use word::WakeWord;

/// A lost notification leaves the loop asleep for good, which loom reports as a deadlock. What is left is
/// written and read relaxed, so only the word orders it.
#[test]
fn the_loop_finds_whatever_was_left_before_a_notification() {
    for (notifiers, notifications) in [(1, 2), (2, 1)] {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(3);
        builder.check(move || {
            let word = Arc::new(WakeWord::new());
            let left: Vec<_> = (0..notifiers).map(|_| Arc::new(AtomicU8::new(0))).collect();
            for left in &left {
                let word = word.clone();
                let left = left.clone();
                let sleeper = thread::current();
                thread::spawn(move || {
                    for count in 1..=notifications {
                        left.store(count, Relaxed);
                        if word.notify() {
                            // As a descriptor does, it stays readable until the loop looks.
                            sleeper.unpark();
                        }
                    }
                });
            }
            while !(word.take_notification()
                && left.iter().all(|left| left.load(Relaxed) == notifications))
            {
                if word.fall_asleep() {
                    thread::park();
                    word.wake_up();
                } else {
                    thread::yield_now();
                }
            }
        });
    }
}
