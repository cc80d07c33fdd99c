//! Times a stream on `soft` beside tokio's TCP socket, both over loopback with default settings.
//!
//! Each end has a thread and a single-threaded tokio runtime. The two kinds take turns, and the figure is
//! the median of the rounds' ratios. Arguments are sizes in bytes.

use std::{
    env,
    net::SocketAddr,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use pinwise::Device;
use pinwise_stream::{Listener, Stream, StreamConfig};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

const ROUND: Duration = Duration::from_millis(200);
const ROUNDS: usize = 5;

#[derive(Clone, Copy, Debug)]
struct Shape {
    size: usize,
    /// The server answers each message with one of the same size. Otherwise the bytes go one way.
    echoes: bool,
}

async fn serve(mut socket: impl AsyncRead + AsyncWrite + Unpin, shape: Shape) {
    let mut message = vec![0; shape.size];
    while socket.read_exact(&mut message).await.is_ok() {
        if shape.echoes {
            socket.write_all(&message).await.expect("the client reads");
        }
    }
}

/// Messages a second.
async fn drive(mut socket: impl AsyncRead + AsyncWrite + Unpin, shape: Shape) -> f64 {
    let message: Vec<u8> = (0..shape.size).map(|index| index as u8).collect();
    let mut answer = vec![0; shape.size];
    let start = Instant::now();
    let mut count = 0;
    while start.elapsed() < ROUND {
        socket.write_all(&message).await.expect("the server reads");
        if shape.echoes {
            socket.read_exact(&mut answer).await.expect("the server answers");
        }
        count += 1;
    }
    // The server's end shows that it has read everything.
    socket.shutdown().await.expect("the server reads");
    assert_eq!(socket.read(&mut [0]).await.expect("the server ends"), 0);
    let rate = f64::from(count) / start.elapsed().as_secs_f64();
    assert!(!shape.echoes || answer == message);
    rate
}

fn run<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.expect("tokio starts").block_on(future)
}

fn round(over_tcp: bool, shape: Shape) -> std::io::Result<f64> {
    let any = SocketAddr::from(([127, 0, 0, 1], 0));
    let (tell, told) = mpsc::channel();
    let server = thread::spawn(move || {
        run(async {
            if over_tcp {
                let listener = TcpListener::bind(any).await?;
                tell.send(listener.local_addr()?).expect("the client waits");
                let socket = listener.accept().await?.0;
                socket.set_nodelay(true)?;
                serve(socket, shape).await;
            } else {
                let listener =
                    Listener::bind(&Device::open("soft")?, any, StreamConfig::new()).await?;
                tell.send(listener.local_addr()).expect("the client waits");
                let mut stream = listener.accept().await?.0;
                serve(&mut stream, shape).await;
                stream.shutdown().await?;
            }
            std::io::Result::Ok(())
        })
    });
    let address = told.recv().expect("the server listens");
    let rate = run(async {
        if over_tcp {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            return std::io::Result::Ok(drive(socket, shape).await);
        }
        let stream = Stream::connect(&Device::open("soft")?, address, StreamConfig::new()).await?;
        Ok(drive(stream, shape).await)
    })?;
    server.join().expect("the server ends")?;
    Ok(rate)
}

fn main() -> std::io::Result<()> {
    let mut sizes: Vec<usize> = env::args().filter_map(|argument| argument.parse().ok()).collect();
    if sizes.is_empty() {
        sizes = vec![64, 5000, 100_000, 4 << 20];
    }
    println!("{:>9} {:>8} {:>12} {:>12} {:>6}", "bytes", "shape", "stream /s", "TCP /s", "ratio");
    for size in sizes {
        for echoes in [true, false] {
            let shape = Shape { size, echoes };
            let mut rounds = Vec::new();
            for _ in 0..ROUNDS {
                rounds.push((round(false, shape)?, round(true, shape)?));
            }
            rounds.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
            let (stream, tcp) = rounds[ROUNDS / 2];
            let name = if echoes { "echo" } else { "one way" };
            println!("{size:>9} {name:>8} {stream:>12.0} {tcp:>12.0} {:>6.2}", stream / tcp);
        }
    }
    Ok(())
}
