//! The byte stream, and tokio's sockets, with a single-threaded runtime at each end.
//!
//! ```text
//! stream serve KIND ADDRESS SIZE echo|one-way
//! stream call  KIND ADDRESS SIZE echo|one-way SECONDS    prints messages a second
//! ```
//!
//! KIND is `tcp`, `unix`, or a device. The Unix socket is an abstract one, named after the address.

use std::net::SocketAddr;

use pinwise::Device;
use pinwise_stream::{Listener, Stream, StreamConfig};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
};

use crate::{Result, USAGE, block_on, clock::Clock};

#[derive(Clone, Copy)]
struct End<'a> {
    size: usize,
    /// The server answers each message with one of the same size. Otherwise the bytes go one way.
    echoes: bool,
    /// Only the client has a time.
    seconds: Option<&'a str>,
}

impl End<'_> {
    async fn work(self, mut socket: impl AsyncRead + AsyncWrite + Unpin) -> Result {
        let mut received = vec![0; self.size];
        let Some(seconds) = self.seconds else {
            while socket.read_exact(&mut received).await.is_ok() {
                if self.echoes {
                    socket.write_all(&received).await?;
                }
            }
            return Ok(socket.shutdown().await?);
        };
        let message = Vec::from_iter((0..self.size).map(|index| index as u8));
        let mut clock = Clock::start(seconds)?;
        while clock.tick() {
            socket.write_all(&message).await?;
            if self.echoes {
                socket.read_exact(&mut received).await?;
            }
        }
        // The server's end shows that it has read everything.
        socket.shutdown().await?;
        assert_eq!(socket.read(&mut [0]).await?, 0);
        clock.report();
        assert!(!self.echoes || received == message, "the echo differs");
        Ok(())
    }

    async fn open(self, kind: &str, address: SocketAddr) -> Result {
        let name = format!("\0{address}");
        match (kind, self.seconds) {
            ("tcp", None) => self.on_tcp(TcpListener::bind(address).await?.accept().await?.0).await,
            ("tcp", Some(_)) => self.on_tcp(TcpStream::connect(address).await?).await,
            ("unix", None) => self.work(UnixListener::bind(name)?.accept().await?.0).await,
            ("unix", Some(_)) => self.work(UnixStream::connect(name).await?).await,
            (device, None) => {
                let device = Device::open(device)?;
                let listener = Listener::bind(&device, address, StreamConfig::new()).await?;
                self.work(listener.accept().await?.0).await
            }
            (device, Some(_)) => {
                let device = Device::open(device)?;
                self.work(Stream::connect(&device, address, StreamConfig::new()).await?).await
            }
        }
    }

    async fn on_tcp(self, socket: TcpStream) -> Result {
        socket.set_nodelay(true)?;
        self.work(socket).await
    }
}

pub(crate) fn run(words: &[&str]) -> Result {
    let (kind, address, size, shape, seconds) = match *words {
        ["serve", kind, address, size, shape] => (kind, address, size, shape, None),
        ["call", kind, address, size, shape, seconds] => {
            (kind, address, size, shape, Some(seconds))
        }
        _ => return Err(USAGE.into()),
    };
    let end = End { size: size.parse()?, echoes: shape == "echo", seconds };
    block_on(end.open(kind, address.parse()?))
}
