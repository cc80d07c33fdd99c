//! Where a server's TCP callers wait until they have said who they are.

use std::{
    collections::VecDeque,
    io::{self, Read},
    net::{SocketAddr, TcpListener, TcpStream},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags};

use super::sleep_on;

/// The callers that may wait. A further one ends the oldest.
const MOST_WAITING: usize = 16;

/// A listener that hands on each caller once its greeting is whole, so that one which is silent or stalls
/// holds up no other.
#[derive(Debug)]
pub struct Lobby {
    listener: TcpListener,
    patience: Duration,
    lacks: fn(&[u8]) -> usize,
    waiting: VecDeque<Caller>,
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
struct Caller {
    peer: SocketAddr,
    deadline: Instant,
    so_far: Greeted,
}

impl Greeted {
    /// Reads what has come of the greeting, and says whether that is all.
    fn read(&mut self, lacks: fn(&[u8]) -> usize) -> Result<bool> {
        while let wanted @ 1.. = lacks(&self.greeting) {
            match (&self.stream).take(wanted as u64).read_to_end(&mut self.greeting) {
                Ok(len) if len < wanted => {
                    return Err(Error::new(ErrorKind::Disconnected, "it hung up"));
                }
                Ok(_) => {}
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(cause) => return Err(super::lost(cause)),
            }
        }
        Ok(true)
    }
}

impl Lobby {
    /// Each caller has `patience` for its greeting. `lacks` is shown the start of one, and says how many
    /// more bytes must come at least. It must bound their number.
    pub fn new(
        listener: TcpListener,
        patience: Duration,
        lacks: fn(&[u8]) -> usize,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, patience, lacks, waiting: VecDeque::new() })
    }

    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Sleeps until something happens, for at most `nap`. It may then have a caller's address, with its
    /// greeting or the reason why it was dropped.
    pub fn poll(&mut self, nap: Duration) -> Result<Option<(SocketAddr, Result<Greeted>)>> {
        let now = Instant::now();
        let crowded = self.waiting.len() > MOST_WAITING;
        if let Some(oldest) = self.waiting.pop_front_if(|it| crowded || it.deadline <= now) {
            let why = match oldest.so_far.greeting.len() {
                0 => "it sent nothing".into(),
                len => format!("it stalled after {len} bytes"),
            };
            return Ok(Some((oldest.peer, Err(Error::new(ErrorKind::TimedOut, why)))));
        }
        let streams = self.waiting.iter().map(|it| PollFd::new(&it.so_far.stream, PollFlags::IN));
        let mut waits = Vec::from_iter(streams.chain([PollFd::new(&self.listener, PollFlags::IN)]));
        sleep_on(&mut waits, self.waiting.front().map_or(nap, |it| nap.min(it.deadline - now)))?;
        let Some(first) = waits.iter().position(|it| !it.revents().is_empty()) else {
            return Ok(None);
        };
        let Some(caller) = self.waiting.get_mut(first) else {
            return self.accept().map(|()| None);
        };
        Ok(match caller.so_far.read(self.lacks) {
            Ok(false) => None,
            end => self.waiting.remove(first).map(|it| (it.peer, end.map(|_| it.so_far))),
        })
    }

    fn accept(&mut self) -> Result<()> {
        use io::ErrorKind::{ConnectionAborted, WouldBlock};
        let accepted = self.listener.accept();
        match accepted.and_then(|it| it.0.set_nonblocking(true).map(|()| it)) {
            Ok((stream, peer)) => self.waiting.push_back(Caller {
                peer,
                deadline: Instant::now() + self.patience,
                so_far: Greeted { stream, greeting: Vec::new() },
            }),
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

    fn lobby(patience: Duration) -> Lobby {
        Lobby::new(TcpListener::bind("127.0.0.1:0").unwrap(), patience, |it| 4 - it.len()).unwrap()
    }

    fn call(lobby: &Lobby, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(lobby.address().unwrap()).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    /// The greeting or the error of the next caller to leave, which must be `caller`.
    fn next(lobby: &mut Lobby, caller: &TcpStream) -> String {
        let mut polls = std::iter::repeat_with(|| lobby.poll(Duration::MAX).unwrap()).flatten();
        let (peer, outcome) = polls.next().unwrap();
        assert_eq!(peer, caller.local_addr().unwrap());
        outcome.map_or_else(|why| why.to_string(), |it| String::from_utf8(it.greeting).unwrap())
    }

    #[test]
    fn a_caller_that_stalls_holds_up_no_other_and_may_go_on() {
        let mut lobby = lobby(Duration::from_secs(1000));
        let [_silent, mut slow, quick] =
            [&b""[..], b"sl", b"fast, and more"].map(|it| call(&lobby, it));
        assert_eq!(next(&mut lobby, &quick), "fast");
        slow.write_all(b"ow").unwrap();
        assert_eq!(next(&mut lobby, &slow), "slow");
        let gone = call(&lobby, b"go");
        gone.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(next(&mut lobby, &gone), "it hung up");
    }

    #[test]
    fn callers_are_limited_in_number_and_time() {
        let mut crowded = lobby(Duration::from_secs(1000));
        let callers = [(); MOST_WAITING + 1].map(|()| call(&crowded, b""));
        assert_eq!(next(&mut crowded, &callers[0]), "it sent nothing");
        assert_eq!(crowded.waiting.len(), MOST_WAITING);

        let mut hasty = lobby(Duration::from_millis(20));
        let silent = call(&hasty, b"");
        assert_eq!(next(&mut hasty, &silent), "it sent nothing");
    }
}
