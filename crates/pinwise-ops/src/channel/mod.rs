//! Questions to a running process, from its own user or root.
//!
//! A process [`offer`]s kinds of request, and another [`ask`]s it by its id. [`stat`](crate::stat) is one
//! such kind.
//!
//! The channel is an abstract Unix socket, so it leaves no file behind, and is seen only within its
//! network namespace. Its name is `pinwise/PID/RANDOM`, which nobody can take first. The name proves
//! nothing: each end asks the kernel who the other is. A connection carries one line of JSON each way.
//!
//! ```
//! use std::time::Duration;
//! use pinwise_ops::channel;
//!
//! # fn main() -> pinwise::Result<()> {
//! channel::offer("double", |n: u32| Ok(u64::from(n) * 2))?;
//! let answer: u64 = channel::ask(std::process::id(), "double", 21, Duration::from_secs(60))?;
//! assert_eq!(answer, 42);
//! # Ok(()) }
//! ```

mod client;
mod server;

use std::{
    io::{self, BufRead, BufReader, Read},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

pub use client::{ask, processes};
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt::PeerCredentials};
use rustix::net::{SendFlags, send};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
pub(crate) use server::is_offered;
pub use server::offer;

/// The most bytes in a request.
pub const MAX_REQUEST: usize = 64 << 10;
/// The most bytes in an answer.
pub const MAX_ANSWER: usize = 16 << 20;
/// The requests that a process serves at once. It refuses more.
pub const MAX_CALLERS: usize = 32;
/// How long a caller has to send its request, and again to take the answer.
pub const TIMEOUT: Duration = Duration::from_secs(5);

const PREFIX: &str = "pinwise/";

#[derive(Serialize, Deserialize)]
struct Request<T> {
    kind: String,
    #[serde(default)]
    body: T,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply<T = Value> {
    Answer(T),
    Refusal { message: String, help: Option<String> },
}

/// Who was at the other end when it connected or began to listen. The process id is 0 if it lies
/// outside this process's namespace, which `rustix` cannot express.
fn peer(stream: &UnixStream) -> io::Result<UnixCredentials> {
    Ok(getsockopt(stream, PeerCredentials)?)
}

/// A stream on which all calls together end by a deadline, however slowly the bytes trickle.
struct Timed<'a> {
    stream: &'a UnixStream,
    began: Instant,
    limit: Duration,
}

impl<'a> Timed<'a> {
    fn new(stream: &'a UnixStream, limit: Duration) -> Self {
        Self { stream, began: Instant::now(), limit }
    }

    fn attempt(&self, mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
        loop {
            let left = self.limit.saturating_sub(self.began.elapsed());
            if left.is_zero() {
                return Err(io::Error::new(TimedOut, format!("timed out after {:?}", self.limit)));
            }
            self.stream.set_read_timeout(Some(left))?;
            self.stream.set_write_timeout(Some(left))?;
            match call() {
                Err(cause) if matches!(cause.kind(), WouldBlock | Interrupted) => {}
                result => return result,
            }
        }
    }

    fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        // The kernel starts the timeout afresh for each piece of a longer write.
        const PIECE: usize = 16 << 10;
        while !bytes.is_empty() {
            let piece = &bytes[..bytes.len().min(PIECE)];
            let sent = self.attempt(|| Ok(send(self.stream, piece, SendFlags::NOSIGNAL)?))?;
            bytes = &bytes[sent..];
        }
        Ok(())
    }

    fn receive<T: DeserializeOwned>(self, most: usize) -> io::Result<T> {
        let mut line = Vec::new();
        BufReader::new(self.take(most as u64 + 1)).read_until(b'\n', &mut line)?;
        match line.len() {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            len if len > most => Err(too_long(most)),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.attempt(|| (&mut &*self.stream).read(buffer))
    }
}

fn too_long(most: usize) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("it is longer than {most} bytes"))
}

fn encode(value: &impl Serialize, most: usize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    if line.len() > most { Err(too_long(most)) } else { Ok(line) }
}
