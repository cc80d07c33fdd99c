//! The card works for a process that is stopped, and notices one that has ended.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    thread,
    time::Duration,
};

use pinwise_fake_cards::{Card, Release, Setup, on_machine, state};
use pinwise_verbs::*;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::end::{End, pair};

fn swap<const N: usize>(socket: &mut UnixStream, mut bytes: [u8; N]) -> [u8; N] {
    socket.write_all(&bytes).unwrap();
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

/// Connects to the end at the other side of `socket`, and returns where its memory is.
fn meet(socket: &mut UnixStream, end: &mut End, own: Target) -> Target {
    let address = swap(socket, end.address().to_bytes());
    end.aim(&Address::from_bytes(&address).unwrap());
    Target {
        address: u64::from_ne_bytes(swap(socket, own.address.to_ne_bytes())),
        key: u32::from_ne_bytes(swap(socket, own.key.to_ne_bytes())),
    }
}

#[test]
fn a_stopped_peer_is_written_to_and_a_dead_one_is_not() {
    on_machine(Setup::new(&[Card::Mlx5, Card::Mlx5], Release::System), |setup| {
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        // SAFETY: the only other thread waits for this one, and holds no lock.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            drop(ours);
            let mut end = End::reliable(&setup.adapters[1].name);
            let memory = end.memory(0);
            meet(&mut theirs, &mut end, memory.target());
            let _ = theirs.read(&mut [0]);
            std::process::exit(1);
        };
        drop(theirs);
        let mut end = End::reliable(setup.device());
        let source = end.memory(1);
        let sink = end.memory(0);
        let target = meet(&mut ours, &mut end, source.target());

        kill_process(child, Signal::STOP).unwrap();
        waitpid(Some(child), WaitOptions::UNTRACED).unwrap();
        let written = end.run(Op::Write(target), source.segment());
        let read = end.run(Op::Read(target), sink.segment());
        kill_process(child, Signal::KILL).unwrap();
        waitpid(Some(child), WaitOptions::empty()).unwrap();
        assert_eq!((written, read), (Status::Success, Status::Success));
        assert!(sink.is_all(1));
        assert_eq!(end.run(Op::Write(target), source.segment()), Status::RetriesExceeded);
    });
}

#[test]
fn an_idle_card_never_wakes() {
    on_machine(Setup::new(&[Card::Mlx5], Release::System), |setup| {
        let (mut a, b) = pair(setup.device());
        let source = a.memory(1);
        let sink = b.memory(0);
        // It leaves a failed QP, and no retry.
        assert_eq!(a.run(Op::Send, source.segment()), Status::ReceiverNotReady);
        assert!(sink.is_all(0));

        let before = state().wakeups;
        thread::sleep(Duration::from_millis(300));
        // Asking wakes it: as the first connection ends, the second starts, and for the question.
        assert!(state().wakeups - before <= 3);
    });
}
