//! The interleavings of a loop and those who notify it, with the wake word compiled over loom's types.

#[path = "../src/inbox/word.rs"]
mod word;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use loom::{
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU8},
    },
    thread,
};
use word::{Flag, WakeWord};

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

/// As the inboxes and the bell do it: a handler's flag, then the loop's list, then its word. The first
/// handler also has turns of its own, in which it may take its flag before its key is on the list.
#[test]
fn each_handler_of_a_loop_finds_what_was_left_for_it() {
    struct Inbox {
        flag: Flag,
        left: AtomicU8,
    }
    for keys in [[0, 0], [0, 1], [1, 1]] {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(2);
        builder.check(move || {
            let inboxes =
                [(); 2].map(|()| Inbox { flag: Flag::new(false), left: AtomicU8::new(0) });
            let shared = Arc::new((inboxes, Mutex::new(Vec::new()), WakeWord::new()));
            for key in keys {
                let shared = shared.clone();
                let sleeper = thread::current();
                thread::spawn(move || {
                    let (inboxes, notified, word) = &*shared;
                    inboxes[key].left.fetch_add(1, Relaxed);
                    if inboxes[key].flag.raise() {
                        notified.lock().unwrap().push(key);
                        if word.notify() {
                            sleeper.unpark();
                        }
                    }
                });
            }
            let (inboxes, notified, word) = &*shared;
            let mut found = [0; 2];
            loop {
                let mut active = vec![0];
                if word.take_notification() {
                    active.append(&mut notified.lock().unwrap());
                }
                for key in active.into_iter().filter(|&key| inboxes[key].flag.take()) {
                    found[key] = inboxes[key].left.load(Relaxed);
                }
                if found[0] + found[1] == 2 {
                    break;
                } else if word.fall_asleep() {
                    thread::park();
                    word.wake_up();
                } else {
                    thread::yield_now();
                }
            }
        });
    }
}
