//! What `transfer bench` and its server say to each other: lines of JSON over TCP. The engine itself needs
//! no such channel, but a ticket has to travel somehow.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::cache::Shape;

pub(super) const PORT: u16 = 18520;
/// An end that says nothing for this long is given up.
pub(super) const SILENCE: Duration = Duration::from_secs(120);
const LONGEST_LINE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(super) enum Op {
    Write,
    Read,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    /// Comes first. It has an answer for each transfer in flight, which is a ticket.
    Lease { shape: Shape, op: Op },
    /// Gives every page the bytes of this seed.
    Fill(u64),
    /// Compares every page with them.
    Check(u64),
    /// Only breaks the silence, and has no answer.
    Alive,
}

/// The error is the text of the server's.
pub(super) type Answer = std::result::Result<String, String>;

pub(super) struct Control(BufReader<Timed>);

/// A socket whose reads all end by one deadline, however slowly a line trickles in.
struct Timed {
    socket: Arc<TcpStream>,
    deadline: Instant,
}

impl Read for Timed {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        // A timeout cannot be zero. This also takes what came while this process was stopped.
        self.socket.set_read_timeout(Some(left.max(Duration::from_micros(1))))?;
        (&*self.socket).read(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => cause,
        })
    }
}

fn lost(cause: io::Error) -> Error {
    Error::os("the control connection has failed", cause)
}

impl Control {
    pub(super) fn new(socket: TcpStream) -> Result<Self> {
        socket.set_nodelay(true).map_err(lost)?;
        socket.set_write_timeout(Some(SILENCE)).map_err(lost)?;
        Ok(Self(BufReader::new(Timed { socket: Arc::new(socket), deadline: Instant::now() })))
    }

    pub(super) fn socket(&self) -> &Arc<TcpStream> {
        &self.0.get_ref().socket
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message).expect("a message has no map") + "\n";
        (&**self.socket()).write_all(line.as_bytes()).map_err(lost)
    }

    /// None once the other end has closed.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.receive_within(SILENCE)
    }

    pub(super) fn receive_within<T: DeserializeOwned>(
        &mut self,
        time: Duration,
    ) -> Result<Option<T>> {
        self.0.get_mut().deadline = Instant::now() + time;
        let mut line = Vec::new();
        if self.0.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(lost)? == 0 {
            return Ok(None);
        }
        serde_json::from_slice(&line).map(Some).map_err(|_| {
            Error::protocol("the other end is not `pinwise transfer`, or is another version of it")
        })
    }

    pub(super) fn answer(&mut self) -> Result<String> {
        let answer: Answer = self.receive()?.ok_or_else(|| {
            Error::new(ErrorKind::Rejected, "the server has closed the connection")
        })?;
        answer.map_err(|text| {
            let text = pinwise_base::text::printable(&text);
            Error::new(ErrorKind::Rejected, format!("the server says: {text}"))
        })
    }

    pub(super) fn ask(&mut self, request: &Request) -> Result<()> {
        self.send(request)?;
        self.answer().map(drop)
    }
}
