//! An `shm` engine against a peer that spoils its handshake, or scribbles on its ring.

#![no_main]

use std::{
    fs::{self, File},
    io::IoSlice,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::FileExt, net::UnixStream},
    },
    time::Duration,
};

use pinwise::{Budget, Connection, ConnectionConfig, Device, Event, Worker};
use pinwise_fuzz::{Input, assert_printable, eventually, loopback};
use pinwise_testing::shm::{self, FILE_BYTES};
use rustix::{
    fs::SealFlags,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
};

const REQUEST: &[u8] = b"MPA ID Req Frame\x10\x02\0\x04\0\x10\0\x10";
const MOST_DESCRIPTORS: usize = 3;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pinwise_iwarp::fuzzing::shm_name(bytes);
    match bytes.split_first() {
        Some((choice, rest)) if choice % 4 == 0 => handshakes(&mut Input::new(rest)),
        Some((_, rest)) => _ = shm::scribble(rest, false),
        None => {}
    }
});

/// The descriptors that a handshake can bring or make.
fn open_descriptors() -> usize {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let names = targets.flat_map(|entry| entry.path().read_link());
    let is_counted = |name: &str| name.starts_with("socket:") || name.starts_with("/memfd:");
    names.filter(|name| is_counted(&name.to_string_lossy())).count()
}

/// A ring's file, or something else in its place.
fn descriptor(input: &mut Input) -> OwnedFd {
    if !input.misbehaves() {
        return shm::ring().into();
    }
    let all = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    match input.byte() % 5 {
        0 => shm::memfd(input.or(FILE_BYTES) % (1 << 40), all).into(),
        1 => {
            shm::memfd(FILE_BYTES, SealFlags::from_bits_truncate((input.byte() % 16).into())).into()
        }
        2 => UnixStream::pair().unwrap().0.into(),
        3 => File::open("/dev/null").unwrap().into(),
        _ => {
            let file = shm::ring();
            file.write_all_at(&input.bytes(), input.byte().into()).unwrap();
            file.into()
        }
    }
}

fn send(socket: &UnixStream, bytes: &[u8], count: usize, input: &mut Input) {
    let owned = Vec::from_iter((0..count).map(|_| descriptor(input)));
    let borrowed = Vec::from_iter(owned.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if count > 0 {
        control.push(SendAncillaryMessage::ScmRights(&borrowed));
    }
    // The listener may have closed.
    let _ = sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
}

/// Accepts whoever has asked.
fn serve(worker: &mut Worker, accepted: &mut Vec<Connection>) {
    while let Some(event) = worker.wait(Duration::ZERO).unwrap() {
        match event {
            Event::Incoming(caller) => {
                let connection = worker.create(&ConnectionConfig::new()).unwrap();
                match worker.accept(caller, &connection, b"") {
                    Ok(()) => accepted.push(connection),
                    Err(error) => assert_printable(&format!("{error:#}")),
                }
            }
            Event::Closed(_, cause) => assert_printable(&format!("{cause:#}")),
            _ => {}
        }
    }
}

/// Each request comes in two pieces, either of which may bring descriptors. An honest one is always
/// accepted, and no descriptor or memory is kept afterwards.
fn handshakes(input: &mut Input) {
    let at_first = open_descriptors();
    let budget = Budget::new(16 << 20);
    {
        let device = Device::open("shm").unwrap().charged_to(&budget.owner("target"));
        let mut worker = Worker::new(&device).unwrap();
        let listener = worker.listen(loopback()).unwrap();
        let mut accepted = Vec::new();
        let mut sockets = Vec::new();
        for _ in 0..4 {
            let faults = input.faults;
            let before = accepted.len();
            let socket = shm::connect(listener.local_addr());
            let mut request = REQUEST.to_vec();
            input.damage(&mut request);
            let cut = request.len() - usize::from(input.byte()) % request.len().max(1);
            let (first, second) = request.split_at(cut);
            for (piece, count) in [(first, 1), (second, 0)] {
                send(&socket, piece, input.or(count) as usize % (MOST_DESCRIPTORS + 1), input);
                serve(&mut worker, &mut accepted);
            }
            if input.faults == faults {
                eventually("an honest peer to be accepted", || {
                    serve(&mut worker, &mut accepted);
                    accepted.len() > before
                });
            }
            if input.flag() {
                sockets.push(socket);
            }
        }
    }
    eventually("the budget to be given back", || budget.ledger().total.charged == 0);
    eventually("the descriptors to be closed", || open_descriptors() <= at_first);
}
