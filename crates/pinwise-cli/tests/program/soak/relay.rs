//! The network between one client and the server.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex},
    thread,
};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    Clear,
    /// Nothing passes, and neither end is told.
    Silent,
    /// One of the first bytes of most pieces on their way to the server is changed.
    Garbling,
    Ended,
}

struct State {
    fault: Mutex<Fault>,
    changed: Condvar,
    sockets: Mutex<Vec<Arc<TcpStream>>>,
}

pub(super) struct Relay {
    pub(super) address: SocketAddr,
    state: Arc<State>,
}

impl State {
    fn carry(&self, from: &TcpStream, mut to: &TcpStream, may_garble: bool) {
        let mut bytes = vec![0; 64 << 10];
        loop {
            let len = (&*from).read(&mut bytes).unwrap_or(0);
            let fault = self.fault.lock().unwrap();
            let fault = *self.changed.wait_while(fault, |it| *it == Fault::Silent).unwrap();
            if len > 0 && may_garble && fault == Fault::Garbling && fastrand::u8(..4) > 0 {
                bytes[fastrand::usize(..len.min(128))] = fastrand::u8(..);
            }
            if len == 0 || to.write_all(&bytes[..len]).is_err() {
                break;
            }
        }
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    }
}

fn dial(source: IpAddr, server: SocketAddr) -> io::Result<TcpStream> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddr::new(source, 0))?;
    net::connect(&socket, &server)?;
    Ok(socket.into())
}

impl Relay {
    /// It keeps both ends' IP addresses, as RDS demands.
    pub(super) fn start(client: IpAddr, server: SocketAddr) -> Self {
        let listener = TcpListener::bind((server.ip(), 0)).unwrap();

        let state = Arc::new(State {
            fault: Fault::Clear.into(),
            changed: Condvar::new(),
            sockets: Mutex::default(),
        });
        let relay = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            let goes_on = |_: &TcpStream| *state.fault.lock().unwrap() != Fault::Ended;
            for near in listener.incoming().flatten().take_while(goes_on) {
                let Ok(far) = dial(client, server) else { return };
                let ends = [near, far].map(Arc::new);
                for end in &ends {
                    let _ = end.set_nodelay(true);
                }
                state.sockets.lock().unwrap().extend(ends.clone());
                for side in 0..2 {
                    let state = state.clone();
                    let ends = ends.clone();
                    thread::spawn(move || state.carry(&ends[side], &ends[1 - side], side == 0));
                }
            }
        });
        relay
    }

    pub(super) fn set(&self, fault: Fault) {
        *self.state.fault.lock().unwrap() = fault;
        self.state.changed.notify_all();
    }

    /// Ends the present connections.
    pub(super) fn cut(&self) {
        self.state
            .sockets
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|end| drop(end.shutdown(Shutdown::Both)));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.set(Fault::Ended);
        self.cut();
        // This wakes the listener's thread.
        let _ = TcpStream::connect(self.address);
    }
}
