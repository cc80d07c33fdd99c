//! A TCP relay on loopback, which holds bytes back or cuts its connections.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex},
    thread,
};

/// Towards the owner, and from it.
pub(crate) const OUT: usize = 0;
pub(crate) const BACK: usize = 1;

#[derive(Default)]
struct State {
    target: Option<SocketAddr>,
    /// The bytes that may still pass each way, if that is limited.
    allowance: [Option<usize>; 2],
    /// Whether bytes wait that way.
    is_holding: [bool; 2],
    sockets: Vec<TcpStream>,
    /// Directions of connections that are still being relayed.
    running: usize,
    is_dropped: bool,
}

type Shared = Arc<(Mutex<State>, Condvar)>;

pub(crate) struct Relay {
    address: SocketAddr,
    shared: Shared,
}

impl Relay {
    pub(crate) fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { address: listener.local_addr().unwrap(), shared: Shared::default() };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut state = shared.0.lock().unwrap();
                if state.is_dropped {
                    return;
                }
                let Ok(far) = TcpStream::connect(state.target.unwrap()) else { continue };
                for (way, from, to) in [(OUT, &near, &far), (BACK, &far, &near)] {
                    to.set_nodelay(true).unwrap();
                    state.sockets.push(to.try_clone().unwrap());
                    state.running += 1;
                    let ends = [from, to].map(|end| end.try_clone().unwrap());
                    let shared = shared.clone();
                    thread::spawn(move || pass(&shared, way, ends));
                }
            }
        });
        relay
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.0.lock().unwrap());
        self.shared.1.notify_all();
    }

    pub(crate) fn lead_to(&self, target: SocketAddr) {
        self.change(|state| state.target = Some(target));
    }

    /// Lets `bytes` more pass one way, and then holds the rest, with the connection's end.
    pub(crate) fn hold_after(&self, way: usize, bytes: usize) {
        self.change(|state| state.allowance[way] = Some(bytes));
    }

    pub(crate) fn is_holding(&self, way: usize) -> bool {
        self.shared.0.lock().unwrap().is_holding[way]
    }

    pub(crate) fn wait_until_holding(&self, way: usize) {
        pinwise_testing::until("held bytes", || self.is_holding(way));
    }

    pub(crate) fn resume(&self) {
        self.change(|state| {
            state.allowance = [None; 2];
            state.is_holding = [false; 2];
        });
    }

    /// Resumes, and waits until all that was held has been offered and every connection has ended.
    pub(crate) fn drain(&self) {
        self.resume();
        pinwise_testing::until("the connections' ends", || {
            self.shared.0.lock().unwrap().running == 0
        });
    }

    /// Ends the present connections, and loses what is held.
    pub(crate) fn cut(&self) {
        self.change(|state| state.sockets.drain(..).for_each(|it| _ = it.shutdown(Shutdown::Both)));
        self.resume();
    }
}

fn pass(shared: &Shared, way: usize, [mut from, mut to]: [TcpStream; 2]) {
    let mut buffer = vec![0; 64 << 10];
    let admit = |wanted: usize| {
        let mut state = shared.0.lock().unwrap();
        while state.allowance[way] == Some(0) {
            state.is_holding[way] = true;
            state = shared.1.wait(state).unwrap();
        }
        let admitted = state.allowance[way].map_or(wanted, |left| left.min(wanted));
        state.allowance[way] = state.allowance[way].map(|left| left - admitted);
        admitted
    };
    'relaying: while let Ok(len @ 1..) = from.read(&mut buffer) {
        let mut rest = &buffer[..len];
        while !rest.is_empty() {
            let admitted = rest.split_off(..admit(rest.len())).unwrap();
            if to.write_all(admitted).is_err() {
                break 'relaying;
            }
        }
    }
    admit(0);
    let _ = to.shutdown(Shutdown::Write);
    shared.0.lock().unwrap().running -= 1;
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.change(|state| state.is_dropped = true);
        self.cut();
        let _ = TcpStream::connect(self.address);
    }
}
