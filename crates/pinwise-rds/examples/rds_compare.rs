//! One loop over pinwise's RDS, the kernel's RDS or UDP, for `bench/rds-rate` and `bench/rds-rxe`.
//!
//! ```text
//! rds_compare KIND LOCAL echo                     returns every message
//! rds_compare KIND LOCAL bounce PEER SIZE COUNT   prints the median round trip in microseconds
//! rds_compare KIND LOCAL sink SECONDS             prints the messages that it read a second
//! rds_compare KIND LOCAL flood PEER SIZE SECONDS
//! ```
//!
//! KIND is `kernel`, `udp`, or the name of a device for pinwise. A bounce off port 0 is a ping. With no
//! arguments it pings itself on `soft`.

use std::{
    env,
    error::Error,
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use pinwise::Device;
use pinwise_rds::{MAX_MESSAGE, Node, NodeConfig, Socket};
use socket2::{Domain, SockRef, Type};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const AF_RDS: i32 = 21;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
/// Messages between two looks at the clock.
const BATCH: u32 = 256;

enum Endpoint {
    Pinwise(Socket),
    /// UDP, or the kernel's RDS.
    System(UdpSocket),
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

    fn send(&self, bytes: &[u8], to: SocketAddr) -> Result<usize> {
        Ok(match self {
            Self::Pinwise(socket) => socket.send_to(bytes, to)?,
            // The standard library adds a flag that the kernel's RDS refuses.
            Self::System(socket) => SockRef::from(socket).send_to(bytes, &to.into())?,
        })
    }

    fn receive(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr)> {
        Ok(match self {
            Self::Pinwise(socket) => socket.recv_from(buffer)?,
            Self::System(socket) => socket.recv_from(buffer)?,
        })
    }
}

fn main() -> Result<()> {
    let words = Vec::from_iter(env::args().skip(1));
    let words = if words.is_empty() {
        vec!["soft", "127.0.7.3:0", "bounce", "127.0.7.3:0", "0", "100"]
    } else {
        words.iter().map(String::as_str).collect()
    };
    let [kind, local, task @ ..] = &words[..] else { return Err("too few arguments".into()) };
    let end = Endpoint::bind(kind, local.parse()?)?;
    let mut buffer = vec![0; MAX_MESSAGE];
    eprintln!("bound");
    match *task {
        ["echo"] => loop {
            let (len, from) = end.receive(&mut buffer)?;
            end.send(&buffer[..len], from)?;
        },
        ["bounce", peer, size, count] => {
            let peer = peer.parse()?;
            let message = vec![7; size.parse()?];
            let mut times = Vec::new();
            for _ in 0..=count.parse()? {
                let began = Instant::now();
                end.send(&message, peer)?;
                let (len, _) = end.receive(&mut buffer)?;
                times.push(began.elapsed());
                assert!(buffer[..len] == message, "the echo differs");
            }
            // The first may have had to connect.
            times.remove(0);
            times.sort();
            println!("{:.1}", times[times.len() / 2].as_secs_f64() * 1e6);
        }
        ["sink", seconds] => {
            end.receive(&mut buffer)?;
            let began = Instant::now();
            let seconds = seconds.parse()?;
            let mut count = 0;
            while began.elapsed().as_secs_f64() < seconds {
                (0..BATCH).try_for_each(|_| end.receive(&mut buffer).map(drop))?;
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
                (0..BATCH).try_for_each(|_| end.send(&message, peer).map(drop))?;
            }
        }
        _ => return Err("the task is echo, bounce, sink or flood".into()),
    }
    Ok(())
}
