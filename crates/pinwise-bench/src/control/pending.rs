//! A TCP listener that reads its clients' first bytes side by side.
//!
//! Anyone may connect, so the number of waiting clients, their bytes and their time are all
//! bounded. No socket here blocks.

use std::{
    collections::VecDeque,
    io::{self, Read},
    net::{SocketAddr, TcpListener, TcpStream},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags};

use super::{
    connection::canonical,
    wait::{lost, sleep_on},
};

/// The clients that may wait, by default. A further one ends the oldest.
const MOST_WAITING: usize = 16;

/// A listener that hands over each client once its greeting is whole. A client that is silent or
/// stalls holds up no other.
#[derive(Debug)]
pub struct PendingClients {
    listeners: Vec<TcpListener>,
    most_waiting: usize,
    greeting_timeout: Duration,
    bytes_missing: fn(&[u8]) -> usize,
    waiting: VecDeque<PendingClient>,
}

/// A connection that does not block, and all that was read from it.
#[derive(Debug)]
pub struct Greeted {
    /// The connection.
    pub stream: TcpStream,
    /// Its first bytes.
    pub greeting: Vec<u8>,
}

#[derive(Debug)]
struct PendingClient {
    peer: SocketAddr,
    deadline: Instant,
    so_far: Greeted,
    bytes_missing: fn(&[u8]) -> usize,
}

impl Greeted {
    /// Reads what has come of the greeting, and says whether that is all.
    fn read(&mut self, bytes_missing: fn(&[u8]) -> usize) -> Result<bool> {
        while let wanted @ 1.. = bytes_missing(&self.greeting) {
            match (&self.stream).take(wanted as u64).read_to_end(&mut self.greeting) {
                Ok(len) if len < wanted => {
                    return Err(Error::new(ErrorKind::Disconnected, "it hung up"));
                }
                Ok(_) => {}
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(cause) => return Err(lost(cause)),
            }
        }
        Ok(true)
    }
}

impl PendingClients {
    /// Each client has `greeting_timeout` to send its greeting.
    ///
    /// `bytes_missing` is given the start of a greeting, and returns how many more bytes must come at
    /// least. It must return 0 at some length, which bounds what is read.
    pub fn new(
        listener: TcpListener,
        greeting_timeout: Duration,
        bytes_missing: fn(&[u8]) -> usize,
    ) -> io::Result<Self> {
        Self::on_all(vec![listener], MOST_WAITING, greeting_timeout, bytes_missing)
    }

    pub(crate) fn on_all(
        listeners: Vec<TcpListener>,
        most_waiting: usize,
        greeting_timeout: Duration,
        bytes_missing: fn(&[u8]) -> usize,
    ) -> io::Result<Self> {
        for listener in &listeners {
            listener.set_nonblocking(true)?;
        }
        let waiting = VecDeque::new();
        Ok(Self { listeners, most_waiting, greeting_timeout, bytes_missing, waiting })
    }

    /// In the order in which they were given, until the first poll.
    pub(crate) fn addresses(&self) -> Result<Vec<SocketAddr>> {
        let addresses = self.listeners.iter().map(TcpListener::local_addr);
        let addresses = addresses.collect::<io::Result<_>>();
        addresses.map_err(|cause| Error::os("cannot name the listener", cause))
    }

    /// Takes a client back until `bytes_missing` is content with its greeting, for a new timeout.
    pub(crate) fn wait_for_more(
        &mut self,
        peer: SocketAddr,
        so_far: Greeted,
        bytes_missing: fn(&[u8]) -> usize,
    ) {
        let deadline = Instant::now() + self.greeting_timeout;
        self.waiting.push_back(PendingClient { peer, deadline, so_far, bytes_missing });
    }

    /// Waits for at most `timeout`. It may then return a client's address, with its greeting or the
    /// reason why it was dropped.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<(SocketAddr, Result<Greeted>)>> {
        self.poll_admitted(timeout, |_, _| true)
    }

    /// As [`poll`](Self::poll), but closes a new connection at once unless it `is_admitted`.
    pub(crate) fn poll_admitted(
        &mut self,
        timeout: Duration,
        is_admitted: impl FnOnce(&TcpStream, SocketAddr) -> bool,
    ) -> Result<Option<(SocketAddr, Result<Greeted>)>> {
        let now = Instant::now();
        let crowded = self.waiting.len() > self.most_waiting;
        if let Some(oldest) = self.waiting.pop_front_if(|it| crowded || it.deadline <= now) {
            let why = match oldest.so_far.greeting.len() {
                0 => "it sent nothing".into(),
                len => format!("it stalled after {len} bytes"),
            };
            let limit = if crowded { "max_handshakes" } else { "handshake_timeout" };
            let error = Error::new(ErrorKind::TimedOut, why).with_limit(limit);
            return Ok(Some((oldest.peer, Err(error))));
        }
        let streams = self.waiting.iter().map(|it| PollFd::new(&it.so_far.stream, PollFlags::IN));
        let listeners = self.listeners.iter().map(|it| PollFd::new(it, PollFlags::IN));
        let mut waits = Vec::from_iter(streams.chain(listeners));
        sleep_on(
            &mut waits,
            self.waiting.front().map_or(timeout, |it| timeout.min(it.deadline - now)),
        )?;
        let Some(first) = waits.iter().position(|it| !it.revents().is_empty()) else {
            return Ok(None);
        };
        // The listeners follow the clients in `waits`.
        if let Some(listener) = first.checked_sub(self.waiting.len()) {
            return self.accept(listener, is_admitted).map(|()| None);
        }
        let client = &mut self.waiting[first];
        Ok(match client.so_far.read(client.bytes_missing) {
            Ok(false) => None,
            end => self.waiting.remove(first).map(|it| (it.peer, end.map(|_| it.so_far))),
        })
    }

    fn accept(
        &mut self,
        listener: usize,
        is_admitted: impl FnOnce(&TcpStream, SocketAddr) -> bool,
    ) -> Result<()> {
        use io::ErrorKind::{ConnectionAborted, WouldBlock};
        let accepted = self.listeners[listener].accept();
        // A busy listener goes to the back, so that it cannot starve another.
        self.listeners.rotate_left(listener + 1);
        match accepted.and_then(|it| it.0.set_nonblocking(true).map(|()| it)) {
            Ok((stream, peer)) => {
                let peer = canonical(peer);
                if is_admitted(&stream, peer) {
                    let so_far = Greeted { stream, greeting: Vec::new() };
                    self.wait_for_more(peer, so_far, self.bytes_missing);
                }
            }
            Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionAborted) => {}
            Err(cause) => return Err(Error::os("cannot accept a client", cause)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn pending(greeting_timeout: Duration) -> PendingClients {
        PendingClients::new(TcpListener::bind("127.0.0.1:0").unwrap(), greeting_timeout, |it| {
            4 - it.len()
        })
        .unwrap()
    }

    fn call(pending: &PendingClients, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(pending.addresses().unwrap()[0]).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    /// The greeting or the error of the next client to leave, which must be `client`.
    fn next(pending: &mut PendingClients, client: &TcpStream) -> String {
        let mut polls = std::iter::repeat_with(|| pending.poll(Duration::MAX).unwrap()).flatten();
        let (peer, outcome) = polls.next().unwrap();
        assert_eq!(peer, client.local_addr().unwrap());
        outcome.map_or_else(|why| why.to_string(), |it| String::from_utf8(it.greeting).unwrap())
    }

    #[test]
    fn a_client_that_stalls_holds_up_no_other_and_may_go_on() {
        let mut pending = pending(Duration::from_secs(1000));
        let _silent = call(&pending, b"");
        let mut slow = call(&pending, b"sl");
        let quick = call(&pending, b"fast, and more");
        assert_eq!(next(&mut pending, &quick), "fast");
        slow.write_all(b"ow").unwrap();
        assert_eq!(next(&mut pending, &slow), "slow");
        let gone = call(&pending, b"go");
        gone.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(next(&mut pending, &gone), "it hung up");
    }

    #[test]
    fn clients_are_limited_in_number_and_time() {
        let mut crowded = pending(Duration::from_secs(1000));
        let clients = [(); MOST_WAITING + 1].map(|()| call(&crowded, b""));
        assert_eq!(next(&mut crowded, &clients[0]), "it sent nothing");
        assert_eq!(crowded.waiting.len(), MOST_WAITING);

        let mut hasty = pending(Duration::from_millis(20));
        let silent = call(&hasty, b"");
        assert_eq!(next(&mut hasty, &silent), "it sent nothing");
    }
}
