//! One loop over pinwise's RDS, the kernel's RDS or UDP.
//!
//! ```text
//! rds KIND LOCAL echo                     returns every message
//! rds KIND LOCAL bounce PEER SIZE COUNT   prints the median round trip in microseconds
//! rds KIND LOCAL sink SECONDS             prints the messages that it read a second
//! rds KIND LOCAL flood PEER SIZE SECONDS
//! ```
//!
//! KIND is `kernel`, `udp`, or the name of a device for pinwise. A bounce off port 0 is a ping. With `async` before
//! LOCAL, an echo or a bounce is awaited under tokio.

use std::{
    net::{SocketAddr, UdpSocket},
    pin::pin,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use pinwise::Device;
use pinwise_rds::{MAX_MESSAGE, Node, NodeConfig, Socket};
use socket2::{Domain, SockRef, Type};

use crate::{Result, USAGE, block_on};

const AF_RDS: i32 = 21;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
/// Messages between two looks at the clock.
const BATCH: u32 = 256;

enum Endpoint {
    Pinwise(Socket),
    /// UDP, or the kernel's RDS.
    System(UdpSocket),
    AsyncPinwise(Socket),
    AsyncUdp(tokio::net::UdpSocket),
}

impl Endpoint {
    fn bind(kind: &str, local: SocketAddr) -> Result<Self> {
        let (family, style) = match kind {
            "kernel" => (Domain::from(AF_RDS), Type::SEQPACKET),
            "udp" => (Domain::for_address(local), Type::DGRAM),
            device => {
                let socket = Node::start(&Device::open(device)?, NodeConfig::new())?.bind(local)?;
                socket.set_read_timeout(PATIENCE);
                socket.set_write_timeout(PATIENCE);
                return Ok(Self::Pinwise(socket));
            }
        };
        let socket = socket2::Socket::new(family, style, None)?;
        socket.set_send_buffer_size(4 * MAX_MESSAGE)?;
        socket.set_recv_buffer_size(4 * MAX_MESSAGE)?;
        socket.set_read_timeout(PATIENCE)?;
        socket.bind(&local.into())?;
        Ok(Self::System(socket.into()))
    }

    fn into_async(self) -> Result<Self> {
        Ok(match self {
            Self::Pinwise(socket) => Self::AsyncPinwise(socket),
            Self::System(socket) => {
                socket.set_nonblocking(true)?;
                Self::AsyncUdp(socket.try_into()?)
            }
            already => already,
        })
    }

    async fn send(&self, bytes: &[u8], to: SocketAddr) -> Result<usize> {
        Ok(match self {
            Self::Pinwise(socket) => socket.send_to(bytes, to)?,
            // The standard library adds a flag that the kernel's RDS refuses.
            Self::System(socket) => SockRef::from(socket).send_to(bytes, &to.into())?,
            Self::AsyncPinwise(socket) => socket.send_to_async(bytes, to).await?,
            Self::AsyncUdp(socket) => socket.send_to(bytes, to).await?,
        })
    }

    async fn receive(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr)> {
        Ok(match self {
            Self::Pinwise(socket) => socket.recv_from(buffer)?,
            Self::System(socket) => socket.recv_from(buffer)?,
            Self::AsyncPinwise(socket) => socket.recv_from_async(buffer).await?,
            Self::AsyncUdp(socket) => socket.recv_from(buffer).await?,
        })
    }
}

pub(crate) fn run(words: &[&str]) -> Result {
    match *words {
        [kind, "async", local, ref task @ ..] => {
            let end = Endpoint::bind(kind, local.parse()?)?;
            block_on(async { work(end.into_async()?, task).await })
        }
        [kind, local, ref task @ ..] => {
            // The blocking calls never yield, so one poll does it all, with no runtime.
            let work = pin!(work(Endpoint::bind(kind, local.parse()?)?, task));
            match work.poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(outcome) => outcome,
                Poll::Pending => unreachable!("a blocking call yielded"),
            }
        }
        _ => Err(USAGE.into()),
    }
}

async fn work(end: Endpoint, task: &[&str]) -> Result {
    let mut buffer = vec![0; MAX_MESSAGE];
    eprintln!("bound");
    match *task {
        ["echo"] => loop {
            let (len, from) = end.receive(&mut buffer).await?;
            end.send(&buffer[..len], from).await?;
        },
        ["bounce", peer, size, count] => {
            let peer = peer.parse()?;
            let message = vec![7; size.parse()?];
            let mut times = Vec::new();
            for _ in 0..=count.parse()? {
                let began = Instant::now();
                end.send(&message, peer).await?;
                let (len, _) = end.receive(&mut buffer).await?;
                times.push(began.elapsed());
                assert!(buffer[..len] == message, "the echo differs");
            }
            // The first may have had to connect.
            times.remove(0);
            times.sort();
            println!("{:.1}", times[times.len() / 2].as_secs_f64() * 1e6);
        }
        ["sink", seconds] => {
            end.receive(&mut buffer).await?;
            let began = Instant::now();
            let seconds = seconds.parse()?;
            let mut count = 0;
            while began.elapsed().as_secs_f64() < seconds {
                for _ in 0..BATCH {
                    end.receive(&mut buffer).await?;
                }
                count += BATCH;
            }
            println!("{:.0}", f64::from(count) / began.elapsed().as_secs_f64());
        }
        ["flood", peer, size, seconds] => {
            let peer = peer.parse()?;
            let message = vec![7; size.parse()?];
            let began = Instant::now();
            let seconds = seconds.parse()?;
            while began.elapsed().as_secs_f64() < seconds {
                for _ in 0..BATCH {
                    end.send(&message, peer).await?;
                }
            }
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}
